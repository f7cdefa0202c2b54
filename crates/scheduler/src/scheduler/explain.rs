//! Why an application waits, and what would let it run.

use std::collections::BTreeSet;

use remuster_core::Time;
use remuster_core::model::resources::PODS;
use remuster_core::model::time::Span;
use serde::{Deserialize, Serialize};

use super::Scheduler;
use super::assess::Obstacle;
use super::namespaces::Excess;
use crate::Standing;
use crate::accounts::{AccountId, Subject};
use crate::amounts::{Amounts, amount};
use crate::application::AppKey;
use crate::cluster::{Capacities, Host};
use crate::lines::Request;
use crate::need::Plan;
use crate::need::{Need, Pod};
use crate::planner::{Aim, Base, Planner};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wait {
    pub reason: Reason,
    /// Whether the application cannot fit even on an empty cluster, or within its queue's max or its user's
    /// limit.
    pub never: bool,
    /// This and `remedy` are sentences in the style of an error, with no capital or full stop.
    pub cause: String,
    pub remedy: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    NoNodes,
    NodeSelector,
    /// No node meets the node affinity of the pod, or of its volumes.
    NodeAffinity,
    Taints,
    NodeTooSmall,
    ClusterTooSmall,
    Topology,
    NodesDraining,
    QueueMax,
    /// A ResourceQuota of its namespace leaves too little.
    ResourceQuota,
    /// The limit of a user or a group has been reached.
    Limit,
    MaxApplications,
    #[serde(rename = "no-room")]
    NoCapacity,
    /// The capacity or quota that it could use is reserved for another application.
    Reserved,
    /// The applications that it has preempted are still stopping.
    Preempting,
    /// Its own earlier pods are still stopping.
    Releasing,
    /// Nothing blocks it, and the next `schedule` will try it.
    Ready,
}

impl Reason {
    /// The reason's code for JSON output, such as `queue-max`.
    pub fn code(self) -> &'static str {
        match self {
            Reason::NoNodes => "no-nodes",
            Reason::NodeSelector => "node-selector",
            Reason::NodeAffinity => "node-affinity",
            Reason::Taints => "taints",
            Reason::NodeTooSmall => "node-too-small",
            Reason::ClusterTooSmall => "cluster-too-small",
            Reason::Topology => "topology",
            Reason::NodesDraining => "nodes-draining",
            Reason::QueueMax => "queue-max",
            Reason::ResourceQuota => "resource-quota",
            Reason::Limit => "limit",
            Reason::MaxApplications => "max-applications",
            Reason::NoCapacity => "no-room",
            Reason::Reserved => "reserved",
            Reason::Preempting => "preempting",
            Reason::Releasing => "releasing",
            Reason::Ready => "ready",
        }
    }
}

fn wait(reason: Reason, cause: String, remedy: impl Into<String>) -> Wait {
    Wait { reason, never: false, cause, remedy: remedy.into() }
}

/// How many nodes an explanation names.
const NAMED_MAX: usize = 5;

fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn list(amounts: &Amounts) -> String {
    // Every pod takes one of its node's `pods`, which is not worth showing.
    let own = amounts.iter().filter(|&term| term != (PODS, 1));
    let terms: Vec<String> = own.map(|(name, n)| amount(name, n).to_string()).collect();
    if terms.is_empty() { "no resources".into() } else { terms.join(" and ") }
}

fn selector(pod: &Pod) -> String {
    let terms = pod.selector.iter().map(|(key, value)| format!("{key}={value}"));
    terms.collect::<Vec<_>>().join(",")
}

impl Scheduler {
    /// Explains why an application waits. Returns `None` if it is unknown, or asks for nothing.
    pub fn explain(&self, now: Time, id: &str) -> Option<Wait> {
        self.wait(now, *self.by_id.get(id)?)
    }

    pub(super) fn wait(&self, now: Time, key: AppKey) -> Option<Wait> {
        let app = &self.apps[key];
        let Some(request) = self.foremost(key) else {
            let cause = "its earlier pods have yet to stop".into();
            return app.asks().then(|| wait(Reason::Releasing, cause, "wait for them to stop"));
        };
        if let Some(excess) = self.quotas.excess(&request.need) {
            return Some(why_over_resource_quota(excess));
        }
        if !self.is_possible(request) {
            return Some(self.why_impossible(request));
        }
        let Err(obstacle) = self.assess(now, request, &mut <_>::default()) else {
            return Some(wait(
                Reason::Ready,
                "there is capacity for it".into(),
                "it is about to start",
            ));
        };
        if self.claimants.contains(&key) {
            let cause = format!(
                "{} being preempted",
                match self.evicting.len() {
                    1 => "1 job is".into(),
                    count => format!("{count} jobs are"),
                }
            );
            return Some(wait(Reason::Preempting, cause, "it starts once they have stopped"));
        }
        let mut wait = match obstacle {
            Obstacle::Quota(id) | Obstacle::Applications(id) => {
                self.why_over_quota(now, request, id, obstacle)
            }
            Obstacle::Capacity | Obstacle::ResourceQuota => self.why_no_capacity(now, request),
        };
        let left = |time: Time| Span(time - now);
        if let Some(time) = app.wait.preempt_at.filter(|_| app.wait.preempt_failed.is_none())
            && self.may_preempt(request.line)
        {
            wait.remedy += &format!("; it may preempt in {}", left(time));
        } else if let Some(time) = app.wait.resting_until {
            wait.remedy += &format!("; its reservation timed out, and resumes in {}", left(time));
        } else if let Some(time) = self.reservation_deadline(key)
            && self.reservations.contains_key(&key)
        {
            wait.remedy += &format!("; what is freed is reserved for it for {}", left(time));
        }
        Some(wait)
    }

    /// Returns the account's name for messages, the reason to report, and the setting that caps its
    /// resources.
    fn describe(&self, id: AccountId) -> (String, Reason, &'static str) {
        let account = &self.tree.accounts[id];
        let queue = format!("queue `{}`", self.tree.queues[account.queue].path);
        let limit = |kind, name| (format!("{kind} `{name}` in {queue}"), Reason::Limit, "limit");
        match &account.subject {
            Subject::User(name) => limit("user", name),
            Subject::Group(name) => limit("group", name),
            Subject::Queue => (queue.clone(), Reason::QueueMax, "max"),
        }
    }

    fn why_over_quota(&self, now: Time, request: &Request, id: AccountId, why: Obstacle) -> Wait {
        let (account, (who, reason, cap)) = (&self.tree.accounts[id], self.describe(id));
        let total = &request.need.total;
        if why == Obstacle::Applications(id) && account.is_full(0) {
            let running = plural(account.running.len(), "job");
            let max = account.applications_max.unwrap_or(0);
            let cause = format!("{who} runs {running}, and its `maxapplications` is {max}");
            return wait(Reason::MaxApplications, cause, "wait for one to end, or raise that");
        }
        if let Some((name, max)) = account.excess(&account.used, total) {
            let [need, used, max] = [total.get(name), account.used.get(name), max];
            let [need, used, max] = [need, used, max].map(|n| amount(name, n));
            let cause = format!("it needs {need}, but {who} uses {used} and its {cap} is {max}");
            return wait(reason, cause, format!("wait for jobs there to end, or raise the {cap}"));
        }
        let holder = account.holders.iter().find(|&&holder| self.binds(now, holder, request));
        self.reserved_for(&format!("what is left to {who}"), holder.copied())
    }

    fn reserved_for(&self, what: &str, holder: Option<AppKey>) -> Wait {
        let name = holder.map_or("another job".into(), |key| format!("`{}`", self.apps[key].name));
        let remedy = match holder {
            Some(key) if self.claimants.contains(&key) => "wait for other jobs to end".into(),
            _ => format!("wait for {name} to start, or give an estimate that ends before then"),
        };
        wait(Reason::Reserved, format!("{what} is reserved for {name}"), remedy)
    }

    fn why_no_capacity(&self, now: Time, request: &Request) -> Wait {
        const REMEDY: &str = "wait for running jobs to end, or add nodes";
        let (need, idle) = (&*request.need, &self.cluster.idle);
        if let Some((name, n)) = need.total.iter().find(|&(name, n)| idle.get(name) < n) {
            let (need, free) = (amount(name, n), amount(name, idle.get(name)));
            let cause = format!("it needs {need}, but the cluster has {free} free");
            return wait(Reason::NoCapacity, cause, REMEDY);
        }
        let given = self.free_but_for(|_| false);
        let planner = || Planner::new(&self.cluster, need, Base::Free, &given);
        if !given.is_empty() && planner().plan(Aim::Policy).is_some() {
            let mut holders = self.node_holders().map(|(key, _)| key);
            let holder = holders.find(|&holder| self.binds(now, holder, request));
            return self.reserved_for("the capacity that it could use", holder);
        }
        let (reason, cause) = misfit(need, &planner(), "there is capacity");
        let kept =
            match self.cluster.hosts.iter().filter(|(_, host)| host.spare_of.is_some()).count() {
                0 => String::new(),
                count => format!(
                    ", besides {} that queues keep for their recoveries",
                    plural(count, "spare node")
                ),
            };
        wait(reason.unwrap_or(Reason::NoCapacity), cause + &kept, REMEDY)
    }

    fn why_impossible(&self, request: &Request) -> Wait {
        let (app, need) = (&self.apps[request.turn.app], &*request.need);
        let never = |wait: Wait| Wait { never: true, ..wait };
        if let Some(id) = self.too_small(app, need)
            && let Some((name, max)) = self.tree.accounts[id].excess(&app.used, &need.total)
        {
            let (who, reason, cap) = self.describe(id);
            let (all, max) =
                (amount(name, app.used.get(name) + need.total.get(name)), amount(name, max));
            let cause = format!("it needs {all}, but the {cap} of {who} is {max}");
            let remedy = format!("ask for at most {max}, use another queue, or raise the {cap}");
            return never(wait(reason, cause, remedy));
        }
        if let Some(wait) = self.why_kept_off(need) {
            return wait;
        }
        let given: Capacities = self.empty_but_for([app].into_iter());
        let planner = || Planner::new(&self.cluster, need, Base::Capacity, &given).anywhere();
        if let Some(plan) = planner().plan(Aim::Policy) {
            return self.why_out_of_service(&plan);
        }
        if let Some(wait) = self.why_gpus_are_withheld(need) {
            return wait;
        }
        let unplaceable = need.pieces.iter().find(|piece| planner().count(piece) == 0);
        let (reason, cause) = misfit(need, &planner(), "even the empty cluster has capacity");
        let remedy = match reason {
            Some(_) => "ask for fewer pods, make the topology soft, or add nodes with that label",
            None => "ask for fewer or smaller pods, or add nodes",
        };
        let whole = || wait(reason.unwrap_or(Reason::ClusterTooSmall), cause, remedy);
        never(unplaceable.and_then(|piece| self.why_no_node(&piece.pod)).unwrap_or_else(whole))
    }

    /// Names a node with a quarantined GPU, if it is for want of such GPUs that the pods do not fit.
    fn why_gpus_are_withheld(&self, need: &Need) -> Option<Wait> {
        let hosts = || self.cluster.hosts.iter().map(|(_, host)| host).filter(|host| host.present);
        let pieces = || need.pieces.iter().filter(|piece| piece.pod.amounts.gpus() > 0);
        let fits = |gpus: fn(&Host) -> i128| {
            need.total.gpus() <= hosts().map(gpus).sum()
                && pieces().all(|piece| {
                    let suitable = hosts().filter(|host| host.suits(&piece.pod));
                    piece.count as i128
                        <= suitable.map(|host| gpus(host) / piece.pod.amounts.gpus()).sum()
                })
        };
        if fits(|host| host.capacity.gpus())
            || !fits(|host| host.capacity.gpus() + i128::from(host.withheld_gpus))
        {
            return None;
        }
        let is_wanted =
            |host: &&Host| host.withheld_gpus > 0 && pieces().any(|piece| host.suits(&piece.pod));
        let name = &hosts().find(is_wanted)?.name;
        Some(wait(
            Reason::NodesDraining,
            format!("it does not fit while a GPU of {name} is quarantined"),
            "see which in `remuster nodes`, and release it once it is repaired; or add nodes",
        ))
    }

    /// Names the nodes of `plan` that take no work.
    fn why_out_of_service(&self, plan: &Plan) -> Wait {
        let hosts = plan.iter().map(|&node| &self.cluster.hosts[node]);
        let out = hosts.filter(|host| host.standing == Standing::Draining);
        let names = Vec::from_iter(BTreeSet::from_iter(out.map(|host| &*host.name)));
        let named = names[..names.len().min(NAMED_MAX)].join(", ");
        let which = match names.len() {
            1 => format!("{named}, which is"),
            ..=NAMED_MAX => format!("{named}, which are"),
            all => format!("{named} and {} more, which are", all - NAMED_MAX),
        };
        let first = names.first().unwrap_or(&"NODE");
        wait(
            Reason::NodesDraining,
            format!("it does not fit without {which} quarantined or cordoned"),
            format!(
                "see why in `remuster nodes`, and then run `remuster nodes release {first}` or uncordon it; or add nodes"
            ),
        )
    }

    /// Names a node that the pods could use, if they were not kept off it for now.
    fn why_kept_off(&self, need: &Need) -> Option<Wait> {
        let is_kept_off = |host: &&Host| {
            let fits = |pod: &Pod| host.suits(pod) && host.capacity.covers(&pod.amounts);
            host.present
                && need.pieces.iter().any(|piece| fits(&piece.pod) && !host.matches(&piece.pod))
        };
        let host = self.cluster.hosts.iter().map(|(_, host)| host).find(is_kept_off)?;
        let name = &host.name;
        Some(
            match host
                .spare_of
                .filter(|_| need.pieces.iter().all(|piece| !piece.pod.avoided.contains(name)))
            {
                Some(queue) => wait(
                    Reason::Reserved,
                    format!(
                        "it does not fit without {name}, which is a spare of queue `{}`",
                        self.tree.queues[queue].path
                    ),
                    "wait for that queue's jobs to end, or lower its `spare.nodes`",
                ),
                None => wait(
                    Reason::NodesDraining,
                    format!(
                        "the hardware of {name} has failed it, and it does not fit on the other nodes"
                    ),
                    format!(
                        "add a node, or run `remuster nodes release {name}`; it goes back there when that node's hold ends"
                    ),
                ),
            },
        )
    }

    fn why_no_node(&self, pod: &Pod) -> Option<Wait> {
        let hosts = || self.cluster.hosts.iter().map(|(_, host)| host).filter(|host| host.present);
        let matching = || hosts().filter(|host| host.matches(pod));
        if hosts().next().is_none() {
            return Some(wait(Reason::NoNodes, "the cluster has no nodes".into(), "add a node"));
        }
        if matching().next().is_none() {
            return Some(why_none_matches(pod, hosts()));
        }
        let node = if pod.selector.is_empty() { "node" } else { "node that it selects" };
        let beyond = pod.amounts.iter().find_map(|(name, n)| {
            let largest = matching().map(|host| host.capacity.get(name)).max()?;
            (largest < n).then_some((amount(name, n), amount(name, largest)))
        });
        let (cause, less) = match beyond {
            Some((n, most)) => (
                format!("a pod needs {n}, but the largest {node} has {most}"),
                format!("at most {most}"),
            ),
            None if matching().any(|host| host.capacity.covers(&pod.amounts)) => return None,
            None => (
                format!("a pod needs {}, and no one {node} has it all", list(&pod.amounts)),
                "less".into(),
            ),
        };
        let remedy = format!("ask for {less} in each pod, or add a larger node");
        Some(wait(Reason::NodeTooSmall, cause, remedy))
    }
}

fn why_over_resource_quota(excess: Excess<'_>) -> Wait {
    let (quota, resource, need, used, max) = match excess {
        Excess::Amount { quota, resource, need, used, max } => (quota, resource, need, used, max),
        Excess::Refused(why) => {
            return wait(Reason::ResourceQuota, why.into(), "raise that quota, or free some of it");
        }
    };
    let (name, kind) =
        resource.strip_prefix("limits.").map_or((resource, ""), |name| (name, " in limits"));
    let never = need > max;
    let [need, used, max] = [need, used, max].map(|n| amount(name, n));
    let cause = format!("it needs {need}{kind}, but the ResourceQuota {quota} allows {max}");
    let (cause, remedy) = match never {
        true => (cause, "ask for less, or raise the quota"),
        false => (
            format!("{cause}, of which {used} are in use"),
            "wait for pods in its namespace to end, or raise the quota",
        ),
    };
    Wait { never, ..wait(Reason::ResourceQuota, cause, remedy) }
}

fn why_none_matches<'a>(pod: &Pod, hosts: impl Iterator<Item = &'a Host>) -> Wait {
    let mut selected = hosts.filter(|host| host.is_selected_by(pod)).peekable();
    if selected.peek().is_none() {
        let cause = format!("no node has the labels {}", selector(pod));
        return wait(Reason::NodeSelector, cause, "change `nodeSelector`, or label a node");
    }
    let allowed = selected.filter(|host| pod.constraints.allows(&host.name, &host.labels));
    match allowed.filter_map(|host| pod.constraints.barred_by(&host.taints)).next() {
        Some(taint) => {
            let cause = format!("each node that it could use has a taint, such as {}", taint.key);
            wait(Reason::Taints, cause, "tolerate the taint, or remove it")
        }
        None => {
            let cause = "no node meets the node affinity of its pods and their volumes".into();
            wait(Reason::NodeAffinity, cause, "change the affinity, or add such a node")
        }
    }
}

/// Explains why the planner finds no plan. The reason is given only if it is a topology.
fn misfit<'a>(need: &'a Need, planner: &Planner<'a>, there_is: &str) -> (Option<Reason>, String) {
    let counts = need.pieces.iter().map(|piece| (piece, planner.count(piece)));
    if let Some((piece, count)) = counts.into_iter().find(|(piece, count)| *count < piece.count) {
        let (pods, each) = (plural(piece.count, "pod"), list(&piece.pod.amounts));
        let labels = selector(&piece.pod);
        let on = if labels.is_empty() { labels } else { format!(" on nodes with {labels}") };
        let apart = match piece.pod.constraints.anti_affinity == <_>::default() {
            true => "",
            false => ", given host ports and anti-affinity",
        };
        let cause =
            format!("it needs {pods} with {each}{on}, but {there_is} for only {count}{apart}");
        return (None, cause);
    }
    let pods = plural(need.pods().count(), "pod");
    let Some(domain) = need.domains().find(|domain| domain.hard) else {
        let total = list(&need.total);
        return (None, format!("its {pods} need {total}, and {there_is} for only some of them"));
    };
    let place = match &domain.value {
        Some(value) => format!("with {}={value}, beside those that run", domain.label),
        None => format!("that share a value of `{}`", domain.label),
    };
    (
        Some(Reason::Topology),
        format!("{there_is} for its {pods} only if they need not be on nodes {place}"),
    )
}
