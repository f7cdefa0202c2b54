//! Sends one client its orders. The Go client keeps only its latest signal, so none follows another
//! until that has been answered, or there has been time to read it.

use std::sync::atomic::Ordering;
use std::time::Duration;

use remuster_controller::server::Handle;
use remuster_controller::server::managers::{Ask, ManagerCall, Subscription};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};

use crate::signals;
use crate::wire::ProcessManageSignal;

const KEEP_ALIVE_EVERY: Duration = Duration::from_secs(5);

/// Signals are boxed, since a channel allocates space for 32 at once.
type Signals = mpsc::Sender<Box<ProcessManageSignal>>;

async fn tell(handle: &Handle, job: &str, ask: Ask) {
    handle.manager(ManagerCall { job: job.into(), peer: None, ask }).await;
}

pub async fn feed(
    handle: Handle,
    job: String,
    own: Subscription,
    read_time: Duration,
    to: Signals,
) {
    let id = own.id;
    tokio::select! {
        _ = send_all(&handle, &job, own, read_time, &to) => {}
        () = to.closed() => {}
    }
    drop(to);
    tell(&handle, &job, Ask::Unsubscribe(id)).await;
}

async fn send_all(
    handle: &Handle,
    job: &str,
    Subscription { id, mut outbox, sent }: Subscription,
    read_time: Duration,
    to: &Signals,
) -> Option<()> {
    let (mut last, mut beat_at) = (0, Instant::now() + KEEP_ALIVE_EVERY);
    loop {
        let (next, tag) = {
            let outbox = outbox.borrow_and_update();
            (outbox.orders.iter().find(|order| order.number > last).cloned(), outbox.tag)
        };
        let Some(order) = next else {
            tokio::select! {
                changed = outbox.changed() => changed.ok()?,
                () = sleep_until(beat_at) => {
                    to.send(Box::new(signals::keep_alive(job, tag))).await.ok()?;
                    beat_at = Instant::now() + KEEP_ALIVE_EVERY;
                }
            }
            continue;
        };
        // A subscription that has been replaced must not take its successor's orders.
        outbox.has_changed().ok()?;
        last = order.number;
        sent.fetch_max(last, Ordering::Relaxed);
        to.send(Box::new(signals::signal(job, &order)?)).await.ok()?;
        if !read_time.is_zero() {
            let _ = timeout(read_time, outbox.wait_for(|outbox| outbox.answered >= last)).await;
        }
        if !order.signal.is_answered() {
            tell(handle, job, Ask::Read(id, last)).await;
        }
    }
}
