//! Decides when a job on Slurm asks for an allocation, gives one up, or ends.
//!
//! An allocation's number is stored before it is asked for, and is part of its name. So a
//! dispatcher that has been killed at any point, or has not heard sbatch's answer, finds it again.

mod cause;
mod watch;

use std::collections::VecDeque;
use std::time::Duration;

use self::watch::Watch;
use crate::Time;
use crate::budget::allocations::AllocationBudget;
use crate::diagnosis::Finding;
use crate::model::allocation::{AllocationEnding, Cause, QueueEntry, SlurmState, Stop};
use crate::model::record::{Class, Kind, Phase};

/// How long slurmctld may still carry out a request after sbatch has failed to answer.
const DOUBT_PAUSE: Duration = Duration::from_secs(10);
const YIELDING: &str = "it waits behind a job whose allocation has failed";

/// The limits within which a job's dispatcher works.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// A script that shows no sign of life for this long is lost.
    pub silence: Duration,
    pub allocations_max: u32,
    /// Whether the job belongs to a server, whose other jobs let it go first after a failure.
    pub served: bool,
}

/// The current contents of the job's files.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    pub stop: Option<Stop>,
    /// The ending that the script of the current allocation has written.
    pub ending: Option<AllocationEnding>,
    /// The heartbeat of the current allocation's script, once that has claimed the allocation's number.
    pub beat: Option<u64>,
}

/// What the driver is to do, in order. If one fails, it drops the rest and calls [`Dispatch::roll_back`].
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Store the dispatch.
    Save,
    /// Call sbatch, and answer with [`Dispatch::handle_submitted`].
    Submit,
    /// Call scancel. If that fails, the allocation is seen to be alive, and the action comes again.
    Cancel(u64),
    /// Put the allocation on hold or release it, and answer with [`Dispatch::handle_held`].
    SetHeld { id: u64, held: bool },
    /// Stop excluding the nodes that have failed the job, and answer with [`Dispatch::handle_widened`].
    Widen(u64),
    /// Poll Slurm sooner than usual, since it is likely to have news.
    Hurry,
    /// Show the user what the job is waiting for, or that it no longer waits.
    Wait(Option<String>),
    /// Read the job's records, and answer with [`Dispatch::handle_aftermath`].
    Examine(Ended),
    /// Record the end of the current allocation as an incident.
    Record { allocation: u32, finding: Finding, node: Option<String>, goes_on: bool },
    /// End the job, and answer with [`Dispatch::handle_concluded`]. Without a `Stop`, the job has
    /// recorded its own end.
    Conclude(Option<Stop>),
}

/// An allocation that has ended.
#[derive(Clone, Debug, PartialEq)]
pub struct Ended {
    pub cause: Cause,
    /// The node that ran the batch script, if its loss ended the allocation.
    lost_host: Option<String>,
    stop: Option<Stop>,
    ending: Option<AllocationEnding>,
}

/// What the job's records tell of an allocation that has ended.
pub struct Aftermath {
    /// The cause in words, for the user.
    pub evidence: String,
    /// The nodes that have not joined, or that the health ledger has doubts about.
    pub doubted: Vec<String>,
    /// The nodes that the allocation's incidents blame.
    pub culprits: Vec<String>,
    /// How many tasks have succeeded, if the job is a batch.
    pub succeeded: Option<u32>,
    /// The number of the incident that is to record the end.
    pub incident: u32,
}

/// sbatch has returned no job id.
pub struct SubmitError {
    pub text: String,
    /// Whether the same call may succeed later. If so, this one may also have been carried out.
    pub is_transient: bool,
}

/// The state machine of a dispatcher.
///
/// Call [`Dispatch::handle_loaded`] first. Then call [`Dispatch::handle_files`] several times a second
/// and, whenever that asks for it, [`Dispatch::handle_queue`]. After each, drain
/// [`Dispatch::poll_action`].
#[derive(Clone, Debug, Default)]
pub struct Dispatch {
    /// The number of the current allocation. A job's allocations are counted from 1.
    number: u32,
    /// The number of the last allocation before the job was last started or resumed.
    before: u32,
    /// Whether sbatch may have been called for the current allocation.
    asked: bool,
    /// Slurm's job id for the current allocation, once it is known.
    id: Option<u64>,
    /// The current allocation is not requested before this time.
    not_before: Time,
    /// Whether the current allocation has been given up because its script fell silent.
    lost: bool,
    /// Whether the current allocation may be on hold in Slurm's queue, to let another job go first.
    yields: bool,
    /// How many incidents the job had before the current allocation.
    incidents: u32,
    /// How many of the job's tasks had succeeded before the current allocation.
    succeeded: u32,
    budget: AllocationBudget,
    /// The nodes that have failed this job, the latest last.
    excluded: Vec<String>,
    concluded: bool,
    watch: Watch,
    /// Only a listing of the queue made after this time can show that the allocation is not in it.
    asked_at: Time,
    actions: VecDeque<Action>,
}

impl Dispatch {
    /// Creates the state of a job that has had `before` allocations, and these counts of incidents and
    /// succeeded tasks.
    pub fn new(before: u32, incidents: u32, succeeded: u32) -> Dispatch {
        Dispatch { number: before + 1, before, incidents, succeeded, ..Dispatch::default() }
    }

    pub fn number(&self) -> u32 {
        self.number
    }

    pub fn id(&self) -> Option<u64> {
        self.id
    }

    pub fn excluded(&self) -> &[String] {
        &self.excluded
    }

    /// How many incidents the job had before the current allocation.
    pub fn incidents_before(&self) -> u32 {
        self.incidents
    }

    pub fn is_concluded(&self) -> bool {
        self.concluded
    }

    /// Whether the job has had an allocation since it was last started.
    pub fn is_retry(&self) -> bool {
        self.number > self.before + 1
    }

    /// Whether the allocation with this number is still the one to run the job.
    pub fn wants(&self, number: u32) -> bool {
        self.number == number && !(self.concluded || self.lost)
    }

    /// Whether an allocation has failed the job, and the next could start as soon as nodes are free.
    pub fn is_owed(&self) -> bool {
        let waits =
            self.budget.has_lost_last() && !self.watch.has_begun() && !self.watch.is_starved();
        !self.concluded && (waits || self.lost || self.watch.awaits_release())
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn handle_loaded(&mut self, now: Time) {
        (self.watch, self.asked_at) = (Watch::new(now), now);
    }

    /// Goes back to what was last stored, but keeps what has been seen of the same allocation.
    pub fn roll_back(&mut self, stored: &Dispatch) {
        let watch = std::mem::take(&mut self.watch);
        *self =
            Dispatch { watch, asked_at: self.asked_at, actions: VecDeque::new(), ..stored.clone() };
    }

    /// Takes in the job's files. With `must_yield`, the job lets others go first. If Slurm's queue is needed
    /// next, this returns the time after which the queue must have been read.
    pub fn handle_files(
        &mut self,
        now: Time,
        limits: Limits,
        files: &Reading,
        must_yield: bool,
    ) -> Option<Time> {
        if self.concluded {
            return None;
        } else if !self.asked {
            self.ask(now, files, must_yield);
            return None;
        } else if files.ending.as_ref().is_some_and(|ending| ending.is_final) {
            // The script has exited or is about to, unless a dead node holds it up.
            self.actions
                .extend(self.id.map(Action::Cancel).into_iter().chain([Action::Conclude(None)]));
            return None;
        }
        if self.watch.observe(now, files.beat, files.ending.is_some(), files.stop.is_some()) {
            self.actions.push_back(Action::Hurry);
        }
        let held = must_yield && !self.watch.has_begun();
        if let Some(id) = self.id.filter(|_| self.yields != held) {
            // This is stored first so that, if this process dies, the next one still releases the hold.
            self.yields = true;
            self.actions.extend([Action::Save, Action::SetHeld { id, held }]);
        }
        // A server's other jobs get one turn to go on hold before this job's nodes are freed.
        let is_stranded = files.ending.as_ref().is_some_and(|ending| ending.stranded.is_some());
        let must_wait = limits.served && is_stranded && self.watch.await_release();
        (!must_wait).then_some(self.asked_at)
    }

    fn ask(&mut self, now: Time, files: &Reading, must_yield: bool) {
        if files.beat.is_some() {
            // A request that was thought lost has arrived after all, and its allocation must be followed.
            (self.asked, self.asked_at) = (true, now);
            self.actions.push_back(Action::Save);
        } else if files.stop.is_some() {
            self.actions.push_back(Action::Conclude(files.stop.clone()));
        } else if must_yield {
            self.actions.push_back(Action::Wait(Some(YIELDING.into())));
        } else if self.not_before <= now {
            self.asked = true;
            self.actions.extend([Action::Save, Action::Submit]);
        }
    }

    pub fn handle_submitted(&mut self, now: Time, answer: Result<u64, SubmitError>) {
        self.handle_loaded(now);
        self.actions.push_back(Action::Hurry);
        match answer {
            Ok(id) => {
                self.id = Some(id);
                self.actions.extend([Action::Save, Action::Wait(None)]);
            }
            Err(SubmitError { text, is_transient: true }) => {
                self.asked_at = now + DOUBT_PAUSE;
                self.handle_unreachable(now, &text);
            }
            Err(SubmitError { text, .. }) => self.fail(format!("Slurm refuses it: {text}")),
        }
    }

    /// `may_be_held` is false once the allocation is known not to be on hold.
    pub fn handle_held(&mut self, may_be_held: bool) {
        self.yields = may_be_held;
        self.actions.push_back(Action::Save);
    }

    pub fn handle_widened(&mut self) {
        self.excluded.clear();
        self.actions.push_back(Action::Save);
    }

    pub fn handle_concluded(&mut self) {
        self.concluded = true;
        self.actions.extend([Action::Save, Action::Wait(None)]);
    }

    /// Notes that slurmctld has not answered.
    pub fn handle_unreachable(&mut self, now: Time, error: &str) {
        self.watch.excuse(now);
        self.actions.push_back(Action::Wait(Some(format!("waiting for Slurm: {error}"))));
    }

    /// Takes in Slurm's queue, which must include the entries with the allocation's name or id. `announced`
    /// is the id of the last allocation whose script has published its rendezvous address. `files` must have
    /// been read after the queue, since a script writes its ending just before it exits.
    pub fn handle_queue(
        &mut self,
        now: Time,
        limits: Limits,
        files: &Reading,
        queue: &[QueueEntry],
        announced: Option<u64>,
    ) {
        match self.find(now, queue, announced) {
            // The request never arrived.
            None if self.id.is_none() && files.beat.is_none() => {
                self.asked = false;
                self.actions.push_back(Action::Save);
            }
            Some(entry) if entry.state.is_live() => self.follow(now, limits, files, entry),
            entry => self.examine(files, entry),
        }
    }

    /// Finds the current allocation, and cancels pending duplicates from requests that were thought lost.
    fn find<'a>(
        &mut self,
        now: Time,
        queue: &'a [QueueEntry],
        announced: Option<u64>,
    ) -> Option<&'a QueueEntry> {
        let named = || queue.iter().filter(|entry| entry.is_named);
        let id = announced.filter(|&id| named().any(|entry| entry.id == id)).or(self.id);
        let id = id.or(named().map(|entry| entry.id).min());
        if std::mem::replace(&mut self.id, id) != id {
            self.actions.push_back(Action::Save);
        }
        for twin in
            named().filter(|entry| Some(entry.id) != id && entry.state == SlurmState::Pending)
        {
            self.cancel(now, twin.id);
        }
        // A slurmctld that has crashed can give an id out again, and a user can rename a job.
        queue
            .iter()
            .find(|entry| Some(entry.id) == id && (entry.is_named || self.watch.is_beating()))
    }

    fn follow(&mut self, now: Time, limits: Limits, files: &Reading, entry: &QueueEntry) {
        let id = entry.id;
        self.watch.observe_entry(now, entry);
        if self.watch.should_drop_exclusions(now, entry) && !self.excluded.is_empty() {
            self.actions.push_back(Action::Widen(id));
        }
        let in_queue = |reason| format!("allocation {id} waits in Slurm's queue ({reason})");
        self.actions.extend(match entry.state {
            SlurmState::Pending if self.yields => Some(Action::Wait(Some(YIELDING.into()))),
            SlurmState::Pending => {
                entry.reason.as_ref().map(|reason| Action::Wait(Some(in_queue(reason))))
            }
            _ => Some(Action::Wait(None)),
        });
        let is_at_work = entry.state == SlurmState::Running && files.ending.is_none();
        if is_at_work && !self.lost && self.watch.is_lost(now, limits.silence) {
            tracing::info!(
                id,
                host = entry.batch_host,
                "the allocation's script has fallen silent"
            );
            self.lost = true;
            self.excluded.push(entry.batch_host.clone());
            return self.actions.push_back(Action::Save);
        }
        // A script that is alive stops by itself, with time to save.
        let is_unwanted = self.lost || (files.stop.is_some() && files.beat.is_none());
        if is_unwanted || self.watch.is_released() {
            self.cancel(now, id);
        }
        if entry.state == SlurmState::Completing && self.watch.is_stuck_completing(now) {
            self.examine(files, Some(entry));
        }
    }

    fn cancel(&mut self, now: Time, id: u64) {
        if self.watch.may_cancel(now, id) {
            self.actions.extend([Action::Cancel(id), Action::Hurry]);
        }
    }

    /// Works out why the allocation has ended. `entry` is `None` if Slurm has forgotten it.
    fn examine(&mut self, files: &Reading, entry: Option<&QueueEntry>) {
        let is_unsaid = entry.is_some_and(|entry| entry.state.is_live());
        // The dispatcher's own scancel says nothing about the cause.
        let state =
            entry.map(|entry| entry.state).filter(|_| !(is_unsaid || self.watch.is_released()));
        let preempted = entry.is_some_and(|entry| entry.preempted);
        let cause = cause::cause(files.ending.as_ref(), state, preempted, self.lost);
        // A signal may have had any cause, and a job must not end on a guess.
        if is_unsaid && cause == Cause::Cancelled && files.stop.is_none() {
            return;
        }
        tracing::info!(number = self.number, ?state, ending = ?files.ending, ?cause, "an allocation has ended");
        self.actions.push_back(Action::Examine(Ended {
            cause,
            lost_host: entry
                .map(|entry| entry.batch_host.clone())
                .filter(|_| cause == Cause::HostLost),
            stop: files.stop.clone(),
            ending: files.ending.clone(),
        }));
    }

    /// Asks for another allocation, or ends the job. There is no `aftermath` if the job has recorded its
    /// own end.
    pub fn handle_aftermath(
        &mut self,
        now: Time,
        limits: Limits,
        ended: Ended,
        aftermath: Option<Aftermath>,
    ) {
        let Ended { cause, lost_host, stop, ending } = ended;
        let Some(Aftermath { evidence, doubted, culprits, succeeded, incident }) = aftermath else {
            return self.actions.push_back(Action::Conclude(None));
        };
        if stop.is_some() || cause == Cause::Cancelled {
            let signal = ending.and_then(|ending| ending.signal);
            let by_slurm = Stop { phase: Phase::Aborted, reason: evidence, signal };
            return self.actions.push_back(Action::Conclude(stop.or(Some(by_slurm))));
        } else if matches!(cause, Cause::Broken | Cause::Over) {
            return self.fail(evidence);
        }
        let lacked_nodes = matches!(cause, Cause::Unbegun | Cause::Stranded);
        for node in
            doubted.into_iter().filter(|_| lacked_nodes).chain(culprits).chain(lost_host.clone())
        {
            self.excluded.retain(|other| *other != node);
            self.excluded.push(node);
        }
        let verdict =
            self.budget.spend(cause, succeeded == Some(self.succeeded)).and_then(|pause| {
                let has_more = self.number - self.before < limits.allocations_max;
                has_more
                    .then_some(pause)
                    .ok_or_else(|| format!("it has had its {} allocations", limits.allocations_max))
            });
        let (kind, class) = match cause {
            Cause::TimeLimit | Cause::Preempted => (Kind::Preempted, Class::Planned),
            _ => (Kind::Node, Class::Node),
        };
        let ago =
            if cause == Cause::HostLost { self.watch.since_beat(now) } else { Duration::ZERO };
        self.actions.push_back(Action::Record {
            allocation: self.number,
            finding: Finding::new(kind, class, evidence.clone(), ago),
            node: lost_host,
            goes_on: verdict.is_ok(),
        });
        match verdict {
            Ok(pause) => {
                self.number += 1;
                (self.asked, self.id, self.lost, self.yields) = (false, None, false, false);
                self.not_before = now + pause;
                self.incidents = incident;
                self.succeeded = succeeded.unwrap_or(0);
                self.watch = Watch::new(now);
                self.actions.extend([Action::Save, Action::Hurry]);
            }
            Err(why) => self.fail(format!("{why}; {evidence}")),
        }
    }

    fn fail(&mut self, reason: String) {
        self.actions.push_back(Action::Conclude(Some(Stop {
            phase: Phase::Failed,
            reason,
            signal: None,
        })));
    }
}

stored! {
    struct Dispatch {
        "number" => number: u32,
        "before" => before: u32,
        "asked" => asked: bool,
        "id" => id: Option<u64>,
        "not_before" => not_before: Time,
        "lost" => lost: bool,
        "yields" => yields: bool,
        "incidents" => incidents: u32,
        "succeeded" => succeeded: u32,
        "budget" => budget: AllocationBudget,
        "excluded" => excluded: Vec<String>,
        "concluded" => concluded: bool,
    } except { watch, asked_at, actions }
}
