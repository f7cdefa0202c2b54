//! What accepted job files mean.

use std::time::Duration;

use remuster_core::model::manifest::*;
use remuster_core::model::record::{Class, Strategy};
use remuster_core::model::resources::{CPU, GPU, MEMORY, Resources};
use remuster_core::model::spec::{OnSick, Policy};

use super::*;

const CLASS: &str = "---\napiVersion: scheduling.k8s.io/v1\nkind: PriorityClass\nvalue: 7
preemptionPolicy: Never
metadata: {name: high, annotations: {yunikorn.apache.org/allow-preemption: 'false'}}";

fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn first_task(text: String) -> Task {
    manifest(text).tasks.remove(0)
}

#[test]
fn defaults_are_filled_in() {
    let job = |name: &str, replicas, recovery| {
        let container =
            Container { name: name.into(), command: vec!["x".into()], ..Container::default() };
        let pod = Pod { containers: vec![container], grace: seconds(30), ..Pod::default() };
        let (name, restarts_max) = ("default0".into(), Some(3));
        let tasks =
            vec![Task { name, replicas, processes: 1, restarts_max, pod, ..Task::default() }];
        Manifest {
            name: "j".into(),
            namespace: "default".into(),
            tasks,
            recovery,
            ..Manifest::default()
        }
    };
    assert_eq!(manifest(volcano("", "")), job("c", 0, None));
    let recovery = Recovery { warm: true, ..Recovery::default() };
    assert_eq!(manifest(remuster("", "")), job("main", 1, Some(recovery)));
}

#[test]
fn zero_is_unset_only_where_volcano_has_it_so() {
    let cases = [
        (volcano("maxRetry: 0", "maxRetry: 0"), None, Some(3)),
        (volcano("maxRetry: 5", "maxRetry: -1"), Some(5), None),
        (remuster("maxRetry: 0", "maxRetry: 0"), Some(1), Some(1)),
        (remuster("maxRetry: 2", "maxRetry: 4"), Some(2), Some(4)),
    ];
    for (text, runs, restarts) in cases {
        let job = manifest(&text);
        assert_eq!((job.runs_max, job.tasks[0].restarts_max), (runs, restarts), "{text}");
    }
    let job = manifest(volcano("minAvailable: 0, ttlSecondsAfterFinished: 0", "minAvailable: 0"));
    assert_eq!((job.min_available, job.tasks[0].min_available), (None, Some(0)));
    assert_eq!(job.ttl, Some(Duration::ZERO));
}

#[test]
fn a_pod_name_must_fit_at_the_highest_index() {
    let name = "j".repeat(59);
    for (replicas, fits) in [(0, true), (10, true), (11, false)] {
        assert_eq!(job::pod_name_fits(&name, "t", replicas), fits, "{replicas}");
    }
    let job = manifest(remuster("", "").replace("name: j", "generateName: run-"));
    assert_eq!((&*job.name, job.generate_name), ("run-", true));
}

#[test]
fn policies_dependencies_and_partitions() {
    let policies = "policies: [{events: PodFailed, event: Unknown, action: RestartJob, timeout: 10m}, \
                    {exitCode: 3, action: AbortJob}]";
    let job = manifest(tasks(
        policies,
        &[
            "name: a, dependsOn: {name: [b], iteration: any}",
            "name: b, replicas: 6, partitionPolicy: {totalPartitions: 3, partitionSize: 2, \
             minPartitions: 2, networkTopology: {mode: soft, highestTierAllowed: 1}}",
        ],
    ));
    let trigger = Trigger::Events(vec![Event::Unknown, Event::PodFailed]);
    let rules = [
        Rule { trigger, action: Action::RestartJob, timeout: Some(seconds(600)) },
        Rule { trigger: Trigger::ExitCode(3), action: Action::AbortJob, timeout: None },
    ];
    assert_eq!(job.policies, rules);
    assert_eq!(job.tasks[0].depends_on, Some(DependsOn { tasks: vec![1], any: true }));
    let topology = Some(Topology { label: "tier-1".into(), hard: false });
    assert_eq!(job.tasks[1].partitions, Some(Partitions { size: 2, topology }));
    assert_eq!(job.min_available(), 5);
}

#[test]
fn plugins_take_flags_and_imply_svc() {
    let plugins = |text| manifest(volcano(&format!("plugins: {{{text}}}"), "name: master")).plugins;
    let svc = |inject_hosts_env| Some(Svc { inject_hosts_env, ..Svc::default() });
    assert_eq!(plugins("env: "), Plugins { env: true, ..Plugins::default() });
    assert_eq!(plugins("mpi: [], svc: [--inject-hosts-env=false]").svc, svc(false));
    assert_eq!(plugins("tensorflow: []").tensorflow.map(|plugin| plugin.port), Some(2222));
    let read = plugins("pytorch: [--worker=w, -port, 99, --wait-master-enabled]");
    let (master, worker, wait_for_master) = ("master".into(), "w".into(), Some(seconds(300)));
    assert_eq!(read.pytorch, Some(Pytorch { master, worker, port: 99, wait_for_master }));
    assert_eq!(read.svc, svc(true));
}

#[test]
fn a_pod_needs_what_kubernetes_would_count() {
    let one = |name, resources| format!("{{name: {name}, command: [x], resources: {resources}}}");
    let a = one("a", "{requests: {cpu: 500m}, limits: {cpu: 2, memory: 1Ki}}");
    let b = one("b", "{requests: {cpu: 1, gpu: 0}}");
    let init = one("i", "{requests: {cpu: 1, memory: 1Mi}}");
    let cases = [
        (remuster("", "resources: {gpu: 8}"), Resources::from([(GPU, 8)])),
        (remuster("", "resources: {limits: {nvidia.com/gpu: '1'}}"), [(GPU, 1)].into()),
        (pod(&format!("containers: [{a}, {b}]")), [(CPU, 1500), (MEMORY, 1024)].into()),
        (
            pod(&format!(
                "containers: [{a}, {b}], initContainers: [{init}], overhead: {{cpu: 1m}}"
            )),
            [(CPU, 1501), (MEMORY, 1 << 20)].into(),
        ),
    ];
    for (text, resources) in cases {
        assert_eq!(manifest(&text).tasks[0].pod.resources, resources, "{text}");
    }
}

#[test]
fn containers_keep_their_command_variables_and_probe() {
    let shell = first_task(file(REMUSTER, "", "", "command: a | b"));
    assert_eq!(shell.pod.containers[0].command, ["sh", "-c", "a | b"]);
    let text = container(
        "args: [y], workingDir: /w, ports: [{name: web, containerPort: 80}], \
         readinessProbe: {httpGet: {port: web, path: up}, periodSeconds: 2}, env: [{name: A, value: 1}, \
         {name: B, valueFrom: {fieldRef: {fieldPath: metadata.name}}}, \
         {name: C, valueFrom: {secretKeyRef: {name: s}}}, \
         {name: D, valueFrom: {fieldRef: {fieldPath: \"metadata.labels['role']\"}}}]",
    );
    let text = text.replace("template: {", "template: {metadata: {labels: {role: ps}}, ");
    let check = Check::Http { port: 80, path: "/up".into() };
    let expected = Container {
        name: "c".into(),
        command: vec!["x".into(), "y".into()],
        env: vec![
            ("A".into(), Value::Text("1".into())),
            ("B".into(), Value::Field("metadata.name".into())),
            ("D".into(), Value::Text("ps".into())),
        ],
        working_dir: Some("/w".into()),
        readiness: Some(Probe {
            check,
            initial_delay: seconds(0),
            period: seconds(2),
            timeout: seconds(1),
        }),
    };
    assert_eq!(first_task(text).pod.containers, [expected]);
}

#[test]
fn recovery_is_on_unless_the_job_needs_plain_pods() {
    let cases = [
        (remuster("plugins: {env: []}", ""), true),
        (remuster("recovery: false", ""), false),
        (remuster("plugins: {tensorflow: []}", ""), false),
        (remuster("plugins: {tensorflow: []}, recovery: {}", ""), true),
        (tasks("", &["name: a", "dependsOn: {name: a}"]), false),
        (pod(&format!("{CONTAINER}, restartPolicy: OnFailure")), false),
        (pod(&format!("{CONTAINER}, initContainers: [{{name: i, command: [x]}}]")), false),
        (annotated(""), false),
        (annotated("remuster.dev/recovery: 'true'"), true),
        (annotated("remuster.dev/recovery: on"), true),
        (annotated("remuster.dev/recovery: 'off'"), false),
    ];
    for (text, is_on) in cases {
        assert_eq!(manifest(&text).recovery.is_some(), is_on, "{text}");
    }
    let job = manifest(annotated(
        "remuster.dev/recovery: '{\"spares\": 2}', remuster.dev/processes: '8'",
    ));
    assert_eq!((job.recovery.unwrap().spares, job.tasks[0].processes), (2, 8));
}

#[test]
fn recovery_fields_mean_what_the_flags_of_run_mean() {
    let recovery = |text: String| manifest(text).recovery.unwrap();
    let all = "maxRetry: 9, recovery: {spares: 1, maxRestarts: 2, refillAfter: 1m, hangTimeout: 90, \
               startupTimeout: 1h, timeout: 5s, strategies: [retry, dump], onSick: save-and-exit, \
               restartArgs: --from 'a b', warm: false, probes: [nvidia-smi], signatures: [{text: lost, class: node}]}";
    let mut read = recovery(remuster(all, ""));
    assert_eq!(read.policy.signatures.pop().map(|row| row.class), Some(Class::Node));
    let policy = Policy {
        restarts_max: Some(2),
        refill_after: seconds(60),
        hang_timeout: Some(seconds(90)),
        startup_timeout: Some(seconds(3600)),
        recovery_timeout: seconds(5),
        strategies: vec![Strategy::Retry, Strategy::Dump],
        on_sick: OnSick::SaveAndExit,
        restart_args: vec!["--from".into(), "a b".into()],
        ..Policy::default()
    };
    assert_eq!(
        read,
        Recovery { spares: 1, policy, warm: false, probes: vec!["nvidia-smi".into()], lease: None }
    );

    let policy =
        recovery(remuster("maxRetry: 3, recovery: {hangTimeout: off, strategies: exit}", ""))
            .policy;
    assert_eq!((policy.restarts_max, policy.hang_detection), (Some(2), false));
    assert_eq!(policy.on_sick, OnSick::Ignore);
    let slow = pod(&format!("{CONTAINER}, terminationGracePeriodSeconds: 120"));
    assert_eq!(recovery(slow).policy.grace, seconds(120));
}

#[test]
fn fields_labels_and_annotations_feed_the_scheduler() {
    let default = Scheduling::default;
    let queue = |name: &str| Scheduling { queue: Some(name.into()), ..default() };
    let topology =
        |hard| Scheduling { topology: Some(Topology { label: "rack".into(), hard }), ..default() };
    let hard = Scheduling { hard: true, reservation_timeout: seconds(60), ..default() };
    let high = Scheduling { priority: 7, may_preempt: false, preemptable: false, ..default() };
    let on_template = |metadata| volcano("", "replicas: 1").replace("template: {", metadata);
    let parameters = "placeholderTimeoutInSeconds=60 gangSchedulingStyle=Hard";
    let cases = [
        (volcano("queue: default", ""), queue("default")),
        (annotated("scheduling.volcano.sh/queue-name: a"), queue("a")),
        (
            on_template(
                "template: {metadata: {labels: {queue: a}, annotations: {yunikorn.apache.org/queue: b}}, ",
            ),
            queue("b"),
        ),
        (
            annotated(&format!("yunikorn.apache.org/schedulingPolicyParameters: {parameters}")),
            hard.clone(),
        ),
        (remuster("gang: {timeout: 1m, style: Hard}", ""), hard),
        (
            annotated("volcano.sh/preemptable: 'false'"),
            Scheduling { preemptable: false, ..default() },
        ),
        (remuster("priority: 7, preemptable: false, preemptionPolicy: Never", ""), high.clone()),
        (volcano("priorityClassName: high", "") + CLASS, high),
        (
            volcano("priorityClassName: low", "") + CLASS,
            Scheduling { priority_class: Some("low".into()), ..default() },
        ),
        (volcano("networkTopology: {highestTierName: rack}", ""), topology(true)),
        (remuster("topology: {label: rack, mode: soft}", ""), topology(false)),
    ];
    for (text, scheduling) in cases {
        assert_eq!(manifest(&text).scheduling, scheduling, "{text}");
    }
    assert_eq!(
        manifest(annotated("scheduling.volcano.sh/group-min-member: '1'")).min_available(),
        1
    );
    let priorities = [
        (remuster("", "priority: -2"), -2),
        (on_template("template: {metadata: {annotations: {volcano.sh/task-priority: '5'}}, "), 5),
        (pod(&format!("{CONTAINER}, priorityClassName: high")) + CLASS, 7),
    ];
    for (text, priority) in priorities {
        assert_eq!(first_task(text).priority, priority);
    }
}

#[test]
fn what_cannot_be_honoured_is_named_in_few_warnings() {
    let two = "containers: [{name: a, command: [x]}, {name: b, command: [x]}]";
    let cases = [
        (container("image: i, tty: true, volumeMounts: []"), "ignores image, tty (line 4);"),
        (tasks("", &["image: a", "image: b"]), "tasks[0].image: the local backend ignores image;"),
        (pod(&format!("{CONTAINER}, affinity: {{podAffinity: {{}}}}")), "ignores affinity"),
        (
            container("env: [{name: A, valueFrom: {secretKeyRef: {key: k}}}]"),
            "ignores secretKeyRef",
        ),
        (remuster("plugins: {ssh: [], ray: }", ""), "the ssh plugin, the ray plugin"),
        (remuster("volumes: [{mountPath: /a, volumeClaimName: c}]", ""), "ignores volumes"),
        (remuster("", "resources: {ephemeral-storage: 1Gi}"), "ignores ephemeral-storage"),
        (remuster("", "args: [/etc/volcano/ps.host]"), "VC_<TASK>_HOSTS"),
        (remuster("", "resources: {memory: 512m}"), "write Mi"),
        (pod(&format!("{CONTAINER}, priorityClass: a")), "did you mean `priorityClassName`"),
        (pod(&format!("{CONTAINER}, priorityClassName: a")), "no PriorityClass `a`"),
        (remuster("policies: [{event: PodPending, action: AbortJob}]", ""), "add `timeout"),
        (
            annotated("remuster.dev/recovery: on").replace(CONTAINER, two),
            "only its first container",
        ),
        (volcano("", ""), "no pods"),
    ];
    for (text, expected) in cases {
        assert_only(&accepted(text).warnings, expected);
    }
}

#[test]
fn a_container_with_no_command_is_valid_but_cannot_run_here() {
    let job = accepted(pod("containers: [{name: c, image: i, args: [a]}]")).jobs.remove(0);
    assert_only(&job.unrunnable, "containers[0].command: only the image knows");
    assert!(job.manifest.tasks[0].pod.containers[0].command.is_empty());
}
