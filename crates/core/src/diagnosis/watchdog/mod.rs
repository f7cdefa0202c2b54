//! Decides whether a gang has stalled. A false alarm is worse than a late one.

use std::time::Duration;

use crate::diagnosis::stack;
use crate::model::node::{Progress, RankStatus};
use crate::model::spec::Policy;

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

/// The pace of a job's progress, as observed over all its attempts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pace {
    pub beats: bool,
    gap_max: Duration,
}

impl Pace {
    pub fn observe(&mut self, progress: &Progress) {
        self.beats |= progress.beat_ago.is_some();
        self.gap_max = self.gap_max.max(progress.gap_max);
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
}

/// The shortest time in which a job can become overdue.
pub fn deadline_min(policy: &Policy, pace: &Pace) -> Duration {
    let hang = policy.hang_timeout.unwrap_or(pace.deadline(FROZEN_MIN));
    policy.startup_timeout.map_or(hang, |startup| startup.min(hang))
}

impl Watch<'_> {
    pub fn judge(&self) -> Verdict {
        if self.live().any(|r| r.held || stack::in_debugger(&r.stack)) {
            return Verdict::Held;
        }
        let mut wait = deadline_min(self.policy, self.pace);
        let firm = [self.frozen(), self.starting(), self.idle()].map(|rule| (rule, false));
        for (rule, excusable) in firm.into_iter().chain([(self.explicit(), true)]) {
            let Some((stall, deadline)) = rule else { continue };
            if stall.quiet < deadline {
                wait = wait.min(deadline - stall.quiet);
            } else if self.live().any(|r| r.frozen_for.is_some()) {
                return Verdict::Stalled(stall);
            } else if !self.with_stacks {
                return Verdict::NeedStacks;
            } else if excusable && self.excused(&stall) {
                // Look less and less often: each look interrupts the ranks with a signal.
                wait = stall.quiet.min(IDLE_MIN);
            } else {
                return Verdict::Stalled(stall);
            }
        }
        Verdict::Wait(wait)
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
        let quiet = self
            .since(|p| [p.beat_ago, p.output_ago, Some(p.work_ago)].into_iter().flatten().min())?;
        let floor = IDLE_MIN.max(self.policy.hang_timeout.unwrap_or_default());
        Some((self.stall_of_all(quiet), self.pace.deadline(floor)))
    }

    fn excused(&self, stall: &Stall) -> bool {
        let late = || self.live().filter(|r| stall.ranks.contains(&r.rank));
        // Some ranks are done, and the rest are saving or evaluating with no need of them.
        let finishing = self.ranks.iter().any(|r| r.finished() || r.is_resting())
            && late().all(|r| {
                r.is_resting() || (!r.stack.is_empty() && !stack::waits_for_peers(&r.stack))
            });
        // The late ranks are only waiting for ranks that are still stepping.
        let patient = late().count() < self.live().count()
            && late().all(|r| stack::waits_for_peers(&r.stack));
        (finishing || patient) && !late().any(|r| stack::is_uncaught(&r.stack))
    }
}

#[cfg(test)]
mod tests;

stored! {
    struct Pace {
        "beats" => beats: bool,
        "gap_max" => gap_max: Duration,
    }
}
