//! A running job, rank by rank. These types are shown as JSON: fields may be added, but never renamed or removed.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::id::Uid;
use crate::model::record::{Phase, Summary};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    pub name: String,
    pub uid: Uid,
    pub phase: Phase,
    pub attempt: Option<u32>,
    /// The step of the newest snapshot that could be restored.
    pub snapshot_step: Option<u64>,
    /// The step of the newest checkpoint, if a framework or the training API has written it.
    pub checkpoint_step: Option<u64>,
    /// The newest checkpoint that the script has been seen to write by itself.
    pub checkpoint_path: Option<String>,
    pub ranks: Vec<LiveRank>,
}

impl Status {
    /// The status of a job that has no ranks.
    pub fn of_idle(job: &Summary) -> Status {
        let (name, uid, phase) = (job.name.clone(), job.uid.clone(), job.phase);
        Status { name, uid, phase, attempt: job.attempts.checked_sub(1), ..Status::default() }
    }

    pub fn snapshot(&self) -> String {
        self.snapshot_step.map_or("none".into(), |step| format!("step {step}"))
    }

    pub fn checkpoint(&self) -> String {
        let step = self.checkpoint_step.map(|step| format!("step {step}"));
        step.or(self.checkpoint_path.clone()).unwrap_or("none".into())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LiveRank {
    pub rank: u32,
    pub node: String,
    pub pid: Option<u32>,
    pub state: RankState,
    /// The steps that training has made, those of earlier attempts included if the rank has restored them.
    pub step: Option<u64>,
    /// The rate over the last few seconds of training.
    pub steps_per_second: Option<f64>,
    pub last_step_ago_ms: Option<u64>,
    /// How old this row is.
    pub age_ms: u64,
}

impl LiveRank {
    pub fn rate(&self) -> Option<String> {
        let rate = self.steps_per_second?;
        Some(if rate >= 1.0 {
            format!("{rate:.1} steps/s")
        } else {
            format!("{:.1} s/step", rate.recip())
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum RankState {
    Training,
    /// It makes no steps, but uses the CPU, moves data or prints.
    Working,
    /// It stands still, with a collective outstanding.
    Waiting,
    Idle,
    /// A signal has stopped it.
    Frozen,
    /// A debugger has it, the job is suspended, or its output is not being read.
    Held,
    /// It waits for remuster, as for a checkpoint or a recovery.
    Paused,
    Exiting,
    Finished,
    Failed,
    /// remuster has ended it.
    Stopped,
}

impl fmt::Display for RankState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// Ranks whose threads and workers are all at the same places.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Stacks {
    pub ranks: Vec<u32>,
    pub stack: String,
}
