//! Obtains allocations for a job, one after another, until the job is over.
//!
//! An allocation's number is stored before it is asked for, and is part of its name. So a
//! dispatcher that has been killed at any point, or has not heard sbatch's answer, finds it again.

mod ending;
mod records;
mod request;
mod state;
mod verdict;
mod watch;

use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

use remuster_controller::wall_clock;
use remuster_core::LaunchedJob;
use remuster_core::model::record::Summary;
use remuster_store::{Database, Home, StoreError, write_json, write_whole};
pub use request::{Request, option, program, time_limit};

use self::records::Records;
use self::request::Submission;
use self::state::index_of;
pub use self::state::{State, Stop, unconcluded};
pub use self::watch::Poller;
use self::watch::Watch;
use crate::commands::{self, Entry, Queue};
use crate::files::Files;

type Result<T> = std::result::Result<T, StoreError>;

/// After sbatch has not answered, for a request that slurmctld may yet get round to.
const DOUBT_PAUSE: Duration = Duration::from_secs(10);
/// Slurm kills what is left of a job after half a minute, but never hears so from a dead node.
const COMPLETING_MAX: Duration = Duration::from_secs(45);

/// How Slurm's reasons begin when the nodes that a job could have are out of service, and from the
/// third on when they are too few.
const STARVED: [&str; 5] = [
    "ReqNodeNotAvail",
    "Nodes required",
    "PartitionConfig",
    "PartitionNodeLimit",
    "BadConstraints",
];
/// After waiting so for this long, a job takes back the nodes that have failed it.
const PICKY_FOR: Duration = Duration::from_secs(60);
const CLAIM_EVERY: Duration = Duration::from_millis(50);
const YIELDING: &str = "it waits behind a job whose allocation has failed";

pub struct Dispatcher {
    home: Home,
    uid: String,
    name: String,
    files: Files,
    state: State,
    records: Records,
    watch: Watch,
    /// With the job's claim.
    lock: File,
    _presence: Option<File>,
    /// Only a look at the queue after this can show that an allocation is not in it.
    asked_at: Instant,
    /// What the job waits for.
    waiting: Option<String>,
    /// sbatch has refused the job's first allocation.
    pub refusal: Option<String>,
}

impl Dispatcher {
    /// Stores what a job is to ask for. The job itself is to be stored next.
    pub fn create(home: &Home, job: &LaunchedJob, request: Request) -> Result<()> {
        let (summary, files) = (job.summary(), Files::of(home, job.uid()));
        let before = State::read(home, job.uid())?.map_or(0, |earlier| earlier.number);
        let (since, incidents) = (summary.attempts, summary.incident_count);
        let succeeded = summary.tasks.map_or(0, |tasks| tasks.succeeded);
        let state = State {
            request,
            since,
            number: before + 1,
            before,
            incidents,
            succeeded,
            ..State::default()
        };
        let _ = std::fs::remove_file(files.path("stop"));
        write_json(&files.path("dispatch"), &state)?;
        Ok(write_whole(&index_of(home).join(job.uid()), |_| Ok(()))?)
    }

    /// `lock` is the job's claim.
    pub fn open(home: &Home, job: &Summary, lock: File) -> Result<Dispatcher> {
        let Summary { uid, name, .. } = job;
        let state = State::read(home, uid)?.ok_or(io::Error::from(io::ErrorKind::NotFound))?;
        Ok(Dispatcher {
            records: Records::new(home, uid),
            files: Files::of(home, uid),
            watch: Watch::new(),
            home: home.clone(),
            uid: uid.to_owned(),
            name: name.to_owned(),
            state,
            lock,
            _presence: Files::of(home, uid).presence()?,
            asked_at: Instant::now(),
            waiting: None,
            refusal: None,
        })
    }

    /// For a job whose dispatcher is known to be dead. Its last sbatch may live on, with the claim.
    pub fn await_claim(home: &Home, job: &Summary) -> Result<Dispatcher> {
        let began = Instant::now();
        loop {
            match home.claim(&job.uid)? {
                Some(lock) => return Dispatcher::open(home, job, lock),
                None if began.elapsed() < commands::TIMEOUT => std::thread::sleep(CLAIM_EVERY),
                None => return Err(StoreError::NameTaken(job.name.clone())),
            }
        }
    }

    /// Whether the job has no dispatcher, though something may still hold its claim.
    pub fn is_missing(home: &Home, uid: &str) -> bool {
        matches!(Files::of(home, uid).presence(), Ok(Some(_)))
    }

    pub fn uid(&self) -> &str {
        &self.uid
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn waiting(&self) -> Option<&str> {
        self.waiting.as_deref()
    }

    /// Whether an allocation has failed it, and the next could start as soon as nodes are free.
    pub fn is_owed(&self) -> bool {
        let waits = self.state.budget.is_owed()
            && !self.watch.has_begun()
            && self.watch.starved_at.is_none();
        !self.state.concluded && (waits || self.state.lost || self.watch.awaits_release)
    }

    fn slurm_name(&self) -> String {
        format!("{}.{}.{}", self.name, &self.uid[..self.uid.len().min(12)], self.state.number)
    }

    fn save(&self) -> Result<()> {
        Ok(write_json(&self.files.path("dispatch"), &self.state)?)
    }

    /// Says in the job's log what it waits for, if that is news.
    fn wait_for(&mut self, what: String) {
        if self.waiting.as_ref() != Some(&what) {
            self.records.say(&what);
        }
        self.waiting = Some(what);
    }

    /// Does what has become possible. Call it several times a second, until the job is concluded.
    /// With `yields`, it lets other jobs go first.
    pub fn step(
        &mut self,
        database: &mut Database,
        poller: &mut Poller,
        yields: bool,
    ) -> Result<()> {
        let stop = Stop::read(&self.home, &self.uid);
        if self.state.concluded {
            return Ok(());
        } else if !self.state.asked {
            return match stop {
                Some(stop) => self.conclude(database, Some(stop)),
                None if yields => {
                    self.wait_for(YIELDING.into());
                    Ok(())
                }
                None if self.state.not_before <= wall_clock() => self.submit(database, poller),
                None => Ok(()),
            };
        }
        let ending = self.files.ending(self.state.number)?;
        if ending.as_ref().is_some_and(|ending| ending.is_final) {
            // Its script has exited or is about to, unless a dead node holds it up.
            self.state.id.into_iter().for_each(cancel);
            return self.conclude(database, None);
        }
        let beat = self.files.last_beat(self.state.number);
        if self.watch.observe(beat, ending.is_some(), stop.is_some()) {
            poller.hurry();
        }
        self.give_way(yields && !self.watch.has_begun())?;
        let is_stranded =
            self.state.request.served && ending.as_ref().is_some_and(|own| own.stranded.is_some());
        // Other jobs give way before its nodes are free.
        if is_stranded && !std::mem::replace(&mut self.watch.awaits_release, true) {
            return Ok(());
        }
        let queue = match poller.since(self.asked_at) {
            Some(Ok(queue)) => queue,
            Some(Err(error)) => {
                self.watch.excuse();
                self.wait_for(format!("waiting for Slurm: {error}"));
                return Ok(());
            }
            None => return Ok(()),
        };
        let entry = self.find(&queue)?;
        match &entry {
            None if self.state.id.is_none()
                && self.files.last_beat(self.state.number).is_none() =>
            {
                self.state.asked = false;
                self.save()
            }
            Some(entry) if entry.is_live() => {
                self.follow(entry, ending.is_some(), stop, database, poller)
            }
            _ => self.judge(database, entry.as_ref(), stop, poller),
        }
    }

    fn give_way(&mut self, yields: bool) -> Result<()> {
        let Some(id) = self.state.id.filter(|_| self.state.yields != yields) else { return Ok(()) };
        // However this process ends, the next one will not leave it on hold.
        self.state.yields = true;
        self.save()?;
        let verb = if yields { "uhold" } else { "release" };
        let done = commands::call(commands::command("scontrol").args([verb, &id.to_string()]));
        self.state.yields = yields || done.is_err_and(|error| error.is_transient);
        self.save()
    }

    /// The present allocation. Any other of its name has come from a request that was thought lost.
    fn find(&mut self, queue: &Queue) -> Result<Option<Entry>> {
        let name = self.slurm_name();
        let named = || queue.0.iter().filter(|entry| entry.name == name);
        let ours = self.files.meeting()?.map(|meeting| meeting.allocation);
        let id = ours.filter(|&id| named().any(|entry| entry.id == id)).or(self.state.id);
        let id = id.or(named().map(|entry| entry.id).min());
        if std::mem::replace(&mut self.state.id, id) != id {
            self.save()?;
        }
        let twins = named().filter(|entry| Some(entry.id) != id && entry.state == "PENDING");
        twins.filter(|entry| self.watch.may_cancel(entry.id)).for_each(|entry| cancel(entry.id));
        // A slurmctld that has crashed can give a number out again. A user can rename a job.
        let is_ours = |entry: &&Entry| entry.name == name || self.watch.is_beating();
        Ok(id.and_then(|id| queue.get(id)).filter(is_ours).cloned())
    }

    fn submit(&mut self, database: &mut Database, poller: &mut Poller) -> Result<()> {
        self.state.asked = true;
        self.save()?;
        let (mut excluded, quarantined) = self.records.unfit(database, &self.state.excluded)?;
        let needs_nodes = !excluded.is_empty() || self.state.request.cpus.is_some();
        let known = needs_nodes.then(commands::all_nodes).transpose();
        let (name, number) = (self.slurm_name(), self.state.number);
        let answer = known.and_then(|known| {
            let known = known.unwrap_or_default();
            // Tasks can have more slots than any node has CPUs.
            self.state.request.cpus.take_if(|cpus| known.values().all(|own| own < cpus));
            let is_node = |name: &String| known.contains_key(name);
            let kept = excluded.iter().take(quarantined).filter(|name| is_node(name)).count();
            excluded.retain(is_node);
            loop {
                let (home, uid, name, lock) = (&self.home, &*self.uid, &*name, &self.lock);
                let is_short = !self.state.excluded.is_empty();
                let submission =
                    Submission { home, uid, number, name, excluded: &excluded, is_short, lock };
                match self.state.request.submit(submission) {
                    // Nodes that have failed are better than none, and those that failed first go first.
                    Err(error) if !error.is_transient && excluded.len() > kept => {
                        excluded.drain(kept..kept + (excluded.len() - kept).div_ceil(2));
                    }
                    // Or than those of its partition have.
                    Err(error) if !error.is_transient && self.state.request.cpus.is_some() => {
                        self.state.request.cpus = None
                    }
                    answer => return answer,
                }
            }
        });
        (self.asked_at, self.watch) = (Instant::now(), Watch::new());
        poller.hurry();
        match answer {
            Ok(id) => {
                let without = if excluded.is_empty() { "" } else { ", without " };
                self.records.say(&format!(
                    "asked Slurm for allocation {id}{without}{}",
                    excluded.join(", ")
                ));
                (self.state.id, self.waiting) = (Some(id), None);
                self.save()?;
                // Only if the site allows it, and only among this user's jobs.
                let top =
                    || commands::call(commands::command("scontrol").args(["top", &id.to_string()]));
                drop(self.state.is_retry().then(top));
                Ok(())
            }
            Err(error) if error.is_transient => {
                self.asked_at += DOUBT_PAUSE;
                self.wait_for(format!("waiting for Slurm: {error}"));
                Ok(())
            }
            Err(error) => {
                self.refusal = (!self.state.is_retry()).then(|| error.text.clone());
                self.fail(database, format!("Slurm refuses it: {error}"))
            }
        }
    }

    fn follow(
        &mut self,
        entry: &Entry,
        has_ended: bool,
        stop: Option<Stop>,
        database: &mut Database,
        poller: &mut Poller,
    ) -> Result<()> {
        let (id, is_running) = (entry.id, entry.state == "RUNNING");
        let is_starved =
            entry.state == "PENDING" && STARVED.iter().any(|own| entry.reason.starts_with(own));
        self.watch.starved_at =
            self.watch.starved_at.or(Some(Instant::now())).filter(|_| is_starved);
        let is_hopeless = STARVED[2..].contains(&&*entry.reason);
        let gives_in =
            self.watch.starved_at.is_some_and(|at| is_hopeless || at.elapsed() > PICKY_FOR);
        if gives_in && !self.state.excluded.is_empty() {
            let (mut nodes, quarantined) = self.records.unfit(database, &[])?;
            let known = commands::all_nodes().unwrap_or_default();
            nodes.truncate(quarantined);
            nodes.retain(|node| known.contains_key(node));
            let update = [
                format!("JobId={id}"),
                format!("ExcNodeList={}", self.state.request.exclusions(&nodes)),
            ];
            let updated = commands::call(commands::command("scontrol").arg("update").args(update));
            if !updated.is_err_and(|error| error.is_transient) {
                self.records
                    .say(&format!("allocation {id} may also have the nodes that have failed"));
                self.state.excluded.clear();
                self.save()?;
            }
        }
        match &*entry.state {
            "PENDING" if self.state.yields => self.wait_for(YIELDING.into()),
            "PENDING" if entry.reason != "None" => {
                self.wait_for(format!("allocation {id} waits in Slurm's queue ({})", entry.reason))
            }
            "PENDING" => {}
            _ => self.waiting = None,
        }
        if !is_running {
            self.watch.excuse();
        }
        let is_lost =
            is_running && !has_ended && self.watch.is_lost(entry, self.state.request.silence);
        if is_lost && !std::mem::replace(&mut self.state.lost, true) {
            self.state.excluded.push(entry.batch_host.clone());
            return self.save();
        }
        // A script that is alive stops by itself, with time to save.
        let is_unwanted = self.state.lost || (stop.is_some() && !self.watch.has_begun());
        if (is_unwanted || self.watch.lingers()) && self.watch.may_cancel(id) {
            cancel(id);
            poller.hurry();
        }
        // Slurm does not say why a job has ended while it is COMPLETING.
        match entry.state == "COMPLETING" && self.watch.completing_for() > COMPLETING_MAX {
            true => self.judge(database, Some(entry), stop, poller),
            false => Ok(()),
        }
    }
}

/// If this fails, the allocation is seen to be alive, and it is tried again.
fn cancel(id: u64) {
    let _ = commands::call(commands::command("scancel").arg(id.to_string()));
}
