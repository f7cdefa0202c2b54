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

/// The settings of a model service.
#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub host: String,
    pub port: u16,
    pub stages: Vec<Stage>,
    pub requests: Requests,
    /// Whether the service answers while instances are missing.
    pub degrade: bool,
    /// An instance that has requests, and gives no sign for this long, is frozen.
    pub hang_timeout: Duration,
    /// Takes the place of `hang_timeout` where a router knows that a sound instance would have given a sign.
    pub early_hang_timeout: Option<Duration>,
    /// An instance that fails for this long, while its peers succeed, is replaced.
    pub unhealthy_timeout: Duration,
    /// A node that is silent for this long is lost.
    pub lease: Duration,
    /// The service counts as failed once it has been unable to answer for this long.
    pub redeploy_timeout: Duration,
    pub startup_timeout: Duration,
    pub head: Option<Head>,
    /// Whether the service's one router runs beside the controller rather than on a node.
    pub router_is_apart: bool,
    /// The number of this version of the service. The first is 0, and each update has a higher one.
    pub revision: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stage {
    pub name: String,
    /// Where each instance listens, if it has an address of its own.
    pub port: u16,
    /// A path that answers while an instance can take requests.
    pub probe: Option<String>,
    /// Whether the instances speak OpenAI's protocol, so that another can continue a stream.
    pub is_openai: bool,
    /// The path to send requests to, in place of their own.
    pub path: Option<String>,
    /// The most requests that one instance gets at once, from each router.
    pub concurrency: Option<u32>,
    /// The revision of the service in which this stage's instances last changed.
    pub revision: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Requests {
    /// How long to wait for a reply to begin, and then for each further part of it.
    pub deadline: Duration,
    /// How long a request waits for an instance at each stage.
    pub wait: Duration,
    pub body_bytes_max: u64,
    /// The most requests that may wait for one stage.
    pub queue_max: u32,
    pub replay: bool,
    /// Every request is safe to run twice, whatever its method.
    pub idempotent: bool,
}

/// A node that the service cannot do without. If `device` fails, the service cannot run degraded.
#[derive(Clone, Debug, PartialEq)]
pub struct Head {
    pub node: String,
    pub device: Option<String>,
}

impl Default for Service {
    fn default() -> Service {
        // Half of this is still more than the 10 minutes for which OpenAI's clients wait.
        let deadline = Duration::from_secs(1800);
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
            // This leaves half of the deadline for another instance to answer in.
            hang_timeout: deadline / 2,
            early_hang_timeout: Some(Duration::from_secs(60)),
            unhealthy_timeout: unhealthy_timeout(),
            lease: Duration::from_secs(5),
            // This is time enough to load some hundreds of gigabytes of weights.
            redeploy_timeout: Duration::from_secs(600),
            startup_timeout: Duration::from_secs(1800),
            head: None,
            router_is_apart: true,
            revision: 0,
        }
    }
}

/// This is as long as Kubernetes' liveness probes take by default.
fn unhealthy_timeout() -> Duration {
    Duration::from_secs(30)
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
    /// The service answers, but some instances are missing.
    Degraded,
    /// The service cannot answer until new instances are ready, and requests wait.
    Redeploying,
    /// The service cannot answer, and no remedy is under way. It still recovers if that becomes possible.
    Failed,
    /// The service has been suspended, or has ended.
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
    /// Why the service has failed.
    pub reason: Option<String>,
    /// Whether it has not been able to answer since it was started or resumed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_yet_to_answer: bool,
    pub listen: String,
    pub stages: Vec<StageSummary>,
    /// The latest rolling update, if there has been one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub update: Option<Update>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "ServiceUpdate")]
pub struct Update {
    /// The updates of a service are numbered from 1.
    pub revision: u32,
    pub state: UpdateState,
    /// Why it is rolled back.
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum UpdateState {
    Rolling,
    Done,
    RollingBack,
    RolledBack,
}

impl Update {
    pub fn is_under_way(&self) -> bool {
        matches!(self.state, UpdateState::Rolling | UpdateState::RollingBack)
    }
}

impl fmt::Display for Update {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = match self.state {
            UpdateState::Rolling => "is being rolled out",
            UpdateState::Done => "has been rolled out",
            UpdateState::RollingBack => "is being rolled back",
            UpdateState::RolledBack => "was rolled back",
        };
        write!(f, "update {} {state}", self.revision)?;
        self.reason.iter().try_for_each(|reason| write!(f, ", as {reason}"))
    }
}

impl ServiceSummary {
    /// Formats each stage's ready instances as in `embed 1/2, rank 2/2`.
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

/// Where a router may send requests. Routers keep the routes in a file, which later versions must be able to
/// read.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Routes {
    pub stages: Vec<StageRoutes>,
    /// Why the service has failed, if it has. Requests that find no instance then do not wait for one.
    pub failure: Option<String>,
    /// No request is to be answered, whatever instances there are.
    pub barred: bool,
    /// The instances that have recently failed, by serial. Routers take their requests away from them.
    pub failed: Vec<(PodSerial, Blame)>,
    /// The settings that replace those with which the router was started, once there has been an update.
    pub service: Option<Box<Service>>,
    /// During an update, the settings of the outdated instances.
    pub previous: Option<Box<Service>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct StageRoutes {
    pub replicas: u32,
    /// The replicas that have capacity, and so are ready or about to be.
    pub placed: u32,
    /// The fewest ready instances with which the service answers.
    pub least: u32,
    /// The instances that get requests. One that is neither here nor in `failed` finishes those that it has.
    pub instances: Vec<Target>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub serial: PodSerial,
    pub name: String,
    pub address: String,
    /// Whether the instance has been ready before, in which case it gets requests at once.
    pub proven: bool,
    /// Whether the `readinessProbe` of the instance's own pod fails.
    pub is_unready: bool,
    pub is_outdated: bool,
}

impl Target {
    pub fn is(&self, other: &Target) -> bool {
        (self.serial, &self.address) == (other.serial, &other.address)
    }
}

/// Whether a request may have caused an instance's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blame {
    /// No request caused it: the instance's device or node has failed, or it was preempted.
    Outside,
    Unknown,
    /// The instance has crashed, so one of its requests may be the cause.
    Own,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RouterStatus {
    /// The serial of the router's own pod.
    pub serial: PodSerial,
    /// The instances in the router's routes, and any others that still hold requests.
    pub instances: Vec<(PodSerial, Sighting)>,
    /// The instances that hold requests of this router's, and that it has not given up.
    pub busy: Vec<PodSerial>,
    pub last_death: Option<Death>,
    pub traffic: Traffic,
}

/// How the router's previous process ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Death {
    /// When the process ended, by the router's clock. This serves only to tell one death from another.
    pub at: Time,
    pub end: End,
    /// Whether the process was killed because it had frozen.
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
    /// It fails its probe, or requests at which its peers succeed. It gets traffic only if none is better.
    Unready,
    /// It has been unready for long enough to be replaced.
    Failing,
    /// It takes connections, and answers no request.
    Stuck,
    /// Its node answers nothing.
    Unreachable,
}

/// A router's counts of requests since its process started.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Traffic {
    /// Replies that came from the last stage, or from one that has turned the request down.
    pub answered: u64,
    /// Error replies that the router made itself, because it got none from a stage.
    pub refused: u64,
    /// Those of the answered that an instance has given a status of 500 or more.
    pub failed: u64,
    pub replayed: u64,
    /// Streams that another instance has continued.
    pub continued: u64,
    pub cut: u64,
    pub waiting: u64,
}

/// The exit code of an instance whose hardware has failed. Its last line of output is a [`HardwareFault`].
pub const EXIT_HARDWARE: i32 = 86;

/// A fault of an instance's hardware. It is sent as a line of output, since that is all a kubelet passes on.
#[derive(Clone, Debug, PartialEq)]
pub struct HardwareFault {
    /// The faulty device, or `None` for the whole node.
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
        #[serde(default)] "early_hang_timeout" => early_hang_timeout: Option<Duration>,
        #[serde(default = "unhealthy_timeout")] "unhealthy_timeout" => unhealthy_timeout: Duration,
        "lease" => lease: Duration,
        "redeploy_timeout" => redeploy_timeout: Duration,
        "startup_timeout" => startup_timeout: Duration,
        "head" => head: Option<Head>,
        "router_is_apart" => router_is_apart: bool,
        #[serde(default)] "revision" => revision: u32,
    }
}

stored! {
    struct Stage {
        "name" => name: String,
        "port" => port: u16,
        "probe" => probe: Option<String>,
        "path" => path: Option<String>,
        "concurrency" => concurrency: Option<u32>,
        #[serde(default)] "is_openai" => is_openai: bool,
        #[serde(default)] "revision" => revision: u32,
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
        "fallen" => failed: Vec<(PodSerial, Blame)>,
        #[serde(default)] "service" => service: Option<Box<Service>>,
        #[serde(default)] "previous" => previous: Option<Box<Service>>,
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
        #[serde(default)] "is_unready" => is_unready: bool,
        #[serde(default)] "is_outdated" => is_outdated: bool,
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
