//! What a user can ask of a running gang: its ranks' state, their stacks, and a checkpoint.

use std::collections::BTreeMap;
use std::time::Duration;

use super::round::{Aim, Round, Step};
use super::watcher::Depth;
use super::{Gang, Next, Stage};
use crate::WorkContext;
use crate::diagnosis::{blockage, stack};
use crate::model::live::{LiveRank, RankState, Stacks, Status};
use crate::model::node::RankStatus;
use crate::model::record::Strategy;
use crate::model::time::millis;
use crate::model::training::{Training, TrainingStage};
use crate::work::group::Member;

/// A rank is training until this long, and three of its steps, have passed with no step.
const STEP_OVERDUE_MIN: Duration = Duration::from_secs(2);

impl Gang {
    pub fn status(&self, cx: &WorkContext<'_>) -> Status {
        let row = |member: &Member, rank: &RankStatus| {
            let (progress, age, state) = (&rank.progress, cx.now - member.heard_at, state(rank));
            let step_time =
                progress.step_time.filter(|time| !time.is_zero() && state == RankState::Training);
            LiveRank {
                rank: rank.rank,
                node: member.name().to_owned(),
                pid: rank.pid,
                state,
                step: Some(progress.resumed_from + progress.steps).filter(|&step| step > 0),
                steps_per_second: step_time.map(|time| time.as_secs_f64().recip()),
                last_step_ago_ms: progress.beat_ago.map(|ago| millis(ago + age)),
                age_ms: millis(age),
            }
        };
        let members = self.group.current();
        let mut ranks: Vec<LiveRank> =
            members.flat_map(|m| m.status.ranks.iter().map(|r| row(m, r))).collect();
        ranks.sort_by_key(|rank| rank.rank);
        let attempt = cx.journal.attempt();
        Status {
            name: self.spec.name.clone(),
            uid: self.spec.uid.clone(),
            phase: self.phase(),
            attempt: attempt.map(|attempt| attempt.attempt),
            snapshot_step: self.snapshots.whole(&self.group).first().map(|whole| whole.id.step),
            checkpoint_step: self.attempt.saved_step(),
            checkpoint_path: attempt.and_then(|own| Some(own.checkpoint.as_ref()?.path.clone())),
            ranks,
        }
    }

    /// Asks the ranks for their stacks. Returns the id for [`Gang::stacks`], or `None` if no rank runs.
    pub fn handle_stacks_wanted(&mut self, cx: &mut WorkContext<'_>) -> Option<u64> {
        self.group.statuses().find(|rank| rank.exit.is_none())?;
        if self.stage == Stage::Running && !self.snapshots.only_saves() {
            // Askers share a probe, so that they cannot keep putting off the verdict on a hang.
            if !self.watcher.is_asking(Depth::Workers) {
                let outcome = self.watcher.probe(cx.now, Depth::Workers);
                self.apply(cx, outcome);
            }
        } else {
            let id = self.watcher.next_probe();
            self.send_probe(cx, id, Depth::Workers);
        }
        Some(self.watcher.last_probe())
    }

    /// The ranks' stacks, the largest group of like ranks first, once all nodes have answered or it `is_late`.
    pub fn stacks(&self, probe: u64, is_late: bool) -> Option<Vec<Stacks>> {
        if !is_late && !self.group.current().all(|member| member.status.probe >= probe) {
            return None;
        }
        let mut alike = BTreeMap::<String, Vec<u32>>::new();
        for member in self.group.current() {
            for rank in &member.status.ranks {
                let text = match member.status.probe >= probe {
                    true => threads(rank),
                    false => format!("{} has not answered.", member.name()),
                };
                alike.entry(text).or_default().push(rank.rank);
            }
        }
        let mut all: Vec<Stacks> =
            alike.into_iter().map(|(stack, ranks)| Stacks { ranks, stack }).collect();
        all.iter_mut().for_each(|group| group.ranks.sort_unstable());
        all.sort_by_key(|group| (std::cmp::Reverse(group.ranks.len()), group.ranks[0]));
        Some(all)
    }

    /// Has the ranks pause at one step, write a checkpoint and go on. The error is why they cannot.
    pub fn handle_checkpoint_wanted(
        &mut self,
        cx: &mut WorkContext<'_>,
    ) -> Result<(), &'static str> {
        let is_training =
            self.group.all_training(|training| training.stage == TrainingStage::Training);
        match &self.round {
            Some(Round { aim: Aim::Checkpoint, .. }) => return Ok(()),
            None if self.stage == Stage::Running => {}
            _ => return Err("it is not training now"),
        }
        if !is_training || self.batch.is_some() {
            return Err(
                "its ranks are not in a loop of Trainer, Lightning or remuster.State, or not yet",
            );
        } else if !self.options().offered().contains(&Strategy::Dump) {
            return Err("it has no directory for checkpoints");
        }
        cx.notice("a checkpoint is asked for; pausing at the next step".into());
        self.checkpoint_outcome = None;
        self.round = Some(Round::new(Aim::Checkpoint, Next::Restart { after: Duration::ZERO }));
        self.pause(cx);
        Ok(())
    }

    /// The step of the checkpoint that was asked for, or why there is none, once that is known.
    pub fn checkpoint_outcome(&self) -> Option<Result<u64, String>> {
        let is_under_way = matches!(self.round, Some(Round { aim: Aim::Checkpoint, .. }));
        let interrupted = || Err("a fault or a stop came first".into());
        (!is_under_way).then(|| self.checkpoint_outcome.clone().unwrap_or_else(interrupted))
    }

    /// Takes the step of a checkpoint's round that the statuses allow.
    pub(super) fn follow_checkpoint(&mut self, cx: &mut WorkContext<'_>, step: Step) {
        let number = self.group.directions;
        match step {
            _ if !self.group.all_training(Training::is_in_loop) => {
                self.end_checkpoint(cx, Err("training ended first".into()))
            }
            Step::Pausing { at } if self.has_paused(cx, at) => {
                self.take_step(cx, Step::Dumping { writer: None })
            }
            Step::Dumping { .. }
                if self.group.all_training(|training| training.dumped == number) =>
            {
                let step = self.group.trainings().filter_map(|training| training.holds).max();
                self.end_checkpoint(
                    cx,
                    self.group.training_error().map_or(Ok(step.unwrap_or(0)), Err),
                )
            }
            _ => {}
        }
    }

    pub(super) fn end_checkpoint(
        &mut self,
        cx: &mut WorkContext<'_>,
        outcome: Result<u64, String>,
    ) {
        cx.notice(match &outcome {
            Ok(step) => format!("saved a checkpoint at step {step}, as asked"),
            Err(why) => format!("the checkpoint that was asked for was not saved: {why}"),
        });
        (self.round, self.checkpoint_outcome) = (None, Some(outcome));
        self.direct(cx);
    }
}

fn state(rank: &RankStatus) -> RankState {
    let progress = &rank.progress;
    let overdue = STEP_OVERDUE_MIN.max(progress.step_time.unwrap_or(progress.gap_max) * 3);
    let is_paused = |stage| {
        matches!(stage, TrainingStage::Paused | TrainingStage::Parked | TrainingStage::Done)
    };
    match rank {
        _ if rank.finished() => RankState::Finished,
        _ if rank.failure().is_some() => RankState::Failed,
        _ if rank.exit.is_some() => RankState::Stopped,
        _ if rank.held => RankState::Held,
        _ if rank.frozen_for.is_some() => RankState::Frozen,
        _ if rank.exiting => RankState::Exiting,
        _ if rank.training.as_ref().is_some_and(|own| is_paused(own.stage)) => RankState::Paused,
        _ if progress.beat_ago.is_some_and(|ago| ago < overdue) => RankState::Training,
        _ if progress.awaits_peers_for.is_some() => RankState::Waiting,
        _ if blockage::is_working(rank) => RankState::Working,
        _ => RankState::Idle,
    }
}

/// All that is known of where a rank is, in a form that is equal for ranks that are alike.
fn threads(rank: &RankStatus) -> String {
    let main = stack::in_call_order(&rank.stack);
    let mut parts = vec![match rank {
        _ if rank.exit.is_some() => return "It has exited.".into(),
        _ if stack::is_uncaught(&rank.stack) => {
            format!("Its script has ended:\n{}", rank.stack.trim_end())
        }
        _ if !main.is_empty() => format!("Main thread (most recent call last):\n{main}"),
        _ if rank.frozen_for.is_some() => "It is frozen by a stop signal.".into(),
        _ if rank.held => {
            "It is held by a debugger, a suspension or the reader of its output.".into()
        }
        _ => "It has no Python stack that can be read.".into(),
    }];
    let Some(inspection) = &rank.inspection else { return parts.concat() };
    let handling = inspection.handling.trim_end();
    parts.extend((!handling.is_empty()).then(|| format!("It is handling:\n{handling}")));
    // Names differ in their numbers alone, as `Thread-3` does from `Thread-4`.
    let mut alike = BTreeMap::<(String, String), u32>::new();
    for thread in inspection.threads.iter().filter(|own| !own.name.starts_with("remuster")) {
        let name =
            thread.name.replace(|letter: char| letter.is_ascii_digit(), "").replace("- ", " ");
        *alike
            .entry((
                name.trim_end_matches(['-', '_']).to_owned(),
                stack::in_call_order(&thread.stack),
            ))
            .or_default() += 1;
    }
    for ((name, frames), count) in alike {
        let count = if count > 1 { format!(", {count} alike") } else { String::new() };
        let frames = if frames.is_empty() { "  Its stack cannot be read.".into() } else { frames };
        parts.push(format!("{name}{count}:\n{frames}"));
    }
    parts.join("\n")
}
