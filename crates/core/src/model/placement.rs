//! Where a replica runs.

/// One replica of one task, whichever pod fills it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ReplicaId {
    /// The task's position in its job.
    pub task: u32,
    pub index: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub node: String,
    /// The GPUs that the replica has to itself.
    pub devices: Vec<String>,
}

stored! {
    struct ReplicaId {
        "task" => task: u32,
        "index" => index: u32,
    }
}

stored! {
    struct Placement {
        "node" => node: String,
        "devices" => devices: Vec<String>,
    }
}
