//! What a dispatcher stores, so that the next one can go on if it dies.

use std::io;
use std::path::PathBuf;

use remuster_core::job::dispatch::Dispatch;
use remuster_core::model::id::Uid;
use remuster_core::model::record::Summary;
use remuster_store::{Database, Home, read_json, write_json};
use serde::{Deserialize, Serialize};

use super::{Request, Result};
use crate::files::Files;

/// A dispatcher's state. This is stored: fields may be added, with a default, but never renamed or removed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct State {
    pub request: Request,
    /// The job's first attempt under this request.
    pub since: u32,
    #[serde(flatten)]
    pub dispatch: Dispatch,
}

impl State {
    pub fn read(home: &Home, uid: &Uid) -> io::Result<Option<State>> {
        let mut state: Option<State> = read_json(&Files::of(home, uid).path("dispatch"))?;
        if let Some(State { request, .. }) = &mut state
            && let Some(command_line) = &request.command_line
        {
            request.directory.clone_from(&command_line.directory);
            request.ttl = command_line.manifest.as_ref().and_then(|manifest| manifest.ttl);
        }
        Ok(state)
    }

    /// Deletes the spec of a suspended job that has been cancelled, and so has no dispatcher.
    pub fn forget_spec(mut self, home: &Home, uid: &Uid) -> io::Result<()> {
        let files = Files::of(home, uid);
        files.forget_spec()?;
        match self.request.command_line.take() {
            Some(_) => write_json(&files.path("dispatch"), &self),
            None => Ok(()),
        }
    }
}

/// The directory that holds an empty file for each job that is not concluded.
pub(super) fn index_of(home: &Home) -> PathBuf {
    home.path().join("dispatched")
}

pub fn unconcluded_uids(home: &Home) -> impl Iterator<Item = Uid> {
    let entries = std::fs::read_dir(index_of(home)).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().as_ref().into())
}

/// The jobs that still need a dispatcher, if only to report their end. The oldest come first.
pub fn unconcluded(home: &Home, database: &Database) -> Result<Vec<(Summary, State)>> {
    let mut jobs = Vec::new();
    for uid in unconcluded_uids(home) {
        let state =
            State::read(home, &uid).ok().flatten().filter(|state| !state.dispatch.is_concluded());
        jobs.extend(database.report(&uid)?.map(|report| report.job).zip(state));
    }
    jobs.sort_by_key(|(job, _)| job.created_at_ms);
    Ok(jobs)
}
