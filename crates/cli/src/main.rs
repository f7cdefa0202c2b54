//! The `remuster` command: arguments and display.

mod access;
mod args;
mod cancel;
mod check;
mod client;
mod costs;
mod dashboard;
mod display;
mod doctor;
mod inject;
mod internal;
mod logging;
mod machine;
mod nodes;
mod observers;
mod read;
mod reference;
mod remove;
mod resource_file;
mod run;
mod serve;
mod simulate;
mod submit;
mod token;

use std::process::ExitCode;

use clap::parser::ValueSource;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use remuster_controller::questions::Question;
use remuster_core::model::id::Uid;
use remuster_launcher::{Result, controller, home, router, slurm, thaw};
use remuster_store::Home;

/// Keeps distributed jobs running through faults.
#[derive(Parser)]
#[command(name = "remuster", version, max_term_width = 100)]
struct Cli {
    /// Log what remuster decides to standard error; twice for every step [env: REMUSTER_LOG]
    #[arg(short, long, global = true, action = clap::ArgAction::Count, display_order = 900)]
    verbose: u8,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a script, a job file or a service in the foreground, in place of torchrun
    Run(Box<run::Flags>),
    /// Run one shell command for each line of a file, and never one that has succeeded
    Batch(Box<run::batch::Args>),
    /// Share this machine or a cluster: queue jobs, and see them through
    Server(Box<serve::Args>),
    /// Give the jobs and services of a file to the server
    Submit(submit::Args),
    /// Wait for jobs to end; exits 0 only if they have completed
    Wait(read::wait::Args),
    /// End a job for good
    Cancel(submit::Target),
    /// Stop a job, and free its allocation until it is resumed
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
    Token(token::Args),
    /// List jobs, the newest first
    Jobs(read::jobs::Args),
    /// Show a job's faults, their causes and their cost
    Report(read::report::Args),
    /// Show each rank of a running job: its step, its rate, its state and its node
    Status(read::live::StatusArgs),
    /// Show where the threads and workers of a running job's ranks are
    Stacks(read::live::Args),
    /// Have a running job write a checkpoint, and wait for that
    Checkpoint(read::live::Args),
    /// Print what a job's ranks or tasks wrote, over all attempts
    Logs(read::logs::Args),
    /// Delete jobs that have ended, with their logs; checkpoints and the nodes' costs stay
    Rm(remove::Args),
    /// Show the health of nodes or what their faults have cost, or quarantine or release one
    Nodes(nodes::Args),
    /// Print a link to the dashboard; with no server, also serve it
    Dashboard(dashboard::Args),
    /// Check job files, queue files and resource files, offline
    Check(check::Args),
    /// Rehearse a fault in a running job
    Inject(inject::Args),
    /// Forecast a job's goodput under a trace of faults, for each strategy and count of spares
    Simulate(Box<simulate::Args>),
    /// Check Python, torch, GPUs, the home and access to a cluster, and say how to fix each
    Doctor(doctor::Args),
    /// Print a script that completes these commands in a shell
    Completions { shell: reference::Shell },
    /// Prints docs/reference/commands.md
    #[command(hide = true)]
    Reference,
    #[command(hide = true)]
    Agent(internal::Args),
    #[command(hide = true)]
    Controller(internal::Args),
    #[command(hide = true)]
    Pod(internal::Args),
    #[command(hide = true)]
    Router(Box<internal::RouterArgs>),
    #[command(hide = true)]
    Routing(internal::Args),
    /// Runs the processes of one instance of a service
    #[command(hide = true)]
    Instance(internal::InstanceArgs),
    /// The script of a job's allocation, which has this number among them
    #[command(hide = true)]
    Allocation { job: Uid, number: u32 },
    /// A job's part on one node of its allocation
    #[command(hide = true)]
    Step { job: Uid },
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
    let Cli { verbose, command } =
        Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    if let Err(error) = logging::start(verbose) {
        return display::report(error);
    }
    if matches!(command, Command::Pod(_) | Command::Router(_) | Command::Instance(_)) {
        thaw::as_helper();
    }
    let result = match command {
        Command::Run(flags) => {
            home().and_then(|home| run::main(&flags, &given_flags(&matches), &home))
        }
        Command::Batch(args) => home().and_then(|home| run::batch(&args, &home)),
        Command::Allocation { job, number } => {
            in_allocation(&job, |home| slurm::host::dispatched(home, &job, number))
        }
        // A step exits with 0 whatever the job's result, since code 1 is taken to mean that srun could not
        // create it.
        Command::Step { job } => {
            in_allocation(&job, |home| slurm::node::step(home, &job).map(|()| 0))
        }
        Command::Server(args) => serve::main(*args),
        Command::Submit(args) => submit::main(args),
        Command::Wait(args) => read::wait::main(&args),
        Command::Cancel(target) => cancel::main(&target),
        Command::Suspend(target) => submit::command("suspend", &target, Vec::new()),
        Command::Resume(target) => submit::command("resume", &target, Vec::new()),
        Command::Scale(args) => submit::scale(args),
        Command::Explain(args) => read::explain::main(&args),
        Command::Queues(args) => read::queues::main(&args),
        Command::Token(args) => token::main(args),
        Command::Jobs(args) => read::jobs::main(&args),
        Command::Report(args) => read::report::main(&args),
        Command::Status(args) => read::live::status(&args),
        Command::Stacks(args) => read::live::main(&args, &Question::Stacks),
        Command::Checkpoint(args) => read::live::main(&args, &Question::Checkpoint),
        Command::Logs(args) => read::logs::main(&args),
        Command::Rm(args) => remove::main(&args),
        Command::Nodes(args) => nodes::main(args),
        Command::Dashboard(args) => dashboard::main(&args),
        Command::Check(args) => check::main(&args),
        Command::Inject(args) => inject::main(args),
        Command::Simulate(args) => simulate::main(&args),
        Command::Doctor(args) => doctor::main(&args),
        Command::Completions { shell } => reference::completions(shell, &Cli::command()),
        Command::Reference => reference::manual(&Cli::command()),
        Command::Agent(args) => internal::agent(&args),
        Command::Controller(args) => controller::main(args.launcher_fd).map(|()| ExitCode::SUCCESS),
        Command::Pod(args) => internal::pod(&args),
        Command::Router(args) => internal::router(*args),
        Command::Routing(args) => router::route(args.launcher_fd),
        Command::Instance(args) => internal::instance(&args),
        Command::Install { path } => internal::install(&path),
        Command::Await { address, timeout } => internal::await_port(&address, timeout),
    };
    result.unwrap_or_else(display::report)
}

/// Runs a process of the job with this UID, in its allocation.
fn in_allocation(uid: &Uid, main: impl FnOnce(&Home) -> Result<u8>) -> Result<ExitCode> {
    let home = home()?;
    run::upgrade::own_job(&home, uid)?;
    main(&home).map(ExitCode::from)
}

/// The ids of the subcommand's flags that were given on the command line. Groups, whose ids are capitalised,
/// are left out.
fn given_flags(matches: &ArgMatches) -> Vec<String> {
    let Some((_, matches)) = matches.subcommand() else { return Vec::new() };
    let is_flag =
        |id: &&str| !["command", "verbose"].contains(id) && id.starts_with(char::is_lowercase);
    let ids = matches.ids().map(|id| id.as_str()).filter(is_flag);
    ids.filter(|id| matches.value_source(id) == Some(ValueSource::CommandLine))
        .map(str::to_owned)
        .collect()
}
