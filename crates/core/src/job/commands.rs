//! What a user can do to a job that has been submitted.

use super::{Job, Work};
use crate::model::manifest::Manifest;
use crate::model::placement::ReplicaId;
use crate::model::record::Phase;
use crate::pods::{Ending, Pods, Replica};
use crate::{Context, Effect, WorkContext};

#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    Cancel,
    Suspend,
    Resume,
    /// Changes the counts of the task at position `task`. A count that is `None` is left unchanged.
    Scale {
        task: usize,
        replicas: Option<u32>,
        min_available: Option<u32>,
    },
    /// Takes the counts and the priority of this manifest. If it describes a service, whatever else differs is
    /// rolled out.
    Update(Box<Manifest>),
}

#[derive(Debug, PartialEq)]
pub struct Refusal {
    pub cause: String,
    pub hint: String,
}

/// A change of whether a job is to run. It means the same on every backend.
#[derive(Clone, Debug, PartialEq)]
pub enum Transition {
    /// The job is to stop, and to end in this phase for this reason.
    Stop {
        phase: Phase,
        reason: String,
    },
    Resume,
}

impl Command {
    /// Returns how `user`'s command changes whether the job runs. `ending` is the phase in which the job has
    /// ended or is about to, and `phase` is its current one. A command that has already had its effect does
    /// nothing, and is not refused.
    pub fn transition(
        &self,
        name: &str,
        phase: Phase,
        ending: Option<Phase>,
        user: &str,
    ) -> Result<Option<Transition>, Refusal> {
        let stop =
            |phase, verb| Some(Transition::Stop { phase, reason: format!("{verb} by {user}") });
        Ok(match (self, ending) {
            (Command::Cancel, None | Some(Phase::Aborted)) => stop(Phase::Terminated, "cancelled"),
            (Command::Suspend, None) => stop(Phase::Aborted, "suspended"),
            (Command::Resume, Some(Phase::Aborted)) => Some(Transition::Resume),
            (_, None | Some(Phase::Aborted)) | (Command::Cancel, Some(Phase::Terminated)) => None,
            _ => return Err(Refusal::ended(name, phase)),
        })
    }
}

impl Job {
    pub fn handle_command(
        &mut self,
        cx: &mut Context<'_>,
        command: &Command,
        user: &str,
    ) -> Result<(), Refusal> {
        let lifecycle = self.pods.lifecycle();
        let ending = lifecycle.ending().map(|ending| ending.phase);
        let transition =
            command.transition(&self.manifest().name, lifecycle.phase(), ending, user)?;
        self.handle(cx, |work, cx, pods| {
            match (transition, command) {
                (Some(Transition::Stop { phase, reason }), _) => {
                    if let (Work::Gang(gang), Phase::Aborted) = (&mut *work, phase) {
                        gang.handle_suspended(cx, reason.clone());
                    }
                    work.begin_ending(cx, pods, Ending::new(phase, Some(reason)));
                }
                (Some(Transition::Resume), _) => resume(work, cx, pods),
                (None, &Command::Scale { task, replicas, min_available }) => {
                    scale(work, cx, pods, task, replicas, min_available)?
                }
                (None, Command::Update(wanted)) => update(work, cx, pods, wanted)?,
                (None, _) => {}
            }
            Ok(())
        })
    }
}

/// Runs the pods again at no cost to the budget. A plain pod that has succeeded keeps its result.
fn resume(work: &mut Work, cx: &mut WorkContext<'_>, pods: &mut Pods) {
    pods.resume(cx);
    cx.journal.resume();
    if let Work::Service(serving) = work {
        serving.handle_resumed();
    }
    let keeps_results = matches!(work, Work::Plain(_));
    for replica_id in
        pods.replicas().used_replica_ids(|_, replica| !(keeps_results && replica.has_succeeded()))
    {
        pods.rerun(cx, replica_id);
        pods.vacate(cx, replica_id);
    }
}

fn update(
    work: &mut Work,
    cx: &mut WorkContext<'_>,
    pods: &mut Pods,
    wanted: &Manifest,
) -> Result<(), Refusal> {
    if let Some(least) = wanted.min_success.filter(|&least| wanted.replicas() < least) {
        return Err(Refusal::too_few(wanted.replicas(), "minSuccess", least));
    }
    Refusal::of_update(pods.manifest(), wanted).map_or(Ok(()), Err)?;
    if let Work::Service(serving) = work {
        serving.handle_update(cx, pods, wanted);
    }
    let manifest = &mut pods.submission_mut().manifest;
    manifest.min_available = wanted.min_available;
    manifest.scheduling = wanted.scheduling.clone();
    // A version that fails must not have cost the service its instances.
    let shrinks_later = wanted.service.is_some() && manifest.previous.is_some();
    let mut order = Vec::new();
    for (position, (task, wanted)) in manifest.tasks.iter_mut().zip(&wanted.tasks).enumerate() {
        task.min_available = wanted.min_available;
        let count = wanted.replicas.max(if shrinks_later { task.replicas } else { 0 });
        order.push((count < task.replicas, position, count));
    }
    // Tasks that grow come first, so that the job is never smaller than it was or will be.
    order.sort_unstable();
    order
        .into_iter()
        .try_for_each(|(_, task, count)| scale(work, cx, pods, task, Some(count), None))?;
    if let (Work::Service(serving), true) = (work, shrinks_later) {
        serving.resize_after_update(wanted.tasks.iter().map(|task| task.replicas).collect());
    }
    Ok(())
}

fn scale(
    work: &mut Work,
    cx: &mut WorkContext<'_>,
    pods: &mut Pods,
    position: usize,
    replicas: Option<u32>,
    min_available: Option<u32>,
) -> Result<(), Refusal> {
    let before = pods.manifest().tasks[position].replicas;
    let replicas = replicas.unwrap_or(before);
    let was_unfinished = pods.replicas().count_of(position, Replica::has_succeeded) < before;
    pods.submission_mut().manifest = scaled(pods, position, replicas, min_available)?;

    // Spares are stopped too, since one may be running ranks. They come back as idle spares.
    let surplus = pods.replicas().used_replica_ids(|replica_id: ReplicaId, _| {
        replica_id.task as usize == position && replica_id.index >= replicas && replicas < before
    });
    for &replica_id in &surplus {
        pods.rerun(cx, replica_id);
        pods.vacate(cx, replica_id);
    }
    pods.timers_mut().cancel(|due| surplus.binary_search(&due.replica_id).is_ok());
    cx.save();
    cx.emit(Effect::Scaled);
    let shrunk = (was_unfinished && replicas < before).then_some(position as u32);
    work.handle_scaled(cx, pods, &surplus, shrunk);
    Ok(())
}

/// The job's manifest with these counts, if the job can have them.
fn scaled(
    pods: &Pods,
    position: usize,
    replicas: u32,
    min_available: Option<u32>,
) -> Result<Manifest, Refusal> {
    let mut manifest = pods.manifest().clone();
    let task = &mut manifest.tasks[position];
    let is_resized = std::mem::replace(&mut task.replicas, replicas) != replicas;
    let unit = task.partitions.as_ref().map_or(1, |partitions| partitions.size);
    let total = manifest.replicas();
    let refuse = |cause: String, hint: String| Err(Refusal { cause, hint });
    if manifest.service.is_some() && (replicas == 0 || min_available.is_some()) {
        let cause = "a service needs an instance of every stage, and has no other minimum";
        return refuse(cause.into(), "give at least 1 replica, or suspend it".into());
    }
    if manifest.managed.is_some() && is_resized {
        let cause = "its manager counts on the ranks that it was started with";
        return refuse(cause.into(), "submit it again, with that many".into());
    }
    if pods.is_apart(position as u32) && is_resized {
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
    Ok(manifest)
}

impl Refusal {
    fn too_few(total: u32, field: &str, least: u32) -> Refusal {
        let cause = format!("the job would have {total} replicas, and {field} is {least}");
        Refusal { cause, hint: format!("give it at least {least}") }
    }

    /// Why a service cannot be updated to `wanted`, if it cannot.
    pub fn of_update(own: &Manifest, wanted: &Manifest) -> Option<Refusal> {
        let cause = format!(
            "{} is running, and an update cannot change {}",
            own.name,
            own.obstacle_to_update(wanted)?
        );
        Some(Refusal { cause, hint: "leave that as it is, or end the service first".into() })
    }

    pub fn ended(name: &str, phase: Phase) -> Refusal {
        let state = if phase.has_ended() { "has ended as" } else { "is already" };
        Refusal { cause: format!("{name} {state} {phase}"), hint: "submit it again".into() }
    }
}
