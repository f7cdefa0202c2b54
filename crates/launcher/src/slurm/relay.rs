//! From the shell of `salloc`, runs this command on a node, since nodes may not reach a login node.

use std::ffi::OsString;
use std::fs::File;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use remuster_agent::process;
use remuster_agent::signals::{CHILD, Signals};
use remuster_core::{Signal, wording};
use remuster_slurm::dispatch::program;
use remuster_slurm::mailbox::{Announcement, Mailbox};
use remuster_slurm::{Allocation, EXIT_STRANDED, EXIT_UNBEGUN, Steps};
use remuster_store::{Database, Home};

use super::request;
use crate::error::{Error, Result, say};
use crate::{by_signal, exit_code, succession};
use remuster_core::model::launch::LaunchSpec;

const VARIABLE: &str = "REMUSTER_RELAY";

/// The key of the mailbox at which the relaying command waits, if one has started this process.
pub(super) fn key() -> Option<String> {
    std::env::var(VARIABLE).ok()
}

/// Returns the exit code.
pub fn main(allocation: &Allocation, spec: &LaunchSpec, home: &Home) -> Result<u8> {
    let nodes = allocation.nodes(true)?;
    let (key, first) = (crate::identity::fresh_id(), &nodes[..nodes.len().min(1)]);
    Database::share(home).map_err(|error| Error::home(home, error))?;
    let mailbox = Mailbox::named(home, &key).map_err(|error| Error::home(home, error))?;
    let mut srun = Steps::srun(first, &allocation.shares(first)?.pop().unwrap_or_default(), &[]);
    let mut words: Vec<OsString> = std::env::args_os().skip(1).collect();
    // srun consumes all of its input, even that of a loop around this command, so it gets input only for a
    // list of tasks.
    if let Some(list) = spec.task_options().and(spec.command.first()) {
        let is_descriptor = ["/dev/stdin", "/dev/fd", "/proc/self"]
            .iter()
            .any(|own| Path::new(list).starts_with(own));
        if list == "-" {
            srun.stdin(Stdio::inherit());
        } else if is_descriptor {
            srun.stdin(File::open(list)?);
            words.iter_mut().filter(|word| *word == list).for_each(|word| *word = "-".into());
        }
    }
    srun.arg(program()?).args(words).env(VARIABLE, key).env("REMUSTER_HOME", home.path());
    let runtime = crate::process::runtime(c"remuster")?;
    let mut signals =
        runtime.block_on(async { Signals::catch(Signal::ENDING.into_iter().chain([CHILD])) })?;
    let interrupt = runtime.block_on(async {
        let mut interrupt = None;
        let pid = process::spawn(&mut srun, &[], false)?;
        loop {
            match signals.next().await {
                CHILD if std::iter::from_fn(process::reap).any(|(ended, _)| ended == pid) => {
                    return Result::Ok(interrupt);
                }
                CHILD => {}
                // SIGINT is the only signal that srun passes on instead of killing its tasks.
                signal if interrupt.replace(signal).is_none() || signal == Signal::INT => {
                    process::signal(pid, Signal::INT)
                }
                _ => {}
            }
        }
    })?;
    // srun's own code is 0 if the node has died.
    Ok(match mailbox.hear(Duration::ZERO, true)? {
        Some(Announcement { exit_code: Some(code), .. }) => code,
        _ if interrupt.is_some() => by_signal(interrupt),
        word => {
            // Another node may have taken over, and the allocation ends with this command.
            let (job, lease) =
                (word.as_ref().and_then(|word| word.job.as_ref()), request::nodes(spec, 1).lease);
            if let Some(outcome) = job.and_then(|job| {
                runtime.block_on(succession::await_end(home, job, lease, &mut signals))
            }) {
                say(&format!("remuster: {}", wording::job_line(&outcome.summary)));
                return Ok(exit_code(&outcome, true));
            }
            say(&format!(
                "remuster: {}, which ran the job's controller, has given no result",
                first.concat()
            ));
            if word.is_some() { EXIT_STRANDED } else { EXIT_UNBEGUN }
        }
    })
}
