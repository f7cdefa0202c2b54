//! Remembers where the ranks' records are. Each node's go to the next node, so as to outlive it.

use std::ops::Range;

use super::gang::Gang;
use super::seating;
use crate::node::{Epoch, NodeId};
use crate::training::{Endpoint, Source};

/// Recoveries that are cut short this often in a row have long since copied the oldest records.
const ROSTERS_MAX: usize = 8;

#[derive(Clone, Debug, Default)]
pub(super) struct Keepers {
    /// The epochs since the last in which every rank had its state, that one included.
    rosters: Vec<Roster>,
}

#[derive(Clone, Debug)]
struct Roster {
    epoch: Epoch,
    /// By node rank.
    seats: Vec<(NodeId, Range<u32>)>,
    haven: Option<NodeId>,
}

impl Keepers {
    pub fn begin_epoch(&mut self, gang: &Gang, live: bool) {
        let seat = |(id, member): (&NodeId, &super::gang::Member)| (id.clone(), member.ranks());
        let mut seats: Vec<_> = gang.seated().map(seat).collect();
        seats.sort_unstable_by_key(|(_, ranks)| ranks.start);
        self.keep_last(if live { ROSTERS_MAX } else { 0 });
        self.rosters.push(Roster { epoch: gang.epoch, seats, haven: None });
    }

    /// Every rank has put a record in this epoch.
    pub fn settle(&mut self) {
        self.keep_last(1);
    }

    fn keep_last(&mut self, count: usize) {
        self.rosters.drain(..self.rosters.len().saturating_sub(count));
    }

    pub fn set_haven(&mut self, haven: Option<NodeId>) {
        if let Some(roster) = self.rosters.last_mut() {
            roster.haven = haven;
        }
    }

    pub fn haven(&self, gang: &Gang) -> Option<Endpoint> {
        endpoint(gang, self.rosters.last()?.haven.as_ref()?)
    }

    pub fn keeper_of(&self, gang: &Gang, node_rank: u32) -> Option<Endpoint> {
        endpoint(gang, self.rosters.last()?.next(node_rank as usize))
    }

    /// The keepers that are still there and may have records of `ranks`.
    pub fn sources(&self, gang: &Gang, ranks: Range<u32>) -> Vec<Source> {
        let mut sources = Vec::new();
        for roster in &self.rosters {
            let first = roster.seats.partition_point(|(_, seat)| seat.end <= ranks.start);
            let seats = roster.seats.iter().enumerate().skip(first);
            for (index, (own, seat)) in seats.take_while(|(_, (_, seat))| seat.start < ranks.end) {
                // A rank that parks also leaves its records on its own node.
                let mut nodes = vec![roster.next(index), own];
                nodes.extend(&roster.haven);
                nodes.sort_unstable();
                nodes.dedup();
                sources.extend(nodes.into_iter().filter_map(|node| {
                    Some(Source {
                        keeper: endpoint(gang, node)?,
                        epoch: roster.epoch,
                        ranks: seat.start.max(ranks.start)..seat.end.min(ranks.end),
                    })
                }));
            }
        }
        sources
    }
}

impl Roster {
    fn next(&self, node_rank: usize) -> &NodeId {
        &self.seats[(node_rank + 1) % self.seats.len()].0
    }
}

fn endpoint(gang: &Gang, node: &NodeId) -> Option<Endpoint> {
    let member = gang.members.get(node)?;
    let host = seating::address(member, &gang.formation);
    Some(Endpoint { host, port: member.status.profile.beacon_port })
}

stored! {
    struct Keepers {
        "rosters" => rosters: Vec<Roster>,
    }
}

stored! {
    struct Roster {
        "epoch" => epoch: Epoch,
        "seats" => seats: Vec<(NodeId, Range<u32>)>,
        "haven" => haven: Option<NodeId>,
    }
}
