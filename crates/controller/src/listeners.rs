//! Accepts connections, and admits only the job's own user and callers that know the secret.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};

use remuster_protocol::accept::{accept_with_retry, descriptor_limit};
use remuster_protocol::secret::{Tls, is_mismatch};
use remuster_protocol::transport::{HANDSHAKE_TIMEOUT, Io, LISTENER_SUFFIX, is_own_user};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::AbortHandle;
use tokio_rustls::LazyConfigAcceptor;
use tonic::transport::server::Connected;

use crate::service::Event;

const CONNECTIONS_MAX: usize = 20_000;
/// Beyond this many unfinished handshakes the oldest is dropped, so that idle connections cannot keep real
/// nodes out.
const HANDSHAKES_MAX: usize = 512;

#[derive(Default)]
pub struct Listeners {
    pub local: Vec<std::os::unix::net::UnixListener>,
    pub remote: Option<(std::net::TcpListener, Tls)>,
    /// A port shared with other jobs, and the name of this listener on it.
    pub shared_port: Option<(SharedPort, String, Tls)>,
}

/// A port that many listeners share, each with its own secret. A caller picks one by its TLS server name.
#[derive(Clone, Default)]
pub struct SharedPort(Arc<Mutex<HashMap<String, Listener>>>);

#[derive(Clone)]
struct Listener {
    tls: Tls,
    acceptor: Acceptor,
    events: mpsc::Sender<Event>,
}

impl SharedPort {
    /// Starts to accept connections. This must be called in a Tokio runtime.
    pub fn open(listener: std::net::TcpListener) -> io::Result<SharedPort> {
        listener.set_nonblocking(true)?;
        let shared_port = SharedPort::default();
        let own = shared_port.clone();
        let find = move |name: Option<&str>| {
            own.listeners().get(name?.strip_suffix(LISTENER_SUFFIX)?).cloned()
        };
        tokio::spawn(accept_remote(TcpListener::from_std(listener)?, find));
        Ok(shared_port)
    }

    /// Opens a listener that serves nothing, and waits until a caller has authenticated on it.
    pub async fn await_caller(&self, listener: &str, tls: Tls) -> io::Result<()> {
        let (events, _open) = mpsc::channel(1);
        let listeners = Listeners {
            shared_port: Some((self.clone(), listener.to_owned(), tls)),
            ..Listeners::default()
        };
        listeners.open(&events)?.recv().await.transpose().map(drop)
    }

    fn listeners(&self) -> MutexGuard<'_, HashMap<String, Listener>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Caller {
    OwnUser,
    SecretHolder,
}

pub struct Connection {
    io: Box<dyn Io>,
    caller: Caller,
    _permit: OwnedSemaphorePermit,
}

#[derive(Clone)]
struct Acceptor {
    admitted: mpsc::Sender<io::Result<Connection>>,
    permits: Arc<Semaphore>,
}

impl Acceptor {
    async fn admit(&self, io: impl Io, caller: Caller) {
        if let Ok(permit) = self.permits.clone().try_acquire_owned() {
            let _ = self
                .admitted
                .send(Ok(Connection { io: Box::new(io), caller, _permit: permit }))
                .await;
        }
    }
}

impl Listeners {
    pub(crate) fn open(
        self,
        events: &mpsc::Sender<Event>,
    ) -> io::Result<mpsc::Receiver<io::Result<Connection>>> {
        let (admitted, connections) = mpsc::channel(64);
        let acceptor = Acceptor { admitted, permits: Arc::new(Semaphore::new(CONNECTIONS_MAX)) };
        for listener in self.local {
            listener.set_nonblocking(true)?;
            let accepting = accept_local(UnixListener::from_std(listener)?, acceptor.clone());
            tokio::spawn(until_closed(events.clone(), accepting));
        }
        if let Some((socket, tls)) = self.remote {
            socket.set_nonblocking(true)?;
            let listener = Listener { tls, acceptor: acceptor.clone(), events: events.clone() };
            let accepting =
                accept_remote(TcpListener::from_std(socket)?, move |_| Some(listener.clone()));
            tokio::spawn(until_closed(events.clone(), accepting));
        }
        if let Some((shared_port, name, tls)) = self.shared_port {
            let events = events.clone();
            shared_port
                .listeners()
                .insert(name.clone(), Listener { tls, acceptor, events: events.clone() });
            tokio::spawn(async move {
                events.closed().await;
                let mut listeners = shared_port.listeners();
                if listeners.get(&name).is_some_and(|listener| listener.events.is_closed()) {
                    listeners.remove(&name);
                }
            });
        }
        Ok(connections)
    }
}

async fn until_closed(events: mpsc::Sender<Event>, work: impl Future<Output = ()>) {
    tokio::select! {
        () = events.closed() => {}
        () = work => {}
    }
}

async fn accept_local(listener: UnixListener, acceptor: Acceptor) {
    loop {
        let (stream, _) = accept_with_retry(|| listener.accept()).await;
        if is_own_user(&stream) {
            acceptor.admit(stream, Caller::OwnUser).await;
        }
    }
}

async fn accept_remote(
    listener: TcpListener,
    find: impl Fn(Option<&str>) -> Option<Listener> + Clone + Send + 'static,
) {
    let mut handshakes: VecDeque<AbortHandle> = VecDeque::new();
    // Unauthenticated connections get at most half of the file descriptors.
    let handshakes_max = (descriptor_limit() / 2).min(HANDSHAKES_MAX as u64) as usize;
    loop {
        let (stream, peer) = accept_with_retry(|| listener.accept()).await;
        handshakes.retain(|handshake| !handshake.is_finished());
        handshakes
            .drain(..(handshakes.len() + 1).saturating_sub(handshakes_max))
            .for_each(|oldest| oldest.abort());
        let _ = stream.set_nodelay(true);
        let find = find.clone();
        let shake_hands = async move {
            let greeted = LazyConfigAcceptor::new(<_>::default(), stream).await.ok()?;
            let Listener { tls, acceptor, events } = find(greeted.client_hello().server_name())?;
            match greeted.into_stream(tls.acceptor.config().clone()).await {
                Ok(stream) => acceptor.admit(stream, Caller::SecretHolder).await,
                Err(error) if is_mismatch(&error) => {
                    drop(events.try_send(Event::Refused(peer.ip().to_canonical())))
                }
                Err(_) => {}
            }
            Some(())
        };
        let task = tokio::spawn(tokio::time::timeout(HANDSHAKE_TIMEOUT, shake_hands));
        handshakes.push_back(task.abort_handle());
    }
}

impl Connected for Connection {
    type ConnectInfo = Caller;

    fn connect_info(&self) -> Caller {
        self.caller
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
