//! From a finding to an incident and a remedy.

use std::time::Duration;

use super::gang::Member;
use super::{Context, Effect, Ending, Job, Next, Stage, seating};
use crate::Signal;
use crate::diagnosis::{Finding, diagnose_exits};
use crate::health::{Evidence, Subject};
use crate::node::Order;
use crate::planner::{Payer, Remedy};
use crate::record::{Class, Kind};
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
        let nothing_to_learn =
            !signalled && ranks.iter().all(|r| r.exit.is_some()) && self.gang.all_started();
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
            .is_some_and(|node| self.spec.nodes.several() && self.blame.assign(cx, &finding, node));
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
        let recovering = match &self.stage {
            Stage::Running | Stage::Settling => false,
            Stage::Stopping {
                then: Next::Restart { .. } | Next::End(Ending::Failed { .. }),
                ..
            }
            | Stage::BackingOff
            | Stage::Mustering => true,
            _ => return,
        };
        if member.seat.is_none() || (!recovering && self.gang.has_finished(member)) {
            return self.effects.push_back(Effect::Notice(finding.evidence));
        }
        let name = member.name().to_owned();
        let open = self.history.open_incident().filter(|_| recovering);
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
            _ if matches!(self.stage, Stage::Stopping { then: Next::End(_), .. }) => return,
            _ => {}
        }
        let payer = if finding.class == Class::Planned { Payer::Nobody } else { Payer::Nodes };
        let finding = finding.with_victims(&self.gang.ranks(cx.now), &[]);
        self.recover(cx, finding, Some(name), payer);
    }

    fn recover(&mut self, cx: &Context<'_>, finding: Finding, node: Option<String>, payer: Payer) {
        let achieved = self.gang.achievement(self.watcher.pace());
        let remedy = self.planner.plan(&self.spec.policy, &finding, &achieved, payer);
        let hung = finding.rank.filter(|_| finding.kind == Kind::Hang).into_iter().collect();
        let headline = self.history.open(cx.now, finding, node, &remedy, &achieved, &self.gang);
        let (next, notice) = match remedy {
            Remedy::Restart { after, .. } => {
                let when =
                    if after.is_zero() { String::new() } else { format!(" in {}", Span(after)) };
                let left = self.planner.retries_left(&self.spec.policy);
                (
                    Next::Restart { after },
                    format!("{headline}; restarting{when} (retries left: {left})"),
                )
            }
            Remedy::Fail { reason } => {
                (Next::End(Ending::Failed { reason }), format!("{headline}; stopping"))
            }
        };
        self.stop(cx, Signal::TERM, hung, next);
        self.effects.push_back(Effect::Notice(notice));
    }

    /// Records something that calls for no restart.
    pub(super) fn note(&mut self, cx: &Context<'_>, finding: Finding, node: String) {
        let headline = self.history.note(cx.now, finding, node);
        self.effects.extend([Effect::Save, Effect::Notice(headline)]);
    }

    pub(super) fn find_stragglers(&mut self, cx: &mut Context<'_>) {
        let ranks: Vec<_> = self.gang.statuses().filter(|rank| rank.exit.is_none()).collect();
        for slow in self.stragglers.observe(&ranks) {
            let Some(node) = self.gang.holder_of(slow.rank).map(|member| member.name().to_owned())
            else {
                continue;
            };
            let evidence = format!(
                "slow: its own work takes {} of each step, and its peers' {}",
                Span(slow.own),
                Span(slow.typical)
            );
            cx.ledger.accuse(
                cx.now,
                Subject::node(&node),
                Evidence::Sick,
                &format!("rank {} was {evidence}", slow.rank),
            );
            let finding = Finding::new(Kind::Slow, Class::Watch, evidence, Duration::ZERO);
            self.note(cx, Finding { rank: Some(slow.rank), ..finding }, node);
        }
    }
}
