//! The agent's shutdown: it kills whatever is left of the job, and flushes the output.

use std::fs;
use std::time::Duration;

use remuster_core::Signal;
use tokio::time::{Instant, sleep};

use super::{Node, TICK};
use crate::config::{Control, FinalReport};
use crate::heartbeat::{Beat, Heartbeat};
use crate::signals::Signals;
use crate::stopping::{CLEANER_GRACE, Cleaner};
use crate::{node::Commands, process};

/// How long an interrupted agent waits for a reader that accepts no output.
const FLUSH_PATIENCE: Duration = Duration::from_secs(3);

impl Node {
    pub(super) async fn close(
        mut self,
        commands: &mut Commands,
        signals: &mut Signals,
        heartbeat: &mut Heartbeat,
    ) -> FinalReport {
        let began = Instant::now();
        let cleans = |pid| Cleaner::of(pid).is_some();
        while process::children(std::process::id()).into_iter().any(cleans)
            && began.elapsed() < CLEANER_GRACE
        {
            sleep(TICK / 10).await;
            while process::reap().is_some() {}
        }
        self.attempt = None;
        let (config, output) = (&self.facilities.config, &self.facilities.output);
        process::sweep(&self.unreaped, config.kill_timeout);
        let scratch = std::path::Path::new(&config.scratch);
        // The last agent to exit removes the launcher's directory, in case the launcher was killed.
        let _ = (fs::remove_dir_all(scratch), scratch.parent().map(fs::remove_dir));

        // Like any program, the agent waits for its output's reader until it is interrupted.
        let mut is_interrupted = self.interrupt.is_some();
        while !is_interrupted {
            tokio::select! {
                () = output.written() => break,
                command = commands.next_line() => {
                    let control = command.ok().flatten().and_then(|line| serde_json::from_str(&line).ok());
                    is_interrupted = matches!(control, None | Some(Control::Interrupt(_) | Control::Leave(_)));
                }
                signal = signals.next() => is_interrupted = Signal::ENDING.contains(&signal),
                () = sleep(TICK) => heartbeat.send(commands.get_ref().get_ref(), Beat::default()),
            }
        }
        let patience = if is_interrupted { FLUSH_PATIENCE } else { 5 * FLUSH_PATIENCE };
        output.flush(self.launch.attempt, patience).await;
        let (output_error, has_run_ranks) =
            (output.error().or(self.nesting.output_error), !self.launch.job.is_empty());
        FinalReport { output_error, farewell: self.farewell, has_run_ranks }
    }
}
