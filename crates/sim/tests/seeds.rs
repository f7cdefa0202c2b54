use remuster_core::record::Strategy;
use remuster_sim::{Tally, simulate};

#[test]
fn the_rules_hold_under_random_faults() {
    let results: Vec<_> = (0..1500).map(simulate).collect();
    let broken: Vec<_> = results.iter().filter_map(|result| result.as_ref().err()).collect();
    assert!(broken.is_empty(), "{broken:#?}");
    let runs: Vec<Tally> = results.into_iter().flatten().collect();
    let count = |test: fn(&&Tally) -> bool| runs.iter().filter(test).count();
    // A simulation in which nothing happens, or nothing survives, would prove nothing.
    assert!(count(|run| run.completed && run.incidents > 1 && run.controller_crashes > 0) > 100);
    assert!(count(|run| !run.completed) > 100);
    assert!(count(|run| run.completed && run.falls > 0) > 5);
    assert!(count(|run| run.stopped_starting_over) > 5);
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

#[test]
fn a_leaving_node_that_was_given_up_does_not_run_on_when_it_returns() {
    simulate(557).unwrap();
}
