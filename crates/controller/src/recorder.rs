//! Writes jobs' records, and holds them back while the store is failing.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use remuster_core::health::Ledger;
use remuster_core::model::id::Uid;
use remuster_core::{Effect, LaunchedJob};
use remuster_store::{Changes, Database, Recorded, StoreError};

/// How long a write waits for the database's lock. Another job's stuck writer delays a recovery this much,
/// once.
const PATIENCE: Duration = Duration::from_secs(1);
/// The last write may wait longer, since it delays nothing and no later write can make up for it.
const PATIENCE_AT_END: Duration = Duration::from_secs(5);
const LEDGER_EVERY: Duration = Duration::from_millis(500);

pub struct Recorder {
    database: Database,
    /// The jobs that have changed since they were last stored, by UID.
    dirty: BTreeMap<Uid, Changes>,
    error: Option<String>,
    /// When the ledger was last looked at, and the store's revision then.
    refreshed: Option<(Instant, Option<i64>)>,
}

impl Recorder {
    pub fn new(database: Database) -> Recorder {
        Recorder { database, dirty: BTreeMap::new(), error: None, refreshed: None }
    }

    /// Queues `effect` for the store if it is a record, and otherwise returns it.
    pub fn note(&mut self, uid: &Uid, effect: Effect) -> Option<Effect> {
        if !effect.is_record() {
            return Some(effect);
        }
        self.dirty.entry(uid.to_owned()).or_default().take(effect);
        None
    }

    /// Why the last write failed, if it did.
    pub fn error(&self) -> Option<&str> {
        self.error.as_deref()
    }

    /// The database, for a write that is not a job's record.
    pub fn database(&mut self) -> &mut Database {
        let _ = self.database.set_patience(self.patience());
        &mut self.database
    }

    fn patience(&self) -> Duration {
        if self.error.is_some() { Duration::ZERO } else { PATIENCE }
    }

    /// Reloads what other jobs and operators have recorded about the health of nodes.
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
    pub fn flush<'a, J: Recorded + 'a>(
        &mut self,
        find: impl Fn(&Uid) -> Option<&'a J>,
        ledger: &mut Ledger,
    ) -> Option<String> {
        match self.save(find, ledger, self.patience()) {
            Ok(()) => self.error.take().map(|_| "the job's history is being recorded again".into()),
            Err(error) => self.error.replace(error.to_string()).is_none().then(|| {
                format!("WARNING: the job's history cannot be recorded ({error}); the job and its recovery go on")
            }),
        }
    }

    /// Writes the final records of an ended job. Returns why that failed, if it did.
    pub fn close(
        mut self,
        job: &LaunchedJob,
        ledger: &mut Ledger,
        log_bytes_max: u64,
    ) -> Option<String> {
        if let Err(error) = self.save(|_| Some(job), ledger, PATIENCE_AT_END) {
            return Some(error.to_string());
        }
        if job.gang().awaits_dispatcher() {
            return None;
        }
        // The history is whole even if this tidying fails.
        let _ = (self.database.set_patience(PATIENCE_AT_END))
            .and_then(|()| self.database.retire(&[(job.uid(), None)]))
            .and_then(|()| self.database.prune_logs(job.uid(), log_bytes_max));
        None
    }

    fn save<'a, J: Recorded + 'a>(
        &mut self,
        find: impl Fn(&Uid) -> Option<&'a J>,
        ledger: &mut Ledger,
        patience: Duration,
    ) -> Result<(), StoreError> {
        if self.dirty.is_empty() && ledger.changes().next().is_none() {
            return Ok(());
        }
        self.database.set_patience(patience)?;
        let jobs = self.dirty.iter().filter_map(|(uid, changes)| Some((find(uid)?, changes)));
        self.database.save(jobs, ledger)?;
        ledger.mark_stored();
        self.dirty.clear();
        Ok(())
    }
}
