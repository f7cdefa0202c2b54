//! From an event of a pod to the action that the job's policies give it, now or after a delay.

use std::time::Duration;

use super::Ending;
use crate::Time;
use crate::budget::Payer;
use crate::diagnosis::{Finding, diagnose_pod};
use crate::model::manifest::{Action, Event, Manifest, Rule, Trigger};
use crate::model::placement::ReplicaId;
use crate::model::pod::{PodPhase, PodStatus};
use crate::model::record::{Class, Kind, Phase};

/// Something has happened to the pod in a replica, and a policy may match it.
#[derive(Clone)]
pub(crate) struct PodEvent {
    pub event: Event,
    pub replica_id: ReplicaId,
    pub finding: Finding,
    /// The exit codes of the containers that have failed.
    pub exit_codes: Vec<i32>,
    pub payer: Payer,
}

/// An action, with the event that calls for it.
#[derive(Clone, Debug)]
pub(crate) struct DueAction {
    pub at: Time,
    pub replica_id: ReplicaId,
    pub event: Event,
    pub action: Action,
    pub payer: Payer,
    pub finding: Finding,
    /// The number of the event's incident, if one was opened for it.
    pub incident: Option<u32>,
}

/// The actions that wait for their policies' timeouts.
#[derive(Clone, Debug, Default)]
pub(crate) struct Timers {
    delayed: Vec<DueAction>,
}

impl PodEvent {
    pub fn new(event: Event, replica_id: ReplicaId, finding: Finding) -> PodEvent {
        PodEvent { event, replica_id, finding, exit_codes: Vec::new(), payer: Payer::Job }
    }

    pub fn failure(replica_id: ReplicaId, status: &PodStatus, ago: Duration) -> PodEvent {
        PodEvent {
            exit_codes: status.failures.iter().map(|failure| failure.end.code()).collect(),
            ..PodEvent::new(Event::PodFailed, replica_id, diagnose_pod(status, ago))
        }
    }

    /// The event for a pod that has gone although remuster did not stop it.
    pub fn eviction(replica_id: ReplicaId, ago: Duration) -> PodEvent {
        let finding = Finding::new(Kind::Node, Class::Transient, "was evicted".into(), ago);
        PodEvent { payer: Payer::Nodes, ..PodEvent::new(Event::PodEvicted, replica_id, finding) }
    }

    /// The first policy that matches, the task's before the job's.
    pub fn rule<'a>(&self, manifest: &'a Manifest) -> Option<&'a Rule> {
        let of_task = &manifest.tasks[self.replica_id.task as usize].policies;
        let first = of_task.iter().chain(&manifest.policies).find(|rule| self.matches(rule));
        // A job that is running has nothing to resume.
        first.filter(|rule| rule.action != Action::ResumeJob)
    }

    /// The first policy that matches, if its action ends the job.
    pub fn ending_rule<'a>(&self, manifest: &'a Manifest) -> Option<&'a Rule> {
        self.rule(manifest).filter(|rule| final_phase(rule.action).is_some())
    }

    fn matches(&self, rule: &Rule) -> bool {
        match &rule.trigger {
            _ if self.event == Event::PodPending && rule.timeout.is_none() => false,
            Trigger::Events(events) => events.iter().any(|&e| e == self.event || e == Event::Any),
            Trigger::ExitCode(code) => self.exit_codes.contains(code),
        }
    }

    /// Schedules `action`. A timeout counts from when the event happened, which may be before it was
    /// reported.
    pub fn due(
        &self,
        now: Time,
        action: Action,
        timeout: Option<Duration>,
        incident: Option<u32>,
    ) -> DueAction {
        DueAction {
            at: timeout.map_or(now, |timeout| now - self.finding.ago + timeout),
            replica_id: self.replica_id,
            event: self.event,
            action,
            payer: self.payer,
            finding: self.finding.clone(),
            incident,
        }
    }
}

fn final_phase(action: Action) -> Option<Phase> {
    match action {
        Action::AbortJob => Some(Phase::Aborted),
        Action::TerminateJob => Some(Phase::Terminated),
        Action::CompleteJob => Some(Phase::Completed),
        _ => None,
    }
}

impl DueAction {
    /// How the job ends, if this action ends it.
    pub fn ending(&self, manifest: &Manifest) -> Option<Ending> {
        let phase = final_phase(self.action)?;
        let pod = manifest.pod_name(self.replica_id);
        let reason = format!("{:?} by policy; {pod}: {}", self.action, self.finding.evidence);
        let is_success = self.event == Event::TaskCompleted && phase == Phase::Completed;
        Some(Ending { phase, reason: (!is_success).then_some(reason), is_by_policy: true })
    }
}

impl Timers {
    pub fn next_at(&self) -> Option<Time> {
        self.delayed.iter().map(|action| action.at).min()
    }

    pub fn has(&self, replica_id: ReplicaId) -> bool {
        self.delayed.iter().any(|action| action.replica_id == replica_id)
    }

    /// Adds an action, replacing any that waits for the same event of the same replica.
    pub fn add(&mut self, action: DueAction) {
        self.cancel(|other| (other.replica_id, other.event) == (action.replica_id, action.event));
        self.delayed.push(action);
    }

    /// Takes out the earliest action that is due.
    pub fn pop_due(&mut self, now: Time) -> Option<DueAction> {
        let earliest = self.next_at().filter(|&at| at <= now)?;
        let position = self.delayed.iter().position(|action| action.at == earliest)?;
        Some(self.delayed.remove(position))
    }

    /// Drops the actions that pass `test`. Returns whether there were any.
    pub fn cancel(&mut self, test: impl Fn(&DueAction) -> bool) -> bool {
        self.delayed.extract_if(.., |action| test(action)).count() > 0
    }

    /// Cancels the delayed actions that are no longer needed now that the replica's pod has entered `phase`.
    pub fn cancel_for(&mut self, replica_id: ReplicaId, phase: PodPhase) {
        let has_run = !matches!(phase, PodPhase::Pending | PodPhase::Gone);
        self.cancel(|action| match action.event {
            _ if action.replica_id != replica_id => false,
            Event::PodPending => true,
            Event::PodFailed | Event::PodEvicted | Event::Unknown => has_run,
            _ => false,
        });
    }
}

stored! {
    struct Timers {
        "delayed" => delayed: Vec<DueAction>,
    }
}

stored! {
    struct DueAction {
        "at" => at: Time,
        "slot" => replica_id: ReplicaId,
        "event" => event: Event,
        "action" => action: Action,
        "payer" => payer: Payer,
        "finding" => finding: Finding,
        "incident" => incident: Option<u32>,
    }
}
