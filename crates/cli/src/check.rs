//! `remuster check`: reads job files, queue files and resource files, and says what is wrong with them.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use remuster_core::model::manifest::Manifest;
use remuster_formats::job::Target;
use remuster_formats::queues::{self, Queues};
use remuster_formats::{Problem, job, resource_file};
use remuster_kubernetes::crd;
use serde::Serialize;

use crate::args::ServerBackend as Backend;
use crate::display::{print_json, print_lines, print_problems};
use remuster_launcher::Result;

#[derive(clap::Args)]
pub struct Args {
    /// Job files, queue files and resource files, in YAML or JSON; `-` is standard input
    #[arg(value_name = "FILE", required_unless_present_any = ["schema", "crd"])]
    files: Vec<PathBuf>,
    /// Print a list with an entry for each file, its problems included
    #[arg(long)]
    json: bool,
    /// Print the JSON Schema of a job file
    #[arg(long, conflicts_with = "files")]
    schema: bool,
    /// Print the CustomResourceDefinition, as the Helm chart has it
    #[arg(long, conflicts_with_all = ["files", "schema"])]
    crd: bool,
    /// The kind that --schema and --crd are about
    #[arg(long, default_value = "Job", value_parser = ["Job", job::MODEL_SERVICE], conflicts_with = "files")]
    kind: String,
    /// Where the jobs are to run
    #[arg(long, default_value = "local")]
    backend: Backend,
}

#[derive(Default, Serialize)]
struct Checked {
    file: String,
    valid: bool,
    jobs: Vec<Job>,
    queues: Option<Tree>,
    /// The nodes, if the file is a resource file.
    nodes: Option<Vec<resource_file::Node>>,
    errors: Vec<Problem>,
    warnings: Vec<Problem>,
}

#[derive(Serialize)]
struct Job {
    name: String,
    namespace: String,
    queue: Option<String>,
    pods: u32,
    min_available: u32,
    recovery: bool,
    /// Whether the backend that `--backend` names can run the job.
    runnable: bool,
    manifest: Manifest,
}

#[derive(Serialize)]
struct Tree {
    partition: String,
    paths: Vec<String>,
    priority_classes: Vec<String>,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    if args.schema || args.crd {
        print_json(&match (args.crd, args.kind == job::MODEL_SERVICE) {
            (true, false) => crd::job(),
            (true, true) => crd::service(),
            (false, false) => job::schema(),
            (false, true) => job::service_schema(),
        })?;
        return Ok(ExitCode::SUCCESS);
    }
    let target = match args.backend {
        Backend::Local => Target::Local,
        Backend::Kubernetes => Target::Kubernetes,
        Backend::Slurm => Target::Slurm,
    };
    let files: Vec<Checked> = args.files.iter().map(|path| check(target, path)).collect();
    let printed = if args.json {
        print_json(&files)
    } else {
        files.iter().try_for_each(|file| print(target, file))
    };
    // The verdict stands even if nobody reads the output.
    if files.iter().any(|file| !file.valid) {
        return Ok(ExitCode::from(2));
    }
    printed?;
    Ok(ExitCode::SUCCESS)
}

/// Checks one job file, queue file or resource file.
fn check(target: Target, path: &Path) -> Checked {
    let file = remuster_formats::file_name(path);
    let bytes = remuster_formats::read(path).map_err(|problem| vec![problem]);
    let checked = bytes.and_then(|bytes| match queues::is_queue_file(&bytes) {
        true => queues::parse(&file, &bytes).map(of_queues),
        false if resource_file::is_resource_file(&bytes) => resource_file::parse(&file, &bytes)
            .map(|nodes| Checked { nodes: Some(nodes), ..Checked::default() }),
        false => job::parse_for(target, &file, &bytes).map(of_jobs),
    });
    match checked {
        Ok(checked) => Checked { file, valid: true, ..checked },
        Err(errors) => Checked { file, errors, ..Checked::default() },
    }
}

fn of_jobs(parsed: job::Jobs) -> Checked {
    let mut checked = Checked { warnings: parsed.warnings, ..Checked::default() };
    for job::Parsed { manifest, unrunnable, .. } in parsed.jobs {
        checked.jobs.push(Job {
            name: manifest.name.clone() + if manifest.generate_name { "*" } else { "" },
            namespace: manifest.namespace.clone(),
            queue: manifest.scheduling.queue.clone(),
            pods: manifest.replicas(),
            min_available: manifest.min_available(),
            recovery: manifest.recovery.is_some(),
            runnable: unrunnable.is_empty(),
            manifest,
        });
        checked.warnings.extend(unrunnable);
    }
    checked
}

fn of_queues(parsed: Queues) -> Checked {
    let tree = parsed.config.partition().map(|partition| {
        let mut paths = Vec::new();
        let mut pending: Vec<_> =
            partition.queues.iter().map(|root| (root.name.clone(), root)).collect();
        while let Some((path, queue)) = pending.pop() {
            let children = queue.queues.iter().rev();
            pending.extend(children.map(|child| (format!("{path}.{}", child.name), child)));
            paths.push(path);
        }
        let priority_classes = parsed.priority_classes.into_keys().collect();
        Tree { partition: partition.name.clone(), paths, priority_classes }
    });
    Checked { queues: tree, warnings: parsed.warnings, ..Checked::default() }
}

fn print(target: Target, checked: &Checked) -> std::io::Result<()> {
    print_problems("error", &checked.errors);
    print_problems("warning", &checked.warnings);
    let lines = checked
        .jobs
        .iter()
        .map(|job| describe_job(target, job))
        .chain(checked.queues.iter().map(describe_tree))
        .chain(checked.nodes.as_deref().map(describe_nodes));
    let lines: Vec<_> = lines.map(|line| format!("{}: {line}", checked.file)).collect();
    if lines.is_empty() { Ok(()) } else { print_lines(&lines) }
}

fn describe_job(target: Target, job: &Job) -> String {
    let (tasks, pods) = (count(job.manifest.tasks.len(), "task"), count(job.pods as usize, "pod"));
    let recovery = if job.recovery { ", with recovery" } else { "" };
    let runnable = match target {
        _ if job.runnable => "",
        Target::Local => "; the local backend cannot run it",
        Target::Kubernetes => "; Kubernetes cannot run it",
        Target::Slurm => "; Slurm cannot run it",
    };
    if let Some(service) = &job.manifest.service {
        let instances = job.manifest.tasks[..service.stages.len()].iter().map(|task| task.replicas);
        let instances = count(instances.sum::<u32>() as usize, "instance");
        let stages = count(service.stages.len(), "stage");
        return format!("service {} is valid: {stages}, {instances}{runnable}", job.name);
    }
    format!("job {} is valid: {tasks}, {pods}{recovery}{runnable}", job.name)
}

fn describe_tree(tree: &Tree) -> String {
    let (name, queues) = (tree.partition.escape_debug(), count(tree.paths.len(), "queue"));
    format!("partition {name} is valid: {queues}")
}

fn describe_nodes(nodes: &[resource_file::Node]) -> String {
    let devices = count(nodes.iter().map(|node| node.devices.len()).sum(), "device");
    format!("the resource file is valid: {}, {devices}", count(nodes.len(), "node"))
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
