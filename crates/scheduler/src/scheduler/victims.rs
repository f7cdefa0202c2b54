//! What can be taken from running applications, in which order, and what taking it would free.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use remuster_core::Time;

use super::Scheduler;
use crate::accounts::AccountId;
use crate::amounts::Amounts;
use crate::application::{AppKey, AssignmentState};
use crate::cluster::Capacities;
use crate::queues::{QueueId, ROOT};
use crate::{Cause, Decision, ReplicaId};

/// What is preempted as a unit: a run of replicas beyond the gang, or the gang.
pub struct Victim {
    pub app: AppKey,
    /// The run's task, or `None` for the gang, which is preempted only after all the application's runs.
    task: Option<u32>,
    pub replica_ids: Vec<ReplicaId>,
    pub total: Amounts,
}

/// The cluster as it would be without some victims, and without those that are already leaving.
pub struct Trial<'a> {
    scheduler: &'a Scheduler,
    pub capacities: Capacities,
    /// The total resources of the chosen victims and of those that are already leaving.
    pub total: Amounts,
    relief: BTreeMap<AccountId, Amounts>,
    pub chosen: Vec<&'a Victim>,
    /// The tasks of which a run has been skipped. Their runs at lower indexes must then stay too.
    spared: BTreeSet<(AppKey, Option<u32>)>,
}

impl<'a> Trial<'a> {
    pub fn new(scheduler: &'a Scheduler, capacities: Capacities) -> Trial<'a> {
        let (total, relief, chosen, spared) = <_>::default();
        let mut trial = Trial { scheduler, capacities, total, relief, chosen, spared };
        for &key in &scheduler.evicting {
            let assignments = scheduler.apps[key].assignments.iter();
            let leaving = assignments
                .filter(|(_, assignment)| assignment.state == AssignmentState::Preempted);
            trial.free(key, leaving.map(|(replica_id, _)| replica_id), 1);
        }
        trial
    }

    pub fn used(&self, id: AccountId) -> Amounts {
        let account = &self.scheduler.tree.accounts[id];
        let used = account.used.minus(&account.leaving);
        self.relief.get(&id).map_or(used.clone(), |relief| used.minus(relief))
    }

    /// Takes the next victim in order if it is `allowed`, and says whether it did.
    pub fn offer(&mut self, victim: &'a Victim, allowed: bool) -> bool {
        if !allowed || self.spared.contains(&(victim.app, victim.task)) {
            self.spared.extend([(victim.app, victim.task), (victim.app, None)]);
            return false;
        }
        self.count(victim, 1);
        self.chosen.push(victim);
        true
    }

    /// Drops every victim without which there is still `enough`, the last chosen first.
    pub fn trim(&mut self, mut enough: impl FnMut(&Trial<'a>, &Victim) -> bool) {
        let mut kept = BTreeSet::new();
        for victim in std::mem::take(&mut self.chosen).into_iter().rev() {
            if ![None, victim.task].iter().any(|&task| kept.contains(&(victim.app, task))) {
                self.count(victim, -1);
                if enough(self, victim) {
                    continue;
                }
                self.count(victim, 1);
            }
            kept.insert((victim.app, victim.task));
            self.chosen.push(victim);
        }
        self.chosen.reverse();
    }

    pub fn verdict(&self) -> BTreeMap<AppKey, Vec<ReplicaId>> {
        let mut replica_ids: BTreeMap<AppKey, Vec<ReplicaId>> = BTreeMap::new();
        self.chosen
            .iter()
            .for_each(|v| replica_ids.entry(v.app).or_default().extend(&v.replica_ids));
        replica_ids
    }

    fn count(&mut self, victim: &Victim, sign: i128) {
        self.free(victim.app, victim.replica_ids.iter(), sign);
        for &id in self.scheduler.apps[victim.app].accounts.iter() {
            self.relief.entry(id).or_default().add_times(&victim.total, sign);
        }
    }

    fn free<'s>(
        &mut self,
        key: AppKey,
        replica_ids: impl Iterator<Item = &'s ReplicaId>,
        sign: i128,
    ) {
        for assignment in replica_ids
            .filter_map(|replica_id| self.scheduler.apps[key].assignments.get(replica_id))
        {
            let host = &self.scheduler.cluster.hosts[assignment.node];
            let free_capacity =
                self.capacities.entry(assignment.node).or_insert_with(|| host.free.clone());
            free_capacity.add_times(&host.taken_by(assignment), sign);
            self.total.add_times(&assignment.pod.amounts, sign);
        }
    }
}

impl Scheduler {
    /// The applications that run in a queue itself, and not below it.
    pub(super) fn running_in(&self, queue: QueueId) -> impl Iterator<Item = AppKey> {
        let running = self.tree.accounts[self.tree.queues[queue].account].running.iter().copied();
        running.filter(move |&key| self.apps[key].queue == queue)
    }

    /// Lists the possible victims in order. Applications that have opted out of preemption come last.
    /// Otherwise runs go before gangs, then the lowest priority first, and then the newest.
    pub(super) fn victims(&self, mut keys: Vec<AppKey>) -> Vec<Victim> {
        keys.sort_by_cached_key(|&key| {
            let app = &self.apps[key];
            let priority = self.tree.priority_in(app.queue, app.scheduling.priority, ROOT);
            (priority, app.scheduling.priority, Reverse((app.running_since, app.serial)))
        });
        let mut victims: Vec<Victim> = keys.into_iter().flat_map(|key| self.parts(key)).collect();
        victims.sort_by_key(|v| (!self.apps[v.app].scheduling.preemptable, v.task.is_none()));
        victims
    }

    fn parts(&self, key: AppKey) -> Vec<Victim> {
        let app = &self.apps[key];
        let mut parts = BTreeMap::new();
        for (&replica_id, assignment) in app
            .assignments
            .iter()
            .filter(|(_, assignment)| assignment.state == AssignmentState::Held)
        {
            let task =
                app.tasks.get(replica_id.task as usize).filter(|t| replica_id.index >= t.essential);
            let run = task.map(|task| {
                let start = *task.run(replica_id.index).start();
                (
                    replica_id.index < task.spares_from,
                    task.priority,
                    Reverse((start, replica_id.task)),
                )
            });
            let victim = parts.entry((run.is_none(), run)).or_insert_with(|| {
                let task = run.map(|_| replica_id.task);
                Victim { app: key, task, replica_ids: Vec::new(), total: Amounts::default() }
            });
            victim.replica_ids.push(replica_id);
            victim.total += &assignment.pod.amounts;
        }
        parts.into_values().collect()
    }

    pub(super) fn evict(&mut self, now: Time, victims: BTreeMap<AppKey, Vec<ReplicaId>>, by: &str) {
        for (key, mut replica_ids) in victims {
            let app = &mut self.apps[key];
            replica_ids.sort();
            for replica_id in &replica_ids {
                let Some(assignment) = app.assignments.get_mut(replica_id) else { continue };
                assignment.state = AssignmentState::Preempted;
                app.evicted += 1;
                app.accounts
                    .iter()
                    .for_each(|&id| self.tree.accounts[id].leaving += &assignment.pod.amounts);
            }
            let cause = Cause::Preempted { by: by.into() };
            self.decisions.push_back(Decision::Release(app.id.clone(), replica_ids, cause));
            self.evicting.insert(key);
            self.counts.changes += 1;
            self.refresh(now, key);
        }
    }
}
