//! Lets a process that no launcher watches recover by itself from SIGSTOP.
//!
//! A thread keeps postponing a kernel timer. Once the process is stopped, the timer runs out and sends it
//! SIGCONT.

use std::sync::OnceLock;
use std::time::Duration;

use remuster_agent::process;
use remuster_core::Signal;

/// A stopped helper continues after this long, so that `cancel` does not keep a user waiting.
const HELPER_PATIENCE: Duration = Duration::from_secs(10);
/// A stopped command continues after this long. Jobs keep running without their server or dispatcher, so
/// there is no hurry.
const COMMAND_PATIENCE: Duration = Duration::from_secs(20);

/// A `timer_t`, which is an opaque pointer.
static TIMER: OnceLock<usize> = OnceLock::new();

/// Starts the timer in a pod's supervisor, a router's supervisor or the parent of an instance's processes.
pub fn as_helper() {
    start(HELPER_PATIENCE);
}

/// Starts the timer in a command that may have a terminal. Ctrl-Z still stops it until `fg` or `bg`.
pub fn as_command() {
    extern "C" fn suspend(_: libc::c_int) {
        set_timer(Duration::ZERO);
        // SAFETY: `raise` touches no memory, and may be called in a handler.
        unsafe { libc::raise(libc::SIGSTOP) };
        set_timer(COMMAND_PATIENCE);
    }
    start(COMMAND_PATIENCE);
    if !process::ignores(std::process::id(), Signal::TSTP) {
        // SAFETY: the handler makes only calls that are safe in one.
        unsafe { libc::signal(libc::SIGTSTP, suspend as extern "C" fn(_) as libc::sighandler_t) };
    }
}

/// Starts the timer and its thread. If the system has none to spare, the process does without.
fn start(patience: Duration) {
    let mut timer = std::ptr::null_mut();
    // SAFETY: all zeroes are a valid `sigevent`, and both pointers outlive the call.
    let code = unsafe {
        let mut event: libc::sigevent = std::mem::zeroed();
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGCONT);
        libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer)
    };
    if code != 0 || TIMER.set(timer as usize).is_err() {
        return;
    }
    // Since Linux 6.13, a timer whose signal is ignored fires only once.
    extern "C" fn heed(_: libc::c_int) {}
    // SAFETY: the handler does nothing.
    unsafe { libc::signal(libc::SIGCONT, heed as extern "C" fn(_) as libc::sighandler_t) };
    set_timer(patience);
    let _ = std::thread::Builder::new().name("remuster-thaw".into()).spawn(move || {
        loop {
            std::thread::sleep(patience / 2);
            set_timer(patience);
        }
    });
}

/// Sets the timer. A `delay` of zero turns it off.
fn set_timer(delay: Duration) {
    let Some(&timer) = TIMER.get() else { return };
    let delay = libc::timespec { tv_sec: delay.as_secs() as _, tv_nsec: 0 };
    let setting = libc::itimerspec { it_interval: delay, it_value: delay };
    // SAFETY: the timer is never deleted, and `setting` outlives the call.
    unsafe { libc::timer_settime(timer as libc::timer_t, 0, &setting, std::ptr::null_mut()) };
}
