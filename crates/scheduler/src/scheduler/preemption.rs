//! Takes capacity back for a queue that is below its guarantee, or from one that is above its max.

use std::collections::BTreeMap;
use std::time::Duration;

use remuster_core::Time;

use super::Scheduler;
use super::pass::Round;
use super::reservation::Reservation;
use super::victims::{Trial, Victim};
use crate::ReplicaId;
use crate::accounts::AccountId;
use crate::amounts::Amounts;
use crate::application::AppKey;
use crate::config::PreemptionPolicy;
use crate::lines::{LineId, Request};
use crate::need::Plan;
use crate::planner::{Aim, Base, Planner};
use crate::queues::{Queue, QueueId, ROOT};

/// The time between two searches for victims for one application, as in YuniKorn.
const ATTEMPT_INTERVAL: Duration = Duration::from_secs(15);
/// A search can visit every running pod. After this many fail in one `schedule`, the rest are put off.
const VAIN_SEARCHES_MAX: usize = 8;
const PUT_OFF: Duration = Duration::from_secs(1);
/// With up to this many victims, it is cheap to plan anew for each.
const FEW: usize = 32;

impl Scheduler {
    /// How much of an account the applications that have preempted are about to take.
    fn claimed(&self, id: AccountId) -> Amounts {
        let mut sum = Amounts::default();
        let holders = self.tree.accounts[id].holders.iter();
        for holder in holders.filter(|holder| self.claimants.contains(holder)) {
            sum += &self.reservations[holder].need.total;
        }
        sum
    }

    /// Whether a queue is below every guarantee that `need` draws on. `None` if there is none.
    fn is_owed(&self, queue: &Queue, need: &Amounts) -> Option<bool> {
        let drawn = queue.guaranteed.iter().filter(|&(name, n)| n > 0 && need.get(name) > 0);
        let mut drawn = drawn.peekable();
        drawn.peek()?;
        let (used, claimed) =
            (&self.tree.accounts[queue.account].used, self.claimed(queue.account));
        Some(drawn.all(|(name, amount)| used.get(name) + claimed.get(name) < amount.into()))
    }

    /// Whether the queues from `leaf` up to `top` are below their guarantees, and so may preempt elsewhere
    /// under `top`.
    fn has_claim(&self, leaf: QueueId, top: QueueId, need: &Amounts) -> bool {
        let mut owed = self.tree.below(leaf, top).filter_map(|queue| self.is_owed(queue, need));
        owed.next() == Some(true) && owed.all(|owed| owed)
    }

    pub(super) fn may_preempt(&self, line: LineId) -> bool {
        let kind = &self.lines.lines[line].kind;
        let mut lineage = self.tree.lineage(kind.queue);
        self.preemption.enabled
            && kind.may_preempt
            && lineage.find_map(|(_, queue)| self.is_owed(queue, &kind.need.total)) == Some(true)
    }

    /// Preempts for a blocked request if the time has come, and says whether it did.
    pub(super) fn preempt(&mut self, now: Time, key: AppKey, at: usize, round: &mut Round) -> bool {
        let app = &self.apps[key];
        let delay = self.tree.queues[app.queue].preemption_delay();
        let due = app.wait.preempt_at.unwrap_or(app.wait.asked_at.unwrap_or(now) + delay);
        let mut found = None;
        let next = if now < due {
            due
        } else if app.wait.preempt_failed == Some(self.counts.changes) {
            now + ATTEMPT_INTERVAL
        } else if round.vain_searches >= VAIN_SEARCHES_MAX {
            now + PUT_OFF
        } else {
            let victims = self.victims(self.within_reach(&app.requests[at]));
            let mut searches = [true, false].into_iter().filter(|_| self.has_hope(&victims));
            found = searches.find_map(|wary| self.search(&app.requests[at], &victims, wary));
            if found.is_none() {
                round.vain_searches += usize::from(!victims.is_empty());
                self.apps[key].wait.preempt_failed = Some(self.counts.changes);
            }
            now + ATTEMPT_INTERVAL
        };
        let changed = self.apps[key].wait.preempt_at.replace(next) != Some(next);
        let Some((victims, plan)) = found else {
            if changed {
                self.arm(now, key);
            }
            return false;
        };
        self.give_up(key);
        let app = &mut self.apps[key];
        app.wait.reserved_at = Some(now);
        let (name, accounts) = (app.name.clone(), app.accounts.to_vec());
        self.reservations.insert(key, Reservation::new(&app.requests[at]));
        self.lines.freshen(app.requests[at].line);
        self.claimants.insert(key);
        self.hold_accounts(key, accounts);
        self.hold_nodes(key, plan);
        self.arm(now, key);
        // With no victim, only another application's reservation blocked it, so it can start at once.
        self.loosened |= victims.is_empty();
        self.evict(now, victims, &name);
        true
    }

    fn has_hope(&self, victims: &[Victim]) -> bool {
        !(victims.is_empty() && self.evicting.is_empty() && self.reservations.is_empty())
    }

    /// The applications that a request may preempt, given fences, policies, priorities and guarantees.
    fn within_reach(&self, request: &Request) -> Vec<AppKey> {
        let (asker, tree) = (&self.apps[request.turn.app], &self.tree);
        let policy = |queue: &Queue| queue.properties.preemption_policy;
        let mut keys = Vec::new();
        for (id, queue) in tree.queues.iter().filter(|(id, _)| *id != asker.queue) {
            let top = tree.common_ancestor(asker.queue, id);
            let above = |queue: &Queue| {
                let mut used = tree.accounts[queue.account].used.iter();
                used.any(|(name, used)| used > queue.guaranteed.get(name).into())
            };
            if policy(queue) == PreemptionPolicy::Disabled
                || !tree.below(id, top).all(above)
                || tree.below(asker.queue, top).any(|q| policy(q) == PreemptionPolicy::Fence)
                || !self.has_claim(asker.queue, top, &request.need.total)
            {
                continue;
            }
            let own = tree.priority_in(asker.queue, asker.scheduling.priority, top);
            keys.extend(self.running_in(id).filter(|&key| {
                tree.priority_in(id, self.apps[key].scheduling.priority, top) <= own
            }));
        }
        keys
    }

    /// Whether a victim's queues, up to `top`, keep their guarantees if they lose `loss` as well as the
    /// trial's victims. A guarantee that a queue does not fill counts only for the resources that are
    /// `scarce`.
    fn keeps_guarantees(
        &self,
        trial: &Trial<'_>,
        (victim, loss): (&Victim, &Amounts),
        top: QueueId,
        scarce: &Amounts,
    ) -> bool {
        self.tree.below(self.apps[victim.app].queue, top).all(|queue| {
            let before = &self.tree.accounts[queue.account].used;
            let after = trial.used(queue.account).minus(loss);
            let drawn = || {
                let drawn = queue.guaranteed.iter().map(|(name, n)| (name, i128::from(n)));
                drawn.filter(|&(name, n)| n > 0 && victim.total.get(name) > 0)
            };
            let counts = |&(name, n): &(&str, i128)| before.get(name) >= n || scarce.get(name) > 0;
            // Unless some guarantee stays met, the victim could at once preempt to get the capacity back.
            (drawn().next().is_none() || drawn().any(|guarantee| counts(&guarantee)))
                && drawn().filter(counts).all(|(name, n)| after.get(name) >= n)
        })
    }

    /// Adds victims in order until the request fits, and then drops those that are not needed.
    ///
    /// A `wary` search stops taking from a queue at its guarantee, and so may spend the queue's surplus on
    /// the wrong nodes. Otherwise, guarantees are checked only once the needed victims are known.
    fn search(
        &self,
        request: &Request,
        victims: &[Victim],
        wary: bool,
    ) -> Option<(BTreeMap<AppKey, Vec<ReplicaId>>, Plan)> {
        let (asker, need) = (&self.apps[request.turn.app], &*request.need);
        let full = |&id: &AccountId| {
            let holders = self.tree.accounts[id].holders.iter();
            let starting = holders.filter(|k| self.claimants.contains(k));
            self.tree.accounts[id]
                .is_full(starting.filter(|&&k| self.apps[k].assignments.is_empty()).count())
        };
        if asker.assignments.is_empty() && asker.accounts.iter().any(full) {
            return None;
        }
        let within_quota = |trial: &Trial<'_>| {
            asker.accounts.iter().all(|&id| {
                let mut used = trial.used(id);
                used += &self.claimed(id);
                self.tree.accounts[id].excess(&used, &need.total).is_none()
            })
        };
        let scarce = need.total.minus(&self.cluster.idle);
        let plan = |trial: &Trial<'_>| {
            (trial.total.covers(&scarce.without_debts()) && within_quota(trial)).then_some(())?;
            Planner::new(&self.cluster, need, Base::Free, &trial.capacities).plan(Aim::Soonest)
        };
        let top = |v: &Victim| self.tree.common_ancestor(asker.queue, self.apps[v.app].queue);
        let given = || self.free_but_for(|holder| self.claimants.contains(&holder));
        let (mut trial, untouched) = (Trial::new(self, given()), Trial::new(self, given()));
        let (mut found, mut planned) = (plan(&trial), 0);
        for victim in victims {
            if found.is_some() {
                break;
            }
            let state = if wary { &trial } else { &untouched };
            let allowed =
                self.keeps_guarantees(state, (victim, &victim.total), top(victim), &scarce);
            if trial.offer(victim, allowed) && trial.chosen.len() > planned + planned / FEW * 8 {
                (found, planned) = (plan(&trial), trial.chosen.len());
            }
        }
        let mut found = found.or_else(|| plan(&trial))?;
        let wanted = need.capacities(&found);
        trial.trim(|trial, victim| {
            let assignments = victim
                .replica_ids
                .iter()
                .filter_map(|replica_id| self.apps[victim.app].assignments.get(replica_id));
            let mut touched =
                assignments.filter_map(|s| wanted.get(&s.node).zip(trial.capacities.get(&s.node)));
            touched.all(|(wanted, free_capacity)| free_capacity.covers(wanted))
                && within_quota(trial)
        });
        if trial.chosen.len() <= FEW {
            trial.trim(|trial, _| plan(trial).map(|plan| found = plan).is_some());
        }
        let nothing = Amounts::default();
        let fair = |v: &&Victim| self.keeps_guarantees(&trial, (v, &nothing), top(v), &scarce);
        trial.chosen.iter().all(fair).then(|| (trial.verdict(), found))
    }

    /// What an account uses beyond its max.
    fn overdraft(&self, id: AccountId, used: &Amounts) -> Amounts {
        let mut over = used.to_resources();
        let max = &self.tree.accounts[id].max.0;
        over.0.iter_mut().for_each(|(name, n)| *n -= max.get(name).map_or(*n, |max| *max.min(n)));
        Amounts::from(&over)
    }

    /// Sets the deadline for preempting a queue that is above its max, if quota preemption applies to it.
    pub(super) fn watch_quota(&mut self, now: Time, id: QueueId) {
        let queue = &self.tree.queues[id];
        let used = &self.tree.accounts[queue.account].used;
        if let Some(delay) = queue.properties.quota_preemption_delay
            && self.preemption.quota_enabled
            && !delay.is_zero()
            && self.overdraft(queue.account, used) != Amounts::default()
        {
            self.quota_deadlines.entry(queue.path.clone()).or_insert(now + delay);
        }
    }

    pub(super) fn enforce_quotas(&mut self, now: Time) {
        let due = self.quota_deadlines.extract_if(.., |_, deadline| *deadline <= now);
        // Children first, since what they give back counts for their parents too.
        for (path, _) in due.collect::<Vec<_>>().into_iter().rev() {
            let names: Vec<String> = path.split('.').skip(1).map(str::to_owned).collect();
            if let (id, []) = self.tree.descend(&names) {
                self.evict(now, self.beyond_quota(id), &path);
            }
        }
    }

    fn beyond_quota(&self, id: QueueId) -> BTreeMap<AppKey, Vec<ReplicaId>> {
        let account = self.tree.queues[id].account;
        let open = |&key: &AppKey| {
            let queue = &self.tree.queues[self.apps[key].queue];
            queue.properties.preemption_policy != PreemptionPolicy::Disabled
        };
        let running = self.tree.accounts[account].running.iter().copied();
        let victims = self.victims(running.filter(open).collect());
        let over = |trial: &Trial<'_>| self.overdraft(account, &trial.used(account));
        // The guarantees of the queues below are broken only if the max cannot be met otherwise.
        let trials = [id, ROOT].map(|top| {
            let mut trial = Trial::new(self, <_>::default());
            for victim in &victims {
                let (scarce, loss) = (over(&trial), (victim, &victim.total));
                let allowed = scarce != Amounts::default()
                    && (top == ROOT || self.keeps_guarantees(&trial, loss, top, &scarce));
                trial.offer(victim, allowed);
            }
            let least = over(&trial);
            trial.trim(|trial, _| over(trial) == least);
            (least, trial.verdict())
        });
        let best = trials.into_iter().min_by(|(a, _), (b, _)| a.cmp(b));
        best.map(|(_, victims)| victims).unwrap_or_default()
    }
}
