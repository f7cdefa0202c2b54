//! The backend in which a pod is a process on the server's machine.
//!
//! Each pod has a supervisor (`remuster_agent::pod`), which outlives the server. A server finds the
//! pods of an earlier one by their files, and those that are alive by their sockets.

mod environment;
mod machine;
mod ports;
mod spec;
mod starter;
mod supervisor;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::mpsc::SyncSender;
use std::{fs, io};

pub use machine::{Layout, Machine, NodeLabel};
use remuster_agent::pod::FORGET_LINE;
use remuster_agent::process;
use remuster_agent::signals::{CHILD, Signals};
use remuster_controller::server::{Backend, Node, PodReport};
use remuster_core::Signal;
use remuster_core::health::Subject;
use remuster_core::model::id::Uid;
use remuster_core::model::pod::PodOrder;
use remuster_core::model::pod::{PodId, PodStatus, Removal};
use remuster_core::model::submission::Submission;
use remuster_formats::resource_file;
use remuster_protocol::accept::{descriptor_limit, exhaustion};
use remuster_protocol::transport::listen_locally;
use rustix::io::Errno;
use tokio::net::UnixStream;
use tokio::sync::{mpsc, watch};

use self::ports::Ports;
pub use self::spec::program;
use self::starter::Start;
use self::supervisor::{Relay, dial, name, socket};

/// The variable that tags every process of a pod, so that they can be found if their supervisor is killed.
const POD_ID_VARIABLE: &str = "REMUSTER_POD_ID";

pub struct Settings {
    pub nodes: Vec<Node>,
    /// Rebuilds the nodes when the resource file changes, if they come from one.
    pub layout: Option<Layout>,
    pub home: OsString,
    /// Holds a file for each pod. It must exist.
    pub directory: PathBuf,
    /// The size limit of each pod's log.
    pub log_bytes_max: u64,
    /// Where jobs that have managers find the server, if it speaks their protocol.
    pub recover_host: Option<String>,
    /// Whether the pods die with this process.
    pub tied: bool,
}

pub struct Local {
    settings: Settings,
    ports: Ports,
    starter: SyncSender<Start>,
    /// The pods that have not been forgotten. Each live one has a sender that tells it to stop.
    pods: BTreeMap<PodId, Option<watch::Sender<Removal>>>,
    /// The jobs with pods that could not be started yet, each with the cause.
    deferred: BTreeMap<Uid, String>,
    reports: Option<mpsc::Sender<PodReport>>,
}

impl Local {
    /// Must be called in a Tokio runtime, where it reaps all children of this process from then on.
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
            deferred: BTreeMap::new(),
            reports: None,
        })
    }

    fn record(&self, id: &PodId) -> PathBuf {
        self.settings.directory.join(format!("{}.pod", name(id)))
    }

    /// Starts relaying a pod's statuses. Without `stream`, the relay finds out whether the pod has a
    /// supervisor.
    fn follow(&mut self, id: &PodId, stream: Option<UnixStream>) {
        let Some(reports) = self.reports.clone() else { return };
        let (stop, stopped) = watch::channel(Removal::Stop);
        self.pods.insert(id.clone(), Some(stop));
        let relay = Relay { id: id.clone(), record: self.record(id), stop: stopped, reports };
        tokio::spawn(relay.run(stream));
    }

    fn report(&self, id: &PodId, status: PodStatus) {
        let (reports, report) = (self.reports.clone(), (id.clone(), status));
        tokio::spawn(async move { reports?.send(report).await.ok() });
    }

    /// Follows the pod, and starts it unless it has been started before.
    fn start(&mut self, id: &PodId, job: &Submission, order: &PodOrder) -> io::Result<()> {
        let stream = dial(id)?;
        // A record with no supervisor means that the pod has run and ended since the files were listed.
        if stream.is_some() || self.record(id).exists() {
            self.follow(id, stream);
            return Ok(());
        }
        // The socket is bound before the supervisor starts, so no server can miss the pod and start it twice.
        let listener = listen_locally(&socket(id))?;
        // A descriptor gets the lowest number that is free. The last quarter are for the API, the
        // agents and the store, so that the pods that run can still be served and cancelled.
        if listener.as_raw_fd() as u64 > descriptor_limit() / 4 * 3 {
            return Err(Errno::MFILE.into());
        }
        let network = self.ports.network(job);
        let service =
            job.manifest.service.as_ref().filter(|own| !own.is_router(order.replica_id.task));
        let (port, lock) = service.map(|own| ports::reserve(own.port)).transpose()?.unzip();
        let config = spec::config(&self.settings, self.record(id), job, order, network, port)?;
        let start = Start {
            name: name(id),
            input: starter::input(&serde_json::to_vec(&config)?)?,
            record: self.record(id),
            listener: listener.into(),
            lock: lock.map(Into::into),
        };
        let stream = dial(id)?;
        self.follow(id, stream);
        self.starter.send(start).map_err(io::Error::other)
    }

    /// Adopts a pod of an earlier server. Its record is its final status only if it has no supervisor.
    fn take_up(&mut self, id: &PodId) -> PodStatus {
        let (record, dialled) = (self.record(id), dial(id));
        if let Ok(None) = dialled
            && let Ok(status) = supervisor::final_report(id, &record)
        {
            self.pods.insert(id.clone(), None);
            return status;
        }
        self.follow(id, dialled.ok().flatten());
        supervisor::read(&record).unwrap_or_default()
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

    fn reload_inventory(&mut self, listed: &[resource_file::Node]) {
        if let Some(layout) = &self.settings.layout {
            self.settings.nodes = layout.nodes(listed);
        }
    }

    fn signal(&self, pid: u32, signal: Signal) {
        // Children are signalled first, so that none is orphaned before it is found.
        process::trees(vec![pid]).into_iter().rev().for_each(|pid| process::signal(pid, signal));
    }

    fn adopt(&mut self, reports: mpsc::Sender<PodReport>) -> Vec<PodReport> {
        self.reports = Some(reports);
        let ids = listed(&self.settings.directory);
        ids.into_iter().map(|id| (id.clone(), self.take_up(&id))).collect()
    }

    fn find_unlisted(&mut self, id: &PodId) -> bool {
        let dialled = dial(id).transpose();
        dialled.map(|stream| self.follow(id, stream.ok())).is_some()
    }

    fn create(&mut self, job: &Submission, order: &PodOrder) {
        let id = PodId { job: job.uid.clone(), serial: order.serial };
        if self.pods.contains_key(&id) {
            return;
        }
        let Err(error) = self.start(&id, job, order) else { return };
        match exhaustion(&error) {
            Some(lack) => {
                let cause = format!("the server is {lack}");
                self.report(
                    &id,
                    PodStatus { waiting: Some(cause.clone()), ..PodStatus::default() },
                );
                self.deferred.insert(id.job, cause);
            }
            None => {
                self.report(&id, starter::failed(&error));
                self.pods.insert(id, None);
            }
        }
    }

    fn take_deferred(&mut self) -> BTreeMap<Uid, String> {
        std::mem::take(&mut self.deferred)
    }

    fn delete(&mut self, id: &PodId, how: Removal) {
        if !self.pods.contains_key(id) {
            self.follow(id, None);
        }
        self.pods.get(id).and_then(Option::as_ref).map(|stop| stop.send_replace(how));
    }

    fn forget(&mut self, id: &PodId) {
        self.pods.remove(id);
        if let Ok(Some(stream)) = dial(id) {
            tokio::spawn(supervisor::tell(stream, FORGET_LINE));
        }
        let _ = fs::remove_file(self.record(id));
        let _ = fs::remove_file(spec::routes_file(&self.record(id)));
    }

    fn vacate(&mut self, uid: &Uid) {
        self.ports.release(uid);
    }
}

/// The pods that have a file in `directory`.
fn listed(directory: &Path) -> Vec<PodId> {
    let files = fs::read_dir(directory).into_iter().flatten().flatten();
    let ids = files.filter_map(|file| {
        let name = file.file_name().into_string().ok()?;
        let (job, serial) = name.strip_suffix(".pod")?.split_once('-')?;
        Some(PodId { job: job.into(), serial: serial.parse().ok()? })
    });
    ids.collect()
}

/// Tells a job's pods to stop, without their server.
pub async fn stop_pods(directory: &Path, uid: &Uid) -> io::Result<()> {
    for id in listed(directory).iter().filter(|id| id.job == *uid) {
        if let Some(stream) = dial(id)? {
            supervisor::tell(stream, "stop").await;
        }
    }
    Ok(())
}
