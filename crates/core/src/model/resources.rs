//! Amounts of CPU, memory, GPUs and whatever else nodes offer.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The name of the CPU resource, which is counted in thousandths of a core.
pub const CPU: &str = "cpu";
/// The name of the memory resource, which is counted in bytes.
pub const MEMORY: &str = "memory";
/// The one resource that is given out as particular devices.
pub const GPU: &str = "nvidia.com/gpu";

/// Each pod takes one, which bounds how many a node runs even if they ask for nothing else.
pub const PODS: &str = "pods";

/// This is far more accelerators than one pod can have, and keeps a count of ranks within bounds.
const ACCELERATORS_MAX: u64 = 1024;

/// Amounts by their Kubernetes names.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
pub struct Resources(pub BTreeMap<String, u64>);

impl Resources {
    pub fn get(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().map(|(name, &amount)| (&**name, amount))
    }

    /// The number of GPUs and Huawei NPUs.
    pub fn accelerators(&self) -> u32 {
        let is_one = |name: &str| {
            name == GPU || name.starts_with("huawei.com/Ascend") || name == "huawei.com/npu"
        };
        let count: u64 = self.iter().filter(|(name, _)| is_one(name)).map(|(_, count)| count).sum();
        count.min(ACCELERATORS_MAX) as u32
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn add(&mut self, more: &Resources) {
        for (name, amount) in more.iter() {
            self.0.insert(name.to_owned(), self.get(name).saturating_add(amount));
        }
    }

    pub fn raise(&mut self, floor: &Resources) {
        for (name, amount) in floor.iter() {
            self.0.insert(name.to_owned(), self.get(name).max(amount));
        }
    }
}

impl<const N: usize> From<[(&str, u64); N]> for Resources {
    fn from(amounts: [(&str, u64); N]) -> Resources {
        Resources(amounts.into_iter().map(|(name, amount)| (name.to_owned(), amount)).collect())
    }
}

/// Formats the amounts as in `cpu=1.5,memory=8Gi`, which `--node-resources` reads back.
impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms = self.iter().map(|(name, amount)| format!("{name}={}", number(name, amount)));
        f.pad(&terms.collect::<Vec<_>>().join(","))
    }
}

/// An amount for a sentence: `1 GPU`, `2.5 CPUs`, `8Gi of memory`.
pub struct Amount<'a>(pub &'a str, pub u64);

impl Amount<'_> {
    /// The amount without the resource's name.
    pub fn number(&self) -> String {
        number(self.0, self.1)
    }
}

impl fmt::Display for Amount<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let number = self.number();
        let plural = if number == "1" { "" } else { "s" };
        match self.0 {
            CPU => write!(f, "{number} CPU{plural}"),
            GPU => write!(f, "{number} GPU{plural}"),
            PODS => write!(f, "{number} pod{plural}"),
            name => write!(f, "{number} of {name}"),
        }
    }
}

fn number(name: &str, amount: u64) -> String {
    const UNITS: [(&str, u32); 5] = [("Pi", 50), ("Ti", 40), ("Gi", 30), ("Mi", 20), ("Ki", 10)];
    match (name, UNITS.iter().find(|(_, shift)| amount >> shift > 0)) {
        (CPU, _) => format!("{}", amount as f64 / 1000.0),
        (MEMORY, Some(&(unit, shift))) => {
            format!("{}{unit}", (amount as f64 * 100.0 / (1u64 << shift) as f64).floor() / 100.0)
        }
        _ => amount.to_string(),
    }
}

#[test]
fn amounts_read_naturally() {
    let cases = [
        (CPU, 1000, "1 CPU"),
        (CPU, 2500, "2.5 CPUs"),
        (GPU, 0, "0 GPUs"),
        (MEMORY, 8 << 30, "8Gi of memory"),
        (MEMORY, 1_000_000_000, "953.67Mi of memory"),
        ("example.com/fpga", 3, "3 of example.com/fpga"),
    ];
    for (name, amount, text) in cases {
        assert_eq!(Amount(name, amount).to_string(), text);
    }
    assert_eq!(Resources::from([(CPU, 500), (MEMORY, 1 << 20)]).to_string(), "cpu=0.5,memory=1Mi");
}
