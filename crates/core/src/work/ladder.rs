//! The order in which strategies are tried.

use crate::model::record::Strategy;

/// What is known when a strategy is chosen.
pub struct Ladder<'a> {
    pub configured: &'a [Strategy],
    pub offered: &'a [Strategy],
    /// Those that have failed since the fault.
    pub tried: &'a [Strategy],
}

impl Ladder<'_> {
    pub fn allow(&self, strategy: Strategy) -> bool {
        // These all end in the same copy from a peer, which is what would fail again.
        let copies = |strategy: Strategy| strategy.is_live() && strategy != Strategy::Retry;
        let ruled_out =
            |&failed: &Strategy| strategy <= failed || (copies(strategy) && copies(failed));
        self.configured.contains(&strategy)
            && self.offered.contains(&strategy)
            && !self.tried.iter().any(ruled_out)
    }

    /// The cheapest that is allowed and `fit`, with what makes it so. `None` leaves only `exit`.
    pub fn choose<T>(&self, fit: impl Fn(Strategy) -> Option<T>) -> Option<(Strategy, T)> {
        let allowed = Strategy::ALL.into_iter().filter(|&strategy| self.allow(strategy));
        allowed.filter_map(|strategy| Some((strategy, fit(strategy)?))).next()
    }
}
