//! One request to one instance, as far as the start of its reply.

use std::io::ErrorKind;
use std::time::Duration;

use http_body_util::{BodyExt, Full};
use hyper::Request;
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::header::TRANSFER_ENCODING;
use hyper::http::response::Parts;
use remuster_core::model::service::Sighting;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, timeout};

use crate::body::{Held, Overflow};
use crate::claim::Claim;
use crate::connection::{Closed, Connection};
use crate::headers;
use crate::health::Outcome;
use crate::watch::{self, Answer};

/// A dead process's port refuses a connection at once, so an instance that takes longer than this is only
/// busy.
const KNOCK_TIMEOUT: Duration = Duration::from_millis(100);

/// A connection on which a reply is awaited. If the wait is abandoned, the router hangs up. Many servers work
/// on regardless, so the request counts towards the instance's load until it replies or hangs up too.
struct Awaited<'a>(Option<Connection>, &'a Claim);

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        let Claim { pool, instance, route, .. } = self.1;
        let is_in_use = instance.is_ready() && !instance.withdrawn.get();
        let stream = self.0.take().filter(|_| is_in_use).and_then(Connection::into_stream);
        let Some(mut stream) = stream else { return };
        let claim = Claim::new(pool, instance, *route, false);
        tokio::task::spawn_local(async move {
            let reply = async {
                stream.shutdown().await?;
                stream.read_u8().await.map(|_| (claim.instance.note_sign(), claim.note_progress()))
            };
            tokio::select! {
                _ = timeout(claim.pool.service().hang_timeout, reply) => {}
                () = claim.instance.failure() => {}
            }
        });
    }
}

/// Why there is no reply.
#[derive(Debug, PartialEq)]
pub enum Miss {
    /// The idle connection had already been closed. In this case and the next three, the request was not
    /// sent.
    Stale,
    Refused,
    Unreached,
    /// The router has no descriptor for a connection. The text describes that.
    Exhausted(String),
    /// The instance is alive, and has closed the connection.
    Dropped,
    Fell,
    Overflow(Overflow),
}

pub enum Begun {
    Whole(Held),
    /// A reply that is streamed, with its first frame.
    Streaming(Box<Source>, Frame<Bytes>),
}

/// The rest of a reply.
pub struct Source {
    /// The connection, or `None` once the reply is complete.
    connection: Option<Connection>,
    body: Incoming,
    /// Whether only the connection's close ends the body, so that a crash looks like its end.
    is_unframed: bool,
    /// llama.cpp hangs up after a stream of events without saying so, which would lose the next request.
    is_reusable: bool,
}

impl Source {
    pub async fn next(&mut self, claim: &Claim) -> Result<Option<Frame<Bytes>>, Miss> {
        let Some(connection) = &mut self.connection else { return Ok(None) };
        let frame = match self.body.is_end_stream() {
            true => None,
            false => connection.drive(self.body.frame()).await,
        };
        match frame {
            Some(Ok(frame)) => {
                claim.instance.note_sign();
                Ok(Some(frame))
            }
            Some(Err(_)) => Err(Box::pin(explain_drop(claim)).await),
            None if self.is_unframed && !Box::pin(lives_on(claim)).await => Err(Miss::Fell),
            None => {
                let reusable =
                    self.connection.take().filter(|own| self.is_reusable && own.is_open());
                reusable.into_iter().for_each(|connection| claim.instance.put_idle(connection));
                Ok(None)
            }
        }
    }
}

async fn explain_drop(claim: &Claim) -> Miss {
    if timeout(KNOCK_TIMEOUT, watch::knock(&claim.pool, claim.instance.address)).await
        != Ok(Answer::Closed)
    {
        claim.conclude(Outcome::Failure);
        return Miss::Dropped;
    }
    claim.pool.sight(&claim.instance, Sighting::Closed);
    Miss::Fell
}

/// Whether the instance is alive. An exiting process may keep its port for long, so this waits for a definite
/// answer.
pub async fn lives_on(claim: &Claim) -> bool {
    let answer = watch::knock(&claim.pool, claim.instance.address).await;
    if answer == Answer::Closed {
        claim.pool.sight(&claim.instance, Sighting::Closed);
    }
    answer == Answer::Alive
}

/// Sends a request. The reply is buffered whole if `must_be_whole` is set or its stated length is small
/// enough, since the request can be replayed until then. Otherwise its head is still held back until its
/// first frame has come.
pub async fn exchange(
    claim: &Claim,
    request: Request<Full<Bytes>>,
    now: Instant,
    must_be_whole: bool,
) -> Result<(Parts, Begun), Miss> {
    let (pool, instance) = (&claim.pool, &claim.instance);
    let mut sent = false;
    instance.asked.update(|asked| asked + 1);
    let work = async {
        let connection = match instance.take_idle(now) {
            Some(connection) => connection,
            None => Box::pin(connect(claim)).await?,
        };
        sent = true;
        claim.note_sent(now);
        let mut awaited = Awaited(None, claim);
        let response = awaited.0.insert(connection).send(request).await;
        let connection = awaited.0.take();
        let (head, body) = match response {
            Ok(response) => response.into_parts(),
            Err(Closed(true)) => return Err(Box::pin(explain_drop(claim)).await),
            Err(Closed(false)) => {
                claim.conclude(Outcome::Neutral);
                return Err(Miss::Stale);
            }
        };
        instance.note_sign();
        // A stream has not succeeded until it carries something.
        let outcome = Outcome::of(head.status);
        if outcome != Outcome::Success {
            claim.conclude(outcome);
        }
        let (length, limit) = (body.size_hint().exact(), pool.service().requests.body_bytes_max);
        let is_unframed = length.is_none() && !head.headers.contains_key(TRANSFER_ENCODING);
        let mut source = Source {
            connection,
            body,
            is_unframed,
            is_reusable: length.is_some() || !headers::has_events(&head.headers),
        };
        let is_small = length.is_some_and(|length| length <= limit && pool.budget.has(length));
        if !(is_small || (must_be_whole && head.status.is_success())) {
            return Ok(match source.next(claim).await? {
                Some(first) => (head, Begun::Streaming(Box::new(source), first)),
                None => (head, Begun::Whole(Held::default())),
            });
        }
        let mut whole = pool.budget.gather(limit);
        while let Some(frame) = source.next(claim).await? {
            whole.push(frame.into_data().unwrap_or_default()).map_err(Miss::Overflow)?;
        }
        Ok((head, Begun::Whole(whole.finish())))
    };
    tokio::select! {
        biased;
        () = instance.failure() => Err(if sent { Miss::Fell } else { Miss::Unreached }),
        result = work => result.inspect(|(_, begun)| {
            if matches!(begun, Begun::Whole(_)) {
                claim.conclude(Outcome::Success);
            }
        }),
    }
}

async fn connect(claim: &Claim) -> Result<Connection, Miss> {
    Connection::open(claim.instance.address).await.map_err(|error| match error.kind() {
        ErrorKind::ConnectionRefused => {
            claim.pool.sight(&claim.instance, Sighting::Closed);
            Miss::Refused
        }
        _ => match claim.pool.note_error(&error) {
            Some(cause) => {
                claim.instance.asked.update(|asked| asked - 1);
                Miss::Exhausted(cause)
            }
            None => Miss::Unreached,
        },
    })
}
