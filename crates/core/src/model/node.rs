//! What agents and the core tell each other.
//!
//! An agent always sends its whole state, and every order names the generation that it is for. A lost, late
//! or repeated message therefore needs no special handling on either side. Times are sent as ages, so that
//! the clocks of different machines are never compared.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Signal;
use crate::model::batch::{Slots, Work};
use crate::model::id::Uid;
use crate::model::inspection::Inspection;
use crate::model::pair_test::{PairResult, PairTest};
use crate::model::record::Checkpoint;
use crate::model::snapshot::Part;
use crate::model::training::{Briefing, Direction, Training, TrainingStage};

/// Numbers the assignments of ranks to nodes, from 1. An agent that has run nothing is at 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Generation(pub u32);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeStatus {
    pub profile: Profile,
    /// The UID of the job whose ranks this agent has run; empty until it has.
    pub job: Uid,
    /// Grows each time that the node's agent is started again.
    pub incarnation: u64,
    /// Grows with each status of one incarnation.
    pub sequence: u64,
    pub generation: Generation,
    pub stage: NodeStage,
    /// The port on which this node can serve the next attempt's store.
    pub store_port: u16,
    /// The signal by which the user or a scheduler ended the job on this node.
    pub interrupt: Option<Signal>,
    /// Whether the interrupt is meant for the whole job. If not, only this node is leaving it.
    pub aborts: bool,
    /// The last probe that this status answers.
    pub probe: u64,
    /// The number of the last direction of this generation that the agent has taken in.
    pub directed: u64,
    /// Time since the ranks started, less any time that the node was suspended.
    pub age: Duration,
    pub start: Option<Start>,
    pub ranks: Vec<RankStatus>,
    /// Processes that outlived SIGKILL.
    pub unreaped: Vec<u32>,
    /// The latest faults of the node itself, oldest first.
    pub faults: Vec<NodeFault>,
    pub slots: Slots,
    /// The parts of snapshots that the agent holds whole. It drops none while no rank runs.
    pub snapshots: Vec<Part>,
    /// The result of the node's latest test with a partner.
    pub tested: Option<PairResult>,
}

/// What stays the same about a node while its agent lives.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    /// The machine's name, under which its health is remembered.
    pub name: String,
    /// Tells apart the launchers on machines of one name.
    pub launcher: String,
    pub run_id: String,
    pub ranks: u32,
    /// The least and the most nodes that the user asked for.
    pub nodes: Option<(u32, u32)>,
    /// The node rank that the user asked for.
    pub claim: Option<u32>,
    /// Where other nodes reach this one; empty if it is the controller's own machine.
    pub address: String,
    /// Where this node reached the controller; empty if on the same machine.
    pub controller_address: String,
    /// A port that is open for exactly as long as the agent lives. The agent's keeper listens on it.
    pub beacon_port: u16,
    /// Where other agents exchange snapshots with this one, or 0 if they cannot.
    pub snapshot_port: u16,
    /// The GPUs that the job may use here.
    pub devices: Vec<String>,
    /// False on a machine with no GPU, where `devices` only has a number for each rank.
    pub has_gpus: bool,
    /// Present if the node's command may turn out to be a script around torchrun.
    pub wrapper: Option<Wrapper>,
}

/// A command that may start torchrun. While it does, another agent speaks for the node in torchrun's place.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Wrapper {
    /// The incarnation that the wrapper's own agent began with. The agents that it hands over to keep this.
    pub origin: u64,
    /// Which of the wrapper's calls of torchrun this agent replaces, counted from 1. It is 0 for the wrapper's own.
    pub torchrun: u32,
    /// Whether the command is something other than a Python script, and so may well start torchrun.
    pub is_opaque: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NodeId(pub String);

impl Profile {
    /// The call of torchrun that this agent replaces, or 0.
    pub fn torchrun(&self) -> u32 {
        self.wrapper.map_or(0, |wrapper| wrapper.torchrun)
    }

    pub fn id(&self) -> NodeId {
        NodeId(format!("{}.{}", self.name, self.launcher))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeFault {
    /// Counted from 1 within the agent's incarnation.
    pub number: u64,
    pub symptom: Symptom,
    pub device: Option<String>,
    pub evidence: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Symptom {
    /// The kernel or the driver has logged a fault. `evidence` is that line, which the core classifies.
    KernelLine,
    /// The hardware is known to be broken.
    Broken,
    ProbeFailed,
    /// The probes have passed after an earlier failure.
    ProbesPassed,
    /// The node works, but badly.
    Sick,
    /// The agent may open no more files. That is a setting, and no fault of the machine.
    OutOfDescriptors,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum NodeStage {
    /// No process of the job exists here.
    #[default]
    Idle,
    Running,
    Stopping,
    /// The user's probes are running.
    Checking,
    /// Some ranks are parking, and the rest are being stopped.
    Halting,
    /// All ranks that are left are parked.
    Halted,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Start {
    Warm,
    Cold {
        reason: String,
    },
    /// The ranks came from the fork server, but one was then as slow as a cold start.
    Slow {
        reason: String,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RankStatus {
    pub rank: u32,
    pub pid: Option<u32>,
    pub progress: Progress,
    /// How long a signal has held the rank stopped.
    pub frozen_for: Option<Duration>,
    /// A debugger is attached, the user has suspended the job, or its output is not being read.
    pub held: bool,
    /// The script has ended with no error, and the interpreter is shutting down or was when it died.
    pub exiting: bool,
    pub exit: Option<Exit>,
    /// The signal, SIGTERM or SIGINT, that the script handled before it ended, if any.
    pub obeyed: Option<Signal>,
    /// Whether the rank has raised an error that no restart can fix.
    pub error_is_final: bool,
    /// An exception has ended the script a while ago, and the process has not exited.
    pub lingers: bool,
    pub saves: Saves,
    /// When the rank last printed a traceback, unless it has made progress since.
    pub traceback_ago: Option<Duration>,
    /// Present once the rank has entered the training API.
    pub training: Option<Training>,
    /// The end of each stream, sent once a rank has failed or is asked for its stack.
    pub stderr: String,
    pub stdout: String,
    /// The main thread's Python stack, innermost frame first.
    pub stack: String,
    /// Sent along with the stack, by a PyTorch rank that has answered or has exited with an error.
    pub inspection: Option<Box<Inspection>>,
}

/// What a rank without the training API has done with checkpoints in this generation.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Saves {
    pub newest: Option<Checkpoint>,
    /// Whether the rank has read a checkpoint that an earlier attempt left.
    pub resumed: bool,
    /// How long the rank has been blocked from writing or deleting a checkpoint because it has read none.
    pub waiting_for: Option<Duration>,
    /// Whether the rank saved its state before its first step, as a learning rate search does.
    pub saved_before_steps: bool,
    pub died_writing: bool,
}

impl RankStatus {
    /// The exit, if the rank failed without having been asked to stop. One that lingers or has parked
    /// after an exception would have exited with code 1.
    pub fn failure(&self) -> Option<Exit> {
        let exit = self.exit.clone().filter(|exit| !exit.asked && !self.finished());
        exit.or_else(|| {
            let has_raised = self.lingers || self.training.as_ref().is_some_and(|t| t.failed);
            let ago = self.traceback_ago.filter(|_| has_raised)?;
            Some(Exit { end: End::Code(1), ago, asked: false, oom: None })
        })
    }

    /// Whether the rank has no work to do: it is exiting, or it waits for a direction.
    pub fn is_resting(&self) -> bool {
        let waits = |t: &Training| matches!(t.stage, TrainingStage::Paused | TrainingStage::Done);
        self.exiting || self.training.as_ref().is_some_and(waits)
    }

    /// Whether the rank ended by itself, with its work done.
    pub fn finished(&self) -> bool {
        let done = |exit: &Exit| exit.end == End::Code(0) || self.crashed_after_script();
        !self.was_preempted() && self.exit.as_ref().is_some_and(|exit| !exit.asked && done(exit))
    }

    /// Whether its script has run to its end, whatever has become of the process since.
    pub fn is_past_script(&self) -> bool {
        self.finished() || (self.exiting && self.exit.is_none() && !self.was_preempted())
    }

    pub fn crashed_after_script(&self) -> bool {
        // A shell reports its child's signal as 128 and its number.
        let crashed = |exit: &Exit| !exit.asked && (129..=159).contains(&exit.end.code());
        self.exiting && self.obeyed.is_none() && self.exit.as_ref().is_some_and(crashed)
    }

    pub fn was_preempted(&self) -> bool {
        self.obeyed == Some(Signal::TERM)
    }
}

/// A rank's signs of life. A beat, or heartbeat, is an optimizer step or a touch of the heartbeat file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Progress {
    /// Optimizer steps in this generation, or those of the training API's loop.
    pub steps: u64,
    /// The optimizer's own count before the first of those steps; 0 if it keeps none.
    pub resumed_from: u64,
    pub first_beat_ago: Option<Duration>,
    pub beat_ago: Option<Duration>,
    /// The longest time between two beats.
    pub gap_max: Duration,
    pub output_ago: Option<Duration>,
    /// Whether the rank has printed several lines that differ only in their numbers, as a loop does.
    pub output_loops: bool,
    /// Time since the rank's processes last used the CPU or moved data.
    pub work_ago: Duration,
    pub uses_torch: bool,
    /// The time of all steps so far that was the rank's own work, and not waiting for peers.
    pub own_time: Duration,
    /// The mean time of the latest steps.
    pub step_time: Option<Duration>,
    /// How long the rank has stood still with a collective outstanding.
    pub awaits_peers_for: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Exit {
    pub end: End,
    pub ago: Duration,
    /// The rank ended after it was told to stop.
    pub asked: bool,
    /// The evidence that the kernel's OOM killer ended the rank, if it did.
    pub oom: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Code(i32),
    Signal(Signal),
}

impl End {
    /// The exit code as a shell would report it.
    pub fn code(self) -> i32 {
        match self {
            End::Code(code) => code,
            End::Signal(signal) => 128 + signal.0,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Order {
    Launch(Launch),
    /// Start ranks that park before they train, as standbys for the next generation.
    Prepare(Launch),
    /// Start the node's wrapper, with no place in the job, so that it gets to its torchrun.
    Wrap(Launch),
    /// The ranks of this call of torchrun have finished, so let the wrapper go on.
    Return,
    /// Run the tasks of a batch. For a batch, this order replaces `Launch`.
    Work(Work),
    /// A direction for the ranks that use the training API. `number` grows within a generation.
    Direct {
        generation: Generation,
        number: u64,
        direction: Direction,
    },
    /// Send a status at once. With `stacks`, inspect each rank first, and with `workers` its forked processes.
    Probe {
        generation: Generation,
        id: u64,
        stacks: bool,
        workers: bool,
    },
    /// Run a test with another node, while no ranks run.
    Test(PairTest),
    /// End every process of `generation`. The `hung` ranks do not get the full grace period. With
    /// `check`, run the user's probes afterwards.
    Stop {
        generation: Generation,
        signal: Signal,
        hung: Vec<u32>,
        check: bool,
    },
    /// Kill all ranks at once and exit. With `rejoin`, come back as a new incarnation.
    Dismiss {
        reason: String,
        rejoin: bool,
    },
    /// The job is over.
    Finish,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Launch {
    pub generation: Generation,
    /// Counted from 0. An attempt lasts for as long as any rank lives on.
    pub attempt: u32,
    /// How many launches came before this one. `restarts_max` is the most there can be, as far as is known.
    pub restarts: u32,
    pub restarts_max: u32,
    pub job: Uid,
    pub node_rank: u32,
    pub nodes: u32,
    pub first_rank: u32,
    pub world_size: u32,
    /// The host of the ranks' store. Like `address`, it is empty if all nodes are on one machine.
    pub store_host: String,
    pub store_port: u16,
    /// This node's own address.
    pub address: String,
    pub bad_devices: Vec<String>,
    pub briefing: Briefing,
    /// Arguments to add to the script's own.
    pub arguments: Vec<String>,
    /// The checkpoint that earlier attempts have left. No rank may replace or delete it until one has read
    /// it, or the ranks are directed to proceed.
    pub checkpoint: Option<Checkpoint>,
    /// The ranks must start cold, and what the fork server has imported is not to be trusted.
    pub cold: bool,
}

stored! {
    struct NodeStatus {
        "profile" => profile: Profile,
        "job" => job: Uid,
        "incarnation" => incarnation: u64,
        "sequence" => sequence: u64,
        "epoch" => generation: Generation,
        "stage" => stage: NodeStage,
        "store_port" => store_port: u16,
        "interrupt" => interrupt: Option<Signal>,
        "aborts" => aborts: bool,
        "probe" => probe: u64,
        "directed" => directed: u64,
        "age" => age: Duration,
        "start" => start: Option<Start>,
        #[serde(with = "super::rank_runs")] "ranks" => ranks: Vec<RankStatus>,
        "unreaped" => unreaped: Vec<u32>,
        "faults" => faults: Vec<NodeFault>,
    } except { slots, snapshots, tested }
}

stored! {
    struct Profile {
        "name" => name: String,
        "launcher" => launcher: String,
        "run_id" => run_id: String,
        "ranks" => ranks: u32,
        "nodes" => nodes: Option<(u32, u32)>,
        "claim" => claim: Option<u32>,
        "address" => address: String,
        "controller_address" => controller_address: String,
        "beacon_port" => beacon_port: u16,
        #[serde(default)] "snapshot_port" => snapshot_port: u16,
        "devices" => devices: Vec<String>,
        #[serde(default)] "has_gpus" => has_gpus: bool,
        "wrapper" => wrapper: Option<Wrapper>,
    }
}

stored! {
    struct Wrapper {
        "origin" => origin: u64,
        "torchrun" => torchrun: u32,
        "is_opaque" => is_opaque: bool,
    }
}

stored! {
    struct NodeFault {
        "number" => number: u64,
        "symptom" => symptom: Symptom,
        "device" => device: Option<String>,
        "evidence" => evidence: String,
    }
}

stored! {
    enum Symptom {
        "KernelLine" => KernelLine,
        "Broken" => Broken,
        "ProbeFailed" => ProbeFailed,
        "ProbesPassed" => ProbesPassed,
        "Sick" => Sick,
        "OutOfDescriptors" => OutOfDescriptors,
    }
}

stored! {
    enum NodeStage {
        "Idle" => Idle,
        "Running" => Running,
        "Stopping" => Stopping,
        "Checking" => Checking,
        "Halting" => Halting,
        "Halted" => Halted,
    }
}

stored! {
    enum Start {
        "Warm" => Warm,
        "Cold" => Cold { "reason" => reason: String },
        "Slow" => Slow { "reason" => reason: String },
    }
}

stored! {
    struct RankStatus {
        "rank" => rank: u32,
        "pid" => pid: Option<u32>,
        "progress" => progress: Progress,
        "frozen_for" => frozen_for: Option<Duration>,
        "held" => held: bool,
        "exiting" => exiting: bool,
        "exit" => exit: Option<Exit>,
        "obeyed" => obeyed: Option<Signal>,
        #[serde(default)] "error_is_final" => error_is_final: bool,
        #[serde(default)] "lingers" => lingers: bool,
        #[serde(default)] "saves" => saves: Saves,
        "traceback_ago" => traceback_ago: Option<Duration>,
        "training" => training: Option<Training>,
    } except { stderr, stdout, stack, inspection }
}

stored! {
    struct Saves {
        "newest" => newest: Option<Checkpoint>,
        "resumed" => resumed: bool,
        "waiting_for" => waiting_for: Option<Duration>,
        "saved_before_steps" => saved_before_steps: bool,
        "died_writing" => died_writing: bool,
    }
}

stored! {
    struct Progress {
        "steps" => steps: u64,
        "resumed_from" => resumed_from: u64,
        "first_beat_ago" => first_beat_ago: Option<Duration>,
        "beat_ago" => beat_ago: Option<Duration>,
        "gap_max" => gap_max: Duration,
        "output_ago" => output_ago: Option<Duration>,
        "output_loops" => output_loops: bool,
        "work_ago" => work_ago: Duration,
        "uses_torch" => uses_torch: bool,
        "own_time" => own_time: Duration,
    } except { step_time, awaits_peers_for }
}

stored! {
    struct Exit {
        "end" => end: End,
        "ago" => ago: Duration,
        "asked" => asked: bool,
        "oom" => oom: Option<String>,
    }
}

stored! {
    enum End {
        "Code" => Code(i32),
        "Signal" => Signal(Signal),
    }
}

stored! {
    struct Launch {
        "epoch" => generation: Generation,
        "attempt" => attempt: u32,
        "restarts" => restarts: u32,
        "restarts_max" => restarts_max: u32,
        "job" => job: Uid,
        "node_rank" => node_rank: u32,
        "nodes" => nodes: u32,
        "first_rank" => first_rank: u32,
        "world_size" => world_size: u32,
        "store_host" => store_host: String,
        "store_port" => store_port: u16,
        "address" => address: String,
        "bad_devices" => bad_devices: Vec<String>,
        "briefing" => briefing: Briefing,
        #[serde(default)] "arguments" => arguments: Vec<String>,
        "checkpoint" => checkpoint: Option<Checkpoint>,
        #[serde(default)] "cold" => cold: bool,
    }
}
