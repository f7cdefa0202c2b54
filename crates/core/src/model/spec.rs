//! What a job asks for. The environment is not part of it, so that secrets are never stored.

use std::time::Duration;

use crate::model::id::Uid;
use crate::model::record::Strategy;
use crate::model::signature::Signature;
use crate::model::snapshot::Schedule;

#[derive(Clone, Debug, PartialEq)]
pub struct JobSpec {
    pub uid: Uid,
    pub name: String,
    /// The job's command, for display only. Each agent knows its own command.
    pub command: Vec<String>,
    /// The id that agents must present, which keeps out the agents of another job at the same address.
    pub run_id: String,
    /// The key that authenticates what the training API puts in stores that others can reach.
    pub key: String,
    pub nodes: Nodes,
    /// The number of ranks on the first node. Other nodes may have a different number.
    pub ranks_per_node: u32,
    pub policy: Policy,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Nodes {
    pub min: u32,
    pub max: u32,
    /// How many agents there are, if one launcher starts them all and no other can come.
    pub local: Option<u32>,
    /// A node that is silent for this long is lost.
    pub lease: Duration,
    /// How long to wait for `min` nodes.
    pub join_timeout: Duration,
    /// How long to wait for more nodes before starting, or growing, with fewer than `max`.
    pub last_call: Duration,
    /// If nodes run different commands, the fewest nodes that each role needs. Ranks are then assigned in the
    /// order of the nodes' claims. A claim is the node's role times [`CLAIMS_PER_ROLE`], plus its index.
    pub roles: Vec<u32>,
    pub allocated: Option<AllocatedNodes>,
}

/// The nodes of an allocation, beyond which none will come.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AllocatedNodes {
    pub count: u32,
    /// Whether a dispatcher decides if the job gets another allocation when this one ends too soon.
    pub dispatched: bool,
}

/// Who has submitted a job to a server.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Owner {
    pub namespace: Option<String>,
    pub user: Option<String>,
}

/// This is more than the replicas of any task, so the claims of two roles never overlap.
pub const CLAIMS_PER_ROLE: u32 = 1 << 20;

impl Nodes {
    pub fn new(min: u32, max: u32, local: Option<u32>) -> Nodes {
        Nodes {
            min,
            max,
            local,
            // This outlasts a network switch's failover. A lone node has no replacement, so it gets longer.
            lease: Duration::from_secs(if local == Some(1) { 600 } else { 15 }),
            // This is torchrun's default.
            join_timeout: Duration::from_secs(600),
            // A node that joins later than this costs only a warm restart.
            last_call: Duration::from_secs(5),
            roles: Vec::new(),
            allocated: None,
        }
    }

    /// How many nodes there are, if no others can join.
    pub fn expected(&self) -> Option<u32> {
        self.local.or(self.allocated.map(|allocated| allocated.count))
    }

    pub fn is_dispatched(&self) -> bool {
        self.allocated.is_some_and(|allocated| allocated.dispatched)
    }

    /// Whether the job can ever have another node than its first.
    pub fn several(&self) -> bool {
        self.local != Some(1)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    /// An exact number of restarts, or `None` for the default budget, which refills.
    pub restarts_max: Option<u32>,
    /// How long an attempt must make progress to refill the default budget.
    pub refill_after: Duration,
    /// How long the job may make no progress. With `None`, the deadline is learned from the job's pace.
    pub hang_timeout: Option<Duration>,
    /// A hard deadline for an attempt's first sign of progress.
    pub startup_timeout: Option<Duration>,
    pub hang_detection: bool,
    /// The user's signatures, which are tried before the built-in ones.
    pub signatures: Vec<Signature>,
    /// The strategies that the job may use. `exit` is allowed whether or not it is listed.
    pub strategies: Vec<Strategy>,
    pub on_sick: OnSick,
    /// The deadline of each step of a strategy.
    pub recovery_timeout: Duration,
    /// How long ranks have to stop before they are killed.
    pub grace: Duration,
    /// Added to the script's arguments in every attempt but the first.
    pub restart_args: Vec<String>,
    pub snapshots: Schedule,
    /// Whether to test the nodes in pairs before the first start.
    pub tests_nodes: bool,
}

/// What a job that can pause does about a node that works, but badly.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnSick {
    HotSwitch,
    Ignore,
    SaveAndExit,
}

impl Default for Policy {
    fn default() -> Policy {
        Policy {
            restarts_max: None,
            // This is long enough that a crash loop cannot earn its own retries.
            refill_after: Duration::from_secs(600),
            hang_timeout: None,
            startup_timeout: None,
            hang_detection: true,
            signatures: Vec::new(),
            strategies: Strategy::ALL.into(),
            on_sick: OnSick::HotSwitch,
            // This is time enough for a cold start, or to copy a terabyte at 30 Gbit/s.
            recovery_timeout: Duration::from_secs(300),
            // This is torchrun's default.
            grace: Duration::from_secs(30),
            restart_args: Vec::new(),
            snapshots: Schedule::Auto,
            tests_nodes: false,
        }
    }
}

stored! {
    struct JobSpec {
        "uid" => uid: Uid,
        "name" => name: String,
        "command" => command: Vec<String>,
        "run_id" => run_id: String,
        "key" => key: String,
        "nodes" => nodes: Nodes,
        "ranks_per_node" => ranks_per_node: u32,
        "policy" => policy: Policy,
    }
}

stored! {
    struct Nodes {
        "min" => min: u32,
        "max" => max: u32,
        "local" => local: Option<u32>,
        "lease" => lease: Duration,
        "join_timeout" => join_timeout: Duration,
        "last_call" => last_call: Duration,
        "roles" => roles: Vec<u32>,
        "allotment" => allocated: Option<AllocatedNodes>,
    }
}

stored! {
    struct AllocatedNodes {
        "count" => count: u32,
        "dispatched" => dispatched: bool,
    }
}

stored! {
    struct Owner {
        "namespace" => namespace: Option<String>,
        "user" => user: Option<String>,
    }
}

stored! {
    struct Policy {
        "restarts_max" => restarts_max: Option<u32>,
        "refill_after" => refill_after: Duration,
        "hang_timeout" => hang_timeout: Option<Duration>,
        "startup_timeout" => startup_timeout: Option<Duration>,
        "hang_detection" => hang_detection: bool,
        "signatures" => signatures: Vec<Signature>,
        "strategies" => strategies: Vec<Strategy>,
        "on_sick" => on_sick: OnSick,
        "recovery_timeout" => recovery_timeout: Duration,
        "grace" => grace: Duration,
        #[serde(default)] "restart_args" => restart_args: Vec<String>,
        #[serde(default)] "snapshots" => snapshots: Schedule,
        #[serde(default)] "tests_nodes" => tests_nodes: bool,
    }
}

stored! {
    enum OnSick {
        "hot-switch" => HotSwitch,
        "ignore" => Ignore,
        "save-and-exit" => SaveAndExit,
    }
}
