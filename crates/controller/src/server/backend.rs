//! The interface to whatever runs pods: local processes or Kubernetes.

use std::collections::{BTreeMap, BTreeSet};

use remuster_core::Signal;
use remuster_core::health::Subject;
use remuster_core::model::id::Uid;
use remuster_core::model::pod::PodOrder;
use remuster_core::model::pod::{PodId, PodStatus, Removal};
use remuster_core::model::submission::Submission;
use remuster_formats::resource_file;
use remuster_scheduler::{Node, Shape};
use tokio::sync::mpsc;

use super::Cluster;

pub type PodReport = (PodId, PodStatus);

/// Runs pods for the engine. No method may wait for a pod, and each is safe to repeat.
pub trait Backend {
    /// The nodes and what they offer, as if all were healthy.
    fn nodes(&self) -> impl Iterator<Item = &Node>;

    fn node(&self, name: &str) -> Option<&Node> {
        self.nodes().find(|node| node.name == name)
    }

    fn is_down(&self, node: &str) -> bool {
        self.node(node).is_none()
    }

    /// Whether a node may disappear while its pods run. If not, a missing node means a mistaken flag.
    fn nodes_vary(&self) -> bool;

    /// The nodes and devices of a resource file, as the ledger names them.
    fn identify(&self, listed: &[resource_file::Node]) -> BTreeSet<Subject>;

    /// Replaces the nodes of a backend that takes them from the resource file.
    fn reload_inventory(&mut self, _listed: &[resource_file::Node]) {}

    /// What the ledger calls the node's device that a monitor knows by this number.
    fn device(&self, node: &str, number: u32) -> Option<String> {
        let (devices, name) =
            (self.node(node).map_or(&[][..], |own| &own.devices), number.to_string());
        let is_named = devices.is_empty() || devices.contains(&name);
        if is_named { Some(name) } else { devices.get(number as usize).cloned() }
    }

    /// Sends a signal to the processes of the container that has reported this pid.
    fn signal(&self, _pid: u32, _signal: Signal) {}

    /// Returns the pods that exist, and sends later changes to `reports`. It is called once, at the start.
    fn adopt(&mut self, reports: mpsc::Sender<PodReport>) -> Vec<PodReport>;

    /// Whether a pod that `adopt` has not returned exists all the same, and will be reported.
    fn find_unlisted(&mut self, _pod: &PodId) -> bool {
        false
    }

    /// Creates a pod. One that cannot be created is reported as failed, unless it is only deferred.
    fn create(&mut self, job: &Submission, order: &PodOrder);

    /// The UIDs of the jobs whose pods were deferred and are to be created again, each with the cause.
    fn take_deferred(&mut self) -> BTreeMap<Uid, String> {
        BTreeMap::new()
    }

    /// Asks the pod to stop. It is reported as over once none of its processes runs.
    fn delete(&mut self, pod: &PodId, how: Removal);

    /// Drops what is kept of a pod whose end has been stored.
    fn forget(&mut self, pod: &PodId);

    /// Releases what is held for a job that has no pod left, and may never have another.
    fn vacate(&mut self, uid: &Uid);

    /// Corrects what the job's tasks need, by what only the backend knows.
    fn constrain(&self, _job: &remuster_core::Job, _shapes: &mut [Shape]) {}

    fn cluster(&mut self) -> Option<&mut dyn Cluster> {
        None
    }
}
