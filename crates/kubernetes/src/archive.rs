//! The records of ended jobs, which outlive the jobs' objects and this server.
//!
//! Each is a ConfigMap in the server's namespace. That of a failed job also has the end of its output.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use remuster_core::Time;
use remuster_core::model::id::Uid;
use remuster_core::model::record::{Phase, Summary};
use remuster_store::Changes;
use serde_json::json;

use crate::api::{Failure, Kind};
use crate::jobs::record::{self, Record};
use crate::objects::{Meta, Object};
use crate::outbox::{Input, Outbox};
use crate::registry::Front;
use crate::watch::Change;
use crate::world::World;

pub const LABEL: &str = "remuster.dev/archive";
pub const OUTPUT_KEY: &str = "output";
const RECORD_KEY: &str = "record";
/// The annotations that say whose record it is.
const JOB: &str = "remuster.dev/job-uid";
const NAMESPACE: &str = "remuster.dev/namespace";
const ENDED_AT: &str = "remuster.dev/ended-at-ms";
/// The archive takes at most a few percent of etcd's default quota, however many jobs it may keep.
const BYTES_MAX: usize = 64 << 20;
const RETRY_EVERY: Duration = Duration::from_secs(5);

pub fn name(job: &Uid) -> String {
    format!("remuster-job-{job}")
}

struct Entry {
    map: Meta,
    bytes: usize,
}

pub struct Archive {
    front: Arc<Front>,
    /// By the end and the UID of their jobs.
    entries: BTreeMap<(Time, Uid), Entry>,
    bytes: usize,
    /// When each job ended whose record is kept or is being written.
    ends: HashMap<Uid, Time>,
    /// Until the engine has started, the records that were found.
    found: Option<Vec<String>>,
    /// Whether the entries have been compared with the namespaces since either changed.
    is_checked: bool,
}

impl Archive {
    pub fn new(front: Arc<Front>) -> Archive {
        Archive {
            front,
            entries: BTreeMap::new(),
            bytes: 0,
            ends: HashMap::new(),
            found: Some(Vec::new()),
            is_checked: false,
        }
    }

    pub fn has(&self, job: &Uid) -> bool {
        self.ends.contains_key(job)
    }

    /// Takes in a change to a ConfigMap. If that has been deleted, this returns the UID of its job.
    pub fn handle(&mut self, change: Change<Object>) -> Option<Uid> {
        match change {
            Change::Put(map) => {
                let Object { metadata: map, mut data, .. } = *map;
                let job = Uid::from(map.annotations.get(JOB)?.clone());
                let ended_at = Time(map.annotations.get(ENDED_AT)?.parse().ok()?);
                let bytes = data.values().map(String::len).sum();
                self.found.iter_mut().for_each(|found| found.extend(data.remove(RECORD_KEY)));
                self.ends.insert(job.clone(), ended_at);
                self.is_checked = false;
                let replaced = self.entries.insert((ended_at, job), Entry { map, bytes });
                self.bytes = self.bytes + bytes - replaced.map_or(0, |old| old.bytes);
                None
            }
            Change::Gone(uid) => {
                let ((_, job), entry) =
                    self.entries.extract_if(.., |_, entry| entry.map.uid == uid).next()?;
                self.bytes -= entry.bytes;
                self.ends.remove(&job);
                Some(job)
            }
        }
    }

    /// The history of the archived jobs.
    pub fn restore(&mut self) -> Vec<(Summary, Changes)> {
        let found = self.found.take().unwrap_or_default();
        let records = found.iter().filter_map(|packed| Record::unpack(packed, "").ok());
        records.map(|(_, record)| (record.summary, record.history.into_owned())).collect()
    }

    /// Archives an ended job, unless it is there already or would be the first to be dropped.
    pub fn keep(&mut self, outbox: &Outbox, job: &Summary, record: impl FnOnce() -> String) {
        let ended_at = job.ended_at_ms.unwrap_or(job.created_at_ms);
        let is_full = self.ends.len() >= self.front.settings.archived_max;
        let oldest = || self.ends.values().min().copied().unwrap_or(Time(u64::MAX));
        if self.has(&job.uid) || (is_full && ended_at <= oldest()) {
            return;
        }
        self.ends.insert(job.uid.clone(), ended_at);
        let (front, outbox, job, record) =
            (self.front.clone(), outbox.clone(), job.clone(), record());
        outbox.runtime.clone().spawn(async move {
            let notes = json!({JOB: job.uid, NAMESPACE: job.namespace(), ENDED_AT: ended_at.0.to_string()});
            let mut map = json!({
                "metadata": {"name": name(&job.uid), "labels": {LABEL: "true"}, "annotations": notes},
                "immutable": true,
                "data": {RECORD_KEY: record::pack(&record)},
            });
            if job.phase == Phase::Failed {
                map["data"][OUTPUT_KEY] = front.last_output(&job).await.into();
            }
            loop {
                match outbox.api.post(&Kind::CONFIG_MAP.all_in(&front.settings.namespace), &map).await {
                    Err(failure) if failure.is_transient() => tokio::time::sleep(RETRY_EVERY).await,
                    Err(failure) if failure.code != Failure::CONFLICT => {
                        let (namespace, name) = (job.namespace(), &job.name);
                        (front.settings.log)(&format!("WARNING: the report of {namespace}/{name} is not archived: {failure}"));
                        break outbox.spawn(std::future::ready(Input::NotArchived(job.uid)));
                    }
                    _ => break,
                }
            }
        });
    }

    /// Takes in that a job's record could not be written.
    pub fn handle_unwritten(&mut self, job: &Uid) {
        self.ends.remove(job);
    }

    pub fn handle_namespaces_changed(&mut self) {
        self.is_checked = false;
    }

    /// Deletes the oldest record if there are too many. The watch then brings the next one's turn.
    ///
    /// A record also goes with its namespace, since the next one of that name may be another tenant's.
    pub fn prune(&mut self, outbox: &Outbox, world: &World) {
        if self.entries.len() > self.front.settings.archived_max || self.bytes > BYTES_MAX {
            self.entries.values_mut().take(1).for_each(|entry| entry.delete(outbox));
        }
        if std::mem::replace(&mut self.is_checked, true) {
            return;
        }
        for ((ended_at, _), entry) in &mut self.entries {
            let name = entry.map.annotations.get(NAMESPACE);
            let namespace = name.and_then(|name| world.namespaces.named("", name));
            if namespace.is_none_or(|own| own.creation_timestamp > Some(*ended_at)) {
                entry.delete(outbox);
            }
        }
    }
}

impl Entry {
    fn delete(&mut self, outbox: &Outbox) {
        if self.map.deletion_timestamp.replace(Time(0)).is_some() {
            return;
        }
        let (outbox, map) = (outbox.clone(), self.map.clone());
        outbox.runtime.clone().spawn(async move {
            while outbox
                .delete((Kind::CONFIG_MAP, &map), None)
                .await
                .is_err_and(|failure| failure.is_transient())
            {
                tokio::time::sleep(RETRY_EVERY).await;
            }
        });
    }
}
