//! The attempts and incidents of a job of plain pods.

use std::collections::VecDeque;

use super::Lifecycle;
use crate::Time;
use crate::diagnosis::Finding;
use crate::job::Effect;
use crate::placement::Slot;
use crate::record::{Action, Attempt, Incident};
use crate::time::millis;

/// An incident further back than this keeps the last word that was stored of it.
const OPEN_MAX: usize = 32;

#[derive(Clone, Debug, Default)]
pub(super) struct Records {
    attempt: Option<Attempt>,
    /// Those that may yet change, each with its slot and the last serial that came before it.
    open: VecDeque<(Incident, Slot, u32)>,
    pub incident_count: u32,
    /// Those of them that have turned out to be part of another.
    pub absorbed: u32,
    pub retries_used: u32,
    pub downtime_ms: u64,
    /// The end of the last downtime, so that two which overlap count once.
    up_since: Time,
    pub ended_at: Option<Time>,
    changed: VecDeque<Effect>,
}

impl Records {
    pub fn poll(&mut self) -> Option<Effect> {
        self.changed.pop_front()
    }

    pub fn attempts(&self) -> u32 {
        self.attempt.as_ref().map_or(0, |attempt| attempt.attempt + 1)
    }

    pub fn attempt_began_at(&self) -> Option<Time> {
        self.attempt.as_ref().map(|attempt| attempt.started_at_ms)
    }

    /// Begins one unless one is under way, and returns its number.
    pub fn begin_attempt(&mut self, now: Time, world_size: u32) -> u32 {
        if self.attempt.as_ref().is_none_or(|attempt| attempt.ended_at_ms.is_some()) {
            let attempt = self.attempts();
            let fresh = Attempt { attempt, started_at_ms: now, world_size, ..Attempt::default() };
            self.changed.push_back(Effect::Attempt(self.attempt.insert(fresh).clone()));
        }
        self.attempts() - 1
    }

    pub fn end_attempt(&mut self, now: Time) {
        if let Some(attempt) = self.attempt.as_mut().filter(|a| a.ended_at_ms.is_none()) {
            attempt.ended_at_ms = Some(now);
            self.changed.push_back(Effect::Attempt(attempt.clone()));
        }
    }

    pub fn is_open(&self, number: u32) -> bool {
        self.open.iter().any(|(incident, ..)| incident.number == number)
    }

    pub fn decide(
        &mut self,
        number: Option<u32>,
        action: Action,
        charged: bool,
        victims: Vec<u32>,
    ) {
        self.retries_used += u32::from(charged);
        if let Some((incident, ..)) = self.open.iter_mut().find(|(i, ..)| Some(i.number) == number)
        {
            (incident.action, incident.charged) = (action, charged);
            incident.victims.extend(victims);
            self.changed.push_back(Effect::Incident(incident.clone()));
        }
    }

    /// For an incident that is kept elsewhere, and is new or has changed.
    pub fn put(&mut self, incident: Incident, was_charged: bool) {
        self.incident_count = self.incident_count.max(incident.number);
        self.absorbed += u32::from(incident.part_of.is_some());
        self.retries_used += u32::from(incident.charged);
        self.retries_used -= u32::from(was_charged);
        self.changed.push_back(Effect::Incident(incident));
    }

    /// The pod `serial` has run, which ends the downtime of the pods that it replaces.
    pub fn note_running(&mut self, at: Time, slot: Slot, serial: u32) {
        let (over, open) =
            self.open.drain(..).partition(|&(_, own, last)| own == slot && last < serial);
        self.open = open;
        for (incident, ..) in over {
            self.downtime_ms += millis(at - incident.at_ms.max(self.up_since));
            self.up_since = self.up_since.max(at);
            let downtime_ms = Some(millis(at - incident.at_ms));
            let restarted = Incident { action: Action::Restart, downtime_ms, ..incident };
            self.changed.push_back(Effect::Incident(restarted));
        }
    }

    /// A job that has `failed` with no policy to say so has its first fault to blame.
    pub fn end(&mut self, now: Time, failed: bool) {
        self.end_attempt(now);
        self.ended_at = Some(now);
        let mut explained = !failed || self.open.iter().any(|(i, ..)| i.action == Action::Fail);
        for (incident, ..) in std::mem::take(&mut self.open) {
            let action = match incident.action {
                Action::None if !std::mem::replace(&mut explained, true) => Action::Fail,
                Action::Restart => Action::None,
                _ => continue,
            };
            self.changed.push_back(Effect::Incident(Incident { action, ..incident }));
        }
    }

    pub fn reopen(&mut self) {
        self.ended_at = None;
    }
}

impl Lifecycle {
    /// Returns its number.
    pub(super) fn open_incident(&mut self, now: Time, slot: Slot, finding: Finding) -> u32 {
        let (manifest, records) = (&self.submission.manifest, &mut self.records);
        records.incident_count += 1;
        let node = self.replicas[slot].placement.as_ref().map(|place| place.node.clone());
        let attempt = records.attempts().saturating_sub(1);
        let incident = Incident {
            rank: Some(manifest.ordinal(slot)),
            pod: Some(manifest.pod_name(slot)),
            ..finding.into_incident(records.incident_count, attempt, now, node)
        };
        records.changed.push_back(Effect::Incident(incident.clone()));
        let (number, headline) = (incident.number, incident.headline());
        if records.open.len() == OPEN_MAX {
            // The first fault may be the one that fails the job.
            records.open.remove(1);
        }
        records.open.push_back((incident, slot, self.serials));
        self.notice(headline);
        self.save();
        number
    }
}

stored! {
    struct Records {
        "attempt" => attempt: Option<Attempt>,
        "open" => open: VecDeque<(Incident, Slot, u32)>,
        "incident_count" => incident_count: u32,
        #[serde(default)] "absorbed" => absorbed: u32,
        "retries_used" => retries_used: u32,
        "downtime_ms" => downtime_ms: u64,
        "up_since" => up_since: Time,
        "ended_at" => ended_at: Option<Time>,
    } except { changed }
}
