//! What YuniKorn's and Volcano's labels and annotations say of a pod's group.

use std::collections::BTreeMap;
use std::time::Duration;

use remuster_core::model::manifest::{Labels, Scheduling};
use remuster_formats::queues::PriorityClass;
use serde_json::Value;

use crate::api::Kind;
use crate::needs::{Needs, amounts};
use crate::objects::{Affinities, Meta, Owner, PodSpec, objects};
use crate::world::Pod;

const GROUP_NAME: &str = "scheduling.k8s.io/group-name";
const MIN_MEMBER: &str = "scheduling.volcano.sh/group-min-member";
const QUEUE_NAME: &str = "scheduling.volcano.sh/queue-name";
const TASK_GROUPS: &str = "yunikorn.apache.org/task-groups";
pub const TASK_GROUP_NAME: &str = "yunikorn.apache.org/task-group-name";
pub const ALLOW_PREEMPTION: &str = "yunikorn.apache.org/allow-preemption";
/// A gang may have as many members as one job may have replicas.
const MEMBERS_MAX: u32 = remuster_formats::job::REPLICAS_MAX;

objects! {
    pub struct PodGroup {
        pub min_member: u32,
        pub min_task_member: BTreeMap<String, u32>,
        pub queue: String,
        pub priority_class_name: String,
    }

    struct TaskGroup {
        name: String,
        min_member: u32,
        min_resource: BTreeMap<String, Value>,
        labels: Labels,
        node_selector: Labels,
        tolerations: Vec<remuster_scheduler::constraints::Toleration>,
        affinity: Affinities,
        topology_spread_constraints: Vec<Value>,
    }
}

/// What makes pods belong to the same group.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Grouping {
    PodGroup(String),
    Application(String),
    Owner(Owner),
    #[default]
    None,
}

/// Capacity that is held for pods that need not exist yet.
#[derive(Clone, Debug, PartialEq)]
pub struct Placeholders {
    pub name: String,
    pub count: u32,
    pub needs: Needs,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Terms {
    pub scheduling: Scheduling,
    /// How many pods must be placed together, and how many of them of each task.
    pub min: u32,
    pub min_by_task: BTreeMap<String, u32>,
    pub placeholders: Vec<Placeholders>,
}

/// The first non-empty value among the label `key`, the annotation `key` and the `older` labels.
fn first<'a>(meta: &'a Meta, key: &str, older: &[&str]) -> Option<&'a String> {
    let own = [meta.labels.get(key), meta.annotations.get(key)].into_iter();
    own.chain(older.iter().map(|key| meta.labels.get(*key))).flatten().find(|text| !text.is_empty())
}

impl Grouping {
    pub fn of(meta: &Meta) -> Grouping {
        let application =
            first(meta, "yunikorn.apache.org/app-id", &["applicationId", "spark-app-selector"]);
        match (meta.annotations.get(GROUP_NAME), application, meta.controller()) {
            (Some(name), ..) if !name.is_empty() => Grouping::PodGroup(name.clone()),
            (_, Some(name), _) => Grouping::Application(name.clone()),
            (.., Some(owner)) => Grouping::Owner(owner.clone()),
            _ => Grouping::None,
        }
    }

    /// The group's id for the scheduler, and its name.
    pub fn names(&self, pod: &Meta) -> (String, String) {
        let (kind, key, name) = match self {
            Grouping::PodGroup(name) => ("group", name.as_str(), name),
            Grouping::Application(name) => ("app", name.as_str(), name),
            Grouping::Owner(owner) => ("owner", owner.uid.as_str(), &owner.name),
            Grouping::None => ("pod", pod.uid.as_str(), &pod.name),
        };
        (format!("{kind}/{}/{key}", pod.namespace), name.clone())
    }
}

/// The owner's kind, if it is one whose annotations remuster can read.
pub fn owner_kind(owner: &Owner) -> Option<Kind> {
    match (&*owner.api_version, &*owner.kind) {
        ("apps/v1", "ReplicaSet") => Some(Kind::new("apps/v1", "replicasets")),
        ("apps/v1", "StatefulSet") => Some(Kind::new("apps/v1", "statefulsets")),
        ("batch/v1", "Job") => Some(Kind::BATCH_JOB),
        _ => None,
    }
}

pub fn has_task_groups(pod: &Pod) -> bool {
    pod.meta.annotations.contains_key(TASK_GROUPS)
}

pub fn task_of(pod: &Pod) -> Option<&String> {
    first(&pod.meta, "volcano.sh/task-spec", &[])
}

/// Reads a group's terms from one of its pods, its owner's annotations and its PodGroup. An error is for users.
pub fn terms(
    pod: &Pod,
    owner: &Labels,
    group: Option<&PodGroup>,
    classes: &BTreeMap<String, PriorityClass>,
) -> Result<Terms, String> {
    let meta = &pod.meta;
    let note = |key| meta.annotations.get(key).or(owner.get(key));
    let queue = group.map(|group| &group.queue).filter(|queue| !queue.is_empty());
    let queue = queue.or(first(meta, "yunikorn.apache.org/queue", &["queue"])).or(note(QUEUE_NAME));
    let class = group.and_then(|group| classes.get(&group.priority_class_name));
    let allowed =
        meta.annotations.get(ALLOW_PREEMPTION).or(first(meta, "volcano.sh/preemptable", &[]));
    let by_class = class.or(classes.get(&pod.priority_class)).is_none_or(|class| class.preemptable);
    let mut scheduling = Scheduling {
        queue: queue.cloned(),
        priority: class.map_or(pod.needs.priority, |class| class.value),
        may_preempt: pod.may_preempt && class.is_none_or(|class| class.may_preempt),
        preemptable: allowed.map_or(by_class, |allowed| !allowed.eq_ignore_ascii_case("false")),
        ..Scheduling::default()
    };
    let parameters = meta.annotations.get("yunikorn.apache.org/schedulingPolicyParameters");
    for (name, value) in parameters
        .iter()
        .flat_map(|all| all.split_whitespace())
        .filter_map(|one| one.split_once('='))
    {
        match (name, value.parse()) {
            ("placeholderTimeoutInSeconds", Ok(seconds @ 1..)) => {
                scheduling.reservation_timeout = Duration::from_secs(seconds)
            }
            ("gangSchedulingStyle", _) => scheduling.hard = value == "Hard",
            _ => {}
        }
    }
    let placeholders =
        meta.annotations.get(TASK_GROUPS).map(|json| placeholders(meta, json)).transpose()?;
    let placeholders = placeholders.unwrap_or_default();
    let min = match (group, note(MIN_MEMBER)) {
        (Some(group), _) => group.min_member,
        (_, Some(text)) => {
            text.trim().parse().map_err(|_| format!("{MIN_MEMBER} is `{text}`, not a count"))?
        }
        _ => 1,
    };
    let min_by_task = group.map(|group| group.min_task_member.clone()).unwrap_or_default();
    let min = min_by_task.values().fold(0, |sum: u32, count| sum.saturating_add(*count)).max(min);
    Ok(Terms { scheduling, min, min_by_task, placeholders })
}

fn placeholders(meta: &Meta, json: &str) -> Result<Vec<Placeholders>, String> {
    let bad = |why: &dyn std::fmt::Display| format!("{TASK_GROUPS} cannot be read: {why}");
    let groups: Vec<TaskGroup> = serde_json::from_str(json).map_err(|error| bad(&error))?;
    if groups.iter().map(|group| u64::from(group.min_member)).sum::<u64>() > MEMBERS_MAX.into() {
        return Err(bad(&format!("a gang has at most {MEMBERS_MAX} members")));
    }
    let read = |group: TaskGroup| {
        let TaskGroup {
            name,
            node_selector,
            tolerations,
            affinity,
            topology_spread_constraints,
            ..
        } = group;
        if name.is_empty() || group.min_member == 0 {
            return Err(bad(&"each group needs a name, a minMember and a minResource"));
        }
        let spec = PodSpec {
            node_selector,
            tolerations,
            affinity,
            topology_spread_constraints,
            ..<_>::default()
        };
        let own =
            Meta { namespace: meta.namespace.clone(), labels: group.labels, ..Meta::default() };
        let text =
            |amount: Value| amount.as_str().map_or_else(|| amount.to_string(), str::to_owned);
        let mut needs = Needs::of(&own, &spec);
        needs.resources.add(&amounts(
            &group.min_resource.into_iter().map(|(key, amount)| (key, text(amount))).collect(),
        ));
        match &needs.unevaluated {
            Some(what) => {
                Err(format!("its task group {name} uses {what}, which remuster does not evaluate"))
            }
            None => Ok(Placeholders { name, count: group.min_member, needs }),
        }
    };
    groups.into_iter().map(read).collect()
}
