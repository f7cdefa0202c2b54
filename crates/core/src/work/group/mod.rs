//! The nodes of a gang or of a batch: who is there, which ranks each has, and what they report.

mod blame;
mod member;
pub mod selection;
pub mod wrappers;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

pub use self::blame::Blame;
use self::member::alive_in_training;
pub use self::member::{Assignment, Member};
use crate::Time;
use crate::budget::Achievement;
use crate::diagnosis::watchdog::Pace;
use crate::health::{Health, Ledger, Subject};
use crate::model::node::{Generation, NodeId, NodeStage, Progress, RankStatus};
use crate::model::record::{Checkpoint, RankPlace};
use crate::model::training::{Training, TrainingStage};

/// Each change of the ranks' assignment begins a new *generation* of the group.
#[derive(Clone, Debug, Default)]
pub struct WorkerGroup {
    pub generation: Generation,
    /// How many generations this controller and its predecessors have launched in this allocation.
    pub launches: u32,
    /// The attempts in the job's earlier allocations.
    pub earlier: u32,
    /// How many directions the ranks have had in this generation.
    pub directions: u64,
    /// Whether all ranks have finished training, and have been told that they may exit.
    pub released: bool,
    pub members: BTreeMap<NodeId, Member>,
    /// The assigned nodes that have left in this generation. Their last statuses show what they achieved.
    pub departed: Vec<Member>,
    pub formation: Formation,
    /// How many calls of torchrun the nodes' wrappers have finished, and when the first node made the current one.
    pub torchruns_done: u32,
    pub torchrun_since: Option<(Time, Generation)>,
    /// How many of the `launches` only passed between wrappers and their torchruns, and so were no restarts.
    pub handovers: u32,
}

/// The launch parameters that all nodes of a generation share.
#[derive(Clone, Debug, Default)]
pub struct Formation {
    /// The attempt that the generation belongs to.
    pub attempt: u32,
    pub nodes: u32,
    pub world_size: u32,
    pub store_host: String,
    pub store_port: u16,
    /// The address of the controller's machine, as other machines see it.
    pub home_address: String,
    /// Ranks of the last generation live on in this one.
    pub live: bool,
    /// The generation's ranks are the wrappers, which go on after their torchrun.
    pub follows_torchrun: bool,
    pub retries_left: u32,
    /// What the ranks are to resume from.
    pub checkpoint: Option<Checkpoint>,
    pub cold: bool,
}

impl WorkerGroup {
    pub fn remove(&mut self, id: &NodeId) -> Option<Member> {
        let member = self.members.remove(id)?;
        self.departed.extend(member.assignment.is_some().then(|| member.clone()));
        Some(member)
    }

    /// Begins the next generation, in which no node has an assignment yet.
    pub fn begin_generation(&mut self) {
        self.generation.0 += 1;
        self.launches += 1;
        self.directions = 0;
        self.released = false;
        self.departed.clear();
        self.members.values_mut().for_each(|member| member.assignment = None);
    }

    /// Forgets the faults of the nodes and devices that a user has released.
    pub fn clear_released(&mut self, ledger: &Ledger) {
        let is_released = |node: &str, device: Option<&String>| {
            let subject = Subject { node: node.to_owned(), device: device.cloned() };
            ledger.get(&subject).is_some_and(Health::is_released)
        };
        for member in self.members.values_mut() {
            let name = &member.status.profile.name;
            member.unfit.take_if(|_| is_released(name, None));
            member.bad_devices.retain(|device| !is_released(name, Some(device)));
            member.sick = member.sick && !is_released(name, None);
        }
    }

    pub fn assigned(&self) -> impl Iterator<Item = (&NodeId, &Member)> {
        self.members.iter().filter(|(_, member)| member.assignment.is_some())
    }

    pub fn has_disjoint_ranks(&self) -> bool {
        let mut all: Vec<Range<u32>> = self.assigned().map(|(_, member)| member.ranks()).collect();
        all.sort_by_key(|ranks| ranks.start);
        all.is_sorted_by(|earlier, later| earlier.end <= later.start)
    }

    pub fn holder_of(&self, rank: u32) -> Option<&Member> {
        self.members.values().chain(&self.departed).find(|member| member.holds_rank(rank))
    }

    /// The members whose statuses speak of this generation.
    pub fn current(&self) -> impl Iterator<Item = &Member> {
        self.members
            .values()
            .chain(&self.departed)
            .filter(|m| m.assignment.is_some() && m.status.generation == self.generation)
    }

    pub fn statuses(&self) -> impl Iterator<Item = &RankStatus> {
        self.current().flat_map(|member| &member.status.ranks)
    }

    /// Every rank of this generation, with the times of past events counted back from `now`. Idle times
    /// stay as reported, since a rank may have moved since.
    pub fn ranks(&self, now: Time) -> Vec<RankStatus> {
        let mut ranks = Vec::new();
        for member in self.current() {
            ranks.extend(member.status.ranks.iter().cloned().map(|mut rank| {
                // Without a failed rank's output, it is not known whether it is the cause or a victim, so it
                // is hidden.
                if !member.has_reported && rank.failure().is_some() {
                    rank.exit.iter_mut().for_each(|exit| exit.asked = true);
                    rank.training.iter_mut().for_each(|training| training.failed = false);
                    rank.lingers = false;
                }
                let exit_ago = rank.exit.as_mut().map(|exit| &mut exit.ago);
                for ago in [exit_ago, rank.traceback_ago.as_mut()].into_iter().flatten() {
                    *ago += now - member.heard_at;
                }
                rank
            }));
        }
        ranks.sort_by_key(|rank| rank.rank);
        ranks
    }

    fn all_assigned(&self, test: impl Fn(&Member) -> bool) -> bool {
        self.assigned()
            .all(|(_, member)| member.status.generation == self.generation && test(member))
    }

    pub fn any_failed(&self) -> bool {
        self.current()
            .filter(|m| m.has_reported)
            .flat_map(|m| &m.status.ranks)
            .any(|rank| rank.failure().is_some())
    }

    pub fn all_started(&self) -> bool {
        self.all_assigned(Member::is_full)
    }

    pub fn has_finished(&self, member: &Member) -> bool {
        member.status.generation == self.generation
            && member.is_full()
            && member.status.ranks.iter().all(RankStatus::finished)
    }

    pub fn all_finished(&self) -> bool {
        self.all_assigned(|member| self.has_finished(member))
            && self.departed.iter().all(|member| self.has_finished(member))
    }

    /// Whether a restart could only do again what has been done.
    pub fn all_past_script(&self) -> bool {
        let is_past =
            |m: &Member| m.is_full() && m.status.ranks.iter().all(RankStatus::is_past_script);
        self.current().count() == self.formation.nodes as usize && self.current().all(is_past)
    }

    /// Whether every assigned node has been heard from since the controller started.
    pub fn all_reported(&self) -> bool {
        self.assigned().all(|(_, member)| member.has_reported)
    }

    pub fn all_stopped(&self) -> bool {
        self.all_assigned(|member| member.status.stage == NodeStage::Idle)
    }

    pub fn all_halted(&self) -> bool {
        self.all_assigned(|Member { has_reported, status, .. }| {
            let parked = status.stage == NodeStage::Halted && status.directed == self.directions;
            *has_reported && (parked || status.stage == NodeStage::Idle)
        })
    }

    /// The last reported state of each rank that has entered the training API, dead or alive.
    pub fn trainings(&self) -> impl Iterator<Item = &Training> {
        self.statuses().filter_map(|rank| rank.training.as_ref())
    }

    pub fn training_error(&self) -> Option<String> {
        self.trainings().find_map(|training| training.error.clone())
    }

    /// Whether every rank is alive in the training API, and passes `test`.
    pub fn all_training(&self, test: impl Fn(&Training) -> bool) -> bool {
        self.departed.is_empty() && self.assigned().all(|(_, m)| self.is_training(m, &test))
    }

    /// Whether every rank of `member` is alive in the training API, and passes `test`.
    pub fn is_training(&self, member: &Member, test: impl Fn(&Training) -> bool) -> bool {
        member.status.generation == self.generation
            && member.is_full()
            && member.status.ranks.iter().all(|rank| alive_in_training(rank).is_some_and(&test))
    }

    /// The group as if no node had had a notice of termination. Such nodes stay for their grace period.
    pub fn ignoring_notices(&self) -> WorkerGroup {
        let mut group = self.clone();
        for member in group.members.values_mut() {
            member.status.interrupt.take_if(|signal| signal.is_notice());
        }
        group
    }

    pub fn takes_snapshots(&self) -> bool {
        self.all_training(|training| training.takes_snapshots)
    }

    pub fn survivors(&self) -> impl Iterator<Item = (&Member, &RankStatus, &Training)> {
        let current =
            self.assigned().map(|(_, m)| m).filter(|m| m.status.generation == self.generation);
        current.flat_map(|member| {
            let ranks = member.status.ranks.iter();
            ranks.filter_map(move |rank| Some((member, rank, alive_in_training(rank)?)))
        })
    }

    pub fn unparked(&self) -> Vec<u32> {
        let busy = self.survivors().filter(|(.., t)| t.stage != TrainingStage::Parked);
        busy.map(|(_, rank, _)| rank.rank).collect()
    }

    /// Whether all ranks have finished training, and at least one is waiting to be released.
    pub fn all_done(&self) -> bool {
        let done = |t: &Training| t.stage == TrainingStage::Done;
        // A rank that has merely left may be dying, since its connection closes before its exit is seen.
        let through = |r: &RankStatus| r.finished() || alive_in_training(r).is_some_and(done);
        self.all_assigned(|member| member.is_full() && member.status.ranks.iter().all(through))
            && self.trainings().any(done)
    }

    /// The steps that every rank of the training API has finished. Lost nodes are left out, as their statuses
    /// are stale.
    pub fn committed(&self) -> Option<u64> {
        let position = |rank: &RankStatus| {
            let Progress { resumed_from, steps, .. } = rank.progress;
            rank.training.as_ref()?.has_state().then_some(resumed_from + steps)
        };
        let present =
            self.assigned().filter(|(_, member)| member.status.generation == self.generation);
        present.flat_map(|(_, member)| &member.status.ranks).filter_map(position).min()
    }

    pub fn all_answered(&self, probe: u64) -> bool {
        self.all_assigned(|member| member.has_reported && member.status.probe >= probe)
    }

    /// How long the ranks have been running, on the node that started them last.
    pub fn age(&self) -> Duration {
        self.current()
            .filter(|member| !self.has_finished(member))
            .map(|member| member.status.age)
            .min()
            .unwrap_or_default()
    }

    pub fn unreaped(&self) -> Vec<u32> {
        self.members.values().flat_map(|m| m.status.unreaped.iter().copied()).collect()
    }

    pub fn beating(&self) -> u32 {
        self.statuses().filter(|rank| rank.progress.beat_ago.is_some()).count() as u32
    }

    /// When each rank first reported progress in this generation, for those that have.
    pub fn first_beats(&self) -> impl Iterator<Item = Time> {
        self.current().flat_map(|member| {
            let ranks = member.status.ranks.iter();
            ranks.filter_map(move |rank| Some(member.heard_at - rank.progress.first_beat_ago?))
        })
    }

    /// When a rank last reported progress in this generation.
    pub fn last_beat(&self) -> Option<Time> {
        let beats = self.current().flat_map(|member| {
            let ranks = member.status.ranks.iter();
            ranks.filter_map(move |rank| Some(member.heard_at - rank.progress.beat_ago?))
        });
        beats.max()
    }

    pub fn achievement(&self, pace: &Pace) -> Achievement {
        let progress = || self.statuses().map(|rank| &rank.progress);
        let beating_for =
            progress().filter_map(|p| p.first_beat_ago?.checked_sub(p.beat_ago?)).max();
        let furthest = progress().max_by_key(|p| (p.steps, p.resumed_from));
        Achievement {
            span: if pace.beats { beating_for.unwrap_or_default() } else { self.age() },
            beat: self.beating() > 0,
            printed: progress().any(|p| p.output_ago.is_some()),
            steps: furthest.map_or(0, |p| p.steps),
            resumed_from: furthest.map_or(0, |p| p.resumed_from),
        }
    }

    pub fn places(&self) -> Vec<RankPlace> {
        let place = |member: &Member, r: &RankStatus| RankPlace {
            rank: r.rank,
            node: member.name().to_owned(),
            pid: r.pid,
        };
        let mut places: Vec<RankPlace> =
            self.current().flat_map(|m| m.status.ranks.iter().map(move |r| place(m, r))).collect();
        places.sort_by_key(|place| place.rank);
        places
    }

    pub fn spares(&self) -> Vec<String> {
        self.members
            .values()
            .filter(|member| member.assignment.is_none())
            .map(|member| member.name().to_owned())
            .collect()
    }
}

stored! {
    struct WorkerGroup {
        "epoch" => generation: Generation,
        "launches" => launches: u32,
        #[serde(default)] "earlier" => earlier: u32,
        "directions" => directions: u64,
        "released" => released: bool,
        "members" => members: BTreeMap<NodeId, Member>,
        "departed" => departed: Vec<Member>,
        "formation" => formation: Formation,
        #[serde(default)] "torchruns_done" => torchruns_done: u32,
        "torchrun_since" => torchrun_since: Option<(Time, Generation)>,
        #[serde(default)] "handovers" => handovers: u32,
    }
}

stored! {
    struct Formation {
        "attempt" => attempt: u32,
        "nodes" => nodes: u32,
        "world_size" => world_size: u32,
        "store_host" => store_host: String,
        "store_port" => store_port: u16,
        "home_address" => home_address: String,
        "live" => live: bool,
        #[serde(default)] "follows_torchrun" => follows_torchrun: bool,
        "retries_left" => retries_left: u32,
        "checkpoint" => checkpoint: Option<Checkpoint>,
        #[serde(default)] "cold" => cold: bool,
    }
}
