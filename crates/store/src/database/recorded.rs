//! What the database stores of a job: its state machine, and the records that have changed.

use std::collections::BTreeMap;

use remuster_core::model::placement::ReplicaId;
use remuster_core::model::record::{Attempt, Incident, Phase, PodSummary, Summary};
use remuster_core::model::secrets::Secrets;
use remuster_core::{Effect, Job, LaunchedJob};
use serde::{Deserialize, Serialize};

use super::ENVIRONMENT_SECRETS;

const HELD_RECORDS_MAX: usize = 1000;

/// The state machine of a job.
pub trait Recorded: Serialize {
    fn summary(&self) -> Summary;

    /// The secrets that the job's state contains.
    fn secrets(&self) -> Secrets;

    /// Whether the job is resumed from its stored state even when no server runs it.
    const IS_RESUMED: bool;
}

impl Recorded for LaunchedJob {
    fn summary(&self) -> Summary {
        let summary = LaunchedJob::summary(self);
        match self.gang().awaits_dispatcher() {
            true => Summary {
                phase: Phase::Restarting,
                reason: summary.reason.filter(|_| self.gang().stranded().is_some()),
                signal: None,
                ended_at_ms: None,
                ..summary
            },
            false => summary,
        }
    }

    fn secrets(&self) -> Secrets {
        let restart_args = &self.gang().spec().policy.restart_args;
        let mut secrets = ENVIRONMENT_SECRETS.within(restart_args);
        secrets.add_command(restart_args);
        secrets
    }

    const IS_RESUMED: bool = true;
}

impl Recorded for Job {
    fn summary(&self) -> Summary {
        Job::summary(self)
    }

    fn secrets(&self) -> Secrets {
        self.submission().secrets()
    }

    const IS_RESUMED: bool = false;
}

/// Records that are waiting to be written, by their numbers.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Changes {
    pub attempts: BTreeMap<u32, Attempt>,
    pub incidents: BTreeMap<u32, Incident>,
    /// The pods that have finished, in order. `None` says that the replica is to run again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<(ReplicaId, Option<PodSummary>)>,
}

impl Changes {
    /// Keeps the effect if it is a record. While the store is failing, the oldest records are dropped.
    pub fn take(&mut self, effect: Effect) {
        fn hold<T>(records: &mut BTreeMap<u32, T>, number: u32, record: T) {
            records.insert(number, record);
            if records.len() > HELD_RECORDS_MAX {
                records.pop_first();
            }
        }
        match effect {
            Effect::Attempt(attempt) => hold(&mut self.attempts, attempt.attempt, attempt),
            Effect::Incident(incident) => hold(&mut self.incidents, incident.number, incident),
            Effect::PodFinished(pod) => self.pods.push((pod.replica_id(), Some(pod))),
            Effect::PodReset(replica_id) => self.pods.push((replica_id, None)),
            _ => {}
        }
    }
}
