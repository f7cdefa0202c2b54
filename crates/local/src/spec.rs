//! Turns an order for a pod into what its supervisor is to run.

use std::io;
use std::path::{Path, PathBuf};

use remuster_agent::config::Logs;
use remuster_agent::pod::{Config, Program};
use remuster_core::lifecycle::plugins::{Network, Plugins};
use remuster_core::lifecycle::{PodOrder, Submission, launcher_arguments, launcher_id};
use remuster_core::manifest::{Container, Manifest, Restart, Task};
use remuster_core::pod::PodId;
use remuster_core::resources::CPU;

use crate::Settings;
use crate::environment::{self, expand};

const THREADS: &str = "OMP_NUM_THREADS";

pub fn config(
    settings: &Settings,
    record: PathBuf,
    job: &Submission,
    order: &PodOrder,
    network: Network,
) -> io::Result<Config> {
    let manifest = &job.manifest;
    let (task, plugins) =
        (&manifest.tasks[order.slot.task as usize], Plugins { manifest, network });
    let has_gpus = settings.nodes.iter().any(|node| !node.devices.is_empty());
    let program = |container: &Container| program(job, order, container, network, has_gpus);
    let mut containers: Vec<Program> = task.pod.containers.iter().map(program).collect();
    if manifest.recovery.is_some() {
        containers.truncate(1);
        for rank in &mut containers {
            let home = Path::new(&settings.home)
                .to_str()
                .ok_or_else(|| io::Error::other("the home's path is not UTF-8"))?;
            rank.env.push(("REMUSTER_HOME".into(), home.into()));
            let pod = format!("{}/{}", job.uid, launcher_id(order.serial));
            let mut words = launcher_arguments(manifest, order.slot, &pod, &order.placement.node);
            words.extend([format!("--log-limit={}", settings.log_bytes_max), "--".into()]);
            rank.command.splice(..0, words);
        }
    }
    let waits = manifest
        .plugins
        .pytorch
        .as_ref()
        .filter(|plugin| plugin.worker == task.name && manifest.recovery.is_none());
    Ok(Config {
        id: PodId { job: job.uid.clone(), serial: order.serial },
        name: manifest.pod_name(order.slot),
        record: record.into(),
        init_containers: task.pod.init_containers.iter().map(program).collect(),
        containers,
        holds_agent: manifest.recovery.is_some(),
        restart: if manifest.recovery.is_some() { Restart::Never } else { task.pod.restart },
        grace: manifest.recovery.as_ref().map_or(task.pod.grace, |recovery| recovery.policy.grace),
        deadline: task.pod.deadline,
        awaited: waits.and_then(|plugin| Some((plugins.master()?.1, plugin.wait_for_master?))),
        tied: settings.tied,
        logs: Logs::history_only(settings.home.clone(), settings.log_bytes_max),
        attempt: order.attempt,
        rank: manifest.ordinal(order.slot),
    })
}

/// With `confined`, it sees only the GPUs of its placement, and so none of other pods.
pub fn program(
    job: &Submission,
    order: &PodOrder,
    container: &Container,
    network: Network,
    confined: bool,
) -> Program {
    let (manifest, devices) = (&job.manifest, &order.placement.devices);
    let threads = threads(manifest, &manifest.tasks[order.slot.task as usize]);
    let mut env = Vec::from_iter(threads.map(|count| (THREADS.into(), count.to_string())));
    env.extend(environment::variables(job, order, container, &Plugins { manifest, network }));
    env.extend(confined.then(|| ("CUDA_VISIBLE_DEVICES".into(), devices.join(","))));
    let directories = job.directory.iter().chain(&container.working_dir);
    let directory = directories.map(PathBuf::from).reduce(|outer, inner| outer.join(inner));
    Program {
        command: container.command.iter().map(|word| expand(word, &env)).collect(),
        env,
        directory: directory.map(|directory| directory.display().to_string()),
        readiness: container.readiness.clone(),
    }
}

/// By itself each process would start a thread for every core of the machine.
fn threads(manifest: &Manifest, task: &Task) -> Option<u64> {
    let cores = task.pod.resources.get(CPU) / 1000;
    let shares = task.pod.resources.get(CPU) > 0 || manifest.replicas() > 1;
    let each = (cores / u64::from(task.processes.max(1))).max(1);
    (shares && std::env::var_os(THREADS).is_none()).then_some(each)
}
