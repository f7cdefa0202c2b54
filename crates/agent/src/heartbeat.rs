//! How a launcher and the processes that it has started notice that the other has frozen.

use std::ffi::CStr;
use std::os::fd::AsFd;
use std::time::Duration;

use remuster_core::Signal;
use remuster_core::model::id::Uid;
use rustix::net::SendFlags;
use serde::{Deserialize, Serialize};

pub use crate::clock::monotonic;
use crate::process;

/// The process name that a launcher takes while Ctrl-Z has stopped it, so that it is not taken for frozen.
pub const SUSPENDED: &CStr = c"remuster-tstp";
pub const EVERY: Duration = Duration::from_secs(1);
/// A launcher that is found stopped at this many heartbeats in a row is sent SIGCONT.
const STOPPED_BEATS_MAX: u32 = 20;

/// A heartbeat from an agent or a controller to its launcher.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Beat {
    /// When the agent's lease expires and its ranks may be replaced, on the monotonic clock.
    pub lease_ends_at: Option<Duration>,
    /// Whether the controller's job has ended.
    pub job_ended: bool,
    /// Present once the agent has heard a controller that other nodes may take over.
    pub contact: Option<Contact>,
}

/// What an agent knows of its controller.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Contact {
    pub job: Uid,
    /// When the agent last heard it, on the monotonic clock.
    pub heard_at: Duration,
    pub lease: Duration,
    /// Whether the agent reaches it without the network.
    pub is_local: bool,
    /// This node's address on the way to it. It is empty if that is a loopback one.
    pub address: String,
    /// These two are those of [`remuster_protocol::v1::Succession`].
    pub deputy: String,
    pub needs_witness: bool,
}

/// What an agent or a controller writes to its launcher, one line of JSON each.
#[derive(Debug, Serialize, Deserialize)]
pub enum Line<T> {
    Beat(Beat),
    Last(T),
}

impl<T: Serialize> Line<T> {
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut line = serde_json::to_vec(self).unwrap_or_default();
        line.push(b'\n');
        line
    }
}

#[derive(Default)]
pub struct Heartbeat {
    sent: Beat,
    checked_at: Duration,
    stopped_beats: u32,
}

impl Heartbeat {
    /// Sends `beat` if it has changed or is due. It never waits for the launcher.
    pub fn send(&mut self, launcher: impl AsFd, beat: Beat) {
        let is_due = monotonic() >= self.checked_at + EVERY;
        if is_due {
            self.checked_at = monotonic();
            self.check_launcher();
        }
        // Heartbeats would fill a stopped launcher's socket, and leave no space for messages that matter.
        if self.stopped_beats == 0 && (is_due || beat != self.sent) {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            let _ = rustix::net::send(launcher, &Line::<()>::Beat(beat.clone()).to_bytes(), flags);
            self.sent = beat;
        }
    }

    fn check_launcher(&mut self) {
        let pid = std::os::unix::process::parent_id();
        let stopped = process::stat(pid).filter(|stat| stat.state == 'T');
        self.stopped_beats = stopped.as_ref().map_or(0, |_| self.stopped_beats + 1);
        let is_frozen = stopped.is_some_and(|stat| stat.name.as_bytes() != SUSPENDED.to_bytes());
        if is_frozen && self.stopped_beats >= STOPPED_BEATS_MAX {
            process::signal(pid, Signal::CONT);
        }
    }
}
