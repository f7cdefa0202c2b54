//! The real core with a store, either of which a crash can separate from the other.

use std::collections::BTreeMap;

use remuster_core::health::Ledger;
use remuster_core::node::{NodeId, Order};
use remuster_core::record::Incident;
use remuster_core::spec::JobSpec;
use remuster_core::{Context, Effect, Job, Time};

pub struct Store {
    pub job: Job,
    pub incidents: BTreeMap<u32, Incident>,
    pub ledger: Ledger,
}

pub struct Controller {
    /// `None` while it is down.
    pub running: Option<(Job, Ledger)>,
    pub store: Store,
}

/// Where in the handling of an event the controller dies.
#[derive(Clone, Copy, PartialEq)]
pub enum Crash {
    BeforeStoring,
    /// After this many orders have left.
    AfterSending(usize),
}

impl Controller {
    pub fn new(spec: JobSpec, now: Time) -> Controller {
        Controller {
            running: None,
            store: Store {
                job: Job::new(spec, now),
                incidents: BTreeMap::new(),
                ledger: Ledger::default(),
            },
        }
    }

    pub fn start(&mut self, now: Time) {
        // Through JSON, as in the real store, so that whatever is not stored is really lost.
        let json = serde_json::to_string(&self.store.job).expect("a job can be stored");
        let mut job: Job = serde_json::from_str(&json).expect("a stored job can be read");
        job.handle_reloaded(now);
        self.running = Some((job, self.store.ledger.clone()));
    }

    /// Handles one event as the driver does, and returns the orders that leave.
    pub fn handle(
        &mut self,
        now: Time,
        crash: Option<Crash>,
        event: impl FnOnce(&mut Job, &mut Context<'_>),
    ) -> Vec<(NodeId, Order)> {
        let Some((job, ledger)) = &mut self.running else { return Vec::new() };
        event(job, &mut Context { now, ledger });
        let (mut orders, mut changed) = (Vec::new(), false);
        while let Some(effect) = job.poll_effect().filter(|_| crash != Some(Crash::BeforeStoring)) {
            match effect {
                Effect::Order { node, order } => orders.push((node, order)),
                Effect::Notice(_) => {}
                Effect::Save | Effect::Attempt(_) => changed = true,
                Effect::Incident(incident) => {
                    self.store.incidents.insert(incident.number, incident);
                    changed = true;
                }
            }
        }
        if changed {
            ledger.mark_stored();
            (self.store.job, self.store.ledger) = (job.clone(), ledger.clone());
        }
        if let Some(Crash::AfterSending(count)) = crash {
            orders.truncate(count);
        }
        self.running.take_if(|_| crash.is_some());
        orders
    }
}
