//! Finds the ranks that are steadily slower than their peers.
//!
//! In a synchronous job every rank's step takes as long as the slowest one's, so what is compared
//! is each rank's own share of it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::model::node::RankStatus;

const WINDOW_STEPS_MIN: u64 = 10;
/// One slow window is a checkpoint or an evaluation.
const WINDOWS: u32 = 3;
const SLOWER_PERCENT: u32 = 150;
/// Smaller differences than this are noise from the OS scheduler.
const SLOWER_BY_MIN: Duration = Duration::from_millis(20);

#[derive(Debug, PartialEq)]
pub struct Straggler {
    pub rank: u32,
    /// The rank's own time for each step, without its waits for peers.
    pub own: Duration,
    pub typical: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct Stragglers {
    /// Each rank's steps and own time when the window opened.
    window_start: BTreeMap<u32, (u64, Duration)>,
    slow_windows: BTreeMap<u32, u32>,
    named: BTreeSet<u32>,
}

impl Stragglers {
    /// Starts measuring afresh. With `keep_named`, known stragglers are not reported again, since a rank that
    /// is still slow on another node is slow because of its own work.
    pub fn restart(&mut self, keep_named: bool) {
        let named = if keep_named { std::mem::take(&mut self.named) } else { BTreeSet::new() };
        *self = Stragglers { named, ..Stragglers::default() };
    }

    /// Closes the window if every rank has made enough steps, and returns the stragglers not reported before.
    pub fn observe(&mut self, ranks: &[&RankStatus]) -> Vec<Straggler> {
        let pace = |rank: &&RankStatus| {
            let (steps, own) = self.window_start.get(&rank.rank).copied().unwrap_or_default();
            let steps = rank
                .progress
                .steps
                .checked_sub(steps)
                .filter(|&steps| steps >= WINDOW_STEPS_MIN)?;
            Some(rank.progress.own_time.saturating_sub(own).div_f64(steps as f64))
        };
        let Some(paces) =
            ranks.iter().map(pace).collect::<Option<Vec<_>>>().filter(|paces| paces.len() > 1)
        else {
            return Vec::new();
        };
        self.window_start = ranks
            .iter()
            .map(|rank| (rank.rank, (rank.progress.steps, rank.progress.own_time)))
            .collect();
        let mut sorted = paces.clone();
        sorted.sort_unstable();
        let typical = sorted[(sorted.len() - 1) / 2];

        let mut found = Vec::new();
        for (rank, own) in ranks.iter().map(|rank| rank.rank).zip(paces) {
            let slow = !typical.is_zero()
                && own >= typical * SLOWER_PERCENT / 100
                && own >= typical + SLOWER_BY_MIN;
            let windows = self.slow_windows.entry(rank).or_default();
            *windows = if slow { *windows + 1 } else { 0 };
            if *windows >= WINDOWS && self.named.insert(rank) {
                found.push(Straggler { rank, own, typical });
            }
        }
        found
    }
}

stored! {
    struct Stragglers {
        "named" => named: BTreeSet<u32>,
    } except { window_start, slow_windows }
}

#[test]
fn only_a_steadily_slow_rank_is_named_and_only_once() {
    let named = |own_ms: &dyn Fn(u32, u64) -> u64| {
        let (mut stragglers, mut ranks) =
            (Stragglers::default(), [0, 1, 2].map(crate::fixtures::rank));
        let mut named = Vec::new();
        for window in 0..9 {
            for rank in &mut ranks {
                rank.progress.steps += 10;
                rank.progress.own_time += Duration::from_millis(10 * own_ms(rank.rank, window));
            }
            named.extend(
                stragglers.observe(&ranks.each_ref()).iter().map(|straggler| straggler.rank),
            );
        }
        named
    };
    assert_eq!(named(&|rank, _| if rank == 1 { 160 } else { 100 }), [1]);
    assert!(named(&|rank, _| if rank == 1 { 140 } else { 100 }).is_empty(), "a little slower");
    assert!(named(&|rank, _| if rank == 1 { 9 } else { 1 }).is_empty(), "by too little to matter");
    assert!(
        named(&|rank, window| if rank == 0 && window % 3 > 0 { 900 } else { 100 }).is_empty(),
        "now and then"
    );
}
