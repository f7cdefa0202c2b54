//! One slot, which runs one task at a time and classifies how each ended.

use std::cell::LazyCell;
use std::ffi::{OsStr, OsString};
use std::io;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use remuster_core::model::batch::{
    Failure, TEMPORARY_EXIT, TRIES_MAX, Ticket, TicketResult, Verdict,
};
use remuster_core::model::node::End;
use remuster_core::model::secrets::Secrets;
use remuster_core::{Signal, text};
use remuster_store::log::RunEnd;
use remuster_store::tasks::Task;

use super::confirmation::{Provisional, SIGNALLED};
use super::orphans::{Family, Orphan};
use super::running::{Running, Take};
use super::{Ended, Shared, Tickets};
use crate::output::Channel;
use crate::signals::SWEEP_TIMEOUT;
use crate::{checks, descriptors, process};

/// How much of the end of each stream is searched for patterns.
const TAIL_BYTES: usize = 64 << 10;
const DETAIL_BYTES_MAX: usize = 2048;
const COMMAND_CHARS_SHOWN: usize = 100;
/// What a shell exits with for a command that it cannot find.
const NOT_FOUND_EXIT: i32 = 127;
/// How long a failed task's leftover processes get, so that a `tee` can write its last lines.
const FAILED_GRACE: Duration = Duration::from_secs(2);
/// A task may have started a server that never ends, so a wait this long is explained.
const EXPLAIN_AFTER: Duration = Duration::from_secs(5);
/// How long a task waits for a process that may be another task's, and so may be holding up every slot.
const UNCERTAIN_TIMEOUT: Duration = Duration::from_secs(30);
const LOOK_EVERY_MAX: Duration = Duration::from_millis(100);
/// How long a start is retried when the machine is out of descriptors, which may last only a moment.
const DESCRIPTORS_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Slot {
    pub shared: Arc<Shared>,
    pub number: u32,
    pub variables: Vec<(OsString, OsString)>,
}

/// The end of a task's standard output, and that of its standard error.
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

/// The first of the `orphans`, if none of them is to be waited for any longer.
fn given_up(orphans: &[Orphan], end: End, waited: Duration) -> Option<&Orphan> {
    let patience = if end == End::Code(0) { UNCERTAIN_TIMEOUT } else { FAILED_GRACE };
    orphans.first().filter(|_| waited > patience && orphans.iter().all(|own| !own.is_certain))
}

impl Slot {
    pub fn serve(self) -> Option<()> {
        loop {
            let ((ticket, attempt), began) = (self.shared.take_ticket()?, Instant::now());
            let ran = self.run(&ticket, attempt);
            let (verdict, run_end, provisional) =
                ran.unwrap_or_else(|e| (self.shared.unrecorded(&e), RunEnd::Stopped, None));
            let fatal = matches!(verdict, Verdict::Unrecorded(_))
                || (run_end == RunEnd::Failed && !self.shared.tasks.keep_going);
            let result = TicketResult { serial: ticket.serial, task: ticket.task, verdict };
            self.shared.finish(Ended { result, provisional }, fatal, began.elapsed());
        }
    }

    /// Builds the command for `text`. An error says why this node has no shell for it.
    fn command(&self, text: &OsStr) -> Result<Command, String> {
        let mut command = self.shared.shells.command(text)?;
        command.envs(self.variables.iter().map(|(name, value)| (name, value)));
        self.shared.tasks.directory.iter().for_each(|directory| _ = command.current_dir(directory));
        Ok(command)
    }

    fn start(&self, mut command: Command) -> io::Result<Running> {
        let began = Instant::now();
        loop {
            let started = Running::start(&mut command);
            let is_transient = started.as_ref().is_err_and(descriptors::is_exhaustion);
            if !is_transient || began.elapsed() > DESCRIPTORS_TIMEOUT || self.is_stopping() {
                return started;
            }
            std::thread::sleep(LOOK_EVERY_MAX);
        }
    }

    fn redacted(&self, text: &str) -> String {
        self.shared.redactor.text(text.as_bytes())
    }

    fn is_stopping(&self) -> bool {
        self.shared.tickets().stopped_at.is_some()
    }

    fn run(
        &self,
        ticket: &Ticket,
        attempt: u32,
    ) -> io::Result<(Verdict, RunEnd, Option<Provisional>)> {
        let (task, journal) = (self.shared.agenda.task(ticket.task)?, &self.shared.journal);
        if let Some(node) = &ticket.from
            && journal.shows_success(&node.0, task.id)?
        {
            return Ok((Verdict::Succeeded, RunEnd::Succeeded, None));
        }
        let (mut page, mut tails) = (journal.page(task.id, attempt)?, Tails::default());
        page.begin()?;
        let family = self.shared.orphans.family(self.number);
        let started = self.command(task.command.as_ref()).map(|mut command| {
            command.env("REMUSTER_TASK_NUMBER", task.number.to_string());
            command.env("REMUSTER_TASK_TRY", ticket.tries.to_string());
            self.start(command)
        });
        let (end, unstarted) = match started {
            Ok(Ok(mut running)) => {
                let secrets = LazyCell::new(|| Secrets::of_command(&[&task.command]));
                let mut take = |channel, bytes: &[u8]| {
                    tails.take_in(channel, bytes);
                    // Standard output is the task's result, and so is stored as it is.
                    if channel == Channel::Stdout {
                        return page.write(channel, bytes);
                    }
                    page.write(channel, &secrets.blank_bytes(&self.shared.redactor.apply(bytes)))
                };
                let end = self.follow(&mut running, &family, (task.number, attempt), &mut take);
                let end = end.inspect_err(|_| running.kill())?;
                running.drain(&mut take)?;
                (end, None)
            }
            Ok(Err(error)) if descriptors::is_exhaustion(&error) => return Err(error),
            // A node that is out of processes or of memory may well have some later.
            Ok(Err(error)) => (End::Code(TEMPORARY_EXIT), Some(error.to_string())),
            Err(why) => (End::Code(NOT_FOUND_EXIT), Some(why)),
        };
        let unstarted = unstarted.map(|why| format!("could not start: {}", self.redacted(&why)));
        let (verdict, run_end, how) = if self.was_stopped(end, &tails) {
            let how = if end == End::Code(0) { SIGNALLED } else { "it was stopped" };
            (Verdict::Stopped, RunEnd::Stopped, how.into())
        } else if end == End::Code(0) {
            (Verdict::Succeeded, RunEnd::Succeeded, String::new())
        } else if let Some(evidence) = self.probe() {
            let how = format!("it {} on a node where {evidence}", checks::ended(end));
            (Verdict::Stopped, RunEnd::Stopped, how)
        } else {
            let how = unstarted.unwrap_or_else(|| checks::ended(end));
            let failure = self.failure(&task, (end, &how), &tails);
            let again = failure.temporary && ticket.tries + 1 < TRIES_MAX;
            let run_end = if again { RunEnd::Deferred } else { RunEnd::Failed };
            (Verdict::Failed(Box::new(failure)), run_end, format!("it {how}"))
        };
        page.close(run_end, &how)?;
        let provisional = Provisional { task: task.id, attempt, since: Instant::now() };
        Ok((
            verdict,
            run_end,
            (run_end == RunEnd::Succeeded && journal.has_confirmations()).then_some(provisional),
        ))
    }

    /// Waits until all of the task's processes have ended. Returns how its shell ended.
    fn follow(
        &self,
        running: &mut Running,
        family: &Family,
        (number, attempt): (u32, u32),
        take: &mut impl Take,
    ) -> io::Result<End> {
        family.set_group(running.group());
        let end = running.wait(None, take)?.unwrap_or(End::Signal(Signal::KILL));
        let (ended_at, mut has_explained) = (Instant::now(), false);
        while let Some(orphans) = family.remaining() {
            let waited = ended_at.elapsed();
            // A stop gives each process its own grace period.
            if end != End::Code(0) && waited > FAILED_GRACE && !self.is_stopping() {
                let own = orphans.iter().filter(|own| own.is_certain).map(|own| own.pid);
                let doomed = process::trees(own.collect());
                doomed.into_iter().for_each(|pid| process::signal(pid, Signal::KILL));
            }
            if let Some(orphan) = given_up(&orphans, end, waited).filter(|_| !self.is_stopping()) {
                let text = format!(
                    "task {number} no longer waits for `{}` (pid {} on {}), which may be another task's",
                    orphan.name, orphan.pid, self.shared.config.node
                );
                self.shared.journal.notice(attempt, &text)?;
                break;
            }
            if let Some(orphan) =
                orphans.first().filter(|_| !has_explained && waited > EXPLAIN_AFTER)
            {
                let text = format!(
                    "the shell of task {number} has exited; waiting for `{}` (pid {} on {}), which still runs",
                    orphan.name, orphan.pid, self.shared.config.node
                );
                self.shared.journal.notice(attempt, &text)?;
                has_explained = true;
            }
            running.read_for((waited / 4).clamp(Duration::from_millis(1), LOOK_EVERY_MAX), take)?;
        }
        Ok(end)
    }

    fn was_stopped(&self, end: End, Tails([_, stderr]): &Tails) -> bool {
        let mut signals = Signal::ENDING.into_iter().chain([Signal::KILL]);
        // A shell prints "Killed" when one of its commands gets SIGKILL. If this agent were killed next, it
        // could not retract a success.
        let signalled = signals.any(|signal| end.code() == End::Signal(signal).code())
            || memchr::memmem::find(
                &stderr[stderr.len().saturating_sub(DETAIL_BYTES_MAX)..],
                b"Killed",
            )
            .is_some();
        let patience = if signalled { SWEEP_TIMEOUT } else { Duration::ZERO };
        let runs_on = |tickets: &mut Tickets| tickets.stopped_at.is_none() && signalled;
        let waited =
            self.shared.issued.wait_timeout_while(self.shared.tickets(), patience, runs_on);
        waited.is_ok_and(|(tickets, _)| tickets.stopped_at.is_some())
    }

    /// Runs the user's probes. If one fails, returns the evidence, and the node starts no more tasks.
    fn probe(&self) -> Option<String> {
        let (config, timeout) = (&self.shared.config, self.shared.config.probe_timeout);
        let evidence = config.probes.iter().find_map(|probe| {
            let mut running = self.start(self.command(probe).ok()?).ok()?;
            let mut tails = Tails::default();
            let mut take = |_, bytes: &[u8]| {
                tails.take_in(Channel::Stdout, bytes);
                Ok(())
            };
            let end = running.wait(Some(timeout), &mut take);
            running.kill();
            running.drain(&mut take).ok()?;
            checks::failure(&probe.to_string_lossy(), end.ok()?.ok_or(timeout), &tails.0[0])
        })?;
        let mut tickets = self.shared.tickets();
        if tickets.stopped_at.is_none() {
            (tickets.unfit, tickets.stopped_at) = (Some(evidence.clone()), Some(Instant::now()));
            tickets.hand_back();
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
        // A program that fails often repeats its arguments.
        let secrets = Secrets::of_command(&[&task.command]);
        let detail = secrets.blank(&self.redacted(&texts[1]));
        let shown = |text: &str| {
            let line = text.lines().next().unwrap_or_default();
            let text = secrets.blank_script(&self.redacted(line));
            text::clipped(&text, COMMAND_CHARS_SHOWN)
        };
        let cause = line.map(|line| format!(", after `{}`", shown(line))).unwrap_or_default();
        Failure {
            number: task.number,
            end,
            temporary: end == End::Code(TEMPORARY_EXIT) || line.is_some(),
            evidence: format!("`{}` {how}{cause}", shown(&task.command)),
            detail: text::end(&detail, DETAIL_BYTES_MAX).trim_end().to_owned(),
        }
    }
}

#[test]
fn only_processes_of_no_known_task_are_given_up() {
    let cases: [(&[bool], _, _, _); 6] = [
        (&[false], 0, 29, false),
        (&[false], 0, 31, true),
        (&[false], 1, 1, false),
        (&[false], 1, 3, true),
        (&[false, true], 0, 9999, false),
        (&[], 1, 9999, false),
    ];
    for case @ (certainties, code, seconds, ends) in cases {
        let orphan = |&is_certain| Orphan { pid: 2, name: String::new(), is_certain };
        let orphans: Vec<Orphan> = certainties.iter().map(orphan).collect();
        let found = given_up(&orphans, End::Code(code), Duration::from_secs(seconds));
        assert_eq!(found.is_some(), ends, "{case:?}");
    }
}
