//! Presents this machine as the nodes of an engine, for `server` and for `run` with a job file.

use remuster_controller::server::{Node, StartError};
use remuster_core::model::resources::Resources;
use remuster_launcher::{Error, Result};
use remuster_local::{Layout, Machine, NodeLabel};
use remuster_store::Home;

use crate::resource_file::{ResourceFile, VARIABLE};

/// The nodes that this machine stands for.
pub fn present(
    machine: Machine,
    file: Option<&ResourceFile>,
    count: Option<u32>,
    each: &Resources,
    labels: Vec<NodeLabel>,
) -> Result<(Vec<Node>, Option<Layout>)> {
    let Some(ResourceFile { nodes: listed, .. }) = file else {
        let nodes = machine.nodes(count, each, &labels);
        return Ok((nodes.map_err(|(cause, hint)| Error::input(cause, hint))?, None));
    };
    if count.is_some() {
        let hint = format!("leave one out; {VARIABLE} names a resource file too");
        return Err(Error::input("both --local-nodes and a resource file give the nodes", hint));
    }
    let layout = machine.into_layout(listed.len(), each, labels);
    Ok((layout.nodes(listed), Some(layout)))
}

/// Explains why an engine could not start.
pub fn unstarted(home: &Home, error: StartError) -> Error {
    match error {
        StartError::Store(error) => Error::home(home, error),
        StartError::UnknownNode { job, node } => Error::input(
            format!("{job} is still running on the node {node}, which this server would not have"),
            "start the server with its earlier --local-nodes, and change that when no job runs",
        ),
    }
}
