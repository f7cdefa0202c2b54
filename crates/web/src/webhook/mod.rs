//! Announces incidents and the ends of jobs to a URL. Nothing waits for it, and nothing depends on it.

mod notifier;
mod post;

use std::sync::Arc;
use std::time::Duration;

pub use post::Address;
use remuster_store::{Database, Home};
use tokio::sync::broadcast::{self, error::RecvError};
use tokio::sync::mpsc;

use self::notifier::{Message, Notifier};
use self::post::Poster;
use remuster_controller::server::api::Event;
use remuster_controller::wall_clock;

/// The most messages that wait while the receiver is slow or down. Later ones are dropped, and counted.
const QUEUED_MAX: usize = 4096;
const LOOK_EVERY: Duration = Duration::from_millis(250);

/// Posts events with each incident's evidence, for a receiver that the job's own user has named. Returns once
/// `events` has closed and everything is sent.
pub async fn announce(
    address: Address,
    events: broadcast::Receiver<Arc<Event>>,
    home: Home,
    log: fn(&str),
) {
    post_all(address, events, home, log, true).await
}

pub async fn announce_without_output(
    address: Address,
    events: broadcast::Receiver<Arc<Event>>,
    home: Home,
    log: fn(&str),
) {
    post_all(address, events, home, log, false).await
}

async fn post_all(
    address: Address,
    mut events: broadcast::Receiver<Arc<Event>>,
    home: Home,
    log: fn(&str),
    may_quote: bool,
) {
    let (queue, mut queued) = mpsc::channel::<Message>(QUEUED_MAX);
    let listen = async move {
        let (mut notifier, mut is_over) = (Notifier::default(), false);
        let mut looks = tokio::time::interval(LOOK_EVERY);
        while !is_over {
            tokio::select! {
                event = events.recv() => match event {
                    Ok(event) if may_quote => notifier.handle_event(wall_clock(), &event),
                    Ok(event) => notifier.handle_event(wall_clock(), &event.without_output()),
                    Err(RecvError::Lagged(count)) => notifier.omitted += count,
                    Err(RecvError::Closed) => is_over = true,
                },
                _ = looks.tick(), if notifier.is_holding() => {}
            }
            notifier.release(if is_over { remuster_core::Time(u64::MAX) } else { wall_clock() });
            while let Some(message) = notifier.poll_message() {
                if let Err(refused) = queue.try_send(message) {
                    notifier.omitted += 1 + refused.into_inner().omitted;
                }
            }
        }
    };
    let send = async move {
        let mut poster = Poster::new(address, log);
        let mut omitted = 0;
        while let Some(mut message) = queued.recv().await {
            message.omitted += omitted;
            let (home, uid) = (home.clone(), message.uid.clone());
            if message.is_end() {
                let read = move || Database::open_existing(&home).ok()??.report(&uid).ok()?;
                let report = tokio::task::spawn_blocking(read).await.ok().flatten();
                if let Some(report) = report {
                    let shown =
                        if may_quote { report } else { report.without_output(wall_clock()) };
                    message.add_totals(&shown);
                }
            }
            omitted = if poster.deliver(&message.body()).await { 0 } else { message.omitted + 1 };
        }
    };
    tokio::join!(listen, send);
}
