"""What does remuster cost when nothing goes wrong, beside torchrun?"""

import os
import subprocess
import tempfile
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import mean, median

import harness
from harness import Launcher

ROUNDS = 6
STEPS = 1000
WARM_UP_STEPS = 200
# By then the fork server has made its imports, and its standbys.
SETTLED_STEPS = 1000


def step_seconds(launcher: Launcher) -> float:
    with harness.running(launcher, steps=STEPS) as run:
        run.process.wait()
        run.read_log()
        return mean(b - a for a, b in pairwise(run.steps[0][0][WARM_UP_STEPS:]))


HOOK = """
import os, time, torch
# A rank that has peers also notes whether its loss and a gradient are finite.
os.environ["WORLD_SIZE"] = "2"
weight = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.SGD([weight], lr=0.1)
def batch():
    began = time.perf_counter()
    for _ in range(2000):
        weight.sum().backward()
        optimizer.step()
    return (time.perf_counter() - began) / 2000
print(min(batch() for _ in range(20)))
"""


def hook_seconds() -> float:
    """What remuster's hooks add to a backward pass and an optimizer step that have nothing else to do."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "hook.py").write_text(HOOK)
        env = {**os.environ, "REMUSTER_HOME": home}
        hooked, plain = (
            float(
                subprocess.check_output(
                    [*command, "hook.py"], cwd=home, env=env, stderr=subprocess.DEVNULL
                )
            )
            for command in (["remuster", "run", "--no-warm"], ["python"])
        )
    return hooked - plain


def cpu_share(pids: list[int], seconds: float) -> float:
    """The part of one core that these processes use."""

    def used() -> int:
        threads = [thread for pid in pids for thread in Path(f"/proc/{pid}/task").iterdir()]
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads)

    before = used()
    time.sleep(seconds)
    return (used() - before) / 1e9 / seconds


def start_seconds(command: list[str], repeats: int) -> list[float]:
    times = []
    with tempfile.TemporaryDirectory() as home:
        for _ in range(repeats):
            began = time.monotonic()
            subprocess.run(
                [*command, "--no-python", "true"],
                env={**os.environ, "REMUSTER_HOME": home},
                capture_output=True,
                check=True,
            )
            times.append(time.monotonic() - began)
    return times


def main() -> None:
    print(f"--no-python true  remuster  {harness.spread(start_seconds(['remuster', 'run'], 50))}")
    print(f"--no-python true  torchrun  {harness.spread(start_seconds(['torchrun'], 3))}")

    cold = replace(harness.remuster("--no-warm"), name="remuster --no-warm")
    for launcher in (harness.remuster(), cold, harness.TORCHRUN):
        with harness.running(launcher) as run:
            run.wait_for_steps(SETTLED_STEPS)
            everything = [run.process.pid, *harness.descendants(run.process.pid)]
            own = [pid for pid in everything if pid not in run.pids.values()]
            own_mb, job_mb = (harness.memory_mb(pids, "Pss") for pids in (own, everything))
            print(
                f"PSS  {launcher.name}  {own_mb:.1f} MB in the {len(own)} processes that are not ranks;"
                f" {job_mb:.1f} MB with the ranks"
            )
            print(f"CPU  {launcher.name}  {cpu_share(own, 10):.2%} of one core")
    print(f"hook  {hook_seconds() * 1e6:.1f} microseconds for each step")

    pairs = []
    for turn in range(ROUNDS):
        # Each goes first in half of the rounds.
        order = [harness.remuster(), harness.TORCHRUN][:: 1 if turn % 2 else -1]
        seconds = {launcher.name: step_seconds(launcher) for launcher in order}
        pairs.append((seconds["remuster"], seconds["torchrun"]))
    ours, theirs = (median(times) * 1000 for times in zip(*pairs, strict=True))
    ratios = [a / b for a, b in pairs]
    print(f"step  remuster {ours:.2f} ms, torchrun {theirs:.2f} ms")
    print(
        f"step  remuster / torchrun: {median(ratios):.3f} ({min(ratios):.3f}-{max(ratios):.3f}, n={ROUNDS})"
    )


if __name__ == "__main__":
    main()
