//! Access to Kubernetes and to Slurm.

use std::env;

use remuster_kubernetes::Trouble;

use super::Check;
use crate::client::Client;
use remuster_launcher::Error;
use remuster_launcher::program::on_path;

const SLURM_COMMANDS: [&str; 6] = ["sbatch", "srun", "squeue", "sinfo", "scontrol", "scancel"];

pub(super) fn no_kubeconfig() -> Option<&'static str> {
    let is_named = env::var_os("KUBECONFIG").is_some_and(|path| !path.is_empty());
    let exists = env::home_dir().is_some_and(|home| home.join(".kube/config").exists());
    (!is_named && !exists).then_some("there is no kubeconfig")
}

pub(super) fn kubernetes() -> Vec<Check> {
    let found =
        remuster_launcher::process::runtime(c"remuster").map_err(Error::from).and_then(|runtime| {
            let found = runtime.block_on(remuster_kubernetes::checkup());
            found.map_err(|(cause, hint): Trouble| Error::input(cause, hint))
        });
    // A server that `REMUSTER_SERVER` names has a check of its own.
    let asks = found.is_ok() && env::var_os("REMUSTER_SERVER").is_none();
    let operator = asks.then(|| Client::new("kubernetes")?.describe());
    let operator = operator.map(|outcome| Check::of("operator", outcome).softened());
    [Check::of("kubernetes", found)].into_iter().chain(operator).collect()
}

pub(super) fn no_slurm() -> Option<&'static str> {
    on_path("sbatch".as_ref()).is_none().then_some("sbatch is not on PATH")
}

pub(super) fn slurm() -> Vec<Check> {
    if let Some(missing) = SLURM_COMMANDS.iter().find(|name| on_path(name.as_ref()).is_none()) {
        let hint = "run this on a login node, with Slurm's commands at hand";
        return vec![Check::error("slurm", format!("{missing} is not on PATH"), hint)];
    }
    let found = remuster_slurm::checkup().map_err(|(cause, hint)| Error::input(cause, hint));
    let home = remuster_launcher::home()
        .ok()
        .filter(|home| !remuster_store::is_on_network(super::home::nearest(home)) && found.is_ok());
    let unshared = home.map(|home| {
        Check::warning(
            "slurm",
            format!("the home {} is on a disk of this machine", home.path().display()),
            "unless the nodes mount that disk, set REMUSTER_HOME to a directory that they share",
        )
    });
    [Check::of("slurm", found)].into_iter().chain(unshared).collect()
}
