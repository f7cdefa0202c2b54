//! Follows a job's controller from node to node, and takes it over when its node is lost.
//!
//! [`remuster_core::job::succession`] decides, and [`Terms`] has the files. Nodes that share no home cannot take
//! over, and go to the [`Rescue`] instead.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use remuster_agent::config::{Controller, Remote};
use remuster_agent::heartbeat::{Contact, monotonic};
use remuster_agent::signals::Signals;
use remuster_controller::questions::{Question, ask_in_home};
use remuster_controller::{Outcome, Predecessor, Term};
use remuster_core::job::succession::{Pulse, Standby, Verdict, beat_every, validity};
use remuster_core::model::id::Uid;
use remuster_core::{Signal, Time};
use remuster_store::terms::{Complaint, Holder, Terms};
use remuster_store::{Database, Home, Liveness, host_name, write_whole};

use crate::error::say;
use crate::rendezvous::{self, Listeners};
use crate::rescue::Rescue;

/// How often a node that has yet to hear any controller looks for a successor.
const SEARCH_EVERY: Duration = Duration::from_secs(1);

/// What a launcher needs to run a job's controller.
#[derive(Clone)]
pub struct Hosting {
    pub uid: Uid,
    pub listeners: Arc<Listeners>,
    /// Present if other nodes may take over.
    pub term: Option<Term>,
    pub since: Instant,
}

/// Where a node's agent is to go.
pub struct Move {
    pub controller: Controller,
    /// Present if this launcher is to run that controller.
    pub hosting: Option<Hosting>,
}

/// What a launcher knows beforehand.
#[derive(Clone)]
pub struct Origin {
    pub node: String,
    pub launcher: String,
    /// The job's first controller, as other nodes reach it.
    pub remote: Remote,
    /// How this node's agent reaches it.
    pub controller: Controller,
    /// The job, if it is known before any controller has been heard.
    pub job: Option<Uid>,
    /// Otherwise, the file that names it.
    pub pointer: Option<PathBuf>,
}

pub struct Succession<'a> {
    home: &'a Home,
    origin: &'a Origin,
    standby: Standby,
    /// The controller to which the agent has last been sent.
    following: Controller,
    complaint: Option<Complaint>,
    /// The job that has last been heard of. While this home is the job's, it is marked as alive there.
    job: Option<(Uid, Option<Liveness>)>,
    rescue: Option<Rescue<'a>>,
    look_at: Instant,
}

fn time(monotonic: Duration) -> Time {
    Time::default() + monotonic
}

impl<'a> Succession<'a> {
    pub fn new(home: &'a Home, origin: &'a Origin, rescue: Option<Rescue<'a>>) -> Succession<'a> {
        let (standby, following) = (Standby::default(), origin.controller.clone());
        Succession {
            home,
            origin,
            standby,
            following,
            complaint: None,
            job: None,
            rescue,
            look_at: Instant::now(),
        }
    }

    pub fn look_at(&self) -> Instant {
        self.look_at
    }

    pub fn handle_deposed(&mut self) {
        self.standby.handle_deposed(time(monotonic()));
    }

    /// Takes in what the agent knows, if a look is due. A node that `is_leaving` takes nothing over.
    pub fn look(&mut self, contact: Option<&Contact>, is_leaving: bool) -> Option<Move> {
        if Instant::now() < self.look_at {
            return None;
        }
        let Some(contact) = contact.filter(|contact| !contact.lease.is_zero()) else {
            self.look_at = Instant::now() + SEARCH_EVERY;
            let job =
                self.origin.job.clone().or_else(|| read_pointer(self.origin.pointer.as_ref()?))?;
            return self.follow(&Terms::of(self.home, &job).latest()?.1);
        };
        self.look_at = Instant::now() + beat_every(contact.lease);
        let terms = Terms::of(self.home, &contact.job);
        if self.job.as_ref().is_none_or(|(job, alive)| *job != contact.job || alive.is_none()) {
            let alive = terms.latest().and_then(|_| self.home.hold(&contact.job).ok());
            alive.iter().for_each(|_| terms.offer_standby());
            self.job = Some((contact.job.clone(), alive));
        }
        self.standby.handle_heard(time(contact.heard_at));
        if !self.standby.is_unheard(time(monotonic()), contact.lease) {
            self.complaint = None;
            self.rescue.iter_mut().for_each(Rescue::handle_heard);
            return None;
        }
        if self.job.as_ref().is_some_and(|(_, alive)| alive.is_none()) {
            return self.rescue.as_mut().filter(|_| !is_leaving)?.look(contact);
        }
        let (pulse, holder) = terms.latest()?;
        let (Holder::First { node } | Holder::Successor { node, .. }) = &holder else {
            return self.follow(&holder);
        };
        match self.standby.handle_pulse(time(monotonic()), contact.lease, pulse) {
            // A node on the controller's machine is lost with it.
            _ if contact.is_local || is_leaving => {}
            Verdict::Abstain => self.complaint = None,
            Verdict::Complain
                if self.complaint.as_ref().is_some_and(|own| own.term == pulse.term) => {}
            Verdict::Complain => {
                self.complaint = Some(terms.complain(pulse.term, &self.origin.launcher))
            }
            Verdict::Claim { silent_since } => {
                let silent_for = time(monotonic()) - silent_since;
                let predecessor = Predecessor { node: node.clone(), beat: pulse.beat, silent_for };
                return self.claim(&terms, pulse, predecessor, contact).ok()?;
            }
        }
        self.follow(&holder)
    }

    fn follow(&mut self, holder: &Holder) -> Option<Move> {
        let controller = match holder {
            Holder::Successor { host, port, .. } => self.origin.at(host, *port),
            Holder::First { .. } | Holder::Closed(_) => self.origin.controller.clone(),
        };
        let is_new = std::mem::replace(&mut self.following, controller.clone()) != controller;
        is_new.then_some(Move { controller, hosting: None })
    }

    fn claim(
        &mut self,
        terms: &Terms,
        pulse: Pulse,
        predecessor: Predecessor,
        contact: &Contact,
    ) -> io::Result<Option<Move>> {
        let first = &self.origin.remote;
        let (host, is_loopback) = match &*contact.address {
            "" if rendezvous::is_loopback(&first.host) => ("127.0.0.1".into(), true),
            "" => (host_name(), false),
            address => (address.to_owned(), false),
        };
        let (listeners, port) =
            Listeners::on_any_port(&contact.job, first.secret.clone(), is_loopback)?;
        let holder = Holder::Successor { node: self.origin.node.clone(), host, port };
        if !terms.claim(pulse.term + 1, &holder)? {
            return Ok(None);
        }
        self.complaint = None;
        say(&format!(
            "remuster: the controller on {} is lost, so {} takes over",
            predecessor.node, self.origin.node
        ));
        let term =
            Term { number: pulse.term + 1, lease: contact.lease, predecessor: Some(predecessor) };
        let hosting = Hosting {
            uid: contact.job.clone(),
            listeners: listeners.into(),
            term: Some(term),
            since: Instant::now(),
        };
        Ok(self.follow(&holder).map(|own| Move { hosting: Some(hosting), ..own }))
    }
}

impl Origin {
    /// Removes the pointer to a job that has ended.
    pub fn forget(&self, job: &Uid) {
        let own = self.pointer.iter().filter(|pointer| read_pointer(pointer).as_ref() == Some(job));
        own.for_each(|pointer| _ = std::fs::remove_file(pointer));
    }

    /// A controller of the same job at another address.
    pub fn at(&self, host: &str, port: u16) -> Controller {
        Controller {
            socket: None,
            remote: Some(Remote { host: host.to_owned(), port, ..self.remote.clone() }),
        }
    }
}

impl Hosting {
    /// The term for a controller that starts now. One that starts long after the takeover has nothing to wait for.
    pub fn term_now(&self) -> Option<Term> {
        let mut term = self.term.clone()?;
        term.predecessor.take_if(|_| self.since.elapsed() > 2 * validity(term.lease));
        Some(term)
    }

    /// Whether the signal is meant for this node alone, and another can take over.
    ///
    /// Kubernetes sends SIGTERM to each pod that it deletes. Elsewhere it is how a user ends the job.
    pub fn is_left_for(&self, home: &Home, signal: Signal) -> bool {
        signal == Signal::TERM
            && std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()
            && Terms::of(home, &self.uid).has_standby()
    }

    /// Says in the home how the job has ended, so that no node takes it over.
    pub fn close(&self, home: &Home, outcome: &Outcome) {
        if let Some(term) = &self.term {
            // If this fails, a successor finds out from the job's records.
            let closed = Holder::Closed(serde_json::to_string(outcome).ok());
            let _ = Terms::of(home, &self.uid).claim(term.number + 1, &closed);
        }
    }
}

fn read_pointer(pointer: &Path) -> Option<Uid> {
    std::fs::read_to_string(pointer).ok().map(Uid::from)
}

pub fn write_pointer(pointer: &Path, job: &Uid) -> io::Result<()> {
    write_whole(pointer, |mut file| file.write_all(job.as_bytes()))
}

/// Whether the last job at an endpoint goes on under another node's controller. If it does not, it never will.
///
/// A launcher at the endpoint asks this before it begins a new job, since its own machine may just have come back.
pub fn goes_on_elsewhere(home: &Home, pointer: &Path, lease: Duration) -> bool {
    let Some(terms) = read_pointer(pointer).map(|job| Terms::of(home, &job)) else { return false };
    let (mut seen, mut since) = (None, Instant::now());
    loop {
        let Some((pulse, Holder::First { .. } | Holder::Successor { .. })) = terms.latest() else {
            return false;
        };
        match seen.replace(pulse) {
            Some(before) if before == pulse => {}
            Some(before) if before.term == pulse.term => return true,
            _ => since = Instant::now(),
        }
        // Clocks differ, so a heartbeat that only looks old must also be seen to stand still.
        let is_long_over = since.elapsed() > 4 * beat_every(lease)
            && terms.beat_age(pulse.term).is_some_and(|age| age > 4 * lease);
        if (is_long_over || since.elapsed() > 2 * validity(lease))
            && terms.claim(pulse.term + 1, &Holder::Closed(None)).unwrap_or(true)
        {
            return false;
        }
        std::thread::sleep(beat_every(lease));
    }
}

/// Waits for the end of a job whose controller is on another node. An ending signal cancels the job. Returns `None`
/// if no node has said how it ended.
pub async fn await_end(
    home: &Home,
    job: &Uid,
    lease: Duration,
    signals: &mut Signals,
) -> Option<Outcome> {
    let (terms, mut seen, mut since) = (Terms::of(home, job), None, Instant::now());
    while since.elapsed() < 4 * validity(lease) {
        match terms.latest()? {
            (_, Holder::Closed(outcome)) => return serde_json::from_str(&outcome?).ok(),
            (pulse, _) if seen.replace(pulse) != Some(pulse) => since = Instant::now(),
            _ => {}
        }
        if let Ok(signal) = tokio::time::timeout(beat_every(lease), signals.next()).await
            && Signal::ENDING.contains(&signal)
            && let Ok(Some(listed)) = Database::open(home).and_then(|database| database.find(job))
        {
            let _ =
                ask_in_home(home, &listed.summary, &Question::Cancel { user: signal.to_string() });
            since = Instant::now();
        }
    }
    None
}
