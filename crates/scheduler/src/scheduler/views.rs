//! Queues and nodes, for display.

use remuster_core::model::resources::Resources;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Scheduler;
use crate::Standing;
use crate::config::SortPolicy;

/// A queue and its use. The amounts and counts of a parent include all queues below it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct QueueView {
    pub path: String,
    pub leaf: bool,
    pub draining: bool,
    pub guaranteed: Resources,
    pub max: Resources,
    pub used: Resources,
    pub pending: Resources,
    /// The number of applications that hold allocations.
    pub running: usize,
    /// The number of applications that ask for capacity and hold none.
    pub waiting: usize,
    pub sort_policy: SortPolicy,
}

/// A node and its use. Both amounts include the GPUs that the node lists.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeView {
    pub name: String,
    pub capacity: Resources,
    pub used: Resources,
    pub standing: Standing,
}

impl Scheduler {
    /// Lists the queues. Each parent is followed by its children, sorted by name.
    pub fn queues(&self) -> Vec<QueueView> {
        let views = self.tree.queues.iter().map(|(_, queue)| {
            let account = &self.tree.accounts[queue.account];
            QueueView {
                path: queue.path.clone(),
                leaf: queue.leaf,
                draining: queue.draining,
                guaranteed: queue.guaranteed.clone(),
                max: account.max.clone(),
                used: account.used.to_resources(),
                pending: account.pending.to_resources(),
                running: account.running.len(),
                waiting: account.waiting,
                sort_policy: queue.sort_policy(),
            }
        });
        let mut views: Vec<QueueView> = views.collect();
        views.sort_by(|a, b| a.path.split('.').cmp(b.path.split('.')));
        views
    }

    /// Lists the nodes, sorted by name.
    pub fn nodes(&self) -> Vec<NodeView> {
        let hosts = self.cluster.by_name.values().map(|&id| &self.cluster.hosts[id]);
        let views = hosts.filter(|host| host.present).map(|host| NodeView {
            name: host.name.clone(),
            capacity: host.capacity.to_resources(),
            used: host.used.to_resources(),
            standing: host.standing,
        });
        views.collect()
    }
}
