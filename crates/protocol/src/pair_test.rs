use std::time::Duration;

use remuster_core::model::pair_test::{PairOutcome, PairResult, PairTest};
use remuster_core::model::time::millis;

use crate::v1::{self, pair_result::Outcome};

impl From<PairTest> for v1::PairTest {
    fn from(test: PairTest) -> v1::PairTest {
        let PairTest { id, first_rank, world_size, store, address, bad_devices } = test;
        v1::PairTest { id, first_rank, world_size, store: Some(store.into()), address, bad_devices }
    }
}

impl From<v1::PairTest> for PairTest {
    fn from(wire: v1::PairTest) -> PairTest {
        let v1::PairTest { id, first_rank, world_size, store, address, bad_devices } = wire;
        let store = store.unwrap_or_default().into();
        PairTest { id, first_rank, world_size, store, address, bad_devices }
    }
}

impl From<PairResult> for v1::PairResult {
    fn from(result: PairResult) -> v1::PairResult {
        let outcome = match result.outcome {
            PairOutcome::Passed(took) => Outcome::Passed(millis(took)),
            PairOutcome::PairFailed(why) => Outcome::PairFailed(why),
            PairOutcome::NodeFailed(why) => Outcome::NodeFailed(why),
            PairOutcome::Void(why) => Outcome::Void(why),
        };
        v1::PairResult { id: result.id, outcome: Some(outcome) }
    }
}

impl From<v1::PairResult> for PairResult {
    fn from(wire: v1::PairResult) -> PairResult {
        let outcome = match wire.outcome.unwrap_or(Outcome::Void(String::new())) {
            Outcome::Passed(ms) => PairOutcome::Passed(Duration::from_millis(ms)),
            Outcome::PairFailed(why) => PairOutcome::PairFailed(why),
            Outcome::NodeFailed(why) => PairOutcome::NodeFailed(why),
            Outcome::Void(why) => PairOutcome::Void(why),
        };
        PairResult { id: wire.id, outcome }
    }
}
