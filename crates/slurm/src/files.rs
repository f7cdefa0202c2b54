//! What a job's dispatcher and its nodes tell each other, in the job's directory.
//!
//! These are stored: fields may be added, with a default, but never renamed or removed.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use remuster_core::model::allocation::{AllocationEnding, Stop};
use remuster_core::model::id::Uid;
use remuster_core::model::launch::LaunchSpec;
use remuster_core::model::manifest::Manifest;
use remuster_store::{ENVIRONMENT_SECRETS, Home, read_json, write_json, write_whole};
use serde::{Deserialize, Serialize};

#[derive(Clone)]
pub struct Files(PathBuf);

/// What an earlier remuster stored in place of a job's spec. The command migrates it, since only the
/// command can read flags.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CommandLine {
    /// The arguments of remuster, from its subcommand on.
    pub arguments: Vec<OsString>,
    pub directory: OsString,
    /// The job from the file that the arguments name, if they name one.
    pub manifest: Option<Manifest>,
}

/// Where the controller is, in the job's latest allocation.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rendezvous {
    pub allocation: u64,
    pub restarts: u32,
    /// Present if an earlier remuster has written this.
    #[serde(rename = "invocation", default, skip_serializing)]
    pub command_line: Option<CommandLine>,
    /// Whether a dispatcher obtained the allocation, so that no console shows what its nodes print.
    pub dispatched: bool,
    /// Whether the nodes are the tasks of the user's own `srun`, which exit with the job's code.
    pub in_step: bool,
    pub host: String,
    pub port: u16,
    pub nodes: Vec<String>,
    /// Distinguishes this rendezvous from others in the same allocation.
    pub nonce: String,
}

impl Files {
    pub fn of(home: &Home, uid: &Uid) -> Files {
        Files(home.job(uid).join("slurm"))
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// What the job runs. Later changes to its job file do not affect this.
    pub fn spec(&self) -> io::Result<Option<LaunchSpec>> {
        read_json(&self.path("spec"))
    }

    pub fn set_spec(&self, spec: &LaunchSpec) -> io::Result<()> {
        write_json(&self.path("spec"), spec)
    }

    pub(crate) fn forget_spec(&self) -> io::Result<()> {
        match fs::remove_file(self.path("spec")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    /// Takes the secrets out of the spec of a job that is over. It can then be compared, but not run.
    pub fn blank_spec(&self) {
        let Ok(Some(spec)) = self.spec() else { return };
        let blanked = spec.without_secrets(&ENVIRONMENT_SECRETS);
        if blanked != spec && self.set_spec(&blanked).is_err() {
            let _ = self.forget_spec();
        }
    }

    /// Asks for the job to be stopped. Any process may ask, and both the dispatcher and the allocation obey.
    pub fn ask_to_stop(&self, stop: &Stop) -> io::Result<()> {
        write_json(&self.path("stop"), stop)
    }

    pub fn stop(&self) -> Option<Stop> {
        read_json(&self.path("stop")).ok().flatten()
    }

    pub fn rendezvous(&self) -> io::Result<Option<Rendezvous>> {
        read_json(&self.path("meeting"))
    }

    pub fn set_rendezvous(&self, rendezvous: &Rendezvous) -> io::Result<()> {
        write_json(&self.path("meeting"), rendezvous)
    }

    /// Removes the rendezvous of a job that is resumed somewhere else.
    pub fn forget_rendezvous(&self) {
        let _ = fs::remove_file(self.path("meeting"));
    }

    /// Returns the secret with which the job's nodes authenticate. If the job has none yet, `fresh` becomes
    /// it.
    pub fn issue_credential(&self, fresh: &str) -> io::Result<String> {
        self.credential().or_else(|_| {
            write_whole(&self.path("credential"), |mut file| file.write_all(fresh.as_bytes()))?;
            Ok(fresh.to_owned())
        })
    }

    pub fn credential(&self) -> io::Result<String> {
        fs::read_to_string(self.path("credential"))
    }

    /// Removes the credential, so that no further node can join the job.
    pub fn revoke_credential(&self) {
        let _ = fs::remove_file(self.path("credential"));
        // An earlier remuster's command line may hold secrets, and is not written back.
        if let Ok(Some(rendezvous @ Rendezvous { command_line: Some(_), .. })) = self.rendezvous()
            && self.set_rendezvous(&rendezvous).is_err()
        {
            self.forget_rendezvous();
        }
    }

    /// Tries to take a lock that only a dispatcher holds, and that is released when it dies.
    pub(crate) fn presence(&self) -> io::Result<Option<File>> {
        remuster_store::claim(&self.path("dispatcher"))
    }

    /// Claims allocation `number`, counted from 1. Only the first of Slurm's jobs to ask for a number gets
    /// it.
    pub fn claim(&self, number: u32) -> io::Result<bool> {
        created(File::create_new(self.path(&format!("{number}.beat"))))
    }

    /// Shows that the allocation's script is alive.
    pub fn beat(&self, number: u32, count: u64) -> io::Result<()> {
        File::options()
            .write(true)
            .open(self.path(&format!("{number}.beat")))?
            .write_all(&count.to_le_bytes())
    }

    /// The allocation's latest heartbeat, or `None` until it has been claimed.
    pub(crate) fn last_beat(&self, number: u32) -> Option<u64> {
        let bytes = fs::read(self.path(&format!("{number}.beat"))).ok()?;
        Some(bytes.try_into().map_or(0, u64::from_le_bytes))
    }

    pub fn set_ending(&self, number: u32, ending: &AllocationEnding) -> io::Result<()> {
        write_json(&self.path(&format!("{number}.end")), ending)
    }

    pub(crate) fn ending(&self, number: u32) -> io::Result<Option<AllocationEnding>> {
        read_json(&self.path(&format!("{number}.end")))
    }

    /// What the allocation's script has printed.
    pub(crate) fn output(&self, number: u32) -> PathBuf {
        self.path(&format!("{number}.out"))
    }
}

pub(crate) fn created<T>(file: io::Result<T>) -> io::Result<bool> {
    match file {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        file => file.map(|_| true),
    }
}
