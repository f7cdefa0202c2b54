//! What a server needs to take a job up again, as it is kept in the job's status.

use std::borrow::Cow;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use miniz_oxide::deflate::compress_to_vec_zlib;
use miniz_oxide::inflate::decompress_to_vec_zlib_with_limit;
use remuster_core::Job;
use remuster_core::model::record::Summary;
use remuster_core::{Effect, Time};
use remuster_store::Changes;
use remuster_store::state::Versioned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::versions::Versions;
use crate::needs::Needs;

/// A record begins with its version and a colon. Then comes JSON, through zlib and base64.
const VERSION: u32 = 2;
/// This replaces the job's key in a record, which anyone who can read the job can see.
const KEY_PLACEHOLDER: &str = "<the job's key>";
const UNPACKED_BYTES_MAX: usize = 256 << 20;
/// How many attempts, and how many incidents, a record keeps. A Kubernetes object holds at most 1.5 MiB.
const HISTORY_MAX: usize = 50;
const FINISHED_PODS_MAX: usize = 500;
const DETAIL_BYTES_MAX: usize = 4096;
/// How many of an incident's victims, and of its nodes, a record keeps.
const INVOLVED_MAX: usize = 128;
/// Even with a TTL of 0, a job stays for long enough that `remuster wait` sees how it ended.
pub const TTL_MIN: Duration = Duration::from_secs(2);

/// This is stored: fields may be added, with a default, but never renamed or removed.
#[derive(Serialize, Deserialize)]
pub struct Record<'a> {
    pub summary: Summary,
    pub history: Cow<'a, Changes>,
    pub expires_at: Option<Time>,
    /// What is needed to resume the job, until it is over.
    pub live: Option<Live<'a>>,
}

#[derive(Serialize, Deserialize)]
pub struct Live<'a> {
    #[serde(rename = "lifecycle")]
    pub job: Versioned<Cow<'a, Job>>,
    /// The spec as it was accepted, whatever has been edited since.
    pub spec: Cow<'a, Value>,
    pub needs: Cow<'a, [Needs]>,
    #[serde(default)]
    pub versions: Cow<'a, Versions>,
}

impl<'a> Live<'a> {
    pub fn of(job: &'a Job, spec: &'a Value, needs: &'a [Needs]) -> Live<'a> {
        Live {
            job: Versioned(Cow::Borrowed(job)),
            spec: Cow::Borrowed(spec),
            needs: needs.into(),
            versions: Cow::default(),
        }
    }
}

impl<'a> Record<'a> {
    pub fn of(
        mut summary: Summary,
        history: &'a Changes,
        expires_at: Option<Time>,
        live: Option<Live<'a>>,
    ) -> Record<'a> {
        if live.is_some() {
            // These are as large as the job, which has them too.
            (summary.ranks, summary.pods) = Default::default();
        }
        Record { summary, history: Cow::Borrowed(history), expires_at, live }
    }

    pub fn to_json(&self) -> String {
        let json = serde_json::to_string(self).unwrap_or_default();
        match &self.live {
            Some(live) => json.replace(&live.job.0.submission().key, KEY_PLACEHOLDER),
            None => json,
        }
    }

    /// Decodes a record. It also returns the JSON, as [`Record::to_json`] made it.
    pub fn unpack(packed: &str, key: &str) -> Result<(String, Record<'a>), String> {
        let json = unpack(packed)?;
        let record = serde_json::from_str(&json.replace(KEY_PLACEHOLDER, key));
        Ok((json, record.map_err(|error| format!("it is damaged ({error})"))?))
    }
}

pub fn pack(json: &str) -> String {
    format!("{VERSION}:{}", STANDARD.encode(compress_to_vec_zlib(json.as_bytes(), 6)))
}

pub fn unpack(packed: &str) -> Result<String, String> {
    let is_known = |(version, _): &(&str, &str)| version.parse().is_ok_and(|n: u32| n <= VERSION);
    let (_, text) =
        packed.split_once(':').filter(is_known).ok_or("a later remuster has written it")?;
    let bytes = STANDARD.decode(text).ok();
    let bytes =
        bytes.and_then(|bytes| decompress_to_vec_zlib_with_limit(&bytes, UNPACKED_BYTES_MAX).ok());
    Ok(bytes.and_then(|bytes| String::from_utf8(bytes).ok()).ok_or("it is damaged")?)
}

pub fn remember(history: &mut Changes, effect: &Effect) {
    match effect {
        Effect::Attempt(attempt) => drop(history.attempts.insert(attempt.attempt, attempt.clone())),
        Effect::Incident(incident) => {
            let mut incident = incident.clone();
            for detail in incident.detail.iter_mut() {
                *detail = remuster_core::text::end(detail, DETAIL_BYTES_MAX).to_owned();
            }
            incident.victims.truncate(INVOLVED_MAX);
            incident.nodes.truncate(INVOLVED_MAX);
            history.incidents.insert(incident.number, incident);
        }
        Effect::PodFinished(pod) => history.pods.push((pod.replica_id(), Some(pod.clone()))),
        Effect::PodReset(replica_id) => history.pods.retain(|(other, _)| other != replica_id),
        _ => {}
    }
    if history.pods.len() > FINISHED_PODS_MAX {
        history.pods.remove(0);
    }
    if history.attempts.len() > HISTORY_MAX {
        history.attempts.pop_first();
    }
    if history.incidents.len() > HISTORY_MAX {
        history.incidents.pop_first();
    }
}

#[test]
fn a_record_of_the_first_format_opens_whole() {
    let status = include_str!("../../../../tests/fixtures/status-1.json");
    let status: super::status::Status = serde_json::from_str(status).unwrap();
    let (_, record) = Record::unpack(&status.record, "key").unwrap();
    let Live { job: Versioned(lifecycle), spec, needs, .. } = record.live.unwrap();
    let job = lifecycle.summary();
    assert_eq!((job.attempts, job.retries_used, job.retries_left, job.ranks.len()), (2, 1, 2, 2));
    assert_eq!((&*lifecycle.submission().key, lifecycle.pod_orders().count()), ("key", 2));
    assert_eq!(record.history.incidents[&1].evidence, status.last_incident["rank 1: ".len()..]);
    assert!(spec["recovery"] == true && needs[0].avoids[0].matches(&needs[0]));
    assert_eq!(Record::unpack("3:", "key").err().unwrap(), "a later remuster has written it");
}
