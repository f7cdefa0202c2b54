//! Runs Volcano's Jobs in Volcano's stead.
//!
//! Their status has no place for a record. So each gets a remuster Job of the same name, which it
//! owns: its spec is copied there, and the status is copied back.

use std::collections::{BTreeSet, HashMap};

use remuster_core::model::id::Uid;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::{Answer, Api, Failure, Kind, Patch};
use crate::jobs::parse;
use crate::jobs::status::Status;
use crate::keys::short_hash;
use crate::objects::{Meta, Object, timestamp};
use crate::outbox::{Call, Input, Throttle};
use crate::site::Site;
use crate::watch::Change;

/// An annotation of the remuster Job, with a hash of the Volcano Job's generation, labels and annotations.
const SOURCE: &str = "remuster.dev/source";
/// The key that a Volcano Job has in its `controlledResources` once it has had a remuster Job.
const CONTROLLED: &str = "remuster.dev/job";

#[derive(Default)]
pub struct Volcano {
    jobs: HashMap<Uid, Source>,
    /// The remuster Jobs, by the UID of the Volcano Job that each was copied from.
    copies: HashMap<Uid, (Meta, Status)>,
    dirty: BTreeSet<Uid>,
}

#[derive(Default)]
struct Source {
    job: Object,
    throttle: Throttle,
    /// Why the API server last refused a call.
    refusal: Option<String>,
}

impl Volcano {
    pub fn handle_job(&mut self, change: Change<Object>) {
        match change {
            Change::Gone(uid) => drop(self.jobs.remove(&uid)),
            Change::Put(job) => {
                self.dirty.insert(job.metadata.uid.clone());
                let known = self.jobs.entry(job.metadata.uid.clone()).or_default();
                known.job = *job;
                known.throttle.echo();
            }
        }
    }

    pub fn handle_copy(&mut self, change: &Change<Object>) {
        let owner = match change {
            Change::Gone(uid) => {
                self.copies.extract_if(|_, (own, _)| own.uid == *uid).next().map(|(owner, _)| owner)
            }
            Change::Put(copy) => {
                let owner = copy
                    .metadata
                    .controller()
                    .filter(|owner| owner.api_version == Kind::VOLCANO_JOB.api_version);
                let status = || Status {
                    record: String::new(),
                    ..Status::deserialize(&copy.status).unwrap_or_default()
                };
                owner.map(|owner| owner.uid.clone()).inspect(|uid| {
                    self.copies.insert(uid.clone(), (copy.metadata.clone(), status()));
                })
            }
        };
        if let Some(source) = owner.as_ref().and_then(|uid| self.jobs.get_mut(uid)) {
            source.throttle.echo();
        }
        self.dirty.extend(owner);
    }

    pub fn handle_answer(&mut self, site: &Site, uid: Uid, answer: &Answer<()>) {
        let Some(source) = self.jobs.get_mut(&uid) else { return };
        source.throttle.end(site.now, answer);
        if let Err(failure) = answer
            && !(failure.is_transient() || failure.is_stale())
        {
            source.refusal = Some(failure.message.clone());
        }
        self.dirty.insert(uid);
    }

    pub fn act(&mut self, site: &Site) {
        self.dirty.retain(|uid| {
            let Some(Source { job, throttle, refusal }) = self.jobs.get_mut(uid) else {
                return false;
            };
            if !throttle.is_free(site.now) {
                return !throttle.is_in_flight();
            }
            let copy = self.copies.get(uid);
            let told = refusal.take().filter(|_| copy.is_none());
            let told = told.and_then(|why| show(site, job, ("Pending", &why), json!({})));
            if let Some(call) = told.or_else(|| next_call(site, job, copy)) {
                throttle.begin();
                let uid = uid.clone();
                site.background.spawn(async move { Input::ForVolcano(uid, call.await) });
            }
            false
        });
    }
}

fn next_call(site: &Site, job: &Object, copy: Option<&(Meta, Status)>) -> Option<Call> {
    let (meta, api) = (&job.metadata, site.background.api.clone());
    let source = short_hash(&json!([meta.generation, meta.labels, meta.annotations]).to_string());
    let phase = job.status["state"]["phase"].as_str().unwrap_or("Pending");
    let translate = || {
        let (mut parsed, _) =
            parse(Kind::VOLCANO_JOB, meta, (&meta.labels, &meta.annotations), &job.spec)?;
        parsed.object["metadata"]["annotations"][SOURCE] = source.clone().into();
        parsed.object["metadata"]["ownerReferences"] = meta.as_owner(Kind::VOLCANO_JOB);
        Ok::<_, String>(parsed.object)
    };
    let was_copied = !job.status["controlledResources"][CONTROLLED].is_null();
    let Some((own, status)) = copy else {
        return match phase {
            _ if meta.deletion_timestamp.is_some() => None,
            "Completed" | "Failed" | "Terminated" => None,
            _ if was_copied => {
                show(site, job, ("Terminated", "its remuster Job was deleted"), json!({}))
            }
            // Volcano has already started a job in any other phase, and keeps its pods.
            "Pending" => match translate() {
                Ok(object) => Some(Box::pin(create(api, meta.clone(), object))),
                Err(why) => show(site, job, (phase, &why), json!({})),
            },
            _ => None,
        };
    };
    let mut message = status.message.clone();
    if own.annotations.get(SOURCE) != Some(&source) {
        match translate() {
            Ok(object) => {
                let (path, labels_and_annotations) = (own.path(Kind::JOB), &object["metadata"]);
                let patch = json!([
                    {"op": "add", "path": "/metadata/labels", "value": meta.labels},
                    {"op": "add", "path": "/metadata/annotations", "value": labels_and_annotations["annotations"]},
                    {"op": "add", "path": "/spec", "value": object["spec"]},
                ]);
                return Some(Box::pin(async move {
                    api.patch(&path, Patch::Json, &patch).await.map(drop)
                }));
            }
            Err(why) => message = why,
        }
    }
    let Status { pending, running, succeeded, failed, .. } = status;
    let counts = json!({
        "pending": pending, "running": running, "succeeded": succeeded, "failed": failed,
        "retryCount": status.retries_used, "version": status.attempts.saturating_sub(1),
        "controlledResources": {CONTROLLED: own.uid},
    });
    (!status.phase.is_empty()).then(|| show(site, job, (&status.phase, &message), counts))?
}

async fn create(api: Api, source: Meta, copy: Value) -> Answer<()> {
    match api.post(&Kind::JOB.all_in(&source.namespace), &copy).await {
        Err(failure) if failure.code == Failure::CONFLICT => {
            let holder = api.get::<Object>(&source.path(Kind::JOB)).await?.metadata;
            let is_own = holder.controller().is_some_and(|owner| owner.uid == source.uid);
            let why = "a remuster Job has its name; delete that, or rename this one";
            is_own.then_some(()).ok_or(Failure::new(Failure::FORBIDDEN, why))
        }
        answer => answer.map(drop),
    }
}

/// A call that writes the Volcano Job's status, or `None` if that is up to date.
fn show(
    site: &Site,
    job: &Object,
    (phase, message): (&str, &str),
    mut status: Value,
) -> Option<Call> {
    let (state, now) = (&job.status["state"], timestamp(site.now));
    let mut counts =
        status.as_object().into_iter().flatten().filter(|(_, count)| count.is_number());
    let same = counts.all(|(key, count)| job.status[key].as_u64().unwrap_or(0) == *count);
    if same && state["phase"] == phase && state["message"].as_str().unwrap_or_default() == message {
        return None;
    }
    status["state"] = json!({"phase": phase, "message": message});
    if state["phase"] != phase {
        status["state"]["lastTransitionTime"] = now.clone().into();
        let earlier = job.status["conditions"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|own| own["status"] != phase);
        status["conditions"] =
            earlier.cloned().chain([json!({"status": phase, "lastTransitionTime": now})]).collect();
    }
    let patch =
        json!({"metadata": {"resourceVersion": job.metadata.resource_version}, "status": status});
    let (api, path) =
        (site.background.api.clone(), job.metadata.path(Kind::VOLCANO_JOB) + "/status");
    Some(Box::pin(async move { api.patch(&path, Patch::Merge, &patch).await.map(drop) }))
}
