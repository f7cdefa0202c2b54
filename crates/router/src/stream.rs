//! Streams a reply to the client. A truncated reply never looks complete.

use std::io;
use std::mem::take;

use futures_util::StreamExt;
use futures_util::stream::unfold;
use hyper::HeaderMap;
use hyper::body::{Bytes, Frame};
use hyper::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use remuster_core::model::time::Span;

use crate::body::Reply;
use crate::exchange::Source;
use crate::pool::Claim;
use crate::refusal::Refusal;

const LINE_BYTES_MAX: usize = 64 << 10;

struct Flow {
    source: Box<Source>,
    claim: Claim,
    takes_events: bool,
    /// The unfinished line of an event stream. It is held back, since after a cut the error event would
    /// complete it.
    unended: Vec<u8>,
    first: Option<Frame<Bytes>>,
    /// Whether this stream is counted in its instance's `blocked`.
    is_blocked: bool,
}

enum Step {
    Flowing(Flow),
    /// The error event has been handed over.
    Cut,
}

impl Flow {
    fn block(&mut self, is_blocked: bool) {
        let was = std::mem::replace(&mut self.is_blocked, is_blocked);
        self.claim.instance.blocked.update(|count| count + u32::from(is_blocked) - u32::from(was));
    }

    async fn next(&mut self) -> Result<Option<Frame<Bytes>>, Refusal> {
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
        let (name, deadline) = (&claim.instance.target.name, claim.pool.service.requests.deadline);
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

pub fn reply(head: &HeaderMap, first: Frame<Bytes>, source: Box<Source>, claim: Claim) -> Reply {
    let is_events = |kind: &[u8]| kind.to_ascii_lowercase().starts_with(b"text/event-stream");
    let takes_events = head.get(CONTENT_TYPE).is_some_and(|kind| is_events(kind.as_bytes()))
        && !(head.contains_key(CONTENT_ENCODING) || head.contains_key(CONTENT_LENGTH));
    let (unended, first) = (Vec::new(), Some(first));
    let flow = Flow { source, claim, takes_events, unended, first, is_blocked: false };
    let rest = unfold(Step::Flowing(flow), |step| async move {
        if let Step::Flowing(mut flow) = step {
            let why = match flow.next().await {
                Ok(frame) => return Some((Ok(frame?), Step::Flowing(flow))),
                Err(why) => why,
            };
            flow.claim.pool.traffic.borrow_mut().cut += 1;
            if flow.takes_events {
                // The blank line ends whatever event was under way.
                let event = format!("\n\nevent: error\ndata: {}\n\n", why.json());
                return Some((Ok(Frame::data(event.into())), Step::Cut));
            }
        }
        // An error closes the connection at once, so what was handed over must first be sent.
        tokio::task::yield_now().await;
        Some((Err(io::ErrorKind::ConnectionAborted.into()), Step::Cut))
    });
    Reply::Streamed(rest.boxed_local())
}
