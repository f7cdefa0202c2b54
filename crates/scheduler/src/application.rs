//! What one application has, and what it asks for next.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use remuster_core::Time;
use remuster_core::model::manifest::{Scheduling, Topology};

use crate::accounts::AccountId;
use crate::amounts::Amounts;
use crate::cluster::{Cluster, NodeId};
use crate::lines::Request;
use crate::need::{Domain, Need, Piece, Pod};
use crate::queues::QueueId;
use crate::{ApplicationId, ReplicaId, Shape};

pub type AppKey = usize;

#[derive(Debug)]
pub struct App {
    pub id: ApplicationId,
    pub name: String,
    pub user: String,
    pub groups: Vec<String>,
    pub namespace: String,
    pub submitted_at: Time,
    /// The number of the application's admission, which orders those submitted in the same millisecond.
    pub serial: u64,
    pub scheduling: Scheduling,
    pub queue: QueueId,
    pub accounts: Arc<[AccountId]>,
    pub tasks: Vec<Task>,
    pub assignments: BTreeMap<ReplicaId, Assignment>,
    pub used: Amounts,
    /// The number of assignments that have been preempted and not yet released.
    pub evicted: usize,
    pub has_started: bool,
    /// When the application last went from having no allocation to having one.
    pub running_since: Time,
    pub requests: Vec<Request>,
    /// What the application's accounts have recorded of its asks: their sum, and whether it counts as
    /// waiting.
    pub declared: (Amounts, bool),
    pub wait: WaitState,
    /// The time of the application's entry among the scheduler's timers.
    pub wake_at: Option<Time>,
}

/// The state of one wait, which ends when the gang is placed or nothing is asked for any more.
#[derive(Clone, Copy, Debug, Default)]
pub struct WaitState {
    pub asked_at: Option<Time>,
    pub reserved_at: Option<Time>,
    pub resting_until: Option<Time>,
    /// Applications that started before this have outlasted a whole reservation, so the next one avoids their
    /// nodes.
    pub outlasted_from: Option<Time>,
    /// The scheduler's count of rounds with a placement, as it was when the application came first in its
    /// queue.
    pub first_since: Option<u64>,
    pub preempt_at: Option<Time>,
    /// The scheduler's count of changes, as it was when a search for victims last failed.
    pub preempt_failed: Option<u64>,
}

#[derive(Debug)]
pub struct Task {
    pub pod: Arc<Pod>,
    pub essential: u32,
    pub spares_from: u32,
    spread: bool,
    unit: u32,
    topology: Option<Topology>,
    pub priority: i32,
    pub asks: BTreeSet<u32>,
}

#[derive(Debug)]
pub struct Assignment {
    pub node: NodeId,
    /// Positions in the node's table of GPUs.
    pub devices: Vec<usize>,
    /// The pod as it was when it was placed, even if the task's shape has changed since.
    pub pod: Arc<Pod>,
    pub state: AssignmentState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AssignmentState {
    Held,
    Preempted,
    NodeGone,
}

impl From<Shape> for Task {
    fn from(shape: Shape) -> Task {
        let Shape { constraints, essential, spares_from, unit, topology, priority, .. } = shape;
        let amounts =
            Amounts::from(&shape.resources).with_anti_affinity(&constraints.anti_affinity);
        let pod = Arc::new(Pod {
            amounts,
            selector: shape.node_selector,
            constraints,
            avoided: shape.avoided,
            charges: shape.charges,
            refusal: shape.refusal,
            spares_of: None,
        });
        let (unit, asks) = (unit.max(1), BTreeSet::new());
        Task { pod, essential, spares_from, spread: shape.spread, unit, topology, priority, asks }
    }
}

impl Task {
    /// The indexes of the run of `unit` replicas that `index` is in. Spares never share a run with other
    /// replicas.
    pub fn run(&self, index: u32) -> RangeInclusive<u32> {
        let first = index - index % self.unit;
        let last = first.saturating_add(self.unit - 1);
        if index < self.spares_from {
            first..=last.min(self.spares_from - 1)
        } else {
            first.max(self.spares_from)..=last
        }
    }
}

impl App {
    pub fn asks(&self) -> bool {
        self.tasks.iter().any(|task| !task.asks.is_empty())
    }

    pub fn pending(&self) -> Amounts {
        let mut sum = Amounts::default();
        self.tasks
            .iter()
            .for_each(|task| sum.add_times(&task.pod.amounts, task.asks.len() as i128));
        sum
    }

    /// When the application should end by its own estimate. If it is not running, it is taken to start `now`.
    pub fn end(&self, now: Time) -> Option<Time> {
        let start = if self.assignments.is_empty() { now } else { self.running_since };
        Some(start + self.scheduling.running_estimate?)
    }

    /// The sets of replicas to place next: the gang if any of it is asked for, or else the next run of each
    /// task, with that task.
    pub fn next_requests(&self) -> Vec<(Option<u32>, Vec<ReplicaId>)> {
        let tasks = || (0u32..).zip(&self.tasks);
        let replica_ids = |task| move |&index| ReplicaId { task, index };
        let gang =
            tasks().flat_map(|(at, task)| task.asks.range(..task.essential).map(replica_ids(at)));
        let mut next_requests = vec![(None, gang.collect::<Vec<ReplicaId>>())];
        if next_requests[0].1.is_empty() {
            let runs = tasks().filter_map(|(at, task)| {
                let run = task.asks.range(task.run(*task.asks.first()?));
                Some((Some(at), run.map(replica_ids(at)).collect()))
            });
            next_requests = runs.collect();
        }
        let vacant = |replica_ids: &[ReplicaId]| {
            replica_ids.iter().all(|replica_id| !self.assignments.contains_key(replica_id))
        };
        next_requests.retain(|(_, replica_ids)| self.evicted == 0 && vacant(replica_ids));
        next_requests
    }

    /// What `replica_ids` need, and the same replicas in the order of its pods.
    pub fn need(&self, replica_ids: &[ReplicaId], cluster: &Cluster) -> (Need, Vec<ReplicaId>) {
        let task = |replica_id: &ReplicaId| &self.tasks[replica_id.task as usize];
        let spare = |replica_id: &ReplicaId| replica_id.index >= task(replica_id).spares_from;
        let alike = |a: &ReplicaId, b: &ReplicaId| {
            (a.task, spare(a)) == (b.task, spare(b))
                && (task(a).topology.is_none() || task(a).run(a.index).contains(&b.index))
        };
        let mut groups: Vec<&[ReplicaId]> = replica_ids.chunk_by(alike).collect();
        groups.sort_by_key(|group| {
            let (first, pod) = (&group[0], &task(&group[0]).pod);
            let anywhere = pod.selector.is_empty() && pod.constraints.affinities.is_empty();
            let free = (anywhere, task(first).topology.is_none());
            (spare(first), free, Reverse(&pod.amounts))
        });
        let domain = |topology: &Option<Topology>, peers: RangeInclusive<ReplicaId>| {
            let Topology { label, hard } = topology.clone()?;
            let mut assignments =
                self.assignments.range(peers).filter(|(_, s)| s.state == AssignmentState::Held);
            let value = assignments
                .find_map(|(_, assignment)| cluster.hosts[assignment.node].labels.get(&label));
            Some(Domain { value: value.cloned(), label, hard })
        };
        let all = ReplicaId { task: 0, index: 0 }..=ReplicaId { task: u32::MAX, index: u32::MAX };
        let mut need = Need { domain: domain(&self.scheduling.topology, all), ..Need::default() };
        for group in &groups {
            let (first, task) = (group[0], task(&group[0]));
            let (start, end) = task.run(first.index).into_inner();
            let run = ReplicaId { index: start, ..first }..=ReplicaId { index: end, ..first };
            let (pod, domain) = (task.pod.clone(), domain(&task.topology, run));
            need.total.add_times(&pod.amounts, group.len() as i128);
            let spare = spare(&first);
            let avoid = (spare || task.spread).then(|| {
                let assignments = self
                    .assignments
                    .iter()
                    .filter(|(replica_id, _)| spare || replica_id.task == first.task);
                assignments.map(|(_, assignment)| assignment.node).collect()
            });
            need.pieces.push(Piece { pod, count: group.len(), domain, spare, avoid });
        }
        (need, groups.concat())
    }
}
