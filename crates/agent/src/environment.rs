//! A rank's environment and arguments: everything that torchrun sets, plus two variables of remuster's.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use remuster_core::model::node::Launch;

use crate::c10d::EVERYWHERE;
use crate::config::{Config, Tasks, visible_devices};
use crate::hardware::{Devices, visible_as};
use crate::network;

pub type Variables = Vec<(&'static str, OsString)>;

/// The variable that tags the processes of tasks, so that they can be found if their agent is killed.
pub const JOB_UID: &str = "REMUSTER_JOB_UID";

fn variable(name: &'static str, value: impl ToString) -> (&'static str, OsString) {
    (name, value.to_string().into())
}

pub fn value_of<'a>(variables: &'a Variables, name: &str) -> Option<&'a OsString> {
    variables.iter().find(|(own, _)| *own == name).map(|(_, value)| value)
}

/// The variables that are the same for every rank in every attempt.
pub fn common(config: &Config) -> Variables {
    let mut variables = vec![
        variable("LOCAL_WORLD_SIZE", config.ranks),
        variable("ROLE_NAME", &config.role),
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
    variables.extend(threads(config));
    variables
}

fn threads(config: &Config) -> Option<(&'static str, OsString)> {
    let shares = env::var_os("OMP_NUM_THREADS").is_none() && config.ranks * config.share.1 > 1;
    shares.then(|| variable("OMP_NUM_THREADS", 1))
}

/// The variables of every task in one slot.
pub fn of_slot(
    config: &Config,
    tasks: &Tasks,
    slot: u32,
    devices: &Devices,
) -> Vec<(OsString, OsString)> {
    let mut variables = vec![
        variable(JOB_UID, &tasks.job),
        variable("REMUSTER_NODE", &config.node),
        variable("REMUSTER_SLOT", slot),
    ];
    variables.extend(threads(config).into_iter().chain(placement(
        config,
        &Launch::default(),
        slot,
        devices,
    )));
    let given = tasks.variables.iter().map(|(name, value)| (name.into(), value.into()));
    variables.into_iter().map(|(name, value)| (name.into(), value)).chain(given).collect()
}

/// The variables that give a rank its number, its world size and its store in one generation.
pub fn place(config: &Config, launch: &Launch, local_rank: u32) -> Variables {
    let rank = launch.first_rank + local_rank;
    let store_host = match (&*launch.store_host, &*config.store.host) {
        ("", EVERYWHERE) => "localhost",
        ("", host) | (host, _) => host,
    };
    vec![
        variable("RANK", rank),
        variable("LOCAL_RANK", if config.virtual_local_rank { 0 } else { local_rank }),
        variable("ROLE_RANK", rank),
        variable("GROUP_RANK", launch.node_rank),
        variable("WORLD_SIZE", launch.world_size),
        variable("ROLE_WORLD_SIZE", launch.world_size),
        variable("GROUP_WORLD_SIZE", launch.nodes),
        variable("MASTER_ADDR", store_host),
        variable("MASTER_PORT", launch.store_port),
        variable("TORCHELASTIC_RESTART_COUNT", launch.restarts),
        variable("TORCHELASTIC_MAX_RESTARTS", launch.restarts_max),
    ]
}

/// The variables that can differ between ranks or attempts. No library in the fork server may read them.
pub fn own(
    config: &Config,
    launch: &Launch,
    local_rank: u32,
    error_file: &Path,
    heartbeat_file: &Path,
) -> Variables {
    let mut variables = place(config, launch, local_rank);
    variables.push(("TORCHELASTIC_ERROR_FILE", error_file.into()));
    variables.push(("REMUSTER_HEARTBEAT_FILE", heartbeat_file.into()));
    variables
}

/// The variables that a rank will probably have in the next attempt, if `launch` began this one. A node that
/// has no place in the job has no `launch`, and knows only its local ranks and their devices.
pub fn expected(
    config: &Config,
    launch: Option<&Launch>,
    local_rank: u32,
    devices: &Devices,
) -> Variables {
    let unplaced = Launch::default();
    let mut variables = place(config, launch.unwrap_or(&unplaced), local_rank);
    variables.retain(|&(name, _)| match name {
        "LOCAL_RANK" => true,
        "MASTER_PORT" | "TORCHELASTIC_RESTART_COUNT" => false,
        _ => launch.is_some(),
    });
    variables.extend(placement(config, launch.unwrap_or(&unplaced), local_rank, devices));
    variables
}

pub fn own_names(config: &Config) -> Vec<&'static str> {
    own(config, &Launch::default(), 0, "".as_ref(), "".as_ref())
        .into_iter()
        .map(|(name, _)| name)
        .collect()
}

/// The variables that select a rank's GPUs and network interface, where the inherited ones would be wrong.
pub fn placement(
    config: &Config,
    launch: &Launch,
    local_rank: u32,
    devices: &Devices,
) -> Variables {
    let mut variables = Vec::new();
    let good: Vec<&str> = devices
        .ids
        .iter()
        .filter(|id| !launch.bad_devices.contains(id))
        .map(String::as_str)
        .collect();
    let narrowed = devices.real && (devices.partitioned || !launch.bad_devices.is_empty());
    let local_rank = local_rank as usize;
    variables.extend(match config.virtual_local_rank {
        true if narrowed => good.get(local_rank).map(|&id| visible_as(&[id])).unwrap_or_default(),
        true => {
            let inherited =
                visible_devices().and_then(|(_, listed)| listed.get(local_rank).cloned());
            vec![variable("CUDA_VISIBLE_DEVICES", inherited.unwrap_or(local_rank.to_string()))]
        }
        false if narrowed => visible_as(&good),
        false => Vec::new(),
    });
    if let (Some((name @ "HIP_VISIBLE_DEVICES", _)), Some((_, visible))) =
        (visible_devices(), variables.first())
    {
        variables.push((name, visible.clone()));
    }
    // By itself gloo uses the address of the host's name, which is often a loopback one.
    let interface =
        env::var_os("GLOO_SOCKET_IFNAME").is_none().then(|| network::interface_of(&launch.address));
    variables.extend(interface.flatten().map(|name| variable("GLOO_SOCKET_IFNAME", name)));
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
