//! The life of a model service, whose pods are instances and routers, and never complete.
//!
//! ```text
//! Starting --> Healthy <--> Degraded <--> Redeploying <--> Failed
//! ```
//!
//! A pod that is hit loses its routes, is stopped once the routers have let go of it, and is then
//! replaced. No other pod is touched.

mod arguments;
mod faults;
mod outages;
mod routes;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

pub use self::arguments::{instance_arguments, router_arguments};
use self::faults::Fault;
use self::outages::Outage;
use super::{Demand, Effect, Lifecycle};
use crate::health::{State as Health, Subject};
use crate::placement::{Placement, Slot};
use crate::pod::Removal;
use crate::record::Phase;
use crate::service::{Blame, RouterStatus, Routes, Service, ServiceSummary, StageSummary, State};
use crate::time::Span;
use crate::{Context, Time};

/// A slot that is without room for this long did not merely wait for the scheduler's next pass.
const ROOMLESS_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default)]
pub(super) struct Serving {
    state: State,
    reason: Option<String>,
    /// By serial, for each pod that is alive.
    duties: BTreeMap<u32, Duty>,
    /// By task, the replicas when all were last ready. Empty until then.
    strength: Vec<u32>,
    /// The tasks of which a pod has ever been ready.
    proven: Vec<u32>,
    has_served: bool,
    /// Since when it has been unable to answer, and since when for lack of room.
    short_since: Option<Time>,
    roomless_since: Option<Time>,
    /// When it last got the room that it lacked, which gives it its whole deadline again.
    roomy_at: Time,
    /// The ends of back-offs.
    retries: Vec<(Slot, Time)>,
    outages: Vec<Outage>,
    fallen: VecDeque<(u32, Blame)>,
    head_is_down: bool,
    head_device_is_bad: bool,
    /// The latest from each router, and when that came.
    routers: BTreeMap<u32, (RouterStatus, Time)>,
    /// No pod is late for what an earlier controller has not heard of.
    loaded_at: Time,
    /// When the latest fault began, until the state has taken it in.
    struck_at: Option<Time>,
    /// As last given out.
    routes: Routes,
    demands: Vec<Demand>,
}

/// What a service knows of one pod.
#[derive(Clone, Debug, Default)]
struct Duty {
    address: Option<String>,
    running_at: Option<Time>,
    /// A router has found it ready or, if it is one, has reported.
    is_up: bool,
    fault: Option<Fault>,
    /// When it is told to stop, whatever the routers say.
    stop_at: Option<Time>,
    told: bool,
    /// The time of the last death within this router's pod.
    last_death: Option<Time>,
}

impl Serving {
    pub fn removal(&self, serial: u32) -> Removal {
        let fault = self.duties.get(&serial).and_then(|duty| duty.fault.as_ref());
        fault.map_or(Removal::Stop, |fault| fault.removal)
    }

    /// Whether the pod has lost its routes, and is yet to be told to stop.
    pub fn is_withdrawing(&self, serial: u32) -> bool {
        !self.duties.get(&serial).is_some_and(|duty| duty.told)
    }

    fn is_up(&self, serial: u32) -> bool {
        self.duties.get(&serial).is_some_and(|duty| duty.is_up)
    }

    pub fn backs_off(&self, slot: Slot) -> bool {
        self.retries.iter().any(|(own, _)| *own == slot)
    }

    pub fn has_served(&self) -> bool {
        self.has_served
    }

    pub fn note_loaded(&mut self, now: Time) {
        self.loaded_at = now;
    }

    /// It starts as if for the first time.
    pub fn resume(&mut self) {
        (self.has_served, self.short_since, self.roomless_since) = (false, None, None);
        self.strength.clear();
        self.retries.clear();
    }
}

impl Lifecycle {
    fn spec(&self) -> &Service {
        self.manifest().service.as_ref().expect("only a service is served")
    }

    fn serving(&self) -> &Serving {
        self.serving.as_ref().expect("only a service is served")
    }

    fn serving_mut(&mut self) -> &mut Serving {
        self.serving.as_mut().expect("only a service is served")
    }

    /// The ledger has changed, or what is known of nodes that are `down`.
    pub fn handle_health(&mut self, cx: &mut Context<'_>, is_down: impl Fn(&str) -> bool) {
        if self.serving.is_none() {
            return self.advance(cx);
        }
        let is_out = |subject: Subject| {
            cx.ledger.get(&subject).is_some_and(|own| own.state(cx.now) == Health::Quarantined)
        };
        let head = self.spec().head.clone().map_or((false, false), |head| {
            let device = Subject { node: head.node.clone(), device: head.device };
            (is_down(&head.node) || is_out(Subject::node(&head.node)), is_out(device))
        });
        let serving = self.serving_mut();
        (serving.head_is_down, serving.head_device_is_bad) = head;
        self.strike_stranded_routers(cx, is_down);
        self.advance(cx);
    }

    /// With its reason.
    pub fn service_state(&self) -> Option<(State, Option<&str>)> {
        self.serving.as_ref().map(|serving| (serving.state, serving.reason.as_deref()))
    }

    /// Whether it answers, and no pod that was hit still has routes.
    pub fn has_recovered(&self) -> bool {
        let is_leaving = |duty: &Duty| duty.fault.is_some() && !duty.told;
        self.serving.as_ref().is_some_and(|serving| {
            serving.short_since.is_none() && !serving.duties.values().any(is_leaving)
        })
    }

    pub fn service_summary(&self) -> Option<ServiceSummary> {
        let Serving { state, reason, .. } = self.serving.as_deref()?;
        let stages = (0..).zip(&self.spec().stages).map(|(task, stage)| StageSummary {
            name: stage.name.clone(),
            replicas: self.manifest().tasks[task as usize].replicas,
            ready: self.up_count(task),
        });
        let (listen, stages) = (self.spec().listen(), stages.collect());
        Some(ServiceSummary { state: *state, reason: reason.clone(), listen, stages })
    }

    /// Once an instance has been ready, only the routers judge it. A router has to be ready in its
    /// backend's eyes, or it gets no clients.
    pub(super) fn is_up(&self, slot: Slot) -> bool {
        self.replicas[slot].sound_pod().is_some_and(|pod| {
            self.serving().is_up(pod.serial) && (pod.ready || !self.spec().is_router(slot.task))
        })
    }

    fn up_count(&self, task: u32) -> u32 {
        let replicas = self.manifest().tasks[task as usize].replicas;
        (0..replicas).filter(|&index| self.is_up(Slot { task, index })).count() as u32
    }

    fn placed_count(&self, task: u32) -> u32 {
        let replicas = self.replicas.of_task(task as usize);
        replicas.filter(|replica| replica.placement.is_some()).count() as u32
    }

    /// With fewer of the task's pods, the service does not answer.
    fn least(&self, task: u32) -> u32 {
        let (spec, serving) = (self.spec(), self.serving());
        if spec.is_router(task) || (spec.degrade && !serving.head_device_is_bad) {
            return 1;
        }
        // Replicas that were added by scaling count once they have been ready.
        let replicas = self.manifest().tasks[task as usize].replicas;
        serving.strength.get(task as usize).map_or(replicas, |&whole| whole.min(replicas))
    }

    /// The gang is what it takes to answer at all. If a stage can do without its first slot, that
    /// is asked for like any other, so that it holds up no other stage and preempts no gang.
    pub(super) fn service_demands(&self) -> Vec<Demand> {
        let demand = |(task, replicas)| {
            let (least, first) = (self.least(task), &self.replicas[Slot { task, index: 0 }]);
            let spare = least == 1 && first.placement.is_none() && self.placed_count(task) > 0;
            let essential = if spare || self.is_apart(task) { 0 } else { least };
            Demand { essential, replicas, slots: replicas }
        };
        (0..).zip(self.manifest().tasks.iter().map(|task| task.replicas)).map(demand).collect()
    }

    /// Whether the task's pod needs no room.
    pub(super) fn is_apart(&self, task: u32) -> bool {
        let service = self.manifest().service.as_ref();
        service.is_some_and(|service| service.router_is_apart && service.is_router(task))
    }

    /// Before pods are created.
    pub(super) fn tend_service(&mut self, cx: &mut Context<'_>) {
        let now = cx.now;
        self.serving_mut().retries.retain(|&(_, at)| now < at);
        self.strike_unfit(cx);
        self.strike_late(cx);
        let router = Slot { task: self.spec().stages.len() as u32, index: 0 };
        let may_listen = self.serving().has_served || self.is_whole();
        if self.is_apart(router.task) && may_listen && self.ending.is_none() {
            let nowhere = || Placement { node: String::new(), devices: Vec::new() };
            self.replicas.entry(router).placement.get_or_insert_with(nowhere);
        }
    }

    /// After pods are created or doomed, and room is given back.
    pub(super) fn review_service(&mut self, now: Time) {
        self.note_shortage(now);
        let (state, reason) = self.assess(now);
        let serving = self.serving_mut();
        if (serving.state, &serving.reason) != (state, &reason) {
            (serving.state, serving.reason) = (state, reason.clone());
            match (state, reason) {
                (State::Starting | State::Stopped, _) => {}
                (State::Healthy, _) => self.notice(format!("healthy on {}", self.spec().listen())),
                (_, Some(reason)) => self.notice(format!("{state}: {reason}")),
                (_, None) => self.notice(state.to_string()),
            }
            self.save();
        }
        if matches!(self.phase, Phase::Pending | Phase::Running) {
            self.phase = if self.serving().has_served { Phase::Running } else { Phase::Pending };
        }
        self.review_outages(now);
        self.publish_routes();
        self.stop_withdrawn(now);
        let demands = self.demands();
        if std::mem::replace(&mut self.serving_mut().demands, demands.clone()) != demands {
            self.effects.push_back(Effect::Scaled);
        }
        self.check_service_invariants();
    }

    fn check_service_invariants(&self) {
        let serving = self.serving();
        debug_assert_eq!(serving.state == State::Stopped, self.ending.is_some());
        debug_assert!(serving.state != State::Healthy || serving.short_since.is_none());
        debug_assert!(serving.state != State::Stopped || serving.outages.is_empty());
        debug_assert!(
            serving.duties.keys().chain(serving.routers.keys()).all(|&serial| self.has_pod(serial)),
            "a pod that has ended is remembered"
        );
    }

    fn tasks(&self) -> std::ops::Range<u32> {
        0..self.manifest().tasks.len() as u32
    }

    fn is_full(&self, task: u32) -> bool {
        self.up_count(task) >= self.manifest().tasks[task as usize].replicas
    }

    fn roomless(&self) -> Option<u32> {
        self.tasks().find(|&task| self.placed_count(task) < self.least(task))
    }

    fn note_shortage(&mut self, now: Time) {
        let answers = self.tasks().all(|task| self.up_count(task) >= self.least(task))
            && !self.serving().head_is_down;
        let (roomless, ending) = (self.roomless().is_some(), self.ending.is_some());
        let whole = self.tasks().all(|task| self.is_full(task));
        let strength: Vec<u32> = self.manifest().tasks.iter().map(|task| task.replicas).collect();

        let serving = self.serving_mut();
        let before = (serving.short_since, serving.roomless_since, serving.strength.clone());
        let struck_at = serving.struck_at.take().unwrap_or(now);
        if serving.roomless_since.is_some_and(|since| !roomless && since + ROOMLESS_AFTER <= now) {
            serving.roomy_at = now;
        }
        serving.roomless_since = roomless.then(|| serving.roomless_since.unwrap_or(now));
        if whole {
            serving.strength = strength;
        }
        if !answers && !ending {
            serving.short_since.get_or_insert(struck_at);
        } else if let Some(since) = serving.short_since.take().filter(|_| serving.has_served) {
            self.count_downtime(since, now);
        }
        let serving = self.serving_mut();
        serving.has_served |= answers;
        if before != (serving.short_since, serving.roomless_since, serving.strength.clone()) {
            self.save();
        }
    }

    fn redeploy_deadline(&self) -> Option<Time> {
        let serving = self.serving();
        Some(serving.short_since?.max(serving.roomy_at) + self.spec().redeploy_timeout)
    }

    fn assess(&self, now: Time) -> (State, Option<String>) {
        let (spec, serving) = (self.spec(), self.serving());
        let name = |task: u32| &self.manifest().tasks[task as usize].name;
        let failed = |reason: String| (State::Failed, Some(reason));
        if self.ending.is_some() {
            return (State::Stopped, None);
        }
        if let Some(head) = spec.head.as_ref().filter(|_| serving.head_is_down) {
            return failed(format!("its head node {} is out of use", head.node));
        }
        let Some(deadline) = self.redeploy_deadline() else {
            let is_placed = |task| self.placed_count(task) >= self.demands()[task as usize].slots;
            let is_on_its_way = serving.strength.is_empty()
                && self.records.incident_count == 0
                && self.tasks().all(is_placed);
            return match self.tasks().all(|task| self.is_full(task)) {
                true => (State::Healthy, None),
                false if is_on_its_way => (State::Starting, None),
                false => (State::Degraded, None),
            };
        };
        if !serving.has_served {
            return (State::Starting, None);
        }
        let roomless = serving.roomless_since.is_some_and(|since| since + ROOMLESS_AFTER <= now);
        let short = self.tasks().find(|&task| self.up_count(task) < self.least(task));
        match (self.roomless().filter(|_| roomless), short) {
            (Some(task), _) => failed(format!("there is no room for its stage {}", name(task))),
            (_, Some(task)) if deadline <= now => failed(format!(
                "its stage {} has not come back within {}",
                name(task),
                Span(spec.redeploy_timeout)
            )),
            _ => (State::Redeploying, None),
        }
    }

    pub(super) fn service_timeout(&self) -> Option<Time> {
        let serving = self.serving.as_ref()?;
        let waits = serving.duties.values().filter(|duty| !duty.told).filter_map(|d| d.stop_at);
        if self.ending.is_some() {
            return waits.min();
        }
        let failures =
            [serving.roomless_since.map(|since| since + ROOMLESS_AFTER), self.redeploy_deadline()];
        let failures = failures.into_iter().flatten();
        (waits.chain(serving.retries.iter().map(|&(_, at)| at)))
            .chain(failures.filter(|_| serving.state == State::Redeploying))
            .chain(self.startup_deadlines().map(|(_, at)| at))
            .min()
    }
}

stored! {
    struct Serving {
        "state" => state: State,
        "reason" => reason: Option<String>,
        "duties" => duties: BTreeMap<u32, Duty>,
        "strength" => strength: Vec<u32>,
        "proven" => proven: Vec<u32>,
        "has_served" => has_served: bool,
        "short_since" => short_since: Option<Time>,
        "roomless_since" => roomless_since: Option<Time>,
        "roomy_at" => roomy_at: Time,
        "retries" => retries: Vec<(Slot, Time)>,
        "outages" => outages: Vec<Outage>,
        "fallen" => fallen: VecDeque<(u32, Blame)>,
        "head_is_down" => head_is_down: bool,
        "head_device_is_bad" => head_device_is_bad: bool,
    } except { routers, loaded_at, struck_at, routes, demands }
}

stored! {
    struct Duty {
        "address" => address: Option<String>,
        "running_at" => running_at: Option<Time>,
        "is_up" => is_up: bool,
        "fault" => fault: Option<Fault>,
        "stop_at" => stop_at: Option<Time>,
        "told" => told: bool,
        "last_death" => last_death: Option<Time>,
    }
}
