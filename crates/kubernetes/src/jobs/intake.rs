//! Reads a job's spec, when it is new and whenever it is edited.

use remuster_controller::server::cluster::News;
use remuster_core::Job;
use remuster_core::Time;
use remuster_core::job::Refusal;
use remuster_core::model::manifest::{Labels, Manifest};
use remuster_core::model::placement::ReplicaId;
use remuster_core::model::record::Summary;
use remuster_core::model::submission::Submission;
use remuster_formats::Problem;
use remuster_formats::job::{self, Parsed, Target};
use serde_json::{Value, json};

use super::versions::Version;
use super::{JobObject, Reply, Taken};
use crate::api::{self, Answer, Api, Failure, Kind, Patch};
use crate::keys::short_hash;
use crate::needs::Needs;
use crate::objects::{Meta, PodObject};
use crate::outbox::{Call, Input, Throttle, Tone};
use crate::pod_builder::{self, PodBuilder};
use crate::site::Site;

/// The reasons for which `Accepted` is false.
pub const INVALID: &str = "Invalid";
pub const NO_QUEUE: &str = "NoQueue";
pub const PODS_REFUSED: &str = "PodsRefused";
pub const NOT_APPLIED: &str = "EditNotApplied";
const NAME_TAKEN: &str = "NameTaken";
const UNREADABLE: &str = "RecordUnreadable";

#[derive(Default)]
pub struct Intake {
    submitted_at: Time,
    /// The `metadata.generation` that was last read.
    examined: u64,
    /// The replica counts in the object's spec, as last read.
    counts: Option<Counts>,
    /// The counts that this server has written to the spec since then. They are not a user's edits.
    written: Vec<Counts>,
    /// The job's pod builder, while its pods are being checked by a dry run.
    draft: Option<std::sync::Arc<PodBuilder>>,
    check: Throttle,
    refusal: Option<&'static str>,
}

/// Each task's replicas and minimum, and the job's minimum.
type Counts = (Vec<(u32, Option<u32>)>, Option<u32>);

/// The job's counts as a spec must give them, with no minimum above its replicas.
fn counts(job: &Manifest) -> Counts {
    let tasks = job
        .tasks
        .iter()
        .map(|task| (task.replicas, task.min_available.map(|_| task.min_available())));
    (tasks.collect(), job.min_available.map(|_| job.min_available()).filter(|&min| min > 0))
}

pub(super) fn without_counts(spec: &Value) -> Value {
    let mut spec = spec.clone();
    let strip = |part: &mut Value| {
        let editable = ["replicas", "minAvailable", "priorityClassName", "routers"];
        part.as_object_mut()
            .into_iter()
            .for_each(|all| all.retain(|key, _| !editable.contains(&&**key)));
    };
    for key in ["tasks", "stages"] {
        spec.get_mut(key).and_then(Value::as_array_mut).into_iter().flatten().for_each(strip);
    }
    strip(&mut spec);
    spec
}

fn in_words(problem: &Problem) -> String {
    format!("{}: {}; {}", problem.field, problem.cause, problem.hint)
}

/// Parses an object's spec, and returns the job and its warnings. An error is a sentence for the user.
pub fn parse(
    kind: Kind,
    meta: &Meta,
    (labels, annotations): (&Labels, &Labels),
    spec: &Value,
) -> Result<(Parsed, Vec<String>), String> {
    let metadata = json!({"name": meta.name, "namespace": meta.namespace, "labels": labels, "annotations": annotations});
    let object = json!({"apiVersion": kind.api_version, "kind": kind.noun(), "metadata": metadata, "spec": spec});
    let first = |problems: &[Problem]| problems.first().map(in_words).unwrap_or_default();
    let read = job::parse_for(Target::Kubernetes, "", object.to_string().as_bytes());
    let mut read = read.map_err(|problems| first(&problems))?;
    match read.jobs.pop() {
        Some(job) if job.unrunnable.is_empty() => {
            Ok((job, read.warnings.iter().map(in_words).collect()))
        }
        job => Err(first(&job.map(|job| job.unrunnable).unwrap_or_default())),
    }
}

/// Has the API server say what each task's pod would be, after its defaults and its webhooks.
async fn try_pods(api: &Api, pod_builder: &PodBuilder) -> Answer<Vec<Needs>> {
    pod_builder.create_claims(api).await?;
    let (path, mut needs) =
        (Kind::POD.all_in(&pod_builder.meta.namespace) + "?dryRun=All", Vec::new());
    for task in 0..pod_builder.manifest.tasks.len() as u32 {
        let (replica_id, name) =
            (ReplicaId { task, index: 0 }, format!("trial-{}", short_hash(&pod_builder.meta.uid)));
        let mut pod = pod_builder.pod(replica_id, "");
        // An earlier job of the same name may still have a pod with the real name.
        pod["metadata"]["name"] = name.clone().into();
        let pod = match api.post(&path, &pod).await {
            Ok(answer) => answer,
            // A full quota is no reason to refuse the job, and each pod is checked again before it is bound.
            Err(failure) if api::is_over_quota(&failure.message) => without_nulls(pod).to_string(),
            Err(failure) => {
                let message =
                    failure.message.replace(&name, &pod_builder.manifest.pod_name(replica_id));
                return Err(Failure::new(failure.code, message));
            }
        };
        let PodObject { metadata, spec, .. } = api::parse(&pod)?;
        needs.push(Needs::of(&metadata, &spec));
    }
    Ok(needs)
}

/// The object as the API server would return it: with no nulls, and with each quantity as a string.
fn without_nulls(value: Value) -> Value {
    let entry = |(key, value): (String, Value)| match value {
        Value::Null => None,
        Value::Object(amounts) if matches!(&*key, "requests" | "limits" | "overhead") => {
            let text =
                |amount: Value| amount.as_str().map_or_else(|| amount.to_string(), str::to_owned);
            Some((key, amounts.into_iter().map(|(name, amount)| (name, text(amount))).collect()))
        }
        value => Some((key, without_nulls(value))),
    };
    match value {
        Value::Object(all) => all.into_iter().filter_map(entry).collect(),
        Value::Array(all) => all.into_iter().map(without_nulls).collect(),
        value => value,
    }
}

impl Intake {
    pub fn new(now: Time, meta: &Meta) -> Intake {
        Intake { submitted_at: meta.submitted_at(now), ..Intake::default() }
    }

    /// Restores this state from the status of a job that an earlier server has accepted.
    pub fn resume(&mut self, status: &Value) {
        self.examined = status["observedGeneration"].as_u64().unwrap_or(0);
        let has = |reason| {
            status["conditions"].as_array().into_iter().flatten().any(|one| one["reason"] == reason)
        };
        self.refusal = has(NOT_APPLIED).then_some(NOT_APPLIED);
        // The earlier server was still trying the pods of an update.
        if has(PODS_REFUSED) {
            self.reread();
        }
    }

    pub fn reread(&mut self) {
        self.examined = 0;
    }

    /// Has the job read again if it was refused because its name was taken. Returns whether it was.
    pub fn retry_name(&mut self) -> bool {
        self.refusal.filter(|&reason| reason == NAME_TAKEN).map(|_| self.reread()).is_some()
    }

    pub fn is_readable(&self) -> bool {
        self.refusal != Some(UNREADABLE)
    }

    /// Has the job read again if a queue refused it. Returns whether one did.
    pub fn reconsider(&mut self) -> bool {
        self.refusal.filter(|&reason| reason == NO_QUEUE).map(|_| self.reread()).is_some()
    }

    pub fn is_under_way(&self) -> bool {
        self.draft.is_some()
    }

    pub fn due_at(&self, now: Time) -> Option<Time> {
        self.draft.as_ref().and(self.check.free_at(now))
    }
}

impl JobObject {
    /// Reads the spec if it has changed. `has_rival` says that a live object of the other kind has the same
    /// name.
    pub(super) fn examine(&mut self, site: &mut Site, has_rival: bool) {
        if self.deleted || self.has_ended {
            return;
        }
        let generation = self.meta.generation;
        if std::mem::replace(&mut self.intake.examined, generation) != generation {
            self.writer.observe(generation);
            match self.taken.is_some() {
                true => self.read_edit(site),
                // Their pods and their Services would have the same names.
                false if has_rival => {
                    let why = "a Job and a ModelService cannot share a name; rename it, or delete the other";
                    self.refuse(site, NAME_TAKEN, why.into())
                }
                false => self.read_new(site),
            }
        }
        let intake = &mut self.intake;
        if let Some(draft) = intake.draft.clone().filter(|_| intake.check.is_free(site.now)) {
            intake.check.begin();
            let api = site.background.api.clone();
            site.background.spawn(async move {
                let answer = try_pods(&api, &draft).await;
                Input::ForJob(draft.meta.uid.clone(), Reply::Checked(generation, answer))
            });
        }
    }

    fn read_new(&mut self, site: &mut Site) {
        let meta = &self.meta;
        self.intake.draft = None;
        let (Parsed { mut manifest, mut object, .. }, mut warnings) =
            match parse(meta.kind(), meta, (&meta.labels, &meta.annotations), &self.spec) {
                Ok(read) => read,
                Err(why) => return self.refuse(site, INVALID, why),
            };
        let event = |reason, text: &str| {
            site.outbox.event(site.now, (meta.kind(), meta), Tone::Warning, reason, text)
        };
        pod_builder::adapt(&mut manifest).inspect(|text| event("PodLevelRecovery", text));
        warnings.drain(..).for_each(|text| event("Ignored", &text));
        let draft = site.pod_builder(meta, manifest, object["spec"].take());
        if draft.calls_server()
            && (site.settings.agent_image.is_none() || site.settings.advertise.is_none())
        {
            let why = match meta.is_service {
                true => {
                    "it needs routers, and this server has no --agent-image or no --advertise; start it with both"
                }
                false => {
                    "it uses agents, and this server has no --agent-image or no --advertise; start it with both, or set `recovery: false`"
                }
            };
            return self.refuse(site, INVALID, why.into());
        }
        if draft.manifest.plugins.svc.is_some() && !draft.has_service() {
            let why = "its plugins need a Service, whose name starts with a letter and has no dots; rename the job";
            return self.refuse(site, INVALID, why.into());
        }
        self.intake.draft = Some(draft);
        self.intake.check.reset();
    }

    pub(super) fn handle_checked(
        &mut self,
        site: &mut Site,
        generation: u64,
        answer: Answer<Vec<Needs>>,
    ) {
        self.intake.check.echo();
        self.intake.check.end(site.now, &answer);
        let current = generation == self.intake.examined && !self.deleted;
        let Some(pod_builder) = self.intake.draft.clone().filter(|_| current) else { return };
        let needs = match answer {
            Ok(needs) => needs,
            Err(failure) => {
                self.intake.draft.take_if(|_| failure.is_invalid());
                let reason = if failure.is_invalid() { INVALID } else { PODS_REFUSED };
                return self.refuse(site, reason, failure.message);
            }
        };
        needs.iter().for_each(|needs| site.world.learn_terms(needs));
        (self.intake.draft, self.intake.counts) = (None, Some(counts(&pod_builder.manifest)));
        self.accept(site.now);
        let mut manifest = pod_builder.manifest.clone();
        if let Some(taken) = &mut self.taken {
            taken.add_version(
                &mut manifest,
                Version { spec: Value::clone(&pod_builder.spec), needs },
            );
            return site.news.push(News::Update(self.meta.uid.clone(), manifest.into()));
        }
        site.news.push(News::Job(Box::new(self.submission(site, manifest))));
        let (versions, history, pods) = Default::default();
        self.taken = Some(Taken { pod_builder, needs, versions, history, pods, admitted: false });
    }

    /// Kubernetes does not say who has made an object, so the namespace stands for its user.
    fn submission(&self, site: &Site, manifest: Manifest) -> Submission {
        let Meta { uid, namespace, .. } = self.meta.clone();
        let (key, at) = (site.keys.record_key(&uid), self.intake.submitted_at);
        Submission { uid, manifest, user: namespace, key, at, ..Submission::default() }
    }

    fn read_spec(&self) -> Option<Result<Parsed, String>> {
        let own = &self.taken.as_ref()?.pod_builder.manifest;
        Some(
            parse(self.meta.kind(), &self.meta, (&own.labels, &own.annotations), &self.spec)
                .map(|(job, _)| job),
        )
    }

    fn read_edit(&mut self, site: &mut Site) {
        let (Some(read), Some(taken)) = (self.read_spec(), &self.taken) else { return };
        let own = &taken.pod_builder.manifest;
        self.intake.draft = None;
        let wanted = match read {
            Ok(job) if without_counts(&job.object["spec"]) == without_counts(taken.latest().1) => {
                // A version that was rolled back is still in the spec, and scaling must not roll it out again.
                Manifest { service: None, ..job.manifest }
            }
            Ok(Parsed { manifest, mut object, .. }) if self.meta.is_service => {
                if let Some(Refusal { cause, hint }) = Refusal::of_update(own, &manifest) {
                    return self.refuse(site, NOT_APPLIED, format!("{cause}; {hint}"));
                }
                self.intake.draft =
                    Some(site.pod_builder(&self.meta, manifest, object["spec"].take()));
                return self.intake.check.reset();
            }
            Ok(_) => {
                let why = "only replicas, minAvailable and priorityClassName can be changed, so the job runs on as it was; undo the edit, or replace the job";
                return self.refuse(site, NOT_APPLIED, why.into());
            }
            Err(why) => return self.refuse(site, NOT_APPLIED, why),
        };
        self.intake.counts = Some(counts(&wanted));
        let is_echo = std::mem::take(&mut self.intake.written).contains(&counts(&wanted));
        if (counts(&wanted) != counts(own) && !is_echo)
            || wanted.scheduling.priority_class != own.scheduling.priority_class
        {
            site.news.push(News::Update(self.meta.uid.clone(), Box::new(wanted)));
        }
        self.accept(site.now);
    }

    /// The call, if one is needed, that writes the job's counts back to its spec after `remuster scale`.
    pub(super) fn write_counts(&mut self, site: &Site) -> Option<Call> {
        let settled = self.intake.refusal.is_none()
            && !self.intake.is_under_way()
            && self.intake.examined == self.meta.generation;
        let manifest =
            &self.taken.as_ref().filter(|_| settled && !self.has_ended)?.pod_builder.manifest;
        // A service shrinks to the counts of an update only when that is done.
        let own = manifest.previous.is_none().then(|| counts(manifest))?;
        if self.intake.counts.is_none() {
            self.intake.counts = Some(counts(&self.read_spec()?.ok()?.manifest));
        }
        self.intake.counts.as_ref().filter(|written| **written != own)?;
        if !self.intake.written.contains(&own) {
            self.intake.written.push(own.clone());
        }
        let mut patch = vec![
            json!({"op": "test", "path": "/metadata/uid", "value": self.meta.uid}),
            json!({"op": "test", "path": "/metadata/generation", "value": self.meta.generation}),
        ];
        // A service's own `replicas` stands for all its stages, so it can stay only while those are equal.
        if !self.spec["replicas"].is_null() {
            let stages = &own.0[..own.0.len() - 1];
            patch.push(match stages.iter().all(|stage| *stage == stages[0]) {
                true => json!({"op": "add", "path": "/spec/replicas", "value": stages[0].0}),
                false => json!({"op": "remove", "path": "/spec/replicas"}),
            });
        }
        let mut set = |path: String, count: u32| {
            patch.push(json!({"op": "add", "path": path, "value": count}))
        };
        let (key, count) = (self.taken.as_ref()?.pod_builder.tasks_key(), own.0.len());
        for (task, (replicas, min)) in own.0.into_iter().enumerate() {
            match self.meta.is_service && task + 1 == count {
                true => set("/spec/routers".into(), replicas),
                false => set(format!("/spec/{key}/{task}/replicas"), replicas),
            }
            min.into_iter().for_each(|min| set(format!("/spec/tasks/{task}/minAvailable"), min));
        }
        if own.1.is_some() || !self.spec["minAvailable"].is_null() {
            set("/spec/minAvailable".into(), own.1.unwrap_or(0));
        }
        let (api, path) = (site.outbox.api.clone(), self.meta.path(self.meta.kind()));
        Some(Box::pin(async move { api.patch(&path, Patch::Json, &patch.into()).await.map(drop) }))
    }

    fn accept(&mut self, now: Time) {
        self.intake.refusal = None;
        self.writer.show_acceptance(now, None);
    }

    pub(super) fn refuse(&mut self, site: &mut Site, reason: &'static str, why: String) {
        self.intake.refusal = Some(reason);
        if self.writer.show_acceptance(site.now, Some((reason, &why))) {
            site.outbox.event(
                site.now,
                (self.meta.kind(), &self.meta),
                Tone::Warning,
                reason,
                &why,
            );
        }
        if self.taken.is_none() {
            self.writer.show_untaken(site.now, &why);
            self.list_untaken(site, why);
        }
    }

    fn list_untaken(&self, site: &mut Site, why: String) {
        let Meta { name, namespace, .. } = self.meta.clone();
        let job =
            Job::new(self.submission(site, Manifest { name, namespace, ..Manifest::default() }));
        site.news.push(News::Untaken(Box::new(Summary {
            reason: Some(why),
            queue: None,
            ..job.summary()
        })));
    }

    /// Leaves alone a job whose record cannot be read. Starting it again would repeat its work, and writing its
    /// status would destroy the record.
    pub(super) fn give_up(&mut self, site: &mut Site, why: &str) {
        let why =
            format!("its record cannot be read, as {why}, so it and its pods are left as they are");
        (site.outbox.log)(&format!("WARNING: {}/{}: {why}", self.meta.namespace, self.meta.name));
        site.outbox.event(
            site.now,
            (self.meta.kind(), &self.meta),
            Tone::Warning,
            UNREADABLE,
            &why,
        );
        (self.has_ended, self.intake.refusal) = (true, Some(UNREADABLE));
        self.list_untaken(site, why);
    }
}
