//! Decides which of a job's faults the ledger records against nodes. It distinguishes an error that stays
//! with a node from one that follows the job.

use std::collections::BTreeMap;
use std::time::Duration;

use super::WorkerGroup;
use crate::diagnosis::Finding;
use crate::health::{self, Evidence, State, Subject};
use crate::model::record::Class;
use crate::{Time, WorkContext};

/// A job that has had this many different errors forgets them all, which bounds its state.
const ERRORS_MAX: usize = 64;
/// Nodes that fail within this time of each other may well have one cause.
const BURST: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, Default)]
pub struct Blame {
    /// Where each error has appeared, by its fingerprint.
    trails: BTreeMap<String, Trail>,
    /// The recent times at which this job's faults have taken a node out of use.
    condemned_at: Vec<Time>,
}

#[derive(Clone, Debug)]
enum Trail {
    OneNode {
        node: String,
        reason: String,
        /// The job has done lasting work since, so it does not carry this error with it.
        outlived: bool,
    },
    /// The error has appeared on different nodes, so it is the job's own.
    Job,
}

impl Blame {
    /// Tells the ledger of a fault. The ledger may know many nodes that are long gone, so a job has a
    /// circuit breaker of its own.
    pub fn record_fault(
        &mut self,
        cx: &mut WorkContext<'_>,
        group: &WorkerGroup,
        subject: Subject,
        evidence: Evidence,
        reason: &str,
    ) {
        self.condemned_at.retain(|&at| cx.now - at < BURST);
        let nodes = group.members.len() + group.departed.len();
        // A node that fails on probation has been counted already.
        let is_new =
            cx.ledger.get(&subject).is_none_or(|own| own.state(cx.now) != State::Probation);
        let lenient = is_new && self.condemned_at.len() >= health::out_max(nodes);
        if cx.ledger.record_fault(cx.now, subject, evidence, reason, lenient) && is_new {
            self.condemned_at.push(cx.now);
        }
    }

    /// Notes that a rank of `job` has failed on `node`. Returns whether the node is to pay for it.
    pub fn assign(
        &mut self,
        cx: &mut WorkContext<'_>,
        group: &WorkerGroup,
        job: &str,
        finding: &Finding,
        node: &str,
    ) -> bool {
        let hardware = matches!(finding.class, Class::Device | Class::Node);
        if !hardware && finding.class != Class::Transient {
            return false;
        }
        if self.trails.len() >= ERRORS_MAX {
            self.trails.clear();
        }
        let key = finding.fingerprint();
        let (repeat, reason) = match self.trails.get(&key) {
            Some(Trail::Job) => return false,
            Some(Trail::OneNode { node: first, reason, .. }) if first == node => {
                (true, reason.clone())
            }
            Some(Trail::OneNode { node: first, reason, outlived: false }) => {
                tracing::debug!(
                    first,
                    node,
                    "the error has followed the job, so no node is blamed"
                );
                cx.ledger.retract(cx.now, first, reason);
                self.trails.insert(key, Trail::Job);
                return false;
            }
            _ => (false, finding.reason_for_ledger(job)),
        };
        let trail =
            Trail::OneNode { node: node.to_owned(), reason: reason.clone(), outlived: false };
        self.trails.insert(key, trail);
        // A rank's error text can put a node on hold, but never counts as proof against it.
        if hardware || repeat {
            let evidence = if hardware { Evidence::Strong } else { Evidence::Weak };
            self.record_fault(cx, group, Subject::node(node), evidence, &reason);
        }
        hardware && !repeat
    }

    /// Whether this error has come on `node` alone, as far as is known.
    pub fn stays_on(&self, finding: &Finding, node: &str) -> bool {
        matches!(self.trails.get(&finding.fingerprint()), Some(Trail::OneNode { node: only, .. }) if only == node)
    }

    /// Tells the ledger that the assigned nodes have worked since `began_at`. Only `lasting` work can
    /// show that one is no longer slow.
    pub fn record_success(
        &mut self,
        cx: &mut WorkContext<'_>,
        group: &WorkerGroup,
        began_at: Time,
        lasting: bool,
    ) {
        if lasting {
            self.trails.retain(|_, trail| match trail {
                Trail::OneNode { outlived, .. } => {
                    *outlived = true;
                    true
                }
                Trail::Job => false,
            });
        }
        for (_, member) in group.assigned() {
            let health = cx.ledger.get(&Subject::node(member.name()));
            if !member.sick && (lasting || !health.is_some_and(|health| health.sick)) {
                cx.ledger.record_success(cx.now, member.name(), began_at)
            }
        }
    }
}

stored! {
    struct Blame {
        "trails" => trails: BTreeMap<String, Trail>,
        "condemned_at" => condemned_at: Vec<Time>,
    }
}

stored! {
    enum Trail {
        "OneNode" => OneNode { "node" => node: String, "reason" => reason: String, "outlived" => outlived: bool },
        "Job" => Job,
    }
}
