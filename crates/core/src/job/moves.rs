//! Changes of nodes that no fault forces: switching out a sick one, and growing.

use std::collections::BTreeMap;
use std::time::Duration;

use super::gang::{Gang, Member};
use super::round::{Aim, Round, Step};
use super::{Context, Effect, Ending, Job, Next, seating};
use crate::node::{Launch, NodeId, NodeStage};
use crate::record::{Action, Strategy};
use crate::spec::OnSick;

const RESTART: Next = Next::Restart { after: Duration::ZERO };

#[derive(Clone, Debug)]
pub(super) struct Move {
    pub cast: Vec<NodeId>,
    /// The newcomers, whose ranks run the script as far as its training function beforehand.
    pub understudies: BTreeMap<NodeId, Launch>,
    sick: Option<NodeId>,
}

impl Move {
    pub fn strategy(&self) -> Strategy {
        if self.sick.is_some() { Strategy::HotSwitch } else { Strategy::ElasticTraining }
    }

    pub fn is_possible(&self, gang: &Gang, cx: &Context<'_>) -> bool {
        let usable = |id| gang.members.get(id).is_some_and(|m| seating::objection(m, cx).is_none());
        self.cast.iter().all(usable)
    }
}

impl Job {
    fn is_calm(&self) -> bool {
        self.round.is_none() && !self.history.is_down()
    }

    /// Deals with one sick node, if that can be done with no loss of work.
    pub(super) fn tend_sick(&mut self, cx: &mut Context<'_>) {
        let on_sick = self.spec.policy.on_sick;
        let Some((sick, _)) = self.gang.seated().find(|(_, member)| member.sick) else { return };
        if on_sick == OnSick::Ignore || !self.is_calm() || !self.can_pause() {
            return;
        }
        let sick = sick.clone();
        let spare = seating::fresh_spares(&self.gang, cx).into_iter().next();
        let others = self.gang.seated().map(|(id, _)| id.clone()).filter(|id| *id != sick);
        let mut cast: Vec<NodeId> = others.collect();
        let live = on_sick == OnSick::HotSwitch && self.allows(Strategy::HotSwitch);
        if let Some(spare) = spare.clone().filter(|_| live && !cast.is_empty()) {
            cast.push(spare);
            self.prepare(cx, cast, Some(sick));
        } else if self.allows(Strategy::Dump) && (spare.is_some() || on_sick == OnSick::SaveAndExit)
        {
            let reason =
                format!("{} is sick, and there is no spare", self.gang.members[&sick].name());
            let then = if spare.is_some() { RESTART } else { Next::End(Ending::stranded(reason)) };
            self.take_up(cx, &sick, if spare.is_some() { Action::Restart } else { Action::Fail });
            self.begin_round(cx, Round::new(Aim::Save, then));
        }
    }

    pub(super) fn grow(&mut self, cx: &mut Context<'_>, count: u32) {
        let seated = self.gang.formation.nodes;
        let notice = format!("growing from {seated} to {count} nodes");
        if self.round.is_none() && self.gang.trainings().next().is_none() {
            return self.regroup(cx, notice);
        }
        // Such ranks will be able to pause, so a later look can do this with no loss of work.
        if !self.is_calm() || !self.gang.all_training(|t| t.offers.is_some()) {
            return;
        }
        if self.allows(Strategy::ElasticTraining) {
            let newcomers = seating::spares(&self.gang, cx).into_iter();
            let mut cast: Vec<NodeId> = self.gang.seated().map(|(id, _)| id.clone()).collect();
            cast.extend(newcomers.take((count - seated) as usize));
            if cast.len() > seated as usize && self.can_pause() {
                self.prepare(cx, cast, None);
            }
        } else if !self.gang.released {
            self.effects.push_back(Effect::Notice(notice));
            self.begin_round(cx, Round::new(Aim::Save, RESTART));
        }
    }

    fn prepare(&mut self, cx: &Context<'_>, cast: Vec<NodeId>, sick: Option<NodeId>) {
        let mut next = self.gang.clone();
        seating::seat(&mut next, &self.spec.nodes, &cast, cx);
        let newcomers = next.seated().filter(|(id, _)| self.gang.members[id].seat.is_none());
        let understudies: BTreeMap<NodeId, Launch> =
            newcomers.map(|(id, member)| (id.clone(), self.launch_order(&next, member))).collect();
        let name = |id: &NodeId| self.gang.members[id].name();
        let notice = match (&sick, understudies.keys().next()) {
            (Some(sick), Some(spare)) => {
                format!("preparing {} to take the place of {}", name(spare), name(sick))
            }
            _ => format!("growing from {} to {} nodes", self.gang.formation.nodes, cast.len()),
        };
        self.round = Some(Round::new(Aim::Move(Move { cast, understudies, sick }), RESTART));
        self.set_step(cx, Step::Preparing);
        self.order_all();
        self.effects.push_back(Effect::Notice(notice));
    }

    pub(super) fn follow_understudies(&mut self, cx: &mut Context<'_>) {
        let Some(Round { aim: Aim::Move(planned), .. }) = &self.round else { return };
        if !planned.is_possible(&self.gang, cx) {
            return self.call_off("its nodes are no longer fit");
        }
        let members = || planned.understudies.keys().map(|id| &self.gang.members[id]);
        let begun = |member: &&Member| member.status.epoch == self.gang.epoch;
        let failed = members().filter(begun).find(|member| {
            member.status.stage == NodeStage::Idle
                || member.status.ranks.iter().any(|rank| rank.exit.is_some())
        });
        if let Some(member) = failed {
            let why = format!("the script ended on {}; see `remuster logs`", member.name());
            self.call_off(&why);
        } else if members().all(|member| begun(&member) && member.status.stage == NodeStage::Halted)
            && self.can_pause()
        {
            self.pause(cx);
        }
    }

    /// Training goes on as it was.
    pub(super) fn call_off(&mut self, why: &str) {
        let Some(Round { aim: Aim::Move(planned), .. }) = self.round.take() else { return };
        let what = if planned.sick.is_some() { "the switch" } else { "growing" };
        self.direct();
        self.effects.push_back(Effect::Notice(format!("{what} is called off: {why}")));
    }

    /// The ranks have paused, so a switch that is planned is now going to cost time.
    pub(super) fn record_move(&mut self, cx: &Context<'_>) {
        if let Some(Round { aim: Aim::Move(planned), .. }) = &self.round
            && let Some(sick) = planned.sick.clone().filter(|_| planned.is_possible(&self.gang, cx))
        {
            self.take_up(cx, &sick, Action::Resume);
        }
    }

    fn take_up(&mut self, cx: &Context<'_>, sick: &NodeId, action: Action) {
        let Some(member) = self.gang.members.get_mut(sick) else { return };
        member.sick = false;
        let name = member.name().to_owned();
        self.history.take_up(cx.now, name, action, &self.gang);
    }
}

stored! {
    struct Move {
        "cast" => cast: Vec<NodeId>,
        "understudies" => understudies: BTreeMap<NodeId, Launch>,
        "sick" => sick: Option<NodeId>,
    }
}
