//! The instances of each stage, and the requests that wait for one.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::{self, Write};
use std::rc::Rc;
use std::time::Duration;

use remuster_core::model::id::PodSerial;
use remuster_core::model::service::{Blame, Routes, Service, Sighting, Target, Traffic};
use remuster_core::model::time::Span;
use remuster_protocol::accept::exhaustion;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep_until};

use crate::body::Budget;
use crate::claim::Claim;
use crate::health::{ROUTES, Route, Totals};
use crate::instance::Instance;
use crate::refusal::Refusal;
use crate::suspicion::{Caution, History};
use crate::watch;

/// The budget for all buffered bodies. It is raised if the service allows very large bodies.
const BUDGET_BYTES: u64 = 1 << 30;
/// How often a waiting suspect request is reconsidered, since time alone may clear it.
const SUSPECT_TICK: Duration = Duration::from_millis(50);
/// How long a lack of descriptors is remembered. It is longer than any pause between two tries to connect.
const EXHAUSTED_FOR: Duration = Duration::from_millis(1500);

pub struct Pool {
    service: RefCell<Rc<Service>>,
    pub budget: Budget,
    pub traffic: RefCell<Traffic>,
    /// Notified when there is something to report to the controller.
    pub news: Notify,
    routes: RefCell<Routes>,
    stages: Vec<Stage>,
    /// Instances that have been withdrawn and still hold requests.
    leaving: RefCell<Vec<Rc<Instance>>>,
    /// Whether a stage has fewer ready instances than its minimum. `is_degraded` compares with its replicas
    /// instead.
    is_short: Cell<bool>,
    pub is_degraded: Cell<bool>,
    /// When the router last lacked a descriptor.
    exhausted_at: Cell<Option<Instant>>,
}

struct Stage {
    instances: RefCell<Vec<Rc<Instance>>>,
    /// Where the search begins, so that instances of equal load take turns.
    turn: Cell<usize>,
    waiters: RefCell<VecDeque<Waiter>>,
    totals: [Totals; ROUTES],
}

type Waiter = (History, oneshot::Sender<Result<Claim, Refusal>>);

impl Stage {
    fn new() -> Stage {
        let (instances, turn, waiters) = Default::default();
        Stage { instances, turn, waiters, totals: std::array::from_fn(|_| Totals::default()) }
    }

    /// How many instances are known to work. One on which the request has just failed may not, though it lives.
    fn working_for(&self, history: &History) -> u32 {
        let instances = self.instances.borrow();
        instances.iter().filter(|own| own.is_sound() && !history.has_just_fallen_on(own)).count()
            as u32
    }

    fn sound(&self) -> u32 {
        self.instances.borrow().iter().filter(|instance| instance.is_sound()).count() as u32
    }

    fn ready(&self) -> u32 {
        self.instances.borrow().iter().filter(|instance| instance.is_ready()).count() as u32
    }
}

impl Pool {
    pub fn new(service: Service) -> Rc<Pool> {
        let stages = service.stages.iter().map(|_| Stage::new()).collect();
        let routes =
            Routes { stages: vec![<_>::default(); service.stages.len()], ..<_>::default() };
        Rc::new(Pool {
            budget: Budget::new(BUDGET_BYTES.max(service.requests.body_bytes_max * 4)),
            service: RefCell::new(service.into()),
            traffic: RefCell::default(),
            news: Notify::new(),
            routes: RefCell::new(routes),
            stages,
            leaving: RefCell::default(),
            is_short: Cell::new(true),
            is_degraded: Cell::new(false),
            exhausted_at: Cell::new(None),
        })
    }

    pub fn service(&self) -> Rc<Service> {
        self.service.borrow().clone()
    }

    pub fn totals(&self, instance: &Instance, route: Route) -> &Totals {
        &self.stages[instance.stage].totals[route.0]
    }

    pub fn set_routes(self: &Rc<Pool>, mut routes: Routes) {
        if let Some(updated) =
            routes.service.as_ref().filter(|own| own.stages.len() == self.stages.len())
        {
            self.service.replace(updated.clone().into());
        }
        let service = self.service();
        routes.stages.resize(self.stages.len(), <_>::default());
        let mut leaving = self.leaving.take();
        for (position, (stage, wanted)) in self.stages.iter().zip(&routes.stages).enumerate() {
            let mut instances = stage.instances.borrow_mut();
            leaving.extend(
                instances.extract_if(.., |own| !wanted.instances.iter().any(|t| t.is(&own.target))),
            );
            let spec_of = |target: &Target| {
                let earlier = routes.previous.as_ref().and_then(|own| own.stages.get(position));
                earlier.filter(|_| target.is_outdated).unwrap_or(&service.stages[position])
            };
            for target in &wanted.instances {
                let new = || Instance::new(position, spec_of(target).clone(), target.clone());
                if let Some(known) = instances.iter().find(|own| own.target.is(target)) {
                    known.fails_own_probe.set(target.is_unready);
                } else if let Some(instance) = new().map(Rc::new) {
                    instance.fails_own_probe.set(target.is_unready);
                    let is_new =
                        routes.previous.is_some() && !(target.proven || target.is_outdated);
                    Route::all().for_each(|route| instance.record(route).is_unproven.set(is_new));
                    tokio::task::spawn_local(watch::watch(self.clone(), instance.clone()));
                    instances.push(instance);
                }
            }
        }
        for instance in &leaving {
            instance.withdrawn.set(true);
            if routes.failed.iter().any(|(serial, _)| *serial == instance.target.serial) {
                instance.condemn();
            }
        }
        leaving.retain(|instance| !instance.is_finished());
        self.leaving.replace(leaving);
        self.routes.replace(routes);
        self.review();
    }

    /// The current routes, without the instances whose ports have closed.
    pub fn routes(&self) -> Routes {
        let mut routes = self.routes.borrow().clone();
        for (stage, own) in self.stages.iter().zip(&mut routes.stages) {
            let instances = stage.instances.borrow();
            let open = instances.iter().filter(|own| own.sighting() != Sighting::Closed);
            own.instances = open
                .map(|own| Target {
                    proven: own.sighting() != Sighting::Starting,
                    ..own.target.clone()
                })
                .collect();
        }
        routes
    }

    pub fn sight(self: &Rc<Pool>, instance: &Instance, sighting: Sighting) {
        if instance.sight(sighting) {
            self.review();
        }
    }

    /// Records a connection error. Returns its cause if that is the router's own lack of descriptors, which
    /// says nothing about an instance or its node.
    pub fn note_error(&self, error: &io::Error) -> Option<String> {
        let cause = format!("the router is {}", exhaustion(error)?);
        if !self.is_exhausted() {
            let _ = writeln!(io::stderr(), "remuster: WARNING: {cause}");
        }
        self.exhausted_at.set(Some(Instant::now()));
        Some(cause)
    }

    pub fn is_exhausted(&self) -> bool {
        self.exhausted_at.get().is_some_and(|at| at.elapsed() < EXHAUSTED_FOR)
    }

    pub fn review(self: &Rc<Pool>) {
        {
            let routes = self.routes.borrow();
            let counts = || self.stages.iter().map(Stage::ready).zip(&routes.stages);
            self.is_short.set(counts().any(|(ready, own)| ready < own.least.max(1)));
            let mut sound = self.stages.iter().map(Stage::sound).zip(&routes.stages);
            self.is_degraded.set(sound.any(|(count, own)| count < own.replicas));
        }
        (0..self.stages.len()).for_each(|stage| self.dispatch(stage));
        self.news.notify_one();
    }

    pub fn sightings(&self) -> Vec<(PodSerial, Sighting)> {
        let leaving = self.leaving.borrow();
        let mut all: Vec<_> =
            leaving.iter().map(|i| (i.target.serial, Sighting::Draining)).collect();
        for stage in &self.stages {
            all.extend(stage.instances.borrow().iter().map(|i| (i.target.serial, i.report())));
        }
        all
    }

    /// The instances that hold requests of this router's, and that it does not think are lost.
    pub fn busy(&self) -> Vec<PodSerial> {
        let is_busy = |own: &&Rc<Instance>| {
            own.load.get() > 0 && matches!(own.report(), Sighting::Ready | Sighting::Unready)
        };
        let of_stage = |stage: &Stage| {
            Vec::from_iter(
                stage.instances.borrow().iter().filter(is_busy).map(|own| own.target.serial),
            )
        };
        self.stages.iter().flat_map(of_stage).collect()
    }

    pub fn has_sound_peer(&self, instance: &Instance) -> bool {
        let peers = self.stages[instance.stage].instances.borrow();
        peers.iter().any(|own| own.is_sound() && !own.target.is(&instance.target))
    }

    /// Whether the stage has all the instances that it has capacity for, and this is the first of them.
    pub fn is_first_of_all(&self, instance: &Instance) -> bool {
        let stage = &self.stages[instance.stage];
        stage.ready() >= self.routes.borrow().stages[instance.stage].placed
            && stage.instances.borrow().first().is_some_and(|own| own.target.is(&instance.target))
    }

    /// Whether the stage at `position` has a ready instance that has not refused the request.
    pub fn has_untried(&self, position: usize, history: &History) -> bool {
        self.stages[position].instances.borrow().iter().any(|own| history.may_try(own))
    }

    pub fn handle_released(self: &Rc<Pool>, instance: &Instance) {
        if instance.is_finished() {
            self.leaving.borrow_mut().retain(|other| !other.is_finished());
            self.news.notify_one();
        }
        self.dispatch(instance.stage);
    }

    pub fn waiting(&self) -> u64 {
        let count = |stage: &Stage| {
            stage.waiters.borrow().iter().filter(|(_, reply)| !reply.is_closed()).count() as u64
        };
        self.stages.iter().map(count).sum()
    }

    /// Refuses a request at once if the service has failed.
    pub fn check(&self) -> Result<(), Refusal> {
        let routes = self.routes.borrow();
        match routes.failure.as_ref().filter(|_| routes.barred || self.is_short.get()) {
            Some(why) => Err(Refusal::unavailable(format!("the service has failed: {why}"))),
            None => Ok(()),
        }
    }

    /// Picks an instance of the stage at `position`. Returns `None` if the request has to wait.
    pub fn try_acquire(
        self: &Rc<Pool>,
        position: usize,
        history: &History,
    ) -> Result<Option<Claim>, Refusal> {
        self.check()?;
        let service = self.service.borrow();
        let (stage, spec) = (&self.stages[position], &service.stages[position]);
        let routes = self.routes.borrow();
        let blame = |serial| {
            // An engine that has died behind an open port has crashed too.
            let is_dead =
                |own: &Rc<Instance>| own.target.serial == serial && own.is_failing_probes();
            let known = routes.failed.iter().find(|own| own.0 == serial).map(|own| own.1);
            known.or_else(|| stage.instances.borrow().iter().any(is_dead).then_some(Blame::Own))
        };
        let caution = match history.falls.is_empty() {
            true => Caution::None,
            false => history.caution(Instant::now(), blame),
        };
        match caution {
            Caution::Guilty => {
                return Err(Refusal::fatal(format!(
                    "{} instances of the stage {} have fallen while they held this request, so it is not sent to another",
                    history.falls.len(),
                    spec.name
                )));
            }
            _ if self.is_short.get() && routes.stages.iter().any(|own| own.least > 1) => {
                return Ok(None);
            }
            Caution::None => {}
            Caution::Wait => return Ok(None),
            _ if stage.working_for(history) < routes.stages[position].placed.min(2) => {
                return Ok(None);
            }
            _ => {}
        }
        let (instances, route) = (stage.instances.borrow(), history.route);
        let totals = &stage.totals[route.0];
        let turn = stage.turn.replace(stage.turn.get().wrapping_add(1));
        let (behind, ahead) = instances.split_at(turn % instances.len().max(1));
        let able = ahead.iter().chain(behind).filter(|instance| {
            history.may_try(instance)
                && spec.concurrency.is_none_or(|max| instance.load.get() < max)
                && (caution != Caution::Isolate || instance.suspects.get() == 0)
        });
        let best = able.min_by_key(|instance| {
            let own = Some(instance.target.serial);
            let avoided = (own != history.preferred, own == history.avoided);
            let has_no_trial = !instance.record(route).is_trial_due(totals);
            (
                instance.is_shunned(route, totals),
                avoided,
                instance.doubts.get() > 0,
                has_no_trial,
                instance.load.get(),
            )
        });
        let Some(best) = best else { return Ok(None) };
        let is_shunned = best.is_shunned(route, totals);
        if is_shunned
            && instances.iter().any(|own| history.may_try(own) && !own.is_shunned(route, totals))
        {
            return Ok(None);
        }
        let mut claim = Claim::new(self, best, route, !history.falls.is_empty());
        claim.is_trial = !is_shunned && best.record(route).is_shunned();
        if claim.is_trial {
            best.record(route).begin_trial(totals);
        }
        Ok(Some(claim))
    }

    /// Waits for an instance, for at most the service's `wait` and not past `deadline`.
    pub async fn wait(
        self: &Rc<Pool>,
        position: usize,
        history: &History,
        deadline: Instant,
    ) -> Result<Claim, Refusal> {
        let service = self.service();
        let (stage, name) = (&self.stages[position], &service.stages[position].name);
        let (requests, began) = (&service.requests, Instant::now());
        let (reply, mut answer) = oneshot::channel();
        {
            let mut waiters = stage.waiters.borrow_mut();
            let is_full = |waiters: &VecDeque<_>| waiters.len() >= requests.queue_max as usize;
            if is_full(&waiters) {
                waiters.retain(|(_, reply)| !reply.is_closed());
            }
            // A replayed request is older than all that wait, so it goes first and is never refused.
            if !history.falls.is_empty() {
                waiters.push_front((history.clone(), reply));
            } else if is_full(&waiters) {
                let cause = format!("{} requests wait for the stage {name} already", waiters.len());
                return Err(Refusal::overloaded(cause));
            } else {
                waiters.push_back((history.clone(), reply));
            }
        }
        // A suspect that is kept from a working instance waits for another, however slowly that loads.
        let until = || match history.falls.is_empty() || stage.ready() == 0 {
            true => deadline.min(began + requests.wait),
            false => deadline,
        };
        while Instant::now() < until() {
            let tick =
                if history.falls.is_empty() { until() } else { Instant::now() + SUSPECT_TICK };
            tokio::select! {
                biased;
                Ok(answer) = &mut answer => return answer,
                () = sleep_until(tick.min(until())) => self.dispatch(position),
            }
        }
        let waited = Span(began.elapsed());
        answer.try_recv().unwrap_or_else(|_| {
            Err(match (stage.ready(), history.falls.is_empty()) {
                (0, _) => Refusal::unavailable(format!(
                    "the stage {name} has had no instance for {waited}"
                )),
                (_, true) if self.is_short.get() => Refusal::unavailable(format!(
                    "the service does not run degraded, and has lacked instances for {waited}"
                )),
                (_, true) => Refusal::overloaded(format!("the stage {name} was busy for {waited}")),
                (_, false) => Refusal::unavailable(format!(
                    "an instance of the stage {name} fell while it held this request, and for {waited} there was none that could be risked"
                )),
            })
        })
    }

    /// Gives instances to the waiting requests, in order.
    fn dispatch(self: &Rc<Pool>, position: usize) {
        let mut waiters = self.stages[position].waiters.borrow_mut();
        let mut next = 0;
        while let Some((history, reply)) = waiters.get(next) {
            // Skip a waiter that has gone: its claim would be dropped here, while `waiters` is borrowed.
            let answer = match reply.is_closed() {
                true => None,
                false => match self.try_acquire(position, history).transpose() {
                    None if history.falls.is_empty() => return,
                    None => {
                        next += 1;
                        continue;
                    }
                    answer => answer,
                },
            };
            if let Some((answer, (_, reply))) = answer.zip(waiters.remove(next)) {
                let _ = reply.send(answer);
            }
        }
    }
}
