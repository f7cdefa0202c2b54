//! One incident: its cause, its evidence and its time by phase.

use maud::{Markup, html};
use remuster_core::model::record::{Action, Incident, Summary};
use remuster_core::text::{as_on_terminal, clipped, sentence};
use remuster_core::wording::{gpu_cost, ranges, remedy, span};

use super::job::Showing;
use super::parts::{self, route};

pub fn card(incident: &Incident, job: &Summary, showing: &Showing<'_>, is_open: bool) -> Markup {
    let Incident { number, attempt, kind, class, .. } = *incident;
    let tone = if incident.action == Action::Fail { "bad" } else { "warn" };
    let culprit = incident.task.or(incident.rank);
    let logs = [("rank", culprit), ("attempt", Some(attempt).filter(|_| job.tasks.is_none()))];
    let nodes = if incident.nodes.is_empty() { incident.node.as_slice() } else { &incident.nodes };
    html! {
        article.card.incident id={ "incident-" (number) } data-key=(number) {
            header {
                h3 { a.row href=(showing.incident_link(&job.uid, number)) { (number) ". " (parts::headline(incident, usize::MAX)) } }
                (parts::pill(tone, kind))
                span.muted { (class) ", attempt " (attempt) ", " (parts::moment(incident.at_ms)) }
                @if showing.is_live() {
                    a href=(route(&format!("{}/logs", parts::job_path(&job.uid)), &logs)) { "Logs" }
                }
            }
            dl.facts {
                @if !nodes.is_empty() {
                    dt { "Where" } dd.list { @for node in nodes { span { (showing.node(node)) } } }
                }
                @if !incident.victims.is_empty() { dt { "Victims" } dd { "ranks " (ranges(&incident.victims)) } }
                @for tried in &incident.tried { dt { "Failed" } dd { (tried.strategy) ": " (parts::prose(&clipped(&tried.error, 400))) } }
                dt { "Remedy" } dd { (remedy(incident)) @if incident.charged { "; used a retry" } }
                @if !incident.phases_ms.is_empty() { dt { "Time" } dd { (phases(incident)) } }
                @if incident.lost_gpu_ms > 0 { dt { "Cost" } dd { (gpu_cost(incident)) } }
                @for note in &incident.inexact { dt { "Not exact" } dd { (parts::prose(note)) } }
                @if let Some(hint) = &incident.hint { dt { "Hint" } dd { (parts::prose(&sentence(hint))) } }
            }
            @if let Some(detail) = incident.detail.as_ref().filter(|own| !own.trim().is_empty()) {
                details open[is_open] {
                    summary { "Evidence" }
                    pre tabindex="0" { @for line in detail.lines() { (as_on_terminal(line.as_bytes())) "\n" } }
                }
            }
        }
    }
}

fn phases(incident: &Incident) -> Markup {
    let phases: Vec<_> =
        incident.phases_ms.iter().map(|(phase, &ms)| (phase.to_string(), ms)).collect();
    html! {
        (parts::stack(phases.iter().map(|(name, ms)| (&**name, *ms)), incident.phases_ms.values().sum()))
        (parts::legend(phases.iter().map(|(name, ms)| (&**name, format!("{name} {}", span(*ms))))))
    }
}
