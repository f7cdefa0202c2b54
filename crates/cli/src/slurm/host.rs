//! The launcher that runs a job's controller in an allocation, and a step for its nodes.

use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use remuster_agent::config::visible_devices;
use remuster_agent::process;
use remuster_agent::signals::Signals;
use remuster_controller::Outcome;
use remuster_core::Signal;
use remuster_core::model::record::Phase;
use remuster_core::model::spec::Allotment;
use remuster_core::work::gang::Stranded;
use remuster_slurm::dispatch::{State, program as own_program};
use remuster_slurm::files::{Ending, Files, Invocation, Meeting};
use remuster_slurm::rendezvous::{Rendezvous, Word};
use remuster_slurm::{Allocation, EXIT_UNBEGUN, Roll, Steps};
use remuster_store::{Database, Home, Keeper, host_name};

use super::request;
use crate::batch::{self, Console};
use crate::error::{self, Error, Result, say};
use crate::read::{describe, logs};
use crate::run::meeting::Listeners;
use crate::run::plan::{Host, Plan};
use crate::run::{self, Flags, Identity, job, launcher, program, summary, values};

/// It beats at every fourth look.
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// For a server to put its other jobs on hold, before this one's nodes are free.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);

struct Hosting<'a> {
    allocation: &'a Allocation,
    nodes: Vec<String>,
    flags: &'a Flags,
    home: &'a Home,
    identity: &'a Identity,
    invocation: Invocation,
    keeper: Keeper,
}

/// In an allocation of the user's own. `caller` waits to hear of the job.
pub fn main(
    allocation: &Allocation,
    flags: Flags,
    home: &Home,
    caller: Option<Rendezvous>,
) -> Result<ExitCode> {
    let mut word = Word::default();
    let result = super::read_file(flags)
        .and_then(|flags| own(allocation, &flags, home, caller.as_ref(), &mut word));
    word.exit_code = Some(result.as_ref().map_or_else(Error::exit_code, |code| *code));
    // Those who cannot hear it give up by themselves.
    drop(caller.map(|caller| caller.say(&word)));
    Rendezvous::tidy(home);
    result.map(ExitCode::from)
}

fn own(
    allocation: &Allocation,
    flags: &Flags,
    home: &Home,
    caller: Option<&Rendezvous>,
    word: &mut Word,
) -> Result<u8> {
    let nodes = allocation.nodes(true)?;
    let (wanted, _) = request::nodes(flags, nodes.len() as u32)?;
    if wanted.min as usize > nodes.len() {
        let cause =
            format!("the job needs {} nodes, and this allocation has {}", wanted.min, nodes.len());
        return Err(Error::input(cause, "ask Slurm for more, or run the job on fewer"));
    }
    check(flags)?;
    check_binding(allocation)?;
    if allocation.has_other_components() {
        say("remuster: WARNING: of this heterogeneous allocation, only one component is used");
    }
    if nodes.len() > 1 {
        Database::share(home).map_err(|error| Error::home(home, error))?;
    }
    let identity = run::identify(flags, home, batch::Source::read(flags)?)?;
    let (invocation, uid) = (super::invocation(flags)?, &identity.uid);
    let hosting = Hosting {
        allocation,
        nodes,
        flags,
        home,
        identity: &identity,
        invocation,
        keeper: Keeper::Command,
    };
    let mut _onlookers = None;
    let (outcome, console) = run::launch(flags, async |signals| {
        let plan = hosting.plan().inspect_err(|_| identity.discard_unless_recorded(home))?;
        _onlookers = Some(flags.onlookers.watch(home, uid));
        word.job = Some(uid.clone());
        caller.map(|caller| caller.say(word)).transpose()?;
        flags.notices().for_each(|notice| say(&format!("remuster: {notice}")));
        let console = flags.has_tasks().then(|| Console::open(home, uid)).transpose()?;
        let (shows_log, uid) = (flags.manifest.is_some() && !flags.has_tasks(), uid.clone());
        let log = shows_log.then(|| std::thread::spawn(move || logs::to_console(&uid)));
        let (outcome, _) = hosting.supervise(plan, signals).await?;
        drop(log.filter(|_| outcome.store_error.is_none()).map(|thread| thread.join()));
        Ok((outcome, console))
    })?;
    let shown = console.map(Console::finish).transpose();
    summary::print(&outcome);
    Ok(run::unless_unshown(run::exit_code(&outcome, true), shown))
}

/// One task on each node starts all its ranks, and so must see all its GPUs.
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
pub fn check(flags: &Flags) -> Result<()> {
    let has_script = flags.manifest.is_none() && !flags.has_tasks();
    has_script.then(|| program::resolve(flags)).transpose().map(drop)
}

/// As the script of the allocation that a dispatcher has given this number.
pub fn dispatched(uid: &str, number: u32) -> Result<ExitCode> {
    let home = &error::home()?;
    let (files, allocation) = (Files::of(home, uid), Allocation::find());
    let state = State::read(home, uid)?.filter(|state| state.wants(home, uid, number));
    let Some((allocation, state)) =
        allocation.zip(state).filter(|_| files.claim(number).unwrap_or(true))
    else {
        say("remuster: the job no longer wants this allocation");
        return Ok(ExitCode::SUCCESS);
    };
    let flags = &super::flags_of(&state.request.invocation)?;
    run::launch(flags, async |signals| {
        let (own_home, own_uid) = (home.clone(), uid.to_owned());
        std::thread::Builder::new().spawn(move || beat(&own_home, &own_uid, number))?;
        let nodes = allocation.nodes(false)?;
        if nodes.len() < state.request.nodes_least as usize {
            files.set_ending(
                number,
                &Ending { stranded: Some(Stranded::Unbegun), ..Ending::default() },
            )?;
            return Ok(EXIT_UNBEGUN.into());
        }
        let earlier = Database::open(home).and_then(|database| database.report(uid));
        let earlier = earlier.map_err(|error| Error::home(home, error))?;
        let earlier =
            earlier.ok_or_else(|| std::io::Error::other("the job is not in the store"))?;
        let identity = &Identity { since: state.since, ..Identity::resuming(earlier) };
        let (invocation, keeper) = (state.request.invocation.clone(), state.request.keeper());
        let hosting =
            Hosting { allocation: &allocation, nodes, flags, home, identity, invocation, keeper };
        let mut plan = hosting.plan()?;
        plan.warning = Some(Signal::USR1);
        plan.ending.extend(plan.warning);
        let (outcome, signal) = hosting.supervise(plan, signals).await?;
        let Outcome { summary, stranded, .. } = &outcome;
        let ending = Ending {
            is_final: !is_cut_short(&outcome),
            stranded: *stranded,
            signal: summary.signal,
            warned: signal == Some(Signal::USR1),
        };
        say(&format!("remuster: {}", describe::job_line(summary)));
        let mut released = Signals::catch([Signal::TERM])?;
        if ending.is_final {
            // The dispatcher does it too, but may not be back for days.
            let _ = State::drop_secrets(home, uid);
        }
        files.set_ending(number, &ending)?;
        if state.request.served && stranded.is_some() && signal.is_none() {
            let _ = tokio::time::timeout(RELEASE_TIMEOUT, released.next()).await;
        }
        Ok(run::exit_code(&outcome, true).into())
    })
}

fn is_cut_short(outcome: &Outcome) -> bool {
    outcome.summary.phase == Phase::Aborted || outcome.stranded.is_some()
}

/// Shows the dispatcher that this script is alive, and ends it when it is no longer wanted.
fn beat(home: &Home, uid: &str, number: u32) {
    let (files, own) = (Files::of(home, uid), std::process::id());
    for look in 0.. {
        match State::read(home, uid) {
            // Its node has been frozen or cut off, and the job has another controller by now.
            Ok(Some(state)) if state.number != number => process::children(own)
                .into_iter()
                .chain([own])
                .for_each(|pid| process::signal(pid, Signal::KILL)),
            Ok(Some(state)) if !state.wants(home, uid, number) => {
                process::signal(own, Signal::TERM)
            }
            _ => {}
        }
        // The dispatcher takes a file system that is down for a node that is.
        let _ = files.beat(number, look / 4);
        std::thread::sleep(LOOK_EVERY);
    }
}

impl Hosting<'_> {
    /// Records the job, tells its nodes where to find it, and starts them.
    fn plan(&self) -> Result<Plan> {
        let Hosting { allocation, flags, home, identity, keeper, .. } = *self;
        let (uid, dispatched) = (&identity.uid, keeper != Keeper::Command);
        let (files, count) = (Files::of(home, uid), self.nodes.len() as u32);
        let (mut nodes, _) = request::nodes(flags, count)?;
        nodes.allotment = Some(Allotment { count, dispatched });
        if flags.has_tasks() {
            nodes.max = count;
        }
        let job = identity.job(flags, home, nodes, uid.clone(), request::stated_ranks(flags))?;
        let credential = files.issue_credential(&values::fresh_secret());
        let (listeners, port) =
            Listeners::on_any_port(uid, credential.map_err(|error| Error::home(home, error))?)?;
        let meeting = Meeting {
            allocation: allocation.id,
            restarts: allocation.restarts,
            invocation: self.invocation.clone(),
            dispatched,
            in_step: allocation.step.is_some(),
            host: flags.local_addr.clone().unwrap_or_else(host_name),
            port,
            nodes: self.nodes.clone(),
            nonce: job::fresh_id()[..8].to_owned(),
        };
        files.set_meeting(&meeting).map_err(|error| Error::home(home, error))?;
        let program = own_program()?;
        let mut commands = match allocation.step {
            // The step has a task on each of the others already.
            Some(_) => vec![(Command::new(&program), Vec::new())],
            None => Steps::sruns(&allocation.shares(&self.nodes)?).collect(),
        };
        for (command, _) in &mut commands {
            command.args(allocation.step.is_none().then_some(&program)).args(["step", uid]);
            command.env("REMUSTER_HOME", home.path()).stdin(Stdio::null());
        }
        let mut plan = Plan::new(flags, home, Some(Host::record(job, keeper, listeners, home)?));
        plan.steps = Some(Steps::start(commands, plan.roll.insert(Roll::of(&files, &meeting)))?);
        Ok(plan)
    }

    async fn supervise(&self, plan: Plan, signals: Signals) -> Result<(Outcome, Option<Signal>)> {
        let ending = launcher::supervise(&plan, signals).await;
        let goes_on =
            matches!(&ending, Ok(launcher::Ending::Job(outcome, _)) if is_cut_short(outcome));
        // This also tells nodes that have come too late, before their steps are waited for.
        if self.keeper == Keeper::Command || !goes_on {
            Files::of(self.home, &self.identity.uid).revoke_credential();
        }
        match ending? {
            launcher::Ending::Job(outcome, signal) => Ok((*outcome, signal)),
            _ => Err(std::io::Error::other("the job has had no controller").into()),
        }
    }
}
