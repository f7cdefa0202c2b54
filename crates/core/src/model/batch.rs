//! Tasks that need no gang: each runs by itself, in a slot of whichever node has one free.
//!
//! The core knows tasks only by their numbers, and agents know their commands. A node holds a *ticket* for
//! each task that it is to run. Each order to the node lists its tickets, and its status reports their
//! results until an order no longer lists them. A task gets a new ticket only when the last one has come back
//! or its node is lost, so it never runs on two nodes of the job.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::id::Uid;
use crate::model::node::{End, Generation, NodeId};
use crate::model::signature::Pattern;

/// The exit code by which a task asks to be tried again, as in Arvados.
pub const TEMPORARY_EXIT: i32 = 111;
/// The most tries, the first included, of a task whose failures are temporary.
pub const TRIES_MAX: u32 = 3;
pub const TASKS_MAX: u32 = 10_000_000;
/// The longest single argument that Linux accepts.
pub const COMMAND_BYTES_MAX: usize = (128 << 10) - 1;

/// What a job file says of its tasks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Batch {
    /// The groups, in the order of their levels.
    pub groups: Vec<Group>,
    /// How many tasks each node runs at once: a number, `cpu` or `gpu`.
    pub slots: String,
    pub keep_going: bool,
    pub temporary: Vec<Pattern>,
}

/// Tasks that share one command, and differ only in their indexes.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    /// The command, which is run by `sh -c`.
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
    /// The task's number among those that were left to run when the job was last started.
    pub task: u32,
    /// How many tries the task has used.
    pub tries: u32,
    /// The node that held the task when it was lost or stopped. Its log may show that the task succeeded.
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
    /// Stop the running tasks, and hand back all of them.
    Halt,
}

/// The part of a node's status that is about its tasks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Slots {
    /// How many tickets the node would like to hold. With short tasks, that is more than it has slots.
    pub wanted: u32,
    /// How many more tickets it holds for tasks that have ended, and whose results are not reported yet.
    pub unconfirmed: u32,
    pub results: Vec<TicketResult>,
}

/// What has become of a ticket.
#[derive(Clone, Debug, PartialEq)]
pub struct TicketResult {
    pub serial: u64,
    pub task: u32,
    pub verdict: Verdict,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// The task has succeeded, and the node has recorded that on disk.
    Succeeded,
    /// The task has not started.
    Returned,
    /// The task was stopped, or has failed on a node that then failed its probes.
    Stopped,
    Failed(Box<Failure>),
    /// The node could not start the task or record its result, through no fault of either. This fails the
    /// job, and the text says why.
    Unrecorded(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    /// The task's number among all the job's tasks.
    pub number: u32,
    pub end: End,
    pub temporary: bool,
    /// The task's command, and how it ended.
    pub evidence: String,
    /// The end of the task's standard error.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TaskCounts {
    pub total: u32,
    pub succeeded: u32,
    /// The tasks that have failed, and will not be tried again.
    pub failed: u32,
    /// Whether some tasks have not succeeded, so that the job's output is incomplete.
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
