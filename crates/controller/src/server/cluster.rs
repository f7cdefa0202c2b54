//! What a backend adds if it is a cluster, which holds the jobs itself and has other tenants.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use remuster_core::Job;
use remuster_core::health::reported::ReportedFault;
use remuster_core::health::{Health, Ledger, Subject};
use remuster_core::model::id::Uid;
use remuster_core::model::manager;
use remuster_core::model::manifest::Manifest;
use remuster_core::model::record::{Incident, Summary};
use remuster_core::model::submission::Submission;
use remuster_core::{Context, Effect, Time};
use remuster_formats::Problem;
use remuster_formats::mindcluster::public::Claims;
use remuster_formats::queues::{PriorityClass, Queues};
use remuster_protocol::secret::Tls;
use remuster_scheduler::{Decision, Scheduler};
use remuster_store::Changes;
use serde_json::Value;
use tokio::sync::Notify;

use super::PodReport;
use super::api::{Explanation, Refusal};
use crate::SharedPort;

/// In each turn the engine calls [`poll_news`](Cluster::poll_news), schedules, records the jobs
/// that have changed, acts, and calls [`finish_turn`](Cluster::finish_turn). Nothing here waits.
pub trait Cluster {
    /// Called once, before [`super::Backend::adopt`].
    fn restore(&mut self, now: Time) -> Restored;

    /// Rings when there may be news.
    fn notify(&self) -> Arc<Notify>;

    /// It tells `scheduler` of the pods that belong to no job.
    fn poll_news(&mut self, now: Time, scheduler: &mut Scheduler) -> Vec<News>;

    /// About such pods.
    fn obey(&mut self, now: Time, decision: Decision);

    /// Answers a [`News::Job`] that no queue takes, or a [`News::Update`] that cannot be obeyed.
    fn refuse(&mut self, uid: &Uid, cause: &str, hint: &str);

    /// An attempt, an incident or a notice.
    fn note(&mut self, uid: &Uid, effect: &Effect);

    /// Begins to store the job if it has `changed`, and shows what it waits for. Pods that are
    /// ordered from now on wait for that write by themselves.
    fn record(&mut self, now: Time, job: &Job, wait: &Explanation, changed: bool);

    fn writes(&self, uid: &Uid) -> Writes;

    fn record_health(&mut self, now: Time, ledger: &Ledger, node: &str);

    fn finish_turn(&mut self, now: Time, scheduler: &mut Scheduler);

    /// Where the job's agents come in, and what they must prove.
    fn listener(&self, uid: &Uid) -> io::Result<(SharedPort, Tls)>;

    /// Whether the cluster has not answered for some seconds.
    fn is_cut_off(&self) -> bool;

    /// Whether one of the job's pods has this address.
    fn is_of_job(&self, job: &Uid, peer: IpAddr) -> bool;

    /// Whether a caller at this address may report faults of hardware.
    fn may_report(&self, peer: IpAddr) -> bool;

    /// These three are for the jobs that others own, and that have managers. `None` is no such job.
    fn handle_manager(
        &mut self,
        cx: &mut Context<'_>,
        job: &Uid,
        call: manager::Call,
    ) -> Option<Result<(), manager::Refusal>>;

    fn outbox(&self, job: &Uid) -> Option<&manager::Outbox>;

    /// With `all`, also those to which nothing is known to have happened.
    fn tend_managed(&mut self, cx: &mut Context<'_>, all: bool) -> Vec<News>;
}

#[derive(Default)]
pub struct Restored {
    pub live: Vec<Job>,
    /// Of all jobs, the oldest first.
    pub history: Vec<(Summary, Changes)>,
    pub health: Vec<(Subject, Health)>,
}

pub enum News {
    Job(Box<Submission>),
    /// A job that has not been taken, with the reason.
    Untaken(Box<Summary>),
    /// The job's counts or its priority have been edited.
    Update(Uid, Box<Manifest>),
    /// [`super::Backend::constrain`] has more to say of this job.
    Reshaped(Uid),
    /// [`Cluster::writes`] has advanced for this job.
    Recorded(Uid),
    JobGone(Uid),
    Pod(PodReport),
    /// It is new, has changed or has gone.
    Node(String),
    Health(String, Verdict),
    Queues(Result<Box<Queues>, Vec<Problem>>),
    Classes(BTreeMap<String, PriorityClass>),
    /// A source, a node, and all that the one says of the other.
    ReportedFaults(String, String, Vec<ReportedFault>),
    Public(Claims),
    /// A job that somebody else owns, its incidents that have changed, and how many were known.
    Foreign(Box<Summary>, Vec<Incident>, u32),
    ForeignGone(Uid),
    /// [`Cluster::outbox`] has changed.
    Orders(Uid),
}

/// What the cluster, or somebody who runs it, says of a node. The texts are evidence.
#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Doubted(String),
    Broken(String),
    /// What it was found `Broken` for is over.
    Mended(String),
    Quarantined(String),
    Released,
}

/// What the API leaves to the cluster. It is used from another thread than the engine's.
#[tonic::async_trait]
pub trait Registry: Send + Sync {
    /// Creates all or none, and gives their UIDs once the engine has taken them.
    async fn submit(&self, objects: Vec<Value>) -> Result<Vec<Uid>, Refusal>;

    async fn set_queues(&self, text: String) -> Result<(), Refusal>;

    /// Adds to the job's log in the home what its pods have printed since.
    async fn gather_logs(&self, job: &Summary);
}

/// Those of one job's record, numbered from 1.
#[derive(Clone, Copy)]
pub struct Writes {
    pub begun: u64,
    pub durable: u64,
    /// Ranks have waited long enough for the rest.
    pub overdue: bool,
}
