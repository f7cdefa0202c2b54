use std::collections::BTreeSet;

use remuster_core::model::record::{Kind, Origin, Phase, Strategy};
use remuster_sim::{Input, JobKind, JobTally, Tally, simulate, simulate_slurm, simulate_takeovers};

#[test]
fn the_rules_hold_under_random_faults() {
    let results: Vec<_> = (0..2000).map(simulate).collect();
    let broken: Vec<_> = results.iter().filter_map(|result| result.as_ref().err()).collect();
    assert!(broken.is_empty(), "{broken:#?}");
    let runs: Vec<Tally> = results.into_iter().flatten().collect();

    // A simulation in which nothing happens, or nothing survives, would prove nothing.
    let inputs: BTreeSet<&Input> = runs.iter().flat_map(|run| &run.inputs).collect();
    assert_eq!(inputs.len(), Input::COUNT, "{inputs:?}");
    let crashed = || runs.iter().filter(|run| run.controller_crashes > 0).flat_map(|run| &run.jobs);
    let survived = |job: &&JobTally| job.phase != Some(Phase::Failed) && job.incidents.len() > 1;
    let jobs = || runs.iter().flat_map(|run| &run.jobs);
    let completed = || jobs().filter(|job| job.phase == Some(Phase::Completed));
    let mut counts = vec![
        ("failures".into(), jobs().filter(|job| job.phase == Some(Phase::Failed)).count(), 100),
        (
            "checkpoints".into(),
            jobs().filter(|job| job.incidents.contains(&Kind::Checkpoint)).count(),
            5,
        ),
        ("fallbacks".into(), completed().filter(|job| job.fallbacks > 0).count(), 5),
    ];
    for kind in JobKind::ALL {
        let survivors = crashed().filter(survived).filter(|job| job.kind == kind);
        counts.push((format!("{kind:?}"), survivors.count(), 3));
    }
    for strategy in Strategy::ALL {
        let uses = completed().filter(|job| job.strategies.contains(&strategy));
        counts.push((strategy.to_string(), uses.count(), 5));
    }
    for origin in Origin::ALL {
        counts.push((
            origin.to_string(),
            jobs().filter(|job| job.origins.contains(&origin)).count(),
            5,
        ));
    }
    println!("{counts:?}");
    assert!(counts.iter().all(|(_, count, floor)| count > floor));
}

#[test]
fn a_seed_always_gives_the_same_run() {
    assert!((0..20).all(|seed| simulate(seed) == simulate(seed)));
}

#[test]
fn a_job_on_slurm_runs_in_one_allocation_at_a_time_and_ends() {
    let results: Vec<_> = (0..1000).map(simulate_slurm).collect();
    let broken: Vec<_> = results.iter().filter_map(|result| result.as_ref().err()).collect();
    assert!(broken.is_empty(), "{broken:#?}");
    let troubled = results
        .iter()
        .flatten()
        .filter(|run| run.allocations > 1 && run.dispatcher_crashes > 0 && run.lost_answers > 0);
    for phase in [Phase::Completed, Phase::Failed, Phase::Aborted, Phase::Terminated] {
        assert!(troubled.clone().any(|run| run.phase == Some(phase)), "{phase}");
    }
}

#[test]
fn one_controller_acts_at_a_time_through_power_cuts_and_partitions() {
    let results: Vec<_> = (0..300).map(simulate_takeovers).collect();
    let broken: Vec<_> = results.iter().filter_map(|result| result.as_ref().err()).collect();
    assert!(broken.is_empty(), "{broken:#?}");
    let runs = || results.iter().flatten();
    let counts = [
        runs().map(|run| run.takeovers).sum::<u32>(),
        runs().map(|run| run.depositions).sum(),
        runs().map(|run| run.yields).sum(),
    ];
    assert!(counts.iter().all(|&count| count > 20), "{counts:?}");
}

#[test]
fn seeds_that_have_shown_rare_faults_pass() {
    for seed in [
        5471, 5701, 5719, 7398, 7791, 10355, 11293, 16809, 23850, 28881, 36431, 42304, 53466,
        55152, 62094, 64843, 75204, 80943, 82468, 94863,
    ] {
        simulate(seed).unwrap();
    }
    for seed in [29_053, 30_427, 34_662] {
        simulate_slurm(seed).unwrap();
    }
    simulate_takeovers(13_278).unwrap();
}
