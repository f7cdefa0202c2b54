//! The life of one job.
//!
//! ```text
//! Mustering -> Running -> Stopping -> Ended
//!                ^  \-> Settling ^ |
//!                \--- BackingOff <-/
//! ```

mod gang;
mod history;
mod watch;

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::gang::{Change, Gang};
use self::history::History;
use self::watch::{Outcome, Watcher};
use crate::diagnosis::{Finding, diagnose_exits, diagnose_hang};
use crate::node::{Launch, NodeStatus, Order};
use crate::planner::{Planner, Remedy};
use crate::record::{Attempt, Class, Incident, Kind, Phase, Summary};
use crate::spec::JobSpec;
use crate::time::Span;
use crate::{Signal, Time};

/// How long agents have to turn up. torchrun waits as long for its nodes.
const MUSTER_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a first cause has to show itself after its victims. Python needs most of a second to
/// shut down once PyTorch is loaded.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(2);
/// Agents bound their own waits and report each second, so this much silence means a lost agent.
const SILENCE_MAX: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// The job's state has changed in a way that must be durable before the orders that follow.
    Save,
    Attempt(Attempt),
    /// A new incident, or a later version of the one with the same number.
    Incident(Incident),
    Order {
        node: String,
        order: Order,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Stage {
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
/// Feed it with the `handle_*` methods, then drain [`Job::poll_effect`]. Store the records and,
/// on [`Effect::Save`], the job itself, before sending any order. Call [`Job::handle_timeout`] at
/// [`Job::poll_timeout`]. A job read back from the store goes on where it was, once its agents
/// have connected again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    spec: JobSpec,
    stage: Stage,
    deadline: Option<Time>,
    gang: Gang,
    watcher: Watcher,
    planner: Planner,
    history: History,
    #[serde(skip)]
    effects: VecDeque<Effect>,
}

impl Job {
    pub fn new(spec: JobSpec, now: Time) -> Job {
        Job {
            stage: Stage::Mustering,
            deadline: Some(now + MUSTER_TIMEOUT),
            gang: Gang::new(spec.ranks_per_node),
            watcher: Watcher::default(),
            planner: Planner::default(),
            history: History::new(now),
            effects: VecDeque::from([Effect::Save]),
            spec,
        }
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        self.history.poll_record().or_else(|| self.effects.pop_front())
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.deadline
    }

    /// An agent has connected, with this status. It may have missed orders, so it gets the
    /// standing one again.
    pub fn handle_connected(&mut self, now: Time, status: NodeStatus) {
        let (node, queued) = (status.name.clone(), self.effects.len());
        self.handle_status(now, status);
        if !self.effects.iter().skip(queued).any(|effect| matches!(effect, Effect::Order { .. }))
            && let Some(order) = self.standing_order(&node)
        {
            self.effects.push_back(Effect::Order { node, order });
        }
    }

    pub fn handle_status(&mut self, now: Time, status: NodeStatus) {
        if matches!(self.stage, Stage::Ended(_)) {
            return;
        }
        let (node, interrupt) = (status.name.clone(), status.interrupt);
        let change = self.gang.update(now, status, self.spec.nodes);
        match change {
            Change::Ignored => return,
            Change::Ahead => self.begin_attempt(now),
            Change::Updated | Change::Replaced => {}
        }
        self.watcher.observe(self.gang.reported(&node));
        if self.history.observe(now, &self.gang, self.watcher.pace()) {
            self.effects.push_back(Effect::Save);
        }
        if let Some(signal) = interrupt {
            self.interrupt(now, signal);
        }
        if change == Change::Replaced && matches!(self.stage, Stage::Running | Stage::Settling) {
            let evidence = format!("the agent on {node} died");
            let finding = Finding::new(Kind::Node, Class::Node, evidence, Duration::ZERO);
            self.recover(now, finding.with_victims(&self.gang.ranks(now), &[]), Some(node));
        }
        self.advance(now);
    }

    pub fn handle_timeout(&mut self, now: Time) {
        if self.deadline.is_none_or(|deadline| now < deadline) {
            return;
        }
        match &self.stage {
            Stage::Mustering => {
                self.fail(now, format!("its agents did not start in {}", Span(MUSTER_TIMEOUT)))
            }
            Stage::Running => {
                let outcome = self.watcher.handle_timeout(now);
                self.apply(now, outcome);
            }
            Stage::Settling => self.diagnose(now, true),
            Stage::Stopping { .. } => self.fail(now, "an agent stopped answering".into()),
            Stage::BackingOff => self.launch(now),
            Stage::Ended(_) => {}
        }
    }

    /// The driver was not running for `span`, which must not count against anyone.
    pub fn handle_pause(&mut self, span: Duration) {
        self.deadline = self.deadline.map(|deadline| deadline + span);
    }

    /// No agent will ever connect again.
    pub fn handle_abandoned(&mut self, now: Time) {
        match &self.stage {
            Stage::Ended(_) => {}
            Stage::Stopping { then: Next::End(ending), .. } => self.end(now, ending.clone()),
            _ => self.fail(now, "its agent and its launcher are gone".into()),
        }
    }

    pub fn phase(&self) -> Phase {
        match &self.stage {
            Stage::Mustering => Phase::Pending,
            Stage::Running | Stage::Settling => Phase::Running,
            Stage::Stopping { then: Next::Restart { .. }, .. } | Stage::BackingOff => {
                Phase::Restarting
            }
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
        Summary {
            name: self.spec.name.clone(),
            uid: self.spec.uid.clone(),
            phase: self.phase(),
            reason,
            signal,
            command: self.spec.command.clone(),
            world_size: self.spec.world_size(),
            created_at_ms: self.history.created_at,
            ended_at_ms: self.history.ended_at,
            attempts: self.history.attempts(),
            retries_used: self.planner.retries_used(),
            retries_left: self.planner.retries_left(&self.spec.policy),
            incident_count: self.history.incident_count,
            downtime_ms: self.history.downtime_ms,
            ranks: self.gang.places(),
            unreaped_pids: self.gang.unreaped(),
        }
    }

    /// The last few incidents, oldest first.
    pub fn recent_incidents(&self) -> impl Iterator<Item = &Incident> {
        self.history.recent()
    }

    /// Takes the step that the nodes' statuses now allow, if any.
    fn advance(&mut self, now: Time) {
        match &self.stage {
            Stage::Mustering if self.gang.size() == self.spec.nodes => self.launch(now),
            Stage::Running | Stage::Settling if self.gang.any_failed() => self.diagnose(now, false),
            Stage::Running if self.gang.all_finished() => {
                self.stop(now, Signal::TERM, Vec::new(), Next::End(Ending::Completed));
            }
            // The order to stop was given, but its record was lost.
            Stage::Running if self.gang.any_stopping() => {
                self.stop(now, Signal::TERM, Vec::new(), Next::Restart { after: Duration::ZERO });
                self.advance(now);
            }
            Stage::Running => {
                let outcome = self.watcher.handle_answers(now, &self.spec.policy, &self.gang);
                self.apply(now, outcome);
            }
            Stage::Stopping { then, .. } if self.gang.all_stopped() => {
                self.stopped(now, then.clone())
            }
            Stage::Stopping { .. } => {
                self.deadline = Some(self.gang.heard_from_all_at() + SILENCE_MAX)
            }
            _ => {}
        }
    }

    fn launch(&mut self, now: Time) {
        self.gang.form();
        self.begin_attempt(now);
    }

    fn begin_attempt(&mut self, now: Time) {
        self.history.begin_attempt(now);
        self.deadline = self.watcher.restart(now, &self.spec.policy);
        self.enter(Stage::Running);
    }

    fn apply(&mut self, now: Time, outcome: Outcome) {
        match outcome {
            Outcome::Unchanged => {}
            Outcome::Sleep { until } => self.deadline = Some(until),
            Outcome::Probe { id, stacks, until } => {
                self.deadline = Some(until);
                self.broadcast(&Order::Probe { epoch: self.gang.epoch(), id, stacks });
            }
            Outcome::Stalled(stall) => {
                let finding =
                    diagnose_hang(&self.gang.ranks(now), &stall, &self.spec.policy.signatures);
                self.recover(now, finding, None);
            }
        }
    }

    fn diagnose(&mut self, now: Time, out_of_time: bool) {
        let ranks = self.gang.ranks(now);
        let Some(diagnosis) = diagnose_exits(&ranks, &self.spec.policy.signatures) else { return };
        let nothing_to_learn =
            diagnosis.finding.kind != Kind::Signal && ranks.iter().all(|r| r.exit.is_some());
        if diagnosis.certain || out_of_time || nothing_to_learn {
            self.recover(now, diagnosis.finding, None);
        } else if self.stage == Stage::Running {
            self.stage = Stage::Settling;
            self.effects.push_back(Effect::Save);
            if diagnosis.finding.kind == Kind::Signal {
                // An interrupt that reached a rank first reaches the launcher within milliseconds.
                self.deadline = Some(now + SETTLE_TIMEOUT / 20);
            } else {
                self.deadline = Some(now + SETTLE_TIMEOUT);
                let id = self.watcher.next_probe();
                self.broadcast(&Order::Probe { epoch: self.gang.epoch(), id, stacks: true });
            }
        }
    }

    fn recover(&mut self, now: Time, finding: Finding, node: Option<String>) {
        let achieved = self.gang.achievement(self.watcher.pace());
        let remedy = self.planner.plan(&self.spec.policy, &finding, &achieved);
        let hung = finding.rank.filter(|_| finding.kind == Kind::Hang).into_iter().collect();
        let node = node.or_else(|| self.gang.node_of(finding.rank?));
        let headline =
            self.history.open_incident(now, finding, node, &remedy, &achieved, &self.gang);
        let (next, notice) = match remedy {
            Remedy::Restart { after, .. } => {
                let when =
                    if after.is_zero() { String::new() } else { format!(" in {}", Span(after)) };
                let left = self.planner.retries_left(&self.spec.policy);
                (
                    Next::Restart { after },
                    format!("{headline}; restarting{when} (retries left: {left})"),
                )
            }
            Remedy::Fail { reason } => {
                (Next::End(Ending::Failed { reason }), format!("{headline}; stopping"))
            }
        };
        self.stop(now, Signal::TERM, hung, next);
        self.broadcast(&Order::Notice(notice));
    }

    fn interrupt(&mut self, now: Time, signal: Signal) {
        let aborted = Ending::Aborted { signal };
        match &self.stage {
            Stage::Stopping { then: Next::End(_), .. } | Stage::Ended(_) => {}
            Stage::Mustering => self.end(now, aborted),
            Stage::Running if self.gang.all_finished() => {}
            _ => self.stop(now, signal, Vec::new(), Next::End(aborted)),
        }
    }

    fn stop(&mut self, now: Time, signal: Signal, hung: Vec<u32>, then: Next) {
        self.deadline = Some(now + SILENCE_MAX);
        self.enter(Stage::Stopping { signal, hung, then });
    }

    fn stopped(&mut self, now: Time, next: Next) {
        self.history.end_attempt(now);
        let unreaped = self.gang.unreaped();
        match next {
            // What cannot be killed still holds its devices, so nothing may start beside it.
            Next::Restart { .. } if !unreaped.is_empty() => {
                let pids: Vec<String> = unreaped.iter().map(u32::to_string).collect();
                let pids = pids.join(", ");
                self.fail(
                    now,
                    format!("pid {pids} outlived SIGKILL, so its devices cannot be used again"),
                );
            }
            Next::Restart { after } if after.is_zero() => self.launch(now),
            Next::Restart { after } => {
                self.deadline = Some(now + after);
                self.enter(Stage::BackingOff);
            }
            Next::End(ending) => self.end(now, ending),
        }
    }

    fn fail(&mut self, now: Time, reason: String) {
        self.end(now, Ending::Failed { reason });
    }

    fn end(&mut self, now: Time, ending: Ending) {
        if self.history.end(now, matches!(ending, Ending::Failed { .. })) {
            self.planner.refund();
        }
        self.deadline = None;
        self.enter(Stage::Ended(ending));
    }

    fn enter(&mut self, stage: Stage) {
        self.stage = stage;
        self.effects.push_back(Effect::Save);
        for node in self.gang.names() {
            if let Some(order) = self.standing_order(&node) {
                self.effects.push_back(Effect::Order { node, order });
            }
        }
    }

    /// What `node` should be doing in the present stage.
    fn standing_order(&self, node: &str) -> Option<Order> {
        let epoch = self.gang.epoch();
        match &self.stage {
            Stage::Running | Stage::Settling => {
                let attempt = self.history.attempts() - 1;
                Some(Order::Launch(Launch {
                    epoch,
                    attempt,
                    attempt_last: attempt
                        .saturating_add(self.planner.retries_left(&self.spec.policy)),
                    node_rank: self.gang.node_rank(node)?,
                    nodes: self.spec.nodes,
                    store_port: self.gang.store_port(),
                }))
            }
            Stage::Stopping { signal, hung, .. } => {
                Some(Order::Stop { epoch, signal: *signal, hung: hung.clone() })
            }
            Stage::Ended(_) => Some(Order::Finish),
            Stage::Mustering | Stage::BackingOff => None,
        }
    }

    fn broadcast(&mut self, order: &Order) {
        let orders =
            self.gang.names().into_iter().map(|node| Effect::Order { node, order: order.clone() });
        self.effects.extend(orders);
    }
}
