//! A gang's snapshots: some are torn, and replicas lag a step behind.

use remuster_core::model::record::{Origin, Strategy};
use remuster_core::model::snapshot::{Part, SnapshotId};

use super::training::Members;

/// At these steps, the last node misses the snapshot.
const TORN_EVERY: u64 = 5;

pub struct Snapshots {
    is_replicated: bool,
    /// The parts that are on their way to the next nodes, by node rank.
    in_transit: Vec<Part>,
    safe: Option<SnapshotId>,
    /// Whether the generation that made `safe` had restored a snapshot, and so may be told to go back further.
    may_go_back: bool,
}

impl Snapshots {
    pub fn new(is_replicated: bool) -> Snapshots {
        Snapshots { is_replicated, in_transit: Vec::new(), safe: None, may_go_back: false }
    }

    pub fn take(&mut self, members: &mut Members<'_>) {
        let (generation, step) = (members.generation, members.first().trainer.position);
        let (nodes, restores) =
            (members.keys.len(), members.first().launch.briefing.snapshots.restores);
        let arriving = std::mem::take(&mut self.in_transit);
        if arriving.len() == nodes && arriving[0].id.generation == generation {
            members.each(|agent| {
                let before = (agent.launch.node_rank as usize + nodes - 1) % nodes;
                (nodes > 1).then(|| agent.hold(arriving[before].clone(), self.safe))
            });
            (self.safe, self.may_go_back) = (Some(arriving[0].id), restores);
        }
        let (id, can_be_saved) = (
            SnapshotId { generation, call: 0, step },
            members.launchers.offers.contains(&Strategy::Dump),
        );
        members.each(|agent| {
            if !step.is_multiple_of(TORN_EVERY) || agent.launch.node_rank as usize + 1 < nodes {
                let part = agent.part(id, self.is_replicated, can_be_saved);
                agent.hold(part.clone(), self.safe);
                self.in_transit.push(part);
            }
        });
        self.in_transit.sort_by_key(|part| part.ranks.start);
    }

    /// Checks what a generation has been told to restore. Returns its step and its farthest origin, unless the
    /// ranks have to go to the disk.
    pub fn restore(&mut self, members: &mut Members<'_>) -> Result<Option<(u64, Origin)>, String> {
        let instructions = members.first().launch.briefing.snapshots.clone();
        let chosen = instructions.kept.first().copied();
        if let Some(safe) = self
            .safe
            .filter(|safe| safe.generation.0 + 1 == members.generation.0 && !self.may_go_back)
        {
            let held = members.each(|agent| agent.parts_before.clone()).concat();
            let needed = members.each(|agent| agent.part(safe, false, false));
            let is_held = |part: &Part| {
                held.iter().any(|own| {
                    (own.id, &own.ranks, own.world_size) == (safe, &part.ranks, part.world_size)
                })
            };
            require!(
                chosen >= Some(safe) || !needed.iter().all(is_held),
                "{safe:?} was passed over for {chosen:?}"
            );
        }
        self.safe = chosen;
        let Some(id) = chosen.filter(|_| instructions.restores) else { return Ok(None) };
        let everywhere: Vec<Part> =
            members.launchers.agents().flat_map(|agent| agent.parts()).cloned().collect();
        let origins = members.each(|agent| {
            let own = agent.part(id, false, false);
            let serves = |part: &&Part| {
                part.id == id
                    && (self.is_replicated
                        || (&part.ranks, part.world_size) == (&own.ranks, own.world_size))
            };
            let Some(source) = agent.launch.briefing.snapshots.source.clone() else {
                // The node's holder may have left since the generation was decided.
                return Ok(agent.parts().iter().find(serves).map(|_| Origin::Memory));
            };
            let Some(part) =
                everywhere.iter().find(|part| (part.id, &part.ranks) == (id, &source.ranks))
            else {
                return Ok(None);
            };
            require!(serves(&part), "ranks {:?} would restore {part:?}", own.ranks);
            agent.hold(part.clone(), Some(id));
            Ok(Some(Origin::Replica))
        });
        let origins: Option<Vec<Origin>> = origins.into_iter().collect::<Result<_, String>>()?;
        Ok(origins.and_then(|origins| Some((id.step, origins.into_iter().max()?))))
    }
}
