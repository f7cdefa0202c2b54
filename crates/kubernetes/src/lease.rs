//! Leader election by a Lease. No two clocks are compared: a candidate times how long it has seen
//! the Lease unchanged.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease as LeaseObject;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::api::{Answer, Api, Failure, Kind, Patch, parse};

const DURATION: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(2);
/// The leader stops writing this long before another may begin.
const MARGIN: Duration = Duration::from_secs(3);
/// A call that hangs must not use up the whole lease.
const CALL_TIMEOUT: Duration = Duration::from_secs(3);
const LOOK_EVERY: Duration = Duration::from_millis(500);
/// The annotation with the address to which agents connect to reach the holder.
const ADDRESS: &str = "remuster.dev/address";

pub struct Lease {
    pub api: Api,
    pub namespace: String,
    pub name: String,
    /// Only one process at a time has this identity, so one that restarts need not wait for its own Lease.
    pub identity: String,
    pub address: String,
    pub log: fn(&str),
}

pub struct Won {
    lease: LeaseObject,
    pub until: watch::Sender<Instant>,
    /// The address of the previous leader, if it did not release the Lease by itself.
    pub deposed: Option<String>,
}

impl Won {
    /// A number that grows with each change of leader.
    pub fn term(&self) -> u64 {
        term(&self.lease)
    }
}

fn holder(lease: &LeaseObject) -> &str {
    lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()).unwrap_or_default()
}

fn term(lease: &LeaseObject) -> u64 {
    let transitions = lease.spec.as_ref().and_then(|spec| spec.lease_transitions);
    transitions.unwrap_or(0).unsigned_abs().into()
}

fn now() -> String {
    format!("{:.6}", Timestamp::now())
}

async fn in_time<T>(call: impl Future<Output = Answer<T>>) -> Answer<T> {
    timeout(CALL_TIMEOUT, call).await.unwrap_or(Err(Failure::new(0, "no answer came in time")))
}

impl Lease {
    /// Waits until this process holds the Lease. It fails only if the API server refuses for good.
    pub async fn acquire(&self) -> Answer<Won> {
        let (mut seen, mut shown): (Option<(String, Instant)>, _) = (None, String::new());
        loop {
            let asked_at = Instant::now();
            let news = match in_time(self.try_acquire(&mut seen)).await {
                Ok(Ok((lease, deposed))) => {
                    let until = watch::Sender::new(asked_at + DURATION - MARGIN);
                    return Ok(Won { lease, until, deposed });
                }
                Ok(Err(leader)) => format!("standing by, as {leader} leads"),
                Err(failure) if failure.code == Failure::CONFLICT => shown.clone(),
                Err(failure) if failure.is_transient() => {
                    // The leader could not renew either, and gets its whole time again.
                    seen = None;
                    format!("waiting for the API server: {failure}")
                }
                Err(failure) => return Err(failure),
            };
            if news != shown {
                (self.log)(&news);
                shown = news;
            }
            sleep(LOOK_EVERY).await;
        }
    }

    /// Returns the Lease and the deposed leader's address, or else the identity of the current holder.
    async fn try_acquire(
        &self,
        seen: &mut Option<(String, Instant)>,
    ) -> Answer<Result<(LeaseObject, Option<String>), String>> {
        let claim = |term: u64| {
            json!({
                "metadata": {"name": self.name, "annotations": {ADDRESS: self.address}},
                "spec": {
                    "holderIdentity": self.identity, "leaseDurationSeconds": DURATION.as_secs(),
                    "acquireTime": now(), "renewTime": now(), "leaseTransitions": term,
                },
            })
        };
        let lease: LeaseObject = match self.api.get(&self.path()).await {
            Err(failure) if failure.code == Failure::NOT_FOUND => {
                let made = self.api.post(&Kind::LEASE.all_in(&self.namespace), &claim(0)).await?;
                return Ok(Ok((parse(&made)?, None)));
            }
            found => found?,
        };
        let version = &lease.metadata.resource_version.clone().unwrap_or_default();
        seen.take_if(|(seen, _)| seen != version);
        let (_, since) = seen.get_or_insert((version.clone(), Instant::now()));
        let is_held = !["", &self.identity].contains(&holder(&lease));
        if is_held && since.elapsed() < DURATION {
            return Ok(Err(holder(&lease).to_owned()));
        }
        let term = term(&lease) + 1;
        let address = lease.metadata.annotations.as_ref().and_then(|all| all.get(ADDRESS));
        let deposed = address.filter(|_| is_held).cloned();
        Ok(Ok((self.write(&lease, claim(term)).await?, deposed)))
    }

    /// Renews the Lease until another holds it, and returns that holder. With no API server, nobody can lead.
    pub async fn keep(&self, won: &mut Won) -> String {
        let mut failing = false;
        loop {
            sleep(if failing { LOOK_EVERY } else { RENEW_EVERY }).await;
            let asked_at = Instant::now();
            let renewal = json!({"spec": {"renewTime": now()}});
            match in_time(self.write(&won.lease, renewal)).await {
                Ok(lease) => {
                    won.lease = lease;
                    won.until.send_replace(asked_at + DURATION - MARGIN);
                    if std::mem::take(&mut failing) {
                        (self.log)("the Lease is being renewed again");
                    }
                }
                // An earlier renewal may have succeeded though its answer was lost.
                Err(failure) if failure.is_stale() => {
                    match in_time(self.api.get(&self.path())).await {
                        Ok(lease) if holder(&lease) == self.identity => won.lease = lease,
                        Ok(lease) => return holder(&lease).to_owned(),
                        Err(failure) if failure.is_stale() => return String::new(),
                        Err(_) => {}
                    }
                }
                Err(failure) if !std::mem::replace(&mut failing, true) => (self.log)(&format!(
                    "WARNING: the Lease cannot be renewed ({failure}); ranks are still recovered, but no pod changes"
                )),
                Err(_) => {}
            }
        }
    }

    /// Releases the Lease, so that another server can lead at once.
    pub async fn release(&self, won: Won) {
        drop(won.until);
        let release = json!([
            {"op": "test", "path": "/spec/holderIdentity", "value": self.identity},
            {"op": "remove", "path": "/spec/holderIdentity"},
        ]);
        let _ = in_time(self.api.patch(&self.path(), Patch::Json, &release)).await;
    }

    async fn write(&self, lease: &LeaseObject, mut patch: Value) -> Answer<LeaseObject> {
        patch["metadata"]["resourceVersion"] = lease.metadata.resource_version.clone().into();
        parse(&self.api.patch(&self.path(), Patch::Merge, &patch).await?)
    }

    fn path(&self) -> String {
        Kind::LEASE.path(&self.namespace, &self.name)
    }
}

/// Whether a leader with this much of its lease left has missed its renewals.
pub fn is_overdue(until: Instant) -> bool {
    until + MARGIN + 2 * RENEW_EVERY < Instant::now() + DURATION
}
