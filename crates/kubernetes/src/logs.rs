//! Copies pods' logs into the home: when somebody asks for them, and before a pod goes.
//!
//! Output does not pass through the server otherwise, so a large cluster costs it nothing.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;
use std::{fs, io};

use futures_util::AsyncBufReadExt;
use futures_util::future::join_all;
use hyper::Request;
use jiff::Timestamp;
use remuster_core::Time;
use remuster_core::model::record::Summary;
use remuster_core::model::secrets::Secrets;
use remuster_store::Home;
use remuster_store::log::{self, Record, Source, Wanted, Writer};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::timeout;

use crate::api::{Api, Failure, Kind};
use crate::jobs::record;
use crate::objects::ContainerStatus;
use crate::outbox::Call;
use crate::pod_builder::{ATTEMPT, ORDINAL, SERIAL, TASKS};
use crate::world::Pod;

/// The directory of a job's log that says what is missing from it.
const NOTE: &str = "archive";
const ARCHIVED_LINES_MAX: usize = 300;
const STREAMS_MAX: usize = 64;
/// The longest that saving the log of a pod that still runs may delay a recovery.
const SAVE_PATIENCE: Duration = Duration::from_millis(500);
/// Opening a log needs a timeout, since a dead node never answers.
const OPEN_TIMEOUT: Duration = Duration::from_secs(3);
/// How long the log of a stopping pod is followed. The pod may be silent while it saves a checkpoint.
const FOLLOW_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Logs {
    api: Api,
    home: Home,
    bytes_max: u64,
    permits: Arc<Semaphore>,
    /// Each container's log has one reader at a time.
    readers: Arc<Mutex<HashMap<PathBuf, Weak<tokio::sync::Mutex<()>>>>>,
}

/// A line's time, attempt, rank and text. This is stored.
type ArchivedLine = (Time, u32, Option<u32>, String);

/// One container's log, and how far it has been copied.
struct Copy {
    /// The log's path on the API server.
    path: String,
    job_logs: PathBuf,
    name: String,
    has_restarted: bool,
    has_tasks: bool,
    /// The rank that prints the log. It is `None` in a pod with an agent, which prefixes each line with its
    /// rank.
    rank: Option<u32>,
    attempt: u32,
    secrets: Secrets,
}

impl Logs {
    pub fn new(api: Api, home: Home, bytes_max: u64) -> Logs {
        Logs {
            api,
            home,
            bytes_max,
            permits: Arc::new(Semaphore::new(STREAMS_MAX)),
            readers: <_>::default(),
        }
    }

    fn copies(&self, pod: &Pod, secrets: &Secrets) -> Vec<Copy> {
        let number = |key| pod.meta.annotations.get(key).and_then(|text| text.parse::<u32>().ok());
        let all = pod.state.init_container_statuses.iter().chain(&pod.state.container_statuses);
        let has_run = |own: &&ContainerStatus| own.state.waiting.is_none() || own.restart_count > 0;
        let copy = |own: &ContainerStatus| {
            Some(Copy {
                path: format!(
                    "{}/log?timestamps=true&container={}",
                    pod.meta.path(Kind::POD),
                    own.name
                ),
                job_logs: self.home.logs(pod.meta.job()?),
                name: format!("pod-{}-{}", number(SERIAL)?, own.name),
                has_restarted: own.restart_count > 0,
                has_tasks: pod.meta.annotations.contains_key(TASKS),
                rank: number(ORDINAL),
                attempt: number(ATTEMPT).unwrap_or(0),
                secrets: secrets.clone(),
            })
        };
        all.filter(has_run).filter(|own| own.name != "remuster-agent").filter_map(copy).collect()
    }

    pub async fn gather(&self, pod: &Pod, secrets: &Secrets) {
        let (opened, _) = mpsc::channel(1);
        join_all(
            self.copies(pod, secrets)
                .into_iter()
                .map(|copy| self.clone().copy(copy, false, opened.clone())),
        )
        .await;
    }

    pub fn has_any(&self, job: &Summary) -> bool {
        self.home.logs(&job.uid).exists()
    }

    pub fn has_note(&self, job: &Summary) -> bool {
        self.home.logs(&job.uid).join(NOTE).exists()
    }

    /// The last lines of the job's log in the home. A batch has none, since its output is a result for each task.
    pub fn pack_end(&self, job: &Summary) -> Option<String> {
        let wanted = Wanted { lines_max: ARCHIVED_LINES_MAX, ..Wanted::default() };
        let excerpt = log::excerpt(&self.home, job, wanted).ok().filter(|own| !own.is_head)?;
        let lines = excerpt
            .lines
            .into_iter()
            .map(|line| (line.time, line.attempt, line.source.rank(), line.text));
        let lines: Vec<ArchivedLine> = lines.collect();
        (!lines.is_empty()).then(|| record::pack(&serde_json::json!(lines).to_string()))
    }

    /// Writes the lines that `pack_end` has packed, and then a note, to the job's log.
    pub fn note(&self, job: &Summary, end: Option<&str>, note: &str) -> io::Result<()> {
        let json = end.and_then(|packed| record::unpack(packed).ok()).unwrap_or_default();
        let lines: Vec<ArchivedLine> = serde_json::from_str(&json).unwrap_or_default();
        let note = (
            remuster_controller::wall_clock(),
            job.attempts.saturating_sub(1),
            None,
            format!("remuster: {note}"),
        );
        let mut writer = Writer::new(&self.home.logs(&job.uid), NOTE, self.bytes_max);
        lines.into_iter().chain([note]).try_for_each(|(time, attempt, rank, text)| {
            let source = rank.map_or(Source::Remuster, |rank| Source::Stdout { rank });
            writer.append(&Record { time, attempt, source, bytes: (text + "\n").into() })
        })
    }

    /// Copies the pod's logs until it ends. The returned call finishes once it is safe to delete the pod.
    pub fn save(&self, pod: &Pod, secrets: &Secrets) -> Call<()> {
        let (own, copies, follow) = (self.clone(), self.copies(pod, secrets), !pod.has_ended());
        Box::pin(async move {
            let (opened, mut all_open) = mpsc::channel(1);
            for copy in copies {
                tokio::spawn(timeout(
                    FOLLOW_TIMEOUT,
                    own.clone().copy(copy, follow, opened.clone()),
                ));
            }
            drop(opened);
            // The log of a pod that has ended says why it did, and goes the moment that the pod is deleted.
            let patience = if follow { SAVE_PATIENCE } else { OPEN_TIMEOUT };
            let _ = timeout(patience, all_open.recv()).await;
        })
    }

    /// Copies one container's log. When following, `opened` is dropped once the kubelet has opened the log.
    async fn copy(self, mut copy: Copy, follow: bool, opened: mpsc::Sender<()>) -> Option<()> {
        let directory = copy.job_logs.join(&copy.name);
        let reader = {
            let mut readers = self.readers.lock().unwrap_or_else(PoisonError::into_inner);
            readers.retain(|_, reader| reader.strong_count() > 0);
            let reader = readers.get(&directory).and_then(Weak::upgrade).unwrap_or_default();
            readers.insert(directory.clone(), Arc::downgrade(&reader));
            reader
        };
        // A reader that holds the lock for longer is following the log, and so copies all of it.
        let _reading = timeout(SAVE_PATIENCE, reader.lock()).await.ok()?;
        let _permit = self.permits.acquire().await;
        let writer = match copy.has_tasks {
            true => Writer::for_tasks(&copy.job_logs, &copy.name),
            false => Writer::new(&copy.job_logs, &copy.name, self.bytes_max),
        };
        let mut writer = writer.resume();
        let cursor = directory.join("cursor");
        let known = fs::read_to_string(&cursor).unwrap_or_default();
        let (mut last, warned) =
            (known.trim_end_matches('!').parse().unwrap_or_default(), known.ends_with('!'));
        if copy.has_restarted {
            let _ = self.read(&mut copy, "previous", &mut last, &mut writer, None).await;
        }
        let mode = if follow { "follow" } else { "timestamps" };
        let opened = if follow { Some(opened) } else { None };
        let read = self.read(&mut copy, mode, &mut last, &mut writer, opened).await;
        if let Some(error) = read.as_ref().err().filter(|_| !warned && !follow) {
            let bytes =
                format!("remuster: the log of {} cannot be read: {error}\n", copy.name).into();
            let time = remuster_controller::wall_clock();
            writer
                .append(&Record { time, attempt: copy.attempt, source: Source::Remuster, bytes })
                .ok()?;
        }
        fs::write(cursor, format!("{last}{}", if read.is_ok() { "" } else { "!" })).ok()
    }

    /// Appends the lines that are later than `last`.
    async fn read(
        &self,
        copy: &mut Copy,
        mode: &str,
        last: &mut Timestamp,
        writer: &mut Writer,
        opened: Option<mpsc::Sender<()>>,
    ) -> io::Result<()> {
        let since = *last;
        let request = Request::get(format!("{}&{mode}=true&sinceTime={since:.0}", copy.path))
            .body(Vec::new());
        let stream = timeout(
            OPEN_TIMEOUT,
            self.api.client.request_stream(request.map_err(io::Error::other)?),
        )
        .await?;
        let mut stream =
            Box::pin(stream.map_err(|error| io::Error::other(Failure::from(error).message))?);
        drop(opened);
        let (mut line, patience) =
            (Vec::new(), if mode == "follow" { FOLLOW_TIMEOUT } else { OPEN_TIMEOUT });
        while timeout(patience, stream.read_until(b'\n', &mut line)).await?? > 0 {
            if let Some((time, record)) = copy.parse(&line).filter(|(time, _)| *time > since) {
                writer.append(&record)?;
                *last = time.max(*last);
            }
            line.clear();
        }
        Ok(())
    }
}

impl Copy {
    /// A line is its time, a space and, from an agent, `[rank 2, attempt 0] ` before the text.
    /// A task's result has `, result` before that bracket.
    fn parse(&mut self, line: &[u8]) -> Option<(Timestamp, Record)> {
        let (stamp, text) = line.split_at(line.iter().position(|&byte| byte == b' ')? + 1);
        let time: Timestamp = str::from_utf8(stamp).ok()?.trim_end().parse().ok()?;
        let prefixed = || {
            let (prefix, rest) =
                text.split_at(text.windows(2).take(56).position(|pair| pair == b"] ")?);
            let (rank, attempt) =
                str::from_utf8(prefix).ok()?.strip_prefix("[rank ")?.split_once(", attempt ")?;
            let rank = rank.parse().ok()?;
            let (attempt, source) = match attempt.strip_suffix(", result") {
                Some(attempt) if self.has_tasks => (attempt, Source::Result { rank }),
                _ => (attempt, Source::Stdout { rank }),
            };
            Some((source, attempt.parse().ok()?, &rest[2..]))
        };
        let (source, text) = match (self.rank, prefixed()) {
            (Some(rank), _) => (Source::Stdout { rank }, text),
            (None, Some((source, attempt, text))) => {
                self.attempt = attempt;
                (source, text)
            }
            (None, None) => (Source::Remuster, text),
        };
        let at = Time(time.as_millisecond().try_into().ok()?);
        // A batch task's output is the job's result, so it is not redacted.
        let is_result = self.has_tasks && source.rank().is_some();
        let bytes = if is_result { text.to_vec() } else { self.secrets.blank_bytes(text) };
        Some((time, Record { time: at, attempt: self.attempt, source, bytes }))
    }
}

#[test]
fn a_copy_loses_the_jobs_secrets_unless_it_is_a_tasks_output() {
    for (has_tasks, kept) in [(false, &b"\xff [redacted]\n"[..]), (true, b"\xff sk-12345678\n")] {
        let (path, job_logs, name, has_restarted, rank, attempt, secrets) = Default::default();
        let mut copy =
            Copy { path, job_logs, name, has_restarted, has_tasks, rank, attempt, secrets };
        copy.secrets.add("sk-12345678");
        let line = b"2026-01-01T00:00:00Z [rank 0, attempt 0] \xff sk-12345678\n";
        assert_eq!(copy.parse(line).unwrap().1.bytes, kept);
    }
}
