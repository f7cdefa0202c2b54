//! Where a job's nodes find each other, and which of them hosts the controller.

use std::env;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;

use remuster_agent::c10d::{EVERYWHERE, Port};
use remuster_agent::config::{Controller, Remote, Store};
use remuster_core::model::address;
use remuster_core::model::id::Uid;
use remuster_core::model::spec::Nodes;
use remuster_protocol::secret::SECRET_CHARS_MIN;
use remuster_protocol::transport::{job_socket, listen_locally};
use remuster_store::{Home, host_name};

use crate::error::{Error, Result};
use crate::succession;
use remuster_core::model::launch::{LaunchSpec, RendezvousKind};

pub const SECRET_VARIABLE: &str = "REMUSTER_SECRET";
const STATIC_PORT_DEFAULT: u16 = 29500;
const DYNAMIC_PORT_DEFAULT: u16 = 29400;
/// Each local agent is a process with a fork server of its own, so their number is bounded.
const LOCAL_AGENTS_MAX: u32 = 256;

pub struct Endpoints {
    pub controller: Controller,
    pub store: Store,
    /// Present on the node that hosts the controller.
    pub listeners: Option<Listeners>,
    /// Where other machines reach the controller, if one of them may take it over.
    pub remote: Option<Remote>,
    /// The file that names the job at that address, unless the job is known otherwise.
    pub pointer: Option<PathBuf>,
}

/// The controller's listeners. The launcher holds them, so that agents can connect while a controller is
/// being replaced.
pub struct Listeners {
    pub local: Vec<UnixListener>,
    /// The TCP listener, and the secret that agents must know.
    pub remote: Option<(TcpListener, String)>,
}

/// Whether the spec names an endpoint at which a second launcher could find this one.
fn may_have_spares(spec: &LaunchSpec) -> bool {
    let is_dynamic = spec.rendezvous.kind == RendezvousKind::Dynamic;
    is_dynamic && spec.rendezvous.endpoint.is_some() && named(spec).is_ok_and(|(_, port)| port != 0)
}

/// Binds an abstract socket as a lock, which only a job's first launcher on this machine gets.
fn first_launcher_lock(spec: &LaunchSpec, port: u16) -> Option<UnixListener> {
    let mut hasher = DefaultHasher::new();
    spec.rendezvous.id.hash(&mut hasher);
    listen_locally(&format!("remuster/port/{port}/{:016x}", hasher.finish())).ok()
}

pub fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

fn own_address(host: &str, port: u16) -> Option<SocketAddr> {
    let is_own = |address: &SocketAddr| TcpListener::bind((address.ip(), 0)).is_ok();
    (host, port).to_socket_addrs().into_iter().flatten().find(is_own)
}

pub fn nodes(spec: &LaunchSpec) -> Result<Nodes> {
    let range = spec.nodes.range.map(|range| (range.min, range.max));
    let nodes = match (spec.nodes.local, spec.nodes.spares, range) {
        // The server knows how many nodes there are.
        _ if spec.pod.is_some() => Nodes::new(1, u32::MAX, None),
        (None, _, Some((_, 2..))) if spec.has_tasks() => {
            let hint = "add --backend slurm, or rehearse on this machine with --local-nodes";
            return Err(Error::input("here the tasks have only one node", hint));
        }
        (None, 1.., _) => {
            let hint = "on real machines, start the command on more nodes than --nnodes asks for";
            return Err(Error::input("--spares needs --local-nodes or Slurm", hint));
        }
        (None, 0, None | Some((1, 1))) => Nodes::new(1, 1, (!may_have_spares(spec)).then_some(1)),
        (None, 0, Some((min, max))) => Nodes::new(min, max, None),
        (Some(count), spares, range) => {
            let ((min, max), agents) =
                (range.unwrap_or((count, count)), count.saturating_add(spares));
            if agents > LOCAL_AGENTS_MAX || agents < min {
                let cause = format!("--local-nodes and --spares make {agents} nodes");
                return Err(Error::input(
                    cause,
                    format!("this job can have from {min} to {LOCAL_AGENTS_MAX}"),
                ));
            }
            Nodes::new(min, max, Some(agents))
        }
    };
    Ok(tuned(spec, nodes))
}

/// Applies the spec's timeouts to `nodes`. A batch needs only one node to start.
pub fn tuned(spec: &LaunchSpec, nodes: Nodes) -> Nodes {
    Nodes {
        min: if spec.has_tasks() { 1 } else { nodes.min },
        lease: spec.nodes.lease.unwrap_or(nodes.lease),
        join_timeout: spec.nodes.join_timeout.unwrap_or(nodes.join_timeout),
        last_call: spec.nodes.last_call.unwrap_or(nodes.last_call),
        ..nodes
    }
}

impl Listeners {
    /// Listens on a free port, for a job whose nodes will be told that port.
    pub fn on_any_port(
        uid: &Uid,
        secret: String,
        is_loopback: bool,
    ) -> io::Result<(Listeners, u16)> {
        let listener = listen(is_loopback.then(|| (Ipv4Addr::LOCALHOST, 0).into()), 0)?;
        // The local socket is optional: only `inject` needs it, and a frozen controller of an earlier
        // allocation may still hold it.
        let local = listen_locally(&job_socket(uid)).into_iter().collect();
        let port = listener.local_addr()?.port();
        Ok((Listeners { local, remote: Some((listener, secret)) }, port))
    }
}

impl Endpoints {
    /// The endpoints for a controller that another launcher runs, possibly on this machine.
    pub fn at(remote: Remote, address: Option<&str>) -> Result<Endpoints> {
        let controller = Controller { socket: None, remote: Some(remote) };
        Ok(Endpoints::fixed(controller, store(address.unwrap_or(EVERYWHERE), None)?, None))
    }

    /// The endpoints for a controller that never moves.
    fn fixed(controller: Controller, store: Store, listeners: Option<Listeners>) -> Endpoints {
        Endpoints { controller, store, listeners, remote: None, pointer: None }
    }

    pub fn arrange(
        spec: &LaunchSpec,
        nodes: &mut Nodes,
        home: &Home,
        uid: &Uid,
    ) -> Result<Endpoints> {
        let own_socket = || listen_locally(&job_socket(uid));
        let own = Controller { socket: Some(job_socket(uid)), remote: None };
        if let Some((host, Some(port))) =
            spec.pod.as_ref().and_then(|pod| pod.server.as_deref()).and_then(address::split)
        {
            let (host, secret, listener) = (host.to_owned(), secret(home)?, Some(uid.to_string()));
            return Endpoints::at(Remote { host, port, secret, listener }, None);
        } else if spec.pod.is_some() {
            return Ok(Endpoints::fixed(own, store("localhost", None)?, None));
        }
        if nodes.local.is_some() {
            let listeners = Some(Listeners { local: vec![own_socket()?], remote: None });
            return Ok(Endpoints::fixed(own, local_store(spec, nodes)?, listeners));
        }

        let (host, port) = endpoint(spec)?;
        let loopback = is_loopback(&host);
        let store = store(
            spec.rendezvous.local_addr.as_deref().unwrap_or(if loopback {
                "localhost"
            } else {
                EVERYWHERE
            }),
            None,
        )?;
        let secret = secret(home)?;
        // On one machine the user's own processes need no secret, unless the user has set one.
        let socket = (loopback && env::var_os(SECRET_VARIABLE).is_none())
            .then(|| format!("remuster/port/{port}"));
        // A second launcher of a one-node job becomes a spare. As in torchrun, though, such jobs can share a
        // port of this machine if their ids differ: the later job then runs without it.
        let lone = nodes.max == 1 && own_address(&host, port).is_some();
        let first_launcher_lock = lone.then(|| first_launcher_lock(spec, port)).flatten();
        let claimed = if lone && first_launcher_lock.is_none() {
            None
        } else {
            claim(spec, &host, port, loopback)?
        };
        if claimed.is_none() && first_launcher_lock.is_some() {
            nodes.local = Some(1);
            return Endpoints::arrange(spec, nodes, home, uid);
        }
        let id = spec.rendezvous.id.as_deref().unwrap_or_default();
        let pointer = home.rendezvous(&address::join(&host, port), id);
        let remote = Remote { host, port, secret: secret.clone(), listener: None };
        let claimed =
            claimed.filter(|_| !succession::goes_on_elsewhere(home, &pointer, nodes.lease));
        let (controller, listeners) = match claimed {
            Some(listener) => {
                let local = [
                    Some(own_socket()),
                    socket.as_deref().map(listen_locally),
                    first_launcher_lock.map(Ok),
                ];
                let local = local.into_iter().flatten().collect::<io::Result<_>>()?;
                (own, Some(Listeners { local, remote: Some((listener, secret)) }))
            }
            None => (Controller { socket, remote: Some(remote.clone()) }, None),
        };
        Ok(Endpoints { controller, store, listeners, remote: Some(remote), pointer: Some(pointer) })
    }
}

/// The address that the user has named, by torchrun's rules.
fn named(spec: &LaunchSpec) -> Result<(String, u16)> {
    let default = if spec.rendezvous.kind == RendezvousKind::Static {
        STATIC_PORT_DEFAULT
    } else {
        DYNAMIC_PORT_DEFAULT
    };
    let Some(endpoint) = &spec.rendezvous.endpoint else {
        let host =
            spec.rendezvous.master_addr.as_deref().unwrap_or("127.0.0.1").trim_matches(['[', ']']);
        return Ok((host.to_owned(), spec.rendezvous.master_port.unwrap_or(default)));
    };
    let bad = || Error::input(format!("--rdzv-endpoint is `{endpoint}`"), "write HOST:PORT");
    let (host, port) = address::split(endpoint).ok_or_else(bad)?;
    Ok((host.to_owned(), port.unwrap_or(default)))
}

fn endpoint(spec: &LaunchSpec) -> Result<(String, u16)> {
    let hint = "give every node the same --rdzv-endpoint HOST:PORT, or rehearse on one machine with --local-nodes";
    match named(spec)? {
        _ if spec.rendezvous.kind == RendezvousKind::Standalone => {
            Err(Error::input("--standalone is for one node, but --nnodes asks for more", hint))
        }
        (_, 0) => Err(Error::input("several nodes cannot meet on port 0", hint)),
        endpoint => Ok(endpoint),
    }
}

/// Listens on the endpoint, if this node is to host the controller.
fn claim(spec: &LaunchSpec, host: &str, port: u16, loopback: bool) -> Result<Option<TcpListener>> {
    let static_rank = spec.nodes.rank.filter(|_| spec.rendezvous.kind == RendezvousKind::Static);
    let told = spec.rendezvous.is_host.or(static_rank.map(|rank| rank == 0));
    let own = || own_address(host, port);
    if told == Some(false) || (told.is_none() && host != host_name() && own().is_none()) {
        return Ok(None);
    }
    // Only a literal or loopback address is bound exactly, since a name may resolve differently on other
    // nodes.
    let exact = if host == "localhost" {
        Some((Ipv4Addr::LOCALHOST, port).into())
    } else {
        (loopback || host.parse::<IpAddr>().is_ok()).then(own).flatten()
    };
    match listen(exact, port) {
        Ok(listener) => Ok(Some(listener)),
        // Another launcher on this machine was first.
        Err(error) if error.kind() == ErrorKind::AddrInUse && told.is_none() => Ok(None),
        Err(error) => Err(cannot_listen(host, port, &error)),
    }
}

/// Listens on the `exact` address if there is one, and otherwise on all addresses.
pub fn listen(exact: Option<SocketAddr>, port: u16) -> io::Result<TcpListener> {
    remuster_protocol::accept::listen(exact.unwrap_or((Ipv6Addr::UNSPECIFIED, port).into()))
}

fn secret(home: &Home) -> Result<String> {
    let (source, text) = match env::var(SECRET_VARIABLE) {
        Ok(text) => (SECRET_VARIABLE.to_owned(), text),
        Err(_) => {
            let text = home
                .create()
                .and_then(|()| home.secret(&home.secret_path(), &crate::fresh_secret()))
                .map_err(|error| Error::home(home, error))?;
            (home.secret_path().display().to_string(), remuster_formats::secret(&text))
        }
    };
    let secret = text.trim();
    if secret.chars().count() < SECRET_CHARS_MIN {
        let cause = format!("the secret in {source} is shorter than {SECRET_CHARS_MIN} characters");
        return Err(Error::input(cause, "make one with `openssl rand -hex 32`"));
    }
    Ok(secret.to_owned())
}

pub fn secret_refused(home: &Home) -> Error {
    let cause = match env::var_os(SECRET_VARIABLE) {
        Some(_) => format!("the controller has another secret than this node's {SECRET_VARIABLE}"),
        None => format!(
            "this node lacks the controller's secret: {SECRET_VARIABLE} is not set, and {} differs",
            home.secret_path().display()
        ),
    };
    let hint = format!(
        "do one of these, then start the command again on every node:\n  \
         - run `openssl rand -hex 32` once, and `export {SECRET_VARIABLE}=<its output>` on every node\n  \
         - set REMUSTER_HOME to a directory that all nodes share"
    );
    Error::input(cause, hint)
}

fn local_store(spec: &LaunchSpec, nodes: &Nodes) -> Result<Store> {
    if !spec.rendezvous.has_fixed_address() || nodes.several() {
        return store(spec.rendezvous.local_addr.as_deref().unwrap_or("localhost"), None);
    }
    if let Some(rank @ 1..) = spec.nodes.rank {
        return Err(Error::input(
            format!("--node-rank is {rank}, but the job has one node"),
            "count nodes from 0, or add --nnodes",
        ));
    }
    let (host, port) = named(spec)?;
    store(&host, Some(port).filter(|&port| port != 0))
}

fn store(host: &str, port: Option<u16>) -> Result<Store> {
    Port::bind(host, port.unwrap_or(0))
        .map_err(|error| cannot_listen(host, port.unwrap_or(0), &error))?;
    let served = env::var("TORCH_DISABLE_SHARE_RDZV_TCP_STORE").as_deref() != Ok("1");
    Ok(Store { host: host.to_owned(), port, served })
}

fn cannot_listen(host: &str, port: u16, error: &io::Error) -> Error {
    match error.kind() {
        ErrorKind::AddrInUse => Error::input(
            format!("port {port} is already in use"),
            "choose another; on one node, leave it out and remuster takes a free one",
        ),
        ErrorKind::PermissionDenied => Error::input(
            format!("cannot listen on port {port}: {error}"),
            "choose a port above 1023",
        ),
        _ => Error::input(
            format!("cannot listen on {host}: {error}"),
            "name an address of this machine, or leave it out",
        ),
    }
}
