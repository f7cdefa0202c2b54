//! Finds the processes that a task's shell has left behind.
//!
//! The agent is a subreaper, so each such process is, or descends from, a child of its main thread. A child
//! belongs to the slot whose process group it is in, or else to the slot that its environment names. If it
//! has shed both, every task that began before it waits for it, up to a timeout.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc;
use std::{fs, io};

use rustix::time::{ClockId, clock_gettime};
use tokio::runtime::Handle;

use crate::process;

const SLOT_ENTRY: &[u8] = b"REMUSTER_SLOT=";

pub struct Orphans {
    /// The agent's runtime, which runs its tasks on the main thread.
    main_thread: Handle,
    /// The process group of each slot's latest task.
    groups: Vec<AtomicU32>,
}

/// The processes of one run of a task.
pub struct Family<'a> {
    orphans: &'a Orphans,
    slot: u32,
    /// When the run began, in the ticks since boot by which `/proc` dates a process.
    began_at: u64,
}

pub struct Orphan {
    pub pid: u32,
    pub name: String,
    /// Whether the process is known to be the task's, and so may be killed with it.
    pub is_certain: bool,
}

impl Orphans {
    /// Must be called on the main thread.
    pub fn new(slots: u32) -> Orphans {
        let groups = (0..slots).map(|_| AtomicU32::new(0)).collect();
        Orphans { main_thread: Handle::current(), groups }
    }

    /// Begins to track a run's processes. Call it before the slot starts its task.
    pub fn family(&self, slot: u32) -> Family<'_> {
        let now = clock_gettime(ClockId::Boottime);
        let began_at = (now.tv_sec * 100 + now.tv_nsec / 10_000_000).cast_unsigned();
        Family { orphans: self, slot, began_at }
    }

    /// The main thread's children, or `None` if it has none. That common case is checked first, because not
    /// every kernel lists children, and reading all of `/proc` takes longer than a short task.
    fn list(&self) -> io::Result<Option<Vec<u32>>> {
        if !self.on_main_thread(|| process::is_own_child(None))? {
            return Ok(None);
        }
        let mut children = process::children(std::process::id());
        self.on_main_thread(|| {
            children.retain(|&pid| process::is_own_child(Some(pid)));
            Some(children)
        })
    }

    fn on_main_thread<T: Send + 'static>(
        &self,
        ask: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<T> {
        let (sender, answer) = mpsc::sync_channel(1);
        self.main_thread.spawn(async move { _ = sender.send(ask()) });
        answer.recv().map_err(io::Error::other)
    }
}

impl Family<'_> {
    pub fn set_group(&self, group: u32) {
        self.orphans.groups[self.slot as usize].store(group, Ordering::Relaxed);
    }

    /// The run's remaining processes, or `None` once all have ended. An empty list means that it is not known
    /// yet.
    pub fn remaining(&self) -> Option<Vec<Orphan>> {
        let look = || {
            let Some(listed) = self.orphans.list()? else { return Ok(None) };
            let mut own = Vec::new();
            for &pid in &listed {
                own.extend(self.claim(pid)?);
            }
            // A process that has ended since it was listed may have left children of its own.
            let is_over = own.is_empty()
                && self.orphans.list()?.iter().flatten().all(|pid| listed.contains(pid));
            io::Result::Ok((!is_over).then_some(own))
        };
        look().unwrap_or(Some(Vec::new()))
    }

    /// Returns the process as this run's orphan, or `None` if it has ended or is another task's.
    fn claim(&self, pid: u32) -> io::Result<Option<Orphan>> {
        let stat = fs::read(format!("/proc/{pid}/stat"))?;
        let stat = String::from_utf8_lossy(&stat);
        let parts = stat.split_once('(').and_then(|(_, rest)| rest.rsplit_once(')'));
        let (name, rest) = parts.ok_or(io::ErrorKind::InvalidData)?;
        let fields: Vec<&str> = rest.split_ascii_whitespace().collect();
        let number = |at: usize| fields.get(at).and_then(|own| own.parse::<u64>().ok());
        let (group, threads, started_at) = (number(2), number(17), number(19));
        // A process whose first thread has ended looks dead as well.
        if fields.first() == Some(&"Z") && threads == Some(1) {
            return Ok(None);
        }
        let is_group = |own: &AtomicU32| group == Some(own.load(Ordering::Relaxed).into());
        let by_group = self.orphans.groups.iter().position(is_group).map(|slot| slot as u32);
        let slot = by_group.or_else(|| {
            let variables = fs::read(format!("/proc/{pid}/environ")).ok()?;
            let mut entries = variables.split(|&byte| byte == 0);
            str::from_utf8(entries.find_map(|own| own.strip_prefix(SLOT_ENTRY))?).ok()?.parse().ok()
        });
        let is_own = slot.map_or(started_at >= Some(self.began_at), |slot| slot == self.slot);
        Ok(is_own.then(|| Orphan { pid, name: name.to_owned(), is_certain: slot.is_some() }))
    }
}
