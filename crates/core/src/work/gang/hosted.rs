//! The calls by which a submitted job controls the gang that runs in its pods.

use std::collections::BTreeSet;
use std::time::Duration;

use super::round::{Aim, Round, Step};
use super::{Ending, Gang, Next, Stage};
use crate::diagnosis::Finding;
use crate::model::node::{NodeFault, NodeId, NodeStage, Symptom};
use crate::model::record::{Action, Class, Incident, Kind};
use crate::model::spec::Nodes;
use crate::work::group::{Member, selection};
use crate::{Signal, WorkContext};

/// Why a gang has to stop its ranks for a while.
pub(crate) enum StandDown {
    /// The scheduler has taken its nodes, which is an incident with this evidence.
    Preempted(String),
    /// The job is suspended, which is not an incident. The text says by whom or why.
    Suspended(String),
    /// A policy has aborted the job because of the current fault, so that fault gets no restart.
    Aborted,
}

impl Gang {
    /// Makes a new gang start no ranks until [`Gang::handle_gathered`].
    pub(crate) fn held(self) -> Gang {
        Gang { held: true, ..self }
    }

    /// Stops the ranks, after they have saved, and starts none until [`Gang::handle_gathered`].
    pub(crate) fn handle_stand_down(&mut self, cx: &mut WorkContext<'_>, why: StandDown) {
        let is_ending = match self.next() {
            Some(Next::End(Ending::Failed { .. })) => !matches!(why, StandDown::Aborted),
            next => matches!(next, Some(Next::End(_))),
        };
        let was_held = std::mem::replace(&mut self.held, true);
        if is_ending {
            return;
        }
        let is_pause = !matches!(why, StandDown::Preempted(_));
        let is_running = matches!(
            self.stage,
            Stage::Running | Stage::Settling | Stage::Halting | Stage::Working
        );
        let mut preemption = None;
        match why {
            _ if was_held => {}
            StandDown::Preempted(evidence) if self.options().are_unknown() => {
                preemption = Some(evidence)
            }
            StandDown::Preempted(evidence) if is_running => self.record_preemption(cx, evidence),
            StandDown::Suspended(text) if is_running => cx.notice(text),
            StandDown::Preempted(_) | StandDown::Suspended(_) => {}
            StandDown::Aborted => self.outage.waive(cx),
        }
        if is_pause {
            self.handle_paused(cx);
        }
        if was_held {
            return;
        }
        let then = Next::Restart { after: Duration::ZERO };
        if let Stage::Stopping { then: decided, .. } = &mut self.stage {
            *decided = then;
        } else if is_running && self.options().may_dump() {
            self.begin_round(
                cx,
                Round { on_notice: true, preemption, ..Round::new(Aim::Save, then) },
            );
        } else if is_running {
            self.stop(cx, Signal::TERM, Vec::new(), then);
        }
        cx.save();
        self.advance(cx);
    }

    /// Opens the incident of a preemption, unless the ranks were being stopped anyway.
    pub(super) fn record_preemption(&mut self, cx: &mut WorkContext<'_>, evidence: String) {
        if self.batch.is_some() || self.outage.pending().is_some() {
            return cx.notice(evidence);
        }
        let finding = Finding::new(Kind::Preempted, Class::Planned, evidence, Duration::ZERO);
        let finding = finding.with_victims(&self.group.ranks(cx.now), &[]);
        let incident = cx.journal.draft(cx.now, finding, None);
        let incident = Incident { action: Action::Restart, ..incident };
        let headline = self.outage.open(cx, &self.group, incident);
        cx.notice(headline);
    }

    /// The job is being suspended. The time from now until its next attempt is paused time, and no
    /// fault's downtime.
    pub fn handle_paused(&mut self, cx: &mut WorkContext<'_>) {
        cx.journal.suspend(cx.now);
        self.outage.close(cx, cx.now);
    }

    /// Closes the outage because a pod's fault fails the job. The restart for an earlier fault stays charged,
    /// since it is why no retry is left.
    pub(crate) fn handle_out_of_retries(&mut self, cx: &mut WorkContext<'_>) {
        self.outage.close(cx, cx.now);
    }

    /// Lets the gang start, now that all the nodes that are expected have joined.
    pub(crate) fn handle_gathered(&mut self, cx: &mut WorkContext<'_>) {
        if std::mem::take(&mut self.held) {
            cx.save();
        }
        if self.stage == Stage::Rendezvous {
            self.rendezvous(cx, true);
            self.advance(cx);
        }
    }

    pub(crate) fn handle_resized(&mut self, cx: &mut WorkContext<'_>, nodes: Nodes) {
        self.spec.nodes = nodes;
        if self.stage == Stage::Halting {
            self.advance(cx);
        }
    }

    /// Whether the gang's ranks run, and have recovered from the last fault.
    pub fn is_up(&self) -> bool {
        matches!(self.stage, Stage::Running | Stage::Working) && !self.outage.is_down()
    }

    /// The launchers that have ranks in this generation.
    pub(crate) fn assigned_launchers(&self) -> BTreeSet<String> {
        self.group.assigned().map(|(_, member)| member.status.profile.launcher.clone()).collect()
    }

    /// Takes in that no process of this launcher is left.
    pub(crate) fn handle_launcher_gone(&mut self, cx: &mut WorkContext<'_>, launcher: &str) {
        self.dropped.remove(launcher);
        let mut members = self.group.members.iter();
        let found = members.find(|(_, member)| member.status.profile.launcher == launcher);
        if let Some((id, incarnation)) = found.map(|(id, m)| (id.clone(), m.status.incarnation)) {
            self.handle_dead(cx, &id, incarnation);
        }
    }

    /// The cluster has found fault with this machine, which still works.
    pub fn handle_sick(&mut self, cx: &mut WorkContext<'_>, node: &str, evidence: &str) {
        self.assigned_on(node).iter().for_each(|id| self.mark_sick(cx, id, evidence));
    }

    /// A monitor has found that this machine, or this device of it, is broken.
    pub(crate) fn handle_broken(
        &mut self,
        cx: &mut WorkContext<'_>,
        node: &str,
        device: Option<&String>,
        evidence: &str,
    ) {
        for id in self.assigned_on(node) {
            // A device that its agent knows by another name may be any of those that it has.
            let known = self.group.members.get(&id).map(|member| &member.status.profile.devices);
            let device = device.filter(|own| known.is_some_and(|all| all.contains(own))).cloned();
            let fault = NodeFault {
                number: 0,
                symptom: Symptom::Broken,
                device,
                evidence: evidence.into(),
            };
            self.disable(cx, &id, fault);
        }
    }

    fn assigned_on(&self, node: &str) -> Vec<NodeId> {
        let there = self.group.assigned().filter(|(_, member)| member.name() == node);
        there.map(|(id, _)| id.clone()).collect()
    }

    /// Takes the launchers whose leases have just expired.
    pub(crate) fn take_silent_launchers(&mut self) -> Vec<String> {
        std::mem::take(&mut self.silent)
    }

    /// Keeps a silent launcher out, should its agent be heard again before its pod has gone.
    pub(crate) fn handle_launcher_fenced(&mut self, launcher: String) {
        self.dropped.insert(launcher);
    }

    pub(crate) fn launcher_of(&self, rank: u32) -> Option<&str> {
        self.group.holder_of(rank).map(|member| &*member.status.profile.launcher)
    }

    /// The launchers that have joined, and have finished their probes.
    pub(crate) fn launchers(&self) -> BTreeSet<String> {
        let members = self.group.members.values();
        let ready = members.filter(|m| m.has_reported && m.status.stage != NodeStage::Checking);
        ready.map(|member| member.status.profile.launcher.clone()).collect()
    }

    /// The launchers whose ranks have all finished, in a generation that has had no fault.
    pub(crate) fn finished_launchers(&self) -> BTreeSet<String> {
        let sound = self.outage.pending().is_none();
        let finished = self.group.current().filter(|member| {
            sound && self.group.has_finished(member) && member.status.profile.torchrun() == 0
        });
        finished.map(|member| member.status.profile.launcher.clone()).collect()
    }

    /// Whether a node other than an unfit one could run the ranks, or does.
    pub(crate) fn has_spare(&self, cx: &WorkContext<'_>) -> bool {
        !selection::choose(&self.group, &self.spec.nodes, cx).is_empty()
    }

    /// Removes the launchers that run no ranks and are unfit to get any, except the one that is `kept`. Returns each
    /// with the reason.
    pub(crate) fn drop_unfit_launchers(
        &mut self,
        cx: &WorkContext<'_>,
        kept: Option<&str>,
    ) -> Vec<(String, String)> {
        let idle = self.group.members.iter().filter(|(id, member)| {
            self.is_idle(id, member) && kept != Some(&member.status.profile.launcher)
        });
        let unfit: Vec<_> =
            idle.filter_map(|(id, m)| Some((id.clone(), selection::objection(m, cx)?))).collect();
        let drop =
            |(id, objection)| Some((self.group.remove(&id)?.status.profile.launcher, objection));
        let dropped: Vec<_> = unfit.into_iter().filter_map(drop).collect();
        self.dropped.extend(dropped.iter().map(|(launcher, _)| launcher.clone()));
        dropped
    }

    /// Whether a member runs nothing, and no order is on its way that would start something.
    fn is_idle(&self, id: &NodeId, member: &Member) -> bool {
        let status = &member.status;
        let is_awaiting = self.round.as_ref().is_some_and(|round| round.step == Step::Awaiting);
        match (status.stage, &self.batch) {
            _ if status.interrupt.is_some() => false,
            // The agent of a batch also counts as running between its tasks.
            (NodeStage::Idle | NodeStage::Running, Some(batch)) => !batch.has_tickets(id),
            (NodeStage::Idle, None) if member.assignment.is_none() => true,
            (NodeStage::Idle, None) => {
                self.stage != Stage::Running && status.generation == self.group.generation
            }
            // The survivors wait for another node, which comes only once this one has gone.
            (NodeStage::Halted, None) => is_awaiting,
            _ => false,
        }
    }
}
