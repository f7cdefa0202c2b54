use super::*;
use crate::model::pod::{Cause, Departure};

impl World {
    fn depart(&mut self, name: &str, cause: Cause) {
        self.report(self.serial(name), |status| {
            status.phase = PodPhase::Gone;
            status.departure = Some(Departure { cause, evidence: "why".into() });
        });
    }
}

#[test]
fn the_cause_of_a_departure_decides_who_goes_and_who_pays() {
    let cases = [
        (Cause::Evicted, "a-0 a-1 a-2", 0),
        (Cause::Lost, "a-0 a-1 a-2", 0),
        (Cause::Refused, "a-0 a-1 a-2", 0),
        (Cause::Stuck, "a-1", 1),
    ];
    for (cause, again, charged) in cases {
        let policies = [on(Event::PodEvicted, Action::RestartJob)];
        let mut world = World::new(manifest([task("a", 3)], policies), 3);
        world.fresh();
        world.depart("a-1", cause);
        world.settle();
        let outcome = (world.fresh(), world.job.summary().retries_used, world.incidents.len());
        assert_eq!(outcome, (again.into(), charged, 1), "{cause:?}");
        assert_eq!(world.phase(), Phase::Running);
    }
}

#[test]
fn a_refused_replacement_leaves_the_pods_that_run_alone() {
    let mut world = World::running(manifest([task("a", 3)], []));
    world.fresh();
    world.depart("a-1", Cause::Evicted);
    world.depart("a-1", Cause::Refused);
    world.settle();
    assert_eq!(world.fresh(), "a-1 a-1");
}

#[test]
fn evictions_never_end_a_job_and_refusals_do_at_last() {
    for (cause, phase) in [(Cause::Evicted, Phase::Running), (Cause::Refused, Phase::Failed)] {
        let mut world = World::running(manifest([task("a", 1)], []));
        for _ in 0..30 {
            if !world.pods.is_empty() {
                world.depart("a-0", cause);
                world.settle();
            }
        }
        assert_eq!(world.phase(), phase);
    }
}

#[test]
fn a_pod_that_runs_on_another_node_moves_its_capacity() {
    let mut world = World::new(manifest([task("a", 1)], []), 1);
    world.report(PodSerial(1), |status| status.node = Some("n7".into()));
    world.reload();
    assert_eq!(world.job.placements()[0].1.node, "n7");
}

#[test]
fn a_peer_that_a_drain_takes_down_is_not_charged_in_either_order() {
    for gone_first in [false, true] {
        let policies = [on(Event::PodFailed, Action::RestartJob)];
        let mut world = World::running(manifest([task("a", 2)], policies));
        if gone_first {
            world.depart("a-0", Cause::Evicted);
        } else {
            let departure = Departure { cause: Cause::Evicted, evidence: "why".into() };
            world.report(world.serial("a-0"), |status| status.departure = Some(departure));
        }
        let mut retries_after_failure = || {
            world.report(world.serial("a-1"), |status| status.phase = PodPhase::Failed);
            world.settle();
            world.job.summary().retries_used
        };
        assert_eq!([retries_after_failure(), retries_after_failure()], [0, 1], "{gone_first}");
    }
}

#[test]
fn pods_that_are_lost_together_are_one_fault() {
    for (recovery, cause, used) in [(false, Cause::Lost, 0), (true, Cause::Stuck, 1)] {
        let recovery = recovery.then(Default::default);
        let mut world = World::new(Manifest { recovery, ..manifest([task("a", 30)], []) }, 30);
        (0..30).for_each(|index| world.depart(&format!("a-{index}"), cause));
        let job = world.job.summary();
        assert_eq!((job.retries_used, job.retries_left), (used, 2), "{cause:?}");
        assert!(!job.phase.has_ended() && job.reason.is_none(), "{job:?}");
    }
}
