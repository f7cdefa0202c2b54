//! A job's tasks, and the order in which they start.

use std::collections::{BTreeMap, BTreeSet};

use remuster_core::model::manifest::{DependsOn, Partitions, RUNS_DEFAULT, Task};

use super::spec::Context;
use super::{
    Dialect, PROCESSES_MAX, REPLICAS_MAX, TASKS_MAX, Target, batch, names, pod, policies,
    scheduling, shape,
};
use crate::wording::{quoted, shown};
use crate::yaml::Field;

/// The values of `iteration`, each with whether one ready task is enough.
pub const ITERATIONS: [(&str, bool); 2] = [("all", false), ("any", true)];
/// The values of `topologyPolicy`, each with whether it asks for any alignment.
pub const NUMA_POLICIES: [(&str, bool); 4] =
    [("none", false), ("best-effort", true), ("restricted", true), ("single-numa-node", true)];

pub fn read(job: &mut Context) -> Vec<Task> {
    if job.notes.has_batch && job.spec.get("tasks").is_empty() {
        job.counted = true;
        return vec![batch::default_task(job)];
    }
    let list = job.spec.get("tasks").required_filled("list at least one task under `spec.tasks`");
    if list.item_count() > TASKS_MAX {
        let cause = format!("there are {} tasks, and the limit is {TASKS_MAX}", list.item_count());
        list.error(cause, "make tasks that are alike into replicas of one");
    } else {
        job.tasks = list.items().collect();
    }
    job.counted = !job.tasks.is_empty();
    let fields = job.tasks.clone();
    let mut tasks: Vec<Task> =
        fields.iter().enumerate().map(|(position, &field)| task(job, field, position)).collect();

    let mut positions = BTreeMap::new();
    for (position, task) in tasks.iter().enumerate() {
        if positions.insert(task.name.clone(), position).is_some() {
            let cause = format!("there are two tasks named {}", quoted(&task.name));
            fields[position].get("name").error(cause, "rename one");
        }
    }
    for (task, field) in tasks.iter_mut().zip(&fields) {
        task.depends_on = depends_on(field.get("dependsOn"), &positions);
    }
    if let Some(cycle) = cycle(&tasks) {
        let names: Vec<_> = cycle.iter().map(|&position| shown(&tasks[position].name)).collect();
        let cause = format!("tasks wait for each other: {} -> {}", names.join(" -> "), names[0]);
        fields[cycle[0]].get("dependsOn").error(cause, "remove one of these dependencies");
    }
    tasks
}

fn task<'a>(job: &mut Context<'a>, field: Field<'a>, position: usize) -> Task {
    let errors = field.report.errors_seen();
    shape::check(field, shape::TASK, job.dialect);
    let default = u32::from(job.dialect == Dialect::Remuster);
    let replicas = field.get("replicas").within(0..=REPLICAS_MAX).unwrap_or(default);
    // A misspelt key may be `replicas`, in which case the default says nothing.
    let counted = field.report.errors_seen() == errors;
    job.counted &= counted;

    let mut task = Task {
        name: names::label(field.get("name")).unwrap_or_else(|| format!("default{position}")),
        replicas,
        min_available: field.get("minAvailable").count(),
        processes: processes(job, field).within(1..=PROCESSES_MAX).unwrap_or(1),
        restarts_max: match (field.get("maxRetry").within(-1..=i32::MAX), job.dialect) {
            (Some(-1), _) => None,
            (None, _) | (Some(0), Dialect::Volcano) => Some(RUNS_DEFAULT),
            (Some(restarts), _) => Some(restarts.unsigned_abs().max(1)),
        },
        policies: policies::read(field.get("policies")),
        priority: scheduling::task_priority(job, field),
        pod: pod::read(job, field),
        ..Task::default()
    };
    if let Some(count) = task.min_available.filter(|&count| counted && count > replicas) {
        let cause = format!("{count} is more than the task's {replicas} replicas");
        field.get("minAvailable").error(cause, "lower it, or add replicas");
    }
    task.partitions = partitions(field.get("partitionPolicy"), &mut task, counted);

    let numa = field.get("topologyPolicy");
    if numa.choice("policy", &NUMA_POLICIES) == Some(true) {
        job.notes.ignore("topologyPolicy", numa);
        if job.notes.target == Target::Kubernetes {
            numa.warn(
                "remuster places pods by node, and not by NUMA cell",
                "set the kubelet's policy",
            );
        }
        if !pod::has_whole_cpus(field) {
            numa.error("a NUMA policy needs whole CPUs", "give each container a whole `cpu`");
        }
    }
    task
}

/// The field that gives a task's ranks per replica.
pub fn processes<'a>(job: &Context<'a>, task: Field<'a>) -> Field<'a> {
    let annotation =
        |metadata: Field<'a>| metadata.get("annotations").get("remuster.dev/processes");
    job.own(task, "processes")
        .or(annotation(task.get("template").get("metadata")))
        .or(annotation(job.metadata))
}

fn partitions(policy: Field, task: &mut Task, counted: bool) -> Option<Partitions> {
    shape::only(policy.given()?, shape::PARTITION_POLICY);
    let count = |key| {
        let hint = "give both `totalPartitions` and `partitionSize`";
        policy.get(key).required(hint).within(1..=REPLICAS_MAX)
    };
    let (total, size) = (count("totalPartitions"), count("partitionSize"));
    let topology = scheduling::network_topology(policy.get("networkTopology"));
    let least = policy.get("minPartitions").within(0..=total.unwrap_or(REPLICAS_MAX));
    let (total, size) = (total?, size?);
    if counted && total.checked_mul(size) != Some(task.replicas) {
        let cause = format!("{total} partitions of {size} are not {} replicas", task.replicas);
        policy.error(cause, "make `replicas` equal totalPartitions x partitionSize");
    }
    let least = least.filter(|&least| least > 0).map(|least| least.saturating_mul(size));
    task.min_available = task.min_available.or(least);
    Some(Partitions { size, topology })
}

fn depends_on(field: Field, positions: &BTreeMap<String, usize>) -> Option<DependsOn> {
    if field.is_list() || field.is_text() {
        field.error("it must be a mapping", "write `dependsOn: {name: [first, second]}`");
        return None;
    }
    shape::only(field, shape::DEPENDS_ON);
    let any = field.get("iteration").choice("iteration", &ITERATIONS).unwrap_or(false);
    let position = |item: Field| {
        let name = item.required("name a task").text()?;
        let position = positions.get(name).copied();
        if position.is_none() {
            item.unknown("task", name, positions.keys().map(String::as_str));
        }
        position
    };
    let tasks: BTreeSet<_> =
        field.get("name").one_or_more().into_iter().filter_map(position).collect();
    (!tasks.is_empty()).then(|| DependsOn { tasks: tasks.into_iter().collect(), any })
}

/// Finds a cycle of tasks, in which each waits for the next and the last waits for the first.
fn cycle(tasks: &[Task]) -> Option<Vec<usize>> {
    let edges = |task: usize| tasks[task].depends_on.as_ref().map_or(&[][..], |on| &on.tasks);
    let (mut entered, mut left) = (vec![false; tasks.len()], vec![false; tasks.len()]);
    for start in 0..tasks.len() {
        let mut path = vec![(start, edges(start).iter())];
        while let Some((task, rest)) = path.last_mut() {
            entered[*task] = true;
            match rest.find(|&&next| !left[next]) {
                Some(&next) if entered[next] => {
                    let path = path.into_iter().map(|(task, _)| task);
                    return Some(path.skip_while(|&task| task != next).collect());
                }
                Some(&next) => path.push((next, edges(next).iter())),
                None => {
                    left[*task] = true;
                    path.pop();
                }
            }
        }
    }
    None
}
