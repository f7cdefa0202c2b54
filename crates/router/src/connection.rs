//! A connection to an instance. It has no task of its own: whoever uses it drives it.
//!
//! hyper's two halves of a client talk through channels, and would wake that task for each message.
//! Here they wake a flag, and only the socket wakes the task.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::timeout;

/// The kernel resends a lost SYN after this long, by when another instance may do better.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// Copying up to this many bytes costs less than a `writev` does.
const JOINED_BYTES_MAX: usize = 512;

pub struct Connection {
    sender: http1::SendRequest<Full<Bytes>>,
    driver: Box<Driver>,
}

struct Driver {
    /// hyper's half of the connection, or `None` once it has closed.
    half: Option<http1::Connection<TokioIo<Socket>, Full<Bytes>>>,
    task: Rc<RefCell<Waker>>,
    flag: Arc<Flag>,
    raises_flag: Waker,
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Flag>) {
        self.wake_by_ref()
    }

    fn wake_by_ref(self: &Arc<Flag>) {
        self.0.store(true, Ordering::Relaxed)
    }
}

/// The connection has closed. The flag says whether the request had been sent.
pub struct Closed(pub bool);

impl Connection {
    pub async fn open(address: SocketAddr) -> io::Result<Connection> {
        let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
        stream.set_nodelay(true)?;
        let task = Rc::new(RefCell::new(Waker::noop().clone()));
        let socket = TokioIo::new(Socket { stream, task: task.clone() });
        let (sender, half) = http1::handshake(socket).await.map_err(io::Error::other)?;
        let flag = Arc::new(Flag(AtomicBool::new(false)));
        let driver = Driver { half: Some(half), task, raises_flag: flag.clone().into(), flag };
        Ok(Connection { sender, driver: Box::new(driver) })
    }

    pub fn is_open(&self) -> bool {
        self.driver.half.is_some()
    }

    pub fn into_stream(self) -> Option<TcpStream> {
        Some(self.driver.half?.into_parts().io.into_inner().stream)
    }

    pub async fn send(
        &mut self,
        request: Request<Full<Bytes>>,
    ) -> Result<Response<Incoming>, Closed> {
        let Connection { sender, driver } = self;
        if !sender.is_ready() {
            driver.drive(sender.ready()).await.map_err(|_| Closed(false))?;
        }
        let response = driver.drive(sender.try_send_request(request)).await;
        response.map_err(|mut error| Closed(error.take_message().is_none()))
    }

    /// Drives the connection until `work` is done. `work` must wait for nothing but this connection.
    pub async fn drive<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        match work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(output) => output,
            Poll::Pending => self.driver.drive(work).await,
        }
    }
}

impl Driver {
    async fn drive<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|task| {
            self.task.borrow_mut().clone_from(task.waker());
            let cx = &mut Context::from_waker(&self.raises_flag);
            loop {
                self.flag.0.store(false, Ordering::Relaxed);
                self.half.take_if(|half| Pin::new(half).poll(cx).is_ready());
                let poll = work.as_mut().poll(cx);
                if poll.is_ready() || !self.flag.0.load(Ordering::Relaxed) {
                    return poll;
                }
            }
        })
        .await
    }
}

struct Socket {
    stream: TcpStream,
    task: Rc<RefCell<Waker>>,
}

impl Socket {
    fn poll<T>(&mut self, poll: impl FnOnce(Pin<&mut TcpStream>, &mut Context<'_>) -> T) -> T {
        poll(Pin::new(&mut self.stream), &mut Context::from_waker(&self.task.borrow()))
    }
}

pub fn poll_write_joined(
    stream: Pin<&mut TcpStream>,
    cx: &mut Context<'_>,
    slices: &[IoSlice<'_>],
) -> Poll<io::Result<usize>> {
    if let [only] = slices {
        return stream.poll_write(cx, only);
    } else if slices.iter().map(|slice| slice.len()).sum::<usize>() > JOINED_BYTES_MAX {
        return stream.poll_write_vectored(cx, slices);
    }
    let (mut joined, mut length) = ([0; JOINED_BYTES_MAX], 0);
    for slice in slices {
        joined[length..][..slice.len()].copy_from_slice(slice);
        length += slice.len();
    }
    stream.poll_write(cx, &joined[..length])
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll(|stream, cx| stream.poll_read(cx, buffer))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll(|stream, cx| stream.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll(|stream, cx| poll_write_joined(stream, cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(|stream, cx| stream.poll_shutdown(cx))
    }
}
