//! A launched job whose controller runs on one of its nodes, and moves by the rules of `succession`.
//!
//! Nodes lose power, controllers are stopped for a while, and partitions cut nodes off from each other, and
//! sometimes from the home. No two controllers may act at once, no two generations may train at once, and the
//! job must train again once the faults are over.

use std::time::Duration;

use fastrand::Rng;
use remuster_core::health::Ledger;
use remuster_core::job::succession::{self, Pulse, Standby, Verdict, validity};
use remuster_core::model::node::{Generation, Profile};
use remuster_core::model::spec::{JobSpec, Nodes, Policy};
use remuster_core::work::gang::Gang;
use remuster_core::{Context, Effect, LaunchedJob, Time, WorkContext};

use super::scenario::LEASE;
use crate::agent::Agent;

const TICK: Duration = Duration::from_millis(100);
const FAULTS_UNTIL: Time = Time(60_000);
const HEALED_BY: Time = Time(240_000);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TakeoverTally {
    pub takeovers: u32,
    /// The takeovers from a controller that was still alive.
    pub depositions: u32,
    /// How often a controller that most nodes could not reach gave up its term.
    pub yields: u32,
}

struct Node {
    agent: Agent,
    standby: Standby,
    down_until: Time,
    /// Until this time the node reaches only the others that are cut off.
    cut_until: Time,
    loses_home: bool,
    /// The term whose controller the agent calls, and whether it is connected to that.
    following: u32,
    is_connected: bool,
    renewed_at: Time,
    complains_of: Option<u32>,
}

struct Controller {
    term: u32,
    node: usize,
    /// The job, once the predecessor can no longer act.
    job: Option<LaunchedJob>,
    began_at: Time,
    /// The predecessor's node, its last heartbeat, and since when that had stood still.
    predecessor: Option<(usize, u64, Time)>,
    confirmed_at: Option<Time>,
    stopped_until: Time,
}

struct Term {
    node: usize,
    beat: u64,
}

struct World {
    rng: Rng,
    now: Time,
    nodes: Vec<Node>,
    controllers: Vec<Controller>,
    /// The home has the terms, from 1 on, and the stored job.
    terms: Vec<Term>,
    stored: String,
    /// The latest term whose controller has acted.
    acting: u32,
    tally: TakeoverTally,
}

/// Runs one seed. The error names the rule that was broken.
pub fn simulate_takeovers(seed: u64) -> Result<TakeoverTally, String> {
    let mut world = World::new(seed);
    let result = world.run();
    result
        .map(|()| world.tally)
        .map_err(|rule| format!("seed {seed} of takeovers, at {} ms: {rule}", world.now.0))
}

impl Node {
    fn restart_agent(&mut self) {
        self.agent =
            Agent::new(self.agent.profile().clone(), self.agent.incarnation() + 1, Vec::new());
        self.is_connected = false;
    }

    fn reaches_home(&self, now: Time) -> bool {
        self.down_until <= now && !(self.loses_home && now < self.cut_until)
    }
}

impl World {
    fn new(seed: u64) -> World {
        let mut rng = Rng::with_seed(seed);
        let count = rng.u32(2..=6);
        let size = count - rng.u32(0..=1).min(count - 2);
        let spec = JobSpec {
            uid: "job".into(),
            name: "job".into(),
            command: Vec::new(),
            run_id: String::new(),
            key: String::new(),
            nodes: Nodes { lease: LEASE, ..Nodes::new(size, size, None) },
            ranks_per_node: 1,
            policy: Policy { restarts_max: Some(1000), hang_detection: false, ..Policy::default() },
        };
        let node = |index| Node {
            agent: Agent::new(
                Profile { name: format!("n{index}"), ranks: 1, ..Profile::default() },
                1,
                Vec::new(),
            ),
            standby: Standby::default(),
            down_until: Time(0),
            cut_until: Time(0),
            loses_home: false,
            following: 1,
            is_connected: false,
            renewed_at: Time(0),
            complains_of: None,
        };
        let mut world = World {
            rng,
            now: Time(0),
            nodes: (0..count).map(node).collect(),
            controllers: Vec::new(),
            terms: Vec::new(),
            stored: serde_json::to_string(&LaunchedJob::new(spec, Time(0)))
                .expect("a job can be stored"),
            acting: 0,
            tally: TakeoverTally::default(),
        };
        world.claim(0, None);
        world
    }

    fn run(&mut self) -> Result<(), String> {
        loop {
            self.now = self.now + TICK;
            if (Time(2000)..FAULTS_UNTIL).contains(&self.now) {
                self.inject_fault();
            }
            for mut controller in std::mem::take(&mut self.controllers) {
                if self.turn(&mut controller)? {
                    self.controllers.push(controller);
                }
            }
            (0..self.nodes.len()).for_each(|node| self.tend(node));
            let working: Vec<Generation> =
                self.nodes.iter().filter_map(|node| node.agent.working_generation()).collect();
            require!(
                working.iter().all(|own| *own == working[0]),
                "two generations train: {working:?}"
            );
            let gangs = || self.controllers.iter().filter_map(|own| Some(own.job.as_ref()?.gang()));
            let trains = |gang: &Gang| working.len() == gang.spec().nodes.min as usize;
            if self.now >= FAULTS_UNTIL + Duration::from_secs(30) && gangs().any(trains) {
                return Ok(());
            }
            // Nodes that fail again and again spend the budget that is meant for them.
            if gangs().any(|gang| gang.phase().has_ended()) {
                return Ok(());
            }
            require!(
                self.now < HEALED_BY,
                "the job does not train again, with {} controllers",
                self.controllers.len()
            );
        }
    }

    fn inject_fault(&mut self) {
        let until = self.now + Duration::from_millis(self.rng.u64(..15_000));
        let host = self.terms.last().map_or(0, |term| term.node);
        let victim = if self.rng.bool() { host } else { self.rng.usize(..self.nodes.len()) };
        match self.rng.u32(..400) {
            0 => {
                self.nodes[victim].down_until = until;
                self.nodes[victim].agent.exited = Some(true);
                self.controllers.retain(|controller| controller.node != victim);
            }
            1 | 2 => {
                let loses_home = self.rng.bool();
                let other = self.rng.usize(..2 * self.nodes.len());
                for (_, node) in
                    self.nodes.iter_mut().enumerate().filter(|(at, _)| [victim, other].contains(at))
                {
                    (node.cut_until, node.loses_home) = (until, loses_home);
                }
            }
            3 => {
                self.controllers.iter_mut().for_each(|controller| controller.stopped_until = until)
            }
            _ => {}
        }
    }

    fn are_linked(&self, one: usize, other: usize) -> bool {
        let (one, other) = (&self.nodes[one], &self.nodes[other]);
        one.down_until.max(other.down_until) <= self.now
            && (self.now < one.cut_until) == (self.now < other.cut_until)
    }

    fn claim(&mut self, node: usize, predecessor: Option<(usize, u64, Time)>) {
        self.terms.push(Term { node, beat: 0 });
        self.tally.takeovers += u32::from(predecessor.is_some());
        self.tally.depositions += u32::from(!self.controllers.is_empty());
        let (term, began_at) = (self.terms.len() as u32, self.now);
        self.controllers.push(Controller {
            term,
            node,
            job: None,
            began_at,
            predecessor,
            confirmed_at: None,
            stopped_until: Time(0),
        });
    }

    /// One turn of a controller. Returns whether it goes on.
    fn turn(&mut self, controller: &mut Controller) -> Result<bool, String> {
        let (now, term) = (self.now, controller.term);
        if now < controller.stopped_until {
            return Ok(true);
        }
        let reaches_home = self.nodes[controller.node].reaches_home(now);
        if reaches_home {
            self.terms[term as usize - 1].beat += 1;
            if self.terms.len() as u32 > term {
                self.nodes[controller.node].standby.handle_deposed(now);
                return Ok(false);
            }
            controller.confirmed_at = Some(now);
        }
        let Some(confirmed_at) = controller.confirmed_at.filter(|&at| now - at < validity(LEASE))
        else {
            return Ok(true);
        };
        let cx = &mut Context { now, ledger: &mut Ledger::default() };
        let job = match &mut controller.job {
            Some(job) => job,
            None if !reaches_home => return Ok(true),
            None if controller.predecessor.is_some()
                && now - controller.began_at < validity(LEASE) =>
            {
                return Ok(true);
            }
            None => {
                let mut job: LaunchedJob =
                    serde_json::from_str(&self.stored).expect("a stored job can be read");
                job.handle_gang(cx, |gang, cx| {
                    gang.handle_reloaded(now);
                    if let Some((node, beat, since)) = controller.predecessor {
                        let was_silent = self.terms[term as usize - 2].beat == beat;
                        let silent_for = now - if was_silent { since } else { controller.began_at };
                        gang.handle_takeover(cx, term, &format!("n{node}"), silent_for);
                    }
                });
                controller.job.insert(job)
            }
        };
        require!(
            self.acting <= term,
            "the controller of term {term} acts after that of {}",
            self.acting
        );
        self.acting = term;
        job.handle_gang(cx, |gang, cx| {
            self.exchange(gang, cx, controller.node, term, confirmed_at)
        });
        if job.gang().poll_timeout().is_some_and(|at| at <= now) {
            job.handle_gang(cx, Gang::handle_timeout);
        }
        let effects: Vec<Effect> = std::iter::from_fn(|| job.poll_effect()).collect();
        if effects.iter().any(Effect::is_record) {
            // A write hangs while the home is out of reach, and is refused once there is a later term.
            if !reaches_home {
                controller.job = None;
                return Ok(true);
            }
            self.stored = serde_json::to_string(&job).expect("a job can be stored");
        }
        for effect in effects {
            let Effect::Order { node: id, incarnation, order } = effect else { continue };
            let is_addressee = |node: &&mut Node| {
                node.is_connected
                    && node.following == term
                    && node.agent.profile().id() == id
                    && node.agent.incarnation() == incarnation
            };
            if let Some(node) = self.nodes.iter_mut().find(is_addressee) {
                node.agent.obey(now, order, Duration::from_millis(self.rng.u64(..500)));
            }
        }
        let complaints = self.nodes.iter().filter(|node| node.complains_of == Some(term)).count();
        let (nodes, unheard) = job.gang().count_unheard(now, succession::isolation_min(LEASE));
        let yields = reaches_home && succession::must_yield(nodes, unheard, complaints);
        if yields {
            self.tally.yields += 1;
            self.nodes[controller.node].standby.handle_deposed(now);
        }
        Ok(!yields)
    }

    /// The agents that reach this controller report to it, and have their leases renewed.
    fn exchange(
        &mut self,
        gang: &mut Gang,
        cx: &mut WorkContext<'_>,
        host: usize,
        term: u32,
        confirmed_at: Time,
    ) {
        for at in 0..self.nodes.len() {
            let is_linked = self.are_linked(at, host);
            let node = &mut self.nodes[at];
            if node.following != term {
                continue;
            }
            let is_linked = is_linked && node.agent.exited.is_none();
            let was_connected = std::mem::replace(&mut node.is_connected, is_linked);
            if !is_linked {
                continue;
            }
            let status = node.agent.status(self.now);
            let id = status.profile.id();
            match was_connected {
                true => gang.handle_status(cx, status),
                false => gang.handle_connected(cx, status),
            }
            if gang.has_node(&id) {
                node.renewed_at = confirmed_at;
                node.standby.handle_heard(self.now);
            }
        }
    }

    /// What a node's launcher and agent do by themselves.
    fn tend(&mut self, at: usize) {
        let (now, latest) = (self.now, self.terms.len() as u32);
        let is_hosting = self.controllers.iter().any(|controller| controller.node == at);
        let node = &mut self.nodes[at];
        if now < node.down_until {
            node.standby = Standby::default();
            return;
        }
        if node.agent.exited == Some(true) {
            node.restart_agent();
        }
        node.agent.paused = node.agent.is_busy() && now + 2 * TICK >= node.renewed_at + LEASE;
        node.agent.tick(now);
        if !node.standby.is_unheard(now, LEASE) {
            node.complains_of = None;
        } else if node.reaches_home(now) {
            let Term { node: holder, beat } = self.terms[latest as usize - 1];
            node.is_connected &= std::mem::replace(&mut node.following, latest) == latest;
            match node.standby.handle_pulse(now, LEASE, Pulse { term: latest, beat }) {
                _ if is_hosting => {}
                Verdict::Abstain => node.complains_of = None,
                Verdict::Complain => node.complains_of = Some(latest),
                Verdict::Claim { silent_since } => {
                    self.claim(at, Some((holder, beat, silent_since)))
                }
            }
        }
    }
}
