//! A job that another operator owns. The state that its recovery needs is stored on its PodGroup.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use remuster_controller::server::cluster::{News, Writes};
use remuster_core::diagnosis::{Finding, diagnose_pod};
use remuster_core::model::id::Uid;
use remuster_core::model::manager::{Call, Member, Refusal, Roster};
use remuster_core::model::record::{Class, Incident, Kind, RankPlace, Summary};
use remuster_core::work::managed::Managed;
use remuster_core::{Context, Effect, ForeignJob, Time, WorkContext};
use remuster_formats::mindcluster;
use remuster_store::state::Versioned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::labels::{self, DesiredLabels};
use super::{RANK, Reply};
use crate::api::{self, Answer, Patch};
use crate::jobs::{observe, record};
use crate::objects::KubernetesPhase;
use crate::objects::Meta;
use crate::outbox::{Input, Throttle, Tone};
use crate::site::Site;
use crate::world::Pod;

pub const PODS_MAX: u32 = remuster_formats::job::REPLICAS_MAX;
const RECORD: &str = "remuster.dev/record";
/// Only this many incidents are stored, since all of an object's annotations must fit in 256 KiB.
const INCIDENTS_KEPT: usize = 20;

pub struct Foreign {
    record: Record,
    /// The pods as they were last seen, to tell which have been lost.
    members: Vec<(Member, Arc<Pod>)>,
    writer: Writer,
    shown: Option<Summary>,
}

/// What is stored on the PodGroup. Fields may be added, with a default, but never renamed or removed.
#[derive(Serialize, Deserialize)]
struct Record {
    /// The PodGroup's UID. A copy of it, as from a backup, has another.
    group: Uid,
    job: Versioned<ForeignJob>,
    /// The latest incidents, by number.
    incidents: BTreeMap<u32, Incident>,
    /// The master pod's UID, and the most pods that there have been beside it. A PodGroup's minimum
    /// may be less.
    size: (String, u32),
}

impl Record {
    fn unpack(packed: &str) -> Result<Record, String> {
        let parse = |json: &str| {
            let mut fields: serde_json::Map<String, Value> = serde_json::from_str(json)?;
            // Version 1 had the job's fields among the record's own.
            if !fields.contains_key("job") {
                fields.insert("job".into(), fields.clone().into());
            }
            serde_json::from_value(fields.into())
        };
        parse(&record::unpack(packed)?).map_err(|error| error.to_string())
    }
}

#[derive(Default)]
struct Writer {
    begun: u64,
    durable: u64,
    throttle: Throttle,
}

fn pod_rank(pod: &Pod) -> Option<u32> {
    pod.meta.annotations.get(RANK)?.trim().parse().ok().filter(|&rank| rank < PODS_MAX)
}

fn member(pod: &Pod, all: &[Arc<Pod>]) -> Option<Member> {
    let (rank, notes) = (pod_rank(pod).filter(|_| !pod.is_over())?, &pod.meta.annotations);
    let is_source = |other: &Arc<Pod>| {
        let is_named = match notes.get(labels::SOURCE) {
            Some(name) => *name == other.meta.name,
            None => !other.meta.annotations.contains_key(labels::POD_TYPE),
        };
        is_named
            && other.meta.uid != pod.meta.uid
            && !other.is_over()
            && pod_rank(other) == Some(rank)
    };
    let devices = pod.devices();
    let awaits_devices =
        pod.needs.resources.iter().any(|(name, _)| name.starts_with("huawei.com/"));
    Some(Member {
        pod: rank,
        id: pod.meta.uid.to_string(),
        name: pod.meta.name.clone(),
        node: pod.node.clone(),
        running: pod.state.phase == KubernetesPhase::Running
            && !pod.is_leaving()
            && !(awaits_devices && devices.is_empty()),
        devices: Some(devices).filter(|own| !own.is_empty()),
        is_backup: notes.get(labels::POD_TYPE).is_some_and(|own| own == "backup")
            && all.iter().any(is_source),
    })
}

impl Foreign {
    /// Returns `None` if the PodGroup's labels ask for no recovery.
    pub fn new(now: Time, group: &Meta, pods: &[Arc<Pod>]) -> Option<Foreign> {
        let master = pods.iter().find(|pod| pod_rank(pod) == Some(0));
        let wait = master.and_then(|pod| pod.manager_patience.as_deref());
        let terms = mindcluster::terms(&group.labels, &group.annotations, wait)?;
        Some(Foreign::of(Record {
            group: group.uid.clone(),
            job: Versioned(ForeignJob::new(now, terms)),
            incidents: BTreeMap::new(),
            size: (String::new(), 0),
        }))
    }

    fn of(record: Record) -> Foreign {
        Foreign { record, members: Vec::new(), writer: Writer::default(), shown: None }
    }

    pub fn managed(&self) -> &Managed {
        self.record.job.0.managed()
    }

    fn feed<T>(
        &mut self,
        cx: &mut Context<'_>,
        input: impl FnOnce(&mut Managed, &mut WorkContext<'_>) -> T,
    ) -> T {
        self.record.job.0.handle_managed(cx, input)
    }

    pub fn restore(site: &Site, group: &Meta) -> Option<Foreign> {
        let read = Record::unpack(group.annotations.get(RECORD)?);
        let unreadable = |why: &String| {
            let text = format!(
                "its record cannot be read, as {why}, so its manager has to register again"
            );
            site.outbox.event(
                site.now,
                (api::Kind::POD_GROUP, group),
                Tone::Warning,
                "RecordUnreadable",
                &text,
            )
        };
        let mut record =
            read.inspect_err(unreadable).ok().filter(|record| record.group == group.uid)?;
        record.job.0.handle_loaded(site.now);
        Some(Foreign::of(record))
    }

    /// Takes in the pods, and returns them as the recovery knows them.
    fn survey(&mut self, cx: &mut Context<'_>, pods: &[Arc<Pod>], size: u32) -> Roster {
        let present = pods.iter().filter_map(|pod| Some((member(pod, pods)?, pod.clone())));
        let mut present: Vec<_> = present.collect();
        present.sort_by_key(|(member, pod)| (member.pod, pod.is_leaving()));
        let count = present.last().map_or(0, |(member, _)| member.pod + 1);
        let width =
            |pod: &Arc<Pod>| pod.needs.resources.accelerators().max(pod.devices().len() as u32);
        // A PodGroup's minimum also counts the pods that hold no rank.
        let others =
            pods.iter().filter(|pod| !pod.is_over() && pod.is_bound() && pod_rank(pod).is_none());
        let count = count.max(size.saturating_sub(others.count() as u32));
        let master =
            present.first().filter(|(own, _)| own.pod == 0 && own.id != self.record.size.0);
        master.into_iter().for_each(|(own, _)| self.record.size = (own.id.clone(), 0));
        self.record.size.1 = self.record.size.1.max(count);
        let roster = Roster {
            widths: vec![
                pods.iter().map(width).max().unwrap_or(0).max(1);
                self.record.size.1 as usize
            ],
            members: present.iter().map(|(member, _)| member.clone()).collect(),
            ..Roster::default()
        };
        let before = std::mem::replace(&mut self.members, present);
        for (member, _) in before.iter().filter(|(member, _)| member.running && !member.is_backup) {
            let finding = match pods.iter().find(|pod| *pod.meta.uid == member.id) {
                Some(pod) if pod.state.phase == KubernetesPhase::Failed && !pod.is_leaving() => {
                    diagnose_pod(&observe::status(cx.now, pod, true), Duration::ZERO)
                }
                Some(pod)
                    if pod.state.phase == KubernetesPhase::Succeeded
                        && member.pod == 0
                        && !self.managed().expects_end(&member.id) =>
                {
                    self.feed(cx, |managed, cx| managed.handle_ended(cx, false));
                    continue;
                }
                Some(pod) if !pod.is_leaving() => continue,
                _ => Finding::new(
                    Kind::Preempted,
                    Class::Planned,
                    "its pod was deleted".into(),
                    Duration::ZERO,
                ),
            };
            self.feed(cx, |managed, cx| managed.handle_lost(cx, &roster, member, finding));
        }
        roster
    }

    pub fn handle_call(
        &mut self,
        cx: &mut Context<'_>,
        pods: &[Arc<Pod>],
        size: u32,
        call: Call,
    ) -> Result<(), Refusal> {
        let roster = self.survey(cx, pods, size);
        self.feed(cx, |managed, cx| managed.handle_call(cx, &roster, call))
    }

    pub fn tend(
        &mut self,
        site: &Site,
        cx: &mut Context<'_>,
        (job, group): (&Uid, &Meta),
        pods: &[Arc<Pod>],
        size: u32,
        news: &mut Vec<News>,
    ) -> DesiredLabels {
        let roster = self.survey(cx, pods, size);
        self.feed(cx, |managed, cx| managed.advance(cx, &roster));
        // Nothing is stored until the manager has registered, since it can repeat all that comes before.
        let is_kept = self.managed().is_registered() || group.annotations.contains_key(RECORD);
        let mut changed: Vec<Incident> = Vec::new();
        changed.extend(self.record.incidents.values().filter(|_| self.shown.is_none()).cloned());
        while let Some(effect) = self.record.job.0.poll_effect() {
            match effect {
                Effect::Save => self.writer.begun += u64::from(is_kept),
                Effect::Orders => news.push(News::Orders(job.to_owned())),
                Effect::Incident(incident) => {
                    self.record.incidents.insert(incident.number, incident.clone());
                    changed.push(incident);
                }
                Effect::Notice(text) => site.outbox.event(
                    site.now,
                    (api::Kind::POD_GROUP, group),
                    Tone::Normal,
                    "Recovery",
                    &text,
                ),
                _ => {}
            }
        }
        while self.record.incidents.len() > INCIDENTS_KEPT {
            self.record.incidents.pop_first();
        }
        let summary = self.summary(job, group, &roster);
        if is_kept && (self.shown.as_ref() != Some(&summary) || !changed.is_empty()) {
            let known =
                self.shown.replace(summary.clone()).map_or(u32::MAX, |own| own.incident_count);
            news.push(News::Foreign(Box::new(summary), changed, known));
        }
        DesiredLabels::of(self.managed(), &roster)
    }

    fn summary(&self, job: &Uid, group: &Meta, roster: &Roster) -> Summary {
        let name = group.controller().map_or(&group.name, |owner| &owner.name).clone();
        let holders = roster.members.iter().filter(|member| !member.is_backup);
        let place = |own: &Member| RankPlace {
            rank: roster.ranks(own.pod).start,
            node: own.node.clone(),
            pid: None,
        };
        Summary {
            name,
            uid: job.to_owned(),
            namespace: Some(group.namespace.clone()),
            user: Some(group.namespace.clone()),
            world_size: roster.widths.iter().sum(),
            ranks: holders.map(place).collect(),
            ..self.record.job.0.summary()
        }
    }

    pub fn writes(&self) -> Writes {
        let Writer { begun, durable, ref throttle } = self.writer;
        Writes { begun, durable, overdue: throttle.failures() > 0 }
    }

    /// Stores what has changed. Returns whether to act on it, which is so once the write is durable or overdue.
    pub fn record(
        &mut self,
        site: &Site,
        job: &Uid,
        group: &Meta,
        desired: &DesiredLabels,
    ) -> bool {
        let Writes { begun, durable, overdue } = self.writes();
        if begun > durable && self.writer.throttle.is_free(site.now) {
            self.writer.throttle.begin();
            let mut metadata = labels::of_job(desired, self.managed().terms().recovers);
            metadata["uid"] = group.uid.as_str().into();
            metadata["annotations"][RECORD] = record::pack(&json!(self.record).to_string()).into();
            let (api, path, job) =
                (site.records.clone(), group.path(api::Kind::POD_GROUP), job.to_owned());
            site.outbox.spawn(async move {
                let answer = api.patch(&path, Patch::Merge, &json!({"metadata": metadata})).await;
                Input::ForManagers(job, Reply::Recorded(begun, answer.map(drop)))
            });
        }
        begun <= durable || overdue
    }

    pub fn handle_recorded(&mut self, site: &Site, number: u64, answer: &Answer<()>) {
        self.writer.throttle.echo();
        self.writer.throttle.end(site.now, answer);
        match answer {
            Err(failure) if self.writer.throttle.failures() == 1 => (site.outbox.log)(&format!(
                "WARNING: a PodGroup's record cannot be written ({failure}); its recovery goes on"
            )),
            Err(failure) if !failure.is_stale() => {}
            _ => self.writer.durable = number,
        }
    }
}

#[test]
fn a_record_of_the_first_format_opens_whole() {
    use remuster_core::model::manager::ManagerSignal;
    let packed = include_str!("../../../../tests/fixtures/podgroup-record-1.txt");
    let Record { job: Versioned(job), incidents, size, .. } = Record::unpack(packed).unwrap();
    let managed = job.managed();
    assert_eq!(
        (job.summary().incident_count, job.summary().downtime_until_ms),
        (1, Some(incidents[&1].at_ms))
    );
    let order = managed.outbox().orders.last().unwrap();
    assert_eq!(
        (order.signal, &order.pods[..], order.ranks.len()),
        (ManagerSignal::Faults, &[1][..], 2)
    );
    assert_eq!((managed.is_recovering(), incidents[&1].rank, size.1), (Some(true), Some(3), 2));
}
