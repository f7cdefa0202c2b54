//! The handle through which other threads send requests to an engine.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use remuster_core::model::id::Uid;
use remuster_core::model::manifest::{Manifest, NAME_SUFFIX_CHARS};
use remuster_core::model::record::Phase;
use remuster_core::model::service::{ServiceSummary, Traffic};
use remuster_formats::job::{self, Parsed, Target};
use remuster_formats::mindcluster::public::Claims;
use remuster_formats::{Problem, queues, resource_file};
use remuster_store::Principal;
use tokio::sync::{broadcast, mpsc, oneshot};

use super::PublicRefusal;
use super::api::{
    Command, Event, Explanation, NodeState, Queues, Refusal, SubmitOptions, Submitted,
};
use super::inventory::{Awaited, InventoryChange};
use super::managers::{ManagerAnswer, ManagerCall, ManagerReply};
use crate::questions::{Answer, Question};

pub type Reply<T> = oneshot::Sender<Result<T, Refusal>>;

pub type PublicReply = oneshot::Sender<Result<(), PublicRefusal>>;

pub enum Request {
    Submit(NewJobs, Principal, Reply<Submitted>),
    /// `Command` and `Explain` answer `None` for a job that the engine does not have.
    Command(Uid, Command, Principal, Reply<Option<Explanation>>),
    Explain(Uid, Reply<Option<Explanation>>),
    /// This too answers `None` for a job whose controller is not the engine.
    Question(Uid, Question, Reply<Option<Answer>>),
    MayAdminister(Uid, Principal, Reply<bool>),
    Configure(Result<Box<queues::Queues>, Vec<Problem>>),
    /// A node, optionally one of its devices, and a reason. With no reason, the quarantine is lifted.
    Quarantine(String, Option<String>, Option<String>, Reply<()>),
    /// What a resource file has listed, and what it lists now.
    ReloadInventory(Vec<resource_file::Node>, Vec<resource_file::Node>, Reply<InventoryChange>),
    Manager(ManagerCall, ManagerReply),
    /// Public faults, with the sender's address if that is to be checked.
    Public(Claims, Option<IpAddr>, PublicReply),
    Survey(Reply<Survey>),
    /// Answers with why the store cannot be written, if it cannot.
    Ping(Reply<Option<String>>),
}

/// The state of the whole server.
pub struct Survey {
    pub queues: Queues,
    /// The nodes, and the devices that are out of use.
    pub nodes: Vec<NodeState>,
    pub phases: BTreeMap<String, u64>,
    pub services: Vec<ServiceSurvey>,
    pub counts: Counts,
    pub store_error: Option<String>,
}

pub struct ServiceSurvey {
    pub namespace: String,
    pub name: String,
    pub summary: ServiceSummary,
    /// The traffic of each router, by the name of its pod.
    pub traffic: Vec<(String, Traffic)>,
}

/// Totals since the server started.
#[derive(Clone, Default)]
pub struct Counts {
    pub submitted: u64,
    pub pods_created: u64,
    pub ended: BTreeMap<String, u64>,
    pub incidents: BTreeMap<String, u64>,
}

impl Counts {
    pub fn note_end(&mut self, phase: Phase) {
        *self.ended.entry(phase.to_string()).or_default() += 1;
    }
}

/// The jobs of one file, which are accepted all together or not at all.
pub struct NewJobs {
    pub manifests: Vec<Manifest>,
    /// The same jobs as Kubernetes objects, if the target is a cluster.
    pub objects: Vec<serde_json::Value>,
    pub directory: Option<String>,
    pub(super) file: String,
    pub warnings: Vec<Problem>,
}

impl NewJobs {
    pub fn parse(target: Target, bytes: &[u8], options: SubmitOptions) -> Result<NewJobs, Refusal> {
        let bad = |cause: String, hint: &str| Refusal::new(Refusal::BAD_INPUT, cause, hint);
        let file = options.file.as_deref().unwrap_or("<request>");
        let parsed = job::parse_for(target, file, bytes).map_err(Refusal::of_file)?;
        let (mut manifests, mut objects) = (Vec::new(), Vec::new());
        for Parsed { mut manifest, unrunnable, mut object } in parsed.jobs {
            if !unrunnable.is_empty() {
                return Err(Refusal::of_file(unrunnable));
            }
            if let Some(name) = &options.name {
                if !job::can_be_named(name, &manifest) {
                    let hint = "use lower-case letters, digits and inner hyphens, and keep NAME-TASK-INDEX within 63 characters";
                    return Err(bad(format!("`{name}` is not a valid name for this job"), hint));
                }
                (manifest.name, manifest.generate_name) = (name.clone(), false);
            }
            if std::mem::take(&mut manifest.generate_name) {
                manifest.name += &name_suffix();
            }
            manifest.scheduling.queue = options.queue.clone().or(manifest.scheduling.queue);
            if target == Target::Kubernetes {
                object["metadata"]["name"] = manifest.name.clone().into();
                object["metadata"]["namespace"] = manifest.namespace.clone().into();
                options
                    .queue
                    .iter()
                    .for_each(|queue| object["spec"]["queue"] = queue.clone().into());
                objects.push(object);
            }
            manifests.push(manifest);
        }
        if options.name.is_some() && manifests.len() > 1 {
            return Err(bad(
                format!("{file} holds {} jobs, and one name was given", manifests.len()),
                "leave the name out",
            ));
        }
        if let Some(directory) =
            options.directory.as_ref().filter(|d| !d.starts_with('/') || d.contains('\0'))
        {
            return Err(bad(
                format!("the directory `{directory}` is not an absolute path"),
                "start it with /",
            ));
        }
        Ok(NewJobs {
            manifests,
            objects,
            file: file.to_owned(),
            directory: options.directory,
            warnings: parsed.warnings,
        })
    }

    pub fn count(&self) -> usize {
        self.manifests.len()
    }
}

#[derive(Clone)]
pub struct Handle {
    pub requests: mpsc::Sender<Request>,
    pub events: broadcast::Sender<Arc<Event>>,
}

impl Handle {
    /// Submits the jobs. They are on disk when this returns.
    pub async fn submit(&self, jobs: NewJobs, who: Principal) -> Result<Submitted, Refusal> {
        self.ask(|reply| Request::Submit(jobs, who, reply)).await
    }

    pub async fn command(
        &self,
        uid: &Uid,
        command: Command,
        who: Principal,
    ) -> Result<Option<Explanation>, Refusal> {
        self.ask(|reply| Request::Command(uid.to_owned(), command, who, reply)).await
    }

    pub async fn explain(&self, uid: &Uid) -> Result<Option<Explanation>, Refusal> {
        self.ask(|reply| Request::Explain(uid.to_owned(), reply)).await
    }

    pub async fn question(&self, uid: &Uid, question: Question) -> Result<Option<Answer>, Refusal> {
        self.ask(|reply| Request::Question(uid.to_owned(), question, reply)).await
    }

    /// Whether the `adminacl` of the job's queue includes `who`.
    pub async fn may_administer(&self, uid: &Uid, who: Principal) -> Result<bool, Refusal> {
        self.ask(|reply| Request::MayAdminister(uid.to_owned(), who, reply)).await
    }

    /// Applies a queue file. A file with problems leaves the previous one in force.
    pub async fn configure(&self, queues: Result<queues::Queues, Vec<Problem>>) {
        let _ = self.requests.send(Request::Configure(queues.map(Box::new))).await;
    }

    pub async fn quarantine(
        &self,
        node: String,
        device: Option<String>,
        reason: Option<String>,
    ) -> Result<(), Refusal> {
        self.ask(|reply| Request::Quarantine(node, device, reason, reply)).await
    }

    pub async fn reload_inventory(
        &self,
        earlier: Vec<resource_file::Node>,
        listed: Vec<resource_file::Node>,
    ) -> Awaited {
        let (reply, answer) = oneshot::channel();
        let _ = self.requests.send(Request::ReloadInventory(earlier, listed, reply)).await;
        Awaited(answer)
    }

    /// Handles a manager's call, whose effects are stored before this returns. Gives `None` if the engine has
    /// stopped.
    pub async fn manager(&self, call: ManagerCall) -> Option<ManagerAnswer> {
        let (reply, answer) = oneshot::channel();
        self.requests.send(Request::Manager(call, reply)).await.ok()?;
        answer.await.ok()
    }

    pub async fn public(
        &self,
        claims: Claims,
        peer: Option<IpAddr>,
    ) -> Option<Result<(), PublicRefusal>> {
        let (reply, answer) = oneshot::channel();
        self.requests.send(Request::Public(claims, peer, reply)).await.ok()?;
        answer.await.ok()
    }

    pub async fn survey(&self) -> Result<Survey, Refusal> {
        self.ask(Request::Survey).await
    }

    pub async fn store_error(&self) -> Result<Option<String>, Refusal> {
        self.ask(Request::Ping).await
    }

    pub fn subscribe(&self) -> broadcast::Receiver<Arc<Event>> {
        self.events.subscribe()
    }

    async fn ask<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> Result<T, Refusal> {
        let (reply, answer) = oneshot::channel();
        let _ = self.requests.send(request(reply)).await;
        let stopping = || {
            Refusal::new(
                Refusal::UNAVAILABLE,
                "the server is stopping",
                "try again when it is back",
            )
        };
        answer.await.unwrap_or_else(|_| Err(stopping()))
    }
}

/// A suffix for `generateName`. One server's suffixes do not repeat, as random ones would among 10,000 jobs.
fn name_suffix() -> String {
    // With no vowels, a suffix cannot spell a word.
    const LETTERS: &[u8; 27] = b"bcdfghjklmnpqrstvwxz2456789";
    /// The stride is coprime to the number of suffixes, and large so that consecutive ones look different.
    const STRIDE: u64 = 8_868_113;
    static NEXT: LazyLock<AtomicU64> =
        LazyLock::new(|| AtomicU64::new(uuid::Uuid::new_v4().as_fields().0.into()));
    let number = NEXT.fetch_add(STRIDE, Ordering::Relaxed);
    let letter = |at| char::from(LETTERS[(number / 27u64.pow(at) % 27) as usize]);
    (0..NAME_SUFFIX_CHARS as u32).map(letter).collect()
}

#[test]
fn generated_names_do_not_repeat() {
    let names: std::collections::BTreeSet<String> = (0..50_000).map(|_| name_suffix()).collect();
    assert_eq!(names.len(), 50_000);
}
