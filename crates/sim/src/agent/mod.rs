//! An agent and its ranks, reduced to what the controller can see of them.

mod saves;
mod snapshots;
mod tasks;
mod training;

use std::time::Duration;

use remuster_core::model::node::{
    End, Exit, Generation, Launch, NodeFault, NodeStage, NodeStatus, Order, Profile, RankStatus,
    Symptom,
};
use remuster_core::model::pair_test::{PairOutcome, PairResult};
use remuster_core::model::record::Strategy;
use remuster_core::model::snapshot::Part;
use remuster_core::model::training::{Training, TrainingStage};
use remuster_core::{Signal, Time};

use self::tasks::Slots;
use self::training::{Trainer, is_parked};

const GRACE: Duration = Duration::from_secs(30);
const PEER_LOST: &str = "Connection closed by peer";

pub struct Agent {
    status: NodeStatus,
    /// The strategies that its ranks offer. If there are none, they do not use the training API.
    offers: Vec<Strategy>,
    pub trainer: Trainer,
    pub slots: Slots,
    pub launch: Launch,
    /// The parts of snapshots that it held when that launch came.
    pub parts_before: Vec<Part>,
    /// A launch that the agent is not ready for, and whether it is for standbys.
    pending: Option<(Launch, bool)>,
    preparing: bool,
    /// When the agent stops the ranks that it has left running so that they can save.
    grace_ends_at: Option<Time>,
    started_at: Time,
    stepped_at: Option<(Time, Time)>,
    /// When the stop that is under way will be over.
    stopped_at: Time,
    /// How long standbys take to get ready.
    pub prepares_in: Duration,
    pub hung: bool,
    /// Whether the agent's lease has expired, so that its ranks are paused.
    pub paused: bool,
    pub news: bool,
    /// Present once the agent has exited, and true if its launcher starts another.
    pub exited: Option<bool>,
}

impl Agent {
    pub fn new(profile: Profile, incarnation: u64, offers: Vec<Strategy>) -> Agent {
        let status = NodeStatus { profile, incarnation, ..NodeStatus::default() };
        Agent {
            status,
            offers,
            trainer: Trainer::default(),
            slots: Slots::default(),
            launch: Launch::default(),
            parts_before: Vec::new(),
            pending: None,
            preparing: false,
            grace_ends_at: None,
            started_at: Time(0),
            stepped_at: None,
            stopped_at: Time(0),
            prepares_in: Duration::from_secs(2),
            hung: false,
            paused: false,
            news: true,
            exited: None,
        }
    }

    pub fn profile(&self) -> &Profile {
        &self.status.profile
    }

    pub fn incarnation(&self) -> u64 {
        self.status.incarnation
    }

    /// The generation of which it has live ranks.
    pub fn live_generation(&self) -> Option<Generation> {
        (self.exited.is_none() && self.status.ranks.iter().any(|rank| rank.exit.is_none()))
            .then_some(self.status.generation)
    }

    /// Whether it runs ranks or tasks, and so needs its lease.
    pub fn is_busy(&self) -> bool {
        self.live_generation().is_some() || (self.exited.is_none() && self.slots.is_busy())
    }

    /// Like [`Agent::live_generation`], but ignoring ranks that are paused, parked or standbys, which write
    /// nothing.
    pub fn working_generation(&self) -> Option<Generation> {
        let works = |rank: &RankStatus| rank.exit.is_none() && !is_parked(rank);
        self.live_generation()
            .filter(|_| !(self.preparing || self.paused) && self.status.ranks.iter().any(works))
    }

    /// Whether all its ranks of `generation` are able to take part in a step.
    pub fn takes_part(&self, generation: Generation) -> bool {
        let whole = self.status.stage == NodeStage::Running
            && self.status.ranks.iter().all(|rank| rank.exit.is_none() && !is_parked(rank));
        self.exited.is_none() && self.status.generation == generation && whole
    }

    pub fn obey(&mut self, now: Time, order: Order, stop_takes: Duration) {
        let idle = self.status.stage == NodeStage::Idle;
        let latest =
            self.pending.as_ref().map_or(self.status.generation, |(launch, _)| launch.generation);
        match order {
            Order::Launch(launch) if launch.generation > latest => {
                self.pending = Some((launch, false))
            }
            Order::Prepare(launch) if launch.generation > latest && idle => {
                self.pending = Some((launch, true))
            }
            Order::Direct { generation, number, direction }
                if generation == self.status.generation
                    && number > self.status.directed
                    && self.status.stage != NodeStage::Stopping =>
            {
                self.direct(number, direction, now + stop_takes)
            }
            Order::Probe { generation, id, .. } if generation == self.status.generation => {
                self.status.probe = id
            }
            Order::Stop { generation, .. } if generation >= self.status.generation => {
                self.pending.take_if(|(launch, _)| launch.generation <= generation);
                if generation > self.status.generation && idle {
                    self.status.ranks.clear();
                }
                self.status.generation = generation;
                self.stop(now + stop_takes)
            }
            Order::Test(test) if idle => {
                // A node's name decides whether it passes, so that some seeds hold one.
                let outcome = match self.status.profile.name.ends_with('2') {
                    true => PairOutcome::NodeFailed("its product is wrong".into()),
                    false => PairOutcome::Passed(Duration::from_secs(1)),
                };
                self.status.tested = Some(PairResult { id: test.id, outcome });
            }
            Order::Work(work) => return self.take_work(work),
            Order::Dismiss { rejoin, .. } => self.exited = Some(rejoin),
            Order::Finish => self.exited = Some(false),
            _ => return,
        }
        self.news = true;
        self.advance_launch(now);
    }

    fn advance_launch(&mut self, now: Time) {
        let Some((launch, preparing)) = self.pending.take() else { return };
        let place = |launch: &Launch| (launch.first_rank, launch.world_size);
        let fits = launch.briefing.live
            && launch.generation.0 == self.status.generation.0 + 1
            && (!self.preparing || place(&launch) == place(&self.launch));
        match self.status.stage {
            NodeStage::Idle
                if self.status.interrupt.is_none() || launch.briefing.snapshots.only_saves =>
            {
                self.begin(now, launch, preparing)
            }
            NodeStage::Halted if fits => self.begin(now, launch, preparing),
            stage => {
                if stage == NodeStage::Halted || self.preparing {
                    self.halt(self.status.ranks.iter().map(|rank| rank.rank).collect(), now);
                }
                self.pending = Some((launch, preparing));
            }
        }
    }

    fn begin(&mut self, now: Time, launch: Launch, preparing: bool) {
        let rank = |local: u32| {
            let survivor = self.status.ranks.get(local as usize).filter(|rank| is_parked(rank));
            let offers = survivor.and_then(|rank| rank.training.as_ref()?.offers.clone());
            RankStatus {
                rank: launch.first_rank + local,
                pid: Some(launch.generation.0),
                training: (!self.offers.is_empty())
                    .then(|| Training { offers, ..Training::default() }),
                ..RankStatus::default()
            }
        };
        self.status.ranks = (0..self.status.profile.ranks).map(rank).collect();
        if !preparing {
            self.parts_before.clone_from(&self.status.snapshots);
            self.status.snapshots.retain(|part| launch.briefing.snapshots.kept.contains(&part.id));
        }
        (self.status.generation, self.status.job) = (launch.generation, launch.job.clone());
        (self.status.stage, self.status.directed) = (NodeStage::Running, 0);
        (self.launch, self.started_at, self.stepped_at, self.hung) = (launch, now, None, false);
        (self.trainer, self.preparing, self.news) =
            (self.trainer.next_generation(), preparing, true);
        if preparing {
            self.halt(Vec::new(), now + self.prepares_in);
        }
    }

    fn stop(&mut self, over_at: Time) {
        if !matches!(self.status.stage, NodeStage::Idle | NodeStage::Stopping) {
            (self.status.stage, self.stopped_at) = (NodeStage::Stopping, over_at);
        }
    }

    pub fn leave(&mut self, over_at: Time) {
        (self.status.interrupt, self.news) = (Some(Signal::TERM), true);
        if self.has_offers() {
            self.grace_ends_at.get_or_insert(over_at + GRACE);
        } else {
            self.stop(over_at);
        }
    }

    pub fn break_down(&mut self, symptom: Symptom, device: Option<String>) {
        let number = self.status.faults.len() as u64 + 1;
        self.status.faults.push(NodeFault {
            number,
            symptom,
            device,
            evidence: "simulated".into(),
        });
        self.news = true;
    }

    pub fn has_stepped(&self) -> bool {
        self.stepped_at.is_some() || self.all_at(TrainingStage::Training)
    }

    pub fn step(&mut self, now: Time) {
        self.trainer.position += 1;
        self.news |= self.stepped_at.is_none();
        self.stepped_at = Some((self.stepped_at.map_or(now, |(first, _)| first), now));
        self.status.ranks.iter_mut().for_each(|rank| rank.progress.steps += 1);
    }

    /// Ends the first `count` live ranks. Returns whether there was one.
    pub fn end_ranks(&mut self, now: Time, count: usize, end: End, stderr: &str) -> bool {
        let asked = self.status.stage != NodeStage::Running;
        let live = self.status.ranks.iter_mut().filter(|rank| rank.exit.is_none()).take(count);
        // `ago` holds the time of the exit until a status is made.
        let ended = live
            .map(|rank| {
                (rank.exit, rank.stderr) =
                    (Some(Exit { end, ago: now - Time(0), asked, oom: None }), stderr.into())
            })
            .count();
        self.news |= ended > 0;
        if self.status.stage == NodeStage::Halted {
            self.halt(Vec::new(), now);
        }
        ended > 0
    }

    /// Sends SIGTERM to the first live rank, which exits with code 0.
    pub fn obey_sigterm(&mut self, now: Time) -> bool {
        let rank = self.status.ranks.iter_mut().find(|rank| rank.exit.is_none());
        rank.into_iter().for_each(|rank| rank.obeyed = Some(Signal::TERM));
        self.end_ranks(now, 1, End::Code(0), "")
    }

    /// Makes the first live rank crash while Python shuts down.
    pub fn crash_after_script(&mut self, now: Time) {
        let rank = self.status.ranks.iter_mut().find(|rank| rank.exit.is_none());
        rank.into_iter().for_each(|rank| rank.exiting = true);
        self.end_ranks(now, 1, End::Signal(Signal(6)), "");
    }

    /// When the stop or halt that is under way needs a tick.
    pub fn poll_timeout(&self) -> Option<Time> {
        let is_busy = matches!(self.status.stage, NodeStage::Stopping | NodeStage::Halting);
        is_busy.then_some(self.stopped_at)
    }

    pub fn tick(&mut self, now: Time) {
        if self.grace_ends_at.is_some_and(|at| at <= now) {
            self.stop(now);
        }
        let frozen = self.status.stage == NodeStage::Halted && self.hung;
        if frozen || (self.status.stage == NodeStage::Halting && self.stopped_at <= now) {
            self.finish_halt(now);
        }
        if self.status.stage == NodeStage::Stopping && self.stopped_at <= now {
            self.end_ranks(now, usize::MAX, End::Signal(Signal::TERM), "");
            self.return_tickets(true);
            (self.status.stage, self.news) = (NodeStage::Idle, true);
        }
        self.advance_launch(now);
    }

    pub fn status(&mut self, now: Time) -> NodeStatus {
        (self.status.sequence, self.news) = (self.status.sequence + 1, false);
        let mut status = NodeStatus { age: now - self.started_at, ..self.status.clone() };
        status.slots = self.slots.status(status.profile.ranks);
        for rank in &mut status.ranks {
            rank.progress.first_beat_ago = self.stepped_at.map(|(first, _)| now - first);
            rank.progress.beat_ago = self.stepped_at.map(|(_, last)| now - last);
            rank.progress.work_ago = rank.progress.beat_ago.unwrap_or(status.age);
            rank.frozen_for =
                self.hung.then_some(rank.progress.work_ago).filter(|_| rank.exit.is_none());
            rank.saves.waiting_for = rank.saves.waiting_for.map(|since| now - (Time(0) + since));
            rank.exit.iter_mut().for_each(|exit| exit.ago = now - (Time(0) + exit.ago));
        }
        status
    }
}
