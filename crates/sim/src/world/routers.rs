//! A service's routers, which report what they see of the instances in their routes.

use std::time::Duration;

use remuster_core::Time;
use remuster_core::model::id::PodSerial;
use remuster_core::model::service::{RouterStatus, Routes, Service, Sighting};

use super::environment::{Environment, Packet};
use super::pods::{Pod, Pods};

pub struct Routers {
    service: Service,
    routes: Routes,
    report_at: Time,
    /// For each node, since when it has been unreachable.
    silent_since: Vec<Option<Time>>,
}

impl Routers {
    pub fn new(service: Service) -> Routers {
        Routers { service, routes: Routes::default(), report_at: Time(0), silent_since: Vec::new() }
    }

    pub fn take_routes(&mut self, routes: Routes) {
        self.routes = routes;
        self.report_at = Time(0);
    }

    pub fn tick(&mut self, env: &mut Environment, job: usize, pods: &mut Pods) {
        self.silent_since.resize(env.nodes.len(), None);
        for (node, since) in self.silent_since.iter_mut().enumerate() {
            *since = (!env.is_reachable(node)).then(|| since.unwrap_or(env.now));
        }
        if env.now < self.report_at || !env.controller_is_up {
            return;
        }
        self.report_at = env.now + Duration::from_secs(1);
        let targets = self.routes.stages.iter().flat_map(|stage| &stage.instances);
        let sight = |serial: PodSerial| Some((serial, self.sight(env.now, pods.all.get(&serial)?)));
        let instances: Vec<_> = targets.filter_map(|target| sight(target.serial)).collect();
        for router in pods.running().filter(|pod| self.service.is_router(pod.order.replica_id.task))
        {
            // A router's own supervisor replaces it when it freezes.
            router.frozen_since = None;
            if router.is_reachable(env) {
                let (serial, instances) = (router.order.serial, instances.clone());
                env.send(job, Packet::Router(RouterStatus { serial, instances, ..<_>::default() }));
            }
        }
    }

    fn sight(&self, now: Time, pod: &Pod) -> Sighting {
        match (pod.node.and_then(|node| self.silent_since[node]), pod.frozen_since) {
            (Some(since), _) if now - since >= self.service.lease => Sighting::Unreachable,
            (Some(_), _) => Sighting::Starting,
            _ if !pod.is_alive => Sighting::Closed,
            (_, Some(since)) if now - since >= self.service.hang_timeout => Sighting::Frozen,
            _ => Sighting::Ready,
        }
    }
}
