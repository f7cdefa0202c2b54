//! Takes in the faults that monitors outside remuster report, and tells the jobs that they hit.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use remuster_core::Time;
use remuster_core::health::reported::{Kept, ReportedFault};
use remuster_core::health::{State, Subject};
use remuster_formats::mindcluster::public::{Assertion, Claims, NodeKey};

use super::{Backend, Engine};

/// A fault lasts at least this long, even if it is withdrawn at once.
const LIFE_MIN: Duration = Duration::from_secs(5);
/// Each sender may send this many requests at once, and then one a second.
const BURST: u32 = 100;
const PUBLIC_FAULTS_MAX: usize = 50_000;
/// The node label that holds the serial number by which a monitor may name a node.
pub const SERIAL_NUMBER: &str = "product-serial-number";

#[derive(Debug, PartialEq)]
pub enum PublicRefusal {
    Invalid(String),
    TooMany(String),
}

#[derive(Default)]
pub(super) struct PublicFaults {
    /// When each fault began, and when it ends if that is known, by node and source.
    faults: BTreeMap<(String, String), (Time, Option<Time>)>,
    /// For each sender, when it will have its whole burst again.
    rested_at: BTreeMap<String, Time>,
    /// The nodes and devices that were quarantined when jobs were last told.
    out: BTreeSet<Subject>,
}

impl<B: Backend> Engine<B> {
    /// Takes the public faults of a gRPC call, after checking the sender's address and rate limit.
    pub(super) fn take_public(
        &mut self,
        claims: Claims,
        peer: Option<IpAddr>,
    ) -> Result<(), PublicRefusal> {
        let (now, sender) = (self.clock.now(), &claims.sender);
        if peer.zip(self.backend.cluster()).is_some_and(|(peer, cluster)| !cluster.may_report(peer))
        {
            let why = "pods may report faults only from the namespaces of --fault-namespace";
            return Err(PublicRefusal::Invalid(why.into()));
        }
        let rested_at = self.public_faults.rested_at.entry(sender.clone()).or_default();
        if *rested_at - now > Duration::from_secs(u64::from(BURST) - 1) {
            return Err(PublicRefusal::TooMany(format!("{sender} may send one request a second")));
        }
        *rested_at = now.max(*rested_at) + Duration::from_secs(1);
        self.take_claims(claims)
    }

    pub(super) fn take_claims(
        &mut self,
        Claims { sender, all }: Claims,
    ) -> Result<(), PublicRefusal> {
        let now = self.clock.now();
        let mut taken =
            Err(PublicRefusal::Invalid("no node or device that it names is known".into()));
        let mut touched: BTreeMap<(String, String), Vec<ReportedFault>> = BTreeMap::new();
        for claim in all {
            let node = match &claim.node {
                NodeKey::Name(name) => self.backend.node(name),
                NodeKey::Serial(serial) => {
                    self.backend.nodes().find(|node| node.labels.get(SERIAL_NUMBER) == Some(serial))
                }
            };
            let Some(node) = node.map(|node| node.name.clone()) else { continue };
            let names = |ids: Vec<u32>| {
                ids.into_iter().filter_map(|id| self.backend.device(&node, id)).map(Some).collect()
            };
            let devices: Vec<Option<String>> = claim.devices.map_or(vec![None], names);
            if devices.is_empty() {
                continue;
            }
            let key = (node, format!("{sender} as {}", claim.fault_id));
            let (faults, ends) =
                (&mut self.public_faults.faults, claim.assertion != Assertion::Occur);
            if faults.len() >= PUBLIC_FAULTS_MAX && !faults.contains_key(&key) && !ends {
                taken = Err(PublicRefusal::TooMany(format!("{PUBLIC_FAULTS_MAX} faults are open")));
                break;
            }
            taken = Ok(());
            let recovers = claim.assertion == Assertion::Recover;
            let (since, until) =
                faults.entry(key.clone()).or_insert((if recovers { Time(0) } else { now }, None));
            *until = ends.then(|| *since + LIFE_MIN);
            let (level, code) = (claim.level, claim.code);
            let reported_fault =
                |device| ReportedFault { device, level, code: code.clone(), since: now };
            touched
                .entry(key)
                .or_default()
                .extend(devices.into_iter().filter(|_| !recovers).map(reported_fault));
        }
        let said = touched.iter().filter(|(_, all)| !all.is_empty());
        self.take_reported_faults(
            said.map(|((node, source), all)| (source.clone(), node.clone(), all.clone())).collect(),
        );
        for key @ (node, source) in touched.keys() {
            self.ledger.keep_reported_faults(source, node, self.public_faults.faults[key].1);
            self.offer_node(node);
        }
        self.expire_publics();
        taken
    }

    pub(super) fn restore_publics(&mut self) {
        for (node, Kept { source, reported_fault, until }) in self.ledger.restore_reported_faults()
        {
            self.public_faults.faults.insert((node, source), (reported_fault.since, until));
        }
    }

    pub(super) fn expire_publics(&mut self) {
        let now = self.clock.now();
        let over = self
            .public_faults
            .faults
            .extract_if(.., |_, (_, until)| until.is_some_and(|at| at <= now));
        let over = over.map(|((node, source), _)| (source, node, Vec::new())).collect();
        self.take_reported_faults(over);
    }

    /// Takes in reports, each of which is a source, a node, and all the faults that the source now sees there.
    pub(super) fn take_reported_faults(&mut self, all: Vec<(String, String, Vec<ReportedFault>)>) {
        let mut fresh: BTreeMap<String, Vec<(ReportedFault, String)>> = BTreeMap::new();
        for (source, node, reported_faults) in all {
            let news =
                self.ledger.set_reported_faults(self.clock.now(), &source, &node, reported_faults);
            let serious =
                news.into_iter().filter(|reported_fault| reported_fault.level.evidence().is_some());
            fresh.entry(node).or_default().extend(serious.map(|reported_fault| {
                let why = reported_fault.describe(&source);
                (reported_fault, why)
            }));
        }
        // The scheduler must know of the faults before any job asks it for a replacement.
        fresh.keys().for_each(|node| self.offer_node(node));
        self.tell_jobs(&fresh);
    }

    /// Tells the jobs that have managers of what other evidence has put out of use.
    pub(super) fn review_managed(&mut self) {
        let now = self.clock.now();
        let out =
            self.ledger.entries().filter(|(_, health)| health.state(now) == State::Quarantined);
        let out: BTreeSet<Subject> = out.map(|(subject, _)| subject.clone()).collect();
        let changed = out.symmetric_difference(&self.public_faults.out);
        let nodes = changed.map(|subject| (subject.node.clone(), Vec::new())).collect();
        self.public_faults.out = out;
        self.tell_jobs(&nodes);
    }

    /// Tells the jobs on these nodes of faults. A gang hears only of those given here, each with its evidence.
    fn tell_jobs(&mut self, nodes: &BTreeMap<String, Vec<(ReportedFault, String)>>) {
        if nodes.is_empty() {
            return;
        }
        let mut hit = BTreeSet::new();
        for job in self.index.jobs().map(|entry| &entry.job).filter(|job| job.has_pods()) {
            let used = job.placements().into_iter().map(|(_, place)| place.node);
            let used = used.filter(|node| nodes.contains_key(node));
            hit.extend(used.map(|node| (job.uid().to_owned(), node)));
        }
        for (uid, node) in hit {
            self.feed(&uid, |entry, cx| entry.job.handle_reported(cx, &node, &nodes[&node]));
        }
        self.tend_cluster(true);
    }
}
