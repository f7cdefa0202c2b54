use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use super::{
    HEADER_BYTES, MAGIC, Record, checksums, entries, read_version, segment_path, segments,
};

#[derive(Debug, PartialEq)]
pub enum Entry {
    Record(Record),
    /// A record from a run of a task that has not succeeded.
    Partial(Record),
    /// Output was dropped here to keep the log within its limit.
    Gap,
}

/// Reads a job's logs in order of time, while they are being written or after.
pub struct Reader {
    logs: PathBuf,
    nodes: BTreeMap<PathBuf, Cursor>,
}

impl Reader {
    pub fn new(logs: &Path) -> Reader {
        Reader { logs: logs.to_owned(), nodes: BTreeMap::new() }
    }

    /// The next entry, or `None` if there is none yet.
    pub fn read(&mut self) -> io::Result<Option<Entry>> {
        if let Some(entry) = self.earliest()? {
            return Ok(Some(entry));
        }
        for node in entries(&self.logs) {
            self.nodes.entry(node).or_default().exhausted = false;
        }
        self.earliest()
    }

    fn earliest(&mut self) -> io::Result<Option<Entry>> {
        for (directory, cursor) in &mut self.nodes {
            if cursor.ahead.is_none() && !cursor.exhausted {
                cursor.ahead = cursor.advance(directory)?;
                cursor.exhausted = cursor.ahead.is_none();
            }
        }
        let waiting = self.nodes.values_mut().filter(|cursor| cursor.ahead.is_some());
        let earliest = waiting.min_by_key(|cursor| match &cursor.ahead {
            Some(Entry::Record(record)) => Some(record.time),
            _ => None,
        });
        Ok(earliest.and_then(|cursor| cursor.ahead.take()))
    }
}

#[derive(Default)]
struct Cursor {
    segment: Option<Segment>,
    ahead: Option<Entry>,
    exhausted: bool,
}

impl Cursor {
    fn advance(&mut self, directory: &Path) -> io::Result<Option<Entry>> {
        loop {
            if let Some(record) = self.read_open()? {
                return Ok(Some(Entry::Record(record)));
            }
            let expected = self.segment.as_ref().map_or(0, |segment| segment.number + 1);
            let Some(number) = segments(directory).into_iter().find(|&number| number >= expected)
            else {
                return Ok(None);
            };
            // The writer may have added to this segment just before it began the next.
            if let Some(record) = self.read_open()? {
                return Ok(Some(Entry::Record(record)));
            }
            let Some(segment) = Segment::open(&segment_path(directory, number), number)? else {
                return Ok(None);
            };
            self.segment = Some(segment);
            if number > expected {
                return Ok(Some(Entry::Gap));
            }
        }
    }

    fn read_open(&mut self) -> io::Result<Option<Record>> {
        self.segment.as_mut().map_or(Ok(None), Segment::next)
    }
}

pub(super) struct Segment {
    number: u64,
    file: BufReader<File>,
    /// The end of the last whole record.
    offset: u64,
    /// How many bytes of checksums come before each header.
    checksum_bytes: usize,
}

impl Segment {
    /// Opens a segment, or returns `None` if its writer has deleted it.
    pub fn open(path: &Path, number: u64) -> io::Result<Option<Segment>> {
        match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            file => {
                let file = BufReader::new(file?);
                Ok(Some(Segment { number, file, offset: 0, checksum_bytes: 0 }))
            }
        }
    }

    /// The next record, or `None` if no further one is complete yet.
    pub fn next(&mut self) -> io::Result<Option<Record>> {
        let is_end =
            |kind| matches!(kind, ErrorKind::UnexpectedEof | ErrorKind::StaleNetworkFileHandle);
        match self.read() {
            Ok(Some(record)) => Ok(Some(record)),
            Err(error) if !is_end(error.kind()) => Err(error),
            _ => self.file.seek(SeekFrom::Start(self.offset)).map(|_| None),
        }
    }

    fn read(&mut self) -> io::Result<Option<Record>> {
        if self.offset == 0 {
            if read_version(&mut self.file)? == Some(checksums::VERSION) {
                self.checksum_bytes = checksums::BYTES;
            }
            self.offset = MAGIC.len() as u64;
        }
        self.file.seek_relative(self.checksum_bytes as i64)?;
        let mut header = [0; HEADER_BYTES];
        self.file.read_exact(&mut header)?;
        let Some(mut record) = Record::decode(&header) else { return Ok(None) };
        self.file.read_exact(&mut record.bytes)?;
        self.offset += (self.checksum_bytes + HEADER_BYTES + record.bytes.len()) as u64;
        Ok(Some(record))
    }
}
