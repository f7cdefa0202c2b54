//! `remuster logs`

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;
use std::time::Duration;

use remuster_store::log::{Entry, Reader, Record, Source};
use serde_json::json;

use super::{Found, Which, describe};
use crate::error::{Error, Result, say};

/// Polling also works on NFS, where another host's writes raise no event.
const FOLLOW_EVERY: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: Which,
    /// Only this rank, exactly as it wrote
    #[arg(long)]
    rank: Option<u32>,
    /// Only this attempt; the first is 0
    #[arg(long)]
    attempt: Option<u32>,
    /// Keep printing until the job ends
    #[arg(long, short)]
    follow: bool,
    /// Print a JSON object for each line
    #[arg(long)]
    json: bool,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    let found = args.which.find()?;
    check(args, &found)?;
    let Found { home, database, job } = found;
    let (uid, logs) = (&job.summary.uid, home.logs(&job.summary.uid));
    let unreadable = |error| {
        Error::input(
            format!("cannot read {}: {error}", logs.display()),
            "check its permissions, or upgrade remuster",
        )
    };
    let mut reader = Reader::new(&logs);
    let mut printer =
        Printer { args, out: BufWriter::new(io::stdout().lock()), attempt: None, open_line: None };
    loop {
        // Asked before reading, so that the job's last words are not missed.
        let more =
            args.follow && !database.is_over(uid).map_err(|error| Error::home(&home, error))?;
        while let Some(entry) = reader.read().map_err(unreadable)? {
            printer.print(&entry)?;
        }
        printer.out.flush()?;
        if !more {
            return Ok(ExitCode::SUCCESS);
        }
        std::thread::sleep(FOLLOW_EVERY);
    }
}

fn check(args: &Args, found: &Found) -> Result<()> {
    let job = &found.job.summary;
    if found.job.logs_pruned {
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
    let history =
        found.database.history(&job.uid).map_err(|error| Error::home(&found.home, error))?;
    let world_size_max =
        history.attempts.iter().map(|attempt| attempt.world_size).fold(job.world_size, u32::max);
    beyond(args.rank, world_size_max, "rank")?;
    beyond(args.attempt.filter(|_| job.phase.has_ended() || !args.follow), job.attempts, "attempt")
}

struct Printer<'a, W> {
    args: &'a Args,
    out: W,
    attempt: Option<u32>,
    /// Whose line is unfinished.
    open_line: Option<Source>,
}

impl<W: Write> Printer<'_, W> {
    fn print(&mut self, entry: &Entry) -> io::Result<()> {
        let record = match entry {
            Entry::Record(record) => record,
            Entry::Gap => return self.mark("output was dropped here to stay within --log-limit"),
        };
        let other_rank = self.args.rank.is_some() && record.source.rank() != self.args.rank;
        if other_rank || self.args.attempt.is_some_and(|attempt| attempt != record.attempt) {
            return Ok(());
        }
        if self.args.json {
            return self.print_json(record);
        }
        if self.attempt.replace(record.attempt).is_some_and(|before| before != record.attempt) {
            self.mark(&format!("attempt {}", record.attempt))?;
        }
        if self.args.rank.is_some() {
            return self.out.write_all(&record.bytes);
        }
        for line in record.bytes.split_inclusive(|&byte| byte == b'\n') {
            if self.open_line != Some(record.source) {
                self.close_line()?;
                if let Some(rank) = record.source.rank() {
                    write!(self.out, "[{rank}] ")?;
                }
            }
            self.out.write_all(line)?;
            self.open_line = (!line.ends_with(b"\n")).then_some(record.source);
        }
        Ok(())
    }

    fn print_json(&mut self, record: &Record) -> io::Result<()> {
        let stream = match record.source {
            Source::Remuster => "remuster",
            Source::Stdout { .. } => "stdout",
            Source::Stderr { .. } => "stderr",
        };
        for line in record.bytes.split_inclusive(|&byte| byte == b'\n') {
            let text = String::from_utf8_lossy(line);
            let object = json!({"time_ms": record.time, "attempt": record.attempt, "rank": record.source.rank(), "stream": stream, "text": text});
            writeln!(self.out, "{object}")?;
        }
        Ok(())
    }

    /// Marks a place in the history, on standard error if standard output must stay exact.
    fn mark(&mut self, text: &str) -> io::Result<()> {
        if self.args.json || self.args.rank.is_some() {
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
