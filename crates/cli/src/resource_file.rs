//! Follows a resource file, by the marker files of Huawei's CANN Graph Engine.
//!
//! ```text
//! redeploy --rename--> .redeploy.taken --recover--> .redeploy.answer.* --rename--> redeploy.done
//!                                                                                  redeploy.error
//! ```
//!
//! Only the marker is a request, so it does not matter how or how long ago the file was changed.
//! Each step is a rename, so a server that dies at any point leaves the next to answer, once.

use std::fs;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use remuster_controller::server::api::Refusal;
use remuster_controller::server::{Handle, InventoryChange};
use remuster_core::health::Subject;
use remuster_formats::Problem;
use remuster_formats::resource_file::{self, Node};
use rustix::fs::inotify;
use tokio::io::unix::AsyncFd;

use crate::display::describe;
use remuster_launcher::{Error, Result};

pub const VARIABLE: &str = "RESOURCE_CONFIG_PATH";
const REQUEST: &str = "redeploy";
const TAKEN: &str = ".redeploy.taken";
/// The name of each answer file, and its name while it is being written.
const DONE: (&str, &str) = ("redeploy.done", ".redeploy.answer.done");
const ERROR: (&str, &str) = ("redeploy.error", ".redeploy.answer.error");
/// A copy of the resource file as it was last applied, from which a later server sees what has been removed
/// since.
const APPLIED: &str = ".redeploy.applied";
/// Polling catches what inotify does not see, such as another machine's writes to NFS.
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// How much of a marker's text is repeated in its answer.
const NAME_CHARS_MAX: usize = 200;

pub struct ResourceFile {
    path: PathBuf,
    bytes: Vec<u8>,
    /// The nodes that the file listed when it was last applied.
    pub nodes: Vec<Node>,
}

fn read(path: &Path) -> std::result::Result<(Vec<u8>, Vec<Node>), Vec<Problem>> {
    let bytes = remuster_formats::read(path).map_err(|problem| vec![problem])?;
    let nodes = resource_file::parse(&remuster_formats::file_name(path), &bytes)?;
    Ok((bytes, nodes))
}

impl ResourceFile {
    /// Reads the resource file that the flag names, or else the one that the variable names.
    pub fn open(flag: Option<&Path>) -> Result<Option<ResourceFile>> {
        let variable = std::env::var_os(VARIABLE).filter(|path| !path.is_empty());
        let Some(path) = flag.map(PathBuf::from).or(variable.map(PathBuf::from)) else {
            return Ok(None);
        };
        let path = std::path::absolute(path)?;
        let (bytes, nodes) =
            read(&path).map_err(|problems| Error::Refused(Box::new(Refusal::of_file(problems))))?;
        Ok(Some(ResourceFile { path, bytes, nodes }))
    }

    fn beside(&self, name: &str) -> PathBuf {
        self.path.with_file_name(name)
    }

    /// Serves redeploy requests until the engine stops.
    pub async fn follow(mut self, handle: Handle, log: fn(&str)) {
        let notify = self.path.parent().and_then(|directory| notify(directory).ok());
        if let Ok(applied) = read(&self.beside(APPLIED)) {
            (self.bytes, self.nodes) = applied;
        }
        // Apply the file now, unless a waiting request will do so and report the outcome. It is read again,
        // since this server may have been a standby for a long time.
        let is_asked = self.beside(TAKEN).exists() || self.beside(REQUEST).exists();
        if !is_asked && let Ok((bytes, nodes)) = read(&self.path) {
            handle.reload_inventory(std::mem::replace(&mut self.nodes, nodes.clone()), nodes).await;
            self.bytes = bytes;
        }
        self.remember();
        let mut complaint = None;
        loop {
            match self.serve(&handle, log).await {
                Ok(true) => complaint = None,
                Ok(false) => return,
                Err(error) if complaint.replace(error.kind()) == Some(error.kind()) => {}
                Err(error) => log(&format!(
                    "WARNING: cannot answer beside {}: {error}; make its directory writable",
                    self.path.display()
                )),
            }
            let _ = tokio::time::timeout(LOOK_EVERY, ring(notify.as_ref())).await;
        }
    }

    fn remember(&self) {
        let draft = self.beside(&format!("{APPLIED}.draft"));
        let _ = remuster_store::replace(&self.beside(APPLIED), &draft, |draft| {
            fs::write(draft, &self.bytes)
        });
    }

    /// Serves one request, if there is one. Returns false if the engine has stopped.
    async fn serve(&mut self, handle: &Handle, log: fn(&str)) -> io::Result<bool> {
        let taken = self.beside(TAKEN);
        if !taken.exists() {
            self.publish()?;
            if !self.beside(REQUEST).exists() {
                return Ok(true);
            }
            // Old answers are removed before the marker, so that a client that sees it gone finds only its
            // own answer.
            [DONE, ERROR].iter().try_for_each(|(name, _)| remove(&self.beside(name)))?;
            fs::rename(self.beside(REQUEST), &taken)?;
        }
        let (mut lines, mut succeeded) = (Vec::new(), false);
        match read(&self.path) {
            Err(problems) => {
                lines.push("nothing has changed, as the resource file cannot be used".into());
                lines.extend(problems.iter().map(|own| format!("{own}; {}", own.hint)));
            }
            Ok((bytes, nodes)) => {
                let answer = handle.reload_inventory(self.nodes.clone(), nodes.clone()).await;
                let Some(outcome) = answer.outcome().await else { return Ok(false) };
                succeeded = outcome.services.iter().all(|(_, failure)| failure.is_none());
                (self.bytes, self.nodes, lines) = (bytes, nodes, in_words(&outcome));
            }
        }
        let (name, staged) = if succeeded { DONE } else { ERROR };
        log(&format!("{name}: {}", lines.join("; ")));
        lines.insert(0, format!("request: {}", describe_request(&taken)));
        [DONE, ERROR].iter().try_for_each(|(_, staged)| remove(&self.beside(staged)))?;
        let mut file = fs::File::create(self.beside(staged))?;
        // On a full disk, an empty file's name still tells success from failure.
        let _ = file.write_all((lines.join("\n") + "\n").as_bytes()).and_then(|()| file.sync_all());
        remove(&taken)?;
        self.remember();
        self.publish().map(|()| true)
    }

    /// Renames a finished answer into place, if there is one.
    fn publish(&self) -> io::Result<()> {
        let mut ready =
            [DONE, ERROR].into_iter().filter(|(_, staged)| self.beside(staged).exists());
        ready.try_for_each(|(name, staged)| fs::rename(self.beside(staged), self.beside(name)))
    }
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::IsADirectory => fs::remove_dir(path),
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}

/// Names a request by its marker's first line, or else by the marker's modification time.
fn describe_request(marker: &Path) -> String {
    let found = fs::metadata(marker).ok();
    let text = found.as_ref().filter(|own| own.is_file()).map(|_| remuster_formats::read(marker));
    let text =
        String::from_utf8_lossy(&text.and_then(|own| own.ok()).unwrap_or_default()).into_owned();
    let made =
        found.and_then(|own| own.modified().ok()?.duration_since(std::time::UNIX_EPOCH).ok());
    match text.lines().next().map(str::trim).filter(|line| !line.is_empty()) {
        Some(line) => line.chars().take(NAME_CHARS_MAX).collect(),
        None => describe::local_time(remuster_core::Time::default() + made.unwrap_or_default()),
    }
}

fn in_words(outcome: &InventoryChange) -> Vec<String> {
    let list = |what: &str, subjects: &[Subject]| {
        subjects.iter().map(|subject| format!("{what}: {subject}")).collect::<Vec<_>>()
    };
    let mut lines = [list("lost", &outcome.lost), list("back", &outcome.regained)].concat();
    lines.extend(outcome.services.iter().map(|(name, failure)| match failure {
        Some(why) => format!("{name} has failed: {why}"),
        None => format!("{name} answers"),
    }));
    lines.extend(outcome.services.is_empty().then(|| "no service is hit".into()));
    lines.extend(
        outcome.still_failed.iter().map(|name| format!("{name} had failed before, and still has")),
    );
    lines
}

fn notify(directory: &Path) -> io::Result<AsyncFd<OwnedFd>> {
    let fd = inotify::init(inotify::CreateFlags::NONBLOCK | inotify::CreateFlags::CLOEXEC)?;
    let events = inotify::WatchFlags::CLOSE_WRITE | inotify::WatchFlags::MOVED_TO;
    inotify::add_watch(&fd, directory, events)?;
    // SAFETY: an `OwnedFd` stays open and the same for as long as it is registered.
    Ok(unsafe { AsyncFd::register(fd) }?)
}

async fn ring(notify: Option<&AsyncFd<OwnedFd>>) {
    let Some(notify) = notify else { return std::future::pending().await };
    if let Ok(mut ready) = notify.readable().await {
        while rustix::io::read(notify.get_ref(), &mut [0; 4096]).is_ok() {}
        ready.clear_ready();
    }
}
