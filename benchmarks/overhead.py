"""What does remuster cost when nothing goes wrong, beside torchrun?"""

import os
import subprocess
import tempfile
import time
from itertools import pairwise
from statistics import mean, median

import harness
from harness import Launcher

ROUNDS = 5
STEPS = 1000
WARM_UP_STEPS = 200


def step_seconds(launcher: Launcher) -> float:
    with harness.running(launcher, steps=STEPS) as run:
        run.process.wait()
        run.read_log()
        return mean(b - a for a, b in pairwise(run.steps[0][0][WARM_UP_STEPS:]))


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

    for launcher in (harness.remuster(), harness.TORCHRUN):
        with harness.running(launcher) as run:
            run.wait_for_steps(200)
            pid = run.process.pid
            pids = [pid] if launcher is harness.TORCHRUN else harness.own_processes(pid)
            rss, pss = (harness.memory_mb(pids, measure) for measure in ("Rss", "Pss"))
            print(
                f"memory  {launcher.name}  {rss:.1f} MB RSS, {pss:.1f} MB PSS (processes: {len(pids)})"
            )

    pairs = [
        (step_seconds(harness.remuster()), step_seconds(harness.TORCHRUN)) for _ in range(ROUNDS)
    ]
    ours, theirs = (median(times) * 1000 for times in zip(*pairs, strict=True))
    ratios = [a / b for a, b in pairs]
    print(f"step  remuster {ours:.2f} ms, torchrun {theirs:.2f} ms")
    print(
        f"step  remuster / torchrun: {median(ratios):.3f} ({min(ratios):.3f}-{max(ratios):.3f}, n={ROUNDS})"
    )


if __name__ == "__main__":
    main()
