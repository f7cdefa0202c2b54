//! Containers that their own pod restarts, as with `restartPolicy: OnFailure`. The job pays no retry for them.

use crate::WorkContext;
use crate::diagnosis::diagnose_pod;
use crate::model::id::PodSerial;
use crate::model::placement::ReplicaId;
use crate::model::pod::{PodPhase, PodStatus};
use crate::model::record::{Action, Class, Incident};
use crate::pods::{LivePod, Pods};

#[derive(Clone, Debug, Default)]
pub(super) struct CrashLoops {
    /// The pods that are waiting to restart a container, each with the number of its incident.
    open: Vec<(PodSerial, u32)>,
}

impl CrashLoops {
    /// Takes in the status of a pod that was `before`.
    pub fn observe(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &Pods,
        replica_id: ReplicaId,
        before: &LivePod,
        status: &PodStatus,
    ) {
        let has_restarted = status.restarts > before.restarts;
        let is_running = status.phase == PodPhase::Running;
        let has_failed = is_running && !before.stopping && !status.failures.is_empty();
        let known = self.open.iter().position(|&(serial, _)| serial == before.serial);
        let over = match known {
            Some(_) if is_running && !has_restarted => return,
            Some(position) => Some(self.open.remove(position).1),
            // A container that is restarted at once may never be seen waiting.
            None if has_restarted && has_failed => {
                Some(open_incident(cx, pods, replica_id, status, before.restarts))
            }
            None => None,
        };
        if let Some(number) = over {
            cx.journal.end_downtime(number, cx.now);
            cx.journal.close(number);
            cx.save();
        }
        if has_failed && status.waiting.is_some() {
            let number = open_incident(cx, pods, replica_id, status, status.restarts);
            self.open.push((before.serial, number));
            cx.save();
        }
    }

    pub fn handle_ended(&mut self, cx: &mut WorkContext<'_>) {
        for (_, number) in std::mem::take(&mut self.open) {
            cx.journal.end_downtime(number, cx.now);
            cx.journal.close(number);
        }
    }
}

fn open_incident(
    cx: &mut WorkContext<'_>,
    pods: &Pods,
    replica_id: ReplicaId,
    status: &PodStatus,
    earlier_restarts: u32,
) -> u32 {
    let mut finding = diagnose_pod(status, cx.now - status.at);
    // What fails again and again in one pod would do so on any node.
    if earlier_restarts > 0 && finding.class == Class::Transient {
        finding.class = Class::User;
    }
    let incident = pods.draft_incident(cx, replica_id, finding);
    cx.notice(incident.headline());
    let since = incident.at_ms;
    let number = cx.journal.open(Incident { action: Action::Restart, ..incident });
    cx.journal.begin_downtime(number, since);
    number
}

stored! {
    struct CrashLoops {
        "open" => open: Vec<(PodSerial, u32)>,
    }
}
