//! Hands each input of a submitted job to its kind of work.

use crate::model::placement::ReplicaId;
use crate::model::pod::{Eviction, PodStatus};
use crate::model::record::Phase;
use crate::model::submission::Submission;
use crate::pods::{self, Demand, DueAction, Ending, LivePod, PodEvent, Pods, Replica};
use crate::work::gang_pods::{self, GangPods};
use crate::work::managed_pods::ManagedPods;
use crate::work::plain::PlainPods;
use crate::work::service::Serving;
use crate::{Time, WorkContext};

#[derive(Clone, Debug)]
pub(super) enum Work {
    Plain(PlainPods),
    /// The job's pods are the nodes of a gang, which runs ranks or the tasks of a batch.
    Gang(Box<GangPods>),
    Service(Box<Serving>),
    Managed(Box<ManagedPods>),
}

impl Work {
    pub fn new(submission: &Submission) -> Work {
        let manifest = &submission.manifest;
        match &manifest.managed {
            _ if manifest.service.is_some() => Work::Service(Box::default()),
            _ if manifest.recovery.is_some() => Work::Gang(Box::new(GangPods::new(submission))),
            Some(terms) => Work::Managed(Box::new(ManagedPods::new(terms.clone()))),
            None => Work::Plain(PlainPods::default()),
        }
    }

    /// The state machine that applies Volcano's rules, if the job's pods are plain ones.
    fn plain(&mut self) -> Option<&mut PlainPods> {
        match self {
            Work::Plain(plain) => Some(plain),
            Work::Managed(managed) => Some(managed.plain_mut()),
            Work::Gang(_) | Work::Service(_) => None,
        }
    }

    pub fn phase(&self, pods: &Pods) -> Phase {
        match self {
            Work::Gang(gang) => gang.phase(pods),
            Work::Managed(managed) => managed.phase(pods),
            Work::Plain(_) | Work::Service(_) => pods.lifecycle().phase(),
        }
    }

    pub fn demands(&self, pods: &Pods) -> Vec<Demand> {
        match self {
            Work::Service(serving) => serving.demands(pods),
            Work::Gang(_) => gang_pods::demands(pods.manifest()),
            _ => pods::demands(pods.manifest()),
        }
    }

    pub fn poll_timeout(&self, pods: &Pods) -> Option<Time> {
        match self {
            Work::Plain(_) => None,
            Work::Gang(gang) => gang.poll_timeout(pods),
            Work::Service(serving) => serving.poll_timeout(pods),
            Work::Managed(managed) => managed.poll_timeout(),
        }
    }

    pub fn handle_loaded(&mut self, now: Time) {
        match self {
            Work::Plain(_) => {}
            Work::Gang(gang) => gang.gang_mut().handle_reloaded(now),
            Work::Service(serving) => serving.handle_loaded(now),
            Work::Managed(managed) => managed.handle_loaded(now),
        }
    }

    /// Takes in a new status of the replica's pod. `before` is the pod's previous state.
    pub fn handle_pod(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &mut Pods,
        replica_id: ReplicaId,
        before: &LivePod,
        status: &PodStatus,
    ) {
        let has_changed = pods.observe(cx, replica_id, before, status);
        if let Some(plain) = self.plain() {
            plain.note_progress(cx, replica_id, before, status);
        }
        match self {
            // A service needs every status, since it also tracks the pod's address.
            Work::Service(serving) => serving.handle_pod(cx, pods, replica_id, before, status),
            _ if !has_changed => {}
            Work::Plain(plain) => plain.handle_pod(cx, pods, replica_id, before, status),
            Work::Gang(gang) => gang.handle_pod(cx, pods, replica_id, before, status),
            Work::Managed(managed) => managed.handle_pod(cx, pods, replica_id, before, status),
        }
    }

    pub fn handle_evicted(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &mut Pods,
        replica_ids: &[ReplicaId],
        cause: &Eviction,
    ) {
        match self {
            Work::Plain(plain) => plain.handle_evicted(cx, pods, replica_ids, cause),
            Work::Gang(gang) => gang.handle_evicted(cx, pods, replica_ids, cause),
            Work::Service(serving) => serving.handle_evicted(cx, pods, replica_ids, cause),
            Work::Managed(managed) => managed.handle_evicted(cx, pods, replica_ids, cause),
        }
    }

    /// Matches an event against the job's policies. A service has none.
    pub fn handle_event(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods, event: PodEvent) {
        if let Work::Gang(gang) = self {
            gang.handle_event(cx, pods, event);
        } else if let Some(plain) = self.plain() {
            plain.handle_event(cx, pods, event);
        }
    }

    /// Carries out a policy's action whose timeout has passed.
    pub fn act(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods, due: DueAction) {
        if let Work::Gang(gang) = self {
            gang.act(cx, pods, &due);
        } else if let Some(plain) = self.plain() {
            plain.act(cx, pods, due);
        }
    }

    /// Takes in a scaling that has removed the replicas `removed`, which may complete the task `shrunk`.
    pub fn handle_scaled(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &mut Pods,
        removed: &[ReplicaId],
        shrunk: Option<u32>,
    ) {
        let first = shrunk.map(|task| ReplicaId { task, index: 0 });
        if let Work::Gang(gang) = self {
            gang.handle_scaled(cx, pods);
            first.into_iter().for_each(|replica_id| gang.check_task(cx, pods, replica_id));
        } else if let Work::Service(serving) = self {
            serving.resize_after_update(Vec::new());
        } else if let Some(plain) = self.plain() {
            plain.handle_removed(cx, removed);
            first.into_iter().for_each(|replica_id| plain.check_task(cx, pods, replica_id));
        }
    }

    pub fn begin_ending(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods, ending: Ending) {
        match self {
            Work::Gang(gang) => gang.begin_ending(cx, pods, ending),
            _ => _ = pods.begin_ending(cx, ending),
        }
    }

    /// Takes every step that the job's state now allows. It is called after each input.
    pub fn advance(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods) {
        match self {
            Work::Gang(gang) => gang.follow_gang(cx, pods),
            Work::Service(serving) if !pods.is_ending() => serving.prepare(cx, pods),
            Work::Managed(managed) => managed.steer(cx, pods),
            _ => {}
        }
        if !pods.is_ending() {
            self.create_pods(cx, pods);
            self.judge(cx, pods);
        }
        match self {
            Work::Gang(gang) => gang.steer_gang(cx, pods),
            // A manager has to hear at once of an end that has just been decided.
            Work::Managed(managed) if pods.is_ending() => managed.steer(cx, pods),
            _ => {}
        }
        self.finish(cx, pods);
        pods.release(cx, &self.demands(pods));
        match self {
            // A restart of a gang undoes its pods' results, so they are not archived.
            Work::Gang(_) => {}
            Work::Service(serving) => serving.review(cx, pods),
            Work::Plain(_) | Work::Managed(_) => pods.archive_finished(cx),
        }
        pods.ask(cx, &self.demands(pods));
        pods.check_invariants();
    }

    fn create_pods(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods) {
        // A gang's attempts are those of its ranks. For other work, they are those of its pods.
        let counts_attempts = !matches!(self, Work::Gang(_));
        if pods.lifecycle().phase() == Phase::Restarting {
            if !pods.end_restart(cx) {
                return;
            }
            if counts_attempts && !pods.has_pods() {
                cx.journal.end_attempt(cx.now);
            }
        }
        let demands = self.demands(pods);
        let mut replica_ids = pods.vacant_replica_ids(cx, &demands);
        let may_go_ahead = match self {
            // An agent starts no ranks by itself, so it can park while its gang waits for capacity.
            Work::Gang(_) => pods.has_sound_pods(),
            Work::Service(serving) => {
                replica_ids.retain(|&replica_id| !serving.backs_off(replica_id));
                serving.has_served()
            }
            Work::Plain(_) | Work::Managed(_) => false,
        };
        if replica_ids.is_empty() || !(may_go_ahead || pods.is_whole(&demands)) {
            return;
        }
        let may_start: Vec<bool> = (0..demands.len()).map(|task| pods.may_start(task)).collect();
        replica_ids.retain(|replica_id| may_start[replica_id.task as usize]);
        if counts_attempts && !replica_ids.is_empty() && !cx.journal.has_running_attempt() {
            cx.journal.begin_attempt(cx.now, pods.manifest().replicas());
        }
        for event in pods.create(cx, &replica_ids) {
            self.handle_event(cx, pods, event);
        }
    }

    /// Ends the job if its pods' results say so.
    fn judge(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods) {
        let has_enough = |least| pods.replicas().count(Replica::has_succeeded) >= least;
        if pods.manifest().min_success.is_some_and(has_enough) {
            self.begin_ending(cx, pods, Ending::COMPLETED);
        } else if let Some(plain) = self.plain() {
            plain.judge(cx, pods);
        }
    }

    /// Closes the records of a job whose last pod has just gone.
    fn finish(&mut self, cx: &mut WorkContext<'_>, pods: &mut Pods) {
        let Some(phase) = pods.finish() else { return };
        if let Work::Gang(gang) = self {
            gang.handle_ended(cx, phase);
        } else if let Some(plain) = self.plain() {
            plain.handle_ended(cx, phase);
        }
        cx.journal.end(cx.now);
        cx.save();
    }
}

stored! {
    enum Work {
        "plain" => Plain(PlainPods),
        "gang" => Gang(Box<GangPods>),
        "service" => Service(Box<Serving>),
        "managed" => Managed(Box<ManagedPods>),
    }
}
