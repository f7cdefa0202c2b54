//! Shows each task's output whole when it has ended, and a bar for their progress.
//!
//! All of it comes from the job's log, so it works wherever the tasks run.

use std::io::{self, BufWriter, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use remuster_agent::signals;
use remuster_core::Signal;
use remuster_store::Home;
use remuster_store::log::{Entry, Found, Mark, Record, Runs, Source};
use remuster_store::tasks::Numbers;

use crate::error::say;

const LOOK_EVERY: Duration = Duration::from_millis(100);
const BAR: &str = "{wide_bar} {human_pos}/{human_len}{msg}  {elapsed}, {eta} left";

pub struct Console {
    close: mpsc::Sender<()>,
    thread: JoinHandle<io::Result<()>>,
}

struct Tally {
    numbers: Numbers,
    /// Each task's result, by its number.
    marks: Vec<Option<Mark>>,
    ended: u64,
    failed: u64,
}

impl Tally {
    /// Returns the task's number, if this is a result that it did not have.
    fn note(&mut self, id: u32, mark: Mark) -> Option<u32> {
        let number =
            self.numbers.of(id).filter(|_| matches!(mark, Mark::Succeeded | Mark::Failed))?;
        let known =
            self.marks.get_mut(number as usize).filter(|own| **own != Some(Mark::Succeeded))?;
        let before = known.replace(mark);
        self.ended += u64::from(before.is_none());
        self.failed = self.failed + u64::from(mark == Mark::Failed) - u64::from(before.is_some());
        Some(number)
    }
}

impl Console {
    /// What the log holds already is counted, and not shown.
    pub fn open(home: &Home, uid: &str) -> io::Result<Console> {
        let (numbers, mut runs) =
            (Numbers::read(&home.task_list(uid))?, Runs::new(&home.logs(uid)));
        let total = numbers.count().unwrap_or(0);
        let mut tally = Tally { numbers, marks: vec![None; total], ended: 0, failed: 0 };
        runs.scan(true, |_, found| {
            if let Found::Run(run) = found {
                run.mark
                    .filter(|&mark| mark == Mark::Succeeded)
                    .map(|mark| tally.note(run.task, mark));
            }
            Ok(())
        })?;
        if tally.ended > 0 {
            say(&format!(
                "remuster: resuming; {} of {total} tasks have succeeded before",
                tally.ended
            ));
        }
        let style = ProgressStyle::with_template(BAR).map_err(io::Error::other)?;
        let bar = ProgressBar::new(total as u64).with_style(style).with_position(tally.ended);
        let (bar, (close, closed)) = (bar.with_finish(ProgressFinish::AndClear), mpsc::channel());
        bar.reset_eta();
        let follow = move || {
            let (mut is_last, mut lost) = (false, None);
            while !is_last {
                is_last = closed.recv_timeout(LOOK_EVERY) != Err(RecvTimeoutError::Timeout);
                show(&mut runs, &mut tally, &bar, &mut lost, is_last)?;
                let failed = Some(tally.failed).filter(|&count| count > 0);
                bar.set_message(
                    failed.map(|count| format!(", {count} failed")).unwrap_or_default(),
                );
                bar.set_position(tally.ended);
            }
            // A reader such as `head` has had all that it wants.
            lost.filter(|error| error.kind() != io::ErrorKind::BrokenPipe).map_or(Ok(()), Err)
        };
        Ok(Console { close, thread: std::thread::Builder::new().spawn(follow)? })
    }

    /// Shows the rest, for however long its reader takes. So from here on, signals end this process.
    pub fn finish(self) -> io::Result<()> {
        signals::restore(Signal::ENDING);
        drop(self.close);
        let shown = self.thread.join().unwrap_or(Ok(()));
        shown.map_err(|error| {
            io::Error::other(format!(
                "not all output was printed ({error}); `remuster logs --results` has it"
            ))
        })
    }
}

/// Standard output gets only that of the tasks that have succeeded, and nothing once some is `lost`.
fn show(
    runs: &mut Runs,
    tally: &mut Tally,
    bar: &ProgressBar,
    lost: &mut Option<io::Error>,
    is_last: bool,
) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, Past(bar, io::stdout()));
    let mut print = |entry: Option<Entry>| {
        let (result, remark) = match &entry {
            Some(Entry::Record(Record { source: Source::Stdout { .. }, bytes, .. })) => {
                (Some(bytes), None)
            }
            Some(Entry::Record(record) | Entry::Partial(record)) => (None, Some(&record.bytes)),
            _ => (None, None),
        };
        if lost.is_none() {
            *lost = match result {
                Some(bytes) => out.write_all(bytes).err(),
                None => out.flush().err(),
            };
        }
        let _ = remark.map(|bytes| Past(bar, io::stderr()).write_all(bytes));
        Ok(())
    };
    runs.scan(is_last, |runs, found| match found {
        Found::Notice(record) => print(Some(Entry::Record(record))),
        Found::Run(run) => match run.mark.and_then(|mark| tally.note(run.task, mark)) {
            Some(number) if run.has_output() => {
                runs.replay(&run, number, |entry| print(Some(entry)))
            }
            _ => Ok(()),
        },
    })?;
    print(None)
}

/// Writes with the bar out of the way.
struct Past<'a, W>(&'a ProgressBar, W);

impl<W: Write> Write for Past<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0
            .suspend(|| self.1.write_all(bytes).and_then(|()| self.1.flush()))
            .map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
