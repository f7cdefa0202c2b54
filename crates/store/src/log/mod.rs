//! A job's output over all attempts: `<logs>/<node>/<number>.log`.
//!
//! A segment starts with [`MAGIC`]. Each record is a little-endian header (`u32` length, `u64`
//! time in ms, `u32` attempt, `u32` rank, `u8` source) and then the bytes as they were written.
//! A record cut short by a crash or a full disk ends its segment and harms nothing before it.
//!
//! Versions 2 and 3 are for tasks. There the rank is a task's id, and a record can be its result.
//! In version 3 each record follows its two [`checksums`].

mod checksums;
mod excerpt;
mod lines;
mod reader;
mod runs;
mod scanner;
mod writer;

#[cfg(test)]
mod tests;

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

pub use excerpt::{Collector, Excerpt, Shown, Wanted, excerpt};
pub use lines::{Line, follow};
pub use reader::{Entry, Reader};
use remuster_core::Time;
pub use runs::{BEGIN, DAMAGED, Found, Run, RunEnd, Runs, confirmations};
pub use writer::Writer;

const MAGIC: &[u8] = b"remuster-log 1\n";
const MAGIC_OF_TASKS: &[u8] = b"remuster-log 3\n";
const HEADER_BYTES: usize = 21;
/// Longer output is split, so that a reader never needs much memory.
const RECORD_BYTES_MAX: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// A message from remuster itself.
    Remuster,
    Stdout {
        rank: u32,
    },
    Stderr {
        rank: u32,
    },
    /// How a task has ended.
    Result {
        rank: u32,
    },
}

impl Source {
    pub fn rank(self) -> Option<u32> {
        match self {
            Source::Remuster => None,
            Source::Stdout { rank } | Source::Stderr { rank } | Source::Result { rank } => {
                Some(rank)
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub time: Time,
    pub attempt: u32,
    pub source: Source,
    pub bytes: Vec<u8>,
}

impl Record {
    /// Appends this record to `out`, with `part` of its bytes.
    fn encode(&self, part: &[u8], out: &mut Vec<u8>) {
        out.extend((part.len() as u32).to_le_bytes());
        out.extend(self.time.0.to_le_bytes());
        out.extend(self.attempt.to_le_bytes());
        out.extend(self.source.rank().unwrap_or(0).to_le_bytes());
        out.push(match self.source {
            Source::Remuster => 0,
            Source::Stdout { .. } => 1,
            Source::Stderr { .. } => 2,
            Source::Result { .. } => 3,
        });
        out.extend(part);
    }

    /// The record that `header` describes, with a zeroed buffer for its bytes.
    fn decode(header: &[u8; HEADER_BYTES]) -> Option<Record> {
        Record::heading(header).map(|(record, length)| Record { bytes: vec![0; length], ..record })
    }

    /// The record that `header` describes, without its bytes, and their length.
    fn heading(header: &[u8; HEADER_BYTES]) -> Option<(Record, usize)> {
        let (length, rest) = header.split_first_chunk()?;
        let (time, rest) = rest.split_first_chunk()?;
        let (attempt, rest) = rest.split_first_chunk()?;
        let (rank, rest) = rest.split_first_chunk()?;
        let (length, rank) = (u32::from_le_bytes(*length) as usize, u32::from_le_bytes(*rank));
        let source = match rest {
            [0] => Source::Remuster,
            [1] => Source::Stdout { rank },
            [2] => Source::Stderr { rank },
            [3] => Source::Result { rank },
            _ => return None,
        };
        let (time, attempt) = (Time(u64::from_le_bytes(*time)), u32::from_le_bytes(*attempt));
        let record = Record { time, attempt, source, bytes: Vec::new() };
        (1..=RECORD_BYTES_MAX).contains(&length).then_some((record, length))
    }
}

/// Reads the version of a segment's format. `None` if its start is damaged.
fn read_version(file: &mut impl Read) -> io::Result<Option<u8>> {
    let mut magic = [0; MAGIC.len()];
    file.read_exact(&mut magic)?;
    match magic.strip_prefix(b"remuster-log ") {
        Some([digit @ b'1'..=b'3', b'\n']) => Ok(Some(digit - b'0')),
        Some([b'1'..=b'9', b'\n' | b'0'..=b'9']) => {
            Err(io::Error::other("it was written by a later version of remuster"))
        }
        _ => Ok(None),
    }
}

fn directory_name(node: &str) -> String {
    node.chars().map(|c| if c.is_alphanumeric() || c == '-' { c } else { '_' }).collect()
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Lists a directory like [`entries`], but reports errors, for a reader that must not miss a file.
fn listing(directory: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(directory) {
        Err(error)
            if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) =>
        {
            Ok(Vec::new())
        }
        entries => entries?.map(|entry| Ok(entry?.path())).collect(),
    }
}

/// The numbers of a node's segments, in order.
fn segments(node: &Path) -> Vec<u64> {
    numbered(entries(node))
}

fn numbered(paths: impl IntoIterator<Item = PathBuf>) -> Vec<u64> {
    let number = |path: PathBuf| path.file_name()?.to_str()?.strip_suffix(".log")?.parse().ok();
    let mut numbers: Vec<u64> = paths.into_iter().filter_map(number).collect();
    numbers.sort_unstable();
    numbers
}

fn segment_path(node: &Path, number: u64) -> PathBuf {
    node.join(format!("{number:06}.log"))
}

/// The bytes that a job's logs take.
pub(crate) fn size(logs: &Path) -> u64 {
    let files = entries(logs).flat_map(|node| entries(&node).collect::<Vec<_>>());
    files.filter_map(|file| file.metadata().ok()).map(|metadata| metadata.len()).sum()
}
