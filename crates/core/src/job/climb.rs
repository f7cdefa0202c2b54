//! Works out which strategies fit the nodes and ranks that are left, and sets one going.

use std::collections::BTreeSet;

use super::gang::Member;
use super::round::{Aim, Round, Step};
use super::{Context, Effect, Job, Next, Stage, seating};
use crate::node::NodeId;
use crate::planner::ladder::Options;
use crate::record::{RecoveryPhase, Strategy};

enum Means {
    /// The nodes of the next epoch.
    Cast(Vec<NodeId>),
    /// `None` if all ranks write together.
    Writer(Option<u32>),
}

impl Job {
    /// What every rank offers that has said so. Nothing, once a rank has gone on to other work.
    pub(super) fn offers(&self) -> Vec<Strategy> {
        let gang = &self.gang;
        let under_way = matches!(self.stage, Stage::Running | Stage::Settling | Stage::Halting);
        let mut said = gang.trainings().filter_map(|training| training.offers.as_ref());
        let first = said.next().filter(|_| under_way && !gang.released);
        let mut offers = first.cloned().unwrap_or_default();
        said.for_each(|other| offers.retain(|offer| other.contains(offer)));
        offers
    }

    fn with_options<T>(&self, ask: impl FnOnce(Options<'_>) -> T) -> T {
        let tried = self.round.as_ref().map_or(&[][..], |round| &round.tried);
        ask(Options { configured: &self.spec.policy.strategies, offered: &self.offers(), tried })
    }

    pub(super) fn allows(&self, strategy: Strategy) -> bool {
        self.with_options(|options| options.allow(strategy))
    }

    /// Whether the ranks can park, and some strategy could use that.
    pub(super) fn can_halt(&self) -> bool {
        let Some(round) = &self.round else { return false };
        let wanted = |strategy: Strategy| (!strategy.is_live() || round.may_resume()).then_some(());
        self.offers().iter().any(|offer| offer.is_live())
            && self.with_options(|options| options.choose(wanted)).is_some()
    }

    /// The ranks have all paused, or all that are left have parked.
    pub(super) fn climb(&mut self, cx: &mut Context<'_>) {
        let Some(round) = &self.round else { return };
        let paused = self.stage != Stage::Halting;
        let choice = self.with_options(|options| options.choose(|s| self.means(cx, round, s)));
        let resumes = matches!(choice, Some((_, Means::Cast(_))));
        if paused && !resumes && matches!(round.aim, Aim::Move(_)) {
            return self.call_off("its nodes are no longer fit");
        }
        if !paused && !resumes && self.is_worth_waiting(cx, round) {
            if round.step != Step::Awaiting {
                let shortage = self.shortage(cx);
                self.set_step(cx, Step::Awaiting);
                self.history.enter_phase(RecoveryPhase::Start, cx.now);
                self.effects.extend([Effect::Save, Effect::Notice(format!("waiting: {shortage}"))]);
            }
            return;
        }
        match choice {
            Some((strategy, Means::Cast(cast))) => self.resume(cx, strategy, &cast),
            Some((strategy, Means::Writer(writer))) => {
                self.adopt(strategy);
                self.history.enter_phase(RecoveryPhase::Save, cx.now);
                self.take_step(cx, Step::Dumping { writer });
            }
            None if paused => self.halt(cx),
            None => self.give_up(cx),
        }
    }

    fn adopt(&mut self, strategy: Strategy) {
        self.round.iter_mut().for_each(|round| round.strategy = Some(strategy));
        self.history.set_strategy(Some(strategy));
    }

    fn resume(&mut self, cx: &mut Context<'_>, strategy: Strategy, cast: &[NodeId]) {
        let Some(round) = &self.round else { return };
        let staying: BTreeSet<u32> = self.staying(cx, round, strategy, cast).collect();
        let living = self.gang.survivors().map(|(_, rank, _)| rank.rank);
        let doomed: Vec<u32> = living.filter(|rank| !staying.contains(rank)).collect();
        let Some(round) = &mut self.round else { return };
        if self.stage != Stage::Halting || !doomed.is_empty() {
            round.doomed.extend(doomed);
            return self.halt(cx);
        }
        (round.doomed, round.hung, round.check) = (BTreeSet::new(), BTreeSet::new(), false);
        if strategy == Strategy::Retry {
            self.planner.note_retry();
        } else {
            round.culprits.clear();
        }
        self.adopt(strategy);
        self.set_step(cx, Step::Resuming);
        self.launch(cx, cast, true);
    }

    /// What it would take to carry out `strategy`, if it fits.
    fn means(&self, cx: &Context<'_>, round: &Round, strategy: Strategy) -> Option<Means> {
        if strategy == Strategy::Dump {
            return match self.stage {
                Stage::Halting => self.writer(round).map(|writer| Means::Writer(Some(writer))),
                _ => Some(Means::Writer(None)),
            };
        }
        let cast = self.cast(cx, round, strategy).filter(|_| round.may_resume())?;
        let holds = |rank: u32| {
            let member = self.gang.holder_of(rank);
            let status = member.and_then(|m| m.status.ranks.iter().find(|r| r.rank == rank));
            status.and_then(|status| status.training.as_ref()?.holds).is_some()
        };
        let has_holder = self.staying(cx, round, strategy, &cast).any(holds);
        has_holder.then_some(Means::Cast(cast))
    }

    fn cast(&self, cx: &Context<'_>, round: &Round, strategy: Strategy) -> Option<Vec<NodeId>> {
        let (gang, nodes) = (&self.gang, &self.spec.nodes);
        if let Aim::Move(planned) = &round.aim {
            if planned.is_possible(gang, cx) {
                return (strategy == planned.strategy()).then(|| planned.cast.clone());
            } else if self.stage != Stage::Halting {
                return None;
            }
        }
        let size = gang.formation.nodes as usize;
        let unmoved = |cast: &[NodeId]| {
            cast.len() == size && cast.iter().all(|id| gang.members[id].seat.is_some())
        };
        let lacks_ranks = |member: &Member| {
            let fit = |rank: u32| member.survives(rank) && !round.culprits.contains(&rank);
            !member.ranks().all(fit) || seating::devices_changed(member, cx)
        };
        let cast = seating::recast(gang, nodes, cx, |_| false);
        // Without `recover-in-place`, a rank can only be replaced along with its node.
        let moved = || match self.allows(Strategy::RecoverInPlace) && !unmoved(&cast) {
            true => cast.clone(),
            false => seating::recast(gang, nodes, cx, lacks_ranks),
        };
        match strategy {
            Strategy::Retry => {
                let all_live = gang.survivors().count() == gang.formation.world_size as usize;
                let retry = matches!(round.aim, Aim::Mend { retry: true });
                (retry && all_live && unmoved(&cast)).then_some(cast)
            }
            Strategy::RecoverInPlace => {
                (unmoved(&cast) && gang.seated().any(|(_, m)| lacks_ranks(m))).then_some(cast)
            }
            Strategy::Recover => Some(moved()).filter(|cast| cast.len() == size && !unmoved(cast)),
            Strategy::ElasticTraining => {
                Some(moved()).filter(|cast| (nodes.min as usize..size).contains(&cast.len()))
            }
            Strategy::HotSwitch | Strategy::Dump | Strategy::Exit => None,
        }
    }

    /// The ranks that would live on into the next epoch.
    fn staying(
        &self,
        cx: &Context<'_>,
        round: &Round,
        strategy: Strategy,
        cast: &[NodeId],
    ) -> impl Iterator<Item = u32> {
        // A rank cannot be told that its GPUs have been renumbered.
        let members = cast.iter().map(|id| &self.gang.members[id]);
        let members = members.filter(|member| !seating::devices_changed(member, cx));
        members.flat_map(move |member| {
            member.ranks().filter(move |&rank| {
                member.survives(rank)
                    && (strategy == Strategy::Retry || !round.culprits.contains(&rank))
            })
        })
    }

    /// A rank that is a step ahead may lack the step that its peers have records of, so the one
    /// furthest behind is best.
    fn writer(&self, round: &Round) -> Option<u32> {
        let trusted =
            self.gang.survivors().filter(|(member, rank, _)| member.is_sound_for(rank.rank));
        let holders = trusted.filter_map(|(member, rank, training)| {
            let doubted = member.status.interrupt.is_some() || round.culprits.contains(&rank.rank);
            Some((training.holds?, doubted, rank.rank))
        });
        holders.min().map(|(.., rank)| rank)
    }

    /// Whether one more node might let the parked ranks go on.
    fn is_worth_waiting(&self, cx: &Context<'_>, round: &Round) -> bool {
        let cast = seating::recast(&self.gang, &self.spec.nodes, cx, |_| false);
        let survivors_hold = || {
            let staying: BTreeSet<u32> =
                self.staying(cx, round, Strategy::Recover, &cast).collect();
            self.gang
                .survivors()
                .any(|(_, rank, t)| t.holds.is_some() && staying.contains(&rank.rank))
        };
        !(round.awaited || round.on_notice && self.allows(Strategy::Dump))
            && round.may_resume()
            && self.allows(Strategy::Recover)
            && cast.len() < self.gang.formation.nodes as usize
            // A job that has been scaled down will never have as many again.
            && self.gang.formation.nodes <= self.spec.nodes.max
            && survivors_hold()
    }

    /// A node that is not about to leave.
    pub(super) fn haven(&self, cx: &Context<'_>) -> Option<NodeId> {
        let stays = |member: &Member| seating::objection(member, cx).is_none();
        let mut seated = self.gang.seated().filter(|(_, member)| stays(member));
        seated
            .find(|_| self.gang.seated().any(|(_, member)| !stays(member)))
            .map(|(id, _)| id.clone())
    }
}

impl Round {
    fn may_resume(&self) -> bool {
        matches!(self.then, Next::Restart { .. }) && !matches!(self.aim, Aim::Save)
    }
}
