//! Where a job's tasks come from, and what its nodes are told of them.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use remuster_agent::config::{Tasks, visible_devices};
use remuster_controller::server::http::token_hash;
use remuster_core::batch::{Batch, Group};
use remuster_core::placement::Slot;
use remuster_core::signature::Pattern;
use remuster_formats::commands::Commands;
use remuster_formats::job::PROCESSES_MAX;
use remuster_slurm::Allocation;
use remuster_store::{Home, read_json, tasks, write_json};
use serde::{Deserialize, Serialize};

use super::resume;
use crate::error::{Error, Result, say};
use crate::run::{Flags, Identity};
use crate::slurm;

/// What all nodes need to know of a job's tasks, besides their commands. This is stored: fields may
/// be added, with a default, but never renamed or removed.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Settings {
    pub slots: String,
    pub keep_going: bool,
    temporary: Vec<Pattern>,
    variables: Vec<(String, String)>,
    directory: Option<OsString>,
    /// Where the command was typed.
    origin: OsString,
}

impl Settings {
    fn path(home: &Home, uid: &str) -> PathBuf {
        home.job(uid).join("tasks.json")
    }

    pub fn read(home: &Home, uid: &str) -> Result<Settings> {
        let read = read_json(&Settings::path(home, uid));
        let read = read.and_then(|found| found.ok_or(io::ErrorKind::NotFound.into()));
        read.map_err(|error| Error::home(home, error))
    }

    fn of(batch: &Batch) -> Settings {
        let Batch { slots, keep_going, temporary, .. } = batch.clone();
        Settings { slots, keep_going, temporary, ..Settings::default() }
    }

    pub fn for_agent(self, job: &str, list: &Path) -> Tasks {
        let Settings { keep_going, temporary, variables, directory, .. } = self;
        Tasks { job: job.into(), list: list.into(), keep_going, temporary, variables, directory }
    }

    /// In a pod, whose command is the job's `batch` as JSON. Writes its tasks to `list`.
    pub fn of_pod(json: &OsString, list: &Path) -> io::Result<Settings> {
        let batch: Batch = serde_json::from_slice(json.as_encoded_bytes())?;
        tasks::replace(list, indexed(&batch, ""))?;
        tasks::plan(list, &list.with_file_name("no-logs"), 0, false)?;
        Ok(Settings::of(&batch))
    }

    /// For one of the `nodes` that share this machine.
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

/// Each with its level. A task is known by its command, so that holds its index, and a digest of
/// `setting` and of the lower levels: if one of these changes, it has to run again.
fn indexed<'a>(batch: &'a Batch, setting: &str) -> impl Iterator<Item = (u32, String)> + use<'a> {
    let (mut so_far, mut levels) = (setting.to_owned(), Vec::new());
    for groups in batch.groups.chunk_by(|one, other| one.level == other.level) {
        so_far = token_hash(&so_far);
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
            (*level, format!("export REMUSTER_TASK_INDEX={index}; {command}\n# {digest}"))
        })
    })
}

pub struct Source {
    list: List,
    settings: Settings,
}

enum List {
    Lines(Commands),
    /// With their variables and directory, as the file has them.
    Groups(Batch, String),
}

impl Source {
    /// `None` unless the flags are those of a job of tasks.
    pub fn read(flags: &Flags) -> Result<Option<Source>> {
        Source::read_in(flags, None)
    }

    /// `directory` is where the job is to run, if not here.
    pub fn read_in(flags: &Flags, directory: Option<&str>) -> Result<Option<Source>> {
        let Some(options) = flags.batch.clone() else { return Ok(None) };
        let (list, mut settings) = match &flags.manifest {
            None => (
                List::Lines(Commands::read(flags.command[0].as_ref())?),
                Settings { slots: "cpu".into(), ..Settings::default() },
            ),
            Some(manifest) => {
                let (batch, own) = (
                    manifest.batch.clone().unwrap_or_default(),
                    &manifest.tasks[0].pod.containers[0].env,
                );
                let mut program =
                    slurm::node::program(manifest, "", directory, Slot { task: 0, index: 0 }, "");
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
        settings.origin =
            directory.map_or_else(std::env::current_dir, |own| Ok(own.into()))?.into();
        settings.keep_going |= options.keep_going;
        settings.temporary.extend(options.temporary);
        Ok(Some(Source { list, settings }))
    }

    /// Finds the job that these tasks belong to, and makes them its list.
    pub fn store(self, flags: &Flags, home: &Home) -> Result<Identity> {
        let identity = resume::claim(flags, home)?;
        if let Some(before) = Settings::read(home, &identity.uid)
            .ok()
            .filter(|own| own.origin != self.settings.origin)
        {
            say(&format!(
                "remuster: WARNING: what has succeeded ran in {}, and is not run here unless you add --fresh",
                before.origin.display()
            ));
        }
        if self.is_empty() {
            say("remuster: WARNING: there are no commands to run");
        }
        self.store_as(home, &identity.uid)
            .inspect_err(|_| identity.discard_unless_recorded(home))?;
        Ok(identity)
    }

    pub fn store_as(self, home: &Home, uid: &str) -> Result<()> {
        let path = home.task_list(uid);
        let stored = match &self.list {
            List::Lines(commands) => {
                tasks::replace(&path, commands.iter().map(|command| (0, command)))
            }
            List::Groups(batch, setting) => tasks::replace(&path, indexed(batch, setting)),
        };
        stored
            .and_then(|()| write_json(&Settings::path(home, uid), &self.settings))
            .map_err(|error| Error::home(home, error))
    }

    pub fn is_empty(&self) -> bool {
        matches!(&self.list, List::Lines(commands) if commands.iter().next().is_none())
    }

    pub fn is_that_of(&self, home: &Home, uid: &str) -> bool {
        match &self.list {
            List::Lines(commands) => {
                tasks::are(&home.task_list(uid), commands.iter().map(|command| (0, command)))
            }
            List::Groups(batch, setting) => {
                tasks::are(&home.task_list(uid), indexed(batch, setting))
            }
        }
    }
}
