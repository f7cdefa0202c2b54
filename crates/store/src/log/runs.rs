//! Reads a batch's log as *runs*. A run is what one task printed on one node, and how it then ended.
//!
//! The log is also the record of what has finished. A result follows its output in the same file, and a
//! success states how many bytes that output had. It counts only if they are all there, and intact.
//!
//! A success is provisional until its writer has confirmed it, or has died. Until then the writer can retract
//! it with a second result.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use remuster_core::Time;
use remuster_core::model::batch::TASKS_MAX;

use super::scanner::{Scanned, Scanner, Segment};
use super::{Entry, RECORD_BYTES_MAX, Record, Source};
use super::{directory_name, listing, numbered, segment_path};
use crate::tasks::Numbers;

/// How a run ended, stored as the first byte of its result. The rest of the result describes a failure, or
/// for a success gives the number of bytes printed.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub enum RunEnd {
    Succeeded = b'=',
    Failed = b'!',
    /// The task has failed, and has a try left.
    Deferred = b'~',
    Stopped = b'-',
    /// The task has succeeded, but its stored output is damaged. Only a reader produces this value.
    Damaged = b'?',
}

/// How the last line of a [`RunEnd::Damaged`] run ends.
pub const DAMAGED: &str = "what was stored of it is damaged\n";

/// The bytes of the record that begins a run, which has the shape of a result.
pub const BEGIN: &[u8] = b">";

/// The first byte of a confirmation, which has the shape of a result. The rest is the tasks' ids.
const CONFIRM: u8 = b'#';

/// The bytes of the records that confirm the successes of these tasks.
pub fn confirmations(tasks: &[u32]) -> impl Iterator<Item = Vec<u8>> {
    let ids = |tasks: &[u32]| tasks.iter().flat_map(|id| id.to_le_bytes()).collect::<Vec<_>>();
    tasks.chunks(RECORD_BYTES_MAX / 8).map(move |tasks| [vec![CONFIRM], ids(tasks)].concat())
}

#[derive(Debug)]
pub struct Run {
    /// The task's id.
    pub task: u32,
    pub attempt: u32,
    /// How the run ended, or `None` if it is still running or was lost with its node.
    pub run_end: Option<RunEnd>,
    /// The segment and offset of each of the run's records.
    places: Vec<(u32, u64)>,
    /// When its last record was written.
    time: Time,
    output_bytes: u64,
    /// Whether the run is a provisional success followed by damage, which may have destroyed its retraction.
    precedes_damage: bool,
}

impl Run {
    fn new(task: u32, record: &Record) -> Run {
        let (run_end, places, output_bytes, precedes_damage) = Default::default();
        let Record { attempt, time, .. } = *record;
        Run { task, attempt, run_end, places, time, output_bytes, precedes_damage }
    }

    pub fn has_output(&self) -> bool {
        self.output_bytes > 0
    }

    fn has_succeeded(&self) -> bool {
        self.run_end == Some(RunEnd::Succeeded)
    }
}

pub enum Found {
    Notice(Record),
    Run(Run),
}

/// Scans a batch's log incrementally, and holds no output in memory.
pub struct Runs {
    logs: PathBuf,
    prefix: String,
    segments: Vec<Segment>,
    known: BTreeMap<PathBuf, u32>,
    /// The runs that have no result yet, keyed by their writer's first segment and their task.
    open: HashMap<(u32, u32), Run>,
    unconfirmed: BTreeMap<(u32, u32), Run>,
    /// The segment that output was last read from.
    reading: Option<(u32, File)>,
    /// For each task number, whether `in_order` has passed on a success.
    whole: Vec<bool>,
    /// The number of the only task that `in_order` is to pass on.
    pub only: Option<u32>,
    /// Whether `in_order` is to pass on only the tasks that have failed, and never succeeded.
    pub only_failed: bool,
}

impl Runs {
    pub fn new(logs: &Path) -> Runs {
        let (prefix, segments, known, open, unconfirmed, reading, whole, only) = Default::default();
        Runs {
            logs: logs.to_owned(),
            prefix,
            segments,
            known,
            open,
            unconfirmed,
            reading,
            whole,
            only,
            only_failed: false,
        }
    }

    /// Reads only the logs of the writers whose names begin with `node`.
    pub fn of_node(logs: &Path, node: &str) -> Runs {
        Runs { prefix: directory_name(node), ..Runs::new(logs) }
    }

    /// The ids of the tasks that have begun to run, whatever has become of them.
    pub fn begun(mut self) -> io::Result<HashSet<u32>> {
        let mut begun = HashSet::new();
        self.scan_unverified(true, |_, found| {
            if let Found::Run(run) = found {
                begun.insert(run.task);
            }
            Ok(())
        })?;
        begun.extend(self.open.into_values().map(|run| run.task));
        Ok(begun)
    }

    /// Passes new notices and newly ended runs to `take`. If the writers are `gone`, no confirmation can
    /// come, so their provisional successes count.
    pub fn scan(
        &mut self,
        gone: bool,
        mut take: impl FnMut(&mut Runs, Found) -> io::Result<()>,
    ) -> io::Result<()> {
        self.scan_unverified(gone, |own, mut found| {
            if let Found::Run(run) = &mut found {
                own.verify(run)?;
            }
            take(own, found)
        })
    }

    /// Like [`Runs::scan`], but reads no output, so a success may yet prove to be damaged.
    fn scan_unverified(
        &mut self,
        gone: bool,
        mut take: impl FnMut(&mut Runs, Found) -> io::Result<()>,
    ) -> io::Result<()> {
        let is_wanted = |path: &PathBuf| {
            path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&self.prefix))
        };
        for directory in listing(&self.logs)?.into_iter().filter(is_wanted).collect::<Vec<_>>() {
            let mut writer = None;
            for path in
                numbered(listing(&directory)?).into_iter().map(|at| segment_path(&directory, at))
            {
                let count = self.segments.len() as u32;
                let segment = *self.known.entry(path.clone()).or_insert(count);
                self.segments.extend((segment == count).then(|| Segment::new(path)));
                self.scan_segment(*writer.get_or_insert(segment), segment, gone, &mut take)?;
            }
        }
        let left = if gone { std::mem::take(&mut self.unconfirmed) } else { BTreeMap::new() };
        left.into_values().try_for_each(|run| {
            let run_end = if run.precedes_damage { Some(RunEnd::Damaged) } else { run.run_end };
            take(self, Found::Run(Run { run_end, ..run }))
        })
    }

    fn scan_segment(
        &mut self,
        writer: u32,
        segment: u32,
        gone: bool,
        take: &mut impl FnMut(&mut Runs, Found) -> io::Result<()>,
    ) -> io::Result<()> {
        let known = self.segments[segment as usize].clone();
        let Some(mut scanner) = Scanner::open(known)? else { return Ok(()) };
        self.segments[segment as usize].has_checksums = scanner.segment.has_checksums;
        while let Some(scanned) = scanner.next(gone)? {
            self.segments[segment as usize].end = scanner.segment.end;
            if scanned.follows_damage {
                let own = self.unconfirmed.range_mut((writer, 0)..=(writer, u32::MAX));
                own.for_each(|(_, run)| run.precedes_damage = true);
            }
            let Record { source, bytes, .. } = &scanned.record;
            if let (Source::Result { .. }, [CONFIRM, ids @ ..]) = (source, &bytes[..]) {
                for &id in ids.as_chunks().0 {
                    let run = self.unconfirmed.remove(&(writer, u32::from_le_bytes(id)));
                    run.map(|run| take(self, Found::Run(run))).transpose()?;
                }
            } else if let Some(found) = self.file_away(writer, segment, scanned) {
                take(self, found)?;
            }
        }
        Ok(())
    }

    fn file_away(&mut self, writer: u32, segment: u32, scanned: Scanned) -> Option<Found> {
        let Scanned { record, offset, length, .. } = scanned;
        let Some(task) = record.source.rank() else { return Some(Found::Notice(record)) };
        let key = (writer, task);
        if !matches!(record.source, Source::Result { .. }) {
            let run = self.open.entry(key).or_insert_with(|| Run::new(task, &record));
            run.places.push((segment, offset));
            run.output_bytes += length as u64;
            run.time = record.time;
            return None;
        } else if record.bytes == BEGIN {
            return self.open.insert(key, Run::new(task, &record)).map(Found::Run);
        }
        let run = self.open.remove(&key).or_else(|| self.unconfirmed.remove(&key));
        let mut run = run.unwrap_or_else(|| Run::new(task, &record));
        let run_ends = [RunEnd::Succeeded, RunEnd::Failed, RunEnd::Deferred];
        let run_end = run_ends.into_iter().find(|&run_end| record.bytes[0] == run_end as u8);
        run.run_end = run_end.or(Some(RunEnd::Stopped));
        if !run.has_succeeded() {
            run.places.push((segment, offset));
            return Some(Found::Run(run));
        }
        // Version 2 of the format does not state the output's length.
        let stated = str::from_utf8(&record.bytes[1..]).ok().and_then(|n| n.trim().parse().ok());
        if stated.is_some_and(|stated: u64| stated != run.output_bytes) {
            return Some(Found::Run(Run { run_end: Some(RunEnd::Damaged), ..run }));
        }
        self.unconfirmed.insert(key, run);
        None
    }

    /// Reads the output of a success, and marks the run if any of that is damaged.
    fn verify(&mut self, run: &mut Run) -> io::Result<()> {
        if !run.has_succeeded() {
            return Ok(());
        }
        for &place in &run.places {
            if self.segments[place.0 as usize].has_checksums && self.read(place)?.is_none() {
                run.run_end = Some(RunEnd::Damaged);
                break;
            }
        }
        Ok(())
    }

    /// Passes a run's records to `take`, labelled as task `number`. Unless the run succeeded they are all
    /// partial, and a last line says why. A damaged run gives only that line.
    pub fn replay(
        &mut self,
        run: &Run,
        number: u32,
        mut take: impl FnMut(Entry) -> io::Result<()>,
    ) -> io::Result<()> {
        let verdict = |time, how: &str| {
            let text =
                format!("remuster: the output of task {number} is partial: {}\n", how.trim());
            let source = Source::Result { rank: number };
            Entry::Partial(Record { time, attempt: run.attempt, source, bytes: text.into() })
        };
        if run.run_end == Some(RunEnd::Damaged) {
            return take(verdict(run.time, DAMAGED));
        }
        for &place in &run.places {
            let mut record = match self.read(place)? {
                Some(record) => record,
                None if run.has_succeeded() => {
                    return Err(io::Error::other(format!("task {number}'s output is damaged")));
                }
                None => continue,
            };
            take(match &mut record.source {
                Source::Stdout { rank } | Source::Stderr { rank } => {
                    *rank = number;
                    if run.has_succeeded() { Entry::Record(record) } else { Entry::Partial(record) }
                }
                _ => verdict(record.time, &String::from_utf8_lossy(&record.bytes[1..])),
            })?;
        }
        if run.run_end.is_none() && run.has_output() {
            take(verdict(run.time, "it has no result"))?;
        }
        Ok(())
    }

    /// Reads one record, or returns `None` if it is damaged.
    fn read(&mut self, (number, offset): (u32, u64)) -> io::Result<Option<Record>> {
        let segment = &self.segments[number as usize];
        // On NFS, a file that was opened before it grew may still show its old length.
        let is_current = |(open, file): &(u32, File)| {
            *open == number && file.metadata().is_ok_and(|own| own.len() >= segment.end)
        };
        let file = match self.reading.take().filter(is_current) {
            Some((_, file)) => file,
            None => File::open(&segment.path)?,
        };
        segment.read(&self.reading.insert((number, file)).1, offset)
    }

    /// Whether `in_order` has passed on the success of the task with this number.
    fn is_whole(&mut self, number: u32) -> &mut bool {
        self.whole.resize(self.whole.len().max(number as usize + 1), false);
        &mut self.whole[number as usize]
    }

    /// How many tasks `in_order` has passed on as succeeded.
    pub fn succeeded(&self) -> usize {
        self.whole.iter().filter(|&&whole| whole).count()
    }

    /// Passes the notices to `take`, and then all runs so far in the order of their tasks. Only one success
    /// of each task is passed, and a damaged one only if there is no other. With `unended`, runs without a
    /// result are included.
    pub fn in_order(
        &mut self,
        numbers: &Numbers,
        unended: bool,
        mut take: impl FnMut(Entry) -> io::Result<()>,
    ) -> io::Result<()> {
        let number_of = |run: &Run| numbers.of(run.task).filter(|&number| number < TASKS_MAX);
        let (mut notices, mut runs) = (Vec::new(), Vec::new());
        self.scan_unverified(unended, |own, found| {
            match found {
                Found::Notice(record) => notices.push(record),
                Found::Run(run) => match number_of(&run) {
                    Some(number) if run.has_succeeded() && !run.has_output() => {
                        *own.is_whole(number) = true
                    }
                    number => runs.extend(number.zip(Some(run))),
                },
            }
            Ok(())
        })?;
        let open = self.open.extract_if(|_, _| unended);
        runs.extend(open.filter_map(|(_, run)| Some((number_of(&run)?, run))));
        notices.sort_by_key(|record| record.time);
        notices.into_iter().try_for_each(|record| take(Entry::Record(record)))?;
        runs.sort_by_key(|(number, run)| (*number, run.has_succeeded(), run.attempt));
        runs.chunk_by_mut(|one, other| one.0 == other.0)
            .try_for_each(|own| self.replay_task(own, &mut take))
    }

    /// Replays the `runs` of one task, each of which is paired with that task's number.
    fn replay_task(
        &mut self,
        runs: &mut [(u32, Run)],
        mut take: impl FnMut(Entry) -> io::Result<()>,
    ) -> io::Result<()> {
        let number = runs[0].0;
        let has_failed = runs.iter().any(|(_, run)| run.run_end == Some(RunEnd::Failed))
            && !(*self.is_whole(number) || runs.iter().any(|(_, run)| run.has_succeeded()));
        if self.only.is_some_and(|only| only != number) || (self.only_failed && !has_failed) {
            *self.is_whole(number) |= runs.iter().any(|(_, run)| run.has_succeeded());
            return Ok(());
        }
        let mut damaged = None;
        for (_, run) in runs {
            self.verify(run)?;
            match run.run_end {
                Some(RunEnd::Damaged) => damaged = Some(run),
                Some(RunEnd::Succeeded) if std::mem::replace(self.is_whole(number), true) => {}
                _ => self.replay(run, number, &mut take)?,
            }
        }
        match damaged {
            Some(run) if !*self.is_whole(number) => self.replay(run, number, take),
            _ => Ok(()),
        }
    }
}
