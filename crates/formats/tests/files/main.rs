//! Job files and queue files, through the crate's public functions.

mod forms;
mod fuzz;
mod jobs;
mod pytorch_jobs;
mod queues;
mod refusals;
mod schema;
mod services;

use remuster_core::model::manifest::Manifest;
use remuster_formats::{Problem, job};

const REMUSTER: &str = "apiVersion: remuster.dev/v1alpha1\nkind: Job\n";
const VOLCANO: &str = "apiVersion: batch.volcano.sh/v1alpha1\nkind: Job\n";
const CONTAINER: &str = "containers: [{name: c, command: [x]}]";

/// A job with these further fields in its metadata, its spec and its one task, each in flow style.
fn file(heading: &str, metadata: &str, spec: &str, task: &str) -> String {
    format!("{heading}metadata: {{name: j, {metadata}}}\nspec: {{tasks: [{{{task}}}], {spec}}}\n")
}

fn remuster(spec: &str, task: &str) -> String {
    file(REMUSTER, "", spec, &format!("command: [x], {task}"))
}

fn volcano(spec: &str, task: &str) -> String {
    file(VOLCANO, "", spec, &format!("template: {{spec: {{{CONTAINER}}}}}, {task}"))
}

fn annotated(annotations: &str) -> String {
    volcano("", "replicas: 2")
        .replace("name: j,", &format!("name: j, annotations: {{{annotations}}}"))
}

fn pod(spec: &str) -> String {
    file(REMUSTER, "", "", &format!("template: {{spec: {{{spec}}}}}"))
}

fn container(fields: &str) -> String {
    pod(&format!("containers: [{{name: c, command: [x], {fields}}}]"))
}

fn tasks(spec: &str, tasks: &[&str]) -> String {
    let tasks: Vec<_> = tasks.iter().map(|task| format!("command: [x], {task}")).collect();
    file(REMUSTER, "", spec, &tasks.join("}, {"))
}

fn accepted(text: impl AsRef<[u8]>) -> job::Jobs {
    let shown = String::from_utf8_lossy(text.as_ref());
    job::parse("job.yaml", text.as_ref()).unwrap_or_else(|errors| panic!("{shown}\n{errors:#?}"))
}

fn manifest(text: impl AsRef<[u8]>) -> Manifest {
    accepted(text).jobs.remove(0).manifest
}

fn errors(text: impl AsRef<[u8]>) -> Vec<Problem> {
    let accepted = String::from_utf8_lossy(text.as_ref());
    job::parse("job.yaml", text.as_ref()).expect_err(&accepted)
}

/// Asserts that there is one problem, and that it says this somewhere.
#[track_caller]
fn assert_only(problems: &[Problem], expected: &str) {
    let said: Vec<_> =
        problems.iter().map(|problem| format!("{problem}; {}", problem.hint)).collect();
    assert!(matches!(&said[..], [only] if only.contains(expected)), "{expected}\n{said:#?}");
}
