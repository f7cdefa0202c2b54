//! Accepts connections, and lets in only the job's own user and those who know the secret.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use remuster_protocol::secret::{Tls, is_mismatch};
use remuster_protocol::transport::{HANDSHAKE_TIMEOUT, Io, is_own_user};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::AbortHandle;
use tonic::transport::server::Connected;

use crate::service::Event;

const CONNECTIONS_MAX: usize = 20_000;
/// Beyond this many unproven connections the oldest is dropped, so that holding connections open
/// cannot keep real nodes out.
const HANDSHAKES_MAX: usize = 512;
/// After running out of descriptors. The caller waits in the backlog meanwhile.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub struct Doors {
    pub local: Vec<std::os::unix::net::UnixListener>,
    pub remote: Option<(std::net::TcpListener, Tls)>,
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
            let accepting =
                accept_remote(TcpListener::from_std(listener)?, tls, porter, events.clone());
            tokio::spawn(until_closed(events.clone(), accepting));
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
        match listener.accept().await {
            Ok((stream, _)) if is_own_user(&stream) => porter.admit(stream, Caller::OwnUser).await,
            Ok(_) => {}
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
    }
}

async fn accept_remote(
    listener: TcpListener,
    tls: Tls,
    porter: Porter,
    events: mpsc::Sender<Event>,
) {
    let mut handshakes: VecDeque<AbortHandle> = VecDeque::new();
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        handshakes.retain(|handshake| !handshake.is_finished());
        handshakes
            .drain(..(handshakes.len() + 1).saturating_sub(HANDSHAKES_MAX))
            .for_each(|oldest| oldest.abort());
        let _ = stream.set_nodelay(true);
        let (handshake, porter, events) =
            (tls.acceptor.accept(stream), porter.clone(), events.clone());
        let task = tokio::spawn(async move {
            match tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await {
                Ok(Ok(stream)) => porter.admit(stream, Caller::SecretHolder).await,
                Ok(Err(error)) if is_mismatch(&error) => {
                    drop(events.try_send(Event::Refused(peer.ip().to_canonical())))
                }
                _ => {}
            }
        });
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
