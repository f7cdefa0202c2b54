//! Follows the kernel's log.

use std::fs::{File, OpenOptions};
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

pub const DEVICE: &str = "/dev/kmsg";
/// The longest record that the kernel hands out.
const RECORD_BYTES_MAX: usize = 8192;
/// A flooded log is read over several calls.
const READS_MAX: usize = 256;

pub struct KernelLog {
    path: PathBuf,
    file: Option<File>,
    partial: Vec<u8>,
}

impl KernelLog {
    /// Opens the device, or a file that syslog copies it to, at its end. Often neither is readable.
    pub fn open(path: &Path) -> KernelLog {
        let file = open(path).filter(|mut file| file.seek(SeekFrom::End(0)).is_ok());
        KernelLog { path: path.to_owned(), file, partial: Vec::new() }
    }

    pub fn is_open(&self) -> bool {
        self.file.is_some()
    }

    /// Reopens a file that has been rotated or truncated, or has only now appeared.
    fn follow(&mut self) -> Option<()> {
        let named = self.path.metadata().ok().filter(|named| named.is_file())?;
        let is_current = |mut file: &File| {
            file.metadata().is_ok_and(|own| own.ino() == named.ino())
                && file.stream_position().is_ok_and(|position| position <= named.len())
        };
        if !self.file.as_ref().is_some_and(is_current) {
            self.file = Some(open(&self.path)?);
        }
        Some(())
    }

    pub fn fresh_lines(&mut self) -> Vec<String> {
        let mut record = [0; RECORD_BYTES_MAX];
        for _ in 0..READS_MAX {
            match self.file.as_mut().map(|file| file.read(&mut record)) {
                Some(Ok(length @ 1..)) => self.partial.extend(&record[..length]),
                // Older records were overwritten, and reading goes on with the next.
                Some(Err(error)) if error.kind() == ErrorKind::BrokenPipe => {}
                _ => {
                    self.follow();
                    break;
                }
            }
        }
        let whole = memchr::memrchr(b'\n', &self.partial).map_or(0, |last| last + 1);
        let whole = whole.max(self.partial.len().saturating_sub(RECORD_BYTES_MAX));
        let text = String::from_utf8_lossy(self.partial.drain(..whole).as_slice()).into_owned();
        text.lines().map(|line| message(line).to_owned()).collect()
    }
}

fn open(path: &Path) -> Option<File> {
    OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()
}

/// The device puts `level,number,time,flags;` before each message.
fn message(line: &str) -> &str {
    line.split_once(';')
        .filter(|(header, _)| !header.contains(' '))
        .map_or(line, |(_, message)| message)
}
