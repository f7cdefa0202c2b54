//! Jobs and incidents in words, the same for a terminal, a page and a webhook.

use std::time::Duration;

use crate::model::record::{Action, Class, Incident, Origin, Strategy, Summary};
use crate::model::service::{State, UpdateState};
use crate::model::time::Span;

pub fn span(ms: u64) -> Span {
    Span(Duration::from_millis(ms))
}

pub fn counted(count: impl Into<u64>, noun: &str) -> String {
    match count.into() {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}

/// Quotes a word, if a shell would need that to take it as it is.
pub fn shell_word(word: &str) -> String {
    let plain =
        !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "-_./=:,@+".contains(c));
    if plain { word.to_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

/// The job's name, with its namespace unless that is the default.
pub fn full_name(job: &Summary) -> String {
    match job.namespace() {
        "default" => job.name.clone(),
        namespace => format!("{namespace}/{}", job.name),
    }
}

pub fn command_line(job: &Summary) -> String {
    job.command.iter().map(|word| shell_word(word)).collect::<Vec<_>>().join(" ")
}

pub fn downtime(job: &Summary) -> String {
    match job.service.as_ref().is_some_and(|service| service.has_yet_to_answer) {
        true => "no answer so far".into(),
        false => format!("{} down", span(job.downtime_ms)),
    }
}

/// Writes GPU time in the unit that suits it, as in `3.2 GPU-hours`.
pub fn gpu_time(ms: u64) -> String {
    let seconds = ms as f64 / 1000.0;
    match ms / 1000 {
        ..60 => format!("{seconds:.1} GPU-seconds"),
        60..3600 => format!("{:.1} GPU-minutes", seconds / 60.0),
        _ => format!("{:.1} GPU-hours", seconds / 3600.0),
    }
}

pub fn gpu_cost(incident: &Incident) -> String {
    format!("{} on {}", gpu_time(incident.lost_gpu_ms), counted(incident.gpus, "GPU"))
}

pub fn job_line(job: &Summary) -> String {
    let mut line = format!("{} {}", job.name, job.phase_word());
    let service = job.service.as_ref().filter(|service| service.state != State::Stopped);
    if let Some(service) = service {
        line = format!("{} is {}", job.name, service.state);
    }
    if let Some(ended_at) = job.ended_at_ms {
        line += &format!(" after {}", Span(ended_at - job.created_at_ms));
    }
    if let Some(tasks) = job.tasks {
        let faults = Some(job.incident_count).filter(|&count| count > 0);
        let faults =
            faults.map(|count| format!(", {}", counted(count, "fault"))).unwrap_or_default();
        line += &format!(
            " ({} of {} succeeded{faults})",
            tasks.succeeded,
            counted(tasks.total, "task")
        );
    } else if job.incident_count > 0 && job.service.is_some() {
        line += &format!(" ({}, {})", counted(job.incident_count, "fault"), downtime(job));
    } else if job.incident_count > 0 {
        let (attempts, faults) =
            (counted(job.attempts, "attempt"), counted(job.incident_count, "fault"));
        line += &format!(" ({faults}, {attempts}, {} down)", span(job.downtime_ms));
    }
    if let Some(reason) = job.reason.as_ref().or(service.and_then(|own| own.reason.as_ref())) {
        line += &format!(": {reason}");
    }
    let update = service.and_then(|service| service.update.as_ref());
    if let Some(update) = update.filter(|update| update.state != UpdateState::Done) {
        line += &format!("; {update}");
    }
    line
}

/// The words that name a snapshot as the source of a restart. Other sources follow from the strategy.
pub fn source(origin: Option<Origin>) -> &'static str {
    match origin {
        Some(Origin::Memory) => " from a snapshot",
        Some(Origin::Replica) => " from a snapshot's replica",
        _ => "",
    }
}

pub fn remedy(incident: &Incident) -> String {
    let saved = incident.strategy == Some(Strategy::Dump);
    let dump = if saved { "saved a checkpoint (dump), then " } else { "" };
    let by = incident.strategy.map(|strategy| format!(" by {strategy}")).unwrap_or_default();
    let from = source(incident.restored_from);
    let at_least = if incident.downtime_at_least { "at least " } else { "" };
    let mut text = match (incident.action, incident.downtime_ms) {
        (Action::Restart, _) if incident.task.is_some() => "tried again".into(),
        (Action::Restart, None) if incident.allocation.is_some() => "asked for another".into(),
        (Action::Restart, Some(0)) if incident.rank.is_none() && incident.phases_ms.is_empty() => {
            "its tasks were moved".into()
        }
        (Action::Restart, Some(ms)) => {
            format!("{dump}restarted{from}, {at_least}{} down", span(ms))
        }
        (Action::Restart, None) if saved => "saving a checkpoint (dump), then restarting".into(),
        (Action::Restart, None) => "restarting".into(),
        (Action::Resume, Some(ms)) => format!("resumed{by}, {} down", span(ms)),
        (Action::Resume, None) => format!("resuming{by}"),
        (Action::Degrade, _) => "the service went on degraded".into(),
        (Action::Redeploy, Some(0)) => "redeployed, while the others answered".into(),
        (Action::Redeploy, Some(ms)) => format!("redeployed, {} down", span(ms)),
        (Action::Redeploy, None) => "redeploying".into(),
        (Action::Fail, _) => format!("{dump}the job failed"),
        (Action::None, _) if saved => format!("{dump}stopped"),
        (Action::None, _) if incident.pod.is_some() || incident.task.is_some() => {
            "it was not run again".into()
        }
        (Action::None, _) if incident.class == Class::Watch => "the job went on".into(),
        (Action::None, _) => "the job was stopped first".into(),
    };
    if let Some(steps) = incident.steps_lost {
        text += &format!(", {} lost", counted(steps, "step"));
    }
    text
}

pub fn incident_line(incident: &Incident) -> String {
    let inexact = if incident.inexact.is_empty() { "" } else { ", not exact" };
    format!("{}. {}; {}{inexact}", incident.number, incident.headline(), remedy(incident))
}

/// Writes sorted ranks as `rank 2` or `ranks 0, 3-9`. A long list is cut short.
pub fn ranks(numbers: &[u32]) -> String {
    let noun = if numbers.len() == 1 { "rank" } else { "ranks" };
    format!("{noun} {}", crate::text::clipped(&ranges(numbers), 80))
}

/// Writes sorted numbers as `0, 1, 3-9`.
pub fn ranges(numbers: &[u32]) -> String {
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, _, .., last] => format!("{first}-{last}"),
        _ => run.iter().map(u32::to_string).collect::<Vec<_>>().join(", "),
    });
    runs.collect::<Vec<_>>().join(", ")
}

#[test]
fn runs_of_ranks_are_shortened() {
    assert_eq!(ranges(&[0, 1, 3, 4, 5, 9]), "0, 1, 3-5, 9");
}
