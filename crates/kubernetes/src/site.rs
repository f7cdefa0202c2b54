//! What the parts of the backend share: the cluster as last seen, and the ways to write to it.

use std::cell::RefCell;
use std::sync::Arc;

use remuster_controller::server::cluster::News;
use remuster_core::Time;
use remuster_core::model::manifest::Manifest;
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::api::Api;
use crate::archive::Archive;
use crate::keys::Keys;
use crate::logs::Logs;
use crate::nodes::Nodes;
use crate::npus::Npus;
use crate::objects::Meta;
use crate::outbox::{Call, Outbox};
use crate::pod_builder::PodBuilder;
use crate::world::{Pod, World};
use crate::{Settings, lease, namespaces};

pub struct Site {
    pub now: Time,
    pub settings: Arc<Settings>,
    pub keys: Keys,
    pub term: u64,
    pub lead: watch::Receiver<Instant>,
    pub world: World,
    pub nodes: Nodes,
    pub npus: RefCell<Npus>,
    pub archive: Archive,
    pub logs: Logs,
    pub news: Vec<News>,
    /// The four lanes of API calls, most urgent first: records, jobs' pods, high-volume calls, and calls that
    /// only show why something waits. Each has its own limit, so none holds up another.
    pub records: Api,
    pub outbox: Outbox,
    pub background: Outbox,
    pub slow: Outbox,
}

impl Site {
    /// Whether the node is not ready, and is not merely late to report after an outage of the API server.
    pub fn is_down(&self, node: &str) -> bool {
        !self.nodes.is_ready(node) && self.nodes.trusted_from() <= self.now
    }

    pub fn is_cut_off(&self) -> bool {
        lease::is_overdue(*self.lead.borrow())
    }

    pub fn pod_builder(&self, meta: &Meta, manifest: Manifest, spec: Value) -> Arc<PodBuilder> {
        let (settings, keys) = (self.settings.clone(), self.keys.clone());
        let namespace = self.world.namespaces.named("", &meta.namespace);
        let gets_user = namespace.is_some_and(namespaces::assigns_users);
        Arc::new(PodBuilder {
            meta: meta.clone(),
            manifest,
            spec: spec.into(),
            earlier_secrets: Vec::new(),
            settings,
            keys,
            gets_user,
            avoided: Vec::new(),
        })
    }

    /// Binds a pod with these annotations, and with those that its node's device plugin needs.
    pub fn bind(&self, lane: &Outbox, pod: &Pod, node: &str, mut annotations: Value) -> Call {
        for (key, value) in self.npus.borrow_mut().choose(self.now, pod, node) {
            annotations[key] = value.into();
        }
        lane.bind(pod, node, annotations)
    }

    /// Counts a pod in its node and its quotas, as far as the scheduler does not.
    pub fn count(&mut self, pod: &Arc<Pod>, is_held: bool, gone: bool) {
        self.nodes.count(pod, !is_held && !gone);
        let is_charged = pod.meta.job().is_some() && (is_held || !pod.is_bound());
        self.world.quotas.count(pod, !is_charged && !gone);
    }
}
