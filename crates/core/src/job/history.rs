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
    incident: Incident,
    /// How many ranks were beating before, and must beat again.
    beating: u32,
    position: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct History {
    pub created_at: Time,
    pub ended_at: Option<Time>,
    pub incident_count: u32,
    pub downtime_ms: u64,
    attempt: Option<Attempt>,
    recent: VecDeque<Incident>,
    outage: Option<Outage>,
    refreshed_at: Time,
    /// The next incident takes the place of the open one.
    #[serde(skip)]
    retracted: bool,
    #[serde(skip)]
    records: VecDeque<Effect>,
}

impl History {
    pub fn new(now: Time) -> History {
        History { created_at: now, ..History::default() }
    }

    pub fn poll_record(&mut self) -> Option<Effect> {
        self.records.pop_front()
    }

    pub fn attempts(&self) -> u32 {
        self.attempt.as_ref().map_or(0, |a| a.attempt + 1)
    }

    pub fn attempt_began_at(&self) -> Time {
        self.attempt.as_ref().map_or(self.created_at, |a| a.started_at_ms)
    }

    pub fn recent(&self) -> impl Iterator<Item = &Incident> {
        self.recent.iter()
    }

    /// The incident that has ended the latest attempt, until the next one begins.
    pub fn open_incident(&self) -> Option<&Incident> {
        self.outage
            .as_ref()
            .map(|outage| &outage.incident)
            .filter(|incident| incident.attempt + 1 == self.attempts())
    }

    pub fn begin_attempt(&mut self, now: Time, world_size: u32) {
        let attempt = Attempt {
            attempt: self.attempts(),
            started_at_ms: now,
            world_size,
            ..Attempt::default()
        };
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
        attempt.cold_reason = gang.current().find_map(|member| match &member.status.start {
            Some(Start::Cold { reason }) => Some(reason.clone()),
            _ => None,
        });
        attempt.warm = gang.current().next().map(|_| attempt.cold_reason.is_none());
        let due = attempt.steps != before.steps
            && (before.steps.is_none() || now - self.refreshed_at >= REFRESH_EVERY);
        let changed = due || attempt.warm != before.warm;
        if changed {
            self.refreshed_at = now;
            self.records.push_back(Effect::Attempt(attempt.clone()));
        }
        self.check_recovered(gang, &achieved) || changed
    }

    /// An outage ends when the ranks beat again or, if they never did, when they run.
    fn check_recovered(&mut self, gang: &Gang, achieved: &Achievement) -> bool {
        let back = |outage: &&Outage| {
            self.open_incident().is_none()
                && gang.beating() >= outage.beating.min(gang.formation.world_size)
        };
        let Some(outage) = self.outage.as_ref().filter(back) else { return false };
        let back_at = gang.current().flat_map(|member| {
            let beats = member
                .status
                .ranks
                .iter()
                .filter_map(|r| r.progress.first_beat_ago)
                .filter(|_| outage.beating > 0);
            beats.chain([member.status.age]).map(move |ago| member.heard_at - ago)
        });
        // A count of 0 may only mean that the script does not restore its optimizer.
        let known = achieved.resumed_from > 0 && outage.position > 0;
        let steps_lost = known.then(|| outage.position.saturating_sub(achieved.resumed_from));
        self.close_outage(back_at.max().unwrap_or_default(), steps_lost);
        true
    }

    fn close_outage(&mut self, at: Time, steps_lost: Option<u64>) {
        if let Some(Outage { incident, .. }) = self.outage.take() {
            let downtime_ms = millis(at - incident.at_ms);
            self.downtime_ms += downtime_ms;
            self.publish(Incident { downtime_ms: Some(downtime_ms), steps_lost, ..incident });
        }
    }

    /// Records a fault that ends the attempt, and returns its headline.
    pub fn open(
        &mut self,
        now: Time,
        finding: Finding,
        node: Option<String>,
        remedy: &Remedy,
        achieved: &Achievement,
        gang: &Gang,
    ) -> String {
        // A fault during an outage prolongs it: the same beats and steps are still owed.
        let (beating, position) = self
            .outage
            .as_ref()
            .map_or((gang.beating(), achieved.position()), |o| (o.beating, o.position));
        let mut incident = self.draft(now, finding, node);
        match self.outage.take_if(|_| std::mem::take(&mut self.retracted)) {
            Some(Outage { incident: old, .. }) => {
                (incident.number, incident.at_ms) = (old.number, old.at_ms.min(incident.at_ms))
            }
            None => {
                self.close_outage(incident.at_ms, None);
                self.incident_count += 1;
            }
        }
        (incident.action, incident.charged) = match *remedy {
            Remedy::Restart { charged, .. } => (Action::Restart, charged),
            Remedy::Fail { .. } => (Action::Fail, false),
        };
        self.outage = Some(Outage { incident: incident.clone(), beating, position });
        self.publish(incident)
    }

    /// Records something that the job runs on through, and returns its headline.
    pub fn note(&mut self, now: Time, finding: Finding, node: String) -> String {
        let incident = self.draft(now, finding, Some(node));
        self.incident_count += 1;
        self.publish(incident)
    }

    /// Makes way for a better explanation of the open incident. Returns whether it was charged.
    pub fn retract(&mut self) -> bool {
        self.retracted = true;
        self.open_incident().is_some_and(|incident| incident.charged)
    }

    pub fn add_node(&mut self, node: String) {
        if let Some(Outage { incident, .. }) =
            self.outage.as_mut().filter(|outage| !outage.incident.nodes.contains(&node))
        {
            incident.nodes.push(node);
            let incident = incident.clone();
            self.publish(incident);
        }
    }

    /// Closes the records. Returns true if that called off a restart which had been charged.
    pub fn end(&mut self, now: Time, failed: bool) -> bool {
        self.end_attempt(now);
        self.ended_at = Some(now);
        let Some(open) = self.open_incident().cloned() else {
            self.close_outage(now, None);
            return false;
        };
        self.outage = None;
        let action = if failed { Action::Fail } else { Action::None };
        self.publish(Incident { action, charged: false, ..open.clone() });
        open.charged
    }

    fn draft(&self, now: Time, finding: Finding, node: Option<String>) -> Incident {
        let Finding { kind, class, rank, evidence, detail, hint, victims, ago, .. } = finding;
        Incident {
            number: self.incident_count + 1,
            attempt: self.attempts().saturating_sub(1),
            at_ms: now - ago,
            kind,
            class,
            rank,
            nodes: node.iter().cloned().collect(),
            node,
            evidence,
            detail,
            hint,
            victims,
            action: Action::None,
            charged: false,
            downtime_ms: None,
            steps_lost: None,
        }
    }

    fn publish(&mut self, incident: Incident) -> String {
        let headline = incident.headline();
        self.records.push_back(Effect::Incident(incident.clone()));
        self.recent.retain(|other| other.number != incident.number);
        self.recent
            .insert(self.recent.partition_point(|other| other.number < incident.number), incident);
        if self.recent.len() > RECENT_MAX {
            self.recent.pop_front();
        }
        headline
    }
}
