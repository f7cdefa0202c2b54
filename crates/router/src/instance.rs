//! What the router knows of one instance.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use remuster_core::model::service::{Sighting, Stage, Target};
use tokio::time::Instant;

use crate::connection::Connection;
use crate::health::{ROUTES, Record, Route, Totals, Verdict};
use crate::notify::Notify;

/// How long an idle connection is reused. It is below any common server's keep-alive (gunicorn's is 2 s), so
/// that none closes a connection just as it is used, which would look like a lost request.
const IDLE_MAX: Duration = Duration::from_secs(1);

pub struct Instance {
    pub target: Target,
    pub address: SocketAddr,
    pub stage: usize,
    /// The stage as it was when the instance appeared. An update changes it only for new ones.
    pub spec: Stage,
    sighting: Cell<Sighting>,
    pub verdict: Cell<Verdict>,
    /// Whether the instance fails the router's probe, and whether it fails that of its own pod.
    pub fails_probe: Cell<bool>,
    pub fails_own_probe: Cell<bool>,
    /// Counts the requests that it has failed.
    pub failures: Cell<u64>,
    records: [Record; ROUTES],
    /// See [`crate::suspicion::Fall::latest_settled`].
    pub latest_settled: Rc<Cell<Option<Instant>>>,
    /// Whether the instance has been removed from the routes.
    pub withdrawn: Cell<bool>,
    /// Whether the controller has declared the instance faulty.
    condemned: Cell<bool>,
    /// How many health checks suspect the instance. While any does, it is chosen last.
    pub doubts: Cell<u32>,
    /// The number of requests that the instance holds. `suspects` counts those that were on an instance when
    /// it failed.
    pub load: Cell<u32>,
    pub suspects: Cell<u32>,
    /// The number of streams that wait for a slow client, which may block a simple server entirely.
    pub blocked: Cell<u32>,
    /// `asked`, `suspected` and `signs` only grow. They count requests, suspect requests, and parts of
    /// replies.
    pub asked: Cell<u64>,
    pub suspected: Cell<u64>,
    pub signs: Cell<u64>,
    /// The route and its progress when another instance last answered a request that this one held.
    pub overtaken: Cell<Option<(Route, u64)>>,
    /// Counts ticks. Few requests outlast one, and only those need timers of their own.
    pub ticks: Cell<u64>,
    /// Wakes waiters on each change and at each tick.
    changed: Notify,
    /// Idle connections, with the most recently used last.
    idle: RefCell<Vec<(Connection, Instant)>>,
}

/// Adds one to a count for as long as it lives.
pub struct Counted<'a>(&'a Cell<u32>);

impl Counted<'_> {
    pub fn new(count: &Cell<u32>) -> Counted<'_> {
        count.update(|count| count + 1);
        Counted(count)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.update(|count| count - 1);
    }
}

impl Instance {
    pub fn new(stage: usize, spec: Stage, target: Target) -> Option<Instance> {
        Some(Instance {
            address: target.address.parse().ok()?,
            sighting: Cell::new(if target.proven { Sighting::Ready } else { Sighting::Starting }),
            target,
            stage,
            spec,
            verdict: Cell::default(),
            fails_probe: Cell::default(),
            fails_own_probe: Cell::default(),
            failures: Cell::default(),
            records: std::array::from_fn(|_| Record::default()),
            latest_settled: Rc::default(),
            withdrawn: Cell::default(),
            condemned: Cell::default(),
            doubts: Cell::default(),
            load: Cell::default(),
            suspects: Cell::default(),
            blocked: Cell::default(),
            asked: Cell::default(),
            suspected: Cell::default(),
            signs: Cell::default(),
            overtaken: Cell::default(),
            ticks: Cell::default(),
            changed: Notify::default(),
            idle: RefCell::default(),
        })
    }

    pub fn sighting(&self) -> Sighting {
        self.sighting.get()
    }

    pub fn is_ready(&self) -> bool {
        self.sighting() == Sighting::Ready
    }

    pub fn is_failing_probes(&self) -> bool {
        self.fails_probe.get() || self.fails_own_probe.get()
    }

    /// Whether the instance is ready, and nothing speaks against it.
    pub fn is_sound(&self) -> bool {
        self.is_ready() && !self.is_failing_probes() && self.verdict.get() == Verdict::Sound
    }

    /// Whether a request on this route should go here only if all instances are like this one.
    pub fn is_shunned(&self, route: Route, totals: &Totals) -> bool {
        let record = self.record(route);
        self.is_failing_probes()
            || ((record.is_shunned() || !self.is_sound()) && !record.is_trial_due(totals))
    }

    /// What the controller is told of the instance.
    pub fn report(&self) -> Sighting {
        match (self.sighting(), self.verdict.get()) {
            (Sighting::Ready, Verdict::Unready) => Sighting::Unready,
            (Sighting::Ready, Verdict::Failing) => Sighting::Failing,
            (sighting, _) => sighting,
        }
    }

    pub fn record(&self, route: Route) -> &Record {
        &self.records[route.0]
    }

    pub fn loaded_routes(&self) -> impl Iterator<Item = Route> {
        Route::all().filter(|&route| self.record(route).load.get() > 0)
    }

    /// Whether the instance is being taken away on purpose, so that no request is to blame for its end.
    pub fn is_leaving(&self) -> bool {
        self.withdrawn.get() && !self.condemned.get()
    }

    /// Records the instance's state, and returns whether it changed. `Closed` is final, since any process may
    /// take the port next.
    pub fn sight(&self, sighting: Sighting) -> bool {
        let is_news = ![Sighting::Closed, sighting].contains(&self.sighting());
        if is_news {
            self.sighting.set(sighting);
            self.idle.take();
            self.changed.ring();
        }
        is_news
    }

    pub fn condemn(&self) {
        self.condemned.set(true);
        self.changed.ring();
    }

    /// Whether the instance has failed, so that its requests must go elsewhere. If only its port has closed,
    /// it may finish them.
    pub fn has_failed(&self) -> bool {
        use Sighting::*;
        self.condemned.get() || matches!(self.sighting(), Frozen | Stuck | Unreachable)
    }

    pub async fn failure(&self) {
        self.changed.until(|| self.has_failed()).await
    }

    pub fn is_finished(&self) -> bool {
        self.withdrawn.get() && self.load.get() == 0
    }

    pub fn note_sign(&self) {
        self.signs.update(|signs| signs + 1);
    }

    pub fn take_idle(&self, now: Instant) -> Option<Connection> {
        let (connection, since) = self.idle.borrow_mut().pop()?;
        (now - since < IDLE_MAX).then_some(connection)
    }

    pub fn put_idle(&self, connection: Connection) {
        if self.is_ready() && !self.withdrawn.get() {
            self.idle.borrow_mut().push((connection, Instant::now()));
        }
    }

    pub fn tick(&self, now: Instant) {
        self.ticks.update(|ticks| ticks + 1);
        self.changed.ring();
        self.idle.borrow_mut().retain(|(_, since)| now - *since < IDLE_MAX);
    }
}
