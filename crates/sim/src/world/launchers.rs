//! One job's launchers: each keeps an agent running, and connected to the controller.

use std::collections::BTreeMap;
use std::time::Duration;

use remuster_core::model::node::{End, NodeId, Order, Profile, Symptom};
use remuster_core::model::record::Strategy;
use remuster_core::{Signal, Time};

use super::environment::{Environment, Fault, Packet, TICK};
use super::scenario::LEASE;
use crate::agent::Agent;

pub struct Launcher {
    pub agent: Agent,
    pub node: usize,
    /// Whether the launcher has been sent SIGTERM, after which it starts no other agent.
    pub is_leaving: bool,
    /// The number of its connection, while it has one.
    link: Option<u64>,
    /// Whether the controller has received the first status on the current connection.
    is_attached: bool,
    reported_at: Time,
    renewed_at: Time,
    /// When somebody starts it again, if it is not in a pod.
    restart_at: Option<Time>,
}

pub struct Launchers {
    job: usize,
    /// The launchers, by the serial of their pods or, if they are started by hand, by node.
    pub all: BTreeMap<u32, Launcher>,
    pub are_in_pods: bool,
    /// The strategies that the ranks offer. If there are none, they do not use the training API.
    pub offers: Vec<Strategy>,
    /// Whether an agent kills its ranks, rather than pausing them, when its lease expires.
    kills_at_lease_end: bool,
    /// How many faults there have been that the job may be charged for.
    pub chargeable: u32,
}

impl Launchers {
    pub fn new(env: &mut Environment, job: usize, are_in_pods: bool, trains: bool) -> Launchers {
        // The cases are an unmodified script, sharded state, replicated state without checkpoints, and with
        // them.
        let offers = match env.rng.u8(..8) {
            _ if !trains => Vec::new(),
            0..3 => Vec::new(),
            3 => vec![Strategy::Dump],
            4 => Strategy::ALL.into_iter().filter(|strategy| strategy.is_live()).collect(),
            _ => Strategy::ALL.into(),
        };
        let kills_at_lease_end = env.rng.bool();
        Launchers { job, all: [].into(), are_in_pods, offers, kills_at_lease_end, chargeable: 0 }
    }

    pub fn start(&mut self, key: u32, node: usize, profile: Profile) {
        let launcher = Launcher {
            agent: Agent::new(profile, 1, self.offers.clone()),
            node,
            is_leaving: false,
            link: None,
            is_attached: false,
            reported_at: Time(0),
            renewed_at: Time(0),
            restart_at: None,
        };
        self.all.insert(key, launcher);
    }

    pub fn agent(&mut self, key: u32) -> &mut Agent {
        &mut self.all.get_mut(&key).expect("the launcher exists").agent
    }

    pub fn agents(&self) -> impl Iterator<Item = &Agent> {
        self.all.values().map(|launcher| &launcher.agent)
    }

    pub fn terminate(&mut self, env: &mut Environment, key: u32) {
        let Some(launcher) = self.all.get_mut(&key).filter(|own| !own.is_leaving) else { return };
        let over_at = env.within(3000);
        launcher.agent.leave(over_at);
        launcher.is_leaving = true;
        launcher.restart_at = (!self.are_in_pods).then(|| over_at + Duration::from_secs(10));
    }

    /// Kills the launchers on `node`. The controller is not told.
    pub fn cut_power(&mut self, env: &Environment, node: usize) {
        self.all.retain(|_, launcher| !(self.are_in_pods && launcher.node == node));
        for launcher in self.all.values_mut().filter(|launcher| launcher.node == node) {
            launcher.agent.exited = Some(true);
            launcher.restart_at = Some(env.nodes[node].down_until);
        }
    }

    pub fn inject_faults(&mut self, env: &mut Environment) {
        let Some(&key) = env.rng.choice(self.all.keys()) else { return };
        if env.happens(Fault::LauncherSigterm) {
            self.terminate(env, key);
        }
        let Some(Launcher { agent, restart_at, .. }) = self.all.get_mut(&key) else { return };
        if env.happens(Fault::RankKill) {
            self.chargeable +=
                u32::from(agent.end_ranks(env.now, 1, End::Signal(Signal::KILL), ""));
        }
        if env.happens(Fault::RankPreemption) && self.offers.is_empty() {
            agent.obey_sigterm(env.now);
        }
        if env.happens(Fault::RankHang) {
            agent.hung = true;
            self.chargeable += 1;
        }
        if env.happens(Fault::RankError) {
            self.chargeable += u32::from(agent.raise_transient());
        }
        if env.happens(Fault::Hardware) {
            use Symptom::*;
            let symptom = env.pick(&[Sick, Sick, Sick, Sick, Broken, ProbeFailed]);
            let device = agent.profile().devices.first().filter(|_| env.rng.bool()).cloned();
            agent.break_down(symptom, device);
        }
        if env.happens(Fault::AgentKill) && agent.exited.is_none() {
            let (node, incarnation) = (agent.profile().id(), agent.incarnation());
            env.send(self.job, Packet::AgentDied { node, incarnation });
            agent.exited = Some(true);
            *restart_at = (!self.are_in_pods).then(|| env.within(20_000));
        }
    }

    pub fn tick(&mut self, env: &mut Environment) {
        for launcher in self.all.values_mut() {
            self.chargeable += launcher.check_lease(env.now, self.kills_at_lease_end);
            let rejoins = launcher.agent.exited == Some(true) && !launcher.is_leaving;
            let is_due = launcher.restart_at.map_or(rejoins, |at| at <= env.now);
            if is_due && env.nodes[launcher.node].down_until <= env.now {
                let Launcher { agent, .. } = launcher;
                let incarnation = agent.incarnation() + 1;
                *agent = Agent::new(agent.profile().clone(), incarnation, self.offers.clone());
                launcher.link = None;
                launcher.restart_at = None;
                launcher.is_leaving = false;
            }
            if launcher.agent.exited.is_some() || !env.is_reachable(launcher.node) {
                launcher.link = None;
            } else if launcher.link.is_none() && env.controller_is_up {
                launcher.link = Some(env.next_serial());
                launcher.is_attached = false;
                launcher.agent.news = true;
            }
            launcher.agent.tick(env.now);
        }
        self.all.iter_mut().for_each(|(&key, launcher)| launcher.report(env, self.job, key));
    }

    pub fn disconnect(&mut self) {
        self.all.values_mut().for_each(|launcher| launcher.link = None);
    }

    /// A status has arrived on `link`. Returns whether it is the first there, or `None` if the
    /// controller drops it because a newer connection has replaced that one.
    pub fn attach(&mut self, key: u32, link: u64) -> Option<bool> {
        match self.all.get_mut(&key) {
            Some(own) if own.link == Some(link) => {
                Some(!std::mem::replace(&mut own.is_attached, true))
            }
            Some(own) if own.link.is_some() && own.is_attached => None,
            _ => Some(false),
        }
    }

    pub fn renew_lease(&mut self, key: u32, link: u64, from: Time) {
        if let Some(launcher) = self.all.get_mut(&key).filter(|own| own.link == Some(link)) {
            launcher.renewed_at = launcher.renewed_at.max(from);
        }
    }

    /// With `at_once`, the order arrives even though the controller is about to crash.
    pub fn send_order(
        &mut self,
        env: &mut Environment,
        to: &NodeId,
        incarnation: u64,
        order: Order,
        at_once: bool,
    ) {
        let is_addressee =
            |agent: &Agent| agent.profile().id() == *to && agent.incarnation() == incarnation;
        let found = self.all.iter_mut().find(|(_, own)| is_addressee(&own.agent));
        let Some((&key, launcher)) = found else { return };
        match launcher.link.filter(|_| launcher.is_attached) {
            Some(link) if at_once => self.take_order(env, key, link, order),
            Some(_) if env.happens(Fault::PacketLoss) => launcher.link = None,
            Some(link) => {
                env.send(self.job, Packet::Order { launcher: key, link, order: Box::new(order) })
            }
            None => {}
        }
    }

    pub fn take_order(&mut self, env: &mut Environment, key: u32, link: u64, order: Order) {
        let is_connected =
            |own: &&mut Launcher| own.link == Some(link) && own.agent.exited.is_none();
        let Some(launcher) = self.all.get_mut(&key).filter(is_connected) else { return };
        launcher.agent.obey(env.now, order, Duration::from_millis(env.rng.u64(0..1500)));
        self.chargeable += launcher.check_lease(env.now, self.kills_at_lease_end);
        launcher.report(env, self.job, key);
    }
}

impl Launcher {
    /// Checks the agent's lease. Returns 1 if this pauses its ranks, since their stalled peers look like a
    /// hang that the job may be charged for.
    fn check_lease(&mut self, now: Time, kills: bool) -> u32 {
        let has_ended = self.agent.is_busy() && now + 2 * TICK >= self.renewed_at + LEASE;
        if has_ended && kills {
            self.agent.exited = Some(true);
        }
        let was_paused = std::mem::replace(&mut self.agent.paused, has_ended);
        u32::from(has_ended && !was_paused && !kills)
    }

    fn report(&mut self, env: &mut Environment, job: usize, key: u32) {
        let is_due = self.agent.news || env.now - self.reported_at >= Duration::from_secs(1);
        let Some(link) = self.link.filter(|_| is_due && self.agent.exited.is_none()) else {
            return;
        };
        self.reported_at = env.now;
        let status = Box::new(self.agent.status(env.now));
        // A lost packet also breaks its connection.
        if env.happens(Fault::PacketLoss) {
            self.link = None;
        } else {
            env.send(job, Packet::Status { launcher: key, link, status, sent_at: env.now });
        }
    }
}
