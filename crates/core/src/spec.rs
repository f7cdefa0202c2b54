//! What a job asks for. The environment is not part of it, so that secrets are never stored.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::signature::Signature;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobSpec {
    pub uid: String,
    pub name: String,
    /// For display only: each agent knows its own command.
    pub command: Vec<String>,
    pub nodes: u32,
    pub ranks_per_node: u32,
    pub policy: Policy,
}

impl JobSpec {
    pub fn world_size(&self) -> u32 {
        self.nodes * self.ranks_per_node
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    /// An exact number of restarts, or `None` for the default budget, which refills.
    pub restarts_max: Option<u32>,
    /// How long an attempt must make progress to refill the default budget.
    pub refill_after: Duration,
    /// `None` learns the deadline from the job's pace.
    pub hang_timeout: Option<Duration>,
    /// A hard deadline for an attempt's first sign of progress.
    pub startup_timeout: Option<Duration>,
    pub hang_detection: bool,
    /// Rows that are tried before the built-in ones.
    pub signatures: Vec<Signature>,
}

impl Default for Policy {
    fn default() -> Policy {
        Policy {
            restarts_max: None,
            // Long enough that a crash loop cannot earn its own retries.
            refill_after: Duration::from_secs(600),
            hang_timeout: None,
            startup_timeout: None,
            hang_detection: true,
            signatures: Vec::new(),
        }
    }
}
