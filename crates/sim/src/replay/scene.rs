//! The core and the agents that it sees, each of which takes the given time over its orders.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use remuster_core::health::Ledger;
use remuster_core::model::node::{Generation, Launch, NodeId, NodeStatus, Order, Profile};
use remuster_core::model::record::Origin;
use remuster_core::model::record::Strategy;
use remuster_core::model::spec::{JobSpec, Nodes, Policy};
use remuster_core::model::training::{Direction, TrainingStage};
use remuster_core::work::gang::Gang;
use remuster_core::{Context, Effect, LaunchedJob, Time, WorkContext};

use super::Plan;
use super::meter::Meter;
use super::pool::{Pool, Role};
use crate::agent::Agent;

/// The length of the deadlines that the model rules out: agents never fall silent, and the job never gives
/// up.
const NEVER: Duration = Duration::from_secs(1 << 40);

/// A fault would leave no node in view to stand for the hidden ones.
pub(super) struct TooNarrow;

struct Node {
    agent: Agent,
    /// The node's machine. `None` if it was assigned when the scene opened, and may be any assigned machine.
    machine: Option<u32>,
    is_assigned: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Ranks {
    /// The ranks will have their state at this time.
    Forming(Time),
    Training,
    Pausing,
    Dumping(Time),
    Still,
}

pub(super) struct Scene<'a> {
    plan: &'a Plan,
    job: LaunchedJob,
    ledger: Ledger,
    /// The nodes that are up.
    nodes: BTreeMap<NodeId, Node>,
    /// The nodes that are down, earliest first, each with when the core learns of it and whether it had
    /// ranks.
    dead: VecDeque<(Time, NodeId, bool)>,
    /// The node of each machine that has joined as a spare.
    machines: BTreeMap<u32, NodeId>,
    /// The nodes that stand for any assigned machine, the oldest first.
    unnamed: Vec<NodeId>,
    /// How many assigned machines the core is not shown.
    hidden: u32,
    is_folded: bool,
    named: u32,
    /// The core has been shown the spares whose turns are earlier than this.
    turn: u32,
    generation: Generation,
    ranks: Ranks,
    /// Whether a periodic review is needed, since only a review makes the core grow the gang.
    wants_review: bool,
}

impl<'a> Scene<'a> {
    /// Starts a scene for a job that is either training, or about to be launched.
    pub fn open(
        plan: &'a Plan,
        pool: &mut Pool,
        meter: &mut Meter,
        is_training: bool,
        view: Option<u32>,
    ) -> Scene<'a> {
        if !is_training {
            pool.assign(plan.job_nodes);
        }
        let hidden = pool.assigned().saturating_sub(view.unwrap_or(u32::MAX));
        let spec = spec(plan, hidden);
        let (now, before) = (meter.now(), meter.now() - spec.nodes.last_call);
        let mut scene = Scene {
            plan,
            job: LaunchedJob::new(spec, before),
            ledger: Ledger::default(),
            nodes: BTreeMap::new(),
            dead: VecDeque::new(),
            machines: BTreeMap::new(),
            unnamed: Vec::new(),
            hidden,
            is_folded: view.is_some(),
            named: 0,
            turn: 0,
            generation: Generation(0),
            ranks: Ranks::Still,
            wants_review: false,
        };
        let joining = (hidden..pool.assigned()).map(|_| scene.add_node(before, None)).collect();
        scene.connect(before, joining);
        scene.control(now, Gang::handle_timeout);
        if is_training {
            // This launch only brings the core to the state that the job is already in, so it is not metered.
            scene.exchange(pool, &mut meter.clone());
            scene.ranks = Ranks::Forming(now);
        }
        scene.advance(pool, meter);
        scene
    }

    pub fn is_training(&self) -> bool {
        self.ranks == Ranks::Training && self.is_whole()
    }

    /// Whether some ranks exist.
    pub fn has_launched(&self) -> bool {
        self.ranks != Ranks::Still
            || self.nodes.values().any(|own| own.agent.live_generation().is_some())
    }

    /// Whether the job is training or has stopped, and will stay so until a machine changes.
    pub fn is_calm(&self) -> bool {
        self.poll_timeout().is_none() && (self.is_training() || !self.has_launched())
    }

    fn is_whole(&self) -> bool {
        self.dead.iter().all(|&(.., is_assigned)| !is_assigned)
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        let gang = match self.ranks {
            Ranks::Forming(at) | Ranks::Dumping(at) => Some(at),
            _ => None,
        };
        let core = match self.wants_review && self.is_training() {
            true => self.job.gang().poll_timeout(),
            false => self.job.gang().poll_deadline().filter(|&at| at < Time(0) + NEVER),
        };
        let agents = self.nodes.values().filter_map(|node| node.agent.poll_timeout());
        agents.chain(gang).chain(core).chain(self.dead.front().map(|&(at, ..)| at)).min()
    }

    /// Takes down a machine that has this role.
    pub fn strike(&mut self, now: Time, machine: u32, role: Role) -> Result<(), TooNarrow> {
        let victim = match self.machines.remove(&machine) {
            None if role == Role::Assigned => {
                // The oldest is kept for last, since it is sure to hold the state.
                let kept = self.nodes.keys().next().filter(|_| self.hidden > 0);
                let alike = self.unnamed.pop_if(|id| Some(&*id) != kept);
                let other = || {
                    let (id, _) = self.nodes.iter().rfind(|(_, node)| node.is_assigned)?;
                    (Some(id) != kept).then(|| id.clone())
                };
                Some(alike.or_else(other).ok_or(TooNarrow)?)
            }
            own => own,
        };
        if let Some((id, node)) = victim.and_then(|id| self.nodes.remove_entry(&id)) {
            node.machine.and_then(|machine| self.machines.remove(&machine));
            self.dead.push_back((now + self.plan.costs.detect, id, node.is_assigned));
        }
        Ok(())
    }

    /// Does all that is due at the meter's time.
    pub fn advance(&mut self, pool: &mut Pool, meter: &mut Meter) {
        let now = meter.now();
        let lacks = |scene: &Scene<'_>| {
            !scene.is_folded || scene.hidden + (scene.nodes.len() as u32) < scene.plan.job_nodes
        };
        let mut joining = Vec::new();
        while let Some((turn, machine)) = pool.spare_from(self.turn).filter(|_| lacks(self)) {
            self.turn = turn + 1;
            joining.push(self.add_node(now, Some(machine)));
            self.wants_review = true;
        }
        self.connect(now, joining);
        let dead: Vec<_> =
            std::iter::from_fn(|| self.dead.pop_front_if(|(at, ..)| *at <= now)).collect();
        self.control(now, |gang, cx| {
            dead.iter().for_each(|(_, id, _)| gang.handle_dead(cx, id, 1))
        });
        if dead.iter().any(|&(.., is_assigned)| is_assigned)
            && !matches!(self.ranks, Ranks::Dumping(_))
        {
            self.ranks = Ranks::Still;
        }
        if self.job.gang().poll_timeout().is_some_and(|at| at <= now) {
            self.wants_review &= !self.is_training();
            self.control(now, Gang::handle_timeout);
        }
        self.exchange(pool, meter);
    }

    /// Adds a node, and returns the first status of its agent.
    fn add_node(&mut self, now: Time, machine: Option<u32>) -> NodeStatus {
        // A machine comes back from repair with a clean record, and so under a new name.
        let profile =
            Profile { name: format!("{:08x}", self.named), ranks: 1, ..Profile::default() };
        let (id, uses_api) = (profile.id(), self.plan.strategy != Strategy::Exit);
        let offers = if uses_api { Strategy::ALL.into() } else { Vec::new() };
        let mut agent = Agent::new(profile, 1, offers);
        agent.prepares_in = self.plan.costs.resume;
        let status = agent.status(now);
        match machine {
            Some(machine) => drop(self.machines.insert(machine, id.clone())),
            None => self.unnamed.push(id.clone()),
        }
        self.nodes.insert(id, Node { agent, machine, is_assigned: false });
        self.named += 1;
        status
    }

    fn connect(&mut self, now: Time, joining: Vec<NodeStatus>) {
        self.control(now, |gang, cx| {
            joining.into_iter().for_each(|status| gang.handle_connected(cx, status))
        });
    }

    fn control(&mut self, now: Time, events: impl FnOnce(&mut Gang, &mut WorkContext<'_>)) {
        let cx = &mut Context { now, ledger: &mut self.ledger };
        self.job.handle_gang(cx, |gang, cx| gang.handle_together(cx, events));
    }

    /// Carries orders and statuses to and fro, until neither side has any.
    fn exchange(&mut self, pool: &mut Pool, meter: &mut Meter) {
        let (now, mut has_news) = (meter.now(), true);
        while std::mem::take(&mut has_news) {
            while let Some(effect) = self.job.poll_effect() {
                if let Effect::Order { node, order, .. } = effect {
                    self.deliver(&node, order, pool, meter);
                }
            }
            self.work(meter);
            let mut statuses = Vec::new();
            for Node { agent, .. } in self.nodes.values_mut() {
                agent.tick(now);
                if agent.news {
                    statuses.push(agent.status(now));
                    has_news = true;
                }
            }
            self.control(now, |gang, cx| {
                statuses.into_iter().for_each(|status| gang.handle_status(cx, status))
            });
        }
    }

    fn deliver(&mut self, id: &NodeId, order: Order, pool: &mut Pool, meter: &mut Meter) {
        let now = meter.now();
        match &order {
            Order::Launch(launch) => self.assign(id, launch, pool, meter),
            Order::Stop { .. } => self.ranks = Ranks::Still,
            Order::Direct { direction, .. }
                if self.nodes.get(id).is_some_and(|n| n.is_assigned) =>
            {
                self.ranks = match (direction, self.ranks) {
                    (Direction::Pause { at: Some(_), .. }, _) => Ranks::Pausing,
                    (Direction::Proceed, Ranks::Pausing) => Ranks::Training,
                    (Direction::Halt { .. }, _) => Ranks::Still,
                    (Direction::Dump { .. }, Ranks::Still | Ranks::Pausing) => {
                        Ranks::Dumping(now + self.plan.costs.save)
                    }
                    (_, gang) => gang,
                }
            }
            _ => {}
        }
        if let Some(node) = self.nodes.get_mut(id) {
            node.agent.obey(now, order, self.plan.costs.stop);
        }
    }

    fn assign(&mut self, id: &NodeId, launch: &Launch, pool: &mut Pool, meter: &mut Meter) {
        match self.nodes.get_mut(id) {
            Some(node) => {
                node.is_assigned = true;
                node.machine.inspect(|&machine| pool.set(machine, Role::Assigned));
            }
            None => {
                self.dead.iter_mut().for_each(|(_, dead, is_assigned)| *is_assigned |= dead == id)
            }
        }
        if std::mem::replace(&mut self.generation, launch.generation) == launch.generation {
            return;
        }
        let costs = &self.plan.costs;
        let takes = if launch.briefing.live {
            meter.tallies.resumes += 1;
            costs.resume
        } else if std::mem::replace(&mut meter.has_begun, true) {
            meter.tallies.restarts += 1;
            meter.lose_unsaved();
            costs.restart
        } else {
            costs.start
        };
        self.ranks = Ranks::Forming(meter.now() + takes);
    }

    /// Plays the ranks: they restore, step, pause or dump, as their state calls for.
    fn work(&mut self, meter: &mut Meter) {
        let (now, is_whole) = (meter.now(), self.is_whole());
        let may_grow = self.nodes.values().any(|node| !node.is_assigned);
        let assigned = self.nodes.values_mut().filter(|node| node.is_assigned);
        let agents = assigned.map(|node| &mut node.agent);
        match self.ranks {
            Ranks::Forming(at) if at <= now && !is_whole => self.ranks = Ranks::Still,
            Ranks::Forming(at) if at <= now => {
                for agent in agents {
                    agent.restore(Some(0), Origin::Checkpoint);
                    agent.step(now);
                }
                (self.ranks, self.wants_review) = (Ranks::Training, may_grow);
            }
            Ranks::Pausing if is_whole => {
                for agent in agents {
                    while !agent.heed(u64::MAX) {
                        agent.step(now);
                    }
                }
            }
            Ranks::Training => {
                for agent in agents.filter(|agent| agent.all_at(TrainingStage::Paused)) {
                    agent.heed(u64::MAX);
                }
            }
            Ranks::Dumping(at) if at <= now => {
                if agents.filter_map(|agent| agent.dump(true)).count() > 0 {
                    meter.tallies.dumps += 1;
                    meter.keep_unsaved();
                }
                self.ranks = Ranks::Still;
            }
            _ => {}
        }
    }
}

fn spec(plan: &Plan, hidden: u32) -> JobSpec {
    let strategies = match plan.strategy {
        Strategy::ElasticTraining => vec![Strategy::Recover, plan.strategy, Strategy::Dump],
        strategy => vec![strategy, Strategy::Dump],
    };
    let (min, max) = (plan.needed().saturating_sub(hidden).max(1), plan.job_nodes - hidden);
    JobSpec {
        uid: "job".into(),
        name: String::new(),
        command: Vec::new(),
        run_id: String::new(),
        key: String::new(),
        nodes: Nodes { lease: NEVER, join_timeout: NEVER, ..Nodes::new(min, max, None) },
        ranks_per_node: 1,
        policy: Policy {
            restarts_max: Some(u32::MAX),
            hang_detection: false,
            strategies,
            recovery_timeout: NEVER,
            ..Policy::default()
        },
    }
}
