//! Turns flags into a recorded job and an agent's configuration. All bad input is caught here.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;
use std::{env, fs};

use remuster_agent::config::{Config, Logs, visible_devices};
use remuster_agent::python;
use remuster_agent::redact::Redactor;
use remuster_core::record::Strategy;
use remuster_core::signature::Signature;
use remuster_core::spec::{JobSpec, OnSick, Policy};
use remuster_core::{Job, Signal};
use remuster_formats::{quantity, signatures};
use remuster_store::{Database, Home, Liveness, host_name};
use tempfile::TempDir;

use super::meeting::{self, Listeners, Meeting};
use super::values::Deadline;
use super::{Flags, program};
use crate::error::{Error, Result};

pub struct Plan {
    pub home: Home,
    pub home_log_bytes_max: u64,
    /// Present if this launcher runs the controller.
    pub host: Option<Host>,
    pub agents: Vec<Config>,
    /// The signals that end the job.
    pub ending: Vec<Signal>,
    _scratch: TempDir,
}

pub struct Host {
    pub uid: String,
    pub listeners: Listeners,
    _alive: Liveness,
    /// Kept open so that SQLite does not sync and reopen its log before the controller has it.
    _database: Database,
}

impl Plan {
    pub fn prepare(flags: &Flags, home: &Home) -> Result<Plan> {
        let mut nodes = meeting::nodes(flags)?;
        let (program, cold_reason) = program::resolve(flags)?;
        let ranks = program::rank_count(&flags.nproc_per_node)?;
        check_devices(flags, ranks)?;
        let policy = policy(flags, home)?;

        let (uid, launcher) = flags.pod.clone().unwrap_or_else(|| {
            let uid = uuid::Uuid::new_v4().simple().to_string();
            (uid.clone(), uid[..8].to_owned())
        });
        let Meeting { controller, store, listeners } =
            Meeting::arrange(flags, &mut nodes, home, &uid)?;
        let own_id = nodes.local.is_some()
            && (flags.standalone || (flags.rdzv_backend == "static" && !flags.is_static()));
        let run_id = if own_id || flags.pod.is_some() {
            uid.clone()
        } else {
            flags.rdzv_id.clone().unwrap_or_else(|| "none".into())
        };
        home.create().map_err(|error| Error::home(home, error))?;
        let scratch = scratch(home)?;
        // PYTHONPATH has no way to hold a colon.
        let parent = if home.path().to_string_lossy().contains(':') {
            scratch.path().join("python")
        } else {
            home.python()
        };
        let python_path = python::unpack(&parent, &format!("{uid}{launcher}"))
            .map_err(|error| Error::home(home, error))?;
        let node = flags.node_name.clone().unwrap_or_else(host_name);
        let agent = Config {
            logs: logs(flags, home, &run_id, &node)?,
            node,
            launcher,
            incarnation: 0,
            claim: flags
                .node_rank
                .filter(|_| flags.rdzv_backend == "static" || flags.pod.is_some()),
            controller,
            job: listeners.is_some().then(|| uid.clone()),
            has_peers: nodes.several(),
            share: (0, 1),
            address: flags.local_addr.clone(),
            join_timeout: nodes.join_timeout,
            nodes: flags.pod.is_none().then_some((nodes.min, nodes.max)),
            stop_on_lease_end: flags.stop_on_lease_end,
            probes: flags.probe.clone(),
            probe_timeout: flags.probe_timeout,
            program,
            ranks,
            role: flags.role.clone(),
            virtual_local_rank: flags.virtual_local_rank,
            store,
            cold_reason,
            preload: flags.preload.to_vec(),
            grace: policy.grace,
            kill_timeout: flags.kill_timeout,
            run_id: run_id.clone(),
            python_path: python_path.into(),
            scratch: scratch.path().join("agent").into(),
        };
        let agents = match flags.local_nodes {
            Some(active) => local_agents(&agent, active, active + flags.spares, flags)?,
            None => vec![agent],
        };

        let redactor = Redactor::from_environment();
        let spec = JobSpec {
            name: flags.name.clone().unwrap_or_else(|| default_name(flags, &uid)),
            uid,
            command: flags
                .command
                .iter()
                .map(|word| redactor.text(word.as_encoded_bytes()))
                .collect(),
            run_id,
            key: uuid::Uuid::new_v4().simple().to_string(),
            nodes,
            ranks_per_node: ranks,
            policy,
        };
        Ok(Plan {
            home: home.clone(),
            home_log_bytes_max: flags.home_log_limit,
            host: listeners.map(|listeners| submit(spec, listeners, home)).transpose()?,
            agents,
            ending: Signal::ENDING.iter().chain(&flags.signals_to_handle).copied().collect(),
            _scratch: scratch,
        })
    }
}

fn submit(spec: JobSpec, listeners: Listeners, home: &Home) -> Result<Host> {
    let uid = spec.uid.clone();
    let mut database = Database::open(home).map_err(|error| Error::home(home, error))?;
    let alive = home.hold(&uid).map_err(|error| Error::home(home, error))?;
    let verdicts = database.submit(&[&[Job::new(spec, remuster_controller::wall_clock())]], false);
    verdicts
        .and_then(|verdicts| verdicts.into_iter().collect::<std::result::Result<(), _>>())
        .map_err(|error| {
            home.discard(&uid);
            Error::home(home, error)
        })?;
    Ok(Host { uid, listeners, _alive: alive, _database: database })
}

/// The agents of a rehearsal. The first `active` ask for their node ranks, and the rest park.
fn local_agents(first: &Config, active: u32, count: u32, flags: &Flags) -> Result<Vec<Config>> {
    let agent = |index| {
        let node = format!("n{index}");
        let logs = if index == 0 {
            Logs { node: node.clone(), ..first.logs.clone() }
        } else {
            logs(flags, &Home::new(first.logs.home.clone().into()), &first.run_id, &node)?
        };
        let scratch = Path::new(&first.scratch).with_file_name(&node).into();
        Ok(Config {
            node,
            claim: (index < active).then_some(index),
            share: (index, count),
            logs,
            scratch,
            ..first.clone()
        })
    };
    (0..count).map(agent).collect()
}

fn check_devices(flags: &Flags, ranks: u32) -> Result<()> {
    match visible_devices() {
        Some((name, devices)) if flags.virtual_local_rank && devices.len() < ranks as usize => {
            Err(Error::input(
                format!(
                    "--virtual-local-rank needs a GPU for each of {ranks} ranks, but {name} lists {}",
                    devices.len()
                ),
                "start fewer ranks, or list more GPUs",
            ))
        }
        _ => Ok(()),
    }
}

fn default_name(flags: &Flags, uid: &str) -> String {
    let script = Path::new(&flags.command[0]);
    let stem = if flags.module { script.file_name() } else { script.file_stem() };
    let stem: String = stem
        .unwrap_or("job".as_ref())
        .to_string_lossy()
        .chars()
        .filter(|c| !c.is_control())
        .take(64)
        .collect();
    format!("{stem}-{}", &uid[..6])
}

fn grace(flags: &Flags) -> Result<Duration> {
    const VARIABLE: &str = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT";
    match (flags.shutdown_timeout, env::var(VARIABLE)) {
        (Some(grace), _) => Ok(grace),
        (None, Ok(text)) => quantity::duration(&text)
            .map_err(|advice| Error::input(format!("{VARIABLE} is `{text}`"), advice)),
        (None, Err(_)) => Ok(Policy::default().grace),
    }
}

fn policy(flags: &Flags, home: &Home) -> Result<Policy> {
    if flags.hang_timeout == Some(Deadline::Off) && flags.startup_timeout.is_some() {
        return Err(Error::input(
            "--hang-timeout off also turns off --startup-timeout",
            "leave one of them out",
        ));
    }
    let default = Policy::default();
    let strategies = flags.strategies.as_deref().map_or(default.strategies, <[_]>::to_vec);
    Ok(Policy {
        on_sick: on_sick(flags, &strategies)?,
        strategies,
        recovery_timeout: flags.recovery_timeout.unwrap_or(default.recovery_timeout),
        grace: grace(flags)?,
        restarts_max: flags.max_restarts,
        refill_after: flags.refill_after.unwrap_or(default.refill_after),
        hang_timeout: match flags.hang_timeout {
            Some(Deadline::After(timeout)) => Some(timeout),
            _ => None,
        },
        startup_timeout: flags.startup_timeout,
        hang_detection: flags.hang_timeout != Some(Deadline::Off),
        signatures: site_signatures(flags, home)?,
    })
}

fn on_sick(flags: &Flags, strategies: &[Strategy]) -> Result<OnSick> {
    let on_sick = flags.on_sick.unwrap_or(OnSick::HotSwitch);
    let needed = match on_sick {
        OnSick::HotSwitch => Strategy::HotSwitch,
        OnSick::SaveAndExit => Strategy::Dump,
        OnSick::Ignore => return Ok(on_sick),
    };
    match flags.on_sick {
        _ if strategies.contains(&needed) => Ok(on_sick),
        None => Ok(OnSick::Ignore),
        Some(_) => Err(Error::input(
            format!("this --on-sick needs the strategy {needed}, which --strategies leaves out"),
            format!("add {needed} to --strategies"),
        )),
    }
}

/// The rows from the flag come first, and so win over those of the home.
fn site_signatures(flags: &Flags, home: &Home) -> Result<Vec<Signature>> {
    let hint = "a signature file looks like this:\n\n  signatures:\n    - text: lost the dataset\n      class: transient";
    let mut rows = Vec::new();
    for path in
        flags.signatures.iter().chain(Some(home.signatures()).filter(|path| path.exists()).as_ref())
    {
        rows.extend(signatures::read(path).map_err(|error| Error::input(error, hint))?);
    }
    Ok(rows)
}

pub fn scratch(home: &Home) -> Result<TempDir> {
    let create = |parent: &Path| {
        tempfile::Builder::new().prefix("remuster-").tempdir_in(std::path::absolute(parent)?)
    };
    create(&env::temp_dir())
        .or_else(|_| create(home.path()))
        .map_err(|error| Error::home(home, error))
}

fn logs(flags: &Flags, home: &Home, run_id: &str, node: &str) -> Result<Logs> {
    if flags.controller.is_some() {
        return Ok(Logs::console_only());
    } else if flags.pod.is_some() {
        return Ok(Logs::history_only(home.path().into(), flags.log_limit));
    }
    let parent =
        flags.log_dir.as_ref().filter(|parent| !parent.is_empty() && *parent != "/dev/null");
    let template = [
        flags.log_line_prefix_template.clone(),
        env::var("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE").ok(),
    ];
    Ok(Logs {
        home: home.path().into(),
        history_bytes_max: flags.log_limit,
        directory: parent.map(|parent| run_directory(parent.as_ref(), run_id)).transpose()?,
        redirects: flags.redirects.clone(),
        tee: flags.tee.clone(),
        console_ranks: Some(flags.local_ranks_filter.to_vec()).filter(|ranks| !ranks.is_empty()),
        role: flags.role.clone(),
        node: node.to_owned(),
        prefix_template: template.into_iter().flatten().find(|template| !template.is_empty()),
        stdout_filters: flags.duplicate_stdout_filters.to_vec(),
        stderr_filters: flags.duplicate_stderr_filters.to_vec(),
    })
}

fn run_directory(parent: &Path, run_id: &str) -> Result<OsString> {
    let prefix = format!("{}_", run_id.replace('/', "_"));
    let created = fs::create_dir_all(parent)
        .and_then(|()| tempfile::Builder::new().prefix(&prefix).tempdir_in(parent));
    let cause = |error| format!("cannot write to the --log-dir {}: {error}", parent.display());
    created
        .map(|directory| directory.keep().into())
        .map_err(|error| Error::input(cause(error), "name a directory that you can write to"))
}
