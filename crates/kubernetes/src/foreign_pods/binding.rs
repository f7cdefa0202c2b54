//! Carries out the scheduler's decisions for a group of foreign pods.

use std::time::Duration;

use remuster_core::Time;
use remuster_core::model::id::Uid;
use remuster_core::model::placement::ReplicaId;
use remuster_core::model::time::Backoff;
use remuster_scheduler::{Cause, Decision, Scheduler};
use serde_json::json;

use super::Reply;
use super::group::{Assignment, Group, Member, PendingRemoval};
use crate::api::{Answer, Failure, Kind};
use crate::outbox::{Call, Input, Tone, Waiting};
use crate::site::Site;

const REST: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(60) };
/// How long a half-bound gang waits before it is rolled back. Pods that held its capacity may be about to go.
const SPLIT_TIMEOUT: Duration = Duration::from_secs(5);
/// With the pauses between them, this many tries take about a minute.
const BIND_TRIES_MAX: u32 = 8;
const SHOW_WAIT_AFTER: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Bind,
    End,
    ShowWait,
}

impl Member {
    fn call(&mut self, site: &Site, purpose: Purpose, call: Call) {
        if purpose == Purpose::ShowWait { &mut self.status_turn } else { &mut self.throttle }
            .begin();
        let uid = self.pod.meta.uid.clone();
        site.background
            .spawn(async move { Input::ForForeignPods(Reply::Pod(uid, purpose, call.await)) });
    }

    fn event(&self, site: &Site, tone: Tone, reason: &str, text: &str) {
        site.outbox.event(site.now, (Kind::POD, &self.pod.meta), tone, reason, text);
    }

    fn is_unbound(&self) -> bool {
        self.replica_id.is_some() && self.pending_removal.is_none() && !self.pod.is_bound()
    }

    fn awaits_removal(&self) -> bool {
        self.pending_removal.is_some() && self.is_live() && !self.pod.is_leaving()
    }

    fn carry_out_removal(&mut self, site: &Site) {
        let call = match &self.pending_removal {
            Some(PendingRemoval::Deleted(reason, why)) => {
                self.event(site, Tone::Warning, reason, why);
                // With this, a Job's failure policy can tell that the pod is not to blame.
                let conditions = json!([{"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler", "message": why}]);
                let status_turn =
                    site.background.set_status(&self.pod, json!({"conditions": conditions}));
                let delete = site.background.delete((Kind::POD, &self.pod.meta), None);
                Box::pin(async move {
                    let _ = status_turn.await;
                    delete.await
                })
            }
            Some(PendingRemoval::Failed(why)) => {
                let status = json!({"phase": "Failed", "reason": "ResourceReservationTimeout", "message": why});
                site.background.set_status(&self.pod, status)
            }
            Some(PendingRemoval::Lost) | None => return,
        };
        self.call(site, Purpose::End, call);
    }
}

impl Group {
    /// Applies a decision. Like `handle_answer`, `act` and `review`, it returns whether to plan the group
    /// again.
    pub fn obey(&mut self, now: Time, decision: Decision) -> bool {
        match decision {
            Decision::Allocate(_, replica_ids) => {
                (self.batches, self.reserved, self.whole) = (self.batches + 1, true, true);
                for (replica_id, placement) in replica_ids {
                    let member = self.asked.remove(&replica_id).flatten();
                    let member = member.filter(|uid| {
                        self.members
                            .get_mut(uid)
                            .map(|own| own.replica_id = Some(replica_id))
                            .is_some()
                    });
                    self.assignments.insert(
                        replica_id,
                        Assignment {
                            node: placement.node,
                            since: now,
                            batch: self.batches,
                            member,
                        },
                    );
                }
                return self.assignments.values().any(|assignment| assignment.member.is_none());
            }
            Decision::Release(_, replica_ids, Cause::Preempted { by }) => {
                replica_ids.into_iter().for_each(|replica_id| {
                    self.evict(
                        replica_id,
                        PendingRemoval::Deleted("Preempted", format!("preempted for {by}")),
                    )
                })
            }
            Decision::Release(_, replica_ids, Cause::NodeGone) => replica_ids
                .into_iter()
                .for_each(|replica_id| self.evict(replica_id, PendingRemoval::Lost)),
            Decision::TimedOut(_, why) => {
                let waiting = self.members.values_mut().filter(|member| member.waits());
                waiting.for_each(|member| {
                    member.pending_removal = Some(PendingRemoval::Failed(why.clone()))
                });
            }
            Decision::Rejected(..) => {}
        }
        true
    }

    /// Evicts a replica. A pod that is not on its node yet only loses its assignment.
    fn evict(&mut self, replica_id: ReplicaId, pending_removal: PendingRemoval) {
        let Some(uid) =
            self.assignments.get(&replica_id).and_then(|assignment| assignment.member.clone())
        else {
            return self.release(replica_id);
        };
        let member =
            self.members.get_mut(&uid).filter(|member| member.sent || member.pod.is_bound());
        let stays = member.is_some_and(|member| {
            matches!(member.pending_removal.insert(pending_removal), PendingRemoval::Deleted(..))
        });
        if !stays {
            self.unassign(&uid);
        }
    }

    pub(super) fn is_essential(&self, replica_id: ReplicaId) -> bool {
        self.shapes
            .get(replica_id.task as usize)
            .is_some_and(|shape| replica_id.index < shape.essential)
    }

    /// Gives up a replica's assignment and, if it is part of the gang, those that were allocated with it.
    pub(super) fn roll_back(&mut self, now: Time, replica_id: ReplicaId, why: String) {
        let batch = self
            .assignments
            .get(&replica_id)
            .map(|assignment| assignment.batch)
            .filter(|_| self.is_essential(replica_id));
        let together = self
            .assignments
            .iter()
            .filter(|(own, assignment)| Some(assignment.batch) == batch || **own == replica_id);
        for replica_id in together.map(|(replica_id, _)| *replica_id).collect::<Vec<_>>() {
            self.evict(replica_id, PendingRemoval::Deleted("GangRolledBack", why.clone()));
        }
        let count = self
            .resting
            .as_ref()
            .filter(|(until, ..)| now < *until + REST.longest)
            .map_or(0, |(until, count, _)| count + u32::from(*until <= now));
        self.resting = Some((now + REST.after(count + 1), count, why));
    }

    pub fn handle_answer(
        &mut self,
        site: &Site,
        uid: &Uid,
        purpose: Purpose,
        answer: Answer<()>,
    ) -> bool {
        let Some(member) = self.members.get_mut(uid) else { return false };
        if purpose == Purpose::ShowWait { &mut member.status_turn } else { &mut member.throttle }
            .end(site.now, &answer);
        let Some(replica_id) = member.replica_id.filter(|_| purpose == Purpose::Bind) else {
            return false;
        };
        let node = self.assignments.get(&replica_id).map_or("", |assignment| &assignment.node);
        match answer {
            Ok(()) => member.event(site, Tone::Normal, "Scheduled", &format!("bound to {node}")),
            Err(failure) if failure.is_stale() || failure.code == Failure::BUSY => {}
            Err(failure)
                if failure.is_transient() && member.throttle.failures() < BIND_TRIES_MAX => {}
            Err(failure) => {
                let why =
                    format!("{} could not be bound to {node}: {failure}", member.pod.meta.name);
                member.event(site, Tone::Warning, "FailedBinding", &why);
                // Without a clear answer the pod may have been bound after all, so it is deleted with the
                // others.
                (member.sent, member.pending_removal) = (failure.is_transient(), None);
                member.throttle.reset();
                self.roll_back(site.now, replica_id, why);
                return true;
            }
        }
        false
    }

    pub fn act(&mut self, site: &Site, scheduler: &Scheduler) -> bool {
        let fresh = self.members.values().filter(|member| member.is_unbound() && !member.sent);
        let objection = |member: &Member| {
            let (replica_id, shape) = (member.replica_id?, site.world.shape(&member.pod.needs));
            Some((
                replica_id,
                site.nodes.objection(
                    &self.assignments.get(&replica_id)?.node,
                    &shape,
                    scheduler,
                )?,
            ))
        };
        let objections: Vec<(ReplicaId, String)> = fresh.filter_map(objection).collect();
        let replan = !objections.is_empty();
        objections
            .into_iter()
            .for_each(|(replica_id, why)| self.roll_back(site.now, replica_id, why));
        for member in self.members.values_mut().filter(|member| member.throttle.is_free(site.now)) {
            if member.awaits_removal() {
                member.carry_out_removal(site);
            } else if let Some(assignment) = member
                .replica_id
                .filter(|_| member.is_unbound())
                .and_then(|replica_id| self.assignments.get(&replica_id))
            {
                member.sent = true;
                member.call(
                    site,
                    Purpose::Bind,
                    site.bind(&site.background, &member.pod, &assignment.node, json!({})),
                );
            }
        }
        replan
    }

    /// Does the periodic work: expires unused placeholders, repairs a split gang, and says why pods wait.
    pub fn review(&mut self, site: &Site, scheduler: &Scheduler) -> bool {
        let now = site.now;
        let timeout = self.admitted.as_ref().map(|own| own.reservation_timeout).unwrap_or_default();
        let unused = self.assignments.iter().filter(|(_, assignment)| {
            assignment.member.is_none() && now - assignment.since >= timeout
        });
        unused
            .map(|(replica_id, _)| *replica_id)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|replica_id| self.release(replica_id));

        let wait = scheduler
            .explain(now, &self.id)
            .map(|wait| Waiting::new(now, wait.reason.code(), &wait.cause));
        let mended = self.mend_split(now, wait.as_ref());
        self.shown = self.blocked.clone().or(wait).map(|why| why.or_shown(self.shown.take()));
        let unmarked = |member: &&mut Member| {
            member.waits()
                && member.status_turn.is_free(now)
                && now - member.seen_at >= SHOW_WAIT_AFTER
        };
        for member in self.members.values_mut().filter(unmarked) {
            let own = member.unevaluated.as_ref().map(|why| {
                Waiting::new(
                    now,
                    "unevaluated",
                    &format!("remuster does not place it, as {why}; use kube-scheduler"),
                )
            });
            let Some(why) = own.as_ref().or(self.shown.as_ref()) else { continue };
            if let Some(call) = site.slow.mark_waiting(now, &member.pod, why) {
                if !std::mem::replace(&mut member.told, true) {
                    member.event(site, Tone::Warning, "FailedScheduling", &why.cause);
                }
                member.call(site, Purpose::ShowWait, call);
            }
        }
        let retries = self.blocked.as_ref().is_some_and(|why| {
            why.reason == "bind" || self.owner.is_none() && why.reason == "group"
        });
        mended || retries || !self.released.is_empty()
    }

    /// Rolls back a gang that a dying server left half bound, if the rest gets no capacity in time.
    fn mend_split(&mut self, now: Time, wait: Option<&Waiting>) -> bool {
        let bound_at = self
            .members
            .values()
            .filter(|m| m.replica_id.is_some() && m.pending_removal.is_none())
            .filter_map(|m| m.pod.bound_at())
            .max();
        let mut left_out = self
            .asked
            .iter()
            .filter(|(replica_id, _)| self.is_essential(**replica_id))
            .filter_map(|(_, uid)| self.members.get(uid.as_ref()?));
        // A pod created later is a replacement in a gang that was whole, which is left to its owner.
        let is_split = !self.whole
            && bound_at.is_some()
            && left_out.any(|member| member.pod.meta.creation_timestamp <= bound_at);
        let Some(wait) = wait.filter(|wait| is_split && wait.reason != "preempting") else {
            self.split_since = None;
            return false;
        };
        if now - *self.split_since.get_or_insert(now) < SPLIT_TIMEOUT {
            return false;
        }
        let why = format!("only part of its gang was bound, and for the rest {}", wait.cause);
        for replica_id in self.assignments.keys().copied().collect::<Vec<_>>() {
            self.evict(replica_id, PendingRemoval::Deleted("GangRolledBack", why.clone()));
        }
        true
    }

    pub fn is_settled(&self) -> bool {
        self.assignments.values().all(|assignment| assignment.member.is_some())
            && !self
                .members
                .values()
                .any(|member| member.waits() || member.is_unbound() || member.awaits_removal())
    }
}
