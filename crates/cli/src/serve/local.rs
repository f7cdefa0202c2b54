//! `remuster server --backend local`

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use remuster_controller::server::{Engine, Node};
use remuster_core::model::resources::{GPU, Resources};
use remuster_formats::quantity;
use remuster_local::{Local, Machine, NodeLabel, Settings};
use remuster_store::{Home, host_name};
use remuster_web::api::Api;

use super::Common;
use super::queue_file::QueueFile;
use crate::display::describe;
use crate::machine::present;
use crate::machine::unstarted;
use crate::resource_file::ResourceFile;
use remuster_launcher::process::runtime;
use remuster_launcher::{Error, Result};

#[derive(clap::Args)]
#[command(next_help_heading = "One machine")]
#[group(id = "Local")]
pub struct Args {
    /// Queues, read again whenever they change [default: queues.yaml in the home, if it exists]
    #[arg(long, value_name = "FILE")]
    queues: Option<PathBuf>,
    /// Present this machine as this many nodes, named n0, n1 and so on
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    local_nodes: Option<u32>,
    /// What each node offers, as in cpu=4,memory=8Gi,gpu=2 [default: its share of the machine]
    #[arg(long, value_name = "LIST", value_parser = quantity::resources)]
    node_resources: Option<Resources>,
    /// A label for some nodes or all, as in n0,n1:rack=a or zone=east; repeatable
    #[arg(long, value_name = "[NODES:]KEY=VALUE", value_parser = node_label)]
    node_label: Vec<NodeLabel>,
}

impl Args {
    pub fn are_given(&self) -> bool {
        let sized = self.local_nodes.is_some() || self.node_resources.is_some();
        sized || self.queues.is_some() || !self.node_label.is_empty()
    }
}

fn node_label(text: &str) -> std::result::Result<NodeLabel, String> {
    let (subject, value) = text.split_once('=').ok_or("write KEY=VALUE, or NODE,NODE:KEY=VALUE")?;
    let (nodes, key) = subject.rsplit_once(':').unwrap_or(("", subject));
    let nodes = nodes.split(',').filter(|node| !node.is_empty()).map(str::to_owned).collect();
    Ok(NodeLabel { nodes, key: key.to_owned(), value: value.to_owned() })
}

/// Runs the server. Bad input is refused before `common` claims the home.
pub(super) fn main(
    args: Args,
    file: Option<ResourceFile>,
    home: &Home,
    common: impl FnOnce() -> Result<Common>,
) -> Result<ExitCode> {
    let (machine, each) = (Machine::detect(host_name()), args.node_resources.unwrap_or_default());
    let (nodes, layout) =
        present(machine, file.as_ref(), args.local_nodes, &each, args.node_label)?;
    let (queue_file, queues) = QueueFile::open(args.queues, home)?;
    let Common { front, database, mode, log_bytes_max, recover, .. } = common()?;
    fs::create_dir_all(home.pods()).map_err(|error| Error::home(home, error))?;
    let offer = offer(&nodes);
    let settings = Settings {
        nodes,
        layout,
        home: home.path().into(),
        directory: home.pods(),
        log_bytes_max,
        recover_host: recover.as_ref().map(|own| own.local_host()),
        tied: false,
    };

    runtime(c"remuster-server")?.block_on(async {
        let stop = super::stopping()?;
        let (engine, handle) = Engine::start(mode, database, Local::new(settings)?, queues)
            .map_err(|error| unstarted(home, error))?;
        let api =
            Api::new(handle.clone(), None, home.clone(), &[&front.token], crate::access::owner());
        let api = api.map_err(|error| Error::home(home, error))?;
        recover.map(|own| own.serve(handle.clone())).transpose()?;
        let beside = async {
            tokio::join!(super::follow(file, handle.clone()), queue_file.watch(handle));
        };
        let _claim = front.serve(api, beside, |url| format!("listening on {url}, with {offer}"))?;
        engine.run(stop).await;
        Ok(ExitCode::SUCCESS)
    })
}

fn offer(nodes: &[Node]) -> String {
    if nodes.is_empty() || nodes.iter().any(|node| node.devices.len() != nodes[0].devices.len()) {
        let devices = nodes.iter().map(|node| node.devices.len() as u64).sum::<u64>();
        let nodes = describe::counted(nodes.len() as u64, "node");
        return format!("{nodes} and {}", describe::counted(devices, "device"));
    }
    let mut each = nodes[0].capacity.clone();
    each.0.extend(
        (!nodes[0].devices.is_empty()).then(|| (GPU.into(), nodes[0].devices.len() as u64)),
    );
    format!("{} of {each}", describe::counted(nodes.len() as u64, "node"))
}
