//! The tree of queues in force, and its accounts.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use remuster_core::model::resources::Resources;

use crate::Namespace;
use crate::accounts::{Account, AccountId, Subject};
use crate::amounts::{Amounts, ratio};
use crate::config::{
    self, Acl, ChildTemplate, Limit, Partition, PreemptionPolicy, Properties, SortPolicy, WILDCARD,
};
use crate::slab::Slab;

pub type QueueId = usize;

pub const ROOT: QueueId = 0;
/// The queue for applications from before a restart that no other queue accepts.
pub const RECOVERY: &str = "@recovery@";
/// This is YuniKorn's default.
const PREEMPTION_DELAY_DEFAULT: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub struct Queue {
    /// The queue's full path, in lower case.
    pub path: String,
    pub parent: Option<QueueId>,
    pub depth: usize,
    pub children: BTreeMap<String, QueueId>,
    pub leaf: bool,
    /// Whether a placement rule created the queue. If so, it is removed once it is empty.
    pub created: bool,
    /// Whether the queue is no longer in the file. If so, it is removed once it is empty.
    pub draining: bool,
    pub account: AccountId,
    pub guaranteed: Resources,
    /// The queue's properties, including those that it inherits.
    pub properties: Properties,
    pub submit_acl: Acl,
    pub admin_acl: Acl,
    limits: Vec<Limit>,
    limit_accounts: BTreeMap<Subject, AccountId>,
    /// The queue's own child template, or else that of its nearest ancestor.
    template: ChildTemplate,
    /// The namespace whose settings a created queue has in place of the template's.
    namespace: Option<(String, Namespace)>,
}

impl Queue {
    pub fn sort_policy(&self) -> SortPolicy {
        self.properties.sort_policy.unwrap_or_default()
    }

    pub fn sorts_by_priority(&self) -> bool {
        self.properties.sort_by_priority.unwrap_or(true)
    }

    pub fn preemption_delay(&self) -> Duration {
        self.properties.preemption_delay.unwrap_or(PREEMPTION_DELAY_DEFAULT)
    }

    /// Converts a priority inside this queue to its parent's scale, by the queue's fence and offset.
    pub fn lift(&self, priority: i64) -> i64 {
        let inner = if self.properties.priority_fence { 0 } else { priority };
        inner.saturating_add(self.properties.priority_offset.into())
    }

    fn limits_on(&self, user: &str, groups: &[String]) -> Vec<(Subject, &Limit)> {
        let on_user = |name: &str| self.limits.iter().find(|l| l.users.iter().any(|u| u == name));
        let on_group = |name: &str| {
            let limit = self.limits.iter().find(|l| l.groups.iter().any(|g| g == name))?;
            Some((Subject::Group(name.into()), limit))
        };
        let mut limits: Vec<_> = groups.iter().filter_map(|group| on_group(group)).collect();
        if limits.is_empty() {
            limits.extend(on_group(WILDCARD));
        }
        let own = on_user(user).or_else(|| on_user(WILDCARD));
        limits.extend(own.map(|limit| (Subject::User(user.into()), limit)));
        limits
    }
}

#[derive(Debug)]
pub struct Tree {
    pub queues: Slab<Queue>,
    pub accounts: Slab<Account>,
}

impl Tree {
    pub fn new() -> Tree {
        let mut tree = Tree { queues: Slab::default(), accounts: Slab::default() };
        let account = tree.accounts.insert(Account::default());
        tree.queues.insert(Queue { path: config::ROOT.into(), account, ..Queue::default() });
        tree
    }

    /// A queue and its ancestors, nearest first.
    pub fn lineage(&self, id: QueueId) -> impl Iterator<Item = (QueueId, &Queue)> {
        let ids = std::iter::successors(Some(id), |&id| self.queues[id].parent);
        ids.map(|id| (id, &self.queues[id]))
    }

    /// A queue and its ancestors up to, but not including, `top`.
    pub fn below(&self, id: QueueId, top: QueueId) -> impl Iterator<Item = &Queue> {
        self.lineage(id).take_while(move |(id, _)| *id != top).map(|(_, queue)| queue)
    }

    pub fn common_ancestor(&self, mut a: QueueId, mut b: QueueId) -> QueueId {
        while a != b {
            let deeper = if self.queues[a].depth > self.queues[b].depth { &mut a } else { &mut b };
            *deeper = self.queues[*deeper].parent.unwrap_or(ROOT);
        }
        a
    }

    /// Converts a priority in queue `id` to the scale of its ancestor `top`.
    pub fn priority_in(&self, id: QueueId, priority: i32, top: QueueId) -> i64 {
        self.below(id, top).fold(priority.into(), |priority, queue| queue.lift(priority))
    }

    /// The queue's dominant share: its use relative to its guarantee, or else the nearest max, or else the
    /// cluster.
    pub fn share(&self, id: QueueId, cluster: &Amounts) -> i64 {
        let queue = &self.queues[id];
        let shares = self.accounts[queue.account].used.iter().map(|(name, used)| {
            let guarantee = queue.guaranteed.0.get(name).filter(|amount| **amount > 0);
            let max =
                || self.lineage(id).find_map(|(_, q)| self.accounts[q.account].max.0.get(name));
            ratio(used, guarantee.or_else(max).map_or_else(|| cluster.get(name), |&n| n.into()))
        });
        shares.max().unwrap_or(0)
    }

    /// The deepest queue on a path below `root`, and the names that are left over.
    pub fn descend<'a>(&self, mut names: &'a [String]) -> (QueueId, &'a [String]) {
        let mut id = ROOT;
        while let [name, rest @ ..] = names
            && let Some(&child) = self.queues[id].children.get(name)
        {
            (id, names) = (child, rest);
        }
        (id, names)
    }

    pub fn create(&mut self, mut id: QueueId, names: &[String]) -> QueueId {
        for (at, name) in names.iter().enumerate() {
            id = self.child(id, name);
            (self.queues[id].created, self.queues[id].leaf) = (true, at + 1 == names.len());
            self.derive(id);
        }
        id
    }

    /// Gives a created queue the settings of a namespace that uses it, and returns whether they are new. The first
    /// namespace with settings keeps the queue, so that no tenant can lift another's cap by submitting there.
    pub fn apply_namespace(&mut self, id: QueueId, name: &str, settings: &Namespace) -> bool {
        let has_settings = !(settings.max.is_empty() && settings.guaranteed.is_empty())
            || settings.applications_max.is_some();
        let wanted = has_settings.then(|| (name.to_owned(), settings.clone()));
        let queue = &self.queues[id];
        let is_free = queue.namespace.as_ref().is_none_or(|(holder, _)| holder == name);
        let applies =
            queue.created && is_free && queue.namespace != wanted && !self.is_recovery(id);
        if applies {
            self.queues[id].namespace = wanted;
            self.derive(id);
        }
        applies
    }

    /// Applies a file. Every application must have left its accounts, and join them again after.
    pub fn configure(&mut self, partition: &Partition) {
        let mut root = partition.root();
        root.limits.extend(partition.limits.iter().cloned());
        self.apply(ROOT, &root);
    }

    fn child(&mut self, parent: QueueId, name: &str) -> QueueId {
        let above = &self.queues[parent];
        if let Some(&id) = above.children.get(name) {
            return id;
        }
        let (path, depth) = (format!("{}.{name}", above.path), above.depth + 1);
        let account = self.accounts.insert(Account::default());
        let queue = Queue { path, parent: Some(parent), depth, account, ..Queue::default() };
        let id = self.queues.insert(queue);
        self.accounts[account].queue = id;
        self.queues[parent].children.insert(name.into(), id);
        id
    }

    fn apply(&mut self, id: QueueId, written: &config::Queue) {
        self.set(id, written);
        let queue = &mut self.queues[id];
        (queue.leaf, queue.created, queue.draining) = (written.is_leaf(), false, false);
        let mut unlisted: BTreeSet<QueueId> = queue.children.values().copied().collect();
        for child in &written.queues {
            let child_id = self.child(id, &child.name.to_lowercase());
            unlisted.remove(&child_id);
            self.apply(child_id, child);
        }
        unlisted.into_iter().for_each(|child| self.derive(child));
    }

    /// Derives the settings of a queue that the file does not list. One that it used to list keeps its
    /// settings.
    fn derive(&mut self, id: QueueId) {
        let queue = &self.queues[id];
        let above = &self.queues[queue.parent.unwrap_or(ROOT)];
        let draining = !queue.created || above.draining || above.leaf;
        if !draining {
            let templated = queue.leaf && !self.is_recovery(id);
            let ChildTemplate { mut guaranteed, mut max, mut applications_max, properties } =
                if templated { above.template.clone() } else { ChildTemplate::default() };
            if let Some((_, namespace)) = &queue.namespace {
                guaranteed.0.extend(namespace.guaranteed.0.clone());
                max.0.extend(namespace.max.0.clone());
                applications_max = namespace.applications_max.or(applications_max);
            }
            let blank = config::Queue::default();
            self.set(id, &config::Queue { guaranteed, max, applications_max, properties, ..blank });
        }
        self.queues[id].draining = draining;
        let children: Vec<QueueId> = self.queues[id].children.values().copied().collect();
        children.into_iter().for_each(|child| self.derive(child));
    }

    fn is_recovery(&self, id: QueueId) -> bool {
        self.queues[ROOT].children.get(RECOVERY) == Some(&id)
    }

    fn set(&mut self, id: QueueId, written: &config::Queue) {
        let above = self.queues[id].parent.map(|parent| &self.queues[parent]);
        let (own, outer) = (written.properties, above.map(|q| q.properties).unwrap_or_default());
        let template = written.child_template.as_ref().or(above.map(|queue| &queue.template));
        let template = template.cloned().unwrap_or_default();
        let queue = &mut self.queues[id];
        queue.properties = Properties {
            sort_policy: own.sort_policy.or(outer.sort_policy),
            sort_by_priority: own.sort_by_priority.or(outer.sort_by_priority),
            preemption_policy: match outer.preemption_policy {
                PreemptionPolicy::Disabled => PreemptionPolicy::Disabled,
                _ => own.preemption_policy,
            },
            preemption_delay: own.preemption_delay.or(outer.preemption_delay),
            quota_preemption_delay: own.quota_preemption_delay.or(outer.quota_preemption_delay),
            ..own
        };
        (queue.template, queue.limits) = (template, written.limits.clone());
        queue.guaranteed = written.guaranteed.clone();
        queue.submit_acl = written.submit_acl.clone();
        queue.admin_acl = written.admin_acl.clone();
        let account = &mut self.accounts[queue.account];
        account.max = written.max.clone();
        account.applications_max = written.applications_max.filter(|&max| max > 0);
    }

    /// Opens the accounts that an application is charged to, in the order of [`Subject`].
    pub fn join(&mut self, leaf: QueueId, user: &str, groups: &[String]) -> Vec<AccountId> {
        let mut joined = Vec::new();
        let mut next = Some(leaf);
        while let Some(id) = next {
            let limits = self.queues[id].limits_on(user, groups).into_iter();
            let blanks = limits.map(|(subject, limit)| Account {
                queue: id,
                subject,
                max: limit.resources_max.clone(),
                applications_max: limit.applications_max.filter(|&max| max > 0),
                ..Account::default()
            });
            for blank in blanks.collect::<Vec<_>>() {
                let entry = self.queues[id].limit_accounts.entry(blank.subject.clone());
                joined.push(*entry.or_insert_with(|| self.accounts.insert(blank)));
            }
            joined.push(self.queues[id].account);
            next = self.queues[id].parent;
        }
        joined.sort_by_key(|&id| {
            let account = &self.accounts[id];
            (&account.subject, Reverse(self.queues[account.queue].depth))
        });
        joined.dedup();
        joined.iter().for_each(|&id| self.accounts[id].members += 1);
        joined
    }

    pub fn leave(&mut self, accounts: &[AccountId]) {
        for &id in accounts {
            let account = &mut self.accounts[id];
            account.members -= 1;
            if account.members == 0 && account.subject != Subject::Queue {
                self.queues[account.queue].limit_accounts.remove(&account.subject);
                self.accounts.remove(id);
            }
        }
    }

    /// Removes a queue, and then its ancestors, as far as they are empty and not in the file.
    pub fn prune(&mut self, mut id: QueueId) {
        while let Some(queue) = self.queues.get(id)
            && (queue.created || queue.draining)
            && queue.children.is_empty()
            && self.accounts[queue.account].members == 0
            && let Some(queue) = self.queues.remove(id)
        {
            self.accounts.remove(queue.account);
            let parent = queue.parent.unwrap_or(ROOT);
            self.queues[parent].children.retain(|_, child| *child != id);
            id = parent;
        }
    }
}
