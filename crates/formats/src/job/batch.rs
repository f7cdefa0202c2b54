//! Tasks that run in the slots of a job's pods.

use remuster_core::model::batch::{Batch, Group, TASKS_MAX};
use remuster_core::model::manifest::{Container, Manifest, Pod, Task};
use remuster_core::model::resources::CPU;
use remuster_core::model::signature::Pattern;

use super::pod::GRACE_DEFAULT;
use super::spec::Context;
use super::{PROCESSES_MAX, Target, shape};
use crate::commands;
use crate::yaml::{Field, whole};

/// A batch's tasks reach a pod as one argument. Linux allows 128 KiB, and this leaves space for a task's index.
const JSON_BYTES_MAX: usize = 120 << 10;

/// Parses a number of slots. The error is a hint.
pub fn slots(text: &str) -> Result<String, String> {
    match text.trim() {
        kind @ ("cpu" | "gpu") => Ok(kind.into()),
        _ => whole(text, 1..=PROCESSES_MAX).map(|count| count.to_string()).map_err(|_| {
            format!("write a number from 1 to {PROCESSES_MAX}, or cpu or gpu for one slot each")
        }),
    }
}

/// Parses a regular expression for output that marks a failure as temporary.
pub fn temporary(text: &str) -> Result<Pattern, String> {
    let pattern = Pattern::Regex(text.trim_end_matches(['\r', '\n']).to_owned());
    pattern.check().map(|()| pattern)
}

/// The task for a batch job that does not describe its pods.
pub(super) fn default_task(job: &mut Context) -> Task {
    let (cause, hint) = ("on Kubernetes its pods need an image", "add `tasks: [{image: ...}]`");
    job.notes.cannot_run(Target::Kubernetes, job.spec.get("tasks"), cause, hint);
    let containers = vec![Container { name: "main".into(), ..Container::default() }];
    let pod = Pod { containers, grace: GRACE_DEFAULT, ..Pod::default() };
    Task { name: "worker".into(), replicas: 1, processes: 1, pod, ..Task::default() }
}

pub(super) fn read(job: &Context, manifest: &mut Manifest) -> Option<Batch> {
    let field = shape::only(job.own(job.spec, "batch").given()?, shape::BATCH);
    let list = field.get("tasks").required_filled("list at least one, with its `command`");
    let mut groups: Vec<Group> = list.items().filter_map(group).collect();
    groups.sort_by_key(|group| group.level);
    let patterns = field.get("temporary").one_or_more().into_iter();
    let cpu = manifest.tasks.first().map(|task| task.pod.resources.get(CPU));
    let cores = cpu.filter(|&cpu| cpu > 0).map(|cpu| (cpu / 1000).clamp(1, PROCESSES_MAX.into()));
    let batch = Batch {
        groups,
        slots: match field.get("slots").parse("a number of slots", slots) {
            Some(slots) if slots != "cpu" => slots,
            _ => cores.map_or("cpu".into(), |cores| cores.to_string()),
        },
        keep_going: field.get("keepGoing").flag().unwrap_or(false),
        temporary: patterns
            .filter_map(|one| one.parse("a regular expression", temporary))
            .collect(),
    };
    let sum = |each: fn(&Group) -> u64| -> u64 {
        batch.groups.iter().map(|group| each(group) * u64::from(group.count)).sum()
    };
    // Neither Kubernetes nor the local backend may take `$(...)` for a reference.
    let json = serde_json::to_string(&batch).unwrap_or_default().replace('$', "\\u0024");
    if sum(|_| 1) > TASKS_MAX.into() {
        list.error(
            format!("there are more than {TASKS_MAX} tasks"),
            "split them into several jobs",
        );
    } else if json.len() > JSON_BYTES_MAX
        || sum(|group| group.command.len() as u64) > commands::BYTES_MAX as u64
    {
        list.error("the commands are too long", "put them in scripts, and run those");
    }
    check_pods(job, manifest, field);
    let firsts = manifest.tasks.iter_mut().filter_map(|task| task.pod.containers.first_mut());
    firsts.for_each(|container| container.command = vec![json.clone()]);
    Some(batch)
}

fn group(field: Field) -> Option<Group> {
    let command = shape::only(field, shape::BATCH_TASK).get("command");
    command.required_filled("say what to run");
    let command = match command.is_list() {
        true => {
            "exec".to_owned() + &command.texts().iter().map(|word| quoted(word)).collect::<String>()
        }
        false => command.filled()?.to_owned(),
    };
    let count = field.get("count").within(0..=TASKS_MAX).unwrap_or(1);
    Some(Group { command, count, level: field.get("level").count().unwrap_or(0) })
}

/// Quotes a word for the shell, after a space. As in a pod's command, `$(NAME)` expands if the variable is set.
fn quoted(word: &str) -> String {
    let (mut text, word) = (" '".to_owned(), word.replace('\'', r"'\''"));
    let is_name = |name: &str| {
        name.starts_with(|c: char| !c.is_ascii_digit())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    let mut rest = &*word;
    while let Some((before, after)) = rest.split_once("$(") {
        rest =
            match after.split_once(')').filter(|(name, _)| is_name(name) && !before.ends_with('$'))
            {
                Some((name, after)) => {
                    text += &format!(r#"{before}'"${{{name}-\$({name})}}"'"#);
                    after
                }
                None => {
                    text.extend([before.strip_suffix('$').unwrap_or(before), "$("]);
                    after
                }
            };
    }
    text + rest + "'"
}

fn check_pods(job: &Context, manifest: &Manifest, batch: Field) {
    if manifest.recovery.is_none() {
        batch.error("tasks are run by agents, and this job has none", "set `recovery: true`");
    }
    if let Some(second) = job.tasks.get(1) {
        let cause = "the pods of a job with `batch` are all alike";
        second.error(cause, "describe them once, and list commands under `batch.tasks`");
    }
    let (Some(task), Some(field)) = (manifest.tasks.first(), job.tasks.first()) else { return };
    if task.pod.containers.first().is_some_and(|container| !container.command.is_empty()) {
        field.error("its pods run the commands of `batch.tasks`", "remove its own `command`");
    } else if task.processes > 1 {
        field.error("its pods have slots, and no ranks", "write `batch.slots` for `processes`");
    }
}
