//! Takes a gang from its nodes' wrappers to the ranks of their torchrun, and back.
//!
//! See [`crate::work::group::wrappers`]. Neither way is a restart, and all of it is one attempt.

use std::time::Duration;

use super::{Ending, Gang, Next, Stage};
use crate::budget::Payer;
use crate::diagnosis::{Finding, diagnose_exits};
use crate::model::node::{Launch, NodeId, NodeStage, NodeStatus, Order};
use crate::model::record::{Class, Kind};
use crate::work::group::Member;
use crate::work::group::wrappers::{Pending, Progress};
use crate::{Signal, WorkContext};

/// A wrapper may install packages or fetch data first, so it gets an hour at the default timeout.
const EXTENSIONS_MAX: u32 = 5;

impl Gang {
    /// Takes in the first status of an agent that a node's wrapper has handed over to, or back.
    pub(super) fn hand_over(&mut self, cx: &mut WorkContext<'_>, id: &NodeId, status: NodeStatus) {
        let was_in_torchrun = self.group.wrappers(cx.now).is_in_torchrun();
        let enters = status.profile.torchrun() == self.group.torchruns_done + 1;
        let Some(member) = self.group.members.get_mut(id) else { return };
        member.hand_over(cx.now, status);
        let has_ranks = member.assignment.is_some();
        cx.save();
        if enters && !was_in_torchrun {
            self.group.torchrun_since = Some((cx.now, self.group.generation));
        }
        if !(enters && has_ranks && matches!(self.stage, Stage::Running | Stage::Settling)) {
            return;
        }
        let torchruns =
            self.group.assigned().filter(|(_, m)| m.status.profile.torchrun() > 0).count();
        if self.is_reconnecting() {
            // The ranks are to stop, and one that has yet to start has nothing to save.
            self.give_up(cx);
        } else if torchruns > 1 {
            self.regroup(
                cx,
                "a further node has started torchrun; restarting with its ranks".into(),
            );
        } else {
            self.pass_on(cx);
        }
    }

    /// Whether the current generation's ranks are those of a torchrun.
    pub(super) fn runs_torchrun(&self) -> bool {
        self.group.assigned().any(|(_, member)| member.status.profile.torchrun() > 0)
    }

    /// Whether a restart would run a torchrun again that has finished, which the user has not asked for.
    pub(super) fn is_past_torchrun(&self) -> bool {
        self.group.torchruns_done > 0
            && !self.runs_torchrun()
            && self.spec.policy.restarts_max.is_none()
    }

    /// Lets the wrappers go on, now that the ranks of their torchrun have finished and stopped.
    pub(super) fn return_to_wrappers(&mut self, cx: &mut WorkContext<'_>) {
        self.group.torchruns_done += 1;
        // What comes next has nothing to resume from.
        cx.journal.update_attempt(|attempt| attempt.checkpoint = None);
        self.attempt.forget_saves();
        self.pass_on(cx);
    }

    fn pass_on(&mut self, cx: &mut WorkContext<'_>) {
        self.watcher.forget_pace();
        self.begin_rendezvous(cx);
        self.order_all(cx);
    }

    /// Whether the next generation has to wait for a node's wrapper. One that has ended too soon is a fault.
    pub(super) fn awaits_wrappers(&mut self, cx: &mut WorkContext<'_>) -> bool {
        let wrappers = self.group.wrappers(cx.now);
        let has_ended = |member: &&mut Member| {
            let own =
                member.status.ranks.first().filter(|_| member.status.stage == NodeStage::Running);
            wrappers.pending(member) == Some(Pending::Torchrun)
                && member.has_reported
                && own.is_some_and(|own| {
                    (own.exit.is_some() || own.lingers) && own.pid != member.failed_wrapper
                })
        };
        if let Some(member) = self.group.members.values_mut().find(has_ended) {
            member.failed_wrapper = member.status.ranks[0].pid;
            let (node, diagnosis) = (
                member.name().to_owned(),
                diagnose_exits(&member.status.ranks, &self.spec.policy.signatures),
            );
            let skipped = || {
                Finding::new(Kind::Exit, Class::User, "exited with code 0".into(), Duration::ZERO)
            };
            let finding = diagnosis.map_or_else(skipped, |diagnosis| diagnosis.finding);
            let evidence = format!(
                "on {node}, the command ended before it started torchrun: {}",
                finding.evidence
            );
            self.recover(cx, Finding { rank: None, evidence, ..finding }, Some(node), Payer::Job);
            return true;
        }
        self.group.assigned().any(|(_, member)| wrappers.pending(member).is_some())
    }

    /// Whether some node is on its way to being ready, so that the job is not short of nodes for good.
    pub(super) fn expects_wrappers(&self, cx: &WorkContext<'_>) -> bool {
        let wrappers = self.group.wrappers(cx.now);
        self.group.members.values().any(|member| wrapper_order_is_due(&wrappers, member))
    }

    /// Says which nodes the others wait for, and in the end fails the job.
    pub(super) fn wrappers_are_late(&mut self, cx: &mut WorkContext<'_>) {
        let wrappers = self.group.wrappers(cx.now);
        let mut late =
            self.group.members.values().filter(|own| wrapper_order_is_due(&wrappers, own));
        let node = late.next().map(Member::name).unwrap_or_default();
        let cause = format!(
            "the command on {node} has not got to the torchrun that other nodes are in; if that one is for a single node, give it --standalone"
        );
        self.extensions += 1;
        if self.extensions > EXTENSIONS_MAX {
            return self.stop(cx, Signal::TERM, Vec::new(), Next::End(Ending::failed(cause)));
        }
        cx.notice(cause);
        self.deadline = Some(cx.now + self.rendezvous_timeout());
    }

    /// The order for a node that is not ready for ranks, if there is one to give now.
    pub(super) fn wrapper_order(&self, wrappers: &Progress, member: &Member) -> Option<Order> {
        let (status, generation) = (&member.status, self.group.generation);
        let stop = Order::Stop { generation, signal: Signal::TERM, hung: Vec::new(), check: false };
        let has_failed = member.failed_wrapper.is_some()
            && status.ranks.first().is_some_and(|own| own.pid == member.failed_wrapper);
        match (
            wrappers.pending(member).filter(|_| wrapper_order_is_due(wrappers, member))?,
            status.stage,
        ) {
            (Pending::Return, _) => Some(Order::Return),
            (Pending::Stop, _) => Some(stop),
            (Pending::Torchrun, NodeStage::Running) if has_failed => Some(stop),
            (Pending::Torchrun, NodeStage::Idle) if self.stage != Stage::BackingOff => {
                Some(Order::Wrap(self.wrapper_launch(member)))
            }
            (Pending::Torchrun, _) => None,
        }
    }

    /// The variables of a wrapper are those that it would have had at the job's start.
    fn wrapper_launch(&self, member: &Member) -> Launch {
        let (formation, nodes) = (&self.group.formation, self.group.formation.nodes.max(1));
        let is_free = |rank: &u32| {
            self.group.assigned().all(|(_, other)| {
                other.assignment.as_ref().is_none_or(|own| own.node_rank != *rank)
            })
        };
        let own = member.assignment.as_ref().map(|assignment| assignment.node_rank);
        let node_rank = own.or_else(|| (0..nodes).find(is_free)).unwrap_or(nodes - 1);
        Launch {
            generation: self.group.generation,
            attempt: formation.attempt,
            job: self.spec.uid.clone(),
            node_rank,
            nodes,
            first_rank: node_rank,
            world_size: nodes,
            store_host: formation.store_host.clone(),
            store_port: formation.store_port,
            ..Launch::default()
        }
    }
}

/// A spare stays in a torchrun that has finished, since the rest of its script is not for it to run.
fn wrapper_order_is_due(wrappers: &Progress, member: &Member) -> bool {
    wrappers.pending(member).is_some() && (member.assignment.is_some() || wrappers.is_in_torchrun())
}
