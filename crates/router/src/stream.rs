//! Streams a reply to the client. A truncated reply never looks complete.

use std::io;
use std::mem::take;
use std::rc::Rc;

use futures_util::StreamExt;
use futures_util::stream::unfold;
use hyper::body::{Bytes, Frame};
use hyper::header::{CONTENT_ENCODING, CONTENT_LENGTH};
use hyper::http::response;
use remuster_core::model::time::Span;
use tokio::time::Instant;

use crate::body::Reply;
use crate::claim::Claim;
use crate::exchange::Source;
use crate::headers;
use crate::health::Outcome;
use crate::pool::Pool;
use crate::refusal::Refusal;

const LINE_BYTES_MAX: usize = 64 << 10;

/// What a streamed reply is made from.
pub trait Frames: 'static {
    async fn next(&mut self) -> Result<Option<Frame<Bytes>>, Refusal>;
}

/// One instance's streamed reply.
pub struct Flow {
    source: Box<Source>,
    pub claim: Claim,
    pub sent_at: Instant,
    is_success: bool,
    pub takes_events: bool,
    /// The unfinished line of an event stream. It is held back, since after a cut the error event would
    /// complete it.
    unended: Vec<u8>,
    first: Option<Frame<Bytes>>,
    /// Whether this stream is counted in its instance's `blocked`.
    is_blocked: bool,
    /// Whether the stream's reader says what is progress, since it knows what the events mean.
    pub is_interpreted: bool,
}

/// Whether these lines of an event stream are more than the comments that keep a connection alive.
fn has_event(lines: &[u8]) -> bool {
    lines
        .split(|byte| b"\r\n".contains(byte))
        .any(|line| !(line.is_empty() || line.starts_with(b":")))
}

impl Flow {
    pub fn new(
        head: &response::Parts,
        first: Frame<Bytes>,
        source: Box<Source>,
        claim: Claim,
        sent_at: Instant,
    ) -> Flow {
        let takes_events = headers::has_events(&head.headers)
            && !(head.headers.contains_key(CONTENT_ENCODING)
                || head.headers.contains_key(CONTENT_LENGTH));
        let (is_success, first) = (Outcome::of(head.status) == Outcome::Success, Some(first));
        let (unended, is_blocked, is_interpreted) = Default::default();
        Flow {
            source,
            claim,
            sent_at,
            is_success,
            takes_events,
            unended,
            first,
            is_blocked,
            is_interpreted,
        }
    }

    pub fn may_be_continued(&self) -> bool {
        self.claim.instance.spec.is_openai && self.takes_events && self.is_success
    }

    fn block(&mut self, is_blocked: bool) {
        let was = std::mem::replace(&mut self.is_blocked, is_blocked);
        self.claim.instance.blocked.update(|count| count + u32::from(is_blocked) - u32::from(was));
    }

    async fn next_lines(&mut self) -> Result<Option<Frame<Bytes>>, Refusal> {
        loop {
            let frame = match self.first.take() {
                None => self.read().await?,
                first => first,
            };
            let data = match frame.map(Frame::into_data) {
                Some(Ok(data)) if self.takes_events => data,
                Some(Ok(data)) => return Ok(Some(Frame::data(data))),
                Some(Err(trailers)) if self.unended.is_empty() => return Ok(Some(trailers)),
                None if self.unended.is_empty() => return Ok(None),
                Some(Err(_)) | None => {
                    return Ok(Some(Frame::data(take(&mut self.unended).into())));
                }
            };
            let end = data.iter().rposition(|byte| b"\r\n".contains(byte)).map(|at| at + 1);
            let is_long = self.unended.len() + data.len() > LINE_BYTES_MAX;
            let (ended, rest) = data.split_at(end.unwrap_or(if is_long { data.len() } else { 0 }));
            if !ended.is_empty() {
                let lines = [&std::mem::replace(&mut self.unended, rest.to_vec()), ended].concat();
                return Ok(Some(Frame::data(lines.into())));
            }
            self.unended.extend_from_slice(rest);
        }
    }

    async fn read(&mut self) -> Result<Option<Frame<Bytes>>, Refusal> {
        self.block(false);
        let Flow { source, claim, .. } = self;
        let (name, deadline) =
            (&claim.instance.target.name, claim.pool.service().requests.deadline);
        let lost = || Refusal::lost(format!("the reply is cut short, as {name} has failed"));
        let frame = tokio::select! {
            biased;
            () = claim.instance.failure() => Err(lost()),
            frame = source.next(claim) => frame.map_err(|_| lost()),
            () = tokio::time::sleep(deadline) => Err(Refusal::overdue(format!(
                "the reply is cut short, as {name} has added nothing for {}", Span(deadline)
            ))),
        };
        self.block(true);
        frame
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.block(false);
    }
}

impl Frames for Flow {
    async fn next(&mut self) -> Result<Option<Frame<Bytes>>, Refusal> {
        let frame = self.next_lines().await?;
        let is_progress = |data: &Bytes| match self.takes_events {
            _ if self.claim.route.is_safe() => true,
            true => has_event(data),
            // Some servers keep a connection alive with spaces before a reply in JSON.
            false => !data.trim_ascii().is_empty(),
        };
        if self.is_success
            && !self.is_interpreted
            && frame.as_ref().and_then(Frame::data_ref).is_none_or(is_progress)
        {
            self.claim.note_progress();
            self.claim.conclude(Outcome::Success);
        }
        Ok(frame)
    }
}

pub fn reply(pool: &Rc<Pool>, takes_events: bool, frames: impl Frames) -> Reply {
    // The state is `None` once the error event has been handed over.
    let rest = unfold(Some((pool.clone(), frames)), move |state| async move {
        if let Some((pool, mut frames)) = state {
            let why = match frames.next().await {
                Ok(frame) => return Some((Ok(frame?), Some((pool, frames)))),
                Err(why) => why,
            };
            pool.traffic.borrow_mut().cut += 1;
            if takes_events {
                // The blank line ends whatever event was under way.
                let event = format!("\n\nevent: error\ndata: {}\n\n", why.json());
                return Some((Ok(Frame::data(event.into())), None));
            }
        }
        // An error closes the connection at once, so what was handed over must first be sent.
        tokio::task::yield_now().await;
        Some((Err(io::ErrorKind::ConnectionAborted.into()), None))
    });
    Reply::Streamed(rest.boxed_local())
}
