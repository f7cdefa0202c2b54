//! A model service, whose pods are instances and routers, and never complete.
//!
//! ```text
//! Starting --> Healthy <--> Degraded <--> Redeploying <--> Failed
//! ```
//!
//! A pod that is hit loses its routes, is stopped once the routers have let go of it, and is then
//! replaced. No other pod is touched.

mod availability;
mod endpoints;
mod faults;
mod outages;
mod replacement;
mod rollout;
mod routes;

use std::collections::VecDeque;

use self::availability::{Availability, Census};
use self::endpoints::Endpoints;
use self::outages::Outages;
use self::rollout::Rollout;
use crate::health::{State as Health, Subject};
use crate::model::id::PodSerial;
use crate::model::manifest::Manifest;
use crate::model::placement::ReplicaId;
use crate::model::pod::Removal;
use crate::model::record::PodSummary;
use crate::model::service::{Blame, Routes, Service, ServiceSummary, StageSummary, State};
use crate::pods::{Demand, Pods};
use crate::{Effect, Time, WorkContext};

#[derive(Clone, Debug, Default)]
pub(crate) struct Serving {
    availability: Availability,
    endpoints: Endpoints,
    outages: Outages,
    rollout: Rollout,
    /// The replicas that back off before their next pod, each with when that ends.
    back_offs: Vec<(ReplicaId, Time)>,
    /// The serials of the instances that have died most recently, each with what is to blame.
    failed: VecDeque<(PodSerial, Blame)>,
    /// The routes and the demands, as they were last given out.
    routes: Routes,
    demands: Vec<Demand>,
}

fn spec(pods: &Pods) -> &Service {
    pods.manifest().service.as_ref().expect("only a service is served")
}

impl Serving {
    fn census<'a>(&'a self, pods: &'a Pods) -> Census<'a> {
        Census { pods, endpoints: &self.endpoints }
    }

    pub fn state(&self) -> (State, Option<&str>) {
        self.availability.state()
    }

    pub fn has_served(&self) -> bool {
        self.availability.has_served()
    }

    /// Whether the service answers requests, and routes none to a faulty pod.
    pub fn has_recovered(&self) -> bool {
        self.availability.answers() && !self.endpoints.is_any_withdrawing()
    }

    pub fn is_up(&self, pods: &Pods, replica_id: ReplicaId) -> bool {
        self.census(pods).is_up(replica_id)
    }

    /// Adds what the service knows of a pod to its summary.
    pub fn describe(&self, pods: &Pods, pod: PodSummary) -> PodSummary {
        let live = pods.replicas()[pod.replica_id()].pod.as_ref();
        let endpoint = live.map(|live| self.endpoints.get(live.serial));
        PodSummary {
            ready: self.is_up(pods, pod.replica_id()),
            // A pod that was stored with no time of becoming ready must not seem to be loading.
            running_at_ms: endpoint
                .and_then(|own| own.running_at.filter(|_| !own.is_up || own.up_at.is_some())),
            ready_at_ms: endpoint.and_then(|own| own.up_at),
            ..pod
        }
    }

    pub fn backs_off(&self, replica_id: ReplicaId) -> bool {
        self.back_offs.iter().any(|(other, _)| *other == replica_id)
    }

    pub fn removal(&self, serial: PodSerial) -> Removal {
        self.endpoints.get(serial).fault.as_ref().map_or(Removal::Stop, |fault| fault.removal)
    }

    /// Whether the pod has been deleted. One that is stopping first waits to lose its routes.
    pub fn has_deleted(&self, serial: PodSerial) -> bool {
        self.endpoints.get(serial).is_deleted
    }

    /// Whether an open incident is attributed to one of `subjects`, or the service's head is among them.
    pub fn is_hit_by(&self, pods: &Pods, subjects: &[Subject]) -> bool {
        let head = spec(pods).head.iter().flat_map(|head| {
            [None, head.device.clone()].map(|device| Subject { node: head.node.clone(), device })
        });
        self.outages.subjects().cloned().chain(head).any(|cause| subjects.contains(&cause))
    }

    pub fn summary(&self, pods: &Pods) -> ServiceSummary {
        let stages = (0..).zip(&spec(pods).stages).map(|(task, stage)| StageSummary {
            name: stage.name.clone(),
            replicas: pods.manifest().tasks[task as usize].replicas,
            ready: self.census(pods).up_count(task).min(self.census(pods).replicas(task)),
        });
        let (state, reason) = self.state();
        ServiceSummary {
            state,
            reason: reason.map(str::to_owned),
            has_yet_to_answer: !self.has_served(),
            listen: spec(pods).listen(),
            stages: stages.collect(),
            update: self.rollout.update().cloned(),
        }
    }

    pub fn demands(&self, pods: &Pods) -> Vec<Demand> {
        let mut demands = self.availability.demands(self.census(pods));
        for (task, demand) in (0..).zip(&mut demands) {
            demand.pods_max += self.rollout.surge(self.census(pods), task);
        }
        demands
    }

    pub fn poll_timeout(&self, pods: &Pods) -> Option<Time> {
        let deletions = self.endpoints.deletion_deadlines();
        if pods.is_ending() {
            return deletions.min();
        }
        (deletions.chain(self.back_offs.iter().map(|&(_, at)| at)))
            .chain(self.availability.poll_timeout(spec(pods)))
            .chain(self.rollout.poll_timeout(pods))
            .chain(self.endpoints.startup_deadlines(pods).map(|(_, at)| at))
            .min()
    }

    pub fn handle_loaded(&mut self, now: Time) {
        self.endpoints.handle_loaded(now);
    }

    /// Begins a rolling update to `wanted`, if that is another version.
    pub fn handle_update(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods, wanted: &Manifest) {
        self.rollout.begin(cx, pods, wanted, self.availability.has_served());
    }

    /// Has the tasks take these counts of replicas when the update is done. With none, they keep theirs.
    pub fn resize_after_update(&mut self, counts: Vec<u32>) {
        self.rollout.counts = counts;
    }

    /// Resets a resumed service, so that it starts as if for the first time.
    pub fn handle_resumed(&mut self) {
        self.availability.reset();
        self.back_offs.clear();
    }

    /// Call this when the ledger or the set of nodes that are down has changed.
    pub fn handle_health(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &mut Pods,
        is_down: impl Fn(&str) -> bool,
    ) {
        let is_quarantined = |subject: Subject| {
            cx.ledger
                .get(&subject)
                .is_some_and(|health| health.state(cx.now) == Health::Quarantined)
        };
        if let Some(head) = &spec(pods).head {
            let node_is_out = is_down(&head.node) || is_quarantined(Subject::node(&head.node));
            let device = Subject { node: head.node.clone(), device: head.device.clone() };
            self.availability.set_head(node_is_out, is_quarantined(device));
        }
        self.fail_lost_routers(cx, pods, is_down);
    }

    /// Finds the pods that are to go. It is called before pods are created.
    pub fn prepare(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods) {
        self.back_offs.retain(|&(_, at)| cx.now < at);
        self.fail_quarantined(cx, pods);
        self.fail_late(cx, pods);
        self.rollout.advance(cx, pods, &self.endpoints, &self.availability);
        let router = ReplicaId { task: spec(pods).stages.len() as u32, index: 0 };
        if pods.is_apart(router.task) && (self.has_served() || pods.is_whole(&self.demands(pods))) {
            pods.place_apart(router);
        }
    }

    /// Works out the service's state. It is called after pods have been created or stopped.
    pub fn review(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods) {
        let census = Census { pods, endpoints: &self.endpoints };
        self.availability.review(cx, census, self.outages.take_latest_fault());
        self.outages.review(cx, census, &self.availability);
        pods.set_running(cx, self.has_served());
        self.publish_routes(cx, pods);
        self.endpoints.delete_withdrawn(cx, pods);
        let demands = self.demands(pods);
        if demands != self.demands {
            self.demands = demands;
            cx.emit(Effect::Scaled);
        }
        self.check_invariants(pods);
    }

    fn check_invariants(&self, pods: &Pods) {
        let (state, _) = self.state();
        debug_assert_eq!(state == State::Stopped, pods.is_ending());
        debug_assert!(state != State::Healthy || self.availability.answers());
        debug_assert!(state != State::Stopped || self.outages.is_empty());
        debug_assert!(
            self.endpoints.serials().all(|serial| pods.replicas().replica_id_of(serial).is_some()),
            "a pod that has ended is remembered"
        );
    }
}

stored! {
    struct Serving {
        "availability" => availability: Availability,
        "endpoints" => endpoints: Endpoints,
        "outages" => outages: Outages,
        #[serde(default)] "rollout" => rollout: Rollout,
        "back_offs" => back_offs: Vec<(ReplicaId, Time)>,
        "fallen" => failed: VecDeque<(PodSerial, Blame)>,
    } except { routes, demands }
}
