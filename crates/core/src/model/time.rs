//! Time as a value that callers pass in.

use std::fmt;
use std::ops::{Add, Sub};
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Milliseconds since the Unix epoch.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub struct Time(pub u64);

/// Whole milliseconds in `span`.
pub fn millis(span: Duration) -> u64 {
    u64::try_from(span.as_millis()).unwrap_or(u64::MAX)
}

impl Add<Duration> for Time {
    type Output = Time;
    fn add(self, span: Duration) -> Time {
        Time(self.0.saturating_add(millis(span)))
    }
}

impl Sub<Duration> for Time {
    type Output = Time;
    fn sub(self, span: Duration) -> Time {
        Time(self.0.saturating_sub(millis(span)))
    }
}

impl Sub for Time {
    type Output = Duration;
    fn sub(self, earlier: Time) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

/// Pauses that double, from the first to the longest.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    pub first: Duration,
    pub longest: Duration,
}

impl Backoff {
    /// The pause after this many failures in a row. It is zero if there have been none.
    pub fn after(self, failures: u32) -> Duration {
        let Some(doublings) = failures.checked_sub(1) else { return Duration::ZERO };
        self.first.saturating_mul(2u32.saturating_pow(doublings)).min(self.longest)
    }

    /// Counts one more failure, and returns its pause.
    pub fn fail(self, failures: &mut u32) -> Duration {
        *failures = failures.saturating_add(1);
        self.after(*failures)
    }
}

/// Displays a span at the precision that a person wants: `212 ms`, `2.1 s`, `3 h 05 min`.
pub struct Span(pub Duration);

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_secs() {
            0 => write!(f, "{} ms", self.0.as_millis()),
            s @ 1..60 => write!(f, "{s}.{} s", self.0.subsec_millis() / 100),
            s @ 60..3600 => write!(f, "{} min {:02} s", s / 60, s % 60),
            s @ 3600..172_800 => write!(f, "{} h {:02} min", s / 3600, s / 60 % 60),
            s => write!(f, "{} d {:02} h", s / 86_400, s / 3600 % 24),
        }
    }
}

#[test]
fn spans_read_naturally() {
    let cases = [
        (212, "212 ms"),
        (59_999, "59.9 s"),
        (61_000, "1 min 01 s"),
        (11_100_000, "3 h 05 min"),
        (270_000_000, "3 d 03 h"),
    ];
    for (ms, text) in cases {
        assert_eq!(Span(Duration::from_millis(ms)).to_string(), text);
    }
}

#[test]
fn pauses_double_up_to_the_longest() {
    let backoff = Backoff { first: Duration::from_millis(250), longest: Duration::from_secs(3) };
    let pauses = [0, 1, 2, 4, 5, u32::MAX].map(|failures| millis(backoff.after(failures)));
    assert_eq!(pauses, [0, 250, 500, 2000, 3000, 3000]);
}
