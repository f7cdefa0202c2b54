//! Tells the first cause of a fault from its victims.

pub mod blockage;
pub mod collectives;
mod exit;
mod hang;
mod numerics;
pub mod pairs;
pub mod signatures;
pub mod stack;
pub mod straggler;
pub mod traceback;
pub mod watchdog;
pub mod xid;

#[cfg(test)]
mod collectives_tests;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use hang::diagnose_hang;

use self::collectives::Blockage;
use crate::model::node::{Exit, RankStatus};
use crate::model::pod::PodStatus;
use crate::model::record::{Action, Class, Incident, Kind};
use crate::model::signature::Signature;
use crate::text::without_colours;
use crate::{Signal, Time};

/// The reason given for not restarting a job whose ranks a user has stopped directly.
pub const ENDED_ON_PURPOSE: &str = "it was ended on purpose, so it is not restarted";

const TIMEOUT_HINT: &str =
    "if that work is meant, give init_process_group a longer `timeout` (Trainer: ddp_timeout)";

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
    GpuMemory,
    /// The training API has found its state invalid, and has refused to continue.
    Recovery,
    /// The ranks' collectives do not match.
    Mismatch,
    /// The script has found values that are not finite.
    Numerics,
    /// A service outside the job cannot be reached.
    Service,
    /// A rank has asked for a GPU that its node does not have.
    MissingDevice,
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
            (Kind::Exit, Class::User) => {
                matches!(self.error, Some(ErrorKind::Memory | ErrorKind::GpuMemory))
            }
            (Kind::Hang, Class::Transient) => self.rank.is_none(),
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
            evidence: without_colours(&evidence),
            exit_code,
            detail: detail.as_deref().map(without_colours),
            hint,
            victims,
            action: Action::None,
            strategy: None,
            tried: Vec::new(),
            charged: false,
            downtime_ms: None,
            downtime_at_least: false,
            phases_ms: Default::default(),
            steps_lost: None,
            step_ms: None,
            gpus: 0,
            lost_gpu_ms: 0,
            restored_from: None,
            inexact: Vec::new(),
            follows: None,
            outstayed: Vec::new(),
            part_of: None,
            allocation: None,
        }
    }

    /// Counts as victims all ranks but the culprit, those that had finished, and the sorted `accomplices`.
    pub fn with_victims(mut self, ranks: &[RankStatus], accomplices: &[u32]) -> Finding {
        self.victims = ranks
            .iter()
            .filter(|r| {
                Some(r.rank) != self.rank
                    && !r.finished()
                    && accomplices.binary_search(&r.rank).is_err()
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
    /// Whether the finding is final once the other ranks have been inspected.
    pub needs_inspection: bool,
    /// Whether the cause may be a signal to the whole job that has merely reached this rank first.
    pub maybe_interrupted: bool,
}

/// Explains the failed ranks, if there are any.
pub fn diagnose_exits(ranks: &[RankStatus], signatures: &[Signature]) -> Option<Diagnosis> {
    let explain = |rank: &RankStatus| {
        let exit = rank.failure()?;
        let exit_code = (rank.exit.is_some() || rank.lingers).then(|| exit.end.code());
        Some(Finding { exit_code, ..exit::explain(rank, &exit, signatures) })
    };
    let mut failures: Vec<Finding> = ranks.iter().filter_map(explain).collect();
    failures.sort_by_key(|f| (f.class == Class::Victim, std::cmp::Reverse(f.ago)));
    let first = failures.first()?.clone();
    let ranks_of = |test: &dyn Fn(&Finding) -> bool| {
        let mut found: Vec<u32> =
            failures.iter().filter(|f| test(f)).filter_map(|f| f.rank).collect();
        found.sort_unstable();
        found
    };
    let uncertain = |finding: Finding, needs_inspection| {
        let finding = finding.with_victims(ranks, &[]);
        Some(Diagnosis { finding, certain: false, needs_inspection, maybe_interrupted: false })
    };
    let victims = ranks_of(&|f| f.class == Class::Victim || f.error == Some(ErrorKind::Mismatch));
    match first.error {
        _ if first.class == Class::Victim => {
            return uncertain(behind_victim(first, ranks, &victims, signatures), false);
        }
        Some(ErrorKind::Mismatch) => {
            return uncertain(behind_mismatch(first, ranks, &victims, signatures), true);
        }
        Some(ErrorKind::Numerics) if ranks.len() > 1 && first.no_restart.is_none() => {
            return uncertain(numerics::trace(first, ranks), true);
        }
        _ => {}
    }
    let fingerprint = first.fingerprint();
    let alike = ranks_of(&|f| {
        f.evidence == first.evidence || (f.specific && f.fingerprint() == fingerprint)
    });
    // Slurm and `pkill` signal the ranks and the launcher one after another.
    let maybe_interrupted = ranks.iter().filter(|r| Some(r.rank) == first.rank).any(|r| {
        let ended_by = |exit: Exit| Signal::ENDING.contains(&Signal(exit.end.code() - 128));
        r.obeyed.is_some() || r.failure().is_some_and(ended_by)
    });
    let finding = first.with_victims(ranks, &alike);
    Some(Diagnosis {
        finding,
        certain: !maybe_interrupted,
        needs_inspection: false,
        maybe_interrupted,
    })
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
    let (stderr, stdout) = (without_colours(&failure.stderr), without_colours(&failure.stdout));
    let rank = RankStatus { traceback_ago, stderr, stdout, ..RankStatus::default() };
    let finding = match failure.reason {
        Some(reason) => Finding::new(Kind::Exit, Class::User, reason, ago),
        None => exit::explain(&rank, &exit, &[]),
    };
    Finding { rank: None, exit_code: Some(exit.end.code()), ..finding }
}

/// Looks for the cause among the ranks that have not failed, when every failed rank has only lost a peer.
fn behind_victim(
    victim: Finding,
    ranks: &[RankStatus],
    victims: &[u32],
    signatures: &[Signature],
) -> Finding {
    // Ranks that have raised such an error and not yet exited are victims too.
    let is_victim = |rank: &&RankStatus| {
        victims.binary_search(&rank.rank).is_ok()
            || exit::raised(rank, signatures).is_some_and(|error| error.class == Class::Victim)
    };
    let victims: Vec<u32> = ranks.iter().filter(is_victim).map(|rank| rank.rank).collect();
    let blockage = collectives::analyse(ranks, &victims);
    let own_error =
        raised_first(ranks, signatures).filter(|error| hang::is_suspect(error, ranks, &blockage));
    let unwinding = || hang::unwinding(ranks, signatures, &blockage);
    if let Some(finding) = own_error.or_else(unwinding).or_else(|| left_early(ranks)) {
        return finding;
    }
    let is_silent = |r: &&RankStatus| r.exit.is_none() && victims.binary_search(&r.rank).is_err();
    let silent: Vec<&RankStatus> = ranks.iter().filter(is_silent).collect();
    let culprit = match (&blockage, &silent[..]) {
        (Some(Blockage::Conflict(conflict)), _) => {
            return blockage::conflict(conflict, Kind::Exit, victim.ago);
        }
        (Some(_), _) => hang::only_laggard(ranks, &blockage).filter(|rank| rank.exit.is_none()),
        (None, [only]) => Some(*only),
        (None, _) => hang::odd_one_out(&silent),
    };
    let has_timed_out = ["imed out", "timeout"].iter().any(|text| victim.evidence.contains(text));
    match culprit {
        Some(rank) if has_timed_out && blockage::is_working(rank) => Finding {
            kind: Kind::Exit,
            class: Class::User,
            hint: Some(TIMEOUT_HINT.into()),
            specific: true,
            ago: victim.ago,
            ..hang::stuck(
                rank,
                format!(
                    "was still working when its peers' collective timed out: {}",
                    victim.evidence
                ),
            )
        },
        Some(rank) => {
            hang::stuck(rank, format!("silent while its peers failed with: {}", victim.evidence))
        }
        None => {
            let evidence = format!("nothing shows which rank is the cause: {}", victim.evidence);
            Finding { class: Class::Transient, rank: None, evidence, ..victim }
        }
    }
}

/// Looks for the rank whose call differed. gloo aborts the rank that receives more than it expects, which need
/// not be that one.
fn behind_mismatch(
    crash: Finding,
    ranks: &[RankStatus],
    victims: &[u32],
    signatures: &[Signature],
) -> Finding {
    let blockage = collectives::analyse(ranks, victims);
    if let Some(finding) = hang::unwinding(ranks, signatures, &blockage) {
        return finding;
    }
    match blockage {
        Some(Blockage::Conflict(mut conflict)) => {
            // The rank that crashed left no record, but is known to have expected less than it got.
            if let [one, other] = &conflict.sides[..]
                && !conflict.has_culprit
                && one.ranks.len() + other.ranks.len() < ranks.len()
                && one.call.bytes != other.call.bytes
            {
                conflict.sides.sort_by_key(|side| std::cmp::Reverse(side.call.bytes));
                conflict.has_culprit = true;
            }
            blockage::conflict(&conflict, Kind::Exit, crash.ago)
        }
        // All the others agree, so the rank that crashed and left no record is the one that differs.
        Some(Blockage::Transfer(others))
            if others.ranks.len() + 1 == ranks.len() && others.ranks.len() > 1 =>
        {
            blockage::odd_crash(crash, ranks, &others)
        }
        // Several ranks got more than they expected from the only one that is left.
        Some(Blockage::Transfer(sender)) if sender.ranks.len() == 1 && victims.len() > 1 => {
            blockage::odd_survivor(crash, &sender, victims)
        }
        _ => Finding { rank: None, ..crash },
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
        "GpuMemory" => GpuMemory,
        "Mismatch" => Mismatch,
        "Numerics" => Numerics,
        "Service" => Service,
        "MissingDevice" => MissingDevice,
    }
}
