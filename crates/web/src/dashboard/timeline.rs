//! A job's ranks over time, with its incidents.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::Duration;

use maud::{Markup, html};
use remuster_core::Time;
use remuster_core::journal::goodput::{Course, Spent};
use remuster_core::model::record::{Incident, Report};
use remuster_core::model::time::{Span, millis};
use remuster_core::text::one_line;
use remuster_core::wording::{counted, incident_line};

use super::job::Showing;
use super::parts;

/// In a job with more ranks than this, only the latest culprits have a lane of their own.
const LANES_MAX: usize = 32;
/// A lane is drawn in this many columns, which bounds its size however long the job is.
const COLUMNS: u64 = 1000;
/// Two incident markers closer than this many columns would hide each other.
const MARK_COLUMNS: u64 = 8;
const TICKS: u64 = 4;

#[derive(Clone, Copy)]
struct Window {
    from: Time,
    to: Time,
}

struct Lane {
    label: String,
    /// `None` stands for all the ranks that have no lane of their own.
    rank: Option<u32>,
}

impl Window {
    fn column(self, at: Time) -> u64 {
        let column = u128::from(millis(at - self.from)) * u128::from(COLUMNS);
        (column / u128::from(millis(self.to - self.from).max(1))).min(COLUMNS.into()) as u64
    }

    fn holds(self, at: Time) -> bool {
        (self.from..=self.to).contains(&at)
    }
}

/// Draws the timeline. `chosen` is the index of an incident to zoom in on.
pub fn section(report: &Report, chosen: Option<usize>, showing: &Showing<'_>, now: Time) -> Markup {
    let Some(course) = Course::of(report, now) else { return html! {} };
    let mut window = Window { from: course.from, to: course.to };
    if let Some(position) = chosen {
        let at = report.incidents[position].at_ms;
        let (from, to) = course.outages[position].unwrap_or((at, at));
        let margin = ((to - from) / 2).max(Duration::from_millis(500));
        let from = (from - margin).clamp(course.from, course.to);
        window = Window { from, to: (to + margin).clamp(from, course.to) };
    }
    let visible: Vec<&Incident> =
        report.incidents.iter().filter(|own| window.holds(own.at_ms)).collect();
    let lanes = lanes(report, &visible);
    let has_lane = |rank| lanes.iter().any(|lane| lane.rank == Some(rank));
    let tick = |tick: u64| window.from + (window.to - window.from) / TICKS as u32 * tick as u32;
    let kinds = Spent::ALL.map(|spent| (spent.name(), spent.name().to_owned()));
    html! {
        section.timeline {
            .title {
                h2 { "Timeline" }
                @if chosen.is_some() { a href={ "#/" (parts::job_path(&report.job.uid)) } { "Show the whole job" } }
                (parts::legend(kinds))
            }
            .lanes {
                @for lane in &lanes {
                    @let is_culprit = |own: &&Incident| own.rank.filter(|&rank| has_lane(rank)) == lane.rank;
                    span.label title=(lane.label) { (lane.label) }
                    svg.lane data-lane=(lane.label) {
                        (stretches(report, lane.rank, window, now))
                        (marks(visible.iter().copied().filter(is_culprit), report, window, showing))
                    }
                }
                span.label.muted { "since " (parts::clock(window.from)) }
                .ticks.muted { @for number in 0..=TICKS { span { (Span(tick(number) - window.from)) } } }
            }
        }
    }
}

fn lanes(Report { job, attempt_history, .. }: &Report, visible: &[&Incident]) -> Vec<Lane> {
    if job.tasks.is_some() {
        return vec![Lane { label: counted(job.world_size, "slot"), rank: None }];
    }
    let size = attempt_history.iter().map(|own| own.world_size).fold(job.world_size, u32::max);
    let mut culprits = BTreeMap::new();
    for incident in visible.iter().rev() {
        if let Some(rank) = incident.rank.filter(|_| culprits.len() < LANES_MAX) {
            culprits.entry(rank).or_insert(incident.pod.as_ref());
        }
    }
    let label = |rank: u32| {
        let listed = job.pods.get(rank as usize).filter(|_| job.pods.len() == size as usize);
        let pod = culprits.get(&rank).copied().flatten().or(listed.map(|pod| &pod.name));
        let places = attempt_history.iter().flat_map(|attempt| &attempt.nodes);
        let own = places.filter(|own| (own.first_rank..own.first_rank + own.ranks).contains(&rank));
        let mut nodes: Vec<&str> = own.map(|own| &*own.node).collect();
        nodes.dedup();
        match (pod, &nodes[..]) {
            (Some(pod), _) => pod.clone(),
            (None, []) => format!("rank {rank}"),
            (None, [_] | [_, _] | [_, _, _]) => format!("rank {rank} on {}", nodes.join(", then ")),
            (None, [.., last]) => format!("rank {rank} on {} others, then {last}", nodes.len() - 1),
        }
    };
    let is_small = size as usize <= LANES_MAX;
    let mut ranks: Vec<u32> =
        culprits.keys().copied().chain((0..size).filter(|_| is_small)).collect();
    ranks.sort_unstable();
    ranks.dedup();
    let others = (size as usize).saturating_sub(ranks.len()) as u64;
    let whole = match (ranks.len(), others) {
        (_, 0) => visible.iter().any(|own| own.rank.is_none()).then(|| "whole job".into()),
        (0, all) => Some(format!("all {all}")),
        (_, others) => Some(counted(others, "other")),
    };
    let whole = whole.map(|label| Lane { label, rank: None });
    whole
        .into_iter()
        .chain(ranks.into_iter().map(|rank| Lane { label: label(rank), rank: Some(rank) }))
        .collect()
}

fn stretches(report: &Report, rank: Option<u32>, window: Window, now: Time) -> Markup {
    let course = match rank {
        Some(rank) => Course::of_rank(report, rank, now),
        None => Course::of(report, now),
    };
    let all = course.map(|course| course.stretches).unwrap_or_default();
    // What is drawn last is never hidden, however short it is.
    let path = |spent: Spent| {
        let mut runs: Vec<(u64, u64)> = Vec::new();
        let seen = all
            .iter()
            .filter(|own| own.spent == spent && own.to > window.from && own.from < window.to);
        for stretch in seen {
            let start = window.column(stretch.from).min(COLUMNS - 1);
            let end = window.column(stretch.to).max(start + 1);
            match runs.last_mut().filter(|(_, last)| *last >= start) {
                Some((_, last)) => *last = end.max(*last),
                None => runs.push((start, end)),
            }
        }
        runs.iter().fold(String::new(), |mut path, (start, end)| {
            let _ = write!(path, "M{start} 0H{end}V1H{start}z");
            path
        })
    };
    let paths = Spent::ALL.into_iter().rev().map(|spent| (spent.name(), path(spent)));
    html! {
        svg viewBox={ "0 0 " (COLUMNS) " 1" } preserveAspectRatio="none" aria-hidden="true" {
            @for (class, path) in paths { @if !path.is_empty() { path class=(class) d=(path) {} } }
        }
    }
}

fn marks<'a>(
    incidents: impl Iterator<Item = &'a Incident>,
    report: &Report,
    window: Window,
    showing: &Showing<'_>,
) -> Markup {
    let mut places = BTreeMap::<u64, (&Incident, u64)>::new();
    for incident in incidents {
        let (latest, count) =
            places.entry(window.column(incident.at_ms) / MARK_COLUMNS).or_insert((incident, 0));
        (*latest, *count) = (incident, *count + 1);
    }
    html! {
        @for (incident, count) in places.into_values() {
            // The Tab key skips the markers, since it reaches the same incidents in the list below.
            a href=(showing.incident_link(&report.job.uid, incident.number)) tabindex="-1" {
                circle.mark cx=(parts::percent(window.column(incident.at_ms), COLUMNS)) cy="50%" r="6" {
                    title { (one_line(&incident_line(incident)).replace('`', "")) @if let Some(node) = &incident.node { " (on " (node) ")" } @if count > 1 { " (and " (count - 1) " just before)" } }
                }
            }
        }
    }
}
