//! The `remuster` command: arguments and display.

mod batch;
mod cancel;
mod check;
mod client;
mod dashboard;
mod doctor;
mod error;
mod inject;
mod internal;
mod interrupts;
mod lost;
mod nodes;
mod onlookers;
mod read;
mod reference;
mod resource_file;
mod router;
mod run;
mod serve;
mod simulate;
mod slurm;
mod submit;
mod thaw;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::parser::ValueSource;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};

/// Keeps distributed jobs running through faults.
#[derive(Parser)]
#[command(name = "remuster", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a script, a job file or a service in the foreground, in place of torchrun
    Run(Box<run::Flags>),
    /// Run one shell command for each line of a file, and never one that has succeeded
    Batch(Box<batch::Args>),
    /// Share this machine or a cluster: queue jobs, and see them through
    Server(Box<serve::Args>),
    /// Give the jobs and services of a file to the server
    Submit(submit::Args),
    /// Wait for jobs to end; exits 0 only if they have completed
    Wait(read::wait::Args),
    /// End a job for good
    Cancel(submit::Target),
    /// Stop a job, and free its room until it is resumed
    Suspend(submit::Target),
    /// Queue a suspended or aborted job again
    Resume(submit::Target),
    /// Change the number of a task's replicas
    Scale(submit::ScaleArgs),
    /// Say why a job waits, and what would let it run
    Explain(read::explain::Args),
    /// Show the server's queues, and what they use
    Queues(read::queues::Args),
    /// Print the server's token, or manage those of other users
    Token(serve::token::Args),
    /// List jobs, the newest first
    Jobs(read::jobs::Args),
    /// Show a job's faults, their causes and their cost
    Report(read::report::Args),
    /// Print what a job's ranks or tasks wrote, over all attempts
    Logs(read::logs::Args),
    /// Show the health of nodes, or quarantine or release one
    Nodes(nodes::Args),
    /// Print a link to the dashboard; with no server, also serve it
    Dashboard(dashboard::Args),
    /// Check job files, queue files and resource files, offline
    Check(check::Args),
    /// Rehearse a fault in a running job
    Inject(inject::Args),
    /// Forecast a job's goodput under a trace of faults, for each strategy and count of spares
    Simulate(Box<simulate::Args>),
    /// Check Python, torch, GPUs, the home and access to a cluster, and say how to mend each
    Doctor(doctor::Args),
    /// Print a script that completes these commands in a shell
    Completions { shell: reference::Shell },
    /// Prints docs/reference.md
    #[command(hide = true)]
    Reference,
    #[command(hide = true)]
    Agent(internal::Args),
    #[command(hide = true)]
    Controller(internal::Args),
    #[command(hide = true)]
    Pod(internal::Args),
    #[command(hide = true)]
    Router(Box<router::Args>),
    #[command(hide = true)]
    Routing(internal::Args),
    /// Runs the processes of one instance of a service
    #[command(hide = true)]
    Instance(internal::InstanceArgs),
    /// The script of a job's allocation, which has this number among them
    #[command(hide = true)]
    Allocation { job: String, number: u32 },
    /// A job's part on one node of its allocation
    #[command(hide = true)]
    Step { job: String },
    /// Copies this program, for an image that has no `cp`
    #[command(hide = true)]
    Install { path: std::path::PathBuf },
    /// Waits until a port accepts connections
    #[command(hide = true)]
    Await {
        address: String,
        #[arg(value_parser = remuster_formats::quantity::duration)]
        timeout: std::time::Duration,
    },
}

fn main() -> ExitCode {
    let matches = Cli::command().get_matches();
    let command = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()).command;
    if matches!(command, Command::Pod(_) | Command::Router(_) | Command::Instance(_)) {
        thaw::as_helper();
    }
    let result = match command {
        Command::Run(flags) => run::main(*flags, &given_flags(&matches)),
        Command::Batch(args) => run::main(args.into_flags(), &[]),
        Command::Allocation { job, number } => slurm::host::dispatched(&job, number),
        Command::Step { job } => slurm::node::step(&job),
        Command::Server(args) => serve::main(*args),
        Command::Submit(args) => submit::main(args),
        Command::Wait(args) => read::wait::main(&args),
        Command::Cancel(target) => cancel::main(&target),
        Command::Suspend(target) => submit::command("suspend", &target, Vec::new()),
        Command::Resume(target) => submit::command("resume", &target, Vec::new()),
        Command::Scale(args) => submit::scale(args),
        Command::Explain(args) => read::explain::main(&args),
        Command::Queues(args) => read::queues::main(&args),
        Command::Token(args) => serve::token::main(args),
        Command::Jobs(args) => read::jobs::main(&args),
        Command::Report(args) => read::report::main(&args),
        Command::Logs(args) => read::logs::main(&args),
        Command::Nodes(args) => nodes::main(args),
        Command::Dashboard(args) => dashboard::main(&args),
        Command::Check(args) => check::main(&args),
        Command::Inject(args) => inject::main(args),
        Command::Simulate(args) => simulate::main(&args),
        Command::Doctor(args) => doctor::main(&args),
        Command::Completions { shell } => reference::completions(shell, &Cli::command()),
        Command::Reference => reference::manual(&Cli::command()),
        Command::Agent(args) => internal::agent(&args),
        Command::Controller(args) => internal::controller(&args),
        Command::Pod(args) => internal::pod(&args),
        Command::Router(args) => router::keep(*args),
        Command::Routing(args) => router::route(&args),
        Command::Instance(args) => internal::instance(&args),
        Command::Install { path } => internal::install(&path),
        Command::Await { address, timeout } => internal::await_port(&address, timeout),
    };
    result.unwrap_or_else(|error| error.report())
}

/// Those of a `run` or a `batch` that was typed somewhere else.
fn flags_of(arguments: &[OsString]) -> error::Result<run::Flags> {
    let words = [OsString::from("remuster")].into_iter().chain(arguments.iter().cloned());
    match Cli::try_parse_from(words).map_err(std::io::Error::other)?.command {
        Command::Run(flags) => Ok(*flags),
        Command::Batch(args) => Ok(args.into_flags()),
        _ => Err(std::io::Error::other("the job's command is neither `run` nor `batch`").into()),
    }
}

/// The flags that the subcommand has on the command line. Names of their groups have capitals.
fn given_flags(matches: &ArgMatches) -> Vec<String> {
    let Some((_, matches)) = matches.subcommand() else { return Vec::new() };
    let is_flag = |id: &&str| *id != "command" && id.starts_with(char::is_lowercase);
    let ids = matches.ids().map(|id| id.as_str()).filter(is_flag);
    ids.filter(|id| matches.value_source(id) == Some(ValueSource::CommandLine))
        .map(str::to_owned)
        .collect()
}
