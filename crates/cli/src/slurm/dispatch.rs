//! `--backend slurm` in the foreground: follows one job through its allocations.

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use remuster_agent::signals::{FILE_TOO_LARGE, Signals};
use remuster_core::Signal;
use remuster_core::model::record::{Phase, Summary};
use remuster_slurm::dispatch::{Dispatcher, Poller, State, Stop, unconcluded};
use remuster_slurm::files::{Files, Invocation};
use remuster_store::{Database, Home, Keeper};

use super::{host, request};
use crate::batch::{self, Console};
use crate::error::{Error, Result, say};
use crate::read::{describe, logs};
use crate::run::plan::Part;
use crate::run::{self, Flags, program, summary};

const STEP_EVERY: Duration = Duration::from_millis(100);
/// The end of a login sends SIGTERM and then SIGHUP, and is no wish to end the job.
const HANGUP_WITHIN: Duration = Duration::from_millis(200);

pub fn main(flags: Flags, home: &Home) -> Result<ExitCode> {
    let unusable = |error| Error::home(home, error);
    prepare_home(home)?;
    host::check(&flags)?;
    let (tasks, invocation) = (batch::Source::read(&flags)?, super::invocation(&flags)?);
    let mut database = Database::open(home).map_err(unusable)?;
    crate::lost::sweep(home, &database);
    let jobs = unconcluded(home, &database).map_err(unusable)?.into_iter();
    for (job, state) in jobs.filter(|(_, state)| !state.request.served) {
        let has_same_tasks = tasks.as_ref().is_none_or(|tasks| tasks.is_work_of(home, &job.uid));
        let is_same = has_same_tasks && state.request.invocation.is_of(&invocation);
        if !flags.name.as_ref().map_or(is_same, |name| *name == job.name) {
            continue;
        }
        let is_free = Dispatcher::is_missing(home, &job.uid);
        let is_unwanted =
            Stop::read(home, &job.uid).is_some() || (job.phase.has_ended() && !is_same);
        // A batch keeps what it has finished, whatever else has changed.
        let goes_on = job.tasks.is_some() && flags.batch.as_ref().is_some_and(|own| !own.fresh);
        let claim = || Dispatcher::await_claim(home, &job).map_err(unusable);
        if is_free && is_unwanted {
            if let Some(signal) = drive(&mut claim()?, &mut database, home)? {
                return Ok(run::by_signal(Some(signal)).into());
            }
        } else if is_free && (is_same || goes_on) {
            // Its next allocation would get this environment, and record other work as its tasks.
            if !is_same && !batch::Settings::have_same_values(home, &job.uid)? {
                return Err(Error::input(
                    format!(
                        "`{}` has not ended, and was started with other values of the variables that its tasks name",
                        job.name
                    ),
                    "set them as they were, or end it with `remuster cancel` first",
                ));
            }
            let news = match (job.phase.has_ended(), is_same) {
                (true, _) => "has ended unseen, and is not run again; following it",
                (_, true) => "has not ended; following it",
                _ => "has not ended; following it as it was started, before any new task is run",
            };
            say(&format!("remuster: {} {news}", job.name));
            let code = follow(claim()?, &job, &mut database, &flags, home)?;
            if has_same_tasks || code != 0 {
                return Ok(code.into());
            }
        } else if flags.name.is_some() {
            return Err(still_running(&job, is_free.then_some(&state.request.invocation)));
        }
    }
    let mut identity = run::identify(&flags, home, tasks)?;
    let claim = identity.claim.take();
    let begin = || -> Result<_> {
        let (mut job, request) = request::prepare(&flags, home, &identity, invocation)?;
        let summary = job.summary();
        if summary.tasks.is_some_and(|tasks| !tasks.partial) {
            return Ok(None);
        }
        Dispatcher::create(home, &job, request).map_err(unusable)?;
        let dispatcher = match claim {
            Some(claim) => Dispatcher::open(home, &summary, claim),
            None => Dispatcher::await_claim(home, &summary),
        };
        let dispatcher = dispatcher.map_err(unusable)?;
        database.reopen([&mut job], Keeper::Dispatcher).map_err(unusable)?;
        Ok(Some((dispatcher, summary)))
    };
    match begin().inspect_err(|_| identity.discard_unless_recorded(home))? {
        Some((dispatcher, job)) => {
            follow(dispatcher, &job, &mut database, &flags, home).map(ExitCode::from)
        }
        // Nothing is left to run, and it takes no allocation to record that.
        None => run::see_through(
            &Flags { nnodes: None, probe: Vec::new(), ..flags },
            home,
            &identity,
            Part::Stated,
        ),
    }
}

/// With what it was started by, if it has no dispatcher.
fn still_running(job: &Summary, invocation: Option<&Invocation>) -> Error {
    let hint = invocation.map_or("`remuster logs --follow` shows it".into(), |invocation| {
        let word = |word: &OsString| describe::shell_word(&word.to_string_lossy());
        let words: Vec<String> = invocation.without_secrets().arguments.iter().map(word).collect();
        let (command, directory) = (words.join(" "), word(&invocation.directory));
        format!(
            "follow it with `remuster {command}` in {directory}, or end it with `remuster cancel`"
        )
    });
    let cause = format!("a job named `{}` is still running", job.name);
    Error::input(cause, hint + "; for another, choose another --name")
}

pub fn prepare_home(home: &Home) -> Result<()> {
    if program::on_path("sbatch".as_ref()).is_none() {
        return Err(Error::input(
            "sbatch is not on PATH",
            "run this on a login node, with Slurm's commands at hand",
        ));
    }
    Database::share(home).map_err(|error| Error::home(home, error))
}

fn follow(
    mut dispatcher: Dispatcher,
    job: &Summary,
    database: &mut Database,
    flags: &Flags,
    home: &Home,
) -> Result<u8> {
    let _onlookers = flags.onlookers.watch(home, &job.uid);
    let console = job.tasks.map(|_| Console::open(home, &job.uid)).transpose()?;
    let uid = job.uid.clone();
    let log = job.tasks.is_none().then(|| std::thread::spawn(move || logs::to_console(&uid)));
    if let Some(signal) = drive(&mut dispatcher, database, home)? {
        say(&format!(
            "remuster: {} is stopping by itself; `remuster cancel` waits for that",
            job.name
        ));
        return Ok(run::by_signal(Some(signal)));
    }
    let shown = console.map(Console::finish).transpose();
    remuster_agent::signals::restore(Signal::ENDING);
    drop(log.map(|thread| thread.join()));
    if let Some(refusal) = dispatcher.refusal {
        return Err(Error::input(
            refusal,
            "check the partition, the account and the sizes against `sinfo`",
        ));
    }
    // The job's result stands even if this tidying fails.
    let _ = database.prune_logs(&job.uid, flags.home_log_limit);
    let report = database.report(&job.uid).map_err(|error| Error::home(home, error))?;
    let outcome = summary::of_report(
        report.ok_or_else(|| std::io::Error::other("the job has been deleted"))?,
        None,
    );
    summary::print(&outcome);
    Ok(run::unless_unshown(run::exit_code(&outcome, false), shown))
}

fn stop_by(signal: Signal) -> Stop {
    Stop { phase: Phase::Aborted, reason: format!("stopped by {signal}"), signal: Some(signal) }
}

/// Until the job is concluded, or a second Ctrl-C, which it returns.
fn drive(
    dispatcher: &mut Dispatcher,
    database: &mut Database,
    home: &Home,
) -> Result<Option<Signal>> {
    crate::internal::runtime(c"remuster")?.block_on(async {
        let mut signals =
            Signals::catch_despite_nohup(Signal::ENDING.into_iter().chain([FILE_TOO_LARGE]))?;
        // A step may wait minutes for Slurm. The allocation reads the request by itself.
        let (own_home, uid) = (home.clone(), dispatcher.uid().to_owned());
        let _watch = crate::interrupts::watch(move || {
            if Stop::read(&own_home, &uid).is_none() {
                let _ = stop_by(Signal::INT).ask(&own_home, &uid);
            }
        })?;
        let (mut poller, mut trouble) = (Poller::default(), None);
        let (mut interrupt, mut hung_up_at): (Option<(Signal, Instant)>, Option<Instant>) =
            (None, None);
        loop {
            let hangup = |at: Instant| {
                hung_up_at.is_some_and(|own| own.max(at) - own.min(at) < HANGUP_WITHIN)
            };
            interrupt.take_if(|(signal, at)| *signal == Signal::TERM && hangup(*at));
            let is_due = |(signal, at): &(Signal, Instant)| {
                *signal != Signal::TERM || at.elapsed() > HANGUP_WITHIN
            };
            if let Some((signal, _)) =
                interrupt.filter(is_due).filter(|_| Stop::read(home, dispatcher.uid()).is_none())
            {
                let stop = stop_by(signal);
                stop.ask(home, dispatcher.uid()).map_err(|error| Error::home(home, error))?;
            }
            let error =
                dispatcher.step(database, &mut poller, false).err().map(|error| error.to_string());
            if let (None, Some(error)) = (std::mem::replace(&mut trouble, error), &trouble) {
                say(&format!("remuster: WARNING: the home cannot be used ({error}); trying on"));
            }
            if dispatcher.state().concluded {
                return Ok(None);
            }
            let mut patience = STEP_EVERY;
            while let Ok(signal) =
                tokio::time::timeout(std::mem::take(&mut patience), signals.next()).await
            {
                match (signal, interrupt) {
                    (FILE_TOO_LARGE, _) => {}
                    (Signal::HUP, _) => hung_up_at = Some(Instant::now()),
                    (Signal::INT, Some((Signal::INT, _))) => return Ok(Some(signal)),
                    _ => interrupt = interrupt.or(Some((signal, Instant::now()))),
                }
            }
        }
    })
}

/// Ends a job on Slurm that no server has, and releases its allocation. `None` if it is no such job.
pub fn cancel(home: &Home, name: &str, has_server: bool) -> Result<Option<Summary>> {
    let unusable = |error| Error::home(home, error);
    let Some(mut database) = Database::open_existing(home).map_err(unusable)? else {
        return Ok(None);
    };
    let Some(job) =
        database.find(name).map_err(unusable)?.filter(|job| !(job.served && has_server))
    else {
        return Ok(None);
    };
    let (served, job) = (job.served || job.mirrored, job.summary);
    if State::read(home, &job.uid)?.is_none_or(|state| state.concluded) {
        return if served { Ok(None) } else { Err(not_to_cancel(home, &job)) };
    }
    let reason = format!("cancelled by {}", crate::serve::token::owner().user);
    Stop { phase: Phase::Terminated, reason, signal: None }.ask(home, &job.uid)?;
    if !Dispatcher::is_missing(home, &job.uid) {
        return Ok(Some(Summary { phase: Phase::Terminating, reason: None, ..job }));
    }
    say(&format!("Waiting for Slurm to release {}.", describe::shell_word(&job.name)));
    drive(&mut Dispatcher::await_claim(home, &job).map_err(unusable)?, &mut database, home)?;
    Ok(database.report(&job.uid).map_err(unusable)?.map(|report| report.job))
}

fn not_to_cancel(home: &Home, job: &Summary) -> Error {
    let Summary { name, phase, uid, .. } = job;
    if job.ended_at_ms.is_some() {
        return Error::input(
            format!("`{name}` is {phase} already"),
            "`remuster jobs` lists the others",
        );
    }
    let hint = match Files::of(home, uid).meeting() {
        Ok(Some(meeting)) => format!("end its allocation with `scancel {}`", meeting.allocation),
        _ => "press Ctrl-C there, or send it SIGTERM".into(),
    };
    Error::input(format!("`{name}` belongs to the command that runs it"), hint)
}
