//! What runs pods.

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

/// No method may wait for a pod, and each is safe to repeat.
pub trait Backend {
    /// What they offer, as if all were healthy.
    fn nodes(&self) -> impl Iterator<Item = &Node>;

    fn node(&self, name: &str) -> Option<&Node> {
        self.nodes().find(|node| node.name == name)
    }

    fn is_down(&self, node: &str) -> bool {
        self.node(node).is_none()
    }

    /// Whether a node may go while its pods run. If not, a flag has been changed by mistake.
    fn nodes_vary(&self) -> bool;

    /// The nodes and devices of a resource file, as the ledger names them.
    fn identify(&self, listed: &[resource_file::Node]) -> BTreeSet<Subject>;

    /// For a backend whose nodes are those of the resource file.
    fn reload_inventory(&mut self, _listed: &[resource_file::Node]) {}

    /// What the ledger calls the node's device that a monitor knows by this number.
    fn device(&self, node: &str, number: u32) -> Option<String> {
        let (devices, name) =
            (self.node(node).map_or(&[][..], |own| &own.devices), number.to_string());
        let is_named = devices.is_empty() || devices.contains(&name);
        if is_named { Some(name) } else { devices.get(number as usize).cloned() }
    }

    /// To the processes of the container that has reported this pid.
    fn signal(&self, _pid: u32, _signal: Signal) {}

    /// Called once, before all else. Returns the pods that exist, and sends later news to `reports`.
    fn adopt(&mut self, reports: mpsc::Sender<PodReport>) -> Vec<PodReport>;

    /// Whether a pod that `adopt` has not returned exists all the same, and will be reported.
    fn find_unlisted(&mut self, _pod: &PodId) -> bool {
        false
    }

    /// A pod that cannot be made is reported as failed, unless it is only deferred.
    fn create(&mut self, job: &Submission, order: &PodOrder);

    /// The UIDs of the jobs whose pods are to be created again, each with what was in the way.
    fn take_deferred(&mut self) -> BTreeMap<Uid, String> {
        BTreeMap::new()
    }

    /// Asks it to stop. It is reported as over once nothing of it runs.
    fn delete(&mut self, pod: &PodId, how: Removal);

    /// Its end has been stored.
    fn forget(&mut self, pod: &PodId);

    /// The job has no pod left, and may never have another.
    fn vacate(&mut self, uid: &Uid);

    /// Corrects what the job's tasks need, by what only the backend knows.
    fn constrain(&self, _uid: &Uid, _shapes: &mut [Shape]) {}

    fn cluster(&mut self) -> Option<&mut dyn Cluster> {
        None
    }
}
