//! The scheduler's state, and the calls that drive it.

mod accounting;
mod assess;
mod explain;
mod namespaces;
mod pass;
mod preemption;
mod reservation;
mod spares;
#[cfg(test)]
mod tests;
mod timers;
mod updates;
mod victims;
mod views;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use remuster_core::Time;
use remuster_core::model::resources::Resources;

use crate::admission::{self, Refusal, Rule};
use crate::application::{App, AppKey, Task};
use crate::cluster::Cluster;
use crate::config::{Config, Partition, Preemption};
use crate::lines::Lines;
use crate::queues::Tree;
use crate::slab::Slab;
use crate::{Application, ApplicationId, Decision, Namespace};
pub use explain::{Reason, Wait};
use reservation::Reservation;
pub use views::{NodeView, QueueView};

const PARENT_QUEUE: &str = "namespace.parentqueue";

/// Decides what runs where.
///
/// Feed it through [`admit`](Self::admit), [`handle_updates`](Self::handle_updates) and
/// [`handle_config`](Self::handle_config). Then call [`schedule`](Self::schedule), drain
/// [`poll_decision`](Self::poll_decision), and call `schedule` again no later than
/// [`poll_timeout`](Self::poll_timeout).
///
/// After a restart, admit every application that has capacity before the first `schedule`. Nodes may
/// come before or after them.
#[derive(Debug)]
pub struct Scheduler {
    rules: Vec<Rule>,
    preemption: Preemption,
    tree: Tree,
    cluster: Cluster,
    apps: Slab<App>,
    by_id: HashMap<ApplicationId, AppKey>,
    lines: Lines,
    reservations: BTreeMap<AppKey, Reservation>,
    /// The one application that reserves capacity on nodes without having preempted for it.
    first_in_line: Option<AppKey>,
    /// The applications that have preempted others, and wait for the capacity.
    claimants: BTreeSet<AppKey>,
    /// The applications that have been preempted, and have not yet released their capacity.
    evicting: BTreeSet<AppKey>,
    timers: BTreeSet<(Time, AppKey)>,
    /// When each queue that is above its max will be preempted to fit, by path.
    quota_deadlines: BTreeMap<String, Time>,
    decisions: VecDeque<Decision>,
    /// Capacity or quota has been freed since the last pass.
    freed: bool,
    /// A reservation has shrunk since the last pass.
    loosened: bool,
    /// When to continue a `schedule` that ran out of passes.
    resume_at: Option<Time>,
    spares: spares::Spares,
    quotas: namespaces::Quotas,
    namespaces: HashMap<String, Namespace>,
    counts: Counts,
}

#[derive(Debug, Default)]
struct Counts {
    admissions: u64,
    /// Changes to nodes and queues.
    layout: u64,
    /// Changes to nodes, queues and allocations.
    changes: u64,
    /// Calls of `schedule` that placed something.
    placing: u64,
}

impl Scheduler {
    pub fn new(config: Config) -> Scheduler {
        let mut scheduler = Scheduler {
            rules: Vec::new(),
            preemption: Preemption::default(),
            tree: Tree::new(),
            cluster: Cluster::default(),
            apps: Slab::default(),
            by_id: HashMap::new(),
            lines: Lines::default(),
            reservations: BTreeMap::new(),
            first_in_line: None,
            claimants: BTreeSet::new(),
            evicting: BTreeSet::new(),
            timers: BTreeSet::new(),
            quota_deadlines: BTreeMap::new(),
            decisions: VecDeque::new(),
            freed: false,
            loosened: false,
            resume_at: None,
            spares: spares::Spares::default(),
            quotas: namespaces::Quotas::default(),
            namespaces: HashMap::new(),
            counts: Counts::default(),
        };
        scheduler.handle_config(Time::default(), config);
        scheduler
    }

    /// Applies a new queue file. Every application stays in its queue, and keeps its allocations.
    pub fn handle_config(&mut self, now: Time, config: Config) {
        let blank = Partition::default();
        let partition = config.partition().unwrap_or(&blank);
        let keys = self.apps.keys();
        keys.iter().for_each(|&key| self.close_accounts(key));
        (self.rules, self.preemption) =
            (Rule::all(&partition.placement_rules), partition.preemption);
        self.cluster.sort_by(&partition.node_sort);
        self.tree.configure(partition);
        self.configure_spares();
        for &key in &keys {
            self.open_accounts(key);
            self.refresh(now, key);
        }
        self.tree.queues.keys().into_iter().for_each(|queue| self.tree.prune(queue));
        let earlier = std::mem::take(&mut self.quota_deadlines);
        self.tree.queues.keys().into_iter().for_each(|queue| self.watch_quota(now, queue));
        for (path, deadline) in &mut self.quota_deadlines {
            *deadline = earlier.get(path).map_or(*deadline, |earlier| *earlier.min(deadline));
        }
        self.layout_changed();
    }

    /// Places an application in a queue, and returns the queue's path. Admitting a known id changes nothing.
    /// An application that was accepted or placed before a restart is never refused.
    pub fn admit(&mut self, now: Time, mut application: Application) -> Result<String, Refusal> {
        if let Some(&key) = self.by_id.get(&application.id) {
            return Ok(self.tree.queues[self.apps[key].queue].path.clone());
        }
        let namespace = application.tags.get(admission::NAMESPACE).cloned().unwrap_or_default();
        let settings = self.namespaces.get(&namespace);
        if let Some(Namespace { groups, parent_queue, .. }) = settings {
            application.groups.clone_from(groups);
            application.tags.extend(parent_queue.clone().map(|name| (PARENT_QUEUE.into(), name)));
        }
        let queue = admission::place(&mut self.tree, &self.rules, &application)?;
        if settings.is_some_and(|settings| self.tree.apply_namespace(queue, &namespace, settings)) {
            self.layout_changed();
        }
        let Application { id, placed, started_at, .. } = application;
        self.counts.admissions += 1;
        let key = self.apps.insert(App {
            id: id.clone(),
            name: application.name,
            user: application.user,
            groups: application.groups,
            namespace,
            submitted_at: application.submitted_at,
            serial: self.counts.admissions,
            scheduling: application.scheduling,
            queue,
            accounts: <_>::default(),
            tasks: application.shapes.into_iter().map(Task::from).collect(),
            assignments: BTreeMap::new(),
            used: <_>::default(),
            evicted: 0,
            has_started: started_at.is_some() || !placed.is_empty(),
            running_since: started_at.unwrap_or(now),
            requests: Vec::new(),
            declared: <_>::default(),
            wait: <_>::default(),
            wake_at: None,
        });
        self.by_id.insert(id, key);
        self.open_accounts(key);
        placed
            .into_iter()
            .for_each(|(replica_id, placement)| self.place(now, key, replica_id, placement));
        if !self.apps[key].assignments.is_empty() {
            let lineage: Vec<_> = self.tree.lineage(queue).map(|(id, _)| id).collect();
            lineage.into_iter().for_each(|queue| self.watch_quota(now, queue));
        }
        Ok(self.tree.queues[queue].path.clone())
    }

    pub fn poll_decision(&mut self) -> Option<Decision> {
        self.decisions
            .pop_front()
            .inspect(|decision| tracing::info!(?decision, "the scheduler has decided"))
    }

    /// Whether the `adminacl` of the application's queue, or of an ancestor, lists the user.
    pub fn may_administer(&self, user: &str, groups: &[String], id: &str) -> bool {
        self.by_id.get(id).is_some_and(|&key| {
            let mut lineage = self.tree.lineage(self.apps[key].queue);
            lineage.any(|(_, queue)| queue.admin_acl.admits(user, groups))
        })
    }

    /// Whether more runs on a node than it has capacity for, as when another scheduler has used it.
    pub fn is_overcommitted(&self, node: &str, need: &Resources) -> bool {
        self.cluster.by_name.get(node).is_some_and(|&id| {
            let host = &self.cluster.hosts[id];
            need.iter().any(|(name, n)| n > 0 && host.used.get(name) > host.capacity.get(name))
        })
    }

    pub fn is_draining(&self, node: &str) -> bool {
        let host = self.cluster.by_name.get(node).map(|&id| &self.cluster.hosts[id]);
        host.is_some_and(|host| host.standing == crate::Standing::Draining)
    }

    fn check_invariants(&self) {
        debug_assert!(
            (self.reservations.keys().chain(&self.claimants).chain(&self.evicting))
                .chain(&self.first_in_line)
                .all(|&key| self.apps.get(key).is_some()),
            "an application that has gone is remembered"
        );
        debug_assert!(self.evicting.iter().all(|&key| self.apps[key].evicted > 0));
        debug_assert!(self.first_in_line.is_none_or(|key| self.reservations.contains_key(&key)));
    }

    fn layout_changed(&mut self) {
        self.counts.layout += 1;
        self.counts.changes += 1;
        self.freed = true;
    }
}
