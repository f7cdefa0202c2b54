//! Prints each task's output in one piece when the task has ended, and shows a progress bar.
//!
//! Everything comes from the job's log, so it works wherever the tasks run. A file or a pipe also gets the
//! output of tasks that succeeded before the job was resumed, so that exit code 0 means that it is complete.

use std::collections::BTreeSet;
use std::io::{self, IsTerminal, Read, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use remuster_agent::signals;
use remuster_core::Signal;
use remuster_core::model::id::Uid;
use remuster_core::model::record::Summary;
use remuster_slurm::dispatch::State;
use remuster_store::log::{Entry, Found, Record, Run, RunEnd, Runs, Source};
use remuster_store::tasks::Numbers;
use remuster_store::{Database, Home};

use super::printed::{Output, Printed};
use crate::display::describe::counted;
use remuster_launcher::say;

const LOOK_EVERY: Duration = Duration::from_millis(100);
const BAR: &str = "{wide_bar} {human_pos}/{human_len}{msg}  {elapsed}, {eta} left";

pub struct Console {
    close: mpsc::Sender<()>,
    thread: JoinHandle<io::Result<()>>,
}

struct Tally {
    numbers: Numbers,
    /// Each task's result, by its number.
    run_ends: Vec<Option<RunEnd>>,
    ended: u64,
    failed: u64,
}

impl Tally {
    /// Records a result. Returns the task's number, unless the result is not final or the task has succeeded
    /// before.
    fn note(&mut self, id: u32, run_end: RunEnd) -> Option<u32> {
        let number = self
            .numbers
            .of(id)
            .filter(|_| matches!(run_end, RunEnd::Succeeded | RunEnd::Failed))?;
        let known = self
            .run_ends
            .get_mut(number as usize)
            .filter(|own| **own != Some(RunEnd::Succeeded))?;
        let before = known.replace(run_end);
        self.ended += u64::from(before.is_none());
        self.failed =
            self.failed + u64::from(run_end == RunEnd::Failed) - u64::from(before.is_some());
        Some(number)
    }
}

impl Console {
    pub fn open(home: &Home, uid: &Uid) -> io::Result<Console> {
        let (numbers, mut runs) =
            (Numbers::read(&home.task_list(uid))?, Runs::new(&home.logs(uid)));
        let total = numbers.count().unwrap_or(0);
        let mut tally = Tally { numbers, run_ends: vec![None; total], ended: 0, failed: 0 };
        // A job on Slurm may have kept running without a dispatcher, and can still retract a success.
        let has_begun =
            |state: State| summary(home, uid).is_none_or(|job| job.attempts > state.since);
        let is_live = State::read(home, uid)?
            .filter(|own| !own.dispatch.is_concluded())
            .is_some_and(has_begun);
        let earlier = earlier_results(&mut runs, &mut tally, is_live)?;
        let style = ProgressStyle::with_template(BAR).map_err(io::Error::other)?;
        let bar = ProgressBar::new(total as u64).with_style(style).with_position(tally.ended);
        let (bar, (close, closed)) = (bar.with_finish(ProgressFinish::AndClear), mpsc::channel());
        bar.reset_eta();
        let (output, printed) = Output::open(&home.job(uid))?;
        let (home, uid) = (home.clone(), uid.to_owned());
        let follow = move || {
            let mut printer = Printer { bar: &bar, output, lost: None };
            show_earlier(&mut runs, earlier, printed, &mut printer)?;
            let mut is_last = false;
            while !is_last {
                is_last = closed.recv_timeout(LOOK_EVERY) != Err(RecvTimeoutError::Timeout);
                show(&mut runs, &mut tally, &mut printer, is_last)?;
                let failed = Some(tally.failed).filter(|&count| count > 0);
                bar.set_message(
                    failed.map(|count| format!(", {count} failed")).unwrap_or_default(),
                );
                bar.set_position(tally.ended);
            }
            // A reader such as `head` has had all that it wants.
            let lost = printer.lost.filter(|error| error.kind() != io::ErrorKind::BrokenPipe);
            lost.map_or_else(|| check_none_is_missing(&home, &uid, &tally), Err)
        };
        Ok(Console { close, thread: std::thread::Builder::new().spawn(follow)? })
    }

    /// Prints the remaining output, however long its reader takes. From here on, signals end this process.
    pub fn finish(self) -> io::Result<()> {
        signals::restore(Signal::ENDING);
        drop(self.close);
        let shown = self.thread.join().unwrap_or(Ok(()));
        shown.map_err(|error| {
            io::Error::other(format!(
                "not all output was printed ({error}); the same command with this job's --name prints it all"
            ))
        })
    }
}

/// Counts the tasks that have succeeded so far. Returns the runs to print, sorted by task number.
fn earlier_results(
    runs: &mut Runs,
    tally: &mut Tally,
    is_live: bool,
) -> io::Result<Vec<(u32, Run)>> {
    let (is_wanted, mut results, mut damaged) =
        (!io::stdout().is_terminal(), Vec::new(), BTreeSet::new());
    runs.scan(!is_live, |_, found| {
        let Found::Run(run) = found else { return Ok(()) };
        match run.run_end {
            Some(run_end @ RunEnd::Succeeded) => {
                let number =
                    tally.note(run.task, run_end).filter(|_| is_wanted && run.has_output());
                results.extend(number.zip(Some(run)));
            }
            Some(RunEnd::Damaged) => damaged.extend(tally.numbers.of(run.task)),
            _ => {}
        }
        Ok(())
    })?;
    if tally.ended > 0 {
        let Tally { ended, run_ends, .. } = &tally;
        say(&format!(
            "remuster: resuming; {ended} of {} tasks have succeeded before",
            run_ends.len()
        ));
    }
    damaged.retain(|&number| tally.run_ends.get(number as usize) == Some(&None));
    if !damaged.is_empty() {
        let tasks = counted(damaged.len() as u32, "task");
        say(&format!("remuster: running {tasks} again, whose stored output is damaged"));
    }
    results.sort_by_key(|(number, _)| *number);
    Ok(results)
}

/// Prints earlier results. It skips those that are in the output file already, and completes one that was cut
/// short.
fn show_earlier(
    runs: &mut Runs,
    mut earlier: Vec<(u32, Run)>,
    mut printed: Option<Printed>,
    printer: &mut Printer,
) -> io::Result<()> {
    let last_task = printed.as_ref().and_then(|printed| printed.last_task);
    earlier.sort_by_key(|(_, run)| Some(run.task) != last_task);
    for (number, run) in earlier {
        let copy = printed.as_mut().and_then(|printed| printed.of_task(run.task));
        match copy.map_or(Ok(Likeness::Other), |copy| compare(copy, runs, &run, number))? {
            Likeness::Whole => {}
            Likeness::Start(bytes) if Some(run.task) == last_task => {
                printer.print(runs, &run, number, Part::StdoutAfter(bytes))?
            }
            _ => printer.print(runs, &run, number, Part::StdoutAfter(0))?,
        }
    }
    Ok(())
}

/// How much of a task's standard output is in the output file.
#[derive(Clone, Copy, PartialEq)]
enum Likeness {
    Whole,
    /// The file has only the first this many bytes.
    Start(usize),
    Other,
}

fn compare(mut copy: impl Read, runs: &mut Runs, run: &Run, number: u32) -> io::Result<Likeness> {
    let (mut likeness, mut count, mut found) = (Likeness::Whole, 0, Vec::new());
    runs.replay(run, number, |entry| {
        if let Entry::Record(Record { source: Source::Stdout { .. }, bytes, .. }) = entry
            && likeness == Likeness::Whole
        {
            found.clear();
            count += copy.by_ref().take(bytes.len() as u64).read_to_end(&mut found)?;
            if found != bytes {
                let is_start = bytes.starts_with(&found);
                likeness = if is_start { Likeness::Start(count) } else { Likeness::Other };
            }
        }
        Ok(())
    })?;
    Ok(likeness)
}

fn summary(home: &Home, uid: &Uid) -> Option<Summary> {
    Some(Database::open_existing(home).ok()??.report(uid).ok()??.job)
}

/// Fails if the log lacks results. The controller counts what the nodes report, so it knows how many there
/// are.
fn check_none_is_missing(home: &Home, uid: &Uid, tally: &Tally) -> io::Result<()> {
    let reported = summary(home, uid).and_then(|job| job.tasks).map_or(0, |tasks| tasks.succeeded);
    match u64::from(reported).saturating_sub(tally.ended - tally.failed) {
        0 => Ok(()),
        missing => Err(io::Error::other(format!(
            "the stored output of {} is damaged or gone",
            counted(missing as u32, "task")
        ))),
    }
}

fn show(
    runs: &mut Runs,
    tally: &mut Tally,
    printer: &mut Printer,
    is_last: bool,
) -> io::Result<()> {
    runs.scan(is_last, |runs, found| match found {
        Found::Notice(record) => {
            printer.print_stderr(&record.bytes);
            Ok(())
        }
        Found::Run(run) => match run.run_end.and_then(|run_end| tally.note(run.task, run_end)) {
            Some(number) if run.has_output() => printer.print(runs, &run, number, Part::All),
            _ => Ok(()),
        },
    })?;
    printer.flush();
    Ok(())
}

/// Prints tasks' output. Standard output gets only that of successful tasks, and nothing more after a write
/// has failed.
struct Printer<'a> {
    bar: &'a ProgressBar,
    output: Output,
    lost: Option<io::Error>,
}

/// How much of a task's output to print.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    All,
    /// Only standard output, skipping this many bytes at its start.
    StdoutAfter(usize),
}

impl Printer<'_> {
    fn print(&mut self, runs: &mut Runs, run: &Run, number: u32, part: Part) -> io::Result<()> {
        let mut to_skip = if let Part::StdoutAfter(bytes) = part { bytes } else { 0 };
        let mut is_first = to_skip == 0;
        runs.replay(run, number, |entry| {
            match entry {
                Entry::Record(Record { source: Source::Stdout { .. }, bytes, .. }) => {
                    let (skipped, rest) = bytes.split_at(to_skip.min(bytes.len()));
                    to_skip -= skipped.len();
                    if self.lost.is_none()
                        && !rest.is_empty()
                        && self.output.add(run.task, std::mem::take(&mut is_first), rest)
                    {
                        self.flush();
                    }
                }
                Entry::Record(record) | Entry::Partial(record) if part == Part::All => {
                    self.print_stderr(&record.bytes)
                }
                _ => {}
            }
            Ok(())
        })
    }

    fn print_stderr(&mut self, bytes: &[u8]) {
        self.flush();
        let _ = self.bar.suspend(|| io::stderr().write_all(bytes));
    }

    fn flush(&mut self) {
        if self.lost.is_none() && !self.output.is_flushed() {
            self.lost = self.bar.suspend(|| self.output.flush()).err();
        }
    }
}
