//! Passes each watched change, and each answer of the API server, to the part of the backend that it concerns.

use std::sync::Arc;

use remuster_controller::server::cluster::News;
use remuster_formats::queues::{self, PriorityClass};
use remuster_scheduler::Update;

use super::Kubernetes;
use crate::api::Kind;
use crate::foreign_pods::labels::ALLOW_PREEMPTION;
use crate::objects::{self, Object, PodObject};
use crate::outbox::{Input, Tone};
use crate::watch::Change;
use crate::world::Pod;
use crate::{QUEUES_KEY, namespaces};

const RECOVERY: &str = "remuster.dev/recovery";

impl Kubernetes {
    pub(super) fn handle(&mut self, input: Input) {
        let (now, site) = (self.site.now, &mut self.site);
        match input {
            Input::Listed(..) => {}
            Input::Pod(change) => self.handle_pod(change),
            Input::Node(change) => {
                if let Some(node) = site.nodes.handle(now, change, &mut site.news) {
                    self.jobs.handle_readiness(&node);
                    self.foreign_pods.handle_readiness(site, &node);
                }
            }
            Input::Claim(change) => site.world.handle_claim(change),
            Input::Volume(change) => site.world.handle_volume(change),
            Input::Class(change) => self.handle_class(change),
            Input::Namespace(change) => self.handle_namespace(change),
            Input::Quota(change) => {
                site.world.stale.quotas.extend(site.world.quotas.handle(change))
            }
            Input::Archive(change) => {
                let dropped =
                    site.archive.handle(change).filter(|job| self.jobs.meta(job).is_none());
                site.news.extend(dropped.map(News::Forgotten));
            }
            Input::NotArchived(job) => {
                site.archive.handle_unwritten(&job);
                site.news.extend(self.jobs.meta(&job).is_none().then_some(News::Forgotten(job)));
            }
            Input::BatchJob(change) => self.handle_batch_job(change),
            Input::Queues(change) => self.handle_queues(change),
            Input::Job(change) => {
                self.volcano.handle_copy(&change);
                self.managers.handle_job(&change);
                self.jobs.handle_job(site, change);
            }
            Input::Service(mut change) => {
                if let Change::Put(service) = &mut change {
                    service.metadata.is_service = true;
                }
                self.jobs.handle_job(site, change);
            }
            Input::VolcanoJob(change) => self.volcano.handle_job(change),
            Input::PodGroup(change) => {
                if site.settings.recover.is_some() {
                    self.managers.handle_group(site, &change);
                }
                self.foreign_pods.handle_pod_group(change)
            }
            Input::Faults(change) => self.fault_maps.handle(site, change),
            Input::ForManagers(job, reply) => self.managers.handle_reply(site, job, reply),
            Input::ForJob(uid, reply) => self.jobs.handle_reply(site, uid, reply),
            Input::ForForeignPods(reply) => self.foreign_pods.handle_reply(site, reply),
            Input::ForVolcano(uid, answer) => self.volcano.handle_answer(site, uid, &answer),
            Input::NodePatched(name, answer) => site.nodes.handle_patched(now, &name, &answer),
            Input::Heartbeat(name, heartbeat) => site.nodes.handle_heartbeat(now, &name, heartbeat),
        }
    }

    fn handle_pod(&mut self, change: Change<PodObject>) {
        let site = &mut self.site;
        let (pod, gone) = match change {
            Change::Put(pod) => (Arc::new(Pod::from(*pod)), false),
            Change::Gone(uid) => match site.world.pods.remove(&uid) {
                Some(pod) => (pod, true),
                None => return,
            },
        };
        if !gone {
            site.world.handle_pod(&pod);
        }
        if site.settings.recover.is_some() {
            self.managers.handle_pod(&pod, gone);
        }
        let held = match pod.meta.job() {
            Some(_) => self.jobs.handle_pod(site, &pod, gone),
            None => self.foreign_pods.handle_pod(site, &pod, gone),
        };
        site.npus.get_mut().handle_pod(&pod, gone);
        site.count(&pod, held, gone);
    }

    fn handle_namespace(&mut self, change: Change<Object>) {
        let site = &mut self.site;
        let meta = match change {
            Change::Put(namespace) => namespace.metadata,
            Change::Gone(uid) => {
                let Some(gone) = site.world.namespaces.remove(&uid) else { return };
                site.archive.handle_namespaces_changed();
                return self.namespace_updates.push(Update::Namespace(gone.name, None));
            }
        };
        if site
            .world
            .namespaces
            .get(&meta.uid)
            .is_none_or(|known| known.annotations != meta.annotations)
        {
            let (settings, problems) = namespaces::settings(&meta);
            for problem in problems {
                (site.outbox.log)(&format!("WARNING: in the namespace {}, {problem}", meta.name));
            }
            self.namespace_updates.push(Update::Namespace(meta.name.clone(), Some(settings)));
            site.world.namespaces.put(&meta.clone(), meta);
            self.requeue = true;
        }
    }

    /// remuster does not change pods that others own, so the annotation must not seem to protect them.
    fn handle_batch_job(&mut self, change: Change<Object>) {
        let job = match change {
            Change::Put(job) => job,
            Change::Gone(uid) => {
                self.warned.remove(&uid);
                return;
            }
        };
        let asks = job.metadata.annotations.contains_key(RECOVERY)
            || !job.spec["template"]["metadata"]["annotations"][RECOVERY].is_null();
        if asks
            && job.status["completionTime"].is_null()
            && self.warned.insert(job.metadata.uid.clone())
        {
            let text = format!(
                "{RECOVERY} has no effect on a batch Job; write `remuster run` in place of torchrun, or submit a remuster Job"
            );
            self.site.outbox.event(
                self.site.now,
                (Kind::BATCH_JOB, &job.metadata),
                Tone::Warning,
                "NoRecovery",
                &text,
            );
        }
    }

    fn handle_class(&mut self, change: Change<objects::PriorityClass>) {
        match change {
            Change::Gone(uid) => drop(self.class_objects.remove(&uid)),
            Change::Put(own) => {
                let preemptable = own
                    .metadata
                    .annotations
                    .get(ALLOW_PREEMPTION)
                    .is_none_or(|allowed| allowed != "false");
                let class = PriorityClass {
                    value: own.value,
                    may_preempt: own.preemption_policy != "Never",
                    preemptable,
                };
                self.class_objects.put(&own.metadata, (own.metadata.name.clone(), class));
            }
        }
        self.classes = self.class_objects.values().cloned().collect();
        self.site.news.push(News::Classes(self.classes.clone()));
    }

    /// Applies the queues' ConfigMap. If it is deleted or has errors, the previous queues stay in force.
    fn handle_queues(&mut self, change: Change<Object>) {
        let Change::Put(map) = change else { return };
        let (site, text) = (&mut self.site, map.data.get(QUEUES_KEY).cloned().unwrap_or_default());
        if self.queues.replace(text.clone()).as_ref() == Some(&text) {
            return;
        }
        let parsed = queues::parse(&format!("{}/{QUEUES_KEY}", map.metadata.name), text.as_bytes());
        match parsed.as_ref().map_err(|problems| &problems[0]) {
            Ok(_) => (site.outbox.log)(&format!(
                "the queues of the ConfigMap {} are in force",
                map.metadata.name
            )),
            Err(problem) => {
                let text = format!("{problem}; {}", problem.hint);
                (site.outbox.log)(&format!("WARNING: the queues are not applied: {text}"));
                site.outbox.event(
                    site.now,
                    (Kind::CONFIG_MAP, &map.metadata),
                    Tone::Warning,
                    "Invalid",
                    &text,
                );
            }
        }
        site.news.push(News::Queues(parsed.map(Box::new)));
        self.requeue = true;
    }
}
