//! What a pod asks of its node, by the rules of Kubernetes.

use std::collections::BTreeSet;

use remuster_core::model::manifest::Labels;
use remuster_core::model::resources::{PODS, Resources};
use remuster_formats::quantity;
use remuster_scheduler::constraints::{Affinity, Requirement, Toleration};
use serde::{Deserialize, Serialize};

use crate::objects::{Amounts, LabelSelector, Meta, PodSpec, PodTerm, Requests};

const HOST_LABEL: &str = "kubernetes.io/hostname";

/// This is stored: fields may be added, with a default, but never renamed or removed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Needs {
    pub namespace: String,
    pub labels: Labels,
    pub priority: i32,
    pub resources: Resources,
    pub node_selector: Labels,
    pub affinity: Option<Affinity>,
    pub tolerations: Vec<Toleration>,
    /// The pod's host ports, as in `TCP/8080`. A port on a single address counts as bound on all.
    pub host_ports: BTreeSet<String>,
    /// The terms of the pod's required anti-affinity.
    pub avoids: Vec<Term>,
    pub claims: Vec<String>,
    /// The first constraint that remuster's scheduler does not evaluate.
    pub unevaluated: Option<String>,
    /// This and the fields below matter only to ResourceQuotas.
    #[serde(default)]
    pub limits: Resources,
    #[serde(default)]
    pub priority_class: String,
    #[serde(default)]
    pub has_deadline: bool,
}

/// An anti-affinity term, which selects the pods that a pod must keep away from.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Term {
    /// The namespaces of those pods. An empty set means all.
    namespaces: BTreeSet<String>,
    selector: Vec<Requirement>,
    /// The term's topology key, unless that is the host's name.
    pub wider: Option<String>,
}

impl Term {
    /// Returns `None` for a term with no selector, which matches no pod.
    fn of(term: &PodTerm, namespace: &str) -> Option<Term> {
        let LabelSelector { match_labels, match_expressions } = term.label_selector.clone()?;
        let equal = |(key, value)| Requirement { key, operator: "In".into(), values: vec![value] };
        let namespaces = match (&term.namespace_selector, &term.namespaces[..]) {
            // The labels of namespaces are not watched, and it is safe to avoid pods in all of them.
            (Some(_), _) => BTreeSet::new(),
            (None, []) => [namespace.to_owned()].into(),
            (None, listed) => listed.iter().cloned().collect(),
        };
        let selector = match_labels.into_iter().map(equal).chain(match_expressions).collect();
        let wider = Some(term.topology_key.clone()).filter(|key| key != HOST_LABEL);
        Some(Term { namespaces, selector, wider })
    }

    pub fn matches(&self, pod: &Needs) -> bool {
        let holds = |one: &Requirement| one.holds_for(pod.labels.get(&one.key).map(String::as_str));
        (self.namespaces.is_empty() || self.namespaces.contains(&pod.namespace))
            && self.selector.iter().all(holds)
    }
}

impl Needs {
    pub fn of(meta: &Meta, spec: &PodSpec) -> Needs {
        let lasting = spec.init_containers.iter().filter(|init| init.restart_policy == "Always");
        let ports = lasting.chain(&spec.containers).flat_map(|container| &container.ports);
        let host_ports = ports.filter_map(|port| {
            let number = if spec.host_network { port.container_port } else { port.host_port };
            (number > 0).then(|| format!("{}/{number}", port.protocol.as_deref().unwrap_or("TCP")))
        });
        let avoids = spec.affinity.pod_anti_affinity.required.iter();
        let claims =
            spec.volumes.iter().filter_map(|volume| volume.persistent_volume_claim.as_ref());
        Needs {
            namespace: meta.namespace.clone(),
            labels: meta.labels.clone(),
            priority: spec.priority,
            resources: requests(spec),
            node_selector: spec.node_selector.clone(),
            affinity: spec.affinity.node_affinity.required.as_ref().map(|all| all.terms()),
            tolerations: spec.tolerations.clone(),
            host_ports: host_ports.collect(),
            avoids: avoids.filter_map(|term| Term::of(term, &meta.namespace)).collect(),
            claims: claims.map(|claim| claim.claim_name.clone()).collect(),
            unevaluated: unevaluated(spec).map(str::to_owned),
            limits: total(spec, |given| amounts(&given.limits), &spec.resources.limits),
            priority_class: spec.priority_class_name.clone(),
            has_deadline: spec.active_deadline_seconds.is_some(),
        }
    }
}

fn unevaluated(spec: &PodSpec) -> Option<&'static str> {
    let mut spread = spec.topology_spread_constraints.iter();
    let avoids = || spec.affinity.pod_anti_affinity.required.iter();
    let selects = |selector: &LabelSelector| *selector != LabelSelector::default();
    let found = [
        (!spec.affinity.pod_affinity.required.is_empty(), "pod affinity"),
        (avoids().any(|term| term.topology_key != HOST_LABEL), "anti-affinity wider than a host"),
        (avoids().any(|t| t.namespace_selector.iter().any(selects)), "a namespace selector"),
        (spread.any(|one| one["whenUnsatisfiable"] != "ScheduleAnyway"), "topology spread"),
        (!spec.resource_claims.is_empty(), "resource claims"),
        (!spec.scheduling_gates.is_empty(), "scheduling gates"),
        (spec.volumes.iter().any(|volume| volume.ephemeral.is_some()), "an ephemeral volume"),
    ];
    found.into_iter().find_map(|(is_used, name)| is_used.then_some(name))
}

pub fn amounts(given: &Amounts) -> Resources {
    // The API server has validated the amounts, so one that cannot be read is too large for any node.
    let read = |(name, text): (&String, &String)| {
        (name.clone(), quantity::amount(name, text).unwrap_or(i64::MAX as u64))
    };
    Resources(given.iter().map(read).filter(|(_, amount)| *amount > 0).collect())
}

/// The pod's effective requests. A limit stands for a request that is missing.
fn requests(spec: &PodSpec) -> Resources {
    let asked = |given: &Requests| {
        let both = given.limits.iter().chain(&given.requests);
        amounts(&both.map(|(name, text)| (name.clone(), text.clone())).collect())
    };
    let mut requests = total(spec, asked, &spec.resources.requests);
    requests.0.insert(PODS.into(), 1);
    requests
}

/// Totals a pod's amounts. Init containers run one at a time, beside the sidecars that started before.
fn total(spec: &PodSpec, asked: impl Fn(&Requests) -> Resources, of_pod: &Amounts) -> Resources {
    let (mut total, mut peak) = (Resources::default(), Resources::default());
    for container in &spec.init_containers {
        let mut own = asked(&container.resources);
        if container.restart_policy == "Always" {
            total.add(&own);
        } else {
            own.add(&total);
            peak.raise(&own);
        }
    }
    spec.containers.iter().for_each(|container| total.add(&asked(&container.resources)));
    total.raise(&peak);
    total.0.extend(amounts(of_pod).0);
    total.add(&amounts(&spec.overhead));
    total
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn needs(spec: Value) -> Needs {
        let meta = Meta { namespace: "own".into(), ..Meta::default() };
        Needs::of(&meta, &serde_json::from_value(spec).unwrap())
    }

    #[test]
    fn requests_follow_the_rule_of_the_kubelet() {
        let cpu = |cores: &str| json!({"resources": {"requests": {"cpu": cores}}});
        let sidecar = json!({"restartPolicy": "Always", "resources": {"limits": {"cpu": "1"}}});
        let cases = [
            (json!({"containers": [cpu("1"), cpu("500m")]}), 1500),
            (json!({"initContainers": [cpu("4")], "containers": [cpu("1")]}), 4000),
            (json!({"initContainers": [sidecar, cpu("4")], "containers": [cpu("1")]}), 5000),
            (json!({"initContainers": [cpu("4"), sidecar], "containers": [cpu("1")]}), 4000),
            (json!({"containers": [cpu("1")], "overhead": {"cpu": "250m"}}), 1250),
            (json!({"containers": [cpu("1")], "resources": {"requests": {"cpu": "3"}}}), 3000),
        ];
        for (spec, expected) in cases {
            assert_eq!(
                needs(spec.clone()).resources,
                [("cpu", expected), (PODS, 1)].into(),
                "{spec}"
            );
        }
    }

    #[test]
    fn anti_affinity_stays_within_its_namespaces() {
        let cases = [
            (json!({}), [true, false]),
            (json!({"namespaces": ["other"]}), [false, true]),
            (json!({"namespaceSelector": {}}), [true, true]),
        ];
        for (mut term, expected) in cases {
            term["labelSelector"] = json!({"matchLabels": {"app": "a"}});
            term["topologyKey"] = HOST_LABEL.into();
            let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": [term]});
            let own = needs(json!({"affinity": {"podAntiAffinity": required}}));
            let peer = |namespace: &str| Needs {
                namespace: namespace.into(),
                labels: [("app".into(), "a".into())].into(),
                ..Needs::default()
            };
            assert_eq!(["own", "other"].map(|name| own.avoids[0].matches(&peer(name))), expected);
            assert!(!own.avoids[0].matches(&own) && own.unevaluated.is_none());
        }
    }
}
