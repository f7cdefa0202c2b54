//! Keeps a job's records up to date: its attempts, its incidents and what they cost.

use std::collections::VecDeque;
use std::time::Duration;

use super::Effect;
use super::gang::Gang;
use super::outage::{Outage, Owed};
use crate::Time;
use crate::diagnosis::Finding;
use crate::node::Start;
use crate::record::{
    Action, Attempt, Checkpoint, Class, Incident, Kind, RecoveryPhase, Report, Strategy, Try,
};
use crate::time::{Span, millis};

/// Enough for the closing summary. The store has the rest.
const RECENT_MAX: usize = 5;
/// Progress alone is stored this often, which keeps a shared database quiet.
const REFRESH_EVERY: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default)]
pub(super) struct History {
    pub created_at: Time,
    pub epoch_began_at: Time,
    pub ended_at: Option<Time>,
    pub incident_count: u32,
    pub downtime_ms: u64,
    attempt: Option<Attempt>,
    /// The steps of this attempt's earlier epochs.
    steps_before: u64,
    recent: VecDeque<Incident>,
    outage: Option<Outage>,
    refreshed_at: Time,
    /// Training has gone on after some checkpoint, so the script has one to resume from.
    has_whole_checkpoint: bool,
    /// The next incident takes the place of the open one.
    retracted: bool,
    records: VecDeque<Effect>,
}

impl History {
    pub fn new(now: Time) -> History {
        History { created_at: now, ..History::default() }
    }

    /// Goes on from the records of a job that an earlier controller has run.
    pub fn continuing(now: Time, earlier: Report) -> History {
        let Report { job, mut attempt_history, incidents, .. } = earlier;
        let mut history = History {
            created_at: job.created_at_ms,
            incident_count: job.incident_count,
            downtime_ms: job.downtime_ms,
            attempt: attempt_history.pop(),
            ..History::default()
        };
        history.end_attempt(now);
        let resumed = incidents.into_iter().next_back().filter(|last| {
            last.action == Action::Restart && last.downtime_ms.is_none() && last.ends_allocation()
        });
        if let Some(last) = resumed {
            let downtime_ms = millis(now - last.at_ms);
            history.downtime_ms += downtime_ms;
            history.publish(Incident { downtime_ms: Some(downtime_ms), ..last });
        }
        history
    }

    /// The present attempt now has this many slots.
    pub fn resize(&mut self, world_size: u32) {
        if let Some(attempt) = &mut self.attempt {
            attempt.world_size = world_size;
            self.records.push_back(Effect::Attempt(attempt.clone()));
        }
    }

    pub fn poll_record(&mut self) -> Option<Effect> {
        self.records.pop_front()
    }

    pub fn attempts(&self) -> u32 {
        self.attempt.as_ref().map_or(0, |a| a.attempt + 1)
    }

    /// Whether the latest attempt started warm, once that is known.
    pub fn warm(&self) -> Option<bool> {
        self.attempt.as_ref()?.warm
    }

    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        self.attempt.as_ref()?.checkpoint.as_ref()
    }

    /// Takes in a rank's newest checkpoint. Returns true for the job's first, which is stored at once.
    pub fn note_checkpoint(&mut self, written: &Checkpoint) -> bool {
        self.has_whole_checkpoint |= written.whole;
        let Some(attempt) = &mut self.attempt else { return false };
        let Some(known) = &mut attempt.checkpoint else {
            attempt.checkpoint = Some(written.clone());
            self.records.push_back(Effect::Attempt(attempt.clone()));
            return true;
        };
        let first_written_at_ns = known.first_written_at_ns.min(written.first_written_at_ns);
        if (written.written_at_ns, written.whole) > (known.written_at_ns, known.whole) {
            known.clone_from(written);
        }
        known.first_written_at_ns = first_written_at_ns;
        false
    }

    /// A rank has died within a save. If that was the job's first, the script rightly starts over.
    pub fn note_torn_save(&mut self) {
        if let Some(attempt) = self.attempt.as_mut().filter(|_| !self.has_whole_checkpoint) {
            attempt.checkpoint.take_if(|checkpoint| !checkpoint.whole);
        }
    }

    pub fn resumed(&self) -> Option<bool> {
        self.attempt.as_ref()?.resumed
    }

    pub fn set_resumed(&mut self, resumed: bool) {
        if let Some(attempt) = &mut self.attempt {
            attempt.resumed = Some(resumed);
            self.records.push_back(Effect::Attempt(attempt.clone()));
        }
    }

    pub fn is_down(&self) -> bool {
        self.outage.is_some()
    }

    pub fn recent(&self) -> impl Iterator<Item = &Incident> {
        self.recent.iter()
    }

    /// The incident that has ended the latest epoch, until the next one begins.
    pub fn open_incident(&self) -> Option<&Incident> {
        self.outage.as_ref().filter(|outage| !outage.relaunched).map(|outage| &outage.incident)
    }

    pub fn begin_epoch(&mut self, now: Time, gang: &Gang) {
        let fresh = Attempt {
            attempt: self.attempts(),
            started_at_ms: now,
            checkpoint: self.checkpoint().cloned(),
            ..Attempt::default()
        };
        let attempt = self.attempt.take().filter(|_| gang.formation.live).unwrap_or(fresh);
        let attempt = Attempt { world_size: gang.formation.world_size, ..attempt };
        (self.steps_before, self.epoch_began_at) = (attempt.steps.unwrap_or(0), now);
        self.records.push_back(Effect::Attempt(attempt.clone()));
        self.attempt = Some(attempt);
        self.enter_phase(RecoveryPhase::Start, now);
        self.outage.iter_mut().for_each(|outage| outage.relaunched = true);
    }

    pub fn end_attempt(&mut self, now: Time) {
        if let Some(attempt) = self.attempt.as_mut().filter(|a| a.ended_at_ms.is_none()) {
            attempt.ended_at_ms = Some(now);
            self.records.push_back(Effect::Attempt(attempt.clone()));
        }
    }

    /// Takes in the latest statuses, and says whether more than the count of steps has changed.
    pub fn observe(&mut self, now: Time, gang: &Gang) -> bool {
        let changed = self.observe_attempt(now, gang);
        let Some(back_at) = self.outage.as_mut().and_then(|outage| outage.observe(gang)) else {
            return changed;
        };
        if let Some(incident) =
            self.close_outage(back_at).filter(|_| gang.trainings().next().is_some())
        {
            self.announce(&incident);
        }
        true
    }

    fn observe_attempt(&mut self, now: Time, gang: &Gang) -> bool {
        let Some(attempt) =
            self.attempt.as_mut().filter(|a| a.ended_at_ms.is_none() && gang.all_started())
        else {
            return false;
        };
        let before = attempt.clone();
        let steps = gang.statuses().map(|rank| rank.progress.steps).max().unwrap_or(0);
        attempt.steps = Some(self.steps_before + steps).filter(|&steps| steps > 0);
        if attempt.stepping_at_ms.is_none() {
            attempt.stepping_at_ms = gang.first_beats().max();
        }
        if !gang.formation.live {
            attempt.cold_reason = gang.current().find_map(|member| match &member.status.start {
                Some(Start::Cold { reason }) => Some(reason.clone()),
                _ => None,
            });
            attempt.warm = gang.current().next().map(|_| attempt.cold_reason.is_none());
        }
        let due = attempt.steps != before.steps
            && (before.steps.is_none() || now - self.refreshed_at >= REFRESH_EVERY);
        let changed = attempt.warm != before.warm;
        if due || changed || attempt.stepping_at_ms != before.stepping_at_ms {
            self.refreshed_at = now;
            self.records.push_back(Effect::Attempt(attempt.clone()));
        }
        changed
    }

    fn announce(&mut self, incident: &Incident) {
        let (Some(strategy), Some(ms), Some(lost)) =
            (incident.strategy, incident.downtime_ms, incident.steps_lost)
        else {
            return;
        };
        let down = Span(Duration::from_millis(ms));
        let line = format!("training again after {down}, by {strategy} (steps lost: {lost})");
        let notes = incident.inexact.iter().map(|note| format!("not exact: {note}"));
        self.records.extend([line].into_iter().chain(notes).map(Effect::Notice));
    }

    pub fn close_outage(&mut self, at: Time) -> Option<Incident> {
        let incident = self.outage.take()?.close(at);
        self.downtime_ms += incident.downtime_ms.unwrap_or(0);
        self.publish(incident.clone());
        Some(incident)
    }

    /// Records a fault that ends the epoch, with its action and whether the job pays. Returns its
    /// headline.
    pub fn open(
        &mut self,
        now: Time,
        finding: Finding,
        node: Option<String>,
        (action, charged): (Action, bool),
        gang: &Gang,
    ) -> String {
        let mut incident = Incident { action, charged, ..self.draft(now, finding, node) };
        if let Some(outage) = self.outage.as_mut().filter(|_| std::mem::take(&mut self.retracted)) {
            let old = &mut outage.incident;
            if incident.at_ms < old.at_ms {
                *old.phases_ms.entry(RecoveryPhase::Detect).or_default() +=
                    old.at_ms.0 - incident.at_ms.0;
            }
            (incident.number, incident.at_ms) = (old.number, old.at_ms.min(incident.at_ms));
            (incident.phases_ms, incident.strategy) = (old.phases_ms.clone(), old.strategy);
            outage.incident = incident.clone();
            return self.publish(incident);
        }
        self.incident_count += 1;
        self.begin_outage(incident.at_ms, incident, gang)
    }

    fn begin_outage(&mut self, since: Time, incident: Incident, gang: &Gang) -> String {
        // A fault during an outage prolongs it: the same beats and steps are still owed.
        let owed = self.outage.as_ref().map_or_else(|| Owed::of(gang), |outage| outage.owed);
        // The state may have been restored already, and what that cost must not be forgotten.
        if let Some(outage) = self.outage.as_mut().filter(|outage| outage.relaunched)
            && gang.trainings().any(|training| training.steps_lost.is_some())
        {
            outage.count_losses(gang);
        }
        self.close_outage(since);
        self.outage = Some(Outage::new(incident.clone(), owed, since));
        self.publish(incident)
    }

    /// Something is now done about a sick node, which the job had run on with.
    pub fn take_up(&mut self, now: Time, node: String, action: Action, gang: &Gang) {
        let noted = self
            .recent
            .iter()
            .rfind(|incident| incident.kind == Kind::Slow && incident.node.as_ref() == Some(&node));
        let incident = noted.filter(|noted| noted.action == Action::None).cloned();
        let incident = incident.unwrap_or_else(|| {
            let finding =
                Finding::new(Kind::Slow, Class::Watch, format!("{node} is sick"), Duration::ZERO);
            let incident = self.draft(now, finding, Some(node));
            self.incident_count += 1;
            incident
        });
        self.begin_outage(now, Incident { action, ..incident }, gang);
    }

    pub fn enter_phase(&mut self, phase: RecoveryPhase, now: Time) {
        self.outage.iter_mut().for_each(|outage| outage.enter_phase(phase, now));
    }

    pub fn begin_downtime(&mut self, now: Time) {
        let open = self.outage.iter_mut().filter(|outage| !outage.relaunched);
        open.for_each(|outage| outage.begin_downtime(now));
    }

    pub fn set_strategy(&mut self, strategy: Option<Strategy>) {
        self.amend(|Outage { incident, .. }| {
            incident.strategy = strategy;
            if matches!(incident.action, Action::Restart | Action::Resume) {
                let live = strategy.is_some_and(Strategy::is_live);
                incident.action = if live { Action::Resume } else { Action::Restart };
            }
        });
    }

    /// All ranks are to stop, so a strategy that was to keep some alive has come to nothing.
    pub fn call_off_resume(&mut self, restarts: bool) {
        let outage = self.outage.as_mut();
        if let Some(outage) = outage.filter(|outage| outage.incident.action == Action::Resume) {
            outage.relaunched = false;
            self.set_strategy(restarts.then_some(Strategy::Exit));
        }
    }

    pub fn fall(&mut self, strategy: Strategy, error: &str) {
        self.amend(|outage| {
            outage.relaunched = false;
            outage.incident.strategy = None;
            outage.incident.tried.push(Try { strategy, error: error.to_owned() });
        });
    }

    pub fn saved(&mut self, step: u64, steps_lost: u64) {
        self.amend(|outage| outage.saved(step, steps_lost));
    }

    fn amend(&mut self, change: impl FnOnce(&mut Outage)) {
        if let Some(outage) = &mut self.outage {
            change(outage);
            let incident = outage.incident.clone();
            self.publish(incident);
        }
    }

    /// Records something that the job runs on through, and returns its headline.
    pub fn note(
        &mut self,
        now: Time,
        finding: Finding,
        node: String,
        (action, charged): (Action, bool),
    ) -> String {
        // Tasks that are run again hold up no others.
        let downtime_ms = (action == Action::Restart).then_some(0);
        let incident =
            Incident { action, charged, downtime_ms, ..self.draft(now, finding, Some(node)) };
        self.incident_count += 1;
        self.publish(incident)
    }

    /// Makes way for a better explanation of the open incident. Returns whether it was charged.
    pub fn retract(&mut self) -> bool {
        self.retracted = true;
        self.open_incident().is_some_and(|incident| incident.charged)
    }

    /// Calls off the remedy of the open incident. Returns whether it was charged.
    pub fn waive(&mut self) -> bool {
        let Some(open) = self.open_incident().filter(|open| open.class != Class::Planned) else {
            return false;
        };
        let charged = open.charged;
        self.amend(|outage| {
            (outage.incident.action, outage.incident.charged) = (Action::None, false)
        });
        charged
    }

    pub fn add_node(&mut self, node: String) {
        if self.open_incident().is_some_and(|incident| !incident.nodes.contains(&node)) {
            self.amend(|outage| outage.incident.nodes.push(node));
        }
    }

    /// Closes the records. Returns true if that called off a restart which had been charged.
    pub fn end(&mut self, now: Time, failed: bool) -> bool {
        self.end_attempt(now);
        self.ended_at = Some(now);
        let Some(open) = self.open_incident().cloned() else {
            self.close_outage(now);
            return false;
        };
        self.outage = None;
        let action = if failed { Action::Fail } else { Action::None };
        let strategy = open.strategy.filter(|_| open.steps_lost.is_some());
        self.publish(Incident { action, strategy, charged: false, ..open.clone() });
        open.charged
    }

    fn draft(&self, now: Time, finding: Finding, node: Option<String>) -> Incident {
        finding.into_incident(self.incident_count + 1, self.attempts().saturating_sub(1), now, node)
    }

    fn publish(&mut self, incident: Incident) -> String {
        let headline = incident.headline();
        self.records.push_back(Effect::Incident(incident.clone()));
        self.recent.retain(|other| other.number != incident.number);
        self.recent
            .insert(self.recent.partition_point(|other| other.number < incident.number), incident);
        if self.recent.len() > RECENT_MAX {
            self.recent.pop_front();
        }
        headline
    }
}

stored! {
    struct History {
        "created_at" => created_at: Time,
        "epoch_began_at" => epoch_began_at: Time,
        "ended_at" => ended_at: Option<Time>,
        "incident_count" => incident_count: u32,
        "downtime_ms" => downtime_ms: u64,
        "attempt" => attempt: Option<Attempt>,
        "steps_before" => steps_before: u64,
        "recent" => recent: VecDeque<Incident>,
        "outage" => outage: Option<Outage>,
        "refreshed_at" => refreshed_at: Time,
        #[serde(default)] "has_whole_checkpoint" => has_whole_checkpoint: bool,
    } except { retracted, records }
}
