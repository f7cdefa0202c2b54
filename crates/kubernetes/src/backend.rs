//! The engine's view of the cluster. All of it runs on the engine's thread.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use remuster_controller::server::api::Explanation;
use remuster_controller::server::cluster::{News, Restored, Writes};
use remuster_controller::server::{Backend, Cluster, PodReport};
use remuster_controller::{SharedPort, wall_clock};
use remuster_core::Context;
use remuster_core::Job;
use remuster_core::health::{Ledger, Subject};
use remuster_core::model::id::Uid;
use remuster_core::model::manager;
use remuster_core::model::manifest::Manifest;
use remuster_core::model::pod::PodOrder;
use remuster_core::model::pod::{PodId, Removal};
use remuster_core::model::submission::Submission;
use remuster_core::{Effect, Time};
use remuster_formats::queues::{self, PriorityClass, Queues};
use remuster_formats::{mindcluster, resource_file};
use remuster_protocol::secret::Tls;
use remuster_scheduler::{Decision, Node, Scheduler, Shape, Update};
use serde_json::Value;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::Instant;

use crate::api::{Answer, Api, IN_FLIGHT_MAX, Kind};
use crate::archive::{self, Archive};
use crate::foreign_pods::ForeignPods;
use crate::foreign_pods::labels::ALLOW_PREEMPTION;
use crate::jobs::Jobs;
use crate::keys::Keys;
use crate::logs::Logs;
use crate::managers::Managers;
use crate::managers::faults::FaultMaps;
use crate::nodes::Nodes;
use crate::npus::Npus;
use crate::objects::{self, Meta, Object, PodObject};
use crate::outbox::{Call, Input, Outbox, Tone};
use crate::pod_builder::PodBuilder;
use crate::registry::Front;
use crate::volcano::Volcano;
use crate::watch::{Change, Watch};
use crate::world::{Pod, Shelf, World};
use crate::{QUEUES_KEY, Settings, lease, namespaces};

/// The most inputs that one turn of the engine takes, so that a relist delays no recovery.
const INPUTS_PER_TURN: usize = 1024;
const SWEEP_EVERY: Duration = Duration::from_secs(10);
const SLOW_LANE: usize = 8;
const RECOVERY: &str = "remuster.dev/recovery";

/// What the parts of the backend share.
pub struct Site {
    pub now: Time,
    pub settings: Arc<Settings>,
    pub keys: Keys,
    pub term: u64,
    pub lead: watch::Receiver<Instant>,
    pub world: World,
    pub nodes: Nodes,
    pub npus: RefCell<Npus>,
    pub archive: Archive,
    pub logs: Logs,
    pub news: Vec<News>,
    /// The four lanes of API calls, most urgent first: records, jobs' pods, high-volume calls, and calls that
    /// only show why something waits. Each has its own limit, so none holds up another.
    pub records: Api,
    pub outbox: Outbox,
    pub background: Outbox,
    pub slow: Outbox,
}

impl Site {
    /// Whether the node is not ready, and is not merely late to report after an outage of the API server.
    pub fn is_down(&self, node: &str) -> bool {
        !self.nodes.is_ready(node) && self.nodes.trusted_from() <= self.now
    }

    pub fn is_cut_off(&self) -> bool {
        lease::is_overdue(*self.lead.borrow())
    }

    pub fn pod_builder(&self, meta: &Meta, manifest: Manifest, spec: Value) -> Arc<PodBuilder> {
        let (settings, keys) = (self.settings.clone(), self.keys.clone());
        let namespace = self.world.namespaces.named("", &meta.namespace);
        let gets_user = namespace.is_some_and(namespaces::assigns_users);
        Arc::new(PodBuilder {
            meta: meta.clone(),
            manifest,
            spec: spec.into(),
            earlier_secrets: Vec::new(),
            settings,
            keys,
            gets_user,
            avoided: Vec::new(),
        })
    }

    /// Binds a pod with these annotations, and with those that its node's device plugin needs.
    pub fn bind(&self, lane: &Outbox, pod: &Pod, node: &str, mut annotations: Value) -> Call {
        for (key, value) in self.npus.borrow_mut().choose(self.now, pod, node) {
            annotations[key] = value.into();
        }
        lane.bind(pod, node, annotations)
    }

    /// Counts a pod in its node and its quotas, as far as the scheduler does not.
    pub fn count(&mut self, pod: &Arc<Pod>, is_held: bool, gone: bool) {
        self.nodes.count(pod, !is_held && !gone);
        let is_charged = pod.meta.job().is_some() && (is_held || !pod.is_bound());
        self.world.quotas.count(pod, !is_charged && !gone);
    }
}

pub struct Kubernetes {
    site: Site,
    inputs: mpsc::Receiver<Input>,
    shared_port: SharedPort,
    jobs: Jobs,
    foreign_pods: ForeignPods,
    volcano: Volcano,
    managers: Managers,
    fault_maps: FaultMaps,
    class_objects: Shelf<(String, PriorityClass)>,
    classes: BTreeMap<String, PriorityClass>,
    /// The text of the queue file that was last read.
    queues: Option<String>,
    /// The queues have changed, so the jobs that they refused are to be offered again.
    requeue: bool,
    /// What the scheduler has yet to hear of namespaces.
    namespace_updates: Vec<Update>,
    /// The batch Jobs that have been told that their annotation has no effect.
    warned: BTreeSet<Uid>,
    swept_at: Time,
    reports: Option<mpsc::Sender<PodReport>>,
}

pub struct Leadership {
    pub api: Api,
    pub term: u64,
    pub lead: watch::Receiver<Instant>,
}

impl Kubernetes {
    /// Starts the watches, and returns once all have listed their objects. An error names the kind that failed.
    pub(crate) async fn start(
        settings: Arc<Settings>,
        keys: Keys,
        leadership: Leadership,
        front: Arc<Front>,
        shared_port: SharedPort,
    ) -> Result<Kubernetes, (Kind, crate::api::Failure)> {
        let Leadership { api, term, lead } = leadership;
        let (outbox, inputs) =
            Outbox::new(api.clone(), tokio::runtime::Handle::current(), settings.log);
        let own_maps = || Watch {
            namespace: Some(settings.namespace.clone()),
            ..Watch::all(Kind::CONFIG_MAP)
        };
        let watches = [
            Watch::all(Kind::POD).start(&outbox, Input::Pod),
            Watch::all(Kind::NODE).start(&outbox, Input::Node),
            Watch::all(Kind::CLAIM).start(&outbox, Input::Claim),
            Watch::all(Kind::VOLUME).start(&outbox, Input::Volume),
            Watch::all(Kind::PRIORITY_CLASS).start(&outbox, Input::Class),
            Watch::all(Kind::JOB).start(&outbox, Input::Job),
            // Helm does not add a CRD on an upgrade.
            Watch { optional: true, ..Watch::all(Kind::MODEL_SERVICE) }
                .start(&outbox, Input::Service),
            Watch { name: Some(settings.queues_name()), ..own_maps() }
                .start(&outbox, Input::Queues),
            Watch { label: Some(archive::LABEL), ..own_maps() }.start(&outbox, Input::Archive),
            Watch::all(Kind::NAMESPACE).start(&outbox, Input::Namespace),
            Watch::all(Kind::QUOTA).start(&outbox, Input::Quota),
            Watch::all(Kind::BATCH_JOB).start(&outbox, Input::BatchJob),
            Watch { optional: true, ..Watch::all(Kind::POD_GROUP) }.start(&outbox, Input::PodGroup),
        ];
        let of_volcano = || {
            Watch { optional: true, ..Watch::all(Kind::VOLCANO_JOB) }
                .start(&outbox, Input::VolcanoJob)
        };
        let mut unlisted: Vec<Kind> =
            watches.into_iter().chain(settings.volcano.then(of_volcano)).collect();
        let labels = [mindcluster::nodes::LABEL, mindcluster::public::LABEL];
        unlisted.extend(labels.into_iter().filter(|_| settings.recover.is_some()).map(|label| {
            Watch { label: Some(label), ..Watch::all(Kind::CONFIG_MAP) }
                .start(&outbox, Input::Faults)
        }));
        let (world, nodes, news) = Default::default();
        let (records, background, slow) =
            (api.lane(IN_FLIGHT_MAX), outbox.lane(IN_FLIGHT_MAX), outbox.lane(SLOW_LANE));
        let site = Site {
            now: wall_clock(),
            settings,
            keys,
            term,
            lead,
            world,
            nodes,
            npus: RefCell::default(),
            logs: front.logs.clone(),
            archive: Archive::new(front),
            news,
            records,
            outbox,
            background,
            slow,
        };
        let (foreign_pods, volcano, class_objects, classes, queues, requeue, swept_at, reports) =
            Default::default();
        let mut cluster = Kubernetes {
            site,
            inputs,
            shared_port,
            jobs: Jobs::new(),
            foreign_pods,
            volcano,
            managers: Managers::default(),
            fault_maps: FaultMaps::default(),
            class_objects,
            classes,
            queues,
            requeue,
            namespace_updates: Vec::new(),
            warned: BTreeSet::new(),
            swept_at,
            reports,
        };
        while !unlisted.is_empty()
            && let Some(input) = cluster.inputs.recv().await
        {
            if let Input::Listed(kind, listed) = &input {
                Answer::clone(listed).map_err(|failure| (*kind, failure))?;
                unlisted.iter().position(|other| other == kind).map(|at| unlisted.remove(at));
            }
            cluster.handle(input);
        }
        let Site { now, world, nodes, outbox, news, .. } = &mut cluster.site;
        nodes.poll_news(*now, world, outbox, news);
        Ok(cluster)
    }

    /// The queues to start the engine with. If the file is invalid, they accept nothing until it is fixed.
    pub fn first_queues(&mut self) -> Queues {
        let told = self
            .site
            .news
            .iter()
            .rev()
            .find_map(|news| if let News::Queues(queues) = news { Some(queues) } else { None });
        match told {
            Some(Ok(queues)) => (**queues).clone(),
            Some(Err(_)) => Queues::closed(),
            None => Queues::default(),
        }
    }

    fn handle(&mut self, input: Input) {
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

impl Backend for Kubernetes {
    fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.site.nodes.offers()
    }

    fn node(&self, name: &str) -> Option<&Node> {
        self.site.nodes.offer(name)
    }

    fn is_down(&self, node: &str) -> bool {
        self.site.is_down(node)
    }

    fn nodes_vary(&self) -> bool {
        true
    }

    fn identify(&self, listed: &[resource_file::Node]) -> BTreeSet<Subject> {
        let found =
            listed.iter().filter_map(|own| Some((self.site.nodes.find(&own.address)?, own)));
        let subjects = found.flat_map(|(node, own)| {
            let devices = own.devices.iter().map(|id| Some(id.to_string())).chain([None]);
            devices.map(move |device| Subject { node: node.to_owned(), device })
        });
        subjects.collect()
    }

    fn adopt(&mut self, reports: mpsc::Sender<PodReport>) -> Vec<PodReport> {
        // Pods are reported with the other news. The sender is kept since a closed channel would wake the
        // engine.
        self.reports = Some(reports);
        self.jobs.adopt(&mut self.site)
    }

    fn create(&mut self, job: &Submission, order: &PodOrder) {
        self.jobs.create(self.site.now, &job.uid, order);
    }

    fn delete(&mut self, pod: &PodId, how: Removal) {
        self.jobs.delete(self.site.now, pod, how);
    }

    fn forget(&mut self, pod: &PodId) {
        self.jobs.forget(pod);
    }

    /// There is nothing to do, since Kubernetes garbage-collects what a job owns.
    fn vacate(&mut self, _: &Uid) {}

    fn constrain(&self, job: &Job, shapes: &mut [Shape]) {
        self.jobs.constrain(&self.site.world, job, shapes);
    }

    fn cluster(&mut self) -> Option<&mut dyn Cluster> {
        Some(self)
    }
}

impl Cluster for Kubernetes {
    fn restore(&mut self, now: Time) -> Restored {
        self.site.now = now;
        Restored { health: self.site.nodes.stored_health(), ..self.jobs.restore(&mut self.site) }
    }

    fn notify(&self) -> Arc<Notify> {
        self.site.outbox.notify.clone()
    }

    fn poll_news(&mut self, now: Time, scheduler: &mut Scheduler) -> Vec<News> {
        self.site.now = now;
        if self.site.is_cut_off() {
            self.site.nodes.handle_cut_off(now);
        }
        // The engine has had the new queues since the last turn.
        if std::mem::take(&mut self.requeue) {
            self.jobs.handle_queues();
            self.foreign_pods.handle_queues();
        }
        for _ in 0..INPUTS_PER_TURN {
            let Ok(input) = self.inputs.try_recv() else { break };
            self.handle(input);
        }
        let site = &mut self.site;
        let quotas = site.world.quotas.poll_updates();
        scheduler.handle_updates(now, self.namespace_updates.drain(..).chain(quotas));
        self.jobs.poll_news(site);
        if now - self.swept_at >= SWEEP_EVERY {
            self.swept_at = now;
            site.world.forget_terms(self.jobs.needs().chain(self.foreign_pods.needs()));
        }
        self.foreign_pods.plan(site, &self.classes, scheduler);
        while !site.world.stale.is_empty() {
            let stale = std::mem::take(&mut site.world.stale);
            site.nodes.refresh(|pod| stale.affects(&pod.needs));
            self.jobs.reshape(site, &stale);
            self.foreign_pods.reshape(&stale);
            self.foreign_pods.plan(site, &self.classes, scheduler);
        }
        site.nodes.poll_news(now, &site.world, &site.outbox, &mut site.news);
        std::mem::take(&mut site.news)
    }

    fn obey(&mut self, now: Time, decision: Decision) {
        self.foreign_pods.obey(now, decision);
    }

    fn refuse(&mut self, uid: &Uid, cause: &str, hint: &str) {
        self.jobs.refuse(&mut self.site, uid, cause, hint);
    }

    fn note(&mut self, uid: &Uid, effect: &Effect) {
        self.jobs.note(&self.site, uid, effect);
    }

    fn record(&mut self, now: Time, job: &Job, wait: &Explanation, changed: bool) {
        self.site.now = now;
        self.jobs.record(&mut self.site, job, wait, changed);
        self.managers.follow(job);
    }

    fn writes(&self, uid: &Uid) -> Writes {
        self.managers.writes(uid).unwrap_or_else(|| self.jobs.writes(&self.site, uid))
    }

    fn record_health(&mut self, now: Time, ledger: &Ledger, node: &str) {
        self.site.nodes.record_health(now, ledger, node, &self.site.outbox);
    }

    fn finish_turn(&mut self, now: Time, scheduler: &mut Scheduler) {
        self.site.now = now;
        self.jobs.act(&mut self.site, scheduler);
        self.site.archive.prune(&self.site.slow, &self.site.world);
        self.volcano.act(&self.site);
        self.managers.act(&self.site, |uid| self.jobs.meta(uid));
        let unplanned = self.foreign_pods.act(&self.site, scheduler);
        if unplanned || self.requeue || !self.site.news.is_empty() || !self.inputs.is_empty() {
            self.site.outbox.notify.notify_one();
        }
    }

    fn listener(&self, uid: &Uid) -> io::Result<(SharedPort, Tls)> {
        Ok((self.shared_port.clone(), Tls::of_credential(&self.site.keys.credential(uid))?))
    }

    fn is_cut_off(&self) -> bool {
        self.site.is_cut_off()
    }

    fn is_of_job(&self, job: &Uid, peer: IpAddr) -> bool {
        self.managers.is_of_job(&self.site, job, peer)
    }

    /// Refuses pods of untrusted namespaces. A pod on the host's network cannot be told from its node, so it
    /// passes.
    fn may_report(&self, peer: IpAddr) -> bool {
        let Site { settings, world, .. } = &self.site;
        let mut pods = world.pods.values().filter(|pod| !pod.host_network && !pod.has_ended());
        pods.find(|pod| pod.has_address(peer)).is_none_or(|pod| {
            settings.recover.iter().any(|own| own.trusts(&settings.namespace, &pod.meta.namespace))
        })
    }

    fn handle_manager(
        &mut self,
        cx: &mut Context<'_>,
        job: &Uid,
        call: manager::Call,
    ) -> Option<Result<(), manager::Refusal>> {
        self.managers.handle_call(&self.site, cx, job, call)
    }

    fn outbox(&self, job: &Uid) -> Option<&manager::Outbox> {
        self.managers.outbox(job)
    }

    fn tend_managed(&mut self, cx: &mut Context<'_>, all: bool) -> Vec<News> {
        self.managers.tend(&self.site, cx, all)
    }
}
