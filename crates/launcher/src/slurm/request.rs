//! What a job needs of Slurm, by its spec.

use std::time::Duration;

use remuster_core::LaunchedJob;
use remuster_core::model::launch::{LaunchSpec, RankCount};
use remuster_core::model::manifest::Manifest;
use remuster_core::model::resources::{CPU, GPU, MEMORY, Resources};
use remuster_core::model::spec::{AllocatedNodes, Nodes};
use remuster_core::model::time::Span;
use remuster_core::pods::gang_nodes;
use remuster_slurm::dispatch::{Request, option, time_limit};
use remuster_store::Home;

use crate::error::{Error, Result};
use crate::tasks::Settings;
use crate::{Identity, rendezvous};

/// The nodes of an allocation are already up, so only a slow file system delays them.
pub const JOIN_TIMEOUT: Duration = Duration::from_secs(120);
/// The time-limit warning comes this long before the grace period, so that the job's records can be written.
const WARNING_MARGIN: Duration = Duration::from_secs(30);
/// The batch script's heartbeat takes a few seconds to show through NFS.
const SILENCE_MARGIN: Duration = Duration::from_secs(10);
const ALLOCATIONS_DEFAULT: u32 = 100;
/// The prefix of annotations that set an sbatch option, whose name follows it.
const ANNOTATION: &str = "slurm.remuster.dev/";

/// The job's nodes. Unless the spec gives a count, it uses all `available` nodes but its spares.
pub fn nodes(spec: &LaunchSpec, available: u32) -> Nodes {
    let nodes = match (spec.nodes.range, &spec.manifest) {
        (Some(range), _) => Nodes::new(range.min, range.max, None),
        (_, Some(manifest)) => gang_nodes(manifest),
        _ => {
            let count = available.saturating_sub(spec.nodes.spares).max(1);
            Nodes::new(count, count, None)
        }
    };
    rendezvous::tuned(spec, Nodes { join_timeout: JOIN_TIMEOUT, ..nodes })
}

/// Builds a job that has no allocation yet, and its request to Slurm.
pub fn prepare(
    spec: &LaunchSpec,
    home: &Home,
    identity: &Identity,
) -> Result<(LaunchedJob, Request)> {
    let (mut nodes, spares) = (self::nodes(spec, 1), spec.nodes.spares);
    // A job with roles needs all its nodes, since a node of one role cannot replace one of another.
    let least = if nodes.roles.is_empty() { nodes.min } else { nodes.max };
    let first = match spec.has_tasks() {
        true => spec.nodes.range.map_or(nodes.max, |range| range.min),
        false => least,
    };
    let slots = spec.has_tasks().then(|| Settings::read(home, &identity.uid)).transpose()?;
    let slots: Option<u32> = slots.and_then(|settings| settings.slots.parse().ok());
    let options = options(spec.slurm.options.clone(), spec.manifest.as_ref())?;
    let request = Request {
        directory: spec.directory.clone(),
        ttl: spec.manifest.as_ref().and_then(|manifest| manifest.ttl),
        command_line: None,
        nodes: (first.saturating_add(spares), nodes.max.saturating_add(spares)),
        nodes_least: least,
        cpus: slots,
        warning: warning(spec, time_limit(&options).unwrap_or(Duration::MAX))?,
        options,
        silence: nodes.lease + SILENCE_MARGIN,
        allocations_max: spec.slurm.allocations_max.unwrap_or(ALLOCATIONS_DEFAULT),
        served: false,
    };
    nodes.allocated = Some(AllocatedNodes { count: 0, dispatched: true });
    let job = identity.job(
        spec,
        home,
        nodes,
        identity.uid.to_string(),
        slots.unwrap_or(stated_ranks(spec)),
    )?;
    Ok((job, request))
}

fn warning(spec: &LaunchSpec, limit: Duration) -> Result<Duration> {
    match spec.slurm.warn_before {
        Some(warning) if warning >= limit => Err(Error::input(
            format!(
                "--warn-before {} leaves nothing of the time limit, {}",
                Span(warning),
                Span(limit)
            ),
            "ask for more --time, or warn later",
        )),
        Some(warning) => Ok(warning),
        None => Ok((spec.recovery.policy.grace + WARNING_MARGIN).min(limit / 4)),
    }
}

/// The number of ranks on each node, as far as it is known before the job has a node.
pub fn stated_ranks(spec: &LaunchSpec) -> u32 {
    match (&spec.manifest, &spec.ranks.count) {
        (Some(manifest), _) => manifest.tasks[0].processes,
        (_, Some(RankCount::Exactly(count))) => *count,
        _ => 1,
    }
}

/// The sbatch options from the flags, the file's resources and its annotations, in that order. A later option
/// overrides an earlier one.
fn options(mut options: Vec<String>, manifest: Option<&Manifest>) -> Result<Vec<String>> {
    let Some(manifest) = manifest else { return Ok(options) };
    let mut most = Resources::default();
    manifest.tasks.iter().for_each(|task| most.raise(&task.pod.resources));
    let amounts = [
        ("--ntasks-per-node", most.get(CPU).min(1)),
        ("--cpus-per-task", most.get(CPU).div_ceil(1000)),
        ("--mem", most.get(MEMORY).div_ceil(1 << 20)),
        ("--gpus-per-node", most.get(GPU)),
    ];
    options.extend(
        amounts
            .iter()
            .filter(|(_, amount)| *amount > 0)
            .map(|(name, amount)| format!("{name}={amount}")),
    );
    for (key, value) in &manifest.annotations {
        let Some(name) = key.strip_prefix(ANNOTATION) else { continue };
        let word = if value.is_empty() { format!("--{name}") } else { format!("--{name}={value}") };
        options.push(
            option(&word).map_err(|hint| {
                Error::input(format!("the annotation {key} cannot be used"), hint)
            })?,
        );
    }
    Ok(options)
}
