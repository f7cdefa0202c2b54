//! Containers that their own pod restarts, as with `restartPolicy: OnFailure`.

use std::collections::BTreeMap;

use crate::diagnosis::Finding;
use crate::model::id::PodSerial;
use crate::model::placement::ReplicaId;
use crate::model::pod::{PodPhase, PodStatus};
use crate::model::record::{Action, Incident};
use crate::pods::{LivePod, Pods};
use crate::{Time, WorkContext};

#[derive(Clone, Debug, Default)]
pub(super) struct CrashLoops {
    /// Since when each running pod has not been ready. A backend tells of a crash only with the restart.
    unready_since: BTreeMap<PodSerial, Time>,
}

impl CrashLoops {
    /// Takes in a pod's status. If a container has been restarted, it returns since when that had been down.
    pub fn observe(&mut self, now: Time, before: &LivePod, status: &PodStatus) -> Option<Time> {
        let has_restarted = status.restarts > before.restarts;
        let since = self.unready_since.remove(&before.serial).unwrap_or(now);
        if status.phase == PodPhase::Running && !status.ready {
            self.unready_since.insert(before.serial, if has_restarted { now } else { since });
        }
        has_restarted.then_some(since)
    }
}

/// Records a restart that the pod has made by itself, and for which the job pays no retry.
pub(super) fn record_restart(
    cx: &mut WorkContext<'_>,
    pods: &Pods,
    replica_id: ReplicaId,
    finding: Finding,
) {
    let incident = pods.draft_incident(cx, replica_id, finding);
    cx.notice(incident.headline());
    let since = incident.at_ms;
    let number = cx.journal.open(Incident { action: Action::Restart, ..incident });
    cx.journal.begin_downtime(number, since);
    cx.journal.end_downtime(number, cx.now);
    cx.journal.close(number);
    cx.save();
}
