//! How long does the core take to name the rank that 16,000 others wait for?
//!
//! The ranks form a mesh of 8 for tensors, 20 stages and 100 copies, and each reports a group along each axis.

use std::time::{Duration, Instant};

use remuster_core::diagnosis::diagnose_hang;
use remuster_core::diagnosis::watchdog::Stall;
use remuster_core::model::inspection::{Call, Group, Habit, Inspection};
use remuster_core::model::node::RankStatus;

const TENSOR: u32 = 8;
const STAGES: u32 = 20;
const COPIES: u32 = 100;
const SIZE: u32 = TENSOR * STAGES * COPIES;
const CULPRIT: u32 = 12_345;
const COMPLETED: u64 = 4;

/// The rank's record of a group, in which it waits for a call of `pending` elements, if any.
fn group(members: [u32; 3], pending: Option<u64>) -> Group {
    let call = |number, size: u64| Call {
        order: number,
        number: Some(number),
        operation: "all_reduce".into(),
        size: format!("{size} float"),
        line: "/work/model.py:120".into(),
        habit: Habit::Usual,
        is_pending: number > COMPLETED,
        ..Call::default()
    };
    let completed = (1..=COMPLETED).map(|number| call(number, 1));
    let calls: Vec<Call> = completed.chain(pending.map(|size| call(COMPLETED + 1, size))).collect();
    Group {
        name: format!("nccl:{members:?}"),
        members: vec![members],
        issued: calls.len() as u64,
        calls,
    }
}

/// The culprit's tensor group waits for it, their data groups for them, and all others for those in the world.
fn rank(rank: u32, culprit_calls: Option<u64>) -> RankStatus {
    let place = |rank| rank % (TENSOR * STAGES);
    let is_beside = rank / TENSOR == CULPRIT / TENSOR;
    let is_copy = !is_beside && place(rank) / TENSOR == place(CULPRIT) / TENSOR;
    let groups = vec![
        group(
            [rank - rank % TENSOR, 1, TENSOR],
            if rank == CULPRIT { culprit_calls } else { is_beside.then_some(1) },
        ),
        group([place(rank), TENSOR * STAGES, COPIES], is_copy.then_some(1)),
        group([0, 1, SIZE], (!is_beside && !is_copy).then_some(1)),
    ];
    let inspection =
        Inspection { groups, is_still: true, is_running: true, ..Inspection::default() };
    let stack = "  File \"/work/train.py\", line 80 in step\n".repeat(20);
    RankStatus { rank, stack, inspection: Some(Box::new(inspection)), ..RankStatus::default() }
}

fn main() {
    let stall =
        Stall { quiet: Duration::from_secs(30), ranks: (0..SIZE).collect(), starting: false };
    for (name, culprit_calls) in [("is stuck", None), ("has another size", Some(2))] {
        let ranks: Vec<RankStatus> = (0..SIZE).map(|own| rank(own, culprit_calls)).collect();
        let began = Instant::now();
        let finding = diagnose_hang(&ranks, &stall, &[]);
        println!("one of {SIZE} ranks {name}: {:.1?}", began.elapsed());
        assert_eq!(finding.rank, Some(CULPRIT), "{finding:?}");
    }
}
