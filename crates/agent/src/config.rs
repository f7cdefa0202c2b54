//! What the launcher tells its agent: a [`Config`], then [`Control`] messages, as lines of JSON.
//! The agent answers with heartbeats, and at its end with a [`FinalReport`].

use std::ffi::OsString;
use std::time::Duration;

use remuster_core::Signal;
use remuster_core::model::id::Uid;
use remuster_core::model::launch::NumaBinding;
pub use remuster_core::model::launch::Selection;
use remuster_core::model::node::{NodeId, Wrapper};
use remuster_core::model::signature::Pattern;
use serde::{Deserialize, Serialize};

/// An agent's configuration. Paths are `OsString`s, which survive JSON even when they are not UTF-8.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    pub node: String,
    /// The launcher's id, which all of its agents share.
    pub launcher: String,
    pub incarnation: u64,
    /// The job's minimum and maximum number of nodes, if the user gave them on this node.
    pub nodes: Option<(u32, u32)>,
    pub claim: Option<u32>,
    pub controller: Controller,
    /// The job's UID, if this launcher created the job. Other agents learn it from their first launch order.
    pub job: Option<Uid>,
    /// Whether the job can have nodes other than this one.
    pub has_peers: bool,
    /// Whether the agent runs in a Slurm allocation, where its ranks may get a signal before it does.
    pub is_allocated: bool,
    /// This agent's index, and the number of agents that share the machine and its GPUs.
    pub share: (u32, u32),
    /// The address that the user chose for this node.
    pub address: Option<String>,
    pub join_timeout: Duration,
    /// How long the agent keeps running after it has lost its controller.
    pub orphan_timeout: Duration,
    pub stop_on_lease_end: bool,
    pub probes: Vec<OsString>,
    pub probe_timeout: Duration,
    pub program: Program,
    /// Set for a batch, which runs no `program`. `ranks` is then the number of slots.
    pub tasks: Option<Tasks>,
    pub ranks: u32,
    /// Present if this agent is in the place of a torchrun that another agent's rank has started.
    pub nested: Option<Wrapper>,
    /// Whether the program is a container's command that remuster cannot see into, such as a shell script.
    pub is_opaque: bool,
    /// Whether the job may outlive this node's launcher, even if that runs its controller.
    pub may_be_succeeded: bool,
    /// Whether restarts may be forked.
    pub allows_warm: bool,
    pub role: String,
    pub run_id: String,
    pub virtual_local_rank: bool,
    pub numa_binding: Option<NumaBinding>,
    pub store: Store,
    /// Why every start is cold, if that is known in advance.
    pub cold_reason: Option<String>,
    /// Modules that the script is known to import, so that even its first start can be warm.
    pub preload: Vec<String>,
    pub grace: Duration,
    pub kill_timeout: Duration,
    pub logs: Logs,
    /// The directory that holds the Python package.
    pub python_path: OsString,
    /// The directory for heartbeat and error files. It is removed when the agent exits.
    pub scratch: OsString,
}

impl Config {
    /// The name of this agent's part of the job's log. Two agents of one node must not write to the same.
    pub(crate) fn log_name(&self, node: &NodeId) -> String {
        if self.nested.is_some() { format!("{}.torchrun", node.0) } else { node.0.clone() }
    }
}

/// Where the controller is. The abstract socket is tried first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Controller {
    pub socket: Option<String>,
    pub remote: Option<Remote>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Remote {
    pub host: String,
    pub port: u16,
    pub secret: String,
    /// The job's UID, if the port belongs to a server. `secret` is then the job's credential.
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
    /// The script's arguments, in which `${local_rank}` is expanded.
    pub arguments: Vec<OsString>,
}

impl Program {
    pub fn is_python_script(&self) -> bool {
        let name = std::path::Path::new(&self.executable).file_name().unwrap_or_default();
        name.as_encoded_bytes().starts_with(b"python")
            && self.leading.first().is_some_and(|flag| flag == "-u")
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Store {
    /// The host that the store listens on besides loopback. It is the `MASTER_ADDR` of a job on one machine.
    pub host: String,
    /// The store's port. With `None`, each attempt takes a free one.
    pub port: Option<u16>,
    /// Whether the agent serves the store. If not, the port is left free for rank 0.
    pub served: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Logs {
    pub home: OsString,
    /// The size limit of the job's stored log. With 0, no log is stored.
    pub history_bytes_max: u64,
    /// This run's own directory under `--log-dir`.
    pub directory: Option<OsString>,
    pub redirects: Selection,
    pub tee: Selection,
    /// The local ranks whose output reaches the console, or `None` for all.
    pub console_ranks: Option<Vec<u32>>,
    pub prefix_template: Option<String>,
    /// The value of `${role_name}` in `prefix_template`.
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
    /// Only the messages that this node stores in the log, because other nodes share the console.
    Kept,
    /// No messages, because another process follows the log and shows them.
    None,
}

impl Logs {
    /// The logs of an agent in torchrun's place. Its console is the wrapper's, and so must get all output.
    pub(crate) fn for_torchrun(&self) -> Logs {
        Logs { console_ranks: None, redirects: Selection::All(0), ..self.clone() }
    }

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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Control {
    /// End this launcher's part of the job with this signal and the grace period.
    Interrupt(Signal),
    /// The same, but the job goes on even if this launcher runs its controller.
    Leave(Signal),
    /// Skip what is left of the grace period.
    Kill,
    /// Pass a signal to the ranks, and go on.
    Forward(Signal),
    Suspend,
    Resume,
    /// The agent was silent until its lease expired, so the launcher has paused its ranks.
    Lapse,
    /// The controller is now this one.
    Redirect(Controller),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FinalReport {
    pub farewell: Option<Farewell>,
    pub has_run_ranks: bool,
    /// Why some of the ranks' output has not reached the pipe or file that it was meant for.
    pub output_error: Option<String>,
}

/// Why an agent exits. An agent that was only interrupted has none.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Farewell {
    /// How the job ended, as JSON.
    Outcome(String),
    /// The job goes on without this agent. With `rejoin`, the launcher should start another.
    Dismissed {
        reason: String,
        rejoin: bool,
    },
    /// The controller was unreachable for too long. The text gives the details.
    Orphaned(String),
    SecretRefused,
    /// The agent was in torchrun's place, and its ranks have finished.
    Returned,
}

/// Returns the variable that limits which GPUs this process sees, and the GPUs that it lists.
pub fn visible_devices() -> Option<(&'static str, Vec<String>)> {
    let listed = |name| Some((name, std::env::var(name).ok()?));
    let hip = listed("HIP_VISIBLE_DEVICES").filter(|(_, list)| !list.is_empty());
    let (name, list) = hip.or_else(|| listed("CUDA_VISIBLE_DEVICES"))?;
    Some((name, list.split(',').map(|device| device.trim().to_owned()).collect()))
}
