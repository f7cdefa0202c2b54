//! The arguments of the `remuster` that runs in a service's pod, on every backend.

use crate::manifest::Manifest;
use crate::resources::GPU;

/// To go before the command of an instance, unless it is one process with no device to watch.
pub fn instance_arguments(manifest: &Manifest, task: u32) -> Option<Vec<String>> {
    let task = &manifest.tasks[task as usize];
    let has_gpus = task.pod.resources.get(GPU) > 0;
    let has_command = task.pod.containers.first().is_some_and(|own| !own.command.is_empty());
    let mut words = vec!["instance".to_owned(), format!("--processes={}", task.processes)];
    words.extend(has_gpus.then(|| "--gpus".into()));
    words.push("--".into());
    (has_command && (has_gpus || task.processes > 1)).then_some(words)
}

/// `pod` is the service's UID, a slash and the pod's serial. `service` is its settings as JSON.
pub fn router_arguments(pod: &str, routes_file: &str, service: &str) -> Vec<String> {
    // Kubernetes must not take any of it for a reference.
    let service = service.replace('$', "\\u0024");
    vec!["router".into(), format!("--pod={pod}"), format!("--routes={routes_file}"), service]
}
