//! Works out which strategies fit the nodes and ranks that are left. Nothing here changes the gang.

use std::collections::BTreeSet;

use super::round::{Aim, Round};
use super::{Gang, Stage};
use crate::WorkContext;
use crate::model::node::NodeId;
use crate::model::record::Strategy;
use crate::model::spec::JobSpec;
use crate::model::training::Training;
use crate::work::group::{Member, WorkerGroup, selection};
use crate::work::ladder::Ladder;

/// What it takes to carry out a strategy.
pub(super) enum Means {
    /// The nodes of the next generation.
    Nodes(Vec<NodeId>),
    /// The rank that writes the checkpoint, or `None` if all write together.
    Writer(Option<u32>),
}

#[derive(Clone, Copy)]
pub(super) struct Options<'a> {
    spec: &'a JobSpec,
    stage: &'a Stage,
    group: &'a WorkerGroup,
    round: Option<&'a Round>,
}

impl Gang {
    pub(super) fn options(&self) -> Options<'_> {
        Options {
            spec: &self.spec,
            stage: &self.stage,
            group: &self.group,
            round: self.round.as_ref(),
        }
    }
}

impl Options<'_> {
    /// The strategies that all ranks offer. There are none once a rank has gone on to other work.
    pub fn offered(&self) -> Vec<Strategy> {
        let is_under_way = matches!(self.stage, Stage::Running | Stage::Settling | Stage::Halting);
        let mut offers = self.group.trainings().filter_map(|training| training.offers.as_ref());
        let first = offers.next().filter(|_| is_under_way && !self.group.released);
        let mut common = first.cloned().unwrap_or_default();
        offers.for_each(|other| common.retain(|offer| other.contains(offer)));
        common
    }

    /// Whether the ranks may offer more than is known. A controller that has just restarted has only the statuses
    /// that were last stored, and training may have begun since.
    pub fn are_unknown(&self) -> bool {
        let is_known =
            |m: &Member| m.has_reported || self.group.is_training(m, Training::is_in_loop);
        matches!(self.stage, Stage::Running | Stage::Settling)
            && !self.group.released
            && !self.group.assigned().all(|(_, member)| is_known(member))
    }

    /// Whether it is worth a round to have the ranks write a checkpoint.
    pub fn may_dump(&self) -> bool {
        self.allow(Strategy::Dump) || self.are_unknown()
    }

    fn with_ladder<T>(&self, ask: impl FnOnce(Ladder<'_>) -> T) -> T {
        let tried = self.round.map_or(&[][..], |round| &round.tried);
        ask(Ladder { configured: &self.spec.policy.strategies, offered: &self.offered(), tried })
    }

    pub fn allow(&self, strategy: Strategy) -> bool {
        self.with_ladder(|ladder| ladder.allow(strategy))
    }

    /// The cheapest strategy that is allowed and fits.
    pub fn choose(&self, cx: &WorkContext<'_>, round: &Round) -> Option<(Strategy, Means)> {
        self.with_ladder(|ladder| ladder.choose(|strategy| self.means(cx, round, strategy)))
    }

    /// Whether the ranks can park, and some strategy could use that.
    pub fn can_halt(&self) -> bool {
        let Some(round) = self.round else { return false };
        let wanted = |strategy: Strategy| (!strategy.is_live() || round.may_resume()).then_some(());
        self.offered().iter().any(|offer| offer.is_live())
            && self.with_ladder(|ladder| ladder.choose(wanted)).is_some()
    }

    /// What it would take to carry out `strategy`, if it fits.
    fn means(&self, cx: &WorkContext<'_>, round: &Round, strategy: Strategy) -> Option<Means> {
        if strategy == Strategy::Dump {
            return match self.stage {
                Stage::Halting => self.writer(round).map(|writer| Means::Writer(Some(writer))),
                _ => Some(Means::Writer(None)),
            };
        }
        let chosen = self.nodes_for(cx, round, strategy).filter(|_| round.may_resume())?;
        let holds = |rank: u32| {
            let member = self.group.holder_of(rank);
            let status = member.and_then(|m| m.status.ranks.iter().find(|r| r.rank == rank));
            status.and_then(|status| status.training.as_ref()?.holds).is_some()
        };
        let has_holder = self.staying(cx, round, strategy, &chosen).any(holds);
        has_holder.then_some(Means::Nodes(chosen))
    }

    fn nodes_for(
        &self,
        cx: &WorkContext<'_>,
        round: &Round,
        strategy: Strategy,
    ) -> Option<Vec<NodeId>> {
        let (group, nodes) = (self.group, &self.spec.nodes);
        if let Aim::Move(planned) = &round.aim {
            if planned.is_possible(group, cx) {
                return (strategy == planned.strategy()).then(|| planned.chosen.clone());
            } else if *self.stage != Stage::Halting {
                return None;
            }
        }
        let size = group.formation.nodes as usize;
        let unmoved = |chosen: &[NodeId]| {
            chosen.len() == size && chosen.iter().all(|id| group.members[id].assignment.is_some())
        };
        let lacks_ranks = |member: &Member| {
            let fit = |rank: u32| member.survives(rank) && !round.culprits.contains(&rank);
            !member.ranks().all(fit) || selection::devices_changed(member, cx)
        };
        let chosen = selection::choose_again(group, nodes, cx, |_| false);
        // Without `recover-in-place`, a rank can only be replaced along with its node.
        let moved = || match self.allow(Strategy::RecoverInPlace) && !unmoved(&chosen) {
            true => chosen.clone(),
            false => selection::choose_again(group, nodes, cx, lacks_ranks),
        };
        match strategy {
            Strategy::Retry => {
                let all_live = group.survivors().count() == group.formation.world_size as usize;
                let retry = matches!(round.aim, Aim::Recover { retry: true });
                (retry && all_live && unmoved(&chosen)).then_some(chosen)
            }
            Strategy::RecoverInPlace => (unmoved(&chosen)
                && group.assigned().any(|(_, m)| lacks_ranks(m)))
            .then_some(chosen),
            Strategy::Recover => {
                Some(moved()).filter(|chosen| chosen.len() == size && !unmoved(chosen))
            }
            Strategy::ElasticTraining => {
                Some(moved()).filter(|chosen| (nodes.min as usize..size).contains(&chosen.len()))
            }
            Strategy::HotSwitch | Strategy::Dump | Strategy::Exit => None,
        }
    }

    /// The ranks that would live on into the next generation.
    pub fn staying(
        &self,
        cx: &WorkContext<'_>,
        round: &Round,
        strategy: Strategy,
        chosen: &[NodeId],
    ) -> impl Iterator<Item = u32> {
        // A rank cannot be told that its GPUs have been renumbered.
        let members = chosen.iter().map(|id| &self.group.members[id]);
        let members = members.filter(|member| !selection::devices_changed(member, cx));
        members.flat_map(move |member| {
            member.ranks().filter(move |&rank| {
                member.survives(rank)
                    && (strategy == Strategy::Retry || !round.culprits.contains(&rank))
            })
        })
    }

    /// Chooses the rank that writes the checkpoint. The one furthest behind is best, since a rank that is a
    /// step ahead may lack the step that its peers have records of.
    fn writer(&self, round: &Round) -> Option<u32> {
        let trusted =
            self.group.survivors().filter(|(member, rank, _)| member.is_sound_for(rank.rank));
        let holders = trusted.filter_map(|(member, rank, training)| {
            let doubted = member.status.interrupt.is_some() || round.culprits.contains(&rank.rank);
            Some((training.holds?, doubted, rank.rank))
        });
        holders.min().map(|(.., rank)| rank)
    }

    /// Whether one more node might let the parked ranks go on.
    pub fn is_worth_waiting(&self, cx: &WorkContext<'_>, round: &Round) -> bool {
        let chosen = selection::choose_again(self.group, &self.spec.nodes, cx, |_| false);
        let survivors_hold = || {
            let staying: BTreeSet<u32> =
                self.staying(cx, round, Strategy::Recover, &chosen).collect();
            self.group
                .survivors()
                .any(|(_, rank, t)| t.holds.is_some() && staying.contains(&rank.rank))
        };
        !(round.awaited || round.on_notice && self.allow(Strategy::Dump))
            && round.may_resume()
            && self.allow(Strategy::Recover)
            && chosen.len() < self.group.formation.nodes as usize
            // A job that has been scaled down will never have as many again.
            && self.group.formation.nodes <= self.spec.nodes.max
            && survivors_hold()
    }
}
