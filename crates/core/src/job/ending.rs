//! Stops an attempt, and then starts the next or ends the job.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Context, Job, Stage};
use crate::Signal;
use crate::record::RecoveryPhase;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Next {
    Restart { after: Duration },
    End(Ending),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Ending {
    Completed,
    Failed {
        reason: String,
        /// For lack of nodes, so other nodes might see it through.
        stranded: bool,
    },
    Aborted {
        signal: Signal,
    },
}

impl Ending {
    pub(super) fn failed(reason: String) -> Ending {
        Ending::Failed { reason, stranded: false }
    }

    pub(super) fn stranded(reason: String) -> Ending {
        Ending::Failed { reason, stranded: true }
    }
}

/// How far a job had come when it failed for lack of nodes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stranded {
    Unbegun,
    Midway,
}

impl Job {
    pub(super) fn interrupt(&mut self, cx: &mut Context<'_>, signal: Signal) {
        let aborted = Next::End(Ending::Aborted { signal });
        match &self.stage {
            Stage::Stopping { then: Next::End(_), .. } | Stage::Ended(_) => {}
            Stage::Running if self.gang.all_finished() => {}
            // Other nodes keep their grace period when one node's launcher is killed.
            _ if signal == Signal::KILL => self.stop(cx, Signal::TERM, Vec::new(), aborted),
            _ => {
                if !(signal.is_notice() && self.save_before(cx, signal)) {
                    self.stop(cx, signal, Vec::new(), aborted)
                }
            }
        }
    }

    pub(super) fn stop(&mut self, cx: &Context<'_>, signal: Signal, hung: Vec<u32>, then: Next) {
        self.observe(cx);
        // The wait is bounded by each agent's own deadlines, and by its lease.
        (self.deadline, self.last_call_at, self.round) = (None, None, None);
        if then != Next::End(Ending::Completed) {
            self.history.call_off_resume(matches!(then, Next::Restart { .. }));
        }
        self.history.enter_phase(RecoveryPhase::Stop, cx.now);
        self.enter(Stage::Stopping { signal, hung, then });
    }

    pub(super) fn stopped(&mut self, cx: &Context<'_>, next: Next) {
        self.observe(cx);
        self.history.end_attempt(cx.now);
        // A ticket may have been on its way when the node was told to stop.
        for id in self.gang.members.keys() {
            self.backlog.iter_mut().for_each(|backlog| backlog.recall(id, 0));
        }
        self.history.enter_phase(RecoveryPhase::Start, cx.now);
        match next {
            Next::Restart { after } if after.is_zero() => self.begin_muster(cx),
            Next::Restart { after } => {
                self.deadline = Some(cx.now + after);
                self.enter(Stage::BackingOff);
            }
            Next::End(ending) => self.end(cx, ending),
        }
    }

    pub(super) fn strand(&mut self, cx: &Context<'_>) {
        self.end(cx, Ending::stranded(self.shortage(cx)));
    }

    pub(super) fn end(&mut self, cx: &Context<'_>, ending: Ending) {
        let goes_on = self.spec.nodes.is_dispatched();
        let failed = matches!(ending, Ending::Failed { stranded, .. } if !(stranded && goes_on));
        let charged = self.history.end(cx.now, failed);
        self.planner.refund(charged);
        self.round = None;
        self.enter(Stage::Ended(ending));
    }
}

stored! {
    enum Next {
        "Restart" => Restart { "after" => after: Duration },
        "End" => End(Ending),
    }
}

stored! {
    enum Ending {
        "Completed" => Completed,
        "Failed" => Failed { "reason" => reason: String, #[serde(default)] "stranded" => stranded: bool },
        "Aborted" => Aborted { "signal" => signal: Signal },
    }
}
