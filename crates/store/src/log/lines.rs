//! A job's output as lines of text, and as it comes.

use std::io;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use remuster_core::Time;
use remuster_core::model::record::Summary;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Entry, Reader, Record, Runs, Source};
use crate::Home;
use crate::tasks::Numbers;

/// Polling also works on NFS, where another host's writes raise no event.
const FOLLOW_EVERY: Duration = Duration::from_millis(100);

/// A line, or the part of one that has been written so far.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Line {
    pub time_ms: Time,
    pub attempt: u32,
    pub rank: Option<u32>,
    pub stream: Stream,
    pub text: String,
    /// The line's exact bytes, if they are not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base64: Option<String>,
    /// Whether the line is from a run of a task that has not succeeded.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub partial: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Stream {
    Remuster,
    Stdout,
    Stderr,
    /// Output was dropped here to keep the log within its limit.
    Gap,
}

impl Line {
    pub fn all(entry: &Entry) -> Vec<Line> {
        let (Entry::Record(record) | Entry::Partial(record)) = entry else {
            return vec![Line {
                time_ms: Time(0),
                attempt: 0,
                rank: None,
                stream: Stream::Gap,
                text: String::new(),
                base64: None,
                partial: false,
            }];
        };
        let line = |bytes| Line {
            time_ms: record.time,
            attempt: record.attempt,
            rank: record.source.rank(),
            stream: match record.source {
                Source::Remuster | Source::Result { .. } => Stream::Remuster,
                Source::Stdout { .. } => Stream::Stdout,
                Source::Stderr { .. } => Stream::Stderr,
            },
            text: String::from_utf8_lossy(bytes).into_owned(),
            base64: str::from_utf8(bytes).is_err().then(|| BASE64_STANDARD.encode(bytes)),
            partial: matches!(entry, Entry::Partial(_)),
        };
        record.bytes.split_inclusive(|&byte| byte == b'\n').map(line).collect()
    }
}

impl From<Line> for Entry {
    fn from(line: Line) -> Entry {
        let source = match (line.stream, line.rank.unwrap_or(0)) {
            (Stream::Gap, _) => return Entry::Gap,
            (Stream::Remuster, rank) if line.partial && line.rank.is_some() => {
                Source::Result { rank }
            }
            (Stream::Remuster, _) => Source::Remuster,
            (Stream::Stdout, rank) => Source::Stdout { rank },
            (Stream::Stderr, rank) => Source::Stderr { rank },
        };
        let Line { time_ms: time, attempt, text, base64, partial, .. } = line;
        let exact = base64.and_then(|own| BASE64_STANDARD.decode(own).ok());
        let record = Record { time, attempt, source, bytes: exact.unwrap_or(text.into()) };
        if partial { Entry::Partial(record) } else { Entry::Record(record) }
    }
}

impl Entry {
    /// Whether it belongs to this rank and this attempt, as far as they are given.
    pub fn is_of(&self, rank: Option<u32>, attempt: Option<u32>) -> bool {
        let (Entry::Record(record) | Entry::Partial(record)) = self else { return true };
        (rank.is_none() || record.source.rank() == rank)
            && attempt.is_none_or(|attempt| attempt == record.attempt)
    }
}

/// Passes each entry of a job's log to `take`, and `None` whenever it has caught up. It waits for further
/// entries for as long as `more` returns true. In a batch, each poll gives the tasks that have ended since
/// the last, in order. Unless all tasks have succeeded, a final partial entry from remuster says so.
pub fn follow(
    home: &Home,
    job: &Summary,
    mut more: impl FnMut() -> io::Result<bool>,
    mut take: impl FnMut(Option<&Entry>) -> io::Result<()>,
) -> io::Result<()> {
    let logs = home.logs(&job.uid);
    let (mut reader, mut runs) = (Reader::new(&logs), Runs::new(&logs));
    let unreadable = |error| io::Error::other(format!("cannot read {}: {error}", logs.display()));
    let numbers = job.tasks.map(|_| Numbers::read(&home.task_list(&job.uid)));
    let numbers = numbers.transpose().map_err(unreadable)?;
    loop {
        // Ask before reading, so that the job's last output is not missed.
        let more = more()?;
        if let Some(numbers) = &numbers {
            runs.in_order(numbers, !more, |entry| take(Some(&entry)))?;
            // Only what has been read shows whether it is all.
            let total = numbers.count().unwrap_or(job.tasks.unwrap_or_default().total as usize);
            if !more && runs.succeeded() < total {
                let text = format!(
                    "remuster: this is partial: it has the results of {} of {total} tasks\n",
                    runs.succeeded()
                );
                let (time, attempt) =
                    (job.ended_at_ms.unwrap_or(job.created_at_ms), job.attempts.saturating_sub(1));
                take(Some(&Entry::Partial(Record {
                    time,
                    attempt,
                    source: Source::Remuster,
                    bytes: text.into(),
                })))?;
            }
        } else {
            while let Some(entry) = reader.read().map_err(unreadable)? {
                take(Some(&entry))?;
            }
        }
        take(None)?;
        if !more {
            return Ok(());
        }
        std::thread::sleep(FOLLOW_EVERY);
    }
}
