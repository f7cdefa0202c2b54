//! What the core and the ranks that use the training API tell each other, through their agents.
//!
//! Such a rank can outlive its generation. It is *paused* at a step boundary with its group intact, or
//! *halted* wherever it is; it then waits, *parked*, to join the next generation with the state it holds.

use std::ops::Range;
use std::time::Duration;

use crate::model::node::Generation;
use crate::model::record::{Kind, Origin, Strategy};
use crate::model::snapshot::Instructions;

/// The training state that a rank reports in the current generation.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Training {
    pub stage: TrainingStage,
    /// The strategies that the rank can take part in, or `None` until it knows what its state allows.
    pub offers: Option<Vec<Strategy>>,
    /// The number of the last direction that the rank has read.
    pub heard: u64,
    /// The step boundary that the rank will not pass until it is told where all ranks are to pause.
    pub promise: Option<u64>,
    /// While the rank is paused or parked, the latest step whose state it has.
    pub holds: Option<u64>,
    /// Whether the rank parked because of an exception rather than an order.
    pub failed: bool,
    /// Whether the rank has been sent SIGTERM.
    pub notified: bool,
    /// The number of the last direction to dump that the rank has carried out.
    pub dumped: u64,
    /// Why the rank's last dump, or the restoring of its state, failed.
    pub error: Option<String>,
    /// The step of the last checkpoint that the rank has committed.
    pub saved: Option<u64>,
    pub steps_lost: Option<u64>,
    pub restored_from: Option<Origin>,
    /// Whether the rank takes a snapshot when it pauses.
    pub takes_snapshots: bool,
    /// Whether the script's latest call to train has returned.
    pub has_returned: bool,
    /// How the rank's state may differ from that of a run with no fault.
    pub inexact: Vec<String>,
    /// The time since each milestone that the rank has reached: it began to form the process group, began to
    /// restore, and had its state.
    pub milestones: Vec<Duration>,
    /// The rank's most recent problems, oldest first.
    pub problems: Vec<Problem>,
}

/// A problem that does not stop training, but is recorded as an incident.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    /// Counted from 1 within the rank's process.
    pub number: u64,
    pub kind: Kind,
    pub evidence: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TrainingStage {
    #[default]
    Forming,
    Restoring,
    Training,
    Paused,
    Parked,
    /// The rank's training function has returned. It waits for its peers, which may yet need its state.
    Done,
    /// The rank will not train again in this generation.
    Left,
}

impl Training {
    pub fn has_state(&self) -> bool {
        self.milestones.len() >= 3
    }

    pub fn is_in_loop(&self) -> bool {
        matches!(self.stage, TrainingStage::Training | TrainingStage::Paused)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Direction {
    /// Promise a step boundary and, given `at`, pause at the first boundary from there on. Records also go to
    /// `fallback_keeper`, since their usual keeper may be about to leave.
    Pause { at: Option<u64>, fallback_keeper: Option<Endpoint> },
    /// Forget a pause, and let ranks that have read no checkpoint write one.
    Proceed,
    /// End the ranks in `to_kill` and park the rest. `hung` and `check` mean the same as in a stop order.
    Halt { to_kill: Vec<u32>, hung: Vec<u32>, check: bool },
    /// Write a checkpoint: all paused ranks together, or `writer` alone with the records in `sources`.
    Dump { writer: Option<u32>, sources: Vec<Source> },
    /// Every rank has finished training, so all may leave the training API.
    Release,
}

/// The address of a port of an agent.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Endpoint {
    /// Empty if all nodes are on one machine.
    pub host: String,
    pub port: u16,
}

/// Where some ranks have left records.
#[derive(Clone, Debug, PartialEq)]
pub struct Source {
    pub keeper: Endpoint,
    pub generation: Generation,
    pub ranks: Range<u32>,
}

/// The part of a launch that only the training API reads.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Briefing {
    /// Whether parked ranks live on into this generation, and the state comes from one of them.
    pub live: bool,
    pub key: String,
    /// The highest step of which the job has written a checkpoint.
    pub checkpointed: Option<u64>,
    pub keeper: Endpoint,
    /// Where the records of this node's ranks are.
    pub sources: Vec<Source>,
    pub snapshots: Instructions,
}

// A rank reports only the fields that it has set so far, so all have defaults.
stored! {
    struct Training {
        #[serde(default)] "stage" => stage: TrainingStage,
        "offers" => offers: Option<Vec<Strategy>>,
        #[serde(default)] "heard" => heard: u64,
        "promise" => promise: Option<u64>,
        "holds" => holds: Option<u64>,
        #[serde(default)] "failed" => failed: bool,
        #[serde(default)] "notified" => notified: bool,
        #[serde(default)] "dumped" => dumped: u64,
        "error" => error: Option<String>,
        "saved" => saved: Option<u64>,
        "steps_lost" => steps_lost: Option<u64>,
        "restored_from" => restored_from: Option<Origin>,
        #[serde(default)] "takes_snapshots" => takes_snapshots: bool,
        #[serde(default)] "has_returned" => has_returned: bool,
        #[serde(default)] "inexact" => inexact: Vec<String>,
        #[serde(default)] "milestones" => milestones: Vec<Duration>,
        #[serde(default)] "problems" => problems: Vec<Problem>,
    }
}

stored! {
    struct Problem {
        "number" => number: u64,
        "kind" => kind: Kind,
        "evidence" => evidence: String,
    }
}

stored! {
    enum TrainingStage {
        "forming" => Forming,
        "restoring" => Restoring,
        "training" => Training,
        "paused" => Paused,
        "parked" => Parked,
        "done" => Done,
        "left" => Left,
    }
}

stored! {
    struct Endpoint {
        "host" => host: String,
        "port" => port: u16,
    }
}

stored! {
    struct Source {
        "keeper" => keeper: Endpoint,
        "epoch" => generation: Generation,
        "ranks" => ranks: Range<u32>,
    }
}

stored! {
    struct Briefing {
        "live" => live: bool,
        "key" => key: String,
        "checkpointed" => checkpointed: Option<u64>,
        "keeper" => keeper: Endpoint,
        "sources" => sources: Vec<Source>,
        #[serde(default)] "snapshots" => snapshots: Instructions,
    }
}
