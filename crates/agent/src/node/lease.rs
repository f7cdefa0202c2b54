//! Keeps this node's ranks from running beside their replacements.
//!
//! The controller replaces a node that it has not heard from for the length of a lease. So the node pauses
//! its ranks just before then, and resumes them if the controller turns out to still want them. A controller
//! that is down replaces no node, and grants a full lease when it is back. The node considers it down if its
//! machine refuses the connection, and the next node sees the same.

use std::time::Duration;

use remuster_core::Signal;
use tokio::task::JoinSet;

use super::{Activity, Node};
use crate::c10d;
use crate::clock::{Now, monotonic};
use crate::config::Farewell;

/// The ranks must have stopped by the time that the controller replaces them.
const MARGIN: Duration = Duration::from_millis(300);
/// This key is in an agent's keeper while its controller refuses connections.
const CONTROLLER_DOWN: &[u8] = b"remuster/controller-down";
const INQUIRY_TIMEOUT: Duration = Duration::from_secs(2);

/// This node's lease. Times are on the monotonic clock.
pub(super) struct Lease {
    /// How long the lease lasts. The controller sends this before any other message.
    pub length: Duration,
    /// The earliest time from which any controller can be counting this node's silence.
    renewed_at: Duration,
    /// Whether the controller is on this machine, so that no partition can separate them.
    pub is_local: bool,
    /// When the ranks were paused because the lease expired.
    pub lapsed_at: Option<Duration>,
    /// Queries to the next node. Each yields the time of a refused connection, if that node has confirmed it.
    inquiries: JoinSet<Option<Duration>>,
}

impl Lease {
    pub fn new(length: Duration) -> Lease {
        let inquiries = JoinSet::new();
        Lease { length, renewed_at: monotonic(), is_local: false, lapsed_at: None, inquiries }
    }

    /// Takes over the lease that another agent of this node has had until now.
    pub fn restart(&mut self) {
        self.renewed_at = monotonic();
    }

    fn ends_at(&self) -> Duration {
        (self.renewed_at + self.length).saturating_sub(MARGIN)
    }
}

impl Node {
    /// Whether other processes could take the place of this node's.
    pub(super) fn needs_lease(&self) -> bool {
        self.facilities.config.has_peers || self.facilities.config.stop_on_lease_end
    }

    fn is_working(&self) -> bool {
        self.has_live_ranks() || !matches!(self.activity, Activity::Idle | Activity::Checking(_))
    }

    /// When the launcher should pause the ranks, if this agent has frozen by then.
    pub(super) fn lease_ends_at(&self) -> Option<Duration> {
        let applies = self.needs_lease() && self.is_working() && self.lease.lapsed_at.is_none();
        applies.then(|| self.lease.ends_at() + MARGIN / 2)
    }

    /// Renews the lease: the controller has received the status sent at `sent_at`, and still counts on this
    /// node.
    pub(super) fn renew_lease(&mut self, sent_at: Duration) {
        self.lease.renewed_at = self.lease.renewed_at.max(sent_at);
        if monotonic() < self.lease.ends_at() && self.lease.lapsed_at.take().is_some() {
            self.notice("this node has its lease again, so its ranks go on");
            self.apply_pause();
        }
    }

    pub(super) fn handle_controller_up(&mut self) {
        self.keeper.table.lock().delete(CONTROLLER_DOWN);
    }

    /// Handles a connection, begun at `at`, that the controller's machine refused.
    pub(super) fn handle_refusal(&mut self, at: Duration) {
        self.keeper.table.lock().set(CONTROLLER_DOWN.into(), Vec::new());
        let next = self.launch.briefing.keeper.clone();
        self.lease.inquiries.spawn(async move {
            // A firewall can refuse too, but then the next node is either unreachable or still connected.
            let asking =
                tokio::time::timeout(INQUIRY_TIMEOUT, c10d::has_key(&next, CONTROLLER_DOWN));
            (next.port == 0 || matches!(asking.await, Ok(Ok(true)))).then_some(at)
        });
    }

    pub(super) fn check_lease(&mut self, now: Now) {
        let kills = self.facilities.config.stop_on_lease_end;
        while let Some(answer) = self.lease.inquiries.try_join_next() {
            // A refusal after the lease expired proves nothing: the node may have been replaced before the
            // controller went down.
            let lease = &mut self.lease;
            let in_time = answer.ok().flatten().filter(|&at| at < lease.ends_at() && !kills);
            lease.renewed_at = lease.renewed_at.max(in_time.unwrap_or_default());
        }
        // A node on another machine could take over the controller, and replace this one.
        let may_be_deposed = !self.contact.known.job.is_empty() && !self.launch.address.is_empty();
        if self.lease.is_local && !may_be_deposed && !kills && self.lease.lapsed_at.is_none() {
            self.lease.renewed_at = self.reporter.sent_at;
        } else if monotonic() >= self.lease.ends_at() {
            self.lapse(now);
        }
    }

    pub(super) fn lapse(&mut self, now: Now) {
        if !self.needs_lease() || !self.is_working() || self.lease.lapsed_at.is_some() {
            return;
        }
        if self.facilities.config.stop_on_lease_end {
            let reason = "this node's lease has ended, so its ranks were killed".into();
            return self.leave(Farewell::Dismissed { reason, rejoin: true }, now);
        }
        self.lease.lapsed_at = Some(monotonic());
        if matches!(self.activity, Activity::Stopping { .. }) {
            return self.stop(Signal::KILL, &[], false, now);
        }
        self.notice(
            "this node's lease has ended, so its ranks are paused until the controller answers",
        );
        self.apply_pause();
    }
}
