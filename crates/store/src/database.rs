//! Jobs, attempts and incidents in SQLite. Each job has one writer.

use std::collections::BTreeMap;
use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use remuster_core::Job;
use remuster_core::health::{Ledger, Subject};
use remuster_core::record::{Attempt, Incident, Phase, Summary};
use rusqlite::{
    Connection, ErrorCode, OpenFlags, Params, Transaction, TransactionBehavior, params,
};
use serde::de::DeserializeOwned;

use crate::{Home, host_name, log};

/// `MIGRATIONS[n]` takes the format from version `n` to `n + 1`.
const MIGRATIONS: [&str; 1] = [include_str!("schema-1.sql")];
/// Many launchers may start at once on one home, over a slow network.
const BUSY_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{0}")]
    Io(#[from] std::io::Error),
    #[error("{0}")]
    Sqlite(#[from] rusqlite::Error),
    #[error("a record is damaged: {0}")]
    Record(#[from] serde_json::Error),
    #[error("its format is version {0}, and this remuster reads up to version {known}", known = MIGRATIONS.len())]
    TooNew(u32),
    #[error("a job named `{0}` is still running")]
    NameTaken(String),
}

type Result<T> = std::result::Result<T, StoreError>;

/// Records that are waiting to be written, by their numbers.
#[derive(Default)]
pub struct Changes {
    pub attempts: BTreeMap<u32, Attempt>,
    pub incidents: BTreeMap<u32, Incident>,
}

pub struct Listed {
    pub summary: Summary,
    /// The job's logs were deleted to keep the home within its limit.
    pub logs_pruned: bool,
}

pub struct History {
    pub summary: Summary,
    pub attempts: Vec<Attempt>,
    pub incidents: Vec<Incident>,
}

pub struct Database {
    connection: Connection,
    home: Home,
}

impl Database {
    /// Opens the database to write, creating and migrating it as needed.
    pub fn open(home: &Home) -> Result<Database> {
        home.create()?;
        // Only if absent: closing a second descriptor would drop this process's locks on it.
        if !home.database().exists() {
            OpenOptions::new().append(true).create(true).mode(0o600).open(home.database())?;
        }
        let mut database = Database::connect_with_journal(home)?;
        database.migrate()?;
        Ok(database)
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
        // Records are written once and rarely read, so a larger cache would only grow with the job.
        connection.pragma_update(None, "cache_size", 16)?;
        version(&connection)?;
        Ok(Database { connection, home: home.clone() })
    }

    /// WAL needs memory that all users share, so it would corrupt a home that spans hosts.
    fn connect_with_journal(home: &Home) -> Result<Database> {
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
                Err(error)
                    if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy)
                        && started.elapsed() < BUSY_TIMEOUT =>
                {
                    drop(database)
                }
                Err(error) => return Err(error.into()),
            }
            // Unequal pauses keep launchers that started together from colliding again.
            std::thread::sleep(Duration::from_millis(
                1 + u64::from(started.elapsed().subsec_micros() % 20),
            ));
        }
    }

    fn migrate(&mut self) -> Result<()> {
        if version(&self.connection)? < MIGRATIONS.len() {
            let transaction =
                self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            for migration in &MIGRATIONS[version(&transaction)?..] {
                transaction.execute_batch(migration)?;
            }
            transaction.pragma_update(None, "user_version", MIGRATIONS.len() as u32)?;
            transaction.commit()?;
        }
        Ok(())
    }

    /// Sets how long a write waits for another writer.
    pub fn set_patience(&self, timeout: Duration) -> Result<()> {
        Ok(self.connection.busy_timeout(timeout)?)
    }

    /// Adds a job, unless a live one has its name.
    pub fn submit(&mut self, job: &Job) -> Result<()> {
        let summary = job.summary();
        let transaction =
            Transaction::new_unchecked(&self.connection, TransactionBehavior::Immediate)?;
        let namesakes = self.listed("WHERE name = ?1 AND state IS NOT NULL", [&summary.name])?;
        if namesakes.iter().any(|other| !other.summary.phase.has_ended()) {
            return Err(StoreError::NameTaken(summary.name));
        }
        transaction.execute(
            "INSERT INTO jobs (uid, name, host, summary, state) VALUES (?1, ?2, ?3, ?4, ?5)",
            params![
                summary.uid,
                summary.name,
                host_name(),
                serde_json::to_string(&summary)?,
                serde_json::to_string(job)?
            ],
        )?;
        Ok(transaction.commit()?)
    }

    /// Writes a job, its changed records and the ledger's changes, all or nothing.
    pub fn save(&mut self, job: &Job, changes: &Changes, ledger: &Ledger) -> Result<()> {
        let transaction =
            self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        transaction
            .prepare_cached("UPDATE jobs SET summary = ?2, state = ?3 WHERE uid = ?1")?
            .execute(params![
                job.uid(),
                serde_json::to_string(&job.summary())?,
                serde_json::to_string(job)?
            ])?;
        for (attempt, record) in &changes.attempts {
            transaction
                .prepare_cached("REPLACE INTO attempts VALUES (?1, ?2, ?3)")?
                .execute(params![job.uid(), attempt, serde_json::to_string(record)?])?;
        }
        for (number, record) in &changes.incidents {
            transaction
                .prepare_cached("REPLACE INTO incidents VALUES (?1, ?2, ?3)")?
                .execute(params![job.uid(), number, serde_json::to_string(record)?])?;
        }
        write_ledger(&transaction, ledger)?;
        Ok(transaction.commit()?)
    }

    /// Lists a job whose controller used another home, so that this node's logs can be read.
    pub fn adopt(&mut self, summary: &Summary) -> Result<()> {
        let values = params![summary.uid, summary.name, serde_json::to_string(summary)?];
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
        let transaction =
            self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        write_ledger(&transaction, ledger)?;
        Ok(transaction.commit()?)
    }

    /// Changes whenever another process has written.
    pub fn revision(&self) -> Result<i64> {
        Ok(self.connection.pragma_query_value(None, "data_version", |row| row.get(0))?)
    }

    /// The state from which a controller resumes a job.
    pub fn load(&self, uid: &str) -> Result<Option<Job>> {
        Ok(self.records("SELECT state FROM jobs WHERE uid = ?1 AND state IS NOT NULL", uid)?.pop())
    }

    /// Drops what only a controller needs of an ended job, then deletes the logs of the oldest
    /// ended jobs until the rest fit in `log_bytes_max`. This job's own logs always stay.
    pub fn retire(&mut self, uid: &str, log_bytes_max: u64) -> Result<()> {
        let signed = |bytes: u64| i64::try_from(bytes).unwrap_or(i64::MAX);
        let log_bytes = signed(log::size(&self.home.logs(uid)));
        self.connection.execute(
            "UPDATE jobs SET state = NULL, log_bytes = ?2 WHERE uid = ?1",
            params![uid, log_bytes],
        )?;
        let surplus: Vec<String> = self
            .connection
            .prepare(
                "SELECT uid FROM (SELECT uid, sum(log_bytes) OVER (ORDER BY uid = ?1 DESC, id DESC) AS total
                                  FROM jobs WHERE log_bytes > 0)
                 WHERE total > ?2 AND uid != ?1",
            )?
            .query_map(params![uid, signed(log_bytes_max)], |row| row.get(0))?
            .collect::<rusqlite::Result<_>>()?;
        for uid in surplus {
            let logs = self.home.logs(&uid);
            if std::fs::remove_dir_all(&logs).is_ok() || !logs.exists() {
                self.connection.execute(
                    "UPDATE jobs SET log_bytes = 0, logs_pruned = 1 WHERE uid = ?1",
                    [uid],
                )?;
            }
        }
        Ok(())
    }

    /// All jobs, the newest first.
    pub fn jobs(&self) -> Result<Vec<Listed>> {
        self.listed("ORDER BY id DESC", [])
    }

    pub fn latest(&self) -> Result<Option<Listed>> {
        Ok(self.listed("ORDER BY id DESC LIMIT 1", [])?.pop())
    }

    /// The newest job with this name, or else this start of a UID, or else this script's default
    /// name.
    pub fn find(&self, key: &str) -> Result<Option<Listed>> {
        let clause = "WHERE name = ?1 OR (length(?1) >= 6 AND substr(uid, 1, length(?1)) = ?1)
                         OR name = ?1 || '-' || substr(uid, 1, 6)
                      ORDER BY name = ?1 DESC, id DESC LIMIT 1";
        Ok(self.listed(clause, [key])?.pop())
    }

    /// A job and its records, as they all were at one moment.
    pub fn history(&self, uid: &str) -> Result<History> {
        let snapshot = self.connection.unchecked_transaction()?;
        let (summary, host): (String, String) =
            snapshot.query_row("SELECT summary, host FROM jobs WHERE uid = ?1", [uid], |row| {
                Ok((row.get(0)?, row.get(1)?))
            })?;
        let attempts =
            self.records("SELECT record FROM attempts WHERE job = ?1 ORDER BY attempt", uid)?;
        let incidents =
            self.records("SELECT record FROM incidents WHERE job = ?1 ORDER BY number", uid)?;
        drop(snapshot);
        Ok(History {
            summary: self.truth(serde_json::from_str(&summary)?, &host)?,
            attempts,
            incidents,
        })
    }

    /// Whether nothing more will be written to a job's logs.
    pub fn is_over(&self, uid: &str) -> Result<bool> {
        let query = "SELECT state IS NULL, host FROM jobs WHERE uid = ?1";
        let (retired, host): (bool, String) =
            self.connection.query_row(query, [uid], |row| Ok((row.get(0)?, row.get(1)?)))?;
        Ok(retired || self.home.is_orphaned(uid, &host))
    }

    fn records<T: DeserializeOwned>(&self, query: &str, uid: &str) -> Result<Vec<T>> {
        let mut statement = self.connection.prepare(query)?;
        let rows = statement.query_map([uid], |row| row.get::<_, String>(0))?;
        rows.map(|json| Ok(serde_json::from_str(&json?)?)).collect()
    }

    fn listed(&self, clause: &str, values: impl Params) -> Result<Vec<Listed>> {
        let mut statement = self
            .connection
            .prepare(&format!("SELECT summary, host, logs_pruned FROM jobs {clause}"))?;
        let rows =
            statement.query_map(values, |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)))?;
        let rows: Vec<(String, String, bool)> = rows.collect::<rusqlite::Result<_>>()?;
        rows.into_iter()
            .map(|(json, host, logs_pruned)| {
                Ok(Listed {
                    summary: self.truth(serde_json::from_str(&json)?, &host)?,
                    logs_pruned,
                })
            })
            .collect()
    }

    /// A job whose processes were all killed at once could not record its own end.
    fn truth(&self, summary: Summary, host: &str) -> Result<Summary> {
        if summary.phase.has_ended() || !self.home.is_orphaned(&summary.uid, host) {
            return Ok(summary);
        }
        // It may have ended properly just after it was read.
        let again =
            self.records::<Summary>("SELECT summary FROM jobs WHERE uid = ?1", &summary.uid)?.pop();
        let reason =
            Some("remuster's own processes ended before they could record a result".into());
        Ok(again.filter(|again| again.phase.has_ended()).unwrap_or(Summary {
            phase: Phase::Aborted,
            reason,
            ..summary
        }))
    }
}

fn write_ledger(transaction: &Transaction<'_>, ledger: &Ledger) -> Result<()> {
    for (subject, health) in ledger.changes() {
        // Merely meeting a node must not erase what another process has just learned of it.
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

fn version(connection: &Connection) -> Result<usize> {
    let version: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if version as usize > MIGRATIONS.len() {
        Err(StoreError::TooNew(version))
    } else {
        Ok(version as usize)
    }
}
