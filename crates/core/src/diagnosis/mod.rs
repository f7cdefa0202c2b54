//! Tells the first cause of a fault from its victims.

mod exit;
mod hang;
pub mod stack;
pub mod traceback;

#[cfg(test)]
mod tests;

use std::time::Duration;

pub use hang::diagnose_hang;

use crate::Signal;
use crate::node::{End, RankStatus};
use crate::record::{Class, Kind};
use crate::signature::Signature;

#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub kind: Kind,
    pub class: Class,
    pub rank: Option<u32>,
    pub evidence: String,
    pub detail: Option<String>,
    pub hint: Option<String>,
    /// The evidence names an error, so that a repeat can be recognised. An exit code does not.
    pub specific: bool,
    pub ago: Duration,
    pub victims: Vec<u32>,
}

impl Finding {
    pub fn new(kind: Kind, class: Class, evidence: String, ago: Duration) -> Finding {
        let (rank, detail, hint, victims) = (None, None, None, Vec::new());
        Finding { kind, class, rank, evidence, detail, hint, specific: false, ago, victims }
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
    /// If not, a better explanation may be about to arrive.
    pub certain: bool,
}

/// Explains the failed ranks, if there are any.
pub fn diagnose_exits(ranks: &[RankStatus], signatures: &[Signature]) -> Option<Diagnosis> {
    let mut failures: Vec<Finding> =
        ranks.iter().filter_map(|r| Some(exit::explain(r, &r.failure()?, signatures))).collect();
    failures.sort_by_key(|f| (f.class == Class::Victim, std::cmp::Reverse(f.ago)));
    let first = failures.first()?.clone();
    if first.class == Class::Victim {
        let finding = behind_victim(first, ranks, signatures).with_victims(ranks, &[]);
        return Some(Diagnosis { finding, certain: false });
    }
    let alike: Vec<u32> =
        failures.iter().filter(|f| f.evidence == first.evidence).filter_map(|f| f.rank).collect();
    // Slurm and `pkill` signal the ranks and the launcher one after another.
    let maybe_interrupted = ranks.iter().filter(|r| Some(r.rank) == first.rank).any(|r| {
        matches!(r.failure().map(|e| e.end), Some(End::Signal(s)) if Signal::ENDING.contains(&s))
    });
    Some(Diagnosis { finding: first.with_victims(ranks, &alike), certain: !maybe_interrupted })
}

/// Every failed rank only lost a peer, so the cause is among the ranks that have not failed.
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

/// A rank that has raised an error of its own, but has not yet managed to exit.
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
    let evidence = "exited with code 0 while its peers still needed it".to_owned();
    Some(Finding {
        rank: Some(rank),
        hint: Some("give every rank the same number of steps and collectives".into()),
        specific: true,
        ..Finding::new(Kind::Exit, Class::User, evidence, exit.ago)
    })
}
