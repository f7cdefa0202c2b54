//! A job's status: what `kubectl` shows, and the writing of that and of its record.

use std::sync::Arc;
use std::time::Duration;

use remuster_controller::server::cluster::{News, Writes};
use remuster_core::Time;
use remuster_core::model::id::Uid;
use remuster_core::model::pod::PodPhase;
use remuster_core::model::record::{Incident, Phase, Summary};
use remuster_core::model::service::{ServiceSummary, UpdateState};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Reply, record};
use crate::api::{self, Answer, Api, Failure, Patch};
use crate::objects::{Meta, Object, timestamp};
use crate::outbox::{Input, Throttle, Tone, Waiting};
use crate::pod_builder::JOB_UID;
use crate::site::Site;

/// Ranks wait this long for their job's record, and are then recovered without it.
const PATIENCE: Duration = Duration::from_secs(1);
const CONFLICTS_MAX: usize = 5;
pub const ACCEPTED: &str = "Accepted";

/// Fields may be added, but never renamed or removed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    /// The job's phase, as `remuster jobs` shows it.
    pub phase: String,
    /// The state of a ModelService. `ready` then counts its instances, as in `embed 1/2, rank 2/2`.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub state: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub ready: String,
    /// The ready instances of a ModelService's first stage. With `selector`, this is its scale.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<u32>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub selector: String,
    /// Why the job waits, or why it has ended.
    pub message: String,
    pub queue: String,
    /// How many pods are pending. The next fields count the other phases.
    pub pending: u32,
    pub running: u32,
    pub succeeded: u32,
    pub failed: u32,
    pub attempts: u32,
    pub retries_used: u32,
    pub retries_left: u32,
    pub incidents: u32,
    pub last_incident: String,
    pub downtime_ms: u64,
    /// The conditions are Accepted, Scheduled, Running, Completed and Failed, and for a ModelService Updated.
    pub conditions: Vec<Condition>,
    pub observed_generation: u64,
    /// The term of the leader that wrote this status. A leader of an earlier term leaves it alone.
    pub term: u64,
    /// The state from which a new server resumes the job. Only remuster reads it.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub record: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    pub last_transition_time: String,
}

impl Status {
    fn set(&mut self, now: Time, kind: &str, holds: bool, reason: &str, message: &str) {
        let position = self.conditions.iter().position(|condition| condition.kind == kind);
        let position = position.unwrap_or_else(|| {
            self.conditions.push(Condition { kind: kind.into(), ..Condition::default() });
            self.conditions.len() - 1
        });
        let (condition, status) =
            (&mut self.conditions[position], if holds { "True" } else { "False" });
        if condition.status != status {
            (condition.status, condition.last_transition_time) = (status.into(), timestamp(now));
        }
        (condition.reason, condition.message) = (reason.into(), message.into());
    }
}

/// Turns a reason's code into a condition's reason, so that `no-room` becomes `NoRoom`.
fn camel_case(word: &str) -> String {
    let capital = |part: &str| part.get(..1).map(|first| first.to_uppercase() + &part[1..]);
    word.split('-').filter_map(capital).collect()
}

/// Writes the latest of a job's statuses, one at a time. They are numbered from 1.
pub struct Writer {
    /// The latest status, without its term and its record.
    status: Status,
    record: Arc<str>,
    /// The object's last known `resourceVersion`.
    version: String,
    /// The generation of the spec that is being examined.
    generation: u64,
    begun: u64,
    durable: u64,
    /// Since when a status has waited to be written, and whether that is longer than `PATIENCE`.
    waited: Option<(Time, bool)>,
    throttle: Throttle,
    failing: bool,
}

impl Writer {
    pub fn new(meta: &Meta, found: &Value) -> Writer {
        let status = Status::deserialize(found).unwrap_or_default();
        let status = Status { term: 0, record: String::new(), ..status };
        let (record, begun, durable, waited, throttle, failing) = Default::default();
        Writer {
            generation: status.observed_generation,
            status,
            record,
            version: meta.resource_version.clone(),
            begun,
            durable,
            waited,
            throttle,
            failing,
        }
    }

    pub fn resume(&mut self, record: String) {
        self.record = record.into();
    }

    pub fn abandon(&mut self) {
        (self.durable, self.waited) = (u64::MAX, None);
    }

    pub fn begun(&self) -> u64 {
        self.begun
    }

    pub fn durable(&self) -> u64 {
        self.durable
    }

    pub fn is_idle(&self) -> bool {
        self.durable >= self.begun
    }

    pub fn progress(&self, is_cut_off: bool) -> Writes {
        let overdue = is_cut_off || self.failing || self.waited.is_some_and(|(_, long)| long);
        Writes { begun: self.begun, durable: self.durable, overdue }
    }

    /// Marks the pending write as overdue after `PATIENCE`. Returns whether it has just become so.
    pub fn lose_patience(&mut self, now: Time) -> bool {
        let waited = self.waited.as_mut().filter(|(since, long)| !long && *since + PATIENCE <= now);
        waited.map(|(_, long)| *long = true).is_some()
    }

    pub fn due_at(&self, now: Time) -> Option<Time> {
        let patience = self.waited.filter(|(_, long)| !long).map(|(since, _)| since + PATIENCE);
        patience.into_iter().chain(self.throttle.free_at(now)).min()
    }

    fn touch(&mut self, now: Time) {
        self.begun += 1;
        if !self.is_idle() {
            self.waited.get_or_insert((now, false));
        }
    }

    /// Edits the status, and returns whether that has changed anything.
    fn edit(&mut self, now: Time, edit: impl FnOnce(&mut Status)) -> bool {
        let before = self.status.clone();
        edit(&mut self.status);
        (self.status != before).then(|| self.touch(now)).is_some()
    }

    pub fn store(&mut self, now: Time, record: String) {
        if *self.record != record {
            self.record = record.into();
            self.touch(now);
        }
    }

    /// Notes the spec's generation. It is written along with the verdict on whether that spec is accepted.
    pub fn observe(&mut self, generation: u64) {
        self.generation = generation;
    }

    pub fn show_acceptance(&mut self, now: Time, refusal: Option<(&str, &str)>) -> bool {
        let ((reason, why), generation) = (refusal.unwrap_or((ACCEPTED, "")), self.generation);
        self.edit(now, |status| {
            status.observed_generation = generation;
            status.set(now, ACCEPTED, refusal.is_none(), reason, why)
        })
    }

    pub fn show_untaken(&mut self, now: Time, why: &str) {
        self.edit(now, |status| {
            (status.phase, status.message) = (Phase::Pending.to_string(), why.into())
        });
    }

    pub fn show_job(
        &mut self,
        site: &Site,
        meta: &Meta,
        job: &Summary,
        count: impl Fn(PodPhase) -> u32,
        wait: Option<&Waiting>,
        last: Option<&Incident>,
    ) {
        let (now, phase) = (site.now, job.phase.to_string());
        let failure = job.service.as_ref().and_then(|service| service.reason.as_deref());
        let message =
            job.reason.as_deref().or(failure).or(wait.map(|wait| &*wait.cause)).unwrap_or_default();
        let first_stage = job.service.as_ref().and_then(|service| service.stages.first());
        let reason = wait.map(|wait| camel_case(&wait.reason));
        let event = |tone, reason, text: &str| {
            site.outbox.event(now, (meta.kind(), meta), tone, reason, text)
        };
        if self.durable == u64::MAX {
            return;
        } else if self.status.phase != phase && job.phase != Phase::Pending {
            let tone = if job.phase == Phase::Failed { Tone::Warning } else { Tone::Normal };
            let reason = job.reason.as_deref().map(remuster_core::privacy::without_quotes);
            event(tone, &phase, &reason.unwrap_or_else(|| format!("the job is {phase}")));
        } else if reason
            .iter()
            .any(|reason| self.status.conditions.iter().all(|own| own.reason != *reason))
        {
            event(Tone::Normal, "Waiting", message);
        }
        self.edit(now, |status| {
            *status = Status {
                phase: phase.clone(),
                state: job.service.as_ref().map(|own| own.state.to_string()).unwrap_or_default(),
                ready: job.service.as_ref().map(ServiceSummary::ready).unwrap_or_default(),
                replicas: first_stage.map(|stage| stage.ready),
                selector: first_stage
                    .map(|stage| {
                        format!("{JOB_UID}={},volcano.sh/task-spec={}", meta.uid, stage.name)
                    })
                    .unwrap_or_default(),
                message: message.into(),
                queue: job.queue.clone().unwrap_or_default(),
                pending: count(PodPhase::Pending),
                running: count(PodPhase::Running),
                succeeded: count(PodPhase::Succeeded),
                failed: count(PodPhase::Failed),
                attempts: job.attempts,
                retries_used: job.retries_used,
                retries_left: job.retries_left,
                incidents: job.incident_count,
                last_incident: last.map(Incident::headline).unwrap_or_default(),
                downtime_ms: job.downtime_ms,
                ..std::mem::take(status)
            };
            let has_capacity = status.pending + status.running > 0;
            if !job.phase.has_ended() {
                let lack = if has_capacity { "" } else { message };
                let why = reason.as_deref().filter(|_| !has_capacity).unwrap_or("Scheduled");
                status.set(now, "Scheduled", has_capacity, why, lack);
            }
            status.set(
                now,
                "Running",
                job.phase == Phase::Running,
                reason.as_deref().unwrap_or(&phase),
                message,
            );
            if let Some(update) = job.service.as_ref().and_then(|service| service.update.as_ref()) {
                let (is_done, state) =
                    (update.state == UpdateState::Done, format!("{:?}", update.state));
                status.set(now, "Updated", is_done, &state, &update.to_string());
            }
            if job.phase.is_final() {
                let end = if job.phase == Phase::Completed { "Completed" } else { "Failed" };
                status.set(now, end, true, &phase, message);
            }
        });
    }

    pub fn write(&mut self, site: &Site, meta: &Meta) {
        if self.is_idle() || !self.throttle.is_free(site.now) {
            return;
        }
        self.throttle.begin();
        let (api, number, record) = (site.records.clone(), self.begun, self.record.clone());
        let mut status = Status { term: site.term, ..self.status.clone() };
        let (path, uid, version) = (meta.path(meta.kind()), meta.uid.clone(), self.version.clone());
        site.outbox.spawn(async move {
            status.record = if record.is_empty() { String::new() } else { record::pack(&record) };
            let answer = write(&api, &path, &uid, version, &status).await;
            Input::ForJob(uid, Reply::Written(number, answer))
        });
    }

    pub fn handle_written(&mut self, site: &mut Site, meta: &Meta, number: u64, answer: Answer) {
        self.throttle.echo();
        self.throttle.end(site.now, &answer);
        match answer {
            Ok(version) => {
                (self.version, self.durable, self.failing) =
                    (version, self.durable.max(number), false);
                self.waited = (!self.is_idle()).then_some((site.now, false));
            }
            Err(failure) if failure.code == Failure::NOT_FOUND => self.abandon(),
            Err(failure) if !std::mem::replace(&mut self.failing, true) && !site.is_cut_off() => {
                let text = format!(
                    "its status cannot be written ({failure}), so none of its pods can change"
                );
                (site.outbox.log)(&format!("WARNING: {}/{}: {text}", meta.namespace, meta.name));
                site.outbox.event(
                    site.now,
                    (meta.kind(), meta),
                    Tone::Warning,
                    "Unrecorded",
                    &text,
                );
            }
            Err(_) => {}
        }
        site.news.push(News::Recorded(meta.uid.clone()));
    }
}

/// Writes the status, and returns the object's new version. A conflict is retried unless a later leader wrote.
async fn write(api: &Api, path: &str, uid: &Uid, mut version: String, status: &Status) -> Answer {
    for _ in 0..CONFLICTS_MAX {
        let patch = json!([
            {"op": "replace", "path": "/metadata/resourceVersion", "value": version},
            {"op": "add", "path": "/status", "value": status},
        ]);
        let found: Object = match api.patch(&format!("{path}/status"), Patch::Json, &patch).await {
            Ok(answer) => return Ok(api::parse::<Object>(&answer)?.metadata.resource_version),
            Err(failure) if failure.code == Failure::CONFLICT => api.get(path).await?,
            Err(failure) => return Err(failure),
        };
        if found.metadata.uid != *uid {
            return Err(Failure::new(Failure::NOT_FOUND, "it has been replaced"));
        } else if found.status["term"].as_u64() > Some(status.term) {
            return Err(Failure::new(Failure::FORBIDDEN, "a later leader has it"));
        }
        version = found.metadata.resource_version;
    }
    Err(Failure::new(0, "others keep changing it"))
}
