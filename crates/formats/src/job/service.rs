//! A ModelService. Its stages become the tasks of a manifest, and its routers one more.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use remuster_core::model::manifest::{Container, Manifest, Pod, Restart, Task};
use remuster_core::model::resources::{CPU, MEMORY, Resources};
use remuster_core::model::service::{Head, ROUTER, Requests, Service, Stage};
use remuster_core::model::time::Span;

use super::notes::Notes;
use super::scheduling::{self, Metadata};
use super::service_shape::{HEAD, RECOVERY, REQUESTS, SERVICE, SERVICE_SPEC, STAGE};
use super::spec::{self, Context};
use super::{Dialect, PROCESSES_MAX, Parsed, Target, export, names, pod, pod_name_fits, shape};
use crate::objects::PriorityClasses;
use crate::quantity;
use crate::wording::quoted;
use crate::yaml::{Field, whole};

/// Stages are limited, since each adds a hop to every request.
pub const STAGES_MAX: usize = 64;
/// Instances are limited, since a router weighs all of a stage's instances for each request.
pub const INSTANCES_MAX: u32 = 1024;
const ROUTERS_MAX: u32 = 64;
/// A body is held in memory, so that it can be replayed.
const BODY_BYTES_MAX: u64 = 1 << 30;
const QUEUE_MAX: u32 = 100_000;
const PATH_BYTES_MAX: usize = 512;
/// Below this, a busy machine would look like a frozen instance.
const HANG_MIN: Duration = Duration::from_millis(100);
const PORT_DEFAULT: u16 = 8000;

pub fn read(object: Field, target: Target, classes: &PriorityClasses) -> Parsed {
    let errors = object.report.errors_seen();
    shape::only(object, SERVICE);
    let metadata = shape::only(object.get("metadata"), shape::METADATA);
    let spec = shape::only(object.get("spec"), SERVICE_SPEC);
    let list = spec.get("stages").required_filled("list at least one stage under `spec.stages`");
    if list.item_count() > STAGES_MAX {
        let cause =
            format!("there are {} stages, and the limit is {STAGES_MAX}", list.item_count());
        list.error(cause, "let one stage do the work of several");
    }
    let (tasks, notes) = (list.items().take(STAGES_MAX).collect(), Notes::new(target, false));
    let dialect = Dialect::Remuster;
    let mut job = Context { dialect, classes, metadata, spec, tasks, counted: true, notes };

    let (mut manifest, mut service) = (spec::identity(metadata), settings(spec));
    let mut names = BTreeSet::new();
    let replicas = spec.get("replicas").within(1..=INSTANCES_MAX);
    for field in job.tasks.clone() {
        let (mut task, stage) = stage(&mut job, field);
        task.replicas = replicas.unwrap_or(task.replicas);
        if task.name == ROUTER {
            field.get("name").error("that is the name of the service's own routers", "rename it");
        } else if !task.name.is_empty() && !names.insert(task.name.clone()) {
            let cause = format!("there are two stages named {}", quoted(&task.name));
            field.get("name").error(cause, "rename one");
        }
        manifest.tasks.push(task);
        service.stages.push(stage);
    }
    if target == Target::Kubernetes {
        service.host = format!("{}.{}.svc", manifest.name, manifest.namespace);
        service.router_is_apart = false;
    }
    manifest.tasks.push(routers(&mut job, &service));
    manifest.service = Some(service);
    manifest.ttl = spec.get("ttlSecondsAfterFinished").seconds();
    let all_metadata = Metadata::of(&job);
    manifest.scheduling = scheduling::read(&mut job, &all_metadata);
    spec::volumes(spec.get("volumes"), &mut job.notes);
    check_names(&mut job, &manifest);
    let (cause, hint) = ("Slurm runs no services", "use the local backend, or Kubernetes");
    job.notes.cannot_run(Target::Slurm, object.get("kind"), cause, hint);

    let exported = target == Target::Kubernetes && object.report.errors_seen() == errors;
    let object = if exported { export::service(object) } else { <_>::default() };
    Parsed { manifest, unrunnable: job.notes.finish(), object }
}

fn settings(spec: Field) -> Service {
    let default = Service::default();
    let (host, port) =
        spec.get("listen").parse("an address", address).unwrap_or((default.host, default.port));
    let (own, recovery) =
        (shape::only(spec.get("requests"), REQUESTS), shape::only(spec.get("recovery"), RECOVERY));
    let body = |text: &str| match quantity::size(text)? {
        bytes @ 1..=BODY_BYTES_MAX => Ok(bytes),
        _ => Err("write a size from 1 to 1Gi".to_owned()),
    };
    let usual = default.requests;
    let requests = Requests {
        deadline: own.get("deadline").positive_duration().unwrap_or(usual.deadline),
        wait: own.get("wait").duration().unwrap_or(usual.wait),
        body_bytes_max: own.get("maxBody").parse("a size", body).unwrap_or(usual.body_bytes_max),
        queue_max: own.get("maxQueue").within(0..=QUEUE_MAX).unwrap_or(usual.queue_max),
        replay: own.get("replay").flag().unwrap_or(usual.replay),
        idempotent: own.get("idempotent").flag().unwrap_or(usual.idempotent),
    };
    let hang = recovery.get("hangTimeout");
    let hang_timeout = hang.parse("a duration", |text| match quantity::duration(text)? {
        timeout if timeout < HANG_MIN => Err(format!("the least is {}ms", HANG_MIN.as_millis())),
        timeout => Ok(timeout),
    });
    if hang_timeout.is_some_and(|timeout| timeout >= requests.deadline) {
        let cause = format!(
            "a frozen instance would be found only after the deadline of {}",
            Span(requests.deadline)
        );
        hang.warn(cause, "lower it, or raise `requests.deadline`, so that another can answer");
    }
    let duration = |key, usual| recovery.get(key).positive_duration().unwrap_or(usual);
    Service {
        host,
        port,
        degrade: recovery.get("degrade").flag().unwrap_or(default.degrade),
        hang_timeout: hang_timeout.unwrap_or(HANG_MIN.max(requests.deadline / 2)),
        early_hang_timeout: default
            .early_hang_timeout
            .filter(|&early| hang_timeout.is_none() && early < requests.deadline / 2),
        unhealthy_timeout: duration("unhealthyTimeout", default.unhealthy_timeout),
        lease: recovery.get("lease").parse("a lease", quantity::lease).unwrap_or(default.lease),
        redeploy_timeout: duration("timeout", default.redeploy_timeout),
        startup_timeout: duration("startupTimeout", default.startup_timeout),
        head: head(spec.get("head")),
        requests,
        ..Service::default()
    }
}

fn address(text: &str) -> Result<(String, u16), String> {
    let text = text.trim();
    let text = text.strip_prefix("http://").map_or(text, |rest| rest.trim_end_matches('/'));
    let (host, port) = text.rsplit_once(':').unwrap_or(("", text));
    let host = match host.strip_prefix('[').and_then(|inner| inner.strip_suffix(']')) {
        Some(inner) => Some(inner).filter(|inner| inner.parse::<IpAddr>().is_ok()),
        None if host.is_empty() => Some("127.0.0.1"),
        None => {
            let is_of_name = |c: char| c.is_ascii_alphanumeric() || ".-_".contains(c);
            Some(host).filter(|host| host.len() < 256 && host.chars().all(is_of_name))
        }
    };
    let hint = "write HOST:PORT with a port from 1 to 65535, such as 127.0.0.1:8080 or [::]:8080";
    host.map(str::to_owned).zip(whole(port, 1..=u16::MAX).ok()).ok_or_else(|| hint.into())
}

fn head(field: Field) -> Option<Head> {
    let (node, device) = match field.given()?.is_text() {
        true => (field, None),
        false => (shape::only(field, HEAD).get("node"), field.get("device").filled()),
    };
    let node = node.required_filled("name the node, as `remuster nodes` does").filled()?;
    Some(Head { node: node.trim().into(), device: device.map(|device| device.trim().into()) })
}

fn path(field: Field) -> Option<String> {
    field.parse("a path", |text| {
        let is_plain = |c: char| c.is_ascii_graphic() && !"#\"<>`{}\\^|".contains(c);
        match text.trim() {
            path if path.contains("://") => Err("give only the path, such as /health".into()),
            path if path.is_empty()
                || path.len() > PATH_BYTES_MAX
                || !path.chars().all(is_plain) =>
            {
                Err(format!("write up to {PATH_BYTES_MAX} characters of a URL, such as /health"))
            }
            path => Ok(format!("/{}", path.trim_start_matches('/'))),
        }
    })
}

fn stage<'a>(job: &mut Context<'a>, field: Field<'a>) -> (Task, Stage) {
    shape::only(field, STAGE);
    let name =
        names::label(field.get("name").required_filled("name the stage")).unwrap_or_default();
    let mut pod = pod::read(job, field);
    // A container that starts again by itself would lose requests, and leave no record.
    if std::mem::take(&mut pod.restart) != Restart::Never {
        let policy = field.get("template").get("spec").get("restartPolicy");
        policy.warn("an instance that fails is replaced as a whole", "remove it");
    }
    let (processes, port) = (field.get("processes"), field.get("port"));
    let replicas = field.get("replicas").within(1..=INSTANCES_MAX).unwrap_or(1);
    let task = Task {
        name: name.clone(),
        replicas,
        processes: processes.within(1..=PROCESSES_MAX).unwrap_or(1),
        pod,
        ..Task::default()
    };
    if task.processes > 1 && task.pod.containers.first().is_some_and(|own| own.command.is_empty()) {
        processes.error("only the image knows what to run", "add a `command`");
    }
    if port.is_given() && job.notes.target == Target::Local {
        port.warn("on one machine, each instance gets a port of its own", "listen on $PORT");
    }
    let stage = Stage {
        name,
        port: port.within(1..=u16::MAX).unwrap_or(PORT_DEFAULT),
        probe: path(field.get("probe")),
        path: path(field.get("path")),
        is_openai: field.get("protocol").choice("protocol", &[("http", false), ("openai", true)])
            == Some(true),
        concurrency: field.get("concurrency").positive(),
        revision: 0,
    };
    (task, stage)
}

/// The task of a service's routers. The backend gives them their command.
fn routers(job: &mut Context, service: &Service) -> Task {
    let replicas = job.spec.get("routers").within(1..=ROUTERS_MAX).unwrap_or(2);
    let containers = vec![Container { name: "main".into(), ..Container::default() }];
    // A router exits as soon as it has answered what it holds.
    let grace = pod::GRACE_DEFAULT.max(service.requests.deadline);
    let pod = Pod { containers, restart: Restart::OnFailure, grace, ..Pod::default() };
    let task = Task { name: ROUTER.into(), replicas: 1, processes: 1, pod, ..Task::default() };
    if service.router_is_apart {
        return task;
    }
    let resources = Resources::from([(CPU, 100), (MEMORY, 64 << 20)]);
    Task { replicas, pod: Pod { resources, ..task.pod }, ..task }
}

fn check_names(job: &mut Context, manifest: &Manifest) {
    let (name, field) = (spec::longest_name(manifest), job.metadata.get("name"));
    for (position, task) in manifest.tasks.iter().enumerate() {
        if !pod_name_fits(&name, &task.name, task.replicas) {
            let at = job.tasks.get(position).map_or(field, |stage| stage.get("name"));
            return spec::refuse_pod_name(at, &name, &task.name, task.replicas);
        }
    }
    if name.contains('.') || name.starts_with(|c: char| c.is_ascii_digit()) {
        let cause = "on Kubernetes it names a Service, which starts with a letter and has no dots";
        job.notes.cannot_run(Target::Kubernetes, field, cause, "rename it");
    }
}
