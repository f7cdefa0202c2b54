//! The routes that change queues and nodes.

use crate::api::Refused;
use axum::extract::{Path, Request, State};
use axum::{Extension, Json};
use remuster_formats::queues;
use remuster_store::Principal;

use super::jobs::body;
use super::{Options, Shared};
use remuster_controller::server::api::{
    NodeState, QuarantineOptions, Queues, Refusal, SubmitOptions,
};

fn require_admin(who: &Principal) -> Result<(), Refusal> {
    let hint = "use the server's own token, or one made with --admin";
    who.admin.then_some(()).ok_or(Refusal::new(Refusal::FORBIDDEN, "this is for admins", hint))
}

pub(super) async fn set_queues(
    State(api): Shared,
    Extension(who): Extension<Principal>,
    Options(options): Options<SubmitOptions>,
    request: Request,
) -> Result<Json<Queues>, Refused> {
    require_admin(&who)?;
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
    Extension(who): Extension<Principal>,
    Path((node, verb)): Path<(String, String)>,
    Options(options): Options<QuarantineOptions>,
) -> Result<Json<Vec<NodeState>>, Refused> {
    require_admin(&who)?;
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
