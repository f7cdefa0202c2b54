//! Decides when a node takes over the controller of a launched job.
//!
//! The nodes share a home, in which each controller holds a numbered *term*. Only one node can create a term.
//! Two rules keep a controller from being obeyed beside its successor:
//!
//! - A controller acts only for [`validity`] after it has seen that there is no later term, and a successor waits
//!   that long before it acts.
//! - A controller renews no node's lease beyond one lease after its own last heartbeat in the home. So a successor
//!   knows when the ranks that it cannot reach have paused.

use std::time::Duration;

use crate::Time;

/// How long a controller may act after it has checked its term. A takeover takes two of these, and must be over
/// well within the nodes' lease.
pub fn validity(lease: Duration) -> Duration {
    (lease / 5).clamp(Duration::from_secs(1), Duration::from_secs(5))
}

/// How often a controller writes its heartbeat and checks its term, and how often a standby looks at that.
pub fn beat_every(lease: Duration) -> Duration {
    (lease / 20).min(Duration::from_millis(250))
}

/// A controller that has not heard from most of its nodes for this long may be the one that is cut off.
pub fn isolation_min(lease: Duration) -> Duration {
    lease / 3
}

/// Whether a controller should give up its term. It has not heard from `unheard` of its `nodes`, and `complaints`
/// of them have said in the home that they cannot reach it. Those are alive, so the fault is on its own side.
pub fn must_yield(nodes: usize, unheard: usize, complaints: usize) -> bool {
    2 * unheard.min(complaints) > nodes
}

/// The latest term in the home, and its holder's heartbeat.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pulse {
    pub term: u32,
    pub beat: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// This node must not become the controller.
    Abstain,
    /// Say in the home that this node cannot reach the controller.
    Complain,
    /// Try to create the next term. The holder has written no heartbeat since this time.
    Claim { silent_since: Time },
}

/// A node's view of the controller's term, while it does not hear the controller.
#[derive(Clone, Debug, Default)]
pub struct Standby {
    heard_at: Time,
    /// Since when the current term's holder could have heard this node.
    expected_since: Time,
    /// The last pulse, and when it was first seen.
    seen: Option<(Pulse, Time)>,
    /// The node is probably the one that is cut off, so it would make a poor controller.
    is_out: bool,
}

impl Standby {
    /// Takes in that the node's agent last heard a controller at `at`.
    pub fn handle_heard(&mut self, at: Time) {
        if at > self.heard_at {
            *self = Standby { heard_at: at, expected_since: at, ..Standby::default() };
        }
    }

    /// This node has lost its own term, so it leaves the next one to the others.
    pub fn handle_deposed(&mut self, now: Time) {
        *self = Standby { heard_at: now, is_out: true, ..Standby::default() };
    }

    /// Whether a renewal is overdue. Until then the home is left alone, since there may be thousands of nodes.
    pub fn is_unheard(&self, now: Time, lease: Duration) -> bool {
        now - self.heard_at >= (lease / 3).min(Duration::from_millis(1500))
    }

    /// Takes in a pulse. `now` must be from after it was read.
    pub fn handle_pulse(&mut self, now: Time, lease: Duration, pulse: Pulse) -> Verdict {
        let since = match self.seen {
            Some((seen, since)) if seen == pulse => since,
            seen => {
                if seen.is_some_and(|(seen, _)| seen.term != pulse.term) {
                    self.expected_since = now;
                }
                // A controller that was alive for a whole lease has given this node up.
                self.is_out |= now - self.expected_since > lease + 2 * validity(lease);
                self.seen.insert((pulse, now)).1
            }
        };
        // A node that is out lets the others go first, but a poor controller is better than none.
        match now - since >= validity(lease) * if self.is_out { 4 } else { 1 } {
            true => Verdict::Claim { silent_since: since },
            false if self.is_out => Verdict::Abstain,
            false => Verdict::Complain,
        }
    }
}
