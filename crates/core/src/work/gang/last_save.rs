//! Gets the newest snapshot onto the disk when a job fails, or is told to end while its ranks cannot save.
//!
//! Only the script can write a checkpoint that it will find again. So its ranks are started once more, restore
//! the snapshot, and pause. From there on this is an ordinary dump. It is no attempt, and changes no verdict.

use super::round::{Aim, Round, Step};
use super::{Ending, Gang, Next, Stage};
use crate::model::record::Strategy;
use crate::model::spec::Nodes;
use crate::model::training::TrainingStage;
use crate::work::group::selection;
use crate::{Time, WorkContext};

impl Gang {
    /// Whether a last save may follow, of a snapshot whose parts a restarted controller has not yet heard of.
    pub(super) fn awaits_snapshots(&self, now: Time, then: &Next) -> bool {
        let may_save = match then {
            Next::End(Ending::Failed { .. }) => true,
            // The rest of the grace period is for the save.
            Next::End(Ending::Aborted { .. }) => {
                self.snapshots.save_by().is_some_and(|by| now + self.spec.policy.grace / 2 < by)
            }
            _ => false,
        };
        may_save && self.batch.is_none() && !self.held && !self.group.all_reported()
    }

    /// Ends the job, after a last save if that is both needed and possible.
    pub(super) fn save_and_end(&mut self, cx: &mut WorkContext<'_>, ending: Ending) {
        // A node that is merely avoided may still save its part, and can do no more harm.
        self.group.members.values_mut().for_each(|member| member.is_avoided = false);
        let is_on_notice = matches!(ending, Ending::Aborted { signal } if signal.is_notice())
            && self.snapshots.save_by().is_some_and(|deadline| cx.now < deadline);
        let staying = is_on_notice.then(|| self.group.ignoring_notices());
        let group = staying.as_ref().unwrap_or(&self.group);
        let is_wanted = (is_on_notice || matches!(ending, Ending::Failed { .. }))
            && !(self.held || self.snapshots.only_saves())
            && self.spec.policy.strategies.contains(&Strategy::Dump)
            && !group.trainings().any(|training| training.has_returned);
        let newest = self.snapshots.whole(group).into_iter().next().filter(|whole| {
            let is_on_disk = whole.id.call == 0 && self.attempt.saved_step() >= Some(whole.id.step);
            is_wanted && whole.can_be_saved() && !is_on_disk
        });
        let Some(whole) = newest else { return self.end(cx, ending) };
        // State that is replicated can be saved by however many nodes are left. Sharded state needs them all,
        // even one that is held.
        let minimums = [1, self.group.formation.nodes].into_iter();
        // The job may have been scaled down since its ranks started.
        let range =
            |min: u32| Nodes { min, max: min.max(self.spec.nodes.max), ..self.spec.nodes.clone() };
        let mut choices = minimums.map(|min| selection::choose(group, &range(min), cx));
        let fitting = choices.find(|chosen| {
            let size: u32 = chosen.iter().map(|id| group.members[id].status.profile.ranks).sum();
            whole.world_size() == size || (whole.is_replicated() && size > 0)
        });
        let step = whole.id.step;
        let Some(chosen) = fitting else { return self.end(cx, ending) };
        cx.notice(format!(
            "starting the ranks once more, only to save the snapshot of step {step}"
        ));
        self.assign(cx, &chosen, false, true);
        self.round = Some(Round::new(Aim::Save, Next::End(ending)));
        self.set_step(cx, Step::Reloading);
        (self.deadline, self.last_call_at) = (None, None);
        self.enter(cx, Stage::Running);
    }

    /// Takes the step that the statuses allow. Any fault ends the save, and is no incident.
    pub(super) fn follow_last_save(&mut self, cx: &mut WorkContext<'_>) {
        let has_ended =
            self.group.statuses().any(|rank| rank.exit.is_some() || rank.failure().is_some());
        let is_reloading = self.round.as_ref().is_some_and(|round| round.step == Step::Reloading);
        if has_ended || !self.group.departed.is_empty() {
            self.abandon_last_save(cx, "a rank has ended");
        } else if !is_reloading {
            self.follow_round(cx);
        } else if self.group.all_training(|training| training.stage == TrainingStage::Paused) {
            self.choose_strategy(cx);
        }
    }

    pub(super) fn abandon_last_save(&mut self, cx: &mut WorkContext<'_>, why: &str) {
        cx.notice(format!("the snapshot could not be saved: {why}"));
        self.give_up(cx);
    }
}
