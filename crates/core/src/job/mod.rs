//! The life of one job.
//!
//! ```text
//! Mustering -> Running -> [Settling] -> Stopping -> Ended
//!     ^         ^  \--> Halting ------^    |
//!     |         \---------/                |
//!     \------------ [BackingOff] <---------/
//! ```
//!
//! A job of tasks is `Working` in place of all the stages between mustering and stopping.

mod blame;
mod climb;
mod faults;
mod gang;
mod history;
mod hosted;
mod keepers;
mod membership;
mod moves;
mod muster;
mod orders;
mod outage;
mod round;
mod seating;
mod watch;
mod working;

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::blame::Blame;
use self::gang::Gang;
use self::history::History;
use self::keepers::Keepers;
use self::round::Round;
use self::watch::{Outcome, Watcher};
use crate::batch::Backlog;
use crate::diagnosis::diagnose_hang;
use crate::health::Ledger;
use crate::node::{NodeId, NodeStatus, Order};
use crate::planner::Planner;
use crate::record::{Attempt, Incident, Phase, RecoveryPhase, Report, Summary};
use crate::spec::{JobSpec, Owner};
use crate::straggler::Stragglers;
use crate::{Signal, Time};

/// How often leases, progress and the ledger are looked at when no event prompts it.
const REVIEW_EVERY: Duration = Duration::from_secs(1);

/// How long after a restart of the controller its nodes may need to say where a round stands.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(15);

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
    Working,
    /// A rank has failed, but perhaps only as a victim.
    Settling,
    /// Ranks that use the training API are parked, or about to be. The round says what for.
    Halting,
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
    Failed {
        reason: String,
        /// For lack of nodes, so other nodes might see it through.
        #[serde(default)]
        stranded: bool,
    },
    Aborted {
        signal: Signal,
    },
}

impl Ending {
    fn failed(reason: String) -> Ending {
        Ending::Failed { reason, stranded: false }
    }

    fn stranded(reason: String) -> Ending {
        Ending::Failed { reason, stranded: true }
    }
}

/// How far a job had come when it failed for lack of nodes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stranded {
    Unbegun,
    Midway,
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
    /// When to start, or to grow, with the nodes that are there; or to try a task again.
    last_call_at: Option<Time>,
    gang: Gang,
    round: Option<Round>,
    keepers: Keepers,
    /// The highest step of which the ranks have reported a checkpoint.
    checkpointed: Option<u64>,
    watcher: Watcher,
    stragglers: Stragglers,
    blame: Blame,
    planner: Planner,
    history: History,
    backlog: Option<Box<Backlog>>,
    #[serde(default)]
    owner: Owner,
    /// No rank is to start, and nodes that go were meant to.
    held: bool,
    /// There are changes that no order waits for.
    #[serde(skip)]
    unsaved: bool,
    #[serde(skip)]
    shortage_shown: bool,
    /// The launchers whose leases the last review has ended.
    #[serde(skip)]
    silent: Vec<String>,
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
            round: None,
            keepers: Keepers::default(),
            checkpointed: None,
            watcher: Watcher::default(),
            stragglers: Stragglers::default(),
            blame: Blame::default(),
            planner: Planner::default(),
            history: History::new(now),
            backlog: None,
            owner: Owner::default(),
            held: false,
            unsaved: false,
            shortage_shown: false,
            silent: Vec::new(),
            effects: VecDeque::from([Effect::Save]),
            spec,
        }
    }

    /// The same for a job that takes up the records of an earlier run, and with `owing` its budget.
    pub fn continuing(spec: JobSpec, now: Time, earlier: Report, owing: bool) -> Job {
        let Summary { retries_used, retries_left, .. } = earlier.job;
        let planner = owing.then(|| Planner::continuing(retries_used, retries_left));
        let owner =
            Owner { namespace: earlier.job.namespace.clone(), user: earlier.job.user.clone() };
        let (planner, history) = (planner.unwrap_or_default(), History::continuing(now, earlier));
        let gang = Gang { earlier: history.attempts(), ..Gang::default() };
        Job { planner, history, owner, gang, ..Job::new(spec, now) }
    }

    pub fn with_owner(self, owner: Owner) -> Job {
        Job { owner, ..self }
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        self.history.poll_record().or_else(|| self.effects.pop_front())
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        let round = self.round.as_ref().map(|round| round.deadline);
        let timers = [self.deadline, round, self.last_call_at, Some(self.review_at)];
        timers.into_iter().flatten().min().filter(|_| !self.phase().has_ended())
    }

    /// An agent has connected, with this status. It may have missed orders, so it gets the
    /// standing one again.
    pub fn handle_connected(&mut self, cx: &mut Context<'_>, status: NodeStatus) {
        if self.is_over_for(&status) {
            return;
        }
        let (node, queued) = (status.profile.id(), self.effects.len());
        self.handle_status(cx, status);
        let told =
            |effect: &Effect| matches!(effect, Effect::Order { node: to, .. } if *to == node);
        if !self.effects.iter().skip(queued).any(told) {
            self.effects.extend(self.standing_orders(&node));
        }
    }

    pub fn handle_status(&mut self, cx: &mut Context<'_>, status: NodeStatus) {
        if self.phase().has_ended() {
            // It may be a node that was given up for lost, and so was not told.
            if !self.has_node(&status.profile.id()) && !self.is_over_for(&status) {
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
            self.deal_to_all(cx);
        }
        if self.round.as_ref().is_some_and(|round| round.deadline <= cx.now) {
            self.round_timed_out(cx);
        }
        if self.deadline.take_if(|at| *at <= cx.now).is_some() {
            match self.stage {
                Stage::Mustering => self.strand(cx),
                Stage::Working => {
                    let ending = Ending::stranded(self.shortage(cx));
                    self.stop(cx, Signal::TERM, Vec::new(), Next::End(ending));
                }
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
        self.round.iter_mut().for_each(|round| round.deadline = round.deadline + span);
        self.gang.members.values_mut().for_each(|member| member.heard_at = member.heard_at + span);
    }

    /// Gives each node a whole lease in which to connect to this controller.
    pub fn handle_reloaded(&mut self, now: Time) {
        self.gang.members.values_mut().for_each(|member| member.heard_at = now);
        let connected_by = now + self.spec.nodes.lease.min(RECONNECT_TIMEOUT);
        self.round.iter_mut().for_each(|round| round.deadline = round.deadline.max(connected_by));
        if self.stage == Stage::Mustering && !self.gang.members.is_empty() {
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
        if let Some(Next::End(ending)) = self.next() {
            self.end(cx, ending.clone());
        }
    }

    pub fn phase(&self) -> Phase {
        match (&self.stage, self.next()) {
            (Stage::Ended(Ending::Completed), _) => Phase::Completed,
            (Stage::Ended(Ending::Failed { .. }), _) => Phase::Failed,
            (Stage::Ended(Ending::Aborted { .. }), _) => Phase::Aborted,
            (_, Some(Next::End(Ending::Completed))) => Phase::Completing,
            (_, Some(Next::End(_))) => Phase::Aborting,
            (Stage::Mustering, _) if self.history.attempts() == 0 => Phase::Pending,
            (Stage::Running | Stage::Settling | Stage::Working, _) => Phase::Running,
            _ => Phase::Restarting,
        }
    }

    /// What has been decided for when the ranks have stopped.
    fn next(&self) -> Option<&Next> {
        match (&self.stage, &self.round) {
            (Stage::Stopping { then, .. }, _) | (_, Some(Round { then, .. })) => Some(then),
            _ => None,
        }
    }

    pub fn lease(&self) -> Duration {
        self.spec.nodes.lease
    }

    pub fn uid(&self) -> &str {
        &self.spec.uid
    }

    pub fn summary(&self) -> Summary {
        let (reason, signal) = match &self.stage {
            Stage::Ended(Ending::Failed { reason, .. }) => (Some(reason.clone()), None),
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
            namespace: self.owner.namespace.clone(),
            queue: None,
            user: self.owner.user.clone(),
            pods: Vec::new(),
            tasks: self.backlog.as_ref().map(|backlog| backlog.counts()),
        }
    }

    pub fn stranded(&self) -> Option<Stranded> {
        let how = if self.gang.launches == 0 { Stranded::Unbegun } else { Stranded::Midway };
        matches!(self.stage, Stage::Ended(Ending::Failed { stranded: true, .. })).then_some(how)
    }

    /// Whether its end here is not that of the job, until its dispatcher says so.
    pub fn awaits_dispatcher(&self) -> bool {
        let cut_short = self.phase() == Phase::Aborted || self.stranded().is_some();
        cut_short && self.spec.nodes.is_dispatched()
    }

    /// The last few incidents, oldest first.
    pub fn recent_incidents(&self) -> impl Iterator<Item = &Incident> {
        self.history.recent()
    }

    /// Whether an agent has come too late to have any part in this job. It may be meant for the
    /// next job at this address, and must not take this one's outcome for its own.
    pub fn is_over_for(&self, status: &NodeStatus) -> bool {
        let known = self.has_node(&status.profile.id()) || status.job == self.spec.uid;
        let restarted = status.job.is_empty() && status.incarnation > 1;
        self.phase().has_ended() && !(known || restarted || self.spec.nodes.local.is_some())
    }

    pub fn has_node(&self, node: &NodeId) -> bool {
        self.gang.members.contains_key(node)
    }

    /// The node that runs `rank` now.
    pub fn node_of(&self, rank: u32) -> Option<NodeId> {
        self.gang
            .seated()
            .find(|(_, member)| {
                let ended = member.status.ranks.iter().any(|r| r.rank == rank && r.exit.is_some());
                let current = member.status.epoch == self.gang.epoch;
                member.holds_rank(rank) && self.stage == Stage::Running && !(current && ended)
            })
            .map(|(id, _)| id.clone())
    }

    /// Takes the steps that the nodes' statuses now allow.
    fn advance(&mut self, cx: &mut Context<'_>) {
        loop {
            let before = std::mem::discriminant(&self.stage);
            match &self.stage {
                Stage::Mustering => self.muster(cx, false),
                Stage::Running | Stage::Settling => self.watch(cx),
                Stage::Working => self.work(cx),
                Stage::Halting => self.follow_round(cx),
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
        self.heed_notices(cx);
        self.follow_round(cx);
        if !matches!(self.stage, Stage::Running | Stage::Settling) {
            return;
        }
        if self.round.is_none() && !self.gang.released && self.gang.all_done() {
            self.gang.released = true;
            self.direct();
        }
        if self.gang.any_failed() {
            // After a reload, the first node to connect need not be the first that had a fault.
            if self.gang.seated().all(|(_, member)| member.whole) {
                self.diagnose(cx);
            }
        } else if self.gang.all_finished() {
            self.vouch(cx, self.has_lasted());
            self.stop(cx, Signal::TERM, Vec::new(), Next::End(Ending::Completed));
        } else if self.stage == Stage::Running {
            let outcome = self.watcher.handle_answers(cx.now, &self.spec.policy, &self.gang);
            self.apply(cx, outcome);
        }
    }

    fn observe(&mut self, cx: &Context<'_>) {
        if self.history.observe(cx.now, &self.gang) {
            self.effects.push_back(Effect::Save);
        }
    }

    fn review(&mut self, cx: &mut Context<'_>) {
        self.expire_leases(cx);
        self.pardon(cx);
        let expiry =
            self.gang.members.values().map(|member| member.heard_at + self.spec.nodes.lease).min();
        self.review_at =
            expiry.map_or(cx.now + REVIEW_EVERY, |expiry| expiry.min(cx.now + REVIEW_EVERY));
        if std::mem::take(&mut self.unsaved) {
            self.effects.push_back(Effect::Save);
        }
        // An agent ignores a direction that comes before it is ready for it.
        self.remind(|gang, member| {
            let (status, seated) = (&member.status, member.seat.is_some());
            !seated || status.epoch < gang.epoch || status.directed < gang.directions
        });
        self.deal_to_all(cx);
        match self.stage {
            Stage::Running if self.spec.nodes.several() => {
                self.find_stragglers(cx);
                self.tend_sick(cx);
                if self.has_lasted() {
                    self.vouch(cx, true);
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
                    && !self.held
                    && !std::mem::replace(&mut self.shortage_shown, true) =>
            {
                self.effects.push_back(Effect::Notice(format!("waiting: {}", self.shortage(cx))));
            }
            _ => {}
        }
    }

    /// Whether the present attempt has made progress for long enough to earn retries back.
    pub fn has_lasted(&self) -> bool {
        self.gang.achievement(self.watcher.pace()).span >= self.spec.policy.refill_after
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

    fn interrupt(&mut self, cx: &mut Context<'_>, signal: Signal) {
        let aborted = Next::End(Ending::Aborted { signal });
        match &self.stage {
            Stage::Stopping { then: Next::End(_), .. } | Stage::Ended(_) => {}
            Stage::Running if self.gang.all_finished() => {}
            // Other nodes keep their grace period when one node's launcher is killed.
            _ if signal == Signal::KILL => self.stop(cx, Signal::TERM, Vec::new(), aborted),
            _ => {
                if !(signal.is_notice() && self.save_before(cx, signal)) {
                    self.stop(cx, signal, Vec::new(), aborted)
                }
            }
        }
    }

    fn stop(&mut self, cx: &Context<'_>, signal: Signal, hung: Vec<u32>, then: Next) {
        self.observe(cx);
        // The wait is bounded by each agent's own deadlines, and by its lease.
        (self.deadline, self.last_call_at, self.round) = (None, None, None);
        self.history.enter_phase(RecoveryPhase::Stop, cx.now);
        self.enter(Stage::Stopping { signal, hung, then });
    }

    fn stopped(&mut self, cx: &Context<'_>, next: Next) {
        self.observe(cx);
        self.history.end_attempt(cx.now);
        // A ticket may have been on its way when the node was told to stop.
        for id in self.gang.members.keys() {
            self.backlog.iter_mut().for_each(|backlog| backlog.recall(id, 0));
        }
        self.history.enter_phase(RecoveryPhase::Start, cx.now);
        match next {
            Next::Restart { after } if after.is_zero() => self.begin_muster(cx),
            Next::Restart { after } => {
                self.deadline = Some(cx.now + after);
                self.enter(Stage::BackingOff);
            }
            Next::End(ending) => self.end(cx, ending),
        }
    }

    fn strand(&mut self, cx: &Context<'_>) {
        self.end(cx, Ending::stranded(self.shortage(cx)));
    }

    fn end(&mut self, cx: &Context<'_>, ending: Ending) {
        let goes_on = self.spec.nodes.is_dispatched();
        let failed = matches!(ending, Ending::Failed { stranded, .. } if !(stranded && goes_on));
        let charged = self.history.end(cx.now, failed);
        self.planner.refund(charged);
        self.round = None;
        self.enter(Stage::Ended(ending));
    }
}
