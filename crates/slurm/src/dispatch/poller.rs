//! Reads Slurm's queue, as seldom as it can.

use std::rc::Rc;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use remuster_core::Time;
use remuster_store::wall_clock;

use crate::commands::{Error, Queue};

/// The pause between two reads is a quarter of the time since anything happened, within these bounds.
const PAUSE_MIN: Duration = Duration::from_secs(1);
const PAUSE_MAX: Duration = Duration::from_secs(30);

/// The time for a dispatcher's deadlines, which does not jump when the system's clock is set.
pub(super) fn now() -> Time {
    static START: LazyLock<(Time, Instant)> = LazyLock::new(|| (wall_clock(), Instant::now()));
    START.0 + START.1.elapsed()
}

/// Caches Slurm's queue, so that one read serves all of a process's jobs.
pub struct Poller {
    last: Option<(Time, Result<Rc<Queue>, Error>)>,
    calm_since: Time,
}

impl Default for Poller {
    fn default() -> Poller {
        Poller { last: None, calm_since: now() }
    }
}

impl Poller {
    /// Polls more often again, because something has happened and more is likely to.
    pub(super) fn hurry(&mut self) {
        self.calm_since = now();
    }

    /// The queue, if it has been read after `time`. This reads it again when that is due.
    pub(super) fn since(&mut self, time: Time) -> Option<Result<Rc<Queue>, Error>> {
        let now = now();
        let pause = ((now - self.calm_since) / 4).clamp(PAUSE_MIN, PAUSE_MAX);
        if time < now && self.last.as_ref().is_none_or(|(at, _)| now - *at >= pause) {
            self.last = Some((now, Queue::read().map(Rc::new)));
        }
        self.last.as_ref().filter(|(at, _)| *at > time).map(|(_, queue)| queue.clone())
    }
}
