//! Schedules the watchdog. A verdict rests only on answers to a probe, never on old reports, so a
//! slow or restarted controller cannot mistake its own delay for a hang.

use std::time::Duration;

use crate::Time;
use crate::diagnosis::watchdog::{self, Pace, Stall, Verdict, Watch};
use crate::model::node::{NodeStatus, RankStatus};
use crate::model::spec::Policy;
use crate::work::group::WorkerGroup;

/// An unanswered probe is sent again after this long.
const PROBE_TIMEOUT: Duration = Duration::from_secs(4);
/// Keeps rounding from turning the last moment before a deadline into a busy loop.
const WAIT_MIN: Duration = Duration::from_millis(5);
/// The least time between two looks at the collectives that waiting ranks prompt.
const LOOK_EVERY: Duration = Duration::from_secs(5);

/// What a probe asks for. Each includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub(super) enum Depth {
    #[default]
    Status,
    Stacks,
    Workers,
}

pub(super) enum Outcome {
    Unchanged,
    /// With `has_stacks`, the agents are to be told that they can stop sending those.
    Sleep {
        until: Option<Time>,
        notice: Option<String>,
        has_stacks: bool,
    },
    Probe {
        id: u64,
        depth: Depth,
        until: Time,
    },
    Stalled(Stall),
}

#[derive(Clone, Debug, Default)]
pub(super) struct Watcher {
    pace: Pace,
    probes: u64,
    /// Present while a probe is unanswered, and true if it asked for stacks.
    asking: Option<bool>,
    /// The depth of the unanswered probe.
    depth: Depth,
    held: bool,
    released_at: Option<Time>,
    /// When the ranks were last asked for their stacks.
    looked_at: Time,
    /// The longest stall that the user has been told of.
    announced: Duration,
}

impl Watcher {
    pub fn pace(&self) -> &Pace {
        &self.pace
    }

    pub fn observe(&mut self, status: &NodeStatus) {
        status.ranks.iter().for_each(|rank| self.pace.observe(&rank.progress, status.age));
    }

    /// Starts on a new attempt, and returns when to look at it first.
    pub fn restart(&mut self, now: Time, policy: &Policy) -> Option<Time> {
        (self.asking, self.held, self.released_at) = (None, false, None);
        policy.hang_detection.then(|| now + watchdog::deadline_min(policy, &self.pace))
    }

    /// Other programs are about to run, whose pace has yet to be learned.
    pub fn forget_pace(&mut self) {
        self.pace = Pace::default();
    }

    pub fn last_probe(&self) -> u64 {
        self.probes
    }

    pub fn is_asking(&self, depth: Depth) -> bool {
        self.asking.is_some() && self.depth >= depth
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
        self.probe(now, if self.held { Depth::Stacks } else { Depth::Status })
    }

    /// Looks at the collectives if a rank's wait for its peers has become long since the last look. A deadlock
    /// forms only when a rank begins to wait, so a long wait needs no further looks.
    pub fn review(&mut self, now: Time, policy: &Policy, group: &WorkerGroup) -> Outcome {
        let since_look = now - self.looked_at;
        let has_become_long = |rank: &RankStatus| {
            let Some(waited) = rank.progress.awaits_peers_for else { return false };
            let is_new = |limit: &Duration| waited >= *limit && waited - *limit < since_look;
            watchdog::look_after(policy).iter().any(is_new)
        };
        let is_free = policy.hang_detection && self.asking.is_none() && !self.held;
        match is_free && since_look >= LOOK_EVERY && group.statuses().any(has_become_long) {
            true => self.probe(now, Depth::Stacks),
            false => Outcome::Unchanged,
        }
    }

    pub fn handle_answers(&mut self, now: Time, policy: &Policy, group: &WorkerGroup) -> Outcome {
        let Some(with_stacks) = self.asking.filter(|_| group.all_answered(self.probes)) else {
            return Outcome::Unchanged;
        };
        (self.asking, self.depth) = (None, Depth::Status);
        if !policy.hang_detection {
            return Outcome::Sleep { until: None, notice: None, has_stacks: with_stacks };
        }
        if self.held {
            self.released_at = Some(now);
        }
        let age = self.released_at.map_or(group.age(), |at| group.age().min(now - at));
        let (ranks, is_restart) = (&group.ranks(now), group.formation.attempt > 0);
        let watch = Watch { policy, pace: &self.pace, ranks, age, with_stacks, is_restart };
        let verdict = watch.judge();
        self.held = verdict == Verdict::Held;
        match verdict {
            Verdict::Wait(wait) => {
                // A job that stalls as long in each epoch, for its evaluation say, is told so once.
                let notice = watch.notice().filter(|(length, _)| *length >= self.announced * 2);
                let notice = notice.map(|(length, text)| {
                    self.announced = length;
                    text
                });
                Outcome::Sleep {
                    until: Some(now + wait.max(WAIT_MIN)),
                    notice,
                    has_stacks: with_stacks,
                }
            }
            Verdict::Held => {
                let until = Some(now + watchdog::deadline_min(policy, &self.pace));
                Outcome::Sleep { until, notice: None, has_stacks: false }
            }
            Verdict::NeedStacks => self.probe(now, Depth::Stacks),
            Verdict::Stalled(stall) => {
                if stall.starting {
                    self.pace.observe_stuck_start();
                }
                Outcome::Stalled(stall)
            }
        }
    }

    /// Begins a probe, which also asks for all that an unanswered one does.
    pub fn probe(&mut self, now: Time, depth: Depth) -> Outcome {
        if depth > self.depth || self.asking.is_none() {
            self.depth = depth;
        }
        self.asking = Some(self.depth >= Depth::Stacks);
        if self.depth >= Depth::Stacks {
            self.looked_at = now;
        }
        Outcome::Probe { id: self.next_probe(), depth: self.depth, until: now + PROBE_TIMEOUT }
    }
}

stored! {
    struct Watcher {
        "pace" => pace: Pace,
        "probes" => probes: u64,
        "asking" => asking: Option<bool>,
        "held" => held: bool,
        "released_at" => released_at: Option<Time>,
    } except { depth, looked_at, announced }
}
