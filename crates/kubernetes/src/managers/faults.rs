//! The ConfigMaps in which MindCluster's agents, and any other monitor, tell of faults.

use std::collections::HashMap;
use std::time::Duration;

use remuster_controller::server::cluster::News;
use remuster_core::Time;
use remuster_core::model::id::Uid;
use remuster_formats::mindcluster::public::Assertion;
use remuster_formats::mindcluster::{nodes, public};

use crate::api::Kind;
use crate::keys::short_hash;
use crate::objects::Object;
use crate::outbox::Tone;
use crate::site::Site;
use crate::watch::Change;

/// A new server ignores a one-off fault in a ConfigMap that is older than this.
const ONCE_AGE_MAX: Duration = Duration::from_secs(60);

/// For each ConfigMap's UID, a hash of its last data and, if it is about one node, its source and that node.
#[derive(Default)]
pub struct FaultMaps(HashMap<Uid, (String, Option<(String, String)>)>);

impl FaultMaps {
    pub fn handle(&mut self, site: &mut Site, change: Change<Object>) {
        let map = match change {
            Change::Put(map) => map,
            Change::Gone(uid) => {
                let about = self.0.remove(&uid).and_then(|(_, about)| about);
                return site.news.extend(
                    about.map(|(source, node)| News::ReportedFaults(source, node, Vec::new())),
                );
            }
        };
        let (settings, meta) = (site.settings.clone(), &map.metadata);
        let Some(recover) = settings.recover.as_ref() else { return };
        let hash = short_hash(&format!("{:?}", map.data));
        let before = self.0.get(&meta.uid);
        if !recover.trusts(&settings.namespace, &meta.namespace)
            || before.is_some_and(|(own, _)| *own == hash)
        {
            return;
        }
        let is_first_sight = before.is_none();
        let (_, about) = self.0.entry(meta.uid.clone()).insert_entry((hash, None)).into_mut();
        let mut kinds = nodes::KINDS.iter();
        let kind = kinds.find_map(|kind| Some((meta.name.strip_prefix(kind.0)?, kind)));
        let read = match (kind, map.data.get(public::KEY)) {
            (Some((node, &(_, key, source, read))), _) => {
                *about = Some((source.to_owned(), node.to_owned()));
                let text = map.data.get(key).ok_or_else(|| format!("it has no key {key}"));
                let free = text.as_ref().map(|text| nodes::free_devices(text)).unwrap_or_default();
                if !free.is_empty() {
                    site.npus.get_mut().handle_list(node, free);
                }
                let all = text.and_then(|text| read(text, site.now));
                all.map(|all| News::ReportedFaults(source.to_owned(), node.to_owned(), all))
            }
            (None, Some(text)) => {
                let request = serde_json::from_str(text).map_err(|error| error.to_string());
                request.and_then(|request: public::Request| {
                    let is_old = site.now - Time(request.timestamp.max(0) as u64) > ONCE_AGE_MAX;
                    let mut claims = request.check(&recover.rules)?;
                    claims.all.retain(|own| {
                        own.assertion != Assertion::Once || !(is_old && is_first_sight)
                    });
                    Ok(News::Public(claims))
                })
            }
            (None, None) => return,
        };
        match read {
            Ok(news) => site.news.push(news),
            Err(why) => {
                let text = format!("it is not used, so what it had said stands: {why}");
                site.outbox.event(
                    site.now,
                    (Kind::CONFIG_MAP, meta),
                    Tone::Warning,
                    "Invalid",
                    &text,
                )
            }
        }
    }
}
