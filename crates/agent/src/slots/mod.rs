//! Runs the tasks for which this node holds tickets.
//!
//! ```text
//! order --> queue --> a thread for each slot --> log --> sync --> seal --> stubs --> status
//! ```
//!
//! A slot writes a task's result before it takes the next, so no kill can lose more than the tasks
//! that were running. One sync serves many results, and the controller hears only of those.

mod journal;
mod orphans;
mod running;
mod seal;
mod shells;
mod slot;

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use remuster_core::model::batch::{Pace, Slots as Status, Stub, Ticket, Verdict, Work};
use remuster_store::tasks::Agenda;
use tokio::sync::Notify;

use self::journal::Journal;
use self::orphans::Orphans;
use self::seal::Provisional;
pub(crate) use self::shells::Shells;
use self::slot::Slot;
use crate::config::{Config, Tasks};
use crate::hardware::Devices;
use crate::redact::Redactor;
use crate::{descriptors, environment};

/// The work that a node holds in hand, so that short tasks never wait for the controller.
const AHEAD: Duration = Duration::from_millis(250);
/// A ticket that has waited this long is handed back, since another node may be idle.
const WAIT_MAX: Duration = Duration::from_secs(1);
/// While tasks are waiting, results gather for this long. It is what a power cut can cost.
const SYNC_EVERY: Duration = Duration::from_millis(50);
/// After a stop, for the last results to reach a disk that may never take them.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(120);
/// A slot's two pipes, and what it has open besides while it starts a task.
const DESCRIPTORS_PER_SLOT: u64 = 7;
/// For the agent's own sockets and files.
const DESCRIPTORS_RESERVED: u64 = 32;

pub struct Slots(Arc<Shared>);

struct Shared {
    config: Arc<Config>,
    tasks: Tasks,
    /// How many slots there are.
    count: u32,
    agenda: Agenda,
    journal: Journal,
    shells: Shells,
    orphans: Orphans,
    redactor: Redactor,
    desk: Mutex<Desk>,
    /// For the slots, for the thread that syncs, and for the agent's loop.
    dealt: Condvar,
    written: Condvar,
    bell: Notify,
}

struct Ended {
    stub: Stub,
    provisional: Option<Provisional>,
}

#[derive(Default)]
struct Desk {
    attempt: u32,
    /// Each ticket that the controller may still list, with its task.
    held: BTreeMap<u64, u32>,
    /// Tickets below this have been seen.
    issued: u64,
    queue: VecDeque<(Ticket, Instant)>,
    /// Tickets that have left the queue, and have no stub yet.
    busy: usize,
    unsynced: Vec<Ended>,
    /// Those of the busy ones that only wait for their seal.
    unsealed: usize,
    stubs: Vec<Stub>,
    /// Failures that may end the job. Nothing starts until the controller has heard of them.
    fatal: Vec<u64>,
    stopped_at: Option<Instant>,
    /// When a signal came that tasks may have had too.
    swept_at: Option<Instant>,
    /// By Ctrl-Z.
    paused: bool,
    /// How long the last few tasks took.
    mean: Option<Duration>,
    /// What a probe has found after a task's failure.
    unfit: Option<String>,
}

impl Desk {
    fn hand_back(&mut self) -> bool {
        let stub =
            |(Ticket { serial, task, .. }, _)| Stub { serial, task, verdict: Verdict::Returned };
        let any = !self.queue.is_empty();
        self.stubs.extend(self.queue.drain(..).map(stub));
        any
    }

    /// A slot would be idle until the controller has heard.
    fn is_urgent(&self) -> bool {
        self.queue.is_empty() || !self.fatal.is_empty()
    }
}

impl Shared {
    fn desk(&self) -> MutexGuard<'_, Desk> {
        self.desk.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take_ticket(&self) -> Option<(Ticket, u32)> {
        let is_idle =
            |desk: &mut Desk| desk.queue.is_empty() || !desk.fatal.is_empty() || desk.paused;
        let mut desk = self.dealt.wait_while(self.desk(), is_idle).ok()?;
        desk.busy += 1;
        Some((desk.queue.pop_front()?.0, desk.attempt))
    }

    fn finish(&self, ended: Ended, fatal: bool, took: Duration) {
        let mut desk = self.desk();
        desk.fatal.extend(fatal.then_some(ended.stub.serial));
        desk.mean = Some(desk.mean.map_or(took, |mean| (mean * 7 + took) / 8));
        desk.unsynced.push(ended);
        if desk.unsynced.len() == 1 || desk.is_urgent() {
            self.written.notify_one();
        }
    }

    fn sync(&self, sealer: mpsc::Sender<Vec<(Stub, Provisional)>>) -> Option<()> {
        loop {
            let desk =
                self.written.wait_while(self.desk(), |desk| desk.unsynced.is_empty()).ok()?;
            let waited = self.written.wait_timeout_while(desk, SYNC_EVERY, |d| !d.is_urgent());
            let all = std::mem::take(&mut waited.ok()?.0.unsynced);
            let (synced, mut stubs, mut successes) = (self.journal.sync(), Vec::new(), Vec::new());
            for Ended { stub, provisional } in all {
                match (&synced, provisional) {
                    (Err(error), _) => stubs.push(Stub { verdict: self.unrecorded(error), ..stub }),
                    (_, Some(provisional)) => successes.push((stub, provisional)),
                    _ => stubs.push(stub),
                }
            }
            let mut desk = self.desk();
            desk.unsealed += successes.len();
            self.hand_in(&mut desk, stubs);
            sealer.send(successes).ok()?;
        }
    }

    fn hand_in(&self, desk: &mut Desk, stubs: Vec<Stub>) {
        desk.busy -= stubs.len();
        desk.stubs.extend(stubs);
        self.bell.notify_one();
    }

    fn unrecorded(&self, error: &io::Error) -> Verdict {
        let node = &self.config.node;
        Verdict::Unrecorded(match descriptors::is_exhaustion(error) {
            true => format!(
                "no task can start on {node}, which has run out of file descriptors ({error}); raise `ulimit -Hn` or fs.file-max"
            ),
            false => format!("results cannot be recorded: on {node}: {error}"),
        })
    }
}

impl Slots {
    /// `name` is this agent's own, in no other's log.
    pub fn start(config: &Arc<Config>, name: &str, devices: &Devices) -> io::Result<Option<Slots>> {
        let Some(tasks) = config.tasks.clone() else { return Ok(None) };
        let unseen = |error| {
            let list = tasks.list.display();
            io::Error::other(format!(
                "{} cannot read {list} ({error}); all nodes must share the home",
                config.node
            ))
        };
        let agenda = Agenda::open(tasks.list.as_ref()).map_err(unseen)?;
        let journal = Journal::new(config, &tasks.job, name);
        let limit = descriptors::limit();
        let count_max = limit.saturating_sub(DESCRIPTORS_RESERVED) / DESCRIPTORS_PER_SLOT;
        let count = count_max.max(1).min(config.ranks.into()) as u32;
        if count < config.ranks {
            let text = format!(
                "{} uses {count} of its {} slots, because it may have only {limit} file descriptors; raise `ulimit -Hn`",
                config.node, config.ranks
            );
            // If the log cannot be written, the first task says so.
            let _ = journal.notice(0, &text);
        }
        let shared = Arc::new(Shared {
            config: config.clone(),
            count,
            agenda,
            journal,
            shells: Shells::find(&tasks.variables),
            orphans: Orphans::new(count),
            redactor: Redactor::also(tasks.variables.iter().cloned()),
            tasks,
            desk: Mutex::default(),
            dealt: Condvar::new(),
            written: Condvar::new(),
            bell: Notify::new(),
        });
        for number in 0..count {
            let variables = environment::of_slot(&shared.config, &shared.tasks, number, devices);
            let slot = Slot { shared: shared.clone(), number, variables };
            std::thread::Builder::new().name("slot".into()).spawn(move || slot.serve())?;
        }
        let (own, (sealer, batches)) = (shared.clone(), mpsc::channel());
        std::thread::Builder::new().name("sync".into()).spawn(move || own.sync(sealer))?;
        let own = shared.clone();
        let seal = move || batches.into_iter().for_each(|successes| _ = own.seal(successes));
        std::thread::Builder::new().name("seal".into()).spawn(seal)?;
        Ok(Some(Slots(shared)))
    }

    /// Ready when there is news for the controller. Safe to cancel.
    pub async fn changed(slots: Option<&Slots>) {
        match slots {
            Some(slots) => slots.0.bell.notified().await,
            None => std::future::pending().await,
        }
    }

    /// Unless the node is `able`, all that has not begun is handed back. Returns whether any was.
    pub fn obey(&self, work: Work, able: bool) -> bool {
        let desk = &mut *self.0.desk();
        let listed: HashSet<u64> = work.tickets.iter().map(|ticket| ticket.serial).collect();
        let is_open = |serial: &u64| *serial >= work.issued || listed.contains(serial);
        desk.stubs.retain(|stub| is_open(&stub.serial));
        desk.held.retain(|serial, _| is_open(serial));
        desk.fatal.retain(is_open);
        let (now, count) = (Instant::now(), desk.stubs.len());
        for ticket in work.tickets {
            let Ticket { serial, task, .. } = ticket;
            if desk.held.insert(serial, task) == Some(task) {
            } else if serial >= desk.issued {
                desk.queue.push_back((ticket, now));
            } else {
                // The controller has lost a write. The next ticket will have the log looked at.
                desk.stubs.push(Stub { serial, task, verdict: Verdict::Stopped });
            }
        }
        (desk.issued, desk.attempt) = (desk.issued.max(work.issued), work.attempt);
        if !able || work.pace != Pace::Go || desk.stopped_at.is_some() {
            desk.hand_back();
        }
        self.0.dealt.notify_all();
        desk.stubs.len() > count
    }

    pub fn pause(&self, paused: bool) {
        self.0.desk().paused = paused;
        self.0.dealt.notify_all();
    }

    pub fn open(&self) {
        self.0.desk().stopped_at = None;
    }

    /// Whatever ends from now on has been cut short, even if it exits with code 0.
    pub fn stop(&self) {
        let mut desk = self.0.desk();
        desk.stopped_at.get_or_insert_with(Instant::now);
        desk.hand_back();
        self.0.written.notify_one();
        self.0.dealt.notify_all();
    }

    /// This agent has had a signal from outside, so what has just ended may have been cut short too.
    pub fn doubt(&self) {
        self.0.desk().swept_at.get_or_insert_with(Instant::now);
        self.0.dealt.notify_all();
    }

    /// Whether every ticket has its stub, after a stop.
    pub fn have_settled(&self) -> bool {
        let desk = self.0.desk();
        desk.busy == 0 || desk.stopped_at.is_some_and(|at| at.elapsed() > SETTLE_TIMEOUT)
    }

    /// Returns whether there is news.
    pub fn review(&self) -> bool {
        let mut desk = self.0.desk();
        let is_stuck = desk.queue.front().is_some_and(|(_, since)| since.elapsed() > WAIT_MAX);
        desk.mean.take_if(|_| is_stuck);
        is_stuck && desk.hand_back()
    }

    pub fn take_unfit(&self) -> Option<String> {
        self.0.desk().unfit.take()
    }

    pub fn status(&self, able: bool) -> Status {
        let (desk, slots) = (self.0.desk(), self.0.count);
        let ahead = desk.mean.map_or(0, |mean| AHEAD.div_duration_f32(mean) as u32);
        let wanted = if able { slots.saturating_mul(ahead.saturating_add(1)) } else { 0 };
        Status { wanted, unsealed: desk.unsealed as u32, stubs: desk.stubs.clone() }
    }
}
