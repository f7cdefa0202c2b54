//! Takes connections from a listener, whatever it is for.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// After running out of descriptors. The caller waits in the backlog meanwhile.
const PAUSE: Duration = Duration::from_millis(50);

/// Outlasts errors, all of which pass. Safe to cancel.
pub async fn patiently<T, F: Future<Output = io::Result<T>>>(accept: impl Fn() -> F) -> T {
    loop {
        if let Ok(connection) = accept().await {
            return connection;
        }
        tokio::time::sleep(PAUSE).await;
    }
}

/// A listener with a limit to its open connections. Further callers wait in the kernel's backlog.
pub struct Bounded {
    listener: TcpListener,
    room: Arc<Semaphore>,
    connections_max: u32,
}

/// A connection counts as open for as long as this is kept.
pub struct Seat {
    _permit: Option<OwnedSemaphorePermit>,
}

impl Bounded {
    /// It must be called in a runtime.
    pub fn new(listener: std::net::TcpListener, connections_max: u32) -> io::Result<Bounded> {
        listener.set_nonblocking(true)?;
        let room = Arc::new(Semaphore::new(connections_max as usize));
        Ok(Bounded { listener: TcpListener::from_std(listener)?, room, connections_max })
    }

    pub async fn next(&self) -> (TcpStream, SocketAddr, Seat) {
        let seat = Seat { _permit: self.room.clone().acquire_owned().await.ok() };
        let (stream, peer) = patiently(|| self.listener.accept()).await;
        let _ = stream.set_nodelay(true);
        (stream, peer, seat)
    }

    /// Stops listening at once. What it returns ends when the last connection has.
    pub fn close(self) -> impl Future<Output = ()> {
        let Bounded { room, connections_max, .. } = self;
        async move { drop(room.acquire_many(connections_max).await) }
    }
}
