//! The commands of a job of tasks, and which of them are left to run.
//!
//! The list starts with [`MAGIC`]. Each entry is `ID LEVEL COMMAND` and a NUL, in the order of the
//! tasks. A task keeps its id, by which the log knows it, for as long as its command stays the same.
//! One that has been taken out of the job has the level `-`, and comes last.
//!
//! Beside the list is the job's *agenda*, which is made anew at each start. For each task that is
//! to run, it has the `u64` offset and the `u32` length of its entry, and its `u32` number.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use remuster_core::batch::{Backlog, TaskCounts};

use crate::log::{Found, Mark, Runs};
use crate::write_whole;

const MAGIC: &[u8] = b"remuster-tasks 1\n";
const AGENDA_ENTRY_BYTES: usize = 16;

struct Entry<'a> {
    id: u32,
    level: Option<u32>,
    command: &'a str,
}

fn damaged() -> io::Error {
    io::Error::other("its list of tasks is damaged, or from a later remuster")
}

fn parse(bytes: &[u8]) -> io::Result<Entry<'_>> {
    let parts = || {
        let (id, rest) = str::from_utf8(bytes.strip_suffix(b"\0")?).ok()?.split_once(' ')?;
        let (level, command) = rest.split_once(' ')?;
        Some(Entry { id: id.parse().ok()?, level: level.parse().ok(), command })
    };
    parts().ok_or_else(damaged)
}

/// Gives `take` each task of the job, with the place of its entry.
fn each(list: &Path, mut take: impl FnMut(Entry, u64, usize) -> io::Result<()>) -> io::Result<()> {
    let (mut file, mut bytes) = (BufReader::new(File::open(list)?), vec![0; MAGIC.len()]);
    file.read_exact(&mut bytes).ok().filter(|()| bytes == MAGIC).ok_or_else(damaged)?;
    let mut offset = 0;
    loop {
        offset += bytes.len() as u64;
        bytes.clear();
        if file.read_until(0, &mut bytes)? == 0 {
            return Ok(());
        }
        match parse(&bytes)? {
            Entry { level: None, .. } => return Ok(()),
            entry => take(entry, offset, bytes.len())?,
        }
    }
}

/// Makes these the job's tasks, each with its level. Of equal commands, the first gets the id of
/// the first that the job had.
pub fn replace<C: AsRef<str>>(
    list: &Path,
    tasks: impl Iterator<Item = (u32, C)>,
) -> io::Result<()> {
    let mut bytes = Vec::new();
    match File::open(list) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => bytes.extend(MAGIC),
        file => drop(file?.read_to_end(&mut bytes)?),
    }
    let entries = bytes.strip_prefix(MAGIC).ok_or_else(damaged)?.split_inclusive(|&byte| byte == 0);
    // The first of equal commands also counts how many of them have been taken.
    let known = entries.map(|bytes| parse(bytes).map(|entry| (entry.command, entry.id, 0u32)));
    let mut known: Vec<(&str, u32, u32)> = known.collect::<io::Result<_>>()?;
    known.sort_by_key(|(command, ..)| *command);
    write_whole(list, |file| {
        let (mut out, mut fresh) = (BufWriter::new(file), known.len() as u32..);
        out.write_all(MAGIC)?;
        for (level, command) in tasks {
            let command = command.as_ref();
            let first = known.partition_point(|(other, ..)| *other < command);
            let next = first + known.get(first).map_or(0, |(.., taken)| *taken as usize);
            let id = known.get(next).filter(|(other, ..)| *other == command).map(|own| own.1);
            id.iter().for_each(|_| known[first].2 += 1);
            write!(out, "{} {level} {command}\0", id.or_else(|| fresh.next()).unwrap_or(0))?;
        }
        for equal in known.chunk_by(|one, other| one.0 == other.0) {
            let mut gone = equal[equal[0].2 as usize..].iter();
            gone.try_for_each(|(command, id, _)| write!(out, "{id} - {command}\0"))?;
        }
        out.flush()
    })
}

/// Whether these are the job's tasks.
pub fn are<C: AsRef<str>>(list: &Path, mut tasks: impl Iterator<Item = (u32, C)>) -> bool {
    let same = each(list, |entry, _, _| match tasks.next() {
        Some((level, own)) if (Some(level), own.as_ref()) == (entry.level, entry.command) => Ok(()),
        _ => Err(io::ErrorKind::InvalidData.into()),
    });
    same.is_ok() && tasks.next().is_none()
}

fn agenda_path(list: &Path) -> PathBuf {
    list.with_extension("agenda")
}

/// Writes the agenda of the tasks that have not succeeded. Failures from the attempt `since` on
/// still count, and earlier ones are forgiven.
pub fn plan(list: &Path, logs: &Path, since: u32, keep_going: bool) -> io::Result<Backlog> {
    const FAILED: u8 = u8::MAX - 1;
    const SUCCEEDED: u8 = u8::MAX;
    let mut tries: Vec<u8> = Vec::new();
    each(list, |entry, _, _| {
        tries.resize(tries.len().max(entry.id as usize + 1), 0);
        Ok(())
    })?;
    Runs::new(logs).scan(true, |_, found| {
        if let Found::Run(run) = found
            && let Some(used) = tries.get_mut(run.task as usize)
        {
            *used = (*used).max(match run.mark {
                Some(Mark::Succeeded) => SUCCEEDED,
                Some(Mark::Failed) if run.attempt >= since => FAILED,
                Some(Mark::Deferred) if run.attempt >= since => used.saturating_add(1).min(2),
                _ => 0,
            });
        }
        Ok(())
    })?;
    let (mut levels, mut tried) = (BTreeMap::<u32, u32>::new(), BTreeMap::new());
    let (mut earlier, mut left, mut failed_at) = (TaskCounts::default(), 0, u32::MAX);
    write_whole(&agenda_path(list), |file| {
        let mut out = BufWriter::new(file);
        each(list, |entry, offset, length| {
            let (number, level) = (earlier.total + left, entry.level.unwrap_or(0));
            match tries[entry.id as usize] {
                SUCCEEDED => earlier.succeeded += 1,
                FAILED => (earlier.failed, failed_at) = (earlier.failed + 1, failed_at.min(level)),
                _ if level > failed_at => {}
                used => {
                    tried.extend((used > 0).then_some((left, used.into())));
                    *levels.entry(level).or_default() += 1;
                    left += 1;
                    out.write_all(&offset.to_le_bytes())?;
                    return out
                        .write_all([length as u32, number].map(u32::to_le_bytes).as_flattened());
                }
            }
            earlier.total += 1;
            Ok(())
        })?;
        out.flush()
    })?;
    Ok(Backlog::new(&levels.into_values().collect::<Vec<_>>(), earlier, tried, keep_going))
}

/// The number of each task, by its id. Without a list they are the same.
pub struct Numbers(Option<Vec<u32>>);

impl Numbers {
    pub fn read(list: &Path) -> io::Result<Numbers> {
        let (mut numbers, mut next) = (Vec::new(), 0..);
        let read = each(list, |Entry { id, .. }, _, _| {
            numbers.resize(numbers.len().max(id as usize + 1), u32::MAX);
            numbers[id as usize] = next.next().unwrap_or(u32::MAX);
            Ok(())
        });
        match read {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Numbers(None)),
            read => read.map(|()| Numbers(Some(numbers))),
        }
    }

    pub fn count(&self) -> Option<usize> {
        Some(self.0.as_ref()?.iter().filter(|&&number| number != u32::MAX).count())
    }

    /// `None` for one that is no longer in the job.
    pub fn of(&self, id: u32) -> Option<u32> {
        let Some(numbers) = &self.0 else { return Some(id) };
        numbers.get(id as usize).copied().filter(|&number| number != u32::MAX)
    }
}

pub struct Task {
    pub id: u32,
    pub number: u32,
    pub command: String,
}

/// Looks tasks up on disk, so that an agent's memory does not grow with their number.
pub struct Agenda {
    list: File,
    agenda: File,
}

impl Agenda {
    pub fn open(list: &Path) -> io::Result<Agenda> {
        Ok(Agenda { list: File::open(list)?, agenda: File::open(agenda_path(list))? })
    }

    pub fn task(&self, position: u32) -> io::Result<Task> {
        let mut place = [0; AGENDA_ENTRY_BYTES];
        self.agenda.read_exact_at(&mut place, u64::from(position) * AGENDA_ENTRY_BYTES as u64)?;
        let place = u128::from_le_bytes(place);
        let mut bytes = vec![0; (place >> 64) as u32 as usize];
        self.list.read_exact_at(&mut bytes, place as u64)?;
        let Entry { id, command, .. } = parse(&bytes)?;
        Ok(Task { id, number: (place >> 96) as u32, command: command.to_owned() })
    }
}

#[test]
fn an_unchanged_command_keeps_its_id_through_any_edit() {
    let directory = tempfile::tempdir().unwrap();
    let list = directory.path().join("tasks");
    let edits = [
        ("a b a", [0, 1, 2].as_slice()),
        ("c a b", &[3, 0, 1]),
        ("", &[]),
        ("a a a c", &[0, 2, 4, 3]),
    ];
    for (commands, expected) in edits {
        replace(&list, commands.split_whitespace().map(|command| (0, command))).unwrap();
        plan(&list, directory.path(), 0, false).unwrap();
        let agenda = Agenda::open(&list).unwrap();
        let ids: Vec<u32> =
            (0..).map_while(|at| agenda.task(at).ok()).map(|task| task.id).collect();
        assert_eq!(ids, expected, "{commands}");
    }
    assert_eq!(
        std::fs::read(&list).unwrap(),
        [MAGIC, b"0 0 a\x002 0 a\x004 0 a\x003 0 c\x001 - b\0"].concat()
    );
}
