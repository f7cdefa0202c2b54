//! The two processes of a service's router. The supervisor holds the port, and restarts the worker that
//! routes if it dies or freezes. So clients wait a moment, and none is refused.

use std::io;
use std::net::{TcpListener, ToSocketAddrs};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use remuster_agent::signals::{CHILD, FILE_TOO_LARGE, Signals};
use remuster_agent::{descriptors, process};
use remuster_controller::wall_clock;
use remuster_core::Signal;
use remuster_core::model::id::PodSerial;
use remuster_core::model::id::Uid;
use remuster_core::model::node::End;
use remuster_core::model::service::{Death, Service};
use remuster_router::Config;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::time::{Instant, sleep, sleep_until};

use crate::error::{Error, Result, say};
use crate::process::{inherited, runtime};

/// The worker is frozen if it misses this many heartbeats, which together last the service's lease.
const BEATS_PER_LEASE: u32 = 5;
/// Keeps a worker that cannot start from taking a whole core.
const LIFE_MIN: Duration = Duration::from_millis(100);
/// How long to wait for a router that is being replaced to release the port.
const BIND_PATIENCE: Duration = Duration::from_millis(300);
/// Kubernetes sends connections to a pod that it has told to stop until each node's kube-proxy has caught up.
const LINGER: Duration = Duration::from_secs(5);
const SECRET_VARIABLE: &str = "REMUSTER_SECRET";

/// Holds the service's port for pod `serial` of the job with the UID `job`, until it is told to stop.
pub fn supervise(
    (job, serial): (Uid, PodSerial),
    service: Service,
    routes_file: PathBuf,
    controller: Option<&str>,
) -> Result<ExitCode> {
    let remote = controller.and_then(remuster_core::model::address::split).map(|(host, port)| {
        let credential = std::env::var(SECRET_VARIABLE).unwrap_or_default();
        (host.to_owned(), port.unwrap_or_default(), credential)
    });
    let mut config = Config { service, job, serial, remote, routes_file, last_death: None };
    descriptors::raise_limit();
    runtime(c"remuster-keeper")?.block_on(async {
        let mut signals = Signals::catch(Signal::ENDING.into_iter().chain([CHILD]))?;
        let mut listener = Some(listen(&config.service).await?);
        while listener.is_some() {
            let began = Instant::now();
            let (end, frozen, down) = run_worker(&config, &mut listener, &mut signals).await?;
            if listener.is_some() {
                say(&format!("remuster: the router has ended with code {}", end.code()));
                config.last_death = Some(Death { at: wall_clock(), end, frozen, down });
                sleep_until(began + LIFE_MIN).await;
            }
        }
        Ok(ExitCode::SUCCESS)
    })
}

async fn listen(service: &Service) -> Result<TcpListener> {
    let refuse = |error: io::Error| {
        let hint = match error.kind() {
            io::ErrorKind::AddrInUse => "stop what listens there, or change `spec.listen`",
            _ => "in `spec.listen`, give an address of this machine and a port above 1023",
        };
        Error::input(format!("cannot listen on {}: {error}", service.listen()), hint)
    };
    let mut addresses: Vec<_> =
        (&*service.host, service.port).to_socket_addrs().map_err(refuse)?.collect();
    addresses.sort_by_key(|address| address.is_ipv6());
    let until = Instant::now() + BIND_PATIENCE;
    loop {
        match TcpListener::bind(&addresses[..addresses.len().min(1)]) {
            Ok(listener) => {
                rustix::net::listen(&listener, i32::MAX).map_err(io::Error::from)?;
                return Ok(listener);
            }
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && Instant::now() < until => {
                sleep(BIND_PATIENCE / 10).await
            }
            Err(error) => return Err(refuse(error)),
        }
    }
}

/// Runs one worker. Returns how it ended, whether it had frozen, and for how long. The listener is closed if
/// the pod is to stop.
async fn run_worker(
    config: &Config,
    listener: &mut Option<TcpListener>,
    signals: &mut Signals,
) -> io::Result<(End, bool, Duration)> {
    let port = listener.as_ref().ok_or(io::ErrorKind::NotConnected)?.as_fd();
    let (own, other) = UnixStream::pair()?;
    let line = serde_json::to_string(&(config, port.as_raw_fd()))? + "\n";
    let mut command = Command::new("/proc/self/exe");
    command.arg0("remuster").args(["routing", "--launcher-fd", &other.as_raw_fd().to_string()]);
    let pid = process::spawn(&mut command, &[other.as_fd(), port], true)?;
    drop(other);
    own.set_nonblocking(true)?;
    let mut worker = tokio::net::UnixStream::from_std(own)?;
    // If the worker has died already, the loop below reaps it.
    let _ = worker.write_all(line.as_bytes()).await;
    let (beat, mut missed) = (config.service.lease / BEATS_PER_LEASE, 0);
    loop {
        tokio::select! {
            Ok(_) = worker.read_u8() => missed = 0,
            signal = signals.next() => if signal != CHILD && listener.take().is_some() {
                process::signal(pid, Signal::TERM);
            },
            () = sleep(beat) => missed += 1,
        }
        if missed > BEATS_PER_LEASE {
            process::signal(pid, Signal::KILL);
        }
        if let Some((_, end)) = std::iter::from_fn(process::reap).find(|(own, _)| *own == pid) {
            let frozen = missed > BEATS_PER_LEASE;
            return Ok((end, frozen, if frozen { beat * missed } else { Duration::ZERO }));
        }
    }
}

pub fn route(supervisor_fd: RawFd) -> Result<ExitCode> {
    let supervisor = UnixStream::from(inherited(supervisor_fd)?);
    supervisor.set_nonblocking(true)?;
    descriptors::raise_limit();
    let runtime = runtime(c"remuster-router")?;
    runtime.block_on(async {
        let mut signals = Signals::catch(Signal::ENDING.into_iter().chain([FILE_TOO_LARGE]))?;
        let (mut supervisor, mut line) =
            (BufReader::new(tokio::net::UnixStream::from_std(supervisor)?), String::new());
        supervisor.read_line(&mut line).await?;
        let (mut config, port): (Config, RawFd) = serde_json::from_str(&line)?;
        config.last_death.iter_mut().for_each(|death| death.down += wall_clock() - death.at);
        let (beat, lingers) = (config.service.lease / BEATS_PER_LEASE, config.remote.is_some());
        tokio::spawn(async move {
            while supervisor.write_u8(0).await.is_ok() {
                sleep(beat / 2).await;
            }
        });
        let stop = async {
            while signals.next().await == FILE_TOO_LARGE {}
            if lingers { LINGER } else { Duration::ZERO }
        };
        remuster_router::run(config, inherited(port)?.into(), stop).await
    })?;
    // Don't wait for blocking tasks, since a DNS lookup may still be hanging.
    runtime.shutdown_background();
    Ok(ExitCode::SUCCESS)
}
