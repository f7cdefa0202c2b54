//! A clock that stands still while the job is suspended, so that such time is never a hang.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The agent reads its clock every tick. After a longer gap, it was stopped along with its ranks,
/// as by `scontrol suspend`, or so starved that they were too.
const GAP_MAX: Duration = Duration::from_millis(500);

/// The system's monotonic clock, which Python's `time.monotonic` also reads.
pub fn monotonic() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub awake: Duration,
    monotonic: Duration,
}

impl Now {
    /// The awake time of something stamped by the monotonic clock, which came after `floor`.
    pub fn place(self, stamp: Duration, floor: Duration) -> Duration {
        self.awake.saturating_sub(self.monotonic.saturating_sub(stamp)).max(floor)
    }

    pub fn since(self, awake: Duration) -> Duration {
        self.awake.saturating_sub(awake)
    }
}

pub struct Clock {
    last: Now,
    pub suspended: bool,
}

impl Clock {
    pub fn new() -> Clock {
        Clock { last: Now { awake: Duration::ZERO, monotonic: monotonic() }, suspended: false }
    }

    pub fn now(&mut self) -> Now {
        let monotonic = monotonic();
        if !self.suspended {
            self.last.awake += (monotonic - self.last.monotonic).min(GAP_MAX);
        }
        self.last.monotonic = monotonic;
        self.last
    }
}
