//! Start-up code that remuster's own processes share.

use std::ffi::CStr;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use rustix::io::{FdFlags, fcntl_setfd};

/// Names the process, and builds a single-threaded runtime. Events are few and never block, so one thread is
/// enough.
pub fn runtime(process_name: &CStr) -> io::Result<tokio::runtime::Runtime> {
    rustix::thread::set_name(process_name)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

/// Takes over a descriptor that the parent has passed down.
pub fn inherited(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the launcher passed this descriptor for this process to own, and names it only once.
    let fd = unsafe { OwnedFd::from_raw_fd(fd) };
    fcntl_setfd(&fd, FdFlags::CLOEXEC)?;
    Ok(fd)
}
