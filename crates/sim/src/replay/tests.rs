use std::time::Duration;

use fastrand::Rng;
use remuster_core::model::record::Strategy::{self, Dump, ElasticTraining, Exit, Recover};
use remuster_core::model::trace::{Fault, Trace};

use super::*;

const fn s(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

const COSTS: Costs = Costs {
    start: s(100),
    detect: s(10),
    stop: s(2),
    save: s(20),
    restart: s(50),
    resume: s(8),
    checkpoint_interval: s(1000),
    checkpoint_cost: s(0),
};

/// Replays 10,000 s, and returns the seconds that were kept, redone, down, waiting and shrunk.
fn seconds(strategy: Strategy, spares: u32, faults: &[(u32, u64, u64)]) -> [u64; 5] {
    let fault = |&(node, at, end)| Fault { node, at: s(at), repaired_at: Some(s(end)) };
    let trace = Trace { nodes: 20, span: s(10_000), faults: faults.iter().map(fault).collect() };
    let Shares { goodput, redone, down, waiting, shrunk, .. } =
        Study::new(&trace, 10, 8, COSTS).run(strategy, spares).shares;
    [goodput, redone, down, waiting, shrunk].map(|share| (share * 1e4).round() as u64)
}

#[test]
fn each_fault_costs_what_can_be_worked_out_by_hand() {
    let one: &[_] = &[(3, 1400, 2400)];
    let three: &[_] = &[(1, 1400, 2400), (2, 1400, 2400), (3, 1400, 2400)];
    let cases = [
        ("no fault", Exit, 0, &[][..], [9900, 0, 100, 0, 0]),
        ("a spare fails", Exit, 1, &[(10, 1400, 2400)], [9900, 0, 100, 0, 0]),
        ("a node that it does not hold", Exit, 1, &[(11, 1400, 2400)], [9900, 0, 100, 0, 0]),
        ("back to the checkpoint", Exit, 1, one, [9538, 300, 162, 0, 0]),
        // The ranks park before the dump, and stop after it.
        ("saved first", Dump, 1, one, [9816, 0, 184, 0, 0]),
        ("onto a spare", Recover, 1, one, [9880, 0, 120, 0, 0]),
        ("three at once are one recovery", Recover, 3, three, [9880, 0, 120, 0, 0]),
        ("no spare", Exit, 0, one, [8550, 300, 150, 1000, 0]),
        ("no spare, so it saves", Recover, 0, one, [8850, 0, 150, 1000, 0]),
        // The job trains on nine nodes from 1420 s, and the tenth is ready at 2408 s.
        ("shrinks and grows", ElasticTraining, 0, one, [9771, 0, 130, 0, 99]),
        // All three come back at once, so the job starts again at its full size.
        ("too few to shrink to", ElasticTraining, 0, three, [8850, 0, 150, 1000, 0]),
        // The job trains on eight nodes from 2450 s, and the other two are ready at 3408 s.
        (
            "one comes back first",
            ElasticTraining,
            0,
            &[(1, 1400, 2400), (2, 1400, 3400), (3, 1400, 3400)],
            [8648, 0, 160, 1000, 192],
        ),
        ("the spare too", Recover, 1, &[(3, 1400, 9000), (10, 1415, 1415)], [9865, 0, 135, 0, 0]),
        (
            "faults that overlap",
            Dump,
            0,
            &[(3, 1400, 2000), (3, 1500, 2400)],
            [8850, 0, 150, 1000, 0],
        ),
    ];
    for (name, strategy, spares, faults, expected) in cases {
        assert_eq!(seconds(strategy, spares, faults), expected, "{name}");
    }
}

/// Daly's (2006) expected time for one interval, when faults may also strike checkpoints and restarts.
#[test]
fn going_back_to_checkpoints_follows_young_and_daly() {
    let cases =
        [(86_400, 3600, 60, 300), (7200, 900, 60, 120), (1800, 1800, 30, 300), (3600, 60, 30, 0)];
    for (mean, interval, cost, restart) in cases {
        let costs = Costs {
            start: s(restart),
            detect: s(0),
            stop: s(0),
            restart: s(restart),
            checkpoint_interval: s(interval),
            checkpoint_cost: s(cost),
            ..COSTS
        };
        let trace = draw(100, s(mean * 4000), (s(mean * 100), s(0)), mean);
        let simulated = Study::new(&trace, 100, 100, costs).run(Exit, 0).shares.goodput;
        let [mean, interval, cost, restart] = [mean, interval, cost, restart].map(|n| n as f64);
        let daly = interval / (mean * (restart / mean).exp() * ((interval + cost) / mean).exp_m1());
        assert!((simulated - daly).abs() < 0.01, "{simulated} against {daly}, for {mean}");
    }
}

#[test]
fn youngs_interval_beats_those_around_it() {
    let trace = draw(100, s(40_000_000), (s(1_000_000), s(0)), 1);
    let costs = Costs { checkpoint_cost: s(60), ..COSTS };
    let young = Study::new(&trace, 100, 100, costs).young_interval().unwrap();
    let [less, best, more] = [young / 2, young, young * 2].map(|checkpoint_interval| {
        let study = Study::new(&trace, 100, 100, Costs { checkpoint_interval, ..costs });
        study.run(Exit, 0).shares.goodput
    });
    assert!(best > less.max(more) + 0.01, "{less} {best} {more}");
}

#[test]
fn a_few_nodes_in_view_give_what_all_do() {
    let mut total = Tallies::default();
    for seed in 0..150 {
        let mut rng = Rng::with_seed(seed);
        let (job_nodes, spares, span) = (rng.u32(1..=12), rng.u32(0..=4), s(40_000));
        let means = (s(rng.u64(3000..30_000)), s(rng.u64(0..3000)));
        let mut trace = draw(job_nodes + spares, span, means, seed);
        let at = s(rng.u64(..40_000));
        let burst = (0..trace.nodes).filter(|_| rng.bool());
        trace.faults.extend(burst.map(|node| Fault { node, at, repaired_at: Some(at + means.1) }));
        let costs = Costs { checkpoint_cost: s(rng.u64(..60)), stop: s(rng.u64(..9)), ..COSTS };
        let study = Study::new(&trace, job_nodes, rng.u32(1..=job_nodes), costs);
        for strategy in STRATEGIES {
            let (plan, changes) = study.prepare(strategy, spares);
            let mut whole = Replay::new(&plan, &changes, span);
            assert!(whole.episode(None).is_ok());
            let (whole, folded) = (whole.finish(), replay(&plan, &changes, span));
            let (all, few) = (whole.shares(), folded.shares());
            let context = format!("seed {seed}, {strategy}: {all:?} {few:?}");
            assert!((all.goodput - few.goodput).abs() < 0.001, "{context}");
            total.resumes += folded.tallies.resumes;
            total.dumps += folded.tallies.dumps;
        }
    }
    assert!(total.resumes > 1000 && total.dumps > 1000, "{total:?}");
}
