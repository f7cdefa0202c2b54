//! The nodes that can take a pod, best first.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::{Aim, Base, Planner, Scope};
use crate::amounts::{Amounts, ratio};
use crate::cluster::{Host, NodeId};
use crate::need::{Piece, Pod};
use crate::ranking::Rank;

/// A selector that matches under one node in this many is served from its own list.
const SELECTIVE: usize = 16;

/// Merges the cluster's ranking with the few nodes whose capacity the planner sees differently.
pub struct Candidates<'a> {
    pod: &'a Pod,
    ranking: Option<Box<dyn Iterator<Item = Rank> + 'a>>,
    next_ranked: Option<Rank>,
    others: BinaryHeap<Reverse<Rank>>,
}

/// The largest share of the node by which `free` falls short of `wanted`.
pub fn lack(host: &Host, free: &Amounts, wanted: &Amounts) -> i64 {
    wanted.minus(free).limited_to(wanted).share_of(&host.capacity)
}

impl<'a> Candidates<'a> {
    pub fn new(planner: &Planner<'a>, piece: &'a Piece, scope: Scope<'_>) -> Candidates<'a> {
        let (cluster, pod, worst) = (planner.cluster, &*piece.pod, planner.worst);
        let others = BinaryHeap::with_capacity(scope.map_or(piece.count, |nodes| nodes.len()));
        let mut all = Candidates { pod, ranking: None, next_ranked: None, others };
        let lists = pod.selector.iter().map(|(key, value)| cluster.by_label.nodes(key, value));
        let few = lists.filter(|nodes| nodes.len() * SELECTIVE < cluster.by_name.len());
        if let Some(nodes) = scope.or(few.min_by_key(|nodes| nodes.len())) {
            nodes.iter().for_each(|&node| all.offer(planner, node));
            return all;
        }
        if planner.base == Base::Capacity && planner.aim != Aim::Policy {
            cluster.hosts.iter().for_each(|(node, _)| all.offer(planner, node));
            return all;
        }
        let tried = planner.left.keys().filter(|node| !planner.given.contains_key(node));
        planner.given.keys().chain(tried).for_each(|&node| all.offer(planner, node));
        let ranking = match planner.base {
            Base::Free => &cluster.by_free,
            Base::Capacity => &cluster.by_capacity,
        };
        let ranked = ranking.covering(pod.amounts.outline());
        all.ranking = Some(Box::new(ranked.take_while(move |rank| rank.standing <= worst)));
        if planner.aim != Aim::Policy {
            // The ranking is in the policy's order, so for another aim every node is scored again.
            while let Some(rank) = all.pull(planner) {
                all.offer(planner, rank.node);
            }
        }
        all
    }

    /// Considers a node, or considers it again now that it has less capacity.
    pub fn offer(&mut self, planner: &Planner<'_>, node: NodeId) {
        let (host, free_capacity) = (&planner.cluster.hosts[node], planner.free_capacity(node));
        let pod = &self.pod.amounts;
        if !(host.present && host.standing <= planner.worst && self.fits(host, free_capacity)) {
            return;
        }
        let score = match planner.aim {
            Aim::Policy => planner.cluster.score(host, free_capacity),
            Aim::Tight => {
                let fills = pod.iter().map(|(name, amount)| ratio(amount, free_capacity.get(name)));
                -fills.max().unwrap_or(0)
            }
            Aim::Soonest if !planner.left.contains_key(&node) => lack(host, &host.free, pod),
            Aim::Soonest => lack(
                host,
                &host.free.minus(&planner.initial_capacity(node).minus(free_capacity)),
                pod,
            ),
        };
        self.others.push(Reverse(Rank { standing: host.standing, score, node }));
    }

    pub fn next(&mut self, planner: &Planner<'_>) -> Option<NodeId> {
        let ranked = self.next_ranked.take().or_else(|| self.pull(planner));
        match (ranked, self.others.peek()) {
            (Some(ranked), other) if other.is_none_or(|other| ranked < other.0) => {
                Some(ranked.node)
            }
            _ => {
                self.next_ranked = ranked;
                self.others.pop().map(|other| other.0.node)
            }
        }
    }

    fn fits(&self, host: &Host, free_capacity: &Amounts) -> bool {
        free_capacity.covers(&self.pod.amounts) && host.matches(self.pod)
    }

    fn pull(&mut self, planner: &Planner<'_>) -> Option<Rank> {
        loop {
            let rank = self.ranking.as_mut()?.next()?;
            let node = rank.node;
            if !(planner.left.contains_key(&node) || planner.given.contains_key(&node))
                && self.fits(&planner.cluster.hosts[node], planner.initial_capacity(node))
            {
                return Some(rank);
            }
        }
    }
}
