//! Keeps nodes, accounts and lines in step with what each application has and asks.

use std::cmp::Reverse;
use std::sync::Arc;

use remuster_core::Time;

use super::Scheduler;
use crate::ReplicaId;
use crate::amounts::Amounts;
use crate::application::{AppKey, Assignment, AssignmentState, WaitState};
use crate::config::SortPolicy;
use crate::lines::{Kind, Request, Turn};

impl Scheduler {
    pub(super) fn assign(&mut self, key: AppKey, replica_id: ReplicaId, assignment: Assignment) {
        let app = &mut self.apps[key];
        self.cluster.occupy((key, replica_id), &assignment);
        app.used += &assignment.pod.amounts;
        self.quotas.charge(&assignment.pod, 1);
        for &id in app.accounts.iter() {
            let account = &mut self.tree.accounts[id];
            account.used += &assignment.pod.amounts;
            if app.assignments.is_empty() {
                account.running.insert(key);
            }
        }
        app.assignments.insert(replica_id, assignment);
        self.counts.changes += 1;
    }

    pub(super) fn unassign(&mut self, key: AppKey, replica_id: ReplicaId) {
        let app = &mut self.apps[key];
        let Some(assignment) = app.assignments.remove(&replica_id) else { return };
        self.cluster.vacate((key, replica_id), &assignment);
        app.used -= &assignment.pod.amounts;
        self.quotas.charge(&assignment.pod, -1);
        let preempted = assignment.state == AssignmentState::Preempted;
        for &id in app.accounts.iter() {
            let account = &mut self.tree.accounts[id];
            account.used -= &assignment.pod.amounts;
            if preempted {
                account.leaving -= &assignment.pod.amounts;
            }
            if app.assignments.is_empty() {
                account.running.remove(&key);
            }
        }
        app.evicted -= usize::from(preempted);
        if preempted && app.evicted == 0 {
            self.evicting.remove(&key);
        }
        self.counts.changes += 1;
        self.freed = true;
    }

    /// Charges all that an application has to the accounts that now apply to it.
    pub(super) fn open_accounts(&mut self, key: AppKey) {
        let app = &mut self.apps[key];
        app.accounts = self.tree.join(app.queue, &app.user, &app.groups).into();
        self.charge(key, 1);
        if self.claimants.contains(&key) {
            self.hold_accounts(key, self.apps[key].accounts.to_vec());
        }
    }

    pub(super) fn close_accounts(&mut self, key: AppKey) {
        self.declare(key, (Amounts::default(), false));
        self.hold_accounts(key, Vec::new());
        self.charge(key, -1);
        self.tree.leave(&self.apps[key].accounts);
    }

    fn charge(&mut self, key: AppKey, sign: i128) {
        let app = &self.apps[key];
        for &id in app.accounts.iter() {
            let account = &mut self.tree.accounts[id];
            account.used.add_times(&app.used, sign);
            for assignment in app
                .assignments
                .values()
                .filter(|assignment| assignment.state == AssignmentState::Preempted)
            {
                account.leaving.add_times(&assignment.pod.amounts, sign);
            }
            if sign > 0 && !app.assignments.is_empty() {
                account.running.insert(key);
            } else {
                account.running.remove(&key);
            }
        }
    }

    fn declare(&mut self, key: AppKey, (pending, waiting): (Amounts, bool)) {
        let app = &mut self.apps[key];
        let more = pending.minus(&app.declared.0);
        for &id in app.accounts.iter() {
            let account = &mut self.tree.accounts[id];
            account.pending += &more;
            account.waiting = account.waiting + usize::from(waiting) - usize::from(app.declared.1);
        }
        app.declared = (pending, waiting);
    }

    /// Works out an application's requests anew, after any change to it.
    pub(super) fn refresh(&mut self, now: Time, key: AppKey) {
        for request in std::mem::take(&mut self.apps[key].requests) {
            self.lines.leave(request.line, &request.turn);
        }
        let next_requests = self.apps[key].next_requests().into_iter();
        let mut requests: Vec<_> =
            next_requests.map(|(task, s)| self.enqueue(key, task, &s)).collect();
        requests.sort_by_key(|request| request.turn);
        let outdated = self.reservations.get(&key).is_some_and(|held| {
            !requests.iter().any(|r| r.turn.task == held.task && r.need == held.need)
        });
        if outdated {
            self.give_up(key);
        }
        let app = &mut self.apps[key];
        if requests.is_empty() {
            app.wait = WaitState::default();
        } else {
            app.wait.asked_at.get_or_insert(now);
        }
        app.requests = requests;
        let declared = (app.pending(), app.asks() && app.assignments.is_empty());
        self.declare(key, declared);
        self.arm(now, key);
    }

    fn enqueue(&mut self, key: AppKey, task: Option<u32>, replica_ids: &[ReplicaId]) -> Request {
        let app = &self.apps[key];
        let queue = &self.tree.queues[app.queue];
        let (mut need, replica_ids) = app.need(replica_ids, &self.cluster);
        if task.is_none() && app.has_started {
            self.admit_to_spares(app.queue, &mut need);
        }
        let spare = need.pieces.iter().all(|piece| piece.spare);
        let turn = Turn {
            recovering: Reverse(task.is_none() && app.has_started),
            priority: Reverse(if queue.sorts_by_priority() { app.scheduling.priority } else { 0 }),
            share: match queue.sort_policy() {
                SortPolicy::Fifo => 0,
                SortPolicy::Fair => app.used.share_of(&self.cluster.capacity),
            },
            submitted: (app.submitted_at, app.serial),
            spare,
            task_priority: Reverse(task.map_or(0, |task| app.tasks[task as usize].priority)),
            task,
            app: key,
        };
        let kind = Kind {
            queue: app.queue,
            need: Arc::new(need),
            accounts: app.accounts.clone(),
            gang: task.is_none(),
            may_preempt: app.scheduling.may_preempt && !spare,
            estimate: app.scheduling.running_estimate,
            owner: (!app.assignments.is_empty()).then_some(key),
        };
        let line = self.lines.join(kind, turn);
        Request { turn, line, need: self.lines.lines[line].kind.need.clone(), replica_ids }
    }
}
