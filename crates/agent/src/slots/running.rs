//! Runs one command to its end, on the calling thread.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use remuster_core::Signal;
use remuster_core::model::node::End;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, kill_process_group};

use crate::output::Channel;

/// A command's exit is usually seen when its pipes close. If a leftover process holds them open, the exit is
/// found by polling this often.
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// The usual capacity of a pipe.
const READ_BYTES: usize = 64 << 10;
const PIPE_BYTES_MAX: usize = 1 << 20;

/// A shell in a process group of its own. Each method gives `take` the output that it reads.
pub struct Running {
    child: Child,
    pipes: Vec<(Channel, OwnedFd)>,
    buffer: Vec<u8>,
}

pub trait Take: FnMut(Channel, &[u8]) -> io::Result<()> {}
impl<T: FnMut(Channel, &[u8]) -> io::Result<()>> Take for T {}

impl Running {
    pub fn start(command: &mut Command) -> io::Result<Running> {
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.process_group(0).spawn()?;
        let stdout = child.stdout.take().map(|pipe| (Channel::Stdout, pipe.into()));
        let stderr = child.stderr.take().map(|pipe| (Channel::Stderr, pipe.into()));
        Ok(Running { child, pipes: stdout.into_iter().chain(stderr).collect(), buffer: Vec::new() })
    }

    pub fn group(&self) -> u32 {
        self.child.id()
    }

    /// Kills the whole process group.
    pub fn kill(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.child), rustix::process::Signal::KILL);
        let _ = self.child.wait();
    }

    /// Returns how the shell itself has ended, or `None` at the `timeout`.
    pub fn wait(
        &mut self,
        timeout: Option<Duration>,
        take: &mut impl Take,
    ) -> io::Result<Option<End>> {
        let (began, mut looked_at) = (Instant::now(), Instant::now());
        while !self.pipes.is_empty() || timeout.is_some() {
            self.read(LOOK_EVERY, take)?;
            if looked_at.elapsed() < LOOK_EVERY {
                continue;
            } else if self.child.try_wait()?.is_some() {
                break;
            } else if timeout.is_some_and(|timeout| began.elapsed() >= timeout) {
                return Ok(None);
            }
            looked_at = Instant::now();
        }
        let status = self.child.wait()?;
        let code = || End::Code(status.code().unwrap_or(-1));
        Ok(Some(status.signal().map_or_else(code, |signal| End::Signal(Signal(signal)))))
    }

    pub fn read_for(&mut self, period: Duration, take: &mut impl Take) -> io::Result<()> {
        let began = Instant::now();
        while let Some(left) = period.checked_sub(began.elapsed()) {
            self.read(left, take)?;
        }
        Ok(())
    }

    /// Reads what the pipes hold now, and no more: another process may have inherited them and write for
    /// ever.
    pub fn drain(mut self, take: &mut impl Take) -> io::Result<()> {
        for _ in 0..=PIPE_BYTES_MAX / READ_BYTES {
            if self.pipes.is_empty() || !self.read(Duration::ZERO, take)? {
                break;
            }
        }
        Ok(())
    }

    /// Reads each pipe at most once. Returns false if none was ready within `patience`.
    fn read(&mut self, patience: Duration, take: &mut impl Take) -> io::Result<bool> {
        let mut fds: Vec<PollFd> =
            self.pipes.iter().map(|(_, fd)| PollFd::new(fd, PollFlags::IN)).collect();
        match poll(&mut fds, Timespec::try_from(patience).ok().as_ref()) {
            Ok(0) => return Ok(false),
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let events: Vec<PollFlags> = fds.iter().map(PollFd::revents).collect();
        let mut position = 0;
        for event in events {
            let (channel, pipe) = &self.pipes[position];
            if event.contains(PollFlags::IN) {
                self.buffer.clear();
                self.buffer.reserve(READ_BYTES);
                rustix::io::read(pipe, rustix::buffer::spare_capacity(&mut self.buffer))?;
                take(*channel, &self.buffer)?;
            } else if !event.is_empty() {
                self.pipes.remove(position);
                continue;
            }
            position += 1;
        }
        Ok(true)
    }
}
