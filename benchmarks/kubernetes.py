"""On one real cluster: how fast are recovery and binding, and what does an idle operator write?"""

import collections
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from statistics import median

import harness
from base import until
from cluster import ACCOUNT, Cluster, Json, on_host

FAULTS = 10
CUTS = 3
BIND_RUNS = 3
PODS, NODES, GANG, JOBS = 2000, 100, 8, 1000
IDLE_S = 60
LEASE_S = 10
HOST = "kubernetes.io/hostname"
ON_HOLLOW = {
    "nodeSelector": {"hollow": "true"},
    "tolerations": [{"operator": "Exists"}],
    "containers": [{"name": "c", "image": "none", "resources": {"requests": {"cpu": "1"}}}],
}


def each(count: int, call: Callable[[int], object]) -> None:
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call, range(count)))


def job(name: str, tasks: list[Json], **spec: object) -> Json:
    heading = {"apiVersion": "remuster.dev/v1alpha1", "kind": "Job", "metadata": {"name": name}}
    return {**heading, "spec": {"tasks": tasks, **spec}}


class Training:
    """The workload, with one rank in each pod and each pod on a node of its own."""

    def __init__(self, cluster: Cluster, directory: Path, ranks: int) -> None:
        self.cluster, self.directory, self.ranks = cluster, directory, ranks

    def task(self, name: str, replicas: int, env: list[Json], **pod: object) -> Json:
        command = ["python", str(harness.HERE / "workload.py"), str(10**9), "0.01"]
        env = [{"name": "OMP_NUM_THREADS", "value": "1"}, *env]
        term = {"topologyKey": HOST, "labelSelector": {"matchLabels": {"volcano.sh/job-name": "t"}}}
        apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
        spec = on_host(self.directory, {"command": command, "env": env}, affinity=apart, **pod)
        return {"name": name, "replicas": replicas, "template": {"spec": spec}}

    def with_agents(self, **recovery: int) -> Json:
        return job("t", [self.task("a", self.ranks, [])], recovery={"maxRestarts": 99, **recovery})

    def as_volcano(self) -> Json:
        """Its pods are made again on any failure, with no wait for the old ones' grace."""
        source = {"fieldRef": {"fieldPath": "metadata.annotations['volcano.sh/job-version']"}}
        env = [{"name": "TORCHELASTIC_RESTART_COUNT", "valueFrom": source}]
        roles = [("master", 1), ("worker", self.ranks - 1)]
        tasks = [self.task(*role, env, terminationGracePeriodSeconds=1) for role in roles]
        plugins = {"pytorch": [], "svc": ["--publish-not-ready-addresses"]}
        policies = [{"event": "PodFailed", "action": "RestartJob"}]
        return job("t", tasks, plugins=plugins, policies=policies, maxRetry=99)

    def steps(self, count: int, after: int = -1) -> tuple[int, dict[int, int], float]:
        """Once all ranks of a later attempt have made `count` steps: it, their pids, and when
        they had all made one."""

        def made() -> tuple[int, dict[int, int], float] | None:
            log = self.directory / "steps.log"
            lines = [line.split() for line in log.read_text().split("\n")[:-1]]
            attempt = max((int(line[0]) for line in lines), default=-1)
            ranks = collections.defaultdict(list)
            for line in (line for line in lines if int(line[0]) == attempt):
                ranks[int(line[1])].append((int(line[2]), float(line[3])))
            if attempt <= after or len(ranks) < self.ranks or min(map(len, ranks.values())) < count:
                return None
            pids = {rank: steps[0][0] for rank, steps in ranks.items()}
            return attempt, pids, max(steps[0][1] for steps in ranks.values())

        return until(made, "steps", every=0.5)

    def kill(self, rank: int, pod: str) -> float:
        attempt, pids, _ = self.steps(200)
        mark = f"REMUSTER_POD={pod}\0".encode()
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                inner = (process / "status").read_text().split("NSpid:")[1].split("\n")[0].split()
                if inner[-1] == str(pids[rank]) and mark in (process / "environ").read_bytes():
                    struck_at = time.monotonic()
                    os.kill(int(process.name), signal.SIGKILL)
                    return self.steps(1, attempt)[2] - struck_at
        raise RuntimeError(f"no process is rank {rank}")

    def cut_power(self) -> float:
        def parked() -> bool:
            lists = [harness.command_line(int(p.name)) for p in Path("/proc").glob("[0-9]*")]
            return sum(line.startswith(b"remuster standby") for line in lists) > self.ranks

        until(parked, "the spare")
        time.sleep(10)
        attempt, *_ = self.steps(60)
        node = max(rank["node"] for rank in self.report()["ranks"])
        struck_at = time.monotonic()
        self.cluster.script("kill-node", node[-1])
        down = self.steps(1, attempt)[2] - struck_at
        self.cluster.script("start-node", node[-1])
        self.remuster("nodes", "release", node)
        return down

    def remuster(self, *words: str) -> bytes:
        env = {**os.environ, **self.cluster.env, "REMUSTER_SERVER": "kubernetes"}
        return subprocess.check_output(["remuster", *words], env=env)

    def report(self) -> Json:
        return dict(json.loads(self.remuster("report", "t", "--json")))


@contextlib.contextmanager
def training(cluster: Cluster, ranks: int, form: Callable[[Training], Json]) -> Iterator[Training]:
    with tempfile.TemporaryDirectory() as name:
        run = Training(cluster, Path(name), ranks)
        Path(name, "steps.log").touch()
        cluster.create("rjobs", "default", form(run))
        yield run
        cluster.delete("rjobs", "default", "t")
        until(lambda: not cluster.list("pods", "default"))


def recovery(cluster: Cluster) -> None:
    with training(cluster, 3, Training.with_agents) as run:
        own = [run.kill(number % 3, f"t-a-{number % 3}") for number in range(FAULTS)]
    with training(cluster, 3, Training.as_volcano) as run:
        pods = ["t-master-0", "t-worker-0", "t-worker-1"]
        peer = [run.kill(number % 3, pods[number % 3]) for number in range(FAULTS)]
    print(f"rank killed, recovered in its pod  {harness.spread(own)}")
    print(f"rank killed, all pods made again   {harness.spread(peer)}")
    print(f"in its pod / made again: {median(own) / median(peer):.3f}")
    with training(cluster, 2, lambda run: run.with_agents(spares=1)) as run:
        cuts = [run.cut_power() for _ in range(CUTS)]
    print(f"power cut, with a lease of {LEASE_S} s    {harness.spread(cuts)}")


def add_hollow_nodes(cluster: Cluster) -> None:
    """They have no kubelet."""

    def add(number: int) -> None:
        name, room = f"hollow-{number}", {"cpu": "32", "memory": "256Gi", "pods": "110"}
        status = {
            "allocatable": room,
            "capacity": room,
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        metadata = {"name": name, "labels": {"hollow": "true", HOST: name}}
        spec = {"taints": [{"key": "hollow", "effect": "NoSchedule"}]}
        cluster.create("nodes", "", {"metadata": metadata, "spec": spec, "status": status})

    each(NODES, add)


def bind(cluster: Cluster, namespace: str, command: list[str], gang: int) -> tuple[float, float]:
    """Starts a scheduler on pods that wait. Returns the seconds from its first bind to its last,
    and from its start."""
    cluster.add_namespace(namespace)

    def add(number: int) -> None:
        notes = {
            "yunikorn.apache.org/app-id": f"gang-{number // gang}",
            "scheduling.volcano.sh/group-min-member": str(gang),
        }
        metadata = {"name": f"p-{number}", "annotations": notes if gang > 1 else {}}
        spec = {**ON_HOLLOW, "schedulerName": "contender"}
        cluster.create("pods", namespace, {"metadata": metadata, "spec": spec})

    def binds() -> list[Json] | None:
        found = [
            write
            for write in cluster.writes(offset)
            if write["objectRef"].get("subresource") == "binding"
        ]
        done = [write for write in found if write["responseStatus"]["code"] == 201]
        return done if len(done) >= PODS else None

    each(PODS, add)
    time.sleep(3)
    offset = cluster.audit_log.stat().st_size
    with tempfile.TemporaryDirectory() as home:
        env = {**os.environ, "KUBECONFIG": str(cluster.state / "admin.conf"), "REMUSTER_HOME": home}
        began = time.time()
        with subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL) as scheduler:
            try:
                done = until(binds, "the binds", every=3)
            finally:
                scheduler.terminate()
    cluster.delete("pods", namespace, gracePeriodSeconds=0)

    def seconds(key: str) -> list[float]:
        return [
            datetime.fromisoformat(write[key].replace("Z", "+00:00")).timestamp() for write in done
        ]

    last = max(seconds("stageTimestamp"))
    return last - min(seconds("requestReceivedTimestamp")), last - began


def binding(cluster: Cluster) -> None:
    config = cluster.state / "contender.json"
    limits = {"kubeconfig": str(cluster.state / "admin.conf"), "qps": 5000, "burst": 10_000}
    heading = {"apiVersion": "kubescheduler.config.k8s.io/v1", "kind": "KubeSchedulerConfiguration"}
    settings = {"clientConnection": limits, "leaderElection": {"leaderElect": False}}
    config.write_text(
        json.dumps({**heading, **settings, "profiles": [{"schedulerName": "contender"}]})
    )
    peer = [
        str(cluster.directory / "tools/bin/kube-scheduler"),
        f"--config={config}",
        "--secure-port=0",
    ]
    own = ["remuster", "server", "--backend=kubernetes", "--scheduler-name=contender", "--listen=0"]
    contenders = {
        "kube-scheduler": (peer, 1),
        "remuster": (own, 1),
        f"remuster, gangs of {GANG}": (own, GANG),
    }
    times = collections.defaultdict(list)
    cluster.scale_operator(0)
    for run in range(BIND_RUNS):
        for number, (name, (command, gang)) in enumerate(contenders.items()):
            times[name].append(bind(cluster, f"bind-{run}-{number}", command, gang))
    cluster.scale_operator(1)
    base = median(first for first, _ in times["kube-scheduler"])
    for name, both in times.items():
        spans, wholes = [span for span, _ in both], [whole for _, whole in both]
        print(
            f"{name:24}{harness.spread(spans)}, {PODS / median(spans):.0f} pods/s, {base / median(spans):.2f}x"
        )
        print(f"{'  from its start':24}{harness.spread(wholes)}")


def idle(cluster: Cluster) -> None:
    """A fifth of the jobs wait for room, and one more trains."""
    cluster.add_namespace("idle")
    container = {"name": "c", "image": "none", "resources": {"requests": {"cpu": "4"}}}
    tasks = [{"template": {"spec": {**ON_HOLLOW, "containers": [container]}}}]
    each(
        JOBS,
        lambda number: cluster.create("rjobs", "idle", job(f"j{number}", tasks, recovery=False)),
    )

    def bound() -> list[Json] | None:
        pods = cluster.list("pods", "idle")
        placed = [pod for pod in pods if "nodeName" in pod["spec"]]
        return placed if (len(pods), len(placed)) == (JOBS, NODES * 8) else None

    names = [pod["metadata"]["name"] for pod in until(bound, "the jobs' pods", every=3)]
    running = {"status": {"phase": "Running"}}
    each(len(names), lambda at: cluster.patch("pods", "idle", f"{names[at]}/status", running))
    with training(cluster, 3, Training.with_agents) as run:
        run.steps(100)
        until(
            lambda: all(w["objectRef"]["resource"] == "leases" for w in cluster.writes()[-5:]),
            every=3,
        )
        offset = cluster.audit_log.stat().st_size
        time.sleep(IDLE_S)
        own = [write for write in cluster.writes(offset) if write["user"]["username"] == ACCOUNT]
        (pid,) = subprocess.check_output(
            ["pgrep", "-f", "^remuster server --backend=kubernetes"]
        ).split()
        memory = harness.memory_mb([int(pid)], "Rss")
    phases = collections.Counter(one["status"]["phase"] for one in cluster.list("rjobs", "idle"))
    writes = collections.Counter(write["objectRef"]["resource"] for write in own)
    print(f"idle for {IDLE_S} s with {dict(phases)}: {dict(writes)}, {memory:.0f} MB")


def main() -> None:
    cluster = Cluster()
    if cluster.obstacle():
        sys.exit(cluster.obstacle())
    parts = sys.argv[1:] or ["recovery", "binding", "idle"]
    # Otherwise the nodes that have no kubelet would soon count as dead.
    patience = "--node-monitor-grace-period=2h"
    with cluster.running(3, APISERVER_ARGS=cluster.audit_arguments(), CONTROLLER_ARGS=patience):
        cluster.install(replicas=1, nodeSelector={HOST: "node1"})
        if "recovery" in parts:
            recovery(cluster)
        add_hollow_nodes(cluster)
        if "binding" in parts:
            binding(cluster)
        if "idle" in parts:
            idle(cluster)


if __name__ == "__main__":
    main()
