//! Makes a success final, once it is clear that no signal to the whole job has brought it about.
//!
//! `slow | gzip > out` exits 0 when `slow` has been killed, and so does a task that handles SIGTERM.

use std::io;
use std::time::Instant;

use remuster_core::model::batch::{TicketResult, Verdict};
use remuster_store::log::RunEnd;

use super::{Shared, Tickets};
use crate::signals::SWEEP_TIMEOUT;

pub(super) const SIGNALLED: &str = "it ended as its job was signalled";

/// A success that is in the log, but is not confirmed yet.
pub(super) struct Provisional {
    /// The task's id.
    pub task: u32,
    pub attempt: u32,
    pub since: Instant,
}

impl Shared {
    /// Waits until these successes can be confirmed or must be retracted, and then queues their results for the
    /// controller.
    pub(super) fn confirm(&self, successes: Vec<(TicketResult, Provisional)>) -> Option<()> {
        let (since, attempt) = successes.iter().map(|(_, own)| (own.since, own.attempt)).max()?;
        let patience = SWEEP_TIMEOUT.saturating_sub(since.elapsed());
        let is_calm = |tickets: &mut Tickets| tickets.swept_at.is_none();
        let swept_at =
            self.issued.wait_timeout_while(self.tickets(), patience, is_calm).ok()?.0.swept_at;
        let (doubted, sound): (Vec<_>, Vec<_>) = (successes.into_iter())
            .partition(|(_, own)| swept_at.is_some_and(|at| at < own.since + SWEEP_TIMEOUT));
        // If the confirmation cannot be written, a success still counts, only later.
        let _ = self
            .journal
            .confirm(&sound.iter().map(|(_, own)| own.task).collect::<Vec<_>>(), attempt);
        let verdict = match self.take_back(doubted.iter().map(|(_, own)| own)) {
            Ok(()) => Verdict::Stopped,
            Err(error) => self.unrecorded(&error),
        };
        let doubted = doubted
            .into_iter()
            .map(|(result, _)| TicketResult { verdict: verdict.clone(), ..result });
        let results: Vec<TicketResult> =
            sound.into_iter().map(|(result, _)| result).chain(doubted).collect();
        let mut tickets = self.tickets();
        tickets.unconfirmed -= results.len();
        self.hand_in(&mut tickets, results);
        Some(())
    }

    fn take_back<'a>(
        &self,
        doubted: impl ExactSizeIterator<Item = &'a Provisional>,
    ) -> io::Result<()> {
        let any = doubted.len() > 0;
        for Provisional { task, attempt, .. } in doubted {
            self.journal.page(*task, *attempt)?.close(RunEnd::Stopped, SIGNALLED)?;
        }
        if any { self.journal.sync() } else { Ok(()) }
    }
}
