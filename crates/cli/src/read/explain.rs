//! `remuster explain`

use std::process::ExitCode;

use remuster_controller::server::api::Explanation;

use super::Which;
use crate::client::{Server, job_path};
use crate::display::{print_json, print_lines};
use remuster_launcher::Result;
use remuster_store::Listed;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: Which,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let explanation = fetch(&args.which.server, &args.which.find()?.1)?;
    match args.json {
        true => print_json(&explanation)?,
        false => print_lines(&[sentences(&explanation)])?,
    }
    Ok(ExitCode::SUCCESS)
}

pub fn fetch(server: &Server, job: &Listed) -> Result<Explanation> {
    let idle = Explanation::of(&job.summary);
    match server.any()?.filter(|_| job.served) {
        Some(client) => client.get(&job_path(&job.summary.uid, "/explain")),
        None if job.served && !job.summary.phase.has_ended() => Ok(Explanation {
            waiting: true,
            reason: Some("no-server".into()),
            cause: "no server is running, so none of its pods is started or recovered".into(),
            remedy: Some("start one with `remuster server`".into()),
            ..idle
        }),
        None => Ok(idle),
    }
}

pub fn sentences(job: &Explanation) -> String {
    let Explanation { name, cause, .. } = job;
    let Some(remedy) = &job.remedy else { return format!("{name}: {cause}.") };
    let state = if job.never { "can never fit" } else { "is waiting" };
    format!("{name} {state}: {cause}. {}", remuster_core::text::sentence(remedy))
}
