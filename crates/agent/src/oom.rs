//! Tells a kill by the kernel for memory from any other SIGKILL.

use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::kernel::{DEVICE, KernelLog};
use crate::process;

/// A large process takes seconds to die. A kill longer ago than this explains nothing.
const RELEVANT_FOR: Duration = Duration::from_secs(15);
const KERNEL_LINES_MAX: usize = 64;
/// The initial pid namespace, to which the pids in the kernel's log belong.
const FIRST_PID_NAMESPACE: &str = "pid:[4026531836]";

/// Watches for OOM kills. The kernel's log names the process, but is often closed to users. A cgroup's
/// counter is always readable, but only says that some process in the cgroup was killed.
pub struct OomWatch {
    kernel_log: Option<KernelLog>,
    kills: VecDeque<(Instant, u32, String)>,
    /// For each counter file, its last value and the times of its recent increases.
    counters: BTreeMap<PathBuf, (u64, VecDeque<Instant>)>,
}

impl OomWatch {
    pub fn new() -> OomWatch {
        let comparable = fs::read_link("/proc/self/ns/pid")
            .is_ok_and(|link| link == Path::new(FIRST_PID_NAMESPACE));
        let kernel_log = comparable.then(|| KernelLog::open(DEVICE.as_ref()));
        OomWatch { kernel_log, kills: VecDeque::new(), counters: BTreeMap::new() }
    }

    /// Begins to watch the cgroup of `pid`, and returns its counter.
    pub fn track(&mut self, pid: u32) -> Option<PathBuf> {
        let counters = process::memory_files(pid, ["memory.oom_control", "memory.events"]);
        let counter = counters.into_iter().find(|counter| counter.exists())?;
        if !self.counters.contains_key(&counter) {
            self.counters.insert(counter.clone(), (count(&counter)?, VecDeque::new()));
        }
        Some(counter)
    }

    pub fn refresh(&mut self) {
        self.counters.retain(|counter, (seen, rises)| {
            let Some(now) = count(counter) else { return false };
            rises.extend((*seen..now).take(KERNEL_LINES_MAX).map(|_| Instant::now()));
            rises.retain(|at| at.elapsed() < RELEVANT_FOR);
            *seen = now;
            true
        });
        self.kills.extend(
            self.kernel_log
                .iter_mut()
                .flat_map(KernelLog::fresh_lines)
                .filter_map(|line| parse_kill(&line)),
        );
        self.kills.retain(|(at, ..)| at.elapsed() < RELEVANT_FOR);
        self.kills.drain(..self.kills.len().saturating_sub(KERNEL_LINES_MAX));
    }

    /// The evidence that one of `pids` was killed for memory. Each kill is used as evidence once.
    pub fn explain(&mut self, pids: &[u32], counter: Option<&Path>) -> Option<String> {
        self.refresh();
        let rises =
            counter.and_then(|counter| self.counters.get_mut(counter)).map(|(_, rises)| rises);
        if let Some(index) = self.kills.iter().position(|(_, pid, _)| pids.contains(pid)) {
            rises.and_then(VecDeque::pop_back);
            return self
                .kills
                .remove(index)
                .map(|(_, _, line)| format!("the kernel logged \"{line}\""));
        }
        // Kills that the log attributes to other processes do not count.
        rises.filter(|rises| rises.len() > self.kills.len())?.pop_back();
        Some(format!("killed as oom_kill rose in {}", counter?.display()))
    }
}

fn parse_kill(message: &str) -> Option<(Instant, u32, String)> {
    let pid = message.split_once("Killed process ")?.1.split(' ').next()?.parse().ok()?;
    let brief = message.split(", file-rss").next()?;
    Some((Instant::now(), pid, brief.to_owned()))
}

fn count(counter: &Path) -> Option<u64> {
    process::field(&fs::read_to_string(counter).ok()?, "oom_kill ")?.parse().ok()
}
