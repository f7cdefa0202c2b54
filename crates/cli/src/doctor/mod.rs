//! `remuster doctor`: checks the set-up, and changes nothing unless it is told to repair.

mod clusters;
mod deep;
mod home;
mod python;

use std::process::ExitCode;

use serde::Serialize;

use crate::args::ServerBackend as Backend;
use crate::client::Server;
use crate::display::{print_json, print_lines};
use remuster_launcher::{Error, Result};

#[derive(clap::Args)]
pub struct Args {
    /// Fail unless this backend is usable [default: only warn about a cluster that is configured]
    #[arg(long, value_enum)]
    backend: Option<Backend>,
    #[command(flatten)]
    server: Server,
    /// Make a new database of all that can be read of a damaged one, and check nothing else
    #[arg(long, conflicts_with = "backend")]
    repair: bool,
    /// Also rehearse kills, hangs and restores on this machine's devices, which takes up to 5 minutes
    #[arg(long, conflicts_with_all = ["backend", "repair"])]
    deep: bool,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Skipped,
    Warning,
    Error,
}

/// The result of one check, as `--json` prints it. Fields may be added, but never renamed or removed.
#[derive(Serialize)]
struct Check {
    name: &'static str,
    status: Status,
    finding: String,
    hint: Option<String>,
}

impl Check {
    fn ok(name: &'static str, finding: impl ToString) -> Check {
        Check { name, status: Status::Ok, finding: finding.to_string(), hint: None }
    }

    fn skipped(name: &'static str, why: &str) -> Check {
        Check { status: Status::Skipped, ..Check::ok(name, why) }
    }

    fn warning(name: &'static str, finding: impl ToString, hint: impl ToString) -> Check {
        Check { status: Status::Warning, hint: Some(hint.to_string()), ..Check::ok(name, finding) }
    }

    fn error(name: &'static str, finding: impl ToString, hint: impl ToString) -> Check {
        Check { status: Status::Error, ..Check::warning(name, finding, hint) }
    }

    fn of(name: &'static str, outcome: Result<String>) -> Check {
        match outcome.map_err(Error::into_refusal) {
            Ok(finding) => Check::ok(name, finding),
            Err(refusal) => Check::error(name, refusal.error, refusal.hint),
        }
    }

    /// Turns an error into a warning, for something that the user may not need.
    fn softened(self) -> Check {
        let status = if self.status == Status::Error { Status::Warning } else { self.status };
        Check { status, ..self }
    }

    fn lines(&self) -> impl Iterator<Item = String> {
        let status = ["ok", "skipped", "WARNING", "ERROR"][self.status as usize];
        let hint = self.hint.iter().map(|hint| format!("{:21}hint: {hint}", ""));
        [format!("{status:8} {:11} {}", self.name, self.finding)].into_iter().chain(hint)
    }
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let mut checks = if args.repair { home::repair() } else { check_all(args) };
    if args.deep && checks.iter().any(|check| check.name == "torch" && check.status == Status::Ok) {
        checks.extend(deep::checks());
    } else if args.deep {
        checks.push(Check::error("rehearsal", "it needs a PyTorch that works", "fix that first"));
    }
    let ok = checks.iter().all(|check| check.status != Status::Error);
    match args.json {
        true => print_json(&serde_json::json!({"ok": ok, "checks": checks}))?,
        false => print_lines(&checks.iter().flat_map(Check::lines).collect::<Vec<_>>())?,
    }
    Ok(if ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn check_all(args: &Args) -> Vec<Check> {
    let cluster = |backend, name, absence: Option<&str>, look: fn() -> Vec<Check>| match (
        args.backend,
        absence,
    ) {
        (Some(wanted), _) if wanted == backend => look(),
        (Some(_), _) => Vec::new(),
        (None, Some(why)) => vec![Check::skipped(name, why)],
        (None, None) => look().into_iter().map(Check::softened).collect(),
    };
    let machine = || match args.backend {
        Some(Backend::Kubernetes) => vec![Check::skipped("python", "jobs use that of their image")],
        _ => python::checks(),
    };
    let server = || match args.server.any().transpose() {
        None => Check::skipped("server", "none is running; `remuster run` needs none"),
        Some(client) => {
            Check::of("server", client.and_then(|client| client.impatient().describe()))
        }
    };
    // The checks run in parallel, since each may wait for seconds on an import or on the network.
    let parts: [&(dyn Fn() -> Vec<Check> + Sync); 5] = [
        &machine,
        &home::checks,
        &|| vec![server()],
        &|| {
            cluster(
                Backend::Kubernetes,
                "kubernetes",
                clusters::no_kubeconfig(),
                clusters::kubernetes,
            )
        },
        &|| cluster(Backend::Slurm, "slurm", clusters::no_slurm(), clusters::slurm),
    ];
    std::thread::scope(|scope| {
        let joined = parts.map(|part| scope.spawn(part)).map(|thread| thread.join());
        let own = |part: std::thread::Result<_>| {
            part.unwrap_or_else(|why| std::panic::resume_unwind(why))
        };
        joined.into_iter().flat_map(own).collect()
    })
}
