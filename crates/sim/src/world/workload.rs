//! The part of one job that is outside the controller: its pods, launchers and work.

use remuster_core::Job;
use remuster_core::model::node::{Order, Profile};
use remuster_core::model::record::Phase;
use remuster_core::model::submission::Submission;
use remuster_core::work::batch::Backlog;
use remuster_core::work::gang::Gang;
use remuster_core::work::managed::Managed;
use remuster_core::{ForeignJob, LaunchedJob, Time};

use super::audit::Audit;
use super::controller::{Action, Machine, Records};
use super::environment::Environment;
use super::launchers::Launchers;
use super::manager::{Manager, Operator};
use super::pods::Pods;
use super::routers::Routers;
use super::scenario::{JobKind, Request};
use super::tasks::Tasks;
use super::training::Training;

pub enum Work {
    Training(Training),
    Tasks(Tasks),
    /// Each pod runs for about this many ticks, and then succeeds.
    PlainPods(u32),
    Service(Routers),
    Managed(Manager, Option<Operator>),
}

pub struct Workload {
    pub id: usize,
    pub kind: JobKind,
    pub request: Request,
    pub submit_at: Time,
    pub launchers: Launchers,
    pub pods: Pods,
    pub work: Work,
    pub audit: Audit,
    /// A node of its allocation whose launcher never starts.
    pub absent: Option<usize>,
    /// Whether the job's user has restored its scale and resumed it since the faults stopped.
    pub is_restored: bool,
}

impl Workload {
    pub fn draw(env: &mut Environment, id: usize, kind: JobKind) -> Workload {
        let request = Request::draw(env, kind, &id.to_string().into());
        let work = match (&request, request.policy(), request.batch()) {
            (.., Some(batch)) => Work::Tasks(Tasks::new(env, &batch.levels())),
            (_, Some(policy), _) => {
                Work::Training(Training::new(!env.one_in(4), policy.restarts_max.is_some()))
            }
            (Request::Submit(manifest), ..) => match (&manifest.service, &manifest.managed) {
                (Some(service), _) => Work::Service(Routers::new(service.clone())),
                (_, Some(_)) => Work::Managed(Manager::new(env), None),
                _ => Work::PlainPods(env.rng.u32(10..300)),
            },
            _ => Work::Managed(Manager::new(env), Some(Operator::new(env))),
        };
        let trains = matches!(work, Work::Training(_));
        let mut launchers =
            Launchers::new(env, id, !matches!(request, Request::Launch(..)), trains);
        let mut absent = None;
        if let Request::Launch(spec, _) = &request {
            let may_be_absent = spec.nodes.allocated.is_some() && env.rng.bool();
            absent = may_be_absent.then(|| env.rng.usize(..env.nodes.len()));
            for node in (0..env.nodes.len()).filter(|&node| Some(node) != absent) {
                let profile = Profile {
                    name: env.nodes[node].name.clone(),
                    run_id: spec.run_id.clone(),
                    ranks: spec.ranks_per_node,
                    claim: env.rng.bool().then_some(node as u32),
                    devices: env.nodes[node].devices.clone(),
                    ..Profile::default()
                };
                launchers.start(node as u32, node, profile);
            }
        }
        Workload {
            id,
            kind,
            submit_at: if launchers.are_in_pods { env.within(10_000 * id as u64) } else { env.now },
            request,
            launchers,
            pods: Pods::default(),
            work,
            audit: Audit::default(),
            absent,
            is_restored: false,
        }
    }

    pub fn new_machine(&self, now: Time) -> Machine {
        match self.request.clone() {
            Request::Launch(spec, batch) => {
                let backlog = batch.as_ref().map(Backlog::of);
                let gang = backlog
                    .into_iter()
                    .fold(LaunchedJob::new(*spec, now), LaunchedJob::with_backlog);
                Machine::Launched(Box::new(gang))
            }
            Request::Submit(manifest) => Machine::Submitted(Box::new(Job::new(Submission {
                uid: self.id.to_string().into(),
                manifest: *manifest,
                user: "someone".into(),
                at: now,
                ..Submission::default()
            }))),
            Request::Foreign(terms) => Machine::Foreign(Box::new(ForeignJob::new(now, terms))),
        }
    }

    pub fn tick(&mut self, env: &mut Environment, stored: &Records) -> Result<(), String> {
        let has_agents = self.request.policy().is_some();
        self.launchers.inject_faults(env);
        self.pods.inject_faults(
            env,
            &mut self.launchers,
            has_agents,
            self.kind == JobKind::Service,
        );
        self.pods.tick(env, self.id, &mut self.launchers);
        match &mut self.work {
            Work::Training(training) => training.tick(env, &mut self.launchers)?,
            Work::Tasks(tasks) => tasks.tick(env, &mut self.launchers)?,
            Work::PlainPods(ticks) => {
                for pod in self.pods.running() {
                    if env.one_in(*ticks) {
                        pod.exit(env.now, 0);
                    }
                }
            }
            Work::Service(routers) => routers.tick(env, self.id, &mut self.pods),
            Work::Managed(manager, _) => {
                let is_recovering = stored.machine.managed().and_then(Managed::is_recovering);
                for pod in self.pods.running() {
                    if manager.is_killed && pod.order.replica_id.index == 0 {
                        pod.exit(env.now, 1);
                    } else if manager.done_at <= env.now && is_recovering != Some(true) {
                        pod.exit(env.now, 0);
                    }
                }
            }
        }
        self.launchers.tick(env);
        Ok(())
    }

    /// Carries out an action. With `at_once`, the controller is about to crash, so an order skips the
    /// network.
    pub fn obey(
        &mut self,
        env: &mut Environment,
        stored: &Records,
        action: Action,
        at_once: bool,
    ) -> Result<(), String> {
        match (action, &mut self.work) {
            (Action::Order(node, incarnation, order), _) => {
                match &*order {
                    Order::Launch(launch) => {
                        self.audit.check_launch(&node, launch, &self.request, stored)?;
                        self.audit.check_exclusive(self.launchers.agents(), stored)?;
                    }
                    Order::Finish => {
                        let phase = stored.machine.gang().map(Gang::phase);
                        self.pods.has_completed = phase == Some(Phase::Completed);
                    }
                    _ => {}
                }
                self.launchers.send_order(env, &node, incarnation, *order, at_once);
            }
            (Action::Create(order), _) => {
                let job = stored.machine.submitted().ok_or("only a submitted job has pods")?;
                self.pods.create(env, job, order)?;
            }
            (Action::Delete(serial, removal), _) => self.pods.delete(env, self.id, serial, removal),
            (Action::Routes(routes), Work::Service(routers)) => routers.take_routes(routes),
            (Action::Outbox(outbox), Work::Managed(manager, _)) => manager.take_outbox(outbox),
            _ => return Err("an action does not fit its job's kind".into()),
        }
        Ok(())
    }

    pub fn disconnect(&mut self) {
        self.launchers.disconnect();
        if let Work::Managed(manager, _) = &mut self.work {
            manager.disconnect();
        }
    }

    pub fn is_over(&self, now: Time, stored: &Records) -> bool {
        match (&self.work, stored.machine.phase()) {
            (Work::Managed(manager, Some(_)), _) => {
                let is_recovering = stored.machine.managed().and_then(Managed::is_recovering);
                manager.done_at <= now && is_recovering != Some(true)
            }
            (_, Some(Phase::Aborted)) if self.launchers.are_in_pods => self.is_restored,
            (_, phase) => phase.is_some_and(Phase::has_ended),
        }
    }
}
