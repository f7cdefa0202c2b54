//! A job on Slurm: the real [`Dispatch`] against a modelled slurmctld and modelled batch scripts.
//!
//! What runs inside an allocation is a launched job, which the rest of this module simulates. Here a script
//! only writes heartbeats, works and ends. The dispatcher may be killed before any of its actions.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use remuster_core::job::dispatch::{Action, Aftermath, Dispatch, Limits, Reading, SubmitError};
use remuster_core::model::allocation::{AllocationEnding, QueueEntry, SlurmState, Stop, Stranded};
use remuster_core::model::record::Phase;
use remuster_core::{Signal, Time};

const TICK: Duration = Duration::from_millis(500);
const FAULTS_UNTIL: Time = Time(300_000);
const ENDED_BY: Time = Time(3_600_000);
/// slurmctld's `MinJobAge`, after which it forgets a job that has ended.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(300);

#[derive(Debug, Default, PartialEq)]
pub struct SlurmTally {
    pub phase: Option<Phase>,
    pub allocations: u32,
    pub dispatcher_crashes: u32,
    /// How often sbatch has been carried out although it seemed to fail.
    pub lost_answers: u32,
}

/// Runs one seed. The error names the rule that was broken.
pub fn simulate_slurm(seed: u64) -> Result<SlurmTally, String> {
    let mut world = SlurmWorld::new(seed);
    world.run().map_err(|rule| format!("seed {seed}, on Slurm, at {} ms: {rule}", world.now.0))?;
    Ok(world.tally)
}

#[derive(Clone, Copy)]
enum Fault {
    DispatcherCrash,
    FailedWrite,
    LostAnswer,
    SlurmDown,
    BootFail,
    HostLoss,
    NodeLoss,
    Preemption,
    TimeLimit,
    Scancel,
    Stop,
    Yield,
}

struct SlurmJob {
    id: u64,
    /// The number of the allocation, which is in its name.
    number: u32,
    /// When slurmctld takes in the request.
    listed_at: Time,
    state: SlurmState,
    is_held: bool,
    /// Whether the batch script has claimed the allocation's number, and runs the job.
    is_working: bool,
    ended_at: Option<Time>,
}

/// The job's files and records.
#[derive(Default)]
struct Home {
    dispatch: String,
    stop: Option<Stop>,
    beats: BTreeMap<u32, u64>,
    endings: BTreeMap<u32, AllocationEnding>,
    announced: Option<u64>,
    /// The allocations whose ends are incidents.
    incidents: BTreeSet<u32>,
    phase: Option<Phase>,
}

struct SlurmWorld {
    now: Time,
    rng: Rng,
    /// The chance in 10,000 that each kind of fault has whenever it could happen.
    rates: [u32; Fault::Yield as usize + 1],
    limits: Limits,
    home: Home,
    /// The dispatcher's state, or `None` while no dispatcher runs.
    dispatch: Option<Dispatch>,
    queue: Vec<SlurmJob>,
    slurm_down_until: Time,
    yields_until: Time,
    ticks_of_work: u32,
    tally: SlurmTally,
}

impl SlurmWorld {
    fn new(seed: u64) -> SlurmWorld {
        let mut rng = Rng::with_seed(seed);
        let mut rates = std::array::from_fn(|_| if rng.bool() { 0 } else { rng.u32(0..150) });
        for (fault, factor) in
            [(Fault::LostAnswer, 50), (Fault::BootFail, 30), (Fault::FailedWrite, 5)]
        {
            rates[fault as usize] *= factor;
        }
        for fault in [Fault::Scancel, Fault::Stop] {
            rates[fault as usize] /= 10;
        }
        let limits = Limits {
            silence: Duration::from_secs(30),
            allocations_max: rng.u32(2..20),
            served: rng.bool(),
        };
        SlurmWorld {
            now: Time(0),
            rates,
            limits,
            home: Home { dispatch: json(&Dispatch::new(0, 0, 0)), ..Home::default() },
            dispatch: None,
            queue: Vec::new(),
            slurm_down_until: Time(0),
            yields_until: Time(0),
            ticks_of_work: rng.u32(10..400),
            rng,
            tally: SlurmTally::default(),
        }
    }

    fn happens(&mut self, fault: Fault) -> bool {
        self.now < FAULTS_UNTIL && self.rng.u32(..10_000) < self.rates[fault as usize]
    }

    fn stored(&self) -> Dispatch {
        serde_json::from_str(&self.home.dispatch).expect("a stored dispatch can be read")
    }

    fn run(&mut self) -> Result<(), String> {
        while !self.stored().is_concluded() || self.queue.iter().any(|job| job.state.is_live()) {
            let states = || {
                Vec::from_iter(self.queue.iter().map(|job| (job.number, job.state, job.is_held)))
            };
            require!(self.now < ENDED_BY, "it does not end: {:?} {}", states(), self.home.dispatch);
            self.now = self.now + TICK;
            self.inject_faults();
            (0..self.queue.len()).for_each(|at| self.tick_slurm_job(at));
            let working = self.queue.iter().filter(|job| job.is_working).count();
            require!(working <= 1, "two allocations run the job");
            require!(working == 0 || self.home.phase.is_none(), "it runs although it has ended");
            self.step_dispatcher()?;
        }
        let (number, phase) = (self.stored().number(), self.home.phase);
        require!(number <= self.limits.allocations_max, "it has had {number} allocations");
        require!(
            (1..number).all(|own| self.home.incidents.contains(&own)),
            "an allocation has no incident"
        );
        require!(
            (phase == Some(Phase::Completed)) == (self.ticks_of_work == 0),
            "it is {phase:?} with work left"
        );
        let is_calm = self.rates[Fault::BootFail as usize..=Fault::Stop as usize]
            .iter()
            .all(|&rate| rate == 0);
        require!(
            !is_calm || phase == Some(Phase::Completed),
            "it is {phase:?} with no fault of its nodes"
        );
        (self.tally.phase, self.tally.allocations) = (phase, number);
        Ok(())
    }

    fn inject_faults(&mut self) {
        if self.happens(Fault::SlurmDown) {
            self.slurm_down_until = self.now + TICK * self.rng.u32(1..120);
        }
        if self.limits.served && self.happens(Fault::Yield) {
            self.yields_until = self.now + TICK * self.rng.u32(1..60);
        }
        if self.happens(Fault::Stop) {
            let phase = if self.rng.bool() { Phase::Aborted } else { Phase::Terminated };
            self.home.stop.get_or_insert(Stop { phase, reason: "asked".into(), signal: None });
        }
    }

    fn tick_slurm_job(&mut self, at: usize) {
        let SlurmJob { id, number, listed_at, state, is_held, is_working, .. } = self.queue[at];
        let is_wanted = || self.stored().wants(number) && self.home.stop.is_none();
        let ending = |change: fn(&mut AllocationEnding)| {
            let mut ending = AllocationEnding::default();
            change(&mut ending);
            Some(ending)
        };
        if state == SlurmState::Pending && listed_at <= self.now && !is_held {
            if !is_wanted() || self.home.beats.contains_key(&number) {
                self.end(at, SlurmState::Exited, None);
            } else if self.rng.u8(..8) > 0 {
                // The allocation keeps waiting in the queue.
            } else if self.happens(Fault::BootFail) {
                self.end(at, SlurmState::BootFail, None);
            } else {
                (self.queue[at].state, self.queue[at].is_working) = (SlurmState::Running, true);
                self.home.beats.insert(number, 0);
                self.home.announced = Some(id);
            }
        } else if !is_working {
            // The allocation has ended, or its host is lost and Slurm keeps it running.
        } else if !is_wanted() {
            self.end(at, SlurmState::Exited, ending(|_| {}));
        } else if self.happens(Fault::HostLoss) {
            self.queue[at].is_working = false;
        } else if self.happens(Fault::NodeLoss) {
            self.end(at, SlurmState::Exited, ending(|own| own.stranded = Some(Stranded::Midway)));
        } else if self.happens(Fault::Preemption) {
            self.end(at, SlurmState::Preempted, ending(|own| own.signal = Some(Signal::TERM)));
        } else if self.happens(Fault::TimeLimit) {
            self.end(at, SlurmState::Exited, ending(|own| own.warned = true));
        } else if self.happens(Fault::Scancel) {
            self.end(at, SlurmState::Cancelled, ending(|own| own.signal = Some(Signal::TERM)));
        } else {
            self.home.beats.insert(number, self.now.0);
            self.ticks_of_work -= 1;
            if self.ticks_of_work == 0 {
                self.home.phase = Some(Phase::Completed);
                self.end(at, SlurmState::Exited, ending(|own| own.is_final = true));
            }
        }
    }

    /// Ends an allocation. `ending` is written only if its script was working.
    fn end(&mut self, at: usize, state: SlurmState, ending: Option<AllocationEnding>) {
        let job = &mut self.queue[at];
        self.home
            .endings
            .extend(ending.filter(|_| job.is_working).map(|ending| (job.number, ending)));
        (job.state, job.is_working, job.ended_at) = (state, false, Some(self.now));
    }

    fn files(&self, number: u32) -> Reading {
        Reading {
            stop: self.home.stop.clone(),
            ending: self.home.endings.get(&number).cloned(),
            beat: self.home.beats.get(&number).copied(),
        }
    }

    fn entries(&self, number: u32) -> Vec<QueueEntry> {
        let is_listed = |job: &&SlurmJob| {
            job.listed_at <= self.now
                && job.ended_at.is_none_or(|at| self.now - at < FORGOTTEN_AFTER)
        };
        let entry = |job: &SlurmJob| QueueEntry {
            id: job.id,
            is_named: job.number == number,
            state: job.state,
            reason: None,
            shortage: None,
            preempted: false,
            batch_host: format!("n{}", job.id),
        };
        self.queue.iter().filter(is_listed).map(entry).collect()
    }

    fn step_dispatcher(&mut self) -> Result<(), String> {
        let (now, limits) = (self.now, self.limits);
        let Some(mut dispatch) = self.dispatch.take() else {
            // The next dispatcher waits for the lock on the job, which the last one's sbatch still holds.
            if self.rng.u8(..10) == 0 && self.queue.iter().all(|job| job.listed_at <= now) {
                self.dispatch.insert(self.stored()).handle_loaded(now);
            }
            return Ok(());
        };
        let queue_after = dispatch.handle_files(
            now,
            limits,
            &self.files(dispatch.number()),
            now < self.yields_until,
        );
        let Some(mut dispatch) = self.act(dispatch)? else { return Ok(()) };
        if queue_after.is_some_and(|after| after < now) && self.rng.bool() {
            let (number, announced) = (dispatch.number(), self.home.announced);
            match now < self.slurm_down_until {
                true => dispatch.handle_unreachable(now, "it is down"),
                false => dispatch.handle_queue(
                    now,
                    limits,
                    &self.files(number),
                    &self.entries(number),
                    announced,
                ),
            }
        }
        self.dispatch = self.act(dispatch)?;
        Ok(())
    }

    /// Carries out the pending actions. Returns the dispatch unless it has crashed or a write has failed.
    fn act(&mut self, mut dispatch: Dispatch) -> Result<Option<Dispatch>, String> {
        while let Some(action) = dispatch.poll_action() {
            let writes =
                matches!(action, Action::Save | Action::Record { .. } | Action::Conclude(_));
            if self.happens(Fault::DispatcherCrash) {
                self.tally.dispatcher_crashes += 1;
                return Ok(None);
            } else if writes && self.happens(Fault::FailedWrite) {
                dispatch.roll_back(&self.stored());
                self.dispatch = Some(dispatch);
                return Ok(None);
            }
            self.carry_out(&mut dispatch, action)?;
        }
        Ok(Some(dispatch))
    }

    fn carry_out(&mut self, dispatch: &mut Dispatch, action: Action) -> Result<(), String> {
        let (now, number, is_up) = (self.now, dispatch.number(), self.slurm_down_until <= self.now);
        let live =
            |id| self.queue.iter().position(|job| job.id == id && job.state.is_live() && is_up);
        match action {
            Action::Save => self.home.dispatch = json(dispatch),
            Action::Submit => {
                require!(
                    self.stored().wants(number),
                    "allocation {number} is asked for before that is stored"
                );
                let answer = self.sbatch(number);
                dispatch.handle_submitted(now, answer);
            }
            Action::Cancel(id) => {
                if let Some(at) = live(id) {
                    let ending =
                        AllocationEnding { signal: Some(Signal::TERM), ..Default::default() };
                    self.end(at, SlurmState::Cancelled, Some(ending));
                }
            }
            Action::SetHeld { id, held } => {
                if let Some(at) = live(id) {
                    self.queue[at].is_held = held;
                }
                dispatch.handle_held(held || !is_up);
            }
            Action::Examine(ended) => {
                let aftermath = self.home.phase.is_none().then(|| Aftermath {
                    evidence: format!("{:?}", ended.cause),
                    doubted: Vec::new(),
                    culprits: Vec::new(),
                    succeeded: None,
                    incident: number,
                });
                dispatch.handle_aftermath(now, self.limits, ended, aftermath);
            }
            Action::Record { allocation, .. } => drop(self.home.incidents.insert(allocation)),
            Action::Conclude(how) => {
                require!(
                    how.is_some() || self.home.phase.is_some(),
                    "it is concluded with no result"
                );
                self.home.stop = self.home.stop.take().or(how.clone());
                self.home.phase = self.home.phase.or(how.map(|how| how.phase));
                dispatch.handle_concluded();
            }
            Action::Widen(_) => dispatch.handle_widened(),
            Action::Hurry | Action::Wait(_) => {}
        }
        Ok(())
    }

    fn sbatch(&mut self, number: u32) -> Result<u64, SubmitError> {
        let unanswered = SubmitError { text: "it does not answer".into(), is_transient: true };
        if self.now < self.slurm_down_until {
            return Err(unanswered);
        }
        let (id, is_lost) = (self.queue.len() as u64 + 100, self.happens(Fault::LostAnswer));
        // A request that has timed out may be carried out long after.
        let delay = TICK * if is_lost { self.rng.u32(0..60) } else { 0 };
        self.tally.lost_answers += u32::from(is_lost);
        self.queue.push(SlurmJob {
            id,
            number,
            listed_at: self.now + delay,
            state: SlurmState::Pending,
            is_held: false,
            is_working: false,
            ended_at: None,
        });
        if is_lost { Err(unanswered) } else { Ok(id) }
    }
}

fn json(dispatch: &Dispatch) -> String {
    serde_json::to_string(dispatch).expect("a dispatch can be stored")
}
