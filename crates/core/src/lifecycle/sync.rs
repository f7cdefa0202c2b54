//! Brings the pods that exist into line with those that should, and takes in what they report.

use std::time::Duration;

use super::policies::Occasion;
use super::replicas::{LivePod, Outcome, Replica};
use super::{Effect, Eviction, Lifecycle, PodOrder};
use crate::Context;
use crate::diagnosis::{Finding, diagnose_pod};
use crate::health::{State, Subject};
use crate::manifest::Event;
use crate::placement::{Placement, Slot};
use crate::planner::Payer;
use crate::pod::{PodPhase, PodStatus};
use crate::record::{Class, Kind, Phase};

impl Lifecycle {
    pub(super) fn sync(&mut self, cx: &mut Context<'_>) {
        if self.phase == Phase::Restarting {
            // No new pod may run beside an old one.
            if self.restart_at.is_some() || self.replicas.pods().any(|(_, pod)| pod.doomed) {
                return;
            }
            if !self.has_pods() {
                self.records.end_attempt(cx.now);
            }
            self.phase = Phase::Pending;
            self.save();
        }
        let idle = |replica: &Replica| {
            replica.placement.is_some() && replica.pod.is_none() && replica.outcome.is_none()
        };
        let demands = self.demands();
        let unfit = self.replicas.slots(|slot, replica| {
            let surplus =
                slot.index >= demands[slot.task as usize].slots || self.manifest().is_vacant(slot);
            idle(replica) && (surplus || replica.placement.iter().any(|place| is_bad(cx, place)))
        });
        unfit.into_iter().for_each(|slot| self.replicas.entry(slot).vacate = true);
        let rests = |slot| self.serving.as_ref().is_some_and(|serving| serving.backs_off(slot));
        let waiting =
            self.replicas.slots(|slot, replica| idle(replica) && !replica.vacate && !rests(slot));
        // An agent starts no ranks by itself, so it can park while its gang waits for more room.
        let running = self.gang.is_some() && self.replicas.pods().any(|(_, pod)| !pod.doomed);
        let serves = self.serving.as_ref().is_some_and(|serving| serving.has_served());
        if waiting.is_empty() || !(running || serves || self.is_whole()) {
            return;
        }
        let ready: Vec<bool> = (0..demands.len()).map(|task| self.may_start(task)).collect();
        let batch = self.serials + 1;
        for slot in waiting.into_iter().filter(|slot| ready[slot.task as usize]) {
            self.create(cx, slot, batch);
        }
    }

    /// Whether the task's dependencies are met.
    pub(super) fn may_start(&self, task: usize) -> bool {
        self.meets_dependencies(task, |needed| {
            let up = self.replicas.of_task(needed).filter(|replica| {
                replica.has_succeeded() || replica.sound_pod().is_some_and(|pod| pod.ready)
            });
            up.count() as u32
        })
    }

    /// Whether they would be, if each task had as many pods up as `count` says.
    pub(super) fn meets_dependencies(&self, task: usize, count: impl Fn(usize) -> u32) -> bool {
        let tasks = &self.manifest().tasks;
        let is_met = |&needed: &usize| count(needed) >= tasks[needed].min_available();
        // The ranks of a gang start together.
        match tasks[task].depends_on.as_ref().filter(|_| self.manifest().recovery.is_none()) {
            Some(on) if on.any && !on.tasks.is_empty() => on.tasks.iter().any(is_met),
            Some(on) => on.tasks.iter().all(is_met),
            None => true,
        }
    }

    fn create(&mut self, cx: &mut Context<'_>, slot: Slot, batch: u32) {
        let Some(placement) = self.replicas[slot].placement.clone() else { return };
        let attempt = self.begin_attempt(cx.now);
        self.serials += 1;
        let serial = self.serials;
        self.replicas.entry(slot).pod =
            Some(LivePod { serial, attempt, batch, ..LivePod::default() });
        self.save();
        self.effects.push_back(Effect::Create(PodOrder { serial, slot, placement, attempt }));
        let finding = Finding::new(Kind::Hang, Class::User, "did not start".into(), Duration::ZERO);
        self.raise(cx, Occasion::new(Event::PodPending, slot, finding));
    }

    /// Tells the slot's pod to stop, if it has one. Returns whether that is news to it.
    pub(super) fn doom(&mut self, slot: Slot) -> bool {
        let pod = self.replicas.entry(slot).pod.as_mut().filter(|pod| !pod.doomed);
        let Some(pod) = pod else { return false };
        pod.doomed = true;
        let serial = pod.serial;
        self.save();
        // A service first takes its routes away.
        self.effects.extend(self.serving.is_none().then_some(Effect::Delete { serial }));
        true
    }

    /// The same, and then gives back its room.
    pub(super) fn vacate(&mut self, slot: Slot) -> bool {
        let replica = self.replicas.entry(slot);
        replica.vacate = replica.placement.is_some();
        self.doom(slot)
    }

    pub(super) fn evict(&mut self, cx: &mut Context<'_>, slots: &[Slot], cause: &Eviction) {
        if self.serving.is_some() {
            return self.strike_evicted(cx, slots, cause);
        }
        if self.evict_managed(cx, slots, cause) {
            return;
        }
        let node = |slot: Slot| self.replicas[slot].placement.as_ref().map(|p| p.node.clone());
        let first = slots.iter().find(|&&slot| self.replicas[slot].sound_pod().is_some());
        let first = first.map(|&slot| (slot, node(slot).unwrap_or_default()));
        let hit: Vec<Slot> = slots.iter().copied().filter(|&slot| self.vacate(slot)).collect();
        let Some((slot, node)) = first else { return };
        let (kind, class, evidence, payer) = match cause {
            Eviction::Preempted { by } => {
                (Kind::Preempted, Class::Planned, format!("preempted for {by}"), Payer::Nobody)
            }
            Eviction::NodeGone => (Kind::Node, Class::Node, format!("lost {node}"), Payer::Nodes),
        };
        let victims = hit[1..].iter().map(|&slot| self.manifest().ordinal(slot)).collect();
        let finding = Finding { victims, ..Finding::new(kind, class, evidence, Duration::ZERO) };
        if self.gang.is_some() && self.replicas.pods().all(|(_, pod)| pod.doomed) {
            self.phase = Phase::Restarting;
            self.stand_down(cx, Some(finding.evidence.clone()));
        }
        self.raise(cx, Occasion { payer, ..Occasion::new(Event::PodEvicted, slot, finding) });
    }

    pub(super) fn observe(&mut self, cx: &mut Context<'_>, slot: Slot, status: &PodStatus) {
        let Some(before) = self.replicas[slot].pod.clone() else { return };
        let &PodStatus { phase, ready, restarts, pid, .. } = status;
        let placement = self.replicas.entry(slot).placement.as_mut();
        if let Some((placement, node)) = placement.zip(status.node.as_ref())
            && placement.node != *node
        {
            placement.node.clone_from(node);
            self.effects.push_back(Effect::Moved(slot, placement.clone()));
            self.save();
        }
        let (waiting, leaving) = (status.waiting.clone(), status.departure.is_some());
        let devices = status.devices.clone();
        let now =
            LivePod { phase, ready, restarts, pid, waiting, leaving, devices, ..before.clone() };
        if now == before && self.serving.is_none() {
            return;
        }
        self.replicas.entry(slot).pod = (!phase.is_over()).then_some(now);
        self.save();
        if self.serving.is_some() {
            return self.observe_served(cx, slot, &before, status);
        }
        if phase != before.phase && !before.doomed {
            self.cancel_timers_for(slot, phase);
            if phase != PodPhase::Gone {
                self.records.note_running(status.at.min(cx.now), slot, before.serial);
            }
        }
        if self.gang.is_some() {
            return self.observe_agent(cx, slot, &before, status);
        }
        if self.observe_managed(cx, slot, &before, status) {
            return;
        }
        if phase == PodPhase::Succeeded && !before.void
            || phase == PodPhase::Failed && !before.doomed
        {
            self.keep_outcome(slot, before.serial, status);
        }
        if before.doomed {
            return;
        }
        let task = &self.manifest().tasks[slot.task as usize];
        let crossed = task.restarts_max.is_some_and(|max| before.restarts < max && max <= restarts);
        let finding = || diagnose_pod(status, cx.now - status.at);
        let occasion = match (phase, &status.departure) {
            (PodPhase::Succeeded, _) => return self.check_task(cx, slot),
            (PodPhase::Gone, Some(departure)) => {
                return self.depart(cx, slot, &before, departure, cx.now - status.at);
            }
            (PodPhase::Gone, None) => Occasion::eviction(slot, cx.now - status.at),
            (PodPhase::Failed, _) => Occasion {
                exit_codes: status.failures.iter().map(|failure| failure.end.code()).collect(),
                payer: if self.is_aftermath(cx.now, before.serial) {
                    Payer::Nobody
                } else {
                    Payer::Job
                },
                ..Occasion::new(Event::PodFailed, slot, finding())
            },
            _ if crossed => {
                let finding = finding();
                let evidence = format!("restarted {restarts} times; last, {}", finding.evidence);
                Occasion::new(Event::TaskFailed, slot, Finding { evidence, ..finding })
            }
            _ => return,
        };
        self.raise(cx, occasion);
    }

    fn keep_outcome(&mut self, slot: Slot, serial: u32, status: &PodStatus) {
        let (replica, succeeded) = (self.replicas.entry(slot), status.phase == PodPhase::Succeeded);
        let failure = status.failures.first().map(|failure| failure.end.code());
        replica.outcome = Some(Outcome {
            serial,
            succeeded,
            exit_code: if succeeded { Some(0) } else { failure },
            node: replica.placement.as_ref().map(|place| place.node.clone()).unwrap_or_default(),
            restarts: status.restarts,
        });
    }

    /// The slot has just succeeded, which may complete its task.
    pub(super) fn check_task(&mut self, cx: &mut Context<'_>, slot: Slot) {
        let task = &self.manifest().tasks[slot.task as usize];
        let replicas = self.replicas.of_task(slot.task as usize);
        let succeeded = replicas.filter(|replica| replica.has_succeeded()).count() as u32;
        if succeeded > 0 && succeeded >= self.members_of(slot.task).unwrap_or(task.replicas) {
            let evidence = format!("completed the task {}", task.name);
            let finding = Finding::new(Kind::Exit, Class::Planned, evidence, Duration::ZERO);
            self.raise(cx, Occasion::new(Event::TaskCompleted, slot, finding));
        }
    }
}

/// Whether room that was kept over a restart has since been taken out of use.
fn is_bad(cx: &Context<'_>, place: &Placement) -> bool {
    let health = cx.ledger.get(&Subject::node(&place.node));
    health.is_some_and(|health| health.state(cx.now) == State::Quarantined)
        || cx.ledger.bad_devices(&place.node).any(|device| place.devices.contains(device))
}
