//! `remuster jobs`

use std::process::ExitCode;

use remuster_core::model::record::Summary;
use remuster_core::model::time::Span;

use super::Source;
use crate::client::Server;
use crate::display::{describe, print_json, print_lines};
use remuster_launcher::{Result, say};

#[derive(clap::Args)]
pub struct Args {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    /// Only this many of the newest
    #[arg(long, value_name = "N")]
    limit: Option<u32>,
    #[command(flatten)]
    server: Server,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let source = Source::open(&args.server)?;
    let jobs = source.jobs(args.limit)?;
    if args.json {
        print_json(&jobs)?;
    } else if jobs.is_empty() {
        say(&format!("There are no jobs {}. Start one with `remuster run`.", source.place()));
    } else {
        let header = [
            "NAME", "UID", "PHASE", "STATE", "QUEUE", "USER", "STARTED", "TIME", "RANKS", "FAULTS",
            "DOWN",
        ]
        .map(String::from);
        let rows: Vec<_> = [header].into_iter().chain(jobs.iter().map(row)).collect();
        print_lines(&describe::table(&rows))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn row(job: &Summary) -> [String; 11] {
    let until =
        job.ended_at_ms.or_else(|| (!job.phase.has_ended()).then(remuster_controller::wall_clock));
    [
        describe::full_name(job),
        job.uid.chars().take(8).collect(),
        job.phase.to_string(),
        match &job.service {
            _ if job.suspended => job.phase_word(),
            Some(service) => service.state.to_string(),
            None => "-".into(),
        },
        job.queue.clone().unwrap_or("-".into()),
        job.user.clone().unwrap_or("-".into()),
        describe::local_time(job.created_at_ms),
        until.map_or("-".into(), |until| Span(until - job.created_at_ms).to_string()),
        job.world_size.to_string(),
        job.incident_count.to_string(),
        describe::span(job.downtime_ms).to_string(),
    ]
}
