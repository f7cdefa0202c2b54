//! Keeps what faults have cost in the cluster, where it outlives the jobs, their archived reports and this server.
//!
//! Each day that has had faults is a ConfigMap in the server's namespace.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use remuster_controller::wall_clock;
use remuster_core::Time;
use remuster_store::{Database, Loss};
use serde_json::json;
use tokio::task::spawn_blocking;

use crate::Settings;
use crate::api::{Api, Failure, Kind, Patch};
use crate::jobs::record::{pack, unpack};
use crate::objects::Object;
use crate::registry::ObjectList;

const LABEL: &str = "remuster.dev/costs";
const KEY: &str = "losses";
const DAY_MS: u64 = 86_400_000;
const DAYS_KEPT: u64 = 366;
/// A recovery is taken to be over within this many days, so that earlier days need not be compared again.
const DAYS_OPEN: u64 = 7;
/// A day keeps this many rows, the costliest. That is some 100 KB, so a year stays far below etcd's quota.
const LOSSES_MAX: usize = 5000;
const WRITE_EVERY: Duration = Duration::from_secs(2);

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

struct Keeper {
    api: Api,
    settings: Arc<Settings>,
    /// What the cluster has of each open day. It is `None` until that has been read.
    stored: Option<BTreeMap<u64, String>>,
    /// The first day that is still compared with the cluster's copy.
    first_day: u64,
    /// The days whose copy cannot be read, and so must not be overwritten.
    unreadable: Vec<u64>,
    /// The home's database, and its revision when all of it was last in the cluster.
    synced: Option<(Database, i64)>,
}

/// Loads the cluster's costs into the home, and from then on stores the home's there.
pub async fn keep(api: Api, settings: Arc<Settings>) {
    let first_day = today().saturating_sub(DAYS_KEPT);
    let mut keeper =
        Keeper { api, settings, stored: None, first_day, unreadable: Vec::new(), synced: None };
    let mut has_warned = false;
    loop {
        match keeper.turn().await {
            Err(error) if !std::mem::replace(&mut has_warned, true) => {
                (keeper.settings.log)(&format!(
                    "WARNING: the costs of faults are not stored in the cluster for now: {error}"
                ))
            }
            Err(_) => {}
            Ok(()) => has_warned = false,
        }
        tokio::time::sleep(WRITE_EVERY).await;
    }
}

fn today() -> u64 {
    wall_clock().0 / DAY_MS
}

fn name(day: u64) -> String {
    format!("remuster-costs-{day}")
}

fn by_day(database: &Database, first_day: u64) -> Result<Vec<(u64, String)>> {
    let mut losses = database.losses(Time(first_day * DAY_MS))?;
    let days = losses.chunk_by_mut(|one, other| one.at / DAY_MS == other.at / DAY_MS);
    let packed = days.map(|own| {
        own.sort_by_key(|loss| Reverse(loss.gpu_ms));
        let json = serde_json::to_string(&own[..own.len().min(LOSSES_MAX)])?;
        Ok((own[0].at / DAY_MS, json))
    });
    packed.collect()
}

impl Keeper {
    async fn turn(&mut self) -> Result<()> {
        if self.stored.is_none() {
            self.stored = Some(self.load().await?);
        }
        let (home, first_day, synced) =
            (self.settings.home.clone(), self.first_day, self.synced.take());
        let changed = spawn_blocking(move || -> Result<_> {
            let (database, known) = match synced {
                Some((database, revision)) => (database, Some(revision)),
                None => (Database::open(&home)?, None),
            };
            let revision = database.revision()?;
            let days =
                if known == Some(revision) { Vec::new() } else { by_day(&database, first_day)? };
            Ok((days, (database, revision)))
        });
        let (days, synced) = changed.await??;
        for (day, json) in days {
            if !self.unreadable.contains(&day)
                && self.stored.get_or_insert_default().get(&day) != Some(&json)
            {
                self.write(day, &json).await?;
                self.stored.get_or_insert_default().insert(day, json);
            }
        }
        self.synced = Some(synced);
        // Once a day, the days that have become too old are deleted.
        if self.first_day < today() - DAYS_OPEN {
            self.prune().await?;
            self.first_day = today() - DAYS_OPEN;
            self.stored.get_or_insert_default().retain(|&day, _| day >= self.first_day);
        }
        Ok(())
    }

    async fn list(&mut self) -> Result<Vec<(u64, Object)>> {
        let all = Kind::CONFIG_MAP.all_in(&self.settings.namespace);
        let maps: ObjectList = self.api.get(&format!("{all}?labelSelector={LABEL}")).await?;
        let dated = |map: Object| Some((map.metadata.labels.get(LABEL)?.parse().ok()?, map));
        Ok(maps.items.into_iter().filter_map(dated).collect())
    }

    async fn load(&mut self) -> Result<BTreeMap<u64, String>> {
        let (mut stored, mut losses) = (BTreeMap::new(), Vec::<Loss>::new());
        for (day, map) in self.list().await? {
            let read = unpack(map.data.get(KEY).map_or("", |own| own))
                .ok()
                .and_then(|json| Some((serde_json::from_str::<Vec<Loss>>(&json).ok()?, json)));
            let Some((own, json)) = read else {
                let name = name(day);
                (self.settings.log)(&format!(
                    "WARNING: the ConfigMap {name} cannot be read, so that day's costs are neither shown nor stored; delete it"
                ));
                self.unreadable.push(day);
                continue;
            };
            losses.extend(own);
            stored.insert(day, json);
        }
        let home = self.settings.home.clone();
        spawn_blocking(move || Database::open(&home)?.add_losses(&losses)).await??;
        Ok(stored)
    }

    async fn write(&mut self, day: u64, json: &str) -> Result<()> {
        let namespace = &self.settings.namespace;
        let metadata = json!({"name": name(day), "labels": {LABEL: day.to_string()}});
        let map = json!({"metadata": metadata, "data": {KEY: pack(json)}});
        match self
            .api
            .patch(&Kind::CONFIG_MAP.path(namespace, &name(day)), Patch::Merge, &map)
            .await
        {
            Err(failure) if failure.code == Failure::NOT_FOUND => {
                self.api.post(&Kind::CONFIG_MAP.all_in(namespace), &map).await?
            }
            answer => answer?,
        };
        Ok(())
    }

    async fn prune(&mut self) -> Result<()> {
        for (_, map) in self.list().await?.into_iter().filter(|(day, _)| day + DAYS_KEPT < today())
        {
            self.api.delete(&map.metadata.path(Kind::CONFIG_MAP), &map.metadata.uid, None).await?;
        }
        Ok(())
    }
}
