//! What each replica of a job holds: an allocation, a pod, or a result.

use std::collections::BTreeMap;
use std::ops::{Index, Range};

use super::index_set::IndexSet;
use crate::model::id::PodSerial;
use crate::model::placement::{Placement, ReplicaId};
use crate::model::pod::PodPhase;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Replica {
    pub placement: Option<Placement>,
    /// The allocation goes back to the scheduler as soon as no pod is in it.
    pub vacate: bool,
    /// The replica's pod, until it has ended.
    pub pod: Option<LivePod>,
    pub outcome: Option<Outcome>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct LivePod {
    pub serial: PodSerial,
    pub attempt: u32,
    pub phase: PodPhase,
    pub ready: bool,
    pub restarts: u32,
    pub pid: Option<u32>,
    /// Whether the job has told the pod to stop, in which case its end raises no event.
    pub stopping: bool,
    /// Whether the replica is to run again even if this pod succeeds.
    pub void: bool,
    /// The serial of the first of the pods that were created together with this one.
    pub batch: PodSerial,
    /// Whether the pod's agent has been given up for lost.
    pub fenced: bool,
    /// Whether the cluster is taking the pod away.
    pub leaving: bool,
    /// What keeps the pod from starting.
    pub waiting: Option<String>,
    pub devices: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Outcome {
    pub serial: PodSerial,
    pub succeeded: bool,
    pub exit_code: Option<i32>,
    pub node: String,
    pub restarts: u32,
}

impl Outcome {
    /// A result of which nothing else is known.
    pub const fn bare(succeeded: bool) -> Outcome {
        Outcome {
            serial: PodSerial(0),
            succeeded,
            exit_code: None,
            node: String::new(),
            restarts: 0,
        }
    }
}

impl Replica {
    const fn holding(outcome: Option<Outcome>) -> Replica {
        Replica { placement: None, vacate: false, pod: None, outcome }
    }

    pub fn has_succeeded(&self) -> bool {
        self.outcome.as_ref().is_some_and(|outcome| outcome.succeeded)
    }

    /// The phase of the replica's result or, without one, of its pod.
    pub fn phase(&self) -> Option<PodPhase> {
        match &self.outcome {
            Some(outcome) if outcome.succeeded => Some(PodPhase::Succeeded),
            Some(_) => Some(PodPhase::Failed),
            None => self.pod.as_ref().map(|pod| pod.phase),
        }
    }

    /// The pod, unless it has been told to stop.
    pub fn sound_pod(&self) -> Option<&LivePod> {
        self.pod.as_ref().filter(|pod| !pod.stopping)
    }

    /// Whether the replica is to run, and has no allocation.
    pub fn wants_allocation(&self) -> bool {
        self.placement.is_none() && self.outcome.is_none()
    }
}

/// The replicas of all the job's tasks. One that has never held anything takes no space, and one that has
/// finished takes next to none. So the cost of a job's events depends only on the pods that are alive.
#[derive(Clone, Debug)]
pub(crate) struct Replicas {
    tasks: Vec<TaskReplicas>,
}

#[derive(Clone, Debug, Default)]
struct TaskReplicas {
    active: BTreeMap<u32, Replica>,
    /// The replicas of which only the result is left. `failed` has those of them that have failed.
    finished: IndexSet,
    failed: IndexSet,
}

impl Replicas {
    pub(super) fn new(tasks: usize) -> Replicas {
        Replicas { tasks: vec![TaskReplicas::default(); tasks] }
    }

    /// Returns the replica, and makes it active if it was not. It must not have finished.
    pub(super) fn entry(&mut self, replica_id: ReplicaId) -> &mut Replica {
        debug_assert!(!self.is_finished(replica_id));
        self.tasks[replica_id.task as usize].active.entry(replica_id.index).or_default()
    }

    /// Returns the replica, if it is active.
    pub(super) fn get_mut(&mut self, replica_id: ReplicaId) -> Option<&mut Replica> {
        self.tasks[replica_id.task as usize].active.get_mut(&replica_id.index)
    }

    pub fn is_finished(&self, replica_id: ReplicaId) -> bool {
        self.tasks[replica_id.task as usize].finished.contains(replica_id.index)
    }

    /// Keeps nothing of the replica but whether it has succeeded.
    pub(super) fn finish(&mut self, replica_id: ReplicaId) {
        let task = &mut self.tasks[replica_id.task as usize];
        task.finished.insert(replica_id.index);
        if !task.active.remove(&replica_id.index).is_some_and(|replica| replica.has_succeeded()) {
            task.failed.insert(replica_id.index);
        }
    }

    /// Forgets the replica's result. Returns whether it was among the finished.
    pub(super) fn reset(&mut self, replica_id: ReplicaId) -> bool {
        self.get_mut(replica_id).into_iter().for_each(|replica| replica.outcome = None);
        let task = &mut self.tasks[replica_id.task as usize];
        task.failed.remove(replica_id.index);
        task.finished.remove(replica_id.index)
    }

    pub fn active_of(&self, task: usize) -> impl Iterator<Item = &Replica> {
        self.tasks[task].active.values()
    }

    pub fn active(&self) -> impl Iterator<Item = (ReplicaId, &Replica)> {
        (0..).zip(&self.tasks).flat_map(|(task, replicas)| {
            replicas
                .active
                .iter()
                .map(move |(&index, replica)| (ReplicaId { task, index }, replica))
        })
    }

    /// The active replicas that pass `test`.
    pub fn replica_ids(&self, test: impl Fn(ReplicaId, &Replica) -> bool) -> Vec<ReplicaId> {
        self.active()
            .filter(|&(replica_id, replica)| test(replica_id, replica))
            .map(|(replica_id, _)| replica_id)
            .collect()
    }

    /// The replicas that pass `test`, in order, among both the active and the finished.
    pub fn used_replica_ids(&self, test: impl Fn(ReplicaId, &Replica) -> bool) -> Vec<ReplicaId> {
        let finished = (0..).zip(&self.tasks).flat_map(|(task, replicas)| {
            replicas.finished.iter().map(move |index| ReplicaId { task, index })
        });
        let mut replica_ids = self.replica_ids(&test);
        replica_ids.extend(finished.filter(|&replica_id| test(replica_id, &self[replica_id])));
        replica_ids.sort_unstable();
        replica_ids
    }

    /// The task's replicas within `indexes` that are not among the finished.
    pub fn unfinished(&self, task: u32, indexes: Range<u32>) -> impl Iterator<Item = ReplicaId> {
        self.tasks[task as usize]
            .finished
            .missing(indexes)
            .map(move |index| ReplicaId { task, index })
    }

    pub fn pods(&self) -> impl Iterator<Item = (ReplicaId, &LivePod)> {
        self.active().filter_map(|(replica_id, replica)| Some((replica_id, replica.pod.as_ref()?)))
    }

    pub fn replica_id_of(&self, serial: PodSerial) -> Option<ReplicaId> {
        self.pods().find(|(_, pod)| pod.serial == serial).map(|(replica_id, _)| replica_id)
    }

    /// How many of the task's replicas pass `test`, among both the active and the finished.
    pub fn count_of(&self, task: usize, test: impl Fn(&Replica) -> bool) -> u32 {
        let TaskReplicas { active, finished, failed } = &self.tasks[task];
        let failed_count = failed.len();
        active.values().filter(|replica| test(replica)).count() as u32
            + u32::from(test(&SUCCEEDED)) * (finished.len() - failed_count)
            + u32::from(test(&FAILED)) * failed_count
    }

    /// How many replicas of all tasks pass `test`.
    pub fn count(&self, test: impl Fn(&Replica) -> bool) -> u32 {
        (0..self.tasks.len()).map(|task| self.count_of(task, &test)).sum()
    }
}

static UNUSED: Replica = Replica::holding(None);
static SUCCEEDED: Replica = Replica::holding(Some(Outcome::bare(true)));
static FAILED: Replica = Replica::holding(Some(Outcome::bare(false)));

impl Index<ReplicaId> for Replicas {
    type Output = Replica;

    fn index(&self, replica_id: ReplicaId) -> &Replica {
        let task = &self.tasks[replica_id.task as usize];
        match task.active.get(&replica_id.index) {
            Some(replica) => replica,
            None if task.failed.contains(replica_id.index) => &FAILED,
            None if task.finished.contains(replica_id.index) => &SUCCEEDED,
            None => &UNUSED,
        }
    }
}

stored! {
    struct Replicas {
        "tasks" => tasks: Vec<TaskReplicas>,
    }
}

stored! {
    struct TaskReplicas {
        "active" => active: BTreeMap<u32, Replica>,
        #[serde(default)] "finished" => finished: IndexSet,
        #[serde(default)] "failed" => failed: IndexSet,
    }
}

stored! {
    struct Replica {
        "placement" => placement: Option<Placement>,
        "vacate" => vacate: bool,
        "pod" => pod: Option<LivePod>,
        "outcome" => outcome: Option<Outcome>,
    }
}

stored! {
    struct LivePod {
        "serial" => serial: PodSerial,
        "attempt" => attempt: u32,
        "phase" => phase: PodPhase,
        "ready" => ready: bool,
        "restarts" => restarts: u32,
        "pid" => pid: Option<u32>,
        "doomed" => stopping: bool,
        "void" => void: bool,
        #[serde(default)] "batch" => batch: PodSerial,
        #[serde(default)] "fenced" => fenced: bool,
        #[serde(default)] "leaving" => leaving: bool,
        "waiting" => waiting: Option<String>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        "devices" => devices: Vec<String>,
    }
}

stored! {
    struct Outcome {
        "serial" => serial: PodSerial,
        "succeeded" => succeeded: bool,
        "exit_code" => exit_code: Option<i32>,
        "node" => node: String,
        "restarts" => restarts: u32,
    }
}
