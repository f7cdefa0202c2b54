//! Keeps the record of a gang's current attempt up to date with what its ranks report.

use std::time::Duration;

use crate::model::node::{RankStatus, Start};
use crate::model::record::{Checkpoint, NodeRanks};
use crate::work::group::{Member, WorkerGroup};
use crate::{Time, WorkContext};

/// How often progress is stored when nothing else changes, which limits the load on a shared database.
const REFRESH_EVERY: Duration = Duration::from_secs(5);
/// A beat's time is worked out from its age in each status, so the same beat seems to move a little.
const BEAT_JITTER: Duration = Duration::from_secs(1);
/// An attempt's record lists at most this many nodes, since a job on Kubernetes must fit in its object.
const NODES_LISTED_MAX: usize = 48;

#[derive(Clone, Debug, Default)]
pub(super) struct AttemptTracker {
    generation_began_at: Time,
    /// The steps of this attempt's earlier generations.
    steps_before: u64,
    /// When progress was last stored.
    refreshed_at: Time,
    /// Training has gone on after some checkpoint, so the script has one to resume from.
    has_whole_checkpoint: bool,
    /// The highest step of which the training API has reported a checkpoint.
    saved_step: Option<u64>,
}

impl AttemptTracker {
    pub fn generation_began_at(&self) -> Time {
        self.generation_began_at
    }

    pub fn saved_step(&self) -> Option<u64> {
        self.saved_step
    }

    pub fn forget_saves(&mut self) {
        (self.saved_step, self.has_whole_checkpoint) = (None, false);
    }

    /// A generation stays within the attempt if its ranks live on, or if it only passes between wrappers and their
    /// torchrun. Any other begins a new one.
    pub fn begin_generation(&mut self, cx: &mut WorkContext<'_>, group: &mut WorkerGroup) {
        let world_size = group.formation.world_size;
        let is_handover = !group.formation.live
            && group.torchrun_since.is_some()
            && cx.journal.has_running_attempt();
        group.handovers += u32::from(is_handover);
        if !(group.formation.live || is_handover) {
            cx.journal.begin_attempt(cx.now, world_size);
        } else if !group.formation.follows_torchrun {
            cx.journal.update_attempt(|attempt| attempt.world_size = world_size);
        }
        let gpus = group.assigned().map(|(_, member)| member.gpus()).sum();
        let mut nodes: Vec<NodeRanks> = (group.assigned().take(NODES_LISTED_MAX + 1))
            .map(|(_, member)| NodeRanks {
                node: member.name().to_owned(),
                first_rank: member.ranks().start,
                ranks: member.status.profile.ranks,
            })
            .collect();
        nodes.sort_by_key(|own| own.first_rank);
        cx.journal.update_attempt(|attempt| {
            nodes.retain(|own| !attempt.nodes.contains(own));
            attempt.nodes.extend(nodes);
            if attempt.nodes.len() > NODES_LISTED_MAX {
                attempt.nodes.clear();
            }
            attempt.gpus = gpus;
        });
        group.formation.attempt = cx.journal.attempts() - 1;
        self.steps_before = cx.journal.attempt().and_then(|attempt| attempt.steps).unwrap_or(0);
        self.generation_began_at = cx.now;
    }

    /// Takes in the checkpoints that one node's ranks report. `is_current` says that they belong to
    /// this generation.
    pub fn observe_saves(
        &mut self,
        cx: &mut WorkContext<'_>,
        ranks: &[RankStatus],
        is_current: bool,
    ) {
        let saved = ranks.iter().filter_map(|rank| rank.training.as_ref()?.saved).max();
        self.saved_step = self.saved_step.max(saved);
        let newest = ranks.iter().filter_map(|rank| rank.saves.newest.as_ref());
        newest.filter(|_| is_current).for_each(|written| self.note_checkpoint(cx, written));
    }

    fn note_checkpoint(&mut self, cx: &mut WorkContext<'_>, written: &Checkpoint) {
        self.has_whole_checkpoint |= written.whole;
        let Some(known) = cx.journal.attempt_mut().and_then(|attempt| attempt.checkpoint.as_mut())
        else {
            // The job's first checkpoint is stored at once.
            cx.journal.update_attempt(|attempt| attempt.checkpoint = Some(written.clone()));
            return cx.save();
        };
        let first_written_at_ns = known.first_written_at_ns.min(written.first_written_at_ns);
        if (written.written_at_ns, written.whole) > (known.written_at_ns, known.whole) {
            known.clone_from(written);
        }
        known.first_written_at_ns = first_written_at_ns;
    }

    /// Notes that a rank died while saving. If that was the job's first checkpoint, the script may start
    /// over.
    pub fn note_torn_save(&self, cx: &mut WorkContext<'_>) {
        if let Some(attempt) = cx.journal.attempt_mut().filter(|_| !self.has_whole_checkpoint) {
            attempt.checkpoint.take_if(|checkpoint| !checkpoint.whole);
        }
    }

    /// Whether the attempt's ranks came from a fork server, if they have started. Such a start need not be warm.
    pub fn was_forked(cx: &WorkContext<'_>, group: &WorkerGroup) -> Option<bool> {
        let is_slow = |member: &Member| matches!(member.status.start, Some(Start::Slow { .. }));
        Some(cx.journal.attempt()?.warm? || group.current().any(is_slow))
    }

    /// Takes in the ranks' steps, and whether they have started warm.
    pub fn observe(&mut self, cx: &mut WorkContext<'_>, group: &WorkerGroup) {
        let is_running = cx.journal.has_running_attempt() && group.all_started();
        let Some(attempt) = cx.journal.attempt_mut().filter(|_| is_running) else { return };
        let before = attempt.clone();
        let steps = group.statuses().map(|rank| rank.progress.steps).max().unwrap_or(0);
        attempt.steps = Some(self.steps_before + steps).filter(|&steps| steps > 0);
        // A touch of the heartbeat file is progress too, although it counts no step.
        let last_beat = group.last_beat();
        let has_beaten = last_beat > before.stepped_at_ms.map(|at| at + BEAT_JITTER);
        let has_progressed = has_beaten || attempt.steps != before.steps;
        if has_progressed {
            attempt.stepped_at_ms = last_beat.or(attempt.stepped_at_ms);
        }
        if attempt.stepping_at_ms.is_none() {
            attempt.stepping_at_ms = group.first_beats().max();
        }
        if !(group.formation.live || group.formation.follows_torchrun) {
            attempt.cold_reason = group.current().find_map(|member| match &member.status.start {
                Some(Start::Cold { reason } | Start::Slow { reason }) => Some(reason.clone()),
                _ => None,
            });
            attempt.warm = group.current().next().map(|_| attempt.cold_reason.is_none());
        }
        let is_due = has_progressed
            && (before.steps.is_none() && attempt.steps.is_some()
                || cx.now - self.refreshed_at >= REFRESH_EVERY);
        let has_started = attempt.warm != before.warm;
        if is_due || has_started || attempt.stepping_at_ms != before.stepping_at_ms {
            self.refreshed_at = cx.now;
            cx.journal.update_attempt(|_| {});
        }
        if has_started {
            cx.save();
        }
    }
}

stored! {
    struct AttemptTracker {
        "generation_began_at" => generation_began_at: Time,
        "steps_before" => steps_before: u64,
        "refreshed_at" => refreshed_at: Time,
        "has_whole_checkpoint" => has_whole_checkpoint: bool,
        "saved_step" => saved_step: Option<u64>,
    }
}
