//! What a job asks of Slurm, and the one call to sbatch.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::time::Duration;

use remuster_core::job::dispatch::Limits;
use remuster_core::model::id::Uid;
use remuster_store::{Home, Runner, write_whole};
use serde::{Deserialize, Serialize};

use crate::commands::{self, Error};
use crate::files::{CommandLine, Files};

/// The batch script. Everything that varies is passed as an argument.
const SCRIPT: &str =
    "#!/bin/sh\nexport REMUSTER_HOME=\"$1\"\noutput=$2\nshift 2\nexec \"$@\" >>\"$output\" 2>&1\n";
/// Options that are refused, since with them sbatch would not submit one job to this cluster and print its
/// id.
const REFUSED: [&str; 15] = [
    "--help",
    "-h",
    "--usage",
    "--version",
    "-V",
    "--array",
    "-a",
    "--wrap",
    "--wait",
    "-W",
    "--test-only",
    "--clusters",
    "-M",
    "--hold",
    "-H",
];
/// Options that remuster sets itself, each with a hint at what to use instead.
const OWN: [(&[&str], &str); 5] = [
    (&["--nodes", "-N"], "say how many nodes with --nnodes"),
    (&["--job-name", "-J"], "name the job with --name"),
    (
        &["--output", "-o", "--error", "-e"],
        "the command prints the job's output, and `remuster logs` keeps it",
    ),
    (&["--chdir", "-D"], "the job runs in the directory of the command"),
    (
        &["--signal", "--requeue"],
        "remuster has the job save and submits it again; see --warn-before",
    ),
];
/// Prefixes of the options by which a user says how much of a node the job gets.
const CPU_OPTIONS: [&str; 8] =
    ["--cpus-per", "--mincpus", "--ntasks", "--exclusive", "--oversubscribe", "-c", "-n", "-s"];
/// The `SLURM_` variables that sbatch keeps, which say where Slurm is and who is asking. The others describe
/// an enclosing allocation.
const KEPT: [&str; 3] = ["SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"];

/// What a job asks of Slurm. This is stored: fields may be added, with a default, but never renamed or
/// removed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Request {
    /// The job's working directory.
    #[serde(default)]
    pub directory: OsString,
    /// How long a server keeps the job after its end.
    #[serde(default)]
    pub ttl: Option<Duration>,
    /// Present for a job that an earlier remuster began, whose allocation may still be reading it.
    #[serde(rename = "invocation", default, skip_serializing_if = "Option::is_none")]
    pub command_line: Option<CommandLine>,
    /// The minimum and maximum number of nodes.
    pub nodes: (u32, u32),
    /// The minimum number of nodes once some have failed.
    pub nodes_least: u32,
    /// The CPUs to ask for on each node. Without this or an option for CPUs or GPUs, the job takes whole
    /// nodes.
    pub cpus: Option<u32>,
    /// The user's sbatch options, each as one argument.
    pub options: Vec<String>,
    /// How long before its time limit the job is to stop.
    pub warning: Duration,
    /// How long the batch script may go without a heartbeat before it counts as lost.
    pub silence: Duration,
    pub allocations_max: u32,
    /// Whether the job belongs to the home's server.
    pub served: bool,
}

/// Checks one of the user's sbatch options. An error is the remedy.
pub fn option(word: &str) -> Result<String, String> {
    let name = if word.starts_with("--") { word.split('=').next() } else { word.get(..2) };
    let name = name.filter(|name| name.starts_with('-') && name.len() > 1 && *name != "--");
    let name = name.ok_or("write one option as one word, as in --sbatch=--mem=8G")?;
    // sbatch takes any abbreviation that is not ambiguous.
    let is_meant = |full: &&&str| full.starts_with(name);
    if let Some(full) = REFUSED.iter().find(is_meant) {
        return Err(format!("remuster cannot follow a job with {full}"));
    }
    let own = OWN.iter().find(|(names, _)| names.iter().any(|full| is_meant(&full)));
    own.map_or(Ok(word.to_owned()), |(_, remedy)| Err(remedy.to_string()))
}

/// The time limit among these options, if they have one that is finite.
pub fn time_limit(options: &[String]) -> Option<Duration> {
    let text = options
        .iter()
        .rev()
        .find_map(|own| own.strip_prefix("--time=").or(own.strip_prefix("-t")))?;
    let (days, rest) = text.split_once('-').map_or((None, text), |(days, rest)| (Some(days), rest));
    let parts: Vec<u32> = days
        .into_iter()
        .chain(rest.split(':'))
        .map(|own| own.parse().ok())
        .collect::<Option<_>>()?;
    let first = match (days, parts.len()) {
        (Some(_), _) => 0,
        (None, 3) => 1,
        _ => 2,
    };
    let units = &[86_400, 3600, 60, 1][first..];
    let seconds: u64 = parts.iter().zip(units).map(|(&count, unit)| u64::from(count) * unit).sum();
    // Slurm rounds up to minutes.
    (seconds > 0).then(|| Duration::from_secs(seconds.next_multiple_of(60)))
}

pub(super) struct Submission<'a> {
    pub home: &'a Home,
    pub uid: &'a Uid,
    pub number: u32,
    /// The job's name in Slurm, by which it is found in the queue.
    pub name: &'a str,
    pub excluded: &'a [String],
    /// Whether nodes have failed the job, so that it accepts `nodes_least`.
    pub is_short: bool,
    /// The job's claim. sbatch inherits it, so that no later dispatcher looks for the job before it is in the
    /// queue.
    pub lock: &'a File,
}

impl Request {
    pub(super) fn limits(&self) -> Limits {
        Limits { silence: self.silence, allocations_max: self.allocations_max, served: self.served }
    }

    pub fn runner(&self) -> Runner {
        if self.served { Runner::Server } else { Runner::Dispatcher }
    }

    /// The list for `--exclude`. It includes the user's own exclusions, which a later list would otherwise
    /// replace.
    pub(super) fn exclusions(&self, nodes: &[String]) -> String {
        let own = self
            .options
            .iter()
            .filter_map(|option| option.strip_prefix("--exclude=").or(option.strip_prefix("-x")));
        own.chain(nodes.iter().map(String::as_str)).collect::<Vec<_>>().join(",")
    }

    fn size(&self) -> Result<Vec<String>, Error> {
        let has = |starts: &[&str]| {
            self.options.iter().any(|own| starts.iter().any(|start| own.starts_with(start)))
        };
        Ok(match self.cpus {
            _ if has(&CPU_OPTIONS) => Vec::new(),
            Some(cpus) => vec!["--ntasks-per-node=1".into(), format!("--cpus-per-task={cpus}")],
            None if has(&["--gpus", "--gres", "-G"]) => {
                // By default all of a node's ranks would share one CPU.
                Vec::from_iter(
                    commands::cpus_per_gpu()?.map(|cpus| format!("--cpus-per-gpu={cpus}")),
                )
            }
            None => vec!["--exclusive".into()],
        })
    }

    /// Returns Slurm's id for the job.
    pub(super) fn submit(&self, submission: Submission<'_>) -> Result<u64, Error> {
        let Submission { home, uid, number, name, excluded, is_short, lock } = submission;
        let failed = |error: std::io::Error| Error { text: error.to_string(), is_transient: false };
        let files = Files::of(home, uid);
        write_whole(&files.path("script"), |mut file| file.write_all(SCRIPT.as_bytes()))
            .map_err(failed)?;
        let mut sbatch = commands::command("sbatch");
        for (name, _) in std::env::vars_os() {
            let is_inherited = name.to_str().is_some_and(|name| {
                let is_unwanted =
                    matches!(name, "SBATCH_WAIT" | "SBATCH_ARRAY_INX" | "SBATCH_CLUSTERS");
                let is_private = name == "REMUSTER_WEBHOOK";
                is_unwanted || is_private || (name.starts_with("SLURM_") && !KEPT.contains(&name))
            });
            is_inherited.then(|| sbatch.env_remove(name));
        }
        let (excluded, least) =
            (self.exclusions(excluded), if is_short { self.nodes_least } else { self.nodes.0 });
        sbatch.arg("--export=ALL").args(self.size()?).args(&self.options);
        sbatch.args((!excluded.is_empty()).then(|| format!("--exclude={excluded}")));
        sbatch.args([format!("--nodes={least}-{}", self.nodes.1), format!("--job-name={name}")]);
        sbatch.arg(format!("--signal=B:USR1@{}", self.warning.as_secs().clamp(1, u16::MAX.into())));
        sbatch.args(["--no-kill", "--no-requeue", "--parsable", "--output=/dev/null"]);
        sbatch.arg(
            [OsString::from("--chdir="), self.directory.clone()].into_iter().collect::<OsString>(),
        );
        sbatch.args([files.path("script"), home.path().into(), files.output(number)]);
        sbatch.arg(program().map_err(failed)?).args(["allocation", uid, &number.to_string()]);
        let answer = commands::call(sbatch.stdin(lock.try_clone().map_err(failed)?))?;
        let id = answer.lines().rev().find_map(|line| line.split(';').next()?.trim().parse().ok());
        id.ok_or(Error {
            text: format!("sbatch has answered `{}`", answer.trim()),
            is_transient: true,
        })
    }
}

/// The path of this program, which after an upgrade holds its replacement.
pub fn program() -> std::io::Result<std::path::PathBuf> {
    let path = std::env::current_exe()?;
    Ok(path
        .to_str()
        .and_then(|path| path.strip_suffix(" (deleted)"))
        .map_or(path.clone(), Into::into))
}

#[test]
fn time_limits_are_read_as_sbatch_reads_them() {
    let cases = [
        ("90", 90),
        ("1:30", 2),
        ("4:00:00", 240),
        ("1-12", 2160),
        ("0-1:05", 65),
        ("1-0:0:1", 1441),
    ];
    for (text, minutes) in cases {
        let options = ["-t5".to_owned(), format!("--time={text}"), "--time-min=1".into()];
        assert_eq!(time_limit(&options), Some(Duration::from_secs(60 * minutes)), "{text}");
    }
    for text in ["0", "UNLIMITED", "-1"] {
        assert_eq!(time_limit(&[format!("--time={text}")]), None, "{text}");
    }
}
