//! An agent's part in a batch: the tickets that it holds, and what has become of them.

use std::collections::VecDeque;

use remuster_core::model::batch::{self, Pace, Ticket, TicketResult, Verdict, Work};
use remuster_core::model::node::NodeStage;

use super::Agent;

#[derive(Default)]
pub struct Slots {
    /// Tickets with lower serials have been taken in already.
    seen: u64,
    queued: VecDeque<Ticket>,
    pub running: Vec<Ticket>,
    results: Vec<TicketResult>,
    /// The tasks whose success the controller has acknowledged.
    pub acknowledged: Vec<u32>,
}

impl Slots {
    pub(super) fn is_busy(&self) -> bool {
        !(self.running.is_empty() && self.queued.is_empty())
    }

    pub(super) fn status(&self, slots: u32) -> batch::Slots {
        batch::Slots { wanted: slots + 1, unconfirmed: 0, results: self.results.clone() }
    }

    fn close(&mut self, ticket: Ticket, verdict: Verdict) {
        self.results.push(TicketResult { serial: ticket.serial, task: ticket.task, verdict });
    }
}

impl Agent {
    pub(super) fn take_work(&mut self, work: Work) {
        let is_free = self.status.stage == NodeStage::Idle && self.status.interrupt.is_none();
        if work.generation > self.status.generation && is_free {
            self.status.generation = work.generation;
            self.status.job.clone_from(&work.job);
            self.status.stage = NodeStage::Running;
            self.news = true;
        }
        if work.generation != self.status.generation || self.status.stage != NodeStage::Running {
            return;
        }
        let slots = &mut self.slots;
        let is_settled = |result: &mut TicketResult| {
            result.serial < work.issued
                && work.tickets.iter().all(|held| held.serial != result.serial)
        };
        let settled = slots.results.extract_if(.., is_settled);
        let succeeded = settled.filter(|result| result.verdict == Verdict::Succeeded);
        slots.acknowledged.extend(succeeded.map(|result| result.task));
        slots.queued.extend(work.tickets.into_iter().filter(|ticket| ticket.serial >= slots.seen));
        slots.seen = slots.seen.max(work.issued);
        if work.pace != Pace::Go {
            self.return_tickets(work.pace == Pace::Halt);
        }
    }

    /// Hands back the tasks that have not begun and, if it `stops` them, those that are running.
    pub(super) fn return_tickets(&mut self, stops: bool) {
        while let Some(ticket) = self.slots.queued.pop_front() {
            self.slots.close(ticket, Verdict::Returned);
            self.news = true;
        }
        while let Some(ticket) = self.slots.running.pop_if(|_| stops) {
            self.slots.close(ticket, Verdict::Stopped);
            self.news = true;
        }
    }

    /// Starts the next task if a slot is free.
    pub fn start_task(&mut self) -> Option<Ticket> {
        let is_free = self.status.stage == NodeStage::Running
            && self.slots.running.len() < self.status.profile.ranks as usize;
        let ticket = self.slots.queued.pop_front_if(|_| is_free)?;
        self.slots.running.push(ticket.clone());
        Some(ticket)
    }

    /// Ends the task that has run longest, with the result that `verdict` gives for its number.
    pub fn end_task(&mut self, verdict: impl FnOnce(u32) -> Verdict) {
        if !self.slots.running.is_empty() {
            let ticket = self.slots.running.remove(0);
            let verdict = verdict(ticket.task);
            self.slots.close(ticket, verdict);
            self.news = true;
        }
    }
}
