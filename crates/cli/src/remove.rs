//! `remuster rm`

use std::process::ExitCode;
use std::time::Duration;

use hyper::Method;
use remuster_controller::server::api::Refusal;
use remuster_controller::wall_clock;
use remuster_core::model::id::Uid;
use remuster_core::model::record::Summary;
use remuster_core::model::time::Span;
use remuster_core::wording::{counted, full_name};
use remuster_formats::quantity;
use remuster_launcher::{Error, Result, say};
use remuster_store::{Database, Listed};

use crate::client::{Client, Server, job_path};
use crate::display::print_lines;
use crate::read::Source;

#[derive(clap::Args)]
pub struct Args {
    /// A job's name, NAMESPACE/NAME, or the start of its UID. A name stands for the newest job that has it
    #[arg(value_name = "NAME", required_unless_present = "older_than")]
    names: Vec<String>,
    /// Delete all jobs that ended longer ago than this, such as 30d
    #[arg(long, value_name = "DURATION", value_parser = age, conflicts_with = "names")]
    older_than: Option<Duration>,
    /// List the jobs that would be deleted, and delete none
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    server: Server,
}

/// A bare number would be read as seconds, and `30` would delete far more than its writer meant.
pub fn age(text: &str) -> std::result::Result<Duration, String> {
    match text.parse::<f64>() {
        Ok(_) => Err(format!("add a unit, as in {text}d or {text}h")),
        Err(_) => quantity::duration(text),
    }
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let source = Source::open(&args.server)?;
    if let Source::Home(home, Some(database)) = &source {
        remuster_launcher::sweep_lost_jobs(home, database);
        if !database.mirrored().map_err(|error| Error::home(home, error))?.is_empty() {
            let cause = "this home only has copies of a cluster's jobs";
            return Err(Error::input(cause, "add --server kubernetes"));
        }
    }
    let mut uids = match args.older_than {
        Some(age) => older_than(&source, age)?,
        None => args.names.iter().map(|name| named(&source, name)).collect::<Result<_>>()?,
    };
    uids.sort_unstable();
    uids.dedup();
    if args.dry_run {
        let line =
            |uid: &Uid| Ok(format!("{uid}  {}", full_name(&source.find(Some(uid))?.summary)));
        let lines: Vec<String> = uids.iter().map(line).collect::<Result<_>>()?;
        (!lines.is_empty()).then(|| print_lines(&lines)).transpose()?;
        say(&format!("Would remove {}.", counted(uids.len() as u64, "job")));
        return Ok(ExitCode::SUCCESS);
    }
    // A name may stand for another job than its user thinks.
    let only = match &uids[..] {
        [uid] if args.older_than.is_none() => Some(source.find(Some(uid))?.summary),
        _ => None,
    };
    let removed = match &source {
        Source::Server(client) => ask(client, &uids, args.older_than.is_some())?,
        Source::Home(_, None) => 0,
        Source::Home(home, Some(_)) => Database::open(home)
            .and_then(|mut database| database.remove(&uids))
            .map_err(|error| Error::home(home, error))?,
    };
    say(&match (args.older_than, uids.len() - removed) {
        (Some(age), _) if uids.is_empty() => format!("No job ended more than {} ago.", Span(age)),
        (_, 0) if let Some(job) = only => format!("Removed {} ({}).", full_name(&job), job.uid),
        (_, 0) => format!("Removed {}.", counted(removed as u64, "job")),
        (_, left) => format!(
            "Removed {}, and left {left} that another command is using or that you may not remove.",
            counted(removed as u64, "job")
        ),
    });
    let is_done = removed == uids.len() || args.older_than.is_some();
    Ok(if is_done { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn named(source: &Source, name: &str) -> Result<Uid> {
    let job = source.find(Some(name))?;
    // Only a server knows which of its aborted jobs can be resumed.
    let job = Listed { served: job.served && matches!(source, Source::Home(..)), ..job };
    match job.is_removable() {
        true => Ok(job.summary.uid),
        false => Err(Refusal::not_removable(&job.summary).into()),
    }
}

fn older_than(source: &Source, age: Duration) -> Result<Vec<Uid>> {
    let time = wall_clock() - age;
    if let Source::Home(home, Some(database)) = source {
        return database.ended_before(time).map_err(|error| Error::home(home, error));
    }
    let is_old = |job: &Summary| {
        job.phase.has_ended()
            && !job.suspended
            && job.ended_at_ms.unwrap_or(job.created_at_ms) < time
    };
    Ok(source.jobs(None)?.into_iter().filter(is_old).map(|job| job.uid).collect())
}

/// Has the server remove each job, and returns how many it did.
fn ask(client: &Client, uids: &[Uid], may_skip: bool) -> Result<usize> {
    let mut removed = 0;
    for uid in uids {
        match client.call::<Summary>(Method::DELETE, &job_path(uid, ""), Vec::new()) {
            Err(Error::Refused(refusal))
                if may_skip
                    && [Refusal::FORBIDDEN, Refusal::CONFLICT, Refusal::NOT_FOUND]
                        .contains(&refusal.status) => {}
            answer => removed += answer.map(|_| 1)?,
        }
    }
    Ok(removed)
}
