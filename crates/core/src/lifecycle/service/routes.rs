//! What the routers are told, what they report, and the stops that wait for them.

use std::time::Duration;

use super::{Duty, Effect, Lifecycle};
use crate::placement::Slot;
use crate::pod::Removal;
use crate::service::{RouterStatus, Routes, Sighting, StageRoutes, State, Target, Traffic};
use crate::{Context, Time};

/// For routers to let go of an instance that is faulty, which takes them no time.
const WITHDRAWAL_TIMEOUT: Duration = Duration::from_secs(1);
/// A closed port mostly means an exit, which says more, and which a kubelet takes seconds to report.
const LAST_WORD_TIMEOUT: Duration = Duration::from_secs(3);
/// Each reports every second.
const REPORT_LIFE: Duration = Duration::from_secs(3);

impl Lifecycle {
    pub fn routes(&self) -> Option<&Routes> {
        self.serving.as_ref().map(|serving| &serving.routes)
    }

    /// By the name of each router's pod.
    pub fn traffic(&self) -> Vec<(String, Traffic)> {
        let routers = self.serving.iter().flat_map(|serving| &serving.routers);
        let named = routers.filter_map(|(&serial, (status, _))| {
            Some((self.manifest().pod_name(self.replicas.slot_of(serial)?), status.traffic.clone()))
        });
        named.collect()
    }

    /// Returns false if the service has no such router.
    pub fn handle_router(&mut self, cx: &mut Context<'_>, status: RouterStatus) -> bool {
        let slot = self.replicas.slot_of(status.serial).filter(|_| self.serving.is_some());
        let Some(slot) = slot.filter(|slot| self.spec().is_router(slot.task)) else { return false };
        self.note_up(slot, status.serial);
        if let Some(death) = status.last_death
            && self.duty(status.serial).last_death.replace(death.at) != Some(death.at)
        {
            self.note_router_death(cx.now, slot, death);
        }
        let sightings = status.instances.clone();
        self.serving_mut().routers.insert(status.serial, (status, cx.now));
        for (serial, sighting) in sightings {
            let slot = self.replicas.slot_of(serial).filter(|s| !self.spec().is_router(s.task));
            match (slot, sighting) {
                (None, _) | (_, Sighting::Starting | Sighting::Draining) => {}
                (Some(slot), Sighting::Ready) => self.note_up(slot, serial),
                // It may be this router that is cut off.
                (_, Sighting::Unreachable)
                    if self.sightings(cx.now, serial).any(|own| own == Sighting::Ready) => {}
                (Some(slot), _) => self.strike_sighted(cx, slot, serial, sighting),
            }
        }
        self.advance(cx);
        true
    }

    pub(super) fn duty(&mut self, serial: u32) -> &mut Duty {
        self.serving_mut().duties.entry(serial).or_default()
    }

    fn note_up(&mut self, slot: Slot, serial: u32) {
        if !std::mem::replace(&mut self.duty(serial).is_up, true) {
            let proven = &mut self.serving_mut().proven;
            proven.extend((!proven.contains(&slot.task)).then_some(slot.task));
            self.save();
        }
    }

    fn sightings(&self, now: Time, serial: u32) -> impl Iterator<Item = Sighting> {
        let fresh = self.serving().routers.values().filter(move |(_, at)| now - *at < REPORT_LIFE);
        let all = fresh.flat_map(|(status, _)| &status.instances);
        all.filter(move |(own, _)| *own == serial).map(|(_, sighting)| *sighting)
    }

    pub(super) fn publish_routes(&mut self) {
        // Routers that are stopping finish their requests by the routes that they have.
        if self.ending.is_some() {
            return;
        }
        let serving = self.serving();
        let stage = |task: u32| {
            let pods = self.replicas.pods().filter(|(slot, pod)| {
                slot.task == task && !pod.doomed && (pod.ready || serving.is_up(pod.serial))
            });
            let instances = pods.filter_map(|(slot, pod)| {
                let address = serving.duties.get(&pod.serial)?.address.clone()?;
                let (name, proven) = (self.manifest().pod_name(slot), serving.is_up(pod.serial));
                Some(Target { serial: pod.serial, name, address, proven })
            });
            let replicas = self.manifest().tasks[task as usize].replicas;
            let (placed, least) = (self.placed_count(task), self.least(task));
            StageRoutes { replicas, placed, least, instances: instances.collect() }
        };
        let routes = Routes {
            stages: (0..self.spec().stages.len() as u32).map(stage).collect(),
            failure: serving.reason.clone().filter(|_| serving.state == State::Failed),
            barred: serving.head_is_down,
            fallen: serving.fallen.iter().copied().collect(),
        };
        if routes != serving.routes {
            self.serving_mut().routes = routes;
            self.effects.push_back(Effect::Routes);
        }
    }

    /// Stops each doomed pod that no router has a use for any more, or has had its time.
    pub(super) fn stop_withdrawn(&mut self, now: Time) {
        let is_router = |slot: Slot| self.spec().is_router(slot.task);
        let routers: Vec<u32> =
            self.replicas.pods().filter(|(s, _)| is_router(*s)).map(|(_, p)| p.serial).collect();
        let due = self.replicas.pods().filter(|(_, pod)| pod.doomed);
        let due: Vec<(Slot, u32, bool)> =
            due.map(|(slot, pod)| (slot, pod.serial, is_router(slot))).collect();
        for (slot, serial, is_router) in due {
            let serving = self.serving();
            let has_let_go = |router: &u32| match serving.routers.get(router) {
                _ if !serving.is_up(*router) => true,
                Some((status, _)) => status.instances.iter().all(|(own, _)| *own != serial),
                None => false,
            };
            let free = is_router || !serving.is_up(serial) || routers.iter().all(has_let_go);
            let grace = self.manifest().tasks[slot.task as usize].pod.grace;
            let duty = self.duty(serial);
            let (patience, may_stop) = match &duty.fault {
                Some(fault) if fault.awaits_end() => (LAST_WORD_TIMEOUT, false),
                Some(fault) if fault.removal != Removal::Stop => (WITHDRAWAL_TIMEOUT, free),
                _ => (grace, free),
            };
            let stop_at = duty.stop_at.map_or(now + patience, |at| at.min(now + patience));
            duty.stop_at = Some(stop_at);
            if !duty.told && (may_stop || stop_at <= now) {
                duty.told = true;
                self.save();
                self.effects.push_back(Effect::Delete { serial });
            }
        }
    }
}
