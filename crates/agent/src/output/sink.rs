//! A bounded queue in front of a thread whose writes may block for ever.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::Notify;

const QUEUED_BYTES_MAX: usize = 2 << 20;
/// The overhead that is counted for each item, so that tiny writes are bounded too.
const ITEM_BYTES: usize = 128;
/// A destination that does not drain half of the queue in this long has stalled. One that is merely slow
/// holds the ranks back, and loses nothing.
const STALLED_AFTER: Duration = Duration::from_secs(1);

/// What a sink does when its destination has stalled.
#[derive(Clone, Copy, PartialEq)]
pub enum OnStall {
    /// Drop output. This suits a terminal and the job's log, neither of which promises to keep everything.
    Drop,
    Wait,
}

pub struct Sink<T> {
    on_stall: OnStall,
    queue: Mutex<Queue<T>>,
    filled: Condvar,
    drained: Notify,
}

struct Queue<T> {
    items: VecDeque<(T, usize, u64)>,
    /// The bytes that are queued, including the item that is being written.
    bytes: usize,
    written: u64,
    dropping: bool,
    dropped_bytes: u64,
}

impl<T: Send + 'static> Sink<T> {
    /// Starts the thread. `write` gets each item, and how many bytes were dropped just before it.
    pub fn spawn(
        name: &str,
        on_stall: OnStall,
        mut write: impl FnMut(T, u64) + Send + 'static,
    ) -> io::Result<Arc<Sink<T>>> {
        let queue = Queue {
            items: VecDeque::new(),
            bytes: 0,
            written: 0,
            dropping: false,
            dropped_bytes: 0,
        };
        let sink = Arc::new(Sink {
            on_stall,
            queue: Mutex::new(queue),
            filled: Condvar::new(),
            drained: Notify::new(),
        });
        let own = sink.clone();
        std::thread::Builder::new().name(name.into()).spawn(move || {
            loop {
                let waited = own.filled.wait_while(own.lock(), |queue| queue.items.is_empty());
                let next = waited.unwrap_or_else(PoisonError::into_inner).items.pop_front();
                let Some((item, bytes, dropped_bytes)) = next else { continue };
                write(item, dropped_bytes);
                let mut queue = own.lock();
                queue.bytes -= bytes;
                queue.written += 1;
                if queue.bytes <= QUEUED_BYTES_MAX / 2 {
                    queue.dropping = false;
                    own.drained.notify_waiters();
                }
            }
        })?;
        Ok(sink)
    }

    fn lock(&self) -> MutexGuard<'_, Queue<T>> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Queues an item without blocking. Callers that can wait call [`Sink::wait_for_space`] first.
    pub fn push(&self, item: T, bytes: usize) {
        let mut queue = self.lock();
        if queue.dropping {
            queue.dropped_bytes += bytes as u64;
            return;
        }
        let dropped_bytes = std::mem::take(&mut queue.dropped_bytes);
        queue.bytes += bytes + ITEM_BYTES;
        queue.items.push_back((item, bytes + ITEM_BYTES, dropped_bytes));
        self.filled.notify_one();
    }

    pub async fn wait_for_space(&self) {
        let drained = self.drained.notified();
        let full = |queue: &Queue<T>| queue.bytes > QUEUED_BYTES_MAX && !queue.dropping;
        if !full(&self.lock()) {
            return;
        }
        if self.on_stall == OnStall::Wait {
            drained.await;
        } else if tokio::time::timeout(STALLED_AFTER, drained).await.is_err() {
            let mut queue = self.lock();
            queue.dropping = queue.bytes > QUEUED_BYTES_MAX / 2;
        }
    }

    /// Whether the sink may be blocking its writers until its destination catches up.
    pub fn holds_back(&self) -> bool {
        self.on_stall == OnStall::Wait && self.lock().bytes > QUEUED_BYTES_MAX / 2
    }

    /// Whether it holds bytes that must not be dropped.
    pub fn owes_bytes(&self) -> bool {
        self.on_stall == OnStall::Wait && self.lock().bytes > 0
    }

    /// Waits until all bytes that must not be dropped have been written.
    pub async fn written(&self) {
        loop {
            let drained = self.drained.notified();
            if !self.owes_bytes() {
                return;
            }
            drained.await;
        }
    }

    /// Waits until everything is written, or nothing has been for `patience`. If dropped bytes are still
    /// unreported, `last` is queued to carry their count.
    pub async fn flush(&self, patience: Duration, last: Option<T>) {
        self.lock().dropping = false;
        if let Some(last) = last.filter(|_| self.lock().dropped_bytes > 0) {
            self.push(last, 0);
        }
        loop {
            let drained = self.drained.notified();
            let (bytes, written) = {
                let queue = self.lock();
                (queue.bytes, queue.written)
            };
            if bytes == 0
                || (tokio::time::timeout(patience, drained).await.is_err()
                    && self.lock().written == written)
            {
                return;
            }
        }
    }
}
