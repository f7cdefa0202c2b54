//! Where a replica runs.

use serde::{Deserialize, Serialize};

/// One replica of one task, whichever pod fills it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Slot {
    /// The task's position in its job.
    pub task: u32,
    pub index: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub node: String,
    /// The GPUs that it has to itself.
    pub devices: Vec<String>,
}
