//! Chooses the remedy for a fault, and who pays for it.

pub mod ladder;

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Signal;
use crate::diagnosis::Finding;
use crate::record::{Class, Kind};
use crate::spec::Policy;
use crate::time::Backoff;

/// Enough for a few unlucky faults close together; progress earns them back.
pub const RETRIES_DEFAULT: u32 = 3;
/// Node faults have a budget of their own, larger than the job's by this much.
const NODE_RESTARTS_EXTRA: u32 = 20;
/// The budget ends a crash loop; waiting any longer would only idle the GPUs.
const BACKOFF: Backoff =
    Backoff { first: Duration::from_millis(250), longest: Duration::from_secs(4) };
/// An attempt that lived this long was not crashing on start.
const SETTLED_AFTER: Duration = Duration::from_secs(10);
const COLD_ERRORS_MAX: usize = 16;
/// What a mix of old and new libraries raises, even after training has begun.
const IMPORT_ERRORS: [&str; 3] = ["ImportError", "ModuleNotFoundError", "AttributeError"];

/// What an attempt achieved before its fault.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Achievement {
    /// How long it made progress; for a job that does not beat, how long it ran.
    pub span: Duration,
    pub beat: bool,
    pub printed: bool,
    pub steps: u64,
    pub resumed_from: u64,
}

impl Achievement {
    pub fn position(&self) -> u64 {
        self.resumed_from + self.steps
    }
}

/// Whose budget a restart comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Payer {
    Job,
    Nodes,
    Nobody,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Remedy {
    Restart { after: Duration, charged: bool },
    Fail { reason: String },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Planner {
    /// Charged restarts over the job's life.
    retries_used: u32,
    /// Charged restarts since the budget last refilled.
    retries_spent: u32,
    node_restarts: u32,
    /// Faults in a row with no progress between them.
    crashes: u32,
    previous: Option<Previous>,
    /// The step that was last retried.
    retried: Option<u64>,
    /// The fingerprints of the latest errors of cold attempts, which no warm start can explain.
    cold_errors: VecDeque<String>,
    /// A cold start has been granted since the budget last refilled.
    tried_cold: bool,
}

#[derive(Clone, Debug, PartialEq)]
struct Previous {
    fingerprint: String,
    position: u64,
}

impl Planner {
    /// For a job that has used some of its retries in earlier allocations.
    pub fn continuing(used: u32, left: u32) -> Planner {
        let retries_spent = RETRIES_DEFAULT.saturating_sub(left).min(used);
        Planner { retries_used: used, retries_spent, ..Planner::default() }
    }

    pub fn retries_used(&self) -> u32 {
        self.retries_used
    }

    pub fn retries_left(&self, policy: &Policy) -> u32 {
        match policy.restarts_max {
            Some(max) => max.saturating_sub(self.retries_used),
            None => RETRIES_DEFAULT.saturating_sub(self.retries_spent),
        }
    }

    pub fn plan(
        &mut self,
        policy: &Policy,
        finding: &Finding,
        achieved: &Achievement,
        payer: Payer,
    ) -> Remedy {
        if let Some(reason) = finding.no_restart.clone() {
            return Remedy::Fail { reason };
        }
        let current = Previous { fingerprint: fingerprint(finding), position: achieved.position() };
        let previous = self.previous.replace(current.clone());
        let first = previous.is_none();
        let repeat = previous
            .filter(|p| finding.class == Class::User && p.fingerprint == current.fingerprint);
        // A bug that strikes at the same step each time must not earn retries by getting there.
        let same_place = repeat.as_ref().is_some_and(|p| p.position == current.position);
        let sustained = achieved.span >= policy.refill_after;
        if sustained && !same_place {
            (self.retries_spent, self.node_restarts, self.tried_cold) = (0, 0, false);
        }

        // Only an optimizer's own count can show that steps were a mere replay.
        let replayed = achieved.resumed_from > 0 && same_place;
        let futile = repeat.is_some() && (replayed || !(achieved.beat || sustained));
        if futile && finding.specific && policy.restarts_max.is_none() {
            return Remedy::Fail {
                reason: "the same error came twice with no progress between".into(),
            };
        }

        let struck = payer != Payer::Job
            || (achieved.printed && matches!(finding.kind, Kind::Signal | Kind::Hang));
        let progressed = (achieved.beat || struck || achieved.span >= SETTLED_AFTER) && !replayed;
        self.crashes = if progressed || first { 0 } else { self.crashes + 1 };
        self.pay(policy, payer, BACKOFF.after(self.crashes))
    }

    /// Remembers a fault that no warm start can explain, as one of an attempt that started cold.
    pub fn note_cold(&mut self, finding: &Finding) {
        self.cold_errors.push_front(fingerprint(finding));
        self.cold_errors.truncate(COLD_ERRORS_MAX);
    }

    /// Whether a fault of a warm attempt, which would fail the job, earns one cold start instead.
    pub fn grants_cold_start(
        &mut self,
        policy: &Policy,
        finding: &Finding,
        achieved: &Achievement,
    ) -> bool {
        let signal = finding.exit_code.map(|code| Signal(code - 128));
        let is_own = match finding.kind {
            Kind::Exit | Kind::Signal | Kind::Hang => signal.is_none_or(|s| !s.is_from_outside()),
            _ => false,
        };
        let granted = is_own
            && may_come_of_warm_start(finding, achieved)
            && finding.no_restart.is_none()
            && policy.restarts_max != Some(0)
            && !self.tried_cold
            && !self.cold_errors.contains(&fingerprint(finding));
        self.tried_cold |= granted;
        granted
    }

    /// Whether `retry` fits the fault that was last planned for. Each step gets one.
    pub fn may_retry(&self, finding: &Finding) -> bool {
        ladder::may_pass(finding) && self.retried != self.previous.as_ref().map(|p| p.position)
    }

    pub fn note_retry(&mut self) {
        self.retried = self.previous.as_ref().map(|previous| previous.position);
    }

    pub fn refill_for_nodes(&mut self) {
        self.node_restarts = 0;
    }

    /// Undoes the last restart's cost to the job, if it was `charged`.
    pub fn refund(&mut self, charged: bool) {
        self.retries_used -= u32::from(charged);
        self.retries_spent -= u32::from(charged);
    }

    pub fn pay(&mut self, policy: &Policy, payer: Payer, after: Duration) -> Remedy {
        let node_restarts_max =
            policy.restarts_max.unwrap_or(0).saturating_add(NODE_RESTARTS_EXTRA);
        let reason = match (payer, policy.restarts_max) {
            (Payer::Nobody, _) => return Remedy::Restart { after, charged: false },
            (Payer::Nodes, _) if self.node_restarts < node_restarts_max => {
                self.node_restarts += 1;
                return Remedy::Restart { after, charged: false };
            }
            (Payer::Nodes, _) => format!(
                "{node_restarts_max} restarts for outside causes brought no lasting progress"
            ),
            _ if self.retries_left(policy) > 0 => {
                self.retries_used += 1;
                self.retries_spent += 1;
                return Remedy::Restart { after, charged: true };
            }
            (_, Some(0)) => "restarts are turned off".to_owned(),
            (_, Some(1)) => "its one restart is used".to_owned(),
            (_, Some(max)) => format!("all {max} restarts are used"),
            (_, None) => format!("{RETRIES_DEFAULT} restarts brought no lasting progress"),
        };
        Remedy::Fail { reason }
    }
}

pub(crate) fn may_come_of_warm_start(finding: &Finding, achieved: &Achievement) -> bool {
    let is_import = IMPORT_ERRORS.iter().any(|name| finding.evidence.starts_with(name));
    // The training API has found that the state is wrong, however the process began.
    let is_recovery_error = finding.evidence.starts_with("remuster.RecoveryError");
    !is_recovery_error && (is_import || !achieved.beat)
}

/// The evidence without its numbers: pids, ports and sizes differ between repeats of one error.
pub(crate) fn fingerprint(finding: &Finding) -> String {
    finding.evidence.chars().filter(|c| !c.is_ascii_digit()).collect()
}

#[cfg(test)]
mod tests;

stored! {
    enum Payer {
        "Job" => Job,
        "Nodes" => Nodes,
        "Nobody" => Nobody,
    }
}

stored! {
    struct Planner {
        "retries_used" => retries_used: u32,
        "retries_spent" => retries_spent: u32,
        "node_restarts" => node_restarts: u32,
        "crashes" => crashes: u32,
        "previous" => previous: Option<Previous>,
        "retried" => retried: Option<u64>,
        #[serde(default)] "cold_errors" => cold_errors: VecDeque<String>,
        #[serde(default)] "tried_cold" => tried_cold: bool,
    }
}

stored! {
    struct Previous {
        "fingerprint" => fingerprint: String,
        "position" => position: u64,
    }
}
