"""What does it cost to leave a node with a bad GPU, and to lose the node of the controller? Needs root.

Arguments choose among `server`, `slurm` and `kubernetes` for the bad GPU, `power` for the controller's node, and
`takeovers`.
"""

import collections
import contextlib
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import harness
from base import until
from cluster import Cluster, Json, on_host
from network import Network
from slurm import Slurm

RANKS = 2
RUNS = 3
TAKEOVERS = 50
LEASE_S = 15
OPTIONS = {"layouts": ["fsdp"], "steps": 1500, "state": {"checkpoint_dir": "ckpt"}}
SCRIPT = [str(harness.HERE / "workload_frameworks.py"), "loop", json.dumps(OPTIONS)]


class Site:
    """A directory in which one job trains."""

    def __init__(self, path: Path, env: dict[str, str]) -> None:
        self.path = path
        self.env = {
            **os.environ,
            "REMUSTER_HOME": str(path / "home"),
            "OMP_NUM_THREADS": "1",
            **env,
        }
        self.processes: list[subprocess.Popen[bytes]] = []
        (path / "steps.log").touch()

    def start(self, *words: str) -> "subprocess.Popen[bytes]":
        with open(self.path / "output", "ab") as output:
            self.processes.append(
                subprocess.Popen(words, cwd=self.path, env=self.env, stdout=output, stderr=output)
            )
        return self.processes[-1]

    def call(self, *words: str, text: str = "") -> str:
        command = ["remuster", *words]
        return subprocess.run(
            command, cwd=self.path, env=self.env, input=text, capture_output=True, text=True
        ).stdout

    def report(self) -> Json:
        return dict(json.loads(self.call("report", "--json") or "{}"))

    def attempts(self) -> dict[int, list[Json]]:
        attempts = collections.defaultdict(list)
        for line in map(json.loads, (self.path / "steps.log").read_text().split("\n")[:-1]):
            attempts[line["attempt"]].append(line)
        return attempts

    def stepped(self, after: int = -1, count: int = 1) -> tuple[int, float]:
        """Waits until all ranks of a later attempt have made `count` steps. Gives it, and when they had made one."""

        def made() -> tuple[int, float] | None:
            attempt, lines = max(self.attempts().items(), default=(-1, []))
            times = [
                [line["at"] for line in lines if line["rank"] == rank] for rank in range(RANKS)
            ]
            is_done = attempt > after and min(map(len, times)) >= count
            return (attempt, max(own[0] for own in times)) if is_done else None

        return until(made, "steps", every=0.2)

    def redone(self) -> int:
        steps = [[line["step"] for line in lines] for lines in self.attempts().values()]
        return int(max(max(one) - min(other) + 1 for one, other in itertools.pairwise(steps)))


@contextlib.contextmanager
def fresh_site(env: dict[str, str] | None = None) -> Iterator[Site]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        site = Site(Path(name), env or {})
        try:
            yield site
        except Exception:
            print((site.path / "output").read_text()[-4000:] if site.processes else "")
            raise
        finally:
            for process in site.processes:
                process.terminate()
            for process in site.processes:
                process.wait()


def job(spec: Json) -> str:
    task = {"name": "a", "replicas": RANKS, **spec}
    heading = {"apiVersion": "remuster.dev/v1alpha1", "kind": "Job", "metadata": {"name": "t"}}
    return json.dumps({**heading, "spec": {"tasks": [task]}})


def bad_gpu(name: str, env: dict[str, str], prepare: Callable[[Site], Callable[[], Any]]) -> None:
    """`prepare` gets a backend ready, and returns what submits the job."""
    starts, moves, costs = [], [], []
    for _ in range(RUNS):
        with fresh_site(env) as site:
            submit = prepare(site)
            submitted_at = time.time()
            submit()
            attempt, first_at = site.stepped(count=40)
            node = site.report()["ranks"][-1]["node"]
            struck_at = time.time()
            (site.path / f"bad-{node}").touch()
            moves.append(site.stepped(attempt)[1] - struck_at)
            starts.append(first_at - submitted_at)
            report = site.report()
            costs.append((report["incident_count"], report["retries_used"], site.redone()))
            site.call("cancel", report["name"])
            site.call("nodes", "release", node)
            site.call("wait", report["name"])
    ratio = median(moves) / median(starts)
    print(
        f"{name}: a bad GPU {harness.spread(moves)}, a fresh start {harness.spread(starts)}: {ratio:.2f}x"
    )
    print(f"  incidents, retries used and steps redone: {costs}")


def on_server(site: Site) -> Callable[[], Any]:
    site.start("remuster", "server", "--listen=0", "--local-nodes=3", "--node-resources=cpu=1")
    until(lambda: site.call("queues"), "the server")
    return lambda: site.call(
        "submit", "-", text=job({"command": ["python", *SCRIPT], "resources": {"cpu": 1}})
    )


def on_slurm(site: Site) -> Callable[[], Any]:
    flags = ["--backend=slurm", f"--nnodes={RANKS}", "--nproc-per-node=1"]
    return lambda: site.start("remuster", "run", *flags, *SCRIPT)


def on_kubernetes(site: Site) -> Callable[[], Any]:
    main = {"command": ["python", *SCRIPT], "env": [{"name": "OMP_NUM_THREADS", "value": "1"}]}
    spec = on_host(site.path, {**main, "resources": {"limits": {"example.com/slot": 1}}})
    return lambda: site.call("submit", "-", text=job({"template": {"spec": spec}}))


def lose_controller(site: Site, cut_power: Callable[[], object]) -> tuple[float, int]:
    """Seconds from the cut to the next step, and the steps that were redone."""
    attempt, _ = site.stepped(count=40)
    until(lambda: site.report()["spares"], "the spare")
    struck_at = time.time()
    cut_power()
    return site.stepped(attempt)[1] - struck_at, site.redone()


@contextlib.contextmanager
def hosts() -> Iterator[Network]:
    network = Network("abc")
    network.build()
    try:
        yield network
    finally:
        for host in "abc":
            network.cut_power(host)
        network.remove()


def launch(site: Site, network: Network, host: str, lease_s: int) -> "subprocess.Popen[bytes]":
    flags = [*network.flags(host), f"--nnodes={RANKS}", f"--lease={lease_s}", "--max-restarts=1000"]
    return site.start(*network.prefix(host), "remuster", "run", *flags, *SCRIPT)


def launch_all(site: Site, network: Network, lease_s: int) -> dict[str, "subprocess.Popen[bytes]"]:
    first = launch(site, network, "a", lease_s)
    until(site.report, "the first node")
    return {"a": first, **{host: launch(site, network, host, lease_s) for host in "bc"}}


def power_by_hand() -> tuple[float, int]:
    with fresh_site() as site, hosts() as network:
        launch_all(site, network, LEASE_S)
        return lose_controller(site, lambda: network.cut_power("a"))


def power_on_slurm(slurm: Slurm) -> tuple[float, int]:
    with fresh_site(slurm.env) as site:
        (site.path / "job.sh").write_text(
            '#!/bin/sh\nexec remuster run --nnodes=2 --nproc-per-node=1 "$@"\n'
        )
        site.start("sbatch", "--no-kill", "-N3", "job.sh", *SCRIPT).wait()
        allocation = until(slurm.jobs)
        result = lose_controller(site, lambda: slurm.kill("node1"))
        assert slurm.jobs() == allocation
        slurm.reset()
    return result


def show_power(name: str, runs: list[tuple[float, int]]) -> None:
    seconds = harness.spread([own for own, _ in runs])
    print(f"{name}: the controller's node loses power, with a lease of {LEASE_S} s: {seconds}")
    print(f"  steps redone: {[redone for _, redone in runs]}")


def takeovers() -> bool:
    """Strikes the controller's node again and again, and has it come back as the spare."""
    rng, kinds = random.Random(1), collections.Counter[str]()
    with fresh_site() as site, hosts() as network:
        launchers, attempt = launch_all(site, network, 4), -1

        def holder() -> tuple[int, str]:
            term = max(
                int(path.name)
                for path in site.path.glob("home/jobs/*/terms/*")
                if path.name.isdigit()
            )
            (fields,) = json.loads(next(site.path.glob(f"home/jobs/*/terms/{term}")).read_text())[
                "record"
            ].values()
            return term, fields["node"]

        for _ in range(TAKEOVERS):
            until(
                lambda: len((own := site.report())["spares"]) == 1 and own["phase"] == "Running",
                "a spare",
            )
            attempt, _ = site.stepped(attempt, count=3)
            (term, host), kind = holder(), rng.choice(["power cut", "partition", "freeze"])
            has_ranks = host not in site.report()["spares"]
            frozen = network.pids(host) if kind == "freeze" else []
            for pid in frozen:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGSTOP)
            if kind != "freeze":
                (network.cut_power if kind == "power cut" else network.unplug)(host)
            until(lambda term=term: holder()[0] > term, "a takeover")  # type: ignore[misc]
            until(lambda host=host: host not in site.report()["spares"], "the node to be missed")  # type: ignore[misc]
            attempt = site.stepped(attempt)[0] - 1 if has_ranks else attempt - 1
            # The old controller comes back while the job trains, and must change nothing.
            network.plug(host)
            for pid in frozen:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                launchers[host].wait(5)
            site.call("nodes", "release", host)
            if launchers[host].poll() is not None:
                launchers[host] = launch(site, network, host, 4)
            kinds[kind] += 1
        (site.path / "hurry").touch()
        until(lambda: site.report()["phase"] == "Completed", "the end")
        lines = sorted(
            (line for own in site.attempts().values() for line in own), key=lambda line: line["at"]
        )
        overlaps = sum(
            one["attempt"] > later["attempt"] for one, later in itertools.pairwise(lines)
        )
        results = [(site.path / f"final-{rank}").read_text() for rank in range(RANKS)]
        jobs, redone = len(json.loads(site.call("jobs", "--json"))), site.redone()
    with fresh_site() as plain:
        (plain.path / "hurry").touch()
        plain.start(
            "remuster", "run", f"--nproc-per-node={RANKS}", "--snapshots=off", *SCRIPT
        ).wait()
        is_exact = results == [(plain.path / f"final-{rank}").read_text() for rank in range(RANKS)]
    print(f"{TAKEOVERS} takeovers, {dict(kinds)}: {jobs} record, at most {redone} steps redone")
    print(f"  steps of an old attempt beside a new one: {overlaps}; bit-identical: {is_exact}")
    return is_exact and not overlaps


def main() -> None:
    parts = sys.argv[1:] or ["server", "slurm", "kubernetes", "power", "takeovers"]
    if "server" in parts:
        bad_gpu("the server", {}, on_server)
    if "power" in parts:
        show_power("by hand", [power_by_hand() for _ in range(RUNS)])
    if {"slurm", "power"} & set(parts):
        slurm = Slurm()
        with slurm.running(4, EXTRA_CONF="SchedulerParameters=batch_sched_delay=0"):
            if "slurm" in parts:
                bad_gpu("Slurm", slurm.env, on_slurm)
            if "power" in parts:
                show_power("Slurm", [power_on_slurm(slurm) for _ in range(RUNS)])
    if "kubernetes" in parts:
        cluster = Cluster()
        with cluster.running(3):
            for node in ("node1", "node2", "node3"):
                cluster.patch(
                    "nodes",
                    "",
                    f"{node}/status",
                    {"status": {"capacity": {"example.com/slot": "1"}}},
                )
            cluster.install(replicas=1)
            until(
                lambda: all(
                    "example.com/slot" in own["status"]["allocatable"]
                    for own in cluster.list("nodes", "")
                )
            )
            bad_gpu("Kubernetes", {**cluster.env, "REMUSTER_SERVER": "kubernetes"}, on_kubernetes)
    sys.exit("takeovers" in parts and not takeovers())


if __name__ == "__main__":
    main()
