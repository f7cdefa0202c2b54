//! The routes that stream their answers: events and logs.

use crate::api::Refused;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Extension;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::response::sse::{self, KeepAlive, Sse};
use remuster_store::Database;
use remuster_store::log::{self, Line};
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::errors::BroadcastStreamRecvError;
use tokio_stream::wrappers::{BroadcastStream, ReceiverStream};

use super::{Caller, Options, Shared};
use remuster_controller::server::api::{Event, LogOptions, Refusal};
use remuster_controller::server::cluster::Right;

/// A followed job's logs are gathered at most this often, since that takes a request for each pod.
const GATHER_EVERY: Duration = Duration::from_secs(1);

pub(super) async fn events(
    State(api): Shared,
    Extension(who): Extension<Caller>,
) -> Result<impl IntoResponse, Refused> {
    who.require(Right::SeeJobs { namespace: None }).await?;
    let events = BroadcastStream::new(api.handle.subscribe()).map(|received| {
        let event = received.unwrap_or_else(|BroadcastStreamRecvError::Lagged(count)| {
            Arc::new(Event::Missed { count })
        });
        Ok::<_, Infallible>(
            sse::Event::default()
                .data(serde_json::to_string(&event.without_output()).unwrap_or_default()),
        )
    });
    // Some clients and proxies pass on nothing until the body has begun.
    let opening = tokio_stream::once(Ok(sse::Event::default().comment("")));
    Ok(Sse::new(opening.chain(events)).keep_alive(KeepAlive::default()))
}

pub(super) async fn logs(
    State(api): Shared,
    Extension(who): Extension<Caller>,
    Path(key): Path<String>,
    Options(options): Options<LogOptions>,
) -> Result<impl IntoResponse, Refused> {
    let job = api.find(&who, key).await?.summary;
    if !who.may_read_output(Some(&api.handle), &job).await? {
        return Err(Refusal::not_reader(&job.name).into());
    }
    let busy =
        |_| Refusal::new(Refusal::UNAVAILABLE, "too many logs are being read", "try again soon");
    let permit = api.log_streams.clone().try_acquire_owned().map_err(busy)?;
    let (chunks, stream) = mpsc::channel::<io::Result<Vec<u8>>>(4);
    let send = move || {
        let database = Database::open(&api.home).map_err(io::Error::other)?;
        let mut gathered_at: Option<Instant> = None;
        let more = || {
            let more = options.follow
                && !chunks.is_closed()
                && !database.is_over(&job.uid).map_err(io::Error::other)?;
            if let Some(registry) = &api.registry
                && !(more && gathered_at.is_some_and(|at| at.elapsed() < GATHER_EVERY))
            {
                tokio::runtime::Handle::current().block_on(registry.gather_logs(&job));
                gathered_at = Some(Instant::now());
            }
            Ok(more)
        };
        let sent = log::follow(&api.home, &job, more, |entry| {
            let mut chunk = Vec::new();
            for line in entry
                .filter(|entry| entry.is_of(options.rank, options.attempt))
                .into_iter()
                .flat_map(Line::all)
            {
                serde_json::to_writer(&mut chunk, &line)?;
                chunk.push(b'\n');
            }
            if chunk.is_empty() {
                Ok(())
            } else {
                chunks.blocking_send(Ok(chunk)).map_err(|_| io::ErrorKind::BrokenPipe.into())
            }
        });
        // An error breaks the connection, so that the client does not take a part for the whole.
        drop((sent.map_err(|error| chunks.blocking_send(Err(error))), permit));
        io::Result::Ok(())
    };
    tokio::task::spawn_blocking(send);
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(ReceiverStream::new(stream))))
}
