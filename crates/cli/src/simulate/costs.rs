//! How long each part of a recovery takes: as given, as measured in a past run, or by default.

use std::collections::BTreeMap;
use std::time::Duration;

use remuster_core::model::record::{Action, Incident, Kind, RecoveryPhase, Report};
use remuster_core::model::time::millis;
use remuster_formats::quantity::{duration, positive_duration};
use remuster_sim::replay::Costs;
use serde::Serialize;

use crate::client::Server;
use crate::read::Source;
use remuster_launcher::{Result, say};

/// Fewer restarts than this are too few to estimate the checkpoint interval from the work that was lost.
const RESTARTS_MIN: usize = 3;

#[derive(clap::Args)]
#[command(next_help_heading = "Costs")]
pub struct Flags {
    /// Take those that are not given from the incidents of this job
    #[arg(long, value_name = "NAME")]
    from: Option<String>,
    #[command(flatten)]
    pub server: Server,
    /// How long the job trains between two checkpoints [default: 30m]
    #[arg(long, value_name = "TIME", value_parser = positive_duration)]
    checkpoint_interval: Option<Duration>,
    /// How long each of them holds training up [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    checkpoint_cost: Option<Duration>,
    /// From the job's launch to its first step [default: 5m]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    start: Option<Duration>,
    /// From a node's death until that is known [default: 15s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    detect: Option<Duration>,
    /// For the other ranks to stop or park [default: 5s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    stop: Option<Duration>,
    /// For the survivors to write a checkpoint [default: 1m]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    save: Option<Duration>,
    /// From a launch of all ranks to the first step after their checkpoint [default: 2m]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    restart: Option<Duration>,
    /// The same where survivors hand over their state [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    resume: Option<Duration>,
}

pub type Table = BTreeMap<&'static str, Cost>;

#[derive(Serialize)]
pub struct Cost {
    pub ms: u64,
    /// `given`, `measured` or `default`.
    pub source: &'static str,
}

impl Flags {
    pub fn settle(&self) -> Result<(Costs, Table)> {
        let past = self.from.as_deref().map(|name| {
            let source = Source::open(&self.server)?;
            source.report(&source.find(Some(name))?.summary.uid)
        });
        let (past, mut table) = (past.transpose()?, Table::new());
        let mut cost =
            |name, given: Option<_>, measure: fn(&Report) -> Option<u64>, seconds: u64| {
                let (ms, source) = match (given.map(millis), past.as_ref().and_then(measure)) {
                    (Some(ms), _) => (ms, "given"),
                    (_, Some(ms)) => (ms, "measured"),
                    _ => (seconds * 1000, "default"),
                };
                table.insert(name, Cost { ms, source });
                Duration::from_millis(ms)
            };
        let costs = Costs {
            checkpoint_interval: cost(
                "checkpoint_interval",
                self.checkpoint_interval,
                interval,
                1800,
            ),
            checkpoint_cost: cost("checkpoint_cost", self.checkpoint_cost, |_| None, 10),
            start: cost("start", self.start, start, 300),
            detect: cost("detect", self.detect, detect, 15),
            stop: cost("stop", self.stop, |past| phase(past, RecoveryPhase::Stop), 5),
            save: cost("save", self.save, |past| phase(past, RecoveryPhase::Save), 60),
            restart: cost("restart", self.restart, |past| relaunch(past, Action::Restart), 120),
            resume: cost("resume", self.resume, |past| relaunch(past, Action::Resume), 30),
        };
        if let Some(past) = past.filter(|past| recoveries(past).next().is_none()) {
            say(&format!("remuster: {} has no recovery of a gang to learn from", past.job.name));
        }
        Ok((costs, table))
    }
}

/// Costs are medians, since one long wait for a node would swamp a mean.
fn median(values: impl Iterator<Item = u64>) -> Option<u64> {
    let mut values: Vec<u64> = values.collect();
    values.sort_unstable();
    values.get(values.len().checked_sub(1)? / 2).copied()
}

/// The incidents whose recovery reached a training step, and was not cut short by the next fault.
fn recoveries(past: &Report) -> impl Iterator<Item = &Incident> {
    let is_whole = |own: &&Incident| own.phases_ms.contains_key(&RecoveryPhase::Start);
    past.incidents.iter().filter(|own| own.downtime_ms.is_some()).filter(is_whole)
}

fn phase(past: &Report, phase: RecoveryPhase) -> Option<u64> {
    median(recoveries(past).filter_map(|own| own.phases_ms.get(&phase).copied()))
}

/// The time to detect a lost node. A process's death is known at once, so other faults are left out.
fn detect(past: &Report) -> Option<u64> {
    let losses = recoveries(past).filter(|own| own.kind == Kind::Node);
    median(losses.map(|own| own.phases_ms.get(&RecoveryPhase::Detect).copied().unwrap_or(0)))
}

fn relaunch(past: &Report, action: Action) -> Option<u64> {
    let alike = recoveries(past).filter(|own| own.action == action);
    median(alike.map(|own| own.phases_ms.range(RecoveryPhase::Start..).map(|(_, ms)| ms).sum()))
}

fn start(past: &Report) -> Option<u64> {
    let first = past.attempt_history.first().filter(|first| first.attempt == 0)?;
    Some(millis(first.stepping_at_ms? - first.started_at_ms))
}

/// Estimates the checkpoint interval as twice the mean lost work, since on average a fault comes half-way
/// through.
fn interval(past: &Report) -> Option<u64> {
    let went_back = |own: &&Incident| own.action == Action::Restart && own.steps_lost > Some(0);
    let count = Some(recoveries(past).filter(went_back).count()).filter(|&n| n >= RESTARTS_MIN)?;
    Some(2 * past.goodput?.redone_ms / count as u64).filter(|&ms| ms > 0)
}
