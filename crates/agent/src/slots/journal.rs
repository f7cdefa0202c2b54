//! Where tasks' output and results go: to the job's log, or in a container to that of its pod.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use remuster_core::model::id::Uid;
use remuster_core::model::record::printable;
use remuster_store::log::{BEGIN, Found, Record, RunEnd, Runs, Source, Writer, confirmations};
use remuster_store::{Home, wall_clock};

use crate::config::Config;
use crate::output::Channel;

/// A container's log splits longer lines anyhow.
const LINE_BYTES_MAX: usize = 1 << 20;

pub struct Journal {
    /// The directory of the job's logs, or `None` in a container.
    logs: Option<PathBuf>,
    writer: Mutex<Writer>,
    /// A second handle on the writer's file, so that a sync blocks no slot.
    file: OnceLock<File>,
    /// For each node from which tasks have moved here, a reader of its log and the tasks that succeeded
    /// there.
    others: Mutex<BTreeMap<String, (Runs, HashSet<u32>)>>,
}

/// Writes the output and the result of one run of one task.
pub struct Page<'a> {
    journal: &'a Journal,
    task: u32,
    attempt: u32,
    /// In a container, the unfinished line of each stream.
    lines: [Vec<u8>; 2],
    /// How many bytes of output a reader of the log should find.
    output_bytes: u64,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Splits `bytes` into lines without their endings. containerd drops a CR before a newline and other runtimes
/// keep it, so only lines without one keep their length in a container's log.
fn lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split_inclusive(|&byte| byte == b'\n').map(|line| {
        let last = line.iter().rposition(|byte| !b"\r\n".contains(byte));
        &line[..last.map_or(0, |at| at + 1)]
    })
}

impl Journal {
    pub fn new(config: &Config, job: &Uid, name: &str) -> Journal {
        let logs = Home::new(config.logs.home.clone().into()).logs(job);
        let name = format!("{name}.tasks.{}", config.incarnation);
        let writer = Mutex::new(Writer::for_tasks(&logs, &name));
        let (file, others) = Default::default();
        Journal { logs: (config.logs.history_bytes_max > 0).then_some(logs), writer, file, others }
    }

    /// Begins the record of a run. If the log cannot be created, this fails before the task runs.
    pub fn page(&self, task: u32, attempt: u32) -> io::Result<Page<'_>> {
        if self.logs.is_some() && self.file.get().is_none() {
            let file = lock(&self.writer).make_durable()?;
            self.file.get_or_init(|| file);
        }
        Ok(Page { journal: self, task, attempt, lines: Default::default(), output_bytes: 0 })
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.get().map_or(Ok(()), File::sync_data)
    }

    /// Whether successes need confirming. In a container only the first process is signalled, so they are
    /// final at once.
    pub fn has_confirmations(&self) -> bool {
        self.logs.is_some()
    }

    pub fn confirm(&self, tasks: &[u32], attempt: u32) -> io::Result<()> {
        let page = self.page(0, attempt)?;
        confirmations(tasks).try_for_each(|bytes| page.append(Source::Result { rank: 0 }, bytes))
    }

    /// Logs a message for the user, beside the tasks' output.
    pub fn notice(&self, attempt: u32, text: &str) -> io::Result<()> {
        let line = format!("remuster: {}\n", printable(text));
        match self.logs {
            Some(_) => self.page(0, attempt)?.append(Source::Remuster, line.into()),
            None => io::stdout().write_all(line.as_bytes()),
        }
    }

    pub fn shows_success(&self, node: &str, task: u32) -> io::Result<bool> {
        let (Some(logs), mut others) = (&self.logs, lock(&self.others)) else { return Ok(false) };
        let fresh = || (Runs::of_node(logs, &format!("{node}.")), HashSet::new());
        let (runs, succeeded) = others.entry(node.to_owned()).or_insert_with(fresh);
        runs.scan(true, |_, found| {
            if let Found::Run(run) = found {
                succeeded.extend((run.run_end == Some(RunEnd::Succeeded)).then_some(run.task));
            }
            Ok(())
        })?;
        Ok(succeeded.contains(&task))
    }
}

impl Page<'_> {
    /// Logs that the run has begun. From here on, it may overwrite the files that another version of the task
    /// made.
    pub fn begin(&self) -> io::Result<()> {
        match self.journal.logs {
            Some(_) => self.append(Source::Result { rank: self.task }, BEGIN.into()),
            None => Ok(()),
        }
    }

    pub fn write(&mut self, channel: Channel, bytes: &[u8]) -> io::Result<()> {
        let rank = self.task;
        if self.journal.logs.is_some() {
            let is_stdout = channel == Channel::Stdout;
            let source = if is_stdout { Source::Stdout { rank } } else { Source::Stderr { rank } };
            self.output_bytes += bytes.len() as u64;
            return self.append(source, bytes.to_vec());
        }
        let line = &mut self.lines[usize::from(channel == Channel::Stderr)];
        line.extend(bytes);
        let whole = memchr::memrchr(b'\n', line).map_or(0, |at| at + 1);
        let whole = if line.len() > LINE_BYTES_MAX { line.len() } else { whole };
        let lines: Vec<u8> = line.drain(..whole).collect();
        self.print_output(&lines)
    }

    /// Logs the run's result. For a run that did not succeed, `how` describes how it ended.
    pub fn close(mut self, run_end: RunEnd, how: &str) -> io::Result<()> {
        std::mem::take(&mut self.lines).iter().try_for_each(|line| self.print_output(line))?;
        let rest = if run_end == RunEnd::Succeeded { &self.output_bytes.to_string() } else { how };
        let result = [&[run_end as u8], rest.as_bytes()].concat();
        match self.journal.logs {
            Some(_) => self.append(Source::Result { rank: self.task }, result),
            None => self.print(", result", &result),
        }
    }

    fn print_output(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.output_bytes += lines(bytes).map(|line| line.len() as u64 + 1).sum::<u64>();
        self.print("", bytes)
    }

    fn append(&self, source: Source, bytes: Vec<u8>) -> io::Result<()> {
        let record = Record { time: wall_clock(), attempt: self.attempt, source, bytes };
        lock(&self.journal.writer).append(&record)
    }

    fn print(&self, kind: &str, bytes: &[u8]) -> io::Result<()> {
        let mut text = Vec::new();
        for line in lines(bytes) {
            write!(text, "[rank {}, attempt {}{kind}] ", self.task, self.attempt)?;
            text.extend(line);
            text.push(b'\n');
        }
        io::stdout().write_all(&text)
    }
}

#[test]
fn no_line_for_a_container_ends_in_what_a_runtime_may_drop() {
    let found: Vec<&[u8]> = lines(b"a\r\n\r\nb\rc \r\r\nd\r").collect();
    assert_eq!(found, [&b"a"[..], b"", b"b\rc ", b"d"]);
}
