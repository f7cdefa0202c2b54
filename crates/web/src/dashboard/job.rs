//! One job: what broke, what that cost, and what to change.

use std::collections::BTreeMap;

use maud::{Markup, html};
use remuster_core::Time;
use remuster_core::model::batch::TaskCounts;
use remuster_core::model::id::Uid;
use remuster_core::model::pod::PodPhase;
use remuster_core::model::record::{Attempt, Incident, PodSummary, Report, Summary};
use remuster_core::model::time::Span;
use remuster_core::text::{clipped, sentence};
use remuster_core::wording::{command_line, counted, full_name, gpu_time, remedy, span};
use serde::{Deserialize, Serialize};

use super::parts::{self, route};
use super::{Page, View, incident, timeline};
use remuster_controller::server::api::{Explanation, Refusal};

const INCIDENTS_PER_PAGE: usize = 20;
/// The most incidents in a standalone report, which must stay small enough to attach to a ticket.
const INCIDENTS_IN_FILE_MAX: usize = 500;
const ROWS_MAX: usize = 100;

#[derive(Default, Serialize, Deserialize)]
pub struct Query {
    /// Shows only this incident, with the timeline zoomed in on it.
    pub incident: Option<u32>,
    /// The number of the last incident on the previous page.
    pub after: Option<u32>,
}

pub enum Showing<'a> {
    Live {
        query: &'a Query,
    },
    /// Everything is shown in one file, which can link only to itself.
    All,
}

impl Showing<'_> {
    pub fn is_live(&self) -> bool {
        matches!(self, Showing::Live { .. })
    }

    pub fn incident_link(&self, uid: &Uid, number: u32) -> String {
        match self {
            Showing::Live { .. } => route(&parts::job_path(uid), &[("incident", number)]),
            Showing::All => format!("#incident-{number}"),
        }
    }

    pub fn node(&self, node: &str) -> Markup {
        html! { @if self.is_live() && !node.is_empty() { (parts::node_link(node)) } @else { (node) } }
    }
}

pub fn page(view: &View<'_>, key: &str, query: &Query) -> Page {
    let report = view.report(&view.find(key)?.summary.uid)?;
    let report = report.ok_or_else(|| Refusal::unknown_job(key))?;
    let holdup = view.holdup(&report.job)?;
    Ok(body(&report, &Showing::Live { query }, holdup.as_ref(), view.now))
}

/// A job's heading. If `current` names one of the job's pages, it has tabs for all of them.
pub fn heading(job: &Summary, current: Option<&str>) -> Markup {
    let path = parts::job_path(&job.uid);
    let has_ranks = !job.phase.has_ended()
        && !job.ranks.is_empty()
        && job.tasks.is_none()
        && job.service.is_none();
    let live = [("Ranks", "/ranks"), ("Stacks", "/stacks")];
    let live = live.into_iter().filter(|(label, _)| has_ranks || current == Some(label));
    let tabs: Vec<_> = [("Overview", ""), ("Logs", "/logs")].into_iter().chain(live).collect();
    html! {
        .title {
            h1 { (full_name(job)) }
            (parts::standing(job))
            @if let Some(current) = current {
                nav.tabs aria-label="This job" {
                    @for (label, rest) in tabs {
                        a href={ "#/" (path) (rest) } aria-current=[(label == current).then_some("true")] { (label) }
                    }
                }
            }
        }
    }
}

pub fn body(
    report: &Report,
    showing: &Showing<'_>,
    holdup: Option<&Explanation>,
    now: Time,
) -> Markup {
    let job = &report.job;
    let reason = job.reason.as_ref().or(job.service.as_ref().and_then(|own| own.reason.as_ref()));
    let chosen = match showing {
        Showing::Live { query: Query { incident: Some(number), .. }, .. } => {
            report.incidents.iter().position(|incident| incident.number == *number)
        }
        _ => None,
    };
    html! {
        (heading(job, showing.is_live().then_some("Overview")))
        @if let Some(holdup) = holdup {
            p.notice { (parts::holdup(holdup)) }
        } @else if let Some(reason) = reason {
            p.notice { (parts::prose(&sentence(reason))) }
        }
        .answers {
            section.card { h2 { "What broke" } (causes(report, showing)) }
            section.card { h2 { "What it cost" } (cost(report, showing)) }
            section.card { h2 { "What to change" } (advice(report)) }
        }
        (timeline::section(report, chosen, showing, now))
        (incidents(report, chosen, showing))
        section { h2 { "Job" } (facts(job, showing)) }
        @if !job.pods.is_empty() { section { h2 { "Pods" } (pods(job, showing)) } }
        @if !report.attempt_history.is_empty() { section { h2 { "Attempts" } (attempts(report, showing)) } }
    }
}

fn causes(Report { job, incidents, .. }: &Report, showing: &Showing<'_>) -> Markup {
    let Some(latest) = incidents.last() else { return html! { p.figure { "No faults" } } };
    let mut kinds = BTreeMap::<String, u64>::new();
    incidents.iter().for_each(|own| *kinds.entry(own.kind.to_string()).or_default() += 1);
    let kinds: Vec<_> = kinds.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
    html! {
        p.figure { (counted(job.incident_count, "fault")) " " small { (kinds.join(", ")) } }
        p {
            "Latest: "
            a href=(showing.incident_link(&job.uid, latest.number)) { (parts::headline(latest, 160)) }
        }
        p.muted { (sentence(&remedy(latest))) }
    }
}

fn cost(report: &Report, showing: &Showing<'_>) -> Markup {
    let lost_ms: u64 = report.incidents.iter().map(|incident| incident.lost_gpu_ms).sum();
    html! {
        @match report.job.tasks {
            Some(tasks) => (progress(report, tasks, showing)),
            None => (lost_time(report)),
        }
        @if lost_ms > 0 { p { "Its faults have cost " (gpu_time(lost_ms)) "." } }
    }
}

fn progress(
    Report { job, goodput, .. }: &Report,
    tasks: TaskCounts,
    showing: &Showing<'_>,
) -> Markup {
    let TaskCounts { total, succeeded, failed, .. } = tasks;
    let left = total.saturating_sub(succeeded + failed);
    let counts =
        [("working", succeeded, "succeeded"), ("down", failed, "failed"), ("paused", left, "left")];
    html! {
        p.figure { (succeeded) " of " (total) " " small { "tasks succeeded" } }
        (parts::tasks_bar(tasks))
        (parts::legend(counts.map(|(class, count, what)| (class, format!("{count} {what}")))))
        @if failed > 0 && showing.is_live() {
            p { a href=(route(&format!("{}/logs", parts::job_path(&job.uid)), &[("failed", "on")])) { "Show the tasks that failed" } }
        }
        @if let Some(goodput) = goodput { p.muted { "Goodput: " (goodput.sentence()) } }
    }
}

fn lost_time(Report { job, goodput, attempt_history, .. }: &Report) -> Markup {
    let Some(goodput) = goodput else {
        let has_yet_to_answer = job.service.as_ref().is_some_and(|own| own.has_yet_to_answer);
        return html! {
            p.figure { @if has_yet_to_answer { "No answer so far" } @else { (span(job.downtime_ms)) " " small { "down" } } }
            p.muted {
                @if has_yet_to_answer { "Downtime is counted once it has been up." }
                @else if job.service.is_some() { "The time for which it could not answer." }
                @else if attempt_history.is_empty() { "It has not begun." }
                @else { "Its records do not tell how much work was kept." }
            }
        };
    };
    let losses = goodput.losses().into_iter().filter(|(_, ms)| *ms > 0);
    let losses = losses.map(|(name, ms)| (name, format!("{name} {}", span(ms))));
    let kept = ("working", format!("kept {}", span(goodput.kept_ms)));
    html! {
        p.figure { (goodput) " " small { "goodput over " (span(goodput.wall_ms)) } }
        (parts::goodput_bar(goodput))
        (parts::legend([kept].into_iter().chain(losses)))
    }
}

fn advice(report: &Report) -> Markup {
    html! {
        @if report.advice.is_empty() { p.muted { "Its records suggest nothing." } }
        @for advice in &report.advice {
            p { span.muted { (parts::prose(&advice.finding)) } " " (parts::prose(&advice.change)) }
        }
    }
}

fn incidents(report: &Report, chosen: Option<usize>, showing: &Showing<'_>) -> Markup {
    let (all, path) = (&report.incidents, parts::job_path(&report.job.uid));
    let (after, limit) = match showing {
        Showing::Live { query, .. } => (query.after, INCIDENTS_PER_PAGE),
        Showing::All => (None, INCIDENTS_IN_FILE_MAX),
    };
    let end = all.partition_point(|own| after.is_none_or(|after| own.number < after));
    let start = end.saturating_sub(limit);
    let shown: &[Incident] = chosen.map_or(&all[start..end], |chosen| &all[chosen..=chosen]);
    let next = (start > 0).then(|| route(&path, &[("after", all[start].number)]));
    html! {
        @if !all.is_empty() { section {
            h2 { "Incidents" }
            @for own in shown.iter().rev() {
                (incident::card(own, &report.job, showing, shown.len() == 1 || !showing.is_live()))
            }
            @if !showing.is_live() && start > 0 {
                p.muted { "The " (start) " before these are left out; " code { "remuster report" } " has all." }
            } @else if showing.is_live() && chosen.is_none() {
                (parts::pager(after.map(|_| format!("#/{path}")), next))
            }
        } }
    }
}

fn facts(job: &Summary, showing: &Showing<'_>) -> Markup {
    let mut nodes: Vec<&str> = job.ranks.iter().map(|place| &*place.node).collect();
    nodes.retain(|node| !node.is_empty());
    nodes.dedup();
    let spares: Vec<&str> = job.spares.iter().map(|node| &**node).collect();
    html! {
        dl.facts {
            dt { "UID" } dd { code { (job.uid) } }
            @if !job.command.is_empty() { dt { "Command" } dd { code { (clipped(&command_line(job), 2000)) } } }
            dt { "Submitted" } dd { (parts::moment(job.created_at_ms)) @if let Some(user) = &job.user { " by " (user) } }
            @if let Some(at) = job.ended_at_ms { dt { "Ended" } dd { (parts::moment(at)) } }
            @if let Some(queue) = &job.queue { dt { "Queue" } dd { (queue) } }
            @if let Some(service) = &job.service {
                dt { "Listens on" } dd { code { (service.listen) } }
                dt { "Ready" } dd { (service.ready()) }
            } @else if let Some(tasks) = job.tasks {
                dt { "Tasks" } dd { (tasks.succeeded) " of " (tasks.total) " succeeded, " (tasks.failed) " failed" }
                dt { "Slots" } dd { (job.world_size) }
            } @else {
                dt { "Ranks" } dd { (job.world_size) }
                dt { "Retries" } dd { (job.retries_used) " used, " (job.retries_left) " left" }
            }
            @for (label, names) in [("Nodes", nodes), ("Spares", spares)] { @if !names.is_empty() {
                dt { (label) }
                dd.list {
                    @for name in names.iter().take(ROWS_MAX) { span { (showing.node(name)) } }
                    @if names.len() > ROWS_MAX { span { "and " (names.len() - ROWS_MAX) " more" } }
                }
            } }
        }
    }
}

/// The table of a job's pods. If not all fit, those in trouble come first.
pub fn pods(job: &Summary, showing: &Showing<'_>) -> Markup {
    let mut pods: Vec<&PodSummary> = job.pods.iter().collect();
    if pods.len() > ROWS_MAX {
        pods.sort_by_key(|pod| pod.ready || pod.phase == PodPhase::Succeeded);
    }
    let state = |pod: &PodSummary| match pod.phase {
        PodPhase::Running if pod.ready => parts::pill("good", "ready"),
        PodPhase::Running => parts::pill("warn", "not ready"),
        PodPhase::Succeeded => parts::pill("good", "succeeded"),
        PodPhase::Failed => parts::pill("bad", "failed"),
        other => parts::pill("idle", format!("{other:?}").to_lowercase()),
    };
    let rows = html! {
        @for pod in pods.iter().take(ROWS_MAX) { tr data-key=(pod.name) {
            th scope="row" { (pod.name) }
            td { (state(pod)) }
            td { (showing.node(&pod.node)) }
            td { (pod.devices.join(", ")) }
            td { (pod.restarts) }
            td { @if let Some(code) = pod.exit_code { (code) } }
        } }
    };
    html! {
        (parts::table(&["Pod", "State", "Node", "Its GPUs", "Restarts", "Exit code"], rows))
        @if pods.len() > ROWS_MAX { p.muted { "And " (pods.len() - ROWS_MAX) " more." } }
    }
}

fn attempts(Report { job, attempt_history: all, .. }: &Report, showing: &Showing<'_>) -> Markup {
    let logs = format!("{}/logs", parts::job_path(&job.uid));
    let row = |own: &Attempt| {
        html! { tr data-key=(own.attempt) {
            th scope="row" {
                @if showing.is_live() {
                    a href=(route(&logs, &[("attempt", own.attempt)])) title="Its logs" { (own.attempt) }
                } @else { (own.attempt) }
            }
            td { (parts::moment(own.started_at_ms)) }
            td { @if let Some(at) = own.ended_at_ms { (Span(at - own.started_at_ms)) } }
            td { (own.world_size) }
            td { @if let Some(steps) = own.steps { (steps) } }
            td.wide { @match (&own.cold_reason, own.warm) {
                (Some(reason), _) => { "cold: " (parts::prose(reason)) }
                (None, Some(true)) => "warm",
                _ => {}
            } }
        } }
    };
    let rows = html! { @for attempt in all.iter().rev().take(ROWS_MAX) { (row(attempt)) } };
    html! {
        (parts::table(&["Attempt", "Started", "Time", "Ranks", "Steps", "Start"], rows))
        @if all.len() > ROWS_MAX { p.muted { "And " (all.len() - ROWS_MAX) " before these." } }
    }
}
