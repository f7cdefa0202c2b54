//! Takes the place of the torchrun that is a pod's command. An agent finds one that is within a script.

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use clap::{Args, FromArgMatches};

use remuster_core::model::launch::{LaunchSpec, RankCount};
use remuster_launcher::{Error, Result, program, say};

use super::Flags;

const MODULE: &str = "torch.distributed.run";

/// The spec of a launcher in a pod. `given` are the flags on the pod's own command line.
pub fn spec(pod: &Flags, given: &[String]) -> Result<LaunchSpec> {
    let name = Path::new(&pod.command[0]).file_name().unwrap_or_default().to_string_lossy();
    let counted = given.iter().any(|flag| flag == "nproc_per_node");
    // PET_NPROC_PER_NODE is meant for a torchrun, which the command may start by itself.
    let mut as_it_is = pod.to_spec()?;
    if !counted && !pod.tasks {
        as_it_is.ranks.count = Some(RankCount::Exactly(1));
    }
    let (python, words) = match &pod.command[1..] {
        _ if pod.tasks => return Ok(as_it_is),
        words if name == "torchrun" => (interpreter_of(&pod.command[0]), words),
        [flag, module, words @ ..]
            if name.starts_with("python") && flag == "-m" && module == MODULE =>
        {
            (program::on_path(&pod.command[0]), words)
        }
        _ => return Ok(as_it_is),
    };
    let refuse = |error: clap::Error| {
        let text = error.to_string();
        let cause = text.lines().next().unwrap_or_default().trim_start_matches("error: ");
        Error::input(format!("in torchrun's flags, {cause}"), "see `remuster run --help`")
    };
    let parser = Flags::augment_args(clap::Command::new("torchrun").no_binary_name(true));
    let own = parser
        .try_get_matches_from(words)
        .and_then(|all| Flags::from_arg_matches(&all))
        .map_err(refuse)?;
    say(
        "remuster: in torchrun's place; the job says which nodes meet, how often they restart and where output goes",
    );
    let flags = Flags {
        nproc_per_node: if counted { pod.nproc_per_node.clone() } else { own.nproc_per_node },
        local_addr: None,
        node_name: pod.node_name.clone(),
        node_rank: pod.node_rank,
        role: pod.role.clone(),
        shutdown_timeout: pod.shutdown_timeout,
        no_warm: pod.no_warm,
        probe: pod.probe.clone(),
        log_limit: pod.log_limit,
        ..own
    };
    let mut spec = LaunchSpec { pod: as_it_is.pod, ..flags.to_spec()? };
    spec.ranks.interpreter = python.map(Into::into);
    Ok(spec)
}

/// The Python that this torchrun would have used, if its `#!` line names one.
fn interpreter_of(torchrun: &OsString) -> Option<PathBuf> {
    let first = BufReader::new(std::fs::File::open(program::on_path(torchrun)?).ok()?)
        .lines()
        .next()?
        .ok()?;
    let path = PathBuf::from(first.strip_prefix("#!")?.trim());
    (path.file_name()?.to_str()?.starts_with("python") && path.is_file()).then_some(path)
}
