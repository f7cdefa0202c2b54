use super::*;
use crate::pod::{Cause, Departure};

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
fn a_pod_that_runs_on_another_node_moves_its_room() {
    let mut world = World::new(manifest([task("a", 1)], []), 1);
    world.report(1, |status| status.node = Some("n7".into()));
    world.reload();
    assert_eq!(world.job.placements()[0].1.node, "n7");
}
