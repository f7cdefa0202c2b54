//! The routes that submit, read and act on jobs.

use crate::api::Refused;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Bytes, HttpBody};
use axum::extract::{FromRequest, Path, Request, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use remuster_core::job;
use remuster_core::model::record::{Phase, Report, Summary};
use remuster_formats::FILE_BYTES_MAX;
use remuster_store::{Database, Listed};

use super::{Api, Caller, Options, READ_TIMEOUT, Shared};
use remuster_controller::server::NewJobs;
use remuster_controller::server::api::{
    Command, Explanation, Page, Refusal, ReportOptions, SubmitOptions, Submitted,
};
use remuster_controller::server::cluster::{Registry, Right};

/// A larger file is parsed on another thread, so that it holds up no other request.
const PARSED_AT_ONCE_BYTES_MAX: usize = 16 << 10;

impl Api {
    pub(super) async fn find(
        self: &Arc<Api>,
        who: &Caller,
        key: String,
    ) -> Result<Listed, Refusal> {
        // Through the API server's proxy, a slash has to be escaped twice.
        let key = if self.registry.is_some() { key.replace("%2F", "/") } else { key };
        let missing = Refusal::unknown_job(&key);
        self.read(who, move |database| database.find(&key)).await?.ok_or(missing)
    }

    /// As much of `explanation` as `who` may see.
    async fn show(
        &self,
        explanation: Explanation,
        job: &Summary,
        who: Caller,
    ) -> Result<Json<Explanation>, Refused> {
        let may_read = who.may_read_output(Some(&self.handle), job).await?;
        Ok(Json(if may_read { explanation } else { explanation.without_output() }))
    }
}

pub(super) async fn body(request: Request) -> Result<Bytes, Refusal> {
    let too_large = || {
        Refusal::new(
            Refusal::TOO_LARGE,
            "the request is larger than the limit of 1 MiB",
            "split the file",
        )
    };
    let cut_short =
        || Refusal::new(Refusal::BAD_INPUT, "the request did not arrive whole", "send it again");
    if request.body().size_hint().lower() > FILE_BYTES_MAX as u64 {
        return Err(too_large());
    }
    let read = tokio::time::timeout(READ_TIMEOUT, Bytes::from_request(request, &())).await;
    read.map_err(|_| cut_short())?.map_err(|error| match error.status() {
        StatusCode::PAYLOAD_TOO_LARGE => too_large(),
        _ => cut_short(),
    })
}

pub(super) async fn submit(
    State(api): Shared,
    Extension(who): Extension<Caller>,
    Options(options): Options<SubmitOptions>,
    request: Request,
) -> Result<(StatusCode, Json<Submitted>), Refused> {
    let bytes = body(request).await?;
    let target = api.target;
    let jobs = if bytes.len() <= PARSED_AT_ONCE_BYTES_MAX {
        NewJobs::parse(target, &bytes, options)
    } else {
        let _turn = api.parsing.lock().await;
        let parsed =
            tokio::task::spawn_blocking(move || NewJobs::parse(target, &bytes, options)).await;
        parsed.map_err(|error| Refusal::new(Refusal::UNAVAILABLE, error, "send it again"))?
    };
    let submitted = match &api.registry {
        Some(registry) => submit_to_cluster(&api, &**registry, jobs?, &who).await?,
        None => api.handle.submit(jobs?, who.principal()).await?,
    };
    Ok((StatusCode::CREATED, Json(submitted)))
}

async fn submit_to_cluster(
    api: &Arc<Api>,
    registry: &dyn Registry,
    new: NewJobs,
    who: &Caller,
) -> Result<Submitted, Refusal> {
    for job in &new.manifests {
        who.require(Right::Submit { namespace: &job.namespace, is_service: job.service.is_some() })
            .await?;
    }
    let mut jobs = Vec::new();
    for uid in registry.submit(new.objects).await? {
        jobs.push(match api.handle.explain(&uid).await? {
            Some(explanation) => explanation,
            None => Explanation::of(&api.find(who, uid.into()).await?.summary),
        });
    }
    Ok(Submitted { jobs, warnings: new.warnings })
}

pub(super) async fn list(
    State(api): Shared,
    Extension(who): Extension<Caller>,
    Options(page): Options<Page>,
) -> Result<Json<Vec<Summary>>, Refused> {
    let limit = page.limit.unwrap_or(Page::LIMIT_DEFAULT);
    if limit > Page::LIMIT_MAX {
        let cause = format!("a page has at most {} jobs", Page::LIMIT_MAX);
        return Err(
            Refusal::new(Refusal::BAD_INPUT, cause, "ask for the next one with `before`").into()
        );
    }
    let jobs =
        api.read(&who, move |database| database.jobs(Some(limit), page.before.as_deref())).await?;
    let mut shown = Vec::new();
    for Listed { summary: job, .. } in jobs {
        // Few jobs have anything to withhold, and the others need no question to the engine.
        let public = job.clone().without_output();
        let is_whole = public == job || who.may_read_output(Some(&api.handle), &job).await?;
        shown.push(if is_whole { job } else { public });
    }
    Ok(Json(shown))
}

pub(super) async fn report(
    State(api): Shared,
    Extension(who): Extension<Caller>,
    Path(key): Path<String>,
    Options(options): Options<ReportOptions>,
) -> Result<Json<Report>, Refused> {
    let refused = match api.registry.as_ref().filter(|_| options.applied) {
        Some(registry) => {
            let key = key.replace("%2F", "/");
            let (namespace, name) =
                key.split_once('/').map_or((None, &*key), |(own, name)| (Some(own), name));
            // How long this takes must not tell of another tenant's jobs.
            let known = api.find(&who, key.clone()).await.ok().map(|job| job.summary);
            let namespace = namespace.or(known.as_ref().map(Summary::namespace));
            match who.require(Right::SeeJobs { namespace }).await {
                Ok(()) => registry.await_specs(namespace, name).await,
                Err(_) => Vec::new(),
            }
        }
        None => Vec::new(),
    };
    let job = api.find(&who, key.clone()).await?.summary;
    // A service goes on with its earlier spec, and would pass for updated.
    if let Some((_, refusal)) =
        refused.into_iter().find(|(uid, _)| *uid == job.uid && job.service.is_some())
    {
        return Err(refusal.into());
    }
    let may_read = who.may_read_output(Some(&api.handle), &job).await?;
    let report = api
        .read(&who, move |database| database.report(&job.uid))
        .await?
        .ok_or_else(|| Refusal::unknown_job(&key))?;
    Ok(Json(if may_read {
        report
    } else {
        report.without_output(remuster_controller::wall_clock())
    }))
}

pub(super) async fn remove(
    State(api): Shared,
    Extension(who): Extension<Caller>,
    Path(key): Path<String>,
) -> Result<Json<Summary>, Refused> {
    let listed = api.find(&who, key).await?;
    let job = &listed.summary;
    let may_read = who.may_read_output(Some(&api.handle), job).await?;
    who.require(Right::Delete { namespace: job.namespace(), is_service: job.service.is_some() })
        .await?;
    if matches!(who, Caller::Token(_)) && !may_read {
        let cause = format!("{} is another user's job", job.name);
        return Err(Refusal::new(Refusal::FORBIDDEN, cause, "ask its owner, or an admin").into());
    } else if !listed.is_removable() {
        return Err(Refusal::not_removable(job).into());
    }
    match &api.registry {
        Some(registry) => remove_from_cluster(&api, &**registry, job).await?,
        None => {
            let (home, uids) = (api.home.clone(), [job.uid.clone()]);
            let remove = move |_: &Database| Database::open(&home)?.remove(&uids);
            if api.read_within(None, remove).await? == 0 {
                return Err(Refusal::not_removable(job).into());
            }
        }
    }
    Ok(Json(listed.summary.without_output()))
}

/// Deletes a job in the cluster until the engine has forgotten it. Its report may be archived in between.
async fn remove_from_cluster(
    api: &Arc<Api>,
    registry: &dyn Registry,
    job: &Summary,
) -> Result<(), Refusal> {
    for pause_ms in (0..10).map(|round| 20 << round) {
        registry.remove(job).await?;
        tokio::time::sleep(Duration::from_millis(pause_ms)).await;
        let uid = job.uid.clone();
        if api.read_within(None, move |database| database.find(&uid)).await?.is_none() {
            return Ok(());
        }
    }
    let hint = "if another operator owns its pods, delete the job there";
    Err(Refusal::new(Refusal::CONFLICT, format!("the cluster still has {}", job.name), hint))
}

pub(super) async fn explain(
    State(api): Shared,
    Extension(who): Extension<Caller>,
    Path(key): Path<String>,
) -> Result<Json<Explanation>, Refused> {
    let job = api.find(&who, key).await?.summary;
    let explanation = api.handle.explain(&job.uid).await?.unwrap_or_else(|| Explanation::of(&job));
    api.show(explanation, &job, who).await
}

pub(super) async fn command(
    State(api): Shared,
    Extension(who): Extension<Caller>,
    Path((key, verb)): Path<(String, String)>,
    request: Request,
) -> Result<Json<Explanation>, Refused> {
    let command = match &*verb {
        "cancel" => Command::Cancel,
        "suspend" => Command::Suspend,
        "resume" => Command::Resume,
        "scale" => {
            Command::Scale(serde_json::from_slice(&body(request).await?).map_err(|error| {
                Refusal::new(Refusal::BAD_INPUT, error, r#"send JSON such as {"replicas": 4}"#)
            })?)
        }
        _ => return Err(super::no_route()),
    };
    let cancels = matches!(command, Command::Cancel);
    let Listed { summary: job, served, .. } = api.find(&who, key).await?;
    who.require_to_act(&job).await?;
    if !served && !job.phase.has_ended() {
        let cause = format!("{} belongs to a `remuster run`, and not to the server", job.name);
        return Err(Refusal::new(
            Refusal::CONFLICT,
            cause,
            "run `remuster cancel` in its home, with no --server",
        )
        .into());
    }
    if let Some(explanation) = api.handle.command(&job.uid, command, who.principal()).await? {
        return api.show(explanation, &job, who).await;
    }
    // The job has ended, perhaps because of this command.
    let job = api.find(&who, job.uid.to_string()).await.map_or(job, |found| found.summary);
    match job.phase {
        Phase::Terminated if cancels => api.show(Explanation::of(&job), &job, who).await,
        Phase::Pending => {
            let hint = "fix it, or delete it with kubectl";
            Err(Refusal::new(Refusal::CONFLICT, format!("{} has not been taken", job.name), hint)
                .into())
        }
        phase => Err(job::Refusal::ended(&job.name, phase).into()),
    }
}
