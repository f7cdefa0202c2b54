//! `remuster simulate`

mod costs;
mod plot;
mod show;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use remuster_controller::server::api::TraceOptions;
use remuster_core::model::record::Strategy;
use remuster_core::model::time::{Span, millis};
use remuster_core::model::trace::{FAULTS_MAX, NODES_MAX, Trace};
use remuster_core::wording::counted;
use remuster_formats::quantity::{duration, positive_duration};
use remuster_sim::replay::{self, Outcome, STRATEGIES, Study};
use serde::Serialize;

use crate::client::with_query;
use crate::display::{print_json, print_lines};
use crate::read::Source;
use remuster_launcher::{Error, Result, say};

const YEAR: Duration = Duration::from_secs(365 * 86_400);
const HISTORY_TELLING: Duration = Duration::from_secs(86_400);
const NODES_DEFAULT: u32 = 400;
const SPARE_COUNTS_MAX: usize = 32;

#[derive(clap::Args)]
pub struct Args {
    /// Replay the faults in this JSON or CSV file; - is standard input
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Replay the faults that this home, or the server, has recorded: all, or those of the last PERIOD, such as 30d
    #[arg(long, value_name = "PERIOD", num_args = 0..=1, value_parser = crate::remove::age, conflicts_with_all = ["trace", "rate"])]
    history: Option<Option<Duration>>,
    /// With no trace, draw this many faults for each year that a node works
    #[arg(long, value_name = "FAULTS", default_value = "1.5", value_parser = rate, conflicts_with = "trace")]
    rate: f64,
    /// The mean time to repair a node, where no trace tells
    #[arg(long, value_name = "TIME", default_value = "5d", value_parser = duration)]
    repair: Duration,
    /// How long the job runs [default: as long as the trace, or 365d]
    #[arg(long, value_name = "TIME", value_parser = positive_duration)]
    duration: Option<Duration>,
    /// The cluster's nodes, with those that never fail [default: those of the trace, or 400, or as many as the job needs]
    #[arg(long, value_name = "N", value_parser = count(1))]
    nodes: Option<u32>,
    /// The nodes that the job trains on [default: 90% of the cluster]
    #[arg(long, value_name = "N", value_parser = count(1))]
    job_nodes: Option<u32>,
    /// The fewest that elastic-training goes on with [default: half of the job's]
    #[arg(long, value_name = "N", value_parser = count(1))]
    min_nodes: Option<u32>,
    /// The counts of spares to compare [default: up to six, from 0 to all that could help]
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = count(0))]
    spares: Vec<u32>,
    /// The strategies to compare [default: all]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = strategy())]
    strategies: Vec<Strategy>,
    /// Decides which nodes the job gets, and the faults that are drawn
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// Also draw goodput against spares in this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    costs: costs::Flags,
}

fn count(least: i64) -> impl TypedValueParser<Value = u32> {
    clap::value_parser!(u32).range(least..=i64::from(NODES_MAX))
}

fn strategy() -> impl TypedValueParser<Value = Strategy> {
    let names = PossibleValuesParser::new(STRATEGIES.map(Strategy::name));
    names.try_map(|name| Strategy::named(&name).ok_or("it is no strategy"))
}

fn rate(text: &str) -> std::result::Result<f64, &'static str> {
    let rate = text.parse().ok().filter(|rate| (0.0..=1e7).contains(rate));
    rate.ok_or("write a number of faults a year, such as 1.5")
}

/// What `--json` prints. Fields may be added, but never renamed or removed.
#[derive(Serialize)]
struct Forecast {
    nodes: u32,
    job_nodes: u32,
    min_nodes: u32,
    duration_ms: u64,
    seed: u64,
    faults: usize,
    /// The most nodes that are down at once.
    down_max: u32,
    /// The mean time between faults of the job's nodes.
    fault_interval_ms: Option<u64>,
    young_interval_ms: Option<u64>,
    costs: costs::Table,
    assumptions: Vec<String>,
    results: Vec<Outcome>,
    /// `best` has the highest goodput, and `thriftiest` the highest efficiency.
    best: Option<Outcome>,
    thriftiest: Option<Outcome>,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let (costs, table) = args.costs.settle()?;
    let trace = args.faults()?;
    let job_nodes = args.job_nodes.unwrap_or(args.default_job_nodes(trace.nodes));
    let min_nodes = args.min_nodes.unwrap_or(job_nodes.div_ceil(2));
    args.check_sizes(trace.nodes, job_nodes, min_nodes)?;
    let study = Study::new(&trace, job_nodes, min_nodes, costs);
    let mut spares = args.spares.clone();
    spares.extend(spares.is_empty().then(|| study.spares_worth_trying()).into_iter().flatten());
    spares.sort_unstable();
    spares.dedup();
    let is_wanted = |own: &Strategy| args.strategies.is_empty() || args.strategies.contains(own);
    let strategies: Vec<_> = STRATEGIES.into_iter().filter(is_wanted).collect();
    let results = study.compare(&strategies, &spares);
    let forecast = Forecast {
        nodes: trace.nodes,
        job_nodes,
        min_nodes,
        duration_ms: millis(trace.span),
        seed: args.seed,
        faults: trace.faults.iter().filter(|fault| fault.at < trace.span).count(),
        down_max: study.peak(),
        fault_interval_ms: study.fault_interval().map(millis),
        young_interval_ms: study.young_interval().map(millis),
        costs: table,
        assumptions: show::assumptions(args, min_nodes),
        best: Outcome::best(&results, |own| own.shares.goodput).copied(),
        thriftiest: Outcome::best(&results, |own| own.efficiency).copied(),
        results,
    };
    if args.json {
        print_json(&forecast)?
    } else {
        print_lines(&show::render(&forecast))?
    }
    if let Some(file) = &args.plot {
        std::fs::write(file, plot::svg(&forecast)).map_err(|error| {
            Error::input(format!("cannot write {}: {error}", file.display()), "name another file")
        })?;
    }
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn spares_max(&self) -> u32 {
        self.spares.iter().copied().max().unwrap_or(0)
    }

    fn default_job_nodes(&self, nodes: u32) -> u32 {
        nodes.saturating_sub((nodes / 10).max(self.spares_max())).max(1)
    }

    fn faults(&self) -> Result<Trace> {
        let needed = self.job_nodes.map(|job_nodes| match self.spares.is_empty() {
            true => job_nodes + job_nodes.div_ceil(9),
            false => job_nodes + self.spares_max(),
        });
        let mut trace = match (&self.trace, self.history) {
            (Some(path), _) => remuster_formats::trace::read(path, self.repair)?,
            (None, Some(period)) => self.recorded(period)?,
            (None, None) => {
                return self.draw(self.nodes.or(needed).unwrap_or(NODES_DEFAULT).min(NODES_MAX));
            }
        };
        let (listed, nodes) = (trace.nodes, self.nodes.unwrap_or(trace.nodes));
        if nodes < listed {
            let cause = format!("--nodes is {nodes}, but the trace has {listed}");
            return Err(Error::input(cause, "give the size of the cluster that it was taken on"));
        } else if self.nodes.is_none() {
            say(&format!(
                "remuster: taking the trace's {listed} nodes for the whole cluster; \
                 if others never failed, give --nodes"
            ));
        }
        trace.span = self.duration.unwrap_or(trace.span);
        if trace.span.is_zero() {
            return Err(Error::input("the trace lasts no time", "give --duration"));
        }
        Ok(replay::scatter(trace, nodes, self.seed))
    }

    fn recorded(&self, period: Option<Duration>) -> Result<Trace> {
        let now = remuster_controller::wall_clock();
        let since_ms = period.map(|period| now - period).unwrap_or_default();
        let (trace, path) = match Source::open(&self.costs.server)? {
            Source::Server(client) => {
                let options = TraceOptions { since_ms, repair_ms: millis(self.repair) };
                (client.get(&with_query("/v1/trace", &options))?, "the server".into())
            }
            Source::Home(home, database) => {
                let trace = database.map(|own| own.trace(since_ms, now, self.repair)).transpose();
                let trace: Option<Trace> = trace.map_err(|error| Error::home(&home, error))?;
                (trace.unwrap_or_default(), home.path().display().to_string())
            }
        };
        if !trace.faults.is_empty() && trace.span < HISTORY_TELLING {
            say(&format!(
                "remuster: WARNING: the history covers only {}, which says little about how often nodes fail",
                Span(trace.span)
            ));
        }
        match (trace.faults.len(), trace.nodes) {
            (0, _) => Err(Error::input(
                format!("{path} has no fault of a node or a process in that time"),
                "give a longer period, or leave --history out to have faults drawn",
            )),
            (..=FAULTS_MAX, ..=NODES_MAX) => Ok(trace),
            (faults, nodes) => Err(Error::input(
                format!(
                    "{path} has {faults} faults on {nodes} nodes, and the limits are {FAULTS_MAX} and {NODES_MAX}"
                ),
                "give a shorter period, as in --history 30d",
            )),
        }
    }

    fn draw(&self, nodes: u32) -> Result<Trace> {
        let span = self.duration.unwrap_or(YEAR);
        let works = Duration::try_from_secs_f64(YEAR.as_secs_f64() / self.rate);
        let works = works.unwrap_or(Duration::MAX);
        let expected = f64::from(nodes) * span.div_duration_f64(works.saturating_add(self.repair));
        if expected > FAULTS_MAX as f64 {
            let cause =
                format!("that is about {expected:.0} faults, and the limit is {FAULTS_MAX}");
            return Err(Error::input(cause, "lower --duration, --nodes or --rate"));
        }
        Ok(replay::draw(nodes, span, (works, self.repair), self.seed))
    }

    fn check_sizes(&self, nodes: u32, job_nodes: u32, min_nodes: u32) -> Result<()> {
        let spares = self.spares_max();
        let (cause, hint) = if job_nodes + spares > nodes {
            let (job, spares) = (counted(job_nodes, "node"), counted(spares, "spare"));
            let cause = format!("{job} and {spares} are more than the cluster's {nodes}");
            (cause, "raise --nodes, or lower --job-nodes or --spares")
        } else if min_nodes > job_nodes {
            (format!("--min-nodes is {min_nodes}, but the job has {job_nodes}"), "lower it")
        } else if self.spares.len() > SPARE_COUNTS_MAX {
            (format!("--spares has more than {SPARE_COUNTS_MAX} counts"), "compare fewer at a time")
        } else {
            return Ok(());
        };
        Err(Error::input(cause, hint))
    }
}
