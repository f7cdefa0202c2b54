//! What a job cannot have on Slurm, where a pod is a node of an allocation and Slurm is the queue.

use remuster_core::model::manifest::Manifest;

use super::Target;
use super::spec::Context;

pub fn check(job: &mut Context, manifest: &Manifest) {
    if job.notes.target != Target::Slurm {
        return;
    }
    let (spec, notes) = (job.spec, &mut job.notes);
    let mut refuse = |field, cause, hint| notes.cannot_run(Target::Slurm, field, cause, hint);
    if manifest.recovery.is_none() {
        let cause =
            "on Slurm a job is a gang of ranks or a batch of tasks, and this has plain pods";
        refuse(spec, cause, "turn `recovery` on, or list its commands under `batch`");
    } else if manifest.replicas() == 0 {
        refuse(spec.get("tasks"), "it has no replicas, and cannot be scaled", "give it some");
    }
    for (task, field) in manifest.tasks.iter().zip(&job.tasks) {
        if !task.pod.init_containers.is_empty() {
            let list = field.get("template").get("spec").get("initContainers");
            refuse(list, "Slurm's nodes run no init containers", "make them part of the command");
        }
    }
    for field in job.tasks.iter().chain([&spec]).map(|parent| parent.get("policies")) {
        if !field.is_empty() {
            refuse(field, "on Slurm, only `recovery` says what a fault leads to", "remove it");
        }
    }
    for name in ["queue", "priorityClassName", "networkTopology"] {
        notes.ignore(name, spec.get(name));
    }
}
