//! Drives the core for one job: statuses and timers go in, records and orders come out.

mod doors;
mod driver;
mod links;
mod recorder;
mod service;

use std::io;

pub use doors::Doors;
use remuster_core::record::{Incident, Summary};
use remuster_core::{Job, Signal, Time};
use remuster_store::Database;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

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
    pub doors: Doors,
    /// The most that the logs of all ended jobs may take.
    pub log_bytes_max: u64,
}

impl Controller {
    /// Serves the job's agents, and fires `ended` once the job has.
    ///
    /// Each of `interrupts` aborts the job. Closing that channel does too, and makes this return
    /// once the agents have left.
    pub async fn run(
        self,
        interrupts: mpsc::Receiver<Signal>,
        ended: oneshot::Sender<()>,
    ) -> io::Result<Outcome> {
        let events = service::serve(self.doors)?;
        let driver = driver::Driver::new(self.job, recorder::Recorder::new(self.database), ended);
        Ok(driver.run(events, interrupts, self.log_bytes_max).await)
    }
}

pub fn wall_clock() -> Time {
    Time::default() + std::time::UNIX_EPOCH.elapsed().unwrap_or_default()
}
