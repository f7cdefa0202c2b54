//! Capacity and quota that are kept for a blocked gang, and who may use them meanwhile.

use std::cmp::Ordering;
use std::sync::{Arc, OnceLock};

use remuster_core::Time;

use super::Scheduler;
use super::assess::{Misfits, Obstacle};
use crate::accounts::{AccountId, Subject};
use crate::amounts::Amounts;
use crate::application::AppKey;
use crate::cluster::Capacities;
use crate::lines::Request;
use crate::need::{Need, Plan};
use crate::planner::{Aim, Base, Planner, shortfall};

/// A gang that stays first in its queue while others are placed this many times reserves ahead of them,
/// whatever its queue's share. A lower count would distort fair shares, and a higher one would starve gangs.
const PASSED_OVER_MAX: u64 = 16;

#[derive(Debug)]
pub struct Reservation {
    pub task: Option<u32>,
    pub need: Arc<Need>,
    pub accounts: Vec<AccountId>,
    /// The reserved nodes. This is empty if only quota is reserved.
    pub plan: Plan,
    pub capacities: Capacities,
    /// Whether capacity has been freed since the reservation was made, without ending it.
    firm: bool,
    /// The earliest start that running estimates allow. It is computed when first needed in a pass.
    pub start: OnceLock<Time>,
}

impl Reservation {
    pub fn new(request: &Request) -> Reservation {
        Reservation {
            task: request.turn.task,
            need: request.need.clone(),
            accounts: Vec::new(),
            plan: Plan::new(),
            capacities: Capacities::new(),
            firm: false,
            start: OnceLock::new(),
        }
    }
}

/// The first time at which `used`, less the work in `ending` that has ended by then, passes `enough`.
fn first_time(
    mut used: Amounts,
    mut ending: Vec<(Time, Amounts)>,
    enough: impl Fn(&Amounts) -> bool,
) -> Time {
    ending.sort();
    let mut time = Time::default();
    for (end, amounts) in ending {
        if enough(&used) {
            break;
        }
        used -= &amounts;
        time = end;
    }
    time
}

impl Scheduler {
    pub(super) fn node_holders(&self) -> impl Iterator<Item = (AppKey, &Reservation)> {
        let keys = self.first_in_line.iter().chain(&self.claimants);
        keys.filter_map(|key| Some((*key, self.reservations.get(key)?)))
    }

    /// The request that an application has reserved for, or else its first.
    pub(super) fn foremost(&self, key: AppKey) -> Option<&Request> {
        let (requests, held) = (&self.apps[key].requests, self.reservations.get(&key));
        requests.iter().find(|request| held.is_none_or(|held| held.task == request.turn.task))
    }

    /// Whether placing `request` may put off a reserved start, and so let longer jobs backfill.
    pub(super) fn delays_a_start(&self, now: Time, request: &Request) -> bool {
        self.apps[request.turn.app].end(now).is_some_and(|end| {
            let mut holders = self.reservations.keys().filter(|&&key| key != request.turn.app);
            holders.any(|&key| !self.binds(now, key, request) && self.earliest_start(key) < end)
        })
    }

    /// Whether `request` must leave alone what `holder` has reserved.
    pub(super) fn binds(&self, now: Time, holder: AppKey, request: &Request) -> bool {
        let key = request.turn.app;
        if holder == key || self.claimants.contains(&holder) {
            return holder != key;
        }
        let in_time = |end| now <= end && end <= self.earliest_start(holder);
        !(self.claimants.contains(&key)
            || self.precedence(request, holder).is_gt()
            || self.apps[key].end(now).is_some_and(in_time))
    }

    /// Compares a request with a reservation's holder: a recovering gang wins, and then the higher priority
    /// at the queues' common ancestor.
    fn precedence(&self, request: &Request, holder: AppKey) -> Ordering {
        let (own, other) = (&self.apps[request.turn.app], &self.apps[holder]);
        let recovering = other.requests.first().is_some_and(|r| r.turn.recovering.0);
        request.turn.recovering.0.cmp(&recovering).then_with(|| {
            let top = self.tree.common_ancestor(own.queue, other.queue);
            let [own, other] = [own, other]
                .map(|app| self.tree.priority_in(app.queue, app.scheduling.priority, top));
            if self.tree.queues[top].sorts_by_priority() {
                own.cmp(&other)
            } else {
                Ordering::Equal
            }
        })
    }

    fn overdue_since(&self, key: AppKey) -> Option<u64> {
        self.apps[key]
            .wait
            .first_since
            .filter(|since| since + PASSED_OVER_MAX <= self.counts.placing)
    }

    fn displaces(&self, request: &Request, holder: AppKey) -> bool {
        let since = |key| self.overdue_since(key).unwrap_or(u64::MAX);
        self.precedence(request, holder).then(since(holder).cmp(&since(request.turn.app))).is_gt()
    }

    /// The earliest time at which the reserved gang could start. Work without an estimate is taken to end at
    /// once, so a job that ends by this time cannot delay the gang.
    fn earliest_start(&self, key: AppKey) -> Time {
        let held = &self.reservations[&key];
        let end = |key: AppKey| self.apps[key].end(Time::default()).unwrap_or_default();
        *held.start.get_or_init(|| {
            let on_nodes = held.capacities.iter().map(|(&node, wanted)| {
                let host = &self.cluster.hosts[node];
                let ending = host.residents.iter().filter_map(|&(key, replica_id)| {
                    Some((end(key), host.taken_by(self.apps[key].assignments.get(&replica_id)?)))
                });
                let enough = |used: &Amounts| host.capacity.minus(used).covers(wanted);
                first_time(host.used.clone(), ending.collect(), enough)
            });
            let in_accounts = held.accounts.iter().map(|&id| {
                let account = &self.tree.accounts[id];
                let ending = account.running.iter().map(|&k| (end(k), self.apps[k].used.clone()));
                let enough = |used: &Amounts| account.excess(used, &held.need.total).is_none();
                first_time(account.used.clone(), ending.collect(), enough)
            });
            on_nodes.chain(in_accounts).max().unwrap_or_default()
        })
    }

    /// Whether an obstacle is shared with other users of the queue.
    pub(super) fn concerns_queue(&self, obstacle: Obstacle) -> bool {
        match obstacle {
            Obstacle::Quota(id) | Obstacle::Applications(id) => {
                self.tree.accounts[id].subject == Subject::Queue
            }
            Obstacle::Capacity => true,
            Obstacle::ResourceQuota => false,
        }
    }

    /// Reserves each account up to the obstacle, and then nodes, as far as no other gang has.
    /// Nothing beyond the obstacle is kept idle for a gang that could not use it.
    pub(super) fn reserve(&mut self, now: Time, key: AppKey, at: usize, obstacle: Obstacle) {
        let (app, request) = (&self.apps[key], &self.apps[key].requests[at]);
        // The end of any job lets one more start, whatever its size, so nothing needs reserving.
        let needless =
            matches!(obstacle, Obstacle::Applications(_)) && self.overdue_since(key).is_none();
        if needless || app.wait.resting_until.is_some() {
            return self.give_up(key);
        }
        let (mut accounts, mut displaced, mut nodes) = (Vec::new(), Vec::new(), true);
        let mut wins = |holder: Option<AppKey>| {
            let Some(holder) = holder.filter(|&holder| holder != key) else { return true };
            let wins = self.displaces(request, holder);
            displaced.extend(wins.then_some(holder));
            wins
        };
        for &id in app.accounts.iter().filter(|&&id| self.tree.accounts[id].is_capped()) {
            let mut holders = self.tree.accounts[id].holders.iter().copied();
            let won = wins(holders.find(|holder| !self.claimants.contains(holder)));
            accounts.extend(won.then_some(id));
            if !won || [Obstacle::Quota(id), Obstacle::Applications(id)].contains(&obstacle) {
                nodes = false;
                break;
            }
        }
        let nodes = nodes && wins(self.first_in_line);
        if accounts.is_empty() && !nodes {
            return self.give_up(key);
        }
        let earlier = self.reservations.contains_key(&key);
        self.reservations.entry(key).or_insert_with(|| Reservation::new(request));
        displaced.into_iter().for_each(|holder| self.give_up(holder));
        self.hold_accounts(key, accounts);
        match (nodes, self.first_in_line == Some(key)) {
            (true, false) => {
                // Reserving nodes may put off the gang's start, so a job that was refused may now backfill.
                self.loosened |= !self.reservations[&key].accounts.is_empty() && earlier;
                self.first_in_line = Some(key);
                self.choose_nodes(key);
            }
            (false, true) => {
                self.hold_nodes(key, Plan::new());
                (self.first_in_line, self.loosened) = (None, true);
            }
            _ => {}
        }
        if self.apps[key].wait.reserved_at.is_none() {
            self.apps[key].wait.reserved_at = Some(now);
            self.arm(now, key);
        }
    }

    /// Reviews the reservations after capacity has been freed, before any request is tried.
    pub(super) fn review_reservations(&mut self, now: Time) {
        let new = self.reservations.iter().filter(|(_, held)| !held.firm).map(|(&key, _)| key);
        for key in new.filter(|key| !self.claimants.contains(key)).collect::<Vec<_>>() {
            let task = self.reservations[&key].task;
            let request = self.apps[key].requests.iter().find(|r| r.turn.task == task);
            let fits = request.is_some_and(|r| self.assess(now, r, &mut Misfits::new()).is_ok());
            if fits && self.overdue_since(key).is_none() {
                // The gang fits without having had to accumulate capacity, so the current order of the queues
                // decides.
                self.give_up(key);
            } else if let Some(held) = self.reservations.get_mut(&key) {
                held.firm = true;
            }
        }
        if let Some(key) = self.first_in_line {
            self.choose_nodes(key);
        }
    }

    /// Moves a reservation to the nodes that are closest to being free, unless it is on them.
    fn choose_nodes(&mut self, key: AppKey) {
        let earlier = self.hold_nodes(key, Plan::new());
        let (app, need) = (&self.apps[key], &self.reservations[&key].need);
        let plan = |given: &Capacities| {
            Planner::new(&self.cluster, need, Base::Capacity, given).plan(Aim::Soonest)
        };
        // Foreign pods are planned around, since no reservation makes them end or keeps more of them from
        // coming.
        let beside_foreign = |mut given: Capacities| {
            let hosts = self.cluster.hosts.iter();
            for (node, host) in hosts.filter(|(_, host)| host.foreign != Amounts::default()) {
                *given.entry(node).or_insert_with(|| host.capacity.clone()) -= &host.foreign;
            }
            given
        };
        let around_lasting = app.wait.outlasted_from.and_then(|from| {
            let apps = self.apps.iter().filter(|(k, app)| *k == key || app.running_since <= from);
            plan(&beside_foreign(self.empty_but_for(apps.map(|(_, app)| app))))
        });
        let empty = || self.empty_but_for([app].into_iter());
        let hopeful = around_lasting.or_else(|| plan(&beside_foreign(empty())));
        let found = hopeful.or_else(|| plan(&empty()));
        let plans = [earlier].into_iter().filter(|plan| !plan.is_empty()).chain(found);
        let best = plans.min_by_key(|plan| shortfall(&self.cluster, &need.capacities(plan)));
        self.hold_nodes(key, best.unwrap_or_default());
    }

    /// Replaces the plan of a reservation, and returns the earlier one.
    pub(super) fn hold_nodes(&mut self, key: AppKey, plan: Plan) -> Plan {
        let Some(held) = self.reservations.get_mut(&key) else { return Plan::new() };
        self.cluster.hold(&held.capacities, -1);
        (held.capacities, held.start) = (held.need.capacities(&plan), OnceLock::new());
        self.cluster.hold(&held.capacities, 1);
        std::mem::replace(&mut held.plan, plan)
    }

    pub(super) fn hold_accounts(&mut self, key: AppKey, accounts: Vec<AccountId>) {
        let Some(held) = self.reservations.get_mut(&key) else { return };
        self.loosened |= !accounts.starts_with(&held.accounts);
        for &id in &held.accounts {
            self.tree.accounts[id].holders.retain(|&holder| holder != key);
        }
        accounts.iter().for_each(|&id| self.tree.accounts[id].holders.push(key));
        if held.accounts != accounts {
            (held.accounts, held.start) = (accounts, OnceLock::new());
        }
    }

    pub(super) fn give_up(&mut self, key: AppKey) {
        if self.reservations.contains_key(&key) {
            self.hold_accounts(key, Vec::new());
            self.hold_nodes(key, Plan::new());
            self.reservations.remove(&key);
            self.claimants.remove(&key);
            self.first_in_line.take_if(|holder| *holder == key);
            self.loosened = true;
        }
    }
}
