//! Writes a job's records, and holds them back while the store is failing.

use std::time::{Duration, Instant};

use remuster_core::Job;
use remuster_core::health::Ledger;
use remuster_core::record::{Attempt, Incident};
use remuster_store::{Changes, Database, StoreError};

/// Another job's stuck writer may delay a recovery by this much, once.
const PATIENCE: Duration = Duration::from_secs(1);
/// Nothing waits for the last write, and nothing comes after to repair it.
const PATIENCE_AT_END: Duration = Duration::from_secs(5);
const HELD_RECORDS_MAX: usize = 1000;
const LEDGER_EVERY: Duration = Duration::from_millis(500);

pub struct Recorder {
    database: Database,
    changes: Changes,
    dirty: bool,
    error: Option<String>,
    /// When the ledger was last looked at, and the store's revision then.
    refreshed: Option<(Instant, Option<i64>)>,
}

impl Recorder {
    pub fn new(database: Database) -> Recorder {
        Recorder {
            database,
            changes: Changes::default(),
            dirty: false,
            error: None,
            refreshed: None,
        }
    }

    pub fn note_job(&mut self) {
        self.dirty = true;
    }

    pub fn note_attempt(&mut self, attempt: Attempt) {
        self.dirty = true;
        self.changes.attempts.insert(attempt.attempt, attempt);
        if self.changes.attempts.len() > HELD_RECORDS_MAX {
            self.changes.attempts.pop_first();
        }
    }

    pub fn note_incident(&mut self, incident: Incident) {
        self.dirty = true;
        self.changes.incidents.insert(incident.number, incident);
        if self.changes.incidents.len() > HELD_RECORDS_MAX {
            self.changes.incidents.pop_first();
        }
    }

    /// Takes in what other jobs and people have learned about nodes.
    pub fn refresh(&mut self, ledger: &mut Ledger) {
        if self.refreshed.is_some_and(|(at, _)| at.elapsed() < LEDGER_EVERY) {
            return;
        }
        // Only the first read is worth waiting for. After that, the ledger at hand will do.
        if self.refreshed.is_some() {
            let _ = self.database.set_patience(Duration::ZERO);
        }
        let seen = self.refreshed.and_then(|(_, revision)| revision);
        let revision = self
            .database
            .revision()
            .ok()
            .filter(|&now| Some(now) == seen || self.database.load_ledger(ledger).is_ok());
        self.refreshed = Some((Instant::now(), revision));
    }

    /// Writes what is waiting. Returns news for the user when the store fails or recovers.
    pub fn flush(&mut self, job: &Job, ledger: &mut Ledger) -> Option<String> {
        if !self.dirty {
            return None;
        }
        let patience = if self.error.is_some() { Duration::ZERO } else { PATIENCE };
        match self.save(job, ledger, patience) {
            Ok(()) => self.error.take().map(|_| "the job's history is being recorded again".into()),
            Err(error) => self.error.replace(error.to_string()).is_none().then(|| {
                format!("WARNING: the job's history cannot be recorded ({error}); the job and its recovery go on")
            }),
        }
    }

    /// Writes the last of an ended job. Returns why that failed, if it did.
    pub fn close(mut self, job: &Job, ledger: &mut Ledger, log_bytes_max: u64) -> Option<String> {
        if self.dirty
            && let Err(error) = self.save(job, ledger, PATIENCE_AT_END)
        {
            return Some(error.to_string());
        }
        // The history is whole even if this tidying fails.
        let patient = self.database.set_patience(PATIENCE_AT_END);
        let _ = patient.and_then(|()| self.database.retire(job.uid(), log_bytes_max));
        None
    }

    fn save(
        &mut self,
        job: &Job,
        ledger: &mut Ledger,
        patience: Duration,
    ) -> Result<(), StoreError> {
        self.database.set_patience(patience)?;
        self.database.save(job, &self.changes, ledger)?;
        ledger.mark_stored();
        (self.changes, self.dirty) = (Changes::default(), false);
        Ok(())
    }
}
