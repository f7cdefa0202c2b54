//! What forked ranks say about their own start. Only they know what the script imports this time.

use std::collections::BTreeSet;
use std::io;

use crate::page::MemoryFile;

/// A job with many libraries that cannot be preloaded is told about this many.
const NOTES_MAX: usize = 20;

pub enum Remark {
    /// A library is imported afresh, and this says which and why.
    Note(String),
    /// A rank has done something that takes about as long as a cold start.
    Cold(String),
}

/// A file to which ranks append lines: `note TEXT` or `cold TEXT`.
pub struct Remarks {
    file: MemoryFile,
    offset: usize,
    noted: BTreeSet<String>,
}

impl Remarks {
    pub fn new() -> io::Result<Remarks> {
        let file = MemoryFile::new("remuster-remarks")?;
        Ok(Remarks { file, offset: 0, noted: BTreeSet::new() })
    }

    pub fn path(&self) -> String {
        self.file.path()
    }

    /// Forgets what the ranks of earlier attempts have said.
    pub fn clear(&mut self) {
        let cleared = self.file.appender().and_then(|file| file.set_len(0));
        self.offset = if cleared.is_ok() { 0 } else { self.file.length() as usize };
    }

    /// The remarks since the last call. Each note is returned once in a job.
    pub fn poll(&mut self) -> Vec<Remark> {
        if self.file.length() <= self.offset as u64 {
            return Vec::new();
        }
        let contents = self.file.contents();
        let fresh = String::from_utf8_lossy(contents.get(self.offset..).unwrap_or_default());
        self.offset = self.offset.max(contents.len());
        let parse = |line: &str| match line.split_once(' ')? {
            ("cold", text) => Some(Remark::Cold(text.into())),
            (_, text) => (self.noted.len() < NOTES_MAX && self.noted.insert(text.into()))
                .then(|| Remark::Note(text.into())),
        };
        fresh.lines().filter_map(parse).collect()
    }
}
