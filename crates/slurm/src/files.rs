//! What a job's dispatcher and its nodes tell each other, in the job's directory.
//!
//! These are stored: fields may be added, with a default, but never renamed or removed.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use remuster_core::Signal;
use remuster_core::model::manifest::Manifest;
use remuster_core::model::secrets::Secrets;
use remuster_core::work::gang::Stranded;
use remuster_store::{Home, read_json, write_json, write_whole};
use serde::{Deserialize, Serialize};

#[derive(Clone)]
pub struct Files(PathBuf);

/// What is to be run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Invocation {
    /// Of remuster, from its subcommand on.
    pub arguments: Vec<OsString>,
    pub directory: OsString,
    /// The job of the file that they name, whatever becomes of that file.
    pub manifest: Option<Manifest>,
}

impl Invocation {
    /// A copy that can be kept and compared, but not run.
    pub fn without_secrets(&self) -> Invocation {
        let words: Vec<_> = self.arguments.iter().map(|word| word.to_string_lossy()).collect();
        let mut secrets = Secrets::default();
        secrets.add_command(&words);
        let blank = |(word, blanked): (&OsString, String)| match word.to_string_lossy() == blanked {
            true => word.clone(),
            false => blanked.into(),
        };
        Invocation {
            arguments: self.arguments.iter().zip(secrets.blank_words(&words)).map(blank).collect(),
            directory: self.directory.clone(),
            manifest: self.manifest.as_ref().map(Manifest::without_secrets),
        }
    }

    /// Whether this was stored for `typed`. Once its job has ended, it has no secrets left.
    pub fn is_of(&self, typed: &Invocation) -> bool {
        self == typed || *self == typed.without_secrets()
    }
}

/// Where the controller is, in the job's latest allocation.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Meeting {
    pub allocation: u64,
    pub restarts: u32,
    pub invocation: Invocation,
    /// Nobody reads what its nodes print.
    pub dispatched: bool,
    /// Its nodes are the tasks of the user's own `srun`, which exit as the job does.
    pub in_step: bool,
    pub host: String,
    pub port: u16,
    pub nodes: Vec<String>,
    /// Tells this meeting from others in the same allocation.
    pub nonce: String,
}

/// How the job's part in one allocation has ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    /// The job is over, and its records say how.
    pub is_final: bool,
    pub stranded: Option<Stranded>,
    pub signal: Option<Signal>,
    /// It stopped because its time was nearly up.
    pub warned: bool,
}

impl Files {
    pub fn of(home: &Home, uid: &str) -> Files {
        Files(home.job(uid).join("slurm"))
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn meeting(&self) -> io::Result<Option<Meeting>> {
        read_json(&self.path("meeting"))
    }

    pub fn set_meeting(&self, meeting: &Meeting) -> io::Result<()> {
        write_json(&self.path("meeting"), meeting)
    }

    /// For a job that goes on somewhere else.
    pub fn forget_meeting(&self) {
        let _ = fs::remove_file(self.path("meeting"));
    }

    /// What the job's nodes prove to each other. It is `fresh` unless the job has one.
    pub fn issue_credential(&self, fresh: &str) -> io::Result<String> {
        self.credential().or_else(|_| {
            write_whole(&self.path("credential"), |mut file| file.write_all(fresh.as_bytes()))?;
            Ok(fresh.to_owned())
        })
    }

    pub fn credential(&self) -> io::Result<String> {
        fs::read_to_string(self.path("credential"))
    }

    /// For a job that no node is to join any more. The secrets in its command go too.
    pub fn revoke_credential(&self) {
        let _ = fs::remove_file(self.path("credential"));
        let Ok(Some(meeting)) = self.meeting() else { return };
        let invocation = meeting.invocation.without_secrets();
        if invocation != meeting.invocation
            && self.set_meeting(&Meeting { invocation, ..meeting }).is_err()
        {
            self.forget_meeting();
        }
    }

    /// A lock that only a dispatcher has, and that dies with it.
    pub(crate) fn presence(&self) -> io::Result<Option<File>> {
        remuster_store::claim(&self.path("dispatcher"))
    }

    /// A job's allocations are numbered from 1. Only the first of Slurm's jobs to ask gets a number.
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

    /// `None` until it has been claimed.
    pub(crate) fn last_beat(&self, number: u32) -> Option<Vec<u8>> {
        fs::read(self.path(&format!("{number}.beat"))).ok()
    }

    pub fn set_ending(&self, number: u32, ending: &Ending) -> io::Result<()> {
        write_json(&self.path(&format!("{number}.end")), ending)
    }

    pub(crate) fn ending(&self, number: u32) -> io::Result<Option<Ending>> {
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
