use remuster_core::model::resources::GPU;

use super::*;

fn queue(name: &str, guaranteed: u64, max: u64, queues: Vec<Queue>) -> Queue {
    let gpus = |count| if count == 0 { Resources::default() } else { [(GPU, count)].into() };
    Queue { guaranteed: gpus(guaranteed), max: gpus(max), queues, ..Queue::named(name) }
}

fn names(list: &[&str]) -> Vec<String> {
    list.iter().map(|&name| name.into()).collect()
}

fn faulty_fields(partition: Partition) -> Vec<String> {
    let problems = Config::new(vec![partition]).err().unwrap_or_default();
    problems.iter().map(|problem| problem.field().replace("partitions[0].", "")).collect()
}

#[test]
fn root_is_inserted_unless_it_is_the_only_top_queue() {
    for (top, below_root) in [(&["Root"][..], 0), (&["a"], 1), (&["root", "a"], 2)] {
        let queues = top.iter().map(|name| Queue::named(name)).collect();
        let config = Config::new(vec![Partition { queues, ..Partition::default() }]).unwrap();
        let [root] = &*config.partitions[0].queues else { panic!("{top:?}") };
        assert_eq!((&*root.name, root.queues.len()), (ROOT, below_root), "{top:?}");
    }
    assert_eq!(Config::new(Config::default().partitions), Ok(Config::default()));
}

#[test]
fn problems_point_at_the_field_as_it_was_written() {
    let leaf = |name, guaranteed, max| queue(name, guaranteed, max, vec![]);
    let limited = |limits: &[(&[&str], &[&str], u64)], queue: Queue| {
        let limits = limits.iter().map(|&(users, groups, gpus)| Limit {
            users: names(users),
            groups: names(groups),
            resources_max: leaf("", 0, gpus).max,
            ..Limit::default()
        });
        Queue { limits: limits.collect(), ..queue }
    };
    let cases = [
        (leaf("a.b", 0, 0), "name"),
        (leaf("root", 0, 1), "resources"),
        (leaf("a", 2, 1), "resources.guaranteed"),
        (queue("a", 0, 0, vec![leaf("b", 0, 0), leaf("B", 0, 0)]), "queues[1].name"),
        (
            queue("a", 0, 1, vec![queue("b", 0, 0, vec![leaf("c", 0, 2)])]),
            "queues[0].queues[0].resources.max",
        ),
        (queue("a", 3, 0, vec![leaf("b", 2, 0), leaf("c", 2, 0)]), "resources.guaranteed"),
        (queue("a", 0, 1, vec![queue("b", 0, 0, vec![leaf("c", 2, 0)])]), "resources.max"),
        (
            Queue { applications_max: Some(1), ..queue("a", 0, 0, vec![leaf("b", 0, 0)]) },
            "queues[0].maxapplications",
        ),
        (limited(&[(&[], &[], 1)], leaf("a", 0, 0)), "limits[0]"),
        (limited(&[(&["ann"], &[], 0)], leaf("a", 0, 0)), "limits[0]"),
        (limited(&[(&["ann"], &[], 2)], leaf("a", 0, 1)), "limits[0].maxresources"),
        (limited(&[(&["*", "ann"], &[], 1)], leaf("a", 0, 0)), "limits[0].users[1]"),
        (limited(&[(&[], &["*"], 1)], leaf("a", 0, 0)), "limits[0].groups[0]"),
        (
            limited(
                &[(&["*"], &[], 1)],
                queue("a", 0, 0, vec![limited(&[(&["ann"], &[], 2)], leaf("b", 0, 0))]),
            ),
            "queues[0].limits[0].maxresources",
        ),
    ];
    for (queue, field) in cases {
        let partition = Partition { queues: vec![queue], ..Partition::default() };
        assert_eq!(faulty_fields(partition), [format!("queues[0].{field}")]);
    }
}

#[test]
fn every_faulty_placement_rule_is_reported() {
    let rule = |kind, value: &str| PlacementRule { kind, value: value.into(), ..<_>::default() };
    let filter = Filter { users: names(&["(a"]), ..Filter::default() };
    let parent = Some(Box::new(rule(RuleKind::Tag, "")));
    let placement_rules = vec![
        PlacementRule { filter, ..rule(RuleKind::Fixed, "") },
        PlacementRule { parent, ..rule(RuleKind::Fixed, "root.a") },
    ];
    let fields = ["[0].value", "[0].filter.users", "[1].parent", "[1].parent.value"];
    assert_eq!(
        faulty_fields(Partition { placement_rules, ..Partition::default() }),
        fields.map(|field| format!("placementrules{field}"))
    );
}

#[test]
fn acls_and_filters_cover_users_and_groups() {
    let groups = names(&["dev"]);
    let acls = [("*", true), ("", false), ("bob,ann", true), (" ann", false), ("bob x,dev", true)];
    for (text, admitted) in acls {
        assert_eq!(text.parse::<Acl>().unwrap().admits("ann", &groups), admitted, "{text:?}");
    }
    assert!("ann, bob dev".parse::<Acl>().is_err());
    let filters: [(bool, &[&str], &[&str], bool); 5] = [
        (false, &[], &[], true),
        (false, &["^a.*"], &[], true),
        (false, &["^a.*", "bob"], &[], false),
        (false, &["a.n"], &[], false),
        (true, &["bob"], &["dev"], false),
    ];
    for (deny, users, listed, passes) in filters {
        let filter = Filter { deny, users: names(users), groups: names(listed) };
        assert_eq!(CompiledFilter::new(&filter).passes("ann", &groups), passes, "{filter:?}");
    }
}
