//! Moves a gang of one pod off a bad node without losing its snapshot, which no other pod has a replica of.
//!
//! A second pod is started first, and fetches the snapshot. The old pod goes once the ranks run again.

use std::time::Duration;

use super::gang::Gang;
use super::gang_pods::replica_id_of_launcher;
use crate::model::placement::ReplicaId;
use crate::model::pod::launcher_id;
use crate::pods::Pods;
use crate::{Effect, Time, WorkContext};

/// A queue or a quota may allow no second pod. After this long the snapshot is given up, so that the job can move.
const ALLOCATION_TIMEOUT: Duration = Duration::from_secs(90);

#[derive(Clone, Debug, Default)]
pub(super) struct StandIn {
    /// When the second pod was asked for, and the replica of the old one.
    asked: Option<(Time, ReplicaId)>,
    /// A second pod has been waited for in vain, which is not tried again until the gang has recovered.
    is_refused: bool,
}

impl StandIn {
    /// Takes the next step. Returns the launcher that is to stay for the sake of its snapshot.
    pub fn review(
        &mut self,
        cx: &mut WorkContext<'_>,
        pods: &mut Pods,
        gang: &Gang,
    ) -> Option<String> {
        self.is_refused &= !gang.is_up();
        let holder = gang.last_snapshot_holder(cx).filter(|_| !self.is_refused).map(str::to_owned);
        let Some((since, old)) = self.asked else {
            let old = replica_id_of_launcher(pods, holder.as_ref()?)?;
            let manifest = &mut pods.submission_mut().manifest;
            if manifest.recovery.as_ref().is_some_and(|recovery| recovery.spares > 0) {
                // A spare that has joined fetches it at once.
                return holder.filter(|_| gang.has_spare(cx));
            }
            (manifest.replicas() == 1).then_some(())?;
            manifest.assign(other(old), Some(0));
            self.asked = Some((cx.now, old));
            cx.save();
            cx.emit(Effect::Scaled);
            return holder;
        };
        let has_ranks = |replica_id| {
            pods.replicas()[replica_id]
                .sound_pod()
                .is_some_and(|pod| gang.assigned_launchers().contains(&launcher_id(pod.serial)))
        };
        self.is_refused =
            pods.replicas()[other(old)].placement.is_none() && cx.now - since > ALLOCATION_TIMEOUT;
        let leaving = match () {
            _ if pods.manifest().replicas() != 1 => None,
            // Its node has been taken back into use.
            _ if has_ranks(old) && gang.is_up() => Some(other(old)),
            _ if gang.is_up() || self.is_refused || pods.replicas()[old].sound_pod().is_none() => {
                Some(old)
            }
            _ => return holder,
        };
        self.asked = None;
        if let Some(leaving) = leaving {
            pods.submission_mut().manifest.assign(leaving, None);
            pods.vacate(cx, leaving);
        }
        cx.save();
        cx.emit(Effect::Scaled);
        None
    }
}

fn other(replica_id: ReplicaId) -> ReplicaId {
    ReplicaId { index: u32::from(replica_id.index == 0), ..replica_id }
}

stored! {
    struct StandIn {
        "asked" => asked: Option<(Time, ReplicaId)>,
        "is_refused" => is_refused: bool,
    }
}
