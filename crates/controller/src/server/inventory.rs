//! Applies a resource file, and says when the services that it has hit have recovered.

use std::collections::BTreeSet;

use remuster_core::Job;
use remuster_core::health::Subject;
use remuster_core::model::id::Uid;
use remuster_core::model::service::State;
use remuster_formats::resource_file::Node;
use tokio::sync::oneshot;

use super::api::Refusal;
use super::handle::Reply;
use super::{Backend, Engine};

/// What a resource file has led to.
#[derive(Debug, Default)]
pub struct InventoryChange {
    pub lost: Vec<Subject>,
    pub regained: Vec<Subject>,
    /// The name of each service that it has touched, with why that has failed, if it has.
    pub services: Vec<(String, Option<String>)>,
    /// The names of those that had failed before, and that it has not helped.
    pub still_failed: Vec<String>,
}

/// The engine has the change, and this tells what comes of it.
pub struct Awaited(pub(super) oneshot::Receiver<Result<InventoryChange, Refusal>>);

impl Awaited {
    /// Once the services that it has hit answer again, or have failed. `None` if the engine stops.
    pub async fn outcome(self) -> Option<InventoryChange> {
        self.0.await.ok()?.ok()
    }
}

pub(super) struct PendingReload {
    outcome: InventoryChange,
    /// The UIDs of the services that are awaited.
    awaited: Vec<Uid>,
    /// Those that had failed before, and count only if it lets them start again.
    failed: Vec<Uid>,
    reply: Reply<InventoryChange>,
}

impl<B: Backend> Engine<B> {
    /// What `earlier` has, and `listed` has not, is faulty. It is safe to repeat.
    pub(super) fn reload_inventory(
        &mut self,
        earlier: &[Node],
        listed: &[Node],
        reply: Reply<InventoryChange>,
    ) {
        let now = self.clock.now();
        let (mut known, present) = (self.backend.identify(earlier), self.backend.identify(listed));
        self.backend.reload_inventory(listed);
        // A cluster may have nodes that the file has never listed. One machine has no others.
        if self.backend.cluster().is_none() {
            for (_, place) in self.index.jobs().flat_map(|entry| entry.job.placements()) {
                let devices = place.devices.into_iter().map(Some).chain([None]);
                known.extend(devices.map(|device| Subject { node: place.node.clone(), device }));
            }
        }
        let absent = self.ledger.entries().filter(|(_, health)| health.is_absent());
        let absent: BTreeSet<Subject> = absent.map(|(subject, _)| subject.clone()).collect();
        // A node that is missing stands for its devices.
        let is_first =
            |own: &&Subject| own.device.is_none() || present.contains(&Subject::node(&own.node));
        let lost = known.difference(&present).filter(is_first);
        let (lost, regained): (Vec<_>, Vec<_>) =
            (lost.cloned().collect(), absent.intersection(&present).cloned().collect());
        lost.iter().for_each(|subject| self.ledger.mark_absent(now, subject.clone()));
        regained.iter().for_each(|subject| self.ledger.release(now, subject.clone()));

        let failed =
            self.services_where(|job| matches!(job.service_state(), Some((State::Failed, _))));
        let nodes: BTreeSet<&String> = known.union(&present).map(|subject| &subject.node).collect();
        nodes.into_iter().for_each(|node| self.offer_node(node));
        self.review_services();
        let awaited = self.services_where(|job| job.is_hit_by(&lost));
        let outcome = InventoryChange { lost, regained, ..InventoryChange::default() };
        self.pending_reloads.push(PendingReload { outcome, awaited, failed, reply });
    }

    fn services_where(&self, test: impl Fn(&Job) -> bool) -> Vec<Uid> {
        let passes = |uid: &&Uid| self.index.get(uid).is_ok_and(|entry| test(&entry.job));
        self.services.iter().filter(passes).cloned().collect()
    }

    /// Each service that is awaited answers again, or fails by its deadline at the latest.
    pub(super) fn answer_reloads(&mut self) {
        for mut own in std::mem::take(&mut self.pending_reloads) {
            let job = |uid: &Uid| self.index.get(uid).ok().map(|entry| &entry.job);
            for uid in std::mem::take(&mut own.failed) {
                let Some(job) = job(&uid).filter(|_| !own.awaited.contains(&uid)) else { continue };
                match job.service_state() {
                    Some((State::Failed, _)) => {
                        own.outcome.still_failed.push(job.manifest().name.clone())
                    }
                    _ => own.awaited.push(uid),
                }
            }
            own.awaited.retain(|uid| {
                let Some(job) = job(uid) else { return false };
                let failure = match job.service_state() {
                    Some((State::Failed, reason)) => reason,
                    Some((State::Stopped, _)) => job.reason().or(Some("it has stopped")),
                    _ if job.has_recovered() => None,
                    // It has never answered, so it has no deadline to go by.
                    Some((State::Starting, _)) if !job.is_whole() => Some("it waits for capacity"),
                    _ => return true,
                };
                own.outcome.services.push((job.manifest().name.clone(), failure.map(Into::into)));
                false
            });
            match own.awaited.is_empty() {
                true => drop(own.reply.send(Ok(own.outcome))),
                false => self.pending_reloads.push(own),
            }
        }
    }
}
