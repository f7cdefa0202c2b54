//! Turns an order for a pod into what its supervisor is to run.

use std::io;
use std::path::{Path, PathBuf};

use remuster_agent::config::Logs;
use remuster_agent::pod::{Config, Lead, Program};
use remuster_core::model::manifest::{Container, Manifest, Restart, Task, Value};
use remuster_core::model::pod::PodId;
use remuster_core::model::pod::PodOrder;
use remuster_core::model::pod::launcher_id;
use remuster_core::model::resources::CPU;
use remuster_core::model::submission::Submission;
use remuster_core::pods::plugins::{Network, Plugins};
use remuster_protocol::arguments::instance_arguments;
use remuster_protocol::arguments::launcher_arguments;
use remuster_protocol::arguments::router_arguments;

use crate::Settings;
use crate::environment::{self, expand};

const THREADS: &str = "OMP_NUM_THREADS";
const LOOPBACK: &str = "127.0.0.1";

pub fn routes_file(record: &Path) -> PathBuf {
    record.with_extension("routes")
}

/// Builds a pod's configuration. `port` is set for an instance of a service.
pub fn config(
    settings: &Settings,
    record: PathBuf,
    job: &Submission,
    order: &PodOrder,
    network: Network,
    port: Option<u16>,
) -> io::Result<Config> {
    let manifest = &job.manifest;
    let (task, plugins) =
        (&manifest.tasks[order.replica_id.task as usize], Plugins { manifest, network });
    let has_gpus = settings.nodes.iter().any(|node| !node.devices.is_empty());
    let listens =
        port.iter().flat_map(|port| [("PORT", port.to_string()), ("HOST", LOOPBACK.into())]);
    let listens: Vec<_> = listens.map(|(name, text)| (name.into(), Value::Text(text))).collect();
    let managed = plugins.manager_variables(&job.uid, settings.recover_host.as_deref());
    let managed: Vec<_> =
        managed.into_iter().map(|(name, text)| (name, Value::Text(text))).collect();
    // A pod that has taken another's place gets that one's identity.
    let role = PodOrder { replica_id: manifest.identity(order.replica_id), ..order.clone() };
    let program = |container: &Container| {
        // `PORT` comes first, so that other variables can refer to it, and again last, since routes lead
        // there.
        let env =
            [&managed[..], &listens, &container.env, &listens[..listens.len().min(1)]].concat();
        program(job, &role, &Container { env, ..container.clone() }, network, has_gpus)
    };
    let mut containers: Vec<Program> = task.pod.containers.iter().map(program).collect();
    if manifest.recovery.is_some() {
        containers.truncate(1);
        for rank in &mut containers {
            let home = Path::new(&settings.home)
                .to_str()
                .ok_or_else(|| io::Error::other("the home's path is not UTF-8"))?;
            rank.env.push(("REMUSTER_HOME".into(), home.into()));
            let pod = format!("{}/{}", job.uid, launcher_id(order.serial));
            let mut words =
                launcher_arguments(manifest, order.replica_id, &pod, &order.placement.node);
            words.extend([format!("--log-limit={}", settings.log_bytes_max), "--".into()]);
            rank.command.splice(..0, words);
        }
    }
    let mut lead = if manifest.recovery.is_some() { Lead::Agent } else { Lead::Plain };
    let own_words = match &manifest.service {
        Some(service) if service.is_router(order.replica_id.task) => {
            let file = routes_file(&record).into_os_string().into_string();
            let file = file.map_err(|_| io::Error::other("the home's path is not UTF-8"))?;
            let pod = format!("{}/{}", job.uid, order.serial);
            containers[0].directory = None;
            Some(router_arguments(&pod, &file, &serde_json::to_string(service)?))
        }
        Some(_) => instance_arguments(manifest, order.replica_id.task),
        None => None,
    };
    if let Some(words) = own_words {
        containers[0].command.splice(..0, words);
        lead = Lead::Remuster;
    }
    let waits = manifest
        .plugins
        .pytorch
        .as_ref()
        .filter(|plugin| plugin.worker == task.name && manifest.recovery.is_none());
    Ok(Config {
        id: PodId { job: job.uid.clone(), serial: order.serial },
        name: manifest.pod_name(order.replica_id),
        record: record.into(),
        init_containers: task.pod.init_containers.iter().map(program).collect(),
        containers,
        lead,
        address: port.map(|port| format!("{LOOPBACK}:{port}")),
        restart: if manifest.recovery.is_some() { Restart::Never } else { task.pod.restart },
        grace: manifest.recovery.as_ref().map_or(task.pod.grace, |recovery| recovery.policy.grace),
        deadline: task.pod.deadline,
        awaited: waits.and_then(|plugin| Some((plugins.master()?.1, plugin.wait_for_master?))),
        tied: settings.tied,
        descriptor_limit: remuster_agent::descriptors::inherited_limit(),
        logs: Logs::history_only(settings.home.clone(), settings.log_bytes_max),
        attempt: order.attempt,
        rank: manifest.ordinal(order.replica_id),
    })
}

/// Builds a container's program. With `confined`, it sees only the GPUs of its own placement.
pub fn program(
    job: &Submission,
    order: &PodOrder,
    container: &Container,
    network: Network,
    confined: bool,
) -> Program {
    let (manifest, devices) = (&job.manifest, &order.placement.devices);
    let threads = threads(manifest, &manifest.tasks[order.replica_id.task as usize]);
    let mut env = Vec::from_iter(threads.map(|count| (THREADS.into(), count.to_string())));
    env.extend(environment::variables(job, order, container, &Plugins { manifest, network }));
    let visible = confined
        .then(|| remuster_agent::visible_as(&Vec::from_iter(devices.iter().map(String::as_str))));
    env.extend(
        visible
            .into_iter()
            .flatten()
            .map(|(name, text)| (name.into(), text.to_string_lossy().into())),
    );
    env.extend(manifest.secret_variable().map(|(name, lines)| (name.into(), lines)));
    let directories = job.directory.iter().chain(&container.working_dir);
    let directory = directories.map(PathBuf::from).reduce(|outer, inner| outer.join(inner));
    Program {
        command: container.command.iter().map(|word| expand(word, &env)).collect(),
        env,
        directory: directory.map(|directory| directory.display().to_string()),
        readiness: container.readiness.clone(),
        is_instance: manifest.service.is_some(),
    }
}

/// The default for `OMP_NUM_THREADS`. Without it, each process would start a thread for every core of the
/// machine.
fn threads(manifest: &Manifest, task: &Task) -> Option<u64> {
    let cores = task.pod.resources.get(CPU) / 1000;
    let shares = task.pod.resources.get(CPU) > 0 || manifest.replicas() > 1;
    let each = (cores / u64::from(task.processes.max(1))).max(1);
    (shares && std::env::var_os(THREADS).is_none()).then_some(each)
}
