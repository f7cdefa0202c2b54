//! Which tasks are left, and which node holds which. Its size does not grow with their number.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::Time;
use crate::model::batch::{Batch, Failure, TRIES_MAX, TaskCounts, Ticket, TicketResult, Verdict};
use crate::model::node::NodeId;

/// The pause before a task's second try. The pause before its third is four times as long.
const PAUSE_FIRST: Duration = Duration::from_millis(500);
/// With this many tasks waiting to be tried again, a node whose last task failed gets no new one.
const RETRIES_MAX: usize = 256;
/// A task that has been cut short on this many failing nodes may well be what makes them fail.
const MOVES_MAX: u32 = 8;
/// The most tickets that one node holds, which bounds the size of an order and of the stored state.
const TICKETS_MAX: usize = 4096;

#[derive(Clone, Debug, Default)]
pub struct Backlog {
    /// For each unfinished level, the number of the first task after it.
    levels: VecDeque<u32>,
    /// The first task that has never had a ticket.
    next: u32,
    issued: u64,
    counts: TaskCounts,
    keep_going: bool,
    /// The tries that tasks from `next` on have used in an earlier allocation.
    tried: BTreeMap<u32, u32>,
    again: VecDeque<Open>,
    by_node: BTreeMap<NodeId, NodeTickets>,
    /// Why no more tasks are to start.
    failure: Option<String>,
}

/// A task that has had a ticket, and has no result.
#[derive(Clone, Debug, Default)]
struct Open {
    task: u32,
    past: Option<Box<Past>>,
}

#[derive(Clone, Debug, Default)]
struct Past {
    tries: u32,
    moves: u32,
    /// The nodes on which the task has failed, each with the time.
    failed_on: Vec<(NodeId, Time)>,
    not_before: Time,
    from: Option<NodeId>,
}

#[derive(Clone, Debug, Default)]
struct NodeTickets {
    tickets: BTreeMap<u64, Open>,
    succeeded_at: Time,
    /// Whether the node's last task failed.
    losing: bool,
    /// Tasks that have failed here since its last success, and have then succeeded elsewhere.
    disproved: u32,
}

/// What a ticket's result has changed.
#[derive(Debug, PartialEq)]
pub enum Settled {
    Nothing,
    /// The task has succeeded. This lists the nodes on which it had failed, each with its count of tasks that
    /// failed there and then succeeded elsewhere.
    Succeeded(Vec<(NodeId, u32)>),
    Failed {
        failure: Box<Failure>,
        again: bool,
    },
}

impl Backlog {
    /// `levels` has the number of tasks to run in each. `earlier` counts those that are not to run.
    pub fn new(
        levels: &[u32],
        earlier: TaskCounts,
        tried: BTreeMap<u32, u32>,
        keep_going: bool,
    ) -> Backlog {
        let ends = levels.iter().scan(0, |end, count| {
            *end += count;
            Some(*end)
        });
        let levels: VecDeque<u32> = ends.collect();
        let total = levels.back().unwrap_or(&0) + earlier.total;
        let counts = TaskCounts { total, ..earlier };
        let mut backlog = Backlog { levels, counts, tried, keep_going, ..Backlog::default() };
        if counts.failed > 0 && !keep_going {
            backlog.failure = Some("a task has failed".into());
        }
        backlog
    }

    /// The backlog of a job file's tasks, before any has run.
    pub fn of(batch: &Batch) -> Backlog {
        Backlog::new(&batch.levels(), TaskCounts::default(), Default::default(), batch.keep_going)
    }

    pub fn counts(&self) -> TaskCounts {
        TaskCounts { partial: self.counts.succeeded < self.counts.total, ..self.counts }
    }

    pub fn issued(&self) -> u64 {
        self.issued
    }

    pub fn is_failing(&self) -> bool {
        self.failure.is_some()
    }

    pub fn holds(&self, node: &NodeId) -> usize {
        self.by_node.get(node).map_or(0, |hand| hand.tickets.len())
    }

    pub fn tickets(&self, node: &NodeId) -> Vec<Ticket> {
        let ticket = |(&serial, open): (&u64, &Open)| {
            let (tries, from) = open.past.as_ref().map_or((0, None), |p| (p.tries, p.from.clone()));
            Ticket { serial, task: open.task, tries, from }
        };
        self.by_node.get(node).into_iter().flat_map(|hand| &hand.tickets).map(ticket).collect()
    }

    /// Whether some task could be given to a node at once.
    pub fn has_supply(&self, now: Time) -> bool {
        self.has_fresh() || self.again.iter().any(|open| open.is_due(now))
    }

    pub fn has_fresh(&self) -> bool {
        self.levels.front().is_some_and(|&end| self.next < end)
    }

    /// When the next task that is backing off may be tried again.
    pub fn due_at(&self, now: Time) -> Option<Time> {
        let pasts = self.again.iter().flat_map(|open| &open.past);
        pasts.map(|past| past.not_before).filter(|&at| at > now).min()
    }

    /// Gives a node tickets until it holds `wanted`, and returns whether it got any. `has_other`
    /// tells whether the job has a sound node besides those on which a task has failed.
    pub fn issue_tickets(
        &mut self,
        now: Time,
        node: &NodeId,
        wanted: u32,
        has_other: impl Fn(&[(NodeId, Time)]) -> bool,
    ) -> bool {
        let hand = self.by_node.entry(node.clone()).or_default();
        let (issued, wanted) = (self.issued, TICKETS_MAX.min(wanted as usize));
        let suits = |open: &Open| {
            let failed_on = open.past.as_ref().map_or(&[][..], |past| &past.failed_on);
            let is_new_to_it = failed_on.iter().all(|(other, _)| other != node);
            open.is_due(now) && (is_new_to_it || !has_other(failed_on))
        };
        let (mut passed, is_choked) = (0, hand.losing && self.again.len() >= RETRIES_MAX);
        while hand.tickets.len() < wanted {
            passed += self.again.range(passed..).take_while(|open| !suits(open)).count();
            let open = match self.again.remove(passed) {
                Some(open) => open,
                None if is_choked || self.levels.front().is_none_or(|&end| self.next >= end) => {
                    break;
                }
                None => {
                    let past = |tries| Box::new(Past { tries, ..Past::default() });
                    self.next += 1;
                    Open {
                        task: self.next - 1,
                        past: self.tried.remove(&(self.next - 1)).map(past),
                    }
                }
            };
            hand.tickets.insert(self.issued, open);
            self.issued += 1;
        }
        self.issued > issued
    }

    /// Takes in the result of a ticket. With `excused`, a failure is blamed on the node and uses no try.
    pub fn settle(
        &mut self,
        now: Time,
        node: &NodeId,
        result: TicketResult,
        excused: bool,
    ) -> Settled {
        let Some(hand) = self.by_node.get_mut(node) else { return Settled::Nothing };
        let is_held = hand.tickets.get(&result.serial).is_some_and(|open| open.task == result.task);
        let Some(mut open) = is_held.then(|| hand.tickets.remove(&result.serial)).flatten() else {
            return Settled::Nothing;
        };
        match result.verdict {
            Verdict::Succeeded => {
                (hand.succeeded_at, hand.losing, hand.disproved) = (now, false, 0);
                self.counts.succeeded += 1;
                let disprove = |(other, at): (NodeId, Time)| {
                    let hand =
                        self.by_node.get_mut(&other).filter(|hand| hand.succeeded_at < at)?;
                    hand.disproved += 1;
                    Some((other, hand.disproved))
                };
                let failed_on = open.past.into_iter().flat_map(|past| past.failed_on);
                return Settled::Succeeded(failed_on.filter_map(disprove).collect());
            }
            Verdict::Returned => self.again.push_back(open),
            Verdict::Stopped => self.put_back(open, node, excused),
            Verdict::Failed(_) if excused => self.put_back(open, node, true),
            Verdict::Failed(failure) => {
                hand.losing = true;
                let past = open.past.get_or_insert_default();
                past.not_before = now + PAUSE_FIRST * 4u32.pow(past.tries);
                (past.tries, past.from) = (past.tries + 1, None);
                past.failed_on.push((node.clone(), now));
                let (tries, again) = (past.tries, failure.temporary && past.tries < TRIES_MAX);
                if again {
                    self.again.push_back(open);
                } else {
                    let often =
                        if tries > 1 { format!(" in {tries} tries") } else { String::new() };
                    self.give_up(format!("task {} failed{often}", failure.number));
                }
                return Settled::Failed { failure, again };
            }
            Verdict::Unrecorded(why) => {
                self.again.push_back(open);
                self.failure.get_or_insert(why);
            }
        }
        Settled::Nothing
    }

    fn give_up(&mut self, why: String) {
        self.counts.failed += 1;
        if !self.keep_going {
            self.failure.get_or_insert(why);
        }
    }

    fn put_back(&mut self, mut open: Open, node: &NodeId, struck: bool) {
        let past = open.past.get_or_insert_default();
        past.moves += u32::from(struck);
        past.from = Some(node.clone());
        if past.moves < MOVES_MAX {
            self.again.push_front(open);
        } else {
            self.give_up(format!("one task was running on each of {MOVES_MAX} nodes that failed"));
        }
    }

    /// Takes back the tickets of a node that will not report on them. Its `slots` oldest were
    /// running.
    pub fn recall(&mut self, node: &NodeId, slots: u32) {
        let tickets = self.by_node.remove(node).unwrap_or_default().tickets;
        for (position, open) in tickets.into_values().enumerate().rev() {
            self.put_back(open, node, position < slots as usize);
        }
    }

    /// Refunds the tries that failed on `node`, since the node was to blame.
    pub fn refund(&mut self, node: &NodeId) {
        self.by_node.get_mut(node).into_iter().for_each(|hand| hand.disproved = 0);
        let held = self.by_node.values_mut().flat_map(|hand| hand.tickets.values_mut());
        for past in held.chain(&mut self.again).flat_map(|open| &mut open.past) {
            past.tries -= past.failed_on.extract_if(.., |(other, _)| other == node).count() as u32;
        }
    }

    /// Opens the next level if this one has finished. Once no task runs or is left to run, returns `Ok`, or
    /// why the job has failed.
    pub fn advance(&mut self) -> Option<Result<(), String>> {
        debug_assert!(self.is_consistent(), "a task is held twice, or counted twice: {self:?}");
        let is_busy = self.failure.is_none() && (self.has_fresh() || !self.again.is_empty());
        if is_busy || self.by_node.values().any(|hand| !hand.tickets.is_empty()) {
            return None;
        }
        let TaskCounts { total, succeeded, failed, .. } = self.counts;
        // A later level would miss what the failed tasks were to make.
        if self.failure.is_none() && failed == 0 {
            self.levels.retain(|&end| end > self.next);
            return self.levels.is_empty().then_some(Ok(()));
        }
        let why = self.failure.clone().unwrap_or(format!("{failed} of its {total} tasks failed"));
        Some(Err(match total - succeeded - failed {
            0 => why,
            left => format!("{why}, and {} did not run", crate::wording::counted(left, "task")),
        }))
    }

    fn is_consistent(&self) -> bool {
        let held = self.by_node.values().flat_map(|hand| hand.tickets.values());
        let mut open: Vec<u32> = held.chain(&self.again).map(|open| open.task).collect();
        open.sort_unstable();
        let TaskCounts { total, succeeded, failed, .. } = self.counts;
        open.is_sorted_by(|earlier, later| earlier < later)
            && open.last().is_none_or(|&last| last < self.next)
            && succeeded + failed + open.len() as u32 <= total
    }
}

impl Open {
    fn is_due(&self, now: Time) -> bool {
        self.past.as_ref().is_none_or(|past| past.not_before <= now)
    }
}

stored! {
    struct Backlog {
        "levels" => levels: VecDeque<u32>,
        "next" => next: u32,
        "issued" => issued: u64,
        "counts" => counts: TaskCounts,
        "keep_going" => keep_going: bool,
        "tried" => tried: BTreeMap<u32, u32>,
        "again" => again: VecDeque<Open>,
        "hands" => by_node: BTreeMap<NodeId, NodeTickets>,
        "failure" => failure: Option<String>,
    }
}

stored! {
    struct Open {
        "task" => task: u32,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        "past" => past: Option<Box<Past>>,
    }
}

stored! {
    struct Past {
        "tries" => tries: u32,
        "moves" => moves: u32,
        "failed_on" => failed_on: Vec<(NodeId, Time)>,
        "not_before" => not_before: Time,
        "from" => from: Option<NodeId>,
    }
}

stored! {
    struct NodeTickets {
        "tickets" => tickets: BTreeMap<u64, Open>,
        "succeeded_at" => succeeded_at: Time,
        "losing" => losing: bool,
        "disproved" => disproved: u32,
    }
}
