//! One request to one instance, as far as the start of its reply.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::time::Duration;

use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::client::conn::http1;
use hyper::header::TRANSFER_ENCODING;
use hyper::http::response::Parts;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use remuster_core::service::Sighting;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use crate::body::{Held, Overflow};
use crate::pool::Lease;
use crate::watch::{self, Answer};

/// A lost SYN is sent again after this long, and another instance may do better.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// A dead process refuses a knock at once, so one that is slower than this is only busy.
const KNOCK_TIMEOUT: Duration = Duration::from_millis(100);

type Driver = http1::Connection<TokioIo<TcpStream>, Full<Bytes>>;

/// It has no task of its own. Whoever uses it drives it, and to drop it closes it, which is how an
/// instance learns that a client has gone.
pub struct Connection {
    sender: http1::SendRequest<Full<Bytes>>,
    driver: Option<Box<Driver>>,
}

impl Connection {
    pub async fn open(address: SocketAddr) -> io::Result<Connection> {
        let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
        stream.set_nodelay(true)?;
        let (sender, driver) =
            http1::handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
        Ok(Connection { sender, driver: Some(Box::new(driver)) })
    }

    pub async fn send(
        &mut self,
        request: Request<Full<Bytes>>,
    ) -> Result<Response<Incoming>, Miss> {
        let Connection { sender, driver } = self;
        drive(driver, sender.ready()).await.map_err(|_| Miss::Stale)?;
        drive(driver, sender.try_send_request(request)).await.map_err(|mut error| {
            if error.take_message().is_some() { Miss::Stale } else { Miss::Dropped }
        })
    }
}

async fn drive<T>(driver: &mut Option<Box<Driver>>, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    poll_fn(|cx| {
        driver.take_if(|driver| Pin::new(&mut **driver).poll(cx).is_ready());
        work.as_mut().poll(cx)
    })
    .await
}

/// Why there is no reply.
#[derive(Debug, PartialEq)]
pub enum Miss {
    /// These three were not sent. The connection had been closed before.
    Stale,
    Refused,
    Unreached,
    /// The instance lives, and has closed the connection.
    Dropped,
    Fell,
    Overflow(Overflow),
}

pub enum Begun {
    Whole(Held),
    /// With its first part.
    Streaming(Box<Source>, Frame<Bytes>),
}

/// The rest of a reply.
pub struct Source {
    /// Until the reply is whole.
    connection: Option<Connection>,
    body: Incoming,
    /// Only the end of the connection ends it, which a crash does too.
    is_unframed: bool,
}

impl Source {
    pub async fn next(&mut self, lease: &Lease) -> Result<Option<Frame<Bytes>>, Miss> {
        let Some(connection) = &mut self.connection else { return Ok(None) };
        let frame = match self.body.is_end_stream() {
            true => None,
            false => drive(&mut connection.driver, self.body.frame()).await,
        };
        match frame {
            Some(Ok(frame)) => {
                lease.instance.note_sign();
                Ok(Some(frame))
            }
            Some(Err(_)) => Err(Box::pin(explain_drop(lease)).await),
            None if self.is_unframed && Box::pin(explain_drop(lease)).await == Miss::Fell => {
                Err(Miss::Fell)
            }
            None => {
                let reusable = self.connection.take().filter(|own| own.driver.is_some());
                reusable.into_iter().for_each(|connection| lease.instance.put_idle(connection));
                Ok(None)
            }
        }
    }
}

async fn explain_drop(lease: &Lease) -> Miss {
    if timeout(KNOCK_TIMEOUT, watch::knock(lease.instance.address)).await != Ok(Answer::Closed) {
        return Miss::Dropped;
    }
    lease.pool.sight(&lease.instance, Sighting::Closed);
    Miss::Fell
}

/// A reply is read whole if it `must` be, or says that it is small enough, since it can be replayed
/// until then. Otherwise its head is still held back until its first part has come.
pub async fn exchange(
    lease: &Lease,
    request: Request<Full<Bytes>>,
    now: Instant,
    must_be_whole: bool,
) -> Result<(Parts, Begun), Miss> {
    let (pool, instance) = (&lease.pool, &lease.instance);
    let mut sent = false;
    let work = async {
        let mut connection = match instance.take_idle(now) {
            Some(connection) => connection,
            None => Box::pin(connect(lease)).await?,
        };
        sent = true;
        let (head, body) = match connection.send(request).await {
            Err(Miss::Dropped) => return Err(Box::pin(explain_drop(lease)).await),
            response => response?.into_parts(),
        };
        instance.note_sign();
        let (length, limit) = (body.size_hint().exact(), pool.service.requests.body_bytes_max);
        let is_unframed = length.is_none() && !head.headers.contains_key(TRANSFER_ENCODING);
        let mut source = Source { connection: Some(connection), body, is_unframed };
        let is_small = length.is_some_and(|length| length <= limit && pool.budget.has(length));
        if !(is_small || (must_be_whole && head.status.is_success())) {
            return Ok(match source.next(lease).await? {
                Some(first) => (head, Begun::Streaming(Box::new(source), first)),
                None => (head, Begun::Whole(Held::default())),
            });
        }
        let mut whole = pool.budget.gather(limit);
        while let Some(frame) = source.next(lease).await? {
            whole.push(frame.into_data().unwrap_or_default()).map_err(Miss::Overflow)?;
        }
        Ok((head, Begun::Whole(whole.finish())))
    };
    tokio::select! {
        biased;
        () = instance.fall() => Err(if sent { Miss::Fell } else { Miss::Unreached }),
        result = work => result,
    }
}

async fn connect(lease: &Lease) -> Result<Connection, Miss> {
    Connection::open(lease.instance.address).await.map_err(|error| match error.kind() {
        ErrorKind::ConnectionRefused => {
            lease.pool.sight(&lease.instance, Sighting::Closed);
            Miss::Refused
        }
        _ => Miss::Unreached,
    })
}
