//! Faults of nodes over time, which the simulator replays.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// These bound the time and the memory that a replay takes.
pub const FAULTS_MAX: usize = 1_000_000;
pub const NODES_MAX: u32 = 65_536;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Trace {
    /// The number of nodes, which are numbered from 0.
    pub nodes: u32,
    pub span: Duration,
    /// The faults. Those of one node may overlap.
    pub faults: Vec<Fault>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Fault {
    pub node: u32,
    /// When the fault begins. Like `repaired_at`, it is counted from the start of the trace.
    pub at: Duration,
    /// When the node is repaired, or `None` if the fault outlasts the trace.
    pub repaired_at: Option<Duration>,
}
