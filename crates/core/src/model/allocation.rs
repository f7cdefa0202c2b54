//! What Slurm and a job's own files tell of the job's allocation.

use super::record::Phase;
use super::signal::Signal;

/// One of the jobs in Slurm's queue.
#[derive(Clone, Debug, PartialEq)]
pub struct QueueEntry {
    pub id: u64,
    /// Whether the entry has the name of the job's current allocation.
    pub is_named: bool,
    pub state: SlurmState,
    /// Why it waits, in Slurm's words, if Slurm says.
    pub reason: Option<String>,
    /// Present if it waits for nodes that are out of service.
    pub shortage: Option<Shortage>,
    /// Whether Slurm has chosen it for preemption. It may still be in a grace period.
    pub preempted: bool,
    /// The node that runs its script.
    pub batch_host: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SlurmState {
    Pending,
    Running,
    /// Slurm is ending its processes, and does not say why yet.
    Completing,
    /// Any other state in which it may still run, such as being suspended or configured.
    Transitional,
    /// Its script has exited, or has run out of memory.
    Exited,
    /// Slurm has not managed to start its script.
    BootFail,
    Cancelled,
    NodeFail,
    Preempted,
    Timeout,
}

impl SlurmState {
    /// Whether it may run processes, now or later.
    pub fn is_live(self) -> bool {
        use SlurmState::*;
        matches!(self, Pending | Running | Completing | Transitional)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shortage {
    /// The nodes that it could have are down or drained.
    OutOfService,
    /// It could not run even if all the nodes that it may have were free.
    TooFewNodes,
}

/// How the job's part in one allocation has ended, as its script has written down.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AllocationEnding {
    /// The job is over, and its records say how.
    pub is_final: bool,
    pub stranded: Option<Stranded>,
    pub signal: Option<Signal>,
    /// Whether the job stopped because the allocation's time limit was near.
    pub warned: bool,
}

/// How far a job had come when it failed for lack of nodes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stranded {
    Unbegun,
    Midway,
}

/// Why an allocation has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    /// The job's records have its result.
    Over,
    TimeLimit,
    Preempted,
    Cancelled,
    /// Too few of its nodes worked for the job to begin.
    Unbegun,
    /// Too few of its nodes were left for the job to go on.
    Stranded,
    /// The node of its script was lost.
    HostLost,
    /// Its script gave up before it ran the job, or crashed.
    Broken,
}

/// A request that the job end in this phase.
#[derive(Clone, Debug, PartialEq)]
pub struct Stop {
    pub phase: Phase,
    pub reason: String,
    /// The signal that the job's dispatcher or script received, if that is the cause.
    pub signal: Option<Signal>,
}

impl Stop {
    pub fn is_suspension(&self) -> bool {
        self.phase == Phase::Aborted && self.signal.is_none()
    }
}

stored! {
    struct AllocationEnding {
        "is_final" => is_final: bool,
        "stranded" => stranded: Option<Stranded>,
        "signal" => signal: Option<Signal>,
        "warned" => warned: bool,
    }
}

stored! {
    enum Stranded {
        "Unbegun" => Unbegun,
        "Midway" => Midway,
    }
}

stored! {
    struct Stop {
        "phase" => phase: Phase,
        "reason" => reason: String,
        "signal" => signal: Option<Signal>,
    }
}
