//! What Huawei's MindCluster writes on jobs and about nodes.

pub mod nodes;
pub mod public;
#[cfg(test)]
mod tests;

use std::time::Duration;

use remuster_core::model::manager::Terms;
use remuster_core::model::manifest::Labels;
use remuster_core::model::record::Strategy;
use remuster_core::model::spec::OnSick;

pub const ENABLE: &str = "process-recover-enable";
pub const STRATEGIES: &str = "recover-strategy";
/// The variable of the master pod that says how many seconds its manager waits for remuster.
pub const WAIT_VARIABLE: &str = "MINDIO_WAIT_MINDX_TIME";

const REPLACEMENT_SECONDS_MAX: u64 = 270;

/// Splits a list of strategies. A name that remuster does not know comes with `None`.
pub fn strategies(list: &str) -> impl Iterator<Item = (&str, Option<Strategy>)> {
    let names = list.split(',').map(str::trim).filter(|name| !name.is_empty());
    names.map(|name| (name, Strategy::named(name).filter(|&own| own != Strategy::HotSwitch)))
}

/// What a job's labels and annotations ask for, if they ask for anything.
pub fn terms(labels: &Labels, annotations: &Labels, wait: Option<&str>) -> Option<Terms> {
    let label = |key| labels.get(key).map_or("", |value: &String| value.trim());
    let note = |key| annotations.get(key).map_or("", |value: &String| value.trim());
    let seconds = |text: &str, range: std::ops::RangeInclusive<u64>| {
        text.trim().parse().ok().filter(|seconds| range.contains(seconds))
    };
    let on_sick = match label("subHealthyStrategy") {
        "hotSwitch" => OnSick::HotSwitch,
        "graceExit" => OnSick::SaveAndExit,
        _ => OnSick::Ignore,
    };
    let recovers = label(ENABLE) == "on";
    let named = strategies(note(STRATEGIES)).filter_map(|(_, strategy)| strategy);
    let mut strategies: Vec<Strategy> =
        named.filter(|_| recovers).chain([Strategy::Exit]).collect();
    strategies.sort_unstable();
    strategies.dedup();
    let replacement = seconds(note("wait-reschedule-timeout"), 30..=REPLACEMENT_SECONDS_MAX);
    // remuster must shrink the job before the manager's own wait runs out.
    let shrink = wait.and_then(|text| seconds(text, 10..=3600)).map_or(20, |seconds| seconds - 10);
    (recovers || on_sick == OnSick::HotSwitch).then(|| Terms {
        recovers,
        strategies,
        on_sick,
        can_switch: matches!(label("framework"), "pytorch" | "mindspore"),
        reschedules: matches!(label("fault-scheduling"), "grace" | "force")
            || label("pod-rescheduling") == "on",
        replacement_timeout: Duration::from_secs(replacement.unwrap_or(REPLACEMENT_SECONDS_MAX)),
        shrink_after: Duration::from_secs(shrink),
    })
}

/// The numbers of devices, from a list such as `Ascend910-0,Ascend910-1`.
pub fn devices(list: &str) -> Vec<String> {
    let number =
        |name: &str| Some(name.trim().rsplit('-').next()?.parse::<u32>().ok()?.to_string());
    list.split(',').filter_map(number).collect()
}
