use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::{
    MAGIC, MAGIC_OF_TASKS, RECORD_BYTES_MAX, Record, checksums, directory_name, segment_path,
    segments,
};
use crate::files::sync_directory;

/// A log has at most this many segments, so dropping one gives up a sixteenth of the history.
const SEGMENTS_MAX: usize = 16;

/// Writes one node's log. At its limit it keeps the first segment, which shows how the job was
/// set up, and the newest ones.
pub struct Writer {
    directory: PathBuf,
    magic: &'static [u8],
    segment_bytes_max: u64,
    /// The open segment and the end of its last whole record.
    open: Option<(File, u64)>,
    buffer: Vec<u8>,
}

impl Writer {
    pub fn new(logs: &Path, node: &str, bytes_max: u64) -> Writer {
        let directory = logs.join(directory_name(node));
        let segment_bytes_max = bytes_max / SEGMENTS_MAX as u64;
        Writer { directory, magic: MAGIC, segment_bytes_max, open: None, buffer: Vec::new() }
    }

    /// A writer for a batch's log. It has no size limit, since what tasks print is their result.
    pub fn for_tasks(logs: &Path, name: &str) -> Writer {
        Writer { magic: MAGIC_OF_TASKS, ..Writer::new(logs, name, u64::MAX) }
    }

    /// Syncs the log's directories, and returns the open segment. Once that is synced, its contents survive a
    /// power cut.
    pub fn make_durable(&mut self) -> io::Result<File> {
        let open = match self.open.take() {
            Some(open) => open,
            None => (self.next_segment()?, MAGIC.len() as u64),
        };
        // Sync four directories: the node's, `logs`, the job's and `jobs`.
        self.directory.ancestors().take(4).for_each(sync_directory);
        self.open.insert(open).0.try_clone()
    }

    /// Continues the last segment if it has this writer's format. This suits a log that is written a little
    /// at a time.
    pub fn resume(mut self) -> Writer {
        let last =
            segments(&self.directory).pop().map(|number| segment_path(&self.directory, number));
        let file = last.and_then(|path| File::options().read(true).write(true).open(path).ok());
        let mut magic = [0; MAGIC.len()];
        let file =
            file.filter(|file| file.read_exact_at(&mut magic, 0).is_ok() && magic == self.magic);
        self.open = file.and_then(|file| file.metadata().ok().map(|own| (file, own.len())));
        self
    }

    /// Appends a record. After an error the log is still intact, and a later call may succeed.
    pub fn append(&mut self, record: &Record) -> io::Result<()> {
        let part_bytes = RECORD_BYTES_MAX.min(self.segment_bytes_max as usize / 4).max(1);
        let is_checked = self.magic == MAGIC_OF_TASKS;
        for part in record.bytes.chunks(part_bytes) {
            self.buffer.clear();
            self.buffer.resize(if is_checked { checksums::BYTES } else { 0 }, 0);
            record.encode(part, &mut self.buffer);
            let length = self.buffer.len() as u64;
            let (file, end) = match self.open.take() {
                Some((file, end)) if end + length <= self.segment_bytes_max => (file, end),
                _ => (self.next_segment()?, MAGIC.len() as u64),
            };
            if is_checked {
                checksums::fill_in(&mut self.buffer, end);
            }
            let written = file.write_all_at(&self.buffer, end);
            if written.is_ok() {
                self.open = Some((file, end + length));
            } else if file.set_len(end).is_ok() {
                self.open = Some((file, end));
            }
            written?;
        }
        Ok(())
    }

    fn next_segment(&self) -> io::Result<File> {
        fs::create_dir_all(&self.directory)?;
        let numbers = segments(&self.directory);
        let surplus = (numbers.len() + 1).saturating_sub(SEGMENTS_MAX);
        for &number in numbers.iter().skip(1).take(surplus) {
            fs::remove_file(segment_path(&self.directory, number))?;
        }
        let path = segment_path(&self.directory, numbers.last().map_or(0, |last| last + 1));
        let file = File::create_new(&path)?;
        // Empty segments left by a full disk would push the real ones out.
        file.write_all_at(self.magic, 0).inspect_err(|_| drop(fs::remove_file(&path)))?;
        Ok(file)
    }
}
