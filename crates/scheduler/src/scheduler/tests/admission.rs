use super::*;
use crate::config::{ChildTemplate, Filter, PlacementRule, RuleKind};

#[test]
fn placement_rules_choose_the_queue() {
    use RuleKind::*;
    let rule = |kind, value: &str, create| PlacementRule {
        kind,
        value: value.into(),
        create,
        ..PlacementRule::default()
    };
    let in_team =
        with(rule(User, "", true), |r| r.parent = Some(rule(Fixed, "team", false).into()));
    let not_dev = Filter { deny: true, groups: vec!["dev".into()], ..Filter::default() };
    let cases = [
        (vec![], "Open", Ok("root.open")),
        (vec![], "root.team.a", Ok("root.team.a")),
        (vec![], "team", Err(("is a parent", false))),
        (vec![], "lost", Err(("no queue `root.lost`", false))),
        (vec![], "shut", Err(("may not submit", true))),
        (vec![rule(Provided, "", true)], "open.x", Err(("is a leaf", false))),
        (vec![rule(Provided, "", true)], "team.a b", Err(("cannot name", false))),
        (vec![rule(Provided, "", true)], "@recovery@", Err(("before a restart", false))),
        (vec![in_team], "open", Ok("root.team.a_dot_b")),
        (vec![rule(Tag, "Namespace", false)], "shut", Ok("root.open")),
        (vec![rule(Tag, "project", false), rule(Provided, "", false)], "team.a", Ok("root.open")),
        (
            vec![
                with(rule(Fixed, "open", false), |r| r.filter = not_dev.clone()),
                rule(Tag, "project", false),
                rule(Provided, "", false),
            ],
            "team.a",
            Ok("root.team.a"),
        ),
        (vec![rule(Provided, "", false), rule(Fixed, "open", false)], "shut", Ok("root.open")),
        (
            vec![
                with(rule(Fixed, "open", false), |r| r.filter = not_dev),
                rule(Provided, "", false),
            ],
            "team.a",
            Ok("root.team.a"),
        ),
    ];
    for (placement_rules, request, expected) in cases {
        let (queues, admin_acl) = (vec![Queue::named("a")], " dev".parse().unwrap());
        let open = Queue { submit_acl: Acl::everyone(), ..Queue::named("open") };
        let team = Queue { queues, admin_acl, ..Queue::named("team") };
        let queues = vec![open, Queue::named("shut"), team];
        let partition = Partition { queues, placement_rules, ..Partition::default() };
        let mut scheduler = Scheduler::new(Config::new(vec![partition]).unwrap());
        let tags = ["namespace", "project"].map(|key| (key.into(), "open".into())).into();
        let job = Application { user: "a.b".into(), tags, ..job(request, 1, 1) };
        match (scheduler.admit(Time(0), job.clone()), expected) {
            (Ok(path), Ok(expected)) => {
                assert_eq!(path, expected);
                let admin = scheduler.may_administer("bob", &job.groups, request);
                assert_eq!(admin, path.starts_with("root.team"), "{path}");
            }
            (Err(refusal), Err((words, forbidden))) => {
                assert!(refusal.cause.contains(words), "{refusal}");
                assert_eq!(refusal.forbidden, forbidden, "{refusal}");
                let returning = Application { accepted_into: Some("root.gone".into()), ..job };
                assert_eq!(scheduler.admit(Time(0), returning).unwrap(), "root.@recovery@");
            }
            (outcome, _) => panic!("{request}: {outcome:?}"),
        }
    }
}

#[test]
fn created_queues_follow_the_template_and_go_when_empty() {
    let child_template = Some(ChildTemplate { max: gpus(1), ..ChildTemplate::default() });
    let team = Queue { parent: true, child_template, ..Queue::named("team") };
    let mut rig = Rig::new(config(vec![team]), &[8]);
    assert_eq!(rig.submit([job("team.x.y1", 1, 1), job("team.x.y2", 1, 1)]), "+team.x.y1");
    assert_eq!(rig.scheduler.queues().len(), 4);
    rig.end("team.x.y1");
    rig.end("team.x.y2");
    assert_eq!(rig.scheduler.queues().len(), 2);
}

#[test]
fn a_removed_queue_drains() {
    let mut rig = Rig::new(config(vec![Queue::named("a")]), &[1]);
    assert_eq!(rig.submit([job("a1", 1, 1), job("a2", 1, 1)]), "+a1");
    rig.scheduler.handle_config(rig.now, Config::default());
    assert_eq!(rig.scheduler.admit(rig.now, job("a3", 1, 1)).unwrap(), "root.default");
    let view = &rig.scheduler.queues()[1];
    assert_eq!((view.draining, view.running, view.waiting), (true, 1, 1));
    assert_eq!(rig.end("a1"), "+a2");
    rig.end("a2");
    assert!(rig.scheduler.queues().iter().all(|queue| queue.path != "root.a"));
}

#[test]
fn a_bad_update_does_not_drop_the_rest() {
    let mut rig = Rig::new(Config::default(), &[1]);
    rig.submit([job("a1", 1, 1), job("a2", 1, 1)]);
    let release = Update::Released("a1".into(), replica_ids([1]));
    let updates = [
        Update::Ask("stranger".into(), replica_ids([1])),
        Update::Ask("a2".into(), replica_ids([1, 1])),
        Update::Remove("stranger".into()),
        release.clone(),
        release,
    ];
    assert_eq!(rig.send(updates), "rejected rejected +a2");
}

#[test]
fn adopted_work_keeps_its_gpus_and_counts_until_released() {
    let mut rig = Rig::new(Config::default(), &[]);
    let placement = Placement { node: "late".into(), devices: vec!["0".into()] };
    let placed = vec![(ReplicaId { task: 0, index: 0 }, placement)];
    assert_eq!(rig.submit([Application { placed, ..job("a1", 1, 1) }, job("a2", 1, 1)]), "");
    assert_eq!(rig.send([Update::Node(node("late", 2, "r"))]), "+a2");
    assert_eq!(rig.placed["a2"][0].1.devices, ["1"]);
    rig.scheduler.handle_updates(rig.now, [Update::NodeGone("late".into())]);
    let release = Decision::Release("a1".into(), replica_ids([1]), Cause::NodeGone);
    assert_eq!(rig.scheduler.poll_decision(), Some(release));
    assert_eq!(rig.scheduler.queues()[0].used.get(GPU), 2);
}
