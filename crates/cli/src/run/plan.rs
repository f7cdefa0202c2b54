//! Turns flags into a recorded job and an agent's configuration. All bad input is caught here.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use remuster_agent::c10d::Port;
use remuster_agent::config::{Config, Logs, Store, visible_devices};
use remuster_agent::python;
use remuster_agent::redact::Redactor;
use remuster_core::signature::Signature;
use remuster_core::spec::{JobSpec, Policy};
use remuster_core::{Job, Signal};
use remuster_formats::{quantity, signatures};
use remuster_store::{Database, Home, Liveness, host_name};
use tempfile::TempDir;

use super::values::{self, Deadline};
use super::{Flags, program};
use crate::error::{Error, Result};

const GRACE_DEFAULT: Duration = Duration::from_secs(30);
const STATIC_PORT_DEFAULT: u16 = 29500;

pub struct Plan {
    pub uid: String,
    pub home: Home,
    pub home_log_bytes_max: u64,
    pub agent: Config,
    /// The signals that end the job.
    pub ending: Vec<Signal>,
    _alive: Liveness,
    _scratch: TempDir,
    /// Kept open so that SQLite does not sync and reopen its log before the controller has it.
    _database: Database,
}

impl Plan {
    pub fn prepare(flags: &Flags, home: &Home) -> Result<Plan> {
        check_one_node(flags)?;
        let (program, cold_reason) = program::resolve(flags)?;
        let ranks = program::rank_count(&flags.nproc_per_node)?;
        check_devices(flags, ranks)?;
        let (store, grace, policy) = (store(flags)?, grace(flags)?, policy(flags, home)?);

        let uid = uuid::Uuid::new_v4().simple().to_string();
        let own_id = flags.standalone || (flags.rdzv_backend == "static" && !flags.is_static());
        let run_id = if own_id {
            uid.clone()
        } else {
            flags.rdzv_id.clone().unwrap_or_else(|| "none".into())
        };
        let mut database = Database::open(home).map_err(|error| Error::home(home, error))?;
        let python_path =
            python::unpack(&home.python(), &uid).map_err(|error| Error::home(home, error))?;
        let scratch = scratch(home)?;
        let agent = Config {
            node: host_name(),
            incarnation: 0,
            controller: format!("remuster/{uid}"),
            program,
            ranks,
            role: flags.role.clone(),
            virtual_local_rank: flags.virtual_local_rank,
            store,
            cold_reason,
            grace,
            kill_timeout: flags.kill_timeout,
            logs: logs(flags, home.logs(&uid), &run_id)?,
            run_id,
            python_path: python_path.into(),
            scratch: scratch.path().into(),
        };

        let redactor = Redactor::from_environment();
        let spec = JobSpec {
            name: flags.name.clone().unwrap_or_else(|| default_name(flags, &uid)),
            uid: uid.clone(),
            command: flags
                .command
                .iter()
                .map(|word| redactor.text(word.as_encoded_bytes()))
                .collect(),
            nodes: 1,
            ranks_per_node: ranks,
            policy,
        };
        let alive = home.hold(&uid).map_err(|error| Error::home(home, error))?;
        database.submit(&Job::new(spec, remuster_controller::wall_clock())).map_err(|error| {
            home.discard(&uid);
            Error::home(home, error)
        })?;
        Ok(Plan {
            uid,
            home: home.clone(),
            home_log_bytes_max: flags.home_log_limit,
            agent,
            ending: Signal::ENDING.iter().chain(&flags.signals_to_handle).copied().collect(),
            _alive: alive,
            _scratch: scratch,
            _database: database,
        })
    }
}

fn check_one_node(flags: &Flags) -> Result<()> {
    if flags.nnodes.max > 1 {
        return Err(Error::input("this version runs a job on one machine", "leave out --nnodes"));
    }
    match flags.node_rank {
        Some(rank @ 1..) if flags.is_static() => Err(Error::input(
            format!("--node-rank is {rank}, but the job has one node"),
            "count nodes from 0",
        )),
        _ => Ok(()),
    }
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

fn store(flags: &Flags) -> Result<Store> {
    let (host, port) = if !flags.is_static() {
        (flags.local_addr.as_deref().filter(|host| !host.is_empty()).unwrap_or("localhost"), None)
    } else if flags.rdzv_endpoint.is_empty() {
        (
            flags.master_addr.as_deref().unwrap_or("127.0.0.1").trim_matches(['[', ']']),
            flags.master_port,
        )
    } else {
        let bad = || {
            Error::input(format!("--rdzv-endpoint is `{}`", flags.rdzv_endpoint), "write HOST:PORT")
        };
        let (host, port) = values::endpoint(&flags.rdzv_endpoint).ok_or_else(bad)?;
        (host, port.or(Some(STATIC_PORT_DEFAULT)))
    };
    let port = port.filter(|&port| port != 0);
    if let Err(error) = Port::bind(host, port.unwrap_or(0)) {
        let number = port.unwrap_or(0);
        return Err(match error.kind() {
            ErrorKind::AddrInUse => Error::input(
                format!("port {number} is already in use"),
                "choose another, or leave the port out and remuster takes a free one",
            ),
            ErrorKind::PermissionDenied => Error::input(
                format!("cannot listen on port {number}: {error}"),
                "choose a port above 1023",
            ),
            _ => Error::input(
                format!("cannot listen on {host}: {error}"),
                "name an address of this machine, or leave it out",
            ),
        });
    }
    let served = env::var("TORCH_DISABLE_SHARE_RDZV_TCP_STORE").as_deref() != Ok("1");
    Ok(Store { host: host.to_owned(), port, served })
}

fn grace(flags: &Flags) -> Result<Duration> {
    const VARIABLE: &str = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT";
    match (flags.shutdown_timeout, env::var(VARIABLE)) {
        (Some(grace), _) => Ok(grace),
        (None, Ok(text)) => quantity::duration(&text)
            .map_err(|advice| Error::input(format!("{VARIABLE} is `{text}`"), advice)),
        (None, Err(_)) => Ok(GRACE_DEFAULT),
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
    Ok(Policy {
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

fn scratch(home: &Home) -> Result<TempDir> {
    let create = |parent: &Path| {
        tempfile::Builder::new().prefix("remuster-").tempdir_in(std::path::absolute(parent)?)
    };
    create(&env::temp_dir())
        .or_else(|_| create(home.path()))
        .map_err(|error| Error::home(home, error))
}

fn logs(flags: &Flags, history: PathBuf, run_id: &str) -> Result<Logs> {
    let parent =
        flags.log_dir.as_ref().filter(|parent| !parent.is_empty() && *parent != "/dev/null");
    let template = [
        flags.log_line_prefix_template.clone(),
        env::var("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE").ok(),
    ];
    Ok(Logs {
        history: history.into(),
        history_bytes_max: flags.log_limit,
        directory: parent.map(|parent| run_directory(parent.as_ref(), run_id)).transpose()?,
        redirects: flags.redirects.clone(),
        tee: flags.tee.clone(),
        console_ranks: flags.local_ranks_filter.to_vec(),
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
