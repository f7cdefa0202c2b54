use super::*;
use crate::constraints::{AntiAffinity, NODE_NAME, Requirement, Taint, Toleration};

fn anti_affinity(tags: &[&str], avoids: &[&str]) -> AntiAffinity {
    let set = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect();
    AntiAffinity { tags: set(tags), avoids: set(avoids) }
}

fn keeping(name: &str, pods: u32, anti_affinity: AntiAffinity) -> Application {
    with(job(name, pods, 0), |job| job.shapes[0].constraints.anti_affinity = anti_affinity)
}

#[test]
fn anti_affinity_keeps_pods_apart_both_ways() {
    let (marked, avoiding) = (|| anti_affinity(&["x"], &[]), || anti_affinity(&[], &["x"]));
    let cases = [
        ("tags share", marked(), marked(), "+a1 +a2"),
        ("those that shun share", avoiding(), avoiding(), "+a1 +a2"),
        ("the mark came first", marked(), avoiding(), "+a1"),
        ("the mark came second", avoiding(), marked(), "+a1"),
        ("another mark", avoiding(), anti_affinity(&["y"], &[]), "+a1 +a2"),
    ];
    for (name, first, second, placed) in cases {
        let mut rig = Rig::new(config(Vec::new()), &[1]);
        assert_eq!(
            rig.submit([keeping("a1", 2, first), keeping("a2", 2, second)]),
            placed,
            "{name}"
        );
        assert_eq!(rig.end("a1") == "+a2", placed == "+a1", "{name}");
    }
}

#[test]
fn a_gang_with_a_host_port_takes_a_node_for_each_pod() {
    let mut rig = Rig::new(config(Vec::new()), &[1, 1, 1]);
    let port = || anti_affinity(&["80"], &["80"]);
    assert_eq!(rig.submit([keeping("a1", 4, port()), keeping("a2", 3, port())]), "+a2");
    assert_eq!(rig.nodes_of("a2"), "n0 n1 n2");
    assert!(rig.why("a1").never && rig.why("a1").cause.contains("only 3, given host ports"));
}

#[test]
fn a_running_pod_can_come_to_be_avoided() {
    let mut rig = Rig::new(config(Vec::new()), &[1]);
    rig.submit([job("a1", 1, 0)]);
    rig.send([Update::Shapes("a1".into(), keeping("a1", 1, anti_affinity(&["x"], &[])).shapes)]);
    assert_eq!(rig.submit([keeping("a2", 1, anti_affinity(&[], &["x"]))]), "");
    assert_eq!(rig.end("a1"), "+a2");
}

#[test]
fn taints_and_affinity_choose_the_node_or_say_why_none_will_do() {
    let mut rig = Rig::new(config(Vec::new()), &[1]);
    let taints = vec![Taint { key: "gpu".into(), effect: "NoSchedule".into(), ..<_>::default() }];
    rig.send([Update::Node(Node { taints, ..node("n1", 1, "r") })]);
    let on = |name, node: &str, tolerant: bool| {
        with(job(name, 1, 0), |job| {
            let (key, operator, values) = (NODE_NAME.into(), "In".into(), vec![node.into()]);
            let constraints = &mut job.shapes[0].constraints;
            constraints.affinities = vec![vec![vec![Requirement { key, operator, values }]]];
            let all = Toleration { operator: "Exists".into(), ..<_>::default() };
            constraints.tolerations.extend(tolerant.then_some(all));
        })
    };
    assert_eq!(
        rig.submit([on("a1", "n1", false), on("a2", "n9", true), on("a3", "n1", true)]),
        "+a3"
    );
    assert_eq!(rig.nodes_of("a3"), "n1");
    assert_eq!(
        [rig.why("a1").reason, rig.why("a2").reason],
        [Reason::Taints, Reason::NodeAffinity]
    );
}

#[test]
fn what_others_run_takes_capacity_but_is_expected_to_end() {
    let mut rig = Rig::new(config(Vec::new()), &[]);
    let bare = Node { capacity: [(CPU, 16_000), (GPU, 4)].into(), ..node("n0", 0, "r") };
    rig.send([Update::Node(Node { foreign: gpus(3), ..bare.clone() })]);
    assert_eq!(rig.submit([job("a1", 2, 1)]), "");
    assert!(!rig.why("a1").never);
    assert_eq!(rig.send([Update::Node(Node { foreign: gpus(2), ..bare.clone() })]), "+a1");
    assert!(!rig.scheduler.is_overcommitted("n0", &gpus(1)));
    rig.send([Update::Node(Node { foreign: gpus(3), ..bare })]);
    assert!(rig.scheduler.is_overcommitted("n0", &gpus(1)));
}

#[test]
fn a_gang_reserves_the_node_that_can_drain() {
    let mut rig = Rig::new(config(Vec::new()), &[]);
    let bare = |name| Node { capacity: [(CPU, 16_000), (GPU, 4)].into(), ..node(name, 0, "r") };
    rig.send([Update::Node(bare("n1"))]);
    assert_eq!(rig.submit([job("a1", 1, 2), job("a2", 1, 2)]), "+a1 +a2");
    rig.send([Update::Node(Node { foreign: gpus(1), ..bare("n0") })]);
    assert_eq!(rig.submit([job("a3", 1, 4), job("a4", 1, 2)]), "+a4");
    assert_eq!(rig.nodes_of("a4"), "n0");
    rig.end("a1");
    assert_eq!(rig.end("a2"), "+a3");
}

#[test]
fn a_replica_id_that_runs_elsewhere_frees_its_node_and_fills_the_other() {
    let mut rig = Rig::new(config(Vec::new()), &[1, 1]);
    rig.submit([job("a1", 1, 1)]);
    let elsewhere = Placement { node: "n1".into(), devices: Vec::new() };
    rig.send([Update::Placed("a1".into(), ReplicaId { task: 0, index: 0 }, elsewhere)]);
    assert_eq!(rig.submit([job("a2", 1, 1), job("a3", 1, 1)]), "+a2");
    assert_eq!(rig.nodes_of("a2"), "n0");
}
