//! The real state machines and scheduler, with a store that a crash can leave out of date. This module drives
//! them as the server's engine does.

use std::collections::BTreeMap;

use remuster_core::Effect;
use remuster_core::Job;
use remuster_core::health::Ledger;
use remuster_core::job::Command;
use remuster_core::job::index::Index;
use remuster_core::model::id::PodSerial;
use remuster_core::model::manager::Outbox;
use remuster_core::model::node::{NodeId, Order};
use remuster_core::model::placement::ReplicaId;
use remuster_core::model::pod::PodOrder;
use remuster_core::model::pod::{PodId, PodStatus, Removal};
use remuster_core::model::record::{Attempt, Incident, Phase, PodSummary, Summary};
use remuster_core::model::resources::PODS;
use remuster_core::model::service::Routes;
use remuster_core::work::gang::Gang;
use remuster_core::work::managed::Managed;
use remuster_core::{Context, ForeignJob, LaunchedJob, Time, WorkContext};
use remuster_scheduler::config::Config;
use remuster_scheduler::{Application, Cause, Decision, Node, Scheduler, Shape, Update};
use serde::{Deserialize, Serialize};

use super::Input;
use super::environment::Environment;

#[derive(Clone, Serialize, Deserialize)]
pub enum Machine {
    Launched(Box<LaunchedJob>),
    Submitted(Box<Job>),
    Foreign(Box<ForeignJob>),
}

impl Machine {
    pub fn gang(&self) -> Option<&Gang> {
        match self {
            Machine::Launched(job) => Some(job.gang()),
            Machine::Submitted(job) => job.gang(),
            Machine::Foreign(_) => None,
        }
    }

    pub fn submitted(&self) -> Option<&Job> {
        if let Machine::Submitted(job) = self { Some(job) } else { None }
    }

    pub fn managed(&self) -> Option<&Managed> {
        match self {
            Machine::Foreign(job) => Some(job.managed()),
            _ => self.submitted()?.managed(),
        }
    }

    pub fn phase(&self) -> Option<Phase> {
        self.submitted().map(Job::phase).or_else(|| Some(self.gang()?.phase()))
    }

    pub fn summary(&self) -> Option<Summary> {
        match self {
            Machine::Launched(job) => Some(job.summary()),
            Machine::Submitted(job) => Some(job.summary()),
            Machine::Foreign(_) => None,
        }
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        match self {
            Machine::Launched(job) => job.gang().poll_timeout(),
            Machine::Submitted(job) => job.poll_timeout(),
            Machine::Foreign(_) => None,
        }
    }

    pub fn handle_gang(
        &mut self,
        cx: &mut Context<'_>,
        input: impl FnOnce(&mut Gang, &mut WorkContext<'_>),
    ) {
        match self {
            Machine::Launched(job) => job.handle_gang(cx, input),
            Machine::Submitted(job) => job.handle_gang(cx, input),
            Machine::Foreign(_) => {}
        }
    }

    fn poll_effect(&mut self) -> Option<Effect> {
        match self {
            Machine::Launched(job) => job.poll_effect(),
            Machine::Submitted(job) => job.poll_effect(),
            Machine::Foreign(job) => job.poll_effect(),
        }
    }
}

/// All that is stored of one job.
pub struct Records {
    pub machine: Machine,
    pub attempts: BTreeMap<u32, Attempt>,
    pub incidents: BTreeMap<u32, Incident>,
    pub finished_pods: BTreeMap<ReplicaId, PodSummary>,
}

#[derive(Default)]
pub struct Store {
    /// The jobs' records. A job's UID is its key here, written as text.
    pub jobs: BTreeMap<usize, Records>,
    pub ledger: Ledger,
}

/// An effect that leaves the controller, once the state that led to it has been stored.
pub enum Action {
    Order(NodeId, u64, Box<Order>),
    Create(PodOrder),
    Delete(PodSerial, Removal),
    Routes(Routes),
    Outbox(Outbox),
}

struct Entry {
    machine: Machine,
    phase: Option<Phase>,
    /// Whether the scheduler has admitted the job. It has not while the job is suspended.
    is_admitted: bool,
}

/// One life of the controller, from its start to its crash.
pub struct Controller {
    jobs: BTreeMap<usize, Entry>,
    pub ledger: Ledger,
    pub scheduler: Scheduler,
    pods: Index<()>,
    /// The jobs that have changed since they were stored, with their new records.
    unstored: BTreeMap<usize, Vec<Effect>>,
    effects: Vec<(usize, Effect)>,
}

impl Controller {
    pub fn start(env: &Environment, store: &Store, queues: Config) -> Controller {
        let mut controller = Controller {
            jobs: BTreeMap::new(),
            ledger: Ledger::default(),
            scheduler: Scheduler::new(queues),
            pods: Index::default(),
            unstored: BTreeMap::new(),
            effects: Vec::new(),
        };
        for (subject, health) in store.ledger.entries() {
            controller.ledger.load(subject.clone(), health.clone());
        }
        for (&job, records) in &store.jobs {
            // The job goes through JSON, as in the real store, so that whatever is not stored is really lost.
            let json = serde_json::to_string(&records.machine).expect("a job can be stored");
            let machine = serde_json::from_str(&json).expect("a stored job can be read");
            controller.insert(env.now, job, machine);
        }
        controller.review_nodes(env);
        controller
    }

    pub fn insert(&mut self, now: Time, job: usize, machine: Machine) {
        self.jobs.insert(job, Entry { phase: machine.phase(), machine, is_admitted: false });
        self.admit(now, job);
        self.unstored.entry(job).or_default();
        self.feed(now, job, |machine, cx| match machine {
            Machine::Launched(job) => job.handle_gang(cx, |gang, _| gang.handle_reloaded(now)),
            Machine::Submitted(job) => job.handle_loaded(cx),
            Machine::Foreign(managed) => managed.handle_loaded(now),
        });
    }

    fn admit(&mut self, now: Time, job: usize) {
        if let Some(Entry { machine: Machine::Submitted(job), is_admitted, .. }) =
            self.jobs.get_mut(&job)
        {
            let queue = self.scheduler.admit(now, Application::of(job, Shape::of_tasks(job)));
            job.set_queue(queue.expect("the queues take every job"));
            *is_admitted = true;
        }
    }

    pub fn machine(&self, job: usize) -> Option<&Machine> {
        self.jobs.get(&job).map(|entry| &entry.machine)
    }

    pub fn feed<T>(
        &mut self,
        now: Time,
        job: usize,
        input: impl FnOnce(&mut Machine, &mut Context<'_>) -> T,
    ) -> Option<T> {
        let entry = self.jobs.get_mut(&job)?;
        let result = input(&mut entry.machine, &mut Context { now, ledger: &mut self.ledger });
        let mut updates = Vec::new();
        while let Some(effect) = entry.machine.poll_effect() {
            if let Some(submitted) = entry.machine.submitted() {
                updates.extend(Update::of(submitted.uid(), &effect, || Shape::of_tasks(submitted)));
            }
            match effect {
                Effect::Notice(_) => {}
                record if record.is_record() => self.unstored.entry(job).or_default().push(record),
                _ => self.effects.push((job, effect)),
            }
        }
        let phase = entry.machine.phase();
        if std::mem::replace(&mut entry.phase, phase) != phase {
            self.unstored.entry(job).or_default();
        }
        if entry.is_admitted {
            entry.is_admitted = !phase.is_some_and(Phase::has_ended);
            updates.extend((!entry.is_admitted).then(|| Update::Remove(job.to_string().into())));
            self.scheduler.handle_updates(now, updates);
        }
        Some(result)
    }

    pub fn feed_submitted<T>(
        &mut self,
        now: Time,
        job: usize,
        input: impl FnOnce(&mut Job, &mut Context<'_>) -> T,
    ) -> Option<T> {
        self.feed(now, job, |machine, cx| match machine {
            Machine::Submitted(job) => Some(input(job, cx)),
            _ => None,
        })?
    }

    pub fn handle_command(&mut self, now: Time, job: usize, command: &Command) {
        if self.jobs.get(&job).is_some_and(|entry| !entry.is_admitted) {
            self.admit(now, job);
        }
        self.feed_submitted(now, job, |job, cx| job.handle_command(cx, command, "someone"));
    }

    pub fn handle_pod(&mut self, now: Time, job: usize, serial: PodSerial, status: &PodStatus) {
        if self.pods.put_pod(&PodId { job: job.to_string().into(), serial }, status) {
            self.feed_submitted(now, job, |job, cx| job.handle_pod(cx, serial, status));
        }
    }

    /// Tells the scheduler and the jobs what the cluster and the ledger now say of each node.
    pub fn review_nodes(&mut self, env: &Environment) {
        for node in &env.nodes {
            self.ledger.register(env.now, &node.name);
            let offer = Node {
                name: node.name.clone(),
                capacity: [(PODS, 100)].into(),
                devices: node.devices.clone(),
                ..Node::default()
            };
            let update = match node.is_listed {
                true => Update::Node(offer.with_health(env.now, &self.ledger)),
                false => Update::NodeGone(node.name.clone()),
            };
            self.scheduler.handle_updates(env.now, [update]);
        }
        let is_down = |name: &str| env.node_named(name).is_none_or(|at| !env.nodes[at].is_listed);
        for job in Vec::from_iter(self.jobs.keys().copied()) {
            self.feed_submitted(env.now, job, |job, cx| {
                if job.routes().is_some() || job.managed().is_some() {
                    job.handle_health(cx, is_down);
                }
            });
        }
    }

    /// Carries out the scheduler's decisions, and returns what kinds of input they were.
    pub fn schedule(&mut self, env: &Environment) -> Result<Vec<Input>, String> {
        if self.ledger.changes().next().is_some() {
            self.review_nodes(env);
        }
        let mut inputs = Vec::new();
        loop {
            self.scheduler.schedule(env.now);
            let decisions = Vec::from_iter(std::iter::from_fn(|| self.scheduler.poll_decision()));
            if decisions.is_empty() {
                return Ok(inputs);
            }
            require!(inputs.len() < 1000, "the scheduler does not settle: {decisions:?}");
            for decision in decisions {
                inputs.push(match &decision {
                    Decision::Allocate(..) => Input::Allocated,
                    Decision::Release(.., Cause::Preempted { .. }) => Input::Preempted,
                    Decision::Release(.., Cause::NodeGone) => Input::NodeGone,
                    Decision::TimedOut(..) => Input::Unplaceable,
                    Decision::Rejected(update, why) => return Err(format!("{update:?}: {why}")),
                });
                let job = decision.application().and_then(|uid| uid.parse().ok());
                let job = job.ok_or("a decision is for an unknown job")?;
                self.feed_submitted(env.now, job, |job, cx| decision.apply_to(job, cx));
            }
        }
    }

    /// Writes all changes in one transaction, and returns the jobs that had changed.
    pub fn store(&mut self, store: &mut Store) -> Vec<usize> {
        if self.ledger.changes().next().is_some() {
            self.ledger.mark_stored();
            store.ledger = self.ledger.clone();
        }
        let unstored = std::mem::take(&mut self.unstored);
        let changed = unstored.keys().copied().collect();
        for (job, effects) in unstored {
            let machine = self.jobs[&job].machine.clone();
            let earlier =
                store.jobs.remove(&job).map(|old| (old.attempts, old.incidents, old.finished_pods));
            let (mut attempts, mut incidents, mut finished_pods) = earlier.unwrap_or_default();
            for effect in effects {
                match effect {
                    Effect::Attempt(new) => _ = attempts.insert(new.attempt, new),
                    Effect::Incident(new) => _ = incidents.insert(new.number, new),
                    Effect::PodFinished(pod) => _ = finished_pods.insert(pod.replica_id(), pod),
                    Effect::PodReset(replica_id) => _ = finished_pods.remove(&replica_id),
                    _ => {}
                }
            }
            store.jobs.insert(job, Records { machine, attempts, incidents, finished_pods });
        }
        changed
    }

    pub fn take_actions(&mut self) -> Vec<(usize, Action)> {
        let actions = self.effects.drain(..).filter_map(|(job, effect)| {
            let machine = &self.jobs[&job].machine;
            let action = match effect {
                Effect::Order { node, incarnation, order } => {
                    Action::Order(node, incarnation, Box::new(order))
                }
                Effect::Create(order) if machine.submitted()?.has_pod(order.serial) => {
                    Action::Create(order)
                }
                Effect::Delete { serial } => {
                    Action::Delete(serial, machine.submitted()?.removal(serial))
                }
                Effect::Routes => Action::Routes(machine.submitted()?.routes()?.clone()),
                Effect::Orders => Action::Outbox(machine.managed()?.outbox().clone()),
                _ => return None,
            };
            Some((job, action))
        });
        actions.collect()
    }
}
