//! The deadlines of waiting applications.

use std::time::Duration;

use remuster_core::Time;
use remuster_core::model::time::Span;

use super::Scheduler;
use crate::Decision;
use crate::application::{App, AppKey};

/// After its reservation times out, a gang may not reserve for as long again, within these bounds. That is
/// long enough for another gang to take the reservation, and short enough not to double a long wait.
const REST_MIN: Duration = Duration::from_secs(1);
const REST_MAX: Duration = Duration::from_secs(300);
/// The shortest wait for preempted capacity. Victims save before they stop, and giving up sooner would have
/// stopped them for nothing.
const CLAIM_TIMEOUT_MIN: Duration = Duration::from_secs(900);

fn is_hard_gang(app: &App) -> bool {
    app.scheduling.hard && app.requests.first().is_some_and(|request| request.turn.task.is_none())
}

/// When a hard gang fails if it cannot fit at all.
fn hopeless_at(app: &App) -> Option<Time> {
    Some(app.wait.asked_at.filter(|_| is_hard_gang(app))? + app.scheduling.reservation_timeout)
}

impl Scheduler {
    /// When [`schedule`](Self::schedule) next has something to do, even if no update comes.
    pub fn poll_timeout(&self) -> Option<Time> {
        let first = self.timers.first().map(|(time, _)| *time);
        self.quota_deadlines.values().copied().chain(first).chain(self.resume_at).min()
    }

    pub(super) fn reservation_deadline(&self, key: AppKey) -> Option<Time> {
        let app = &self.apps[key];
        let least = if self.claimants.contains(&key) { CLAIM_TIMEOUT_MIN } else { Duration::ZERO };
        Some(app.wait.reserved_at? + app.scheduling.reservation_timeout.max(least))
    }

    /// Sets the application's timer to the first of its deadlines.
    pub(super) fn arm(&mut self, now: Time, key: AppKey) {
        let deadline = self.reservation_deadline(key);
        let app = &mut self.apps[key];
        // These two stay set once they have passed, so they count only if they have yet to fire.
        let armed = |time: &Time| *time > now || app.wake_at.is_some_and(|wake| wake <= *time);
        let lasting = [hopeless_at(app), app.wait.preempt_at].into_iter().flatten().filter(armed);
        let wake_at = lasting.chain(deadline).chain(app.wait.resting_until).min();
        if let Some(earlier) = std::mem::replace(&mut app.wake_at, wake_at) {
            self.timers.remove(&(earlier, key));
        }
        self.timers.extend(wake_at.map(|time| (time, key)));
    }

    pub(super) fn handle_timeouts(&mut self, now: Time) {
        let due: Vec<_> = self.timers.range(..=(now, AppKey::MAX)).copied().collect();
        for (time, key) in due {
            self.timers.remove(&(time, key));
            self.apps[key].wake_at = None;
            self.wake(now, key);
            self.arm(now, key);
        }
        self.enforce_quotas(now);
    }

    fn has_run_out(&self, now: Time, key: AppKey) -> bool {
        self.reservation_deadline(key).is_some_and(|deadline| deadline <= now)
    }

    fn wake(&mut self, now: Time, key: AppKey) {
        self.apps[key].wait.resting_until.take_if(|until| *until <= now);
        self.apps[key].requests.iter().for_each(|request| self.lines.freshen(request.line));
        let Some(request) = self.foremost(key) else { return };
        let (possible, run_out) = (self.is_possible(request), self.has_run_out(now, key));
        let fits = run_out && self.assess(now, request, &mut <_>::default()).is_ok();
        if !possible {
            self.expire_if_hopeless(now, key);
        }
        if !self.has_run_out(now, key) {
            return;
        }
        if fits {
            // Capacity that is freed at the very deadline still counts.
            self.apps[key].wait.reserved_at = None;
            self.loosened = true;
        } else if is_hard_gang(&self.apps[key]) {
            self.time_out(now, key);
        } else {
            let app = &mut self.apps[key];
            let reserved_at = app.wait.reserved_at.take();
            if self.reservations.contains_key(&key) {
                let rest = app.scheduling.reservation_timeout.clamp(REST_MIN, REST_MAX);
                (app.wait.resting_until, app.wait.first_since) = (Some(now + rest), None);
                app.wait.outlasted_from = reserved_at;
                self.give_up(key);
            }
        }
    }

    /// Times out a hard gang that cannot fit at all, once its deadline has passed.
    pub(super) fn expire_if_hopeless(&mut self, now: Time, key: AppKey) {
        if hopeless_at(&self.apps[key]).is_some_and(|deadline| deadline <= now) {
            self.time_out(now, key);
        }
    }

    fn time_out(&mut self, now: Time, key: AppKey) {
        let cause = self.wait(now, key).map(|wait| format!(": {}", wait.cause)).unwrap_or_default();
        let app = &mut self.apps[key];
        let timeout = Span(app.scheduling.reservation_timeout);
        let why = format!("the gang was not placed within {timeout}{cause}");
        self.decisions.push_back(Decision::TimedOut(app.id.clone(), why));
        app.tasks.iter_mut().for_each(|task| task.asks.clear());
        self.refresh(now, key);
    }
}
