//! What users ask of a running gang. A question comes through a server's API, or through the job's inbox.

use std::time::Duration;

use remuster_core::model::id::Uid;
use remuster_core::model::live::{Stacks, Status};
use remuster_core::model::record::{Phase, Summary};
use remuster_core::work::gang::Gang;
use remuster_core::{Time, WorkContext};
use remuster_store::{Database, Home, Inbox, ReturnAddress};
use serde::{Deserialize, Serialize};

use crate::server::api::Refusal;
use crate::server::handle::Reply;

/// A controller looks into its inbox twice a second, but a shared file system may take longer to show it.
const TAKEN_WITHIN: Duration = Duration::from_secs(10);
/// Nodes that have not sent their stacks by then are shown without them.
const STACKS_TIMEOUT: Duration = Duration::from_secs(6);
/// Every question but one for a checkpoint is answered within this time.
const ANSWERED_WITHIN: Duration = Duration::from_secs(20);
const CHECKPOINT_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Question {
    Status,
    Stacks,
    Checkpoint,
    Cancel { user: String },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Answer {
    Status(Box<Status>),
    Stacks(Vec<Stacks>),
    Checkpoint(Saved),
}

/// A checkpoint that was asked for has been written.
#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Saved {
    pub step: u64,
}

/// Whoever waits for an answer.
pub enum Asker {
    Server(Reply<Option<Answer>>),
    Inbox(ReturnAddress),
}

impl Asker {
    pub(crate) fn tell(self, answer: Result<Answer, Refusal>) {
        match self {
            Asker::Server(reply) => drop(reply.send(answer.map(Some))),
            // A refusal's JSON has no status, since HTTP carries that apart.
            Asker::Inbox(address) => address.send(&answer.map_err(|own| (own.status, own))),
        }
    }
}

/// The questions to one gang that take a while to answer.
#[derive(Default)]
pub(crate) struct OpenQuestions {
    /// Each with its probe and its deadline.
    stacks: Vec<(Asker, u64, Time)>,
    checkpoint: Vec<Asker>,
}

impl OpenQuestions {
    pub fn take(
        &mut self,
        gang: &mut Gang,
        cx: &mut WorkContext<'_>,
        question: Question,
        asker: Asker,
    ) {
        match question {
            Question::Status => asker.tell(Ok(Answer::Status(Box::new(gang.status(cx))))),
            Question::Cancel { user } => {
                gang.handle_cancel(cx, &user);
                asker.tell(Ok(Answer::Status(Box::new(gang.status(cx)))))
            }
            Question::Stacks => match gang.handle_stacks_wanted(cx) {
                Some(probe) => self.stacks.push((asker, probe, cx.now + STACKS_TIMEOUT)),
                None => asker.tell(Err(no_ranks(&gang.spec().name, gang.phase()))),
            },
            Question::Checkpoint => match gang.handle_checkpoint_wanted(cx) {
                Ok(()) => self.checkpoint.push(asker),
                Err(why) => asker.tell(Err(not_saved(gang, why))),
            },
        }
    }

    /// Answers the questions whose answers have become known.
    pub fn answer(&mut self, gang: &Gang, now: Time) {
        for (asker, probe, deadline) in std::mem::take(&mut self.stacks) {
            match gang.stacks(probe, now >= deadline) {
                Some(stacks) => asker.tell(Ok(Answer::Stacks(stacks))),
                None => self.stacks.push((asker, probe, deadline)),
            }
        }
        if let Some(outcome) = self.checkpoint.first().and_then(|_| gang.checkpoint_outcome()) {
            let answer = || {
                outcome
                    .as_ref()
                    .map(|&step| Answer::Checkpoint(Saved { step }))
                    .map_err(|why| not_saved(gang, why))
            };
            self.checkpoint.drain(..).for_each(|asker| asker.tell(answer()));
        }
    }
}

fn not_saved(gang: &Gang, why: &str) -> Refusal {
    let hint = "`remuster status` shows its ranks; docs/reference/running-jobs.md says which jobs can save on request";
    Refusal::new(
        Refusal::CONFLICT,
        format!("{} saved no checkpoint: {why}", gang.spec().name),
        hint,
    )
}

pub(crate) fn no_ranks(name: &str, phase: Phase) -> Refusal {
    let hint = "`remuster report` shows its history, and any pods or tasks that it has";
    Refusal::new(
        Refusal::CONFLICT,
        format!("{name} is {phase}, and runs no ranks that remuster watches"),
        hint,
    )
}

/// The answer for a job that has no ranks.
pub fn answer_of_idle(job: &Summary, question: &Question) -> Result<Answer, Refusal> {
    match question {
        Question::Status => Ok(Answer::Status(Box::new(Status::of_idle(job)))),
        _ => Err(no_ranks(&job.name, job.phase)),
    }
}

/// Asks a job whose controller shares this home, and waits for the answer.
pub fn ask_in_home(home: &Home, job: &Summary, question: &Question) -> Result<Answer, Refusal> {
    let is_pending = job.phase == Phase::Pending && !matches!(question, Question::Cancel { .. });
    if job.phase.has_ended() || is_pending {
        return answer_of_idle(job, question);
    }
    let limit =
        if *question == Question::Checkpoint { CHECKPOINT_TIMEOUT } else { ANSWERED_WITHIN };
    let is_pointless = |waited| {
        waited > limit || (waited > Duration::from_secs(1) && ended(home, &job.uid).is_some())
    };
    let id = uuid::Uuid::new_v4().simple().to_string();
    let unavailable = |why: String, hint| {
        Refusal::new(Refusal::UNAVAILABLE, format!("{} cannot be asked: {why}", job.name), hint)
    };
    match Inbox::of(home, &job.uid).ask(&id, question, TAKEN_WITHIN, is_pointless) {
        Ok(Some(Ok(answer))) => Ok(answer),
        Ok(Some(Err((status, refusal)))) => Err(Refusal { status, ..refusal }),
        Ok(None) => match ended(home, &job.uid) {
            Some(job) => answer_of_idle(&job, question),
            None => Err(unavailable(
                "its controller does not answer".into(),
                "it may be suspended, or between allocations; see `remuster report`",
            )),
        },
        Err(error) => Err(unavailable(error.to_string(), "see that the home can be written")),
    }
}

fn ended(home: &Home, uid: &Uid) -> Option<Summary> {
    let job = Database::open_existing(home).ok()??.find(uid).ok()??.summary;
    job.phase.has_ended().then_some(job)
}
