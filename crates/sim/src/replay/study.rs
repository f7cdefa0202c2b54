//! Compares strategies and counts of spares on one trace.

use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use remuster_core::model::record::Strategy;
use remuster_core::model::trace::Trace;
use serde::Serialize;

use super::changes::{self, Change};
use super::{Costs, Plan, Shares, Tallies, replay};

/// The strategies that can handle the loss of a node, the one that asks least of a script first.
pub const STRATEGIES: [Strategy; 4] =
    [Strategy::Exit, Strategy::Dump, Strategy::Recover, Strategy::ElasticTraining];

/// A gain of less than this is not worth more spares, or a more demanding strategy.
const NEGLIGIBLE: f64 = 0.001;

pub struct Study {
    /// The trace's changes. The job holds the first nodes of the trace.
    changes: Vec<Change>,
    nodes: u32,
    span: Duration,
    job_nodes: u32,
    min_nodes: u32,
    costs: Costs,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Outcome {
    pub strategy: Strategy,
    pub spares: u32,
    #[serde(flatten)]
    pub shares: Shares,
    /// The goodput of all the nodes that the job holds, with its spares.
    pub efficiency: f64,
    #[serde(flatten)]
    pub tallies: Tallies,
}

impl Study {
    pub fn new(trace: &Trace, job_nodes: u32, min_nodes: u32, costs: Costs) -> Study {
        let mut changes = changes::of(trace);
        changes.retain(|change| change.at < super::ORIGIN + trace.span);
        Study { changes, nodes: trace.nodes, span: trace.span, job_nodes, min_nodes, costs }
    }

    /// The most nodes of the cluster that are down at once.
    pub fn peak(&self) -> u32 {
        changes::peak(&self.changes)
    }

    /// Counts of spares, from none up to as many as the cluster has or as could be of use.
    pub fn spares_worth_trying(&self) -> Vec<u32> {
        let most = self.peak().min(self.nodes - self.job_nodes);
        let mut counts = [0, 1, 2, 4, 6, 8].map(|eighths| (most * eighths).div_ceil(8)).to_vec();
        counts.dedup();
        counts
    }

    /// The mean time between faults of the job's nodes.
    pub fn fault_interval(&self) -> Option<Duration> {
        let faults = self.changes.iter().filter(|change| !change.is_repair).count();
        let share = f64::from(self.job_nodes) / f64::from(self.nodes);
        (faults > 0).then(|| self.span.div_f64(faults as f64 * share))
    }

    /// Young's first-order optimum for the checkpoint interval of a job that rolls back after each fault.
    pub fn young_interval(&self) -> Option<Duration> {
        let (cost, mean) = (self.costs.checkpoint_cost, self.fault_interval()?);
        let seconds = (2.0 * cost.as_secs_f64() * mean.as_secs_f64()).sqrt();
        Some(Duration::from_secs_f64(seconds)).filter(|interval| !interval.is_zero())
    }

    /// Returns one outcome for each strategy with each count of spares, in that order.
    pub fn compare(&self, strategies: &[Strategy], spares: &[u32]) -> Vec<Outcome> {
        let next = AtomicUsize::new(0);
        let take = || {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let strategy = *strategies.get(index.checked_div(spares.len())?)?;
            Some((index, self.run(strategy, spares[index % spares.len()])))
        };
        let threads = thread::available_parallelism().map_or(1, NonZero::get);
        let mut outcomes: Vec<(usize, Outcome)> = thread::scope(|scope| {
            let spawn = |_| scope.spawn(|| std::iter::from_fn(take).collect::<Vec<_>>());
            let workers: Vec<_> =
                (0..threads.min(strategies.len() * spares.len())).map(spawn).collect();
            let joined = workers.into_iter().map(|worker| worker.join());
            joined
                .flat_map(|own| own.unwrap_or_else(|why| std::panic::resume_unwind(why)))
                .collect()
        });
        outcomes.sort_by_key(|&(index, _)| index);
        outcomes.into_iter().map(|(_, outcome)| outcome).collect()
    }

    pub(super) fn prepare(&self, strategy: Strategy, spares: u32) -> (Plan, Vec<Change>) {
        let Study { job_nodes, min_nodes, costs, .. } = *self;
        let held = self.changes.iter().filter(|change| change.node < job_nodes + spares);
        (Plan { job_nodes, min_nodes, spares, strategy, costs }, held.copied().collect())
    }

    pub fn run(&self, strategy: Strategy, spares: u32) -> Outcome {
        let (plan, changes) = self.prepare(strategy, spares);
        let meter = replay(&plan, &changes, self.span);
        let (shares, used) = (meter.shares(), f64::from(self.job_nodes));
        let efficiency = (shares.goodput * used / (used + f64::from(spares)) * 1e6).round() / 1e6;
        Outcome { strategy, spares, shares, efficiency, tallies: meter.tallies }
    }
}

impl Outcome {
    /// Among the outcomes that are about the best by `measure`, returns the one with the fewest spares, and
    /// then the one that asks least of the script.
    pub fn best(outcomes: &[Outcome], measure: fn(&Outcome) -> f64) -> Option<&Outcome> {
        let top = outcomes.iter().map(measure).fold(0.0, f64::max);
        let good = outcomes.iter().filter(|outcome| measure(outcome) >= top - NEGLIGIBLE);
        good.min_by_key(|own| (own.spares, STRATEGIES.iter().position(|&s| s == own.strategy)))
    }
}
