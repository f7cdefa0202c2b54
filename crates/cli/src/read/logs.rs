//! `remuster logs`

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;
use std::time::Duration;

use remuster_controller::server::api::LogOptions;
use remuster_core::model::id::Uid;
use remuster_core::model::record::Summary;
use remuster_store::Listed;
use remuster_store::log::{self, Collector, DAMAGED, Entry, Excerpt, Line, Record, Source, Wanted};

use super::{Source as Records, Which};
use crate::client::{job_path, with_query};
use crate::display::describe;
use remuster_launcher::{Error, Result, say};

const LOOK_EVERY: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: Which,
    /// Only this rank or task, exactly as it wrote; plain pods are numbered over all tasks
    #[arg(long, visible_alias = "task")]
    rank: Option<u32>,
    /// Only this attempt; the first is 0
    #[arg(long)]
    attempt: Option<u32>,
    /// Keep printing until the job ends
    #[arg(long, short)]
    follow: bool,
    /// Of a job of tasks, only what those that have succeeded wrote to standard output, exactly
    #[arg(long, conflicts_with_all = ["json", "rank", "attempt"])]
    results: bool,
    /// Print a JSON object for each line
    #[arg(long)]
    json: bool,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let (records, job) = args.which.find()?;
    let records = freshest(&args.which, records, &job)?;
    check(args, &records, &job)?;
    let (out, has_tasks) = (BufWriter::new(io::stdout().lock()), job.summary.tasks.is_some());
    let mut printer = Printer {
        args,
        out,
        has_tasks,
        is_partial: false,
        is_damaged: false,
        attempt: None,
        open_line: None,
    };
    // The order of the results is known only once the job has ended.
    while args.results
        && args.follow
        && !records.find(Some(&job.summary.uid))?.summary.phase.has_ended()
    {
        std::thread::sleep(LOOK_EVERY);
    }
    let options =
        LogOptions { rank: args.rank, attempt: args.attempt, follow: args.follow && !args.results };
    read(&records, &job.summary, &options, |entry| match entry {
        Some(entry) => printer.print(entry),
        None => printer.out.flush(),
    })?;
    if printer.is_damaged {
        say("remuster: some stored output is damaged; run the batch again to replace it");
    }
    let is_short = printer.is_damaged || (args.results && printer.is_partial);
    Ok(if is_short { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// Prefers the server for a job on a cluster, since only the server can fetch what its pods have printed.
fn freshest(which: &Which, records: Records, job: &Listed) -> Result<Records> {
    let client = job.mirrored.then(|| which.server.any()).transpose()?.flatten();
    Ok(client.map_or(records, |client| Records::Server(Box::new(client))))
}

/// The last lines of a job's output.
pub fn ending(which: &Which, records: Records, job: &Listed, lines_max: usize) -> Result<Excerpt> {
    let mut collector = Collector::new(Wanted { lines_max, ..Wanted::default() });
    read(&freshest(which, records, job)?, &job.summary, &LogOptions::default(), |entry| {
        entry.into_iter().for_each(|entry| collector.take(entry));
        Ok(())
    })?;
    Ok(collector.finish())
}

/// Follows a job's log, and writes each stream to the same stream of this process.
pub fn to_console(uid: &Uid) -> Result<()> {
    let options = LogOptions { follow: true, ..LogOptions::default() };
    let records = Records::home()?;
    read(&records, &records.report(uid)?.job, &options, |entry| match entry {
        Some(Entry::Record(record)) if matches!(record.source, Source::Stdout { .. }) => {
            io::stdout().write_all(&record.bytes)
        }
        Some(Entry::Record(record)) => io::stderr().write_all(&record.bytes),
        _ => io::stdout().flush(),
    })
}

/// Passes the log's entries to `take`, and `None` whenever it has caught up.
fn read(
    records: &Records,
    job: &Summary,
    options: &LogOptions,
    mut take: impl FnMut(Option<&Entry>) -> io::Result<()>,
) -> Result<()> {
    let uid = &job.uid;
    match records {
        Records::Home(_, None) => Ok(()),
        Records::Home(home, Some(database)) => {
            let more = || Ok(options.follow && !database.is_over(uid).map_err(io::Error::other)?);
            let wanted = |entry: &Entry| entry.is_of(options.rank, options.attempt);
            let followed = log::follow(home, job, more, |entry| {
                if entry.is_none_or(wanted) { take(entry) } else { Ok(()) }
            });
            followed.map_err(|error| match error.kind() {
                io::ErrorKind::Other => {
                    Error::input(error, "check its permissions, or upgrade remuster")
                }
                _ => error.into(),
            })
        }
        Records::Server(client) => {
            client.stream(&with_query(&job_path(uid, "/logs"), options), |lines: Vec<Line>| {
                lines.into_iter().try_for_each(|line| take(Some(&line.into())))?;
                take(None)
            })
        }
    }
}

fn check(args: &Args, records: &Records, found: &Listed) -> Result<()> {
    let job = &found.summary;
    if found.logs_pruned {
        say("remuster: this job's logs were deleted to stay within REMUSTER_HOME_LOG_LIMIT");
    }
    let beyond = |wanted: Option<u32>, count: u32, noun: &str| match wanted {
        Some(wanted) if wanted >= count => Err(Error::input(
            format!(
                "{} has {}, so there is no {noun} {wanted}",
                job.name,
                describe::counted(count, noun)
            ),
            format!("count {noun}s from 0"),
        )),
        _ => Ok(()),
    };
    let attempts = records.report(&job.uid)?.attempt_history;
    let world_size_max = attempts.iter().map(|a| a.world_size).fold(job.world_size, u32::max);
    match job.tasks {
        Some(tasks) => beyond(args.rank, tasks.total, "task")?,
        None if args.results => {
            return Err(Error::input(
                format!("{} is not a job of tasks", job.name),
                "leave out --results",
            ));
        }
        None => beyond(args.rank, world_size_max, "rank")?,
    }
    beyond(args.attempt.filter(|_| job.phase.has_ended() || !args.follow), job.attempts, "attempt")
}

struct Printer<'a, W> {
    args: &'a Args,
    out: W,
    has_tasks: bool,
    is_partial: bool,
    is_damaged: bool,
    attempt: Option<u32>,
    /// The source whose last line is unfinished.
    open_line: Option<Source>,
}

impl<W: Write> Printer<'_, W> {
    fn print(&mut self, entry: &Entry) -> io::Result<()> {
        if let Entry::Partial(Record { source: Source::Result { .. }, bytes, .. }) = entry {
            self.is_damaged |= bytes.ends_with(DAMAGED.as_bytes());
        }
        let record = match entry {
            Entry::Record(record @ Record { source: Source::Stdout { .. }, .. })
                if self.args.results =>
            {
                return self.out.write_all(&record.bytes);
            }
            Entry::Partial(record @ Record { source: Source::Remuster, .. }) if !self.args.json => {
                self.is_partial = true;
                return self.out.flush().and_then(|()| io::stderr().write_all(&record.bytes));
            }
            Entry::Record(_) | Entry::Partial(_) if self.args.results => return Ok(()),
            Entry::Record(record) | Entry::Partial(record) => record,
            Entry::Gap => {
                return self.separator("output was dropped here to stay within --log-limit");
            }
        };
        if self.args.json {
            let json = |line| writeln!(self.out, "{}", serde_json::to_string(&line)?);
            return Line::all(entry).into_iter().try_for_each(json);
        }
        let is_partial = matches!(entry, Entry::Partial(_));
        // Tasks are shown in list order, whichever attempt ran them, so they get no separators.
        if self
            .attempt
            .replace(record.attempt)
            .is_some_and(|before| before != record.attempt && !self.has_tasks)
        {
            self.separator(&format!("attempt {}", record.attempt))?;
        }
        if self.args.rank.is_some() && is_partial {
            self.out.flush()?;
            return io::stderr().write_all(&record.bytes);
        } else if self.args.rank.is_some() {
            return self.out.write_all(&record.bytes);
        }
        for line in record.bytes.split_inclusive(|&byte| byte == b'\n') {
            if self.open_line != Some(record.source) {
                self.close_line()?;
                if let Some(rank) = record.source.rank() {
                    write!(self.out, "[{rank}{}] ", if is_partial { ", partial" } else { "" })?;
                }
            }
            self.out.write_all(line)?;
            self.open_line = (!line.ends_with(b"\n")).then_some(record.source);
        }
        Ok(())
    }

    /// Prints a separator line, on standard error if standard output must stay exact.
    fn separator(&mut self, text: &str) -> io::Result<()> {
        if self.args.json || self.args.results || self.args.rank.is_some() {
            self.out.flush()?;
            say(&format!("--- {text} ---"));
            return Ok(());
        }
        self.close_line()?;
        writeln!(self.out, "--- {text} ---")
    }

    fn close_line(&mut self) -> io::Result<()> {
        self.open_line.take().map_or(Ok(()), |_| self.out.write_all(b"\n"))
    }
}
