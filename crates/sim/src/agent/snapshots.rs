//! The snapshots that an agent holds.

use remuster_core::model::snapshot::{Part, SnapshotId};

use super::Agent;

impl Agent {
    /// The part of snapshot `id` that this node's ranks would write.
    pub fn part(&self, id: SnapshotId, is_replicated: bool, can_be_saved: bool) -> Part {
        let first = self.launch.first_rank;
        Part {
            id,
            ranks: first..first + self.status.profile.ranks,
            world_size: self.launch.world_size,
            replicated: is_replicated.then_some(id.step),
            can_be_saved,
        }
    }

    /// Holds a part in place of any other of the same ranks, except that of the safe snapshot.
    pub fn hold(&mut self, part: Part, safe: Option<SnapshotId>) {
        self.status.snapshots.retain(|held| held.ranks != part.ranks || Some(held.id) == safe);
        self.status.snapshots.push(part);
    }

    pub fn parts(&self) -> &[Part] {
        &self.status.snapshots
    }

    pub fn set_takes_snapshots(&mut self) {
        self.trainings().for_each(|training| training.takes_snapshots = true);
    }
}
