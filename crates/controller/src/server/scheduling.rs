//! Connects the jobs and the health ledger to the scheduler.

use std::collections::BTreeSet;

use remuster_core::Job;
use remuster_core::model::id::Uid;
use remuster_scheduler::{Application, Decision, Shape, Update};

use super::api::Refusal;
use super::{Backend, Engine};

pub(super) fn shapes(backend: &impl Backend, job: &Job) -> Vec<Shape> {
    let mut shapes = Shape::of_tasks(job);
    backend.constrain(job, &mut shapes);
    shapes
}

pub(super) fn application(backend: &impl Backend, job: &Job) -> Application {
    Application::of(job, shapes(backend, job))
}

impl<B: Backend> Engine<B> {
    /// Gives the scheduler a job that a queue has accepted before. Such a job is never refused.
    pub(super) fn admit_again(&mut self, uid: &Uid) {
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

    /// Admits a resumed job again. It must pass the queues' current rules, as a new job would.
    pub(super) fn requeue(&mut self, uid: &Uid) -> Result<(), Refusal> {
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

    /// Updates the scheduler's view of each node that has a history in the ledger.
    pub(super) fn review_nodes(&mut self) {
        let known = self.ledger.entries().filter(|(_, health)| !health.is_first_sight());
        let names: BTreeSet<String> = known.map(|(subject, _)| subject.node.clone()).collect();
        names.iter().for_each(|name| self.offer_node(name));
        self.review_services();
        self.review_managed();
    }

    /// Tells the scheduler of a node, with the health that the ledger gives it.
    pub(super) fn offer_node(&mut self, name: &str) {
        let now = self.clock.now();
        let Some(node) = self.backend.node(name).cloned() else {
            return self.scheduler.handle_updates(now, [Update::NodeGone(name.to_owned())]);
        };
        self.ledger.register(now, name);
        let node = node.with_health(now, &self.ledger);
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
        if let Decision::Rejected(_, reason) = &decision {
            (self.mode.log)(&format!("the scheduler refused an update: {reason}"));
        }
        let Some(uid) = decision.application().map(|id| Uid::from(&**id)) else { return };
        if self.index.get(&uid).is_ok() {
            self.feed(&uid, |entry, cx| decision.apply_to(&mut entry.job, cx));
        } else if let Some(cluster) = self.backend.cluster() {
            cluster.obey(self.clock.now(), decision);
        }
    }
}
