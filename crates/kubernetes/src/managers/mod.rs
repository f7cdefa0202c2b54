//! Jobs whose ranks have a MindCluster manager. Foreign jobs are found through their PodGroups and recovered
//! here. For remuster's own jobs, only the labels and annotations are written here.

pub mod faults;
mod foreign;
mod labels;

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use remuster_controller::server::cluster::{News, Writes};
use remuster_core::Context;
use remuster_core::Job;
use remuster_core::model::id::Uid;
use remuster_core::model::manager::{Call, Outbox, Refusal};

use self::foreign::Foreign;
use self::labels::{DesiredLabels, Labeller};
use crate::api::Answer;
use crate::objects::{Meta, Object};
use crate::site::Site;
use crate::watch::Change;
use crate::world::Pod;

pub const RANK: &str = "hccl/rankIndex";
const GROUP_NAME: &str = "scheduling.k8s.io/group-name";

pub enum Reply {
    /// The answer to the write of the record with this number.
    Recorded(u64, Answer<()>),
    /// The answer to a call about the object with this UID.
    Labelled(Uid, Answer<()>),
}

/// The managed jobs. Unless noted, each map is keyed by the UID of the job, which owns the PodGroup and pods.
#[derive(Default)]
pub struct Managers {
    /// Each job's PodGroup, with its `minMember`.
    groups: HashMap<Uid, (Meta, u32)>,
    /// The UID of the job, by the UID of its PodGroup.
    owners: HashMap<Uid, Uid>,
    pods: HashMap<Uid, BTreeSet<Uid>>,
    foreign: HashMap<Uid, Foreign>,
    labellers: HashMap<Uid, Labeller>,
    /// The jobs that have new input. Those in `dirty` may have API calls to make.
    fresh: BTreeSet<Uid>,
    dirty: BTreeSet<Uid>,
}

impl Managers {
    fn pods_of(&self, site: &Site, job: &Uid) -> Vec<Arc<Pod>> {
        let own = self.pods.get(job).into_iter().flatten();
        own.filter_map(|uid| site.world.pods.get(uid).cloned()).collect()
    }

    pub fn handle_pod(&mut self, pod: &Pod, gone: bool) {
        let notes = &pod.meta.annotations;
        let takes_part = notes.contains_key(RANK) || notes.contains_key(GROUP_NAME);
        let Some(job) = pod.meta.controller().filter(|_| takes_part).map(|own| &own.uid) else {
            return;
        };
        let own = self.pods.entry(job.clone()).or_default();
        if !gone {
            own.insert(pod.meta.uid.clone());
        } else if own.remove(&pod.meta.uid) && own.is_empty() {
            self.pods.remove(job);
        }
        if let Some(labellers) = self.labellers.get_mut(job) {
            labellers.echo(&pod.meta.uid);
            self.fresh.insert(job.clone());
        }
    }

    /// Notes a change to the object of one of remuster's own jobs.
    pub fn handle_job(&mut self, change: &Change<Object>) {
        if let Change::Put(job) = change
            && let Some(labellers) = self.labellers.get_mut(&job.metadata.uid)
        {
            labellers.echo(&job.metadata.uid);
            self.dirty.insert(job.metadata.uid.clone());
        }
    }

    pub fn handle_group(&mut self, site: &mut Site, change: &Change<Object>) {
        match change {
            Change::Put(group) => {
                let Some(job) = group.metadata.controller().map(|owner| owner.uid.clone()) else {
                    return;
                };
                let size =
                    group.spec["minMember"].as_u64().unwrap_or(0).min(foreign::PODS_MAX.into());
                self.owners.insert(group.metadata.uid.clone(), job.clone());
                let known = self.groups.insert(job.clone(), (group.metadata.clone(), size as u32));
                if known.is_none_or(|(own, _)| own.uid != group.metadata.uid) {
                    self.foreign.remove(&job);
                    self.foreign.extend(
                        Foreign::restore(site, &group.metadata).map(|own| (job.clone(), own)),
                    );
                }
                self.fresh.extend(self.foreign.contains_key(&job).then_some(job));
            }
            Change::Gone(uid) => {
                let is_current =
                    |job: &Uid| self.groups.get(job).is_some_and(|(own, _)| own.uid == *uid);
                let Some(job) = self.owners.remove(uid).filter(is_current) else { return };
                self.groups.remove(&job);
                if self.foreign.remove(&job).is_some() {
                    self.labellers.remove(&job);
                    site.news.push(News::ForeignGone(job));
                }
            }
        }
    }

    pub fn handle_reply(&mut self, site: &mut Site, job: Uid, reply: Reply) {
        match reply {
            Reply::Recorded(number, answer) => {
                self.foreign
                    .get_mut(&job)
                    .into_iter()
                    .for_each(|own| own.handle_recorded(site, number, &answer));
                site.news.push(News::Recorded(job.clone()));
            }
            Reply::Labelled(uid, answer) => self
                .labellers
                .get_mut(&job)
                .into_iter()
                .for_each(|own| own.handle_answer(site.now, &uid, &answer)),
        }
        self.dirty.insert(job);
    }

    pub fn is_of_job(&self, site: &Site, job: &Uid, peer: IpAddr) -> bool {
        self.pods_of(site, job).iter().any(|pod| !pod.has_ended() && pod.has_address(peer))
    }

    /// Handles a call from a foreign job's manager. Returns `None` if there is no such job.
    pub fn handle_call(
        &mut self,
        site: &Site,
        cx: &mut Context<'_>,
        job: &Uid,
        call: Call,
    ) -> Option<Result<(), Refusal>> {
        let (pods, (group, size)) = (self.pods_of(site, job), self.groups.get(job)?);
        if !self.foreign.contains_key(job) && call == Call::Init {
            let Some(foreign) = Foreign::new(cx.now, group, &pods) else {
                return Some(Err(Refusal::Off));
            };
            self.foreign.insert(job.to_owned(), foreign);
        }
        let foreign = self.foreign.get_mut(job)?;
        self.fresh.insert(job.to_owned());
        Some(foreign.handle_call(cx, &pods, *size, call))
    }

    pub fn outbox(&self, job: &Uid) -> Option<&Outbox> {
        Some(self.foreign.get(job)?.managed().outbox())
    }

    pub fn writes(&self, job: &Uid) -> Option<Writes> {
        Some(self.foreign.get(job)?.writes())
    }

    /// Advances the recoveries of the jobs that have new input, or with `all` of every job.
    pub fn tend(&mut self, site: &Site, cx: &mut Context<'_>, all: bool) -> Vec<News> {
        let mut news = Vec::new();
        if all {
            self.fresh.extend(self.labellers.keys().cloned());
        }
        for job in std::mem::take(&mut self.fresh) {
            let pods = self.pods_of(site, &job);
            if let Some((foreign, (group, size))) =
                self.foreign.get_mut(&job).zip(self.groups.get(&job))
            {
                let desired = foreign.tend(site, cx, (&job, group), &pods, *size, &mut news);
                self.labellers.entry(job.clone()).or_default().desired = desired;
            }
            self.dirty.insert(job);
        }
        news
    }

    /// Updates the desired labels of one of remuster's own jobs.
    pub fn follow(&mut self, job: &Job) {
        let Some(managed) = job.managed() else { return };
        if job.is_final() {
            return drop(self.labellers.remove(job.uid()));
        }
        self.labellers.entry(job.uid().to_owned()).or_default().desired =
            DesiredLabels::of(managed, &job.roster());
        self.dirty.insert(job.uid().to_owned());
    }

    /// Makes the calls that have become possible. `own` gives the object of one of remuster's jobs.
    pub fn act<'a>(&mut self, site: &Site, own: impl Fn(&Uid) -> Option<&'a Meta>) {
        for job in std::mem::take(&mut self.dirty) {
            let (pods, group) =
                (self.pods_of(site, &job), self.groups.get(&job).map(|(meta, _)| meta));
            let Some(labellers) = self.labellers.get_mut(&job) else { continue };
            match (self.foreign.get_mut(&job), group, own(&job)) {
                // No pod is touched for a reason that a later server would not know.
                (Some(foreign), Some(group), _) => {
                    if foreign.record(site, &job, group, &labellers.desired) {
                        labellers.label_pods(site, &job, &pods, Some(group));
                    }
                }
                (_, _, Some(meta)) => {
                    labellers.label_job(site, meta);
                    labellers.label_pods(site, &job, &pods, None);
                }
                _ => drop(self.labellers.remove(&job)),
            }
        }
    }
}
