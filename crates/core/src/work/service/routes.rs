//! What the routers are told, and what they report.

use super::{Serving, outages, spec};
use crate::model::placement::ReplicaId;
use crate::model::service::{RouterStatus, Routes, Sighting, StageRoutes, State, Target, Traffic};
use crate::pods::Pods;
use crate::{Effect, WorkContext};

impl Serving {
    pub fn routes(&self) -> &Routes {
        &self.routes
    }

    /// The traffic through each router, with the name of its pod.
    pub fn traffic(&self, pods: &Pods) -> Vec<(String, Traffic)> {
        let named = self.endpoints.routers().filter_map(|status| {
            let replica_id = pods.replicas().replica_id_of(status.serial)?;
            Some((pods.manifest().pod_name(replica_id), status.traffic.clone()))
        });
        named.collect()
    }

    /// Takes in a router's status. Returns false if the service has no such router.
    pub fn handle_router(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &mut Pods,
        status: RouterStatus,
    ) -> bool {
        let is_router = |pods: &Pods, replica_id: &ReplicaId| spec(pods).is_router(replica_id.task);
        let Some(replica_id) = pods
            .replicas()
            .replica_id_of(status.serial)
            .filter(|replica_id| is_router(pods, replica_id))
        else {
            return false;
        };
        self.endpoints.note_up(cx, replica_id, status.serial);
        let (death, sightings) = (status.last_death, status.instances.clone());
        if self.endpoints.observe_router(cx.now, status)
            && let Some(death) = death
        {
            outages::record_router_death(cx, pods, replica_id, death);
        }
        self.endpoints.review_unready(cx);
        for (serial, sighting) in sightings {
            match (
                pods.replicas()
                    .replica_id_of(serial)
                    .filter(|replica_id| !is_router(pods, replica_id)),
                sighting,
            ) {
                (None, _) | (_, Sighting::Starting | Sighting::Draining | Sighting::Unready) => {}
                (Some(replica_id), Sighting::Ready) => {
                    self.endpoints.note_up(cx, replica_id, serial)
                }
                // Another router sees the instance, so it may be this router that is cut off.
                (_, Sighting::Unreachable) if self.endpoints.is_seen_ready(cx.now, serial) => {}
                // It may only be busy with a long request of another router's, which judges it by that.
                (_, Sighting::Failing | Sighting::Frozen)
                    if self.endpoints.is_seen_busy(cx.now, serial) => {}
                // Whatever happens to a pod that has been deleted is not a fault.
                _ if self.has_deleted(serial) => {}
                (Some(replica_id), _) => self.fail_sighted(cx, pods, replica_id, sighting),
            }
        }
        true
    }

    pub(super) fn publish_routes(&mut self, cx: &mut WorkContext<'_>, pods: &Pods) {
        // Routers that are stopping finish their requests by the routes that they have.
        if pods.is_ending() {
            return;
        }
        let census = self.census(pods);
        let stage = |task: u32| {
            let sound = pods
                .replicas()
                .pods()
                .filter(|(replica_id, pod)| replica_id.task == task && !pod.stopping);
            let instances = sound.filter_map(|(replica_id, pod)| {
                let endpoint = self.endpoints.get(pod.serial);
                let address = endpoint.address.clone().filter(|_| pod.ready || endpoint.is_up)?;
                let name = pods.manifest().pod_name(replica_id);
                Some(Target {
                    serial: pod.serial,
                    name,
                    address,
                    proven: endpoint.is_up,
                    is_outdated: self.rollout.is_outdated(pods, task, pod.serial),
                    is_unready: !pod.ready,
                })
            });
            StageRoutes {
                replicas: census.replicas(task),
                placed: census.placed_count(task),
                least: self.availability.least(census, task),
                instances: instances.collect(),
            }
        };
        let (state, reason) = self.state();
        let routes = Routes {
            stages: (0..spec(pods).stages.len() as u32).map(stage).collect(),
            failure: reason.filter(|_| state == State::Failed).map(str::to_owned),
            barred: self.availability.head_is_down(),
            failed: self.failed.iter().copied().collect(),
            previous: pods
                .manifest()
                .previous
                .as_ref()
                .and_then(|own| own.service.clone().map(Box::new)),
            service: self.rollout.update().map(|_| spec(pods).clone().into()),
        };
        if routes != self.routes {
            self.routes = routes;
            cx.emit(Effect::Routes);
        }
    }
}
