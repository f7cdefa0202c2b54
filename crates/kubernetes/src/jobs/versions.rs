//! The specs of a service's versions. The core decides which one runs, and knows only what a manifest shows of it.

use std::collections::BTreeMap;
use std::sync::Arc;

use remuster_core::model::manifest::Manifest;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Taken;
use super::intake::without_counts;
use crate::needs::Needs;

/// This is stored in a job's record.
#[derive(Clone, Serialize, Deserialize)]
pub struct Version {
    pub spec: Value,
    pub needs: Vec<Needs>,
}

/// The versions besides the one that runs, by revision: the one to roll back to, and the latest that was accepted.
pub type Versions = BTreeMap<u32, Version>;

fn revision(manifest: &Manifest) -> u32 {
    manifest.service.as_ref().map_or(0, |service| service.revision)
}

impl Taken {
    /// The latest revision that was accepted, with its spec. After a rollback, another one runs.
    pub(super) fn latest(&self) -> (u32, &Value) {
        let own = (revision(&self.pod_builder.manifest), &*self.pod_builder.spec);
        let other = self.versions.last_key_value().filter(|(last, _)| **last > own.0);
        other.map_or(own, |(last, version)| (*last, &version.spec))
    }

    /// Gives `wanted` the next revision, and also each stage whose pods it changes.
    pub(super) fn add_version(&mut self, wanted: &mut Manifest, version: Version) {
        let next = self.latest().0 + 1;
        let Some(service) = &mut wanted.service else { return };
        let [old, new] = [&*self.pod_builder.spec, &version.spec].map(without_counts);
        let pods_of = |spec: &Value, position: usize| {
            let mut stage = spec["stages"][position].clone();
            stage.as_object_mut().map(|stage| stage.remove("concurrency"));
            (stage, spec["volumes"].clone())
        };
        service.revision = next;
        for (position, stage) in service.stages.iter_mut().enumerate() {
            stage.revision =
                if pods_of(&old, position) == pods_of(&new, position) { 0 } else { next };
        }
        self.versions.insert(next, version);
    }

    /// The needs of each task's pods in this version of the job.
    pub(super) fn needs_of(&self, manifest: &Manifest) -> &[Needs] {
        self.versions.get(&revision(manifest)).map_or(&self.needs, |version| &version.needs)
    }

    /// Makes the job's further pods as `manifest` has them.
    pub(super) fn follow(&mut self, manifest: &Manifest) {
        if self.pod_builder.manifest == *manifest {
            return;
        }
        let (latest, pod_builder) = (self.latest().0, Arc::make_mut(&mut self.pod_builder));
        if let Some(Version { spec, needs }) = self.versions.remove(&revision(manifest)) {
            let spec = Arc::unwrap_or_clone(std::mem::replace(&mut pod_builder.spec, spec.into()));
            let needs = std::mem::replace(&mut self.needs, needs);
            self.versions.insert(revision(&pod_builder.manifest), Version { spec, needs });
        }
        pod_builder.manifest.clone_from(manifest);
        let previous = manifest.previous.as_deref().map(revision);
        self.versions.retain(|&own, _| own == latest || Some(own) == previous);
    }
}
