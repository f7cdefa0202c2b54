//! The processes that `remuster run` starts for itself.

use std::ffi::CStr;
use std::io::{self, Write};
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::ExitCode;

use remuster_agent::signals::{FILE_TOO_LARGE, Signals};
use remuster_controller::Controller;
use remuster_core::Signal;
use remuster_store::{Database, Home};
use rustix::io::{FdFlags, fcntl_setfd};
use tokio::io::AsyncReadExt;

use crate::error::{Error, Result};

#[derive(clap::Args)]
pub struct AgentArgs {
    #[arg(long)]
    launcher_fd: RawFd,
}

#[derive(clap::Args)]
pub struct ControllerArgs {
    #[arg(long)]
    launcher_fd: RawFd,
    #[arg(long)]
    listener_fd: RawFd,
    #[arg(long)]
    home: PathBuf,
    #[arg(long)]
    job: String,
    #[arg(long)]
    log_bytes_max: u64,
}

pub fn agent(args: &AgentArgs) -> Result<ExitCode> {
    let launcher = inherited(args.launcher_fd)?.into();
    runtime(c"remuster-agent")?.block_on(remuster_agent::run(launcher))?;
    Ok(ExitCode::SUCCESS)
}

/// Runs until the launcher closes its side of their socket, then sends the outcome down it.
pub fn controller(args: ControllerArgs) -> Result<ExitCode> {
    let mut launcher = UnixStream::from(inherited(args.launcher_fd)?);
    let listener = inherited(args.listener_fd)?.into();
    let outcome = runtime(c"remuster-ctl")?.block_on(async {
        // A scheduler may signal every process of a job. The controller must stay to record the end.
        let _ignored = Signals::catch(Signal::ENDING.into_iter().chain([
            Signal::USR1,
            Signal::USR2,
            FILE_TOO_LARGE,
        ]))?;
        let home = Home::new(args.home);
        let _alive = home.hold(&args.job);
        let database = Database::open(&home).map_err(|error| Error::home(&home, error))?;
        let job = database.load(&args.job).map_err(|error| Error::home(&home, error))?;
        let job = job.ok_or_else(|| io::Error::other("the job is not in the store"))?;

        launcher.set_nonblocking(true)?;
        let mut watched = tokio::net::UnixStream::from_std(launcher.try_clone()?)?;
        let dismissed = async move { drop(watched.read_u8().await) };
        let controller = Controller { job, database, listener, log_bytes_max: args.log_bytes_max };
        Ok::<_, Error>(controller.run(dismissed).await?)
    })?;
    launcher.set_nonblocking(false)?;
    launcher.write_all(&serde_json::to_vec(&outcome).map_err(io::Error::other)?)?;
    Ok(ExitCode::SUCCESS)
}

/// One thread is plenty for each of remuster's processes, and keeps them small.
pub fn runtime(process_name: &CStr) -> io::Result<tokio::runtime::Runtime> {
    rustix::thread::set_name(process_name)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

fn inherited(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the launcher passed this descriptor for this process to own, and names it only once.
    let fd = unsafe { OwnedFd::from_raw_fd(fd) };
    fcntl_setfd(&fd, FdFlags::CLOEXEC)?;
    Ok(fd)
}
