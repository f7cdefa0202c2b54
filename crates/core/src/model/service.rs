//! A model service: stages of replicated HTTP servers, and what its controller and its routers tell
//! each other. Each side always sends its whole state, so a lost message does no harm.
//!
//! The stages are the first tasks of the service's manifest, and its routers are the last.

use std::fmt;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Time;
use crate::model::id::PodSerial;
use crate::model::node::End;

/// The name of the last task, which no stage may have.
pub const ROUTER: &str = "router";

/// This is stored: fields may be added, with a default, but never renamed or removed.
#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub host: String,
    pub port: u16,
    pub stages: Vec<Stage>,
    pub requests: Requests,
    /// Whether it answers while instances are missing.
    pub degrade: bool,
    /// An instance that has requests, and gives no sign for this long, is frozen.
    pub hang_timeout: Duration,
    /// A node that is silent for this long is lost.
    pub lease: Duration,
    /// It has failed once it could not answer for this long.
    pub redeploy_timeout: Duration,
    pub startup_timeout: Duration,
    pub head: Option<Head>,
    /// Its one router runs beside the controller, and on no node.
    pub router_is_apart: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stage {
    pub name: String,
    /// Where each instance listens, if it has an address of its own.
    pub port: u16,
    /// A path that must answer before an instance gets requests.
    pub probe: Option<String>,
    /// In place of the request's own.
    pub path: Option<String>,
    /// The most requests that one instance gets at once, from each router.
    pub concurrency: Option<u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Requests {
    /// For a reply to begin, and then for each further part of it.
    pub deadline: Duration,
    /// For an instance, at each stage.
    pub wait: Duration,
    pub body_bytes_max: u64,
    /// Requests that wait for one stage.
    pub queue_max: u32,
    pub replay: bool,
    /// Every request is safe to run twice, whatever its method.
    pub idempotent: bool,
}

/// A node that the service cannot do without. Without the device, it cannot run degraded.
#[derive(Clone, Debug, PartialEq)]
pub struct Head {
    pub node: String,
    pub device: Option<String>,
}

impl Default for Service {
    fn default() -> Service {
        let deadline = Duration::from_secs(120);
        Service {
            host: "127.0.0.1".into(),
            port: 8080,
            stages: Vec::new(),
            requests: Requests {
                deadline,
                wait: Duration::from_secs(30),
                body_bytes_max: 16 << 20,
                queue_max: 1024,
                replay: true,
                idempotent: false,
            },
            degrade: true,
            // The other half is left for another instance to answer in.
            hang_timeout: deadline / 2,
            lease: Duration::from_secs(5),
            // Time to load some hundreds of gigabytes of weights.
            redeploy_timeout: Duration::from_secs(600),
            startup_timeout: Duration::from_secs(1800),
            head: None,
            router_is_apart: true,
        }
    }
}

impl Service {
    pub fn listen(&self) -> String {
        crate::model::address::join(&self.host, self.port)
    }

    pub fn is_router(&self, task: u32) -> bool {
        task as usize == self.stages.len()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "ServiceState")]
pub enum State {
    #[default]
    Starting,
    Healthy,
    /// It answers, with instances missing.
    Degraded,
    /// It cannot answer until new instances are ready, and requests wait.
    Redeploying,
    /// It cannot answer, and nothing is about to change that. It still comes back if it can.
    Failed,
    /// It has been suspended, or has ended.
    Stopped,
}

impl State {
    pub const ALL: [State; 6] = {
        use State::*;
        [Starting, Healthy, Degraded, Redeploying, Failed, Stopped]
    };
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ServiceSummary {
    pub state: State,
    /// Why it has failed.
    pub reason: Option<String>,
    pub listen: String,
    pub stages: Vec<StageSummary>,
}

impl ServiceSummary {
    /// As in `embed 1/2, rank 2/2`.
    pub fn ready(&self) -> String {
        let stages = self.stages.iter();
        let stages =
            stages.map(|stage| format!("{} {}/{}", stage.name, stage.ready, stage.replicas));
        stages.collect::<Vec<_>>().join(", ")
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StageSummary {
    pub name: String,
    pub replicas: u32,
    /// The instances that get requests.
    pub ready: u32,
}

/// Where a router may send requests. It keeps these in a file, which a later version must read.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Routes {
    pub stages: Vec<StageRoutes>,
    /// Why requests that find no instance are not to wait for one.
    pub failure: Option<String>,
    /// No request is to be answered, whatever instances there are.
    pub barred: bool,
    /// The instances that have lately failed, by serial. What they hold is taken from them.
    pub fallen: Vec<(PodSerial, Blame)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct StageRoutes {
    pub replicas: u32,
    /// The replicas that have capacity, and so are ready or about to be.
    pub placed: u32,
    /// With fewer ready, the service does not answer.
    pub least: u32,
    /// One that is left out, and has not fallen, finishes what it holds.
    pub instances: Vec<Target>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub serial: PodSerial,
    pub name: String,
    pub address: String,
    /// It has been ready, so it is not probed again.
    pub proven: bool,
}

impl Target {
    pub fn is(&self, other: &Target) -> bool {
        (self.serial, &self.address) == (other.serial, &other.address)
    }
}

/// Whether a request may have caused an instance's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blame {
    /// No: its device or its node has failed, or it was preempted.
    Outside,
    Unknown,
    /// It has crashed.
    Own,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RouterStatus {
    /// Of the router's own pod.
    pub serial: PodSerial,
    /// Those of its routes, and any other that still holds requests.
    pub instances: Vec<(PodSerial, Sighting)>,
    pub last_death: Option<Death>,
    pub traffic: Traffic,
}

/// The end of the process that routed before this one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Death {
    /// By the router's clock, so it only tells one from another.
    pub at: Time,
    pub end: End,
    /// It was killed because it had frozen.
    pub frozen: bool,
    pub down: Duration,
}

/// An instance, as one router sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sighting {
    Starting,
    Ready,
    Draining,
    /// Its port refuses connections.
    Closed,
    /// It takes no connection and answers nothing.
    Frozen,
    /// It takes connections, and answers no request.
    Stuck,
    /// Its node answers nothing.
    Unreachable,
}

/// Since the router's process started.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Traffic {
    /// Replies that came from the last stage, or from one that has turned the request down.
    pub answered: u64,
    /// Replies of the router's own, in place of those.
    pub refused: u64,
    pub replayed: u64,
    pub cut: u64,
    pub waiting: u64,
}

/// How an instance exits whose hardware has failed. Its last line is then a [`HardwareFault`].
pub const EXIT_HARDWARE: i32 = 86;

/// A line of output, since that is all that a kubelet passes on.
#[derive(Clone, Debug, PartialEq)]
pub struct HardwareFault {
    /// `None` is the whole node.
    pub device: Option<String>,
    pub evidence: String,
}

impl HardwareFault {
    pub fn parse(line: &str) -> Option<HardwareFault> {
        let (subject, evidence) = line.strip_prefix("remuster: ")?.split_once(" is faulty: ")?;
        let device = match subject {
            "the node" => None,
            other => Some(other.strip_prefix("GPU ")?.to_owned()),
        };
        Some(HardwareFault { device, evidence: evidence.to_owned() })
    }
}

impl fmt::Display for HardwareFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.device {
            Some(device) => write!(f, "remuster: GPU {device} is faulty: {}", self.evidence),
            None => write!(f, "remuster: the node is faulty: {}", self.evidence),
        }
    }
}

stored! {
    struct Service {
        "host" => host: String,
        "port" => port: u16,
        "stages" => stages: Vec<Stage>,
        "requests" => requests: Requests,
        "degrade" => degrade: bool,
        "hang_timeout" => hang_timeout: Duration,
        "lease" => lease: Duration,
        "redeploy_timeout" => redeploy_timeout: Duration,
        "startup_timeout" => startup_timeout: Duration,
        "head" => head: Option<Head>,
        "router_is_apart" => router_is_apart: bool,
    }
}

stored! {
    struct Stage {
        "name" => name: String,
        "port" => port: u16,
        "probe" => probe: Option<String>,
        "path" => path: Option<String>,
        "concurrency" => concurrency: Option<u32>,
    }
}

stored! {
    struct Requests {
        "deadline" => deadline: Duration,
        "wait" => wait: Duration,
        "body_bytes_max" => body_bytes_max: u64,
        "queue_max" => queue_max: u32,
        "replay" => replay: bool,
        #[serde(default)] "idempotent" => idempotent: bool,
    }
}

stored! {
    struct Head {
        "node" => node: String,
        "device" => device: Option<String>,
    }
}

stored! {
    enum Blame {
        "Outside" => Outside,
        "Unknown" => Unknown,
        "Own" => Own,
    }
}

stored! {
    struct Routes {
        "stages" => stages: Vec<StageRoutes>,
        "failure" => failure: Option<String>,
        "barred" => barred: bool,
        "fallen" => fallen: Vec<(PodSerial, Blame)>,
    }
}

stored! {
    struct StageRoutes {
        "replicas" => replicas: u32,
        "placed" => placed: u32,
        "least" => least: u32,
        "instances" => instances: Vec<Target>,
    }
}

stored! {
    struct Target {
        "serial" => serial: PodSerial,
        "name" => name: String,
        "address" => address: String,
        "proven" => proven: bool,
    }
}

stored! {
    struct Death {
        "at" => at: Time,
        "end" => end: End,
        "frozen" => frozen: bool,
        "down" => down: Duration,
    }
}
