//! Migrates Slurm jobs that are stored as a command line, by giving each a spec.
//!
//! The migration is in this crate because only the CLI can parse flags. It adds a file and changes none,
//! since an allocation that runs the older remuster may still be reading them.

use std::ffi::OsString;
use std::io;

use clap::Parser;
use remuster_core::model::id::Uid;
use remuster_core::model::launch::LaunchSpec;
use remuster_launcher::{Error, Result};
use remuster_slurm::dispatch::{State, unconcluded_uids};
use remuster_slurm::files::{CommandLine, Files};
use remuster_store::{ENVIRONMENT_SECRETS, Home};

use crate::run;

#[derive(Parser)]
enum Stored {
    Run(Box<run::Flags>),
    Batch(Box<run::batch::Args>),
}

/// Migrates the jobs that this same command has begun. Flags also come from the environment, so another
/// command must not read theirs.
pub fn jobs_of(home: &Home, typed: &LaunchSpec) -> io::Result<()> {
    for uid in unconcluded_uids(home) {
        if let Ok(Some(spec)) = unmigrated_spec(home, &uid)
            && spec.is_of(typed, &ENVIRONMENT_SECRETS)
        {
            Files::of(home, &uid).set_spec(&spec)?;
        }
    }
    Ok(())
}

/// Migrates a job from within its allocation, which has the job's environment.
pub fn own_job(home: &Home, uid: &Uid) -> Result<()> {
    let spec = unmigrated_spec(home, uid)?;
    Ok(spec.iter().try_for_each(|spec| Files::of(home, uid).set_spec(spec))?)
}

/// Returns `None` if the job has a spec already, or no command line.
fn unmigrated_spec(home: &Home, uid: &Uid) -> Result<Option<LaunchSpec>> {
    let files = Files::of(home, uid);
    if files.spec()?.is_some() {
        return Ok(None);
    }
    let dispatched = State::read(home, uid)?.and_then(|state| state.request.command_line);
    let hosted = files.rendezvous()?.and_then(|rendezvous| rendezvous.command_line);
    dispatched.or(hosted).map(spec_of).transpose()
}

fn spec_of(CommandLine { arguments, directory, manifest }: CommandLine) -> Result<LaunchSpec> {
    let words = [OsString::from("remuster")].into_iter().chain(arguments);
    let unreadable = |error: clap::Error| {
        Error::input(
            format!("cannot read the job's stored flags: {}", error.kind()),
            "start the job again",
        )
    };
    let spec = match Stored::try_parse_from(words).map_err(unreadable)? {
        Stored::Run(flags) => flags.to_spec()?,
        Stored::Batch(args) => args.to_spec()?,
    };
    Ok(manifest.into_iter().fold(LaunchSpec { directory, ..spec }, LaunchSpec::with_manifest))
}
