//! When a gang starts, shrinks or grows.

use std::time::Duration;

use super::{Gang, Stage};
use crate::WorkContext;
use crate::model::node::{NodeId, NodeStage};
use crate::model::record::Setting;
use crate::work::batch;
use crate::work::group::Member;
use crate::work::group::selection;

/// A launcher starts a dead agent again within milliseconds, or not at all.
const LOCAL_REJOIN_TIMEOUT: Duration = Duration::from_secs(10);

impl Gang {
    pub(super) fn rendezvous_timeout(&self) -> Duration {
        let nodes = &self.spec.nodes;
        nodes
            .expected()
            .map_or(nodes.join_timeout, |_| LOCAL_REJOIN_TIMEOUT.min(nodes.join_timeout))
    }

    pub(super) fn begin_rendezvous(&mut self, cx: &mut WorkContext<'_>) {
        self.deadline = Some(cx.now + self.rendezvous_timeout());
        (self.stage, self.last_call_at, self.shortage_shown) = (Stage::Rendezvous, None, false);
        self.extensions = 0;
        self.node_tests.abandon();
        cx.save();
    }

    /// Starts the gang, or makes a running one larger, if the nodes allow it.
    pub(super) fn rendezvous(&mut self, cx: &mut WorkContext<'_>, called: bool) {
        if self.stage == Stage::Rendezvous && self.node_tests.is_running() {
            return self.follow_node_tests(cx);
        }
        let has_tasks = self.batch.is_some();
        if has_tasks && self.stage == Stage::Rendezvous && !self.held && self.begin_work(cx) {
            return;
        }
        if self.stage == Stage::Rendezvous && !self.held && self.awaits_wrappers(cx) {
            return;
        }
        let (nodes, first) = (&self.spec.nodes, self.group.launches == 0);
        let wanted = match self.stage {
            _ if self.held || self.rescue.is_some() => return,
            Stage::Rendezvous => nodes.min,
            // Once a rank has finished, a restart would only repeat work.
            Stage::Running if self.group.statuses().all(|r| r.exit.is_none() && !r.exiting) => {
                self.group.formation.nodes + 1
            }
            _ => return,
        };
        let settled =
            |member: &Member| member.has_reported && member.status.stage == NodeStage::Idle;
        let present = self.group.members.len() as u32;
        let accounted = present + self.absent.len() as u32;
        let all_here = nodes.expected().is_some_and(|count| accounted >= count)
            && self.group.members.values().all(settled);
        if wanted > nodes.max.min(accounted) || (first && nodes.local.is_some() && !all_here) {
            return self.last_call_at = None;
        }
        // After a reload, a node that had an assignment keeps it until its lease ends.
        if !self.group.all_reported() {
            return;
        }
        // An agent that has just taken torchrun's place keeps the node's assignment while it runs the probes.
        let is_new = |member: &Member| {
            member.status.profile.torchrun() > 0 && member.status.stage == NodeStage::Checking
        };
        if self.group.torchrun_since.is_some()
            && self.group.assigned().any(|(_, member)| is_new(member))
        {
            return;
        }
        let chosen = if has_tasks { Vec::new() } else { selection::choose(&self.group, nodes, cx) };
        let count = chosen.len() as u32;
        if count < wanted {
            self.last_call_at = None;
            if all_here && self.stage == Stage::Rendezvous && !self.expects_wrappers(cx) {
                self.strand(cx);
            }
        } else if !(called
            // An allocation's first launch waits for all its nodes, so that the first of them get the ranks.
            || (count == nodes.max && !(first && nodes.allocated.is_some()))
            || all_here
            || (!first && self.stage == Stage::Rendezvous))
        {
            self.last_call_at.get_or_insert(cx.now + nodes.last_call);
        } else if self.stage == Stage::Running {
            self.grow(cx, count);
        } else if !self.begin_node_tests(cx) {
            self.launch(cx, &chosen, false);
        }
    }

    /// Begins a batch with the first node that can work. Returns whether there is one.
    fn begin_work(&mut self, cx: &mut WorkContext<'_>) -> bool {
        if !self
            .group
            .members
            .values()
            .any(|member| member.has_reported && batch::is_usable(member, cx))
        {
            return false;
        }
        self.group.begin_generation();
        self.group.formation.world_size = 0;
        self.attempt.begin_generation(cx, &mut self.group);
        (self.stage, self.deadline) = (Stage::Working, None);
        cx.save();
        self.with_batch(|batch, nodes| {
            batch.start();
            batch.issue_tickets_to_all(cx, nodes);
        });
        true
    }

    /// Says which nodes the gang lacks, and why.
    pub(super) fn shortage(&self, cx: &WorkContext<'_>) -> String {
        let objections: Vec<String> = self
            .group
            .members
            .values()
            .filter_map(|member| selection::objection(member, cx))
            .collect();
        let usable = self.group.members.len() - objections.len();
        let count = match &self.spec.nodes {
            _ if self.batch.is_some() => "it has no node that works".into(),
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

    /// Assigns the next generation's ranks, and decides where they get their state.
    pub(super) fn assign(
        &mut self,
        cx: &mut WorkContext<'_>,
        chosen: &[NodeId],
        live: bool,
        only_saves: bool,
    ) {
        if self.group.statuses().any(|rank| rank.saves.died_writing) {
            self.attempt.note_torn_save(cx);
        }
        selection::assign(&mut self.group, &self.spec.nodes, chosen, cx);
        self.group.formation.live = live;
        self.group.formation.follows_torchrun =
            self.group.torchruns_done > 0 && !self.runs_torchrun();
        self.group.formation.retries_left = cx.budget.retries_left(&self.spec.policy);
        self.group.formation.checkpoint =
            cx.journal.attempt().filter(|_| !live).and_then(|last| last.checkpoint.clone());
        self.group.formation.cold = !live && std::mem::take(&mut self.wants_cold_start);
        self.keepers.begin_generation(&self.group, live);
        if let Some(notice) = self.snapshots.begin_generation(&self.group, only_saves) {
            cx.notice(notice);
        }
    }

    /// Begins the next generation on `chosen`. With `live`, the ranks that are parked there stay alive.
    pub(super) fn launch(&mut self, cx: &mut WorkContext<'_>, chosen: &[NodeId], live: bool) {
        let is_avoided = |id: &NodeId| self.avoided.contains_key(self.group.members[id].name());
        debug_assert!(
            !chosen.iter().any(is_avoided),
            "ranks start on a node that the job has left"
        );
        let before = self.group.formation.nodes;
        self.observe(cx);
        self.assign(cx, chosen, live, false);
        if self.group.formation.nodes < before {
            cx.notice(format!("shrinking from {before} to {} nodes", chosen.len()));
        }
        self.attempt.begin_generation(cx, &mut self.group);
        let policy = &self.spec.policy;
        let settings = [
            policy.hang_timeout.map(|_| Setting::HangTimeout),
            policy.restart_args.first().map(|_| Setting::RestartArgs),
        ];
        cx.journal
            .update_attempt(|attempt| attempt.settings = settings.into_iter().flatten().collect());
        self.outage.begin_generation(cx);
        self.stragglers.restart(live);
        self.last_call_at = None;
        self.deadline = self.watcher.restart(cx.now, &self.spec.policy);
        self.enter(cx, Stage::Running);
    }
}
