//! Each mistake in a job file gets one error, which names the field or the remedy.

use super::*;

#[track_caller]
fn assert_refused<const N: usize>(cases: [(String, &str); N]) {
    for (text, expected) in cases {
        assert_only(&errors(text), expected);
    }
}

#[test]
fn slips_get_a_suggestion() {
    let job = remuster("", "");
    assert_refused([
        (job.replace("v1alpha1", "v1"), "apiVersion: unknown version"),
        (job.replace("Job", "job"), "did you mean `Job`?"),
        (job.replace("apiVersion", "apiversion"), "did you mean `apiVersion`?"),
        (job.replace("spec", "spce"), "did you mean `spec`?"),
        (job.replace("tasks", "task"), "did you mean `tasks`?"),
        (job.replace("command", "comand"), "did you mean `command`?"),
        (remuster("min_available: 1", ""), "did you mean `minAvailable`?"),
        (volcano("minAvailable: 2", "replica: 2"), "did you mean `replicas`?"),
        (remuster("plugins: {pytroch: []}", ""), "did you mean `pytorch`?"),
        (remuster("plugins: {tensorflow: [--prot=1]}", ""), "did you mean `port`?"),
        (remuster("", "resources: {cpus: 1}"), "did you mean `cpu`?"),
        (container("imagePullPolcy: Always"), "did you mean `imagePullPolicy`?"),
        (pod(&format!("{CONTAINER}, restartPolicy: never")), "did you mean `Never`?"),
        (pod(&format!("{CONTAINER}, env: []")), "belongs in a container"),
        (container("nodeSelector: {}"), "belongs in the pod"),
        (volcano("recovery: true", ""), "a Volcano Job has no field `recovery`"),
    ]);
}

#[test]
fn names_must_suit_kubernetes() {
    let named = |name: &str, task| remuster("", task).replace("name: j", name);
    let long = "j".repeat(59);
    assert_refused([
        (named("labels: {}", ""), "metadata.name: a value is required"),
        (named("name: My_Job", ""), "as in `my-job`"),
        (named("name: j, namespace: a.b", ""), "metadata.namespace"),
        (remuster("", "name: -w"), "tasks[0].name: `-w` is not a valid name"),
        (named(&format!("name: {long}"), "name: t, replicas: 11"), "-t-10` is over 63"),
        (named(&format!("generateName: {long}"), "name: t"), "is over 63"),
        (tasks("", &["name: a", "name: a"]), "tasks[1].name: there are two tasks"),
        (format!("{0}---\n{0}", remuster("", "")), ":8: metadata.name: there are two jobs"),
        (pod("containers: [{name: a}, {name: a}]"), "two containers"),
        (remuster("queue: root", ""), "cannot run in `root`"),
    ]);
}

#[test]
fn counts_must_agree() {
    assert_refused([
        (format!("{REMUSTER}metadata: {{name: j}}"), "spec: a value is required"),
        (format!("{REMUSTER}metadata: {{name: j}}\nspec: {{tasks: []}}"), "at least one task"),
        (tasks("", &[""; 1001]), "the limit is 1000"),
        (remuster("minAvailable: 2", "replicas: -1"), "from 0 to 100000"),
        (remuster("", "replicas: 1.5"), "whole number"),
        (remuster("", "replicas: 010"), "octal"),
        (remuster("", "replicas: [1]"), "expected a single value, but found a list"),
        (remuster("recovery: {spares: 1}", "replicas: 100000"), "has 100001 pods"),
        (remuster("minAvailable: 2", ""), "more than the job's 1 replicas"),
        (remuster("", "minAvailable: 2"), "more than the task's 1 replicas"),
        (remuster("minSuccess: 0", ""), "from 1 to"),
        (remuster("maxRetry: -1", ""), "from 0 to"),
        (
            remuster("", "partitionPolicy: {totalPartitions: 2, partitionSize: 2}"),
            "2 partitions of 2",
        ),
    ]);
}

#[test]
fn policies_must_be_unambiguous() {
    let list = |policies: &[&str]| {
        let policies = policies.join(", action: AbortJob}, {");
        remuster(&format!("policies: [{{{policies}, action: AbortJob}}]"), "")
    };
    assert_refused([
        (list(&["event: PodFailed, exitCode: 1"]), "and not both"),
        (list(&["timeout: 1m"]), "needs either events or an `exitCode`"),
        (list(&["exitCode: 0"]), "not a failure"),
        (list(&["exitCode: 1", "exitCode: 1"]), "policies[1].exitCode: this list already"),
        (list(&["event: PodFailed", "events: [PodFailed]"]), "policies[1].events[0]: this list"),
        (list(&["event: '*'", "event: PodFailed"]), "`*` cannot share"),
        (list(&["event: PodFaild"]), "did you mean `PodFailed`?"),
        (list(&["event: OutOfSync"]), "internal"),
        (list(&["event: PodFailed, timeout: soon"]), "such as 500ms"),
        (remuster("", "policies: [{exitCode: 1, action: SyncJob}]"), "internal"),
        (remuster("", "policies: [{exitCode: 1, action: Restart}]"), "unknown action"),
        (remuster("", "policies: [{exitCode: 1}]"), "action: a value is required"),
    ]);
}

#[test]
fn dependencies_must_exist_and_end() {
    let on = |name: &str, other: &str| format!("name: {name}, dependsOn: {{name: [{other}]}}");
    assert_refused([
        (tasks("", &["name: master", &on("w", "mastr")]), "unknown task `mastr`; did you mean"),
        (tasks("", &[&on("a", "a")]), "a -> a"),
        (tasks("", &[&on("a", "b"), &on("b", "c"), &on("c", "b")]), ": b -> c -> b"),
        (remuster("", "dependsOn: [a]"), "{name: [first, second]}"),
    ]);
    let diamond = tasks("", &[&on("a", "b, c"), &on("b", "d"), &on("c", "d"), "name: d"]);
    assert_eq!(manifest(diamond).tasks.len(), 4);
}

#[test]
fn pods_must_be_well_formed() {
    let volumes = |list: &str| remuster(&format!("volumes: [{list}]"), "");
    assert_refused([
        (file(VOLCANO, "", "", "replicas: 1"), "template: a value is required"),
        (file(REMUSTER, "", "", "name: a"), "give the task a `command`"),
        (remuster("", &format!("template: {{spec: {{{CONTAINER}}}}}")), "beside `template`"),
        (file(REMUSTER, "", "", "command: a, args: [b]"), "takes no `args`"),
        (pod("containers: []"), "at least one container"),
        (pod("containers: [{command: [x]}]"), "name the container"),
        (pod("containers: [{name: c, command: x}]"), "expected a list"),
        (remuster("", "args: [\"a\\0\"]"), "NUL"),
        (remuster("", "args: [~]"), "in quotes"),
        (remuster("", "env: {A: \"\\0\"}"), "env.A: it holds a NUL"),
        (remuster("", "env: {A=B: c}"), "not a variable's name"),
        (
            container("env: [{name: A, valueFrom: {fieldRef: {fieldPath: status.podIp}}}]"),
            "`status.podIP`",
        ),
        (container("readinessProbe: {periodSeconds: 1}"), "exactly one of `exec`"),
        (container("resources: {requests: {cpu: 2}, limits: {cpu: 1}}"), "above its limit"),
        (remuster("", "resources: {memory: 8GB}"), "with no B"),
        (remuster("", "resources: {cpu: 1500m}, topologyPolicy: restricted"), "whole CPUs"),
        (remuster("plugins: {mpi: []}", ""), "no task named `master`"),
        (volumes("{volumeClaimName: a}"), "mountPath: a value is required"),
        (volumes("{mountPath: /a}"), "exactly one of"),
        (
            volumes("{mountPath: /a, volumeClaim: {}}, {mountPath: /a, volumeClaim: {}}"),
            "two volumes",
        ),
    ]);
}

#[test]
fn recovery_and_scheduling_must_be_consistent() {
    let two = pod("containers: [{name: a}, {name: b}]").replace("], }", "], recovery: true}");
    let block = "metadata:\n  name: j\n  annotations:\n    remuster.dev/recovery: |\n      warm: true\n      spare: 1";
    assert_refused([
        (two, "only its first container"),
        (tasks("recovery: {}", &["name: a", "dependsOn: {name: a}"]), "start together"),
        (remuster("recovery: false", "processes: 2"), "need recovery"),
        (remuster("plugins: {svc: []}", "processes: 2"), "off because the job uses a plugin"),
        (annotated("remuster.dev/processes: '2'"), "annotate the job"),
        (annotated("remuster.dev/recovery: maybe"), "write true, false"),
        (
            volcano("", "").replace("metadata: {name: j, }", block),
            ":8: metadata.annotations.remuster.dev/recovery.spare",
        ),
        (remuster("", "processes: 0"), "from 1 to 1024"),
        (remuster("recovery: {hangTimeout: 0}", ""), "above zero, or off"),
        (remuster("recovery: {hangTimeout: off, startupTimeout: 1m}", ""), "also turns this off"),
        (remuster("recovery: {strategies: [retry], onSick: hot-switch}", ""), "add hot-switch"),
        (remuster("recovery: {signatures: [{regex: '(', class: user}]}", ""), "cannot be used"),
        (remuster("priority: 1, priorityClassName: a", ""), "beside `priorityClassName`"),
        (remuster("networkTopology: {highestTierAllowed: 1, highestTierName: a}", ""), "beside"),
        (
            annotated("yunikorn.apache.org/schedulingPolicyParameters: gangSchedulingStyle=hard"),
            "`Hard`?",
        ),
    ]);
}
