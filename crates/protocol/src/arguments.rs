//! The arguments of the `remuster` that runs in a pod, on every backend.

use remuster_core::model::manifest::Manifest;
use remuster_core::model::placement::ReplicaId;
use remuster_core::model::resources::GPU;
use remuster_core::model::spec::CLAIMS_PER_ROLE;

/// The arguments of the `remuster run` that makes a pod a node of its job's gang. `pod` is the
/// job's UID, a slash and the launcher's id.
pub fn launcher_arguments(
    manifest: &Manifest,
    replica_id: ReplicaId,
    pod: &str,
    node: &str,
) -> Vec<String> {
    let (task, recovery) =
        (&manifest.tasks[replica_id.task as usize], manifest.recovery.clone().unwrap_or_default());
    let mut arguments = vec![
        "run".to_owned(),
        format!("--pod={pod}"),
        format!("--node-name={node}"),
        format!("--role={}", task.name),
        format!("--shutdown-timeout={}ms", recovery.policy.grace.as_millis()),
    ];
    // With one process the flag is left out, so that a torchrun that remuster replaces may set the count.
    arguments.extend((task.processes > 1).then(|| format!("--nproc-per-node={}", task.processes)));
    arguments.extend(manifest.batch.as_ref().map(|_| "--tasks".into()));
    let index = manifest.identity(replica_id).index;
    let claim = manifest.role(replica_id.task) * CLAIMS_PER_ROLE + index;
    arguments.extend((index < task.replicas).then(|| format!("--node-rank={claim}")));
    arguments.extend((!recovery.warm).then(|| "--no-warm".into()));
    arguments.extend(recovery.probes.iter().map(|probe| format!("--probe={probe}")));
    arguments
}

/// The arguments that go before an instance's command, or `None` if it is one process with no device to
/// watch.
pub fn instance_arguments(manifest: &Manifest, task: u32) -> Option<Vec<String>> {
    let task = &manifest.tasks[task as usize];
    let has_gpus = task.pod.resources.get(GPU) > 0;
    let has_command = task.pod.containers.first().is_some_and(|own| !own.command.is_empty());
    let mut words = vec!["instance".to_owned(), format!("--processes={}", task.processes)];
    words.extend(has_gpus.then(|| "--gpus".into()));
    words.push("--".into());
    (has_command && (has_gpus || task.processes > 1)).then_some(words)
}

/// The arguments of a service's router. `pod` is the service's UID, a slash and the pod's serial. `service`
/// is its settings as JSON.
pub fn router_arguments(pod: &str, routes_file: &str, service: &str) -> Vec<String> {
    // Kubernetes must not expand any of it as a `$(NAME)` reference.
    let service = service.replace('$', "\\u0024");
    vec!["router".into(), format!("--pod={pod}"), format!("--routes={routes_file}"), service]
}
