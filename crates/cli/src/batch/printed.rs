//! What the file on standard output has already, as with `>> out` or a loop that retries into `out`.
//!
//! A resumed job prints its earlier results only where they are missing. Tasks were printed as they
//! ended, perhaps among other text, so the file is taken as a multiset of lines.

use std::collections::HashMap;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::fd::AsFd;

use rustix::fs::{OFlags, fcntl_getfl};

/// Standard output itself is seldom open for reading.
const STDOUT: &str = "/proc/self/fd/1";

/// How often each line occurs, by its hash.
#[derive(Default)]
pub struct Lines {
    counts: HashMap<u64, u64>,
    unfinished: Option<DefaultHasher>,
}

impl Lines {
    /// Those before the place where standard output will write. A pipe has none.
    pub fn of_stdout() -> io::Result<Lines> {
        let mut lines = Lines::default();
        if !fs::metadata(STDOUT)?.is_file() {
            return Ok(lines);
        }
        let mut stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let appends = fcntl_getfl(&stdout)?.contains(OFlags::APPEND);
        let length = if appends { stdout.metadata()?.len() } else { stdout.stream_position()? };
        let mut file = BufReader::new(File::open(STDOUT)?.take(length));
        while let bytes @ [_, ..] = file.fill_buf()? {
            let count = bytes.len();
            lines.add(bytes);
            file.consume(count);
        }
        lines.finish();
        Ok(lines)
    }

    pub fn is_empty(&self) -> bool {
        self.counts.is_empty()
    }

    pub fn add(&mut self, bytes: &[u8]) {
        for part in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.unfinished.get_or_insert_default().write(part);
            if part.ends_with(b"\n") {
                self.finish();
            }
        }
    }

    fn finish(&mut self) {
        if let Some(line) = self.unfinished.take() {
            *self.counts.entry(line.finish()).or_default() += 1;
        }
    }

    /// Takes a task's `output` out of these lines, if they have all of it.
    pub fn take(&mut self, mut output: Lines) -> bool {
        output.finish();
        let has_all =
            output.counts.iter().all(|(line, count)| self.counts.get(line) >= Some(count));
        for (line, count) in output.counts.into_iter().filter(|_| has_all) {
            self.counts.entry(line).and_modify(|own| *own -= count);
        }
        has_all
    }
}
