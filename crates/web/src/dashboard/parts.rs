//! What several pages are made of. Sizes are SVG attributes, since the pages allow no inline style.

use std::fmt::Display;

use maud::{Markup, html};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use remuster_core::Time;
use remuster_core::model::batch::TaskCounts;
use remuster_core::model::id::Uid;
use remuster_core::model::record::{Goodput, Incident, Phase, Summary};
use remuster_core::model::service::State;
use remuster_core::text::{clipped, one_line, sentence};
use remuster_core::wording::full_name;
use serde::Serialize;

use remuster_controller::server::api::Explanation;

pub const PAGE_ROWS: u32 = 50;

/// The address of a page, with those values of its query that are set.
pub fn route(path: &str, query: &impl Serialize) -> String {
    let query = serde_urlencoded::to_string(query).unwrap_or_default();
    let pairs: Vec<_> =
        query.split('&').filter(|own| !own.is_empty() && !own.ends_with('=')).collect();
    format!("#/{path}{}{}", if pairs.is_empty() { "" } else { "?" }, pairs.join("&"))
}

pub fn job_path(uid: &Uid) -> String {
    let part = |part| utf8_percent_encode(part, NON_ALPHANUMERIC).to_string();
    format!("jobs/{}", uid.split('-').map(part).collect::<Vec<_>>().join("-"))
}

pub fn job_link(job: &Summary) -> Markup {
    html! { a.row href={ "#/" (job_path(&job.uid)) } title={ "UID " (job.uid) } { (full_name(job)) } }
}

pub fn node_link(node: &str) -> Markup {
    html! { a href=(route("nodes", &[("node", node)])) { (node) } }
}

/// A timestamp, which the page's script rewrites for the reader's time zone.
pub fn moment(time: Time) -> Markup {
    stamp(time, "%Y-%m-%d %H:%M:%S UTC", None)
}

pub fn clock(time: Time) -> Markup {
    stamp(time, "%H:%M:%S", Some("clock"))
}

fn stamp(time: Time, format: &str, class: Option<&str>) -> Markup {
    let time = jiff::Timestamp::from_millisecond(time.0.cast_signed()).unwrap_or_default();
    html! { time class=[class] datetime=(time) { (time.strftime(format)) } }
}

/// `tone` is `good`, `busy`, `warn`, `bad` or `idle`.
pub fn pill(tone: &str, text: impl Display) -> Markup {
    html! { span class={ "pill " (tone) } { (text.to_string()) } }
}

/// The badge for a job. A service shows its state, which says more than its phase.
pub fn standing(job: &Summary) -> Markup {
    match job.service.as_ref().map(|service| service.state) {
        Some(state @ State::Healthy) => pill("good", state),
        Some(state @ (State::Degraded | State::Redeploying)) => pill("warn", state),
        Some(state @ State::Starting) if job.attempts > 0 => pill(tone(job.phase), state),
        Some(state @ State::Failed) => pill("bad", state),
        _ => pill(tone(job.phase), job.phase_word()),
    }
}

fn tone(phase: Phase) -> &'static str {
    match phase {
        Phase::Completed => "good",
        Phase::Running | Phase::Completing => "busy",
        Phase::Restarting => "warn",
        Phase::Failed => "bad",
        _ => "idle",
    }
}

/// `part` as a percentage of `whole`, capped at 100.
pub fn percent(part: u64, whole: u64) -> String {
    format!("{:.2}%", (part as f64 * 100.0 / whole.max(1) as f64).min(100.0))
}

/// A stacked bar, with a CSS class for each part. Screen readers skip it, so callers also give the numbers.
pub fn stack<'a>(parts: impl IntoIterator<Item = (&'a str, u64)>, whole: u64) -> Markup {
    let placed = parts.into_iter().filter(|(_, size)| *size > 0).scan(0, |end, (class, size)| {
        Some((class, std::mem::replace(end, size.saturating_add(*end)), size))
    });
    html! {
        svg.bar aria-hidden="true" {
            @for (class, start, size) in placed {
                rect class=(class) x=(percent(start, whole)) width=(percent(size, whole)) height="100%" {}
            }
        }
    }
}

pub fn legend<'a>(entries: impl IntoIterator<Item = (&'a str, String)>) -> Markup {
    html! { ul.legend { @for (class, text) in entries { li { i class=(class) {} (text) } } } }
}

pub fn goodput_bar(goodput: &Goodput) -> Markup {
    stack([("working", goodput.kept_ms)].into_iter().chain(goodput.losses()), goodput.wall_ms)
}

pub fn tasks_bar(tasks: TaskCounts) -> Markup {
    stack([("working", tasks.succeeded.into()), ("down", tasks.failed.into())], tasks.total.into())
}

pub fn headline(incident: &Incident, chars_max: usize) -> Markup {
    prose(&clipped(&one_line(&incident.headline()), chars_max))
}

pub fn holdup(explanation: &Explanation) -> Markup {
    html! {
        @if explanation.never { (pill("bad", "can never fit")) " " }
        (prose(&sentence(&explanation.cause)))
        @if let Some(remedy) = &explanation.remedy { " " span.muted { (prose(&sentence(remedy))) } }
    }
}

/// A message, in which backticks mark commands and names. It may quote coloured output, and may be clipped.
pub fn prose(text: &str) -> Markup {
    let text = one_line(text);
    let is_paired = text.matches('`').count().is_multiple_of(2) || text.ends_with('…');
    html! {
        @if is_paired {
            @for (position, part) in text.split('`').enumerate() {
                @if position % 2 == 1 { code { (part) } } @else { (part) }
            }
        } @else { (text) }
    }
}

pub fn table(headings: &[&str], rows: Markup) -> Markup {
    html! {
        .scroll { table {
            thead { tr { @for heading in headings { th scope="col" { (heading) } } } }
            tbody { (rows) }
        } }
    }
}

/// Links to the first page and to the next, for those that are given.
pub fn pager(first: Option<String>, next: Option<String>) -> Markup {
    html! {
        nav.pager aria-label="Pages" {
            @if let Some(first) = first { a href=(first) { "First page" } }
            @if let Some(next) = next { a href=(next) rel="next" { "Next page" } }
        }
    }
}

/// Trims rows that were fetched with one extra to a page. Returns the page's last row if more follow.
pub fn cut<T>(rows: &mut Vec<T>) -> Option<&T> {
    let has_more = rows.len() > PAGE_ROWS as usize;
    rows.truncate(PAGE_ROWS as usize);
    rows.last().filter(|_| has_more)
}
