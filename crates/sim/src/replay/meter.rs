//! Accounts for how a job's time is spent.

use remuster_core::Time;
use remuster_core::model::time::millis;
use serde::Serialize;

use super::Plan;

#[derive(Clone, Copy)]
pub(super) enum Activity {
    Training {
        nodes: u32,
    },
    Down,
    /// Too few nodes are up.
    Waiting,
}

/// Parts of the wall time, which add up to 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Shares {
    pub goodput: f64,
    pub checkpoints: f64,
    pub redone: f64,
    pub down: f64,
    pub waiting: f64,
    /// What the nodes that a shrunk job lacked would have done.
    pub shrunk: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Tallies {
    /// The faults that hit a node with ranks.
    pub faults: u32,
    /// Launches of all ranks, after the first.
    pub restarts: u32,
    /// Launches in which the surviving ranks stayed alive.
    pub resumes: u32,
    pub dumps: u32,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Meter {
    now: Time,
    job_nodes: u32,
    interval_ms: u64,
    /// The length of one checkpoint interval plus the checkpoint that ends it.
    cycle_ms: u64,
    /// How much of the current cycle has passed.
    along_ms: u64,
    /// The work since the last checkpoint. This and `spent` are in milliseconds of the whole job.
    unsaved: f64,
    spent: Shares,
    pub has_begun: bool,
    pub tallies: Tallies,
}

impl Meter {
    pub fn new(plan: &Plan, now: Time) -> Meter {
        let interval_ms = millis(plan.costs.checkpoint_interval).max(1);
        Meter {
            now,
            job_nodes: plan.job_nodes,
            interval_ms,
            cycle_ms: interval_ms + millis(plan.costs.checkpoint_cost),
            along_ms: 0,
            unsaved: 0.0,
            spent: Shares::default(),
            has_begun: false,
            tallies: Tallies::default(),
        }
    }

    pub fn now(&self) -> Time {
        self.now
    }

    pub fn pass(&mut self, until: Time, activity: Activity) {
        let ms = millis(until - self.now);
        self.now = until;
        match activity {
            _ if ms == 0 => return,
            Activity::Training { nodes } => return self.train(ms, nodes),
            Activity::Down => self.spent.down += ms as f64,
            Activity::Waiting => self.spent.waiting += ms as f64,
        }
        // A checkpoint that was cut short has to be begun again.
        self.along_ms = self.along_ms.min(self.interval_ms);
    }

    fn train(&mut self, ms: u64, nodes: u32) {
        let speed = f64::from(nodes) / f64::from(self.job_nodes);
        let (cycles, rest) =
            ((self.along_ms + ms) / self.cycle_ms, (self.along_ms + ms) % self.cycle_ms);
        let last = rest.min(self.interval_ms);
        let worked = cycles * self.interval_ms + last - self.along_ms.min(self.interval_ms);
        self.spent.checkpoints += (ms - worked) as f64;
        self.spent.shrunk += worked as f64 * (1.0 - speed);
        self.unsaved += worked as f64 * speed;
        if cycles > 0 {
            let since = last as f64 * speed;
            self.spent.goodput += std::mem::replace(&mut self.unsaved, since) - since;
        }
        self.along_ms = rest;
    }

    pub fn keep_unsaved(&mut self) {
        self.spent.goodput += std::mem::take(&mut self.unsaved);
        self.along_ms = 0;
    }

    pub fn lose_unsaved(&mut self) {
        self.spent.redone += std::mem::take(&mut self.unsaved);
        self.along_ms = 0;
    }

    pub fn shares(&self) -> Shares {
        let Shares { goodput, checkpoints, redone, down, waiting, shrunk } = self.spent;
        let parts = [goodput, checkpoints, redone, down, waiting, shrunk];
        let wall = parts.iter().sum::<f64>().max(1.0);
        // Six decimal places exceed the model's accuracy, and hide differences from the order of additions.
        let [goodput, checkpoints, redone, down, waiting, shrunk] =
            parts.map(|part| (part / wall * 1e6).round() / 1e6);
        Shares { goodput, checkpoints, redone, down, waiting, shrunk }
    }
}
