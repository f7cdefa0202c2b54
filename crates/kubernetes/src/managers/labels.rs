//! The labels and annotations by which MindCluster's operators and schedulers follow a recovery.
//! Each pass goes by what the objects have, so one after a crash is like any other.

use std::collections::HashMap;
use std::sync::Arc;

use remuster_core::Time;
use remuster_core::model::id::Uid;
use remuster_core::model::manager::{JobLabels, Member, PodFault, Roster};
use remuster_core::model::manifest::Labels;
use remuster_core::model::record::Strategy;
use remuster_core::work::managed::Managed;
use remuster_formats::mindcluster::ENABLE;
use serde_json::{Map, Value, json};

use super::Reply;
use crate::api::{Answer, Kind, Patch};
use crate::objects::Meta;
use crate::outbox::{Call, Input, Throttle};
use crate::pod_builder::SERIAL;
use crate::site::Site;
use crate::world::Pod;

pub const POD_TYPE: &str = "podType";
pub const SOURCE: &str = "backupSourcePodName";
const BACKUP: &str = "backupNewPodName";
const IN_FLOW: &str = "inHotSwitchFlow";
const FOR_OPERATOR: &str = "needOperatorOpe";
const FOR_VOLCANO: &str = "needVolcanoOpe";
const FAULT_TYPE: &str = "fault-type";
const STATUS: &str = "ProcessRecoverStatus";

/// The desired labels of a job's objects, and the pods that are to be deleted. Pods are named by their ids.
#[derive(Default)]
pub struct DesiredLabels {
    labels: JobLabels,
    recovers: bool,
    switched: Option<String>,
    evicted: Vec<String>,
    members: Vec<Member>,
}

impl DesiredLabels {
    pub fn of(managed: &Managed, roster: &Roster) -> DesiredLabels {
        DesiredLabels {
            labels: managed.labels(),
            recovers: managed.terms().recovers,
            switched: managed.switched().map(|(id, _)| id.to_owned()),
            evicted: managed.evicted(roster).map(str::to_owned).collect(),
            members: if managed.is_registered() { roster.members.clone() } else { Vec::new() },
        }
    }
}

/// The `metadata` of a patch to a job or its PodGroup.
pub fn of_job(desired: &DesiredLabels, recovers: bool) -> Value {
    let mut metadata = json!({"labels": {}, "annotations": {}});
    if recovers {
        metadata["labels"][ENABLE] = if desired.labels.paused { "pause" } else { "on" }.into();
    }
    if let Some((strategy, succeeded)) = desired.labels.result {
        let outcome = if succeeded { "success" } else { "failed" };
        metadata["annotations"][STATUS] = match strategy {
            Strategy::Exit => "exit-completed".into(),
            Strategy::Retry | Strategy::Dump => format!("{strategy}-{outcome}").into(),
            _ => format!("recover-{outcome}").into(),
        };
    }
    metadata
}

fn of_pod(desired: &DesiredLabels, member: &Member, meta: &Meta, is_own: bool) -> Value {
    let (mut labels, mut notes) = (json!({}), json!({}));
    let has = |key| meta.annotations.get(key).map(String::as_str);
    match desired
        .labels
        .pod_faults
        .iter()
        .find(|(id, _)| *id == member.id)
        .map(|(_, pod_fault)| pod_fault)
    {
        Some(PodFault::Sick) => {
            (labels[FAULT_TYPE], notes[FOR_VOLCANO]) = ("SubHealth".into(), "delete".into())
        }
        _ if meta.labels.contains_key(FAULT_TYPE) => {}
        Some(PodFault::Software) => labels[FAULT_TYPE] = "software".into(),
        Some(PodFault::Retryable) => labels[FAULT_TYPE] = "retry-fault".into(),
        None => {}
    }
    let other = desired.members.iter().find(|own| own.pod == member.pod && own.id != member.id);
    match &desired.switched {
        Some(id) if *id == member.id => {
            // The job's operator removes this annotation when it has created the backup pod.
            if has(IN_FLOW).is_none() && !is_own {
                notes[FOR_OPERATOR] = "create".into();
            }
            notes[IN_FLOW] = "true".into();
            other
                .filter(|_| is_own)
                .into_iter()
                .for_each(|own| notes[BACKUP] = own.name.clone().into());
        }
        Some(_) if member.is_backup && is_own => {
            (notes[POD_TYPE], notes[IN_FLOW]) = ("backup".into(), "true".into());
            notes[SOURCE] = other.map(|own| own.name.clone()).into();
        }
        Some(_) => {}
        None if member.is_backup => notes[FOR_OPERATOR] = "delete".into(),
        None if has(IN_FLOW).is_some() => {
            [IN_FLOW, FOR_OPERATOR, BACKUP].into_iter().for_each(|key| notes[key] = Value::Null)
        }
        None => {}
    }
    json!({"labels": labels, "annotations": notes})
}

/// A call that patches in the labels and annotations that `meta` lacks, if it lacks any.
fn patch(site: &Site, (kind, meta): (Kind, &Meta), wanted: &Value) -> Option<Call> {
    let lacking = |group: &str, present: &Labels| -> Map<String, Value> {
        let all = wanted[group].as_object().into_iter().flatten();
        let lacking =
            all.filter(|(key, value)| present.get(*key).map(String::as_str) != value.as_str());
        lacking.map(|(key, value)| (key.clone(), value.clone())).collect()
    };
    let (labels, notes) =
        (lacking("labels", &meta.labels), lacking("annotations", &meta.annotations));
    (!(labels.is_empty() && notes.is_empty())).then(|| {
        let patch = json!({"metadata": {"uid": meta.uid, "labels": labels, "annotations": notes}});
        let (api, path) = (site.outbox.api.clone(), meta.path(kind));
        Box::pin(async move { api.patch(&path, Patch::Merge, &patch).await.map(drop) }) as Call
    })
}

#[derive(Default)]
pub struct Labeller {
    pub desired: DesiredLabels,
    /// The calls under way, by the object's UID.
    throttles: HashMap<Uid, Throttle>,
}

impl Labeller {
    pub fn echo(&mut self, uid: &Uid) {
        self.throttles.get_mut(uid).into_iter().for_each(Throttle::echo);
    }

    pub fn handle_answer(&mut self, now: Time, uid: &Uid, answer: &Answer<()>) {
        self.throttles.get_mut(uid).into_iter().for_each(|throttle| throttle.end(now, answer));
    }

    fn call(
        &mut self,
        site: &Site,
        job: &Uid,
        uid: &Uid,
        call: impl FnOnce(&DesiredLabels) -> Option<Call>,
    ) {
        let is_free = self.throttles.get(uid).is_none_or(|throttle| throttle.is_free(site.now));
        let Some(call) = is_free.then(|| call(&self.desired)).flatten() else { return };
        self.throttles.entry(uid.to_owned()).or_default().begin();
        let (job, uid) = (job.to_owned(), uid.to_owned());
        site.outbox.spawn(async move { Input::ForManagers(job, Reply::Labelled(uid, call.await)) });
    }

    /// Labels the object of one of remuster's own jobs.
    pub fn label_job(&mut self, site: &Site, meta: &Meta) {
        self.call(site, &meta.uid, &meta.uid, |desired| {
            patch(site, (meta.kind(), meta), &of_job(desired, desired.recovers))
        });
    }

    /// Labels a job's pods. For a foreign job, which has a `group`, it also deletes the evicted pods.
    pub fn label_pods(&mut self, site: &Site, job: &Uid, pods: &[Arc<Pod>], group: Option<&Meta>) {
        self.throttles.retain(|_, throttle| !throttle.is_spent(site.now));
        for pod in pods {
            let id = if group.is_some() {
                Some(pod.meta.uid.as_str())
            } else {
                pod.meta.annotations.get(SERIAL).map(String::as_str)
            };
            self.call(site, job, &pod.meta.uid, |desired| {
                let member =
                    desired.members.iter().find(|member| Some(member.id.as_str()) == id)?;
                let wanted = of_pod(desired, member, &pod.meta, group.is_none());
                patch(site, (Kind::POD, &pod.meta), &wanted).or_else(|| {
                    let policy = group
                        .filter(|_| desired.evicted.contains(&member.id))?
                        .labels
                        .get("fault-scheduling");
                    let forced =
                        site.is_down(&pod.node) || policy.is_some_and(|own| own == "force");
                    (forced || !pod.is_leaving())
                        .then(|| site.outbox.delete((Kind::POD, &pod.meta), forced.then_some(0)))
                })
            });
        }
    }
}
