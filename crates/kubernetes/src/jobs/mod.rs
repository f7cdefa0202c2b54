//! remuster's Jobs and ModelServices, from their first sight to their deletion.
//!
//! ```text
//! object --> intake --> engine --> status (with the record)
//!                         | ^
//!                  orders v | reports
//!                         pods <-- observe
//! ```

mod intake;
pub mod observe;
mod pods;
pub mod record;
#[cfg(test)]
mod size_tests;
pub mod status;
mod versions;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use futures_util::future::join_all;
use remuster_controller::server::PodReport;
use remuster_controller::server::api::Explanation;
use remuster_controller::server::cluster::{News, Restored, Writes};
use remuster_core::Job;
use remuster_core::model::id::Uid;
use remuster_core::model::pod::PodOrder;
use remuster_core::model::pod::{PodId, Removal};
use remuster_core::model::record::Summary;
use remuster_core::{Effect, Time};
use remuster_scheduler::constraints::{NODE_NAME, Requirement};
use remuster_scheduler::{Scheduler, Shape};
use remuster_store::Changes;
use remuster_store::state::Versioned;
use serde_json::Value;

use self::intake::Intake;
pub use self::intake::parse;
use self::pods::Pods;
use self::record::{Live, Record};
use self::status::Writer;
use self::versions::Versions;
use crate::api::{Answer, Kind};
use crate::needs::Needs;
use crate::objects::{Meta, Object};
use crate::outbox::{Input, Throttle, Tone};
use crate::pod_builder::PodBuilder;
use crate::site::Site;
use crate::watch::Change;
use crate::world::{Pod, Stale, World};

/// The most pods created only to show a wait. It is enough for any autoscaler, and does not swamp etcd.
const WAITING_PODS_MAX: usize = 2000;

pub enum Reply {
    Checked(u64, Answer<Vec<Needs>>),
    Written(u64, Answer),
    /// The companion objects have been written for this fingerprint.
    Companions(String, Answer<()>),
    Pod(pods::Subject, Answer<()>),
    /// The answer to a call that edited or deleted the job's object, or deleted its leftover pods.
    Edited(Answer<()>),
}

struct JobObject {
    meta: Meta,
    /// The spec as the object has it now.
    spec: Value,
    intake: Intake,
    /// This is set from when the job is offered to the engine until it has ended.
    taken: Option<Taken>,
    writer: Writer,
    has_ended: bool,
    expires_at: Option<Time>,
    edit: Throttle,
    deleted: bool,
}

struct Taken {
    pod_builder: Arc<PodBuilder>,
    /// The needs of each task's pods.
    needs: Vec<Needs>,
    versions: Versions,
    history: Changes,
    pods: Pods,
    /// Whether a queue has accepted the job.
    admitted: bool,
}

#[derive(Default)]
pub struct Jobs {
    all: HashMap<Uid, JobObject>,
    /// The UIDs of each job's pods, which a watch may show before the job itself.
    pods: HashMap<Uid, BTreeSet<Uid>>,
    /// Each job's `namespace/name`, and its UID.
    named: BTreeSet<(String, Uid)>,
    /// The jobs that are to be examined. Those in `dirty` may have API calls to make.
    fresh: BTreeSet<Uid>,
    dirty: BTreeSet<Uid>,
    due: BTreeMap<Time, Vec<Uid>>,
    waiting_pods: usize,
    /// Until the engine has started, the statuses that the jobs were found with.
    found: Option<Vec<(Uid, Value)>>,
}

impl Jobs {
    pub fn new() -> Jobs {
        Jobs { found: Some(Vec::new()), ..Jobs::default() }
    }

    fn taken(&self, uid: &Uid) -> Option<&Taken> {
        self.all.get(uid)?.taken.as_ref()
    }

    fn taken_mut(&mut self, uid: &Uid) -> Option<&mut Taken> {
        self.dirty.insert(uid.to_owned());
        self.all.get_mut(uid)?.taken.as_mut()
    }

    /// The UIDs of the other objects that have this one's name.
    fn namesakes(&self, uid: &Uid) -> Vec<Uid> {
        let Some(JobObject { meta, .. }) = self.all.get(uid) else { return Vec::new() };
        let name = format!("{}/{}", meta.namespace, meta.name);
        let all = self.named.range((name.clone(), Uid::default())..);
        let others = all.take_while(|(own, _)| *own == name).filter(|(_, other)| other != uid);
        others.map(|(_, other)| other.clone()).collect()
    }

    pub fn meta(&self, uid: &Uid) -> Option<&Meta> {
        self.all.get(uid).filter(|job| !job.deleted).map(|job| &job.meta)
    }

    pub fn needs(&self) -> impl Iterator<Item = &Needs> {
        self.all.values().flat_map(|job| &job.taken).flat_map(|taken| &taken.needs)
    }

    pub fn handle_job(&mut self, site: &mut Site, change: Change<Object>) {
        let Object { metadata: meta, spec, status, .. } = match change {
            Change::Put(object) => *object,
            Change::Gone(uid) => return self.lose(site, uid),
        };
        let uid = meta.uid.clone();
        // A deletion in the foreground keeps the object until its pods have gone.
        if meta.deletion_timestamp.is_some() {
            return self.lose(site, uid);
        }
        match self.all.get_mut(&uid) {
            Some(job) => {
                job.edit.echo();
                // Labels and annotations affect the job too, but changing them does not raise the generation.
                let labels_and_annotations = (&meta.labels, &meta.annotations);
                if job.taken.is_none()
                    && labels_and_annotations != (&job.meta.labels, &job.meta.annotations)
                {
                    job.intake.reread();
                }
                (job.meta, job.spec) = (meta, spec);
            }
            None => {
                self.named.insert((format!("{}/{}", meta.namespace, meta.name), uid.clone()));
                let (intake, writer) = (Intake::new(site.now, &meta), Writer::new(&meta, &status));
                let (taken, has_ended, expires_at, edit, deleted) = Default::default();
                let job = JobObject {
                    meta,
                    spec,
                    intake,
                    taken,
                    writer,
                    has_ended,
                    expires_at,
                    edit,
                    deleted,
                };
                self.all.insert(uid.clone(), job);
                self.found.iter_mut().for_each(|found| found.push((uid.clone(), status.clone())));
            }
        }
        self.fresh.insert(uid);
    }

    /// Notes that a job was deleted. Its entry stays until its pods have stopped, since they hold capacity.
    fn lose(&mut self, site: &mut Site, uid: Uid) {
        if let Some(job) = self.all.get_mut(&uid).filter(|job| !job.deleted) {
            job.deleted = true;
            job.writer.abandon();
            job.taken.iter_mut().for_each(|taken| taken.pods.deleted = true);
            site.news.extend([News::Recorded(uid.clone()), News::JobGone(uid.clone())]);
            let will_be_archived =
                !job.has_ended && job.taken.as_ref().is_some_and(|taken| taken.admitted);
            if !(will_be_archived || site.archive.has(&uid)) {
                site.news.push(News::Forgotten(uid.clone()));
            }
            self.dirty.insert(uid);
        }
    }

    /// Takes up what earlier servers have recorded.
    pub fn restore(&mut self, site: &mut Site) -> Restored {
        let mut restored = Restored::default();
        for (uid, status) in self.found.take().unwrap_or_default() {
            let Some(job) = self.all.get_mut(&uid).filter(|job| !job.deleted) else { continue };
            site.term = site.term.max(status["term"].as_u64().map_or(0, |term| term + 1));
            let Some(packed) = status["record"].as_str() else { continue };
            let (json, record) = match Record::unpack(packed, &site.keys.record_key(&uid)) {
                Ok(found) => found,
                Err(why) => {
                    job.give_up(site, &why);
                    continue;
                }
            };
            let Record { mut summary, history, expires_at, live } = record;
            // A job that was restored from a backup has a new UID, and none of its pods.
            if live.is_some() && summary.uid != uid {
                continue;
            }
            summary.uid.clone_from(&uid);
            (job.has_ended, job.expires_at) = (live.is_none(), expires_at);
            if let Some(Live { job: Versioned(lifecycle), spec, needs, versions }) = live {
                let (lifecycle, needs) = (lifecycle.into_owned(), needs.into_owned());
                let Summary { ranks, pods, .. } = lifecycle.summary();
                (summary.ranks, summary.pods) = (ranks, pods);
                let pod_builder =
                    site.pod_builder(&job.meta, lifecycle.manifest().clone(), spec.into_owned());
                needs.iter().for_each(|needs| site.world.learn_terms(needs));
                let mut pods = Pods::default();
                lifecycle.pod_orders().for_each(|(order, _)| pods.order(site.now, order, 0));
                pods.follow(&lifecycle);
                let history = history.clone().into_owned();
                job.taken = Some(Taken {
                    pod_builder,
                    needs,
                    versions: versions.into_owned(),
                    history,
                    pods,
                    admitted: true,
                });
                job.intake.resume(&status);
                job.writer.resume(json);
                restored.live.push(lifecycle);
            }
            restored.history.push((summary, history.into_owned()));
            self.dirty.insert(uid);
        }
        // An earlier server may have died between a job's end and its archiving. The latest go first.
        restored.history.sort_by_key(|(job, _)| std::cmp::Reverse(job.ended_at_ms));
        for (job, history) in restored.history.iter().filter(|(job, _)| job.phase.is_final()) {
            site.archive
                .keep(&site.slow, job, || Record::of(job.clone(), history, None, None).to_json());
        }
        let archived = site.archive.restore().into_iter();
        restored.history.extend(archived.filter(|(job, _)| !self.all.contains_key(&job.uid)));
        restored.live.sort_by_key(|job| job.submission().at);
        restored.history.sort_by_key(|(job, _)| job.created_at_ms);
        restored
    }

    /// Returns a report for each pod that the restored jobs have.
    pub fn adopt(&mut self, site: &mut Site) -> Vec<PodReport> {
        let pods: Vec<Arc<Pod>> = site.world.pods.values().cloned().collect();
        for pod in pods.iter().filter(|pod| pod.meta.job().is_some()) {
            let held = self.handle_pod(site, pod, false);
            site.count(pod, held, false);
        }
        let reports = site.news.extract_if(.., |news| matches!(news, News::Pod(_)));
        reports
            .filter_map(|news| if let News::Pod(report) = news { Some(report) } else { None })
            .collect()
    }

    /// Returns whether the scheduler holds the pod's capacity for a job.
    pub fn handle_pod(&mut self, site: &mut Site, pod: &Arc<Pod>, gone: bool) -> bool {
        let Some(uid) = pod.meta.job() else { return false };
        let own = self.pods.entry(uid.to_owned()).or_default();
        if !gone {
            own.insert(pod.meta.uid.clone());
        } else if own.remove(&pod.meta.uid) && own.is_empty() {
            self.pods.remove(uid);
        }
        // A later job of the same name may be waiting for this pod's name to be free.
        let name =
            format!("{}/{}", pod.meta.namespace, pod.meta.controller().map_or("", |job| &job.name));
        let namesakes =
            self.named.range((name.clone(), Uid::default())..).take_while(|(own, _)| *own == name);
        for (_, uid) in namesakes {
            let taken = self.all.get_mut(uid).and_then(|job| job.taken.as_mut());
            taken.into_iter().for_each(|taken| taken.pods.echo(&pod.meta.name));
            self.dirty.insert(uid.clone());
        }
        let taken = self.all.get_mut(uid).and_then(|job| job.taken.as_mut());
        taken.is_some_and(|taken| taken.pods.observe(site, &taken.pod_builder, pod, gone))
    }

    /// A node has become ready, or has ceased to be.
    pub fn handle_readiness(&mut self, node: &str) {
        let is_there =
            |job: &JobObject| job.taken.as_ref().is_some_and(|taken| taken.pods.uses(node));
        self.dirty
            .extend(self.all.iter().filter(|(_, job)| is_there(job)).map(|(uid, _)| uid.clone()));
    }

    /// Gives another chance to the jobs that no queue would take.
    pub fn handle_queues(&mut self) {
        for (uid, job) in self.all.iter_mut().filter(|(_, job)| job.taken.is_none()) {
            self.fresh.extend(job.intake.reconsider().then(|| uid.clone()));
        }
    }

    pub fn handle_reply(&mut self, site: &mut Site, uid: Uid, reply: Reply) {
        let Some(job) = self.all.get_mut(&uid) else { return };
        match (reply, &mut job.taken) {
            (Reply::Checked(generation, answer), _) => job.handle_checked(site, generation, answer),
            (Reply::Written(number, answer), _) => {
                job.writer.handle_written(site, &job.meta, number, answer)
            }
            (Reply::Edited(answer), _) => job.edit.end(site.now, &answer),
            (Reply::Companions(fingerprint, answer), Some(taken)) => {
                taken.pods.handle_companions(site.now, fingerprint, answer)
            }
            (Reply::Pod(subject, answer), Some(taken)) => {
                taken.pods.handle_answer(site.now, subject, answer)
            }
            (_, None) => {}
        }
        self.fresh.insert(uid);
    }

    pub fn poll_news(&mut self, site: &mut Site) {
        while let Some(due) = self.due.first_entry().filter(|due| *due.key() <= site.now) {
            self.fresh.extend(due.remove());
        }
        for uid in std::mem::take(&mut self.fresh) {
            let has_rival = self.namesakes(&uid).iter().any(|other| {
                let (own, other) = (&self.all[&uid], &self.all[other]);
                let is_alive = other.taken.is_some() || other.intake.is_under_way();
                is_alive && own.meta.is_service != other.meta.is_service
            });
            let Some(job) = self.all.get_mut(&uid) else { continue };
            job.examine(site, has_rival);
            site.news
                .extend(job.writer.lose_patience(site.now).then(|| News::Recorded(uid.clone())));
            self.dirty.insert(uid);
        }
    }

    pub fn reshape(&mut self, site: &mut Site, stale: &Stale) {
        for (uid, job) in &mut self.all {
            if stale.quotas.contains(&job.meta.namespace) {
                job.taken.iter_mut().for_each(|taken| taken.pods.refusal = None);
            }
            if job.taken.iter().flat_map(|taken| &taken.needs).any(|needs| stale.affects(needs)) {
                site.news.push(News::Reshaped(uid.clone()));
            }
        }
    }

    pub fn constrain(&self, world: &World, job: &Job, shapes: &mut [Shape]) {
        let Some(taken @ Taken { pod_builder, pods, .. }) = self.taken(job.uid()) else { return };
        for (task, (shape, needs)) in
            shapes.iter_mut().zip(taken.needs_of(job.manifest())).enumerate()
        {
            let Shape { resources, node_selector, mut constraints, .. } = world.shape(needs);
            constraints.affinities.extend(pod_builder.pinned_node(task).map(|node| {
                let (key, operator) = (NODE_NAME.into(), "In".into());
                vec![vec![Requirement { key, operator, values: vec![node.into()] }]]
            }));
            (shape.resources, shape.node_selector, shape.constraints) =
                (resources, node_selector, constraints);
            shape.charges = world.quotas.charges(needs);
            shape.refusal = pods.refusal.as_ref().map(|(why, _)| why.clone());
            shape.priority = if shape.priority == 0 { needs.priority } else { shape.priority };
        }
    }

    pub fn refuse(&mut self, site: &mut Site, uid: &Uid, cause: &str, hint: &str) {
        let Some(job) = self.all.get_mut(uid) else { return };
        let by_queue = job.taken.take_if(|taken| !taken.admitted).is_some();
        job.refuse(
            site,
            if by_queue { intake::NO_QUEUE } else { intake::NOT_APPLIED },
            format!("{cause}; {hint}"),
        );
        self.dirty.insert(uid.to_owned());
    }

    pub fn note(&mut self, site: &Site, uid: &Uid, effect: &Effect) {
        let Some(JobObject { meta, taken: Some(taken), deleted: false, .. }) =
            self.all.get_mut(uid)
        else {
            return;
        };
        match effect {
            Effect::Notice(text)
                if taken
                    .history
                    .incidents
                    .values()
                    .last()
                    .is_none_or(|last| last.headline() != *text) =>
            {
                // Events are read more widely than pods' logs are, so they quote no output.
                let last = taken.history.incidents.values().last();
                let reworded = last.and_then(|last| {
                    let remedy = text.strip_prefix(&last.headline())?;
                    Some(last.clone().without_output().headline() + remedy)
                });
                let text = reworded.unwrap_or_else(|| remuster_core::privacy::without_quotes(text));
                site.outbox.event(site.now, (meta.kind(), meta), Tone::Normal, "Recovery", &text)
            }
            // A known incident gets another Event if a later report has changed its evidence.
            Effect::Incident(incident)
                if taken.history.incidents.keys().all(|&seen| seen < incident.number)
                    || (taken.history.incidents.get(&incident.number))
                        .is_some_and(|known| known.evidence != incident.evidence) =>
            {
                site.outbox.event(
                    site.now,
                    (meta.kind(), meta),
                    Tone::Warning,
                    "Incident",
                    &incident.clone().without_output().headline(),
                );
            }
            _ => {}
        }
        record::remember(&mut taken.history, effect);
    }

    pub fn record(&mut self, site: &mut Site, lifecycle: &Job, wait: &Explanation, changed: bool) {
        let Some(job) = self.all.get_mut(lifecycle.uid()) else { return };
        let Some(taken) = &mut job.taken else { return };
        taken.admitted = true;
        taken.follow(lifecycle.manifest());
        let earlier_secrets = &lifecycle.submission().inherited_secrets;
        if taken.pod_builder.earlier_secrets != *earlier_secrets {
            Arc::make_mut(&mut taken.pod_builder).earlier_secrets.clone_from(earlier_secrets);
        }
        if !taken.pod_builder.avoided.iter().eq(lifecycle.avoided_nodes()) {
            Arc::make_mut(&mut taken.pod_builder).avoided =
                lifecycle.avoided_nodes().cloned().collect();
        }
        let summary = lifecycle.summary();
        taken.pods.follow(lifecycle);
        self.waiting_pods -= taken.pods.waiting_count();
        let is_crowded = site.world.quotas.is_crowded(site.now, &job.meta.namespace);
        let pods_max = if is_crowded { 0 } else { WAITING_PODS_MAX - self.waiting_pods };
        let why = taken.pods.wait(site.now, lifecycle, wait, pods_max);
        self.waiting_pods += taken.pods.waiting_count();
        job.has_ended = lifecycle.is_final();
        let ttl = lifecycle.manifest().ttl.filter(|_| job.has_ended);
        job.expires_at = job.expires_at.or(ttl.map(|ttl| site.now + ttl.max(record::TTL_MIN)));
        job.writer.show_job(
            site,
            &job.meta,
            &summary,
            |phase| lifecycle.count_pods(phase),
            why.as_ref(),
            taken.history.incidents.values().last(),
        );
        if changed {
            let (spec, needs) = (&*taken.pod_builder.spec, &taken.needs);
            let live = (!job.has_ended).then(|| Live {
                versions: Cow::Borrowed(&taken.versions),
                ..Live::of(lifecycle, spec, needs)
            });
            let record = Record::of(summary, &taken.history, job.expires_at, live);
            let json = record.to_json();
            if job.has_ended {
                site.archive.keep(&site.slow, &record.summary, || json.clone());
            }
            if job.has_ended && job.deleted && !site.archive.has(lifecycle.uid()) {
                site.news.push(News::Forgotten(lifecycle.uid().clone()));
            }
            job.writer.store(site.now, json);
        }
        self.dirty.insert(lifecycle.uid().to_owned());
    }

    pub fn writes(&self, site: &Site, uid: &Uid) -> Writes {
        let gone = Writes { begun: 0, durable: u64::MAX, overdue: false };
        self.all.get(uid).map_or(gone, |job| job.writer.progress(site.is_cut_off()))
    }

    pub fn create(&mut self, now: Time, uid: &Uid, order: &PodOrder) {
        let write = self.all.get(uid).map_or(0, |job| job.writer.begun());
        self.taken_mut(uid)
            .into_iter()
            .for_each(|taken| taken.pods.order(now, order.clone(), write));
    }

    pub fn delete(&mut self, now: Time, pod: &PodId, how: Removal) {
        let write = self.all.get(&pod.job).map_or(0, |job| job.writer.begun());
        self.taken_mut(&pod.job)
            .into_iter()
            .for_each(|taken| taken.pods.remove(now, pod.serial, how, write));
    }

    pub fn forget(&mut self, pod: &PodId) {
        self.taken_mut(&pod.job).into_iter().for_each(|taken| taken.pods.forget(pod.serial));
    }

    /// Makes the calls that have become possible.
    pub fn act(&mut self, site: &mut Site, scheduler: &Scheduler) {
        for uid in std::mem::take(&mut self.dirty) {
            let Some(job) = self.all.get_mut(&uid) else { continue };
            let now = site.now;
            job.writer.write(site, &job.meta);
            let own = self.pods.get(&uid).into_iter().flatten();
            let own: Vec<Arc<Pod>> =
                own.filter_map(|uid| site.world.pods.get(uid).cloned()).collect();
            let (mut due, mut tidy) = (job.edit_object(site, &own), true);
            if let Some(Taken { pod_builder, needs, pods, admitted: true, .. }) = &mut job.taken {
                let (durable, is_recorded) = (job.writer.durable(), job.writer.is_idle());
                let pass = pods::Pass {
                    site,
                    scheduler,
                    pod_builder,
                    needs,
                    durable,
                    is_recorded,
                    due: None,
                };
                due = due.into_iter().chain(pods.reconcile(pass, &own)).min();
                tidy = own.iter().all(|pod| pod.is_over() || pod.is_leaving());
            }
            if job.has_ended && tidy {
                job.taken = None;
            }
            let others = [job.writer.due_at(now), job.intake.due_at(now)];
            if let Some(at) = due.into_iter().chain(others.into_iter().flatten()).min() {
                let jobs = self.due.entry(at).or_default();
                jobs.extend((!jobs.contains(&uid)).then(|| uid.clone()));
            }
            if job.taken.is_some() || !(job.deleted || job.has_ended) {
                continue;
            }
            let (name, deleted) =
                (format!("{}/{}", job.meta.namespace, job.meta.name), job.deleted);
            for other in self.namesakes(&uid) {
                if self.all.get_mut(&other).is_some_and(|other| other.intake.retry_name()) {
                    self.fresh.insert(other);
                }
            }
            if deleted {
                self.named.remove(&(name, uid.clone()));
                self.all.remove(&uid);
            }
        }
    }
}

impl JobObject {
    /// Deletes the object once its TTL is over, and keeps its spec's counts current. Returns when to look
    /// again.
    fn edit_object(&mut self, site: &Site, pods: &[Arc<Pod>]) -> Option<Time> {
        let (now, uid) = (site.now, self.meta.uid.clone());
        if self.deleted || !self.edit.is_free(now) || !self.writer.is_idle() {
            return self.edit.free_at(now);
        }
        // These pods were still being created when the job ended, or its server died before it deleted them.
        let is_done = self.has_ended && self.taken.is_none() && self.intake.is_readable();
        let left = pods.iter().filter(|pod| is_done && !(pod.is_over() || pod.is_leaving()));
        let left: Vec<_> =
            left.map(|pod| site.background.delete((Kind::POD, &pod.meta), None)).collect();
        let call = match (self.expires_at, self.meta.controller()) {
            _ if !left.is_empty() => Box::pin(async { join_all(left).await.into_iter().collect() }),
            (Some(at), _) if now < at => return Some(at),
            (Some(_), Some(owner)) if owner.api_version == Kind::VOLCANO_JOB.api_version => {
                let source =
                    Meta { name: owner.name.clone(), uid: owner.uid.clone(), ..self.meta.clone() };
                site.outbox.delete((Kind::VOLCANO_JOB, &source), None)
            }
            (Some(_), _) => site.outbox.delete((self.meta.kind(), &self.meta), None),
            (None, _) => self.write_counts(site)?,
        };
        self.edit.begin();
        site.outbox.spawn(async move { Input::ForJob(uid, Reply::Edited(call.await)) });
        None
    }
}
