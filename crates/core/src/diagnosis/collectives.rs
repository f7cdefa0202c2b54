//! Follows the ranks' pending collectives, across groups and sends, to what they all wait for.
//!
//! A rank waits in its oldest pending collective, and in each pending send or receive. Under NCCL its stack does
//! not show that: it runs ahead, and blocks wherever it next needs a result.

use std::collections::{BTreeMap, BTreeSet};

use super::stack;
use crate::model::inspection::{Call, Group, Habit};
use crate::model::node::RankStatus;

/// Why a gang's collectives do not complete.
#[derive(Debug, PartialEq)]
pub enum Blockage<'a> {
    /// The ranks have made calls that cannot all complete.
    Conflict(Conflict<'a>),
    /// The `waiters` wait, directly or not, for ranks that wait for nobody. `call` is one that those hold up.
    Laggards { ranks: Vec<u32>, waiters: Vec<u32>, call: &'a Call },
    /// All of these ranks have made the call, so the fault is in a device or a link of one of them.
    Transfer(Side<'a>),
}

#[derive(Debug, PartialEq)]
pub struct Conflict<'a> {
    /// The different calls. The culprits' comes first if it `has_culprit`.
    pub sides: Vec<Side<'a>>,
    pub has_culprit: bool,
    /// The calls wait for each other. Otherwise they differ at the same place in one group.
    pub is_cycle: bool,
}

/// Ranks that have made the same call.
#[derive(Clone, Debug, PartialEq)]
pub struct Side<'a> {
    pub ranks: Vec<u32>,
    pub group: &'a Group,
    pub call: &'a Call,
}

struct Wait<'a> {
    side: Side<'a>,
    /// The ranks that have not made their part of the call, or have it queued behind another.
    awaited: Vec<u32>,
}

fn groups(rank: &RankStatus) -> &[Group] {
    rank.inspection.as_ref().map_or(&[], |inspection| &inspection.groups)
}

fn pending(rank: &RankStatus) -> impl Iterator<Item = (&Group, &Call)> {
    let calls = groups(rank).iter().flat_map(|group| group.calls.iter().map(move |c| (group, c)));
    calls.filter(|(_, call)| call.is_pending && (call.number.is_some() || call.peer.is_some()))
}

fn oldest_collective(rank: &RankStatus) -> Option<(&Group, &Call)> {
    pending(rank).filter(|(_, call)| call.number.is_some()).min_by_key(|(_, call)| call.order)
}

/// Whether a rank can do nothing until a pending call completes. One that has merely posted a call, and has gone
/// on to other work, is not.
pub fn is_blocked(rank: &RankStatus) -> bool {
    let Some(inspection) = &rank.inspection else { return false };
    let spins = inspection.is_running && oldest_collective(rank).is_some();
    let waits = inspection.is_synchronizing || stack::waits_for_peers(&rank.stack) || spins;
    pending(rank).next().is_some() && inspection.is_still && waits
}

/// `ranks` are in order. The `victims` among them, also in order, have failed in a collective for lack of a peer.
/// Returns `None` if the records show no wait.
pub fn analyse<'a>(ranks: &'a [RankStatus], victims: &[u32]) -> Option<Blockage<'a>> {
    let gang = Ranks { all: ranks, victims };
    let mut waits = gang.collective_waits();
    if let Some(sides) = waits.iter().find_map(|wait| gang.disagreement(&wait.side)) {
        return Some(Blockage::Conflict(gang.conflict(sides, false)));
    }
    waits.extend(gang.peer_waits());
    let passes_on = |rank: u32| gang.is_victim(rank) || gang.get(rank).is_some_and(is_blocked);
    let waiters: BTreeSet<u32> = waits.iter().flat_map(|w| &w.side.ranks).copied().collect();
    let blocked: BTreeSet<u32> = waiters.iter().copied().filter(|&rank| passes_on(rank)).collect();

    let cycle = deadlocked(&waits, &blocked);
    if !cycle.is_empty() {
        return Some(Blockage::Conflict(gang.conflict(cycle, true)));
    }
    let awaited = waits.iter().flat_map(|wait| &wait.awaited).copied();
    let roots: BTreeSet<u32> = awaited.filter(|rank| !blocked.contains(rank)).collect();
    let laggards = gang.likeliest(&roots, &waiters);
    if let Some(wait) = waits.iter().find(|wait| wait.awaited.iter().any(|r| laggards.contains(r)))
    {
        let waiters = waiters.difference(&laggards).copied().collect();
        return Some(Blockage::Laggards {
            ranks: laggards.into_iter().collect(),
            waiters,
            call: wait.side.call,
        });
    }
    let mut issued = waits.into_iter().filter(|wait| wait.awaited.is_empty()).map(|wait| wait.side);
    let mut side = issued.next()?;
    side.ranks.extend(issued.flat_map(|other| other.ranks));
    side.ranks.sort_unstable();
    side.ranks.dedup();
    Some(Blockage::Transfer(side))
}

/// The calls of a cycle from which no wait leads to a rank that could still move.
fn deadlocked<'a>(waits: &[Wait<'a>], blocked: &BTreeSet<u32>) -> Vec<Side<'a>> {
    let mut awaited_in = BTreeMap::<u32, Vec<usize>>::new();
    for (index, wait) in waits.iter().enumerate() {
        wait.awaited.iter().for_each(|&rank| awaited_in.entry(rank).or_default().push(index));
    }
    let may_end = |wait: &Wait<'_>| {
        wait.awaited.is_empty() || wait.awaited.iter().any(|rank| !blocked.contains(rank))
    };
    let mut queue: Vec<usize> = (0..waits.len()).filter(|&index| may_end(&waits[index])).collect();
    let (mut stuck, mut ending) = (blocked.clone(), BTreeSet::new());
    while let Some(index) = queue.pop() {
        let freed = ending.insert(index).then_some(&waits[index].side.ranks).into_iter().flatten();
        for rank in freed.filter(|rank| stuck.remove(rank)) {
            queue.extend(awaited_in.get(rank).into_iter().flatten());
        }
    }
    // Every rank that is left waits for another that is left, so following any one wait leads into a cycle.
    let mut wait_of = BTreeMap::new();
    for (index, wait) in waits.iter().enumerate().rev() {
        wait_of.extend(wait.side.ranks.iter().filter(|r| stuck.contains(r)).map(|&r| (r, index)));
    }
    let (mut path, mut places) = (Vec::new(), BTreeMap::new());
    let mut next = wait_of.values().next().copied();
    while let Some(index) = next {
        if let Some(start) = places.insert(index, path.len()) {
            return path[start..].iter().map(|&index: &usize| waits[index].side.clone()).collect();
        }
        path.push(index);
        next = waits[index].awaited.iter().find_map(|rank| wait_of.get(rank)).copied();
    }
    Vec::new()
}

#[derive(Clone, Copy)]
struct Ranks<'a, 'b> {
    all: &'a [RankStatus],
    victims: &'b [u32],
}

impl<'a> Ranks<'a, '_> {
    fn get(self, rank: u32) -> Option<&'a RankStatus> {
        self.all.binary_search_by_key(&rank, |status| status.rank).ok().map(|at| &self.all[at])
    }

    fn is_victim(self, rank: u32) -> bool {
        self.victims.binary_search(&rank).is_ok()
    }

    fn members(self, group: &Group) -> impl Iterator<Item = &'a RankStatus> {
        let size = self.all.last().map_or(0, |last| last.rank + 1);
        group.ranks(size).filter_map(move |rank| self.get(rank))
    }

    /// The rank's own record of a group.
    fn record(rank: &'a RankStatus, group: &Group) -> Option<&'a Group> {
        groups(rank).iter().find(|own| own.name == group.name && own.members == group.members)
    }

    fn collective_waits(self) -> Vec<Wait<'a>> {
        let mut sides = BTreeMap::<_, Side<'a>>::new();
        for rank in self.all {
            let Some((group, call)) = oldest_collective(rank) else { continue };
            let side = Side { ranks: Vec::new(), group, call };
            let key = (call.number, &group.name, &group.members);
            sides.entry(key).or_insert(side).ranks.push(rank.rank);
        }
        let wait = |side: Side<'a>| {
            let is_awaited = |member: &&RankStatus| match Ranks::record(member, side.group) {
                _ if side.ranks.binary_search(&member.rank).is_ok() => false,
                // A victim that left no record, as after NCCL's abort, was waiting too.
                None => member.inspection.is_some() || !self.is_victim(member.rank),
                Some(own) => {
                    let is_queued = |call: &Call| {
                        call.is_pending && call.number.is_some() && call.number <= side.call.number
                    };
                    Some(own.issued) < side.call.number || own.calls.iter().any(is_queued)
                }
            };
            let awaited = self.members(side.group).filter(is_awaited).map(|r| r.rank).collect();
            Wait { side, awaited }
        };
        sides.into_values().map(wait).collect()
    }

    fn peer_waits(self) -> Vec<Wait<'a>> {
        let mut waits = Vec::new();
        for rank in self.all {
            let mut peers = BTreeSet::new();
            for (group, call) in pending(rank) {
                let Some(peer) = call.peer.and_then(|peer| self.get(peer)) else { continue };
                let is_match = |other: &Call| {
                    other.is_pending
                        && other.peer == Some(rank.rank)
                        && other.operation != call.operation
                };
                let is_met =
                    Ranks::record(peer, group).is_some_and(|own| own.calls.iter().any(is_match));
                let awaited = Vec::from_iter((!is_met).then_some(peer.rank));
                let side = Side { ranks: vec![rank.rank], group, call };
                waits.extend(peers.insert(peer.rank).then_some(Wait { side, awaited }));
            }
        }
        waits
    }

    /// The different calls that a group's ranks have made at the place of `side`'s, if they differ.
    fn disagreement(self, side: &Side<'a>) -> Option<Vec<Side<'a>>> {
        let mut sides = BTreeMap::<_, Side<'a>>::new();
        for member in self.members(side.group) {
            let calls = Ranks::record(member, side.group).map_or(&[][..], |own| &own.calls);
            match calls.iter().rfind(|call| call.number == side.call.number) {
                Some(call) => {
                    let same = Side { ranks: Vec::new(), group: side.group, call };
                    sides
                        .entry((&call.operation, &call.size))
                        .or_insert(same)
                        .ranks
                        .push(member.rank)
                }
                // Calls with different names may yet match, as a barrier and an all_reduce do in NCCL.
                None if member.exit.is_none() => return None,
                None => {}
            }
        }
        (sides.len() > 1).then(|| sides.into_values().collect())
    }

    fn conflict(self, mut sides: Vec<Side<'a>>, is_cycle: bool) -> Conflict<'a> {
        let only = |test: &dyn Fn(&Side<'a>) -> bool| {
            let mut found = sides.iter().enumerate().filter(|(_, side)| test(side));
            found.next().filter(|_| found.next().is_none()).map(|(index, _)| index)
        };
        let count: usize = sides.iter().map(|side| side.ranks.len()).sum();
        let is_pair = sides.len() == 2;
        let minority = only(&|side| is_pair && side.ranks.len() * 2 < count);
        // A call that is new may be one that the others should have made too, so it proves nothing.
        let deviant = only(&|side| side.call.habit != Habit::Usual)
            .filter(|&index| sides[index].call.habit == Habit::Unusual);
        let culprit = if is_cycle { deviant.or(minority) } else { minority.or(deviant) };
        if let Some(index) = culprit {
            sides[..=index].rotate_right(1);
        }
        Conflict { sides, has_culprit: culprit.is_some(), is_cycle }
    }

    /// Those of the awaited ranks that are least likely to be waiting for one of the others by other means.
    fn likeliest(self, roots: &BTreeSet<u32>, waiters: &BTreeSet<u32>) -> BTreeSet<u32> {
        let innocence = |rank: u32| {
            let status = self.get(rank);
            let is_frozen = status.is_some_and(|status| status.frozen_for.is_some());
            let is_in_store =
                status.is_some_and(|status| stack::is_in_library_of_peers(&status.stack));
            (!is_frozen, waiters.contains(&rank), is_in_store)
        };
        let suspects = || roots.iter().copied().filter(|&rank| !self.is_victim(rank));
        let least = suspects().map(innocence).min();
        suspects().filter(|&rank| Some(innocence(rank)) == least).collect()
    }
}
