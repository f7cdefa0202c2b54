//! The allocation that this process is in.

use std::env;

use crate::commands::{self, Error, Queue};

/// Those of the batch script, of `salloc`'s shell and of logins have the highest numbers.
const STEP_ID_MAX: u32 = 0xffff_fff0;

pub struct Allocation {
    pub id: u64,
    /// How often Slurm has requeued it.
    pub restarts: u32,
    /// If this process is a task of the user's own `srun`.
    pub step: Option<Step>,
}

pub struct Step {
    /// The same in all its tasks, and in no other step.
    pub key: String,
    /// Its node's place in the step, and the task's on that node.
    pub node: u32,
    pub local_task: u32,
}

fn variable<T: std::str::FromStr>(name: &str) -> Option<T> {
    env::var(name).ok()?.parse().ok()
}

impl Allocation {
    pub fn find() -> Option<Allocation> {
        let id =
            variable("SLURM_JOB_ID").filter(|_| env::var_os("SLURM_JOB_NODELIST").is_some())?;
        // Under `srun --pty`, only one task has a shell that somebody types in.
        let is_step = |step: &u32| *step < STEP_ID_MAX && env::var_os("SLURM_PTY_PORT").is_none();
        let restarts = variable("SLURM_RESTART_COUNT").unwrap_or(0);
        let step = variable("SLURM_STEP_ID").filter(is_step).and_then(|step| {
            Some(Step {
                key: format!("{id}.{restarts}.{step}"),
                node: variable("SLURM_NODEID")?,
                local_task: variable("SLURM_LOCALID")?,
            })
        });
        Some(Allocation { id, restarts, step })
    }

    /// Whether this process is on its only node, and no other task of a step is.
    pub fn is_only_here(&self) -> bool {
        let tasks =
            if self.step.is_some() { "SLURM_STEP_NUM_TASKS" } else { "SLURM_JOB_NUM_NODES" };
        variable(tasks) == Some(1) && Allocation::node_name().is_some()
    }

    /// The name that Slurm has for this machine, if it is a node.
    pub fn node_name() -> Option<String> {
        variable("SLURMD_NODENAME")
    }

    /// The GPUs that the allocation has on this node.
    pub fn gpus() -> Option<u32> {
        variable("SLURM_GPUS_ON_NODE").filter(|&count| count > 0)
    }

    pub fn cpus() -> Option<u32> {
        variable("SLURM_CPUS_ON_NODE").filter(|&count| count > 0)
    }

    /// With `afresh` it asks Slurm, since the variables also name nodes that have since been lost.
    pub fn nodes(&self, afresh: bool) -> Result<Vec<String>, Error> {
        let asked = || Some(Queue::read().ok()?.get(self.id)?.nodes.clone());
        let list = match self.step {
            Some(_) => variable("SLURM_STEP_NODELIST"),
            None => afresh.then(asked).flatten().filter(|list| !list.is_empty()),
        };
        commands::host_names(&list.or(variable("SLURM_JOB_NODELIST")).unwrap_or_default())
    }
}
