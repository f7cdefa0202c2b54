//! What a launcher is to run, and how. The flags of `run` and `batch` become this, and so does a job
//! file. A job on Slurm stores it, for its allocations and their nodes to read.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use super::manifest::Manifest;
use super::secrets::Secrets;
use super::signal::Signal;
use super::signature::Pattern;
use super::spec::Policy;
use crate::model::id::Uid;

/// A launcher's whole spec. Paths are `OsString`s, which can be stored even when they are not UTF-8.
#[derive(Clone, Debug, PartialEq)]
pub struct LaunchSpec {
    pub name: Option<String>,
    pub work: Work,
    /// The script and its arguments, or the path of a file, as `work` says.
    pub command: Vec<OsString>,
    /// The job's working directory.
    pub directory: OsString,
    /// The manifest of the job file that `command` names, once it has been read.
    pub manifest: Option<Manifest>,
    /// Run all tasks, even those that an earlier job of this name has finished.
    pub fresh: bool,
    pub ranks: RankSpec,
    pub nodes: NodeSpec,
    pub rendezvous: RendezvousSpec,
    pub recovery: RecoverySpec,
    pub output: OutputSpec,
    /// Where the job runs. `None` means this machine, or the allocation that the launcher is in.
    pub backend: Option<Backend>,
    pub slurm: SlurmSpec,
    /// Present if the launcher is in a pod of a submitted job.
    pub pod: Option<PodSpec>,
}

/// What a spec's command is.
#[derive(Clone, Debug, PartialEq)]
pub enum Work {
    /// A Python script, or a job file.
    Script,
    Module,
    /// A program in any language.
    Program,
    /// A file with a shell command on each line, or a job file with a batch.
    Tasks(TaskOptions),
    /// The command of a pod's container, to be run as it is written.
    Container,
    /// The batch of a pod's job, as JSON.
    PodTasks,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TaskOptions {
    /// How many tasks each node runs at once: a number, `cpu` or `gpu`.
    pub slots: Option<String>,
    pub keep_going: bool,
    /// A failure is temporary if a line of the task's output matches one of these.
    pub temporary: Vec<Pattern>,
    /// Resume a job whose machine cannot show that it has ended.
    pub force: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RankSpec {
    /// How many ranks each node runs. `None` means one, or one for each GPU of an allocation.
    pub count: Option<RankCount>,
    pub role: String,
    /// Each rank sees only its own GPU.
    pub virtual_local_rank: bool,
    pub numa_binding: Option<NumaBinding>,
    /// Restarts may be forked from a process that has imported the script's libraries.
    pub warm: bool,
    /// Modules to import once for all ranks.
    pub preload: Vec<String>,
    /// The Python interpreter of the torchrun that the launcher replaces.
    pub interpreter: Option<OsString>,
}

/// Which of the CPUs near its GPU a rank may use. The names are torchrun's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NumaBinding {
    Node,
    Socket,
    /// An equal share of the NUMA node's cores.
    Exclusive,
    /// The cores that share one outermost cache.
    CoreComplex,
}

#[derive(Clone, Debug, PartialEq)]
pub enum RankCount {
    Exactly(u32),
    Cpus,
    /// One for each device of this torch backend, or of whichever is present for `auto`.
    Devices(String),
}

/// The job's nodes. A field that is `None` gets a default, which depends on where the job runs.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeSpec {
    pub range: Option<NodeRange>,
    /// How many extra nodes wait as spares.
    pub spares: u32,
    /// How many nodes to emulate on this machine.
    pub local: Option<u32>,
    /// The name of this node.
    pub name: Option<String>,
    /// This node's rank among the nodes.
    pub rank: Option<u32>,
    pub lease: Option<Duration>,
    pub join_timeout: Option<Duration>,
    pub last_call: Option<Duration>,
    pub stop_on_lease_end: bool,
    /// Shell commands that check a node.
    pub probes: Vec<OsString>,
    pub probe_timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NodeRange {
    pub min: u32,
    pub max: u32,
}

/// Where the nodes find each other, in torchrun's terms.
#[derive(Clone, Debug, PartialEq)]
pub struct RendezvousSpec {
    pub kind: RendezvousKind,
    /// `HOST:PORT`. As in torchrun, it is checked only if it is used.
    pub endpoint: Option<String>,
    pub master_addr: Option<String>,
    pub master_port: Option<u16>,
    /// This node's address for the ranks.
    pub local_addr: Option<String>,
    pub id: Option<String>,
    /// Whether this node hosts the controller, if the user says.
    pub is_host: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RendezvousKind {
    /// The controller listens on a free port of this machine.
    Standalone,
    /// Node 0 hosts the controller.
    Static,
    /// The node at the endpoint hosts the controller.
    Dynamic,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RecoverySpec {
    /// The policy, without the signatures from `signature_file` and from the home directory.
    pub policy: Policy,
    /// Whether the user has given the grace period, in which case a job file does not change it.
    pub has_stated_grace: bool,
    pub signature_file: Option<OsString>,
    /// How long a killed process has to disappear.
    pub kill_timeout: Duration,
    /// Signals that end the job, besides the usual ones.
    pub ending_signals: Vec<Signal>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct OutputSpec {
    /// Where redirected streams are also kept as files.
    pub directory: Option<OsString>,
    pub redirects: Selection,
    pub tee: Selection,
    /// The local ranks that reach the console, if not all do.
    pub console_ranks: Option<Vec<u32>>,
    pub prefix_template: Option<String>,
    pub stdout_filters: Vec<String>,
    pub stderr_filters: Vec<String>,
    /// The most output that is kept of this job on each machine.
    pub log_bytes_max: u64,
    /// The most output that is kept of all ended jobs together.
    pub home_log_bytes_max: u64,
}

/// torchrun's choice of streams: 1 is standard output, 2 standard error, and 3 both.
#[derive(Clone, Debug, PartialEq)]
pub enum Selection {
    All(u8),
    ByRank(BTreeMap<u32, u8>),
}

impl Selection {
    pub fn has(&self, local_rank: u32, stream_bit: u8) -> bool {
        let bits = match self {
            Selection::All(bits) => *bits,
            Selection::ByRank(ranks) => ranks.get(&local_rank).copied().unwrap_or(0),
        };
        bits & stream_bit != 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backend {
    Local,
    Slurm,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SlurmSpec {
    /// Options for sbatch, one argument each.
    pub options: Vec<String>,
    /// Options for the srun that starts the job's nodes.
    pub step_options: Vec<String>,
    /// How long before its time limit the job stops.
    pub warn_before: Option<Duration>,
    pub allocations_max: Option<u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PodSpec {
    /// The job's UID.
    pub job: Uid,
    pub launcher: String,
    /// The server's address, unless it is on this machine.
    pub server: Option<String>,
}

impl RendezvousSpec {
    /// Whether the ranks meet at an address that the user chose, by torchrun's rules.
    pub fn has_fixed_address(&self) -> bool {
        self.kind == RendezvousKind::Static
            && (self.master_port.is_some() || self.endpoint.is_some())
    }
}

impl LaunchSpec {
    pub fn task_options(&self) -> Option<&TaskOptions> {
        if let Work::Tasks(options) = &self.work { Some(options) } else { None }
    }

    pub fn has_tasks(&self) -> bool {
        matches!(self.work, Work::Tasks(_) | Work::PodTasks)
    }

    pub fn is_job_file(&self) -> bool {
        let extension = Path::new(&self.command[0]).extension().unwrap_or_default();
        matches!(self.work, Work::Script | Work::Tasks(_))
            && self.pod.is_none()
            && ["yaml", "yml", "json"].iter().any(|known| extension.eq_ignore_ascii_case(known))
    }

    /// Whether the user says where the job's nodes are, as to torchrun.
    pub fn names_its_nodes(&self) -> bool {
        let RendezvousSpec { kind, endpoint, master_addr, master_port, .. } = &self.rendezvous;
        let has_address = endpoint.is_some() || master_addr.is_some() || master_port.is_some();
        has_address
            || *kind == RendezvousKind::Standalone
            || self.nodes.rank.or(self.nodes.local).is_some()
    }

    /// Applies the manifest of a job file. Settings that the user has given outside the file take precedence.
    pub fn with_manifest(mut self, manifest: Manifest) -> LaunchSpec {
        if let Some(recovery) = &manifest.recovery {
            let stated = self.recovery.has_stated_grace.then_some(self.recovery.policy.grace);
            let grace = stated.unwrap_or(recovery.policy.grace);
            self.recovery.policy = Policy { grace, ..recovery.policy.clone() };
            self.nodes.probes.extend(recovery.probes.iter().map(OsString::from));
            self.nodes.lease = self.nodes.lease.or(recovery.lease);
            self.nodes.spares = recovery.spares;
        }
        if manifest.batch.is_some() && !self.has_tasks() {
            self.work = Work::Tasks(TaskOptions::default());
        }
        LaunchSpec { name: Some(manifest.name.clone()), manifest: Some(manifest), ..self }
    }

    /// Returns a copy that can be stored and compared, but not run. The secrets in its own arguments and
    /// those of `environment` are blanked.
    pub fn without_secrets(&self, environment: &Secrets) -> LaunchSpec {
        let blank = |words: &[String]| {
            let mut secrets = environment.within(words);
            secrets.add_command(words);
            secrets.blank_words(words)
        };
        let blank_os = |words: &[OsString]| {
            let texts: Vec<String> =
                words.iter().map(|word| word.to_string_lossy().into()).collect();
            let pairs = words.iter().zip(&texts).zip(blank(&texts));
            pairs
                .map(
                    |((word, text), blanked)| {
                        if *text == blanked { word.clone() } else { blanked.into() }
                    },
                )
                .collect()
        };
        let mut spec = self.clone();
        spec.command = blank_os(&self.command);
        spec.nodes.probes = blank_os(&self.nodes.probes);
        spec.recovery.policy.restart_args = blank(&self.recovery.policy.restart_args);
        spec.slurm.options = blank(&self.slurm.options);
        spec.slurm.step_options = blank(&self.slurm.step_options);
        spec.manifest = self.manifest.as_ref().map(Manifest::without_secrets);
        spec
    }

    /// Whether this stored spec matches `typed`. The stored spec of an ended job has its secrets blanked.
    pub fn is_of(&self, typed: &LaunchSpec, environment: &Secrets) -> bool {
        self == typed || *self == typed.without_secrets(environment)
    }
}

stored! {
    struct LaunchSpec {
        "name" => name: Option<String>,
        "work" => work: Work,
        "command" => command: Vec<OsString>,
        "directory" => directory: OsString,
        "manifest" => manifest: Option<Manifest>,
        "fresh" => fresh: bool,
        "ranks" => ranks: RankSpec,
        "nodes" => nodes: NodeSpec,
        "rendezvous" => rendezvous: RendezvousSpec,
        "recovery" => recovery: RecoverySpec,
        "output" => output: OutputSpec,
        "backend" => backend: Option<Backend>,
        "slurm" => slurm: SlurmSpec,
    } except { pod }
}

stored! {
    enum Work {
        "Script" => Script,
        "Module" => Module,
        "Program" => Program,
        "Tasks" => Tasks(TaskOptions),
        "Container" => Container,
        "PodTasks" => PodTasks,
    }
}

stored! {
    struct TaskOptions {
        "slots" => slots: Option<String>,
        "keep_going" => keep_going: bool,
        "temporary" => temporary: Vec<Pattern>,
        "force" => force: bool,
    }
}

stored! {
    struct RankSpec {
        "count" => count: Option<RankCount>,
        "role" => role: String,
        "virtual_local_rank" => virtual_local_rank: bool,
        "numa_binding" => numa_binding: Option<NumaBinding>,
        "warm" => warm: bool,
        "preload" => preload: Vec<String>,
        "interpreter" => interpreter: Option<OsString>,
    }
}

stored! {
    enum NumaBinding {
        "Node" => Node,
        "Socket" => Socket,
        "Exclusive" => Exclusive,
        "CoreComplex" => CoreComplex,
    }
}

stored! {
    enum RankCount {
        "Exactly" => Exactly(u32),
        "Cpus" => Cpus,
        "Devices" => Devices(String),
    }
}

stored! {
    struct NodeSpec {
        "range" => range: Option<NodeRange>,
        "spares" => spares: u32,
        "local" => local: Option<u32>,
        "name" => name: Option<String>,
        "rank" => rank: Option<u32>,
        "lease" => lease: Option<Duration>,
        "join_timeout" => join_timeout: Option<Duration>,
        "last_call" => last_call: Option<Duration>,
        "stop_on_lease_end" => stop_on_lease_end: bool,
        "probes" => probes: Vec<OsString>,
        "probe_timeout" => probe_timeout: Duration,
    }
}

stored! {
    struct NodeRange {
        "min" => min: u32,
        "max" => max: u32,
    }
}

stored! {
    struct RendezvousSpec {
        "kind" => kind: RendezvousKind,
        "endpoint" => endpoint: Option<String>,
        "master_addr" => master_addr: Option<String>,
        "master_port" => master_port: Option<u16>,
        "local_addr" => local_addr: Option<String>,
        "id" => id: Option<String>,
        "is_host" => is_host: Option<bool>,
    }
}

stored! {
    enum RendezvousKind {
        "Standalone" => Standalone,
        "Static" => Static,
        "Dynamic" => Dynamic,
    }
}

stored! {
    struct RecoverySpec {
        "policy" => policy: Policy,
        "has_stated_grace" => has_stated_grace: bool,
        "signature_file" => signature_file: Option<OsString>,
        "kill_timeout" => kill_timeout: Duration,
        "ending_signals" => ending_signals: Vec<Signal>,
    }
}

stored! {
    struct OutputSpec {
        "directory" => directory: Option<OsString>,
        "redirects" => redirects: Selection,
        "tee" => tee: Selection,
        "console_ranks" => console_ranks: Option<Vec<u32>>,
        "prefix_template" => prefix_template: Option<String>,
        "stdout_filters" => stdout_filters: Vec<String>,
        "stderr_filters" => stderr_filters: Vec<String>,
        "log_bytes_max" => log_bytes_max: u64,
        "home_log_bytes_max" => home_log_bytes_max: u64,
    }
}

stored! {
    enum Selection {
        "All" => All(u8),
        "ByRank" => ByRank(BTreeMap<u32, u8>),
    }
}

stored! {
    enum Backend {
        "Local" => Local,
        "Slurm" => Slurm,
    }
}

stored! {
    struct SlurmSpec {
        "options" => options: Vec<String>,
        #[serde(default)] "step_options" => step_options: Vec<String>,
        "warn_before" => warn_before: Option<Duration>,
        "allocations_max" => allocations_max: Option<u32>,
    }
}
