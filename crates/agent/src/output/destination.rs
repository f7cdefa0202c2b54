//! The threads that write to the console and to disk.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use remuster_store::log::{Record, Source, Writer};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use super::sink::Sink;
use super::{Channel, notice_line};

pub type Console = Arc<Sink<(Channel, Vec<u8>)>>;

pub fn console(name: &str) -> io::Result<Console> {
    Sink::spawn(name, |(channel, bytes): (Channel, Vec<u8>), dropped_bytes| {
        if dropped_bytes > 0 {
            let text =
                format!("the console was too slow for {dropped_bytes} bytes; see `remuster logs`");
            write_all(io::stderr(), &notice_line(&text));
        }
        match channel {
            Channel::Stdout => write_all(io::stdout(), &bytes),
            Channel::Stderr => write_all(io::stderr(), &bytes),
        }
    })
}

/// Gives up quietly on a closed pipe or terminal: the job must go on, and the log has the text.
fn write_all(fd: impl AsFd, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        match rustix::io::write(&fd, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::AGAIN) => drop(poll(&mut [PollFd::new(&fd, PollFlags::OUT)], None)),
            Err(Errno::INTR) => {}
            Err(_) => return,
        }
    }
}

pub enum Stored {
    /// Where the history goes, once the job is known.
    Open(Writer),
    History(Record),
    /// For a file under `--log-dir`.
    File {
        attempt: u32,
        path: Arc<Path>,
        bytes: Vec<u8>,
    },
}

struct Disk {
    history: Option<Writer>,
    lost_bytes: u64,
    /// The open files of one attempt.
    files: (u32, BTreeMap<PathBuf, File>),
    console: Console,
    warned: bool,
}

pub fn disk(console: Console) -> io::Result<Arc<Sink<Stored>>> {
    let mut disk =
        Disk { history: None, lost_bytes: 0, files: (0, BTreeMap::new()), console, warned: false };
    Sink::spawn("logs", move |item, dropped_bytes| {
        disk.lost_bytes += dropped_bytes;
        let written = match item {
            Stored::Open(history) => return disk.history = Some(history),
            Stored::History(record) => disk.append(&record),
            Stored::File { attempt, path, bytes } => disk.append_to_file(attempt, &path, &bytes),
        };
        if let Err(error) = written
            && !std::mem::replace(&mut disk.warned, true)
        {
            let line =
                notice_line(&format!("WARNING: logs cannot be written ({error}); the job goes on"));
            disk.console.push((Channel::Stderr, line), 0);
        }
    })
}

impl Disk {
    fn append(&mut self, record: &Record) -> io::Result<()> {
        let Some(history) = &mut self.history else { return Ok(()) };
        let mut append = || {
            if self.lost_bytes > 0 {
                let bytes = notice_line(&format!(
                    "{} bytes of output could not be written here",
                    self.lost_bytes
                ));
                history.append(&Record { source: Source::Remuster, bytes, ..*record })?;
                self.lost_bytes = 0;
            }
            history.append(record)
        };
        append().inspect_err(|_| self.lost_bytes += record.bytes.len() as u64)
    }

    fn append_to_file(&mut self, attempt: u32, path: &Path, bytes: &[u8]) -> io::Result<()> {
        if self.files.0 != attempt {
            self.files = (attempt, BTreeMap::new());
        }
        if !self.files.1.contains_key(path) {
            fs::create_dir_all(path.parent().unwrap_or(path))?;
            self.files
                .1
                .insert(path.to_owned(), File::options().append(true).create(true).open(path)?);
        }
        self.files.1.get_mut(path).map_or(Ok(()), |file| file.write_all(bytes))
    }
}
