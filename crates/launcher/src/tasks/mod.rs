//! Where a job's tasks come from, and what its nodes are told of them.

mod fingerprint;
mod resume;

use std::borrow::Cow;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use remuster_agent::config::{Tasks, visible_devices};
use remuster_core::model::batch::{Batch, Group};
use remuster_core::model::id::Uid;
use remuster_core::model::launch::LaunchSpec;
use remuster_core::model::placement::ReplicaId;
use remuster_core::model::signature::Pattern;
use remuster_formats::commands::Commands;
use remuster_formats::digest::sha256;
use remuster_formats::job::PROCESSES_MAX;
use remuster_slurm::Allocation;
use remuster_store::tasks::{self, Likeness, Replaced};
use remuster_store::{Home, read_json, write_json};
use serde::{Deserialize, Serialize};

use self::fingerprint::{DIGEST_PREFIX, Fingerprinter, Setting};
use crate::Identity;
use crate::error::{Error, Result, say};
use crate::slurm;
use remuster_core::wording::counted;

/// What all nodes need to know of a job's tasks, besides their commands. This is stored: fields may
/// be added, with a default, but never renamed or removed.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Settings {
    pub slots: String,
    pub keep_going: bool,
    temporary: Vec<Pattern>,
    /// The job file's variables, which are emptied when the job ends.
    variables: Vec<(String, String)>,
    directory: Option<OsString>,
    /// The directory in which the command was run.
    origin: OsString,
}

impl Settings {
    fn path(home: &Home, uid: &Uid) -> PathBuf {
        tasks::settings_path(&home.task_list(uid))
    }

    pub fn read(home: &Home, uid: &Uid) -> Result<Settings> {
        let read = read_json(&Settings::path(home, uid));
        let read = read.and_then(|found| found.ok_or(io::ErrorKind::NotFound.into()));
        read.map_err(|error| Error::home(home, error))
    }

    fn of(batch: &Batch) -> Settings {
        let Batch { slots, keep_going, temporary, .. } = batch.clone();
        Settings { slots, keep_going, temporary, ..Settings::default() }
    }

    fn fingerprinter(&self, uid: &Uid) -> Fingerprinter {
        let setting = Setting {
            uid,
            directory: &Path::new(&self.origin).join(self.directory.clone().unwrap_or_default()),
            variables: &self.variables,
        };
        Fingerprinter::new(&setting, std::env::vars_os())
    }

    /// Whether the variables that a live job's tasks name have the same values in this process as in
    /// the one that began the job.
    pub fn have_same_values(home: &Home, uid: &Uid) -> Result<bool> {
        let (settings, list) = (Settings::read(home, uid)?, home.task_list(uid));
        let likeness = tasks::commands(&list)
            .and_then(|all| tasks::compare(&list, all.into_iter(), || settings.fingerprinter(uid)));
        Ok(likeness.map_err(|error| Error::home(home, error))? == Likeness::SameWork)
    }

    pub fn for_agent(self, job: &Uid, list: &Path) -> Tasks {
        let Settings { keep_going, temporary, variables, directory, .. } = self;
        Tasks { job: job.clone(), list: list.into(), keep_going, temporary, variables, directory }
    }

    /// Reads the settings in a pod, whose command is the job's `batch` as JSON. Writes its tasks to `list`.
    pub fn of_pod(json: &OsString, list: &Path) -> io::Result<Settings> {
        let batch: Batch = serde_json::from_slice(json.as_encoded_bytes())?;
        tasks::create(list, indexed(&batch, ""))?;
        tasks::plan(list, &list.with_file_name("no-logs"), 0, false)?;
        Ok(Settings::of(&batch))
    }

    /// The number of slots for each of the `nodes` that share this machine.
    pub fn slot_count(&self, nodes: u32) -> Result<u32> {
        let count = match (self.slots.parse(), &*self.slots) {
            (Ok(count), _) => count,
            (_, "gpu") => {
                let listed = visible_devices()
                    .map(|(_, all)| all.iter().filter(|id| !id.is_empty()).count());
                listed.unwrap_or_else(|| remuster_agent::machine_gpus().len()) as u32 / nodes
            }
            _ => {
                let usable =
                    std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32);
                // Not every site confines a job to its CPUs.
                (Allocation::cpus().map_or(usable, |own| own.min(usable)) / nodes).max(1)
            }
        };
        let none = || {
            Error::input(
                "each slot is to have a GPU, and this node has none",
                "check the driver and CUDA_VISIBLE_DEVICES, or give a number",
            )
        };
        Some(count.min(PROCESSES_MAX)).filter(|&count| count > 0).ok_or_else(none)
    }
}

/// The level and command of each task of `batch`. A task is identified by its command, so the command
/// includes the task's index, and a digest of `setting` and of the lower levels. If any of these changes, the
/// task runs again.
fn indexed<'a>(batch: &'a Batch, setting: &str) -> impl Iterator<Item = (u32, String)> + use<'a> {
    let (mut so_far, mut levels) = (setting.to_owned(), Vec::new());
    for groups in batch.groups.chunk_by(|one, other| one.level == other.level) {
        so_far = sha256(&so_far);
        levels.push((groups, so_far[..12].to_owned()));
        let mut parts: Vec<String> =
            groups.iter().map(|own| format!("\0{} {}", own.count, own.command)).collect();
        parts.sort();
        so_far.extend(parts);
    }
    levels.into_iter().flat_map(|(groups, digest)| {
        let tasks =
            groups.iter().flat_map(|group| (0..group.count).map(move |index| (group, index)));
        tasks.map(move |(Group { level, command, .. }, index)| {
            (
                *level,
                format!("export REMUSTER_TASK_INDEX={index}; {command}{DIGEST_PREFIX}{digest}"),
            )
        })
    })
}

pub struct Source {
    list: List,
    settings: Settings,
}

enum List {
    Lines(Commands),
    /// A job file's batch, and its variables and working directory as JSON.
    Groups(Batch, String),
}

impl Source {
    /// Reads the spec's tasks. Returns `None` unless the job is a batch.
    pub fn read(spec: &LaunchSpec) -> Result<Option<Source>> {
        let Some(options) = spec.task_options().cloned() else { return Ok(None) };
        let (list, mut settings) = match &spec.manifest {
            None => (
                List::Lines(Commands::read(spec.command[0].as_ref())?),
                Settings { slots: "cpu".into(), ..Settings::default() },
            ),
            Some(manifest) => {
                let (batch, own) = (
                    manifest.batch.clone().unwrap_or_default(),
                    &manifest.tasks[0].pod.containers[0].env,
                );
                let mut program = slurm::node::program(
                    manifest,
                    &"".into(),
                    spec.directory.to_str(),
                    ReplicaId { task: 0, index: 0 },
                    "",
                );
                program.env.retain(|(name, _)| own.iter().any(|(given, _)| given == name));
                let (variables, directory) = (program.env, program.directory.map(OsString::from));
                let settings = Settings { variables, directory, ..Settings::of(&batch) };
                let written =
                    (&settings.variables, &manifest.tasks[0].pod.containers[0].working_dir);
                (
                    List::Groups(batch, serde_json::to_string(&written).map_err(io::Error::from)?),
                    settings,
                )
            }
        };
        if let Some(missing) = settings.directory.as_ref().filter(|path| !Path::new(path).is_dir())
        {
            return Err(Error::input(
                format!("there is no directory {}", missing.display()),
                "create it, or name another",
            ));
        }
        settings.slots = options.slots.unwrap_or(settings.slots);
        settings.origin = spec.directory.clone();
        settings.keep_going |= options.keep_going;
        settings.temporary.extend(options.temporary);
        Ok(Some(Source { list, settings }))
    }

    /// Finds the job that these tasks belong to, and stores them as its list.
    pub fn store(self, spec: &LaunchSpec, home: &Home) -> Result<Identity> {
        let identity = resume::claim(spec, home)?;
        let origin = Settings::read(home, &identity.uid).ok().map(|before| before.origin);
        if let Some(origin) = origin.filter(|own| *own != self.settings.origin)
            && !tasks::has_versions(&home.task_list(&identity.uid))
        {
            say(&format!(
                "remuster: WARNING: an earlier remuster last ran this job in {}; what has succeeded is not run here unless you add --fresh",
                origin.display()
            ));
        }
        if self.is_empty() {
            say("remuster: WARNING: there are no commands to run");
        }
        let stored = self.store_as(home, &identity.uid);
        let Replaced { changed, was_damaged } =
            stored.inspect_err(|_| identity.discard_unless_recorded(home))?;
        if was_damaged {
            say(
                "remuster: WARNING: the record of this job's tasks is damaged, so all of them run again",
            );
        } else if changed > 0 {
            say(&format!(
                "remuster: running {} again, whose directory, variables or lower levels have changed",
                counted(changed, "task")
            ));
        }
        Ok(identity)
    }

    pub fn store_as(self, home: &Home, uid: &Uid) -> Result<Replaced> {
        let fingerprinter = || self.settings.fingerprinter(uid);
        tasks::replace(&home.task_list(uid), &home.logs(uid), self.tasks(), fingerprinter)
            .and_then(|replaced| {
                write_json(&Settings::path(home, uid), &self.settings).map(|()| replaced)
            })
            .map_err(|error| Error::home(home, error))
    }

    /// The level and command of each task.
    fn tasks(&self) -> Box<dyn Iterator<Item = (u32, Cow<'_, str>)> + '_> {
        match &self.list {
            List::Lines(commands) => Box::new(commands.iter().map(|command| (0, command.into()))),
            List::Groups(batch, setting) => {
                Box::new(indexed(batch, setting).map(|(level, command)| (level, command.into())))
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        matches!(&self.list, List::Lines(commands) if commands.iter().next().is_none())
    }

    /// Whether the job has these lines, in whatever directory and with whatever variables.
    pub fn is_that_of(&self, home: &Home, uid: &Uid) -> bool {
        self.likeness(home, uid) >= Likeness::SameLines
    }

    pub fn is_work_of(&self, home: &Home, uid: &Uid) -> bool {
        self.likeness(home, uid) == Likeness::SameWork
    }

    fn likeness(&self, home: &Home, uid: &Uid) -> Likeness {
        tasks::compare(&home.task_list(uid), self.tasks(), || self.settings.fingerprinter(uid))
            .unwrap_or(Likeness::Other)
    }
}
