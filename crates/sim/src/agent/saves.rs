//! The checkpoints that a script without the training API writes and reads by itself.

use remuster_core::Time;
use remuster_core::model::record::Checkpoint;

use super::Agent;

impl Agent {
    /// Has the first rank read the checkpoint for all, if there is one.
    pub fn load(&mut self) {
        if let Some(rank) =
            self.status.ranks.first_mut().filter(|_| self.launch.checkpoint.is_some())
        {
            self.news |= !std::mem::replace(&mut rank.saves.resumed, true);
        }
    }

    /// Has the first rank write a checkpoint. Returns false if it has to wait.
    pub fn save(&mut self, now: Time) -> bool {
        let Some(rank) = self.status.ranks.first_mut() else { return false };
        self.news = true;
        if self.launch.checkpoint.is_some() && !rank.saves.resumed && self.status.directed == 0 {
            // `waiting_for` holds the start of the wait until a status is made.
            rank.saves.waiting_for.get_or_insert(now - Time(0));
            rank.held = true;
            return false;
        }
        rank.saves.newest = Some(Checkpoint { written_at_ns: now.0, ..Checkpoint::default() });
        true
    }

    pub(super) fn release_writer(&mut self) {
        if let Some(rank) = self.status.ranks.first_mut() {
            (rank.saves.waiting_for, rank.held) = (None, false);
        }
    }
}
