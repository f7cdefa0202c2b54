//! One request's claim on an instance, through which what comes of it is recorded.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::Instant;

use crate::health::{Outcome, Record, Route};
use crate::instance::Instance;
use crate::pool::Pool;

/// A client that hangs up sooner than this has changed its mind, and has not run out of patience.
const GIVEN_UP_AFTER: Duration = Duration::from_secs(1);

/// A claim counts towards its instance's load.
pub struct Claim {
    pub pool: Rc<Pool>,
    pub instance: Rc<Instance>,
    pub route: Route,
    /// Set for a suspect request. The inner value is [`Instance::suspected`] when it arrived, or `None` if
    /// another suspect was already there.
    suspect: Option<Option<u64>>,
    /// Whether the request finds out if a shunned instance works again.
    pub is_trial: bool,
    /// Until the request has an outcome, when it was sent and the route's progress by then.
    open: Cell<Option<(Instant, u64)>>,
}

impl Claim {
    pub fn new(pool: &Rc<Pool>, instance: &Rc<Instance>, route: Route, is_suspect: bool) -> Claim {
        instance.load.update(|load| load + 1);
        instance.record(route).load.update(|load| load + 1);
        let suspect = is_suspect.then(|| {
            instance.suspected.update(|count| count + 1);
            let others = instance.suspects.replace(instance.suspects.get() + 1);
            (others == 0).then_some(instance.suspected.get())
        });
        let (pool, instance) = (pool.clone(), instance.clone());
        Claim { pool, instance, route, suspect, is_trial: false, open: Cell::new(None) }
    }

    pub fn is_only_suspect(&self) -> bool {
        self.suspect == Some(Some(self.instance.suspected.get()))
    }

    pub fn record(&self) -> &Record {
        self.instance.record(self.route)
    }

    pub fn note_sent(&self, now: Instant) {
        self.record().asked.update(|asked| asked + 1);
        self.pool.totals(&self.instance, self.route).asked.update(|asked| asked + 1);
        self.open.set(Some((now, self.record().progress.get())));
    }

    pub fn note_progress(&self) {
        self.record().progress.update(|count| count + 1);
        self.pool.totals(&self.instance, self.route).progress.update(|count| count + 1);
    }

    /// Records the request's outcome. Only its first counts.
    pub fn conclude(&self, outcome: Outcome) {
        if self.open.take().is_none() {
            return;
        }
        if outcome == Outcome::Success {
            self.note_progress();
            return self.record().note_success(self.pool.totals(&self.instance, self.route));
        }
        self.record().asked.update(|asked| asked - 1);
        if outcome == Outcome::Failure {
            self.note_failure();
        }
    }

    fn note_failure(&self) {
        let totals = self.pool.totals(&self.instance, self.route);
        self.record().note_failure(totals, Instant::now(), self.is_trial);
        self.instance.failures.update(|count| count + 1);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // An instance that has done nothing for as long as the client would wait has failed it.
        if let Some((sent_at, progress)) = self.open.get()
            && progress == self.record().progress.get()
            && sent_at.elapsed() >= GIVEN_UP_AFTER
        {
            self.note_failure();
        }
        self.record().load.update(|load| load - 1);
        self.instance.load.update(|load| load - 1);
        self.instance.suspects.update(|count| count - u32::from(self.suspect.is_some()));
        self.pool.handle_released(&self.instance);
    }
}
