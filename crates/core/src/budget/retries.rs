//! Counts the restarts of a job or of one pod, and recognises a crash loop.

use std::time::Duration;

use super::{Achievement, Payer, Remedy};
use crate::diagnosis::Finding;
use crate::model::record::{Class, Kind};
use crate::model::spec::Policy;
use crate::model::time::Backoff;

/// Enough for a few unlucky faults close together. Progress earns them back.
pub const RETRIES_DEFAULT: u32 = 3;
/// Node faults have an allowance of their own, which is larger than the job's by this much.
pub(super) const NODE_RESTARTS_EXTRA: u32 = 20;
/// The budget ends a crash loop, so waiting any longer would only idle the GPUs.
const BACKOFF: Backoff =
    Backoff { first: Duration::from_millis(250), longest: Duration::from_secs(4) };
/// An attempt that lived this long was not crashing on start.
const SETTLED_AFTER: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Retries {
    /// The total number of restarts charged to the job.
    used: u32,
    /// The number of restarts charged since the last refill.
    spent: u32,
    /// The number of restarts for node faults since the last refill.
    node_restarts: u32,
    /// The number of faults in a row with no progress between them.
    crashes: u32,
    previous: Option<PastFault>,
}

#[derive(Clone, Debug, PartialEq)]
struct PastFault {
    fingerprint: String,
    /// The training step at which the fault happened.
    position: u64,
}

pub(super) fn node_restarts_max(policy: &Policy) -> u32 {
    policy.restarts_max.unwrap_or(0).saturating_add(NODE_RESTARTS_EXTRA)
}

pub(super) fn out_of_node_restarts(policy: &Policy) -> Remedy {
    let count = node_restarts_max(policy);
    Remedy::Fail {
        reason: format!("{count} restarts for outside causes brought no lasting progress"),
    }
}

impl Retries {
    pub fn continuing(used: u32, left: u32) -> Retries {
        let spent = RETRIES_DEFAULT.saturating_sub(left).min(used);
        Retries { used, spent, ..Retries::default() }
    }

    pub fn used(&self) -> u32 {
        self.used
    }

    pub fn left(&self, policy: &Policy) -> u32 {
        match policy.restarts_max {
            Some(max) => max.saturating_sub(self.used),
            None => RETRIES_DEFAULT.saturating_sub(self.spent),
        }
    }

    /// The step at which the last fault came.
    pub fn last_position(&self) -> Option<u64> {
        self.previous.as_ref().map(|previous| previous.position)
    }

    /// Returns the previous fault if it was the same user error as `finding`.
    fn repeat_of(&self, finding: &Finding) -> Option<&PastFault> {
        let is_same = |previous: &&PastFault| previous.fingerprint == finding.fingerprint();
        self.previous.as_ref().filter(|_| finding.class == Class::User).filter(is_same)
    }

    fn is_at_same_step(&self, finding: &Finding, achieved: &Achievement) -> bool {
        self.repeat_of(finding).is_some_and(|previous| previous.position == achieved.position())
    }

    /// Whether the attempt made enough progress to refill the retries. A bug that strikes at the same step
    /// each time must not earn retries by reaching that step.
    pub fn is_refilled_by(
        &self,
        policy: &Policy,
        finding: &Finding,
        achieved: &Achievement,
    ) -> bool {
        achieved.span >= policy.refill_after && !self.is_at_same_step(finding, achieved)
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
        if self.is_refilled_by(policy, finding, achieved) {
            (self.spent, self.node_restarts) = (0, 0);
        }
        let is_repeat = self.repeat_of(finding).is_some();
        // Only the optimizer's own step count can show that the attempt merely repeated earlier steps.
        let is_replay = achieved.resumed_from > 0 && self.is_at_same_step(finding, achieved);
        let current =
            PastFault { fingerprint: finding.fingerprint(), position: achieved.position() };
        let is_first = self.previous.replace(current).is_none();

        let has_worked = achieved.beat || achieved.span >= policy.refill_after;
        let is_futile = is_repeat && (is_replay || !has_worked);
        if is_futile && finding.specific && policy.restarts_max.is_none() {
            let reason = "the same error came twice with no progress between".into();
            return Remedy::Fail { reason };
        }

        let is_from_outside = payer != Payer::Job
            || (achieved.printed && matches!(finding.kind, Kind::Signal | Kind::Hang));
        let has_progressed =
            (achieved.beat || is_from_outside || achieved.span >= SETTLED_AFTER) && !is_replay;
        self.crashes = if has_progressed || is_first { 0 } else { self.crashes + 1 };
        self.pay(policy, payer, BACKOFF.after(self.crashes))
    }

    pub fn refund(&mut self) {
        self.used -= 1;
        self.spent -= 1;
    }

    pub fn pay(&mut self, policy: &Policy, payer: Payer, after: Duration) -> Remedy {
        let reason = match (payer, policy.restarts_max) {
            (Payer::Nobody, _) => return Remedy::Restart { after, charged: false },
            (Payer::Nodes, _) if self.node_restarts < node_restarts_max(policy) => {
                self.node_restarts += 1;
                return Remedy::Restart { after, charged: false };
            }
            (Payer::Nodes, _) => return out_of_node_restarts(policy),
            _ if self.left(policy) > 0 => {
                self.used += 1;
                self.spent += 1;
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

stored! {
    struct Retries {
        "retries_used" => used: u32,
        "retries_spent" => spent: u32,
        "node_restarts" => node_restarts: u32,
        "crashes" => crashes: u32,
        "previous" => previous: Option<PastFault>,
    }
}

stored! {
    struct PastFault {
        "fingerprint" => fingerprint: String,
        "position" => position: u64,
    }
}
