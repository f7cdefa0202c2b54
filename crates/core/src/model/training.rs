//! What the core and the ranks that use the training API tell each other, through their agents.
//!
//! Such a rank can outlive its generation. It is *paused* at a step boundary with its group intact, or
//! *halted* wherever it is; it then waits, *parked*, to join the next generation with the state it holds.

use std::ops::Range;
use std::time::Duration;

use crate::model::node::Generation;
use crate::model::record::{Kind, Strategy};

/// A rank's account of itself in the present generation.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Training {
    pub stage: TrainingStage,
    /// `None` until the rank knows what its state allows.
    pub offers: Option<Vec<Strategy>>,
    /// The number of the last direction that it has read.
    pub heard: u64,
    /// It will not pass this boundary before it is told where all are to pause.
    pub promise: Option<u64>,
    /// While it is paused or parked, the latest step whose state it has.
    pub holds: Option<u64>,
    /// It parked on an exception, and not on an order.
    pub failed: bool,
    /// It has been sent SIGTERM.
    pub notified: bool,
    /// The number of the last direction to dump that it is through with.
    pub dumped: u64,
    /// Why that dump, or the restoring of its state, did not work.
    pub error: Option<String>,
    /// The step of the last checkpoint that it has committed.
    pub saved: Option<u64>,
    pub steps_lost: Option<u64>,
    /// How its state may differ from that of a run with no fault.
    pub inexact: Vec<String>,
    /// Time since it began to form the group, began to restore, and had its state, as far as it got.
    pub milestones: Vec<Duration>,
    /// The latest, oldest first.
    pub problems: Vec<Problem>,
}

/// Something that training goes on through, and that is recorded as an incident.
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
    /// Its training function has returned. It waits for its peers', which may yet need its state.
    Done,
    /// It will not train again in this generation.
    Left,
}

impl Training {
    pub fn has_state(&self) -> bool {
        self.milestones.len() >= 3
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Direction {
    /// Promise a boundary and, given `at`, pause at the first from there. Records also go to
    /// `fallback_keeper`, since their usual keeper may be about to leave.
    Pause { at: Option<u64>, fallback_keeper: Option<Endpoint> },
    /// Forget a pause, and let ranks that have read no checkpoint write one.
    Proceed,
    /// End the `doomed` ranks and park the rest. `hung` and `check` are as in a stop.
    Halt { doomed: Vec<u32>, hung: Vec<u32>, check: bool },
    /// Write a checkpoint: all paused ranks together, or `writer` alone with the records in `sources`.
    Dump { writer: Option<u32>, sources: Vec<Source> },
    /// Every rank is done.
    Release,
}

/// An agent's keeper, which holds what is peculiar to each rank outside the rank's process.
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
    /// Parked ranks stay on, and the state comes from one of them.
    pub live: bool,
    pub key: String,
    /// The highest step of which the job has written a checkpoint.
    pub checkpointed: Option<u64>,
    pub keeper: Endpoint,
    /// For this node's ranks.
    pub sources: Vec<Source>,
}

// A rank reports only the fields that it has come to.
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
    }
}
