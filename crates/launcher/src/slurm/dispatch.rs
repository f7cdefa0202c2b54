//! `--backend slurm` in the foreground: follows one job through its allocations.

use std::ffi::OsString;
use std::time::{Duration, Instant};

use remuster_agent::signals::{FILE_TOO_LARGE, Signals};
use remuster_core::model::allocation::Stop;
use remuster_core::model::launch::LaunchSpec;
use remuster_core::model::record::{Phase, Report, Summary};
use remuster_core::{Signal, wording};
use remuster_slurm::dispatch::{Dispatcher, Poller, State, unconcluded};
use remuster_slurm::files::Files;
use remuster_store::{Database, ENVIRONMENT_SECRETS, Home, Runner};

use super::{host, request};
use crate::error::{Error, Result, say};
use crate::tasks::{Settings, Source};
use crate::{Identity, Launch, program};

const STEP_EVERY: Duration = Duration::from_millis(100);
/// The end of a login session sends SIGTERM and then SIGHUP within this time, which must not end the job.
const HANGUP_WITHIN: Duration = Duration::from_millis(200);

/// What a command with `--backend slurm` does next.
pub enum Next {
    /// Follow this job. `is_last` is false for an earlier job with other tasks, after which the command's own
    /// run.
    Follow { job: Box<Followed>, is_last: bool },
    /// Finish locally a batch that has nothing left to run, and so needs no allocation.
    Local(Box<Launch>),
    /// The user has given up waiting for an earlier job to stop.
    Interrupted(Signal),
}

/// A job of which this process is the dispatcher.
pub struct Followed {
    pub job: Summary,
    dispatcher: Dispatcher,
    database: Database,
    home: Home,
    home_log_bytes_max: u64,
}

/// Finds the jobs of one command line. The same command may have been run before, and have left a job with no
/// dispatcher.
pub struct Command<'a> {
    spec: &'a LaunchSpec,
    home: &'a Home,
    tasks: Option<Source>,
    /// The jobs on Slurm that are not concluded, and have not been examined yet.
    earlier: std::vec::IntoIter<(Summary, State)>,
}

impl<'a> Command<'a> {
    pub fn new(spec: &'a LaunchSpec, home: &'a Home) -> Result<Command<'a>> {
        let unusable = |error| Error::home(home, error);
        prepare_home(home)?;
        host::check(spec)?;
        let tasks = Source::read(spec)?;
        let database = Database::open(home).map_err(unusable)?;
        crate::sweep_lost_jobs(home, &database);
        let mut earlier = unconcluded(home, &database).map_err(unusable)?;
        earlier.retain(|(_, state)| !state.request.served);
        Ok(Command { spec, home, tasks, earlier: earlier.into_iter() })
    }

    pub fn next_job(&mut self) -> Result<Next> {
        while let Some((job, _)) = self.earlier.next() {
            if let Some(next) = self.take_up(job)? {
                return Ok(next);
            }
        }
        let mut identity = Identity::find(self.spec, self.home, self.tasks.take())?;
        let job = self
            .begin(&mut identity)
            .inspect_err(|_| identity.discard_unless_recorded(self.home))?;
        if let Some(job) = job {
            return Ok(Next::Follow { job: Box::new(job), is_last: true });
        }
        let mut spec = self.spec.clone();
        (spec.nodes.range, spec.nodes.probes) = (None, Vec::new());
        Launch::local(&spec, self.home, identity, false).map(|launch| Next::Local(Box::new(launch)))
    }

    /// Takes over an earlier job. Returns `None` if it is not this command's, or has now been stopped.
    fn take_up(&self, job: Summary) -> Result<Option<Next>> {
        let Command { spec, home, .. } = *self;
        let files = Files::of(home, &job.uid);
        let stored = files.spec().map_err(|error| Error::home(home, error))?;
        let has_same_tasks =
            self.tasks.as_ref().is_none_or(|tasks| tasks.is_work_of(home, &job.uid));
        let is_same = has_same_tasks
            && stored.as_ref().is_some_and(|stored| stored.is_of(spec, &ENVIRONMENT_SECRETS));
        if !spec.name.as_ref().map_or(is_same, |name| *name == job.name) {
            return Ok(None);
        }
        let is_free = Dispatcher::is_missing(home, &job.uid);
        let is_unwanted = files.stop().is_some() || (job.phase.has_ended() && !is_same);
        // A batch keeps what it has finished, whatever else has changed.
        let goes_on = job.tasks.is_some() && spec.has_tasks() && !spec.fresh;
        if is_free && is_unwanted {
            return Ok(self.followed(job, None)?.drive()?.map(Next::Interrupted));
        } else if !(is_free && (is_same || goes_on)) {
            let error = || still_running(&job, stored.as_ref().filter(|_| is_free));
            return spec.name.as_ref().map_or(Ok(None), |_| Err(error()));
        }
        // The job's next allocation would get this environment, and record different work as its tasks.
        if !is_same && !Settings::have_same_values(home, &job.uid)? {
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
        Ok(Some(Next::Follow { job: Box::new(self.followed(job, None)?), is_last: has_same_tasks }))
    }

    /// Records a new job, unless it is a batch with nothing left to run.
    fn begin(&self, identity: &mut Identity) -> Result<Option<Followed>> {
        let unusable = |error| Error::home(self.home, error);
        let claim = identity.claim.take();
        let (mut job, request) = request::prepare(self.spec, self.home, identity)?;
        if job.summary().tasks.is_some_and(|tasks| !tasks.partial) {
            identity.claim = claim;
            return Ok(None);
        }
        Dispatcher::create(self.home, &job, self.spec, request).map_err(unusable)?;
        let mut followed = self.followed(job.summary(), claim)?;
        followed.database.reopen([&mut job], Runner::Dispatcher).map_err(unusable)?;
        Ok(Some(followed))
    }

    fn followed(&self, job: Summary, claim: Option<std::fs::File>) -> Result<Followed> {
        let Command { spec, home, .. } = *self;
        let unusable = |error| Error::home(home, error);
        let dispatcher = match claim {
            Some(claim) => Dispatcher::open(home, &job, claim),
            None => Dispatcher::await_claim(home, &job),
        };
        Ok(Followed {
            dispatcher: dispatcher.map_err(unusable)?,
            database: Database::open(home).map_err(unusable)?,
            home: home.clone(),
            home_log_bytes_max: spec.output.home_log_bytes_max,
            job,
        })
    }
}

impl Followed {
    /// Obtains allocations until the job is concluded. A second Ctrl-C ends that early, and is returned.
    pub fn drive(&mut self) -> Result<Option<Signal>> {
        drive(&mut self.dispatcher, &mut self.database, &self.home)
    }

    /// The records of a job that has been concluded.
    pub fn finish(mut self) -> Result<Report> {
        if let Some(refusal) = self.dispatcher.refusal {
            return Err(Error::input(
                refusal,
                "check the partition, the account and the sizes against `sinfo`",
            ));
        }
        // The job's result stands even if this tidying fails.
        let _ = self.database.prune_logs(&self.job.uid, self.home_log_bytes_max);
        let report =
            self.database.report(&self.job.uid).map_err(|error| Error::home(&self.home, error))?;
        Ok(report.ok_or_else(|| std::io::Error::other("the job has been deleted"))?)
    }
}

/// The error for a name that a live job holds. `spec` is that job's, if it has no dispatcher.
fn still_running(job: &Summary, spec: Option<&LaunchSpec>) -> Error {
    let hint = spec.map_or("`remuster logs --follow` shows it".into(), |spec| {
        let word = |word: &OsString| wording::shell_word(&word.to_string_lossy());
        let words: Vec<String> = spec.without_secrets(&ENVIRONMENT_SECRETS).command.iter().map(word).collect();
        let (command, directory) = (words.join(" "), word(&spec.directory));
        format!("follow it by giving the command that ran `{command}` again in {directory}, or end it with `remuster cancel`")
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

fn stop_by(signal: Signal) -> Stop {
    Stop { phase: Phase::Aborted, reason: format!("stopped by {signal}"), signal: Some(signal) }
}

/// Steps the dispatcher until the job is concluded. A second Ctrl-C ends that early, and is returned.
fn drive(
    dispatcher: &mut Dispatcher,
    database: &mut Database,
    home: &Home,
) -> Result<Option<Signal>> {
    crate::process::runtime(c"remuster")?.block_on(async {
        let mut signals =
            Signals::catch_despite_nohup(Signal::ENDING.into_iter().chain([FILE_TOO_LARGE]))?;
        // A dispatcher's step may block for minutes on Slurm, so the watch writes the stop request, which the
        // allocation reads by itself.
        let files = Files::of(home, dispatcher.uid());
        let watched = files.clone();
        let _watch = crate::interrupts::watch(move || {
            if watched.stop().is_none() {
                let _ = watched.ask_to_stop(&stop_by(Signal::INT));
            }
        })?;
        let (mut poller, mut trouble) = (Poller::default(), None);
        let (mut interrupt, mut hung_up_at): (Option<(Signal, Instant)>, Option<Instant>) =
            (None, None);
        loop {
            let hangup = |at: Instant| {
                hung_up_at.is_some_and(|other| other.max(at) - other.min(at) < HANGUP_WITHIN)
            };
            interrupt.take_if(|(signal, at)| *signal == Signal::TERM && hangup(*at));
            let is_due = |(signal, at): &(Signal, Instant)| {
                *signal != Signal::TERM || at.elapsed() > HANGUP_WITHIN
            };
            if let Some((signal, _)) = interrupt.filter(is_due).filter(|_| files.stop().is_none()) {
                files.ask_to_stop(&stop_by(signal)).map_err(|error| Error::home(home, error))?;
            }
            let error =
                dispatcher.step(database, &mut poller, false).err().map(|error| error.to_string());
            if let (None, Some(error)) = (std::mem::replace(&mut trouble, error), &trouble) {
                say(&format!("remuster: WARNING: the home cannot be used ({error}); trying on"));
            }
            if dispatcher.dispatch().is_concluded() {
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
                    // The first signal stands, but SIGTERM gives way since it may yet turn out to mean nothing.
                    (_, Some((first, _))) if first != Signal::TERM || signal == first => {}
                    _ => {
                        interrupt = Some((signal, Instant::now()));
                        // A slow step must not come between SIGTERM and its SIGHUP.
                        if signal == Signal::TERM {
                            patience = HANGUP_WITHIN;
                        }
                    }
                }
            }
        }
    })
}

/// Cancels a job on Slurm that no server runs, and releases its allocation. Returns `None` for any other job.
pub fn cancel(home: &Home, name: &str, user: &str, has_server: bool) -> Result<Option<Summary>> {
    let unusable = |error| Error::home(home, error);
    let Some(mut database) = Database::open_existing(home).map_err(unusable)? else {
        return Ok(None);
    };
    let Some(job) =
        database.find(name).map_err(unusable)?.filter(|job| !(job.served && has_server))
    else {
        return Ok(None);
    };
    let job = job.summary;
    if State::read(home, &job.uid)?.is_none_or(|state| state.dispatch.is_concluded()) {
        return Ok(None);
    }
    let reason = format!("cancelled by {user}");
    Files::of(home, &job.uid).ask_to_stop(&Stop {
        phase: Phase::Terminated,
        reason,
        signal: None,
    })?;
    if !Dispatcher::is_missing(home, &job.uid) {
        return Ok(Some(Summary { phase: Phase::Terminating, reason: None, ..job }));
    }
    say(&format!("Waiting for Slurm to release {}.", wording::shell_word(&job.name)));
    drive(&mut Dispatcher::await_claim(home, &job).map_err(unusable)?, &mut database, home)?;
    Ok(database.report(&job.uid).map_err(unusable)?.map(|report| report.job))
}
