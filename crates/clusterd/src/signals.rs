//! Translates the core's orders into the signals that clients are sent.

use remuster_core::model::manager::{FaultType, ManagerSignal, ManagerStrategy, Order, Tag};
use remuster_formats::digest::sha256;

use crate::wire::{FaultRank, ProcessManageSignal};

pub const FAULT_TYPES: [(FaultType, &str); 3] =
    [(FaultType::Memory, "0"), (FaultType::Normal, "1"), (FaultType::Network, "2")];
/// How long a client is to let the links of a collective come back.
const NETWORK_TIMEOUT_S: i64 = 33;

const CHANGE: &str = "change_strategy";
const PODS_EXIT: &str = "fault_nodes_exit";

pub fn name(strategy: ManagerStrategy) -> &'static str {
    match strategy {
        ManagerStrategy::Retry => "retry",
        ManagerStrategy::InPlace | ManagerStrategy::Recover => "recover",
        ManagerStrategy::Shrink => "downgrade",
        ManagerStrategy::Grow => "upgrade",
        ManagerStrategy::Migrate => "migration",
        ManagerStrategy::Dump => "dump",
        ManagerStrategy::Exit => "exit",
    }
}

/// A signal's id. Every server gives it the same one, so that a client can recognise a repeated signal.
fn uuid(job: &str, Tag { at, number }: Tag) -> String {
    format!("{:x}-{:.32}", u128::from(at.0) * 1_000_000, sha256(&format!("{job}/{number}")))
}

pub fn keep_alive(job: &str, tag: Option<Tag>) -> ProcessManageSignal {
    let (uuid, job_id) = (tag.map(|tag| uuid(job, tag)).unwrap_or_default(), job.to_owned());
    ProcessManageSignal { uuid, job_id, signal_type: "keep-alive".into(), ..<_>::default() }
}

/// The signal for an order, or `None` if the order ends the stream.
pub fn signal(job: &str, order: &Order) -> Option<ProcessManageSignal> {
    let has = |kind| order.ranks.iter().any(|&(_, own)| own == kind);
    let (kind, actions): (_, &[&str]) = match order.signal {
        ManagerSignal::Stop => ("stopTrain", &["stop_train"]),
        ManagerSignal::PreExit => ("preExitProcess", &["pre exit process"]),
        ManagerSignal::Faults if has(FaultType::Normal) => {
            ("globalFault", &["on_global_rank", PODS_EXIT])
        }
        ManagerSignal::Faults => ("globalFault", &["on_global_rank"]),
        ManagerSignal::Use(ManagerStrategy::InPlace, _) => {
            ("changeStrategy", &[CHANGE, "fault_nodes_restart"])
        }
        ManagerSignal::Use(_, true) | ManagerSignal::Exit(true) => {
            ("changeStrategy", &[CHANGE, PODS_EXIT])
        }
        ManagerSignal::Use(_, false) | ManagerSignal::Exit(false) => ("changeStrategy", &[CHANGE]),
        ManagerSignal::Save => ("saveAndExit", &["save_and_exit"]),
        ManagerSignal::Isolate => ("faultNodesExit", &[PODS_EXIT]),
        ManagerSignal::Kill => ("killMaster", &[]),
        ManagerSignal::BeginSwitch => ("hot-switch", &["hot switch"]),
        ManagerSignal::BackupRuns => ("hot-switch", &["new pod running"]),
        ManagerSignal::StopSwitch => ("hot-switch", &["stop switch"]),
        ManagerSignal::Close => return None,
    };
    let strategy = match order.signal {
        ManagerSignal::Use(strategy, _) => Some(strategy),
        ManagerSignal::Exit(_) => Some(ManagerStrategy::Exit),
        _ => None,
    };
    let extra = match strategy {
        Some(ManagerStrategy::InPlace) => "recover-in-place",
        Some(ManagerStrategy::Shrink) => r#"{"scale-in-strategy": "DP"}"#,
        Some(ManagerStrategy::Grow) => r#"{"scale-out-strategy": "DP"}"#,
        Some(ManagerStrategy::Exit) => "dump_exit",
        _ => "",
    };
    let rank = |&(rank, kind): &(u32, FaultType)| FaultRank {
        rank_id: rank.to_string(),
        fault_type: FAULT_TYPES.iter().find(|(own, _)| *own == kind).map_or("", |own| own.1).into(),
    };
    let is_of_network = order.signal == ManagerSignal::Faults && has(FaultType::Network);
    Some(ProcessManageSignal {
        uuid: uuid(job, order.tag),
        job_id: job.to_owned(),
        signal_type: kind.into(),
        actions: actions.iter().map(|&action| action.into()).collect(),
        fault_ranks: order.ranks.iter().map(rank).collect(),
        change_strategy: strategy.map_or("", name).into(),
        timeout: if is_of_network { NETWORK_TIMEOUT_S } else { 0 },
        node_rank_ids: order.pods.iter().map(u32::to_string).collect(),
        extra_params: extra.into(),
    })
}
