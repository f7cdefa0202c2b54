//! The objects that a job is made of. Templates stay JSON, so that no field is lost on the way.

mod agent;
mod companions;
mod plugins;
mod service;

use std::sync::Arc;

use remuster_core::model::manifest::{Action, Event, Manifest, Rule, Topology, Trigger};
use remuster_core::model::placement::ReplicaId;
use remuster_core::model::pod::PodOrder;
use remuster_core::model::secrets::Secrets;
use remuster_core::model::service::Service;
use remuster_formats::quantity;
use remuster_scheduler::constraints::NODE_NAME;
use serde_json::{Map, Value, json};

use crate::Settings;
use crate::keys::{Keys, short_hash};
use crate::nodes::Nodes;
use crate::objects::Meta;

pub const JOB_UID: &str = "remuster.dev/job-uid";
/// `SERIAL` and `ATTEMPT` are annotations that are set when the pod is bound.
pub const SERIAL: &str = "remuster.dev/serial";
pub const ATTEMPT: &str = "volcano.sh/job-version";
/// The annotation that gives a pod without an agent the rank under which its output is kept.
pub const ORDINAL: &str = "remuster.dev/ordinal";
/// The annotation of a pod that runs a batch's tasks in slots.
pub const TASKS: &str = "remuster.dev/tasks";
/// The annotation that tells whether a pod that was created to wait for capacity still matches its job.
pub const FINGERPRINT: &str = "remuster.dev/fingerprint";
/// The readiness gate of a service's instance, which is open while it gets requests.
pub const SERVING: &str = "remuster.dev/serving";
pub const KUBE_SCHEDULER: &str = "default-scheduler";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
/// An agent's lease ends only after ten lost reports, yet a spare takes over long before Kubernetes acts.
const LEASE_DEFAULT: std::time::Duration = std::time::Duration::from_secs(10);

#[derive(Clone)]
pub struct PodBuilder {
    pub meta: Meta,
    pub manifest: Manifest,
    /// The spec as it was accepted. Its counts may be out of date, unlike the manifest's.
    pub spec: Arc<Value>,
    pub settings: Arc<Settings>,
    pub keys: Keys,
    /// The cluster chooses the user of each container, and refuses one that asks for another.
    pub gets_user: bool,
    /// The nodes whose hardware has lately failed the job.
    pub avoided: Vec<String>,
    /// The secrets of a service's earlier versions.
    pub earlier_secrets: Vec<String>,
}

/// Adapts a job to the cluster. Returns a warning for its owner if the job has to run without agents.
pub fn adapt(manifest: &mut Manifest) -> Option<String> {
    let recovery = manifest.recovery.as_mut()?;
    recovery.lease.get_or_insert(LEASE_DEFAULT);
    let mut firsts = manifest.tasks.iter().filter_map(|task| task.pod.containers.first());
    let silent = firsts.find(|container| container.command.is_empty())?.name.clone();
    let restarts_max = manifest.recovery.take()?.policy.restarts_max;
    manifest.runs_max = restarts_max.map(|restarts| restarts + 1);
    let trigger = Trigger::Events(vec![Event::PodFailed, Event::PodEvicted]);
    manifest.policies.push(Rule { trigger, action: Action::RestartJob, timeout: None });
    Some(format!(
        "the container {silent} has no `command`, so no agent can run it, and a fault restarts all pods; add one to have ranks recovered in place"
    ))
}

fn push(list: &mut Value, item: Value) {
    match list.as_array_mut() {
        Some(items) => items.push(item),
        None => *list = json!([item]),
    }
}

fn prepend(list: &mut Value, first: impl IntoIterator<Item = Value>) {
    let rest = list.as_array_mut().map(std::mem::take).unwrap_or_default();
    *list = first.into_iter().chain(rest).collect();
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// All of a pod's containers, including its init containers.
fn containers(spec: &mut Value) -> impl Iterator<Item = &mut Value> {
    let lists = spec.as_object_mut().into_iter().flatten();
    let lists = lists.filter(|(key, _)| matches!(key.as_str(), "containers" | "initContainers"));
    lists.flat_map(|(_, list)| list.as_array_mut().into_iter().flatten())
}

/// Mounts a volume in every container that has nothing at its path.
fn mount(spec: &mut Value, volume: Value, mounts: &[Value]) {
    for container in containers(spec) {
        for mount in mounts {
            let path = |mount: &Value| {
                mount["mountPath"].as_str().map(|p| p.trim_end_matches('/').to_owned())
            };
            if items(&container["volumeMounts"]).all(|own| path(own) != path(mount)) {
                let mut mount = mount.clone();
                mount["name"] = volume["name"].clone();
                push(&mut container["volumeMounts"], mount);
            }
        }
    }
    push(&mut spec["volumes"], volume);
}

fn variable((name, value): (&str, &str)) -> Value {
    json!({"name": name, "value": value})
}

fn from_field(name: &str, path: &str) -> Value {
    json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}})
}

impl PodBuilder {
    /// A name for an object of this job, which differs from that of any earlier job with the same name.
    fn own_name(&self, purpose: &str) -> String {
        format!("{}-{purpose}-{}", self.meta.name, short_hash(&self.meta.uid))
    }

    fn metadata(&self, name: String) -> Value {
        let labels = json!({JOB_UID: self.meta.uid, "volcano.sh/job-name": self.meta.name});
        let owner = self.meta.as_owner(self.meta.kind());
        json!({"name": name, "namespace": self.meta.namespace, "labels": labels, "ownerReferences": owner})
    }

    pub fn secrets(&self) -> Secrets {
        let mut secrets = self.manifest.secrets();
        self.earlier_secrets.iter().for_each(|secret| secrets.add(secret));
        secrets
    }

    pub fn has_agents(&self) -> bool {
        self.manifest.recovery.is_some()
    }

    /// Whether some of its pods run remuster, and call the server.
    pub fn calls_server(&self) -> bool {
        self.has_agents() || self.manifest.service.is_some()
    }

    /// The key of the spec under which the tasks are listed.
    pub fn tasks_key(&self) -> &'static str {
        if self.manifest.service.is_some() { "stages" } else { "tasks" }
    }

    /// A hash that changes with whatever scaling, a hot switch or an update can change in a pod.
    pub fn fingerprint(&self) -> String {
        let counts: Vec<u32> = self.manifest.tasks.iter().map(|task| task.replicas).collect();
        let revision = self.manifest.service.as_ref().map_or(0, |service| service.revision);
        match &self.manifest.stand_ins[..] {
            [] if revision > 0 => short_hash(&format!("{counts:?}{revision}")),
            [] => short_hash(&format!("{counts:?}")),
            stand_ins => short_hash(&format!("{counts:?}{stand_ins:?}")),
        }
    }

    /// The annotations that tie a pod to this order.
    pub fn identity(&self, order: &PodOrder) -> Value {
        let attempt = order.attempt.to_string();
        json!({SERIAL: order.serial.to_string(), ATTEMPT: attempt, "volcano.sh/job-retry-count": attempt})
    }

    /// A pod that waits to be bound.
    pub fn pod(&self, replica_id: ReplicaId, queue: &str) -> Value {
        let (manifest, task) = (&self.manifest, &self.manifest.tasks[replica_id.task as usize]);
        let mut template = self.template(replica_id.task as usize);
        let mut metadata = self.metadata(manifest.pod_name(replica_id));
        // A replica that has replaced another in a hot switch takes on that one's identity.
        let replica_id = manifest.identity(replica_id);
        let index = replica_id.index.to_string();
        let partition =
            task.partitions.as_ref().map(|all| (replica_id.index / all.size.max(1)).to_string());
        let both = [
            ("volcano.sh/job-name", Some(&manifest.name)),
            ("volcano.sh/job-namespace", Some(&manifest.namespace)),
            ("volcano.sh/task-spec", Some(&task.name)),
            ("volcano.sh/task-index", Some(&index)),
            ("volcano.sh/partition-id", partition.as_ref()),
        ];
        for group in ["labels", "annotations"] {
            let given = template["metadata"][group].as_object().cloned().unwrap_or_default();
            let own = metadata[group].as_object().cloned().unwrap_or_default();
            let both =
                both.iter().filter_map(|(key, value)| Some((key.to_string(), json!((*value)?))));
            metadata[group] =
                given.into_iter().chain(own).chain(both).collect::<Map<_, _>>().into();
        }
        let annotations = &mut metadata["annotations"];
        annotations["volcano.sh/queue-name"] = queue.rsplit('.').next().into();
        annotations[FINGERPRINT] = self.fingerprint().into();
        if !self.has_agents() {
            annotations[ORDINAL] = manifest.ordinal(replica_id).to_string().into();
        }
        if manifest.managed.is_some() {
            annotations[crate::managers::RANK] = manifest.pod_rank(replica_id).to_string().into();
        }
        if manifest.batch.is_some() {
            annotations[TASKS] = "true".into();
        }
        let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"].take()});
        self.add_defaults(&mut pod["spec"], replica_id);
        self.apply_plugins(&mut pod, replica_id);
        if let Some(recovery) = &manifest.recovery {
            self.install_agent(&mut pod["spec"], replica_id, recovery);
        }
        if let Some(service) = &manifest.service {
            self.make_instance(&mut pod["spec"], replica_id, service);
        }
        pod
    }

    /// A pod for kube-scheduler to place. Node affinity keeps it on its pinned node or off the doubted ones,
    /// and in the domains of hard topology that remuster's scheduler has chosen.
    pub fn delegated_pod(&self, order: &PodOrder, queue: &str, nodes: &Nodes) -> Value {
        let mut pod = self.pod(order.replica_id, queue);
        pod["spec"]["schedulerName"] = KUBE_SCHEDULER.into();
        for (key, value) in self.identity(order).as_object().into_iter().flatten() {
            pod["metadata"]["annotations"][key] = value.clone();
        }
        let field = |operator, node: &str| json!({"key": NODE_NAME, "operator": operator, "values": [node]});
        let fields: Vec<Value> = match self.pinned_node(order.replica_id.task as usize) {
            Some(node) => vec![field("In", node)],
            None => nodes
                .doubted()
                .iter()
                .chain(&self.avoided)
                .map(|node| field("NotIn", node))
                .collect(),
        };
        let partitions = self.manifest.tasks[order.replica_id.task as usize].partitions.iter();
        let topologies =
            partitions.flat_map(|own| &own.topology).chain(&self.manifest.scheduling.topology);
        let domains: Vec<Value> = (topologies.filter(|topology| topology.hard))
            .filter_map(|Topology { label, .. }| {
                let value = nodes.offer(&order.placement.node)?.labels.get(label)?;
                Some(json!({"key": label, "operator": "In", "values": [value]}))
            })
            .collect();
        if !(fields.is_empty() && domains.is_empty()) {
            let required = &mut pod["spec"]["affinity"]["nodeAffinity"][REQUIRED];
            if !required["nodeSelectorTerms"].is_array() {
                required["nodeSelectorTerms"] = json!([{}]);
            }
            for term in required["nodeSelectorTerms"].as_array_mut().into_iter().flatten() {
                prepend(&mut term["matchFields"], fields.iter().cloned());
                prepend(&mut term["matchExpressions"], domains.iter().cloned());
            }
        }
        pod
    }

    /// The node that a template names, which the scheduler has to treat as the only one.
    pub fn pinned_node(&self, task: usize) -> Option<&str> {
        self.spec[self.tasks_key()][task]["template"]["spec"]["nodeName"]
            .as_str()
            .filter(|n| !n.is_empty())
    }

    fn service_of_router(&self, task: u32) -> Option<&Service> {
        self.manifest.service.as_ref().filter(|service| service.is_router(task))
    }

    fn template(&self, position: usize) -> Value {
        if let Some(service) = self.service_of_router(position as u32) {
            return self.router_template(service);
        }
        let task = &self.spec[self.tasks_key()][position];
        if task["template"].is_object() {
            return task["template"].clone();
        }
        let own = |text: &Value| match text {
            Value::String(line) => json!(remuster_core::shell::command(line)),
            words => words.clone(),
        };
        let env = match &task["env"] {
            Value::Object(all) => {
                all.iter().map(|(name, text)| json!({"name": name, "value": text})).collect()
            }
            list => list.clone(),
        };
        let main = json!({
            "name": "main", "image": task["image"], "command": own(&task["command"]), "args": task["args"],
            "env": env, "workingDir": task["workingDir"], "resources": resources(&task["resources"]),
        });
        json!({"spec": {"containers": [main], "nodeSelector": task["nodeSelector"]}})
    }

    /// Adds what every pod gets.
    fn add_defaults(&self, spec: &mut Value, replica_id: ReplicaId) {
        let (manifest, task) = (&self.manifest, &self.manifest.tasks[replica_id.task as usize]);
        spec["schedulerName"] = self.settings.scheduler_names[0].clone().into();
        spec["restartPolicy"] = format!("{:?}", task.pod.restart).into();
        // The scheduler picks the node. The API server derives the other two from the class, and refuses a
        // mismatch.
        for key in ["nodeName", "priority", "preemptionPolicy"] {
            spec.as_object_mut().map(|spec| spec.remove(key));
        }
        let mut defaults = vec![("priorityClassName", json!(manifest.scheduling.priority_class))];
        if self.has_service() && manifest.service.is_none() {
            defaults.push(("hostname", manifest.pod_name(replica_id).into()));
            defaults.push(("subdomain", manifest.name.clone().into()));
        }
        // On the host's network, a pod would not find its peers or the server by their names.
        if spec["hostNetwork"] == true {
            defaults.push(("dnsPolicy", "ClusterFirstWithHostNet".into()));
        }
        for (key, value) in defaults {
            if spec[key].as_str().is_none_or(str::is_empty) {
                spec[key] = value;
            }
        }
        let (pod, index) = (manifest.pod_name(replica_id), replica_id.index.to_string());
        let own = [
            ("REMUSTER_JOB", &*manifest.name),
            ("REMUSTER_TASK", &task.name),
            ("REMUSTER_REPLICA", &index),
            ("REMUSTER_POD", &pod),
        ];
        for container in containers(spec) {
            let node = from_field("REMUSTER_NODE", "spec.nodeName");
            prepend(&mut container["env"], own.map(variable).into_iter().chain([node]));
            // This is how a failed container's last lines reach its diagnosis.
            if container["terminationMessagePolicy"].is_null() {
                container["terminationMessagePolicy"] = "FallbackToLogsOnError".into();
            }
        }
        if self.service_of_router(replica_id.task).is_some() {
            return;
        }
        // A container's own /dev/shm has 64 MiB, which DataLoader's workers and NCCL soon fill.
        if spec["hostIPC"] != true {
            let memory = json!({"name": "remuster-shm", "emptyDir": {"medium": "Memory"}});
            mount(spec, memory, &[json!({"mountPath": "/dev/shm"})]);
        }
        for (position, volume) in items(&self.spec["volumes"]).enumerate() {
            let claim = json!({"claimName": self.claim_name(position)});
            let source = json!({"name": format!("remuster-volume-{position}"), "persistentVolumeClaim": claim});
            mount(spec, source, &[json!({"mountPath": volume["mountPath"]})]);
        }
    }
}

/// A container's `resources`. The short form gives requests, and devices and huge pages need limits too.
fn resources(given: &Value) -> Value {
    let renamed = |amounts: &Value, keep: fn(&str) -> bool| -> Value {
        let all = amounts.as_object().into_iter().flatten();
        let all = all
            .map(|(name, amount)| (quantity::resource_name(name).unwrap_or(name), amount.clone()));
        all.filter(|(name, _)| keep(name)).collect()
    };
    let is_exact = |name: &str| name.contains('/') || name.starts_with("hugepages-");
    match (&given["requests"], &given["limits"]) {
        (Value::Null, Value::Null) => {
            json!({"requests": renamed(given, |_| true), "limits": renamed(given, is_exact)})
        }
        (requests, limits) => {
            json!({"requests": renamed(requests, |_| true), "limits": renamed(limits, |_| true)})
        }
    }
}
