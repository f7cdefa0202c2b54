//! Joins the lifecycle to the recovery of a job that has a manager of its own.
//!
//! Its pods are plain ones. While a manager is registered, that recovery stands in for the policies
//! that restart, and a policy that ends the job still comes first.

use std::time::Duration;

use super::policies::Occasion;
use super::replicas::{LivePod, Outcome};
use super::{Effect, Eviction, Lifecycle};
use crate::diagnosis::{Finding, diagnose_pod};
use crate::managed::{self, Call, Managed, Member, Refusal, Roster};
use crate::manifest::{Event, Task};
use crate::placement::Slot;
use crate::planner::{Payer, Remedy};
use crate::pod::{Cause, PodPhase, PodStatus};
use crate::record::{Action, Class, Kind, Phase};
use crate::{Context, job};

/// Before another backup is started, if one has ended.
const BACKUP_PAUSE: Duration = Duration::from_secs(2);

impl Lifecycle {
    pub fn managed(&self) -> Option<&Managed> {
        self.managed.as_deref()
    }

    pub fn handle_manager(&mut self, cx: &mut Context<'_>, call: Call) -> Result<(), Refusal> {
        let roster = self.roster();
        let managed = self.managed.as_mut().ok_or(Refusal::Off)?;
        let result = match self.ending {
            Some(_) if matches!(call, Call::Init) => Err(Refusal::Unknown),
            _ => managed.handle_call(cx, &roster, call),
        };
        self.advance(cx);
        result
    }

    fn member(&self, slot: Slot, pod: &LivePod) -> Member {
        let (manifest, place) = (self.manifest(), self.replicas[slot].placement.as_ref());
        Member {
            pod: manifest.pod_rank(slot),
            id: pod.serial.to_string(),
            name: manifest.pod_name(slot),
            node: place.map(|place| place.node.clone()).unwrap_or_default(),
            devices: Some(pod.devices.clone())
                .filter(|own| !own.is_empty())
                .or(place.map(|place| place.devices.clone()).filter(|own| !own.is_empty())),
            running: pod.phase == PodPhase::Running && !pod.doomed,
            is_backup: self.is_backup(slot),
        }
    }

    pub fn roster(&self) -> Roster {
        let manifest = self.manifest();
        let mut tasks: Vec<_> = (0..).zip(&manifest.tasks).collect();
        tasks.sort_by_key(|&(task, _)| manifest.role(task));
        let widths = tasks.into_iter().flat_map(|(_, task)| {
            std::iter::repeat_n(task.pod.resources.accelerators().max(1), task.replicas as usize)
        });
        Roster {
            widths: widths.collect(),
            members: self.replicas.pods().map(|(slot, pod)| self.member(slot, pod)).collect(),
            done: self.replicas.count(|replica| replica.outcome.is_some()),
            is_own: true,
            incidents: self.records.incident_count,
            attempt: self.records.attempts().saturating_sub(1),
        }
    }

    /// Until the pod that it relieves has gone.
    fn is_backup(&self, slot: Slot) -> bool {
        self.switch.is_some_and(|(own, old)| own == slot && !self.manifest().is_vacant(old))
    }

    /// Whether the loss of a pod is for its manager to recover from. A task that has ended whole
    /// was a helper, and one that has begun to end shows that training is over.
    fn has_manager(&self) -> bool {
        let is_ending = |(task, own): (usize, &Task)| {
            let ended = self.replicas.of_task(task).filter(|replica| replica.outcome.is_some());
            (1..own.replicas as usize).contains(&ended.count())
        };
        self.ending.is_none()
            && self.managed().is_some_and(|own| own.is_registered() && own.terms().recovers)
            && !self.manifest().tasks.iter().enumerate().any(is_ending)
    }

    /// Returns whether it has dealt with this status of the pod that was `before`.
    pub(super) fn observe_managed(
        &mut self,
        cx: &mut Context<'_>,
        slot: Slot,
        before: &LivePod,
        status: &PodStatus,
    ) -> bool {
        let Some(managed) = self.managed().filter(|_| status.phase.is_over()) else { return false };
        // The switch is called off at its deadline, unless another can be started by then.
        if self.is_backup(slot) && !before.doomed {
            self.back_off(cx.now, BACKUP_PAUSE);
            return true;
        }
        let is_expected = managed.expects_end(&before.serial.to_string());
        let is_done = status.phase == PodPhase::Succeeded && !is_expected;
        if is_done && !before.doomed && self.ends_training(slot) {
            self.conclude(cx);
        }
        if before.doomed || is_done || !self.has_manager() {
            return false;
        }
        let ago = cx.now - status.at;
        let occasion = match (&status.departure, status.phase) {
            (Some(departure), _) => {
                let (kind, class, payer) = match departure.cause {
                    Cause::Evicted => (Kind::Preempted, Class::Planned, Payer::Nobody),
                    _ => (Kind::Node, Class::Node, Payer::Nodes),
                };
                self.vacate(slot);
                let finding = Finding::new(kind, class, departure.evidence.clone(), ago);
                Occasion { payer, ..Occasion::new(Event::PodEvicted, slot, finding) }
            }
            (None, PodPhase::Gone) => Occasion::eviction(slot, ago),
            (None, _) => Occasion {
                exit_codes: status.failures.iter().map(|failure| failure.end.code()).collect(),
                ..Occasion::new(Event::PodFailed, slot, diagnose_pod(status, ago))
            },
        };
        if self.rule_for(&occasion).is_some_and(|rule| rule.action.ending().is_some())
            && !is_expected
        {
            return false;
        }
        self.lose(cx, slot, before, occasion.finding.clone());
        // Each recovery that succeeds fills this budget again, so only a pod that cannot run spends it.
        match self.plan(cx.now, &occasion.finding, occasion.payer, Some(slot)) {
            Remedy::Restart { after, .. } if after.is_zero() => {}
            Remedy::Restart { after, .. } => self.back_off(cx.now, after),
            Remedy::Fail { reason } => {
                self.steer_managed(cx);
                self.begin_ending(cx, Phase::Failed, Some(reason))
            }
        }
        true
    }

    /// By its success. A pod of a task that has shrunk is no helper, and to wait for the master
    /// would let a missing pod start in its room.
    fn ends_training(&self, slot: Slot) -> bool {
        self.manifest().pod_rank(slot) == 0
            || self.missing_slots().iter().any(|missing| missing.task == slot.task)
    }

    fn missing_slots(&self) -> Vec<Slot> {
        let missing = self.managed().map(Managed::missing).filter(|own| !own.is_empty());
        let (manifest, Some(missing)) = (self.manifest(), missing) else { return Vec::new() };
        self.replicas.slots(|slot, _| {
            !manifest.is_vacant(slot) && missing.contains(&manifest.pod_rank(slot))
        })
    }

    /// Training has come to its end, so the pods that it has done without have nothing left to do.
    fn conclude(&mut self, cx: &Context<'_>) {
        let missing = self.missing_slots();
        let Some(managed) = self.managed.as_mut().filter(|own| own.is_registered()) else { return };
        managed.handle_ended(cx.now, false);
        for slot in missing {
            self.doom(slot);
            let (serial, node, restarts) = Default::default();
            self.replicas.entry(slot).outcome =
                Some(Outcome { serial, succeeded: true, exit_code: None, node, restarts });
        }
    }

    fn lose(&mut self, cx: &Context<'_>, slot: Slot, pod: &LivePod, finding: Finding) {
        let (roster, member) = (self.roster(), self.member(slot, pod));
        if let Some(managed) = &mut self.managed {
            managed.handle_lost(cx.now, &roster, &member, finding);
        }
    }

    /// Returns whether it has dealt with the eviction. If no pod is left, no manager is either.
    pub(super) fn evict_managed(
        &mut self,
        cx: &mut Context<'_>,
        slots: &[Slot],
        cause: &Eviction,
    ) -> bool {
        let survives =
            self.replicas.pods().any(|(slot, pod)| !pod.doomed && !slots.contains(&slot));
        if !survives {
            self.managed.iter_mut().for_each(|managed| managed.handle_ended(cx.now, false));
        }
        if !self.has_manager() {
            return false;
        }
        for &slot in slots {
            let pod = self.replicas[slot].sound_pod().cloned();
            if let Some(pod) = pod.filter(|_| !self.is_backup(slot)) {
                let (kind, class, evidence) = match cause {
                    Eviction::Preempted { by } => {
                        (Kind::Preempted, Class::Planned, format!("preempted for {by}"))
                    }
                    Eviction::NodeGone => {
                        (Kind::Node, Class::Node, format!("lost {}", self.member(slot, &pod).node))
                    }
                };
                self.lose(cx, slot, &pod, Finding::new(kind, class, evidence, Duration::ZERO));
            }
            self.vacate(slot);
        }
        true
    }

    /// Lets the recovery go on, and makes the pods agree with it.
    pub(super) fn steer_managed(&mut self, cx: &mut Context<'_>) {
        let Some(mut managed) = self.managed.take() else { return };
        self.take_managed_effects(cx, &mut managed);
        self.provide_backup(&managed);
        if self.ending.is_none() && managed.is_registered() {
            managed.advance(cx, &self.roster());
            self.take_managed_effects(cx, &mut managed);
        }
        if let Some(ending) = self.ending.as_ref().filter(|_| managed.is_registered()) {
            managed.handle_ended(cx.now, ending.phase == Phase::Failed);
            self.take_managed_effects(cx, &mut managed);
        }
        let roster = Roster { is_own: true, ..Roster::default() };
        let evicted =
            managed.evicted(&roster).filter_map(|id| self.replicas.slot_of(id.parse().ok()?));
        for slot in evicted.collect::<Vec<_>>() {
            // The scheduler puts the next one elsewhere, if the node has come into doubt.
            let is_doubted = |node: &str| cx.ledger.ailments(node).next().is_some();
            self.rerun(slot);
            if self.replicas[slot].placement.iter().any(|place| is_doubted(&place.node)) {
                self.vacate(slot);
            }
        }
        self.provide_backup(&managed);
        self.managed_at = managed.poll_timeout(cx.now);
        self.managed = Some(managed);
    }

    fn take_managed_effects(&mut self, cx: &mut Context<'_>, managed: &mut Managed) {
        while let Some(effect) = managed.poll_effect() {
            match effect {
                managed::Effect::Save => self.save(),
                managed::Effect::Orders => self.effects.push_back(Effect::Orders),
                managed::Effect::Notice(text) => self.notice(text),
                managed::Effect::Incident(incident) => {
                    if incident.action == Action::Resume && incident.downtime_ms.is_some() {
                        for slot in self.replicas.slots(|_, replica| replica.planner.is_some()) {
                            self.replicas.entry(slot).planner = None;
                        }
                    }
                    self.records.incident_count = self.records.incident_count.max(incident.number);
                    self.effects.push_back(Effect::Job(job::Effect::Incident(incident)));
                }
                managed::Effect::Restart(finding, payer) => match self
                    .plan(cx.now, &finding, payer, None)
                {
                    Remedy::Restart { after, charged } => {
                        if charged {
                            self.records.retries_used += 1;
                            managed.handle_charged();
                        }
                        for slot in self.replicas.slots(|_, _| true) {
                            self.rerun(slot);
                            self.replicas.entry(slot).planner = None;
                        }
                        self.back_off(cx.now, after);
                    }
                    Remedy::Fail { reason } => self.begin_ending(cx, Phase::Failed, Some(reason)),
                },
            }
        }
    }

    /// Each task has one slot more than replicas. The one that is vacant takes the backup, which
    /// then stays there and acts as the replica that it has relieved.
    fn provide_backup(&mut self, managed: &Managed) {
        match (self.switch, managed.switched()) {
            (None, Some((id, _))) => {
                let Some(old) = id.parse().ok().and_then(|id| self.replicas.slot_of(id)) else {
                    return;
                };
                let manifest = &mut self.submission.manifest;
                let slots = (0..manifest.tasks[old.task as usize].replicas)
                    .map(|index| Slot { index, ..old });
                let last = Slot { index: slots.len() as u32, ..old };
                let own = slots.into_iter().find(|&slot| manifest.is_vacant(slot)).unwrap_or(last);
                manifest.assign(own, Some(manifest.identity(old).index));
                self.replicas.entry(own).outcome = None;
                self.switch = Some((own, old));
            }
            (Some((own, old)), Some((_, true))) if self.is_backup(own) => {
                // Its pod keeps its rank until it has gone, which the next step waits for.
                self.vacate(old);
                if self.replicas[old].pod.is_some() {
                    return;
                }
                self.submission.manifest.assign(old, None);
            }
            (Some((own, _)), None) => {
                if self.is_backup(own) {
                    self.rerun(own);
                    self.vacate(own);
                    if self.replicas[own].pod.is_some() {
                        return;
                    }
                    self.submission.manifest.assign(own, None);
                }
                self.switch = None;
            }
            _ => return,
        }
        self.save();
        self.effects.push_back(Effect::Scaled);
    }
}
