//! Walks through one segment of a log of tasks, and reads single records of it again.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use super::{HEADER_BYTES, MAGIC, Record, Source, checksums, read_version};

const HEAD_BYTES_MAX: usize = checksums::BYTES + HEADER_BYTES;

#[derive(Clone)]
pub struct Segment {
    pub path: PathBuf,
    /// The end of the last whole record that has been scanned.
    pub end: u64,
    pub has_checksums: bool,
}

pub struct Scanned {
    /// The record. If it is a task's output, its bytes have not been read.
    pub record: Record,
    pub offset: u64,
    pub length: usize,
    /// Whether damaged bytes were skipped just before this record.
    pub follows_damage: bool,
}

pub struct Scanner {
    pub segment: Segment,
    file: BufReader<File>,
    length: u64,
}

impl Segment {
    pub fn new(path: PathBuf) -> Segment {
        Segment { path, end: 0, has_checksums: true }
    }

    fn head_bytes(&self) -> usize {
        if self.has_checksums { HEAD_BYTES_MAX } else { HEADER_BYTES }
    }

    /// The record that `head` describes, without its bytes, and their length.
    fn heading(&self, head: &[u8], offset: u64) -> Option<(Record, usize)> {
        Record::heading(head.last_chunk()?)
            .filter(|_| !self.has_checksums || checksums::header_is_intact(head, offset))
    }

    fn is_intact(&self, head: &[u8], record: &Record) -> bool {
        !self.has_checksums || checksums::bytes_are_intact(head, &record.bytes)
    }

    /// Reads the record at `offset`, or returns `None` if it is damaged.
    pub fn read(&self, file: &File, offset: u64) -> io::Result<Option<Record>> {
        let head = &mut [0; HEAD_BYTES_MAX][..self.head_bytes()];
        file.read_exact_at(head, offset)?;
        let Some((mut record, length)) = self.heading(head, offset) else { return Ok(None) };
        record.bytes = vec![0; length];
        file.read_exact_at(&mut record.bytes, offset + head.len() as u64)?;
        Ok(Some(record).filter(|record| self.is_intact(head, record)))
    }
}

impl Scanner {
    /// Goes on where the last scan of `segment` ended. `None` if there is nothing to read yet.
    pub fn open(mut segment: Segment) -> io::Result<Option<Scanner>> {
        // On NFS, only opening a file is sure to show its current length.
        let mut file = match File::open(&segment.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => BufReader::new(file?),
        };
        let length = file.get_ref().metadata()?.len();
        if length < MAGIC.len() as u64 {
            return Ok(None);
        } else if segment.end == 0 {
            let version = read_version(&mut file)?;
            segment.has_checksums = version.is_none_or(|version| version == checksums::VERSION);
            segment.end = MAGIC.len() as u64;
        }
        file.seek(SeekFrom::Start(segment.end))?;
        Ok(Some(Scanner { segment, file, length }))
    }

    /// The next record, or `None` at the end, after which the scanner must not be used. Invalid bytes are
    /// skipped only with `skips_damage`, because on NFS a live writer's bytes may not have arrived yet.
    pub fn next(&mut self, skips_damage: bool) -> io::Result<Option<Scanned>> {
        let head = &mut [0; HEAD_BYTES_MAX][..self.segment.head_bytes()];
        for offset in self.segment.end..self.length.saturating_sub(head.len() as u64) {
            self.file.read_exact(head)?;
            let mut consumed = head.len();
            if let Some((mut record, length)) = self.segment.heading(head, offset) {
                consumed += length;
                let end = offset + consumed as u64;
                if end > self.length {
                    break;
                }
                let is_output =
                    matches!(record.source, Source::Stdout { .. } | Source::Stderr { .. });
                if is_output {
                    self.file.seek_relative(length as i64)?;
                } else {
                    record.bytes.resize(length, 0);
                    self.file.read_exact(&mut record.bytes)?;
                }
                if is_output || self.segment.is_intact(head, &record) {
                    let follows_damage = std::mem::replace(&mut self.segment.end, end) < offset;
                    return Ok(Some(Scanned { record, offset, length, follows_damage }));
                }
            }
            if !(skips_damage && self.segment.has_checksums) {
                break;
            }
            self.file.seek_relative(1 - consumed as i64)?;
        }
        Ok(None)
    }
}
