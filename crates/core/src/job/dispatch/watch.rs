//! What one dispatcher has seen of one allocation. None of it is stored.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::Time;
use crate::model::allocation::{QueueEntry, Shortage, SlurmState};

/// How long a script has to start, which allows for a prolog and for nodes that have to boot.
const START_TIMEOUT: Duration = Duration::from_secs(600);
/// A script writes a heartbeat every second, so this much silence is unusual.
const QUIET_AFTER: Duration = Duration::from_secs(5);
/// How long a script has to exit after it has written its ending.
const LINGER_MAX: Duration = Duration::from_secs(15);
/// Slurm kills what is left of a job after half a minute, but a dead node never confirms that.
const COMPLETING_MAX: Duration = Duration::from_secs(45);
/// After waiting this long for nodes that are out of service, a job stops excluding those that failed it.
const EXCLUDE_FOR: Duration = Duration::from_secs(60);
const CANCEL_EVERY: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default)]
pub(super) struct Watch {
    /// The script's last heartbeat, and when it was first seen.
    beat: Option<(u64, Time)>,
    /// When the script was last heard from, or when its silence was last excused.
    heard_at: Time,
    is_quiet: bool,
    /// When the script's ending was first seen.
    ended_at: Option<Time>,
    is_stop_asked: bool,
    completing_since: Option<Time>,
    /// Since when the allocation has waited for nodes that are out of service.
    starved_since: Option<Time>,
    /// When scancel was last called for each of Slurm's jobs.
    cancelled: BTreeMap<u64, Time>,
    /// Whether the script keeps its nodes from other jobs until the allocation is cancelled.
    awaits_release: bool,
    /// Whether the dispatcher has cancelled the allocation because the job had finished with it.
    is_released: bool,
}

impl Watch {
    pub fn new(now: Time) -> Watch {
        Watch { heard_at: now, ..Watch::default() }
    }

    /// Takes in the allocation's files. Returns whether Slurm is likely to have news.
    pub fn observe(
        &mut self,
        now: Time,
        beat: Option<u64>,
        has_ended: bool,
        is_stop_asked: bool,
    ) -> bool {
        let outline = |watch: &Watch| {
            (watch.has_begun(), watch.is_quiet, watch.ended_at.is_some(), watch.is_stop_asked)
        };
        let before = outline(self);
        if let Some(beat) = beat.filter(|&beat| self.beat.is_none_or(|(known, _)| known != beat)) {
            (self.beat, self.heard_at) = (Some((beat, now)), now);
        }
        self.ended_at = self.ended_at.or(has_ended.then_some(now));
        self.is_quiet = self.has_begun() && now - self.heard_at > QUIET_AFTER;
        self.is_stop_asked = is_stop_asked;
        outline(self) != before
    }

    /// Takes in what Slurm says of an allocation that is alive.
    pub fn observe_entry(&mut self, now: Time, entry: &QueueEntry) {
        let is_starved = entry.state == SlurmState::Pending && entry.shortage.is_some();
        self.starved_since = is_starved.then(|| self.starved_since.unwrap_or(now));
        if entry.state != SlurmState::Running {
            self.excuse(now);
        }
        let is_late = self.ended_at.is_some_and(|at| now - at > LINGER_MAX);
        self.is_released |= self.completing_since.is_none() && (is_late || self.awaits_release);
        if entry.state == SlurmState::Completing {
            self.completing_since.get_or_insert(now);
        }
    }

    /// Discounts the script's silence up to `now`.
    pub fn excuse(&mut self, now: Time) {
        self.heard_at = now;
    }

    pub fn has_begun(&self) -> bool {
        self.beat.is_some()
    }

    pub fn since_beat(&self, now: Time) -> Duration {
        self.beat.map_or(Duration::ZERO, |(_, at)| now - at)
    }

    pub fn is_beating(&self) -> bool {
        self.has_begun() && !self.is_quiet
    }

    pub fn is_starved(&self) -> bool {
        self.starved_since.is_some()
    }

    /// Whether the job should make do with the nodes that have failed it.
    pub fn should_drop_exclusions(&self, now: Time, entry: &QueueEntry) -> bool {
        let is_hopeless = entry.shortage == Some(Shortage::TooFewNodes);
        self.starved_since.is_some_and(|since| is_hopeless || now - since > EXCLUDE_FOR)
    }

    /// Whether the script is lost, and no other node has taken its place. Slurm cannot be relied on to say so:
    /// under `--no-kill`, an allocation whose batch host has died stays running until its time limit.
    pub fn is_lost(&self, now: Time, silence: Duration) -> bool {
        now - self.heard_at > if self.has_begun() { silence } else { START_TIMEOUT }
    }

    /// Whether the allocation has been completing for so long that a node must be dead.
    pub fn is_stuck_completing(&self, now: Time) -> bool {
        self.completing_since.is_some_and(|since| now - since > COMPLETING_MAX)
    }

    pub fn awaits_release(&self) -> bool {
        self.awaits_release
    }

    /// Notes that the script waits to be cancelled. Returns whether that was not known before.
    pub fn await_release(&mut self) -> bool {
        !std::mem::replace(&mut self.awaits_release, true)
    }

    pub fn is_released(&self) -> bool {
        self.is_released
    }

    /// Whether it is time to call scancel for this job, or to call it again.
    pub fn may_cancel(&mut self, now: Time, id: u64) -> bool {
        let is_due = self.cancelled.get(&id).is_none_or(|&at| now - at > CANCEL_EVERY);
        self.cancelled.extend(is_due.then_some((id, now)));
        is_due
    }
}
