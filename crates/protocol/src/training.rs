use std::time::Duration;

use remuster_core::model::node::Generation;
use remuster_core::model::record::{Kind, Origin, Strategy};
use remuster_core::model::time::millis;
use remuster_core::model::training::{
    Briefing, Direction, Endpoint, Problem, Source, Training, TrainingStage,
};

use crate::port;
use crate::v1::training::Stage;
use crate::v1::{self, direct};

impl From<Training> for v1::Training {
    fn from(training: Training) -> v1::Training {
        let stage = match training.stage {
            TrainingStage::Forming => Stage::Forming,
            TrainingStage::Restoring => Stage::Restoring,
            TrainingStage::Training => Stage::Training,
            TrainingStage::Paused => Stage::Paused,
            TrainingStage::Parked => Stage::Parked,
            TrainingStage::Done => Stage::Done,
            TrainingStage::Left => Stage::Left,
        };
        let named = |offers: Vec<Strategy>| v1::training::Offers {
            strategies: offers.iter().map(Strategy::to_string).collect(),
        };
        v1::Training {
            stage: stage.into(),
            offers: training.offers.map(named),
            heard: training.heard,
            promise: training.promise,
            holds: training.holds,
            failed: training.failed,
            notified: training.notified,
            dumped: training.dumped,
            error: training.error,
            saved: training.saved,
            steps_lost: training.steps_lost,
            restored_from: training.restored_from.map(|origin| origin.to_string()),
            takes_snapshots: training.takes_snapshots,
            has_returned: training.has_returned,
            inexact: training.inexact,
            milestones: training.milestones.into_iter().map(millis).collect(),
            problems: all(training.problems),
        }
    }
}

impl From<v1::Training> for Training {
    fn from(wire: v1::Training) -> Training {
        let known = |offers: v1::training::Offers| {
            offers.strategies.iter().filter_map(|name| Strategy::named(name)).collect()
        };
        Training {
            stage: match wire.stage() {
                Stage::Forming => TrainingStage::Forming,
                Stage::Restoring => TrainingStage::Restoring,
                Stage::Training => TrainingStage::Training,
                Stage::Paused => TrainingStage::Paused,
                Stage::Parked => TrainingStage::Parked,
                Stage::Done => TrainingStage::Done,
                Stage::Left => TrainingStage::Left,
            },
            offers: wire.offers.map(known),
            heard: wire.heard,
            promise: wire.promise,
            holds: wire.holds,
            failed: wire.failed,
            notified: wire.notified,
            dumped: wire.dumped,
            error: wire.error,
            saved: wire.saved,
            steps_lost: wire.steps_lost,
            restored_from: Origin::ALL
                .into_iter()
                .find(|origin| wire.restored_from == Some(origin.to_string())),
            takes_snapshots: wire.takes_snapshots,
            has_returned: wire.has_returned,
            inexact: wire.inexact,
            milestones: wire.milestones.into_iter().map(Duration::from_millis).collect(),
            problems: all(wire.problems),
        }
    }
}

impl From<Problem> for v1::training::Problem {
    fn from(Problem { number, kind, evidence }: Problem) -> v1::training::Problem {
        v1::training::Problem { number, kind: kind.to_string(), evidence }
    }
}

impl From<v1::training::Problem> for Problem {
    fn from(v1::training::Problem { number, kind, evidence }: v1::training::Problem) -> Problem {
        let known = Kind::ALL.into_iter().find(|known| known.to_string() == kind);
        Problem { number, kind: known.unwrap_or(Kind::Exit), evidence }
    }
}

impl From<Direction> for direct::Direction {
    fn from(direction: Direction) -> direct::Direction {
        match direction {
            Direction::Pause { at, fallback_keeper } => {
                Self::Pause(direct::Pause { at, fallback_keeper: fallback_keeper.map(Into::into) })
            }
            Direction::Proceed => Self::Proceed(v1::Empty {}),
            Direction::Halt { to_kill, hung, check } => {
                Self::Halt(direct::Halt { to_kill, hung, check })
            }
            Direction::Dump { writer, sources } => {
                Self::Dump(direct::Dump { writer, sources: all(sources) })
            }
            Direction::Release => Self::Release(v1::Empty {}),
        }
    }
}

impl From<direct::Direction> for Direction {
    fn from(wire: direct::Direction) -> Direction {
        match wire {
            direct::Direction::Pause(direct::Pause { at, fallback_keeper }) => {
                Self::Pause { at, fallback_keeper: fallback_keeper.map(Into::into) }
            }
            direct::Direction::Proceed(_) => Self::Proceed,
            direct::Direction::Halt(direct::Halt { to_kill, hung, check }) => {
                Self::Halt { to_kill, hung, check }
            }
            direct::Direction::Dump(direct::Dump { writer, sources }) => {
                Self::Dump { writer, sources: all(sources) }
            }
            direct::Direction::Release(_) => Self::Release,
        }
    }
}

impl From<Briefing> for v1::Briefing {
    fn from(
        Briefing { live, key, checkpointed, keeper, sources, snapshots }: Briefing,
    ) -> v1::Briefing {
        v1::Briefing {
            live,
            key,
            checkpointed,
            keeper: Some(keeper.into()),
            sources: all(sources),
            snapshots: Some(snapshots.into()),
        }
    }
}

impl From<v1::Briefing> for Briefing {
    fn from(
        v1::Briefing { live, key, checkpointed, keeper, sources, snapshots }: v1::Briefing,
    ) -> Briefing {
        let keeper = keeper.unwrap_or_default().into();
        Briefing {
            live,
            key,
            checkpointed,
            keeper,
            sources: all(sources),
            snapshots: snapshots.unwrap_or_default().into(),
        }
    }
}

impl From<Source> for v1::Source {
    fn from(Source { keeper, generation, ranks }: Source) -> v1::Source {
        let keeper = Some(keeper.into());
        v1::Source {
            keeper,
            generation: generation.0,
            first_rank: ranks.start,
            end_rank: ranks.end,
        }
    }
}

impl From<v1::Source> for Source {
    fn from(wire: v1::Source) -> Source {
        let keeper = wire.keeper.unwrap_or_default().into();
        Source {
            keeper,
            generation: Generation(wire.generation),
            ranks: wire.first_rank..wire.end_rank,
        }
    }
}

impl From<Endpoint> for v1::Endpoint {
    fn from(endpoint: Endpoint) -> v1::Endpoint {
        v1::Endpoint { host: endpoint.host, port: endpoint.port.into() }
    }
}

impl From<v1::Endpoint> for Endpoint {
    fn from(wire: v1::Endpoint) -> Endpoint {
        Endpoint { host: wire.host, port: port(wire.port) }
    }
}

pub(crate) fn all<From: Into<To>, To>(items: Vec<From>) -> Vec<To> {
    items.into_iter().map(Into::into).collect()
}
