//! Between the jobs, the health ledger and the scheduler.

use std::collections::BTreeSet;

use remuster_core::health::{State, Subject};
use remuster_core::lifecycle::{Eviction, Lifecycle};
use remuster_core::resources::{GPU, PODS};
use remuster_scheduler::{Application, Cause, Decision, Shape, Standing, Update};

use super::api::Refusal;
use super::{Backend, Engine};

pub(super) fn shapes(backend: &impl Backend, job: &Lifecycle) -> Vec<Shape> {
    let shapes = job.manifest().tasks.iter().zip(job.demands()).map(|(task, demand)| {
        let mut resources = task.pod.resources.clone();
        resources.0.insert(PODS.into(), 1);
        Shape {
            resources,
            node_selector: task.pod.node_selector.clone(),
            essential: demand.essential,
            spares_from: demand.replicas,
            spread: job.manifest().service.is_some(),
            unit: task.partitions.as_ref().map_or(1, |partitions| partitions.size.max(1)),
            topology: task.partitions.as_ref().and_then(|partitions| partitions.topology.clone()),
            priority: task.priority,
            ..Shape::default()
        }
    });
    let mut shapes: Vec<Shape> = shapes.collect();
    backend.constrain(job.uid(), &mut shapes);
    shapes
}

pub(super) fn application(backend: &impl Backend, job: &Lifecycle) -> Application {
    let (submission, manifest) = (job.submission(), job.manifest());
    let tags = remuster_scheduler::tags(manifest.labels.clone(), &manifest.namespace);
    Application {
        id: job.uid().into(),
        name: manifest.name.clone(),
        user: submission.user.clone(),
        groups: submission.groups.clone(),
        tags,
        submitted_at: submission.at,
        scheduling: manifest.scheduling.clone(),
        shapes: shapes(backend, job),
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
        let queue = self.scheduler.admit(self.clock.now(), application(&self.backend, &entry.job));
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
        let admitted = self.scheduler.admit(
            now,
            Application { accepted_into: None, ..application(&self.backend, &entry.job) },
        );
        entry.admitted = admitted.is_ok();
        let queue = admitted
            .map_err(|refusal| Refusal::new(Refusal::CONFLICT, refusal.cause, refusal.hint))?;
        entry.job.set_queue(queue);
        Ok(())
    }

    pub(super) fn meet_nodes(&mut self) {
        let names: Vec<String> = self.backend.nodes().map(|node| node.name.clone()).collect();
        names.iter().for_each(|name| self.offer_node(name));
        if self.recorder.database().save_ledger(&self.ledger).is_ok() {
            self.ledger.mark_stored();
        }
    }

    /// Offers again the nodes of which the ledger has anything to say.
    pub(super) fn review_nodes(&mut self) {
        let known = self.ledger.entries().filter(|(_, health)| !health.is_first_sight());
        let names: BTreeSet<String> = known.map(|(subject, _)| subject.node.clone()).collect();
        names.iter().for_each(|name| self.offer_node(name));
        self.review_services();
        self.review_managed();
    }

    /// Tells the scheduler of a node, as far as the ledger trusts it.
    pub(super) fn offer_node(&mut self, name: &str) {
        let now = self.clock.now();
        let Some(mut node) = self.backend.node(name).cloned() else {
            return self.scheduler.handle_updates(now, [Update::NodeGone(name.to_owned())]);
        };
        self.ledger.meet(now, name);
        let bad: Vec<&String> = self.ledger.bad_devices(name).collect();
        node.devices.retain(|device| !bad.contains(&device));
        if !bad.is_empty() {
            // Of GPUs that have no names here, a pod could be given the bad one.
            node.capacity.0.remove(GPU);
        }
        let state = self.ledger.get(&Subject::node(name)).map(|health| health.state(now));
        node.standing = node.standing.max(match state {
            Some(State::Quarantined) => Standing::Draining,
            Some(State::Held | State::Suspect) => Standing::Doubted,
            _ if !bad.is_empty() => Standing::Doubted,
            _ => Standing::Healthy,
        });
        self.scheduler.handle_updates(now, [Update::Node(node)]);
        self.backend.cluster().into_iter().for_each(|c| c.record_health(now, &self.ledger, name));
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
        if let Decision::Allocate(uid, _) | Decision::Release(uid, ..) | Decision::TimedOut(uid, _) =
            &decision
            && self.index.get(uid).is_err()
            && let Some(cluster) = self.backend.cluster()
        {
            return cluster.obey(self.clock.now(), decision);
        }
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
