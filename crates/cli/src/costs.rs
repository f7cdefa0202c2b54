//! `remuster nodes --cost`

use std::collections::BTreeMap;
use std::time::Duration;

use remuster_controller::server::api::{CostOptions, NodeState};
use remuster_controller::wall_clock;
use remuster_core::model::cost::{Cost, Costs, NamedCost};
use remuster_core::model::time::Span;
use remuster_core::wording::{counted, gpu_time, span};
use remuster_launcher::{Error, Result, say};
use serde::Serialize;

use crate::client::with_query;
use crate::display::{describe, print_json, print_lines};
use crate::read::Source;

#[derive(clap::Args)]
pub struct Flags {
    /// Show the GPU time that faults have cost by node, queue and cause, the costliest first
    #[arg(long)]
    pub cost: bool,
    /// Count only the faults of this last period, such as 7d [default: all]
    #[arg(long, value_name = "DURATION", value_parser = crate::remove::age, requires = "cost")]
    since: Option<Duration>,
    /// Show only this list [default: all three, or with --json the nodes]
    #[arg(long, value_parser = ["node", "queue", "cause"], requires = "cost")]
    by: Option<String>,
}

/// A node's row in JSON. A node that has left the cluster has only its name and its cost.
#[derive(Serialize)]
#[serde(untagged)]
enum Row<'a> {
    Known {
        #[serde(flatten)]
        node: &'a NodeState,
        #[serde(flatten)]
        cost: Cost,
    },
    Gone(&'a NamedCost),
}

pub fn show(flags: &Flags, source: &Source, nodes: &[NodeState], json: bool) -> Result<()> {
    let since_ms = flags.since.map(|period| wall_clock() - period).unwrap_or_default();
    let costs = match source {
        Source::Server(client) => {
            client.get(&with_query("/v1/costs", &CostOptions { since_ms }))?
        }
        Source::Home(_, None) => Costs::default(),
        Source::Home(home, Some(database)) => {
            database.costs(since_ms).map_err(|error| Error::home(home, error))?
        }
    };
    let whole = nodes.iter().filter(|node| node.device.is_none());
    let mut nodes: BTreeMap<&str, &NodeState> = whole.map(|node| (&*node.name, node)).collect();
    let period = flags.since.map(|period| format!(" in the last {}", Span(period)));
    let period = period.unwrap_or_default();
    match (json, flags.by.as_deref()) {
        (true, Some("queue")) => print_json(&costs.queues),
        (true, Some("cause")) => print_json(&costs.causes),
        (true, _) => {
            let costly = costs.nodes.iter().filter_map(|own| {
                let known = nodes.remove(own.name.as_deref()?);
                Some(known.map_or(Row::Gone(own), |node| Row::Known { node, cost: own.cost }))
            });
            let mut rows: Vec<_> = costly.collect();
            rows.extend(nodes.into_values().map(|node| Row::Known { node, cost: Cost::default() }));
            print_json(&rows)
        }
        (false, _) if costs.total.incidents == 0 => {
            say(&format!("There has been no fault{period}."));
            Ok(())
        }
        (false, only) => {
            let (faults, lost) =
                (counted(costs.total.incidents, "fault"), costs.total.lost_gpu_ms());
            let mut lines = vec![format!("{faults}{period} cost {}.", gpu_time(lost))];
            for (by, unnamed, list) in costs.lists() {
                if only.is_none_or(|only| only == by)
                    && list.iter().any(|own| own.name.is_some() || by == "node" || only.is_some())
                {
                    lines.push(String::new());
                    lines.extend(table(by, unnamed, list, Some(&nodes).filter(|_| by == "node")));
                }
            }
            print_lines(&lines)
        }
    }
    .map_err(Error::from)
}

fn table(
    by: &str,
    unnamed: &str,
    list: &[NamedCost],
    nodes: Option<&BTreeMap<&str, &NodeState>>,
) -> Vec<String> {
    let header = [&by.to_uppercase(), "STATE", "FAULTS", "DOWN", "LOST"].map(String::from);
    let row = |NamedCost { name, cost }: &NamedCost| {
        let node = nodes.zip(name.as_deref()).and_then(|(nodes, name)| nodes.get(name));
        [
            name.clone().unwrap_or_else(|| format!("({unnamed})")),
            node.map_or("-".into(), |node| node.state.to_string()),
            cost.incidents.to_string(),
            span(cost.down_ms()).to_string(),
            gpu_time(cost.lost_gpu_ms()),
        ]
    };
    describe::table(&[header].into_iter().chain(list.iter().map(row)).collect::<Vec<_>>())
}
