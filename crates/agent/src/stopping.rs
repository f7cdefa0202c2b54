//! Ends every process of an attempt: asks first, kills after the grace period, and bounds the wait.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use remuster_core::Signal;
use rustix::fs::{Mode, OFlags};

use crate::clock::Now;
use crate::config::Config;
use crate::process;

/// The grace period of a hung rank. It has shown that it does not respond, and its peers cannot save their
/// work while they are blocked on it.
const HUNG_GRACE: Duration = Duration::from_millis(250);
/// The name that PyTorch gives a DataLoader's workers. If one dies, its rank raises an error
/// wherever it is, even in the middle of saving; so they are spared until their rank has gone.
const LOADER_WORKER: &str = "pt_data_worker";

/// How long a filter of a rank's output, such as `tee`, gets to write the last of what it has read.
const FILTER_GRACE: Duration = Duration::from_millis(200);

/// How long a [`Cleaner`] may outlive the processes that it cleans up after.
pub const CLEANER_GRACE: Duration = Duration::from_secs(3);

/// A helper that removes a rank's shared memory when the rank has gone, and then exits by itself.
#[derive(Clone, Copy, PartialEq)]
pub enum Cleaner {
    /// Python's or joblib's tracker. What it removes may have a name that the next attempt uses too.
    ResourceTracker,
    /// PyTorch's `torch_shm_manager`. It waits for 2 s first, and its names are unique, so no restart waits
    /// for it.
    ShmManager,
}

impl Cleaner {
    pub fn of(pid: u32) -> Option<Cleaner> {
        let command = process::read(pid, "cmdline")?;
        let mut words = command.split('\0');
        if words.next()?.ends_with("torch_shm_manager") {
            return Some(Cleaner::ShmManager);
        }
        let tracks = |word: &str| word.contains(".resource_tracker import main");
        words.any(tracks).then_some(Cleaner::ResourceTracker)
    }
}

/// How many bytes the process has yet to read, if its standard input is a pipe of its own. That identifies a
/// filter of a rank's output, as in `exec > >(ts)`, which exits by itself once the rank has.
fn unread_input(pid: u32) -> Option<u64> {
    let path = format!("/proc/{pid}/fd/0");
    let pipe =
        fs::read_link(&path).ok().filter(|own| own.to_string_lossy().starts_with("pipe:"))?;
    if fs::read_link("/proc/self/fd/0").is_ok_and(|inherited| inherited == pipe) {
        return None;
    }
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    rustix::io::ioctl_fionread(rustix::fs::open(path, flags, Mode::empty()).ok()?).ok()
}

#[derive(Clone, Copy)]
pub struct Patience {
    pub grace: Duration,
    pub kill_timeout: Duration,
}

impl Config {
    pub(crate) fn patience(&self) -> Patience {
        Patience { grace: self.grace, kill_timeout: self.kill_timeout }
    }
}

pub struct Stopping {
    signal: Signal,
    signalled: BTreeSet<u32>,
    /// The sessions of the hung ranks.
    hung: Vec<u32>,
    began_at: Duration,
    kill_at: Duration,
    kill_timeout: Duration,
    /// When processes other than cleaners were last seen.
    others_seen_at: Duration,
    /// When a filter last had input to read.
    filtered_at: Duration,
}

pub enum Remaining {
    Some,
    None,
    /// These processes have outlived SIGKILL.
    Unreaped(Vec<u32>),
}

impl Stopping {
    pub fn new(signal: Signal, hung: Vec<u32>, patience: Patience, now: Now) -> Stopping {
        let Patience { grace, kill_timeout } = patience;
        let (began_at, kill_at) = (now.awake, now.awake + grace);
        Stopping {
            signal,
            signalled: BTreeSet::new(),
            hung,
            began_at,
            kill_at,
            kill_timeout,
            others_seen_at: began_at,
            filtered_at: began_at,
        }
    }

    pub fn hurry(&mut self, hung: Vec<u32>) {
        self.hung.extend(hung);
    }

    pub fn skip_grace(&mut self, now: Now) {
        self.kill_at = self.kill_at.min(now.awake);
    }

    fn is_filtering(&mut self, pid: u32, now: Now) -> bool {
        let Some(stat) = process::stat(pid).filter(|stat| stat.session != pid) else {
            return false;
        };
        // A process that has only just been forked may have yet to make the pipe its input.
        let is_starting = stat.state == 'R' && stat.cpu == 0;
        let Some(unread) = unread_input(pid) else { return is_starting };
        if unread > 0 {
            self.filtered_at = now.awake;
        }
        now.since(self.filtered_at) < FILTER_GRACE
    }

    /// Signals or kills whatever is due. `roots` are the agent's children that belong to the attempt: ranks,
    /// and their orphans.
    pub fn advance(&mut self, roots: Vec<u32>, now: Now) -> Remaining {
        self.advance_sparing(roots, now, |_| false)
    }

    /// Like [`Stopping::advance`], but a session that `is_saving` is not asked to stop until it has finished.
    pub fn advance_sparing(
        &mut self,
        roots: Vec<u32>,
        now: Now,
        is_saving: impl Fn(u32) -> bool,
    ) -> Remaining {
        if roots.is_empty() {
            // A halt may stop more ranks later, and each must get a full grace period.
            self.kill_at += now.since(self.began_at);
            self.began_at = now.awake;
            return Remaining::None;
        }
        if now.since(self.kill_at) > self.kill_timeout {
            return Remaining::Unreaped(process::trees(roots));
        }
        let mut cleaners = Vec::new();
        for root in roots {
            // What a rank starts while it handles the signal is left alone until it is orphaned.
            let asking = !self.signalled.contains(&root) && !self.is_filtering(root, now);
            for pid in process::trees(vec![root]) {
                let Some(stat) = process::stat(pid) else { continue };
                if Cleaner::of(pid).is_some() {
                    cleaners.push(pid);
                    process::signal(pid, Signal::CONT);
                    continue;
                }
                self.others_seen_at = now.awake;
                let is_hung = self.hung.contains(&stat.session);
                let overdue = is_hung && now.since(self.began_at) >= HUNG_GRACE;
                if stat.state == 'T' || overdue || now.awake >= self.kill_at {
                    process::signal(pid, Signal::KILL);
                } else if asking
                    && (pid == root || stat.name != LOADER_WORKER)
                    && (is_hung || !is_saving(stat.session))
                    && self.signalled.insert(pid)
                {
                    process::signal(pid, self.signal);
                }
            }
        }
        if now.since(self.others_seen_at) >= CLEANER_GRACE.min(self.kill_timeout / 2) {
            cleaners.into_iter().for_each(|pid| process::signal(pid, Signal::KILL));
        }
        Remaining::Some
    }
}
