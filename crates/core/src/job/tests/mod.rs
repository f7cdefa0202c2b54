//! A stand-in for the scheduler and the backend, around a real job that has no gang.

mod allocations;
mod departures;
mod outcomes;
mod policies;
mod services;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Command, Job};
use crate::health::Ledger;
use crate::model::id::PodSerial;
use crate::model::manifest::{Action, Event, Manifest, Rule, Task, Trigger};
use crate::model::node::End;
use crate::model::placement::{Placement, ReplicaId};
use crate::model::pod::Eviction;
use crate::model::pod::{Failure, PodPhase, PodStatus};
use crate::model::record::{Incident, Phase, PodSummary};
use crate::model::submission::Submission;
use crate::{Context, Effect, Time};

fn task(name: &str, replicas: u32) -> Task {
    Task { name: name.into(), replicas, processes: 1, restarts_max: Some(3), ..Task::default() }
}

fn manifest(tasks: impl Into<Vec<Task>>, policies: impl Into<Vec<Rule>>) -> Manifest {
    Manifest {
        name: "job".into(),
        tasks: tasks.into(),
        policies: policies.into(),
        ..Manifest::default()
    }
}

fn on(event: Event, action: Action) -> Rule {
    Rule { trigger: Trigger::Events(vec![event]), action, timeout: None }
}

fn on_code(code: i32, action: Action) -> Rule {
    Rule { trigger: Trigger::ExitCode(code), action, timeout: None }
}

fn after(seconds: u64, rule: Rule) -> Rule {
    Rule { timeout: Some(Duration::from_secs(seconds)), ..rule }
}

struct Pod {
    replica_id: ReplicaId,
    status: PodStatus,
    doomed: bool,
}

struct World {
    job: Job,
    now: Time,
    ledger: Ledger,
    /// How many of the job's replicas the cluster has capacity for.
    free_capacity: usize,
    held: BTreeSet<ReplicaId>,
    /// Where each replica was last placed. Each replica of a service gets a new node.
    nodes: BTreeMap<ReplicaId, String>,
    placed: u32,
    asks: Vec<ReplicaId>,
    pods: BTreeMap<PodSerial, Pod>,
    /// The name of each pod that was created, without the job's name.
    created: Vec<String>,
    incidents: BTreeMap<u32, Incident>,
    finished: BTreeMap<ReplicaId, PodSummary>,
    stored: String,
}

impl World {
    fn new(manifest: Manifest, free_capacity: usize) -> World {
        let job = Job::new(Submission { manifest, ..Submission::default() });
        let stored = serde_json::to_string(&job).unwrap();
        let (now, ledger, held, asks, pods, created, incidents) = Default::default();
        let (nodes, placed) = Default::default();
        let mut world = World {
            job,
            now,
            ledger,
            free_capacity,
            held,
            nodes,
            placed,
            asks,
            pods,
            created,
            incidents,
            finished: BTreeMap::new(),
            stored,
        };
        world.feed(|job, cx| job.handle_loaded(cx));
        world
    }

    fn running(manifest: Manifest) -> World {
        let mut world = World::new(manifest, usize::MAX);
        world.settle();
        world
    }

    fn feed<T>(&mut self, input: impl FnOnce(&mut Job, &mut Context<'_>) -> T) -> T {
        let result = input(&mut self.job, &mut Context { now: self.now, ledger: &mut self.ledger });
        let effects: Vec<Effect> = std::iter::from_fn(|| self.job.poll_effect()).collect();
        if effects.contains(&Effect::Save) {
            self.stored = serde_json::to_string(&self.job).unwrap();
        }
        effects.into_iter().for_each(|effect| self.obey(effect));
        self.allocate();
        result
    }

    fn obey(&mut self, effect: Effect) {
        match effect {
            Effect::Create(order) if !self.pods.contains_key(&order.serial) => {
                let stored: Job = serde_json::from_str(&self.stored).unwrap();
                assert!(stored.has_pod(order.serial), "a pod was created before it was stored");
                let is_apart = order.placement.node.is_empty();
                assert!(
                    is_apart || self.held.contains(&order.replica_id),
                    "a pod was created with no capacity"
                );
                assert!(
                    self.pods.values().all(|pod| pod.replica_id != order.replica_id),
                    "a slot has two pods"
                );
                self.created
                    .push(self.job.manifest().pod_name(order.replica_id)["job-".len()..].into());
                self.pods.insert(
                    order.serial,
                    Pod {
                        replica_id: order.replica_id,
                        status: PodStatus::default(),
                        doomed: false,
                    },
                );
            }
            Effect::Delete { serial } => self.pods.get_mut(&serial).unwrap().doomed = true,
            Effect::PodFinished(pod) => drop(self.finished.insert(pod.replica_id(), pod)),
            Effect::PodReset(replica_id) => drop(self.finished.remove(&replica_id)),
            Effect::Ask(replica_ids) => self.asks = replica_ids,
            Effect::Released(replica_ids) => {
                assert!(
                    self.pods.values().all(|pod| !replica_ids.contains(&pod.replica_id)),
                    "capacity was freed under a pod"
                );
                assert!(
                    replica_ids.iter().all(|replica_id| self.held.remove(replica_id)),
                    "capacity was freed twice"
                );
            }
            Effect::Incident(incident) if incident.part_of.is_some() => {
                drop(self.incidents.remove(&incident.number))
            }
            Effect::Incident(incident) => drop(self.incidents.insert(incident.number, incident)),
            _ => {}
        }
    }

    fn is_essential(&self, replica_id: &ReplicaId) -> bool {
        replica_id.index < self.job.demands()[replica_id.task as usize].essential
    }

    fn allocate(&mut self) {
        let free = self.free_capacity.saturating_sub(self.held.len());
        if self.asks.iter().filter(|replica_id| self.is_essential(replica_id)).count() > free {
            return;
        }
        let granted: Vec<ReplicaId> = self.asks.drain(..free.min(self.asks.len())).collect();
        if !granted.is_empty() {
            assert!(
                granted.iter().all(|&replica_id| self.held.insert(replica_id)),
                "it asked for capacity that it has"
            );
            let places = granted.into_iter().map(|replica_id| {
                let is_service = self.job.manifest().service.is_some();
                self.placed += u32::from(is_service);
                let node = format!("n{}", self.placed);
                self.nodes.insert(replica_id, node.clone());
                (
                    replica_id,
                    Placement { node, devices: Vec::from_iter(is_service.then(|| "0".into())) },
                )
            });
            let places = places.collect();
            self.feed(|job, cx| job.handle_allocated(cx, places));
        }
    }

    fn report(&mut self, serial: PodSerial, change: impl FnOnce(&mut PodStatus)) {
        let status = &mut self.pods.get_mut(&serial).unwrap().status;
        change(status);
        (status.sequence, status.at) = (status.sequence + 1, self.now);
        let status = status.clone();
        if status.phase.is_over() {
            self.pods.remove(&serial);
        }
        self.feed(|job, cx| job.handle_pod(cx, serial, &status));
    }

    fn serial(&self, name: &str) -> PodSerial {
        let named =
            |pod: &Pod| self.job.manifest().pod_name(pod.replica_id) == format!("job-{name}");
        *self.pods.iter().find(|(_, pod)| named(pod)).unwrap_or_else(|| panic!("no pod {name}")).0
    }

    fn start(&mut self, serial: PodSerial) {
        self.report(serial, |status| {
            (status.phase, status.ready) = (PodPhase::Running, true);
            status.address = Some(format!("127.0.0.1:{serial}"));
        });
    }

    /// Ends a pod, with one exit code for each container.
    fn end(&mut self, serial: PodSerial, codes: &[i32]) {
        let failure = |&code| Failure {
            end: End::Code(code),
            reason: None,
            oom: None,
            stderr: "".into(),
            stdout: "".into(),
        };
        self.report(serial, |status| {
            status.failures = codes.iter().filter(|&&code| code != 0).map(failure).collect();
            status.phase =
                if status.failures.is_empty() { PodPhase::Succeeded } else { PodPhase::Failed };
        });
    }

    fn exit(&mut self, name: &str, code: i32) {
        self.end(self.serial(name), &[code]);
    }

    fn vanish(&mut self, serial: PodSerial) {
        self.report(serial, |status| status.phase = PodPhase::Gone);
    }

    fn preempt(&mut self, replica_ids: Vec<ReplicaId>) {
        self.feed(|job, cx| {
            job.handle_evicted(cx, &replica_ids, &Eviction::Preempted { by: "other".into() })
        });
    }

    fn command(&mut self, command: Command) -> Result<(), String> {
        self.feed(|job, cx| job.handle_command(cx, &command, "someone"))
            .map_err(|refusal| refusal.cause)
    }

    fn pass(&mut self, span: Duration) {
        let until = self.now + span;
        while let Some(at) = self.job.poll_timeout().filter(|&at| at <= until) {
            self.now = self.now.max(at);
            self.feed(|job, cx| job.handle_timeout(cx));
        }
        self.now = until;
    }

    /// Runs until deleted pods have gone, back-offs have passed and new pods have started.
    fn settle(&mut self) {
        loop {
            let due = self
                .pods
                .iter()
                .find(|(_, pod)| pod.doomed || pod.status.phase == PodPhase::Pending);
            match (
                due.map(|(&serial, pod)| (serial, pod.doomed)),
                self.job.pods.lifecycle().restart_at(),
            ) {
                (Some((serial, true)), _) => self.vanish(serial),
                (Some((serial, false)), _) => self.start(serial),
                (None, Some(at)) => self.pass(at - self.now),
                (None, None) => return,
            }
        }
    }

    /// The controller is killed, and another reads the store.
    fn reload(&mut self) {
        self.job = serde_json::from_str(&self.stored).unwrap();
        self.asks.clear();
        assert_eq!(
            self.held,
            self.job.placements().into_iter().map(|(replica_id, _)| replica_id).collect()
        );
        self.feed(|job, cx| job.handle_loaded(cx));
    }

    fn phase(&self) -> Phase {
        self.job.phase()
    }

    /// The pods that were created since the last call.
    fn fresh(&mut self) -> String {
        std::mem::take(&mut self.created).join(" ")
    }
}
