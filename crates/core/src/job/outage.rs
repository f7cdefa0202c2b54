//! A fault that the job has not yet recovered from, and what it has cost so far.

use super::gang::Gang;
use crate::Time;
use crate::record::{Incident, RecoveryPhase};
use crate::time::millis;
use crate::training::Training;

/// Enough to show the kinds of loss, in a job of any size.
const INEXACT_MAX: usize = 8;

#[derive(Clone, Debug)]
pub(super) struct Outage {
    pub incident: Incident,
    pub owed: Owed,
    /// A new epoch has begun, and may be the one that ends the outage.
    pub relaunched: bool,
    phase: RecoveryPhase,
    phase_began_at: Time,
}

/// What the job had before the fault.
#[derive(Clone, Copy, Debug)]
pub(super) struct Owed {
    /// How many ranks were beating, and must beat again.
    beating: u32,
    position: u64,
    /// A dump has established the position.
    fixed: bool,
}

impl Owed {
    pub fn of(gang: &Gang) -> Owed {
        let furthest = gang.statuses().map(|r| r.progress.resumed_from + r.progress.steps).max();
        let position = gang.committed().or(furthest).unwrap_or(0);
        Owed { beating: gang.beating(), position, fixed: false }
    }
}

impl Outage {
    pub fn new(incident: Incident, owed: Owed, since: Time) -> Outage {
        let phase = RecoveryPhase::Detect;
        Outage { incident, owed, relaunched: false, phase, phase_began_at: since }
    }

    pub fn enter_phase(&mut self, phase: RecoveryPhase, at: Time) {
        let at = at.max(self.phase_began_at);
        *self.incident.phases_ms.entry(self.phase).or_default() += millis(at - self.phase_began_at);
        (self.phase, self.phase_began_at) = (phase, at);
    }

    /// The ranks were at work until `now`.
    pub fn begin_downtime(&mut self, now: Time) {
        self.incident.phases_ms.clear();
        (self.phase, self.phase_began_at) = (RecoveryPhase::Stop, now);
    }

    pub fn saved(&mut self, step: u64, steps_lost: u64) {
        self.owed = Owed { position: step + steps_lost, fixed: true, ..self.owed };
        self.incident.steps_lost = Some(steps_lost);
    }

    /// Takes in the latest statuses. Returns when the job was back, once it is: when the ranks beat
    /// again or, if they never did, when they run.
    pub fn observe(&mut self, gang: &Gang) -> Option<Time> {
        if !self.relaunched {
            // What other nodes had last said at the time of the fault was up to a second old.
            let fresh = gang.committed().filter(|_| !self.owed.fixed).unwrap_or(0);
            self.owed.position = self.owed.position.max(fresh);
            return None;
        }
        if !gang.all_started() {
            return None;
        }
        self.pass_milestones(gang);
        let (beating, trains) = (self.owed.beating, gang.trainings().next().is_some());
        // A gang that has grown owes the first steps of its new ranks too.
        let due = if trains && beating > 0 { u32::MAX } else { beating };
        if gang.beating() < due.min(gang.formation.world_size) {
            return None;
        }
        self.count_losses(gang);
        let started = gang.current().map(|member| member.heard_at - member.status.age);
        Some(gang.first_beats().filter(|_| beating > 0).chain(started).max().unwrap_or_default())
    }

    fn pass_milestones(&mut self, gang: &Gang) {
        use RecoveryPhase::{Connect, Restore, Step};
        let ahead = [Connect, Restore, Step].into_iter().enumerate();
        for (index, phase) in ahead.filter(|&(_, phase)| phase > self.phase).collect::<Vec<_>>() {
            let times = gang.current().flat_map(|member| {
                member.status.ranks.iter().map(move |rank| {
                    Some(member.heard_at - *rank.training.as_ref()?.milestones.get(index)?)
                })
            });
            let Some(times) = times.collect::<Option<Vec<Time>>>() else { return };
            self.enter_phase(phase, times.into_iter().max().unwrap_or_default());
        }
    }

    pub fn count_losses(&mut self, gang: &Gang) {
        let resumed_from =
            gang.statuses().map(|rank| rank.progress.resumed_from).max().unwrap_or(0);
        // Without the training API, a count of 0 may only mean that the optimizer is not restored.
        let known = gang.trainings().any(Training::has_state)
            || (resumed_from > 0 && self.owed.position > 0);
        let counted = known.then(|| self.owed.position.saturating_sub(resumed_from));
        let told = gang.trainings().filter_map(|training| training.steps_lost).max();
        // Survivors do not know how far a dead rank got, and the agent of a lost one cannot say.
        self.incident.steps_lost = told.into_iter().chain(counted).min();
        let inexact = &mut self.incident.inexact;
        for note in gang.trainings().flat_map(|training| &training.inexact) {
            if inexact.len() < INEXACT_MAX && !inexact.contains(note) {
                inexact.push(note.clone());
            }
        }
    }

    pub fn close(mut self, at: Time) -> Incident {
        self.enter_phase(self.phase, at);
        Incident { downtime_ms: Some(self.incident.phases_ms.values().sum()), ..self.incident }
    }
}

stored! {
    struct Outage {
        "incident" => incident: Incident,
        "owed" => owed: Owed,
        "relaunched" => relaunched: bool,
        "phase" => phase: RecoveryPhase,
        "phase_began_at" => phase_began_at: Time,
    }
}

stored! {
    struct Owed {
        "beating" => beating: u32,
        "position" => position: u64,
        "fixed" => fixed: bool,
    }
}
