//! A running job's ranks, and their stacks.

use maud::{Markup, html};
use remuster_controller::questions::{Answer, Question};
use remuster_controller::server::api::Refusal;
use remuster_core::model::live::{LiveRank, RankState, Status};
use remuster_core::model::record::Summary;
use remuster_core::text::sentence;
use remuster_core::wording::{ranks, span};
use serde::Deserialize;

use super::{Page, View, job, parts};
use crate::api::live::ask;

const ROWS_MAX: usize = 512;

#[derive(Deserialize)]
pub struct Query {}

pub fn ranks_page(view: &View<'_>, key: &str, _: &Query) -> Page {
    page(view, &view.find(key)?.summary, "Ranks", Question::Status)
}

pub fn stacks_page(view: &View<'_>, key: &str, _: &Query) -> Page {
    page(view, &view.find(key)?.summary, "Stacks", Question::Stacks)
}

fn page(view: &View<'_>, job: &Summary, tab: &str, question: Question) -> Page {
    let (home, server) = (&view.dashboard.home, view.dashboard.server.as_ref());
    let body = match view.wait(ask(home, server, job, view.who.clone(), question)) {
        Ok(Answer::Status(status)) => table(&status),
        Ok(Answer::Stacks(all)) => html! {
            @for group in all { section.card data-key=(group.ranks[0]) {
                h2 { (ranks(&group.ranks)) }
                pre tabindex="0" { (group.stack) }
            } }
        },
        Ok(Answer::Checkpoint(_)) => html! {},
        Err(refusal) if refusal.status == Refusal::FORBIDDEN => return Err(refusal),
        Err(refusal) => html! { p.empty { (parts::prose(&sentence(&refusal.error))) } },
    };
    Ok(html! { (job::heading(job, Some(tab))) (body) })
}

fn table(status: &Status) -> Markup {
    let mut shown: Vec<&LiveRank> = status.ranks.iter().collect();
    if shown.len() > ROWS_MAX {
        // The rank that holds the others up is the one that neither trains nor waits.
        shown.sort_by_key(|rank| matches!(rank.state, RankState::Training | RankState::Waiting));
    }
    let tone = |state| match state {
        RankState::Training | RankState::Finished => "good",
        RankState::Failed | RankState::Frozen => "bad",
        RankState::Waiting | RankState::Held => "warn",
        _ => "idle",
    };
    let rows = html! {
        @for rank in shown.iter().take(ROWS_MAX) { tr data-key=(rank.rank) {
            th scope="row" { (rank.rank) }
            td { (parts::pill(tone(rank.state), rank.state)) }
            td { (parts::node_link(&rank.node)) }
            td { @if let Some(step) = rank.step { (step) } }
            td { @if let Some(rate) = rank.rate() { (rate) } }
            td { @if let Some(ms) = rank.last_step_ago_ms { (span(ms)) " ago" } }
        } }
    };
    html! {
        @if shown.is_empty() { p.empty { "It runs no ranks now." } } @else {
            p.muted { "Last snapshot: " (status.snapshot()) ". Last checkpoint: " (status.checkpoint()) "." }
            (parts::table(&["Rank", "State", "Node", "Step", "Rate", "Last step"], rows))
            @if shown.len() > ROWS_MAX { p.muted { "And " (shown.len() - ROWS_MAX) " more." } }
        }
    }
}
