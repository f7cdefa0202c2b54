//! What backends and the core tell each other about pods.
//!
//! A report is a pod's whole state, so one that is lost, late or repeated does no harm.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Time;
use crate::model::id::PodSerial;
use crate::model::id::Uid;
use crate::model::node::End;
use crate::model::placement::{Placement, ReplicaId};

/// One run of one replica. A job never uses a serial twice.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PodId {
    /// The job's UID.
    pub job: Uid,
    pub serial: PodSerial,
}

/// The order to create a pod.
#[derive(Clone, Debug, PartialEq)]
pub struct PodOrder {
    pub serial: PodSerial,
    pub replica_id: ReplicaId,
    pub placement: Placement,
    pub attempt: u32,
}

/// Why the scheduler takes an allocation back.
#[derive(Clone, Debug, PartialEq)]
pub enum Eviction {
    Preempted { by: String },
    NodeGone,
}

/// The id of the launcher in the pod with this serial.
pub fn launcher_id(serial: PodSerial) -> String {
    format!("pod-{serial}")
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PodPhase {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
    /// The pod was stopped, or vanished, before it had a result.
    Gone,
}

impl PodPhase {
    /// Whether no process of the pod is left.
    pub fn is_over(self) -> bool {
        !matches!(self, PodPhase::Pending | PodPhase::Running)
    }
}

/// The whole state of one pod, as its backend reports it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodStatus {
    /// Grows with each status of one pod.
    pub sequence: u64,
    pub at: Time,
    pub phase: PodPhase,
    pub ready: bool,
    /// The total restarts of the pod's containers.
    pub restarts: u32,
    /// The pid of the pod's first container.
    pub pid: Option<u32>,
    /// The containers whose last run has failed, in the order of their failures.
    pub failures: Vec<Failure>,
    /// The node that the pod is on, if a cluster may have bound it to another than was ordered.
    pub node: Option<String>,
    /// What keeps the pod from starting or, if it runs, one of its containers.
    pub waiting: Option<String>,
    /// Why the pod is gone or, while it still runs, why it has to go.
    pub departure: Option<Departure>,
    /// Where an instance of a service is to listen, with the port.
    pub address: Option<String>,
    /// The devices that a cluster has given the pod, in order, if the cluster reports them.
    pub devices: Vec<String>,
    /// The pod's name, by which a server recognises a pod whose creation was never recorded.
    pub name: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Departure {
    pub cause: Cause,
    pub evidence: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The pod was removed on purpose, as in a drain.
    Evicted,
    /// The pod's node has failed.
    Lost,
    /// The pod could not be put on its node.
    Refused,
    /// The pod was on its node, but did not start in time.
    Stuck,
}

impl Cause {
    /// Whether the pod never ran. That is not an eviction, so the job's policies do not apply.
    pub fn is_before_start(self) -> bool {
        matches!(self, Cause::Refused | Cause::Stuck)
    }
}

pub const HURRY: Duration = Duration::from_secs(1);

/// How a pod is to be ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Removal {
    /// The pod has been told that its job is over, and is about to exit by itself.
    Await,
    Stop,
    /// The pod is faulty and has nothing to finish, so it gets [`HURRY`] in place of its grace period.
    Hurry,
    /// The pod's agent has been given up for lost, so nothing is gained by waiting for its node.
    Fence,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub end: End,
    /// Why the container could not start, or was killed.
    pub reason: Option<String>,
    /// The evidence that the kernel's OOM killer ended the container, if it did.
    pub oom: Option<String>,
    /// The end of each stream.
    pub stderr: String,
    pub stdout: String,
}

impl PodStatus {
    /// Whether this status is later than `known`. Nothing supersedes the status of a pod that has ended.
    pub fn supersedes(&self, known: &PodStatus) -> bool {
        !known.phase.is_over() && self.sequence > known.sequence
    }
}

stored! {
    struct PodStatus {
        "sequence" => sequence: u64,
        "at" => at: Time,
        "phase" => phase: PodPhase,
        "ready" => ready: bool,
        "restarts" => restarts: u32,
        "pid" => pid: Option<u32>,
        "failures" => failures: Vec<Failure>,
        "node" => node: Option<String>,
        "waiting" => waiting: Option<String>,
        "departure" => departure: Option<Departure>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        "address" => address: Option<String>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        "devices" => devices: Vec<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        "name" => name: Option<String>,
    }
}

stored! {
    struct Departure {
        "cause" => cause: Cause,
        "evidence" => evidence: String,
    }
}

stored! {
    enum Cause {
        "Evicted" => Evicted,
        "Lost" => Lost,
        "Refused" => Refused,
        "Stuck" => Stuck,
    }
}

stored! {
    enum Removal {
        "Await" => Await,
        "Stop" => Stop,
        "Hurry" => Hurry,
        "Fence" => Fence,
    }
}

stored! {
    struct Failure {
        "end" => end: End,
        "reason" => reason: Option<String>,
        "oom" => oom: Option<String>,
        "stderr" => stderr: String,
        "stdout" => stdout: String,
    }
}
