//! What the launcher tells its agent: a [`Config`], then [`Control`] messages, as lines of JSON.
//! The agent answers with heartbeats, and at its end with a [`FinalReport`].

use std::ffi::OsString;
use std::time::Duration;

use remuster_core::Signal;
use remuster_core::model::id::Uid;
pub use remuster_core::model::launch::Selection;
use remuster_core::model::signature::Pattern;
use serde::{Deserialize, Serialize};

/// Paths are `OsString`s, which survive JSON even when they are not UTF-8.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    pub node: String,
    /// The same for all agents of one launcher.
    pub launcher: String,
    pub incarnation: u64,
    /// The least and the most, if the user has said so on this node.
    pub nodes: Option<(u32, u32)>,
    pub claim: Option<u32>,
    pub controller: Controller,
    /// The job's UID, if this launcher began it. Others learn it with their first launch.
    pub job: Option<Uid>,
    /// Whether the job can have other nodes than this.
    pub has_peers: bool,
    /// Slurm may signal its ranks before it does the agent.
    pub is_allocated: bool,
    /// This is agent `.0` of the `.1` that share the machine and its GPUs.
    pub share: (u32, u32),
    /// The address that the user chose for this node.
    pub address: Option<String>,
    pub join_timeout: Duration,
    /// How long it goes on without a controller that it has had.
    pub orphan_timeout: Duration,
    pub stop_on_lease_end: bool,
    pub probes: Vec<OsString>,
    pub probe_timeout: Duration,
    pub program: Program,
    /// In a job of tasks, which has no program, the ranks are slots.
    pub tasks: Option<Tasks>,
    pub ranks: u32,
    pub role: String,
    pub run_id: String,
    pub virtual_local_rank: bool,
    pub store: Store,
    /// Why every start is cold, if that is known in advance.
    pub cold_reason: Option<String>,
    /// Modules that the script is known to import, so that even its first start can be warm.
    pub preload: Vec<String>,
    pub grace: Duration,
    pub kill_timeout: Duration,
    pub logs: Logs,
    /// Holds the Python package.
    pub python_path: OsString,
    /// Holds heartbeat and error files. Removed at the end.
    pub scratch: OsString,
}

/// Where the controller is. The abstract socket is tried first.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Controller {
    pub socket: Option<String>,
    pub remote: Option<Remote>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Remote {
    pub host: String,
    pub port: u16,
    pub secret: String,
    /// The job's UID, if the port is that of a server, and the secret the job's credential.
    pub listener: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tasks {
    /// The job's UID.
    pub job: Uid,
    pub list: OsString,
    pub keep_going: bool,
    pub temporary: Vec<Pattern>,
    pub variables: Vec<(String, String)>,
    pub directory: Option<OsString>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Program {
    pub executable: OsString,
    /// The interpreter's arguments, up to and including the script.
    pub leading: Vec<OsString>,
    /// The script's own, in which `${local_rank}` is expanded.
    pub arguments: Vec<OsString>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Store {
    /// Where it listens besides loopback, and the `MASTER_ADDR` of a job on one machine.
    pub host: String,
    /// `None` takes a free port for each attempt.
    pub port: Option<u16>,
    /// If not, the port is left free for rank 0.
    pub served: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Logs {
    pub home: OsString,
    /// With 0, none is kept.
    pub history_bytes_max: u64,
    /// This run's own directory under `--log-dir`.
    pub directory: Option<OsString>,
    pub redirects: Selection,
    pub tee: Selection,
    /// The local ranks that reach the console, if not all do.
    pub console_ranks: Option<Vec<u32>>,
    pub prefix_template: Option<String>,
    /// For that template.
    pub role: String,
    pub node: String,
    pub stdout_filters: Vec<String>,
    pub stderr_filters: Vec<String>,
    pub notices: Notices,
}

/// Which of remuster's own messages an agent shows on its console.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Notices {
    All,
    /// Other nodes share the console, so only those that this one logs.
    Kept,
    /// Somebody follows the log.
    None,
}

impl Logs {
    /// Output goes to the container's log, with a prefix that the server reads back.
    pub fn console_only() -> Logs {
        Logs {
            tee: Selection::All(3),
            console_ranks: None,
            prefix_template: Some("[rank ${rank}, attempt ${attempt}] ".into()),
            ..Logs::history_only(OsString::new(), 0)
        }
    }

    /// Output goes to the job's history, and nowhere else.
    pub fn history_only(home: OsString, history_bytes_max: u64) -> Logs {
        Logs {
            home,
            history_bytes_max,
            directory: None,
            redirects: Selection::All(0),
            tee: Selection::All(0),
            console_ranks: Some(Vec::new()),
            prefix_template: None,
            role: String::new(),
            node: String::new(),
            stdout_filters: Vec::new(),
            stderr_filters: Vec::new(),
            notices: Notices::All,
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Control {
    /// End this launcher's part of the job with this signal and the grace period.
    Interrupt(Signal),
    /// Skip what is left of the grace period.
    Kill,
    /// Pass a signal to the ranks, and go on.
    Forward(Signal),
    Suspend,
    Resume,
    /// The agent was silent until its lease ended, so the launcher has paused its ranks.
    Lapse,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FinalReport {
    pub farewell: Option<Farewell>,
    /// Why some of the ranks' output has not reached the pipe or file that it was meant for.
    pub output_error: Option<String>,
}

/// Why an agent leaves, unless it was only interrupted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Farewell {
    /// How the job ended, as JSON.
    Outcome(String),
    /// The job goes on without this agent. With `rejoin`, the launcher should start another.
    Dismissed {
        reason: String,
        rejoin: bool,
    },
    /// The controller could not be reached for too long, as this says.
    Orphaned(String),
    SecretRefused,
}

/// The variable that limits which GPUs this process sees, and the GPUs that it lists.
pub fn visible_devices() -> Option<(&'static str, Vec<String>)> {
    let listed = |name| Some((name, std::env::var(name).ok()?));
    let hip = listed("HIP_VISIBLE_DEVICES").filter(|(_, list)| !list.is_empty());
    let (name, list) = hip.or_else(|| listed("CUDA_VISIBLE_DEVICES"))?;
    Some((name, list.split(',').map(|device| device.trim().to_owned()).collect()))
}
