//! `remuster nodes`

use std::process::ExitCode;

use remuster_controller::server::api::{NodeState, QuarantineOptions, Refusal};
use remuster_controller::wall_clock;
use remuster_core::health::{Ledger, Subject};
use remuster_store::{Database, Home};

use crate::client::{Client, Server, escaped, with_query};
use crate::display::{describe, print_json, print_lines};
use crate::read::Source;
use remuster_launcher::{Error, Result, say};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    costs: crate::costs::Flags,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: Server,
}

#[derive(Clone, clap::Subcommand)]
enum Action {
    /// Start no more ranks on a node, or on one of its devices
    Quarantine {
        #[arg(value_parser = crate::args::values::name)]
        node: String,
        #[arg(long)]
        device: Option<String>,
        #[arg(long, default_value = QuarantineOptions::REASON_DEFAULT)]
        reason: String,
    },
    /// Put a node and its devices back in use, or only one device
    Release {
        node: String,
        #[arg(long)]
        device: Option<String>,
    },
}

impl Action {
    fn send(&self, client: &Client) -> Result<ExitCode> {
        let (verb, node, device, reason) = match self.clone() {
            Action::Quarantine { node, device, reason } => {
                ("quarantine", node, device, Some(reason))
            }
            Action::Release { node, device } => ("release", node, device, None),
        };
        let path = format!("/v1/nodes/{}/{verb}", escaped(&node));
        let path = with_query(&path, &QuarantineOptions { device, reason });
        client.post::<Vec<NodeState>>(&path, Vec::new()).map(|_| ExitCode::SUCCESS)
    }
}

pub fn main(args: Args) -> Result<ExitCode> {
    let home = remuster_launcher::home()?;
    let list = |rows: &[NodeState]| match args.costs.cost {
        true => crate::costs::show(&args.costs, &Source::open(&args.server)?, rows, args.json)
            .map(|()| ExitCode::SUCCESS),
        false => list(rows, &home, args.json),
    };
    if let Some(client) = args.server.named()? {
        return match &args.action {
            None => list(&client.get::<Vec<_>>("/v1/nodes")?),
            Some(action) => action.send(&client),
        };
    }
    let failed = |error| Error::home(&home, error);
    let mut ledger = Ledger::default();
    let database = Database::open_existing(&home).map_err(failed)?;
    database.iter().try_for_each(|database| database.load_ledger(&mut ledger)).map_err(failed)?;
    let Some(action) = args.action.clone() else {
        return list(&with_use(&ledger, &args.server));
    };
    if let Action::Quarantine { node, .. } = &action
        && ledger.get(&Subject::node(node)).is_none()
    {
        say(&format!("No job has used a node named `{node}` yet; none will now."));
    }
    // A running server makes the change itself. It would notice one in the database only later, and might
    // place a job meanwhile.
    if args
        .server
        .any()
        .ok()
        .flatten()
        .is_some_and(|client| action.send(&client.impatient()).is_ok())
    {
        return Ok(ExitCode::SUCCESS);
    }
    match action {
        Action::Quarantine { node, device, reason } => {
            ledger.quarantine(wall_clock(), Subject { node, device }, &reason);
        }
        Action::Release { node, device } => {
            if !ledger.release_all(wall_clock(), &node, device.as_deref()) {
                return Err(Refusal::unknown_subject(&Subject { node, device }).into());
            }
        }
    }
    Database::open(&home).and_then(|mut database| database.save_ledger(&ledger)).map_err(failed)?;
    Ok(ExitCode::SUCCESS)
}

/// The nodes' health from the ledger, which is the fresher source, with their usage from the server if one
/// answers.
fn with_use(ledger: &Ledger, server: &Server) -> Vec<NodeState> {
    let mut rows = NodeState::all(ledger, wall_clock());
    let offered = server
        .any()
        .ok()
        .flatten()
        .and_then(|client| client.impatient().get::<Vec<NodeState>>("/v1/nodes").ok());
    NodeState::add_use(&mut rows, offered.into_iter().flatten());
    rows
}

fn list(rows: &[NodeState], home: &Home, json: bool) -> Result<ExitCode> {
    if json {
        print_json(&rows)?;
    } else if rows.is_empty() {
        say(&format!("No job in {} has used a node yet.", home.path().display()));
    } else {
        let cells = |row: &NodeState| {
            let state = row.state.to_string();
            let until = row.until_ms.map(|until| format!(" until {}", describe::local_time(until)));
            let sick = row.sick.then(|| " (sick)".to_owned());
            let state = state + &until.or(sick).unwrap_or_default();
            [
                row.name.clone(),
                row.device.clone().unwrap_or("-".into()),
                state,
                row.used.as_ref().map_or("-".into(), describe::resources),
                row.capacity.as_ref().map_or("-".into(), describe::resources),
                describe::local_time(row.since_ms),
                row.reason.clone().unwrap_or_default(),
            ]
        };
        let header =
            ["NODE", "DEVICE", "STATE", "USED", "CAPACITY", "SINCE", "REASON"].map(String::from);
        print_lines(&describe::table(
            &[header].into_iter().chain(rows.iter().map(cells)).collect::<Vec<_>>(),
        ))?;
    }
    Ok(ExitCode::SUCCESS)
}
