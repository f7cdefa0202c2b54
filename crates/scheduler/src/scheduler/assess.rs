//! Whether a request can be placed now, or ever.

use std::collections::HashSet;
use std::sync::Arc;

use remuster_core::Time;

use super::Scheduler;
use crate::accounts::AccountId;
use crate::application::{App, AppKey, AssignmentState};
use crate::cluster::Capacities;
use crate::lines::Request;
use crate::need::{Need, Plan};
use crate::planner::{Aim, Base, Planner};

/// The first thing that keeps a request from being placed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle {
    /// A quota of the cluster's. Neither a reservation nor a preemption helps against it.
    ResourceQuota,
    Quota(AccountId),
    Applications(AccountId),
    Capacity,
}

/// The needs that did not fit in the free capacity. That only shrinks within a pass, so they are not tried
/// again.
pub type Misfits = HashSet<Arc<Need>>;

impl Scheduler {
    pub(super) fn assess(
        &self,
        now: Time,
        request: &Request,
        misfits: &mut Misfits,
    ) -> Result<Plan, Obstacle> {
        let (key, need) = (request.turn.app, &request.need);
        let binds = |holder| self.binds(now, holder, request);
        let app = &self.apps[key];
        if self.quotas.excess(need).is_some() {
            return Err(Obstacle::ResourceQuota);
        }
        for &id in app.accounts.iter() {
            let account = &self.tree.accounts[id];
            if !account.is_capped() {
                continue;
            }
            let (mut used, mut promised) = (account.used.clone(), 0);
            for &holder in account.holders.iter().filter(|&&holder| binds(holder)) {
                used += &self.reservations[&holder].need.total;
                promised += usize::from(self.apps[holder].assignments.is_empty());
            }
            if app.assignments.is_empty() && account.is_full(promised) {
                return Err(Obstacle::Applications(id));
            }
            if account.excess(&used, &need.total).is_some() {
                return Err(Obstacle::Quota(id));
            }
        }
        if !self.cluster.idle.covers(&need.total) {
            return Err(Obstacle::Capacity);
        }
        let given = self.free_but_for(binds);
        if given.is_empty() && (!self.cluster.free.covers(&need.total) || misfits.contains(need)) {
            return Err(Obstacle::Capacity);
        }
        let plan = Planner::new(&self.cluster, need, Base::Free, &given).plan(Aim::Policy);
        if plan.is_none() && given.is_empty() {
            misfits.insert(need.clone());
        }
        // The planner is not exhaustive, and may miss the very plan that was reserved.
        let reserved = || {
            let held = self.reservations.get(&key).filter(|held| held.need == *need)?;
            let ready = |(node, wanted)| {
                given.get(node).is_some_and(|free_capacity| free_capacity.covers(wanted))
            };
            (!held.plan.is_empty() && held.capacities.iter().all(ready)).then(|| held.plan.clone())
        };
        plan.or_else(reserved).ok_or(Obstacle::Capacity)
    }

    /// The free capacity on reserved nodes, if only the reservations that pass `binds` were kept.
    pub(super) fn free_but_for(&self, binds: impl Fn(AppKey) -> bool) -> Capacities {
        let mut given = Capacities::new();
        for (_, held) in self.node_holders().filter(|(holder, _)| !binds(*holder)) {
            for (&node, amounts) in &held.capacities {
                let free = || self.cluster.hosts[node].free.clone();
                *given.entry(node).or_insert_with(free) += amounts;
            }
        }
        given
    }

    /// The free capacity on the nodes of the `staying` applications, if all others ended.
    pub(super) fn empty_but_for<'a>(&self, staying: impl Iterator<Item = &'a App>) -> Capacities {
        let mut given = Capacities::new();
        let assignments = staying.flat_map(|app| app.assignments.values());
        for assignment in assignments.filter(|assignment| assignment.state == AssignmentState::Held)
        {
            let host = &self.cluster.hosts[assignment.node];
            *given.entry(assignment.node).or_insert_with(|| host.capacity.clone()) -=
                &host.taken_by(assignment);
        }
        given
    }

    /// Returns an account whose max the application would exceed all by itself.
    pub(super) fn too_small(&self, app: &App, need: &Need) -> Option<AccountId> {
        let mut own = app.used.clone();
        let leaving =
            app.assignments.values().filter(|assignment| assignment.state != AssignmentState::Held);
        leaving.for_each(|assignment| own -= &assignment.pod.amounts);
        let mut accounts = app.accounts.iter().copied();
        accounts.find(|&id| self.tree.accounts[id].excess(&own, &need.total).is_some())
    }

    /// Whether the request could be placed if every other application ended.
    pub(super) fn is_possible(&self, request: &Request) -> bool {
        if let Some((layout, possible)) = self.lines.lines[request.line].possible
            && layout == self.counts.layout
        {
            return possible;
        }
        let (app, need) = (&self.apps[request.turn.app], &request.need);
        self.too_small(app, need).is_none() && self.cluster.capacity.covers(&need.total) && {
            let given = self.empty_but_for([app].into_iter());
            Planner::new(&self.cluster, need, Base::Capacity, &given).plan(Aim::Policy).is_some()
        }
    }
}
