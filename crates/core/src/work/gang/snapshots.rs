//! Chooses the snapshot that a restart goes on from, and tells each node where its part of it is.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::Time;
use crate::model::node::{Generation, NodeId};
use crate::model::snapshot::{Instructions, Part, PartSource, Schedule, SnapshotId};
use crate::model::training::Endpoint;
use crate::work::group::{Member, WorkerGroup, selection};

/// A node has room for two snapshots: the one to restore, and one to go back to.
const KEPT_MAX: usize = 2;

#[derive(Clone, Debug, Default)]
pub(super) struct Snapshots {
    /// The first generation whose snapshots all count. Of earlier ones, only those in `kept` do.
    since: Generation,
    kept: Vec<SnapshotId>,
    restores: bool,
    /// The nodes that have to fetch their part, each with the holder and the part's ranks.
    fetches: BTreeMap<NodeId, (NodeId, Range<u32>)>,
    /// The step at which the job keeps failing, while it tries ever earlier states.
    failing_at: Option<u64>,
    only_saves: bool,
    /// The end of the grace period, if the job has been told to end and its ranks have had no chance to write a
    /// checkpoint since.
    save_by: Option<Time>,
}

/// A snapshot of which every rank's part is held somewhere.
pub(super) struct Whole<'a> {
    pub id: SnapshotId,
    /// Each part by its first rank, with the nodes that hold it.
    parts: BTreeMap<u32, (&'a Part, Vec<&'a NodeId>)>,
}

impl Whole<'_> {
    fn parts(&self) -> impl Iterator<Item = &Part> {
        self.parts.values().map(|(part, _)| *part)
    }

    pub fn world_size(&self) -> u32 {
        self.parts().next().map_or(0, |part| part.world_size)
    }

    pub fn can_be_saved(&self) -> bool {
        self.parts().all(|part| part.can_be_saved)
    }

    pub fn is_replicated(&self) -> bool {
        let first = self.parts().next().and_then(|part| part.replicated);
        first.is_some() && self.parts().all(|part| part.replicated == first)
    }

    /// Whether the snapshot was taken by nodes with the same ranks as the assigned ones.
    fn matches(&self, group: &WorkerGroup) -> bool {
        let has_part = |member: &Member| {
            self.parts
                .get(&member.ranks().start)
                .is_some_and(|(part, _)| part.ranks == member.ranks())
        };
        self.world_size() == group.formation.world_size
            && group.assigned().all(|(_, member)| has_part(member))
    }

    /// The part that a node has to fetch, with its holder. A holder that has ranks is the least likely to leave.
    fn fetch_for(
        &self,
        group: &WorkerGroup,
        node: &NodeId,
        member: &Member,
    ) -> Option<(NodeId, Range<u32>)> {
        let (_, (part, holders)) = self.parts.range(..=member.ranks().start).next_back()?;
        let has_ranks = |holder: &&&NodeId| group.members[**holder].assignment.is_some();
        let holder = holders.iter().find(has_ranks).or(holders.first())?;
        (!holders.contains(&node)).then(|| ((*holder).clone(), part.ranks.clone()))
    }
}

impl Snapshots {
    fn counts(&self, part: &Part) -> bool {
        part.id.generation >= self.since || self.kept.contains(&part.id)
    }

    /// Whether the current generation was started only to save a snapshot.
    pub fn only_saves(&self) -> bool {
        self.only_saves
    }

    pub fn save_by(&self) -> Option<Time> {
        self.save_by
    }

    /// Takes in that the job is to end by `deadline`.
    pub fn handle_notice(&mut self, group: &WorkerGroup, deadline: Time) {
        let mut parts = group.members.values().flat_map(|member| &member.status.snapshots);
        let may_have_any = parts.any(|part| part.can_be_saved) || !group.all_reported();
        self.save_by = may_have_any.then_some(deadline);
    }

    /// Takes in that the ranks have been ordered to write a checkpoint.
    pub fn handle_dump(&mut self) {
        self.save_by.take_if(|_| !self.only_saves);
    }

    /// The snapshots that can be restored, the newest first.
    pub fn whole<'a>(&self, group: &'a WorkerGroup) -> Vec<Whole<'a>> {
        let mut found: BTreeMap<SnapshotId, Whole<'a>> = BTreeMap::new();
        for (node, member) in group.members.iter().filter(|(_, m)| m.status.interrupt.is_none()) {
            for part in member.status.snapshots.iter().filter(|part| self.counts(part)) {
                let whole =
                    found.entry(part.id).or_insert(Whole { id: part.id, parts: BTreeMap::new() });
                whole.parts.entry(part.ranks.start).or_insert((part, Vec::new())).1.push(node);
            }
        }
        let has_all_ranks = |whole: &Whole<'_>| {
            whole.parts().map(|part| part.ranks.len()).sum::<usize>() == whole.world_size() as usize
        };
        found.into_values().rev().filter(has_all_ranks).collect()
    }

    /// Decides what the generation that has just been assigned restores. Returns a notice if there are
    /// snapshots and none of them serves.
    pub fn begin_generation(&mut self, group: &WorkerGroup, only_saves: bool) -> Option<String> {
        let staying = (only_saves && self.save_by.is_some()).then(|| group.ignoring_notices());
        let group = staying.as_ref().unwrap_or(group);
        let all = self.whole(group);
        let serves = |whole: &&Whole<'_>| whole.is_replicated() || whole.matches(group);
        let usable: Vec<&Whole<'_>> = all.iter().filter(serves).take(KEPT_MAX).collect();
        let restored = usable.first().filter(|_| !group.formation.live);
        let has_parts = || {
            group.members.values().any(|m| m.status.snapshots.iter().any(|part| self.counts(part)))
        };
        let size = group.formation.world_size;
        let notice = match (restored, all.first()) {
            _ if group.formation.live => None,
            (Some(whole), _) if whole.world_size() == size => None,
            (Some(whole), _) => Some(format!(
                "the snapshot of {} ranks is replicated, so it serves {size} as well",
                whole.world_size()
            )),
            (None, Some(whole)) => Some(format!(
                "the snapshot is divided among {} ranks and does not fit these {size}, so training goes back to the disk",
                whole.world_size()
            )),
            (None, None) => has_parts().then(|| {
                "no snapshot has every rank's part, so training goes back to the disk".into()
            }),
        };
        let fetch = |(node, member): (&NodeId, &Member)| {
            Some((node.clone(), restored?.fetch_for(group, node, member)?))
        };
        self.fetches = group.assigned().filter_map(fetch).collect();
        self.kept = usable.iter().map(|whole| whole.id).collect();
        (self.since, self.restores, self.only_saves) =
            (group.generation, restored.is_some(), only_saves);
        tracing::info!(kept = ?self.kept, restores = self.restores, "chose among the snapshots");
        notice
    }

    /// Takes in that ranks have failed by themselves at `position`. If a state that was restored has led to no
    /// more progress than that, it may be the cause, and is given up for an earlier one. Returns whether it is.
    pub fn go_back(&mut self, group: &WorkerGroup, position: u64, has_checkpoint: bool) -> bool {
        let has_newer =
            self.whole(group).first().is_some_and(|whole| whole.id.generation >= self.since);
        let is_stuck = !has_newer || self.failing_at.is_some_and(|step| position <= step);
        let has_earlier = self.kept.len() > 1 || has_checkpoint;
        // Ranks that could not load a snapshot would fare no better with the one before it.
        let is_unusable = group.training_error().is_some();
        if !(self.restores && (is_unusable || (is_stuck && has_earlier))) {
            return false;
        }
        self.kept.drain(..if is_unusable { self.kept.len() } else { 1 });
        self.since = Generation(group.generation.0 + 1);
        (self.restores, self.failing_at) = (false, Some(position));
        true
    }

    /// The first node coordinates, and the next node keeps this one's replica.
    pub fn instructions(
        &self,
        group: &WorkerGroup,
        schedule: Schedule,
        node: &NodeId,
        ring: Ring<'_>,
    ) -> Instructions {
        let endpoint = |other: &NodeId| {
            let member = group.members.get(other).filter(|_| other != node)?;
            let host = selection::address(member, &group.formation);
            Some(Endpoint { host, port: member.status.profile.snapshot_port })
        };
        let source = |(holder, ranks): &(NodeId, Range<u32>)| {
            Some(PartSource { holder: endpoint(holder)?, ranks: ranks.clone() })
        };
        Instructions {
            schedule,
            coordinator: ring.first.and_then(endpoint),
            replica_holder: ring.next.and_then(endpoint),
            kept: self.kept.clone(),
            restores: self.restores,
            source: self.fetches.get(node).and_then(source),
            only_saves: self.only_saves,
        }
    }
}

/// The assigned nodes that matter to one of them: the first, and the next after it.
pub(super) struct Ring<'a> {
    pub first: Option<&'a NodeId>,
    pub next: Option<&'a NodeId>,
}

stored! {
    struct Snapshots {
        "since" => since: Generation,
        "kept" => kept: Vec<SnapshotId>,
        "restores" => restores: bool,
        "fetches" => fetches: BTreeMap<NodeId, (NodeId, Range<u32>)>,
        "failing_at" => failing_at: Option<u64>,
        "only_saves" => only_saves: bool,
        "save_by" => save_by: Option<Time>,
    }
}
