//! A forecast for a terminal.

use remuster_core::model::time::Span;
use remuster_sim::replay::Outcome;

use super::{Args, Forecast};
use crate::display::describe::{counted, span, table};

const BAR_CELLS: usize = 20;

pub fn assumptions(args: &Args, min_nodes: u32) -> Vec<String> {
    let faults = match args.trace {
        Some(_) => {
            "Each fault of the trace kills its node until its repair, even a planned one.".into()
        }
        None if args.history.is_some() => format!(
            "The faults are this home's, but for scripts' own errors and planned stops. A node or device that \
             failed is out until its release, or else for {} or until its next fault.",
            Span(args.repair)
        ),
        None => format!(
            "Nodes fail independently, {} times in a year of work, and a repair takes {} on average.",
            args.rate,
            Span(args.repair)
        ),
    };
    let rest = [
        "Only nodes fail: the script, the network and the controller never do.",
        "The job keeps its nodes and spares. A repaired one comes back healthy; no other takes its place.",
        "The job never gives up, and each part of a recovery always takes the time above.",
        "All but exit need the training API, with the whole state on each node.",
        &format!(
            "With elastic-training the job shrinks as far as {min_nodes} nodes, and slows in proportion."
        ),
    ];
    [faults].into_iter().chain(rest.map(str::to_owned)).collect()
}

pub fn percent(share: f64) -> String {
    format!("{:.2}%", share * 100.0)
}

pub fn choice(outcome: &Outcome) -> String {
    format!("{} with {}", outcome.strategy, counted(outcome.spares, "spare"))
}

pub fn heading(forecast: &Forecast) -> String {
    let Forecast { faults, nodes, job_nodes, duration_ms, seed, .. } = *forecast;
    let (faults, nodes) = (counted(faults as u64, "fault"), counted(nodes, "node"));
    format!("{faults} on {nodes} in {}; a job of {job_nodes}; seed {seed}", span(duration_ms))
}

/// Draws a share from 0 to 1 as a bar, in eighths of a cell.
fn bar(share: f64) -> String {
    let eighths = (share * (BAR_CELLS * 8) as f64) as usize;
    "█".repeat(eighths / 8) + ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8]
}

fn row(outcome: &Outcome) -> [String; 9] {
    let loss = |share: f64| if share > 0.0 { format!("{:>6}", percent(share)) } else { "-".into() };
    let shares = outcome.shares;
    [
        outcome.strategy.to_string(),
        outcome.spares.to_string(),
        format!("{:>7}", percent(shares.goodput)),
        format!("{:BAR_CELLS$}", bar(shares.goodput)),
        loss(shares.checkpoints),
        loss(shares.redone),
        loss(shares.down),
        loss(shares.waiting),
        loss(shares.shrunk),
    ]
}

pub fn render(forecast: &Forecast) -> Vec<String> {
    let mut lines = vec![heading(forecast)];
    lines.extend(forecast.fault_interval_ms.map(|ms| {
        let down = forecast.down_max;
        format!(
            "The job's nodes fail every {} on average; up to {down} are down at once.",
            span(ms)
        )
    }));
    let headings =
        ["STRATEGY", "SPARES", "GOODPUT", "", "SAVING", "REDONE", "DOWN", "WAITING", "SHRUNK"];
    let rows = [headings.map(String::from)].into_iter().chain(forecast.results.iter().map(row));
    lines.push(String::new());
    lines.extend(table(&rows.collect::<Vec<_>>()));
    lines.push(String::new());
    lines.extend(verdicts(forecast));
    lines.push("\nCosts:".into());
    let costs = forecast.costs.iter().map(|(name, cost)| {
        [format!("  --{}", name.replace('_', "-")), span(cost.ms).to_string(), cost.source.into()]
    });
    lines.extend(table(&costs.collect::<Vec<_>>()));
    lines.push("\nAssumptions:".into());
    lines.extend(forecast.assumptions.iter().map(|line| format!("  - {line}")));
    lines
}

fn verdicts(forecast: &Forecast) -> Vec<String> {
    let line = |label: &str, own: &Outcome| {
        let (goodput, efficiency) = (percent(own.shares.goodput), percent(own.efficiency));
        let held = if own.spares > 0 {
            format!(", or {efficiency} with the spares' time")
        } else {
            "".into()
        };
        format!("{label:11} {}: {goodput} goodput{held}", choice(own))
    };
    let Forecast { best, thriftiest, results, .. } = forecast;
    let mut lines: Vec<String> = best.iter().map(|best| line("Best:", best)).collect();
    lines.extend(thriftiest.filter(|_| thriftiest != best).map(|own| line("Thriftiest:", &own)));
    let goes_back = results.iter().any(|own| own.shares.redone > 0.0);
    lines.extend(
        forecast.young_interval_ms.filter(|_| goes_back).map(|ms| {
            format!("With exit, Young's formula suggests a checkpoint every {}.", span(ms))
        }),
    );
    lines
}
