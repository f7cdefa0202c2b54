//! Tells an error that stays with a node from one that follows the job.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Context;
use crate::diagnosis::Finding;
use crate::health::{Evidence, Subject};
use crate::planner::fingerprint;
use crate::record::Class;

/// A job that has met more different errors than this starts its notes afresh.
const ERRORS_MAX: usize = 64;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Blame(BTreeMap<String, Trail>);

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Trail {
    OneNode {
        node: String,
        reason: String,
    },
    /// It has appeared on different nodes.
    Job,
}

impl Blame {
    /// Notes a rank's failure on `node`. Returns whether the node, and not the job, is to pay.
    pub fn assign(&mut self, cx: &mut Context<'_>, finding: &Finding, node: &str) -> bool {
        let hardware = matches!(finding.class, Class::Device | Class::Node);
        if !hardware && finding.class != Class::Transient {
            return false;
        }
        if self.0.len() >= ERRORS_MAX {
            self.0.clear();
        }
        let key = fingerprint(finding);
        let (repeat, reason) = match self.0.get(&key) {
            Some(Trail::Job) => return false,
            Some(Trail::OneNode { node: first, reason }) if first != node => {
                cx.ledger.acquit(cx.now, first, reason);
                self.0.insert(key, Trail::Job);
                return false;
            }
            Some(Trail::OneNode { reason, .. }) => (true, reason.clone()),
            None => (false, finding.evidence.clone()),
        };
        // A rank's own words can hold a node, but are never proof against it.
        if hardware || repeat {
            cx.ledger.accuse(
                cx.now,
                Subject::node(node),
                if hardware { Evidence::Strong } else { Evidence::Weak },
                &reason,
            );
        }
        self.0.insert(key, Trail::OneNode { node: node.to_owned(), reason });
        hardware && !repeat
    }
}
