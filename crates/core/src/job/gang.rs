//! The nodes of a job, and the latest that each has reported.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use crate::node::{Epoch, NodeFault, NodeId, NodeStage, NodeStatus, Progress, RankStatus};
use crate::planner::Achievement;
use crate::record::{Checkpoint, RankPlace};
use crate::training::{Training, TrainingStage};
use crate::watchdog::Pace;
use crate::{Time, batch};

/// A node's place in one epoch.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Seat {
    pub node_rank: u32,
    pub first_rank: u32,
    pub bad_devices: Vec<String>,
}

#[derive(Clone, Debug)]
pub(super) struct Member {
    pub status: NodeStatus,
    pub seat: Option<Seat>,
    pub heard_at: Time,
    pub joined_at: Time,
    /// The number of the last fault that has been dealt with.
    pub faults_seen: u64,
    /// What this job knows against the node, whatever the ledger's breaker has allowed.
    pub unfit: Option<NodeFault>,
    pub bad_devices: BTreeSet<String>,
    /// It has been found sick, and nothing has been done about that yet.
    pub sick: bool,
    /// In a job of tasks: how many tickets it would like, how many more only wait for their stubs,
    /// what it has been told to do with them, and until when their failures are put down to it.
    pub wanted: u32,
    pub unsealed: u32,
    pub pace: Option<batch::Pace>,
    pub held_until: Time,
    /// The number of the last problem that has been recorded, by the pid of its rank.
    pub problems_seen: BTreeMap<u32, u64>,
    /// False after a reload, which drops the ranks' output, until the node reports again.
    pub whole: bool,
}

impl Member {
    pub fn new(now: Time, status: NodeStatus) -> Member {
        Member {
            status,
            seat: None,
            heard_at: now,
            joined_at: now,
            faults_seen: 0,
            unfit: None,
            bad_devices: BTreeSet::new(),
            sick: false,
            wanted: 0,
            unsealed: 0,
            pace: None,
            held_until: Time(0),
            problems_seen: BTreeMap::new(),
            whole: true,
        }
    }

    pub fn name(&self) -> &str {
        &self.status.profile.name
    }

    /// Empty if it has no seat.
    pub fn ranks(&self) -> Range<u32> {
        self.seat.as_ref().map_or(0..0, |s| s.first_rank..s.first_rank + self.status.profile.ranks)
    }

    pub fn holds_rank(&self, rank: u32) -> bool {
        self.ranks().contains(&rank)
    }

    /// Each rank of this epoch with its device: they take the first good ones, one each.
    fn devices(&self) -> impl Iterator<Item = (u32, &String)> {
        let bad = |device| self.seat.iter().any(|seat| seat.bad_devices.contains(device));
        self.ranks().zip(self.status.profile.devices.iter().filter(move |&device| !bad(device)))
    }

    pub fn uses(&self, device: &str) -> bool {
        self.devices().any(|(_, used)| used == device)
    }

    /// Whether no known fault of the hardware can have spoiled what `rank` holds.
    pub fn is_sound_for(&self, rank: u32) -> bool {
        self.unfit.is_none()
            && !self.devices().any(|(user, used)| user == rank && self.bad_devices.contains(used))
    }

    /// Whether `rank` is alive in the training API, and has not been told to go.
    pub fn survives(&self, rank: u32) -> bool {
        let status = self.status.ranks.iter().find(|status| status.rank == rank);
        status.and_then(alive_in_training).is_some_and(|training| !training.notified)
    }

    fn is_full(&self) -> bool {
        self.status.ranks.len() == self.status.profile.ranks as usize
    }

    /// Stores a later status, and says whether it tells more than that time has passed.
    pub fn update(&mut self, now: Time, status: NodeStatus) -> bool {
        let outline = |s: &NodeStatus| {
            let count = |test: fn(&&RankStatus) -> bool| s.ranks.iter().filter(test).count();
            let ranks = (
                s.ranks.len(),
                count(|r| r.exit.is_some()),
                count(|r| r.progress.beat_ago.is_some()),
                count(|r| r.saves.newest.is_some()),
                count(|r| r.saves.resumed),
                count(|r| r.saves.waiting_for.is_some()),
            );
            (
                s.epoch,
                s.stage,
                (s.probe, s.directed),
                s.interrupt,
                s.aborts,
                s.faults.last().map(|f| f.number),
                ranks,
            )
        };
        // Ages grow by themselves, and a checkpoint calls for nothing.
        let account = |rank: &RankStatus| {
            let training = rank.training.clone()?;
            Some((
                training.milestones.len(),
                Training { milestones: Vec::new(), saved: None, ..training },
            ))
        };
        let news = !self.whole
            || outline(&status) != outline(&self.status)
            || status.ranks.iter().map(account).ne(self.status.ranks.iter().map(account));
        (self.status, self.heard_at, self.whole) = (status, now, true);
        news
    }
}

fn alive_in_training(rank: &RankStatus) -> Option<&Training> {
    rank.training.as_ref().filter(|t| rank.exit.is_none() && t.stage != TrainingStage::Left)
}

#[derive(Clone, Debug, Default)]
pub(super) struct Gang {
    pub epoch: Epoch,
    pub launches: u32,
    /// The attempts in the job's earlier allocations.
    pub earlier: u32,
    /// How many directions the ranks have had in this epoch.
    pub directions: u64,
    /// They have all been done with training, and have been let go.
    pub released: bool,
    pub members: BTreeMap<NodeId, Member>,
    /// Seated nodes that have gone in this epoch. Their last word tells what they had achieved.
    pub departed: Vec<Member>,
    pub formation: Formation,
}

/// What all nodes of an epoch are told alike.
#[derive(Clone, Debug, Default)]
pub(super) struct Formation {
    pub nodes: u32,
    pub world_size: u32,
    pub store_host: String,
    pub store_port: u16,
    /// The address of the controller's machine, as other machines see it.
    pub home_address: String,
    /// Ranks of the last epoch live on in this one.
    pub live: bool,
    pub retries_left: u32,
    /// What the ranks are to resume from.
    pub checkpoint: Option<Checkpoint>,
    pub cold: bool,
}

impl Gang {
    pub fn remove(&mut self, id: &NodeId) -> Option<Member> {
        let member = self.members.remove(id)?;
        self.departed.extend(member.seat.is_some().then(|| member.clone()));
        Some(member)
    }

    pub fn seated(&self) -> impl Iterator<Item = (&NodeId, &Member)> {
        self.members.iter().filter(|(_, member)| member.seat.is_some())
    }

    pub fn has_disjoint_ranks(&self) -> bool {
        let mut all: Vec<Range<u32>> = self.seated().map(|(_, member)| member.ranks()).collect();
        all.sort_by_key(|ranks| ranks.start);
        all.is_sorted_by(|earlier, later| earlier.end <= later.start)
    }

    pub fn holder_of(&self, rank: u32) -> Option<&Member> {
        self.members.values().chain(&self.departed).find(|member| member.holds_rank(rank))
    }

    /// The members whose statuses speak of this epoch.
    pub fn current(&self) -> impl Iterator<Item = &Member> {
        self.members
            .values()
            .chain(&self.departed)
            .filter(|m| m.seat.is_some() && m.status.epoch == self.epoch)
    }

    pub fn statuses(&self) -> impl Iterator<Item = &RankStatus> {
        self.current().flat_map(|member| &member.status.ranks)
    }

    /// Every rank of this epoch, with the times of past events counted back from `now`. Idle times
    /// stay as reported, since a rank may have moved since.
    pub fn ranks(&self, now: Time) -> Vec<RankStatus> {
        let mut ranks = Vec::new();
        for member in self.current() {
            ranks.extend(member.status.ranks.iter().cloned().map(|mut rank| {
                // Without its output, a failure cannot be told from a victim's.
                if !member.whole && rank.failure().is_some() {
                    rank.exit.iter_mut().for_each(|exit| exit.asked = true);
                    rank.training.iter_mut().for_each(|training| training.failed = false);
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

    fn all_seated(&self, test: impl Fn(&Member) -> bool) -> bool {
        self.seated().all(|(_, member)| member.status.epoch == self.epoch && test(member))
    }

    pub fn any_failed(&self) -> bool {
        self.current()
            .filter(|m| m.whole)
            .flat_map(|m| &m.status.ranks)
            .any(|rank| rank.failure().is_some())
    }

    pub fn all_started(&self) -> bool {
        self.all_seated(Member::is_full)
    }

    pub fn has_finished(&self, member: &Member) -> bool {
        member.status.epoch == self.epoch
            && member.is_full()
            && member.status.ranks.iter().all(RankStatus::finished)
    }

    pub fn all_finished(&self) -> bool {
        self.all_seated(|member| self.has_finished(member))
            && self.departed.iter().all(|member| self.has_finished(member))
    }

    /// Whether a restart could only do again what has been done.
    pub fn all_past_script(&self) -> bool {
        let is_past =
            |m: &Member| m.is_full() && m.status.ranks.iter().all(RankStatus::is_past_script);
        self.current().count() == self.formation.nodes as usize && self.current().all(is_past)
    }

    pub fn all_stopped(&self) -> bool {
        self.all_seated(|member| member.status.stage == NodeStage::Idle)
    }

    pub fn all_halted(&self) -> bool {
        self.all_seated(|Member { whole, status, .. }| {
            let parked = status.stage == NodeStage::Halted && status.directed == self.directions;
            *whole && (parked || status.stage == NodeStage::Idle)
        })
    }

    /// The last word of each rank that has entered the training API, dead or alive.
    pub fn trainings(&self) -> impl Iterator<Item = &Training> {
        self.statuses().filter_map(|rank| rank.training.as_ref())
    }

    pub fn training_error(&self) -> Option<String> {
        self.trainings().find_map(|training| training.error.clone())
    }

    /// Whether every rank is alive in the training API, and passes `test`.
    pub fn all_training(&self, test: impl Fn(&Training) -> bool) -> bool {
        let passes = |rank| alive_in_training(rank).is_some_and(&test);
        self.departed.is_empty()
            && self.seated().all(|(_, m)| {
                m.status.epoch == self.epoch && m.is_full() && m.status.ranks.iter().all(passes)
            })
    }

    pub fn survivors(&self) -> impl Iterator<Item = (&Member, &RankStatus, &Training)> {
        let current = self.seated().map(|(_, m)| m).filter(|m| m.status.epoch == self.epoch);
        current.flat_map(|member| {
            let ranks = member.status.ranks.iter();
            ranks.filter_map(move |rank| Some((member, rank, alive_in_training(rank)?)))
        })
    }

    pub fn unparked(&self) -> Vec<u32> {
        let busy = self.survivors().filter(|(.., t)| t.stage != TrainingStage::Parked);
        busy.map(|(_, rank, _)| rank.rank).collect()
    }

    /// Whether some rank waits for the others to be done with training, and all are.
    pub fn all_done(&self) -> bool {
        let done = |t: &Training| t.stage == TrainingStage::Done;
        // One that has merely left may be dying: its line closes before its exit is seen.
        let through = |r: &RankStatus| r.finished() || alive_in_training(r).is_some_and(done);
        self.all_seated(|member| member.is_full() && member.status.ranks.iter().all(through))
            && self.trainings().any(done)
    }

    /// The steps that every rank of the training API has finished. A lost node's word is old.
    pub fn committed(&self) -> Option<u64> {
        let position = |rank: &RankStatus| {
            let Progress { resumed_from, steps, .. } = rank.progress;
            rank.training.as_ref()?.has_state().then_some(resumed_from + steps)
        };
        let present = self.seated().filter(|(_, member)| member.status.epoch == self.epoch);
        present.flat_map(|(_, member)| &member.status.ranks).filter_map(position).min()
    }

    pub fn all_answered(&self, probe: u64) -> bool {
        self.all_seated(|member| member.whole && member.status.probe >= probe)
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

    /// When each rank that has beaten in this epoch first did.
    pub fn first_beats(&self) -> impl Iterator<Item = Time> {
        self.current().flat_map(|member| {
            let ranks = member.status.ranks.iter();
            ranks.filter_map(move |rank| Some(member.heard_at - rank.progress.first_beat_ago?))
        })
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
            .filter(|member| member.seat.is_none())
            .map(|member| member.name().to_owned())
            .collect()
    }
}

stored! {
    struct Seat {
        "node_rank" => node_rank: u32,
        "first_rank" => first_rank: u32,
        "bad_devices" => bad_devices: Vec<String>,
    }
}

stored! {
    struct Member {
        "status" => status: NodeStatus,
        "seat" => seat: Option<Seat>,
        "heard_at" => heard_at: Time,
        "joined_at" => joined_at: Time,
        "faults_seen" => faults_seen: u64,
        "unfit" => unfit: Option<NodeFault>,
        "bad_devices" => bad_devices: BTreeSet<String>,
        "sick" => sick: bool,
        "pace" => pace: Option<batch::Pace>,
        #[serde(default)] "held_until" => held_until: Time,
        #[serde(default)] "problems_seen" => problems_seen: BTreeMap<u32, u64>,
    } except { wanted, unsealed, whole }
}

stored! {
    struct Gang {
        "epoch" => epoch: Epoch,
        "launches" => launches: u32,
        #[serde(default)] "earlier" => earlier: u32,
        "directions" => directions: u64,
        "released" => released: bool,
        "members" => members: BTreeMap<NodeId, Member>,
        "departed" => departed: Vec<Member>,
        "formation" => formation: Formation,
    }
}

stored! {
    struct Formation {
        "nodes" => nodes: u32,
        "world_size" => world_size: u32,
        "store_host" => store_host: String,
        "store_port" => store_port: u16,
        "home_address" => home_address: String,
        "live" => live: bool,
        "retries_left" => retries_left: u32,
        "checkpoint" => checkpoint: Option<Checkpoint>,
        #[serde(default)] "cold" => cold: bool,
    }
}
