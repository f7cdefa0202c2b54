//! A queue: its resources, properties, ACLs and limits.

use remuster_core::model::resources::{CPU, GPU, MEMORY, Resources};
use remuster_scheduler::config::{
    self, Acl, ChildTemplate, Limit, PreemptionPolicy, Properties, Queue, SortPolicy,
};

use crate::quantity;
use crate::wording::{closest, quoted};
use crate::yaml::Field;

const KEYS: [&str; 10] = [
    "name",
    "parent",
    "queues",
    "resources",
    "maxapplications",
    "properties",
    "submitacl",
    "adminacl",
    "limits",
    "childtemplate",
];
const PROPERTIES: [&str; 8] = [
    "application.sort.policy",
    "application.sort.priority",
    "priority.offset",
    "priority.policy",
    "preemption.policy",
    "preemption.delay",
    "quota.preemption.delay",
    "spare.nodes",
];
const SORT_POLICIES: [(&str, SortPolicy); 3] =
    [("fifo", SortPolicy::Fifo), ("fair", SortPolicy::Fair), ("stateaware", SortPolicy::Fifo)];
const PREEMPTION_POLICIES: [(&str, PreemptionPolicy); 3] = [
    ("default", PreemptionPolicy::Default),
    ("fence", PreemptionPolicy::Fence),
    ("disabled", PreemptionPolicy::Disabled),
];
/// Old files counted memory in megabytes, and nothing runs in fewer bytes than this.
const MEMORY_PLAUSIBLE_MIN: u64 = 1 << 20;

pub fn read(field: Field) -> Queue {
    let ChildTemplate { guaranteed, max, applications_max, properties } = caps(field.only(&KEYS));
    let template = field.get("childtemplate").only(&["maxapplications", "properties", "resources"]);
    Queue {
        name: field.get("name").required("name the queue").text().unwrap_or("").to_owned(),
        parent: field.get("parent").flag().unwrap_or(false),
        queues: field.get("queues").items().map(read).collect(),
        guaranteed,
        max,
        applications_max,
        properties,
        submit_acl: acl(field.get("submitacl")),
        admin_acl: acl(field.get("adminacl")),
        limits: limits(field.get("limits")),
        child_template: (!template.is_empty()).then(|| caps(template)),
    }
}

/// What a queue and a child template both have.
fn caps(field: Field) -> ChildTemplate {
    let both = field.get("resources").only(&["guaranteed", "max"]);
    ChildTemplate {
        guaranteed: resources(both.get("guaranteed")),
        max: resources(both.get("max")),
        applications_max: applications_max(field),
        properties: properties(field.get("properties")),
    }
}

fn applications_max(parent: Field) -> Option<u64> {
    parent.get("maxapplications").within(0..=i64::MAX as u64).filter(|&count| count > 0)
}

fn acl(field: Field) -> Acl {
    // Not trimmed: a leading space means that only groups follow.
    let text = field.text().unwrap_or("").trim_end();
    let refuse = |problem: config::Problem| field.error(problem.cause, problem.remedy);
    text.parse().map_err(refuse).unwrap_or_default()
}

pub fn names(field: Field) -> Vec<String> {
    let items = field.one_or_more().into_iter();
    let hint = "name a user or a group, or write \"*\"";
    items.filter_map(|item| item.required_filled(hint).text()).map(str::to_owned).collect()
}

pub fn limits(list: Field) -> Vec<Limit> {
    let limit = |field: Field| {
        field.only(&["limit", "users", "groups", "maxresources", "maxapplications"]);
        Limit {
            label: field.get("limit").text().unwrap_or("").to_owned(),
            users: names(field.get("users")),
            groups: names(field.get("groups")),
            resources_max: resources(field.get("maxresources")),
            applications_max: applications_max(field),
        }
    };
    list.items().map(limit).collect()
}

fn properties(field: Field) -> Properties {
    for (key, property) in field.entries().filter(|(key, _)| !PROPERTIES.contains(key)) {
        if let Some(meant) = closest(key, PROPERTIES) {
            let cause = format!("the property {} has no effect", quoted(key));
            property.warn(cause, format!("did you mean `{meant}`?"));
        }
    }
    let [sort, by_priority, offset, priority, preemption, delay, quota_delay, spares] =
        PROPERTIES.map(|key| field.get(key));
    let fence = priority.choice_in_any_case("policy", &[("default", false), ("fence", true)]);
    Properties {
        sort_policy: sort.choice_in_any_case("policy", &SORT_POLICIES),
        sort_by_priority: by_priority
            .choice_in_any_case("setting", &[("enabled", true), ("disabled", false)]),
        priority_offset: offset.integer().unwrap_or(0),
        priority_fence: fence.unwrap_or(false),
        preemption_policy: preemption
            .choice_in_any_case("policy", &PREEMPTION_POLICIES)
            .unwrap_or_default(),
        preemption_delay: delay.duration(),
        quota_preemption_delay: quota_delay.duration(),
        spare_nodes: spares.count().unwrap_or(0),
    }
}

/// Maps a resource's name to the one that jobs and nodes use. Any name is allowed, so a typo only gets a
/// warning.
pub fn resource_name<'k>(key: &'k str, field: Field) -> &'k str {
    match key {
        "vcore" => CPU,
        "gpu" => GPU,
        CPU | GPU | MEMORY => key,
        _ => {
            if let Some(meant) = closest(key, ["vcore", MEMORY, "gpu", CPU, GPU]) {
                let cause = format!("{} is taken for a resource of its own", quoted(key));
                field.warn(cause, format!("did you mean `{meant}`?"));
            }
            key
        }
    }
}

fn resources(mapping: Field) -> Resources {
    let mut resources = Resources::default();
    for (key, field) in mapping.entries() {
        let name = resource_name(key, field);
        let Some(amount) = field.parse("an amount", |text| amount(name, text)) else { continue };
        if name == MEMORY && (1..MEMORY_PLAUSIBLE_MIN).contains(&amount) {
            field.warn(format!("this is only {amount} bytes"), "add a unit, such as Mi or Gi");
        }
        if resources.0.insert(name.to_owned(), amount).is_some() {
            field.error(format!("{} is given twice", quoted(name)), "keep one of its two names");
        }
    }
    resources
}

/// Parses a Kubernetes quantity, which here must be whole and may use `m` only for cores.
fn amount(name: &str, text: &str) -> Result<u64, String> {
    let is_cpu = name == CPU;
    let text = text.replace(' ', "");
    match quantity::scaled(&text, if is_cpu { 3 } else { 0 }) {
        Some((amount, true)) if is_cpu || !text.ends_with('m') => quantity::bounded(amount),
        _ if is_cpu => Err("write cores, such as 10 or 500m".into()),
        _ => Err("write a whole number, with k, M, G, T, P, E or Ki to Ei if you like".into()),
    }
}
