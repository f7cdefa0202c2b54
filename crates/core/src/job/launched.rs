//! A job whose agents were started by hand or by Slurm, so that it has a gang and no pods.

use crate::budget::Budget;
use crate::effect::Effects;
use crate::journal::Journal;
use crate::model::id::Uid;
use crate::model::record::{Incident, Report, Summary};
use crate::model::spec::{JobSpec, Owner};
use crate::work::batch::Backlog;
use crate::work::gang::Gang;
use crate::{Context, Effect, Time, WorkContext};

/// A launched job. Feed it through [`LaunchedJob::handle_gang`], and then drain [`LaunchedJob::poll_effect`].
/// Store the records, the ledger's changes and the job itself before sending any order.
#[derive(Clone, Debug)]
pub struct LaunchedJob {
    journal: Journal,
    budget: Budget,
    gang: Gang,
    effects: Effects,
}

impl LaunchedJob {
    pub fn new(spec: JobSpec, now: Time) -> LaunchedJob {
        LaunchedJob {
            journal: Journal::new(now),
            budget: Budget::default(),
            gang: Gang::new(spec, now, 0),
            effects: Effects::from([Effect::Save]),
        }
    }

    /// A job that takes up the records of an earlier run. With `keeps_budget`, the retries that it has
    /// used stay used.
    pub fn continuing(
        spec: JobSpec,
        now: Time,
        earlier: &Report,
        keeps_budget: bool,
    ) -> LaunchedJob {
        let Summary { retries_used, retries_left, namespace, user, .. } = earlier.job.clone();
        let mut journal = Journal::reopened(now, earlier);
        journal.end_wait_for_allocation(now);
        LaunchedJob {
            budget: if keeps_budget {
                Budget::continuing(retries_used, retries_left)
            } else {
                Budget::default()
            },
            gang: Gang::new(spec, now, journal.attempts()).with_owner(Owner { namespace, user }),
            journal,
            effects: Effects::from([Effect::Save]),
        }
    }

    /// A job that saves the snapshot of one whose controller is lost, and then fails for `reason`. The survivors
    /// have the spec's `join_timeout` in which to join it.
    pub fn rescuing(spec: JobSpec, now: Time, reason: String) -> LaunchedJob {
        let gang = Gang::new(spec.clone(), now, 1).rescuing(reason);
        LaunchedJob { gang, ..LaunchedJob::new(spec, now) }
    }

    pub fn with_owner(self, owner: Owner) -> LaunchedJob {
        LaunchedJob { gang: self.gang.with_owner(owner), ..self }
    }

    /// Makes a new job run tasks in place of ranks.
    pub fn with_backlog(self, backlog: Backlog) -> LaunchedJob {
        LaunchedJob { gang: self.gang.with_backlog(backlog), ..self }
    }

    pub fn uid(&self) -> &Uid {
        &self.gang.spec().uid
    }

    pub fn gang(&self) -> &Gang {
        &self.gang
    }

    pub fn summary(&self) -> Summary {
        self.journal.summarize(Summary {
            retries_used: self.budget.retries_used(),
            retries_left: self.budget.retries_left(&self.gang.spec().policy),
            ..self.gang.summary()
        })
    }

    /// The last few incidents, oldest first.
    pub fn recent_incidents(&self) -> impl Iterator<Item = &Incident> {
        self.journal.recent()
    }

    /// Calls `input` with the gang and its context.
    pub fn handle_gang<T>(
        &mut self,
        cx: &mut Context<'_>,
        input: impl FnOnce(&mut Gang, &mut WorkContext<'_>) -> T,
    ) -> T {
        let had_ended = self.gang.phase().has_ended();
        let result = input(
            &mut self.gang,
            &mut cx.for_work(&mut self.journal, &mut self.budget, &mut self.effects),
        );
        if !had_ended && self.gang.phase().has_ended() {
            self.journal.end(cx.now);
        }
        result
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        self.journal.poll_record().or_else(|| self.effects.pop_front())
    }
}

stored! {
    struct LaunchedJob {
        "journal" => journal: Journal,
        "budget" => budget: Budget,
        "gang" => gang: Gang,
    } except { effects }
}
