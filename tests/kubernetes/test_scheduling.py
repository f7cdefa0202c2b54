"""Placement, for remuster's own pods and for those of others."""

import json

from base import until
from server_rig import queues
from space import SLOT, condition

GPU = {"nvidia.com/gpu": "1"}
HOST = "kubernetes.io/hostname"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def on(node):
    return {"nodeSelector": {HOST: node}}


def group(name):
    return {"scheduling.k8s.io/group-name": name}


def pod_group(name, **spec):
    heading = {"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "PodGroup"}
    return {**heading, "metadata": {"name": name}, "spec": spec}


def batch(space, count, annotations, limits=None):
    template = {"spec": space.spec(limits=limits, schedulerName="remuster", restartPolicy="Never")}
    heading = {"apiVersion": "batch/v1", "kind": "Job"}
    metadata = {"name": "b", "annotations": annotations}
    return {**heading, "metadata": metadata, "spec": {"parallelism": count, "template": template}}


def apart(app, key=HOST):
    term = {"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}}
    return {"podAntiAffinity": {REQUIRED: [term]}}


def refuse_binds(space, expression):
    """Has the API server refuse the binds in this namespace for which `expression` is false."""
    heading = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": space.name}}
    rule = {
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "operations": ["CREATE"],
        "resources": ["pods/binding"],
    }
    policy = {
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": expression}],
    }
    binding = {"policyName": space.name, "validationActions": ["Deny"]}
    space.apply_everywhere(
        {**heading, "kind": "ValidatingAdmissionPolicy", "spec": policy},
        {**heading, "kind": "ValidatingAdmissionPolicyBinding", "spec": binding},
    )
    trial = {"metadata": {"name": "x-1"}, "target": {"name": "node1"}}
    path = space.cluster.path("pods", space.name, "x-1/binding?dryRun=All")
    until(lambda: b"ValidatingAdmissionPolicy" in space.cluster.send("POST", path, trial)[1])


def test_selectors_affinity_and_taints_choose_the_node(space):
    taint = {"key": "special", "effect": "NoSchedule"}
    space.change_node("node3", {"spec": {"taints": [taint]}}, {"spec": {"taints": []}})
    elsewhere = {"matchExpressions": [{"key": HOST, "operator": "NotIn", "values": ["node1"]}]}
    affinity = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [elsewhere]}}}
    space.apply(space.job("j", space.task(replicas=3, pod={"affinity": affinity})))
    space.apply(space.job("pinned", space.task(pod={"nodeName": "node1"})))
    space.guest("barred", **on("node3"))
    space.guest("tolerant", **on("node3"), tolerations=[{"key": "special", "operator": "Exists"}])
    assert space.why_waiting("barred", "such as special")["reason"] == "Unschedulable"
    until(lambda: len(space.nodes()) == 5)
    assert space.nodes() == {
        **{f"j-a-{n}": "node2" for n in range(3)},
        "pinned-a-0": "node1",
        "tolerant": "node3",
    }
    space.event("Scheduled", "bound to node3")


def test_other_schedulers_pods_and_all_of_a_pods_requests_count(space):
    space.guest("theirs", scheduler="default-scheduler", limits=GPU, **on("node2"))
    space.node_of("theirs")
    init = {"name": "init", "image": "localhost/busybox:1", "command": ["true"]}
    space.guest(
        "ours",
        initContainers=[{**init, "resources": {"limits": {"nvidia.com/gpu": 2}}}],
        **on("node2"),
    )
    heavy = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "heavy"}}
    space.apply_everywhere({**heavy, "handler": "runc", "overhead": {"podFixed": {"cpu": "1000"}}})
    space.apply(space.job("j", space.task(pod={"runtimeClassName": "heavy"})))
    space.says("j", "a pod needs 1000 CPUs")
    space.why_waiting("ours", "2 GPUs")
    space.cluster.delete("pods", space.name, "theirs", gracePeriodSeconds=0)
    assert space.node_of("ours") == "node2"


def test_host_ports_and_anti_affinity_keep_pods_apart_both_ways(space):
    port = {"ports": [{"containerPort": 80, "hostPort": 8099}]}
    space.guest("port", scheduler="default-scheduler", container=port, **on("node1"))
    space.guest("shy", scheduler="default-scheduler", affinity=apart("loud"), **on("node2"))
    until(lambda: len(space.nodes()) == 2)
    # This verdict also shows that the operator has seen where the first two are.
    space.guest("loud", labels={"app": "loud"}, **on("node2"))
    space.why_waiting("loud", "anti-affinity")
    space.apply(space.job("j", space.task(replicas=2, container=port)))
    assert {space.node_of("j-a-0"), space.node_of("j-a-1")} == {"node2", "node3"}
    lone = {f"lone-{number}" for number in range(4)}
    for name in lone:
        space.guest(name, labels={"app": "lone"}, affinity=apart("lone"))
    (left_over,) = until(lambda: len(waiting := lone - space.nodes().keys()) <= 1 and [*waiting])
    space.why_waiting(left_over)
    assert {space.node_of(name) for name in lone - {left_over}} == {"node1", "node2", "node3"}


def test_a_bound_volume_decides_the_node(space):
    terms = [{"matchExpressions": [{"key": HOST, "operator": "In", "values": ["node3"]}]}]
    wanted = {"accessModes": ["ReadWriteOnce"], "storageClassName": space.name}
    volume = {"capacity": {"storage": "1Gi"}, "local": {"path": str(space.site.path)}}
    volume |= {**wanted, "nodeAffinity": {"required": {"nodeSelectorTerms": terms}}}
    space.apply_everywhere(
        {
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": space.name},
            "spec": volume,
        }
    )
    mount = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    space.guest("guest", volumes=mount)
    space.why_waiting("guest", "its claim data does not exist")
    claim = {**wanted, "resources": {"requests": {"storage": "1Gi"}}}
    space.apply(
        {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": "data"},
            "spec": claim,
        }
    )
    assert space.node_of("guest") == "node3"
    space.apply(
        space.job(
            "j",
            space.task(replicas=2, command="touch /data/$HOSTNAME"),
            volumes=[{"mountPath": "/data", "volumeClaimName": "data"}],
        )
    )
    space.reach("j", "Completed")
    assert set(space.nodes().values()) == {"node3"}
    assert (space.site / "j-a-1").exists()


def test_a_constraint_that_is_not_evaluated_is_never_ignored(space):
    space.guest("friend", labels={"app": "friend"}, **on("node3"))
    space.node_of("friend")

    def beside(app):
        return {"affinity": {"podAffinity": apart(app)["podAntiAffinity"]}}

    space.guest("guest", **beside("friend"))
    assert space.why_waiting("guest", "it uses pod affinity")["reason"] == "SchedulingSkipped"
    space.apply(space.job("j", space.task(replicas=2, limits=GPU, pod=beside("friend"))))
    space.reach("j", "Running")
    space.event("Delegated", "pod affinity")
    assert space.get("j-a-0", "pods")["spec"]["schedulerName"] == "default-scheduler"
    assert [pod["node"] for pod in space.report("j")["pods"]] == ["node3", "node3"]
    used = {node["name"]: node["used"].get("nvidia.com/gpu") for node in space.read("nodes")}
    assert used == {"node1": None, "node2": None, "node3": 2}

    spread = {"maxSkew": 9, "topologyKey": HOST, "whenUnsatisfiable": "DoNotSchedule"}
    pinned = {"nodeName": "node1", "topologySpreadConstraints": [spread]}
    space.apply(space.job("pinned", space.task(replicas=3, pod=pinned)))
    assert {space.node_of(f"pinned-a-{index}") for index in range(3)} == {"node1"}

    tasks = [space.task("free"), space.task("lonely", pod=beside("nobody"))]
    space.apply(space.job("k", *tasks, gang={"startTimeout": "4s"}))
    space.says("k", "kube-scheduler says")
    space.running("k-free-0", 2)
    assert "had no node after 4.0 s" in space.incidents("k", "evidence")[0][0]


def test_a_pod_group_is_bound_all_or_nothing(space):
    space.guest("other", limits=SLOT)
    space.node_of("other")
    for number in range(2):
        space.guest(f"g-{number}", group("g"), scheduler="volcano", limits=SLOT)
    space.why_waiting("g-0", "its PodGroup g does not exist")
    space.apply(pod_group("g", minMember=3, queue="team"))
    assert space.why_waiting("g-0", "its gang needs 3 pods")["reason"] == "SchedulingSkipped"
    space.guest("g-2", group("g"), scheduler="volcano", limits=SLOT)
    assert space.why_waiting("g-2", "it needs 3 of")["reason"] == "Unschedulable"
    assert set(space.nodes()) == {"other"}
    space.exit("other", 0)
    until(lambda: len(space.nodes()) == 4)
    assert [queue["running"] for queue in space.read("queues") if queue["path"] == "root.team"] == [
        1
    ]


def test_the_owner_of_pods_can_make_them_a_gang(space):
    space.apply(batch(space, 4, {"scheduling.volcano.sh/group-min-member": "4"}, SLOT))
    space.why_waiting(until(lambda: next(iter(space.pods()), None)), "it needs 4 pods")
    assert space.nodes() == {}


def test_pods_that_are_no_gang_take_whatever_room_there_is(space):
    def add(*numbers):
        for number in numbers:
            space.guest(f"p-{number}", labels={"applicationId": "loose"}, limits=SLOT)

    add(0, 1, 2)
    until(lambda: len(space.nodes()) == 3)
    freed = space.node_of("p-0")
    space.change_node(freed, {"spec": {"unschedulable": True}}, {"spec": {"unschedulable": None}})
    for name in ("p-0", "p-1"):
        space.cluster.delete("pods", space.name, name, gracePeriodSeconds=0)
    add(3, 4)
    space.why_waiting("p-4")
    assert set(space.nodes()) == {"p-2", "p-3"}


def test_anti_affinity_sees_the_labels_of_each_pod_of_a_group(space):
    for name, node in [("master", "node2"), ("worker", "node2")]:
        space.guest(name, labels={"applicationId": "g", "app": name}, **on(node))
        space.node_of(name)
    space.guest("shy", affinity=apart("worker"), **on("node2"))
    space.why_waiting("shy", "anti-affinity")


def test_task_groups_hold_room_for_pods_that_come_later(space):
    groups = [
        {"name": name, "minMember": count, "minResource": SLOT}
        for name, count in [("driver", 1), ("executor", 2)]
    ]

    def member(name, task, **more):
        notes = {"yunikorn.apache.org/task-group-name": task, **more}
        space.guest(name, notes, {"applicationId": "spark"}, "yunikorn", SLOT)

    member("driver", "driver", **{"yunikorn.apache.org/task-groups": json.dumps(groups)})
    space.node_of("driver")
    space.guest("latecomer", limits=SLOT)
    space.why_waiting("latecomer")
    member("one", "executor")
    member("two", "executor")
    assert len({space.node_of(name) for name in ("driver", "one", "two")}) == 3

    hard = "placeholderTimeoutInSeconds=1 gangSchedulingStyle=Hard"
    notes = {
        "task-groups": json.dumps(groups),
        "schedulingPolicyParameters": hard,
        "app-id": "hard",
    }
    space.cluster.delete("pods", space.name, "latecomer")
    space.exit("two", 0)
    space.guest("hard", {f"yunikorn.apache.org/{key}": text for key, text in notes.items()})
    until(lambda: space.get("hard", "pods")["status"].get("reason") == "ResourceReservationTimeout")
    space.guest(
        "garbled", {"yunikorn.apache.org/task-groups": "[{", "yunikorn.apache.org/app-id": "g"}
    )
    space.why_waiting("garbled", "task-groups cannot be read")


def test_a_failed_bind_rolls_the_gang_back(space):
    refuse_binds(space, "!object.metadata.name.endsWith('-1')")
    space.apply(pod_group("g", minMember=2))
    for number in range(2):
        space.guest(f"g-{number}", group("g"))
    space.event("GangRolledBack", "g-1 could not be bound")
    until(lambda: set(space.pods()) == {"g-1"})
    groups = json.dumps([{"name": "t", "minMember": 2, "minResource": SLOT}])
    notes = {"task-groups": groups, "task-group-name": "t", "app-id": "y"}
    for number in range(2):
        space.guest(f"y-{number}", {f"yunikorn.apache.org/{k}": text for k, text in notes.items()})
    until(lambda: set(space.pods()) == {"g-1", "y-1"})

    space.apply(space.job("j", space.task(replicas=2)))
    until(lambda: space.status("j").get("incidents"))
    first = space.report("j")["incidents"][0]
    assert (first["pod"], first["victims"], first["charged"]) == ("j-a-1", [0], False)
    assert "could not be bound" in first["evidence"]
    space.undo.pop()()
    space.reach("j", "Running", running=2, retriesUsed=0)


def test_no_pod_of_a_gang_starts_while_a_quota_refuses_another(space):
    space.kubectl("create", "quota", "few", "--hard=pods=2")
    until(lambda: space.get("few", "resourcequotas").get("status"))
    space.apply(space.job("j", space.task(replicas=3)))
    space.says("j", "the ResourceQuota")
    assert space.nodes() == {}
    space.kubectl("delete", "quota", "few")
    space.reach("j", "Running", running=3)


def test_preemption_takes_whole_gangs_of_any_owner_and_charges_nothing(space):
    owed = {"name": "owed", "resources": {"guaranteed": {"example.com/slot": 3}}}
    space.set_queues(
        queues({**owed, "properties": {"preemption.delay": "1s"}}, {"name": "default"})
    )
    space.apply(space.job("j", space.task(limits=SLOT), maxRetry=1), pod_group("g", minMember=2))
    for number in range(2):
        space.guest(f"g-{number}", group("g"), limits=SLOT)
    space.running("j-a-0")
    until(lambda: len(space.nodes()) == 3)
    space.apply(
        space.job("urgent", space.task(replicas=3, command="true", limits=SLOT), queue="owed")
    )
    space.reach("urgent", "Completed")
    space.event("Preempted", "for urgent")
    space.running("j-a-0", 2)
    assert not {"g-0", "g-1"} & set(space.pods())
    assert space.incidents("j", "kind", "charged") == [("preempted", False)]
    assert condition(space.get("j"), "Failed") == {}
