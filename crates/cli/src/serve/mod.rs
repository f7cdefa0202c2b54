//! `remuster server`

mod kubernetes;
mod local;
mod queue_file;
mod recover;
mod slurm;
mod watchdog;

use std::fs::File;
use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use remuster_agent::signals::{FILE_TOO_LARGE, Signals};
use remuster_controller::server::{Handle, Mode};
use remuster_core::Signal;
use remuster_store::{Database, Home};
use remuster_web::api::Api;
use remuster_web::webhook::Address;

use crate::access;
use crate::args::ServerBackend as Backend;
use crate::args::values;
use crate::display::describe;
use crate::observers::Webhook;
use crate::resource_file::ResourceFile;
use remuster_launcher::process::runtime;
use remuster_launcher::{Error, Result, say};

const PORT_DEFAULT: u16 = 7411;
/// How long to wait for the home's lock. A server that was just killed, or a command that looks for one,
/// holds it only briefly.
const CLAIM_PATIENCE: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// Where the API listens; port 0 takes a free one [default: 127.0.0.1:7411, or a free port]
    #[arg(long, value_name = "ADDR", value_parser = values::address)]
    listen: Option<SocketAddr>,
    /// What runs jobs
    #[arg(long, default_value = "local")]
    backend: Backend,
    /// The most output that `remuster logs` keeps for each pod
    #[arg(long, env = "REMUSTER_LOG_LIMIT", value_name = "SIZE", default_value = "128MiB", value_parser = values::log_size)]
    log_limit: u64,
    /// The most output that is kept for all ended jobs; the oldest goes first
    #[arg(long, env = "REMUSTER_HOME_LOG_LIMIT", value_name = "SIZE", default_value = "4GiB", value_parser = values::log_size)]
    home_log_limit: u64,
    /// A Graph Engine resource file, whose `redeploy` marker is obeyed [env: RESOURCE_CONFIG_PATH]
    #[arg(long, value_name = "FILE")]
    resource_file: Option<PathBuf>,
    #[command(flatten)]
    webhook: Webhook,
    #[command(flatten)]
    local: local::Args,
    #[command(flatten)]
    kubernetes: kubernetes::Args,
    #[command(flatten)]
    recover: recover::Args,
    #[command(flatten)]
    slurm: crate::args::slurm::Args,
}

fn log(text: &str) {
    say(&format!("{} {text}", describe::local_time(remuster_controller::wall_clock())));
}

/// What a server has on every backend.
struct Common {
    home: Home,
    recover: Option<recover::Recover>,
    front: Front,
    database: Database,
    mode: Mode,
    log_bytes_max: u64,
}

/// The server's interface to clients: its claim on the home, its API listener, its token and its webhook.
struct Front {
    home: Home,
    claim: File,
    listener: TcpListener,
    token: String,
    webhook: Option<Address>,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let home = remuster_launcher::home()?;
    if args.recover.is_on() && args.backend == Backend::Slurm {
        return Err(Error::input(
            "on Slurm, the server does not speak Recover",
            "leave that flag out",
        ));
    }
    let webhook = args.webhook.address()?;
    let common = || {
        let (claim, listener) = (claim(&home)?, listen(args.listen)?);
        let database = Database::open(&home).map_err(|error| Error::home(&home, error))?;
        remuster_launcher::sweep_lost_jobs(&home, &database);
        let mode = Mode { serves_home: true, log_bytes_max: args.home_log_limit, log };
        let (token, log_bytes_max) = (access::token_of(&home)?, args.log_limit);
        remuster_agent::descriptors::raise_limit();
        let recover = args.recover.open()?;
        let front = Front { home: home.clone(), claim, listener, token, webhook };
        Ok(Common { home: home.clone(), recover, front, database, mode, log_bytes_max })
    };
    let given = [
        (Backend::Local, "local", args.local.are_given()),
        (Backend::Kubernetes, "kubernetes", args.kubernetes.are_given()),
        (Backend::Slurm, "slurm", args.slurm.are_given()),
    ];
    if let Some((_, name, _)) = given.iter().find(|(own, _, given)| *given && *own != args.backend)
    {
        let cause = format!("a flag is given that only --backend {name} has");
        return Err(Error::input(cause, "see `remuster server --help`"));
    }
    // On Kubernetes, the Lease and the liveness probe replace a server that is frozen.
    if args.backend != Backend::Kubernetes {
        remuster_launcher::thaw::as_command();
    }
    let file = || ResourceFile::open(args.resource_file.as_deref());
    match args.backend {
        Backend::Slurm if args.resource_file.is_some() => {
            Err(Error::input("on Slurm, no resource file says which nodes are fit", "drain them"))
        }
        Backend::Slurm => slurm::main(args.slurm, &home, common),
        Backend::Local => local::main(args.local, file()?, &home, common),
        Backend::Kubernetes => kubernetes::main(args.kubernetes, file()?, common()?),
    }
}

async fn follow(file: Option<ResourceFile>, handle: Handle) {
    if let Some(file) = file {
        file.follow(handle, log).await
    }
}

impl Front {
    /// Serves the API on a thread of its own, so that requests never delay a recovery. `beside` runs there
    /// too, and `news` makes the start-up message from the URL. The home stays claimed while the returned
    /// file is open.
    fn serve(
        self,
        api: Api,
        beside: impl Future<Output = ()> + Send + 'static,
        news: impl FnOnce(&str) -> String,
    ) -> io::Result<File> {
        let Front { home, mut claim, listener, token, webhook } = self;
        let url = url(listener.local_addr()?);
        let announce = webhook.map(|address| api.announce(address, log));
        std::thread::spawn(move || {
            runtime(c"remuster-api")?.block_on(async {
                drop((tokio::spawn(beside), announce.map(tokio::spawn)));
                tokio::spawn(watchdog::watch(api.handle()));
                api.serve(listener).await
            })
        });
        // If the disk is full, only commands that are given --server can find this server.
        let _ = claim.write_all(format!("{url}\n").as_bytes());
        // In a pod the link's key is not logged, since more people can read a pod's log than its Secret.
        let link = match std::env::var_os(kubernetes::POD_VARIABLE) {
            Some(_) => {
                "`remuster dashboard --server kubernetes` prints a link to the dashboard".into()
            }
            None => format!(
                "the dashboard is at {}",
                access::link(&url, &remuster_web::api::dashboard_key(&token))
            ),
        };
        log(&format!("{}; the token is in {}\n{link}", news(&url), home.token_path().display()));
        Ok(claim)
    }
}

/// Returns a future that completes when a signal asks the server to stop.
fn stopping() -> io::Result<impl Future<Output = ()>> {
    let mut signals = Signals::catch(Signal::ENDING.into_iter().chain([FILE_TOO_LARGE]))?;
    Ok(async move {
        let signal = loop {
            match signals.next().await {
                FILE_TOO_LARGE => {}
                signal => break signal,
            }
        };
        log(&format!(
            "stopping on {signal}; jobs go on running, and the next server takes them up"
        ));
    })
}

fn claim(home: &Home) -> Result<File> {
    let started = Instant::now();
    loop {
        match home
            .create()
            .and_then(|()| home.claim_for_server())
            .map_err(|error| Error::home(home, error))?
        {
            Some(claim) => return Ok(claim),
            None if started.elapsed() < CLAIM_PATIENCE => {
                std::thread::sleep(Duration::from_millis(10))
            }
            None => {
                let place = home.server_url().map(|url| format!(", at {url}")).unwrap_or_default();
                let cause =
                    format!("a server is already running in {}{place}", home.path().display());
                return Err(Error::input(
                    cause,
                    "stop it, or set REMUSTER_HOME to another directory",
                ));
            }
        }
    }
}

fn listen(wanted: Option<SocketAddr>) -> Result<TcpListener> {
    let listener = access::bind(wanted, PORT_DEFAULT)?;
    rustix::net::listen(&listener, i32::MAX).map_err(io::Error::from)?;
    if !listener.local_addr()?.ip().is_loopback() {
        log(
            "WARNING: the API is not encrypted, and a token lets its holder run commands here; keep it to a network that you trust",
        );
    }
    Ok(listener)
}

fn url(address: SocketAddr) -> String {
    match address.ip().is_unspecified() {
        true => format!("http://127.0.0.1:{}", address.port()),
        false => format!("http://{address}"),
    }
}
