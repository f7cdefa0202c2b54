//! What Volcano's plugins add to a pod.

use remuster_core::model::manifest::Ray;
use remuster_core::model::placement::ReplicaId;
use remuster_core::pods::plugins::{Network, Plugins};
use serde_json::{Value, json};

use super::{PodBuilder, containers, items, mount, prepend, push, variable};

pub(super) const SSH_FILES: [&str; 4] = ["id_rsa", "id_rsa.pub", "authorized_keys", "config"];

impl PodBuilder {
    pub(super) fn plugins(&self) -> Plugins<'_> {
        Plugins { manifest: &self.manifest, network: Network::Cluster }
    }

    pub(super) fn apply_plugins(&self, pod: &mut Value, replica_id: ReplicaId) {
        let (plugins, task) =
            (&self.manifest.plugins, &self.manifest.tasks[replica_id.task as usize].name);
        if let Some(hccl) = plugins.hcclrank.as_ref().filter(|_| self.manifest.managed.is_none()) {
            let masters = self.plugins().hosts(&hccl.master).len() as u32;
            let first = [(&hccl.master, 0), (&hccl.worker, masters)]
                .into_iter()
                .find(|(name, _)| *name == task);
            if let Some((_, first)) = first {
                pod["metadata"]["annotations"]["hccl/rankIndex"] =
                    (first + replica_id.index).to_string().into();
            }
        }
        let (spec, mut variables) = (&mut pod["spec"], self.plugins().variables(replica_id));
        let server = self.settings.recover.as_ref().and_then(|own| own.host.as_deref());
        variables.extend(self.plugins().manager_variables(&self.meta.uid, server));
        // A list of hosts in every pod would grow with the square of their number.
        let setting = |(name, value): &(String, String)| match name.starts_with("VC_")
            && name.ends_with("_HOSTS")
        {
            true => {
                json!({"name": name, "valueFrom": {"configMapKeyRef": {"name": self.own_name("svc"), "key": name}}})
            }
            false => variable((name, value)),
        };
        for container in containers(spec) {
            prepend(&mut container["env"], variables.iter().map(setting));
        }
        self.declare_ports(spec, task);
        if plugins.svc.is_some() {
            let hosts =
                json!({"name": "remuster-hosts", "configMap": {"name": self.own_name("svc")}});
            mount(spec, hosts, &[json!({"mountPath": "/etc/volcano"})]);
        }
        if let Some(ssh) = &plugins.ssh {
            // The files are mounted one by one, since sshd refuses keys in a world-writable directory such as a
            // volume's. ssh refuses a key that others can read only if its own user owns the key.
            let user = [&spec["containers"][0], &*spec]
                .map(|own| own["securityContext"]["runAsUser"].as_u64());
            let mode = if user[0].or(user[1]).unwrap_or(0) == 0 { 0o600 } else { 0o644 };
            let secret = json!({"secretName": self.own_name("ssh"), "defaultMode": mode});
            let directory = ssh.directory.trim_end_matches('/');
            let files = SSH_FILES
                .map(|file| json!({"mountPath": format!("{directory}/{file}"), "subPath": file}));
            mount(spec, json!({"name": "remuster-ssh", "secret": secret}), &files);
        }
        if let Some(ray) = &plugins.ray {
            self.start_ray(spec, task, ray);
        }
        let waits =
            plugins.pytorch.as_ref().filter(|own| own.worker == *task && !self.has_agents());
        let waits = waits.filter(|_| self.settings.agent_image.is_some());
        if let (Some(wait), Some((host, port))) =
            (waits.and_then(|own| own.wait_for_master), self.plugins().master())
        {
            let arguments =
                ["await".into(), format!("{host}:{port}"), format!("{}s", wait.as_secs())];
            let waiter = self.helper("wait-for-master", &arguments, spec);
            push(&mut spec["initContainers"], waiter);
        }
    }

    /// Declares the ports that the plugins have pods listen on, so that on the host's network no two pods with
    /// the same port share a node.
    fn declare_ports(&self, spec: &mut Value, task: &str) {
        let plugins = &self.manifest.plugins;
        let pytorch = plugins
            .pytorch
            .iter()
            .filter(|_| !self.has_agents())
            .map(|own| ("pytorchjob-port", own.port));
        let mpi = plugins.mpi.iter().filter_map(|own| Some(("mpijob-port", own.port?)));
        let ray = plugins.ray.iter().filter(|own| own.head.0 == task).flat_map(|own| {
            [
                ("gcs", own.port),
                ("dashboard", own.dashboard_port),
                ("client-server", own.client_port),
            ]
        });
        for (name, port) in pytorch.chain(mpi).chain(ray) {
            let declared =
                items(&spec["containers"]).flat_map(|container| items(&container["ports"]));
            if !{ declared }.any(|own| own["containerPort"] == port || own["name"] == name) {
                push(
                    &mut spec["containers"][0]["ports"],
                    json!({"name": name, "containerPort": port}),
                );
            }
        }
    }

    /// Sets the command that starts Ray. A container that has a command of its own keeps it.
    fn start_ray(&self, spec: &mut Value, task: &str, ray: &Ray) {
        let Ray { head, worker, port, dashboard_port, client_port } = ray;
        let (name, flags) = match self.plugins().hosts(&head.0).first() {
            _ if task == head.0 => (
                &head.1,
                format!(
                    "--head --dashboard-host=0.0.0.0 --port={port} --dashboard-port={dashboard_port} --ray-client-server-port={client_port}"
                ),
            ),
            Some(host) if task == worker.0 => (&worker.1, format!("--address={host}:{port}")),
            _ => return,
        };
        let position = items(&spec["containers"]).position(|container| container["name"] == *name);
        let command = &mut spec["containers"][position.unwrap_or(0)]["command"];
        if items(command).next().is_none() {
            *command = ["ray", "start", "--block"].into_iter().chain(flags.split(' ')).collect();
        }
    }
}
