//! `remuster run FILE.yaml`: one job from a file, with an engine of its own and no queue.

use std::ffi::OsString;
use std::path::Path;

use remuster_agent::signals::{FILE_TOO_LARGE, Signals};
use remuster_controller::server::api::{Command, Event, SubmitOptions, Submitted};
use remuster_controller::server::{Engine, Handle, Mode, NewJobs};
use remuster_core::Signal;
use remuster_core::model::record::Phase;
use remuster_core::model::resources::{CPU, MEMORY, PODS, Resources};
use remuster_formats::job::Target;
use remuster_formats::queues::Queues;
use remuster_local::{Local, Machine, Settings};
use remuster_store::{Database, Home, Principal, host_name};
use tokio::sync::broadcast::error::RecvError;

use remuster_core::model::launch::LaunchSpec;
use remuster_launcher::process::runtime;
use remuster_launcher::{Error, Result, by_signal, say};

use crate::args::slurm;
use crate::display::{print_problems, summary};
use crate::machine::{present, unstarted};
use crate::read::{Source, explain, logs};
use crate::resource_file::ResourceFile;
use crate::{access, observers, submit};

/// The flags that apply to a job file, besides those for Slurm. The file sets everything else.
const FLAGS: [&str; 10] = [
    "name",
    "node_name",
    "local_nodes",
    "resource_file",
    "log_limit",
    "home_log_limit",
    "backend",
    "fresh",
    "dashboard",
    "webhook",
];

const HINT: &str = "put it in the job file; only -v, --name, --local-nodes, --resource-file, --dashboard, --webhook, the log limits and Slurm's flags go before one";

/// Refuses flags that do not apply to a job file. `given` are those on the command line, by their names in
/// [`super::Flags`].
pub fn check_flags(given: &[String]) -> Result<()> {
    let applies = |flag: &str| FLAGS.contains(&flag) || slurm::Args::has(flag);
    given.iter().find(|flag| !applies(flag)).map_or(Ok(()), |flag| {
        Err(Error::input(
            format!("--{} does not apply to a job file", flag.replace('_', "-")),
            HINT,
        ))
    })
}

pub fn check_arguments(spec: &LaunchSpec) -> Result<()> {
    let follows = |extra: &OsString| {
        Error::input(format!("`{}` follows the job file", extra.display()), HINT)
    };
    spec.command.get(1).filter(|_| spec.is_job_file()).map(follows).map_or(Ok(()), Err)
}

/// Reads the job file that the spec names, which has to hold one job.
pub fn read(spec: &LaunchSpec, target: Target) -> Result<NewJobs> {
    let (bytes, options) = submit::read(spec.command[0].as_ref(), None)?;
    let (name, queue) = (spec.name.clone(), Some("default".into()));
    let jobs = NewJobs::parse(target, &bytes, SubmitOptions { name, queue, ..options })?;
    if jobs.count() > 1 {
        return Err(Error::input(
            format!("the file holds {} jobs", jobs.count()),
            "give them to a server with `remuster submit`",
        ));
    }
    Ok(jobs)
}

/// Puts the file's job into the spec, for a job that has no pods.
pub fn adopt(spec: LaunchSpec, mut jobs: NewJobs) -> Result<LaunchSpec> {
    let manifest = jobs.manifests.remove(0);
    if spec.has_tasks() && manifest.batch.is_none() {
        let cause = format!("{} has no `spec.batch`", spec.command[0].display());
        return Err(Error::input(cause, "add one, or give the file to `remuster run`"));
    }
    print_problems("warning", &jobs.warnings);
    Ok(spec.with_manifest(manifest))
}

/// Adds the job from the spec's job file to the spec, if it names one.
pub fn read_for_slurm(spec: LaunchSpec) -> Result<LaunchSpec> {
    match spec.is_job_file().then(|| read(&spec, Target::Slurm)).transpose()? {
        Some(jobs) => adopt(spec, jobs),
        None => Ok(spec),
    }
}

/// Runs a job of pods, and returns the exit code.
pub fn run(
    spec: &LaunchSpec,
    jobs: NewJobs,
    resource_file: Option<&Path>,
    observers: &observers::Args,
    home: &Home,
) -> Result<u8> {
    // Nothing else runs here, so only GPUs have to be counted.
    let ample = Resources::from([CPU, MEMORY, PODS].map(|name| (name, 1 << 50)));
    let machine = Machine::detect(spec.nodes.name.clone().unwrap_or_else(host_name));
    // Programs that use the Graph Engine themselves set the variable too, so it counts only for a service.
    let is_wanted = resource_file.is_some() || jobs.manifests[0].service.is_some();
    let file = is_wanted.then(|| ResourceFile::open(resource_file));
    let file = file.transpose()?.flatten();
    let (nodes, layout) = present(machine, file.as_ref(), spec.nodes.local, &ample, Vec::new())?;
    let database = Database::open(home).map_err(|error| Error::home(home, error))?;
    remuster_launcher::sweep_lost_jobs(home, &database);
    let (scratch, who) = (remuster_launcher::scratch(home)?, access::owner());
    let directory = scratch.path().into();
    let settings = Settings {
        nodes,
        layout,
        home: home.path().into(),
        directory,
        log_bytes_max: spec.output.log_bytes_max,
        recover_host: None,
        tied: true,
    };
    let log = |text: &str| say(&format!("remuster: {text}"));
    let mode = Mode { serves_home: false, log_bytes_max: spec.output.home_log_bytes_max, log };
    remuster_agent::descriptors::raise_limit();
    remuster_launcher::thaw::as_command();

    runtime(c"remuster")?.block_on(async {
        let signals = Signals::catch(Signal::ENDING.into_iter().chain([FILE_TOO_LARGE]))?;
        let _watch = remuster_launcher::interrupts::watch(|| ())?;
        let (engine, handle) =
            Engine::start(mode, database, Local::new(settings)?, Queues::default())
                .map_err(|error| unstarted(home, error))?;
        let follower = file.map(|file| tokio::spawn(file.follow(handle.clone(), log)));
        // The engine ends when all handles are dropped.
        let work = async {
            let result = see_through(handle, observers, jobs, who, signals, home).await;
            follower.inspect(|task| task.abort());
            result
        };
        tokio::join!(engine.run(std::future::pending()), work).1
    })
}

async fn see_through(
    handle: Handle,
    observers: &observers::Args,
    jobs: NewJobs,
    who: Principal,
    mut signals: Signals,
    home: &Home,
) -> Result<u8> {
    let mut events = handle.subscribe();
    let Submitted { mut jobs, warnings } = handle.submit(jobs, who.clone()).await?;
    let job = jobs.pop().ok_or_else(|| std::io::Error::other("the job ended before it began"))?;
    print_problems("warning", &warnings);
    let (uid, _alive) = (job.uid.clone(), home.hold(&job.uid));
    if job.never {
        handle.command(&uid, Command::Cancel, who).await?;
        return Err(Error::input(
            explain::sentences(&job),
            "`--local-nodes N` presents this machine as several nodes",
        ));
    }
    let _observers = observers.watch(home, &uid);
    let console = std::thread::spawn(move || logs::to_console(&job.uid));
    let mut interrupt = None;
    loop {
        tokio::select! {
            signal = signals.next() => match (signal, interrupt) {
                (FILE_TOO_LARGE, _) => {}
                // The pods are tied to this process, and are killed when it ends.
                (Signal::INT, Some(Signal::INT)) => return Ok(by_signal(interrupt)),
                (signal, _) => {
                    interrupt.get_or_insert(signal);
                    // The job may have ended already.
                    let _ = handle.command(&uid, Command::Cancel, who.clone()).await;
                }
            },
            event = events.recv() => match event.as_deref() {
                Ok(Event::Job { phase, .. }) if phase.has_ended() => break,
                Err(RecvError::Lagged(_)) if handle.explain(&uid).await?.is_none() => break,
                _ => {}
            },
        }
    }
    let store_error = handle.store_error().await?;
    let outcome = summary::of_report(Source::home()?.report(&uid)?, store_error);
    if outcome.store_error.is_none() {
        let _ = console.join();
    }
    summary::print(&outcome);
    let completed = outcome.summary.phase == Phase::Completed;
    Ok(if completed { 0 } else { by_signal(interrupt) })
}
