//! Whether a job's ranks are recovered by agents, and with what settings.

use remuster_core::model::manifest::{Manifest, Recovery, Restart};
use remuster_core::model::record::Strategy;
use remuster_core::model::spec::{OnSick, Policy};

use super::spec::Context;
use super::{Dialect, REPLICAS_MAX, shape, tasks};
use crate::yaml::{Field, boolean};
use crate::{quantity, signatures};

pub const ON_SICK: [(&str, OnSick); 3] = [
    ("hot-switch", OnSick::HotSwitch),
    ("ignore", OnSick::Ignore),
    ("save-and-exit", OnSick::SaveAndExit),
];

/// Each row is compiled on submission, and tried on every failure.
const SIGNATURES_MAX: usize = 100;

pub fn strategy_names() -> [(&'static str, Strategy); 7] {
    Strategy::ALL.map(|strategy| (strategy.name(), strategy))
}

pub fn read(job: &Context, manifest: &Manifest) -> Option<Recovery> {
    let own = job.own(job.spec, "recovery");
    let annotation = job.metadata.get("annotations").get("remuster.dev/recovery");
    annotation.excludes(own, "spec.recovery");
    let errors = own.report.errors_seen();
    let plain = only_plain_pods_have(job, manifest);
    let recovery = match annotation.peek() {
        _ if own.is_given() => setting(own),
        Some(_) => annotation.unwrapped(setting).flatten(),
        None => (job.dialect == Dialect::Remuster && plain.is_none()).then(|| settings(own)),
    };
    let Some(mut recovery) = recovery else {
        if own.report.errors_seen() == errors {
            refuse_ranks(job, manifest, plain.filter(|_| !own.or(annotation).is_given()));
        }
        return None;
    };
    check_tasks(job, manifest);
    if manifest.managed.is_some() {
        let cause = "by its labels, this job's ranks are recovered through a manager of their own";
        own.or(annotation).error(cause, "remove it, or MindCluster's labels");
    }
    if recovery.spares > 0 && manifest.tasks.len() > 1 {
        let cause = "a spare can stand in for any replica, so a job with spares has one task";
        own.or(annotation).error(cause, "merge the tasks, or remove `spares`");
    }
    let policy = &mut recovery.policy;
    policy.grace = manifest.tasks.iter().map(|task| task.pod.grace).max().unwrap_or(policy.grace);
    policy.restarts_max = policy.restarts_max.or(manifest.runs_max.map(|runs| runs - 1));
    Some(recovery)
}

/// The first feature that the job uses and that only plain pods have, as opposed to the ranks of a gang.
fn only_plain_pods_have(job: &Context, manifest: &Manifest) -> Option<&'static str> {
    let sets_hosts =
        manifest.plugins.svc.is_some() || job.spec.get("plugins").find("hcclrank").is_some();
    let of_tasks = manifest.tasks.iter().find_map(|task| match &task.pod {
        _ if task.depends_on.is_some() => Some("`dependsOn`"),
        pod if pod.containers.len() + pod.init_containers.len() > 1 => Some("several containers"),
        pod if pod.restart != Restart::Never => Some("a `restartPolicy`"),
        _ => None,
    });
    of_tasks
        .or(manifest.managed.as_ref().map(|_| "a manager of its own"))
        .or(sets_hosts.then_some("a plugin that sets ranks or hosts"))
        .or(manifest.min_success.map(|_| "`minSuccess`"))
}

fn refuse_ranks(job: &Context, manifest: &Manifest, plain: Option<&str>) {
    let hint = match (job.dialect, plain) {
        (Dialect::Volcano, _) => "annotate the job with `remuster.dev/recovery: \"true\"`".into(),
        (_, Some(reason)) => format!("recovery is off because the job uses {reason}"),
        (_, None) => "turn recovery on, or run one process in each replica".into(),
    };
    for (task, &field) in manifest.tasks.iter().zip(&job.tasks) {
        if task.processes > 1 {
            tasks::processes(job, field)
                .error("several processes in a replica need recovery", &hint);
        }
    }
}

fn check_tasks(job: &Context, manifest: &Manifest) {
    let object = |field: Field, cause: &str| match job.dialect {
        Dialect::Remuster => field.error(cause, "remove it, or set `recovery: false`"),
        Dialect::Volcano => field.warn(cause, "remove it, or the annotation remuster.dev/recovery"),
    };
    for (task, field) in manifest.tasks.iter().zip(&job.tasks) {
        let pod = field.get("template").get("spec");
        if task.depends_on.is_some() {
            object(field.get("dependsOn"), "with recovery, all tasks start together");
        }
        if task.pod.containers.len() > 1 {
            let cause = "with recovery, a pod runs only its first container, as the rank";
            object(pod.get("containers"), cause);
        }
        if task.pod.restart != Restart::Never {
            let cause = "with recovery, ranks are restarted together and never by their pods";
            pod.get("restartPolicy").warn(cause, "remove it");
        }
    }
}

fn setting(field: Field) -> Option<Recovery> {
    if !field.is_text() {
        return Some(settings(field));
    }
    let hint = "write true, false, or a mapping such as {spares: 1}";
    let is_on = field.parse("a setting", |text| boolean(text).ok_or_else(|| hint.into()))?;
    is_on.then(|| settings(field.without("recovery")))
}

fn settings(field: Field) -> Recovery {
    shape::only(field, shape::RECOVERY);
    let default = Policy::default();
    // Tools that follow YAML 1.1 turn `off` into `false`.
    let hang = field.get("hangTimeout").parse("a deadline", |text| match boolean(text) {
        Some(false) => Ok(None),
        _ => quantity::positive_duration(text).map(Some).map_err(|hint| hint + ", or off"),
    });
    let startup = field.get("startupTimeout");
    if hang == Some(None) && startup.is_given() {
        startup.error("`hangTimeout: off` also turns this off", "leave one of them out");
    }
    let strategies = strategies(field.get("strategies")).unwrap_or(default.strategies);
    let mut rows = field.get("signatures");
    if rows.item_count() > SIGNATURES_MAX {
        let cause = format!("a job may have at most {SIGNATURES_MAX} signatures");
        rows.error(cause, "put the rest in signatures.yaml in the home");
        rows = field.without("signatures");
    }
    let probes = field.get("probes").one_or_more().into_iter();
    Recovery {
        spares: field.get("spares").within(0..=REPLICAS_MAX).unwrap_or(0),
        warm: field.get("warm").flag().unwrap_or(true),
        lease: field.get("lease").parse("a lease", quantity::lease),
        probes: probes.filter_map(Field::filled).map(str::to_owned).collect(),
        policy: Policy {
            restarts_max: field.get("maxRestarts").count(),
            refill_after: field
                .get("refillAfter")
                .positive_duration()
                .unwrap_or(default.refill_after),
            hang_timeout: hang.flatten(),
            hang_detection: hang != Some(None),
            startup_timeout: startup.positive_duration(),
            signatures: signatures::rows(rows),
            on_sick: on_sick(field.get("onSick"), &strategies),
            strategies,
            recovery_timeout: field
                .get("timeout")
                .positive_duration()
                .unwrap_or(default.recovery_timeout),
            grace: default.grace,
            tests_nodes: field.get("testNodes").flag().unwrap_or(false),
            restart_args: restart_args(field.get("restartArgs")),
            snapshots: field.get("snapshots").parse("a schedule", str::parse).unwrap_or_default(),
        },
    }
}

/// A list has one word in each item, and text is split as a shell would.
fn restart_args(field: Field) -> Vec<String> {
    if field.is_list() {
        return field.texts();
    }
    field.parse("a list of words", quantity::words).unwrap_or_default()
}

fn strategies(field: Field) -> Option<Vec<Strategy>> {
    let items = field.given()?.required_filled("name at least one, such as `exit`").one_or_more();
    let names = strategy_names();
    Some(items.into_iter().filter_map(|item| item.choice("strategy", &names)).collect())
}

fn on_sick(field: Field, strategies: &[Strategy]) -> OnSick {
    let given = field.choice("action", &ON_SICK);
    let on_sick = given.unwrap_or(OnSick::HotSwitch);
    let needed = match on_sick {
        OnSick::HotSwitch => Strategy::HotSwitch,
        OnSick::SaveAndExit => Strategy::Dump,
        OnSick::Ignore => return on_sick,
    };
    if strategies.contains(&needed) {
        return on_sick;
    }
    if given.is_some() {
        let cause = format!("it needs the strategy {needed}, which `strategies` leaves out");
        field.error(cause, format!("add {needed} to `strategies`"));
    }
    OnSick::Ignore
}
