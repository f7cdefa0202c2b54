//! Keeps an eye on Slurm's queue and on an allocation's files, and asks slurmctld as seldom as it can.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::commands::{self, Entry, Error, Queue};

/// The pause between two looks is a quarter of the time since anything happened, within these.
const PAUSE_MIN: Duration = Duration::from_secs(1);
const PAUSE_MAX: Duration = Duration::from_secs(30);
/// For a prolog, and for nodes that have to boot.
const START_TIMEOUT: Duration = Duration::from_secs(600);
/// A script beats every second.
const QUIET_AFTER: Duration = Duration::from_secs(5);
/// For a script that has written its ending to exit.
const LINGER_MAX: Duration = Duration::from_secs(15);
const CANCEL_EVERY: Duration = Duration::from_secs(30);

/// One look at the queue serves all of a process's jobs.
pub struct Poller {
    last: Option<(Instant, Result<Rc<Queue>, Error>)>,
    calm_since: Instant,
}

impl Default for Poller {
    fn default() -> Poller {
        Poller { last: None, calm_since: Instant::now() }
    }
}

impl Poller {
    /// Something has happened, and more is likely to.
    pub(super) fn hurry(&mut self) {
        self.calm_since = Instant::now();
    }

    /// The queue, if it has been looked at after `time`.
    pub(super) fn since(&mut self, time: Instant) -> Option<Result<Rc<Queue>, Error>> {
        let pause = (self.calm_since.elapsed() / 4).clamp(PAUSE_MIN, PAUSE_MAX);
        let now = Instant::now();
        if time <= now && self.last.as_ref().is_none_or(|(at, _)| now - *at >= pause) {
            self.last = Some((now, Queue::read().map(Rc::new)));
        }
        self.last.as_ref().filter(|(at, _)| *at >= time).map(|(_, queue)| queue.clone())
    }
}

/// What has been seen of one allocation by this process.
pub(super) struct Watch {
    beat: Option<Vec<u8>>,
    beat_at: Option<Instant>,
    /// Or when it last could not have been.
    heard_at: Instant,
    is_quiet: bool,
    ended_at: Option<Instant>,
    stopping: bool,
    completing_at: Option<Instant>,
    cancelled: BTreeMap<u64, Instant>,
    released: bool,
    /// Its script keeps its nodes from other jobs until it is cancelled.
    pub awaits_release: bool,
    /// Since when it has waited for nodes that are out of service.
    pub starved_at: Option<Instant>,
    /// The last list of nodes, and whether the batch host was among them.
    nodes: (String, bool),
}

impl Watch {
    pub fn new() -> Watch {
        let (beat, is_quiet, ended_at, stopping, completing_at, cancelled, released) =
            Default::default();
        let (heard_at, nodes, awaits_release, starved_at) =
            (Instant::now(), (String::new(), true), false, None);
        Watch {
            beat,
            beat_at: None,
            heard_at,
            is_quiet,
            ended_at,
            stopping,
            completing_at,
            cancelled,
            released,
            awaits_release,
            starved_at,
            nodes,
        }
    }

    /// Returns whether Slurm is likely to have news.
    pub fn observe(&mut self, beat: Option<Vec<u8>>, has_ended: bool, stopping: bool) -> bool {
        let outline =
            |own: &Watch| (own.has_begun(), own.is_quiet, own.ended_at.is_some(), own.stopping);
        let before = outline(self);
        if beat.is_some() && beat != self.beat {
            (self.beat, self.heard_at) = (beat, Instant::now());
            self.beat_at = Some(self.heard_at);
        }
        self.ended_at = self.ended_at.or(has_ended.then(Instant::now));
        self.is_quiet = self.has_begun() && self.heard_at.elapsed() > QUIET_AFTER;
        self.stopping = stopping;
        outline(self) != before
    }

    pub fn has_begun(&self) -> bool {
        self.beat.is_some()
    }

    pub fn since_beat(&self) -> Duration {
        self.beat_at.map_or(Duration::ZERO, |at| at.elapsed())
    }

    pub fn is_beating(&self) -> bool {
        self.has_begun() && !self.is_quiet
    }

    /// Its silence up to now means nothing.
    pub fn excuse(&mut self) {
        self.heard_at = Instant::now();
    }

    /// Under `--no-kill`, an allocation whose batch host has died is RUNNING until its time is up.
    pub fn is_lost(&mut self, entry: &Entry, silence: Duration) -> bool {
        if self.nodes.0 != entry.nodes {
            let names = commands::host_names(&entry.nodes);
            let has_host = names.ok().is_none_or(|names| names.contains(&entry.batch_host));
            self.nodes = (entry.nodes.clone(), has_host);
        }
        let patience = if self.has_begun() { silence } else { START_TIMEOUT };
        // On some sites the script runs on a front end, which is never among the nodes.
        (self.is_quiet && !self.nodes.1) || self.heard_at.elapsed() > patience
    }

    /// Its job is through with it, and it is to be released.
    pub fn lingers(&mut self) -> bool {
        let is_late = self.ended_at.is_some_and(|at| at.elapsed() > LINGER_MAX);
        self.released |= self.completing_at.is_none() && (is_late || self.awaits_release);
        self.released
    }

    pub fn has_released(&self) -> bool {
        self.released
    }

    pub fn completing_for(&mut self) -> Duration {
        self.completing_at.get_or_insert_with(Instant::now).elapsed()
    }

    pub fn may_cancel(&mut self, id: u64) -> bool {
        let is_due = self.cancelled.get(&id).is_none_or(|at| at.elapsed() > CANCEL_EVERY);
        is_due.then(|| self.cancelled.insert(id, Instant::now())).is_some()
    }
}
