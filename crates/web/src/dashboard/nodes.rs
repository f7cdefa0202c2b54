//! The map of nodes and devices, and the history of each.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use maud::{Markup, html};
use remuster_core::Time;
use remuster_core::health::{Ledger, PastState, State};
use remuster_core::model::resources::{Amount, PODS};
use remuster_core::model::time::{Span, millis};
use remuster_core::text::{clipped, natural};
use remuster_core::wording::{counted, remedy};
use remuster_store::JobIncident;
use serde::Deserialize;

use super::parts::{self, PAGE_ROWS, route};
use super::{Page, View};
use remuster_controller::server::api::NodeState;

/// With more nodes than this, they are drawn as small squares without labels.
const LABELLED_MAX: usize = 64;
const INCIDENTS_MAX: u32 = 20;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Query {
    node: Option<String>,
    q: String,
}

/// A node, and those of its devices of which anything is known.
struct Machine<'a> {
    name: &'a str,
    entries: Vec<&'a NodeState>,
}

impl Machine<'_> {
    fn own(&self) -> Option<&NodeState> {
        self.entries.iter().copied().find(|entry| entry.device.is_none())
    }

    fn state(&self) -> State {
        self.own().map_or(State::Healthy, |own| own.state)
    }

    fn bad_devices(&self) -> u64 {
        let devices = self.entries.iter().filter(|entry| entry.device.is_some());
        devices.filter(|device| device.state != State::Healthy).count() as u64
    }
}

pub fn page(view: &View<'_>, query: &Query) -> Page {
    view.wait(view.who.require(remuster_controller::server::cluster::Right::SeeNodes))?;
    let mut ledger = Ledger::default();
    view.database.load_ledger(&mut ledger)?;
    let mut entries = NodeState::with_mended(&ledger, view.now);
    NodeState::add_use(&mut entries, view.survey()?.into_iter().flat_map(|survey| survey.nodes));
    let mut machines: Vec<Machine<'_>> = (entries.chunk_by(|a, b| a.name == b.name))
        .map(|own| Machine { name: &own[0].name, entries: own.iter().collect() })
        .collect();
    machines.sort_by_cached_key(|machine| natural(machine.name));
    let mut counts = BTreeMap::<State, u64>::new();
    machines.iter().for_each(|machine| *counts.entry(machine.state()).or_default() += 1);
    let bad_devices: u64 = machines.iter().map(Machine::bad_devices).sum();
    let names =
        State::ALL.map(|state| (state.to_string(), counts.get(&state).copied().unwrap_or(0)));
    let legend = names.iter().map(|(name, count)| (&**name, format!("{count} {name}")));
    let legend =
        legend.chain([("device", format!("{} out of use", counted(bad_devices, "device")))]);
    let chosen = machines.iter().find(|machine| Some(machine.name) == query.node.as_deref());
    let incidents = chosen.map(|own| view.incidents_on(own.name, INCIDENTS_MAX)).transpose()?;
    let text = query.q.trim().to_lowercase();
    let shown: Vec<_> =
        machines.iter().filter(|own| own.name.to_lowercase().contains(&text)).collect();
    let link = |name: &str| route("nodes", &[("node", name), ("q", &query.q)]);
    // The map is one stop for the Tab key, and arrows move within it.
    let stop = chosen
        .filter(|own| shown.iter().any(|other| other.name == own.name))
        .or(shown.first().copied());
    Ok(html! {
        h1 { "Nodes" }
        form.tools role="search" {
            (parts::legend(legend))
            input #search type="search" name="q" value=(query.q) aria-label="Search nodes" placeholder="Name";
        }
        @if machines.is_empty() { p.empty { "No job has used a node yet." } }
        @else if shown.is_empty() { p.empty { "No node matches." } }
        .map.labelled[shown.len() <= LABELLED_MAX] role="group" aria-label="Map of nodes" {
            @for machine in &shown {
                @let (state, devices) = (machine.state(), machine.bad_devices());
                @let devices = (devices > 0).then(|| format!(", {} out", counted(devices, "device")));
                a class={ (state) @if devices.is_some() { " device" } } href=(link(machine.name))
                    data-key=(machine.name)
                    tabindex=(if stop.is_some_and(|own| own.name == machine.name) { 0 } else { -1 })
                    aria-current=[(Some(machine.name) == query.node.as_deref()).then_some("true")]
                    title={ (machine.name) ": " (state) (devices.as_deref().unwrap_or_default()) } {
                    @if shown.len() <= LABELLED_MAX {
                        b { (machine.name) } small { (state) (devices.as_deref().unwrap_or_default()) }
                    }
                }
            }
        }
        @if let Some((machine, incidents)) = chosen.zip(incidents) { (detail(machine, &incidents, view.now)) }
        @else if let Some(node) = &query.node { p.notice { "Nothing is known of a node " (node) "." } }
        (troubled(&shown, view.now))
    })
}

fn pill(state: State) -> Markup {
    let tone = match state {
        State::Healthy => "good",
        State::Probation => "busy",
        State::Suspect | State::Held => "warn",
        State::Quarantined => "bad",
    };
    parts::pill(tone, state)
}

/// A bar that shows the states of a node or device from `from` until `now`.
fn strip(history: &[PastState], from: Time, now: Time) -> Markup {
    let ends = history.iter().skip(1).map(|spell| spell.since_ms).chain([now]);
    let whole = millis(now - from);
    let spells = history
        .iter()
        .zip(ends)
        .map(|(spell, end)| (spell.state.to_string(), millis(end - spell.since_ms)));
    let unknown =
        ("unknown".to_owned(), history.first().map_or(0, |first| millis(first.since_ms - from)));
    let spells: Vec<_> = [unknown].into_iter().chain(spells).collect();
    parts::stack(spells.iter().map(|(class, ms)| (&**class, *ms)), whole)
}

/// The table of the nodes and devices that have ever been unhealthy, worst first.
fn troubled(machines: &[&Machine<'_>], now: Time) -> Markup {
    let was_doubted =
        |entry: &&NodeState| entry.history.iter().any(|own| own.state != State::Healthy);
    let mut entries: Vec<&NodeState> =
        machines.iter().flat_map(|own| own.entries.iter().copied()).filter(was_doubted).collect();
    entries.sort_by_key(|entry| Reverse((entry.state, entry.since_ms)));
    let more = entries.len().saturating_sub(PAGE_ROWS as usize);
    entries.truncate(PAGE_ROWS as usize);
    let starts = entries.iter().filter_map(|entry| entry.history.first());
    let Some(from) = starts.map(|spell| spell.since_ms).min() else { return html! {} };
    let rows = html! {
        @for entry in entries { tr data-key={ (entry.name) "/" (entry.device.as_deref().unwrap_or_default()) } {
            th scope="row" { a.row href=(route("nodes", &[("node", &entry.name)])) { (entry.name) } }
            td { (entry.device.as_deref().unwrap_or_default()) }
            td { (pill(entry.state)) }
            td { (strip(&entry.history, from, now)) }
            td { (parts::moment(entry.since_ms)) }
            td.wide { (parts::prose(&clipped(entry.reason.as_deref().unwrap_or_default(), 200))) }
        } }
    };
    let history = format!("The last {}", Span(now - from));
    html! { section {
        h2 { "With a record of faults" }
        (parts::table(&["Node", "Device", "State", &history, "Since", "Reason"], rows))
        @if more > 0 { p.muted { "And " (more) " more, which the search finds." } }
    } }
}

fn detail(machine: &Machine<'_>, incidents: &[JobIncident], now: Time) -> Markup {
    let mut spells: Vec<_> = (machine.entries.iter())
        .flat_map(|entry| entry.history.iter().map(|spell| (entry.device.as_deref(), spell)))
        .collect();
    spells.reverse();
    spells.sort_by_key(|(_, spell)| Reverse(spell.since_ms));
    let history = html! {
        @for (device, spell) in spells { tr {
            td { (parts::moment(spell.since_ms)) }
            td { (device.unwrap_or_default()) }
            td { (pill(spell.state)) }
            td.wide { (parts::prose(spell.reason.as_deref().unwrap_or("first seen"))) }
        } }
    };
    let faults = html! {
        @for JobIncident { name, uid, incident } in incidents { tr {
            td { (parts::moment(incident.at_ms)) }
            td { a href=(route(&parts::job_path(uid), &[("incident", incident.number)])) { (name) } }
            td.wide { (parts::headline(incident, 200)) }
            td.wide { (remedy(incident)) }
        } }
    };
    let own = machine.own();
    let offer = own.and_then(|own| own.capacity.as_ref().zip(own.used.as_ref()));
    html! {
        section.card #node {
            .title {
                h2 { (machine.name) }
                (pill(machine.state()))
                @if let Some(until) = own.and_then(|own| own.until_ms) { span.muted { "for " (Span(until - now)) " more" } }
            }
            @if let Some((capacity, used)) = offer {
                @for (name, amount) in capacity.iter().filter(|(name, _)| *name != PODS) {
                    .gauge {
                        (parts::stack([("used", used.get(name))], amount))
                        (Amount(name, used.get(name)).number()) " of " (Amount(name, amount)) " in use"
                    }
                }
            }
            (parts::table(&["Since", "Device", "State", "Reason"], history))
            @if !incidents.is_empty() { (parts::table(&["Fault", "Job", "Cause", "Remedy"], faults)) }
        }
    }
}
