//! The namespaces' ResourceQuotas, as far as they count pods. The scheduler keeps jobs within them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use remuster_core::Time;
use remuster_core::model::id::Uid;
use remuster_core::model::resources::{CPU, MEMORY, PODS, Resources};
use remuster_formats::quantity;
use remuster_scheduler::constraints::Requirement;
use remuster_scheduler::{Quota, Update};

use crate::needs::Needs;
use crate::objects::{Amounts, Meta, objects};
use crate::watch::Change;
use crate::world::Pod;

/// For this long after a refusal, no pod of the namespace is created only to show a wait.
const CROWDED_FOR: Duration = Duration::from_secs(15);

objects! {
    pub struct QuotaObject {
        metadata: Meta,
        spec: Spec,
    }

    struct Spec {
        hard: Amounts,
        scopes: Vec<String>,
        scope_selector: ScopeSelector,
    }

    struct ScopeSelector {
        match_expressions: Vec<Scope>,
    }

    struct Scope {
        scope_name: String,
        operator: String,
        values: Vec<String>,
    }
}

#[derive(Default)]
struct Namespace {
    /// The quotas by UID, each with its `namespace/name`.
    quotas: BTreeMap<Uid, (String, Spec)>,
    /// The pods that use quota, and that the scheduler charges to no job.
    foreign: HashMap<Uid, Arc<Pod>>,
    crowded_until: Time,
}

#[derive(Default)]
pub struct Quotas {
    namespaces: HashMap<String, Namespace>,
    /// The namespaces and the deleted quotas that the scheduler has yet to hear of.
    changed: BTreeSet<String>,
    gone: Vec<String>,
}

impl Spec {
    fn covers(&self, needs: &Needs) -> bool {
        let is_best_effort = needs.resources.get(CPU) == 0 && needs.resources.get(MEMORY) == 0;
        let holds = |name: &str| match name {
            "Terminating" => needs.has_deadline,
            "NotTerminating" => !needs.has_deadline,
            "BestEffort" => is_best_effort,
            "NotBestEffort" => !is_best_effort,
            "PriorityClass" => !needs.priority_class.is_empty(),
            _ => false,
        };
        let selects = |Scope { scope_name, operator, values }: &Scope| match &**scope_name {
            "PriorityClass" => {
                let class = Some(&*needs.priority_class).filter(|class| !class.is_empty());
                Requirement {
                    key: String::new(),
                    operator: operator.clone(),
                    values: values.clone(),
                }
                .holds_for(class)
            }
            name => holds(name),
        };
        self.scopes.iter().all(|name| holds(name))
            && self.scope_selector.match_expressions.iter().all(selects)
    }

    /// The caps, under the names that [`usage`] has. Those on other objects than pods match none of them.
    fn max(&self) -> Resources {
        let mut max = Resources::default();
        for (key, text) in &self.hard {
            let name = if key == "count/pods" { PODS } else { key.trim_start_matches("requests.") };
            if let Ok(amount) = quantity::amount(name.trim_start_matches("limits."), text) {
                let least = max.0.entry(name.to_owned()).or_insert(amount);
                *least = amount.min(*least);
            }
        }
        max
    }
}

fn usage(needs: &Needs) -> Resources {
    let limits = needs.limits.iter().filter(|(name, _)| !name.contains('/'));
    let limits = limits.map(|(name, amount)| (format!("limits.{name}"), amount));
    Resources(needs.resources.0.clone().into_iter().chain(limits).collect())
}

impl Quotas {
    /// Takes in a change to a quota. Returns its namespace if the charges of pods there may have changed.
    pub fn handle(&mut self, change: Change<QuotaObject>) -> Option<String> {
        match change {
            Change::Put(quota) => {
                let Meta { name, namespace, uid, .. } = quota.metadata;
                let entry = (format!("{namespace}/{name}"), quota.spec);
                let quotas = &mut self.namespaces.entry(namespace.clone()).or_default().quotas;
                let is_new = quotas.insert(uid, entry.clone()) != Some(entry);
                is_new.then_some(namespace)
            }
            Change::Gone(uid) => self.namespaces.iter_mut().find_map(|(namespace, own)| {
                self.gone.push(own.quotas.remove(&uid)?.0);
                Some(namespace.clone())
            }),
        }
        .inspect(|namespace| _ = self.changed.insert(namespace.clone()))
    }

    pub fn count(&mut self, pod: &Arc<Pod>, is_foreign: bool) {
        let name = &pod.meta.namespace;
        let own = self.namespaces.entry(name.clone()).or_default();
        let has_changed = match is_foreign && !pod.is_over() {
            true => own
                .foreign
                .insert(pod.meta.uid.clone(), pod.clone())
                .is_none_or(|old| old.needs != pod.needs),
            false => own.foreign.remove(&pod.meta.uid).is_some(),
        };
        if has_changed && !own.quotas.is_empty() {
            self.changed.insert(name.clone());
        } else if own.quotas.is_empty() && own.foreign.is_empty() {
            self.namespaces.remove(name);
        }
    }

    pub fn charges(&self, needs: &Needs) -> BTreeMap<String, Resources> {
        let quotas =
            self.namespaces.get(&needs.namespace).into_iter().flat_map(|own| own.quotas.values());
        quotas
            .filter(|(_, spec)| spec.covers(needs))
            .map(|(name, _)| (name.clone(), usage(needs)))
            .collect()
    }

    /// Notes that a pod which has a node was refused. Pods that only wait may be what uses the quota.
    pub fn note_refusal(&mut self, now: Time, namespace: &str) {
        self.namespaces
            .get_mut(namespace)
            .into_iter()
            .for_each(|own| own.crowded_until = now + CROWDED_FOR);
    }

    pub fn is_crowded(&self, now: Time, namespace: &str) -> bool {
        self.namespaces.get(namespace).is_some_and(|own| now < own.crowded_until)
    }

    pub fn poll_updates(&mut self) -> Vec<Update> {
        let mut updates: Vec<Update> =
            self.gone.drain(..).map(|name| Update::Quota(name, None)).collect();
        let changed = std::mem::take(&mut self.changed);
        for own in changed.iter().filter_map(|namespace| self.namespaces.get(namespace)) {
            for (name, spec) in own.quotas.values() {
                let mut foreign = Resources::default();
                let covered = own.foreign.values().filter(|pod| spec.covers(&pod.needs));
                covered.for_each(|pod| foreign.add(&usage(&pod.needs)));
                updates.push(Update::Quota(name.clone(), Some(Quota { max: spec.max(), foreign })));
            }
        }
        updates
    }
}

#[test]
fn a_quota_covers_the_pods_of_its_scopes_by_the_names_of_their_resources() {
    use serde_json::json;
    let spec = |spec| serde_json::from_value::<Spec>(spec).unwrap();
    let class = |operator| {
        let scope = json!({"scopeName": "PriorityClass", "operator": operator, "values": ["high"]});
        json!({"scopeSelector": {"matchExpressions": [scope]}})
    };
    let needs =
        Needs { resources: [(CPU, 500)].into(), priority_class: "high".into(), ..Needs::default() };
    for (given, expected) in [
        (json!({}), true),
        (json!({"scopes": ["NotBestEffort", "NotTerminating"]}), true),
        (json!({"scopes": ["BestEffort"]}), false),
        (class("In"), true),
        (class("NotIn"), false),
    ] {
        assert_eq!(spec(given.clone()).covers(&needs), expected, "{given}");
    }
    let hard = json!({"cpu": "2", "requests.cpu": "1", "limits.cpu": "4", "requests.a.b/c": "3", "count/pods": "5"});
    let expected = [(CPU, 1000), ("limits.cpu", 4000), ("a.b/c", 3), (PODS, 5)];
    assert_eq!(spec(json!({"hard": hard})).max(), expected.into());
}
