//! Runs the tasks for which this node holds tickets.
//!
//! ```text
//! order --> queue --> a thread for each slot --> log --> sync --> confirmation --> results --> status
//! ```
//!
//! A slot writes a task's result before it takes the next, so no kill can lose more than the tasks
//! that were running. One sync serves many results, and the controller hears only of those.

mod confirmation;
mod journal;
mod orphans;
mod running;
mod shells;
mod slot;

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use remuster_core::model::batch::{Pace, Slots as Status, Ticket, TicketResult, Verdict, Work};
use remuster_store::tasks::Agenda;
use tokio::sync::Notify;

use self::confirmation::Provisional;
use self::journal::Journal;
use self::orphans::Orphans;
pub(crate) use self::shells::Shells;
use self::slot::Slot;
use crate::config::{Config, Tasks};
use crate::hardware::Devices;
use crate::redact::Redactor;
use crate::{descriptors, environment};

/// How much work a node keeps queued, so that short tasks never wait for the controller.
const AHEAD: Duration = Duration::from_millis(250);
/// A ticket that has waited this long is handed back, since another node may be idle.
const WAIT_MAX: Duration = Duration::from_secs(1);
/// While tasks are queued, results are synced this often. A power cut can lose this much work.
const SYNC_EVERY: Duration = Duration::from_millis(50);
/// How long a stop waits for the last results to reach a disk that may be hung.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(120);
/// A slot needs two pipes, and a few more descriptors while it starts a task.
const DESCRIPTORS_PER_SLOT: u64 = 7;
/// Descriptors that are kept for the agent's own sockets and files.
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
    tickets: Mutex<Tickets>,
    /// `issued` wakes the slots, `written` the thread that syncs, and `notify` the agent's loop.
    issued: Condvar,
    written: Condvar,
    notify: Notify,
}

struct Ended {
    result: TicketResult,
    provisional: Option<Provisional>,
}

#[derive(Default)]
struct Tickets {
    attempt: u32,
    /// The task of each ticket that the controller may still list, by the ticket's serial.
    held: BTreeMap<u64, u32>,
    /// All tickets with a serial below this have been seen.
    issued: u64,
    queue: VecDeque<(Ticket, Instant)>,
    /// How many tickets have left the queue and have no result (a result for the controller) yet.
    busy: usize,
    unsynced: Vec<Ended>,
    /// How many of the busy tickets only wait for their success to be confirmed.
    unconfirmed: usize,
    results: Vec<TicketResult>,
    /// Tickets whose failure may end the job. No task starts until the controller has acknowledged them.
    fatal: Vec<u64>,
    stopped_at: Option<Instant>,
    /// When a signal came that tasks may have had too.
    swept_at: Option<Instant>,
    /// Whether the job is paused, as by Ctrl-Z.
    paused: bool,
    /// A moving average of how long tasks take.
    mean: Option<Duration>,
    /// The evidence of a probe that failed after a task's failure.
    unfit: Option<String>,
}

impl Tickets {
    fn hand_back(&mut self) -> bool {
        let result = |(Ticket { serial, task, .. }, _)| TicketResult {
            serial,
            task,
            verdict: Verdict::Returned,
        };
        let any = !self.queue.is_empty();
        self.results.extend(self.queue.drain(..).map(result));
        any
    }

    /// Whether a slot would sit idle until the controller has the results.
    fn is_urgent(&self) -> bool {
        self.queue.is_empty() || !self.fatal.is_empty()
    }
}

impl Shared {
    fn tickets(&self) -> MutexGuard<'_, Tickets> {
        self.tickets.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take_ticket(&self) -> Option<(Ticket, u32)> {
        let is_idle = |tickets: &mut Tickets| {
            tickets.queue.is_empty() || !tickets.fatal.is_empty() || tickets.paused
        };
        let mut tickets = self.issued.wait_while(self.tickets(), is_idle).ok()?;
        tickets.busy += 1;
        Some((tickets.queue.pop_front()?.0, tickets.attempt))
    }

    fn finish(&self, ended: Ended, fatal: bool, took: Duration) {
        let mut tickets = self.tickets();
        tickets.fatal.extend(fatal.then_some(ended.result.serial));
        tickets.mean = Some(tickets.mean.map_or(took, |mean| (mean * 7 + took) / 8));
        tickets.unsynced.push(ended);
        if tickets.unsynced.len() == 1 || tickets.is_urgent() {
            self.written.notify_one();
        }
    }

    fn sync(&self, confirmer: mpsc::Sender<Vec<(TicketResult, Provisional)>>) -> Option<()> {
        loop {
            let tickets = self
                .written
                .wait_while(self.tickets(), |tickets| tickets.unsynced.is_empty())
                .ok()?;
            let waited = self.written.wait_timeout_while(tickets, SYNC_EVERY, |d| !d.is_urgent());
            let all = std::mem::take(&mut waited.ok()?.0.unsynced);
            let (synced, mut results, mut successes) =
                (self.journal.sync(), Vec::new(), Vec::new());
            for Ended { result, provisional } in all {
                match (&synced, provisional) {
                    (Err(error), _) => {
                        results.push(TicketResult { verdict: self.unrecorded(error), ..result })
                    }
                    (_, Some(provisional)) => successes.push((result, provisional)),
                    _ => results.push(result),
                }
            }
            let mut tickets = self.tickets();
            tickets.unconfirmed += successes.len();
            self.hand_in(&mut tickets, results);
            confirmer.send(successes).ok()?;
        }
    }

    fn hand_in(&self, tickets: &mut Tickets, results: Vec<TicketResult>) {
        tickets.busy -= results.len();
        tickets.results.extend(results);
        self.notify.notify_one();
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
    /// Starts the slots, if the job is a batch. `name` names this agent's log, and must be unique to it.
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
            tickets: Mutex::default(),
            issued: Condvar::new(),
            written: Condvar::new(),
            notify: Notify::new(),
        });
        for number in 0..count {
            let variables = environment::of_slot(&shared.config, &shared.tasks, number, devices);
            let slot = Slot { shared: shared.clone(), number, variables };
            std::thread::Builder::new().name("slot".into()).spawn(move || slot.serve())?;
        }
        let (own, (confirmer, batches)) = (shared.clone(), mpsc::channel());
        std::thread::Builder::new().name("sync".into()).spawn(move || own.sync(confirmer))?;
        let own = shared.clone();
        let confirm = move || batches.into_iter().for_each(|successes| _ = own.confirm(successes));
        std::thread::Builder::new().name("seal".into()).spawn(confirm)?;
        Ok(Some(Slots(shared)))
    }

    /// Waits until there is something to report to the controller. Safe to cancel.
    pub async fn changed(slots: Option<&Slots>) {
        match slots {
            Some(slots) => slots.0.notify.notified().await,
            None => std::future::pending().await,
        }
    }

    /// Applies the controller's order. Unless the node is `able` to work, all tickets that have not begun are
    /// handed back. Returns whether there are new results to report.
    pub fn obey(&self, work: Work, able: bool) -> bool {
        let tickets = &mut *self.0.tickets();
        let listed: HashSet<u64> = work.tickets.iter().map(|ticket| ticket.serial).collect();
        let is_open = |serial: &u64| *serial >= work.issued || listed.contains(serial);
        tickets.results.retain(|result| is_open(&result.serial));
        tickets.held.retain(|serial, _| is_open(serial));
        tickets.fatal.retain(is_open);
        let (now, count) = (Instant::now(), tickets.results.len());
        for ticket in work.tickets {
            let Ticket { serial, task, .. } = ticket;
            if tickets.held.insert(serial, task) == Some(task) {
            } else if serial >= tickets.issued {
                tickets.queue.push_back((ticket, now));
            } else {
                // The controller has lost a write and reused this serial. The task's next ticket will check
                // the log.
                tickets.results.push(TicketResult { serial, task, verdict: Verdict::Stopped });
            }
        }
        (tickets.issued, tickets.attempt) = (tickets.issued.max(work.issued), work.attempt);
        if !able || work.pace != Pace::Go || tickets.stopped_at.is_some() {
            tickets.hand_back();
        }
        self.0.issued.notify_all();
        tickets.results.len() > count
    }

    pub fn pause(&self, paused: bool) {
        self.0.tickets().paused = paused;
        self.0.issued.notify_all();
    }

    pub fn open(&self) {
        self.0.tickets().stopped_at = None;
    }

    /// Starts no more tasks. Any task that ends from now on counts as cut short, even if it exits with code
    /// 0.
    pub fn stop(&self) {
        let mut tickets = self.0.tickets();
        tickets.stopped_at.get_or_insert_with(Instant::now);
        tickets.hand_back();
        self.0.written.notify_one();
        self.0.issued.notify_all();
    }

    /// Notes that this agent was signalled directly, so tasks that have just ended may have been cut short
    /// too.
    pub fn doubt(&self) {
        self.0.tickets().swept_at.get_or_insert_with(Instant::now);
        self.0.issued.notify_all();
    }

    /// Whether every running ticket has its result after a stop, or the wait for that has timed out.
    pub fn have_settled(&self) -> bool {
        let tickets = self.0.tickets();
        tickets.busy == 0 || tickets.stopped_at.is_some_and(|at| at.elapsed() > SETTLE_TIMEOUT)
    }

    /// Hands back the queued tickets if they have waited too long. Returns whether it did.
    pub fn review(&self) -> bool {
        let mut tickets = self.0.tickets();
        let is_stuck = tickets.queue.front().is_some_and(|(_, since)| since.elapsed() > WAIT_MAX);
        tickets.mean.take_if(|_| is_stuck);
        is_stuck && tickets.hand_back()
    }

    pub fn take_unfit(&self) -> Option<String> {
        self.0.tickets().unfit.take()
    }

    pub fn status(&self, able: bool) -> Status {
        let (tickets, slots) = (self.0.tickets(), self.0.count);
        let ahead = tickets.mean.map_or(0, |mean| AHEAD.div_duration_f32(mean) as u32);
        let wanted = if able { slots.saturating_mul(ahead.saturating_add(1)) } else { 0 };
        Status { wanted, unconfirmed: tickets.unconfirmed as u32, results: tickets.results.clone() }
    }
}
