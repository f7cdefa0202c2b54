//! What users are shown of a submitted job.

use std::collections::BTreeSet;

use super::Job;
use crate::model::placement::ReplicaId;
use crate::model::pod::{PodPhase, launcher_id};
use crate::model::record::{Incident, Phase, PodSummary, RankPlace, Summary};
use crate::pods::{LivePod, Replica};

/// Why a job's pods do not run.
pub struct Holdup {
    /// A one-word reason, for programs to read.
    pub reason: &'static str,
    pub cause: String,
    pub remedy: String,
}

impl Job {
    /// The job's summary. It omits the pods that have been recorded through [`crate::Effect::PodFinished`].
    pub fn summary(&self) -> Summary {
        let (submission, manifest) = (self.submission(), self.manifest());
        let world_size =
            manifest.tasks.iter().map(|task| task.replicas.saturating_mul(task.processes));
        let world_size = world_size.fold(0, u32::saturating_add);
        let of_work = match self.gang() {
            Some(gang) if gang.has_begun() => gang.summary(),
            Some(gang) => Summary { world_size, ..gang.summary() },
            None => Summary { world_size, ranks: self.pod_places(), ..Summary::default() },
        };
        self.journal.summarize(Summary {
            name: manifest.name.clone(),
            uid: submission.uid.clone(),
            phase: self.phase(),
            reason: self.reason().map(str::to_owned),
            suspended: self.pods.lifecycle().is_suspended(),
            signal: None,
            command: match submission.inherited_secrets.is_empty() {
                true => manifest.command(),
                false => submission.secrets().blank_command(&manifest.command()),
            },
            retries_used: self.budget.retries_used(),
            retries_left: self.budget.retries_left(&manifest.retry_policy()),
            namespace: Some(manifest.namespace.clone()),
            queue: Some(submission.queue.clone()),
            user: Some(submission.user.clone()),
            pods: self
                .pods
                .replicas()
                .active()
                .filter_map(|(replica_id, _)| self.describe(replica_id))
                .collect(),
            service: self.service_summary(),
            ..of_work
        })
    }

    /// The summary of the job's gang alone, which is what its agents are sent. A gang ends before its pods
    /// do.
    pub fn gang_summary(&self) -> Option<Summary> {
        let Summary { retries_used, retries_left, .. } = self.summary();
        Some(self.journal.summarize(Summary {
            retries_used,
            retries_left,
            ..self.gang()?.summary()
        }))
    }

    /// The last few incidents, oldest first.
    pub fn recent_incidents(&self) -> impl Iterator<Item = &Incident> {
        self.journal.recent()
    }

    /// How many of the job's pods are in this phase, the finished ones included.
    pub fn count_pods(&self, phase: PodPhase) -> u32 {
        self.pods.replicas().count(|replica| replica.phase() == Some(phase))
    }

    /// Lists where the pods run, counting each pod as one rank.
    fn pod_places(&self) -> Vec<RankPlace> {
        let place = |(replica_id, pod): (ReplicaId, &LivePod)| RankPlace {
            rank: self.manifest().ordinal(replica_id),
            node: self.pods.node_of(replica_id),
            pid: pod.pid,
        };
        self.pods.replicas().pods().map(place).collect()
    }

    fn describe(&self, replica_id: ReplicaId) -> Option<PodSummary> {
        let pod = self.pods.describe(replica_id)?;
        Some(match self.serving() {
            Some(serving) => serving.describe(&self.pods, pod),
            None => pod,
        })
    }

    /// What keeps pods from running, other than a lack of capacity.
    pub fn holdup(&self) -> Option<Holdup> {
        let (manifest, holdup) =
            (self.manifest(), |reason, cause, remedy| Some(Holdup { reason, cause, remedy }));
        if self.phase() == Phase::Aborted {
            let cause = format!("it is not running: {}", self.reason().unwrap_or("aborted"));
            return holdup("suspended", cause, format!("run `remuster resume {}`", manifest.name));
        }
        let stopping = self.pods.replicas().pods().filter(|(_, pod)| pod.stopping).count();
        // A service answers on while instances finish their requests.
        if stopping > 0 && (self.pods.is_ending() || !self.has_recovered()) {
            let cause = format!("{stopping} of its pods have yet to stop");
            return holdup(
                "releasing",
                cause,
                "they are killed at the end of their grace period".into(),
            );
        }
        if self.pods.lifecycle().restart_at().is_some() {
            let remedy = "it starts again within seconds; `remuster report` shows the faults";
            return holdup("back-off", "it has had several faults in a row".into(), remedy.into());
        }
        if let Some((replica_id, pod, why)) = self
            .pods
            .replicas()
            .pods()
            .find_map(|(replica_id, pod)| Some((replica_id, pod, pod.waiting.as_ref()?)))
        {
            let name = manifest.pod_name(replica_id);
            if pod.phase == PodPhase::Running {
                let cause = format!("a container of {name} is not running: {why}");
                return holdup("back-off", cause, "`remuster report` shows the faults".into());
            }
            let cause = format!("{name} has not started: {why}");
            let remedy = "fix that; at the start timeout the pod is replaced";
            return holdup("starting", cause, remedy.into());
        }
        let joined = self.gang().filter(|gang| !gang.is_up()).map(|gang| gang.launchers());
        if let Some((replica_id, _)) = self.pods.replicas().pods().find(|(_, pod)| {
            let absent = |joined: &BTreeSet<String>| !joined.contains(&launcher_id(pod.serial));
            pod.phase == PodPhase::Running
                && pod.pid.is_none()
                && joined.as_ref().is_some_and(absent)
        }) {
            let cause = format!("the agent in {} has not joined", manifest.pod_name(replica_id));
            let remedy = "if that lasts, see the pod's log, and that it can reach the server";
            return holdup("joining", cause, remedy.into());
        }
        let is_blocked = |&task: &usize| {
            let waits = |replica: &Replica| replica.pod.is_none() && replica.placement.is_some();
            self.pods.replicas().active_of(task).any(waits) && !self.pods.may_start(task)
        };
        let task = &manifest.tasks[(0..manifest.tasks.len()).find(is_blocked)?];
        let needed =
            task.depends_on.iter().flat_map(|on| &on.tasks).map(|&n| &*manifest.tasks[n].name);
        let cause =
            format!("its task {} depends on {}", task.name, needed.collect::<Vec<_>>().join(", "));
        holdup(
            "dependency",
            cause,
            "it starts when enough of their pods are ready; see `remuster logs`".into(),
        )
    }
}
