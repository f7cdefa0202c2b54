//! What a thread in each Python rank reports of it when the agent asks.
//!
//! These types are read from that thread's JSON, which `python/remuster/_inspection` writes.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Inspection {
    /// The process groups in which the rank has made calls, by PyTorch's flight recorder.
    pub groups: Vec<Group>,
    /// The rank's other threads, and the processes that it has forked, such as a loader's workers.
    pub threads: Vec<Thread>,
    /// Whether the main thread stayed at one instruction while it was watched.
    pub is_still: bool,
    /// Whether the main thread used the CPU all that time, as it does while it waits for a GPU.
    pub is_running: bool,
    /// Whether the main thread's line has a call that waits, such as `loss.item()`.
    pub is_synchronizing: bool,
    /// Whether the script has ended with an error, so that this is the rank's last report.
    pub is_leaving: bool,
    /// The traceback of an exception that the main thread is handling, as in a `finally`.
    pub handling: String,
    /// Whether the rank computes a loss of its own. Most stages of a pipeline do not.
    pub sees_loss: bool,
    /// The step since which the rank's own loss or gradients have not been finite.
    pub non_finite_since: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Thread {
    pub name: String,
    /// The innermost frame comes first. It is empty if it could not be read.
    pub stack: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub name: String,
    /// The group's ranks as runs of a first rank, a step and a count.
    pub members: Vec<[u32; 3]>,
    /// The number of the last collective that the rank has issued in this group.
    pub issued: u64,
    /// The last few completed collectives, and then the oldest pending calls.
    pub calls: Vec<Call>,
}

/// A collective, a send or a receive.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Call {
    /// The call's place among all those of its rank.
    pub order: u64,
    /// A collective's place among those of its group, which is the same on all ranks.
    pub number: Option<u64>,
    /// The other rank of a send or a receive.
    pub peer: Option<u32>,
    pub operation: String,
    /// The count and type of its elements, if all ranks must agree on those.
    pub size: String,
    pub bytes: u64,
    /// The file and line that made the call, if it came from Python.
    pub line: String,
    pub habit: Habit,
    pub is_pending: bool,
}

/// How a call compares with those that its rank has made before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Habit {
    /// The same call has followed the same predecessor before.
    Usual,
    /// The line has made calls before, but after another, of another size or in another group.
    Unusual,
    /// The line has made no call before.
    #[default]
    New,
}

impl Group {
    /// The group's ranks that are below `world_size`.
    pub fn ranks(&self, world_size: u32) -> impl Iterator<Item = u32> {
        let run = move |&[first, step, count]: &[u32; 3]| {
            (first..world_size).step_by(step.max(1) as usize).take(count as usize)
        };
        self.members.iter().flat_map(run)
    }
}
