//! Draws the jobs and the queues of a run.

use std::time::Duration;

use remuster_core::model::batch::{Batch, Group};
use remuster_core::model::id::Uid;
use remuster_core::model::manager::Terms;
use remuster_core::model::manifest::{
    Action, DependsOn, Event, Manifest, Pod, Recovery, Rule, Scheduling, Task, Trigger,
};
use remuster_core::model::record::Strategy;
use remuster_core::model::resources::GPU;
use remuster_core::model::service::{ROUTER, Service, Stage};
use remuster_core::model::spec::{AllocatedNodes, JobSpec, Nodes, OnSick, Policy};
use remuster_scheduler::config::{Acl, Config, Partition, Queue};

use super::environment::Environment;

pub const LEASE: Duration = Duration::from_secs(5);
pub const GRACE: Duration = Duration::from_secs(30);
/// A task has at most this many replicas, however it is scaled.
pub const REPLICAS_MAX: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum JobKind {
    /// A gang whose launchers are started by hand, as by `remuster run`.
    LaunchedGang,
    LaunchedBatch,
    SubmittedGang,
    SubmittedBatch,
    PlainPods,
    Service,
    Managed,
    /// A job that has a manager, and whose pods another operator owns.
    ForeignManaged,
}

impl JobKind {
    pub const ALL: [JobKind; 8] = {
        use JobKind::*;
        [
            LaunchedGang,
            LaunchedBatch,
            SubmittedGang,
            SubmittedBatch,
            PlainPods,
            Service,
            Managed,
            ForeignManaged,
        ]
    };
}

/// What a user gives the controller.
#[derive(Clone)]
pub enum Request {
    Launch(Box<JobSpec>, Option<Batch>),
    Submit(Box<Manifest>),
    Foreign(Terms),
}

impl Request {
    pub fn draw(env: &mut Environment, kind: JobKind, uid: &Uid) -> Request {
        let manifest = match kind {
            JobKind::LaunchedGang | JobKind::LaunchedBatch => {
                let batch = (kind == JobKind::LaunchedBatch).then(|| batch(env));
                return Request::Launch(Box::new(launched(env, uid)), batch);
            }
            JobKind::ForeignManaged => return Request::Foreign(terms(env)),
            JobKind::SubmittedGang => gang(env),
            JobKind::SubmittedBatch => Manifest { batch: Some(batch(env)), ..one_task_gang(env) },
            JobKind::PlainPods => plain_pods(env),
            JobKind::Service => service(env),
            JobKind::Managed => Manifest {
                tasks: vec![task("worker", env.rng.u32(2..=REPLICAS_MAX), 1)],
                managed: Some(terms(env)),
                runs_max: Some(env.rng.u32(1..=6)),
                ..Manifest::default()
            },
        };
        let scheduling = Scheduling {
            queue: Some(env.pick(&["a", "b"]).into()),
            priority: env.rng.i32(0..2),
            hard: env.one_in(3),
            reservation_timeout: Duration::from_secs(env.rng.u64(5..60)),
            ..Scheduling::default()
        };
        Request::Submit(Box::new(Manifest { name: format!("job{uid}"), scheduling, ..manifest }))
    }

    /// The policy of its gang, if it has one.
    pub fn policy(&self) -> Option<&Policy> {
        match self {
            Request::Launch(spec, _) => Some(&spec.policy),
            Request::Submit(manifest) => Some(&manifest.recovery.as_ref()?.policy),
            Request::Foreign(_) => None,
        }
    }

    pub fn batch(&self) -> Option<&Batch> {
        match self {
            Request::Launch(_, batch) => batch.as_ref(),
            Request::Submit(manifest) => manifest.batch.as_ref(),
            Request::Foreign(_) => None,
        }
    }

    /// Whether it has Volcano's policies, which can complete a job whose work is not done.
    pub fn has_policies(&self) -> bool {
        matches!(self, Request::Submit(manifest) if !manifest.policies.is_empty())
    }
}

pub fn queues(env: &mut Environment) -> Config {
    let gpus = 2 * env.nodes.len() as u64;
    let mut queue = |name| {
        let mut queue = Queue::named(name);
        queue.guaranteed = [(GPU, env.rng.u64(0..=gpus / 2))].into();
        queue.properties.preemption_delay = Some(Duration::from_secs(2));
        queue
    };
    let queues = vec![queue("a"), queue("b")];
    let root = Queue { queues, submit_acl: Acl::everyone(), ..Queue::named("root") };
    let partition = Partition { name: "default".into(), queues: vec![root], ..<_>::default() };
    Config { partitions: vec![partition] }
}

fn strategies(env: &mut Environment) -> Vec<Strategy> {
    Strategy::ALL.into_iter().filter(|_| !env.one_in(8)).collect()
}

fn on_sick(env: &mut Environment) -> OnSick {
    use OnSick::*;
    env.pick(&[SaveAndExit, Ignore, HotSwitch, HotSwitch, HotSwitch])
}

fn policy(env: &mut Environment) -> Policy {
    Policy {
        restarts_max: env.rng.bool().then(|| env.rng.u32(0..12)),
        hang_timeout: Some(Duration::from_secs(8)),
        strategies: strategies(env),
        on_sick: on_sick(env),
        recovery_timeout: Duration::from_secs(20),
        grace: GRACE,
        tests_nodes: env.one_in(6),
        ..Policy::default()
    }
}

fn launched(env: &mut Environment, uid: &Uid) -> JobSpec {
    let count = env.nodes.len() as u32;
    let max = count.saturating_sub(env.rng.u32(0..=2)).max(1);
    let min = if env.rng.bool() { max } else { env.rng.u32(1..=max) };
    JobSpec {
        uid: uid.clone(),
        name: uid.to_string(),
        command: Vec::new(),
        run_id: uid.to_string(),
        key: String::new(),
        nodes: Nodes {
            lease: LEASE,
            join_timeout: Duration::from_secs(60),
            allocated: env.one_in(5).then_some(AllocatedNodes { count, dispatched: false }),
            ..Nodes::new(min, max, None)
        },
        ranks_per_node: env.rng.u32(1..=2),
        policy: policy(env),
    }
}

fn task(name: &str, replicas: u32, gpus: u32) -> Task {
    let pod = Pod { resources: [(GPU, u64::from(gpus))].into(), grace: GRACE, ..Pod::default() };
    Task { name: name.into(), replicas, processes: 1, restarts_max: Some(3), pod, ..<_>::default() }
}

/// Draws a gang of one task. At any scale, it fits the cluster by itself, since every node has two GPUs or
/// more.
fn one_task_gang(env: &mut Environment) -> Manifest {
    let processes = if env.nodes.len() >= REPLICAS_MAX as usize { env.rng.u32(1..=2) } else { 1 };
    let replicas = env.rng.u32(1..=REPLICAS_MAX);
    let recovery = Recovery {
        spares: env.rng.u32(0..=2),
        policy: policy(env),
        lease: Some(LEASE),
        ..Recovery::default()
    };
    Manifest {
        tasks: vec![Task { processes, ..task("worker", replicas, processes) }],
        min_available: env.rng.bool().then(|| env.rng.u32(1..=replicas)),
        recovery: Some(recovery),
        ..Manifest::default()
    }
}

fn gang(env: &mut Environment) -> Manifest {
    let mut manifest = one_task_gang(env);
    if env.one_in(4) {
        manifest.tasks.push(task("chief", 1, 0));
        manifest.recovery.iter_mut().for_each(|recovery| recovery.spares = 0);
    }
    if env.one_in(4) {
        manifest.policies = rules(env);
    }
    manifest
}

fn batch(env: &mut Environment) -> Batch {
    let levels = 0..env.rng.u32(1..4);
    let group = |level| Group { command: String::new(), count: env.rng.u32(1..40), level };
    Batch { groups: levels.map(group).collect(), keep_going: env.rng.bool(), ..Batch::default() }
}

fn rules(env: &mut Environment) -> Vec<Rule> {
    use {Action::*, Event::*};
    let count = env.rng.usize(..3);
    let rule = |_| {
        let events = [PodFailed, PodFailed, PodEvicted, PodPending, TaskCompleted, TaskFailed];
        let event = if env.one_in(4) { env.pick(&[Unknown, Any]) } else { env.pick(&events) };
        let restarts = [RestartJob, RestartTask, RestartPod, RestartPartition];
        let endings = [AbortJob, CompleteJob, TerminateJob];
        Rule {
            trigger: if env.one_in(4) {
                Trigger::ExitCode(2)
            } else {
                Trigger::Events(vec![event])
            },
            action: if env.one_in(4) { env.pick(&endings) } else { env.pick(&restarts) },
            timeout: env.one_in(4).then_some(Duration::from_secs(5)),
        }
    };
    (0..count).map(rule).collect()
}

/// How many tasks with one GPU for each pod fit in the cluster, at their largest scale.
fn gpu_tasks_max(env: &Environment) -> usize {
    2 * env.nodes.len() / REPLICAS_MAX as usize
}

fn plain_pods(env: &mut Environment) -> Manifest {
    let count = env.rng.usize(1..=3);
    let draw_task = |position: usize| {
        let needed = (position > 0 && env.one_in(3)).then(|| vec![env.rng.usize(..position)]);
        let gpus = u32::from(position < gpu_tasks_max(env) && !env.one_in(4));
        Task {
            min_available: env.pick(&[None, Some(1), Some(0)]),
            depends_on: needed.map(|tasks| DependsOn { tasks, any: false }),
            policies: rules(env),
            ..task(&format!("t{position}"), env.rng.u32(1..=REPLICAS_MAX), gpus)
        }
    };
    let tasks = (0..count).map(draw_task).collect();
    // Most real jobs end their policies with one that restarts after whatever else has happened.
    let last = Rule {
        trigger: Trigger::Events(vec![Event::PodFailed, Event::PodEvicted]),
        action: env.pick(&[Action::RestartJob, Action::RestartPod]),
        timeout: None,
    };
    Manifest {
        tasks,
        min_available: env.one_in(3).then_some(1),
        min_success: env.one_in(4).then_some(1),
        runs_max: Some(env.rng.u32(1..=8)),
        policies: rules(env).into_iter().chain(env.one_in(2).then_some(last)).collect(),
        ..Manifest::default()
    }
}

fn service(env: &mut Environment) -> Manifest {
    let most = gpu_tasks_max(env).min(2);
    let names = &["a", "b"][..env.rng.usize(1..=most)];
    let service = Service {
        stages: names.iter().map(|&name| Stage { name: name.into(), ..<_>::default() }).collect(),
        degrade: env.rng.bool(),
        hang_timeout: Duration::from_secs(8),
        lease: LEASE,
        redeploy_timeout: Duration::from_secs(20),
        startup_timeout: Duration::from_secs(30),
        router_is_apart: env.rng.bool(),
        ..Service::default()
    };
    let routers = if service.router_is_apart { 1 } else { env.rng.u32(1..=2) };
    let stages = names.iter().map(|name| task(name, env.rng.u32(1..=REPLICAS_MAX), 1));
    let tasks = stages.chain([task(ROUTER, routers, 0)]).collect();
    Manifest { tasks, service: Some(service), ..Manifest::default() }
}

fn terms(env: &mut Environment) -> Terms {
    let mut strategies = strategies(env);
    strategies.retain(|&strategy| !matches!(strategy, Strategy::HotSwitch | Strategy::Exit));
    strategies.push(Strategy::Exit);
    Terms {
        recovers: true,
        strategies,
        on_sick: on_sick(env),
        can_switch: true,
        reschedules: true,
        replacement_timeout: Duration::from_secs(20),
        shrink_after: Duration::from_secs(2),
    }
}
