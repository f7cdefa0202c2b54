//! The resource file of Huawei's CANN Graph Engine: the nodes and devices that are fit for use.
//!
//! The format has no field for health. What is faulty is left out, so a typo that hides a node would look like
//! a fault. Hence all that the format requires is required here, even where it is not used.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::Problem;
use crate::wording::quoted;
use crate::yaml::{Field, Report};

/// This is as many nodes as a server on one machine may present.
const NODES_MAX: usize = 10_000;
const DEVICES_MAX: usize = 1024;
const PROTOCOLS: [&str; 2] = ["RDMA", "TCP"];

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Node {
    /// The node's `ipaddr`, which identifies it even when ids are renumbered.
    pub address: String,
    /// The `device_id` of each of the node's devices.
    pub devices: Vec<u32>,
}

pub fn is_resource_file(bytes: &[u8]) -> bool {
    let report = Report::new("");
    let documents = report.documents(bytes);
    let first = documents.first().map(|node| Field::document(&report, node));
    first.is_some_and(|top| top.find("cluster").is_some() && top.find("kind").is_none())
}

/// The nodes of all clusters, each cluster's in the order of their ids. Unknown keys are ignored.
pub fn parse(file: &str, bytes: &[u8]) -> Result<Vec<Node>, Vec<Problem>> {
    let report = Report::new(file);
    let (documents, mut nodes, mut seen) = (report.documents(bytes), Vec::new(), BTreeSet::new());
    let hint = "write a JSON object with `cluster`, whose entries have `cluster_nodes`";
    match documents.len() {
        0 if report.errors_seen() == 0 => report.file_error("it is empty", hint),
        0 | 1 => {}
        _ => report.file_error("it holds several documents", "keep one"),
    }
    for top in documents.iter().take(1).map(|node| mapping(Field::document(&report, node))) {
        for cluster in top.get("cluster").required_filled(hint).items().map(mapping) {
            check_protocol(mapping(cluster.get("nodes_topology")).get("protocol"));
            let list = cluster.get("cluster_nodes").required("list the nodes, or write []");
            if nodes.len() + list.item_count() > NODES_MAX {
                list.error(format!("there are more than {NODES_MAX} nodes"), "list fewer");
                break;
            }
            let mut own: Vec<_> = list.items().filter_map(|one| node(one, &mut seen)).collect();
            own.sort_by_key(|(id, _)| *id);
            nodes.extend(own.into_iter().map(|(_, node)| node));
        }
    }
    report.finish(nodes).map(|(nodes, _)| nodes)
}

/// Requires `field` to be a mapping, with any keys.
fn mapping(field: Field) -> Field {
    drop(field.entries());
    field
}

fn check_protocol(field: Field) {
    let Some(text) = field.filled() else { return };
    let name = text.split(':').next().unwrap_or(text).trim();
    if !PROTOCOLS.contains(&name) {
        field.unknown("protocol", name, PROTOCOLS.into_iter());
    }
}

fn node(field: Field, seen: &mut BTreeSet<String>) -> Option<(i32, Node)> {
    let hint = "a node has `node_id`, `node_type`, `ipaddr`, `port` and `item_list`";
    let get = |key| mapping(field).get(key).required(hint);
    let (id, address, items) = (get("node_id").integer(), get("ipaddr"), get("item_list"));
    get("node_type").text();
    get("port").within(-1..=i32::from(u16::MAX));
    let name = address.parse("an address", |text| {
        let is_of_host = |c: char| c.is_ascii_alphanumeric() || ".:-_".contains(c);
        Some(text.trim().to_owned())
            .filter(|text| (1..256).contains(&text.len()) && text.chars().all(is_of_host))
            .ok_or_else(|| "write the node's IP address or its host name".to_owned())
    });
    if let Some(name) = name.as_ref().filter(|&name| !seen.insert(name.clone())) {
        let cause = format!("there are two nodes at {}", quoted(name));
        address.error(cause, "nodes are told apart by their addresses, so give each its own");
    }
    if items.item_count() > DEVICES_MAX {
        items.error(format!("a node may have at most {DEVICES_MAX} devices"), "list fewer");
        return None;
    }
    let mut devices = Vec::new();
    for item in items.items().map(mapping) {
        let get = |key| item.get(key).required("a device has `item_id`, `device_id` and `ipaddr`");
        get("item_id").integer();
        get("ipaddr").text();
        match get("device_id").count() {
            Some(id) if devices.contains(&id) => {
                let cause = format!("the node has two devices with the id {id}");
                item.get("device_id").error(cause, "list each once");
            }
            id => devices.extend(id),
        }
    }
    Some((id?, Node { address: name?, devices }))
}
