//! A job's output as lines of text, and as it comes.

use std::io;
use std::path::Path;
use std::time::Duration;

use remuster_core::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Entry, Reader, Record, Source};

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
        let Entry::Record(record) = entry else {
            return vec![Line {
                time_ms: Time(0),
                attempt: 0,
                rank: None,
                stream: Stream::Gap,
                text: String::new(),
            }];
        };
        let line = |bytes| Line {
            time_ms: record.time,
            attempt: record.attempt,
            rank: record.source.rank(),
            stream: match record.source {
                Source::Remuster => Stream::Remuster,
                Source::Stdout { .. } => Stream::Stdout,
                Source::Stderr { .. } => Stream::Stderr,
            },
            text: String::from_utf8_lossy(bytes).into_owned(),
        };
        record.bytes.split_inclusive(|&byte| byte == b'\n').map(line).collect()
    }
}

impl From<Line> for Entry {
    fn from(line: Line) -> Entry {
        let source = match (line.stream, line.rank.unwrap_or(0)) {
            (Stream::Gap, _) => return Entry::Gap,
            (Stream::Remuster, _) => Source::Remuster,
            (Stream::Stdout, rank) => Source::Stdout { rank },
            (Stream::Stderr, rank) => Source::Stderr { rank },
        };
        Entry::Record(Record {
            time: line.time_ms,
            attempt: line.attempt,
            source,
            bytes: line.text.into(),
        })
    }
}

impl Entry {
    /// Whether it belongs to this rank and this attempt, as far as they are given.
    pub fn is_of(&self, rank: Option<u32>, attempt: Option<u32>) -> bool {
        let Entry::Record(record) = self else { return true };
        (rank.is_none() || record.source.rank() == rank)
            && attempt.is_none_or(|attempt| attempt == record.attempt)
    }
}

/// Gives `take` each entry, and `None` whenever it has caught up. It waits for further ones for as
/// long as `more` says that there may be some.
pub fn follow(
    logs: &Path,
    mut more: impl FnMut() -> io::Result<bool>,
    mut take: impl FnMut(Option<&Entry>) -> io::Result<()>,
) -> io::Result<()> {
    let mut reader = Reader::new(logs);
    let unreadable = |error| io::Error::other(format!("cannot read {}: {error}", logs.display()));
    loop {
        // Asked before reading, so that the job's last words are not missed.
        let more = more()?;
        while let Some(entry) = reader.read().map_err(unreadable)? {
            take(Some(&entry))?;
        }
        take(None)?;
        if !more {
            return Ok(());
        }
        std::thread::sleep(FOLLOW_EVERY);
    }
}
