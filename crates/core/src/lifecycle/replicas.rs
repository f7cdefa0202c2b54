//! What each slot of a job holds: room, a pod, or a result.

use std::collections::BTreeMap;
use std::ops::Index;

use serde::{Deserialize, Serialize};

use crate::placement::{Placement, Slot};
use crate::planner::Planner;
use crate::pod::PodPhase;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Replica {
    pub placement: Option<Placement>,
    /// The room goes back to the scheduler as soon as no pod is in it.
    pub vacate: bool,
    /// Until it is over.
    pub pod: Option<LivePod>,
    pub outcome: Option<Outcome>,
    /// The budget of `RestartPod`, once that has been used.
    pub planner: Option<Box<Planner>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct LivePod {
    pub serial: u32,
    pub attempt: u32,
    pub phase: PodPhase,
    pub ready: bool,
    pub restarts: u32,
    pub pid: Option<u32>,
    /// It has been told to stop, so its end raises no event.
    pub doomed: bool,
    /// It is to run again even if it succeeds.
    pub void: bool,
    /// The serial of the first pod that was created together with it.
    pub batch: u32,
    /// Its agent has been given up for lost.
    pub fenced: bool,
    /// The cluster is taking it away.
    pub leaving: bool,
    /// What keeps it from starting.
    pub waiting: Option<String>,
    pub devices: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Outcome {
    pub serial: u32,
    pub succeeded: bool,
    pub exit_code: Option<i32>,
    pub node: String,
    pub restarts: u32,
}

impl Replica {
    pub fn has_succeeded(&self) -> bool {
        self.outcome.as_ref().is_some_and(|outcome| outcome.succeeded)
    }

    /// The pod, unless it is on its way out.
    pub fn sound_pod(&self) -> Option<&LivePod> {
        self.pod.as_ref().filter(|pod| !pod.doomed)
    }

    pub fn has_started(&self) -> bool {
        self.outcome.is_some() || self.sound_pod().is_some_and(|pod| pod.phase == PodPhase::Running)
    }

    /// Whether it is to run, and has no room to.
    pub fn wants_room(&self) -> bool {
        self.placement.is_none() && self.outcome.is_none()
    }
}

/// By task and index. Slots that have never held anything take no space.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Replicas(Vec<BTreeMap<u32, Replica>>);

impl Replicas {
    pub fn new(tasks: usize) -> Replicas {
        Replicas(vec![BTreeMap::new(); tasks])
    }

    pub fn entry(&mut self, slot: Slot) -> &mut Replica {
        self.0[slot.task as usize].entry(slot.index).or_default()
    }

    pub fn of_task(&self, task: usize) -> impl Iterator<Item = &Replica> {
        self.0[task].values()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Slot, &Replica)> {
        (0..).zip(&self.0).flat_map(|(task, replicas)| {
            replicas.iter().map(move |(&index, replica)| (Slot { task, index }, replica))
        })
    }

    /// Those that have ever held anything and pass `test`.
    pub fn slots(&self, test: impl Fn(Slot, &Replica) -> bool) -> Vec<Slot> {
        self.iter().filter(|&(slot, replica)| test(slot, replica)).map(|(slot, _)| slot).collect()
    }

    pub fn pods(&self) -> impl Iterator<Item = (Slot, &LivePod)> {
        self.iter().filter_map(|(slot, replica)| Some((slot, replica.pod.as_ref()?)))
    }

    pub fn slot_of(&self, serial: u32) -> Option<Slot> {
        self.pods().find(|(_, pod)| pod.serial == serial).map(|(slot, _)| slot)
    }

    pub fn count(&self, test: impl Fn(&Replica) -> bool) -> u32 {
        self.iter().filter(|(_, replica)| test(replica)).count() as u32
    }
}

impl Index<Slot> for Replicas {
    type Output = Replica;

    fn index(&self, slot: Slot) -> &Replica {
        static EMPTY: Replica =
            Replica { placement: None, vacate: false, pod: None, outcome: None, planner: None };
        self.0[slot.task as usize].get(&slot.index).unwrap_or(&EMPTY)
    }
}

stored! {
    struct Replica {
        "placement" => placement: Option<Placement>,
        "vacate" => vacate: bool,
        "pod" => pod: Option<LivePod>,
        "outcome" => outcome: Option<Outcome>,
        "planner" => planner: Option<Box<Planner>>,
    }
}

stored! {
    struct LivePod {
        "serial" => serial: u32,
        "attempt" => attempt: u32,
        "phase" => phase: PodPhase,
        "ready" => ready: bool,
        "restarts" => restarts: u32,
        "pid" => pid: Option<u32>,
        "doomed" => doomed: bool,
        "void" => void: bool,
        #[serde(default)] "batch" => batch: u32,
        #[serde(default)] "fenced" => fenced: bool,
        #[serde(default)] "leaving" => leaving: bool,
        "waiting" => waiting: Option<String>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        "devices" => devices: Vec<String>,
    }
}

stored! {
    struct Outcome {
        "serial" => serial: u32,
        "succeeded" => succeeded: bool,
        "exit_code" => exit_code: Option<i32>,
        "node" => node: String,
        "restarts" => restarts: u32,
    }
}
