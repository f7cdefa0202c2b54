//! Carries what ranks print to the console, the job's log and torchrun's log files.

mod destination;
mod route;
mod sink;
mod stream;
mod tail;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use remuster_core::model::id::Uid;
use remuster_store::log::{Record, Source, Writer};
use remuster_store::{Home, wall_clock};

use self::destination::{Console, Failure, Redirected, Shown, Stored};
pub use self::route::Origin;
use self::sink::Sink;
pub use self::stream::Stream;
use crate::config::{Logs, Notices};
use crate::redact::Redactor;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Channel {
    Stdout,
    Stderr,
}

pub struct Output {
    logs: Logs,
    stdout: Console,
    stderr: Console,
    history: Arc<Sink<Stored>>,
    /// Present if there is a `--log-dir`.
    files: Option<Arc<Sink<Redirected>>>,
    failure: Failure,
    pub redactor: Redactor,
}

impl Output {
    pub fn new(logs: Logs, redactor: Redactor) -> io::Result<Arc<Output>> {
        let identity = |stat: rustix::fs::Stat| (stat.st_dev, stat.st_ino);
        let joined = rustix::fs::fstat(io::stdout()).map(identity)
            == rustix::fs::fstat(io::stderr()).map(identity);
        let failure = Failure::default();
        let stderr = destination::console(Channel::Stderr, failure.clone())?;
        // If both streams go to one file, one queue keeps their order. Otherwise neither must stall the
        // other.
        let stdout = if joined {
            stderr.clone()
        } else {
            destination::console(Channel::Stdout, failure.clone())?
        };
        let history = destination::history(stderr.clone())?;
        let files = logs
            .directory
            .as_ref()
            .map(|_| destination::files(stderr.clone(), failure.clone()))
            .transpose()?;
        Ok(Arc::new(Output { logs, stdout, stderr, history, files, failure, redactor }))
    }

    /// Starts storing output in the log of the job `uid`.
    pub fn open_history(&self, uid: &Uid, node: &str) {
        if self.logs.history_bytes_max == 0 {
            return;
        }
        let logs = Home::new(self.logs.home.clone().into()).logs(uid);
        self.history.push(Stored::Open(Writer::new(&logs, node, self.logs.history_bytes_max)), 0);
    }

    /// Shows a message of remuster's own and, with `keep`, puts it in the log.
    pub fn notice(&self, attempt: u32, text: &str, keep: bool) {
        let line = notice_line(text);
        if keep {
            self.record(attempt, Source::Remuster, &line);
        }
        let length = line.len();
        if self.logs.notices == Notices::All || (self.logs.notices == Notices::Kept && keep) {
            self.stderr.push(Shown::Notice(line), length);
        }
    }

    /// Where torchrun keeps the files of an attempt.
    pub fn attempt_directory(&self, attempt: u32) -> Option<PathBuf> {
        Some(Path::new(self.logs.directory.as_ref()?).join(format!("attempt_{attempt}")))
    }

    /// Waits until pipes and files have taken all that is queued for them. Safe to cancel.
    pub async fn written(&self) {
        self.stdout.written().await;
        if let Some(files) = &self.files {
            files.written().await;
        }
        self.stderr.written().await;
    }

    /// Writes out what is queued, unless a destination takes nothing for `patience`.
    pub async fn flush(&self, attempt: u32, patience: Duration) {
        let last =
            Record { time: wall_clock(), attempt, source: Source::Remuster, bytes: Vec::new() };
        self.history.flush(patience, Some(Stored::Record(last))).await;
        if let Some(files) = &self.files {
            files.flush(patience, None).await;
        }
        self.stdout.flush(patience, Some(Shown::Notice(Vec::new()))).await;
        if !Arc::ptr_eq(&self.stdout, &self.stderr) {
            self.stderr.flush(patience, Some(Shown::Notice(Vec::new()))).await;
        }
    }

    /// Why some output has not reached its pipe or file. Call it after `flush`.
    pub fn error(&self) -> Option<String> {
        let is_unwritten = self.stdout.owes_bytes()
            || self.stderr.owes_bytes()
            || self.files.iter().any(|files| files.owes_bytes());
        let unwritten = is_unwritten.then(|| "its reader had not taken the end of it".to_owned());
        self.failure.get().cloned().or(unwritten)
    }

    /// Waits until each destination of this channel can take more.
    async fn wait_for_space(&self, channel: Channel) {
        self.history.wait_for_space().await;
        if let Some(files) = &self.files {
            files.wait_for_space().await;
        }
        self.console(channel).wait_for_space().await;
    }

    fn holds_back(&self, channel: Channel) -> bool {
        self.console(channel).holds_back() || self.files.iter().any(|files| files.holds_back())
    }

    fn console(&self, channel: Channel) -> &Console {
        match channel {
            Channel::Stdout => &self.stdout,
            Channel::Stderr => &self.stderr,
        }
    }

    fn record(&self, attempt: u32, source: Source, bytes: &[u8]) {
        let record = Record {
            time: wall_clock(),
            attempt,
            source,
            bytes: self.redactor.apply(bytes).into_owned(),
        };
        self.history.push(Stored::Record(record), bytes.len());
    }
}

fn notice_line(text: &str) -> Vec<u8> {
    format!("remuster: {}\n", remuster_core::model::record::printable(text)).into_bytes()
}
