//! Joins the lifecycle to the gang of a job that uses the recovery ladder.
//!
//! Each pod is then a node of the gang, and outlives its ranks. A policy that ends the job comes
//! before the ladder, and the ladder stands in for those that restart.

use std::time::Duration;

use super::policies::Occasion;
use super::replicas::{LivePod, Outcome};
use super::{Effect, Lifecycle};
use crate::diagnosis::{Finding, diagnose_pod};
use crate::manifest::Event;
use crate::placement::Slot;
use crate::planner::{Payer, Remedy};
use crate::pod::{PodPhase, PodStatus};
use crate::record::{Class, Incident, Kind, Phase};
use crate::spec::{JobSpec, Nodes};
use crate::{Context, Job, Signal, Time, job};

/// How a launcher exits when it finds that the ranks' command cannot run.
const BAD_INPUT: i32 = 2;

/// What the launcher in a pod calls itself.
pub fn launcher_id(serial: u32) -> String {
    format!("pod-{serial}")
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
                nodes: self.nodes(),
                ranks_per_node: 1,
                policy: recovery.policy.clone(),
            };
            self.gang = Some(Box::new(Job::new(spec, now)));
        }
        self.gang.as_ref().map_or(0, |gang| gang.attempts().saturating_sub(1))
    }

    fn nodes(&self) -> Nodes {
        let (min, max) = (self.manifest().min_available(), self.manifest().replicas());
        // The wait for nodes is the scheduler's to bound.
        Nodes { join_timeout: Duration::MAX, ..Nodes::new(min.max(1), max.max(1), None) }
    }

    pub(super) fn resize_gang(&mut self, cx: &mut Context<'_>) {
        let nodes = self.nodes();
        if self.manifest().replicas() == 0 {
            self.stand_down(cx, Some("scaled to no replicas".into()));
        }
        self.gang.iter_mut().for_each(|gang| gang.handle_resized(nodes.min, nodes.max));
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
        if self.ending.is_some() {
            return;
        }
        self.count_successes(cx);
        let Some(gang) = &self.gang else { return };
        match gang.phase() {
            Phase::Completed => self.begin_ending(cx, Phase::Completed, None),
            Phase::Failed | Phase::Aborted => {
                self.begin_ending(cx, Phase::Failed, gang.summary().reason)
            }
            _ => {
                for (launcher, objection) in gang.unfit_launchers(cx) {
                    let slot = self.slot_of_launcher(&launcher);
                    if let Some(slot) = slot.filter(|&slot| self.vacate(slot)) {
                        let finding =
                            Finding::new(Kind::Node, Class::Node, objection, Duration::ZERO);
                        self.replace(cx, slot, &finding);
                    }
                }
            }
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
        let changed = self.replicas.slots(|_, replica| {
            let done = |pod: &LivePod| finished.contains(&launcher_id(pod.serial));
            replica.sound_pod().is_some_and(done) != replica.outcome.is_some()
        });
        for slot in changed {
            let replica = self.replicas.entry(slot);
            if replica.outcome.take().is_none() {
                let node = replica.placement.as_ref().map(|p| p.node.clone()).unwrap_or_default();
                replica.outcome =
                    Some(Outcome { succeeded: true, exit_code: Some(0), node, restarts: 0 });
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
        let gathered = !workers.is_empty() && !workers.contains(&false);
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
        let Some(gang) = self.gang.as_mut().filter(|_| status.phase.is_over()) else { return };
        gang.handle_launcher_gone(cx, &launcher_id(before.serial));
        if before.doomed || gang.phase().has_ended() {
            return;
        }
        let failure = status.failures.first().filter(|_| status.phase == PodPhase::Failed);
        let mut finding = diagnose_pod(status, Duration::ZERO);
        if let Some(failure) = failure.filter(|failure| failure.end.code() == BAD_INPUT) {
            let mut lines = failure.stderr.lines();
            let error = lines.find_map(|line| line.strip_prefix("error: "));
            finding.evidence = error.map_or(finding.evidence, str::to_owned);
        }
        // What fails before the agent has run, such as an init container, would fail anywhere.
        if failure.is_some_and(|failure| failure.end.code() == BAD_INPUT || status.pid.is_none()) {
            let reason = format!("{}: {}", self.manifest().pod_name(slot), finding.evidence);
            return self.begin_ending(cx, Phase::Failed, Some(reason));
        }
        self.vacate(slot);
        self.raise(cx, Occasion::eviction(slot, Duration::ZERO));
        self.replace(cx, slot, &finding);
    }

    /// The slot is to get a new pod, wherever there is room. This bounds how often.
    fn replace(&mut self, cx: &mut Context<'_>, slot: Slot, finding: &Finding) {
        let lasted = self.gang.as_ref().is_some_and(|gang| gang.has_lasted());
        if lasted {
            self.planner = crate::planner::Planner::default();
        }
        if let Remedy::Fail { reason } = self.plan(cx.now, finding, Payer::Nodes, None) {
            let pod = self.manifest().pod_name(slot);
            self.begin_ending(
                cx,
                Phase::Failed,
                Some(format!("{reason}; {pod}: {}", finding.evidence)),
            );
        }
    }
}
