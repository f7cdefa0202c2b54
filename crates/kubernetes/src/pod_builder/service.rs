//! The pods of a model service, and the Service that leads to its routers.

use remuster_core::model::placement::ReplicaId;
use remuster_core::model::service::{ROUTER, Service};
use remuster_protocol::arguments::instance_arguments;
use remuster_protocol::arguments::router_arguments;
use serde_json::{Value, json};

use super::agent::{DIRECTORY, make_sidecars};
use super::{JOB_UID, PodBuilder, prepend, push, variable};

/// The port inside a router's pod. It is unprivileged, so any user may listen on it.
const ROUTER_PORT: u16 = 8080;
const ROUTES: &str = "/routes";

impl PodBuilder {
    pub(super) fn router_template(&self, service: &Service) -> Value {
        let service = Service { host: "0.0.0.0".into(), port: ROUTER_PORT, ..service.clone() };
        let (pod, file) =
            (format!("{}/$(REMUSTER_SERIAL)", self.meta.uid), format!("{ROUTES}/json"));
        let mut words = router_arguments(&pod, &file, &json!(service).to_string());
        words.extend(self.settings.advertise.iter().map(|own| format!("--controller={own}")));
        let requests = json!({"requests": {"cpu": "100m", "memory": "64Mi"}});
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
        }})
    }

    pub(super) fn make_instance(&self, spec: &mut Value, replica_id: ReplicaId, service: &Service) {
        let Some(stage) = service.stages.get(replica_id.task as usize) else { return };
        let own = [("PORT", &*stage.port.to_string()), ("HOST", "0.0.0.0")].map(variable);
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

    /// The `spec` of the Service that clients use.
    pub(super) fn front(&self, service: &Service) -> Value {
        json!({
            "selector": {JOB_UID: self.meta.uid, "volcano.sh/task-spec": ROUTER},
            "ports": [{"name": "http", "port": service.port, "targetPort": ROUTER_PORT}],
        })
    }
}
