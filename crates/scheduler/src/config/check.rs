//! Finds all that is wrong with a queue file, and where.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use remuster_core::model::resources::{Amount, Resources};

use super::{Limit, Partition, PlacementRule, Queue, ROOT, RuleKind, WILDCARD, access};

const NAME_CHARS_MAX: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// The path to the problem from `partitions` down, in the file's own keys. It stops before the name of
    /// any resource, which the file may spell differently, and its last key may be one that the file lacks.
    pub path: Vec<Step>,
    pub cause: String,
    pub remedy: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Key(&'static str),
    Index(usize),
}

impl Problem {
    /// Formats the path as in `partitions[0].queues[1].name`.
    pub fn field(&self) -> String {
        let steps = self.path.iter().map(|step| match step {
            Step::Key(key) => format!(".{key}"),
            Step::Index(index) => format!("[{index}]"),
        });
        steps.collect::<String>().trim_start_matches('.').to_owned()
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)
    }
}

impl std::error::Error for Problem {}

pub(crate) fn is_queue_name(name: &str) -> bool {
    (1..=NAME_CHARS_MAX).contains(&name.len())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_:#/@-".contains(c))
}

pub(super) fn problems(partitions: &[Partition]) -> Vec<Problem> {
    let mut checker = Checker::default();
    if partitions.is_empty() {
        let cause = "the file has no partition".into();
        checker.report(&["partitions"], cause, "add one named `default`, with its queues");
    }
    let mut names = BTreeSet::new();
    checker.each("partitions", partitions, |checker, partition| {
        if !names.insert(partition.name.to_lowercase()) {
            let cause = format!("two partitions are named `{}`", partition.name);
            checker.report(&["name"], cause, "rename or remove one of them");
        }
        checker.partition(partition);
    });
    checker.problems
}

/// A queue and its ancestors, nearest first.
struct Lineage<'a> {
    path: String,
    queue: &'a Queue,
    parent: Option<&'a Lineage<'a>>,
}

impl<'a> Lineage<'a> {
    fn iter(&'a self) -> impl Iterator<Item = &'a Lineage<'a>> {
        std::iter::successors(Some(self), |lineage| lineage.parent)
    }
}

/// The first resource of which `amounts` has more than `cap`, with both amounts.
fn excess<'a>(amounts: &'a Resources, cap: &Resources) -> Option<(Amount<'a>, Amount<'a>)> {
    amounts.iter().find_map(|(name, amount)| {
        let cap = *cap.0.get(name).filter(|&&cap| amount > cap)?;
        Some((Amount(name, amount), Amount(name, cap)))
    })
}

fn set(count: Option<u64>) -> Option<u64> {
    count.filter(|&count| count > 0)
}

#[derive(Default)]
struct Checker {
    path: Vec<Step>,
    problems: Vec<Problem>,
}

impl Checker {
    fn report(&mut self, keys: &[&'static str], cause: String, remedy: impl Into<String>) {
        let path = self.path.iter().copied().chain(keys.iter().map(|key| Step::Key(key))).collect();
        self.problems.push(Problem { path, cause, remedy: remedy.into() });
    }

    fn within(&mut self, steps: &[Step], check: impl FnOnce(&mut Checker)) {
        self.path.extend(steps);
        check(self);
        self.path.truncate(self.path.len() - steps.len());
    }

    fn each<T>(&mut self, key: &'static str, items: &[T], mut check: impl FnMut(&mut Self, &T)) {
        for (index, item) in items.iter().enumerate() {
            self.within(&[Step::Key(key), Step::Index(index)], |checker| check(checker, item));
        }
    }

    fn partition(&mut self, partition: &Partition) {
        let mut root = partition.root();
        let own_limits = root.limits.clone();
        root.limits.extend(partition.limits.iter().cloned());
        let lineage = Lineage { path: ROOT.into(), queue: &root, parent: None };
        if partition.written_root().is_some() {
            self.within(&[Step::Key("queues"), Step::Index(0)], |checker| {
                if !(root.guaranteed.is_empty() && root.max.is_empty()) {
                    let cause = "`root` sets resources, but it always has the whole cluster".into();
                    checker.report(&["resources"], cause, "set them on the queues below it");
                }
                checker.limits(&own_limits, &lineage);
                checker.children(&lineage);
            });
        } else {
            self.children(&lineage);
        }
        self.limits(&partition.limits, &lineage);
        self.each("placementrules", &partition.placement_rules, Checker::rule);
        for (name, weight) in &partition.node_sort.weights {
            if !(weight.is_finite() && *weight >= 0.0) {
                let cause = format!("the weight of {name} is {weight}");
                self.report(&["nodesortpolicy", "resourceweights"], cause, "use 0 or more");
            }
        }
    }

    fn children(&mut self, parent: &Lineage<'_>) {
        let mut names = BTreeSet::new();
        self.each("queues", &parent.queue.queues, |checker, queue| {
            let name = &queue.name;
            if !is_queue_name(name) {
                let remedy = format!("use 1 to {NAME_CHARS_MAX} letters, digits and `_:#/@-`");
                checker.report(&["name"], format!("`{name}` cannot name a queue"), remedy);
            } else if !names.insert(name.to_lowercase()) {
                let cause = format!("`{}` has two queues named `{name}`", parent.path);
                checker.report(&["name"], cause, "rename one; case does not tell them apart");
            }
            let path = format!("{}.{name}", parent.path);
            checker.queue(&Lineage { path, queue, parent: Some(parent) }, parent);
        });
        if let Some(template) = &parent.queue.child_template {
            self.within(&[Step::Key("childtemplate")], |checker| {
                let who = format!("the child template of `{}`", parent.path);
                checker.resources(&who, &template.guaranteed, &template.max, parent);
            });
        }
    }

    fn queue(&mut self, lineage: &Lineage<'_>, parent: &Lineage<'_>) {
        let (queue, path) = (lineage.queue, &lineage.path);
        self.resources(&format!("`{path}`"), &queue.guaranteed, &queue.max, parent);
        let promised = promised_below(queue);
        let beyond = excess(&promised, &queue.guaranteed)
            .map(|excess| (excess, "guaranteed", "its own guarantee"))
            .or_else(|| excess(&promised, &queue.max).map(|excess| (excess, "max", "its max")));
        if let Some(((sum, cap), key, what)) = beyond {
            let cause =
                format!("the queues below `{path}` are guaranteed {sum}, but {what} is {cap}");
            let remedy = format!("lower their guarantees, or raise {what} to {sum}");
            self.report(&["resources", key], cause, remedy);
        }
        if let Some(cap) = set(parent.queue.applications_max) {
            let own = set(queue.applications_max);
            if own.is_none_or(|own| own > cap) {
                let own = own.map_or("any number of".into(), |own| own.to_string());
                let above = &parent.path;
                let cause = format!("`{path}` may run {own} applications, but `{above}` {cap}");
                let remedy = format!("set its `maxapplications` to at most {cap}");
                self.report(&["maxapplications"], cause, remedy);
            }
        }
        self.limits(&queue.limits, lineage);
        self.children(lineage);
    }

    fn resources(&mut self, who: &str, guaranteed: &Resources, max: &Resources, up: &Lineage<'_>) {
        if let Some((amount, cap)) = excess(guaranteed, max) {
            let cause = format!("{who} is guaranteed {amount}, but its max is {cap}");
            let remedy = format!("guarantee at most {cap}, or raise the max");
            self.report(&["resources", "guaranteed"], cause, remedy);
        }
        let beyond = up.iter().find_map(|up| Some((&up.path, excess(max, &up.queue.max)?)));
        if let Some((above, (amount, cap))) = beyond {
            let cause = format!("the max of {who} is {amount}, but that of `{above}` is {cap}");
            let remedy = format!("lower it to {cap}, or raise the max of `{above}`");
            self.report(&["resources", "max"], cause, remedy);
        }
    }

    fn limits(&mut self, limits: &[Limit], lineage: &Lineage<'_>) {
        let mut seen: BTreeMap<&str, Vec<String>> = BTreeMap::new();
        self.each("limits", limits, |checker, limit| {
            let who = format!("a limit of `{}`", lineage.path);
            if limit.users.is_empty() && limit.groups.is_empty() {
                checker.report(&[], format!("{who} is for nobody"), "list `users` or `groups`");
            }
            if limit.resources_max.is_empty() && set(limit.applications_max).is_none() {
                let remedy = "set `maxresources` or `maxapplications`";
                checker.report(&[], format!("{who} caps nothing"), remedy);
            }
            for (key, names) in [("users", &limit.users), ("groups", &limit.groups)] {
                let seen = seen.entry(key).or_default();
                checker.each(key, names, |checker, name| {
                    checker.subject(&who, key, name, seen);
                    seen.push(name.clone());
                });
            }
            checker.caps(&who, limit, lineage);
        });
    }

    fn subject(&mut self, who: &str, key: &str, name: &str, earlier: &[String]) {
        if earlier.iter().any(|seen| seen == name) {
            let cause = format!("{who} lists `{name}` a second time in `{key}`");
            self.report(&[], cause, "merge the two entries");
        } else if earlier.iter().any(|seen| seen == WILDCARD) {
            let cause = format!("{who} lists `{name}` after `*` in `{key}`");
            self.report(&[], cause, "move the entry for `*` to the end");
        } else if key == "groups" && name == WILDCARD && earlier.is_empty() {
            let cause = format!("{who} is for group `*`, but none is for a named group");
            self.report(&[], cause, "limit a named group first, or set the queue's max instead");
        }
    }

    /// Compares a limit with its queue, the ancestors, and their limits on the same subjects.
    fn caps(&mut self, who: &str, limit: &Limit, lineage: &Lineage<'_>) {
        let mut caps = Vec::new();
        for (depth, up) in lineage.iter().enumerate() {
            caps.push((format!("`{}`", up.path), &up.queue.max, up.queue.applications_max));
            let limits = if depth == 0 { &[] } else { &*up.queue.limits };
            let lists: [fn(&Limit) -> &[String]; 2] = [|l| &l.users, |l| &l.groups];
            for (list, name) in lists.iter().flat_map(|f| f(limit).iter().map(move |n| (f, n))) {
                let find = |name: &str| limits.iter().find(|l| list(l).iter().any(|n| n == name));
                if let Some(outer) = find(name).or_else(|| find(WILDCARD)) {
                    let what = format!("the limit on `{name}` in `{}`", up.path);
                    caps.push((what, &outer.resources_max, outer.applications_max));
                }
            }
        }
        let beyond =
            caps.iter().find_map(|(what, cap, _)| Some((what, excess(&limit.resources_max, cap)?)));
        if let Some((what, (amount, cap))) = beyond {
            let cause = format!("{who} allows {amount}, but {what} allows {cap}");
            self.report(&["maxresources"], cause, format!("lower it to {cap}"));
        }
        let count = limit.applications_max.unwrap_or(0);
        let beyond = caps
            .iter()
            .find_map(|(what, _, cap)| set(*cap).filter(|&cap| count > cap).map(|cap| (what, cap)));
        if let Some((what, cap)) = beyond {
            let cause = format!("{who} allows {count} applications, but {what} allows {cap}");
            self.report(&["maxapplications"], cause, format!("lower it to {cap}"));
        }
    }

    fn rule(&mut self, rule: &PlacementRule) {
        let value = &rule.value;
        let from_root = value.split('.').next().is_some_and(|top| top.eq_ignore_ascii_case(ROOT));
        match rule.kind {
            RuleKind::Tag if value.is_empty() => {
                let cause = "a `tag` rule names no tag".into();
                self.report(&["value"], cause, "add `value: namespace`, or the name of a label");
            }
            RuleKind::Fixed if !value.split('.').all(is_queue_name) => {
                let cause = format!("a `fixed` rule needs a queue, and `{value}` cannot name one");
                self.report(&["value"], cause, "set `value` to a path such as `root.default`");
            }
            RuleKind::Fixed if from_root && rule.parent.is_some() => {
                let cause = format!("`{value}` starts at `root`, so its rule can have no parent");
                self.report(&["parent"], cause, "remove `parent`, or the leading `root.`");
            }
            _ => {}
        }
        for (key, list) in [("users", &rule.filter.users), ("groups", &rule.filter.groups)] {
            if let Some(Err(error)) = access::pattern(list) {
                let cause = format!("`{}` is not a regular expression: {error}", list.concat());
                self.report(&["filter", key], cause, "fix it, or list plain names");
            }
        }
        if let Some(parent) = &rule.parent {
            self.within(&[Step::Key("parent")], |checker| checker.rule(parent));
        }
    }
}

/// The sum of the children's guarantees. Where a child sets none, those of its own children count.
fn promised_below(queue: &Queue) -> Resources {
    let mut sum = Resources::default();
    for child in &queue.queues {
        let mut promised = promised_below(child);
        promised.0.extend(child.guaranteed.0.clone());
        for (name, amount) in promised.0 {
            let total = sum.0.entry(name).or_default();
            *total = total.saturating_add(amount);
        }
    }
    sum
}
