//! The parts of a task's pod template that remuster acts on.

use std::time::Duration;

use super::Labels;
use crate::model::resources::Resources;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    /// These run one after another, before the other containers start.
    pub init_containers: Vec<Container>,
    pub containers: Vec<Container>,
    pub restart: Restart,
    /// What the whole pod needs, by Kubernetes' rule for requests, limits and init containers.
    pub resources: Resources,
    pub node_selector: Labels,
    pub grace: Duration,
    /// `activeDeadlineSeconds`.
    pub deadline: Option<Duration>,
    pub hostname: Option<String>,
    pub subdomain: Option<String>,
}

/// When a container is started again within its pod.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Restart {
    #[default]
    Never,
    OnFailure,
    Always,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Container {
    pub name: String,
    /// `command` and then `args`. Empty if only the image knows what to run.
    pub command: Vec<String>,
    pub env: Vec<(String, Value)>,
    pub working_dir: Option<String>,
    pub readiness: Option<Probe>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// A literal value, in which `$(NAME)` stands for an earlier variable.
    Text(String),
    /// The `fieldPath` of a `fieldRef`, such as `metadata.name`.
    Field(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Probe {
    pub check: Check,
    pub initial_delay: Duration,
    pub period: Duration,
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Check {
    Exec(Vec<String>),
    Tcp { port: u16 },
    Http { port: u16, path: String },
}

stored! {
    struct Pod {
        "init_containers" => init_containers: Vec<Container>,
        "containers" => containers: Vec<Container>,
        "restart" => restart: Restart,
        "resources" => resources: Resources,
        "node_selector" => node_selector: Labels,
        "grace" => grace: Duration,
        "deadline" => deadline: Option<Duration>,
        "hostname" => hostname: Option<String>,
        "subdomain" => subdomain: Option<String>,
    }
}

stored! {
    enum Restart {
        "Never" => Never,
        "OnFailure" => OnFailure,
        "Always" => Always,
    }
}

stored! {
    struct Container {
        "name" => name: String,
        "command" => command: Vec<String>,
        "env" => env: Vec<(String, Value)>,
        "working_dir" => working_dir: Option<String>,
        "readiness" => readiness: Option<Probe>,
    }
}

stored! {
    enum Value {
        "Text" => Text(String),
        "Field" => Field(String),
    }
}

stored! {
    struct Probe {
        "check" => check: Check,
        "initial_delay" => initial_delay: Duration,
        "period" => period: Duration,
        "timeout" => timeout: Duration,
    }
}

stored! {
    enum Check {
        "Exec" => Exec(Vec<String>),
        "Tcp" => Tcp { "port" => port: u16 },
        "Http" => Http { "port" => port: u16, "path" => path: String },
    }
}
