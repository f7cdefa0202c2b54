//! Holds the snapshots of this node's ranks, and replicas of one other node's.
//!
//! ```text
//! rank --copies--> buffer --replica--> next node's agent
//!                     `-----vote-----> first node's agent --verdict--> every agent
//! ```
//!
//! A node has room for two snapshots. One is *safe*: it is whole on every node, and replicated. The other is
//! being written. The safe one is given up only once the first node's agent has counted a vote from every
//! node for the next, so there is always one that can be restored.
//!
//! The work is done on a thread of its own, so that gigabytes in transit never delay the agent's loop.

mod buffer;
mod memory;
mod peers;
mod ranks;
mod replication;
mod restore;
mod store;
mod tally;
#[cfg(test)]
mod tests;

use std::io;
use std::net::TcpListener;
use std::sync::{Arc, Mutex, PoisonError};

use remuster_core::model::node::{Generation, Launch};
use remuster_core::model::snapshot::{Part, Schedule};
use remuster_protocol::secret::Tls;
use tokio::sync::watch;
use tokio::task::JoinSet;

use self::store::{Assignment, Store};
use self::tally::{Verdict, Vote};
use crate::c10d::Port;
use crate::config::Config;

/// The store, and a signal for all who wait for it to change.
#[derive(Default)]
struct Shared {
    store: Mutex<Store>,
    changed: watch::Sender<()>,
    /// The verdicts of the first node's agent, which are rarer than the votes that it counts.
    verdicts: watch::Sender<(Generation, Verdict)>,
}

impl Shared {
    fn read<T>(&self, look: impl FnOnce(&Store) -> T) -> T {
        look(&self.store.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn change<T>(&self, change: impl FnOnce(&mut Store) -> T) -> T {
        let result = change(&mut self.store.lock().unwrap_or_else(PoisonError::into_inner));
        self.changed.send_replace(());
        result
    }

    /// Counts a node's vote, on the first node.
    fn count(&self, generation: Generation, node_rank: u32, vote: Vote) {
        let verdict = self.change(|store| store.count(generation, node_rank, vote));
        if let Some(verdict) = verdict.map(|verdict| (generation, verdict)) {
            self.verdicts.send_if_modified(|last| std::mem::replace(last, verdict) != verdict);
        }
    }

    /// Waits until `look` finds something.
    async fn until<T>(&self, mut look: impl FnMut(&Store) -> Option<T>) -> T {
        let mut changed = self.changed.subscribe();
        loop {
            if let Some(found) = self.read(&mut look) {
                return found;
            }
            let _ = changed.changed().await;
        }
    }
}

/// The agent's handle on its snapshots.
pub struct Snapshots {
    shared: Arc<Shared>,
    /// Present if the job may have other nodes.
    port: Option<Port>,
    /// The id of the ranks' socket, until the thread has been started.
    socket_id: Option<u64>,
}

impl Snapshots {
    pub fn new(config: &Config, socket_id: u64) -> io::Result<Snapshots> {
        let has_peers = config.has_peers && config.tasks.is_none();
        let port = has_peers.then(|| Port::bind(&config.store.host, 0)).transpose()?;
        Ok(Snapshots { shared: Arc::default(), port, socket_id: Some(socket_id) })
    }

    pub fn port(&self) -> u16 {
        self.port.as_ref().map_or(0, Port::number)
    }

    /// Begins a generation in which this node has `ranks` ranks.
    pub fn begin(&mut self, launch: &Launch, ranks: u32) -> io::Result<()> {
        let instructions = launch.briefing.snapshots.clone();
        if instructions.schedule != Schedule::Off
            && let Some(socket_id) = self.socket_id.take()
        {
            self.start(socket_id, &launch.briefing.key)?;
        }
        let assignment = Assignment {
            generation: launch.generation,
            ranks: launch.first_rank..launch.first_rank + ranks,
            world_size: launch.world_size,
            node_rank: launch.node_rank,
            nodes: launch.nodes,
            instructions,
        };
        self.shared.change(|store| store.begin_generation(assignment));
        Ok(())
    }

    fn start(&self, socket_id: u64, key: &str) -> io::Result<()> {
        let ranks = ranks::bind(socket_id)?;
        let listeners: Vec<TcpListener> =
            self.port.as_ref().map_or(Ok(Vec::new()), Port::listeners)?;
        let (shared, tls) = (self.shared.clone(), Tls::of_credential(&format!("snapshots/{key}"))?);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let serve = async move {
            tokio::spawn(ranks::serve(ranks, shared.clone()));
            for listener in listeners {
                tokio::spawn(peers::serve(listener, tls.clone(), shared.clone()));
            }
            tokio::spawn(memory::watch(shared.clone()));
            follow_generations(shared, tls).await
        };
        std::thread::Builder::new()
            .name("snapshots".into())
            .spawn(move || runtime.block_on(serve))?;
        Ok(())
    }

    /// While the ranks do not run, nothing that the controller has been told of is overwritten.
    pub fn freeze(&self) {
        if self.shared.read(Store::is_open) {
            self.shared.change(Store::freeze);
        }
    }

    /// A rank has been killed for lack of memory, so snapshots must leave more of it free.
    pub fn handle_oom(&self) {
        self.shared.change(Store::raise_caution);
    }

    pub fn parts(&self) -> Vec<Part> {
        self.shared.read(Store::parts)
    }

    /// Takes what the user is to be told.
    pub fn take_notices(&self) -> Vec<String> {
        match self.shared.read(Store::has_notices) {
            true => self.shared.change(Store::take_notices),
            false => Vec::new(),
        }
    }
}

/// Runs the tasks of each generation until the next one begins.
async fn follow_generations(shared: Arc<Shared>, tls: Tls) {
    let (mut current, mut tasks) = (None, JoinSet::new());
    loop {
        let is_new = |assignment: &&Assignment| Some(assignment.generation) != current;
        let assignment = shared.until(|store| store.assignment().filter(is_new).cloned()).await;
        current = Some(assignment.generation);
        tasks.shutdown().await;
        tasks.spawn(replication::vote(shared.clone(), tls.clone(), assignment.clone()));
        let (shared, tls) = (shared.clone(), tls.clone());
        tasks.spawn(async move {
            restore::prepare(&shared, &tls, &assignment).await;
            replication::replicate(&shared, &tls, &assignment).await
        });
    }
}
