//! `remuster status`, `stacks` and `checkpoint`, which ask a running job.

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::time::Duration;

use remuster_controller::questions::{Answer, Question, ask_in_home};
use remuster_controller::server::api::Refusal;
use remuster_core::model::live::{LiveRank, Status};
use remuster_core::wording::{ranks, span};
use remuster_launcher::{Error, Result, say};

use super::{Source, Which};
use crate::client::job_path;
use crate::display::describe::table;
use crate::display::{print_json, print_lines};

const WATCH_EVERY: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: Which,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct StatusArgs {
    #[command(flatten)]
    args: Args,
    /// Print it again every second, until the job ends
    #[arg(long, short)]
    watch: bool,
}

pub fn status(StatusArgs { args, watch }: &StatusArgs) -> Result<ExitCode> {
    let (source, job) = args.which.find()?;
    loop {
        let answer = ask(&args.which, &source, &job.summary.uid, &Question::Status)?;
        if *watch && !args.json && io::stdout().is_terminal() {
            print!("\x1b[H\x1b[2J");
        }
        show(&answer, args.json)?;
        if !(*watch && matches!(answer, Answer::Status(status) if !status.phase.has_ended())) {
            return Ok(ExitCode::SUCCESS);
        }
        std::thread::sleep(WATCH_EVERY);
    }
}

pub fn main(args: &Args, question: &Question) -> Result<ExitCode> {
    let (source, job) = args.which.find()?;
    let is_save = *question == Question::Checkpoint;
    if is_save && io::stderr().is_terminal() && !job.summary.phase.has_ended() {
        say("Waiting for the ranks to reach their next step, and to save it.");
    }
    match ask(&args.which, &source, &job.summary.uid, question) {
        // The request was sound, and the job could not carry it out.
        Err(Error::Refused(refusal)) if is_save && refusal.status == Refusal::CONFLICT => {
            say(&format!("error: {}\n\nhint: {}", refusal.error, refusal.hint));
            return Ok(ExitCode::FAILURE);
        }
        answer => show(&answer?, args.json)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn ask(which: &Which, source: &Source, uid: &str, question: &Question) -> Result<Answer> {
    let job = source.find(Some(uid))?;
    let is_served = (job.served || job.mirrored) && !job.summary.phase.has_ended();
    let client = match (source, which.server.any()?) {
        (Source::Home(home, _), client) if !is_served || client.is_none() => {
            return ask_in_home(home, &job.summary, question).map_err(Error::from);
        }
        (_, Some(client)) => client,
        (_, None) => which.server.connect()?,
    };
    match question {
        Question::Checkpoint => client.patient().post(&job_path(uid, "/checkpoint"), Vec::new()),
        Question::Stacks => client.get(&job_path(uid, "/stacks")),
        _ => client.get(&job_path(uid, "/status")),
    }
}

fn show(answer: &Answer, json: bool) -> io::Result<()> {
    match answer {
        _ if json => print_json(answer),
        Answer::Status(status) => print_lines(&status_lines(status)),
        Answer::Stacks(all) => {
            let groups =
                all.iter().map(|group| format!("== {} ==\n{}", ranks(&group.ranks), group.stack));
            print_lines(&[groups.collect::<Vec<_>>().join("\n\n")])
        }
        Answer::Checkpoint(saved) => {
            say(&format!("Saved a checkpoint at step {}.", saved.step));
            Ok(())
        }
    }
}

fn status_lines(status: &Status) -> Vec<String> {
    let attempt =
        status.attempt.map(|attempt| format!(", in attempt {attempt}")).unwrap_or_default();
    let mut lines = vec![format!("{} is {}{attempt}.", status.name, status.phase)];
    if status.ranks.is_empty() {
        return lines;
    }
    lines.push(format!(
        "Last snapshot: {}. Last checkpoint: {}.",
        status.snapshot(),
        status.checkpoint()
    ));
    let or_dash = |text: Option<String>| text.unwrap_or("-".into());
    let row = |rank: &LiveRank| {
        [
            rank.rank.to_string(),
            rank.node.clone(),
            or_dash(rank.pid.map(|pid| pid.to_string())),
            rank.state.to_string(),
            or_dash(rank.step.map(|step| step.to_string())),
            or_dash(rank.rate()),
            or_dash(rank.last_step_ago_ms.map(|ms| format!("{} ago", span(ms)))),
        ]
    };
    let heading = ["RANK", "NODE", "PID", "STATE", "STEP", "RATE", "LAST STEP"].map(String::from);
    lines.push(String::new());
    lines.extend(table(&Vec::from_iter([heading].into_iter().chain(status.ranks.iter().map(row)))));
    lines
}
