//! A driver for tests, which counts everything in GPUs and seconds.

mod admission;
mod constraints;
mod gangs;
mod order;
mod preemption;
mod random;

use std::time::Duration;

use remuster_core::model::manifest::Scheduling;
use remuster_core::model::resources::{CPU, GPU, Resources};

use super::*;
use crate::config::{Acl, Queue};
use crate::{Cause, Node, Placement, ReplicaId, Shape, Standing, Update};

fn gpus(count: u64) -> Resources {
    [(GPU, count)].into()
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn node(name: &str, gpus: u64, rack: &str) -> Node {
    Node {
        name: name.into(),
        capacity: [(CPU, 16_000)].into(),
        devices: (0..gpus).map(|gpu| gpu.to_string()).collect(),
        labels: [("rack".into(), rack.into())].into(),
        ..Node::default()
    }
}

fn shape(pods: u32, each: u64) -> Shape {
    Shape {
        resources: [(CPU, 1000), (GPU, each)].into(),
        essential: pods,
        spares_from: u32::MAX,
        unit: 1,
        ..Shape::default()
    }
}

/// Builds an application, whose queue is the part of `name` before any digit.
fn job(name: &str, pods: u32, each: u64) -> Application {
    let queue = name.split(|c: char| c.is_ascii_digit()).next().map(str::to_owned);
    Application {
        id: name.into(),
        name: name.into(),
        user: "ann".into(),
        groups: vec!["dev".into()],
        tags: BTreeMap::new(),
        submitted_at: Time(0),
        scheduling: Scheduling { queue, ..Scheduling::default() },
        shapes: vec![shape(pods, each)],
        accepted_into: None,
        placed: Vec::new(),
        started_at: None,
    }
}

fn with<T>(mut value: T, change: impl FnOnce(&mut T)) -> T {
    change(&mut value);
    value
}

fn replica_ids(counts: impl IntoIterator<Item = u32>) -> Vec<ReplicaId> {
    let tasks = (0..).zip(counts);
    tasks.flat_map(|(task, count)| (0..count).map(move |index| ReplicaId { task, index })).collect()
}

/// Everyone may submit to `queues`, and others are created on demand.
fn config(queues: Vec<Queue>) -> Config {
    let mut partition = Config::default().partitions.remove(0);
    partition.queues[0].queues = queues;
    Config::new(vec![partition]).unwrap()
}

struct Rig {
    scheduler: Scheduler,
    now: Time,
    placed: BTreeMap<String, Vec<(ReplicaId, Placement)>>,
}

impl Rig {
    /// The nodes are `n0`, `n1` and so on, two to a rack.
    fn new(config: Config, nodes: &[u64]) -> Rig {
        let mut scheduler = Scheduler::new(config);
        let nodes = nodes.iter().enumerate();
        let nodes = nodes.map(|(at, &gpus)| node(&format!("n{at}"), gpus, &format!("r{}", at / 2)));
        scheduler.handle_updates(Time(0), nodes.map(Update::Node));
        Rig { scheduler, now: Time(0), placed: BTreeMap::new() }
    }

    fn admit(&mut self, job: Application) -> Update {
        let ask = Update::Ask(job.id.clone(), replica_ids(job.shapes.iter().map(|s| s.essential)));
        self.scheduler.admit(self.now, job).unwrap();
        ask
    }

    fn submit(&mut self, jobs: impl IntoIterator<Item = Application>) -> String {
        let asks: Vec<Update> = jobs.into_iter().map(|job| self.admit(job)).collect();
        self.send(asks)
    }

    fn end(&mut self, name: &str) -> String {
        self.send([Update::Remove(name.into())])
    }

    /// Waits as a driver would, which calls `schedule` only when a timeout is due.
    fn sleep(&mut self, span: u64) -> String {
        let (until, mut heard) = (self.now + seconds(span), Vec::new());
        while let Some(time) = self.scheduler.poll_timeout().filter(|time| *time <= until) {
            self.now = self.now.max(time);
            heard.extend(Some(self.send([])).filter(|decisions| !decisions.is_empty()));
        }
        self.now = until;
        heard.join(" ")
    }

    /// Returns the decisions: `+` is an allocation, `-` a release of some indexes, `!` a timeout.
    fn send(&mut self, updates: impl IntoIterator<Item = Update>) -> String {
        self.scheduler.handle_updates(self.now, updates);
        self.scheduler.schedule(self.now);
        let decisions = std::iter::from_fn(|| self.scheduler.poll_decision());
        let words = decisions.map(|decision| match decision {
            Decision::Allocate(id, placed) => {
                self.placed.entry(id.to_string()).or_default().extend(placed);
                format!("+{id}")
            }
            Decision::Release(id, replica_ids, _) => {
                format!(
                    "-{id}{:?}",
                    replica_ids.iter().map(|replica_id| replica_id.index).collect::<Vec<_>>()
                )
            }
            Decision::TimedOut(id, _) => format!("!{id}"),
            Decision::Rejected(..) => "rejected".into(),
        });
        words.collect::<Vec<_>>().join(" ")
    }

    fn nodes_of(&self, name: &str) -> String {
        let placed = self.placed.get(name).into_iter().flatten();
        placed.map(|(_, placement)| &*placement.node).collect::<Vec<_>>().join(" ")
    }

    fn why(&self, name: &str) -> Wait {
        self.scheduler.explain(self.now, name).unwrap()
    }
}
