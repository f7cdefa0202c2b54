//! The nodes, what is used on each, and the indexes that find one with free capacity.

use std::collections::{BTreeMap, VecDeque};

use remuster_core::model::manifest::Labels;
use remuster_core::model::resources::{CPU, MEMORY};

use crate::amounts::{Amounts, ratio};
use crate::application::{AppKey, Assignment};
use crate::config::{NodePolicy, NodeSort};
use crate::constraints::Taint;
use crate::labels::LabelIndex;
use crate::need::Pod;
use crate::queues::QueueId;
use crate::ranking::{Rank, Ranking};
use crate::slab::Slab;
use crate::{Node, ReplicaId, Standing};

pub type NodeId = usize;
/// Amounts on some of the nodes.
pub type Capacities = BTreeMap<NodeId, Amounts>;

#[derive(Debug)]
pub struct Host {
    pub name: String,
    /// Whether the node exists. One that has gone, or has not been reported yet, is kept only for its
    /// residents.
    pub present: bool,
    pub standing: Standing,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    /// The queue for whose recoveries the node is kept idle.
    pub spare_of: Option<QueueId>,
    /// The node's capacity, including its GPUs.
    pub capacity: Amounts,
    /// The GPUs that `capacity` lacks because of a quarantine.
    pub withheld_gpus: u64,
    /// The part of `used` that foreign pods take.
    pub foreign: Amounts,
    pub used: Amounts,
    /// What is neither used nor reserved. Negative where a reservation waits for work to end.
    pub free: Amounts,
    /// The replicas that are placed on the node, sorted.
    pub residents: VecDeque<(AppKey, ReplicaId)>,
    devices: Vec<Device>,
    rank: Option<Rank>,
}

#[derive(Debug)]
struct Device {
    name: String,
    /// Whether the node still offers the GPU. One that has been withdrawn keeps its position while it is in
    /// use.
    listed: bool,
    /// How many replicas hold the GPU. Only placements that the driver reports, as after a restart, can bring
    /// this above 1.
    assignments: i64,
}

impl Host {
    pub fn is_selected_by(&self, pod: &Pod) -> bool {
        pod.selector.iter().all(|(key, value)| self.labels.get(key) == Some(value))
    }

    /// Whether the pod may go to this node now.
    pub fn matches(&self, pod: &Pod) -> bool {
        self.suits(pod)
            && !pod.avoided.contains(&self.name)
            && self.spare_of.is_none_or(|queue| pod.spares_of == Some(queue))
    }

    /// Whether the pod's selector, affinities and tolerations allow this node.
    pub fn suits(&self, pod: &Pod) -> bool {
        self.is_selected_by(pod)
            && pod.constraints.allows(&self.name, &self.labels)
            && pod.constraints.barred_by(&self.taints).is_none()
    }

    /// What the end of `assignment` would free, which leaves out GPUs that have been withdrawn.
    pub fn taken_by(&self, assignment: &Assignment) -> Amounts {
        let listed = assignment.devices.iter().filter(|&&at| self.devices[at].listed).count();
        let unnamed = (assignment.pod.amounts.gpus() - assignment.devices.len() as i128).max(0);
        assignment.pod.amounts.clone().with_gpus(listed as i128 + unnamed)
    }

    pub fn idle_devices(&self, count: i128) -> Vec<usize> {
        let idle = |&at: &usize| self.devices[at].listed && self.devices[at].assignments == 0;
        (0..self.devices.len()).filter(idle).take(count.try_into().unwrap_or(0)).collect()
    }

    pub fn device_names(&self, devices: &[usize]) -> Vec<String> {
        devices.iter().map(|&at| self.devices[at].name.clone()).collect()
    }

    /// Returns the position of a GPU. An unknown one is added as withdrawn.
    pub fn device(&mut self, name: String) -> usize {
        self.devices.iter().position(|device| device.name == name).unwrap_or_else(|| {
            self.devices.push(Device { name, listed: false, assignments: 0 });
            self.devices.len() - 1
        })
    }

    fn list_devices(&mut self, names: Vec<String>) {
        while self.devices.pop_if(|device| device.assignments == 0).is_some() {}
        self.devices.iter_mut().for_each(|device| (device.listed, device.assignments) = (false, 0));
        for name in names {
            let at = self.device(name);
            self.devices[at].listed = true;
        }
    }

    fn count(&mut self, assignment: &Assignment, sign: i64) {
        let taken = self.taken_by(assignment);
        self.used.add_times(&taken, sign.into());
        self.free.add_times(&taken, (-sign).into());
        assignment.devices.iter().for_each(|&at| self.devices[at].assignments += sign);
    }
}

fn capacity(node: &Node) -> Amounts {
    let unnamed = Amounts::from(&node.capacity);
    let gpus = unnamed.gpus() + node.devices.len() as i128;
    unnamed.with_gpus(gpus)
}

fn foreign(node: &Node) -> Amounts {
    Amounts::from(&node.foreign).with_anti_affinity(&node.foreign_anti_affinity)
}

#[derive(Debug, Default)]
pub struct Cluster {
    pub hosts: Slab<Host>,
    pub by_name: BTreeMap<String, NodeId>,
    pub by_label: LabelIndex,
    /// The nodes that accept work, indexed by their free capacity.
    pub by_free: Ranking,
    /// All nodes that are present, indexed by their total capacity.
    pub by_capacity: Ranking,
    /// The total capacity. Like `idle` and `free`, it is a sum over the nodes that accept work.
    pub capacity: Amounts,
    /// The unused capacity, whether or not it is reserved.
    pub idle: Amounts,
    pub free: Amounts,
    pub doubted: usize,
    policy: NodePolicy,
    weights: Vec<(String, f64)>,
}

impl Cluster {
    pub fn sort_by(&mut self, sort: &NodeSort) {
        self.policy = sort.policy;
        let usable = sort.weights.iter().filter(|(_, weight)| weight.is_normal() && **weight > 0.0);
        self.weights = usable.map(|(name, weight)| (name.clone(), *weight)).collect();
        if sort.weights.is_empty() {
            self.weights = vec![(CPU.into(), 1.0), (MEMORY.into(), 1.0)];
        }
        self.hosts.keys().into_iter().for_each(|id| self.change(id, |_| ()));
    }

    /// The node sort policy's score for a node that has `free_capacity` left. Lower is better.
    pub fn score(&self, host: &Host, free_capacity: &Amounts) -> i64 {
        let (mut sum, mut weights) = (0.0, 0.0);
        for (name, weight) in &self.weights {
            let capacity = host.capacity.get(name);
            if capacity > 0 {
                sum += weight * ratio(capacity - free_capacity.get(name), capacity) as f64;
                weights += weight;
            }
        }
        let fullness = if weights > 0.0 { (sum / weights) as i64 } else { 0 };
        match self.policy {
            NodePolicy::Fair => fullness,
            NodePolicy::BinPacking => -fullness,
        }
    }

    /// Returns the id of a node. An unknown one is added as not present.
    pub fn id(&mut self, name: &str) -> NodeId {
        if let Some(&id) = self.by_name.get(name) {
            return id;
        }
        let id = self.hosts.insert(Host {
            name: name.into(),
            present: false,
            standing: Standing::Draining,
            labels: Labels::new(),
            taints: Vec::new(),
            spare_of: None,
            capacity: Amounts::default(),
            withheld_gpus: 0,
            foreign: Amounts::default(),
            used: Amounts::default(),
            free: Amounts::default(),
            residents: VecDeque::new(),
            devices: Vec::new(),
            rank: None,
        });
        self.by_name.insert(name.into(), id);
        id
    }

    pub fn differs(&self, id: NodeId, node: &Node) -> bool {
        let host = &self.hosts[id];
        !(host.present
            && (host.standing, &host.labels, &host.taints)
                == (node.standing, &node.labels, &node.taints)
            && node
                .devices
                .iter()
                .all(|name| host.devices.iter().any(|d| d.listed && d.name == *name))
            && (host.capacity == capacity(node) && host.foreign == foreign(node)))
    }

    /// Takes a node's new description. `assignments` are those of its residents.
    pub fn describe<'a>(
        &mut self,
        id: NodeId,
        node: Node,
        assignments: impl Iterator<Item = &'a Assignment>,
    ) {
        self.withdraw(id);
        self.by_label.insert(id, &node.labels);
        self.change(id, |host| {
            let reserved = host.capacity.minus(&host.used).minus(&host.free);
            (host.capacity, host.foreign) = (capacity(&node), foreign(&node));
            host.used = host.foreign.clone();
            host.free = host.capacity.minus(&reserved).minus(&host.used);
            (host.taints, host.withheld_gpus) = (node.taints, node.withheld_gpus);
            host.list_devices(node.devices);
            (host.present, host.standing, host.labels) = (true, node.standing, node.labels);
            assignments.for_each(|assignment| host.count(assignment, 1));
        });
        let host = &self.hosts[id];
        let rank = Rank { standing: host.standing, score: 0, node: id };
        self.by_capacity.insert(rank, host.capacity.outline());
        if host.standing != Standing::Draining {
            self.capacity += &host.capacity;
        }
        self.doubted += usize::from(host.standing == Standing::Doubted);
    }

    /// Marks a node as not present.
    pub fn withdraw(&mut self, id: NodeId) {
        let host = &self.hosts[id];
        if !host.present {
            return;
        }
        self.by_capacity.remove(Rank { standing: host.standing, score: 0, node: id });
        if host.standing != Standing::Draining {
            self.capacity -= &host.capacity;
        }
        self.doubted -= usize::from(host.standing == Standing::Doubted);
        self.by_label.remove(id, &host.labels);
        self.change(id, |host| (host.present, host.standing) = (false, Standing::Draining));
    }

    pub fn forget_if_vacant(&mut self, id: NodeId) {
        if !self.hosts[id].present
            && self.hosts[id].residents.is_empty()
            && let Some(host) = self.hosts.remove(id)
        {
            self.by_name.remove(&host.name);
        }
    }

    pub fn occupy(&mut self, resident: (AppKey, ReplicaId), assignment: &Assignment) {
        self.change(assignment.node, |host| {
            host.residents.insert(host.residents.partition_point(|r| *r < resident), resident);
            host.count(assignment, 1);
        });
    }

    pub fn vacate(&mut self, resident: (AppKey, ReplicaId), assignment: &Assignment) {
        self.change(assignment.node, |host| {
            host.residents.remove(host.residents.partition_point(|r| *r < resident));
            host.count(assignment, -1);
        });
        self.forget_if_vacant(assignment.node);
    }

    /// Reserves `capacities`, or with a `sign` of -1 gives them back.
    pub fn hold(&mut self, capacities: &Capacities, sign: i128) {
        for (&id, amounts) in capacities {
            self.change(id, |host| host.free.add_times(amounts, -sign));
        }
    }

    /// Changes a node, and updates the ranking and the sums to match.
    fn change(&mut self, id: NodeId, change: impl FnOnce(&mut Host)) {
        let host = &mut self.hosts[id];
        if let Some(rank) = host.rank.take() {
            self.by_free.remove(rank);
            self.idle -= &host.capacity.minus(&host.used).without_debts();
            self.free -= &host.free.without_debts();
        }
        change(host);
        let host = &self.hosts[id];
        if host.standing != Standing::Draining {
            let score = self.score(host, &host.free);
            let rank = Rank { standing: host.standing, score, node: id };
            self.by_free.insert(rank, host.free.outline());
            self.idle += &host.capacity.minus(&host.used).without_debts();
            self.free += &host.free.without_debts();
            self.hosts[id].rank = Some(rank);
        }
    }
}
