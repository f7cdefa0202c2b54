//! `remuster inject`

use std::process::ExitCode;

use remuster_protocol::transport;
use remuster_protocol::v1::{Injection, injection};

use crate::display::describe;
use crate::read::Source;
use remuster_launcher::{Error, Result, say};

#[derive(clap::Args)]
pub struct Args {
    /// A running job's name, or the start of its UID
    name: String,
    #[command(subcommand)]
    fault: Fault,
}

#[derive(clap::Subcommand)]
enum Fault {
    /// Kill a rank with SIGKILL
    Kill(Rank),
    /// Freeze a rank with SIGSTOP
    Hang(Rank),
    /// Make a node vanish with its ranks, for the rest of the job
    NodeLoss(Node),
    /// Give a node notice to leave the job, as SIGTERM to its launcher does
    Preempt(Node),
    /// Mark a node as sick, so that it is switched out or the next restart avoids it
    Sick(Node),
    /// Break one of a node's GPUs, as far as remuster knows
    Device {
        #[command(flatten)]
        node: Node,
        /// Which one [default: the first in use]
        #[arg(long)]
        device: Option<String>,
    },
}

#[derive(clap::Args)]
struct Rank {
    #[arg(long)]
    rank: u32,
}

#[derive(clap::Args)]
struct Node {
    #[arg(long)]
    node: String,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let job = Source::home()?.find(Some(&args.name))?.summary;
    let refuse = |why: &str| {
        Error::input(
            format!("cannot inject a fault into {}: {why}", job.name),
            "`remuster report` shows its phase, ranks and nodes",
        )
    };
    if job.phase.has_ended() {
        return Err(refuse("it has ended"));
    }
    let (fault, rank, node, device) = match args.fault {
        Fault::Kill(Rank { rank }) => (injection::Fault::Kill, Some(rank), None, None),
        Fault::Hang(Rank { rank }) => (injection::Fault::Hang, Some(rank), None, None),
        Fault::NodeLoss(Node { node }) => (injection::Fault::NodeLoss, None, Some(node), None),
        Fault::Preempt(Node { node }) => (injection::Fault::Preempt, None, Some(node), None),
        Fault::Sick(Node { node }) => (injection::Fault::Sick, None, Some(node), None),
        Fault::Device { node: Node { node }, device } => {
            (injection::Fault::Device, None, Some(node), device)
        }
    };
    remuster_launcher::process::runtime(c"remuster")?.block_on(async {
        let elsewhere = |_| {
            Error::input(
                format!("{} has no controller on this machine", job.name),
                "run this where the job's first node is; a submitted job must run with recovery",
            )
        };
        let stream = transport::dial_local(&transport::job_socket(&job.uid)).map_err(elsewhere)?;
        let injection = Injection { fault: fault.into(), rank, node: node.clone(), device };
        transport::client(Box::new(stream))
            .await?
            .inject(injection)
            .await
            .map_err(|status| refuse(status.message()))
    })?;
    if let Some(node) = node.filter(|_| fault != injection::Fault::Preempt) {
        say(&format!(
            "Later jobs will remember this too. To undo that, run `remuster nodes release {}`.",
            describe::shell_word(&node)
        ));
    }
    Ok(ExitCode::SUCCESS)
}
