//! What each node should be doing, as a function of the job's state. Any of it can be sent again.

use super::round::Step;
use super::watcher::Depth;
use super::{Gang, Stage, takeover};
use crate::model::node::{Launch, NodeId, NodeStage, Order};
use crate::model::training::{Briefing, Direction};
use crate::work::batch::Batch;
use crate::work::group::selection;
use crate::work::group::wrappers::Progress;
use crate::work::group::{Member, WorkerGroup};
use crate::{Effect, WorkContext};

impl Gang {
    pub(super) fn enter(&mut self, cx: &mut WorkContext<'_>, stage: Stage) {
        tracing::debug!(
            generation = self.group.generation.0,
            stage = stage.name(),
            "entered a stage"
        );
        self.stage = stage;
        self.order_all(cx);
    }

    /// Gives the ranks the direction that the round, or the lack of one, now calls for.
    pub(super) fn direct(&mut self, cx: &mut WorkContext<'_>) {
        self.group.directions += 1;
        self.order_all(cx);
    }

    pub(super) fn order_all(&self, cx: &mut WorkContext<'_>) {
        cx.save();
        self.remind(cx, |_, _| true);
    }

    /// Sends the members that pass `test` their current orders.
    pub(super) fn remind(
        &self,
        cx: &mut WorkContext<'_>,
        test: impl Fn(&WorkerGroup, &Member) -> bool,
    ) {
        let wrappers = self.group.wrappers(cx.now);
        let members = self.group.members.iter().filter(|(_, member)| test(&self.group, member));
        members.for_each(|(id, member)| {
            self.send_orders(cx, &wrappers, id, member.status.incarnation)
        });
    }

    pub(super) fn send_probe(&self, cx: &mut WorkContext<'_>, id: u64, depth: Depth) {
        let (stacks, workers) = (depth >= Depth::Stacks, depth == Depth::Workers);
        let order = Order::Probe { generation: self.group.generation, id, stacks, workers };
        for (_, member) in self.group.assigned() {
            cx.order(&member.status, order.clone());
        }
    }

    /// Sends a node's agent, which need not be a member, the orders that the gang's current state calls for.
    pub(super) fn send_orders(
        &self,
        cx: &mut WorkContext<'_>,
        wrappers: &Progress,
        id: &NodeId,
        incarnation: u64,
    ) {
        let generation = self.group.generation;
        let member = self.group.members.get(id).filter(|m| m.status.incarnation == incarnation);
        let orders = match (&self.stage, member) {
            (Stage::Ended(_), _) => vec![Order::Finish],
            (_, None) => Vec::new(),
            (_, Some(member)) if self.is_gathering_survivors() => {
                vec![takeover::stop_order(member)]
            }
            (stage, Some(member))
                if wrappers.pending(member).is_some()
                    && (member.assignment.is_none() || *stage == Stage::Rendezvous) =>
            {
                Vec::from_iter(self.wrapper_order(wrappers, member))
            }
            (Stage::Rendezvous, Some(member)) if self.node_tests.is_running() => {
                Vec::from_iter(self.node_tests.order(id, member))
            }
            (Stage::Working, Some(_)) => {
                let order = |batch: &Batch| batch.order(&self.spec.uid, &self.group, id);
                Vec::from_iter(self.batch.as_deref().and_then(order))
            }
            (_, Some(member)) if member.assignment.is_none() => {
                self.spare_order(id, member).into_iter().collect()
            }
            (Stage::Running | Stage::Settling | Stage::Halting, Some(member)) => {
                let launch = (member.status.generation < generation)
                    .then(|| Order::Launch(self.launch_order(&self.group, member)));
                let number = self.group.directions;
                let direct = (number > 0).then(|| Order::Direct {
                    generation,
                    number,
                    direction: self.direction(member),
                });
                launch.into_iter().chain(direct).collect()
            }
            (Stage::Stopping { signal, hung, .. }, _) => vec![Order::Stop {
                generation,
                signal: *signal,
                hung: hung.clone(),
                check: self.outage.pending().is_some(),
            }],
            _ => Vec::new(),
        };
        orders
            .into_iter()
            .for_each(|order| cx.emit(Effect::Order { node: id.clone(), incarnation, order }));
    }

    fn spare_order(&self, id: &NodeId, member: &Member) -> Option<Order> {
        let status = &member.status;
        if let Some(launch) = self.round.as_ref().and_then(|round| round.standby(id)) {
            return (status.generation < launch.generation).then(|| Order::Prepare(launch.clone()));
        }
        // Standbys that turn out not to be needed are stopped.
        matches!(status.stage, NodeStage::Halting | NodeStage::Halted).then(|| Order::Direct {
            generation: status.generation,
            number: status.directed + 1,
            direction: Direction::Halt {
                to_kill: status.ranks.iter().map(|rank| rank.rank).collect(),
                hung: Vec::new(),
                check: false,
            },
        })
    }

    pub(super) fn launch_order(&self, group: &WorkerGroup, member: &Member) -> Launch {
        let (formation, assignment) =
            (&group.formation, member.assignment.clone().unwrap_or_default());
        let restarts = group.earlier + group.launches - group.handovers - 1;
        let sources = formation.live.then(|| self.keepers.sources(group, member.ranks()));
        let attempt = formation.attempt;
        let arguments = if attempt > 0 { &self.spec.policy.restart_args[..] } else { &[] };
        Launch {
            generation: self.group.generation,
            attempt,
            arguments: arguments.to_vec(),
            checkpoint: formation.checkpoint.clone(),
            cold: formation.cold,
            restarts,
            restarts_max: restarts.saturating_add(formation.retries_left),
            job: self.spec.uid.clone(),
            node_rank: assignment.node_rank,
            nodes: formation.nodes,
            first_rank: assignment.first_rank,
            world_size: formation.world_size,
            store_host: formation.store_host.clone(),
            store_port: formation.store_port,
            address: selection::address(member, formation),
            bad_devices: assignment.bad_devices,
            briefing: Briefing {
                live: formation.live,
                key: self.spec.key.clone(),
                checkpointed: self.attempt.saved_step(),
                keeper: self.keepers.keeper_of(group, assignment.node_rank).unwrap_or_default(),
                sources: sources.unwrap_or_default(),
                snapshots: self.snapshots.instructions(
                    group,
                    self.spec.policy.snapshots,
                    &member.status.profile.id(),
                    self.keepers.ring(assignment.node_rank),
                ),
            },
        }
    }

    fn direction(&self, member: &Member) -> Direction {
        let Some(round) = &self.round else {
            return if self.group.released { Direction::Release } else { Direction::Proceed };
        };
        match round.step {
            Step::Reconnecting | Step::Preparing | Step::Resuming | Step::Reloading => {
                Direction::Proceed
            }
            Step::Pausing { at } => {
                Direction::Pause { at, fallback_keeper: self.keepers.fallback_keeper(&self.group) }
            }
            Step::Halting | Step::Awaiting => Direction::Halt {
                to_kill: round.to_kill.range(member.ranks()).copied().collect(),
                hung: round.hung.range(member.ranks()).copied().collect(),
                check: round.check,
            },
            Step::Dumping { writer } => {
                let all = 0..self.group.formation.world_size;
                let writes = writer.is_some_and(|writer| member.holds_rank(writer));
                let sources = writes.then(|| self.keepers.sources(&self.group, all));
                Direction::Dump { writer, sources: sources.unwrap_or_default() }
            }
        }
    }
}
