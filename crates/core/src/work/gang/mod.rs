//! A gang: ranks that start together, and that a fault of one interrupts together.
//!
//! ```text
//! Rendezvous -> Running -> [Settling] -> Stopping -> Ended
//!     ^          ^  \--> Halting ------^    |
//!     |          \---------/                |
//!     \------------- [BackingOff] <---------/
//! ```
//!
//! A gang that runs a batch is `Working` in place of all the stages between the rendezvous and
//! stopping.
//!
//! [`Gang`] moves between these stages. Its parts keep their own state, and know nothing of them.

mod attempt;
mod avoidance;
mod ending;
mod faults;
mod hosted;
mod keepers;
mod last_save;
mod live;
mod membership;
mod moves;
mod node_tests;
mod options;
mod orders;
mod outage;
mod reconnecting;
mod rendezvous;
mod resuming;
mod round;
mod snapshots;
mod status;
mod strategy;
mod takeover;
mod watcher;
mod wrapped;

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use self::attempt::AttemptTracker;
use self::ending::{Ending, Next};
pub(crate) use self::hosted::StandDown;
use self::keepers::Keepers;
use self::node_tests::NodeTests;
use self::outage::OutageTracker;
use self::round::Round;
use self::snapshots::Snapshots;
use self::watcher::{Depth, Outcome, Watcher};
use super::batch::{self, Backlog, Batch};
use super::group::{Blame, Member, WorkerGroup};
use crate::budget::Payer;
use crate::diagnosis::straggler::Stragglers;
use crate::diagnosis::{diagnose_hang, diagnose_late_crash};
use crate::model::node::{NodeId, NodeStatus, Order};
use crate::model::spec::{JobSpec, Owner};
use crate::{Effect, Signal, Time, WorkContext};

/// How often leases, progress and the ledger are looked at when no event prompts it.
const REVIEW_EVERY: Duration = Duration::from_secs(1);

/// How long after a restart of the controller its nodes may need to say where a round stands.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, PartialEq)]
enum Stage {
    /// Waiting for enough nodes.
    Rendezvous,
    Running,
    /// The nodes run the tasks of a batch.
    Working,
    /// A rank has failed, but perhaps only as a victim.
    Settling,
    /// The ranks that use the training API are parked, or about to be. The round says why.
    Halting,
    Stopping {
        signal: Signal,
        hung: Vec<u32>,
        then: Next,
    },
    BackingOff,
    Ended(Ending),
}

impl Stage {
    /// Names the stage for the log. Its fields may quote a job's secrets.
    fn name(&self) -> &'static str {
        match self {
            Stage::Rendezvous => "rendezvous",
            Stage::Running => "running",
            Stage::Working => "working",
            Stage::Settling => "settling",
            Stage::Halting => "halting",
            Stage::Stopping { .. } => "stopping",
            Stage::BackingOff => "backing off",
            Stage::Ended(_) => "ended",
        }
    }
}

/// The state machine of a gang.
///
/// A driver reaches it through the job that it belongs to, and feeds it with the `handle_*` methods.
/// It calls [`Gang::handle_timeout`] at [`Gang::poll_timeout`]. A gang that is read back from the
/// store goes on where it was after [`Gang::handle_reloaded`], once its agents have connected again.
#[derive(Clone, Debug)]
pub struct Gang {
    spec: JobSpec,
    owner: Owner,
    stage: Stage,
    /// When the current stage times out.
    deadline: Option<Time>,
    review_at: Time,
    /// When to start or grow with the nodes that have joined. In a batch, when to try a task again.
    last_call_at: Option<Time>,
    group: WorkerGroup,
    /// The recovery that is under way, if the ranks take part in it.
    round: Option<Round>,
    /// Present if the nodes run tasks in place of ranks.
    batch: Option<Box<Batch>>,
    attempt: AttemptTracker,
    outage: OutageTracker,
    keepers: Keepers,
    snapshots: Snapshots,
    watcher: Watcher,
    stragglers: Stragglers,
    blame: Blame,
    node_tests: NodeTests,
    /// The step of the checkpoint that a user has asked for, or why there is none.
    checkpoint_outcome: Option<Result<u64, String>>,
    cancelled_by: Option<String>,
    avoided: BTreeMap<String, Time>,
    /// The unfit or fenced launchers whose pods are being deleted. Their agents may go on reporting until then.
    dropped: BTreeSet<String>,
    /// Why the job fails, if this gang exists only to save the snapshot of one that has lost its controller.
    rescue: Option<String>,
    /// The term of the last controller that has taken the job over from another node, or 0.
    term: u32,
    /// The nodes of its allocation that are known never to join, each with the reason.
    absent: BTreeMap<String, String>,
    /// The next attempt is to start cold.
    wants_cold_start: bool,
    /// Whether no rank may start. While that is so, nodes that leave are not faults.
    held: bool,
    /// There are changes that no order waits for, and that the next review stores.
    unsaved: bool,
    /// The user has been told that the gang waits for nodes.
    shortage_shown: bool,
    /// How many times the current rendezvous has been extended for wrappers.
    extensions: u32,
    /// The launchers whose leases the last review has ended.
    silent: Vec<String>,
    /// Present during [`Gang::handle_together`], and true once an event may allow a next step.
    deferred_news: Option<bool>,
}

impl Gang {
    /// `earlier` counts the attempts that the job has made in earlier allocations.
    pub(crate) fn new(spec: JobSpec, now: Time, earlier: u32) -> Gang {
        Gang {
            owner: Owner::default(),
            stage: Stage::Rendezvous,
            deadline: Some(now + spec.nodes.join_timeout),
            review_at: now + REVIEW_EVERY,
            last_call_at: None,
            group: WorkerGroup { earlier, ..WorkerGroup::default() },
            round: None,
            batch: None,
            attempt: AttemptTracker::default(),
            outage: OutageTracker::default(),
            keepers: Keepers::default(),
            snapshots: Snapshots::default(),
            watcher: Watcher::default(),
            stragglers: Stragglers::default(),
            blame: Blame::default(),
            node_tests: NodeTests::default(),
            checkpoint_outcome: None,
            cancelled_by: None,
            avoided: BTreeMap::new(),
            dropped: BTreeSet::new(),
            rescue: None,
            term: 0,
            absent: BTreeMap::new(),
            wants_cold_start: false,
            held: false,
            unsaved: false,
            deferred_news: None,
            shortage_shown: false,
            extensions: 0,
            silent: Vec::new(),
            spec,
        }
    }

    pub(crate) fn with_owner(self, owner: Owner) -> Gang {
        Gang { owner, ..self }
    }

    /// Makes a new gang run tasks in place of ranks.
    pub(crate) fn with_backlog(self, backlog: Backlog) -> Gang {
        Gang { batch: Some(Box::new(Batch::new(backlog))), ..self }
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        let at = self.poll_deadline().map_or(self.review_at, |at| at.min(self.review_at));
        Some(at).filter(|_| !self.phase().has_ended())
    }

    /// The next timeout other than the periodic review, which a simulator skips while nothing changes.
    pub fn poll_deadline(&self) -> Option<Time> {
        let round = self.round.as_ref().map(|round| round.deadline);
        let timers = [self.deadline, round, self.last_call_at];
        timers.into_iter().flatten().min().filter(|_| !self.phase().has_ended())
    }

    /// Takes in the first status of an agent's connection. The agent may have missed orders, so it gets the
    /// current ones again.
    pub fn handle_connected(&mut self, cx: &mut WorkContext<'_>, status: NodeStatus) {
        if self.is_over_for(&status) {
            return;
        }
        let (node, incarnation) = (status.profile.id(), status.incarnation);
        let queued = cx.effects.len();
        self.handle_status(cx, status);
        let is_for_node = |effect: &Effect| matches!(effect, Effect::Order { node: to, incarnation: of, .. } if (to, *of) == (&node, incarnation));
        if !cx.effects.iter().skip(queued).any(is_for_node) {
            self.send_orders(cx, &self.group.wrappers(cx.now), &node, incarnation);
        }
    }

    pub fn handle_status(&mut self, cx: &mut WorkContext<'_>, status: NodeStatus) {
        if self.phase().has_ended() {
            // The node may have been given up for lost, and so not told that the job has ended.
            if !self.has_node(&status.profile.id()) && !self.is_over_for(&status) {
                cx.order(&status, Order::Finish);
            }
        } else if self.admit(cx, status) {
            self.advance(cx);
        }
    }

    /// This incarnation of a node's agent is known to be dead, and its ranks with it.
    pub fn handle_dead(&mut self, cx: &mut WorkContext<'_>, node: &NodeId, incarnation: u64) {
        // An agent in torchrun's place exits when it is told to return.
        let has_returned =
            |m: &Member| (1..=self.group.torchruns_done).contains(&m.status.profile.torchrun());
        let is_lost = |m: &Member| m.status.incarnation == incarnation && !has_returned(m);
        if !self.phase().has_ended() && self.group.members.get(node).is_some_and(is_lost) {
            self.lose(cx, node, "its agent died", Duration::ZERO);
            self.advance(cx);
        }
    }

    pub fn handle_timeout(&mut self, cx: &mut WorkContext<'_>) {
        if self.poll_timeout().is_none_or(|at| cx.now < at) {
            return;
        }
        if self.review_at <= cx.now {
            self.review(cx);
        }
        if self.last_call_at.take_if(|at| *at <= cx.now).is_some() {
            self.rendezvous(cx, true);
            self.with_batch(|batch, nodes| batch.issue_tickets_to_all(cx, nodes));
        }
        if self.round.as_ref().is_some_and(|round| round.deadline <= cx.now) {
            self.round_timed_out(cx);
        }
        if self.deadline.take_if(|at| *at <= cx.now).is_some() {
            match self.stage {
                Stage::Rendezvous if self.node_tests.is_running() => self.end_node_tests(cx),
                Stage::Rendezvous if self.expects_wrappers(cx) => self.wrappers_are_late(cx),
                Stage::Rendezvous => self.strand(cx),
                Stage::Working => {
                    let ending = Ending::stranded(self.shortage(cx));
                    self.stop(cx, Signal::TERM, Vec::new(), Next::End(ending));
                }
                Stage::Running => {
                    let outcome = self.watcher.handle_timeout(cx.now);
                    self.apply(cx, outcome);
                }
                Stage::BackingOff => self.begin_rendezvous(cx),
                _ => {}
            }
        }
        self.advance(cx);
    }

    /// Extends the deadlines and leases by `span`, during which the driver was not running.
    pub fn handle_driver_stall(&mut self, span: Duration) {
        self.deadline = self.deadline.map(|deadline| deadline + span);
        self.round.iter_mut().for_each(|round| round.deadline = round.deadline + span);
        self.group.members.values_mut().for_each(|member| member.heard_at = member.heard_at + span);
    }

    /// Gives each node a whole lease in which to connect to this controller.
    pub fn handle_reloaded(&mut self, now: Time) {
        self.group.members.values_mut().for_each(|member| member.heard_at = now);
        let connected_by = now + self.spec.nodes.lease.min(RECONNECT_TIMEOUT);
        self.round.iter_mut().for_each(|round| round.deadline = round.deadline.max(connected_by));
        if self.stage == Stage::Rendezvous && !self.group.members.is_empty() {
            self.deadline = self.deadline.max(Some(now + self.spec.nodes.lease));
        }
    }

    /// The user has ended the whole job.
    pub fn handle_interrupt(&mut self, cx: &mut WorkContext<'_>, signal: Signal) {
        self.interrupt(cx, signal);
        self.advance(cx);
    }

    /// A user has cancelled a job that another command runs.
    pub fn handle_cancel(&mut self, cx: &mut WorkContext<'_>, user: &str) {
        if !matches!(self.stage, Stage::Ended(_)) && !matches!(self.next(), Some(Next::End(_))) {
            cx.notice(format!("cancelled by {user}"));
            self.cancelled_by = Some(user.to_owned());
        }
        self.handle_interrupt(cx, Signal::TERM);
    }

    /// A node that the job expects has not been able to start its agent.
    pub fn handle_absent(&mut self, cx: &mut WorkContext<'_>, node: String, why: String) {
        if !self.group.members.values().any(|member| member.name() == node) {
            // Nodes often fail for the same reason, which is shown only once.
            if !self.absent.values().any(|other| *other == why) {
                cx.notice(format!("{node} cannot join: {why}"));
            }
            self.absent.insert(node, why);
            cx.save();
            self.advance(cx);
        }
    }

    /// No agent will ever report again, so a job that is ending need not wait for them.
    pub fn handle_abandoned(&mut self, cx: &mut WorkContext<'_>) {
        if let Some(Next::End(ending)) = self.next() {
            self.end(cx, ending.clone());
        }
    }

    /// Takes in events that have arrived together, and then decides once. A decision looks at every node, so
    /// one for each event would make an outage cost the square of its size.
    pub fn handle_together(
        &mut self,
        cx: &mut WorkContext<'_>,
        events: impl FnOnce(&mut Gang, &mut WorkContext<'_>),
    ) {
        self.deferred_news = Some(false);
        events(self, cx);
        if self.deferred_news.take() == Some(true) {
            self.advance(cx);
        }
    }

    fn advance(&mut self, cx: &mut WorkContext<'_>) {
        if let Some(has_news) = &mut self.deferred_news {
            return *has_news = true;
        }
        loop {
            let before = std::mem::discriminant(&self.stage);
            match &self.stage {
                Stage::Rendezvous => self.rendezvous(cx, false),
                Stage::Running if self.snapshots.only_saves() => self.follow_last_save(cx),
                Stage::Running | Stage::Settling if self.is_reconnecting() => self.follow_round(cx),
                Stage::Running | Stage::Settling => self.watch(cx),
                Stage::Working => self.work(cx),
                Stage::Halting => self.follow_round(cx),
                Stage::Stopping { then, .. }
                    if self.group.all_stopped() && !self.awaits_snapshots(cx.now, then) =>
                {
                    self.stopped(cx, then.clone())
                }
                _ => {}
            }
            if std::mem::discriminant(&self.stage) == before {
                return self.check_invariants(cx);
            }
        }
    }

    fn check_invariants(&self, cx: &WorkContext<'_>) {
        let stage = &self.stage;
        debug_assert!(!(matches!(stage, Stage::Ended(_)) && self.outage.is_down()));
        debug_assert!(
            match stage {
                Stage::Working => self.batch.is_some(),
                Stage::Running | Stage::Settling => self.batch.is_none(),
                Stage::Halting => self.round.is_some(),
                Stage::BackingOff => self.deadline.is_some(),
                Stage::Stopping { .. } | Stage::Ended(_) => self.round.is_none(),
                Stage::Rendezvous => true,
            },
            "{stage:?} does not fit the backlog, the round or the deadline"
        );
        // A node that is handed over keeps its assignment until the next generation, though its ranks have changed.
        let is_handing_over = self.group.torchrun_since.is_some() && *stage != Stage::Running;
        debug_assert!(self.batch.is_some() || is_handing_over || self.group.has_disjoint_ranks());
        debug_assert!(
            self.spec
                .policy
                .restarts_max
                .is_none_or(|max| { cx.budget.retries_used() <= max || self.group.earlier > 0 })
        );
    }

    fn watch(&mut self, cx: &mut WorkContext<'_>) {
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
        if self.round.is_none() && !self.group.released && self.group.all_done() {
            self.group.released = true;
            self.direct(cx);
        }
        if self.group.any_failed() {
            // After a reload, the first node to connect need not be the first that had a fault.
            if self.group.all_reported() {
                self.diagnose(cx);
            }
        } else if self.group.all_finished() {
            if let Some(finding) = diagnose_late_crash(&self.group.ranks(cx.now)) {
                let node = self.node_of_culprit(&finding);
                return self.recover(cx, finding, node, Payer::Job);
            }
            self.record_success(cx, self.has_lasted());
            let then =
                if self.runs_torchrun() { Next::Return } else { Next::End(Ending::Completed) };
            self.stop(cx, Signal::TERM, Vec::new(), then);
        } else if self.stage == Stage::Running {
            let outcome = self.watcher.handle_answers(cx.now, &self.spec.policy, &self.group);
            self.apply(cx, outcome);
        }
    }

    fn observe(&mut self, cx: &mut WorkContext<'_>) {
        if self.snapshots.only_saves() {
            return;
        }
        self.attempt.observe(cx, &self.group);
        self.outage.observe(cx, &self.group);
    }

    /// Gives the batch, if there is one, the parts of the gang that it works with.
    fn with_batch<T>(
        &mut self,
        action: impl FnOnce(&mut Batch, &mut batch::Nodes<'_>) -> T,
    ) -> Option<T> {
        let mut nodes =
            batch::Nodes { job: &self.spec.uid, group: &mut self.group, blame: &mut self.blame };
        Some(action(self.batch.as_mut()?, &mut nodes))
    }

    /// Advances the batch, and ends the job once its tasks have finished.
    fn work(&mut self, cx: &mut WorkContext<'_>) {
        let result = self.with_batch(|batch, nodes| batch.advance(cx, nodes)).flatten();
        self.last_call_at = self.batch.as_ref().and_then(|batch| batch.poll_timeout(cx.now));
        // Nodes that are running their probes are given time to pass them.
        let has_node = self.group.members.values().any(|member| batch::is_usable(member, cx));
        let deadline = self.deadline.unwrap_or(cx.now + self.rendezvous_timeout());
        self.deadline = (!has_node).then_some(deadline);
        let ending = match result {
            None => return,
            Some(Ok(())) => {
                self.record_success(cx, false);
                Ending::Completed
            }
            Some(Err(reason)) => Ending::failed(reason),
        };
        self.stop(cx, Signal::TERM, Vec::new(), Next::End(ending));
    }

    fn record_success(&mut self, cx: &mut WorkContext<'_>, lasting: bool) {
        self.blame.record_success(cx, &self.group, self.attempt.generation_began_at(), lasting);
        self.unsaved |= cx.ledger.changes().next().is_some();
    }

    fn review(&mut self, cx: &mut WorkContext<'_>) {
        self.expire_leases(cx);
        self.group.clear_released(cx.ledger);
        self.review_avoidance(cx);
        let expiry =
            self.group.members.values().map(|member| member.heard_at + self.spec.nodes.lease).min();
        self.review_at =
            expiry.map_or(cx.now + REVIEW_EVERY, |expiry| expiry.min(cx.now + REVIEW_EVERY));
        if std::mem::take(&mut self.unsaved) {
            cx.save();
        }
        // An agent ignores a direction that comes before it is ready for it.
        let is_gathering = self.stage == Stage::Rendezvous && self.group.torchrun_since.is_some();
        self.remind(cx, |group, member| {
            let (status, assigned) = (&member.status, member.assignment.is_some());
            !assigned
                || status.generation < group.generation
                || status.directed < group.directions
                || is_gathering
        });
        self.with_batch(|batch, nodes| batch.issue_tickets_to_all(cx, nodes));
        if self.stage == Stage::Running && !self.snapshots.only_saves() {
            let outcome = self.watcher.review(cx.now, &self.spec.policy, &self.group);
            self.apply(cx, outcome);
        }
        match self.stage {
            Stage::Running if self.spec.nodes.several() && !self.snapshots.only_saves() => {
                self.find_stragglers(cx);
                self.tend_sick(cx);
                if self.has_lasted() {
                    self.record_success(cx, true);
                }
                self.rendezvous(cx, false);
            }
            Stage::Settling if !self.group.all_answered(self.watcher.last_probe()) => {
                self.send_probe(cx, self.watcher.last_probe(), Depth::Stacks)
            }
            Stage::Rendezvous if self.node_tests.is_running() => self.remind(cx, |_, _| true),
            Stage::Rendezvous if self.expects_wrappers(cx) => {}
            Stage::Rendezvous
                if self.last_call_at.is_none()
                    && !self.held
                    && self.rescue.is_none()
                    // Notices reach users through agents, so until one has joined it would be lost.
                    && !self.group.members.is_empty()
                    && !std::mem::replace(&mut self.shortage_shown, true) =>
            {
                cx.notice(format!("waiting: {}", self.shortage(cx)));
            }
            _ => {}
        }
    }

    /// Whether the current attempt has made progress for long enough to earn retries back.
    pub fn has_lasted(&self) -> bool {
        self.group.achievement(self.watcher.pace()).span >= self.spec.policy.refill_after
    }

    fn apply(&mut self, cx: &mut WorkContext<'_>, outcome: Outcome) {
        match outcome {
            Outcome::Unchanged => {}
            Outcome::Sleep { until, notice, has_stacks } => {
                self.deadline = until;
                notice.into_iter().for_each(|text| cx.notice(text));
                if has_stacks {
                    let id = self.watcher.next_probe();
                    self.send_probe(cx, id, Depth::Status);
                }
            }
            Outcome::Probe { id, depth, until } => {
                self.deadline = Some(until);
                self.send_probe(cx, id, depth);
            }
            Outcome::Stalled(stall) => {
                let finding =
                    diagnose_hang(&self.group.ranks(cx.now), &stall, &self.spec.policy.signatures);
                self.rank_fault(cx, finding);
            }
        }
    }
}

stored! {
    enum Stage {
        "Mustering" => Rendezvous,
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
    struct Gang {
        "spec" => spec: JobSpec,
        #[serde(default)] "owner" => owner: Owner,
        "stage" => stage: Stage,
        "deadline" => deadline: Option<Time>,
        "review_at" => review_at: Time,
        "last_call_at" => last_call_at: Option<Time>,
        "group" => group: WorkerGroup,
        "round" => round: Option<Round>,
        "batch" => batch: Option<Box<Batch>>,
        "attempt" => attempt: AttemptTracker,
        "outage" => outage: OutageTracker,
        "keepers" => keepers: Keepers,
        #[serde(default)] "snapshots" => snapshots: Snapshots,
        "watcher" => watcher: Watcher,
        "stragglers" => stragglers: Stragglers,
        "blame" => blame: Blame,
        #[serde(default)] "absent" => absent: BTreeMap<String, String>,
        #[serde(default)] "wants_cold_start" => wants_cold_start: bool,
        "cancelled_by" => cancelled_by: Option<String>,
        "rescue" => rescue: Option<String>,
        #[serde(default)] "term" => term: u32,
        #[serde(default)] "avoided" => avoided: BTreeMap<String, Time>,
        #[serde(default)] "dropped" => dropped: BTreeSet<String>,
        "held" => held: bool,
    } except { deferred_news, unsaved, shortage_shown, extensions, silent, node_tests, checkpoint_outcome }
}
