//! The controller's event loop.

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use remuster_core::node::Order;
use remuster_core::{Effect, Job, Time};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use crate::recorder::Recorder;
use crate::service::{Event, LinkId, Orders};
use crate::{Outcome, wall_clock};

/// The loop wakes at least this often, so that waking much later shows that it was suspended.
const TICK: Duration = Duration::from_secs(1);

pub struct Driver {
    job: Job,
    recorder: Recorder,
    links: BTreeMap<String, (LinkId, Orders)>,
    /// Time runs from here on the monotonic clock, so that setting the date fires no timer.
    origin: (Instant, Time),
}

impl Driver {
    pub fn new(job: Job, recorder: Recorder) -> Driver {
        Driver { job, recorder, links: BTreeMap::new(), origin: (Instant::now(), wall_clock()) }
    }

    pub async fn run(
        mut self,
        mut events: mpsc::Receiver<Event>,
        dismissal: impl Future<Output = ()>,
        log_bytes_max: u64,
    ) -> Outcome {
        let mut dismissal = pin!(dismissal);
        let mut dismissed = false;
        // After a restart, agents need a moment to connect before their silence means anything.
        if let Some(deadline) = self.job.poll_timeout() {
            self.job.handle_pause(self.now() + TICK - deadline);
        }
        while !(dismissed && self.links.is_empty()) {
            let wait =
                self.job.poll_timeout().map_or(TICK, |deadline| TICK.min(deadline - self.now()));
            let wake_at = Instant::now() + wait;
            let event = tokio::select! {
                biased;
                Some(event) = events.recv() => Some(event),
                () = &mut dismissal, if !dismissed => { dismissed = true; None }
                () = sleep_until(wake_at) => None,
            };
            if wake_at.elapsed() > TICK {
                self.job.handle_pause(wake_at.elapsed());
            }
            if let Some(event) = event {
                self.handle(event);
            }
            self.job.handle_timeout(self.now());
            self.apply_effects();
        }
        self.job.handle_abandoned(self.now());
        self.apply_effects();
        Outcome {
            summary: self.job.summary(),
            recent_incidents: self.job.recent_incidents().cloned().collect(),
            store_error: self.recorder.close(&self.job, log_bytes_max),
        }
    }

    fn now(&self) -> Time {
        self.origin.1 + self.origin.0.elapsed()
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Attached { link, status, orders } => {
                self.links.insert(status.name.clone(), (link, orders));
                self.job.handle_connected(self.now(), status);
            }
            Event::Status(status) => self.job.handle_status(self.now(), status),
            Event::Detached(link) => self.links.retain(|_, (id, _)| *id != link),
        }
    }

    /// Records first, then acts.
    fn apply_effects(&mut self) {
        let mut orders = Vec::new();
        while let Some(effect) = self.job.poll_effect() {
            match effect {
                Effect::Save => self.recorder.note_job(),
                Effect::Attempt(attempt) => self.recorder.note_attempt(attempt),
                Effect::Incident(incident) => self.recorder.note_incident(incident),
                Effect::Order { node, order } => orders.push((node, order)),
            }
        }
        if let Some(news) = self.recorder.flush(&self.job) {
            orders.splice(
                ..0,
                self.links.keys().map(|node| (node.clone(), Order::Notice(news.clone()))),
            );
        }
        for (node, order) in orders {
            if self
                .links
                .get(&node)
                .is_some_and(|(_, link)| link.try_send(Ok(order.into())).is_err())
            {
                self.links.remove(&node);
            }
        }
    }
}
