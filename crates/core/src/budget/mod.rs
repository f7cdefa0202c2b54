//! Decides whether a job may restart, after what back-off, and who pays.
//!
//! A job has one [`Budget`]. The job's own faults spend its retries, faults of nodes spend a
//! separate and larger allowance, and planned stops spend nothing.

pub mod allocations;
mod retries;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

pub use self::retries::RETRIES_DEFAULT;
use self::retries::{Retries, node_restarts_max};
use crate::diagnosis::{ErrorKind, Finding};
use crate::model::placement::ReplicaId;
use crate::model::record::Kind;
use crate::model::spec::Policy;

const COLD_ERRORS_MAX: usize = 16;

/// What an attempt achieved before its fault.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Achievement {
    /// How long it made progress or, for a job that reports none, how long it ran.
    pub span: Duration,
    /// Whether any rank reported progress.
    pub beat: bool,
    /// Whether any rank wrote output.
    pub printed: bool,
    pub steps: u64,
    pub resumed_from: u64,
}

impl Achievement {
    pub fn position(&self) -> u64 {
        self.resumed_from + self.steps
    }
}

/// Whose allowance a restart comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Payer {
    Job,
    Nodes,
    Nobody,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Remedy {
    Restart { after: Duration, charged: bool },
    Fail { reason: String },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Budget {
    /// The retries for restarts of the whole job, or of several of its pods.
    job: Retries,
    /// The retries of each replica whose pod has been restarted on its own.
    pods: Vec<(ReplicaId, Retries)>,
    /// How many restarts of single pods have been charged to the job.
    pod_retries_used: u32,
    /// How many of a gang's pods have been replaced since it last made lasting progress. A lost
    /// node also restarts the ranks, so the two are counted apart in order to charge it once.
    replacements: u32,
    /// The step that was last retried in place.
    retried: Option<u64>,
    /// The fingerprints of the latest errors that no warm start can explain.
    cold_errors: VecDeque<String>,
    /// Whether a cold start has been granted since the budget last refilled.
    tried_cold: bool,
}

impl Budget {
    /// Creates the budget of a job that has used some of its retries in earlier allocations.
    pub fn continuing(used: u32, left: u32) -> Budget {
        Budget { job: Retries::continuing(used, left), ..Budget::default() }
    }

    pub fn retries_used(&self) -> u32 {
        self.job.used() + self.pod_retries_used
    }

    pub fn retries_left(&self, policy: &Policy) -> u32 {
        self.job.left(policy)
    }

    /// Decides on a restart of the job, and pays for it.
    pub fn plan(
        &mut self,
        policy: &Policy,
        finding: &Finding,
        achieved: &Achievement,
        payer: Payer,
    ) -> Remedy {
        if self.job.is_refilled_by(policy, finding, achieved) {
            (self.tried_cold, self.replacements) = (false, 0);
        }
        let remedy = self.job.plan(policy, finding, achieved, payer);
        tracing::info!(
            ?payer,
            steps = achieved.steps,
            ?remedy,
            left = self.job.left(policy),
            "asked the budget"
        );
        remedy
    }

    /// Pays for a restart that needs no back-off.
    pub fn pay(&mut self, policy: &Policy, payer: Payer) -> Remedy {
        self.job.pay(policy, payer, Duration::ZERO)
    }

    /// Gives back the retry of a restart that was charged, and has been called off.
    pub fn refund(&mut self) {
        self.job.refund();
    }

    /// Decides on a restart of one pod, which has retries of its own.
    pub fn plan_pod(
        &mut self,
        replica_id: ReplicaId,
        policy: &Policy,
        finding: &Finding,
        achieved: &Achievement,
        payer: Payer,
    ) -> Remedy {
        let position =
            self.pods.iter().position(|(other, _)| *other == replica_id).unwrap_or_else(|| {
                self.pods.push((replica_id, Retries::default()));
                self.pods.len() - 1
            });
        let remedy = self.pods[position].1.plan(policy, finding, achieved, payer);
        tracing::info!(?replica_id, ?payer, ?remedy, "asked the budget for one pod");
        remedy
    }

    /// Counts a restart of one pod among the job's used retries.
    pub fn charge_pod(&mut self) {
        self.pod_retries_used += 1;
    }

    /// Undoes [`Budget::charge_pod`], for a fault that has turned out not to be the job's.
    pub fn refund_pod(&mut self) {
        self.pod_retries_used -= 1;
    }

    /// Gives the replicas that pass `test` all their retries back.
    pub fn refill_pods(&mut self, test: impl Fn(ReplicaId) -> bool) {
        self.pods.retain(|(replica_id, _)| !test(*replica_id));
    }

    /// Pays for replacing a gang's pod that was lost through no fault of the job.
    pub fn replace_pod(&mut self, policy: &Policy, has_lasted: bool) -> Remedy {
        self.replacements = if has_lasted { 1 } else { self.replacements + 1 };
        if self.replacements > node_restarts_max(policy) {
            return retries::out_of_node_restarts(policy);
        }
        Remedy::Restart { after: Duration::ZERO, charged: false }
    }

    /// Remembers a fault that no warm start can explain.
    pub fn note_cold(&mut self, finding: &Finding) {
        self.cold_errors.push_front(finding.fingerprint());
        self.cold_errors.truncate(COLD_ERRORS_MAX);
    }

    /// Whether a fault of a warm attempt, which would fail the job, earns one cold start instead.
    pub fn grants_cold_start(
        &mut self,
        policy: &Policy,
        finding: &Finding,
        achieved: &Achievement,
    ) -> bool {
        let granted = (finding.is_crash() || finding.kind == Kind::Hang && !finding.was_killed())
            && may_come_of_warm_start(finding, achieved)
            && finding.no_restart.is_none()
            && policy.restarts_max != Some(0)
            && !self.tried_cold
            && !self.cold_errors.contains(&finding.fingerprint());
        self.tried_cold |= granted;
        granted
    }

    /// Whether the `retry` strategy fits the latest fault. Each training step is retried at most once.
    pub fn may_retry(&self, finding: &Finding) -> bool {
        finding.is_transient() && self.retried != self.job.last_position()
    }

    pub fn note_retry(&mut self) {
        self.retried = self.job.last_position();
    }
}

pub(crate) fn may_come_of_warm_start(finding: &Finding, achieved: &Achievement) -> bool {
    match finding.error {
        // A mix of old and new libraries raises these, even after training has begun.
        Some(ErrorKind::Import) => true,
        // The training API has found that the state is wrong, however the process began.
        Some(ErrorKind::Recovery) => false,
        _ => !achieved.beat,
    }
}

stored! {
    enum Payer {
        "Job" => Job,
        "Nodes" => Nodes,
        "Nobody" => Nobody,
    }
}

stored! {
    struct Budget {
        "job" => job: Retries,
        "pods" => pods: Vec<(ReplicaId, Retries)>,
        "pod_retries_used" => pod_retries_used: u32,
        "replacements" => replacements: u32,
        "retried" => retried: Option<u64>,
        "cold_errors" => cold_errors: VecDeque<String>,
        "tried_cold" => tried_cold: bool,
    }
}
