//! How the tasks of one step, which know nothing else of each other, find their job.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use remuster_agent::process;
use remuster_core::model::id::Uid;
use remuster_store::{Home, read_json, write_json};
use serde::{Deserialize, Serialize};

use crate::Step;
use crate::files::created;

const LOOK_MAX: Duration = Duration::from_secs(1);
/// A step's directory is of no use once its tasks have read it.
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);

pub struct Mailbox(PathBuf);

/// What a step's first task tells the others.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Announcement {
    /// The job's UID, or `None` if the first task could not begin a job.
    pub job: Option<Uid>,
    pub exit_code: Option<u8>,
}

impl Mailbox {
    /// The mailbox for this run of remuster in the step. A task may run it several times, and its nth run
    /// shares a mailbox with the nth runs of the other tasks.
    pub fn of_step(home: &Home, step: &Step) -> io::Result<Mailbox> {
        let directory = Mailbox::named(home, &step.key)?.0.with_file_name("");
        let mut turn = 0;
        loop {
            let own = Mailbox(directory.join(turn.to_string()));
            let pid_file = File::create_new(own.pid_file(step.node, step.local_task));
            let signed = pid_file.and_then(|mut file| writeln!(file, "{}", std::process::id()));
            if created(signed)? {
                return Ok(own);
            }
            turn += 1;
        }
    }

    /// The file in which a task records its pid when it arrives.
    fn pid_file(&self, node: u32, local_task: u32) -> PathBuf {
        self.0.with_added_extension(format!("{node}.{local_task}"))
    }

    /// Waits for the first task on this node to exit. If that has not arrived within `patience`, it gives up.
    pub fn outlast_first(&self, step: &Step, patience: Duration) {
        let began = Instant::now();
        loop {
            let text = fs::read_to_string(self.pid_file(step.node, 0)).unwrap_or_default();
            let lives = |pid| process::stat(pid).is_some_and(|stat| stat.state != 'Z');
            if !text.trim().parse().map_or(began.elapsed() < patience, lives) {
                return;
            }
            std::thread::sleep(LOOK_MAX.min(began.elapsed() / 4));
        }
    }

    pub fn named(home: &Home, key: &str) -> io::Result<Mailbox> {
        let directory = home.path().join("steps").join(key.replace('/', "_"));
        home.create().and_then(|()| fs::create_dir_all(&directory))?;
        Ok(Mailbox(directory.join("0")))
    }

    pub fn say(&self, announcement: &Announcement) -> io::Result<()> {
        write_json(&self.0, announcement)
    }

    /// Waits up to `patience` for an announcement. With `last`, it waits for the one that has the exit code.
    pub fn hear(&self, patience: Duration, last: bool) -> io::Result<Option<Announcement>> {
        let began = Instant::now();
        loop {
            let announcement: Option<Announcement> = read_json(&self.0)?;
            if announcement
                .as_ref()
                .is_some_and(|announcement| !last || announcement.exit_code.is_some())
                || began.elapsed() >= patience
            {
                return Ok(announcement);
            }
            std::thread::sleep(LOOK_MAX.min(began.elapsed() / 4));
        }
    }

    /// Removes the mailboxes of old steps.
    pub fn tidy(home: &Home) {
        for entry in fs::read_dir(home.path().join("steps")).into_iter().flatten().flatten() {
            let age = entry
                .metadata()
                .and_then(|own| own.modified())
                .ok()
                .and_then(|at| at.elapsed().ok());
            drop(age.filter(|&age| age > KEPT_FOR).map(|_| fs::remove_dir_all(entry.path())));
        }
    }
}
