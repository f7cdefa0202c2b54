//! `remuster doctor --deep`: rehearses faults in real jobs on this machine's devices, in a home of their own.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, io};

use remuster_agent::{machine_gpus, process};
use remuster_core::model::record::{Class, Incident, Origin, Phase, Report};
use remuster_core::text::clipped;
use remuster_core::wording::{counted, remedy};
use remuster_store::{Database, Home};

use super::Check;

const SCRIPT: &str = include_str!("../../../../python/remuster/_rehearsal.py");
/// All the jobs together get this long.
const TIME_MAX: Duration = Duration::from_secs(280);
/// The rank that meets the faults, as in the script.
const CULPRIT: u32 = 1;
/// Three ranks are the fewest among which two can outvote one.
const RANKS_MIN: usize = 3;
const RANKS_MAX: usize = 8;
const HINT: &str = "please send this table to remuster's developers, with the output of `nvidia-smi` if there are GPUs";

struct Fault {
    /// Its name in the table and in the script.
    name: &'static str,
    what: &'static str,
    class: Class,
    needs_gpu: bool,
}

const fn fault(name: &'static str, what: &'static str, class: Class, needs_gpu: bool) -> Fault {
    Fault { name, what, class, needs_gpu }
}

const FAULTS: [Fault; 7] = [
    fault("kill", "a rank is killed", Class::Transient, false),
    fault("error", "a rank raises an error", Class::User, false),
    fault("sleep", "a rank hangs in Python", Class::Transient, false),
    fault("collective", "a rank adds a collective", Class::User, false),
    fault("notice", "a rank gets SIGTERM", Class::Planned, false),
    fault("kernel", "a rank hangs in a kernel", Class::Transient, true),
    fault("access", "a kernel makes an illegal access", Class::User, true),
];

struct Job {
    report: Report,
    digest: Option<String>,
}

struct Rehearsal {
    ranks: usize,
    deadline: Instant,
}

impl Rehearsal {
    fn run(&self, way: &str, faults: &[&Fault]) -> io::Result<Job> {
        let directory = tempfile::tempdir()?;
        let home = Home::new(directory.path().join("home"));
        fs::write(directory.path().join("rehearsal.py"), SCRIPT)?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args([
            "run",
            "--standalone",
            "--name=rehearsal",
            "--snapshots=1",
            "--hang-timeout=8s",
        ]);
        command.args([
            format!("--nproc-per-node={}", self.ranks),
            format!("--max-restarts={}", faults.len()),
        ]);
        command.args(["rehearsal.py", way]).args(faults.iter().map(|fault| fault.name));
        // The job is to be this machine's alone, whatever launcher or allocation the doctor runs under.
        let inherited = std::env::vars_os().map(|(name, _)| name);
        for name in inherited.filter(|name| {
            ["PET_", "SLURM_"].iter().any(|own| name.to_string_lossy().starts_with(own))
        }) {
            command.env_remove(name);
        }
        command
            .current_dir(directory.path())
            .env("REMUSTER_HOME", home.path())
            // cuBLAS gives the same bits in each run only with a fixed workspace.
            .env("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            .stdin(Stdio::null());
        let patience = self.deadline.saturating_duration_since(Instant::now());
        let (_, [stdout, stderr]) = process::output_within(&mut command, patience)?;
        let read = || {
            let database = Database::open_existing(&home).ok()??;
            database.report(&database.find("rehearsal").ok()??.summary.uid).ok()?
        };
        let said = stderr.lines().find(|line| !line.is_empty()).unwrap_or("the time is up");
        let report = read().ok_or_else(|| io::Error::other(format!("it did not start: {said}")))?;
        let digest =
            stdout.lines().find_map(|line| line.strip_prefix("digest ")).map(str::to_owned);
        Ok(Job { report, digest })
    }

    /// Runs the script with no fault and then with `faults`. Returns the second job, and a check of its weights.
    fn compare(
        &self,
        name: &'static str,
        way: &str,
        faults: &[&Fault],
    ) -> Result<(Job, Check), Check> {
        let failed = |why: String| Check::error(name, clipped(&why, 300), HINT);
        let run = |faults| self.run(way, faults).map_err(|error| failed(error.to_string()));
        let clean = run(&[])?;
        if clean.digest.is_none() {
            return Err(failed(format!("the job with no fault {}", ending(&clean.report))));
        }
        let faulty = run(faults)?;
        let count = counted(faults.len() as u64, "fault");
        let check = match &faulty.digest {
            None => failed(format!("the job with {count} {}", ending(&faulty.report))),
            digest if *digest != clean.digest => {
                failed(format!("after {count}, the weights differ from those of a run with none"))
            }
            _ => Check::ok(
                name,
                format!("after {count}, the weights have the same bits as in a run with none"),
            ),
        };
        Ok((faulty, check))
    }
}

fn ending(report: &Report) -> String {
    let cause =
        report.incidents.last().map(|last| format!(": {}", last.headline())).unwrap_or_default();
    let how = if report.job.phase == Phase::Failed { "failed" } else { "did not finish in time" };
    format!("{how}{cause}")
}

fn judge(
    name: &'static str,
    fault: &Fault,
    incident: Option<&Incident>,
    origins: &[Origin],
) -> Check {
    let Some(incident) = incident else {
        return Check::error(name, format!("{}: no incident was recorded", fault.what), HINT);
    };
    let is_restored = incident.restored_from.is_some_and(|origin| origins.contains(&origin));
    if (incident.rank, incident.class, is_restored) == (Some(CULPRIT), fault.class, true) {
        return Check::ok(name, format!("{}: it was named; {}", fault.what, remedy(incident)));
    }
    let found = format!(
        "{} ({}); {}",
        clipped(&incident.headline(), 200),
        incident.class,
        remedy(incident)
    );
    Check::error(name, format!("{}, which is rank {CULPRIT}: {found}", fault.what), HINT)
}

fn warmth(report: &Report) -> Check {
    let restarts = report.attempt_history.get(1..).unwrap_or_default();
    match restarts.iter().find_map(|attempt| attempt.cold_reason.as_ref()) {
        Some(reason) => Check::warning("warm", format!("a restart was cold: {reason}"), HINT),
        None => Check::ok(
            "warm",
            format!("all of {} were warm", counted(restarts.len() as u64, "restart")),
        ),
    }
}

pub(super) fn checks() -> Vec<Check> {
    let gpus = machine_gpus().len();
    let rehearsal =
        Rehearsal { ranks: gpus.clamp(RANKS_MIN, RANKS_MAX), deadline: Instant::now() + TIME_MAX };
    let devices = if gpus == 0 {
        "the CPU, with gloo".into()
    } else {
        format!("{}, with NCCL", counted(gpus as u64, "GPU"))
    };
    let mut checks = vec![Check::ok(
        "rehearsal",
        format!("{} ranks of DDP and FSDP2 on {devices}", rehearsal.ranks),
    )];
    let (faults, skipped): (Vec<&Fault>, Vec<&Fault>) =
        FAULTS.iter().partition(|fault| gpus > 0 || !fault.needs_gpu);
    match rehearsal.compare("snapshots", "restart", &faults) {
        Ok((job, weights)) => {
            let mut incidents = job.report.incidents.iter().filter(|own| own.class != Class::Watch);
            // A rank that is told to leave has a checkpoint written, which is as new as the snapshot.
            let origins = |fault: &Fault| match fault.class {
                Class::Planned => &[Origin::Memory, Origin::Checkpoint][..],
                _ => &[Origin::Memory],
            };
            checks.extend(
                faults
                    .iter()
                    .map(|fault| judge(fault.name, fault, incidents.next(), origins(fault))),
            );
            checks.extend(skipped.iter().map(|fault| Check::skipped(fault.name, "it needs a GPU")));
            checks.extend([warmth(&job.report), weights]);
        }
        Err(check) => return checks.into_iter().chain([check]).collect(),
    }
    match rehearsal.compare("in-process", "in-process", &faults[..1]) {
        Ok((job, weights)) => checks.extend([
            judge("survivors", faults[0], job.report.incidents.first(), &[Origin::Peer]),
            weights,
        ]),
        Err(check) => checks.push(check),
    }
    checks
}
