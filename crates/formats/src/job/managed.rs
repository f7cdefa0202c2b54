//! Whether a job's ranks have a manager of their own, by MindCluster's labels.

use remuster_core::model::manager::Terms;
use remuster_core::model::manifest::{Manifest, Value};
use remuster_core::model::record::Strategy;

use super::spec::Context;
use crate::mindcluster::{self, ENABLE, STRATEGIES, WAIT_VARIABLE};
use crate::wording::{quoted, suggest};

pub fn read(job: &Context, manifest: &Manifest) -> Option<Terms> {
    let master = (0..).zip(&manifest.tasks).find(|&(task, _)| manifest.role(task) == 0);
    let variables =
        master.iter().flat_map(|(_, task)| &task.pod.containers).flat_map(|own| &own.env);
    let wait = variables.rev().find_map(|(name, value)| match value {
        Value::Text(text) if name == WAIT_VARIABLE => Some(&**text),
        _ => None,
    });
    let label = job.metadata.get("labels").get(ENABLE);
    if label.peek().is_some_and(|text| ["true", "On", "ON", "yes"].contains(&text)) {
        label.warn("only `on` turns it on", "write \"on\", in quotes");
    }
    let terms = mindcluster::terms(&manifest.labels, &manifest.annotations, wait)?;
    let list = job.metadata.get("annotations").get(STRATEGIES);
    let known = Strategy::ALL.into_iter().filter(|&own| own != Strategy::HotSwitch);
    for (name, _) in
        mindcluster::strategies(list.peek().unwrap_or("")).filter(|(_, own)| own.is_none())
    {
        let cause = format!("there is no strategy {}, so it is dropped", quoted(name));
        list.warn(cause, suggest(name, known.clone().map(Strategy::name)));
    }
    Some(terms)
}
