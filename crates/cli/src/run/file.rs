//! `remuster run FILE.yaml`: one job from a file, with an engine of its own and no queue.

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use remuster_agent::signals::{FILE_TOO_LARGE, Signals};
use remuster_controller::server::api::{Command, Event, SubmitOptions, Submitted};
use remuster_controller::server::{Engine, Handle, Mode, NewJobs};
use remuster_core::Signal;
use remuster_core::model::manifest::Manifest;
use remuster_core::model::record::Phase;
use remuster_core::model::resources::{CPU, MEMORY, PODS, Resources};
use remuster_formats::job::Target;
use remuster_formats::queues::Queues;
use remuster_local::{Local, Machine, Settings};
use remuster_store::{Bearer, Database, Home, host_name};
use tokio::sync::broadcast::error::RecvError;

use super::{Flags, plan, summary};
use crate::check::print_problems;
use crate::error::{Error, Result, say};
use crate::read::{Source, explain, logs};
use crate::resource_file::ResourceFile;
use crate::serve::{present, token, unstarted};
use crate::{internal, slurm, submit};

/// The flags that mean something here, besides those for Slurm. The file says all the rest.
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

pub fn is_job_file(flags: &Flags) -> bool {
    let extension =
        Path::new(&flags.command[0]).extension().map(|extension| extension.to_ascii_lowercase());
    !(flags.module || flags.no_python || flags.pod.is_some())
        && extension.is_some_and(|extension| {
            ["yaml", "yml", "json"].iter().any(|known| extension == *known)
        })
}

/// `given` are the flags on the command line, by their names in [`Flags`].
pub fn check_flags(flags: &Flags, given: &[String]) -> Result<()> {
    let hint = "put it in the job file; only --name, --local-nodes, --resource-file, --dashboard, --webhook, the log limits and Slurm's flags go before one";
    let applies = |flag: &str| FLAGS.contains(&flag) || slurm::Args::has(flag);
    if let Some(flag) = given.iter().find(|flag| !applies(flag)) {
        let cause = format!("--{} does not apply to a job file", flag.replace('_', "-"));
        return Err(Error::input(cause, hint));
    }
    let follows = |extra: &OsString| {
        Error::input(format!("`{}` follows the job file", extra.display()), hint)
    };
    flags.command.get(1).map(follows).map_or(Ok(()), Err)
}

/// It holds one job.
pub fn read(flags: &Flags, target: Target) -> Result<NewJobs> {
    let (bytes, options) = submit::read(flags.command[0].as_ref(), None)?;
    let (name, queue) = (flags.name.clone(), Some("default".into()));
    let jobs = NewJobs::parse(target, &bytes, SubmitOptions { name, queue, ..options })?;
    if jobs.count() > 1 {
        return Err(Error::input(
            format!("the file holds {} jobs", jobs.count()),
            "give them to a server with `remuster submit`",
        ));
    }
    Ok(jobs)
}

/// For a job that has no pods, and whose launchers go by flags.
pub fn adopt(flags: &mut Flags, mut jobs: NewJobs) -> Result<()> {
    let manifest = jobs.manifests.remove(0);
    if flags.batch.is_some() && manifest.batch.is_none() {
        let cause = format!("{} has no `spec.batch`", flags.command[0].display());
        return Err(Error::input(cause, "add one, or give the file to `remuster run`"));
    }
    print_problems("warning", &jobs.warnings);
    apply(flags, manifest);
    Ok(())
}

/// What the flags say already stands.
pub fn apply(flags: &mut Flags, manifest: Manifest) {
    let recovery = manifest.recovery.clone().unwrap_or_default();
    flags.probe.extend(recovery.probes.iter().map(OsString::from));
    (flags.name, flags.lease) = (Some(manifest.name.clone()), flags.lease.or(recovery.lease));
    if manifest.batch.is_some() {
        flags.batch.get_or_insert_default().fresh |= flags.fresh;
    }
    flags.manifest = Some(manifest);
}

pub fn main(flags: &Flags, jobs: NewJobs, home: &Home) -> Result<ExitCode> {
    // Nothing else runs here, so only GPUs have to be counted.
    let ample = Resources::from([CPU, MEMORY, PODS].map(|name| (name, 1 << 50)));
    let machine = Machine::detect(flags.node_name.clone().unwrap_or_else(host_name));
    // Programs that use the Graph Engine themselves have the variable too.
    let is_wanted = flags.resource_file.is_some() || jobs.manifests[0].service.is_some();
    let file = is_wanted.then(|| ResourceFile::open(flags.resource_file.as_deref()));
    let file = file.transpose()?.flatten();
    let (nodes, layout) = present(machine, file.as_ref(), flags.local_nodes, &ample, Vec::new())?;
    let database = Database::open(home).map_err(|error| Error::home(home, error))?;
    crate::lost::sweep(home, &database);
    let (scratch, who) = (plan::scratch(home)?, token::owner());
    let directory = scratch.path().into();
    let settings = Settings {
        nodes,
        layout,
        home: home.path().into(),
        directory,
        log_bytes_max: flags.log_limit,
        recover_host: None,
        tied: true,
    };
    let log = |text: &str| say(&format!("remuster: {text}"));
    let mode = Mode { serves_home: false, log_bytes_max: flags.home_log_limit, log };
    remuster_agent::descriptors::raise_limit();
    crate::thaw::as_command();

    internal::runtime(c"remuster")?.block_on(async {
        let signals = Signals::catch(Signal::ENDING.into_iter().chain([FILE_TOO_LARGE]))?;
        let _watch = crate::interrupts::watch(|| ())?;
        let (engine, handle) =
            Engine::start(mode, database, Local::new(settings)?, Queues::default())
                .map_err(|error| unstarted(home, error))?;
        let follower = file.map(|file| tokio::spawn(file.follow(handle.clone(), log)));
        // The engine ends when all handles are dropped.
        let work = async {
            let result = see_through(handle, flags, jobs, who, signals, home).await;
            follower.inspect(|task| task.abort());
            result
        };
        tokio::join!(engine.run(std::future::pending()), work).1
    })
}

async fn see_through(
    handle: Handle,
    flags: &Flags,
    jobs: NewJobs,
    who: Bearer,
    mut signals: Signals,
    home: &Home,
) -> Result<ExitCode> {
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
    let _onlookers = flags.onlookers.watch(home, &uid);
    let console = std::thread::spawn(move || logs::to_console(&job.uid));
    let mut interrupt = None;
    loop {
        tokio::select! {
            signal = signals.next() => match (signal, interrupt) {
                (FILE_TOO_LARGE, _) => {}
                // The pods are tied to this process, and are killed when it ends.
                (Signal::INT, Some(Signal::INT)) => return Ok(super::by_signal(interrupt).into()),
                (signal, _) => {
                    interrupt.get_or_insert(signal);
                    // It may have ended by itself.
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
    Ok(if completed { ExitCode::SUCCESS } else { super::by_signal(interrupt).into() })
}
