//! The status of Volcano's PodGroups. Kubeflow's and Ascend's operators create no pod until it says `Inqueue`.

use remuster_core::Time;
use serde_json::{Value, json};

use super::labels::PodGroup;
use crate::api::{Api, Failure, Kind, Patch};
use crate::objects::{KubernetesPhase, Meta, timestamp};
use crate::outbox::{Call, Throttle, Waiting};
use crate::world::Pod;

pub struct PodGroupObject {
    pub meta: Meta,
    pub spec: Result<PodGroup, String>,
    pub status: Value,
    pub throttle: Throttle,
}

impl PodGroupObject {
    /// The status that the group should have, if it has another.
    pub fn next_status<'a>(
        &self,
        now: Time,
        pods: impl Iterator<Item = &'a Pod>,
        wait: Option<&Waiting>,
    ) -> Option<Value> {
        let bound: Vec<&Pod> = pods.filter(|pod| pod.is_bound()).collect();
        let count = |phase| bound.iter().filter(|pod| pod.state.phase == phase).count();
        let min = self.spec.as_ref().map_or(1, |spec| spec.min_member.max(1)) as usize;
        let (phase, condition) = match wait {
            _ if bound.len() >= min && bound.iter().all(|pod| pod.has_ended()) => {
                ("Completed", None)
            }
            _ if bound.len() >= min => {
                ("Running", Some(("Scheduled", "tasks in gang are ready to be scheduled", "")))
            }
            wait => {
                ("Inqueue", wait.map(|wait| ("Unschedulable", "NotEnoughResources", &*wait.cause)))
            }
        };
        let condition = condition.map(|(kind, reason, message)| {
            json!({"type": kind, "status": "True", "reason": reason, "message": message, "lastTransitionTime": timestamp(now)})
        });
        let status = json!({
            "phase": phase,
            "running": count(KubernetesPhase::Running),
            "succeeded": count(KubernetesPhase::Succeeded),
            "failed": count(KubernetesPhase::Failed),
            "conditions": Vec::from_iter(condition),
        });
        Some(status).filter(|status| gist(status) != gist(&self.status))
    }

    pub fn write(&self, api: Api, status: Value) -> Call {
        let (path, patch) = (self.meta.path(Kind::POD_GROUP), json!({"status": status}));
        Box::pin(async move {
            // Volcano's own definition has no subresource for the status.
            match api.patch(&format!("{path}/status"), Patch::Merge, &patch).await {
                Err(failure) if failure.code == Failure::NOT_FOUND => {
                    api.patch(&path, Patch::Merge, &patch).await
                }
                answer => answer,
            }
            .map(drop)
        })
    }
}

/// A status without its times, and with zero for a count that is missing.
fn gist(status: &Value) -> impl PartialEq {
    let counts = ["running", "succeeded", "failed"].map(|key| status[key].as_u64().unwrap_or(0));
    let condition =
        ["type", "message"].map(|key| status["conditions"][0][key].as_str().unwrap_or_default());
    (status["phase"].as_str(), counts, condition)
}
