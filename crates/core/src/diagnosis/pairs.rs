//! Plans tests of nodes in pairs, and tells from their results which nodes are bad.
//!
//! Nodes are numbered from 0. All are paired first. Each node of a pair that failed or was slow is then paired
//! with a node that has passed.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::model::pair_test::PairOutcome;
use crate::model::time::Span;

/// A pair is slow if it takes this many times as long as the fastest pair, and this much longer.
const SLOW_FACTOR: u32 = 3;
const SLOWER_BY: Duration = Duration::from_secs(1);

/// One bad node takes two rounds to find, or three among an odd number.
pub const ROUNDS_MAX: u32 = 4;

#[derive(Clone, Debug, Default)]
pub struct Pairs {
    results: Vec<([usize; 2], [PairOutcome; 2])>,
}

fn time(outcomes: &[PairOutcome; 2]) -> Option<Duration> {
    match outcomes {
        [PairOutcome::Passed(one), PairOutcome::Passed(other)] => Some(*one.max(other)),
        _ => None,
    }
}

impl Pairs {
    pub fn record(&mut self, pair: [usize; 2], outcomes: [PairOutcome; 2]) {
        self.results.push((pair, outcomes));
    }

    /// Each pair that has had a true test, with what went wrong in it, if anything did.
    fn judged(&self) -> impl Iterator<Item = ([usize; 2], Option<String>)> {
        let best = self.results.iter().filter_map(|(_, outcomes)| time(outcomes)).min();
        let best = best.unwrap_or_default();
        self.results.iter().filter_map(move |(pair, outcomes)| {
            let failure = outcomes.iter().find_map(|outcome| match outcome {
                PairOutcome::PairFailed(why) => Some(why.clone()),
                _ => None,
            });
            let trouble = match time(outcomes) {
                Some(took) if took <= (best * SLOW_FACTOR).max(best + SLOWER_BY) => None,
                Some(took) => {
                    Some(format!("it took {}, and the fastest pair {}", Span(took), Span(best)))
                }
                None => Some(failure?),
            };
            Some((*pair, trouble))
        })
    }

    pub fn good(&self) -> BTreeSet<usize> {
        self.judged().filter(|(_, trouble)| trouble.is_none()).flat_map(|(pair, _)| pair).collect()
    }

    /// The nodes that have failed alone, or twice and once with a good partner, each with the reason.
    pub fn bad(&self) -> Vec<(usize, String)> {
        let good = self.good();
        let (mut bad, mut troubled) = (Vec::new(), BTreeSet::new());
        let mut outcomes = self.results.iter().flat_map(|(_, outcomes)| outcomes);
        // An error that every node has is the job's, as when its build of PyTorch does not fit the GPUs.
        if outcomes.all(|outcome| matches!(outcome, PairOutcome::NodeFailed(_))) {
            return bad;
        }
        for (pair, outcomes) in &self.results {
            bad.extend(pair.iter().zip(outcomes).filter_map(|(&node, outcome)| match outcome {
                PairOutcome::NodeFailed(why) => Some((node, why.clone())),
                _ => None,
            }));
        }
        let troubles: Vec<_> = self.judged().filter_map(|(pair, why)| Some((pair, why?))).collect();
        let nodes = troubles.iter().flat_map(|(pair, _)| *pair);
        let twice: BTreeSet<usize> = nodes.filter(|&node| !troubled.insert(node)).collect();
        for ([one, other], why) in troubles {
            for (node, partner) in [(one, other), (other, one)] {
                let is_bad =
                    twice.contains(&node) && !good.contains(&node) && good.contains(&partner);
                bad.extend(is_bad.then(|| (node, why.clone())));
            }
        }
        bad.sort_by_key(|(node, _)| *node);
        bad.dedup_by_key(|(node, _)| *node);
        bad
    }

    /// Why nothing could be learned, if no test was a true one.
    pub fn obstacle(&self) -> Option<&str> {
        let mut outcomes = self.results.iter().flat_map(|(_, outcomes)| outcomes);
        let why = outcomes.find_map(|outcome| match outcome {
            PairOutcome::Void(why)
            | PairOutcome::PairFailed(why)
            | PairOutcome::NodeFailed(why) => Some(&**why),
            PairOutcome::Passed(_) => None,
        });
        why.filter(|_| self.good().is_empty())
    }

    /// The pairs to test next, all at once, of `count` nodes. There are none when no more can be learned.
    pub fn next_round(&self, count: usize) -> Vec<[usize; 2]> {
        let tested: BTreeSet<[usize; 2]> = self.results.iter().map(|(pair, _)| *pair).collect();
        let is_new = |[one, other]: [usize; 2]| {
            !tested.contains(&[one, other]) && !tested.contains(&[other, one])
        };
        let (good, bad) =
            (self.good(), BTreeSet::from_iter(self.bad().into_iter().map(|(n, _)| n)));
        if count == 3 {
            // One pair's time has nothing to be compared with, so all three are tested.
            let is_open =
                |pair: &[usize; 2]| is_new(*pair) && !pair.iter().any(|n| bad.contains(n));
            return Vec::from_iter([[0, 1], [1, 2], [2, 0]].into_iter().find(is_open));
        }
        let mut open: Vec<usize> =
            (0..count).filter(|n| !good.contains(n) && !bad.contains(n)).collect();
        let (mut partners, mut round) = (Vec::from_iter(good), Vec::new());
        let has_good = !partners.is_empty();
        while let Some(node) = open.pop() {
            let pool = if has_good { &mut partners } else { &mut open };
            let found = pool.iter().rposition(|&partner| is_new([partner, node]));
            round.extend(found.map(|at| [pool.remove(at), node]));
        }
        round
    }
}

#[test]
fn a_node_fails_alone_only_if_another_does_not() {
    let failed = || PairOutcome::NodeFailed("no kernel image".into());
    let mut pairs = Pairs::default();
    pairs.record([0, 1], [failed(), failed()]);
    assert_eq!((pairs.bad().len(), pairs.obstacle()), (0, Some("no kernel image")));
    pairs.record([1, 2], [failed(), PairOutcome::Void("its partner has failed".into())]);
    assert_eq!(Vec::from_iter(pairs.bad().into_iter().map(|(node, _)| node)), [0, 1]);
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn bad_nodes_are_found_and_good_ones_never(count in 3..40usize, seeds in proptest::collection::vec(0..40usize, 0..3), is_slow: bool) {
        let seeds = seeds.into_iter().take((count - 1) / 2).map(|seed| seed % count);
        let (faulty, mut pairs) = (BTreeSet::from_iter(seeds), Pairs::default());
        for _ in 0..ROUNDS_MAX {
            for pair in pairs.next_round(count) {
                let outcome = match pair.iter().any(|node| faulty.contains(node)) {
                    true if is_slow => PairOutcome::Passed(Duration::from_secs(5)),
                    true => PairOutcome::PairFailed("timed out".into()),
                    false => PairOutcome::Passed(Duration::from_millis(100)),
                };
                pairs.record(pair, [outcome.clone(), outcome]);
            }
        }
        let found = BTreeSet::from_iter(pairs.bad().into_iter().map(|(node, _)| node));
        proptest::prop_assert!(found.is_subset(&faulty));
        // If all of the first pairs are slow, none of them looks it.
        proptest::prop_assert!(found == faulty || count / 2 <= faulty.len() && count > 3, "{found:?}");
    }
}
