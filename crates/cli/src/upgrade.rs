//! Migrates Slurm jobs that are stored as a command line, by giving each a spec.
//!
//! The migration is in this crate because only the CLI can parse flags. It adds a file and changes none,
//! since an allocation that runs the older remuster may still be reading them.

use std::ffi::OsString;

use clap::Parser;
use remuster_core::model::id::Uid;
use remuster_core::model::launch::LaunchSpec;
use remuster_slurm::dispatch::{State, unconcluded_uids};
use remuster_slurm::files::{CommandLine, Files};
use remuster_store::Home;

use crate::run;

#[derive(Parser)]
enum Stored {
    Run(Box<run::Flags>),
    Batch(Box<run::batch::Args>),
}

/// Migrates every job that a dispatcher has yet to conclude.
pub fn dispatched_jobs(home: &Home) {
    unconcluded_uids(home).for_each(|uid| slurm_job(home, &uid));
}

/// Migrates one job. If that fails the job is left as it is, and whatever needs its spec reports that it has
/// none.
pub fn slurm_job(home: &Home, uid: &Uid) {
    let files = Files::of(home, uid);
    if !matches!(files.spec(), Ok(None)) {
        return;
    }
    let dispatched =
        State::read(home, uid).ok().flatten().and_then(|state| state.request.command_line);
    let command_line = dispatched.or_else(|| files.rendezvous().ok()??.command_line);
    if let Some(spec) = command_line.and_then(spec_of) {
        let _ = files.set_spec(&spec);
    }
}

fn spec_of(CommandLine { arguments, directory, manifest }: CommandLine) -> Option<LaunchSpec> {
    let spec =
        match Stored::try_parse_from([OsString::from("remuster")].into_iter().chain(arguments))
            .ok()?
        {
            Stored::Run(flags) => flags.to_spec(),
            Stored::Batch(args) => args.to_spec(),
        };
    Some(
        manifest
            .into_iter()
            .fold(LaunchSpec { directory, ..spec.ok()? }, LaunchSpec::with_manifest),
    )
}
