//! Tells the first cause of a fault from its victims.

mod exit;
mod hang;
pub mod signatures;
pub mod stack;
pub mod straggler;
pub mod traceback;
pub mod watchdog;
pub mod xid;

#[cfg(test)]
mod tests;

use std::time::Duration;

pub use hang::diagnose_hang;

use crate::model::node::{Exit, RankStatus};
use crate::model::pod::PodStatus;
use crate::model::record::{Action, Class, Incident, Kind};
use crate::model::signature::Signature;
use crate::{Signal, Time};

/// The reason given for not restarting a job whose ranks a user has stopped directly.
pub const ENDED_ON_PURPOSE: &str = "it was ended on purpose, so it is not restarted";

#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub kind: Kind,
    pub class: Class,
    pub rank: Option<u32>,
    pub evidence: String,
    pub detail: Option<String>,
    pub hint: Option<String>,
    /// Whether the evidence names an error, so that a repeat can be recognised. An exit code names none.
    pub specific: bool,
    pub ago: Duration,
    pub victims: Vec<u32>,
    pub exit_code: Option<i32>,
    pub task: Option<u32>,
    /// Why the job must end rather than restart, if it must.
    pub no_restart: Option<String>,
    pub error: Option<ErrorKind>,
}

/// The errors of a script that have remedies of their own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ErrorKind {
    /// A person has pressed Ctrl-C, or has quit the debugger.
    Interrupt,
    /// A module, or a name in one, is missing.
    Import,
    /// A memory allocation has failed.
    Memory,
    /// The training API has found its state invalid, and has refused to continue.
    Recovery,
}

impl Finding {
    /// Whether a rank has raised an error or crashed by itself.
    pub(crate) fn is_crash(&self) -> bool {
        matches!(self.kind, Kind::Exit | Kind::Signal) && !self.was_killed()
    }

    /// Whether a signal from outside has ended the culprit.
    pub(crate) fn was_killed(&self) -> bool {
        self.exit_code.is_some_and(|code| crate::Signal(code - 128).is_from_outside())
    }

    pub fn new(kind: Kind, class: Class, evidence: String, ago: Duration) -> Finding {
        Finding {
            kind,
            class,
            rank: None,
            evidence,
            detail: None,
            hint: None,
            specific: false,
            ago,
            victims: Vec::new(),
            exit_code: None,
            task: None,
            no_restart: None,
            error: None,
        }
    }

    /// The evidence without its numbers, since pids, ports and sizes differ between repeats of an error.
    pub fn fingerprint(&self) -> String {
        self.evidence.chars().filter(|c| !c.is_ascii_digit()).collect()
    }

    /// Whether the same processes might get through the step at a second try.
    pub fn is_transient(&self) -> bool {
        match (self.kind, self.class) {
            (Kind::Exit, Class::Transient) => true,
            // Fragmentation alone can make an allocation fail.
            (Kind::Exit, Class::User) => self.error == Some(ErrorKind::Memory),
            (Kind::Hang, _) => self.rank.is_none(),
            _ => false,
        }
    }

    /// Converts the finding to an incident that has no remedy yet.
    pub fn into_incident(
        self,
        number: u32,
        attempt: u32,
        now: Time,
        node: Option<String>,
    ) -> Incident {
        let Finding {
            kind,
            class,
            rank,
            evidence,
            detail,
            hint,
            victims,
            ago,
            exit_code,
            task,
            ..
        } = self;
        Incident {
            number,
            attempt,
            at_ms: now - ago,
            kind,
            class,
            rank,
            pod: None,
            task,
            nodes: node.iter().cloned().collect(),
            node,
            evidence,
            exit_code,
            detail,
            hint,
            victims,
            action: Action::None,
            strategy: None,
            tried: Vec::new(),
            charged: false,
            downtime_ms: None,
            phases_ms: Default::default(),
            steps_lost: None,
            restored_from: None,
            inexact: Vec::new(),
            part_of: None,
            allocation: None,
        }
    }

    /// Counts as victims all ranks but the culprit, those that had finished, and `accomplices`.
    pub fn with_victims(mut self, ranks: &[RankStatus], accomplices: &[u32]) -> Finding {
        self.victims = ranks
            .iter()
            .filter(|r| {
                Some(r.rank) != self.rank && !r.finished() && !accomplices.contains(&r.rank)
            })
            .map(|r| r.rank)
            .collect();
        self
    }
}

#[derive(Debug, PartialEq)]
pub struct Diagnosis {
    pub finding: Finding,
    /// Whether the finding is final. If it is not, a better explanation may be about to arrive.
    pub certain: bool,
    /// Whether the cause may be a signal to the whole job that has merely reached this rank first.
    pub maybe_interrupted: bool,
}

/// Explains the failed ranks, if there are any.
pub fn diagnose_exits(ranks: &[RankStatus], signatures: &[Signature]) -> Option<Diagnosis> {
    let explain = |rank: &RankStatus| {
        let exit = rank.failure()?;
        let exit_code = rank.exit.as_ref().map(|exit| exit.end.code());
        Some(Finding { exit_code, ..exit::explain(rank, &exit, signatures) })
    };
    let mut failures: Vec<Finding> = ranks.iter().filter_map(explain).collect();
    failures.sort_by_key(|f| (f.class == Class::Victim, std::cmp::Reverse(f.ago)));
    let first = failures.first()?.clone();
    if first.class == Class::Victim {
        let finding = behind_victim(first, ranks, signatures).with_victims(ranks, &[]);
        return Some(Diagnosis { finding, certain: false, maybe_interrupted: false });
    }
    let alike: Vec<u32> =
        failures.iter().filter(|f| f.evidence == first.evidence).filter_map(|f| f.rank).collect();
    // Slurm and `pkill` signal the ranks and the launcher one after another.
    let maybe_interrupted = ranks.iter().filter(|r| Some(r.rank) == first.rank).any(|r| {
        let ended_by = |exit: Exit| Signal::ENDING.contains(&Signal(exit.end.code() - 128));
        r.obeyed.is_some() || r.failure().is_some_and(ended_by)
    });
    let finding = first.with_victims(ranks, &alike);
    Some(Diagnosis { finding, certain: !maybe_interrupted, maybe_interrupted })
}

/// Explains the first rank to have crashed after its script had finished, if any has.
pub fn diagnose_late_crash(ranks: &[RankStatus]) -> Option<Finding> {
    let crashed = ranks.iter().filter(|rank| rank.crashed_after_script());
    let exits = crashed.filter_map(|rank| Some((rank, rank.exit.as_ref()?)));
    exits.max_by_key(|(_, exit)| exit.ago).map(|(rank, exit)| exit::after_script(rank, exit))
}

/// Explains the first of a pod's containers to have failed.
pub fn diagnose_pod(status: &PodStatus, ago: Duration) -> Finding {
    let Some(failure) = status.failures.first().cloned() else {
        return Finding::new(Kind::Exit, Class::User, "ended".into(), ago);
    };
    let exit = Exit { end: failure.end, ago, asked: false, oom: failure.oom };
    let traceback_ago = failure.stderr.contains(traceback::HEADER).then_some(ago);
    let (stderr, stdout) = (failure.stderr, failure.stdout);
    let rank = RankStatus { traceback_ago, stderr, stdout, ..RankStatus::default() };
    let finding = match failure.reason {
        Some(reason) => Finding::new(Kind::Exit, Class::User, reason, ago),
        None => exit::explain(&rank, &exit, &[]),
    };
    Finding { rank: None, exit_code: Some(exit.end.code()), ..finding }
}

/// Looks for the cause among the ranks that have not failed, when every failed rank has only lost a peer.
fn behind_victim(victim: Finding, ranks: &[RankStatus], signatures: &[Signature]) -> Finding {
    if let Some(finding) = raised_first(ranks, signatures).or_else(|| left_early(ranks)) {
        return finding;
    }
    let silent: Vec<&RankStatus> =
        ranks.iter().filter(|r| r.exit.is_none() && r.traceback_ago.is_none()).collect();
    let culprit = match silent[..] {
        [only] => Some(only),
        _ => hang::odd_one_out(&silent),
    };
    match culprit {
        Some(rank) => {
            hang::stuck(rank, format!("silent while its peers failed with: {}", victim.evidence))
        }
        None => Finding { class: Class::Transient, rank: None, ..victim },
    }
}

/// Explains the first rank that has raised an error of its own but has not yet exited.
fn raised_first(ranks: &[RankStatus], signatures: &[Signature]) -> Option<Finding> {
    ranks
        .iter()
        .filter(|r| r.exit.is_none())
        .filter_map(|r| exit::raised(r, signatures))
        .filter(|f| f.class != Class::Victim)
        .max_by_key(|f| f.ago)
}

fn left_early(ranks: &[RankStatus]) -> Option<Finding> {
    let (rank, exit) = ranks
        .iter()
        .filter(|r| r.finished())
        .filter_map(|r| Some((r.rank, r.exit.as_ref()?)))
        .max_by_key(|(_, exit)| exit.ago)?;
    let how = if exit.end.code() == 0 { "exited with code 0" } else { "ended its script" };
    let evidence = format!("{how} while its peers still needed it");
    Some(Finding {
        rank: Some(rank),
        hint: Some("give every rank the same number of steps and collectives".into()),
        specific: true,
        ..Finding::new(Kind::Exit, Class::User, evidence, exit.ago)
    })
}

stored! {
    struct Finding {
        "kind" => kind: Kind,
        "class" => class: Class,
        "rank" => rank: Option<u32>,
        "evidence" => evidence: String,
        "detail" => detail: Option<String>,
        "hint" => hint: Option<String>,
        "specific" => specific: bool,
        "ago" => ago: Duration,
        "victims" => victims: Vec<u32>,
        "exit_code" => exit_code: Option<i32>,
        "task" => task: Option<u32>,
        "no_restart" => no_restart: Option<String>,
        "error" => error: Option<ErrorKind>,
    }
}

stored! {
    enum ErrorKind {
        "Interrupt" => Interrupt,
        "Import" => Import,
        "Memory" => Memory,
        "Recovery" => Recovery,
    }
}
