//! A controller or an agent, as its launcher sees it.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use remuster_agent::process;
use remuster_slurm::Allocation;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::meeting::SECRET_VARIABLE;
use crate::slurm::BACKEND_VARIABLE;

pub struct Helper {
    pub pid: u32,
    socket: UnixStream,
}

impl Helper {
    pub fn start(
        role: &str,
        config: &impl Serialize,
        kept: &[BorrowedFd<'_>],
    ) -> io::Result<Helper> {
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
        let helper = Helper {
            pid: process::spawn(&mut command, &[kept, &[theirs.as_fd()]].concat(), false)?,
            socket,
        };
        drop(theirs);
        helper.send(config);
        Ok(helper)
    }

    /// A helper that cannot be written to has died, which its exit will show.
    pub fn send(&self, message: &impl Serialize) {
        if let Ok(line) = serde_json::to_string(message) {
            let _ = (&self.socket).write_all(format!("{line}\n").as_bytes());
        }
    }

    /// Returns whether the helper has written something, rather than died. Safe to cancel.
    pub async fn speaks(&self) -> io::Result<bool> {
        // SAFETY: the borrow keeps the socket open for as long as it is registered.
        let socket = unsafe { tokio::io::unix::AsyncFd::register(self.socket.as_fd()) }?;
        let flags = rustix::net::RecvFlags::PEEK | rustix::net::RecvFlags::DONTWAIT;
        socket
            .async_io(tokio::io::Interest::READABLE, |fd| {
                Ok(rustix::net::recv(fd, &mut [0], flags)?.0 > 0)
            })
            .await
    }

    /// Closes this side, and reads the helper's last word.
    pub fn last_word<T: DeserializeOwned>(&self, timeout: Duration) -> io::Result<T> {
        let mut json = Vec::new();
        self.socket.shutdown(Shutdown::Write)?;
        self.socket.set_read_timeout(Some(timeout))?;
        // A helper that exits with commands unread resets the socket, after what it wrote.
        let read = (&self.socket).read_to_end(&mut json);
        serde_json::from_slice(&json).map_err(|error| read.err().unwrap_or(error.into()))
    }
}
