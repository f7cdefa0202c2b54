//! From the shell of `salloc`, runs this command on a node, since nodes may not reach a login node.

use std::process::{ExitCode, Stdio};
use std::time::Duration;

use remuster_agent::process;
use remuster_agent::signals::{CHILD, Signals};
use remuster_core::Signal;
use remuster_slurm::dispatch::program;
use remuster_slurm::rendezvous::{Rendezvous, Word};
use remuster_slurm::{Allocation, EXIT_STRANDED, EXIT_UNBEGUN, Steps};
use remuster_store::Home;

use crate::error::{Error, Result, say};
use crate::run::{by_signal, job};

const VARIABLE: &str = "REMUSTER_RELAY";

/// Under which the command that has sent this one waits to hear of it.
pub fn key() -> Option<String> {
    std::env::var(VARIABLE).ok()
}

pub fn main(allocation: &Allocation, home: &Home) -> Result<ExitCode> {
    let nodes = allocation.nodes(true).map_err(|error| std::io::Error::other(error.text))?;
    let (key, first) = (job::fresh_id(), &nodes[..nodes.len().min(1)]);
    home.create().map_err(|error| Error::home(home, error))?;
    home.mark_shared();
    let rendezvous = Rendezvous::named(home, &key).map_err(|error| Error::home(home, error))?;
    let mut srun = Steps::srun(first);
    srun.arg(program()?)
        .args(std::env::args_os().skip(1))
        .env(VARIABLE, key)
        .env("REMUSTER_HOME", home.path());
    srun.stdin(Stdio::inherit());
    let interrupt = crate::internal::runtime(c"remuster")?.block_on(async {
        let (mut signals, mut interrupt) =
            (Signals::catch(Signal::ENDING.into_iter().chain([CHILD]))?, None);
        let pid = process::spawn(&mut srun, &[], false)?;
        loop {
            match signals.next().await {
                CHILD if std::iter::from_fn(process::reap).any(|(ended, _)| ended == pid) => {
                    return Result::Ok(interrupt);
                }
                CHILD => {}
                // It is the only one that srun passes on, and does not answer with SIGKILL.
                signal if interrupt.replace(signal).is_none() || signal == Signal::INT => {
                    process::signal(pid, Signal::INT)
                }
                _ => {}
            }
        }
    })?;
    // srun's own code is 0 if the node has died.
    Ok(ExitCode::from(match rendezvous.hear(Duration::ZERO, true)? {
        Some(Word { exit_code: Some(code), .. }) => code,
        _ if interrupt.is_some() => by_signal(interrupt),
        word => {
            say(&format!(
                "remuster: {}, which ran the job's controller, has given no result",
                first.concat()
            ));
            if word.is_some() { EXIT_STRANDED } else { EXIT_UNBEGUN }
        }
    }))
}
