//! A recovery in which ranks that use the training API take part.
//!
//! ```text
//! [Preparing] -> Pausing -> Halting <-> [Awaiting]
//!                   |        |   ^
//!                   v        v   | it fails
//!                   Dumping  Resuming
//! ```
//!
//! A fault enters at `Halting`. Each time that the ranks have come to rest, `choose_strategy` picks a
//! strategy. A dump, and the lack of any strategy, lead to an ordinary stop. Just after a restart of the
//! controller, a round may have to wait in `Reconnecting` before it enters.

use std::collections::BTreeSet;
use std::time::Duration;

use super::moves::Move;
use super::{Ending, Gang, Next, RECONNECT_TIMEOUT, Stage};
use crate::WorkContext;
use crate::model::node::{Launch, NodeId};
use crate::model::record::{Attempt, RecoveryPhase, Strategy};
use crate::model::time::Span;
use crate::model::training::{Training, TrainingStage};
use crate::work::group::selection;
use crate::{Signal, Time};

/// The shortest wait for a rank that is late to park, which lets it finish a file that it is writing.
const LAGGARD_TIMEOUT_MIN: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub(super) struct Round {
    pub aim: Aim,
    /// What follows if the gang has to stop.
    pub then: Next,
    /// Whether a rank or the job has been told to stop, so that time is short and errors prove nothing.
    pub on_notice: bool,
    pub check: bool,
    pub step: Step,
    pub deadline: Time,
    pub strategy: Option<Strategy>,
    pub tried: Vec<Strategy>,
    /// The ranks that raised the error, which only a retry keeps.
    pub culprits: BTreeSet<u32>,
    pub to_kill: BTreeSet<u32>,
    pub hung: BTreeSet<u32>,
    /// Whether the round has already waited for more nodes in vain.
    pub awaited: bool,
    /// Whether a snapshot will do in place of a checkpoint, since the same ranks start again at once.
    pub snapshot_suffices: bool,
    /// The evidence of a preemption that is to be recorded once the nodes have reconnected.
    pub preemption: Option<String>,
}

#[derive(Clone, Debug)]
pub(super) enum Aim {
    Recover {
        retry: bool,
    },
    Save,
    Move(Move),
    /// A user has asked for a checkpoint, after which training goes on.
    Checkpoint,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Step {
    /// The controller has restarted, and some node has yet to say what its ranks can do. They are left alone.
    Reconnecting,
    /// Training goes on while standbys start.
    Preparing,
    Pausing {
        at: Option<u64>,
    },
    Halting,
    /// The survivors are parked, and nodes are lacking.
    Awaiting,
    Dumping {
        writer: Option<u32>,
    },
    /// The next generation has begun, and not every rank has its state yet.
    Resuming,
    /// The ranks of a job that is ending are restoring its snapshot, in order to save it.
    Reloading,
}

impl Round {
    pub fn new(aim: Aim, then: Next) -> Round {
        Round {
            aim,
            then,
            on_notice: false,
            check: false,
            step: Step::Preparing,
            deadline: Time::default(),
            strategy: None,
            tried: Vec::new(),
            culprits: BTreeSet::new(),
            to_kill: BTreeSet::new(),
            hung: BTreeSet::new(),
            awaited: false,
            snapshot_suffices: false,
            preemption: None,
        }
    }

    pub fn standby(&self, node: &NodeId) -> Option<&Launch> {
        match &self.aim {
            Aim::Move(planned) if self.step != Step::Resuming => planned.standbys.get(node),
            _ => None,
        }
    }

    pub fn aborts(&self) -> bool {
        matches!(self.then, Next::End(Ending::Aborted { .. }))
    }

    /// Whether the ranks that survive may train on.
    pub fn may_resume(&self) -> bool {
        matches!(self.then, Next::Restart { .. }) && !matches!(self.aim, Aim::Save)
    }

    fn is_move(&self) -> bool {
        matches!(self.aim, Aim::Move(_))
    }

    /// Whether the ranks may be asked to pause at a step boundary, which a rank that has hung will not reach.
    pub fn is_orderly(&self) -> bool {
        (self.on_notice || matches!(self.aim, Aim::Save)) && self.hung.is_empty()
    }
}

impl Gang {
    /// Begins a round, replacing any that is under way.
    pub(super) fn begin_round(&mut self, cx: &mut WorkContext<'_>, mut round: Round) {
        self.check_next(&round.then);
        let before = self.round.take().filter(|before| before.step != Step::Resuming);
        let orderly = round.is_orderly();
        let mut going_on = None;
        if let Some(before) = before {
            round.check |= before.check;
            round.on_notice |= before.on_notice;
            round.tried = before.tried;
            round.preemption = round.preemption.or(before.preemption);
            round.culprits.extend(before.culprits);
            round.to_kill.extend(before.to_kill);
            round.hung.extend(before.hung);
            going_on = Some(before.step).filter(|step| match step {
                Step::Dumping { writer: Some(_) } => true,
                Step::Dumping { writer: None } | Step::Pausing { .. } => orderly,
                _ => false,
            });
            round.strategy = before.strategy.filter(|_| going_on.is_some());
        }
        self.round = Some(round);
        match going_on.or(self.options().are_unknown().then_some(Step::Reconnecting)) {
            Some(step) => {
                self.set_step(cx, step);
                cx.save();
            }
            None => self.bring_to_rest(cx, orderly),
        }
    }

    pub(super) fn bring_to_rest(&mut self, cx: &mut WorkContext<'_>, orderly: bool) {
        if orderly && self.stage == Stage::Running && self.can_pause() {
            self.pause(cx)
        } else {
            self.halt(cx)
        }
    }

    pub(super) fn can_pause(&self) -> bool {
        let useful = self
            .options()
            .offered()
            .iter()
            .any(|offer| self.spec.policy.strategies.contains(offer));
        (useful || self.group.takes_snapshots()) && self.group.all_training(Training::is_in_loop)
    }

    pub(super) fn pause(&mut self, cx: &mut WorkContext<'_>) {
        self.keepers.set_fallback_keeper(selection::fallback_keeper(&self.group, cx));
        self.take_step(cx, Step::Pausing { at: None });
    }

    /// Has the ranks park, or stops them if that would serve no strategy.
    pub(super) fn halt(&mut self, cx: &mut WorkContext<'_>) {
        if !self.options().can_halt() {
            return self.give_up(cx);
        }
        self.observe(cx);
        self.outage.enter_phase(cx, RecoveryPhase::Stop);
        (self.stage, self.deadline, self.last_call_at) = (Stage::Halting, None, None);
        self.take_step(cx, Step::Halting);
    }

    pub(super) fn take_step(&mut self, cx: &mut WorkContext<'_>, step: Step) {
        self.set_step(cx, step);
        self.direct(cx);
    }

    pub(super) fn set_step(&mut self, cx: &WorkContext<'_>, step: Step) {
        let deadline = cx.now + self.patience(step);
        let save_by = self.snapshots.save_by().filter(|_| self.snapshots.only_saves());
        if let Some(round) = &mut self.round {
            (round.step, round.deadline) = (step, deadline.min(save_by.unwrap_or(deadline)));
        }
    }

    fn patience(&self, step: Step) -> Duration {
        let policy = &self.spec.policy;
        let on_notice = self.round.as_ref().is_some_and(|round| round.on_notice);
        let limit = match step {
            // The rest of the grace period is for the checkpoint.
            Step::Pausing { .. } if on_notice => Some(policy.grace / 2),
            Step::Reconnecting | Step::Halting if on_notice => Some(policy.grace / 10),
            Step::Reconnecting => Some(RECONNECT_TIMEOUT),
            Step::Halting => policy.hang_timeout,
            // State that cannot be saved is worth as long a wait as the job would make anyway.
            Step::Awaiting if !self.options().allow(Strategy::Dump) => {
                return self.rendezvous_timeout();
            }
            Step::Awaiting => Some(self.spec.nodes.last_call),
            _ => None,
        };
        limit.map_or(policy.recovery_timeout, |limit| limit.min(policy.recovery_timeout))
    }

    /// Takes the step that the statuses allow.
    pub(super) fn follow_round(&mut self, cx: &mut WorkContext<'_>) {
        let Some(round) = &self.round else { return };
        if matches!(round.aim, Aim::Checkpoint) {
            return self.follow_checkpoint(cx, round.step);
        }
        let (number, group) = (self.group.directions, &self.group);
        let broken = !group.all_training(|t| !t.failed && t.stage != TrainingStage::Left);
        let done = group.trainings().any(|t| t.stage == TrainingStage::Done);
        match round.step {
            Step::Reconnecting if self.options().are_unknown() => {}
            Step::Reconnecting => self.reconnected(cx),
            Step::Preparing | Step::Pausing { .. } if round.is_move() && done => {
                self.call_off(cx, "training is over")
            }
            Step::Preparing => self.follow_standbys(cx),
            Step::Pausing { .. } | Step::Dumping { writer: None } if broken => {
                // In other cases, this is an ordinary fault, which begins a round of its own.
                if round.on_notice || matches!(round.then, Next::End(_)) {
                    self.halt(cx)
                }
            }
            Step::Pausing { .. } if done => self.halt(cx),
            Step::Pausing { at } => {
                if self.has_paused(cx, at) {
                    self.paused(cx);
                }
            }
            Step::Halting | Step::Awaiting if group.all_halted() => self.choose_strategy(cx),
            Step::Halting => self.hurry_laggards(cx),
            Step::Awaiting | Step::Reloading => {}
            Step::Dumping { writer: None } if group.all_training(|t| t.dumped == number) => {
                self.dumped(cx)
            }
            Step::Dumping { writer: None } => {}
            Step::Dumping { writer: Some(writer) } => {
                let writer = group.survivors().find(|(_, rank, _)| rank.rank == writer);
                match writer.map(|(.., training)| training.dumped) {
                    Some(dumped) if dumped == number => self.dumped(cx),
                    Some(_) => {}
                    None => self.halt(cx),
                }
            }
            Step::Resuming => {
                if let Some(error) = self.group.training_error() {
                    self.fail_strategy(cx, &error);
                } else if group.all_training(Training::has_state) {
                    self.round = None;
                    self.keepers.settle();
                    self.unsaved = true;
                }
            }
        }
    }

    /// Names the step to pause at once every rank has made its promise. Returns whether all have paused `at` it.
    pub(super) fn has_paused(&mut self, cx: &mut WorkContext<'_>, at: Option<u64>) -> bool {
        let (number, group) = (self.group.directions, &self.group);
        if at.is_some() {
            return group.all_training(|t| t.stage == TrainingStage::Paused && t.holds >= at);
        }
        if group.all_training(|t| t.heard == number && t.promise.is_some()) {
            let at = group.trainings().filter_map(|t| t.promise).max();
            self.take_step(cx, Step::Pausing { at });
        }
        false
    }

    /// Shortens the wait for ranks that have not parked. Once one survivor has parked with the state, it is
    /// cheaper to replace the others. gloo can miss that a connection has closed, and would then wait for
    /// half an hour.
    fn hurry_laggards(&mut self, cx: &WorkContext<'_>) {
        let parked = |t: &Training| t.stage == TrainingStage::Parked && t.holds.is_some();
        let step =
            self.group.statuses().map(|rank| rank.progress.gap_max).max().unwrap_or_default();
        let Some(round) = &mut self.round else { return };
        let is_safe = self.group.survivors().any(|(member, rank, training)| {
            let stays = member.status.interrupt.is_none() && !round.culprits.contains(&rank.rank);
            parked(training) && stays && member.is_sound_for(rank.rank)
        });
        if is_safe && !self.group.unparked().is_empty() {
            round.deadline = round.deadline.min(cx.now + LAGGARD_TIMEOUT_MIN.max(2 * step));
        }
    }

    pub(super) fn round_timed_out(&mut self, cx: &mut WorkContext<'_>) {
        let Some(step) = self.round.as_ref().map(|round| round.step) else { return };
        let late = match self.snapshots.save_by().filter(|_| self.snapshots.only_saves()) {
            Some(_) => "the grace period is over".to_owned(),
            None => format!("it took more than {}", Span(self.patience(step))),
        };
        let unparked = self.group.unparked();
        let Some(round) = &mut self.round else { return };
        match step {
            _ if matches!(round.aim, Aim::Checkpoint) => self.end_checkpoint(cx, Err(late)),
            Step::Reconnecting => self.reconnected(cx),
            Step::Preparing | Step::Pausing { .. } if round.is_move() => self.call_off(cx, &late),
            Step::Preparing | Step::Pausing { .. } => self.halt(cx),
            // From here the wait is bounded by each agent's own deadlines, and by its lease.
            Step::Halting => {
                round.to_kill.extend(&unparked);
                round.hung.extend(unparked);
                self.halt(cx);
            }
            Step::Awaiting => {
                round.awaited = true;
                self.halt(cx);
            }
            Step::Dumping { .. } | Step::Resuming => self.fail_strategy(cx, &late),
            Step::Reloading => self.abandon_last_save(cx, &late),
        }
    }

    fn paused(&mut self, cx: &mut WorkContext<'_>) {
        self.record_move(cx);
        self.outage.begin_downtime(cx);
        self.choose_strategy(cx);
    }

    fn dumped(&mut self, cx: &mut WorkContext<'_>) {
        if let Some(error) = self.group.training_error() {
            return self.fail_strategy(cx, &error);
        }
        let number = self.group.directions;
        let writers = || self.group.trainings().filter(|t| t.dumped == number);
        let step = writers().filter_map(|t| t.saved).max().unwrap_or(0);
        let steps_lost = match writers().filter_map(|t| t.holds).max() {
            // Ranks that were started only to save do not know how far the last ones had come.
            Some(held) if self.snapshots.only_saves() => self.outage.steps_beyond(held),
            _ => writers().filter_map(|t| t.steps_lost).max().unwrap_or(0),
        };
        self.outage.note_dump(cx, step, steps_lost);
        if let Some(Attempt { suspension: Some(suspension), .. }) = cx.journal.attempt_mut() {
            suspension.steps_lost = Some(steps_lost);
        }
        cx.notice(format!("saved a checkpoint at step {step}"));
        self.end_round(cx);
    }

    /// Records that the current strategy has failed, and falls back to the next.
    fn fail_strategy(&mut self, cx: &mut WorkContext<'_>, why: &str) {
        let Some(round) = &mut self.round else { return };
        let Some(strategy) = round.strategy.take() else { return self.give_up(cx) };
        round.tried.push(strategy);
        cx.notice(format!("{strategy} failed: {why}"));
        self.outage.fail_strategy(cx, strategy, why);
        if round.is_move() {
            round.aim = Aim::Save;
        }
        if strategy == Strategy::Dump { self.give_up(cx) } else { self.halt(cx) }
    }

    /// Stops all ranks. That is the `exit` strategy, unless the job is ending anyway.
    pub(super) fn give_up(&mut self, cx: &mut WorkContext<'_>) {
        let restarts = self.round.as_ref().is_some_and(|r| matches!(r.then, Next::Restart { .. }));
        self.outage.set_strategy(cx, restarts.then_some(Strategy::Exit));
        self.end_round(cx);
    }

    pub(super) fn end_round(&mut self, cx: &mut WorkContext<'_>) {
        let Some(Round { then, hung, .. }) = self.round.take() else { return };
        let signal = match then {
            Next::End(Ending::Aborted { signal }) => signal,
            _ => Signal::TERM,
        };
        self.stop(cx, signal, hung.into_iter().collect(), then);
    }
}

stored! {
    struct Round {
        "aim" => aim: Aim,
        "then" => then: Next,
        "on_notice" => on_notice: bool,
        "check" => check: bool,
        "step" => step: Step,
        "deadline" => deadline: Time,
        "strategy" => strategy: Option<Strategy>,
        "tried" => tried: Vec<Strategy>,
        "culprits" => culprits: BTreeSet<u32>,
        "doomed" => to_kill: BTreeSet<u32>,
        "hung" => hung: BTreeSet<u32>,
        "awaited" => awaited: bool,
        #[serde(default)] "snapshot_suffices" => snapshot_suffices: bool,
        "preemption" => preemption: Option<String>,
    }
}

stored! {
    enum Aim {
        "Mend" => Recover { "retry" => retry: bool },
        "Save" => Save,
        "Move" => Move(Move),
        "Checkpoint" => Checkpoint,
    }
}

stored! {
    enum Step {
        "Reconnecting" => Reconnecting,
        "Preparing" => Preparing,
        "Pausing" => Pausing { "at" => at: Option<u64> },
        "Halting" => Halting,
        "Awaiting" => Awaiting,
        "Dumping" => Dumping { "writer" => writer: Option<u32> },
        "Resuming" => Resuming,
        "Reloading" => Reloading,
    }
}
