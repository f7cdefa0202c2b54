//! Translates clients' requests into the core's reports. An error says which field is wrong.

use remuster_core::model::manager::{FaultType, ManagerStrategy, Outcome, Report};
use remuster_core::model::record::Strategy;
use remuster_formats::mindcluster::public;

use crate::signals::FAULT_TYPES;
use crate::wire;

const NOT_READY: i32 = 404;
const ISOLATE: i32 = 201;
const RECOVERABLE: i32 = 405;
const CLIENT_ERROR: i32 = 499;

fn shown(text: &str) -> String {
    format!("{:?}", text.chars().take(40).collect::<String>())
}

fn rank(text: &str) -> Result<u32, String> {
    text.parse().map_err(|_| format!("{} is no rank", shown(text)))
}

pub fn faults(request: &wire::ProcessFaultRequest) -> Result<Report, String> {
    let fault = |own: &wire::FaultRank| -> Result<(u32, FaultType), String> {
        let kind = FAULT_TYPES.iter().find(|(_, name)| *name == own.fault_type);
        let kind = kind.ok_or_else(|| format!("{} is no faultType", shown(&own.fault_type)))?;
        Ok((rank(&own.rank_id)?, kind.0))
    };
    let mut all = request.fault_ranks.iter().map(fault).collect::<Result<Vec<_>, _>>()?;
    all.sort_unstable();
    all.dedup();
    Ok(Report::Faults(all))
}

fn code(status: &Option<wire::Status>) -> Result<i32, String> {
    Ok(status.as_ref().ok_or("it has no status")?.code)
}

pub fn stopped(request: &wire::StopCompleteRequest) -> Result<Report, String> {
    Ok(Report::Stopped { ready: code(&request.status)? != NOT_READY })
}

/// Reads the strategies that a client offers, and ignores those that remuster does not know.
pub fn offer(request: &wire::RecoverStrategyRequest) -> Result<Report, String> {
    let strategies = |name: &String| match &**name {
        "retry" => &[Strategy::Retry][..],
        "recover" => &[Strategy::RecoverInPlace, Strategy::Recover],
        "downgrade" => &[Strategy::ElasticTraining],
        "migration" => &[Strategy::HotSwitch],
        "dump" => &[Strategy::Dump],
        _ => &[],
    };
    let mut offered: Vec<Strategy> =
        request.strategies.iter().flat_map(strategies).copied().collect();
    offered.sort_unstable();
    offered.dedup();
    Ok(Report::Offer(offered))
}

pub fn status(request: &wire::RecoverStatusRequest) -> Result<Report, String> {
    let outcome = match code(&request.status)? {
        0 => Outcome::Succeeded,
        ISOLATE => Outcome::Isolate(
            request.isolate_rank_ids.iter().map(|text| rank(text)).collect::<Result<_, _>>()?,
        ),
        RECOVERABLE => Outcome::Recoverable,
        code => Outcome::Failed { code, broken: code == CLIENT_ERROR },
    };
    use ManagerStrategy::*;
    let mut strategies = [Retry, Recover, Shrink, Grow, Migrate, Dump, Exit].into_iter();
    match strategies.find(|&strategy| crate::signals::name(strategy) == request.strategy) {
        None if !request.strategy.is_empty() => {
            Err(format!("{} is no strategy", shown(&request.strategy)))
        }
        strategy => Ok(Report::Status { strategy, outcome }),
    }
}

pub fn public(request: wire::PublicFaultRequest) -> public::Request {
    let influence = |wire::PubFaultInfo { node_name, node_sn, device_ids }| public::Influence {
        node_name,
        node_sn,
        device_ids,
    };
    let fault = |own: wire::Fault| public::Fault {
        fault_id: own.fault_id,
        fault_type: own.fault_type,
        fault_code: own.fault_code,
        fault_time: own.fault_time,
        assertion: own.assertion,
        fault_location: Some(own.fault_location.into_iter().collect()),
        influence: own.influence.into_iter().map(influence).collect(),
        description: own.description,
    };
    let wire::PublicFaultRequest { id, timestamp, version, resource, faults } = request;
    public::Request {
        id,
        timestamp,
        version,
        resource,
        faults: faults.into_iter().map(fault).collect(),
    }
}
