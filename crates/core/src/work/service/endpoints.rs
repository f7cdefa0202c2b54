//! What a service knows of each of its pods, from its backend and from its routers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::faults::Fault;
use super::spec;
use crate::model::id::PodSerial;
use crate::model::placement::ReplicaId;
use crate::model::pod::{PodPhase, PodStatus, Removal};
use crate::model::service::{RouterStatus, Sighting};
use crate::pods::Pods;
use crate::{Effect, Time, WorkContext};

/// How long routers have to stop using a faulty instance. They normally do so at once.
const WITHDRAWAL_TIMEOUT: Duration = Duration::from_secs(1);
/// How long to wait for an exit status after a port has closed. The status says more about the cause, but a
/// kubelet takes seconds to report it.
const EXIT_REPORT_TIMEOUT: Duration = Duration::from_secs(3);
/// A router reports every second, so an older report is out of date.
const REPORT_LIFE: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Default)]
pub(super) struct Endpoints {
    /// The endpoint of each pod that is alive, by serial.
    all: BTreeMap<PodSerial, Endpoint>,
    /// The tasks of which a pod has ever been ready.
    proven: Vec<u32>,
    /// The latest status of each router, and when that came.
    routers: BTreeMap<PodSerial, (RouterStatus, Time)>,
    /// The instances that some router gives no traffic.
    unready: BTreeSet<PodSerial>,
    /// When this controller loaded the service. Earlier time does not count towards a pod's startup timeout.
    loaded_at: Time,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Endpoint {
    pub address: Option<String>,
    pub running_at: Option<Time>,
    /// Whether a router has found the pod ready or, if the pod is a router, whether it has reported.
    pub is_up: bool,
    pub up_at: Option<Time>,
    pub fault: Option<Fault>,
    /// When the pod is deleted, even if routers still use it.
    delete_at: Option<Time>,
    pub is_deleted: bool,
    /// When the router in this pod last died.
    last_death: Option<Time>,
}

impl Endpoints {
    /// The pod's endpoint, which is blank if the pod has not reported yet.
    pub fn get(&self, serial: PodSerial) -> &Endpoint {
        static BLANK: Endpoint = Endpoint {
            address: None,
            running_at: None,
            is_up: false,
            up_at: None,
            fault: None,
            delete_at: None,
            is_deleted: false,
            last_death: None,
        };
        self.all.get(&serial).unwrap_or(&BLANK)
    }

    pub fn serials(&self) -> impl Iterator<Item = PodSerial> {
        self.all.keys().chain(self.routers.keys()).copied()
    }

    /// Whether a pod of this task has ever been ready.
    pub fn is_proven(&self, task: u32) -> bool {
        self.proven.contains(&task)
    }

    /// Whether a pod that was hit is still waiting for the routers to let go of it.
    pub fn is_any_withdrawing(&self) -> bool {
        self.all.values().any(|endpoint| endpoint.fault.is_some() && !endpoint.is_deleted)
    }

    pub fn routers(&self) -> impl Iterator<Item = &RouterStatus> {
        self.routers.values().map(|(status, _)| status)
    }

    /// Whether any router has lately found this instance ready.
    pub fn is_seen_ready(&self, now: Time, serial: PodSerial) -> bool {
        let mut fresh = self.routers.values().filter(|(_, at)| now - *at < REPORT_LIFE);
        fresh.any(|(status, _)| status.instances.contains(&(serial, Sighting::Ready)))
    }

    pub fn is_seen_busy(&self, now: Time, serial: PodSerial) -> bool {
        let mut fresh = self.routers.values().filter(|(_, at)| now - *at < REPORT_LIFE);
        fresh.any(|(status, _)| status.busy.contains(&serial))
    }

    pub fn is_unready(&self, serial: PodSerial) -> bool {
        self.unready.contains(&serial)
    }

    /// Works out which instances are unready, by the routers' latest reports.
    pub fn review_unready(&mut self, cx: &mut WorkContext<'_>) {
        let fresh = self.routers.values().filter(|(_, at)| cx.now - *at < REPORT_LIFE);
        let sightings = fresh.flat_map(|(status, _)| &status.instances);
        let unready =
            sightings.filter(|(_, own)| matches!(own, Sighting::Unready | Sighting::Failing));
        let unready: BTreeSet<PodSerial> = unready.map(|&(serial, _)| serial).collect();
        if unready != self.unready {
            self.unready = unready;
            cx.save();
        }
    }

    pub fn deletion_deadlines(&self) -> impl Iterator<Item = Time> {
        self.all.values().filter(|endpoint| !endpoint.is_deleted).filter_map(|e| e.delete_at)
    }

    /// When each pod that is starting has to be ready.
    pub fn startup_deadlines(&self, pods: &Pods) -> impl Iterator<Item = (ReplicaId, Time)> {
        let timeout = spec(pods).startup_timeout;
        pods.replicas().pods().filter(|(_, pod)| !pod.stopping).filter_map(
            move |(replica_id, pod)| {
                let endpoint = self.get(pod.serial);
                let since = endpoint.running_at.filter(|_| !endpoint.is_up)?;
                Some((replica_id, since.max(self.loaded_at) + timeout))
            },
        )
    }

    pub fn handle_loaded(&mut self, now: Time) {
        self.loaded_at = now;
    }

    pub fn observe(&mut self, now: Time, serial: PodSerial, status: &PodStatus) {
        let endpoint = self.all.entry(serial).or_default();
        // A backend may go by the stage's port, which an update changes only for new pods.
        endpoint.address = endpoint.address.take().or(status.address.clone());
        if status.phase == PodPhase::Running {
            endpoint.running_at.get_or_insert(now);
        }
    }

    /// Takes in a router's status. Returns whether it reports a death of the router that was not known.
    pub fn observe_router(&mut self, now: Time, status: RouterStatus) -> bool {
        let known = &mut self.all.entry(status.serial).or_default().last_death;
        let has_died =
            status.last_death.is_some_and(|death| known.replace(death.at) != Some(death.at));
        self.routers.insert(status.serial, (status, now));
        has_died
    }

    pub fn note_up(&mut self, cx: &mut WorkContext<'_>, replica_id: ReplicaId, serial: PodSerial) {
        let endpoint = self.all.entry(serial).or_default();
        if !std::mem::replace(&mut endpoint.is_up, true) {
            endpoint.up_at = Some(cx.now);
            self.proven.extend((!self.is_proven(replica_id.task)).then_some(replica_id.task));
            cx.save();
        }
    }

    pub fn set_fault(&mut self, serial: PodSerial, fault: Fault) {
        self.all.entry(serial).or_default().fault = Some(fault);
    }

    /// Removes and returns the endpoint of a pod that has ended.
    pub fn remove(&mut self, serial: PodSerial) -> Endpoint {
        self.routers.remove(&serial);
        self.all.remove(&serial).unwrap_or_default()
    }

    /// Deletes each stopping pod that no router uses any more, or whose deadline has passed.
    pub fn delete_withdrawn(&mut self, cx: &mut WorkContext<'_>, pods: &Pods) {
        let is_router = |replica_id: ReplicaId| spec(pods).is_router(replica_id.task);
        for (replica_id, pod) in pods.replicas().pods().filter(|(_, pod)| pod.stopping) {
            let serial = pod.serial;
            let has_let_go = |router: PodSerial| match self.routers.get(&router) {
                _ if !self.get(router).is_up => true,
                Some((status, _)) => status.instances.iter().all(|(other, _)| *other != serial),
                None => false,
            };
            let mut routers =
                pods.replicas().pods().filter(|(replica_id, _)| is_router(*replica_id));
            let is_free = is_router(replica_id)
                || !self.get(serial).is_up
                || routers.all(|(_, router)| has_let_go(router.serial));
            let endpoint = self.all.entry(serial).or_default();
            let grace = pods.manifest().tasks[replica_id.task as usize].pod.grace;
            let (patience, may_delete) = match &endpoint.fault {
                Some(fault) if fault.awaits_end() => (EXIT_REPORT_TIMEOUT, false),
                Some(fault) if fault.removal != Removal::Stop => (WITHDRAWAL_TIMEOUT, is_free),
                // Nobody waits for an instance that is updated or scaled away, so a long reply may finish.
                None if !pods.is_ending() => (grace.max(spec(pods).requests.deadline), is_free),
                _ => (grace, is_free),
            };
            let delete_at =
                endpoint.delete_at.map_or(cx.now + patience, |at| at.min(cx.now + patience));
            endpoint.delete_at = Some(delete_at);
            if !endpoint.is_deleted && (may_delete || delete_at <= cx.now) {
                endpoint.is_deleted = true;
                cx.save();
                cx.emit(Effect::Delete { serial });
            }
        }
    }
}

stored! {
    struct Endpoints {
        "duties" => all: BTreeMap<PodSerial, Endpoint>,
        "proven" => proven: Vec<u32>,
    } except { routers, unready, loaded_at }
}

stored! {
    struct Endpoint {
        "address" => address: Option<String>,
        "running_at" => running_at: Option<Time>,
        "is_up" => is_up: bool,
        "up_at" => up_at: Option<Time>,
        "fault" => fault: Option<Fault>,
        "stop_at" => delete_at: Option<Time>,
        "told" => is_deleted: bool,
        "last_death" => last_death: Option<Time>,
    }
}
