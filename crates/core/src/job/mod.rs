//! A whole job: one journal, one budget, and the work that draws on them.
//!
//! | Type | Its processes are started by |
//! |---|---|
//! | [`Job`] | a server, as pods that its scheduler places |
//! | [`LaunchedJob`] | `remuster run` on each node, or Slurm |
//! | [`ForeignJob`] | another operator |
//!
//! On Slurm, a [`dispatch::Dispatch`] obtains the allocations in which a [`LaunchedJob`] runs.

mod commands;
pub mod dispatch;
mod foreign;
pub mod index;
mod launched;
pub mod succession;
mod summary;
mod work;

#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

pub use self::commands::{Command, Refusal, Transition};
pub use self::foreign::ForeignJob;
pub use self::launched::LaunchedJob;
pub use self::summary::Holdup;
use self::work::Work;
use crate::budget::Budget;
use crate::effect::Effects;
use crate::health::Subject;
use crate::health::reported::ReportedFault;
use crate::journal::Journal;
use crate::model::id::PodSerial;
use crate::model::id::Uid;
use crate::model::manager::{self, Call, Roster};
use crate::model::manifest::Manifest;
use crate::model::placement::{Placement, ReplicaId};
use crate::model::pod::{Eviction, PodOrder, PodPhase, PodStatus, Removal};
use crate::model::record::{Incident, Phase};
use crate::model::secrets::Secrets;
use crate::model::service::{RouterStatus, Routes, ServiceSummary, State, Traffic};
use crate::model::submission::Submission;
use crate::pods::{Demand, Ending, Pods};
use crate::work::gang::Gang;
use crate::work::gang_pods::replica_id_of_launcher;
use crate::work::managed::Managed;
use crate::work::service::Serving;
use crate::{Context, Effect, Time, WorkContext};

/// A job that has been submitted to a server.
///
/// Call [`Job::handle_loaded`] first, whether it is new or read back from the store. After each
/// `handle_*` method, drain [`Job::poll_effect`], and store the records and the job itself before
/// acting on the rest. Call [`Job::handle_timeout`] at [`Job::poll_timeout`].
#[derive(Clone, Debug)]
pub struct Job {
    /// The job's spec, its phase, and what each of its replicas holds.
    pods: Pods,
    journal: Journal,
    budget: Budget,
    work: Work,
    effects: Effects,
}

/// Inputs.
impl Job {
    pub fn new(submission: Submission) -> Job {
        Job {
            journal: Journal::new(submission.at),
            budget: Budget::default(),
            work: Work::new(&submission),
            pods: Pods::new(submission),
            effects: Effects::new(),
        }
    }

    /// Gives the work an input, and then takes the steps that follow from it.
    fn handle<T>(
        &mut self,
        cx: &mut Context<'_>,
        input: impl FnOnce(&mut Work, &mut WorkContext<'_>, &mut Pods) -> T,
    ) -> T {
        let cx = &mut cx.for_work(&mut self.journal, &mut self.budget, &mut self.effects);
        let result = input(&mut self.work, cx, &mut self.pods);
        self.work.advance(cx, &mut self.pods);
        result
    }

    pub fn set_queue(&mut self, queue: String) {
        self.pods.submission_mut().queue = queue;
    }

    /// Treats those of `secrets` that appear in the job's command as the job's own.
    pub fn inherit_secrets(&mut self, secrets: &Secrets) {
        self.pods.submission_mut().inherit_secrets(secrets);
    }

    /// Repeats the orders that a restart may have lost. Each is safe to repeat.
    pub fn handle_loaded(&mut self, cx: &mut Context<'_>) {
        for (replica_id, pod) in self.pods.replicas().pods() {
            let (serial, attempt) = (pod.serial, pod.attempt);
            self.effects.extend(match self.pods.replicas()[replica_id].placement.clone() {
                Some(placement) if !pod.stopping => {
                    Some(Effect::Create(PodOrder { serial, replica_id, placement, attempt }))
                }
                _ if self.serving().is_some_and(|serving| !serving.has_deleted(serial)) => None,
                _ => Some(Effect::Delete { serial }),
            });
        }
        self.handle(cx, |work, cx, _| work.handle_loaded(cx.now));
    }

    pub fn handle_allocated(
        &mut self,
        cx: &mut Context<'_>,
        replica_ids: Vec<(ReplicaId, Placement)>,
    ) {
        self.handle(cx, |_, cx, pods| pods.allocate(cx, replica_ids));
    }

    pub fn handle_evicted(
        &mut self,
        cx: &mut Context<'_>,
        replica_ids: &[ReplicaId],
        cause: &Eviction,
    ) {
        self.handle(cx, |work, cx, pods| work.handle_evicted(cx, pods, replica_ids, cause));
    }

    /// Fails a job that the scheduler has given up on placing.
    pub fn handle_unplaceable(&mut self, cx: &mut Context<'_>, reason: String) {
        self.handle(cx, |work, cx, pods| {
            pods.forget_asks();
            work.begin_ending(cx, pods, Ending::failed(reason));
        });
    }

    pub fn handle_pod(&mut self, cx: &mut Context<'_>, serial: PodSerial, status: &PodStatus) {
        let found = self.pods.replicas().pods().find(|(_, pod)| pod.serial == serial);
        let Some((replica_id, before)) = found.map(|(replica_id, pod)| (replica_id, pod.clone()))
        else {
            return;
        };
        // Secrets are blanked before evidence is clipped, since clipping could leave half of one.
        let mut status = status.clone();
        self.submission().blank(status.failures.iter_mut().flat_map(|failure| {
            failure.reason.iter_mut().chain([&mut failure.stderr, &mut failure.stdout])
        }));
        self.handle(cx, |work, cx, pods| work.handle_pod(cx, pods, replica_id, &before, &status));
    }

    /// Gives back the allocation of a pod that a quota keeps from being created, with the rest of its gang.
    /// That is a wait and no fault, so nobody pays.
    pub fn handle_over_quota(&mut self, cx: &mut Context<'_>, serial: PodSerial) {
        let found = self.pods.replicas().pods().find(|(_, pod)| pod.serial == serial);
        let Some((replica_id, pod)) = found.map(|(replica_id, pod)| (replica_id, pod.clone()))
        else {
            return;
        };
        self.handle(cx, |_, cx, pods| {
            let gang = pods.rolled_back_with(replica_id, &pod, crate::model::pod::Cause::Refused);
            gang.into_iter()
                .chain([replica_id])
                .for_each(|replica_id| _ = pods.vacate(cx, replica_id));
        });
    }

    /// Calls `input` with the gang and its context, if the job has a gang.
    pub fn handle_gang(
        &mut self,
        cx: &mut Context<'_>,
        input: impl FnOnce(&mut Gang, &mut WorkContext<'_>),
    ) {
        if self.gang().is_some() {
            self.handle(cx, |work, cx, _| {
                if let Work::Gang(gang) = work {
                    input(gang.gang_mut(), cx);
                }
            });
        }
    }

    /// Takes in a router's status. Returns false if the job is not a service, or has no such router.
    pub fn handle_router(&mut self, cx: &mut Context<'_>, status: RouterStatus) -> bool {
        self.handle(cx, |work, cx, pods| match work {
            Work::Service(serving) => serving.handle_router(cx, pods, status),
            _ => false,
        })
    }

    pub fn handle_manager(
        &mut self,
        cx: &mut Context<'_>,
        call: Call,
    ) -> Result<(), manager::Refusal> {
        self.handle(cx, |work, cx, pods| match work {
            Work::Managed(managed) => managed.handle_call(cx, pods, call),
            _ => Err(manager::Refusal::Off),
        })
    }

    /// What monitors report of `node` has changed. `fresh` has the new faults, each with its evidence.
    pub fn handle_reported(
        &mut self,
        cx: &mut Context<'_>,
        node: &str,
        fresh: &[(ReportedFault, String)],
    ) {
        self.handle(cx, |work, cx, pods| {
            if let Work::Gang(gang) = work {
                fresh.iter().for_each(|(fault, evidence)| {
                    gang.handle_reported(cx, pods, node, fault, evidence)
                });
            }
        });
    }

    /// Call this when the ledger or the set of nodes that are down has changed.
    pub fn handle_health(&mut self, cx: &mut Context<'_>, is_down: impl Fn(&str) -> bool) {
        self.handle(cx, |work, cx, pods| {
            if let Work::Service(serving) = work {
                serving.handle_health(cx, pods, is_down);
            }
        });
    }

    pub fn handle_timeout(&mut self, cx: &mut Context<'_>) {
        self.handle(cx, |work, cx, pods| {
            if let Work::Gang(gang) = work {
                gang.handle_timeout(cx);
            }
            if let Some(split) = pods.handle_timeout(cx.now) {
                work.handle_event(cx, pods, split);
            }
            while let Some(due) = pods.timers_mut().pop_due(cx.now) {
                work.act(cx, pods, due);
            }
        });
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.pods.poll_timeout().into_iter().chain(self.work.poll_timeout(&self.pods)).min()
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        let mut effect = self.journal.poll_record().or_else(|| self.effects.pop_front())?;
        match &mut effect {
            Effect::Incident(Incident { evidence, detail, tried, .. }) => {
                let errors = tried.iter_mut().map(|tried| &mut tried.error);
                self.submission().blank(errors.chain(detail).chain([evidence]));
            }
            Effect::Notice(text) => self.submission().blank([text]),
            _ => {}
        }
        Some(effect)
    }
}

/// What a driver reads.
impl Job {
    pub fn submission(&self) -> &Submission {
        self.pods.submission()
    }

    pub fn manifest(&self) -> &Manifest {
        self.pods.manifest()
    }

    pub fn uid(&self) -> &Uid {
        &self.submission().uid
    }

    pub fn phase(&self) -> Phase {
        self.work.phase(&self.pods)
    }

    /// Whether the job has ended, and cannot be resumed.
    pub fn is_final(&self) -> bool {
        self.pods.lifecycle().phase().is_final()
    }

    /// Whether the job runs or is suspended, and is not on its way to an end.
    pub fn takes_updates(&self) -> bool {
        self.pods.lifecycle().ending().is_none_or(|ending| ending.phase == Phase::Aborted)
    }

    /// Why the job has ended, or is about to.
    pub fn reason(&self) -> Option<&str> {
        self.pods.lifecycle().ending()?.reason.as_deref()
    }

    /// When the job first got an allocation.
    pub fn started_at(&self) -> Option<Time> {
        self.pods.lifecycle().started_at()
    }

    /// How many replicas each task has.
    pub fn demands(&self) -> Vec<Demand> {
        self.work.demands(&self.pods)
    }

    /// The nodes on which the job is to get no allocation for now.
    pub fn avoided_nodes(&self) -> impl Iterator<Item = &String> {
        self.gang().into_iter().flat_map(|gang| gang.avoided().keys())
    }

    /// Whether every replica of the gang has an allocation or a result.
    pub fn is_whole(&self) -> bool {
        self.pods.is_whole(&self.demands())
    }

    /// The replicas for which the job is waiting.
    pub fn asked(&self) -> &[ReplicaId] {
        self.pods.asked()
    }

    /// The allocations that the job holds from the scheduler.
    pub fn placements(&self) -> Vec<(ReplicaId, Placement)> {
        let scheduled = self
            .pods
            .replicas()
            .active()
            .filter(|(replica_id, _)| !self.pods.is_apart(replica_id.task));
        scheduled
            .filter_map(|(replica_id, replica)| Some((replica_id, replica.placement.clone()?)))
            .collect()
    }

    pub fn has_pods(&self) -> bool {
        self.pods.has_pods()
    }

    /// Whether the job is waiting to hear the end of the pod with this serial.
    pub fn has_pod(&self, serial: PodSerial) -> bool {
        self.pods.replicas().replica_id_of(serial).is_some()
    }

    /// Whether the job may yet give a pod this serial.
    pub fn has_yet_to_create(&self, serial: PodSerial) -> bool {
        serial > self.pods.last_serial() && !self.is_final()
    }

    /// The orders of the pods that are alive, each with whether it has been seen to run.
    pub fn pod_orders(&self) -> impl Iterator<Item = (PodOrder, bool)> {
        self.pods.replicas().pods().filter_map(|(replica_id, pod)| {
            let placement = self.pods.replicas()[replica_id].placement.clone()?;
            let order =
                PodOrder { serial: pod.serial, replica_id, placement, attempt: pod.attempt };
            Some((order, pod.phase == PodPhase::Running))
        })
    }

    /// How the pod with this serial is to be deleted.
    pub fn removal(&self, serial: PodSerial) -> Removal {
        let pod = self.pods.replicas().pods().find(|(_, pod)| pod.serial == serial);
        match (&self.work, pod) {
            (Work::Service(serving), _) => serving.removal(serial),
            (Work::Gang(gang), Some((_, pod))) => gang.removal(pod),
            _ => Removal::Stop,
        }
    }

    pub fn gang(&self) -> Option<&Gang> {
        if let Work::Gang(gang) = &self.work { Some(gang.gang()) } else { None }
    }

    /// The node of the pod that this launcher is in, if the job still has that pod.
    pub fn node_of_launcher(&self, launcher: &str) -> Option<&str> {
        let replica_id = replica_id_of_launcher(&self.pods, launcher)?;
        Some(&self.pods.replicas()[replica_id].placement.as_ref()?.node)
    }

    pub fn managed(&self) -> Option<&Managed> {
        if let Work::Managed(managed) = &self.work { Some(managed.managed()) } else { None }
    }

    /// The job's pods as its manager knows them. It is empty if the job has no manager.
    pub fn roster(&self) -> Roster {
        if let Work::Managed(managed) = &self.work {
            managed.roster(&self.pods)
        } else {
            Roster::default()
        }
    }

    fn serving(&self) -> Option<&Serving> {
        if let Work::Service(serving) = &self.work { Some(serving) } else { None }
    }

    /// The state of a service, with its reason.
    pub fn service_state(&self) -> Option<(State, Option<&str>)> {
        self.serving().map(Serving::state)
    }

    pub fn service_summary(&self) -> Option<ServiceSummary> {
        self.serving().map(|serving| serving.summary(&self.pods))
    }

    /// The serials of a service's pods that get requests.
    pub fn serving_pods(&self) -> impl Iterator<Item = PodSerial> {
        let is_up = |own| self.serving().is_some_and(|serving| serving.is_up(&self.pods, own));
        self.pods.replicas().pods().filter(move |&(own, _)| is_up(own)).map(|(_, pod)| pod.serial)
    }

    pub fn routes(&self) -> Option<&Routes> {
        self.serving().map(Serving::routes)
    }

    /// The traffic through each router of a service, with the name of its pod.
    pub fn traffic(&self) -> Vec<(String, Traffic)> {
        self.serving().map(|serving| serving.traffic(&self.pods)).unwrap_or_default()
    }

    /// Whether the job is a service that answers requests, and routes none to a faulty pod.
    pub fn has_recovered(&self) -> bool {
        self.serving().is_some_and(Serving::has_recovered)
    }

    /// Whether the job is a service with an open incident that is attributed to one of `subjects`.
    pub fn is_hit_by(&self, subjects: &[Subject]) -> bool {
        self.serving().is_some_and(|serving| serving.is_hit_by(&self.pods, subjects))
    }
}

/// The stored form of a [`Job`]. The gang of a job that has never had a pod can be rebuilt from its spec, so
/// the many jobs that wait in a queue are stored without one.
#[derive(Serialize, Deserialize)]
struct StoredJob<P, J, B, W> {
    pods: P,
    journal: J,
    budget: B,
    work: Option<W>,
}

impl Serialize for Job {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let is_unbegun = self.gang().is_some() && self.pods.last_serial() == PodSerial(0);
        let work = Some(&self.work).filter(|_| !is_unbegun);
        StoredJob { pods: &self.pods, journal: &self.journal, budget: &self.budget, work }
            .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Job {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Job, D::Error> {
        let StoredJob { pods, journal, budget, work } =
            StoredJob::<Pods, _, _, _>::deserialize(deserializer)?;
        let work = work.unwrap_or_else(|| Work::new(pods.submission()));
        Ok(Job { pods, journal, budget, work, effects: Effects::new() })
    }
}
