//! The pods of a model service, and the Service that leads to its routers.

use remuster_core::model::manifest::Task;
use remuster_core::model::placement::ReplicaId;
use remuster_core::model::service::{ROUTER, Service};
use remuster_protocol::arguments::instance_arguments;
use remuster_protocol::arguments::router_arguments;
use serde_json::{Value, json};

use super::agent::{DIRECTORY, make_sidecars};
use super::{JOB_UID, PodBuilder, SERVING, items, prepend, push, variable};

/// The port inside a router's pod. It is unprivileged, so any user may listen on it.
const ROUTER_PORT: u16 = 8080;
const ROUTES: &str = "/routes";

impl PodBuilder {
    /// The address that stands for all of a pod's, in the family that the cluster gives pods first.
    fn all_addresses(&self) -> &'static str {
        if self.settings.pod.as_ref().is_some_and(|(_, ip)| ip.contains(':')) {
            "::"
        } else {
            "0.0.0.0"
        }
    }

    pub(super) fn router_template(&self, service: &Service) -> Value {
        let service =
            Service { host: self.all_addresses().into(), port: ROUTER_PORT, ..service.clone() };
        let (pod, file) =
            (format!("{}/$(REMUSTER_SERIAL)", self.meta.uid), format!("{ROUTES}/json"));
        let mut words = router_arguments(&pod, &file, &json!(service).to_string());
        words.extend(self.settings.advertise.iter().map(|own| format!("--controller={own}")));
        let stages: Vec<Value> =
            (0..service.stages.len()).map(|stage| self.template(stage)["spec"].take()).collect();
        let of_stages = |key: &str| {
            let mut all: Vec<&Value> = Vec::new();
            for item in stages.iter().flat_map(|spec| items(&spec[key])) {
                all.extend((!all.contains(&item)).then_some(item));
            }
            json!(all)
        };
        // Where the stages have limits, a ResourceQuota may ask for them of every pod. A router has one thread.
        let is_limited = |(name, _): &(&str, &str)| {
            stages.iter().any(|spec| !spec["containers"][0]["resources"]["limits"][name].is_null())
        };
        let limits: Value =
            [("cpu", "1"), ("memory", "1Gi")].into_iter().filter(is_limited).collect();
        let requests = json!({"requests": {"cpu": "100m", "memory": "64Mi"}, "limits": limits});
        let mut main =
            self.helper("main", &words, &json!({"containers": [{"resources": requests}]}));
        main["env"] = self.link_variables().into();
        main["ports"] = json!([{"name": "http", "containerPort": ROUTER_PORT}]);
        main["readinessProbe"] = json!({"tcpSocket": {"port": ROUTER_PORT}, "periodSeconds": 1});
        main["volumeMounts"] = json!([{"name": "routes", "mountPath": ROUTES}]);
        json!({"spec": {
            "containers": [main],
            "volumes": [{"name": "routes", "emptyDir": {}}],
            "automountServiceAccountToken": false,
            "terminationGracePeriodSeconds": self.manifest.tasks[service.stages.len()].pod.grace.as_secs(),
            "tolerations": of_stages("tolerations"),
            "imagePullSecrets": of_stages("imagePullSecrets"),
        }})
    }

    pub(super) fn make_instance(&self, spec: &mut Value, replica_id: ReplicaId, service: &Service) {
        // A service named `vllm` would set VLLM_PORT to a URL, at which its own server stops.
        if spec["enableServiceLinks"].is_null() {
            spec["enableServiceLinks"] = false.into();
        }
        let Some(stage) = service.stages.get(replica_id.task as usize) else { return };
        push(&mut spec["readinessGates"], json!({"conditionType": SERVING}));
        let own =
            [("PORT", &*stage.port.to_string()), ("HOST", self.all_addresses())].map(variable);
        for container in spec["containers"].as_array_mut().into_iter().flatten() {
            prepend(&mut container["env"], own.clone());
        }
        if let Some(words) = instance_arguments(&self.manifest, replica_id.task) {
            let words = [format!("{DIRECTORY}/remuster")].into_iter().chain(words);
            prepend(&mut spec["containers"][0]["command"], words.map(Value::from));
            let shared = self.supply_program(spec);
            push(&mut spec["containers"][0]["volumeMounts"], shared);
        }
        make_sidecars(spec);
    }

    /// The `spec` of a PodDisruptionBudget that lets a drain take one of the task's pods at a time.
    pub(super) fn disruption_budget(&self, task: &Task) -> Value {
        json!({
            "selector": {"matchLabels": {JOB_UID: self.meta.uid, "volcano.sh/task-spec": task.name}},
            // With `maxUnavailable`, Kubernetes would count every stage by the service's one scale.
            "minAvailable": task.replicas.saturating_sub(1),
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
        })
    }

    /// The `spec` of the Service that clients use.
    pub(super) fn front(&self, service: &Service) -> Value {
        json!({
            "selector": {JOB_UID: self.meta.uid, "volcano.sh/task-spec": ROUTER},
            "ports": [{"name": "http", "port": service.port, "targetPort": ROUTER_PORT}],
        })
    }
}
