//! Puts the agent in a pod, whose image needs to know nothing of remuster.

use remuster_core::model::manifest::Recovery;
use remuster_core::model::placement::ReplicaId;
use remuster_protocol::arguments::launcher_arguments;
use serde_json::{Value, json};

use super::{PodBuilder, SERIAL, from_field, prepend, push, variable};

pub const DIRECTORY: &str = "/.remuster";
/// The agent enforces the grace period, and then needs a moment to say that it has left.
const FAREWELL_S: u64 = 5;
/// The uid of `nonroot` in distroless images.
const USER: u64 = 65_532;

/// Turns all containers but the first into sidecars, so that they end when the first does.
pub(super) fn make_sidecars(spec: &mut Value) {
    let others = spec["containers"].as_array_mut().map(|all| all.split_off(all.len().min(1)));
    for mut other in others.into_iter().flatten() {
        other["restartPolicy"] = "Always".into();
        push(&mut spec["initContainers"], other);
    }
}

impl PodBuilder {
    pub(super) fn install_agent(
        &self,
        spec: &mut Value,
        replica_id: ReplicaId,
        recovery: &Recovery,
    ) {
        let mut main = spec["containers"][0].clone();
        push(&mut main["volumeMounts"], self.supply_program(spec));

        if self.manifest.batch.is_some() {
            main["command"] =
                json!(self.manifest.tasks[replica_id.task as usize].pod.containers[0].command);
        }
        // The kubelet fills in both references, once the pod has been bound.
        let launcher = format!("{}/pod-$(REMUSTER_SERIAL)", self.meta.uid);
        let mut words = vec![format!("{DIRECTORY}/remuster")];
        words.extend(launcher_arguments(&self.manifest, replica_id, &launcher, "$(REMUSTER_NODE)"));
        words.extend(
            self.settings.advertise.iter().map(|address| format!("--controller={address}")),
        );
        prepend(&mut main["command"], words.into_iter().chain(["--".into()]).map(Value::from));
        let home = variable(("REMUSTER_HOME", &format!("{DIRECTORY}/home")));
        // The kubelet would expand a `$`.
        let secrets = self.manifest.secret_variable();
        let secrets = secrets.map(|(name, lines)| variable((name, &lines.replace('$', "$$"))));
        for setting in self.link_variables().into_iter().chain([home]).chain(secrets) {
            push(&mut main["env"], setting);
        }

        make_sidecars(spec);
        spec["containers"] = json!([main]);
        spec["restartPolicy"] = "Never".into();
        spec["terminationGracePeriodSeconds"] =
            (recovery.policy.grace.as_secs() + FAREWELL_S).into();
    }

    /// The variables that a pod needs to connect to the server.
    pub(super) fn link_variables(&self) -> [Value; 2] {
        let credential =
            json!({"secretKeyRef": {"name": self.own_name("agent"), "key": "credential"}});
        [
            from_field("REMUSTER_SERIAL", &format!("metadata.annotations['{SERIAL}']")),
            json!({"name": "REMUSTER_SECRET", "valueFrom": credential}),
        ]
    }

    /// Adds a first init container that copies `remuster` into the pod. Returns the mount of that copy.
    pub(super) fn supply_program(&self, spec: &mut Value) -> Value {
        let shared = json!({"name": "remuster", "mountPath": DIRECTORY});
        push(&mut spec["volumes"], json!({"name": "remuster", "emptyDir": {}}));
        let words = ["install".into(), format!("{DIRECTORY}/remuster")];
        let mut supplier = self.helper("remuster-agent", &words, spec);
        supplier["volumeMounts"] = json!([shared]);
        prepend(&mut spec["initContainers"], [supplier]);
        shared
    }

    /// A container that runs `remuster`, and that the strictest Pod Security level admits.
    pub(super) fn helper(&self, name: &str, arguments: &[String], spec: &Value) -> Value {
        // With the first container's amounts, this one changes neither the pod's requests nor its QoS class.
        let like_first = |kind: &str| {
            let own = &spec["containers"][0]["resources"][kind];
            let amounts = ["cpu", "memory"].map(|name| (name, own[name].clone()));
            amounts.into_iter().filter(|(_, amount)| !amount.is_null()).collect::<Value>()
        };
        let user = spec["securityContext"]["runAsUser"].as_u64().filter(|&user| user > 0);
        let user = user.or((!self.gets_user).then_some(USER));
        json!({
            "name": name,
            "image": self.settings.agent_image,
            "command": ["remuster"],
            "args": arguments,
            "resources": {"requests": like_first("requests"), "limits": like_first("limits")},
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": {
                "runAsNonRoot": true, "runAsUser": user,
                "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true,
                "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"},
            },
        })
    }
}

#[test]
fn sidecars_come_after_the_init_containers() {
    let mut spec =
        json!({"initContainers": [{"name": "i"}], "containers": [{"name": "a"}, {"name": "b"}]});
    make_sidecars(&mut spec);
    let inits = json!([{"name": "i"}, {"name": "b", "restartPolicy": "Always"}]);
    assert_eq!(spec, json!({"initContainers": inits, "containers": [{"name": "a"}]}));
}
