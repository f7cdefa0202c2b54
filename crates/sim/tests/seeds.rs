use remuster_core::record::Strategy;
use remuster_sim::{Tally, simulate};

#[test]
fn the_rules_hold_under_random_faults() {
    let runs: Vec<Tally> = (0..1500).map(|seed| simulate(seed).unwrap()).collect();
    let count = |test: fn(&&Tally) -> bool| runs.iter().filter(test).count();
    // A simulation in which nothing happens, or nothing survives, would prove nothing.
    assert!(count(|run| run.completed && run.incidents > 1 && run.controller_crashes > 0) > 100);
    assert!(count(|run| !run.completed) > 100);
    assert!(count(|run| run.completed && run.falls > 0) > 5);
    for strategy in Strategy::ALL {
        let uses = runs.iter().filter(|run| run.completed && run.strategies.contains(&strategy));
        assert!(uses.count() > 5, "{strategy}");
    }
}

#[test]
fn a_seed_always_gives_the_same_run() {
    assert!((0..20).all(|seed| simulate(seed) == simulate(seed)));
}

#[test]
fn a_gang_that_was_replaced_while_it_formed_commits_nothing_on_its_return() {
    assert!(simulate(32780).unwrap().completed);
}
