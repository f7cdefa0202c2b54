//! A batch of tasks. Its nodes need not start together, and the loss of one stops no other.
//!
//! A [`crate::work::gang::Gang`] manages the nodes, their leases and the job's end. The batch hands out the
//! tasks of its [`Backlog`] to the nodes, and takes in the results.

mod backlog;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

pub use self::backlog::Backlog;
use self::backlog::Settled;
use super::group::{Assignment, Blame, Member, WorkerGroup, selection};
use crate::diagnosis::Finding;
use crate::health::{Evidence, State, Subject};
use crate::model::batch::{Failure, Pace, Slots, TaskCounts, Work};
use crate::model::id::Uid;
use crate::model::node::{End, NodeId, NodeStage, Order};
use crate::model::record::{Action, Class, Incident, Kind};
use crate::{Time, WorkContext};

/// Beyond this many incidents, the failures of tasks are only counted and logged.
const INCIDENTS_MAX: u32 = 1000;
/// A node is held once this many more tasks than it has slots have failed only there.
const DISPROVED_EXTRA: u32 = 2;
const DISPROVED_MAX: u32 = 16;

#[derive(Clone, Debug)]
pub(super) struct Batch {
    backlog: Backlog,
    workers: BTreeMap<NodeId, Worker>,
    /// Whether tasks are being handed out, which is from when the first node is ready until the job stops.
    is_dealing: bool,
}

/// What a batch knows of one node.
#[derive(Clone, Copy, Debug, Default)]
struct Worker {
    /// How many tickets the node would like to hold.
    wanted: u32,
    /// How many more tickets it holds for tasks that have ended, and whose results are not durable yet.
    unconfirmed: u32,
    /// What the node has been told to do with its tickets.
    pace: Option<Pace>,
    /// Until this time, failures of tasks on the node are blamed on the node.
    held_until: Time,
}

/// The parts of its gang that a batch works with.
pub(super) struct Nodes<'a> {
    pub job: &'a Uid,
    pub group: &'a mut WorkerGroup,
    pub blame: &'a mut Blame,
}

/// Whether the node has finished its probes, and nothing rules out its use.
pub(super) fn is_usable(member: &Member, cx: &WorkContext<'_>) -> bool {
    member.status.stage != NodeStage::Checking && selection::objection(member, cx).is_none()
}

impl Batch {
    pub fn new(backlog: Backlog) -> Batch {
        Batch { backlog, workers: BTreeMap::new(), is_dealing: false }
    }

    pub fn counts(&self) -> TaskCounts {
        self.backlog.counts()
    }

    pub fn has_tickets(&self, id: &NodeId) -> bool {
        self.backlog.holds(id) > 0
    }

    /// When a task that waits to be tried again is due.
    pub fn poll_timeout(&self, now: Time) -> Option<Time> {
        self.backlog.due_at(now)
    }

    /// Starts handing out tasks in a new generation.
    pub fn start(&mut self) {
        self.workers.values_mut().for_each(|worker| worker.pace = None);
        self.is_dealing = true;
    }

    pub fn stop(&mut self) {
        self.is_dealing = false;
    }

    /// Takes back all tickets once all nodes have stopped. A ticket may have crossed the order to stop.
    pub fn handle_stopped(&mut self, group: &WorkerGroup) {
        group.members.keys().for_each(|id| self.backlog.recall(id, 0));
    }

    /// The node's current order, which lists all its tickets.
    pub fn order(&self, job: &Uid, group: &WorkerGroup, id: &NodeId) -> Option<Order> {
        Some(Order::Work(Work {
            generation: group.generation,
            job: job.to_owned(),
            attempt: group.formation.attempt,
            issued: self.backlog.issued(),
            tickets: self.backlog.tickets(id),
            pace: self.workers.get(id)?.pace?,
        }))
    }

    /// Takes in what a node says of its tickets, and gives it more.
    pub fn handle_slots(
        &mut self,
        cx: &mut WorkContext<'_>,
        nodes: &mut Nodes<'_>,
        id: &NodeId,
        slots: Slots,
    ) {
        let Some(member) = nodes.group.members.get(id) else { return };
        let worker = self.workers.entry(id.clone()).or_default();
        (worker.wanted, worker.unconfirmed) = (slots.wanted, slots.unconfirmed);
        let is_excused = member.unfit.is_some() || worker.held_until > cx.now;
        let name = member.name().to_owned();
        let has_results = !slots.results.is_empty();

        let backlog = &mut self.backlog;
        let (had_supply, was_failing) = (backlog.has_supply(cx.now), backlog.is_failing());
        let settle = |result| backlog.settle(cx.now, id, result, is_excused);
        let results: Vec<Settled> = slots.results.into_iter().map(settle).collect();
        let concerns_all =
            backlog.is_failing() != was_failing || (backlog.has_supply(cx.now) && !had_supply);
        for result in results {
            match result {
                Settled::Nothing => {}
                Settled::Succeeded(failed_on) => {
                    failed_on.iter().for_each(|(node, count)| self.suspect(cx, nodes, node, *count))
                }
                Settled::Failed { failure, again } => {
                    self.record_failure(cx, &name, *failure, again)
                }
            }
        }
        if has_results {
            cx.save();
        }
        self.issue_tickets(cx, nodes, id, has_results);
        if concerns_all {
            self.issue_tickets_to_all(cx, nodes);
        }
    }

    /// Takes back the tickets of a node that has left the group. Unless it was `lost`, it left cleanly.
    pub fn handle_departure(
        &mut self,
        cx: &mut WorkContext<'_>,
        nodes: &mut Nodes<'_>,
        member: &Member,
        lost: bool,
    ) {
        let profile = &member.status.profile;
        let worker = self.workers.remove(&profile.id()).unwrap_or_default();
        let may_have_begun =
            if lost { profile.ranks.saturating_add(worker.unconfirmed) } else { 0 };
        self.backlog.recall(&profile.id(), may_have_begun);
        nodes.group.departed.clear();
        self.issue_tickets_to_all(cx, nodes);
    }

    /// Goes on to the next level of tasks, if it is time. Returns the result once there is one.
    pub fn advance(
        &mut self,
        cx: &mut WorkContext<'_>,
        nodes: &mut Nodes<'_>,
    ) -> Option<Result<(), String>> {
        let had_fresh = self.backlog.has_fresh();
        let result = self.backlog.advance();
        if result.is_none() && self.backlog.has_fresh() && !had_fresh {
            self.issue_tickets_to_all(cx, nodes);
        }
        result
    }

    pub fn issue_tickets_to_all(&mut self, cx: &mut WorkContext<'_>, nodes: &mut Nodes<'_>) {
        self.workers.retain(|id, _| nodes.group.members.contains_key(id));
        for id in Vec::from_iter(nodes.group.members.keys().cloned()) {
            self.issue_tickets(cx, nodes, &id, false);
        }
    }

    /// Gives the node the tickets that it wants. With `repeat`, its order is sent even if it has not changed.
    fn issue_tickets(
        &mut self,
        cx: &mut WorkContext<'_>,
        nodes: &mut Nodes<'_>,
        id: &NodeId,
        repeat: bool,
    ) {
        let members = &nodes.group.members;
        let Some(member) = members.get(id).filter(|_| self.is_dealing) else { return };
        let is_sound = |(id, member): (&NodeId, &Member)| {
            let health = cx.ledger.get(&Subject::node(member.name()));
            is_usable(member, cx)
                && self.workers.get(id).is_none_or(|worker| worker.held_until <= cx.now)
                && health.is_none_or(|health| health.state(cx.now) != State::Held)
        };
        let is_broken = member.unfit.is_some() || !member.bad_devices.is_empty();
        let pace = match is_usable(member, cx) {
            false if is_broken => Pace::Halt,
            true if self.backlog.is_failing() => Pace::Drain,
            true if is_sound((id, member)) || !members.iter().any(is_sound) => Pace::Go,
            _ => Pace::Drain,
        };
        let has_untried_node = |tried: &[(NodeId, Time)]| {
            let is_untried = |id: &NodeId| tried.iter().all(|(other, _)| other != id);
            members.iter().any(|(id, other)| is_untried(id) && is_sound((id, other)))
        };
        let worker = self.workers.get(id).copied().unwrap_or_default();
        let wanted =
            if pace == Pace::Go { worker.wanted.saturating_add(worker.unconfirmed) } else { 0 };
        let has_issued = self.backlog.issue_tickets(cx.now, id, wanted, has_untried_node);
        self.workers.insert(id.clone(), Worker { pace: Some(pace), ..worker });

        let WorkerGroup { members, formation, .. } = &mut *nodes.group;
        if let Some(member) = members.get_mut(id).filter(|member| member.assignment.is_none())
            && self.has_tickets(id)
        {
            let first_rank = formation.world_size;
            member.assignment = Some(Assignment { first_rank, ..Assignment::default() });
            formation.world_size += member.status.profile.ranks;
            cx.journal.update_attempt(|attempt| attempt.world_size = formation.world_size);
        }
        if (worker.pace != Some(pace) || has_issued || repeat)
            && let Some(order) = self.order(nodes.job, nodes.group, id)
        {
            cx.save();
            cx.order(&nodes.group.members[id].status, order);
        }
    }

    fn record_failure(&self, cx: &mut WorkContext<'_>, node: &str, failure: Failure, again: bool) {
        let is_fatal = !again && self.backlog.is_failing();
        if cx.journal.last_number() >= INCIDENTS_MAX && !is_fatal {
            return;
        }
        let kind = if matches!(failure.end, End::Signal(_)) { Kind::Signal } else { Kind::Exit };
        let class = if failure.temporary { Class::Transient } else { Class::User };
        let finding = Finding {
            task: Some(failure.number),
            detail: Some(failure.detail).filter(|detail| !detail.is_empty()),
            exit_code: Some(failure.end.code()),
            ..Finding::new(kind, class, failure.evidence, Duration::ZERO)
        };
        let incident = cx.journal.draft(cx.now, finding, Some(node.to_owned()));
        let plan = if again { "; trying it again" } else { "" };
        cx.notice(format!("{}{plan}", incident.headline()));
        cx.journal.record(match (again, is_fatal) {
            // A task that is run again holds up no others.
            (true, _) => Incident { action: Action::Restart, downtime_ms: Some(0), ..incident },
            (_, true) => Incident { action: Action::Fail, ..incident },
            _ => incident,
        });
    }

    /// Blames the node if enough tasks, `count`, have failed on it in a row and then succeeded elsewhere.
    fn suspect(
        &mut self,
        cx: &mut WorkContext<'_>,
        nodes: &mut Nodes<'_>,
        id: &NodeId,
        count: u32,
    ) {
        let Some(member) = nodes.group.members.get(id) else { return };
        let worker = self.workers.entry(id.clone()).or_default();
        let enough = DISPROVED_MAX.min(member.status.profile.ranks + DISPROVED_EXTRA);
        if count < enough || worker.held_until > cx.now {
            return;
        }
        let name = member.name().to_owned();
        let subject = Subject::node(&name);
        worker.held_until = cx.now + cx.ledger.next_hold(&subject);
        let evidence = format!("{count} tasks in a row failed on {name}, and then ran elsewhere");
        nodes.blame.record_fault(cx, nodes.group, subject, Evidence::Indirect, &evidence);
        self.backlog.refund(id);
        let finding = Finding::new(Kind::Node, Class::Node, evidence, Duration::ZERO);
        cx.record_incident(finding, name, Action::Restart, false);
        self.issue_tickets(cx, nodes, id, false);
    }
}

stored! {
    struct Batch {
        "backlog" => backlog: Backlog,
        "workers" => workers: BTreeMap<NodeId, Worker>,
        "is_dealing" => is_dealing: bool,
    }
}

stored! {
    struct Worker {
        "pace" => pace: Option<Pace>,
        #[serde(default)] "held_until" => held_until: Time,
    } except { wanted, unconfirmed }
}
