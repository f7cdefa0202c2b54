use super::*;
use crate::health::Subject;
use crate::model::manifest::{DependsOn, Partitions};

#[test]
fn the_gang_is_each_tasks_minimum_and_then_what_ranks_highest() {
    let least = |min, task| Task { min_available: Some(min), ..task };
    let needs_b = Some(DependsOn { tasks: vec![1], any: false });
    let pairs = Some(Partitions { size: 2, topology: None });
    let cases = [
        (None, [task("a", 2), task("b", 3)], [2, 3]),
        (None, [least(1, task("a", 2)), least(0, task("b", 3))], [1, 0]),
        (Some(4), [least(1, task("a", 4)), Task { priority: 1, ..least(1, task("b", 4)) }], [1, 3]),
        (Some(3), [task("a", 4), Task { priority: 1, ..task("b", 2) }], [1, 2]),
        (
            Some(2),
            [Task { depends_on: needs_b, priority: 1, ..task("a", 4) }, task("b", 1)],
            [1, 1],
        ),
        (Some(3), [Task { partitions: pairs, ..task("a", 6) }, task("b", 1)], [4, 0]),
    ];
    for (min_available, tasks, expected) in cases {
        let world = World::new(Manifest { min_available, ..manifest(tasks, []) }, 0);
        assert_eq!(world.job.demands().iter().map(|d| d.essential).collect::<Vec<_>>(), expected);
    }
}

#[test]
fn no_pod_exists_before_the_gang_has_capacity_and_the_rest_follow_as_capacity_comes() {
    let mut world =
        World::new(Manifest { min_available: Some(2), ..manifest([task("a", 4)], []) }, 1);
    assert_eq!((world.phase(), world.fresh()), (Phase::Pending, String::new()));
    world.free_capacity = 2;
    world.allocate();
    world.settle();
    assert_eq!((world.phase(), &*world.fresh()), (Phase::Running, "a-0 a-1"));
    world.exit("a-0", 0);
    assert_eq!(world.fresh(), "a-2");
}

#[test]
fn a_restart_keeps_its_capacity_unless_it_has_only_part_or_a_bad_node() {
    let restarting = || manifest([task("a", 2)], [on(Event::PodFailed, Action::RestartJob)]);
    let mut world = World::running(restarting());
    world.free_capacity = 0;
    world.exit("a-0", 1);
    world.settle();
    assert_eq!(world.phase(), Phase::Running);
    world.exit("a-0", 0);
    world.exit("a-1", 1);
    world.settle();
    assert_eq!((world.phase(), world.held.len(), world.asks.len()), (Phase::Pending, 0, 2));

    let mut world = World::running(restarting());
    world.free_capacity = 0;
    world.ledger.quarantine(Time(0), Subject::node("n0"), "by hand");
    world.exit("a-0", 1);
    world.settle();
    assert_eq!((world.held.len(), world.asks.len()), (0, 2));
}

#[test]
fn a_preempted_gang_asks_again_only_as_a_whole_and_keeps_what_it_had_finished() {
    let mut world = World::running(manifest([task("a", 3)], []));
    world.preempt(world.held.iter().copied().collect());
    world.fresh();
    world.exit("a-0", 0);
    world.vanish(world.serial("a-1"));
    assert_eq!((world.held.len(), world.asks.len()), (1, 0));
    world.settle();
    assert_eq!(world.fresh(), "a-1 a-2");
}

#[test]
fn scaling_adds_and_removes_the_last_pods_and_nothing_at_all_is_still_running() {
    let scale = |replicas, min_available| Command::Scale {
        task: 0,
        replicas: Some(replicas),
        min_available,
    };
    let mut world =
        World::running(Manifest { min_available: Some(2), ..manifest([task("a", 2)], []) });
    world.fresh();
    for (replicas, fresh) in [(4, "a-2 a-3"), (1, ""), (0, ""), (2, "a-0 a-1")] {
        world.command(scale(replicas, None)).unwrap();
        world.settle();
        assert_eq!(
            (world.phase(), &*world.fresh(), world.held.len() as u32),
            (Phase::Running, fresh, replicas)
        );
    }
    assert!(world.command(scale(3, Some(4))).unwrap_err().contains("minAvailable is 4"));
    assert_eq!((world.pods.len(), world.incidents.len()), (2, 0));
    // The task's minimum applies again, now that it has its replicas back.
    world.exit("a-0", 0);
    world.exit("a-1", 1);
    assert_eq!(world.phase(), Phase::Failed);
}

#[test]
fn scaling_away_what_was_unfinished_completes_a_task() {
    let policies = [on(Event::TaskCompleted, Action::CompleteJob)];
    let mut world = World::running(manifest([task("a", 2), task("b", 1)], policies));
    world.exit("a-0", 0);
    world.command(Command::Scale { task: 0, replicas: Some(1), min_available: None }).unwrap();
    assert_eq!(world.phase(), Phase::Completing);
}

#[test]
fn a_task_restarts_whole_or_not_at_all() {
    let policies = [on(Event::PodFailed, Action::RestartTask)];
    let mut world = World::running(manifest([task("a", 2), task("b", 1)], policies));
    world.exit("a-0", 0);
    (world.free_capacity, world.created) = (2, Vec::new());
    world.exit("a-1", 1);
    assert_eq!(world.fresh(), "");
    world.free_capacity = 3;
    world.allocate();
    assert_eq!(world.fresh(), "a-0 a-1");
}
