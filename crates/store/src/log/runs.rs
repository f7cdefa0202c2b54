//! The log of a job of tasks, by runs: what one task printed on one node, and how it then ended.
//!
//! This is also the record of what has finished. A result follows its output in the same file, so
//! one that survives a crash is whole.
//!
//! A success is provisional until its writer has sealed it, or has died. Until then the writer can
//! take it back with a second result.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use remuster_core::batch::TASKS_MAX;

use super::{Entry, HEADER_BYTES, MAGIC, RECORD_BYTES_MAX, Record, Source};
use super::{check_magic, directory_name, listing, numbered, segment_path};
use crate::tasks::Numbers;

/// The first byte of a result. The rest says how the task ended, in words.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub enum Mark {
    Succeeded = b'=',
    Failed = b'!',
    /// It has failed, and has a try left.
    Deferred = b'~',
    Stopped = b'-',
}

/// The first byte of a seal, which has the shape of a result. The rest is the tasks' ids.
const SEAL: u8 = b'#';

/// The bytes of the records that seal the successes of these tasks.
pub fn seals(tasks: &[u32]) -> impl Iterator<Item = Vec<u8>> {
    let ids = |tasks: &[u32]| tasks.iter().flat_map(|id| id.to_le_bytes()).collect::<Vec<_>>();
    tasks.chunks(RECORD_BYTES_MAX / 8).map(move |tasks| [vec![SEAL], ids(tasks)].concat())
}

#[derive(Debug)]
pub struct Run {
    /// The task's id.
    pub task: u32,
    pub attempt: u32,
    /// `None` if it still runs, or was lost with its node.
    pub mark: Option<Mark>,
    /// Each of its records, by segment and offset.
    places: Vec<(u32, u64)>,
}

impl Run {
    pub fn has_output(&self) -> bool {
        self.places.len() > usize::from(self.mark.is_some_and(|mark| mark != Mark::Succeeded))
    }
}

pub enum Found {
    Notice(Record),
    Run(Run),
}

/// Reads what has been added since it last looked, and holds no output in memory.
pub struct Runs {
    logs: PathBuf,
    prefix: String,
    /// Each with the end of its last whole record.
    segments: Vec<(PathBuf, u64)>,
    known: BTreeMap<PathBuf, u32>,
    /// By the writer's first segment, and the task.
    open: HashMap<(u32, u32), Run>,
    unsealed: BTreeMap<(u32, u32), Run>,
    /// The segment that output was last read from.
    reading: Option<(u32, File)>,
    /// By number, whether `in_order` has passed on a task's success.
    whole: Vec<bool>,
    /// The number of the only task that `in_order` is to pass on.
    pub only: Option<u32>,
}

impl Runs {
    pub fn new(logs: &Path) -> Runs {
        let (prefix, segments, known, open, unsealed, reading, whole, only) = Default::default();
        Runs {
            logs: logs.to_owned(),
            prefix,
            segments,
            known,
            open,
            unsealed,
            reading,
            whole,
            only,
        }
    }

    /// Only those of the writers whose names begin so.
    pub fn of_node(logs: &Path, node: &str) -> Runs {
        Runs { prefix: directory_name(node), ..Runs::new(logs) }
    }

    /// Gives `take` the notices and the ended runs that are new. If the writers are `gone`, so that
    /// no seal is to be waited for, their provisional successes count.
    pub fn scan(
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
                self.segments.extend((segment == count).then_some((path, 0)));
                self.scan_segment(*writer.get_or_insert(segment), segment, &mut take)?;
            }
        }
        let left = if gone { std::mem::take(&mut self.unsealed) } else { BTreeMap::new() };
        left.into_values().try_for_each(|run| take(self, Found::Run(run)))
    }

    fn scan_segment(
        &mut self,
        writer: u32,
        segment: u32,
        take: &mut impl FnMut(&mut Runs, Found) -> io::Result<()>,
    ) -> io::Result<()> {
        let (path, mut offset) = self.segments[segment as usize].clone();
        // On NFS, only to open a file is sure to show its present length.
        let mut file = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            file => BufReader::new(file?),
        };
        let length = file.get_ref().metadata()?.len();
        if offset == 0 && length >= MAGIC.len() as u64 {
            check_magic(&mut file)?;
            offset = MAGIC.len() as u64;
        }
        file.seek(SeekFrom::Start(offset))?;
        let mut header = [0; HEADER_BYTES];
        while offset > 0 && offset + HEADER_BYTES as u64 <= length {
            file.read_exact(&mut header)?;
            let Some((mut record, size)) = Record::heading(&header) else { break };
            let end = offset + (HEADER_BYTES + size) as u64;
            if end > length {
                break;
            }
            if matches!(record.source, Source::Stdout { .. } | Source::Stderr { .. }) {
                file.seek_relative(size as i64)?;
            } else {
                record.bytes.resize(size, 0);
                file.read_exact(&mut record.bytes)?;
            }
            let place = (segment, std::mem::replace(&mut offset, end));
            self.segments[segment as usize].1 = end;
            if let (Source::Result { .. }, [SEAL, ids @ ..]) = (record.source, &record.bytes[..]) {
                for &id in ids.as_chunks().0 {
                    let run = self.unsealed.remove(&(writer, u32::from_le_bytes(id)));
                    run.map(|run| take(self, Found::Run(run))).transpose()?;
                }
            } else if let Some(found) = self.file_away(writer, place, record) {
                take(self, found)?;
            }
        }
        Ok(())
    }

    fn file_away(&mut self, writer: u32, place: (u32, u64), record: Record) -> Option<Found> {
        let Some(task) = record.source.rank() else { return Some(Found::Notice(record)) };
        let fresh = || Run { task, attempt: record.attempt, mark: None, places: Vec::new() };
        let key = (writer, task);
        let mut run =
            self.open.remove(&key).or_else(|| self.unsealed.remove(&key)).unwrap_or_else(fresh);
        if !matches!(record.source, Source::Result { .. }) {
            run.places.push(place);
            self.open.insert(key, run);
            return None;
        }
        let marks = [Mark::Succeeded, Mark::Failed, Mark::Deferred];
        let mark = marks.into_iter().find(|&mark| record.bytes[0] == mark as u8);
        run.mark = mark.or(Some(Mark::Stopped));
        if mark == Some(Mark::Succeeded) {
            self.unsealed.insert(key, run);
            return None;
        }
        run.places.push(place);
        Some(Found::Run(run))
    }

    /// Gives `take` the run as the task with this number. Unless it has succeeded, all of it is
    /// partial, and a last line says why.
    pub fn replay(
        &mut self,
        run: &Run,
        number: u32,
        mut take: impl FnMut(Entry) -> io::Result<()>,
    ) -> io::Result<()> {
        let verdict = |record: Record, how: &str| {
            let bytes = format!("remuster: the output of task {number} is partial: {how}\n").into();
            Entry::Partial(Record { source: Source::Result { rank: number }, bytes, ..record })
        };
        for (position, &place) in run.places.iter().enumerate() {
            let mut record = self.read(place)?;
            let last =
                (run.mark.is_none() && position + 1 == run.places.len()).then(|| record.clone());
            take(match &mut record.source {
                Source::Stdout { rank } | Source::Stderr { rank } => {
                    *rank = number;
                    let is_whole = run.mark == Some(Mark::Succeeded);
                    if is_whole { Entry::Record(record) } else { Entry::Partial(record) }
                }
                _ => {
                    let how = String::from_utf8_lossy(&record.bytes[1..]).into_owned();
                    verdict(record, how.trim_end())
                }
            })?;
            last.map(|last| take(verdict(last, "it has no result"))).transpose()?;
        }
        Ok(())
    }

    fn read(&mut self, (segment, offset): (u32, u64)) -> io::Result<Record> {
        // A file that was opened before it grew may not show that, on NFS.
        let is_current = |(open, file): &(u32, File)| {
            let end = self.segments[segment as usize].1;
            *open == segment && file.metadata().is_ok_and(|own| own.len() >= end)
        };
        let file = match self.reading.take().filter(is_current) {
            Some((_, file)) => file,
            None => File::open(&self.segments[segment as usize].0)?,
        };
        let mut header = [0; HEADER_BYTES];
        file.read_exact_at(&mut header, offset)?;
        let mut record = Record::decode(&header).ok_or(io::ErrorKind::InvalidData)?;
        file.read_exact_at(&mut record.bytes, offset + HEADER_BYTES as u64)?;
        self.reading = Some((segment, file));
        Ok(record)
    }

    fn is_repeat(&mut self, run: &Run, numbers: &Numbers) -> bool {
        let number = numbers.of(run.task).filter(|&number| number < TASKS_MAX);
        let Some(number) = number.filter(|_| run.mark == Some(Mark::Succeeded)) else {
            return false;
        };
        self.whole.resize(self.whole.len().max(number as usize + 1), false);
        std::mem::replace(&mut self.whole[number as usize], true)
    }

    /// How many tasks `in_order` has passed on as succeeded.
    pub fn succeeded(&self) -> usize {
        self.whole.iter().filter(|&&whole| whole).count()
    }

    /// Gives `take` the notices, and then all runs so far in the order of their tasks. Of a task
    /// that has succeeded twice, one run is left out. With `unended`, those without a result count.
    pub fn in_order(
        &mut self,
        numbers: &Numbers,
        unended: bool,
        mut take: impl FnMut(Entry) -> io::Result<()>,
    ) -> io::Result<()> {
        let (mut notices, mut runs) = (Vec::new(), Vec::new());
        self.scan(unended, |own, found| {
            match found {
                Found::Notice(record) => notices.push(record),
                Found::Run(run) if own.is_repeat(&run, numbers) || run.places.is_empty() => {}
                Found::Run(run) => runs.push(run),
            }
            Ok(())
        })?;
        runs.extend(self.open.extract_if(|_, _| unended).map(|(_, run)| run));
        notices.sort_by_key(|record| record.time);
        notices.into_iter().try_for_each(|record| take(Entry::Record(record)))?;
        let is_whole = |run: &Run| run.mark == Some(Mark::Succeeded);
        runs.sort_by_key(|run| (numbers.of(run.task), is_whole(run), run.attempt));
        for run in runs {
            let number =
                numbers.of(run.task).filter(|&own| self.only.is_none_or(|only| only == own));
            number.map(|number| self.replay(&run, number, &mut take)).transpose()?;
        }
        Ok(())
    }
}
