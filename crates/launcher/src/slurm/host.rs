//! The launcher that runs a job's controller in an allocation, and a step for its nodes.

use std::process::{Command, Stdio};
use std::time::Duration;

use remuster_agent::config::visible_devices;
use remuster_agent::process;
use remuster_agent::signals::Signals;
use remuster_controller::Outcome;
use remuster_core::model::allocation::{AllocationEnding, Stranded};
use remuster_core::model::id::Uid;
use remuster_core::model::launch::LaunchSpec;
use remuster_core::model::record::Phase;
use remuster_core::model::spec::AllocatedNodes;
use remuster_core::{Signal, wording};
use remuster_slurm::dispatch::{State, program as own_program};
use remuster_slurm::files::{Files, Rendezvous};
use remuster_slurm::mailbox::{Announcement, Mailbox};
use remuster_slurm::{Allocation, Attendance, EXIT_UNBEGUN, Steps};
use remuster_store::{Database, Home, Runner, host_name};

use super::request;
use crate::error::{Error, Result, say};
use crate::identity::{Identity, fresh_id, fresh_secret};
use crate::launch::{self, Launch};
use crate::plan::{Host, Plan};
use crate::rendezvous::Listeners;
use crate::{program, supervisor, tasks};

/// How often the dispatcher's state is read. The heartbeat advances on every fourth read.
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// How long a server gets to put its other jobs on hold before this job's nodes become free.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);

/// Who started the hosting launcher in the user's own allocation, and waits for the job's result.
pub enum Caller {
    User,
    /// The same command in the shell of `salloc`.
    Relay(Mailbox),
    /// The other tasks of the user's `srun`.
    Step(Mailbox),
}

impl Caller {
    fn tell(&self, announcement: &Announcement) -> std::io::Result<()> {
        match self {
            Caller::User => Ok(()),
            Caller::Relay(mailbox) | Caller::Step(mailbox) => mailbox.say(announcement),
        }
    }

    /// Tells the caller how the command has ended. `job` is the UID of the job that it began, if it did.
    /// Returns the code for this process.
    pub fn finish(self, home: &Home, job: Option<Uid>, exit_code: u8) -> u8 {
        // A caller that misses this announcement times out by itself.
        let _ = self.tell(&Announcement { job, exit_code: Some(exit_code) });
        Mailbox::tidy(home);
        // The relay has the exit code now, and srun would report a nonzero one as an error.
        if matches!(self, Caller::Relay(_)) { 0 } else { exit_code }
    }
}

/// Records a job in an allocation of the user's own, and starts the launchers of its nodes.
pub fn prepare(
    allocation: &Allocation,
    spec: &LaunchSpec,
    home: &Home,
    caller: &Caller,
) -> Result<Launch> {
    let nodes = allocation.nodes(true)?;
    let least = request::nodes(spec, nodes.len() as u32).min;
    if least as usize > nodes.len() {
        let cause = format!("the job needs {least} nodes, and this allocation has {}", nodes.len());
        return Err(Error::input(cause, "ask Slurm for more, or run the job on fewer"));
    }
    check(spec)?;
    check_binding(allocation)?;
    if allocation.has_other_components() {
        say("remuster: WARNING: of this heterogeneous allocation, only one component is used");
    }
    if nodes.len() > 1 {
        Database::share(home).map_err(|error| Error::home(home, error))?;
    }
    let identity = Identity::find(spec, home, tasks::Source::read(spec)?)?;
    Launch::prepare(spec, home, identity, true, |identity| {
        Files::of(home, &identity.uid).set_spec(spec).map_err(|error| Error::home(home, error))?;
        let plan = plan(allocation, nodes, spec, home, identity, Runner::Command)?;
        caller.tell(&Announcement { job: Some(identity.uid.clone()), exit_code: None })?;
        Ok(plan)
    })
}

/// Checks that this task sees all of the node's GPUs, since one task on each node starts all its ranks.
fn check_binding(allocation: &Allocation) -> Result<()> {
    let seen = visible_devices().filter(|_| allocation.step.is_some());
    match seen.map(|(_, devices)| devices.len()).zip(Allocation::gpus()) {
        Some((seen, all)) if seen < all as usize => Err(Error::input(
            format!("srun shows this task {seen} of the {all} GPUs that it has on the node"),
            "call remuster once from the batch script, without srun, or give srun --gpu-bind=none",
        )),
        _ => Ok(()),
    }
}

/// Finds the mistakes that would make every node fail.
pub(super) fn check(spec: &LaunchSpec) -> Result<()> {
    let has_script = spec.manifest.is_none() && !spec.has_tasks();
    has_script.then(|| program::resolve(spec)).transpose().map(drop)
}

/// Whether the allocation with this number is still the one to run the job.
fn is_wanted(state: &State, files: &Files, number: u32) -> bool {
    state.dispatch.wants(number) && files.stop().is_none()
}

/// Runs as the script of the allocation that a dispatcher has given this number. Returns its exit code.
pub fn dispatched(home: &Home, uid: &Uid, number: u32) -> Result<u8> {
    let files = Files::of(home, uid);
    let state = State::read(home, uid)?.filter(|state| is_wanted(state, &files, number));
    let found = Allocation::find().zip(state);
    let Some((allocation, state)) = found.filter(|_| files.claim(number).unwrap_or(true)) else {
        say("remuster: the job no longer wants this allocation");
        return Ok(0);
    };
    let missing = || Error::input("the job's spec is missing from the home", "start the job again");
    let spec = files.spec()?.ok_or_else(missing)?;
    let (runtime, signals) = launch::catch_signals(&spec)?;
    start_beating(home, uid, number)?;
    let nodes = allocation.nodes(false)?;
    if nodes.len() < state.request.nodes_least as usize {
        let ending =
            AllocationEnding { stranded: Some(Stranded::Unbegun), ..AllocationEnding::default() };
        files.set_ending(number, &ending)?;
        return Ok(EXIT_UNBEGUN);
    }
    let earlier = Database::open(home).and_then(|database| database.report(uid));
    let earlier = earlier.map_err(|error| Error::home(home, error))?;
    let earlier = earlier.ok_or_else(|| std::io::Error::other("the job is not in the store"))?;
    let identity = Identity { since: state.since, ..Identity::resuming(earlier) };

    runtime.block_on(async {
        let mut plan = plan(&allocation, nodes, &spec, home, &identity, state.request.runner())?;
        plan.warning = Some(Signal::USR1);
        plan.ending.extend(plan.warning);
        let ended = supervisor::supervise(&plan, signals).await;
        let goes_on =
            matches!(&ended, Ok(supervisor::Ending::Job { outcome, .. }) if is_cut_short(outcome));
        // Revoking the credential also tells late nodes to leave, before their steps are waited for.
        if !goes_on {
            files.revoke_credential();
        }
        drop(plan);
        let supervisor::Ending::Job { outcome, signal, .. } = ended? else {
            return Err(std::io::Error::other("the job has had no controller").into());
        };
        say(&format!("remuster: {}", wording::job_line(&outcome.summary)));
        let mut released = Signals::catch([Signal::TERM])?;
        record_ending(&files, number, &outcome, signal)?;
        if state.request.served && outcome.stranded.is_some() && signal.is_none() {
            let _ = tokio::time::timeout(RELEASE_TIMEOUT, released.next()).await;
        }
        Ok(launch::exit_code(&outcome, true))
    })
}

/// Tells the dispatcher how the job has ended in the allocation with this number.
pub(super) fn record_ending(
    files: &Files,
    number: u32,
    outcome: &Outcome,
    signal: Option<Signal>,
) -> std::io::Result<()> {
    if !is_cut_short(outcome) {
        files.revoke_credential();
        // Blank the spec's secrets now: the dispatcher deletes it, but may not be back for days.
        files.blank_spec();
    }
    let ending = AllocationEnding {
        is_final: !is_cut_short(outcome),
        stranded: outcome.stranded,
        signal: outcome.summary.signal,
        warned: signal == Some(Signal::USR1),
    };
    files.set_ending(number, &ending)
}

pub(super) fn start_beating(home: &Home, uid: &Uid, number: u32) -> std::io::Result<()> {
    let (home, uid) = (home.clone(), uid.to_owned());
    std::thread::Builder::new().spawn(move || beat(&home, &uid, number)).map(drop)
}

fn is_cut_short(outcome: &Outcome) -> bool {
    outcome.summary.phase == Phase::Aborted || outcome.stranded.is_some()
}

/// Shows the dispatcher that this script is alive, and ends it when it is no longer wanted.
fn beat(home: &Home, uid: &Uid, number: u32) {
    let (files, pid) = (Files::of(home, uid), std::process::id());
    for look in 0.. {
        match State::read(home, uid) {
            // This node was frozen or cut off, and the job has another controller by now.
            Ok(Some(state)) if state.dispatch.number() != number => process::children(pid)
                .into_iter()
                .chain([pid])
                .for_each(|each| process::signal(each, Signal::KILL)),
            Ok(Some(state)) if !is_wanted(&state, &files, number) => {
                process::signal(pid, Signal::TERM)
            }
            _ => {}
        }
        // If the file system is down, the dispatcher treats the missing heartbeats as a lost node.
        let _ = files.beat(number, look / 4);
        std::thread::sleep(LOOK_EVERY);
    }
}

/// Records the job, tells its nodes where to find it, and starts them.
fn plan(
    allocation: &Allocation,
    nodes: Vec<String>,
    spec: &LaunchSpec,
    home: &Home,
    identity: &Identity,
    runner: Runner,
) -> Result<Plan> {
    let unusable = |error| Error::home(home, error);
    let uid = &identity.uid;
    let files = Files::of(home, uid);
    let count = nodes.len() as u32;
    let dispatched = runner != Runner::Command;
    let mut wanted = request::nodes(spec, count);
    wanted.allocated = Some(AllocatedNodes { count, dispatched });
    if spec.has_tasks() {
        wanted.max = count;
    }
    let job = identity.job(spec, home, wanted, uid.to_string(), request::stated_ranks(spec))?;
    let credential = files.issue_credential(&fresh_secret()).map_err(unusable)?;
    let (listeners, port) = Listeners::on_any_port(uid, credential, false)?;
    let rendezvous = Rendezvous {
        allocation: allocation.id,
        restarts: allocation.restarts,
        command_line: None,
        dispatched,
        in_step: allocation.step.is_some(),
        host: spec.rendezvous.local_addr.clone().unwrap_or_else(host_name),
        port,
        nodes,
        nonce: fresh_id()[..8].to_owned(),
    };
    files.set_rendezvous(&rendezvous).map_err(unusable)?;
    let mut program = Command::new(own_program()?);
    program.args(["step", uid]).env("REMUSTER_HOME", home.path()).stdin(Stdio::null());
    // The user's step already has a task on each of the other nodes.
    let shares =
        allocation.step.is_none().then(|| allocation.shares(&rendezvous.nodes)).transpose()?;
    let node = Allocation::node_name().unwrap_or_else(host_name);
    let mut plan =
        Plan::new(spec, home, Some(Host::record(job, runner, listeners, Some(&node), home)?));
    let roll = plan.roll.insert(Attendance::of(&files, &rendezvous));
    plan.steps = Some(match shares {
        Some(shares) => Steps::on_nodes(&shares, &spec.slurm.step_options, &program, roll)?,
        None => Steps::here(program, roll)?,
    });
    Ok(plan)
}
