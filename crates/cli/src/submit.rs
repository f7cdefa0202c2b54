//! `remuster submit`, and the commands that act on what was submitted.

use std::path::PathBuf;
use std::process::ExitCode;

use remuster_controller::server::api::{Explanation, Scale, SubmitOptions, Submitted};

use crate::client::{Server, job_path, with_query};
use crate::display::print_problems;
use crate::display::{print_json, print_lines};
use crate::read::explain;
use remuster_launcher::{Error, Result, say};

#[derive(clap::Args)]
pub struct Args {
    /// A file of jobs, which are taken all or none. A service that is running gets a rolling update; `-` is standard input
    file: PathBuf,
    /// In place of the file's name for its job
    #[arg(long)]
    name: Option<String>,
    /// In place of the file's queue
    #[arg(long)]
    queue: Option<String>,
    /// Where the job runs on the server's machine [default: here]
    #[arg(long, value_name = "DIR")]
    directory: Option<PathBuf>,
    /// Print a JSON object, in place of each job's name
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: Server,
}

#[derive(clap::Args)]
pub struct Target {
    /// A job's name, NAMESPACE/NAME, or the start of its UID
    pub name: String,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub server: Server,
}

#[derive(clap::Args)]
pub struct ScaleArgs {
    #[command(flatten)]
    target: Target,
    /// The task's new size
    #[arg(long, value_name = "N", required_unless_present = "min_available")]
    replicas: Option<u32>,
    /// Needed if the job has several
    #[arg(long)]
    task: Option<String>,
    /// The pods of the whole job that must run together
    #[arg(long, value_name = "N")]
    min_available: Option<u32>,
}

/// Reads a job file. Returns its bytes, and the options to submit with them.
pub fn read(
    file: &std::path::Path,
    directory: Option<PathBuf>,
) -> Result<(Vec<u8>, SubmitOptions)> {
    let bytes = remuster_formats::read(file)?;
    let directory =
        std::path::absolute(directory.unwrap_or(".".into()))?.into_os_string().into_string();
    let directory = directory.map_err(|path| {
        Error::input(format!("{} is not UTF-8", path.display()), "rename that directory")
    })?;
    let file = Some(remuster_formats::file_name(file));
    Ok((bytes, SubmitOptions { file, directory: Some(directory), ..SubmitOptions::default() }))
}

pub fn main(args: Args) -> Result<ExitCode> {
    let here = args.server.named()?.is_none();
    if let Some(missing) = args.directory.as_ref().filter(|directory| here && !directory.is_dir()) {
        return Err(Error::input(
            format!("there is no directory {}", missing.display()),
            "create it, or name another",
        ));
    }
    let (bytes, options) = read(&args.file, args.directory)?;
    let path =
        with_query("/v1/jobs", &SubmitOptions { name: args.name, queue: args.queue, ..options });
    let submitted: Submitted = args.server.connect()?.post(&path, bytes)?;
    print_problems("warning", &submitted.warnings);
    for job in submitted.jobs.iter().filter(|job| job.waiting) {
        say(&format!("{}{}", if job.never { "warning: " } else { "" }, explain::sentences(job)));
    }
    for job in &submitted.jobs {
        let follow = format!("`remuster wait --healthy {}` follows it", job.name);
        job.update.iter().for_each(|update| say(&format!("{}: {update}; {follow}.", job.name)));
    }
    match args.json {
        true => print_json(&submitted)?,
        false => print_lines(&submitted.jobs.into_iter().map(|job| job.name).collect::<Vec<_>>())?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Sends a command for a job to the server. It does not wait for the command to take effect.
pub fn command(verb: &str, target: &Target, body: Vec<u8>) -> Result<ExitCode> {
    let job: Explanation =
        target.server.connect()?.post(&job_path(&target.name, &format!("/{verb}")), body)?;
    show(target, &job)
}

pub fn show(target: &Target, job: &Explanation) -> Result<ExitCode> {
    match target.json {
        true => print_json(job)?,
        false if job.never => say(&format!("warning: {}", explain::sentences(job))),
        false => say(&format!("{} is {}.", job.name, job.phase)),
    }
    Ok(ExitCode::SUCCESS)
}

pub fn scale(args: ScaleArgs) -> Result<ExitCode> {
    let ScaleArgs { target, replicas, task, min_available } = args;
    let body = serde_json::to_vec(&Scale { task, replicas, min_available })
        .map_err(std::io::Error::from)?;
    command("scale", &target, body)
}
