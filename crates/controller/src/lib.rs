//! Drives the core for one job: statuses and timers go in, records and orders come out.

mod driver;
mod recorder;
mod service;

use std::io;
use std::os::unix::net::UnixListener;

use remuster_core::record::{Incident, Summary};
use remuster_core::{Job, Time};
use remuster_store::Database;
use serde::{Deserialize, Serialize};

/// How a job ended. It does not come through the store, which may have stopped taking writes.
#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub summary: Summary,
    pub recent_incidents: Vec<Incident>,
    /// Why the stored history is incomplete, if it is.
    pub store_error: Option<String>,
}

pub struct Controller {
    pub job: Job,
    pub database: Database,
    pub listener: UnixListener,
    /// The most that the logs of all ended jobs may take.
    pub log_bytes_max: u64,
}

impl Controller {
    /// Serves the job's agents. Returns once `dismissed` is ready and the last of them has left.
    pub async fn run(self, dismissed: impl Future<Output = ()>) -> io::Result<Outcome> {
        let events = service::serve(self.listener)?;
        let recorder = recorder::Recorder::new(self.database);
        Ok(driver::Driver::new(self.job, recorder).run(events, dismissed, self.log_bytes_max).await)
    }
}

pub fn wall_clock() -> Time {
    Time::default() + std::time::UNIX_EPOCH.elapsed().unwrap_or_default()
}
