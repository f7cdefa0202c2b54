//! Whether a service can answer, and which state that puts it in.

use std::ops::Range;
use std::time::Duration;

use super::endpoints::Endpoints;
use super::spec;
use crate::model::placement::ReplicaId;
use crate::model::service::{Service, State};
use crate::model::time::Span;
use crate::pods::{Demand, Pods};
use crate::{Time, WorkContext};

/// A replica that has had no allocation for this long did not merely wait for the scheduler's next pass.
const UNPLACED_AFTER: Duration = Duration::from_secs(1);

/// Counts a service's pods.
#[derive(Clone, Copy)]
pub(super) struct Census<'a> {
    pub pods: &'a Pods,
    pub endpoints: &'a Endpoints,
}

impl Census<'_> {
    /// Whether the replica's pod is up. Once an instance has been ready, only the routers judge it. A router
    /// must also be ready according to its backend, or it gets no clients.
    pub fn is_up(self, replica_id: ReplicaId) -> bool {
        self.pods.replicas()[replica_id].sound_pod().is_some_and(|pod| {
            self.endpoints.get(pod.serial).is_up
                && !self.endpoints.is_unready(pod.serial)
                && (pod.ready || !spec(self.pods).is_router(replica_id.task))
        })
    }

    pub fn replicas(self, task: u32) -> u32 {
        self.pods.manifest().tasks[task as usize].replicas
    }

    /// This includes the extra replicas of a rolling update.
    pub fn up_count(self, task: u32) -> u32 {
        self.pods.replicas().pods().filter(|&(own, _)| own.task == task && self.is_up(own)).count()
            as u32
    }

    pub fn placed_count(self, task: u32) -> u32 {
        self.pods.replicas().count_of(task as usize, |replica| replica.placement.is_some())
    }

    fn tasks(self) -> Range<u32> {
        0..self.pods.manifest().tasks.len() as u32
    }

    fn is_full(self) -> bool {
        self.tasks().all(|task| self.up_count(task) >= self.replicas(task))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Availability {
    state: State,
    reason: Option<String>,
    /// How many replicas each task had when all were last ready. It is empty until they have been.
    strength: Vec<u32>,
    has_served: bool,
    /// Since when the service has been unable to answer.
    short_since: Option<Time>,
    /// Since when the service has had too few allocations to answer.
    unplaced_since: Option<Time>,
    /// When the service last got the allocations that it lacked, which restarts its redeploy timeout.
    placed_at: Time,
    head_is_down: bool,
    head_device_is_bad: bool,
}

impl Availability {
    pub fn state(&self) -> (State, Option<&str>) {
        (self.state, self.reason.as_deref())
    }

    pub fn has_served(&self) -> bool {
        self.has_served
    }

    pub fn answers(&self) -> bool {
        self.short_since.is_none()
    }

    /// Since when a service that has answered before has been unable to.
    pub fn down_since(&self) -> Option<Time> {
        self.short_since.filter(|_| self.has_served)
    }

    pub fn head_is_down(&self) -> bool {
        self.head_is_down
    }

    pub fn set_head(&mut self, is_down: bool, device_is_bad: bool) {
        (self.head_is_down, self.head_device_is_bad) = (is_down, device_is_bad);
    }

    /// Forgets that the service has served.
    pub fn reset(&mut self) {
        (self.has_served, self.short_since, self.unplaced_since) = (false, None, None);
        self.strength.clear();
    }

    /// The fewest ready pods of the task with which the service answers.
    pub fn least(&self, census: Census<'_>, task: u32) -> u32 {
        let spec = spec(census.pods);
        if spec.is_router(task) || (spec.degrade && !self.head_device_is_bad) {
            return 1;
        }
        // Replicas that were added by scaling count once they have been ready.
        let replicas = census.replicas(task);
        self.strength.get(task as usize).map_or(replicas, |&whole| whole.min(replicas))
    }

    /// Each task's demand. The gang is the pods that the service needs to answer at all. If a stage can do
    /// without its first replica, that one is asked for outside the gang, so that it holds up no other stage
    /// and preempts no gang.
    pub fn demands(&self, census: Census<'_>) -> Vec<Demand> {
        let demand = |task| {
            let (least, replicas) = (self.least(census, task), census.replicas(task));
            let first = &census.pods.replicas()[ReplicaId { task, index: 0 }];
            let can_wait = least == 1 && first.placement.is_none() && census.placed_count(task) > 0;
            let essential = if can_wait || census.pods.is_apart(task) { 0 } else { least };
            Demand { essential, replicas, pods_max: replicas }
        };
        census.tasks().map(demand).collect()
    }

    /// When a service that is being redeployed is to count as failed.
    pub fn poll_timeout(&self, spec: &Service) -> Option<Time> {
        let deadlines = [self.unplaced_deadline(), self.redeploy_deadline(spec)];
        deadlines.into_iter().flatten().min().filter(|_| self.state == State::Redeploying)
    }

    /// `fault_at` is when the latest fault began, if there has been one since the last review.
    pub fn review(&mut self, cx: &mut WorkContext<'_>, census: Census<'_>, fault_at: Option<Time>) {
        let before = self.clone();
        let answers = self.short_task(census).is_none() && !self.head_is_down;
        let is_unplaced = self.unplaced_task(census).is_some();
        if !is_unplaced && self.unplaced_deadline().is_some_and(|at| at <= cx.now) {
            self.placed_at = cx.now;
        }
        self.unplaced_since = is_unplaced.then(|| self.unplaced_since.unwrap_or(cx.now));
        if census.is_full() {
            self.strength = census.tasks().map(|task| census.replicas(task)).collect();
        }
        let is_short = !answers && !census.pods.is_ending();
        self.short_since = is_short.then(|| self.short_since.or(fault_at).unwrap_or(cx.now));
        if answers && !std::mem::replace(&mut self.has_served, true) {
            let now = cx.now;
            cx.journal.update_attempt(|attempt| attempt.stepping_at_ms = Some(now));
        }
        match self.down_since() {
            Some(since) => cx.journal.begin_unavailability(since),
            None => cx.journal.end_unavailability(cx.now),
        }

        (self.state, self.reason) = self.assess(cx, census);
        match self.state() {
            state if state == before.state() => {}
            (State::Starting | State::Stopped, _) => {}
            (State::Healthy, _) => cx.notice(format!("healthy on {}", spec(census.pods).listen())),
            (state, Some(reason)) => cx.notice(format!("{state}: {reason}")),
            (state, None) => cx.notice(state.to_string()),
        }
        if *self != before {
            cx.save();
        }
    }

    fn short_task(&self, census: Census<'_>) -> Option<u32> {
        census.tasks().find(|&task| census.up_count(task) < self.least(census, task))
    }

    fn unplaced_task(&self, census: Census<'_>) -> Option<u32> {
        census.tasks().find(|&task| census.placed_count(task) < self.least(census, task))
    }

    fn unplaced_deadline(&self) -> Option<Time> {
        Some(self.unplaced_since? + UNPLACED_AFTER)
    }

    fn redeploy_deadline(&self, spec: &Service) -> Option<Time> {
        Some(self.short_since?.max(self.placed_at) + spec.redeploy_timeout)
    }

    fn assess(&self, cx: &WorkContext<'_>, census: Census<'_>) -> (State, Option<String>) {
        let spec = spec(census.pods);
        let name = |task: u32| &census.pods.manifest().tasks[task as usize].name;
        let failed = |reason: String| (State::Failed, Some(reason));
        if census.pods.is_ending() {
            return (State::Stopped, None);
        }
        if let Some(head) = spec.head.as_ref().filter(|_| self.head_is_down) {
            return failed(format!("its head node {} is out of use", head.node));
        }
        let Some(deadline) = self.redeploy_deadline(spec) else {
            let is_on_its_way = self.strength.is_empty()
                && cx.journal.last_number() == 0
                && census.tasks().all(|task| census.placed_count(task) >= census.replicas(task));
            return match census.is_full() {
                true => (State::Healthy, None),
                false if is_on_its_way => (State::Starting, None),
                false => (State::Degraded, None),
            };
        };
        if !self.has_served {
            return (State::Starting, None);
        }
        let is_unplaced = self.unplaced_deadline().is_some_and(|at| at <= cx.now);
        match (self.unplaced_task(census).filter(|_| is_unplaced), self.short_task(census)) {
            (Some(task), _) => failed(format!("there is no capacity for its stage {}", name(task))),
            (_, Some(task)) if deadline <= cx.now => failed(format!(
                "its stage {} has not come back within {}",
                name(task),
                Span(spec.redeploy_timeout)
            )),
            _ => (State::Redeploying, None),
        }
    }
}

stored! {
    struct Availability {
        "state" => state: State,
        "reason" => reason: Option<String>,
        "strength" => strength: Vec<u32>,
        "has_served" => has_served: bool,
        "short_since" => short_since: Option<Time>,
        "roomless_since" => unplaced_since: Option<Time>,
        "roomy_at" => placed_at: Time,
        "head_is_down" => head_is_down: bool,
        "head_device_is_bad" => head_device_is_bad: bool,
    }
}
