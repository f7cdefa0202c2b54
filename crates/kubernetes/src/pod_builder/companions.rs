//! The objects beside a job's pods. The job owns them all, so they go when it does.

use serde_json::{Value, json};

use super::plugins::SSH_FILES;
use super::{JOB_UID, PodBuilder, items};
use crate::api::{Answer, Api, Failure, Kind, Patch};
use crate::objects::Object;

impl PodBuilder {
    /// Whether the job's name is also valid for a Service, whose rules are stricter.
    pub fn has_service(&self) -> bool {
        let name = &self.meta.name;
        name.starts_with(char::is_alphabetic) && !name.contains('.')
    }

    pub(super) fn claim_name(&self, position: usize) -> String {
        let given = self.spec["volumes"][position]["volumeClaimName"]
            .as_str()
            .filter(|name| !name.is_empty());
        given.map_or_else(|| self.own_name(&format!("pvc{position}")), str::to_owned)
    }

    /// Creates the volume claims. That comes before placement, since a bound volume may limit the choice of
    /// nodes.
    pub async fn create_claims(&self, api: &Api) -> Answer<()> {
        for (position, volume) in items(&self.spec["volumes"]).enumerate() {
            if volume["volumeClaim"].is_object() {
                let body = json!({"spec": volume["volumeClaim"]});
                self.create(api, Kind::CLAIM, self.claim_name(position), body).await?;
            }
        }
        Ok(())
    }

    /// Creates the other objects that the pods need, and brings the list of hosts up to date.
    pub async fn create_companions(&self, api: &Api) -> Answer<()> {
        let (plugins, uid) = (&self.manifest.plugins, &self.meta.uid);
        let own_pods = json!({JOB_UID: uid});
        if self.calls_server() {
            let body =
                json!({"immutable": true, "stringData": {"credential": self.keys.credential(uid)}});
            self.create(api, Kind::SECRET, self.own_name("agent"), body).await?;
        }
        if let Some(ssh) = &plugins.ssh {
            let (private, public) = ssh.keys.clone().unwrap_or_else(|| self.keys.ssh(uid));
            let config = format!(
                "StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nPort {}\nHost {job}-* !*.*\n  HostName %h.{job}\n",
                ssh.port,
                job = self.meta.name,
            );
            let files: Value =
                SSH_FILES.into_iter().zip([private, public.clone(), public, config]).collect();
            self.create(api, Kind::SECRET, self.own_name("ssh"), json!({"stringData": files}))
                .await?;
        }
        if let Some(svc) = &plugins.svc {
            let hosts = json!({"data": self.host_files()});
            self.put(api, Kind::CONFIG_MAP, self.own_name("svc"), hosts).await?;
            if !svc.disable_network_policy {
                let peers = json!({"matchLabels": own_pods});
                let policy =
                    json!({"podSelector": peers, "ingress": [{"from": [{"podSelector": peers}]}]});
                self.create(
                    api,
                    Kind::NETWORK_POLICY,
                    self.own_name("svc"),
                    json!({"spec": policy}),
                )
                .await?;
            }
        }
        if let Some(ray) = &plugins.ray {
            let ports = [
                ("gcs", ray.port),
                ("dashboard", ray.dashboard_port),
                ("client-server", ray.client_port),
            ];
            let ports = ports.map(|(name, port)| json!({"name": name, "port": port}));
            let spec = json!({"selector": {JOB_UID: uid, "volcano.sh/task-spec": ray.head.0}, "ports": ports});
            self.create_service(api, format!("{}-head-svc", self.meta.name), spec).await?;
        }
        if let Some(service) = &self.manifest.service {
            self.create_service(api, self.meta.name.clone(), self.front(service)).await?;
            for task in &self.manifest.tasks {
                let budget = json!({"spec": self.disruption_budget(task)});
                self.put(api, Kind::DISRUPTION_BUDGET, self.own_name(&task.name), budget).await?;
            }
        } else if self.has_service() {
            let unready = plugins.svc.as_ref().is_none_or(|svc| svc.publish_not_ready_addresses);
            let spec = json!({"clusterIP": "None", "selector": own_pods, "publishNotReadyAddresses": unready});
            self.create_service(api, self.meta.name.clone(), spec).await?;
        }
        Ok(())
    }

    fn host_files(&self) -> Value {
        let files = self.manifest.tasks.iter().flat_map(|task| {
            let (name, hosts) = (task.name.replace('-', "_"), self.plugins().hosts(&task.name));
            let variable = |suffix| format!("VC_{}_{suffix}", name.to_uppercase());
            [
                (format!("{name}.host"), hosts.join("\n")),
                (variable("HOSTS"), hosts.join(",")),
                (variable("NUM"), hosts.len().to_string()),
            ]
        });
        files.collect()
    }

    /// Creates a Service. One of that name is replaced if an earlier job owns it, and kept if it is the user's.
    async fn create_service(&self, api: &Api, name: String, spec: Value) -> Answer<()> {
        let (path, body) = (Kind::SERVICE.path(&self.meta.namespace, &name), json!({"spec": spec}));
        if self.create(api, Kind::SERVICE, name.clone(), body.clone()).await? {
            return Ok(());
        }
        match api.get::<Object>(&path).await.map(|found| found.metadata) {
            Ok(found) if found.job().is_none_or(|job| *job == self.meta.uid) => return Ok(()),
            // If this fails, either the Service has just gone or the next call fails too.
            Ok(found) => drop(api.delete(&path, &found.uid, None).await),
            Err(failure) if failure.is_stale() => {}
            Err(failure) => return Err(failure),
        }
        let made = self.create(api, Kind::SERVICE, name.clone(), body).await?;
        made.then_some(())
            .ok_or(Failure::new(0, format!("an earlier Service {name} has yet to go")))
    }

    /// Creates an object that the job owns, or brings it up to date.
    async fn put(&self, api: &Api, kind: Kind, name: String, object: Value) -> Answer<()> {
        if !self.create(api, kind, name.clone(), object.clone()).await? {
            api.patch(&kind.path(&self.meta.namespace, &name), Patch::Merge, &object).await?;
        }
        Ok(())
    }

    /// Creates an object that the job owns. Returns false if it exists already.
    async fn create(&self, api: &Api, kind: Kind, name: String, mut object: Value) -> Answer<bool> {
        object["metadata"] = self.metadata(name);
        match api.post(&kind.all_in(&self.meta.namespace), &object).await {
            Err(failure) if failure.code == Failure::CONFLICT => Ok(false),
            answer => answer.map(|_| true),
        }
    }
}
