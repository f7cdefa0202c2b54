//! Queues against their guarantees, and why each job waits.

use std::collections::BTreeSet;

use maud::{Markup, html};
use remuster_core::model::record::{Phase, Summary};
use remuster_core::model::resources::{Amount, PODS, Resources};
use remuster_core::model::time::Span;
use remuster_store::Search;
use serde::{Deserialize, Serialize};

use super::parts::{self, PAGE_ROWS, route};
use super::{Page, View};
use remuster_controller::server::api::Explanation;
use remuster_controller::server::api::{QueueView, Queues};
use remuster_controller::server::cluster::Right;

/// The most queues to show. Placement rules can create one for each user.
const QUEUES_MAX: usize = 200;

#[derive(Default, Serialize, Deserialize)]
pub struct Query {
    queue: Option<String>,
    after: Option<String>,
}

pub fn page(view: &View<'_>, query: &Query) -> Page {
    view.wait(view.who.require(Right::SeeJobs { namespace: None }))?;
    let Some(survey) = view.survey()? else {
        return Ok(
            html! { h1 { "Queues" } p.empty { "Only the dashboard of " code { "remuster server" } " has queues." } },
        );
    };
    let Queues { mut queues, problems } = survey.queues;
    let mut offered = Resources::default();
    survey.nodes.iter().filter_map(|node| node.capacity.as_ref()).for_each(|own| offered.add(own));
    let all = queues.len();
    if all > QUEUES_MAX {
        queues.retain(|queue| queue.running + queue.waiting > 0);
        queues.truncate(QUEUES_MAX);
    }
    Ok(html! {
        h1 { "Queues" }
        @for problem in &problems {
            p.notice { "The queue file has an error, so the earlier queues stay in force. " (parts::prose(&problem.to_string())) }
        }
        @if all == 0 { p.muted { "This backend has queues of its own." } } @else {
            (parts::legend([("used", "used".into()), ("borrowed", "beyond the guarantee".into()), ("owed", "guaranteed and unused".into())]))
            (parts::table(&["Queue", "Running", "Waiting", "Use"], html! { @for queue in &queues { (row(queue, &offered)) } }))
            @if all > queues.len() { p.muted { "Of " (all) " queues, only some that have jobs are shown." } }
        }
        (waiting(view, query)?)
    })
}

fn row(queue: &QueueView, offered: &Resources) -> Markup {
    let amounts = [&queue.used, &queue.guaranteed, &queue.pending];
    let named = amounts.into_iter().flat_map(Resources::iter).filter(|(_, amount)| *amount > 0);
    let names: BTreeSet<&str> = named.map(|(name, _)| name).filter(|name| *name != PODS).collect();
    html! { tr data-key=(queue.path) {
        th scope="row" {
            @if queue.leaf { a.row href=(route("queues", &[("queue", &queue.path)])) { (queue.path) } }
            @else { span { (queue.path) } }
            @if queue.draining { " " (parts::pill("warn", "draining")) }
        }
        td { (queue.running) }
        td { (queue.waiting) }
        td.wide { @for name in names { (gauge(queue, name, offered.get(name))) } }
    } }
}

fn gauge(queue: &QueueView, name: &str, offered: u64) -> Markup {
    let [used, guaranteed, pending] =
        [&queue.used, &queue.guaranteed, &queue.pending].map(|amounts| amounts.get(name));
    let max = queue.max.0.get(name).copied();
    let number = |amount| Amount(name, amount).number();
    let within = if guaranteed == 0 { used } else { used.min(guaranteed) };
    let parts =
        [("used", within), ("borrowed", used - within), ("owed", guaranteed.saturating_sub(used))];
    html! { .gauge {
        (parts::stack(parts, offered.max(used).max(guaranteed)))
        span {
            (Amount(name, used)) " used"
            @if guaranteed > 0 { ", " (number(guaranteed)) " guaranteed" }
            @if let Some(max) = max { ", at most " (number(max)) }
            @if pending > 0 { ", " (number(pending)) " asked for" }
        }
    } }
}

fn waiting(view: &View<'_>, query: &Query) -> Page {
    let mut jobs = view.database.search(&Search {
        phases: &[Phase::Pending, Phase::Restarting],
        queue: query.queue.as_deref(),
        oldest_first: true,
        after: query.after.as_deref(),
        limit: PAGE_ROWS + 1,
        ..Search::default()
    })?;
    let from = |after| route("queues", &Query { queue: query.queue.clone(), after });
    let next = parts::cut(&mut jobs).map(|last| from(Some(last.summary.uid.to_string())));
    // Jobs are explained one at a time, so that the engine can handle a fault between any two.
    let explain = |job: &Summary| match view.holdup(job)? {
        Some(holdup) => Ok(holdup),
        None => view.show(Explanation::of(job), job),
    };
    let holdups = jobs.iter().map(|job| explain(&job.summary)).collect::<Result<Vec<_>, _>>()?;
    let rows = html! {
        @for (job, holdup) in jobs.iter().map(|job| &job.summary).zip(holdups) { tr data-key=(job.uid) {
            th scope="row" { (parts::job_link(job)) }
            td.name { span { (job.queue.as_deref().unwrap_or_default()) } }
            td.name { span { (job.user.as_deref().unwrap_or_default()) } }
            td { (Span(view.now - job.created_at_ms)) }
            td.wide { (parts::holdup(&holdup)) }
        } }
    };
    Ok(html! { section {
        .title {
            h2 { "Waiting jobs" @if let Some(queue) = &query.queue { " of " (queue) } }
            @if query.queue.is_some() { a href="#/queues" { "Show all queues" } }
        }
        @if jobs.is_empty() { p.empty { "No job waits." } }
        @else { (parts::table(&["Job", "Queue", "User", "Age", "Why"], rows)) }
        (parts::pager(query.after.as_ref().map(|_| from(None)), next))
    } })
}
