//! Nodes, a network and faults around one job.

mod work;

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use remuster_core::node::{End, NodeId, NodeStatus, Order, Profile, Symptom};
use remuster_core::record::{Kind, Phase, Strategy};
use remuster_core::spec::{JobSpec, Nodes, OnSick, Policy};
use remuster_core::{Context, Job, Signal, Time};

use crate::agent::Agent;
use crate::audit::{Audit, require};
use crate::controller::{Controller, Crash};

const TICK: Duration = Duration::from_millis(250);
const FAULTS_UNTIL: Time = Time(60_000);
/// Beyond every deadline that the job may have to wait out once faults have stopped.
const ENDED_BY: Time = Time(1_800_000);
const LEASE: Duration = Duration::from_secs(5);

/// What happened in a run, to show that the faults do bite.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tally {
    pub completed: bool,
    pub stopped_starting_over: bool,
    pub attempts: u32,
    pub incidents: u32,
    pub controller_crashes: u32,
    pub strategies: Vec<Strategy>,
    /// How many of them failed, and gave way to the next.
    pub falls: usize,
}

/// Runs one seed. The error names the rule that was broken.
pub fn simulate(seed: u64) -> Result<Tally, String> {
    let mut world = World::new(seed);
    world.run().map_err(|broken| format!("seed {seed}, at {} ms: {broken}", world.now.0))
}

struct Node {
    agent: Agent,
    /// The number of its connection, while it has one.
    link: Option<u64>,
    /// The controller has had the first status on that connection.
    attached: bool,
    cut_until: Time,
    reported_at: Time,
    renewed_at: Time,
    restart_at: Option<Time>,
}

#[derive(Clone)]
enum Packet {
    Status { status: Box<NodeStatus>, sent_at: Time },
    Dead(NodeId, u64),
    Order(Box<Order>),
}

struct World {
    now: Time,
    rng: Rng,
    spec: JobSpec,
    /// At the end of its lease, a node kills its ranks rather than pause them.
    kills_at_lease_end: bool,
    /// A script without the training API reads its checkpoint when it is restarted.
    resumes: bool,
    /// Each kind of fault has this chance in 10,000 at each tick.
    rates: [u32; 13],
    offers: Vec<Strategy>,
    delay_ms_max: u64,
    nodes: Vec<Node>,
    controller: Controller,
    controller_up_at: Time,
    /// By time of arrival and a serial number: the node, the connection and the packet.
    network: BTreeMap<(Time, u64), (usize, u64, Packet)>,
    serial: u64,
    work: work::Work,
    audit: Audit,
    tally: Tally,
}

impl World {
    fn new(seed: u64) -> World {
        let mut rng = Rng::with_seed(seed);
        let max = rng.u32(1..=5);
        let (min, count, ranks) =
            (if rng.bool() { max } else { rng.u32(1..=max) }, max + rng.u32(0..=2), rng.u32(1..=2));
        let nodes = Nodes {
            lease: LEASE,
            join_timeout: Duration::from_secs(60),
            ..Nodes::new(min, max, None)
        };
        let policy = Policy {
            restarts_max: rng.bool().then(|| rng.u32(0..12)),
            hang_timeout: Some(Duration::from_secs(8)),
            strategies: Strategy::ALL.into_iter().filter(|_| rng.u8(..8) > 0).collect(),
            on_sick: [OnSick::SaveAndExit, OnSick::Ignore]
                .get(rng.usize(..6))
                .copied()
                .unwrap_or(OnSick::HotSwitch),
            recovery_timeout: Duration::from_secs(20),
            ..Policy::default()
        };
        // An unmodified script, a sharded state, a replicated one with no checkpoints, or with them.
        let offers: Vec<Strategy> = match rng.u8(..8) {
            0..3 => Vec::new(),
            3 => vec![Strategy::Dump],
            4 => Strategy::ALL.into_iter().filter(|strategy| strategy.is_live()).collect(),
            _ => Strategy::ALL.into(),
        };
        let spec = JobSpec {
            uid: "job".into(),
            name: "job".into(),
            command: Vec::new(),
            run_id: String::new(),
            key: String::new(),
            nodes,
            ranks_per_node: ranks,
            policy,
        };
        let node = |index: u32| {
            let devices = (0..ranks + index % 2).map(|device| device.to_string()).collect();
            let profile = Profile {
                name: format!("n{index}"),
                ranks,
                claim: rng.bool().then_some(index),
                devices,
                ..Profile::default()
            };
            let cut_until = Time(rng.u64(0..3000));
            Node {
                agent: Agent::new(profile, 1, offers.clone()),
                link: None,
                attached: false,
                cut_until,
                reported_at: Time(0),
                renewed_at: Time(0),
                restart_at: None,
            }
        };
        World {
            now: Time(0),
            nodes: (0..count).map(node).collect(),
            controller: Controller::new(spec.clone(), Time(0)),
            controller_up_at: Time(0),
            spec,
            kills_at_lease_end: rng.bool(),
            resumes: rng.u8(..4) > 0,
            rates: std::array::from_fn(|_| if rng.bool() { 0 } else { rng.u32(0..200) }),
            delay_ms_max: rng.choice([1, 50, 900]).unwrap_or(1),
            rng,
            network: BTreeMap::new(),
            serial: 0,
            work: work::Work::default(),
            offers,
            audit: Audit::default(),
            tally: Tally::default(),
        }
    }

    fn run(&mut self) -> Result<Tally, String> {
        while !self.controller.store.job.phase().has_ended() {
            require!(
                self.now < ENDED_BY,
                "the job is still {:?}, after {:?}",
                self.controller.store.job.phase(),
                self.controller.store.job.recent_incidents().last()
            );
            let until = self.now + TICK;
            while let Some(entry) =
                self.network.first_entry().filter(|entry| entry.key().0 <= until)
            {
                let ((at, _), (index, link, packet)) = entry.remove_entry();
                self.now = at;
                self.deliver(index, link, packet)?;
            }
            self.now = until;
            if self.controller.running.is_none() && self.controller_up_at <= self.now {
                self.controller.start(self.now);
            }
            if self.now < FAULTS_UNTIL {
                self.strike();
            }
            self.train()?;
            (0..self.nodes.len()).for_each(|index| self.tick_node(index));
            self.control(Job::handle_timeout)?;
            self.audit.records(self.now, &self.spec, &self.controller.store)?;
        }
        let summary = self.controller.store.job.summary();
        let incidents = || self.controller.store.incidents.values();
        let stopped = incidents().any(|incident| incident.kind == Kind::Checkpoint);
        require!(
            !stopped || (!self.resumes && self.spec.policy.restarts_max.is_none()),
            "a script was stopped that resumes, or that may start over"
        );
        Ok(Tally {
            strategies: incidents().filter_map(|incident| incident.strategy).collect(),
            falls: incidents().map(|incident| incident.tried.len()).sum(),
            stopped_starting_over: stopped,
            completed: summary.phase == Phase::Completed,
            attempts: summary.attempts,
            incidents: summary.incident_count,
            ..self.tally
        })
    }

    fn happens(&mut self, kind: usize) -> bool {
        self.now < FAULTS_UNTIL && self.rng.u32(0..10_000) < self.rates[kind]
    }

    fn later(&mut self, ms_max: u64) -> Time {
        Time(self.now.0 + self.rng.u64(0..=ms_max))
    }

    fn strike(&mut self) {
        let (now, index) = (self.now, self.rng.usize(..self.nodes.len()));
        if self.happens(0) {
            self.audit.chargeable +=
                u32::from(self.nodes[index].agent.end_ranks(now, 1, End::Signal(Signal::KILL), ""));
        }
        if self.happens(12) && self.offers.is_empty() {
            self.nodes[index].agent.obey_sigterm(now);
        }
        if self.happens(1) {
            self.nodes[index].agent.hung = true;
            self.audit.chargeable += 1;
        }
        // A power cut takes several nodes at once, and nobody can confirm their deaths.
        let (killed, power_cut) = (self.happens(2), self.happens(3));
        for index in (0..self.nodes.len())
            .filter(|&other| (killed && other == index) || (power_cut && other % 2 == index % 2))
        {
            let agent = &self.nodes[index].agent;
            if !power_cut {
                self.send(index, 0, Packet::Dead(agent.profile().id(), agent.incarnation()));
            }
            self.nodes[index].agent.exited = Some(true);
            self.nodes[index].restart_at = Some(self.later(20_000));
        }
        if self.happens(4) {
            // Ranks that stall over a cut which then heals cannot be told from a hang.
            self.audit.chargeable += 1;
            self.nodes[index].cut_until = self.later(12_000);
        }
        if self.happens(5) {
            let over_at = self.later(3000);
            self.nodes[index].agent.leave(over_at);
            self.nodes[index].restart_at = Some(over_at + Duration::from_secs(10));
        }
        if self.happens(10) {
            self.audit.chargeable += u32::from(self.nodes[index].agent.raise_transient());
        }
        if self.happens(6) {
            let symptom = self
                .rng
                .choice([Symptom::Sick, Symptom::Sick, Symptom::Broken, Symptom::ProbeFailed])
                .unwrap_or(Symptom::Sick);
            let device = self.rng.bool().then(|| "0".into());
            self.nodes[index].agent.break_down(symptom, device);
        }
    }

    fn tick_node(&mut self, index: usize) {
        let (now, connectable) = (self.now, self.controller.running.is_some());
        self.check_lease(index);
        let node = &mut self.nodes[index];
        if node.restart_at.map_or(node.agent.exited == Some(true), |at| at <= now) {
            node.agent = Agent::new(
                node.agent.profile().clone(),
                node.agent.incarnation() + 1,
                self.offers.clone(),
            );
            (node.link, node.restart_at) = (None, None);
        }
        if node.agent.exited.is_some() || node.cut_until > now {
            node.link = None;
        } else if node.link.is_none() && connectable {
            self.serial += 1;
            (node.link, node.attached, node.agent.news) = (Some(self.serial), false, true);
        }
        node.agent.tick(now);
        self.report(index);
    }

    fn check_lease(&mut self, index: usize) {
        let Node { agent, renewed_at, .. } = &mut self.nodes[index];
        let has_ended = agent.live_epoch().is_some() && self.now + 2 * TICK >= *renewed_at + LEASE;
        if has_ended && self.kills_at_lease_end {
            agent.exited = Some(true);
        }
        // Peers that stall over a pause cannot be told from a hang.
        self.audit.chargeable += u32::from(has_ended && !agent.paused && !self.kills_at_lease_end);
        agent.paused = has_ended;
    }

    fn report(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        if let Some(link) = node.link.filter(|_| {
            node.agent.exited.is_none()
                && (node.agent.news || self.now - node.reported_at >= Duration::from_secs(1))
        }) {
            node.reported_at = self.now;
            let status = Box::new(node.agent.status(self.now));
            self.send(index, link, Packet::Status { status, sent_at: self.now });
        }
    }

    /// Packets overtake each other and come twice. One that is lost takes its connection with it.
    fn send(&mut self, index: usize, link: u64, packet: Packet) {
        if self.happens(7) {
            self.nodes[index].link.take_if(|current| *current == link);
            return;
        }
        for _ in 0..1 + usize::from(self.happens(8)) {
            self.serial += 1;
            let at = self.later(self.delay_ms_max);
            self.network.insert((at, self.serial), (index, link, packet.clone()));
        }
    }

    fn deliver(&mut self, index: usize, link: u64, packet: Packet) -> Result<(), String> {
        let node = &mut self.nodes[index];
        let current = node.link == Some(link);
        match packet {
            Packet::Dead(id, incarnation) => {
                self.control(|job, cx| job.handle_dead(cx, &id, incarnation))
            }
            // The driver drops what comes on a connection that a newer one has replaced.
            Packet::Status { .. } if !current && node.link.is_some() && node.attached => Ok(()),
            Packet::Status { status, sent_at } => {
                let (id, first) =
                    (status.profile.id(), current && !std::mem::replace(&mut node.attached, true));
                self.control(|job, cx| {
                    if first {
                        job.handle_connected(cx, *status)
                    } else {
                        job.handle_status(cx, *status)
                    }
                })?;
                if current
                    && self.controller.running.as_ref().is_some_and(|(job, _)| job.has_node(&id))
                {
                    self.nodes[index].renewed_at = self.nodes[index].renewed_at.max(sent_at);
                }
                Ok(())
            }
            Packet::Order(order) if current && node.agent.exited.is_none() => {
                let stop_takes = Duration::from_millis(self.rng.u64(0..1500));
                node.agent.obey(self.now, *order, stop_takes);
                self.check_lease(index);
                self.report(index);
                Ok(())
            }
            Packet::Order(_) => Ok(()),
        }
    }

    fn control(&mut self, event: impl FnOnce(&mut Job, &mut Context<'_>)) -> Result<(), String> {
        let crashes = self.controller.running.is_some() && self.happens(9) && self.rng.bool();
        let crash = crashes.then(|| {
            if self.rng.bool() {
                Crash::BeforeStoring
            } else {
                Crash::AfterSending(self.rng.usize(0..4))
            }
        });
        for (id, order) in self.controller.handle(self.now, crash, event) {
            if let Order::Launch(launch) = &order {
                self.audit.launch(&id, launch, &self.spec, &self.controller.store)?;
                self.audit
                    .exclusive(self.nodes.iter().map(|node| &node.agent), &self.controller.store)?;
            }
            let index = self
                .nodes
                .iter()
                .position(|node| node.agent.profile().id() == id)
                .ok_or("an order for an unknown node")?;
            let node = &mut self.nodes[index];
            match node.link.filter(|_| node.attached) {
                Some(_) if crashes => node.agent.obey(self.now, order, TICK),
                Some(link) => self.send(index, link, Packet::Order(Box::new(order))),
                None => {}
            }
        }
        if crashes {
            self.tally.controller_crashes += 1;
            self.controller_up_at = self.later(4000);
            self.network.clear();
            self.nodes.iter_mut().for_each(|node| node.link = None);
        }
        Ok(())
    }
}
