//! The order in which strategies are tried, which is called the ladder.

use crate::model::record::Strategy;

/// What is known when a strategy is chosen.
pub struct Ladder<'a> {
    pub configured: &'a [Strategy],
    pub offered: &'a [Strategy],
    /// The strategies that have failed since the fault.
    pub tried: &'a [Strategy],
}

impl Ladder<'_> {
    pub fn allow(&self, strategy: Strategy) -> bool {
        // These strategies all copy the state from a peer, so if one has failed, the others would too.
        let copies = |strategy: Strategy| strategy.is_live() && strategy != Strategy::Retry;
        let ruled_out =
            |&failed: &Strategy| strategy <= failed || (copies(strategy) && copies(failed));
        self.configured.contains(&strategy)
            && self.offered.contains(&strategy)
            && !self.tried.iter().any(ruled_out)
    }

    /// Returns the cheapest strategy that is allowed and fits, with what `fit` gave for it. If there is none,
    /// only `exit` is left.
    pub fn choose<T>(&self, fit: impl Fn(Strategy) -> Option<T>) -> Option<(Strategy, T)> {
        let allowed = Strategy::ALL.into_iter().filter(|&strategy| self.allow(strategy));
        allowed.filter_map(|strategy| Some((strategy, fit(strategy)?))).next()
    }
}
