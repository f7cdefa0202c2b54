//! Carries out what a [`Dispatch`] decides: it calls Slurm's commands, and keeps the job's files.

mod poller;
mod records;
mod request;
mod state;

use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

use remuster_core::LaunchedJob;
use remuster_core::job::dispatch::{Action, Aftermath, Dispatch, Ended, Reading, SubmitError};
use remuster_core::model::allocation::{QueueEntry, SlurmState, Stop};
use remuster_core::model::id::Uid;
use remuster_core::model::launch::LaunchSpec;
use remuster_core::model::record::{Phase, Summary};
use remuster_store::{Database, Home, StoreError, write_json, write_whole};
pub use request::{Request, option, program, time_limit};

pub use self::poller::Poller;
use self::poller::now;
use self::records::Records;
use self::request::Submission;
use self::state::index_of;
pub use self::state::{State, unconcluded, unconcluded_uids};
use crate::Attendance;
use crate::commands::{self, Entry, Queue};
use crate::files::Files;

type Result<T> = std::result::Result<T, StoreError>;

const CLAIM_EVERY: Duration = Duration::from_millis(50);

pub struct Dispatcher {
    home: Home,
    uid: Uid,
    name: String,
    files: Files,
    state: State,
    /// The dispatch as it was last stored.
    stored: Dispatch,
    records: Records,
    /// The job's claim, a lock that keeps other dispatchers away.
    lock: File,
    _presence: Option<File>,
    /// What the job waits for.
    waiting: Option<String>,
    /// Why sbatch has refused the job's first allocation.
    pub refusal: Option<String>,
}

impl Dispatcher {
    /// Stores what a job is to run and to ask for. The job itself is to be stored next.
    pub fn create(
        home: &Home,
        job: &LaunchedJob,
        spec: &LaunchSpec,
        request: Request,
    ) -> Result<()> {
        let (summary, files) = (job.summary(), Files::of(home, job.uid()));
        let before = State::read(home, job.uid())?.map_or(0, |earlier| earlier.dispatch.number());
        let succeeded = summary.tasks.map_or(0, |tasks| tasks.succeeded);
        let dispatch = Dispatch::new(before, summary.incident_count, succeeded);
        let _ = std::fs::remove_file(files.path("stop"));
        files.set_spec(spec)?;
        write_json(&files.path("dispatch"), &State { request, since: summary.attempts, dispatch })?;
        Ok(write_whole(&index_of(home).join(job.uid()), |_| Ok(()))?)
    }

    /// Opens a stored job's dispatcher. `lock` is the job's claim, from [`Home::claim`].
    pub fn open(home: &Home, job: &Summary, lock: File) -> Result<Dispatcher> {
        let Summary { uid, name, .. } = job;
        let mut state = State::read(home, uid)?.ok_or(io::Error::from(io::ErrorKind::NotFound))?;
        state.dispatch.handle_loaded(now());
        Ok(Dispatcher {
            records: Records::new(home, uid),
            files: Files::of(home, uid),
            home: home.clone(),
            uid: uid.to_owned(),
            name: name.to_owned(),
            stored: state.dispatch.clone(),
            state,
            lock,
            _presence: Files::of(home, uid).presence()?,
            waiting: None,
            refusal: None,
        })
    }

    /// Takes over a job whose dispatcher is known to be dead. It waits for the claim, which that one's last
    /// sbatch may still hold.
    pub fn await_claim(home: &Home, job: &Summary) -> Result<Dispatcher> {
        let lock = Dispatcher::claim_within(home, &job.uid, commands::TIMEOUT)?;
        Dispatcher::open(home, job, lock.ok_or_else(|| StoreError::NameTaken(job.name.clone()))?)
    }

    /// Claims a job. Returns `None` if another command still has the claim after `patience`.
    pub fn claim_within(home: &Home, uid: &Uid, patience: Duration) -> io::Result<Option<File>> {
        let began = Instant::now();
        loop {
            match home.claim(uid)? {
                None if began.elapsed() < patience => std::thread::sleep(CLAIM_EVERY),
                lock => return Ok(lock),
            }
        }
    }

    /// Whether the job has no dispatcher, though something may still hold its claim.
    pub fn is_missing(home: &Home, uid: &Uid) -> bool {
        matches!(Files::of(home, uid).presence(), Ok(Some(_)))
    }

    pub fn uid(&self) -> &Uid {
        &self.uid
    }

    pub fn dispatch(&self) -> &Dispatch {
        &self.state.dispatch
    }

    pub fn waiting(&self) -> Option<&str> {
        self.waiting.as_deref()
    }

    /// Takes every step that has become possible. Call it several times a second, until the job is concluded.
    /// With `must_yield`, it lets other jobs go first.
    pub fn step(
        &mut self,
        database: &mut Database,
        poller: &mut Poller,
        must_yield: bool,
    ) -> Result<()> {
        let _span = tracing::info_span!("job", name = self.name).entered();
        self.try_step(database, poller, must_yield)
            .inspect_err(|_| self.state.dispatch.roll_back(&self.stored))
    }

    fn try_step(
        &mut self,
        database: &mut Database,
        poller: &mut Poller,
        must_yield: bool,
    ) -> Result<()> {
        let (limits, files) = (self.state.request.limits(), self.read_files()?);
        let queue_after = self.state.dispatch.handle_files(now(), limits, &files, must_yield);
        self.act(database, poller)?;
        match queue_after.and_then(|time| poller.since(time)) {
            Some(Ok(queue)) => {
                let files = self.read_files()?;
                let entries = self.entries(&queue, &files);
                let announced = self.files.rendezvous()?.map(|rendezvous| rendezvous.allocation);
                self.state.dispatch.handle_queue(now(), limits, &files, &entries, announced);
            }
            Some(Err(error)) => self.state.dispatch.handle_unreachable(now(), &error.text),
            None => {}
        }
        self.act(database, poller)
    }

    fn act(&mut self, database: &mut Database, poller: &mut Poller) -> Result<()> {
        while let Some(action) = self.state.dispatch.poll_action() {
            match action {
                Action::Save => self.save()?,
                Action::Submit => self.submit(database)?,
                Action::Cancel(id) => {
                    _ = commands::call(commands::command("scancel").arg(id.to_string()))
                }
                Action::SetHeld { id, held } => {
                    let done = scontrol(&[if held { "uhold" } else { "release" }, &id.to_string()]);
                    self.state
                        .dispatch
                        .handle_held(held || done.is_err_and(|error| error.is_transient));
                }
                Action::Widen(id) => self.widen(database, id)?,
                Action::Hurry => poller.hurry(),
                Action::Wait(what) => {
                    what.iter()
                        .filter(|_| self.waiting != what)
                        .for_each(|news| self.records.say(news));
                    self.waiting = what;
                }
                Action::Examine(ended) => {
                    let aftermath = self.aftermath(database, &ended)?;
                    self.state.dispatch.handle_aftermath(
                        now(),
                        self.state.request.limits(),
                        ended,
                        aftermath,
                    );
                }
                Action::Record { allocation, finding, node, goes_on } => {
                    self.records.note(database, allocation, finding, node, goes_on)?
                }
                Action::Conclude(how) => self.conclude(database, how)?,
            }
        }
        Ok(())
    }

    fn save(&mut self) -> Result<()> {
        write_json(&self.files.path("dispatch"), &self.state)?;
        self.stored.clone_from(&self.state.dispatch);
        if self.stored.is_concluded() {
            let _ = std::fs::remove_file(index_of(&self.home).join(&self.uid));
        }
        Ok(())
    }

    fn read_files(&self) -> Result<Reading> {
        let number = self.dispatch().number();
        Ok(Reading {
            stop: self.files.stop(),
            ending: self.files.ending(number)?,
            beat: self.files.last_beat(number),
        })
    }

    fn slurm_name(&self) -> String {
        format!(
            "{}.{}.{}",
            self.name,
            &self.uid[..self.uid.len().min(12)],
            self.dispatch().number()
        )
    }

    /// The entries in Slurm's queue that may be the current allocation.
    fn entries(&mut self, queue: &Queue, files: &Reading) -> Vec<QueueEntry> {
        let (name, id) = (self.slurm_name(), self.dispatch().id());
        let candidates = queue.0.iter().filter(|entry| entry.name == name || Some(entry.id) == id);
        let describe = |entry: &Entry| {
            // Slurm cancels a job that it has failed to launch, as when a prolog fails, and drains the node.
            let is_unlaunched = entry.state == SlurmState::Cancelled
                && files.beat.is_none()
                && commands::has_unfit_node(&entry.nodes);
            QueueEntry {
                id: entry.id,
                is_named: entry.name == name,
                state: if is_unlaunched { SlurmState::BootFail } else { entry.state },
                reason: Some(entry.reason.clone()).filter(|reason| reason != "None"),
                shortage: entry.shortage(),
                preempted: entry.preempted,
                batch_host: entry.batch_host.clone(),
            }
        };
        candidates.map(describe).collect()
    }

    fn submit(&mut self, database: &Database) -> Result<()> {
        let (mut excluded, quarantined) = records::unfit(database, self.dispatch().excluded())?;
        let needs_nodes = !excluded.is_empty() || self.state.request.cpus.is_some();
        let known = needs_nodes.then(commands::all_nodes).transpose();
        let (name, number) = (self.slurm_name(), self.dispatch().number());
        let answer = known.and_then(|known| {
            let known = known.unwrap_or_default();
            // A batch can have more slots than any node has CPUs. The request for CPUs is then dropped.
            self.state.request.cpus.take_if(|cpus| known.values().all(|count| count < cpus));
            let is_node = |name: &String| known.contains_key(name);
            let kept = excluded.iter().take(quarantined).filter(|name| is_node(name)).count();
            excluded.retain(is_node);
            loop {
                let (home, uid, name, lock) = (&self.home, &self.uid, &*name, &self.lock);
                let is_short = !self.state.dispatch.excluded().is_empty();
                let submission =
                    Submission { home, uid, number, name, excluded: &excluded, is_short, lock };
                match self.state.request.submit(submission) {
                    // Nodes that have failed are better than none. The earliest failures are allowed back
                    // first.
                    Err(error) if !error.is_transient && excluded.len() > kept => {
                        excluded.drain(kept..kept + (excluded.len() - kept).div_ceil(2));
                    }
                    // The partition's nodes may have fewer CPUs than were asked for, so try without that
                    // request.
                    Err(error) if !error.is_transient && self.state.request.cpus.is_some() => {
                        self.state.request.cpus = None
                    }
                    answer => return answer,
                }
            }
        });
        let is_retry = self.dispatch().is_retry();
        match &answer {
            Ok(id) => {
                let without = if excluded.is_empty() { "" } else { ", without " };
                self.records.say(&format!(
                    "asked Slurm for allocation {id}{without}{}",
                    excluded.join(", ")
                ));
                // `scontrol top` works only if the site allows it, and only among this user's jobs.
                drop(is_retry.then(|| scontrol(&["top", &id.to_string()])));
            }
            Err(error) if !(error.is_transient || is_retry) => {
                self.refusal = Some(error.text.clone())
            }
            Err(_) => {}
        }
        let answer = answer
            .map_err(|error| SubmitError { text: error.text, is_transient: error.is_transient });
        self.state.dispatch.handle_submitted(now(), answer);
        Ok(())
    }

    /// Narrows a pending allocation's exclusions to the quarantined nodes.
    fn widen(&mut self, database: &Database, id: u64) -> Result<()> {
        let (mut nodes, quarantined) = records::unfit(database, &[])?;
        let known = commands::all_nodes().unwrap_or_default();
        nodes.truncate(quarantined);
        nodes.retain(|node| known.contains_key(node));
        let excluded = format!("ExcNodeList={}", self.state.request.exclusions(&nodes));
        if !scontrol(&["update", &format!("JobId={id}"), &excluded])
            .is_err_and(|error| error.is_transient)
        {
            self.records.say(&format!("allocation {id} may also have the nodes that have failed"));
            self.state.dispatch.handle_widened();
        }
        Ok(())
    }

    /// What an ended allocation has left behind, or `None` if the job has recorded its own end.
    fn aftermath(&self, database: &Database, ended: &Ended) -> Result<Option<Aftermath>> {
        let report = database.report(&self.uid)?.filter(|report| !report.job.phase.has_ended());
        let Some(report) = report else { return Ok(None) };
        let (number, id) = (self.dispatch().number(), self.dispatch().id());
        let name = id.map_or(format!("number {number}"), |id| id.to_string());
        let mut doubted = Vec::new();
        if let Some(rendezvous) =
            self.files.rendezvous()?.filter(|found| Some(found.allocation) == id)
        {
            let (roll, unhealthy) =
                (Attendance::of(&self.files, &rendezvous), records::unhealthy(database)?);
            doubted = rendezvous.nodes;
            doubted.retain(|node| unhealthy.contains(node) || !roll.has_joined(node));
        }
        Ok(Some(Aftermath {
            evidence: records::evidence(
                &name,
                ended.cause,
                &report.job,
                &self.files.output(number),
            ),
            doubted,
            culprits: records::culprits(&report, self.dispatch().incidents_before()).collect(),
            succeeded: report.job.tasks.map(|tasks| tasks.succeeded),
            incident: report.job.incident_count
                + u32::from(
                    !records::has_end_of(&report, number)
                        && records::cause_of_leaving(&report).is_none(),
                ),
        }))
    }

    fn conclude(&mut self, database: &mut Database, how: Option<Stop>) -> Result<()> {
        // A request that was thought lost may yet start an allocation, which must find the job unwanted.
        if let Some(stop) = how.as_ref().filter(|_| self.files.stop().is_none()) {
            self.files.ask_to_stop(stop)?;
        }
        let request = &mut self.state.request;
        self.files.revoke_credential();
        self.records.conclude(database, how, request.ttl.filter(|_| request.served))?;
        let is_suspended =
            database.find(&self.uid)?.is_some_and(|job| job.summary.phase == Phase::Aborted);
        // A server resumes a suspended job from its spec. No other job needs its spec, which may hold
        // secrets.
        if !(request.served && is_suspended) {
            self.files.forget_spec()?;
            request.command_line = None;
        }
        self.state.dispatch.handle_concluded();
        Ok(())
    }
}

fn scontrol(words: &[&str]) -> std::result::Result<String, commands::Error> {
    commands::call(commands::command("scontrol").args(words))
}
