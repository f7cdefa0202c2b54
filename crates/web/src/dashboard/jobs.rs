//! The list of jobs.

use maud::{Markup, html};
use remuster_core::Time;
use remuster_core::model::record::Phase::{self, *};
use remuster_core::model::record::Report;
use remuster_core::model::time::Span;
use remuster_core::wording::span;
use remuster_store::Search;
use serde::{Deserialize, Serialize};

use super::parts::{self, PAGE_ROWS, route};
use super::{Page, View};

const GROUPS: [(&str, &[Phase]); 5] = [
    ("running", &[Running, Restarting, Completing, Aborting, Terminating]),
    ("waiting", &[Pending]),
    ("completed", &[Completed]),
    ("failed", &[Failed]),
    ("stopped", &[Aborted, Terminated]),
];
const FAULTED: &str = "faulted";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Query {
    show: String,
    q: String,
    after: Option<String>,
}

pub fn page(view: &View<'_>, query: &Query) -> Page {
    let group = GROUPS.iter().find(|(name, _)| *name == query.show);
    let mut jobs = view.database.search(&Search {
        text: &query.q,
        phases: group.map_or(&[], |(_, phases)| phases),
        down_is_failed: true,
        only_faulted: query.show == FAULTED,
        after: query.after.as_deref(),
        limit: PAGE_ROWS + 1,
        ..Search::default()
    })?;
    let from = |after| route("jobs", &Query { after, ..query.clone() });
    let next = parts::cut(&mut jobs).map(|last| from(Some(last.summary.uid.to_string())));
    let reports = jobs.iter().filter_map(|job| view.report(&job.summary.uid).transpose());
    let reports: Vec<Report> = reports.collect::<Result<_, _>>()?;
    let counts = view.database.count_phases(&query.q)?;
    let count = |phases: &[Phase]| -> u64 {
        phases.iter().filter_map(|phase| counts.get(&phase.to_string())).sum()
    };
    let tab = |show: &str, label: &str, count: Option<u64>| {
        let href = route("jobs", &Query { show: show.into(), q: query.q.clone(), after: None });
        html! {
            a href=(href) aria-current=[(show == query.show).then_some("true")] {
                (label) @if let Some(count) = count { " " b { (count) } }
            }
        }
    };
    let headings = [
        "Job",
        "State",
        "Goodput or progress",
        "Faults",
        "Down",
        "Latest fault",
        "Size",
        "Queue",
        "Submitted",
        "Time",
    ];
    Ok(html! {
        h1 { "Jobs" }
        form.tools role="search" {
            nav.tabs aria-label="Which jobs" {
                (tab("", "all", Some(counts.values().sum())))
                @for (name, phases) in GROUPS { (tab(name, name, Some(count(phases)))) }
                (tab(FAULTED, "with faults", None))
            }
            input type="hidden" name="show" value=(query.show);
            input #search type="search" name="q" value=(query.q) aria-label="Search jobs"
                placeholder="Name, user, queue or UID";
        }
        @if counts.is_empty() && query.q.is_empty() {
            p.empty { "No jobs yet. Start one with " code { "remuster run" } " or " code { "remuster submit" } "." }
        } @else if reports.is_empty() {
            p.empty { "No job matches." }
        } @else {
            (parts::table(&headings, html! { @for report in &reports { (row(report, view.now)) } }))
        }
        (parts::pager(query.after.as_ref().map(|_| from(None)), next))
    })
}

fn row(Report { job, incidents, goodput, .. }: &Report, now: Time) -> Markup {
    let until = job.ended_at_ms.or((!job.phase.has_ended()).then_some(now));
    html! {
        tr data-key=(job.uid) {
            th scope="row" { (parts::job_link(job)) }
            td { (parts::standing(job)) }
            td { @if let Some(tasks) = job.tasks {
                .gauge { (parts::tasks_bar(tasks)) (tasks.succeeded) " of " (tasks.total) }
            } @else if let Some(goodput) = goodput {
                .gauge title=(goodput.sentence()) { (parts::goodput_bar(goodput)) (goodput) }
            } }
            td { @if job.incident_count > 0 { (job.incident_count) } }
            td { @if job.downtime_ms > 0 { (span(job.downtime_ms)) } }
            td.wide { @if let Some(latest) = incidents.last() { (parts::headline(latest, 80)) } }
            td { (job.world_size) }
            td.name { span { (job.queue.as_deref().unwrap_or_default()) } }
            td { (parts::moment(job.created_at_ms)) }
            td { @if let Some(until) = until { (Span(until - job.created_at_ms)) } }
        }
    }
}
