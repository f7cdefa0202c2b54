//! Which of a resumed job's tasks are the same work as before, and so keep their ids and results.
//!
//! A task that is removed from the job is remembered until another version of it begins, since that may
//! overwrite what it made. A task with the same line is another version. So is any task with a line that the
//! job has not had before, because an edit cannot be told from a removal and an addition.
//!
//! The file is [`MAGIC`], a [`Version`] for each task in the job's order, one for each that has been removed,
//! the next id, and a CRC-32 of all that. Numbers are little-endian `u32`s.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use super::{damaged, parse, write_entry, write_list};
use crate::log::Runs;
use crate::write_whole;

#[cfg(test)]
mod tests;

const MAGIC: &[u8] = b"remuster-task-versions 1\n";
const VERSION_BYTES: usize = 33;

/// Digests that identify a task, and reveal nothing of its command.
#[derive(Clone, Copy, PartialEq)]
pub struct Fingerprint {
    /// The digest of everything that defines the task's work.
    pub work: [u8; 16],
    /// The digest of the task's command line alone.
    pub line: [u8; 8],
}

/// Computes fingerprints. It must be given the tasks of one list, in their order.
pub trait Fingerprinter {
    fn next(&mut self, level: u32, command: &str) -> Fingerprint;
}

#[derive(Clone, Copy)]
struct Version {
    id: u32,
    fingerprint: Fingerprint,
    /// The job's next id when this task was removed, or `None` if it is still in the job.
    left_at: Option<u32>,
    /// Whether no earlier task with this line had begun when this one was added.
    is_new_line: bool,
}

impl Version {
    fn encode(&self) -> Vec<u8> {
        let numbers = [self.id, self.left_at.unwrap_or(u32::MAX)].map(u32::to_le_bytes);
        let Fingerprint { work, line } = &self.fingerprint;
        [numbers.as_flattened(), work, line, &[self.is_new_line.into()]].concat()
    }

    fn decode(bytes: &[u8; VERSION_BYTES]) -> Option<Version> {
        let (id, rest) = bytes.split_first_chunk()?;
        let (left_at, rest) = rest.split_first_chunk()?;
        let (&work, rest) = rest.split_first_chunk()?;
        let (&line, rest) = rest.split_first_chunk()?;
        Some(Version {
            id: u32::from_le_bytes(*id),
            fingerprint: Fingerprint { work, line },
            left_at: Some(u32::from_le_bytes(*left_at)).filter(|&at| at != u32::MAX),
            is_new_line: rest == [1],
        })
    }
}

#[derive(Default)]
struct Versions {
    all: Vec<Version>,
    next_id: u32,
}

enum Stored {
    Missing,
    Damaged,
    Intact(Versions),
}

pub(super) fn path(list: &Path) -> PathBuf {
    list.with_extension("versions")
}

fn read_if_there(path: &Path) -> io::Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        bytes => bytes.map(Some),
    }
}

impl Versions {
    fn read(list: &Path) -> io::Result<Stored> {
        let Some(bytes) = read_if_there(&path(list))? else { return Ok(Stored::Missing) };
        let intact = bytes
            .split_last_chunk()
            .filter(|(all, sum)| crc32fast::hash(all).to_le_bytes() == **sum);
        let Some((all, next_id)) = intact.and_then(|(all, _)| all.split_last_chunk()) else {
            return Ok(Stored::Damaged);
        };
        let all = all.strip_prefix(MAGIC).ok_or_else(damaged)?.as_chunks().0;
        let all = all.iter().filter_map(Version::decode).collect();
        Ok(Stored::Intact(Versions { all, next_id: u32::from_le_bytes(*next_id) }))
    }

    /// Derives versions from a list that has none, and so gives only the commands. Its tasks are taken to
    /// have run in the current directory and with the current variables.
    fn of_list(list: &Path, mut fingerprinter: impl Fingerprinter) -> io::Result<Versions> {
        let mut versions = Versions::default();
        let Some(bytes) = read_if_there(list)? else { return Ok(versions) };
        let entries = bytes.strip_prefix(super::MAGIC).ok_or_else(damaged)?;
        for bytes in entries.split_inclusive(|&byte| byte == 0) {
            let entry = parse(bytes)?;
            let after = entry.id.saturating_add(1);
            versions.next_id = versions.next_id.max(after);
            versions.all.push(Version {
                id: entry.id,
                fingerprint: fingerprinter.next(entry.level.unwrap_or(0), entry.command),
                left_at: entry.level.is_none().then_some(after),
                is_new_line: true,
            });
        }
        Ok(versions)
    }

    /// Forgets the removed tasks of which another version has begun since.
    fn forget_replaced(&mut self, begun: &HashSet<u32>) {
        if self.all.iter().all(|own| own.left_at.is_none()) {
            return;
        }
        let (mut newest_by_line, mut newest_new_line) = (HashMap::new(), None);
        for own in self.all.iter().filter(|own| begun.contains(&own.id)) {
            let newest = newest_by_line.entry(own.fingerprint.line).or_insert(own.id);
            *newest = own.id.max(*newest);
            newest_new_line = newest_new_line.max(own.is_new_line.then_some(own.id));
        }
        self.all.retain(|own| {
            let newest = newest_by_line.get(&own.fingerprint.line).copied().max(newest_new_line);
            own.left_at.zip(newest).is_none_or(|(left_at, newest)| newest < left_at)
        });
    }
}

/// What [`replace`] has found.
#[derive(Debug, Default, PartialEq)]
pub struct Replaced {
    /// How many tasks have a line that has run before, but with another directory, variables or lower levels.
    pub changed: u32,
    /// Whether the record of the job's tasks was unreadable, so that none counts as done.
    pub was_damaged: bool,
}

/// Makes these the job's tasks, each with its level. Tasks that are the same work as earlier ones take their
/// ids, in order.
pub fn replace<C: AsRef<str>, F: Fingerprinter>(
    list: &Path,
    logs: &Path,
    tasks: impl Iterator<Item = (u32, C)>,
    fingerprinter: impl Fn() -> F,
) -> io::Result<Replaced> {
    let (begun, mut replaced) = (Runs::new(logs).begun()?, Replaced::default());
    let mut versions = match Versions::read(list)? {
        Stored::Intact(versions) => versions,
        stored => {
            replaced.was_damaged = matches!(stored, Stored::Damaged);
            let mut versions = match stored {
                Stored::Missing => Versions::of_list(list, fingerprinter())?,
                _ => Versions::default(),
            };
            // No new task may get the results of a forgotten one.
            let after_begun = begun.iter().max().map_or(0, |id| id.saturating_add(1));
            versions.next_id = versions.next_id.max(after_begun);
            versions
        }
    };
    versions.forget_replaced(&begun);
    let Versions { all: mut known, next_id: first_new_id } = versions;
    let begun_ones = known.iter().filter(|own| begun.contains(&own.id));
    let mut lines: Vec<[u8; 8]> = begun_ones.map(|own| own.fingerprint.line).collect();
    lines.sort_unstable();
    known.sort_by_key(|own| own.fingerprint.work);
    // For each run of equal work in `known`, the entry at its start counts how many of its ids have been
    // reused.
    let mut taken = vec![0u32; known.len()];
    let (mut fingerprinter, mut next_id) = (fingerprinter(), first_new_id);
    // The versions are committed before the list, since a later call relies on them alone.
    write_list(list, |entries| {
        write_whole(&path(list), |file| {
            let (mut out, mut checksum) = (BufWriter::new(file), crc32fast::Hasher::new());
            let mut write = |bytes: &[u8]| {
                checksum.update(bytes);
                out.write_all(bytes)
            };
            write(MAGIC)?;
            for (level, command) in tasks {
                let fingerprint = fingerprinter.next(level, command.as_ref());
                let first = known.partition_point(|own| own.fingerprint.work < fingerprint.work);
                let same = |at| {
                    known.get(at).filter(|own: &&Version| own.fingerprint.work == fingerprint.work)
                };
                let version = match taken.get(first).and_then(|&count| same(first + count as usize))
                {
                    Some(&earlier) => {
                        taken[first] += 1;
                        Version { fingerprint, left_at: None, ..earlier }
                    }
                    None => {
                        let is_new_line = lines.binary_search(&fingerprint.line).is_err();
                        replaced.changed += u32::from(!is_new_line && same(first).is_none());
                        let id = next_id;
                        next_id = id.checked_add(1).ok_or_else(damaged)?;
                        Version { id, fingerprint, left_at: None, is_new_line }
                    }
                };
                write(&version.encode())?;
                write_entry(entries, version.id, level, command.as_ref())?;
            }
            let mut first = 0;
            for equal in known.chunk_by(|a, b| a.fingerprint.work == b.fingerprint.work) {
                let left = equal[taken[first] as usize..].iter();
                for own in left.filter(|own| begun.contains(&own.id)) {
                    write(
                        &Version { left_at: own.left_at.or(Some(first_new_id)), ..*own }.encode(),
                    )?;
                }
                first += equal.len();
            }
            write(&next_id.to_le_bytes())?;
            out.write_all(&checksum.finalize().to_le_bytes())?;
            out.flush()
        })
    })?;
    Ok(replaced)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Likeness {
    Other,
    SameLines,
    SameWork,
}

/// Compares these tasks with the job's stored ones.
pub fn compare<C: AsRef<str>, F: Fingerprinter>(
    list: &Path,
    tasks: impl Iterator<Item = (u32, C)>,
    fingerprinter: impl Fn() -> F,
) -> io::Result<Likeness> {
    let versions = match Versions::read(list)? {
        Stored::Intact(versions) => versions,
        Stored::Missing => Versions::of_list(list, fingerprinter())?,
        Stored::Damaged => return Ok(Likeness::Other),
    };
    let mut present = versions.all.iter().filter(|own| own.left_at.is_none());
    let (mut fingerprinter, mut likeness) = (fingerprinter(), Likeness::SameWork);
    for (level, command) in tasks {
        let own = fingerprinter.next(level, command.as_ref());
        match present.next().map(|stored| stored.fingerprint) {
            Some(stored) if stored.work == own.work => {}
            Some(stored) if stored.line == own.line => likeness = Likeness::SameLines,
            _ => return Ok(Likeness::Other),
        }
    }
    Ok(if present.next().is_some() { Likeness::Other } else { likeness })
}
