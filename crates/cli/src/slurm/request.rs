//! What a job needs of Slurm, by its flags and its file.

use std::time::Duration;

use remuster_core::LaunchedJob;
use remuster_core::model::manifest::Manifest;
use remuster_core::model::resources::{CPU, GPU, MEMORY, Resources};
use remuster_core::model::spec::{Allotment, Nodes};
use remuster_core::model::time::Span;
use remuster_core::pods::gang_nodes;
use remuster_slurm::dispatch::{Request, option, time_limit};
use remuster_slurm::files::Invocation;
use remuster_store::Home;

use super::Args;
use crate::batch::Settings;
use crate::error::{Error, Result};
use crate::run::values::RankCount;
use crate::run::{Flags, Identity, job, meeting};

/// The nodes of an allocation are up, so only a slow file system keeps them.
pub const JOIN_TIMEOUT: Duration = Duration::from_secs(120);
/// Besides the grace period, for the job's records.
const WARNING_MARGIN: Duration = Duration::from_secs(30);
/// A script's sign of life takes a few seconds to show through NFS.
const SILENCE_MARGIN: Duration = Duration::from_secs(10);
const ALLOCATIONS_DEFAULT: u32 = 100;
/// What follows is the name of an option of sbatch.
const ANNOTATION: &str = "slurm.remuster.dev/";

/// The job's nodes, and how many more it parks. Unless it says, it has `available` in all.
pub fn nodes(flags: &Flags, available: u32) -> Result<(Nodes, u32)> {
    let recovery = flags.manifest.as_ref().and_then(|manifest| manifest.recovery.as_ref());
    let spares = recovery.map_or(flags.spares, |recovery| recovery.spares);
    let nodes = match (flags.nnodes, &flags.manifest) {
        (Some(range), _) => Nodes::new(range.min, range.max, None),
        (_, Some(manifest)) => gang_nodes(manifest),
        _ => {
            let count = available.saturating_sub(spares).max(1);
            Nodes::new(count, count, None)
        }
    };
    Ok((meeting::tuned(flags, Nodes { join_timeout: JOIN_TIMEOUT, ..nodes })?, spares))
}

/// A job that has no allocation yet, with what it is to ask for.
pub fn prepare(
    flags: &Flags,
    home: &Home,
    identity: &Identity,
    invocation: Invocation,
) -> Result<(LaunchedJob, Request)> {
    let (mut nodes, spares) = self::nodes(flags, 1)?;
    // No node of one role can stand in for another.
    let least = if nodes.roles.is_empty() { nodes.min } else { nodes.max };
    let first = match flags.has_tasks() {
        true => flags.nnodes.map_or(nodes.max, |range| range.min),
        false => least,
    };
    let slots = flags.has_tasks().then(|| Settings::read(home, &identity.uid)).transpose()?;
    let slots: Option<u32> = slots.and_then(|settings| settings.slots.parse().ok());
    let options = options(&flags.slurm, flags.manifest.as_ref())?;
    let request = Request {
        invocation,
        nodes: (first.saturating_add(spares), nodes.max.saturating_add(spares)),
        nodes_least: least,
        cpus: slots,
        warning: warning(flags, home, time_limit(&options).unwrap_or(Duration::MAX))?,
        options,
        silence: nodes.lease + SILENCE_MARGIN,
        allocations_max: flags.slurm.allocations.unwrap_or(ALLOCATIONS_DEFAULT),
        served: false,
    };
    nodes.allotment = Some(Allotment { count: 0, dispatched: true });
    let job = identity.job(
        flags,
        home,
        nodes,
        identity.uid.clone(),
        slots.unwrap_or(stated_ranks(flags)),
    )?;
    Ok((job, request))
}

fn warning(flags: &Flags, home: &Home, limit: Duration) -> Result<Duration> {
    match flags.slurm.warn_before {
        Some(warning) if warning >= limit => Err(Error::input(
            format!(
                "--warn-before {} leaves nothing of the time limit, {}",
                Span(warning),
                Span(limit)
            ),
            "ask for more --time, or warn later",
        )),
        Some(warning) => Ok(warning),
        None => Ok((job::policy(flags, home)?.grace + WARNING_MARGIN).min(limit / 4)),
    }
}

/// On each node, as far as that can be known without one.
pub fn stated_ranks(flags: &Flags) -> u32 {
    match (&flags.manifest, &flags.nproc_per_node) {
        (Some(manifest), _) => manifest.tasks[0].processes,
        (_, Some(RankCount::Exactly(count))) => *count,
        _ => 1,
    }
}

/// Of two with one name the later counts: the flags, then the file's resources, then its annotations.
fn options(args: &Args, manifest: Option<&Manifest>) -> Result<Vec<String>> {
    let Args { partition, account, qos, time, gpus_per_node, sbatch, .. } = args;
    let named = [
        ("partition", partition),
        ("account", account),
        ("qos", qos),
        ("time", time),
        ("gpus-per-node", gpus_per_node),
    ];
    let named =
        named.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value.as_ref()?)));
    let mut options: Vec<String> = named.chain(sbatch.iter().cloned()).collect();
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
