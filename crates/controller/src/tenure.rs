//! A controller's hold on its term, by the rules of [`remuster_core::job::succession`].

use std::io::{self, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use remuster_core::job::succession::{beat_every, validity};
use remuster_store::terms::Terms;
use serde::{Deserialize, Serialize};

/// Agents that have not heard a controller for this long have left.
const HOME_TIMEOUT: Duration = Duration::from_secs(600);

/// The term that a launcher has obtained for its controller.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Term {
    pub number: u32,
    /// The lease of the job's nodes.
    pub lease: Duration,
    /// Present until the term's first controller has had time to take over.
    pub predecessor: Option<Predecessor>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Predecessor {
    pub node: String,
    /// Its last heartbeat, and how long that had stood still when this controller was started.
    pub beat: u64,
    pub silent_for: Duration,
}

/// The results of the latest check.
#[derive(Clone, Copy)]
struct Check {
    /// A time before the last heartbeat that was followed by no later term.
    confirmed_at: Option<Instant>,
    complaints: usize,
    is_deposed: bool,
}

/// A thread writes the heartbeat and checks the term for as long as this exists.
pub struct Tenure {
    terms: Terms,
    term: Term,
    began_at: Instant,
    check: Arc<Mutex<Check>>,
}

fn lock(check: &Mutex<Check>) -> MutexGuard<'_, Check> {
    check.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Tenure {
    pub fn begin(terms: Terms, term: Term) -> io::Result<Tenure> {
        let began_at = Instant::now();
        let check = Check { confirmed_at: None, complaints: 0, is_deposed: false };
        let check = Arc::new(Mutex::new(check));
        let (shared, own, number, pause) =
            (Arc::downgrade(&check), terms.clone(), term.number, beat_every(term.lease));
        std::thread::Builder::new().name("tenure".into()).spawn(move || {
            let (mut count, mut was_failing) = (own.last_beat(number).unwrap_or(0), false);
            while let Some(check) = shared.upgrade() {
                let at = Instant::now();
                count += 1;
                // A home that takes no writes must not stop the job. No node can claim a term there either.
                let _ = own.beat(number, count);
                let listing = own.list();
                if let Err(error) = &listing
                    && !was_failing
                {
                    let _ = writeln!(
                        io::stderr(),
                        "remuster: WARNING: the job waits, since its home cannot be read: {error}"
                    );
                }
                was_failing = listing.is_err();
                if let Ok(listing) = listing {
                    let (complaints, is_deposed) = (listing.complaints, listing.term > number);
                    let mut check = lock(&check);
                    *check = match is_deposed {
                        true => Check { is_deposed, ..*check },
                        false => Check { confirmed_at: Some(at), complaints, is_deposed },
                    };
                }
                drop(check);
                std::thread::sleep(pause);
            }
        })?;
        Ok(Tenure { terms, term, began_at, check })
    }

    pub(crate) fn number(&self) -> u32 {
        self.term.number
    }

    /// Waits until no earlier controller can act any more.
    pub async fn await_predecessor(&self) {
        if self.term.predecessor.is_some() {
            tokio::time::sleep_until((self.began_at + validity(self.term.lease)).into()).await;
        }
    }

    /// The node of the controller before this one, and for how long that has renewed no lease.
    pub(crate) fn predecessor(&self) -> Option<(&str, Duration)> {
        let Predecessor { node, beat, silent_for } = self.term.predecessor.as_ref()?;
        let was_silent = self.terms.last_beat(self.term.number - 1).is_ok_and(|last| last == *beat);
        Some((
            node,
            self.began_at.elapsed() + if was_silent { *silent_for } else { Duration::ZERO },
        ))
    }

    /// Waits until this controller may act. Returns false if it never may again, or if the home is out of reach
    /// and the job `is_interrupted`.
    pub(crate) async fn confirm(&self, is_interrupted: impl Fn() -> bool) -> bool {
        let since = Instant::now();
        loop {
            let Check { confirmed_at, is_deposed, .. } = *lock(&self.check);
            if is_deposed || confirmed_at.is_some_and(|at| at.elapsed() < validity(self.term.lease))
            {
                return !is_deposed;
            }
            let patience = if is_interrupted() { validity(self.term.lease) } else { HOME_TIMEOUT };
            if since.elapsed() > patience {
                return false;
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    /// The latest time from which this controller may count a node's lease.
    pub(crate) fn beat_at(&self) -> Instant {
        lock(&self.check).confirmed_at.unwrap_or(self.began_at)
    }

    pub(crate) fn has_standby(&self) -> bool {
        self.terms.has_standby()
    }

    /// How many nodes have said in the home that they cannot reach this controller.
    pub(crate) fn complaints(&self) -> usize {
        lock(&self.check).complaints
    }
}
