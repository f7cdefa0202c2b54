//! The variables that a job's plugins give a pod.

use crate::model::id::Uid;
use crate::model::manifest::{Manifest, Task, Tensorflow};
use crate::model::placement::ReplicaId;

/// How the pods of a job reach each other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Network {
    /// Each has an address, and a name under the job's headless service.
    Cluster,
    /// All pods share the loopback address. Each has a port of its own, and all ports are offset by `shift`.
    Shared { shift: u16 },
}

pub struct Plugins<'a> {
    pub manifest: &'a Manifest,
    pub network: Network,
}

impl Plugins<'_> {
    pub fn variables(&self, replica_id: ReplicaId) -> Vec<(String, String)> {
        let (plugins, task) =
            (&self.manifest.plugins, &self.manifest.tasks[replica_id.task as usize]);
        let mut variables = Vec::new();
        let mut set = |name: &str, value: String| variables.push((name.to_owned(), value));
        for name in ["VC_TASK_INDEX", "VK_TASK_INDEX"].into_iter().filter(|_| plugins.env) {
            set(name, replica_id.index.to_string());
        }
        if plugins.svc.as_ref().is_some_and(|svc| svc.inject_hosts_env) {
            for task in &self.manifest.tasks {
                let name = task.name.replace('-', "_").to_uppercase();
                set(&format!("VC_{name}_HOSTS"), self.hosts(&task.name).join(","));
                set(&format!("VC_{name}_NUM"), task.replicas.to_string());
            }
        }
        if let (Some(pytorch), Some((host, port))) = (&plugins.pytorch, self.master()) {
            let (masters, workers) = (self.count(&pytorch.master), self.count(&pytorch.worker));
            set("MASTER_ADDR", host);
            set("MASTER_PORT", port.to_string());
            set("WORLD_SIZE", (masters + workers).to_string());
            if task.name == pytorch.master {
                set("RANK", replica_id.index.to_string());
            } else if task.name == pytorch.worker {
                set("RANK", (masters + replica_id.index).to_string());
            }
        }
        if let Some(mpi) = plugins.mpi.as_ref().filter(|mpi| mpi.master == task.name) {
            set("MPI_HOST", self.hosts(&mpi.worker).join(","));
        }
        if let Some(tensorflow) =
            plugins.tensorflow.as_ref().filter(|_| self.manifest.replicas() > 1)
        {
            set("TF_CONFIG", self.tf_config(tensorflow, task, replica_id.index));
        }
        variables
    }

    /// The variables for a job that has a manager. `server` is the address that serves the manager's
    /// protocol.
    pub fn manager_variables(&self, uid: &Uid, server: Option<&str>) -> Vec<(String, String)> {
        let Some(terms) = &self.manifest.managed else { return Vec::new() };
        let all = [
            ("MINDX_TASK_ID", Some(uid.as_str())),
            ("MINDX_SERVER_IP", server),
            ("PROCESS_RECOVER", terms.recovers.then_some("on")),
        ];
        all.into_iter().filter_map(|(name, value)| Some((name.into(), value?.into()))).collect()
    }

    /// Where the `pytorch` plugin's first master listens.
    pub fn master(&self) -> Option<(String, u16)> {
        let pytorch = self.manifest.plugins.pytorch.as_ref()?;
        let replica_id = self.replica_ids(&pytorch.master).next()?;
        Some((self.host(replica_id), self.port(pytorch.port, 0)))
    }

    /// All the ports that the plugins tell pods to listen on.
    pub fn ports(&self) -> Vec<u16> {
        let tensorflow = self.manifest.plugins.tensorflow.iter().flat_map(|tensorflow| {
            (0..self.manifest.replicas()).map(|ordinal| self.port(tensorflow.port, ordinal))
        });
        tensorflow.chain(self.master().map(|(_, port)| port)).collect()
    }

    pub fn hosts(&self, task: &str) -> Vec<String> {
        self.replica_ids(task).map(|replica_id| self.host(replica_id)).collect()
    }

    fn replica_ids(&self, name: &str) -> impl Iterator<Item = ReplicaId> {
        let named = (0..).zip(&self.manifest.tasks).filter(move |(_, task)| task.name == name);
        named.flat_map(|(task, own)| (0..own.replicas).map(move |index| ReplicaId { task, index }))
    }

    fn count(&self, task: &str) -> u32 {
        self.replica_ids(task).count() as u32
    }

    pub fn host(&self, replica_id: ReplicaId) -> String {
        let pod = &self.manifest.tasks[replica_id.task as usize].pod;
        match self.network {
            Network::Shared { .. } => "127.0.0.1".into(),
            Network::Cluster => format!(
                "{}.{}",
                pod.hostname.clone().unwrap_or_else(|| self.manifest.pod_name(replica_id)),
                pod.subdomain.as_ref().unwrap_or(&self.manifest.name)
            ),
        }
    }

    fn port(&self, wanted: u16, ordinal: u32) -> u16 {
        match self.network {
            Network::Cluster => wanted,
            Network::Shared { shift } => wanted.wrapping_add(shift).wrapping_add(ordinal as u16),
        }
    }

    /// Builds `TF_CONFIG`. Names of tasks and hosts are DNS labels, so nothing here needs escaping.
    fn tf_config(&self, plugin: &Tensorflow, own: &Task, index: u32) -> String {
        let roles = [
            ("ps", &plugin.ps),
            ("worker", &plugin.worker),
            ("chief", &plugin.chief),
            ("evaluator", &plugin.evaluator),
        ];
        let address = |replica_id| {
            format!(
                "\"{}:{}\"",
                self.host(replica_id),
                self.port(plugin.port, self.manifest.ordinal(replica_id))
            )
        };
        let cluster = roles.iter().filter(|(_, task)| self.count(task) > 0).map(|(role, task)| {
            format!(
                "\"{role}\":[{}]",
                self.replica_ids(task).map(address).collect::<Vec<_>>().join(",")
            )
        });
        let role =
            roles.iter().find(|(_, task)| **task == own.name).map_or(&*own.name, |(role, _)| role);
        format!(
            r#"{{"cluster":{{{}}},"task":{{"type":"{role}","index":{index}}}}}"#,
            cluster.collect::<Vec<_>>().join(",")
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::manifest::{self, Mpi, Pytorch, Svc};

    fn variables(
        plugins: manifest::Plugins,
        network: Network,
        task: u32,
        index: u32,
    ) -> Vec<String> {
        let of = |name: &str, replicas| Task { name: name.into(), replicas, ..Task::default() };
        let mut tasks = vec![of("master", 2), of("gpu-worker", 2)];
        tasks[0].pod.subdomain = Some("own".into());
        let manifest = Manifest { name: "job".into(), tasks, plugins, ..Manifest::default() };
        let variables =
            Plugins { manifest: &manifest, network }.variables(ReplicaId { task, index });
        variables.into_iter().map(|(name, value)| format!("{name}={value}")).collect()
    }

    #[test]
    fn each_plugin_gives_its_variables() {
        let (master, worker) = (|| "master".to_owned(), || "gpu-worker".to_owned());
        let none = manifest::Plugins::default;
        let pytorch = || manifest::Plugins {
            pytorch: Some(Pytorch {
                master: master(),
                worker: worker(),
                port: 23456,
                wait_for_master: None,
            }),
            ..none()
        };
        let tensorflow = || manifest::Plugins {
            tensorflow: Some(Tensorflow {
                ps: master(),
                worker: worker(),
                chief: "chief".into(),
                evaluator: "evaluator".into(),
                port: 2222,
            }),
            ..none()
        };
        let mpi = || manifest::Plugins {
            mpi: Some(Mpi { port: None, master: master(), worker: worker() }),
            ..none()
        };
        let svc = |inject_hosts_env| manifest::Plugins {
            svc: Some(Svc { inject_hosts_env, ..Svc::default() }),
            ..none()
        };
        let (cluster, shared) = (Network::Cluster, Network::Shared { shift: 10 });
        let cases: [(_, _, _, &[&str]); 9] = [
            (
                manifest::Plugins { env: true, ..none() },
                cluster,
                1,
                &["VC_TASK_INDEX=1", "VK_TASK_INDEX=1"],
            ),
            (svc(false), cluster, 0, &[]),
            (
                svc(true),
                cluster,
                0,
                &[
                    "VC_MASTER_HOSTS=job-master-0.own,job-master-1.own",
                    "VC_MASTER_NUM=2",
                    "VC_GPU_WORKER_HOSTS=job-gpu-worker-0.job,job-gpu-worker-1.job",
                    "VC_GPU_WORKER_NUM=2",
                ],
            ),
            (
                pytorch(),
                cluster,
                0,
                &["MASTER_ADDR=job-master-0.own", "MASTER_PORT=23456", "WORLD_SIZE=4", "RANK=1"],
            ),
            (
                pytorch(),
                shared,
                1,
                &["MASTER_ADDR=127.0.0.1", "MASTER_PORT=23466", "WORLD_SIZE=4", "RANK=3"],
            ),
            (mpi(), cluster, 0, &["MPI_HOST=job-gpu-worker-0.job,job-gpu-worker-1.job"]),
            (mpi(), cluster, 1, &[]),
            (
                tensorflow(),
                cluster,
                0,
                &[
                    r#"TF_CONFIG={"cluster":{"ps":["job-master-0.own:2222","job-master-1.own:2222"],"worker":["job-gpu-worker-0.job:2222","job-gpu-worker-1.job:2222"]},"task":{"type":"ps","index":1}}"#,
                ],
            ),
            (
                tensorflow(),
                shared,
                1,
                &[
                    r#"TF_CONFIG={"cluster":{"ps":["127.0.0.1:2232","127.0.0.1:2233"],"worker":["127.0.0.1:2234","127.0.0.1:2235"]},"task":{"type":"worker","index":1}}"#,
                ],
            ),
        ];
        for (plugins, network, task, expected) in cases {
            assert_eq!(variables(plugins, network, task, 1), expected);
        }
    }
}
