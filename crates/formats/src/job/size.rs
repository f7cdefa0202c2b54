//! Whether a job fits in what Kubernetes and Linux allow for an object and for a variable.

use remuster_core::model::manifest::Manifest;
use remuster_core::model::placement::ReplicaId;
use remuster_core::pods::plugins::{Network, Plugins};

/// What etcd takes in one object, less the space for a job's last incidents and attempts.
const OBJECT_BYTES_MAX: usize = (1536 - 256) << 10;
/// What a pod adds to its job's status at most, with an agent and without one.
const AGENT_POD_BYTES: usize = 256;
const PLAIN_POD_BYTES: usize = 80;
/// The object has its spec as such, in the annotation of `kubectl apply`, and compressed in its record.
const SPEC_COPIES: usize = 3;
const CONFIG_MAP_BYTES_MAX: usize = 1 << 20;
/// Linux starts no program that has a longer variable.
const VARIABLE_BYTES_MAX: usize = 128 << 10;

/// Why a job whose spec takes `spec_bytes` is too large for Kubernetes, and the remedy.
pub fn excess(manifest: &Manifest, spec_bytes: usize) -> Option<(String, String)> {
    let spares = manifest.recovery.as_ref().map(|recovery| recovery.spares);
    let pods = (manifest.replicas() + spares.unwrap_or(0)) as usize;
    let pod_bytes = if spares.is_some() { AGENT_POD_BYTES } else { PLAIN_POD_BYTES };
    let pods_max = OBJECT_BYTES_MAX.saturating_sub(SPEC_COPIES * spec_bytes) / pod_bytes;
    if pods > pods_max {
        let cause = format!(
            "the job has {pods} pods, and beside its spec a Kubernetes object can keep track of {pods_max}"
        );
        return Some((
            cause,
            "use fewer and larger pods, or move scripts and data out of the spec".into(),
        ));
    }
    manifest.plugins.svc.as_ref()?;
    let plugins = Plugins { manifest, network: Network::Cluster };
    let hosts = manifest.tasks.iter().flat_map(|task| plugins.hosts(&task.name));
    // The ConfigMap lists each host in a file and in a variable.
    if 2 * hosts.map(|host| host.len() + 1).sum::<usize>() > CONFIG_MAP_BYTES_MAX {
        let cause = "the list of its hosts is too long for a ConfigMap";
        return Some((cause.into(), "shorten the names of the job and its tasks".into()));
    }
    let mpi_master = manifest.plugins.mpi.as_ref().map(|mpi| &mpi.master);
    let task = manifest.tasks.iter().position(|task| Some(&task.name) == mpi_master).unwrap_or(0);
    manifest.tasks.get(task)?;
    let variables = plugins.variables(ReplicaId { task: task as u32, index: 0 });
    let (name, _) =
        variables.iter().find(|(name, text)| name.len() + text.len() + 2 > VARIABLE_BYTES_MAX)?;
    let hint = match name.starts_with("VC_") {
        true => "give the svc plugin --inject-hosts-env=false, and read the files in /etc/volcano",
        false => "shorten the names of the job and its tasks, or use fewer pods",
    };
    Some((format!("its variable {name} would be over Linux's limit of 128 KiB"), hint.into()))
}
