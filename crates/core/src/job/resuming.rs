//! Decides whether a restarted script has resumed, or is starting over beside its checkpoints.

use std::time::Duration;

use super::{Context, Effect, Job, Stage};
use crate::diagnosis::Finding;
use crate::node::RankStatus;
use crate::planner::Payer;
use crate::record::{Class, Kind};

/// Scripts make a few steps before they load: to allocate an optimizer's state, or to capture a
/// CUDA graph. One that has made more than these, or has stepped for this long, is training.
const WARM_UP_STEPS_MAX: u64 = 15;
const WARM_UP_MAX: Duration = Duration::from_secs(30);
/// How long a rank that is about to write waits for peers that have not stepped, and may yet read.
const PEERS_TIMEOUT: Duration = Duration::from_secs(5);

const HINT: &str = "have the script load its newest checkpoint, or give the flag that makes it do so in --restart-args (recovery.restartArgs); to let it start over, set --max-restarts (recovery.maxRestarts)";
const NOTHING_TO_RESUME: &str = "this attempt had --restart-args (recovery.restartArgs), and no checkpoint had been seen; have the script start afresh if there is none";

impl Job {
    pub(super) fn judge_resumption(&mut self, cx: &mut Context<'_>) {
        let expected = self.gang.formation.checkpoint.as_ref();
        let Some(path) = expected.map(|checkpoint| checkpoint.path.clone()) else { return };
        if self.stage != Stage::Running || self.history.resumed().is_some() {
            return;
        }
        if self.gang.statuses().any(|rank| rank.saves.resumed) {
            self.history.set_resumed(true);
            return self.direct();
        }
        if !self.starts_over() {
            return;
        }
        self.history.set_resumed(false);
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
            self.effects.push_back(Effect::Notice(notice));
            return self.direct();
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

    /// Whether ranks that have read no checkpoint have gone too far to be about to.
    fn starts_over(&self) -> bool {
        let ranks = || self.gang.statuses();
        let is_waiting = |rank: &RankStatus| rank.saves.waiting_for.is_some();
        let has_begun = |rank: &RankStatus| rank.progress.steps > 0 || is_waiting(rank);
        let is_training = |RankStatus { progress, .. }: &RankStatus| {
            let span = progress.first_beat_ago.zip(progress.beat_ago);
            progress.steps > WARM_UP_STEPS_MAX
                || (progress.steps > 2
                    && span.is_some_and(|(first, last)| first >= last + WARM_UP_MAX))
        };
        // Such a script may make any number of trial steps, and only then load its checkpoint.
        let may_go_back = ranks().any(|rank| rank.saves.saved_before_steps);
        let all_begun = ranks().all(|rank| has_begun(rank) || rank.finished());
        self.gang.all_started()
            && !self.gang.any_failed()
            && ((all_begun
                && ranks().any(|rank| is_waiting(rank) || (is_training(rank) && !may_go_back)))
                || ranks().any(|rank| rank.saves.waiting_for >= Some(PEERS_TIMEOUT)))
    }

    /// For an error of the script that may come of being told to resume from nothing.
    pub(super) fn hint_at_restart_args(&self, finding: &mut Finding) {
        let has_them = self.history.attempts() > 1 && !self.spec.policy.restart_args.is_empty();
        let is_early = self.history.checkpoint().is_none() && self.gang.beating() == 0;
        if has_them && is_early && finding.class == Class::User {
            finding.hint.get_or_insert_with(|| NOTHING_TO_RESUME.into());
        }
    }

    /// Whether any status may allow that verdict.
    pub(super) fn awaits_resumption(&self) -> bool {
        self.gang.formation.checkpoint.is_some() && self.history.resumed().is_none()
    }
}
