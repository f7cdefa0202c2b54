//! Snapshots: each rank's training state at one step boundary, in memory that its agent owns.

use std::ops::Range;
use std::str::FromStr;

use crate::model::node::Generation;
use crate::model::training::Endpoint;

/// How often a job takes a snapshot.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Schedule {
    /// As often as a small share of the step time allows.
    #[default]
    Auto,
    Off,
    Every(u32),
}

impl FromStr for Schedule {
    type Err = String;

    fn from_str(text: &str) -> Result<Schedule, String> {
        match (&*text.to_ascii_lowercase(), text.parse()) {
            // YAML 1.1, which kubectl reads, turns `on` and `off` into flags.
            ("auto" | "on" | "true", _) => Ok(Schedule::Auto),
            ("off" | "false", _) => Ok(Schedule::Off),
            (_, Ok(steps @ 1..)) => Ok(Schedule::Every(steps)),
            _ => Err("write auto, off, or the number of steps between two snapshots".into()),
        }
    }
}

/// Names a snapshot. A later snapshot has a greater id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SnapshotId {
    pub generation: Generation,
    /// Which of the script's calls to train the snapshot belongs to, counted from 0.
    pub call: u32,
    pub step: u64,
}

/// The part of a snapshot that one node's ranks have written. That node holds it, and so may others.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Part {
    pub id: SnapshotId,
    pub ranks: Range<u32>,
    pub world_size: u32,
    /// A digest of the weights and the optimizer's state, if the part has them whole. Where all parts have the
    /// same one, any of them can restore any rank.
    pub replicated: Option<u64>,
    /// Whether the script has somewhere to write a checkpoint of it.
    pub can_be_saved: bool,
}

/// What a node is to do with snapshots in one generation.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Instructions {
    pub schedule: Schedule,
    /// The agent that counts which snapshots are whole everywhere, unless that is this node's.
    pub coordinator: Option<Endpoint>,
    /// The agent that keeps a replica of this node's parts.
    pub replica_holder: Option<Endpoint>,
    /// The snapshots of earlier generations that are still of use, the newest first.
    pub kept: Vec<SnapshotId>,
    /// Whether the ranks are to restore the first of `kept`.
    pub restores: bool,
    /// Where the part to restore is, if this node does not hold one that serves.
    pub source: Option<PartSource>,
    /// The ranks are not to train. They pause once they have their state, so that it can be written to disk.
    pub only_saves: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PartSource {
    pub holder: Endpoint,
    pub ranks: Range<u32>,
}

stored! {
    enum Schedule {
        "auto" => Auto,
        "off" => Off,
        "every" => Every(u32),
    }
}

stored! {
    struct SnapshotId {
        "generation" => generation: Generation,
        "call" => call: u32,
        "step" => step: u64,
    }
}

stored! {
    struct Part {
        "id" => id: SnapshotId,
        "ranks" => ranks: Range<u32>,
        "world_size" => world_size: u32,
        "replicated" => replicated: Option<u64>,
        "can_be_saved" => can_be_saved: bool,
    }
}

stored! {
    struct Instructions {
        "schedule" => schedule: Schedule,
        "coordinator" => coordinator: Option<Endpoint>,
        "replica_holder" => replica_holder: Option<Endpoint>,
        "kept" => kept: Vec<SnapshotId>,
        "restores" => restores: bool,
        "source" => source: Option<PartSource>,
        "only_saves" => only_saves: bool,
    }
}

stored! {
    struct PartSource {
        "holder" => holder: Endpoint,
        "ranks" => ranks: Range<u32>,
    }
}
