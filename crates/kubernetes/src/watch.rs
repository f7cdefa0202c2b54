//! Follows the objects of one kind, through broken and expired watches.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::StreamExt;
use kube::api::{ApiResource, DynamicObject};
use kube::runtime::watcher::{self, Event};
use remuster_core::model::id::Uid;
use remuster_core::model::time::Backoff;
use serde::de::DeserializeOwned;

use crate::api::{Failure, Kind, causes};
use crate::outbox::{Input, Outbox};

/// A connection that has died in silence is noticed after this long.
const WATCH_TIMEOUT_S: u32 = 60;
const RETRY: Backoff =
    Backoff { first: Duration::from_millis(50), longest: Duration::from_secs(2) };
/// The pause before asking again for a kind that the cluster does not have, but may get.
const ABSENT_PAUSE: Duration = Duration::from_secs(5);

pub enum Change<T> {
    Put(Box<T>),
    /// The object with this UID was deleted. A `Put` with its last state came first, unless the watch had
    /// expired.
    Gone(Uid),
}

pub struct Watch {
    pub kind: Kind,
    /// Limits the watch to a namespace, and to the object with this name.
    pub namespace: Option<String>,
    pub name: Option<String>,
    /// Limits the watch to the objects with this label.
    pub label: Option<&'static str>,
    /// The cluster need not have the kind.
    pub optional: bool,
}

impl Watch {
    pub fn all(kind: Kind) -> Watch {
        Watch { kind, namespace: None, name: None, label: None, optional: false }
    }

    /// Starts the watch. It sends [`Input::Listed`] once, after the objects that exist at the start.
    pub fn start<T: DeserializeOwned + 'static>(
        self,
        outbox: &Outbox,
        wrap: fn(Change<T>) -> Input,
    ) -> Kind {
        let kind = self.kind;
        let put = move |object| Ok(wrap(Change::Put(Box::new(serde_json::from_value(object)?))));
        let gone = move |uid| wrap(Change::Gone(uid));
        outbox.runtime.spawn(self.follow(outbox.clone(), Box::new(put), Box::new(gone)));
        kind
    }

    async fn follow(
        self,
        outbox: Outbox,
        put: Box<dyn Fn(serde_json::Value) -> serde_json::Result<Input> + Send>,
        gone: Box<dyn Fn(Uid) -> Input + Send>,
    ) -> Option<()> {
        let Watch { kind, namespace, name, label, optional } = self;
        let (group, version) = kind.api_version.rsplit_once('/').unwrap_or(("", kind.api_version));
        let [group, version, api_version, plural] =
            [group, version, kind.api_version, kind.plural].map(String::from);
        let resource = ApiResource { group, version, api_version, kind: String::new(), plural };
        let (client, config) = (outbox.api.client.clone(), watcher::Config::default());
        let config = label.into_iter().fold(config, |config, label| config.labels(label));
        let config = name
            .iter()
            .fold(config, |config, name| config.fields(&format!("metadata.name={name}")));
        let api = match namespace {
            Some(namespace) => {
                kube::Api::<DynamicObject>::namespaced_with(client, &namespace, &resource)
            }
            None => kube::Api::all_with(client, &resource),
        };
        let mut events = watcher::watcher(api, config.timeout(WATCH_TIMEOUT_S)).boxed();
        let (mut known, mut unseen) = (HashSet::new(), HashSet::new());
        let (mut first, mut failures) = (true, 0);
        loop {
            let (mut object, deleted) = match events.next().await? {
                Ok(Event::Apply(object) | Event::InitApply(object)) => (object, false),
                Ok(Event::Delete(object)) => (object, true),
                Ok(Event::Init) => {
                    unseen.clone_from(&known);
                    continue;
                }
                Ok(Event::InitDone) => {
                    for uid in std::mem::take(&mut unseen) {
                        known.remove(&uid);
                        outbox.send(gone(uid)).await?;
                    }
                    if std::mem::take(&mut first) {
                        outbox.send(Input::Listed(kind, Ok(()))).await?;
                    }
                    failures = 0;
                    continue;
                }
                Err(error) => {
                    let failure = failure(error);
                    let absent = failure.code == Failure::NOT_FOUND && optional;
                    if !failure.is_transient() && std::mem::take(&mut first) {
                        let listed = if absent { Ok(()) } else { Err(failure) };
                        outbox.send(Input::Listed(kind, listed)).await?;
                    }
                    let pause = RETRY.fail(&mut failures);
                    tokio::time::sleep(if absent { ABSENT_PAUSE } else { pause }).await;
                    continue;
                }
            };
            let uid = Uid::from(object.metadata.uid.clone().unwrap_or_default());
            unseen.remove(&uid);
            object.metadata.managed_fields = None;
            object.data["metadata"] = serde_json::to_value(&object.metadata).ok()?;
            match put(object.data) {
                Ok(input) => outbox.send(input).await?,
                Err(error) => {
                    (outbox.log)(&format!("cannot read {uid}, of {}: {error}", kind.plural))
                }
            }
            if deleted {
                known.remove(&uid);
                outbox.send(gone(uid)).await?;
            } else {
                known.insert(uid);
            }
        }
    }
}

fn failure(error: watcher::Error) -> Failure {
    match error {
        watcher::Error::InitialListFailed(error) | watcher::Error::WatchStartFailed(error) => {
            error.into()
        }
        error => Failure::new(0, causes(&error)),
    }
}
