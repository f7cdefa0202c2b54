//! The order in which strategies are tried.

use crate::diagnosis::Finding;
use crate::record::{Class, Kind, Strategy};

/// How PyTorch and Python say that an allocation failed, which fragmentation alone can cause.
const MEMORY_ERRORS: [&str; 3] = ["out of memory", "can't allocate memory", "MemoryError"];

/// What is known when a strategy is chosen.
pub struct Options<'a> {
    pub configured: &'a [Strategy],
    pub offered: &'a [Strategy],
    /// Those that have failed since the fault.
    pub tried: &'a [Strategy],
}

impl Options<'_> {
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

/// Whether the same processes might get through the step at a second try.
pub(super) fn may_pass(finding: &Finding) -> bool {
    match (finding.kind, finding.class) {
        (Kind::Exit, Class::Transient) => true,
        (Kind::Exit, Class::User) => MEMORY_ERRORS.iter().any(|t| finding.evidence.contains(t)),
        (Kind::Hang, _) => finding.rank.is_none(),
        _ => false,
    }
}
