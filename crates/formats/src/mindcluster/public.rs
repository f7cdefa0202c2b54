//! Faults that any monitor may send, by a call or in a ConfigMap.

use std::collections::{BTreeMap, BTreeSet};

use remuster_core::health::reported::Level;
use serde::Deserialize;

pub const LABEL: &str = "mc-consumer-publicfault=true";
pub const KEY: &str = "PublicFault";

/// The start of 2025, in milliseconds. An earlier time was probably given in seconds.
const TIME_MIN: i64 = 1_735_689_600_000;

/// Who may send faults, and the level of each code.
#[derive(Clone, Debug)]
pub struct Rules {
    pub senders: BTreeSet<String>,
    pub levels: BTreeMap<String, Level>,
}

impl Default for Rules {
    fn default() -> Rules {
        let levels = [("220001001", Level::Separate), ("010001001", Level::SubHealth)];
        Rules {
            senders: ["CCAE", "fd-online", "pingmesh"].map(String::from).into(),
            levels: levels.map(|(code, level)| (code.to_owned(), level)).into(),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Request {
    pub id: String,
    pub timestamp: i64,
    pub version: String,
    pub resource: String,
    pub faults: Vec<Fault>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Fault {
    pub fault_id: String,
    pub fault_type: String,
    pub fault_code: String,
    pub fault_time: i64,
    pub assertion: String,
    pub fault_location: Option<BTreeMap<String, String>>,
    pub influence: Vec<Influence>,
    pub description: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Influence {
    pub node_name: String,
    #[serde(rename = "nodeSN")]
    pub node_sn: String,
    pub device_ids: Vec<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Assertion {
    Occur,
    Recover,
    /// The fault clears itself.
    Once,
}

/// One valid fault, on one node.
#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    pub fault_id: String,
    pub assertion: Assertion,
    pub level: Level,
    pub code: String,
    pub node: NodeKey,
    /// The affected devices, or `None` for the whole node.
    pub devices: Option<Vec<u32>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum NodeKey {
    Name(String),
    Serial(String),
}

#[derive(Debug, PartialEq)]
pub struct Claims {
    pub sender: String,
    /// The valid faults, of which there is at least one.
    pub all: Vec<Claim>,
}

fn ensure(holds: bool, rule: &str) -> Result<(), String> {
    holds.then_some(()).ok_or_else(|| rule.to_owned())
}

fn is_id(text: &str) -> bool {
    (8..=128).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

impl Request {
    /// Validates the request, and skips invalid faults. If none is left, the error is that of the first.
    pub fn check(self, rules: &Rules) -> Result<Claims, String> {
        ensure(is_id(&self.id), "id must be 8 to 128 letters, digits, -, _ or .")?;
        ensure(self.timestamp >= TIME_MIN, "timestamp must be in milliseconds, from 2025 on")?;
        ensure(self.version == "1.0", "version must be 1.0")?;
        ensure(rules.senders.contains(&self.resource), "resource is no sender that is allowed")?;
        ensure((1..=100).contains(&self.faults.len()), "there must be 1 to 100 faults")?;
        let (mut all, mut first) = (Vec::new(), None);
        for fault in self.faults {
            match fault.check(rules) {
                Ok(claims) => all.extend(claims),
                Err(why) => _ = first.get_or_insert(why),
            }
        }
        first.filter(|_| all.is_empty()).map_or(Ok(Claims { sender: self.resource, all }), Err)
    }
}

impl Fault {
    fn check(self, rules: &Rules) -> Result<Vec<Claim>, String> {
        ensure(is_id(&self.fault_id), "faultId must be 8 to 128 letters, digits, -, _ or .")?;
        let types = ["NPU", "Node", "Network", "Storage"];
        ensure(
            types.contains(&&*self.fault_type),
            "faultType must be NPU, Node, Network or Storage",
        )?;
        let level = *rules.levels.get(&self.fault_code).ok_or("faultCode has no level here")?;
        ensure(self.fault_time >= TIME_MIN, "faultTime must be in milliseconds, from 2025 on")?;
        let assertion = match &*self.assertion {
            "occur" => Assertion::Occur,
            "recover" => Assertion::Recover,
            "once" => Assertion::Once,
            _ => return Err("assertion must be occur, recover or once".into()),
        };
        let locations = self.fault_location.as_ref().map_or(0, BTreeMap::len);
        ensure(locations <= 10, "faultLocation may have 10 entries")?;
        ensure(self.description.chars().count() <= 512, "description may have 512 characters")?;
        ensure(
            (1..=1000).contains(&self.influence.len()),
            "influence must have 1 to 1000 entries",
        )?;
        let claim = |Influence { node_name, node_sn, device_ids }| {
            let known =
                device_ids.iter().filter_map(|&id| u32::try_from(id).ok().filter(|&id| id < 32));
            let devices: BTreeSet<u32> = known.collect();
            let is_valid = !devices.is_empty() && devices.len() == device_ids.len();
            ensure(is_valid, "deviceIds must be 1 to 32 distinct numbers from 0 to 31")?;
            let node = match (node_name.is_empty(), node_sn.is_empty()) {
                (false, _) => NodeKey::Name(node_name),
                (true, false) => NodeKey::Serial(node_sn),
                (true, true) => return Err("influence needs a nodeName or a nodeSN".to_owned()),
            };
            let devices = (self.fault_type != "Node").then(|| Vec::from_iter(devices));
            let (fault_id, code) = (self.fault_id.clone(), self.fault_code.clone());
            Ok(Claim { fault_id, assertion, level, code, node, devices })
        };
        self.influence.into_iter().map(claim).collect()
    }
}
