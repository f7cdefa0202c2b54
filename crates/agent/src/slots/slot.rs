//! One slot: it runs one task at a time, and says what its end means.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use remuster_core::batch::{Failure, Stub, TEMPORARY_EXIT, TRIES_MAX, Ticket, Verdict};
use remuster_core::node::End;
use remuster_core::{Signal, text};
use remuster_store::log::Mark;
use remuster_store::tasks::Task;

use super::seal::Provisional;
use super::{Desk, Ended, Shared, shell};
use crate::checks;
use crate::output::Channel;
use crate::redact::Redactor;
use crate::signals::SWEEP_TIMEOUT;

/// The end of each stream, in which patterns are looked for.
const TAIL_BYTES: usize = 64 << 10;
const DETAIL_BYTES_MAX: usize = 2048;
const COMMAND_CHARS_SHOWN: usize = 100;

pub(super) struct Slot {
    pub shared: Arc<Shared>,
    pub variables: Vec<(OsString, OsString)>,
}

/// Standard output, and then standard error.
#[derive(Default)]
struct Tails([Vec<u8>; 2]);

impl Tails {
    fn take_in(&mut self, channel: Channel, bytes: &[u8]) {
        let tail = &mut self.0[usize::from(channel == Channel::Stderr)];
        if tail.len() > 2 * TAIL_BYTES {
            tail.drain(..tail.len() - TAIL_BYTES);
        }
        tail.extend(bytes);
    }
}

impl Slot {
    pub fn serve(self) -> Option<()> {
        loop {
            let ((ticket, attempt), began) = (self.shared.take_ticket()?, Instant::now());
            let ran = self.run(&ticket, attempt);
            let (verdict, mark, provisional) =
                ran.unwrap_or_else(|e| (self.shared.unrecorded(&e), Mark::Stopped, None));
            let fatal = matches!(verdict, Verdict::Unrecorded(_))
                || (mark == Mark::Failed && !self.shared.tasks.keep_going);
            let stub = Stub { serial: ticket.serial, task: ticket.task, verdict };
            self.shared.finish(Ended { stub, provisional }, fatal, began.elapsed());
        }
    }

    fn command(&self, text: &OsStr) -> Command {
        let mut command = Command::new("/bin/sh");
        command.arg0("sh").arg("-c").arg(text).envs(self.variables.iter().map(|(a, b)| (a, b)));
        self.shared.tasks.directory.iter().for_each(|directory| _ = command.current_dir(directory));
        command
    }

    fn run(
        &self,
        ticket: &Ticket,
        attempt: u32,
    ) -> io::Result<(Verdict, Mark, Option<Provisional>)> {
        let (task, journal) = (self.shared.agenda.task(ticket.task)?, &self.shared.journal);
        if let Some(node) = &ticket.from
            && journal.shows_success(&node.0, task.id)?
        {
            return Ok((Verdict::Succeeded, Mark::Succeeded, None));
        }
        let mut command = self.command(task.command.as_ref());
        command.env("REMUSTER_TASK_NUMBER", task.number.to_string());
        command.env("REMUSTER_TASK_TRY", ticket.tries.to_string());
        let (mut page, mut tails) = (journal.page(task.id, attempt)?, Tails::default());
        page.begin()?;
        let child = shell::start(&mut command);
        let unstarted = child.as_ref().err().map(|error| format!("could not start: {error}"));
        let end = match child {
            Ok(child) => shell::follow(child, None, |channel, bytes| {
                tails.take_in(channel, bytes);
                page.write(channel, bytes)
            })?,
            // A node that is out of processes or of memory may well have some later.
            Err(_) => Some(End::Code(TEMPORARY_EXIT)),
        };
        let end = end.unwrap_or(End::Signal(Signal::KILL));
        let (verdict, mark, how) = if self.was_stopped(end, &tails) {
            (Verdict::Stopped, Mark::Stopped, "it was stopped".into())
        } else if end == End::Code(0) {
            (Verdict::Succeeded, Mark::Succeeded, String::new())
        } else if let Some(evidence) = self.probe() {
            let how = format!("it {} on a node where {evidence}", checks::ended(end));
            (Verdict::Stopped, Mark::Stopped, how)
        } else {
            let how = unstarted.unwrap_or_else(|| checks::ended(end));
            let failure = self.failure(&task, (end, &how), &tails);
            let again = failure.temporary && ticket.tries + 1 < TRIES_MAX;
            let mark = if again { Mark::Deferred } else { Mark::Failed };
            (Verdict::Failed(Box::new(failure)), mark, format!("it {how}"))
        };
        page.close(mark, &how)?;
        let provisional = Provisional { task: task.id, attempt, since: Instant::now() };
        Ok((verdict, mark, (mark == Mark::Succeeded && journal.has_seals()).then_some(provisional)))
    }

    fn was_stopped(&self, end: End, Tails([_, stderr]): &Tails) -> bool {
        let mut signals = Signal::ENDING.into_iter().chain([Signal::KILL]);
        // So a shell says that one of its commands has had SIGKILL. If this agent is next, it could
        // not take a success back.
        let signalled = signals.any(|signal| end.code() == End::Signal(signal).code())
            || memchr::memmem::find(
                &stderr[stderr.len().saturating_sub(DETAIL_BYTES_MAX)..],
                b"Killed",
            )
            .is_some();
        let patience = if signalled { SWEEP_TIMEOUT } else { Duration::ZERO };
        let runs_on = |desk: &mut Desk| desk.stopped_at.is_none() && signalled;
        let waited = self.shared.dealt.wait_timeout_while(self.shared.desk(), patience, runs_on);
        waited.is_ok_and(|(desk, _)| desk.stopped_at.is_some())
    }

    /// Returns what is wrong with the node, which then starts no more tasks.
    fn probe(&self) -> Option<String> {
        let (config, timeout) = (&self.shared.config, self.shared.config.probe_timeout);
        let evidence = config.probes.iter().find_map(|probe| {
            let (mut tails, child) =
                (Tails::default(), shell::start(&mut self.command(probe)).ok()?);
            let end = shell::follow(child, Some(timeout), |_, bytes| {
                tails.take_in(Channel::Stdout, bytes);
                Ok(())
            });
            checks::failure(&probe.to_string_lossy(), end.ok()?.ok_or(timeout), &tails.0[0])
        })?;
        let mut desk = self.shared.desk();
        if desk.stopped_at.is_none() {
            (desk.unfit, desk.stopped_at) = (Some(evidence.clone()), Some(Instant::now()));
            desk.hand_back();
        }
        Some(evidence)
    }

    fn failure(
        &self,
        task: &Task,
        (end, how): (End, &str),
        Tails([stdout, stderr]): &Tails,
    ) -> Failure {
        let (tasks, texts) =
            (&self.shared.tasks, [stdout, stderr].map(|own| String::from_utf8_lossy(own)));
        let lines: Vec<&str> = texts.iter().flat_map(|text| text.lines()).collect();
        let line = tasks.temporary.iter().find_map(|pattern| pattern.matching(&lines).pop());
        let redactor = Redactor::also(tasks.variables.iter().cloned());
        let shown = |text: &str| {
            let text = redactor.text(text.lines().next().unwrap_or_default().as_bytes());
            text::clipped(&text, COMMAND_CHARS_SHOWN)
        };
        let cause = line.map(|line| format!(", after `{}`", shown(line))).unwrap_or_default();
        Failure {
            number: task.number,
            end,
            temporary: end == End::Code(TEMPORARY_EXIT) || line.is_some(),
            evidence: format!("`{}` {how}{cause}", shown(&task.command)),
            detail: text::end(&redactor.text(stderr), DETAIL_BYTES_MAX).trim_end().to_owned(),
        }
    }
}
