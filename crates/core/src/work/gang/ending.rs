//! Stops an attempt, and then starts the next or ends the job.

use std::time::Duration;

use super::round::Round;
use super::{Gang, Stage};
use crate::Signal;
use crate::WorkContext;
use crate::model::record::RecoveryPhase;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Next {
    Restart {
        after: Duration,
    },
    /// The ranks of a torchrun have finished, and the wrappers around it go on.
    Return,
    End(Ending),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Ending {
    Completed,
    Failed {
        reason: String,
        /// Whether the job failed for lack of nodes, so that it might succeed on others.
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

impl Gang {
    pub(super) fn interrupt(&mut self, cx: &mut WorkContext<'_>, signal: Signal) {
        let aborted = Next::End(Ending::Aborted { signal });
        match &self.stage {
            Stage::Ended(_) => {}
            Stage::Stopping { .. } if signal.is_notice() && self.snapshots.save_by().is_some() => {}
            // The gang is ending anyway. A node's fault must no longer turn that into a restart.
            Stage::Stopping { then: Next::End(_), .. } => {
                self.held = true;
                cx.save();
            }
            // The job is ending already. A notice leaves time for its last save.
            Stage::Running if self.snapshots.only_saves() => {
                if !signal.is_notice() {
                    self.give_up(cx);
                }
            }
            Stage::Running if self.group.all_finished() && !self.runs_torchrun() => {}
            // Other nodes keep their grace period when one node's launcher is killed.
            _ if signal == Signal::KILL => {
                let earlier = self.round.as_ref().filter(|round| round.aborts());
                let then = earlier.map_or(aborted, |round| round.then.clone());
                self.stop(cx, Signal::TERM, Vec::new(), then)
            }
            _ if signal.is_notice() => {
                if !self.round.as_ref().is_some_and(Round::aborts) {
                    self.snapshots.handle_notice(&self.group, cx.now + self.spec.policy.grace);
                }
                if !self.save_before(cx, signal) {
                    self.stop(cx, signal, Vec::new(), aborted)
                }
            }
            _ => self.stop(cx, signal, Vec::new(), aborted),
        }
    }

    pub(super) fn stop(
        &mut self,
        cx: &mut WorkContext<'_>,
        signal: Signal,
        hung: Vec<u32>,
        then: Next,
    ) {
        self.check_next(&then);
        self.observe(cx);
        // The wait is bounded by each agent's own deadlines, and by its lease.
        (self.deadline, self.last_call_at, self.round) = (None, None, None);
        self.batch.iter_mut().for_each(|batch| batch.stop());
        if !matches!(then, Next::Return | Next::End(Ending::Completed)) {
            self.outage.call_off_resume(cx, matches!(then, Next::Restart { .. }));
        }
        self.outage.enter_phase(cx, RecoveryPhase::Stop);
        self.enter(cx, Stage::Stopping { signal, hung, then });
    }

    /// Checks that a gang which the user has ended is not given a restart.
    pub(super) fn check_next(&self, then: &Next) {
        let is_aborting = matches!(self.next(), Some(Next::End(Ending::Aborted { .. })));
        debug_assert!(
            !is_aborting || matches!(then, Next::End(_)),
            "an aborted gang is to restart"
        );
    }

    pub(super) fn stopped(&mut self, cx: &mut WorkContext<'_>, next: Next) {
        self.observe(cx);
        if next == Next::Return {
            return self.return_to_wrappers(cx);
        } else if !self.group.wrappers(cx.now).is_in_torchrun() {
            // The wrappers have been stopped, and start from their top.
            self.group.torchruns_done = 0;
        }
        self.outage.note_outstayed(cx, &self.group, self.spec.policy.grace);
        cx.journal.end_attempt(cx.now);
        self.batch.iter_mut().for_each(|batch| batch.handle_stopped(&self.group));
        self.outage.enter_phase(cx, RecoveryPhase::Start);
        match next {
            Next::Return => {}
            Next::Restart { after } if after.is_zero() => self.begin_rendezvous(cx),
            Next::Restart { after } => {
                self.deadline = Some(cx.now + after);
                self.enter(cx, Stage::BackingOff);
            }
            Next::End(ending) => self.save_and_end(cx, ending),
        }
    }

    pub(super) fn strand(&mut self, cx: &mut WorkContext<'_>) {
        let reason = self.rescue.clone().unwrap_or_else(|| self.shortage(cx));
        self.save_and_end(cx, Ending::stranded(reason));
    }

    pub(super) fn end(&mut self, cx: &mut WorkContext<'_>, ending: Ending) {
        let goes_on = self.spec.nodes.is_dispatched();
        let failed = matches!(ending, Ending::Failed { stranded, .. } if !(stranded && goes_on));
        cx.journal.end_attempt(cx.now);
        self.outage.end(cx, failed);
        self.round = None;
        self.enter(cx, Stage::Ended(ending));
    }
}

stored! {
    enum Next {
        "Restart" => Restart { "after" => after: Duration },
        "Return" => Return,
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
