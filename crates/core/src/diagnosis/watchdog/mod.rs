//! Decides whether a gang has stalled. A false alarm is worse than a late one.

use std::time::Duration;

use crate::diagnosis::collectives::{self, Blockage};
use crate::diagnosis::{blockage, stack};
use crate::model::node::{Progress, RankStatus};
use crate::model::spec::Policy;
use crate::model::time::Span;

/// NCCL gives up on a collective after ten minutes, so no job counts on longer idleness.
const IDLE_MIN: Duration = Duration::from_secs(600);
/// The shortest default deadline for a rank that a signal has stopped. Such a rank cannot be doing slow work,
/// but a user may intend to continue it.
const FROZEN_MIN: Duration = Duration::from_secs(60);
/// Learned deadlines are this many times the longest pause that the job has recovered from.
const GAP_FACTOR: u32 = 10;
/// A hung rank's background thread may still print. So in a job that sends heartbeats, output postpones the
/// verdict by at most this many deadlines.
const OUTPUT_FACTOR: u32 = 10;
/// A restart that is idle before its first step may be so for this long, or for this many times the longest
/// start that the job has had.
const RESTART_IDLE_MIN: Duration = Duration::from_secs(120);
const START_FACTOR: u32 = 5;
/// A rank that has waited for its peers for this long has the collectives looked at, and the user told.
const LOOK_AFTER: Duration = Duration::from_secs(20);
/// Ranks that wait for each other are in a deadlock once all of them have stood still for this long.
const DEADLOCK_AFTER: Duration = Duration::from_secs(30);
/// A job that is idle for this long, and has no collective outstanding, tells the user.
const IDLE_NOTICE_AFTER: Duration = Duration::from_secs(60);

/// The pace of a job's progress, as observed over all its attempts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pace {
    pub beats: bool,
    gap_max: Duration,
    /// The longest time from a start to the first beat.
    start_max: Option<Duration>,
}

impl Pace {
    /// `age` is the time since the rank started.
    pub fn observe(&mut self, progress: &Progress, age: Duration) {
        self.start_max =
            self.start_max.max(progress.first_beat_ago.map(|ago| age.saturating_sub(ago)));
        self.beats |= progress.beat_ago.is_some();
        self.gap_max = self.gap_max.max(progress.gap_max);
    }

    /// Gives the next restart the usual patience after one was found stuck, since loading a checkpoint may be that slow.
    pub fn observe_stuck_start(&mut self) {
        self.start_max = self.start_max.map(|start| start.max(IDLE_MIN / START_FACTOR));
    }

    fn deadline(&self, floor: Duration) -> Duration {
        floor.max(self.gap_max.saturating_mul(GAP_FACTOR))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Stall {
    pub quiet: Duration,
    /// The ranks that have missed the deadline.
    pub ranks: Vec<u32>,
    /// The attempt has not yet shown any progress.
    pub starting: bool,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// Nothing can be overdue for this long.
    Wait(Duration),
    /// A rank is in a debugger, is suspended or is blocked on its output, so no deadline applies.
    Held,
    /// The job is overdue, and the ranks' stacks are needed to confirm the stall.
    NeedStacks,
    Stalled(Stall),
}

pub struct Watch<'a> {
    pub policy: &'a Policy,
    pub pace: &'a Pace,
    pub ranks: &'a [RankStatus],
    /// The time since the attempt started or was last held, which caps every measured silence.
    pub age: Duration,
    pub with_stacks: bool,
    pub is_restart: bool,
}

/// The shortest time in which a job can become overdue.
pub fn deadline_min(policy: &Policy, pace: &Pace) -> Duration {
    let hang = policy.hang_timeout.unwrap_or(pace.deadline(FROZEN_MIN));
    policy.startup_timeout.map_or(hang, |startup| startup.min(hang))
}

/// The lengths of a rank's wait for its peers at which the collectives are to be looked at.
pub fn look_after(policy: &Policy) -> [Duration; 2] {
    /// A rank needs this long to notice that it stands still.
    const NOTICED_AFTER: Duration = Duration::from_secs(5);
    let early = policy.hang_timeout.map_or(LOOK_AFTER, |timeout| timeout / 2);
    [early.clamp(NOTICED_AFTER, LOOK_AFTER), DEADLOCK_AFTER]
}

impl Watch<'_> {
    pub fn judge(&self) -> Verdict {
        if self.live().any(|r| r.held || stack::in_debugger(&r.stack)) {
            return Verdict::Held;
        }
        if let Some(stall) = self.deadlock() {
            return Verdict::Stalled(stall);
        }
        let mut wait = deadline_min(self.policy, self.pace);
        let firm = [self.frozen(), self.starting(), self.idle(), self.locked_out()]
            .map(|rule| (rule, false));
        for (rule, excusable) in firm.into_iter().chain([(self.explicit(), true)]) {
            let Some((stall, deadline)) = rule else { continue };
            if stall.quiet < deadline {
                wait = wait.min(deadline - stall.quiet);
            } else if self.live().any(|r| r.frozen_for.is_some()) {
                return Verdict::Stalled(stall);
            } else if !self.with_stacks {
                return Verdict::NeedStacks;
            } else if excusable && self.excused(&stall) {
                // Look less and less often, since a look may have to interrupt a rank with a signal.
                wait = stall.quiet.min(IDLE_MIN);
            } else {
                return Verdict::Stalled(stall);
            }
        }
        Verdict::Wait(wait)
    }

    /// What to tell the user of a job that has stalled, if it has, and for how long it has.
    pub fn notice(&self) -> Option<(Duration, String)> {
        let waited = self.live().filter_map(|r| self.awaits_peers_for(r)).max();
        if let Some(waited) = waited.filter(|&waited| waited >= look_after(self.policy)[0]) {
            let blockage = collectives::analyse(self.ranks, &[])?;
            return Some((
                waited,
                format!("for {}, {}", Span(waited), blockage::describe(&blockage, self.ranks)),
            ));
        }
        let quiet = self.idle()?.0.quiet;
        let text = format!(
            "for {}, no rank has worked; `remuster stacks` shows where they are",
            Span(quiet)
        );
        (quiet >= IDLE_NOTICE_AFTER).then_some((quiet, text))
    }

    fn awaits_peers_for(&self, rank: &RankStatus) -> Option<Duration> {
        Some(rank.progress.awaits_peers_for?.min(self.age))
    }

    /// A stall that the collectives prove to be for ever.
    fn deadlock(&self) -> Option<Stall> {
        let quiet = self.live().filter_map(|r| self.awaits_peers_for(r)).max()?;
        let blockage = (self.with_stacks && quiet >= LOOK_AFTER)
            .then(|| collectives::analyse(self.ranks, &[]))??;
        let has_waited = |number: &u32| {
            let rank = self.ranks.binary_search_by_key(number, |rank| rank.rank).ok();
            rank.and_then(|at| self.awaits_peers_for(&self.ranks[at])) >= Some(DEADLOCK_AFTER)
        };
        let is_proven = match &blockage {
            Blockage::Conflict(own) => {
                !own.is_cycle || own.sides.iter().flat_map(|side| &side.ranks).all(has_waited)
            }
            // A rank that has finished will make no further call.
            Blockage::Laggards { ranks, waiters, .. } => {
                let is_gone = |r: &RankStatus| {
                    r.is_past_script() && r.exit.is_some() && ranks.binary_search(&r.rank).is_ok()
                };
                let is_blocked = |r: &RankStatus| collectives::is_blocked(r) && has_waited(&r.rank);
                self.ranks.iter().any(is_gone)
                    && self
                        .live()
                        .filter(|r| waiters.binary_search(&r.rank).is_ok())
                        .all(is_blocked)
            }
            Blockage::Transfer(_) => false,
        };
        is_proven.then(|| self.stall_of_all(quiet))
    }

    fn live(&self) -> impl Iterator<Item = &RankStatus> {
        self.ranks.iter().filter(|r| r.exit.is_none())
    }

    /// The time since any rank last showed the sign of life that `ago` selects.
    fn since(&self, ago: impl Fn(&Progress) -> Option<Duration>) -> Option<Duration> {
        self.ranks.iter().filter_map(|r| ago(&r.progress)).min().map(|ago| ago.min(self.age))
    }

    fn stall_of_all(&self, quiet: Duration) -> Stall {
        Stall { quiet, ranks: self.live().map(|r| r.rank).collect(), starting: !self.under_way() }
    }

    /// Whether this attempt has shown progress. A PyTorch script's start-up messages do not count.
    fn under_way(&self) -> bool {
        self.ranks.iter().map(|r| &r.progress).any(|p| {
            let output_counts = !self.pace.beats && (p.output_loops || !p.uses_torch);
            p.beat_ago.is_some() || (p.output_ago.is_some() && output_counts)
        })
    }

    fn frozen(&self) -> Option<(Stall, Duration)> {
        let quiet = self.live().filter_map(|r| r.frozen_for).max()?.min(self.age);
        let deadline = self.policy.hang_timeout.unwrap_or(self.pace.deadline(FROZEN_MIN));
        Some((self.stall_of_all(quiet), deadline))
    }

    fn starting(&self) -> Option<(Stall, Duration)> {
        let deadline = self.policy.startup_timeout.filter(|_| !self.under_way())?;
        Some((self.stall_of_all(self.age), deadline))
    }

    /// Applies the user's hang timeout to a job that is under way.
    fn explicit(&self) -> Option<(Stall, Duration)> {
        let deadline = self.policy.hang_timeout.filter(|_| self.under_way())?;
        let stretched = deadline.saturating_mul(OUTPUT_FACTOR);
        let output_ago = self.since(|p| p.output_ago).unwrap_or(self.age);
        let Some(beat_ago) = self.since(|p| p.beat_ago) else {
            // Output that looked like a training loop may have been a progress bar of a busy start-up.
            let work_ago = self.since(|p| p.uses_torch.then_some(p.work_ago));
            let busy = work_ago.is_some_and(|ago| ago < deadline / 2);
            return Some((self.stall_of_all(output_ago), if busy { stretched } else { deadline }));
        };
        let clocks = self.live().filter(|r| !r.is_resting()).filter_map(|r| {
            let quiet = r.progress.beat_ago?.min(self.age);
            // While a rank's peers still send heartbeats, their output is no sign that this rank is alive.
            let alone = quiet >= beat_ago + deadline / 2;
            let output_ago =
                if alone { r.progress.output_ago.unwrap_or(quiet) } else { output_ago };
            let allowed = (deadline + quiet.saturating_sub(output_ago)).min(stretched);
            Some((quiet, allowed))
        });
        let (quiet, allowed) =
            clocks.min_by_key(|(quiet, allowed)| allowed.saturating_sub(*quiet))?;
        let ranks = self
            .live()
            .filter(|r| r.progress.beat_ago.is_none_or(|ago| ago >= deadline / 2))
            .map(|r| r.rank)
            .collect();
        Some((Stall { quiet, ranks, starting: false }, allowed))
    }

    /// Applies the default rule: a job that is expected to show signs of life has shown none for a long time.
    fn idle(&self) -> Option<(Stall, Duration)> {
        let deserted = self.ranks.iter().any(|r| r.finished() && r.progress.uses_torch);
        if !(self.pace.beats || deserted || self.policy.hang_timeout.is_some()) {
            return None;
        }
        if self.policy.startup_timeout.is_some() && !self.under_way() {
            return None;
        }
        let usual = self.pace.deadline(IDLE_MIN);
        let of_restart = self.pace.start_max.filter(|_| self.is_restart && !self.under_way());
        let of_restart = of_restart.map(|start| RESTART_IDLE_MIN.max(start * START_FACTOR));
        let deadline =
            of_restart.unwrap_or(usual).max(self.policy.hang_timeout.unwrap_or_default());
        Some((self.stall_of_all(self.idle_for()?), deadline))
    }

    /// The time since any rank showed a sign of life. Spinning in a wait for peers, as NCCL's ranks do, is none.
    fn idle_for(&self) -> Option<Duration> {
        let quiet = |rank: &RankStatus| {
            let Progress { beat_ago, output_ago, work_ago, awaits_peers_for, .. } = rank.progress;
            let spun_for =
                awaits_peers_for.filter(|_| !self.with_stacks || collectives::is_blocked(rank));
            [beat_ago, output_ago, spun_for.max(Some(work_ago))].into_iter().flatten().min()
        };
        Some(self.ranks.iter().filter_map(quiet).min()?.min(self.age))
    }

    /// Applies the rule for a restart of a job that has never beaten. That may be a server with nothing to do, so
    /// only a wait for a lock file counts.
    fn locked_out(&self) -> Option<(Stall, Duration)> {
        let may_be = |r: &RankStatus| {
            r.progress.uses_torch && (!self.with_stacks || stack::waits_for_lock(&r.stack))
        };
        let applies = self.is_restart && !self.pace.beats && self.policy.startup_timeout.is_none();
        (applies && self.live().any(may_be))
            .then_some((self.stall_of_all(self.idle_for()?), IDLE_MIN))
    }

    fn excused(&self, stall: &Stall) -> bool {
        let late = || self.live().filter(|r| stall.ranks.binary_search(&r.rank).is_ok());
        let waits = |r: &RankStatus| stack::waits_for_peers(&r.stack) || collectives::is_blocked(r);
        // Some ranks are done, and the rest are saving or evaluating with no need of them.
        let finishing = self.ranks.iter().any(|r| r.finished() || r.is_resting())
            && late().all(|r| r.is_resting() || (!r.stack.is_empty() && !waits(r)));
        // The late ranks are only waiting for ranks that are still stepping.
        let patient = late().count() < self.live().count() && late().all(waits);
        (finishing || patient) && !late().any(|r| stack::is_uncaught(&r.stack))
    }
}

#[cfg(test)]
mod tests;

stored! {
    struct Pace {
        "beats" => beats: bool,
        "gap_max" => gap_max: Duration,
        "start_max" => start_max: Option<Duration>,
    }
}
