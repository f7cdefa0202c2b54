//! The life of one job.
//!
//! ```text
//! Mustering -> Running -> [Settling] -> Stopping -> Ended
//!     ^------------ [BackingOff] <---------/
//! ```

mod blame;
mod faults;
mod gang;
mod history;
mod membership;
mod muster;
mod seating;
mod watch;

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::blame::Blame;
use self::gang::{Gang, Member};
use self::history::History;
use self::watch::{Outcome, Watcher};
use crate::diagnosis::diagnose_hang;
use crate::health::Ledger;
use crate::node::{Launch, NodeId, NodeStatus, Order};
use crate::planner::Planner;
use crate::record::{Attempt, Incident, Phase, Summary};
use crate::spec::JobSpec;
use crate::straggler::Stragglers;
use crate::{Signal, Time};

/// How often leases, progress and the ledger are looked at when no event prompts it.
const REVIEW_EVERY: Duration = Duration::from_secs(1);

/// What a job is given with each event.
pub struct Context<'a> {
    pub now: Time,
    pub ledger: &'a mut Ledger,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// The job's state has changed in a way that must be durable before the orders that follow.
    Save,
    Attempt(Attempt),
    /// A new incident, or a later version of the one with the same number.
    Incident(Incident),
    Order {
        node: NodeId,
        order: Order,
    },
    /// A line for the user.
    Notice(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Stage {
    /// Waiting for enough nodes.
    Mustering,
    Running,
    /// A rank has failed, but perhaps only as a victim.
    Settling,
    Stopping {
        signal: Signal,
        hung: Vec<u32>,
        then: Next,
    },
    BackingOff,
    Ended(Ending),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Next {
    Restart { after: Duration },
    End(Ending),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Ending {
    Completed,
    Failed { reason: String },
    Aborted { signal: Signal },
}

/// The state machine of a job.
///
/// Feed it with the `handle_*` methods, then drain [`Job::poll_effect`]. Store the records, the
/// ledger's changes and, on [`Effect::Save`], the job itself, before sending any order. Call
/// [`Job::handle_timeout`] at [`Job::poll_timeout`]. A job read back from the store goes on where
/// it was after [`Job::handle_reloaded`], once its agents have connected again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    spec: JobSpec,
    stage: Stage,
    /// The present stage's.
    deadline: Option<Time>,
    review_at: Time,
    /// When to start, or to grow, with the nodes that are there.
    last_call_at: Option<Time>,
    gang: Gang,
    watcher: Watcher,
    stragglers: Stragglers,
    blame: Blame,
    planner: Planner,
    history: History,
    /// There are changes that no order waits for.
    #[serde(skip)]
    unsaved: bool,
    #[serde(skip)]
    shortage_shown: bool,
    #[serde(skip)]
    effects: VecDeque<Effect>,
}

impl Job {
    pub fn new(spec: JobSpec, now: Time) -> Job {
        Job {
            stage: Stage::Mustering,
            deadline: Some(now + spec.nodes.join_timeout),
            review_at: now + REVIEW_EVERY,
            last_call_at: None,
            gang: Gang::default(),
            watcher: Watcher::default(),
            stragglers: Stragglers::default(),
            blame: Blame::default(),
            planner: Planner::default(),
            history: History::new(now),
            unsaved: false,
            shortage_shown: false,
            effects: VecDeque::from([Effect::Save]),
            spec,
        }
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        self.history.poll_record().or_else(|| self.effects.pop_front())
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        let timers = [self.deadline, self.last_call_at, Some(self.review_at)];
        timers.into_iter().flatten().min().filter(|_| !self.phase().has_ended())
    }

    /// An agent has connected, with this status. It may have missed orders, so it gets the
    /// standing one again.
    pub fn handle_connected(&mut self, cx: &mut Context<'_>, status: NodeStatus) {
        let (node, queued) = (status.profile.id(), self.effects.len());
        self.handle_status(cx, status);
        if self
            .effects
            .iter()
            .skip(queued)
            .any(|effect| matches!(effect, Effect::Order { node: to, .. } if *to == node))
        {
            return;
        }
        let member = self.gang.members.get(&node);
        let standing = if self.phase().has_ended() {
            Some(Order::Finish)
        } else {
            member.and_then(|member| self.standing_order(member))
        };
        self.effects.extend(standing.map(|order| Effect::Order { node, order }));
    }

    pub fn handle_status(&mut self, cx: &mut Context<'_>, status: NodeStatus) {
        if self.phase().has_ended() {
            // It may be a node that was given up for lost, and so was not told.
            if !self.has_node(&status.profile.id()) {
                self.effects
                    .push_back(Effect::Order { node: status.profile.id(), order: Order::Finish });
            }
        } else if self.admit(cx, status) {
            self.advance(cx);
        }
    }

    /// This incarnation of a node's agent is known to be dead, and its ranks with it.
    pub fn handle_dead(&mut self, cx: &mut Context<'_>, node: &NodeId, incarnation: u64) {
        if !self.phase().has_ended()
            && self.gang.members.get(node).is_some_and(|m| m.status.incarnation == incarnation)
        {
            self.lose(cx, node, "its agent died", Duration::ZERO);
            self.advance(cx);
        }
    }

    pub fn handle_timeout(&mut self, cx: &mut Context<'_>) {
        if self.poll_timeout().is_none_or(|at| cx.now < at) {
            return;
        }
        if self.review_at <= cx.now {
            self.review(cx);
        }
        if self.last_call_at.take_if(|at| *at <= cx.now).is_some() {
            self.muster(cx, true);
        }
        if self.deadline.take_if(|at| *at <= cx.now).is_some() {
            match self.stage {
                Stage::Mustering => self.fail(cx, self.shortage(cx)),
                Stage::Running => {
                    let outcome = self.watcher.handle_timeout(cx.now);
                    self.apply(cx, outcome);
                }
                Stage::BackingOff => self.begin_muster(cx),
                _ => {}
            }
        }
        self.advance(cx);
    }

    /// The driver was not running for `span`, which must not count against anyone.
    pub fn handle_pause(&mut self, span: Duration) {
        self.deadline = self.deadline.map(|deadline| deadline + span);
        self.gang.members.values_mut().for_each(|member| member.heard_at = member.heard_at + span);
    }

    /// Gives each node a whole lease in which to connect to this controller.
    pub fn handle_reloaded(&mut self, now: Time) {
        self.gang.members.values_mut().for_each(|member| member.heard_at = now);
        if self.stage == Stage::Mustering {
            self.deadline = self.deadline.max(Some(now + self.spec.nodes.lease));
        }
    }

    /// The user has ended the whole job.
    pub fn handle_interrupt(&mut self, cx: &mut Context<'_>, signal: Signal) {
        self.interrupt(cx, signal);
        self.advance(cx);
    }

    /// No agent will ever report again, so a job that is ending need not wait for them.
    pub fn handle_abandoned(&mut self, cx: &Context<'_>) {
        if let Stage::Stopping { then: Next::End(ending), .. } = &self.stage {
            self.end(cx, ending.clone());
        }
    }

    pub fn phase(&self) -> Phase {
        match &self.stage {
            Stage::Mustering if self.history.attempts() == 0 => Phase::Pending,
            Stage::Running | Stage::Settling => Phase::Running,
            Stage::Stopping { then: Next::Restart { .. }, .. }
            | Stage::BackingOff
            | Stage::Mustering => Phase::Restarting,
            Stage::Stopping { then: Next::End(Ending::Completed), .. } => Phase::Completing,
            Stage::Stopping { .. } => Phase::Aborting,
            Stage::Ended(Ending::Completed) => Phase::Completed,
            Stage::Ended(Ending::Failed { .. }) => Phase::Failed,
            Stage::Ended(Ending::Aborted { .. }) => Phase::Aborted,
        }
    }

    pub fn uid(&self) -> &str {
        &self.spec.uid
    }

    pub fn summary(&self) -> Summary {
        let (reason, signal) = match &self.stage {
            Stage::Ended(Ending::Failed { reason }) => (Some(reason.clone()), None),
            Stage::Ended(Ending::Aborted { signal }) => {
                (Some(format!("stopped by {signal}")), Some(*signal))
            }
            _ => (None, None),
        };
        let planned = self.spec.nodes.max.saturating_mul(self.spec.ranks_per_node);
        Summary {
            name: self.spec.name.clone(),
            uid: self.spec.uid.clone(),
            phase: self.phase(),
            reason,
            signal,
            command: self.spec.command.clone(),
            world_size: Some(self.gang.formation.world_size)
                .filter(|&size| size > 0)
                .unwrap_or(planned),
            created_at_ms: self.history.created_at,
            ended_at_ms: self.history.ended_at,
            attempts: self.history.attempts(),
            retries_used: self.planner.retries_used(),
            retries_left: self.planner.retries_left(&self.spec.policy),
            incident_count: self.history.incident_count,
            downtime_ms: self.history.downtime_ms,
            ranks: self.gang.places(),
            spares: self.gang.spares(),
            unreaped_pids: self.gang.unreaped(),
        }
    }

    /// The last few incidents, oldest first.
    pub fn recent_incidents(&self) -> impl Iterator<Item = &Incident> {
        self.history.recent()
    }

    pub fn has_node(&self, node: &NodeId) -> bool {
        self.gang.members.contains_key(node)
    }

    /// The node that runs `rank` now.
    pub fn node_of(&self, rank: u32) -> Option<NodeId> {
        self.gang
            .seated()
            .find(|(_, member)| member.holds_rank(rank) && self.stage == Stage::Running)
            .map(|(id, _)| id.clone())
    }

    /// Takes the steps that the nodes' statuses now allow.
    fn advance(&mut self, cx: &mut Context<'_>) {
        loop {
            let before = std::mem::discriminant(&self.stage);
            match &self.stage {
                Stage::Mustering => self.muster(cx, false),
                Stage::Running | Stage::Settling => self.watch(cx),
                Stage::Stopping { then, .. } if self.gang.all_stopped() => {
                    self.stopped(cx, then.clone())
                }
                _ => {}
            }
            if std::mem::discriminant(&self.stage) == before {
                return;
            }
        }
    }

    fn watch(&mut self, cx: &mut Context<'_>) {
        self.observe(cx);
        if self.gang.any_failed() {
            self.diagnose(cx);
        } else if self.gang.all_finished() {
            self.vouch(cx);
            self.stop(cx, Signal::TERM, Vec::new(), Next::End(Ending::Completed));
        } else if self.stage == Stage::Running {
            let outcome = self.watcher.handle_answers(cx.now, &self.spec.policy, &self.gang);
            self.apply(cx, outcome);
        }
    }

    fn observe(&mut self, cx: &Context<'_>) {
        if self.history.observe(cx.now, &self.gang, self.watcher.pace()) {
            self.effects.push_back(Effect::Save);
        }
    }

    fn review(&mut self, cx: &mut Context<'_>) {
        self.expire_leases(cx);
        let expiry =
            self.gang.members.values().map(|member| member.heard_at + self.spec.nodes.lease).min();
        self.review_at =
            expiry.map_or(cx.now + REVIEW_EVERY, |expiry| expiry.min(cx.now + REVIEW_EVERY));
        if std::mem::take(&mut self.unsaved) {
            self.effects.push_back(Effect::Save);
        }
        match self.stage {
            Stage::Running if self.spec.nodes.several() => {
                self.find_stragglers(cx);
                if self.gang.achievement(self.watcher.pace()).span >= self.spec.policy.refill_after
                {
                    self.vouch(cx);
                }
                self.muster(cx, false);
            }
            Stage::Settling if !self.gang.all_answered(self.watcher.last_probe()) => self
                .order_seated(&Order::Probe {
                    epoch: self.gang.epoch,
                    id: self.watcher.last_probe(),
                    stacks: true,
                }),
            Stage::Mustering
                if self.last_call_at.is_none()
                    && !std::mem::replace(&mut self.shortage_shown, true) =>
            {
                self.effects.push_back(Effect::Notice(format!("waiting: {}", self.shortage(cx))));
            }
            _ => {}
        }
    }

    fn vouch(&self, cx: &mut Context<'_>) {
        self.gang.seated().for_each(|(_, member)| {
            cx.ledger.vouch(cx.now, member.name(), self.history.attempt_began_at())
        });
    }

    fn apply(&mut self, cx: &mut Context<'_>, outcome: Outcome) {
        match outcome {
            Outcome::Unchanged => {}
            Outcome::Sleep { until } => self.deadline = Some(until),
            Outcome::Probe { id, stacks, until } => {
                self.deadline = Some(until);
                self.order_seated(&Order::Probe { epoch: self.gang.epoch, id, stacks });
            }
            Outcome::Stalled(stall) => {
                let finding =
                    diagnose_hang(&self.gang.ranks(cx.now), &stall, &self.spec.policy.signatures);
                self.rank_fault(cx, finding);
            }
        }
    }

    fn interrupt(&mut self, cx: &Context<'_>, signal: Signal) {
        let aborted = Next::End(Ending::Aborted { signal });
        match &self.stage {
            Stage::Stopping { then: Next::End(_), .. } | Stage::Ended(_) => {}
            Stage::Running if self.gang.all_finished() => {}
            // Other nodes keep their grace period when one node's launcher is killed.
            _ if signal == Signal::KILL => self.stop(cx, Signal::TERM, Vec::new(), aborted),
            _ => self.stop(cx, signal, Vec::new(), aborted),
        }
    }

    fn stop(&mut self, cx: &Context<'_>, signal: Signal, hung: Vec<u32>, then: Next) {
        self.observe(cx);
        // The wait is bounded by each agent's own deadlines, and by its lease.
        (self.deadline, self.last_call_at) = (None, None);
        self.enter(Stage::Stopping { signal, hung, then });
    }

    fn stopped(&mut self, cx: &Context<'_>, next: Next) {
        self.observe(cx);
        self.history.end_attempt(cx.now);
        match next {
            Next::Restart { after } if after.is_zero() => self.begin_muster(cx),
            Next::Restart { after } => {
                self.deadline = Some(cx.now + after);
                self.enter(Stage::BackingOff);
            }
            Next::End(ending) => self.end(cx, ending),
        }
    }

    fn fail(&mut self, cx: &Context<'_>, reason: String) {
        self.end(cx, Ending::Failed { reason });
    }

    fn end(&mut self, cx: &Context<'_>, ending: Ending) {
        let charged = self.history.end(cx.now, matches!(ending, Ending::Failed { .. }));
        self.planner.refund(charged);
        self.enter(Stage::Ended(ending));
    }

    fn enter(&mut self, stage: Stage) {
        self.stage = stage;
        self.effects.push_back(Effect::Save);
        let order = |(id, member): (&NodeId, &Member)| {
            Some(Effect::Order { node: id.clone(), order: self.standing_order(member)? })
        };
        let orders: Vec<Effect> = self.gang.members.iter().filter_map(order).collect();
        self.effects.extend(orders);
    }

    /// What `member` should be doing in the present stage.
    fn standing_order(&self, member: &Member) -> Option<Order> {
        let (epoch, formation) = (self.gang.epoch, &self.gang.formation);
        match (&self.stage, &member.seat) {
            (Stage::Running | Stage::Settling, Some(seat)) => {
                let attempt = self.history.attempts() - 1;
                Some(Order::Launch(Launch {
                    epoch,
                    attempt,
                    attempt_last: attempt
                        .saturating_add(self.planner.retries_left(&self.spec.policy)),
                    job: self.spec.uid.clone(),
                    node_rank: seat.node_rank,
                    nodes: formation.nodes,
                    first_rank: seat.first_rank,
                    world_size: formation.world_size,
                    store_host: formation.store_host.clone(),
                    store_port: formation.store_port,
                    address: seating::address(member, formation),
                    bad_devices: seat.bad_devices.clone(),
                }))
            }
            (Stage::Stopping { signal, hung, .. }, Some(_)) => Some(Order::Stop {
                epoch,
                signal: *signal,
                hung: hung.clone(),
                check: self.history.open_incident().is_some(),
            }),
            (Stage::Ended(_), _) => Some(Order::Finish),
            _ => None,
        }
    }

    fn order_seated(&mut self, order: &Order) {
        self.effects.extend(
            self.gang
                .seated()
                .map(|(id, _)| Effect::Order { node: id.clone(), order: order.clone() }),
        );
    }
}
