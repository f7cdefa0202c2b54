//! Tells an instance that fails from requests that do, by comparing it with its peers.
//!
//! Everything is counted by route, so that answers on a cheap one do not count for the others. An instance that
//! fails a few requests in a row is *shunned* on that route, and gets only a *trial* now and then. A failed trial is
//! a *strike* if its peers have succeeded meanwhile. Where all instances are shunned, none is.

use std::cell::Cell;
use std::time::Duration;

use hyper::{Method, StatusCode};
use tokio::time::Instant;

/// Routes share this many records, so that paths with ids in them take no more memory.
pub const ROUTES: usize = 64;
const FAILURES_TO_SHUN: u32 = 3;
const STRIKES_TO_BE_UNREADY: u32 = 2;
/// With one request in ten bad, a sound instance gets this many in one of 10 million tries.
const STRIKES_TO_FAIL: u32 = 4;
const SUCCESSES_PER_FAILURE_MIN: u64 = 10;
const TRIAL_EVERY_MIN: Duration = Duration::from_millis(500);
const TRIAL_EVERY_MAX: Duration = Duration::from_secs(8);
/// Strikes count for this long after the last, since the route that could clear them may get no more requests.
const STRIKES_LAST: Duration = Duration::from_secs(30);
const HALT_LASTS: Duration = Duration::from_secs(600);

/// A request's method and path, as a position among an instance's records.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Route(pub usize);

impl Route {
    pub fn of(method: &Method, path: &str) -> Route {
        let hash =
            path.bytes().fold(0usize, |hash, byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
        // The modulus is prime, so that every byte counts.
        Route(hash % 31 + if method.is_safe() { 0 } else { ROUTES / 2 })
    }

    /// Whether the route only reads. A stream on it may have nothing to say for hours.
    pub fn is_safe(self) -> bool {
        self.0 < ROUTES / 2
    }

    pub fn all() -> impl Iterator<Item = Route> {
        (0..ROUTES).map(Route)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Success,
    Failure,
    /// The request was turned down, which says nothing of the instance.
    Neutral,
}

impl Outcome {
    pub fn of(status: StatusCode) -> Outcome {
        match status.as_u16() {
            ..400 => Outcome::Success,
            400..=499 | 501 | 505 => Outcome::Neutral,
            _ => Outcome::Failure,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    #[default]
    Sound,
    Unready,
    Failing,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    successes: u64,
    failures: u64,
}

/// What all of a stage's instances have done on one route.
#[derive(Default)]
pub struct Totals {
    counts: Cell<Counts>,
    pub asked: Cell<u64>,
    pub progress: Cell<u64>,
    /// The highest load at which an instance has taken a connection while it worked on this route.
    pub accepts_at_load: Cell<u32>,
}

/// What one instance has done on one route.
#[derive(Default)]
pub struct Record {
    pub load: Cell<u32>,
    /// The requests that it has been sent, less those that it has failed or turned down.
    pub asked: Cell<u64>,
    /// Counts the parts of successful replies that carry something.
    pub progress: Cell<u64>,
    streak: Cell<Option<Streak>>,
    /// Whether the instance is of a version that is being rolled out, and has yet to succeed on this route.
    pub is_unproven: Cell<bool>,
}

/// Failures with no success between them.
#[derive(Clone, Copy)]
struct Streak {
    length: u32,
    strikes: u32,
    halts_update: bool,
    since: Instant,
    last_at: Instant,
    /// The next trial is at this time, and once the stage has been asked this many requests.
    trial: (Instant, u64),
    /// The stage's counts at the last trial, plus this instance's failures since then.
    baseline: Counts,
}

impl Streak {
    /// Peers get requests between two trials, so that under light traffic those are not all there is.
    fn with_next_trial(self, totals: &Totals, now: Instant) -> Streak {
        let pause = TRIAL_EVERY_MAX.min(TRIAL_EVERY_MIN * (1 << self.strikes.min(8)));
        Streak { trial: (now + pause, totals.asked.get() + SUCCESSES_PER_FAILURE_MIN + 1), ..self }
    }
}

impl Record {
    pub fn note_success(&self, totals: &Totals) {
        totals.counts.update(|own| Counts { successes: own.successes + 1, ..own });
        self.streak.set(None);
        self.is_unproven.set(false);
    }

    pub fn note_failure(&self, totals: &Totals, now: Instant, is_trial: bool) {
        let counts = totals.counts.get();
        let first = Streak {
            length: 0,
            strikes: 0,
            halts_update: false,
            since: now,
            last_at: now,
            trial: (now, 0),
            baseline: counts,
        };
        let mut streak = self.streak.get().unwrap_or(first);
        let successes = counts.successes - streak.baseline.successes;
        let failures = counts.failures - streak.baseline.failures;
        if is_trial && successes + failures > 0 {
            match failures * SUCCESSES_PER_FAILURE_MIN <= successes {
                true => streak.strikes += 1,
                false => (streak.strikes, streak.since) = (0, now),
            }
            streak.baseline = counts;
        }
        streak.baseline.failures += 1;
        (streak.length, streak.last_at) = (streak.length + 1, now);
        // A new version must not replace the old one while all that is known of it is a failure.
        if self.is_unproven.get() && counts.successes > 0 {
            (streak.length, streak.halts_update) = (streak.length.max(FAILURES_TO_SHUN), true);
        }
        self.streak.set(Some(streak.with_next_trial(totals, now)));
        totals.counts.set(Counts { failures: counts.failures + 1, ..counts });
    }

    pub fn is_shunned(&self) -> bool {
        self.streak.get().is_some_and(|streak| streak.length >= FAILURES_TO_SHUN)
    }

    pub fn is_trial_due(&self, totals: &Totals) -> bool {
        let is_due = |(at, asked)| totals.asked.get() >= asked && at <= Instant::now();
        self.is_shunned() && self.streak.get().is_some_and(|streak| is_due(streak.trial))
    }

    pub fn begin_trial(&self, totals: &Totals) {
        self.streak.update(|own| own.map(|streak| streak.with_next_trial(totals, Instant::now())));
    }

    /// `patience` is for how long the instance must have failed before it is replaced.
    pub fn verdict(&self, now: Instant, patience: Duration) -> Verdict {
        let lasts = |own: &Streak| if own.halts_update { HALT_LASTS } else { STRIKES_LAST };
        match self.streak.get().filter(|streak| now - streak.last_at < lasts(streak)) {
            Some(own) if own.strikes >= STRIKES_TO_FAIL && now - own.since >= patience => {
                Verdict::Failing
            }
            Some(own) if own.halts_update || own.strikes >= STRIKES_TO_BE_UNREADY => {
                Verdict::Unready
            }
            _ => Verdict::Sound,
        }
    }
}

#[test]
fn an_instance_is_judged_only_while_its_peers_succeed() {
    // Between its trials, a peer has these successes and failures.
    let cases = [
        ("peers succeed", 20, 0, 6, Verdict::Failing),
        ("peers succeed, for a short while", 20, 0, 2, Verdict::Unready),
        ("peers fail a rare bad request", 20, 1, 6, Verdict::Failing),
        ("one client's requests fail everywhere", 20, 10, 50, Verdict::Sound),
        ("all fail", 0, 5, 50, Verdict::Sound),
        ("there is no peer", 0, 0, 50, Verdict::Sound),
    ];
    for (name, successes, failures, trials, expected) in cases {
        let (totals, own, peer) = (Totals::default(), Record::default(), Record::default());
        let (mut now, patience) = (Instant::now(), Duration::from_secs(30));
        (0..FAILURES_TO_SHUN).for_each(|_| own.note_failure(&totals, now, false));
        for _ in 0..trials {
            now += TRIAL_EVERY_MAX;
            (0..successes).for_each(|_| peer.note_success(&totals));
            (0..failures).for_each(|_| peer.note_failure(&totals, now, false));
            own.note_failure(&totals, now, true);
        }
        assert_eq!((own.is_shunned(), own.verdict(now, patience)), (true, expected), "{name}");
        assert_eq!(own.verdict(now + STRIKES_LAST, patience), Verdict::Sound, "{name}");
        own.note_success(&totals);
        assert_eq!(
            (own.is_shunned(), own.verdict(now, patience)),
            (false, Verdict::Sound),
            "{name}"
        );
    }
}

#[test]
fn the_cheap_routes_of_known_servers_share_no_record_with_their_work() {
    let work = [
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/embeddings",
        "/v1/responses",
        "/generate",
        "/",
    ];
    for cheap in ["/tokenize", "/detokenize", "/apply-template", "/health", "/ping", "/v1/models"] {
        for path in work {
            assert_ne!(
                Route::of(&Method::POST, cheap),
                Route::of(&Method::POST, path),
                "{cheap} {path}"
            );
            assert_ne!(Route::of(&Method::GET, path), Route::of(&Method::POST, path));
        }
    }
}
