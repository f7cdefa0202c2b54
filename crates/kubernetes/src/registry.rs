//! What the server's API does through the cluster.

use std::time::Duration;

use futures_util::future::join_all;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use remuster_controller::server::api::Refusal;
use remuster_controller::server::cluster::{Account, Registry, Right};
use remuster_core::Time;
use remuster_core::model::id::Uid;
use remuster_core::model::record::Summary;
use remuster_core::model::secrets::Secrets;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::api::{self, Answer, Api, Failure, Kind, Patch};
use crate::identity::Identities;
use crate::jobs::record::Record;
use crate::jobs::status::{ACCEPTED, Status};
use crate::logs::Logs;
use crate::objects::{KubernetesPhase, Meta, Object, Owner, PodObject, objects};
use crate::pod_builder::{JOB_UID, SERIAL};
use crate::world::Pod;
use crate::{QUEUES_KEY, Settings, archive, jobs};

/// This is well within the minute for which a client waits for a command.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
/// An annotation with a nonce. It tells a job whose creation went unanswered from another of the same name.
const SUBMISSION: &str = "remuster.dev/submission";
/// A failed job's last output is taken from this many of its pods, and from those that were saved as they went.
const LAST_PODS_MAX: usize = 16;
const LOOK_FIRST: Duration = Duration::from_millis(20);
const LOOK_MAX: Duration = Duration::from_millis(500);

objects! {
    struct PodList {
        items: Vec<PodObject>,
    }

    pub struct ObjectList {
        pub items: Vec<Object>,
    }
}

pub struct Front {
    pub api: Api,
    pub logs: Logs,
    pub identities: Identities,
    /// When this server took the lead. It has saved no log from before.
    pub since: Time,
    pub settings: std::sync::Arc<Settings>,
}

async fn in_time<T>(call: impl Future<Output = Answer<T>>) -> Result<T, Refusal> {
    let late = Failure::new(0, "the API server does not answer");
    timeout(ANSWER_TIMEOUT, call).await.unwrap_or(Err(late)).map_err(|failure| {
        let (status, hint) = match failure.code {
            Failure::CONFLICT => (
                Refusal::CONFLICT,
                "choose another name, use generateName, or delete that job with kubectl",
            ),
            _ if failure.is_transient() => (Refusal::UNAVAILABLE, "try again when it is back"),
            _ => (Refusal::BAD_INPUT, "fix that, and send it again"),
        };
        Refusal::new(status, failure, hint)
    })
}

fn is_over(status: &Value) -> bool {
    matches!(status["phase"].as_str(), Some("Completed" | "Failed" | "Terminated"))
}

impl Front {
    /// Creates a job's object. As on one machine, it replaces an ended job of the same name, and updates a
    /// service that is running. It then also returns the spec that the service had.
    async fn create(&self, job: &Value, options: &str) -> Answer<(Meta, Option<Value>)> {
        let [namespace, name] =
            ["namespace", "name"].map(|key| job["metadata"][key].as_str().unwrap_or_default());
        let is_service = job["kind"] == Kind::MODEL_SERVICE.noun();
        let kind = if is_service { Kind::MODEL_SERVICE } else { Kind::JOB };
        let path = kind.all_in(namespace) + options;
        let nonce = job["metadata"]["annotations"][SUBMISSION].as_str();
        loop {
            let taken = match self.api.post(&path, job).await {
                Err(failure) if failure.code == Failure::CONFLICT => failure,
                answer => {
                    return Ok((
                        Meta { is_service, ..api::parse::<Object>(&answer?)?.metadata },
                        None,
                    ));
                }
            };
            let Object { metadata: holder, spec, status, .. } =
                self.api.get(&kind.path(namespace, name)).await?;
            let holder = Meta { is_service, ..holder };
            let is_over = is_over(&status);
            if holder.annotations.get(SUBMISSION).map(String::as_str) == nonce {
                return Ok((holder, None));
            } else if is_service && !is_over && holder.deletion_timestamp.is_none() {
                return Ok((self.set_spec(&holder, &job["spec"], options).await?, Some(spec)));
            } else if !is_over
                || holder.controller().is_some()
                || holder.deletion_timestamp.is_some()
            {
                return Err(taken);
            } else if !options.is_empty() {
                return Ok((holder, None));
            }
            match self.api.delete(&holder.path(holder.kind()), &holder.uid, None).await {
                Err(failure) if !failure.is_stale() => return Err(failure),
                _ => {}
            }
        }
    }

    async fn set_spec(&self, job: &Meta, spec: &Value, options: &str) -> Answer<Meta> {
        let patch = json!([
            {"op": "test", "path": "/metadata/uid", "value": job.uid},
            {"op": "replace", "path": "/spec", "value": spec},
        ]);
        let answer = self.api.patch(&(job.path(job.kind()) + options), Patch::Json, &patch).await?;
        Ok(Meta { is_service: job.is_service, ..api::parse::<Object>(&answer)?.metadata })
    }

    /// The secrets to redact from these pods' logs. They come from the job's object, since the job may have
    /// ended.
    async fn secrets(&self, pods: &[Pod]) -> Option<Secrets> {
        let pod = &pods.iter().find(|pod| pod.meta.job().is_some())?.meta;
        let owner = pod.controller()?;
        let is_service = owner.kind == Kind::MODEL_SERVICE.noun();
        let kind = if is_service { Kind::MODEL_SERVICE } else { Kind::JOB };
        let path = kind.path(&pod.namespace, &owner.name);
        let Object { metadata: meta, spec, status, .. } =
            in_time(self.api.get(&path)).await.ok()?;
        let (job, _) = jobs::parse(kind, &meta, (&meta.labels, &meta.annotations), &spec).ok()?;
        let mut secrets = job.manifest.secrets();
        // A service's pods may be of other versions than the one in its spec.
        let record = status["record"]
            .as_str()
            .filter(|_| is_service)
            .and_then(|packed| Record::unpack(packed, "").ok());
        for live in record.into_iter().filter_map(|(_, record)| record.live) {
            live.job
                .0
                .submission()
                .secrets()
                .values()
                .iter()
                .for_each(|secret| secrets.add(secret));
        }
        Some(secrets)
    }

    async fn pods(&self, job: &Summary) -> Option<Vec<Pod>> {
        let path =
            format!("{}?labelSelector={JOB_UID}%3D{}", Kind::POD.all_in(job.namespace()), job.uid);
        Some(
            in_time(self.api.get::<PodList>(&path))
                .await
                .ok()?
                .items
                .into_iter()
                .map(Pod::from)
                .collect(),
        )
    }

    async fn gather(&self, pods: &[Pod]) {
        // The logs wait for the next reader, rather than be stored with secrets in them.
        let Some(secrets) = self.secrets(pods).await else { return };
        join_all(pods.iter().map(|pod| self.logs.gather(pod, &secrets))).await;
    }

    /// The end of a failed job's output, packed for the archive.
    pub async fn last_output(&self, job: &Summary) -> Option<String> {
        let mut pods = self.pods(job).await.unwrap_or_default();
        pods.sort_by_key(|pod| pod.state.phase != KubernetesPhase::Failed);
        pods.truncate(LAST_PODS_MAX);
        self.gather(&pods).await;
        let (logs, job) = (self.logs.clone(), job.clone());
        tokio::task::spawn_blocking(move || logs.pack_end(&job)).await.ok()?
    }

    /// Says in the job's log that pods have gone whose output was not saved, after what the archive has of it.
    async fn explain_gaps(&self, job: &Summary, pods: &[Pod]) -> Option<()> {
        let serials = pods.iter().filter_map(|pod| pod.meta.annotations.get(SERIAL)?.parse().ok());
        let has_lost_pods = serials.max().is_some_and(|last: usize| last > pods.len());
        let is_gone = pods.is_empty() && job.attempts > 0 && job.phase.has_ended();
        let predates = job.created_at_ms < self.since;
        if self.logs.has_note(job) || !(is_gone || (predates && has_lost_pods)) {
            return None;
        }
        let path = Kind::CONFIG_MAP.path(&self.settings.namespace, &archive::name(&job.uid));
        let end = match self.api.get::<Object>(&path).await {
            Ok(mut map) => {
                map.data.remove(archive::OUTPUT_KEY).filter(|_| is_gone && !self.logs.has_any(job))
            }
            Err(failure) => failure.is_stale().then_some(None)?,
        };
        let note = match (&end, is_gone && !self.logs.has_any(job)) {
            (Some(_), _) => "its pods are gone, and only this end of its output was kept",
            (None, true) => "its output is gone with its pods; a log collector may have it",
            (None, false) if is_gone => {
                "its pods are gone, with any output that had not been read by then"
            }
            (None, false) => {
                "the output of its earlier pods is gone with the server that had saved it"
            }
        };
        self.logs.note(job, end.as_deref(), note).ok()
    }

    async fn await_verdict(&self, job: &Meta) -> Answer<()> {
        let mut pause = LOOK_FIRST;
        loop {
            sleep(pause).await;
            pause = LOOK_MAX.min(pause * 2);
            let object: Object = self.api.get(&job.path(job.kind())).await?;
            let status = Status::deserialize(&object.status).unwrap_or_default();
            match status.conditions.iter().find(|condition| condition.kind == ACCEPTED) {
                _ if status.observed_generation < job.generation => {}
                Some(verdict) if verdict.status == "True" => return Ok(()),
                Some(verdict) => {
                    return Err(Failure::new(400, format!("{}: {}", job.name, verdict.message)));
                }
                None => {}
            }
        }
    }
}

#[tonic::async_trait]
impl Registry for Front {
    async fn submit(&self, mut objects: Vec<Value>) -> Result<Vec<Uid>, Refusal> {
        for job in &mut objects {
            job["metadata"]["annotations"][SUBMISSION] = format!("{:x}", fastrand::u64(..)).into();
        }
        let mut made = Vec::new();
        let all = async {
            for job in &objects {
                self.create(job, "?dryRun=All").await?;
            }
            for job in &objects {
                made.push(self.create(job, "").await?);
            }
            for (job, _) in &made {
                self.await_verdict(job).await?;
            }
            Ok(())
        };
        let refusal = match in_time(all).await {
            Ok(()) => return Ok(made.into_iter().map(|(job, _)| job.uid).collect()),
            Err(refusal) => refusal,
        };
        for (job, earlier_spec) in &made {
            let left = |_| Refusal {
                hint: format!(
                    "{} was written, and that could not be undone; see `kubectl get rjob,rsvc`",
                    job.name
                ),
                ..refusal.clone()
            };
            match earlier_spec {
                Some(spec) => in_time(self.set_spec(job, spec, "")).await.map(drop),
                None => {
                    in_time(self.api.delete(&job.path(job.kind()), &job.uid, None)).await.map(drop)
                }
            }
            .map_err(left)?;
        }
        Err(refusal)
    }

    async fn await_specs(&self, namespace: Option<&str>, name: &str) -> Vec<(Uid, Refusal)> {
        let mut refused = Vec::new();
        for kind in [Kind::JOB, Kind::MODEL_SERVICE] {
            let name = utf8_percent_encode(name, NON_ALPHANUMERIC);
            let namespace = utf8_percent_encode(namespace.unwrap_or_default(), NON_ALPHANUMERIC);
            let all = kind.all_in(&namespace.to_string());
            let path = format!("{all}?fieldSelector=metadata.name%3D{name}");
            let found = in_time(self.api.get::<ObjectList>(&path)).await;
            for Object { metadata, status, .. } in found.into_iter().flat_map(|all| all.items) {
                let job = Meta { is_service: kind == Kind::MODEL_SERVICE, ..metadata };
                if !is_over(&status)
                    && let Err(refusal) = in_time(self.await_verdict(&job)).await
                    && refusal.status == Refusal::BAD_INPUT
                {
                    refused.push((job.uid, refusal));
                }
            }
        }
        refused
    }

    async fn remove(&self, job: &Summary) -> Result<(), Refusal> {
        let kind = if job.service.is_some() { Kind::MODEL_SERVICE } else { Kind::JOB };
        let report = Kind::CONFIG_MAP.path(&self.settings.namespace, &archive::name(&job.uid));
        let find = async |path: &str| match self.api.get::<Object>(path).await {
            Err(failure) if failure.is_stale() => Ok(None),
            answer => Ok(Some(answer?.metadata)),
        };
        let delete = async |path: &str, uid: &Uid| match self.api.delete(path, uid, None).await {
            Err(failure) if !failure.is_stale() => Err(failure),
            _ => Ok(()),
        };
        let path = kind.path(job.namespace(), &job.name);
        if let Some(object) = in_time(find(&path)).await?.filter(|object| object.uid == job.uid) {
            // Its owner would create it again, and the job would run a second time.
            if let Some(Owner { kind, name, .. }) = object.controller() {
                let cause = format!("{} belongs to the {kind} {name}", job.name);
                return Err(Refusal::new(Refusal::CONFLICT, cause, "delete that first"));
            }
            in_time(delete(&path, &job.uid)).await?;
        }
        match in_time(find(&report)).await? {
            Some(map) => in_time(delete(&report, &map.uid)).await,
            None => Ok(()),
        }
    }

    async fn set_queues(&self, text: String) -> Result<(), Refusal> {
        let (namespace, name) = (&self.settings.namespace, self.settings.queues_name());
        let map = json!({"metadata": {"name": name}, "data": {QUEUES_KEY: text}});
        let write = async {
            match self.api.patch(&Kind::CONFIG_MAP.path(namespace, &name), Patch::Merge, &map).await
            {
                Err(failure) if failure.code == Failure::NOT_FOUND => {
                    self.api.post(&Kind::CONFIG_MAP.all_in(namespace), &map).await
                }
                answer => answer,
            }
        };
        in_time(write).await.map(drop)
    }

    async fn gather_logs(&self, job: &Summary) {
        let Some(pods) = self.pods(job).await else { return };
        self.gather(&pods).await;
        self.explain_gaps(job, &pods).await;
    }

    async fn sign_in(&self, secret: &str) -> Result<String, Refusal> {
        in_time(self.identities.sign_in(secret)).await
    }

    async fn identify(&self, token: &str) -> Result<Option<Account>, Refusal> {
        in_time(self.identities.identify(token)).await
    }

    fn dashboard_key(&self, account: &Account) -> String {
        self.identities.dashboard_key(account)
    }

    async fn allows(&self, account: &Account, right: Right<'_>) -> Result<bool, Refusal> {
        in_time(self.identities.allows(account, right)).await
    }
}
