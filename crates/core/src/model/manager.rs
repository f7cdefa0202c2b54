//! The messages between a job's manager and remuster, independent of their wire format.
//!
//! A *pod rank* is a pod's position in its job, and 0 is the master.

use std::time::Duration;

use crate::Time;
use crate::model::record::Strategy;
use crate::model::spec::OnSick;

/// The recovery settings that a job with a manager asks for.
#[derive(Clone, Debug, PartialEq)]
pub struct Terms {
    /// Whether the job wants recovery from faults. If not, it takes part only in hot switches.
    pub recovers: bool,
    pub strategies: Vec<Strategy>,
    pub on_sick: OnSick,
    /// Whether the job's framework supports hot switches.
    pub can_switch: bool,
    /// Whether the job's owner wants faulty pods deleted, and creates new ones.
    pub reschedules: bool,
    pub replacement_timeout: Duration,
    /// How long the job waits for a replacement pod before it shrinks.
    pub shrink_after: Duration,
}

/// The waiting times that a server sets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timing {
    /// How long hardware gets to clean up after a fault, before the job continues.
    pub settle: Duration,
    /// How long the manager has for each report.
    pub report: Duration,
}

impl Default for Timing {
    fn default() -> Timing {
        Timing { settle: Duration::ZERO, report: Duration::from_secs(900) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FaultType {
    /// After a `Memory` or a `Network` fault, the step may be retried.
    Memory,
    Network,
    Normal,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Call {
    Init,
    Register,
    Subscribe(Timing),
    Unsubscribe,
    /// The manager has had time to read the order with this number.
    Read(u64),
    /// A report, with the number of the last order that may have reached the manager.
    Report(Report, u64),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Report {
    Faults(Vec<(u32, FaultType)>),
    Stopped {
        ready: bool,
    },
    Offer(Vec<Strategy>),
    /// The outcome of a strategy. `strategy` is `None` if the manager has not named it.
    Status {
        strategy: Option<ManagerStrategy>,
        outcome: Outcome,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Succeeded,
    /// To shrink, these ranks have to go too.
    Isolate(Vec<u32>),
    /// A retry has failed, but has left the ranks fit for another strategy.
    Recoverable,
    /// The strategy has failed with the manager's `code`. `broken` also rules out a dump.
    Failed {
        code: i32,
        broken: bool,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    /// No such job is known, or the caller does not belong to it.
    Unknown,
    /// The job has asked for neither recovery nor hot switches.
    Off,
    Uninitialised,
    Unregistered,
    NoSuchRank(u32),
}

/// A strategy, as a manager carries it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ManagerStrategy {
    Retry,
    /// The manager reports this strategy as `Recover`.
    InPlace,
    Recover,
    Shrink,
    Grow,
    Migrate,
    Dump,
    Exit,
}

impl ManagerStrategy {
    pub fn strategy(self) -> Strategy {
        match self {
            ManagerStrategy::Retry => Strategy::Retry,
            ManagerStrategy::InPlace => Strategy::RecoverInPlace,
            ManagerStrategy::Recover => Strategy::Recover,
            ManagerStrategy::Shrink | ManagerStrategy::Grow => Strategy::ElasticTraining,
            ManagerStrategy::Migrate => Strategy::HotSwitch,
            ManagerStrategy::Dump => Strategy::Dump,
            ManagerStrategy::Exit => Strategy::Exit,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ManagerSignal {
    Stop,
    /// The processes of these pods are to exit, ahead of the round.
    PreExit,
    /// The order lists all the faulty ranks.
    Faults,
    /// Use this strategy. The flag says whether the pods that the order names are to exit.
    Use(ManagerStrategy, bool),
    Save,
    Isolate,
    /// Exit. The flag says whether the pods that the order names have yet to be told to exit.
    Exit(bool),
    Kill,
    BeginSwitch,
    BackupRuns,
    StopSwitch,
    /// The round is over, and so is the subscription.
    Close,
}

impl ManagerSignal {
    /// Whether the manager answers this signal with a report, which shows that it has read it.
    pub fn is_answered(self) -> bool {
        use ManagerSignal::*;
        matches!(self, Stop | Faults | Use(..) | Save | BackupRuns)
    }
}

/// Identifies a round. All the orders of one round have the same tag.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tag {
    pub at: Time,
    pub number: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Order {
    pub number: u64,
    pub tag: Tag,
    pub signal: ManagerSignal,
    pub ranks: Vec<(u32, FaultType)>,
    pub pods: Vec<u32>,
}

/// The orders that a manager has yet to read or to answer. A new subscription gets them all again.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outbox {
    pub orders: Vec<Order>,
    /// The numbers of the last order, and of the last that has been answered.
    pub last: u64,
    pub answered: u64,
    pub tag: Option<Tag>,
}

/// A job's pods, as they are now.
#[derive(Clone, Debug, Default)]
pub struct Roster {
    /// How many ranks each pod holds, by pod rank.
    pub widths: Vec<u32>,
    /// The pods that have not ended.
    pub members: Vec<Member>,
    /// How many pods have finished their work, and are not to run again.
    pub done: u32,
    /// Whether remuster creates the pods, and so can restart them all.
    pub is_own: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Member {
    pub pod: u32,
    /// An id that no other pod ever has.
    pub id: String,
    pub name: String,
    pub node: String,
    /// The pod's devices, in the order of its ranks. `None` means that it may use any device of its node.
    pub devices: Option<Vec<String>>,
    pub running: bool,
    /// Whether the pod is to replace another that still exists.
    pub is_backup: bool,
}

impl Roster {
    pub fn ranks(&self, pod: u32) -> std::ops::Range<u32> {
        let first: u32 = self.widths.iter().take(pod as usize).sum();
        first..first + self.widths.get(pod as usize).unwrap_or(&0)
    }

    pub fn pod_of(&self, rank: u32) -> Option<u32> {
        let mut ends = self.widths.iter().scan(0, |sum, width| {
            *sum += width;
            Some(*sum)
        });
        ends.position(|end| rank < end).map(|pod| pod as u32)
    }

    pub fn holder(&self, pod: u32) -> Option<&Member> {
        self.members.iter().find(|member| member.pod == pod && !member.is_backup)
    }

    pub fn has(&self, id: &str) -> bool {
        self.members.iter().any(|member| member.id == id)
    }

    pub fn is_running(&self) -> bool {
        let running = self.members.iter().filter(|member| member.running && !member.is_backup);
        let pods: std::collections::BTreeSet<u32> = running.map(|member| member.pod).collect();
        pods.len() + self.done as usize >= self.widths.len()
    }
}

/// The labels that the job's objects in the cluster should have.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobLabels {
    pub paused: bool,
    /// The last strategy, and whether it succeeded.
    pub result: Option<(Strategy, bool)>,
    /// The fault of each faulty pod, by the pod's id.
    pub pod_faults: Vec<(String, PodFault)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PodFault {
    Software,
    Retryable,
    /// The pod's node is sick, so the pod is to be deleted.
    Sick,
}

stored! {
    struct Terms {
        "recovers" => recovers: bool,
        "strategies" => strategies: Vec<Strategy>,
        "on_sick" => on_sick: OnSick,
        "can_switch" => can_switch: bool,
        "reschedules" => reschedules: bool,
        "replacement_timeout" => replacement_timeout: Duration,
        "shrink_after" => shrink_after: Duration,
    }
}

stored! {
    struct Timing {
        "settle" => settle: Duration,
        "report" => report: Duration,
    }
}

stored! {
    enum FaultType {
        "Memory" => Memory,
        "Network" => Network,
        "Normal" => Normal,
    }
}

stored! {
    enum ManagerStrategy {
        "Retry" => Retry,
        "InPlace" => InPlace,
        "Recover" => Recover,
        "Shrink" => Shrink,
        "Grow" => Grow,
        "Migrate" => Migrate,
        "Dump" => Dump,
        "Exit" => Exit,
    }
}

stored! {
    enum ManagerSignal {
        "Stop" => Stop,
        "PreExit" => PreExit,
        "Faults" => Faults,
        "Use" => Use(ManagerStrategy, bool),
        "Save" => Save,
        "Isolate" => Isolate,
        "Exit" => Exit(bool),
        "Kill" => Kill,
        "BeginSwitch" => BeginSwitch,
        "BackupRuns" => BackupRuns,
        "StopSwitch" => StopSwitch,
        "Close" => Close,
    }
}

stored! {
    struct Tag {
        "at" => at: Time,
        "number" => number: u64,
    }
}

stored! {
    struct Order {
        "number" => number: u64,
        "tag" => tag: Tag,
        "word" => signal: ManagerSignal,
        "ranks" => ranks: Vec<(u32, FaultType)>,
        "pods" => pods: Vec<u32>,
    }
}

stored! {
    struct Outbox {
        "orders" => orders: Vec<Order>,
        "last" => last: u64,
        "answered" => answered: u64,
        "tag" => tag: Option<Tag>,
    }
}
