//! The cluster's pods, volumes and namespaces, as the watches have last shown them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;
use std::sync::Arc;

use remuster_core::Time;
use remuster_core::model::id::Uid;
use remuster_formats::mindcluster;
use remuster_scheduler::Shape;
use remuster_scheduler::constraints::{Affinity, AntiAffinity, Constraints, Requirement};
use serde::Deserialize;

use crate::needs::{Needs, Term};
use crate::objects::{KubernetesPhase, Meta, NodeAffinity, Object, PodObject, PodState, condition};
use crate::quotas::Quotas;
use crate::watch::Change;

/// Older volumes give their location in these labels, with `__` between several values.
const ZONE_LABELS: [&str; 2] = ["topology.kubernetes.io/zone", "topology.kubernetes.io/region"];

#[derive(Debug, Default)]
pub struct Pod {
    pub meta: Meta,
    /// The node's name, which is empty until the pod is bound.
    pub node: String,
    pub scheduler: String,
    pub priority_class: String,
    pub may_preempt: bool,
    pub host_network: bool,
    /// How long the pod's manager waits for the server, if the pod's variables say so.
    pub manager_patience: Option<String>,
    pub needs: Needs,
    pub state: PodState,
}

impl From<PodObject> for Pod {
    fn from(PodObject { metadata, spec, status }: PodObject) -> Pod {
        let mut variables = spec.containers.iter().flat_map(|container| &container.env);
        let patience = variables.find(|own| own.name == mindcluster::WAIT_VARIABLE);
        Pod {
            host_network: spec.host_network,
            manager_patience: patience.map(|own| own.value.clone()),
            needs: Needs::of(&metadata, &spec),
            meta: metadata,
            node: spec.node_name,
            scheduler: spec.scheduler_name,
            priority_class: spec.priority_class_name,
            may_preempt: spec.preemption_policy != "Never",
            state: status,
        }
    }
}

impl Pod {
    pub fn has_ended(&self) -> bool {
        matches!(self.state.phase, KubernetesPhase::Succeeded | KubernetesPhase::Failed)
    }

    /// Whether the pod has ended, or was force-deleted and stays only for its finalizers.
    pub fn is_over(&self) -> bool {
        self.has_ended() || self.meta.deletion_grace_period_seconds == Some(0)
    }

    pub fn is_leaving(&self) -> bool {
        self.meta.deletion_timestamp.is_some()
    }

    pub fn has_address(&self, address: IpAddr) -> bool {
        self.state.pod_ips.iter().any(|own| own.ip.parse() == Ok(address))
    }

    /// The NPUs that Huawei's device plugin has given the pod.
    pub fn devices(&self) -> Vec<String> {
        let list = self.meta.annotations.get("huawei.com/AscendReal");
        list.map(|list| mindcluster::devices(list)).unwrap_or_default()
    }

    pub fn is_bound(&self) -> bool {
        !self.node.is_empty()
    }

    pub fn bound_at(&self) -> Option<Time> {
        let scheduled = condition(&self.state.conditions, "PodScheduled");
        let at = scheduled.and_then(|scheduled| scheduled.last_transition_time);
        at.or(self.meta.creation_timestamp).filter(|_| self.is_bound())
    }
}

/// Objects by UID and by name. After an expired watch, one may appear before an older one of its name has gone.
pub struct Shelf<T> {
    by_uid: HashMap<Uid, (String, T)>,
    by_name: HashMap<String, Uid>,
}

impl<T> Default for Shelf<T> {
    fn default() -> Shelf<T> {
        Shelf { by_uid: HashMap::new(), by_name: HashMap::new() }
    }
}

impl<T> Shelf<T> {
    pub fn get(&self, uid: &Uid) -> Option<&T> {
        self.by_uid.get(uid).map(|(_, object)| object)
    }

    pub fn get_mut(&mut self, uid: &Uid) -> Option<&mut T> {
        self.by_uid.get_mut(uid).map(|(_, object)| object)
    }

    pub fn named(&self, namespace: &str, name: &str) -> Option<&T> {
        self.get(self.by_name.get(&format!("{namespace}/{name}"))?)
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.by_uid.values().map(|(_, object)| object)
    }

    pub fn put(&mut self, meta: &Meta, object: T) {
        let key = format!("{}/{}", meta.namespace, meta.name);
        self.by_name.insert(key.clone(), meta.uid.clone());
        self.by_uid.insert(meta.uid.clone(), (key, object));
    }

    pub fn remove(&mut self, uid: &Uid) -> Option<T> {
        let (key, object) = self.by_uid.remove(uid)?;
        if self.by_name.get(&key).is_some_and(|holder| holder == uid) {
            self.by_name.remove(&key);
        }
        Some(object)
    }
}

#[derive(Default)]
pub struct World {
    pub pods: Shelf<Arc<Pod>>,
    pub namespaces: Shelf<Meta>,
    pub quotas: Quotas,
    /// For each claim, the name of its volume, or why it cannot be used.
    claims: Shelf<Result<String, &'static str>>,
    volumes: Shelf<Vec<Affinity>>,
    /// The anti-affinity terms that any pod or job has, each with the tag that stands for it in the scheduler.
    terms: BTreeMap<Term, String>,
    pub stale: Stale,
}

/// What has changed that shapes depend on.
#[derive(Default)]
pub struct Stale {
    terms: Vec<Term>,
    volumes: bool,
    /// The namespaces whose ResourceQuotas have changed.
    pub quotas: BTreeSet<String>,
}

impl Stale {
    pub fn is_empty(&self) -> bool {
        self.terms.is_empty() && !self.volumes && self.quotas.is_empty()
    }

    pub fn affects(&self, needs: &Needs) -> bool {
        (self.volumes && !needs.claims.is_empty())
            || self.quotas.contains(&needs.namespace)
            || self.terms.iter().any(|t| t.matches(needs))
    }
}

fn tag(term: &Term) -> String {
    let mut hasher = DefaultHasher::new();
    term.hash(&mut hasher);
    format!("{:x}", hasher.finish())
}

/// A pod's terms that apply now. A term wider than a host blocks every pod that it matches, so it applies only
/// once its own pod is bound.
fn in_force(needs: &Needs, is_bound: bool) -> impl Iterator<Item = &Term> {
    needs.avoids.iter().filter(move |term| is_bound || term.wider.is_none())
}

impl World {
    pub fn handle_claim(&mut self, change: Change<Object>) {
        self.stale.volumes = true;
        let claim = match change {
            Change::Put(claim) => claim,
            Change::Gone(uid) => return drop(self.claims.remove(&uid)),
        };
        let mut modes = claim.spec["accessModes"].as_array().into_iter().flatten();
        let volume = match claim.spec["volumeName"].as_str() {
            _ if claim.metadata.deletion_timestamp.is_some() => Err("is being deleted"),
            _ if modes.any(|mode| mode == "ReadWriteOncePod") => Err("is ReadWriteOncePod"),
            Some(volume) if claim.status["phase"] == "Bound" => Ok(volume.to_owned()),
            _ => Err("is not bound"),
        };
        self.claims.put(&claim.metadata, volume);
    }

    pub fn handle_volume(&mut self, change: Change<Object>) {
        self.stale.volumes = true;
        let volume = match change {
            Change::Put(volume) => volume,
            Change::Gone(uid) => return drop(self.volumes.remove(&uid)),
        };
        let zones = ZONE_LABELS.into_iter().filter_map(|key| {
            let values = volume.metadata.labels.get(key)?.split("__").map(String::from).collect();
            Some(vec![vec![Requirement { key: key.into(), operator: "In".into(), values }]])
        });
        let own = NodeAffinity::deserialize(&volume.spec["nodeAffinity"]).unwrap_or_default();
        let affinities = zones.chain(own.required.map(|selector| selector.terms()));
        self.volumes.put(&volume.metadata, affinities.collect());
    }

    /// Registers the anti-affinity terms of a pod that is yet to be placed.
    pub fn learn_terms(&mut self, needs: &Needs) {
        self.learn(in_force(needs, false));
    }

    pub fn handle_pod(&mut self, pod: &Arc<Pod>) {
        self.pods.put(&pod.meta, pod.clone());
        self.learn(in_force(&pod.needs, pod.is_bound()).filter(|_| !pod.is_over()));
    }

    fn learn<'a>(&mut self, terms: impl Iterator<Item = &'a Term>) {
        for term in terms {
            if !self.terms.contains_key(term) {
                self.terms.insert(term.clone(), tag(term));
                self.stale.terms.push(term.clone());
            }
        }
    }

    /// Drops the terms that belong neither to a live pod nor to `others`.
    pub fn forget_terms<'a>(&mut self, others: impl Iterator<Item = &'a Needs>) {
        let mut unused: BTreeSet<Term> = self.terms.keys().cloned().collect();
        let live = self.pods.values().filter(|pod| !pod.is_over());
        live.flat_map(|pod| in_force(&pod.needs, pod.is_bound()))
            .for_each(|term| _ = unused.remove(term));
        others.flat_map(|needs| in_force(needs, false)).for_each(|term| _ = unused.remove(term));
        self.terms.retain(|term, _| !unused.contains(term));
        self.stale.terms.extend(unused);
    }

    pub fn anti_affinity(&self, needs: &Needs) -> AntiAffinity {
        let by_host = self.terms.iter().filter(|(term, _)| term.wider.is_none());
        let tags = by_host.filter(|(term, _)| term.matches(needs)).map(|(_, tag)| tag.clone());
        let avoids = needs.avoids.iter().filter(|term| term.wider.is_none()).map(tag);
        let ports = || needs.host_ports.iter().cloned();
        AntiAffinity {
            tags: tags.chain(ports()).collect(),
            avoids: avoids.chain(ports()).collect(),
        }
    }

    fn volume_of(&self, needs: &Needs, claim: &str) -> Result<&Vec<Affinity>, &'static str> {
        let volume = self.claims.named(&needs.namespace, claim).ok_or("does not exist")?;
        self.volumes.named("", volume.as_ref().map_err(|why| *why)?).ok_or("has no volume")
    }

    /// The scheduler's shape for a pod with these needs. It has every evaluated constraint, but no replica
    /// counts.
    pub fn shape(&self, needs: &Needs) -> Shape {
        let volumes = needs.claims.iter().filter_map(|claim| self.volume_of(needs, claim).ok());
        let constraints = Constraints {
            affinities: needs.affinity.iter().chain(volumes.flatten()).cloned().collect(),
            tolerations: needs.tolerations.clone(),
            anti_affinity: self.anti_affinity(needs),
        };
        let (resources, node_selector) = (needs.resources.clone(), needs.node_selector.clone());
        Shape { resources, node_selector, constraints, spares_from: u32::MAX, ..Shape::default() }
    }

    /// Why only kube-scheduler could place such a pod, if that is so.
    pub fn unevaluated(&self, needs: &Needs) -> Option<String> {
        let own = needs.unevaluated.as_ref().map(|name| format!("it uses {name}"));
        let claim = || {
            let problem =
                |claim| Some(format!("its claim {claim} {}", self.volume_of(needs, claim).err()?));
            needs.claims.iter().map(String::as_str).find_map(problem)
        };
        let avoided = || {
            let mut terms = self.terms.keys().filter(|term| term.wider.is_some());
            let label = terms.find(|term| term.matches(needs))?.wider.as_ref()?;
            Some(format!("another pod has an anti-affinity to it by {label}"))
        };
        own.or_else(claim).or_else(avoided)
    }
}
