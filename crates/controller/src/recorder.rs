//! Writes a job's records, and holds them back while the store is failing.

use std::time::Duration;

use remuster_core::Job;
use remuster_core::record::{Attempt, Incident};
use remuster_store::{Changes, Database, StoreError};

/// Another job's stuck writer may delay a recovery by this much, once.
const PATIENCE: Duration = Duration::from_secs(1);
/// Nothing waits for the last write, and nothing comes after to repair it.
const PATIENCE_AT_END: Duration = Duration::from_secs(5);
const HELD_RECORDS_MAX: usize = 1000;

pub struct Recorder {
    database: Database,
    changes: Changes,
    dirty: bool,
    error: Option<String>,
}

impl Recorder {
    pub fn new(database: Database) -> Recorder {
        Recorder { database, changes: Changes::default(), dirty: false, error: None }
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

    /// Writes what is waiting. Returns news for the user when the store fails or recovers.
    pub fn flush(&mut self, job: &Job) -> Option<String> {
        if !self.dirty {
            return None;
        }
        let patience = if self.error.is_some() { Duration::ZERO } else { PATIENCE };
        match self.save(job, patience) {
            Ok(()) => self.error.take().map(|_| "the job's history is being recorded again".into()),
            Err(error) => self.error.replace(error.to_string()).is_none().then(|| {
                format!("WARNING: the job's history cannot be recorded ({error}); the job and its recovery go on")
            }),
        }
    }

    /// Writes the last of an ended job. Returns why that failed, if it did.
    pub fn close(mut self, job: &Job, log_bytes_max: u64) -> Option<String> {
        if self.dirty
            && let Err(error) = self.save(job, PATIENCE_AT_END)
        {
            return Some(error.to_string());
        }
        // The history is whole even if this tidying fails.
        let _ = self.database.retire(job.uid(), log_bytes_max);
        None
    }

    fn save(&mut self, job: &Job, patience: Duration) -> Result<(), StoreError> {
        self.database.set_patience(patience)?;
        self.database.save(job, &self.changes)?;
        (self.changes, self.dirty) = (Changes::default(), false);
        Ok(())
    }
}
