//! The nodes of a job, and the latest that each has reported.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Time;
use crate::node::{Epoch, NodeStage, NodeStatus, RankStatus};
use crate::planner::Achievement;
use crate::record::RankPlace;
use crate::watchdog::Pace;

#[derive(Debug, PartialEq)]
pub(super) enum Change {
    /// The status is stale, or from a node that is not in the gang.
    Ignored,
    Updated,
    /// A new agent has taken the place of the one that was running the ranks.
    Replaced,
    /// The node is in a later epoch, so the job was reloaded from a store that had missed writes.
    Ahead,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Member {
    node_rank: u32,
    status: NodeStatus,
    heard_at: Time,
    /// False after a reload, which drops the ranks' output, until the node reports again.
    #[serde(skip)]
    whole: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Gang {
    ranks_per_node: u32,
    epoch: Epoch,
    store_port: u16,
    members: BTreeMap<String, Member>,
}

impl Gang {
    pub fn new(ranks_per_node: u32) -> Gang {
        Gang { ranks_per_node, epoch: Epoch::default(), store_port: 0, members: BTreeMap::new() }
    }

    pub fn update(&mut self, now: Time, mut status: NodeStatus, size_max: u32) -> Change {
        let node_rank = self.size();
        let Some(member) = self.members.get_mut(&status.name) else {
            if node_rank == size_max {
                return Change::Ignored;
            }
            let member = Member { node_rank, status, heard_at: now, whole: true };
            self.members.insert(member.status.name.clone(), member);
            return Change::Updated;
        };
        let known = &mut member.status;
        if (status.incarnation, status.sequence) < (known.incarnation, known.sequence) {
            return Change::Ignored;
        }
        let replaced = status.incarnation > known.incarnation;
        if replaced {
            // The lost agent's last word is all there is on what its ranks had achieved.
            status.ranks = std::mem::take(&mut known.ranks);
            (status.epoch, status.age) = (known.epoch, known.age);
        }
        let ahead = status.epoch > self.epoch;
        self.epoch = self.epoch.max(status.epoch);
        *member = Member { node_rank: member.node_rank, status, heard_at: now, whole: true };
        match (replaced, ahead) {
            (true, _) => Change::Replaced,
            (_, true) => Change::Ahead,
            _ => Change::Updated,
        }
    }

    /// Begins the next epoch, with its store on the first node.
    pub fn form(&mut self) {
        self.epoch.0 += 1;
        let first = self.members.values().find(|m| m.node_rank == 0);
        self.store_port = first.map_or(0, |m| m.status.store_port);
    }

    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    pub fn store_port(&self) -> u16 {
        self.store_port
    }

    pub fn size(&self) -> u32 {
        self.members.len() as u32
    }

    pub fn names(&self) -> Vec<String> {
        self.members.keys().cloned().collect()
    }

    pub fn node_rank(&self, node: &str) -> Option<u32> {
        self.members.get(node).map(|m| m.node_rank)
    }

    pub fn node_of(&self, rank: u32) -> Option<String> {
        let member = self.members.values().find(|m| m.node_rank == rank / self.ranks_per_node)?;
        Some(member.status.name.clone())
    }

    /// The statuses that speak of this epoch, each with the time that it came.
    pub fn current(&self) -> impl Iterator<Item = (&NodeStatus, Time)> {
        self.members
            .values()
            .filter(|m| m.status.epoch == self.epoch)
            .map(|m| (&m.status, m.heard_at))
    }

    /// The ranks of `node` as it last reported them.
    pub fn reported(&self, node: &str) -> &[RankStatus] {
        self.members.get(node).map_or(&[], |m| &m.status.ranks)
    }

    fn statuses(&self) -> impl Iterator<Item = &RankStatus> {
        self.current().flat_map(|(status, _)| &status.ranks)
    }

    /// Every rank of this epoch, with the times of past events counted back from `now`. Idle times
    /// stay as reported, since a rank may have moved since.
    pub fn ranks(&self, now: Time) -> Vec<RankStatus> {
        let mut ranks = Vec::new();
        for (status, heard_at) in self.current() {
            ranks.extend(status.ranks.iter().cloned().map(|mut rank| {
                let exit_ago = rank.exit.as_mut().map(|exit| &mut exit.ago);
                for ago in [exit_ago, rank.traceback_ago.as_mut()].into_iter().flatten() {
                    *ago += now - heard_at;
                }
                rank
            }));
        }
        ranks.sort_by_key(|rank| rank.rank);
        ranks
    }

    pub fn any_failed(&self) -> bool {
        let whole = self.members.values().filter(|m| m.whole && m.status.epoch == self.epoch);
        whole.flat_map(|m| &m.status.ranks).any(|rank| rank.failure().is_some())
    }

    pub fn all_started(&self) -> bool {
        self.statuses().count() as u32 == self.size() * self.ranks_per_node
    }

    pub fn all_finished(&self) -> bool {
        self.statuses().all(RankStatus::finished) && self.all_started()
    }

    pub fn any_stopping(&self) -> bool {
        self.current().any(|(status, _)| status.stage != NodeStage::Running)
    }

    pub fn all_stopped(&self) -> bool {
        self.members
            .values()
            .all(|m| m.status.epoch == self.epoch && m.status.stage == NodeStage::Idle)
    }

    pub fn all_answered(&self, probe: u64) -> bool {
        self.members
            .values()
            .all(|m| m.whole && m.status.epoch == self.epoch && m.status.probe >= probe)
    }

    pub fn heard_from_all_at(&self) -> Time {
        self.members.values().map(|m| m.heard_at).min().unwrap_or_default()
    }

    /// How long the ranks have been running, on the node that started them last.
    pub fn age(&self) -> Duration {
        self.current().map(|(status, _)| status.age).min().unwrap_or_default()
    }

    pub fn unreaped(&self) -> Vec<u32> {
        self.members.values().flat_map(|m| m.status.unreaped.iter().copied()).collect()
    }

    pub fn beating(&self) -> usize {
        self.statuses().filter(|rank| rank.progress.beat_ago.is_some()).count()
    }

    pub fn achievement(&self, pace: &Pace) -> Achievement {
        let progress = || self.statuses().map(|rank| &rank.progress);
        let beating_for =
            progress().filter_map(|p| p.first_beat_ago?.checked_sub(p.beat_ago?)).max();
        let furthest = progress().max_by_key(|p| p.steps);
        Achievement {
            span: if pace.beats { beating_for.unwrap_or_default() } else { self.age() },
            beat: self.beating() > 0,
            printed: progress().any(|p| p.output_ago.is_some()),
            steps: furthest.map_or(0, |p| p.steps),
            resumed_from: furthest.map_or(0, |p| p.resumed_from),
        }
    }

    pub fn places(&self) -> Vec<RankPlace> {
        let place = |node: &NodeStatus, r: &RankStatus| RankPlace {
            rank: r.rank,
            node: node.name.clone(),
            pid: r.pid,
        };
        let mut places: Vec<RankPlace> = self
            .current()
            .flat_map(|(node, _)| node.ranks.iter().map(move |r| place(node, r)))
            .collect();
        places.sort_by_key(|place| place.rank);
        places
    }
}
