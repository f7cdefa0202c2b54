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
mod ending;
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
mod resuming;
mod round;
mod seating;
mod standing;
mod watch;
mod working;

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use self::blame::Blame;
pub use self::ending::Stranded;
use self::ending::{Ending, Next};
use self::gang::Gang;
use self::history::History;
use self::keepers::Keepers;
use self::round::Round;
use self::watch::{Outcome, Watcher};
use crate::batch::Backlog;
use crate::diagnosis::{diagnose_hang, diagnose_late_crash};
use crate::health::Ledger;
use crate::node::{NodeId, NodeStatus, Order};
use crate::planner::{Payer, Planner};
use crate::record::{Attempt, Incident, Report, Summary};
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

#[derive(Clone, Debug, PartialEq)]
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

/// The state machine of a job.
///
/// Feed it with the `handle_*` methods, then drain [`Job::poll_effect`]. Store the records, the
/// ledger's changes and, on [`Effect::Save`], the job itself, before sending any order. Call
/// [`Job::handle_timeout`] at [`Job::poll_timeout`]. A job read back from the store goes on where
/// it was after [`Job::handle_reloaded`], once its agents have connected again.
#[derive(Clone, Debug)]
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
    owner: Owner,
    /// The nodes of its allocation that are known never to join, each with why.
    absent: BTreeMap<String, String>,
    /// The next attempt is to start cold.
    wants_cold_start: bool,
    /// No rank is to start, and nodes that go were meant to.
    held: bool,
    /// There are changes that no order waits for.
    unsaved: bool,
    shortage_shown: bool,
    /// The launchers whose leases the last review has ended.
    silent: Vec<String>,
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
            absent: BTreeMap::new(),
            wants_cold_start: false,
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
        let at = self.poll_deadline().map_or(self.review_at, |at| at.min(self.review_at));
        Some(at).filter(|_| !self.phase().has_ended())
    }

    /// The same without the periodic review, which a simulator skips while nothing changes.
    pub fn poll_deadline(&self) -> Option<Time> {
        let round = self.round.as_ref().map(|round| round.deadline);
        let timers = [self.deadline, round, self.last_call_at];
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

    /// A node that the job expects has not been able to start its agent.
    pub fn handle_absent(&mut self, cx: &mut Context<'_>, node: String, why: String) {
        if !self.gang.members.values().any(|member| member.name() == node) {
            // Nodes often fail alike.
            let is_news = !self.absent.values().any(|other| *other == why);
            self.effects
                .extend(is_news.then(|| Effect::Notice(format!("{node} cannot join: {why}"))));
            self.absent.insert(node, why);
            self.effects.push_back(Effect::Save);
            self.advance(cx);
        }
    }

    /// No agent will ever report again, so a job that is ending need not wait for them.
    pub fn handle_abandoned(&mut self, cx: &Context<'_>) {
        if let Some(Next::End(ending)) = self.next() {
            self.end(cx, ending.clone());
        }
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
                return self.check_invariants();
            }
        }
    }

    fn check_invariants(&self) {
        let stage = &self.stage;
        debug_assert_eq!(matches!(stage, Stage::Ended(_)), self.history.ended_at.is_some());
        debug_assert!(
            match stage {
                Stage::Working => self.backlog.is_some(),
                Stage::Running | Stage::Settling => self.backlog.is_none(),
                Stage::Halting => self.round.is_some(),
                Stage::BackingOff => self.deadline.is_some(),
                Stage::Stopping { .. } | Stage::Ended(_) => self.round.is_none(),
                Stage::Mustering => true,
            },
            "{stage:?} does not fit the backlog, the round or the deadline"
        );
        debug_assert!(self.backlog.is_some() || self.gang.has_disjoint_ranks());
        debug_assert!(
            self.spec
                .policy
                .restarts_max
                .is_none_or(|max| { self.planner.retries_used() <= max || self.gang.earlier > 0 })
        );
    }

    fn watch(&mut self, cx: &mut Context<'_>) {
        self.observe(cx);
        self.judge_resumption(cx);
        if !matches!(self.stage, Stage::Running | Stage::Settling) {
            return;
        }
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
            if let Some(finding) = diagnose_late_crash(&self.gang.ranks(cx.now)) {
                let node = self.node_of_culprit(&finding);
                return self.recover(cx, finding, node, Payer::Job);
            }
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
                    // Notices reach users through agents, so until one has joined it would be lost.
                    && !self.gang.members.is_empty()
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
}

stored! {
    enum Stage {
        "Mustering" => Mustering,
        "Running" => Running,
        "Working" => Working,
        "Settling" => Settling,
        "Halting" => Halting,
        "Stopping" => Stopping { "signal" => signal: Signal, "hung" => hung: Vec<u32>, "then" => then: Next },
        "BackingOff" => BackingOff,
        "Ended" => Ended(Ending),
    }
}

stored! {
    struct Job {
        "spec" => spec: JobSpec,
        "stage" => stage: Stage,
        "deadline" => deadline: Option<Time>,
        "review_at" => review_at: Time,
        "last_call_at" => last_call_at: Option<Time>,
        "gang" => gang: Gang,
        "round" => round: Option<Round>,
        "keepers" => keepers: Keepers,
        "checkpointed" => checkpointed: Option<u64>,
        "watcher" => watcher: Watcher,
        "stragglers" => stragglers: Stragglers,
        "blame" => blame: Blame,
        "planner" => planner: Planner,
        "history" => history: History,
        "backlog" => backlog: Option<Box<Backlog>>,
        #[serde(default)] "owner" => owner: Owner,
        #[serde(default)] "absent" => absent: BTreeMap<String, String>,
        #[serde(default)] "wants_cold_start" => wants_cold_start: bool,
        "held" => held: bool,
    } except { unsaved, shortage_shown, silent, effects }
}
