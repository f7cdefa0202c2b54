//! Writes to standard output, and tracks which tasks' output is in it already, as with `>> out` or a loop
//! that retries into `out`.
//!
//! A resumed job prints its earlier results only where they are missing. So for each file that it prints to,
//! a job keeps an index of where each task's output went. The index is written before the output, and a task
//! counts as printed only if the file still has exactly its bytes there.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::fs::{OFlags, fcntl_getfl};

/// Standard output is seldom open for reading, so it is reopened by this path.
const STDOUT: &str = "/proc/self/fd/1";
const BUFFER_BYTES: usize = 64 << 10;
const EXTENT_BYTES: usize = 17;

/// A range of the file that holds output of a single task.
#[derive(Clone, Copy)]
struct Extent {
    offset: u64,
    length: u32,
    task: u32,
    /// Whether the task's output begins with this extent.
    is_first: bool,
}

impl Extent {
    fn encode(self, base: u64) -> Vec<u8> {
        let (offset, is_first) = ((base + self.offset).to_le_bytes(), [self.is_first.into()]);
        [&offset[..], &self.length.to_le_bytes(), &self.task.to_le_bytes(), &is_first].concat()
    }

    fn decode(bytes: &[u8; EXTENT_BYTES]) -> Extent {
        Extent {
            offset: u64::from_le_bytes(std::array::from_fn(|at| bytes[at])),
            length: u32::from_le_bytes(std::array::from_fn(|at| bytes[8 + at])),
            task: u32::from_le_bytes(std::array::from_fn(|at| bytes[12 + at])),
            is_first: bytes[16] != 0,
        }
    }

    fn end(self) -> u64 {
        self.offset.saturating_add(self.length.into())
    }
}

struct Index {
    file: File,
    length: u64,
    /// Whether standard output was opened with `>>`.
    appends: bool,
}

impl Index {
    /// The offset at which the next write to standard output will land.
    fn position(&self, mut stdout: &File) -> io::Result<u64> {
        if self.appends { Ok(stdout.metadata()?.len()) } else { stdout.stream_position() }
    }

    fn write(&self, extents: &[Extent], base: u64) -> io::Result<()> {
        let bytes: Vec<u8> = extents.iter().flat_map(|extent| extent.encode(base)).collect();
        self.file.write_all_at(&bytes, self.length)
    }
}

pub struct Output {
    stdout: File,
    /// The index, if standard output is a regular file.
    index: Option<Index>,
    buffer: Vec<u8>,
    /// The extents of `buffer`, with offsets relative to its start.
    extents: Vec<Extent>,
}

/// What earlier commands have printed to the file.
pub struct Printed {
    file: File,
    /// The extents of each task, from the last time that it was printed.
    extents: HashMap<u32, Vec<Extent>>,
    /// The task whose output ends the file. A crash or a full disk may have cut that short.
    pub last_task: Option<u32>,
}

impl Output {
    /// Opens standard output and, if it is a file, its index in `job`, the job's directory.
    pub fn open(job: &Path) -> io::Result<(Output, Option<Printed>)> {
        let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let mut output = Output { stdout, index: None, buffer: Vec::new(), extents: Vec::new() };
        // If a file cannot be read, it is better to repeat a result than to leave one out.
        let printed = output.open_index(job).ok().flatten();
        Ok((output, printed))
    }

    fn open_index(&mut self, job: &Path) -> io::Result<Option<Printed>> {
        let metadata = self.stdout.metadata()?;
        if !metadata.is_file() {
            return Ok(None);
        }
        // The index is named by the inode alone, since a shared file's device number differs from host to
        // host.
        let path = job.join(format!("printed.{}", metadata.ino()));
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let appends = fcntl_getfl(&self.stdout)?.contains(OFlags::APPEND);
        let (mut index, mut bytes) = (Index { file, length: 0, appends }, Vec::new());
        index.file.read_to_end(&mut bytes)?;
        let (end, mut extents) = (index.position(&self.stdout)?, HashMap::<_, Vec<_>>::new());
        // Extents beyond the end of the file were never written, or the file has been truncated since.
        let stored = bytes.as_chunks().0.iter().map(Extent::decode);
        let mut last_task = None;
        for mut extent in stored.take_while(|extent| extent.offset < end) {
            if extent.end() > end {
                extent.length = (end - extent.offset) as u32;
                index.write(&[extent], 0)?;
            }
            last_task = (extent.end() == end).then_some(extent.task);
            let own = extents.entry(extent.task).or_insert_with(|| Vec::with_capacity(1));
            own.truncate(if extent.is_first { 0 } else { own.len() });
            own.push(extent);
            index.length += EXTENT_BYTES as u64;
        }
        index.file.set_len(index.length)?;
        self.index = Some(index);
        Ok(Some(Printed { file: File::open(STDOUT)?, extents, last_task }))
    }

    /// Buffers output of `task`. Returns whether it is time to flush.
    pub fn add(&mut self, task: u32, is_first: bool, bytes: &[u8]) -> bool {
        let (offset, length) = (self.buffer.len() as u64, bytes.len() as u32);
        match self.extents.last_mut().filter(|_| !is_first) {
            Some(last) => last.length += length,
            None => self.extents.push(Extent { offset, length, task, is_first }),
        }
        self.buffer.extend(bytes);
        self.buffer.len() >= BUFFER_BYTES
    }

    pub fn is_flushed(&self) -> bool {
        self.buffer.is_empty()
    }

    pub fn flush(&mut self) -> io::Result<()> {
        let noted = self.index.as_mut().and_then(|index| {
            let base = index.position(&self.stdout).ok()?;
            index.write(&self.extents, base).ok().map(|()| (index, base))
        });
        self.stdout.write_all(&self.buffer)?;
        if let Some((index, expected)) = noted {
            // Another process may have added to the file in between.
            let end = self.stdout.stream_position().ok();
            let base = end.and_then(|end| end.checked_sub(self.buffer.len() as u64));
            if let Some(base) = base.filter(|&base| base != expected) {
                let _ = index.write(&self.extents, base);
            }
            index.length += (self.extents.len() * EXTENT_BYTES) as u64;
        }
        self.buffer.clear();
        self.extents.clear();
        Ok(())
    }
}

impl Printed {
    /// Reads what the file now holds where the task's output was written. Returns `None` if it never was.
    pub fn of_task(&mut self, task: u32) -> Option<impl Read> {
        let extents = self.extents.remove(&task)?.into_iter();
        Some(Stretches { file: &self.file, extents, offset: 0, end: 0 })
    }
}

struct Stretches<'a> {
    file: &'a File,
    extents: std::vec::IntoIter<Extent>,
    offset: u64,
    end: u64,
}

impl Read for Stretches<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.offset == self.end {
            let Some(extent) = self.extents.next() else { return Ok(0) };
            (self.offset, self.end) = (extent.offset, extent.end());
        }
        let wanted = buffer.len().min((self.end - self.offset) as usize);
        let count = self.file.read_at(&mut buffer[..wanted], self.offset)?;
        self.offset += count as u64;
        Ok(count)
    }
}
