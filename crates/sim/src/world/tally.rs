//! What has happened in a run. Tests use it to show that the faults have an effect and that jobs survive
//! them.

use std::collections::BTreeSet;

use remuster_core::model::record::{Kind, Origin, Phase, Strategy};

use super::JobKind;
use super::controller::Records;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tally {
    pub jobs: Vec<JobTally>,
    pub controller_crashes: u32,
    pub inputs: BTreeSet<Input>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct JobTally {
    pub kind: JobKind,
    /// The job's phase, or `None` if another operator owns it.
    pub phase: Option<Phase>,
    pub incidents: Vec<Kind>,
    pub strategies: Vec<Strategy>,
    /// How many strategies failed, so that the next was tried.
    pub fallbacks: usize,
    pub origins: Vec<Origin>,
}

impl JobTally {
    pub(super) fn of(kind: JobKind, records: &Records) -> JobTally {
        let incidents = || records.incidents.values();
        JobTally {
            kind,
            phase: records.machine.phase(),
            incidents: incidents().map(|incident| incident.kind).collect(),
            strategies: incidents().filter_map(|incident| incident.strategy).collect(),
            origins: incidents().filter_map(|incident| incident.restored_from).collect(),
            fallbacks: incidents().map(|incident| incident.tried.len()).sum(),
        }
    }
}

/// The kinds of input that a state machine gets. A submitted job passes some of them on to its gang, which is
/// how a gang gets the inputs that are not listed here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Input {
    Loaded,
    Timeout,
    Pause,
    Connected,
    Status,
    AgentDied,
    Absent,
    Interrupt,
    Abandoned,
    StacksWanted,
    CheckpointWanted,
    Allocated,
    Preempted,
    NodeGone,
    Unplaceable,
    Pod,
    Router,
    Manager,
    Health,
    MonitorReport,
    Cancel,
    Suspend,
    Resume,
    Scale,
    Update,
}

impl Input {
    pub const COUNT: usize = Input::Update as usize + 1;
}
