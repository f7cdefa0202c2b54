//! Turns flags into what a launcher starts: a controller, agents, or steps on other nodes.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;
use std::{env, fs};

use remuster_agent::config::{Config, Logs, Notices, Program, Tasks, visible_devices};
use remuster_agent::{descriptors, python};
use remuster_core::model::spec::{Allotment, Nodes};
use remuster_core::{LaunchedJob, Signal};
use remuster_slurm::{Roll, Steps};
use remuster_store::{Database, Home, Keeper, Liveness, host_name};
use tempfile::TempDir;

use super::job::{self, Identity};
use super::meeting::{self, Listeners, Meeting};
use super::{Flags, program};
use crate::batch::Settings;
use crate::error::{Error, Result};

/// Unwatched ranks could hold their GPUs for ever.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(600);
/// In an allocation, a controller that is away for this long has been lost with its node.
const ORPHAN_TIMEOUT_ALLOCATED: Duration = Duration::from_secs(60);

pub struct Plan {
    pub home: Home,
    pub home_log_bytes_max: u64,
    /// Present if this launcher runs the controller.
    pub host: Option<Host>,
    pub agents: Vec<Config>,
    /// Those that start the launchers of an allocation's nodes.
    pub steps: Option<Steps>,
    pub roll: Option<Roll>,
    /// The signals that end the job.
    pub ending: Vec<Signal>,
    /// One of them, which says that the allocation's time is nearly up.
    pub warning: Option<Signal>,
    _scratch: Option<TempDir>,
}

pub struct Host {
    pub uid: String,
    pub listeners: Listeners,
    _alive: Liveness,
    /// Kept open so that SQLite does not sync and reopen its log before the controller has it.
    _database: Database,
}

/// What this machine is to the job.
pub enum Part {
    /// Whatever the flags say.
    Stated,
    /// The only node of an allocation.
    Sole,
    /// A node of an allocation, whose controller another launcher runs.
    Peer { meeting: Box<Meeting>, claim: Option<u32>, is_watched: bool },
}

impl Host {
    pub fn record(
        mut job: LaunchedJob,
        keeper: Keeper,
        listeners: Listeners,
        home: &Home,
    ) -> Result<Host> {
        let uid = job.uid().to_owned();
        let mut database = Database::open(home).map_err(|error| Error::home(home, error))?;
        let alive = home.hold(&uid).map_err(|error| Error::home(home, error))?;
        database.reopen([&mut job], keeper).map_err(|error| Error::home(home, error))?;
        crate::lost::sweep(home, &database);
        Ok(Host { uid, listeners, _alive: alive, _database: database })
    }
}

impl Plan {
    /// One with nothing to start yet.
    pub fn new(flags: &Flags, home: &Home, host: Option<Host>) -> Plan {
        Plan {
            home: home.clone(),
            home_log_bytes_max: flags.home_log_limit,
            host,
            agents: Vec::new(),
            steps: None,
            roll: None,
            ending: Signal::ENDING.iter().chain(&flags.signals_to_handle).copied().collect(),
            warning: None,
            _scratch: None,
        }
    }

    /// All bad input is caught here.
    pub fn prepare(flags: &Flags, home: &Home, identity: &Identity, part: Part) -> Result<Plan> {
        let (uid, is_allocated) = (&identity.uid, !matches!(part, Part::Stated));
        let mut nodes = match part {
            Part::Peer { .. } => {
                Nodes { join_timeout: ORPHAN_TIMEOUT_ALLOCATED, ..Nodes::new(1, u32::MAX, None) }
            }
            _ => meeting::nodes(flags)?,
        };
        nodes.allotment =
            matches!(part, Part::Sole).then_some(Allotment { count: 1, dispatched: false });
        home.create().map_err(|error| Error::home(home, error))?;
        let scratch = scratch(home)?;
        let Work { program, cold_reason, tasks, ranks, virtual_local_rank } =
            Work::of(flags, home, uid, scratch.path(), is_allocated)?;
        check_devices(virtual_local_rank, ranks)?;
        // A batch makes do with fewer slots.
        if tasks.is_none() {
            check_descriptors(ranks)?;
        }
        let policy = job::policy(flags, home)?;

        let launcher =
            flags.pod.as_ref().map_or_else(|| job::fresh_id()[..8].to_owned(), |pod| pod.1.clone());
        let stated =
            flags.node_rank.filter(|_| flags.rdzv_backend == "static" || flags.pod.is_some());
        let (Meeting { controller, store, listeners }, claim, is_watched) = match part {
            Part::Peer { meeting, claim, is_watched } => (*meeting, claim, Some(is_watched)),
            _ => (Meeting::arrange(flags, &mut nodes, home, uid)?, stated, None),
        };
        let is_served = flags.pod.is_some() || is_watched.is_some();
        let own_id = nodes.local.is_some()
            && (flags.standalone || (flags.rdzv_backend == "static" && !flags.is_static()));
        let run_id = if own_id || is_served {
            uid.clone()
        } else {
            flags.rdzv_id.clone().unwrap_or_else(|| "none".into())
        };
        // PYTHONPATH has no way to hold a colon.
        let parent = if home.path().to_string_lossy().contains(':') {
            scratch.path().join("python")
        } else {
            home.python()
        };
        let python_path = python::unpack(&parent, &format!("{uid}{launcher}"))
            .map_err(|error| Error::home(home, error))?;
        let allocated = remuster_slurm::Allocation::node_name().filter(|_| is_allocated);
        let node = allocated.or(flags.node_name.clone()).unwrap_or_else(host_name);
        let mut logs = logs(flags, home, &run_id, &node)?;
        match is_watched {
            Some(true) if logs.notices == Notices::All && flags.pod.is_none() => {
                logs.notices = Notices::Kept
            }
            Some(_) => (logs.console_ranks, logs.notices) = (Some(Vec::new()), Notices::None),
            None => {}
        }
        let agent = Config {
            logs,
            node,
            launcher,
            incarnation: 0,
            claim,
            controller,
            job: listeners.is_some().then(|| uid.clone()),
            has_peers: nodes.several(),
            is_allocated,
            share: (0, 1),
            address: flags.local_addr.clone(),
            join_timeout: nodes.join_timeout,
            orphan_timeout: if is_watched.is_some() {
                ORPHAN_TIMEOUT_ALLOCATED
            } else {
                ORPHAN_TIMEOUT
            },
            nodes: (!is_served).then_some((nodes.min, nodes.max)),
            stop_on_lease_end: flags.stop_on_lease_end,
            probes: flags.probe.clone(),
            probe_timeout: flags.probe_timeout,
            program,
            tasks,
            ranks,
            role: flags.role.clone(),
            virtual_local_rank,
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
        let host = listeners.map(|listeners| {
            let job = identity.job(flags, home, nodes, run_id, ranks)?;
            Host::record(job, Keeper::Command, listeners, home)
        });
        Ok(Plan { agents, _scratch: Some(scratch), ..Plan::new(flags, home, host.transpose()?) })
    }
}

/// What an agent is to run, and how many of that at once.
struct Work {
    program: Program,
    cold_reason: Option<String>,
    tasks: Option<Tasks>,
    ranks: u32,
    virtual_local_rank: bool,
}

impl Work {
    fn of(
        flags: &Flags,
        home: &Home,
        uid: &str,
        scratch: &Path,
        is_allocated: bool,
    ) -> Result<Work> {
        if !flags.has_tasks() {
            let (program, cold_reason) = program::resolve(flags)?;
            let (ranks, virtual_local_rank) =
                (program::ranks(flags, is_allocated)?, flags.virtual_local_rank);
            return Ok(Work { program, cold_reason, tasks: None, ranks, virtual_local_rank });
        }
        let list = if flags.tasks { scratch.join("tasks") } else { home.task_list(uid) };
        let settings = match flags.tasks {
            true => Settings::of_pod(&flags.command[0], &list)?,
            false => Settings::read(home, uid)?,
        };
        Ok(Work {
            program: Program::default(),
            cold_reason: Some("tasks are started by a shell".into()),
            ranks: settings.slot_count(flags.local_nodes.unwrap_or(1))?,
            virtual_local_rank: settings.slots == "gpu",
            tasks: Some(settings.for_agent(uid, &list)),
        })
    }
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

fn check_devices(virtual_local_rank: bool, ranks: u32) -> Result<()> {
    match visible_devices() {
        Some((name, devices)) if virtual_local_rank && devices.len() < ranks as usize => {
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

fn check_descriptors(ranks: u32) -> Result<()> {
    let (limit, needed) =
        (descriptors::limit(), descriptors::needed_by_agent(ranks) + u64::from(ranks));
    if limit >= needed {
        return Ok(());
    }
    Err(Error::input(
        format!(
            "running {ranks} at once takes {needed} file descriptors, but their hard limit is {limit}"
        ),
        "raise that limit, which `ulimit -Hn` shows, or run fewer at once",
    ))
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
    } else if flags.has_tasks() {
        return Ok(Logs {
            notices: Notices::None,
            ..Logs::history_only(home.path().into(), flags.log_limit)
        });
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
        notices: Notices::All,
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
