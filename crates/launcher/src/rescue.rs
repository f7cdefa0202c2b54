//! Ends a job that has lost its controller's node, where the other nodes cannot read its records.
//!
//! They cannot go on, since nothing would keep two controllers apart. But their snapshot is worth saving. So they
//! gather at the *deputy* that the controller has named, which runs a controller for that alone.

use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use remuster_agent::heartbeat::{Contact, monotonic};
use remuster_core::LaunchedJob;
use remuster_core::model::address;
use remuster_core::model::spec::{JobSpec, Nodes};
use remuster_store::{Home, Runner, wall_clock};

use crate::error::say;
use crate::plan::Host;
use crate::rendezvous::{self, Listeners};
use crate::succession::{Move, Origin};

/// How long after the end of its lease a node still waits for its controller alone.
const PATIENCE: Duration = Duration::from_secs(15);
/// A controller whose machine is up may only be slow, and its launcher replaces a frozen one within a minute.
const PATIENCE_WHILE_ACCEPTING: Duration = Duration::from_secs(120);
/// After that, it tries the deputy and the controller in turn, each for this long.
const TURN: Duration = Duration::from_secs(2);
/// The deputy waits for a few turns, so that all survivors have joined.
const GATHER_FOR: Duration = Duration::from_secs(6);

pub struct Rescue<'a> {
    home: &'a Home,
    origin: &'a Origin,
    /// The job as this node's own flags describe it.
    spec: &'a JobSpec,
    /// When the agent was last sent somewhere, and whether that was the deputy.
    turn: Option<(Instant, bool)>,
    /// The deputy's listener, on the port that the controller had.
    listener: Option<TcpListener>,
    host: Option<Host>,
    /// Whether the controller's port still took connections when its silence became too long.
    port_accepts: Option<bool>,
}

fn accepts(host: &str, port: u16) -> bool {
    let mut addresses = (host, port).to_socket_addrs().into_iter().flatten();
    addresses.any(|address| TcpStream::connect_timeout(&address, TURN / 2).is_ok())
}

impl<'a> Rescue<'a> {
    pub fn new(home: &'a Home, origin: &'a Origin, spec: &'a JobSpec) -> Rescue<'a> {
        Rescue { home, origin, spec, turn: None, listener: None, host: None, port_accepts: None }
    }

    pub fn handle_heard(&mut self) {
        (self.listener, self.port_accepts) = (None, None);
    }

    /// Call this while the agent does not hear its controller.
    pub fn look(&mut self, contact: &Contact) -> Option<Move> {
        let silence = monotonic().saturating_sub(contact.heard_at).saturating_sub(contact.lease);
        if silence < PATIENCE
            || contact.deputy.is_empty()
            || contact.is_local
            || self.host.is_some()
        {
            return None;
        }
        let first = &self.origin.remote;
        if *self.port_accepts.get_or_insert_with(|| accepts(&first.host, first.port))
            && silence < PATIENCE_WHILE_ACCEPTING
        {
            return None;
        }
        let deputy = self.origin.at(&contact.deputy, self.origin.remote.port);
        if contact.deputy == contact.address {
            let hosting = self.host(contact)?.hosting.clone();
            return Some(Move { controller: deputy, hosting: Some(hosting) });
        }
        let was_at_deputy = match self.turn {
            Some((since, _)) if since.elapsed() < TURN => return None,
            turn => turn.is_some_and(|(_, is_at_deputy)| is_at_deputy),
        };
        self.turn = Some((Instant::now(), !was_at_deputy));
        let controller = if was_at_deputy { self.origin.controller.clone() } else { deputy };
        Some(Move { controller, hosting: None })
    }

    fn host(&mut self, contact: &Contact) -> Option<&Host> {
        let first = &self.origin.remote;
        if self.listener.is_none() {
            self.listener = rendezvous::listen(None, first.port).ok();
        }
        // A node that knocks has lost the controller too, which shows that this one is not merely cut off.
        let is_witnessed = |listener: &mut TcpListener| {
            !contact.needs_witness
                || listener.set_nonblocking(true).and_then(|()| listener.accept()).is_ok()
        };
        let remote = Some((self.listener.take_if(is_witnessed)?, first.secret.clone()));
        let reason = format!(
            "the controller at {} was lost, and no node could take over, since they share no REMUSTER_HOME",
            address::join(&first.host, first.port)
        );
        say(&format!("remuster: {reason}; saving what can be saved"));
        let nodes =
            Nodes { join_timeout: GATHER_FOR, lease: contact.lease, ..self.spec.nodes.clone() };
        let spec = JobSpec { uid: contact.job.clone(), nodes, ..self.spec.clone() };
        let job = LaunchedJob::rescuing(spec, wall_clock(), reason);
        let host = Host::record(
            job,
            Runner::Command,
            Listeners { local: Vec::new(), remote },
            None,
            self.home,
        );
        Some(self.host.insert(host.ok()?))
    }
}
