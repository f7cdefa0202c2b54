//! The launcher on one node of an allocation, whose controller another launcher runs.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use remuster_agent::config::Remote;
use remuster_agent::pod::Program;
use remuster_agent::process;
use remuster_core::Signal;
use remuster_core::model::id::PodSerial;
use remuster_core::model::id::Uid;
use remuster_core::model::manifest::Manifest;
use remuster_core::model::placement::{Placement, ReplicaId};
use remuster_core::model::pod::PodOrder;
use remuster_core::model::submission::Submission;
use remuster_core::pods::plugins::Network;
use remuster_core::wording;
use remuster_protocol::arguments::launcher_arguments;
use remuster_slurm::dispatch::{State, program as own_program};
use remuster_slurm::files::{Files, Rendezvous};
use remuster_slurm::mailbox::{Announcement, Mailbox};
use remuster_slurm::{Allocation, Attendance, EXIT_STRANDED, EXIT_UNBEGUN, Starter, Step, Steps};
use remuster_store::{ENVIRONMENT_SECRETS, Home, host_name};

use remuster_core::model::launch::LaunchSpec;

use super::host;
use super::request::JOIN_TIMEOUT;
use crate::error::{Error, Result, say};
use crate::plan::{Part, Plan};
use crate::rendezvous::Endpoints;
use crate::supervisor::{self, Ending};
use crate::{Identity, launch, tasks};

/// How long to wait for the job's exit code, which the host announces once its own steps have ended.
const FINAL_REPORT_TIMEOUT: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_millis(200);

fn node_name() -> String {
    Allocation::node_name().unwrap_or_else(host_name)
}

fn position(rendezvous: &Rendezvous) -> Option<usize> {
    let node = node_name();
    rendezvous.nodes.iter().position(|other| *other == node)
}

/// Where the job's controller is, and what the job runs. A job that is over may have no spec left.
fn find_job(home: &Home, uid: &Uid) -> Result<(Rendezvous, Option<LaunchSpec>)> {
    let (files, unusable) = (Files::of(home, uid), |error| Error::home(home, error));
    let cause = format!("{} does not find the job in {}", node_name(), home.path().display());
    let missing = || Error::input(cause, "set REMUSTER_HOME to a directory that all nodes share");
    Ok((
        files.rendezvous().map_err(unusable)?.ok_or_else(missing)?,
        files.spec().map_err(unusable)?,
    ))
}

/// Runs as a step that the job's host has started. The host reports for all nodes.
pub fn step(home: &Home, uid: &Uid) -> Result<()> {
    let (rendezvous, Some(spec)) = find_job(home, uid)? else { return Ok(()) };
    if let Some(position) = position(&rendezvous).filter(|_| !rendezvous.in_step) {
        // SAFETY: no thread has been started yet.
        unsafe { Steps::restore_variables(position) };
    }
    join(uid, &rendezvous, &spec, home).map(drop)
}

/// Runs as one of the tasks of the user's `srun`, of which the first hosts the job. Returns its exit code.
pub fn task(step: &Step, mailbox: &Mailbox, spec: &LaunchSpec, home: &Home) -> Result<u8> {
    let patience = spec.nodes.join_timeout.unwrap_or(JOIN_TIMEOUT);
    let uid = match mailbox.hear(patience, false)? {
        Some(Announcement { job: Some(uid), .. }) => uid,
        Some(Announcement { exit_code, .. }) => return Ok(exit_code.unwrap_or(1)),
        None => {
            say(&format!(
                "remuster: {} has not heard from the step's first task. All nodes must share {}; to run by itself, a task needs --backend local",
                node_name(),
                home.path().display()
            ));
            return Ok(EXIT_UNBEGUN);
        }
    };
    let announced_code = || mailbox.hear(FINAL_REPORT_TIMEOUT, true).ok()??.exit_code;
    let (rendezvous, Some(of_job)) = find_job(home, &uid)? else {
        return Ok(announced_code().unwrap_or(0));
    };
    // As under torchrun, each node has its own script and arguments.
    let has_own = step.local_task == 0 && !(spec.has_tasks() || spec.is_job_file());
    if !has_own && !asks_the_same(spec, &of_job, &uid, home) {
        let hint = "give them all the same, or add --backend local so that each runs by itself";
        return Err(Error::input(
            "the tasks of this step make one job, and they ask for different work",
            hint,
        ));
    } else if step.local_task > 0 {
        // This task waits, since the rest of its script may need the job's results. It leaves signals to the
        // node's first task.
        let _caught = launch::catch_signals(spec)?;
        mailbox.outlast_first(step, patience);
        return Ok(announced_code().unwrap_or(0));
    }
    let spec = if has_own { spec } else { &of_job };
    Ok(join(&uid, &rendezvous, spec, home)?.or_else(announced_code).unwrap_or(0))
}

/// Whether this task's spec matches the job's. If it names a job file, that has not been read.
fn asks_the_same(spec: &LaunchSpec, of_job: &LaunchSpec, uid: &Uid, home: &Home) -> bool {
    if spec.is_job_file() {
        let has_same_name = spec.name.is_none() || spec.name == of_job.name;
        return has_same_name
            && (&spec.command, &spec.directory) == (&of_job.command, &of_job.directory);
    }
    let mut comparable = spec.clone();
    // These settings may differ between nodes, since they can come from the environment.
    comparable.nodes.name.clone_from(&of_job.nodes.name);
    comparable.rendezvous.local_addr.clone_from(&of_job.rendezvous.local_addr);
    if !spec.has_tasks() {
        comparable.directory.clone_from(&of_job.directory);
    }
    // srun may give its input to the first task alone.
    let tasks = tasks::Source::read(spec).ok().flatten().filter(|tasks| !tasks.is_empty());
    of_job.is_of(&comparable, &ENVIRONMENT_SECRETS)
        && tasks.is_none_or(|tasks| tasks.is_that_of(home, uid))
}

/// Runs the launcher that `join` executes for a job from a file. Returns its exit code.
pub fn pod(uid: &Uid, spec: &LaunchSpec, home: &Home) -> Result<u8> {
    let (rendezvous, _) = find_job(home, uid)?;
    let code =
        or_excuse(serve(uid, &rendezvous, spec, home, spec.nodes.rank), uid, &rendezvous, home)?;
    Ok(code.filter(|_| rendezvous.in_step).unwrap_or(0))
}

/// Joins the job as one of its nodes. Returns the exit code, unless this node has not heard how the job
/// ended.
fn join(uid: &Uid, rendezvous: &Rendezvous, spec: &LaunchSpec, home: &Home) -> Result<Option<u8>> {
    let is_first = Attendance::of(&Files::of(home, uid), rendezvous).arrive(&node_name());
    match is_first.map_err(|error| Error::home(home, error))? {
        true => or_excuse(take_place(uid, rendezvous, spec, home), uid, rendezvous, home),
        false => Ok(None),
    }
}

/// Reports an error to the controller, so that it stops waiting for this node and shows the user why.
fn or_excuse<T>(result: Result<T>, uid: &Uid, rendezvous: &Rendezvous, home: &Home) -> Result<T> {
    result.inspect_err(|error| {
        let why = match error {
            Error::Input { cause, hint } => format!("{cause} ({hint})"),
            Error::Refused(refusal) => refusal.error.clone(),
            Error::Io(error) => error.to_string(),
        };
        Attendance::of(&Files::of(home, uid), rendezvous).excuse(&node_name(), &why)
    })
}

fn take_place(
    uid: &Uid,
    rendezvous: &Rendezvous,
    spec: &LaunchSpec,
    home: &Home,
) -> Result<Option<u8>> {
    let node = node_name();
    let position = position(rendezvous).map(|at| at as u32);
    let Some(manifest) = spec.manifest.as_ref().filter(|_| !spec.has_tasks()) else {
        return serve(uid, rendezvous, spec, home, position);
    };
    let replica_id = replica_id_at(manifest, position.unwrap_or(u32::MAX));
    let program = program(manifest, uid, spec.directory.to_str(), replica_id, &node);
    let pod = format!("{uid}/{}", &crate::identity::fresh_id()[..8]);
    let mut command = Command::new(own_program()?);
    command
        .args(launcher_arguments(manifest, replica_id, &pod, &node))
        .arg(format!("--log-limit={}", spec.output.log_bytes_max));
    command.arg("--").args(program.command).envs(program.env).env("REMUSTER_HOME", home.path());
    program.directory.iter().for_each(|directory| _ = command.current_dir(directory));
    let cause = format!(
        "cannot run in {}: {}",
        program.directory.as_deref().unwrap_or("."),
        command.exec()
    );
    Err(Error::input(cause, "name a directory that all nodes have"))
}

/// The replica that the node at `position` runs. Nodes take replicas in order, and any left over are spares
/// of the last task.
fn replica_id_at(manifest: &Manifest, position: u32) -> ReplicaId {
    let mut replica_id = ReplicaId { task: 0, index: position };
    while let [own, _, ..] = &manifest.tasks[replica_id.task as usize..]
        && replica_id.index >= own.replicas
    {
        replica_id =
            ReplicaId { task: replica_id.task + 1, index: replica_id.index - own.replicas };
    }
    replica_id
}

/// What the replica's pod would run on the local backend.
pub(crate) fn program(
    manifest: &Manifest,
    uid: &Uid,
    directory: Option<&str>,
    replica_id: ReplicaId,
    node: &str,
) -> Program {
    let (uid, directory) = (uid.to_owned(), directory.map(str::to_owned));
    let job = Submission { uid, manifest: manifest.clone(), directory, ..Submission::default() };
    let placement = Placement { node: node.to_owned(), devices: Vec::new() };
    let order = PodOrder {
        serial: PodSerial(manifest.ordinal(replica_id)),
        replica_id,
        placement,
        attempt: 0,
    };
    let container = &manifest.tasks[replica_id.task as usize].pod.containers[0];
    remuster_local::program(&job, &order, container, Network::Shared { shift: 0 }, false)
}

fn serve(
    uid: &Uid,
    rendezvous: &Rendezvous,
    spec: &LaunchSpec,
    home: &Home,
    claim: Option<u32>,
) -> Result<Option<u8>> {
    let secret = match Files::of(home, uid).credential() {
        // The job ended before this node arrived.
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        secret => secret.map_err(|error| Error::home(home, error))?,
    };
    let remote =
        Remote { host: rendezvous.host.clone(), port: rendezvous.port, secret, listener: None };
    let endpoints = Box::new(Endpoints::at(remote, None)?);
    let part = Part::Peer { endpoints, claim, is_watched: !rendezvous.dispatched };
    let identity = Identity { uid: uid.to_owned(), ..Identity::default() };
    let (runtime, signals) = launch::catch_signals(spec)?;
    runtime.spawn(leave_if_late(Files::of(home, uid)));
    // A node that takes over the controller also takes over from the allocation's script.
    let state = rendezvous.dispatched.then(|| State::read(home, uid)).transpose()?.flatten();
    let number = state.map(|state| state.dispatch.number());
    let (own_home, own_uid) = (home.clone(), uid.to_owned());
    let on_takeover = move || {
        number.into_iter().for_each(|number| _ = host::start_beating(&own_home, &own_uid, number))
    };
    let ending = runtime.block_on(async {
        let mut plan = Plan::prepare(spec, home, &identity, part)?;
        plan.on_takeover = Some(Box::new(on_takeover));
        Result::Ok(supervisor::supervise(&plan, signals).await?)
    })?;
    match ending {
        Ending::Job { outcome, signal, took_over } => {
            let files = Files::of(home, uid);
            match number {
                _ if !took_over => {}
                Some(number) => host::record_ending(&files, number, &outcome, signal)?,
                None => {
                    files.revoke_credential();
                    files.blank_spec();
                    say(&format!("remuster: {}", wording::job_line(&outcome.summary)));
                    Allocation::end_if_script_is_lost(Starter::Launcher, true);
                }
            }
            Ok(Some(launch::exit_code(&outcome, true)))
        }
        Ending::Left { signal: Some(_), .. } => Ok(None),
        Ending::Left { reason, is_orphaned, .. } => {
            say(&format!("remuster: {}: {reason}", node_name()));
            // Under `srun` the worst exit code counts, and a job that went on without this node has not
            // failed.
            Ok(Some(if is_orphaned { EXIT_STRANDED } else { 0 }))
        }
        Ending::SecretRefused => {
            Err(io::Error::other("the job's controller has been replaced").into())
        }
    }
}

/// Ends this process if the job's credential is revoked. A short job can end before this node has reached its
/// controller.
async fn leave_if_late(files: Files) {
    let began = Instant::now();
    while began.elapsed() < JOIN_TIMEOUT {
        tokio::time::sleep(LOOK_EVERY.max(began.elapsed() / 4)).await;
        if files.credential().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
            return process::signal(std::process::id(), Signal::TERM);
        }
    }
}
