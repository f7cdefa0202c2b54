//! Ranks that use the training API, and what their agent does for them.

use std::time::Duration;

use remuster_core::model::node::{End, Exit, NodeStage, RankStatus};
use remuster_core::model::record::{Origin, Strategy};
use remuster_core::model::training::{Direction, Training, TrainingStage};
use remuster_core::{Signal, Time};

use super::{Agent, PEER_LOST};

/// What the ranks of one node know.
#[derive(Default)]
pub struct Trainer {
    /// The steps that they have finished.
    pub position: u64,
    /// The step boundary that the ranks have promised and, once it is known, the one at which all pause.
    pause: Option<(u64, Option<u64>)>,
    to_kill: Vec<u32>,
    /// The number of a direction to dump, and the rank that is to write alone.
    dump: Option<(u64, Option<u32>)>,
    released: bool,
}

impl Trainer {
    pub(super) fn next_generation(&self) -> Trainer {
        Trainer { position: self.position, ..Trainer::default() }
    }
}

pub(super) fn is_parked(rank: &RankStatus) -> bool {
    rank.exit.is_none() && rank.training.as_ref().is_some_and(|t| t.stage == TrainingStage::Parked)
}

impl Agent {
    pub(super) fn trainings(&mut self) -> impl Iterator<Item = &mut Training> {
        self.news = true;
        let live = self.status.ranks.iter_mut().filter(|rank| rank.exit.is_none());
        live.filter_map(|rank| rank.training.as_mut())
    }

    pub fn all_at(&self, stage: TrainingStage) -> bool {
        self.status.ranks.iter().all(|r| r.training.as_ref().is_some_and(|t| t.stage == stage))
    }

    pub(super) fn has_offers(&self) -> bool {
        self.status.ranks.iter().any(|r| r.training.as_ref().is_some_and(|t| t.offers.is_some()))
    }

    /// The step that a survivor has brought into this generation.
    pub fn brought(&self) -> Option<u64> {
        self.has_offers().then_some(self.trainer.position)
    }

    pub(super) fn direct(&mut self, number: u64, direction: Direction, over_at: Time) {
        self.status.directed = number;
        let position = self.trainer.position;
        match direction {
            Direction::Pause { at, .. } => {
                let promised = self.trainer.pause.filter(|_| at.is_some());
                let promise = promised.map_or(position + 1, |(promise, _)| promise);
                self.trainer.pause = Some((promise, at));
                self.trainings().for_each(|t| (t.heard, t.promise) = (number, Some(promise)));
            }
            Direction::Proceed => {
                self.trainer.pause = None;
                self.release_writer();
            }
            Direction::Halt { to_kill, .. } => self.halt(to_kill, over_at),
            Direction::Dump { writer, .. } => self.trainer.dump = Some((number, writer)),
            Direction::Release => (self.trainer.released, self.trainer.pause) = (true, None),
        }
    }

    pub(super) fn halt(&mut self, to_kill: Vec<u32>, over_at: Time) {
        self.trainer.to_kill.extend(to_kill);
        if matches!(self.status.stage, NodeStage::Running | NodeStage::Halted) {
            (self.status.stage, self.stopped_at) = (NodeStage::Halting, over_at);
        }
    }

    pub(super) fn finish_halt(&mut self, now: Time) {
        let (hung, position) = (std::mem::take(&mut self.hung), self.trainer.position);
        for rank in self.status.ranks.iter_mut().filter(|rank| rank.exit.is_none()) {
            match &mut rank.training {
                Some(training) if !hung && !self.trainer.to_kill.contains(&rank.rank) => {
                    training.stage = TrainingStage::Parked;
                    training.holds = training.offers.as_ref().map(|_| position);
                }
                _ => {
                    let end = End::Signal(Signal::TERM);
                    rank.exit = Some(Exit { end, ago: now - Time(0), asked: true, oom: None });
                }
            }
        }
        let parked = self.status.ranks.iter().any(is_parked);
        self.status.stage = if parked { NodeStage::Halted } else { NodeStage::Idle };
        self.news = true;
    }

    /// Parks the ranks on an error, if they can. Returns whether they could.
    fn park_on(&mut self, error: &str) -> bool {
        let parks = self.offers.contains(&Strategy::Retry)
            && (self.has_offers() || self.launch.briefing.live);
        let live =
            self.status.ranks.iter_mut().filter(|r| parks && r.exit.is_none() && !is_parked(r));
        for rank in live {
            (rank.stderr, rank.traceback_ago) = (error.into(), Some(Duration::ZERO));
            rank.training
                .iter_mut()
                .for_each(|t| (t.stage, t.failed) = (TrainingStage::Parked, true));
            self.news = true;
        }
        parks
    }

    pub fn raise_transient(&mut self) -> bool {
        self.takes_part(self.status.generation)
            && !self.is_released()
            && self.park_on("ConnectionError")
    }

    pub fn lose_peer(&mut self, now: Time) {
        if self.status.stage == NodeStage::Running && !self.hung && !self.park_on(PEER_LOST) {
            self.end_ranks(now, usize::MAX, End::Code(1), PEER_LOST);
        }
    }

    pub fn restore(&mut self, step: Option<u64>, origin: Origin) {
        let (offers, live) = (self.offers.clone(), self.launch.briefing.live);
        let Some(step) = step else {
            let error = Some("no surviving rank holds the state".to_owned());
            return self
                .trainings()
                .for_each(|t| (t.stage, t.error) = (TrainingStage::Parked, error.clone()));
        };
        self.trainer.position = step;
        self.status.ranks.iter_mut().for_each(|rank| rank.progress.resumed_from = step);
        for training in self.trainings() {
            (training.stage, training.offers) = (TrainingStage::Training, Some(offers.clone()));
            training.restored_from = Some(origin);
            (training.milestones, training.steps_lost) =
                (vec![Duration::ZERO; 3], live.then_some(0));
        }
    }

    /// Pauses at the current step boundary, or continues from it. Returns whether the ranks wait.
    pub fn heed(&mut self, total: u64) -> bool {
        let position = self.trainer.position;
        let held = self.launch.briefing.snapshots.only_saves
            || self
                .trainer
                .pause
                .is_some_and(|(promise, at)| position >= promise.max(at.unwrap_or(0)));
        let stage = match (position >= total, held) {
            (true, _) => TrainingStage::Done,
            (_, true) => TrainingStage::Paused,
            _ => TrainingStage::Training,
        };
        let holds = (stage == TrainingStage::Paused).then_some(position);
        let differs = |t: &Training| (t.stage, t.holds) != (stage, holds);
        if self.status.ranks.iter().filter_map(|rank| rank.training.as_ref()).any(differs) {
            self.trainings().for_each(|t| (t.stage, t.holds) = (stage, holds));
        }
        stage != TrainingStage::Training
    }

    pub fn is_released(&self) -> bool {
        self.trainer.released || !self.offers.contains(&Strategy::Retry)
    }

    /// Carries out a direction to dump, and returns the step that was saved.
    pub fn dump(&mut self, works: bool) -> Option<u64> {
        let (number, writer) = self.trainer.dump.take().filter(|_| self.exited.is_none())?;
        let (position, mut saved) = (self.trainer.position, None);
        let stage = if writer.is_some() { TrainingStage::Parked } else { TrainingStage::Paused };
        let writers = self
            .status
            .ranks
            .iter_mut()
            .filter(|r| r.exit.is_none() && writer.is_none_or(|w| w == r.rank));
        for training in writers.filter_map(|r| r.training.as_mut()).filter(|t| t.stage == stage) {
            saved = works.then_some(position);
            (training.dumped, training.saved) = (number, saved);
            training.error = (!works).then(|| "the disk is full".into());
            self.news = true;
        }
        saved
    }
}
