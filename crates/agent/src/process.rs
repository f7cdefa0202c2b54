//! Linux processes: reading them in `/proc`, signalling and reaping them.

use std::fs;
use std::io::{self, Read, Seek};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use remuster_core::Signal;
use remuster_core::model::node::End;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Pid, WaitOptions, getpid};

pub struct Stat {
    pub name: String,
    /// `T` is stopped by a signal, `t` by a debugger, and `Z` is dead.
    pub state: char,
    pub parent: u32,
    pub session: u32,
    /// CPU time in hundredths of a second, including that of reaped children.
    pub cpu: u64,
}

pub fn stat(pid: u32) -> Option<Stat> {
    let text = read(pid, "stat")?;
    let (name, rest) = text.split_once('(')?.1.rsplit_once(')')?;
    let fields: Vec<&str> = rest.split_ascii_whitespace().take(15).collect();
    Some(Stat {
        name: name.to_owned(),
        state: fields.first()?.chars().next()?,
        parent: fields.get(1)?.parse().ok()?,
        session: fields.get(3)?.parse().ok()?,
        cpu: fields.get(11..15)?.iter().filter_map(|field| field.parse::<u64>().ok()).sum(),
    })
}

pub(crate) fn read(pid: u32, file: &str) -> Option<String> {
    let bytes = fs::read(format!("/proc/{pid}/{file}")).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// The value after `name` in a file of `name value` lines.
pub(crate) fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim)
}

pub(crate) fn bytes_moved(pid: u32) -> u64 {
    let text = read(pid, "io").unwrap_or_default();
    ["rchar:", "wchar:"].iter().filter_map(|name| field(&text, name)?.parse::<u64>().ok()).sum()
}

/// Whether its main thread is waiting for space in a pipe.
pub fn is_writing(pid: u32) -> bool {
    read(pid, "wchan").is_some_and(|function| function.contains("pipe_write"))
}

pub(crate) fn is_traced(pid: u32) -> bool {
    read(pid, "status")
        .is_some_and(|text| field(&text, "TracerPid:").is_some_and(|tracer| tracer != "0"))
}

/// The paths of a file in the memory cgroup of `pid` and in each ancestor, given its names in cgroup v1 and
/// v2. Not all of them exist: in a container, the mount's root is the cgroup.
pub fn memory_files(pid: u32, [old, new]: [&str; 2]) -> Vec<PathBuf> {
    let cgroups = read(pid, "cgroup").unwrap_or_default();
    let path_of = |controller: &str| {
        let mut entries =
            cgroups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        entries.find(|(all, _)| all.split(',').any(|own| own == controller)).map(|(_, path)| path)
    };
    let (mount, path, file) = match (path_of("memory"), path_of("")) {
        (Some(path), _) => ("/sys/fs/cgroup/memory", path, old),
        (_, Some(path)) => ("/sys/fs/cgroup", path, new),
        _ => return Vec::new(),
    };
    let groups = Path::new(path.trim_start_matches('/')).ancestors();
    groups.map(|group| Path::new(mount).join(group).join(file)).collect()
}

fn in_mask(pid: u32, mask: &str, signal: Signal) -> bool {
    let bits =
        read(pid, "status").and_then(|text| u64::from_str_radix(field(&text, mask)?, 16).ok());
    bits.is_some_and(|bits| bits >> (signal.0 - 1) & 1 == 1)
}

pub(crate) fn catches(pid: u32, signal: Signal) -> bool {
    in_mask(pid, "SigCgt:", signal)
}

/// Whether the process has a handler for the signal, or blocks it in order to wait for it.
pub(crate) fn handles(pid: u32, signal: Signal) -> bool {
    // A shell blocks every signal for a moment, each time that it forks.
    catches(pid, signal)
        || (in_mask(pid, "SigBlk:", signal) && !in_mask(pid, "SigBlk:", Signal::TSTP))
}

pub fn ignores(pid: u32, signal: Signal) -> bool {
    in_mask(pid, "SigIgn:", signal)
}

fn numbered(directory: &str) -> impl Iterator<Item = u32> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

pub(crate) fn threads(pid: u32) -> impl Iterator<Item = u32> {
    numbered(&format!("/proc/{pid}/task"))
}

pub fn children(pid: u32) -> Vec<u32> {
    static LISTED: LazyLock<bool> =
        LazyLock::new(|| fs::exists("/proc/thread-self/children").unwrap_or(false));
    if !*LISTED {
        return numbered("/proc")
            .filter(|&other| stat(other).is_some_and(|stat| stat.parent == pid))
            .collect();
    }
    let lists = threads(pid).filter_map(|thread| read(pid, &format!("task/{thread}/children")));
    lists
        .flat_map(|list| {
            list.split_whitespace().filter_map(|child| child.parse().ok()).collect::<Vec<_>>()
        })
        .collect()
}

/// The processes that were started with `NAME=value` in their environment.
pub fn with_variable(entry: &str) -> Vec<u32> {
    let has = |text: String| text.split('\0').any(|own| own == entry);
    numbered("/proc").filter(|&pid| read(pid, "environ").is_some_and(has)).collect()
}

/// `roots` and all their descendants, parents first.
pub fn trees(mut roots: Vec<u32>) -> Vec<u32> {
    let mut next = 0;
    while let Some(&pid) = roots.get(next) {
        roots.extend(children(pid));
        next += 1;
    }
    roots
}

/// Sends a signal. Errors are ignored, since a process that has already gone needs none.
pub fn signal(pid: u32, signal: Signal) {
    if let Ok(pid @ 1..) = i32::try_from(pid) {
        // SAFETY: `kill` touches no memory. The pid is positive, so it names a single process.
        unsafe { libc::kill(pid, signal.0) };
    }
}

/// Signals each process before it looks for its children, so that SIGSTOP misses none.
pub fn signal_descendants(parent: u32, number: Signal) {
    let mut pending = children(parent);
    while let Some(pid) = pending.pop() {
        signal(pid, number);
        pending.extend(children(pid));
    }
}

pub(crate) fn signal_thread(pid: u32, thread: u32, signal: Signal) {
    // SAFETY: `tgkill` touches no memory.
    unsafe { libc::syscall(libc::SYS_tgkill, pid, thread, signal.0) };
}

/// Collects one child that has ended, without waiting. Those that other threads have started are
/// left to them, and orphans go to the main thread.
pub fn reap() -> Option<(u32, End)> {
    let own = WaitOptions::from_bits_retain(libc::__WNOTHREAD as u32);
    let (pid, status) = rustix::process::wait(WaitOptions::NOHANG | own).ok()??;
    let end = match status.terminating_signal() {
        Some(signal) => End::Signal(Signal(signal)),
        None => End::Code(status.exit_status().unwrap_or(-1)),
    };
    Some((pid.as_raw_nonzero().get().unsigned_abs(), end))
}

/// Whether `pid`, or with `None` any process, is a child of the calling thread. It reaps nothing.
pub(crate) fn is_own_child(pid: Option<u32>) -> bool {
    use rustix::process::{WaitId, WaitIdOptions, waitid};
    let which =
        pid.and_then(|pid| Pid::from_raw(pid.cast_signed())).map_or(WaitId::All, WaitId::Pid);
    let own = WaitIdOptions::from_bits_retain(libc::__WNOTHREAD as u32);
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    !matches!(waitid(which, options | own), Err(rustix::io::Errno::CHILD))
}

pub fn kill_and_reap(child: u32) {
    signal(child, Signal::KILL);
    wait_for(child, WaitOptions::empty());
}

fn wait_for(child: u32, options: WaitOptions) {
    let _ = rustix::process::waitpid(Pid::from_raw(child.cast_signed()), options);
}

/// Makes orphaned descendants children of this process, so that none can get away.
pub fn adopt_orphans() -> io::Result<()> {
    Ok(rustix::process::set_child_subreaper(Some(getpid()))?)
}

/// Kills and reaps all descendants but `spared`. Returns those that are left after `timeout`.
pub fn sweep(spared: &[u32], timeout: Duration) -> Vec<u32> {
    let started = Instant::now();
    loop {
        let mut doomed = children(std::process::id());
        doomed.retain(|pid| !spared.contains(pid));
        if doomed.is_empty() || started.elapsed() > timeout {
            return doomed;
        }
        trees(doomed.clone()).into_iter().for_each(|pid| signal(pid, Signal::KILL));
        std::thread::sleep(Duration::from_millis(1));
        doomed.into_iter().for_each(|pid| wait_for(pid, WaitOptions::NOHANG));
    }
}

/// Starts a process in a session of its own, where the terminal's signals do not reach it.
/// `kept` stay open in it. With `tied`, the kernel kills it when this process dies.
pub fn spawn(command: &mut Command, kept: &[BorrowedFd<'_>], tied: bool) -> io::Result<u32> {
    Ok(detached(command, kept, tied).spawn()?.id())
}

/// Prepares a command as [`spawn`] does, for a caller that starts it and waits for it itself.
pub fn detached<'a>(
    command: &'a mut Command,
    kept: &'a [BorrowedFd<'_>],
    tied: bool,
) -> &'a mut Command {
    let kept: Vec<i32> = kept.iter().map(AsRawFd::as_raw_fd).collect();
    let prepare = move || {
        rustix::process::setsid()?;
        crate::descriptors::restore_limit();
        if tied {
            rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
        }
        for &fd in &kept {
            // SAFETY: the caller's borrow keeps `fd` open until `spawn` returns.
            fcntl_setfd(unsafe { BorrowedFd::borrow_raw(fd) }, FdFlags::empty())?;
        }
        Ok(())
    };
    // SAFETY: `prepare` makes only system calls, which are safe between fork and exec.
    unsafe { command.pre_exec(prepare) }
}

/// Runs a detached command, which is killed after `timeout`. Returns its output and its errors.
pub fn output_within(
    command: &mut Command,
    timeout: Duration,
) -> io::Result<(ExitStatus, [String; 2])> {
    const LOOK_MAX: Duration = Duration::from_millis(100);
    // Unlike a pipe, a file never fills, and is not held open by what the command leaves behind.
    let file = || memfd_create("remuster-output", MemfdFlags::CLOEXEC).map(fs::File::from);
    let (stdout, stderr) = (file()?, file()?);
    command.stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let (mut child, began) = (detached(command, &[], false).spawn()?, Instant::now());
    let status = loop {
        match child.try_wait()? {
            Some(status) => break status,
            None if began.elapsed() > timeout => child.kill()?,
            None => std::thread::sleep(LOOK_MAX.min(began.elapsed() / 4)),
        }
    };
    let text = |mut file: fs::File| {
        let mut bytes = Vec::new();
        file.rewind().and_then(|()| file.read_to_end(&mut bytes))?;
        io::Result::Ok(String::from_utf8_lossy(&bytes).into_owned())
    };
    Ok((status, [text(stdout)?, text(stderr)?]))
}
