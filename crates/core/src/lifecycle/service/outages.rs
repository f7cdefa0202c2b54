//! A service's incidents. One lasts until all that it has hit is ready again, and takes in every
//! report of its fault, by whatever route that comes.

use std::time::Duration;

use super::Lifecycle;
use super::faults::{Fault, Weight};
use crate::Time;
use crate::diagnosis::Finding;
use crate::health::Subject;
use crate::node::End;
use crate::placement::Slot;
use crate::planner::Payer;
use crate::record::{Action, Class, Incident, Kind, RecoveryPhase};
use crate::service::{Death, State};
use crate::time::millis;

/// A process that has failed this long before its hardware was found faulty has failed by itself.
const SAME_FAULT_WITHIN: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub(super) struct Outage {
    incident: Incident,
    weight: Weight,
    subject: Option<Subject>,
    slots: Vec<Slot>,
    noticed_at: Time,
    stopped_at: Option<Time>,
    /// For how much of it the service could not answer.
    down: Duration,
}

impl Outage {
    /// Whether `fault`, wherever it has hit, is this one.
    fn covers(&self, fault: &Fault, node: Option<&String>) -> bool {
        match &self.subject {
            Some(own) if own.device.is_none() => Some(&own.node) == node,
            Some(own) => fault.subject.as_ref() == Some(own),
            None => {
                self.incident.kind == Kind::Preempted
                    && self.incident.evidence == fault.finding.evidence
            }
        }
    }
}

impl Lifecycle {
    fn incident_at(&self, number: u32, now: Time, slot: Slot, finding: Finding) -> Incident {
        let place = self.replicas[slot].placement.as_ref();
        let node = place.map(|place| place.node.clone()).filter(|node| !node.is_empty());
        Incident {
            rank: Some(self.manifest().ordinal(slot)),
            pod: Some(self.manifest().pod_name(slot)),
            ..finding.into_incident(number, self.records.attempts().saturating_sub(1), now, node)
        }
    }

    /// `is_first` says that the slot's pod had not been hit before.
    pub(super) fn note_outage(&mut self, now: Time, slot: Slot, fault: &Fault, is_first: bool) {
        let number = self.records.incident_count + 1;
        let fresh = Incident {
            charged: fault.payer == Payer::Job,
            ..self.incident_at(number, now, slot, fault.finding.clone())
        };
        let (ordinal, headline) = (self.manifest().ordinal(slot), fresh.headline());
        let serving = self.serving_mut();
        serving.struck_at = serving.struck_at.max(Some(fresh.at_ms));
        let outages = &mut serving.outages;
        let same = outages.iter().position(|outage| outage.covers(fault, fresh.node.as_ref()));
        let own = outages.iter().rposition(|outage| {
            let is_late =
                outage.weight < fault.weight && now - outage.noticed_at > SAME_FAULT_WITHIN;
            let elsewhere = fault.subject.is_some() && outage.incident.node != fresh.node;
            outage.slots.contains(&slot) && !is_late && !elsewhere
        });
        let mut changed = Vec::new();
        match (same, own) {
            (Some(same), own) => {
                let outage = &mut outages[same];
                if !outage.slots.contains(&slot) {
                    outage.slots.push(slot);
                    outage.incident.victims.push(ordinal);
                    changed.push((outage.incident.clone(), outage.incident.charged));
                }
                // Processes mostly end before their hardware is found faulty.
                let (number, weight) = (outage.incident.number, outage.weight);
                if let Some(own) = own.filter(|&own| outages[own].weight < weight) {
                    let incident = outages.remove(own).incident;
                    let (part_of, charged) = (Some(number), incident.charged);
                    changed.push((Incident { part_of, charged: false, ..incident }, charged));
                }
            }
            (None, Some(own)) if outages[own].weight < fault.weight => {
                let outage = &mut outages[own];
                let Incident { number, at_ms, action, charged, .. } = outage.incident;
                let victims = std::mem::take(&mut outage.incident.victims);
                let at_ms = at_ms.min(fresh.at_ms);
                outage.incident = Incident { number, at_ms, action, victims, ..fresh };
                (outage.weight, outage.subject) = (fault.weight, fault.subject.clone());
                changed.push((outage.incident.clone(), charged));
            }
            // Its replacement has failed too.
            (None, Some(_)) => return self.notice_if(is_first, headline),
            (None, None) => {
                changed.push((fresh.clone(), false));
                outages.push(Outage {
                    incident: fresh,
                    weight: fault.weight,
                    subject: fault.subject.clone(),
                    slots: vec![slot],
                    noticed_at: now,
                    stopped_at: None,
                    down: Duration::ZERO,
                });
            }
        }
        for (incident, was_charged) in changed {
            self.records.put(incident, was_charged);
        }
        self.notice_if(!fault.awaits_end(), headline);
    }

    fn notice_if(&mut self, condition: bool, text: String) {
        if condition {
            self.notice(text);
        }
    }

    /// The router's pod has started it again by itself.
    pub(super) fn note_router_death(&mut self, now: Time, slot: Slot, death: Death) {
        let (kind, evidence) = match death.end {
            _ if death.frozen => (Kind::Hang, "froze".to_owned()),
            End::Signal(signal) => (Kind::Signal, format!("killed by {signal}")),
            End::Code(code) => (Kind::Exit, format!("exited with code {code}")),
        };
        let finding = Finding::new(kind, Class::Transient, evidence, death.down);
        let incident = Incident {
            action: Action::Restart,
            exit_code: Some(death.end.code()),
            downtime_ms: (!death.down.is_zero()).then_some(millis(death.down)),
            ..self.incident_at(self.records.incident_count + 1, now, slot, finding)
        };
        self.notice(incident.headline());
        self.records.downtime_ms += millis(death.down);
        self.records.put(incident, false);
        self.save();
    }

    pub(super) fn note_stopped(&mut self, now: Time, slot: Slot) {
        for outage in self.serving_mut().outages.iter_mut().filter(|own| own.slots[0] == slot) {
            outage.stopped_at.get_or_insert(now);
        }
    }

    /// The service could not answer from `since` until `now`.
    pub(super) fn count_downtime(&mut self, since: Time, now: Time) {
        self.records.downtime_ms += millis(now - since);
        for outage in &mut self.serving_mut().outages {
            outage.down += now - since.max(outage.incident.at_ms);
        }
    }

    /// The slot's fault ends the service.
    pub(super) fn fail_outage(&mut self, slot: Slot) {
        let outages = &mut self.serving_mut().outages;
        if let Some(own) = outages.iter().position(|outage| outage.slots.contains(&slot)) {
            let incident = Incident { action: Action::Fail, ..outages.remove(own).incident };
            self.records.put(incident.clone(), incident.charged);
        }
    }

    /// Keeps each incident's remedy true, and closes those that are over.
    pub(super) fn review_outages(&mut self, now: Time) {
        let (state, answers) = (self.serving().state, self.serving().short_since.is_none());
        for mut outage in std::mem::take(&mut self.serving_mut().outages) {
            let is_back = |slot: &Slot| {
                slot.index >= self.manifest().tasks[slot.task as usize].replicas
                    || self.is_up(*slot)
            };
            let is_over = outage.slots.iter().all(is_back);
            let before = outage.incident.clone();
            let incident = &mut outage.incident;
            incident.action = match state {
                State::Stopped if before.action == Action::Redeploy => Action::None,
                State::Stopped => before.action,
                _ if is_over => Action::Redeploy,
                State::Failed => Action::Fail,
                _ if answers => Action::Degrade,
                _ => Action::Redeploy,
            };
            let short = self.serving().short_since.filter(|_| self.serving().has_served);
            let down = outage.down + short.map_or(Duration::ZERO, |at| now - at.max(before.at_ms));
            incident.downtime_ms = (answers || is_over).then_some(millis(down));
            if is_over && state != State::Stopped {
                let stopped_at = outage.stopped_at.unwrap_or(outage.noticed_at);
                incident.phases_ms = [
                    (RecoveryPhase::Detect, millis(outage.noticed_at - before.at_ms)),
                    (RecoveryPhase::Stop, millis(stopped_at - outage.noticed_at)),
                    (RecoveryPhase::Start, millis(now - stopped_at)),
                ]
                .into();
            }
            if *incident != before {
                self.records.put(incident.clone(), before.charged);
                self.save();
            }
            if !is_over && state != State::Stopped {
                self.serving_mut().outages.push(outage);
            }
        }
    }

    /// Whether an incident that is still open is put down to one of these.
    pub fn is_hit_by(&self, subjects: &[Subject]) -> bool {
        let Some(serving) = &self.serving else { return false };
        let head = self.spec().head.iter().flat_map(|head| {
            [None, head.device.clone()].map(|device| Subject { node: head.node.clone(), device })
        });
        let causes = serving.outages.iter().filter_map(|outage| outage.subject.clone());
        causes.chain(head).any(|cause| subjects.contains(&cause))
    }
}

stored! {
    struct Outage {
        "incident" => incident: Incident,
        "weight" => weight: Weight,
        "subject" => subject: Option<Subject>,
        "slots" => slots: Vec<Slot>,
        "noticed_at" => noticed_at: Time,
        "stopped_at" => stopped_at: Option<Time>,
        "down" => down: Duration,
    }
}
