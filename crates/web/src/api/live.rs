//! The routes that ask a running job about its ranks.

use axum::extract::{Path, State};
use axum::{Extension, Json};
use remuster_controller::questions::{Answer, Question, ask_in_home};
use remuster_controller::server::Handle;
use remuster_controller::server::api::Refusal;
use remuster_core::model::record::Summary;
use remuster_store::Home;

use super::{Caller, Refused, Shared};

/// Asks a job, wherever its controller is. Anybody may see a status, but not the path in it.
pub(crate) async fn ask(
    home: &Home,
    server: Option<&Handle>,
    job: &Summary,
    who: Caller,
    question: Question,
) -> Result<Answer, Refusal> {
    let is_trusted = who.may_read_output(server, job).await?;
    match question {
        Question::Stacks if !is_trusted => return Err(Refusal::not_reader(&job.name)),
        Question::Checkpoint if matches!(who, Caller::Account(..)) => {
            who.require_to_act(job).await?
        }
        Question::Checkpoint if !is_trusted => {
            return Err(Refusal::not_owner(
                &job.name,
                job.user.as_deref().unwrap_or("another user"),
            ));
        }
        _ => {}
    }
    let hosted = match server {
        Some(server) => server.question(&job.uid, question.clone()).await?,
        None => None,
    };
    let (home, job) = (home.clone(), job.clone());
    let mut answer = match hosted {
        Some(answer) => answer,
        None => tokio::task::spawn_blocking(move || ask_in_home(&home, &job, &question))
            .await
            .map_err(|error| Refusal::new(Refusal::UNAVAILABLE, error, "ask again"))??,
    };
    if let Answer::Status(status) = &mut answer {
        status.checkpoint_path.take_if(|_| !is_trusted);
    }
    Ok(answer)
}

pub(super) async fn route(
    State(api): Shared,
    Extension(who): Extension<Caller>,
    Path(key): Path<String>,
    question: Question,
) -> Result<Json<Answer>, Refused> {
    let job = api.find(&who, key).await?.summary;
    Ok(Json(ask(&api.home, Some(&api.handle), &job, who, question).await?))
}
