//! Pods that a cluster takes away, or will not start.

use std::time::Duration;

use super::{LivePod, PodEvent, Pods};
use crate::budget::Payer;
use crate::diagnosis::Finding;
use crate::model::id::PodSerial;
use crate::model::manifest::Event;
use crate::model::placement::ReplicaId;
use crate::model::pod::{Cause, Departure, Eviction};
use crate::model::record::{Class, Kind};
use crate::{Time, WorkContext};

/// The pause after a pod is refused, in which the cause may pass or become visible to the scheduler.
pub(crate) const REFUSAL_PAUSE: Duration = Duration::from_secs(2);
/// How long the loss of a pod may take to make other pods fail, and their kubelets to report that.
const AFTERMATH: Duration = Duration::from_secs(30);

/// Makes pods that are lost together cost one restart.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Losses {
    /// The last loss of a pod that did not follow from an earlier one.
    last: Option<Loss>,
}

#[derive(Clone, Copy, Debug)]
struct Loss {
    at: Time,
    /// The serial of the last pod that had been created at the time of the loss.
    serials: PodSerial,
}

impl Losses {
    fn covers(&self, now: Time, serial: PodSerial) -> bool {
        self.last.is_some_and(|loss| serial <= loss.serials && now - loss.at < AFTERMATH)
    }

    /// Whether the end of this pod is attributed to the loss of another. That never holds for a pod created
    /// after the loss, so a loop of faults still spends the budget.
    pub fn is_aftermath(&self, now: Time, pods: &Pods, serial: PodSerial) -> bool {
        self.covers(now, serial)
            || pods.replicas().pods().any(|(_, pod)| pod.leaving && !pod.stopping)
    }

    /// Takes note of a lost pod, and returns who pays. Of pods that go together, only the first does.
    pub fn note(&mut self, now: Time, pods: &Pods, serial: PodSerial, payer: Payer) -> Payer {
        if self.covers(now, serial) {
            return Payer::Nobody;
        }
        self.last = Some(Loss { at: now, serials: pods.last_serial() });
        payer
    }
}

impl PodEvent {
    /// The event for a pod that has gone for a reason that the cluster gives.
    pub fn departure(replica_id: ReplicaId, departure: &Departure, ago: Duration) -> PodEvent {
        let (kind, class, payer) = match departure.cause {
            Cause::Evicted => (Kind::Preempted, Class::Planned, Payer::Nobody),
            Cause::Lost => (Kind::Node, Class::Node, Payer::Nodes),
            Cause::Refused => (Kind::Node, Class::Transient, Payer::Nodes),
            Cause::Stuck => (Kind::Hang, Class::User, Payer::Job),
        };
        let finding = Finding::new(kind, class, departure.evidence.clone(), ago);
        PodEvent { payer, ..PodEvent::new(Event::PodEvicted, replica_id, finding) }
    }

    /// The event for a replica whose allocation on `node` the scheduler has taken back.
    pub fn revocation(replica_id: ReplicaId, node: &str, cause: &Eviction) -> PodEvent {
        let (kind, class, evidence, payer) = match cause {
            Eviction::Preempted { by } => {
                (Kind::Preempted, Class::Planned, format!("preempted for {by}"), Payer::Nobody)
            }
            Eviction::NodeGone => (Kind::Node, Class::Node, format!("lost {node}"), Payer::Nodes),
        };
        let finding = Finding::new(kind, class, evidence, Duration::ZERO);
        PodEvent { payer, ..PodEvent::new(Event::PodEvicted, replica_id, finding) }
    }
}

impl Pods {
    /// Vacates replicas whose allocations the scheduler takes back. Returns one event for all the pods
    /// that this stops, if it stops any.
    pub fn revoke(
        &mut self,
        cx: &mut WorkContext<'_>,
        replica_ids: &[ReplicaId],
        cause: &Eviction,
    ) -> Option<PodEvent> {
        let stopped: Vec<ReplicaId> =
            replica_ids.iter().copied().filter(|&replica_id| self.vacate(cx, replica_id)).collect();
        let (&first, others) = stopped.split_first()?;
        let mut event = PodEvent::revocation(first, &self.node_of(first), cause);
        event.finding.victims =
            others.iter().map(|&replica_id| self.manifest().ordinal(replica_id)).collect();
        Some(event)
    }

    /// If `pod` belongs to the gang and was refused, returns the replicas whose pods were created with it,
    /// which are rolled back.
    pub fn rolled_back_with(
        &self,
        replica_id: ReplicaId,
        pod: &LivePod,
        cause: Cause,
    ) -> Vec<ReplicaId> {
        let is_essential =
            replica_id.index < super::demands(self.manifest())[replica_id.task as usize].essential;
        self.replicas().replica_ids(|_, replica| {
            let is_sibling = replica.sound_pod().is_some_and(|other| other.batch == pod.batch);
            is_sibling && is_essential && cause == Cause::Refused
        })
    }
}

stored! {
    struct Losses {
        "last" => last: Option<Loss>,
    }
}

stored! {
    struct Loss {
        "at" => at: Time,
        "serials" => serials: PodSerial,
    }
}
