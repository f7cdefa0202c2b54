//! Why the database cannot be used, and what a user can do about it.

use std::fs::File;

use rusqlite::ErrorCode;

use super::MIGRATIONS;
use crate::is_exhaustion;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{0}")]
    Io(#[from] std::io::Error),
    #[error("{0}")]
    Sqlite(rusqlite::Error),
    #[error("the database is damaged ({0})")]
    Damaged(String),
    #[error("a job or a server is using the database")]
    InUse,
    #[error("its format is version {0}, and this remuster reads up to version {known}", known = MIGRATIONS.len())]
    TooNew(u32),
    #[error("a job named `{0}` is still running")]
    NameTaken(String),
    #[error("jobs in several namespaces are named `{0}`")]
    Ambiguous(String),
    #[error("a job or a server is using it in a way that is safe for one host only")]
    Unshared,
    #[error("another node has taken over the job's controller")]
    Deposed,
}

impl StoreError {
    /// Whether another process has kept the database locked for as long as this one would wait.
    pub fn is_busy(&self) -> bool {
        matches!(self, StoreError::Sqlite(error) if is_busy(error))
    }

    /// What a user can do about the error, if that does not depend on the context.
    pub fn remedy(&self) -> Option<&'static str> {
        match self {
            StoreError::Damaged(_) => Some(
                "stop the home's server if it has one, and run `remuster doctor --repair`, which keeps all that can be read",
            ),
            StoreError::InUse => Some(
                "stop the server, whose jobs go on, or wait for the jobs of `remuster run`; until then, new jobs can use another REMUSTER_HOME",
            ),
            StoreError::Io(error) => is_exhaustion(error)
                .then_some("file descriptors have run out; raise the hard limit, `ulimit -Hn`"),
            _ => None,
        }
    }
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> StoreError {
        use rusqlite::Error::{FromSqlConversionFailure, InvalidColumnType, Utf8Error};
        let is_damage = match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => true,
            // SQLite does not say why it cannot open a file.
            Some(ErrorCode::CannotOpen) => match File::open("/") {
                Err(why) if is_exhaustion(&why) => return why.into(),
                _ => false,
            },
            Some(_) => error.to_string() == "malformed JSON",
            None => {
                matches!(error, FromSqlConversionFailure(..) | InvalidColumnType(..) | Utf8Error(_))
            }
        };
        if is_damage { StoreError::Damaged(error.to_string()) } else { StoreError::Sqlite(error) }
    }
}

impl From<serde_json::Error> for StoreError {
    fn from(error: serde_json::Error) -> StoreError {
        StoreError::Damaged(format!("a record cannot be read: {error}"))
    }
}

pub(super) fn is_busy(error: &rusqlite::Error) -> bool {
    error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy)
}
