"""What do 50 faults cost an unchanged Trainer, Lightning and FSDP2 script, and how soon are they back from one?

Arguments choose among `faults` and `restarts`, and among the scripts.
"""

import collections
import contextlib
import itertools
import json
import os
import random
import signal
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import harness
from harness import Launcher, Run
from node_loss import parent

RANKS = 2
STEPS = 500
# By name, the script and its options. Each writes a checkpoint every 10 steps.
SCRIPTS: dict[str, tuple[str, dict[str, Any]]] = {
    "trainer": ("trainer", {"arguments": {"max_steps": STEPS}}),
    "lightning": ("lightning", {"arguments": {"max_steps": STEPS}}),
    "fsdp": (
        "loop",
        {
            "layouts": ["fsdp"],
            "width": 256,
            "steps": STEPS,
            "state": {"checkpoint_dir": "ckpt", "checkpoint_every": 10},
        },
    ),
}
FAULTS = {"any instant": 26, "node": 6, "snapshot": 6, "save": 6, "restore": 6}
RESTARTS = 5


class Job:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.pids: dict[int, int] = {}
        # For each attempt and rank, the steps that it has finished and when.
        self.steps: dict[int, dict[int, dict[int, float]]] = {}

    def until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + harness.TIMEOUT_S
        while True:
            for line in map(json.loads, self.run.fresh_lines()):
                self.pids[line["rank"]] = line["pid"]
                ranks = self.steps.setdefault(line["attempt"], {})
                ranks.setdefault(line["rank"], {})[line["step"]] = line["at"]
            if condition():
                return
            if time.monotonic() > deadline or self.run.process.poll() is not None:
                raise RuntimeError(f"the job made no progress:\n{self.run.output()}")
            time.sleep(0.02)

    def back(self, after: int) -> int:
        """Wait until all ranks of a later attempt have made a step, and return that attempt."""
        self.until(
            lambda: (
                max(self.steps, default=-1) > after and len(self.steps[max(self.steps)]) == RANKS
            )
        )
        return max(self.steps)

    def strike(self, rank: int, moment: str) -> Path:
        draft, order = self.run.directory / "draft", self.run.directory / f"strike-{rank}"
        draft.write_text(moment)
        return draft.replace(order)

    def redone(self) -> list[int]:
        """For each restart, the steps that any rank had finished and that were made again."""
        made = [[step for own in ranks.values() for step in own] for ranks in self.steps.values()]
        return [max(one) - min(other) + 1 for one, other in itertools.pairwise(made)]

    def results(self) -> list[str]:
        (self.run.directory / "hurry").touch()
        if self.run.process.wait() != 0:
            raise RuntimeError(self.run.output())
        return [(self.run.directory / f"final-{rank}").read_text() for rank in range(RANKS)]


@contextlib.contextmanager
def running(launcher: Launcher, name: str, ranks_per_node: int, is_paced: bool) -> Iterator[Job]:
    script, options = SCRIPTS[name]
    if is_paced:
        path, arguments = "workload_frameworks.py", [script, json.dumps(options)]
    else:
        endless = {"arguments": {"max_steps": 10**6}, "pause": 0.2}
        path, arguments = f"../tests/frameworks/with_{script}.py", [json.dumps(endless)]
    launcher = replace(launcher, script=path, ranks_per_node=ranks_per_node)
    with harness.running(launcher, arguments=arguments) as run:
        yield Job(run)


def faults(name: str) -> bool:
    rng = random.Random(name)
    kinds = [kind for kind, count in FAULTS.items() for _ in range(count)]
    rng.shuffle(kinds)
    with running(harness.remuster("--local-nodes", "2"), name, 1, is_paced=True) as job:
        attempt = -1
        for kind in kinds:
            attempt, rank = job.back(attempt), rng.randrange(RANKS)
            time.sleep(rng.uniform(0, 1.5))
            if kind in ("snapshot", "save"):
                # Only the first rank need write a file.
                job.strike(rank * (kind == "snapshot"), kind)
                continue
            order = job.strike(rank, kind) if kind == "restore" else None
            os.kill(parent(job.pids[rank]) if kind == "node" else job.pids[rank], signal.SIGKILL)
            job.until(lambda order=order: not (order and order.exists()))  # type: ignore[misc]
        job.back(attempt)
        results, incidents = job.results(), job.run.report()["incidents"]
    with running(
        harness.TORCHRUN if name != "fsdp" else harness.remuster("--snapshots", "off"),
        name,
        RANKS,
        is_paced=True,
    ) as plain:
        expected = plain.results()
    origins = collections.Counter(incident["restored_from"] for incident in incidents)
    print(f"{name}: {len(kinds)} faults, {len(incidents)} incidents, restored from {dict(origins)}")
    print(
        f"  faults by the steps that were redone: {dict(sorted(collections.Counter(job.redone()).items()))}"
    )
    print(f"  said not to be exact: {sum(bool(incident['inexact']) for incident in incidents)}")
    print(f"  bit-identical to a run with no fault: {results == expected}")
    return results == expected


def restarts(launcher: Launcher, name: str, count: int) -> list[float]:
    """Seconds from each kill to the next step of all ranks."""
    seconds = []
    with running(launcher, name, RANKS, is_paced=False) as job:
        attempt = job.back(-1)
        for number in range(count):
            job.until(lambda: launcher.name != "remuster" or prepared(job.run) == RANKS)
            struck_at = time.time()
            os.kill(job.pids[number % RANKS], signal.SIGKILL)
            attempt = job.back(attempt)
            # The script's pause, which comes before its line in the log, is no part of the restart.
            seconds.append(
                max(min(own.values()) for own in job.steps[attempt].values()) - struck_at - 0.2
            )
    return seconds


def preloading_torchrun(name: str) -> Launcher:
    """torchrun forks its ranks from its own process, so its best user imports the framework there first."""
    modules = {"trainer": "transformers.trainer, transformers.models.gpt2.modeling_gpt2"}.get(
        name, name
    )
    main = f"import torch._dynamo, {modules}; from torch.distributed.run import main; main()"
    tuned = harness.TORCHRUN_TUNED
    environment = {**tuned.environment, "PYTHONPATH": str(harness.HERE.parent / "tests/frameworks")}
    return Launcher(tuned.name, [sys.executable, "-c", main, *tuned.command[1:]], environment)


def prepared(run: Run) -> int:
    """The standbys that have made their imports. Real faults are rarely so close that they have not."""
    with contextlib.suppress(OSError):
        titles = [
            harness.command_line(pid).rstrip(b"\0 ") for pid in harness.descendants(run.process.pid)
        ]
        return sum(title.startswith(b"remuster standby ") for title in titles)
    return 0


def main() -> None:
    parts = {"faults", "restarts"} & set(sys.argv) or {"faults", "restarts"}
    names = [name for name in SCRIPTS if name in sys.argv] or list(SCRIPTS)
    for name in [name for name in names if name != "fsdp" and "restarts" in parts]:
        ours = restarts(harness.remuster(), name, RESTARTS)
        print(f"{name}: remuster {harness.spread(ours)}")
        for peer in (preloading_torchrun(name), harness.TORCHRUN_COLD):
            theirs = restarts(peer, name, RESTARTS)
            ratio = median(ours) / median(theirs)
            print(f"  {peer.name}: {harness.spread(theirs)}; remuster takes {ratio:.3f} of that")
    are_exact = [faults(name) for name in names if "faults" in parts]
    sys.exit(not all(are_exact))


if __name__ == "__main__":
    main()
