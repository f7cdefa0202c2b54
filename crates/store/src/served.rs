//! What only a server keeps in the database: cancellations that wait for it, and its tokens.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use remuster_core::Time;
use remuster_core::model::id::Uid;
use rusqlite::{OptionalExtension, params};
use serde::{Deserialize, Serialize};

use crate::database::{Database, Result};

/// The user that a token authenticates.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Principal {
    pub user: String,
    pub groups: Vec<String>,
    /// Whether the user may act on any job, and read its logs.
    pub admin: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Token {
    /// The first characters of the token's hash.
    pub id: String,
    #[serde(flatten)]
    pub principal: Principal,
    pub created_at_ms: Time,
}

impl Database {
    fn cancellations_directory(&self) -> PathBuf {
        self.home.path().join("cancelled")
    }

    /// Asks the server to cancel a job. The request is a file, since a frozen server may have the database
    /// locked.
    pub fn leave_cancellation(&self, uid: &Uid, user: &str) -> io::Result<()> {
        fs::create_dir_all(self.cancellations_directory())?;
        let mut file = fs::File::create(self.cancellations_directory().join(uid))?;
        // On a full disk, the file's name is enough.
        let _ = file.write_all(user.as_bytes());
        Ok(())
    }

    /// The pending cancellations: the UID of each job, and the user who cancelled it.
    pub fn cancellations(&self) -> Vec<(Uid, String)> {
        let files = fs::read_dir(self.cancellations_directory()).into_iter().flatten().flatten();
        let read = |file: fs::DirEntry| {
            let user = fs::read_to_string(file.path()).ok().filter(|user| !user.is_empty());
            Some((
                file.file_name().into_string().ok()?.into(),
                user.unwrap_or("the home's user".into()),
            ))
        };
        files.filter_map(read).collect()
    }

    pub fn drop_cancellation(&self, uid: &Uid) {
        let _ = fs::remove_file(self.cancellations_directory().join(uid));
    }

    pub fn add_token(&mut self, hash: &str, token: &Token) -> Result<()> {
        let values = params![hash, serde_json::to_string(token)?];
        Ok(self.connection.execute("INSERT INTO tokens VALUES (?1, ?2)", values).map(drop)?)
    }

    pub fn token(&self, hash: &str) -> Result<Option<Token>> {
        let mut query =
            self.connection.prepare_cached("SELECT record FROM tokens WHERE hash = ?1")?;
        let record: Option<String> = query.query_row([hash], |row| row.get(0)).optional()?;
        Ok(record.map(|record| serde_json::from_str(&record)).transpose()?)
    }

    pub fn token_hashes(&self) -> Result<Vec<String>> {
        self.texts("SELECT hash FROM tokens", [])
    }

    pub fn tokens(&self) -> Result<Vec<Token>> {
        self.records("SELECT record FROM tokens ORDER BY record ->> 'created_at_ms'", [])
    }

    /// Deletes the token with this id, and returns whether there was one.
    pub fn revoke_token(&mut self, id: &str) -> Result<bool> {
        Ok(self.connection.execute("DELETE FROM tokens WHERE record ->> 'id' = ?1", [id])? > 0)
    }
}
