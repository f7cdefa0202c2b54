//! The parts of pods, nodes and custom objects that remuster reads.
//!
//! These stand in for k8s-openapi's types, because an update is compared with the last to see whether
//! anything that matters has changed, and because they read straight into the scheduler's terms.

use std::collections::BTreeMap;

use jiff::Timestamp;
use remuster_core::Time;
use remuster_core::model::id::Uid;
use remuster_core::model::manifest::Labels;
use remuster_scheduler::constraints::{Requirement, Taint, Toleration};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use crate::api::Kind;

/// Declares structs that are read with camel-case keys, and with defaults for missing keys.
macro_rules! objects {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, Default, PartialEq, serde::Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        $item
    )*};
}
pub(crate) use objects;

/// Quantities by resource.
pub type Amounts = BTreeMap<String, String>;

objects! {
    pub struct Meta {
        pub name: String,
        pub namespace: String,
        pub uid: Uid,
        pub resource_version: String,
        pub generation: u64,
        pub labels: Labels,
        pub annotations: Labels,
        pub owner_references: Vec<Owner>,
        #[serde(deserialize_with = "time")]
        pub creation_timestamp: Option<Time>,
        /// When the grace period of the object's deletion ends.
        #[serde(deserialize_with = "time")]
        pub deletion_timestamp: Option<Time>,
        pub deletion_grace_period_seconds: Option<u64>,
        /// The object is a ModelService, which is otherwise handled like a Job.
        #[serde(skip)]
        pub is_service: bool,
    }

    pub struct Owner {
        pub api_version: String,
        pub kind: String,
        pub name: String,
        pub uid: Uid,
        pub controller: bool,
    }

    /// An object of any kind, whose spec and status are left as JSON.
    pub struct Object {
        pub metadata: Meta,
        pub spec: Value,
        pub status: Value,
        pub data: Labels,
    }

    pub struct Condition {
        #[serde(rename = "type")]
        pub kind: String,
        pub status: String,
        pub reason: String,
        pub message: String,
        #[serde(deserialize_with = "time")]
        pub last_transition_time: Option<Time>,
    }

    pub struct PodObject {
        pub metadata: Meta,
        pub spec: PodSpec,
        pub status: PodState,
    }

    pub struct PodSpec {
        pub node_name: String,
        pub scheduler_name: String,
        pub priority: i32,
        pub priority_class_name: String,
        pub preemption_policy: String,
        pub init_containers: Vec<Container>,
        pub containers: Vec<Container>,
        pub resources: Requests,
        pub overhead: Amounts,
        pub host_network: bool,
        pub active_deadline_seconds: Option<u64>,
        pub node_selector: Labels,
        pub affinity: Affinities,
        pub tolerations: Vec<Toleration>,
        pub volumes: Vec<PodVolume>,
        pub topology_spread_constraints: Vec<Value>,
        pub resource_claims: Vec<Value>,
        pub scheduling_gates: Vec<Value>,
    }

    pub struct Container {
        pub name: String,
        pub restart_policy: String,
        pub resources: Requests,
        pub ports: Vec<Port>,
        pub env: Vec<Variable>,
    }

    pub struct Variable {
        pub name: String,
        pub value: String,
    }

    pub struct Requests {
        pub requests: Amounts,
        pub limits: Amounts,
    }

    pub struct Port {
        pub container_port: u16,
        pub host_port: u16,
        pub protocol: Option<String>,
    }

    pub struct PodVolume {
        pub persistent_volume_claim: Option<ClaimName>,
        pub ephemeral: Option<Value>,
    }

    pub struct ClaimName {
        pub claim_name: String,
    }

    pub struct Affinities {
        pub node_affinity: NodeAffinity,
        pub pod_affinity: PodAffinity,
        pub pod_anti_affinity: PodAffinity,
    }

    pub struct NodeAffinity {
        #[serde(alias = "requiredDuringSchedulingIgnoredDuringExecution")]
        pub required: Option<NodeSelector>,
    }

    pub struct NodeSelector {
        pub node_selector_terms: Vec<NodeTerm>,
    }

    pub struct NodeTerm {
        pub match_expressions: Vec<Requirement>,
        pub match_fields: Vec<Requirement>,
    }

    pub struct PodAffinity {
        #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
        pub required: Vec<PodTerm>,
    }

    pub struct PodTerm {
        pub label_selector: Option<LabelSelector>,
        pub namespaces: Vec<String>,
        pub namespace_selector: Option<LabelSelector>,
        pub topology_key: String,
    }

    pub struct LabelSelector {
        pub match_labels: Labels,
        pub match_expressions: Vec<Requirement>,
    }

    pub struct PodState {
        pub phase: KubernetesPhase,
        pub reason: String,
        pub message: String,
        #[serde(rename = "podIP")]
        pub pod_ip: String,
        #[serde(rename = "podIPs")]
        pub pod_ips: Vec<PodAddress>,
        pub conditions: Vec<Condition>,
        pub init_container_statuses: Vec<ContainerStatus>,
        pub container_statuses: Vec<ContainerStatus>,
    }

    pub struct PodAddress {
        pub ip: String,
    }

    pub struct ContainerStatus {
        pub name: String,
        pub restart_count: u32,
        pub state: ContainerState,
        pub last_state: ContainerState,
    }

    pub struct ContainerState {
        pub waiting: Option<Stopped>,
        pub running: Option<Stopped>,
        pub terminated: Option<Stopped>,
    }

    /// The state of a terminated container. That of a waiting one has only the reason and the message.
    pub struct Stopped {
        pub exit_code: i32,
        pub reason: String,
        pub message: String,
        #[serde(deserialize_with = "time")]
        pub finished_at: Option<Time>,
    }

    pub struct NodeObject {
        pub metadata: Meta,
        pub spec: NodeSpec,
        pub status: NodeState,
    }

    pub struct NodeSpec {
        pub unschedulable: bool,
        /// The taints stay JSON, since they are written back.
        pub taints: Vec<Value>,
    }

    pub struct NodeState {
        pub allocatable: Amounts,
        pub conditions: Vec<Condition>,
        pub addresses: Vec<NodeAddress>,
    }

    pub struct NodeAddress {
        pub address: String,
    }

    pub struct PriorityClass {
        pub metadata: Meta,
        pub value: i32,
        pub preemption_policy: String,
    }
}

/// A pod's phase, as Kubernetes reports it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum KubernetesPhase {
    Running,
    Succeeded,
    Failed,
    /// This also stands for `Unknown`.
    #[default]
    #[serde(other)]
    Pending,
}

fn time<'de, D: Deserializer<'de>>(source: D) -> Result<Option<Time>, D::Error> {
    Ok(Option::<String>::deserialize(source)?.as_deref().and_then(parse_time))
}

pub fn parse_time(text: &str) -> Option<Time> {
    Some(Time(text.parse::<Timestamp>().ok()?.as_millisecond().try_into().ok()?))
}

/// Formats a time in whole seconds, as the API server keeps most times.
pub fn timestamp(time: Time) -> String {
    Timestamp::from_second((time.0 / 1000) as i64).unwrap_or_default().to_string()
}

pub fn condition<'a>(conditions: &'a [Condition], kind: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.kind == kind)
}

impl Meta {
    pub fn controller(&self) -> Option<&Owner> {
        self.owner_references.iter().find(|owner| owner.controller)
    }

    /// The kind of one of remuster's own objects.
    pub fn kind(&self) -> Kind {
        if self.is_service { Kind::MODEL_SERVICE } else { Kind::JOB }
    }

    /// The UID of the remuster Job or ModelService that owns this object.
    pub fn job(&self) -> Option<&Uid> {
        let is_job = |owner: &&Owner| owner.api_version == Kind::JOB.api_version;
        self.controller().filter(is_job).map(|owner| &owner.uid)
    }

    /// The creation time, or `now` for a new object, since whole seconds are too coarse to order a queue by.
    pub fn submitted_at(&self, now: Time) -> Time {
        self.creation_timestamp
            .filter(|&at| now - at > std::time::Duration::from_secs(2))
            .unwrap_or(now)
    }

    pub fn path(&self, kind: Kind) -> String {
        kind.path(&self.namespace, &self.name)
    }

    /// The `ownerReferences` for an object that this one owns.
    pub fn as_owner(&self, kind: Kind) -> Value {
        let Meta { name, uid, .. } = self;
        json!([{"apiVersion": kind.api_version, "kind": kind.noun(), "name": name, "uid": uid, "controller": true}])
    }
}

impl NodeSelector {
    pub fn terms(&self) -> Vec<Vec<Requirement>> {
        let all = |term: &NodeTerm| [&term.match_expressions[..], &term.match_fields].concat();
        self.node_selector_terms.iter().map(all).collect()
    }
}

impl NodeObject {
    pub fn is_ready(&self) -> bool {
        condition(&self.status.conditions, "Ready").is_some_and(|ready| ready.status == "True")
    }

    pub fn taints(&self) -> impl Iterator<Item = Taint> {
        self.spec.taints.iter().filter_map(|taint| Taint::deserialize(taint).ok())
    }
}
