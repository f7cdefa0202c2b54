//! Decides whether a restarted script has resumed, or is starting over beside its checkpoints.

use std::time::Duration;

use super::{Gang, Stage};
use crate::WorkContext;
use crate::budget::Payer;
use crate::diagnosis::Finding;
use crate::model::node::RankStatus;
use crate::model::record::{Checkpoint, Class, Kind};
use crate::model::spec::Policy;
use crate::work::group::WorkerGroup;

/// Scripts make a few steps before they load: to allocate an optimizer's state, or to capture a
/// CUDA graph. One that has made more than these, or has stepped for this long, is training.
const WARM_UP_STEPS_MAX: u64 = 15;
const WARM_UP_MAX: Duration = Duration::from_secs(30);
/// How long a rank that is about to write waits for peers that have not stepped, and may yet read.
const PEERS_TIMEOUT: Duration = Duration::from_secs(5);

const HINT: &str = "have the script load its newest checkpoint, or give the flag that makes it do so in --restart-args (recovery.restartArgs); to let it start over, set --max-restarts (recovery.maxRestarts)";
const NOTHING_TO_RESUME: &str = "this attempt had --restart-args (recovery.restartArgs), and no checkpoint had been seen; have the script start afresh if there is none";

impl Gang {
    pub(super) fn judge_resumption(&mut self, cx: &mut WorkContext<'_>) {
        let checkpoint =
            awaited_checkpoint(cx, &self.group).filter(|_| self.stage == Stage::Running);
        let Some(path) = checkpoint.map(|checkpoint| checkpoint.path.clone()) else { return };
        if self.group.statuses().any(|rank| rank.saves.resumed) {
            cx.journal.update_attempt(|attempt| attempt.resumed = Some(true));
            return self.direct(cx);
        }
        if !starts_over(&self.group) {
            return;
        }
        cx.journal.update_attempt(|attempt| attempt.resumed = Some(false));
        // Hugging Face's Trainer resumes from a directory, whichever file in it was written last.
        let is_trainers = |directory: &&str| {
            directory.rsplit('/').next().is_some_and(|name| name.starts_with("checkpoint-"))
        };
        let directory = path.rsplit_once('/').map(|(directory, _)| directory);
        let path = directory.filter(is_trainers).unwrap_or(&path);
        let evidence = format!("the script started over without reading its checkpoint {path}");
        if self.spec.policy.restarts_max.is_some() {
            let notice = format!(
                "WARNING: {evidence}, and may overwrite it; it goes on, since its restarts were asked for"
            );
            cx.notice(notice);
            return self.direct(cx);
        }
        let finding = Finding {
            hint: Some(HINT.into()),
            no_restart: Some(
                "its script did not resume, and was stopped to keep its checkpoints".into(),
            ),
            ..Finding::new(Kind::Checkpoint, Class::User, evidence, Duration::ZERO)
        };
        self.recover(cx, finding, None, Payer::Job);
    }
}

/// Whether ranks that have read no checkpoint have come too far to be about to read one.
fn starts_over(group: &WorkerGroup) -> bool {
    let ranks = || group.statuses();
    let is_waiting = |rank: &RankStatus| rank.saves.waiting_for.is_some();
    let has_begun = |rank: &RankStatus| rank.progress.steps > 0 || is_waiting(rank);
    let is_training = |RankStatus { progress, .. }: &RankStatus| {
        let span = progress.first_beat_ago.zip(progress.beat_ago);
        progress.steps > WARM_UP_STEPS_MAX
            || (progress.steps > 2 && span.is_some_and(|(first, last)| first >= last + WARM_UP_MAX))
    };
    // A script that saves before its first step may make any number of trial steps before it loads.
    let may_go_back = ranks().any(|rank| rank.saves.saved_before_steps);
    let all_begun = ranks().all(|rank| has_begun(rank) || rank.finished());
    group.all_started()
        && !group.any_failed()
        && ((all_begun
            && ranks().any(|rank| is_waiting(rank) || (is_training(rank) && !may_go_back)))
            || ranks().any(|rank| rank.saves.waiting_for >= Some(PEERS_TIMEOUT)))
}

/// Adds a hint to a script's error that may come from being told to resume when there is no checkpoint.
pub(super) fn hint_at_restart_args(
    cx: &WorkContext<'_>,
    policy: &Policy,
    group: &WorkerGroup,
    finding: &mut Finding,
) {
    let has_them = cx.journal.attempts() > 1 && !policy.restart_args.is_empty();
    let has_checkpoint = cx.journal.attempt().is_some_and(|attempt| attempt.checkpoint.is_some());
    if has_them && !has_checkpoint && group.beating() == 0 && finding.class == Class::User {
        finding.hint.get_or_insert_with(|| NOTHING_TO_RESUME.into());
    }
}

/// The checkpoint that the ranks are to read, until it is known whether they have.
pub(super) fn awaited_checkpoint<'a>(
    cx: &WorkContext<'_>,
    group: &'a WorkerGroup,
) -> Option<&'a Checkpoint> {
    let is_undecided = cx.journal.attempt().is_none_or(|attempt| attempt.resumed.is_none());
    group.formation.checkpoint.as_ref().filter(|_| is_undecided)
}
