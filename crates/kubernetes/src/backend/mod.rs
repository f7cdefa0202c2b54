//! The engine's view of the cluster. All of it runs on the engine's thread.

mod inputs;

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
use remuster_core::model::pod::PodOrder;
use remuster_core::model::pod::{PodId, Removal};
use remuster_core::model::submission::Submission;
use remuster_core::{Effect, Time};
use remuster_formats::queues::{PriorityClass, Queues};
use remuster_formats::{mindcluster, resource_file};
use remuster_protocol::secret::Tls;
use remuster_scheduler::{Decision, Node, Scheduler, Shape, Update};
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::Instant;

use crate::Settings;
use crate::api::{Answer, Api, IN_FLIGHT_MAX, Kind};
use crate::archive::{self, Archive};
use crate::foreign_pods::ForeignPods;
use crate::jobs::Jobs;
use crate::keys::Keys;
use crate::managers::Managers;
use crate::managers::faults::FaultMaps;
use crate::outbox::{Input, Outbox};
use crate::registry::Front;
use crate::site::Site;
use crate::volcano::Volcano;
use crate::watch::Watch;
use crate::world::Shelf;

/// The most inputs that one turn of the engine takes, so that a relist delays no recovery.
const INPUTS_PER_TURN: usize = 1024;
const SWEEP_EVERY: Duration = Duration::from_secs(10);
const SLOW_LANE: usize = 8;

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
