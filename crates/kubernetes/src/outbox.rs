//! Carries API calls from the engine's thread, which never waits, to the cluster, and their answers back.

use std::sync::Arc;
use std::time::Duration;

use remuster_core::Time;
use remuster_core::model::id::Uid;
use remuster_core::model::time::Backoff;
use serde_json::{Value, json};
use tokio::runtime::Handle;
use tokio::sync::{Notify, mpsc};

use crate::api::{Answer, Api, Kind, Patch};
use crate::objects::{Meta, NodeObject, Object, PodObject, PriorityClass, condition, timestamp};
use crate::watch::Change;
use crate::world::Pod;
use crate::{foreign_pods, jobs};

const INPUTS_MAX: usize = 4096;
/// Events are dropped while this many are queued.
const EVENTS_MAX: usize = 8192;
/// The API server accepts no longer message in an Event.
const EVENT_BYTES_MAX: usize = 1024;
/// A watch shows the effect of a call within milliseconds, unless it is broken.
const ECHO_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY: Backoff =
    Backoff { first: Duration::from_millis(500), longest: Duration::from_secs(30) };

pub enum Input {
    Listed(Kind, Answer<()>),
    Pod(Change<PodObject>),
    Node(Change<NodeObject>),
    Claim(Change<Object>),
    Volume(Change<Object>),
    Class(Change<PriorityClass>),
    Namespace(Change<Object>),
    Quota(Change<crate::quotas::QuotaObject>),
    Queues(Change<Object>),
    Archive(Change<Object>),
    BatchJob(Change<Object>),
    Job(Change<Object>),
    Service(Change<Object>),
    VolcanoJob(Change<Object>),
    PodGroup(Change<Object>),
    Faults(Change<Object>),
    /// This and the variants below answer calls. Each has the UID or the name of what the call was made for.
    ForJob(Uid, jobs::Reply),
    NotArchived(Uid),
    ForForeignPods(foreign_pods::Reply),
    ForManagers(Uid, crate::managers::Reply),
    ForVolcano(Uid, Answer<()>),
    NodePatched(String, Answer<()>),
    /// When this node's kubelet last renewed its Lease, by the kubelet's own clock.
    Heartbeat(String, Option<String>),
}

#[derive(Clone)]
pub struct Outbox {
    pub api: Api,
    pub runtime: Handle,
    pub notify: Arc<Notify>,
    pub log: fn(&str),
    inputs: mpsc::Sender<Input>,
    events: mpsc::Sender<(String, Value)>,
}

impl Outbox {
    pub fn new(api: Api, runtime: Handle, log: fn(&str)) -> (Outbox, mpsc::Receiver<Input>) {
        let (inputs, receiver) = mpsc::channel(INPUTS_MAX);
        let (events, mut queued) = mpsc::channel::<(String, Value)>(EVENTS_MAX);
        let own = api.lane(1);
        // Events are posted one at a time, so that they keep their order and hold up no other call.
        runtime.spawn(async move {
            while let Some((path, event)) = queued.recv().await {
                let _ = own.post(&path, &event).await;
            }
        });
        (Outbox { api, runtime, notify: Arc::default(), log, inputs, events }, receiver)
    }

    /// See [`Api::lane`].
    pub fn lane(&self, width: usize) -> Outbox {
        Outbox { api: self.api.lane(width), ..self.clone() }
    }

    /// Sends the engine an input. Returns `None` if the engine has stopped.
    pub async fn send(&self, input: Input) -> Option<()> {
        self.inputs.send(input).await.ok()?;
        self.notify.notify_one();
        Some(())
    }

    /// Runs `call` in the background, and sends its result to the engine as an input.
    pub fn spawn(&self, call: impl Future<Output = Input> + Send + 'static) {
        let (own, call) = (self.clone(), Box::pin(call) as Call<Input>);
        self.runtime.spawn(async move { own.send(call.await).await });
    }

    pub fn event(
        &self,
        now: Time,
        (kind, about): (Kind, &Meta),
        tone: Tone,
        reason: &str,
        text: &str,
    ) {
        let Meta { name, namespace, uid, .. } = about;
        let event = json!({
            "metadata": {"name": format!("{name}.{:x}{:05x}", now.0, fastrand::u32(..1 << 20))},
            "involvedObject": {
                "apiVersion": kind.api_version, "kind": kind.noun(), "namespace": namespace, "name": name, "uid": uid,
            },
            "type": format!("{tone:?}"),
            "reason": reason,
            "message": text[..text.floor_char_boundary(EVENT_BYTES_MAX)],
            "source": {"component": "remuster"},
            "firstTimestamp": timestamp(now),
            "lastTimestamp": timestamp(now),
            "count": 1,
        });
        let place = if namespace.is_empty() { "default" } else { namespace };
        let _ = self.events.try_send((Kind::EVENT.all_in(place), event));
    }

    /// Binds and annotates a pod in one write, so it has the annotations exactly if it is bound.
    pub fn bind(&self, pod: &Pod, node: &str, annotations: Value) -> Call {
        let (api, Meta { name, uid, .. }) = (self.api.clone(), &pod.meta);
        let path = pod.meta.path(Kind::POD) + "/binding";
        let binding = json!({
            "apiVersion": "v1", "kind": "Binding",
            "metadata": {"name": name, "uid": uid, "annotations": annotations},
            "target": {"kind": "Node", "name": node},
        });
        Box::pin(async move { api.post(&path, &binding).await.map(drop) })
    }

    pub fn delete(&self, (kind, meta): (Kind, &Meta), grace_s: Option<u32>) -> Call {
        let (api, path, uid) = (self.api.clone(), meta.path(kind), meta.uid.clone());
        Box::pin(async move { api.delete(&path, &uid, grace_s).await.map(drop) })
    }

    /// Patches a pod's status. The call fails if the pod has changed, and so cannot undo a bind.
    pub fn set_status(&self, pod: &Pod, status: Value) -> Call {
        let (api, path) = (self.api.clone(), pod.meta.path(Kind::POD) + "/status");
        let patch =
            json!({"metadata": {"resourceVersion": pod.meta.resource_version}, "status": status});
        Box::pin(async move { api.patch(&path, Patch::Strategic, &patch).await.map(drop) })
    }

    /// Says on a pod why it waits, unless it says so already.
    pub fn mark_waiting(&self, now: Time, pod: &Pod, why: &Waiting) -> Option<Call> {
        let reason = if why.for_capacity { "Unschedulable" } else { "SchedulingSkipped" };
        let shown = condition(&pod.state.conditions, "PodScheduled");
        if shown.is_some_and(|shown| shown.reason == reason && shown.message == why.cause) {
            return None;
        }
        let since = timestamp(shown.and_then(|shown| shown.last_transition_time).unwrap_or(now));
        let conditions = json!([{
            "type": "PodScheduled", "status": "False", "reason": reason, "message": why.cause,
            "lastTransitionTime": since,
        }]);
        Some(self.set_status(pod, json!({"conditions": conditions})))
    }
}

pub type Call<T = Answer<()>> = std::pin::Pin<Box<dyn Future<Output = T> + Send>>;

#[derive(Clone, Copy, Debug)]
pub enum Tone {
    Normal,
    Warning,
}

/// Why pods are not placed.
#[derive(Clone, Debug, PartialEq)]
pub struct Waiting {
    pub reason: String,
    pub cause: String,
    /// More nodes would help, so the pods are shown as `Unschedulable` for autoscalers to see.
    pub for_capacity: bool,
    since: Time,
}

impl Waiting {
    /// A cause whose numbers alone have changed is rewritten at most this often, since each change is a write.
    const REWORD_AFTER: Duration = Duration::from_secs(30);

    pub fn new(now: Time, reason: &str, cause: &str) -> Waiting {
        let for_capacity = [
            "no-nodes",
            "node-selector",
            "node-affinity",
            "taints",
            "node-too-small",
            "cluster-too-small",
            "topology",
            "nodes-draining",
            "no-room",
            "reserved",
        ];
        let for_capacity = for_capacity.contains(&reason);
        Waiting { reason: reason.into(), cause: cause.into(), for_capacity, since: now }
    }

    /// Returns `shown` if it says the same or is recent and differs only in its numbers, and otherwise `self`.
    pub fn or_shown(self, shown: Option<Waiting>) -> Waiting {
        let will_do = |shown: &Waiting| {
            let words = |why: &Waiting| why.cause.replace(char::is_numeric, "");
            shown.cause == self.cause
                || (words(shown) == words(&self) && self.since - shown.since < Self::REWORD_AFTER)
        };
        shown.filter(will_do).unwrap_or(self)
    }
}

/// Lets one call at a time be made about an object, and the next only once a watch has shown its
/// effect or, after a failure, a growing pause has passed. Every call is safe to repeat.
#[derive(Clone, Debug, Default)]
pub struct Throttle {
    in_flight: bool,
    echoed: bool,
    until: Time,
    failures: u32,
}

impl Throttle {
    pub fn is_free(&self, now: Time) -> bool {
        !self.in_flight && self.until <= now
    }

    pub fn is_in_flight(&self) -> bool {
        self.in_flight
    }

    /// The number of consecutive failures.
    pub fn failures(&self) -> u32 {
        self.failures
    }

    /// When the pause ends, or `None` if there is no pause or a call is in flight.
    pub fn free_at(&self, now: Time) -> Option<Time> {
        Some(self.until).filter(|&until| !self.in_flight && until > now)
    }

    /// Whether this can be dropped without losing anything, such as a run of failures that is still going on.
    pub fn is_spent(&self, now: Time) -> bool {
        self.is_free(if self.failures > 0 { now - RETRY.longest } else { now })
    }

    /// Ends the pause, since what is being asked has changed.
    pub fn reset(&mut self) {
        (self.until, self.failures) = (Time(0), 0);
    }

    pub fn begin(&mut self) {
        (self.in_flight, self.echoed) = (true, false);
    }

    /// Notes that a watch has shown a change to the object.
    pub fn echo(&mut self) {
        self.echoed = true;
        if self.failures == 0 {
            self.until = Time(0);
        }
    }

    pub fn end<T>(&mut self, now: Time, answer: &Answer<T>) {
        let failed = answer.as_ref().is_err_and(|failure| !failure.is_stale());
        (self.in_flight, self.failures) = (false, if failed { self.failures + 1 } else { 0 });
        self.until = match self.failures {
            0 if self.echoed => now,
            0 => now + ECHO_TIMEOUT,
            count => now + RETRY.after(count),
        };
    }
}
