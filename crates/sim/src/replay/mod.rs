//! Replays a trace of node faults through the real core, and measures how the job's time is spent.
//!
//! The core decides what to do about each fault. This module supplies the rest: which machines are up
//! (`pool`), agents that take the given time over each order (`scene`), and the work done in between
//! (`meter`).
//!
//! The core's cost for a fault grows with its gang, and a year has thousands of faults. Since the nodes that
//! a fault leaves alone are all alike, the core is shown only a few of them, and runs only for an *episode*:
//! from a change until the job is steady again. If those nodes prove too few, the episode is run again with
//! twice as many. A test shows that this gives the same result as a core that sees every node all the time.

mod changes;
mod meter;
mod pool;
mod scene;
mod study;

#[cfg(test)]
mod tests;

use std::time::Duration;

use remuster_core::Time;
use remuster_core::model::record::Strategy;

use self::changes::Change;
pub use self::changes::{draw, scatter};
use self::meter::{Activity, Meter};
pub use self::meter::{Shares, Tallies};
use self::pool::{Pool, Role};
use self::scene::{Scene, TooNarrow};
pub use self::study::{Outcome, STRATEGIES, Study};

/// When the trace begins, which leaves the gang time to form beforehand.
const ORIGIN: Time = Time(60_000);
/// The fewest nodes that the core is shown: one to fail, and one to stand for the rest.
const VIEW_MIN: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Costs {
    /// The time from the job's launch to its first step.
    pub start: Duration,
    /// The time from a node's death until the core learns of it.
    pub detect: Duration,
    /// The time that the other ranks take to stop or park.
    pub stop: Duration,
    /// The time that the survivors take to write a checkpoint.
    pub save: Duration,
    /// The time from a launch of all ranks to the first step after their checkpoint.
    pub restart: Duration,
    /// The time from a launch to the first step, when survivors hand over their state.
    pub resume: Duration,
    /// How long the job trains between two checkpoints.
    pub checkpoint_interval: Duration,
    /// How long each periodic checkpoint holds training up.
    pub checkpoint_cost: Duration,
}

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub job_nodes: u32,
    /// The fewest nodes with which `elastic-training` continues.
    pub min_nodes: u32,
    pub spares: u32,
    /// The cheapest strategy that the job may use. It is one of [`STRATEGIES`].
    pub strategy: Strategy,
    pub costs: Costs,
}

impl Plan {
    fn needed(&self) -> u32 {
        if self.strategy == Strategy::ElasticTraining { self.min_nodes } else { self.job_nodes }
    }
}

struct Replay<'a> {
    plan: &'a Plan,
    end: Time,
    pool: Pool,
    place: Place<'a>,
}

/// The state of a replay between episodes, apart from the pool.
#[derive(Clone, Copy)]
struct Place<'a> {
    ahead: &'a [Change],
    meter: Meter,
    is_training: bool,
}

fn replay(plan: &Plan, changes: &[Change], span: Duration) -> Meter {
    let mut replay = Replay::new(plan, changes, span);
    while replay.skip_calm() {
        let (before, mut view) = (replay.place, VIEW_MIN);
        replay.pool.commit();
        while replay.episode(Some(view)).is_err() {
            (replay.place, view) = (before, view * 2);
            replay.pool.roll_back();
        }
    }
    replay.finish()
}

impl<'a> Replay<'a> {
    fn new(plan: &'a Plan, changes: &'a [Change], span: Duration) -> Replay<'a> {
        let place = Place { ahead: changes, meter: Meter::new(plan, ORIGIN), is_training: false };
        Replay { plan, end: ORIGIN + span, pool: Pool::new(plan.job_nodes + plan.spares), place }
    }

    /// Skips the changes that the core would not act on. Returns whether an episode is needed next.
    fn skip_calm(&mut self) -> bool {
        let is_training = self.place.is_training;
        while self.place.meter.now() < self.end {
            let change = self.next_change();
            let is_due = change.is_some_and(|change| change.at == self.place.meter.now());
            if !is_training && !is_due && self.pool.up() >= self.plan.needed() {
                return true;
            }
            self.pass(change.map_or(self.end, |change| change.at), is_training);
            let Some(change) = change else { break };
            let is_short = self.pool.assigned() < self.plan.job_nodes;
            let is_assigned = self.pool.role(change.node) == Role::Assigned;
            if is_training && (is_assigned || is_short) {
                return true;
            }
            self.take(change);
        }
        false
    }

    /// Runs the core until the job is steady again. With no `view`, it sees every node and runs to the end.
    fn episode(&mut self, view: Option<u32>) -> Result<(), TooNarrow> {
        let Place { meter, is_training, .. } = &mut self.place;
        let mut scene = Scene::open(self.plan, &mut self.pool, meter, *is_training, view);
        while self.place.meter.now() < self.end {
            let (timer, change) = (scene.poll_timeout(), self.next_change());
            let at = timer.into_iter().chain(change.map(|change| change.at)).min();
            let at = at.map_or(self.end, |at| at.min(self.end));
            self.pass(at, scene.is_training());
            let has_launched = scene.has_launched();
            while let Some(change) = self.next_change().filter(|change| change.at == at) {
                if !change.is_repair {
                    scene.strike(at, change.node, self.pool.role(change.node))?;
                }
                let is_hit = has_launched && self.pool.role(change.node) == Role::Assigned;
                self.place.meter.tallies.faults += u32::from(is_hit);
                self.take(change);
            }
            scene.advance(&mut self.pool, &mut self.place.meter);
            if view.is_some() && scene.is_calm() {
                break;
            }
        }
        self.place.is_training = scene.is_training();
        Ok(())
    }

    fn next_change(&self) -> Option<Change> {
        self.place.ahead.first().copied().filter(|change| change.at < self.end)
    }

    fn take(&mut self, change: Change) {
        self.place.ahead = &self.place.ahead[1..];
        match change.is_repair {
            true => self.pool.park(change.node),
            false => self.pool.set(change.node, Role::Down),
        }
    }

    fn pass(&mut self, until: Time, is_training: bool) {
        let activity = match is_training {
            true => Activity::Training { nodes: self.pool.assigned() },
            false if self.pool.up() < self.plan.needed() => Activity::Waiting,
            false => Activity::Down,
        };
        self.place.meter.pass(until, activity);
    }

    fn finish(mut self) -> Meter {
        match self.pool.up() >= self.plan.needed() {
            true => self.place.meter.keep_unsaved(),
            false => self.place.meter.lose_unsaved(),
        }
        self.place.meter
    }
}
