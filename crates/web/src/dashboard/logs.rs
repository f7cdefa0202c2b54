//! What a job has printed, by rank and attempt.

use maud::{Markup, html};
use remuster_core::model::record::Summary;
use remuster_core::wording::{counted, full_name, shell_word};
use remuster_store::log::{self, Excerpt, Source, Wanted};
use serde::Deserialize;

use super::{Page, View, job, parts};
use remuster_controller::server::api::Refusal;

const LINE_COUNTS: [usize; 3] = [200, 1000, 5000];

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Query {
    /// The numbers are read as text, so that a wrong one leaves the form in place.
    rank: String,
    attempt: String,
    failed: Option<String>,
    q: String,
    lines: usize,
}

pub fn page(view: &View<'_>, key: &str, query: &Query) -> Page {
    let listed = view.find(key)?;
    let (job, rank, attempt) =
        (&listed.summary, query.rank.parse().ok(), query.attempt.parse().ok());
    if !view.may_read_output(job)? {
        return Err(Refusal::not_reader(&job.name));
    }
    if let Some(registry) = &view.dashboard.registry {
        view.wait(registry.gather_logs(job));
    }
    let lines_max = query.lines.clamp(LINE_COUNTS[0], LINE_COUNTS[2]);
    let wanted = Wanted {
        rank,
        attempt,
        text: query.q.clone(),
        only_failed: query.failed.is_some(),
        lines_max,
    };
    let excerpt = log::excerpt(&view.dashboard.home, job, wanted).map_err(|error| {
        Refusal::new(
            Refusal::UNAVAILABLE,
            format!("the log cannot be read: {error}"),
            "see the home",
        )
    })?;
    let (unit, count) = job.tasks.map_or(("Rank", job.world_size), |tasks| ("Task", tasks.total));
    let number = |label: &str, name: &str, value: &str, count: u32| {
        html! { label {
            (label) " "
            input id=(name) type="number" name=(name) min="0" value=(value)
                placeholder={ "all " (count) };
        } }
    };
    let is_wrong = |typed: &str, read: Option<u32>| !typed.is_empty() && read.is_none();
    let wrong =
        [(unit, is_wrong(&query.rank, rank)), ("Attempt", is_wrong(&query.attempt, attempt))];
    Ok(html! {
        (job::heading(job, Some("Logs")))
        form.tools role="search" novalidate {
            (number(unit, "rank", &query.rank, count))
            (number("Attempt", "attempt", &query.attempt, job.attempts))
            @if job.tasks.is_some() {
                label { input #failed type="checkbox" name="failed" checked[query.failed.is_some()]; " Only failed tasks" }
            }
            label { "Lines " select #lines name="lines" {
                @for count in LINE_COUNTS { option selected[count == lines_max] { (count) } }
            } }
            input #search type="search" name="q" value=(query.q) aria-label="Search the log"
                placeholder="Only lines with this text";
        }
        @if listed.logs_pruned { p.notice { "Its logs were deleted to keep the home within its limit." } }
        @match wrong.into_iter().find(|(_, is_wrong)| *is_wrong) {
            Some((what, _)) => p.notice { (what) "s are numbered from 0. Leave the field empty to see all." },
            None => (lines(&excerpt, job, false)),
        }
    })
}

/// A page that stands alone has no script to scroll its log, so its style opens that at the end.
pub fn lines(excerpt: &Excerpt, job: &Summary, stands_alone: bool) -> Markup {
    let (end, count) = (if excerpt.is_head { "first" } else { "last" }, excerpt.lines.len() as u64);
    let before = [None].into_iter().chain(excerpt.lines.iter().map(|line| Some(line.attempt)));
    html! {
        p.muted {
            @if excerpt.gave_up { "Only the " (end) " 256 MiB were searched. " }
            @else if excerpt.has_more { "The " (end) " " (counted(count, "line")) ". " }
            @if excerpt.has_more { code { "remuster logs " (shell_word(&full_name(job))) } " prints all. " }
            @if excerpt.has_gap { "Some output was dropped to stay within the log's limit." }
        }
        @if count == 0 { p.empty { "No lines." } } @else {
            .log.at-end[stands_alone] tabindex="0" role="region" aria-label="Log" data-follow[!excerpt.is_head] { div {
                @for (line, before) in excerpt.lines.iter().zip(before) {
                    @if before != Some(line.attempt) && job.tasks.is_none() { .attempt { "attempt " (line.attempt) } }
                    .line.stderr[matches!(line.source, Source::Stderr { .. })].own[line.source == Source::Remuster] {
                        (parts::clock(line.time))
                        b { @if let Some(rank) = line.source.rank() { (rank) @if line.partial { " partial" } } }
                        span { (line.text) }
                    }
                }
            } }
        }
    }
}
