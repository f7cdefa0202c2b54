"""How fast are tasks run and recorded, beside xargs and srun, and does that last?

The parts are `local`, `million` and `slurm`, which needs root. All run unless some are named.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import harness
from base import until
from slurm import NODES, Slurm

ROUNDS = 5
TASKS = 10_000
SRUNS = 200


class Scene:
    def __init__(self, directory: Path, env: dict[str, str]) -> None:
        self.directory = directory
        self.env = {**os.environ, **env, "REMUSTER_HOME": str(directory / "home")}

    def start(self, *command: str) -> "subprocess.Popen[bytes]":
        with open(self.directory / "tasks") as tasks:
            quiet = subprocess.DEVNULL
            return subprocess.Popen(
                command, cwd=self.directory, env=self.env, stdin=tasks, stdout=quiet, stderr=quiet
            )

    def seconds(self, *command: str) -> float:
        began = time.monotonic()
        if self.start(*command).wait():
            raise RuntimeError(f"{command} has failed")
        return time.monotonic() - began

    def ask(self, *words: str) -> str:
        return subprocess.run(
            ["remuster", *words], env=self.env, capture_output=True, text=True
        ).stdout

    def report(self) -> dict[str, Any]:
        return dict(json.loads(self.ask("report", "--json") or "{}"))

    def succeeded(self) -> int:
        return int(self.report().get("tasks", {}).get("succeeded", 0))


@contextlib.contextmanager
def scene(commands: list[str], env: dict[str, str] | None = None) -> Iterator[Scene]:
    with tempfile.TemporaryDirectory() as name:
        Path(name, "tasks").write_text("".join(f"{command}\n" for command in commands))
        yield Scene(Path(name), env or {})


def local() -> None:
    """xargs takes whole lines, reads no quotes, and has the same shell. It records nothing."""
    ours = ("remuster", "batch", "-j2", "tasks")
    xargs = ("xargs", "-P2", "-n1", "-d\n")
    shell = (*xargs, "/bin/sh", "-c")
    # Only a line that is a bare program can do without a shell.
    peers_by_line: dict[str, list[tuple[str, ...]]] = {
        "true": [shell],
        "/bin/true": [shell, (*xargs, "/bin/true")],
    }
    for line, peers in peers_by_line.items():
        with scene([line] * TASKS) as here:
            rounds = [[here.seconds(*own) for own in (ours, *peers)] for _ in range(ROUNDS)]
            assert here.succeeded() == TASKS
        own_times, *peer_times = map(list, zip(*rounds, strict=True))
        print(f"{TASKS} times `{line}` on 2 slots: {harness.spread(own_times)}")
        for peer, times in zip(peers, peer_times, strict=True):
            name, ratio = " ".join(peer[len(xargs) :]), median(own_times) / median(times)
            print(f"  xargs with {name}: {harness.spread(times)}; ratio: {ratio:.2f}")


def million() -> None:
    count, peak = 1_000_000, 0.0
    with scene([f"true {number}" for number in range(count)]) as here:
        command = ("remuster", "batch", "--name", "million", "-j2", "tasks")
        job, marks = here.start(*command), [(time.monotonic(), 0)]
        while job.poll() is None:
            with contextlib.suppress(OSError):
                peak = max(peak, sum(map(harness.peak_mb, harness.own_processes(job.pid))))
            if (done := here.succeeded()) >= len(marks) * count / 10:
                marks.append((time.monotonic(), done))
            time.sleep(2)
        assert (job.returncode, here.succeeded()) == (0, count)
        marks[10:] = marks[10:11] or [(time.monotonic(), count)]
        each = [f"{(b[0] - a[0]) / (b[1] - a[1]) * 1e3:.3f}" for a, b in pairwise(marks)]
        print(f"{count} tasks: at most {peak:.0f} MB; ms for each, by tenths: {', '.join(each)}")
        print(f"finding that none is left: {here.seconds(*command):.2f} s")


def rate(cluster: Slurm) -> None:
    allocation = ("salloc", "--nodes=1", "--ntasks=2")
    step = ("xargs", "-P2", "-n1", "srun", "--ntasks=1", "--exact", "sh", "-c")
    ours, theirs = [], []
    for _ in range(3):
        with scene(["true"] * TASKS, cluster.env) as here:
            ours.append(here.seconds("remuster", "batch", "--backend", "slurm", "-j2", "tasks"))
        with scene(["true"] * SRUNS, cluster.env) as here:
            theirs.append(here.seconds(*allocation, *step))
    print(f"{TASKS} tasks on 2 slots, with the wait for Slurm: {harness.spread(ours)}")
    print(f"{SRUNS} sruns, 2 at once in one allocation: {harness.spread(theirs)}")
    print(f"ratio of the rates: {TASKS / median(ours) / (SRUNS / median(theirs)):.1f}")


def losses(cluster: Slurm) -> None:
    count = 1000
    commands = [f"echo {n} >> began; sleep 0.2; echo {n}; echo {n} >> ended" for n in range(count)]
    with scene(commands, cluster.env) as here:
        began = time.monotonic()
        job = here.start("remuster", "batch", "--backend", "slurm", "--nnodes=4", "-j2", "tasks")
        for lost, node in enumerate(["node4", "node3", "node2", "node1"]):
            until(lambda: here.succeeded() > 100 * (lost + 1), every=0.5)  # noqa: B023
            cluster.kill(node)
        killed_at, before = time.monotonic(), here.succeeded()
        cluster.boot("node1", "node2", "node3", "node4")
        until(lambda: here.succeeded() > before + 20, every=0.5)
        pause = time.monotonic() - killed_at
        assert job.wait() == 0
        results = here.ask("logs", "--results").split()
        assert results == list(map(str, range(count)))
        twice = [
            sum(n > 1 for n in Counter((here.directory / name).read_text().split()).values())
            for name in ("began", "ended")
        ]
        took = time.monotonic() - began
        print(f"all nodes killed: {took:.0f} s, of which {pause:.0f} s to go on after the last")
        print(
            f"{here.report()['attempts']} allocations; {twice[0]} tasks began twice, {twice[1]} ended twice"
        )


def slurm() -> None:
    cluster = Slurm()
    with cluster.running(NODES):
        rate(cluster)
        losses(cluster)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (local, slurm, million)}
    for name in sys.argv[1:] or parts:
        parts[name]()
