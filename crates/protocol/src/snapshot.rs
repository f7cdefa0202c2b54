use remuster_core::model::node::Generation;
use remuster_core::model::snapshot::{Instructions, Part, PartSource, Schedule, SnapshotId};

use crate::training::all;
use crate::v1::{self, snapshot_instructions::Source};

impl From<SnapshotId> for v1::SnapshotId {
    fn from(SnapshotId { generation, call, step }: SnapshotId) -> v1::SnapshotId {
        v1::SnapshotId { generation: generation.0, call, step }
    }
}

impl From<v1::SnapshotId> for SnapshotId {
    fn from(v1::SnapshotId { generation, call, step }: v1::SnapshotId) -> SnapshotId {
        SnapshotId { generation: Generation(generation), call, step }
    }
}

impl From<Part> for v1::SnapshotPart {
    fn from(Part { id, ranks, world_size, replicated, can_be_saved }: Part) -> v1::SnapshotPart {
        let id = Some(id.into());
        v1::SnapshotPart {
            id,
            first_rank: ranks.start,
            end_rank: ranks.end,
            world_size,
            replicated,
            can_be_saved,
        }
    }
}

impl From<v1::SnapshotPart> for Part {
    fn from(wire: v1::SnapshotPart) -> Part {
        Part {
            id: wire.id.unwrap_or_default().into(),
            ranks: wire.first_rank..wire.end_rank,
            world_size: wire.world_size,
            replicated: wire.replicated,
            can_be_saved: wire.can_be_saved,
        }
    }
}

impl From<Instructions> for v1::SnapshotInstructions {
    fn from(instructions: Instructions) -> v1::SnapshotInstructions {
        let source = |PartSource { holder, ranks }| Source {
            holder: Some(holder.into()),
            first_rank: ranks.start,
            end_rank: ranks.end,
        };
        v1::SnapshotInstructions {
            every: match instructions.schedule {
                Schedule::Off => None,
                Schedule::Auto => Some(0),
                Schedule::Every(steps) => Some(steps),
            },
            coordinator: instructions.coordinator.map(Into::into),
            replica_holder: instructions.replica_holder.map(Into::into),
            kept: all(instructions.kept),
            restores: instructions.restores,
            source: instructions.source.map(source),
            only_saves: instructions.only_saves,
        }
    }
}

impl From<v1::SnapshotInstructions> for Instructions {
    fn from(wire: v1::SnapshotInstructions) -> Instructions {
        let source = |Source { holder, first_rank, end_rank }| PartSource {
            holder: holder.unwrap_or_default().into(),
            ranks: first_rank..end_rank,
        };
        Instructions {
            schedule: match wire.every {
                None => Schedule::Off,
                Some(0) => Schedule::Auto,
                Some(steps) => Schedule::Every(steps),
            },
            coordinator: wire.coordinator.map(Into::into),
            replica_holder: wire.replica_holder.map(Into::into),
            kept: all(wire.kept),
            restores: wire.restores,
            source: wire.source.map(source),
            only_saves: wire.only_saves,
        }
    }
}
