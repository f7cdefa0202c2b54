//! ModelServices, and the Graph Engine's resource file.

use std::time::Duration;

use remuster_core::model::service::{Head, Service};
use remuster_formats::job::Target;
use remuster_formats::resource_file::{self, Node};

use super::*;

fn service(spec: &str, stage: &str) -> String {
    let heading = "apiVersion: remuster.dev/v1alpha1\nkind: ModelService\nmetadata: {name: s}";
    format!("{heading}\nspec: {{stages: [{{name: a, command: [x], {stage}}}], {spec}}}\n")
}

fn settings(spec: &str, stage: &str) -> Service {
    manifest(service(spec, stage)).service.unwrap()
}

#[test]
fn stages_become_tasks_and_the_routers_come_last() {
    let text = service("routers: 3", "replicas: 2, image: i");
    let counts = |target| {
        let job = job::parse_for(target, "", text.as_bytes()).unwrap().jobs.remove(0);
        let tasks =
            job.manifest.tasks.iter().map(|task| format!("{} {}", task.name, task.replicas));
        (tasks.collect::<Vec<_>>().join(", "), job.unrunnable.len())
    };
    assert_eq!(counts(Target::Local), ("a 2, router 1".into(), 0));
    assert_eq!(counts(Target::Kubernetes), ("a 2, router 3".into(), 0));
    assert_eq!(counts(Target::Slurm).1, 1);
}

#[test]
fn settings_are_read_as_people_write_them() {
    let cases = [
        ("9000", "127.0.0.1:9000"),
        ("':9000'", "127.0.0.1:9000"),
        ("'0.0.0.0:80'", "0.0.0.0:80"),
        ("'http://localhost:81/'", "localhost:81"),
        ("'[::]:82'", "[::]:82"),
    ];
    for (text, address) in cases {
        assert_eq!(settings(&format!("listen: {text}"), "").listen(), address);
    }
    let own = settings("requests: {deadline: 10s, maxBody: 1MB}, head: n0", "probe: health");
    assert_eq!(
        (own.hang_timeout, own.requests.body_bytes_max),
        (Duration::from_secs(5), 1_000_000)
    );
    assert_eq!(own.head, Some(Head { node: "n0".into(), device: None }));
    assert_eq!(own.stages[0].probe.as_deref(), Some("/health"));
    assert!(!settings("recovery: {degrade: off}", "").degrade);
}

#[test]
fn each_mistake_gets_one_error() {
    let plain = service("", "");
    let cases = [
        (plain.replace("ModelService", "Modelservice"), "did you mean `ModelService`?"),
        (plain.replace("v1alpha1", "v1"), "unknown version"),
        (plain.replace("stages", "stage"), "did you mean `stages`?"),
        (plain.replace("name: a, ", ""), "name the stage"),
        (plain.replace("name: a", "name: router"), "the service's own routers"),
        (plain.replace("name: s", &format!("name: {}", "s".repeat(57))), "-router-0` is over 63"),
        (service("", "}, {name: a, command: [y]"), "two stages named `a`"),
        (service("", "replicas: 0"), "stages[0].replicas"),
        (service("", "probe: 'http://x/health'"), "give only the path"),
        (service("", "path: '/a b'"), "stages[0].path"),
        (service("listen: 'localhost'", ""), "write HOST:PORT"),
        (service("listen: '::1:80'", ""), "write HOST:PORT"),
        (service("listen: 70000", ""), "from 1 to 65535"),
        (service("requests: {maxBody: 2Gi}", ""), "from 1 to 1Gi"),
        (service("recovery: {hangTimeout: 1ms}", ""), "the least is 100ms"),
        (service("recovery: {spares: 1}", ""), "unknown field `spares`"),
        (service("head: {device: 0}", ""), "name the node"),
    ];
    for (text, expected) in cases {
        assert_only(&errors(text), expected);
    }
    let late = service("requests: {deadline: 5s}, recovery: {hangTimeout: 5s}", "");
    assert_only(&accepted(late).warnings, "only after the deadline");
}

#[test]
fn the_published_schema_is_current() {
    let published = include_str!("../../../../docs/service.schema.json");
    let published: serde_json::Value = serde_json::from_str(published).unwrap();
    assert!(
        published == job::service_schema(),
        "see `remuster check --schema --kind ModelService`"
    );
}

const RESOURCES: &str = r#"{"cluster": [{"nodes_topology": {"protocol": "TCP:200Gbps"}, "cluster_nodes": [
  {"node_id": 7, "node_type": "box", "ipaddr": "192.0.2.11", "port": 2509, "item_list": []},
  {"node_id": 2, "node_type": "box", "ipaddr": "192.0.2.10", "port": 2509, "is_local": true, "new": 1,
   "item_list": [{"item_id": 0, "device_id": 4, "ipaddr": "198.51.100.1"},
                 {"item_id": 1, "device_id": 5, "ipaddr": "198.51.100.2"}]}]}],
 "item_def": [{"item_type": "npu", "memory": "[DDR:64GB]"}]}"#;

#[test]
fn a_resource_file_gives_addresses_and_physical_devices() {
    let node =
        |address: &str, devices: &[u32]| Node { address: address.into(), devices: devices.into() };
    let saved_on_windows =
        format!("\u{feff}{}", RESOURCES.replace('\n', "\r\n").replace("  ", "\t"));
    for text in [RESOURCES, &saved_on_windows] {
        assert!(resource_file::is_resource_file(text.as_bytes()));
        let nodes = resource_file::parse("", text.as_bytes()).unwrap();
        assert_eq!(nodes, [node("192.0.2.10", &[4, 5]), node("192.0.2.11", &[])]);
    }
}

#[test]
fn no_slip_in_a_resource_file_looks_like_a_fault() {
    let cases = [
        ("cluster_nodes", "cluster_node", "cluster_nodes"),
        ("\"item_list\": []", "\"itemlist\": []", "item_list"),
        ("\"item_list\": []", "\"item_list\": null", "item_list"),
        ("\"item_list\": []", "\"item_list\": {}", "expected a list"),
        ("\"device_id\": 5", "\"deviceid\": 5", "device_id"),
        ("\"device_id\": 5", "\"device_id\": 4", "two devices with the id 4"),
        ("\"ipaddr\": \"192.0.2.11\"", "\"ip_addr\": \"192.0.2.11\"", "ipaddr"),
        ("192.0.2.11", "192.0.2.10", "two nodes at `192.0.2.10`"),
        ("TCP", "UDP", "unknown protocol"),
        (RESOURCES, " ", "it is empty"),
    ];
    for (good, bad, expected) in cases {
        let parsed = resource_file::parse("", RESOURCES.replace(good, bad).as_bytes());
        assert_only(&parsed.expect_err(bad), expected);
    }
    for length in 1..RESOURCES.len() {
        assert!(resource_file::parse("", &RESOURCES.as_bytes()[..length]).is_err(), "{length}");
    }
}
