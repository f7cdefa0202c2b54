//! `remuster run`: checks its input, then sees this machine's part of a job through.

pub mod file;
mod flags;
mod helper;
pub mod job;
pub mod launcher;
pub mod meeting;
pub mod plan;
pub mod program;
pub mod summary;
mod takeover;
pub mod values;

use std::process::ExitCode;

pub use flags::Flags;
pub use job::Identity;
use remuster_agent::signals::Signals;
use remuster_controller::Outcome;
use remuster_core::Signal;
use remuster_core::model::record::{Phase, Summary};
use remuster_core::work::gang::Stranded;
use remuster_formats::job::Target;
use remuster_slurm::{EXIT_STRANDED, EXIT_UNBEGUN};
use remuster_store::{Database, Home, StoreError};

use self::launcher::Ending;
use self::plan::{Part, Plan};
use crate::batch::{self, Console};
use crate::error::{self, Error, Result, say};
use crate::slurm::{self, Place};

/// `given` are the flags on the command line, by their names in [`Flags`].
pub fn main(flags: Flags, given: &[String]) -> Result<ExitCode> {
    let (home, mut flags) = (error::home()?, takeover::apply(flags, given)?);
    flags.pod.is_none().then(|| flags.onlookers.webhook.address()).transpose()?;
    if file::is_job_file(&flags) {
        file::check_flags(&flags, given)?;
    }
    let misplaced = || {
        let hint = "it is for a service or a job of pods, from a file, on this machine";
        Error::input("--resource-file does not apply here", hint)
    };
    let refuse_file =
        |flags: &Flags| flags.resource_file.as_ref().map_or(Ok(()), |_| Err(misplaced()));
    let part = match Place::find(&flags, &home)? {
        Place::Here => Part::Stated,
        Place::OnlyNode => Part::Sole,
        Place::Slurm(place) => {
            return refuse_file(&flags).and_then(|()| slurm::main(place, flags, &home));
        }
    };
    if file::is_job_file(&flags) {
        let jobs = file::read(&flags, Target::Local)?;
        if jobs.manifests[0].batch.is_none() && flags.batch.is_none() {
            return file::main(&flags, jobs, &home);
        }
        file::adopt(&mut flags, jobs)?;
    }
    refuse_file(&flags)?;
    see_through(&flags, &home, &identify(&flags, &home, batch::Source::read(&flags)?)?, part)
}

/// Runs a job whose controller is this command's, or one that the flags name.
pub fn see_through(
    flags: &Flags,
    home: &Home,
    identity: &Identity,
    part: Part,
) -> Result<ExitCode> {
    let is_allocated = matches!(part, Part::Sole);
    let mut _onlookers = None;
    let (plan, ending, console) = launch(flags, async |signals| {
        let plan = Plan::prepare(flags, home, identity, part);
        let plan = plan.inspect_err(|_| {
            _ = flags.pod.is_none().then(|| identity.discard_unless_recorded(home))
        })?;
        flags.notices().for_each(|notice| say(&format!("remuster: {notice}")));
        _onlookers = plan.host.as_ref().map(|host| flags.onlookers.watch(home, &host.uid));
        let console =
            flags.batch.as_ref().map(|_| Console::open(home, &identity.uid)).transpose()?;
        let ending = launcher::supervise(&plan, signals).await?;
        Ok((plan, ending, console))
    })?;
    let shown = console.map(Console::finish).transpose();
    match ending {
        Ending::Job(outcome, _) => {
            // The job's result stands even if its logs here cannot be listed.
            let _ = flags.pod.is_none().then(|| list_own_logs(&plan, &outcome.summary));
            summary::print(&outcome);
            Ok(unless_unshown(exit_code(&outcome, is_allocated), shown).into())
        }
        Ending::Left { reason, signal } => {
            say(&format!("remuster: {reason}"));
            Ok(by_signal(signal).into())
        }
        Ending::SecretRefused => Err(meeting::secret_refused(home)),
    }
}

pub fn identify(flags: &Flags, home: &Home, tasks: Option<batch::Source>) -> Result<Identity> {
    tasks.map_or_else(|| Ok(Identity::new(flags)), |tasks| tasks.store(flags, home))
}

/// Runs `work` with the signals that a launcher has to catch.
pub fn launch<T>(flags: &Flags, work: impl AsyncFnOnce(Signals) -> Result<T>) -> Result<T> {
    let runtime = crate::internal::runtime(c"remuster")?;
    runtime.block_on(async { work(launcher::catch_signals(&flags.signals_to_handle)?).await })
}

/// In an allocation, it tells a dispatcher whether other nodes would help.
pub fn exit_code(outcome: &Outcome, is_allocated: bool) -> u8 {
    match outcome.stranded.filter(|_| is_allocated) {
        Some(Stranded::Unbegun) => EXIT_UNBEGUN,
        Some(Stranded::Midway) => EXIT_STRANDED,
        None if outcome.summary.phase == Phase::Completed => outcome.output_error.is_some().into(),
        None => by_signal(outcome.summary.signal),
    }
}

/// Whoever reads the output must not take a part of it for the whole.
pub fn unless_unshown<T>(code: u8, shown: std::io::Result<T>) -> u8 {
    let Err(error) = shown else { return code };
    say(&format!("error: {error}"));
    code.max(1)
}

pub fn by_signal(signal: Option<Signal>) -> u8 {
    signal.map_or(1, |signal| 128 + signal.0 as u8)
}

/// Lets `remuster logs` find this node's part of a job whose controller has another home.
fn list_own_logs(plan: &Plan, job: &Summary) -> std::result::Result<(), StoreError> {
    if plan.home.hosts(&job.uid) {
        return Ok(());
    }
    let mut database = Database::open(&plan.home)?;
    database.adopt(job)?;
    database.retire(&[(&job.uid, None)])?;
    database.prune_logs(&job.uid, plan.home_log_bytes_max)
}
