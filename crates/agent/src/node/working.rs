//! The agent's part in a batch of tasks.

use remuster_core::Signal;
use remuster_core::model::batch::{self, Pace, Work};
use remuster_core::model::node::Symptom;

use super::{Activity, Node};
use crate::clock::Now;

impl Node {
    fn can_work(&self) -> bool {
        let is_leaving = self.interrupt.is_some() || self.farewell.is_some();
        matches!(self.activity, Activity::Idle | Activity::Running) && !(is_leaving || self.unfit)
    }

    pub(super) fn work(&mut self, work: Work, now: Now) {
        let (able, pace) = (self.can_work() && work.generation >= self.generation, work.pace);
        let Some(slots) = &self.slots else { return };
        let begins = able && pace == Pace::Go && matches!(self.activity, Activity::Idle);
        if begins {
            slots.open();
        }
        self.reporter.news |= work.generation > self.generation;
        (self.generation, self.launch.attempt) =
            (self.generation.max(work.generation), work.attempt);
        self.launch.job.clone_from(&work.job);
        self.reporter.news |= slots.obey(work, able);
        if begins {
            self.switch(Activity::Running, now);
        } else if pace == Pace::Halt {
            self.stop(Signal::TERM, &[], false, now);
        }
    }

    pub(super) fn advance_slots(&mut self, now: Now) {
        let Some(slots) = &self.slots else { return };
        self.reporter.news |= slots.review();
        if let Some(evidence) = slots.take_unfit() {
            let evidence = self.facilities.output.redactor.text(evidence.as_bytes());
            self.facilities.hardware.report(Symptom::ProbeFailed, None, evidence);
            (self.unfit, self.reporter.news) = (true, true);
            self.stop(Signal::TERM, &[], false, now);
        }
    }

    pub(super) fn slots_status(&self) -> batch::Slots {
        self.slots.as_ref().map(|slots| slots.status(self.can_work())).unwrap_or_default()
    }
}
