//! A process forked from the fork server that waits to become a rank. See `_warm/standby.py`.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, Instant};

use remuster_core::Signal;
use remuster_core::model::node::Launch;
use tokio::io::unix::AsyncFd;

use super::{receive, send};
use crate::config::Config;
use crate::environment::{self, Variables, value_of};
use crate::hardware::Devices;
use crate::process;

/// A launch does not wait for imports that have taken this long. They may be waiting for the script.
const IMPORTING_MAX: Duration = Duration::from_secs(30);

/// A local rank, and the variables that it has or is expected to have.
#[derive(Clone)]
pub struct Assignment {
    pub local_rank: u32,
    pub variables: Variables,
}

impl Assignment {
    pub fn expected(
        config: &Config,
        launch: Option<&Launch>,
        local_rank: u32,
        devices: &Devices,
    ) -> Assignment {
        let variables = environment::expected(config, launch, local_rank, devices);
        Assignment { local_rank, variables }
    }
}

enum Stage {
    /// It holds only what the fork server does, and can become any rank.
    Shared,
    /// It is importing the libraries that each rank needs its own copy of.
    Importing { expected: Assignment, since: Instant },
    /// It has imported them, and they depend on the variables named in `read`.
    Prepared { expected: Assignment, read: Vec<String> },
}

pub struct Standby {
    pub pid: u32,
    /// The length of the import journal when this standby was forked.
    pub(super) journal: u64,
    socket: AsyncFd<OwnedFd>,
    stage: Stage,
}

impl Standby {
    pub(super) fn new(pid: u32, journal: u64, socket: AsyncFd<OwnedFd>) -> Standby {
        Standby { pid, journal, socket, stage: Stage::Shared }
    }

    /// The one local rank that it can become, or `None` if it can become any.
    pub(super) fn local_rank(&self) -> Option<u32> {
        match &self.stage {
            Stage::Shared => None,
            Stage::Importing { expected, .. } | Stage::Prepared { expected, .. } => {
                Some(expected.local_rank)
            }
        }
    }

    pub(super) fn is_importing(&self) -> bool {
        matches!(self.stage, Stage::Importing { .. })
    }

    pub(super) fn is_prepared_for(&self, actual: &Assignment) -> bool {
        let Stage::Prepared { expected, read } = &self.stage else { return false };
        let agrees = |name: &String| {
            value_of(&expected.variables, name) == value_of(&actual.variables, name)
        };
        expected.local_rank == actual.local_rank && read.iter().all(agrees)
    }

    /// Whether it is in the middle of imports that `actual` would otherwise begin from the start.
    pub(super) fn is_worth_awaiting(&self, actual: &Assignment) -> bool {
        let Stage::Importing { expected, since } = &self.stage else { return false };
        let agrees =
            |(name, value): &(&str, OsString)| value_of(&actual.variables, name) == Some(value);
        since.elapsed() < IMPORTING_MAX && expected.variables.iter().all(agrees)
    }

    /// Has it import what the fork server could not, as the rank that it is expected to become.
    pub(super) fn prepare(&mut self, expected: &Assignment) -> io::Result<()> {
        self.order(&["prepare", &expected.local_rank.to_string()], &expected.variables, &[], &[])?;
        self.stage = Stage::Importing { expected: expected.clone(), since: Instant::now() };
        Ok(())
    }

    /// Waits for the end of its imports. Returns false if it has given up or died. Safe to cancel.
    pub(super) async fn finish_importing(&mut self) -> bool {
        let (Some(read), Stage::Importing { expected, .. }) =
            (receive(&self.socket).await, &self.stage)
        else {
            return false;
        };
        self.stage = Stage::Prepared { expected: expected.clone(), read };
        true
    }

    pub fn launch(
        self,
        page: &str,
        remarks: &str,
        variables: &Variables,
        arguments: &[OsString],
        outputs: &[OwnedFd; 2],
    ) -> io::Result<u32> {
        let outputs = outputs.each_ref().map(AsFd::as_fd);
        self.order(&["launch", page, remarks], variables, arguments, &outputs)?;
        Ok(self.pid)
    }

    /// Ends a standby that has not been reaped. One that is idle exits when its socket closes.
    pub(super) fn dismiss(self) {
        if self.is_importing() {
            process::signal(self.pid, Signal::KILL);
        }
    }

    fn order(
        &self,
        head: &[&str],
        variables: &Variables,
        arguments: &[OsString],
        fds: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        let head = head.iter().map(|field| field.as_bytes().to_vec());
        let variables = variables
            .iter()
            .map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes()].concat());
        let arguments = arguments.iter().map(|argument| argument.as_bytes().to_vec());
        let fields = head.chain(variables).chain([Vec::new()]).chain(arguments);
        let order: Vec<u8> = fields.flat_map(|field| field.into_iter().chain([0])).collect();
        send(self.socket.as_fd(), &order, fds)
    }
}
