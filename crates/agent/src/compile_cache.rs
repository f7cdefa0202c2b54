//! Carries what `torch.compile` has built to nodes that join the job later, through a shared home.
//!
//! Inductor's cache, with Triton's inside it, is a local directory of files named by their content.
//! The first node copies new files to the job's directory, and each node copies them in as it joins.
//! Ranks never use the shared copy, so they need no locks on a network and no variable is set.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};
use std::{env, io, thread};

use remuster_core::model::id::Uid;
use remuster_store::Home;

use crate::config::Config;

/// A home often has a quota, which the job's checkpoints may need.
const BYTES_MAX: u64 = 256 << 20;
/// Compilers write some files in place, so a file is copied only once it has rested for this long.
const REST: Duration = Duration::from_secs(2);
/// Most compiling happens at the start of a job, so the pause between copies grows to this.
const PAUSE_MAX: Duration = Duration::from_secs(120);
/// Locks mean nothing on another node, and precompiled headers alone would reach the limit.
const LEFT_OUT: [&str; 2] = ["locks", "precompiled_headers"];

pub struct CompileCache {
    shared: PathBuf,
    publishes: Arc<AtomicBool>,
}

impl CompileCache {
    /// Begins to copy in the background. Returns `None` if there is no other node or the user has chosen
    /// a cache directory.
    pub fn start(config: &Config, job: &Uid) -> Option<CompileCache> {
        let is_chosen = env::var_os("TORCHINDUCTOR_CACHE_DIR").is_some();
        if is_chosen || !config.has_peers || config.logs.home.is_empty() {
            return None;
        }
        let job = Home::new(config.logs.home.clone().into()).job(job);
        let cache = CompileCache { shared: job.join("compiled"), publishes: Arc::default() };
        let copier = Copier {
            local: default_directory()?,
            shared: cache.shared.join(processor_kind()),
            job,
            draft: format!(".remuster-{}", config.incarnation),
            publishes: cache.publishes.clone(),
        };
        thread::Builder::new().name("compile-cache".into()).spawn(|| copier.run()).ok()?;
        Some(cache)
    }

    /// Sets whether this node is the one whose files are copied to the home.
    pub fn set_publishing(&self, publishes: bool) {
        self.publishes.store(publishes, Ordering::Relaxed);
    }

    /// Deletes the shared copy, because the job has ended.
    pub fn finish(&self) {
        if self.publishes.swap(false, Ordering::Relaxed) {
            let _ = fs::remove_dir_all(&self.shared);
        }
    }
}

struct Copier {
    local: PathBuf,
    shared: PathBuf,
    job: PathBuf,
    /// The name that a file has while it is being copied.
    draft: String,
    publishes: Arc<AtomicBool>,
}

struct Entry {
    modified: SystemTime,
    relative: PathBuf,
    bytes: u64,
}

impl Copier {
    /// A failed copy only means that a rank compiles, so errors are not reported.
    fn run(self) {
        let started = Instant::now();
        let mut copied_until = SystemTime::now() - REST;
        let mut bytes = self.fetch();
        while bytes <= BYTES_MAX {
            thread::sleep((started.elapsed() / 8).clamp(REST, PAUSE_MAX));
            let publishes = || self.publishes.load(Ordering::Relaxed);
            if !(publishes() && self.job.is_dir() && is_own(&self.local)) {
                continue;
            }
            let until = SystemTime::now() - REST;
            let mut fresh = entries(&self.local);
            fresh.retain(|entry| copied_until < entry.modified && entry.modified <= until);
            copied_until = until;
            for entry in fresh {
                bytes += entry.bytes;
                if bytes > BYTES_MAX || !publishes() {
                    break;
                }
                let _ = self.copy(&entry, &self.local, &self.shared);
            }
        }
    }

    /// Copies in the files that this node lacks. Returns the size of the shared copy.
    fn fetch(&self) -> u64 {
        let shared = entries(&self.shared);
        if !shared.is_empty() && fs::create_dir_all(&self.local).is_ok() && is_own(&self.local) {
            for entry in shared.iter().filter(|entry| !self.local.join(&entry.relative).exists()) {
                let _ = self.copy(entry, &self.shared, &self.local);
            }
        }
        shared.iter().map(|entry| entry.bytes).sum()
    }

    fn copy(&self, entry: &Entry, from: &Path, to: &Path) -> io::Result<()> {
        let target = to.join(&entry.relative);
        let draft = target.with_file_name(&self.draft);
        fs::create_dir_all(target.parent().unwrap_or(to))?;
        let copied = fs::copy(from.join(&entry.relative), &draft)
            .and_then(|_| File::open(&draft)?.set_modified(entry.modified))
            .and_then(|()| fs::rename(&draft, &target));
        copied.inspect_err(|_| drop(fs::remove_file(&draft)))
    }
}

/// The files below `root`, oldest first, so that an index is never copied before the files that it names.
fn entries(root: &Path) -> Vec<Entry> {
    let mut found = Vec::new();
    let mut directories = vec![PathBuf::new()];
    while let Some(directory) = directories.pop() {
        for child in fs::read_dir(root.join(&directory)).into_iter().flatten().flatten() {
            let name = child.file_name().to_string_lossy().into_owned();
            let is_draft = name.starts_with('.') || name.starts_with("tmp.");
            if is_draft || LEFT_OUT.contains(&&*name) {
                continue;
            }
            let Ok(metadata) = child.metadata() else { continue };
            let relative = directory.join(child.file_name());
            if metadata.is_dir() {
                directories.push(relative);
            } else if let (true, Ok(modified)) = (metadata.is_file(), metadata.modified()) {
                found.push(Entry { modified, relative, bytes: metadata.len() });
            }
        }
    }
    found.sort_by_key(|entry| entry.modified);
    found
}

/// The cache holds code, and anyone could have made a directory of that name in `/tmp`.
fn is_own(directory: &Path) -> bool {
    let user = rustix::process::geteuid().as_raw();
    directory.symlink_metadata().is_ok_and(|metadata| metadata.uid() == user)
}

/// Where torch keeps the cache by default, following Python's `gettempdir` and `getuser`.
fn default_directory() -> Option<PathBuf> {
    let first = |names: &[&str]| {
        names.iter().filter_map(|name| env::var(name).ok()).find(|value| !value.is_empty())
    };
    let user = first(&["LOGNAME", "USER", "LNAME", "USERNAME"]).or_else(|| {
        let id = rustix::process::getuid().as_raw().to_string();
        let accounts = fs::read_to_string("/etc/passwd").ok()?;
        let account = accounts.lines().find(|line| line.split(':').nth(2) == Some(&id))?;
        account.split(':').next().map(str::to_owned)
    })?;
    let user = user.replace(['\\', '/', ':', '*', '?', '"', '<', '>', '|'], "_");
    let temporary = first(&["TMPDIR", "TEMP", "TMP"]).unwrap_or("/tmp".into());
    Some(Path::new(&temporary).join(format!("torchinductor_{user}")))
}

/// Names the processor's instruction set. Inductor builds with `-march=native`, which its keys do not cover.
fn processor_kind() -> String {
    let text = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let features = text.lines().find(|line| line.starts_with("flags") || line.starts_with("Feat"));
    let mut hasher = DefaultHasher::new();
    features.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}
