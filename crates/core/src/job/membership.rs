//! Nodes that come, go, fall silent or report faults of their own.

use std::time::Duration;

use super::gang::Member;
use super::{Context, Effect, Job, Next, Stage};
use crate::diagnosis::Finding;
use crate::health::{Evidence, Subject};
use crate::node::{NodeFault, NodeId, NodeStage, NodeStatus, Order, Symptom};
use crate::record::{Class, Kind};
use crate::time::Span;
use crate::{Signal, xid};

/// Bounds a job's memory, whatever connects to it.
const MEMBERS_MAX: usize = 65_536;

impl Job {
    /// Takes in a status. Returns whether it may allow a next step.
    pub(super) fn admit(&mut self, cx: &mut Context<'_>, status: NodeStatus) -> bool {
        let id = status.profile.id();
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
            self.dismiss(id, reason.into(), !replaced);
            return true;
        }

        if known.is_none() && self.gang.members.len() >= MEMBERS_MAX {
            return self.dismiss(id, "the job has too many nodes".into(), false);
        }
        let news = match self.gang.members.get_mut(&id) {
            Some(member) => member.update(cx.now, status),
            None => {
                cx.ledger.meet(cx.now, &status.profile.name);
                self.gang.members.insert(id.clone(), Member::new(cx.now, status));
                // While the first nodes stream in, the periodic review stores them in batches.
                self.unsaved = true;
                true
            }
        };
        self.watcher.catch_up(self.gang.members[&id].status.probe);
        self.watcher.observe(&self.gang.members[&id].status.ranks);
        if news {
            self.take_faults(cx, &id);
            self.take_interrupt(cx, &id);
        }
        news
    }

    /// Whether a node has ranks that belong to no seat, or has dropped those that do.
    fn is_stray(&self, id: &NodeId, status: &NodeStatus) -> bool {
        let seated = self.gang.members.get(id).is_some_and(|member| member.seat.is_some());
        let active = matches!(status.stage, NodeStage::Running | NodeStage::Stopping);
        let current = seated && status.epoch == self.gang.epoch;
        let expected = matches!(self.stage, Stage::Running | Stage::Settling);
        status.interrupt.is_none()
            && if current { expected && status.stage != NodeStage::Running } else { active }
    }

    fn dismiss(&mut self, node: NodeId, reason: String, rejoin: bool) -> bool {
        self.effects.push_back(Effect::Order { node, order: Order::Dismiss { reason, rejoin } });
        false
    }

    pub(super) fn expire_leases(&mut self, cx: &mut Context<'_>) {
        let lease = self.spec.nodes.lease;
        let silent =
            self.gang.members.iter().map(|(id, member)| (id.clone(), cx.now - member.heard_at));
        for (id, silence) in silent.filter(|(_, silence)| *silence >= lease).collect::<Vec<_>>() {
            self.lose(cx, &id, &format!("silent for {}", Span(lease)), silence);
        }
    }

    pub(super) fn lose(&mut self, cx: &mut Context<'_>, id: &NodeId, how: &str, ago: Duration) {
        let Some(member) = self.gang.remove(id) else { return };
        self.effects.push_back(Effect::Save);
        if member.status.interrupt.is_some() {
            return;
        }
        if self.spec.nodes.several() {
            cx.ledger.accuse(
                cx.now,
                Subject::node(member.name()),
                Evidence::Weak,
                &format!("lost: {how}"),
            );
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
        self.node_fault(cx, &member, finding);
        // Until then its ranks may be saving, and nothing must start in their place.
        if member.status.stage == NodeStage::Idle {
            self.gang.remove(id);
            self.effects.push_back(Effect::Save);
            self.dismiss(id.clone(), format!("this node left the job on {signal}"), false);
        }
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
            Symptom::Sick => (Evidence::Sick, None),
            Symptom::ProbeFailed => (Evidence::Strong, None),
            Symptom::Broken => (Evidence::Proof, fault.device),
            Symptom::KernelLine => {
                match xid::class(&self.spec.policy.signatures, &fault.evidence) {
                    Class::Node => (Evidence::Proof, None),
                    Class::Device if fault.device.is_some() => (Evidence::Proof, fault.device),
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
        let name = member.name().to_owned();
        cx.ledger.accuse(
            cx.now,
            Subject { node: name.clone(), device: device.clone() },
            evidence,
            &fault.evidence,
        );
        let (finding, hits_ranks) = match device {
            _ if evidence == Evidence::Sick => {
                let finding = Finding::new(
                    Kind::Slow,
                    Class::Watch,
                    format!("{name} is sick: {}", fault.evidence),
                    Duration::ZERO,
                );
                return self.note(cx, finding, name);
            }
            Some(device) => {
                let text = format!("GPU {device} of {name} failed: {}", fault.evidence);
                let used = member.uses(&device);
                member.bad_devices.insert(device);
                (Finding::new(Kind::Device, Class::Device, text, Duration::ZERO), used)
            }
            None => {
                let text = format!("{name} failed: {}", fault.evidence);
                member.unfit = Some(fault.evidence);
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

    /// Stops the ranks in order to seat the nodes anew, which is nobody's fault.
    pub(super) fn regroup(&mut self, cx: &Context<'_>, notice: String) {
        let then = match &self.stage {
            Stage::Stopping { then, .. } => then.clone(),
            _ => Next::Restart { after: Duration::ZERO },
        };
        self.effects.push_back(Effect::Notice(notice));
        self.stop(cx, Signal::TERM, Vec::new(), then);
    }
}
