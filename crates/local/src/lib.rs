//! The backend in which a pod is a process on the server's machine.
//!
//! Each pod has a supervisor (`remuster_agent::pod`), which outlives the server. A server finds the
//! pods of an earlier one by their files, and those that are alive by their sockets.

mod environment;
mod machine;
mod ports;
mod spec;
mod starter;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::mpsc::SyncSender;
use std::{fs, io};

pub use machine::{Layout, Machine, NodeLabel};
use remuster_agent::pod::HURRY_LINE;
use remuster_agent::process;
use remuster_agent::signals::{CHILD, Signals};
use remuster_controller::server::{Backend, Node, PodReport};
use remuster_controller::wall_clock;
use remuster_core::Signal;
use remuster_core::health::Subject;
use remuster_core::lifecycle::{PodOrder, Submission};
use remuster_core::pod::{PodId, PodPhase, PodStatus, Removal};
use remuster_formats::resource_file;
use remuster_protocol::transport::{dial_local, listen_locally};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::{mpsc, watch};

use self::ports::Ports;
pub use self::spec::program;
use self::starter::Start;

/// Marks every process of a pod, so that they can be found if their supervisor is killed.
const MARK: &str = "REMUSTER_POD_ID";

pub struct Settings {
    pub nodes: Vec<Node>,
    /// If they are those of a resource file, what makes them anew.
    pub layout: Option<Layout>,
    pub home: OsString,
    /// Holds a file for each pod. It must exist.
    pub directory: PathBuf,
    /// For each pod.
    pub log_bytes_max: u64,
    /// Where jobs that have managers find the server, if it speaks their protocol.
    pub recover_host: Option<String>,
    /// The pods die with this process.
    pub tied: bool,
}

pub struct Local {
    settings: Settings,
    ports: Ports,
    starter: SyncSender<Start>,
    /// The pods that have not been forgotten, each with what tells it to stop while it lives.
    pods: BTreeMap<PodId, Option<watch::Sender<Removal>>>,
    reports: Option<mpsc::Sender<PodReport>>,
}

impl Local {
    /// It must be called in a runtime, where it reaps all children of this process from then on.
    pub fn new(settings: Settings) -> io::Result<Local> {
        let mut exits = Signals::catch([CHILD])?;
        tokio::spawn(async move {
            loop {
                exits.next().await;
                while process::reap().is_some() {}
            }
        });
        let ports = Ports::load(settings.directory.clone());
        Ok(Local {
            settings,
            ports,
            starter: starter::starter()?,
            pods: BTreeMap::new(),
            reports: None,
        })
    }

    fn record(&self, id: &PodId) -> PathBuf {
        self.settings.directory.join(format!("{}.pod", name(id)))
    }

    /// Returns false if the pod has no supervisor.
    fn watch(&mut self, id: &PodId) -> bool {
        let Some((stream, reports)) = dial_local(&socket(id)).ok().zip(self.reports.clone()) else {
            return false;
        };
        let (stop, stopped) = watch::channel(Removal::Stop);
        self.pods.insert(id.clone(), Some(stop));
        tokio::spawn(relay(id.clone(), self.record(id), stream, stopped, reports));
        true
    }

    fn report(&mut self, id: &PodId, status: PodStatus) {
        self.pods.insert(id.clone(), None);
        let (reports, report) = (self.reports.clone(), (id.clone(), status));
        tokio::spawn(async move { reports?.send(report).await.ok() });
    }

    fn start(&mut self, id: &PodId, job: &Submission, order: &PodOrder) -> io::Result<()> {
        let network = self.ports.network(job);
        let service = job.manifest.service.as_ref().filter(|own| !own.is_router(order.slot.task));
        let (port, lock) = service.map(|own| ports::reserve(own.port)).transpose()?.unzip();
        let config = spec::config(&self.settings, self.record(id), job, order, network, port)?;
        let (name, config, lock) = (name(id), serde_json::to_vec(&config)?, lock.map(Into::into));
        // It listens before it exists, so no server can miss it and start it a second time.
        let listener = listen_locally(&socket(id))?.into();
        if !self.watch(id) {
            return Err(io::Error::other("too many files are open"));
        }
        let start = Start { name, config, record: self.record(id), listener, lock };
        self.starter.send(start).map_err(io::Error::other)
    }
}

impl Backend for Local {
    fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.settings.nodes.iter()
    }

    fn nodes_vary(&self) -> bool {
        self.settings.layout.is_some()
    }

    fn identify(&self, listed: &[resource_file::Node]) -> BTreeSet<Subject> {
        let nodes = self.settings.layout.iter().flat_map(|layout| layout.nodes(listed));
        let subjects = |Node { name, devices, .. }| {
            let devices = devices.into_iter().map(Some).chain([None]);
            devices.map(move |device| Subject { node: name.clone(), device })
        };
        nodes.flat_map(subjects).collect()
    }

    fn restock(&mut self, listed: &[resource_file::Node]) {
        if let Some(layout) = &self.settings.layout {
            self.settings.nodes = layout.nodes(listed);
        }
    }

    fn signal(&self, pid: u32, signal: Signal) {
        // The children first, so that none is orphaned before it is found.
        process::trees(vec![pid]).into_iter().rev().for_each(|pid| process::signal(pid, signal));
    }

    fn adopt(&mut self, reports: mpsc::Sender<PodReport>) -> Vec<PodReport> {
        self.reports = Some(reports);
        let files = fs::read_dir(&self.settings.directory).into_iter().flatten().flatten();
        let ids = files.filter_map(|file| {
            let name = file.file_name().into_string().ok()?;
            let (job, serial) = name.strip_suffix(".pod")?.split_once('-')?;
            Some(PodId { job: job.to_owned(), serial: serial.parse().ok()? })
        });
        let adopt = |id: PodId| {
            let record = self.record(&id);
            let status = if self.watch(&id) { read(&record) } else { last_word(&id, &record) };
            self.pods.entry(id.clone()).or_default();
            (id, status)
        };
        ids.collect::<Vec<_>>().into_iter().map(adopt).collect()
    }

    fn create(&mut self, job: &Submission, order: &PodOrder) {
        let id = PodId { job: job.uid.clone(), serial: order.serial };
        if self.pods.contains_key(&id) || self.watch(&id) {
            return;
        }
        // It has come and gone since the files were listed.
        if self.record(&id).exists() {
            return self.report(&id, last_word(&id, &self.record(&id)));
        }
        if let Err(error) = self.start(&id, job, order) {
            self.report(&id, starter::failed(&error));
        }
    }

    fn delete(&mut self, id: &PodId, how: Removal) {
        if !self.pods.contains_key(id) && !self.watch(id) {
            self.report(id, last_word(id, &self.record(id)));
        }
        self.pods.get(id).and_then(Option::as_ref).map(|stop| stop.send_replace(how));
    }

    fn forget(&mut self, id: &PodId) {
        self.pods.remove(id);
        let _ = fs::remove_file(self.record(id));
        let _ = fs::remove_file(spec::routes_file(&self.record(id)));
    }

    fn vacate(&mut self, uid: &str) {
        self.ports.release(uid);
    }
}

fn name(id: &PodId) -> String {
    format!("{}-{}", id.job, id.serial)
}

fn socket(id: &PodId) -> String {
    format!("remuster/pod/{}", name(id))
}

/// A file that a power cut has torn tells nothing.
fn read(record: &std::path::Path) -> PodStatus {
    fs::read(record).ok().and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default()
}

/// How a pod that has no supervisor has ended. If that was killed, so is all that it has left.
fn last_word(id: &PodId, record: &std::path::Path) -> PodStatus {
    let status = read(record);
    if status.phase.is_over() {
        return status;
    }
    let mut killed = Vec::new();
    loop {
        let mut left = process::with_variable(&format!("{MARK}={}", name(id)));
        left.retain(|pid| !killed.contains(pid));
        if left.is_empty() {
            return PodStatus {
                sequence: u64::MAX,
                at: wall_clock(),
                phase: PodPhase::Gone,
                ready: false,
                ..status
            };
        }
        left.iter().for_each(|&pid| process::signal(pid, Signal::KILL));
        killed.extend(left);
    }
}

async fn relay(
    id: PodId,
    record: PathBuf,
    stream: UnixStream,
    mut stop: watch::Receiver<Removal>,
    reports: mpsc::Sender<PodReport>,
) -> Option<()> {
    let mut lines = BufReader::new(stream).lines();
    loop {
        tokio::select! {
            line = lines.next_line() => {
                let status = line.ok().flatten().and_then(|line| serde_json::from_str(&line).ok());
                let status: PodStatus = status.unwrap_or_else(|| last_word(&id, &record));
                let over = status.phase.is_over();
                reports.send((id.clone(), status)).await.ok().filter(|()| !over)?;
            }
            told = stop.changed() => {
                told.ok()?;
                let word = if *stop.borrow() < Removal::Hurry { "stop" } else { HURRY_LINE };
                // If it has just ended, the next line says how.
                let _ = lines.get_mut().write_all(format!("{word}\n").as_bytes()).await;
            }
        }
    }
}
