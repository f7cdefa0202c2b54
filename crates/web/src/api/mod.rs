//! The HTTP API. `openapi` lists its routes.

mod admin;
mod auth;
mod caller;
mod jobs;
pub(crate) mod live;
mod metrics;
mod openapi;
mod streams;

use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

pub use auth::{Keys, TOKEN_HEADER, dashboard_key, token_hash};
pub(crate) use auth::{key_of_token, require_key};
use axum::extract::{DefaultBodyLimit, FromRequestParts, Query, State};
use axum::http::request::Parts;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router, middleware};
pub(crate) use caller::Caller;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use remuster_core::model::cost::Costs;
use remuster_core::model::trace::Trace;
use remuster_formats::FILE_BYTES_MAX;
use remuster_formats::job::Target;
use remuster_protocol::accept::Bounded;
use remuster_store::{Database, Home, Principal, StoreError};
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;

use crate::dashboard::Dashboard;
use crate::webhook::{self, Address};
use remuster_controller::questions::Question;
use remuster_controller::server::Handle;
use remuster_controller::server::api::{CostOptions, NodeState, Queues, Refusal, TraceOptions};
use remuster_controller::server::cluster::{Registry, Right};

const CONNECTIONS_MAX: u32 = 4096;
/// Connections take one in this many of the process's descriptors, which leaves the rest to jobs.
const DESCRIPTOR_SHARE: u32 = 8;
/// The timeout for a request's head, and again for its body. It also ends idle connections.
const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// Log streams are limited, since each takes a thread.
const LOG_STREAMS_MAX: usize = 128;

pub struct Api {
    handle: Handle,
    /// The backend that job files are parsed for.
    pub target: Target,
    registry: Option<Arc<dyn Registry>>,
    home: Home,
    keys: Arc<Keys>,
    records: Mutex<Database>,
    log_streams: Arc<Semaphore>,
    losses: metrics::Losses,
    /// Large files are parsed one at a time, which bounds the memory that their trees take.
    parsing: tokio::sync::Mutex<()>,
}

type Shared = State<Arc<Api>>;

impl Api {
    pub fn new(
        handle: Handle,
        registry: Option<Arc<dyn Registry>>,
        home: Home,
        tokens: &[&str],
        owner: Principal,
    ) -> Result<Api, StoreError> {
        let mut keys = Keys::new(tokens, owner, Some(Database::open(&home)?));
        keys.cluster.clone_from(&registry);
        Ok(Api {
            handle,
            target: if registry.is_some() { Target::Kubernetes } else { Target::Local },
            registry,
            keys: Arc::new(keys),
            records: Mutex::new(Database::open(&home)?),
            log_streams: Arc::new(Semaphore::new(LOG_STREAMS_MAX)),
            losses: metrics::Losses::new(),
            parsing: tokio::sync::Mutex::new(()),
            home,
        })
    }

    /// Posts events to a webhook from now on. The receiver hears of everybody's jobs, so it gets no job output.
    pub fn announce(&self, address: Address, log: fn(&str)) -> impl Future<Output = ()> + use<> {
        webhook::announce_without_output(address, self.handle.subscribe(), self.home.clone(), log)
    }

    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    pub async fn serve(self, listener: std::net::TcpListener) -> io::Result<()> {
        serve(self.router(), listener, true).await
    }

    fn router(self) -> Router {
        let (home, keys) = (self.home.clone(), self.keys.clone());
        let dashboard = Dashboard::new(home, Some(self.handle.clone()), self.registry.clone());
        let unknown = async || no_route();
        Router::new()
            .route("/v1/jobs", get(jobs::list).post(jobs::submit))
            .route("/v1/jobs/{job}", get(jobs::report).delete(jobs::remove))
            .route("/v1/jobs/{job}/explain", get(jobs::explain))
            .route("/v1/jobs/{job}/logs", get(streams::logs))
            .route(
                "/v1/jobs/{job}/status",
                get(|api, who, key| live::route(api, who, key, Question::Status)),
            )
            .route(
                "/v1/jobs/{job}/stacks",
                get(|api, who, key| live::route(api, who, key, Question::Stacks)),
            )
            .route(
                "/v1/jobs/{job}/checkpoint",
                post(|api, who, key| live::route(api, who, key, Question::Checkpoint)),
            )
            .route("/v1/jobs/{job}/{command}", post(jobs::command))
            .route("/v1/queues", get(queues).put(admin::set_queues))
            .route("/v1/costs", get(costs))
            .route("/v1/trace", get(trace))
            .route("/v1/nodes", get(nodes))
            .route("/v1/nodes/{node}/{command}", post(admin::set_node_health))
            .route("/v1/events", get(streams::events))
            .route("/metrics", get(metrics::render))
            .route("/openapi.json", get(async || Json(openapi::document())))
            .fallback(unknown)
            .method_not_allowed_fallback(unknown)
            .layer(middleware::from_fn_with_state(keys.clone(), auth::require_token))
            .layer(DefaultBodyLimit::max(FILE_BYTES_MAX))
            .route("/v1/sign-in", post(auth::sign_in))
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(ready))
            .with_state(Arc::new(self))
            .merge(dashboard.router(keys))
    }

    /// Reads the jobs that `who` may see.
    async fn read<T: Send + 'static>(
        self: &Arc<Api>,
        who: &Caller,
        read: impl FnOnce(&Database) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, Refusal> {
        let namespaces = who.namespaces(self.read_within(None, Database::namespaces)).await?;
        self.read_within(namespaces, read).await
    }

    /// Reads the database, on a thread that may block.
    async fn read_within<T: Send + 'static>(
        self: &Arc<Api>,
        namespaces: Option<Vec<String>>,
        read: impl FnOnce(&Database) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, Refusal> {
        let api = self.clone();
        let work = move || {
            let mut database = api.records.lock().unwrap_or_else(PoisonError::into_inner);
            database.restrict(namespaces.as_deref());
            read(&database)
        };
        Ok(tokio::task::spawn_blocking(work)
            .await
            .map_err(|error| StoreError::Io(error.into()))??)
    }
}

/// Answers requests for a server that is alive, but is waiting to become the leader.
pub async fn stand_by(listener: std::net::TcpListener) -> io::Result<()> {
    let cause = "this server is not the leader";
    let router = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(async || "ok\n"))
        .fallback(async move || {
            Refused(Refusal::new(Refusal::UNAVAILABLE, cause, "ask again, or ask the leader"))
        });
    // Keep-alive is off, or a connection would still get these answers once this server leads.
    serve(router, listener, false).await
}

pub(crate) async fn serve(
    router: Router,
    listener: std::net::TcpListener,
    keep_alive: bool,
) -> io::Result<()> {
    let listener = Bounded::new(listener, CONNECTIONS_MAX, DESCRIPTOR_SHARE)?;
    loop {
        let (stream, _, permit) = listener.next().await;
        let service = TowerToHyperService::new(router.clone());
        let mut builder = http1::Builder::new();
        builder
            .keep_alive(keep_alive)
            .timer(TokioTimer::new())
            .header_read_timeout(READ_TIMEOUT)
            .max_buf_size(64 << 10);
        let connection = builder.serve_connection(TokioIo::new(stream), service);
        tokio::spawn(async move {
            let mut connection = std::pin::pin!(connection);
            tokio::select! {
                biased;
                result = &mut connection => result,
                // Another client is waiting to connect. This connection closes once it has no request in
                // progress.
                () = permit.wanted() => {
                    connection.as_mut().graceful_shutdown();
                    connection.await
                }
            }
        });
    }
}

fn no_route() -> Refused {
    Refusal::new(Refusal::NOT_FOUND, "there is no such route", "see /openapi.json").into()
}

async fn ready(State(api): Shared) -> Result<&'static str, Refused> {
    match api.handle.store_error().await? {
        Some(_) => Err(Refusal::new(
            Refusal::UNAVAILABLE,
            "the store cannot be written",
            "see the server's output",
        )
        .into()),
        None => Ok("ok\n"),
    }
}

async fn queues(
    State(api): Shared,
    Extension(who): Extension<Caller>,
) -> Result<Json<Queues>, Refused> {
    // Queues show what every tenant uses.
    who.require(Right::SeeJobs { namespace: None }).await?;
    Ok(Json(api.handle.survey().await?.queues))
}

async fn nodes(
    State(api): Shared,
    Extension(who): Extension<Caller>,
) -> Result<Json<Vec<NodeState>>, Refused> {
    who.require(Right::SeeNodes).await?;
    Ok(Json(api.handle.survey().await?.nodes))
}

async fn costs(
    State(api): Shared,
    Extension(who): Extension<Caller>,
    Options(options): Options<CostOptions>,
) -> Result<Json<Costs>, Refused> {
    who.require(Right::SeeNodes).await?;
    let costs = api.read_within(None, move |database| database.costs(options.since_ms)).await?;
    Ok(Json(who.visible_costs(costs).await))
}

async fn trace(
    State(api): Shared,
    Extension(who): Extension<Caller>,
    Options(TraceOptions { since_ms, repair_ms }): Options<TraceOptions>,
) -> Result<Json<Trace>, Refused> {
    who.require(Right::SeeNodes).await?;
    let (now, repair) = (remuster_controller::wall_clock(), Duration::from_millis(repair_ms));
    Ok(Json(api.read_within(None, move |database| database.trace(since_ms, now, repair)).await?))
}

/// Extracts a request's query, and reports its errors in the API's usual form.
pub(crate) struct Options<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Options<T> {
    type Rejection = Refused;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Options<T>, Refused> {
        let bad = |error: axum::extract::rejection::QueryRejection| {
            Refusal::new(Refusal::BAD_INPUT, error.body_text(), "see /openapi.json").into()
        };
        Query::try_from_uri(&parts.uri).map(|Query(options)| Options(options)).map_err(bad)
    }
}

/// A refusal as the answer to a request.
pub(crate) struct Refused(Refusal);

impl<T: Into<Refusal>> From<T> for Refused {
    fn from(refusal: T) -> Refused {
        Refused(refusal.into())
    }
}

impl IntoResponse for Refused {
    fn into_response(self) -> Response {
        let Refused(refusal) = self;
        let status =
            StatusCode::from_u16(refusal.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let challenge =
            (refusal.status == Refusal::NO_TOKEN).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (status, challenge, Json(refusal)).into_response()
    }
}
