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
    /// The name of each affected service, with the reason if it has failed.
    pub services: Vec<(String, Option<String>)>,
    /// The names of the services that had failed before the change, and still have.
    pub still_failed: Vec<String>,
}

/// The pending outcome of a change to the resource file.
pub struct Awaited(pub(super) oneshot::Receiver<Result<InventoryChange, Refusal>>);

impl Awaited {
    /// Waits until the affected services answer again or have failed. Returns `None` if the engine stops.
    pub async fn outcome(self) -> Option<InventoryChange> {
        self.0.await.ok()?.ok()
    }
}

pub(super) struct PendingReload {
    outcome: InventoryChange,
    /// The UIDs of the services that are awaited.
    awaited: Vec<Uid>,
    /// The services that had already failed. They are awaited only if the change lets them start again.
    failed: Vec<Uid>,
    reply: Reply<InventoryChange>,
}

impl<B: Backend> Engine<B> {
    /// Marks as faulty the nodes and devices that are in `earlier` but not in `listed`. It is safe to repeat.
    pub(super) fn reload_inventory(
        &mut self,
        earlier: &[Node],
        listed: &[Node],
        reply: Reply<InventoryChange>,
    ) {
        let now = self.clock.now();
        let (mut known, present) = (self.backend.identify(earlier), self.backend.identify(listed));
        self.backend.reload_inventory(listed);
        // A cluster may have nodes that the file has never listed. The local backend has only the listed ones.
        if self.backend.cluster().is_none() {
            for (_, place) in self.index.jobs().flat_map(|entry| entry.job.placements()) {
                let devices = place.devices.into_iter().map(Some).chain([None]);
                known.extend(devices.map(|device| Subject { node: place.node.clone(), device }));
            }
        }
        let absent = self.ledger.entries().filter(|(_, health)| health.is_absent());
        let absent: BTreeSet<Subject> = absent.map(|(subject, _)| subject.clone()).collect();
        // The devices of a missing node are not listed separately.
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

    /// Answers each reload whose services have all recovered or failed. Their deadlines bound the wait.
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
                    // The service has never answered, so it has no deadline to wait for.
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
