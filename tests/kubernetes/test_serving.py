"""Model services, through their Service's address."""

import contextlib
import json
import os
import signal
import subprocess

import pytest
from base import until
from cluster import IMAGE, Refused
from rig import ROOT, TIMEOUT_S, free_port, stat
from service_rig import INSTANCE, Client, model_service, resource_file
from space import condition, connect_from


def stage(space, name="a", replicas=2, limits=None, container=None, pod=None, **fields):
    return space.task(name, replicas, INSTANCE, limits, container, pod, **fields)


def reach(space, state, **fields):
    wanted = {"state": state, **fields}.items()
    status = lambda: space.get("s", "modelservices").get("status", {})  # noqa: E731
    return until(lambda: wanted <= (own := status()).items() and own, f"s to be {state}")


class Inside(Client):
    """Connects from the first node, where kube-proxy makes a Service's address work."""

    def __init__(self, cluster, host):
        super().__init__(host, 80)
        self.node = (cluster.state / "node1.pid").read_text().split()[0]

    def connect(self, timeout=TIMEOUT_S):
        connection = super().connect(timeout)
        connect_from(self.node, connection.connect)
        return connection


def connect(space):
    service = until(lambda: space.get("s", "services"), "the Service")
    client = Inside(space.cluster, service["spec"]["clusterIP"])

    def answers():
        with contextlib.suppress(OSError):
            return client.ask(timeout=1).status == 200

    until(answers, "the Service to lead to a router")
    return client


def pids(space, pod, variable="REMUSTER_POD"):
    """As this machine numbers them, oldest first. Numbers start again, so they show no order."""
    mark = f"{variable}={pod}\0".encode()
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as variables:
            if mark in variables.read() and os.path.samefile(f"/proc/{pid}/cwd", space.site.path):
                found.append((int(stat(pid)[19]), int(pid)))
    return [pid for _, pid in sorted(found)]


def test_a_service_answers_through_kills_drains_scaling_and_a_lost_leader(space):
    stages = stage(space, "a"), stage(space, "b", 1, processes=2, port=9000)
    space.apply(model_service("s", *stages, listen=80))
    assert reach(space, "healthy")["ready"] == "a 2/2, b 1/1"
    assert space.nodes()["s-a-0"] != space.nodes()["s-a-1"]
    assert space.nodes()["s-router-0"] != space.nodes()["s-router-1"]
    client = connect(space)
    with client.under_load("b(a({}))"):
        os.kill(pids(space, "s-a-0")[0], signal.SIGKILL)
        reach(space, "healthy", incidents=1)
        os.kill(pids(space, "s-b-0")[-1], signal.SIGKILL)
        reach(space, "healthy", incidents=2)
        space.evict("s-router-0")
        reach(space, "healthy", incidents=3)

        leader = space.cluster.leader()["metadata"]["name"]
        space.cluster.delete("pods", "remuster", leader)
        space.cluster.leader(other_than=leader)
        space.call("scale", f"{space.name}/s", "--task", "b", "--replicas", 2)
        reach(space, "healthy", ready="a 2/2, b 2/2")
        until(lambda: space.get("s", "modelservices")["spec"]["stages"][1]["replicas"] == 2)
        edit = [{"op": "replace", "path": "/spec/stages/0/replicas", "value": 1}]
        space.kubectl("patch", "rsvc", "s", "--type=json", "-p", json.dumps(edit))
        reach(space, "healthy", ready="a 1/1, b 2/2")
    assert space.incidents("s", "pod", "action") == [
        (pod, "redeploy") for pod in ("s-a-0", "s-b-0", "s-router-0")
    ]
    *kills, (eviction, _) = space.incidents("s", "kind", "evidence")
    assert eviction == "preempted"
    # If a busy kubelet says nothing before the pod is removed, only the router has seen its end.
    assert all(kind == "signal" or seen == "closed its port" for kind, seen in kills), kills
    space.event("Incident", f"s-a-0: {kills[0][1]}")

    space.apply(space.job("s"))
    refusal = until(lambda: condition(space.get("s"), "Accepted"))
    assert refusal["reason"] == "NameTaken"
    space.kubectl("delete", "rsvc", "s", "--wait=false")
    until(lambda: len(space.site.lines("s-a-0.runs")) >= 3, "the job to take the name")


def test_a_service_is_updated_rolled_back_scaled_and_drained_with_no_failed_request(space):
    def version(name, **fields):
        own = stage(space, container={"env": [{"name": "VERSION", "value": name}]}, **fields)
        return model_service("s", own, listen=80) | {
            "metadata": {"name": "s", "namespace": space.name}
        }

    def is_ready(pod):
        return condition(space.pods()[pod], "Ready")["status"] == "True"

    def updated():
        return condition(space.get("s", "modelservices"), "Updated")["reason"]

    space.apply(version("1"))
    reach(space, "healthy")
    client, site = connect(space), space.site
    # A kubelet takes a moment to work out this condition from the readiness gate.
    until(lambda: is_ready("s-a-0"), "s-a-0 to be ready")
    (site / "warming-2").touch(), site.write("broken-3", "no such model")
    with client.under_load():
        space.apply(version("2", port=9000))
        until(
            lambda: (
                site.lines("s-a-2.runs") and space.pods()["s-a-2"]["status"]["phase"] == "Running"
            )
        )
        assert (is_ready("s-a-0"), is_ready("s-a-2"), updated()) == (True, False, "Rolling")
        (site / "warming-2").unlink()
        space.call("wait", "--healthy", "s")
        # No time is given for the server to notice the edit.
        space.apply(version("3"))
        assert "was rolled back" in space.call("wait", "--healthy", "s", code=1).stderr
        space.kubectl("scale", "rsvc/s", "--replicas=3")
        reach(space, "healthy", ready="a 3/3", replicas=3)
        assert (updated(), {client.ask().headers["Version"] for _ in range(12)}) == (
            "RolledBack",
            {"2"},
        )
        counts = "jsonpath={..currentHealthy}/{..desiredHealthy}"
        until(
            lambda: "3 2/2 1" in str(space.kubectl("get", "pdb", "-o", counts)),
            "the disruption budgets",
        )
        (site / "loading-2").touch()
        space.evict("s-a-0")
        with pytest.raises(Refused, match="disruption budget"):
            space.evict("s-a-1")


def test_a_lost_node_is_routed_around_long_before_kubernetes_notices(space):
    # Each stage then has an instance on either of the nodes that may be harmed.
    away = {
        "matchExpressions": [
            {"key": "kubernetes.io/hostname", "operator": "NotIn", "values": ["node1"]}
        ]
    }
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [away]}}
    pod = {"affinity": {"nodeAffinity": required}}
    stages = stage(space, "a", pod=pod), stage(space, "b", pod=pod)
    service = model_service("s", *stages, listen=80, routers=1, recovery={"lease": "2s"})
    service["metadata"]["namespace"] = space.name
    space.call("submit", "-", input=json.dumps(service))
    space.call("wait", "--healthy", f"{space.name}/s")
    dead = "node2" if space.nodes()["s-router-0"] == "node3" else "node3"
    client = connect(space)
    link = ["exec", 0, "ip", "link", "set", dead]
    space.release_nodes(dead)
    with client.under_load("b(a({}))"):
        space.cluster.script(*link, "down")
        space.undo.append(lambda: space.cluster.script(*link, "up"))
        reach(space, "healthy", incidents=1)
    assert dead not in space.nodes().values()
    ((evidence, victims),) = space.incidents("s", "evidence", "victims")
    assert (evidence, len(victims)) == (f"{dead} has been silent for 2.0 s", 1)


def test_an_xid_moves_an_instance_to_another_node(space):
    library = space.site / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, ROOT / "tests/nvml.c"], check=True)
    container = {"env": [{"name": "LD_LIBRARY_PATH", "value": str(space.site.path)}]}
    one = stage(space, replicas=1, limits={"nvidia.com/gpu": "1"}, container=container)
    space.apply(model_service("s", one, routers=1))
    reach(space, "healthy")
    node = space.nodes()["s-a-0"]
    space.release_nodes(node)
    space.site.write("xid", "1 48\n")
    reach(space, "healthy", incidents=1)
    assert space.nodes()["s-a-0"] != node
    assert space.incidents("s", "kind", "node") == [("device", node)]


def test_a_resource_file_names_nodes_by_their_addresses(space, server):
    nodes = {f"10.210.0.{number}": [0] for number in (1, 2, 3)}
    path = space.site / space.site.write("ge/numa_config.json", resource_file(nodes))
    space.cluster.scale_operator(0)
    space.undo.append(lambda: space.cluster.scale_operator(2))
    address = f"{space.cluster.host}:{free_port()}"
    flags = [f"--agent-image={IMAGE}", f"--advertise={address}", f"--agent-listen={address}"]
    server.start("--backend=kubernetes", *flags, "--resource-file", path)
    space.undo.append(lambda: server.kill(signal.SIGTERM))
    space.apply(model_service("s", stage(space, replicas=1), routers=1))
    reach(space, "healthy")
    lost = space.nodes()["s-a-0"]

    def change(listed):
        path.write_text(resource_file(listed))
        (path.parent / "redeploy").touch()
        until(lambda: not (path.parent / "redeploy").exists())
        until((path.parent / "redeploy.done").exists)
        return (path.parent / "redeploy.done").read_text()

    try:
        text = change({address: [0] for address in nodes if address[-1] != lost[-1]})
        assert text.endswith(f"lost: {lost}\ns answers\n")
        assert space.nodes()["s-a-0"] != lost
    finally:
        assert f"back: {lost}" in change(nodes)
        until(lambda: not space.taints(lost))


def test_the_api_server_refuses_a_service_with_no_stage(space):
    with pytest.raises(Refused, match=r"spec\.stages"):
        space.apply({**model_service("s"), "spec": {"stages": []}})


def test_a_service_runs_under_a_quota_on_limits_and_gets_no_variables_from_its_name(space):
    space.kubectl("create", "quota", "capped", "--hard=limits.cpu=8,limits.memory=8Gi")
    until(lambda: space.get("capped", "resourcequotas").get("status"))
    pod = {
        "tolerations": [{"key": "gpu", "operator": "Exists"}],
        "imagePullSecrets": [{"name": "pull"}],
    }
    limited = stage(space, replicas=1, limits={"cpu": "500m", "memory": "256Mi"}, pod=pod)
    space.apply(model_service("s", limited, listen=80))
    connect(space)
    router = space.get("s-router-0", "pods")["spec"]
    assert (router["tolerations"][0], router["imagePullSecrets"]) == (
        *pod["tolerations"],
        pod["imagePullSecrets"],
    )
    assert not any(own["spec"]["enableServiceLinks"] for own in space.pods().values())
