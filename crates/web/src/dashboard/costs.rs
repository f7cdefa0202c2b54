//! What faults have cost, by node, queue and cause.

use std::time::Duration;

use maud::{Markup, html};
use remuster_controller::server::cluster::Right;
use remuster_core::Time;
use remuster_core::model::cost::{Cost, NamedCost};
use remuster_core::wording::{counted, gpu_time, span};
use serde::Deserialize;

use super::parts::{self, PAGE_ROWS, route};
use super::{Page, View};

/// No days stand for all time.
const PERIODS: [(u32, &str); 4] =
    [(1, "24 hours"), (7, "7 days"), (30, "30 days"), (0, "all time")];

#[derive(Default, Deserialize)]
pub struct Query {
    days: Option<u32>,
}

pub fn page(view: &View<'_>, query: &Query) -> Page {
    view.wait(view.who.require(Right::SeeNodes))?;
    let days = query.days.unwrap_or(7);
    let since = match days {
        0 => Time(0),
        days => view.now - Duration::from_secs(u64::from(days) * 86_400),
    };
    let costs = view.wait(view.who.visible_costs(view.database.costs(since)?));
    let Cost { incidents, .. } = costs.total;
    Ok(html! {
        .title {
            h1 { "Costs" }
            nav.tabs aria-label="Period" {
                @for (own, label) in PERIODS {
                    a href=(route("costs", &[("days", own)])) aria-current=[(own == days).then_some("true")] { (label) }
                }
            }
        }
        @if incidents == 0 { p.empty { "There has been no fault in this time." } } @else {
            p.figure { (gpu_time(costs.total.lost_gpu_ms())) " " small { "lost to " (counted(incidents, "fault")) } }
            @for (by, unnamed, list) in costs.lists() {
                @if !list.is_empty() { section id=(format!("by-{by}")) { h2 { "By " (by) } (table(by, unnamed, list)) } }
            }
        }
    })
}

fn table(by: &str, unnamed: &str, list: &[NamedCost]) -> Markup {
    let most = list.first().map_or(0, |first| first.cost.lost_gpu_ms());
    let rows = html! {
        @for NamedCost { name, cost } in list.iter().take(PAGE_ROWS as usize) { tr data-key=(name.as_deref().unwrap_or_default()) {
            th scope="row" { @match name {
                Some(node) if by == "node" => a.row href=(route("nodes", &[("node", node)])) { (node) },
                Some(name) => span { (name) },
                None => span.muted { (unnamed) },
            } }
            td.wide { .gauge { (parts::stack([("down", cost.lost_gpu_ms())], most)) (gpu_time(cost.lost_gpu_ms())) } }
            td { (cost.incidents) }
            td { (span(cost.down_ms())) }
        } }
    };
    let heading = by[..1].to_uppercase() + &by[1..];
    html! {
        (parts::table(&[&heading, "Lost", "Faults", "Down"], rows))
        @if list.len() > PAGE_ROWS as usize {
            p.muted { "And " (list.len() - PAGE_ROWS as usize) " more, which " code { "remuster nodes --cost" } " lists." }
        }
    }
}
