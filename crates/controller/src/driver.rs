//! The controller's event loop.

use std::time::Duration;

use remuster_core::health::Ledger;
use remuster_core::node::Order;
use remuster_core::{Context, Effect, Job, Signal, Time};
use remuster_protocol::Message;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};

use crate::links::Links;
use crate::recorder::Recorder;
use crate::service::Event;
use crate::{Outcome, wall_clock};

/// The loop wakes at least this often, so that waking much later shows that it was suspended.
const TICK: Duration = Duration::from_millis(500);
/// Events that are waiting share one write to the store.
const BATCH_MAX: usize = 1024;
/// How long the agents of an ended job have to flush their logs and leave.
const LINGER: Duration = Duration::from_secs(10);

pub struct Driver {
    job: Job,
    ledger: Ledger,
    recorder: Recorder,
    links: Links,
    ended: Option<oneshot::Sender<()>>,
    refusal_shown: bool,
    /// Time runs from here on the monotonic clock, so that setting the date fires no timer.
    origin: (Instant, Time),
}

impl Driver {
    pub fn new(mut job: Job, recorder: Recorder, ended: oneshot::Sender<()>) -> Driver {
        let origin = (Instant::now(), wall_clock());
        job.handle_reloaded(origin.1);
        Driver {
            job,
            ledger: Ledger::default(),
            recorder,
            links: Links::default(),
            ended: Some(ended),
            refusal_shown: false,
            origin,
        }
    }

    pub async fn run(
        mut self,
        mut events: mpsc::Receiver<Event>,
        mut interrupts: mpsc::Receiver<Signal>,
        log_bytes_max: u64,
    ) -> Outcome {
        let (mut dismissed, mut leave_at) = (false, None);
        let mut batch = Vec::new();
        self.apply_effects();
        while !(dismissed
            && (self.links.is_empty() || leave_at.is_some_and(|at| at <= Instant::now())))
        {
            let wait =
                self.job.poll_timeout().map_or(TICK, |deadline| TICK.min(deadline - self.now()));
            let wake_at = Instant::now() + wait;
            let interrupt = tokio::select! {
                biased;
                signal = interrupts.recv(), if !dismissed => {
                    dismissed = signal.is_none();
                    signal.or(Some(Signal::KILL))
                }
                _ = events.recv_many(&mut batch, BATCH_MAX) => None,
                () = sleep_until(wake_at) => None,
            };
            self.recorder.refresh(&mut self.ledger);
            if wake_at.elapsed() > TICK {
                self.job.handle_pause(wake_at.elapsed());
            }
            if let Some(signal) = interrupt {
                self.feed(|job, cx| job.handle_interrupt(cx, signal));
            }
            batch.drain(..).for_each(|event| self.handle(event));
            self.feed(Job::handle_timeout);
            let stored_from = Instant::now();
            self.apply_effects();
            // A store that blocks must not cost the nodes their leases.
            if stored_from.elapsed() > TICK {
                self.job.handle_pause(stored_from.elapsed());
            }
            if dismissed && self.ended.is_none() {
                leave_at.get_or_insert(Instant::now() + LINGER);
            }
        }
        self.feed(|job, cx| job.handle_abandoned(cx));
        self.apply_effects();
        let outcome = self.outcome();
        Outcome {
            store_error: self.recorder.close(&self.job, &mut self.ledger, log_bytes_max),
            ..outcome
        }
    }

    fn now(&self) -> Time {
        self.origin.1 + self.origin.0.elapsed()
    }

    fn feed(&mut self, input: impl FnOnce(&mut Job, &mut Context<'_>)) {
        let now = self.now();
        input(&mut self.job, &mut Context { now, ledger: &mut self.ledger });
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Status { link, status, renewal, orders } => {
                let (node, first) = (status.profile.id(), orders.is_some());
                // With its orders dropped, it is cut off and tries again.
                if let Some(orders) = orders.filter(|_| !self.job.is_over_for(&status)) {
                    self.links.attach(link, &status, orders);
                    self.links.send(&node, Message::Lease(self.job.lease()));
                }
                if !self.links.observe(link, &status) {
                    return;
                }
                self.feed(|job, cx| {
                    if first {
                        job.handle_connected(cx, *status)
                    } else {
                        job.handle_status(cx, *status)
                    }
                });
                if let Some(stamp) = renewal.filter(|_| self.job.has_node(&node)) {
                    self.links.send(&node, Message::Renewal(stamp));
                }
            }
            Event::Imports(imports) => self.links.share_imports(imports),
            Event::Detached { node, link } => self.links.detach(&node, link),
            Event::Dead { node, incarnation } => {
                self.feed(|job, cx| job.handle_dead(cx, &node, incarnation))
            }
            Event::Refused(address) => {
                if !std::mem::replace(&mut self.refusal_shown, true) {
                    self.links.announce(&format!("refused {address}, which has another secret; set the same REMUSTER_SECRET on every node"));
                }
            }
            Event::Inject(injection, reply) => {
                drop(reply.send(self.links.inject(&self.job, injection)))
            }
        }
    }

    fn outcome(&self) -> Outcome {
        let mut summary = self.job.summary();
        // Every node is sent this, so it must not grow with their number.
        (summary.ranks, summary.spares) = (Vec::new(), Vec::new());
        Outcome {
            summary,
            recent_incidents: self.job.recent_incidents().cloned().collect(),
            store_error: None,
        }
    }

    /// Records first, then acts.
    fn apply_effects(&mut self) {
        let mut actions = Vec::new();
        while let Some(effect) = self.job.poll_effect() {
            match effect {
                Effect::Save => self.recorder.note_job(),
                Effect::Attempt(attempt) => self.recorder.note_attempt(attempt),
                Effect::Incident(incident) => self.recorder.note_incident(incident),
                Effect::Order { .. } | Effect::Notice(_) => actions.push(effect),
            }
        }
        if let Some(news) = self.recorder.flush(&self.job, &mut self.ledger) {
            self.links.announce(&news);
        }
        let mut outcome = None;
        for action in actions {
            match action {
                Effect::Order { node, order: Order::Finish } => {
                    let json = outcome.get_or_insert_with(|| {
                        serde_json::to_string(&self.outcome()).unwrap_or_default()
                    });
                    self.links.send(&node, Message::Outcome(json.clone()));
                }
                Effect::Order { node, order } => self.links.send(&node, Message::Order(order)),
                Effect::Notice(text) => self.links.announce(&text),
                _ => {}
            }
        }
        if let Some(ended) = self.ended.take_if(|_| self.job.phase().has_ended()) {
            let _ = ended.send(());
        }
    }
}
