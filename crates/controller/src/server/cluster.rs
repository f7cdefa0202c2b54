//! The extra interface of a backend that is a cluster, which stores the jobs itself and has other tenants.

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
use remuster_core::model::pod::PodId;
use remuster_core::model::record::{Incident, Summary};
use remuster_core::model::submission::Submission;
use remuster_core::{Context, Effect, Time};
use remuster_formats::Problem;
use remuster_formats::mindcluster::public::Claims;
use remuster_formats::queues::{PriorityClass, Queues};
use remuster_protocol::secret::Tls;
use remuster_scheduler::{Decision, Scheduler};
use remuster_store::Changes;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::Notify;

use super::PodReport;
use super::api::{Explanation, Refusal};
use crate::SharedPort;

/// In each turn the engine calls [`poll_news`](Cluster::poll_news), schedules, records the jobs
/// that have changed, acts, and calls [`finish_turn`](Cluster::finish_turn). Nothing here waits.
pub trait Cluster {
    /// Reads back what the cluster has stored. It is called once, before [`super::Backend::adopt`].
    fn restore(&mut self, now: Time) -> Restored;

    /// Is notified when there may be news.
    fn notify(&self) -> Arc<Notify>;

    /// Returns what has changed, and tells `scheduler` of the foreign pods, which belong to no remuster job.
    fn poll_news(&mut self, now: Time, scheduler: &mut Scheduler) -> Vec<News>;

    /// Carries out the scheduler's decision about foreign pods.
    fn obey(&mut self, now: Time, decision: Decision);

    /// Answers a [`News::Job`] that no queue takes, or a [`News::Update`] that cannot be obeyed.
    fn refuse(&mut self, uid: &Uid, cause: &str, hint: &str);

    /// Takes note of a job's attempt, incident or notice.
    fn note(&mut self, uid: &Uid, effect: &Effect);

    /// Begins to store the job if it has `changed`, and shows what it waits for. Pods that are
    /// ordered from now on wait for that write by themselves.
    fn record(&mut self, now: Time, job: &Job, wait: &Explanation, changed: bool);

    fn writes(&self, uid: &Uid) -> Writes;

    fn record_health(&mut self, now: Time, ledger: &Ledger, node: &str);

    fn finish_turn(&mut self, now: Time, scheduler: &mut Scheduler);

    /// The port to which the job's agents connect, and the TLS secret that they must have.
    fn listener(&self, uid: &Uid) -> io::Result<(SharedPort, Tls)>;

    /// Whether the cluster has not answered for some seconds.
    fn is_cut_off(&self) -> bool;

    /// Whether one of the job's pods has this address.
    fn is_of_job(&self, job: &Uid, peer: IpAddr) -> bool;

    /// Whether a caller at this address may report faults of hardware.
    fn may_report(&self, peer: IpAddr) -> bool;

    /// Handles a call from the manager of a foreign job. Returns `None` if there is no such job.
    fn handle_manager(
        &mut self,
        cx: &mut Context<'_>,
        job: &Uid,
        call: manager::Call,
    ) -> Option<Result<(), manager::Refusal>>;

    fn outbox(&self, job: &Uid) -> Option<&manager::Outbox>;

    /// Advances the recoveries of foreign jobs. With `all`, it also visits those that have had no input.
    fn tend_managed(&mut self, cx: &mut Context<'_>, all: bool) -> Vec<News>;
}

#[derive(Default)]
pub struct Restored {
    pub live: Vec<Job>,
    /// The history of all jobs, oldest first.
    pub history: Vec<(Summary, Changes)>,
    pub health: Vec<(Subject, Health)>,
}

pub enum News {
    Job(Box<Submission>),
    /// A job that has not been accepted. The summary has the reason.
    Untaken(Box<Summary>),
    /// The job's counts or its priority have been edited.
    Update(Uid, Box<Manifest>),
    /// What [`super::Backend::constrain`] says of this job has changed.
    Reshaped(Uid),
    /// [`Cluster::writes`] has advanced for this job.
    Recorded(Uid),
    /// The job's object has been deleted, which ends the job.
    JobGone(Uid),
    /// The cluster has no record of the job any more.
    Forgotten(Uid),
    /// A quota keeps this pod from being created.
    OverQuota(PodId),
    Pod(PodReport),
    /// This node is new, has changed or has gone.
    Node(String),
    Health(String, Verdict),
    Queues(Result<Box<Queues>, Vec<Problem>>),
    Classes(BTreeMap<String, PriorityClass>),
    /// A source, a node, and all the faults that the source reports on that node.
    ReportedFaults(String, String, Vec<ReportedFault>),
    Public(Claims),
    /// A foreign job, those of its incidents that have changed, and how many incidents were known before.
    Foreign(Box<Summary>, Vec<Incident>, u32),
    ForeignGone(Uid),
    /// [`Cluster::outbox`] has changed for this job.
    Orders(Uid),
}

/// What the cluster or an operator says of a node's health. The texts are evidence.
#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Doubted(String),
    Broken(String),
    /// The condition for which the node was `Broken` has cleared.
    Mended(String),
    Quarantined(String),
    Released,
}

/// The API's operations that go straight to the cluster. They run outside the engine's thread.
#[tonic::async_trait]
pub trait Registry: Send + Sync {
    /// Creates all of the jobs or none, and returns their UIDs once the engine has accepted them.
    async fn submit(&self, objects: Vec<Value>) -> Result<Vec<Uid>, Refusal>;

    /// Waits until the engine has read the latest spec of each object with this name, which may have been
    /// applied a moment ago. Returns the objects whose spec it has refused.
    async fn await_specs(&self, namespace: Option<&str>, name: &str) -> Vec<(Uid, Refusal)>;

    /// Deletes the object of a job that has ended, and its archived report. The engine then forgets the job.
    async fn remove(&self, job: &Summary) -> Result<(), Refusal>;

    async fn set_queues(&self, text: String) -> Result<(), Refusal>;

    /// Appends the new output of the job's pods to its log in the home.
    async fn gather_logs(&self, job: &Summary);

    /// Returns a token for the user whom the cluster has recorded as the holder of `secret`.
    async fn sign_in(&self, secret: &str) -> Result<String, Refusal>;

    /// Whose token this is, if it is one of the cluster's or comes from `sign_in` or `dashboard_key`.
    async fn identify(&self, token: &str) -> Result<Option<Account>, Refusal>;

    fn dashboard_key(&self, account: &Account) -> String;

    async fn allows(&self, account: &Account, right: Right<'_>) -> Result<bool, Refusal>;
}

/// A user of the cluster, in the fields that Kubernetes describes one with.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Account {
    pub username: String,
    pub uid: String,
    pub groups: Vec<String>,
    pub extra: BTreeMap<String, Vec<String>>,
    /// This and the next field belong to a token that the server has signed.
    pub expires_at: Option<Time>,
    pub dashboard_only: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Right<'a> {
    /// With no namespace, it is the right to see the jobs of all.
    SeeJobs {
        namespace: Option<&'a str>,
    },
    ReadOutput {
        namespace: &'a str,
    },
    Act {
        namespace: &'a str,
        is_service: bool,
    },
    Submit {
        namespace: &'a str,
        is_service: bool,
    },
    Delete {
        namespace: &'a str,
        is_service: bool,
    },
    SeeNodes,
    ChangeNodes,
    ChangeQueues,
}

/// The progress of the writes of one job's record, which are numbered from 1.
#[derive(Clone, Copy)]
pub struct Writes {
    pub begun: u64,
    pub durable: u64,
    /// The unfinished writes have taken so long that orders no longer wait for them.
    pub overdue: bool,
}
