//! When a job counts as running, and how it ends.

use super::Lifecycle;
use super::replicas::Replica;
use crate::Context;
use crate::record::Phase;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Ending {
    pub phase: Phase,
    pub reason: Option<String>,
}

impl Lifecycle {
    pub fn phase(&self) -> Phase {
        match (self.phase, &self.gang) {
            // Its pods come and go within a recovery, which is what is shown.
            (Phase::Pending | Phase::Running | Phase::Restarting, None)
                if let Some(recovers) =
                    self.managed().and_then(|managed| managed.is_recovering()) =>
            {
                if recovers {
                    Phase::Restarting
                } else {
                    Phase::Running
                }
            }
            (Phase::Pending | Phase::Running, Some(gang)) if !self.has_pods() => {
                if gang.phase() == Phase::Pending { Phase::Pending } else { self.phase }
            }
            (Phase::Pending | Phase::Running, Some(gang)) => match gang.phase() {
                // A gang that is about to fail calls that aborting, which here can be resumed.
                Phase::Aborting => Phase::Terminating,
                phase => phase,
            },
            (phase, _) => phase,
        }
    }

    pub fn is_final(&self) -> bool {
        self.phase.is_final()
    }

    pub(super) fn judge(&mut self, cx: &mut Context<'_>) {
        let manifest = self.manifest();
        let (replicas, min) = (manifest.replicas(), manifest.min_available());
        let succeeded = self.replicas.count(Replica::has_succeeded);
        if manifest.min_success.is_some_and(|min| succeeded >= min) {
            return self.begin_ending(cx, Phase::Completed, None);
        }
        if self.phase == Phase::Restarting || self.gang.is_some() {
            return;
        }
        let started = self.replicas.count(Replica::has_started);
        let phase =
            if started >= min.max(replicas.min(1)) { Phase::Running } else { Phase::Pending };
        if std::mem::replace(&mut self.phase, phase) != phase {
            self.save();
        }
        let over = replicas > 0 && !self.has_pods() && self.is_exhausted();
        if self.timers.is_empty() && (over || self.stranded().is_some()) {
            let reason = self.shortfall();
            let phase = if reason.is_some() { Phase::Failed } else { Phase::Completed };
            self.begin_ending(cx, phase, reason);
        }
    }

    /// With no pod alive, whether none will ever start.
    fn is_exhausted(&self) -> bool {
        (0..self.manifest().tasks.len()).all(|task| self.has_ended(task) || !self.may_start(task))
    }

    /// A task that has pods to start, of which too many that it depends on have failed.
    fn stranded(&self) -> Option<usize> {
        let tasks = &self.manifest().tasks;
        let at_best = |needed: usize| {
            let failed =
                self.replicas.of_task(needed).filter(|r| r.outcome.is_some() && !r.has_succeeded());
            tasks[needed].replicas.saturating_sub(failed.count() as u32)
        };
        (0..tasks.len()).find(|&task| {
            let begun =
                || self.replicas.of_task(task).filter(|r| r.pod.is_some() || r.outcome.is_some());
            !self.meets_dependencies(task, at_best)
                && (begun().count() as u32) < tasks[task].replicas
        })
    }

    fn has_ended(&self, task: usize) -> bool {
        let ended = self.replicas.of_task(task).filter(|replica| replica.outcome.is_some());
        ended.count() as u32 >= self.manifest().tasks[task].replicas
    }

    /// Why a job whose pods have all ended has failed, if it has.
    fn shortfall(&self) -> Option<String> {
        let manifest = self.manifest();
        let min = manifest.min_available();
        let own_minimums = min >= manifest.tasks.iter().map(|task| task.min_available()).sum();
        let short = |succeeded: u32, whose: &str, least: u32, field: &str| {
            (succeeded < least)
                .then(|| format!("{succeeded} of {whose} pods succeeded, and {field} is {least}"))
        };
        let by_task = manifest.tasks.iter().enumerate().find_map(|(position, task)| {
            let replicas = self.replicas.of_task(position);
            let succeeded = replicas.filter(|replica| replica.has_succeeded()).count() as u32;
            let whose = format!("the task {}'s", task.name);
            short(succeeded, &whose, task.min_available(), "its minAvailable")
                .filter(|_| own_minimums)
        });
        let unended = (0..manifest.tasks.len()).find(|&task| !self.has_ended(task));
        let stuck = self.stranded().or(unended).map(|task| {
            format!(
                "the task {} could not start, since what it depends on has failed",
                manifest.tasks[task].name
            )
        });
        let succeeded = self.replicas.count(Replica::has_succeeded);
        stuck
            .or(by_task)
            .or_else(|| short(succeeded, "its", manifest.min_success.unwrap_or(0), "minSuccess"))
            .or_else(|| short(succeeded, "its", min, "minAvailable"))
    }

    /// Stops the pods that are alive, and keeps the results of the rest.
    pub(super) fn begin_ending(
        &mut self,
        cx: &mut Context<'_>,
        phase: Phase,
        mut reason: Option<String>,
    ) {
        if self.ending.as_ref().is_some_and(|ending| ending.phase != Phase::Aborted) {
            return;
        }
        self.blank(&mut reason);
        self.phase = match phase {
            Phase::Completed => Phase::Completing,
            Phase::Aborted => Phase::Aborting,
            _ => Phase::Terminating,
        };
        (self.ending, self.restart_at) = (Some(Ending { phase, reason }), None);
        self.timers.clear();
        self.stop_gang(cx, phase);
        for slot in self.replicas.slots(|_, replica| replica.pod.is_some()) {
            self.doom(slot);
        }
        self.save();
    }

    pub(super) fn finish(&mut self, cx: &mut Context<'_>) {
        let Some(phase) = self.ending.as_ref().map(|ending| ending.phase) else { return };
        if self.phase != phase && !self.has_pods() {
            self.phase = phase;
            self.close_gang(cx);
            self.records.end(cx.now, phase == Phase::Failed);
            self.save();
        }
    }
}

stored! {
    struct Ending {
        "phase" => phase: Phase,
        "reason" => reason: Option<String>,
    }
}
