//! A gang or a batch whose nodes are the pods of a submitted job.
//!
//! Each pod holds an agent, and outlives its ranks. A policy that ends the job takes precedence over the
//! gang's recovery, and that recovery replaces the policies that restart.

use std::time::Duration;

use super::batch::Backlog;
use super::gang::{Gang, StandDown};
use super::stand_in::StandIn;
use crate::budget::{Achievement, Payer, Remedy};
use crate::diagnosis::{Finding, diagnose_pod};
use crate::health::reported::ReportedFault;
use crate::model::id::PodSerial;
use crate::model::manifest::{Event, Manifest};
use crate::model::placement::ReplicaId;
use crate::model::pod::{
    Cause, Departure, Eviction, Failure, PodPhase, PodStatus, Removal, launcher_id,
};
use crate::model::record::{Action, Class, Incident, Kind, Phase};
use crate::model::spec::{JobSpec, Owner};
use crate::model::submission::Submission;
use crate::pods::{
    Demand, DueAction, Ending, LivePod, Losses, Outcome, PodEvent, Pods, REFUSAL_PAUSE, gang_nodes,
};
use crate::{Effect, Signal, Time, WorkContext};

/// How a launcher exits when it finds that the ranks' command cannot run.
const BAD_INPUT: i32 = 2;

#[derive(Clone, Debug)]
pub(crate) struct GangPods {
    gang: Gang,
    /// The number of the last incident that has been matched against the policies.
    incidents_seen: u32,
    losses: Losses,
    stand_in: StandIn,
    /// When the nodes that the gang avoids were last looked at.
    reviewed_at: Time,
}

/// A pod that stands in for a gang's only one is as essential as that.
pub(crate) fn demands(manifest: &Manifest) -> Vec<Demand> {
    let mut demands = crate::pods::demands(manifest);
    for (replica_id, _) in &manifest.stand_ins {
        let demand = &mut demands[replica_id.task as usize];
        (demand.essential, demand.replicas) = (demand.pods_max, demand.pods_max);
    }
    demands
}

pub(crate) fn replica_id_of_launcher(pods: &Pods, launcher: &str) -> Option<ReplicaId> {
    pods.replicas()
        .pods()
        .find(|(_, pod)| launcher_id(pod.serial) == launcher)
        .map(|(replica_id, _)| replica_id)
}

impl GangPods {
    pub fn new(submission: &Submission) -> GangPods {
        let manifest = &submission.manifest;
        let spec = JobSpec {
            uid: submission.uid.clone(),
            name: manifest.name.clone(),
            command: Vec::new(),
            run_id: submission.uid.to_string(),
            key: submission.key.clone(),
            nodes: gang_nodes(manifest),
            ranks_per_node: 1,
            policy: manifest.retry_policy().into_owned(),
        };
        let owner = Owner { user: Some(submission.user.clone()), ..Owner::default() };
        let gang = Gang::new(spec, submission.at, 0).with_owner(owner).held();
        let gang = manifest.batch.iter().map(Backlog::of).fold(gang, Gang::with_backlog);
        GangPods {
            gang,
            incidents_seen: 0,
            losses: Losses::default(),
            stand_in: StandIn::default(),
            reviewed_at: Time::default(),
        }
    }

    pub fn poll_timeout(&self, pods: &Pods) -> Option<Time> {
        // A job that waits for another node may have no pod, and must still see the release of the one that it has left.
        let is_waiting = !self.gang.avoided().is_empty() && !pods.is_ending();
        match pods.has_pods() {
            true => self.gang.poll_timeout(),
            false => is_waiting.then(|| self.reviewed_at + Duration::from_secs(1)),
        }
    }

    pub fn handle_timeout(&mut self, cx: &mut WorkContext<'_>) {
        self.reviewed_at = cx.now;
        self.gang.review_avoidance(cx);
        self.gang.handle_timeout(cx);
    }

    pub fn gang(&self) -> &Gang {
        &self.gang
    }

    pub fn gang_mut(&mut self) -> &mut Gang {
        &mut self.gang
    }

    /// The phase that users are shown. While its pods run, that is the gang's.
    pub fn phase(&self, pods: &Pods) -> Phase {
        match (pods.lifecycle().phase(), self.gang.phase()) {
            (Phase::Pending | Phase::Running, Phase::Pending) => Phase::Pending,
            // A gang that is about to fail reports `Aborting`, which for a submitted job means a suspension.
            (Phase::Pending | Phase::Running, Phase::Aborting) if pods.has_pods() => {
                Phase::Terminating
            }
            (Phase::Pending | Phase::Running, of_gang) if pods.has_pods() => of_gang,
            (of_job, _) => of_job,
        }
    }

    pub fn removal(&self, pod: &LivePod) -> Removal {
        // A short job can be over before a kubelet has said that its pod runs.
        let has_agent = || {
            pod.phase == PodPhase::Running
                || self.gang.launchers().contains(&launcher_id(pod.serial))
        };
        match pod.fenced {
            true => Removal::Fence,
            false if self.gang.phase().has_ended() && has_agent() => Removal::Await,
            false => Removal::Stop,
        }
    }

    pub fn begin_ending(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods, ending: Ending) {
        let phase = ending.phase;
        if !pods.begin_ending(cx, ending) {
            return;
        }
        match phase {
            Phase::Aborted => self.gang.handle_stand_down(cx, StandDown::Aborted),
            // Only a job that somebody may want to go on with is worth a checkpoint.
            Phase::Completed => self.gang.handle_interrupt(cx, Signal::KILL),
            _ => self.gang.handle_interrupt(cx, Signal::TERM),
        }
    }

    /// Call this when the job's last pod has gone.
    pub fn handle_ended(&mut self, cx: &mut WorkContext<'_>, phase: Phase) {
        if phase.is_final() { self.gang.handle_abandoned(cx) } else { self.gang.handle_paused(cx) }
    }

    pub fn handle_suspended(&mut self, cx: &mut WorkContext<'_>, reason: String) {
        self.gang.handle_stand_down(cx, StandDown::Suspended(reason));
    }

    pub fn handle_scaled(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods) {
        if pods.manifest().replicas() != 1 {
            pods.submission_mut().manifest.stand_ins.clear();
        }
        if pods.manifest().replicas() == 0 {
            self.handle_suspended(cx, "scaled to no replicas".into());
        }
        self.gang.handle_resized(cx, gang_nodes(pods.manifest()));
    }

    pub fn handle_evicted(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &mut Pods,
        replica_ids: &[ReplicaId],
        cause: &Eviction,
    ) {
        let Some(event) = pods.revoke(cx, replica_ids, cause) else { return };
        if !pods.has_sound_pods() {
            pods.back_off(cx, Duration::ZERO);
            self.gang.handle_stand_down(cx, StandDown::Preempted(event.finding.evidence.clone()));
        }
        self.handle_event(cx, pods, event);
    }

    /// A monitor has reported a new fault of `node`.
    pub fn handle_reported(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &Pods,
        node: &str,
        fault: &ReportedFault,
        evidence: &str,
    ) {
        let is_hit = pods.replicas().active().any(|(replica_id, replica)| {
            let Some(place) = replica.placement.as_ref().filter(|place| place.node == node) else {
                return false;
            };
            // A pod whose devices have no names may be using any of the node's.
            let task = &pods.manifest().tasks[replica_id.task as usize];
            let may_use_any = place.devices.is_empty() && task.pod.resources.accelerators() > 0;
            fault.device.as_ref().is_none_or(|device| may_use_any || place.devices.contains(device))
        });
        if is_hit && fault.level.stops_work() {
            self.gang.handle_broken(cx, node, fault.device.as_ref(), evidence);
        } else if is_hit {
            self.gang.handle_sick(cx, node, evidence);
        }
    }

    pub fn handle_event(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods, event: PodEvent) {
        let Some(rule) = event.ending_rule(pods.manifest()).filter(|_| !pods.is_ending()) else {
            return;
        };
        let due = event.due(cx.now, rule.action, rule.timeout, None);
        if rule.timeout.is_some() {
            pods.timers_mut().add(due);
            cx.save();
        } else {
            self.act(cx, pods, &due);
        }
    }

    /// Carries out the action of a policy.
    pub fn act(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods, due: &DueAction) {
        if let Some(ending) = due.ending(pods.manifest()) {
            self.begin_ending(cx, pods, ending);
        }
    }

    /// Takes in what has happened to the ranks.
    pub fn follow_gang(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods) {
        self.raise_incidents(cx, pods);
        self.fence_silent(cx, pods);
        if pods.is_ending() {
            return;
        }
        // The ranks have recovered, which cancels delayed actions just as a pod that runs again does.
        if self.gang.is_up() && pods.timers_mut().cancel(|due| due.event == Event::PodFailed) {
            cx.save();
        }
        self.count_successes(cx, pods);
        match self.gang.phase() {
            Phase::Completed => self.begin_ending(cx, pods, Ending::COMPLETED),
            Phase::Failed | Phase::Aborted => {
                let ending = Ending::new(Phase::Failed, self.gang.reason());
                self.begin_ending(cx, pods, ending)
            }
            _ => {
                let kept = self.stand_in.review(cx, pods, &self.gang);
                for (launcher, objection) in self.gang.drop_unfit_launchers(cx, kept.as_deref()) {
                    if let Some(replica_id) = replica_id_of_launcher(pods, &launcher) {
                        self.move_pod(cx, pods, replica_id, objection);
                    }
                }
            }
        }
    }

    /// Lets the ranks start only when all the pods that were created for them have joined, so that each pod
    /// gets its own ranks.
    pub fn steer_gang(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods) {
        let (joined, manifest) = (self.gang.launchers(), pods.manifest());
        let have_joined: Vec<bool> = (pods.replicas().pods())
            .filter(|&(replica_id, _)| {
                manifest.identity(replica_id).index
                    < manifest.tasks[replica_id.task as usize].replicas
            })
            .map(|(_, pod)| !pod.stopping && joined.contains(&launcher_id(pod.serial)))
            .collect();
        let has_tasks = pods.manifest().batch.is_some();
        let is_gathered =
            have_joined.contains(&true) && (has_tasks || !have_joined.contains(&false));
        if is_gathered && !pods.is_ending() && pods.lifecycle().phase() != Phase::Restarting {
            self.gang.handle_gathered(cx);
        } else if !self.gang.has_begun() {
            self.gang.handle_stand_down(cx, StandDown::Aborted);
        }
        self.incidents_seen = cx.journal.last_number();
        // A batch may have ended just now, having found that nothing was left to do.
        if !pods.is_ending() && self.gang.phase().has_ended() {
            self.follow_gang(cx, pods);
        }
    }

    /// Raises `PodFailed` for each new fault of a rank, since that is how the policies see it.
    fn raise_incidents(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods) {
        let seen = std::mem::replace(&mut self.incidents_seen, cx.journal.last_number());
        let event_of = |incident: &Incident| {
            let replica_id = replica_id_of_launcher(pods, self.gang.launcher_of(incident.rank?)?)?;
            let finding = Finding::new(
                incident.kind,
                incident.class,
                incident.evidence.clone(),
                Duration::ZERO,
            );
            let exit_codes = Vec::from_iter(incident.exit_code);
            Some(PodEvent { exit_codes, ..PodEvent::new(Event::PodFailed, replica_id, finding) })
        };
        let faults =
            cx.journal.after(seen).filter(|i| !matches!(i.class, Class::Planned | Class::Watch));
        for event in Vec::from_iter(faults.filter_map(event_of)) {
            self.handle_event(cx, pods, event);
        }
    }

    /// Fences the pods whose agents' leases have expired.
    fn fence_silent(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods) {
        for launcher in self.gang.take_silent_launchers() {
            let Some(replica_id) = replica_id_of_launcher(pods, &launcher) else { continue };
            let Some(serial) = pods.fence(replica_id) else { continue };
            self.gang.handle_launcher_fenced(launcher);
            // A pod that was already stopping is deleted again, this time without a wait.
            if !self.move_pod(cx, pods, replica_id, "its agent fell silent".into()) {
                cx.save();
                cx.emit(Effect::Delete { serial });
            }
        }
    }

    /// Replaces a pod whose node cannot be used. Returns false if it was stopping already.
    fn move_pod(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &mut Pods,
        replica_id: ReplicaId,
        evidence: String,
    ) -> bool {
        let serial =
            pods.replicas()[replica_id].pod.as_ref().map_or(PodSerial(0), |pod| pod.serial);
        let has_stopped = pods.vacate(cx, replica_id);
        if has_stopped {
            let payer = self.losses.note(cx.now, pods, serial, Payer::Nodes);
            self.replace(cx, pods, replica_id, &evidence, payer);
        }
        has_stopped
    }

    /// Updates the replicas' results. A replica has succeeded while all its ranks have, which a restart
    /// undoes.
    fn count_successes(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods) {
        let finished = self.gang.finished_launchers();
        let is_finished = |serial| finished.contains(&launcher_id(serial));
        let changed = pods.replicas().replica_ids(|_, replica| {
            match (&replica.outcome, replica.sound_pod()) {
                (Some(outcome), _) => !is_finished(outcome.serial),
                (None, pod) => pod.is_some_and(|pod| is_finished(pod.serial)),
            }
        });
        for replica_id in changed {
            let replica = &pods.replicas()[replica_id];
            let pod = replica.pod.as_ref().filter(|_| replica.outcome.is_none());
            let outcome = pod.map(|pod| Outcome {
                serial: pod.serial,
                exit_code: Some(0),
                node: pods.node_of(replica_id),
                ..Outcome::bare(true)
            });
            let has_succeeded = outcome.is_some();
            pods.set_outcome(cx, replica_id, outcome);
            if has_succeeded {
                self.check_task(cx, pods, replica_id);
            }
        }
    }

    /// Raises `TaskCompleted` if all replicas of the replica's task that have had ranks have succeeded.
    pub fn check_task(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods, replica_id: ReplicaId) {
        let assigned = self.gang.assigned_launchers();
        let members = pods.replicas().count_of(replica_id.task as usize, |replica| {
            let has_ranks = |pod: &LivePod| assigned.contains(&launcher_id(pod.serial));
            replica.outcome.is_some() || replica.pod.as_ref().is_some_and(has_ranks)
        });
        if let Some(event) = pods.task_completion(replica_id, members) {
            self.handle_event(cx, pods, event);
        }
    }

    /// Takes in a change of the replica's pod, which was `before`. The gang reports on the pod's ranks.
    pub fn handle_pod(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &mut Pods,
        replica_id: ReplicaId,
        before: &LivePod,
        status: &PodStatus,
    ) {
        if !status.phase.is_over() {
            return;
        }
        // A launcher exits 0 only when it is told that the job has completed. So if the job is not ending, an
        // earlier server saw it complete but could not record that.
        let has_succeeded = status.phase == PodPhase::Succeeded;
        if has_succeeded && !before.stopping && !pods.is_ending() {
            self.begin_ending(cx, pods, Ending::COMPLETED);
        }
        self.gang.handle_launcher_gone(cx, &launcher_id(before.serial));
        if has_succeeded || before.stopping || self.gang.phase().has_ended() {
            return;
        }
        if let Some(departure) = &status.departure {
            return self.handle_departure(cx, pods, replica_id, before, departure);
        }
        // An init container, a deadline or a command that cannot run is no fault of the node.
        let is_unstarted = status.pid.is_none() && status.node.is_none();
        let is_own = |f: &&Failure| f.end.code() == BAD_INPUT || f.reason.is_some() || is_unstarted;
        let failure = status.failures.first().filter(|_| status.phase == PodPhase::Failed);
        if let Some(failure) = failure.filter(is_own) {
            let mut event = PodEvent::failure(replica_id, status, Duration::ZERO);
            let error = failure.stderr.lines().find_map(|line| line.strip_prefix("error: "));
            if let Some(error) = error.filter(|_| failure.end.code() == BAD_INPUT) {
                event.finding.evidence = error.to_owned();
            }
            return self.fail_pod(cx, pods, event);
        }
        pods.vacate(cx, replica_id);
        // A cgroup may kill all its processes at once, which to the gang was the loss of a node.
        let finding = diagnose_pod(status, Duration::ZERO);
        if finding.kind == Kind::Oom {
            let payer = self.losses.note(cx.now, pods, before.serial, Payer::Job);
            let remedy = self.replace(cx, pods, replica_id, &finding.evidence, payer);
            record_pod_fault(cx, pods, replica_id, finding, &remedy);
        } else {
            let payer = self.losses.note(cx.now, pods, before.serial, Payer::Nodes);
            self.handle_event(cx, pods, PodEvent::eviction(replica_id, Duration::ZERO));
            self.replace(cx, pods, replica_id, &finding.evidence, payer);
        }
    }

    fn handle_departure(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &mut Pods,
        replica_id: ReplicaId,
        pod: &LivePod,
        departure: &Departure,
    ) {
        let mut event = PodEvent::departure(replica_id, departure, Duration::ZERO);
        // Where ranks run from the same template, a spare that does not start is its node's fault.
        if departure.cause == Cause::Stuck && self.gang.is_up() {
            (event.finding.kind, event.finding.class) = (Kind::Node, Class::Transient);
            event.payer = Payer::Nodes;
        }
        event.payer = self.losses.note(cx.now, pods, pod.serial, event.payer);
        let rolled_back = pods.rolled_back_with(replica_id, pod, departure.cause);
        if !departure.cause.is_before_start() {
            self.handle_event(cx, pods, event.clone());
        }
        for replica_id in rolled_back.into_iter().chain([replica_id]) {
            pods.vacate(cx, replica_id);
        }
        let remedy = self.replace(cx, pods, replica_id, &event.finding.evidence, event.payer);
        if departure.cause.is_before_start() {
            record_pod_fault(cx, pods, replica_id, event.finding, &remedy);
        }
        if departure.cause == Cause::Refused {
            pods.back_off(cx, REFUSAL_PAUSE);
        }
    }

    /// Handles a pod failure that no strategy can recover from. Unless a policy matches, the job fails.
    fn fail_pod(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods, event: PodEvent) {
        let has_policy = event.rule(pods.manifest()).is_some();
        self.handle_event(cx, pods, event.clone());
        if pods.is_ending() {
            return;
        }
        let PodEvent { replica_id, finding, .. } = event;
        let policy = &self.gang.spec().policy;
        // The pod backs off in the same way as ranks that crash.
        let plan = || cx.budget.plan(policy, &finding, &Achievement::default(), Payer::Job);
        if let Some(remedy @ Remedy::Restart { after, .. }) = has_policy.then(plan) {
            record_pod_fault(cx, pods, replica_id, finding, &remedy);
            pods.back_off(cx, after);
        } else {
            let reason = format!("{}: {}", pods.manifest().pod_name(replica_id), finding.evidence);
            self.begin_ending(cx, pods, Ending::failed(reason));
        }
    }

    /// Asks the budget for a new pod for the replica, and fails the job if that is refused.
    fn replace(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &mut Pods,
        replica_id: ReplicaId,
        evidence: &str,
        payer: Payer,
    ) -> Remedy {
        let policy = &self.gang.spec().policy;
        let remedy = match payer {
            Payer::Nodes => cx.budget.replace_pod(policy, self.gang.has_lasted()),
            payer => cx.budget.pay(policy, payer),
        };
        cx.save();
        if let Remedy::Fail { reason } = &remedy {
            if payer == Payer::Job {
                self.gang.handle_out_of_retries(cx);
            }
            let reason = format!("{reason}; {}: {evidence}", pods.manifest().pod_name(replica_id));
            self.begin_ending(cx, pods, Ending::failed(reason));
        }
        remedy
    }
}

/// Records a pod's fault that the gang has not diagnosed itself, with its remedy.
fn record_pod_fault(
    cx: &mut WorkContext<'_>,
    pods: &Pods,
    replica_id: ReplicaId,
    finding: Finding,
    remedy: &Remedy,
) {
    let evidence = format!("{}: {}", pods.manifest().pod_name(replica_id), finding.evidence);
    let (action, charged) = match *remedy {
        Remedy::Restart { charged, .. } => (Action::Restart, charged),
        Remedy::Fail { .. } => (Action::Fail, false),
    };
    cx.record_incident(Finding { evidence, ..finding }, pods.node_of(replica_id), action, charged);
}

stored! {
    struct GangPods {
        "gang" => gang: Gang,
        "incidents_seen" => incidents_seen: u32,
        "losses" => losses: Losses,
        #[serde(default)] "stand_in" => stand_in: StandIn,
    } except { reviewed_at }
}
