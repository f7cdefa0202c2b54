//! The time that a driver gives the core.

use remuster_core::Time;
pub use remuster_store::wall_clock;
use tokio::time::Instant;

/// Wall time at the start, advanced by the monotonic clock, so that setting the date fires no timer.
pub(crate) struct Clock(Instant, Time);

impl Clock {
    pub fn start() -> Clock {
        Clock(Instant::now(), wall_clock())
    }

    pub fn now(&self) -> Time {
        self.1 + self.0.elapsed()
    }
}
