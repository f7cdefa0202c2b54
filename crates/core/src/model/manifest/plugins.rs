//! The settings of Volcano's job plugins, which tell a job's pods how to find each other.

use std::time::Duration;

/// The job's plugins, including those that another plugin implies.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plugins {
    pub env: bool,
    pub svc: Option<Svc>,
    pub pytorch: Option<Pytorch>,
    pub mpi: Option<Mpi>,
    pub tensorflow: Option<Tensorflow>,
    pub ssh: Option<Ssh>,
    pub ray: Option<Ray>,
    pub hcclrank: Option<Hcclrank>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ssh {
    pub directory: String,
    pub port: u16,
    /// The private and the public key, if the job brings its own.
    pub keys: Option<(String, String)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Svc {
    pub inject_hosts_env: bool,
    pub publish_not_ready_addresses: bool,
    pub disable_network_policy: bool,
}

/// In this plugin and those below, the strings are names of tasks, which the job need not have.
#[derive(Clone, Debug, PartialEq)]
pub struct Pytorch {
    pub master: String,
    pub worker: String,
    pub port: u16,
    /// How long workers wait for the master's port before they start, if they do.
    pub wait_for_master: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ray {
    /// `head` and `worker` each hold the name of a task and the name of its container.
    pub head: (String, String),
    pub worker: (String, String),
    pub port: u16,
    pub dashboard_port: u16,
    pub client_port: u16,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Hcclrank {
    pub master: String,
    pub worker: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Mpi {
    pub port: Option<u16>,
    pub master: String,
    pub worker: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tensorflow {
    pub ps: String,
    pub worker: String,
    pub chief: String,
    pub evaluator: String,
    pub port: u16,
}

stored! {
    struct Plugins {
        "env" => env: bool,
        "svc" => svc: Option<Svc>,
        "pytorch" => pytorch: Option<Pytorch>,
        "mpi" => mpi: Option<Mpi>,
        "tensorflow" => tensorflow: Option<Tensorflow>,
        "ssh" => ssh: Option<Ssh>,
        "ray" => ray: Option<Ray>,
        "hcclrank" => hcclrank: Option<Hcclrank>,
    }
}

stored! {
    struct Ssh {
        "directory" => directory: String,
        "port" => port: u16,
        "keys" => keys: Option<(String, String)>,
    }
}

stored! {
    struct Svc {
        "inject_hosts_env" => inject_hosts_env: bool,
        #[serde(default)] "publish_not_ready_addresses" => publish_not_ready_addresses: bool,
        #[serde(default)] "disable_network_policy" => disable_network_policy: bool,
    }
}

stored! {
    struct Pytorch {
        "master" => master: String,
        "worker" => worker: String,
        "port" => port: u16,
        "wait_for_master" => wait_for_master: Option<Duration>,
    }
}

stored! {
    struct Ray {
        "head" => head: (String, String),
        "worker" => worker: (String, String),
        "port" => port: u16,
        "dashboard_port" => dashboard_port: u16,
        "client_port" => client_port: u16,
    }
}

stored! {
    struct Hcclrank {
        "master" => master: String,
        "worker" => worker: String,
    }
}

stored! {
    struct Mpi {
        "port" => port: Option<u16>,
        "master" => master: String,
        "worker" => worker: String,
    }
}

stored! {
    struct Tensorflow {
        "ps" => ps: String,
        "worker" => worker: String,
        "chief" => chief: String,
        "evaluator" => evaluator: String,
        "port" => port: u16,
    }
}
