//! Gathers the faults that the manager, the hardware and the pods tell of, and begins their round.

use std::collections::BTreeSet;
use std::time::Duration;

use super::round::Step;
use super::{FaultType, Managed, ManagerSignal, Member, Refusal, Roster};
use crate::budget::Payer;
use crate::diagnosis::Finding;
use crate::health::reported::Level;
use crate::health::{State, Subject};
use crate::model::record::{Class, Kind, Strategy};
use crate::model::spec::OnSick;
use crate::{Time, WorkContext};

/// Ascend's codes for an error of memory and of a collective, after which a step can be retried.
const RETRYABLE: [(&str, FaultType); 2] =
    [("80E01801", FaultType::Memory), ("8C1F860B", FaultType::Network)];

#[derive(Clone, Debug)]
pub(super) struct Fault {
    pub rank: u32,
    pub pod: u32,
    /// The id of the pod that the fault has hit.
    pub id: String,
    pub node: String,
    pub kind: FaultType,
    pub source: Source,
    pub at: Time,
    pub finding: Finding,
}

/// Who reported a fault. When two sources report the same fault, the one listed later says more about its
/// cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Source {
    Manager,
    Pod,
    Hardware(Level),
}

impl Fault {
    fn of(member: &Member, rank: u32, source: Source, at: Time, finding: Finding) -> Fault {
        let (pod, id, node) = (member.pod, member.id.clone(), member.node.clone());
        Fault { rank, pod, id, node, kind: FaultType::Normal, source, at, finding }
    }

    pub fn is_reported(&self) -> bool {
        self.source == Source::Manager
    }

    pub fn payer(&self) -> Payer {
        match self.finding.class {
            Class::Planned => Payer::Nobody,
            Class::Device | Class::Node => Payer::Nodes,
            _ => Payer::Job,
        }
    }
}

/// The hardware faults that the ledger has for the job's pods, one for each rank that is hit.
pub(super) fn hardware_faults(cx: &WorkContext<'_>, roster: &Roster) -> Vec<Fault> {
    let mut faults = Vec::new();
    for member in roster.members.iter().filter(|member| !member.is_backup) {
        let reported = cx.ledger.reported_faults(&member.node).map(|(source, own)| {
            (own.device.as_ref(), own.level, &*own.code, own.since, own.describe(source))
        });
        let out = cx.ledger.of_node(&member.node).filter(|(_, health)| {
            health.state(cx.now) == State::Quarantined && !health.is_by_hand()
        });
        let out = out.map(|(subject, health)| {
            let reason = health.reason.clone().unwrap_or_default();
            (subject.device.as_ref(), Level::Separate, "", health.since_ms, reason)
        });
        for (device, level, code, at, why) in reported.chain(out) {
            let mut ranks = roster.ranks(member.pod);
            let ranks: Vec<u32> = match device.zip(member.devices.as_ref()) {
                _ if !level.stops_work() && level != Level::SubHealth => continue,
                Some((device, own)) => {
                    let position = own.iter().position(|own| own == device);
                    position.and_then(|at| ranks.nth(at)).into_iter().collect()
                }
                None => ranks.collect(),
            };
            let (kind, class) = match device {
                Some(_) => (Kind::Device, Class::Device),
                None => (Kind::Node, Class::Node),
            };
            // The hardware may have failed before the job existed.
            let at = at.max(cx.journal.created_at()).min(cx.now);
            let subject = Subject { node: member.node.clone(), device: device.cloned() };
            let evidence = format!("{subject}: {why}");
            let finding = Finding::new(kind, class, evidence, Duration::ZERO);
            let retryable = RETRYABLE.iter().find(|(own, _)| level.passes() && code.contains(own));
            faults.extend(ranks.into_iter().map(|rank| Fault {
                kind: retryable.map_or(FaultType::Normal, |&(_, kind)| kind),
                ..Fault::of(member, rank, Source::Hardware(level), at, finding.clone())
            }));
        }
    }
    faults
}

impl Managed {
    /// Queues a fault for the next round. Returns false if it is already being dealt with.
    fn cache(&mut self, cx: &mut WorkContext<'_>, fault: Fault) -> bool {
        let is_known = |own: &Fault| {
            (own.rank, &own.id) == (fault.rank, &fault.id)
                && own.kind >= fault.kind
                && own.source >= fault.source
        };
        let is_covered = self.round.as_mut().is_some_and(|round| round.absorb(cx, &fault));
        let is_evicted = self.evicted.iter().any(|(id, _)| *id == fault.id);
        if is_covered && fault.source == Source::Pod {
            cx.save();
        }
        if is_covered || (is_evicted && !fault.is_reported()) || self.faults.iter().any(is_known) {
            return false;
        }
        self.faults.push(fault);
        cx.save();
        true
    }

    pub(super) fn take_faults(
        &mut self,
        cx: &mut WorkContext<'_>,
        roster: &Roster,
        ranks: &[(u32, FaultType)],
    ) -> Result<(), Refusal> {
        let pod =
            |&(rank, _): &(u32, FaultType)| roster.pod_of(rank).ok_or(Refusal::NoSuchRank(rank));
        let pods = ranks.iter().map(pod).collect::<Result<Vec<u32>, Refusal>>()?;
        let recovers = self.terms.recovers;
        for (&(rank, kind), pod) in ranks.iter().zip(pods).filter(|_| recovers) {
            let (what, class, evidence) = match kind {
                FaultType::Memory => (Kind::Device, Class::Transient, "an error of device memory"),
                FaultType::Network => (Kind::Exit, Class::Transient, "an error of a collective"),
                FaultType::Normal => (Kind::Exit, Class::User, "a fault"),
            };
            let evidence = format!("its manager has reported {evidence}");
            let finding = Finding::new(what, class, evidence, Duration::ZERO);
            // If the rank's pod is known to have failed, the report is about that pod and not its
            // replacement.
            let known = self.faults.iter().find(|own| own.pod == pod && own.source == Source::Pod);
            let member = match known {
                Some(own) => Member { pod, id: own.id.clone(), ..Member::default() },
                None => roster.holder(pod).cloned().unwrap_or(Member { pod, ..Member::default() }),
            };
            let fault =
                Fault { kind, ..Fault::of(&member, rank, Source::Manager, cx.now, finding) };
            // A monitor may have reported the fault first, which by itself begins no round at once.
            if self.cache(cx, fault) || self.faults.iter().any(|own| own.rank == rank) {
                self.begin_at = Some(cx.now);
            }
        }
        Ok(())
    }

    /// Takes in a pod that has ended or is being taken away, though not by this job. Another operator may
    /// have removed its pod on purpose, so the round then waits for the manager's report.
    pub fn handle_lost(
        &mut self,
        cx: &mut WorkContext<'_>,
        roster: &Roster,
        member: &Member,
        finding: Finding,
    ) {
        let (rank, at) = (roster.ranks(member.pod).start, cx.now - finding.ago);
        if self.is_registered()
            && self.terms.recovers
            && self.cache(cx, Fault::of(member, rank, Source::Pod, at, finding))
        {
            let at = if roster.is_own { cx.now } else { cx.now + self.timing.report };
            self.begin_at = Some(self.begin_at.map_or(at, |own| own.min(at)));
        }
    }

    pub(super) fn review_hardware(&mut self, cx: &mut WorkContext<'_>, roster: &Roster) {
        let all = hardware_faults(cx, roster);
        let is_sick = |fault: &Fault| fault.source == Source::Hardware(Level::SubHealth);
        let key = |fault: &Fault| (fault.rank, fault.kind, fault.source);
        let seen = all.iter().map(key).collect::<BTreeSet<_>>();
        let before = std::mem::replace(&mut self.seen, seen);
        if before != self.seen {
            cx.save();
        }
        let (sick, broken): (Vec<Fault>, Vec<Fault>) = all.into_iter().partition(is_sick);
        let is_only_sick = broken.is_empty();
        let saves = self.terms.on_sick == OnSick::SaveAndExit && self.best() == Strategy::Dump;
        let fresh = match self.terms.on_sick {
            OnSick::HotSwitch if is_only_sick => return self.consider_switch(cx, roster, sick),
            _ if is_only_sick && saves => sick,
            _ => broken,
        };
        let fresh = fresh.into_iter().filter(|fault| !before.contains(&key(fault)));
        let fresh: Vec<Fault> = fresh.filter(|_| self.terms.recovers).collect();
        let retries = self.terms.strategies.contains(&Strategy::Retry)
            && fresh.iter().all(|fault| fault.kind != FaultType::Normal);
        if fresh.into_iter().filter(|fault| self.cache(cx, fault.clone())).count() == 0 {
            return;
        }
        // The ranks may not have noticed. Their exit makes the manager report, which begins the round.
        let waits = !(retries || is_only_sick);
        let at = if waits { cx.now + self.timing.report } else { cx.now };
        self.begin_at = Some(self.begin_at.map_or(at, |own| own.min(at)));
        self.pre_exit_at = self.pre_exit_at.or(waits.then(|| cx.now + self.timing.settle));
    }

    pub(super) fn best(&self) -> Strategy {
        self.terms.strategies.iter().copied().min().unwrap_or(Strategy::Exit)
    }

    /// Begins the round of the faults that wait, if it is time.
    pub(super) fn follow_faults(&mut self, cx: &mut WorkContext<'_>, roster: &Roster) {
        let step = self.round.as_ref().map(|round| round.step);
        if self.begin_at.is_some_and(|at| at <= cx.now) {
            // A pod that its owner has replaced, and that the manager has not missed, is no fault.
            if self.faults.iter().all(|fault| fault.source == Source::Pod && !roster.is_own) {
                self.faults.clear();
            }
            match step {
                _ if self.faults.is_empty() => self.begin_at = None,
                None | Some(Step::Shrunk) => self.begin_round(cx, roster),
                Some(Step::Preparing) => self.call_off(cx, "a fault has come between", false),
                Some(_) => {}
            }
        }
        if self.pre_exit_at.take_if(|at| *at <= cx.now || self.round.is_some()).is_some() {
            let hit = self.faults.iter().filter(|fault| {
                matches!(fault.source, Source::Hardware(_)) && roster.has(&fault.id)
            });
            let (ranks, pods): (BTreeSet<_>, BTreeSet<_>) =
                hit.map(|fault| ((fault.rank, FaultType::Normal), fault.pod)).unzip();
            if !pods.is_empty() {
                self.order(cx, ManagerSignal::PreExit, Vec::from_iter(ranks), Vec::from_iter(pods));
            }
        }
    }
}

stored! {
    struct Fault {
        "rank" => rank: u32,
        "pod" => pod: u32,
        "id" => id: String,
        "node" => node: String,
        "kind" => kind: FaultType,
        "source" => source: Source,
        "at" => at: Time,
        "finding" => finding: Finding,
    }
}

stored! {
    enum Source {
        "Manager" => Manager,
        "Pod" => Pod,
        "Hardware" => Hardware(Level),
    }
}
