//! Nodes that come, go, fall silent or report faults of their own.

use std::time::Duration;

use super::gang::Member;
use super::round::Round;
use super::{Context, Effect, Job, Next, Stage};
use crate::diagnosis::Finding;
use crate::health::{Evidence, Subject};
use crate::node::{Epoch, NodeFault, NodeId, NodeStage, NodeStatus, Order, Symptom};
use crate::record::{Class, Kind};
use crate::time::Span;
use crate::training::Problem;
use crate::{Signal, xid};

/// Bounds a job's memory, whatever connects to it.
const MEMBERS_MAX: usize = 65_536;

impl Job {
    /// Takes in a status. Returns whether it may allow a next step.
    pub(super) fn admit(&mut self, cx: &mut Context<'_>, mut status: NodeStatus) -> bool {
        let (id, slots) = (status.profile.id(), std::mem::take(&mut status.slots));
        let known = self.gang.members.get(&id).map(|m| (m.status.incarnation, m.status.sequence));
        if known.is_some_and(|known| (status.incarnation, status.sequence) < known) {
            return false;
        }
        if status.profile.run_id != self.spec.run_id {
            let reason = format!(
                "the job at this address has --rdzv-id `{}`, not `{}`",
                self.spec.run_id, status.profile.run_id
            );
            return self.dismiss(id, reason, false);
        }
        let nodes = &self.spec.nodes;
        if let Some(range) = status.profile.nodes.filter(|&range| range != (nodes.min, nodes.max)) {
            let flag =
                |(min, max)| if min == max { format!("{min}") } else { format!("{min}:{max}") };
            let (own, other) = (flag((nodes.min, nodes.max)), flag(range));
            let reason = format!("the job at this address has --nnodes {own}, not {other}");
            return self.dismiss(id, reason, false);
        }
        if !status.job.is_empty() && status.job != self.spec.uid {
            return self.dismiss(id, "the controller has begun a new job".into(), true);
        }
        if known.is_some_and(|(incarnation, _)| status.incarnation > incarnation) {
            self.lose(cx, &id, "its agent died", Duration::ZERO);
        }
        if status.epoch > self.gang.epoch {
            // The job was reloaded from a store that had missed writes. Who runs what is unknown.
            self.gang.epoch = status.epoch;
            self.regroup(cx, "the controller has lost track of the ranks; restarting".into());
        }
        if self.is_stray(&id, &status) {
            self.lose(cx, &id, "it ran ranks that it should not have", Duration::ZERO);
            let replaced = matches!(self.stage, Stage::Running)
                && self.gang.formation.nodes == self.spec.nodes.max;
            let reason = if replaced {
                "this node was given up for lost, and has been replaced"
            } else {
                "this node was given up for lost"
            };
            self.dismiss(id, reason.into(), !replaced && status.interrupt.is_none());
            return true;
        }

        if known.is_none() && self.gang.members.len() >= MEMBERS_MAX {
            return self.dismiss(id, "the job has too many nodes".into(), false);
        }
        // This was on its way when the node was let go.
        if let Some(signal) = status.interrupt.filter(|_| known.is_none() && !status.aborts)
            && (status.stage, &status.job) == (NodeStage::Idle, &self.spec.uid)
        {
            return self.let_go(id, signal);
        }
        let news = match self.gang.members.get_mut(&id) {
            Some(member) => member.update(cx.now, status),
            None => {
                cx.ledger.meet(cx.now, &status.profile.name);
                let nodes = &self.spec.nodes;
                if nodes.local.is_none() && self.gang.members.len() >= nodes.max as usize {
                    let name = &status.profile.name;
                    let notice = format!("{name} has joined, so the job has a node to spare");
                    self.effects.push_back(Effect::Notice(notice));
                }
                self.gang.members.insert(id.clone(), Member::new(cx.now, status));
                // While the first nodes stream in, the periodic review stores them in batches.
                self.unsaved = true;
                true
            }
        };
        self.watcher.catch_up(self.gang.members[&id].status.probe);
        let ranks = &self.gang.members[&id].status.ranks;
        self.watcher.observe(ranks);
        let saved = ranks.iter().filter_map(|rank| rank.training.as_ref()?.saved).max();
        self.checkpointed = self.checkpointed.max(saved);
        if self.gang.members[&id].status.epoch == self.gang.epoch {
            for written in ranks.iter().filter_map(|rank| rank.saves.newest.as_ref()) {
                self.effects.extend(self.history.note_checkpoint(written).then_some(Effect::Save));
            }
        }
        let has_stubs = !slots.stubs.is_empty();
        if news {
            self.take_problems(cx, &id);
            self.take_faults(cx, &id);
        }
        self.take_slots(cx, &id, slots);
        if news {
            self.take_interrupt(cx, &id);
        }
        news || has_stubs || self.awaits_resumption()
    }

    /// Whether a node has ranks that belong to no seat, or has dropped those that do.
    fn is_stray(&self, id: &NodeId, status: &NodeStatus) -> bool {
        let member = self.gang.members.get(id);
        if self.backlog.is_some() {
            return member.is_none() && status.interrupt.is_none() && status.epoch > Epoch(0);
        }
        let current = member.is_some_and(|m| m.seat.is_some()) && status.epoch == self.gang.epoch;
        let expected = matches!(self.stage, Stage::Running | Stage::Settling);
        let active = match status.stage {
            NodeStage::Running | NodeStage::Stopping => true,
            // What the parked ranks of a lost node hold is out of date.
            NodeStage::Halting | NodeStage::Halted => member.is_none(),
            NodeStage::Idle | NodeStage::Checking => false,
        };
        // A node that is leaving stops by itself. One that was given up first must not be renewed.
        let is_leaving = status.interrupt.is_some() && (member.is_some() || status.aborts);
        !is_leaving && if current { expected && status.stage != NodeStage::Running } else { active }
    }

    fn dismiss(&mut self, node: NodeId, reason: String, rejoin: bool) -> bool {
        self.effects.push_back(Effect::Order { node, order: Order::Dismiss { reason, rejoin } });
        false
    }

    pub(super) fn expire_leases(&mut self, cx: &mut Context<'_>) {
        let lease = self.spec.nodes.lease;
        let silent =
            self.gang.members.iter().map(|(id, member)| (id.clone(), cx.now - member.heard_at));
        let silent: Vec<_> = silent.filter(|(_, silence)| *silence >= lease).collect();
        let launcher =
            |(id, _): &(NodeId, _)| self.gang.members[id].status.profile.launcher.clone();
        self.silent = silent.iter().map(launcher).collect();
        for (id, silence) in silent {
            self.lose(cx, &id, &format!("silent for {}", Span(lease)), silence);
        }
    }

    pub(super) fn lose(&mut self, cx: &mut Context<'_>, id: &NodeId, how: &str, ago: Duration) {
        let Some(member) = self.gang.remove(id) else { return };
        self.effects.push_back(Effect::Save);
        let is_planned = self.held || member.status.interrupt.is_some();
        self.recall(cx, &member, !is_planned);
        if is_planned {
            return;
        }
        if self.spec.nodes.several() && !self.round.as_ref().is_some_and(Round::aborts) {
            // A job of tasks can do without it, and so need not give it the benefit of the doubt.
            let evidence = if self.backlog.is_some() { Evidence::Strong } else { Evidence::Weak };
            self.accuse(cx, Subject::node(member.name()), evidence, &format!("lost: {how}"));
        }
        let finding =
            Finding::new(Kind::Node, Class::Node, format!("lost {}: {how}", member.name()), ago);
        self.node_fault(cx, &member, finding);
    }

    fn take_interrupt(&mut self, cx: &mut Context<'_>, id: &NodeId) {
        let member = &self.gang.members[id];
        let Some(signal) = member.status.interrupt else { return };
        if member.status.aborts {
            return self.interrupt(cx, signal);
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
        // With no gang to stop, nothing else keeps its next status from being a second report.
        let stops_gang = self.backlog.is_none() && member.seat.is_some();
        if stops_gang || member.status.stage == NodeStage::Idle {
            self.node_fault(cx, &member, finding);
        }
        // Until then its ranks may be saving, and nothing must start in their place.
        if member.status.stage == NodeStage::Idle {
            self.gang.remove(id);
            self.recall(cx, &member, false);
            self.effects.push_back(Effect::Save);
            self.let_go(id.clone(), signal);
        }
    }

    fn let_go(&mut self, id: NodeId, signal: Signal) -> bool {
        self.dismiss(id, format!("this node left the job on {signal}"), false)
    }

    /// Records what the node's ranks have trained on through.
    fn take_problems(&mut self, cx: &Context<'_>, id: &NodeId) {
        let Some(member) = self.gang.members.get_mut(id) else { return };
        let (seen, mut findings) = (std::mem::take(&mut member.problems_seen), Vec::new());
        for rank in &member.status.ranks {
            let (Some(pid), Some(training)) = (rank.pid, &rank.training) else { continue };
            let mut last = seen.get(&pid).copied().unwrap_or(0);
            for Problem { number, kind, evidence } in &training.problems {
                if *number > last {
                    last = *number;
                    let finding =
                        Finding::new(*kind, Class::Watch, evidence.clone(), Duration::ZERO);
                    findings.push(Finding { rank: Some(rank.rank), ..finding });
                }
            }
            member.problems_seen.extend((last > 0).then_some((pid, last)));
        }
        let name = member.name().to_owned();
        findings.into_iter().for_each(|finding| self.note(cx, finding, name.clone()));
    }

    fn take_faults(&mut self, cx: &mut Context<'_>, id: &NodeId) {
        let member = &self.gang.members[id];
        let fresh: Vec<NodeFault> = member
            .status
            .faults
            .iter()
            .filter(|fault| fault.number > member.faults_seen)
            .cloned()
            .collect();
        for fault in fresh {
            self.take_fault(cx, id, fault);
            self.effects.push_back(Effect::Save);
        }
    }

    fn take_fault(&mut self, cx: &mut Context<'_>, id: &NodeId, fault: NodeFault) {
        let Some(member) = self.gang.members.get_mut(id) else { return };
        member.faults_seen = fault.number;
        let (evidence, device) = match fault.symptom {
            Symptom::ProbesPassed => {
                member.unfit.take_if(|unfit| unfit.symptom == Symptom::ProbeFailed);
                let notice = format!("on {}: {}", member.name(), fault.evidence);
                return self.effects.push_back(Effect::Notice(notice));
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
                        return self.effects.push_back(Effect::Notice(format!(
                            "on {}: {}",
                            member.name(),
                            fault.evidence
                        )));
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
        self.accuse(cx, subject, evidence, &reason);
        match evidence {
            Evidence::Sick => self.sicken(cx, id, &fault.evidence),
            _ => self.disable(cx, id, NodeFault { device, ..fault }),
        }
    }

    /// The member, or the device that `fault` names, is not to run ranks any more.
    pub(super) fn disable(&mut self, cx: &mut Context<'_>, id: &NodeId, fault: NodeFault) {
        let Some(member) = self.gang.members.get_mut(id) else { return };
        let name = member.name().to_owned();
        let (finding, hits_ranks) = match fault.device.clone() {
            Some(device) => {
                let text = format!("GPU {device} of {name} failed: {}", fault.evidence);
                let used = member.uses(&device);
                member.bad_devices.insert(device);
                (Finding::new(Kind::Device, Class::Device, text, Duration::ZERO), used)
            }
            None => {
                let text = format!("{name} failed: {}", fault.evidence);
                // A probe that passes later must not lift what the hardware has said.
                if member.unfit.as_ref().is_none_or(|unfit| unfit.symptom == Symptom::ProbeFailed) {
                    member.unfit = Some(fault);
                }
                (Finding::new(Kind::Node, Class::Node, text, Duration::ZERO), true)
            }
        };
        let member = member.clone();
        if hits_ranks {
            self.node_fault(cx, &member, finding)
        } else {
            self.effects.push_back(Effect::Notice(finding.evidence))
        }
    }

    pub(super) fn sicken(&mut self, cx: &mut Context<'_>, id: &NodeId, evidence: &str) {
        let Some(member) = self.gang.members.get_mut(id) else { return };
        member.sick = true;
        let name = member.name().to_owned();
        let evidence = format!("{name} is sick: {evidence}");
        self.note(cx, Finding::new(Kind::Slow, Class::Watch, evidence, Duration::ZERO), name);
        self.tend_sick(cx);
    }

    /// Stops the ranks in order to seat the nodes anew, which is nobody's fault.
    pub(super) fn regroup(&mut self, cx: &Context<'_>, notice: String) {
        let then = self.next().cloned().unwrap_or(Next::Restart { after: Duration::ZERO });
        self.effects.push_back(Effect::Notice(notice));
        self.stop(cx, Signal::TERM, Vec::new(), then);
    }
}
