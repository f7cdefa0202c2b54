//! When a gang starts, shrinks or grows.

use std::time::Duration;

use super::gang::Member;
use super::{Context, Effect, Job, Stage, seating};
use crate::node::{NodeId, NodeStage};

/// A launcher starts a dead agent again within milliseconds, or not at all.
const LOCAL_REJOIN_TIMEOUT: Duration = Duration::from_secs(10);

impl Job {
    pub(super) fn muster_timeout(&self) -> Duration {
        let nodes = &self.spec.nodes;
        nodes
            .expected()
            .map_or(nodes.join_timeout, |_| LOCAL_REJOIN_TIMEOUT.min(nodes.join_timeout))
    }

    pub(super) fn begin_muster(&mut self, cx: &Context<'_>) {
        self.deadline = Some(cx.now + self.muster_timeout());
        (self.stage, self.last_call_at, self.shortage_shown) = (Stage::Mustering, None, false);
        self.effects.push_back(Effect::Save);
    }

    /// Starts the gang, or makes a running one larger, if the nodes allow it.
    pub(super) fn muster(&mut self, cx: &mut Context<'_>, called: bool) {
        let has_tasks = self.backlog.is_some();
        if has_tasks && self.stage == Stage::Mustering && !self.held && self.begin_work(cx) {
            return;
        }
        let (nodes, first) = (&self.spec.nodes, self.gang.launches == 0);
        let wanted = match self.stage {
            _ if self.held => return,
            Stage::Mustering => nodes.min,
            // Once a rank has finished, a restart would only repeat work.
            Stage::Running if self.gang.statuses().all(|r| r.exit.is_none() && !r.exiting) => {
                self.gang.formation.nodes + 1
            }
            _ => return,
        };
        let settled = |member: &Member| member.whole && member.status.stage == NodeStage::Idle;
        let present = self.gang.members.len() as u32;
        let accounted = present + self.absent.len() as u32;
        let all_here = nodes.expected().is_some_and(|count| accounted >= count)
            && self.gang.members.values().all(settled);
        if wanted > nodes.max.min(accounted) || (first && nodes.local.is_some() && !all_here) {
            return self.last_call_at = None;
        }
        // After a reload, a node that had a seat keeps it until its lease ends.
        if self.gang.seated().any(|(_, member)| !member.whole) {
            return;
        }
        let chosen = if has_tasks { Vec::new() } else { seating::choose(&self.gang, nodes, cx) };
        let count = chosen.len() as u32;
        if count < wanted {
            self.last_call_at = None;
            if all_here && self.stage == Stage::Mustering {
                self.strand(cx);
            }
        } else if !(called
            // The first nodes of an allocation get the ranks, unless they are late.
            || (count == nodes.max && !(first && nodes.allotment.is_some()))
            || all_here
            || (!first && self.stage == Stage::Mustering))
        {
            self.last_call_at.get_or_insert(cx.now + nodes.last_call);
        } else if self.stage == Stage::Running {
            self.grow(cx, count);
        } else {
            self.launch(cx, &chosen, false);
        }
    }

    pub(super) fn shortage(&self, cx: &Context<'_>) -> String {
        let objections: Vec<String> = self
            .gang
            .members
            .values()
            .filter_map(|member| seating::objection(member, cx))
            .collect();
        let usable = self.gang.members.len() - objections.len();
        let count = match &self.spec.nodes {
            _ if self.backlog.is_some() => "it has no node that works".into(),
            nodes if nodes.roles.is_empty() => {
                format!("it has {usable} of the {} nodes that it needs", nodes.min)
            }
            _ => "one of its tasks has too few pods".into(),
        };
        let count = (self.spec.nodes.several() || objections.is_empty()).then_some(count);
        let absent = self.absent.iter().map(|(node, why)| format!("{node} cannot join: {why}"));
        let reasons = objections.into_iter().chain(absent.take(1)).take(3);
        count.into_iter().chain(reasons).collect::<Vec<_>>().join("; ")
    }

    /// With `live`, the ranks that are parked on the chosen nodes stay on.
    pub(super) fn launch(&mut self, cx: &Context<'_>, chosen: &[NodeId], live: bool) {
        let before = self.gang.formation.nodes;
        self.observe(cx);
        if self.gang.statuses().any(|rank| rank.saves.died_writing) {
            self.history.note_torn_save();
        }
        seating::seat(&mut self.gang, &self.spec.nodes, chosen, cx);
        self.gang.formation.live = live;
        self.gang.formation.retries_left = self.planner.retries_left(&self.spec.policy);
        self.gang.formation.checkpoint = self.history.checkpoint().filter(|_| !live).cloned();
        self.gang.formation.cold = !live && std::mem::take(&mut self.wants_cold_start);
        self.keepers.begin_epoch(&self.gang, live);
        if self.gang.formation.nodes < before {
            self.effects.push_back(Effect::Notice(format!(
                "shrinking from {before} to {} nodes",
                chosen.len()
            )));
        }
        self.history.begin_epoch(cx.now, &self.gang);
        self.stragglers.restart(live);
        self.last_call_at = None;
        self.deadline = self.watcher.restart(cx.now, &self.spec.policy);
        self.enter(Stage::Running);
    }
}
