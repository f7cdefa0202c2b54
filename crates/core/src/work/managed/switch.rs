//! Moves a sick pod's ranks to a backup, while the rest of the job lives on.

use std::collections::BTreeSet;
use std::time::Duration;

use super::faults::Fault;
use super::round::{Round, Step};
use super::{FaultType, Managed, ManagerSignal, ManagerStrategy, Roster};
use crate::WorkContext;
use crate::budget::Payer;
use crate::model::record::{Action, RecoveryPhase, Strategy};
use crate::model::time::Span;

const BACKUP_TIMEOUT: Duration = Duration::from_secs(60);
/// If more pods than this are sick, the cause is probably elsewhere, so none is switched.
const SICK_PODS_MAX: usize = 10;

impl Managed {
    /// The id of the pod that is to have a backup, and whether that is now to take its place.
    pub fn switched(&self) -> Option<(&str, bool)> {
        let round = self.round.as_ref()?;
        round.switched.as_ref().map(|(id, pod)| (&**id, round.leaving.contains(pod)))
    }

    pub(super) fn consider_switch(
        &mut self,
        cx: &mut WorkContext<'_>,
        roster: &Roster,
        mut sick: Vec<Fault>,
    ) {
        // The master pod is never switched, since the manager runs in it.
        sick.retain(|fault| fault.pod != 0);
        if self.round.is_some() || !self.faults.is_empty() || self.switching_is_off {
            return;
        }
        if sick.iter().map(|fault| fault.pod).collect::<BTreeSet<_>>().len() > SICK_PODS_MAX {
            let text =
                format!("more than {SICK_PODS_MAX} of its pods are sick, so none is switched");
            cx.notice(text);
            cx.save();
            return self.switching_is_off = true;
        }
        // A backup that has found capacity only on the same node is not moved again.
        self.switched
            .retain(|(pod, node)| sick.iter().any(|own| (own.pod, &own.node) == (*pod, node)));
        let is_due = |fault: &&Fault| self.switched.iter().all(|(pod, _)| *pod != fault.pod);
        let Some(fault) = sick.iter().find(is_due).filter(|_| roster.is_running()) else { return };
        let mut round = Round::new(cx, roster, fault, cx.now);
        round.ranks = roster.ranks(fault.pod).map(|rank| (rank, FaultType::Normal)).collect();
        round.adopt(cx, ManagerStrategy::Migrate);
        (round.switched, round.cause.1) = (Some((fault.id.clone(), fault.pod)), Payer::Nodes);
        self.switched.push((fault.pod, fault.node.clone()));
        let ranks = self.round.insert(round).ranks.clone();
        self.order(cx, ManagerSignal::BeginSwitch, ranks, Vec::new());
        self.step(cx, Step::Preparing, Some(BACKUP_TIMEOUT));
    }

    pub(super) fn follow_switch(
        &mut self,
        cx: &mut WorkContext<'_>,
        roster: &Roster,
        is_late: bool,
    ) {
        let Some((id, pod)) = self.round().switched.clone() else { return };
        let backup = roster.members.iter().find(|member| member.pod == pod && member.id != id);
        let late = |what: &str, span| format!("{what} within {}", Span(span));
        match self.round().step {
            Step::Preparing if !roster.has(&id) => self.call_off(cx, "its pod has gone", false),
            Step::Preparing if backup.is_some_and(|backup| backup.running) => {
                self.round().enter(cx, RecoveryPhase::Stop);
                self.ask(cx, Step::Pausing, ManagerSignal::BackupRuns, Vec::new());
            }
            Step::Preparing if is_late => {
                self.call_off(cx, &late("no backup was running", BACKUP_TIMEOUT), true)
            }
            Step::Leaving if !roster.has(&id) => {
                let round = self.round();
                round.ranks.clear();
                round.enter(cx, RecoveryPhase::Restore);
                self.ask(
                    cx,
                    Step::Using,
                    ManagerSignal::Use(ManagerStrategy::Migrate, false),
                    Vec::new(),
                );
            }
            Step::Pausing if is_late => self.fail_switch(
                cx,
                roster,
                late("its manager has not reported", self.timing.report),
            ),
            Step::Leaving if is_late => {
                self.fail_switch(cx, roster, late("the old pod has not gone", self.timing.report))
            }
            _ => {}
        }
    }

    pub(super) fn take_switch_offer(
        &mut self,
        cx: &mut WorkContext<'_>,
        roster: &Roster,
        offered: &[Strategy],
    ) {
        let Some((id, pod)) = self.round().switched.clone() else { return };
        if offered.iter().all(|&offer| offer == Strategy::Exit) {
            return self.fail_switch(
                cx,
                roster,
                "its manager has offered no strategy for that".into(),
            );
        }
        self.round().leaving.insert(pod);
        self.evict(id, true);
        self.step(cx, Step::Leaving, Some(self.timing.report));
    }

    /// Cancels the switch. Training has not been interrupted, and continues.
    pub(super) fn call_off(&mut self, cx: &mut WorkContext<'_>, why: &str, for_good: bool) {
        self.switching_is_off |= for_good;
        self.switched.pop();
        self.note_failure(cx, why.into());
        self.order(cx, ManagerSignal::StopSwitch, Vec::new(), Vec::new());
        self.finish(cx, Action::None);
    }

    /// Restarts the job by deleting its master pod, since the ranks have stopped and cannot continue.
    pub(super) fn fail_switch(&mut self, cx: &mut WorkContext<'_>, roster: &Roster, why: String) {
        self.switching_is_off = true;
        self.turn_to_exit(cx, Some(why));
        if let Some(master) = roster.holder(0) {
            self.evict(master.id.clone(), true);
        }
        self.order(cx, ManagerSignal::Close, Vec::new(), Vec::new());
        self.restart(cx, roster);
    }
}
