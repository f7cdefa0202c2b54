//! The `remuster` command: arguments and display.

mod check;
mod error;
mod inject;
mod internal;
mod nodes;
mod read;
mod run;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Keeps distributed jobs running through faults.
#[derive(Parser)]
#[command(name = "remuster", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a job in the foreground, in place of torchrun
    Run(Box<run::Flags>),
    /// List jobs, the newest first
    Jobs(read::jobs::Args),
    /// Show a job's faults, their causes and their cost
    Report(read::report::Args),
    /// Print what a job's ranks wrote, over all attempts
    Logs(read::logs::Args),
    /// Show the health of nodes, or quarantine or release one
    Nodes(nodes::Args),
    /// Check job files and queue files, offline
    Check(check::Args),
    /// Rehearse a fault in a running job
    Inject(inject::Args),
    #[command(hide = true)]
    Agent(internal::Args),
    #[command(hide = true)]
    Controller(internal::Args),
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Run(flags) => run::main(*flags),
        Command::Jobs(args) => read::jobs::main(&args),
        Command::Report(args) => read::report::main(&args),
        Command::Logs(args) => read::logs::main(&args),
        Command::Nodes(args) => nodes::main(args),
        Command::Check(args) => check::main(&args),
        Command::Inject(args) => inject::main(args),
        Command::Agent(args) => internal::agent(&args),
        Command::Controller(args) => internal::controller(&args),
    };
    result.unwrap_or_else(|error| error.report())
}
