//! The connections of clients.

use std::cell::Cell;
use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::Version;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use remuster_protocol::accept::{Bounded, Permit};
use rustix::net::sockopt::set_socket_linger;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Sleep, sleep};

use crate::connection::poll_write_joined;
use crate::notify::Notify;
use crate::pool::Pool;
use crate::relay;

pub const CONNECTIONS_MAX: u32 = 16_384;
/// Clients get one in this many descriptors. Each also needs one for an instance, and sometimes two.
pub const DESCRIPTOR_SHARE: u32 = 3;
/// The timeout for a request's head, and so between requests. Load balancers keep idle connections for 60 s.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
/// Bounds a request's head, and what a slow client leaves unread.
const BUFFER_BYTES_MAX: usize = 128 << 10;

#[derive(Default)]
struct Stopping {
    /// Each reply now ends its connection, so that no client sends on one just as it is closed.
    is_near: Cell<bool>,
    has_begun: Cell<bool>,
    notify: Notify,
}

pub async fn serve(pool: Rc<Pool>, listener: Bounded, stop: impl Future<Output = Duration>) {
    let stopping = Rc::new(Stopping::default());
    let accept = async {
        loop {
            let (stream, peer, permit) = listener.next().await;
            let (pool, stopping) = (pool.clone(), stopping.clone());
            let client = HeaderValue::try_from(peer.ip().to_canonical().to_string());
            tokio::task::spawn_local(async move {
                converse(&pool, stream, &client.ok()?, &stopping, &permit).await;
                Some(())
            });
        }
    };
    let stop = async {
        let linger = stop.await;
        stopping.is_near.set(true);
        sleep(linger).await;
    };
    tokio::select! {
        () = accept => {}
        () = stop => {}
    }
    let closed = listener.close();
    stopping.has_begun.set(true);
    stopping.notify.ring();
    closed.await;
}

async fn converse(
    pool: &Rc<Pool>,
    stream: TcpStream,
    client: &HeaderValue,
    stopping: &Stopping,
    permit: &Permit,
) {
    let (fd, is_unframed) = (stream.as_raw_fd(), Cell::new(false));
    // To an HTTP/1.0 client, only a reset tells a truncated reply from a complete one. It is set in advance,
    // so that the kernel also sends it if this process is killed.
    let reset_on_close = |resets: bool| {
        if is_unframed.replace(resets) != resets {
            // SAFETY: `socket` owns this descriptor, and outlives every call.
            let fd = unsafe { BorrowedFd::borrow_raw(fd) };
            let _ = set_socket_linger(fd, resets.then_some(Duration::ZERO));
        }
    };
    let mut socket =
        WriteTimeout { stream, patience: pool.service().requests.deadline, stalled: None };
    let service = service_fn(|request| {
        reset_on_close(request.version() == Version::HTTP_10);
        async {
            let mut reply = relay::handle(pool, client, request).await;
            if stopping.is_near.get() {
                reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(reply)
        }
    });
    let result = {
        let mut connection = pin!(
            http1::Builder::new()
                .half_close(true)
                .timer(TokioTimer::new())
                .header_read_timeout(IDLE_TIMEOUT)
                .max_buf_size(BUFFER_BYTES_MAX)
                .serve_connection(TokioIo::new(&mut socket), service)
        );
        let ended = tokio::select! {
            biased;
            result = &mut connection => Some(result),
            () = stopping.notify.until(|| stopping.has_begun.get()) => None,
            () = permit.wanted() => None,
        };
        match ended {
            Some(result) => result,
            None => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        }
    };
    if result.is_ok() {
        reset_on_close(false);
    }
}

/// A client's socket, whose writes fail once the client has read nothing for too long, since that holds up an
/// instance.
struct WriteTimeout {
    stream: TcpStream,
    patience: Duration,
    stalled: Option<Pin<Box<Sleep>>>,
}

impl WriteTimeout {
    fn watch<T>(&mut self, cx: &mut Context<'_>, poll: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        if poll.is_ready() {
            self.stalled = None;
            return poll;
        }
        let stalled = self.stalled.get_or_insert_with(|| Box::pin(sleep(self.patience)));
        stalled.as_mut().poll(cx).map(|()| Err(io::ErrorKind::TimedOut.into()))
    }
}

impl AsyncRead for WriteTimeout {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for WriteTimeout {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let poll = Pin::new(&mut self.stream).poll_write(cx, bytes);
        self.watch(cx, poll)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let poll = poll_write_joined(Pin::new(&mut self.stream), cx, slices);
        self.watch(cx, poll)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// hyper calls this whenever it waits, so this is where a client's hang-up is noticed. hyper's own check
    /// allocates a new buffer for every request.
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(match self.stream.poll_peek(cx, &mut ReadBuf::new(&mut [0])) {
            Poll::Ready(Ok(0)) => Err(io::ErrorKind::UnexpectedEof.into()),
            Poll::Ready(Err(error)) => Err(error),
            _ => Ok(()),
        })
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
