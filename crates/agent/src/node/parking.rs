//! Relays the controller's directions to ranks that use the training API, and keeps those ranks alive
//! (*parked*) through a recovery.

use remuster_core::Signal;
use remuster_core::model::node::{Generation, Launch};
use remuster_core::model::training::{Direction, Endpoint, TrainingStage};

use super::{Activity, Node};
use crate::checks::Checks;
use crate::clock::Now;
use crate::rank::Rank;
use crate::stopping::{Remaining, Stopping};
use crate::training::{Event, EventKind, RankOrder};
use crate::{environment, process};

/// The state of the current generation's directions.
#[derive(Default)]
pub(super) struct Directions {
    pub number: u64,
    /// Whether the ranks are standbys, which have not been told to join a generation.
    pub preparing: bool,
    /// Whether the user's probes must run once the ranks have parked. `checked` says that they have.
    check: bool,
    pub checked: bool,
}

impl Directions {
    pub fn new(preparing: bool) -> Directions {
        Directions { preparing, ..Directions::default() }
    }
}

impl Node {
    pub(super) fn handle_rank(&mut self, Event { pid, kind }: Event) {
        let now = self.clock.now();
        self.sample(now);
        let running = matches!(self.activity, Activity::Running | Activity::Launching { .. });
        let (join, stopping) = (running && !self.directions.preparing, self.is_stopping());
        let Some(attempt) = &mut self.attempt else { return };
        let Some(index) = attempt.ranks.iter().position(|rank| rank.claims(pid)) else { return };
        let rank = &mut attempt.ranks[index];
        match (kind, &mut rank.line) {
            (EventKind::Connected(line), _) if !stopping => {
                rank.line = Some(*line);
                if join {
                    self.send_join(index);
                }
            }
            (EventKind::Reported(report), Some(line)) => {
                line.take_in(*report, now, &self.facilities.output.redactor)
            }
            (EventKind::Closed, Some(line)) => line.close(),
            _ => return,
        }
        self.reporter.news = true;
    }

    fn is_stopping(&self) -> bool {
        matches!(self.activity, Activity::Stopping { .. })
    }

    pub(super) fn send_join(&mut self, index: usize) {
        let Some(rank) = self.attempt.as_mut().map(|attempt| &mut attempt.ranks[index]) else {
            return;
        };
        let variables = environment::place(&self.facilities.config, &self.launch, rank.local_rank);
        let variables = variables.into_iter().map(|(name, v)| (name, v.to_string_lossy().into()));
        rank.tell(&RankOrder::Join {
            generation: self.generation,
            job: &self.launch.job,
            briefing: &self.launch.briefing,
            own_keeper: Endpoint { host: String::new(), port: self.keeper_port.number() },
            variables: variables.collect(),
        });
    }

    pub(super) fn direct(
        &mut self,
        generation: Generation,
        number: u64,
        direction: Direction,
        now: Now,
    ) {
        if generation != self.generation || number <= self.directions.number || self.is_stopping() {
            return;
        }
        (self.directions.number, self.reporter.news) = (number, true);
        let (order, only) = match &direction {
            Direction::Halt { to_kill, hung, check } => {
                self.directions.check |= check;
                self.halt(|rank| to_kill.contains(&rank.rank), hung, now);
                (RankOrder::Halt, None)
            }
            Direction::Pause { at, fallback_keeper } => {
                (RankOrder::Pause { number, at: *at, fallback_keeper }, None)
            }
            Direction::Proceed => {
                // The ranks of this node may not have started yet.
                self.launch.checkpoint = None;
                self.ranks().for_each(|rank| rank.page.allow_writes());
                (RankOrder::Proceed, None)
            }
            Direction::Dump { writer, sources } => {
                (RankOrder::Dump { number, sources: writer.map(|_| &sources[..]) }, *writer)
            }
            Direction::Release => (RankOrder::Release, None),
        };
        let addressed = self.ranks_mut().filter(|rank| only.is_none_or(|only| only == rank.rank));
        addressed.for_each(|rank| rank.tell(&order));
    }

    /// Ends the ranks that are `to_kill`, and waits for the others to park.
    pub(super) fn halt(&mut self, to_kill: impl Fn(&Rank) -> bool, hung: &[u32], now: Now) {
        self.reap(now);
        self.ranks_mut()
            .filter(|rank| to_kill(rank))
            .for_each(|rank| rank.mark_to_stop(Signal::TERM));
        let hung = self.sessions(hung);
        match &mut self.activity {
            Activity::Halting(stopping) => stopping.hurry(hung),
            Activity::Running | Activity::Launching { .. } | Activity::Halted => {
                let stopping =
                    Stopping::new(Signal::TERM, hung, self.facilities.config.patience(), now);
                self.switch(Activity::Halting(stopping), now);
            }
            // The marked ranks are ended once the probes have finished.
            Activity::Checking(_)
            | Activity::Testing(_)
            | Activity::Idle
            | Activity::Stopping { .. } => {}
        }
    }

    /// Ends the parked ranks that cannot be part of `launch`. Returns whether there are any.
    pub(super) fn end_incompatible_ranks(&mut self, launch: &Launch, now: Now) -> bool {
        let follows = launch.briefing.live && launch.generation.0 == self.generation.0 + 1;
        // A standby has already read its rank, and unlike a survivor does not expect that to change.
        let place = |launch: &Launch| (launch.first_rank, launch.world_size);
        let miscast = self.directions.preparing && place(launch) != place(&self.launch);
        let in_the_way = (!follows || miscast) && self.has_live_ranks();
        if in_the_way {
            self.halt(|_| true, &[], now);
        }
        in_the_way
    }

    pub(super) fn advance_halt(&mut self, now: Now) -> std::io::Result<()> {
        if !matches!(self.activity, Activity::Halting(_) | Activity::Halted) {
            return Ok(());
        }
        let preparing = self.directions.preparing;
        for rank in self.ranks_mut() {
            let stage = rank.line.as_ref().map(|line| line.stage());
            // A standby may not have connected to the training API yet.
            let hopeless = stage.map_or(!preparing, |stage| stage == TrainingStage::Left);
            if hopeless || rank.is_frozen() {
                rank.mark_to_stop(Signal::TERM);
            }
        }
        let parked = self.ranks().all(|rank| rank.live_pid().is_none() || rank.is_parked());
        if matches!(self.activity, Activity::Halted) {
            if parked && self.ranks().all(|rank| rank.is_parked() || rank.swept) {
                return Ok(());
            }
            self.halt(|_| false, &[], now);
        }
        let roots = self.stopping_roots();
        let Activity::Halting(stopping) = &mut self.activity else { return Ok(()) };
        let is_saving = |session| self.attempt.iter().any(|attempt| attempt.is_saving(session));
        match stopping.advance_sparing(roots, now, is_saving) {
            Remaining::Some => return Ok(()),
            Remaining::None if !parked => return Ok(()),
            Remaining::None => {}
            Remaining::Unreaped(pids) => self.unreaped = pids,
        }
        self.ranks_mut().for_each(|rank| rank.swept = !rank.is_parked());
        self.renew_port();
        let due = self.directions.check && self.interrupt.is_none() && !self.directions.checked;
        self.directions.checked |= due;
        if due {
            self.switch(Activity::Checking(Checks::start(&self.facilities.config, now)?), now);
        } else {
            self.rest(now);
        }
        Ok(())
    }

    /// The processes of the ranks that are being stopped, and those that dead ranks have left behind.
    fn stopping_roots(&self) -> Vec<u32> {
        let going = |rank: &&Rank| rank.is_stopping || rank.live_pid().is_none();
        let mut roots = self.roots();
        roots.retain(|pid| !self.unreaped.contains(pid));
        // While any rank survives, an orphan that has left its session could belong to it.
        if !self.ranks().all(|rank| going(&rank)) {
            let sessions: Vec<u32> =
                self.ranks().filter(going).filter_map(|rank| rank.pid).collect();
            roots.retain(|&pid| process::stat(pid).is_some_and(|s| sessions.contains(&s.session)));
        }
        roots
    }

    /// Whether an interrupt should wait for the controller, which may have the ranks save first.
    pub(super) fn may_save(&self, signal: Signal) -> bool {
        let offers = |rank: &Rank| rank.line.as_ref().is_some_and(|line| line.can_save());
        let can_save = self.launch.briefing.snapshots.only_saves
            || self.ranks().any(|rank| rank.live_pid().is_some() && offers(rank));
        signal.is_notice() && !self.is_stopping() && can_save
    }
}
