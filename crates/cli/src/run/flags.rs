//! The flags of `remuster run`: all of torchrun's, with their `PET_*` variables, and its own.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::FalseyValueParser;
use clap::{Args, FromArgMatches};
use remuster_core::Signal;
use remuster_core::model::launch::{NodeRange, NumaBinding, RankCount, Selection};
use remuster_core::model::record::Strategy;
use remuster_core::model::snapshot::Schedule;
use remuster_core::model::spec::OnSick;
use remuster_formats::quantity::{duration, lease, positive_duration};

use remuster_launcher::slurm::BACKEND_VARIABLE;

use crate::args::slurm;
use crate::args::values::{self, Deadline, List};

const SHAPE: &str = "Shape";
const NODES: &str = "Nodes";
const PROGRAM: &str = "Program";
const RECOVERY: &str = "Recovery";
const RENDEZVOUS: &str = "Where ranks meet";
const OUTPUT: &str = "Output";

#[derive(clap::Args)]
#[command(
    infer_long_args = true,
    args_override_self = true,
    allow_negative_numbers = true,
    after_help = "Every flag of torchrun is accepted, with - or _, and from its PET_* variable.\n\
                  A DURATION is seconds, or has a unit: 500ms, 2s, 10m, 1h."
)]
pub struct Flags {
    /// The job's name [default: the script's, and part of the job's UID]
    #[arg(long, value_parser = values::name)]
    pub name: Option<String>,

    /// Where to run; `slurm` obtains an allocation [default: here, or in the allocation that this is in]
    #[arg(long, env = BACKEND_VARIABLE)]
    pub backend: Option<slurm::Backend>,
    /// For a job file with `batch`: run all tasks, even those that have succeeded before
    #[arg(long)]
    pub fresh: bool,

    /// Ranks on this machine: a number, auto, cpu, gpu or xpu [default: 1; on Slurm, its GPUs]
    #[arg(long, alias = "nproc_per_node", env = "PET_NPROC_PER_NODE", hide_env = true, value_name = "N", value_parser = values::rank_count, help_heading = SHAPE)]
    pub nproc_per_node: Option<RankCount>,
    /// Machines in the job: N or MIN:MAX. Any more are parked as spares [default: 1, or an allocation's]
    #[arg(long, env = "PET_NNODES", hide_env = true, value_name = "N", value_parser = values::node_range, help_heading = SHAPE)]
    pub nnodes: Option<NodeRange>,
    /// This machine's place among them
    #[arg(long, alias = "node_rank", env = "PET_NODE_RANK", hide_env = true, value_name = "N", help_heading = SHAPE)]
    pub node_rank: Option<u32>,
    /// The ranks' ROLE_NAME
    #[arg(long, env = "PET_ROLE", hide_env = true, default_value = "default", help_heading = SHAPE)]
    pub role: String,
    /// Show each rank only its own GPU, and give it LOCAL_RANK=0
    #[arg(long, alias = "virtual_local_rank", env = "PET_VIRTUAL_LOCAL_RANK", hide_env = true, value_parser = FalseyValueParser::new(), help_heading = SHAPE)]
    pub virtual_local_rank: bool,
    /// Bind each rank to CPUs near its GPU: node, socket, exclusive or core-complex
    #[arg(long, alias = "numa_binding", value_name = "MODE", value_parser = values::numa_binding, help_heading = SHAPE)]
    pub numa_binding: Option<NumaBinding>,

    /// This machine's name [default: its host name]
    #[arg(long, alias = "node_name", env = "REMUSTER_NODE_NAME", value_name = "NAME", value_parser = values::name, help_heading = NODES)]
    pub node_name: Option<String>,
    /// Rehearse: present this machine as this many nodes, named n0, n1 and so on
    #[arg(long, alias = "local_nodes", value_name = "N", value_parser = clap::value_parser!(u32).range(1..), help_heading = NODES)]
    pub local_nodes: Option<u32>,
    /// For a job file: present this machine as the nodes of a Graph Engine resource file
    #[arg(long, value_name = "FILE", help_heading = NODES)]
    pub resource_file: Option<std::path::PathBuf>,
    /// With --local-nodes or on Slurm, park this many more
    #[arg(long, value_name = "N", default_value = "0", value_parser = values::count, help_heading = NODES)]
    pub spares: u32,
    /// A node that is silent for this long is lost; the controller's node decides [default: 15s]
    #[arg(long, value_name = "DURATION", value_parser = lease, help_heading = NODES)]
    pub lease: Option<Duration>,
    /// Kill this node's ranks, rather than pause them, when its lease ends
    #[arg(long, alias = "stop_on_lease_end", help_heading = NODES)]
    pub stop_on_lease_end: bool,
    /// How long to wait for enough nodes, at the start and after losing one [default: 10m; on Slurm 2m]
    #[arg(long, alias = "join_timeout", value_name = "DURATION", value_parser = positive_duration, help_heading = NODES)]
    pub join_timeout: Option<Duration>,
    /// A shell command that must succeed on a node before the job and after each fault; repeatable
    #[arg(long, value_name = "COMMAND", help_heading = NODES)]
    pub probe: Vec<OsString>,
    /// Test the nodes in pairs before the first start, and hold one that fails or is slow
    #[arg(long, alias = "test_nodes", help_heading = NODES)]
    pub test_nodes: bool,
    /// How long probes may take
    #[arg(long, alias = "probe_timeout", value_name = "DURATION", default_value = "60s", value_parser = positive_duration, help_heading = NODES)]
    pub probe_timeout: Duration,

    /// Run SCRIPT as a module, like `python -m`
    #[arg(long, short, env = "PET_MODULE", hide_env = true, value_parser = FalseyValueParser::new(), help_heading = PROGRAM)]
    pub module: bool,
    /// Run SCRIPT as a program of its own, in any language
    #[arg(long, alias = "no_python", env = "PET_NO_PYTHON", hide_env = true, value_parser = FalseyValueParser::new(), help_heading = PROGRAM)]
    pub no_python: bool,
    #[arg(long, alias = "run_path", env = "PET_RUN_PATH", value_parser = FalseyValueParser::new(), hide = true)]
    pub run_path: bool,

    /// Restart exactly this often at most [default: 3, refilled by progress]
    #[arg(long, alias = "max_restarts", env = "PET_MAX_RESTARTS", hide_env = true, value_name = "N", value_parser = values::count, help_heading = RECOVERY)]
    pub max_restarts: Option<u32>,
    /// Words to add to the script's arguments in every attempt but the first, such as '--resume last.pt'
    #[arg(long, alias = "restart_args", value_name = "WORDS", allow_hyphen_values = true, value_parser = values::words, help_heading = RECOVERY)]
    pub restart_args: Option<List<String>>,
    /// How often training state is kept in memory: auto, off, or every N steps [default: auto]
    #[arg(long, value_name = "WHEN", help_heading = RECOVERY)]
    pub snapshots: Option<Schedule>,
    /// Progress for this long refills the default budget [default: 10m]
    #[arg(long, alias = "refill_after", value_name = "DURATION", value_parser = positive_duration, help_heading = RECOVERY)]
    pub refill_after: Option<Duration>,
    /// No progress for this long is a hang; `off` never sees one [default: learned, and patient]
    #[arg(long, alias = "hang_timeout", value_name = "DURATION", value_parser = values::deadline, help_heading = RECOVERY)]
    pub hang_timeout: Option<Deadline>,
    /// No first progress this long after a start is a hang [default: none]
    #[arg(long, alias = "startup_timeout", value_name = "DURATION", value_parser = positive_duration, help_heading = RECOVERY)]
    pub startup_timeout: Option<Duration>,
    /// How long ranks have to stop before they are killed [default: 30s]
    #[arg(long, alias = "shutdown_timeout", env = "PET_SHUTDOWN_TIMEOUT", hide_env = true, value_name = "DURATION", value_parser = duration, help_heading = RECOVERY)]
    pub shutdown_timeout: Option<Duration>,
    /// How long a killed process has to disappear before the job fails
    #[arg(long, alias = "kill_timeout", value_name = "DURATION", default_value = "30s", value_parser = positive_duration, help_heading = RECOVERY)]
    pub kill_timeout: Duration,
    /// The strategies that a script with the training API may use; `exit` is always one [default: retry,hot-switch,recover-in-place,recover,elastic-training,dump,exit]
    #[arg(long, value_name = "LIST", value_parser = values::strategies, help_heading = RECOVERY)]
    pub strategies: Option<List<Strategy>>,
    /// What such a script does about a sick or slow node: hot-switch, ignore or save-and-exit [default: hot-switch]
    #[arg(long, alias = "on_sick", value_name = "ACTION", value_parser = values::on_sick, help_heading = RECOVERY)]
    pub on_sick: Option<OnSick>,
    /// How long each step of a strategy may take before the next strategy is tried [default: 5m]
    #[arg(long, alias = "recovery_timeout", value_name = "DURATION", value_parser = positive_duration, help_heading = RECOVERY)]
    pub recovery_timeout: Option<Duration>,
    /// Start every attempt cold, with no fork server
    #[arg(long, alias = "no_warm", help_heading = RECOVERY)]
    pub no_warm: bool,
    /// Import these once for all ranks, so that the first start is warm too, as in torch,torch._dynamo
    #[arg(long, env = "REMUSTER_PRELOAD", value_name = "MODULES", default_value = "", hide_default_value = true, value_parser = values::modules, help_heading = RECOVERY)]
    pub preload: List<String>,
    /// Rows to add to the signature table [default: signatures.yaml in the home, if it exists]
    #[arg(long, value_name = "FILE", help_heading = RECOVERY)]
    pub signatures: Option<PathBuf>,
    /// Signals that end the job, besides SIGTERM, SIGINT, SIGHUP and SIGQUIT
    #[arg(long, alias = "signals_to_handle", env = "PET_SIGNALS_TO_HANDLE", hide_env = true, value_name = "LIST", default_value = "", hide_default_value = true, value_parser = values::signals, help_heading = RECOVERY)]
    pub signals_to_handle: List<Signal>,

    /// Meet on a free port of this machine, whatever other flags say
    #[arg(long, env = "PET_STANDALONE", hide_env = true, value_parser = FalseyValueParser::new(), help_heading = RENDEZVOUS)]
    pub standalone: bool,
    /// Where node 0 is [default: 127.0.0.1]
    #[arg(long, alias = "master_addr", env = "PET_MASTER_ADDR", hide_env = true, value_name = "HOST", help_heading = RENDEZVOUS)]
    pub master_addr: Option<String>,
    /// Its port: with one node the ranks' MASTER_PORT, with several the controller's
    #[arg(long, alias = "master_port", env = "PET_MASTER_PORT", hide_env = true, value_name = "PORT", help_heading = RENDEZVOUS)]
    pub master_port: Option<u16>,
    /// This machine's address for the ranks [default: the one that leads to the controller]
    #[arg(long, alias = "local_addr", env = "PET_LOCAL_ADDR", hide_env = true, value_name = "HOST", help_heading = RENDEZVOUS)]
    pub local_addr: Option<String>,
    /// With `static`, node 0 hosts the controller; otherwise the node at the endpoint does
    #[arg(long, alias = "rdzv_backend", env = "PET_RDZV_BACKEND", hide_env = true, value_name = "NAME", default_value = "static", help_heading = RENDEZVOUS)]
    pub rdzv_backend: String,
    /// Where the machines of a job meet
    #[arg(long, alias = "rdzv_endpoint", env = "PET_RDZV_ENDPOINT", hide_env = true, value_name = "HOST:PORT", default_value = "", hide_default_value = true, help_heading = RENDEZVOUS)]
    pub rdzv_endpoint: String,
    /// KEY=VALUE pairs, of which join_timeout, timeout, last_call_timeout and is_host are used
    #[arg(long, alias = "rdzv_conf", env = "PET_RDZV_CONF", hide_env = true, value_name = "LIST", default_value = "", hide_default_value = true, help_heading = RENDEZVOUS)]
    pub rdzv_conf: String,
    /// The same on all nodes of a job; the ranks' TORCHELASTIC_RUN_ID
    #[arg(long, alias = "rdzv_id", env = "PET_RDZV_ID", hide_env = true, value_name = "ID", help_heading = RENDEZVOUS)]
    pub rdzv_id: Option<String>,

    /// Keep redirected streams in files here too, laid out as torchrun does
    #[arg(long, alias = "log_dir", env = "PET_LOG_DIR", hide_env = true, value_name = "DIR", help_heading = OUTPUT)]
    pub log_dir: Option<OsString>,
    /// Keep streams off the console: 1 is stdout, 2 stderr, 3 both; or by rank, as in 0:1,1:3
    #[arg(long, short, env = "PET_REDIRECTS", hide_env = true, value_name = "STREAMS", default_value = "0", value_parser = values::selection, help_heading = OUTPUT)]
    pub redirects: Selection,
    /// Redirect streams, and also show them with a prefix
    #[arg(long, short, alias = "t", env = "PET_TEE", hide_env = true, value_name = "STREAMS", default_value = "0", value_parser = values::selection, help_heading = OUTPUT)]
    pub tee: Selection,
    /// Show only these local ranks on the console, as in 0,1
    #[arg(long, alias = "local_ranks_filter", env = "PET_LOCAL_RANKS_FILTER", hide_env = true, value_name = "LIST", default_value = "", hide_default_value = true, value_parser = values::ranks, help_heading = OUTPUT)]
    pub local_ranks_filter: List<u32>,
    /// The prefix of teed lines, with ${role_name}, ${local_rank}, ${rank}, ${hostname} and ${attempt}
    #[arg(long, alias = "log_line_prefix_template", env = "PET_LOG_LINE_PREFIX_TEMPLATE", hide_env = true, value_name = "TEXT", help_heading = OUTPUT)]
    pub log_line_prefix_template: Option<String>,
    /// Copy teed stdout lines that hold any of these texts to filtered_stdout.log
    #[arg(long, alias = "duplicate_stdout_filters", env = "PET_DUPLICATE_STDOUT_FILTERS", hide_env = true, value_name = "LIST", default_value = "", hide_default_value = true, value_parser = values::filters, help_heading = OUTPUT)]
    pub duplicate_stdout_filters: List<String>,
    /// The same for stderr
    #[arg(long, alias = "duplicate_stderr_filters", env = "PET_DUPLICATE_STDERR_FILTERS", hide_env = true, value_name = "LIST", default_value = "", hide_default_value = true, value_parser = values::filters, help_heading = OUTPUT)]
    pub duplicate_stderr_filters: List<String>,
    /// The most output that `remuster logs` keeps for this job on each machine
    #[arg(long, alias = "log_limit", env = "REMUSTER_LOG_LIMIT", value_name = "SIZE", default_value = "128MiB", value_parser = values::log_size, help_heading = OUTPUT)]
    pub log_limit: u64,
    /// The most output that is kept for all ended jobs; the oldest goes first
    #[arg(long, alias = "home_log_limit", env = "REMUSTER_HOME_LOG_LIMIT", value_name = "SIZE", default_value = "4GiB", value_parser = values::log_size, help_heading = OUTPUT)]
    pub home_log_limit: u64,

    /// This is a pod of a server's job, given as the job's UID and this launcher's id.
    #[arg(long, hide = true, value_parser = values::pod)]
    pub pod: Option<(String, String)>,
    /// Where that server is, unless it is on this machine.
    #[arg(long, hide = true, requires = "pod")]
    pub controller: Option<String>,
    /// The pod's command is the job's `batch`, as JSON.
    #[arg(long, hide = true, requires = "pod")]
    pub tasks: bool,
    #[command(flatten)]
    pub observers: crate::observers::Args,

    #[command(flatten)]
    pub slurm: slurm::Args,

    #[command(flatten)]
    pub idle: Idle,

    /// The script and the arguments for it, or a job file
    #[arg(required = true, trailing_var_arg = true, value_names = ["SCRIPT", "ARGS"], num_args = 1..)]
    pub command: Vec<OsString>,
}

/// torchrun's flags that have nothing to act on here.
#[derive(clap::Args)]
pub struct Idle {
    #[arg(long, alias = "monitor_interval", env = "PET_MONITOR_INTERVAL", hide = true, value_parser = duration)]
    monitor_interval: Option<Duration>,
    #[arg(long, alias = "exit_barrier_timeout", env = "PET_EXIT_BARRIER_TIMEOUT", hide = true, value_parser = duration)]
    exit_barrier_timeout: Option<Duration>,
    #[arg(long, alias = "start_method", env = "PET_START_METHOD", hide = true, value_parser = ["spawn", "fork", "forkserver"])]
    start_method: Option<String>,
    #[arg(long, alias = "event_log_handler", env = "PET_EVENT_LOG_HANDLER", hide = true)]
    event_log_handler: Option<String>,
    #[arg(long, alias = "logs_specs", hide = true)]
    logs_specs: Option<String>,
}

impl Flags {
    /// The default flags for `command`, ignoring torchrun's `PET_*` variables.
    pub fn plain(command: OsString) -> Flags {
        let is_torchruns = |arg: &clap::Arg| {
            arg.get_env().is_some_and(|name| name.as_encoded_bytes().starts_with(b"PET_"))
        };
        let parser = Flags::augment_args(clap::Command::new("remuster"))
            .mut_args(|arg| if is_torchruns(&arg) { arg.env(None) } else { arg });
        let matches = parser.get_matches_from(["remuster".into(), "--".into(), command]);
        Flags::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
    }

    /// Says which of the given flags do nothing, and why.
    pub fn notices(&self) -> impl Iterator<Item = String> {
        let idle = &self.idle;
        let used = ["", "join_timeout", "timeout", "last_call_timeout", "is_host"];
        let unknown = |item: &str| !used.contains(&item.split('=').next().unwrap_or("").trim());
        let notices = [
            (idle.monitor_interval.is_some(), "--monitor-interval", "exits are seen at once"),
            (
                idle.exit_barrier_timeout.is_some(),
                "--exit-barrier-timeout",
                "a job ends when its last rank does",
            ),
            (
                idle.start_method.is_some(),
                "--start-method",
                "restarts are forked wherever that is safe",
            ),
            (
                self.rdzv_conf.split(',').any(unknown),
                "part of --rdzv-conf",
                "see `remuster run --help`",
            ),
            (
                self.rdzv_backend.starts_with("etcd"),
                "etcd",
                "the node at --rdzv-endpoint hosts the rendezvous",
            ),
            (
                idle.event_log_handler.is_some(),
                "--event-log-handler",
                "`remuster report` shows the events",
            ),
            (idle.logs_specs.is_some(), "--logs-specs", "plug-ins for torchrun are not loaded"),
            (
                std::env::var_os("TORCHELASTIC_HEALTH_CHECK_PORT").is_some(),
                "TORCHELASTIC_HEALTH_CHECK_PORT",
                "use `remuster status` in a probe",
            ),
            (
                std::env::var_os("TORCHELASTIC_ENABLE_FILE_TIMER").is_some(),
                "TORCHELASTIC_ENABLE_FILE_TIMER",
                "use --hang-timeout, and touch REMUSTER_HEARTBEAT_FILE",
            ),
            (self.run_path, "--run-path", "the script is run like any other"),
            (
                self.master_port.is_some() && (self.standalone || self.rdzv_backend != "static"),
                "--master-port",
                "as in torchrun, only a static rendezvous uses it",
            ),
        ];
        notices
            .into_iter()
            .filter(|(given, ..)| *given && self.pod.is_none())
            .map(|(_, flag, why)| format!("{flag} has no effect: {why}"))
    }
}
