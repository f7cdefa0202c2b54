//! The launcher on one node of an allocation, whose controller another launcher runs.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use remuster_agent::config::{ORPHANED, Remote};
use remuster_agent::pod::Program;
use remuster_agent::process;
use remuster_core::Signal;
use remuster_core::model::manifest::Manifest;
use remuster_core::model::placement::{Placement, Slot};
use remuster_core::model::pod::PodOrder;
use remuster_core::model::submission::Submission;
use remuster_core::pods::plugins::Network;
use remuster_protocol::arguments::launcher_arguments;
use remuster_slurm::dispatch::program as own_program;
use remuster_slurm::files::{Files, Meeting};
use remuster_slurm::rendezvous::{Rendezvous, Word};
use remuster_slurm::{Allocation, EXIT_STRANDED, EXIT_UNBEGUN, Roll, Step, Steps};
use remuster_store::{Home, host_name};

use super::request::JOIN_TIMEOUT;
use crate::batch;
use crate::error::{self, Error, Result, say};
use crate::run::launcher::{self, Ending};
use crate::run::plan::{Part, Plan};
use crate::run::{self, Flags, Identity, file, job, meeting};

/// The host says it once its own steps have ended.
const LAST_WORD_TIMEOUT: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_millis(200);

fn node_name() -> String {
    Allocation::node_name().unwrap_or_else(host_name)
}

fn position(meeting: &Meeting) -> Option<usize> {
    let node = node_name();
    meeting.nodes.iter().position(|other| *other == node)
}

fn meeting_of(home: &Home, uid: &str) -> Result<Meeting> {
    let meeting = Files::of(home, uid).meeting().map_err(|error| Error::home(home, error))?;
    let cause = format!("{} does not find the job in {}", node_name(), home.path().display());
    meeting
        .ok_or_else(|| Error::input(cause, "set REMUSTER_HOME to a directory that all nodes share"))
}

/// Started by the job's host, which reports for all nodes. Only srun itself exits with code 1.
pub fn step(uid: &str) -> Result<ExitCode> {
    let home = error::home()?;
    let meeting = meeting_of(&home, uid)?;
    if let Some(position) = position(&meeting).filter(|_| !meeting.in_step) {
        // SAFETY: no thread has been started yet.
        unsafe { Steps::restore_variables(position) };
    }
    join(uid, &meeting, &super::flags_of(&meeting.invocation)?, &home).map(|_| ExitCode::SUCCESS)
}

/// As one of the tasks of the user's `srun`, of which the first hosts the job.
pub fn task(step: &Step, rendezvous: &Rendezvous, flags: Flags, home: &Home) -> Result<ExitCode> {
    let patience = flags.join_timeout.unwrap_or(JOIN_TIMEOUT);
    let uid = match rendezvous.hear(patience, false)? {
        Some(Word { job: Some(uid), .. }) => uid,
        Some(Word { exit_code, .. }) => return Ok(exit_code.unwrap_or(1).into()),
        None => {
            say(&format!(
                "remuster: {} has not heard from the step's first task. All nodes must share {}; to run by itself, a task needs --backend local",
                node_name(),
                home.path().display()
            ));
            return Ok(EXIT_UNBEGUN.into());
        }
    };
    let meeting = meeting_of(home, &uid)?;
    // As under torchrun, each node has its own script and arguments.
    let has_own = step.local_task == 0 && !(flags.has_tasks() || file::is_job_file(&flags));
    let told = || rendezvous.hear(LAST_WORD_TIMEOUT, true).ok()??.exit_code;
    if !has_own && !asks_the_same(&flags, &meeting, &uid, home)? {
        let hint = "give them all the same, or add --backend local so that each runs by itself";
        return Err(Error::input(
            "the tasks of this step make one job, and they ask for different work",
            hint,
        ));
    } else if step.local_task > 0 {
        // What its script does next may need the job's results. Signals are for the first to answer.
        run::launch(&flags, async |_| {
            rendezvous.outlast_first(step, patience);
            Ok(())
        })?;
        return Ok(told().unwrap_or(0).into());
    }
    let flags = if has_own { flags } else { super::flags_of(&meeting.invocation)? };
    Ok(join(&uid, &meeting, &flags, home)?.or_else(told).unwrap_or(0).into())
}

/// Whether this task's command is that of the job.
fn asks_the_same(flags: &Flags, meeting: &Meeting, uid: &str, home: &Home) -> Result<bool> {
    let (own, first) = (super::invocation(flags)?, &meeting.invocation);
    let is_script = !(flags.has_tasks() || file::is_job_file(flags));
    let tasks = (!file::is_job_file(flags)).then(|| batch::Source::read(flags).ok()?).flatten();
    Ok((own.arguments == first.arguments || own.without_secrets().arguments == first.arguments)
        && (is_script || own.directory == first.directory)
        // srun may give its input to the first task alone.
        && tasks.is_none_or(|tasks| tasks.is_empty() || tasks.is_that_of(home, uid)))
}

/// What `join` has made of this process, for a job from a file.
pub fn pod(uid: &str, flags: &Flags, home: &Home) -> Result<ExitCode> {
    let meeting = meeting_of(home, uid)?;
    let code = or_excuse(serve(uid, &meeting, flags, home, flags.node_rank), uid, &meeting, home)?;
    Ok(code.filter(|_| meeting.in_step).unwrap_or(0).into())
}

/// Returns the exit code, unless this node has not heard how the job has ended.
fn join(uid: &str, meeting: &Meeting, flags: &Flags, home: &Home) -> Result<Option<u8>> {
    let is_first = Roll::of(&Files::of(home, uid), meeting).arrive(&node_name());
    match is_first.map_err(|error| Error::home(home, error))? {
        true => or_excuse(take_place(uid, meeting, flags, home), uid, meeting, home),
        false => Ok(None),
    }
}

/// The controller is told, so that it neither waits for this node nor keeps the reason from the user.
fn or_excuse<T>(result: Result<T>, uid: &str, meeting: &Meeting, home: &Home) -> Result<T> {
    result.inspect_err(|error| {
        let why = match error {
            Error::Input { cause, hint } => format!("{cause} ({hint})"),
            Error::Refused(refusal) => refusal.error.clone(),
            Error::Io(error) => error.to_string(),
        };
        Roll::of(&Files::of(home, uid), meeting).excuse(&node_name(), &why)
    })
}

fn take_place(uid: &str, meeting: &Meeting, flags: &Flags, home: &Home) -> Result<Option<u8>> {
    let node = node_name();
    let position = position(meeting).map(|at| at as u32);
    let Some(manifest) = flags.manifest.as_ref().filter(|_| !flags.has_tasks()) else {
        return serve(uid, meeting, flags, home, position);
    };
    let slot = slot_at(manifest, position.unwrap_or(u32::MAX));
    let program = program(manifest, uid, meeting.invocation.directory.to_str(), slot, &node);
    let pod = format!("{uid}/{}", &job::fresh_id()[..8]);
    let mut command = Command::new(own_program()?);
    command
        .args(launcher_arguments(manifest, slot, &pod, &node))
        .arg(format!("--log-limit={}", flags.log_limit));
    command.arg("--").args(program.command).envs(program.env).env("REMUSTER_HOME", home.path());
    program.directory.iter().for_each(|directory| _ = command.current_dir(directory));
    let cause = format!(
        "cannot run in {}: {}",
        program.directory.as_deref().unwrap_or("."),
        command.exec()
    );
    Err(Error::input(cause, "name a directory that all nodes have"))
}

/// The nodes take the replicas in order. Those after the last are its task's spares.
fn slot_at(manifest: &Manifest, position: u32) -> Slot {
    let mut slot = Slot { task: 0, index: position };
    while let [own, _, ..] = &manifest.tasks[slot.task as usize..]
        && slot.index >= own.replicas
    {
        slot = Slot { task: slot.task + 1, index: slot.index - own.replicas };
    }
    slot
}

/// What the slot's pod would run on the local backend.
pub fn program(
    manifest: &Manifest,
    uid: &str,
    directory: Option<&str>,
    slot: Slot,
    node: &str,
) -> Program {
    let (uid, directory) = (uid.to_owned(), directory.map(str::to_owned));
    let job = Submission { uid, manifest: manifest.clone(), directory, ..Submission::default() };
    let placement = Placement { node: node.to_owned(), devices: Vec::new() };
    let order = PodOrder { serial: manifest.ordinal(slot), slot, placement, attempt: 0 };
    let container = &manifest.tasks[slot.task as usize].pod.containers[0];
    remuster_local::program(&job, &order, container, Network::Shared { shift: 0 }, false)
}

fn serve(
    uid: &str,
    meeting: &Meeting,
    flags: &Flags,
    home: &Home,
    claim: Option<u32>,
) -> Result<Option<u8>> {
    let secret = match Files::of(home, uid).credential() {
        // The job has ended before this node has come.
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        secret => secret.map_err(|error| Error::home(home, error))?,
    };
    let remote = Remote { host: meeting.host.clone(), port: meeting.port, secret, door: None };
    let meeting_here = Box::new(meeting::Meeting::at(remote, None)?);
    let part = Part::Peer { meeting: meeting_here, claim, is_watched: !meeting.dispatched };
    let identity = Identity { uid: uid.to_owned(), ..Identity::default() };
    let ending = run::launch(flags, async |signals| {
        tokio::spawn(leave_if_late(Files::of(home, uid)));
        Ok(launcher::supervise(&Plan::prepare(flags, home, &identity, part)?, signals).await?)
    })?;
    match ending {
        Ending::Job(outcome, _) => Ok(Some(run::exit_code(&outcome, true))),
        Ending::Left { signal: Some(_), .. } => Ok(None),
        Ending::Left { reason, .. } => {
            say(&format!("remuster: {}: {reason}", node_name()));
            // Under `srun` the worst code counts, and a job that has done without this node has not failed.
            Ok(Some(if reason.starts_with(ORPHANED) { EXIT_STRANDED } else { 0 }))
        }
        Ending::SecretRefused => {
            Err(io::Error::other("the job's controller has been replaced").into())
        }
    }
}

/// A short job can end before this node has reached its controller.
async fn leave_if_late(files: Files) {
    let began = Instant::now();
    while began.elapsed() < JOIN_TIMEOUT {
        tokio::time::sleep(LOOK_EVERY.max(began.elapsed() / 4)).await;
        if files.credential().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
            return process::signal(std::process::id(), Signal::TERM);
        }
    }
}
