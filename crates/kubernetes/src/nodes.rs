//! The cluster's nodes: what they offer, and their health, which is both read from and written to Kubernetes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use remuster_controller::server::SERIAL_NUMBER;
use remuster_controller::server::cluster::{News, Verdict};
use remuster_core::Time;
use remuster_core::health::{Health, Ledger, Origin, State, Subject};
use remuster_core::model::id::Uid;
use remuster_scheduler::{Node, Scheduler, Shape, Standing};
use serde_json::{Value, json};

use crate::api::{Answer, Kind, Patch};
use crate::needs::amounts;
use crate::objects::{Condition, NodeObject, Object};
use crate::outbox::{Input, Outbox, Throttle, Tone};
use crate::watch::Change;
use crate::world::{Pod, World};

const TAINT: &str = "remuster.dev/quarantined";
/// The annotation with the node's ledger entries, by device. The entry of the node itself has an empty key.
const HEALTH: &str = "remuster.dev/health";
/// Kubernetes' own ways to say that a node takes no work.
const DRAINING_TAINTS: [&str; 3] = [
    "node.kubernetes.io/unschedulable",
    "node.kubernetes.io/not-ready",
    "node.kubernetes.io/unreachable",
];
/// Node conditions from node-problem-detector and the like. `FAULTS` are bad if true, and `VITALS` if false.
const FAULTS: [&str; 3] = ["KernelDeadlock", "ReadonlyFilesystem", "CorruptDockerOverlay2"];
const VITALS: [&str; 3] = ["AcceleratedHardwareReady", "KernelReady", "StorageReady"];
/// Within this time Kubernetes reaches its own verdict on a node that has fallen silent.
const DOUBT_MAX: Duration = Duration::from_secs(60);
/// When the API server is back, nodes count as not ready until their kubelets have tried it again,
/// and those pause for up to a minute between tries.
const KUBELETS_RETURN: Duration = Duration::from_secs(90);
const KNOCK_EVERY: Duration = Duration::from_secs(1);

type Entries = BTreeMap<String, Health>;

#[derive(Default)]
struct Machine {
    object: NodeObject,
    offer: Node,
    /// The pods on the node for which the scheduler holds no capacity, by UID.
    foreign: BTreeMap<Uid, Arc<Pod>>,
    doubt: Option<Doubt>,
    throttle: Throttle,
}

/// Suspicion of a node on which an agent has been lost, until its kubelet is heard again.
struct Doubt {
    until: Time,
    knock_at: Time,
    heartbeat: Option<String>,
}

#[derive(Default)]
pub struct Nodes {
    /// The nodes by name. One that does not exist has an empty `offer.name`, and is kept only for its pods.
    machines: BTreeMap<String, Machine>,
    changed: BTreeSet<String>,
    doubted: BTreeSet<String>,
    /// Until this time a node that is not ready may be healthy, since the API server has been unreachable.
    trusted_from: Time,
}

fn entries(node: &NodeObject) -> Entries {
    let stored = node.metadata.annotations.get(HEALTH);
    stored.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
}

/// The taint that a node should have. That for a bad device is soft: the node's CPUs are still usable, and the
/// device plugin may know of the fault too.
fn taint_for(now: Time, entries: &Entries) -> Option<Value> {
    let (device, _) = entries.iter().find(|(_, health)| health.state(now) == State::Quarantined)?;
    Some(match device.is_empty() {
        true => json!({"key": TAINT, "effect": "NoSchedule"}),
        false => json!({"key": TAINT, "value": "device", "effect": "PreferNoSchedule"}),
    })
}

fn faults(node: &NodeObject) -> BTreeSet<String> {
    let is_bad = |Condition { kind, status, .. }: &&Condition| match &**status {
        "True" => FAULTS.contains(&&**kind) || kind.ends_with("Unhealthy"),
        "False" => VITALS.contains(&&**kind),
        _ => false,
    };
    let bad = node.status.conditions.iter().filter(is_bad);
    bad.map(|condition| format!("its condition {} is {}", condition.kind, condition.status))
        .collect()
}

/// What the change from `before` says of a node. Somebody may also have set or lifted the taint.
fn verdicts(now: Time, before: &NodeObject, node: &NodeObject, trusted: bool) -> Vec<Verdict> {
    let (stored, own) = (entries(node), faults(node));
    // A condition may have cleared while no server ran.
    let told = match stored.get("").and_then(Health::origin) {
        Some(Origin::Condition(condition)) if before.metadata.uid.is_empty() => Some(condition),
        _ => None,
    };
    let earlier = faults(before);
    let over = earlier.iter().cloned().chain(told).filter(|why| !own.contains(why));
    let mut verdicts: Vec<Verdict> = over.map(Verdict::Mended).collect();
    verdicts.extend(own.iter().filter(|_| own != earlier).cloned().map(Verdict::Broken));
    if trusted && before.is_ready() && !node.is_ready() {
        verdicts.push(Verdict::Doubted("Kubernetes has found it not ready".into()));
    }
    match (node.taints().any(|taint| taint.key == TAINT), taint_for(now, &stored).is_some()) {
        (true, false) => verdicts.push(Verdict::Quarantined("tainted by hand".into())),
        (false, true) => verdicts.push(Verdict::Released),
        _ => {}
    }
    verdicts
}

impl Nodes {
    pub fn offers(&self) -> impl Iterator<Item = &Node> {
        self.machines.values().map(|machine| &machine.offer).filter(|node| !node.name.is_empty())
    }

    pub fn offer(&self, name: &str) -> Option<&Node> {
        Some(&self.machines.get(name)?.offer).filter(|node| !node.name.is_empty())
    }

    pub fn is_ready(&self, name: &str) -> bool {
        self.machines.get(name).is_some_and(|machine| machine.object.is_ready())
    }

    /// The name of the node that has this address or name.
    pub fn find(&self, address: &str) -> Option<&str> {
        let found = self.machines.iter().find(|(name, machine)| {
            let mut own = machine.object.status.addresses.iter();
            !machine.offer.name.is_empty()
                && (*name == address || own.any(|a| a.address == address))
        });
        found.map(|(name, _)| &**name)
    }

    pub fn doubted(&self) -> &BTreeSet<String> {
        &self.doubted
    }

    pub fn trusted_from(&self) -> Time {
        self.trusted_from
    }

    /// Notes that the API server cannot be reached.
    pub fn handle_cut_off(&mut self, now: Time) {
        self.trusted_from = now + KUBELETS_RETURN;
    }

    /// Why a pod can no longer go to the node that the scheduler chose for it, if it cannot.
    pub fn objection(&self, name: &str, shape: &Shape, scheduler: &Scheduler) -> Option<String> {
        let objection = match self.offer(name) {
            None => "has gone",
            Some(node) if node.standing == Standing::Draining || scheduler.is_draining(name) => {
                "takes no more pods"
            }
            Some(node)
                if shape.constraints.anti_affinity.clashes_with(&node.foreign_anti_affinity) =>
            {
                "has a pod that it may not be beside"
            }
            Some(node) if shape.constraints.barred_by(&node.taints).is_some() => "has a taint",
            Some(node) if !allows(node, shape) => "does not have the labels that it needs",
            _ if scheduler.is_overcommitted(name, &shape.resources) => "has been filled by others",
            _ => return None,
        };
        Some(format!("{name} {objection}"))
    }

    pub fn stored_health(&self) -> Vec<(Subject, Health)> {
        let of = |(node, machine): (&String, &Machine)| {
            let subject = |device: String| Subject {
                node: node.clone(),
                device: Some(device).filter(|device| !device.is_empty()),
            };
            let stored = entries(&machine.object).into_iter();
            stored.map(|(device, health)| (subject(device), health)).collect::<Vec<_>>()
        };
        self.machines.iter().flat_map(of).collect()
    }

    /// Takes in a change to a node. Returns the node's name if its readiness has changed.
    pub fn handle(
        &mut self,
        now: Time,
        change: Change<NodeObject>,
        news: &mut Vec<News>,
    ) -> Option<String> {
        let (name, node) = match change {
            Change::Put(node) => (node.metadata.name.clone(), *node),
            Change::Gone(uid) => {
                let mut all = self.machines.iter();
                (all.find(|(_, m)| m.object.metadata.uid == uid)?.0.clone(), NodeObject::default())
            }
        };
        let machine = self.machines.entry(name.clone()).or_default();
        let before = std::mem::replace(&mut machine.object, node);
        machine.throttle.echo();
        if !machine.object.metadata.uid.is_empty() {
            let verdicts =
                verdicts(now, &before, &machine.object, now >= self.trusted_from).into_iter();
            news.extend(verdicts.map(|verdict| News::Health(name.clone(), verdict)));
        }
        self.changed.insert(name.clone());
        (before.is_ready() != machine.object.is_ready()).then_some(name)
    }

    /// Records whether a pod takes capacity on its node that the scheduler has not allocated.
    pub fn count(&mut self, pod: &Arc<Pod>, is_foreign: bool) {
        let changed = if is_foreign && pod.is_bound() && !pod.is_over() {
            let foreign = &mut self.machines.entry(pod.node.clone()).or_default().foreign;
            foreign
                .insert(pod.meta.uid.clone(), pod.clone())
                .is_none_or(|old| old.needs != pod.needs)
        } else {
            self.machines
                .get_mut(&pod.node)
                .is_some_and(|m| m.foreign.remove(&pod.meta.uid).is_some())
        };
        self.changed.extend(changed.then(|| pod.node.clone()));
    }

    pub fn refresh(&mut self, affects: impl Fn(&Pod) -> bool) {
        let hit = self.machines.iter().filter(|(_, m)| m.foreign.values().any(|pod| affects(pod)));
        self.changed.extend(hit.map(|(name, _)| name.clone()));
    }

    /// Keeps new pods off a node that may be dead, since Kubernetes takes most of a minute to notice that.
    pub fn doubt(&mut self, now: Time, name: &str) {
        if let Some(machine) = self.machines.get_mut(name).filter(|m| m.doubt.is_none()) {
            machine.doubt = Some(Doubt { until: now + DOUBT_MAX, knock_at: now, heartbeat: None });
            self.doubted.insert(name.to_owned());
            self.changed.insert(name.to_owned());
        }
    }

    pub fn handle_heartbeat(&mut self, now: Time, name: &str, heartbeat: Option<String>) {
        let Some(doubt) = self.machines.get_mut(name).and_then(|m| m.doubt.as_mut()) else {
            return;
        };
        doubt.knock_at = now + KNOCK_EVERY;
        match (&doubt.heartbeat, heartbeat) {
            (Some(first), Some(later)) if *first != later => doubt.until = now,
            (None, first) => doubt.heartbeat = first,
            _ => {}
        }
    }

    pub fn handle_patched(&mut self, now: Time, name: &str, answer: &Answer<()>) {
        self.machines
            .get_mut(name)
            .into_iter()
            .for_each(|machine| machine.throttle.end(now, answer));
    }

    pub fn poll_news(&mut self, now: Time, world: &World, outbox: &Outbox, news: &mut Vec<News>) {
        self.doubted.retain(|name| {
            let Some(machine) = self.machines.get_mut(name) else { return false };
            self.changed.extend(machine.doubt.take_if(|d| d.until <= now).map(|_| name.clone()));
            if let Some(doubt) = machine.doubt.as_mut().filter(|doubt| doubt.knock_at <= now) {
                doubt.knock_at = doubt.until;
                let (api, name) = (outbox.api.clone(), name.clone());
                outbox.spawn(async move {
                    let lease =
                        api.get::<Object>(&Kind::LEASE.path("kube-node-lease", &name)).await;
                    Input::Heartbeat(
                        name,
                        lease.ok().map(|lease| lease.spec["renewTime"].to_string()),
                    )
                });
            }
            machine.doubt.is_some()
        });
        for name in std::mem::take(&mut self.changed) {
            let Some(machine) = self.machines.get_mut(&name) else { continue };
            let offer = machine.describe(world);
            let changed = std::mem::replace(&mut machine.offer, offer) != machine.offer;
            if machine.offer.name.is_empty() && machine.foreign.is_empty() {
                self.machines.remove(&name);
            }
            news.extend(changed.then_some(News::Node(name)));
        }
    }

    /// Stores the node's ledger entries in its annotation, and sets its taint in the same write.
    pub fn record_health(&mut self, now: Time, ledger: &Ledger, name: &str, outbox: &Outbox) {
        let Some(machine) = self.machines.get_mut(name).filter(|m| m.throttle.is_free(now)) else {
            return;
        };
        let known = ledger.of_node(name).filter(|(_, health)| !health.is_first_sight());
        let wanted: Entries = known
            .map(|(subject, health)| (subject.device.clone().unwrap_or_default(), health.clone()))
            .collect();
        let (node, stored) = (&machine.object, entries(&machine.object));
        if wanted == stored || wanted.is_empty() {
            return;
        }
        let taint = taint_for(now, &wanted);
        let change = (taint != taint_for(now, &stored)).then(|| {
            let mut out = wanted.values().filter(|health| health.state(now) == State::Quarantined);
            match out.next().map(|health| health.reason.clone().unwrap_or_default()) {
                Some(reason) => (Tone::Warning, "Quarantined", reason),
                None => (Tone::Normal, "Released", "it is back in use".into()),
            }
        });
        let others = node.spec.taints.iter().filter(|taint| taint["key"] != TAINT).cloned();
        let patch = json!({
            "metadata": {
                "resourceVersion": node.metadata.resource_version,
                "annotations": {HEALTH: json!(wanted).to_string()},
            },
            "spec": {"taints": others.chain(taint).collect::<Value>()},
        });
        machine.throttle.begin();
        let (own, meta) = (outbox.clone(), node.metadata.clone());
        outbox.spawn(async move {
            let answer = own.api.patch(&meta.path(Kind::NODE), Patch::Merge, &patch).await;
            if let (Ok(_), Some((tone, reason, text))) = (&answer, change) {
                own.event(now, (Kind::NODE, &meta), tone, reason, &text);
            }
            Input::NodePatched(meta.name, answer.map(drop))
        });
    }
}

fn allows(node: &Node, shape: &Shape) -> bool {
    shape.node_selector.iter().all(|(key, value)| node.labels.get(key) == Some(value))
        && shape.constraints.allows(&node.name, &node.labels)
}

impl Machine {
    fn describe(&self, world: &World) -> Node {
        let NodeObject { metadata, spec, status } = &self.object;
        if metadata.uid.is_empty() {
            return Node::default();
        }
        let draining = spec.unschedulable || !self.object.is_ready() || self.doubt.is_some();
        let told = |key: &str| key == TAINT || (draining && DRAINING_TAINTS.contains(&key));
        let mut node = Node {
            name: metadata.name.clone(),
            capacity: amounts(&status.allocatable),
            labels: metadata.labels.clone(),
            standing: if draining { Standing::Draining } else { Standing::Healthy },
            taints: self.object.taints().filter(|taint| !told(&taint.key)).collect(),
            ..Node::default()
        };
        // Public faults may name a node by its serial number, which MindCluster keeps in an annotation.
        if let Some(serial) = metadata.annotations.get(SERIAL_NUMBER) {
            node.labels.insert(SERIAL_NUMBER.into(), serial.clone());
        }
        for pod in self.foreign.values() {
            let anti_affinity = world.anti_affinity(&pod.needs);
            node.foreign_anti_affinity.tags.extend(anti_affinity.tags);
            node.foreign_anti_affinity.avoids.extend(anti_affinity.avoids);
            // These pods never end, so they reduce the node's capacity and no job waits for them.
            if pod
                .meta
                .controller()
                .is_some_and(|owner| matches!(&*owner.kind, "DaemonSet" | "Node"))
            {
                for (name, amount) in &mut node.capacity.0 {
                    *amount = amount.saturating_sub(pod.needs.resources.get(name));
                }
            } else {
                node.foreign.add(&pod.needs.resources);
            }
        }
        node
    }
}
