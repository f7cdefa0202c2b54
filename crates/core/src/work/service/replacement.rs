//! Takes a faulty pod of a service out of use, and plans the one that replaces it.

use std::time::Duration;

use super::faults::{self, Fault};
use super::{Serving, outages, spec};
use crate::budget::{Achievement, Payer, Remedy};
use crate::model::id::PodSerial;
use crate::model::node::End;
use crate::model::placement::ReplicaId;
use crate::model::pod::{Cause, Eviction, PodPhase, PodStatus, Removal};
use crate::model::record::Kind;
use crate::model::service::{Blame, Death, Sighting};
use crate::model::spec::Policy;
use crate::pods::{Ending, LivePod, Pods, REFUSAL_PAUSE};
use crate::{Effect, WorkContext};

/// The pause between tries of a replica that has spent its retries, in a stage that is known to work.
const RETRY_SPENT: Duration = Duration::from_secs(5);
/// This is more instances than can fail within one request's deadline.
const FAILED_MAX: usize = 64;

impl Serving {
    /// Takes in a new status of the replica's pod. `before` is the pod's previous state.
    pub fn handle_pod(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &mut Pods,
        replica_id: ReplicaId,
        before: &LivePod,
        status: &PodStatus,
    ) {
        self.endpoints.observe(cx.now, before.serial, status);
        cx.save();
        let endpoint = self.endpoints.get(before.serial);
        let is_awaited = endpoint.fault.as_ref().is_some_and(Fault::awaits_end);
        let has_restarted = status.restarts > before.restarts;
        let has_worked = self.endpoints.is_proven(replica_id.task);
        let is_over = status.phase.is_over();
        let fault = match &status.departure {
            Some(departure) if departure.cause == Cause::Lost || !endpoint.is_deleted => {
                Some(faults::departed(&pods.node_of(replica_id), departure, cx.now - status.at))
            }
            // A pod that the deletion had reached would be `Gone`. So this one failed by itself, and was
            // reported late.
            _ if endpoint.is_deleted && is_awaited && status.phase == PodPhase::Failed => {
                Some(Fault {
                    removal: Removal::Stop,
                    ..faults::ended(cx, pods, replica_id, status, has_worked)
                })
            }
            _ if endpoint.is_deleted => None,
            _ if has_restarted && endpoint.is_up && !is_over => {
                let end = status.failures.first().map_or(End::Code(0), |failure| failure.end);
                let death = Death { at: status.at, end, frozen: false, down: Duration::ZERO };
                return outages::record_router_death(cx, pods, replica_id, death);
            }
            _ if is_over || has_restarted => {
                Some(faults::ended(cx, pods, replica_id, status, has_worked))
            }
            _ => None,
        };
        if let Some(fault) = fault {
            self.fail_pod(cx, pods, replica_id, before, fault);
        }
        if is_over {
            self.replace(cx, pods, replica_id, before.serial);
        }
    }

    pub fn handle_evicted(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &mut Pods,
        replica_ids: &[ReplicaId],
        cause: &Eviction,
    ) {
        for &replica_id in replica_ids {
            self.fail_replica(
                cx,
                pods,
                replica_id,
                faults::evicted(&pods.node_of(replica_id), cause),
            );
            pods.vacate(cx, replica_id);
        }
    }

    pub(super) fn fail_sighted(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &mut Pods,
        replica_id: ReplicaId,
        sighting: Sighting,
    ) {
        let fault = faults::sighted(cx, pods, replica_id, sighting);
        self.fail_replica(cx, pods, replica_id, fault);
    }

    /// Moves the routers whose nodes are down. No other router can tell whether these are alive.
    pub(super) fn fail_lost_routers(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &mut Pods,
        is_down: impl Fn(&str) -> bool,
    ) {
        let lost = pods.replicas().replica_ids(|replica_id, replica| {
            let is_on_node =
                spec(pods).is_router(replica_id.task) && !pods.is_apart(replica_id.task);
            is_on_node && replica.pod.is_some() && is_down(&pods.node_of(replica_id))
        });
        for replica_id in lost {
            self.fail_replica(
                cx,
                pods,
                replica_id,
                faults::evicted(&pods.node_of(replica_id), &Eviction::NodeGone),
            );
        }
    }

    /// Moves the pods whose node or device the ledger has taken out of use.
    pub(super) fn fail_quarantined(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods) {
        let hit = pods.replicas().pods().filter_map(|(replica_id, _)| {
            Some((replica_id, faults::quarantined(cx, pods, replica_id)?))
        });
        for (replica_id, fault) in Vec::from_iter(hit) {
            self.fail_replica(cx, pods, replica_id, fault);
        }
    }

    /// Replaces the pods that have not become ready in time.
    pub(super) fn fail_late(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods) {
        let late = self.endpoints.startup_deadlines(pods).filter(|&(_, at)| at <= cx.now);
        for (replica_id, _) in Vec::from_iter(late) {
            self.fail_replica(cx, pods, replica_id, faults::late(spec(pods).startup_timeout));
        }
    }

    fn fail_replica(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &mut Pods,
        replica_id: ReplicaId,
        fault: Fault,
    ) {
        match pods.replicas()[replica_id].pod.clone() {
            Some(pod) => self.fail_pod(cx, pods, replica_id, &pod, fault),
            None => _ = pods.vacate(cx, replica_id),
        }
    }

    /// Records a fault of a pod, and takes the pod out of use. It may have ended already, or have had a fault
    /// before.
    fn fail_pod(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &mut Pods,
        replica_id: ReplicaId,
        pod: &LivePod,
        fault: Fault,
    ) {
        let known = self.endpoints.get(pod.serial).fault.clone();
        let removal = known.as_ref().map_or(Removal::Stop, |known| known.removal);
        let outweighs = known.as_ref().is_none_or(|known| known.weight < fault.weight);
        if !outweighs && fault.removal <= removal {
            return;
        }
        let is_first = known.is_none();
        let fault = match known.filter(|_| !outweighs) {
            Some(known) => Fault { removal: fault.removal, ..known },
            None => Fault { removal: fault.removal.max(removal), ..fault },
        };
        // A pod that was leaving anyway is no loss.
        let is_loss = !(pod.stopping && is_first);
        if is_loss && outweighs && !pods.is_ending() {
            self.outages.note(cx, pods, replica_id, &fault, is_first);
        }
        if fault.removal != Removal::Stop {
            self.failed.retain(|(serial, _)| *serial != pod.serial);
            self.failed.push_back((pod.serial, fault.blame));
            self.failed.drain(..self.failed.len().saturating_sub(FAILED_MAX));
        }
        if self.has_deleted(pod.serial) && fault.removal > removal {
            cx.emit(Effect::Delete { serial: pod.serial });
        }
        _ = if fault.moves() { pods.vacate(cx, replica_id) } else { pods.stop(cx, replica_id) };
        self.endpoints.set_fault(pod.serial, fault);
        cx.save();
    }

    /// Plans the next pod of a replica whose last has ended.
    fn replace(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &mut Pods,
        replica_id: ReplicaId,
        serial: PodSerial,
    ) {
        let endpoint = self.endpoints.remove(serial);
        let Some(Fault { finding, payer, blame, .. }) =
            endpoint.fault.filter(|_| !pods.is_ending())
        else {
            return;
        };
        self.outages.note_stopped(cx.now, replica_id);
        let is_its_own = payer == Payer::Job && (blame == Blame::Own || !endpoint.is_up);
        let was_late = finding.kind == Kind::Hang && !endpoint.is_up;
        if is_its_own && self.rollout.handle_failure(cx, pods, (replica_id, serial), was_late) {
            return self.back_offs.clear();
        }
        // A pod that has been ready has shown that its replica can start.
        cx.budget.refill_pods(|other| other == replica_id && endpoint.is_up);
        let remedy = cx.budget.plan_pod(
            replica_id,
            &Policy::default(),
            &finding,
            &Achievement::default(),
            payer,
        );
        let after = match remedy {
            Remedy::Restart { .. }
                if finding.kind == Kind::Node && endpoint.running_at.is_none() =>
            {
                REFUSAL_PAUSE
            }
            Remedy::Restart { after, .. } => after,
            Remedy::Fail { .. } if self.endpoints.is_proven(replica_id.task) => {
                pods.vacate(cx, replica_id);
                RETRY_SPENT
            }
            Remedy::Fail { reason } => {
                let pod = pods.manifest().pod_name(replica_id);
                self.outages.fail(cx, replica_id);
                pods.begin_ending(
                    cx,
                    Ending::failed(format!("{pod} has never been ready, and {reason}")),
                );
                return;
            }
        };
        self.back_offs.extend((!after.is_zero()).then_some((replica_id, cx.now + after)));
    }
}
