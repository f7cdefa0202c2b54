//! Holds a round back until a restarted controller knows what the ranks can do.
//!
//! Such a controller has only the statuses that were last stored. Training may have begun, recovered or finished
//! since, and to stop the ranks on those statuses would lose their work.

use super::round::{Aim, Step};
use super::{Ending, Gang, Next};
use crate::WorkContext;
use crate::model::record::Strategy;

impl Gang {
    pub(super) fn is_reconnecting(&self) -> bool {
        self.round.as_ref().is_some_and(|round| round.step == Step::Reconnecting)
    }

    /// Enters the round with what the nodes have said by now.
    pub(super) fn reconnected(&mut self, cx: &mut WorkContext<'_>) {
        self.observe(cx);
        let Some(round) = &mut self.round else { return };
        let (preemption, then, orderly) =
            (round.preemption.take(), round.then.clone(), round.is_orderly());
        if !(round.on_notice && matches!(round.aim, Aim::Save)) {
            return self.bring_to_rest(cx, orderly);
        }
        if self.group.all_finished() && !self.runs_torchrun() && self.outage.pending().is_none() {
            self.round = None;
            return self.watch(cx);
        }
        preemption.into_iter().for_each(|evidence| self.record_preemption(cx, evidence));
        if !self.options().allow(Strategy::Dump) {
            return self.end_round(cx);
        }
        if let Next::End(Ending::Aborted { signal }) = then {
            self.record_notice(cx, signal);
        }
        self.bring_to_rest(cx, orderly);
    }
}
