//! The history of a job. These types are stored and shown as JSON: fields may be added, with a
//! default, but never renamed or removed.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::batch::TaskCounts;
use crate::model::id::Uid;
use crate::model::placement::ReplicaId;
use crate::model::pod::PodPhase;
use crate::model::service::ServiceSummary;
use crate::model::time::millis;
use crate::{Signal, Time};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    #[default]
    Pending,
    Running,
    Restarting,
    Completing,
    Completed,
    Aborting,
    Aborted,
    Terminating,
    Terminated,
    Failed,
}

impl Phase {
    pub fn has_ended(self) -> bool {
        matches!(self, Phase::Completed | Phase::Aborted | Phase::Terminated | Phase::Failed)
    }

    /// The phase of a job that is to end in this one, while its processes stop.
    pub fn while_stopping(self) -> Phase {
        match self {
            Phase::Completed => Phase::Completing,
            Phase::Aborted => Phase::Aborting,
            _ => Phase::Terminating,
        }
    }

    /// Whether a submitted job has ended, and cannot be resumed.
    pub fn is_final(self) -> bool {
        self.has_ended() && self != Phase::Aborted
    }
}

/// How a fault showed itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Exit,
    Signal,
    Oom,
    Hang,
    Device,
    Node,
    Slow,
    Preempted,
    /// A checkpoint could not be written, or a restarted script did not read one.
    Checkpoint,
    /// The weights, the gradients or the loss are not finite.
    Numerics,
}

impl Kind {
    pub const ALL: [Kind; 10] = {
        use Kind::*;
        [Exit, Signal, Oom, Hang, Device, Node, Slow, Preempted, Checkpoint, Numerics]
    };
}

/// Whose fault it is, which decides the remedy and who pays.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Class {
    User,
    Transient,
    Device,
    Node,
    /// A consequence of some earlier fault.
    Victim,
    Planned,
    /// The fault is harmless by itself, and is never taken for the cause of another.
    Watch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Restart,
    /// The survivors stayed alive, and training went on from their state.
    Resume,
    /// A service answers with the instances that it has left.
    Degrade,
    /// A service gets new instances for those that it has lost.
    Redeploy,
    Fail,
    /// No action was needed, or the job was interrupted first.
    None,
}

/// The sources of a rank's state after a fault, the nearest first.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    /// A rank that has survived.
    Peer,
    /// A snapshot on the rank's own node.
    Memory,
    /// A snapshot's replica on another node.
    Replica,
    Checkpoint,
}

impl Origin {
    pub const ALL: [Origin; 4] =
        [Origin::Peer, Origin::Memory, Origin::Replica, Origin::Checkpoint];
}

/// The strategies for recovering a gang, cheapest first.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum Strategy {
    Retry,
    HotSwitch,
    RecoverInPlace,
    Recover,
    ElasticTraining,
    Dump,
    Exit,
}

impl Strategy {
    pub const ALL: [Strategy; 7] = {
        use Strategy::*;
        [Retry, HotSwitch, RecoverInPlace, Recover, ElasticTraining, Dump, Exit]
    };

    /// Whether surviving ranks stay alive.
    pub fn is_live(self) -> bool {
        self < Strategy::Dump
    }

    pub fn name(self) -> &'static str {
        match self {
            Strategy::Retry => "retry",
            Strategy::HotSwitch => "hot-switch",
            Strategy::RecoverInPlace => "recover-in-place",
            Strategy::Recover => "recover",
            Strategy::ElasticTraining => "elastic-training",
            Strategy::Dump => "dump",
            Strategy::Exit => "exit",
        }
    }

    pub fn named(name: &str) -> Option<Strategy> {
        Strategy::ALL.into_iter().find(|strategy| strategy.name() == name)
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The parts of a downtime, in their usual order.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum RecoveryPhase {
    Detect,
    Stop,
    Save,
    /// Waiting for nodes, and running new processes as far as the training API, if they use it.
    Start,
    Connect,
    Restore,
    /// The first step.
    Step,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Try {
    pub strategy: Strategy,
    pub error: String,
}

macro_rules! display_as {
    ($case:ident: $($name:ty),+) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&format!("{self:?}").$case())
            }
        }
    )+};
}
display_as!(to_lowercase: Kind, Class, Action, RecoveryPhase, Origin);
display_as!(to_string: Phase);

/// One fault, its first cause, the remedy and the cost.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Incident {
    /// Counted from 1 within the job.
    pub number: u32,
    /// The attempt in which the fault came.
    pub attempt: u32,
    /// When the fault began. For a hang, that is the last progress.
    pub at_ms: Time,
    pub kind: Kind,
    pub class: Class,
    pub rank: Option<u32>,
    /// The culprit's pod, in a job of plain pods. `rank` is then the pod's number among those of all tasks.
    pub pod: Option<String>,
    /// The number of the task that failed, in a batch.
    pub task: Option<u32>,
    pub node: Option<String>,
    /// All the nodes that failed together, of which `node` is the first.
    pub nodes: Vec<String>,
    pub evidence: String,
    /// The culprit's exit code, if it has exited. A signal counts as 128 plus its number.
    pub exit_code: Option<i32>,
    /// The culprit's traceback, stack or last output.
    pub detail: Option<String>,
    pub hint: Option<String>,
    pub victims: Vec<u32>,
    pub action: Action,
    pub strategy: Option<Strategy>,
    /// The strategies that were tried and failed before `strategy`.
    pub tried: Vec<Try>,
    pub charged: bool,
    pub downtime_ms: Option<u64>,
    /// Whether `downtime_ms` is only a lower bound. It ends at the ranks' start if their steps cannot be seen.
    #[serde(default)]
    pub downtime_at_least: bool,
    pub phases_ms: BTreeMap<RecoveryPhase, u64>,
    pub steps_lost: Option<u64>,
    /// The mean time of a step before the fault, if that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub step_ms: Option<u64>,
    /// How many GPUs the fault has idled.
    #[serde(default)]
    pub gpus: u32,
    /// Those GPUs' time, while they were idle and while they made the lost steps again.
    #[serde(default)]
    pub lost_gpu_ms: u64,
    /// Where the ranks got their state from. If they differ, this is the farthest source.
    #[serde(default)]
    pub restored_from: Option<Origin>,
    /// How the state may now differ from that of a run with no fault.
    pub inexact: Vec<String>,
    /// The first of the incidents that have led to this one with no progress between them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub follows: Option<u32>,
    /// The ranks that used up their grace period, and had to be killed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub outstayed: Vec<u32>,
    /// The number of the incident that this one has turned out to be part of. Reports then omit this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub part_of: Option<u32>,
    /// If the incident is the end of one of the job's allocations on Slurm, the number of that
    /// allocation, counted from 1 within the job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub allocation: Option<u32>,
}

impl Incident {
    /// Whether its recovery is under way.
    pub fn is_open(&self) -> bool {
        let recovers = matches!(self.action, Action::Restart | Action::Resume | Action::Redeploy);
        recovers && self.downtime_ms.is_none() && self.task.is_none()
    }

    /// The time that each of its GPUs has lost. A service's instance is idle until it is ready again, even if
    /// the service has no downtime.
    pub(crate) fn lost_ms(&self, idle_at_least_ms: u64) -> u64 {
        let in_phases: u64 = self.phases_ms.values().sum();
        // A job that waits in a queue holds no GPUs.
        let idle = match (self.class, self.allocation) {
            (Class::Planned, _) => {
                in_phases - self.phases_ms.get(&RecoveryPhase::Start).unwrap_or(&0)
            }
            (_, Some(_)) => in_phases,
            (_, None) => in_phases.max(self.downtime_ms.unwrap_or(0)).max(idle_at_least_ms),
        };
        let redone = self.steps_lost.zip(self.step_ms).map(|(steps, ms)| steps.saturating_mul(ms));
        idle.saturating_add(redone.unwrap_or(0))
    }

    /// The incident that best explains this one: the first of its chain that names a fault of the job or a
    /// remedy, among `all`. What followed may only have come of that.
    pub fn root<'a>(&'a self, all: &'a [Incident]) -> &'a Incident {
        let is_in_chain = |other: &&Incident| {
            self.follows.is_some() && other.follows.or(Some(other.number)) == self.follows
        };
        let explains = |other: &&Incident| other.class == Class::User || other.hint.is_some();
        let root = all.iter().filter(is_in_chain).find(explains);
        root.filter(|root| root.evidence != self.evidence).unwrap_or(self)
    }

    /// The cause as a phrase, such as `rank 2: killed by SIGKILL`.
    pub fn headline(&self) -> String {
        if let Some(pod) = &self.pod {
            return format!("{pod}: {}", self.evidence);
        }
        if let Some(task) = self.task {
            return format!("task {task}: {}", self.evidence);
        }
        match self.rank {
            Some(rank) => format!("rank {rank}: {}", self.evidence),
            None if self.nodes.len() > 1 => {
                format!("{} ({} nodes in all)", self.evidence, self.nodes.len())
            }
            None => self.evidence.clone(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Attempt {
    pub attempt: u32,
    pub started_at_ms: Time,
    pub ended_at_ms: Option<Time>,
    pub world_size: u32,
    /// How many GPUs its ranks use.
    #[serde(default)]
    pub gpus: u32,
    /// Where its ranks have run, in order, if it has few nodes. A rank that moves is listed again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<NodeRanks>,
    pub warm: Option<bool>,
    pub cold_reason: Option<String>,
    /// Optimizer steps that the furthest rank made.
    pub steps: Option<u64>,
    /// When its ranks had made their first step, or its service first answered.
    #[serde(default)]
    pub stepping_at_ms: Option<Time>,
    /// When its ranks were last seen to make a step. This is stored every few seconds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stepped_at_ms: Option<Time>,
    /// Present if a suspension has ended the attempt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suspension: Option<Suspension>,
    /// The newest checkpoint that the script has been seen to write, in this attempt or an earlier one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<Checkpoint>,
    /// Whether the script read a checkpoint before it began to train, if earlier attempts had left one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resumed: Option<bool>,
    /// The settings that it had, of those which advice could otherwise suggest.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub settings: Vec<Setting>,
}

impl Attempt {
    /// The mean time of its steps after the first.
    pub fn step_time(&self) -> Option<std::time::Duration> {
        let steps = self.steps.filter(|&steps| steps >= 2)?;
        Some((self.stepped_at_ms? - self.stepping_at_ms?).div_f64((steps - 1) as f64))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeRanks {
    pub node: String,
    pub first_rank: u32,
    pub ranks: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Setting {
    HangTimeout,
    RestartArgs,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Suspension {
    pub at_ms: Time,
    /// The steps that the suspension lost. This is known only if the training API saved the job's state.
    pub steps_lost: Option<u64>,
}

/// A checkpoint that a script has written by itself. Times are those of its file system.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Checkpoint {
    pub path: String,
    pub written_at_ns: u64,
    /// When the job wrote its first checkpoint. Older files are not its checkpoints.
    pub first_written_at_ns: u64,
    /// Whether training continued after the checkpoint, which shows that none of its files is missing.
    pub whole: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RankPlace {
    pub rank: u32,
    pub node: String,
    pub pid: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PodSummary {
    pub name: String,
    pub task: String,
    /// The task's place among those of the job, from 0.
    #[serde(default)]
    pub task_position: u32,
    pub index: u32,
    pub phase: PodPhase,
    pub node: String,
    /// The GPUs that the pod holds.
    pub devices: Vec<String>,
    pub ready: bool,
    /// The total restarts of the pod's containers.
    pub restarts: u32,
    /// The pid of the pod's first container.
    pub pid: Option<u32>,
    pub exit_code: Option<i32>,
    /// When a service's pod began to run, and when it first became ready.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub running_at_ms: Option<Time>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ready_at_ms: Option<Time>,
}

impl PodSummary {
    pub fn replica_id(&self) -> ReplicaId {
        ReplicaId { task: self.task_position, index: self.index }
    }
}

/// A job at a glance.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Summary {
    pub name: String,
    pub uid: Uid,
    pub phase: Phase,
    /// Why the job failed or was aborted.
    pub reason: Option<String>,
    /// Whether a user has suspended the job, whose phase is then `Aborted`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub suspended: bool,
    /// The signal that aborted the job.
    pub signal: Option<Signal>,
    pub command: Vec<String>,
    pub world_size: u32,
    pub created_at_ms: Time,
    pub ended_at_ms: Option<Time>,
    pub attempts: u32,
    pub retries_used: u32,
    pub retries_left: u32,
    pub incident_count: u32,
    pub downtime_ms: u64,
    /// Present while the job is down: the time up to which `downtime_ms` has been counted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub downtime_until_ms: Option<Time>,
    /// The processes of the latest attempt.
    pub ranks: Vec<RankPlace>,
    /// The nodes that wait as spares.
    pub spares: Vec<String>,
    pub unreaped_pids: Vec<u32>,
    /// The job's namespace. This field and those after it describe a job that came from a file.
    pub namespace: Option<String>,
    pub queue: Option<String>,
    pub user: Option<String>,
    /// The pods that are alive or have a result.
    pub pods: Vec<PodSummary>,
    /// The counts of tasks, if the job is a batch. `world_size` then counts its slots.
    pub tasks: Option<TaskCounts>,
    /// The state of the service, if the job is a model service.
    pub service: Option<ServiceSummary>,
}

impl Summary {
    pub fn namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or("default")
    }

    /// The job's phase as people say it.
    pub fn phase_word(&self) -> String {
        if self.suspended { "suspended".into() } else { self.phase.to_string().to_lowercase() }
    }

    /// Brings the downtime of a job that is down up to `now`.
    pub fn count_downtime(&mut self, now: Time) {
        if let Some(until) = self.downtime_until_ms.as_mut().filter(|_| !self.phase.has_ended()) {
            self.downtime_ms += millis(now - *until);
            *until = now.max(*until);
        }
    }
}

/// All that is recorded of a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Report {
    #[serde(flatten)]
    pub job: Summary,
    pub attempt_history: Vec<Attempt>,
    pub incidents: Vec<Incident>,
    /// The job's goodput. Like `advice`, it is computed from the other fields whenever the report is read.
    #[serde(default)]
    pub goodput: Option<Goodput>,
    /// What to change, the most rewarding first.
    #[serde(default)]
    pub advice: Vec<Advice>,
}

/// Where a job's wall time has gone. The five parts add up to `wall_ms`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Goodput {
    /// The share of the wall time that went to work that was kept, from 0 to 1.
    pub share: f64,
    /// Whether `share` is only an upper bound, because an unknown amount of work may have been lost.
    pub at_most: bool,
    /// The time since the first attempt started. It excludes the wait for capacity before that.
    pub wall_ms: u64,
    pub kept_ms: u64,
    pub start_ms: u64,
    pub down_ms: u64,
    /// The time that the lost steps took, at the job's mean time for a step.
    pub redone_ms: u64,
    pub paused_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Advice {
    /// A one-word topic for programs to read, such as `spares`. More topics may be added.
    pub topic: String,
    /// What the records show, as a sentence.
    pub finding: String,
    pub change: String,
    /// The time that the finding has cost the job, if it is known.
    pub cost_ms: Option<u64>,
}

/// A rank's text made safe for a terminal: control characters other than tabs and line ends are
/// shown as escapes.
pub fn printable(text: &str) -> String {
    let shown = |c: char| {
        if c.is_control() && c != '\n' && c != '\t' {
            c.escape_default().to_string()
        } else {
            c.into()
        }
    };
    text.chars().map(shown).collect()
}
