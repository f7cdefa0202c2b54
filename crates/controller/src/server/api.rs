//! What the API takes and gives. Fields may be added, but never renamed or removed.

use remuster_core::Time;
use remuster_core::health::{Ledger, PastState, State, Subject};
use remuster_core::model::id::Uid;
use remuster_core::model::record::{Incident, Phase, Summary};
use remuster_core::model::resources::Resources;
use remuster_core::model::service;
use remuster_core::privacy::without_quotes;
use remuster_formats::Problem;
pub use remuster_scheduler::QueueView;
use remuster_store::StoreError;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The body of every answer that is not a success.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Refusal {
    #[serde(skip)]
    pub status: u16,
    pub error: String,
    pub hint: String,
    /// What is wrong with a file, and where.
    pub problems: Vec<Problem>,
}

impl Refusal {
    pub const BAD_INPUT: u16 = 400;
    pub const NO_TOKEN: u16 = 401;
    pub const FORBIDDEN: u16 = 403;
    pub const NOT_FOUND: u16 = 404;
    pub const CONFLICT: u16 = 409;
    pub const TOO_LARGE: u16 = 413;
    pub const UNAVAILABLE: u16 = 503;

    pub fn new(status: u16, error: impl ToString, hint: impl ToString) -> Refusal {
        Refusal { status, error: error.to_string(), hint: hint.to_string(), problems: Vec::new() }
    }

    pub fn unknown_subject(Subject { node, device }: &Subject) -> Refusal {
        let what = device.as_ref().map_or("node".into(), |id| format!("device `{id}` of"));
        let cause = format!("nothing is known of a {what} `{node}`");
        Refusal::new(Refusal::NOT_FOUND, cause, "`remuster nodes` lists the names")
    }

    pub fn not_removable(job: &Summary) -> Refusal {
        let cause = match job.phase {
            Phase::Aborted => format!("{} can still be resumed, so it is not removed", job.name),
            _ => format!("{} has not ended, so it is not removed", job.name),
        };
        Refusal::new(Refusal::CONFLICT, cause, "end it first with `remuster cancel`")
    }

    pub fn unknown_job(key: &str) -> Refusal {
        let cause = format!("there is no job named `{key}`");
        Refusal::new(Refusal::NOT_FOUND, cause, "`remuster jobs` lists the jobs")
    }

    pub fn not_reader(name: &str) -> Refusal {
        let cause = format!("the logs of {name} are only for its owner and for admins");
        Refusal::new(Refusal::FORBIDDEN, cause, "ask its owner")
    }

    pub fn not_owner(name: &str, owner: &str) -> Refusal {
        let hint = "ask its owner, or somebody in the adminacl of its queue";
        Refusal::new(Refusal::FORBIDDEN, format!("{name} belongs to {owner}"), hint)
    }

    /// The refusal of a submission that could not be stored.
    pub fn unstored(error: &StoreError) -> Refusal {
        match error {
            StoreError::NameTaken(name) => Refusal::new(
                Refusal::CONFLICT,
                format!("a job named `{name}` has not ended"),
                "choose another name, use generateName, or cancel that job",
            ),
            error => Refusal::new(
                Refusal::UNAVAILABLE,
                format!("the job cannot be recorded, so it was not taken: {error}"),
                error
                    .remedy()
                    .unwrap_or("free some disk space in the server's home, and submit it again"),
            ),
        }
    }

    pub fn full(jobs_max: usize) -> Refusal {
        let cause = format!("the server holds at most {jobs_max} jobs that have not ended");
        Refusal::new(Refusal::UNAVAILABLE, cause, "submit it when some have ended")
    }

    pub fn of_file(problems: Vec<Problem>) -> Refusal {
        let (error, hint) =
            problems.first().map(|p| (p.to_string(), p.hint.clone())).unwrap_or_default();
        Refusal { status: Refusal::BAD_INPUT, error, hint, problems }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SubmitOptions {
    /// The file's name, for error messages.
    pub file: Option<String>,
    /// The working directory of the job's containers, on the server's machine. By default it is the server's.
    pub directory: Option<String>,
    /// Overrides the queue in the file.
    pub queue: Option<String>,
    /// Overrides the name in the file, which must hold only one job.
    pub name: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Submitted {
    pub jobs: Vec<Explanation>,
    pub warnings: Vec<Problem>,
}

/// Where a job stands, and what it waits for.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Explanation {
    pub name: String,
    pub uid: Uid,
    pub phase: Phase,
    pub queue: Option<String>,
    pub waiting: bool,
    /// The job cannot run on these nodes and queues, however long it waits.
    pub never: bool,
    /// A code for what the job waits for, such as `no-room`. More codes may be added.
    pub reason: Option<String>,
    pub cause: String,
    pub remedy: Option<String>,
    /// If the reason is `partly-placed`, the code for what the job's other pods wait for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "room")]
    pub free_capacity: Option<String>,
    /// The rolling update of a service, while it is under way.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub update: Option<Box<remuster_core::model::service::Update>>,
}

impl Explanation {
    /// The explanation of a job that waits for nothing.
    pub fn of(job: &Summary) -> Explanation {
        let reason = job.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        let update = job
            .service
            .as_ref()
            .and_then(|own| own.update.clone())
            .filter(|own| own.is_under_way());
        let cause = match job.phase {
            Phase::Pending if reason.is_empty() => "it is starting".into(),
            Phase::Pending => format!("it has not been taken{reason}"),
            _ if job.suspended => format!("it is not running{reason}"),
            phase if phase.has_ended() => format!("it has ended as {phase}{reason}"),
            _ if let Some(update) = &update => format!("its {update}"),
            Phase::Running
                if let Some(service) = &job.service
                    && service.state != remuster_core::model::service::State::Healthy =>
            {
                let reason = service.reason.as_ref().map(|reason| format!(": {reason}"));
                format!("its state is {}{}", service.state, reason.unwrap_or_default())
            }
            phase => format!("it is {}{reason}", phase.to_string().to_lowercase()),
        };
        let (name, uid, queue) = (job.name.clone(), job.uid.clone(), job.queue.clone());
        Explanation {
            name,
            uid,
            phase: job.phase,
            queue,
            waiting: false,
            never: false,
            reason: None,
            cause,
            remedy: None,
            free_capacity: None,
            update: update.map(Box::new),
        }
    }

    /// Removes any of the job's output that the cause quotes. A stopped job's cause ends with its reason.
    pub fn without_output(self) -> Explanation {
        let has_reason = self.phase != Phase::Pending
            && self.reason.as_deref().is_none_or(|word| word == "suspended");
        match self.cause.split_once(": ").filter(|_| has_reason) {
            Some((state, reason)) => {
                Explanation { cause: format!("{state}: {}", without_quotes(reason)), ..self }
            }
            None => self,
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Scale {
    /// The task to scale, which is needed if the job has several.
    pub task: Option<String>,
    pub replicas: Option<u32>,
    /// The `minAvailable` of the whole job.
    pub min_available: Option<u32>,
}

#[derive(Clone, Debug)]
pub enum Command {
    Cancel,
    Suspend,
    Resume,
    Scale(Scale),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Page {
    /// The most jobs to list: 1,000 by default, and at most 10,000.
    pub limit: Option<u32>,
    /// The UID of the last job on the previous page.
    pub before: Option<String>,
}

impl Page {
    pub const LIMIT_DEFAULT: u32 = 1000;
    pub const LIMIT_MAX: u32 = 10_000;
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LogOptions {
    pub rank: Option<u32>,
    /// The attempt to show, counted from 0.
    pub attempt: Option<u32>,
    /// Keep sending until the job ends.
    #[serde(default)]
    pub follow: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Queues {
    /// Each parent is followed by its children.
    pub queues: Vec<QueueView>,
    /// What is wrong with the queue file. The last valid file stays in force meanwhile.
    pub problems: Vec<Problem>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct QuarantineOptions {
    /// Limits the request to this device of the node.
    pub device: Option<String>,
    pub reason: Option<String>,
}

impl QuarantineOptions {
    pub const REASON_DEFAULT: &str = "quarantined by hand";
}

/// A node, or one of its devices that is out of use.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct NodeState {
    pub name: String,
    pub device: Option<String>,
    pub state: State,
    pub sick: bool,
    pub reason: Option<String>,
    pub since_ms: Time,
    pub until_ms: Option<Time>,
    /// This and `used` are known if a server offers the node.
    pub capacity: Option<Resources>,
    pub used: Option<Resources>,
    /// The latest states of the node or device, oldest first, ending with the current one.
    #[serde(default)]
    pub history: Vec<PastState>,
}

impl NodeState {
    pub fn all(ledger: &Ledger, now: Time) -> Vec<NodeState> {
        let mut all = NodeState::with_mended(ledger, now);
        all.retain(|node| node.device.is_none() || node.state != State::Healthy);
        all
    }

    /// Like `all`, but also lists the devices that are back in use.
    pub fn with_mended(ledger: &Ledger, now: Time) -> Vec<NodeState> {
        let states = ledger.entries().map(|(subject, health)| NodeState {
            name: subject.node.clone(),
            device: subject.device.clone(),
            state: health.state(now),
            sick: health.sick,
            reason: health.reason.clone(),
            since_ms: health.since_ms,
            until_ms: health.until_ms.filter(|&until| until > now),
            capacity: None,
            used: None,
            history: health.history(now),
        });
        states.collect()
    }

    /// Fills in the `capacity` and `used` of a ledger's `rows` from the nodes that a server offers.
    pub fn add_use(rows: &mut [NodeState], offered: impl IntoIterator<Item = NodeState>) {
        for node in offered {
            let place = |row: &NodeState| (&row.name, &row.device).cmp(&(&node.name, &node.device));
            if let Ok(found) = rows.binary_search_by(place) {
                (rows[found].capacity, rows[found].used) = (node.capacity, node.used);
            }
        }
    }
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Event {
    /// A job has been submitted, or has changed its phase.
    Job { name: String, uid: Uid, phase: Phase, reason: Option<String> },
    /// An incident has begun, or more is known of it.
    Incident { name: String, uid: Uid, incident: Box<Incident> },
    /// A model service has changed its state.
    Service { name: String, uid: Uid, state: service::State, reason: Option<String> },
    /// The client was too slow for this many events.
    Missed { count: u64 },
}

impl Event {
    pub fn incident(name: &str, uid: &Uid, incident: &Incident) -> Event {
        let incident = Box::new(incident.clone());
        Event::Incident { name: name.to_owned(), uid: uid.to_owned(), incident }
    }

    /// Removes quoted output, since a server's subscribers get the events of everybody's jobs.
    pub fn without_output(&self) -> Event {
        match self.clone() {
            Event::Job { name, uid, phase, reason } => {
                Event::Job { name, uid, phase, reason: reason.as_deref().map(without_quotes) }
            }
            Event::Incident { name, uid, incident } => {
                Event::Incident { name, uid, incident: Box::new(incident.without_output()) }
            }
            own @ (Event::Service { .. } | Event::Missed { .. }) => own,
        }
    }
}

impl From<remuster_store::StoreError> for Refusal {
    fn from(error: remuster_store::StoreError) -> Refusal {
        match error {
            remuster_store::StoreError::Ambiguous(_) => {
                Refusal::new(Refusal::CONFLICT, error, "write NAMESPACE/NAME, or the UID")
            }
            error => Refusal::new(
                Refusal::UNAVAILABLE,
                format!("the store cannot be read: {error}"),
                error.remedy().unwrap_or("see the server's home"),
            ),
        }
    }
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ReportOptions {
    /// On Kubernetes, first wait until the job's latest spec has been read, as after `kubectl apply`.
    pub applied: bool,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CostOptions {
    /// Count only the incidents that began at or after this time.
    pub since_ms: Time,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TraceOptions {
    /// Give only the faults that began at or after this time.
    pub since_ms: Time,
    /// The time to repair a node, where no release from quarantine tells.
    pub repair_ms: u64,
}
