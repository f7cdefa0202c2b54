//! Backtracking, for a small gang of mixed shapes that no greedy packing fits.

use super::candidates::Candidates;
use super::{Planner, Scope};
use crate::cluster::NodeId;
use crate::need::Piece;

/// Packing is NP-hard. These bounds settle gangs of a few nodes, where one bad choice is fatal,
/// and keep a hopeless search to a fraction of a millisecond.
const PODS_MAX: usize = 32;
const STEPS_MAX: usize = 4000;

struct Search<'a> {
    /// Each piece, with the nodes that could take one of its pods.
    pieces: Vec<(&'a Piece, Vec<NodeId>)>,
    soft: bool,
    steps: usize,
}

impl<'a> Planner<'a> {
    /// Discards the placements so far, and searches for a placement of every piece.
    pub(super) fn search(&mut self, scope: Scope<'_>, soft: bool) -> bool {
        if self.need.pods().nth(PODS_MAX).is_some() {
            return false;
        }
        self.undo(0);
        let pieces = self.need.pieces.iter().map(|piece| {
            let mut candidates = Candidates::new(self, piece, scope);
            (piece, std::iter::from_fn(|| candidates.next(self)).take(2 * PODS_MAX).collect())
        });
        Search { pieces: pieces.collect(), soft, steps: 0 }.descend(self, 0, 0, 0)
    }
}

impl<'a> Search<'a> {
    /// Places the next pod. The pods of a piece are identical, so the search starts `from` the previous one's
    /// node.
    fn descend(&mut self, planner: &mut Planner<'a>, at: usize, done: usize, from: usize) -> bool {
        let Some(&(piece, _)) = self.pieces.get(at) else { return true };
        if done == piece.count {
            return self.descend(planner, at + 1, 0, 0);
        }
        let (hosts, mark) = (&planner.cluster.hosts, planner.taken.len());
        let domain = piece.domain.as_ref().filter(|domain| self.soft || domain.hard);
        for choice in from..self.pieces[at].1.len() {
            self.steps += 1;
            if self.steps > STEPS_MAX {
                break;
            }
            let node = self.pieces[at].1[choice];
            let together = domain.is_none_or(|domain| {
                let value = |node: NodeId| hosts[node].labels.get(&domain.label);
                let first = planner.taken.get(mark - done).map_or(node, |(first, _)| *first);
                value(node).is_some() && value(node) == domain.value.as_ref().or(value(first))
            });
            if together && planner.free_capacity(node).covers(&piece.pod.amounts) {
                planner.take(node, &piece.pod.amounts);
                if self.descend(planner, at, done + 1, choice) {
                    return true;
                }
                planner.undo(mark);
            }
        }
        false
    }
}
