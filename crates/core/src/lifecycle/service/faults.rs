//! Turns what pods, routers, the scheduler and the ledger say into faults of a service's pods.

use std::time::Duration;

use super::{Effect, Lifecycle};
use crate::diagnosis::{Finding, diagnose_pod};
use crate::health::{Evidence, State, Subject};
use crate::lifecycle::Eviction;
use crate::lifecycle::replicas::LivePod;
use crate::node::End;
use crate::placement::{Placement, Slot};
use crate::planner::{Achievement, Payer, Remedy};
use crate::pod::{Cause, Departure, PodPhase, PodStatus, Removal};
use crate::record::{Class, Kind, Phase};
use crate::resources::GPU;
use crate::service::{Blame, Death, EXIT_HARDWARE, HardwareFault, Sighting};
use crate::spec::Policy;
use crate::time::Span;
use crate::{Context, Signal, Time};

/// Between tries of a slot that has spent its budget, in a stage that is known to work.
const RETRY_SPENT: Duration = Duration::from_secs(5);
/// Whatever has refused a pod is given time to change its mind.
const REFUSAL_PAUSE: Duration = Duration::from_secs(2);
/// More than can fall while one request is within its deadline.
const FALLEN_MAX: usize = 64;

#[derive(Clone, Debug)]
pub(super) struct Fault {
    pub finding: Finding,
    pub weight: Weight,
    /// The hardware that has failed. The slot then moves.
    pub subject: Option<Subject>,
    pub removal: Removal,
    pub payer: Payer,
    blame: Blame,
}

/// Of two reports of one fault, the heavier says more about its cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Weight {
    ClosedPort,
    Process,
    Device,
    Node,
}

impl Fault {
    fn of_process(finding: Finding, blame: Blame) -> Fault {
        let (weight, removal) = (Weight::Process, Removal::Hurry);
        Fault { finding, weight, subject: None, removal, payer: Payer::Job, blame }
    }

    fn of_hardware(subject: Subject, evidence: String, ago: Duration) -> Fault {
        let (kind, class, weight) = match subject.device {
            Some(_) => (Kind::Device, Class::Device, Weight::Device),
            None => (Kind::Node, Class::Node, Weight::Node),
        };
        let fault = Fault::of_process(Finding::new(kind, class, evidence, ago), Blame::Outside);
        Fault { weight, subject: Some(subject), payer: Payer::Nodes, ..fault }
    }

    /// Nothing is gained by waiting for what runs there.
    fn of_lost(node: &str, evidence: String, ago: Duration) -> Fault {
        Fault { removal: Removal::Fence, ..Fault::of_hardware(Subject::node(node), evidence, ago) }
    }

    /// The pod still works, so it finishes its requests.
    fn planned(evidence: String) -> Fault {
        let finding = Finding::new(Kind::Preempted, Class::Planned, evidence, Duration::ZERO);
        let fault = Fault::of_process(finding, Blame::Outside);
        Fault { removal: Removal::Stop, payer: Payer::Nobody, ..fault }
    }

    pub fn awaits_end(&self) -> bool {
        self.weight == Weight::ClosedPort
    }

    fn moves(&self) -> bool {
        self.subject.is_some() || self.payer != Payer::Job
    }
}

impl Lifecycle {
    fn node_of(&self, slot: Slot) -> String {
        self.replicas[slot].placement.as_ref().map(|place| place.node.clone()).unwrap_or_default()
    }

    /// The pod may have ended already, or have been hit before.
    fn strike(&mut self, cx: &mut Context<'_>, slot: Slot, pod: &LivePod, fault: Fault) {
        let duty = self.duty(pod.serial);
        let (known, told) = (duty.fault.clone(), duty.told);
        let removal = known.as_ref().map_or(Removal::Stop, |known| known.removal);
        let outweighs = known.as_ref().is_none_or(|known| known.weight < fault.weight);
        if !outweighs && fault.removal <= removal {
            return;
        }
        let fault = match known.clone().filter(|_| !outweighs) {
            Some(known) => Fault { removal: fault.removal, ..known },
            None => Fault { removal: fault.removal.max(removal), ..fault },
        };
        // A pod that was leaving anyway is no loss.
        let is_loss = !pod.doomed || known.is_some();
        if is_loss && outweighs && self.ending.is_none() {
            self.note_outage(cx.now, slot, &fault, known.is_none());
        }
        if fault.removal != Removal::Stop {
            let fallen = &mut self.serving_mut().fallen;
            fallen.retain(|(serial, _)| *serial != pod.serial);
            fallen.push_back((pod.serial, fault.blame));
            fallen.drain(..fallen.len().saturating_sub(FALLEN_MAX));
        }
        if told && fault.removal > removal {
            self.effects.push_back(Effect::Delete { serial: pod.serial });
        }
        _ = if fault.moves() { self.vacate(slot) } else { self.doom(slot) };
        self.duty(pod.serial).fault = Some(fault);
        self.save();
    }

    fn strike_slot(&mut self, cx: &mut Context<'_>, slot: Slot, fault: Fault) {
        match self.replicas[slot].pod.clone() {
            Some(pod) => self.strike(cx, slot, &pod, fault),
            None => _ = self.vacate(slot),
        }
    }

    pub(super) fn strike_sighted(
        &mut self,
        cx: &mut Context<'_>,
        slot: Slot,
        serial: u32,
        sighting: Sighting,
    ) {
        // What becomes of a pod that has been told to stop says nothing.
        if self.duty(serial).told {
            return;
        }
        let (hang, lease) = (self.spec().hang_timeout, self.spec().lease);
        let hung = |evidence: String| {
            let hint = "if requests can take that long, raise `recovery.hangTimeout`".into();
            let finding = Finding::new(Kind::Hang, Class::Transient, evidence, hang);
            Fault::of_process(Finding { hint: Some(hint), ..finding }, Blame::Unknown)
        };
        let fault = match sighting {
            Sighting::Frozen => hung(format!("gave no sign of life for {}", Span(hang))),
            Sighting::Stuck => hung("takes connections, and answers no request".into()),
            Sighting::Unreachable => {
                let node = self.node_of(slot);
                let evidence = format!("{node} has been silent for {}", Span(lease));
                cx.ledger.accuse(cx.now, Subject::node(&node), Evidence::Weak, &evidence, true);
                Fault::of_lost(&node, evidence, lease)
            }
            _ => {
                let evidence = "closed its port".into();
                let finding = Finding::new(Kind::Exit, Class::User, evidence, Duration::ZERO);
                // It may be finishing its requests, as servers do on SIGTERM.
                let (weight, removal) = (Weight::ClosedPort, Removal::Stop);
                Fault { weight, removal, ..Fault::of_process(finding, Blame::Unknown) }
            }
        };
        self.strike_slot(cx, slot, fault);
    }

    pub(in crate::lifecycle) fn strike_evicted(
        &mut self,
        cx: &mut Context<'_>,
        slots: &[Slot],
        cause: &Eviction,
    ) {
        for &slot in slots {
            let node = self.node_of(slot);
            let fault = match cause {
                Eviction::Preempted { by } => Fault::planned(format!("preempted for {by}")),
                Eviction::NodeGone => Fault::of_lost(&node, format!("lost {node}"), Duration::ZERO),
            };
            self.strike_slot(cx, slot, fault);
            self.vacate(slot);
        }
    }

    /// No other router can tell whether these are alive.
    pub(super) fn strike_stranded_routers(
        &mut self,
        cx: &mut Context<'_>,
        is_down: impl Fn(&str) -> bool,
    ) {
        let routers = self.replicas.slots(|slot, replica| {
            self.spec().is_router(slot.task) && !self.is_apart(slot.task) && replica.pod.is_some()
        });
        for slot in routers {
            let node = self.node_of(slot);
            if is_down(&node) {
                let fault = Fault::of_lost(&node, format!("lost {node}"), Duration::ZERO);
                self.strike_slot(cx, slot, fault);
            }
        }
    }

    /// Moves the pods whose node or device the ledger has taken out of use.
    pub(super) fn strike_unfit(&mut self, cx: &mut Context<'_>) {
        let hit = self.replicas.pods().filter_map(|(slot, _)| {
            let has_gpus = self.manifest().tasks[slot.task as usize].pod.resources.get(GPU) > 0;
            Some((slot, condemned(cx, self.replicas[slot].placement.as_ref()?, has_gpus)?))
        });
        for (slot, fault) in hit.collect::<Vec<_>>() {
            self.strike_slot(cx, slot, fault);
        }
    }

    pub(super) fn startup_deadlines(&self) -> impl Iterator<Item = (Slot, Time)> {
        let (serving, timeout) = (self.serving(), self.spec().startup_timeout);
        self.replicas.pods().filter(|(_, pod)| !pod.doomed).filter_map(move |(slot, pod)| {
            let since = serving.duties.get(&pod.serial).filter(|duty| !duty.is_up)?.running_at?;
            Some((slot, since.max(serving.loaded_at) + timeout))
        })
    }

    pub(super) fn strike_late(&mut self, cx: &mut Context<'_>) {
        let late: Vec<_> = self.startup_deadlines().filter(|&(_, at)| at <= cx.now).collect();
        for (slot, _) in late {
            let timeout = self.spec().startup_timeout;
            let evidence = format!("was not ready within {}", Span(timeout));
            let hint = "see that it listens on $PORT, or raise `recovery.startupTimeout`".into();
            let finding = Finding::new(Kind::Hang, Class::User, evidence, timeout);
            let finding = Finding { hint: Some(hint), specific: true, ..finding };
            self.strike_slot(cx, slot, Fault::of_process(finding, Blame::Unknown));
        }
    }

    /// The slot's pod, which was `before`, has a new status.
    pub(in crate::lifecycle) fn observe_served(
        &mut self,
        cx: &mut Context<'_>,
        slot: Slot,
        before: &LivePod,
        status: &PodStatus,
    ) {
        let (now, over) = (cx.now, status.phase.is_over());
        let duty = self.duty(before.serial);
        duty.address = status.address.clone().or(duty.address.take());
        duty.running_at = duty.running_at.or((status.phase == PodPhase::Running).then_some(now));
        let (told, was_up, ago) = (duty.told, duty.is_up, now - status.at);
        let is_awaited = duty.fault.as_ref().is_some_and(Fault::awaits_end);
        let restarted = status.restarts > before.restarts;
        let fault = match &status.departure {
            Some(departure) if departure.cause == Cause::Lost || !told => {
                Some(departed(&self.node_of(slot), departure, ago))
            }
            // Had the order reached it, it would be gone. So this is its own end, reported late.
            _ if told && is_awaited && status.phase == PodPhase::Failed => {
                Some(Fault { removal: Removal::Stop, ..self.ended(cx, slot, status) })
            }
            _ if told => None,
            _ if restarted && was_up && !over => {
                let end = status.failures.first().map_or(End::Code(0), |failure| failure.end);
                let death = Death { at: status.at, end, frozen: false, down: Duration::ZERO };
                return self.note_router_death(now, slot, death);
            }
            _ if over || restarted => Some(self.ended(cx, slot, status)),
            _ => None,
        };
        fault.into_iter().for_each(|fault| self.strike(cx, slot, before, fault));
        if over {
            self.replace_served(cx, slot, before.serial);
        }
    }

    fn ended(&mut self, cx: &mut Context<'_>, slot: Slot, status: &PodStatus) -> Fault {
        let (ago, node) = (cx.now - status.at, self.node_of(slot));
        let Some(failure) = status.failures.first() else {
            let (kind, class, evidence, blame) = match status.phase {
                PodPhase::Gone => (Kind::Signal, Class::Transient, "was stopped", Blame::Unknown),
                _ => (Kind::Exit, Class::User, "exited with code 0", Blame::Own),
            };
            return Fault::of_process(Finding::new(kind, class, evidence.into(), ago), blame);
        };
        let devices = self.replicas[slot].placement.iter().flat_map(|place| &place.devices);
        let devices: Vec<&String> = devices.collect();
        let is_own = |id: &String| devices.is_empty() || devices.contains(&id);
        let has_gpus = self.manifest().tasks[slot.task as usize].pod.resources.get(GPU) > 0;
        if let Some(HardwareFault { device, evidence }) =
            failure.stderr.lines().rev().find_map(HardwareFault::parse)
            && failure.end == End::Code(EXIT_HARDWARE)
            && has_gpus
            && device.as_ref().is_none_or(is_own)
        {
            let subject = Subject { node, device };
            cx.ledger.accuse(cx.now, subject.clone(), Evidence::Proof, &evidence, false);
            return Fault::of_hardware(subject, evidence, ago);
        }
        let mut finding = diagnose_pod(status, ago);
        if let Some(cause) = failure.stderr.lines().find_map(|line| line.strip_prefix("error: "))
            && self.spec().is_router(slot.task)
        {
            let hint = failure.stderr.lines().find_map(|line| line.strip_prefix("hint: "));
            (finding.evidence, finding.hint) = (cause.to_owned(), hint.map(str::to_owned));
            finding.specific = true;
        }
        let from_outside = |signal| signal == Signal::KILL || Signal::ENDING.contains(&signal);
        let killed = failure.oom.is_none() && from_outside(Signal(failure.end.code() - 128));
        // An error that names the hardware is only what a process says, so it has no subject.
        let points_away = matches!(finding.class, Class::Device | Class::Node) && !node.is_empty();
        if points_away {
            let subject = Subject::node(&node);
            let reason = finding.reason_for_ledger(&self.manifest().pod_name(slot));
            cx.ledger.accuse(cx.now, subject, Evidence::Hearsay, &reason, false);
        }
        let fault = Fault::of_process(finding, if killed { Blame::Unknown } else { Blame::Own });
        let has_worked = self.serving().proven.contains(&slot.task);
        Fault { payer: if points_away && has_worked { Payer::Nodes } else { Payer::Job }, ..fault }
    }

    /// Plans the next pod of a slot whose last has ended.
    fn replace_served(&mut self, cx: &mut Context<'_>, slot: Slot, serial: u32) {
        let serving = self.serving_mut();
        serving.routers.remove(&serial);
        let duty = serving.duties.remove(&serial).unwrap_or_default();
        let Some(Fault { finding, payer, .. }) = duty.fault.filter(|_| self.ending.is_none())
        else {
            return;
        };
        self.note_stopped(cx.now, slot);
        let planner = &mut self.replicas.entry(slot).planner;
        // A pod that has been ready has shown that its slot can start.
        planner.take_if(|_| duty.is_up);
        let achieved = Achievement::default();
        let remedy =
            planner.get_or_insert_default().plan(&Policy::default(), &finding, &achieved, payer);
        let after = match remedy {
            Remedy::Restart { .. } if finding.kind == Kind::Node && duty.running_at.is_none() => {
                REFUSAL_PAUSE
            }
            Remedy::Restart { after, .. } => after,
            Remedy::Fail { .. } if self.serving().proven.contains(&slot.task) => {
                self.vacate(slot);
                RETRY_SPENT
            }
            Remedy::Fail { reason } => {
                let pod = self.manifest().pod_name(slot);
                let reason = format!("{pod} has never been ready, and {reason}");
                self.fail_outage(slot);
                return self.begin_ending(cx, Phase::Failed, Some(reason));
            }
        };
        self.serving_mut().retries.extend((!after.is_zero()).then_some((slot, cx.now + after)));
    }
}

fn departed(node: &str, departure: &Departure, ago: Duration) -> Fault {
    let evidence = departure.evidence.clone();
    match departure.cause {
        Cause::Evicted => Fault::planned(evidence),
        Cause::Lost => Fault::of_lost(node, evidence, ago),
        Cause::Refused => {
            let finding = Finding::new(Kind::Node, Class::Transient, evidence, ago);
            Fault { payer: Payer::Nodes, ..Fault::of_process(finding, Blame::Outside) }
        }
        Cause::Stuck => {
            Fault::of_process(Finding::new(Kind::Hang, Class::User, evidence, ago), Blame::Outside)
        }
    }
}

/// The fault of a pod at `place`, if the ledger knows of one. The node's own comes first.
fn condemned(cx: &Context<'_>, place: &Placement, has_gpus: bool) -> Option<Fault> {
    let (subject, health) = cx.ledger.of_node(&place.node).find(|(subject, health)| {
        // A pod whose GPUs have no names finds their faults itself, but not their absence.
        let may_have = has_gpus && place.devices.is_empty() && health.is_absent();
        health.state(cx.now) == State::Quarantined
            && subject.device.as_ref().is_none_or(|own| may_have || place.devices.contains(own))
    })?;
    let reason = health.reason.as_deref().unwrap_or_default();
    let evidence = match health.is_absent() {
        true => format!("{subject} is {reason}"),
        false => format!("{subject} is quarantined: {reason}"),
    };
    let fault = Fault::of_hardware(subject.clone(), evidence, Duration::ZERO);
    Some(if health.is_by_hand() { Fault { removal: Removal::Stop, ..fault } } else { fault })
}

stored! {
    struct Fault {
        "finding" => finding: Finding,
        "weight" => weight: Weight,
        "subject" => subject: Option<Subject>,
        "removal" => removal: Removal,
        "payer" => payer: Payer,
        "blame" => blame: Blame,
    }
}

stored! {
    enum Weight {
        "ClosedPort" => ClosedPort,
        "Process" => Process,
        "Device" => Device,
        "Node" => Node,
    }
}
