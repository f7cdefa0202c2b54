//! How a round ends: training goes on, or the job starts again.

use std::time::Duration;

use super::round::Step;
use super::{Effect, Managed, Roster, Way, Word};
use crate::diagnosis::Finding;
use crate::record::{Action, RecoveryPhase, Strategy};
use crate::{Context, Time};

/// For a last order to wait its turn and be read.
const READING_TIMEOUT: Duration = Duration::from_secs(5);
/// For somebody else's job to run again, before its master is told to end it.
const RESTART_TIMEOUT: Duration = Duration::from_secs(135);

impl Managed {
    /// The `exit` strategy. `why` says how the one before has failed, if it has.
    pub(super) fn give_up(&mut self, cx: &mut Context<'_>, why: Option<String>) {
        let exits = !self.round().staying.is_empty();
        self.turn_to_exit(cx.now, why);
        let round = self.round();
        let (ranks, pods) = (round.ranks.clone(), round.pods.keys().copied().collect());
        self.order(cx.now, Word::Exit(exits), ranks, pods);
    }

    pub(super) fn kill(&mut self, cx: &mut Context<'_>, why: &str) {
        self.turn_to_exit(cx.now, Some(why.into()));
        self.order(cx.now, Word::Kill, Vec::new(), Vec::new());
        self.order(cx.now, Word::Close, Vec::new(), Vec::new());
    }

    /// There is nobody left to tell.
    pub(super) fn abandon(&mut self, cx: &mut Context<'_>, roster: &Roster, why: &str) {
        if self.round().way != Some(Way::Exit) {
            self.turn_to_exit(cx.now, Some(why.into()));
        }
        self.outbox.orders.clear();
        self.emit(Effect::Orders);
        if self.round().step == Step::Exiting {
            self.restart(cx, roster);
        }
    }

    pub(super) fn turn_to_exit(&mut self, now: Time, why: Option<String>) {
        self.gather_faults();
        let round = self.round();
        match (why, round.way) {
            (Some(why), Some(_)) => self.note_failure(why),
            (Some(why), None) => {
                round.incident.hint.get_or_insert(why.clone());
                self.effects.push_back(Effect::Notice(why));
            }
            (None, _) => {}
        }
        let round = self.round();
        let strategy = if round.way == Some(Way::Dump) { Strategy::Dump } else { Strategy::Exit };
        (round.incident.strategy, round.incident.action) = (Some(strategy), Action::Restart);
        (round.way, round.switched, round.replaced_by) = (Some(Way::Exit), None, None);
        round.enter(now, Some(RecoveryPhase::Stop));
        self.step(now, Step::Exiting, Some(READING_TIMEOUT));
        self.record();
    }

    pub(super) fn restart(&mut self, cx: &mut Context<'_>, roster: &Roster) {
        let round = self.round();
        round.enter(cx.now, Some(RecoveryPhase::Start));
        let ids: Vec<String> = match roster.is_own {
            true => roster.members.iter().map(|member| member.id.clone()).collect(),
            false => round.pods.values().filter(|id| roster.has(id)).cloned().collect(),
        };
        if roster.is_own {
            let (own, payer) = (&round.incident, round.cause.1);
            let finding = Finding::new(own.kind, own.class, own.evidence.clone(), Duration::ZERO);
            self.effects.push_back(Effect::Restart(finding, payer));
            // Whatever manager comes next is that of the new pods.
            self.master = None;
            self.outbox.orders.retain(|order| order.word == Word::Close);
        }
        ids.into_iter().for_each(|id| self.evict(id, false));
        // How long its own pods wait for room is the scheduler's matter.
        self.step(cx.now, Step::Restarting, (!roster.is_own).then_some(RESTART_TIMEOUT));
    }

    /// The restart has used one of the job's retries.
    pub fn handle_charged(&mut self) {
        if let Some(round) = &mut self.round {
            round.incident.charged = true;
            self.record();
        }
    }

    pub(super) fn follow_ending(&mut self, cx: &mut Context<'_>, roster: &Roster, is_late: bool) {
        let is_unread = self.outbox.orders.iter().any(|order| order.word != Word::Close);
        let is_away = self.awaited_until.is_some_and(|at| at <= cx.now);
        let is_back = roster.is_running() && (is_late || self.evicted(roster).next().is_none());
        match self.round().step {
            Step::Exiting if is_late || is_away || !is_unread => self.restart(cx, roster),
            Step::Restarting if is_back => {
                self.result = Some((Strategy::Exit, true));
                self.finish(cx.now, Action::Restart);
            }
            Step::Restarting if is_late => {
                self.order(cx.now, Word::Kill, Vec::new(), Vec::new());
                self.finish(cx.now, Action::Fail);
            }
            _ => {}
        }
    }

    pub(super) fn close_incident(&mut self, now: Time, action: Action) {
        let round = self.round();
        round.enter(now, None);
        let incident = &mut round.incident;
        incident.action = action;
        let is_back = matches!(action, Action::Resume | Action::Restart);
        let down = incident.phases_ms.values().sum();
        let before = std::mem::replace(&mut incident.downtime_ms, is_back.then_some(down));
        if is_back {
            self.downtime += Duration::from_millis(down - before.unwrap_or(0));
        }
        self.record();
    }

    pub(super) fn finish(&mut self, now: Time, action: Action) {
        self.close_incident(now, action);
        // A kill has ended the subscription already, and the manager may have made another since.
        if !self.round().is_closed {
            self.order(now, Word::Close, Vec::new(), Vec::new());
        }
        (self.round, self.outbox.tag) = (None, None);
        self.emit(Effect::Save);
    }

    /// The job is over, or is to start afresh, with a manager that has yet to introduce itself.
    pub fn handle_ended(&mut self, now: Time, failed: bool) {
        if self.round.as_ref().is_some_and(|round| round.step != Step::Shrunk) {
            self.close_incident(now, if failed { Action::Fail } else { Action::None });
        }
        let (effects, last) = (std::mem::take(&mut self.effects), self.outbox.last);
        let (downtime, result) = (self.downtime, self.result);
        *self = Managed { effects, downtime, result, ..Managed::new(self.terms.clone()) };
        self.outbox.last = last;
        self.order(now, Word::Close, Vec::new(), Vec::new());
        self.outbox.tag = None;
    }
}
