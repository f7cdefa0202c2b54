//! What each node should be doing, as a function of the job's state. Any of it can be sent again.

use super::gang::{Gang, Member};
use super::round::Step;
use super::{Effect, Job, Stage, seating};
use crate::node::{Launch, NodeId, NodeStage, Order};
use crate::training::{Briefing, Direction};

impl Job {
    pub(super) fn enter(&mut self, stage: Stage) {
        self.stage = stage;
        self.order_all();
    }

    /// Gives the ranks the direction that the round, or the lack of one, now calls for.
    pub(super) fn direct(&mut self) {
        self.gang.directions += 1;
        self.order_all();
    }

    pub(super) fn order_all(&mut self) {
        self.effects.push_back(Effect::Save);
        self.remind(|_, _| true);
    }

    pub(super) fn remind(&mut self, whom: impl Fn(&Gang, &Member) -> bool) {
        let members = self.gang.members.iter().filter(|(_, member)| whom(&self.gang, member));
        let orders: Vec<Effect> = members.flat_map(|(id, _)| self.standing_orders(id)).collect();
        self.effects.extend(orders);
    }

    pub(super) fn order_seated(&mut self, order: &Order) {
        self.effects.extend(
            self.gang
                .seated()
                .map(|(id, _)| Effect::Order { node: id.clone(), order: order.clone() }),
        );
    }

    pub(super) fn standing_orders(&self, id: &NodeId) -> Vec<Effect> {
        let epoch = self.gang.epoch;
        let orders = match (&self.stage, self.gang.members.get(id)) {
            (Stage::Ended(_), _) => vec![Order::Finish],
            (_, None) => Vec::new(),
            (Stage::Working, Some(member)) => self.work_order(id, member).into_iter().collect(),
            (_, Some(member)) if member.seat.is_none() => {
                self.spare_order(id, member).into_iter().collect()
            }
            (Stage::Running | Stage::Settling | Stage::Halting, Some(member)) => {
                let launch = (member.status.epoch < epoch)
                    .then(|| Order::Launch(self.launch_order(&self.gang, member)));
                let number = self.gang.directions;
                let direct = (number > 0).then(|| Order::Direct {
                    epoch,
                    number,
                    direction: self.direction(member),
                });
                launch.into_iter().chain(direct).collect()
            }
            (Stage::Stopping { signal, hung, .. }, _) => vec![Order::Stop {
                epoch,
                signal: *signal,
                hung: hung.clone(),
                check: self.history.open_incident().is_some(),
            }],
            _ => Vec::new(),
        };
        orders.into_iter().map(|order| Effect::Order { node: id.clone(), order }).collect()
    }

    fn spare_order(&self, id: &NodeId, member: &Member) -> Option<Order> {
        let status = &member.status;
        if let Some(launch) = self.round.as_ref().and_then(|round| round.understudy(id)) {
            return (status.epoch < launch.epoch).then(|| Order::Prepare(launch.clone()));
        }
        // Understudies that are not needed after all.
        matches!(status.stage, NodeStage::Halting | NodeStage::Halted).then(|| Order::Direct {
            epoch: status.epoch,
            number: status.directed + 1,
            direction: Direction::Halt {
                doomed: status.ranks.iter().map(|rank| rank.rank).collect(),
                hung: Vec::new(),
                check: false,
            },
        })
    }

    pub(super) fn launch_order(&self, gang: &Gang, member: &Member) -> Launch {
        let (formation, seat) = (&gang.formation, member.seat.clone().unwrap_or_default());
        let restarts = gang.earlier + gang.launches - 1;
        let sources = formation.live.then(|| self.keepers.sources(gang, member.ranks()));
        let attempt = self.history.attempts() - 1;
        let arguments = if attempt > 0 { &self.spec.policy.restart_args[..] } else { &[] };
        Launch {
            epoch: self.gang.epoch,
            attempt,
            arguments: arguments.to_vec(),
            checkpoint: formation.checkpoint.clone(),
            cold: formation.cold,
            restarts,
            restarts_max: restarts.saturating_add(formation.retries_left),
            job: self.spec.uid.clone(),
            node_rank: seat.node_rank,
            nodes: formation.nodes,
            first_rank: seat.first_rank,
            world_size: formation.world_size,
            store_host: formation.store_host.clone(),
            store_port: formation.store_port,
            address: seating::address(member, formation),
            bad_devices: seat.bad_devices,
            briefing: Briefing {
                live: formation.live,
                key: self.spec.key.clone(),
                checkpointed: self.checkpointed,
                keeper: self.keepers.keeper_of(gang, seat.node_rank).unwrap_or_default(),
                sources: sources.unwrap_or_default(),
            },
        }
    }

    fn direction(&self, member: &Member) -> Direction {
        let Some(round) = &self.round else {
            return if self.gang.released { Direction::Release } else { Direction::Proceed };
        };
        match round.step {
            Step::Preparing | Step::Resuming => Direction::Proceed,
            Step::Pausing { at } => Direction::Pause { at, haven: self.keepers.haven(&self.gang) },
            Step::Halting | Step::Awaiting => Direction::Halt {
                doomed: round.doomed.range(member.ranks()).copied().collect(),
                hung: round.hung.range(member.ranks()).copied().collect(),
                check: round.check,
            },
            Step::Dumping { writer } => {
                let all = 0..self.gang.formation.world_size;
                let writes = writer.is_some_and(|writer| member.holds_rank(writer));
                let sources = writes.then(|| self.keepers.sources(&self.gang, all));
                Direction::Dump { writer, sources: sources.unwrap_or_default() }
            }
        }
    }
}
