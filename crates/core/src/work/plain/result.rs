//! When a job of plain pods counts as running, and how it has ended.

use crate::model::pod::PodPhase;
use crate::pods::{Ending, Pods, Replica};

/// Whether as many pods as `minAvailable` run or have run.
pub(super) fn has_started(pods: &Pods) -> bool {
    let manifest = pods.manifest();
    let started = pods.replicas().count(|replica| {
        replica.outcome.is_some()
            || replica.sound_pod().is_some_and(|pod| pod.phase == PodPhase::Running)
    });
    started >= manifest.min_available().max(manifest.replicas().min(1))
}

/// How the job ends, if no pod that is still to run can change that.
pub(super) fn of(pods: &Pods) -> Option<Ending> {
    let will_not_run = |task| has_ended(pods, task) || !pods.may_start(task);
    let is_over = pods.manifest().replicas() > 0
        && !pods.has_pods()
        && (0..pods.manifest().tasks.len()).all(will_not_run);
    let is_decided = !pods.has_timers() && (is_over || blocked_task(pods).is_some());
    is_decided.then(|| shortfall(pods).map_or(Ending::COMPLETED, Ending::failed))
}

fn has_ended(pods: &Pods, task: usize) -> bool {
    let ended = pods.replicas().count_of(task, |replica| replica.outcome.is_some());
    ended >= pods.manifest().tasks[task].replicas
}

/// A task that has pods to start, and never will, since too many that it depends on have failed.
fn blocked_task(pods: &Pods) -> Option<usize> {
    let (tasks, replicas) = (&pods.manifest().tasks, pods.replicas());
    let up_at_best = |needed: usize| {
        let failed = replicas.count_of(needed, |r| r.outcome.is_some() && !r.has_succeeded());
        tasks[needed].replicas.saturating_sub(failed)
    };
    (0..tasks.len()).find(|&task| {
        let begun = || replicas.count_of(task, |r| r.pod.is_some() || r.outcome.is_some());
        !pods.meets_dependencies(task, up_at_best) && begun() < tasks[task].replicas
    })
}

/// Why a job whose pods have all ended has failed, if it has.
fn shortfall(pods: &Pods) -> Option<String> {
    let manifest = pods.manifest();
    let min = manifest.min_available();
    let has_task_minimums = min >= manifest.tasks.iter().map(|task| task.min_available()).sum();
    let short = |succeeded: u32, whose: &str, least: u32, field: &str| {
        (succeeded < least)
            .then(|| format!("{succeeded} of {whose} pods succeeded, and {field} is {least}"))
    };
    let by_task = manifest.tasks.iter().enumerate().find_map(|(position, task)| {
        let succeeded = pods.replicas().count_of(position, Replica::has_succeeded);
        let whose = format!("the task {}'s", task.name);
        short(succeeded, &whose, task.min_available(), "its minAvailable")
            .filter(|_| has_task_minimums)
    });
    let unended = (0..manifest.tasks.len()).find(|&task| !has_ended(pods, task));
    let blocked = blocked_task(pods).or(unended).map(|task| {
        let name = &manifest.tasks[task].name;
        format!("the task {name} could not start, since what it depends on has failed")
    });
    let succeeded = pods.replicas().count(Replica::has_succeeded);
    blocked
        .or(by_task)
        .or_else(|| short(succeeded, "its", manifest.min_success.unwrap_or(0), "minSuccess"))
        .or_else(|| short(succeeded, "its", min, "minAvailable"))
}
