//! A set of replica indexes that stays small when they are added roughly in order.

use std::collections::BTreeMap;
use std::ops::Range;

/// Holds runs of consecutive indexes, as the `completedIndexes` of a Kubernetes Job does.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct IndexSet {
    /// The end of each run, by its start. No two runs touch.
    runs: BTreeMap<u32, u32>,
}

impl IndexSet {
    fn run_of(&self, index: u32) -> Option<Range<u32>> {
        let (&start, &end) = self.runs.range(..=index).next_back()?;
        (index < end).then_some(start..end)
    }

    pub fn contains(&self, index: u32) -> bool {
        self.run_of(index).is_some()
    }

    pub fn len(&self) -> u32 {
        self.runs.iter().map(|(start, end)| end - start).sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.runs.iter().flat_map(|(&start, &end)| start..end)
    }

    /// The indexes of `range` that are not in the set. This steps over each run at once.
    pub fn missing(&self, range: Range<u32>) -> impl Iterator<Item = u32> {
        let next_from = move |index: u32| {
            Some(self.run_of(index).map_or(index, |run| run.end)).filter(|next| *next < range.end)
        };
        std::iter::successors(next_from(range.start), move |index| next_from(index + 1))
    }

    pub fn insert(&mut self, index: u32) {
        if !self.contains(index) {
            let before = index.checked_sub(1).and_then(|previous| self.run_of(previous));
            let end = self.runs.remove(&(index + 1)).unwrap_or(index + 1);
            self.runs.insert(before.map_or(index, |run| run.start), end);
        }
    }

    /// Returns whether the index was in the set.
    pub fn remove(&mut self, index: u32) -> bool {
        let Some(run) = self.run_of(index) else { return false };
        self.runs.remove(&run.start);
        let parts = [(run.start, index), (index + 1, run.end)];
        self.runs.extend(parts.into_iter().filter(|(start, end)| start < end));
        true
    }
}

stored! {
    struct IndexSet {
        "runs" => runs: BTreeMap<u32, u32>,
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn it_behaves_as_a_set_and_has_the_fewest_runs(
            changes in prop::collection::vec((0..4u8, 0..20u32), 0..80)
        ) {
            let (mut set, mut model) = (IndexSet::default(), BTreeSet::new());
            for (kind, index) in changes {
                if kind == 0 {
                    prop_assert_eq!(set.remove(index), model.remove(&index));
                } else {
                    set.insert(index);
                    model.insert(index);
                }
            }
            prop_assert!(set.iter().eq(model.iter().copied()));
            prop_assert!(set.missing(3..17).eq((3..17).filter(|index| !model.contains(index))));
            prop_assert_eq!(set.len() as usize, model.len());
            let ends = model.iter().filter(|&index| !model.contains(&(index + 1)));
            prop_assert_eq!(set.runs.len(), ends.count());
        }
    }
}
