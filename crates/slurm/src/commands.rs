//! Calls to Slurm's commands. Nothing here passes through a shell.

use std::collections::BTreeMap;
use std::fmt;
use std::io;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use remuster_agent::process;
use remuster_core::model::allocation::{Shortage, SlurmState};

/// Slurm's commands give up by themselves long before this, unless they are stuck.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(180);
/// How long to wait for an unreachable slurmctld, without which no step can be started either.
const PATIENCE: Duration = Duration::from_secs(120);
const ASK_EVERY: Duration = Duration::from_secs(2);
/// The messages of transient errors: slurmctld is slow, busy or down, or cannot authenticate the caller just
/// now.
const TRANSIENT_ERRORS: [&str; 9] = [
    "Unable to contact slurm controller",
    "timed out",
    "Zero Bytes were transmitted",
    "Connection reset",
    "Communication connection failure",
    "temporarily un",
    "standby mode",
    "uthentication",
    "SubmitJob",
];

#[derive(Clone, Debug, PartialEq)]
pub struct Error {
    pub text: String,
    /// Whether the same call may succeed later. The failed call may also have taken effect.
    pub is_transient: bool,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// Builds a Slurm command, without the variables by which a user narrows what it shows or does.
pub(crate) fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        if ["SQUEUE_", "SINFO_", "SCANCEL_", "SLURM_CLUSTERS"]
            .iter()
            .any(|own| name.to_string_lossy().starts_with(own))
        {
            command.env_remove(name);
        }
    }
    command.stdin(Stdio::null());
    command
}

/// Runs a Slurm command, and returns its standard output.
pub(crate) fn call(command: &mut Command) -> Result<String, Error> {
    let program = command.get_program().display().to_string();
    // The command runs detached, so that Ctrl-C cannot cut a submission short.
    let (status, [stdout, stderr]) =
        process::output_within(command, TIMEOUT).map_err(|error| Error {
            is_transient: error.kind() != io::ErrorKind::NotFound,
            text: format!("cannot run {program}: {error}"),
        })?;
    let text = stderr.lines().map(str::trim).collect::<Vec<_>>().join("; ");
    let is_transient = is_transient(&text);
    let text = if text.is_empty() { format!("{program} failed") } else { text };
    status.success().then_some(stdout).ok_or(Error { text, is_transient })
}

/// Repeats `ask` for a while, as long as its errors are transient.
pub(crate) fn patiently<T>(mut ask: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match ask() {
            Err(error) if error.is_transient && Instant::now() < deadline => {
                std::thread::sleep(ASK_EVERY)
            }
            result => return result,
        }
    }
}

pub(crate) fn is_transient(error: &str) -> bool {
    error.is_empty() || TRANSIENT_ERRORS.iter().any(|known| error.contains(known))
}

/// Checks that a job could be submitted now. An error is the first obstacle, with its remedy.
pub fn checkup() -> Result<String, (String, &'static str)> {
    let ask = |program, words: &[&str], hint| {
        call(command(program).args(words)).map_err(|error| (error.text, hint))
    };
    // `scontrol ping` comes first, since it does not wait for slurmctld. It reports on standard output.
    let hint = "check SLURM_CONF, and ask the cluster's admin whether slurmctld and munge run";
    if call(command("scontrol").arg("ping")).is_err() {
        return Err(("slurmctld does not answer `scontrol ping`".into(), hint));
    }
    let (version, nodes) = (ask("sinfo", &["--version"], hint)?, all_nodes());
    let nodes = nodes.map_err(|error| (error.text, hint))?.len() as u64;
    let hint = "give jobs what the cluster asks for, such as --partition or --account; \
                SBATCH_PARTITION and SBATCH_ACCOUNT set them for this check too";
    ask("sbatch", &["--test-only", "--time=1", "--wrap=true"], hint)?;
    let nodes = remuster_core::wording::counted(nodes, "node");
    Ok(format!("{}, with {nodes}, would accept a job", version.trim()))
}

/// How many CPUs every node with GPUs has for each of them.
pub(crate) fn cpus_per_gpu() -> Result<Option<u32>, Error> {
    let text = call(command("sinfo").args(["--all", "--noheader", "--exact", "--format=%c %G"]))?;
    Ok(text.lines().filter_map(share_of_cpus).min())
}

fn share_of_cpus(line: &str) -> Option<u32> {
    let (cpus, devices) = line.split_once(' ')?;
    let count = |device: &str| {
        device.strip_prefix("gpu:")?.split('(').next()?.rsplit(':').next()?.parse::<u32>().ok()
    };
    let gpus = devices.trim().split(',').filter_map(count).fold(0, u32::saturating_add);
    cpus.parse::<u32>().ok()?.checked_div(gpus).map(|share| share.max(1))
}

/// The cluster's nodes, each with its number of CPUs.
pub(crate) fn all_nodes() -> Result<BTreeMap<String, u32>, Error> {
    let text = call(command("sinfo").args(["--all", "--noheader", "--Node", "--format=%N %c"]))?;
    let node = |line: &str| {
        line.split_once(' ').map(|(name, cpus)| (name.to_owned(), cpus.trim().parse().unwrap_or(0)))
    };
    Ok(text.lines().filter_map(node).collect())
}

pub(crate) fn has_unfit_node(list: &str) -> bool {
    let flags = [
        "--all",
        "--noheader",
        "--Node",
        "--format=%N",
        "--states=drain,down,fail",
        "--nodes",
        list,
    ];
    !list.is_empty()
        && call(command("sinfo").args(flags)).is_ok_and(|names| !names.trim().is_empty())
}

/// One of Slurm's jobs.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Entry {
    pub id: u64,
    pub state: SlurmState,
    pub batch_host: String,
    pub nodes: String,
    /// Whether the job has been chosen for preemption. It may still have a grace period.
    pub preempted: bool,
    /// Why the job is pending.
    pub reason: String,
    pub name: String,
}

impl Entry {
    /// The shortage of nodes that the job is waiting on, if its reason names one.
    pub fn shortage(&self) -> Option<Shortage> {
        let reasons = [
            ("ReqNodeNotAvail", Shortage::OutOfService),
            ("Nodes required", Shortage::OutOfService),
            ("PartitionConfig", Shortage::TooFewNodes),
            ("PartitionNodeLimit", Shortage::TooFewNodes),
            ("BadConstraints", Shortage::TooFewNodes),
        ];
        reasons
            .into_iter()
            .find(|(start, _)| self.reason.starts_with(start))
            .map(|(_, shortage)| shortage)
    }
}

fn state(name: &str) -> SlurmState {
    match name {
        "PENDING" => SlurmState::Pending,
        "RUNNING" => SlurmState::Running,
        "COMPLETING" => SlurmState::Completing,
        "COMPLETED" | "FAILED" | "OUT_OF_MEMORY" => SlurmState::Exited,
        "BOOT_FAIL" => SlurmState::BootFail,
        "CANCELLED" | "DEADLINE" => SlurmState::Cancelled,
        "NODE_FAIL" => SlurmState::NodeFail,
        "PREEMPTED" => SlurmState::Preempted,
        "TIMEOUT" => SlurmState::Timeout,
        // This includes REVOKED, which says that another cluster of a federation has started the job.
        _ => SlurmState::Transitional,
    }
}

/// This user's jobs, with those that have ended in the last few minutes.
#[derive(Clone, Debug, Default)]
pub struct Queue(pub(crate) Vec<Entry>);

impl Queue {
    pub fn read() -> Result<Queue, Error> {
        const FIELDS: &str =
            "--Format=JobID:|,State:|,BatchHost:|,NodeList:|,PreemptTime:|,Reason:|,Name:|";
        let user = format!("--user={}", rustix::process::getuid().as_raw());
        let flags = ["--all", "--federation", "--noheader", "--states=all", &user, FIELDS];
        Ok(Queue::of(&call(command("squeue").args(flags))?))
    }

    fn of(text: &str) -> Queue {
        let mut entries: Vec<Entry> = text.lines().filter_map(entry).collect();
        // In a federation a job has an entry for each cluster, and the one that has run it counts.
        entries.sort_by_key(|entry| (entry.id, entry.state == SlurmState::Transitional));
        entries.dedup_by_key(|entry| entry.id);
        Queue(entries)
    }

    pub(crate) fn get(&self, id: u64) -> Option<&Entry> {
        self.0.iter().find(|entry| entry.id == id)
    }

    pub fn is_live(&self, id: u64) -> bool {
        self.get(id).is_some_and(|entry| entry.state.is_live())
    }
}

fn entry(line: &str) -> Option<Entry> {
    let mut fields =
        line.trim_end().strip_suffix('|')?.splitn(7, '|').map(|own| own.trim().to_owned());
    Some(Entry {
        id: fields.next()?.parse().ok()?,
        state: state(&fields.next()?),
        batch_host: fields.next()?,
        nodes: fields.next()?,
        preempted: fields.next()?.starts_with(|c: char| c.is_ascii_digit()),
        reason: fields.next()?,
        name: fields.next()?,
    })
}

#[test]
fn fuzz_a_name_cannot_shift_the_fields_of_the_queue() {
    remuster_fuzz::text(10_000, &["a|b", "7|RUNNING|n1|n[1-2,7]|N/A|None|x|"], |text| {
        assert!(entry(text).is_none_or(|own| text.contains(&own.nodes)));
        let own = entry(&format!("7|RUNNING|n1|n[1-2,7]|N/A|None|{text}|")).unwrap();
        assert_eq!((own.id, &*own.nodes, &*own.name), (7, "n[1-2,7]", text.trim()));
    });
}

#[test]
fn a_job_that_a_sibling_cluster_runs_is_not_cancelled() {
    let revoked = "7|REVOKED|n/a||N/A|None|j|\n";
    assert!(Queue::of(revoked).is_live(7));
    let both = Queue::of(&format!("{revoked}7|RUNNING|b1|b1|N/A|None|j|"));
    assert_eq!(Vec::from_iter(both.0.iter().map(|own| own.state)), [SlurmState::Running]);
}

#[test]
fn a_gpu_gets_its_share_of_its_nodes_cpus() {
    let cases = [
        ("96 gpu:8", Some(12)),
        ("64 gpu:a100:2(S:0,1),nic:4,gpu:v100:2(S:1)", Some(16)),
        ("2 gpu:4", Some(1)),
        ("64 (null)", None),
    ];
    cases.into_iter().for_each(|(line, share)| assert_eq!(share_of_cpus(line), share, "{line}"));
}
