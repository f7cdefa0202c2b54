//! `remuster run` and `remuster batch`: make a spec, give it to the launcher, and show the job.

pub mod batch;
mod file;
mod flags;
mod spec;
mod takeover;
pub mod upgrade;

use std::path::Path;
use std::process::ExitCode;

pub use flags::Flags;
use remuster_core::Signal;
use remuster_core::model::launch::LaunchSpec;
use remuster_formats::job::Target;
use remuster_launcher::slurm::dispatch::{self, Followed, Next};
use remuster_launcher::slurm::{Place, host, node, relay};
use remuster_launcher::{
    Ended, Error, Identity, Launch, Result, by_signal, exit_code, say, tasks, thaw,
};
use remuster_store::Home;

use crate::display::console::Console;
use crate::display::{self, summary};
use crate::observers;
use crate::read::logs;

/// What a command shows of its job, besides the job's own output.
struct View<'a> {
    observers: &'a observers::Args,
    /// Messages about given flags that have no effect.
    notices: Vec<String>,
}

/// Runs the command. `given` are the flags on the command line, by their names in [`Flags`].
pub fn main(flags: &Flags, given: &[String], home: &Home) -> Result<ExitCode> {
    let spec = if flags.pod.is_some() { takeover::spec(flags, given)? } else { flags.to_spec()? };
    if spec.is_job_file() {
        file::check_flags(given)?;
    }
    let view = View { observers: &flags.observers, notices: flags.notices().collect() };
    run(spec, flags.resource_file.as_deref(), &view, home).map(ExitCode::from)
}

pub fn batch(args: &batch::Args, home: &Home) -> Result<ExitCode> {
    let view = View { observers: &args.observers, notices: Vec::new() };
    run(args.to_spec()?, None, &view, home).map(ExitCode::from)
}

/// Returns the exit code.
fn run(spec: LaunchSpec, resource_file: Option<&Path>, view: &View<'_>, home: &Home) -> Result<u8> {
    spec.pod.is_none().then(|| view.observers.webhook.address()).transpose()?;
    file::check_arguments(&spec)?;
    let place = Place::find(&spec, home)?;
    let is_here = matches!(place, Place::Here | Place::OnlyNode);
    let jobs =
        (is_here && spec.is_job_file()).then(|| file::read(&spec, Target::Local)).transpose()?;
    let spec = match jobs {
        Some(jobs) if jobs.manifests[0].batch.is_none() && !spec.has_tasks() => {
            return file::run(&spec, jobs, resource_file, view.observers, home);
        }
        Some(jobs) => file::adopt(spec, jobs)?,
        None => spec,
    };
    if resource_file.is_some() {
        let hint = "it is for a service or a job of pods, from a file, on this machine";
        return Err(Error::input("--resource-file does not apply here", hint));
    }
    match place {
        Place::Here | Place::OnlyNode => {
            let identity = Identity::find(&spec, home, tasks::Source::read(&spec)?)?;
            let launch = Launch::local(&spec, home, identity, matches!(place, Place::OnlyNode))?;
            view.show(launch, &spec, home)
        }
        Place::NamedStep(step) => {
            view.show(Launch::in_step(&spec, home, Identity::new(&spec), &step)?, &spec, home)
        }
        Place::Dispatcher => {
            thaw::as_command();
            let spec = file::read_for_slurm(spec)?;
            upgrade::jobs_of(home, &spec)?;
            view.dispatch(&spec, home)
        }
        Place::SallocShell(allocation) => relay::main(&allocation, &spec, home),
        Place::Host(allocation, caller) => {
            let mut job = None;
            let result = file::read_for_slurm(spec).and_then(|spec| {
                let launch = host::prepare(&allocation, &spec, home, &caller)?;
                job = launch.hosted_job().cloned();
                view.show(launch, &spec, home)
            });
            let code = result.as_ref().map_or_else(Error::exit_code, |code| *code);
            let _ = result.map_err(display::report);
            Ok(caller.finish(home, job, code))
        }
        Place::Task(step, mailbox) => node::task(&step, &mailbox, &spec, home),
        Place::Pod(uid) => node::pod(&uid, &spec, home),
    }
}

impl View<'_> {
    /// Runs a launch, and shows its job.
    fn show(&self, launch: Launch, spec: &LaunchSpec, home: &Home) -> Result<u8> {
        self.notices.iter().for_each(|notice| say(&format!("remuster: {notice}")));
        let uid = launch.hosted_job().cloned();
        let _observers = uid.as_ref().map(|uid| self.observers.watch(home, uid));
        let console = uid
            .as_ref()
            .filter(|_| spec.has_tasks())
            .map(|uid| Console::open(home, uid))
            .transpose()?;
        // The ranks of a job file write only to the log, so the console follows that.
        let logged = uid.filter(|_| spec.manifest.is_some() && !spec.has_tasks());
        let log = logged.map(|uid| std::thread::spawn(move || logs::to_console(&uid)));
        let ended = launch.supervise()?;
        let shown = console.map(Console::finish).transpose();
        match ended {
            Ended::Job { outcome, code } => {
                drop(log.filter(|_| outcome.store_error.is_none()).map(|thread| thread.join()));
                summary::print(&outcome);
                Ok(unless_unshown(code, shown))
            }
            Ended::Left { reason, code } => {
                say(&format!("remuster: {reason}"));
                Ok(code)
            }
        }
    }

    /// Obtains allocations for the job, and shows it.
    fn dispatch(&self, spec: &LaunchSpec, home: &Home) -> Result<u8> {
        let mut command = dispatch::Command::new(spec, home)?;
        loop {
            match command.next_job()? {
                Next::Follow { job, is_last } => match self.follow(*job, home)? {
                    0 if !is_last => {}
                    code => return Ok(code),
                },
                Next::Local(launch) => return self.show(*launch, spec, home),
                Next::Interrupted(signal) => return Ok(by_signal(Some(signal))),
            }
        }
    }

    fn follow(&self, mut followed: Followed, home: &Home) -> Result<u8> {
        let job = followed.job.clone();
        let _observers = self.observers.watch(home, &job.uid);
        let console = job.tasks.map(|_| Console::open(home, &job.uid)).transpose()?;
        let log =
            job.tasks.is_none().then(|| std::thread::spawn(move || logs::to_console(&job.uid)));
        if let Some(signal) = followed.drive()? {
            say(&format!(
                "remuster: {} is stopping by itself; `remuster cancel` waits for that",
                job.name
            ));
            return Ok(by_signal(Some(signal)));
        }
        let shown = console.map(Console::finish).transpose();
        remuster_agent::signals::restore(Signal::ENDING);
        drop(log.map(|thread| thread.join()));
        let outcome = summary::of_report(followed.finish()?, None);
        summary::print(&outcome);
        Ok(unless_unshown(exit_code(&outcome, false), shown))
    }
}

/// Makes the exit code a failure if not all output was printed, so that no reader takes a part for the whole.
fn unless_unshown<T>(code: u8, shown: std::io::Result<T>) -> u8 {
    let Err(error) = shown else { return code };
    say(&format!("error: {error}"));
    code.max(1)
}
