//! Queue files: YuniKorn's `queues.yaml`, bare or wrapped, and the PriorityClasses beside it.

mod partition;
mod queue;

use std::collections::BTreeMap;

use remuster_scheduler::config::{Config, Step};

pub use crate::objects::PriorityClass;
use crate::wording::{closest, quoted};
use crate::yaml::{Field, Report};
use crate::{Problem, job, objects};

const WRAPPER: &str = "queues.yaml";
const CONFIG_MAP: &str = "ConfigMap";
const PARTITIONS: &str = "partitions";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Queues {
    pub config: Config,
    pub priority_classes: BTreeMap<String, PriorityClass>,
    pub warnings: Vec<Problem>,
}

impl Queues {
    /// Queues that accept no new jobs.
    pub fn closed() -> Queues {
        let text = "partitions: [{name: default, queues: [{name: root}]}]";
        parse("", text.as_bytes()).expect("this tree is valid")
    }
}

/// Reads the one tree of queues that a file must hold. `file` is only the name used in error messages.
pub fn parse(file: &str, bytes: &[u8]) -> Result<Queues, Vec<Problem>> {
    let report = Report::new(file);
    let (config, priority_classes) = objects::read(&report, bytes, |objects| {
        (only_tree(objects), objects::priority_classes(objects))
    });
    // An editor may truncate a file before it writes it, and that must not drop every queue.
    if config.is_none() && report.errors_seen() == 0 {
        let hint = "start with `partitions:`, or wrap that under the key `queues.yaml`";
        report.file_error("it holds no queues", hint);
    }
    let (config, warnings) = report.finish(config)?;
    let config = config.expect("the lack of a tree is an error");
    Ok(Queues { config, priority_classes, warnings })
}

/// Whether a file, valid or not, is meant to hold queues rather than jobs.
pub fn is_queue_file(bytes: &[u8]) -> bool {
    objects::read(&Report::new(""), bytes, |objects| {
        let has_tree = |&object| tree_in(object).or(object.get("data").find(WRAPPER)).is_some();
        !objects.iter().any(|&object| job::is_job(object)) && objects.iter().any(has_tree)
    })
}

/// A bare tree, or the string that wraps one.
fn tree_in(object: Field<'_>) -> Option<Field<'_>> {
    match objects::kind(object) {
        Some(CONFIG_MAP) => object.get("data").find(WRAPPER),
        Some(_) => None,
        None if object.get("apiVersion").is_given() => object.find(WRAPPER),
        None => object.find(WRAPPER).or_else(|| {
            let is_near = |key| closest(key, [PARTITIONS, WRAPPER, "queues"]).is_some();
            object.keys().any(is_near).then_some(object)
        }),
    }
}

fn only_tree(objects: &[Field]) -> Option<Config> {
    let mut found = None;
    for &object in objects {
        match tree_in(object) {
            Some(tree) if found.is_some() => {
                tree.error("this is a second tree of queues", "merge it into the first");
            }
            Some(tree) => {
                // Other keys may stand beside the wrapper, as in Helm's values, but `partitions` may not.
                if object.find(WRAPPER).is_some() {
                    object.get(PARTITIONS).excludes(tree, WRAPPER);
                }
                found = Some(if tree.is_text() {
                    tree.unwrapped(config).flatten()
                } else {
                    config(tree)
                });
            }
            None if objects::is_priority_class(object) => {}
            None if objects::kind(object).is_some() => {
                let kinds = [CONFIG_MAP, objects::PRIORITY_CLASS];
                objects::skip(object, &kinds, "only `queues.yaml` and PriorityClasses are read");
            }
            None if object.get("apiVersion").is_given() => {
                object.get("kind").error("a value is required", "write ConfigMap or PriorityClass");
            }
            None => object.error(
                "this document is neither a tree of queues nor a Kubernetes object",
                "start a tree with `partitions:`",
            ),
        }
    }
    found.flatten()
}

fn config(tree: Field) -> Option<Config> {
    let errors = tree.report.errors_seen();
    // YuniKorn adds the checksum when it prints its configuration.
    let list = tree.only(&[PARTITIONS, "checksum"]).get(PARTITIONS);
    let partitions = list.items().map(partition::read).collect();
    // What could not be read has a default in its place, which would fail checks for no reason.
    if tree.report.errors_seen() > errors {
        return None;
    }
    let config = Config::new(partitions).map_err(|problems| {
        for problem in problems.iter().take_while(|_| !tree.report.is_full()) {
            let field = problem.path.iter().fold(tree, |field, step| match *step {
                Step::Key(key) => field.get(key),
                Step::Index(index) => field.at(index),
            });
            field.error(&problem.cause, &problem.remedy);
        }
    });
    let config = config.ok()?;
    if let Some(partition) = config.partition().filter(|_| config.partitions.len() > 1) {
        let cause = format!("only the partition {} is used", quoted(&partition.name));
        list.warn(cause, "run a server for each partition");
    }
    Some(config)
}
