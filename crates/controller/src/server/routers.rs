//! Serves the routers of model services, and injects faults into those services.

use std::collections::BTreeMap;

use remuster_core::Signal;
use remuster_core::health::{Evidence, Subject};
use remuster_core::model::id::PodSerial;
use remuster_core::model::id::Uid;
use remuster_core::model::service::{RouterStatus, Routes};
use remuster_protocol::v1::{self, injection::Fault};
use tokio::sync::watch;

use super::{Backend, Engine};
use crate::service::RoutesTo;

/// The routers of one service that are connected, by their pods' serials.
#[derive(Default)]
pub(super) struct Routers(BTreeMap<PodSerial, RoutesTo>);

impl Routers {
    pub fn send(&mut self, routes: &Routes) {
        let routes = v1::Routes::from(routes.clone());
        self.0.retain(|_, link: &mut watch::Sender<_>| link.send(routes.clone()).is_ok());
    }
}

impl<B: Backend> Engine<B> {
    pub(super) fn handle_router(
        &mut self,
        uid: &Uid,
        status: RouterStatus,
        link: Option<RoutesTo>,
    ) {
        self.feed(uid, |entry, cx| {
            let serial = status.serial;
            // If the service does not know this router, dropping its link disconnects it.
            if entry.job.handle_router(cx, status)
                && let (Some(link), Some(hosted), Some(routes)) =
                    (link, &mut entry.hosted, entry.job.routes())
            {
                // A service that was ending when this server started has no routes to give.
                if !routes.stages.is_empty() {
                    link.send_replace(routes.clone().into());
                }
                hosted.routers.0.insert(serial, link);
            }
        });
    }

    /// Tells each service what has become of its nodes and devices.
    pub(super) fn review_services(&mut self) {
        for uid in self.services.clone() {
            let Ok(job) = self.index.get(&uid).map(|entry| &entry.job) else {
                self.services.remove(&uid);
                continue;
            };
            let head = job.manifest().service.iter().flat_map(|service| &service.head);
            let nodes = job.placements().into_iter().map(|(_, place)| place.node);
            let mut down: Vec<String> = nodes.chain(head.map(|head| head.node.clone())).collect();
            down.retain(|node| self.backend.is_down(node));
            let is_down = |node: &str| down.iter().any(|own| own == node);
            self.feed(&uid, |entry, cx| entry.job.handle_health(cx, is_down));
        }
    }

    /// Injects a fault into a model service, or says why that cannot be done.
    pub(super) fn inject_in_service(
        &mut self,
        uid: &Uid,
        wanted: &v1::Injection,
    ) -> Result<(), String> {
        let job = &self.index.get(uid).map_err(|_| "it has ended")?.job;
        let signal = |signal| {
            let rank = wanted.rank.unwrap_or(0);
            let ranks = job.summary().ranks;
            let pid = ranks.iter().find(|place| place.rank == rank).and_then(|place| place.pid);
            let pid =
                pid.ok_or_else(|| format!("it is not running a rank {rank} on this machine"))?;
            self.backend.signal(pid, signal);
            Ok(())
        };
        let (evidence, reason) = match wanted.fault() {
            Fault::Kill => return signal(Signal::KILL),
            Fault::Hang => return signal(Signal::STOP),
            Fault::Preempt => return Err("to drain a node, quarantine it".into()),
            Fault::Sick => (Evidence::Sick, "it was made sick by `remuster inject`"),
            Fault::NodeLoss => (Evidence::Proof, "it was lost by `remuster inject`"),
            Fault::Device => (Evidence::Proof, "it was broken by `remuster inject`"),
        };
        let node = wanted.node.clone().unwrap_or_default();
        let places = job.placements().into_iter().map(|(_, place)| place);
        let places: Vec<_> = places.filter(|place| place.node == node).collect();
        let mut devices = places.iter().flat_map(|place| &place.devices);
        let device = devices.find(|&own| wanted.device.as_ref().is_none_or(|named| named == own));
        let device = match wanted.fault() {
            _ if places.is_empty() => return Err(format!("it has no instance on `{node}`")),
            Fault::Device => {
                Some(device.ok_or(format!("it uses no such device of {node}"))?.clone())
            }
            _ => None,
        };
        let (now, subject) = (self.clock.now(), Subject { node, device });
        self.ledger.record_fault(now, subject, evidence, reason, false);
        Ok(())
    }
}
