//! Bodies that are buffered in memory, within a budget, and the body of a reply.

use std::cell::Cell;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use futures_util::stream::LocalBoxStream;
use hyper::body::{Body, Bytes, Frame, SizeHint};

const PART_BYTES: usize = 64 << 10;

/// How many more bytes may be buffered.
#[derive(Clone)]
pub struct Budget(Rc<Cell<u64>>);

#[derive(Default)]
pub struct Held {
    pub bytes: Bytes,
    /// Whether some of the body has been sent on.
    is_begun: bool,
    _loan: Option<Loan>,
}

struct Loan(Budget, u64);

#[derive(Debug, PartialEq)]
pub enum Overflow {
    /// This body is over the limit.
    Limit,
    /// All bodies together are over the budget.
    Budget,
}

/// Collects a body, and charges the budget as bytes arrive, so that a length that is only claimed costs
/// nothing.
pub struct Gatherer {
    first: Bytes,
    all: Vec<u8>,
    loan: Loan,
    limit: u64,
}

impl Budget {
    pub fn new(bytes: u64) -> Budget {
        Budget(Rc::new(Cell::new(bytes)))
    }

    pub fn has(&self, bytes: u64) -> bool {
        bytes <= self.0.get()
    }

    pub fn gather(&self, limit: u64) -> Gatherer {
        Gatherer { first: Bytes::new(), all: Vec::new(), loan: Loan(self.clone(), 0), limit }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.0.0.update(|left| left + self.1);
    }
}

impl Gatherer {
    pub fn push(&mut self, part: Bytes) -> Result<(), Overflow> {
        let (Loan(budget, size), more) = (&mut self.loan, part.len() as u64);
        if *size + more > self.limit {
            return Err(Overflow::Limit);
        }
        budget.0.set(budget.0.get().checked_sub(more).ok_or(Overflow::Budget)?);
        // Most bodies come in one part, which needs no copy.
        if std::mem::replace(size, *size + more) == 0 {
            self.first = part;
        } else {
            self.all.extend_from_slice(&std::mem::take(&mut self.first));
            self.all.extend_from_slice(&part);
        }
        Ok(())
    }

    pub fn finish(self) -> Held {
        let bytes = if self.all.is_empty() { self.first } else { self.all.into() };
        Held { bytes, is_begun: false, _loan: Some(self.loan) }
    }
}

impl From<Bytes> for Held {
    fn from(bytes: Bytes) -> Held {
        Held { bytes, ..Held::default() }
    }
}

pub enum Reply {
    Whole(Held),
    Streamed(LocalBoxStream<'static, io::Result<Frame<Bytes>>>),
}

impl Body for Reply {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        match self.get_mut() {
            Reply::Whole(Held { bytes, is_begun, .. }) => {
                // Parts are copied, so that one that a slow client holds cannot keep the whole body alive
                // after its budget is returned.
                let part = match bytes.len() {
                    0 => return Poll::Ready(None),
                    ..=PART_BYTES if !*is_begun => std::mem::take(bytes),
                    length => Bytes::copy_from_slice(&bytes.split_to(length.min(PART_BYTES))),
                };
                *is_begun = true;
                Poll::Ready(Some(Ok(Frame::data(part))))
            }
            Reply::Streamed(frames) => frames.as_mut().poll_next(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        matches!(self, Reply::Whole(held) if held.bytes.is_empty())
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Reply::Whole(held) => SizeHint::with_exact(held.bytes.len() as u64),
            Reply::Streamed(_) => SizeHint::default(),
        }
    }
}

#[test]
fn bodies_share_the_budget_and_give_it_back() {
    let (budget, part) = (Budget::new(10), |text: &'static str| Bytes::from(text));
    let (mut first, mut second) = (budget.gather(7), budget.gather(7));
    assert_eq!([first.push(part("abc")), first.push(part("defg"))], [Ok(()), Ok(())]);
    assert_eq!(first.push(part("h")), Err(Overflow::Limit));
    assert_eq!(second.push(part("1234")), Err(Overflow::Budget));
    let held = first.finish();
    assert_eq!((&held.bytes[..], budget.has(4)), (&b"abcdefg"[..], false));
    drop((held, second));
    assert!(budget.has(10) && !budget.has(11));
}
