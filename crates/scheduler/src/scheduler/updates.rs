//! What the driver reports.

use std::collections::{BTreeMap, BTreeSet};

use remuster_core::Time;

use super::Scheduler;
use crate::application::{AppKey, Assignment, AssignmentState, Task, WaitState};
use crate::cluster::NodeId;
use crate::need::Pod;
use crate::{Cause, Decision, Node, Placement, ReplicaId, Shape, Update};

impl Scheduler {
    /// Applies updates. One that is invalid comes back as [`Decision::Rejected`]. Releasing or removing
    /// something unknown is not an error, since such reports are often late.
    pub fn handle_updates(&mut self, now: Time, updates: impl IntoIterator<Item = Update>) {
        for update in updates {
            match self.objection(&update) {
                Some(why) => self.decisions.push_back(Decision::Rejected(update, why)),
                None => self.apply(now, update),
            }
        }
    }

    fn objection(&self, update: &Update) -> Option<String> {
        match update {
            Update::Node(node) if node.name.is_empty() => Some("the node has no name".into()),
            Update::Node(node) => {
                let mut seen = BTreeSet::new();
                let twice = node.devices.iter().find(|device| !seen.insert(*device))?;
                Some(format!("node `{}` lists GPU `{twice}` twice", node.name))
            }
            Update::Ask(id, _) | Update::Shapes(id, _) if !self.by_id.contains_key(id) => {
                Some(format!("application `{id}` has not been admitted"))
            }
            Update::Ask(id, replica_ids) => {
                let app = &self.apps[*self.by_id.get(id)?];
                let (name, tasks) = (&app.name, app.tasks.len());
                let stray =
                    replica_ids.iter().find(|replica_id| replica_id.task as usize >= tasks)?.task;
                Some(format!("`{name}` asks for task {stray}, but has shapes for {tasks}"))
            }
            _ => None,
        }
    }

    fn apply(&mut self, now: Time, update: Update) {
        let key = match &update {
            Update::Node(_) | Update::NodeGone(_) | Update::Quota(..) | Update::Namespace(..) => {
                None
            }
            Update::Shapes(id, _)
            | Update::Ask(id, _)
            | Update::Placed(id, ..)
            | Update::Released(id, _)
            | Update::Remove(id) => self.by_id.get(id).copied(),
        };
        match (update, key) {
            (Update::Node(node), _) => return self.on_node(now, node),
            (Update::NodeGone(name), _) => return self.on_node_gone(now, &name),
            (Update::Quota(name, quota), _) => return self.on_quota(name, quota),
            (Update::Namespace(name, own), _) => return self.on_namespace(now, name, own),
            (_, None) => return,
            (Update::Remove(_), Some(key)) => return self.on_remove(now, key),
            (Update::Shapes(_, shapes), Some(key)) => self.on_shapes(key, shapes),
            (Update::Ask(_, replica_ids), Some(key)) => self.on_ask(key, replica_ids),
            (Update::Placed(_, replica_id, placement), Some(key)) => {
                self.place(now, key, replica_id, placement)
            }
            (Update::Released(_, replica_ids), Some(key)) => {
                replica_ids.into_iter().for_each(|replica_id| self.unassign(key, replica_id));
            }
        }
        key.into_iter().for_each(|key| self.refresh(now, key));
    }

    fn on_node(&mut self, now: Time, node: Node) {
        let id = self.cluster.id(&node.name);
        if !self.cluster.differs(id, &node) {
            return;
        }
        let host = &self.cluster.hosts[id];
        let residents: Vec<_> = host.residents.iter().copied().collect();
        let relabelled = host.labels != node.labels;
        let worse = node.standing > host.standing || node.taints != host.taints;
        let capacity = host.capacity.clone();
        let assignments = residents
            .iter()
            .filter_map(|(key, replica_id)| self.apps[*key].assignments.get(replica_id));
        self.cluster.describe(id, node, assignments);
        if relabelled || worse || !self.cluster.hosts[id].capacity.covers(&capacity) {
            self.give_up_on(id);
        }
        if relabelled {
            // The labels of an application's nodes decide which topology domain its other pods must go to.
            let keys: BTreeSet<AppKey> = residents.into_iter().map(|(key, _)| key).collect();
            keys.into_iter().for_each(|key| self.refresh(now, key));
        }
        self.layout_changed();
    }

    fn on_node_gone(&mut self, now: Time, name: &str) {
        let Some(&id) = self.cluster.by_name.get(name) else { return };
        self.give_up_on(id);
        self.cluster.withdraw(id);
        let mut lost: BTreeMap<AppKey, Vec<ReplicaId>> = BTreeMap::new();
        for &(key, replica_id) in &self.cluster.hosts[id].residents {
            if let Some(assignment) = self.apps[key].assignments.get_mut(&replica_id)
                && assignment.state == AssignmentState::Held
            {
                assignment.state = AssignmentState::NodeGone;
                lost.entry(key).or_default().push(replica_id);
            }
        }
        for (key, replica_ids) in lost {
            let id = self.apps[key].id.clone();
            self.decisions.push_back(Decision::Release(id, replica_ids, Cause::NodeGone));
            self.refresh(now, key);
        }
        self.cluster.forget_if_vacant(id);
        self.layout_changed();
    }

    fn give_up_on(&mut self, node: NodeId) {
        let holders = self.node_holders().filter(|(_, held)| held.capacities.contains_key(&node));
        let keys: Vec<AppKey> = holders.map(|(key, _)| key).collect();
        keys.into_iter().for_each(|key| self.give_up(key));
    }

    fn on_shapes(&mut self, key: AppKey, shapes: Vec<Shape>) {
        let tasks = &mut self.apps[key].tasks;
        let earlier = std::mem::replace(tasks, shapes.into_iter().map(Task::from).collect());
        tasks.iter_mut().zip(earlier).for_each(|(task, earlier)| task.asks = earlier.asks);
        // The anti-affinity and the quotas of a running pod can change, so its assignment is counted again.
        let app = &self.apps[key];
        let changed = app.assignments.iter().filter_map(|(&replica_id, assignment)| {
            let Pod { constraints, charges, .. } = &*app.tasks.get(replica_id.task as usize)?.pod;
            let held = &assignment.pod;
            let stays = assignment.state == AssignmentState::Held
                && self.cluster.hosts[assignment.node].present;
            let differs = constraints.anti_affinity != held.constraints.anti_affinity
                || *charges != held.charges;
            (stays && differs).then(|| {
                let pod = Pod {
                    amounts: held.amounts.clone().with_anti_affinity(&constraints.anti_affinity),
                    constraints: constraints.clone(),
                    charges: charges.clone(),
                    ..Pod::clone(held)
                };
                let devices = assignment.devices.clone();
                (replica_id, Assignment { pod: pod.into(), devices, ..*assignment })
            })
        });
        for (replica_id, assignment) in changed.collect::<Vec<_>>() {
            self.unassign(key, replica_id);
            self.assign(key, replica_id, assignment);
        }
    }

    /// Counts a replica where it is, whether or not it fits.
    pub(super) fn place(
        &mut self,
        now: Time,
        key: AppKey,
        replica_id: ReplicaId,
        placement: Placement,
    ) {
        self.unassign(key, replica_id);
        let app = &mut self.apps[key];
        if !std::mem::replace(&mut app.has_started, true) {
            app.running_since = now;
        }
        let pod = app.tasks.get_mut(replica_id.task as usize).map(|task| {
            task.asks.remove(&replica_id.index);
            task.pod.clone()
        });
        let node = self.cluster.id(&placement.node);
        let names = BTreeSet::from_iter(placement.devices).into_iter();
        let devices = names.map(|name| self.cluster.hosts[node].device(name)).collect();
        let (pod, state) = (pod.unwrap_or_default(), AssignmentState::Held);
        self.assign(key, replica_id, Assignment { node, devices, pod, state });
    }

    fn on_ask(&mut self, key: AppKey, replica_ids: Vec<ReplicaId>) {
        let app = &mut self.apps[key];
        let asks_gang = |tasks: &[Task]| {
            tasks.iter().any(|task| task.asks.first().is_some_and(|&i| i < task.essential))
        };
        let asked_gang = asks_gang(&app.tasks);
        app.tasks.iter_mut().for_each(|task| task.asks.clear());
        for replica_id in replica_ids {
            // An ask may have been sent before the allocation that answers it arrived.
            if app
                .assignments
                .get(&replica_id)
                .is_none_or(|assignment| assignment.state != AssignmentState::Held)
            {
                app.tasks[replica_id.task as usize].asks.insert(replica_id.index);
            }
        }
        if asks_gang(&app.tasks) != asked_gang {
            app.wait = WaitState::default();
        }
    }

    fn on_remove(&mut self, now: Time, key: AppKey) {
        self.apps[key].tasks.clear();
        self.refresh(now, key);
        while let Some((&replica_id, _)) = self.apps[key].assignments.last_key_value() {
            self.unassign(key, replica_id);
        }
        self.close_accounts(key);
        if let Some(app) = self.apps.remove(key) {
            self.by_id.remove(&app.id);
            self.tree.prune(app.queue);
        }
    }
}
