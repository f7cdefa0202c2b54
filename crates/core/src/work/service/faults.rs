//! Turns what pods, routers, the scheduler and the ledger say into faults of a service's pods.

use std::time::Duration;

use super::spec;
use crate::budget::Payer;
use crate::diagnosis::{Finding, diagnose_pod};
use crate::health::{Evidence, State, Subject};
use crate::model::node::End;
use crate::model::placement::{Placement, ReplicaId};
use crate::model::pod::{Cause, Departure, Eviction, PodPhase, PodStatus, Removal};
use crate::model::record::{Class, Kind};
use crate::model::resources::GPU;
use crate::model::service::{Blame, EXIT_HARDWARE, HardwareFault, Sighting};
use crate::model::time::Span;
use crate::pods::Pods;
use crate::{Signal, WorkContext};

#[derive(Clone, Debug)]
pub(super) struct Fault {
    pub finding: Finding,
    pub weight: Weight,
    /// The hardware that has failed. The replica then moves.
    pub subject: Option<Subject>,
    pub removal: Removal,
    pub payer: Payer,
    /// Tells the routers whether a request may have caused it.
    pub blame: Blame,
}

/// How much a report says about a fault's cause. Of two reports of one fault, the heavier counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Weight {
    ClosedPort,
    Process,
    Device,
    Node,
}

impl Fault {
    fn of_process(finding: Finding, blame: Blame) -> Fault {
        let (weight, removal) = (Weight::Process, Removal::Hurry);
        Fault { finding, weight, subject: None, removal, payer: Payer::Job, blame }
    }

    fn of_hardware(subject: Subject, evidence: String, ago: Duration) -> Fault {
        let (kind, class, weight) = match subject.device {
            Some(_) => (Kind::Device, Class::Device, Weight::Device),
            None => (Kind::Node, Class::Node, Weight::Node),
        };
        let fault = Fault::of_process(Finding::new(kind, class, evidence, ago), Blame::Outside);
        Fault { weight, subject: Some(subject), payer: Payer::Nodes, ..fault }
    }

    /// The fault of a pod whose node is lost. The pod is fenced, since nothing is gained by waiting for it.
    pub fn of_lost(node: &str, evidence: String, ago: Duration) -> Fault {
        Fault { removal: Removal::Fence, ..Fault::of_hardware(Subject::node(node), evidence, ago) }
    }

    /// A planned removal. The pod still works, so it finishes its requests.
    fn planned(evidence: String) -> Fault {
        let finding = Finding::new(Kind::Preempted, Class::Planned, evidence, Duration::ZERO);
        let fault = Fault::of_process(finding, Blame::Outside);
        Fault { removal: Removal::Stop, payer: Payer::Nobody, ..fault }
    }

    /// Whether a better report is likely to come with the end of the pod.
    pub fn awaits_end(&self) -> bool {
        self.weight == Weight::ClosedPort
    }

    /// Whether the replica gives up its allocation.
    pub fn moves(&self) -> bool {
        self.subject.is_some() || self.payer != Payer::Job
    }
}

fn has_gpus(pods: &Pods, replica_id: ReplicaId) -> bool {
    pods.manifest().tasks[replica_id.task as usize].pod.resources.get(GPU) > 0
}

/// The fault of an instance that a router has found in this state.
pub(super) fn sighted(
    cx: &mut WorkContext<'_>,
    pods: &Pods,
    replica_id: ReplicaId,
    sighting: Sighting,
) -> Fault {
    let (hang_timeout, lease) = (spec(pods).hang_timeout, spec(pods).lease);
    let hung = |evidence: String| {
        let hint = "if requests can take that long, raise `recovery.hangTimeout`".into();
        let finding = Finding::new(Kind::Hang, Class::Transient, evidence, hang_timeout);
        Fault::of_process(Finding { hint: Some(hint), ..finding }, Blame::Unknown)
    };
    match sighting {
        Sighting::Frozen => hung(format!("gave no sign of life for {}", Span(hang_timeout))),
        Sighting::Stuck => hung("takes connections, and answers no request".into()),
        Sighting::Failing => {
            let timeout = spec(pods).unhealthy_timeout;
            let evidence = format!("kept failing its probe or its requests for {}", Span(timeout));
            let hint = "see its output with `remuster logs`".into();
            let finding = Finding::new(Kind::Hang, Class::Transient, evidence, timeout);
            Fault::of_process(Finding { hint: Some(hint), ..finding }, Blame::Own)
        }
        Sighting::Unreachable => {
            let node = pods.node_of(replica_id);
            let evidence = format!("{node} has been silent for {}", Span(lease));
            cx.ledger.record_fault(cx.now, Subject::node(&node), Evidence::Weak, &evidence, true);
            Fault::of_lost(&node, evidence, lease)
        }
        _ => {
            let finding =
                Finding::new(Kind::Exit, Class::User, "closed its port".into(), Duration::ZERO);
            // The instance may be finishing its requests, as servers do on SIGTERM.
            Fault {
                weight: Weight::ClosedPort,
                removal: Removal::Stop,
                ..Fault::of_process(finding, Blame::Unknown)
            }
        }
    }
}

/// The fault of a pod whose allocation on `node` the scheduler takes back.
pub(super) fn evicted(node: &str, cause: &Eviction) -> Fault {
    match cause {
        Eviction::Preempted { by } => Fault::planned(format!("preempted for {by}")),
        Eviction::NodeGone => Fault::of_lost(node, format!("lost {node}"), Duration::ZERO),
    }
}

/// The fault of a pod that has not become ready in time.
pub(super) fn late(timeout: Duration) -> Fault {
    let evidence = format!("was not ready within {}", Span(timeout));
    let hint = "see that it listens on $PORT, or raise `recovery.startupTimeout`".into();
    let finding = Finding::new(Kind::Hang, Class::User, evidence, timeout);
    Fault::of_process(Finding { hint: Some(hint), specific: true, ..finding }, Blame::Unknown)
}

/// The fault of a pod that has ended by itself. `has_worked` says that a pod of its task has been ready.
pub(super) fn ended(
    cx: &mut WorkContext<'_>,
    pods: &Pods,
    replica_id: ReplicaId,
    status: &PodStatus,
    has_worked: bool,
) -> Fault {
    let (ago, node) = (cx.now - status.at, pods.node_of(replica_id));
    let Some(failure) = status.failures.first() else {
        let (kind, class, evidence, blame) = match status.phase {
            PodPhase::Gone => (Kind::Signal, Class::Transient, "was stopped", Blame::Unknown),
            _ => (Kind::Exit, Class::User, "exited with code 0", Blame::Own),
        };
        return Fault::of_process(Finding::new(kind, class, evidence.into(), ago), blame);
    };
    let devices = pods.replicas()[replica_id].placement.iter().flat_map(|place| &place.devices);
    let devices: Vec<&String> = devices.collect();
    let is_own = |id: &String| devices.is_empty() || devices.contains(&id);
    if let Some(HardwareFault { device, evidence }) =
        failure.stderr.lines().rev().find_map(HardwareFault::parse)
        && failure.end == End::Code(EXIT_HARDWARE)
        && has_gpus(pods, replica_id)
        && device.as_ref().is_none_or(is_own)
    {
        let subject = Subject { node, device };
        cx.ledger.record_fault(cx.now, subject.clone(), Evidence::Proof, &evidence, false);
        return Fault::of_hardware(subject, evidence, ago);
    }
    let mut finding = diagnose_pod(status, ago);
    if let Some(cause) = failure.stderr.lines().find_map(|line| line.strip_prefix("error: "))
        && spec(pods).is_router(replica_id.task)
    {
        let hint = failure.stderr.lines().find_map(|line| line.strip_prefix("hint: "));
        (finding.evidence, finding.hint) = (cause.to_owned(), hint.map(str::to_owned));
        finding.specific = true;
    }
    let from_outside = |signal| signal == Signal::KILL || Signal::ENDING.contains(&signal);
    let killed = failure.oom.is_none() && from_outside(Signal(failure.end.code() - 128));
    // An error that names the hardware is only a process's claim, so the fault gets no `subject`.
    let points_away = matches!(finding.class, Class::Device | Class::Node) && !node.is_empty();
    if points_away {
        let subject = Subject::node(&node);
        let reason = finding.reason_for_ledger(&pods.manifest().pod_name(replica_id));
        cx.ledger.record_fault(cx.now, subject, Evidence::Indirect, &reason, false);
    }
    let fault = Fault::of_process(finding, if killed { Blame::Unknown } else { Blame::Own });
    Fault { payer: if points_away && has_worked { Payer::Nodes } else { Payer::Job }, ..fault }
}

/// The fault of a pod that the cluster has taken away.
pub(super) fn departed(node: &str, departure: &Departure, ago: Duration) -> Fault {
    let evidence = departure.evidence.clone();
    match departure.cause {
        Cause::Evicted => Fault::planned(evidence),
        Cause::Lost => Fault::of_lost(node, evidence, ago),
        Cause::Refused => {
            let finding = Finding::new(Kind::Node, Class::Transient, evidence, ago);
            Fault { payer: Payer::Nodes, ..Fault::of_process(finding, Blame::Outside) }
        }
        Cause::Stuck => {
            Fault::of_process(Finding::new(Kind::Hang, Class::User, evidence, ago), Blame::Outside)
        }
    }
}

/// The fault of the replica's pod, if its node or one of its devices is quarantined. The node comes first.
pub(super) fn quarantined(
    cx: &WorkContext<'_>,
    pods: &Pods,
    replica_id: ReplicaId,
) -> Option<Fault> {
    let place: &Placement = pods.replicas()[replica_id].placement.as_ref()?;
    let (subject, health) = cx.ledger.of_node(&place.node).find(|(subject, health)| {
        // A pod whose GPUs have no names detects their faults itself, but not their removal from the resource
        // file.
        let may_have = has_gpus(pods, replica_id) && place.devices.is_empty() && health.is_absent();
        health.state(cx.now) == State::Quarantined
            && subject.device.as_ref().is_none_or(|own| may_have || place.devices.contains(own))
    })?;
    let reason = health.reason.as_deref().unwrap_or_default();
    let evidence = match health.is_absent() {
        true => format!("{subject} is {reason}"),
        false => format!("{subject} is quarantined: {reason}"),
    };
    let fault = Fault::of_hardware(subject.clone(), evidence, Duration::ZERO);
    Some(if health.is_by_hand() { Fault { removal: Removal::Stop, ..fault } } else { fault })
}

stored! {
    struct Fault {
        "finding" => finding: Finding,
        "weight" => weight: Weight,
        "subject" => subject: Option<Subject>,
        "removal" => removal: Removal,
        "payer" => payer: Payer,
        "blame" => blame: Blame,
    }
}

stored! {
    enum Weight {
        "ClosedPort" => ClosedPort,
        "Process" => Process,
        "Device" => Device,
        "Node" => Node,
    }
}
