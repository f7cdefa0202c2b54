//! Changes of nodes that no fault forces: switching out a sick one, and growing.

use std::collections::BTreeMap;
use std::time::Duration;

use super::round::{Aim, Round, Step};
use super::{Ending, Gang, Next};
use crate::WorkContext;
use crate::model::node::{Launch, NodeId, NodeStage};
use crate::model::record::{Action, Strategy};
use crate::model::spec::OnSick;
use crate::work::group::selection;
use crate::work::group::{Member, WorkerGroup};

const RESTART: Next = Next::Restart { after: Duration::ZERO };

#[derive(Clone, Debug)]
pub(super) struct Move {
    pub chosen: Vec<NodeId>,
    /// The launch order of each new node, whose standbys run the script up to its training function.
    pub standbys: BTreeMap<NodeId, Launch>,
    sick: Option<NodeId>,
}

impl Move {
    pub fn strategy(&self) -> Strategy {
        if self.sick.is_some() { Strategy::HotSwitch } else { Strategy::ElasticTraining }
    }

    pub fn is_possible(&self, group: &WorkerGroup, cx: &WorkContext<'_>) -> bool {
        let usable =
            |id| group.members.get(id).is_some_and(|m| selection::objection(m, cx).is_none());
        self.chosen.iter().all(usable)
    }
}

impl Gang {
    fn is_calm(&self) -> bool {
        self.round.is_none() && !self.outage.is_down()
    }

    /// Deals with one sick node, if that can be done with no loss of work.
    pub(super) fn tend_sick(&mut self, cx: &mut WorkContext<'_>) {
        let on_sick = self.spec.policy.on_sick;
        let Some((sick, _)) = self.group.assigned().find(|(_, member)| member.sick) else { return };
        if on_sick == OnSick::Ignore || !self.is_calm() || !self.can_pause() {
            return;
        }
        let sick = sick.clone();
        let spare = selection::fresh_spares(&self.group, cx).into_iter().next();
        let others = self.group.assigned().map(|(id, _)| id.clone()).filter(|id| *id != sick);
        let mut chosen: Vec<NodeId> = others.collect();
        let live = on_sick == OnSick::HotSwitch && self.options().allow(Strategy::HotSwitch);
        let snapshot_suffices =
            on_sick == OnSick::HotSwitch && spare.is_some() && self.group.takes_snapshots();
        if let Some(spare) = spare.clone().filter(|_| live && !chosen.is_empty()) {
            chosen.push(spare);
            self.prepare(cx, chosen, Some(sick));
        } else if snapshot_suffices
            || (self.options().allow(Strategy::Dump)
                && (spare.is_some() || on_sick == OnSick::SaveAndExit))
        {
            let reason =
                format!("{} is sick, and there is no spare", self.group.members[&sick].name());
            let then = if spare.is_some() { RESTART } else { Next::End(Ending::stranded(reason)) };
            self.take_up(cx, &sick, if spare.is_some() { Action::Restart } else { Action::Fail });
            self.begin_round(cx, Round { snapshot_suffices, ..Round::new(Aim::Save, then) });
        }
    }

    pub(super) fn grow(&mut self, cx: &mut WorkContext<'_>, count: u32) {
        let assigned = self.group.formation.nodes;
        let notice = format!("growing from {assigned} to {count} nodes");
        if self.round.is_none() && self.group.trainings().next().is_none() {
            return self.regroup(cx, notice);
        }
        // These ranks will soon be able to pause, so a later review can grow with no loss of work.
        if !self.is_calm() || !self.group.all_training(|t| t.offers.is_some()) {
            return;
        }
        if self.options().allow(Strategy::ElasticTraining) {
            let newcomers = selection::spares(&self.group, cx).into_iter();
            let mut chosen: Vec<NodeId> = self.group.assigned().map(|(id, _)| id.clone()).collect();
            chosen.extend(newcomers.take((count - assigned) as usize));
            if chosen.len() > assigned as usize && self.can_pause() {
                self.prepare(cx, chosen, None);
            }
        } else if !self.group.released {
            cx.notice(notice);
            self.begin_round(cx, Round::new(Aim::Save, RESTART));
        }
    }

    fn prepare(&mut self, cx: &mut WorkContext<'_>, chosen: Vec<NodeId>, sick: Option<NodeId>) {
        let mut next = self.group.clone();
        selection::assign(&mut next, &self.spec.nodes, &chosen, cx);
        let newcomers =
            next.assigned().filter(|(id, _)| self.group.members[id].assignment.is_none());
        let standbys: BTreeMap<NodeId, Launch> =
            newcomers.map(|(id, member)| (id.clone(), self.launch_order(&next, member))).collect();
        let name = |id: &NodeId| self.group.members[id].name();
        let notice = match (&sick, standbys.keys().next()) {
            (Some(sick), Some(spare)) => {
                format!("preparing {} to take the place of {}", name(spare), name(sick))
            }
            _ => format!("growing from {} to {} nodes", self.group.formation.nodes, chosen.len()),
        };
        self.round = Some(Round::new(Aim::Move(Move { chosen, standbys, sick }), RESTART));
        self.set_step(cx, Step::Preparing);
        self.order_all(cx);
        cx.notice(notice);
    }

    pub(super) fn follow_standbys(&mut self, cx: &mut WorkContext<'_>) {
        let Some(Round { aim: Aim::Move(planned), .. }) = &self.round else { return };
        if !planned.is_possible(&self.group, cx) {
            return self.call_off(cx, "its nodes are no longer fit");
        }
        let members = || planned.standbys.keys().map(|id| &self.group.members[id]);
        let begun = |member: &&Member| member.status.generation == self.group.generation;
        let failed = members().filter(begun).find(|member| {
            member.status.stage == NodeStage::Idle
                || member.status.ranks.iter().any(|rank| rank.exit.is_some())
        });
        if let Some(member) = failed {
            let why = format!("the script ended on {}; see `remuster logs`", member.name());
            self.call_off(cx, &why);
        } else if members().all(|member| begun(&member) && member.status.stage == NodeStage::Halted)
            && self.can_pause()
        {
            self.pause(cx);
        }
    }

    /// Cancels the planned change of nodes. Training continues as it was.
    pub(super) fn call_off(&mut self, cx: &mut WorkContext<'_>, why: &str) {
        let Some(Round { aim: Aim::Move(planned), .. }) = self.round.take() else { return };
        let what = if planned.sick.is_some() { "the switch" } else { "growing" };
        self.direct(cx);
        cx.notice(format!("{what} is called off: {why}"));
    }

    /// Opens the outage of a planned hot switch, which starts to cost time now that the ranks have paused.
    pub(super) fn record_move(&mut self, cx: &mut WorkContext<'_>) {
        if let Some(Round { aim: Aim::Move(planned), .. }) = &self.round
            && let Some(sick) =
                planned.sick.clone().filter(|_| planned.is_possible(&self.group, cx))
        {
            self.take_up(cx, &sick, Action::Resume);
        }
    }

    fn take_up(&mut self, cx: &mut WorkContext<'_>, sick: &NodeId, action: Action) {
        let Some(member) = self.group.members.get_mut(sick) else { return };
        member.sick = false;
        let name = member.name().to_owned();
        self.outage.open_for_sick(cx, &self.group, name, action);
    }
}

stored! {
    struct Move {
        "cast" => chosen: Vec<NodeId>,
        "understudies" => standbys: BTreeMap<NodeId, Launch>,
        "sick" => sick: Option<NodeId>,
    }
}
