//! Chooses a strategy from the manager's offer, and the next one if that fails.

use std::time::Duration;

use super::round::{Round, Step};
use super::{Managed, ManagerSignal, ManagerStrategy, Outcome, Roster};
use crate::WorkContext;
use crate::model::record::{Action, RecoveryPhase, Strategy};
use crate::model::time::Span;
use crate::work::ladder::Ladder;

/// The longest part of the settling time that is spent waiting for the network before a retry.
const REST_MAX: Duration = Duration::from_secs(3);

impl Round {
    fn may_shrink(&self) -> bool {
        !self.is_retryable() && !self.pods.contains_key(&0)
    }
}

impl Managed {
    pub(super) fn choose(&mut self, cx: &mut WorkContext<'_>, roster: &Roster) {
        let Some(round) = &self.round else { return };
        let (configured, offered, tried) = (&self.terms.strategies, &round.offered, &round.tried);
        let fit = |strategy| match strategy {
            Strategy::Retry => round.is_retryable().then_some(ManagerStrategy::Retry),
            Strategy::RecoverInPlace => {
                (!round.staying.is_empty()).then_some(ManagerStrategy::InPlace)
            }
            Strategy::Recover => (!round.is_retryable()).then_some(ManagerStrategy::Recover),
            Strategy::ElasticTraining => (round.may_shrink() && round.was_replaced != Some(true))
                .then_some(ManagerStrategy::Shrink),
            Strategy::Dump => Some(ManagerStrategy::Dump),
            Strategy::HotSwitch | Strategy::Exit => None,
        };
        let rest = self.timing.settle.min(REST_MAX);
        let is_of_network = round.ranks.iter().any(|(_, kind)| *kind == super::FaultType::Network);
        let awaits =
            self.terms.reschedules && round.was_replaced.is_none() && !round.leaving.is_empty();
        match (Ladder { configured, offered, tried }).choose(fit).map(|(_, strategy)| strategy) {
            Some(ManagerStrategy::Retry) if is_of_network && !rest.is_zero() => {
                self.step(cx, Step::Resting, Some(rest))
            }
            Some(ManagerStrategy::Shrink) if awaits => {
                self.step(cx, Step::Awaiting, Some(self.terms.shrink_after))
            }
            Some(strategy) => self.begin_strategy(cx, roster, strategy),
            None => self.give_up(cx, None),
        }
    }

    pub(super) fn begin_strategy(
        &mut self,
        cx: &mut WorkContext<'_>,
        roster: &Roster,
        strategy: ManagerStrategy,
    ) {
        let round = self.round();
        let untold = round.pods.keys().any(|pod| !round.leaving.contains(pod));
        let exits = match strategy {
            ManagerStrategy::Recover | ManagerStrategy::Shrink => untold,
            ManagerStrategy::Dump => !round.staying.is_empty(),
            _ => false,
        };
        if exits {
            round.staying.clear();
            round.widen(roster);
            self.expel(cx, roster);
        }
        if let Some(master) =
            self.round().pods.get(&0).filter(|_| strategy == ManagerStrategy::Recover).cloned()
        {
            self.evict(master, false);
        }
        let round = self.round();
        let pods = round.pods.iter().filter(|(pod, id)| match strategy {
            ManagerStrategy::InPlace => round.staying.contains(pod),
            ManagerStrategy::Recover => roster.has(id),
            _ => true,
        });
        let pods = pods.map(|(&pod, _)| pod).collect();
        let phase = if strategy == ManagerStrategy::Dump {
            RecoveryPhase::Save
        } else {
            RecoveryPhase::Restore
        };
        round.enter(cx, phase);
        round.adopt(cx, strategy);
        round.has_isolated = false;
        self.ask(cx, Step::Using, ManagerSignal::Use(strategy, exits), pods);
    }

    pub(super) fn take_status(
        &mut self,
        cx: &mut WorkContext<'_>,
        roster: &Roster,
        outcome: Outcome,
    ) {
        let Some(strategy) = self.round().strategy else { return };
        let why = match &outcome {
            Outcome::Failed { code, .. } => format!("its manager has reported the code {code}"),
            _ => "its manager has reported a failure".into(),
        };
        if !matches!(outcome, Outcome::Isolate(_)) && strategy != ManagerStrategy::Migrate {
            self.result = Some((strategy.strategy(), outcome == Outcome::Succeeded));
        }
        match (strategy, outcome) {
            (ManagerStrategy::Dump, Outcome::Succeeded) => self.give_up(cx, None),
            (ManagerStrategy::Dump, _) => self.give_up(cx, Some(why)),
            (ManagerStrategy::Shrink, Outcome::Isolate(ranks)) => self.isolate(cx, roster, &ranks),
            (ManagerStrategy::Shrink, Outcome::Succeeded) => {
                self.settle_incident(cx, Action::Resume);
                self.step(cx, Step::Shrunk, None);
            }
            (_, Outcome::Succeeded) => self.finish(cx, Action::Resume),
            (ManagerStrategy::Migrate, _) => self.fail_switch(cx, roster, why),
            (ManagerStrategy::Retry, Outcome::Recoverable) => {
                self.note_failure(cx, why);
                self.weigh_faults(cx, roster);
            }
            (ManagerStrategy::Retry, outcome) => {
                let broken = matches!(outcome, Outcome::Failed { broken: true, .. });
                let round = self.round();
                round.offered.retain(|&offer| match offer {
                    Strategy::RecoverInPlace | Strategy::Recover => false,
                    Strategy::Dump => !broken,
                    _ => true,
                });
                round.widen(roster);
                self.next_strategy(cx, roster, why);
            }
            _ => self.next_strategy(cx, roster, why),
        }
    }

    pub(super) fn note_failure(&mut self, cx: &mut WorkContext<'_>, why: String) {
        let round = self.round();
        let Some(strategy) = round.strategy.take().map(ManagerStrategy::strategy) else { return };
        round.fall(cx, strategy, why.clone());
        cx.notice(format!("{strategy} failed: {why}"));
    }

    pub(super) fn next_strategy(&mut self, cx: &mut WorkContext<'_>, roster: &Roster, why: String) {
        self.note_failure(cx, why);
        self.choose(cx, roster);
    }

    /// A data-parallel group shrinks by whole replicas, so the peers of a faulty pod go with it.
    fn isolate(&mut self, cx: &mut WorkContext<'_>, roster: &Roster, ranks: &[u32]) {
        let round = self.round();
        let mut pods: Vec<u32> = ranks.iter().filter_map(|&rank| roster.pod_of(rank)).collect();
        pods.sort_unstable();
        pods.dedup();
        pods.retain(|pod| !round.pods.contains_key(pod));
        let id = |pod| roster.holder(pod).map(|member| member.id.clone()).unwrap_or_default();
        round.pods.extend(pods.iter().map(|&pod| (pod, id(pod))));
        let victims = pods.iter().flat_map(|&pod| roster.ranks(pod));
        cx.journal.update(round.incident, |incident| incident.victims.extend(victims));
        round.has_isolated = true;
        self.expel(cx, roster);
        self.round().enter(cx, RecoveryPhase::Restore);
        self.order(cx, ManagerSignal::Isolate, Vec::new(), pods);
        self.step(cx, Step::Using, Some(self.timing.report));
    }

    /// No new pod has come, so the job shrinks if it can.
    pub(super) fn miss_replacement(&mut self, cx: &mut WorkContext<'_>, roster: &Roster) {
        let why = format!("no new pod was running after {}", Span(self.terms.replacement_timeout));
        let Some(round) = &self.round else { return };
        let (configured, offered) = (&self.terms.strategies, &round.offered);
        // No copy from a peer has been tried yet, so none is ruled out.
        let shrinks = Ladder { configured, offered, tried: &[] }.allow(Strategy::ElasticTraining);
        if shrinks && round.may_shrink() {
            self.note_failure(cx, why);
            self.begin_strategy(cx, roster, ManagerStrategy::Shrink)
        } else {
            self.give_up(cx, Some(why))
        }
    }
}
