//! The HTTP API. `openapi` lists its routes.

mod auth;
mod jobs;
mod metrics;
mod openapi;
mod streams;

use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

pub use auth::token_hash;
use axum::extract::{DefaultBodyLimit, FromRequestParts, Query, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use remuster_formats::FILE_BYTES_MAX;
use remuster_store::{Bearer, Database, Home, StoreError};
use serde::de::DeserializeOwned;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use super::Handle;
use super::api::{NodeState, Queues, Refusal};

const CONNECTIONS_MAX: usize = 4096;
/// For a request's head, and again for its body. It also ends idle connections.
const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// Each takes a thread.
const LOG_STREAMS_MAX: usize = 128;
/// After running out of descriptors. The caller waits in the backlog meanwhile.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub struct Api {
    handle: Handle,
    home: Home,
    /// The hash of the home's own token, and whom that stands for.
    owner: (String, Bearer),
    /// A long read must not hold up the look-up of tokens.
    tokens: Mutex<Database>,
    records: Mutex<Database>,
    log_streams: Arc<Semaphore>,
    /// Large files take turns, which bounds the memory of their trees.
    parsing: tokio::sync::Mutex<()>,
}

type Shared = State<Arc<Api>>;

impl Api {
    pub fn new(handle: Handle, home: Home, token: &str, owner: Bearer) -> Result<Api, StoreError> {
        Ok(Api {
            handle,
            owner: (token_hash(token), owner),
            tokens: Mutex::new(Database::open(&home)?),
            records: Mutex::new(Database::open(&home)?),
            log_streams: Arc::new(Semaphore::new(LOG_STREAMS_MAX)),
            parsing: tokio::sync::Mutex::new(()),
            home,
        })
    }

    pub async fn serve(self, listener: std::net::TcpListener) -> io::Result<()> {
        listener.set_nonblocking(true)?;
        let (listener, router) = (TcpListener::from_std(listener)?, self.router());
        let room = Arc::new(Semaphore::new(CONNECTIONS_MAX));
        while let Ok(permit) = room.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let _ = stream.set_nodelay(true);
            let service = TowerToHyperService::new(router.clone());
            let mut builder = http1::Builder::new();
            builder
                .timer(TokioTimer::new())
                .header_read_timeout(READ_TIMEOUT)
                .max_buf_size(64 << 10);
            let connection = builder.serve_connection(TokioIo::new(stream), service);
            tokio::spawn(async move { (connection.await, permit) });
        }
        Ok(())
    }

    fn router(self) -> Router {
        let api = Arc::new(self);
        let unknown = async || {
            Refusal::new(Refusal::NOT_FOUND, "there is no such route", "see /openapi.json")
        };
        Router::new()
            .route("/v1/jobs", get(jobs::list).post(jobs::submit))
            .route("/v1/jobs/{job}", get(jobs::report))
            .route("/v1/jobs/{job}/explain", get(jobs::explain))
            .route("/v1/jobs/{job}/logs", get(streams::logs))
            .route("/v1/jobs/{job}/{command}", post(jobs::command))
            .route("/v1/queues", get(queues))
            .route("/v1/nodes", get(nodes))
            .route("/v1/events", get(streams::events))
            .route("/metrics", get(metrics::render))
            .route("/openapi.json", get(async || Json(openapi::document())))
            .fallback(unknown)
            .method_not_allowed_fallback(unknown)
            .layer(middleware::from_fn_with_state(api.clone(), auth::require_token))
            .layer(DefaultBodyLimit::max(FILE_BYTES_MAX))
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(ready))
            .with_state(api)
    }

    /// Reads the database, on a thread that may block.
    async fn read<T: Send + 'static>(
        self: &Arc<Api>,
        read: impl FnOnce(&Database) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, Refusal> {
        let api = self.clone();
        let work = move || read(&api.records.lock().unwrap_or_else(PoisonError::into_inner));
        Ok(tokio::task::spawn_blocking(work)
            .await
            .map_err(|error| StoreError::Io(error.into()))??)
    }
}

async fn ready(State(api): Shared) -> Result<&'static str, Refusal> {
    match api.handle.store_error().await? {
        Some(_) => Err(Refusal::new(
            Refusal::UNAVAILABLE,
            "the store cannot be written",
            "see the server's output",
        )),
        None => Ok("ok\n"),
    }
}

async fn queues(State(api): Shared) -> Result<Json<Queues>, Refusal> {
    Ok(Json(api.handle.survey().await?.queues))
}

async fn nodes(State(api): Shared) -> Result<Json<Vec<NodeState>>, Refusal> {
    Ok(Json(api.handle.survey().await?.nodes))
}

/// A query, whose errors read like all others.
struct Options<T>(T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Options<T> {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Options<T>, Refusal> {
        let bad = |error: axum::extract::rejection::QueryRejection| {
            Refusal::new(Refusal::BAD_INPUT, error.body_text(), "see /openapi.json")
        };
        Query::try_from_uri(&parts.uri).map(|Query(options)| Options(options)).map_err(bad)
    }
}

impl From<StoreError> for Refusal {
    fn from(error: StoreError) -> Refusal {
        match error {
            StoreError::Ambiguous(_) => {
                Refusal::new(Refusal::CONFLICT, error, "write NAMESPACE/NAME, or the UID")
            }
            error => Refusal::new(
                Refusal::UNAVAILABLE,
                format!("the store cannot be read: {error}"),
                "see the server's home",
            ),
        }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let challenge =
            (self.status == Refusal::NO_TOKEN).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (status, challenge, Json(self)).into_response()
    }
}
