//! A controller or an agent, as its launcher sees it.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use remuster_agent::heartbeat::{Beat, Line};
use remuster_agent::process;
use remuster_slurm::Allocation;
use rustix::net::RecvFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::rendezvous::SECRET_VARIABLE;
use crate::slurm::BACKEND_VARIABLE;

/// A child process. `T` is the type of the final report that it sends before it exits.
pub struct Child<T> {
    pub pid: u32,
    /// The child's latest heartbeat.
    pub beat: Beat,
    /// How long the child has been silent, not counting time in which the launcher was suspended.
    pub silence: Duration,
    pub final_report: Option<T>,
    socket: UnixStream,
    /// The start of a line whose end has not arrived yet.
    unread: Vec<u8>,
    is_closed: bool,
}

impl<T: DeserializeOwned> Child<T> {
    pub fn start(
        role: &str,
        config: &impl Serialize,
        kept: &[BorrowedFd<'_>],
    ) -> io::Result<Child<T>> {
        let (socket, theirs) = UnixStream::pair()?;
        // This path still works after the binary has been upgraded or removed.
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("remuster")
            .args([role, "--launcher-fd", &theirs.as_raw_fd().to_string()])
            .env_remove(SECRET_VARIABLE);
        // A `remuster run` among the job's own processes must not spread over the allocation too.
        if Allocation::find().is_some() {
            command.env(BACKEND_VARIABLE, "local");
        }
        if role == "controller" {
            command.stdin(Stdio::null()).stdout(Stdio::null());
        }
        let child = Child {
            pid: process::spawn(&mut command, &[kept, &[theirs.as_fd()]].concat(), false)?,
            beat: Beat::default(),
            silence: Duration::ZERO,
            final_report: None,
            socket,
            unread: Vec::new(),
            is_closed: false,
        };
        drop(theirs);
        child.send(config);
        Ok(child)
    }

    /// Sends a line of JSON. A write fails only if the child has died, which its exit will show.
    pub fn send(&self, message: &impl Serialize) {
        if let Ok(line) = serde_json::to_string(message) {
            let _ = (&self.socket).write_all(format!("{line}\n").as_bytes());
        }
    }

    /// Tells the child that no more messages are coming.
    pub fn close(&self) {
        let _ = self.socket.shutdown(Shutdown::Write);
    }

    pub fn is_stopped(&self) -> bool {
        process::stat(self.pid).is_some_and(|stat| stat.state == 'T')
    }

    /// Waits until there may be something to [`read`](Child::read). Safe to cancel.
    pub async fn readable(&self) {
        // SAFETY: the borrow keeps the socket open for as long as it is registered.
        match unsafe { tokio::io::unix::AsyncFd::register(self.socket.as_fd()) } {
            Ok(socket) if !self.is_closed => drop(socket.readable().await),
            _ => std::future::pending().await,
        }
    }

    /// Reads what the child has written, without waiting.
    pub fn read(&mut self) {
        let mut buffer = [0; 4096];
        while !self.is_closed {
            match rustix::net::recv(&self.socket, &mut buffer, RecvFlags::DONTWAIT) {
                Ok((length @ 1.., _)) => self.unread.extend(&buffer[..length]),
                Err(rustix::io::Errno::AGAIN) => break,
                _ => self.is_closed = true,
            }
        }
        let whole = self.unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        for line in
            serde_json::Deserializer::from_slice(&self.unread[..whole]).into_iter().flatten()
        {
            self.silence = Duration::ZERO;
            match line {
                Line::Beat(beat) => self.beat = beat,
                Line::Last(word) => self.final_report = Some(word),
            }
        }
        self.unread.drain(..whole);
    }
}
