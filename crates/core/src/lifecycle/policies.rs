//! From an event to the action that the job's policies give it.

use std::time::Duration;

use super::Lifecycle;
use crate::diagnosis::Finding;
use crate::manifest::{Action, Event, RUNS_DEFAULT, Rule, Trigger};
use crate::placement::Slot;
use crate::planner::{Achievement, Payer, Planner, Remedy};
use crate::pod::PodPhase;
use crate::record::{self, Class, Kind, Phase};
use crate::spec::Policy;
use crate::{Context, Time};

pub(super) struct Occasion {
    pub event: Event,
    pub slot: Slot,
    pub finding: Finding,
    pub exit_codes: Vec<i32>,
    pub payer: Payer,
}

impl Occasion {
    pub fn new(event: Event, slot: Slot, finding: Finding) -> Occasion {
        Occasion { event, slot, finding, exit_codes: Vec::new(), payer: Payer::Job }
    }

    /// The slot's pod has gone, and not by remuster's doing.
    pub fn eviction(slot: Slot, ago: Duration) -> Occasion {
        let finding = Finding::new(Kind::Node, Class::Transient, "was evicted".into(), ago);
        Occasion { payer: Payer::Nodes, ..Occasion::new(Event::PodEvicted, slot, finding) }
    }
}

/// An action, and when it is due.
#[derive(Clone, Debug)]
pub(super) struct Timer {
    pub at: Time,
    pub slot: Slot,
    event: Event,
    action: Action,
    payer: Payer,
    finding: Finding,
    /// The number of its incident, if the event was one in itself.
    incident: Option<u32>,
}

impl Rule {
    fn matches(&self, occasion: &Occasion) -> bool {
        match &self.trigger {
            _ if occasion.event == Event::PodPending && self.timeout.is_none() => false,
            Trigger::Events(events) => {
                events.iter().any(|&e| e == occasion.event || e == Event::Any)
            }
            Trigger::ExitCode(code) => occasion.exit_codes.contains(code),
        }
    }
}

impl Action {
    pub(super) fn ending(self) -> Option<Phase> {
        match self {
            Action::AbortJob => Some(Phase::Aborted),
            Action::TerminateJob => Some(Phase::Terminated),
            Action::CompleteJob => Some(Phase::Completed),
            _ => None,
        }
    }
}

impl Lifecycle {
    pub(super) fn rule_for(&self, occasion: &Occasion) -> Option<&Rule> {
        let manifest = self.manifest();
        let own = &manifest.tasks[occasion.slot.task as usize].policies;
        let first = own.iter().chain(&manifest.policies).find(|rule| rule.matches(occasion));
        // A job that is running has nothing to resume.
        first.filter(|rule| rule.action != Action::ResumeJob)
    }

    pub(super) fn raise(&mut self, cx: &mut Context<'_>, occasion: Occasion) {
        if self.ending.is_some() {
            return;
        }
        let plain = self.gang.is_none();
        // The ladder does more cheaply whatever a restart would.
        let rule = self.rule_for(&occasion).filter(|rule| plain || rule.action.ending().is_some());
        let rule = rule.map(|rule| (rule.action, rule.timeout));
        let Occasion { event, slot, finding, payer, .. } = occasion;
        let is_fault = matches!(event, Event::PodFailed | Event::PodEvicted | Event::TaskFailed);
        let incident =
            (plain && is_fault).then(|| self.open_incident(cx.now, slot, finding.clone()));
        let timer = |action, at| Timer {
            at,
            slot,
            event,
            action,
            payer,
            finding: finding.clone(),
            incident,
        };
        if let Some((action, None)) = rule {
            return self.act(cx, timer(action, cx.now));
        }
        // Unless a policy acts at once, a pod that has gone comes back, and one that failed does not.
        if plain && event == Event::PodEvicted {
            self.restart(cx, &timer(Action::RestartPod, cx.now), &[]);
        }
        if let Some((action, Some(timeout))) = rule.filter(|_| self.ending.is_none()) {
            self.timers.retain(|other| (other.slot, other.event) != (slot, event));
            self.timers.push(timer(action, cx.now - finding.ago + timeout));
            self.save();
        }
    }

    /// Runs a pod that never started again, with the others of `scope`.
    pub(super) fn restart_unstarted(
        &mut self,
        cx: &mut Context<'_>,
        why: Occasion,
        scope: &[Slot],
    ) {
        let Occasion { event, slot, finding, payer, .. } = why;
        let incident = Some(self.open_incident(cx.now, slot, finding.clone()));
        let action = Action::RestartPod;
        self.restart(
            cx,
            &Timer { at: cx.now, slot, event, action, payer, finding, incident },
            scope,
        );
    }

    /// The slot's pod has entered `phase`.
    pub(super) fn cancel_timers_for(&mut self, slot: Slot, phase: PodPhase) {
        let ran = !matches!(phase, PodPhase::Pending | PodPhase::Gone);
        self.timers.retain(|timer| match timer.event {
            _ if timer.slot != slot => true,
            Event::PodPending => false,
            Event::PodFailed | Event::PodEvicted | Event::Unknown => !ran,
            _ => true,
        });
    }

    /// The ranks are back from a fault, which for them is what a pod running again is.
    pub(super) fn cancel_fault_timers(&mut self) {
        let count = self.timers.len();
        self.timers.retain(|timer| timer.event != Event::PodFailed);
        if self.timers.len() < count {
            self.save();
        }
    }

    pub(super) fn fire_timers(&mut self, cx: &mut Context<'_>) {
        if self.split_deadline().is_some_and(|at| at <= cx.now) {
            self.split_since = Some((cx.now, true));
            let evidence = "has no room, while the rest of its gang runs".into();
            let finding = Finding::new(Kind::Node, Class::Transient, evidence, Duration::ZERO);
            if let Some(slot) = self.asked.first().copied() {
                let occasion = Occasion::new(Event::Unknown, slot, finding);
                self.raise(cx, Occasion { payer: Payer::Nodes, ..occasion });
            }
        }
        self.timers.sort_by_key(|timer| timer.at);
        while self.timers.first().is_some_and(|timer| timer.at <= cx.now) {
            let timer = self.timers.remove(0);
            self.act(cx, timer);
        }
    }

    fn act(&mut self, cx: &mut Context<'_>, mut timer: Timer) {
        let ending = timer.action.ending();
        let uneventful = timer.event == Event::TaskCompleted && ending.is_some();
        // A delayed action may come after its incident has been closed.
        timer.incident.take_if(|number| !self.records.is_open(*number));
        if timer.incident.is_none() && !uneventful && self.gang.is_none() {
            timer.incident = Some(self.open_incident(cx.now, timer.slot, timer.finding.clone()));
        }
        if let Some(phase) = ending {
            let pod = self.manifest().pod_name(timer.slot);
            let reason = format!("{:?} by policy; {pod}: {}", timer.action, timer.finding.evidence);
            if phase != Phase::Completed {
                self.records.decide(timer.incident, record::Action::Fail, false, Vec::new());
            }
            return self.begin_ending(
                cx,
                phase,
                Some(reason).filter(|_| !(uneventful && phase == Phase::Completed)),
            );
        }
        let (task, index) = (timer.slot.task, timer.slot.index);
        let partitions = &self.manifest().tasks[task as usize].partitions;
        let size = partitions.as_ref().map(|partitions| partitions.size.max(1));
        let scope = self.replicas.slots(|slot, _| match (timer.action, size) {
            (Action::RestartJob, _) => true,
            (Action::RestartPod, _) => slot == timer.slot,
            (Action::RestartPartition, Some(size)) => {
                slot.task == task && slot.index / size == index / size
            }
            _ => slot.task == task,
        });
        self.restart(cx, &timer, &scope);
    }

    /// Runs the slots of `scope` again, if the budget allows.
    fn restart(&mut self, cx: &mut Context<'_>, cause: &Timer, scope: &[Slot]) {
        let own_budget = cause.action == Action::RestartPod && cause.payer == Payer::Job;
        let slot = own_budget.then_some(cause.slot);
        let (after, charged) = match self.plan(cx.now, &cause.finding, cause.payer, slot) {
            Remedy::Restart { after, charged } => (after, charged),
            Remedy::Fail { reason } => {
                self.records.decide(cause.incident, record::Action::Fail, false, Vec::new());
                return self.begin_ending(cx, Phase::Failed, Some(reason));
            }
        };
        let mut victims = Vec::new();
        for &slot in scope {
            if self.rerun(slot) && slot != cause.slot {
                victims.push(self.manifest().ordinal(slot));
            }
        }
        self.timers.retain(|timer| scope.binary_search(&timer.slot).is_err());
        self.records.decide(cause.incident, record::Action::Restart, charged, victims);
        self.back_off(cx.now, after);
    }

    /// Forgets what the slot has done. Returns whether that has stopped a pod.
    pub(super) fn rerun(&mut self, slot: Slot) -> bool {
        let replica = self.replicas.entry(slot);
        replica.outcome = None;
        replica.pod.iter_mut().for_each(|pod| pod.void = true);
        self.doom(slot)
    }

    pub(super) fn back_off(&mut self, now: Time, after: Duration) {
        self.restart_at = self.restart_at.max((!after.is_zero()).then_some(now + after));
        self.phase = Phase::Restarting;
        self.save();
    }

    /// Draws on the budget of `slot` alone, or else on the job's.
    pub(super) fn plan(
        &mut self,
        now: Time,
        finding: &Finding,
        payer: Payer,
        slot: Option<Slot>,
    ) -> Remedy {
        let policy = self.budget();
        let span = self.records.attempt_began_at().map(|at| now - at).unwrap_or_default();
        let planner: &mut Planner = match slot {
            Some(slot) => self.replicas.entry(slot).planner.get_or_insert_default(),
            None => &mut self.planner,
        };
        planner.plan(&policy, finding, &Achievement { span, ..Achievement::default() }, payer)
    }

    pub(super) fn budget(&self) -> Policy {
        let runs = self.manifest().runs_max.unwrap_or(RUNS_DEFAULT);
        Policy { restarts_max: Some(runs.saturating_sub(1)), ..Policy::default() }
    }
}

stored! {
    struct Timer {
        "at" => at: Time,
        "slot" => slot: Slot,
        "event" => event: Event,
        "action" => action: Action,
        "payer" => payer: Payer,
        "finding" => finding: Finding,
        "incident" => incident: Option<u32>,
    }
}
