//! Schedules the watchdog. A verdict rests only on answers to a probe, never on old reports, so a
//! slow or restarted controller cannot mistake its own delay for a hang.

use std::time::Duration;

use crate::Time;
use crate::diagnosis::watchdog::{self, Pace, Stall, Verdict, Watch};
use crate::model::node::RankStatus;
use crate::model::spec::Policy;
use crate::work::group::WorkerGroup;

/// An unanswered probe is sent again after this long.
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// Keeps rounding from turning the last moment before a deadline into a busy loop.
const WAIT_MIN: Duration = Duration::from_millis(5);

pub(super) enum Outcome {
    Unchanged,
    Sleep { until: Time },
    Probe { id: u64, stacks: bool, until: Time },
    Stalled(Stall),
}

#[derive(Clone, Debug, Default)]
pub(super) struct Watcher {
    pace: Pace,
    probes: u64,
    /// Present while a probe is unanswered, and true if it asked for stacks.
    asking: Option<bool>,
    held: bool,
    released_at: Option<Time>,
}

impl Watcher {
    pub fn pace(&self) -> &Pace {
        &self.pace
    }

    pub fn observe(&mut self, ranks: &[RankStatus]) {
        ranks.iter().for_each(|rank| self.pace.observe(&rank.progress));
    }

    /// Starts on a new attempt, and returns when to look at it first.
    pub fn restart(&mut self, now: Time, policy: &Policy) -> Option<Time> {
        (self.asking, self.held, self.released_at) = (None, false, None);
        policy.hang_detection.then(|| now + watchdog::deadline_min(policy, &self.pace))
    }

    pub fn last_probe(&self) -> u64 {
        self.probes
    }

    pub fn next_probe(&mut self) -> u64 {
        self.probes += 1;
        self.probes
    }

    /// Probes are not stored, so those that agents have seen may be ahead after a reload.
    pub fn catch_up(&mut self, seen: u64) {
        if seen > self.probes {
            (self.probes, self.asking) = (seen, None);
        }
    }

    pub fn handle_timeout(&mut self, now: Time) -> Outcome {
        // Only a stack shows whether a rank is still in its debugger.
        self.probe(now, self.held)
    }

    pub fn handle_answers(&mut self, now: Time, policy: &Policy, group: &WorkerGroup) -> Outcome {
        let Some(with_stacks) = self.asking.filter(|_| group.all_answered(self.probes)) else {
            return Outcome::Unchanged;
        };
        self.asking = None;
        if self.held {
            self.released_at = Some(now);
        }
        let age = self.released_at.map_or(group.age(), |at| group.age().min(now - at));
        let ranks = &group.ranks(now);
        let verdict = Watch { policy, pace: &self.pace, ranks, age, with_stacks }.judge();
        self.held = verdict == Verdict::Held;
        match verdict {
            Verdict::Wait(wait) => Outcome::Sleep { until: now + wait.max(WAIT_MIN) },
            Verdict::Held => {
                Outcome::Sleep { until: now + watchdog::deadline_min(policy, &self.pace) }
            }
            Verdict::NeedStacks => self.probe(now, true),
            Verdict::Stalled(stall) => Outcome::Stalled(stall),
        }
    }

    fn probe(&mut self, now: Time, stacks: bool) -> Outcome {
        self.asking = Some(stacks);
        Outcome::Probe { id: self.next_probe(), stacks, until: now + PROBE_TIMEOUT }
    }
}

stored! {
    struct Watcher {
        "pace" => pace: Pace,
        "probes" => probes: u64,
        "asking" => asking: Option<bool>,
        "held" => held: bool,
        "released_at" => released_at: Option<Time>,
    }
}
