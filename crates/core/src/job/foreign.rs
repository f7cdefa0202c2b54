//! A job whose pods another operator owns, and whose manager asks remuster to recover it.

use crate::budget::Budget;
use crate::effect::Effects;
use crate::journal::Journal;
use crate::model::manager::Terms;
use crate::model::record::{Phase, Summary};
use crate::work::managed::Managed;
use crate::{Context, Effect, Time, WorkContext};

/// A job that another operator owns. Feed it through [`ForeignJob::handle_managed`], and then drain
/// [`ForeignJob::poll_effect`].
#[derive(Clone, Debug)]
pub struct ForeignJob {
    journal: Journal,
    managed: Managed,
    effects: Effects,
}

impl ForeignJob {
    pub fn new(now: Time, terms: Terms) -> ForeignJob {
        ForeignJob {
            journal: Journal::new(now),
            managed: Managed::new(terms),
            effects: Effects::new(),
        }
    }

    pub fn managed(&self) -> &Managed {
        &self.managed
    }

    /// The job's phase and the figures of its journal. Only its owner knows the rest.
    pub fn summary(&self) -> Summary {
        let phase = match self.managed.is_recovering() {
            Some(true) => Phase::Restarting,
            _ if self.managed.is_registered() => Phase::Running,
            _ => Phase::Completed,
        };
        self.journal.summarize(Summary { phase, ..Summary::default() })
    }

    /// Call this first on a job that has been read back from the store.
    pub fn handle_loaded(&mut self, now: Time) {
        self.managed.handle_loaded(now);
    }

    /// Calls `input` with the job's recovery state machine and its context.
    pub fn handle_managed<T>(
        &mut self,
        cx: &mut Context<'_>,
        input: impl FnOnce(&mut Managed, &mut WorkContext<'_>) -> T,
    ) -> T {
        // Restarts are for the job's owner to count, so nothing here draws on a budget.
        let mut budget = Budget::default();
        input(
            &mut self.managed,
            &mut cx.for_work(&mut self.journal, &mut budget, &mut self.effects),
        )
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        self.journal.poll_record().or_else(|| self.effects.pop_front())
    }
}

stored! {
    struct ForeignJob {
        "journal" => journal: Journal,
        "managed" => managed: Managed,
    } except { effects }
}
