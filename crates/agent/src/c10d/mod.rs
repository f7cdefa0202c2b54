//! A server for PyTorch's `TCPStore`, where ranks find each other.
//!
//! Each attempt gets an empty one, or ranks would dial the addresses of their dead predecessors.
//! It listens before any rank starts, because a client that is refused backs off for half a second.

mod session;
mod table;

#[cfg(test)]
mod tests;

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::Arc;

use remuster_protocol::accept::accept_with_retry;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

pub(crate) use self::session::has_key;
use self::table::Table;

/// All ranks connect at once. The kernel lowers this to its own limit.
const BACKLOG: i32 = 65_535;

/// The host name that stands for all interfaces.
pub const EVERYWHERE: &str = "*";

/// One port, bound on loopback and on the address that the user gave the ranks.
pub struct Port {
    number: u16,
    listeners: Vec<TcpListener>,
}

impl Port {
    /// Binds port `number`, or a free port if that is 0.
    pub fn bind(host: &str, number: u16) -> io::Result<Port> {
        let mut addresses: Vec<IpAddr> =
            vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        if host == EVERYWHERE {
            addresses = vec![Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        } else if host != "localhost" {
            let named =
                (host.trim_matches(['[', ']']), 0).to_socket_addrs()?.map(|address| address.ip());
            let named: Vec<IpAddr> = named.filter(|ip| !ip.is_unspecified()).collect();
            if !named.is_empty() && named.iter().all(|&ip| listen((ip, 0).into()).is_err()) {
                return Err(ErrorKind::AddrNotAvailable.into());
            }
            addresses.extend(named);
            addresses.sort();
            addresses.dedup();
        }
        // A port that is free on the first address may be taken on another.
        let retries = if number == 0 { 16 } else { 0 };
        (0..retries).fold(Port::bind_all(&addresses, number), |port, _| {
            port.or_else(|_| Port::bind_all(&addresses, number))
        })
    }

    fn bind_all(addresses: &[IpAddr], number: u16) -> io::Result<Port> {
        let first = listen((addresses[0], number).into())?;
        let mut port = Port { number: first.local_addr()?.port(), listeners: vec![first] };
        for &address in &addresses[1..] {
            match listen((address, port.number).into()) {
                Ok(listener) => port.listeners.push(listener),
                Err(error) if error.kind() == ErrorKind::AddrInUse => return Err(error),
                // Many containers have no IPv6.
                Err(_) => {}
            }
        }
        Ok(port)
    }

    pub fn number(&self) -> u16 {
        self.number
    }

    /// The listeners, for a server of another protocol.
    pub(crate) fn listeners(&self) -> io::Result<Vec<TcpListener>> {
        self.listeners.iter().map(TcpListener::try_clone).collect()
    }

    /// Empties the backlog of a port that is never served.
    pub(crate) fn turn_away(&self) {
        self.listeners.iter().for_each(|listener| while listener.accept().is_ok() {});
    }

    /// Stops listening, so that a rank can bind the port.
    pub(crate) fn vacate(&mut self) {
        self.listeners.clear();
    }

    /// Serves an empty store until the result is dropped.
    pub(crate) fn serve(&self) -> io::Result<Server> {
        let table = Arc::new(Table::default());
        let mut tasks = JoinSet::new();
        for listener in &self.listeners {
            tasks.spawn(accept(
                tokio::net::TcpListener::from_std(listener.try_clone()?)?,
                table.clone(),
            ));
        }
        Ok(Server { _tasks: tasks, table })
    }
}

pub(crate) struct Server {
    _tasks: JoinSet<()>,
    pub table: Arc<Table>,
}

/// Bounds the connections of all of a process's stores, which must leave it descriptors to work
/// with. Further clients wait in the kernel's backlog.
static CONNECTIONS: Semaphore = Semaphore::const_new(0);

pub(crate) fn allow_connections(count: u64) {
    CONNECTIONS.add_permits(count.min(u32::MAX.into()) as usize);
}

pub(crate) fn is_full() -> bool {
    CONNECTIONS.available_permits() == 0
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = rustix::net::socket_with(
        family,
        SocketType::STREAM,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, true)?;
    }
    rustix::net::bind(&socket, &address)?;
    rustix::net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}

async fn accept(listener: tokio::net::TcpListener, table: Arc<Table>) {
    let mut sessions = JoinSet::new();
    loop {
        let (stream, _) = accept_with_retry(|| listener.accept()).await;
        let (permit, table) = (CONNECTIONS.acquire().await, table.clone());
        let _ = stream.set_nodelay(true);
        while sessions.try_join_next().is_some() {}
        sessions.spawn(async move {
            let _permit = permit;
            session::serve(stream, table).await
        });
    }
}
