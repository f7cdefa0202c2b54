//! Faults that monitors outside remuster report, on MindCluster's scale of levels.
//!
//! A fault lasts until its source withdraws it. It is kept in the ledger, so it protects every job.

use super::Origin;
use std::fmt;

use crate::Time;
use crate::health::{Evidence, Ledger, Subject};

/// The severity of a reported fault, mildest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    NotHandle,
    SubHealth,
    /// This level and the next ask only for the work to be restarted.
    RestartRequest,
    RestartBusiness,
    FreeRestartNpu,
    RestartNpu,
    /// The work that already runs on the hardware may continue.
    PreSeparate,
    Separate,
    ManuallySeparate,
}

impl Level {
    pub const NAMES: [(&str, Level); 9] = [
        ("NotHandleFault", Level::NotHandle),
        ("SubHealthFault", Level::SubHealth),
        ("RestartRequest", Level::RestartRequest),
        ("RestartBusiness", Level::RestartBusiness),
        ("FreeRestartNPU", Level::FreeRestartNpu),
        ("RestartNPU", Level::RestartNpu),
        ("PreSeparateNPU", Level::PreSeparate),
        ("SeparateNPU", Level::Separate),
        ("ManuallySeparateNPU", Level::ManuallySeparate),
    ];

    pub fn named(name: &str) -> Option<Level> {
        Level::NAMES.iter().find(|(own, _)| *own == name).map(|&(_, level)| level)
    }

    /// Whether the work that runs on the hardware has to stop.
    pub fn stops_work(self) -> bool {
        !matches!(self, Level::NotHandle | Level::SubHealth | Level::PreSeparate)
    }

    /// Whether the fault is transient, so that the hardware is sound once the work has been restarted.
    pub fn passes(self) -> bool {
        matches!(self, Level::RestartRequest | Level::RestartBusiness)
    }

    /// The evidence against the hardware that this level amounts to, if any.
    pub fn evidence(self) -> Option<Evidence> {
        match self {
            Level::SubHealth | Level::PreSeparate => Some(Evidence::Sick),
            _ if self.stops_work() && !self.passes() => Some(Evidence::Proof),
            _ => None,
        }
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Level::NAMES.iter().find(|(_, level)| level == self).map_or("", |(name, _)| name))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ReportedFault {
    /// The faulty device, or `None` for the whole node.
    pub device: Option<String>,
    pub level: Level,
    pub code: String,
    pub since: Time,
}

/// A reported fault that its source will not send again. It is stored in the ledger entry that it caused.
#[derive(Clone, Debug, PartialEq)]
pub struct Kept {
    pub source: String,
    pub reported_fault: ReportedFault,
    pub until: Option<Time>,
}

impl ReportedFault {
    pub fn describe(&self, source: &str) -> String {
        let code = if self.code.is_empty() { String::new() } else { format!(" {}", self.code) };
        format!("{}{code} (reported by {source})", self.level)
    }

    /// The node or device to record this fault against, and the evidence. Only a node can be sick.
    fn charge(&self, node: &str) -> Option<(Subject, Evidence)> {
        let evidence = self.level.evidence()?;
        let device = self.device.clone().filter(|_| evidence == Evidence::Proof);
        Some((Subject { node: node.to_owned(), device }, evidence))
    }
}

impl Ledger {
    /// The faults that are reported for `node`, each with its source.
    pub fn reported_faults(&self, node: &str) -> impl Iterator<Item = (&String, &ReportedFault)> {
        let sources = self.reported_faults.get(node).into_iter().flatten();
        sources.flat_map(|(source, all)| {
            all.iter().map(move |reported_fault| (source, reported_fault))
        })
    }

    /// Stores the faults that `source` reports for `node` in their ledger entries, to expire at `until`.
    pub fn keep_reported_faults(&mut self, source: &str, node: &str, until: Option<Time>) {
        let own = self.reported_faults(node).filter(|(from, _)| *from == source);
        let entries = own.filter_map(|(_, reported_fault)| {
            let (subject, _) = reported_fault.charge(node)?;
            let mut health = self.get(&subject)?.clone();
            let kept =
                Kept { source: source.into(), reported_fault: reported_fault.clone(), until };
            let is_new = health.kept.replace(Box::new(kept.clone())).is_none_or(|own| *own != kept);
            let is_cause = health.origin() == Some(Origin::Monitor(source.into()));
            (is_new && is_cause).then_some((subject, health))
        });
        entries
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|(subject, health)| self.change(subject, health));
    }

    /// Restores the reported faults that an earlier server stored, and returns them with their nodes.
    pub fn restore_reported_faults(&mut self) -> Vec<(String, Kept)> {
        let kept =
            self.entries().filter_map(|(at, own)| Some((at.node.clone(), *own.kept.clone()?)));
        let kept: Vec<(String, Kept)> = kept.collect();
        for (node, Kept { source, reported_fault, .. }) in kept.clone() {
            self.reported_faults
                .entry(node)
                .or_default()
                .entry(source)
                .or_default()
                .push(reported_fault);
        }
        kept
    }

    /// Replaces the faults that `source` reports for `node`, and returns the new ones.
    pub fn set_reported_faults(
        &mut self,
        now: Time,
        source: &str,
        node: &str,
        mut all: Vec<ReportedFault>,
    ) -> Vec<ReportedFault> {
        let sources = self.reported_faults.entry(node.to_owned()).or_default();
        let (before, mut fresh) = (sources.remove(source).unwrap_or_default(), Vec::new());
        for own in &mut all {
            let is_same = |known: &&ReportedFault| {
                (&known.device, known.level, &known.code) == (&own.device, own.level, &own.code)
            };
            match before.iter().find(is_same) {
                Some(known) => own.since = known.since,
                None => fresh.push(own.clone()),
            }
        }
        let charges: Vec<_> =
            all.iter().filter_map(|reported_fault| reported_fault.charge(node)).collect();
        sources.extend((!all.is_empty()).then(|| (source.to_owned(), all)));

        let origin = Some(Origin::Monitor(source.into()));
        let withdrawn = self.of_node(node).filter(|(subject, health)| {
            let stands = |(own, evidence): &(Subject, Evidence)| {
                own == *subject && (*evidence == Evidence::Proof || health.sick)
            };
            health.origin() == origin && !charges.iter().any(stands)
        });
        let withdrawn: Vec<Subject> = withdrawn.map(|(subject, _)| subject.clone()).collect();
        withdrawn.iter().for_each(|subject| self.release(now, subject.clone()));
        // When one source withdraws a fault, another source's fault of the same hardware takes its place.
        let due = self.reported_faults(node).filter_map(|(from, reported_fault)| {
            let (subject, evidence) = reported_fault.charge(node)?;
            let is_due =
                withdrawn.contains(&subject) || (from == source && fresh.contains(reported_fault));
            is_due.then(|| {
                (subject, evidence, reported_fault.describe(from), Origin::Monitor(from.clone()))
            })
        });
        for (subject, evidence, reason, origin) in due.collect::<Vec<_>>() {
            self.record(now, subject, evidence, &reason, origin, false);
        }
        fresh
    }
}

stored! {
    enum Level {
        "NotHandle" => NotHandle,
        "SubHealth" => SubHealth,
        "RestartRequest" => RestartRequest,
        "RestartBusiness" => RestartBusiness,
        "FreeRestartNpu" => FreeRestartNpu,
        "RestartNpu" => RestartNpu,
        "PreSeparate" => PreSeparate,
        "Separate" => Separate,
        "ManuallySeparate" => ManuallySeparate,
    }
}

stored! {
    struct ReportedFault {
        "device" => device: Option<String>,
        "level" => level: Level,
        "code" => code: String,
        "since" => since: Time,
    }
}

stored! {
    struct Kept {
        "source" => source: String,
        "ailment" => reported_fault: ReportedFault,
        "until" => until: Option<Time>,
    }
}

#[test]
fn hardware_is_out_of_use_for_as_long_as_any_source_says_so() {
    use crate::health::State::*;
    let reported_fault = |device: Option<&str>, level| ReportedFault {
        device: device.map(Into::into),
        level,
        code: "1".into(),
        since: Time(0),
    };
    let states = |ledger: &Ledger| {
        let subject =
            |device: Option<&str>| Subject { node: "n".into(), device: device.map(Into::into) };
        [None, Some("0")].map(|own| ledger.get(&subject(own)).map_or(Healthy, |h| h.state(Time(0))))
    };
    let steps = [
        ("a", vec![reported_fault(Some("0"), Level::RestartBusiness)], [Healthy, Healthy]),
        ("a", vec![reported_fault(Some("0"), Level::SubHealth)], [Suspect, Healthy]),
        ("a", vec![reported_fault(Some("0"), Level::Separate)], [Probation, Quarantined]),
        ("ab", vec![reported_fault(Some("0"), Level::RestartNpu)], [Probation, Quarantined]),
        ("a", vec![], [Probation, Quarantined]),
        ("a", vec![reported_fault(None, Level::Separate)], [Quarantined, Quarantined]),
        ("ab", vec![], [Quarantined, Healthy]),
        ("a", vec![reported_fault(None, Level::PreSeparate)], [Suspect, Healthy]),
    ];
    let mut ledger = Ledger::default();
    for (step, (source, all, expected)) in steps.into_iter().enumerate() {
        ledger.set_reported_faults(Time(0), source, "n", all);
        assert_eq!(states(&ledger), expected, "step {step}");
    }
    let mut restarted = Ledger::default();
    ledger.entries().for_each(|(subject, health)| restarted.load(subject.clone(), health.clone()));
    restarted.set_reported_faults(Time(0), "a", "n", Vec::new());
    assert_eq!(states(&restarted), [Probation, Healthy]);
}
