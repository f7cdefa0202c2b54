//! A submitted job, whichever kind of file it came from: job > task > replica > process.

mod plugins;
mod template;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::Duration;

pub use self::plugins::{Hcclrank, Mpi, Plugins, Pytorch, Ray, Ssh, Svc, Tensorflow};
pub use self::template::{Check, Container, Pod, Probe, Restart, Value};
use crate::model::placement::ReplicaId;
use crate::model::spec::Policy;

/// Volcano's default `maxRetry`, for jobs and for tasks.
pub const RUNS_DEFAULT: u32 = 3;

pub type Labels = BTreeMap<String, String>;

/// A job's definition. The code that builds one has already validated it and filled in the defaults.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Manifest {
    pub name: String,
    /// The name is only a prefix, to which [`NAME_SUFFIX_CHARS`] are added on submission.
    pub generate_name: bool,
    pub namespace: String,
    pub labels: Labels,
    pub annotations: Labels,
    pub tasks: Vec<Task>,
    /// How many pods must run together. `None` means the sum of the tasks' minimums. Like those, it stays
    /// unchanged while the job is scaled below it.
    pub min_available: Option<u32>,
    pub min_success: Option<u32>,
    /// `maxRetry`, which counts runs. `None` means [`RUNS_DEFAULT`], or the default budget of a gang.
    pub runs_max: Option<u32>,
    pub ttl: Option<Duration>,
    pub policies: Vec<Rule>,
    pub plugins: Plugins,
    pub scheduling: Scheduling,
    /// Present if the job's processes are the ranks of one gang, which remuster recovers from faults.
    pub recovery: Option<Recovery>,
    /// Present if the job's pods run a batch of tasks. Their command is then this batch as JSON.
    pub batch: Option<crate::model::batch::Batch>,
    /// Present if the job is a model service, whose tasks are its stages and then its routers.
    pub service: Option<crate::model::service::Service>,
    /// While a service is being updated, the version to roll back to.
    pub previous: Option<Box<Manifest>>,
    /// Present if the job's ranks have a manager of their own. Its pods are then plain ones.
    pub managed: Option<crate::model::manager::Terms>,
    /// After a hot switch, each replica that acts as another index of its task, or is vacant (`None`).
    pub stand_ins: Vec<(ReplicaId, Option<u32>)>,
}

pub const NAME_SUFFIX_CHARS: usize = 5;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Task {
    pub name: String,
    pub replicas: u32,
    /// How many of the task's pods must run. `None` means `replicas`, even after scaling.
    pub min_available: Option<u32>,
    /// The number of ranks in each replica. It exceeds 1 only with [`Manifest::recovery`].
    pub processes: u32,
    /// How many restarts of one pod's containers fail the task. `None` means no limit.
    pub restarts_max: Option<u32>,
    pub policies: Vec<Rule>,
    pub depends_on: Option<DependsOn>,
    pub partitions: Option<Partitions>,
    /// When the job has capacity for only some of its pods, tasks of a higher priority get it first.
    pub priority: i32,
    pub pod: Pod,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DependsOn {
    /// Positions in [`Manifest::tasks`].
    pub tasks: Vec<usize>,
    /// Whether one of the tasks is enough.
    pub any: bool,
}

/// Groups of `size` consecutive replicas, which are placed together and can be restarted together.
#[derive(Clone, Debug, PartialEq)]
pub struct Partitions {
    pub size: u32,
    pub topology: Option<Topology>,
}

/// One entry of a `policies` list.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub trigger: Trigger,
    pub action: Action,
    pub timeout: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Trigger {
    Events(Vec<Event>),
    ExitCode(i32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    /// `*`
    Any,
    PodFailed,
    PodEvicted,
    PodPending,
    TaskCompleted,
    TaskFailed,
    /// Part of the gang runs, and the rest cannot be placed.
    Unknown,
    /// Policies may name this event, but it is never raised.
    JobUpdated,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    RestartJob,
    RestartTask,
    RestartPartition,
    RestartPod,
    AbortJob,
    TerminateJob,
    CompleteJob,
    ResumeJob,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Scheduling {
    pub queue: Option<String>,
    pub priority: i32,
    /// A class that the job's own file did not define, and that the server may know.
    pub priority_class: Option<String>,
    pub may_preempt: bool,
    /// If false, the job is the last to be chosen for preemption.
    pub preemptable: bool,
    pub running_estimate: Option<Duration>,
    pub topology: Option<Topology>,
    /// How long the gang may keep capacity reserved without being placed.
    pub reservation_timeout: Duration,
    /// Whether the job fails at `reservation_timeout`. If not, it gives up the reservation and keeps waiting.
    pub hard: bool,
    /// How long a pod on a cluster may take to start, if not the default.
    pub start_timeout: Option<Duration>,
}

impl Default for Scheduling {
    fn default() -> Scheduling {
        Scheduling {
            queue: None,
            priority: 0,
            priority_class: None,
            may_preempt: true,
            preemptable: true,
            running_estimate: None,
            topology: None,
            // This is the timeout of YuniKorn's placeholders.
            reservation_timeout: Duration::from_secs(900),
            hard: false,
            start_timeout: None,
        }
    }
}

/// Asks for nodes that all have the same value of a label.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    pub label: String,
    /// Whether this is a requirement rather than a preference.
    pub hard: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Recovery {
    /// How many extra replicas of the job's one task wait as spares until they are assigned ranks.
    pub spares: u32,
    pub policy: Policy,
    pub warm: bool,
    /// Shell commands that check a node.
    pub probes: Vec<String>,
    /// An agent that is silent for this long is lost. `None` is the default of [`crate::model::spec::Nodes`].
    pub lease: Option<Duration>,
}

impl Manifest {
    pub fn replicas(&self) -> u32 {
        self.tasks.iter().map(|task| task.replicas).sum()
    }

    pub fn min_available(&self) -> u32 {
        let sum = || self.tasks.iter().map(Task::min_available).sum();
        self.min_available.unwrap_or_else(sum).min(self.replicas())
    }

    /// The job's first command, with its secrets blanked, for display.
    pub fn command(&self) -> Vec<String> {
        let first = self.tasks.first().and_then(|task| task.pod.containers.first());
        let words: Vec<String> = match &self.batch {
            Some(batch) => batch.groups.iter().take(1).map(|own| own.command.clone()).collect(),
            None => first.map(|container| container.command.clone()).unwrap_or_default(),
        };
        self.secrets().blank_command(&words)
    }

    /// The policy that the job's budget follows. Without `recovery`, only `maxRetry` counts.
    pub fn retry_policy(&self) -> Cow<'_, Policy> {
        let restarts_max = Some(self.runs_max.unwrap_or(RUNS_DEFAULT).saturating_sub(1));
        match &self.recovery {
            Some(recovery) => Cow::Borrowed(&recovery.policy),
            None => Cow::Owned(Policy { restarts_max, ..Policy::default() }),
        }
    }

    pub fn pod_name(&self, replica_id: ReplicaId) -> String {
        format!("{}-{}-{}", self.name, self.tasks[replica_id.task as usize].name, replica_id.index)
    }

    /// The task's place in the order of a gang's ranks, which begins with PyTorch's master.
    pub fn role(&self, task: u32) -> u32 {
        let master = self.plugins.pytorch.as_ref().map(|pytorch| &pytorch.master);
        match self.tasks.iter().position(|task| Some(&task.name) == master).map(|at| at as u32) {
            Some(master) if task == master => 0,
            Some(master) if task < master => task + 1,
            _ => task,
        }
    }

    /// The identity that the pod in `replica_id` is given, which differs from it after a hot switch.
    pub fn identity(&self, replica_id: ReplicaId) -> ReplicaId {
        let other =
            self.stand_ins.iter().find(|(own, _)| *own == replica_id).and_then(|&(_, index)| index);
        ReplicaId { index: other.unwrap_or(replica_id.index), ..replica_id }
    }

    /// Whether the replica is to have no pod, since another replica acts for it.
    pub fn is_vacant(&self, replica_id: ReplicaId) -> bool {
        self.stand_ins.contains(&(replica_id, None))
    }

    /// Makes the replica act as the one at `index` of its task. `None` leaves it vacant.
    pub fn assign(&mut self, replica_id: ReplicaId, index: Option<u32>) {
        self.stand_ins.retain(|(own, _)| *own != replica_id);
        self.stand_ins.push((replica_id, index));
    }

    /// The replica's position among the job's pods, which begin with PyTorch's master.
    pub fn pod_rank(&self, replica_id: ReplicaId) -> u32 {
        let before = (0..)
            .zip(&self.tasks)
            .filter(|&(task, _)| self.role(task) < self.role(replica_id.task));
        before.map(|(_, task)| task.replicas).sum::<u32>() + self.identity(replica_id).index
    }

    /// The replica's number when those of all tasks are counted from 0. The extra replicas of a rolling update
    /// come after all others.
    pub fn ordinal(&self, replica_id: ReplicaId) -> u32 {
        let ReplicaId { task, index } = self.identity(replica_id);
        let extra = index.checked_sub(self.tasks[task as usize].replicas);
        match extra.zip(self.service.as_ref()) {
            Some((extra, service)) => self.replicas() + extra * service.stages.len() as u32 + task,
            None => self.tasks[..task as usize].iter().map(|own| own.replicas).sum::<u32>() + index,
        }
    }
}

impl Task {
    pub fn min_available(&self) -> u32 {
        self.min_available.unwrap_or(self.replicas).min(self.replicas)
    }
}

stored! {
    struct Manifest {
        "name" => name: String,
        "generate_name" => generate_name: bool,
        "namespace" => namespace: String,
        "labels" => labels: Labels,
        "annotations" => annotations: Labels,
        "tasks" => tasks: Vec<Task>,
        "min_available" => min_available: Option<u32>,
        "min_success" => min_success: Option<u32>,
        "runs_max" => runs_max: Option<u32>,
        "ttl" => ttl: Option<Duration>,
        "policies" => policies: Vec<Rule>,
        "plugins" => plugins: Plugins,
        "scheduling" => scheduling: Scheduling,
        "recovery" => recovery: Option<Recovery>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        "batch" => batch: Option<crate::model::batch::Batch>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        "service" => service: Option<crate::model::service::Service>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        "previous" => previous: Option<Box<Manifest>>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        "managed" => managed: Option<crate::model::manager::Terms>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        "stand_ins" => stand_ins: Vec<(ReplicaId, Option<u32>)>,
    }
}

stored! {
    struct Task {
        "name" => name: String,
        "replicas" => replicas: u32,
        "min_available" => min_available: Option<u32>,
        "processes" => processes: u32,
        "restarts_max" => restarts_max: Option<u32>,
        "policies" => policies: Vec<Rule>,
        "depends_on" => depends_on: Option<DependsOn>,
        "partitions" => partitions: Option<Partitions>,
        "priority" => priority: i32,
        "pod" => pod: Pod,
    }
}

stored! {
    struct DependsOn {
        "tasks" => tasks: Vec<usize>,
        "any" => any: bool,
    }
}

stored! {
    struct Partitions {
        "size" => size: u32,
        "topology" => topology: Option<Topology>,
    }
}

stored! {
    struct Rule {
        "trigger" => trigger: Trigger,
        "action" => action: Action,
        "timeout" => timeout: Option<Duration>,
    }
}

stored! {
    enum Trigger {
        "Events" => Events(Vec<Event>),
        "ExitCode" => ExitCode(i32),
    }
}

stored! {
    enum Event {
        "Any" => Any,
        "PodFailed" => PodFailed,
        "PodEvicted" => PodEvicted,
        "PodPending" => PodPending,
        "TaskCompleted" => TaskCompleted,
        "TaskFailed" => TaskFailed,
        "Unknown" => Unknown,
        "JobUpdated" => JobUpdated,
    }
}

stored! {
    enum Action {
        "RestartJob" => RestartJob,
        "RestartTask" => RestartTask,
        "RestartPartition" => RestartPartition,
        "RestartPod" => RestartPod,
        "AbortJob" => AbortJob,
        "TerminateJob" => TerminateJob,
        "CompleteJob" => CompleteJob,
        "ResumeJob" => ResumeJob,
    }
}

stored! {
    struct Scheduling {
        "queue" => queue: Option<String>,
        "priority" => priority: i32,
        "priority_class" => priority_class: Option<String>,
        "may_preempt" => may_preempt: bool,
        "preemptable" => preemptable: bool,
        "running_estimate" => running_estimate: Option<Duration>,
        "topology" => topology: Option<Topology>,
        "reservation_timeout" => reservation_timeout: Duration,
        "hard" => hard: bool,
        "start_timeout" => start_timeout: Option<Duration>,
    }
}

stored! {
    struct Topology {
        "label" => label: String,
        "hard" => hard: bool,
    }
}

stored! {
    struct Recovery {
        "spares" => spares: u32,
        "policy" => policy: Policy,
        "warm" => warm: bool,
        "probes" => probes: Vec<String>,
        "lease" => lease: Option<Duration>,
    }
}
