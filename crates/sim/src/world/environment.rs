//! What all parts of the world share: the clock, the random generator, the machines and the network.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use remuster_core::Time;
use remuster_core::model::id::PodSerial;
use remuster_core::model::node::{NodeId, NodeStatus, Order};
use remuster_core::model::pod::PodStatus;
use remuster_core::model::service::RouterStatus;

pub const TICK: Duration = Duration::from_millis(250);
pub const FAULTS_UNTIL: Time = Time(60_000);

#[derive(Clone, Copy)]
pub enum Fault {
    PowerCut,
    Partition,
    Quarantine,
    MonitorReport,
    ControllerCrash,
    ControllerFreeze,
    PacketLoss,
    PacketRepeat,
    RankKill,
    RankPreemption,
    RankHang,
    RankError,
    StalledCopy,
    AgentKill,
    LauncherSigterm,
    Hardware,
    PodFailure,
    PodDeletion,
    PodEviction,
    PodFreeze,
    BadStart,
    ContainerRestart,
    ManagerReport,
    ManagerError,
    Question,
    Suspend,
    Scale,
    Cancel,
}

const FAULT_KINDS: usize = Fault::Cancel as usize + 1;

pub struct Node {
    pub name: String,
    pub devices: Vec<String>,
    /// The node has no power until this time.
    pub down_until: Time,
    /// The network does not reach the node until this time.
    pub cut_until: Time,
    /// When the cluster learns of the node's last power cut.
    pub missed_at: Time,
    /// Whether the cluster offers the node to the scheduler.
    pub is_listed: bool,
}

#[derive(Clone)]
pub enum Packet {
    Status { launcher: u32, link: u64, status: Box<NodeStatus>, sent_at: Time },
    AgentDied { node: NodeId, incarnation: u64 },
    Order { launcher: u32, link: u64, order: Box<Order> },
    Pod { serial: PodSerial, status: Box<PodStatus> },
    Router(RouterStatus),
}

pub struct Environment {
    pub now: Time,
    pub rng: Rng,
    pub nodes: Vec<Node>,
    pub controller_is_up: bool,
    /// The chance in 10,000 that each kind of fault has whenever it could happen.
    rates: [u32; FAULT_KINDS],
    delay_ms_max: u64,
    /// The packets under way and their jobs, by time of arrival and a serial number.
    packets: BTreeMap<(Time, u64), (usize, Packet)>,
    serial: u64,
}

impl Environment {
    pub fn new(seed: u64) -> Environment {
        let mut rng = Rng::with_seed(seed);
        let nodes = (0..rng.u32(2..=6)).map(|index| Node {
            name: format!("n{index}"),
            devices: (0..2 + index % 2).map(|device| device.to_string()).collect(),
            down_until: Time(0),
            cut_until: Time(rng.u64(0..3000)),
            missed_at: Time(0),
            is_listed: true,
        });
        let nodes = nodes.collect();
        // Each run leaves out most kinds of fault, so that the remaining ones can combine in rare ways.
        let mut rates = std::array::from_fn(|_| if rng.u8(..3) > 0 { 0 } else { rng.u32(0..200) });
        rates[Fault::Cancel as usize] /= 10;
        // These have far fewer occasions than the faults that can happen at each tick.
        for fault in [Fault::StalledCopy, Fault::BadStart, Fault::ManagerError] {
            rates[fault as usize] *= 15;
        }
        Environment {
            now: Time(0),
            delay_ms_max: [1, 50, 900][rng.usize(..3)],
            rng,
            nodes,
            controller_is_up: false,
            rates,
            packets: BTreeMap::new(),
            serial: 0,
        }
    }

    pub fn happens(&mut self, fault: Fault) -> bool {
        self.now < FAULTS_UNTIL && self.rng.u32(0..10_000) < self.rates[fault as usize]
    }

    pub fn one_in(&mut self, count: u32) -> bool {
        self.rng.u32(..count) == 0
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    pub fn within(&mut self, ms: u64) -> Time {
        Time(self.now.0 + self.rng.u64(0..=ms))
    }

    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn node_named(&self, name: &str) -> Option<usize> {
        self.nodes.iter().position(|node| node.name == name)
    }

    pub fn is_reachable(&self, node: usize) -> bool {
        self.nodes[node].down_until.max(self.nodes[node].cut_until) <= self.now
    }

    /// Sends a packet. Packets may overtake each other, and some arrive twice.
    pub fn send(&mut self, job: usize, packet: Packet) {
        if self.happens(Fault::PacketRepeat) {
            self.enqueue(job, packet.clone());
        }
        self.enqueue(job, packet);
    }

    fn enqueue(&mut self, job: usize, packet: Packet) {
        let key = (self.within(self.delay_ms_max), self.next_serial());
        self.packets.insert(key, (job, packet));
    }

    /// Takes the next packet that arrives by `until`, and moves the clock on to its arrival.
    pub fn receive(&mut self, until: Time) -> Option<(usize, Packet)> {
        let entry = self.packets.first_entry().filter(|entry| entry.key().0 <= until)?;
        self.now = self.now.max(entry.key().0);
        Some(entry.remove())
    }

    pub fn drop_packets(&mut self) {
        self.packets.clear();
    }
}
