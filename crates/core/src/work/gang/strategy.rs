//! Chooses and starts a strategy, once the ranks have paused or parked.

use std::collections::BTreeSet;

use super::options::Means;
use super::round::{Aim, Step};
use super::{Gang, Stage};
use crate::WorkContext;
use crate::model::node::NodeId;
use crate::model::record::{RecoveryPhase, Strategy};

impl Gang {
    /// Call this when all ranks have paused, or all that are left have parked.
    pub(super) fn choose_strategy(&mut self, cx: &mut WorkContext<'_>) {
        let Some(round) = &self.round else { return };
        let paused = self.stage != Stage::Halting;
        if paused && round.snapshot_suffices && self.group.takes_snapshots() {
            return self.give_up(cx);
        }
        let choice = self.options().choose(cx, round);
        let resumes = matches!(choice, Some((_, Means::Nodes(_))));
        if paused && !resumes && matches!(round.aim, Aim::Move(_)) {
            return self.call_off(cx, "its nodes are no longer fit");
        }
        if !paused && !resumes && self.options().is_worth_waiting(cx, round) {
            if round.step != Step::Awaiting {
                let shortage = self.shortage(cx);
                self.set_step(cx, Step::Awaiting);
                self.outage.enter_phase(cx, RecoveryPhase::Start);
                cx.save();
                cx.notice(format!("waiting: {shortage}"));
            }
            return;
        }
        match choice {
            Some((strategy, Means::Nodes(chosen))) => self.resume(cx, strategy, &chosen),
            Some((strategy, Means::Writer(writer))) => {
                self.adopt(cx, strategy);
                self.snapshots.handle_dump();
                self.outage.enter_phase(cx, RecoveryPhase::Save);
                self.take_step(cx, Step::Dumping { writer });
            }
            None if paused => self.halt(cx),
            None => self.give_up(cx),
        }
    }

    fn adopt(&mut self, cx: &mut WorkContext<'_>, strategy: Strategy) {
        tracing::info!(%strategy, "chose a strategy");
        self.round.iter_mut().for_each(|round| round.strategy = Some(strategy));
        self.outage.set_strategy(cx, Some(strategy));
    }

    fn resume(&mut self, cx: &mut WorkContext<'_>, strategy: Strategy, chosen: &[NodeId]) {
        let Some(round) = &self.round else { return };
        let staying: BTreeSet<u32> = self.options().staying(cx, round, strategy, chosen).collect();
        let living = self.group.survivors().map(|(_, rank, _)| rank.rank);
        let to_kill: Vec<u32> = living.filter(|rank| !staying.contains(rank)).collect();
        let Some(round) = &mut self.round else { return };
        if self.stage != Stage::Halting || !to_kill.is_empty() {
            round.to_kill.extend(to_kill);
            return self.halt(cx);
        }
        (round.to_kill, round.hung, round.check) = (BTreeSet::new(), BTreeSet::new(), false);
        if strategy == Strategy::Retry {
            cx.budget.note_retry();
        } else {
            round.culprits.clear();
        }
        self.adopt(cx, strategy);
        self.set_step(cx, Step::Resuming);
        self.launch(cx, chosen, true);
    }
}
