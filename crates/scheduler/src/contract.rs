//! What the scheduler and its driver tell each other.
//!
//! The driver sends [`Update`]s and later drains [`Decision`]s. Capacity is counted as taken from the
//! moment that it is allocated, and as free only once the driver has released it.

use std::collections::BTreeMap;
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
    /// Without the GPUs that `devices` lists.
    pub capacity: Resources,
    /// The GPUs that may be given out. One that is in use may be left out, and is not given again.
    pub devices: Vec<String>,
    pub labels: Labels,
    pub standing: Standing,
    pub taints: Vec<Taint>,
    /// What runs there that is no application's.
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
    /// For sentences.
    pub name: String,
    pub user: String,
    pub groups: Vec<String>,
    /// For the `tag` placement rule, as [`crate::tags`] makes them.
    pub tags: BTreeMap<String, String>,
    pub submitted_at: Time,
    pub scheduling: Scheduling,
    /// By [`ReplicaId::task`].
    pub shapes: Vec<Shape>,
    /// The queue that had accepted it before a restart. It stays there if that is still a leaf.
    pub accepted_into: Option<String>,
    /// What it had before a restart. This is counted whether or not it fits.
    pub placed: Vec<(ReplicaId, Placement)>,
    /// When it first got capacity, if it ever has. Such an application goes ahead of new ones.
    pub started_at: Option<Time>,
}

/// What the replicas of one task have in common.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Shape {
    pub resources: Resources,
    pub node_selector: Labels,
    pub constraints: Constraints,
    /// The replicas below this index belong to the gang. Those of them that are asked for, over all
    /// shapes, are placed at once or not at all, and are preempted only all together. The others
    /// are placed afterwards as capacity allows, and preempted from the highest index down.
    pub essential: u32,
    /// The replicas from this index up are spares, which avoid the application's other nodes.
    pub spares_from: u32,
    /// Its replicas avoid each other's nodes, as far as capacity allows.
    pub spread: bool,
    /// Replicas beyond the gang come and go in runs of this many. At least 1.
    pub unit: u32,
    /// For each run of `unit` replicas.
    pub topology: Option<Topology>,
    /// Orders the replicas beyond the gang, within the application.
    pub priority: i32,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Update {
    /// A new node, or a change to one.
    Node(Node),
    /// Its allocations get a [`Decision::Release`].
    NodeGone(String),
    /// The application has been scaled, or its constraints have changed.
    Shapes(ApplicationId, Vec<Shape>),
    /// All the replicas that it wants and does not have. This replaces its earlier asks.
    Ask(ApplicationId, Vec<ReplicaId>),
    /// The replica runs there, whatever had been decided, and whether or not it fits.
    Placed(ApplicationId, ReplicaId, Placement),
    /// Nothing runs in these replicas any more: the driver has stopped them, could not bind them, or
    /// confirms a [`Decision::Release`].
    Released(ApplicationId, Vec<ReplicaId>),
    /// Frees all that it has, and forgets it.
    Remove(ApplicationId),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    /// A gang always comes in one decision.
    Allocate(ApplicationId, Vec<(ReplicaId, Placement)>),
    /// The driver is to stop what runs there, and then confirm with [`Update::Released`].
    Release(ApplicationId, Vec<ReplicaId>, Cause),
    /// A hard gang's reservation has timed out, for the reason given. Its asks are dropped.
    TimedOut(ApplicationId, String),
    /// One update could not be taken, for the reason given. The others of its batch were.
    Rejected(Update, String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    /// For the application of this name, or for the lowered max of the queue with this path.
    Preempted {
        by: String,
    },
    NodeGone,
}
