//! The processes that remuster starts for itself. Each gets its configuration as JSON on a
//! descriptor, since arguments and the environment are no place for a secret.

use std::ffi::{CStr, OsString};
use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use remuster_agent::heartbeat::{self, Beat, Heartbeat, Line};
use remuster_agent::signals::{self, FILE_TOO_LARGE, Signals};
use remuster_agent::{descriptors, process};
use remuster_controller::{Controller, Doors, Interrupt, Outcome};
use remuster_core::Signal;
use remuster_core::model::node::End;
use remuster_core::model::time::Span;
use remuster_protocol::secret::Tls;
use remuster_store::{Database, Home};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Resource, Rlimit, setrlimit};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, oneshot};

use crate::error::{Error, Result};

#[derive(clap::Args)]
pub struct Args {
    #[arg(long)]
    pub launcher_fd: RawFd,
}

#[derive(clap::Args)]
pub struct InstanceArgs {
    #[arg(long)]
    processes: u32,
    #[arg(long)]
    gpus: bool,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// After this, each line is an [`Interrupt`]. The controller answers with heartbeats,
/// and with the outcome once the launcher has closed its side.
#[derive(Serialize, Deserialize)]
pub struct ControllerConfig {
    pub home: OsString,
    pub job: String,
    pub log_bytes_max: u64,
    pub local_listeners: Vec<RawFd>,
    /// With the secret.
    pub remote_listener: Option<(RawFd, String)>,
}

pub fn agent(args: &Args) -> Result<ExitCode> {
    let launcher = inherited(args.launcher_fd)?.into();
    let runtime = runtime(c"remuster-agent")?;
    runtime.block_on(remuster_agent::run(launcher))?;
    // A name lookup may still be waiting for a silent server.
    runtime.shutdown_background();
    Ok(ExitCode::SUCCESS)
}

/// Its descriptor is the socket that it listens on, and its configuration is its standard input.
pub fn pod(args: &Args) -> Result<ExitCode> {
    let listener = inherited(args.launcher_fd)?.into();
    let config = serde_json::from_reader(io::stdin().lock()).map_err(io::Error::from)?;
    runtime(c"remuster-pod")?.block_on(remuster_agent::pod::run(config, listener))?;
    Ok(ExitCode::SUCCESS)
}

/// It ends as its first process to end has, which is all that a backend tells of a pod.
pub fn instance(args: &InstanceArgs) -> Result<ExitCode> {
    let run = remuster_agent::instance::run(args.processes, args.gpus, &args.command);
    let end = runtime(c"remuster-inst")?.block_on(run)?;
    if let End::Signal(signal) = end {
        // A core of this process would only mislead.
        let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
        signals::restore([signal]);
        process::signal(std::process::id(), signal);
    }
    Ok(ExitCode::from(end.code() as u8))
}

pub fn install(path: &Path) -> Result<ExitCode> {
    // A pod that is started again finds the copy of its first start, which may be running.
    let copy = |draft: &Path| std::fs::copy("/proc/self/exe", draft);
    remuster_store::replace(path, &path.with_extension("new"), copy)?;
    Ok(ExitCode::SUCCESS)
}

pub fn await_port(address: &str, timeout: Duration) -> Result<ExitCode> {
    const KNOCK_EVERY: Duration = Duration::from_millis(200);
    let knock = async {
        while tokio::net::TcpStream::connect(address).await.is_err() {
            tokio::time::sleep(KNOCK_EVERY).await;
        }
    };
    let late = |_| io::Error::other(format!("{address} has not listened within {}", Span(timeout)));
    runtime(c"remuster")?
        .block_on(async { tokio::time::timeout(timeout, knock).await })
        .map_err(late)?;
    Ok(ExitCode::SUCCESS)
}

pub fn controller(args: &Args) -> Result<ExitCode> {
    let launcher = UnixStream::from(inherited(args.launcher_fd)?);
    launcher.set_nonblocking(true)?;
    descriptors::raise_limit();
    runtime(c"remuster-ctl")?.block_on(async {
        // A scheduler may signal every process of a job. The controller must stay to record the end.
        let _ignored = Signals::catch(Signal::ENDING.into_iter().chain([
            Signal::USR1,
            Signal::USR2,
            FILE_TOO_LARGE,
        ]))?;
        let (reader, mut writer) = tokio::net::UnixStream::from_std(launcher)?.into_split();
        let mut lines = BufReader::new(reader).lines();
        let config = serde_json::from_str(&lines.next_line().await?.unwrap_or_default())
            .map_err(io::Error::from)?;

        let ((interrupt, interrupts), (end, ended)) = (mpsc::channel(4), oneshot::channel());
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                interrupt.send(serde_json::from_str(&line).ok()?).await.ok()?;
            }
            Some(())
        });
        let beat = async {
            let (mut heartbeat, mut beat, mut ended) =
                (Heartbeat::default(), Beat::default(), ended);
            loop {
                heartbeat.send(writer.as_ref(), beat);
                tokio::select! {
                    _ = &mut ended, if !beat.job_ended => beat.job_ended = true,
                    () = tokio::time::sleep(heartbeat::EVERY) => {}
                }
            }
        };
        let outcome = tokio::select! {
            biased;
            outcome = control(config, interrupts, end) => outcome?,
            never = beat => never,
        };
        writer.write_all(&Line::Last(outcome).to_bytes()).await?;
        Ok(ExitCode::SUCCESS)
    })
}

async fn control(
    config: ControllerConfig,
    interrupts: mpsc::Receiver<Interrupt>,
    end: oneshot::Sender<()>,
) -> Result<Outcome> {
    let home = Home::new(config.home.into());
    let _alive = home.hold(&config.job);
    let database = Database::open(&home).map_err(|error| Error::home(&home, error))?;
    let job = database.load(&config.job).map_err(|error| Error::home(&home, error))?;
    let job = job.ok_or_else(|| io::Error::other("the job is not in the store"))?;
    let remote =
        |(fd, secret): (RawFd, String)| io::Result::Ok((inherited(fd)?.into(), Tls::new(&secret)?));
    let doors = Doors {
        local: config
            .local_listeners
            .into_iter()
            .map(|fd| Ok(inherited(fd)?.into()))
            .collect::<io::Result<_>>()?,
        remote: config.remote_listener.map(remote).transpose()?,
        gate: None,
    };
    Ok(Controller { job, database, doors, log_bytes_max: config.log_bytes_max }
        .run(interrupts, end)
        .await?)
}

/// One thread is plenty for each of remuster's processes, and keeps them small.
pub fn runtime(process_name: &CStr) -> io::Result<tokio::runtime::Runtime> {
    rustix::thread::set_name(process_name)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

pub fn inherited(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the launcher passed this descriptor for this process to own, and names it only once.
    let fd = unsafe { OwnedFd::from_raw_fd(fd) };
    fcntl_setfd(&fd, FdFlags::CLOEXEC)?;
    Ok(fd)
}
