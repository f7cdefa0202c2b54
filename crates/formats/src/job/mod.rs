//! Job files. A remuster Job, a Volcano Job, a PyTorchJob and a ModelService all become a [`Manifest`].

pub mod batch;
mod container;
mod export;
mod managed;
mod names;
mod notes;
mod plugins;
mod pod;
mod policies;
mod pytorch_job;
mod recovery;
mod resources;
mod scheduling;
mod schema;
mod service;
mod service_shape;
mod shape;
pub mod size;
mod slurm;
mod spec;
mod tasks;

use std::collections::BTreeSet;

use remuster_core::model::manifest::Manifest;

pub use names::{POD_NAME_CHARS_MAX, can_be_named, pod_name_fits};
pub use schema::{cluster_schema, cluster_service_schema, schema, service_schema};
pub use service::INSTANCES_MAX;

use crate::wording::{closest, quoted};
use crate::yaml::{Field, Report};
use crate::{Problem, objects};

/// The most pods in one job, spares included.
pub const REPLICAS_MAX: u32 = 100_000;
/// This is far more roles than any job has, and few enough that each pod can be told about all of them.
pub const TASKS_MAX: usize = 1000;
/// This is far above any machine's devices, and low enough to catch a typo before it fills the machine.
pub const PROCESSES_MAX: u32 = 1024;

pub const REMUSTER: &str = "remuster.dev/v1alpha1";
pub const MODEL_SERVICE: &str = "ModelService";
const VOLCANO: &str = "batch.volcano.sh/v1alpha1";
/// The annotation of a remuster Job that stands for a Volcano Job, and so keeps Volcano's defaults.
const DIALECT: &str = "remuster.dev/dialect";

/// The backend that a file is read for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Target {
    #[default]
    Local,
    Kubernetes,
    /// Slurm has all the limits of the local backend, and some more.
    Slurm,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Jobs {
    /// The file's jobs, in order. There is at least one.
    pub jobs: Vec<Parsed>,
    pub warnings: Vec<Problem>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Parsed {
    pub manifest: Manifest,
    /// Why the target cannot run the job, if it cannot.
    pub unrunnable: Vec<Problem>,
    /// For Kubernetes, the job as an object for its API server. For other targets it is null.
    pub object: serde_json::Value,
}

#[derive(Clone, Copy, PartialEq)]
enum Dialect {
    Remuster,
    Volcano,
}

/// Reads every job of a file. `file` is only the name used in error messages.
pub fn parse(file: &str, bytes: &[u8]) -> Result<Jobs, Vec<Problem>> {
    parse_for(Target::Local, file, bytes)
}

pub fn parse_for(target: Target, file: &str, bytes: &[u8]) -> Result<Jobs, Vec<Problem>> {
    let report = Report::new(file);
    let (jobs, is_empty) =
        objects::read(&report, bytes, |objects| (jobs(target, objects), objects.is_empty()));
    if jobs.is_empty() && report.errors_seen() == 0 {
        let hint = format!(
            "a job has `kind: Job` or `kind: {MODEL_SERVICE}`, and the apiVersion {REMUSTER} or {VOLCANO}; a PyTorchJob has kubeflow.org/v1"
        );
        let cause = if is_empty { "it is empty" } else { "it holds no job that remuster can read" };
        report.file_error(cause, &hint);
    }
    report.finish(jobs).map(|(jobs, warnings)| Jobs { jobs, warnings })
}

fn jobs(target: Target, objects: &[Field]) -> Vec<Parsed> {
    let mut classes = objects::priority_classes(objects);
    if target == Target::Kubernetes {
        classes.clear();
        for class in objects.iter().filter(|&&object| objects::is_priority_class(object)) {
            class.warn("on a cluster, the cluster's classes count", "create it with kubectl");
        }
    }
    let (mut jobs, mut names) = (Vec::new(), BTreeSet::new());
    for &object in objects.iter().take_while(|object| !object.report.is_full()) {
        let job = if is_service(object) {
            service::read(object, target, &classes)
        } else if is_pytorch_job(object) {
            let errors = object.report.errors_seen();
            let translated = pytorch_job::translate(object);
            if object.report.errors_seen() > errors {
                continue;
            }
            let translated = Field::document(object.report, &translated);
            spec::read(translated, Dialect::Remuster, target, &classes)
        } else {
            let Some(dialect) = dialect(object) else { continue };
            spec::read(object, dialect, target, &classes)
        };
        let Manifest { name, namespace, generate_name, .. } = &job.manifest;
        if !generate_name && !name.is_empty() && !names.insert((namespace.clone(), name.clone())) {
            let cause = format!("there are two jobs named {}", quoted(name));
            object.get("metadata").get("name").error(cause, "rename one, or use `generateName`");
        }
        jobs.push(job);
    }
    jobs
}

pub(crate) fn is_job(object: Field) -> bool {
    let is_ours = matches!(object.get("apiVersion").peek(), Some(REMUSTER | VOLCANO));
    is_service(object)
        || is_pytorch_job(object)
        || (is_ours && objects::kind(object) == Some("Job"))
}

fn is_pytorch_job(object: Field) -> bool {
    objects::kind(object) == Some(pytorch_job::KIND)
        && object.get("apiVersion").peek().map(str::trim) == Some(pytorch_job::VERSION)
}

fn is_service(object: Field) -> bool {
    objects::kind(object) == Some(MODEL_SERVICE)
        && object.get("apiVersion").peek().map(str::trim) == Some(REMUSTER)
}

/// The dialect of a job, or `None` after reporting another kind of object or a typo in the heading.
fn dialect(object: Field) -> Option<Dialect> {
    let heading = format!("start a job with `apiVersion: {REMUSTER}` and `kind: Job`");
    if !object.is_map() {
        object.error("this document is not a Kubernetes object", heading);
        return None;
    }
    let (version_field, kind_field) = (object.get("apiVersion"), object.get("kind"));
    for (key, field) in [("apiVersion", version_field), ("kind", kind_field)] {
        if !field.is_given() {
            match object.entries().find(|&(word, _)| word != key && closest(word, [key]).is_some())
            {
                Some((word, slip)) => slip.unknown("field", word, [key].into_iter()),
                None => field.error("a value is required", &heading),
            }
        }
    }
    let (version, kind) = (version_field.text()?.trim(), kind_field.text()?.trim());
    let is_ours = |version: &str| {
        version.starts_with("remuster")
            || version.contains("volcano")
            || closest(version, [REMUSTER, VOLCANO]).is_some()
    };
    match (version, kind) {
        (REMUSTER, "Job") => {
            let named = object.get("metadata").get("annotations").get(DIALECT);
            let dialects = [("remuster", Dialect::Remuster), ("volcano", Dialect::Volcano)];
            return Some(named.choice("dialect", &dialects).unwrap_or(Dialect::Remuster));
        }
        (VOLCANO, "Job") => return Some(Dialect::Volcano),
        (_, "Job") if is_ours(version) => {
            version_field.unknown("version", version, [REMUSTER, VOLCANO].into_iter());
        }
        (_, MODEL_SERVICE) if is_ours(version) => {
            version_field.unknown("version", version, [REMUSTER].into_iter());
        }
        (REMUSTER, _) => kind_field.unknown("kind", kind, ["Job", MODEL_SERVICE].into_iter()),
        (VOLCANO, _) if closest(kind, ["Job"]).is_some() => {
            kind_field.unknown("kind", kind, ["Job"].into_iter());
        }
        _ if objects::is_priority_class(object) => {}
        _ => objects::skip(
            object,
            &[objects::PRIORITY_CLASS],
            "only remuster's Jobs and ModelServices, Volcano's Jobs, PyTorchJobs and PriorityClasses are read",
        ),
    }
    None
}
