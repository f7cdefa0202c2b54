//! What a gang offers the lifecycle whose pods are its nodes.

use std::collections::BTreeSet;
use std::time::Duration;

use super::gang::Member;
use super::round::{Aim, Round, Step};
use super::{Context, Effect, Ending, Job, Next, Stage, seating};
use crate::diagnosis::Finding;
use crate::node::{NodeFault, NodeId, NodeStage, Symptom};
use crate::record::{Action, Class, Kind, Strategy};
use crate::spec::Nodes;

impl Job {
    /// Stops the ranks, after they have saved, and starts none until [`Job::handle_gathered`].
    /// Without `why`, the fault that is being dealt with is the reason, and gets no restart.
    pub fn handle_stand_down(&mut self, cx: &mut Context<'_>, why: Option<String>) {
        let ends = match self.next() {
            Some(Next::End(Ending::Failed { .. })) => why.is_some(),
            next => matches!(next, Some(Next::End(_))),
        };
        if std::mem::replace(&mut self.held, true) || ends {
            return;
        }
        let running = matches!(
            self.stage,
            Stage::Running | Stage::Settling | Stage::Halting | Stage::Working
        );
        match why {
            Some(why) if self.stage == Stage::Working => {
                self.effects.push_back(Effect::Notice(why))
            }
            Some(why) if running && self.history.open_incident().is_none() => {
                let finding = Finding::new(Kind::Preempted, Class::Planned, why, Duration::ZERO);
                let finding = finding.with_victims(&self.gang.ranks(cx.now), &[]);
                let headline =
                    self.history.open(cx.now, finding, None, (Action::Restart, false), &self.gang);
                self.effects.push_back(Effect::Notice(headline));
            }
            Some(_) => {}
            None => self.planner.refund(self.history.waive()),
        }
        let then = Next::Restart { after: Duration::ZERO };
        if let Stage::Stopping { then: decided, .. } = &mut self.stage {
            *decided = then;
        } else if running && self.allows(Strategy::Dump) {
            self.begin_round(cx, Round { on_notice: true, ..Round::new(Aim::Save, then) });
        } else if running {
            self.stop(cx, crate::Signal::TERM, Vec::new(), then);
        }
        self.effects.push_back(Effect::Save);
        self.advance(cx);
    }

    /// All the nodes that are coming have come.
    pub fn handle_gathered(&mut self, cx: &mut Context<'_>) {
        if std::mem::take(&mut self.held) {
            self.effects.push_back(Effect::Save);
        }
        if self.stage == Stage::Mustering {
            self.muster(cx, true);
            self.advance(cx);
        }
    }

    pub fn handle_resized(&mut self, cx: &mut Context<'_>, nodes: Nodes) {
        self.spec.nodes = nodes;
        if self.stage == Stage::Halting {
            self.advance(cx);
        }
    }

    /// Whether its ranks run, and are back from the last fault.
    pub fn is_up(&self) -> bool {
        matches!(self.stage, Stage::Running | Stage::Working) && !self.history.is_down()
    }

    /// Those that have ranks in this epoch.
    pub fn seated_launchers(&self) -> BTreeSet<String> {
        self.gang.seated().map(|(_, member)| member.status.profile.launcher.clone()).collect()
    }

    /// No process of this launcher is left.
    pub fn handle_launcher_gone(&mut self, cx: &mut Context<'_>, launcher: &str) {
        let mut members = self.gang.members.iter();
        let found = members.find(|(_, member)| member.status.profile.launcher == launcher);
        if let Some((id, incarnation)) = found.map(|(id, m)| (id.clone(), m.status.incarnation)) {
            self.handle_dead(cx, &id, incarnation);
        }
    }

    /// The cluster has found fault with this machine, which still works.
    pub fn handle_sick(&mut self, cx: &mut Context<'_>, node: &str, evidence: &str) {
        self.seated_on(node).iter().for_each(|id| self.sicken(cx, id, evidence));
    }

    /// A monitor has found that this machine, or this device of it, does not.
    pub fn handle_broken(
        &mut self,
        cx: &mut Context<'_>,
        node: &str,
        device: Option<&String>,
        evidence: &str,
    ) {
        for id in self.seated_on(node) {
            // A device that its agent knows by another name may be any of those that it has.
            let known = self.gang.members.get(&id).map(|member| &member.status.profile.devices);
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

    fn seated_on(&self, node: &str) -> Vec<NodeId> {
        let there = self.gang.seated().filter(|(_, member)| member.name() == node);
        there.map(|(id, _)| id.clone()).collect()
    }

    /// Those that have just been given up for lost by their leases.
    pub fn take_silent_launchers(&mut self) -> Vec<String> {
        std::mem::take(&mut self.silent)
    }

    pub fn attempts(&self) -> u32 {
        self.history.attempts()
    }

    pub fn launcher_of(&self, rank: u32) -> Option<&str> {
        self.gang.holder_of(rank).map(|member| &*member.status.profile.launcher)
    }

    /// Those that have joined, and are through with their probes.
    pub fn launchers(&self) -> BTreeSet<String> {
        let members = self.gang.members.values();
        let ready = members.filter(|m| m.whole && m.status.stage != NodeStage::Checking);
        ready.map(|member| member.status.profile.launcher.clone()).collect()
    }

    /// Those whose ranks have all exited with code 0, in an epoch that has had no fault.
    pub fn finished_launchers(&self) -> BTreeSet<String> {
        let sound = self.history.open_incident().is_none();
        let finished = self.gang.current().filter(|member| sound && self.gang.has_finished(member));
        finished.map(|member| member.status.profile.launcher.clone()).collect()
    }

    /// Lets go of those that run no ranks and will get none. Returns each with the reason.
    pub fn drop_unfit_launchers(&mut self, cx: &Context<'_>) -> Vec<(String, String)> {
        let idle = self.gang.members.iter().filter(|(id, member)| self.is_idle(id, member));
        let unfit: Vec<_> =
            idle.filter_map(|(id, m)| Some((id.clone(), seating::objection(m, cx)?))).collect();
        let drop =
            |(id, objection)| Some((self.gang.remove(&id)?.status.profile.launcher, objection));
        unfit.into_iter().filter_map(drop).collect()
    }

    /// Whether a member runs nothing, and no order is on its way that would start something.
    fn is_idle(&self, id: &NodeId, member: &Member) -> bool {
        let status = &member.status;
        let is_awaiting = self.round.as_ref().is_some_and(|round| round.step == Step::Awaiting);
        match (status.stage, &self.backlog) {
            _ if status.interrupt.is_some() => false,
            // The agent of a batch also counts as running between its tasks.
            (NodeStage::Idle | NodeStage::Running, Some(backlog)) => backlog.holds(id) == 0,
            (NodeStage::Idle, None) if member.seat.is_none() => true,
            (NodeStage::Idle, None) => {
                self.stage != Stage::Running && status.epoch == self.gang.epoch
            }
            // The survivors wait for another node, which comes only once this one has gone.
            (NodeStage::Halted, None) => is_awaiting,
            _ => false,
        }
    }
}
