//! One job: its metadata, its spec, and the checks that span its tasks.

use std::collections::BTreeSet;

use remuster_core::model::manifest::{Manifest, NAME_SUFFIX_CHARS};

use super::notes::Notes;
use super::scheduling::{self, Metadata};
use super::{
    Dialect, POD_NAME_CHARS_MAX, Parsed, REPLICAS_MAX, Target, batch, export, names, plugins,
    pod_name_fits, policies, recovery, shape, tasks,
};
use crate::objects::PriorityClasses;
use crate::wording::quoted;
use crate::yaml::Field;

/// The annotation in which `kubectl apply` leaves a whole copy of the object.
pub const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// What the readers of a job's parts share.
pub struct Context<'a> {
    pub dialect: Dialect,
    pub classes: &'a PriorityClasses,
    pub metadata: Field<'a>,
    pub spec: Field<'a>,
    /// The entries of `spec.tasks`, one for each of the manifest's tasks.
    pub tasks: Vec<Field<'a>>,
    /// Whether every task's counts could be read, so that their sums mean something.
    pub counted: bool,
    pub notes: Notes<'a>,
}

impl<'a> Context<'a> {
    /// A field that only a remuster Job has. In a Volcano Job it has been refused already.
    pub fn own(&self, parent: Field<'a>, key: &'static str) -> Field<'a> {
        match self.dialect {
            Dialect::Remuster => parent.get(key),
            Dialect::Volcano => parent.without(key),
        }
    }
}

pub fn read(object: Field, dialect: Dialect, target: Target, classes: &PriorityClasses) -> Parsed {
    let errors = object.report.errors_seen();
    shape::only(object, shape::JOB);
    let metadata = shape::only(object.get("metadata"), shape::METADATA);
    let spec = shape::check(object.get("spec"), shape::SPEC, dialect);
    let (tasks, notes) = (Vec::new(), Notes::new(target, spec.get("batch").is_given()));
    let mut job = Context { dialect, classes, metadata, spec, tasks, counted: true, notes };

    let mut manifest = identity(metadata);
    manifest.tasks = tasks::read(&mut job);
    let all_metadata = Metadata::of(&job);
    let min_available = spec.get("minAvailable").or(all_metadata.min_member());
    manifest.min_available = min_available.count().filter(|&count| count > 0);
    manifest.min_success = spec.get("minSuccess").positive();
    manifest.runs_max = match (spec.get("maxRetry").count(), dialect) {
        (Some(0), Dialect::Volcano) => None,
        (runs, _) => runs.map(|runs| runs.max(1)),
    };
    manifest.ttl = spec.get("ttlSecondsAfterFinished").seconds();
    manifest.policies = policies::read(spec.get("policies"));
    manifest.plugins = plugins::read(&mut job, &manifest.tasks);
    manifest.scheduling = scheduling::read(&mut job, &all_metadata);
    manifest.managed = super::managed::read(&job, &manifest);
    manifest.recovery = recovery::read(&job, &manifest);
    manifest.batch = batch::read(&job, &mut manifest);
    volumes(spec.get("volumes"), &mut job.notes);
    super::slurm::check(&mut job, &manifest);
    if job.counted {
        check_sizes(&job, &manifest, min_available);
    }
    let exported = target == Target::Kubernetes && object.report.errors_seen() == errors;
    let object = if exported { export::object(object, dialect) } else { serde_json::Value::Null };
    let excess = exported.then(|| super::size::excess(&manifest, object.to_string().len()));
    if let Some((cause, hint)) = excess.flatten() {
        spec.get("tasks").error(cause, hint);
    }
    Parsed { manifest, unrunnable: job.notes.finish(), object }
}

pub fn identity(metadata: Field) -> Manifest {
    let (name, prefix) = (metadata.get("name"), metadata.get("generateName"));
    let generate_name = name.is_empty() && !prefix.is_empty();
    if !generate_name {
        name.required_filled("name the job under `metadata.name`, or give a `generateName`");
    }
    let mut annotations = metadata.get("annotations").labels();
    annotations.remove(LAST_APPLIED);
    Manifest {
        name: if generate_name { names::prefix(prefix) } else { names::job(name) }
            .unwrap_or_default(),
        generate_name,
        namespace: names::label(metadata.get("namespace")).unwrap_or_else(|| "default".into()),
        labels: metadata.get("labels").labels(),
        annotations,
        ..Manifest::default()
    }
}

pub fn volumes<'a>(list: Field<'a>, notes: &mut Notes<'a>) {
    notes.ignore("volumes", list);
    let mut paths = BTreeSet::new();
    for volume in list.items() {
        let path = shape::only(volume, shape::VOLUME).get("mountPath");
        if let Some(text) = path.required_filled("say where to mount the volume").filled()
            && !paths.insert(text)
        {
            path.error(format!("two volumes are mounted at {}", quoted(text)), "move one");
        }
        if volume.get("volumeClaimName").filled().is_some() == volume.get("volumeClaim").is_given()
        {
            let cause = "a volume needs exactly one of `volumeClaimName` and `volumeClaim`";
            volume.error(cause, "name a claim that exists, or describe one to create");
        }
    }
}

fn check_sizes(job: &Context, manifest: &Manifest, min_available: Field) {
    let replicas = manifest.replicas();
    let spares = manifest.recovery.as_ref().map_or(0, |recovery| recovery.spares);
    if replicas + spares > REPLICAS_MAX {
        let cause =
            format!("the job has {} pods, and the limit is {REPLICAS_MAX}", replicas + spares);
        job.spec.get("tasks").error(cause, "split it into several jobs");
    }
    let too_many = |count| format!("{count} is more than the job's {replicas} replicas");
    if let Some(count) = manifest.min_available.filter(|&count| count > replicas) {
        min_available.error(too_many(count), "lower it, or add replicas");
    }
    if let Some(count) = manifest.min_success.filter(|&count| count > replicas) {
        let hint = "lower it, or the job will fail unless it is scaled up";
        job.spec.get("minSuccess").warn(too_many(count), hint);
    }
    if replicas == 0 {
        job.spec.get("tasks").warn("the job has no pods", "give a task `replicas` above 0");
    }
    let name = longest_name(manifest);
    for (position, (task, field)) in manifest.tasks.iter().zip(&job.tasks).enumerate() {
        let pods = task.replicas + if position + 1 == job.tasks.len() { spares } else { 0 };
        if !pod_name_fits(&name, &task.name, pods) {
            refuse_pod_name(field.get("name"), &name, &task.name, pods);
        }
    }
}

/// The job's name, padded to the length that it will have if `generateName` adds a suffix.
pub fn longest_name(manifest: &Manifest) -> String {
    manifest.name.clone() + &"x".repeat(if manifest.generate_name { NAME_SUFFIX_CHARS } else { 0 })
}

pub fn refuse_pod_name(field: Field, job: &str, task: &str, pods: u32) {
    let pod = quoted(&format!("{job}-{task}-{}", pods.saturating_sub(1)));
    let cause = format!("the pod name {pod} is over {POD_NAME_CHARS_MAX} characters");
    field.error(cause, "shorten the name of the job or of the task");
}
