//! `remuster wait`

use std::process::ExitCode;
use std::time::{Duration, Instant};

use remuster_controller::server::api::{Explanation, Refusal, ReportOptions};
use remuster_core::model::record::{Phase, Report, Summary};
use remuster_core::model::service::{State, UpdateState};
use remuster_core::model::time::Span;
use remuster_formats::quantity;

use super::{Source, explain};
use crate::client::{Server, job_path, with_query};
use crate::display::{describe, print_json};
use remuster_launcher::{Error, Result, say};

/// Polling needs no lasting connection, so the wait survives a restart of the server.
const LOOK_EVERY: Duration = Duration::from_millis(50);
const ASK_EVERY: Duration = Duration::from_millis(500);
/// The exit code for a timeout, which is that of the `timeout` command.
const TIMED_OUT: u8 = 124;

#[derive(clap::Args)]
pub struct Args {
    /// A job's name, NAMESPACE/NAME, or the start of its UID
    #[arg(value_name = "NAME", required = true)]
    names: Vec<String>,
    /// Give up after this long, with exit code 124
    #[arg(long, value_name = "DURATION", value_parser = quantity::duration)]
    timeout: Option<Duration>,
    /// Wait instead until a service is healthy, and its update rolled out; exits 0 only then
    #[arg(long)]
    healthy: bool,
    /// Print the jobs as a JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: Server,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let (source, began) = (Source::open(&args.server)?, Instant::now());
    let found = args.names.iter().map(|name| match &source {
        Source::Server(client) => {
            let path = with_query(&job_path(name, ""), &ReportOptions { applied: true });
            Ok(client.get::<Report>(&path)?.job)
        }
        Source::Home(..) => Ok(source.find(Some(name))?.summary),
    });
    let mut jobs: Vec<Summary> = found.collect::<Result<_>>()?;
    if let Some(job) = jobs.iter().find(|job| args.healthy && job.service.is_none()) {
        return Err(Error::input(format!("{} is no service", job.name), "leave --healthy out"));
    }
    let is_there = |job: &Summary| match &job.service {
        Some(service) if args.healthy => {
            service.state == State::Healthy
                && update_of(job).is_none_or(|own| own == UpdateState::Done)
        }
        _ => job.phase == Phase::Completed,
    };
    let is_rolled_back =
        |job: &Summary| args.healthy && update_of(job) == Some(UpdateState::RolledBack);
    let is_settled = |job: &Summary| is_there(job) || job.phase.has_ended() || is_rolled_back(job);
    jobs.iter()
        .filter(|job| job.phase == Phase::Pending)
        .for_each(|job| warn_if_stuck(&args.server, job));
    let is_late = || args.timeout.is_some_and(|timeout| began.elapsed() >= timeout);
    while !jobs.iter().all(is_settled) && !is_late() {
        std::thread::sleep(if matches!(source, Source::Server(_)) {
            ASK_EVERY
        } else {
            LOOK_EVERY
        });
        for job in jobs.iter_mut().filter(|job| !is_settled(job)) {
            match source.find(Some(&job.uid)) {
                Ok(found) => *job = found.summary,
                Err(Error::Refused(refusal)) if refusal.status == Refusal::UNAVAILABLE => {}
                Err(error) => return Err(error),
            }
        }
    }
    for job in &jobs {
        say(&match is_settled(job) {
            true => describe::job_line(job),
            false if job.service.is_some() => describe::job_line(job),
            false => format!("{} is still {} after {}", job.name, job.phase, Span(began.elapsed())),
        });
    }
    // The verdict stands even if nobody reads the output.
    let _ = args.json.then(|| print_json(&jobs));
    Ok(match jobs.iter().find(|job| !is_there(job)) {
        None => ExitCode::SUCCESS,
        Some(_) if jobs.iter().all(is_settled) => ExitCode::FAILURE,
        Some(_) => ExitCode::from(TIMED_OUT),
    })
}

fn update_of(job: &Summary) -> Option<UpdateState> {
    Some(job.service.as_ref()?.update.as_ref()?.state)
}

fn warn_if_stuck(server: &Server, job: &Summary) {
    let asked = server
        .any()
        .ok()
        .flatten()
        .map(|client| client.impatient().get::<Explanation>(&job_path(&job.uid, "/explain")));
    if let Some(Ok(explanation @ Explanation { never: true, .. })) = asked {
        say(&format!("warning: {}", explain::sentences(&explanation)));
    }
}
