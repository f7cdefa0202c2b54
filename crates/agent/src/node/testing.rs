//! Runs this node's part in a test with another node, while it has no ranks.

use remuster_core::model::pair_test::{PairOutcome, PairResult, PairTest};

use super::{Activity, Node};
use crate::clock::Now;
use crate::pair_test::RunningTest;

impl Node {
    /// The order is repeated until its result has come, so a node that is busy ignores it.
    pub(super) fn begin_test(&mut self, test: &PairTest, now: Now) {
        let is_new = self.tested.as_ref().is_none_or(|tested| tested.id < test.id);
        let is_staying = self.interrupt.is_none() && self.farewell.is_none();
        if !(is_new && is_staying && matches!(self.activity, Activity::Idle)) {
            return;
        }
        match RunningTest::start(
            &self.facilities.config,
            &self.facilities.hardware.devices,
            test,
            now,
        ) {
            Ok(running) => self.switch(Activity::Testing(running), now),
            Err(error) => self.end_test(
                test.id,
                PairOutcome::Void(format!("Python cannot run: {error}")),
                now,
            ),
        }
    }

    pub(super) fn advance_test(&mut self, now: Now) {
        let Activity::Testing(test) = &self.activity else { return };
        let is_unwanted =
            self.pending.is_some() || self.interrupt.is_some() || self.farewell.is_some();
        let abandoned = || is_unwanted.then(|| PairOutcome::Void("it was abandoned".into()));
        if let Some(outcome) = test.poll(&self.facilities.output.redactor, now).or_else(abandoned) {
            self.end_test(test.id, outcome, now);
        }
    }

    fn end_test(&mut self, id: u64, outcome: PairOutcome, now: Now) {
        self.tested = Some(PairResult { id, outcome });
        self.switch(Activity::Idle, now);
    }
}
