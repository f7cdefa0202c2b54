//! `remuster run`: checks its input, then sees this machine's part of a job through.

mod file;
mod flags;
mod helper;
mod launcher;
mod meeting;
mod plan;
mod program;
mod summary;
mod takeover;
pub mod values;

use std::process::ExitCode;

pub use flags::Flags;
use remuster_core::Signal;
use remuster_core::record::{Phase, Summary};
use remuster_store::{Database, StoreError};

use self::launcher::Ending;
use self::plan::Plan;
use crate::error::{self, Result, say};

/// `given` are the flags on the command line, by their names in [`Flags`].
pub fn main(flags: Flags, given: &[String]) -> Result<ExitCode> {
    let home = error::home()?;
    if file::is_job_file(&flags) {
        return file::main(&flags, given, &home);
    }
    let flags = takeover::apply(flags, given)?;
    let (plan, ending) = crate::internal::runtime(c"remuster")?.block_on(async {
        let signals = launcher::catch_signals(&flags.signals_to_handle)?;
        let plan = Plan::prepare(&flags, &home)?;
        for notice in flags.notices() {
            say(&format!("remuster: {notice}"));
        }
        let ending = launcher::supervise(&plan, signals).await?;
        Result::Ok((plan, ending))
    })?;
    match ending {
        Ending::Job(outcome) => {
            // The job's result stands even if its logs here cannot be listed.
            let _ = flags.pod.is_none().then(|| list_own_logs(&plan, &outcome.summary));
            summary::print(&outcome);
            Ok(if outcome.summary.phase == Phase::Completed {
                ExitCode::SUCCESS
            } else {
                by_signal(outcome.summary.signal)
            })
        }
        Ending::Left { reason, signal } => {
            say(&format!("remuster: {reason}"));
            Ok(by_signal(signal))
        }
        Ending::SecretRefused => Err(meeting::secret_refused(&home)),
    }
}

fn by_signal(signal: Option<Signal>) -> ExitCode {
    signal.map_or(ExitCode::FAILURE, |signal| ExitCode::from(128 + signal.0 as u8))
}

/// Lets `remuster logs` find this node's part of a job whose controller has another home.
fn list_own_logs(plan: &Plan, job: &Summary) -> std::result::Result<(), StoreError> {
    if plan.home.hosts(&job.uid) {
        return Ok(());
    }
    let mut database = Database::open(&plan.home)?;
    database.adopt(job)?;
    database.retire(&[(&job.uid, None)])?;
    database.prune_logs(&job.uid, plan.home_log_bytes_max)
}
