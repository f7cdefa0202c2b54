//! `remuster nodes`

use std::process::ExitCode;

use remuster_controller::wall_clock;
use remuster_core::Time;
use remuster_core::health::{Ledger, State, Subject};
use remuster_store::{Database, Home};
use serde::Serialize;

use crate::error::{self, Error, Result, say};
use crate::read::{describe, print_json, print_lines};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Start no more ranks on a node, or on one of its devices
    Quarantine {
        #[arg(value_parser = crate::run::values::name)]
        node: String,
        #[arg(long)]
        device: Option<String>,
        #[arg(long, default_value = "quarantined by hand")]
        reason: String,
    },
    /// Put a node and its devices back in use, or only one device
    Release {
        node: String,
        #[arg(long)]
        device: Option<String>,
    },
}

#[derive(Serialize)]
struct Row<'a> {
    name: &'a str,
    device: Option<&'a str>,
    state: State,
    sick: bool,
    reason: Option<&'a str>,
    since_ms: Time,
    until_ms: Option<Time>,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let home = error::home()?;
    let failed = |error| Error::home(&home, error);
    let mut ledger = Ledger::default();
    let database = Database::open_existing(&home).map_err(failed)?;
    database.iter().try_for_each(|database| database.load_ledger(&mut ledger)).map_err(failed)?;
    match args.action {
        None => return list(&ledger, &home, args.json),
        Some(Action::Quarantine { node, device, reason }) => {
            if ledger.get(&Subject::node(&node)).is_none() {
                say(&format!("No job has used a node named `{node}` yet; none will now."));
            }
            ledger.quarantine(wall_clock(), Subject { node, device }, &reason);
        }
        Some(Action::Release { node, device }) => release(&mut ledger, &node, device.as_deref())?,
    }
    Database::open(&home).and_then(|mut database| database.save_ledger(&ledger)).map_err(failed)?;
    Ok(ExitCode::SUCCESS)
}

fn release(ledger: &mut Ledger, node: &str, device: Option<&str>) -> Result<()> {
    let now = wall_clock();
    let named = ledger.entries().filter(|(subject, _)| {
        subject.node == node && (device.is_none() || subject.device.as_deref() == device)
    });
    let named: Vec<(Subject, State)> =
        named.map(|(subject, health)| (subject.clone(), health.state(now))).collect();
    if named.is_empty() {
        let what = device
            .map_or(format!("node `{node}`"), |device| format!("device `{device}` of `{node}`"));
        return Err(Error::input(
            format!("nothing is known of a {what}"),
            "`remuster nodes` lists the names",
        ));
    }
    named
        .into_iter()
        .filter(|(_, state)| *state > State::Probation)
        .for_each(|(subject, _)| ledger.release(now, subject));
    Ok(())
}

fn list(ledger: &Ledger, home: &Home, json: bool) -> Result<ExitCode> {
    let now = wall_clock();
    let rows = ledger.entries().map(|(subject, health)| Row {
        name: &subject.node,
        device: subject.device.as_deref(),
        state: health.state(now),
        sick: health.sick,
        reason: health.reason.as_deref(),
        since_ms: health.since_ms,
        until_ms: health.until_ms.filter(|&until| until > now),
    });
    let rows: Vec<Row<'_>> =
        rows.filter(|row| row.device.is_none() || row.state != State::Healthy).collect();
    if json {
        print_json(&rows)?;
    } else if rows.is_empty() {
        say(&format!("No job in {} has used a node yet.", home.path().display()));
    } else {
        let cells = |row: &Row<'_>| {
            let state = format!("{:?}", row.state).to_lowercase();
            let until = row.until_ms.map(|until| format!(" until {}", describe::local_time(until)));
            let sick = row.sick.then(|| " (sick)".to_owned());
            let state = state + &until.or(sick).unwrap_or_default();
            [
                row.name.into(),
                row.device.unwrap_or("-").into(),
                state,
                describe::local_time(row.since_ms),
                row.reason.unwrap_or("").into(),
            ]
        };
        let header = ["NODE", "DEVICE", "STATE", "SINCE", "REASON"].map(String::from);
        print_lines(&describe::table(
            &[header].into_iter().chain(rows.iter().map(cells)).collect::<Vec<_>>(),
        ))?;
    }
    Ok(ExitCode::SUCCESS)
}
