//! The processes that remuster starts for itself. Each gets its configuration as JSON on a
//! descriptor, since arguments and the environment are no place for a secret.

use std::ffi::OsString;
use std::io;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use remuster_agent::{process, signals};
use remuster_core::model::id::PodSerial;
use remuster_core::model::id::Uid;
use remuster_core::model::node::End;
use remuster_core::model::service::Service;
use remuster_core::model::time::Span;
use remuster_launcher::Result;
use remuster_launcher::process::{inherited, runtime};
use rustix::process::{Resource, Rlimit, setrlimit};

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

pub fn agent(args: &Args) -> Result<ExitCode> {
    let launcher = inherited(args.launcher_fd)?.into();
    let runtime = runtime(c"remuster-agent")?;
    let code = runtime.block_on(remuster_agent::run(launcher))?;
    // Don't wait for blocking tasks, since a DNS lookup may still be hanging.
    runtime.shutdown_background();
    Ok(code.into())
}

/// Runs a pod's supervisor. It listens on the inherited descriptor, and reads its configuration from standard
/// input.
pub fn pod(args: &Args) -> Result<ExitCode> {
    let listener = inherited(args.launcher_fd)?.into();
    let config = serde_json::from_reader(io::stdin().lock()).map_err(io::Error::from)?;
    runtime(c"remuster-pod")?.block_on(remuster_agent::pod::run(config, listener))?;
    Ok(ExitCode::SUCCESS)
}

/// Runs a service instance, and exits the way its first process did, since a backend reports no more about a
/// pod than that.
pub fn instance(args: &InstanceArgs) -> Result<ExitCode> {
    let run = remuster_agent::instance::run(args.processes, args.gpus, &args.command);
    let end = runtime(c"remuster-inst")?.block_on(run)?;
    if let End::Signal(signal) = end {
        // A core dump of this process would only mislead.
        let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
        signals::restore([signal]);
        process::signal(std::process::id(), signal);
    }
    Ok(ExitCode::from(end.code() as u8))
}

pub fn install(path: &Path) -> Result<ExitCode> {
    // A restarted pod finds the copy from its first start, which may be running.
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

#[derive(clap::Args)]
pub struct RouterArgs {
    #[arg(long, value_parser = pod_id)]
    pod: (Uid, PodSerial),
    #[arg(long)]
    routes: PathBuf,
    #[arg(long)]
    controller: Option<String>,
    #[arg(value_parser = |json: &str| serde_json::from_str::<Service>(json))]
    service: Service,
}

fn pod_id(text: &str) -> std::result::Result<(Uid, PodSerial), &'static str> {
    let parts = text.split_once('/').and_then(|(job, serial)| Some((job, serial.parse().ok()?)));
    parts.map(|(job, serial)| (job.into(), serial)).ok_or("write UID/SERIAL")
}

pub fn router(args: RouterArgs) -> Result<ExitCode> {
    remuster_launcher::router::supervise(
        args.pod,
        args.service,
        args.routes,
        args.controller.as_deref(),
    )
}
