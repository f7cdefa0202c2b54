//! What a dispatcher stores, so that the next can go on where it has died.

use std::io;
use std::path::PathBuf;

use remuster_core::model::record::{Phase, Summary};
use remuster_core::{Signal, Time};
use remuster_store::{Database, Home, read_json, write_json};
use serde::{Deserialize, Serialize};

use super::verdict::Budget;
use super::{Request, Result};
use crate::files::Files;

/// This is stored: fields may be added, with a default, but never renamed or removed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    pub request: Request,
    /// The job's first attempt under this request.
    pub since: u32,
    /// Of the present allocation, and of the last one before this request.
    pub number: u32,
    pub(super) before: u32,
    /// It may have been asked for.
    pub(super) asked: bool,
    pub(super) id: Option<u64>,
    pub(super) not_before: Time,
    /// It has been given up, for its silence.
    pub(super) lost: bool,
    /// It may be on hold in Slurm's queue, for the sake of another job's.
    pub(super) yields: bool,
    /// The job's incidents and finished tasks before it.
    pub(super) incidents: u32,
    pub(super) succeeded: u32,
    pub(super) budget: Budget,
    /// The nodes that have failed this job, the latest last.
    pub(super) excluded: Vec<String>,
    pub concluded: bool,
}

/// What somebody wants of a job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stop {
    pub phase: Phase,
    pub reason: String,
    pub signal: Option<Signal>,
}

impl State {
    pub fn read(home: &Home, uid: &str) -> io::Result<Option<State>> {
        read_json(&Files::of(home, uid).path("dispatch"))
    }

    /// Takes the secrets out of what is stored for a job that is over, which may have no dispatcher.
    pub fn drop_secrets(home: &Home, uid: &str) -> io::Result<()> {
        let Some(mut state) = State::read(home, uid)? else { return Ok(()) };
        let blanked = state.request.invocation.without_secrets();
        if blanked == state.request.invocation {
            return Ok(());
        }
        state.request.invocation = blanked;
        write_json(&Files::of(home, uid).path("dispatch"), &state)
    }

    /// Whether this allocation is still the one to run the job.
    pub fn wants(&self, home: &Home, uid: &str, number: u32) -> bool {
        self.number == number && !(self.concluded || self.lost) && Stop::read(home, uid).is_none()
    }

    /// Whether it has had an allocation, and waits for another.
    pub(super) fn is_retry(&self) -> bool {
        self.number > self.before + 1
    }
}

impl Stop {
    /// Any process may ask. The job's dispatcher carries it out, and so does its allocation.
    pub fn ask(&self, home: &Home, uid: &str) -> io::Result<()> {
        write_json(&Files::of(home, uid).path("stop"), self)
    }

    pub fn read(home: &Home, uid: &str) -> Option<Stop> {
        read_json(&Files::of(home, uid).path("stop")).ok().flatten()
    }
}

/// Holds an empty file for each job that is not concluded.
pub(super) fn index_of(home: &Home) -> PathBuf {
    home.path().join("dispatched")
}

/// The jobs that still need a dispatcher, if only to tell of their end. The oldest come first.
pub fn unconcluded(home: &Home, database: &Database) -> Result<Vec<(Summary, State)>> {
    let mut jobs = Vec::new();
    for entry in std::fs::read_dir(index_of(home)).into_iter().flatten() {
        let uid = entry?.file_name().to_string_lossy().into_owned();
        let state = State::read(home, &uid).ok().flatten().filter(|state| !state.concluded);
        jobs.extend(database.report(&uid)?.map(|report| report.job).zip(state));
    }
    jobs.sort_by_key(|(job, _)| job.created_at_ms);
    Ok(jobs)
}
