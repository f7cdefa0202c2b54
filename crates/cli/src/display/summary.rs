//! The summary that a command prints last: how the job ended, and why.

use std::sync::mpsc;
use std::time::Duration;

use remuster_controller::Outcome;
use remuster_core::model::record::{Phase, Report};

use crate::display::describe;
use remuster_launcher::say;

/// Only the end of a traceback is shown, as it says the most. `remuster report` has all of it.
const DETAIL_LINES_MAX: usize = 16;
const INCIDENTS_SHOWN: usize = 5;
/// A pipe that nobody reads must not keep a finished job, and its allocation, alive.
const PATIENCE: Duration = Duration::from_secs(5);

/// Builds an outcome from a stored report, for a job whose controller this command did not run.
pub fn of_report(mut report: Report, store_error: Option<String>) -> Outcome {
    let recent_incidents =
        report.incidents.split_off(report.incidents.len().saturating_sub(INCIDENTS_SHOWN));
    Outcome {
        summary: report.job,
        recent_incidents,
        store_error,
        stranded: None,
        output_error: None,
    }
}

pub fn print(outcome: &Outcome) {
    let text = render(outcome);
    let (done, printed) = mpsc::channel();
    std::thread::spawn(move || {
        say(&text);
        done.send(())
    });
    let _ = printed.recv_timeout(PATIENCE);
}

fn render(outcome: &Outcome) -> String {
    let Outcome { summary, recent_incidents, store_error, .. } = outcome;
    let mut lines = Vec::new();
    // Only a job that failed needs a traceback here. For the others, a line says enough.
    let (fatal, survived) = match recent_incidents.split_last() {
        // A task's output has been shown already.
        Some((last, rest)) if summary.phase == Phase::Failed && last.task.is_none() => {
            (Some(last), rest)
        }
        _ => (None, &recent_incidents[..]),
    };
    let omitted = summary.incident_count as usize - recent_incidents.len();
    if omitted > 0 {
        lines.push(format!("  ({omitted} earlier not shown)"));
    }
    let root = fatal.map(|fatal| fatal.root(recent_incidents).number);
    for incident in survived.iter().chain(fatal) {
        let own = match root == Some(incident.number) || fatal == Some(incident) {
            true => describe::incident(incident, DETAIL_LINES_MAX),
            false => vec![describe::incident_line(incident)],
        };
        lines.extend(own.into_iter().map(|line| format!("  {line}")));
    }
    if let Some(root) = root.filter(|&root| fatal.is_some_and(|fatal| fatal.number != root)) {
        lines.push(format!("  It made no progress after incident {root}, so fix that first."));
    }
    if !summary.unreaped_pids.is_empty() {
        lines.push(format!(
            "  WARNING: these processes outlived SIGKILL: {:?}",
            summary.unreaped_pids
        ));
    }
    if let Some(error) = &outcome.output_error {
        lines.push(format!("  error: the job's output is incomplete: {error}"));
        lines.push(format!(
            "  To read it, run `remuster logs {}`.",
            describe::shell_word(&summary.name)
        ));
    }
    if let Some(error) = store_error {
        lines.push(format!("  WARNING: the job's history is incomplete: {error}"));
    } else if summary.incident_count > 0 {
        lines.push(format!(
            "  For more, run `remuster report {}`.",
            describe::shell_word(&summary.name)
        ));
    }
    if summary.tasks.is_some_and(|tasks| tasks.partial) {
        let name = describe::shell_word(&summary.name);
        lines.push(format!(
            "  Its output is partial. To run the rest, start it again with --name {name}."
        ));
    }
    let gap = if lines.is_empty() { "" } else { "\n" };
    lines.insert(0, format!("{gap}remuster: {}", describe::job_line(summary)));
    lines.join("\n")
}
