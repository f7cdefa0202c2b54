//! What a job's manager and remuster say to each other, apart from how that is spelt on the wire.
//!
//! A *pod rank* is a pod's place in its job, and 0 is the master. Those that are stored may gain
//! fields, with a default, but none is ever renamed or removed.

use std::time::Duration;

use crate::Time;
use crate::model::record::Strategy;
use crate::model::spec::OnSick;

/// What a job asks for.
#[derive(Clone, Debug, PartialEq)]
pub struct Terms {
    /// If not, it takes part only to be switched.
    pub recovers: bool,
    pub strategies: Vec<Strategy>,
    pub on_sick: OnSick,
    /// Its framework can be switched.
    pub can_switch: bool,
    /// Its owner wants faulty pods deleted, and makes new ones.
    pub reschedules: bool,
    pub replacement_timeout: Duration,
    /// How long a replacement may keep the job from shrinking.
    pub shrink_after: Duration,
}

/// What a server allows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timing {
    /// For hardware to let go of what a fault has left, before the job goes on.
    pub settle: Duration,
    /// For each report.
    pub report: Duration,
}

impl Default for Timing {
    fn default() -> Timing {
        Timing { settle: Duration::ZERO, report: Duration::from_secs(900) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FaultType {
    /// With these two, the step may be retried.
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
    /// With the number of the last order that may have reached the manager.
    Report(Report, u64),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Report {
    Faults(Vec<(u32, FaultType)>),
    Stopped {
        ready: bool,
    },
    Offer(Vec<Strategy>),
    /// The way is `None` if it has not been named.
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
    /// A retry has failed, and has left the ranks fit for another way.
    Recoverable,
    /// With the manager's code. `broken` rules out a dump too.
    Failed {
        code: i32,
        broken: bool,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    /// No such job is known, or the caller is not of it.
    Unknown,
    /// The job has asked neither for recovery nor to be switched.
    Off,
    Uninitialised,
    Unregistered,
    NoSuchRank(u32),
}

/// A strategy, as a manager carries it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ManagerStrategy {
    Retry,
    /// It is reported as `Recover`.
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
    /// These are all the faulty ranks.
    Faults,
    /// With whether the pods that it names are to exit.
    Use(ManagerStrategy, bool),
    Save,
    Isolate,
    /// With whether the pods that it names are to exit, and have not been told so.
    Exit(bool),
    Kill,
    BeginSwitch,
    BackupRuns,
    StopSwitch,
    /// The round is over, and so is the subscription.
    Close,
}

impl ManagerSignal {
    /// Whether a report follows, which shows that it has been read.
    pub fn is_answered(self) -> bool {
        use ManagerSignal::*;
        matches!(self, Stop | Faults | Use(..) | Save | BackupRuns)
    }
}

/// The orders of one round share it.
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

/// All that a manager has yet to hear or to answer. A new subscription gets all of it again.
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
    /// By pod rank, how many ranks each holds.
    pub widths: Vec<u32>,
    /// Those that have not ended.
    pub members: Vec<Member>,
    /// How many others have done their work, and are not to run again.
    pub done: u32,
    /// remuster makes the pods, and so can start them all again.
    pub is_own: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Member {
    pub pod: u32,
    /// No other pod ever has it.
    pub id: String,
    pub name: String,
    pub node: String,
    /// In the order of its ranks. `None` is that any of its node's may be among them.
    pub devices: Option<Vec<String>>,
    pub running: bool,
    /// It is to take the place of another that still exists.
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

/// What a cluster's objects are to show.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobLabels {
    pub paused: bool,
    /// How the last strategy has ended.
    pub result: Option<(Strategy, bool)>,
    /// By the pod's id.
    pub pod_faults: Vec<(String, PodFault)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PodFault {
    Software,
    Retryable,
    /// It is to be deleted.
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
