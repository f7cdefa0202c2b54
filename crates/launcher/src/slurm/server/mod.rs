//! The engine of a server whose jobs run on Slurm.
//!
//! ```text
//! HTTP API --> Handle --> Handler --new jobs--> Dispatchers --> Slurm
//!                          `------ database, stop files ------'
//! ```
//!
//! The handler has a thread of its own, so that a slow slurmctld delays no answer.

mod handler;

use std::collections::BTreeMap;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

pub use handler::Handler;
use remuster_controller::server::Mode;
use remuster_core::model::id::Uid;
use remuster_store::wall_clock;
use remuster_store::{Database, StoreError};

use remuster_slurm::dispatch::{Dispatcher, Poller};

const STEP_EVERY: Duration = Duration::from_millis(200);
const EXPIRE_EVERY: Duration = Duration::from_secs(5);

/// The dispatchers' state that the handler reads.
#[derive(Default)]
struct Board {
    /// Why each waiting job is waiting.
    waiting: BTreeMap<Uid, String>,
    store_error: Option<String>,
}

struct Dispatchers {
    all: Vec<Dispatcher>,
    database: Database,
    poller: Poller,
    board: Arc<Mutex<Board>>,
    mode: Mode,
}

impl Dispatchers {
    /// Steps the dispatchers until the handler is dropped.
    fn run(mut self, arrivals: &mpsc::Receiver<Dispatcher>) {
        let mut expired_at = Instant::now();
        loop {
            match arrivals.recv_timeout(STEP_EVERY) {
                Ok(first) => self.all.extend([first].into_iter().chain(arrivals.try_iter())),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            let mut store_error = self.step().err().map(|error| error.to_string());
            if expired_at.elapsed() > EXPIRE_EVERY {
                expired_at = Instant::now();
                store_error =
                    store_error.or(self.database.expire(wall_clock()).err().map(|e| e.to_string()));
            }
            let waiting = self
                .all
                .iter()
                .filter_map(|own| Some((own.uid().to_owned(), own.waiting()?.to_owned())));
            let mut board = self.board.lock().unwrap_or_else(PoisonError::into_inner);
            if let (None, Some(error)) = (&board.store_error, &store_error) {
                (self.mode.log)(&format!("WARNING: the home cannot be written: {error}"));
            }
            *board = Board { waiting: waiting.collect(), store_error };
        }
    }

    /// Steps each dispatcher once. One job's error holds up no other.
    fn step(&mut self) -> Result<(), StoreError> {
        let (owed, others): (Vec<_>, Vec<_>) =
            self.all.iter_mut().partition(|job| job.dispatch().is_owed());
        let (yields, mut result) = (!owed.is_empty(), Ok(()));
        // The other jobs go on hold before a failed allocation is released, so that they do not take its
        // nodes.
        let turns = others
            .into_iter()
            .map(|own| (own, yields))
            .chain(owed.into_iter().map(|own| (own, false)));
        for (dispatcher, yields) in turns {
            result = result.and(dispatcher.step(&mut self.database, &mut self.poller, yields));
        }
        for ended in self.all.extract_if(.., |job| job.dispatch().is_concluded()) {
            result = result.and(self.database.prune_logs(ended.uid(), self.mode.log_bytes_max));
        }
        result
    }
}
