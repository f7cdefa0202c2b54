//! The room that a job asks for, and gives back.

use std::time::Duration;

use super::{Effect, Lifecycle};
use crate::Time;
use crate::manifest::Manifest;
use crate::placement::Slot;

/// More than one pass of the scheduler can use for one job. The rest is asked for as these run.
const EXTRA_ASKS_MAX: usize = 4096;
/// A gang that stays split for this long did not merely wait for the scheduler's next pass.
const SPLIT_AFTER: Duration = Duration::from_secs(1);

/// How many slots one task has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Demand {
    /// The first of them, which belong to the gang.
    pub essential: u32,
    pub replicas: u32,
    /// With the spares.
    pub slots: u32,
}

/// The gang is the job's `minAvailable` pods: first each task's own minimum, then whichever rank
/// highest. A task comes after those that it depends on, which would otherwise never start it.
pub(super) fn demands(manifest: &Manifest) -> Vec<Demand> {
    let tasks = &manifest.tasks;
    let spares = manifest.recovery.as_ref().map_or(0, |recovery| recovery.spares);
    let mut demands: Vec<Demand> = (tasks.iter())
        .map(|task| Demand { essential: 0, replicas: task.replicas, slots: task.replicas })
        .collect();
    demands.last_mut().into_iter().for_each(|last| last.slots += spares);

    for (slot, _) in &manifest.stand_ins {
        demands[slot.task as usize].slots = tasks[slot.task as usize].replicas + 1;
    }

    let mut left = manifest.min_available();
    if manifest.recovery.is_some() {
        // Such a job ends with its ranks, so whatever it cannot do without must be among them.
        for (task, demand) in tasks.iter().zip(&mut demands) {
            demand.essential = task.min_available.unwrap_or(1).min(task.replicas);
        }
        let least = left.max(manifest.min_success.unwrap_or(0));
        left = least.saturating_sub(demands.iter().map(|demand| demand.essential).sum());
    }
    let order = start_order(manifest);
    for own_minimum in [true, false] {
        for &position in &order {
            let (task, demand) = (&tasks[position], &mut demands[position]);
            let most = if own_minimum { task.min_available() } else { task.replicas };
            let unit = task.partitions.as_ref().map_or(1, |partitions| partitions.size.max(1));
            let before = demand.essential;
            let wanted = before + most.saturating_sub(before).min(left);
            demand.essential = task.replicas.min(wanted.next_multiple_of(unit));
            left = left.saturating_sub(demand.essential - before);
        }
    }
    demands
}

fn start_order(manifest: &Manifest) -> Vec<usize> {
    let tasks = &manifest.tasks;
    let mut by_priority: Vec<usize> = (0..tasks.len()).collect();
    by_priority.sort_by_key(|&position| std::cmp::Reverse(tasks[position].priority));
    let (mut order, mut seen) = (Vec::new(), vec![false; tasks.len()]);
    let mut stack: Vec<(usize, bool)> = by_priority.into_iter().rev().map(|p| (p, false)).collect();
    while let Some((position, ready)) = stack.pop() {
        if ready {
            order.push(position);
        } else if !std::mem::replace(&mut seen[position], true) {
            let needed = tasks[position].depends_on.iter().flat_map(|on| on.tasks.iter().rev());
            stack.push((position, true));
            stack.extend(needed.map(|&needed| (needed, false)));
        }
    }
    order
}

impl Lifecycle {
    /// By task.
    pub fn demands(&self) -> Vec<Demand> {
        if self.serving.is_some() { self.service_demands() } else { demands(self.manifest()) }
    }

    /// Whether every slot of the gang has room or a result.
    pub fn is_whole(&self) -> bool {
        (0..).zip(self.demands()).all(|(task, demand)| {
            let slots = (0..demand.essential).map(|index| Slot { task, index });
            let mut replicas = slots
                .filter(|&slot| !self.manifest().is_vacant(slot))
                .map(|slot| &self.replicas[slot]);
            replicas.all(|r| r.outcome.is_some() || (r.placement.is_some() && !r.vacate))
        })
    }

    pub(super) fn give_back_room(&mut self) {
        // Two jobs that each sat on part of a gang could wait for each other for ever.
        let all = self.ending.is_some() || !(self.has_pods() || self.is_whole());
        let mut released = self.replicas.slots(|slot, replica| {
            let done = replica.outcome.is_some() && !self.timers.iter().any(|t| t.slot == slot);
            replica.placement.is_some() && replica.pod.is_none() && (all || done || replica.vacate)
        });
        for &slot in &released {
            let replica = self.replicas.entry(slot);
            (replica.placement, replica.vacate) = (None, false);
        }
        released.retain(|slot| !self.is_apart(slot.task));
        if !released.is_empty() {
            self.save();
            self.effects.push_back(Effect::Released(released));
        }
    }

    pub(super) fn ask(&mut self, now: Time) {
        let (mut essential, mut extra) = (Vec::new(), Vec::new());
        let demands = self.demands();
        // The part of a gang that has already been freed must not be placed without the rest.
        let in_flux = self.replicas.iter().any(|(slot, replica)| {
            replica.vacate && slot.index < demands[slot.task as usize].essential
        });
        for (task, demand) in (0..).zip(demands).filter(|_| self.ending.is_none() && !in_flux) {
            let wanted = |range: std::ops::Range<u32>| {
                let slots = range.map(move |index| Slot { task, index });
                slots.filter(|&slot| {
                    self.replicas[slot].wants_room()
                        && !self.is_apart(task)
                        && !self.manifest().is_vacant(slot)
                })
            };
            let partitions = &self.manifest().tasks[task as usize].partitions;
            let unit = partitions.as_ref().map_or(1, |partitions| partitions.size.max(1));
            essential.extend(wanted(0..demand.essential));
            let others = wanted(demand.essential..demand.slots);
            extra.extend(others.take(EXTRA_ASKS_MAX.next_multiple_of(unit as usize)));
        }
        // A service's pods do not wait for each other.
        let split = self.serving.is_none()
            && !essential.is_empty()
            && self.replicas.pods().any(|(_, pod)| !pod.doomed);
        self.split_since = split.then(|| self.split_since.unwrap_or((now, false)));
        essential.extend(extra);
        if essential != self.asked {
            self.asked.clone_from(&essential);
            self.effects.push_back(Effect::Ask(essential));
        }
    }

    pub(super) fn split_deadline(&self) -> Option<Time> {
        self.split_since.filter(|(_, raised)| !raised).map(|(since, _)| since + SPLIT_AFTER)
    }
}
