//! From a finding to an incident and a remedy.

use std::time::Duration;

use super::gang::Member;
use super::round::{Aim, Round};
use super::{Context, Effect, Ending, Job, Next, Stage, seating};
use crate::Signal;
use crate::diagnosis::{Finding, diagnose_exits};
use crate::health::{Evidence, Subject};
use crate::node::Order;
use crate::planner::{Payer, Remedy};
use crate::record::{Action, Class, Kind, Strategy};
use crate::time::Span;

/// How long a first cause has to show itself after its victims. Python needs most of a second to
/// shut down once PyTorch is loaded.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(2);
/// An interrupt that reached a rank first reaches the launcher within milliseconds.
const INTERRUPT_TIMEOUT: Duration = Duration::from_millis(100);

impl Job {
    pub(super) fn diagnose(&mut self, cx: &mut Context<'_>) {
        let ranks = self.gang.ranks(cx.now);
        let Some(diagnosis) = diagnose_exits(&ranks, &self.spec.policy.signatures) else { return };
        let signalled = diagnosis.finding.kind == Kind::Signal;
        let nothing_to_learn = !signalled
            && ranks.iter().all(|r| r.exit.is_some() || r.failure().is_some())
            && self.gang.all_started();
        // A node that does not answer may be the cause, which only its lease will show.
        let waited = self.stage == Stage::Settling
            && self.deadline.is_none()
            && (signalled || self.gang.all_answered(self.watcher.last_probe()));
        if diagnosis.certain || nothing_to_learn || waited {
            self.rank_fault(cx, diagnosis.finding);
        } else if self.stage == Stage::Running {
            self.stage = Stage::Settling;
            self.deadline =
                Some(cx.now + if signalled { INTERRUPT_TIMEOUT } else { SETTLE_TIMEOUT });
            self.effects.push_back(Effect::Save);
            let id = self.watcher.next_probe();
            self.order_seated(&Order::Probe { epoch: self.gang.epoch, id, stacks: !signalled });
        }
    }

    pub(super) fn rank_fault(&mut self, cx: &mut Context<'_>, finding: Finding) {
        let node = finding
            .rank
            .and_then(|rank| self.gang.holder_of(rank))
            .map(|member| member.name().to_owned());
        let blamed = node
            .as_ref()
            .is_some_and(|node| self.spec.nodes.several() && self.assign_blame(cx, &finding, node));
        // What a rank prints must not buy restarts that the user has ruled out.
        let planned = finding.class == Class::Planned && self.spec.policy.restarts_max != Some(0);
        let movable = |node: &String| {
            seating::choose(&self.gang, &self.spec.nodes, cx)
                .iter()
                .all(|id| self.gang.members[id].name() != node)
        };
        let payer = if planned || (blamed && node.as_ref().is_some_and(movable)) {
            Payer::Nodes
        } else {
            Payer::Job
        };
        self.recover(cx, finding, node, payer);
    }

    /// `member` can no longer run its ranks.
    pub(super) fn node_fault(&mut self, cx: &mut Context<'_>, member: &Member, finding: Finding) {
        let failing = match self.next() {
            _ if self.held || self.phase().has_ended() => return,
            Some(Next::End(Ending::Failed { .. })) => true,
            Some(Next::End(_)) => return,
            _ => false,
        };
        if self.backlog.is_some() {
            return self.note_node_fault(cx, member, finding);
        }
        let recovering = !matches!(self.stage, Stage::Running | Stage::Settling)
            || self.history.open_incident().is_some();
        if member.seat.is_none() || (!recovering && self.gang.has_finished(member)) {
            return self.effects.push_back(Effect::Notice(finding.evidence));
        }
        let name = member.name().to_owned();
        let open = self.history.open_incident().filter(|open| open.class != Class::Watch);
        match open {
            // Nodes that fail together are one incident.
            Some(open) if open.rank.is_none() && !open.nodes.is_empty() => {
                self.history.add_node(name);
                return self.effects.push_back(Effect::Save);
            }
            // What the hardware shows outranks what the ranks said of it.
            Some(open)
                if open.nodes.contains(&name)
                    || open.rank.is_none()
                    || (member.heard_at <= open.at_ms && open.kind != Kind::Signal) =>
            {
                let charged = self.history.retract();
                self.planner.refund(charged);
            }
            _ if failing => return,
            _ => {}
        }
        let payer = if finding.class == Class::Planned { Payer::Nobody } else { Payer::Nodes };
        let finding = finding.with_victims(&self.gang.ranks(cx.now), &[]);
        self.recover(cx, finding, Some(name), payer);
    }

    fn recover(
        &mut self,
        cx: &mut Context<'_>,
        finding: Finding,
        node: Option<String>,
        payer: Payer,
    ) {
        let achieved = self.gang.achievement(self.watcher.pace());
        let remedy = self.planner.plan(&self.spec.policy, &finding, &achieved, payer);
        let (then, action, charged) = match remedy {
            Remedy::Restart { after, charged } => {
                (Next::Restart { after }, Action::Restart, charged)
            }
            Remedy::Fail { reason } => (Next::End(Ending::failed(reason)), Action::Fail, false),
        };
        let round = self.round_for(&finding, then.clone());
        let headline = self.history.open(cx.now, finding, node, (action, charged), &self.gang);
        self.begin_round(cx, round);
        let left = format!("(retries left: {})", self.planner.retries_left(&self.spec.policy));
        let plan = match then {
            Next::End(_) => "stopping".into(),
            _ if self.round.is_some() => format!("recovering {left}"),
            Next::Restart { after } if after.is_zero() => format!("restarting {left}"),
            Next::Restart { after } => format!("restarting in {} {left}", Span(after)),
        };
        self.effects.push_back(Effect::Notice(format!("{headline}; {plan}")));
    }

    fn round_for(&self, finding: &Finding, then: Next) -> Round {
        let on_notice = finding.kind == Kind::Preempted;
        let aim = if on_notice
            && self.notified_rank().is_some_and(|rank| finding.rank == Some(rank))
            && self.allows(Strategy::Dump)
        {
            Aim::Save
        } else {
            Aim::Mend { retry: self.planner.may_retry(finding) }
        };
        let mut round = Round { on_notice, check: !on_notice, ..Round::new(aim, then) };
        if let Some(culprit) = finding.rank {
            let ranks = self.gang.statuses().map(|status| status.rank);
            round
                .culprits
                .extend(ranks.filter(|rank| finding.victims.binary_search(rank).is_err()));
            round.hung.extend((finding.kind == Kind::Hang).then_some(culprit));
            round.doomed.clone_from(&round.hung);
        }
        round
    }

    fn notified_rank(&self) -> Option<u32> {
        self.gang.survivors().find(|(.., training)| training.notified).map(|(_, rank, _)| rank.rank)
    }

    /// SIGTERM to a rank that can save is a notice of preemption, whether or not its launcher gets one.
    pub(super) fn heed_notices(&mut self, cx: &mut Context<'_>) {
        let heeded = self.round.as_ref().is_some_and(|round| round.on_notice);
        if let Some(rank) = self.notified_rank().filter(|_| !heeded && !self.gang.released) {
            let evidence = format!("was sent {}", Signal::TERM);
            let finding = Finding::new(Kind::Preempted, Class::Planned, evidence, Duration::ZERO);
            let finding = Finding { rank: Some(rank), ..finding };
            self.rank_fault(cx, finding.with_victims(&self.gang.ranks(cx.now), &[]));
        }
    }

    /// Has the ranks write a checkpoint before `signal` ends the job. Returns false if they cannot.
    pub(super) fn save_before(&mut self, cx: &mut Context<'_>, signal: Signal) -> bool {
        if self.round.as_ref().is_some_and(Round::aborts) {
            return true;
        }
        if !self.allows(Strategy::Dump) {
            return false;
        }
        if self.history.open_incident().is_none() {
            let evidence = format!("the job was sent {signal}");
            let finding = Finding::new(Kind::Preempted, Class::Planned, evidence, Duration::ZERO);
            let headline =
                self.history.open(cx.now, finding, None, (Action::None, false), &self.gang);
            self.effects.push_back(Effect::Notice(format!("{headline}; saving")));
        }
        let round = Round::new(Aim::Save, Next::End(Ending::Aborted { signal }));
        self.begin_round(cx, Round { on_notice: true, ..round });
        true
    }

    /// Records something that calls for no restart.
    pub(super) fn note(&mut self, cx: &Context<'_>, finding: Finding, node: String) {
        self.note_with(cx, finding, node, (Action::None, false));
    }

    /// The same for something that others remedy, with whether that was charged.
    pub(crate) fn note_with(
        &mut self,
        cx: &Context<'_>,
        finding: Finding,
        node: String,
        remedy: (Action, bool),
    ) {
        let headline = self.history.note(cx.now, finding, node, remedy);
        self.effects.extend([Effect::Save, Effect::Notice(headline)]);
    }

    /// Spends one of the job's restarts on a fault of a pod.
    pub(crate) fn charge(&mut self) -> Remedy {
        self.effects.push_back(Effect::Save);
        self.planner.pay(&self.spec.policy, Payer::Job, Duration::ZERO)
    }

    pub(super) fn find_stragglers(&mut self, cx: &mut Context<'_>) {
        let ranks: Vec<_> = self.gang.statuses().filter(|rank| rank.exit.is_none()).collect();
        for slow in self.stragglers.observe(&ranks) {
            let mut members = self.gang.members.values_mut();
            let Some(member) = members.find(|member| member.holds_rank(slow.rank)) else {
                continue;
            };
            member.sick = true;
            let node = member.name().to_owned();
            let evidence = format!(
                "slow: its own work takes {} of each step, and its peers' {}",
                Span(slow.own),
                Span(slow.typical)
            );
            self.accuse(
                cx,
                Subject::node(&node),
                Evidence::Sick,
                &format!("rank {} was {evidence}", slow.rank),
            );
            let finding = Finding::new(Kind::Slow, Class::Watch, evidence, Duration::ZERO);
            self.note(cx, Finding { rank: Some(slow.rank), ..finding }, node);
        }
    }
}
