//! Finds damage in the database, and makes a new one of all that can still be read.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use remuster_core::Job;
use remuster_core::health::Health;
use remuster_core::model::id::Uid;
use remuster_core::model::record::{Attempt, Incident, Phase, PodSummary, Summary};
use rusqlite::types::Value::{self, Integer, Null, Text};
use rusqlite::{Connection, ErrorCode, Params, params_from_iter};
use rustix::fs::{FlockOperation, fcntl_lock, flock};
use serde::de::DeserializeOwned;

use super::{Database, MIGRATIONS, Result, StoreError, read_state, secrets};
use crate::{Home, Token, wall_clock};

/// The value of the column `served` for a job that the home's own engine runs.
const SERVED_HERE: i64 = 1;
/// The suffixes of the files that SQLite keeps beside the database.
const SUFFIXES: [&str; 3] = ["-wal", "-shm", "-journal"];
/// A damaged tree may have a cycle, so a scan stops at as many rows as could fit in the files.
const ROW_BYTES_MIN: u64 = 8;

pub struct Repair {
    /// The path at which the damaged file is kept.
    pub original: PathBuf,
    pub jobs: u64,
    pub incidents: u64,
    pub tokens: u64,
    /// The names of the jobs that had not ended, and cannot go on.
    pub failed: Vec<String>,
    /// The directories of the jobs of which no record is left.
    pub unrecorded: Vec<PathBuf>,
}

fn is<T: DeserializeOwned>(json: &str) -> bool {
    serde_json::from_str::<T>(json).is_ok()
}

fn create_private(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path)
}

fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

impl Database {
    /// Opens the home's database if it has one, reads every page and every record, and fails if one
    /// is damaged.
    pub fn open_checked(home: &Home) -> Result<Option<Database>> {
        let database = Database::open_existing(home)?;
        // To SQLite, a file that has been cut to nothing is a new database.
        if database.is_none() && home.database().exists() && job_directories(home).next().is_some()
        {
            return Err(StoreError::Damaged("it is empty, although the home has jobs".into()));
        }
        database.iter().try_for_each(Database::check)?;
        Ok(database)
    }

    fn check(&self) -> Result<()> {
        let verdict = self.texts("PRAGMA integrity_check(1)", [])?.concat();
        if verdict != "ok" {
            return Err(StoreError::Damaged(verdict.lines().last().unwrap_or_default().into()));
        }
        self.parse_all::<Summary>("SELECT summary FROM jobs")?;
        self.parse_all::<Attempt>("SELECT record FROM attempts")?;
        self.parse_all::<Incident>("SELECT record FROM incidents")?;
        self.parse_all::<PodSummary>("SELECT record FROM pods")?;
        self.parse_all::<Token>("SELECT record FROM tokens")?;
        self.parse_all::<Health>("SELECT record FROM health")?;
        self.served_jobs().map(drop)
    }

    fn parse_all<T: DeserializeOwned>(&self, query: &str) -> Result<()> {
        let mut statement = self.connection.prepare(query)?;
        let mut rows = statement.query_map([], |row| row.get::<_, String>(0))?;
        rows.try_for_each(|json| Ok(serde_json::from_str::<T>(&json?).map(drop)?))
    }

    /// Replaces the home's database by one with the records that are still whole. This process
    /// must not have it open.
    pub fn repair(home: &Home) -> Result<Repair> {
        let path = home.database();
        let (_server, mut file) = lock_out_others(home)?;
        let (copy, draft) = (beside(&path, ".old"), beside(&path, ".new"));
        let original = beside(&path, &format!(".damaged-{}", wall_clock().0));
        let repair = Salvage::open(&mut file, &path, &copy)
            .and_then(|salvage| rebuild(home, &salvage, &draft, original));
        for suffix in SUFFIXES.into_iter().chain([""]) {
            let _ = fs::remove_file(beside(&copy, suffix));
        }
        let repair = repair.inspect_err(|_| _ = fs::remove_file(&draft))?;
        fs::hard_link(&path, &repair.original)?;
        for suffix in SUFFIXES {
            if beside(&path, suffix).exists() {
                fs::rename(beside(&path, suffix), beside(&repair.original, suffix))?;
            }
        }
        fs::rename(&draft, &path)?;
        crate::files::sync_directory(home.path());
        Ok(repair)
    }
}

/// Fails if another process has the old file open, since it would go on writing to it. Returns the server's
/// claim and the file.
fn lock_out_others(home: &Home) -> Result<(File, File)> {
    let server = home.claim_for_server()?.ok_or(StoreError::InUse)?;
    let file = OpenOptions::new().read(true).write(true).open(home.database())?;
    // With a WAL, each connection holds a lock on the file. Without one, only the jobs' locks tell.
    fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive).map_err(|_| StoreError::InUse)?;
    let is_locked = |path: PathBuf| {
        File::options().write(true).open(path).is_ok_and(|file| {
            flock(&file, FlockOperation::NonBlockingLockExclusive)
                == Err(rustix::io::Errno::WOULDBLOCK)
        })
    };
    let is_live = |job: PathBuf| is_locked(job.join("alive")) || is_locked(job.join("claim"));
    if home.is_shared() && job_directories(home).any(is_live) {
        return Err(StoreError::InUse);
    }
    Ok((server, file))
}

fn job_directories(home: &Home) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(home.path().join("jobs")).into_iter().flatten().flatten().map(|own| own.path())
}

/// Reads what SQLite can still reach of a damaged database.
struct Salvage {
    connection: Connection,
    rows_max: usize,
}

impl Salvage {
    /// Opens a copy of the database, since SQLite may write even to a file that is only read.
    fn open(file: &mut File, path: &Path, copy: &Path) -> Result<Salvage> {
        let mut bytes = io::copy(file, &mut create_private(copy)?)?;
        for suffix in ["-wal", "-journal"].into_iter().filter(|own| beside(path, own).exists()) {
            bytes += fs::copy(beside(path, suffix), beside(copy, suffix))?;
        }
        let connection = Connection::open(copy)?;
        // With this pragma, SQLite also reads a truncated file. Setting it fails if nothing can be read.
        let _ = connection.pragma_update(None, "writable_schema", true);
        Ok(Salvage { connection, rows_max: (bytes / ROW_BYTES_MIN) as usize })
    }

    /// The rows that come before the first damage.
    fn rows(&self, query: &str, values: impl Params) -> Vec<Vec<Value>> {
        let Ok(mut statement) = self.connection.prepare_cached(query) else { return Vec::new() };
        let columns = statement.column_count();
        let rows = statement.query_map(values, |row| (0..columns).map(|at| row.get(at)).collect());
        rows.into_iter().flatten().map_while(|row| row.ok()).take(self.rows_max).collect()
    }

    /// Scans a table from both ends, and looks up each of `keys`, which finds rows that lie between
    /// two damaged pages. `key` is the table's first column. A row may come several times.
    fn table(&self, table: &str, key: &str, keys: &[Value]) -> Vec<Vec<Value>> {
        let mut rows = self.rows(&format!("SELECT * FROM {table} ORDER BY {key}"), []);
        rows.extend(self.rows(&format!("SELECT * FROM {table} ORDER BY {key} DESC"), []));
        let lookup = format!("SELECT * FROM {table} WHERE {key} = ?1");
        rows.extend(keys.iter().flat_map(|key| self.rows(&lookup, [key])));
        rows
    }
}

/// Inserts a row, and returns whether it did. It skips a duplicate, or a row that damage has made unfit for
/// its table.
fn insert(connection: &Connection, table: &str, row: &[Value]) -> Result<bool> {
    let marks = vec!["?"; row.len()].join(", ");
    let statement = format!("INSERT OR IGNORE INTO {table} VALUES ({marks})");
    match connection.prepare_cached(&statement)?.execute(params_from_iter(row)) {
        Err(error) if error.sqlite_error_code() == Some(ErrorCode::ConstraintViolation) => {
            Ok(false)
        }
        inserted => Ok(inserted? > 0),
    }
}

fn rebuild(home: &Home, salvage: &Salvage, draft: &Path, original: PathBuf) -> Result<Repair> {
    create_private(draft)?;
    let mut connection = Connection::open(draft)?;
    let transaction = connection.transaction()?;
    MIGRATIONS.iter().try_for_each(|migration| transaction.execute_batch(migration))?;
    transaction.pragma_update(None, "user_version", MIGRATIONS.len() as u32)?;

    let (mut failed, mut uids) = (Vec::new(), Vec::new());
    let ids = salvage.rows("SELECT id FROM jobs INDEXED BY jobs_by_name", []).concat();
    for mut row in salvage.table("jobs", "id", &ids) {
        let Some(has_failed) = mend_job(home, &mut row) else { continue };
        if insert(&transaction, "jobs", &row)? {
            uids.push(row[1].clone());
            failed.extend(has_failed);
        }
    }
    let tables = [
        ("attempts", "job", &uids[..], is::<Attempt> as fn(&str) -> bool),
        ("incidents", "job", &uids[..], is::<Incident>),
        ("pods", "job", &uids[..], is::<PodSummary>),
        ("tokens", "hash", &[], is::<Token>),
        ("health", "node", &[], is::<Health>),
    ];
    for (table, key, keys, is_whole) in tables {
        for row in salvage.table(table, key, keys) {
            if matches!(row.last(), Some(Text(record)) if is_whole(record)) {
                insert(&transaction, table, &row)?;
            }
        }
    }
    // The costs of deleted jobs have no incident to be worked out from.
    for row in salvage.table("losses", "at", &[]) {
        insert(&transaction, "losses", &row)?;
    }

    let count = |table: &str| {
        transaction.query_row(&format!("SELECT count(*) FROM {table}"), [], |row| row.get(0))
    };
    let is_recorded = |directory: &PathBuf| {
        let uid = directory.file_name().unwrap_or_default().to_string_lossy();
        transaction.query_row("SELECT 1 FROM jobs WHERE uid = ?1", [uid], |_| Ok(())).is_ok()
    };
    let unrecorded: Vec<PathBuf> = job_directories(home).filter(|own| !is_recorded(own)).collect();
    let (jobs, incidents, tokens) = (count("jobs")?, count("incidents")?, count("tokens")?);
    transaction.commit()?;
    for directory in &unrecorded {
        secrets::forget(
            home,
            &directory.file_name().unwrap_or_default().to_string_lossy().as_ref().into(),
        )?;
    }
    Ok(Repair { original, jobs, incidents, tokens, failed, unrecorded })
}

/// Prepares a row of `jobs` for insertion, or returns `None` if it is unusable. The inner value is the job's
/// name if it had not ended and cannot go on.
fn mend_job(home: &Home, row: &mut [Value]) -> Option<Option<String>> {
    let [Integer(_), Text(uid), _, _, Text(shown), state, Integer(served), ..] = row else {
        return None;
    };
    let uid = &Uid::from(uid.as_str());
    let stored = serde_json::from_str::<Summary>(shown).ok();
    let (Text(json), SERVED_HERE) = (&*state, *served) else { return stored.map(|_| None) };
    if let Ok(job) = read_state::<Job>(home, uid, json.clone()) {
        *shown = serde_json::to_string(&job.summary()).ok()?;
        return Some(None);
    }
    let reason = Some("its record was damaged, so it could not go on".into());
    let summary =
        Summary { phase: Phase::Failed, reason, ended_at_ms: Some(wall_clock()), ..stored? };
    (*shown, *state) = (serde_json::to_string(&summary).ok()?, Null);
    let _ = secrets::forget(home, uid);
    Some(Some(summary.name))
}
