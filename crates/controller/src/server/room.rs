//! Between the jobs, the health ledger and the scheduler.

use remuster_core::health::{State, Subject};
use remuster_core::lifecycle::{Eviction, Lifecycle};
use remuster_core::resources::PODS;
use remuster_scheduler::{Application, Cause, Decision, Shape, Standing, Update};

use super::api::Refusal;
use super::{Backend, Engine};

pub(super) fn shapes(job: &Lifecycle) -> Vec<Shape> {
    let shapes = job.manifest().tasks.iter().zip(job.demands()).map(|(task, demand)| {
        let mut resources = task.pod.resources.clone();
        resources.0.insert(PODS.into(), 1);
        Shape {
            resources,
            node_selector: task.pod.node_selector.clone(),
            essential: demand.essential,
            spares_from: demand.replicas,
            unit: task.partitions.as_ref().map_or(1, |partitions| partitions.size.max(1)),
            topology: task.partitions.as_ref().and_then(|partitions| partitions.topology.clone()),
            priority: task.priority,
        }
    });
    shapes.collect()
}

pub(super) fn application(job: &Lifecycle) -> Application {
    let (submission, manifest) = (job.submission(), job.manifest());
    let mut tags = manifest.labels.clone();
    tags.insert("namespace".into(), manifest.namespace.clone());
    Application {
        id: job.uid().into(),
        name: manifest.name.clone(),
        user: submission.user.clone(),
        groups: submission.groups.clone(),
        tags,
        submitted_at: submission.at,
        scheduling: manifest.scheduling.clone(),
        shapes: shapes(job),
        accepted_into: Some(submission.queue.clone()).filter(|queue| !queue.is_empty()),
        placed: job.placements(),
        started_at: job.started_at(),
    }
}

impl<B: Backend> Engine<B> {
    /// For a job that a queue has accepted before, which is never refused.
    pub(super) fn admit_again(&mut self, uid: &str) {
        let Some(entry) = self.index.get_mut(uid) else { return };
        entry.admitted = true;
        let queue = self.scheduler.admit(self.clock.now(), application(&entry.job));
        let moved = |queue: &String| {
            *queue != entry.job.submission().queue && !entry.job.phase().has_ended()
        };
        if let Some(queue) = queue.ok().filter(moved) {
            entry.job.set_queue(queue);
            self.recorder.note(uid, remuster_core::Effect::Save);
        }
    }

    /// For a job that is resumed, and must pass the queues' present rules as a new one would.
    pub(super) fn requeue(&mut self, uid: &str) -> Result<(), Refusal> {
        let Some(entry) = self.index.get_mut(uid) else { return Ok(()) };
        let now = self.clock.now();
        self.scheduler.handle_updates(now, [Update::Remove(uid.into())]);
        let admitted = self
            .scheduler
            .admit(now, Application { accepted_into: None, ..application(&entry.job) });
        entry.admitted = admitted.is_ok();
        let queue = admitted
            .map_err(|refusal| Refusal::new(Refusal::CONFLICT, refusal.cause, refusal.hint))?;
        entry.job.set_queue(queue);
        Ok(())
    }

    pub(super) fn meet_nodes(&mut self) {
        let now = self.clock.now();
        self.backend.nodes().iter().for_each(|node| self.ledger.meet(now, &node.name));
        if self.recorder.database().save_ledger(&self.ledger).is_ok() {
            self.ledger.mark_stored();
        }
        self.offer_nodes();
    }

    /// Tells the scheduler of the nodes, as far as the ledger trusts them.
    pub(super) fn offer_nodes(&mut self) {
        let now = self.clock.now();
        let updates = self.backend.nodes().iter().cloned().map(|mut node| {
            let bad: Vec<&String> = self.ledger.bad_devices(&node.name).collect();
            node.devices.retain(|device| !bad.contains(&device));
            let state = self.ledger.get(&Subject::node(&node.name)).map(|health| health.state(now));
            node.standing = match state {
                Some(State::Quarantined) => Standing::Draining,
                Some(State::Held | State::Suspect) => Standing::Doubted,
                _ if !bad.is_empty() => Standing::Doubted,
                _ => Standing::Healthy,
            };
            Update::Node(node)
        });
        self.scheduler.handle_updates(now, updates);
    }

    /// Carries out the scheduler's decisions, and those that follow from them.
    pub(super) fn schedule(&mut self) {
        loop {
            self.scheduler.schedule(self.clock.now());
            let decisions: Vec<Decision> =
                std::iter::from_fn(|| self.scheduler.poll_decision()).collect();
            if decisions.is_empty() {
                return;
            }
            decisions.into_iter().for_each(|decision| self.obey(decision));
        }
    }

    fn obey(&mut self, decision: Decision) {
        match decision {
            Decision::Allocate(uid, slots) => {
                self.feed(&uid, |entry, cx| entry.job.handle_allocated(cx, slots));
            }
            Decision::Release(uid, slots, cause) => {
                let eviction = match cause {
                    Cause::Preempted { by } => Eviction::Preempted { by },
                    Cause::NodeGone => Eviction::NodeGone,
                };
                self.feed(&uid, |entry, cx| entry.job.handle_evicted(cx, &slots, &eviction));
            }
            Decision::TimedOut(uid, reason) => {
                self.feed(&uid, |entry, cx| entry.job.handle_unplaceable(cx, reason));
            }
            Decision::Rejected(_, reason) => {
                (self.mode.log)(&format!("the scheduler refused an update: {reason}"))
            }
        }
    }
}
