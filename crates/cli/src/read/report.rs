//! `remuster report`

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use remuster_controller::server::api::Explanation;
use remuster_controller::wall_clock;
use remuster_core::model::batch::TaskCounts;
use remuster_core::model::record::{Attempt, PodSummary, Report};
use remuster_core::model::time::Span;
use remuster_store::Listed;
use remuster_web::dashboard;

use super::{Source, Which, explain, logs};
use crate::display::{describe, print_json, print_lines};
use remuster_launcher::{Error, Result, say};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: Which,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    /// Write a page that stands alone, with the end of the log: to FILE, a pipe, or else NAME.html
    #[arg(long, value_name = "FILE", num_args = 0..=1, require_equals = true, conflicts_with = "json")]
    html: Option<Option<PathBuf>>,
    /// Leave all that the job has printed out of that page
    #[arg(long, requires = "html")]
    no_output: bool,
}

const OUTPUT_LINES_MAX: usize = 200;

pub fn main(args: &Args) -> Result<ExitCode> {
    let (source, job) = args.which.find()?;
    let report = source.report(&job.summary.uid)?;
    if let Some(file) = &args.html {
        write_page(args, source, &job, report, file.as_deref())?
    } else if args.json {
        print_json(&report)?
    } else {
        print_lines(&render(&report))?
    }
    Ok(ExitCode::SUCCESS)
}

/// What the job waits for, if it does and its server answers.
fn holdup(args: &Args, job: &Listed) -> Option<Explanation> {
    let asked = (!job.summary.phase.is_final()).then(|| explain::fetch(&args.which.server, job));
    asked?.ok().filter(|own| own.waiting || own.reason.is_some())
}

fn write_page(
    args: &Args,
    source: Source,
    job: &Listed,
    report: Report,
    file: Option<&Path>,
) -> Result<()> {
    let output =
        (!args.no_output).then(|| logs::ending(&args.which, source, job, OUTPUT_LINES_MAX));
    let output = output.transpose().unwrap_or_else(|error| {
        say(&format!("remuster: the page has no log: {}", error.into_refusal().error));
        None
    });
    let report = if args.no_output { report.without_output(wall_clock()) } else { report };
    let holdup =
        holdup(args, job).map(|own| if args.no_output { own.without_output() } else { own });
    let page = dashboard::standalone_report(&report, holdup, output.as_ref(), wall_clock());
    let named = PathBuf::from(format!("{}.html", report.job.name));
    // Markup is of no use on a terminal.
    let Some(file) = file.or(io::stdout().is_terminal().then_some(&named)) else {
        return Ok(writeln!(io::stdout(), "{page}")?);
    };
    std::fs::write(file, page).map_err(|error| {
        Error::input(
            format!("cannot write {}: {error}", file.display()),
            "name another with --html=FILE",
        )
    })?;
    say(&format!("Wrote {}.", file.display()));
    Ok(())
}

fn render(Report { job, attempt_history, incidents, goodput, advice }: &Report) -> Vec<String> {
    let mut lines = vec![
        describe::job_line(job),
        String::new(),
        format!("phase:    {}", job.phase),
        format!("uid:      {}", job.uid),
        format!("command:  {}", describe::command_line(job)),
        format!("started:  {}", describe::local_time(job.created_at_ms)),
    ];
    lines.extend(match (job.tasks, &job.service) {
        (_, Some(service)) => {
            [format!("listen:   {}", service.listen), format!("ready:    {}", service.ready())]
        }
        (Some(TaskCounts { total, succeeded, failed, .. }), _) => [
            format!(
                "tasks:    {succeeded} succeeded, {failed} failed, {} left",
                total - succeeded - failed
            ),
            format!("slots:    {}", job.world_size),
        ],
        (None, _) => [
            format!("ranks:    {}", job.world_size),
            format!("retries:  {} used, {} left", job.retries_used, job.retries_left),
        ],
    });
    lines.extend(goodput.map(|goodput| format!("goodput:  {}", goodput.sentence())));
    lines.extend(
        job.queue
            .iter()
            .zip(&job.user)
            .map(|(queue, user)| format!("queue:    {queue}, for {user}")),
    );
    let mut nodes: Vec<&str> = job.ranks.iter().map(|place| &*place.node).collect();
    nodes.retain(|node| !node.is_empty());
    nodes.dedup();
    lines.extend((!nodes.is_empty()).then(|| format!("nodes:    {}", nodes.join(", "))));
    lines.extend((!job.spares.is_empty()).then(|| format!("spares:   {}", job.spares.join(", "))));
    if !job.pods.is_empty() {
        let header = ["POD", "PHASE", "NODE", "GPUS", "PID", "RESTARTS", "EXIT"].map(String::from);
        let rows: Vec<_> = [header].into_iter().chain(job.pods.iter().map(pod_row)).collect();
        lines.push(String::new());
        lines.extend(describe::table(&rows));
    }
    if !attempt_history.is_empty() {
        let header = ["ATTEMPT", "STARTED", "TIME", "RANKS", "STEPS", "START"].map(String::from);
        lines.push(String::new());
        lines.extend(describe::table(
            &[header].into_iter().chain(attempt_history.iter().map(row)).collect::<Vec<_>>(),
        ));
    }
    for incident in incidents {
        lines.push(String::new());
        lines.extend(describe::incident(incident, usize::MAX));
    }
    if !advice.is_empty() {
        lines.extend([String::new(), "What to change:".into()]);
        lines.extend(advice.iter().map(|advice| format!("- {} {}", advice.finding, advice.change)));
    }
    lines
}

fn pod_row(pod: &PodSummary) -> [String; 7] {
    [
        pod.name.clone(),
        format!("{:?}", pod.phase),
        if pod.node.is_empty() { "-".into() } else { pod.node.clone() },
        if pod.devices.is_empty() { "-".into() } else { pod.devices.join(",") },
        pod.pid.map_or("-".into(), |pid| pid.to_string()),
        pod.restarts.to_string(),
        pod.exit_code.map_or("-".into(), |code| code.to_string()),
    ]
}

fn row(attempt: &Attempt) -> [String; 6] {
    [
        attempt.attempt.to_string(),
        describe::local_time(attempt.started_at_ms),
        attempt.ended_at_ms.map_or("-".into(), |at| Span(at - attempt.started_at_ms).to_string()),
        attempt.world_size.to_string(),
        attempt.steps.map_or("-".into(), |steps| steps.to_string()),
        match (&attempt.cold_reason, attempt.warm) {
            (Some(reason), _) => format!("cold: {reason}"),
            (None, Some(true)) => "warm".into(),
            (None, _) => "-".into(),
        },
    ]
}
