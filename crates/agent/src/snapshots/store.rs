//! What a node holds, and the rules for which of it may be overwritten.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use remuster_core::model::node::Generation;
use remuster_core::model::record::Origin;
use remuster_core::model::snapshot::{Instructions, Part, Schedule, SnapshotId};
use serde::Deserialize;

use super::buffer::Buffer;
use super::tally::{Tally, Verdict, Vote};

/// This node's place in a generation.
#[derive(Clone)]
pub struct Assignment {
    pub generation: Generation,
    pub ranks: Range<u32>,
    pub world_size: u32,
    pub node_rank: u32,
    pub nodes: u32,
    pub instructions: Instructions,
}

/// A whole part of a snapshot, with one piece for each of its ranks.
#[derive(Clone)]
pub struct Entry {
    pub part: Part,
    pub pieces: Vec<Piece>,
    /// Whether another node's ranks wrote it.
    pub is_replica: bool,
}

#[derive(Clone)]
pub struct Piece {
    pub buffer: Arc<Buffer>,
    pub length: u64,
    /// It is computed in the background, just after the piece is written.
    pub checksum: Option<u32>,
}

/// What a rank says of the piece that it has written.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct Commit {
    pub length: u64,
    /// The number of steps between snapshots that the rank can afford.
    pub every: u32,
    /// Present if the rank has written only its share of the tensors that all local ranks should have alike.
    pub sharing: Option<Sharing>,
    /// A digest of the weights and the optimizer's state, if the rank has them whole.
    pub replicated: Option<u64>,
    pub can_be_saved: bool,
}

/// A digest of the shared tensors' shapes, and one of their values.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub struct Sharing {
    pub structure: u64,
    pub digest: u64,
}

/// The latest snapshot that this node's ranks have begun.
struct Draft {
    id: SnapshotId,
    /// These move to an entry once every rank has committed.
    buffers: Vec<Arc<Buffer>>,
    commits: Vec<Option<Commit>>,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Stage {
    Writing,
    Replicating,
    Whole,
    Void,
}

pub enum Grant {
    Write(Arc<Buffer>),
    /// A peer has gone on to a later snapshot, or has missed this one.
    Skip,
    /// The node takes no snapshots.
    Off,
}

#[derive(Default)]
pub struct Store {
    assignment: Option<Assignment>,
    /// Whether the ranks run, so that entries may be overwritten.
    is_open: bool,
    entries: Vec<Entry>,
    draft: Option<Draft>,
    /// The snapshot that must not be overwritten.
    safe: Option<SnapshotId>,
    verdict: Verdict,
    /// The count of all nodes' votes, on the first node.
    tally: Tally,
    /// What the ranks are to restore once it has been fetched and verified, or why they cannot.
    pub restore: Option<Result<(Entry, Origin), String>>,
    /// How many ranks have finished with it.
    loaded: usize,
    /// The snapshots from which ranks are copying a checkpoint. A rank may outlive its generation.
    loans: Vec<SnapshotId>,
    /// The local ranks have turned out to differ, so each writes all of its state.
    pub ranks_differ: bool,
    refuses_replicas: bool,
    has_given_up: bool,
    oom_kills: u32,
    notices: Vec<String>,
}

/// Generations, and what the agent's loop needs.
impl Store {
    pub fn begin_generation(&mut self, assignment: Assignment) {
        let kept = &assignment.instructions.kept;
        let entries = self.entries.extract_if(.., |entry| kept.contains(&entry.part.id)).collect();
        let fresh = Store {
            is_open: true,
            entries,
            safe: kept.first().copied(),
            assignment: Some(assignment),
            loans: std::mem::take(&mut self.loans),
            ranks_differ: self.ranks_differ,
            oom_kills: self.oom_kills,
            notices: std::mem::take(&mut self.notices),
            ..Store::default()
        };
        let old = std::mem::replace(self, fresh);
        if old.holds_memory() {
            // Freeing gigabytes takes a while, and the ranks are about to start.
            let _ = std::thread::Builder::new().spawn(move || drop(old));
        }
    }

    pub fn assignment(&self) -> Option<&Assignment> {
        self.assignment.as_ref()
    }

    pub fn is_in(&self, generation: Generation) -> bool {
        self.assignment.as_ref().is_some_and(|own| own.generation == generation)
    }

    pub fn is_open(&self) -> bool {
        self.is_open
    }

    pub fn freeze(&mut self) {
        self.is_open = false;
    }

    pub fn parts(&self) -> Vec<Part> {
        self.entries.iter().map(|entry| entry.part.clone()).collect()
    }

    pub fn find(&self, id: SnapshotId, ranks: &Range<u32>) -> Option<&Entry> {
        self.entries().find(|entry| entry.part.id == id && entry.part.ranks == *ranks)
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter()
    }

    pub fn notice(&mut self, text: String) {
        self.notices.push(text);
    }

    pub fn has_notices(&self) -> bool {
        !self.notices.is_empty()
    }

    pub fn take_notices(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notices)
    }
}

/// The snapshots of this node's ranks, which are known by their local ranks.
impl Store {
    pub fn is_off(&self) -> bool {
        self.has_given_up || !self.is_open
    }

    /// The number of steps between two snapshots.
    pub fn every(&self) -> u32 {
        match self.assignment.as_ref().map(|own| own.instructions.schedule) {
            Some(Schedule::Every(steps)) => steps,
            _ => self.verdict.every.max(1),
        }
    }

    /// Whether a rank that has come to snapshot `id` can be answered. It cannot while the last one that it
    /// wrote may yet become the safe one, or while the buffers that it would get are lent.
    pub fn may_begin(&self, local: usize, id: SnapshotId) -> bool {
        let Some(draft) = self.draft.as_ref().filter(|draft| draft.id < id) else { return true };
        let is_decided = match draft.stage {
            Stage::Writing => draft.commits[local].is_none() || self.verdict.has_decided(draft.id),
            Stage::Replicating => false,
            Stage::Whole => self.verdict.has_decided(draft.id),
            Stage::Void => true,
        };
        self.is_off() || (is_decided && self.loans.iter().all(|&lent| Some(lent) == self.safe))
    }

    /// Call this once [`Store::may_begin`].
    pub fn begin(&mut self, local: usize, id: SnapshotId) -> io::Result<Grant> {
        let Some(ranks) =
            self.assignment.as_ref().map(|own| own.ranks.clone()).filter(|_| !self.is_off())
        else {
            return Ok(Grant::Off);
        };
        if self.draft.as_ref().is_none_or(|draft| draft.id < id) {
            let unused = self.draft.take().map(|draft| draft.buffers).filter(|own| !own.is_empty());
            let buffers = unused.map_or_else(|| self.recycle(&ranks, self.safe), Ok)?;
            let commits = vec![None; ranks.len()];
            self.draft = Some(Draft { id, buffers, commits, stage: Stage::Writing });
        }
        Ok(self.writing(id).map_or(Grant::Skip, |draft| Grant::Write(draft.buffers[local].clone())))
    }

    /// Takes the buffers of a part of these ranks that is neither `safe` nor lent, or makes new ones.
    fn recycle(
        &mut self,
        ranks: &Range<u32>,
        safe: Option<SnapshotId>,
    ) -> io::Result<Vec<Arc<Buffer>>> {
        let is_spent = |Entry { part, .. }: &mut Entry| {
            part.ranks == *ranks && Some(part.id) != safe && !self.loans.contains(&part.id)
        };
        match self.entries.extract_if(.., is_spent).last() {
            Some(entry) => Ok(entry.pieces.into_iter().map(|piece| piece.buffer).collect()),
            None => ranks.clone().map(|_| Buffer::new().map(Arc::new)).collect(),
        }
    }

    fn writing(&mut self, id: SnapshotId) -> Option<&mut Draft> {
        self.draft.as_mut().filter(|draft| (draft.id, draft.stage) == (id, Stage::Writing))
    }

    /// A rank will not write its piece of this snapshot.
    pub fn skip(&mut self, id: SnapshotId) {
        self.writing(id).into_iter().for_each(|draft| draft.stage = Stage::Void);
    }

    pub fn commit(&mut self, local: usize, id: SnapshotId, commit: Commit) {
        let Some(Assignment { ranks, world_size, .. }) = self.assignment.clone() else { return };
        let Some(draft) = self.writing(id) else { return };
        draft.commits[local] = Some(commit);
        let Some(commits) = draft.commits.iter().copied().collect::<Option<Vec<Commit>>>() else {
            return;
        };
        if commits.iter().any(|other| other.sharing != commit.sharing) {
            draft.stage = Stage::Void;
            return self.ranks_differ = true;
        }
        draft.stage = Stage::Replicating;
        let piece = |(buffer, commit): (_, &Commit)| Piece {
            buffer,
            length: commit.length,
            checksum: None,
        };
        let pieces = draft.buffers.drain(..).zip(&commits).map(piece).collect();
        let is_alike = commits.iter().all(|other| other.replicated == commit.replicated);
        let replicated = commit.replicated.filter(|_| is_alike);
        let part = Part { id, ranks, world_size, replicated, can_be_saved: commit.can_be_saved };
        self.entries.push(Entry { part, pieces, is_replica: false });
    }

    /// Whether this node's ranks may yet write their part of snapshot `id`.
    pub fn is_awaited(&self, id: SnapshotId) -> bool {
        let is_open = |draft: &Draft| (draft.id, draft.stage) <= (id, Stage::Writing);
        !self.is_off() && self.draft.as_ref().is_none_or(is_open)
    }

    /// Keeps this node's part from being overwritten until [`Store::end_loan`].
    pub fn lend(&mut self, id: SnapshotId) -> Option<Entry> {
        let entry = self.find(id, &self.assignment.as_ref()?.ranks)?.clone();
        self.loans.push(id);
        Some(entry)
    }

    pub fn end_loan(&mut self, id: SnapshotId) {
        if let Some(index) = self.loans.iter().position(|&other| other == id) {
            self.loans.swap_remove(index);
        }
    }

    /// The part that is being restored keeps its memory until the last rank has finished with it.
    pub fn note_loaded(&mut self) {
        self.loaded += 1;
        if self.assignment.as_ref().is_some_and(|own| self.loaded == own.ranks.len()) {
            self.restore = Some(Err("it has been restored already".into()));
        }
    }

    /// The part that the ranks have written, and that has yet to be replicated.
    pub fn unreplicated(&self) -> Option<&Entry> {
        let draft = self.draft.as_ref().filter(|draft| draft.stage == Stage::Replicating)?;
        self.find(draft.id, &self.assignment.as_ref()?.ranks)
    }

    pub fn set_checksums(&mut self, checked: &Entry) {
        let same = self.entries.iter_mut().filter(|entry| entry.part == checked.part);
        same.for_each(|entry| entry.pieces.clone_from(&checked.pieces));
    }

    pub fn set_replicated(&mut self, id: SnapshotId) {
        let draft = self
            .draft
            .iter_mut()
            .filter(|draft| (draft.id, draft.stage) == (id, Stage::Replicating));
        draft.for_each(|draft| draft.stage = Stage::Whole);
    }

    pub fn vote(&self) -> Option<Vote> {
        if self.has_given_up {
            return Some(Vote::GivenUp);
        }
        let &Draft { id, stage, ref commits, .. } = self.draft.as_ref()?;
        Some(match stage {
            Stage::Writing | Stage::Replicating => Vote::Writing(id),
            Stage::Whole => Vote::Whole {
                id,
                every: commits.iter().flatten().map(|own| own.every).max().unwrap_or(1),
            },
            Stage::Void => Vote::Void(id),
        })
    }

    /// Counts a node's vote on the first node, and returns the verdict.
    pub fn count(&mut self, generation: Generation, node_rank: u32, vote: Vote) -> Option<Verdict> {
        let nodes = self.assignment.as_ref().filter(|own| own.generation == generation)?.nodes;
        self.tally.count(node_rank, nodes, vote);
        self.take_verdict(self.tally.verdict);
        Some(self.verdict)
    }

    pub fn safe(&self) -> Option<SnapshotId> {
        self.safe
    }

    pub fn verdict(&self) -> Verdict {
        self.verdict
    }

    pub fn take_verdict(&mut self, verdict: Verdict) {
        (self.verdict, self.safe) = (verdict, self.safe.max(verdict.safe));
        if !self.is_open {
            return;
        } else if verdict.is_given_up {
            return self.release();
        }
        // Parts of ranks that this node no longer writes or replicates would never be overwritten.
        if let Some(safe) = verdict.safe {
            let in_use = self.entries().filter(|entry| entry.part.id >= safe);
            let in_use: Vec<Range<u32>> = in_use.map(|entry| entry.part.ranks.clone()).collect();
            self.entries.retain(|entry| in_use.contains(&entry.part.ranks));
        }
    }
}

/// Other nodes' parts.
impl Store {
    /// Returns the buffers for a replica, if it can be taken. `safe` is the sender's safe snapshot.
    pub fn admit(&mut self, part: &Part, safe: Option<SnapshotId>) -> Option<Vec<Arc<Buffer>>> {
        let is_wanted = !(self.is_off() || self.refuses_replicas);
        is_wanted.then(|| self.recycle(&part.ranks, safe).ok()).flatten()
    }

    pub fn insert(&mut self, entry: Entry) {
        if !self.has_given_up && self.find(entry.part.id, &entry.part.ranks).is_none() {
            self.entries.push(entry);
        }
    }
}

/// Memory.
impl Store {
    pub fn holds_memory(&self) -> bool {
        !self.entries.is_empty() || self.draft.is_some()
    }

    /// How many times their own size snapshots must leave free.
    pub fn caution(&self) -> u64 {
        4u64.saturating_pow(self.oom_kills)
    }

    pub fn raise_caution(&mut self) {
        self.oom_kills += u32::from(self.holds_memory());
    }

    pub fn refuse_replicas(&mut self, why: &str) {
        if !std::mem::replace(&mut self.refuses_replicas, true) {
            let own = self.assignment.as_ref().map(|own| own.ranks.clone());
            self.entries.retain(|entry| Some(&entry.part.ranks) == own.as_ref());
            self.notice(format!("keeps no replicas of snapshots, since {why}; the loss of a node now goes back to the disk"));
        }
    }

    /// Gives up the replicas if there are any, and otherwise all snapshots.
    pub fn shrink(&mut self, why: &str) {
        let has_peers = self.assignment.as_ref().is_some_and(|own| own.nodes > 1);
        if has_peers && !self.refuses_replicas {
            self.refuse_replicas(why);
        } else if !self.has_given_up {
            self.notice(format!(
                "takes no snapshots, since {why}; a fault now goes back to the disk"
            ));
            self.release();
        }
    }

    fn release(&mut self) {
        (self.has_given_up, self.draft) = (true, None);
        self.entries.clear();
    }
}
