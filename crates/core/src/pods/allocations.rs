//! The allocations that a job asks the scheduler for, and gives back.

use std::time::Duration;

use super::{Demand, PodEvent, Pods};
use crate::budget::Payer;
use crate::diagnosis::Finding;
use crate::model::manifest::Event;
use crate::model::placement::{Placement, ReplicaId};
use crate::model::record::{Class, Kind};
use crate::{Effect, Time, WorkContext};

/// This is more than one scheduler pass can place for one job. The rest are asked for as these run.
const EXTRA_ASKS_MAX: usize = 4096;
/// A gang that stays split for this long did not merely wait for the scheduler's next pass.
const SPLIT_AFTER: Duration = Duration::from_secs(1);

impl Pods {
    /// The replicas for which the job is waiting.
    pub fn asked(&self) -> &[ReplicaId] {
        &self.asked
    }

    /// Whether the task's pod runs outside the scheduler's capacity, as a service's router may.
    pub fn is_apart(&self, task: u32) -> bool {
        let service = self.manifest().service.as_ref();
        service.is_some_and(|service| service.router_is_apart && service.is_router(task))
    }

    /// Whether every replica of the gang has an allocation or a result.
    pub fn is_whole(&self, demands: &[Demand]) -> bool {
        (0..).zip(demands).all(|(task, demand)| {
            let replica_ids = self.replicas.unfinished(task, 0..demand.essential);
            let mut replicas = replica_ids
                .filter(|&replica_id| !self.manifest().is_vacant(replica_id))
                .map(|replica_id| &self.replicas[replica_id]);
            replicas.all(|r| r.outcome.is_some() || (r.placement.is_some() && !r.vacate))
        })
    }

    pub fn allocate(&mut self, cx: &mut WorkContext<'_>, replica_ids: Vec<(ReplicaId, Placement)>) {
        self.lifecycle.note_allocated(cx.now);
        for (replica_id, placement) in replica_ids {
            self.replicas.entry(replica_id).placement = Some(placement);
        }
        self.asked.retain(|&replica_id| self.replicas[replica_id].placement.is_none());
        cx.save();
    }

    /// Gives a replica that [is apart](Pods::is_apart) a placement, which names no node.
    pub fn place_apart(&mut self, replica_id: ReplicaId) {
        let nowhere = || Placement { node: String::new(), devices: Vec::new() };
        self.replicas.entry(replica_id).placement.get_or_insert_with(nowhere);
    }

    /// Forgets the job's asks, which the scheduler has dropped on giving up on the job.
    pub fn forget_asks(&mut self) {
        self.asked.clear();
    }

    /// Gives back the allocations that have no pod, and are not about to get one.
    pub fn release(&mut self, cx: &mut WorkContext<'_>, demands: &[Demand]) {
        // Two jobs that each sat on part of a gang could wait for each other for ever.
        let all = self.is_ending() || !(self.has_pods() || self.is_whole(demands));
        let mut released = self.replicas.replica_ids(|replica_id, replica| {
            let is_done = replica.outcome.is_some() && !self.timers.has(replica_id);
            replica.placement.is_some()
                && replica.pod.is_none()
                && (all || is_done || replica.vacate)
        });
        for &replica_id in &released {
            let replica = self.replicas.entry(replica_id);
            (replica.placement, replica.vacate) = (None, false);
        }
        released.retain(|replica_id| !self.is_apart(replica_id.task));
        if !released.is_empty() {
            cx.save();
            cx.emit(Effect::Released(released));
        }
    }

    /// Asks for the allocations that the job lacks, those of its gang first.
    pub fn ask(&mut self, cx: &mut WorkContext<'_>, demands: &[Demand]) {
        let (mut essential, mut extra) = (Vec::new(), Vec::new());
        // The part of a gang that has already been freed must not be placed without the rest.
        let is_in_flux = self.replicas.active().any(|(replica_id, replica)| {
            replica.vacate && replica_id.index < demands[replica_id.task as usize].essential
        });
        for (task, demand) in (0..).zip(demands).filter(|_| !self.is_ending() && !is_in_flux) {
            let wanted = |indexes| {
                self.replicas.unfinished(task, indexes).filter(|&replica_id| {
                    self.replicas[replica_id].wants_allocation()
                        && !self.is_apart(task)
                        && !self.manifest().is_vacant(replica_id)
                })
            };
            let partitions = &self.manifest().tasks[task as usize].partitions;
            let unit = partitions.as_ref().map_or(1, |partitions| partitions.size.max(1));
            essential.extend(wanted(0..demand.essential));
            let others = wanted(demand.essential..demand.pods_max);
            extra.extend(others.take(EXTRA_ASKS_MAX.next_multiple_of(unit as usize)));
        }
        // A service's pods do not wait for each other.
        let is_split =
            self.manifest().service.is_none() && !essential.is_empty() && self.has_sound_pods();
        self.split_since = is_split.then(|| self.split_since.unwrap_or((cx.now, false)));
        essential.extend(extra);
        if essential != self.asked {
            self.asked.clone_from(&essential);
            cx.emit(Effect::Ask(essential));
        }
    }

    pub(super) fn split_deadline(&self) -> Option<Time> {
        self.split_since.filter(|(_, raised)| !raised).map(|(since, _)| since + SPLIT_AFTER)
    }

    /// Returns the event for a gang that has been split for too long, once for each split.
    pub(super) fn take_split(&mut self, now: Time) -> Option<PodEvent> {
        self.split_deadline().filter(|&at| at <= now)?;
        self.split_since = Some((now, true));
        let evidence = "has no allocation, while the rest of its gang runs".into();
        let finding = Finding::new(Kind::Node, Class::Transient, evidence, Duration::ZERO);
        let event = PodEvent::new(Event::Unknown, *self.asked.first()?, finding);
        Some(PodEvent { payer: Payer::Nodes, ..event })
    }
}
