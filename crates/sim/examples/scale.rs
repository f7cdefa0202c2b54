//! How long does the core take over a fault, and does that grow with the cluster?
//!
//! A fault is timed from the status that shows it to the last order to launch again.

use std::time::{Duration, Instant};

use remuster_core::health::Ledger;
use remuster_core::model::node::{End, Exit, NodeStage, NodeStatus, Order, Profile, RankStatus};
use remuster_core::model::spec::{JobSpec, Nodes, Policy};
use remuster_core::{Context, Effect, LaunchedJob, Signal, Time};

const RANKS_PER_NODE: u32 = 8;
const FAULTS: usize = 20_000;

struct Running {
    job: LaunchedJob,
    nodes: Vec<NodeStatus>,
}

impl Running {
    fn start(number: u32, size: u32, cx: &mut Context<'_>) -> Running {
        let policy = Policy { restarts_max: Some(u32::MAX), ..Policy::default() };
        let name = number.to_string();
        let spec = JobSpec {
            uid: name.as_str().into(),
            name,
            command: Vec::new(),
            run_id: String::new(),
            key: String::new(),
            nodes: Nodes::new(size, size, None),
            ranks_per_node: RANKS_PER_NODE,
            policy,
        };
        let profile = |node| Profile {
            name: format!("node-{number}-{node}"),
            ranks: RANKS_PER_NODE,
            ..Profile::default()
        };
        let nodes = (0..size)
            .map(|node| NodeStatus { profile: profile(node), ..NodeStatus::default() })
            .collect();
        let mut running = Running { job: LaunchedJob::new(spec, cx.now), nodes };
        running.nodes.iter().for_each(|status| {
            running.job.handle_gang(cx, |gang, cx| gang.handle_connected(cx, status.clone()))
        });
        running.obey(cx);
        running
    }

    /// Plays agents that do at once what they are told. Returns how many launched.
    fn obey(&mut self, cx: &mut Context<'_>) -> usize {
        let mut launched = 0;
        while let Some(effect) = self.job.poll_effect() {
            let Effect::Order { node, order, .. } = effect else { continue };
            let Some(status) = self.nodes.iter_mut().find(|status| status.profile.id() == node)
            else {
                continue;
            };
            match order {
                Order::Launch(launch) => {
                    let mut rank = RankStatus::default();
                    rank.progress.beat_ago = Some(Duration::ZERO);
                    status.ranks = (0..RANKS_PER_NODE)
                        .map(|local| RankStatus { rank: launch.first_rank + local, ..rank.clone() })
                        .collect();
                    (status.generation, status.stage, launched) =
                        (launch.generation, NodeStage::Running, launched + 1);
                }
                Order::Stop { .. } => status.stage = NodeStage::Idle,
                _ => continue,
            }
            status.sequence += 1;
            self.job.handle_gang(cx, |gang, cx| gang.handle_status(cx, status.clone()));
        }
        launched
    }
}

fn main() {
    for jobs in [10, 1000, 10_000] {
        let mut ledger = Ledger::default();
        let mut cx = Context { now: Time(1), ledger: &mut ledger };
        // Seven jobs in ten have one node and three have three, so 10,000 fill 16,000 nodes.
        let mut running: Vec<Running> = (0..jobs)
            .map(|number| Running::start(number, if number % 10 < 7 { 1 } else { 3 }, &mut cx))
            .collect();
        let mut rng = fastrand::Rng::with_seed(1);
        let mut fault = |_| {
            let victim = &mut running[rng.usize(..jobs as usize)];
            let node = rng.usize(..victim.nodes.len());
            victim.nodes[node].ranks[0].exit = Some(Exit {
                end: End::Signal(Signal::KILL),
                ago: Duration::ZERO,
                asked: false,
                oom: None,
            });
            let began = Instant::now();
            victim.job.handle_gang(&mut cx, |gang, cx| {
                gang.handle_status(cx, victim.nodes[node].clone())
            });
            assert_eq!(victim.obey(&mut cx), victim.nodes.len());
            began.elapsed()
        };
        let mut times: Vec<Duration> = (0..FAULTS).map(&mut fault).collect();
        times.sort_unstable();
        let nodes: usize = running.iter().map(|job| job.nodes.len()).sum();
        println!(
            "{jobs:6} jobs on {nodes:6} nodes: median {:.1?}, p99 {:.1?}",
            times[FAULTS / 2],
            times[FAULTS * 99 / 100]
        );
    }
}
