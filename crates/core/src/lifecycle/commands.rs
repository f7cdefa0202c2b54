//! What a user can do to a job that has been submitted.

use super::{Effect, Lifecycle};
use crate::Context;
use crate::manifest::Manifest;
use crate::placement::Slot;
use crate::record::Phase;

#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    Cancel,
    Suspend,
    Resume,
    /// The task is named by its position. What is `None` stays.
    Scale {
        task: usize,
        replicas: Option<u32>,
        min_available: Option<u32>,
    },
    /// Takes the counts and the priority of this manifest, which is otherwise the job's own.
    Update(Box<Manifest>),
}

#[derive(Debug, PartialEq)]
pub struct Refusal {
    pub cause: String,
    pub hint: String,
}

impl Lifecycle {
    /// A command that has already had its effect does nothing, and is not refused.
    pub fn handle_command(
        &mut self,
        cx: &mut Context<'_>,
        command: &Command,
        user: &str,
    ) -> Result<(), Refusal> {
        let ending = self.ending.as_ref().map(|ending| ending.phase);
        match (command, ending) {
            (Command::Cancel, None | Some(Phase::Aborted)) => {
                self.begin_ending(cx, Phase::Terminated, Some(format!("cancelled by {user}")))
            }
            (Command::Suspend, None) => {
                let reason = format!("suspended by {user}");
                self.stand_down(cx, Some(reason.clone()));
                self.begin_ending(cx, Phase::Aborted, Some(reason))
            }
            (Command::Resume, Some(Phase::Aborted)) => self.resume(cx),
            (&Command::Scale { task, replicas, min_available }, None | Some(Phase::Aborted)) => {
                self.scale(cx, task, replicas, min_available)?
            }
            (Command::Update(wanted), None | Some(Phase::Aborted)) => self.update(cx, wanted)?,
            (Command::Cancel, Some(Phase::Terminated))
            | (Command::Suspend, Some(Phase::Aborted))
            | (Command::Resume, None) => {}
            _ => return Err(Refusal::ended(&self.manifest().name, self.phase)),
        }
        self.advance(cx);
        Ok(())
    }

    /// Pods run again at no cost to the budget. A plain one that has succeeded keeps its result.
    fn resume(&mut self, cx: &Context<'_>) {
        self.ending = None;
        self.records.reopen();
        self.serving.iter_mut().for_each(|serving| serving.resume());
        let is_plain = self.gang.is_none() && self.managed.is_none();
        for slot in self.replicas.slots(|_, replica| !(is_plain && replica.has_succeeded())) {
            self.rerun(slot);
            self.vacate(slot);
        }
        self.back_off(cx.now, std::time::Duration::ZERO);
    }

    fn update(&mut self, cx: &mut Context<'_>, wanted: &Manifest) -> Result<(), Refusal> {
        if let Some(least) = wanted.min_success.filter(|&least| wanted.replicas() < least) {
            return Err(Refusal::too_few(wanted.replicas(), "minSuccess", least));
        }
        let own = &mut self.submission.manifest;
        (own.min_available, own.scheduling) = (wanted.min_available, wanted.scheduling.clone());
        let mut order = Vec::new();
        for (position, (task, wanted)) in own.tasks.iter_mut().zip(&wanted.tasks).enumerate() {
            task.min_available = wanted.min_available;
            order.push((wanted.replicas < task.replicas, position, wanted.replicas));
        }
        // Growing first, the job is never smaller than it was or will be.
        order.sort_unstable();
        order.into_iter().try_for_each(|(_, task, count)| self.scale(cx, task, Some(count), None))
    }

    fn scale(
        &mut self,
        cx: &mut Context<'_>,
        position: usize,
        replicas: Option<u32>,
        min_available: Option<u32>,
    ) -> Result<(), Refusal> {
        let mut manifest = self.manifest().clone();
        let task = &mut manifest.tasks[position];
        let (before, replicas) = (task.replicas, replicas.unwrap_or(task.replicas));
        let unfinished =
            self.replicas.of_task(position).filter(|r| r.has_succeeded()).count() < before as usize;
        let unit = task.partitions.as_ref().map_or(1, |partitions| partitions.size);
        task.replicas = replicas;
        let total = manifest.replicas();
        let refuse = |cause: String, hint: String| Err(Refusal { cause, hint });
        if manifest.service.is_some() && (replicas == 0 || min_available.is_some()) {
            let cause = "a service needs an instance of every stage, and has no other minimum";
            return refuse(cause.into(), "give at least 1 replica, or suspend it".into());
        }
        if manifest.managed.is_some() && replicas != before {
            let cause = "its manager counts on the ranks that it was started with";
            return refuse(cause.into(), "submit it again, with that many".into());
        }
        if self.is_apart(position as u32) && replicas != before {
            return refuse("here a service has one router".into(), "name a stage".into());
        }
        if !replicas.is_multiple_of(unit) {
            let cause = format!("{replicas} replicas do not make whole partitions of {unit}");
            return refuse(cause, format!("ask for a multiple of {unit}"));
        }
        let least = [("minAvailable", min_available), ("minSuccess", manifest.min_success)];
        for (field, least) in least.into_iter().filter_map(|(field, n)| Some((field, n?))) {
            if total < least {
                return Err(Refusal::too_few(total, field, least));
            }
        }
        manifest.min_available = min_available.or(manifest.min_available);
        self.submission.manifest = manifest;

        // A spare that has taken a seat goes too, and comes back parked.
        let surplus = self.replicas.slots(|slot, _| {
            slot.task as usize == position && slot.index >= replicas && replicas < before
        });
        for slot in surplus {
            self.rerun(slot);
            self.vacate(slot);
            self.timers.retain(|timer| timer.slot != slot);
        }
        self.resize_gang(cx);
        self.save();
        self.effects.push_back(Effect::Scaled);
        if unfinished && replicas < before && self.serving.is_none() {
            self.check_task(cx, Slot { task: position as u32, index: 0 });
        }
        Ok(())
    }
}

impl Refusal {
    fn too_few(total: u32, field: &str, least: u32) -> Refusal {
        let cause = format!("the job would have {total} replicas, and {field} is {least}");
        Refusal { cause, hint: format!("give it at least {least}") }
    }

    pub fn ended(name: &str, phase: Phase) -> Refusal {
        let state = if phase.has_ended() { "has ended as" } else { "is already" };
        Refusal { cause: format!("{name} {state} {phase}"), hint: "submit it again".into() }
    }
}
