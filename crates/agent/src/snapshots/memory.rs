//! Keeps snapshots from taking memory that the job needs.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use super::Shared;
use super::buffer::bytes_held;
use super::store::Store;
use crate::process::{field, memory_files};

/// What stays free besides, however small the snapshots are.
const SPARE_BYTES: u64 = 64 << 20;
const WATCH_EVERY: Duration = Duration::from_millis(50);

/// Fails unless `growth` more bytes of snapshots leave as much memory free as all snapshots take, times
/// `caution`.
pub fn check_room(growth: u64, caution: u64) -> io::Result<()> {
    let (free, total) = (available(), bytes_held() + growth);
    let needed = (growth + SPARE_BYTES).saturating_add(total.saturating_mul(caution));
    match free >= needed {
        true => Ok(()),
        false => Err(io::Error::other(format!(
            "{} MB of them would leave too little of the {} MB of memory that is free",
            total.div_ceil(1_000_000),
            (free + bytes_held()) / 1_000_000
        ))),
    }
}

/// Gives memory back when the job has used up half of what was left free for it.
pub async fn watch(shared: Arc<Shared>) {
    loop {
        shared.until(|store| store.holds_memory().then_some(())).await;
        tokio::time::sleep(WATCH_EVERY).await;
        let (free, caution) = (available(), shared.read(Store::caution));
        if free < bytes_held().saturating_mul(caution).saturating_add(SPARE_BYTES) / 2 {
            let why = format!("only {} MB of memory is free", free / 1_000_000);
            shared.change(|store| store.shrink(&why));
        }
    }
}

/// The memory that can be had without swapping or a kill, on the machine and in each enclosing cgroup.
fn available() -> u64 {
    let info = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let kilobytes = field(&info, "MemAvailable:")
        .and_then(|text| text.strip_suffix(" kB")?.parse::<u64>().ok());
    let limits = memory_files(std::process::id(), ["memory.limit_in_bytes", "memory.max"]);
    let in_cgroups = limits.iter().filter_map(|limit| available_under(limit));
    in_cgroups.chain(kilobytes.map(|kilobytes| kilobytes << 10)).min().unwrap_or(u64::MAX)
}

pub(super) fn available_under(limit: &Path) -> Option<u64> {
    let number = |path: &Path| fs::read_to_string(path).ok()?.trim().parse::<u64>().ok();
    // Cgroup v1 shows the lack of a limit as a number near the greatest.
    let bytes = number(limit).filter(|&bytes| bytes < 1 << 62)?;
    let (usage, prefix) = match limit.ends_with("memory.max") {
        true => ("memory.current", ""),
        false => ("memory.usage_in_bytes", "total_"),
    };
    let stat = fs::read_to_string(limit.with_file_name("memory.stat")).ok()?;
    // The kernel drops cached files before it kills. Shared memory is not on these lists.
    let cached =
        ["active_file ", "inactive_file "].map(|name| field(&stat, &format!("{prefix}{name}")));
    let cached: u64 = cached.into_iter().filter_map(|text| text?.parse::<u64>().ok()).sum();
    Some((bytes + cached).saturating_sub(number(&limit.with_file_name(usage))?))
}
