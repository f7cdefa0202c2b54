//! Ends an allocation whose batch script has died with its node. Under `--no-kill`, Slurm would leave it running
//! to its time limit.

use std::env;
use std::time::Duration;

use remuster_agent::process;

use crate::commands::{self, Error, Queue};
use crate::{Allocation, Share, Steps, host_list};

/// A node on which no step starts within this time is taken to be dead.
const STEP_TIMEOUT: Duration = Duration::from_secs(20);

/// Who has started the step that a job's nodes run in.
#[derive(Clone, Copy, PartialEq)]
pub enum Starter {
    User,
    /// [`Steps`], which may have started several for the one job.
    Launcher,
}

impl Allocation {
    /// Cancels the allocation that this process is in, if its batch script is lost. Call this when the job has ended.
    ///
    /// Slurm takes minutes to notice that a node has died. So if the job `has_lost_a_node`, the script's is tested.
    pub fn end_if_script_is_lost(starter: Starter, has_lost_a_node: bool) {
        let is_batch = env::var_os("ENVIRONMENT").is_some_and(|kind| kind == "BATCH");
        let Some(own) = Allocation::find().filter(|_| is_batch) else { return };
        let end = || own.end_if_lost(starter, has_lost_a_node);
        if has_lost_a_node {
            // Nobody else is left to do this, and slurmctld is often busy just after it has lost a node.
            if let Err(error) = commands::patiently(end) {
                tracing::warn!(%error, "could not end the allocation");
            }
        } else if let Err(error) = end() {
            tracing::debug!(%error, "could not look for the batch script");
        }
    }

    fn end_if_lost(&self, starter: Starter, tests_node: bool) -> Result<(), Error> {
        let Some(entry) = Queue::read()?.get(self.id).cloned() else { return Ok(()) };
        let host = entry.batch_host;
        let is_removed = host_list::expand(&entry.nodes).is_ok_and(|all| !all.contains(&host));
        let may_be_silent = tests_node && Allocation::node_name().as_ref() != Some(&host);
        // The steps are listed first, since the test of a dead node leaves one behind.
        if (is_removed || may_be_silent)
            && !self.has_other_work(starter)?
            && (is_removed || is_silent(host))
        {
            commands::call(commands::command("scancel").arg(self.id.to_string()))?;
        }
        Ok(())
    }

    /// Whether the script had started another step, which may have outlived it as this job has.
    fn has_other_work(&self, starter: Starter) -> Result<bool, Error> {
        let jobs = format!("--jobs={}", self.id);
        let flags = ["--steps", "--noheader", "--format=%i %j", &jobs];
        let steps = commands::call(commands::command("squeue").args(flags))?;
        let is_own = |(id, name)| match starter {
            Starter::User => self.step.as_ref().is_some_and(|step| step.id == id),
            Starter::Launcher => name == Steps::NAME,
        };
        Ok(!steps.lines().filter_map(numbered_step).all(is_own))
    }
}

/// The id and name in one of squeue's lines. The steps that Slurm adds by itself have no number.
fn numbered_step(line: &str) -> Option<(u32, &str)> {
    let (id, name) = line.trim().split_once(' ')?;
    Some((id.rsplit_once('.')?.1.parse().ok()?, name))
}

fn is_silent(node: String) -> bool {
    let mut srun = Steps::srun(&[node], &Share::default(), &[]);
    srun.args(["--cpu-bind=none", "true"]);
    process::output_within(&mut srun, STEP_TIMEOUT).is_ok_and(|(status, [_, errors])| {
        status.code().is_none() || errors.contains("launch failed")
    })
}
