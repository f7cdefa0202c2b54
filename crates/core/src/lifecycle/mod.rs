//! The life of a submitted job: which of its pods should exist, and what their ends mean.
//!
//! ```text
//! Pending <-> Running --> Completing --> Completed
//!    ^  \       |    \--> Terminating -> Terminated, Failed
//!    |   v      v     \-> Aborting ----> Aborted
//!    \- Restarting <---------------------/ resume
//! ```
//!
//! The scheduler gives it room, and a backend runs its pods. If the job uses the recovery ladder,
//! each pod holds an agent, and a [`Job`] within the lifecycle sees to their ranks. If it is a
//! model service, its pods are replaced one by one, as `service` has it. If its ranks have a manager
//! of their own, a [`Managed`] within it recovers them.

mod commands;
mod demand;
mod departures;
mod ladder;
mod managed;
mod phases;
pub mod plugins;
mod policies;
mod records;
mod replicas;
mod service;
mod summary;
mod sync;

#[cfg(test)]
mod tests;

use std::cell::LazyCell;
use std::collections::VecDeque;

pub use self::commands::{Command, Refusal};
pub use self::demand::Demand;
pub use self::ladder::{gang_nodes, launcher_arguments, launcher_id};
use self::phases::Ending;
use self::policies::Timer;
use self::records::Records;
use self::replicas::Replicas;
use self::service::Serving;
pub use self::service::{instance_arguments, router_arguments};
pub use self::summary::Holdup;
use crate::ailment::Ailment;
use crate::managed::Managed;
use crate::manifest::Manifest;
use crate::placement::{Placement, Slot};
use crate::planner::Planner;
use crate::pod::{PodPhase, PodStatus, Removal};
use crate::record::{Incident, Phase};
use crate::secrets::Secrets;
use crate::{Context, Job, Time, job};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Submission {
    pub uid: String,
    pub manifest: Manifest,
    pub user: String,
    pub groups: Vec<String>,
    /// The whole path of the queue that has accepted it.
    pub queue: String,
    /// Where containers that name no other directory run.
    pub directory: Option<String>,
    /// Seals what the training API puts in stores that others can reach.
    pub key: String,
    pub at: Time,
}

#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "most effects are of that variant")]
pub enum Effect {
    /// What a gang emits, of which a job of plain pods uses all but orders.
    Job(job::Effect),
    Create(PodOrder),
    /// [`Lifecycle::removal`] says how. It may come again, if that changes.
    Delete {
        serial: u32,
    },
    /// The slot's pod has turned up on another node.
    Moved(Slot, Placement),
    /// All the slots that it wants room for.
    Ask(Vec<Slot>),
    Released(Vec<Slot>),
    /// [`Lifecycle::demands`] has changed.
    Scaled,
    /// [`Lifecycle::routes`] has changed.
    Routes,
    /// The outbox of [`Lifecycle::managed`] has changed.
    Orders,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PodOrder {
    pub serial: u32,
    pub slot: Slot,
    pub placement: Placement,
    pub attempt: u32,
}

/// Why the scheduler takes room back.
#[derive(Clone, Debug, PartialEq)]
pub enum Eviction {
    Preempted { by: String },
    NodeGone,
}

/// The state machine of a submitted job.
///
/// It is driven as a [`Job`] is: feed it with the `handle_*` methods, drain
/// [`Lifecycle::poll_effect`], and store the records and, on a `Save`, the lifecycle itself before
/// acting. Call [`Lifecycle::handle_loaded`] first, whether it is new or read back from the store.
#[derive(Clone, Debug)]
pub struct Lifecycle {
    submission: Submission,
    phase: Phase,
    /// Once it is decided. The phase follows when the last pod has gone.
    ending: Option<Ending>,
    replicas: Replicas,
    serials: u32,
    /// When it first got room.
    started_at: Option<Time>,
    /// The end of a back-off.
    restart_at: Option<Time>,
    /// Since when part of the gang has run while the rest had no room, and whether that was raised.
    split_since: Option<(Time, bool)>,
    timers: Vec<Timer>,
    planner: Planner,
    records: Records,
    /// From when it first gets room, if it uses the ladder.
    gang: Option<Box<Job>>,
    /// The gang's incidents that have been held against the policies.
    incidents_seen: u32,
    loss: Option<departures::Loss>,
    /// If it is a model service.
    serving: Option<Box<Serving>>,
    managed: Option<Box<Managed>>,
    /// In a hot switch, the backup's slot and that of the pod that it relieves.
    switch: Option<(Slot, Slot)>,
    /// The secrets of the server's environment that its command has in it.
    inherited_secrets: Vec<String>,
    managed_at: Option<Time>,
    asked: Vec<Slot>,
    effects: VecDeque<Effect>,
}

impl Lifecycle {
    pub fn new(submission: Submission) -> Lifecycle {
        Lifecycle {
            replicas: Replicas::new(submission.manifest.tasks.len()),
            serving: submission.manifest.service.as_ref().map(|_| Box::default()),
            managed: submission.manifest.managed.clone().map(|terms| Box::new(Managed::new(terms))),
            switch: None,
            inherited_secrets: Vec::new(),
            managed_at: None,
            submission,
            phase: Phase::Pending,
            ending: None,
            serials: 0,
            started_at: None,
            restart_at: None,
            split_since: None,
            timers: Vec::new(),
            planner: Planner::default(),
            records: Records::default(),
            gang: None,
            incidents_seen: 0,
            loss: None,
            asked: Vec::new(),
            effects: VecDeque::new(),
        }
    }

    pub fn submission(&self) -> &Submission {
        &self.submission
    }

    pub fn manifest(&self) -> &Manifest {
        &self.submission.manifest
    }

    pub fn uid(&self) -> &str {
        &self.submission.uid
    }

    pub fn set_queue(&mut self, queue: String) {
        self.submission.queue = queue;
    }

    /// Treats those of these that its command has in it as secrets of its own.
    pub fn inherit_secrets(&mut self, secrets: &Secrets) {
        let mut words = self.manifest().command();
        words.extend(
            self.manifest().recovery.iter().flat_map(|own| own.policy.restart_args.clone()),
        );
        self.inherited_secrets = secrets.within(&words).values().to_vec();
    }

    pub fn secrets(&self) -> Secrets {
        let mut secrets = self.manifest().secrets();
        self.inherited_secrets.iter().for_each(|secret| secrets.add(secret));
        secrets
    }

    /// Not every backend can blank what its pods report.
    fn blank<'a>(&self, texts: impl IntoIterator<Item = &'a mut String>) {
        let secrets = LazyCell::new(|| self.secrets());
        texts.into_iter().for_each(|text| *text = secrets.blank(text));
    }

    /// Whether it may yet give a pod this serial.
    pub fn has_yet_to_create(&self, serial: u32) -> bool {
        serial > self.serials && !self.is_final()
    }

    /// Why it has ended, or is about to.
    pub fn reason(&self) -> Option<&str> {
        self.ending.as_ref()?.reason.as_deref()
    }

    pub fn started_at(&self) -> Option<Time> {
        self.started_at
    }

    pub fn placements(&self) -> Vec<(Slot, Placement)> {
        let scheduled = self.replicas.iter().filter(|(slot, _)| !self.is_apart(slot.task));
        scheduled.filter_map(|(slot, r)| Some((slot, r.placement.clone()?))).collect()
    }

    /// Whether the pod with this serial is one that the job is waiting to hear the end of.
    pub fn has_pod(&self, serial: u32) -> bool {
        self.replicas.slot_of(serial).is_some()
    }

    /// The orders of the pods that are alive, each with whether it has been seen to run.
    pub fn pod_orders(&self) -> impl Iterator<Item = (PodOrder, bool)> {
        self.replicas.pods().filter_map(|(slot, pod)| {
            let placement = self.replicas[slot].placement.clone()?;
            let order = PodOrder { serial: pod.serial, slot, placement, attempt: pod.attempt };
            Some((order, pod.phase == PodPhase::Running))
        })
    }

    pub fn removal(&self, serial: u32) -> Removal {
        if let Some(serving) = &self.serving {
            return serving.removal(serial);
        }
        let pod = self.replicas.pods().map(|(_, pod)| pod).find(|pod| pod.serial == serial);
        // A short job can be over before a kubelet has said that its pod runs.
        let has_agent = |gang: &Job| {
            pod.is_some_and(|pod| pod.phase == PodPhase::Running)
                || gang.launchers().contains(&launcher_id(serial))
        };
        match &self.gang {
            _ if pod.is_some_and(|pod| pod.fenced) => Removal::Fence,
            Some(gang) if gang.phase().has_ended() && has_agent(gang) => Removal::Await,
            _ => Removal::Stop,
        }
    }

    /// The slots that it is waiting for.
    pub fn asked(&self) -> &[Slot] {
        &self.asked
    }

    pub fn has_pods(&self) -> bool {
        self.replicas.pods().next().is_some()
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        let mut effect = self.records.poll().map(Effect::Job).or_else(|| self.effects.pop_front());
        match &mut effect {
            Some(Effect::Job(job::Effect::Incident(incident))) => {
                let Incident { evidence, detail, tried, .. } = incident;
                let errors = tried.iter_mut().map(|tried| &mut tried.error);
                self.blank(errors.chain(detail).chain([evidence]));
            }
            Some(Effect::Job(job::Effect::Notice(text))) => self.blank([text]),
            _ => {}
        }
        effect
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        let gang = self.gang.as_ref().filter(|_| self.has_pods());
        let timers = self.timers.iter().map(|timer| timer.at);
        let others = [self.restart_at, self.split_deadline(), gang.and_then(|g| g.poll_timeout())];
        timers
            .chain(others.into_iter().flatten())
            .chain(self.service_timeout())
            .chain(self.managed_at)
            .min()
    }

    /// Gives again the orders that may have been lost. Each is safe to repeat.
    pub fn handle_loaded(&mut self, cx: &mut Context<'_>) {
        self.gang.iter_mut().for_each(|gang| gang.handle_reloaded(cx.now));
        self.serving.iter_mut().for_each(|serving| serving.note_loaded(cx.now));
        self.managed.iter_mut().for_each(|managed| managed.handle_loaded(cx.now));
        for (slot, pod) in self.replicas.pods() {
            let serial = pod.serial;
            if pod.doomed && self.serving.as_ref().is_some_and(|own| own.is_withdrawing(serial)) {
                continue;
            }
            self.effects.push_back(match (pod.doomed, &self.replicas[slot].placement) {
                (false, Some(placement)) => {
                    let (placement, attempt) = (placement.clone(), pod.attempt);
                    Effect::Create(PodOrder { serial, slot, placement, attempt })
                }
                _ => Effect::Delete { serial },
            });
        }
        self.advance(cx);
    }

    pub fn handle_allocated(&mut self, cx: &mut Context<'_>, slots: Vec<(Slot, Placement)>) {
        self.started_at.get_or_insert(cx.now);
        for (slot, placement) in slots {
            self.replicas.entry(slot).placement = Some(placement);
        }
        self.asked.retain(|&slot| self.replicas[slot].placement.is_none());
        self.save();
        self.advance(cx);
    }

    pub fn handle_evicted(&mut self, cx: &mut Context<'_>, slots: &[Slot], cause: &Eviction) {
        self.evict(cx, slots, cause);
        self.advance(cx);
    }

    /// The scheduler has given up on it.
    pub fn handle_unplaceable(&mut self, cx: &mut Context<'_>, reason: String) {
        self.asked.clear();
        self.begin_ending(cx, Phase::Failed, Some(reason));
        self.advance(cx);
    }

    pub fn handle_pod(&mut self, cx: &mut Context<'_>, serial: u32, status: &PodStatus) {
        if let Some(slot) = self.replicas.slot_of(serial) {
            // Before evidence is clipped, which could leave half of a secret.
            let mut status = status.clone();
            self.blank(status.failures.iter_mut().flat_map(|failure| {
                failure.reason.iter_mut().chain([&mut failure.stderr, &mut failure.stdout])
            }));
            self.observe(cx, slot, &status);
            self.advance(cx);
        }
    }

    /// Lets `input` feed the gang, if there is one.
    pub fn handle_gang(
        &mut self,
        cx: &mut Context<'_>,
        input: impl FnOnce(&mut Job, &mut Context<'_>),
    ) {
        if let Some(gang) = &mut self.gang {
            input(gang, cx);
            self.advance(cx);
        }
    }

    /// What monitors report of `node` has changed. `fresh` has the new faults, each with its evidence.
    pub fn handle_reported(
        &mut self,
        cx: &mut Context<'_>,
        node: &str,
        fresh: &[(Ailment, String)],
    ) {
        let mut places = self.placements();
        places.retain(|(_, place)| place.node == node);
        for (fault, evidence) in fresh {
            // A pod whose devices have no names may be using any of the node's.
            let is_hit = |(slot, place): &(Slot, Placement)| {
                let task = &self.manifest().tasks[slot.task as usize];
                let may_use_any = place.devices.is_empty() && task.pod.resources.accelerators() > 0;
                let device = fault.device.as_ref();
                device.is_none_or(|device| may_use_any || place.devices.contains(device))
            };
            let is_hit = places.iter().any(is_hit);
            match self.gang.as_mut().filter(|_| is_hit) {
                Some(gang) if fault.level.stops_work() => {
                    gang.handle_broken(cx, node, fault.device.as_ref(), evidence)
                }
                Some(gang) => gang.handle_sick(cx, node, evidence),
                None => {}
            }
        }
        self.advance(cx);
    }

    pub fn gang(&self) -> Option<&Job> {
        self.gang.as_deref()
    }

    pub fn handle_timeout(&mut self, cx: &mut Context<'_>) {
        self.gang.iter_mut().for_each(|gang| gang.handle_timeout(cx));
        self.restart_at.take_if(|at| *at <= cx.now);
        self.fire_timers(cx);
        self.advance(cx);
    }

    fn advance(&mut self, cx: &mut Context<'_>) {
        self.follow_gang(cx);
        self.steer_managed(cx);
        let is_service = self.serving.is_some();
        if self.ending.is_none() && is_service {
            self.tend_service(cx);
            self.sync(cx);
        } else if self.ending.is_none() {
            self.sync(cx);
            self.judge(cx);
        }
        self.steer_gang(cx);
        // A batch may have ended just now, having found that nothing was left to do.
        if self.ending.is_none() && self.gang().is_some_and(|gang| gang.phase().has_ended()) {
            self.follow_gang(cx);
        }
        // It has to hear at once of an end that has just been decided.
        if self.ending.is_some() {
            self.steer_managed(cx);
        }
        self.finish(cx);
        self.give_back_room();
        if is_service {
            self.review_service(cx.now);
        }
        self.ask(cx.now);
        self.check_invariants();
    }

    fn check_invariants(&self) {
        let is_active = matches!(self.phase, Phase::Pending | Phase::Running | Phase::Restarting);
        debug_assert_eq!(is_active, self.ending.is_none(), "{} does not fit", self.phase);
        debug_assert!(is_active || (self.timers.is_empty() && self.asked.is_empty()));
        debug_assert!(!(self.phase.has_ended() && self.has_pods()));
        debug_assert!(self.asked.iter().all(|&slot| self.replicas[slot].wants_room()));
        debug_assert!(
            self.replicas.pods().all(|(slot, pod)| {
                let has_allocation = self.replicas[slot].placement.is_some();
                has_allocation && pod.serial <= self.serials && (is_active || pod.doomed)
            }),
            "a pod has no allocation, or outlives the job: {:?}",
            self.replicas
        );
    }

    fn save(&mut self) {
        const SAVE: Effect = Effect::Job(job::Effect::Save);
        if self.effects.back() != Some(&SAVE) {
            self.effects.push_back(SAVE);
        }
    }

    fn notice(&mut self, text: String) {
        self.effects.push_back(Effect::Job(job::Effect::Notice(text)));
    }
}

stored! {
    struct Submission {
        "uid" => uid: String,
        "manifest" => manifest: Manifest,
        "user" => user: String,
        "groups" => groups: Vec<String>,
        "queue" => queue: String,
        "directory" => directory: Option<String>,
        "key" => key: String,
        "at" => at: Time,
    }
}

stored! {
    struct Lifecycle {
        "submission" => submission: Submission,
        "phase" => phase: Phase,
        "ending" => ending: Option<Ending>,
        "replicas" => replicas: Replicas,
        "serials" => serials: u32,
        "started_at" => started_at: Option<Time>,
        "restart_at" => restart_at: Option<Time>,
        "split_since" => split_since: Option<(Time, bool)>,
        "timers" => timers: Vec<Timer>,
        "planner" => planner: Planner,
        "records" => records: Records,
        "gang" => gang: Option<Box<Job>>,
        "incidents_seen" => incidents_seen: u32,
        "loss" => loss: Option<departures::Loss>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        "serving" => serving: Option<Box<Serving>>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        "managed" => managed: Option<Box<Managed>>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        "switch" => switch: Option<(Slot, Slot)>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        "inherited_secrets" => inherited_secrets: Vec<String>,
    } except { managed_at, asked, effects }
}
