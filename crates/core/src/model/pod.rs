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
    /// It was stopped, or it vanished, before it had a result.
    Gone,
}

impl PodPhase {
    /// No process of the pod is left.
    pub fn is_over(self) -> bool {
        !matches!(self, PodPhase::Pending | PodPhase::Running)
    }
}

/// Pods outlive an upgrade, so fields may be added, with a default, but never renamed or removed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodStatus {
    /// Grows with each status of one pod.
    pub sequence: u64,
    pub at: Time,
    pub phase: PodPhase,
    pub ready: bool,
    /// Of all its containers.
    pub restarts: u32,
    /// Of its first container.
    pub pid: Option<u32>,
    /// The containers whose last run has failed, the first to do so first.
    pub failures: Vec<Failure>,
    /// Where it is, if that is not for the backend alone to say.
    pub node: Option<String>,
    /// What keeps it from starting.
    pub waiting: Option<String>,
    /// Why it is gone or, while it still runs, why it has to go.
    pub departure: Option<Departure>,
    /// Where an instance of a service is to listen, with the port.
    pub address: Option<String>,
    /// The devices that a cluster has given it, in order, if it says so.
    pub devices: Vec<String>,
    /// Its name, by which a server knows a pod whose creation was never recorded.
    pub name: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Departure {
    pub cause: Cause,
    pub evidence: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// Somebody has meant it to go, as in a drain.
    Evicted,
    /// Its node has failed it.
    Lost,
    /// It could not be put on its node.
    Refused,
    /// It was on its node, and did not start in time.
    Stuck,
}

impl Cause {
    /// Whether the pod never ran. It was then not evicted, so a job's policies have nothing to say.
    pub fn is_before_start(self) -> bool {
        matches!(self, Cause::Refused | Cause::Stuck)
    }
}

pub const HURRY: Duration = Duration::from_secs(1);

/// How a pod is to be ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Removal {
    /// It has been told that its job is over, and is about to exit.
    Await,
    Stop,
    /// It is faulty and has nothing to finish, so it gets [`HURRY`] in place of its grace period.
    Hurry,
    /// Its agent has been given up for lost, so nothing is gained by waiting for its node.
    Fence,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    pub end: End,
    /// Why it could not start, or was killed.
    pub reason: Option<String>,
    /// What shows that the kernel killed it for memory.
    pub oom: Option<String>,
    /// The end of each stream.
    pub stderr: String,
    pub stdout: String,
}

impl PodStatus {
    /// Whether this tells of a later time than `known`. An end is final.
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
