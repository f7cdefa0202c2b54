//! From the core's orders to what clients are sent.

use remuster_core::model::manager::{FaultType, Order, Tag, Way, Word};
use remuster_formats::digest::sha256;

use crate::wire::{FaultRank, ProcessManageSignal};

pub const FAULT_TYPES: [(FaultType, &str); 3] =
    [(FaultType::Memory, "0"), (FaultType::Normal, "1"), (FaultType::Network, "2")];
/// How long a client is to let the links of a collective come back.
const NETWORK_TIMEOUT_S: i64 = 33;

const CHANGE: &str = "change_strategy";
const PODS_EXIT: &str = "fault_nodes_exit";

pub fn name(way: Way) -> &'static str {
    match way {
        Way::Retry => "retry",
        Way::InPlace | Way::Recover => "recover",
        Way::Shrink => "downgrade",
        Way::Grow => "upgrade",
        Way::Migrate => "migration",
        Way::Dump => "dump",
        Way::Exit => "exit",
    }
}

/// It is the same from any server, so that a client can tell a signal that it has had.
fn uuid(job: &str, Tag { at, number }: Tag) -> String {
    format!("{:x}-{:.32}", u128::from(at.0) * 1_000_000, sha256(&format!("{job}/{number}")))
}

pub fn keep_alive(job: &str, tag: Option<Tag>) -> ProcessManageSignal {
    let (uuid, job_id) = (tag.map(|tag| uuid(job, tag)).unwrap_or_default(), job.to_owned());
    ProcessManageSignal { uuid, job_id, signal_type: "keep-alive".into(), ..<_>::default() }
}

/// `None` ends the stream.
pub fn signal(job: &str, order: &Order) -> Option<ProcessManageSignal> {
    let has = |kind| order.ranks.iter().any(|&(_, own)| own == kind);
    let (kind, actions): (_, &[&str]) = match order.word {
        Word::Stop => ("stopTrain", &["stop_train"]),
        Word::PreExit => ("preExitProcess", &["pre exit process"]),
        Word::Faults if has(FaultType::Normal) => ("globalFault", &["on_global_rank", PODS_EXIT]),
        Word::Faults => ("globalFault", &["on_global_rank"]),
        Word::Use(Way::InPlace, _) => ("changeStrategy", &[CHANGE, "fault_nodes_restart"]),
        Word::Use(_, true) | Word::Exit(true) => ("changeStrategy", &[CHANGE, PODS_EXIT]),
        Word::Use(_, false) | Word::Exit(false) => ("changeStrategy", &[CHANGE]),
        Word::Save => ("saveAndExit", &["save_and_exit"]),
        Word::Isolate => ("faultNodesExit", &[PODS_EXIT]),
        Word::Kill => ("killMaster", &[]),
        Word::BeginSwitch => ("hot-switch", &["hot switch"]),
        Word::BackupRuns => ("hot-switch", &["new pod running"]),
        Word::StopSwitch => ("hot-switch", &["stop switch"]),
        Word::Close => return None,
    };
    let way = match order.word {
        Word::Use(way, _) => Some(way),
        Word::Exit(_) => Some(Way::Exit),
        _ => None,
    };
    let extra = match way {
        Some(Way::InPlace) => "recover-in-place",
        Some(Way::Shrink) => r#"{"scale-in-strategy": "DP"}"#,
        Some(Way::Grow) => r#"{"scale-out-strategy": "DP"}"#,
        Some(Way::Exit) => "dump_exit",
        _ => "",
    };
    let rank = |&(rank, kind): &(u32, FaultType)| FaultRank {
        rank_id: rank.to_string(),
        fault_type: FAULT_TYPES.iter().find(|(own, _)| *own == kind).map_or("", |own| own.1).into(),
    };
    let is_of_network = order.word == Word::Faults && has(FaultType::Network);
    Some(ProcessManageSignal {
        uuid: uuid(job, order.tag),
        job_id: job.to_owned(),
        signal_type: kind.into(),
        actions: actions.iter().map(|&action| action.into()).collect(),
        fault_ranks: order.ranks.iter().map(rank).collect(),
        change_strategy: way.map_or("", name).into(),
        timeout: if is_of_network { NETWORK_TIMEOUT_S } else { 0 },
        node_rank_ids: order.pods.iter().map(u32::to_string).collect(),
        extra_params: extra.into(),
    })
}
