//! Groups the faults of a service's pods into incidents. An incident lasts until all that it has hit
//! is ready again, and takes in every report of its fault, by whatever route that comes.

use std::time::Duration;

use super::availability::{Availability, Census};
use super::faults::{Fault, Weight};
use crate::budget::Payer;
use crate::diagnosis::Finding;
use crate::health::Subject;
use crate::model::node::End;
use crate::model::placement::ReplicaId;
use crate::model::record::{Action, Class, Incident, Kind, RecoveryPhase};
use crate::model::service::{Death, State};
use crate::model::time::millis;
use crate::pods::Pods;
use crate::{Time, WorkContext};

/// A process that failed more than this long before its hardware was found faulty had a separate fault.
const SAME_FAULT_WITHIN: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default)]
pub(super) struct Outages {
    open: Vec<Outage>,
    /// When the latest fault began, until the service's state has taken it in.
    latest_fault_at: Option<Time>,
}

#[derive(Clone, Debug)]
struct Outage {
    /// The number of its incident.
    incident: u32,
    weight: Weight,
    /// The hardware that has failed.
    subject: Option<Subject>,
    /// The replicas that the fault has hit, in the order in which they were hit.
    replica_ids: Vec<ReplicaId>,
    noticed_at: Time,
    /// When the pod of its first replica had gone.
    stopped_at: Option<Time>,
}

impl Outage {
    /// Whether `fault`, which would otherwise open the incident `fresh`, belongs to this outage.
    fn covers(&self, cx: &WorkContext<'_>, fault: &Fault, fresh: &Incident) -> bool {
        match &self.subject {
            Some(subject) if subject.device.is_none() => fresh.node.as_ref() == Some(&subject.node),
            Some(subject) => fault.subject.as_ref() == Some(subject),
            // One preemption takes several pods, and reports each alike.
            None => cx.journal.get(self.incident).is_some_and(|incident| {
                incident.kind == Kind::Preempted && incident.evidence == fresh.evidence
            }),
        }
    }
}

impl Outages {
    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// The hardware that the open incidents are put down to.
    pub fn subjects(&self) -> impl Iterator<Item = &Subject> {
        self.open.iter().filter_map(|outage| outage.subject.as_ref())
    }

    pub fn take_latest_fault(&mut self) -> Option<Time> {
        self.latest_fault_at.take()
    }

    /// Records a fault of the replica's pod. `is_first` says that the pod had not been hit before.
    pub fn note(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &Pods,
        replica_id: ReplicaId,
        fault: &Fault,
        is_first: bool,
    ) {
        let fresh = Incident {
            charged: fault.payer == Payer::Job,
            ..pods.draft_incident(cx, replica_id, fault.finding.clone())
        };
        let headline = fresh.headline();
        self.latest_fault_at = self.latest_fault_at.max(Some(fresh.at_ms));
        let of_cause = self.open.iter().position(|outage| outage.covers(cx, fault, &fresh));
        let of_replica = self.open.iter().rposition(|outage| {
            let is_late =
                outage.weight < fault.weight && cx.now - outage.noticed_at > SAME_FAULT_WITHIN;
            let node = cx.journal.get(outage.incident).and_then(|incident| incident.node.as_ref());
            let is_elsewhere = fault.subject.is_some() && node != fresh.node.as_ref();
            outage.replica_ids.contains(&replica_id) && !is_late && !is_elsewhere
        });
        match (of_cause, of_replica) {
            (Some(of_cause), of_replica) => {
                let outage = &mut self.open[of_cause];
                let (number, weight) = (outage.incident, outage.weight);
                if !outage.replica_ids.contains(&replica_id) {
                    outage.replica_ids.push(replica_id);
                    cx.journal.update(number, |incident| {
                        incident.victims.extend(fresh.rank);
                        incident.gpus += fresh.gpus;
                    });
                }
                // Processes mostly end before their hardware is found faulty.
                if let Some(of_replica) = of_replica.filter(|&at| self.open[at].weight < weight) {
                    let part = self.open.remove(of_replica).incident;
                    refund(cx, part);
                    cx.journal.merge(part, number);
                }
            }
            // This report says more about the cause.
            (None, Some(of_replica)) if self.open[of_replica].weight < fault.weight => {
                let outage = &mut self.open[of_replica];
                (outage.weight, outage.subject) = (fault.weight, fault.subject.clone());
                refund(cx, outage.incident);
                charge(cx, &fresh);
                cx.journal.update(outage.incident, |old| {
                    let Incident { number, action, downtime_ms, gpus, .. } = *old;
                    let (at_ms, victims) =
                        (old.at_ms.min(fresh.at_ms), std::mem::take(&mut old.victims));
                    *old = Incident { number, at_ms, action, victims, downtime_ms, gpus, ..fresh };
                });
            }
            // The pod's replacement has failed too.
            (None, Some(of_replica)) if is_first => {
                let earlier = &mut self.open[of_replica];
                let class = cx.journal.get(earlier.incident).map(|incident| incident.class);
                if fresh.class != Class::User || class == Some(Class::User) {
                    return cx.notice(headline);
                }
                // From here on it is the program that keeps the replica down, and not the first fault.
                earlier.replica_ids.retain(|&own| own != replica_id);
                let follows = Some(earlier.incident);
                self.begin(cx, replica_id, fault, Incident { follows, ..fresh });
            }
            (None, Some(_)) => return,
            (None, None) => self.begin(cx, replica_id, fault, fresh),
        }
        if !fault.awaits_end() {
            cx.notice(headline);
        }
    }

    fn begin(
        &mut self,
        cx: &mut WorkContext<'_>,
        replica_id: ReplicaId,
        fault: &Fault,
        incident: Incident,
    ) {
        charge(cx, &incident);
        self.open.push(Outage {
            incident: cx.journal.open(incident),
            weight: fault.weight,
            subject: fault.subject.clone(),
            replica_ids: vec![replica_id],
            noticed_at: cx.now,
            stopped_at: None,
        });
    }

    /// Notes that the replica's faulty pod has gone.
    pub fn note_stopped(&mut self, now: Time, replica_id: ReplicaId) {
        for outage in
            self.open.iter_mut().filter(|outage| outage.replica_ids.first() == Some(&replica_id))
        {
            outage.stopped_at.get_or_insert(now);
        }
    }

    /// Closes the replica's incident as the one that has failed the service.
    pub fn fail(&mut self, cx: &mut WorkContext<'_>, replica_id: ReplicaId) {
        if let Some(position) =
            self.open.iter().position(|outage| outage.replica_ids.contains(&replica_id))
        {
            let number = self.open.remove(position).incident;
            cx.journal.update(number, |incident| incident.action = Action::Fail);
            cx.journal.close_unrecovered(number, cx.now);
        }
    }

    /// Updates each incident's remedy, and closes those that are over. An incident's downtime is the part of
    /// it in which the service could not answer.
    pub fn review(
        &mut self,
        cx: &mut WorkContext<'_>,
        census: Census<'_>,
        availability: &Availability,
    ) {
        let (state, _) = availability.state();
        self.open.retain(|outage| {
            let number = outage.incident;
            let Some(at_ms) = cx.journal.get(number).map(|incident| incident.at_ms) else {
                return false;
            };
            let is_back = |replica_id: &ReplicaId| {
                replica_id.index >= census.replicas(replica_id.task) || census.is_up(*replica_id)
            };
            let is_over = outage.replica_ids.iter().all(is_back);
            if let Some(since) = availability.down_since() {
                cx.journal.begin_downtime(number, since.max(at_ms));
            }
            let is_counted = availability.answers() || is_over;
            if is_counted {
                cx.journal.end_downtime(number, cx.now);
            }
            cx.journal.update(number, |incident| {
                incident.downtime_ms = incident.downtime_ms.filter(|_| is_counted);
                incident.action = match state {
                    State::Stopped if incident.action == Action::Redeploy => Action::None,
                    State::Stopped => incident.action,
                    _ if is_over => Action::Redeploy,
                    State::Failed => Action::Fail,
                    _ if availability.answers() => Action::Degrade,
                    _ => Action::Redeploy,
                };
                if is_over && state != State::Stopped {
                    let stopped_at = outage.stopped_at.unwrap_or(outage.noticed_at);
                    incident.phases_ms = [
                        (RecoveryPhase::Detect, millis(outage.noticed_at - at_ms)),
                        (RecoveryPhase::Stop, millis(stopped_at - outage.noticed_at)),
                        (RecoveryPhase::Start, millis(cx.now - stopped_at)),
                    ]
                    .into();
                }
            });
            let stays_open = !is_over && state != State::Stopped;
            if !stays_open {
                match state {
                    State::Stopped => cx.journal.close_unrecovered(number, cx.now),
                    _ => cx.journal.close(number),
                }
                cx.save();
            }
            stays_open
        });
    }
}

fn charge(cx: &mut WorkContext<'_>, incident: &Incident) {
    if incident.charged {
        cx.budget.charge_pod();
    }
}

fn refund(cx: &mut WorkContext<'_>, number: u32) {
    if cx.journal.get(number).is_some_and(|incident| incident.charged) {
        cx.budget.refund_pod();
    }
}

/// Records the death of a router that its own pod has already restarted.
pub(super) fn record_router_death(
    cx: &mut WorkContext<'_>,
    pods: &Pods,
    replica_id: ReplicaId,
    death: Death,
) {
    let (kind, evidence) = match death.end {
        _ if death.frozen => (Kind::Hang, "froze".to_owned()),
        End::Signal(signal) => (Kind::Signal, format!("killed by {signal}")),
        End::Code(code) => (Kind::Exit, format!("exited with code {code}")),
    };
    let finding = Finding::new(kind, Class::Transient, evidence, death.down);
    let incident = Incident {
        action: Action::Restart,
        exit_code: Some(death.end.code()),
        ..pods.draft_incident(cx, replica_id, finding)
    };
    cx.notice(incident.headline());
    let number = cx.journal.open(incident);
    if !death.down.is_zero() {
        cx.journal.begin_downtime(number, cx.now - death.down);
        cx.journal.end_downtime(number, cx.now);
    }
    cx.journal.close(number);
    cx.save();
}

stored! {
    struct Outages {
        "open" => open: Vec<Outage>,
    } except { latest_fault_at }
}

stored! {
    struct Outage {
        "incident" => incident: u32,
        "weight" => weight: Weight,
        "subject" => subject: Option<Subject>,
        "slots" => replica_ids: Vec<ReplicaId>,
        "noticed_at" => noticed_at: Time,
        "stopped_at" => stopped_at: Option<Time>,
    }
}
