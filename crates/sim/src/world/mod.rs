//! One world, in which jobs of every kind share a cluster, a scheduler and a controller.
//!
//! ```text
//! events ---> Controller: real state machines and scheduler --> Store --> audit
//!                 ^  |
//!         packets |  v actions
//!             Workload of each job: pods, launchers, and ranks, tasks, routers or a manager
//! ```
//!
//! One seed picks the cluster, the jobs, the rates of faults and every delay. Faults strike for a
//! minute and then stop. Every job must then end, with a reason if it fails.

/// Returns the message as an error unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}

mod arrivals;
mod audit;
mod controller;
mod environment;
mod events;
mod launchers;
mod manager;
mod pods;
mod routers;
mod scenario;
mod slurm;
mod snapshots;
mod takeovers;
mod tally;
mod tasks;
mod training;
mod workload;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use remuster_core::work::gang::Gang;
use remuster_core::{Context, Time, WorkContext};
use remuster_scheduler::config::Config;

use self::arrivals::Arrival;
use self::controller::{Controller, Machine, Store};
use self::environment::{Environment, FAULTS_UNTIL, Fault, Packet, TICK};
pub use self::scenario::JobKind;
pub use self::slurm::{SlurmTally, simulate_slurm};
pub use self::takeovers::{TakeoverTally, simulate_takeovers};
pub use self::tally::{Input, JobTally, Tally};
use self::workload::{Work, Workload};

/// Every job must have ended by this time, which is beyond every deadline that it may have to wait out.
const ENDED_BY: Time = Time(3_600_000);

/// Runs one seed. The error names the rule that was broken.
pub fn simulate(seed: u64) -> Result<Tally, String> {
    let mut world = World::new(seed);
    let result = catch_unwind(AssertUnwindSafe(|| world.run()));
    let result = result.unwrap_or_else(|_| Err("an assertion has failed".into()));
    let kinds: Vec<JobKind> = world.workloads.iter().map(|workload| workload.kind).collect();
    result.map_err(|rule| format!("seed {seed}, {kinds:?}, at {} ms: {rule}", world.env.now.0))
}

struct World {
    env: Environment,
    queues: Config,
    workloads: Vec<Workload>,
    store: Store,
    /// The controller, or `None` while it is down.
    controller: Option<Controller>,
    restart_at: Time,
    /// The period for which the controller's process is stopped. Packets wait meanwhile.
    frozen: Option<Range<Time>>,
    /// The events of one launched job that its controller has not yet taken in.
    arrivals: Option<(usize, Vec<Arrival>)>,
    tally: Tally,
}

impl World {
    fn new(seed: u64) -> World {
        let mut env = Environment::new(seed);
        let mut kinds = Vec::new();
        for _ in 0..env.pick(&[1, 1, 2, 2, 3]) {
            // Gangs have by far the most states.
            let gang = env.pick(&[JobKind::LaunchedGang, JobKind::SubmittedGang]);
            let kind = if env.one_in(3) { gang } else { env.pick(&JobKind::ALL) };
            // Two services could hold each other's capacity for ever.
            let is_taken = kind == JobKind::Service && kinds.contains(&kind);
            kinds.push(if is_taken { gang } else { kind });
        }
        let draw = |(id, kind)| Workload::draw(&mut env, id, kind);
        World {
            workloads: kinds.into_iter().enumerate().map(draw).collect(),
            queues: scenario::queues(&mut env),
            env,
            store: Store::default(),
            controller: None,
            restart_at: Time(0),
            frozen: None,
            arrivals: None,
            tally: Tally::default(),
        }
    }

    fn run(&mut self) -> Result<Tally, String> {
        while let Some(job) = self.first_live_job() {
            require!(
                self.env.now < ENDED_BY,
                "job {job} does not end: {:?}",
                self.store.jobs.get(&job).map(|own| (own.machine.summary(), &own.incidents))
            );
            self.tick()?;
        }
        let queues = self.controller.iter().flat_map(|own| own.scheduler.queues());
        for queue in queues {
            let is_idle = queue.used.is_empty() && queue.running + queue.waiting == 0;
            require!(is_idle, "the scheduler still counts a job: {queue:?}");
        }
        let tally = |own: &Workload| JobTally::of(own.kind, &self.store.jobs[&own.id]);
        self.tally.jobs = self.workloads.iter().map(tally).collect();
        Ok(std::mem::take(&mut self.tally))
    }

    fn first_live_job(&self) -> Option<usize> {
        (0..self.workloads.len()).find(|&job| self.is_live(job))
    }

    fn is_live(&self, job: usize) -> bool {
        let stored = self.store.jobs.get(&job);
        stored.is_none_or(|stored| !self.workloads[job].is_over(self.env.now, stored))
    }

    fn tick(&mut self) -> Result<(), String> {
        let until = self.env.now + TICK;
        if let Some(frozen) = self.frozen.take_if(|frozen| frozen.end <= self.env.now) {
            let span = self.env.now - frozen.start;
            for job in 0..self.workloads.len() {
                self.feed_gang(Input::Pause, job, |gang, _| gang.handle_driver_stall(span))?;
            }
        }
        while self.frozen.is_none()
            && let Some((job, packet)) = self.env.receive(until)
        {
            self.deliver(job, packet)?;
        }
        self.take_arrivals()?;
        self.env.now = until;
        if self.controller.is_none() && self.restart_at <= until && self.frozen.is_none() {
            self.start_controller()?;
        }
        self.inject_cluster_faults()?;
        self.list_nodes()?;
        if until >= FAULTS_UNTIL && until.0.is_multiple_of(2000) {
            self.repair()?;
        }
        for job in 0..self.workloads.len() {
            if self.is_live(job) {
                self.tick_job(job).map_err(|rule| format!("job {job}: {rule}"))?;
            }
        }
        if self.controller.as_ref().and_then(|own| own.scheduler.poll_timeout()) <= Some(until) {
            self.turn(Input::Timeout, |_, _| {})?;
        }
        audit::check_cluster(until, &self.store.ledger, &self.workloads)
    }

    fn start_controller(&mut self) -> Result<(), String> {
        let mut controller = Controller::start(&self.env, &self.store, self.queues.clone());
        for workload in &self.workloads {
            let mut pods = Vec::from_iter(workload.pods.list());
            pods.sort_by_key(|(_, status)| status.at);
            for (serial, status) in pods {
                controller.handle_pod(self.env.now, workload.id, serial, status);
            }
        }
        self.controller = Some(controller);
        self.env.controller_is_up = true;
        self.turn(Input::Loaded, |_, _| {}).map(drop)
    }

    fn tick_job(&mut self, job: usize) -> Result<(), String> {
        let now = self.env.now;
        let Some(stored) = self.store.jobs.get(&job) else {
            if self.workloads[job].submit_at <= now {
                let machine = self.workloads[job].new_machine(now);
                self.turn(Input::Loaded, |controller, _| controller.insert(now, job, machine))?;
            }
            return Ok(());
        };
        self.workloads[job].tick(&mut self.env, stored)?;
        self.give_commands(job)?;
        self.tick_manager(job)?;
        if let Some(node) = self.workloads[job].absent.filter(|_| now.0.is_multiple_of(5000)) {
            let name = self.env.nodes[node].name.clone();
            self.feed_gang(Input::Absent, job, |gang, cx| {
                gang.handle_absent(cx, name, "it has no Python".into())
            })?;
        }
        let is_due = |machine: &Machine| machine.poll_timeout().is_some_and(|at| at <= now);
        // One timeout may make another due at once, but not endlessly.
        for _ in 0..10 {
            if self.frozen.is_some() || !self.machine(job).is_some_and(is_due) {
                return self.check_stored(job);
            }
            self.feed(Input::Timeout, job, |machine, cx| match machine {
                Machine::Submitted(job) => job.handle_timeout(cx),
                _ => machine.handle_gang(cx, Gang::handle_timeout),
            })?;
        }
        Err("a timer is stuck".into())
    }

    fn check_stored(&self, job: usize) -> Result<(), String> {
        // This is checked only every 2 s, since summaries are costly and an unsaved change stays so for a
        // while.
        match self.machine(job).filter(|_| self.env.now.0.is_multiple_of(2000)) {
            Some(live) => audit::check_stored(live, &self.store.jobs[&job]),
            None => Ok(()),
        }
    }

    fn tick_manager(&mut self, job: usize) -> Result<(), String> {
        let Some(machine) = self.controller.as_ref().and_then(|own| own.machine(job)) else {
            return Ok(());
        };
        let Workload { work: Work::Managed(manager, operator), pods, .. } =
            &mut self.workloads[job]
        else {
            return Ok(());
        };
        if self.frozen.is_some() {
            return Ok(());
        }
        let mut roster = match (&mut *operator, machine.submitted()) {
            (Some(operator), _) => operator.roster.clone(),
            (None, job) => job.ok_or("a job has no owner")?.roster(),
        };
        let is_up = |id: &String| {
            let pod = id.parse().ok().and_then(|serial| pods.all.get(&serial));
            operator.is_some()
                || pod.is_some_and(|pod| pod.is_running() && pod.is_reachable(&self.env))
        };
        let master = roster.holder(0).map(|member| member.id.clone()).filter(is_up);
        let calls = manager.poll_calls(&mut self.env, master, roster.widths.iter().sum());
        if let Some(mut own) = operator.take() {
            self.turn(Input::Pod, |controller, env| {
                controller.feed(env.now, job, |machine, cx| {
                    if let Machine::Foreign(job) = machine {
                        job.handle_managed(cx, |managed, cx| own.tick(env, cx, managed));
                    }
                })
            })?;
            roster = own.roster.clone();
            if let Work::Managed(_, operator) = &mut self.workloads[job].work {
                *operator = Some(own);
            }
        }
        for call in calls {
            let answer = self.feed(Input::Manager, job, |machine, cx| match machine {
                Machine::Submitted(job) => job.handle_manager(cx, call).is_ok(),
                Machine::Foreign(job) => job
                    .handle_managed(cx, |managed, cx| managed.handle_call(cx, &roster, call))
                    .is_ok(),
                Machine::Launched(_) => false,
            })?;
            if answer != Some(true) {
                self.workloads[job].disconnect();
            }
        }
        Ok(())
    }

    fn deliver(&mut self, job: usize, packet: Packet) -> Result<(), String> {
        if self.arrivals.as_ref().is_some_and(|(waiting, _)| *waiting != job) {
            self.take_arrivals()?;
        }
        match packet {
            Packet::Status { launcher, link, status, sent_at } => {
                let is_first = self.attach(job, launcher, link, &status);
                let arrival =
                    |is_first| Arrival::Status { launcher, link, status, sent_at, is_first };
                self.arrive(job, is_first.map(arrival))?;
            }
            Packet::AgentDied { node, incarnation } => {
                self.arrive(job, Some(Arrival::Death { node, incarnation }))?;
            }
            Packet::Order { launcher, link, order } => {
                self.workloads[job].launchers.take_order(&mut self.env, launcher, link, *order);
            }
            Packet::Pod { serial, status } => {
                self.turn(Input::Pod, |own, env| own.handle_pod(env.now, job, serial, &status))?;
            }
            Packet::Router(status) => {
                self.turn(Input::Router, |own, env| {
                    own.feed_submitted(env.now, job, |job, cx| job.handle_router(cx, status))
                })?;
            }
        }
        Ok(())
    }

    fn machine(&self, job: usize) -> Option<&Machine> {
        self.controller.as_ref()?.machine(job)
    }

    fn feed<T>(
        &mut self,
        input: Input,
        job: usize,
        handle: impl FnOnce(&mut Machine, &mut Context<'_>) -> T,
    ) -> Result<Option<T>, String> {
        Ok(self.turn(input, |controller, env| controller.feed(env.now, job, handle))?.flatten())
    }

    fn feed_gang(
        &mut self,
        input: Input,
        job: usize,
        handle: impl FnOnce(&mut Gang, &mut WorkContext<'_>),
    ) -> Result<(), String> {
        self.feed(input, job, |machine, cx| machine.handle_gang(cx, handle)).map(drop)
    }

    /// One turn of the controller, if it is running: it takes an input, schedules, stores and acts.
    /// It may crash before it stores, or after any number of its actions.
    fn turn<T>(
        &mut self,
        input: Input,
        handle: impl FnOnce(&mut Controller, &mut Environment) -> T,
    ) -> Result<Option<T>, String> {
        let Some(controller) = self.controller.as_mut().filter(|_| self.frozen.is_none()) else {
            return Ok(None);
        };
        let result = handle(controller, &mut self.env);
        self.tally.inputs.insert(input);
        self.tally.inputs.extend(controller.schedule(&self.env)?);
        let crashes = self.env.happens(Fault::ControllerCrash) && self.env.one_in(3);
        let is_stored = !(crashes && self.env.rng.bool());
        if is_stored {
            for job in controller.store(&mut self.store) {
                let checked =
                    self.workloads[job].check_records(self.env.now, &self.store.jobs[&job]);
                checked.map_err(|rule| format!("job {job}: {rule}"))?;
            }
            let count = if crashes { self.env.rng.usize(0..4) } else { usize::MAX };
            for (job, action) in controller.take_actions().into_iter().take(count) {
                let stored = &self.store.jobs[&job];
                let obeyed = self.workloads[job].obey(&mut self.env, stored, action, crashes);
                obeyed.map_err(|rule| format!("job {job}: {rule}"))?;
            }
        }
        if crashes {
            self.crash_controller();
        }
        Ok(Some(result).filter(|_| is_stored))
    }

    fn crash_controller(&mut self) {
        self.tally.controller_crashes += 1;
        self.controller = None;
        self.restart_at = self.env.within(4000) + Duration::from_millis(1);
        self.env.controller_is_up = false;
        self.env.drop_packets();
        self.workloads.iter_mut().for_each(Workload::disconnect);
    }
}
