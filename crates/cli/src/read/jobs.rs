//! `remuster jobs`

use std::process::ExitCode;

use remuster_core::record::Summary;
use remuster_core::time::Span;
use remuster_store::Database;

use super::{describe, print_json, print_lines};
use crate::error::{self, Error, Result, say};

#[derive(clap::Args)]
pub struct Args {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let home = error::home()?;
    let listed = Database::open_existing(&home)
        .and_then(|database| database.map_or(Ok(Vec::new()), |database| database.jobs()));
    let jobs: Vec<Summary> = listed
        .map_err(|error| Error::home(&home, error))?
        .into_iter()
        .map(|job| job.summary)
        .collect();
    if args.json {
        print_json(&jobs)?;
    } else if jobs.is_empty() {
        say(&format!(
            "There are no jobs in {}. Start one with `remuster run`.",
            home.path().display()
        ));
    } else {
        let header = ["NAME", "UID", "PHASE", "STARTED", "TIME", "RANKS", "FAULTS", "DOWN"]
            .map(String::from);
        let rows: Vec<_> = [header].into_iter().chain(jobs.iter().map(row)).collect();
        print_lines(&describe::table(&rows))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn row(job: &Summary) -> [String; 8] {
    let until =
        job.ended_at_ms.or_else(|| (!job.phase.has_ended()).then(remuster_controller::wall_clock));
    [
        job.name.clone(),
        job.uid.chars().take(8).collect(),
        job.phase.to_string(),
        describe::local_time(job.created_at_ms),
        until.map_or("-".into(), |until| Span(until - job.created_at_ms).to_string()),
        job.world_size.to_string(),
        job.incident_count.to_string(),
        describe::span(job.downtime_ms).to_string(),
    ]
}
