//! The routes that change queues and nodes.

use crate::api::Refused;
use axum::extract::{Path, Request, State};
use axum::{Extension, Json};
use remuster_formats::queues;

use super::jobs::body;
use super::{Caller, Options, Shared};
use remuster_controller::server::api::{
    NodeState, QuarantineOptions, Queues, Refusal, SubmitOptions,
};
use remuster_controller::server::cluster::Right;

pub(super) async fn set_queues(
    State(api): Shared,
    Extension(who): Extension<Caller>,
    Options(options): Options<SubmitOptions>,
    request: Request,
) -> Result<Json<Queues>, Refused> {
    who.require(Right::ChangeQueues).await?;
    let Some(registry) = &api.registry else {
        let cause = "this server reads its queues from a file";
        return Err(
            Refusal::new(Refusal::CONFLICT, cause, "edit that, and it is read again").into()
        );
    };
    let (file, bytes) = (options.file.unwrap_or("<request>".into()), body(request).await?);
    let _turn = api.parsing.lock().await;
    let parsed = queues::parse(&file, &bytes).map_err(Refusal::of_file)?;
    let text =
        remuster_formats::decode(&file, &bytes).map_err(|bad| Refusal::of_file(vec![bad]))?;
    registry.set_queues(text).await?;
    api.handle.configure(Ok(parsed)).await;
    Ok(Json(api.handle.survey().await?.queues))
}

pub(super) async fn set_node_health(
    State(api): Shared,
    Extension(who): Extension<Caller>,
    Path((node, verb)): Path<(String, String)>,
    Options(options): Options<QuarantineOptions>,
) -> Result<Json<Vec<NodeState>>, Refused> {
    who.require(Right::ChangeNodes).await?;
    let reason = match &*verb {
        "quarantine" => Some(options.reason.unwrap_or(QuarantineOptions::REASON_DEFAULT.into())),
        "release" => None,
        _ => return Err(super::no_route()),
    };
    api.handle.quarantine(node.clone(), options.device, reason).await?;
    let mut nodes = api.handle.survey().await?.nodes;
    nodes.retain(|state| state.name == node);
    Ok(Json(nodes))
}
