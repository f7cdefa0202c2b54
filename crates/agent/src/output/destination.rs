//! The threads that write to the console and to disk.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use remuster_store::log::{Record, Source, Writer};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use super::sink::{OnStall, Sink};
use super::{Channel, notice_line};

/// The first reason why ranks' output could not be written to a pipe or a file.
pub type Failure = Arc<OnceLock<String>>;

pub type Console = Arc<Sink<Shown>>;

pub enum Shown {
    Output(Channel, Vec<u8>),
    /// A line of remuster's own, for standard error.
    Notice(Vec<u8>),
}

pub fn console(channel: Channel, failure: Failure) -> io::Result<Console> {
    let (name, is_terminal) = match channel {
        Channel::Stdout => ("stdout", io::stdout().is_terminal()),
        Channel::Stderr => ("stderr", io::stderr().is_terminal()),
    };
    let on_stall = if is_terminal { OnStall::Drop } else { OnStall::Wait };
    Sink::spawn(name, on_stall, move |shown, dropped_bytes| {
        let say = |line: &[u8]| drop(write_all(io::stderr(), line));
        if dropped_bytes > 0 {
            say(&notice_line(&format!(
                "the terminal was too slow for {dropped_bytes} bytes; see `remuster logs`"
            )));
        }
        let (name, written) = match shown {
            Shown::Notice(line) => return say(&line),
            Shown::Output(Channel::Stdout, bytes) => {
                ("standard output", write_all(io::stdout(), &bytes))
            }
            Shown::Output(Channel::Stderr, bytes) => {
                ("standard error", write_all(io::stderr(), &bytes))
            }
        };
        // Output to a terminal that has hung up does not count as lost.
        if let Err(error) = written
            && !is_terminal
        {
            fail(&failure, format!("cannot write to {name}: {error}")).inspect(|line| say(line));
        }
    })
}

/// Records a failure. Returns a warning to print if it is the first.
fn fail(failure: &Failure, why: String) -> Option<Vec<u8>> {
    let line = notice_line(&format!("WARNING: {why}; the job goes on, but will not exit with 0"));
    failure.set(why).ok().map(|()| line)
}

fn write_all(fd: impl AsFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(&fd, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::AGAIN) => drop(poll(&mut [PollFd::new(&fd, PollFlags::OUT)], None)),
            Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Bytes for a file under `--log-dir`.
pub struct Redirected {
    pub attempt: u32,
    pub path: Arc<Path>,
    pub bytes: Vec<u8>,
}

pub fn files(console: Console, failure: Failure) -> io::Result<Arc<Sink<Redirected>>> {
    // The open files of one attempt.
    let mut open: (u32, BTreeMap<PathBuf, File>) = Default::default();
    let mut append = move |Redirected { attempt, path, bytes }: &Redirected| {
        if open.0 != *attempt {
            open = (*attempt, BTreeMap::new());
        }
        if !open.1.contains_key(&**path) {
            fs::create_dir_all(path.parent().unwrap_or(path))?;
            open.1
                .insert(path.to_path_buf(), File::options().append(true).create(true).open(path)?);
        }
        open.1.get_mut(&**path).map_or(Ok(()), |file| file.write_all(bytes))
    };
    Sink::spawn("log-dir", OnStall::Wait, move |item, _| {
        if let Err(error) = append(&item)
            && let Some(line) =
                fail(&failure, format!("cannot write to {}: {error}", item.path.display()))
        {
            console.push(Shown::Notice(line), 0);
        }
    })
}

pub enum Stored {
    /// Sets where the job's log goes, once the job is known.
    Open(Writer),
    Record(Record),
}

#[derive(Default)]
struct History {
    writer: Option<Writer>,
    lost_bytes: u64,
    warned: bool,
}

pub fn history(console: Console) -> io::Result<Arc<Sink<Stored>>> {
    let mut history = History::default();
    Sink::spawn("logs", OnStall::Drop, move |item, dropped_bytes| {
        history.lost_bytes += dropped_bytes;
        let written = match item {
            Stored::Open(writer) => return history.writer = Some(writer),
            Stored::Record(record) => history.append(&record),
        };
        if let Err(error) = written
            && !std::mem::replace(&mut history.warned, true)
        {
            let line =
                notice_line(&format!("WARNING: logs cannot be written ({error}); the job goes on"));
            console.push(Shown::Notice(line), 0);
        }
    })
}

impl History {
    fn append(&mut self, record: &Record) -> io::Result<()> {
        let Some(writer) = &mut self.writer else { return Ok(()) };
        let mut append = || {
            if self.lost_bytes > 0 {
                let bytes = notice_line(&format!(
                    "{} bytes of output could not be written here",
                    self.lost_bytes
                ));
                writer.append(&Record { source: Source::Remuster, bytes, ..*record })?;
                self.lost_bytes = 0;
            }
            writer.append(record)
        };
        append().inspect_err(|_| self.lost_bytes += record.bytes.len() as u64)
    }
}
