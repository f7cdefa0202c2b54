//! Which job a name stands for: an earlier one that is to be resumed, or a new one.

use std::time::{Duration, Instant};

use remuster_agent::{JOB_UID, process};
use remuster_core::Signal;
use remuster_core::model::id::Uid;
use remuster_slurm::files::Files;
use remuster_store::{Database, Home, Listed};

use crate::Identity;
use crate::error::{Error, Result};
use crate::slurm;
use remuster_core::model::launch::LaunchSpec;

/// How long to wait for the controller of a command that was just killed to record the job's end.
const PATIENCE: Duration = Duration::from_secs(5);
const LOOK_EVERY: Duration = Duration::from_millis(20);

pub fn claim(spec: &LaunchSpec, home: &Home) -> Result<Identity> {
    let unusable = |error| Error::home(home, error);
    let database = Database::open(home).map_err(unusable)?;
    let force = spec.task_options().is_some_and(|options| options.force);
    let lock = |uid: &Uid| home.claim(uid).map_err(|error| Error::home(home, error));
    let fresh = || {
        let identity = Identity::new(spec);
        Ok(Identity { claim: lock(&identity.uid)?, ..identity })
    };
    let found =
        spec.name.as_ref().map(|name| database.named(name)).transpose().map_err(unusable)?;
    let has_list = |job: &Listed| home.task_list(&job.summary.uid).exists();
    let Some(Listed { summary: job, .. }) = found.flatten().filter(has_list) else {
        return fresh();
    };
    let running = || {
        let hint = "wait for it, or choose another --name; if its machine is down, add --force";
        Error::input(format!("a job named `{}` is still running", job.name), hint)
    };
    let (claim, began) = (lock(&job.uid)?.ok_or_else(running)?, Instant::now());
    let is_over = || database.is_over(&job.uid).map_err(unusable);
    if !(is_over()? || slurm::has_ended(home, &job.uid, force)?) {
        while !is_over()? {
            if began.elapsed() > PATIENCE {
                return Err(running());
            }
            std::thread::sleep(LOOK_EVERY);
        }
    }
    // Tasks outlive an agent that was killed together with its launcher.
    let left = process::with_variable(&format!("{JOB_UID}={}", job.uid)).into_iter();
    left.for_each(|pid| process::signal(pid, Signal::KILL));
    database.abandon(&job.uid).map_err(unusable)?;
    Files::of(home, &job.uid).forget_rendezvous();
    match database.report(&job.uid).map_err(unusable)?.filter(|_| !spec.fresh) {
        Some(earlier) => Ok(Identity { claim: Some(claim), ..Identity::resuming(earlier) }),
        None => fresh(),
    }
}
