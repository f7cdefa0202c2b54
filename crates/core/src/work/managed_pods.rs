//! The pods of a submitted job whose ranks have a manager of their own.
//!
//! They are plain pods. While a manager is registered, its recovery replaces the policies that restart. A
//! policy that ends the job still takes precedence.

use std::time::Duration;

use super::managed::Managed;
use super::plain::{self, PlainPods};
use crate::budget::Remedy;
use crate::diagnosis::Finding;
use crate::model::manager::{Call, Member, Refusal, Roster, Terms};
use crate::model::manifest::Task;
use crate::model::placement::ReplicaId;
use crate::model::pod::{Cause, Departure, Eviction, PodPhase, PodStatus};
use crate::model::record::Phase;
use crate::pods::{Ending, LivePod, Outcome, PodEvent, Pods};
use crate::{Effect, Time, WorkContext};

/// How long to wait before another backup is started, if one has ended.
const BACKUP_PAUSE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
pub(crate) struct ManagedPods {
    managed: Managed,
    /// Deals with whatever the manager does not.
    plain: PlainPods,
    switch: Option<Switch>,
    wake_at: Option<Time>,
}

/// A hot switch that is under way.
#[derive(Clone, Copy, Debug)]
struct Switch {
    backup: ReplicaId,
    /// The replica whose pod the backup replaces.
    relieved: ReplicaId,
}

impl ManagedPods {
    pub fn new(terms: Terms) -> ManagedPods {
        ManagedPods {
            managed: Managed::new(terms),
            plain: PlainPods::default(),
            switch: None,
            wake_at: None,
        }
    }

    pub fn managed(&self) -> &Managed {
        &self.managed
    }

    pub fn plain_mut(&mut self) -> &mut PlainPods {
        &mut self.plain
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.wake_at
    }

    /// The phase that users are shown. Pods come and go within a recovery, which counts as one.
    pub fn phase(&self, pods: &Pods) -> Phase {
        match self.managed.is_recovering().filter(|_| !pods.is_ending()) {
            Some(true) => Phase::Restarting,
            Some(false) => Phase::Running,
            None => pods.lifecycle().phase(),
        }
    }

    pub fn roster(&self, pods: &Pods) -> Roster {
        let manifest = pods.manifest();
        let mut tasks: Vec<_> = (0..).zip(&manifest.tasks).collect();
        tasks.sort_by_key(|&(task, _)| manifest.role(task));
        let widths = tasks.into_iter().flat_map(|(_, task)| {
            std::iter::repeat_n(task.pod.resources.accelerators().max(1), task.replicas as usize)
        });
        Roster {
            widths: widths.collect(),
            members: pods
                .replicas()
                .pods()
                .map(|(replica_id, pod)| self.member(pods, replica_id, pod))
                .collect(),
            done: pods.replicas().count(|replica| replica.outcome.is_some()),
            is_own: true,
        }
    }

    fn member(&self, pods: &Pods, replica_id: ReplicaId, pod: &LivePod) -> Member {
        let placed = pods.replicas()[replica_id].placement.iter().map(|place| &place.devices);
        Member {
            pod: pods.manifest().pod_rank(replica_id),
            id: pod.serial.to_string(),
            name: pods.manifest().pod_name(replica_id),
            node: pods.node_of(replica_id),
            devices: [&pod.devices].into_iter().chain(placed).find(|all| !all.is_empty()).cloned(),
            running: pod.phase == PodPhase::Running && !pod.stopping,
            is_backup: self.is_backup(pods, replica_id),
        }
    }

    /// Whether the replica holds a backup. A pod counts as one until the pod that it replaces has gone.
    fn is_backup(&self, pods: &Pods, replica_id: ReplicaId) -> bool {
        self.switch.is_some_and(|switch| {
            switch.backup == replica_id && !pods.manifest().is_vacant(switch.relieved)
        })
    }

    /// Whether the manager is to recover from the loss of a pod. It is not once a task has partly ended,
    /// which shows that training is over. A task that has ended entirely is taken for a helper.
    fn has_manager(&self, pods: &Pods) -> bool {
        let is_ending = |(position, task): (usize, &Task)| {
            let ended = pods.replicas().count_of(position, |replica| replica.outcome.is_some());
            (1..task.replicas).contains(&ended)
        };
        !pods.is_ending()
            && self.managed.is_registered()
            && self.managed.terms().recovers
            && !pods.manifest().tasks.iter().enumerate().any(is_ending)
    }

    pub fn handle_loaded(&mut self, now: Time) {
        self.managed.handle_loaded(now);
    }

    pub fn handle_call(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &Pods,
        call: Call,
    ) -> Result<(), Refusal> {
        if pods.is_ending() && call == Call::Init {
            return Err(Refusal::Unknown);
        }
        self.managed.handle_call(cx, &self.roster(pods), call)
    }

    /// Takes in a change of the replica's pod, which was `before`.
    pub fn handle_pod(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &mut Pods,
        replica_id: ReplicaId,
        before: &LivePod,
        status: &PodStatus,
    ) {
        if !(status.phase.is_over() && self.recover_pod(cx, pods, replica_id, before, status)) {
            self.plain.handle_pod(cx, pods, replica_id, before, status);
        }
    }

    /// Returns whether the end of this pod is for the manager's recovery to deal with.
    fn recover_pod(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &mut Pods,
        replica_id: ReplicaId,
        before: &LivePod,
        status: &PodStatus,
    ) -> bool {
        if before.stopping {
            return false;
        }
        // The switch is called off at its deadline, unless another backup can be started by then.
        if self.is_backup(pods, replica_id) {
            pods.back_off(cx, BACKUP_PAUSE);
            return true;
        }
        let is_expected = self.managed.expects_end(&before.serial.to_string());
        let is_done = status.phase == PodPhase::Succeeded && !is_expected;
        if is_done && self.ends_training(pods, replica_id) {
            self.conclude(cx, pods);
        }
        if is_done || !self.has_manager(pods) {
            return false;
        }
        let ago = cx.now - status.at;
        let event = match (&status.departure, status.phase) {
            (Some(departure), _) => {
                pods.vacate(cx, replica_id);
                // To a manager, a pod that never started is as lost as one whose node has failed.
                let cause =
                    if departure.cause == Cause::Evicted { Cause::Evicted } else { Cause::Lost };
                PodEvent::departure(replica_id, &Departure { cause, ..departure.clone() }, ago)
            }
            (None, PodPhase::Gone) => PodEvent::eviction(replica_id, ago),
            (None, _) => PodEvent::failure(replica_id, status, ago),
        };
        if event.ending_rule(pods.manifest()).is_some() && !is_expected {
            return false;
        }
        self.lose(cx, pods, replica_id, before, event.finding.clone());
        // Each recovery that succeeds refills these retries, so only a pod that cannot run spends them.
        match plain::plan(cx, pods, &event.finding, event.payer, Some(replica_id)) {
            Remedy::Restart { after, .. } if after.is_zero() => {}
            Remedy::Restart { after, .. } => pods.back_off(cx, after),
            Remedy::Fail { reason } => {
                self.steer(cx, pods);
                pods.begin_ending(cx, Ending::failed(reason));
            }
        }
        true
    }

    /// Whether the success of this pod ends training. That holds for the master, and for any pod of a task
    /// that has shrunk, where waiting for the master would let a missing pod start in the freed allocation.
    fn ends_training(&self, pods: &Pods, replica_id: ReplicaId) -> bool {
        pods.manifest().pod_rank(replica_id) == 0
            || self.missing_replica_ids(pods).iter().any(|missing| missing.task == replica_id.task)
    }

    /// The replicas that training goes on without.
    fn missing_replica_ids(&self, pods: &Pods) -> Vec<ReplicaId> {
        let (manifest, missing) = (pods.manifest(), self.managed.missing());
        pods.replicas().replica_ids(|replica_id, _| {
            !manifest.is_vacant(replica_id) && missing.contains(&manifest.pod_rank(replica_id))
        })
    }

    /// Counts the missing pods as succeeded, since training has ended without them.
    fn conclude(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods) {
        if !self.managed.is_registered() {
            return;
        }
        for replica_id in self.missing_replica_ids(pods) {
            pods.stop(cx, replica_id);
            pods.set_outcome(cx, replica_id, Some(Outcome::bare(true)));
        }
        self.managed.handle_ended(cx, false);
    }

    fn lose(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &Pods,
        replica_id: ReplicaId,
        pod: &LivePod,
        finding: Finding,
    ) {
        let member = self.member(pods, replica_id, pod);
        self.managed.handle_lost(cx, &self.roster(pods), &member, finding);
    }

    pub fn handle_evicted(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &mut Pods,
        replica_ids: &[ReplicaId],
        cause: &Eviction,
    ) {
        // If no pod is left, the manager is gone too.
        if pods
            .replicas()
            .pods()
            .all(|(replica_id, pod)| pod.stopping || replica_ids.contains(&replica_id))
        {
            self.managed.handle_ended(cx, false);
        }
        if !self.has_manager(pods) {
            return self.plain.handle_evicted(cx, pods, replica_ids, cause);
        }
        for &replica_id in replica_ids {
            let pod = pods.replicas()[replica_id]
                .sound_pod()
                .filter(|_| !self.is_backup(pods, replica_id));
            if let Some(pod) = pod {
                let event = PodEvent::revocation(replica_id, &pods.node_of(replica_id), cause);
                self.lose(cx, pods, replica_id, pod, event.finding);
            }
            pods.vacate(cx, replica_id);
        }
    }

    /// Lets the recovery go on, and makes the pods agree with it.
    pub fn steer(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods) {
        self.restart_if_asked(cx, pods);
        self.provide_backup(cx, pods);
        if !pods.is_ending() && self.managed.is_registered() {
            self.managed.advance(cx, &self.roster(pods));
            self.restart_if_asked(cx, pods);
        }
        if let Some(ending) = pods.lifecycle().ending().filter(|_| self.managed.is_registered()) {
            self.managed.handle_ended(cx, ending.phase == Phase::Failed);
        }
        let evicted = self.managed.evicted(&Roster { is_own: true, ..Roster::default() });
        for replica_id in
            Vec::from_iter(evicted.filter_map(|id| pods.replicas().replica_id_of(id.parse().ok()?)))
        {
            pods.rerun(cx, replica_id);
            // The scheduler puts the next pod elsewhere, if the node has come into doubt.
            if cx.ledger.reported_faults(&pods.node_of(replica_id)).next().is_some() {
                pods.vacate(cx, replica_id);
            }
        }
        self.provide_backup(cx, pods);
        self.wake_at = self.managed.poll_timeout(cx.now);
    }

    /// Runs all pods again, if the recovery has come to that and the budget allows.
    fn restart_if_asked(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods) {
        let Some((finding, payer)) = self.managed.take_restart() else { return };
        match plain::plan(cx, pods, &finding, payer, None) {
            Remedy::Restart { after, charged } => {
                if charged {
                    self.managed.handle_charged(cx);
                }
                for replica_id in pods.replicas().used_replica_ids(|_, _| true) {
                    pods.rerun(cx, replica_id);
                }
                cx.budget.refill_pods(|_| true);
                pods.back_off(cx, after);
            }
            Remedy::Fail { reason } => _ = pods.begin_ending(cx, Ending::failed(reason)),
        }
    }

    /// Creates or removes the backup pod of a hot switch. Each task has one extra, vacant replica. The backup
    /// runs in that replica and stays there, acting as the replica that it has replaced.
    fn provide_backup(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods) {
        match (self.switch, self.managed.switched()) {
            (None, Some((id, _))) => {
                let Some(relieved) =
                    id.parse().ok().and_then(|id| pods.replicas().replica_id_of(id))
                else {
                    return;
                };
                let manifest = &mut pods.submission_mut().manifest;
                let last = ReplicaId {
                    index: manifest.tasks[relieved.task as usize].replicas,
                    ..relieved
                };
                let mut replica_ids = (0..last.index).map(|index| ReplicaId { index, ..relieved });
                let backup =
                    replica_ids.find(|&replica_id| manifest.is_vacant(replica_id)).unwrap_or(last);
                manifest.assign(backup, Some(manifest.identity(relieved).index));
                pods.set_outcome(cx, backup, None);
                self.switch = Some(Switch { backup, relieved });
            }
            (Some(Switch { backup, relieved }), Some((_, true)))
                if self.is_backup(pods, backup) =>
            {
                // The old pod keeps its rank until it has gone, which the next step waits for.
                pods.vacate(cx, relieved);
                if pods.replicas()[relieved].pod.is_some() {
                    return;
                }
                pods.submission_mut().manifest.assign(relieved, None);
            }
            (Some(Switch { backup, .. }), None) => {
                if self.is_backup(pods, backup) {
                    pods.rerun(cx, backup);
                    pods.vacate(cx, backup);
                    if pods.replicas()[backup].pod.is_some() {
                        return;
                    }
                    pods.submission_mut().manifest.assign(backup, None);
                }
                self.switch = None;
            }
            _ => return,
        }
        cx.save();
        cx.emit(Effect::Scaled);
    }
}

stored! {
    struct ManagedPods {
        "managed" => managed: Managed,
        "plain" => plain: PlainPods,
        "switch" => switch: Option<Switch>,
    } except { wake_at }
}

stored! {
    struct Switch {
        "backup" => backup: ReplicaId,
        "relieved" => relieved: ReplicaId,
    }
}
