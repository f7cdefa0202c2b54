"""Faults of the operator and of the API server."""

import contextlib
import http.server
import json
import random
import subprocess
import threading

from base import until
from cluster import IMAGE
from rig import free_port
from server_rig import Server
from space import SLOT
from test_agents import gang, ranks
from test_jobs import RESTART
from test_scheduling import batch, group, pod_group


def kill_leader(space):
    """Its pod goes with its disk, and its Lease is left to run out."""
    leader = space.cluster.leader()["metadata"]["name"]
    cgroup = space.cluster.get("pods", "remuster", leader)["metadata"]["uid"]
    for pid in subprocess.check_output(
        ["pgrep", "-f", "^remuster server --backend=kubernetes"]
    ).split():
        with open(f"/proc/{int(pid)}/cgroup") as file:
            if cgroup in file.read():
                subprocess.run(["kill", "-STOP", pid], check=True)
    space.cluster.delete("pods", "remuster", leader, gracePeriodSeconds=0)
    return leader


@contextlib.contextmanager
def no_operator(space):
    space.cluster.scale_operator(0)
    try:
        yield
    finally:
        space.cluster.scale_operator(2)


def test_a_leader_that_dies_mid_recovery_loses_neither_budget_nor_epoch(space):
    gate = "[ ! -e hold ] || { touch probing; until [ ! -e hold ]; do sleep 0.1; done; }"
    gang(space, maxRestarts=2, probes=[gate])
    nodes = ranks(space, 2)
    (free,) = {"node1", "node2", "node3"} - set(nodes)
    space.release_nodes(free)
    space.call("nodes", "quarantine", free, "--reason", "fan")
    until(lambda: space.taints(free))
    pods = space.uids()
    (space.site / "hold").touch()
    (space.site / "die-0-1").touch()
    until((space.site / "probing").exists)
    leader = kill_leader(space)
    (space.site / "hold").unlink()
    assert ranks(space, 2, attempt=1) == nodes
    space.cluster.leader(other_than=leader)
    assert space.uids() == pods
    assert space.incidents("j", "rank", "charged") == [(1, True)]
    assert {node["name"]: node["reason"] for node in space.read("nodes")}[free] == "fan"
    (space.site / "die-1-0").touch()
    ranks(space, 2, attempt=2)
    (space.site / "die-2-0").touch()
    assert "all 2 restarts are used" in space.reach("j", "Failed", attempts=3)["message"]


def test_what_happens_while_no_operator_runs_ends_as_it_would_have(space):
    jobs = [
        space.job(name, space.task(replicas=2), policies=RESTART)
        for name in ("fails", "loses", "torn")
    ]
    space.apply(*jobs, pod_group("fits", minMember=2), pod_group("split", minMember=2))
    for name in ("fails", "loses", "torn"):
        space.reach(name, "Running", running=2)
    space.apply(batch(space, 1, {"scheduling.volcano.sh/queue-name": "owners"}))
    until(lambda: len(space.nodes()) == 7)
    with no_operator(space):
        space.exit("fails-a-1", 3)
        space.cluster.delete("pods", space.name, "loses-a-0", gracePeriodSeconds=0)
        space.cluster.patch("rjobs", space.name, "torn/status", {"status": {"record": "1:AAAA"}})
        space.guest("rival", scheduler="default-scheduler", limits=SLOT, nodeName="node3")
        for name, wish in [
            ("fits", {}),
            ("split", {"limits": SLOT, "nodeSelector": {"kubernetes.io/hostname": "node3"}}),
        ]:
            space.guest(f"{name}-1", group(name), **wish)
            space.guest(f"{name}-0", group(name))
            binding = {"metadata": {"name": f"{name}-0"}, "target": {"name": "node2"}}
            space.cluster.call(
                "POST", space.cluster.path("pods", space.name, f"{name}-0/binding"), binding
            )
        until(lambda: space.get("fails-a-1", "pods")["status"]["phase"] == "Failed")
    space.reach("fails", "Running", attempts=2, retriesUsed=1)
    space.reach("loses", "Running", attempts=2, retriesUsed=0)
    assert space.incidents("fails", "pod", "exit_code") == [("fails-a-1", 3)]
    space.event("RecordUnreadable")
    until(lambda: "split-0" not in space.pods())
    running = {queue["path"]: queue["running"] for queue in space.read("queues")}
    assert running["root.owners"] == 1, "a group keeps the queue that its owner names"
    space.event("GangRolledBack", "only part of its gang")
    assert {"fits-0", "fits-1", "torn-a-0", "torn-a-1"} <= set(space.nodes())
    assert len(space.runs("torn-a-0")) == 1


def test_an_idle_operator_writes_only_its_lease(space):
    gang(space, 1)
    space.apply(
        space.job("plain"),
        space.job("waits", space.task(replicas=9, limits=SLOT)),
        space.job("bad", queue="a b"),
    )
    space.guest("guest", nodeSelector={"no": "such"})
    ranks(space, 1)
    space.reach("plain", "Running")
    space.why_waiting("waits-a-8")
    space.why_waiting("guest")

    def last_five():
        return [write["objectRef"]["resource"] for write in space.cluster.writes()[-5:]]

    until(lambda: last_five() == ["leases"] * 5, "five renewals in a row", every=1)


class Unreliable(http.server.BaseHTTPRequestHandler):
    """Passes calls to the API server, but refuses some, loses answers, and expires watches."""

    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def answer(self, code, body):
        self.send_response(code)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def handle_any(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        # The operator tries for ever, but a submission is rightly refused at the fourth failure.
        is_status = self.path.endswith("/status")
        is_submission = "dryRun" in self.path or ("/jobs" in self.path and not is_status)
        calm = "/leases/" in self.path or (is_submission and server.streaks.get(self.path, 0) >= 2)
        fault = None if calm else server.random.choice([None] * 6 + [429, 409, "lost"])
        # So few calls can have a conflict that chance may spare them all.
        fault = 409 if is_status and 409 not in server.faults else fault
        server.streaks[self.path] = server.streaks.get(self.path, 0) + 1 if fault else 0
        status = {"kind": "Status", "status": "Failure", "message": "injected"}
        if "watch=true" in self.path and server.random.random() < 0.7:
            # It sees nothing of what happens meanwhile.
            server.faults.add(410)
            server.closing.wait(0.5)
            return self.answer(
                200,
                json.dumps({"type": "ERROR", "object": {**status, "code": 410}}).encode() + b"\n",
            )
        if fault == 429 or (fault == 409 and is_status):
            server.faults.add(fault)
            return self.answer(fault, json.dumps({**status, "code": fault}).encode())
        with contextlib.closing(server.cluster.connect()) as upstream:
            path = self.path.replace("timeoutSeconds=60", "timeoutSeconds=1")
            upstream.request(
                self.command, path, body, {"Content-Type": self.headers.get("Content-Type", "")}
            )
            answer = upstream.getresponse()
            body = answer.read()
        if fault == "lost":
            server.faults.add(fault)
            self.close_connection = True
            return None
        return self.answer(answer.status, body)

    do_GET = do_POST = do_PATCH = do_DELETE = handle_any


def test_a_server_outside_the_cluster_sees_jobs_through_an_unreliable_api(space):
    proxy = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Unreliable)
    proxy.cluster, proxy.random, proxy.faults, proxy.closing = (
        space.cluster,
        random.Random(1),
        set(),
        threading.Event(),
    )
    proxy.streaks = {}
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    config = {
        "current-context": "c",
        "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{proxy.server_port}"}}],
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
    }
    space.site.write("kubeconfig", json.dumps(config))
    address = f"{space.cluster.host}:{free_port()}"
    flags = [
        "--backend=kubernetes",
        f"--agent-image={IMAGE}",
        f"--advertise={address}",
        f"--agent-listen={address}",
    ]
    with no_operator(space), contextlib.ExitStack() as stack:
        stack.callback(proxy.shutdown)
        stack.callback(space.site.env.update, REMUSTER_SERVER=space.site.env.pop("REMUSTER_SERVER"))
        server = Server(space.site).start(
            *flags, env={"KUBECONFIG": str(space.site / "kubeconfig")}
        )
        stack.callback(server.kill, 15)
        gang(space)
        plain = space.job("plain", space.task(replicas=3), policies=RESTART)
        space.call("submit", "-", input=json.dumps(plain))
        ranks(space, 2)
        space.reach("plain", "Running", running=3)
        (space.site / "die-0-1").touch()
        space.exit("plain-a-1", 3)
        ranks(space, 2, attempt=1)
        space.reach("plain", "Running", running=3, attempts=2)
        space.running("plain-a-2", 2)
        space.release()
        space.call("wait", "j", "plain")
        assert [space.report(name)["incident_count"] for name in ("j", "plain")] == [1, 1]
        assert [len(space.runs(f"plain-a-{index}")) for index in range(3)] == [2, 2, 2]
        until(lambda: "rank 1 of 2" in space.call("logs", "j").stdout)
        assert proxy.faults == {409, 410, 429, "lost"}
