//! `remuster run`: checks its input, then sees a controller and an agent through the job.

mod flags;
mod launcher;
mod plan;
mod program;
mod summary;
mod values;

use std::process::ExitCode;

pub use flags::Flags;
use remuster_core::record::Phase;

use crate::error::{self, Result, say};

pub fn main(flags: Flags) -> Result<ExitCode> {
    let home = error::home()?;
    let outcome = crate::internal::runtime(c"remuster")?.block_on(async {
        let signals = launcher::catch_signals(&flags.signals_to_handle)?;
        let plan = plan::Plan::prepare(&flags, &home)?;
        for notice in flags.notices() {
            say(&format!("remuster: {notice}"));
        }
        launcher::supervise(plan, signals).await
    })?;
    summary::print(&outcome);
    Ok(match (outcome.summary.phase, outcome.summary.signal) {
        (Phase::Completed, _) => ExitCode::SUCCESS,
        (_, Some(signal)) => ExitCode::from(128 + signal.0 as u8),
        _ => ExitCode::FAILURE,
    })
}
