//! Keeps a job's records up to date: its attempts, its incidents and what they cost.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Effect;
use super::gang::Gang;
use crate::Time;
use crate::diagnosis::Finding;
use crate::node::Start;
use crate::planner::{Achievement, Remedy};
use crate::record::{Action, Attempt, Incident};
use crate::time::millis;
use crate::watchdog::Pace;

/// Enough for the closing summary. The store has the rest.
const RECENT_MAX: usize = 5;
/// Progress alone is stored this often, which keeps a shared database quiet.
const REFRESH_EVERY: Duration = Duration::from_secs(5);

/// A fault that the job has not yet recovered from.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Outage {
    /// How many ranks were beating before, and must beat again.
    beating: usize,
    position: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct History {
    pub created_at: Time,
    pub ended_at: Option<Time>,
    pub incident_count: u32,
    pub downtime_ms: u64,
    attempt: Option<Attempt>,
    recent: VecDeque<Incident>,
    outage: Option<Outage>,
    refreshed_at: Time,
    #[serde(skip)]
    records: VecDeque<Effect>,
}

impl History {
    pub fn new(now: Time) -> History {
        History {
            created_at: now,
            ended_at: None,
            incident_count: 0,
            downtime_ms: 0,
            attempt: None,
            recent: VecDeque::new(),
            outage: None,
            refreshed_at: now,
            records: VecDeque::new(),
        }
    }

    pub fn poll_record(&mut self) -> Option<Effect> {
        self.records.pop_front()
    }

    pub fn attempts(&self) -> u32 {
        self.attempt.as_ref().map_or(0, |a| a.attempt + 1)
    }

    pub fn recent(&self) -> impl Iterator<Item = &Incident> {
        self.recent.iter()
    }

    pub fn begin_attempt(&mut self, now: Time) {
        self.end_attempt(now);
        let attempt =
            Attempt { attempt: self.attempts(), started_at_ms: now, ..Attempt::default() };
        self.records.push_back(Effect::Attempt(attempt.clone()));
        self.attempt = Some(attempt);
    }

    pub fn end_attempt(&mut self, now: Time) {
        if let Some(attempt) = self.attempt.as_mut().filter(|a| a.ended_at_ms.is_none()) {
            attempt.ended_at_ms = Some(now);
            self.records.push_back(Effect::Attempt(attempt.clone()));
        }
    }

    /// Takes in the latest statuses, and says whether a record has changed enough to be stored.
    pub fn observe(&mut self, now: Time, gang: &Gang, pace: &Pace) -> bool {
        let Some(attempt) =
            self.attempt.as_mut().filter(|a| a.ended_at_ms.is_none() && gang.all_started())
        else {
            return false;
        };
        let before = attempt.clone();
        let achieved = gang.achievement(pace);
        attempt.steps = Some(achieved.steps).filter(|&steps| steps > 0);
        if gang.current().all(|(node, _)| node.start.is_some()) {
            attempt.cold_reason = gang.current().find_map(|(node, _)| match &node.start {
                Some(Start::Cold { reason }) => Some(reason.clone()),
                _ => None,
            });
            attempt.warm = Some(attempt.cold_reason.is_none());
        }
        let due = attempt.steps != before.steps
            && (before.steps.is_none() || now - self.refreshed_at >= REFRESH_EVERY);
        let changed = due || attempt.warm != before.warm;
        if changed {
            self.refreshed_at = now;
            self.records.push_back(Effect::Attempt(attempt.clone()));
        }
        self.check_recovered(gang, &achieved) || changed
    }

    fn restarted(&self) -> bool {
        self.recent.back().is_none_or(|incident| incident.attempt + 1 < self.attempts())
    }

    /// An outage ends when the ranks beat again or, if they never did, when they run.
    fn check_recovered(&mut self, gang: &Gang, achieved: &Achievement) -> bool {
        let Some(outage) =
            self.outage.as_ref().filter(|o| self.restarted() && gang.beating() >= o.beating)
        else {
            return false;
        };
        let back_at = gang.current().flat_map(|(node, heard_at)| {
            let beats = node
                .ranks
                .iter()
                .filter_map(|r| r.progress.first_beat_ago)
                .filter(|_| outage.beating > 0);
            beats.chain([node.age]).map(move |ago| heard_at - ago)
        });
        // A count of 0 may only mean that the script does not restore its optimizer.
        let known = achieved.resumed_from > 0 && outage.position > 0;
        let steps_lost = known.then(|| outage.position.saturating_sub(achieved.resumed_from));
        self.close_outage(back_at.max().unwrap_or_default(), steps_lost);
        true
    }

    fn close_outage(&mut self, at: Time, steps_lost: Option<u64>) {
        if let (Some(_), Some(incident)) = (self.outage.take(), self.recent.back_mut()) {
            let downtime_ms = millis(at - incident.at_ms);
            self.downtime_ms += downtime_ms;
            (incident.downtime_ms, incident.steps_lost) = (Some(downtime_ms), steps_lost);
            self.records.push_back(Effect::Incident(incident.clone()));
        }
    }

    /// Records a fault, and returns its headline.
    pub fn open_incident(
        &mut self,
        now: Time,
        finding: Finding,
        node: Option<String>,
        remedy: &Remedy,
        achieved: &Achievement,
        gang: &Gang,
    ) -> String {
        let at = now - finding.ago;
        // A fault during an outage prolongs it: the same beats and steps are still owed.
        let owed = self.outage.clone();
        self.close_outage(at, None);
        let (action, charged) = match *remedy {
            Remedy::Restart { charged, .. } => (Action::Restart, charged),
            Remedy::Fail { .. } => (Action::Fail, false),
        };
        if action == Action::Restart {
            self.outage =
                owed.or(Some(Outage { beating: gang.beating(), position: achieved.position() }));
        }
        let Finding { kind, class, rank, evidence, detail, hint, victims, .. } = finding;
        self.incident_count += 1;
        let incident = Incident {
            number: self.incident_count,
            attempt: self.attempts() - 1,
            at_ms: at,
            kind,
            class,
            rank,
            node,
            evidence,
            detail,
            hint,
            victims,
            action,
            charged,
            downtime_ms: None,
            steps_lost: None,
        };
        let headline = incident.headline();
        self.records.push_back(Effect::Incident(incident.clone()));
        self.recent.push_back(incident);
        if self.recent.len() > RECENT_MAX {
            self.recent.pop_front();
        }
        headline
    }

    /// Closes the records. Returns true if that called off a restart which had been charged.
    pub fn end(&mut self, now: Time, failed: bool) -> bool {
        self.end_attempt(now);
        self.ended_at = Some(now);
        if self.restarted() {
            self.close_outage(now, None);
            return false;
        }
        let Some(incident) = self.recent.back_mut().filter(|i| i.action == Action::Restart) else {
            return false;
        };
        incident.action = if failed { Action::Fail } else { Action::None };
        let charged = std::mem::take(&mut incident.charged);
        self.records.push_back(Effect::Incident(incident.clone()));
        charged
    }
}
