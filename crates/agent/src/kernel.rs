//! Follows the kernel's log.

use std::fs::{File, OpenOptions};
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

pub const DEVICE: &str = "/dev/kmsg";
/// The longest record that the kernel hands out.
const RECORD_BYTES_MAX: usize = 8192;
/// A flooded log is read over several calls.
const READS_MAX: usize = 256;

pub struct KernelLog {
    file: File,
    partial: Vec<u8>,
}

impl KernelLog {
    /// Opens the device, or a file that syslog copies it to, at its end. Often neither is readable.
    pub fn open(path: &Path) -> Option<KernelLog> {
        let mut file =
            OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
        file.seek(SeekFrom::End(0)).ok()?;
        Some(KernelLog { file, partial: Vec::new() })
    }

    pub fn fresh_lines(&mut self) -> Vec<String> {
        let mut record = [0; RECORD_BYTES_MAX];
        for _ in 0..READS_MAX {
            match self.file.read(&mut record) {
                Ok(length @ 1..) => self.partial.extend(&record[..length]),
                // Older records were overwritten, and reading goes on with the next.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
                _ => break,
            }
        }
        let whole = memchr::memrchr(b'\n', &self.partial).map_or(0, |last| last + 1);
        let whole = whole.max(self.partial.len().saturating_sub(RECORD_BYTES_MAX));
        let text = String::from_utf8_lossy(self.partial.drain(..whole).as_slice()).into_owned();
        text.lines().map(|line| message(line).to_owned()).collect()
    }
}

/// The device puts `level,number,time,flags;` before each message.
fn message(line: &str) -> &str {
    line.split_once(';')
        .filter(|(header, _)| !header.contains(' '))
        .map_or(line, |(_, message)| message)
}
