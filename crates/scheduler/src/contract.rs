//! What the scheduler and its driver tell each other.
//!
//! The driver sends [`Update`]s and later drains [`Decision`]s. Capacity is counted as taken from the
//! moment that it is allocated, and as free only once the driver has released it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use remuster_core::Time;
use remuster_core::model::manifest::{Labels, Scheduling, Topology};
use remuster_core::model::resources::Resources;
use serde::{Deserialize, Serialize};

pub use remuster_core::model::placement::{Placement, ReplicaId};

use crate::constraints::{AntiAffinity, Constraints, Taint};

/// A job's UID.
pub type ApplicationId = Arc<str>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub name: String,
    /// The node's capacity, without the GPUs that `devices` lists.
    pub capacity: Resources,
    /// The GPUs that may be allocated. One that is in use may be left out, and is then not allocated again.
    pub devices: Vec<String>,
    /// How many more GPUs it would offer if none were quarantined.
    pub withheld_gpus: u64,
    pub labels: Labels,
    pub standing: Standing,
    pub taints: Vec<Taint>,
    /// The resources used by foreign pods, which belong to no application.
    pub foreign: Resources,
    pub foreign_anti_affinity: AntiAffinity,
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    schemars::JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum Standing {
    #[default]
    Healthy,
    /// Used only for what does not fit on healthy nodes.
    Doubted,
    /// Gets no new work.
    Draining,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Application {
    pub id: ApplicationId,
    /// The name to use in messages.
    pub name: String,
    pub user: String,
    pub groups: Vec<String>,
    /// The tags for the `tag` placement rule, as built by [`crate::tags`].
    pub tags: BTreeMap<String, String>,
    pub submitted_at: Time,
    pub scheduling: Scheduling,
    /// The shape of each task, indexed by [`ReplicaId::task`].
    pub shapes: Vec<Shape>,
    /// The queue that had accepted the application before a restart. It stays there if that is still a leaf.
    pub accepted_into: Option<String>,
    /// The application's allocations from before a restart. They are counted whether or not they fit.
    pub placed: Vec<(ReplicaId, Placement)>,
    /// When the application first got an allocation, if it ever has. If so, it goes ahead of new
    /// applications.
    pub started_at: Option<Time>,
}

/// What the replicas of one task have in common.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Shape {
    pub resources: Resources,
    pub node_selector: Labels,
    pub constraints: Constraints,
    /// The nodes whose hardware has lately failed the application.
    pub avoided: BTreeSet<String>,
    /// What one replica counts for in each [`Quota`], by the quota's name.
    pub charges: BTreeMap<String, Resources>,
    /// Why the cluster has lately refused such a pod for a quota, although its charges seemed to fit.
    pub refusal: Option<String>,
    /// The replicas below this index belong to the gang. Those of them that are asked for, over all
    /// shapes, are placed at once or not at all, and are preempted only all together. The others
    /// are placed afterwards as capacity allows, and preempted from the highest index down.
    pub essential: u32,
    /// The replicas from this index up are spares, which avoid the application's other nodes.
    pub spares_from: u32,
    /// Whether the task's replicas avoid each other's nodes, as far as capacity allows.
    pub spread: bool,
    /// Replicas beyond the gang are placed and preempted in runs of this many. It is at least 1.
    pub unit: u32,
    /// The topology that each run of `unit` replicas asks for.
    pub topology: Option<Topology>,
    /// Orders the replicas beyond the gang, within the application.
    pub priority: i32,
}

/// A cap that the cluster itself enforces, whichever queue the pods are in.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Quota {
    pub max: Resources,
    /// What pods use of it that have no [`Shape::charges`].
    pub foreign: Resources,
}

/// What the cluster's admins have said of a namespace's applications.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Namespace {
    pub groups: Vec<String>,
    /// The value of the tag `namespace.parentqueue`.
    pub parent_queue: Option<String>,
    /// This and the fields below apply to the queues that placement rules create for the namespace.
    pub guaranteed: Resources,
    pub max: Resources,
    pub applications_max: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Update {
    /// The quota of this name is new, has changed or has gone.
    Quota(String, Option<Quota>),
    Namespace(String, Option<Namespace>),
    /// A new node, or a change to one.
    Node(Node),
    /// The node has gone. Its allocations each get a [`Decision::Release`].
    NodeGone(String),
    /// The application has been scaled, or its constraints have changed.
    Shapes(ApplicationId, Vec<Shape>),
    /// All the replicas for which the application wants an allocation and has none. This replaces its earlier
    /// asks.
    Ask(ApplicationId, Vec<ReplicaId>),
    /// The replica runs there, whatever had been decided, and whether or not it fits.
    Placed(ApplicationId, ReplicaId, Placement),
    /// Nothing runs in these replicas any more: the driver has stopped them, could not bind them, or
    /// confirms a [`Decision::Release`].
    Released(ApplicationId, Vec<ReplicaId>),
    /// Frees all the application's allocations, and forgets it.
    Remove(ApplicationId),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    /// Grants allocations. A whole gang always comes in one decision.
    Allocate(ApplicationId, Vec<(ReplicaId, Placement)>),
    /// The driver is to stop what runs there, and then confirm with [`Update::Released`].
    Release(ApplicationId, Vec<ReplicaId>, Cause),
    /// A hard gang's reservation has timed out, for the reason given. Its asks are dropped.
    TimedOut(ApplicationId, String),
    /// An update was rejected, for the reason given. The other updates of its batch were applied.
    Rejected(Update, String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    /// `by` names the application that needs the capacity, or the queue whose max has been lowered.
    Preempted {
        by: String,
    },
    NodeGone,
}
