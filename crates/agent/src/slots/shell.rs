//! Sees one command through, on the calling thread.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use remuster_core::Signal;
use remuster_core::node::End;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, kill_process_group};

use crate::output::Channel;

/// The end of a command's output tells of its exit, unless it has left something that holds on to
/// that. Then it is noticed this late.
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// As much as a pipe holds.
const READ_BYTES: usize = 64 << 10;

pub fn start(command: &mut Command) -> io::Result<Child> {
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command.process_group(0).spawn()
}

/// Returns how it ended, or `None` if it was killed at the `timeout`. The rest of its process
/// group is killed either way.
pub fn follow(
    mut child: Child,
    timeout: Option<Duration>,
    take: impl FnMut(Channel, &[u8]) -> io::Result<()>,
) -> io::Result<Option<End>> {
    let group = Pid::from_child(&child);
    let sweep = || _ = kill_process_group(group, rustix::process::Signal::KILL);
    let in_time = read(&mut child, timeout.map(|own| Instant::now() + own), sweep, take);
    if !matches!(in_time, Ok(true)) {
        sweep();
    }
    let status = child.wait()?;
    sweep();
    let code = || End::Code(status.code().unwrap_or(-1));
    Ok(in_time?.then(|| status.signal().map_or_else(code, |signal| End::Signal(Signal(signal)))))
}

/// Returns false at the `deadline`.
fn read(
    child: &mut Child,
    deadline: Option<Instant>,
    sweep: impl Fn(),
    mut take: impl FnMut(Channel, &[u8]) -> io::Result<()>,
) -> io::Result<bool> {
    let stdout = child.stdout.take().map(|pipe| (Channel::Stdout, OwnedFd::from(pipe)));
    let stderr = child.stderr.take().map(|pipe| (Channel::Stderr, OwnedFd::from(pipe)));
    let mut pipes: Vec<(Channel, OwnedFd)> = stderr.into_iter().chain(stdout).collect();
    let (mut buffer, mut looked_at) = (Vec::new(), Instant::now());
    // What has escaped its group could write for ever, so after the exit there is a last drain.
    let mut drains: Option<u32> = None;
    while !pipes.is_empty() || (deadline.is_some() && drains.is_none()) {
        let mut fds: Vec<PollFd> =
            pipes.iter().map(|(_, fd)| PollFd::new(fd, PollFlags::IN)).collect();
        let patience = if drains.is_some() { Duration::ZERO } else { LOOK_EVERY };
        match poll(&mut fds, Timespec::try_from(patience).ok().as_ref()) {
            Ok(0) if drains.is_some() => break,
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let events: Vec<PollFlags> = fds.iter().map(PollFd::revents).collect();
        for (position, event) in events.into_iter().enumerate().rev() {
            let (channel, pipe) = &pipes[position];
            if event.contains(PollFlags::IN) {
                buffer.clear();
                buffer.reserve(READ_BYTES);
                rustix::io::read(pipe, rustix::buffer::spare_capacity(&mut buffer))?;
                take(*channel, &buffer)?;
            } else if !event.is_empty() {
                pipes.remove(position);
            }
        }
        match &mut drains {
            Some(0) => break,
            Some(left) => *left -= 1,
            None if looked_at.elapsed() < LOOK_EVERY => {}
            None if child.try_wait()?.is_some() => {
                sweep();
                // A pipe can be made to hold 1 MiB.
                drains = Some(16);
            }
            None if deadline.is_some_and(|at| at <= Instant::now()) => return Ok(false),
            None => looked_at = Instant::now(),
        }
    }
    Ok(true)
}
