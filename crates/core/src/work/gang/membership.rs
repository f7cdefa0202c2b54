//! Nodes that come, go, fall silent or report faults of their own.

use std::time::Duration;

use super::round::Round;
use super::{Gang, Next, Stage, resuming};
use crate::Signal;
use crate::WorkContext;
use crate::diagnosis::Finding;
use crate::diagnosis::xid;
use crate::health::{Evidence, Subject};
use crate::model::node::{Generation, NodeFault, NodeId, NodeStage, NodeStatus, Order, Symptom};
use crate::model::record::{Action, Class, Kind};
use crate::model::time::Span;
use crate::work::group::Member;

/// Bounds a job's memory, whatever connects to it.
const MEMBERS_MAX: usize = 65_536;

impl Gang {
    /// Takes in a status. Returns whether it may allow a next step.
    pub(super) fn admit(&mut self, cx: &mut WorkContext<'_>, mut status: NodeStatus) -> bool {
        let (id, slots) = (status.profile.id(), std::mem::take(&mut status.slots));
        let known = self.group.members.get(&id).map(|m| (m.status.incarnation, m.status.sequence));
        if known.is_some_and(|known| (status.incarnation, status.sequence) < known) {
            return false;
        }
        if status.profile.run_id != self.spec.run_id {
            let reason = format!(
                "the job at this address has --rdzv-id `{}`, not `{}`",
                self.spec.run_id, status.profile.run_id
            );
            return dismiss(cx, &status, reason, false);
        }
        let nodes = &self.spec.nodes;
        if let Some(range) = status.profile.nodes.filter(|&range| range != (nodes.min, nodes.max)) {
            let flag =
                |(min, max)| if min == max { format!("{min}") } else { format!("{min}:{max}") };
            let (own, other) = (flag((nodes.min, nodes.max)), flag(range));
            let reason = format!("the job at this address has --nnodes {own}, not {other}");
            return dismiss(cx, &status, reason, false);
        }
        if !status.job.is_empty() && status.job != self.spec.uid {
            return dismiss(cx, &status, "the controller has begun a new job".into(), true);
        }
        if self.group.members.get(&id).is_some_and(|member| member.is_handed_to(&status)) {
            self.hand_over(cx, &id, status.clone());
        } else if known.is_some_and(|(incarnation, _)| status.incarnation > incarnation) {
            self.lose(cx, &id, "its agent died", Duration::ZERO);
        }
        if self.is_gathering_survivors() {
            self.adopt_generation(&status);
        } else if status.generation > self.group.generation {
            // The job was reloaded from a store that had missed writes. Who runs what is unknown.
            self.group.generation = status.generation;
            self.regroup(cx, "the controller has lost track of the ranks; restarting".into());
        }
        if !self.is_gathering_survivors() && self.is_stray(&id, &status) {
            self.lose(cx, &id, "it ran ranks that it should not have", Duration::ZERO);
            let replaced = matches!(self.stage, Stage::Running)
                && self.group.assigned().count() == self.spec.nodes.max as usize;
            let reason = if replaced {
                "this node was given up for lost, and has been replaced"
            } else {
                "this node was given up for lost"
            };
            dismiss(cx, &status, reason.into(), !replaced && status.interrupt.is_none());
            return true;
        }

        if known.is_none() && self.group.members.len() >= MEMBERS_MAX {
            return dismiss(cx, &status, "the job has too many nodes".into(), false);
        }
        // This status was already on its way when the node was dismissed.
        if let Some(signal) = status.interrupt.filter(|_| known.is_none() && !status.aborts)
            && (status.stage, &status.job) == (NodeStage::Idle, &self.spec.uid)
        {
            return let_go(cx, &status, signal);
        }
        if self.dropped.contains(&status.profile.launcher) && status.interrupt.is_none() {
            return false;
        }
        let news = match self.group.members.get_mut(&id) {
            Some(member) => member.update(cx.now, status),
            None => {
                cx.ledger.register(cx.now, &status.profile.name);
                let nodes = &self.spec.nodes;
                if nodes.local.is_none() && self.group.members.len() >= nodes.max as usize {
                    let name = &status.profile.name;
                    let notice = format!("{name} has joined, so the job has a node to spare");
                    cx.notice(notice);
                }
                let mut member = Member::new(cx.now, status);
                member.is_avoided = self.avoided.contains_key(member.name());
                self.group.members.insert(id.clone(), member);
                // While the first nodes stream in, the periodic review stores them in batches.
                self.unsaved = true;
                true
            }
        };
        self.watcher.catch_up(self.group.members[&id].status.probe);
        let ranks = &self.group.members[&id].status.ranks;
        self.watcher.observe(&self.group.members[&id].status);
        let is_current = self.group.members[&id].status.generation == self.group.generation;
        self.attempt.observe_saves(cx, ranks, is_current);
        let has_results = !slots.results.is_empty();
        if news {
            self.take_faults(cx, &id);
        }
        self.with_batch(|batch, nodes| batch.handle_slots(cx, nodes, &id, slots));
        if news {
            self.take_interrupt(cx, &id);
        }
        news || has_results || resuming::awaited_checkpoint(cx, &self.group).is_some()
    }

    /// Whether a node has ranks that belong to no assignment, or has dropped those that do.
    fn is_stray(&self, id: &NodeId, status: &NodeStatus) -> bool {
        let member = self.group.members.get(id);
        if self.batch.is_some() {
            return member.is_none()
                && status.interrupt.is_none()
                && status.generation > Generation(0);
        }
        // Wrappers run with no assignment, and through the generations of their torchrun.
        let is_wrapping = status.profile.torchrun() == 0 && self.group.torchrun_since.is_some();
        let has_ranks_now =
            self.stage == Stage::Running && member.is_some_and(|m| m.assignment.is_some());
        if is_wrapping
            && member.is_some()
            && !(has_ranks_now && status.generation == self.group.generation)
        {
            return false;
        }
        let current = member.is_some_and(|m| m.assignment.is_some())
            && status.generation == self.group.generation;
        let expected = matches!(self.stage, Stage::Running | Stage::Settling);
        let active = match status.stage {
            NodeStage::Running | NodeStage::Stopping => true,
            // The state that the parked ranks of a lost node hold is out of date.
            NodeStage::Halting | NodeStage::Halted => member.is_none(),
            NodeStage::Idle | NodeStage::Checking => false,
        };
        // A node that is leaving stops by itself. One that was already given up must not get a new lease.
        let is_leaving = status.interrupt.is_some() && (member.is_some() || status.aborts);
        !is_leaving && if current { expected && status.stage != NodeStage::Running } else { active }
    }

    pub(super) fn expire_leases(&mut self, cx: &mut WorkContext<'_>) {
        let lease = self.spec.nodes.lease;
        let silent =
            self.group.members.iter().map(|(id, member)| (id.clone(), cx.now - member.heard_at));
        let silent: Vec<_> = silent.filter(|(_, silence)| *silence >= lease).collect();
        let launcher =
            |(id, _): &(NodeId, _)| self.group.members[id].status.profile.launcher.clone();
        self.silent = silent.iter().map(launcher).collect();
        for (id, silence) in silent {
            self.lose(cx, &id, &format!("silent for {}", Span(lease)), silence);
        }
    }

    pub(super) fn lose(&mut self, cx: &mut WorkContext<'_>, id: &NodeId, how: &str, ago: Duration) {
        let Some(member) = self.group.remove(id) else { return };
        cx.save();
        let is_planned = self.held || member.status.interrupt.is_some();
        self.with_batch(|batch, nodes| batch.handle_departure(cx, nodes, &member, !is_planned));
        if is_planned {
            return;
        }
        if self.spec.nodes.several() && !self.round.as_ref().is_some_and(Round::aborts) {
            // A batch can do without the node, and so need not give it the benefit of the doubt.
            let evidence = if self.batch.is_some() { Evidence::Strong } else { Evidence::Weak };
            self.blame.record_fault(
                cx,
                &self.group,
                Subject::node(member.name()),
                evidence,
                &format!("lost: {how}"),
            );
        }
        let finding =
            Finding::new(Kind::Node, Class::Node, format!("lost {}: {how}", member.name()), ago);
        self.node_fault(cx, &member, finding);
    }

    fn take_interrupt(&mut self, cx: &mut WorkContext<'_>, id: &NodeId) {
        let member = &self.group.members[id];
        let Some(signal) = member.status.interrupt else { return };
        if member.status.aborts {
            return self.interrupt(cx, signal);
        }
        // The node may be needed to save the snapshot, and is let go when the job has ended.
        if signal.is_notice() && self.snapshots.save_by().is_some() {
            return;
        }
        let member = member.clone();
        let finding = match signal {
            Signal::KILL => Finding::new(
                Kind::Node,
                Class::Node,
                format!("lost {}: its launcher died", member.name()),
                Duration::ZERO,
            ),
            _ => Finding::new(
                Kind::Preempted,
                Class::Planned,
                format!("{} left on {signal}", member.name()),
                Duration::ZERO,
            ),
        };
        // If no gang stops, the fault is reported only once the node is idle, or each status would repeat it.
        let stops_gang = self.batch.is_none() && member.assignment.is_some();
        if stops_gang || member.status.stage == NodeStage::Idle {
            self.node_fault(cx, &member, finding);
        }
        // Until the node is idle, its ranks may be saving, and nothing must start in their place.
        if member.status.stage == NodeStage::Idle {
            self.group.remove(id);
            self.with_batch(|batch, nodes| batch.handle_departure(cx, nodes, &member, false));
            cx.save();
            let_go(cx, &member.status, signal);
        }
    }

    /// Takes in the faults that the node reports of itself, and the problems that its ranks report.
    fn take_faults(&mut self, cx: &mut WorkContext<'_>, id: &NodeId) {
        let Some(member) = self.group.members.get_mut(id) else { return };
        for finding in member.take_problems() {
            cx.record_incident(finding, member.name().to_owned(), Action::None, false);
        }
        for fault in member.take_faults() {
            self.take_fault(cx, id, fault);
            cx.save();
        }
    }

    fn take_fault(&mut self, cx: &mut WorkContext<'_>, id: &NodeId, fault: NodeFault) {
        let Some(member) = self.group.members.get_mut(id) else { return };
        let (evidence, device) = match fault.symptom {
            Symptom::ProbesPassed => {
                member.unfit.take_if(|unfit| unfit.symptom == Symptom::ProbeFailed);
                let notice = format!("on {}: {}", member.name(), fault.evidence);
                return cx.notice(notice);
            }
            Symptom::OutOfDescriptors => {
                let node = member.name().to_owned();
                return self.fail_for_descriptors(cx, node, fault.evidence);
            }
            Symptom::Sick => (Evidence::Sick, None),
            Symptom::ProbeFailed => (Evidence::Strong, None),
            Symptom::Broken => (Evidence::Proof, fault.device.clone()),
            Symptom::KernelLine => {
                match xid::class(&self.spec.policy.signatures, &fault.evidence) {
                    Class::Node => (Evidence::Proof, None),
                    Class::Device if fault.device.is_some() => {
                        (Evidence::Proof, fault.device.clone())
                    }
                    _ => {
                        return cx.notice(format!("on {}: {}", member.name(), fault.evidence));
                    }
                }
            }
        };
        let subject = Subject { node: member.name().to_owned(), device: device.clone() };
        // A server shows the ledger to all its users, and a probe's output is its job's.
        let reason = match fault.symptom == Symptom::ProbeFailed && self.owner.user.is_some() {
            true => format!("{}: a probe failed", self.spec.name),
            false => fault.evidence.clone(),
        };
        self.blame.record_fault(cx, &self.group, subject, evidence, &reason);
        match evidence {
            Evidence::Sick => self.mark_sick(cx, id, &fault.evidence),
            _ => self.disable(cx, id, NodeFault { device, ..fault }),
        }
    }

    /// Takes the member, or the device that `fault` names, out of use.
    pub(super) fn disable(&mut self, cx: &mut WorkContext<'_>, id: &NodeId, fault: NodeFault) {
        let Some(member) = self.group.members.get_mut(id) else { return };
        let (finding, hits_ranks) = member.disable(fault);
        let member = member.clone();
        if hits_ranks { self.node_fault(cx, &member, finding) } else { cx.notice(finding.evidence) }
    }

    pub(super) fn mark_sick(&mut self, cx: &mut WorkContext<'_>, id: &NodeId, evidence: &str) {
        let Some(member) = self.group.members.get_mut(id) else { return };
        member.sick = true;
        let name = member.name().to_owned();
        let evidence = format!("{name} is sick: {evidence}");
        let finding = Finding::new(Kind::Slow, Class::Watch, evidence, Duration::ZERO);
        cx.record_incident(finding, name, Action::None, false);
        self.tend_sick(cx);
    }

    /// Stops the ranks in order to assign them anew, which is nobody's fault.
    pub(super) fn regroup(&mut self, cx: &mut WorkContext<'_>, notice: String) {
        let then = self.next().cloned().unwrap_or(Next::Restart { after: Duration::ZERO });
        cx.notice(notice);
        self.stop(cx, Signal::TERM, Vec::new(), then);
    }
}

/// Dismisses a node. Returns false, since that allows the gang no next step.
fn dismiss(cx: &mut WorkContext<'_>, status: &NodeStatus, reason: String, rejoin: bool) -> bool {
    tracing::debug!(node = ?status.profile.id(), reason, rejoin, "dismissed a node");
    cx.order(status, Order::Dismiss { reason, rejoin });
    false
}

fn let_go(cx: &mut WorkContext<'_>, status: &NodeStatus, signal: Signal) -> bool {
    dismiss(cx, status, format!("this node left the job on {signal}"), false)
}
