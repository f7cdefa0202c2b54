//! `remuster queues`

use std::process::ExitCode;

use remuster_controller::server::api::{QueueView, Queues};

use super::{describe, print_json, print_lines};
use crate::check::print_problems;
use crate::client::Server;
use crate::error::{Result, say};

#[derive(clap::Args)]
pub struct Args {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: Server,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let Queues { queues, problems } = args.server.connect()?.get("/v1/queues")?;
    if !problems.is_empty() {
        print_problems("warning", &problems);
        say("The queue file has errors, so these earlier queues stay in force.");
    }
    if args.json {
        print_json(&queues)?;
    } else {
        let header = ["QUEUE", "RUNNING", "WAITING", "USED", "GUARANTEED", "MAX"].map(String::from);
        let rows: Vec<_> = [header].into_iter().chain(queues.iter().map(row)).collect();
        print_lines(&describe::table(&rows))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn row(queue: &QueueView) -> [String; 6] {
    [
        format!("{}{}", queue.path, if queue.draining { " (draining)" } else { "" }),
        queue.running.to_string(),
        queue.waiting.to_string(),
        describe::resources(&queue.used),
        describe::resources(&queue.guaranteed),
        describe::resources(&queue.max),
    ]
}
