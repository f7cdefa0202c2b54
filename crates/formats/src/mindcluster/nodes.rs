//! The ConfigMaps in which MindCluster's agents tell of a node's devices, and of the node itself.

use std::collections::BTreeMap;

use remuster_core::Time;
use remuster_core::health::reported::{Level, ReportedFault};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::devices;
use crate::digest::sha256;

pub const LABEL: &str = "mx-consumer-cim=true";

type Reader = fn(&str, Time) -> Result<Vec<ReportedFault>, String>;

/// For each kind of ConfigMap: its name's prefix, its data key, its source's name in the ledger, and its
/// reader.
pub const KINDS: [(&str, &str, &str, Reader); 2] = [
    ("mindx-dl-deviceinfo-", "DeviceInfoCfg", "its device plugin", device_info),
    ("mindx-dl-nodeinfo-", "NodeInfo", "NodeD", node_info),
];

/// A fault code, or a list of codes, is clipped to this length, since it is shown in reasons.
const CODE_CHARS_MAX: usize = 128;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DeviceConfig<'a> {
    #[serde(borrow)]
    device_info: &'a RawValue,
    check_code: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DeviceInfo {
    device_list: Option<BTreeMap<String, String>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DeviceFault {
    npu_name: String,
    fault_code: String,
    fault_level: String,
    fault_time_and_level_map: Option<BTreeMap<String, Occurrence>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Occurrence {
    fault_time: u64,
    fault_level: String,
}

fn clip(code: &str) -> String {
    code.chars().filter(|c| !c.is_control()).take(CODE_CHARS_MAX).collect()
}

/// JSON without the blanks between its tokens.
fn compact(json: &str) -> String {
    let (mut in_string, mut escaped) = (false, false);
    let keep = |&c: &char| {
        let kept = in_string || !c.is_ascii_whitespace();
        in_string ^= c == '"' && !escaped;
        escaped = in_string && c == '\\' && !escaped;
        kept
    };
    json.chars().filter(keep).collect()
}

/// The devices that a node's device plugin lists as free, by resource, as in `huawei.com/Ascend910`.
pub fn free_devices(text: &str) -> BTreeMap<String, Vec<String>> {
    let config = serde_json::from_str::<DeviceConfig>(text).ok();
    let info =
        config.and_then(|own| serde_json::from_str::<DeviceInfo>(own.device_info.get()).ok());
    let lists = info.and_then(|info| info.device_list).unwrap_or_default().into_iter();
    let names =
        |list: String| list.split(',').filter(|name| !name.is_empty()).map(Into::into).collect();
    lists.filter(|(key, _)| !key.contains('-')).map(|(key, list)| (key, names(list))).collect()
}

fn device_info(text: &str, now: Time) -> Result<Vec<ReportedFault>, String> {
    let bad = |error: serde_json::Error| error.to_string();
    let DeviceConfig { device_info, check_code } = serde_json::from_str(text).map_err(bad)?;
    if !sha256(&compact(device_info.get())).eq_ignore_ascii_case(check_code.trim()) {
        return Err("its CheckCode is not the SHA-256 of its DeviceInfo".into());
    }
    let info: DeviceInfo = serde_json::from_str(device_info.get()).map_err(bad)?;
    let (lists, mut all) = (info.device_list.unwrap_or_default(), Vec::new());
    for (_, json) in lists.iter().filter(|(key, json)| key.ends_with("-Fault") && !json.is_empty())
    {
        let faults: Option<Vec<DeviceFault>> = serde_json::from_str(json).map_err(bad)?;
        for fault in faults.into_iter().flatten() {
            let mut codes = fault.fault_time_and_level_map.unwrap_or_default();
            if codes.is_empty() {
                codes.insert(fault.fault_code, Occurrence::default());
            }
            for (code, Occurrence { fault_time, fault_level }) in codes {
                let level = Level::named(&fault_level).or(Level::named(&fault.fault_level));
                let since = if fault_time == 0 { now } else { now.min(Time(fault_time)) };
                let found = devices(&fault.npu_name).pop().zip(level);
                all.extend(found.map(|(id, level)| ReportedFault {
                    device: Some(id),
                    level,
                    code: clip(&code),
                    since,
                }));
            }
        }
    }
    // A device that is listed as unhealthy with no known fault is taken out of use too.
    let unhealthy = lists.iter().filter(|(key, _)| key.ends_with("-Unhealthy"));
    for id in unhealthy.flat_map(|(_, list)| devices(list)) {
        if all.iter().all(|own| own.device.as_ref() != Some(&id)) {
            all.push(ReportedFault {
                device: Some(id),
                level: Level::Separate,
                code: String::new(),
                since: now,
            });
        }
    }
    Ok(all)
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct NodeConfig {
    node_info: NodeInfo,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct NodeInfo {
    node_status: String,
    fault_dev_list: Option<Vec<Part>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Part {
    fault_code: Option<Vec<String>>,
}

fn node_info(text: &str, now: Time) -> Result<Vec<ReportedFault>, String> {
    let NodeConfig { node_info } = serde_json::from_str(text).map_err(|error| error.to_string())?;
    let level = match &*node_info.node_status {
        "Healthy" => return Ok(Vec::new()),
        "UnHealthy" => Level::Separate,
        "SubHealthy" => Level::SubHealth,
        "PreSeparate" => Level::PreSeparate,
        other => return Err(format!("`{}` is no NodeStatus", clip(other))),
    };
    let parts = node_info.fault_dev_list.into_iter().flatten();
    let codes: Vec<String> = parts.flat_map(|part| part.fault_code).flatten().collect();
    Ok(vec![ReportedFault { device: None, level, code: clip(&codes.join(",")), since: now }])
}
