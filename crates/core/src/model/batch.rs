//! Tasks that need no gang: each runs by itself, in a slot of whichever node has one free.
//!
//! The core knows tasks only by their numbers, and agents know their commands. A node holds a
//! *ticket* for each task that it is to run. Its standing order lists its tickets, and its status
//! what has become of them, until an order no longer lists them. A task gets a new ticket only when
//! the last one has come back or its node is lost, so it never runs on two nodes of the job.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::id::Uid;
use crate::model::node::{End, Generation, NodeId};
use crate::model::signature::Pattern;

/// As in Arvados.
pub const TEMPORARY_EXIT: i32 = 111;
/// Of a task whose failures are temporary, the first included.
pub const TRIES_MAX: u32 = 3;
pub const TASKS_MAX: u32 = 10_000_000;
/// Linux takes no longer argument.
pub const COMMAND_BYTES_MAX: usize = (128 << 10) - 1;

/// What a job file says of its tasks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Batch {
    /// In the order of their levels.
    pub groups: Vec<Group>,
    /// On each node: a number, `cpu` or `gpu`.
    pub slots: String,
    pub keep_going: bool,
    pub temporary: Vec<Pattern>,
}

/// Tasks with one command, which tells them apart by their indexes.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    /// For `sh -c`.
    pub command: String,
    pub count: u32,
    pub level: u32,
}

impl Batch {
    /// How many tasks each level has.
    pub fn levels(&self) -> Vec<u32> {
        let levels = self.groups.chunk_by(|a, b| a.level == b.level);
        levels.map(|groups| groups.iter().map(|group| group.count).sum()).collect()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ticket {
    /// Grows with each ticket of the job.
    pub serial: u64,
    /// Counted over the tasks that were left to run when the job was last started.
    pub task: u32,
    /// Those that it has used.
    pub tries: u32,
    /// It was on this node when that was lost, whose log may show that it had succeeded.
    pub from: Option<NodeId>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Work {
    pub generation: Generation,
    pub job: Uid,
    pub attempt: u32,
    /// The serial of the job's next ticket.
    pub issued: u64,
    pub tickets: Vec<Ticket>,
    pub pace: Pace,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    Go,
    /// Let the running tasks end, and hand back the others.
    Drain,
    /// Stop the running ones too.
    Halt,
}

/// A node's part of its status.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Slots {
    /// How many tickets it would like to hold. With short tasks that is more than it has slots.
    pub wanted: u32,
    /// How many it holds besides, whose tasks have ended and will soon have stubs.
    pub unconfirmed: u32,
    pub stubs: Vec<Stub>,
}

/// What has become of a ticket.
#[derive(Clone, Debug, PartialEq)]
pub struct Stub {
    pub serial: u64,
    pub task: u32,
    pub verdict: Verdict,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// That is on disk.
    Succeeded,
    /// It has not begun.
    Returned,
    /// It was cut short, or has failed on a node that then failed its probes.
    Stopped,
    Failed(Box<Failure>),
    /// The node could not start it or could not record it, by no fault of either. This says why,
    /// and fails the job.
    Unrecorded(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    /// Its place among all the job's tasks.
    pub number: u32,
    pub end: End,
    pub temporary: bool,
    /// Its command, and how it ended.
    pub evidence: String,
    /// The end of its standard error.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TaskCounts {
    pub total: u32,
    pub succeeded: u32,
    /// For good.
    pub failed: u32,
    /// Not all have succeeded, so their output is only a part of the job's.
    pub partial: bool,
}

stored! {
    struct Batch {
        "groups" => groups: Vec<Group>,
        "slots" => slots: String,
        "keep_going" => keep_going: bool,
        "temporary" => temporary: Vec<Pattern>,
    }
}

stored! {
    struct Group {
        "command" => command: String,
        "count" => count: u32,
        "level" => level: u32,
    }
}

stored! {
    enum Pace {
        "Go" => Go,
        "Drain" => Drain,
        "Halt" => Halt,
    }
}
