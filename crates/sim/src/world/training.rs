//! A gang's ranks at work.

use std::collections::BTreeSet;

use remuster_core::model::node::{End, Generation};
use remuster_core::model::record::{Origin, Strategy};
use remuster_core::model::training::TrainingStage;

use super::environment::{Environment, Fault};
use super::launchers::Launchers;
use super::snapshots::Snapshots;
use crate::agent::Agent;

const STEPS: u64 = 160;
const CHECKPOINT_EVERY: u64 = 20;

#[derive(Default)]
pub struct Training {
    /// Whether a script without the training API reads its checkpoint when it is restarted.
    pub resumes: bool,
    /// The user has asked for restarts, so a script that does not resume may start over.
    pub may_start_over: bool,
    /// Some generation has done all the work.
    pub has_finished: bool,
    /// The steps that a script without the training API has made. The model never loses any of them.
    steps: u64,
    checkpoint: u64,
    /// The steps that the latest gang to train has finished.
    committed: u64,
    /// The latest generation to train. An earlier one that was cut off may keep working, but commits nothing.
    latest: Generation,
    /// The last generation that has copied state from a peer, and whether that copy stalls for ever.
    copy: (Generation, bool),
    /// Present if a script with the training API takes snapshots.
    snapshots: Option<Snapshots>,
}

/// The launchers that take part in one generation.
pub struct Members<'a> {
    pub launchers: &'a mut Launchers,
    pub keys: Vec<u32>,
    pub generation: Generation,
}

impl Members<'_> {
    pub fn first(&mut self) -> &mut Agent {
        self.launchers.agent(self.keys[0])
    }

    pub fn each<T>(&mut self, mut act: impl FnMut(&mut Agent) -> T) -> Vec<T> {
        self.keys.iter().map(|&key| act(self.launchers.agent(key))).collect()
    }
}

impl Training {
    pub fn new(resumes: bool, may_start_over: bool) -> Training {
        // These two say nothing else about a script with the training API, so they also choose its snapshots.
        let snapshots = resumes.then(|| Snapshots::new(may_start_over));
        Training { resumes, may_start_over, snapshots, ..Training::default() }
    }

    /// A gang makes a step if all its nodes can. If one has gone, the others' ranks may fail.
    pub fn tick(&mut self, env: &mut Environment, launchers: &mut Launchers) -> Result<(), String> {
        for launcher in launchers.all.values_mut() {
            let saved = launcher.agent.dump(!env.one_in(8));
            self.checkpoint = self.checkpoint.max(saved.unwrap_or(0));
        }
        let generations: BTreeSet<Generation> =
            launchers.agents().filter_map(Agent::working_generation).collect();
        for generation in generations {
            let parts = || launchers.all.iter().filter(|(_, own)| own.agent.takes_part(generation));
            let keys: Vec<u32> = parts().map(|(&key, _)| key).collect();
            let is_whole = parts()
                .next()
                .is_some_and(|(_, own)| own.agent.launch.nodes as usize == keys.len());
            let is_able = parts()
                .all(|(_, own)| !own.agent.hung && !own.agent.paused && env.is_reachable(own.node));
            let uses_api = !launchers.offers.is_empty();
            let mut members = Members { launchers, keys, generation };
            match (is_whole && is_able, uses_api) {
                (true, true) => self.step_with_api(env, members)?,
                (true, false) => self.step(env, members)?,
                (false, _) => drop(members.each(|agent| {
                    if agent.all_at(TrainingStage::Done) {
                        if agent.is_released() {
                            agent.end_ranks(env.now, usize::MAX, End::Code(0), "");
                        }
                    } else if !is_whole && agent.has_stepped() && env.one_in(4) {
                        agent.lose_peer(env.now);
                    }
                })),
            }
        }
        Ok(())
    }

    fn step(&mut self, env: &mut Environment, mut members: Members<'_>) -> Result<(), String> {
        let (now, generation) = (env.now, members.generation);
        if self.resumes {
            members.launchers.agent(members.keys[members.keys.len() - 1]).load();
        }
        if (self.steps + 1).is_multiple_of(CHECKPOINT_EVERY) {
            let writer = members.first();
            if !writer.save(now) {
                return Ok(());
            }
            require!(
                self.resumes || self.may_start_over || writer.launch.checkpoint.is_none(),
                "{generation:?} started over, and overwrote a checkpoint"
            );
        }
        self.steps += 1;
        if self.steps >= STEPS {
            if env.one_in(8) {
                members.first().crash_after_script(now);
            }
            members.each(|agent| agent.end_ranks(now, usize::MAX, End::Code(0), ""));
            self.has_finished = true;
        } else {
            members.each(|agent| agent.step(now));
        }
        Ok(())
    }

    fn step_with_api(
        &mut self,
        env: &mut Environment,
        mut members: Members<'_>,
    ) -> Result<(), String> {
        let now = env.now;
        if members.first().all_at(TrainingStage::Forming) {
            return self.restore(env, members);
        }
        if members.each(|agent| agent.heed(STEPS)).contains(&true) {
            if self.committed >= STEPS {
                self.has_finished = true;
                members.each(|agent| {
                    agent.is_released() && agent.end_ranks(now, usize::MAX, End::Code(0), "")
                });
            }
            return Ok(());
        }
        members.each(|agent| agent.step(now));
        if members.generation < self.latest {
            return Ok(());
        }
        self.committed = members.first().trainer.position;
        self.snapshots.iter_mut().for_each(|snapshots| snapshots.take(&mut members));
        if self.committed.is_multiple_of(CHECKPOINT_EVERY)
            && members.launchers.offers.contains(&Strategy::Dump)
        {
            self.checkpoint = self.committed;
        }
        Ok(())
    }

    fn restore(&mut self, env: &mut Environment, mut members: Members<'_>) -> Result<(), String> {
        let generation = members.generation;
        let is_superseded = generation < self.latest;
        let (mut step, mut origin) = (Some(self.checkpoint), Origin::Checkpoint);
        if members.first().launch.briefing.live {
            if self.copy.0 != generation {
                self.copy = (generation, env.happens(Fault::StalledCopy));
            }
            if self.copy.1 {
                return Ok(());
            }
            let brought: BTreeSet<u64> =
                members.each(|agent| agent.brought()).into_iter().flatten().collect();
            require!(
                is_superseded || brought.iter().all(|&step| step == self.committed),
                "{generation:?} would resume from {brought:?}, but {} steps were committed",
                self.committed
            );
            (step, origin) = (brought.first().copied(), Origin::Peer);
        }
        if let Some(snapshots) = self.snapshots.as_mut().filter(|_| !is_superseded) {
            if let Some(restored) = snapshots.restore(&mut members)? {
                (step, origin) = (Some(restored.0), restored.1);
            }
            members.each(Agent::set_takes_snapshots);
        }
        if let Some(step) = step.filter(|_| !is_superseded) {
            self.latest = generation;
            self.committed = step;
        }
        members.each(|agent| agent.restore(step, origin));
        Ok(())
    }
}
