//! A job that somebody else owns. What its recovery depends on is kept on its PodGroup.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use remuster_controller::server::cluster::{News, Writes};
use remuster_core::diagnosis::{Finding, diagnose_pod};
use remuster_core::lifecycle::{Lifecycle, Submission};
use remuster_core::managed::{Call, Effect, Managed, Member, Refusal, Roster};
use remuster_core::manifest::Manifest;
use remuster_core::record::{Class, Incident, Kind, Phase, RankPlace, Summary};
use remuster_core::time::millis;
use remuster_core::{Context, Time};
use remuster_formats::mindcluster;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::marks::{self, Wish};
use super::{RANK, Reply};
use crate::api::{self, Answer, Patch};
use crate::backend::Site;
use crate::jobs::{observe, record};
use crate::objects::Meta;
use crate::outbox::{Input, Tone, Turn};
use crate::world::Pod;

pub const PODS_MAX: u32 = remuster_formats::job::REPLICAS_MAX;
const RECORD: &str = "remuster.dev/record";
/// All of an object's annotations must fit in 256 KiB.
const INCIDENTS_KEPT: usize = 20;

/// This is stored: fields may be added, with a default, but never renamed or removed.
#[derive(Serialize, Deserialize)]
pub struct Foreign {
    /// A copy of the PodGroup, as from a backup, has another.
    group: String,
    met_at: Time,
    pub managed: Managed,
    /// The latest, by number.
    incidents: BTreeMap<u32, Incident>,
    /// The most pods that there have been beside this master. A PodGroup's minimum may be less.
    size: (String, u32),
    /// As they were last seen, to tell which have been lost.
    #[serde(skip)]
    members: Vec<(Member, Arc<Pod>)>,
    #[serde(skip)]
    writer: Writer,
    #[serde(skip)]
    shown: Option<Summary>,
}

#[derive(Default)]
struct Writer {
    begun: u64,
    durable: u64,
    turn: Turn,
}

fn pod_rank(pod: &Pod) -> Option<u32> {
    pod.meta.annotations.get(RANK)?.trim().parse().ok().filter(|&rank| rank < PODS_MAX)
}

fn member(pod: &Pod, all: &[Arc<Pod>]) -> Option<Member> {
    let (rank, notes) = (pod_rank(pod).filter(|_| !pod.is_over())?, &pod.meta.annotations);
    let is_source = |other: &Arc<Pod>| {
        let is_named = match notes.get(marks::SOURCE) {
            Some(name) => *name == other.meta.name,
            None => !other.meta.annotations.contains_key(marks::POD_TYPE),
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
        id: pod.meta.uid.clone(),
        name: pod.meta.name.clone(),
        node: pod.node.clone(),
        running: pod.state.phase == "Running"
            && !pod.is_leaving()
            && !(awaits_devices && devices.is_empty()),
        devices: Some(devices).filter(|own| !own.is_empty()),
        is_backup: notes.get(marks::POD_TYPE).is_some_and(|own| own == "backup")
            && all.iter().any(is_source),
    })
}

impl Foreign {
    /// `None` if its labels ask for nothing.
    pub fn new(now: Time, group: &Meta, pods: &[Arc<Pod>]) -> Option<Foreign> {
        let master = pods.iter().find(|pod| pod_rank(pod) == Some(0));
        let wait = master.and_then(|pod| pod.manager_patience.as_deref());
        let managed = Managed::new(mindcluster::terms(&group.labels, &group.annotations, wait)?);
        let (incidents, size, members, writer, shown) = Default::default();
        Some(Foreign {
            group: group.uid.clone(),
            met_at: now,
            managed,
            incidents,
            size,
            members,
            writer,
            shown,
        })
    }

    pub fn restore(site: &Site, group: &Meta) -> Option<Foreign> {
        let json = record::unpack(group.annotations.get(RECORD)?);
        let read =
            json.and_then(|json| serde_json::from_str::<Foreign>(&json).map_err(|e| e.to_string()));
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
        let mut foreign = read.inspect_err(unreadable).ok().filter(|own| own.group == group.uid)?;
        foreign.managed.handle_loaded(site.now);
        Some(foreign)
    }

    /// Takes in the pods, and returns them as the recovery knows them.
    fn survey(&mut self, now: Time, pods: &[Arc<Pod>], size: u32) -> Roster {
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
        let master = present.first().filter(|(own, _)| own.pod == 0 && own.id != self.size.0);
        master.into_iter().for_each(|(own, _)| self.size = (own.id.clone(), 0));
        self.size.1 = self.size.1.max(count);
        let roster = Roster {
            widths: vec![pods.iter().map(width).max().unwrap_or(0).max(1); self.size.1 as usize],
            members: present.iter().map(|(member, _)| member.clone()).collect(),
            incidents: self.incidents.keys().last().copied().unwrap_or(0),
            ..Roster::default()
        };
        let before = std::mem::replace(&mut self.members, present);
        for (member, _) in before.iter().filter(|(member, _)| member.running && !member.is_backup) {
            let finding = match pods.iter().find(|pod| pod.meta.uid == member.id) {
                Some(pod) if pod.state.phase == "Failed" && !pod.is_leaving() => {
                    diagnose_pod(&observe::status(now, pod, true), Duration::ZERO)
                }
                Some(pod)
                    if pod.state.phase == "Succeeded"
                        && member.pod == 0
                        && !self.managed.expects_end(&member.id) =>
                {
                    self.managed.handle_ended(now, false);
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
            self.managed.handle_lost(now, &roster, member, finding);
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
        let roster = self.survey(cx.now, pods, size);
        self.managed.handle_call(cx, &roster, call)
    }

    pub fn tend(
        &mut self,
        site: &Site,
        cx: &mut Context<'_>,
        (job, group): (&str, &Meta),
        pods: &[Arc<Pod>],
        size: u32,
        news: &mut Vec<News>,
    ) -> Wish {
        let roster = self.survey(cx.now, pods, size);
        self.managed.advance(cx, &roster);
        // Until it has registered, there is nothing that it could not say again.
        let is_kept = self.managed.is_registered() || group.annotations.contains_key(RECORD);
        let mut changed: Vec<Incident> = Vec::new();
        changed.extend(self.incidents.values().filter(|_| self.shown.is_none()).cloned());
        while let Some(effect) = self.managed.poll_effect() {
            match effect {
                Effect::Save => self.writer.begun += u64::from(is_kept),
                Effect::Orders => news.push(News::Orders(job.to_owned())),
                Effect::Incident(incident) => {
                    self.incidents.insert(incident.number, incident.clone());
                    changed.push(incident);
                }
                Effect::Notice(text) => site.outbox.event(
                    site.now,
                    (api::Kind::POD_GROUP, group),
                    Tone::Normal,
                    "Recovery",
                    &text,
                ),
                Effect::Restart(..) => {}
            }
        }
        while self.incidents.len() > INCIDENTS_KEPT {
            self.incidents.pop_first();
        }
        let summary = self.summary(job, group, &roster);
        if is_kept && (self.shown.as_ref() != Some(&summary) || !changed.is_empty()) {
            let known =
                self.shown.replace(summary.clone()).map_or(u32::MAX, |own| own.incident_count);
            news.push(News::Foreign(Box::new(summary), changed, known));
        }
        Wish::of(&self.managed, &roster)
    }

    fn summary(&self, job: &str, group: &Meta, roster: &Roster) -> Summary {
        let name = group.controller().map_or(&group.name, |owner| &owner.name).clone();
        let manifest = Manifest { name, namespace: group.namespace.clone(), ..Manifest::default() };
        let (uid, user, at) = (job.to_owned(), group.namespace.clone(), self.met_at);
        let blank =
            Lifecycle::new(Submission { uid, manifest, user, at, ..<_>::default() }).summary();
        let holders = roster.members.iter().filter(|member| !member.is_backup);
        let place = |own: &Member| RankPlace {
            rank: roster.ranks(own.pod).start,
            node: own.node.clone(),
            pid: None,
        };
        Summary {
            phase: match self.managed.is_recovering() {
                Some(true) => Phase::Restarting,
                _ if self.managed.is_registered() => Phase::Running,
                _ => Phase::Completed,
            },
            world_size: roster.widths.iter().sum(),
            incident_count: self.incidents.keys().last().copied().unwrap_or(0),
            downtime_ms: millis(self.managed.downtime()),
            ranks: holders.map(place).collect(),
            retries_left: 0,
            queue: None,
            ..blank
        }
    }

    pub fn writes(&self) -> Writes {
        let Writer { begun, durable, ref turn } = self.writer;
        Writes { begun, durable, overdue: turn.failures() > 0 }
    }

    /// Writes what has changed. Returns whether it may be acted on.
    pub fn record(&mut self, site: &Site, job: &str, group: &Meta, wish: &Wish) -> bool {
        let Writes { begun, durable, overdue } = self.writes();
        if begun > durable && self.writer.turn.is_free(site.now) {
            self.writer.turn.begin();
            let mut metadata = marks::of_job(wish, self.managed.terms().recovers);
            metadata["uid"] = group.uid.clone().into();
            metadata["annotations"][RECORD] = record::pack(&json!(self).to_string()).into();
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
        self.writer.turn.echo();
        self.writer.turn.end(site.now, answer);
        match answer {
            Err(failure) if self.writer.turn.failures() == 1 => (site.outbox.log)(&format!(
                "WARNING: a PodGroup's record cannot be written ({failure}); its recovery goes on"
            )),
            Err(failure) if !failure.is_stale() => {}
            _ => self.writer.durable = number,
        }
    }
}

#[test]
fn a_record_of_the_first_format_opens_whole() {
    use remuster_core::managed::Word;
    let json = record::unpack(include_str!("../../../../tests/fixtures/podgroup-record-1.txt"));
    let Foreign { managed, incidents, size, .. } = serde_json::from_str(&json.unwrap()).unwrap();
    let order = managed.outbox().orders.last().unwrap();
    assert_eq!((order.word, &order.pods[..], order.ranks.len()), (Word::Faults, &[1][..], 2));
    assert_eq!((managed.is_recovering(), incidents[&1].rank, size.1), (Some(true), Some(3), 2));
}
