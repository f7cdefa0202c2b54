//! Where a job's time has gone, from its records.
//!
//! A [`Course`] cuts the time since the first attempt began into stretches, and [`Goodput`] sums
//! them up. Work that was done twice has no stretch, since only the count of its steps is known.

#[cfg(test)]
mod tests;

use std::fmt;
use std::time::Duration;

use crate::Time;
use crate::model::record::{
    Action, Attempt, Class, Goodput, Incident, Phase, RecoveryPhase, Report,
};
use crate::model::time::millis;
use crate::wording::span;

/// How late the record of an attempt's last step may be, with a margin.
const RECORD_DELAY: Duration = Duration::from_secs(10);
/// A job has stalled if it has made no step for this many of its mean steps.
const STALL_STEPS: u32 = 3;

/// What a stretch of time was spent on. Where two kinds apply at once, the one listed first counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spent {
    /// From a fault to the end of its recovery, or since the last step of a job that has stalled.
    Down,
    /// Before an attempt's first step.
    Starting,
    Working,
    /// Between attempts, as when the job is suspended.
    Paused,
}

impl Spent {
    pub const ALL: [Spent; 4] = [Spent::Down, Spent::Starting, Spent::Working, Spent::Paused];

    pub fn name(self) -> &'static str {
        ["down", "starting", "working", "paused"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stretch {
    pub from: Time,
    pub to: Time,
    pub spent: Spent,
}

pub struct Course {
    pub from: Time,
    pub to: Time,
    /// The stretches, in order and with no gaps.
    pub stretches: Vec<Stretch>,
    /// For each of the report's incidents, the time for which it held work up.
    pub outages: Vec<Option<(Time, Time)>>,
    /// The time since the last recorded step of a running job, until it is known to have stalled.
    unconfirmed: Duration,
}

impl Course {
    /// Works out the course of the whole job. Returns `None` if the job has not begun.
    pub fn of(report: &Report, now: Time) -> Option<Course> {
        Course::of_part(report, None, now)
    }

    /// Works out the course of one rank. It can differ from the job's, since a pod's fault holds up only the
    /// pods that it hits, and a job that has shrunk lacks some ranks.
    pub fn of_rank(report: &Report, rank: u32, now: Time) -> Option<Course> {
        Course::of_part(report, Some(rank), now)
    }

    fn of_part(report: &Report, rank: Option<u32>, now: Time) -> Option<Course> {
        let Report { job, attempt_history: attempts, incidents, .. } = report;
        let (from, last) = (attempts.first()?.started_at_ms, attempts.last()?);
        let recorded =
            [last.ended_at_ms, last.stepping_at_ms, incidents.last().map(|own| own.at_ms)];
        let recorded = recorded.into_iter().flatten().fold(last.started_at_ms, Time::max);
        // A job whose processes were all killed at once could not record its end.
        let to = job.ended_at_ms.unwrap_or(if job.phase.has_ended() { recorded } else { now });
        let to = to.max(from);
        let steps = attempts.iter().any(|own| own.stepping_at_ms.is_some());
        let mut claims = Vec::new();
        for (position, attempt) in attempts.iter().enumerate() {
            if rank.is_some_and(|rank| rank >= attempt.world_size && attempt.warm.is_some()) {
                continue;
            }
            let next = attempts.get(position + 1).map(|next| next.started_at_ms);
            let (start, end) = (attempt.started_at_ms, attempt.ended_at_ms.or(next).unwrap_or(to));
            let end = attempt.suspension.map_or(end, |suspension| suspension.at_ms.min(end));
            let is_stuck = match &job.service {
                Some(service) => service.has_yet_to_answer && next.is_none(),
                None => steps && attempt.steps.is_none(),
            };
            let stepping = attempt.stepping_at_ms.unwrap_or(if is_stuck { end } else { start });
            claims.extend([(start, end, Spent::Working), (start, stepping, Spent::Starting)]);
        }
        let hits = |own: &Incident| {
            let is_hit = |rank| own.rank == Some(rank) || own.victims.contains(&rank);
            own.pod.is_none() || rank.is_none_or(is_hit)
        };
        let outage = |position| outage(report, position, to).filter(|_| hits(&incidents[position]));
        let outages: Vec<_> = (0..incidents.len()).map(outage).collect();
        let own_outages = outages.iter().filter(|_| job.service.is_none() || rank.is_none());
        claims.extend(own_outages.flatten().map(|&(from, to)| (from, to, Spent::Down)));
        if let Some(rank) = rank.filter(|_| job.service.is_some()) {
            claims.extend(absences(report, rank, to));
        }
        let mut unconfirmed = Duration::ZERO;
        // The time after the last step of a job that completes went to saving or to evaluation.
        let has_completed = matches!(job.phase, Phase::Completing | Phase::Completed);
        if let Some(stepped_at) = last.stepped_at_ms.filter(|_| !has_completed) {
            let suspended_at = last.suspension.map(|suspension| suspension.at_ms);
            let end = suspended_at.or(last.ended_at_ms).unwrap_or(to);
            if end - stepped_at > patience(last, stepped_at) {
                claims.push((stepped_at, end, Spent::Down));
            } else if suspended_at.or(last.ended_at_ms).is_none() {
                let is_working = |&(_, end, spent): &(Time, Time, Spent)| {
                    spent != Spent::Down || end <= stepped_at
                };
                if claims.iter().all(is_working) {
                    unconfirmed = to - stepped_at;
                }
            }
        }
        Some(Course { from, to, stretches: settle(from, to, &claims), outages, unconfirmed })
    }

    fn total(&self, spent: Spent) -> u64 {
        let stretches = self.stretches.iter().filter(|stretch| stretch.spent == spent);
        stretches.map(|stretch| millis(stretch.to - stretch.from)).sum()
    }

    /// Sums up the course. Returns `None` for a service, which is measured by its downtime, and where the
    /// records are not enough.
    pub fn goodput(&self, report: &Report) -> Option<Goodput> {
        let Report { job, attempt_history: attempts, incidents, .. } = report;
        // The time since the last recorded step is left out, so that a fresh stall does not raise goodput.
        let unconfirmed_ms = millis(self.unconfirmed).min(self.total(Spent::Working));
        let wall_ms = millis(self.to - self.from) - unconfirmed_ms;
        let steps: u64 = attempts.iter().filter_map(|attempt| attempt.steps).sum();
        let has_worked = steps > 0 || job.tasks.is_some_and(|tasks| tasks.succeeded > 0);
        let has_failed = job.phase == Phase::Failed;
        let is_lost = job.phase.has_ended() && job.ended_at_ms.is_none();
        if job.service.is_some() || wall_ms == 0 || is_lost || (has_failed && !has_worked) {
            return None;
        }
        let working_ms = self.total(Spent::Working) - unconfirmed_ms;
        let resumed = || attempts.iter().rev().skip(1).filter_map(|attempt| attempt.suspension);
        let lost = incidents.iter().map(|incident| incident.steps_lost);
        let lost: u64 = lost.chain(resumed().map(|resumed| resumed.steps_lost)).flatten().sum();
        let redone_ms = (working_ms as f64 * (lost as f64 / steps.max(1) as f64).min(1.0)) as u64;
        let is_uncounted = |incident: &Incident| {
            let has_stopped = matches!(incident.action, Action::Restart | Action::Fail);
            (has_stopped || incident.task.is_some()) && incident.steps_lost.is_none()
        };
        let is_whole = attempts[0].attempt == 0 && incidents.len() >= job.incident_count as usize;
        let is_untimed = steps > 0 && attempts.iter().all(|own| own.stepping_at_ms.is_none());
        let kept_ms = working_ms - redone_ms;
        Some(Goodput {
            share: kept_ms as f64 / wall_ms as f64,
            at_most: !is_whole
                || is_untimed
                || incidents.iter().any(is_uncounted)
                || resumed().any(|suspension| suspension.steps_lost.is_none()),
            wall_ms,
            kept_ms,
            start_ms: self.total(Spent::Starting),
            down_ms: self.total(Spent::Down),
            redone_ms,
            paused_ms: self.total(Spent::Paused),
        })
    }
}

/// How long after its last recorded step an attempt may still be at work.
fn patience(attempt: &Attempt, stepped_at: Time) -> Duration {
    // The time before the first step stands in for a mean that is not known yet.
    RECORD_DELAY + attempt.step_time().unwrap_or(stepped_at - attempt.started_at_ms) * STALL_STEPS
}

/// When one instance of a service was dead or loading, whether or not the others answered.
fn absences(report: &Report, rank: u32, end: Time) -> Vec<(Time, Time, Spent)> {
    let Report { job, attempt_history: attempts, incidents, .. } = report;
    let pod = job.pods.get(rank as usize).filter(|_| job.pods.len() == job.world_size as usize);
    let loading = pod.and_then(|pod| Some((pod.running_at_ms?, pod.ready_at_ms.unwrap_or(end))));
    let mut claims = Vec::from_iter(loading.map(|(from, to)| (from, to, Spent::Starting)));
    for own in incidents.iter().filter(|own| own.rank == Some(rank) || own.victims.contains(&rank))
    {
        let phase = |phase| Duration::from_millis(own.phases_ms.get(&phase).copied().unwrap_or(0));
        let stopped = own.at_ms + phase(RecoveryPhase::Detect) + phase(RecoveryPhase::Stop);
        // A router that its own pod has restarted has a downtime, and no phases.
        if !own.phases_ms.is_empty() || own.action == Action::Restart {
            let ready = stopped + phase(RecoveryPhase::Start);
            claims.extend([(own.at_ms, stopped, Spent::Down), (stopped, ready, Spent::Starting)]);
            continue;
        }
        let attempt = attempts.iter().find(|attempt| attempt.attempt == own.attempt);
        let replaced = loading.map(|(from, _)| from).filter(|&from| from > own.at_ms);
        let until = attempt.and_then(|attempt| attempt.ended_at_ms).or(replaced);
        claims.push((own.at_ms, until.unwrap_or(end), Spent::Down));
    }
    claims
}

fn outage(report: &Report, position: usize, end: Time) -> Option<(Time, Time)> {
    let (incident, attempts) = (&report.incidents[position], &report.attempt_history);
    let from = incident.at_ms;
    if let Some(ms) = incident.downtime_ms {
        return (ms > 0).then_some((from, Time(from.0.saturating_add(ms))));
    }
    let is_alone = incident.pod.is_some() || incident.task.is_some();
    let own = attempts.binary_search_by_key(&incident.attempt, |attempt| attempt.attempt).ok();
    let to = match incident.action {
        _ if incident.class == Class::Watch || incident.task.is_some() => return None,
        Action::Degrade => return None,
        Action::None if is_alone || report.job.tasks.is_some() => return None,
        // The recovery is still under way, unless a later incident shows that the record was left open.
        Action::Restart | Action::Resume | Action::Redeploy => {
            let next = report.incidents.get(position + 1).map(|next| next.at_ms);
            next.filter(|_| !is_alone || position + 2 < report.incidents.len())
        }
        Action::Fail | Action::None => own.and_then(|own| attempts[own].ended_at_ms),
    };
    Some((from, to.unwrap_or(end))).filter(|(from, to)| from < to)
}

/// Cuts the time into stretches. Where claims overlap, the kind that comes first in [`Spent`] wins.
fn settle(from: Time, to: Time, claims: &[(Time, Time, Spent)]) -> Vec<Stretch> {
    let claims = claims.iter().filter(|(start, end, _)| start < end);
    let edges = claims.flat_map(|&(start, end, spent)| [(start, spent, 1), (end, spent, -1)]);
    let mut edges: Vec<_> = edges.chain([(to, Spent::Paused, 0)]).collect();
    edges.sort_by_key(|&(at, ..)| at);
    let (mut stretches, mut open, mut since) = (Vec::<Stretch>::new(), [0, 0, 0, 1], from);
    for (at, kind, change) in edges {
        let at = at.clamp(from, to);
        let spent = Spent::ALL.into_iter().find(|&spent| open[spent as usize] > 0);
        match (stretches.last_mut(), spent.filter(|_| since < at)) {
            (Some(last), Some(spent)) if last.spent == spent => last.to = at,
            (_, Some(spent)) => stretches.push(Stretch { from: since, to: at, spent }),
            (_, None) => {}
        }
        open[kind as usize] += change;
        since = at;
    }
    stretches
}

impl Goodput {
    /// The parts that were not kept, each with its name.
    pub fn losses(&self) -> [(&'static str, u64); 4] {
        let Goodput { start_ms, down_ms, redone_ms, paused_ms, .. } = *self;
        [("starting", start_ms), ("down", down_ms), ("redone", redone_ms), ("paused", paused_ms)]
    }

    /// Formats the goodput as in `91.2% of 10 min 00 s (starting 41.0 s, down 12.1 s)`.
    pub fn sentence(&self) -> String {
        let losses = self.losses().into_iter().filter(|&(_, ms)| ms > 0);
        let losses: Vec<_> = losses.map(|(name, ms)| format!("{name} {}", span(ms))).collect();
        let losses =
            if losses.is_empty() { "".into() } else { format!(" ({})", losses.join(", ")) };
        format!("{self} of {}{losses}", span(self.wall_ms))
    }
}

/// The percentage is rounded down, so that 100% means no loss at all.
impl fmt::Display for Goodput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tenths = u128::from(self.kept_ms) * 1000 / u128::from(self.wall_ms.max(1));
        let bound = if self.at_most { "at most " } else { "" };
        write!(f, "{bound}{}.{}%", tenths / 10, tenths % 10)
    }
}
