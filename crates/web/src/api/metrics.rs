//! Prometheus metrics, taken from the engine at each scrape.

use crate::api::Refused;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Caller;
use axum::Extension;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use remuster_controller::server::cluster::Right;
use remuster_core::model::cost::Costs;
use remuster_core::model::record::{Kind, Phase};
use remuster_core::model::resources::{CPU, Resources};
use remuster_core::model::service;
use remuster_core::{Time, health};

use super::Shared;
use remuster_controller::server::{ServiceSurvey, Survey};

type Labels = Vec<(&'static str, String)>;
type Samples = Vec<(Labels, f64)>;

/// Counters of the GPU time that faults have cost since the server started.
pub(super) struct Losses {
    since: Time,
    /// By node, by queue and by kind.
    families: [Family<Labels, Counter<f64, AtomicU64>>; 3],
}

impl Losses {
    pub fn new() -> Losses {
        Losses { since: remuster_controller::wall_clock(), families: Default::default() }
    }

    fn register(&self, registry: &mut Registry, survey: &Survey, costs: &Costs) {
        let nodes = survey.nodes.iter().map(|node| node.name.clone()).collect();
        let leaves = survey.queues.queues.iter().filter(|queue| queue.leaf);
        let queues = leaves.map(|queue| queue.path.clone()).collect();
        let lists: [(_, _, Vec<String>, _); 3] = [
            ("node_lost_gpu_seconds", "node", nodes, &costs.nodes),
            ("queue_lost_gpu_seconds", "queue", queues, &costs.queues),
            (
                "lost_gpu_seconds",
                "kind",
                Kind::ALL.map(|kind| kind.to_string()).into(),
                &costs.causes,
            ),
        ];
        for (family, (name, label, known, costs)) in self.families.iter().zip(lists) {
            let counted =
                costs.iter().filter_map(|own| Some((own.name.clone()?, own.cost.lost_gpu_seconds)));
            for (value, seconds) in known.into_iter().map(|value| (value, 0.0)).chain(counted) {
                // A fault may later be put down to another cause, and a counter that fell would seem to be reset.
                let counter = family.get_or_create(&escaped(vec![(label, value)]));
                // The bits of positive floats are in the order of their values.
                counter.inner().fetch_max(f64::to_bits(seconds), Ordering::Relaxed);
            }
            registry.register(name, format!("GPU time lost to faults, by {label}"), family.clone());
        }
    }
}

pub(super) async fn render(
    State(api): Shared,
    Extension(who): Extension<Caller>,
) -> Result<impl IntoResponse, Refused> {
    who.require(Right::SeeJobs { namespace: None }).await?;
    let (survey, since) = (api.handle.survey().await?, api.losses.since);
    let mut registry = registry(&survey);
    // The other metrics matter most when the store cannot be read.
    let costs = api.read_within(None, move |database| database.costs(since)).await;
    api.losses.register(&mut registry, &survey, &costs.unwrap_or_default());
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = encode(&mut text, &registry);
    Ok(([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
}

fn registry(survey: &Survey) -> Registry {
    let Survey { queues, nodes, counts, .. } = survey;
    let phases = with_zeros(&survey.phases, [Phase::Pending, Phase::Running]);
    let ended = [Phase::Completed, Phase::Aborted, Phase::Terminated, Phase::Failed];
    let mut states = with_zeros(&BTreeMap::new(), health::State::ALL);
    let offered = || nodes.iter().filter(|node| node.capacity.is_some());
    offered().for_each(|node| *states.entry(node.state.to_string()).or_default() += 1);
    let bad_devices = nodes.iter().filter(|node| node.device.is_some()).count();
    let of_queues = queues.queues.iter().flat_map(|queue| {
        let kinds = [
            ("used", &queue.used),
            ("pending", &queue.pending),
            ("guaranteed", &queue.guaranteed),
            ("max", &queue.max),
        ];
        kinds
            .into_iter()
            .flat_map(|(kind, amounts)| resources(("queue", &queue.path), kind, amounts))
    });
    let in_queues = queues.queues.iter().flat_map(|queue| {
        let counts = [("running", queue.running), ("waiting", queue.waiting)];
        counts.map(|(state, count)| {
            (vec![("queue", queue.path.clone()), ("state", state.into())], count as f64)
        })
    });
    let of_nodes = offered().flat_map(|node| {
        let kinds = ["used", "capacity"].into_iter().zip(node.used.iter().chain(&node.capacity));
        kinds.flat_map(|(kind, amounts)| resources(("node", &node.name), kind, amounts))
    });
    let [in_state, instances, waiting, requests] = of_services(&survey.services);
    let gauges = [
        ("service_state", "1 for the state that each service is in", in_state),
        ("service_instances", "Instances of each stage that are wanted, and ready", instances),
        ("service_waiting", "Requests that wait for an instance", waiting),
        ("jobs", "Jobs that have not ended or are suspended", by("phase", &phases)),
        ("nodes", "Nodes by their health", by("state", &states)),
        ("devices_out", "Devices that are out of use", alone(bad_devices as u64)),
        ("queue_jobs", "Jobs in each queue", in_queues.collect()),
        ("queue_resources", "Cores, bytes and devices of each queue", of_queues.collect()),
        ("node_resources", "Cores, bytes and devices of each node", of_nodes.collect()),
        (
            "queue_file_errors",
            "Errors that keep the queue file from being used",
            alone(queues.problems.len() as u64),
        ),
        (
            "store_writable",
            "1 if the last write to the store succeeded",
            alone(survey.store_error.is_none().into()),
        ),
    ];
    let counters = [
        ("service_requests", "Requests by what became of them, at each router", requests),
        ("jobs_submitted", "Jobs that were accepted", alone(counts.submitted)),
        ("jobs_ended", "Jobs that have ended", by("phase", &with_zeros(&counts.ended, ended))),
        ("incidents", "Faults", by("kind", &with_zeros(&counts.incidents, Kind::ALL))),
        ("pods_created", "Pods that were started", alone(counts.pods_created)),
    ];
    let mut registry = Registry::with_prefix("remuster");
    for (name, help, samples) in gauges {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for (labels, value) in samples {
            family.get_or_create(&escaped(labels)).set(value);
        }
        registry.register(name, help, family);
    }
    for (name, help, samples) in counters {
        let family = Family::<Labels, Counter>::default();
        for (labels, value) in samples {
            family.get_or_create(&escaped(labels)).inc_by(value as u64);
        }
        registry.register(name, help, family);
    }
    registry
}

fn of_services(services: &[ServiceSurvey]) -> [Samples; 4] {
    let [mut states, mut instances, mut waiting, mut requests] = <[Samples; 4]>::default();
    for ServiceSurvey { namespace, name, summary, traffic } in services {
        let labels = |more: &[(&'static str, &str)]| -> Labels {
            let all = [("namespace", &**namespace), ("service", name)].into_iter();
            all.chain(more.iter().copied()).map(|(key, value)| (key, value.to_owned())).collect()
        };
        states.extend(service::State::ALL.map(|state| {
            (labels(&[("state", &state.to_string())]), f64::from(state == summary.state))
        }));
        for stage in &summary.stages {
            instances.extend([("wanted", stage.replicas), ("ready", stage.ready)].map(
                |(kind, count)| (labels(&[("stage", &stage.name), ("kind", kind)]), count.into()),
            ));
        }
        for (router, own) in traffic {
            waiting.push((labels(&[("router", router)]), own.waiting as f64));
            let outcomes = [
                ("answered", own.answered),
                ("refused", own.refused),
                ("failed", own.failed),
                ("replayed", own.replayed),
                ("continued", own.continued),
                ("cut", own.cut),
            ];
            requests.extend(outcomes.map(|(outcome, count)| {
                (labels(&[("router", router), ("outcome", outcome)]), count as f64)
            }));
        }
    }
    [states, instances, waiting, requests]
}

/// Adds a zero for each key, since a series that begins at its first event would hide that from `increase()`.
fn with_zeros(
    counts: &BTreeMap<String, u64>,
    keys: impl IntoIterator<Item = impl ToString>,
) -> BTreeMap<String, u64> {
    keys.into_iter().map(|key| (key.to_string(), 0)).chain(counts.clone()).collect()
}

fn alone(value: u64) -> Samples {
    vec![(Vec::new(), value as f64)]
}

fn by(label: &'static str, counts: &BTreeMap<String, u64>) -> Samples {
    counts.iter().map(|(key, &count)| (vec![(label, key.clone())], count as f64)).collect()
}

fn resources(owner: (&'static str, &str), kind: &str, amounts: &Resources) -> Samples {
    let sample = |(name, amount): (&str, u64)| {
        let labels = vec![
            (owner.0, owner.1.to_owned()),
            ("resource", name.to_owned()),
            ("kind", kind.to_owned()),
        ];
        (labels, amount as f64 / if name == CPU { 1000.0 } else { 1.0 })
    };
    amounts.iter().map(sample).collect()
}

/// Escapes label values, which the library would write as they are.
fn escaped(labels: Labels) -> Labels {
    let escape =
        |value: String| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    labels.into_iter().map(|(name, value)| (name, escape(value))).collect()
}
