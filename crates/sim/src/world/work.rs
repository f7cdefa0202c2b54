//! The job's ranks at work.

use std::collections::BTreeSet;

use remuster_core::node::{End, Epoch};
use remuster_core::record::Strategy;
use remuster_core::training::TrainingStage;

use super::World;
use crate::agent::Agent;
use crate::audit::require;

const STEPS: u64 = 160;
const CHECKPOINT_EVERY: u64 = 20;

#[derive(Default)]
pub(super) struct Work {
    /// The steps of a script without the training API, which is taken to save each.
    steps: u64,
    checkpoint: u64,
    /// The steps that the latest gang to train has finished.
    committed: u64,
    /// That gang's epoch. An earlier one that was cut off may work on, but commits nothing.
    latest: Epoch,
    /// The last epoch whose copy from a peer has been decided on, and whether it never ends.
    copy: (Epoch, bool),
}

impl World {
    /// A gang makes a step if all its nodes can. If one has gone, the others' ranks may fail.
    pub(super) fn train(&mut self) -> Result<(), String> {
        for index in 0..self.nodes.len() {
            let works = self.rng.u8(..8) > 0;
            let saved = self.nodes[index].agent.dump(works);
            self.work.checkpoint = self.work.checkpoint.max(saved.unwrap_or(0));
        }
        let epochs: BTreeSet<Epoch> =
            self.nodes.iter().filter_map(|node| node.agent.working_epoch()).collect();
        for epoch in epochs {
            let gang: Vec<usize> = (0..self.nodes.len())
                .filter(|&index| self.nodes[index].agent.takes_part(epoch))
                .collect();
            let whole = gang
                .first()
                .is_some_and(|&first| self.nodes[first].agent.launch.nodes as usize == gang.len());
            let able = |&index: &usize| {
                let node = &self.nodes[index];
                !(node.agent.hung || node.agent.paused) && node.cut_until <= self.now
            };
            if whole && gang.iter().all(able) {
                if self.offers.is_empty() {
                    self.step(epoch, &gang)?
                } else {
                    self.step_with_api(epoch, &gang)?
                }
                continue;
            }
            for index in gang {
                let agent = &mut self.nodes[index].agent;
                if agent.all_at(TrainingStage::Done) {
                    if agent.is_released() {
                        agent.end_ranks(self.now, usize::MAX, End::Code(0), "");
                    }
                } else if !whole && agent.has_stepped() && self.rng.u8(..4) == 0 {
                    agent.lose_peer(self.now);
                }
            }
        }
        Ok(())
    }

    fn each<T>(&mut self, gang: &[usize], mut act: impl FnMut(&mut Agent) -> T) -> Vec<T> {
        gang.iter().map(|&index| act(&mut self.nodes[index].agent)).collect()
    }

    fn step(&mut self, epoch: Epoch, gang: &[usize]) -> Result<(), String> {
        let now = self.now;
        if self.resumes {
            self.nodes[gang[gang.len() - 1]].agent.load();
        }
        let writer = &mut self.nodes[gang[0]].agent;
        if (self.work.steps + 1).is_multiple_of(CHECKPOINT_EVERY) {
            if !writer.save(now) {
                return Ok(());
            }
            let may_overwrite = self.resumes || self.spec.policy.restarts_max.is_some();
            require!(
                may_overwrite || writer.launch.checkpoint.is_none(),
                "{epoch:?} started over, and overwrote a checkpoint"
            );
        }
        self.work.steps += 1;
        if self.work.steps >= STEPS {
            if self.rng.u8(..8) == 0 {
                self.nodes[gang[0]].agent.crash_after_script(now);
            }
            self.each(gang, |agent| agent.end_ranks(now, usize::MAX, End::Code(0), ""));
            self.audit.finished = Some(epoch);
        } else {
            self.each(gang, |agent| agent.step(now));
        }
        Ok(())
    }

    fn step_with_api(&mut self, epoch: Epoch, gang: &[usize]) -> Result<(), String> {
        let (now, first) = (self.now, &self.nodes[gang[0]].agent);
        if first.all_at(TrainingStage::Forming) {
            return self.restore(epoch, gang);
        }
        if self.each(gang, |agent| agent.heed(STEPS)).contains(&true) {
            if self.work.committed >= STEPS {
                self.audit.finished = Some(epoch);
                self.each(gang, |agent| {
                    agent.is_released() && agent.end_ranks(now, usize::MAX, End::Code(0), "")
                });
            }
            return Ok(());
        }
        self.each(gang, |agent| agent.step(now));
        if epoch < self.work.latest {
            return Ok(());
        }
        self.work.committed = self.nodes[gang[0]].agent.trainer.position;
        if self.work.committed.is_multiple_of(CHECKPOINT_EVERY)
            && self.offers.contains(&Strategy::Dump)
        {
            self.work.checkpoint = self.work.committed;
        }
        Ok(())
    }

    fn restore(&mut self, epoch: Epoch, gang: &[usize]) -> Result<(), String> {
        let (mut step, superseded) = (Some(self.work.checkpoint), epoch < self.work.latest);
        if self.nodes[gang[0]].agent.launch.briefing.live {
            if self.work.copy.0 != epoch {
                self.work.copy = (
                    epoch,
                    self.now < super::FAULTS_UNTIL && self.rng.u32(..1000) < self.rates[11],
                );
            }
            if self.work.copy.1 {
                return Ok(());
            }
            let brought: BTreeSet<u64> =
                self.each(gang, |agent| agent.brought()).into_iter().flatten().collect();
            require!(
                superseded || brought.iter().all(|&step| step == self.work.committed),
                "{epoch:?} would resume from {brought:?}, but {} steps were committed",
                self.work.committed
            );
            step = brought.first().copied();
        }
        if let Some(step) = step.filter(|_| !superseded) {
            (self.work.latest, self.work.committed) = (epoch, step);
        }
        self.each(gang, |agent| agent.restore(step));
        Ok(())
    }
}
