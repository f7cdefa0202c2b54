//! Gives each waiting request its turn, in the order of the queues.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use remuster_core::Time;

use super::Scheduler;
use super::assess::{Misfits, Obstacle};
use crate::application::{AppKey, Assignment, AssignmentState, WaitState};
use crate::lines::{LineId, Turn};
use crate::need::Plan;
use crate::queues::{QueueId, ROOT};
use crate::{Decision, Placement};

/// The most passes in one `schedule`. A reservation that moves to another application calls for another pass.
/// More than a few in a row are rare, and the driver has other things to do.
const PASSES_MAX: usize = 8;

/// What one call of `schedule` has done so far.
#[derive(Default)]
pub struct Round {
    /// The position of each application's `Allocate` among the decisions, so that it gets only one.
    allocations: BTreeMap<AppKey, usize>,
    pub vain_searches: usize,
}

#[derive(Default)]
struct Pass {
    agendas: BTreeMap<QueueId, Agenda>,
    misfits: Misfits,
    /// Whether the pass looks at every line, and not only at the fresh ones.
    full: bool,
    any_blocked: bool,
}

/// The requests and child queues that are still to be tried in a queue. Only a leaf that has become a parent
/// has both.
#[derive(Default)]
struct Agenda {
    turns: BinaryHeap<Reverse<(Turn, LineId)>>,
    children: BinaryHeap<Reverse<Bid>>,
    /// Whether a blocked request has had its chance to reserve, so that those behind it need none.
    led: bool,
}

/// A queue's place among its siblings. Lower goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Bid {
    recovering: Reverse<bool>,
    /// The queue's priority, or zero if its parent ignores priorities.
    rank: Reverse<i64>,
    share: i64,
    pending: Reverse<i64>,
    submitted: (Time, u64),
    queue: QueueId,
    priority: i64,
}

impl Scheduler {
    /// Places what can be placed, and acts on the deadlines that have passed.
    pub fn schedule(&mut self, now: Time) {
        self.handle_timeouts(now);
        let mut round = Round::default();
        let busy = |this: &Self| this.freed || this.loosened || !this.lines.fresh.is_empty();
        self.review_spares();
        for _ in 0..PASSES_MAX {
            if busy(self) {
                self.pass(now, &mut round);
                self.review_spares();
            }
        }
        self.check_invariants();
        self.counts.placing += u64::from(!round.allocations.is_empty());
        self.resume_at = busy(self).then_some(Time(now.0.saturating_add(1)));
    }

    fn pass(&mut self, now: Time, round: &mut Round) {
        let mut pass = Pass { full: self.freed || self.loosened, ..Pass::default() };
        self.reservations.values_mut().for_each(|held| held.start = <_>::default());
        if std::mem::take(&mut self.freed) {
            self.review_reservations(now);
        }
        self.loosened = false;
        self.draw_up(&mut pass);
        while self.bid(&pass, ROOT).is_some() {
            let (holder, any_blocked) = (self.first_in_line, pass.any_blocked);
            self.visit(now, ROOT, &mut pass, round);
            if holder.is_some() && self.first_in_line.is_none() && any_blocked {
                // Start another pass, so that requests blocked earlier get the first chance at the capacity
                // and the reservation.
                self.loosened = true;
                return;
            }
        }
    }

    fn draw_up(&mut self, pass: &mut Pass) {
        let fresh = std::mem::take(&mut self.lines.fresh).into_iter().map(|(_, line)| line);
        let lines = if pass.full { self.lines.lines.keys() } else { fresh.collect() };
        let heads = lines.into_iter().filter_map(|line| self.head(line));
        let holders = self.reservations.iter().filter(|_| pass.full).filter_map(|(&key, held)| {
            let request = self.apps[key].requests.iter().find(|r| r.turn.task == held.task)?;
            Some((self.apps[key].queue, (request.turn, request.line)))
                .filter(|entry| self.head(request.line).as_ref() != Some(entry))
        });
        for (queue, turn) in heads.chain(holders) {
            pass.agendas.entry(queue).or_default().turns.push(Reverse(turn));
        }
        let place = |id: QueueId| (self.tree.queues[id].depth, id);
        let mut deepest: BTreeSet<_> = pass.agendas.keys().map(|&id| place(id)).collect();
        while let Some((_, id)) = deepest.pop_last() {
            if let Some((parent, bid)) = self.tree.queues[id].parent.zip(self.bid(pass, id)) {
                pass.agendas.entry(parent).or_default().children.push(Reverse(bid));
                deepest.insert(place(parent));
            }
        }
    }

    /// The first request of a line. Applications that have already preempted are skipped, so that those
    /// behind them can preempt too.
    fn head(&self, id: LineId) -> Option<(QueueId, (Turn, LineId))> {
        let line = &self.lines.lines[id];
        let turn = line.turns.iter().find(|turn| !self.claimants.contains(&turn.app))?;
        Some((line.kind.queue, (*turn, id)))
    }

    fn bid(&self, pass: &Pass, id: QueueId) -> Option<Bid> {
        let (agenda, queue) = (pass.agendas.get(&id)?, &self.tree.queues[id]);
        let (recovering, priority, submitted) = match (agenda.turns.peek(), agenda.children.peek())
        {
            (Some(Reverse((turn, _))), _) => {
                (turn.recovering, self.apps[turn.app].scheduling.priority.into(), turn.submitted)
            }
            (None, best) => best.map(|Reverse(b)| (b.recovering, b.priority, b.submitted))?,
        };
        let priority = queue.lift(priority);
        let ranked = queue.parent.is_some_and(|id| self.tree.queues[id].sorts_by_priority());
        let cluster = &self.cluster.capacity;
        Some(Bid {
            recovering,
            rank: Reverse(if ranked { priority } else { 0 }),
            share: self.tree.share(id, cluster),
            pending: Reverse(self.tree.accounts[queue.account].pending.share_of(cluster)),
            submitted,
            queue: id,
            priority,
        })
    }

    /// Tries the best requests below a queue, until its place among its siblings may have changed.
    fn visit(&mut self, now: Time, id: QueueId, pass: &mut Pass, round: &mut Round) {
        let agenda = pass.agendas.entry(id).or_default();
        if agenda.turns.is_empty() {
            let Some(Reverse(best)) = agenda.children.pop() else { return };
            self.visit(now, best.queue, pass, round);
            let bid = self.bid(pass, best.queue);
            return pass.agendas.entry(id).or_default().children.extend(bid.map(Reverse));
        }
        while let Some(Reverse((turn, line))) = agenda.turns.pop() {
            if agenda.led && self.is_futile(turn.app, line) {
                if agenda.turns.peek().is_some_and(|next| next.0.0.level() == turn.level()) {
                    continue;
                }
                return;
            }
            let requests = &self.apps[turn.app].requests;
            let Some(at) = requests.iter().position(|request| request.turn == turn) else { return };
            if self.claimants.contains(&turn.app)
                && self.foremost(turn.app).is_some_and(|claimed| claimed.turn != turn)
            {
                // Placing another of the application's tasks would end its claim on the preempted capacity.
                return;
            }
            let verdict = self.assess(now, &requests[at], &mut pass.misfits);
            let placed = verdict.is_ok();
            match verdict {
                Ok(plan) => {
                    let loosened = self.loosened;
                    self.allocate(now, turn.app, at, &plan, round);
                    // The end of a reservation needs another pass only if some request was blocked or
                    // skipped.
                    self.loosened &= loosened || pass.any_blocked || !pass.full;
                }
                Err(obstacle) => {
                    let first = pass.full && !agenda.led;
                    agenda.led |= self.on_blocked(now, turn.app, at, obstacle, first, round);
                    pass.any_blocked = true;
                }
            }
            while let Some(line) = self.lines.take_fresh_in(id) {
                agenda.turns.extend(self.head(line).map(|(_, turn)| Reverse(turn)));
            }
            if placed || agenda.turns.peek().is_none_or(|next| next.0.0.level() != turn.level()) {
                return;
            }
        }
    }

    /// A cheap test that the line cannot be placed, which rules out most lines of a full cluster.
    fn is_futile(&self, key: AppKey, id: LineId) -> bool {
        self.lines.lines.get(id).is_some_and(|line| {
            line.possible == Some((self.counts.layout, true))
                && !self.cluster.idle.covers(&line.kind.need.total)
                && !self.reservations.contains_key(&key)
                && !self.may_preempt(id)
        })
    }

    /// Preempts or reserves for a blocked request. Returns whether the rest of its queue should wait behind
    /// it.
    fn on_blocked(
        &mut self,
        now: Time,
        key: AppKey,
        at: usize,
        obstacle: Obstacle,
        first: bool,
        round: &mut Round,
    ) -> bool {
        let (app, request) = (&self.apps[key], &self.apps[key].requests[at]);
        if self.reservations.get(&key).is_some_and(|held| held.task != request.turn.task) {
            return false;
        }
        if obstacle == Obstacle::ResourceQuota {
            self.give_up(key);
            return false;
        }
        // An application that already runs can do without growing.
        let vital = request.turn.task.is_none() || app.assignments.is_empty();
        let may_preempt = self.may_preempt(request.line);
        if !(vital || may_preempt || self.claimants.contains(&key)) {
            return false;
        }
        let (line, possible) = (request.line, self.is_possible(request));
        self.lines.lines[line].possible = Some((self.counts.layout, possible));
        if !possible {
            self.give_up(key);
            self.expire_if_hopeless(now, key);
            return false;
        }
        if self.claimants.contains(&key) {
            if self.evicting.is_empty() {
                // Its victims have gone, but something else now blocks it.
                self.give_up(key);
            }
            return false;
        }
        if may_preempt && self.preempt(now, key, at, round) || !vital {
            return false;
        }
        let leads = self.concerns_queue(obstacle) && self.apps[key].wait.resting_until.is_none();
        if first && leads {
            self.apps[key].wait.first_since.get_or_insert(self.counts.placing);
        }
        self.reserve(now, key, at, obstacle);
        leads
    }

    fn allocate(&mut self, now: Time, key: AppKey, at: usize, plan: &Plan, round: &mut Round) {
        if self.delays_a_start(now, &self.apps[key].requests[at]) {
            self.reservations.values_mut().for_each(|held| held.start = <_>::default());
            self.loosened = true;
        }
        self.give_up(key);
        let app = &mut self.apps[key];
        let request = &app.requests[at];
        let (need, replica_ids) = (request.need.clone(), request.replica_ids.clone());
        let asked_at = app.wait.asked_at.filter(|_| request.turn.task.is_some());
        (app.wait, app.has_started) = (WaitState { asked_at, ..WaitState::default() }, true);
        if app.assignments.is_empty() {
            app.running_since = now;
        }
        let mut placed = Vec::with_capacity(replica_ids.len());
        for ((replica_id, pod), &node) in replica_ids.into_iter().zip(need.pods()).zip(plan) {
            let host = &self.cluster.hosts[node];
            let (pod, devices) = (pod.clone(), host.idle_devices(pod.amounts.gpus()));
            placed.push((
                replica_id,
                Placement { node: host.name.clone(), devices: host.device_names(&devices) },
            ));
            self.apps[key].tasks[replica_id.task as usize].asks.remove(&replica_id.index);
            self.assign(
                key,
                replica_id,
                Assignment { node, devices, pod, state: AssignmentState::Held },
            );
        }
        placed.sort_by_key(|(replica_id, _)| *replica_id);
        let place = *round.allocations.entry(key).or_insert(self.decisions.len());
        match self.decisions.get_mut(place) {
            Some(Decision::Allocate(_, earlier)) => earlier.extend(placed),
            _ => self.decisions.push_back(Decision::Allocate(self.apps[key].id.clone(), placed)),
        }
        self.refresh(now, key);
    }
}
