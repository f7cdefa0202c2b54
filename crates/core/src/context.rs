//! What a state machine is given with each input.

use crate::budget::Budget;
use crate::diagnosis::Finding;
use crate::effect::Effects;
use crate::health::Ledger;
use crate::journal::Journal;
use crate::model::node::{NodeStatus, Order};
use crate::model::record::{Action, Incident};
use crate::{Effect, Time};

/// What a driver gives to a job.
pub struct Context<'a> {
    pub now: Time,
    pub ledger: &'a mut Ledger,
}

/// What a job gives to its work: the driver's context, and the job's one journal and one budget.
pub struct WorkContext<'a> {
    pub now: Time,
    pub ledger: &'a mut Ledger,
    pub(crate) journal: &'a mut Journal,
    pub(crate) budget: &'a mut Budget,
    pub(crate) effects: &'a mut Effects,
}

impl Context<'_> {
    pub(crate) fn for_work<'a>(
        &'a mut self,
        journal: &'a mut Journal,
        budget: &'a mut Budget,
        effects: &'a mut Effects,
    ) -> WorkContext<'a> {
        WorkContext { now: self.now, ledger: self.ledger, journal, budget, effects }
    }
}

impl WorkContext<'_> {
    /// Gives an order to the agent that has sent `status`.
    pub(crate) fn order(&mut self, status: &NodeStatus, order: Order) {
        let (node, incarnation) = (status.profile.id(), status.incarnation);
        self.emit(Effect::Order { node, incarnation, order });
    }

    pub(crate) fn emit(&mut self, effect: Effect) {
        self.effects.push_back(effect);
    }

    /// Has the job stored before any later effect is carried out.
    pub(crate) fn save(&mut self) {
        if self.effects.back() != Some(&Effect::Save) {
            self.emit(Effect::Save);
        }
    }

    /// Records and announces a fault that causes no downtime, whatever its remedy.
    pub(crate) fn record_incident(
        &mut self,
        finding: Finding,
        node: String,
        action: Action,
        charged: bool,
    ) {
        let downtime_ms = (action == Action::Restart).then_some(0);
        let incident = self.journal.draft(self.now, finding, Some(node));
        self.save();
        self.notice(incident.headline());
        self.journal.record(Incident { action, charged, downtime_ms, ..incident });
    }

    /// Shows the user a message.
    pub(crate) fn notice(&mut self, text: String) {
        self.emit(Effect::Notice(text));
    }
}
