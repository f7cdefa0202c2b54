//! Queue files.

use std::time::Duration;

use remuster_core::model::resources::{CPU, GPU, MEMORY};
use remuster_formats::Problem;
use remuster_formats::queues::{self, PriorityClass, Queues};
use remuster_scheduler::config::*;

use super::*;

const BARE: &str = "\
partitions:
  - name: default
    queues:
      - name: team
        resources:
          max: {vcore: 4}
";

fn read(text: &str) -> Result<Queues, Vec<Problem>> {
    queues::parse("queues.yaml", text.as_bytes())
}

fn partition(fields: &str, queue: &str) -> String {
    format!("partitions: [{{queues: [{{name: a, {queue}}}], {fields}}}]")
}

/// The tree in each kind of wrapper, with the number of lines that come before it.
fn wrapped(bare: &str) -> [(String, u64); 5] {
    let indented: String = bare.lines().map(|line| format!("    {line}\n")).collect();
    let map = format!("apiVersion: v1\nkind: ConfigMap\ndata:\n  queues.yaml: |-\n{indented}");
    [
        (bare.into(), 0),
        (format!("queues.yaml: |\n{indented}"), 1),
        (format!("# old\nqueues.yaml: | # new\n\n\n{indented}"), 4),
        (map.replace('\n', "\r\n"), 4),
        (map, 4),
    ]
}

#[test]
fn every_wrapper_gives_the_same_queues() {
    let escaped = serde_json::json!({"kind": "ConfigMap", "data": {"queues.yaml": BARE}});
    for text in wrapped(BARE).into_iter().map(|(text, _)| text).chain([escaped.to_string()]) {
        assert_eq!(read(&text), Ok(read(BARE).unwrap()), "{text}");
        assert!(queues::is_queue_file(text.as_bytes()));
    }
    let with_job = format!("{BARE}---\n{}", remuster("", ""));
    assert!(!queues::is_queue_file(with_job.as_bytes()));
}

#[test]
fn lines_are_the_files_own_inside_a_wrapper() {
    let mistakes = [
        ("vcore: 4", "vcore: many", 6),
        ("team", "a.b", 4),
        ("resources:", "name: b\n        resources:", 5),
    ];
    for (good, bad, line) in mistakes {
        for (text, before) in wrapped(&BARE.replace(good, bad)) {
            assert_only(&read(&text).unwrap_err(), &format!("queues.yaml:{}: ", before + line));
        }
    }
}

#[test]
fn every_field_of_a_queue_is_read() {
    let text = partition(
        "",
        "parent: 'true', maxapplications: 5, submitacl: ' ops', adminacl: '*', \
         resources: {guaranteed: {vcore: 500m, memory: 1Gi}, max: {gpu: 0, slots: 2k}}, \
         childtemplate: {maxapplications: 2}, limits: [{limit: l, users: [ann], maxapplications: 1}], \
         properties: {application.sort.policy: FAIR, application.sort.priority: disabled, \
         priority.offset: '-5', priority.policy: fence, preemption.policy: disabled, \
         preemption.delay: 10s, quota.preemption.delay: 1m, owner: ann}",
    );
    let (label, users) = ("l".into(), vec!["ann".into()]);
    let expected = Queue {
        parent: true,
        guaranteed: [(CPU, 500), (MEMORY, 1 << 30)].into(),
        max: [(GPU, 0), ("slots", 2000)].into(),
        applications_max: Some(5),
        submit_acl: Acl { groups: vec!["ops".into()], ..Acl::default() },
        admin_acl: Acl::everyone(),
        child_template: Some(ChildTemplate {
            applications_max: Some(2),
            ..ChildTemplate::default()
        }),
        limits: vec![Limit { label, users, applications_max: Some(1), ..Limit::default() }],
        properties: Properties {
            spare_nodes: 0,
            sort_policy: Some(SortPolicy::Fair),
            sort_by_priority: Some(false),
            priority_offset: -5,
            priority_fence: true,
            preemption_policy: PreemptionPolicy::Disabled,
            preemption_delay: Some(Duration::from_secs(10)),
            quota_preemption_delay: Some(Duration::from_secs(60)),
        },
        ..Queue::named("a")
    };
    let read = read(&text).unwrap();
    assert_eq!(read.config.partitions[0].queues[0].queues, [expected]);
    assert_eq!(read.warnings, []);
}

#[test]
fn every_field_of_a_partition_is_read() {
    let first = |fields| read(&partition(fields, "")).unwrap().config.partitions.remove(0);
    let read = first(
        "nodesortpolicy: {type: fair, resourceweights: {vcore: 2.5}}, \
         preemption: {enabled: false, quotapreemptionenabled: true}, placementrules: [{name: User, \
         create: true, parent: {name: tag, value: namespace}, filter: {type: deny, groups: [ops]}}]",
    );
    let parent = PlacementRule {
        kind: RuleKind::Tag,
        value: "namespace".into(),
        ..PlacementRule::default()
    };
    let rule = PlacementRule {
        kind: RuleKind::User,
        create: true,
        parent: Some(Box::new(parent)),
        filter: Filter { deny: true, groups: vec!["ops".into()], ..Filter::default() },
        ..PlacementRule::default()
    };
    assert_eq!((&*read.name, read.placement_rules), ("default", vec![rule]));
    assert_eq!(read.node_sort.weights, [(CPU.into(), 2.5)].into());
    assert_eq!(read.preemption, Preemption { enabled: false, quota_enabled: true });
    assert_eq!(first("nodesortpolicy: binpacking").node_sort.policy, NodePolicy::BinPacking);
}

#[test]
fn priority_classes_may_stand_beside_the_tree() {
    let class = "kind: PriorityClass\nmetadata: {name: low}\nvalue: -1\npreemptionPolicy: Never\n";
    let classes = read(&format!("{class}---\n{BARE}")).unwrap().priority_classes;
    let low = PriorityClass { value: -1, may_preempt: false, preemptable: true };
    assert_eq!(classes, [("low".into(), low)].into());
    assert_only(&read(class).unwrap_err(), "holds no queues");
    assert_only(&read(&format!("{class}---\n{class}---\n{BARE}")).unwrap_err(), "two classes");
}

#[test]
fn mistakes_are_refused_where_they_are() {
    let max = |amounts| partition("", &format!("resources: {{max: {{{amounts}}}}}"));
    let cases = [
        (String::new(), "holds no queues"),
        ("# none\n".into(), "holds no queues"),
        ("queues.yaml: ''".into(), "it is empty"),
        ("kind: Configmap\ndata: {queues.yaml: a}".into(), "did you mean `ConfigMap`?"),
        ("partitions:".into(), "no partition"),
        ("partitions: [{name: a}]".into(), "partitions[0].queues: a value is required"),
        (format!("{BARE}---\n{BARE}"), ":8: this is a second tree"),
        (BARE.replace("partitions", "partitons"), "did you mean `partitions`?"),
        (partition("", "submitACL: '*'"), "did you mean `submitacl`?"),
        (partition("", "submitacl: a b c"), "queues[0].submitacl: the ACL"),
        (partition("", "properties: {preemption.policy: fense}"), "did you mean `fence`?"),
        (partition("", "properties: {priority.offset: 3000000000}"), "to 2147483647"),
        (partition("placementrules: [{name: fixd}]", ""), "did you mean `fixed`?"),
        (partition("placementrules: [{name: tag}]", ""), "placementrules[0].value: a `tag` rule"),
        (max("memory: 5000m"), "max.memory: `5000m` is not an amount"),
        (max("gpu: 0.5"), "whole number"),
        (max("vcore: -1"), "write cores"),
        (max("vcore: 1, cpu: 1"), "given twice"),
        (max("vcore: 1}, guaranteed: {vcore: 2"), "queues[0].resources.guaranteed: `root.a` is"),
    ];
    for (text, expected) in cases {
        assert_only(&read(&text).unwrap_err(), expected);
    }
}

#[test]
fn likely_slips_that_yunikorn_allows_are_warned_of() {
    let cases = [
        (partition("", "properties: {priority.ofset: 1}"), "did you mean `priority.offset`?"),
        (partition("", "resources: {max: {vcores: 1}}"), "did you mean `vcore`?"),
        (partition("", "resources: {max: {memory: 4096}}"), "only 4096 bytes"),
        (partition("usergroupresolver: {type: ldap}", ""), "not looked up"),
        (format!("{BARE}  - {{name: gpu, queues: [{{name: a}}]}}"), "only the partition `default`"),
        (format!("{BARE}---\nkind: Namespace"), "the Namespace is skipped"),
    ];
    for (text, expected) in cases {
        assert_only(&read(&text).unwrap().warnings, expected);
    }
}
