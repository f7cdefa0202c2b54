//! Plain pods, as in a Volcano job: each runs to its end by itself, and policies say what a fault
//! restarts.

mod crash_loops;
mod result;

use std::collections::VecDeque;
use std::time::Duration;

use self::crash_loops::CrashLoops;
use crate::budget::{Achievement, Payer, Remedy};
use crate::diagnosis::{Finding, diagnose_pod};
use crate::model::id::PodSerial;
use crate::model::manifest::{Action, Event};
use crate::model::placement::ReplicaId;
use crate::model::pod::{Cause, Departure, Eviction, PodPhase, PodStatus};
use crate::model::record::{self, Phase};
use crate::pods::{DueAction, Ending, LivePod, Losses, Outcome, PodEvent, Pods, REFUSAL_PAUSE};
use crate::{Time, WorkContext};

/// The most incidents that stay open. Older ones are closed as they were last stored.
const OPEN_MAX: usize = 32;

#[derive(Clone, Debug, Default)]
pub(crate) struct PlainPods {
    /// The incidents that may yet change, oldest first.
    open: VecDeque<OpenIncident>,
    losses: Losses,
    crash_loops: CrashLoops,
}

/// An incident that stays open until a later pod has run in its replica.
#[derive(Clone, Copy, Debug)]
struct OpenIncident {
    number: u32,
    replica_id: ReplicaId,
    /// The serial of the last pod that was created before the incident.
    last_serial: PodSerial,
}

/// Asks the budget for a restart of the pod in `replica_id` alone or, without one, of several pods.
pub(super) fn plan(
    cx: &mut WorkContext<'_>,
    pods: &Pods,
    finding: &Finding,
    payer: Payer,
    replica_id: Option<ReplicaId>,
) -> Remedy {
    let policy = pods.manifest().retry_policy();
    let span = cx.journal.attempt().map(|attempt| cx.now - attempt.started_at_ms);
    let achieved = Achievement { span: span.unwrap_or_default(), ..Achievement::default() };
    match replica_id {
        Some(replica_id) => cx.budget.plan_pod(replica_id, &policy, finding, &achieved, payer),
        None => cx.budget.plan(&policy, finding, &achieved, payer),
    }
}

impl PlainPods {
    /// Closes the replica's earlier incidents, and ends their downtime, once its new pod has run.
    pub fn note_progress(
        &mut self,
        cx: &mut WorkContext<'_>,
        replica_id: ReplicaId,
        before: &LivePod,
        status: &PodStatus,
    ) {
        if status.phase == before.phase || status.phase == PodPhase::Gone || before.stopping {
            return;
        }
        let is_over =
            |open: &OpenIncident| open.replica_id == replica_id && open.last_serial < before.serial;
        for &OpenIncident { number, .. } in self.open.iter().filter(|open| is_over(open)) {
            restart_incident(cx, number);
            cx.journal.end_downtime(number, status.at.min(cx.now));
            cx.journal.close(number);
        }
        self.open.retain(|open| !is_over(open));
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
        let has_succeeded = status.phase == PodPhase::Succeeded;
        if (has_succeeded && !before.void) || (status.phase == PodPhase::Failed && !before.stopping)
        {
            let failure = status.failures.first().map(|failure| failure.end.code());
            let outcome = Outcome {
                serial: before.serial,
                succeeded: has_succeeded,
                exit_code: if has_succeeded { Some(0) } else { failure },
                node: pods.node_of(replica_id),
                restarts: status.restarts,
            };
            pods.set_outcome(cx, replica_id, Some(outcome));
        }
        self.crash_loops.observe(cx, pods, replica_id, before, status);
        if before.stopping {
            return;
        }
        let ago = cx.now - status.at;
        let restarts_max = pods.manifest().tasks[replica_id.task as usize].restarts_max;
        let has_used_restarts =
            restarts_max.is_some_and(|max| before.restarts < max && max <= status.restarts);
        let event = match (status.phase, &status.departure) {
            (PodPhase::Succeeded, _) => return self.check_task(cx, pods, replica_id),
            (PodPhase::Gone, Some(departure)) => {
                return self.handle_departure(cx, pods, replica_id, before, departure, ago);
            }
            (PodPhase::Gone, None) => PodEvent::eviction(replica_id, ago),
            (PodPhase::Failed, _) if self.losses.is_aftermath(cx.now, pods, before.serial) => {
                PodEvent { payer: Payer::Nobody, ..PodEvent::failure(replica_id, status, ago) }
            }
            (PodPhase::Failed, _) => PodEvent::failure(replica_id, status, ago),
            _ if !has_used_restarts => return,
            _ => {
                let finding = diagnose_pod(status, ago);
                let evidence =
                    format!("restarted {} times; last, {}", status.restarts, finding.evidence);
                let event =
                    PodEvent::new(Event::TaskFailed, replica_id, Finding { evidence, ..finding });
                if event.rule(pods.manifest()).is_none() {
                    return;
                }
                event
            }
        };
        self.handle_event(cx, pods, event);
    }

    /// Raises `TaskCompleted` if all replicas of the replica's task have succeeded.
    pub fn check_task(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods, replica_id: ReplicaId) {
        let replicas = pods.manifest().tasks[replica_id.task as usize].replicas;
        if let Some(event) = pods.task_completion(replica_id, replicas) {
            self.handle_event(cx, pods, event);
        }
    }

    pub fn handle_evicted(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &mut Pods,
        replica_ids: &[ReplicaId],
        cause: &Eviction,
    ) {
        if let Some(event) = pods.revoke(cx, replica_ids, cause) {
            self.handle_event(cx, pods, event);
        }
    }

    fn handle_departure(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &mut Pods,
        replica_id: ReplicaId,
        pod: &LivePod,
        departure: &Departure,
        ago: Duration,
    ) {
        let mut event = PodEvent::departure(replica_id, departure, ago);
        // Each pod that does not start pays from its own retries.
        if departure.cause != Cause::Stuck {
            event.payer = self.losses.note(cx.now, pods, pod.serial, event.payer);
        }
        let rolled_back = pods.rolled_back_with(replica_id, pod, departure.cause);
        if departure.cause.is_before_start() {
            let incident = self.open_incident(cx, pods, replica_id, event.finding.clone());
            let restart = event.due(cx.now, Action::RestartPod, None, Some(incident));
            self.restart(cx, pods, &restart, &rolled_back);
        } else {
            self.handle_event(cx, pods, event);
        }
        for replica_id in rolled_back.into_iter().chain([replica_id]) {
            pods.vacate(cx, replica_id);
        }
        if departure.cause == Cause::Refused {
            pods.back_off(cx, REFUSAL_PAUSE);
        }
    }

    pub fn handle_event(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods, event: PodEvent) {
        if pods.is_ending() {
            return;
        }
        let rule = event.rule(pods.manifest()).map(|rule| (rule.action, rule.timeout));
        let is_fault =
            matches!(event.event, Event::PodFailed | Event::PodEvicted | Event::TaskFailed);
        let incident =
            is_fault.then(|| self.open_incident(cx, pods, event.replica_id, event.finding.clone()));
        if let Some((action, None)) = rule {
            return self.act(cx, pods, event.due(cx.now, action, None, incident));
        }
        // Unless a policy acts at once, a pod that has gone comes back, and one that failed does not.
        if event.event == Event::PodEvicted {
            self.restart(cx, pods, &event.due(cx.now, Action::RestartPod, None, incident), &[]);
        }
        if let Some((action, timeout)) = rule.filter(|_| !pods.is_ending()) {
            pods.timers_mut().add(event.due(cx.now, action, timeout, incident));
            cx.save();
        }
    }

    /// Carries out the action of a policy.
    pub fn act(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods, mut due: DueAction) {
        tracing::info!(event = ?due.event, action = ?due.action, replica_id = ?due.replica_id, "a policy acts");
        let ending = due.ending(pods.manifest());
        // A delayed action may come after its incident has been closed.
        due.incident.take_if(|number| self.open.iter().all(|open| open.number != *number));
        if due.incident.is_none() && !(due.event == Event::TaskCompleted && ending.is_some()) {
            due.incident = Some(self.open_incident(cx, pods, due.replica_id, due.finding.clone()));
        }
        if let Some(ending) = ending {
            if ending.phase != Phase::Completed {
                fail_incident(cx, due.incident);
            }
            pods.begin_ending(cx, ending);
            return;
        }
        let ReplicaId { task, index } = due.replica_id;
        let partitions = &pods.manifest().tasks[task as usize].partitions;
        let size = partitions.as_ref().map(|partitions| partitions.size.max(1));
        let scope = match (due.action, size) {
            (Action::RestartPod, _) => vec![due.replica_id],
            (Action::RestartJob, _) => pods.replicas().used_replica_ids(|_, _| true),
            (Action::RestartPartition, Some(size)) => {
                pods.replicas().used_replica_ids(|replica_id, _| {
                    replica_id.task == task && replica_id.index / size == index / size
                })
            }
            _ => pods.replicas().used_replica_ids(|replica_id, _| replica_id.task == task),
        };
        self.restart(cx, pods, &due, &scope);
    }

    /// Runs the replicas of `scope` again, if the budget allows.
    fn restart(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &mut Pods,
        cause: &DueAction,
        scope: &[ReplicaId],
    ) {
        let is_alone = cause.action == Action::RestartPod && cause.payer == Payer::Job;
        let (after, charged) =
            match plan(cx, pods, &cause.finding, cause.payer, is_alone.then_some(cause.replica_id))
            {
                Remedy::Restart { after, charged } => (after, charged),
                Remedy::Fail { reason } => {
                    fail_incident(cx, cause.incident);
                    pods.begin_ending(cx, Ending::failed(reason));
                    return;
                }
            };
        if is_alone && charged {
            cx.budget.charge_pod();
        }
        let (mut victims, mut gpus) = (Vec::new(), 0);
        for &replica_id in scope {
            if pods.rerun(cx, replica_id) && replica_id != cause.replica_id {
                victims.push(pods.manifest().ordinal(replica_id));
                gpus += pods.gpus_of(replica_id);
            }
        }
        pods.timers_mut().cancel(|action| scope.binary_search(&action.replica_id).is_ok());
        if let Some(number) = cause.incident {
            restart_incident(cx, number);
            cx.journal.update(number, |incident| {
                incident.charged = charged;
                incident.victims.extend(victims);
                incident.gpus += gpus;
            });
        }
        pods.back_off(cx, after);
    }

    fn open_incident(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &Pods,
        replica_id: ReplicaId,
        finding: Finding,
    ) -> u32 {
        let incident = pods.draft_incident(cx, replica_id, finding);
        cx.notice(incident.headline());
        let number = cx.journal.open(incident);
        // The first fault stays, since it may be the one that fails the job.
        if self.open.len() == OPEN_MAX
            && let Some(second) = self.open.remove(1)
        {
            cx.journal.close(second.number);
        }
        self.open.push_back(OpenIncident { number, replica_id, last_serial: pods.last_serial() });
        cx.save();
        number
    }

    /// The job no longer has these replicas, so it does not wait for them to come back.
    pub fn handle_removed(&mut self, cx: &mut WorkContext<'_>, replica_ids: &[ReplicaId]) {
        for open in self.open.iter().filter(|open| replica_ids.contains(&open.replica_id)) {
            if cx.journal.get(open.number).is_some_and(record::Incident::is_open) {
                cx.journal.end_downtime(open.number, cx.now);
            }
            cx.journal.close(open.number);
        }
        self.open.retain(|open| !replica_ids.contains(&open.replica_id));
    }

    /// Closes the open incidents. If the job has failed and no incident is marked as fatal, the first one
    /// that had no remedy is.
    pub fn handle_ended(&mut self, cx: &mut WorkContext<'_>, phase: Phase) {
        use record::Action::{Fail, None, Restart};
        let is_fatal =
            |open: &OpenIncident| cx.journal.get(open.number).is_some_and(|i| i.action == Fail);
        let mut is_explained = phase != Phase::Failed || self.open.iter().any(is_fatal);
        self.crash_loops.handle_ended(cx);
        for OpenIncident { number, .. } in std::mem::take(&mut self.open) {
            let was_restarting = cx.journal.get(number).is_some_and(record::Incident::is_open);
            cx.journal.update(number, |incident| match incident.action {
                None if !std::mem::replace(&mut is_explained, true) => incident.action = Fail,
                Restart => incident.action = None,
                _ => {}
            });
            match was_restarting {
                true => cx.journal.close_unrecovered(number, cx.now),
                false => cx.journal.close(number),
            }
        }
    }

    /// Moves the job between `Pending` and `Running`, and ends it once its pods have.
    pub fn judge(&self, cx: &mut WorkContext<'_>, pods: &mut Pods) {
        if pods.lifecycle().phase() == Phase::Restarting {
            return;
        }
        pods.set_running(cx, result::has_started(pods));
        if let Some(ending) = result::of(pods) {
            pods.begin_ending(cx, ending);
        }
    }
}

/// Marks the incident's pod as restarting. The job counts as down from the fault until the pod runs again.
fn restart_incident(cx: &mut WorkContext<'_>, number: u32) {
    let mut since = Time::default();
    cx.journal.update(number, |incident| {
        incident.action = record::Action::Restart;
        since = incident.at_ms;
    });
    cx.journal.begin_downtime(number, since);
}

fn fail_incident(cx: &mut WorkContext<'_>, number: Option<u32>) {
    if let Some(number) = number {
        cx.journal.update(number, |incident| incident.action = record::Action::Fail);
    }
}

stored! {
    struct PlainPods {
        "open" => open: VecDeque<OpenIncident>,
        "losses" => losses: Losses,
        #[serde(default)] "crash_loops" => crash_loops: CrashLoops,
    }
}

stored! {
    struct OpenIncident {
        "number" => number: u32,
        "slot" => replica_id: ReplicaId,
        "last_serial" => last_serial: PodSerial,
    }
}
