//! The pods of a submitted job, whatever kind of work they do.
//!
//! A *replica* is one place in a task. The scheduler gives it an allocation, and a backend then runs a pod in
//! it. [`Pods`] keeps track of that, and of the job's phase. The job's work decides what the end of a pod
//! means.

mod allocations;
mod demand;
mod index_set;
mod lifecycle;
mod losses;
pub mod plugins;
mod policies;
mod replicas;

use std::time::Duration;

pub(crate) use self::demand::demands;
pub use self::demand::{Demand, gang_nodes};
pub(crate) use self::lifecycle::{Ending, Lifecycle};
pub(crate) use self::losses::{Losses, REFUSAL_PAUSE};
pub(crate) use self::policies::{DueAction, PodEvent, Timers};
pub(crate) use self::replicas::{LivePod, Outcome, Replica, Replicas};
use crate::diagnosis::Finding;
use crate::health::{Ledger, State, Subject};
use crate::model::id::PodSerial;
use crate::model::manifest::{Event, Manifest};
use crate::model::placement::{Placement, ReplicaId};
use crate::model::pod::{PodOrder, PodStatus};
use crate::model::record::{Class, Incident, Kind, Phase, PodSummary};
use crate::model::submission::Submission;
use crate::{Effect, Time, WorkContext};

#[derive(Clone, Debug)]
pub(crate) struct Pods {
    submission: Submission,
    lifecycle: Lifecycle,
    replicas: Replicas,
    timers: Timers,
    /// The serial of the last pod that was created.
    last_serial: PodSerial,
    /// Since when part of the gang has run while the rest had no allocation, and whether that has
    /// raised its event.
    split_since: Option<(Time, bool)>,
    asked: Vec<ReplicaId>,
}

/// Construction and queries.
impl Pods {
    pub fn new(submission: Submission) -> Pods {
        Pods {
            replicas: Replicas::new(submission.manifest.tasks.len()),
            submission,
            lifecycle: Lifecycle::default(),
            timers: Timers::default(),
            last_serial: PodSerial(0),
            split_since: None,
            asked: Vec::new(),
        }
    }

    pub fn submission(&self) -> &Submission {
        &self.submission
    }

    pub fn manifest(&self) -> &Manifest {
        &self.submission.manifest
    }

    pub fn lifecycle(&self) -> &Lifecycle {
        &self.lifecycle
    }

    pub fn replicas(&self) -> &Replicas {
        &self.replicas
    }

    pub fn last_serial(&self) -> PodSerial {
        self.last_serial
    }

    pub fn is_ending(&self) -> bool {
        self.lifecycle.ending().is_some()
    }

    pub fn has_pods(&self) -> bool {
        self.replicas.pods().next().is_some()
    }

    /// Whether some pod is alive that has not been told to stop.
    pub fn has_sound_pods(&self) -> bool {
        self.replicas.pods().any(|(_, pod)| !pod.stopping)
    }

    pub fn has_timers(&self) -> bool {
        self.timers.next_at().is_some()
    }

    /// The node of the replica's allocation, which is empty if it has none.
    pub fn node_of(&self, replica_id: ReplicaId) -> String {
        self.replicas[replica_id]
            .placement
            .as_ref()
            .map(|place| place.node.clone())
            .unwrap_or_default()
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        [self.timers.next_at(), self.lifecycle.restart_at(), self.split_deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    /// Whether the task's dependencies are met.
    pub fn may_start(&self, task: usize) -> bool {
        self.meets_dependencies(task, |needed| {
            self.replicas.count_of(needed, |replica| {
                replica.has_succeeded() || replica.sound_pod().is_some_and(|pod| pod.ready)
            })
        })
    }

    /// Whether the task's dependencies would be met if each task had as many pods up as `count` says.
    pub fn meets_dependencies(&self, task: usize, count: impl Fn(usize) -> u32) -> bool {
        let tasks = &self.manifest().tasks;
        let is_met = |&needed: &usize| count(needed) >= tasks[needed].min_available();
        // The ranks of a gang start together.
        match tasks[task].depends_on.as_ref().filter(|_| self.manifest().recovery.is_none()) {
            Some(on) if on.any && !on.tasks.is_empty() => on.tasks.iter().any(is_met),
            Some(on) => on.tasks.iter().all(is_met),
            None => true,
        }
    }

    /// Returns the `TaskCompleted` event of the replica's task, if `needed` of its replicas have succeeded.
    pub fn task_completion(&self, replica_id: ReplicaId, needed: u32) -> Option<PodEvent> {
        let succeeded = self.replicas.count_of(replica_id.task as usize, Replica::has_succeeded);
        let evidence =
            format!("completed the task {}", self.manifest().tasks[replica_id.task as usize].name);
        let finding = Finding::new(Kind::Exit, Class::Planned, evidence, Duration::ZERO);
        (succeeded >= needed.max(1))
            .then(|| PodEvent::new(Event::TaskCompleted, replica_id, finding))
    }

    /// The job's next incident, as a fault of the pod in this replica.
    pub fn draft_incident(
        &self,
        cx: &WorkContext<'_>,
        replica_id: ReplicaId,
        finding: Finding,
    ) -> Incident {
        let node = Some(self.node_of(replica_id)).filter(|node| !node.is_empty());
        Incident {
            rank: Some(self.manifest().ordinal(replica_id)),
            pod: Some(self.manifest().pod_name(replica_id)),
            gpus: self.gpus_of(replica_id),
            ..cx.journal.draft(cx.now, finding, node)
        }
    }

    pub fn gpus_of(&self, replica_id: ReplicaId) -> u32 {
        self.manifest().tasks[replica_id.task as usize].pod.resources.accelerators()
    }

    /// How users are shown a replica that has a pod or a result.
    pub fn describe(&self, replica_id: ReplicaId) -> Option<PodSummary> {
        let Replica { pod, outcome, placement, .. } = &self.replicas[replica_id];
        let (pod, outcome, place) = (pod.as_ref(), outcome.as_ref(), placement.as_ref());
        Some(PodSummary {
            name: self.manifest().pod_name(replica_id),
            task: self.manifest().tasks[replica_id.task as usize].name.clone(),
            running_at_ms: None,
            ready_at_ms: None,
            task_position: replica_id.task,
            index: replica_id.index,
            phase: self.replicas[replica_id].phase()?,
            node: outcome.map(|outcome| &outcome.node).or(place.map(|place| &place.node))?.clone(),
            devices: place.map(|place| place.devices.clone()).unwrap_or_default(),
            ready: pod.is_some_and(|pod| pod.ready),
            restarts: outcome.map(|o| o.restarts).or(pod.map(|pod| pod.restarts))?,
            pid: pod.and_then(|pod| pod.pid),
            exit_code: outcome.and_then(|outcome| outcome.exit_code),
        })
    }

    pub fn check_invariants(&self) {
        let phase = self.lifecycle.phase();
        let is_active = matches!(phase, Phase::Pending | Phase::Running | Phase::Restarting);
        debug_assert_eq!(is_active, !self.is_ending(), "{phase} does not fit");
        debug_assert!(is_active || (!self.has_timers() && self.asked.is_empty()));
        debug_assert!(!(phase.has_ended() && self.has_pods()));
        debug_assert!(
            self.asked.iter().all(|&replica_id| self.replicas[replica_id].wants_allocation())
        );
        debug_assert!(
            self.replicas.pods().all(|(replica_id, pod)| {
                let has_allocation = self.replicas[replica_id].placement.is_some();
                has_allocation && pod.serial <= self.last_serial && (is_active || pod.stopping)
            }),
            "a pod has no allocation, or outlives the job: {:?}",
            self.replicas
        );
    }
}

/// The life of a pod.
impl Pods {
    /// The replicas that have an allocation and need a pod. Gives up allocations that cannot be used.
    pub fn vacant_replica_ids(
        &mut self,
        cx: &WorkContext<'_>,
        demands: &[Demand],
    ) -> Vec<ReplicaId> {
        let is_idle = |replica: &Replica| {
            replica.placement.is_some() && replica.pod.is_none() && replica.outcome.is_none()
        };
        let unusable = self.replicas.replica_ids(|replica_id, replica| {
            let is_surplus = replica_id.index >= demands[replica_id.task as usize].pods_max
                || self.manifest().is_vacant(replica_id);
            let is_bad =
                || replica.placement.iter().any(|place| is_out_of_use(cx.now, cx.ledger, place));
            is_idle(replica) && (is_surplus || is_bad())
        });
        unusable.into_iter().for_each(|replica_id| self.replicas.entry(replica_id).vacate = true);
        self.replicas.replica_ids(|_, replica| is_idle(replica) && !replica.vacate)
    }

    /// Creates a pod in each replica. Returns their `PodPending` events.
    pub fn create(&mut self, cx: &mut WorkContext<'_>, replica_ids: &[ReplicaId]) -> Vec<PodEvent> {
        let attempt = cx.journal.attempts().saturating_sub(1);
        let batch = PodSerial(self.last_serial.0 + 1);
        let mut events = Vec::new();
        for &replica_id in replica_ids {
            let replica = self.replicas.entry(replica_id);
            let Some(placement) = replica.placement.clone() else { continue };
            self.last_serial.0 += 1;
            let serial = self.last_serial;
            replica.pod = Some(LivePod { serial, attempt, batch, ..LivePod::default() });
            tracing::debug!(%serial, ?replica_id, node = placement.node, "creating a pod");
            cx.save();
            cx.emit(Effect::Create(PodOrder { serial, replica_id, placement, attempt }));
            let finding =
                Finding::new(Kind::Hang, Class::User, "did not start".into(), Duration::ZERO);
            events.push(PodEvent::new(Event::PodPending, replica_id, finding));
        }
        events
    }

    /// Takes in a status of the replica's pod. Returns whether the pod has changed.
    pub fn observe(
        &mut self,
        cx: &mut WorkContext<'_>,
        replica_id: ReplicaId,
        before: &LivePod,
        status: &PodStatus,
    ) -> bool {
        let replica = self.replicas.entry(replica_id);
        if let Some((placement, node)) = replica.placement.as_mut().zip(status.node.as_ref())
            && placement.node != *node
        {
            placement.node.clone_from(node);
            cx.emit(Effect::Moved(replica_id, placement.clone()));
            cx.save();
        }
        let pod = LivePod {
            phase: status.phase,
            ready: status.ready,
            restarts: status.restarts,
            pid: status.pid,
            waiting: status.waiting.clone(),
            leaving: status.departure.is_some(),
            devices: status.devices.clone(),
            ..before.clone()
        };
        if pod == *before {
            return false;
        }
        replica.pod = (!status.phase.is_over()).then_some(pod);
        if status.phase != before.phase && !before.stopping {
            self.timers.cancel_for(replica_id, status.phase);
        }
        cx.save();
        true
    }

    /// Tells the replica's pod to stop. Returns false if it has no pod, or the pod was stopping already.
    pub fn stop(&mut self, cx: &mut WorkContext<'_>, replica_id: ReplicaId) -> bool {
        let pod = self.replicas.get_mut(replica_id).and_then(|replica| replica.pod.as_mut());
        let Some(pod) = pod.filter(|pod| !pod.stopping) else { return false };
        pod.stopping = true;
        let serial = pod.serial;
        tracing::debug!(%serial, ?replica_id, "stopping a pod");
        cx.save();
        // A service first takes the pod's routes away, and deletes it later.
        if self.manifest().service.is_none() {
            cx.emit(Effect::Delete { serial });
        }
        true
    }

    /// Stops the replica's pod, and then gives its allocation back.
    pub fn vacate(&mut self, cx: &mut WorkContext<'_>, replica_id: ReplicaId) -> bool {
        if let Some(replica) = self.replicas.get_mut(replica_id) {
            replica.vacate = replica.placement.is_some();
        }
        self.stop(cx, replica_id)
    }

    /// Stops the replica's pod and forgets what the replica has done, so that it runs again.
    pub fn rerun(&mut self, cx: &mut WorkContext<'_>, replica_id: ReplicaId) -> bool {
        self.set_outcome(cx, replica_id, None);
        self.replicas.entry(replica_id).pod.iter_mut().for_each(|pod| pod.void = true);
        self.stop(cx, replica_id)
    }

    /// Marks the replica's pod as fenced, since its agent has been given up for lost. Returns the pod's
    /// serial.
    pub fn fence(&mut self, replica_id: ReplicaId) -> Option<PodSerial> {
        let pod = self.replicas.get_mut(replica_id)?.pod.as_mut()?;
        pod.fenced = true;
        Some(pod.serial)
    }

    pub fn set_outcome(
        &mut self,
        cx: &mut WorkContext<'_>,
        replica_id: ReplicaId,
        outcome: Option<Outcome>,
    ) {
        if self.replicas.reset(replica_id) {
            cx.emit(Effect::PodReset(replica_id));
        }
        self.replicas.entry(replica_id).outcome = outcome;
        cx.save();
    }

    /// Turns the replicas that hold nothing but a result into records, so that they cost nothing more.
    pub fn archive_finished(&mut self, cx: &mut WorkContext<'_>) {
        let finished = self.replicas.replica_ids(|_, replica| {
            replica.outcome.is_some() && replica.pod.is_none() && replica.placement.is_none()
        });
        for replica_id in finished {
            self.describe(replica_id).into_iter().for_each(|pod| cx.emit(Effect::PodFinished(pod)));
            if self.replicas[replica_id].has_succeeded() {
                cx.budget.refill_pods(|other| other == replica_id);
            }
            self.replicas.finish(replica_id);
            cx.save();
        }
    }
}

/// The job as a whole.
impl Pods {
    pub fn submission_mut(&mut self) -> &mut Submission {
        &mut self.submission
    }

    pub fn timers_mut(&mut self) -> &mut Timers {
        &mut self.timers
    }

    /// Ends a back-off that is over. Returns the event of a gang that has been split for too long.
    pub fn handle_timeout(&mut self, now: Time) -> Option<PodEvent> {
        self.lifecycle.handle_timeout(now);
        self.take_split(now)
    }

    pub fn set_running(&mut self, cx: &mut WorkContext<'_>, is_running: bool) {
        if self.lifecycle.set_running(is_running) {
            cx.save();
        }
    }

    /// Creates no pod until `after` has passed, and all that were told to stop have gone.
    pub fn back_off(&mut self, cx: &mut WorkContext<'_>, after: Duration) {
        self.lifecycle.begin_restart(cx.now, after);
        cx.save();
    }

    /// Ends a restart once the back-off is over and the old pods have gone. Returns whether it has ended.
    pub fn end_restart(&mut self, cx: &mut WorkContext<'_>) -> bool {
        let must_wait = self.lifecycle.restart_at().is_some()
            || self.replicas.pods().any(|(_, pod)| pod.stopping);
        if !must_wait {
            self.lifecycle.end_restart();
            cx.save();
        }
        !must_wait
    }

    /// Stops the pods that are alive, and keeps the results of the rest. Returns false if the job has
    /// another ending already.
    pub fn begin_ending(&mut self, cx: &mut WorkContext<'_>, mut ending: Ending) -> bool {
        self.submission.blank(&mut ending.reason);
        let phase = ending.phase;
        if !self.lifecycle.begin_ending(ending) {
            return false;
        }
        tracing::info!(until = %phase, "stopping all pods");
        if phase == Phase::Aborted {
            cx.journal.suspend(cx.now);
        }
        self.timers.cancel(|_| true);
        for replica_id in self.replicas.replica_ids(|_, replica| replica.pod.is_some()) {
            self.stop(cx, replica_id);
        }
        cx.save();
        true
    }

    /// Returns the phase in which the job has ended, if its last pod has just gone.
    pub fn finish(&mut self) -> Option<Phase> {
        if self.has_pods() { None } else { self.lifecycle.finish() }
    }

    pub fn resume(&mut self, cx: &mut WorkContext<'_>) {
        self.lifecycle.resume();
        cx.save();
    }
}

/// Whether an allocation that was kept over a restart has since been taken out of use.
fn is_out_of_use(now: Time, ledger: &Ledger, place: &Placement) -> bool {
    let health = ledger.get(&Subject::node(&place.node));
    health.is_some_and(|health| health.state(now) == State::Quarantined)
        || ledger.bad_devices(&place.node).any(|device| place.devices.contains(device))
}

stored! {
    struct Pods {
        "submission" => submission: Submission,
        "lifecycle" => lifecycle: Lifecycle,
        "replicas" => replicas: Replicas,
        "timers" => timers: Timers,
        "last_serial" => last_serial: PodSerial,
        "split_since" => split_since: Option<(Time, bool)>,
    } except { asked }
}
