use super::*;
use crate::model::manifest::Partitions;
use crate::model::record::{self, Kind};
use Action::*;
use Event::*;

fn two_tasks(own: Vec<Rule>, of_job: Vec<Rule>) -> Manifest {
    let partitions = Some(Partitions { size: 2, topology: None });
    manifest([task("a", 1), Task { policies: own, partitions, ..task("b", 4) }], of_job)
}

#[test]
fn a_failure_takes_the_first_policy_that_matches_of_its_task_and_then_of_its_job() {
    let all = "a-0 b-0 b-1 b-2 b-3";
    let cases = [
        (vec![], vec![], Phase::Running, ""),
        (vec![], vec![on(PodFailed, RestartJob)], Phase::Running, all),
        (vec![], vec![on(Any, RestartTask)], Phase::Running, "b-0 b-1 b-2 b-3"),
        (vec![], vec![on(PodFailed, RestartPartition)], Phase::Running, "b-2 b-3"),
        (vec![on(PodFailed, RestartPod)], vec![on_code(7, AbortJob)], Phase::Running, "b-2"),
        (vec![on(PodEvicted, RestartPod)], vec![on_code(7, AbortJob)], Phase::Aborted, ""),
        (vec![], vec![on_code(7, TerminateJob), on(PodFailed, RestartJob)], Phase::Terminated, ""),
        (vec![], vec![on(PodFailed, CompleteJob), on_code(7, AbortJob)], Phase::Completed, ""),
        (vec![], vec![on_code(8, AbortJob), on(PodFailed, RestartJob)], Phase::Running, all),
        // Exit code 9 is that of the second container.
        (vec![], vec![on_code(9, TerminateJob)], Phase::Terminated, ""),
        (vec![], vec![on(PodFailed, ResumeJob), on_code(7, AbortJob)], Phase::Running, ""),
    ];
    for (own, of_job, phase, fresh) in cases {
        let mut world = World::running(two_tasks(own.clone(), of_job.clone()));
        assert_eq!(world.fresh(), all);
        world.end(world.serial("b-2"), &[7, 9]);
        world.settle();
        assert_eq!((world.phase(), &*world.fresh()), (phase, fresh), "{own:?} {of_job:?}");
        assert_eq!((world.incidents.len(), world.incidents[&1].exit_code), (1, Some(7)));
    }
}

#[test]
fn three_is_three_runs_and_each_fault_costs_one_restart() {
    let mut world = World::running(manifest([task("a", 2)], [on(PodFailed, RestartJob)]));
    for run in 1..=3 {
        assert_eq!((world.fresh(), world.job.summary().attempts), ("a-0 a-1".into(), run));
        world.exit("a-0", 1);
        assert_eq!((world.fresh(), world.phase().has_ended()), (String::new(), false));
        // The failed pod's peer fails too, before it has been stopped.
        world.exit("a-1", 1);
        world.settle();
    }
    let summary = world.job.summary();
    assert_eq!(
        (summary.phase, summary.retries_used, world.finished.values().next().unwrap().exit_code),
        (Phase::Failed, 2, Some(1))
    );
    let incidents =
        world.incidents.values().map(|i| (i.action, i.charged, i.downtime_ms, i.victims.clone()));
    assert_eq!(
        incidents.collect::<Vec<_>>(),
        [
            (record::Action::Restart, true, Some(0), vec![1]),
            (record::Action::Restart, true, Some(250), vec![1]),
            (record::Action::Fail, false, None, vec![]),
        ]
    );
    assert!(world.held.is_empty());
}

#[test]
fn each_pod_has_a_budget_of_its_own_for_restarting_alone() {
    let mut world = World::running(manifest([task("a", 3)], [on(PodFailed, RestartPod)]));
    for name in ["a-0", "a-1", "a-2", "a-0", "a-1", "a-2"] {
        world.exit(name, 1);
        world.settle();
        assert_eq!(world.phase(), Phase::Running);
    }
    world.exit("a-1", 1);
    world.settle();
    assert_eq!(world.phase(), Phase::Failed);
}

#[test]
fn evictions_spend_a_larger_budget_that_is_not_the_jobs() {
    for (policies, fresh) in [(vec![], "a-1"), (vec![on(PodEvicted, RestartJob)], "a-0 a-1")] {
        let mut world =
            World::running(Manifest { runs_max: Some(1), ..manifest([task("a", 2)], policies) });
        for _ in 0..20 {
            world.fresh();
            world.vanish(world.serial("a-1"));
            world.settle();
            assert_eq!((world.phase(), &*world.fresh()), (Phase::Running, fresh));
        }
        world.vanish(world.serial("a-1"));
        world.settle();
        assert_eq!(
            (world.phase(), world.job.summary().retries_used, world.incidents.len()),
            (Phase::Failed, 0, 21)
        );
    }
}

#[test]
fn preemption_and_suspension_cost_nothing() {
    let policies = [on(PodEvicted, RestartJob), on(PodFailed, RestartJob)];
    let mut world =
        World::running(Manifest { runs_max: Some(1), ..manifest([task("a", 2)], policies) });
    for _ in 0..30 {
        world.preempt(world.held.iter().copied().collect());
        world.exit("a-1", 143);
        world.settle();
        world.command(Command::Suspend).unwrap();
        world.settle();
        assert_eq!((world.phase(), world.held.len()), (Phase::Aborted, 0));
        world.command(Command::Resume).unwrap();
        world.settle();
    }
    world.exit("a-0", 0);
    world.exit("a-1", 0);
    assert_eq!((world.phase(), world.job.summary().retries_used), (Phase::Completed, 0));
    assert!(
        world.incidents.values().map(|i| (i.kind, i.charged)).eq([(Kind::Preempted, false); 30])
    );
}

#[test]
fn a_delayed_action_outlives_the_controller_and_is_called_off_by_a_pod_that_runs() {
    let policies = [after(60, on(PodEvicted, AbortJob)), after(60, on(PodFailed, RestartJob))];
    let mut world = World::running(manifest([task("a", 1)], policies));
    world.exit("a-0", 1);
    world.pass(Duration::from_secs(59));
    world.reload();
    assert_eq!((world.phase(), world.fresh()), (Phase::Running, "a-0".into()));
    world.pass(Duration::from_secs(1));
    world.settle();
    assert_eq!((world.fresh(), world.incidents[&1].downtime_ms), ("a-0".into(), Some(60_000)));

    world.vanish(world.serial("a-0"));
    world.settle();
    world.pass(Duration::from_secs(100));
    assert_eq!(world.phase(), Phase::Running);
    world.vanish(world.serial("a-0"));
    world.pass(Duration::from_secs(60));
    assert_eq!(world.phase(), Phase::Aborting);
}

#[test]
fn acting_calls_off_the_other_timers_of_its_scope() {
    let mut world =
        World::running(manifest([task("a", 2)], [after(10, on(PodFailed, RestartJob))]));
    world.exit("a-0", 1);
    world.pass(Duration::from_secs(5));
    world.exit("a-1", 1);
    world.pass(Duration::from_secs(100));
    assert_eq!((world.job.summary().retries_used, &*world.fresh()), (1, "a-0 a-1 a-0 a-1"));
}

#[test]
fn a_pending_pod_matches_only_a_policy_with_a_timeout() {
    for (rule, phase) in
        [(on(Any, AbortJob), Phase::Pending), (after(5, on(PodPending, AbortJob)), Phase::Aborting)]
    {
        let mut world = World::new(manifest([task("a", 2)], [rule.clone()]), 2);
        world.start(world.serial("a-0"));
        world.pass(Duration::from_secs(5));
        assert_eq!(world.phase(), phase);
        let mut world = World::running(manifest([task("a", 2)], [rule]));
        world.pass(Duration::from_secs(5));
        assert_eq!(world.phase(), Phase::Running);
    }
}

#[test]
fn a_task_completes_with_its_last_pod_and_fails_by_the_restarts_of_one() {
    let own = vec![on(TaskCompleted, CompleteJob), on(TaskFailed, TerminateJob)];
    let mut world = World::running(two_tasks(own.clone(), vec![]));
    for name in ["b-0", "b-1", "b-2", "b-3"] {
        assert_eq!(world.phase(), Phase::Running);
        world.exit(name, 0);
    }
    assert_eq!(world.phase(), Phase::Completing);
    world.settle();
    assert_eq!((world.phase(), world.incidents.len()), (Phase::Completed, 0));

    let mut world = World::running(two_tasks(own, vec![]));
    for name in ["b-0", "b-1", "b-2", "b-3"] {
        world.report(world.serial(name), |status| status.restarts = 2);
    }
    assert_eq!(world.phase(), Phase::Running);
    world.report(world.serial("b-1"), |status| status.restarts = 3);
    assert_eq!(world.phase(), Phase::Terminating);
}

#[test]
fn a_gang_that_is_split_raises_unknown_in_any_run() {
    let policies = [on(PodFailed, RestartJob), on(Unknown, AbortJob)];
    let mut world = World::running(manifest([task("a", 2)], policies));
    world.exit("a-0", 1);
    world.settle();
    world.free_capacity = 1;
    world.feed(|job, cx| {
        job.handle_evicted(cx, &[ReplicaId { task: 0, index: 1 }], &Eviction::NodeGone)
    });
    world.settle();
    assert_eq!(world.phase(), Phase::Pending);
    world.pass(Duration::from_secs(1));
    assert_eq!(world.phase(), Phase::Aborting);
}
