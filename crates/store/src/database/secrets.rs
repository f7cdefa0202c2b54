//! Keeps a job file's secrets out of the database, where they would outlast the job in free space
//! and in the WAL.
//!
//! A job's stored state has a numbered placeholder for each. A server needs them back to start pods
//! after a restart, and a controller to restart ranks, so they are in a private file until the job is
//! over.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{fs, io};

use remuster_core::model::id::Uid;
use remuster_core::model::secrets::Secrets;

use super::{Recorded, Result, StoreError};
use crate::state::Versioned;
use crate::{Home, read_json, write_json};

/// The secrets in this process's environment. Jobs inherit them, and a shell may have expanded one into a job
/// file or an argument.
pub static ENVIRONMENT_SECRETS: LazyLock<Secrets> = LazyLock::new(|| {
    let mut secrets = Secrets::default();
    for (name, value) in std::env::vars_os() {
        let value = value.to_string_lossy();
        if !(value.starts_with('/') && Path::new(&*value).exists()) {
            secrets.add_variable(&name.to_string_lossy(), &value);
        }
    }
    secrets
});

fn file(home: &Home, uid: &Uid) -> PathBuf {
    home.job(uid).join("secrets")
}

/// The start of a placeholder. A job file's author cannot know the job's UID, so no other text looks like
/// this.
fn placeholder_start(uid: &Uid) -> String {
    format!("<secret of {uid} ")
}

fn placeholder(uid: &Uid, number: usize) -> String {
    format!("{}{number}>", placeholder_start(uid))
}

/// Each secret as it is written within a JSON string, and within JSON that is itself in a string.
fn spellings(job: &impl Recorded) -> Vec<String> {
    let escaped = |text: &str| {
        let quoted = serde_json::Value::from(text).to_string();
        quoted[1..quoted.len() - 1].to_owned()
    };
    let secrets = job.secrets();
    let both = |secret: &String| [escaped(&escaped(secret)), escaped(secret)];
    let mut all: Vec<String> = secrets.values().iter().flat_map(both).collect();
    all.dedup();
    all
}

/// Stores the job's secrets, if it has any, so that [`reveal`] can put them back.
pub fn keep(home: &Home, uid: &Uid, job: &impl Recorded) -> io::Result<()> {
    let mut fresh = spellings(job);
    if fresh.is_empty() {
        return Ok(());
    }
    // An update of a service adds to them. Those that are there keep their numbers.
    let known: Vec<String> = read_json(&file(home, uid))?.unwrap_or_default();
    fresh.retain(|spelling| !known.contains(spelling));
    if fresh.is_empty() { Ok(()) } else { write_json(&file(home, uid), &[known, fresh].concat()) }
}

pub fn forget(home: &Home, uid: &Uid) -> io::Result<()> {
    match fs::remove_file(file(home, uid)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

/// The job's state as JSON, with placeholders.
pub fn conceal(home: &Home, uid: &Uid, job: &impl Recorded) -> Result<String> {
    let (mut state, mut spellings) = (serde_json::to_string(&Versioned(job))?, spellings(job));
    if !spellings.is_empty() {
        // The numbers are those of the file, which another version may have written.
        spellings = read_json(&file(home, uid))?.unwrap_or(spellings);
    }
    let mut numbered: Vec<_> = spellings.iter().enumerate().collect();
    numbered.sort_by_key(|(_, spelling)| std::cmp::Reverse(spelling.len()));
    for (number, spelling) in numbered {
        state = state.replace(spelling, &placeholder(uid, number));
    }
    Ok(state)
}

/// Undoes [`conceal`].
pub fn reveal(home: &Home, uid: &Uid, mut state: String) -> Result<String> {
    if !state.contains(&placeholder_start(uid)) {
        return Ok(state);
    }
    let spellings: Vec<String> = match read_json(&file(home, uid)) {
        Err(error) if error.raw_os_error().is_some() => return Err(error.into()),
        read => read.ok().flatten().unwrap_or_default(),
    };
    for (number, spelling) in spellings.iter().enumerate().rev() {
        state = state.replace(&placeholder(uid, number), spelling);
    }
    if state.contains(&placeholder_start(uid)) {
        return Err(StoreError::Damaged(format!("{} is lost", file(home, uid).display())));
    }
    Ok(state)
}
