//! The pods that the engine has ordered for one job, and what it has been told of them.

mod pass;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use remuster_controller::server::api::Explanation;
use remuster_controller::server::cluster::News;
use remuster_core::Job;
use remuster_core::Time;
use remuster_core::model::id::PodSerial;
use remuster_core::model::id::Uid;
use remuster_core::model::node::End;
use remuster_core::model::placement::ReplicaId;
use remuster_core::model::pod::PodOrder;
use remuster_core::model::pod::{Cause, Departure, Failure, PodId, PodPhase, PodStatus, Removal};

pub use self::pass::Pass;
use super::observe;
use crate::api::Answer;
use crate::objects::condition;
use crate::outbox::{Throttle, Waiting};
use crate::pod_builder::{PodBuilder, SERIAL};
use crate::site::Site;
use crate::world::Pod;

/// The pod that a call was about, and the call's purpose.
#[derive(Clone, Debug)]
pub struct Subject {
    name: String,
    purpose: Purpose,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Purpose {
    /// Creates the pod with this serial, or with `None` a pod that only shows a wait.
    Create(Option<PodSerial>),
    Bind(PodSerial),
    Delete,
    /// Writes a condition of the pod.
    ShowStatus,
}

struct Order {
    given: PodOrder,
    given_at: Time,
    /// An init container was running at the last pass.
    working: bool,
    /// The status write that must be durable before the pod is created. `removal` has its own, and its time.
    write: u64,
    removal: Option<(Removal, u64, Time)>,
    /// The pod's UID, from the moment that it may be on a node.
    pod: Option<Uid>,
    /// The status that was last reported to the engine.
    status: PodStatus,
    /// What keeps the pod from being created.
    problem: Option<String>,
    /// The API server has rejected the pod as invalid.
    invalid: bool,
    /// Why the backend itself has given the pod up.
    verdict: Option<Departure>,
}

#[derive(Default)]
pub struct Pods {
    orders: BTreeMap<PodSerial, Order>,
    /// By task, how many replicas belong to the gang.
    essential: Vec<u32>,
    queue: String,
    /// The pods of a service that get requests.
    serving: BTreeSet<PodSerial>,
    /// The replicas that get a pod while they wait, to show that they do. `None` until that is known.
    waiting: Option<Vec<ReplicaId>>,
    why: Option<Waiting>,
    /// The calls under way, by pod name. Those that show a wait are in `status_turns`, so that they delay no other.
    throttles: HashMap<String, Throttle>,
    status_turns: HashMap<String, Throttle>,
    /// The job's fingerprint at the last pass.
    fingerprint: Option<String>,
    /// The fingerprint for which the companion objects have been created.
    companions: Option<String>,
    companions_turn: Throttle,
    companions_problem: Option<String>,
    /// Since when a quota has refused one of the ordered pods.
    refused_since: Option<Time>,
    /// The refusal for which the job has given its capacity back, and until when it asks for none.
    pub refusal: Option<(String, Time)>,
    /// The job's object has been deleted, so its logs are no longer saved.
    pub deleted: bool,
}

impl Order {
    fn report(&mut self, site: &mut Site, job: &Uid, mut status: PodStatus) {
        // A departure stands, even if a kubelet's clock then puts the pod's end before it.
        status.departure = status.departure.or(self.status.departure.clone());
        if status.phase.is_over()
            && let Some(departure) = self.verdict.clone().or(status.departure.take())
        {
            (status.phase, status.departure) = (PodPhase::Gone, Some(departure));
        }
        let known = PodStatus { sequence: 0, at: status.at, ..self.status.clone() };
        let status = PodStatus { sequence: 0, ..status };
        if !known.phase.is_over() && status != known {
            self.status = PodStatus { sequence: self.status.sequence + 1, ..status };
            let id = PodId { job: job.to_owned(), serial: self.given.serial };
            site.news.push(News::Pod((id, self.status.clone())));
        }
    }

    /// Reports that nothing is left of the order's pod, if it ever had one.
    fn report_gone(&mut self, site: &mut Site, job: &Uid) {
        let deleted = || Departure { cause: Cause::Evicted, evidence: "was deleted".into() };
        let departure = Some(self.status.departure.clone().unwrap_or_else(deleted));
        let status = PodStatus {
            at: site.now,
            phase: PodPhase::Gone,
            ready: false,
            departure,
            ..self.status.clone()
        };
        self.report(site, job, status);
    }

    fn report_problem(&mut self, site: &mut Site, job: &Uid, problem: Option<String>) {
        let mut status = PodStatus { at: site.now, ..PodStatus::default() };
        if self.invalid {
            let (reason, oom, stderr, stdout) = (problem, None, String::new(), String::new());
            status.failures.push(Failure { end: End::Code(126), reason, oom, stderr, stdout });
            status.phase = PodPhase::Failed;
        } else {
            status.waiting = problem;
        }
        self.report(site, job, status);
    }

    fn give_up(&mut self, now: Time, cause: Cause, evidence: String) {
        let how = if cause == Cause::Lost { Removal::Fence } else { Removal::Stop };
        if self.removal.is_none() {
            (self.verdict, self.removal) =
                (Some(Departure { cause, evidence }), Some((how, 0, now)));
        }
    }
}

impl Pods {
    pub fn order(&mut self, now: Time, given: PodOrder, write: u64) {
        let (working, removal, pod, status, problem, invalid, verdict) = Default::default();
        let order = Order {
            given,
            given_at: now,
            working,
            write,
            removal,
            pod,
            status,
            problem,
            invalid,
            verdict,
        };
        self.orders.entry(order.given.serial).or_insert(order);
    }

    pub fn remove(&mut self, now: Time, serial: PodSerial, how: Removal, write: u64) {
        let order =
            self.orders.get_mut(&serial).filter(|o| o.removal.is_none_or(|(own, ..)| own < how));
        order.into_iter().for_each(|order| order.removal = Some((how, write, now)));
    }

    pub fn forget(&mut self, serial: PodSerial) {
        self.orders.remove(&serial);
    }

    pub fn uses(&self, node: &str) -> bool {
        self.orders.values().any(|order| order.status.node.as_deref() == Some(node))
    }

    pub fn follow(&mut self, job: &Job) {
        self.essential = job.demands().iter().map(|demand| demand.essential).collect();
        self.queue.clone_from(&job.submission().queue);
        self.serving = job.serving_pods().collect();
    }

    pub fn waiting_count(&self) -> usize {
        self.waiting.as_ref().map_or(0, Vec::len)
    }

    /// Takes in what the job waits for, and returns that as it is to be shown. Pods that exist stay
    /// while their replicas wait for anything, but new ones are made only to ask for more nodes.
    pub fn wait(
        &mut self,
        now: Time,
        job: &Job,
        wait: &Explanation,
        pods_max: usize,
    ) -> Option<Waiting> {
        let reason = wait.free_capacity.as_deref().or(wait.reason.as_deref());
        let why =
            reason.map(|reason| Waiting::new(now, reason, &wait.cause).or_shown(self.why.take()));
        let keeps = why.as_ref().is_some_and(|why| why.for_capacity) || self.waiting_count() > 0;
        let is_over_quota = reason == Some(remuster_scheduler::Reason::ResourceQuota.code());
        let count = if keeps && !is_over_quota { pods_max } else { 0 };
        (self.waiting, self.why) = (Some(job.asked().iter().copied().take(count).collect()), why);
        self.why.clone()
    }

    /// Notes that a watch has shown a change to the pod of this name.
    pub fn echo(&mut self, name: &str) {
        [&mut self.throttles, &mut self.status_turns]
            .into_iter()
            .flat_map(|all| all.get_mut(name))
            .for_each(Throttle::echo);
    }

    /// Takes in a change to a pod. Returns whether it is the live pod of an order.
    pub fn observe(
        &mut self,
        site: &mut Site,
        job: &PodBuilder,
        pod: &Arc<Pod>,
        gone: bool,
    ) -> bool {
        let serial = pod.meta.annotations.get(SERIAL).and_then(|serial| serial.parse().ok());
        let is_own = |order: &&mut Order| order.pod.as_ref() == Some(&pod.meta.uid);
        let order = match serial {
            Some(serial) => self.orders.get_mut(&serial),
            None if gone => self.orders.values_mut().find(is_own),
            None => None,
        };
        let Some(order) =
            order.filter(|order| order.pod.as_ref().is_none_or(|own| *own == pod.meta.uid))
        else {
            return false;
        };
        order.pod = Some(pod.meta.uid.clone());
        if gone {
            order.report_gone(site, &job.meta.uid);
            return false;
        }
        let mut status = observe::status(site.now, pod, site.nodes.is_ready(&pod.node));
        let mut stages = job.manifest.service.iter().flat_map(|service| &service.stages);
        let port = stages.nth(order.given.replica_id.task as usize).map(|stage| stage.port);
        let address = pod.state.pod_ip.parse::<IpAddr>().ok().zip(port);
        status.address = address.map(|address| SocketAddr::from(address).to_string());
        // An instance is `Ready` only once it gets requests, and gets those only if its containers are ready.
        status.ready |= port.is_some()
            && status.phase == PodPhase::Running
            && condition(&pod.state.conditions, "ContainersReady")
                .is_some_and(|own| own.status == "True");
        if !self.deleted
            && status.departure.is_some()
            && order.status.departure.is_none()
            && order.removal.is_none()
        {
            site.outbox.runtime.spawn(site.logs.save(pod, &job.secrets()));
        }
        order.report(site, &job.meta.uid, status);
        !order.status.phase.is_over()
    }

    pub fn handle_companions(&mut self, now: Time, fingerprint: String, answer: Answer<()>) {
        self.companions_turn.echo();
        self.companions_turn.end(now, &answer);
        self.companions_problem = answer.as_ref().err().map(|failure| failure.message.clone());
        self.companions = answer.ok().map(|()| fingerprint);
    }

    pub fn handle_answer(
        &mut self,
        now: Time,
        Subject { name, purpose }: Subject,
        answer: Answer<()>,
    ) {
        let throttles = if purpose == Purpose::ShowStatus {
            &mut self.status_turns
        } else {
            &mut self.throttles
        };
        throttles.entry(name).or_default().end(now, &answer);
        let (Purpose::Create(Some(serial)) | Purpose::Bind(serial)) = purpose else { return };
        let Some(order) = self.orders.get_mut(&serial) else { return };
        match (purpose, answer.err().filter(|failure| !failure.is_stale())) {
            (Purpose::Bind(_), Some(failure)) if !failure.is_transient() => {
                let evidence =
                    format!("could not be bound to {}: {failure}", order.given.placement.node);
                order.give_up(now, Cause::Refused, evidence);
            }
            (_, failure) => {
                order.invalid = failure.as_ref().is_some_and(|failure| failure.is_invalid());
                order.problem = failure.map(|failure| failure.message);
            }
        }
    }
}
