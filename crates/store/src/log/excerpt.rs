//! A few lines of a job's output, for a page, at a cost that does not grow with the log.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::time::Duration;

use remuster_core::Time;
use remuster_core::model::record::Summary;
use remuster_core::text::{as_on_terminal, clipped};

use super::reader::Segment;
use super::{Entry, Record, Runs, Source, listing, numbered, segment_path};
use crate::Home;
use crate::tasks::Numbers;

const LINE_CHARS_MAX: usize = 2000;
/// How much of an unfinished line is kept. A progress bar may go on for gigabytes.
const OPEN_BYTES_MAX: usize = 16 << 10;
const SEARCHED_BYTES_MAX: u64 = 256 << 20;
/// The allowance for clock skew, since a file's modification time may come from another clock than its
/// records' times.
const SKEW: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Wanted {
    pub rank: Option<u32>,
    pub attempt: Option<u32>,
    /// The text that a line must contain, ignoring case.
    pub text: String,
    /// Of a batch, only the tasks that have failed.
    pub only_failed: bool,
    pub lines_max: usize,
}

/// A line as a terminal would leave it.
#[derive(Debug, PartialEq)]
pub struct Shown {
    pub time: Time,
    pub attempt: u32,
    pub source: Source,
    /// Whether the line is from a run of a task that has not succeeded.
    pub partial: bool,
    pub text: String,
}

#[derive(Debug, Default)]
pub struct Excerpt {
    pub lines: Vec<Shown>,
    /// Whether these are the first lines that match, as for a batch, and not the last.
    pub is_head: bool,
    /// Whether further lines match, or might.
    pub has_more: bool,
    /// Whether the search stopped before it had enough lines or had seen them all.
    pub gave_up: bool,
    /// Whether output has been dropped to keep the log within its limit.
    pub has_gap: bool,
}

/// Keeps the last of the lines that are wanted.
pub struct Collector {
    wanted: Wanted,
    is_by_time: bool,
    /// Segments come newest first, and the lines of each oldest first.
    kept: BTreeMap<(Time, Reverse<u32>, u64), (Record, bool)>,
    open: BTreeMap<(Source, u32, bool), Record>,
    segment: u32,
    count: u64,
    excerpt: Excerpt,
}

impl Collector {
    /// A collector for entries that arrive in the order in which they are to be shown.
    pub fn new(wanted: Wanted) -> Collector {
        let wanted = Wanted { text: wanted.text.to_lowercase(), ..wanted };
        let (is_by_time, kept, open, segment, count, excerpt) = Default::default();
        Collector { wanted, is_by_time, kept, open, segment, count, excerpt }
    }

    pub fn take(&mut self, entry: &Entry) {
        let (record, partial) = match entry {
            _ if !entry.is_of(self.wanted.rank, self.wanted.attempt) => return,
            Entry::Gap => return self.excerpt.has_gap = true,
            Entry::Record(record) => (record, false),
            Entry::Partial(record) => (record, true),
        };
        // A task's last line may lack its newline, and must not be held back until after all other tasks.
        let key = (record.source, record.attempt, partial);
        if matches!(record.source, Source::Result { .. }) || self.excerpt.is_head {
            let is_over =
                |(other, ..): &(Source, u32, bool), _: &mut Record| *other != record.source;
            let over: Vec<_> = self.open.extract_if(.., is_over).collect();
            over.into_iter().for_each(|((.., partial), line)| self.keep(line, partial));
        }
        for part in record.bytes.split_inclusive(|&byte| byte == b'\n') {
            let mut bytes = self.open.remove(&key).map(|open| open.bytes).unwrap_or_default();
            if bytes.len() > OPEN_BYTES_MAX && part.contains(&b'\r') {
                bytes.clear();
            }
            if bytes.len() <= OPEN_BYTES_MAX {
                bytes.extend(part);
            }
            let line = Record { bytes, ..*record };
            match part.ends_with(b"\n") {
                true => self.keep(line, partial),
                false => drop(self.open.insert(key, line)),
            }
        }
    }

    fn keep(&mut self, line: Record, partial: bool) {
        let Wanted { text, lines_max, .. } = &self.wanted;
        if !text.is_empty() && !as_on_terminal(&line.bytes).to_lowercase().contains(text) {
            return;
        }
        self.count += 1;
        let time = if self.is_by_time { line.time } else { Time(0) };
        self.kept.insert((time, Reverse(self.segment), self.count), (line, partial));
        if self.kept.len() > *lines_max {
            self.excerpt.has_more = true;
            drop(if self.excerpt.is_head { self.kept.pop_last() } else { self.kept.pop_first() });
        }
    }

    fn close_lines(&mut self) {
        for ((.., partial), line) in std::mem::take(&mut self.open) {
            self.keep(line, partial);
        }
    }

    pub fn finish(mut self) -> Excerpt {
        self.close_lines();
        let shown = |(Record { time, attempt, source, bytes }, partial)| {
            let text = clipped(&as_on_terminal(&bytes), LINE_CHARS_MAX);
            Shown { time, attempt, source, partial, text }
        };
        Excerpt { lines: self.kept.into_values().map(shown).collect(), ..self.excerpt }
    }

    fn read_newest(&mut self, logs: &Path) -> io::Result<()> {
        let mut segments = Vec::new();
        for node in listing(logs)? {
            let numbers = numbered(listing(&node)?);
            self.excerpt.has_gap |= numbers.windows(2).any(|pair| pair[0] + 1 < pair[1]);
            for number in numbers {
                let path = segment_path(&node, number);
                // The segment's writer may have just deleted it.
                let Ok(file) = path.metadata() else { continue };
                let age = file.modified()?.duration_since(std::time::UNIX_EPOCH);
                segments.push((Time(0) + age.unwrap_or_default(), number, file.len(), path));
            }
        }
        segments.sort_unstable();
        let mut searched = 0;
        for (written_at, number, bytes, path) in segments.into_iter().rev() {
            let oldest = self.kept.first_key_value().map(|((time, ..), _)| *time);
            if self.excerpt.has_more && oldest.is_some_and(|at| written_at + SKEW < at) {
                break;
            } else if searched > SEARCHED_BYTES_MAX {
                (self.excerpt.gave_up, self.excerpt.has_more) = (!self.excerpt.has_more, true);
                break;
            }
            let Some(mut segment) = Segment::open(&path, number)? else { continue };
            while let Some(record) = segment.next()? {
                self.take(&Entry::Record(record));
            }
            self.close_lines();
            (self.segment, searched) = (self.segment + 1, searched + bytes);
        }
        Ok(())
    }

    fn read_tasks(&mut self, logs: &Path, numbers: &Numbers) -> io::Result<()> {
        let (mut runs, mut searched) = (Runs::new(logs), 0);
        (runs.only, runs.only_failed) = (self.wanted.rank, self.wanted.only_failed);
        let read = runs.in_order(numbers, true, |entry| {
            if let Entry::Record(record) | Entry::Partial(record) = &entry {
                searched += record.bytes.len() as u64;
            }
            if !self.wanted.only_failed || matches!(entry, Entry::Partial(_)) {
                self.take(&entry);
            }
            self.excerpt.gave_up = searched > SEARCHED_BYTES_MAX;
            self.excerpt.has_more |= self.excerpt.gave_up;
            if self.excerpt.has_more { Err(io::ErrorKind::Interrupted.into()) } else { Ok(()) }
        });
        if self.excerpt.has_more { Ok(()) } else { read }
    }
}

pub fn excerpt(home: &Home, job: &Summary, wanted: Wanted) -> io::Result<Excerpt> {
    let (logs, mut collector) = (home.logs(&job.uid), Collector::new(wanted));
    if job.tasks.is_some() {
        collector.excerpt.is_head = true;
        collector.read_tasks(&logs, &Numbers::read(&home.task_list(&job.uid))?)?;
    } else {
        collector.is_by_time = true;
        collector.read_newest(&logs)?;
    }
    Ok(collector.finish())
}
