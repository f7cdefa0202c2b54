//! Turns a spec into what a launcher starts: a controller, agents, or steps on other nodes.

use std::ffi::OsString;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, fs};

use remuster_agent::config::{Config, Logs, Notices, Program, Store, Tasks, visible_devices};
use remuster_agent::{descriptors, python};
use remuster_controller::Term;
use remuster_core::model::id::Uid;
use remuster_core::model::launch::{self, LaunchSpec, RendezvousKind};
use remuster_core::model::spec::{AllocatedNodes, JobSpec, Nodes};
use remuster_core::{LaunchedJob, Signal};
use remuster_slurm::files::Files;
use remuster_slurm::{Attendance, Steps};
use remuster_store::terms::{Holder, Terms};
use remuster_store::{Database, Home, Liveness, Runner, host_name};
use tempfile::TempDir;

use crate::error::{Error, Result};
use crate::identity::{self, Identity};
use crate::program;
use crate::rendezvous::{self, Endpoints, Listeners};
use crate::succession::{self, Hosting, Origin};
use crate::tasks::Settings;

/// How long an agent runs without a controller. Unwatched ranks could otherwise hold their GPUs for ever.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(600);
/// In an allocation, a controller that is unreachable for this long has been lost with its node.
const ORPHAN_TIMEOUT_ALLOCATED: Duration = Duration::from_secs(60);

pub struct Plan {
    pub home: Home,
    pub home_log_bytes_max: u64,
    /// Present if this launcher runs the controller.
    pub host: Option<Host>,
    pub agents: Vec<Config>,
    /// Present if the controller may move to another node.
    pub origin: Option<Origin>,
    /// The job as this node's flags describe it, if its nodes may have homes of their own.
    pub rescue: Option<JobSpec>,
    /// Called when this launcher takes over the controller.
    pub on_takeover: Option<Box<dyn Fn()>>,
    /// The Slurm steps that start the launchers on an allocation's nodes.
    pub steps: Option<Steps>,
    pub roll: Option<Attendance>,
    /// The signals that end the job.
    pub ending: Vec<Signal>,
    /// The one of the `ending` signals that warns that the allocation's time is nearly up.
    pub warning: Option<Signal>,
    _scratch: Option<TempDir>,
}

pub struct Host {
    pub hosting: Hosting,
    _alive: Liveness,
    /// Kept open so that SQLite does not sync and reopen its log before the controller has it.
    _database: Database,
}

/// This machine's role in the job.
pub enum Part {
    /// The role follows from the spec's flags.
    Stated,
    /// The only node of an allocation.
    Sole,
    /// The role follows from the flags, in a step of `srun` with one task on each of `count` nodes.
    InStep { count: u32, position: u32 },
    /// A node of an allocation, whose controller another launcher runs.
    Peer { endpoints: Box<Endpoints>, claim: Option<u32>, is_watched: bool },
}

impl Host {
    /// Records a job. With the name of this `node`, other nodes may take over its controller.
    pub fn record(
        mut job: LaunchedJob,
        runner: Runner,
        listeners: Listeners,
        node: Option<&str>,
        home: &Home,
    ) -> Result<Host> {
        let uid = job.uid().to_owned();
        let mut database = Database::open(home).map_err(|error| Error::home(home, error))?;
        let alive = home.hold(&uid).map_err(|error| Error::home(home, error))?;
        let begin =
            |node: &str| Terms::of(home, &uid).begin(&Holder::First { node: node.to_owned() });
        let number = node.map(begin).transpose().map_err(|error| Error::home(home, error))?;
        let term = number.map(|number| Term {
            number,
            lease: job.gang().spec().nodes.lease,
            predecessor: None,
        });
        database.reopen([&mut job], runner).map_err(|error| Error::home(home, error))?;
        crate::sweep_lost_jobs(home, &database);
        let hosting = Hosting { uid, listeners: listeners.into(), term, since: Instant::now() };
        Ok(Host { hosting, _alive: alive, _database: database })
    }
}

impl Plan {
    /// A plan with nothing to start yet.
    pub fn new(spec: &LaunchSpec, home: &Home, host: Option<Host>) -> Plan {
        Plan {
            home: home.clone(),
            home_log_bytes_max: spec.output.home_log_bytes_max,
            host,
            agents: Vec::new(),
            origin: None,
            rescue: None,
            on_takeover: None,
            steps: None,
            roll: None,
            ending: Signal::ENDING.iter().chain(&spec.recovery.ending_signals).copied().collect(),
            warning: None,
            _scratch: None,
        }
    }

    /// Whether somebody has asked for the job that this launcher hosts on Slurm to be suspended.
    pub fn is_suspended(&self) -> bool {
        let host = self.host.as_ref().filter(|_| self.warning.is_some());
        host.and_then(|host| Files::of(&self.home, &host.hosting.uid).stop())
            .is_some_and(|stop| stop.is_suspension())
    }

    /// Builds the plan. All bad input is caught here.
    pub fn prepare(
        spec: &LaunchSpec,
        home: &Home,
        identity: &Identity,
        part: Part,
    ) -> Result<Plan> {
        let (uid, is_allocated) = (&identity.uid, !matches!(part, Part::Stated));
        let mut nodes = match part {
            Part::Peer { .. } => {
                Nodes { join_timeout: ORPHAN_TIMEOUT_ALLOCATED, ..Nodes::new(1, u32::MAX, None) }
            }
            _ => rendezvous::nodes(spec)?,
        };
        let (count, position) = match part {
            Part::Sole => (Some(1), None),
            Part::InStep { count, position } => (Some(count), Some(position)),
            _ => (None, None),
        };
        nodes.allocated = count.map(|count| AllocatedNodes { count, dispatched: false });
        home.create().map_err(|error| Error::home(home, error))?;
        let scratch = scratch(home)?;
        let Work { program, cold_reason, tasks, ranks, virtual_local_rank } =
            Work::of(spec, home, uid, scratch.path(), is_allocated && position.is_none())?;
        check_devices(virtual_local_rank, ranks)?;
        // A batch makes do with fewer slots.
        if tasks.is_none() {
            check_descriptors(ranks)?;
        }
        let policy = identity::policy(spec, home)?;

        let launcher = spec.pod.as_ref().map_or_else(
            || crate::identity::fresh_id()[..8].to_owned(),
            |pod| pod.launcher.clone(),
        );
        let stated = spec
            .nodes
            .rank
            .filter(|_| spec.rendezvous.kind == RendezvousKind::Static || spec.pod.is_some());
        let (endpoints, claim, is_watched) = match part {
            Part::Peer { endpoints, claim, is_watched } => (
                Endpoints { remote: endpoints.controller.remote.clone(), ..*endpoints },
                claim,
                Some(is_watched),
            ),
            _ => (Endpoints::arrange(spec, &mut nodes, home, uid)?, stated.or(position), None),
        };
        let Endpoints { controller, store, listeners, remote, pointer } = endpoints;
        let is_served = spec.pod.is_some() || is_watched.is_some();
        let own_id = nodes.local.is_some()
            && spec.rendezvous.kind != RendezvousKind::Dynamic
            && !spec.rendezvous.has_fixed_address();
        let run_id = if own_id || is_served {
            uid.to_string()
        } else {
            spec.rendezvous.id.clone().unwrap_or_else(|| "none".into())
        };
        // `PYTHONPATH` cannot hold a path with a colon in it.
        let parent = if home.path().to_string_lossy().contains(':') {
            scratch.path().join("python")
        } else {
            home.python()
        };
        let python_path = python::unpack(&parent, &format!("{uid}{launcher}"))
            .map_err(|error| Error::home(home, error))?;
        let allocated = remuster_slurm::Allocation::node_name().filter(|_| is_allocated);
        let node = allocated.or(spec.nodes.name.clone()).unwrap_or_else(host_name);
        let mut logs = logs(spec, home, &run_id, &node)?;
        match is_watched {
            Some(true) if logs.notices == Notices::All && spec.pod.is_none() => {
                logs.notices = Notices::Kept
            }
            Some(_) => (logs.console_ranks, logs.notices) = (Some(Vec::new()), Notices::None),
            None => {}
        }
        // Whatever such a command starts may want `MASTER_PORT` for itself, as mpirun's ranks or JAX's do.
        let is_opaque = spec.work == launch::Work::Container && !program.is_python_script();
        let store = Store { served: store.served && !is_opaque, ..store };
        let agent = Config {
            nested: None,
            is_opaque,
            may_be_succeeded: remote.is_some() && !is_allocated,
            allows_warm: spec.ranks.warm,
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
            address: spec.rendezvous.local_addr.clone(),
            join_timeout: nodes.join_timeout,
            orphan_timeout: if is_watched.is_some() || position.is_some() {
                ORPHAN_TIMEOUT_ALLOCATED
            } else {
                ORPHAN_TIMEOUT
            },
            nodes: (!is_served).then_some((nodes.min, nodes.max)),
            stop_on_lease_end: spec.nodes.stop_on_lease_end,
            probes: spec.nodes.probes.clone(),
            probe_timeout: spec.nodes.probe_timeout,
            program,
            tasks,
            ranks,
            role: spec.ranks.role.clone(),
            virtual_local_rank,
            numa_binding: spec.ranks.numa_binding,
            store,
            cold_reason,
            preload: spec.ranks.preload.clone(),
            grace: policy.grace,
            kill_timeout: spec.recovery.kill_timeout,
            run_id: run_id.clone(),
            python_path: python_path.into(),
            scratch: scratch.path().join("agent").into(),
        };
        let origin = remote.map(|remote| Origin {
            node: agent.node.clone(),
            launcher: agent.launcher.clone(),
            controller: agent.controller.clone(),
            job: pointer.is_none().then(|| uid.clone()),
            remote,
            pointer: pointer.clone(),
        });
        let agents = match spec.nodes.local {
            Some(active) => local_agents(&agent, active, active + spec.nodes.spares, spec)?,
            None => vec![agent],
        };
        let job = || identity.job(spec, home, nodes, run_id, ranks);
        let (mut host, mut rescue) = (None, None);
        if let Some(listeners) = listeners {
            let node = origin.as_ref().map(|origin| &*origin.node);
            host = Some(Host::record(job()?, Runner::Command, listeners, node, home)?);
            let point = |pointer| succession::write_pointer(pointer, uid);
            pointer.as_deref().map(point).transpose().map_err(|error| Error::home(home, error))?;
        } else if pointer.is_some() {
            rescue = Some(job()?.gang().spec().clone());
        }
        Ok(Plan { agents, origin, rescue, _scratch: Some(scratch), ..Plan::new(spec, home, host) })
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
        spec: &LaunchSpec,
        home: &Home,
        uid: &Uid,
        scratch: &Path,
        is_allocated: bool,
    ) -> Result<Work> {
        if !spec.has_tasks() {
            let (program, cold_reason) = program::resolve(spec)?;
            let (ranks, virtual_local_rank) =
                (program::ranks(spec, is_allocated)?, spec.ranks.virtual_local_rank);
            return Ok(Work { program, cold_reason, tasks: None, ranks, virtual_local_rank });
        }
        let is_in_pod = spec.work == launch::Work::PodTasks;
        let list = if is_in_pod { scratch.join("tasks") } else { home.task_list(uid) };
        let settings = match is_in_pod {
            true => Settings::of_pod(&spec.command[0], &list)?,
            false => Settings::read(home, uid)?,
        };
        Ok(Work {
            program: Program::default(),
            cold_reason: Some("tasks are started by a shell".into()),
            ranks: settings.slot_count(spec.nodes.local.unwrap_or(1))?,
            virtual_local_rank: settings.slots == "gpu",
            tasks: Some(settings.for_agent(uid, &list)),
        })
    }
}

/// The agents for `--local-nodes`. The first `active` ask for their node ranks, and the rest are spares.
fn local_agents(first: &Config, active: u32, count: u32, spec: &LaunchSpec) -> Result<Vec<Config>> {
    let agent = |index| {
        let node = format!("n{index}");
        let logs = if index == 0 {
            Logs { node: node.clone(), ..first.logs.clone() }
        } else {
            logs(spec, &Home::new(first.logs.home.clone().into()), &first.run_id, &node)?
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

fn logs(spec: &LaunchSpec, home: &Home, run_id: &str, node: &str) -> Result<Logs> {
    if spec.pod.as_ref().is_some_and(|pod| pod.server.is_some()) {
        return Ok(Logs::console_only());
    } else if spec.pod.is_some() {
        return Ok(Logs::history_only(home.path().into(), spec.output.log_bytes_max));
    } else if spec.has_tasks() {
        return Ok(Logs {
            notices: Notices::None,
            ..Logs::history_only(home.path().into(), spec.output.log_bytes_max)
        });
    }
    let output = &spec.output;
    Ok(Logs {
        home: home.path().into(),
        history_bytes_max: spec.output.log_bytes_max,
        directory: output
            .directory
            .as_ref()
            .map(|parent| run_directory(parent.as_ref(), run_id))
            .transpose()?,
        redirects: output.redirects.clone(),
        tee: output.tee.clone(),
        console_ranks: output.console_ranks.clone(),
        role: spec.ranks.role.clone(),
        node: node.to_owned(),
        prefix_template: output.prefix_template.clone(),
        stdout_filters: output.stdout_filters.clone(),
        stderr_filters: output.stderr_filters.clone(),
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
