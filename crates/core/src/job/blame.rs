//! What a job tells the ledger. It tells an error that stays with a node from one that follows the job.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Context, Job};
use crate::Time;
use crate::diagnosis::Finding;
use crate::health::{self, Evidence, Subject};
use crate::planner::fingerprint;
use crate::record::Class;

/// A job that has met more different errors than this starts its notes afresh.
const ERRORS_MAX: usize = 64;
/// Nodes that fail within this time of each other may well have one cause.
const BURST: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, Default)]
pub(super) struct Blame {
    trails: BTreeMap<String, Trail>,
    /// When this job's evidence has lately put a node out of use.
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
    /// It has appeared on different nodes.
    Job,
}

impl Blame {
    pub fn note_lasting_work(&mut self) {
        self.trails.retain(|_, trail| match trail {
            Trail::OneNode { outlived, .. } => {
                *outlived = true;
                true
            }
            Trail::Job => false,
        });
    }
}

impl Job {
    /// The ledger may know many nodes that are long gone, so a job has a breaker of its own.
    pub(super) fn accuse(
        &mut self,
        cx: &mut Context<'_>,
        subject: Subject,
        evidence: Evidence,
        reason: &str,
    ) {
        let condemned_at = &mut self.blame.condemned_at;
        condemned_at.retain(|&at| cx.now - at < BURST);
        let nodes = self.gang.members.len() + self.gang.departed.len();
        let lenient = condemned_at.len() >= health::out_max(nodes);
        if cx.ledger.accuse(cx.now, subject, evidence, reason, lenient) {
            condemned_at.push(cx.now);
        }
    }

    /// Notes a rank's failure on `node`. Returns whether the node, and not the job, is to pay.
    pub(super) fn assign_blame(
        &mut self,
        cx: &mut Context<'_>,
        finding: &Finding,
        node: &str,
    ) -> bool {
        let hardware = matches!(finding.class, Class::Device | Class::Node);
        if !hardware && finding.class != Class::Transient {
            return false;
        }
        let trails = &mut self.blame.trails;
        if trails.len() >= ERRORS_MAX {
            trails.clear();
        }
        let key = fingerprint(finding);
        let (repeat, reason) = match trails.get(&key) {
            Some(Trail::Job) => return false,
            Some(Trail::OneNode { node: first, reason, .. }) if first == node => {
                (true, reason.clone())
            }
            Some(Trail::OneNode { node: first, reason, outlived: false }) => {
                cx.ledger.acquit(cx.now, first, reason);
                trails.insert(key, Trail::Job);
                return false;
            }
            _ => (false, finding.reason_for_ledger(&self.spec.name)),
        };
        let trail =
            Trail::OneNode { node: node.to_owned(), reason: reason.clone(), outlived: false };
        trails.insert(key, trail);
        // A rank's own words can hold a node, but are never proof against it.
        if hardware || repeat {
            let evidence = if hardware { Evidence::Strong } else { Evidence::Weak };
            self.accuse(cx, Subject::node(node), evidence, &reason);
        }
        hardware && !repeat
    }

    /// Speaks for the seated nodes. Only `lasting` work can show that one is no longer slow.
    pub(super) fn vouch(&mut self, cx: &mut Context<'_>, lasting: bool) {
        if lasting {
            self.blame.note_lasting_work();
        }
        let began_at = self.history.epoch_began_at;
        for (_, member) in self.gang.seated() {
            let health = cx.ledger.get(&Subject::node(member.name()));
            if !member.sick && (lasting || !health.is_some_and(|health| health.sick)) {
                cx.ledger.vouch(cx.now, member.name(), began_at)
            }
        }
        self.unsaved |= cx.ledger.changes().next().is_some();
    }

    /// What a person has released, this job no longer holds against its nodes either.
    pub(super) fn pardon(&mut self, cx: &Context<'_>) {
        let released = |node: &str, device: Option<&String>| {
            let subject = Subject { node: node.to_owned(), device: device.cloned() };
            cx.ledger.get(&subject).is_some_and(health::Health::is_released)
        };
        for member in self.gang.members.values_mut() {
            let name = &member.status.profile.name;
            member.unfit.take_if(|_| released(name, None));
            member.bad_devices.retain(|device| !released(name, Some(device)));
            member.sick = member.sick && !released(name, None);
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
