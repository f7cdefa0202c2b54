//! Follows a gang from a fault until its ranks are back at work, and tells the journal how that goes.

use std::time::Duration;

use crate::diagnosis::Finding;
use crate::model::node::{End, RankStatus};
use crate::model::record::{Action, Class, Incident, Kind, Origin, RecoveryPhase, Strategy, Try};
use crate::model::time::Span;
use crate::model::training::Training;
use crate::work::group::WorkerGroup;
use crate::{Signal, Time, WorkContext, wording};

/// The most notes on inexact state that an incident keeps. It is enough to show the kinds of loss.
const INEXACT_MAX: usize = 8;

#[derive(Clone, Debug, Default)]
pub(super) struct OutageTracker {
    current: Option<Outage>,
    /// Whether the next incident is a better explanation of the current one, and is to replace it.
    is_retracted: bool,
}

#[derive(Clone, Copy, Debug)]
struct Outage {
    /// The number of its incident.
    incident: u32,
    baseline: Baseline,
    /// A new generation has begun, and may be the one that ends the outage.
    relaunched: bool,
}

/// What the job had before the fault, and has to get back to.
#[derive(Clone, Copy, Debug)]
struct Baseline {
    /// How many ranks were reporting progress.
    beating: u32,
    /// The step that training had reached.
    position: u64,
    /// A dump has established the position, so later statuses do not change it.
    is_fixed: bool,
}

impl Baseline {
    fn of(group: &WorkerGroup) -> Baseline {
        let furthest = group.statuses().map(|r| r.progress.resumed_from + r.progress.steps).max();
        let position = group.committed().or(furthest).unwrap_or(0);
        Baseline { beating: group.beating(), position, is_fixed: false }
    }
}

impl OutageTracker {
    pub fn is_down(&self) -> bool {
        self.current.is_some()
    }

    /// The number of the incident that has ended the latest generation, until the next one begins.
    pub fn pending(&self) -> Option<u32> {
        self.current.filter(|outage| !outage.relaunched).map(|outage| outage.incident)
    }

    pub fn pending_incident<'a>(&self, cx: &'a WorkContext<'_>) -> Option<&'a Incident> {
        cx.journal.get(self.pending()?)
    }

    /// Records a fault that ends the generation, and returns its headline.
    pub fn open(
        &mut self,
        cx: &mut WorkContext<'_>,
        group: &WorkerGroup,
        incident: Incident,
    ) -> String {
        let headline = incident.headline();
        match self.current.filter(|_| std::mem::take(&mut self.is_retracted)) {
            Some(Outage { incident: number, .. }) => {
                cx.journal.backdate(number, incident.at_ms);
                cx.journal.update(number, |old| {
                    let phases_ms = std::mem::take(&mut old.phases_ms);
                    let (at_ms, strategy) = (old.at_ms, old.strategy);
                    *old = Incident { number, at_ms, phases_ms, strategy, ..incident };
                });
            }
            None => self.begin(cx, group, incident.at_ms, incident),
        }
        headline
    }

    /// Opens an outage to deal with a sick node, on which the job had kept running.
    pub fn open_for_sick(
        &mut self,
        cx: &mut WorkContext<'_>,
        group: &WorkerGroup,
        node: String,
        action: Action,
    ) {
        let is_about_it = |incident: &&Incident| {
            incident.kind == Kind::Slow && incident.node.as_ref() == Some(&node)
        };
        let noted = cx.journal.recent().rfind(is_about_it);
        let incident = noted.filter(|noted| noted.action == Action::None).cloned();
        let incident = incident.unwrap_or_else(|| {
            let evidence = format!("{node} is sick");
            let finding = Finding::new(Kind::Slow, Class::Watch, evidence, Duration::ZERO);
            cx.journal.draft(cx.now, finding, Some(node))
        });
        self.begin(cx, group, cx.now, Incident { action, ..incident });
    }

    fn begin(
        &mut self,
        cx: &mut WorkContext<'_>,
        group: &WorkerGroup,
        since: Time,
        incident: Incident,
    ) {
        // A fault during an outage prolongs it, so the job still has to get back to the same place.
        let baseline = self.current.map_or_else(|| Baseline::of(group), |outage| outage.baseline);
        // The state may have been restored already, and what that cost must not be forgotten.
        if let Some(outage) = self.current.filter(|outage| outage.relaunched)
            && group.trainings().any(|training| training.steps_lost.is_some())
        {
            outage.count_losses(cx, group);
        }
        self.close(cx, since);
        let number = cx.journal.open(incident);
        cx.journal.enter_phase(number, RecoveryPhase::Detect, since);
        self.current = Some(Outage { incident: number, baseline, relaunched: false });
    }

    /// Ends the downtime, if the job is down.
    pub fn close(&mut self, cx: &mut WorkContext<'_>, at: Time) {
        if let Some(outage) = self.current.take() {
            cx.journal.end_downtime(outage.incident, at);
            cx.journal.close(outage.incident);
        }
    }

    pub fn begin_generation(&mut self, cx: &mut WorkContext<'_>) {
        self.enter_phase(cx, RecoveryPhase::Start);
        self.current.iter_mut().for_each(|outage| outage.relaunched = true);
    }

    pub fn enter_phase(&self, cx: &mut WorkContext<'_>, phase: RecoveryPhase) {
        self.current
            .iter()
            .for_each(|outage| cx.journal.enter_phase(outage.incident, phase, cx.now));
    }

    /// Restarts the downtime clock when the ranks have paused cleanly, since they were working until now.
    pub fn begin_downtime(&self, cx: &mut WorkContext<'_>) {
        if let Some(number) = self.pending() {
            cx.journal.discard_downtime(number);
            cx.journal.enter_phase(number, RecoveryPhase::Stop, cx.now);
        }
    }

    /// Takes in the latest statuses, and ends the outage once the job is back.
    pub fn observe(&mut self, cx: &mut WorkContext<'_>, group: &WorkerGroup) {
        let Some(outage) = &mut self.current else { return };
        let number = outage.incident;
        let Some(back_at) = outage.observe(cx, group) else { return };
        cx.journal.end_downtime(number, back_at);
        if outage.baseline.beating == 0 {
            cx.journal.update(number, |incident| incident.downtime_at_least = true);
        }
        let incident = cx.journal.get(number).filter(|_| group.trainings().next().is_some());
        incident.map(announcement).into_iter().flatten().for_each(|line| cx.notice(line));
        self.close(cx, back_at);
        cx.save();
    }

    pub fn set_strategy(&self, cx: &mut WorkContext<'_>, strategy: Option<Strategy>) {
        self.update(cx, |incident| {
            incident.strategy = strategy;
            if matches!(incident.action, Action::Restart | Action::Resume) {
                let live = strategy.is_some_and(Strategy::is_live);
                incident.action = if live { Action::Resume } else { Action::Restart };
            }
        });
    }

    /// Abandons a strategy that was to keep ranks alive, because all ranks are to stop.
    pub fn call_off_resume(&mut self, cx: &mut WorkContext<'_>, restarts: bool) {
        let Some(outage) = &mut self.current else { return };
        if cx.journal.get(outage.incident).is_some_and(|incident| incident.action == Action::Resume)
        {
            outage.relaunched = false;
            self.set_strategy(cx, restarts.then_some(Strategy::Exit));
        }
    }

    pub fn fail_strategy(&mut self, cx: &mut WorkContext<'_>, strategy: Strategy, error: &str) {
        self.current.iter_mut().for_each(|outage| outage.relaunched = false);
        self.update(cx, |incident| {
            incident.strategy = None;
            incident.tried.push(Try { strategy, error: error.to_owned() });
        });
    }

    /// How many steps after `step` the job had made before its fault.
    pub fn steps_beyond(&self, step: u64) -> u64 {
        self.current.map_or(0, |outage| outage.baseline.position.saturating_sub(step))
    }

    /// Notes that the ranks have written a checkpoint of `step`, and had made `steps_lost` steps beyond it.
    pub fn note_dump(&mut self, cx: &mut WorkContext<'_>, step: u64, steps_lost: u64) {
        if let Some(Outage { baseline, .. }) = &mut self.current {
            (baseline.position, baseline.is_fixed) = (step + steps_lost, true);
        }
        self.update(cx, |incident| incident.steps_lost = Some(steps_lost));
    }

    /// Notes the ranks that have used up their grace period, now that all have stopped.
    pub fn note_outstayed(&self, cx: &mut WorkContext<'_>, group: &WorkerGroup, grace: Duration) {
        let Some(incident) = self.pending_incident(cx).filter(|own| cx.now - own.at_ms >= grace)
        else {
            return;
        };
        let was_killed = |rank: &&RankStatus| {
            let is_hung = incident.kind == Kind::Hang && incident.rank == Some(rank.rank);
            !is_hung
                && rank
                    .exit
                    .as_ref()
                    .is_some_and(|exit| exit.asked && exit.end == End::Signal(Signal::KILL))
        };
        let mut ranks: Vec<u32> =
            group.statuses().filter(was_killed).map(|rank| rank.rank).collect();
        ranks.sort_unstable();
        if !ranks.is_empty() {
            self.update(cx, |incident| incident.outstayed = ranks);
        }
    }

    /// Adds to the pending incident a node that has failed together with its others.
    pub fn add_node(&self, cx: &mut WorkContext<'_>, node: String) {
        if self.pending_incident(cx).is_some_and(|incident| !incident.nodes.contains(&node)) {
            self.update(cx, |incident| incident.nodes.push(node));
        }
    }

    /// Lets a better explanation replace the pending incident, and refunds its retry.
    pub fn retract(&mut self, cx: &mut WorkContext<'_>) {
        self.is_retracted = true;
        self.refund(cx);
    }

    /// Calls off the remedy of the pending incident, and refunds its retry.
    pub fn waive(&self, cx: &mut WorkContext<'_>) {
        if self.pending_incident(cx).is_some_and(|incident| incident.class != Class::Planned) {
            self.refund(cx);
            self.update(cx, |incident| incident.action = Action::None);
        }
    }

    /// Closes the outage when the job ends. A restart that had not begun is cancelled, and its retry
    /// refunded.
    pub fn end(&mut self, cx: &mut WorkContext<'_>, has_failed: bool) {
        let Some(number) = self.pending() else { return self.close(cx, cx.now) };
        self.refund(cx);
        self.update(cx, |incident| {
            incident.action = if has_failed { Action::Fail } else { Action::None };
            incident.strategy = incident.strategy.filter(|_| incident.steps_lost.is_some());
        });
        cx.journal.close_unrecovered(number, cx.now);
        self.current = None;
    }

    fn refund(&self, cx: &mut WorkContext<'_>) {
        if self.pending_incident(cx).is_some_and(|incident| incident.charged) {
            cx.budget.refund();
            self.update(cx, |incident| incident.charged = false);
        }
    }

    fn update(&self, cx: &mut WorkContext<'_>, change: impl FnOnce(&mut Incident)) {
        if let Some(outage) = self.current {
            cx.journal.update(outage.incident, change);
        }
    }
}

impl Outage {
    /// Returns the time at which the job recovered, once it has. That is when the ranks report progress again
    /// or, if they never reported any, when they start.
    fn observe(&mut self, cx: &mut WorkContext<'_>, group: &WorkerGroup) -> Option<Time> {
        if !self.relaunched {
            // What other nodes had last said at the time of the fault was up to a second old, and may have been
            // far older after a restart of the controller.
            self.baseline.beating = self.baseline.beating.max(group.beating());
            let fresh = group.committed().filter(|_| !self.baseline.is_fixed).unwrap_or(0);
            self.baseline.position = self.baseline.position.max(fresh);
            return None;
        }
        if !group.all_started() {
            return None;
        }
        self.pass_milestones(cx, group);
        let beating = self.baseline.beating;
        let uses_api = group.trainings().next().is_some();
        // A gang that has grown also waits for the first steps of its new ranks.
        let due = if uses_api && beating > 0 { u32::MAX } else { beating };
        if group.beating() < due.min(group.formation.world_size) {
            return None;
        }
        self.count_losses(cx, group);
        let started = group.current().map(|member| member.heard_at - member.status.age);
        Some(group.first_beats().filter(|_| beating > 0).chain(started).max().unwrap_or_default())
    }

    /// Enters each phase of the recovery that all ranks have reached.
    fn pass_milestones(&self, cx: &mut WorkContext<'_>, group: &WorkerGroup) {
        use RecoveryPhase::{Connect, Restore, Step};
        let current = cx.journal.phase(self.incident);
        let milestones = [Connect, Restore, Step].into_iter().enumerate();
        for (index, phase) in milestones.filter(|&(_, phase)| Some(phase) > current) {
            let times = group.current().flat_map(|member| {
                member.status.ranks.iter().map(move |rank| {
                    Some(member.heard_at - *rank.training.as_ref()?.milestones.get(index)?)
                })
            });
            let Some(times) = times.collect::<Option<Vec<Time>>>() else { return };
            cx.journal.enter_phase(
                self.incident,
                phase,
                times.into_iter().max().unwrap_or_default(),
            );
        }
    }

    fn count_losses(&self, cx: &mut WorkContext<'_>, group: &WorkerGroup) {
        let position = self.baseline.position;
        let resumed_from =
            group.statuses().map(|rank| rank.progress.resumed_from).max().unwrap_or(0);
        // Without the training API, a step count of 0 may only mean that the optimizer was not restored.
        let is_known =
            group.trainings().any(Training::has_state) || (resumed_from > 0 && position > 0);
        let counted = is_known.then(|| position.saturating_sub(resumed_from));
        let reported = group.trainings().filter_map(|training| training.steps_lost).max();
        let origin = |rank: &RankStatus| match &rank.training {
            Some(training) => training.restored_from,
            None => (rank.saves.resumed || resumed_from > 0).then_some(Origin::Checkpoint),
        };
        cx.journal.update(self.incident, |incident| {
            incident.restored_from = group.statuses().filter_map(origin).max();
            // Survivors do not know how far a dead rank got, and the agent of a lost one cannot say.
            incident.steps_lost = reported.into_iter().chain(counted).min();
            for note in group.trainings().flat_map(|training| &training.inexact) {
                if incident.inexact.len() < INEXACT_MAX && !incident.inexact.contains(note) {
                    incident.inexact.push(note.clone());
                }
            }
        });
    }
}

/// The lines that tell the user how a job with the training API has recovered.
fn announcement(incident: &Incident) -> Vec<String> {
    let (Some(strategy), Some(ms), Some(lost)) =
        (incident.strategy, incident.downtime_ms, incident.steps_lost)
    else {
        return Vec::new();
    };
    let down = Span(Duration::from_millis(ms));
    let how = match wording::source(incident.restored_from) {
        "" => format!(" by {strategy}"),
        source => source.into(),
    };
    let line = format!("training again after {down},{how} (steps lost: {lost})");
    let notes = incident.inexact.iter().map(|note| format!("not exact: {note}"));
    [line].into_iter().chain(notes).collect()
}

stored! {
    struct OutageTracker {
        "current" => current: Option<Outage>,
    } except { is_retracted }
}

stored! {
    struct Outage {
        "incident" => incident: u32,
        "baseline" => baseline: Baseline,
        "relaunched" => relaunched: bool,
    }
}

stored! {
    struct Baseline {
        "beating" => beating: u32,
        "position" => position: u64,
        "fixed" => is_fixed: bool,
    }
}
