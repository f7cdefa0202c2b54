//! One node of a gang, and its latest status.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use crate::Time;
use crate::diagnosis::Finding;
use crate::model::node::{NodeFault, NodeStatus, RankStatus, Symptom};
use crate::model::record::{Class, Kind};
use crate::model::training::{Problem, Training, TrainingStage};

/// A node's place in one generation.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Assignment {
    pub node_rank: u32,
    pub first_rank: u32,
    pub bad_devices: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub status: NodeStatus,
    pub assignment: Option<Assignment>,
    pub heard_at: Time,
    pub joined_at: Time,
    /// The number of the last fault that has been dealt with.
    faults_seen: u64,
    /// The fault that makes the node unfit for this job, even if the ledger's circuit breaker has spared it.
    pub unfit: Option<NodeFault>,
    pub bad_devices: BTreeSet<String>,
    /// Whether the node has been found sick, and nothing has been done about that yet.
    pub sick: bool,
    /// The number of the last problem that has been recorded, by the pid of its rank.
    problems_seen: BTreeMap<u32, u64>,
    /// False after a reload, which drops the ranks' output, until the node reports again.
    pub has_reported: bool,
    pub has_had_torchrun: bool,
    /// Whether the node's hardware has failed the job, which is to go elsewhere.
    pub is_avoided: bool,
    /// The pid of the last wrapper that has ended before its torchrun, and has been dealt with.
    pub failed_wrapper: Option<u32>,
}

impl Member {
    pub fn new(now: Time, status: NodeStatus) -> Member {
        Member {
            has_had_torchrun: status.profile.torchrun() > 0,
            failed_wrapper: None,
            is_avoided: false,
            status,
            assignment: None,
            heard_at: now,
            joined_at: now,
            faults_seen: 0,
            unfit: None,
            bad_devices: BTreeSet::new(),
            sick: false,
            problems_seen: BTreeMap::new(),
            has_reported: true,
        }
    }

    /// Whether `status` is from an agent to which this node's wrapper has handed over, or back.
    pub fn is_handed_to(&self, status: &NodeStatus) -> bool {
        let origin = |status: &NodeStatus| status.profile.wrapper.map(|wrapper| wrapper.origin);
        status.incarnation > self.status.incarnation
            && origin(status).is_some()
            && origin(status) == origin(&self.status)
    }

    pub fn hand_over(&mut self, now: Time, status: NodeStatus) {
        self.has_had_torchrun |= status.profile.torchrun() > 0;
        // The wrapper's own agent lists again what it has reported before.
        self.faults_seen = status
            .faults
            .last()
            .filter(|_| status.profile.torchrun() == 0)
            .map_or(0, |last| last.number);
        (self.status, self.heard_at, self.has_reported) = (status, now, false);
    }

    pub fn name(&self) -> &str {
        &self.status.profile.name
    }

    /// The node's ranks. The range is empty if the node has no assignment.
    pub fn ranks(&self) -> Range<u32> {
        self.assignment
            .as_ref()
            .map_or(0..0, |s| s.first_rank..s.first_rank + self.status.profile.ranks)
    }

    pub fn holds_rank(&self, rank: u32) -> bool {
        self.ranks().contains(&rank)
    }

    /// Each rank of this generation with its device. Ranks take the first good devices, one each.
    fn devices(&self) -> impl Iterator<Item = (u32, &String)> {
        let bad = |device| {
            self.assignment.iter().any(|assignment| assignment.bad_devices.contains(device))
        };
        self.ranks().zip(self.status.profile.devices.iter().filter(move |&device| !bad(device)))
    }

    /// How many GPUs the node's ranks use. A launcher that starts ranks of its own is taken to use all.
    pub fn gpus(&self) -> u32 {
        let profile = &self.status.profile;
        match profile.wrapper.is_some() && profile.torchrun() == 0 {
            _ if !profile.has_gpus => 0,
            true => profile.devices.len() as u32,
            false => self.devices().count() as u32,
        }
    }

    pub fn uses(&self, device: &str) -> bool {
        self.devices().any(|(_, used)| used == device)
    }

    /// Whether no known fault of the hardware can have spoiled what `rank` holds.
    pub fn is_sound_for(&self, rank: u32) -> bool {
        self.unfit.is_none()
            && !self.devices().any(|(user, used)| user == rank && self.bad_devices.contains(used))
    }

    /// Whether `rank` is alive in the training API, and has not been told to go.
    pub fn survives(&self, rank: u32) -> bool {
        let status = self.status.ranks.iter().find(|status| status.rank == rank);
        status.and_then(alive_in_training).is_some_and(|training| !training.notified)
    }

    pub(super) fn is_full(&self) -> bool {
        self.status.ranks.len() == self.status.profile.ranks as usize
    }

    /// Takes the new problems that the node's ranks have reported without stopping.
    pub fn take_problems(&mut self) -> Vec<Finding> {
        let seen = std::mem::take(&mut self.problems_seen);
        let mut findings = Vec::new();
        for rank in &self.status.ranks {
            let (Some(pid), Some(training)) = (rank.pid, &rank.training) else { continue };
            let mut last = seen.get(&pid).copied().unwrap_or(0);
            for Problem { number, kind, evidence } in &training.problems {
                if *number > last {
                    last = *number;
                    let finding =
                        Finding::new(*kind, Class::Watch, evidence.clone(), Duration::ZERO);
                    findings.push(Finding { rank: Some(rank.rank), ..finding });
                }
            }
            self.problems_seen.extend((last > 0).then_some((pid, last)));
        }
        findings
    }

    /// Takes the new faults that the node has reported of itself.
    pub fn take_faults(&mut self) -> Vec<NodeFault> {
        let is_new = |fault: &&NodeFault| fault.number > self.faults_seen;
        let faults: Vec<NodeFault> = self.status.faults.iter().filter(is_new).cloned().collect();
        self.faults_seen = faults.last().map_or(self.faults_seen, |fault| fault.number);
        faults
    }

    /// Takes the node, or the device that `fault` names, out of use. Returns the finding, and
    /// whether that hits any of its ranks.
    pub fn disable(&mut self, fault: NodeFault) -> (Finding, bool) {
        if let Some(device) = fault.device {
            let evidence = format!("GPU {device} of {} failed: {}", self.name(), fault.evidence);
            let is_used = self.uses(&device);
            self.bad_devices.insert(device);
            return (Finding::new(Kind::Device, Class::Device, evidence, Duration::ZERO), is_used);
        }
        let evidence = format!("{} failed: {}", self.name(), fault.evidence);
        // A probe that passes later must not clear a fault that the hardware has reported.
        if self.unfit.as_ref().is_none_or(|unfit| unfit.symptom == Symptom::ProbeFailed) {
            self.unfit = Some(fault);
        }
        (Finding::new(Kind::Node, Class::Node, evidence, Duration::ZERO), true)
    }

    /// Stores a later status. Returns whether anything has changed that the gang may need to act on.
    pub fn update(&mut self, now: Time, status: NodeStatus) -> bool {
        let outline = |s: &NodeStatus| {
            let count = |test: fn(&&RankStatus) -> bool| s.ranks.iter().filter(test).count();
            let ranks = (
                s.ranks.len(),
                count(|r| r.exit.is_some()),
                count(|r| r.lingers),
                count(|r| r.progress.beat_ago.is_some()),
                count(|r| r.saves.newest.is_some()),
                count(|r| r.saves.resumed),
                count(|r| r.saves.waiting_for.is_some()),
            );
            (
                s.generation,
                s.stage,
                (s.probe, s.directed, s.tested.as_ref().map(|tested| tested.id)),
                s.interrupt,
                s.aborts,
                s.faults.last().map(|f| f.number),
                ranks,
            )
        };
        // Milestone ages change by themselves, and a new checkpoint needs no action.
        let account = |rank: &RankStatus| {
            let training = rank.training.clone()?;
            Some((
                training.milestones.len(),
                Training { milestones: Vec::new(), saved: None, ..training },
            ))
        };
        let news = !self.has_reported
            || outline(&status) != outline(&self.status)
            || status.ranks.iter().map(account).ne(self.status.ranks.iter().map(account));
        (self.status, self.heard_at, self.has_reported) = (status, now, true);
        news
    }
}

pub(super) fn alive_in_training(rank: &RankStatus) -> Option<&Training> {
    rank.training.as_ref().filter(|t| rank.exit.is_none() && t.stage != TrainingStage::Left)
}

stored! {
    struct Assignment {
        "node_rank" => node_rank: u32,
        "first_rank" => first_rank: u32,
        "bad_devices" => bad_devices: Vec<String>,
    }
}

stored! {
    struct Member {
        "status" => status: NodeStatus,
        "seat" => assignment: Option<Assignment>,
        "heard_at" => heard_at: Time,
        "joined_at" => joined_at: Time,
        "faults_seen" => faults_seen: u64,
        "unfit" => unfit: Option<NodeFault>,
        "bad_devices" => bad_devices: BTreeSet<String>,
        "sick" => sick: bool,
        #[serde(default)] "problems_seen" => problems_seen: BTreeMap<u32, u64>,
        #[serde(default)] "has_had_torchrun" => has_had_torchrun: bool,
        #[serde(default)] "is_avoided" => is_avoided: bool,
        "failed_wrapper" => failed_wrapper: Option<u32>,
    } except { has_reported }
}
