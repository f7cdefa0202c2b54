use std::time::Duration;

use remuster_core::Signal;
use remuster_core::model::batch::Slots;
use remuster_core::model::node::{
    End, Exit, Generation, NodeFault, NodeStage, NodeStatus, Profile, Progress, RankStatus, Saves,
    Start, Symptom, Wrapper,
};
use remuster_core::model::record::Checkpoint;
use remuster_core::model::time::millis;

use crate::port;
use crate::v1::{self, node_fault, node_status};

const fn span(ms: u64) -> Duration {
    Duration::from_millis(ms)
}

impl From<NodeStatus> for v1::NodeStatus {
    fn from(node: NodeStatus) -> v1::NodeStatus {
        let stage = match node.stage {
            NodeStage::Idle => node_status::Stage::Idle,
            NodeStage::Running => node_status::Stage::Running,
            NodeStage::Stopping => node_status::Stage::Stopping,
            NodeStage::Checking => node_status::Stage::Checking,
            NodeStage::Halting => node_status::Stage::Halting,
            NodeStage::Halted => node_status::Stage::Halted,
        };
        v1::NodeStatus {
            profile: Some(node.profile.into()),
            incarnation: node.incarnation,
            sequence: node.sequence,
            generation: node.generation.0,
            stage: stage.into(),
            store_port: node.store_port.into(),
            interrupt: node.interrupt.map(|signal| signal.0),
            probe: node.probe,
            directed: node.directed,
            age: millis(node.age),
            start: node.start.map(|start| match start {
                Start::Warm => node_status::Start::Warm(v1::Empty {}),
                Start::Cold { reason } => node_status::Start::ColdReason(reason),
                Start::Slow { reason } => node_status::Start::SlowReason(reason),
            }),
            ranks: node.ranks.into_iter().map(Into::into).collect(),
            unreaped: node.unreaped,
            snapshots: crate::training::all(node.snapshots),
            tested: node.tested.map(Into::into),
            job: node.job.into(),
            aborts: node.aborts,
            faults: node.faults.into_iter().map(Into::into).collect(),
            wanted: node.slots.wanted,
            unconfirmed: node.slots.unconfirmed,
            results: node.slots.results.into_iter().map(Into::into).collect(),
        }
    }
}

impl From<v1::NodeStatus> for NodeStatus {
    fn from(node: v1::NodeStatus) -> NodeStatus {
        NodeStatus {
            stage: match node.stage() {
                node_status::Stage::Idle => NodeStage::Idle,
                node_status::Stage::Running => NodeStage::Running,
                node_status::Stage::Stopping => NodeStage::Stopping,
                node_status::Stage::Checking => NodeStage::Checking,
                node_status::Stage::Halting => NodeStage::Halting,
                node_status::Stage::Halted => NodeStage::Halted,
            },
            profile: node.profile.unwrap_or_default().into(),
            incarnation: node.incarnation,
            sequence: node.sequence,
            generation: Generation(node.generation),
            store_port: port(node.store_port),
            interrupt: node.interrupt.map(Signal),
            probe: node.probe,
            directed: node.directed,
            age: span(node.age),
            start: node.start.map(|start| match start {
                node_status::Start::Warm(_) => Start::Warm,
                node_status::Start::ColdReason(reason) => Start::Cold { reason },
                node_status::Start::SlowReason(reason) => Start::Slow { reason },
            }),
            ranks: node.ranks.into_iter().map(Into::into).collect(),
            unreaped: node.unreaped,
            snapshots: crate::training::all(node.snapshots),
            tested: node.tested.map(Into::into),
            job: node.job.into(),
            aborts: node.aborts,
            faults: node.faults.into_iter().map(Into::into).collect(),
            slots: Slots {
                wanted: node.wanted,
                unconfirmed: node.unconfirmed,
                results: node.results.into_iter().map(Into::into).collect(),
            },
        }
    }
}

impl From<Profile> for v1::Profile {
    fn from(profile: Profile) -> v1::Profile {
        let (nodes_min, nodes_max) = profile.nodes.unwrap_or_default();
        v1::Profile {
            wrapper_is_opaque: profile.wrapper.is_some_and(|wrapper| wrapper.is_opaque),
            wrapper_origin: profile.wrapper.map_or(0, |wrapper| wrapper.origin),
            torchrun: profile.torchrun(),
            name: profile.name,
            launcher: profile.launcher,
            run_id: profile.run_id,
            ranks: profile.ranks,
            nodes_min,
            nodes_max,
            claim: profile.claim,
            address: profile.address,
            controller_address: profile.controller_address,
            beacon_port: profile.beacon_port.into(),
            snapshot_port: profile.snapshot_port.into(),
            devices: profile.devices,
            has_gpus: profile.has_gpus,
        }
    }
}

impl From<v1::Profile> for Profile {
    fn from(wire: v1::Profile) -> Profile {
        Profile {
            wrapper: (wire.wrapper_origin > 0).then_some(Wrapper {
                origin: wire.wrapper_origin,
                torchrun: wire.torchrun,
                is_opaque: wire.wrapper_is_opaque,
            }),
            name: wire.name,
            launcher: wire.launcher,
            run_id: wire.run_id,
            ranks: wire.ranks,
            nodes: (wire.nodes_max > 0).then_some((wire.nodes_min, wire.nodes_max)),
            claim: wire.claim,
            address: wire.address,
            controller_address: wire.controller_address,
            beacon_port: port(wire.beacon_port),
            snapshot_port: port(wire.snapshot_port),
            devices: wire.devices,
            has_gpus: wire.has_gpus,
        }
    }
}

impl From<NodeFault> for v1::NodeFault {
    fn from(fault: NodeFault) -> v1::NodeFault {
        let symptom = match fault.symptom {
            Symptom::KernelLine => node_fault::Symptom::KernelLine,
            Symptom::Broken => node_fault::Symptom::Broken,
            Symptom::ProbeFailed => node_fault::Symptom::ProbeFailed,
            Symptom::ProbesPassed => node_fault::Symptom::ProbesPassed,
            Symptom::Sick => node_fault::Symptom::Sick,
            Symptom::OutOfDescriptors => node_fault::Symptom::OutOfDescriptors,
        };
        v1::NodeFault {
            number: fault.number,
            symptom: symptom.into(),
            device: fault.device,
            evidence: fault.evidence,
        }
    }
}

impl From<v1::NodeFault> for NodeFault {
    fn from(fault: v1::NodeFault) -> NodeFault {
        let symptom = match fault.symptom() {
            node_fault::Symptom::KernelLine => Symptom::KernelLine,
            node_fault::Symptom::Broken => Symptom::Broken,
            node_fault::Symptom::ProbeFailed => Symptom::ProbeFailed,
            node_fault::Symptom::ProbesPassed => Symptom::ProbesPassed,
            node_fault::Symptom::Sick => Symptom::Sick,
            node_fault::Symptom::OutOfDescriptors => Symptom::OutOfDescriptors,
        };
        NodeFault { number: fault.number, symptom, device: fault.device, evidence: fault.evidence }
    }
}

impl From<RankStatus> for v1::RankStatus {
    fn from(rank: RankStatus) -> v1::RankStatus {
        let progress = rank.progress;
        v1::RankStatus {
            rank: rank.rank,
            pid: rank.pid,
            progress: Some(v1::Progress {
                steps: progress.steps,
                resumed_from: progress.resumed_from,
                first_beat_ago: progress.first_beat_ago.map(millis),
                beat_ago: progress.beat_ago.map(millis),
                gap_max: millis(progress.gap_max),
                output_ago: progress.output_ago.map(millis),
                output_loops: progress.output_loops,
                work_ago: millis(progress.work_ago),
                own_time: millis(progress.own_time),
                step_time_us: progress.step_time.map(|time| time.as_micros() as u64),
                awaits_peers_for: progress.awaits_peers_for.map(millis),
                uses_torch: progress.uses_torch,
            }),
            frozen_for: rank.frozen_for.map(millis),
            held: rank.held,
            exiting: rank.exiting,
            exit: rank.exit.map(|exit| {
                let (code, signal) = match exit.end {
                    End::Code(code) => (code, None),
                    End::Signal(signal) => (0, Some(signal.0)),
                };
                v1::Exit { signal, code, ago: millis(exit.ago), asked: exit.asked, oom: exit.oom }
            }),
            obeyed: rank.obeyed.map(|signal| signal.0),
            error_is_final: rank.error_is_final,
            lingers: rank.lingers,
            inspection: rank
                .inspection
                .and_then(|own| serde_json::to_vec(&own).ok())
                .unwrap_or_default(),
            checkpoint: rank.saves.newest.map(Into::into),
            resumed: rank.saves.resumed,
            waiting_for: rank.saves.waiting_for.map(millis),
            saved_before_steps: rank.saves.saved_before_steps,
            died_writing: rank.saves.died_writing,
            traceback_ago: rank.traceback_ago.map(millis),
            training: rank.training.map(Into::into),
            stderr: rank.stderr,
            stdout: rank.stdout,
            stack: rank.stack,
        }
    }
}

impl From<v1::RankStatus> for RankStatus {
    fn from(rank: v1::RankStatus) -> RankStatus {
        let progress = rank.progress.unwrap_or_default();
        RankStatus {
            rank: rank.rank,
            pid: rank.pid,
            progress: Progress {
                steps: progress.steps,
                resumed_from: progress.resumed_from,
                first_beat_ago: progress.first_beat_ago.map(span),
                beat_ago: progress.beat_ago.map(span),
                gap_max: span(progress.gap_max),
                output_ago: progress.output_ago.map(span),
                output_loops: progress.output_loops,
                work_ago: span(progress.work_ago),
                own_time: span(progress.own_time),
                step_time: progress.step_time_us.map(Duration::from_micros),
                awaits_peers_for: progress.awaits_peers_for.map(span),
                uses_torch: progress.uses_torch,
            },
            frozen_for: rank.frozen_for.map(span),
            held: rank.held,
            exiting: rank.exiting,
            exit: rank.exit.map(|exit| Exit {
                end: exit.signal.map_or(End::Code(exit.code), |signal| End::Signal(Signal(signal))),
                ago: span(exit.ago),
                asked: exit.asked,
                oom: exit.oom,
            }),
            obeyed: rank.obeyed.map(Signal),
            error_is_final: rank.error_is_final,
            lingers: rank.lingers,
            inspection: (!rank.inspection.is_empty())
                .then(|| serde_json::from_slice(&rank.inspection).ok())
                .flatten(),
            saves: Saves {
                newest: rank.checkpoint.map(Into::into),
                resumed: rank.resumed,
                waiting_for: rank.waiting_for.map(span),
                saved_before_steps: rank.saved_before_steps,
                died_writing: rank.died_writing,
            },
            traceback_ago: rank.traceback_ago.map(span),
            training: rank.training.map(Into::into),
            stderr: rank.stderr,
            stdout: rank.stdout,
            stack: rank.stack,
        }
    }
}

impl From<Checkpoint> for v1::Checkpoint {
    fn from(checkpoint: Checkpoint) -> v1::Checkpoint {
        let Checkpoint { path, written_at_ns, first_written_at_ns, whole } = checkpoint;
        v1::Checkpoint { path, written_at_ns, first_written_at_ns, whole }
    }
}

impl From<v1::Checkpoint> for Checkpoint {
    fn from(wire: v1::Checkpoint) -> Checkpoint {
        let v1::Checkpoint { path, written_at_ns, first_written_at_ns, whole } = wire;
        Checkpoint { path, written_at_ns, first_written_at_ns, whole }
    }
}

#[test]
fn a_status_survives_the_wire() {
    use remuster_core::model::batch::Verdict::*;
    use remuster_core::model::batch::{Failure, TicketResult};
    use remuster_core::model::pair_test::{PairOutcome, PairResult};
    use remuster_core::model::record::{Kind, Strategy};
    use remuster_core::model::training::{Problem, Training, TrainingStage};

    let training = Training {
        restored_from: Some(remuster_core::model::record::Origin::Replica),
        takes_snapshots: true,
        has_returned: true,
        stage: TrainingStage::Paused,
        offers: Some(vec![Strategy::RecoverInPlace, Strategy::Dump]),
        heard: 25,
        promise: Some(26),
        holds: Some(27),
        failed: true,
        notified: false,
        dumped: 28,
        error: Some("error".into()),
        saved: Some(29),
        steps_lost: Some(30),
        inexact: vec!["note".into()],
        milestones: vec![span(31)],
        problems: vec![Problem { number: 40, kind: Kind::Numerics, evidence: "nan".into() }],
    };
    let progress = Progress {
        steps: 1,
        resumed_from: 2,
        first_beat_ago: Some(span(3)),
        beat_ago: Some(span(4)),
        gap_max: span(5),
        output_ago: Some(span(6)),
        output_loops: true,
        work_ago: span(7),
        own_time: span(20),
        step_time: Some(span(44)),
        awaits_peers_for: Some(span(45)),
        uses_torch: false,
    };
    let rank = |end| RankStatus {
        rank: 8,
        pid: Some(9),
        progress: progress.clone(),
        frozen_for: Some(span(10)),
        held: true,
        exiting: false,
        exit: Some(Exit { end, ago: span(11), asked: true, oom: Some("oom".into()) }),
        obeyed: Some(Signal::TERM),
        error_is_final: true,
        lingers: true,
        inspection: Some(Box::default()),
        saves: Saves {
            saved_before_steps: true,
            died_writing: true,
            newest: Some(Checkpoint {
                path: "p".into(),
                written_at_ns: 41,
                first_written_at_ns: 42,
                whole: true,
            }),
            resumed: true,
            waiting_for: Some(span(43)),
        },
        traceback_ago: Some(span(12)),
        training: Some(training.clone()),
        stderr: "err".into(),
        stdout: "out".into(),
        stack: "stack".into(),
    };
    let (evidence, detail) = ("e".into(), "d".into());
    let failure = Failure { number: 38, end: End::Code(39), temporary: true, evidence, detail };
    let verdicts =
        [Succeeded, Returned, Stopped, Failed(Box::new(failure)), Unrecorded("why".into())];
    let status = NodeStatus {
        profile: Profile {
            wrapper: Default::default(),
            name: "n0".into(),
            launcher: "l".into(),
            run_id: "r".into(),
            ranks: 21,
            nodes: Some((33, 34)),
            claim: Some(22),
            address: "a".into(),
            controller_address: "c".into(),
            beacon_port: 23,
            snapshot_port: 24,
            has_gpus: true,
            devices: vec!["d".into()],
        },
        job: "uid".into(),
        aborts: true,
        faults: vec![NodeFault {
            number: 24,
            symptom: Symptom::Sick,
            device: Some("0".into()),
            evidence: "e".into(),
        }],
        incarnation: 13,
        sequence: 14,
        generation: Generation(15),
        stage: NodeStage::Stopping,
        store_port: 16,
        interrupt: Some(Signal::TERM),
        probe: 17,
        directed: 32,
        age: span(18),
        start: Some(Start::Cold { reason: "why".into() }),
        ranks: vec![rank(End::Code(3)), rank(End::Signal(Signal::KILL))],
        unreaped: vec![19],
        tested: Some(PairResult { id: 46, outcome: PairOutcome::Passed(span(47)) }),
        snapshots: vec![remuster_core::model::snapshot::Part {
            ranks: 2..4,
            world_size: 6,
            replicated: Some(7),
            can_be_saved: true,
            ..Default::default()
        }],
        slots: Slots {
            wanted: 35,
            unconfirmed: 38,
            results: verdicts.map(|verdict| TicketResult { serial: 36, task: 37, verdict }).into(),
        },
    };
    assert_eq!(NodeStatus::from(v1::NodeStatus::from(status.clone())), status);
}
