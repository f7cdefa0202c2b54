//! Remembers which keepers hold the ranks' records. Each node's records go to the next node, to outlive it.

use std::ops::Range;

use super::snapshots::Ring;
use crate::model::node::{Generation, NodeId};
use crate::model::training::{Endpoint, Source};
use crate::work::group::WorkerGroup;
use crate::work::group::selection;

/// How many generations are remembered. After this many interrupted recoveries in a row, the oldest records
/// have long since been copied.
const ROSTERS_MAX: usize = 8;
/// A gang of thousands of nodes remembers fewer, so that its state stays small enough to be stored.
const ASSIGNMENTS_MAX: usize = 4096;

#[derive(Clone, Debug, Default)]
pub(super) struct Keepers {
    /// The generations since the last in which every rank had its state, that one included.
    rosters: Vec<Roster>,
}

#[derive(Clone, Debug)]
struct Roster {
    generation: Generation,
    /// Each node with its ranks, by node rank.
    assignments: Vec<(NodeId, Range<u32>)>,
    fallback_keeper: Option<NodeId>,
}

impl Keepers {
    pub fn begin_generation(&mut self, group: &WorkerGroup, live: bool) {
        let assignment =
            |(id, member): (&NodeId, &crate::work::group::Member)| (id.clone(), member.ranks());
        let mut assignments: Vec<_> = group.assigned().map(assignment).collect();
        assignments.sort_unstable_by_key(|(_, ranks)| ranks.start);
        let count = (ASSIGNMENTS_MAX / assignments.len().max(1)).clamp(1, ROSTERS_MAX);
        self.keep_last(if live { count } else { 0 });
        self.rosters.push(Roster {
            generation: group.generation,
            assignments,
            fallback_keeper: None,
        });
    }

    /// Forgets the earlier generations, now that every rank has put a record in this one.
    pub fn settle(&mut self) {
        self.keep_last(1);
    }

    fn keep_last(&mut self, count: usize) {
        self.rosters.drain(..self.rosters.len().saturating_sub(count));
    }

    pub fn set_fallback_keeper(&mut self, fallback_keeper: Option<NodeId>) {
        if let Some(roster) = self.rosters.last_mut() {
            roster.fallback_keeper = fallback_keeper;
        }
    }

    pub fn fallback_keeper(&self, group: &WorkerGroup) -> Option<Endpoint> {
        endpoint(group, self.rosters.last()?.fallback_keeper.as_ref()?)
    }

    pub fn keeper_of(&self, group: &WorkerGroup, node_rank: u32) -> Option<Endpoint> {
        endpoint(group, self.rosters.last()?.next(node_rank as usize))
    }

    pub fn ring(&self, node_rank: u32) -> Ring<'_> {
        let roster = self.rosters.last();
        Ring {
            first: roster.and_then(|roster| roster.assignments.first()).map(|(node, _)| node),
            next: roster.map(|roster| roster.next(node_rank as usize)),
        }
    }

    /// The keepers that are still there and may have records of `ranks`.
    pub fn sources(&self, group: &WorkerGroup, ranks: Range<u32>) -> Vec<Source> {
        let mut sources = Vec::new();
        for roster in &self.rosters {
            let first =
                roster.assignments.partition_point(|(_, assignment)| assignment.end <= ranks.start);
            let assignments = roster.assignments.iter().enumerate().skip(first);
            for (index, (own, assignment)) in
                assignments.take_while(|(_, (_, assignment))| assignment.start < ranks.end)
            {
                // A rank that parks also leaves its records on its own node.
                let mut nodes = vec![roster.next(index), own];
                nodes.extend(&roster.fallback_keeper);
                nodes.sort_unstable();
                nodes.dedup();
                sources.extend(nodes.into_iter().filter_map(|node| {
                    Some(Source {
                        keeper: endpoint(group, node)?,
                        generation: roster.generation,
                        ranks: assignment.start.max(ranks.start)..assignment.end.min(ranks.end),
                    })
                }));
            }
        }
        sources
    }
}

impl Roster {
    fn next(&self, node_rank: usize) -> &NodeId {
        &self.assignments[(node_rank + 1) % self.assignments.len()].0
    }
}

fn endpoint(group: &WorkerGroup, node: &NodeId) -> Option<Endpoint> {
    let member = group.members.get(node)?;
    let host = selection::address(member, &group.formation);
    Some(Endpoint { host, port: member.status.profile.beacon_port })
}

stored! {
    struct Keepers {
        "rosters" => rosters: Vec<Roster>,
    }
}

stored! {
    struct Roster {
        "epoch" => generation: Generation,
        "seats" => assignments: Vec<(NodeId, Range<u32>)>,
        "haven" => fallback_keeper: Option<NodeId>,
    }
}
