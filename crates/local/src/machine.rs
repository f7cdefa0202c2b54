//! Presents this machine as one node, or as several.

use std::fs;

use remuster_controller::server::Node;
use remuster_core::model::manifest::Labels;
use remuster_core::model::resources::{CPU, GPU, MEMORY, PODS, Resources};
use remuster_formats::resource_file;

/// The default limit of pods on a node, as in Kubernetes.
const PODS_DEFAULT: u64 = 110;
/// The limit of pretend GPUs on a node, which is far more than any machine has.
const GPUS_MAX: u64 = 1024;

pub struct Machine {
    pub name: String,
    /// The machine's resources, apart from its GPUs.
    pub capacity: Resources,
    pub gpus: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct NodeLabel {
    /// The nodes that get the label. An empty list means all.
    pub nodes: Vec<String>,
    pub key: String,
    pub value: String,
}

impl Machine {
    /// Detects what this process may use, within its CPU affinity, its cgroup and `CUDA_VISIBLE_DEVICES`.
    pub fn detect(name: String) -> Machine {
        let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u64);
        let capacity = Resources::from([(CPU, cores * 1000), (MEMORY, memory())]);
        Machine { name, capacity, gpus: remuster_agent::machine_gpus() }
    }

    /// Makes `count` nodes named from `n0`, or else one with the machine's name. They share the machine
    /// evenly, except for the resources that `each` sets. An error is a cause and its remedy.
    pub fn nodes(
        &self,
        count: Option<u32>,
        each: &Resources,
        labels: &[NodeLabel],
    ) -> Result<Vec<Node>, (String, String)> {
        let shares = count.unwrap_or(1) as usize;
        let mut capacity = self.share(shares, each);
        let gpus = capacity.0.remove(GPU).unwrap_or((self.gpus.len() / shares) as u64);
        let most = if self.gpus.is_empty() { GPUS_MAX } else { (self.gpus.len() / shares) as u64 };
        if gpus > most {
            let cause = format!(
                "each node is to have {gpus} GPUs, and this machine has {} in all",
                self.gpus.len()
            );
            return Err((cause, format!("give each at most {most}")));
        }
        let node = |index: usize| {
            let name = count.map_or(self.name.clone(), |_| format!("n{index}"));
            self.node(name, &capacity, (index * gpus as usize..).take(gpus as usize), labels)
        };
        let nodes: Vec<Node> = (0..shares).map(node).collect();
        let mut named = labels.iter().flat_map(|label| &label.nodes);
        match named.find(|name| nodes.iter().all(|node| node.name != **name)) {
            Some(name) => Err((
                format!("there is no node `{name}` to label"),
                format!("the first is named {}", nodes[0].name),
            )),
            None => Ok(nodes),
        }
    }

    fn share(&self, shares: usize, each: &Resources) -> Resources {
        let mut capacity = Resources::from([(PODS, PODS_DEFAULT)]);
        let own = self.capacity.iter();
        capacity.0.extend(own.map(|(name, whole)| (name.to_owned(), whole / shares as u64)));
        capacity.0.extend(each.0.clone());
        capacity
    }

    fn node(
        &self,
        name: String,
        capacity: &Resources,
        gpus: impl Iterator<Item = usize>,
        labels: &[NodeLabel],
    ) -> Node {
        let own =
            labels.iter().filter(|label| label.nodes.is_empty() || label.nodes.contains(&name));
        let mut labels = usual_labels(&name);
        labels.extend(own.map(|label| (label.key.clone(), label.value.clone())));
        // On a machine with no GPUs, devices are only numbers for rehearsals.
        let device = |number: usize| self.gpus.get(number).cloned().unwrap_or(number.to_string());
        let devices = gpus.map(device).collect();
        Node { name, capacity: capacity.clone(), devices, labels, ..Node::default() }
    }

    /// Makes the layout for a resource file, which at first lists `count` nodes.
    pub fn into_layout(self, count: usize, each: &Resources, labels: Vec<NodeLabel>) -> Layout {
        let mut capacity = self.share(count.max(1), each);
        capacity.0.remove(GPU);
        Layout { machine: self, capacity, labels }
    }
}

/// Presents the machine as the nodes that a resource file lists.
pub struct Layout {
    machine: Machine,
    /// The capacity of each node, which stays the same as nodes come and go.
    capacity: Resources,
    labels: Vec<NodeLabel>,
}

impl Layout {
    pub fn nodes(&self, listed: &[resource_file::Node]) -> Vec<Node> {
        let node = |own: &resource_file::Node| {
            let gpus = own.devices.iter().map(|&id| id as usize);
            self.machine.node(own.address.clone(), &self.capacity, gpus, &self.labels)
        };
        listed.iter().map(node).collect()
    }
}

fn usual_labels(name: &str) -> Labels {
    let architecture = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    let labels = [("hostname", name), ("os", "linux"), ("arch", architecture)];
    labels
        .into_iter()
        .map(|(key, value)| (format!("kubernetes.io/{key}"), value.to_owned()))
        .collect()
}

fn memory() -> u64 {
    let system = rustix::system::sysinfo();
    let names = ["memory.limit_in_bytes", "memory.max"];
    let files = remuster_agent::process::memory_files(std::process::id(), names);
    let limits = files.iter().filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok());
    limits.fold(system.totalram as u64 * u64::from(system.mem_unit), u64::min)
}
