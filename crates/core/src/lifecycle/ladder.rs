//! Joins the lifecycle to the gang of a job that uses the recovery ladder.
//!
//! Each pod is then a node of the gang, and outlives its ranks. A policy that ends the job comes
//! before the ladder, and the ladder stands in for those that restart.

use std::time::Duration;

use super::demand::demands;
use super::policies::Occasion;
use super::replicas::{LivePod, Outcome};
use super::{Effect, Lifecycle};
use crate::batch::{Backlog, Batch};
use crate::diagnosis::{Finding, diagnose_pod};
use crate::manifest::{Event, Manifest};
use crate::placement::Slot;
use crate::planner::{Payer, Remedy};
use crate::pod::{Failure, PodPhase, PodStatus};
use crate::record::{Action, Class, Incident, Kind, Phase};
use crate::spec::{CLAIMS_PER_ROLE, JobSpec, Nodes, Owner};
use crate::{Context, Job, Signal, Time, job};

/// How a launcher exits when it finds that the ranks' command cannot run.
const BAD_INPUT: i32 = 2;

/// What the launcher in a pod calls itself.
pub fn launcher_id(serial: u32) -> String {
    format!("pod-{serial}")
}

/// The arguments of the `remuster run` that makes a pod a node of its job's gang. `pod` is the
/// job's UID, a slash and the launcher's id.
pub fn launcher_arguments(manifest: &Manifest, slot: Slot, pod: &str, node: &str) -> Vec<String> {
    let (task, recovery) =
        (&manifest.tasks[slot.task as usize], manifest.recovery.clone().unwrap_or_default());
    let mut arguments = vec![
        "run".to_owned(),
        format!("--pod={pod}"),
        format!("--node-name={node}"),
        format!("--role={}", task.name),
        format!("--shutdown-timeout={}ms", recovery.policy.grace.as_millis()),
    ];
    // Otherwise a torchrun that is taken over may say how many.
    arguments.extend((task.processes > 1).then(|| format!("--nproc-per-node={}", task.processes)));
    arguments.extend(manifest.batch.as_ref().map(|_| "--tasks".into()));
    let claim = manifest.role(slot.task) * CLAIMS_PER_ROLE + slot.index;
    arguments.extend((slot.index < task.replicas).then(|| format!("--node-rank={claim}")));
    arguments.extend((!recovery.warm).then(|| "--no-warm".into()));
    arguments.extend(recovery.probes.iter().map(|probe| format!("--probe={probe}")));
    arguments
}

/// The pods of a job that uses the ladder, as its gang sees them.
pub fn gang_nodes(manifest: &Manifest) -> Nodes {
    let demands = demands(manifest);
    let mut roles = vec![0; demands.len()];
    (0..).zip(&demands).for_each(|(task, d)| roles[manifest.role(task) as usize] = d.essential);
    let (min, max) = (roles.iter().sum::<u32>().max(1), manifest.replicas().max(1));
    roles.truncate(if roles.len() > 1 { roles.len() } else { 0 });
    // The wait for nodes is the scheduler's to bound.
    let nodes = Nodes { join_timeout: Duration::MAX, roles, ..Nodes::new(min, max, None) };
    let lease = manifest.recovery.as_ref().and_then(|recovery| recovery.lease);
    Nodes { lease: lease.unwrap_or(nodes.lease), ..nodes }
}

impl Lifecycle {
    /// Returns the attempt that a new pod belongs to.
    pub(super) fn begin_attempt(&mut self, now: Time) -> u32 {
        let (submission, manifest) = (&self.submission, self.manifest());
        let Some(recovery) = &manifest.recovery else {
            return self.records.begin_attempt(now, manifest.replicas());
        };
        if self.gang.is_none() {
            let spec = JobSpec {
                uid: submission.uid.clone(),
                name: manifest.name.clone(),
                command: Vec::new(),
                run_id: submission.uid.clone(),
                key: submission.key.clone(),
                nodes: gang_nodes(self.manifest()),
                ranks_per_node: 1,
                policy: recovery.policy.clone(),
            };
            let owner = Owner { user: Some(submission.user.clone()), ..Owner::default() };
            let gang = Job::new(spec, now).with_owner(owner);
            self.gang = Some(Box::new(self.backlog().into_iter().fold(gang, Job::with_backlog)));
        }
        self.gang.as_ref().map_or(0, |gang| gang.attempts().saturating_sub(1))
    }

    /// As it is before any task has run.
    pub(super) fn backlog(&self) -> Option<Backlog> {
        self.manifest().batch.as_ref().map(Batch::backlog)
    }

    /// How many of the task's replicas have had ranks in this epoch, if the job has a gang.
    pub(super) fn members_of(&self, task: u32) -> Option<u32> {
        let seated = self.gang.as_ref()?.seated_launchers();
        let members = self.replicas.of_task(task as usize).filter(|replica| {
            let has_seat = |pod: &LivePod| seated.contains(&launcher_id(pod.serial));
            replica.outcome.is_some() || replica.pod.as_ref().is_some_and(has_seat)
        });
        Some(members.count() as u32)
    }

    pub(super) fn resize_gang(&mut self, cx: &mut Context<'_>) {
        let nodes = gang_nodes(self.manifest());
        if self.manifest().replicas() == 0 {
            self.stand_down(cx, Some("scaled to no replicas".into()));
        }
        self.gang.iter_mut().for_each(|gang| gang.handle_resized(cx, nodes.clone()));
    }

    pub(super) fn stand_down(&mut self, cx: &mut Context<'_>, why: Option<String>) {
        self.gang.iter_mut().for_each(|gang| gang.handle_stand_down(cx, why.clone()));
    }

    pub(super) fn stop_gang(&mut self, cx: &mut Context<'_>, ending: Phase) {
        // Only a job that somebody may want to go on with is worth a checkpoint.
        let signal = if ending == Phase::Completed { Signal::KILL } else { Signal::TERM };
        match &mut self.gang {
            Some(gang) if ending != Phase::Aborted => gang.handle_interrupt(cx, signal),
            _ => self.stand_down(cx, None),
        }
    }

    pub(super) fn close_gang(&mut self, cx: &mut Context<'_>) {
        if self.is_final() {
            self.gang.iter_mut().for_each(|gang| gang.handle_abandoned(cx));
            self.relay();
        }
    }

    /// Passes on the gang's effects, and returns the incidents among them that are new.
    fn relay(&mut self) -> Vec<Incident> {
        let mut fresh = Vec::new();
        while let Some(effect) = self.gang.as_mut().and_then(|gang| gang.poll_effect()) {
            if let job::Effect::Incident(incident) = &effect
                && incident.number > self.incidents_seen
            {
                self.incidents_seen = incident.number;
                fresh.push(incident.clone());
            }
            self.effects.push_back(Effect::Job(effect));
        }
        fresh
    }

    /// Takes in what has happened to the ranks.
    pub(super) fn follow_gang(&mut self, cx: &mut Context<'_>) {
        for incident in self.relay() {
            let culprit = incident.rank.and_then(|rank| self.gang.as_ref()?.launcher_of(rank));
            let slot = culprit.and_then(|launcher| self.slot_of_launcher(launcher));
            if let Some(slot) =
                slot.filter(|_| !matches!(incident.class, Class::Planned | Class::Watch))
            {
                let finding =
                    Finding::new(incident.kind, incident.class, incident.evidence, Duration::ZERO);
                let exit_codes = incident.exit_code.into_iter().collect();
                self.raise(
                    cx,
                    Occasion { exit_codes, ..Occasion::new(Event::PodFailed, slot, finding) },
                );
            }
        }
        self.fence_silent(cx);
        if self.ending.is_some() {
            return;
        }
        if self.gang.as_ref().is_some_and(|gang| gang.is_up()) {
            self.cancel_fault_timers();
        }
        self.count_successes(cx);
        let Some(gang) = &mut self.gang else { return };
        match gang.phase() {
            Phase::Completed => self.begin_ending(cx, Phase::Completed, None),
            Phase::Failed | Phase::Aborted => {
                let reason = gang.summary().reason;
                self.begin_ending(cx, Phase::Failed, reason)
            }
            _ => {
                for (launcher, objection) in gang.drop_unfit_launchers(cx) {
                    let slot = self.slot_of_launcher(&launcher);
                    if let Some(slot) = slot.filter(|&slot| self.vacate(slot)) {
                        let finding =
                            Finding::new(Kind::Node, Class::Node, objection, Duration::ZERO);
                        let serial = self.replicas[slot].pod.as_ref().map_or(0, |pod| pod.serial);
                        let payer = self.note_loss(cx.now, serial, Payer::Nodes);
                        self.replace(cx, slot, &finding, payer);
                    }
                }
            }
        }
    }

    /// Gives up the pods whose agents have let their leases end.
    fn fence_silent(&mut self, cx: &mut Context<'_>) {
        let silent = self.gang.as_mut().map(|gang| gang.take_silent_launchers());
        for launcher in silent.into_iter().flatten() {
            let Some(slot) = self.slot_of_launcher(&launcher) else { continue };
            let Some(pod) = &mut self.replicas.entry(slot).pod else { continue };
            pod.fenced = true;
            let serial = pod.serial;
            if self.vacate(slot) {
                let evidence = "its agent fell silent".into();
                let finding = Finding::new(Kind::Node, Class::Node, evidence, Duration::ZERO);
                let payer = self.note_loss(cx.now, serial, Payer::Nodes);
                self.replace(cx, slot, &finding, payer);
            } else {
                self.save();
                self.effects.push_back(Effect::Delete { serial });
            }
        }
    }

    /// The node of the pod that this launcher is in, if the job still has that pod.
    pub fn node_of_launcher(&self, launcher: &str) -> Option<&str> {
        Some(&self.replicas[self.slot_of_launcher(launcher)?].placement.as_ref()?.node)
    }

    /// Records a fault of a pod that the gang has not seen for what it is, with its remedy.
    pub(super) fn note_in_gang(
        &mut self,
        cx: &Context<'_>,
        slot: Slot,
        finding: Finding,
        remedy: &Remedy,
    ) {
        let evidence = format!("{}: {}", self.manifest().pod_name(slot), finding.evidence);
        let node = self.replicas[slot].placement.as_ref().map(|place| place.node.clone());
        let remedy = match *remedy {
            Remedy::Restart { charged, .. } => (Action::Restart, charged),
            Remedy::Fail { .. } => (Action::Fail, false),
        };
        if let Some(gang) = &mut self.gang {
            gang.note_with(cx, Finding { evidence, ..finding }, node.unwrap_or_default(), remedy);
        }
    }

    fn slot_of_launcher(&self, launcher: &str) -> Option<Slot> {
        let mut pods = self.replicas.pods();
        pods.find(|(_, pod)| launcher_id(pod.serial) == launcher).map(|(slot, _)| slot)
    }

    /// A replica has succeeded for as long as all its ranks have, which a restart undoes.
    fn count_successes(&mut self, cx: &mut Context<'_>) {
        let Some(gang) = &self.gang else { return };
        let finished = gang.finished_launchers();
        let is_finished = |serial| finished.contains(&launcher_id(serial));
        let changed =
            self.replicas.slots(|_, replica| match (&replica.outcome, replica.sound_pod()) {
                (Some(outcome), _) => !is_finished(outcome.serial),
                (None, pod) => pod.is_some_and(|pod| is_finished(pod.serial)),
            });
        for slot in changed {
            self.save();
            let replica = self.replicas.entry(slot);
            if let (None, Some(LivePod { serial, .. })) =
                (replica.outcome.take(), replica.pod.clone())
            {
                let node = replica.placement.as_ref().map(|p| p.node.clone()).unwrap_or_default();
                replica.outcome = Some(Outcome {
                    serial,
                    succeeded: true,
                    exit_code: Some(0),
                    node,
                    restarts: 0,
                });
                self.check_task(cx, slot);
            }
        }
    }

    /// Ranks start only when all the pods that were made for them are there, so each gets its own.
    pub(super) fn steer_gang(&mut self, cx: &mut Context<'_>) {
        let demands = self.demands();
        let Some(gang) = &mut self.gang else { return };
        let joined = gang.launchers();
        let workers: Vec<bool> = (self.replicas.pods())
            .filter(|(slot, _)| slot.index < demands[slot.task as usize].replicas)
            .map(|(_, pod)| !pod.doomed && joined.contains(&launcher_id(pod.serial)))
            .collect();
        let has_tasks = self.submission.manifest.batch.is_some();
        let gathered = workers.contains(&true) && (has_tasks || !workers.contains(&false));
        if self.ending.is_none() && self.phase != Phase::Restarting && gathered {
            gang.handle_gathered(cx);
        } else if gang.attempts() == 0 {
            gang.handle_stand_down(cx, None);
        }
        self.relay();
    }

    /// A pod that holds an agent has reported. Its ranks' fate is the gang's to tell.
    pub(super) fn observe_agent(
        &mut self,
        cx: &mut Context<'_>,
        slot: Slot,
        before: &LivePod,
        status: &PodStatus,
    ) {
        // A launcher exits 0 only when it is told that the job has completed. So an earlier server
        // has seen that, and could not record it.
        if status.phase == PodPhase::Succeeded && !before.doomed && self.ending.is_none() {
            self.begin_ending(cx, Phase::Completed, None);
        }
        let Some(gang) = self.gang.as_mut().filter(|_| status.phase.is_over()) else { return };
        gang.handle_launcher_gone(cx, &launcher_id(before.serial));
        if before.doomed || gang.phase().has_ended() || status.phase == PodPhase::Succeeded {
            return;
        }
        if let Some(departure) = &status.departure {
            return self.depart(cx, slot, before, departure, Duration::ZERO);
        }
        let failure = status.failures.first().filter(|_| status.phase == PodPhase::Failed);
        let mut finding = diagnose_pod(status, Duration::ZERO);
        if let Some(failure) = failure.filter(|failure| failure.end.code() == BAD_INPUT) {
            let mut lines = failure.stderr.lines();
            let error = lines.find_map(|line| line.strip_prefix("error: "));
            finding.evidence = error.map_or(finding.evidence, str::to_owned);
        }
        // An init container, a deadline or a command that cannot run is no fault of the node.
        let unstarted = status.pid.is_none() && status.node.is_none();
        let own = |f: &&Failure| f.end.code() == BAD_INPUT || f.reason.is_some() || unstarted;
        if failure.filter(own).is_some() {
            let exit_codes = status.failures.iter().map(|failure| failure.end.code()).collect();
            return self.fail_pod(
                cx,
                Occasion { exit_codes, ..Occasion::new(Event::PodFailed, slot, finding) },
            );
        }
        self.vacate(slot);
        // A cgroup may kill all its processes at once, which to the gang was the loss of a node.
        let is_oom = finding.kind == Kind::Oom;
        let payer =
            self.note_loss(cx.now, before.serial, if is_oom { Payer::Job } else { Payer::Nodes });
        if is_oom {
            let remedy = self.replace(cx, slot, &finding, payer);
            self.note_in_gang(cx, slot, finding, &remedy);
        } else {
            self.raise(cx, Occasion::eviction(slot, Duration::ZERO));
            self.replace(cx, slot, &finding, payer);
        }
    }

    /// The ladder cannot mend this, so without a policy the job fails.
    fn fail_pod(&mut self, cx: &mut Context<'_>, occasion: Occasion) {
        let (finding, has_policy) = (occasion.finding.clone(), self.rule_for(&occasion).is_some());
        let slot = occasion.slot;
        let reason = format!("{}: {}", self.manifest().pod_name(slot), finding.evidence);
        self.raise(cx, occasion);
        if self.ending.is_some() {
            return;
        }
        let gang = self.gang.as_mut().filter(|_| has_policy);
        match gang.map(|gang| gang.plan_for_pod(&finding)) {
            Some(remedy @ Remedy::Restart { after, .. }) => {
                self.note_in_gang(cx, slot, finding, &remedy);
                self.back_off(cx.now, after);
            }
            _ => self.begin_ending(cx, Phase::Failed, Some(reason)),
        }
    }

    /// The slot is to get a new pod, wherever there is room. This bounds how often.
    pub(super) fn replace(
        &mut self,
        cx: &mut Context<'_>,
        slot: Slot,
        finding: &Finding,
        payer: Payer,
    ) -> Remedy {
        let lasted = self.gang.as_ref().is_some_and(|gang| gang.has_lasted());
        if lasted {
            self.planner.refill_for_nodes();
        }
        let remedy = match &mut self.gang {
            Some(gang) if payer == Payer::Job => gang.charge(cx.now),
            _ => self.plan(cx.now, finding, payer, None),
        };
        if let Remedy::Fail { reason } = &remedy {
            let pod = self.manifest().pod_name(slot);
            let reason = format!("{reason}; {pod}: {}", finding.evidence);
            self.begin_ending(cx, Phase::Failed, Some(reason));
        }
        remedy
    }
}
