//! The *awake* clock, which stands still while the job is suspended so that such time never counts as a hang.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The agent reads its clock every tick. A longer gap means that it and its ranks were stopped, as by
/// `scontrol suspend`, or starved of CPU.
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
    /// Converts a monotonic timestamp to awake time. The result is no earlier than `floor`.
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
