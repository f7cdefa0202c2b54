//! Translates between the core's jobs and ledger and the scheduler's own terms. The server and the
//! simulation both go through this.

use remuster_core::Effect;
use remuster_core::Job;
use remuster_core::health::{Ledger, State, Subject};
use remuster_core::model::id::Uid;
use remuster_core::model::pod::Eviction;
use remuster_core::model::resources::{GPU, PODS};
use remuster_core::{Context, Time};

use crate::{Application, ApplicationId, Cause, Decision, Node, Shape, Standing, Update};

impl Shape {
    /// Returns the shape of each of the job's tasks.
    pub fn of_tasks(job: &Job) -> Vec<Shape> {
        let shapes = job.manifest().tasks.iter().zip(job.demands()).map(|(task, demand)| {
            let mut resources = task.pod.resources.clone();
            resources.0.insert(PODS.into(), 1);
            let partitions = task.partitions.as_ref();
            Shape {
                resources,
                node_selector: task.pod.node_selector.clone(),
                avoided: job.avoided_nodes().cloned().collect(),
                essential: demand.essential,
                spares_from: demand.replicas,
                spread: job.manifest().service.is_some(),
                unit: partitions.map_or(1, |partitions| partitions.size.max(1)),
                topology: partitions.and_then(|partitions| partitions.topology.clone()),
                priority: task.priority,
                ..Shape::default()
            }
        });
        shapes.collect()
    }
}

impl Application {
    pub fn of(job: &Job, shapes: Vec<Shape>) -> Application {
        let submission = job.submission();
        let manifest = job.manifest();
        Application {
            id: job.uid().into(),
            name: manifest.name.clone(),
            user: submission.user.clone(),
            groups: submission.groups.clone(),
            tags: crate::tags(manifest.labels.clone(), &manifest.namespace),
            submitted_at: submission.at,
            scheduling: manifest.scheduling.clone(),
            shapes,
            accepted_into: Some(submission.queue.clone()).filter(|queue| !queue.is_empty()),
            placed: job.placements(),
            started_at: job.started_at(),
        }
    }
}

impl Node {
    /// Leaves out the devices that the ledger has quarantined, and lowers the node's standing to
    /// what the ledger says of it.
    pub fn with_health(mut self, now: Time, ledger: &Ledger) -> Node {
        let bad: Vec<&String> = ledger.bad_devices(&self.name).collect();
        self.withheld_gpus =
            self.devices.extract_if(.., |device| bad.contains(&&*device)).count() as u64;
        if !bad.is_empty() {
            // Where GPUs have no names, a pod could be given the bad one.
            self.withheld_gpus += self.capacity.0.remove(GPU).unwrap_or(0);
        }
        let state = ledger.get(&Subject::node(&self.name)).map(|health| health.state(now));
        self.standing = self.standing.max(match state {
            Some(State::Quarantined) => Standing::Draining,
            Some(State::Held | State::Suspect) => Standing::Doubted,
            _ if !bad.is_empty() => Standing::Doubted,
            _ => Standing::Healthy,
        });
        self
    }
}

impl Update {
    /// What the scheduler must be told of a job's effect, if anything.
    pub fn of(uid: &Uid, effect: &Effect, shapes: impl FnOnce() -> Vec<Shape>) -> Option<Update> {
        Some(match effect {
            Effect::Ask(replica_ids) => Update::Ask(uid.into(), replica_ids.clone()),
            Effect::Released(replica_ids) => Update::Released(uid.into(), replica_ids.clone()),
            Effect::Moved(replica_id, place) => {
                Update::Placed(uid.into(), *replica_id, place.clone())
            }
            Effect::Scaled => Update::Shapes(uid.into(), shapes()),
            _ => return None,
        })
    }
}

impl Decision {
    /// The application that is to carry out the decision. A rejection has none, since it is for the driver.
    pub fn application(&self) -> Option<&ApplicationId> {
        match self {
            Decision::Allocate(id, _) | Decision::Release(id, ..) | Decision::TimedOut(id, _) => {
                Some(id)
            }
            Decision::Rejected(..) => None,
        }
    }

    pub fn apply_to(self, job: &mut Job, cx: &mut Context<'_>) {
        match self {
            Decision::Allocate(_, replica_ids) => job.handle_allocated(cx, replica_ids),
            Decision::Release(_, replica_ids, cause) => {
                let eviction = match cause {
                    Cause::Preempted { by } => Eviction::Preempted { by },
                    Cause::NodeGone => Eviction::NodeGone,
                };
                job.handle_evicted(cx, &replica_ids, &eviction)
            }
            Decision::TimedOut(_, reason) => job.handle_unplaceable(cx, reason),
            Decision::Rejected(..) => {}
        }
    }
}
