//! The phase of a submitted job.
//!
//! ```text
//! Pending <-> Running --> Completing --> Completed
//!    ^  \       |    \--> Terminating -> Terminated, Failed
//!    |   v      v     \-> Aborting ----> Aborted
//!    \- Restarting <---------------------/ resume
//! ```

use std::time::Duration;

use crate::Time;
use crate::model::record::Phase;

#[derive(Clone, Debug, Default)]
pub(crate) struct Lifecycle {
    phase: Phase,
    /// How the job is to end, once that is decided. The phase follows when its last pod has gone.
    ending: Option<Ending>,
    /// When the job first got an allocation.
    started_at: Option<Time>,
    /// When the current back-off ends.
    restart_at: Option<Time>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Ending {
    pub phase: Phase,
    pub reason: Option<String>,
    /// A job that a policy has aborted can be resumed too, but nobody has paused it.
    pub is_by_policy: bool,
}

impl Ending {
    pub const COMPLETED: Ending = Ending::new(Phase::Completed, None);

    pub const fn new(phase: Phase, reason: Option<String>) -> Ending {
        Ending { phase, reason, is_by_policy: false }
    }

    pub fn failed(reason: String) -> Ending {
        Ending::new(Phase::Failed, Some(reason))
    }
}

impl Lifecycle {
    pub fn phase(&self) -> Phase {
        self.phase
    }

    pub fn ending(&self) -> Option<&Ending> {
        self.ending.as_ref()
    }

    pub fn is_suspended(&self) -> bool {
        self.phase == Phase::Aborted && self.ending.as_ref().is_some_and(|own| !own.is_by_policy)
    }

    pub fn started_at(&self) -> Option<Time> {
        self.started_at
    }

    pub fn restart_at(&self) -> Option<Time> {
        self.restart_at
    }

    pub(super) fn note_allocated(&mut self, now: Time) {
        self.started_at.get_or_insert(now);
    }

    pub(super) fn handle_timeout(&mut self, now: Time) {
        self.restart_at.take_if(|at| *at <= now);
    }

    /// Moves between `Pending` and `Running`. Returns whether the phase has changed.
    pub(super) fn set_running(&mut self, is_running: bool) -> bool {
        let phase = if is_running { Phase::Running } else { Phase::Pending };
        matches!(self.phase, Phase::Pending | Phase::Running)
            && std::mem::replace(&mut self.phase, phase) != phase
    }

    /// No pod is created until `after` has passed, and all that were told to stop have gone.
    pub(super) fn begin_restart(&mut self, now: Time, after: Duration) {
        if self.ending.is_none() {
            self.restart_at = self.restart_at.max((!after.is_zero()).then_some(now + after));
            self.phase = Phase::Restarting;
        }
    }

    pub(super) fn end_restart(&mut self) {
        self.phase = Phase::Pending;
    }

    /// Begins to end the job. Returns false if it already has an ending other than a suspension.
    pub(super) fn begin_ending(&mut self, ending: Ending) -> bool {
        if self.ending.as_ref().is_some_and(|known| known.phase != Phase::Aborted) {
            return false;
        }
        self.phase = ending.phase.while_stopping();
        self.ending = Some(ending);
        self.restart_at = None;
        true
    }

    /// Enters the final phase, once the last pod has gone. Returns that phase unless it was entered before.
    pub(super) fn finish(&mut self) -> Option<Phase> {
        let phase = self.ending.as_ref()?.phase;
        (std::mem::replace(&mut self.phase, phase) != phase).then_some(phase)
    }

    pub(super) fn resume(&mut self) {
        self.ending = None;
        self.phase = Phase::Restarting;
    }
}

stored! {
    struct Lifecycle {
        "phase" => phase: Phase,
        "ending" => ending: Option<Ending>,
        "started_at" => started_at: Option<Time>,
        "restart_at" => restart_at: Option<Time>,
    }
}

stored! {
    struct Ending {
        "phase" => phase: Phase,
        "reason" => reason: Option<String>,
        #[serde(default)] "is_by_policy" => is_by_policy: bool,
    }
}
