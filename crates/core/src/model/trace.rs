//! Faults of nodes over time, which the simulator replays.

use std::time::Duration;

/// These bound the time and the memory that a replay takes.
pub const FAULTS_MAX: usize = 1_000_000;
pub const NODES_MAX: u32 = 65_536;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trace {
    /// Nodes are numbered from 0 up to this.
    pub nodes: u32,
    pub span: Duration,
    /// Those of one node may overlap.
    pub faults: Vec<Fault>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fault {
    pub node: u32,
    /// Counted from the start of the trace, as is `repaired_at`.
    pub at: Duration,
    /// `None` if it outlasts the trace.
    pub repaired_at: Option<Duration>,
}
