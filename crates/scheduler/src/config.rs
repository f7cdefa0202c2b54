//! A queue file, parsed. Resources have their Kubernetes names, so `vcore` is `cpu` in thousandths.

mod access;
mod check;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use remuster_core::model::resources::Resources;
use serde::{Deserialize, Serialize};

pub(crate) use access::CompiledFilter;
pub use access::{Acl, Filter};
pub(crate) use check::is_queue_name;
pub use check::{Problem, Step};

pub const ROOT: &str = "root";
/// Stands for every user, or every group, in ACLs and limits.
pub const WILDCARD: &str = "*";

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub partitions: Vec<Partition>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Partition {
    pub name: String,
    /// The top-level queues. After [`Config::new`], this holds only `root`.
    pub queues: Vec<Queue>,
    /// The placement rules. An empty list means the `provided` rule alone.
    pub placement_rules: Vec<PlacementRule>,
    /// Limits that apply to `root`, after its own.
    pub limits: Vec<Limit>,
    pub node_sort: NodeSort,
    pub preemption: Preemption,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeSort {
    pub policy: NodePolicy,
    /// The weight of each resource. An empty map means 1 each for CPU and memory.
    pub weights: BTreeMap<String, f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum NodePolicy {
    /// The emptiest node first.
    #[default]
    Fair,
    /// The fullest node first.
    BinPacking,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Preemption {
    pub enabled: bool,
    /// Whether a queue whose `max` has been lowered is preempted until it fits.
    pub quota_enabled: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Queue {
    pub name: String,
    /// A queue with children is a parent whatever this says.
    pub parent: bool,
    pub queues: Vec<Queue>,
    pub guaranteed: Resources,
    /// The most that the queue may use. A resource that is absent is unlimited, and one at 0 is forbidden.
    pub max: Resources,
    /// The most applications that may run at once. As in YuniKorn, 0 is the same as `None`.
    pub applications_max: Option<u64>,
    pub properties: Properties,
    pub submit_acl: Acl,
    pub admin_acl: Acl,
    pub limits: Vec<Limit>,
    pub child_template: Option<ChildTemplate>,
}

/// The settings of the leaf queues that placement rules create below a queue.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ChildTemplate {
    pub guaranteed: Resources,
    pub max: Resources,
    pub applications_max: Option<u64>,
    pub properties: Properties,
}

/// What a queue sets itself. The scheduler fills in what is inherited.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Properties {
    /// `application.sort.policy`
    pub sort_policy: Option<SortPolicy>,
    /// `application.sort.priority`
    pub sort_by_priority: Option<bool>,
    /// `priority.offset`
    pub priority_offset: i32,
    /// `priority.policy: fence`
    pub priority_fence: bool,
    /// `preemption.policy`
    pub preemption_policy: PreemptionPolicy,
    /// `preemption.delay`
    pub preemption_delay: Option<Duration>,
    /// `quota.preemption.delay`, where zero is off.
    pub quota_preemption_delay: Option<Duration>,
    /// `spare.nodes`, which is not inherited.
    pub spare_nodes: u32,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum SortPolicy {
    #[default]
    Fifo,
    Fair,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PreemptionPolicy {
    #[default]
    Default,
    /// Applications in this queue or below it preempt none outside it.
    Fence,
    /// Applications in this queue or below it are never preempted.
    Disabled,
}

/// A cap on each of the listed users and groups separately, over a queue and all below it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Limit {
    /// The key `limit`.
    pub label: String,
    pub users: Vec<String>,
    pub groups: Vec<String>,
    pub resources_max: Resources,
    /// The most applications that may run at once. 0 is the same as `None`.
    pub applications_max: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PlacementRule {
    pub kind: RuleKind,
    pub create: bool,
    /// The queue of a `fixed` rule, or the tag of a `tag` rule.
    pub value: String,
    pub parent: Option<Box<PlacementRule>>,
    pub filter: Filter,
}

/// The key `name` of a placement rule.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RuleKind {
    #[default]
    Provided,
    User,
    Fixed,
    Tag,
}

impl Config {
    /// Checks partitions as they were written, and then inserts `root` where it is missing.
    pub fn new(mut partitions: Vec<Partition>) -> Result<Config, Vec<Problem>> {
        let problems = check::problems(&partitions);
        if !problems.is_empty() {
            return Err(problems);
        }
        for partition in &mut partitions {
            partition.queues = vec![partition.root()];
        }
        Ok(Config { partitions })
    }

    /// The partition in force: the one named `default`, or else the first.
    pub fn partition(&self) -> Option<&Partition> {
        let named = self.partitions.iter().find(|p| p.name.eq_ignore_ascii_case("default"));
        named.or(self.partitions.first())
    }
}

/// Everyone may submit, a requested queue is created, and no request means `root.default`.
impl Default for Config {
    fn default() -> Config {
        let root = Queue {
            parent: true,
            queues: vec![Queue::named("default")],
            submit_acl: Acl::everyone(),
            ..Queue::named(ROOT)
        };
        let partition = Partition {
            name: "default".into(),
            queues: vec![root],
            placement_rules: vec![PlacementRule { create: true, ..PlacementRule::default() }],
            ..Partition::default()
        };
        Config { partitions: vec![partition] }
    }
}

impl Default for Preemption {
    fn default() -> Preemption {
        Preemption { enabled: true, quota_enabled: false }
    }
}

impl Partition {
    fn written_root(&self) -> Option<&Queue> {
        match &*self.queues {
            [only] if only.name.eq_ignore_ascii_case(ROOT) => Some(only),
            _ => None,
        }
    }

    pub(crate) fn root(&self) -> Queue {
        let inserted = || Queue { queues: self.queues.clone(), ..Queue::default() };
        let root = self.written_root().cloned().unwrap_or_else(inserted);
        Queue { name: ROOT.into(), parent: true, ..root }
    }
}

impl Queue {
    pub fn named(name: &str) -> Queue {
        Queue { name: name.into(), ..Queue::default() }
    }

    pub fn is_leaf(&self) -> bool {
        !self.parent && self.queues.is_empty()
    }
}
