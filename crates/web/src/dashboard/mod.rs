//! Pages that show jobs, nodes, queues and services. They change nothing.
//!
//! `/` is a frame that holds no data. Its script asks `/dashboard/ROUTE` for the page of `#/ROUTE`,
//! again and again, and patches the difference in. All markup is made here, by templates that
//! escape whatever they are given.

mod costs;
mod frame;
mod incident;
mod job;
mod jobs;
mod live;
mod logs;
mod nodes;
mod parts;
mod queues;
mod services;
mod timeline;

use std::io;
use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::HeaderValue;
use axum::http::header::{self, HeaderName};
use axum::response::{Html, Response};
use axum::routing::get;
use axum::{Extension, Router, middleware};
pub use frame::standalone_report;
use maud::Markup;
use remuster_core::Time;
use remuster_core::model::id::Uid;
use remuster_core::model::record::{Report, Summary};
use remuster_store::{Database, Home, JobIncident, Listed};
use tokio::sync::Semaphore;

use crate::api::{self, Caller, Keys, Options, Refused};
use remuster_controller::server::api::{Explanation, Refusal};
use remuster_controller::server::cluster::Registry;
use remuster_controller::server::{Handle, Survey};

/// Few pages are rendered at once, since each takes a thread and the jobs come first.
const RENDERS_MAX: usize = 2;
const HEADERS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
         img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-store"),
];

pub struct Dashboard {
    home: Home,
    /// Without a server, the pages show what the home's database has.
    server: Option<Handle>,
    registry: Option<Arc<dyn Registry>>,
    renders: Arc<Semaphore>,
}

/// What one request sees. It lives on a thread that may block.
struct View<'a> {
    dashboard: &'a Dashboard,
    database: Database,
    who: Caller,
    now: Time,
}

type Page = Result<Markup, Refusal>;
type Shared = State<Arc<Dashboard>>;
type Who = Extension<Caller>;

impl Dashboard {
    pub fn new(home: Home, server: Option<Handle>, registry: Option<Arc<dyn Registry>>) -> Self {
        Dashboard { home, server, registry, renders: Arc::new(Semaphore::new(RENDERS_MAX)) }
    }

    /// Serves the dashboard alone, without the API.
    pub async fn serve(self, keys: Keys, listener: std::net::TcpListener) -> io::Result<()> {
        api::serve(self.router(Arc::new(keys)), listener, true).await
    }

    pub(crate) fn router(self, keys: Arc<Keys>) -> Router {
        macro_rules! page {
            ($render:path $(, $key:ident)?) => {
                get(async |State(own): Shared, Extension(who): Who, $(Path($key): Path<String>,)? query: Result<Options<_>, Refused>| {
                    let Options(query) = query.map_err(|_| unknown_page())?;
                    own.render(who, move |view| $render(view, $(&$key,)? &query)).await
                })
            };
        }
        let asset = |kind, text| get(async move || ([(header::CONTENT_TYPE, kind)], text));
        Router::new()
            .route("/dashboard/jobs", page!(jobs::page))
            .route("/dashboard/jobs/{job}", page!(job::page, job))
            .route("/dashboard/jobs/{job}/logs", page!(logs::page, job))
            .route("/dashboard/jobs/{job}/ranks", page!(live::ranks_page, job))
            .route("/dashboard/jobs/{job}/stacks", page!(live::stacks_page, job))
            .route("/dashboard/nodes", page!(nodes::page))
            .route("/dashboard/queues", page!(queues::page))
            .route("/dashboard/services", page!(services::page))
            .route("/dashboard/costs", page!(costs::page))
            .route("/dashboard/{*rest}", get(async || unknown_page()))
            .route("/dashboard/key", get(api::key_of_token))
            .layer(middleware::from_fn_with_state(keys, api::require_key))
            .route("/", get(async || Html(frame::frame().into_string())))
            .route("/dashboard.css", asset("text/css; charset=utf-8", frame::STYLE))
            .route("/dashboard.js", asset("text/javascript; charset=utf-8", frame::SCRIPT))
            .layer(middleware::map_response(async |mut answer: Response| {
                let headers = HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value)));
                answer.headers_mut().extend(headers);
                answer
            }))
            .with_state(Arc::new(self))
    }

    async fn render(
        self: Arc<Self>,
        who: Caller,
        render: impl FnOnce(&View<'_>) -> Page + Send + 'static,
    ) -> Result<Html<String>, Refused> {
        let turn = self.renders.clone().acquire_owned().await;
        let work = move || {
            let (_turn, now) = (turn, remuster_controller::wall_clock());
            let mut database = Database::open_existing(&self.home)?.ok_or_else(|| {
                Refusal::new(Refusal::NOT_FOUND, "this home has no jobs yet", "start one")
            })?;
            let visible = who.namespaces(async { Ok(database.namespaces()?) });
            let visible = tokio::runtime::Handle::current().block_on(visible)?;
            database.restrict(visible.as_deref());
            render(&View { dashboard: &self, database, who, now })
        };
        let failed = |error| Refusal::new(Refusal::UNAVAILABLE, error, "try again");
        Ok(Html(tokio::task::spawn_blocking(work).await.map_err(failed)??.into_string()))
    }
}

fn unknown_page() -> Refused {
    Refusal::new(Refusal::NOT_FOUND, "there is no such page", "check its address").into()
}

impl View<'_> {
    fn wait<T>(&self, work: impl Future<Output = T>) -> T {
        tokio::runtime::Handle::current().block_on(work)
    }

    fn survey(&self) -> Result<Option<Survey>, Refusal> {
        self.dashboard.server.as_ref().map(|server| self.wait(server.survey())).transpose()
    }

    fn find(&self, key: &str) -> Result<Listed, Refusal> {
        self.database.find(key)?.ok_or_else(|| Refusal::unknown_job(key))
    }

    /// As much of a job's report as the viewer may see, or `None` if the job has been deleted.
    fn report(&self, uid: &Uid) -> Result<Option<Report>, Refusal> {
        let Some(report) = self.database.report(uid)? else { return Ok(None) };
        let may_read = self.may_read_output(&report.job)?;
        Ok(Some(if may_read { report } else { report.without_output(self.now) }))
    }

    /// The latest incidents on a node, without any output that the viewer may not see.
    fn incidents_on(&self, node: &str, limit: u32) -> Result<Vec<JobIncident>, Refusal> {
        let show = |sighted: JobIncident| match self.database.find(&sighted.uid)? {
            Some(job) if self.may_read_output(&job.summary)? => Ok(sighted),
            _ => Ok(JobIncident { incident: sighted.incident.without_output(), ..sighted }),
        };
        self.database.incidents_on(node, limit)?.into_iter().map(show).collect()
    }

    fn show(&self, explanation: Explanation, job: &Summary) -> Result<Explanation, Refusal> {
        Ok(if self.may_read_output(job)? { explanation } else { explanation.without_output() })
    }

    fn may_read_output(&self, job: &Summary) -> Result<bool, Refusal> {
        self.wait(self.who.may_read_output(self.dashboard.server.as_ref(), job))
    }

    /// What a job waits for, if it does.
    fn holdup(&self, job: &Summary) -> Result<Option<Explanation>, Refusal> {
        let server = self.dashboard.server.as_ref().filter(|_| !job.phase.is_final());
        let explained = server.map(|server| self.wait(server.explain(&job.uid))).transpose()?;
        let holdup = explained.flatten().filter(|own| own.waiting || own.reason.is_some());
        holdup.map(|holdup| self.show(holdup, job)).transpose()
    }
}
