//! What users are shown of a submitted job.

use std::collections::BTreeSet;

use super::replicas::Replica;
use super::{Lifecycle, launcher_id};
use crate::placement::Slot;
use crate::pod::PodPhase;
use crate::record::{Phase, PodSummary, RankPlace, Summary};
use crate::time::millis;

pub struct Holdup {
    /// One word, for programs.
    pub reason: &'static str,
    pub cause: String,
    pub remedy: String,
}

impl Lifecycle {
    pub fn summary(&self) -> Summary {
        let (submission, manifest, records) = (&self.submission, self.manifest(), &self.records);
        let pods = self.replicas.iter().filter_map(|(slot, replica)| self.describe(slot, replica));
        let mut summary = Summary {
            name: manifest.name.clone(),
            uid: submission.uid.clone(),
            phase: self.phase(),
            reason: self.reason().map(str::to_owned),
            signal: None,
            command: match self.inherited_secrets.is_empty() {
                true => manifest.command(),
                false => self.secrets().blank_command(&manifest.command()),
            },
            world_size: manifest
                .tasks
                .iter()
                .map(|t| t.replicas.saturating_mul(t.processes))
                .fold(0, u32::saturating_add),
            created_at_ms: submission.at,
            ended_at_ms: records.ended_at,
            attempts: records.attempts(),
            retries_used: records.retries_used,
            retries_left: match &manifest.recovery {
                Some(recovery) => self.planner.retries_left(&recovery.policy),
                None => self.planner.retries_left(&self.budget()),
            },
            incident_count: records.incident_count - records.absorbed,
            downtime_ms: records.downtime_ms
                + self.managed().map_or(0, |managed| millis(managed.downtime())),
            ranks: self
                .replicas
                .pods()
                .filter_map(|(slot, pod)| {
                    let node = self.replicas[slot].placement.as_ref()?.node.clone();
                    Some(RankPlace { rank: manifest.ordinal(slot), node, pid: pod.pid })
                })
                .collect(),
            spares: Vec::new(),
            unreaped_pids: Vec::new(),
            namespace: Some(manifest.namespace.clone()),
            queue: Some(submission.queue.clone()),
            user: Some(submission.user.clone()),
            pods: pods.collect(),
            tasks: self.backlog().map(|backlog| backlog.counts()),
            service: self.service_summary(),
        };
        if let Some(gang) = self.gang.as_ref().map(|gang| gang.summary()) {
            summary = Summary {
                world_size: if gang.attempts > 0 { gang.world_size } else { summary.world_size },
                attempts: gang.attempts,
                retries_used: gang.retries_used + summary.retries_used,
                retries_left: gang.retries_left,
                incident_count: gang.incident_count,
                downtime_ms: gang.downtime_ms,
                ranks: gang.ranks,
                spares: gang.spares,
                unreaped_pids: gang.unreaped_pids,
                tasks: gang.tasks,
                ..summary
            };
        }
        summary
    }

    fn describe(&self, slot: Slot, replica: &Replica) -> Option<PodSummary> {
        let (pod, outcome, place) =
            (replica.pod.as_ref(), replica.outcome.as_ref(), replica.placement.as_ref());
        let result =
            outcome.map(|o| if o.succeeded { PodPhase::Succeeded } else { PodPhase::Failed });
        Some(PodSummary {
            name: self.manifest().pod_name(slot),
            task: self.manifest().tasks[slot.task as usize].name.clone(),
            index: slot.index,
            phase: result.or(pod.map(|pod| pod.phase))?,
            node: outcome.map(|outcome| &outcome.node).or(place.map(|place| &place.node))?.clone(),
            devices: place.map(|place| place.devices.clone()).unwrap_or_default(),
            ready: match self.serving {
                Some(_) => self.is_up(slot),
                None => pod.is_some_and(|pod| pod.ready),
            },
            restarts: outcome.map(|o| o.restarts).or(pod.map(|pod| pod.restarts))?,
            pid: pod.and_then(|pod| pod.pid),
            exit_code: outcome.and_then(|outcome| outcome.exit_code),
        })
    }

    /// What keeps pods from running, other than a lack of room.
    pub fn holdup(&self) -> Option<Holdup> {
        let (manifest, holdup) =
            (self.manifest(), |reason, cause, remedy| Some(Holdup { reason, cause, remedy }));
        if self.phase == Phase::Aborted {
            let cause = format!("it is not running: {}", self.reason().unwrap_or("aborted"));
            return holdup("suspended", cause, format!("run `remuster resume {}`", manifest.name));
        }
        let stopping = self.replicas.pods().filter(|(_, pod)| pod.doomed).count();
        if stopping > 0 {
            let cause = format!("{stopping} of its pods have yet to stop");
            return holdup(
                "releasing",
                cause,
                "they are killed at the end of their grace period".into(),
            );
        }
        if self.restart_at.is_some() {
            let remedy = "it starts again within seconds; `remuster report` shows the faults";
            return holdup("back-off", "it has had several faults in a row".into(), remedy.into());
        }
        if let Some((slot, why)) =
            self.replicas.pods().find_map(|(slot, pod)| Some((slot, pod.waiting.as_ref()?)))
        {
            let cause = format!("{} has not started: {why}", manifest.pod_name(slot));
            let remedy = "mend that; at the start timeout the pod is replaced";
            return holdup("starting", cause, remedy.into());
        }
        let joined = self.gang.as_ref().filter(|gang| !gang.is_up()).map(|gang| gang.launchers());
        if let Some((slot, _)) = self.replicas.pods().find(|(_, pod)| {
            let absent = |joined: &BTreeSet<String>| !joined.contains(&launcher_id(pod.serial));
            pod.phase == PodPhase::Running
                && pod.pid.is_none()
                && joined.as_ref().is_some_and(absent)
        }) {
            let cause = format!("the agent in {} has not joined", manifest.pod_name(slot));
            let remedy = "if that lasts, see the pod's log, and that it can reach the server";
            return holdup("joining", cause, remedy.into());
        }
        let is_blocked = |&task: &usize| {
            let waits = |replica: &Replica| replica.pod.is_none() && replica.placement.is_some();
            self.replicas.of_task(task).any(waits) && !self.may_start(task)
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
