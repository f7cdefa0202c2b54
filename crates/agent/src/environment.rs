//! What a rank finds in its environment and arguments: torchrun's contract, and two variables more.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use remuster_core::node::Launch;

use crate::config::Config;

pub type Variables = Vec<(&'static str, OsString)>;

fn variable(name: &'static str, value: impl ToString) -> (&'static str, OsString) {
    (name, value.to_string().into())
}

/// The variables that are the same for every rank in every attempt.
pub fn common(config: &Config, launch: &Launch) -> Variables {
    let world_size = launch.nodes * config.ranks;
    let mut variables = vec![
        variable("WORLD_SIZE", world_size),
        variable("LOCAL_WORLD_SIZE", config.ranks),
        variable("GROUP_WORLD_SIZE", launch.nodes),
        variable("ROLE_WORLD_SIZE", world_size),
        variable("ROLE_NAME", &config.role),
        variable("GROUP_RANK", launch.node_rank),
        variable("MASTER_ADDR", &config.store.host),
        variable("TORCHELASTIC_RUN_ID", &config.run_id),
        variable(
            "TORCHELASTIC_USE_AGENT_STORE",
            if config.store.served { "True" } else { "False" },
        ),
        variable("REMUSTER_NODE", &config.node),
    ];
    if env::var_os("TORCH_NCCL_ASYNC_ERROR_HANDLING").is_none() {
        variables.push(variable("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1));
    }
    if env::var_os("OMP_NUM_THREADS").is_none() && config.ranks > 1 {
        variables.push(variable("OMP_NUM_THREADS", 1));
    }
    variables
}

/// The variables that differ between ranks or attempts. No preloaded library may read them.
pub fn own(
    config: &Config,
    launch: &Launch,
    local_rank: u32,
    error_file: &Path,
    heartbeat_file: &Path,
) -> Variables {
    let rank = launch.node_rank * config.ranks + local_rank;
    let mut variables = vec![
        variable("RANK", rank),
        variable("LOCAL_RANK", if config.virtual_local_rank { 0 } else { local_rank }),
        variable("ROLE_RANK", rank),
        variable("MASTER_PORT", launch.store_port),
        variable("TORCHELASTIC_RESTART_COUNT", launch.attempt),
        variable("TORCHELASTIC_MAX_RESTARTS", launch.attempt_last),
        ("TORCHELASTIC_ERROR_FILE", error_file.into()),
        ("REMUSTER_HEARTBEAT_FILE", heartbeat_file.into()),
    ];
    if config.virtual_local_rank {
        let listed = crate::config::visible_devices();
        let device =
            listed.as_ref().and_then(|(_, devices)| devices.get(local_rank as usize).cloned());
        let device = device.unwrap_or_else(|| local_rank.to_string());
        variables.push(variable("CUDA_VISIBLE_DEVICES", &device));
        if let Some((name @ "HIP_VISIBLE_DEVICES", _)) = listed {
            variables.push(variable(name, &device));
        }
    }
    variables
}

pub fn arguments(config: &Config, local_rank: u32) -> Vec<OsString> {
    let local_rank = local_rank.to_string();
    config
        .program
        .arguments
        .iter()
        .map(|argument| substitute(argument, &[("local_rank", &local_rank)]))
        .collect()
}

/// Expands `$name` and `${name}` as Python's `Template.safe_substitute` does, which torchrun uses.
pub fn substitute(template: &OsStr, values: &[(&str, &str)]) -> OsString {
    let mut expanded = Vec::new();
    let mut rest = template.as_bytes();
    while let Some(dollar) = memchr::memchr(b'$', rest) {
        expanded.extend(&rest[..dollar]);
        rest = &rest[dollar + 1..];
        let known = values.iter().find_map(|(name, value)| {
            let braced = rest.strip_prefix(format!("{{{name}}}").as_bytes());
            let word_ends = |after: &&[u8]| {
                !after.first().is_some_and(|&c| c.is_ascii_alphanumeric() || c == b'_')
            };
            Some((*value, braced.or_else(|| rest.strip_prefix(name.as_bytes()).filter(word_ends))?))
        });
        let (value, after) = known.unwrap_or(("$", rest.strip_prefix(b"$").unwrap_or(rest)));
        expanded.extend(value.as_bytes());
        rest = after;
    }
    expanded.extend(rest);
    OsString::from_vec(expanded)
}
