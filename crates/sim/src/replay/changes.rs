//! When each machine goes down and comes back.

use std::time::Duration;

use fastrand::Rng;
use remuster_core::Time;
use remuster_core::model::trace::{Fault, Trace};

use super::ORIGIN;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Change {
    pub at: Time,
    pub node: u32,
    pub is_repair: bool,
}

/// The trace's changes in order of time. Overlapping faults are joined, so each node goes down and up by
/// turns.
pub(super) fn of(trace: &Trace) -> Vec<Change> {
    let mut faults = trace.faults.clone();
    faults.sort_by_key(|fault| (fault.node, fault.at));
    faults.dedup_by(|later, first| {
        let overlaps = later.node == first.node && first.repaired_at.is_none_or(|at| later.at < at);
        if overlaps {
            first.repaired_at = first.repaired_at.zip(later.repaired_at).map(|(a, b)| a.max(b));
        }
        overlaps
    });
    let both = |Fault { node, at, repaired_at }| {
        let change = |at, is_repair| Change { at: ORIGIN + at, node, is_repair };
        [Some(change(at, false)), repaired_at.map(|at| change(at, true))]
    };
    let mut changes: Vec<Change> = faults.into_iter().flat_map(both).flatten().collect();
    changes.sort_by_key(|change| change.at);
    changes
}

/// The most nodes that are down at once.
pub(super) fn peak(changes: &[Change]) -> u32 {
    let downs = changes.iter().scan(0, |down, change| {
        *down = if change.is_repair { *down - 1 } else { *down + 1 };
        Some(*down)
    });
    downs.max().unwrap_or(0)
}

/// Places a trace's nodes at random in a cluster of `nodes`, whose other nodes never fail. A job holds the
/// cluster's first nodes, which would otherwise be the first to fail in the trace.
pub fn scatter(mut trace: Trace, nodes: u32, seed: u64) -> Trace {
    let mut places: Vec<u32> = (0..nodes.max(trace.nodes)).collect();
    Rng::with_seed(seed).shuffle(&mut places);
    trace.faults.iter_mut().for_each(|fault| fault.node = places[fault.node as usize]);
    Trace { nodes: places.len() as u32, ..trace }
}

/// Draws a trace in which each node works and is repaired by turns, for exponential times with these means.
pub fn draw(nodes: u32, span: Duration, (works, repair): (Duration, Duration), seed: u64) -> Trace {
    let (mut seeds, mut faults) = (Rng::with_seed(seed), Vec::new());
    for node in 0..nodes {
        let mut rng = seeds.fork();
        let mut after = |from: Duration, mean: Duration| {
            let length = Duration::try_from_secs_f64(-mean.as_secs_f64() * (1.0 - rng.f64()).ln());
            Some(from.saturating_add(length.ok()?)).filter(|&at| at < span)
        };
        let mut up_since = Some(Duration::ZERO);
        while let Some(at) = up_since.and_then(|since| after(since, works)) {
            up_since = after(at, repair);
            faults.push(Fault { node, at, repaired_at: up_since });
        }
    }
    Trace { nodes, span, faults }
}
