use remuster_core::model::manifest::Topology;

use super::*;
use crate::config::NodePolicy;

fn rack(hard: bool) -> Option<Topology> {
    Some(Topology { label: "rack".into(), hard })
}

fn lasting(job: Application, estimate: u64) -> Application {
    with(job, |job| job.scheduling.running_estimate = Some(seconds(estimate)))
}

#[test]
fn gangs_find_their_nodes() {
    let shaped = |shapes| Application { shapes, ..job("a", 0, 0) };
    let racked = |pods, hard| with(job("a", pods, 1), |job| job.scheduling.topology = rack(hard));
    let selective = with(shape(1, 1), |s| s.node_selector = [("rack".into(), "r1".into())].into());
    let cases: [(&[u64], _, _); 8] = [
        (&[4, 4], job("a", 2, 1), "n0 n1"),
        (&[4, 4, 4], shaped(vec![selective]), "n2"),
        (&[1, 1, 2, 1], racked(3, true), "n2 n3 n2"),
        (&[1, 1, 1], racked(3, true), ""),
        (&[1, 1, 1], racked(3, false), "n0 n1 n2"),
        (
            &[1, 1, 1, 1],
            shaped(vec![Shape { unit: 2, topology: rack(true), ..shape(4, 1) }]),
            "n0 n1 n2 n3",
        ),
        (&[6, 4], shaped(vec![shape(2, 3), shape(2, 2)]), "n0 n0 n1 n1"),
        (&[7, 7, 6], shaped(vec![shape(4, 3), shape(4, 2)]), "n2 n2 n0 n1 n0 n0 n1 n1"),
    ];
    for (nodes, job, expected) in cases {
        let mut rig = Rig::new(Config::default(), nodes);
        rig.submit([job]);
        assert_eq!(rig.nodes_of("a"), expected, "{nodes:?}");
    }
}

#[test]
fn packing_fills_a_node_but_spares_keep_away() {
    let packing = |c: &mut Config| c.partitions[0].node_sort.policy = NodePolicy::BinPacking;
    let mut rig = Rig::new(with(Config::default(), packing), &[4, 4]);
    rig.admit(with(job("a", 2, 1), |job| job.shapes[0].spares_from = 2));
    assert_eq!(rig.send([Update::Ask("a".into(), replica_ids([3]))]), "+a");
    assert_eq!(rig.nodes_of("a"), "n0 n0 n1");
}

#[test]
fn replica_ids_that_spread_share_a_node_only_when_each_has_one() {
    let packing = |c: &mut Config| c.partitions[0].node_sort.policy = NodePolicy::BinPacking;
    let mut rig = Rig::new(with(Config::default(), packing), &[4, 4, 4]);
    rig.admit(with(job("a", 2, 1), |job| {
        (job.shapes[0].spread, job.shapes[0].spares_from) = (true, 4)
    }));
    rig.send([Update::Ask("a".into(), replica_ids([4]))]);
    assert_eq!(rig.nodes_of("a"), "n0 n1 n2 n0");
}

#[test]
fn doubted_nodes_come_last_and_draining_ones_never() {
    let mut rig = Rig::new(Config::default(), &[]);
    let nodes = [("x", Standing::Draining), ("y", Standing::Doubted), ("z", Standing::Healthy)];
    rig.send(nodes.map(|(name, standing)| Update::Node(Node { standing, ..node(name, 2, "r") })));
    rig.submit([job("a", 3, 1), job("b", 5, 1)]);
    assert_eq!(rig.nodes_of("a"), "z z y");
    assert_eq!((rig.why("b").reason, rig.why("b").never), (Reason::NodesDraining, false));
}

#[test]
fn a_gang_that_can_never_fit_says_why_and_blocks_nobody() {
    let elsewhere = [("rack".into(), "r9".into())].into();
    let cases = [
        (job("a1", 1, 8), "a pod needs 8 GPUs, but the largest node has 4 GPUs"),
        (
            job("a1", 4, 3),
            "it needs 4 pods with 3 GPUs and 1 CPU, but even the empty cluster has capacity for only 3",
        ),
        (job("b1", 3, 1), "it needs 3 GPUs, but the max of queue `root.b` is 2 GPUs"),
        (
            with(job("a1", 1, 1), |job| job.shapes[0].node_selector = elsewhere),
            "no node has the labels rack=r9",
        ),
        (
            with(job("a1", 3, 4), |job| job.scheduling.topology = rack(true)),
            "even the empty cluster has capacity for its 3 pods only if they need not be on nodes \
             that share a value of `rack`",
        ),
    ];
    for (mut hopeless, cause) in cases {
        let mut rig = Rig::new(config(vec![Queue { max: gpus(2), ..Queue::named("b") }]), &[4; 3]);
        let name = hopeless.name.clone();
        hopeless.scheduling.hard = true;
        assert_eq!(rig.submit([hopeless]), "");
        assert_eq!((rig.why(&name).never, &*rig.why(&name).cause), (true, cause));
        assert_eq!(rig.submit([job("b2", 2, 1), job("a2", 10, 1)]).matches('+').count(), 2);
        assert_eq!((rig.sleep(899), rig.sleep(1)), (String::new(), format!("!{name}")));
    }
}

#[test]
fn small_jobs_backfill_only_where_they_delay_nothing() {
    let capped = Queue { max: gpus(4), ..Queue::named("a") };
    for (queue, node) in [(Queue::named("a"), 4), (capped, 16)] {
        let mut rig = Rig::new(config(vec![queue]), &[node]);
        assert_eq!(rig.submit([lasting(job("a1", 2, 1), 100), job("a2", 4, 1)]), "+a1");
        assert_eq!(rig.submit([job("a3", 1, 1), lasting(job("a4", 1, 1), 101)]), "");
        assert_eq!(rig.why("a3").reason, Reason::Reserved);
        assert_eq!(rig.submit([job("a5", 1, 0), lasting(job("a6", 1, 1), 100)]), "+a5 +a6");
        assert_eq!((rig.end("a6"), rig.end("a1")), (String::new(), "+a2".into()));
    }
}

#[test]
fn a_reservation_ends_at_its_timeout() {
    for (hard, at_timeout) in [(true, "!a2 +a3"), (false, "+a3")] {
        let mut rig = Rig::new(Config::default(), &[4]);
        let gang = with(job("a2", 4, 1), |job| job.scheduling.hard = hard);
        rig.submit([job("a1", 1, 1), gang, job("a3", 1, 1)]);
        assert_eq!([rig.sleep(899), rig.sleep(1), rig.sleep(300)], ["", at_timeout, ""]);
        // After the pause that follows its timeout, the soft gang reserves again.
        assert_eq!(rig.submit([job("a4", 1, 1)]), if hard { "+a4" } else { "" });
    }
}

#[test]
fn a_long_line_is_tried_once() {
    let mut rig = Rig::new(Config::default(), &[1; 50]);
    rig.submit((0..3000).map(|at| job(&format!("a{at}"), 1, 1)));
    assert_eq!(rig.scheduler.lines.lines.keys().len(), 1);
    assert_eq!(rig.end("a7"), "+a50");
}

#[test]
fn a_gang_that_lacks_only_a_quarantined_gpu_may_yet_fit() {
    let mut rig = Rig::new(Config::default(), &[]);
    rig.send([Update::Node(Node { withheld_gpus: 1, ..node("x", 3, "r") })]);
    rig.submit([job("whole", 1, 4), job("two", 2, 2), job("huge", 1, 5)]);
    for name in ["whole", "two"] {
        let why = rig.why(name);
        assert_eq!(
            (why.never, &*why.cause),
            (false, "it does not fit while a GPU of x is quarantined")
        );
    }
    assert!(rig.why("huge").never);
}
