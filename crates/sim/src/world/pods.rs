//! One job's pods, as a cluster's kubelets run them and report on them.

use std::collections::BTreeMap;
use std::time::Duration;

use remuster_core::Job;
use remuster_core::Time;
use remuster_core::model::id::PodSerial;
use remuster_core::model::node::{End, Profile};
use remuster_core::model::pod::PodOrder;
use remuster_core::model::pod::launcher_id;
use remuster_core::model::pod::{Cause, Departure, Failure, HURRY, PodPhase, PodStatus, Removal};
use remuster_core::model::spec::CLAIMS_PER_ROLE;

use super::environment::{Environment, Fault, Packet};
use super::launchers::Launchers;
use super::scenario::GRACE;

/// Time for a launcher to stop its ranks after their own grace period.
const LAUNCHER_GRACE: Duration = Duration::from_secs(GRACE.as_secs() + 10);
/// How long a pod that is about to exit is waited for, before it is stopped.
const AWAIT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Pod {
    pub order: PodOrder,
    /// The pod's node, or `None` for a router that runs beside the controller.
    pub node: Option<usize>,
    pub status: PodStatus,
    /// Whether the pod's processes exist. After a fence, they may even though the pod is reported as gone.
    pub is_alive: bool,
    pub frozen_since: Option<Time>,
    /// When the pod was created or, once it has started, when it started.
    pub since: Time,
    /// When it is sent SIGTERM, once it has been deleted or evicted.
    pub stop_at: Option<Time>,
    kill_at: Option<Time>,
    starts_at: Time,
    /// The agent that it is to run, if its job has a gang.
    profile: Option<Profile>,
    is_reported: bool,
}

#[derive(Default)]
pub struct Pods {
    /// The pods, by serial. Those that have ended stay, so that one that is created twice is noticed.
    pub all: BTreeMap<PodSerial, Pod>,
    /// Whether the job has completed, in which case launchers that are told to finish exit 0.
    pub has_completed: bool,
}

impl Pod {
    pub fn is_running(&self) -> bool {
        self.is_alive && self.status.phase == PodPhase::Running
    }

    pub fn is_reachable(&self, env: &Environment) -> bool {
        self.node.is_none_or(|node| env.is_reachable(node))
    }

    fn change(&mut self, now: Time, change: impl FnOnce(&mut PodStatus)) {
        if !self.status.phase.is_over() {
            change(&mut self.status);
            self.status.sequence += 1;
            self.status.at = now;
            self.is_reported = false;
        }
    }

    pub fn exit(&mut self, now: Time, code: i32) {
        self.is_alive = false;
        self.change(now, |status| {
            status.phase = if code == 0 { PodPhase::Succeeded } else { PodPhase::Failed };
            status.failures = Vec::from_iter((code != 0).then(|| failure(code)));
        });
    }

    fn vanish(&mut self, now: Time, cause: Option<Cause>) {
        self.is_alive = false;
        self.change(now, |status| {
            status.phase = PodPhase::Gone;
            status.departure = cause.map(departure).or(status.departure.take());
        });
    }

    fn stop(&mut self, stop_at: Time, kill_at: Time) {
        self.stop_at = Some(self.stop_at.map_or(stop_at, |at| at.min(stop_at)));
        self.kill_at = Some(self.kill_at.map_or(kill_at, |at| at.min(kill_at)));
    }

    fn start(&mut self, env: &mut Environment, launchers: &mut Launchers) {
        if env.happens(Fault::BadStart) && self.node.is_some() {
            let cause = env.pick(&[Cause::Refused, Cause::Stuck]);
            launchers.chargeable += u32::from(cause == Cause::Stuck);
            return self.vanish(env.now, Some(cause));
        }
        // Another scheduler may bind a pod first, and elsewhere.
        let may_move = self.node.is_some() && self.order.placement.devices.is_empty();
        if may_move && env.happens(Fault::BadStart) {
            let node = env.rng.usize(..env.nodes.len());
            self.node = if env.is_reachable(node) { Some(node) } else { self.node };
        }
        let name = self.node.map(|node| env.nodes[node].name.clone());
        let serial = self.order.serial;
        if let Some((profile, node)) = self.profile.take().zip(self.node) {
            launchers.start(
                serial.0,
                node,
                Profile { name: env.nodes[node].name.clone(), ..profile },
            );
        }
        self.is_alive = true;
        self.since = env.now;
        self.change(env.now, |status| {
            status.phase = PodPhase::Running;
            status.ready = true;
            status.pid = Some(serial.0);
            status.node = name;
            status.address = Some(format!("pod:{serial}"));
        });
    }
}

fn failure(code: i32) -> Failure {
    Failure { end: End::Code(code), reason: None, oom: None, stderr: "".into(), stdout: "".into() }
}

fn departure(cause: Cause) -> Departure {
    Departure { cause, evidence: format!("{cause:?}") }
}

impl Pods {
    /// Creates a pod. `job` is the job as it was last stored.
    pub fn create(
        &mut self,
        env: &mut Environment,
        job: &Job,
        order: PodOrder,
    ) -> Result<(), String> {
        require!(job.has_pod(order.serial), "a pod was created before it was stored");
        if self.all.contains_key(&order.serial) {
            return Ok(());
        }
        let replica_id = order.replica_id;
        let mut rivals = self.all.values().filter(|pod| pod.order.replica_id == replica_id);
        require!(rivals.all(|pod| pod.status.phase.is_over()), "{replica_id:?} has two pods");
        let manifest = job.manifest();
        let task = &manifest.tasks[replica_id.task as usize];
        let claim = manifest.role(replica_id.task) * CLAIMS_PER_ROLE + replica_id.index;
        let profile = manifest.recovery.as_ref().map(|_| Profile {
            launcher: launcher_id(order.serial),
            run_id: job.uid().to_string(),
            ranks: task.processes,
            claim: (replica_id.index < task.replicas).then_some(claim),
            devices: order.placement.devices.clone(),
            ..Profile::default()
        });
        let pod = Pod {
            node: env.node_named(&order.placement.node),
            status: PodStatus::default(),
            is_alive: false,
            frozen_since: None,
            since: env.now,
            stop_at: None,
            kill_at: None,
            starts_at: env.within(2000),
            profile,
            is_reported: true,
            order,
        };
        self.all.insert(pod.order.serial, pod);
        Ok(())
    }

    pub fn delete(
        &mut self,
        env: &mut Environment,
        job: usize,
        serial: PodSerial,
        removal: Removal,
    ) {
        let now = env.now;
        let Some(pod) = self.all.get_mut(&serial) else {
            // The controller crashed before the pod was created.
            let gone = PodStatus { at: now, phase: PodPhase::Gone, ..PodStatus::default() };
            return env.send(job, Packet::Pod { serial, status: Box::new(gone) });
        };
        match removal {
            Removal::Await => pod.stop(now + AWAIT_TIMEOUT, now + AWAIT_TIMEOUT + LAUNCHER_GRACE),
            Removal::Stop => pod.stop(now, now + LAUNCHER_GRACE),
            Removal::Hurry => pod.stop(now, now + HURRY),
            Removal::Fence => {
                pod.stop(now, now);
                pod.change(now, |status| status.phase = PodPhase::Gone);
                pod.is_reported = true;
                env.send(job, Packet::Pod { serial, status: Box::new(pod.status.clone()) });
            }
        }
    }

    pub fn cut_power(&mut self, node: usize) {
        self.all
            .values_mut()
            .filter(|pod| pod.node == Some(node))
            .for_each(|pod| pod.is_alive = false);
    }

    pub fn running(&mut self) -> impl Iterator<Item = &mut Pod> {
        self.all.values_mut().filter(|pod| pod.is_running())
    }

    /// What a controller that starts finds out by listing the pods.
    pub fn list(&self) -> impl Iterator<Item = (PodSerial, &PodStatus)> {
        let known = self.all.iter().filter(|(_, pod)| pod.is_reported);
        known.map(|(&serial, pod)| (serial, &pod.status))
    }

    pub fn inject_faults(
        &mut self,
        env: &mut Environment,
        launchers: &mut Launchers,
        has_agents: bool,
        is_service: bool,
    ) {
        let mut running = Vec::from_iter(self.running());
        let Some(pod) = env.rng.choice(running.iter_mut()) else { return };
        let now = env.now;
        if env.happens(Fault::PodFailure) {
            // For a launcher, code 2 means that the user's command cannot run.
            let code = if has_agents && !env.one_in(8) { 137 } else { env.pick(&[1, 2, 137]) };
            launchers.chargeable += u32::from(code == 2);
            pod.exit(now, code);
        } else if env.happens(Fault::PodDeletion) {
            pod.vanish(now, None);
        } else if env.happens(Fault::PodEviction) && pod.node.is_some() {
            pod.change(now, |status| status.departure = Some(departure(Cause::Evicted)));
            pod.stop(now, now + LAUNCHER_GRACE);
        } else if env.happens(Fault::PodFreeze) && is_service {
            pod.frozen_since.get_or_insert(now);
        } else if env.happens(Fault::ContainerRestart) && !has_agents {
            pod.change(now, |status| {
                status.restarts += 2;
                status.failures = vec![failure(1)];
            });
        }
    }

    pub fn tick(&mut self, env: &mut Environment, job: usize, launchers: &mut Launchers) {
        let now = env.now;
        for (&serial, pod) in &mut self.all {
            let is_reachable = pod.is_reachable(env);
            let has_died = pod.status.phase == PodPhase::Running && !pod.is_alive;
            let node = pod.node.map(|node| &env.nodes[node]);
            let is_missed =
                node.is_some_and(|node| node.missed_at <= now && (has_died || !node.is_listed));
            let is_stopped = pod.stop_at.is_some_and(|at| at <= now) && is_reachable;
            let is_due = pod.status.phase == PodPhase::Pending && pod.starts_at <= now;
            let launcher =
                launchers.all.get(&serial.0).map(|own| (own.agent.exited, own.is_leaving));
            match launcher {
                _ if is_missed => pod.vanish(now, Some(Cause::Lost)),
                _ if is_stopped && pod.kill_at.is_some_and(|at| at <= now) => pod.vanish(now, None),
                Some((Some(_), true)) if is_stopped => pod.vanish(now, None),
                Some((Some(_), true)) => pod.exit(now, 143),
                Some((Some(false), false)) => pod.exit(now, i32::from(!self.has_completed)),
                Some(_) if is_stopped => launchers.terminate(env, serial.0),
                None if is_stopped && (!pod.is_alive || env.one_in(4)) => pod.vanish(now, None),
                None if is_due && is_reachable => pod.start(env, launchers),
                _ => {}
            }
            if !pod.is_alive {
                launchers.all.remove(&serial.0);
            }
            if !pod.is_reported && (is_reachable || is_missed) {
                pod.is_reported = true;
                env.send(job, Packet::Pod { serial, status: Box::new(pod.status.clone()) });
            }
        }
    }
}
