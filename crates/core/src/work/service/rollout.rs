//! A rolling update: replaces a service's instances with those of another version, and goes back if that fails.
//!
//! Each stage that has changed first gets a few extra replicas, its *surge*. An outdated instance is then stopped
//! whenever more instances are up than the stage needs, and its replica starts one of the new version. The surge
//! goes last. A rollback is the same, towards the earlier version.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::availability::{Availability, Census};
use super::endpoints::Endpoints;
use super::spec;
use crate::model::id::PodSerial;
use crate::model::manifest::Manifest;
use crate::model::placement::ReplicaId;
use crate::model::service::{Service, Stage, Update, UpdateState};
use crate::model::time::Span;
use crate::pods::Pods;
use crate::{Effect, Time, WorkContext};

/// A new version serves for this long before an old instance goes, so that one that fails at once costs none.
const TRIAL_FOR: Duration = Duration::from_secs(5);
/// A surge that has had no allocation for this long did not merely wait for the scheduler's next pass.
const UNPLACED_AFTER: Duration = Duration::from_secs(3);
/// One failure may be chance.
const FAILURES_MAX: u32 = 2;
/// A stage's surge is one replica for every so many, as in a Deployment.
const REPLICAS_PER_SURGE: u32 = 4;

#[derive(Clone, Debug, Default)]
pub(super) struct Rollout {
    update: Option<Update>,
    /// The revision of each pod that was alive at a change of version. All others have their stage's.
    revisions: BTreeMap<PodSerial, u32>,
    /// The replicas whose allocations were made for a version with other needs.
    misfits: BTreeSet<ReplicaId>,
    /// The replicas of each task once the update is done. Until then, no task shrinks.
    pub counts: Vec<u32>,
    /// How many instances of the new version have failed.
    failures: u32,
    /// Since when every stage that has changed has had an instance of the new version up.
    tried_since: Option<Time>,
    /// Since when no instance has been starting or stopping.
    idle_since: Option<Time>,
    reviewed_at: Time,
}

fn stages(pods: &Pods) -> std::ops::Range<u32> {
    0..spec(pods).stages.len() as u32
}

/// Whether the task is a stage that differs from that of the version to roll back to.
fn has_changed(manifest: &Manifest, task: u32) -> bool {
    let revision = |own: &Manifest| Some(own.service.as_ref()?.stages.get(task as usize)?.revision);
    manifest.previous.as_deref().is_some_and(|previous| revision(previous) != revision(manifest))
}

impl Rollout {
    pub fn update(&self) -> Option<&Update> {
        self.update.as_ref()
    }

    fn is_in(&self, state: UpdateState) -> bool {
        self.update.as_ref().is_some_and(|update| update.state == state)
    }

    pub fn is_outdated(&self, pods: &Pods, task: u32, serial: PodSerial) -> bool {
        let stage = spec(pods).stages.get(task as usize);
        stage.zip(self.revisions.get(&serial)).is_some_and(|(stage, own)| stage.revision != *own)
    }

    /// The stage's replicas that have an outdated pod which is not stopping.
    fn outdated(&self, pods: &Pods, task: u32) -> Vec<ReplicaId> {
        let sound = pods.replicas().pods().filter(|(own, pod)| own.task == task && !pod.stopping);
        sound
            .filter(|(_, pod)| self.is_outdated(pods, task, pod.serial))
            .map(|(own, _)| own)
            .collect()
    }

    /// How many replicas the task is to have beyond its own.
    pub fn surge(&self, census: Census<'_>, task: u32) -> u32 {
        if self.update.is_none() {
            return 0;
        }
        let (pods, replicas) = (census.pods, census.replicas(task));
        let is_extra = |own: ReplicaId| own.task == task && own.index >= replicas;
        let stands_in = pods.replicas().pods().any(|(own, pod)| is_extra(own) && !pod.stopping)
            && (0..replicas).any(|index| !census.is_up(ReplicaId { task, index }));
        let is_needed =
            stands_in || self.outdated(pods, task).into_iter().any(|own| !is_extra(own));
        if is_needed { replicas.div_ceil(REPLICAS_PER_SURGE) } else { 0 }
    }

    pub fn poll_timeout(&self, pods: &Pods) -> Option<Time> {
        self.update.as_ref().filter(|update| update.is_under_way())?;
        let waits = [UNPLACED_AFTER, spec(pods).startup_timeout];
        let of_idleness =
            self.idle_since.into_iter().flat_map(|since| waits.map(|wait| since + wait));
        let all = of_idleness.chain(self.tried_since.map(|since| since + TRIAL_FOR));
        all.filter(|&at| at > self.reviewed_at).min()
    }

    /// Begins to roll out `wanted`, unless it differs only in its counts. `has_served` says whether the current
    /// version is worth going back to.
    ///
    /// A backend that knows of changes which a manifest does not show gives `wanted` a new revision, and also
    /// the stages that they concern.
    pub fn begin(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &mut Pods,
        wanted: &Manifest,
        has_served: bool,
    ) {
        let (own, last) =
            (pods.manifest(), self.update.as_ref().map_or(0, |update| update.revision));
        let Some(mut service) = wanted.service.clone() else { return };
        let (revision, is_marked) = (service.revision.max(last + 1), service.revision > last);
        for (position, (stage, before)) in
            service.stages.iter_mut().zip(&spec(pods).stages).enumerate()
        {
            let (task, earlier) = (&wanted.tasks[position], &own.tasks[position]);
            let settings = Stage {
                concurrency: before.concurrency,
                revision: before.revision,
                ..stage.clone()
            };
            let has_changed = stage.revision > last
                || settings != *before
                || (&task.pod, task.processes) != (&earlier.pod, earlier.processes);
            stage.revision = if has_changed { revision } else { before.revision };
        }
        if !is_marked
            && (Service { revision: spec(pods).revision, ..service.clone() }) == *spec(pods)
        {
            // The user has gone back to this version too, so the update that failed is no longer news.
            self.update.iter_mut().filter(|own| own.state == UpdateState::RolledBack).for_each(
                |own| {
                    (own.state, own.reason) = (UpdateState::Done, None);
                },
            );
            return;
        }
        let previous = own.previous.clone().or_else(|| has_served.then(|| Box::new(own.clone())));
        let service = Some(Service { revision, ..service });
        self.switch(cx, pods, Manifest { service, previous, ..wanted.clone() });
        self.show(cx, Update { revision, state: UpdateState::Rolling, reason: None });
    }

    /// Gives the service the pods and the settings of `version`. It keeps its counts.
    fn switch(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods, version: Manifest) {
        for (replica_id, replica) in pods.replicas().active() {
            let position = replica_id.task as usize;
            let Some(stage) = spec(pods).stages.get(position) else { continue };
            replica
                .pod
                .iter()
                .for_each(|pod| _ = self.revisions.entry(pod.serial).or_insert(stage.revision));
            let (old, new) = (&pods.manifest().tasks[position].pod, &version.tasks[position].pod);
            if (&old.resources, &old.node_selector) != (&new.resources, &new.node_selector) {
                self.misfits.insert(replica_id);
            }
        }
        // The pods of the version that goes may still print its secrets.
        let submission = pods.submission_mut();
        submission.inherited_secrets = submission.secrets().values().to_vec();
        let manifest = &mut submission.manifest;
        for (task, wanted) in manifest.tasks.iter_mut().zip(version.tasks) {
            (task.pod, task.processes) = (wanted.pod, wanted.processes);
        }
        (manifest.service, manifest.previous) = (version.service, version.previous);
        (self.failures, self.tried_since, self.idle_since) = (0, None, None);
        self.counts.clear();
        cx.budget.refill_pods(|_| true);
        cx.emit(Effect::Scaled);
    }

    fn show(&mut self, cx: &mut WorkContext<'_>, update: Update) {
        cx.notice(update.to_string());
        self.update = Some(update);
        cx.save();
    }

    /// Counts a failure of an instance's own. `is_final` says that a second try is not worth its time. Returns
    /// whether the update is now being rolled back.
    pub fn handle_failure(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &mut Pods,
        (replica_id, serial): (ReplicaId, PodSerial),
        is_final: bool,
    ) -> bool {
        if !has_changed(pods.manifest(), replica_id.task)
            || self.is_outdated(pods, replica_id.task, serial)
        {
            return false;
        }
        self.failures += 1;
        let stage = &pods.manifest().tasks[replica_id.task as usize].name;
        let reason = match is_final {
            true => format!("its stage {stage} was not ready in time"),
            false => {
                format!("its stage {stage} has failed {FAILURES_MAX} times; its incidents say how")
            }
        };
        (is_final || self.failures >= FAILURES_MAX) && self.roll_back(cx, pods, reason)
    }

    fn roll_back(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods, reason: String) -> bool {
        let Some(previous) = pods.manifest().previous.clone() else { return false };
        let revision = spec(pods).revision;
        self.switch(cx, pods, *previous);
        self.show(cx, Update { revision, state: UpdateState::RollingBack, reason: Some(reason) });
        true
    }

    /// Stops the pods whose turn has come. It is called before pods are created.
    pub fn advance(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &mut Pods,
        endpoints: &Endpoints,
        availability: &Availability,
    ) {
        let Some(update) = self.update.clone() else { return };
        self.reviewed_at = cx.now;
        self.revisions.retain(|&serial, _| pods.replicas().replica_id_of(serial).is_some());
        let emptied = self.misfits.extract_if(.., |&own| pods.replicas()[own].pod.is_none());
        for replica_id in Vec::from_iter(emptied) {
            pods.vacate(cx, replica_id);
        }
        self.review_clocks(cx.now, Census { pods, endpoints });
        for task in 0..pods.manifest().tasks.len() as u32 {
            let census = Census { pods, endpoints };
            for replica_id in self.retirees(cx.now, census, availability.least(census, task), task)
            {
                pods.stop(cx, replica_id);
            }
            let census = Census { pods, endpoints };
            let count = census.replicas(task) + self.surge(census, task);
            let is_surplus = |own: ReplicaId, _: &_| own.task == task && own.index >= count;
            for replica_id in pods.replicas().replica_ids(is_surplus) {
                pods.vacate(cx, replica_id);
            }
        }
        self.review_clocks(cx.now, Census { pods, endpoints });
        let Some(idle_since) = self.idle_since.filter(|_| update.is_under_way()) else { return };
        let timeout = spec(pods).startup_timeout;
        let census = Census { pods, endpoints };
        let is_short = |task| {
            has_changed(pods.manifest(), task) && census.up_count(task) < census.replicas(task)
        };
        if stages(pods).all(|task| self.outdated(pods, task).is_empty() && !is_short(task)) {
            let is_forward = update.state == UpdateState::Rolling;
            let state = if is_forward { UpdateState::Done } else { UpdateState::RolledBack };
            let manifest = &mut pods.submission_mut().manifest;
            manifest.previous = None;
            let counts = std::mem::take(&mut self.counts);
            manifest.tasks.iter_mut().zip(counts).for_each(|(task, count)| task.replicas = count);
            self.show(cx, Update { state, ..update });
            self.advance(cx, pods, endpoints, availability);
        } else if cx.now >= idle_since + timeout {
            self.roll_back(cx, pods, format!("it has had no capacity for {}", Span(timeout)));
        }
    }

    fn has_new_instance(&self, census: Census<'_>, task: u32) -> bool {
        let mut all = census.pods.replicas().pods().filter(|(own, _)| own.task == task);
        all.any(|(own, pod)| census.is_up(own) && !self.is_outdated(census.pods, task, pod.serial))
    }

    fn review_clocks(&mut self, now: Time, census: Census<'_>) {
        let pods = census.pods;
        let is_tried = stages(pods).all(|task| self.has_new_instance(census, task));
        self.tried_since = is_tried.then(|| self.tried_since.unwrap_or(now));
        let is_idle = pods.replicas().active().all(|(own, replica)| {
            spec(pods).is_router(own.task) || replica.placement.is_none() || census.is_up(own)
        });
        self.idle_since = is_idle.then(|| self.idle_since.unwrap_or(now));
    }

    /// The stage's outdated replicas whose pods are to stop now. The service answers with `least` instances.
    fn retirees(&self, now: Time, census: Census<'_>, least: u32, task: u32) -> Vec<ReplicaId> {
        let (serving, mut retirees): (Vec<_>, Vec<_>) =
            self.outdated(census.pods, task).into_iter().partition(|&own| census.is_up(own));
        // One that has become unready may still be the best that there is.
        let has_been_up = |own| {
            census.pods.replicas()[own].pod.iter().any(|pod| census.endpoints.get(pod.serial).is_up)
        };
        retirees.retain(|&own| !has_been_up(own) || self.has_new_instance(census, task));
        let replicas = census.replicas(task);
        let has_passed = self.is_in(UpdateState::RollingBack)
            || self.tried_since.is_some_and(|since| now >= since + TRIAL_FOR);
        // On a full cluster, the only capacity for a new instance is that of an old one.
        let is_unplaced = self.idle_since.is_some_and(|since| now >= since + UNPLACED_AFTER)
            && census.placed_count(task) <= replicas;
        let kept = match (has_passed, is_unplaced) {
            (_, true) if has_passed || !self.has_new_instance(census, task) => {
                least.max(replicas - 1)
            }
            (true, _) => replicas,
            (false, _) => return retirees,
        };
        retirees
            .extend(serving.iter().rev().take(census.up_count(task).saturating_sub(kept) as usize));
        retirees
    }
}

impl Manifest {
    /// Why a running service cannot be updated to `wanted`, if it cannot.
    pub fn obstacle_to_update(&self, wanted: &Manifest) -> Option<&'static str> {
        let (own, other) = self.service.as_ref().zip(wanted.service.as_ref())?;
        let names =
            |service: &Service| Vec::from_iter(service.stages.iter().map(|own| own.name.clone()));
        let obstacles = [
            (names(own) != names(other), "the names or the order of its stages"),
            (own.listen() != other.listen(), "where it listens"),
            (self.scheduling.queue != wanted.scheduling.queue, "its queue"),
        ];
        obstacles.into_iter().find_map(|(has_changed, what)| has_changed.then_some(what))
    }
}

stored! {
    struct Rollout {
        "update" => update: Option<Update>,
        "revisions" => revisions: BTreeMap<PodSerial, u32>,
        "misfits" => misfits: BTreeSet<ReplicaId>,
        "counts" => counts: Vec<u32>,
        "failures" => failures: u32,
    } except { tried_since, idle_since, reviewed_at }
}
