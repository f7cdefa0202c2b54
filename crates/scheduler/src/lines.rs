//! Groups waiting requests into lines. Requests that would have the same outcome share a line, and only its
//! head is tried. The cost of a pass thus grows with the kinds of request, and not with their number.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use remuster_core::Time;

use crate::ReplicaId;
use crate::accounts::AccountId;
use crate::application::AppKey;
use crate::need::Need;
use crate::queues::QueueId;
use crate::slab::Slab;

pub type LineId = usize;

/// Replicas of one application that are placed at once.
#[derive(Debug)]
pub struct Request {
    pub turn: Turn,
    pub line: LineId,
    pub need: Arc<Need>,
    /// The replicas, in the order of the need's pods.
    pub replica_ids: Vec<ReplicaId>,
}

/// A request's place in its queue. Lower goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn {
    pub recovering: Reverse<bool>,
    pub priority: Reverse<i32>,
    pub share: i64,
    pub submitted: (Time, u64),
    pub spare: bool,
    pub task_priority: Reverse<i32>,
    /// The task whose run is requested, or `None` for the gang.
    pub task: Option<u32>,
    pub app: AppKey,
}

impl Turn {
    /// The part of the turn that also orders its queue among the other queues.
    pub fn level(&self) -> (bool, i32) {
        (self.recovering.0, self.priority.0)
    }
}

/// Everything that decides whether a request can be placed, except for its turn.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kind {
    pub queue: QueueId,
    pub need: Arc<Need>,
    pub accounts: Arc<[AccountId]>,
    pub gang: bool,
    pub may_preempt: bool,
    pub estimate: Option<Duration>,
    /// The application, if it holds allocations, since those affect what more it can get.
    pub owner: Option<AppKey>,
}

#[derive(Debug)]
pub struct Line {
    pub kind: Kind,
    pub turns: BTreeSet<Turn>,
    /// Whether the line's requests could ever be placed, with the version of nodes and queues that this holds
    /// for.
    pub possible: Option<(u64, bool)>,
}

#[derive(Debug, Default)]
pub struct Lines {
    pub lines: Slab<Line>,
    by_kind: HashMap<Kind, LineId>,
    /// The lines whose head is worth trying even though no capacity has been freed.
    pub fresh: BTreeSet<(QueueId, LineId)>,
}

impl Lines {
    pub fn join(&mut self, kind: Kind, turn: Turn) -> LineId {
        let id = *self.by_kind.entry(kind).or_insert_with_key(|kind| {
            self.lines.insert(Line { kind: kind.clone(), turns: BTreeSet::new(), possible: None })
        });
        self.lines[id].turns.insert(turn);
        self.freshen(id);
        id
    }

    pub fn leave(&mut self, id: LineId, turn: &Turn) {
        self.lines[id].turns.remove(turn);
        if !self.lines[id].turns.is_empty() {
            self.freshen(id);
        } else if let Some(line) = self.lines.remove(id) {
            self.fresh.remove(&(line.kind.queue, id));
            self.by_kind.remove(&line.kind);
        }
    }

    pub fn freshen(&mut self, id: LineId) {
        self.fresh.insert((self.lines[id].kind.queue, id));
    }

    pub fn take_fresh_in(&mut self, queue: QueueId) -> Option<LineId> {
        let entry = *self.fresh.range((queue, 0)..=(queue, LineId::MAX)).next()?;
        self.fresh.remove(&entry);
        Some(entry.1)
    }
}
