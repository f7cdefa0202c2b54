//! Finds nodes for a [`Need`]. It changes nothing, so it also answers "what if".

mod candidates;
mod search;

use std::collections::{BTreeMap, BTreeSet};

use crate::Standing;
use crate::amounts::Amounts;
use crate::cluster::{Capacities, Cluster, NodeId};
use crate::need::{Domain, Need, Piece, Plan};
use candidates::Candidates;

/// The capacity that a node is taken to have.
#[derive(Clone, Copy, PartialEq)]
pub enum Base {
    Free,
    Capacity,
}

/// How the planner chooses among the nodes that have enough capacity.
#[derive(Clone, Copy, PartialEq)]
pub enum Aim {
    /// Follow the node sort policy.
    Policy,
    /// Choose the node with the least capacity left over.
    Tight,
    /// Choose the node on which the least work has to end first.
    Soonest,
}

/// The nodes that may be used. `None` means the whole cluster.
type Scope<'a> = Option<&'a BTreeSet<NodeId>>;

pub struct Planner<'a> {
    cluster: &'a Cluster,
    need: &'a Need,
    base: Base,
    /// The capacities that override `base` on some nodes.
    given: &'a Capacities,
    aim: Aim,
    worst: Standing,
    /// What is left on the nodes that have been tried.
    left: Capacities,
    taken: Vec<(NodeId, &'a Amounts)>,
    /// Whether a whole piece has been placed since a topology or health preference was last relaxed.
    progressed: bool,
}

impl<'a> Planner<'a> {
    pub fn new(
        cluster: &'a Cluster,
        need: &'a Need,
        base: Base,
        given: &'a Capacities,
    ) -> Planner<'a> {
        let (left, taken) = (Capacities::new(), Vec::with_capacity(need.pods().count()));
        let (aim, worst) = (Aim::Policy, Standing::Doubted);
        Planner { cluster, need, base, given, aim, worst, left, taken, progressed: false }
    }

    /// Lets the planner use draining nodes too.
    pub fn anywhere(self) -> Planner<'a> {
        Planner { worst: Standing::Draining, ..self }
    }

    /// Finds a plan, giving up preferences one at a time: the aim, then soft topologies, then healthy nodes.
    pub fn plan(mut self, aim: Aim) -> Option<Plan> {
        let (need, worst) = (self.need, self.worst);
        let mixed = need.pieces.len() > 1;
        let prefers_healthy = self.cluster.doubted > 0 && worst == Standing::Doubted;
        let next_requests = usize::from(need.domains().any(|domain| !domain.hard));
        let mut hopeful = false;
        for standing in [Standing::Healthy, worst].into_iter().skip(usize::from(!prefers_healthy)) {
            for soft in [true, false].into_iter().skip(1 - next_requests) {
                self.progressed = false;
                for aim in [aim, Aim::Tight].into_iter().take(1 + usize::from(mixed)) {
                    (self.worst, self.aim) = (standing, aim);
                    if self.place_all(soft) {
                        return Some(self.taken.iter().map(|(node, _)| *node).collect());
                    }
                    if mixed && !hopeful {
                        (self.worst, self.aim) = (worst, Aim::Policy);
                        need.pieces.iter().all(|p| self.count(p) == p.count).then_some(())?;
                        hopeful = true;
                    }
                    if !self.progressed {
                        // The first piece did not fit by itself, so no other packing can help.
                        break;
                    }
                }
            }
        }
        None
    }

    /// How many pods of `piece` would fit, ignoring the other pieces and all topologies.
    pub fn count(&self, piece: &'a Piece) -> usize {
        let mut candidates = Candidates::new(self, piece, None);
        let mut count = 0usize;
        while count < piece.count
            && let Some(node) = candidates.next(self)
        {
            count = count.saturating_add(self.free_capacity(node).count(&piece.pod.amounts));
        }
        count.min(piece.count)
    }

    fn place_all(&mut self, soft: bool) -> bool {
        let pieces = &self.need.pieces;
        let Some(first) = pieces.first() else { return true };
        let binding = |domain: &'a Option<Domain>| domain.as_ref().filter(|d| soft || d.hard);
        self.within(binding(&self.need.domain), first, None, &mut |planner, scope| {
            let greedy = pieces.iter().all(|piece| {
                let fill = &mut |planner: &mut Self, scope: Scope<'_>| planner.fill(piece, scope);
                // If one run's soft topology cannot be met, the other runs still keep theirs.
                planner.within(piece.domain.as_ref(), piece, scope, fill)
                    || (piece.domain.as_ref().is_some_and(|domain| !domain.hard)
                        && !soft
                        && fill(planner, scope))
            });
            greedy || (planner.aim == Aim::Tight && planner.search(scope, soft))
        })
    }

    /// Runs `place` in one domain after another, and undoes it wherever it fails.
    fn within(
        &mut self,
        domain: Option<&Domain>,
        lead: &'a Piece,
        scope: Scope<'_>,
        place: &mut dyn FnMut(&mut Self, Scope<'_>) -> bool,
    ) -> bool {
        let (cluster, mark) = (self.cluster, self.taken.len());
        let mut attempt = |planner: &mut Self, nodes: Scope<'_>| {
            let both = scope.zip(nodes).map(|(outer, inner)| outer & inner);
            let placed = place(planner, both.as_ref().or(nodes).or(scope));
            if !placed {
                planner.undo(mark);
            }
            placed
        };
        let Some(domain) = domain else { return attempt(self, None) };
        let nodes = |value: &str| Some(cluster.by_label.nodes(&domain.label, value));
        let values = cluster.by_label.values(&domain.label);
        if let Some(value) = &domain.value {
            return attempt(self, nodes(value));
        }
        let (mut candidates, mut seen) = (Candidates::new(self, lead, scope), BTreeSet::new());
        let (mut soonest, mut tally) = (None, BTreeMap::new());
        while let Some(node) = candidates.next(self) {
            let Some(Some(value)) = values.get(node) else { continue };
            // The best node's domain usually has enough capacity. If not, on a busy cluster it is cheaper to
            // count the few nodes with free capacity than to try every other domain.
            let pods: &mut usize = tally.entry(value.as_ptr()).or_default();
            *pods = pods.saturating_add(self.free_capacity(node).count(&lead.pod.amounts));
            let promising = seen.is_empty() || *pods >= lead.count;
            if !(promising && seen.insert(value) && attempt(self, nodes(value))) {
                continue;
            }
            if self.aim != Aim::Soonest {
                return true;
            }
            // One idle node says little about the rest of its domain.
            let mut capacities = Capacities::new();
            self.taken[mark..]
                .iter()
                .for_each(|(n, pod)| *capacities.entry(*n).or_default() += pod);
            let found = (shortfall(cluster, &capacities), value);
            if found.0 == 0 {
                return true;
            }
            soonest = soonest.into_iter().chain([found]).min();
            self.undo(mark);
        }
        soonest.is_some_and(|(_, value)| attempt(self, nodes(value)))
    }

    fn fill(&mut self, piece: &'a Piece, scope: Scope<'_>) -> bool {
        let goal = self.taken.len() + piece.count;
        let rivals_from = if piece.spare { 0 } else { self.taken.len() };
        for spreads in [true, false].into_iter().skip(usize::from(piece.avoid.is_none())) {
            let mut candidates = Candidates::new(self, piece, scope);
            while self.taken.len() < goal
                && let Some(node) = candidates.next(self)
            {
                let own = |node| {
                    piece.avoid.as_ref().is_some_and(|avoid| avoid.contains(&node))
                        || self.taken[rivals_from..].iter().any(|(n, _)| *n == node)
                };
                if !(spreads && own(node)) {
                    self.take(node, &piece.pod.amounts);
                    if self.taken.len() < goal {
                        candidates.offer(self, node);
                    }
                }
            }
        }
        self.progressed |= self.taken.len() == goal;
        self.taken.len() == goal
    }

    fn initial_capacity(&self, node: NodeId) -> &'a Amounts {
        let host = &self.cluster.hosts[node];
        self.given.get(&node).unwrap_or(match self.base {
            Base::Free => &host.free,
            Base::Capacity => &host.capacity,
        })
    }

    fn free_capacity(&self, node: NodeId) -> &Amounts {
        self.left.get(&node).unwrap_or_else(|| self.initial_capacity(node))
    }

    fn take(&mut self, node: NodeId, pod: &'a Amounts) {
        let initial = self.initial_capacity(node);
        *self.left.entry(node).or_insert_with(|| initial.clone()) -= pod;
        self.taken.push((node, pod));
    }

    fn undo(&mut self, mark: usize) {
        for (node, pod) in self.taken.drain(mark..) {
            *self.left.entry(node).or_default() += pod;
        }
    }
}

/// How much running work has to end before `capacities` are free, measured in shares of a node.
pub fn shortfall(cluster: &Cluster, capacities: &Capacities) -> i64 {
    let lacks = capacities.iter().map(|(&node, wanted)| {
        let host = &cluster.hosts[node];
        candidates::lack(host, &host.free, wanted)
    });
    lacks.fold(0, i64::saturating_add)
}
