//! The commands of a job of tasks, and which of them are left to run.
//!
//! The list starts with [`MAGIC`]. Each entry is `ID LEVEL COMMAND` and a NUL, in the order of the
//! tasks. The log knows a task by its id, which it keeps for as long as it is the same work; see
//! [`versions`]. Commands can hold secrets, so they are emptied when the job ends. In a list that
//! has no versions beside it, tasks that were taken out of the job come last, with the level `-`.
//!
//! Beside the list is the job's *agenda*, which is made anew at each start. For each task that is
//! to run, it has the `u64` offset and the `u32` length of its entry, and its `u32` number.

mod versions;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use remuster_core::model::batch::TaskCounts;
use remuster_core::work::batch::Backlog;

pub use self::versions::{Fingerprint, Fingerprinter, Likeness, Replaced, compare, replace};
use crate::log::{Found, RunEnd, Runs};
use crate::{read_json, write_json, write_whole};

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

/// Passes each task of the job to `take`, with the offset and length of its entry.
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

fn write_entry(out: &mut impl Write, id: u32, level: u32, command: &str) -> io::Result<()> {
    write!(out, "{id} {level} {command}\0")
}

fn write_list(
    list: &Path,
    entries: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>,
) -> io::Result<()> {
    write_whole(list, |file| {
        let mut out = BufWriter::new(file);
        out.write_all(MAGIC)?;
        entries(&mut out)?;
        out.flush()
    })
}

/// Writes a list that is never resumed, from tasks with their levels.
pub fn create(list: &Path, tasks: impl Iterator<Item = (u32, String)>) -> io::Result<()> {
    write_list(list, |out| {
        (0..)
            .zip(tasks)
            .try_for_each(|(id, (level, command))| write_entry(out, id, level, &command))
    })
}

/// The tasks of a job that has not ended, each with its level.
pub fn commands(list: &Path) -> io::Result<Vec<(u32, String)>> {
    let mut tasks = Vec::new();
    each(list, |entry, _, _| {
        tasks.push((entry.level.unwrap_or(0), entry.command.to_owned()));
        Ok(())
    })?;
    Ok(tasks)
}

/// The file with the settings that all nodes need for the tasks, including their `variables`.
pub fn settings_path(list: &Path) -> PathBuf {
    list.with_extension("json")
}

/// Whether the list has a versions file. One that an earlier remuster wrote has none until its job is
/// resumed.
pub fn has_versions(list: &Path) -> bool {
    versions::path(list).exists()
}

/// Takes the commands and the variables of an ended job out of the home. The command that resumes
/// the job brings them again. A job of any other kind is left as it is.
pub fn forget_commands(list: &Path) -> io::Result<()> {
    if !list.exists() {
        return Ok(());
    }
    // Without versions, a resumed job knows its tasks only by their commands.
    let emptied = match has_versions(list) {
        true => write_list(list, |out| {
            each(list, |entry, _, _| write_entry(out, entry.id, entry.level.unwrap_or(0), ""))
        }),
        false => Ok(()),
    };
    let path = settings_path(list);
    if let Some(mut settings) = read_json::<serde_json::Map<_, _>>(&path)? {
        let none = serde_json::json!([]);
        if settings.insert("variables".into(), none.clone()) != Some(none) {
            write_json(&path, &settings)?;
        }
    }
    emptied
}

fn agenda_path(list: &Path) -> PathBuf {
    list.with_extension("agenda")
}

/// Writes the agenda of the tasks that have not succeeded. Only failures from the attempt `since` onwards
/// count.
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
            *used = (*used).max(match run.run_end {
                Some(RunEnd::Succeeded) => SUCCEEDED,
                Some(RunEnd::Failed) if run.attempt >= since => FAILED,
                Some(RunEnd::Deferred) if run.attempt >= since => used.saturating_add(1).min(2),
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

    /// The number of the task with this id, or `None` if it is no longer in the job.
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
        // A shell would run an empty command, and succeed.
        if command.is_empty() {
            return Err(io::Error::other("the job has ended, and its commands have been deleted"));
        }
        Ok(Task { id, number: (place >> 96) as u32, command: command.to_owned() })
    }
}
