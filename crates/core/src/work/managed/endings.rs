//! How a round ends: training goes on, or the job starts again.

use std::time::Duration;

use super::round::Step;
use super::{Managed, ManagerSignal, ManagerStrategy, Roster, send_outbox};
use crate::WorkContext;
use crate::diagnosis::Finding;
use crate::model::record::{Action, RecoveryPhase, Strategy};

/// How long the manager has to read its last order.
const READING_TIMEOUT: Duration = Duration::from_secs(5);
/// How long another operator's job has to run again, before its manager is told to kill it.
const RESTART_TIMEOUT: Duration = Duration::from_secs(135);

impl Managed {
    /// Applies the `exit` strategy. `why` says how the previous strategy failed, if one did.
    pub(super) fn give_up(&mut self, cx: &mut WorkContext<'_>, why: Option<String>) {
        let exits = !self.round().staying.is_empty();
        self.turn_to_exit(cx, why);
        let round = self.round();
        let (ranks, pods) = (round.ranks.clone(), round.pods.keys().copied().collect());
        self.order(cx, ManagerSignal::Exit(exits), ranks, pods);
    }

    pub(super) fn kill(&mut self, cx: &mut WorkContext<'_>, why: &str) {
        self.turn_to_exit(cx, Some(why.into()));
        self.order(cx, ManagerSignal::Kill, Vec::new(), Vec::new());
        self.order(cx, ManagerSignal::Close, Vec::new(), Vec::new());
    }

    /// Gives up the round without any order, since the manager is gone.
    pub(super) fn abandon(&mut self, cx: &mut WorkContext<'_>, roster: &Roster, why: &str) {
        if self.round().strategy != Some(ManagerStrategy::Exit) {
            self.turn_to_exit(cx, Some(why.into()));
        }
        self.outbox.orders.clear();
        send_outbox(cx);
        if self.round().step == Step::Exiting {
            self.restart(cx, roster);
        }
    }

    pub(super) fn turn_to_exit(&mut self, cx: &mut WorkContext<'_>, why: Option<String>) {
        self.gather_faults(cx);
        let round = self.round();
        match (why, round.strategy) {
            (Some(why), Some(_)) => self.note_failure(cx, why),
            (Some(why), None) => {
                cx.journal.update(round.incident, |incident| {
                    _ = incident.hint.get_or_insert(why.clone())
                });
                cx.notice(why);
            }
            (None, _) => {}
        }
        let round = self.round();
        let strategy = if round.strategy == Some(ManagerStrategy::Dump) {
            Strategy::Dump
        } else {
            Strategy::Exit
        };
        cx.journal.update(round.incident, |incident| {
            (incident.strategy, incident.action) = (Some(strategy), Action::Restart)
        });
        (round.strategy, round.switched, round.replaced_by) =
            (Some(ManagerStrategy::Exit), None, None);
        round.enter(cx, RecoveryPhase::Stop);
        self.step(cx, Step::Exiting, Some(READING_TIMEOUT));
    }

    pub(super) fn restart(&mut self, cx: &mut WorkContext<'_>, roster: &Roster) {
        let round = self.round();
        round.enter(cx, RecoveryPhase::Start);
        let ids: Vec<String> = match roster.is_own {
            true => roster.members.iter().map(|member| member.id.clone()).collect(),
            false => round.pods.values().filter(|id| roster.has(id)).cloned().collect(),
        };
        if roster.is_own {
            let payer = round.cause.1;
            self.restart = cx.journal.get(round.incident).map(|incident| {
                let evidence = incident.evidence.clone();
                (Finding::new(incident.kind, incident.class, evidence, Duration::ZERO), payer)
            });
            // The next manager to connect will be that of the new pods.
            self.master = None;
            self.outbox.orders.retain(|order| order.signal == ManagerSignal::Close);
        }
        ids.into_iter().for_each(|id| self.evict(id, false));
        // remuster's own pods get no deadline, since the scheduler limits their wait for capacity.
        self.step(cx, Step::Restarting, (!roster.is_own).then_some(RESTART_TIMEOUT));
    }

    /// Notes that the restart has used one of the job's retries.
    pub fn handle_charged(&mut self, cx: &mut WorkContext<'_>) {
        if let Some(round) = &self.round {
            cx.journal.update(round.incident, |incident| incident.charged = true);
        }
    }

    pub(super) fn follow_ending(
        &mut self,
        cx: &mut WorkContext<'_>,
        roster: &Roster,
        is_late: bool,
    ) {
        let is_unread = self.outbox.orders.iter().any(|order| order.signal != ManagerSignal::Close);
        let is_away = self.awaited_until.is_some_and(|at| at <= cx.now);
        let is_back = roster.is_running() && (is_late || self.evicted(roster).next().is_none());
        match self.round().step {
            Step::Exiting if is_late || is_away || !is_unread => self.restart(cx, roster),
            Step::Restarting if is_back => {
                self.result = Some((Strategy::Exit, true));
                self.finish(cx, Action::Restart);
            }
            Step::Restarting if is_late => {
                self.order(cx, ManagerSignal::Kill, Vec::new(), Vec::new());
                self.finish(cx, Action::Fail);
            }
            _ => {}
        }
    }

    /// Records how the round has gone so far. Its downtime counts only if training goes on.
    pub(super) fn settle_incident(&mut self, cx: &mut WorkContext<'_>, action: Action) {
        let number = self.round().incident;
        cx.journal.update(number, |incident| incident.action = action);
        if matches!(action, Action::Resume | Action::Restart) {
            cx.journal.end_downtime(number, cx.now);
        } else if cx.journal.phase(number).is_some() {
            cx.journal.close_unrecovered(number, cx.now);
        }
        if action == Action::Resume {
            cx.budget.refill_pods(|_| true);
        }
    }

    pub(super) fn finish(&mut self, cx: &mut WorkContext<'_>, action: Action) {
        self.settle_incident(cx, action);
        cx.journal.close(self.round().incident);
        // A kill has ended the subscription already, and the manager may have made another since.
        if !self.round().is_closed {
            self.order(cx, ManagerSignal::Close, Vec::new(), Vec::new());
        }
        (self.round, self.outbox.tag) = (None, None);
        cx.save();
    }

    /// Resets the recovery because the job is over, or is to start afresh with a manager that has not
    /// registered.
    pub fn handle_ended(&mut self, cx: &mut WorkContext<'_>, failed: bool) {
        if self.round.as_ref().is_some_and(|round| round.step != Step::Shrunk) {
            self.settle_incident(cx, if failed { Action::Fail } else { Action::None });
        }
        self.round.iter().for_each(|round| cx.journal.close(round.incident));
        let last = self.outbox.last;
        *self = Managed { result: self.result, ..Managed::new(self.terms.clone()) };
        self.outbox.last = last;
        self.order(cx, ManagerSignal::Close, Vec::new(), Vec::new());
        self.outbox.tag = None;
    }
}
