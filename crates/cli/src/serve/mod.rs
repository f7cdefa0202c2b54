//! `remuster server`

mod queue_file;
pub mod token;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use remuster_agent::signals::{FILE_TOO_LARGE, Signals};
use remuster_controller::server::http::Api;
use remuster_controller::server::{Engine, Mode, Node, StartError};
use remuster_core::Signal;
use remuster_core::resources::{GPU, Resources};
use remuster_formats::quantity;
use remuster_local::{Local, Machine, NodeLabel, Settings};
use remuster_store::{Database, Home, host_name};

use self::queue_file::QueueFile;
use crate::error::{self, Error, Result, say};
use crate::internal::{raise_descriptor_limit, runtime};
use crate::read::describe;
use crate::run::values;

const PORT_DEFAULT: u16 = 7411;
/// A server that was just killed, or a command that looks for one, holds the home only briefly.
const CLAIM_PATIENCE: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// Where the API listens; port 0 takes a free one [default: 127.0.0.1:7411, or a free port]
    #[arg(long, value_name = "ADDR", value_parser = address)]
    listen: Option<SocketAddr>,
    /// What runs pods
    #[arg(long, default_value = "local", value_parser = ["local"])]
    backend: String,
    /// Queues, read again whenever they change [default: queues.yaml in the home, if it exists]
    #[arg(long, value_name = "FILE")]
    queues: Option<PathBuf>,
    /// Present this machine as this many nodes, named n0, n1 and so on
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    local_nodes: Option<u32>,
    /// What each node offers, as in cpu=4,memory=8Gi,gpu=2 [default: its share of the machine]
    #[arg(long, value_name = "LIST", value_parser = quantity::resources)]
    node_resources: Option<Resources>,
    /// A label for some nodes or all, as in n0,n1:rack=a or zone=east; repeatable
    #[arg(long, value_name = "[NODES:]KEY=VALUE", value_parser = node_label)]
    node_label: Vec<NodeLabel>,
    /// The most output that `remuster logs` keeps for each pod
    #[arg(long, env = "REMUSTER_LOG_LIMIT", value_name = "SIZE", default_value = "128MiB", value_parser = values::log_size)]
    log_limit: u64,
    /// The most output that is kept for all ended jobs; the oldest goes first
    #[arg(long, env = "REMUSTER_HOME_LOG_LIMIT", value_name = "SIZE", default_value = "4GiB", value_parser = values::log_size)]
    home_log_limit: u64,
}

fn address(text: &str) -> std::result::Result<SocketAddr, String> {
    let found = match text.trim_start_matches(':').parse() {
        Ok(port) => Some((Ipv4Addr::LOCALHOST, port).into()),
        Err(_) => text.to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6)),
    };
    found.ok_or_else(|| "write HOST:PORT, such as 127.0.0.1:7411".into())
}

fn node_label(text: &str) -> std::result::Result<NodeLabel, String> {
    let (subject, value) = text.split_once('=').ok_or("write KEY=VALUE, or NODE,NODE:KEY=VALUE")?;
    let (nodes, key) = subject.rsplit_once(':').unwrap_or(("", subject));
    let nodes = nodes.split(',').filter(|node| !node.is_empty()).map(str::to_owned).collect();
    Ok(NodeLabel { nodes, key: key.to_owned(), value: value.to_owned() })
}

fn log(text: &str) {
    say(&format!("{} {text}", describe::local_time(remuster_controller::wall_clock())));
}

pub fn main(args: Args) -> Result<ExitCode> {
    let home = error::home()?;
    let failed = |error| Error::home(&home, error);
    let machine = Machine::detect(host_name());
    let nodes = (machine.nodes(
        args.local_nodes,
        &args.node_resources.unwrap_or_default(),
        &args.node_label,
    ))
    .map_err(|(cause, hint)| Error::input(cause, hint))?;
    let (queue_file, queues) = QueueFile::open(args.queues, &home)?;
    let mut claim = claim(&home)?;
    let listener = listen(args.listen)?;
    let url = url(listener.local_addr()?);
    let database = Database::open(&home).map_err(failed)?;
    let token = token::of_home(&home)?;
    fs::create_dir_all(home.pods()).map_err(|error| Error::home(&home, error))?;
    raise_descriptor_limit();
    let offer = offer(&nodes);
    let settings = Settings {
        nodes,
        home: home.path().into(),
        directory: home.pods(),
        log_bytes_max: args.log_limit,
        tied: false,
    };

    runtime(c"remuster-server")?.block_on(async {
        let mut signals = Signals::catch(Signal::ENDING.into_iter().chain([FILE_TOO_LARGE]))?;
        let mode = Mode { serves_home: true, log_bytes_max: args.home_log_limit, log };
        let (engine, handle) = Engine::start(mode, database, Local::new(settings)?, queues)
            .map_err(|error| unstarted(&home, error))?;
        let api = Api::new(handle.clone(), home.clone(), &token, token::owner()).map_err(failed)?;
        // Parsing and reading have a thread of their own, so that they never delay a recovery.
        std::thread::spawn(move || {
            runtime(c"remuster-api")?.block_on(async {
                tokio::spawn(queue_file.watch(handle));
                api.serve(listener).await
            })
        });
        // With a full disk, only the commands that are given --server can find it.
        let _ = claim.write_all(format!("{url}\n").as_bytes());
        log(&format!(
            "listening on {url}, with {offer}; the token is in {}",
            home.token_path().display()
        ));
        let mut ended_by = Signal::TERM;
        let stop = async {
            while let signal = signals.next().await
                && {
                    ended_by = signal;
                    signal == FILE_TOO_LARGE
                }
            {}
        };
        engine.run(stop).await;
        log(&format!(
            "stopping on {ended_by}; jobs go on running, and the next server takes them up"
        ));
        Ok(ExitCode::SUCCESS)
    })
}

pub fn unstarted(home: &Home, error: StartError) -> Error {
    match error {
        StartError::Store(error) => Error::home(home, error),
        StartError::UnknownNode { job, node } => Error::input(
            format!("{job} is still running on the node {node}, which this server would not have"),
            "start the server with its earlier --local-nodes, and change that when no job runs",
        ),
    }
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
    let address = wanted.unwrap_or((Ipv4Addr::LOCALHOST, PORT_DEFAULT).into());
    let bound = match TcpListener::bind(address) {
        Err(error) if wanted.is_none() && error.kind() == ErrorKind::AddrInUse => {
            TcpListener::bind((address.ip(), 0))
        }
        bound => bound,
    };
    let listener = bound.map_err(|error| {
        Error::input(format!("cannot listen on {address}: {error}"), "choose another --listen")
    })?;
    rustix::net::listen(&listener, i32::MAX).map_err(io::Error::from)?;
    if !address.ip().is_loopback() {
        log(
            "WARNING: the API is not encrypted, and a token lets its bearer run commands here; keep it to a network that you trust",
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

fn offer(nodes: &[Node]) -> String {
    let mut each = nodes[0].capacity.clone();
    each.0.extend(
        (!nodes[0].devices.is_empty()).then(|| (GPU.into(), nodes[0].devices.len() as u64)),
    );
    format!("{} of {each}", describe::counted(nodes.len() as u64, "node"))
}
