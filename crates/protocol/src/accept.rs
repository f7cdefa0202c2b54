//! Accepts connections for any kind of listener.

use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

/// The pause after a failed accept, as when descriptors have run out. Clients wait in the backlog meanwhile.
const PAUSE: Duration = Duration::from_millis(50);
const WARN_EVERY: Duration = Duration::from_secs(60);
/// A new connection has this long to send a request before it can be closed in favour of another.
const TENURE_MIN: Duration = Duration::from_secs(1);

/// Listens with the longest backlog, since all nodes may connect at once. `[::]` stands for all addresses, also
/// on a machine that has no IPv6.
pub fn listen(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let listener = match std::net::TcpListener::bind(address) {
        Err(error)
            if address.ip() == Ipv6Addr::UNSPECIFIED
                && error.kind() != io::ErrorKind::AddrInUse =>
        {
            std::net::TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port()))
        }
        bound => bound,
    }?;
    Ok(rustix::net::listen(&listener, i32::MAX).map(|()| listener)?)
}

pub fn descriptor_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Says that descriptors have run out, if that is what `error` means.
pub fn exhaustion(error: &io::Error) -> Option<String> {
    match Errno::from_io_error(error)? {
        Errno::MFILE => Some(format!(
            "out of file descriptors, of which `ulimit -Hn` allows {}",
            descriptor_limit()
        )),
        Errno::NFILE => Some("out of file descriptors, as is the whole machine".into()),
        _ => None,
    }
}

/// Accepts a connection, retrying after errors, which are all transient. It warns of them. Safe to cancel.
pub async fn accept_with_retry<T, F: Future<Output = io::Result<T>>>(accept: impl Fn() -> F) -> T {
    loop {
        match accept().await {
            Ok(connection) => return connection,
            // The caller has hung up already.
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
            Err(error) => warn(&exhaustion(&error).unwrap_or_else(|| error.to_string())),
        }
        sleep(PAUSE).await;
    }
}

/// Says why callers wait, at most once a minute for all the listeners of this process.
fn warn(cause: &str) {
    static WARNED_AT: Mutex<Option<Instant>> = Mutex::new(None);
    let mut warned_at = WARNED_AT.lock().unwrap_or_else(PoisonError::into_inner);
    if warned_at.is_none_or(|at| at.elapsed() > WARN_EVERY) {
        *warned_at = Some(Instant::now());
        let line = format!("remuster: WARNING: connections wait to be accepted: {cause}\n");
        let _ = io::stderr().write_all(line.as_bytes());
    }
}

/// A listener with a limit to its open connections. Further callers wait in the kernel's backlog.
pub struct Bounded {
    listener: TcpListener,
    permits: Arc<Semaphore>,
    connections_max: u32,
    has_waiter: watch::Sender<bool>,
}

/// A connection's permit from a [`Bounded`] listener. The connection counts as open for as long as this is
/// kept.
pub struct Permit {
    _permit: Option<OwnedSemaphorePermit>,
    taken_at: Instant,
    has_waiter: watch::Receiver<bool>,
}

impl Permit {
    /// Completes once another client is waiting for a permit. An idle connection should then close.
    pub async fn wanted(&self) {
        let mut has_waiter = self.has_waiter.clone();
        while has_waiter.wait_for(|&waits| waits).await.is_ok() {
            sleep_until(self.taken_at + TENURE_MIN).await;
            if *has_waiter.borrow() {
                return;
            }
        }
        std::future::pending().await
    }
}

impl Bounded {
    /// Connections get at most 1/`share` of the process's descriptors, so that clients cannot starve its own
    /// work. It must be called in a Tokio runtime.
    pub fn new(
        listener: std::net::TcpListener,
        connections_max: u32,
        share: u32,
    ) -> io::Result<Bounded> {
        listener.set_nonblocking(true)?;
        let affordable = descriptor_limit() / u64::from(share);
        let connections_max = affordable.clamp(1, connections_max.into()) as u32;
        Ok(Bounded {
            listener: TcpListener::from_std(listener)?,
            permits: Arc::new(Semaphore::new(connections_max as usize)),
            connections_max,
            has_waiter: watch::Sender::new(false),
        })
    }

    pub async fn next(&self) -> (TcpStream, SocketAddr, Permit) {
        let (stream, peer) = accept_with_retry(|| self.listener.accept()).await;
        let _ = stream.set_nodelay(true);
        let mut permit = self.permits.clone().try_acquire_owned().ok();
        if permit.is_none() {
            self.has_waiter.send_replace(true);
            permit = self.wait_for_permit().await;
            self.has_waiter.send_replace(false);
        }
        let has_waiter = self.has_waiter.subscribe();
        (stream, peer, Permit { _permit: permit, taken_at: Instant::now(), has_waiter })
    }

    async fn wait_for_permit(&self) -> Option<OwnedSemaphorePermit> {
        loop {
            // Idle connections make way within their tenure, so a longer wait means that none is idle.
            match timeout(TENURE_MIN * 2, self.permits.clone().acquire_owned()).await {
                Ok(permit) => return permit.ok(),
                Err(_) => warn(&format!(
                    "port {} has all the {} that it may have while `ulimit -Hn` is {}",
                    self.listener.local_addr().map_or(0, |address| address.port()),
                    self.connections_max,
                    descriptor_limit()
                )),
            }
        }
    }

    /// Stops listening at once. The returned future completes when the last connection has closed.
    pub fn close(self) -> impl Future<Output = ()> {
        let Bounded { permits, connections_max, .. } = self;
        async move { drop(permits.acquire_many(connections_max).await) }
    }
}
