//! Jobs, attempts and incidents in SQLite. Each job has one writer.

mod error;
mod recorded;
mod repair;
pub(crate) mod secrets;

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use remuster_core::Job;
use remuster_core::health::{Ledger, Subject};
use remuster_core::model::id::Uid;
use remuster_core::model::placement::ReplicaId;
use remuster_core::model::record::Summary;
use remuster_core::{LaunchedJob, Time};
use rusqlite::{
    Connection, OpenFlags, OptionalExtension, Params, Transaction, TransactionBehavior, params,
};
use serde::de::DeserializeOwned;

pub use self::error::StoreError;
use self::error::is_busy;
pub use self::recorded::{Changes, Recorded};
pub use self::secrets::ENVIRONMENT_SECRETS;
use crate::state::{Migrated, Versioned};
use crate::terms::Terms;
use crate::{Home, host_name, log};

/// `MIGRATIONS[n]` takes the format from version `n` to `n + 1`.
const MIGRATIONS: [&str; 3] =
    [include_str!("schema-1.sql"), include_str!("schema-2.sql"), include_str!("schema-3.sql")];
/// Many launchers may start at once on one home, over a slow network.
const BUSY_TIMEOUT: Duration = Duration::from_secs(20);
/// How long to wait for read-only commands to close the database. A job keeps it open until it ends.
const SHARE_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) type Result<T> = std::result::Result<T, StoreError>;

pub struct Database {
    pub(crate) connection: Connection,
    pub(crate) home: Home,
    shared: bool,
    /// The term without which this process may not write.
    term: Option<(Terms, u32)>,
    /// An SQL condition for the jobs that may be found.
    pub(crate) scope: String,
}

impl Database {
    /// Opens the database to write, creating and migrating it as needed.
    pub fn open(home: &Home) -> Result<Database> {
        home.create()?;
        // Create the file only if it is absent: closing a second descriptor would drop this process's locks
        // on it.
        if !home.database().exists() {
            OpenOptions::new().append(true).create(true).mode(0o600).open(home.database())?;
        }
        let mut database = Database::connect_with_journal(home, BUSY_TIMEOUT)?;
        database.migrate()?;
        Ok(database)
    }

    /// Prepares a home for use by other hosts. This host may export it, and so see only a local disk.
    pub fn share(home: &Home) -> Result<()> {
        home.create()?;
        if home.is_shared() {
            return Ok(());
        }
        home.mark_shared();
        match home.database().exists().then(|| Database::connect_with_journal(home, SHARE_TIMEOUT))
        {
            Some(Err(StoreError::Sqlite(error))) if is_busy(&error) => {
                // While the database still uses WAL, the marker would lock out every process that needs it.
                home.unmark_shared();
                Err(StoreError::Unshared)
            }
            connected => connected.transpose().map(drop),
        }
    }

    /// Opens the database to read, if the home has one.
    pub fn open_existing(home: &Home) -> Result<Option<Database>> {
        if !home.database().try_exists()? {
            return Ok(None);
        }
        let mut database = Database::connect(home)?;
        if version(&database.connection)? == 0 {
            return Ok(None);
        }
        database.migrate()?;
        Ok(Some(database))
    }

    fn connect(home: &Home) -> Result<Database> {
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(home.database(), flags)?;
        connection.busy_timeout(BUSY_TIMEOUT)?;
        // Earlier versions kept job files' secrets here, which must not stay in free space.
        connection.pragma_update(None, "secure_delete", true)?;
        version(&connection)?;
        Ok(Database {
            connection,
            home: home.clone(),
            shared: home.is_shared(),
            term: None,
            scope: "true".into(),
        })
    }

    /// Connects with the right journal mode. WAL needs shared memory, so it would corrupt a home that spans
    /// hosts.
    fn connect_with_journal(home: &Home, patience: Duration) -> Result<Database> {
        let (journal, synchronous) =
            if home.is_shared() { ("delete", "full") } else { ("wal", "normal") };
        let started = Instant::now();
        loop {
            let database = Database::connect(home)?;
            match database.connection.pragma_update(None, "journal_mode", journal) {
                Ok(()) => {
                    return Ok(database
                        .connection
                        .pragma_update(None, "synchronous", synchronous)
                        .map(|()| database)?);
                }
                // A change of journal needs the file to itself, and does not wait for that.
                Err(error) if is_busy(&error) && started.elapsed() < patience => drop(database),
                Err(error) => return Err(error.into()),
            }
            // Unequal pauses keep launchers that started together from colliding again.
            std::thread::sleep(Duration::from_millis(
                1 + u64::from(started.elapsed().subsec_micros() % 20),
            ));
        }
    }

    fn migrate(&mut self) -> Result<()> {
        if version(&self.connection)? == MIGRATIONS.len()
            || (applied(&self.connection)? == MIGRATIONS.len() && self.has_earlier_users()?)
        {
            return Ok(());
        }
        let transaction = self.begin()?;
        let (before, was_format_1) = (applied(&transaction)?, version(&transaction)? == 1);
        MIGRATIONS[before..].iter().try_for_each(|step| transaction.execute_batch(step))?;
        let is_done = before == 0 || !self.has_earlier_users()?;
        if is_done {
            transaction.pragma_update(None, "user_version", MIGRATIONS.len() as u32)?;
        }
        transaction.commit()?;
        if is_done && was_format_1 {
            // Format 1 left secrets in the file's free space. A full disk must not keep the home shut.
            let _ = self.connection.execute_batch("VACUUM");
        }
        Ok(())
    }

    /// Whether a server or a job of format 1 may still be running. Later formats only add to the tables,
    /// so those can go on for as long as the database keeps their version number.
    fn has_earlier_users(&self) -> Result<bool> {
        let query = "SELECT uid FROM jobs WHERE served IN (0, 3) AND state IS NOT NULL
                     AND CASE WHEN json_valid(state) THEN state ->> 'format' IS NULL END";
        let jobs = self.texts(query, [])?;
        Ok(!jobs.is_empty() || self.home.server_url().is_some())
    }

    /// Sets how long a write waits for another writer.
    pub fn set_patience(&self, timeout: Duration) -> Result<()> {
        Ok(self.connection.busy_timeout(timeout)?)
    }

    pub(crate) fn begin(&self) -> Result<Transaction<'_>> {
        let transaction =
            Transaction::new_unchecked(&self.connection, TransactionBehavior::Immediate)?;
        match &self.term {
            Some((terms, own)) if terms.list()?.term > *own => Err(StoreError::Deposed),
            _ => Ok(transaction),
        }
    }

    /// Makes this host the job's, and refuses every write once there is a later term. The term is checked under
    /// the write lock, so that whatever an earlier holder may still write is there when this returns.
    pub fn enter_term(&mut self, uid: &Uid, term: u32) -> Result<()> {
        self.term = Some((Terms::of(&self.home, uid), term));
        let transaction = self.begin()?;
        let statement = "UPDATE jobs SET host = ?2 WHERE uid = ?1 AND host NOT IN ('', ?2)";
        transaction.execute(statement, [uid.as_str(), &host_name()])?;
        Ok(transaction.commit()?)
    }

    /// Adds each set of jobs atomically, unless a live job has one of its names. What a server adds has
    /// reached the disk when this returns.
    pub fn submit<J: Recorded>(&mut self, sets: &[&[J]], served: bool) -> Result<Vec<Result<()>>> {
        let sync = |level| match served && !self.shared {
            true => self.connection.pragma_update(None, "synchronous", level),
            false => Ok(()),
        };
        sync("full")?;
        let submitted = self.begin().and_then(|transaction| {
            let verdicts =
                sets.iter().map(|set| self.insert(set, served)).collect::<Result<_>>()?;
            Ok(transaction.commit().map(|()| verdicts)?)
        });
        let _ = sync("normal");
        if submitted.is_err() {
            for job in sets.iter().copied().flatten() {
                let _ = secrets::forget(&self.home, &job.summary().uid);
            }
        }
        submitted
    }

    fn insert<J: Recorded>(&self, jobs: &[J], served: bool) -> Result<Result<()>> {
        let summaries: Vec<Summary> = jobs.iter().map(Recorded::summary).collect();
        for (position, job) in summaries.iter().enumerate() {
            let live = self.live_named(&job.name)?.into_iter().map(|other| other.summary);
            let mut others =
                live.chain(summaries[..position].iter().filter(|o| o.name == job.name).cloned());
            if others.any(|other| other.namespace() == job.namespace()) {
                return Ok(Err(StoreError::NameTaken(job.name.clone())));
            }
        }
        let statement = "INSERT INTO jobs (uid, name, host, summary, state, served) VALUES (?1, ?2, ?3, ?4, ?5, ?6)";
        for (job, summary) in jobs.iter().zip(summaries) {
            if served || J::IS_RESUMED {
                secrets::keep(&self.home, &summary.uid, job)?;
            }
            let shown = serde_json::to_string(&summary)?;
            let state = secrets::conceal(&self.home, &summary.uid, job)?;
            let values =
                params![summary.uid.as_str(), summary.name, host_name(), shown, state, served];
            self.connection.prepare_cached(statement)?.execute(values)?;
        }
        Ok(Ok(()))
    }

    /// Stores the secrets that an update is about to give a job, so that its state is saved without them.
    pub fn keep_secrets(&self, uid: &Uid, job: &impl Recorded) -> Result<()> {
        Ok(secrets::keep(&self.home, uid, job)?)
    }

    /// Writes jobs, their changed records and the ledger's changes, all or nothing.
    pub fn save<'a, J: Recorded + 'a>(
        &mut self,
        jobs: impl Iterator<Item = (&'a J, &'a Changes)>,
        ledger: &Ledger,
    ) -> Result<()> {
        let transaction = self.begin()?;
        for (job, changes) in jobs {
            let summary = job.summary();
            let shown = serde_json::to_string(&summary)?;
            let state = secrets::conceal(&self.home, &summary.uid, job)?;
            transaction
                .prepare_cached("UPDATE jobs SET summary = ?2, state = ?3 WHERE uid = ?1")?
                .execute(params![summary.uid.as_str(), shown, state])?;
            write_changes(&transaction, &summary.uid, changes)?;
        }
        write_ledger(&transaction, ledger)?;
        Ok(transaction.commit()?)
    }

    /// Records a job whose controller used another home, so that this node's logs can be read.
    pub fn adopt(&mut self, summary: &Summary) -> Result<()> {
        let values = params![summary.uid.as_str(), summary.name, serde_json::to_string(summary)?];
        self.connection.execute(
            "INSERT OR IGNORE INTO jobs (uid, name, host, summary) VALUES (?1, ?2, '', ?3)",
            values,
        )?;
        Ok(())
    }

    /// Brings `ledger` up to date with what other jobs and people have stored.
    pub fn load_ledger(&self, ledger: &mut Ledger) -> Result<()> {
        let mut statement = self
            .connection
            .prepare_cached("SELECT node, nullif(device, ''), record FROM health")?;
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            ledger.load(
                Subject { node: row.get(0)?, device: row.get(1)? },
                serde_json::from_str(&row.get::<_, String>(2)?)?,
            );
        }
        Ok(())
    }

    pub fn save_ledger(&mut self, ledger: &Ledger) -> Result<()> {
        let transaction = self.begin()?;
        write_ledger(&transaction, ledger)?;
        Ok(transaction.commit()?)
    }

    /// A number that changes whenever another process has written.
    pub fn revision(&self) -> Result<i64> {
        Ok(self.connection.pragma_query_value(None, "data_version", |row| row.get(0))?)
    }

    /// The state from which a controller resumes a job.
    pub fn load(&self, uid: &Uid) -> Result<Option<LaunchedJob>> {
        let query = "SELECT state FROM jobs WHERE uid = ?1 AND state IS NOT NULL";
        let state =
            self.connection.query_row(query, [uid.as_str()], |row| row.get(0)).optional()?;
        state.map(|state| read_state(&self.home, uid, state)).transpose()
    }

    /// The server's jobs that are not over, the oldest first.
    pub fn load_served(&self) -> Result<Vec<Job>> {
        let jobs = self.served_jobs()?;
        // An earlier version has left their secrets in their states, which the next write replaces.
        jobs.iter().try_for_each(|job| secrets::keep(&self.home, job.uid(), job))?;
        Ok(jobs)
    }

    fn served_jobs(&self) -> Result<Vec<Job>> {
        let query = "SELECT uid, state FROM jobs INDEXED BY live_jobs WHERE state IS NOT NULL AND served = 1";
        let mut statement = self.connection.prepare(query)?;
        let jobs = statement.query_and_then([], |row| {
            read_state(&self.home, &row.get::<_, String>(0)?.into(), row.get(1)?)
        })?;
        let mut jobs: Vec<Job> = jobs.collect::<Result<_>>()?;
        jobs.sort_by_cached_key(|job| job.submission().at);
        Ok(jobs)
    }

    /// Drops the stored state and the secrets of ended jobs. Each UID comes with the time at which the job
    /// expires.
    pub fn retire(&mut self, jobs: &[(&Uid, Option<Time>)]) -> Result<()> {
        let transaction = self.begin()?;
        for (uid, expires_at) in jobs {
            // A log that a job resumes from is never pruned.
            let resumes = self.home.task_list(uid).exists();
            let _ = crate::tasks::forget_commands(&self.home.task_list(uid));
            let log_bytes = if resumes { 0 } else { signed(log::size(&self.home.logs(uid))) };
            transaction
                .prepare_cached(
                    "UPDATE jobs SET state = NULL, log_bytes = ?2, expires_at = ?3 WHERE uid = ?1",
                )?
                .execute(params![uid.as_str(), log_bytes, expires_at.map(|at| signed(at.0))])?;
        }
        transaction.commit()?;
        Ok(jobs.iter().try_for_each(|(uid, _)| secrets::forget(&self.home, uid))?)
    }

    /// Deletes the logs of the oldest ended jobs until the rest fit in `bytes_max`. Those of the job
    /// `kept` always stay.
    pub fn prune_logs(&mut self, kept: &str, bytes_max: u64) -> Result<()> {
        let query = "SELECT uid FROM (SELECT uid, sum(log_bytes) OVER (ORDER BY uid = ?1 DESC, id DESC) AS total
                                      FROM jobs WHERE log_bytes > 0)
                     WHERE total > ?2 AND uid != ?1";
        let total = "SELECT total(log_bytes) FROM jobs WHERE log_bytes > 0";
        if self.connection.query_row(total, [], |row| row.get::<_, f64>(0))? <= bytes_max as f64 {
            return Ok(());
        }
        for uid in self.texts(query, params![kept, signed(bytes_max)])?.into_iter().map(Uid::from) {
            let logs = self.home.logs(&uid);
            if std::fs::remove_dir_all(&logs).is_ok() || !logs.exists() {
                let statement = "UPDATE jobs SET log_bytes = 0, logs_pruned = 1 WHERE uid = ?1";
                self.connection.execute(statement, [uid.as_str()])?;
            }
        }
        Ok(())
    }

    pub fn home(&self) -> &Home {
        &self.home
    }

    pub(crate) fn texts(&self, query: &str, values: impl Params) -> Result<Vec<String>> {
        let mut statement = self.connection.prepare_cached(query)?;
        Ok(statement.query_map(values, |row| row.get(0))?.collect::<rusqlite::Result<_>>()?)
    }

    pub(crate) fn records<T: DeserializeOwned>(
        &self,
        query: &str,
        values: impl Params,
    ) -> Result<Vec<T>> {
        let mut statement = self.connection.prepare_cached(query)?;
        let rows = statement.query_map(values, |row| row.get::<_, String>(0))?;
        rows.map(|json| Ok(serde_json::from_str(&json?)?)).collect()
    }
}

fn read_state<J: Migrated>(home: &Home, uid: &Uid, state: String) -> Result<J> {
    let Versioned(job) = serde_json::from_str(&secrets::reveal(home, uid, state)?)?;
    Ok(job)
}

fn signed(number: u64) -> i64 {
    i64::try_from(number).unwrap_or(i64::MAX)
}

pub(crate) fn write_changes(
    transaction: &Transaction<'_>,
    uid: &Uid,
    changes: &Changes,
) -> Result<()> {
    for (attempt, record) in &changes.attempts {
        transaction
            .prepare_cached("REPLACE INTO attempts VALUES (?1, ?2, ?3)")?
            .execute(params![uid.as_str(), attempt, serde_json::to_string(record)?])?;
    }
    for (number, record) in &changes.incidents {
        transaction
            .prepare_cached("REPLACE INTO incidents VALUES (?1, ?2, ?3)")?
            .execute(params![uid.as_str(), number, serde_json::to_string(record)?])?;
    }
    for (ReplicaId { task, index }, pod) in &changes.pods {
        match pod {
            Some(pod) => {
                transaction
                    .prepare_cached("REPLACE INTO pods VALUES (?1, ?2, ?3, ?4)")?
                    .execute(params![uid.as_str(), task, index, serde_json::to_string(pod)?])?
            }
            None => transaction
                .prepare_cached("DELETE FROM pods WHERE (job, task, replica) = (?1, ?2, ?3)")?
                .execute(params![uid.as_str(), task, index])?,
        };
    }
    Ok(())
}

fn write_ledger(transaction: &Transaction<'_>, ledger: &Ledger) -> Result<()> {
    for (subject, health) in ledger.changes() {
        // Seeing a node for the first time must not erase what another process has just learned of it.
        let verb = if health.is_first_sight() { "INSERT OR IGNORE" } else { "REPLACE" };
        let values = params![
            subject.node,
            subject.device.as_deref().unwrap_or(""),
            serde_json::to_string(health)?
        ];
        transaction
            .prepare_cached(&format!("{verb} INTO health VALUES (?1, ?2, ?3)"))?
            .execute(values)?;
    }
    Ok(())
}

/// How many migrations have been applied. That is more than the version while an earlier remuster runs.
fn applied(connection: &Connection) -> Result<usize> {
    match version(connection)? {
        1 | 2 if connection.table_exists(None, "losses")? => Ok(3),
        1 if connection.table_exists(None, "pods")? => Ok(2),
        version => Ok(version),
    }
}

fn version(connection: &Connection) -> Result<usize> {
    let version: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if version as usize > MIGRATIONS.len() {
        Err(StoreError::TooNew(version))
    } else {
        Ok(version as usize)
    }
}
