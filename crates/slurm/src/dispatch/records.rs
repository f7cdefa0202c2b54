//! What a dispatcher adds to its job's history, while the job has no controller.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use remuster_core::diagnosis::Finding;
use remuster_core::health::{Evidence, Ledger, State, Subject};
use remuster_core::journal::Journal;
use remuster_core::model::id::Uid;
use remuster_core::model::record::{Action, Class, Incident, Phase, Report, Summary, printable};
use remuster_store::log::{Record, Source, Writer};
use remuster_store::wall_clock;
use remuster_store::{Changes, Database, Home};

use super::Result;
use remuster_core::model::allocation::{Cause, Stop};

/// The size limit of a dispatcher's log, which gets only a few lines for each allocation.
const LOG_BYTES_MAX: u64 = 16 << 20;
const OUTPUT_LINES_SHOWN: usize = 3;

pub struct Records {
    uid: Uid,
    log: Writer,
    attempt: u32,
}

pub fn evidence(id: &str, cause: Cause, job: &Summary, output: &Path) -> String {
    let why = job.reason.as_deref().unwrap_or("a node failed");
    let what = match cause {
        Cause::TimeLimit => "reached its time limit".into(),
        Cause::Preempted => "was preempted".into(),
        Cause::Cancelled => "was cancelled".into(),
        Cause::Unbegun => format!("could not begin the job: {why}"),
        Cause::Stranded => format!("had too few nodes left: {why}"),
        Cause::HostLost => "lost the node of its script".into(),
        Cause::Broken | Cause::Over => {
            let output =
                String::from_utf8_lossy(&std::fs::read(output).unwrap_or_default()).into_owned();
            let lines: Vec<&str> = output.lines().filter(|line| !line.is_empty()).collect();
            match &lines[lines.len().saturating_sub(OUTPUT_LINES_SHOWN)..] {
                [] => "ended with no output; its nodes must have this program and this home".into(),
                last => format!("could not run the job: {}", last.join("; ")),
            }
        }
    };
    format!("allocation {id} {what}")
}

/// The nodes that are blamed in the incidents after the number `seen`.
pub fn culprits(report: &Report, seen: u32) -> impl Iterator<Item = String> {
    let is_nodes = move |own: &&Incident| {
        own.number > seen && matches!(own.class, Class::Node | Class::Device)
    };
    report.incidents.iter().filter(is_nodes).flat_map(|incident| incident.nodes.iter().cloned())
}

/// The nodes that the ledger does not list as healthy, whether or not it has put them on hold.
pub fn unhealthy(database: &Database) -> Result<BTreeSet<String>> {
    let (mut ledger, now) = (Ledger::default(), wall_clock());
    database.load_ledger(&mut ledger)?;
    let doubted = ledger.entries().filter(|(_, health)| health.state(now) != State::Healthy);
    Ok(doubted.map(|(subject, _)| subject.node.clone()).collect())
}

/// The nodes to exclude, quarantined ones first, and the number of those.
pub fn unfit(database: &Database, failed: &[String]) -> Result<(Vec<String>, usize)> {
    let (mut ledger, now) = (Ledger::default(), wall_clock());
    database.load_ledger(&mut ledger)?;
    let that_are = |state| {
        let found = ledger.entries().filter(move |(_, health)| health.state(now) == state);
        found.map(|(subject, _)| subject)
    };
    let (whole, devices): (Vec<_>, Vec<_>) =
        that_are(State::Quarantined).partition(|own| own.device.is_none());
    let doubted = devices.into_iter().chain(that_are(State::Held)).map(|own| &own.node);
    let mut nodes: Vec<String> = whole.iter().map(|own| own.node.clone()).collect();
    for node in doubted.filter(|node| !failed.contains(node)).chain(failed) {
        nodes.extend((!nodes.contains(node)).then(|| node.clone()));
    }
    Ok((nodes, whole.len()))
}

/// Whether the end of the allocation with this number has been recorded, as by an earlier dispatcher.
pub fn has_end_of(report: &Report, allocation: u32) -> bool {
    report.incidents.last().is_some_and(|last| last.allocation == Some(allocation))
}

/// The incident of a device for which the job has left its allocation. The allocation's end is part of that.
pub fn cause_of_leaving(report: &Report) -> Option<&Incident> {
    let last = report
        .incidents
        .last()
        .filter(|last| last.class == Class::Device && last.allocation.is_none())?;
    let has_not_run_since = last.attempt + 1 == report.job.attempts
        && matches!(last.action, Action::Restart | Action::None);
    has_not_run_since.then_some(last)
}

/// Stores what the journal has added, with this summary.
fn amend(database: &Database, mut journal: Journal, summary: Summary) -> Result<()> {
    let mut changes = Changes::default();
    std::iter::from_fn(|| journal.poll_record()).for_each(|record| changes.take(record));
    database.amend(&journal.summarize(summary), &changes)
}

impl Records {
    pub fn new(home: &Home, uid: &Uid) -> Records {
        let log = Writer::new(&home.logs(uid), "dispatcher", LOG_BYTES_MAX);
        Records { uid: uid.to_owned(), log, attempt: 0 }
    }

    pub fn say(&mut self, text: &str) {
        let bytes = format!("remuster: {}\n", printable(text)).into_bytes();
        let record =
            Record { time: wall_clock(), attempt: self.attempt, source: Source::Remuster, bytes };
        // The job goes on without its log.
        let _ = self.log.append(&record);
    }

    /// Records the end of an allocation, with the node that was lost if it ended so.
    pub fn note(
        &mut self,
        database: &mut Database,
        allocation: u32,
        finding: Finding,
        node: Option<String>,
        goes_on: bool,
    ) -> Result<()> {
        let report = database.report(&self.uid)?.filter(|report| !has_end_of(report, allocation));
        let Some(report) = report else { return Ok(()) };
        let now = wall_clock();
        if let Some(node) = &node {
            let mut ledger = Ledger::default();
            database.load_ledger(&mut ledger)?;
            ledger.record_fault(
                now,
                Subject::node(node),
                Evidence::Strong,
                &finding.evidence,
                false,
            );
            database.save_ledger(&ledger)?;
        }
        let news = format!("{}; asking for another", finding.evidence);
        let mut journal = Journal::reopened(now, &report);
        let incident = journal.draft(now, finding, node);
        self.attempt = incident.attempt;
        let action = if goes_on { Action::Restart } else { Action::Fail };
        match cause_of_leaving(&report).filter(|_| goes_on) {
            Some(cause) => journal.extend_to_next_allocation(cause.clone(), allocation),
            None => journal.end_allocation(Incident {
                action,
                allocation: Some(allocation),
                ..incident
            }),
        }
        let summary = Summary {
            phase: Phase::Restarting,
            reason: None,
            ranks: Vec::new(),
            spares: Vec::new(),
            ..report.job
        };
        amend(database, journal, summary)?;
        if goes_on {
            self.say(&news);
        }
        Ok(())
    }

    /// Records the job's end as `how` says, unless the job has recorded its own.
    pub fn conclude(
        &mut self,
        database: &mut Database,
        how: Option<Stop>,
        ttl: Option<Duration>,
    ) -> Result<()> {
        let is_suspended = how.as_ref().is_some_and(|how| how.phase == Phase::Aborted);
        let report = database.report(&self.uid)?.filter(|report| !report.job.phase.has_ended());
        if let Some(report) = report {
            let unrecorded =
                || (Phase::Failed, "it has ended, and could not record how".into(), None);
            let (phase, reason, signal) =
                how.map_or_else(unrecorded, |how| (how.phase, how.reason, how.signal));
            let now = wall_clock();
            let mut journal = Journal::reopened(now, &report);
            if is_suspended {
                journal.end_wait_for_allocation(now);
            }
            journal.end(now);
            amend(
                database,
                journal,
                Summary {
                    phase,
                    reason: Some(reason),
                    suspended: is_suspended && signal.is_none(),
                    signal,
                    ..report.job
                },
            )?;
        }
        database.retire(&[(&self.uid, ttl.filter(|_| !is_suspended).map(|ttl| wall_clock() + ttl))])
    }
}
