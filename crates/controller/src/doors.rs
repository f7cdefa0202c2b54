//! Accepts connections, and lets in only the job's own user and those who know the secret.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};

use remuster_protocol::accept::{descriptor_limit, patiently};
use remuster_protocol::secret::{Tls, is_mismatch};
use remuster_protocol::transport::{DOOR_SUFFIX, HANDSHAKE_TIMEOUT, Io, is_own_user};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::AbortHandle;
use tokio_rustls::LazyConfigAcceptor;
use tonic::transport::server::Connected;

use crate::service::Event;

const CONNECTIONS_MAX: usize = 20_000;
/// Beyond this many unproven connections the oldest is dropped, so that holding connections open
/// cannot keep real nodes out.
const HANDSHAKES_MAX: usize = 512;

#[derive(Default)]
pub struct Doors {
    pub local: Vec<std::os::unix::net::UnixListener>,
    pub remote: Option<(std::net::TcpListener, Tls)>,
    /// With the name of this door.
    pub gate: Option<(Gate, String, Tls)>,
}

/// A port that many doors share, each with its own secret. A caller names one in its TLS greeting.
#[derive(Clone, Default)]
pub struct Gate(Arc<Mutex<HashMap<String, Door>>>);

#[derive(Clone)]
struct Door {
    tls: Tls,
    porter: Porter,
    events: mpsc::Sender<Event>,
}

impl Gate {
    /// It must be called in a runtime.
    pub fn open(listener: std::net::TcpListener) -> io::Result<Gate> {
        listener.set_nonblocking(true)?;
        let gate = Gate::default();
        let own = gate.clone();
        let find =
            move |name: Option<&str>| own.doors().get(name?.strip_suffix(DOOR_SUFFIX)?).cloned();
        tokio::spawn(accept_remote(TcpListener::from_std(listener)?, find));
        Ok(gate)
    }

    /// Waits until somebody has come in by a door that leads nowhere.
    pub async fn await_caller(&self, door: &str, tls: Tls) -> io::Result<()> {
        let (events, _open) = mpsc::channel(1);
        let doors = Doors { gate: Some((self.clone(), door.to_owned(), tls)), ..Doors::default() };
        doors.open(&events)?.recv().await.transpose().map(drop)
    }

    fn doors(&self) -> MutexGuard<'_, HashMap<String, Door>> {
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
struct Porter {
    admitted: mpsc::Sender<io::Result<Connection>>,
    room: Arc<Semaphore>,
}

impl Porter {
    async fn admit(&self, io: impl Io, caller: Caller) {
        if let Ok(permit) = self.room.clone().try_acquire_owned() {
            let _ = self
                .admitted
                .send(Ok(Connection { io: Box::new(io), caller, _permit: permit }))
                .await;
        }
    }
}

impl Doors {
    pub(crate) fn open(
        self,
        events: &mpsc::Sender<Event>,
    ) -> io::Result<mpsc::Receiver<io::Result<Connection>>> {
        let (admitted, connections) = mpsc::channel(64);
        let porter = Porter { admitted, room: Arc::new(Semaphore::new(CONNECTIONS_MAX)) };
        for listener in self.local {
            listener.set_nonblocking(true)?;
            let accepting = accept_local(UnixListener::from_std(listener)?, porter.clone());
            tokio::spawn(until_closed(events.clone(), accepting));
        }
        if let Some((listener, tls)) = self.remote {
            listener.set_nonblocking(true)?;
            let door = Door { tls, porter: porter.clone(), events: events.clone() };
            let accepting =
                accept_remote(TcpListener::from_std(listener)?, move |_| Some(door.clone()));
            tokio::spawn(until_closed(events.clone(), accepting));
        }
        if let Some((gate, name, tls)) = self.gate {
            let events = events.clone();
            gate.doors().insert(name.clone(), Door { tls, porter, events: events.clone() });
            tokio::spawn(async move {
                events.closed().await;
                let mut doors = gate.doors();
                if doors.get(&name).is_some_and(|door| door.events.is_closed()) {
                    doors.remove(&name);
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

async fn accept_local(listener: UnixListener, porter: Porter) {
    loop {
        let (stream, _) = patiently(|| listener.accept()).await;
        if is_own_user(&stream) {
            porter.admit(stream, Caller::OwnUser).await;
        }
    }
}

async fn accept_remote(
    listener: TcpListener,
    find: impl Fn(Option<&str>) -> Option<Door> + Clone + Send + 'static,
) {
    let mut handshakes: VecDeque<AbortHandle> = VecDeque::new();
    // Strangers get at most half of the descriptors.
    let handshakes_max = (descriptor_limit() / 2).min(HANDSHAKES_MAX as u64) as usize;
    loop {
        let (stream, peer) = patiently(|| listener.accept()).await;
        handshakes.retain(|handshake| !handshake.is_finished());
        handshakes
            .drain(..(handshakes.len() + 1).saturating_sub(handshakes_max))
            .for_each(|oldest| oldest.abort());
        let _ = stream.set_nodelay(true);
        let find = find.clone();
        let shake_hands = async move {
            let greeted = LazyConfigAcceptor::new(<_>::default(), stream).await.ok()?;
            let Door { tls, porter, events } = find(greeted.client_hello().server_name())?;
            match greeted.into_stream(tls.acceptor.config().clone()).await {
                Ok(stream) => porter.admit(stream, Caller::SecretHolder).await,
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
