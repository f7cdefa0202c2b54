//! A partition: its placement rules, and how it sorts nodes.

use remuster_scheduler::config::{
    Filter, NodePolicy, NodeSort, Partition, PlacementRule, Preemption, RuleKind,
};

use super::queue;
use crate::yaml::Field;

const KEYS: [&str; 7] = [
    "name",
    "queues",
    "placementrules",
    "limits",
    "nodesortpolicy",
    "preemption",
    "usergroupresolver",
];
const RULES: [(&str, RuleKind); 4] = [
    ("provided", RuleKind::Provided),
    ("user", RuleKind::User),
    ("fixed", RuleKind::Fixed),
    ("tag", RuleKind::Tag),
];
const NODE_POLICIES: [(&str, NodePolicy); 2] =
    [("fair", NodePolicy::Fair), ("binpacking", NodePolicy::BinPacking)];

pub fn read(field: Field) -> Partition {
    field.required("describe the partition, or remove this item").only(&KEYS);
    let resolver = field.get("usergroupresolver").only(&["type"]).get("type");
    if resolver.filled().is_some() {
        resolver.warn("groups are not looked up", "give each token its groups");
    }
    let preemption = field.get("preemption").only(&["enabled", "quotapreemptionenabled"]);
    let queues = field.get("queues").required_filled("list the partition's queues");
    Partition {
        name: field.get("name").filled().unwrap_or("default").to_owned(),
        queues: queues.items().map(queue::read).collect(),
        placement_rules: field.get("placementrules").items().map(rule).collect(),
        limits: queue::limits(field.get("limits")),
        node_sort: node_sort(field.get("nodesortpolicy")),
        preemption: Preemption {
            enabled: preemption.get("enabled").flag().unwrap_or(true),
            quota_enabled: preemption.get("quotapreemptionenabled").flag().unwrap_or(false),
        },
    }
}

fn node_sort(field: Field) -> NodeSort {
    // YuniKorn's guide shows the bare name.
    let policy =
        if field.is_text() { field } else { field.only(&["type", "resourceweights"]).get("type") };
    let weight = |(key, weight): (&str, Field)| {
        let read = |text: &str| text.parse().map_err(|_| "write a number, 0 or more".into());
        Some((queue::resource_name(key, weight).to_owned(), weight.parse("a weight", read)?))
    };
    NodeSort {
        policy: policy.choice_in_any_case("policy", &NODE_POLICIES).unwrap_or_default(),
        weights: field.get("resourceweights").entries().filter_map(weight).collect(),
    }
}

fn rule(field: Field) -> PlacementRule {
    field.only(&["name", "create", "value", "parent", "filter"]);
    let name = field.get("name").required_filled("choose from provided, user, fixed, tag");
    let filter = field.get("filter").only(&["type", "users", "groups"]);
    let deny = filter.get("type").choice_in_any_case("type", &[("allow", false), ("deny", true)]);
    PlacementRule {
        kind: name.choice_in_any_case("rule", &RULES).unwrap_or_default(),
        create: field.get("create").flag().unwrap_or(false),
        value: field.get("value").text().unwrap_or("").to_owned(),
        parent: field.get("parent").given().map(|parent| Box::new(rule(parent))),
        filter: Filter {
            deny: deny.unwrap_or(false),
            users: queue::names(filter.get("users")),
            groups: queue::names(filter.get("groups")),
        },
    }
}
