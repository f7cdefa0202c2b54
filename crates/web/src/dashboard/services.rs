//! Model services and their instances.

use maud::{Markup, html};
use remuster_core::model::record::Phase::*;
use remuster_core::model::record::Summary;
use remuster_core::model::service::{ServiceSummary, Traffic};
use remuster_core::text::sentence;
use remuster_core::wording::{counted, downtime};
use remuster_store::Search;
use serde::{Deserialize, Serialize};

use super::job::{self, Showing};
use super::parts::{self, PAGE_ROWS, route};
use super::{Page, View};

#[derive(Default, Serialize, Deserialize)]
pub struct Query {
    after: Option<String>,
}

pub fn page(view: &View<'_>, query: &Query) -> Page {
    let mut jobs = view.database.search(&Search {
        phases: &[Pending, Running, Restarting, Aborting, Aborted, Terminating, Failed],
        only_services: true,
        after: query.after.as_deref(),
        limit: PAGE_ROWS + 1,
        ..Search::default()
    })?;
    let from = |after| route("services", &Query { after });
    let next = parts::cut(&mut jobs).map(|last| from(Some(last.summary.uid.to_string())));
    let surveyed = view.survey()?.map(|survey| survey.services).unwrap_or_default();
    let traffic = |job: &Summary| {
        let own =
            surveyed.iter().find(|own| own.name == job.name && own.namespace == job.namespace());
        own.filter(|_| !job.phase.has_ended()).map_or(&[][..], |own| &own.traffic)
    };
    Ok(html! {
        h1 { "Services" }
        @if jobs.is_empty() { p.empty { "There is no model service." } }
        @for job in jobs.iter().map(|job| &job.summary) {
            @if let Some(service) = &job.service { (card(job, service, traffic(job))) }
        }
        (parts::pager(query.after.as_ref().map(|_| from(None)), next))
    })
}

fn card(job: &Summary, service: &ServiceSummary, routers: &[(String, Traffic)]) -> Markup {
    let total = |count: fn(&Traffic) -> u64| routers.iter().map(|(_, own)| count(own)).sum::<u64>();
    html! {
        article.card data-key=(job.uid) {
            .title { h2 { (parts::job_link(job)) } (parts::standing(job)) code { (service.listen) } }
            @if let Some(reason) = job.reason.as_ref().or(service.reason.as_ref()) { p.notice { (parts::prose(&sentence(reason))) } }
            dl.facts {
                @for stage in &service.stages {
                    dt { (stage.name) }
                    dd.gauge {
                        (parts::stack([("working", stage.ready.into())], stage.replicas.into()))
                        (stage.ready) " of " (stage.replicas) " ready"
                    }
                }
                dt { "Faults" } dd {
                    @if job.incident_count == 0 { "none" } @else {
                        a href={ "#/" (parts::job_path(&job.uid)) } { (counted(job.incident_count, "fault")) }
                    }
                    ", " (downtime(job))
                }
                @if !routers.is_empty() {
                    dt { "Requests" }
                    dd {
                        (total(|own| own.answered)) " answered, " (total(|own| own.replayed)) " replayed, "
                        (total(|own| own.refused)) " refused, " (total(|own| own.cut)) " cut, "
                        (total(|own| own.waiting)) " waiting"
                    }
                }
            }
            @if !job.pods.is_empty() { (job::pods(job, &Showing::Live { query: &job::Query::default() })) }
        }
    }
}
