//! A test of two nodes together: a matrix product on each device, and a collective across them.

use std::time::Duration;

use crate::model::training::Endpoint;

/// An agent gives up on its part after this long.
pub const TIMEOUT: Duration = Duration::from_secs(180);

/// One node's part in a test.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PairTest {
    /// Grows with each test of the job.
    pub id: u64,
    pub first_rank: u32,
    pub world_size: u32,
    /// The store at which the two nodes meet.
    pub store: Endpoint,
    /// This node's own address.
    pub address: String,
    pub bad_devices: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PairResult {
    pub id: u64,
    pub outcome: PairOutcome,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PairOutcome {
    Passed(Duration),
    /// The collective has failed, which either node may have caused.
    PairFailed(String),
    /// This node has failed at what it does alone.
    NodeFailed(String),
    /// The test says nothing of this node, as when it has no PyTorch or its partner has failed alone.
    Void(String),
}
