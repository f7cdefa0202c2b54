//! Decides which snapshot is safe, from the votes of all nodes. The first node's agent does this for the job.

use std::collections::BTreeSet;

use remuster_core::model::snapshot::SnapshotId;
use serde::{Deserialize, Serialize};

/// How one node's latest snapshot stands. A node's votes only move forward, and each replaces the last.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Vote {
    Writing(SnapshotId),
    /// The node has its part, and so has its replica holder. Its ranks can afford one snapshot in `every` steps.
    Whole {
        id: SnapshotId,
        every: u32,
    },
    /// The node will never have its part.
    Void(SnapshotId),
    /// The node takes no more snapshots in this generation.
    GivenUp,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    pub safe: Option<SnapshotId>,
    /// The latest snapshot that any node has begun, and whether one has given it up.
    latest: Option<SnapshotId>,
    is_void: bool,
    /// The number of steps between snapshots that all nodes can afford, or 0 until that is known.
    pub every: u32,
    pub is_given_up: bool,
}

impl Verdict {
    /// Whether snapshot `id` is safe, or never will be. Either way, its node may begin another.
    pub fn has_decided(&self, id: SnapshotId) -> bool {
        Some(id) < self.latest || self.safe == Some(id) || (self.is_void && self.latest == Some(id))
    }
}

#[derive(Default)]
pub struct Tally {
    pub verdict: Verdict,
    /// The nodes that have the latest snapshot whole, and the longest interval that one of them asks for.
    whole: BTreeSet<u32>,
    every: u32,
}

impl Tally {
    pub fn count(&mut self, node: u32, nodes: u32, vote: Vote) {
        let verdict = &mut self.verdict;
        let (Vote::Writing(id) | Vote::Whole { id, .. } | Vote::Void(id)) = vote else {
            return verdict.is_given_up = true;
        };
        if Some(id) > verdict.latest {
            (verdict.latest, verdict.is_void, self.every) = (Some(id), false, 0);
            self.whole.clear();
        }
        match vote {
            _ if Some(id) < verdict.latest => {}
            Vote::Whole { every, .. } => {
                self.whole.insert(node);
                self.every = self.every.max(every);
                if self.whole.len() == nodes as usize {
                    (verdict.safe, verdict.every) = (Some(id), self.every);
                }
            }
            _ => verdict.is_void |= vote == Vote::Void(id),
        }
    }
}
