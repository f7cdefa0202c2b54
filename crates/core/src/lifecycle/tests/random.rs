//! Random jobs under random faults. `World` itself checks that room and pods are never misused.

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::*;
use crate::manifest::DependsOn;

struct Dice(TestRng);

impl Dice {
    fn below(&mut self, limit: usize) -> usize {
        self.0.next_u32() as usize % limit
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    fn rules(&mut self) -> Vec<Rule> {
        use {Action::*, Event::*};
        let rule = |dice: &mut Dice| {
            let action = dice.pick(&[
                RestartJob,
                RestartJob,
                RestartTask,
                RestartPod,
                RestartPod,
                AbortJob,
                CompleteJob,
            ]);
            let rule = on(
                dice.pick(&[
                    PodFailed,
                    PodFailed,
                    PodEvicted,
                    PodPending,
                    TaskCompleted,
                    TaskFailed,
                    Unknown,
                    Any,
                ]),
                action,
            );
            dice.pick(&[rule.clone(), rule.clone(), after(3, rule), on_code(2, action)])
        };
        (0..self.below(3)).map(|_| rule(self)).collect()
    }

    fn manifest(&mut self) -> Manifest {
        let tasks: Vec<Task> = (0..1 + self.below(3))
            .map(|position| {
                let replicas = 1 + self.below(3) as u32;
                let needed =
                    (position > 0 && self.below(3) == 0).then(|| vec![self.below(position)]);
                Task {
                    min_available: self.pick(&[None, Some(1), Some(0)]),
                    depends_on: needed.map(|tasks| DependsOn { tasks, any: false }),
                    policies: self.rules(),
                    ..task(&format!("t{position}"), replicas)
                }
            })
            .collect();
        Manifest {
            min_available: self.pick(&[None, None, Some(1)]),
            min_success: self.pick(&[None, None, None, Some(1)]),
            runs_max: Some(1 + self.below(4) as u32),
            ..manifest(tasks, self.rules())
        }
    }

    fn disturb(&mut self, world: &mut World) {
        let serials: Vec<u32> = world.pods.keys().copied().collect();
        let serial = (!serials.is_empty()).then(|| self.pick(&serials));
        match (self.below(20), serial) {
            (0..6, Some(serial)) => world.start(serial),
            (6..9, Some(serial)) => world.end(serial, &[self.below(3) as i32]),
            (9, Some(serial)) => world.vanish(serial),
            (10, Some(serial)) => world.report(serial, |status| status.restarts += 2),
            (11, _) => world.preempt(world.held.iter().copied().collect()),
            (12, Some(serial)) => {
                let slot = world.pods[&serial].slot;
                world.feed(|job, cx| job.handle_evicted(cx, &[slot], &Eviction::NodeGone))
            }
            (13, _) => {
                let scale = Command::Scale {
                    task: 0,
                    replicas: Some(1 + self.below(3) as u32),
                    min_available: None,
                };
                let _ = world.command(self.pick(&[
                    Command::Suspend,
                    Command::Resume,
                    Command::Resume,
                    scale,
                ]));
            }
            (14, _) => world.reload(),
            (15, _) => {
                world.room = self.below(10);
                world.allocate();
            }
            (16, _) => world.settle(),
            _ => world.pass(Duration::from_millis(self.below(2000) as u64)),
        }
    }
}

#[test]
fn whatever_happens_budgets_are_exact_and_the_job_ends_once_faults_stop() {
    let mut endings = BTreeSet::new();
    for seed in 0..500u32 {
        let bytes: Vec<u8> = seed.to_le_bytes().into_iter().chain(1..=28).collect();
        let mut dice = Dice(TestRng::from_seed(RngAlgorithm::ChaCha, &bytes));
        let mut world = World::new(dice.manifest(), 9);
        let mut ended = None;
        for _ in 0..dice.below(80) {
            dice.disturb(&mut world);
            assert!(
                ended.is_none_or(|phase| phase == world.phase()),
                "seed {seed}: an end is final"
            );
            ended = world.job.is_final().then(|| world.phase());
            let stored: Lifecycle = serde_json::from_str(&world.stored).unwrap();
            assert_eq!(
                stored.summary(),
                world.job.summary(),
                "seed {seed}: a change was not saved"
            );
        }
        world.room = 9;
        world.allocate();
        for _ in 0..500 {
            world.settle();
            match world.pods.keys().next() {
                Some(&serial) => world.end(serial, &[0]),
                None if world.phase().has_ended() => break,
                None => world.pass(Duration::from_secs(1)),
            }
        }
        let summary = world.job.summary();
        assert!(summary.phase.has_ended(), "seed {seed}: {summary:?}");
        assert_eq!(
            (world.held.len(), world.asks.len(), world.job.poll_timeout()),
            (0, 0, None),
            "seed {seed}"
        );
        assert!(summary.phase == Phase::Completed || summary.reason.is_some(), "seed {seed}");
        let charged = world.incidents.values().filter(|incident| incident.charged).count() as u32;
        assert_eq!(
            (summary.retries_used, summary.incident_count),
            (charged, world.incidents.len() as u32),
            "seed {seed}"
        );
        assert!(
            world.job.planner.retries_used() < world.job.manifest().runs_max.unwrap(),
            "seed {seed}"
        );
        endings.insert(summary.phase.to_string());
    }
    assert_eq!(endings, ["Aborted", "Completed", "Failed"].map(String::from).into());
}
