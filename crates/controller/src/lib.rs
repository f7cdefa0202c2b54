//! Drives the core: statuses and timers go in, records and orders come out.
//!
//! A [`Controller`] does so for the one gang of `remuster run`, and a [`server::Engine`] for any number of
//! submitted jobs.

mod agents;
mod clock;
mod driver;
mod links;
mod listeners;
mod poller;
pub mod questions;
mod recorder;
pub mod server;
mod service;
mod tenure;

use std::io;
use std::time::Duration;

pub use clock::wall_clock;
pub use listeners::{Listeners, SharedPort};
pub use poller::StorePoller;
use remuster_core::model::allocation::Stranded;
use remuster_core::model::record::{Incident, Summary};
use remuster_core::work::gang::Gang;
use remuster_core::{LaunchedJob, Signal};
use remuster_store::Database;
use serde::{Deserialize, Serialize};
pub use tenure::{Predecessor, Tenure, Term};
use tokio::sync::{mpsc, oneshot};

/// An event loop wakes at least this often, so that waking much later shows that it was suspended.
const TICK: Duration = Duration::from_millis(500);
/// The most events that one turn handles. They share one write to the store.
const BATCH_MAX: usize = 1024;

/// What a controller hears from its launcher.
#[derive(Debug, Serialize, Deserialize)]
pub enum Interrupt {
    /// A signal that aborts the job.
    Signal(Signal),
    /// This node has left the job for a signal. Another takes over, unless all are leaving.
    Leave(Signal),
    /// The signal that follows suspends the job, and is not a fault.
    Suspension,
    /// A signal to forward to the ranks of all nodes.
    Forward(Signal),
    Absent {
        node: String,
        why: String,
    },
}

/// How a job ended. It does not come through the store, which may have stopped taking writes.
#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub summary: Summary,
    pub recent_incidents: Vec<Incident>,
    /// Why the stored history is incomplete, if it is.
    pub store_error: Option<String>,
    pub stranded: Option<Stranded>,
    /// Why the ranks' output here is incomplete, if it is. Each launcher fills this in.
    #[serde(skip)]
    pub output_error: Option<String>,
}

impl Outcome {
    fn of<'a>(
        summary: Summary,
        gang: &Gang,
        recent: impl Iterator<Item = &'a Incident>,
    ) -> Outcome {
        Outcome {
            // Every node is sent this, so it must not grow with their number.
            summary: Summary { ranks: Vec::new(), spares: Vec::new(), pods: Vec::new(), ..summary },
            recent_incidents: recent.cloned().collect(),
            store_error: None,
            output_error: None,
            stranded: gang.stranded(),
        }
    }

    fn of_launched(job: &LaunchedJob) -> Outcome {
        Outcome::of(job.summary(), job.gang(), job.recent_incidents())
    }
}

pub struct Controller {
    pub job: LaunchedJob,
    pub database: Database,
    pub listeners: Listeners,
    /// Present if other nodes may take over.
    pub tenure: Option<Tenure>,
    /// The disk space that the logs of all ended jobs may take.
    pub log_bytes_max: u64,
}

impl Controller {
    /// Serves the job's agents, and fires `ended` once the job has ended.
    ///
    /// Closing `interrupts` aborts the job, and makes this return once the agents have left. It returns
    /// `None` if this node is no longer to run the controller.
    pub async fn run(
        self,
        mut interrupts: mpsc::Receiver<Interrupt>,
        ended: oneshot::Sender<()>,
    ) -> io::Result<Option<Outcome>> {
        let events = service::serve(self.listeners)?;
        let driver = driver::Driver::new(
            self.job,
            recorder::Recorder::new(self.database),
            self.tenure,
            ended,
        );
        Ok(driver.run(events, &mut interrupts, self.log_bytes_max).await)
    }
}
