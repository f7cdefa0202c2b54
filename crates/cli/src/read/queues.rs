//! `remuster queues`

use std::path::PathBuf;
use std::process::ExitCode;

use hyper::Method;
use remuster_controller::server::api::{QueueView, Queues};

use crate::client::{Server, with_query};
use crate::display::print_problems;
use crate::display::{describe, print_json, print_lines};
use remuster_launcher::{Result, say};

#[derive(clap::Args)]
pub struct Args {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    /// Put the queues of this file in force first, on Kubernetes
    #[arg(long, value_name = "FILE")]
    apply: Option<PathBuf>,
    #[command(flatten)]
    server: Server,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let client = args.server.connect()?;
    let Queues { queues, problems } = match &args.apply {
        None => client.get("/v1/queues")?,
        Some(file) => {
            let name = [("file", remuster_formats::file_name(file))];
            client.call(
                Method::PUT,
                &with_query("/v1/queues", &name),
                remuster_formats::read(file)?,
            )?
        }
    };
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
