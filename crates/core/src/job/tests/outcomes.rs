use super::*;
use crate::model::manifest::DependsOn;

#[test]
fn a_job_whose_pods_have_all_ended_is_judged_by_its_minimums() {
    // The job's minAvailable and minSuccess, the minAvailable of each task, and the exit codes.
    let cases = [
        (None, None, None, [0, 0, 0, 0], Phase::Completed),
        (None, None, None, [0, 0, 1, 0], Phase::Failed),
        (Some(3), None, None, [0, 0, 1, 0], Phase::Completed),
        (Some(3), None, None, [1, 0, 1, 0], Phase::Failed),
        (None, None, Some(1), [1, 0, 1, 0], Phase::Completed),
        (None, None, Some(1), [1, 1, 0, 0], Phase::Failed),
        (Some(1), None, Some(1), [1, 1, 0, 1], Phase::Completed),
        (Some(1), Some(3), None, [1, 1, 0, 0], Phase::Failed),
        (None, Some(3), None, [1, 0, 0, 0], Phase::Completed),
    ];
    for case @ (min_available, min_success, own, codes, phase) in cases {
        let tasks = ["a", "b"].map(|name| Task { min_available: own, ..task(name, 2) });
        let mut world =
            World::running(Manifest { min_available, min_success, ..manifest(tasks, []) });
        for (name, code) in ["a-0", "a-1", "b-0", "b-1"].into_iter().zip(codes) {
            assert_eq!(world.phase(), Phase::Running, "{case:?}");
            world.exit(name, code);
        }
        assert_eq!(
            (world.phase(), world.job.reason().is_some()),
            (phase, phase == Phase::Failed),
            "{case:?}"
        );
    }
}

#[test]
fn enough_successes_stop_the_rest() {
    let mut world =
        World::running(Manifest { min_success: Some(1), ..manifest([task("a", 3)], []) });
    world.exit("a-1", 0);
    assert_eq!(world.phase(), Phase::Completing);
    world.settle();
    assert_eq!((world.phase(), world.held.len(), world.finished.len()), (Phase::Completed, 0, 1));
}

fn dependent(any: bool) -> World {
    let last = Task { depends_on: Some(DependsOn { tasks: vec![1, 2], any }), ..task("last", 1) };
    World::new(
        manifest([last, task("a", 1), Task { min_available: Some(1), ..task("b", 2) }], []),
        4,
    )
}

#[test]
fn a_task_starts_when_what_it_depends_on_is_ready_or_has_succeeded() {
    let mut world = dependent(false);
    assert_eq!(world.fresh(), "a-0 b-0 b-1");
    world.exit("a-0", 0);
    world.report(world.serial("b-1"), |status| status.phase = PodPhase::Running);
    assert_eq!((world.fresh(), world.job.holdup().unwrap().reason), (String::new(), "dependency"));
    world.start(world.serial("b-1"));
    assert_eq!(world.fresh(), "last-0");

    let mut world = dependent(true);
    world.start(world.serial("a-0"));
    assert_eq!(world.fresh(), "a-0 b-0 b-1 last-0");
}

#[test]
fn a_dependency_that_has_failed_fails_the_job() {
    let mut world = dependent(false);
    world.exit("b-0", 1);
    assert_eq!(world.phase(), Phase::Pending);
    world.exit("a-0", 1);
    world.settle();
    assert_eq!(world.phase(), Phase::Failed);
    assert!(world.job.reason().unwrap().contains("last could not start"));
}

#[test]
fn commands_are_safe_to_repeat_and_refused_once_it_is_too_late() {
    use Command::*;
    let mut world = World::running(manifest([task("a", 2)], []));
    world.exit("a-0", 0);
    let steps = [
        (Resume, true, Phase::Running),
        (Suspend, true, Phase::Aborted),
        (Suspend, true, Phase::Aborted),
        (Resume, true, Phase::Running),
        (Suspend, true, Phase::Aborted),
        (Cancel, true, Phase::Terminated),
        (Cancel, true, Phase::Terminated),
        (Resume, false, Phase::Terminated),
        (Suspend, false, Phase::Terminated),
    ];
    for (command, accepted, phase) in steps {
        let verdict = world.command(command.clone());
        world.settle();
        assert_eq!((verdict.is_ok(), world.phase()), (accepted, phase), "{command:?}");
        assert_eq!(world.job.summary().ended_at_ms.is_some(), phase.has_ended());
    }
    assert_eq!(world.fresh(), "a-0 a-1 a-1", "a pod that has succeeded does not run again");
}

#[test]
fn what_a_pod_reports_loses_the_jobs_secrets() {
    let mut only = task("a", 1);
    let command = ["t", "--api-key", "sk-12345678"].map(String::from).into();
    only.pod.containers.push(crate::model::manifest::Container { command, ..Default::default() });
    let mut world = World::running(manifest([only], [on(Event::PodFailed, Action::TerminateJob)]));
    world.report(world.serial("a-0"), |status| {
        let (stderr, stdout) = ("ValueError: bad key sk-12345678".into(), String::new());
        status.phase = PodPhase::Failed;
        status.failures =
            vec![Failure { end: End::Code(1), reason: None, oom: None, stderr, stdout }];
    });
    let shown = format!("{:?} {:?}", world.incidents, world.job.summary());
    assert!(shown.contains("bad key [redacted]") && !shown.contains("sk-1234"), "{shown}");
}

#[test]
fn a_pod_that_has_succeeded_does_not_run_again_when_its_job_is_resumed() {
    let mut world = World::running(manifest([task("a", 3)], []));
    world.exit("a-0", 0);
    world.fresh();
    world.command(Command::Suspend).unwrap();
    // This success is reported late. A pod that only obeys SIGTERM is reported as gone.
    world.exit("a-1", 0);
    world.settle();
    world.command(Command::Resume).unwrap();
    world.settle();
    assert_eq!(world.fresh(), "a-2");
    world.exit("a-2", 0);
    assert_eq!(world.phase(), Phase::Completed);
}

#[test]
fn what_is_stored_does_not_grow_with_the_pods_that_have_finished() {
    let manifest = Manifest { min_available: Some(1), ..manifest([task("w", 1000)], []) };
    let mut world = World::new(manifest, 2);
    let mut sizes = Vec::new();
    while let Some(&serial) = world.pods.keys().next() {
        world.start(serial);
        world.end(serial, &[0]);
        sizes.push(world.stored.len() + serde_json::to_string(&world.job.summary()).unwrap().len());
    }
    assert_eq!(
        (world.phase(), world.job.count_pods(PodPhase::Succeeded)),
        (Phase::Completed, 1000)
    );
    assert!(sizes[990] < sizes[10] + 100, "{} bytes have become {}", sizes[10], sizes[990]);
}
