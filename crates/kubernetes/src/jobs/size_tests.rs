//! The record of a large job, with names, addresses and timings as irregular as a real cluster's.

use std::time::Duration;

use remuster_core::health::Ledger;
use remuster_core::model::node::{End, Exit, NodeStage, NodeStatus, Order, Profile, RankStatus};
use remuster_core::model::placement::Placement;
use remuster_core::model::pod::{PodPhase, PodStatus};
use remuster_core::model::submission::Submission;
use remuster_core::{Context, Effect, Job, Time};
use remuster_formats::job::{self, Target};
use remuster_store::Changes;
use serde_json::{Value, json};

use super::record::{Live, Record, pack, remember};

const OBJECT_BYTES_MAX: usize = 1536 << 10;

fn parse(pods: u32, recovery: bool) -> Option<job::Parsed> {
    let task = json!({"replicas": pods, "processes": if recovery { 8 } else { 1 }, "image": "i", "command": ["t"]});
    let spec = json!({"tasks": [task], "recovery": recovery});
    let object = json!({"apiVersion": job::REMUSTER, "kind": "Job", "metadata": {"name": "pretrain"}, "spec": spec});
    job::parse_for(Target::Kubernetes, "", object.to_string().as_bytes()).ok()?.jobs.pop()
}

fn agent(rng: &mut fastrand::Rng, node: &str, serial: impl std::fmt::Display) -> NodeStatus {
    let profile = Profile {
        name: node.into(),
        launcher: format!("pod-{serial}"),
        run_id: "uid".into(),
        ranks: 8,
        address: format!("10.{}.{}.{}", rng.u8(..), rng.u8(..), rng.u8(..)),
        beacon_port: rng.u16(32_768..),
        snapshot_port: rng.u16(32_768..),
        devices: (0..8).map(|device| device.to_string()).collect(),
        ..Profile::default()
    };
    NodeStatus { profile, store_port: rng.u16(32_768..), ..NodeStatus::default() }
}

fn training(rng: &mut fastrand::Rng, rank: u32, pid: u32) -> RankStatus {
    let mut status = RankStatus { rank, pid: Some(pid), ..RankStatus::default() };
    let (progress, mut time) = (&mut status.progress, || Duration::from_millis(rng.u64(..1000)));
    (progress.steps, progress.gap_max, progress.work_ago, progress.own_time) =
        (1234, time(), time(), time());
    (progress.first_beat_ago, progress.beat_ago, progress.output_ago) =
        (Some(time()), Some(time()), Some(time()));
    status
}

/// Starts a job, fails one of its ranks if it has any, and returns the size of its record after the restart.
fn record_bytes(pods: u32, recovery: bool) -> usize {
    let manifest = parse(pods, recovery).unwrap().manifest;
    let mut job = Job::new(Submission {
        uid: "uid".into(),
        key: "secret".into(),
        manifest,
        ..Submission::default()
    });
    let (mut rng, mut ledger, mut history) =
        (fastrand::Rng::with_seed(1), Ledger::default(), Changes::default());
    let cx = &mut Context { now: Time(1_800_000_000_000), ledger: &mut ledger };
    let mut agents = std::collections::BTreeMap::new();
    let mut has_failed = false;
    job.handle_loaded(cx);
    loop {
        let report = |job: &mut Job, cx: &mut Context<'_>, status: &mut NodeStatus| {
            status.sequence += 1;
            cx.now = cx.now + Duration::from_millis(u64::from(status.store_port % 2));
            job.handle_gang(cx, |gang, cx| gang.handle_status(cx, status.clone()));
        };
        let Some(effect) = job.poll_effect() else {
            let Some(status) = agents.values_mut().next().filter(|_| !has_failed) else { break };
            let status: &mut NodeStatus = status;
            status.ranks[0].exit = Some(Exit {
                end: End::Signal(remuster_core::Signal::KILL),
                ago: Duration::ZERO,
                asked: false,
                oom: None,
            });
            report(&mut job, cx, status);
            has_failed = true;
            continue;
        };
        remember(&mut history, &effect);
        match effect {
            Effect::Ask(replica_ids) if !replica_ids.is_empty() => {
                let mut place = || {
                    let node = format!(
                        "ip-10-{}-{}-{}.us-west-2.compute.internal",
                        rng.u8(..),
                        rng.u8(..),
                        rng.u8(..)
                    );
                    Placement { node, devices: Vec::new() }
                };
                job.handle_allocated(cx, replica_ids.into_iter().map(|id| (id, place())).collect());
            }
            Effect::Create(order) => {
                job.handle_pod(
                    cx,
                    order.serial,
                    &PodStatus { phase: PodPhase::Running, ready: true, ..PodStatus::default() },
                );
                if recovery {
                    let status = agent(&mut rng, &order.placement.node, order.serial);
                    job.handle_gang(cx, |gang, cx| gang.handle_connected(cx, status.clone()));
                    agents.insert(status.profile.id(), status);
                }
            }
            Effect::Order { node, order, .. } => {
                let status = agents.get_mut(&node).unwrap();
                match order {
                    Order::Launch(launch) => {
                        let pid = rng.u32(20..200);
                        status.ranks = (0..8)
                            .map(|at| training(&mut rng, launch.first_rank + at, pid + at))
                            .collect();
                        (status.generation, status.stage) = (launch.generation, NodeStage::Running);
                    }
                    Order::Stop { .. } => status.stage = NodeStage::Idle,
                    _ => continue,
                }
                report(&mut job, cx, status);
            }
            _ => {}
        }
    }
    let summary = job.summary();
    assert_eq!(summary.ranks.len() as u32, if recovery { 8 * pods } else { pods });
    assert_eq!(summary.incident_count, u32::from(recovery));
    let json =
        Record::of(summary, &history, None, Some(Live::of(&job, &Value::Null, &[]))).to_json();
    let packed = pack(&json);
    let Live { job: restored, .. } = Record::unpack(&packed, "secret").unwrap().1.live.unwrap();
    assert_eq!(restored.0.summary(), job.summary());
    packed.len()
}

/// The most pods that a job may have.
fn pods_max(recovery: bool) -> u32 {
    Vec::from_iter(1..job::REPLICAS_MAX).partition_point(|&pods| parse(pods, recovery).is_some())
        as u32
}

#[test]
fn the_largest_job_that_is_accepted_fits_its_object() {
    assert!(pods_max(true) > 4096);
    for recovery in [true, false] {
        // The size grows with the pods, and a debug build takes minutes over thousands of them.
        let bytes = record_bytes(512, recovery) * pods_max(recovery) as usize / 512;
        println!("recovery {recovery}: {} pods take {bytes} bytes", pods_max(recovery));
        assert!(bytes < OBJECT_BYTES_MAX * 3 / 4, "{bytes}");
    }
}

#[test]
#[ignore = "it measures, and is slow without --release"]
fn a_job_of_4096_pods_of_8_ranks_leaves_a_third_of_its_object_free() {
    let bytes = record_bytes(4096, true);
    println!("{bytes} bytes");
    assert!(bytes < OBJECT_BYTES_MAX * 2 / 3);
}
