//! How fast the scheduler alone places gangs: `cargo run --release --example placements [PODS...]`.
//!
//! Every job is submitted at the start, and then the scheduler runs once a simulated second. Jobs end 1 to 20
//! seconds after they start, which frees capacity for those that wait. The clock runs from the first
//! submission until the last job has been placed and removed.

use std::collections::BTreeMap;
use std::time::Instant;

use remuster_core::Time;
use remuster_core::model::manifest::{Scheduling, Topology};
use remuster_core::model::resources::{CPU, GPU, MEMORY, Resources};
use remuster_scheduler::config::{Acl, Config, Partition, Queue};
use remuster_scheduler::{Application, Decision, Node, ReplicaId, Scheduler, Shape, Update};

const NODES: usize = 5000;
const TEAMS: usize = 10;
const QUEUES_PER_TEAM: usize = 10;
const GANG_SIZES: [u32; 10] = [1, 1, 1, 2, 2, 4, 8, 8, 16, 64];
/// The shapes of pods, each as cores, GiB of memory and GPUs.
const PODS: [(u64, u64, u64); 5] = [(1, 2, 0), (2, 8, 0), (4, 16, 0), (4, 32, 1), (8, 64, 2)];

fn resources((cores, gib, gpus): (u64, u64, u64)) -> Resources {
    [(CPU, cores * 1000), (MEMORY, gib << 30), (GPU, gpus)].into()
}

fn config() -> Config {
    let leaf = |at| Queue {
        guaranteed: [(CPU, 1_000_000)].into(),
        max: [(CPU, 20_000_000)].into(),
        ..Queue::named(&format!("q{at}"))
    };
    let team = |at| Queue {
        queues: (0..QUEUES_PER_TEAM).map(leaf).collect(),
        submit_acl: Acl::everyone(),
        ..Queue::named(&format!("team{at}"))
    };
    let queues = (0..TEAMS).map(team).collect();
    Config::new(vec![Partition { queues, ..Partition::default() }]).expect("the queues are sound")
}

fn node(at: usize) -> Update {
    Update::Node(Node {
        name: format!("node{at}"),
        capacity: resources((64, 512, 0)),
        devices: (0..8).map(|gpu| format!("GPU-{gpu}")).collect(),
        labels: [("rack".into(), format!("rack{}", at / 40))].into(),
        ..Node::default()
    })
}

/// A third of the larger gangs have a leader of another shape, and a tenth prefer one rack.
fn job(random: &mut fastrand::Rng, at: usize, size: u32) -> (Application, Vec<ReplicaId>) {
    let shape = |pod, essential| Shape {
        resources: resources(pod),
        essential,
        spares_from: essential,
        unit: 1,
        ..Shape::default()
    };
    let leaders = u32::from(size > 2 && random.u8(..3) == 0);
    let shapes = vec![shape(PODS[0], leaders), shape(PODS[random.usize(..5)], size - leaders)];
    let replica_ids = (0..).zip(&shapes);
    let replica_ids = replica_ids
        .flat_map(|(task, s)| (0..s.essential).map(move |index| ReplicaId { task, index }));
    let replica_ids = replica_ids.collect();
    let queue = format!("team{}.q{}", random.usize(..TEAMS), random.usize(..QUEUES_PER_TEAM));
    let rack = Topology { label: "rack".into(), hard: false };
    let topology = (size > 2 && random.u8(..10) == 0).then_some(rack);
    let application = Application {
        id: format!("job{at}").into(),
        name: format!("job{at}"),
        user: format!("user{}", at % 500),
        groups: Vec::new(),
        tags: BTreeMap::new(),
        submitted_at: Time(0),
        scheduling: Scheduling { queue: Some(queue), topology, ..Scheduling::default() },
        shapes,
        accepted_into: None,
        placed: Vec::new(),
        started_at: None,
    };
    (application, replica_ids)
}

fn run(pods: usize) -> f64 {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut jobs, mut left) = (Vec::new(), pods);
    while left > 0 {
        let size = left.min(GANG_SIZES[random.usize(..GANG_SIZES.len())] as usize);
        jobs.push(job(&mut random, jobs.len(), size as u32));
        left -= size;
    }
    let mut scheduler = Scheduler::new(config());
    scheduler.handle_updates(Time(0), (0..NODES).map(node));

    let (started, gangs) = (Instant::now(), jobs.len());
    for (application, replica_ids) in jobs {
        let ask = Update::Ask(application.id.clone(), replica_ids);
        scheduler.admit(Time(0), application).expect("everyone may submit");
        scheduler.handle_updates(Time(0), [ask]);
    }
    let mut ends: BTreeMap<u64, Vec<Update>> = BTreeMap::from([(0, Vec::new())]);
    let (mut placed, mut rounds) = (0, 0);
    while let Some((second, ended)) = ends.pop_first() {
        scheduler.handle_updates(Time(second * 1000), ended);
        scheduler.schedule(Time(second * 1000));
        rounds += 1;
        while let Some(decision) = scheduler.poll_decision() {
            // A preempted job would end by itself within seconds, so releases are ignored.
            if let Decision::Allocate(id, replica_ids) = decision {
                placed += replica_ids.len();
                ends.entry(second + random.u64(1..=20)).or_default().push(Update::Remove(id));
            }
        }
    }
    let seconds = started.elapsed().as_secs_f64();
    assert_eq!(placed, pods, "every pod is placed once");
    let rate = pods as f64 / seconds;
    println!("{pods} pods, {gangs} gangs, {rounds} rounds: {seconds:.3} s, {rate:.0} placements/s");
    seconds
}

fn main() {
    let given = std::env::args().skip(1).map(|pods| pods.parse().expect("a number of pods"));
    let given: Vec<usize> = given.collect();
    let sizes = if given.is_empty() { vec![50_000, 500_000] } else { given };
    if let [first, .., last] = sizes.into_iter().map(run).collect::<Vec<_>>()[..] {
        println!("the last took {:.1} times as long as the first", last / first);
    }
}
