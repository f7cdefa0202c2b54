//! What faults have cost, summed up by node, queue and cause.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Time;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Cost {
    pub incidents: u64,
    /// The downtime of the jobs that were hit.
    pub down_seconds: f64,
    pub lost_gpu_seconds: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NamedCost {
    /// It is `None` for the faults that are no node's, and for the jobs that have no queue.
    pub name: Option<String>,
    #[serde(flatten)]
    pub cost: Cost,
}

/// Each list has the costliest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Costs {
    /// The incidents that began at or after this time are counted.
    pub since_ms: Time,
    pub total: Cost,
    /// A fault of several nodes counts as an incident of each, and they share its time.
    pub nodes: Vec<NamedCost>,
    pub queues: Vec<NamedCost>,
    /// By the incidents' kind.
    pub causes: Vec<NamedCost>,
}

impl Cost {
    pub fn down_ms(&self) -> u64 {
        (self.down_seconds * 1000.0).round() as u64
    }

    pub fn lost_gpu_ms(&self) -> u64 {
        (self.lost_gpu_seconds * 1000.0).round() as u64
    }
}

impl Costs {
    /// The three lists, each with what it is by and with the words for its row that has no name.
    pub fn lists(&self) -> [(&'static str, &'static str, &[NamedCost]); 3] {
        [
            ("node", "no node's fault", &self.nodes),
            ("queue", "no queue", &self.queues),
            ("cause", "unknown", &self.causes),
        ]
    }
}
