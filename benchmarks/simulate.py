"""How fast is the simulator, and does it foretell the goodput of a real job whose nodes are killed?

Give it the path of a trace of 400 nodes, to time that too.
"""

import itertools
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from statistics import mean

import harness
import node_loss
from harness import RANKS, Run

PAUSE_S = 0.1
CHECKPOINT_EVERY = 50
# A node that has been killed takes about 5 s to be a warm spare again.
GAPS_S = (7, 18)
REHEARSAL_S, RUN_S = 60, 180


def timed(*flags: str) -> str:
    seconds = []
    for _ in range(3):
        began = time.monotonic()
        forecast = json.loads(subprocess.check_output(["remuster", "simulate", "--json", *flags]))
        seconds.append(time.monotonic() - began)
    replays = len(forecast["results"])
    return f"{forecast['faults']} faults, {replays} replays: {harness.spread(seconds)}"


def strike(run: Run, began: float, seconds: float, seed: int) -> Iterator[float]:
    """Kills a node now and then, and yields when."""
    rng = random.Random(seed)
    run.wait_for_steps(1)
    while time.monotonic() + (gap := rng.uniform(*GAPS_S)) < began + seconds - 3:
        time.sleep(gap)
        run.read_log()
        yield node_loss.kill_node(run, rng.randrange(RANKS)) - began
    time.sleep(began + seconds - time.monotonic())
    run.read_log()


def step_seconds(run: Run) -> float:
    attempts = (ranks.get(0, []) for ranks in run.steps.values())
    return mean(b - a for times in attempts for a, b in itertools.pairwise(times))


def kept_steps(run: Run, goes_back: bool) -> int:
    """By the job's own log, so that no record of remuster's has a part in it."""
    kept = 0
    for _, ranks in sorted(run.steps.items()):
        kept += len(ranks.get(0, [])) - (kept % CHECKPOINT_EVERY if goes_back else 0)
    return kept


def compare(script: str, strategy: str) -> None:
    """The costs come from a rehearsal with other faults. Of the run, only their times are known."""
    launcher, arguments = replace(node_loss.NODES, script=script), [str(10**9), str(PAUSE_S)]
    began = time.monotonic()
    with harness.running(launcher, arguments=arguments) as rehearsal:
        list(strike(rehearsal, began, REHEARSAL_S, seed=1))
        rehearsal.process.terminate()
        rehearsal.process.wait()
        began = time.monotonic()
        with harness.running(launcher, arguments=arguments) as run:
            times = list(strike(run, began, RUN_S, seed=2))
            reported = run.report()["goodput"]["share"]
        real = kept_steps(run, strategy == "exit") * step_seconds(run) / RUN_S
        interval = CHECKPOINT_EVERY * step_seconds(rehearsal)
        flags = (
            f"--trace - --nodes 2 --job-nodes 2 --repair 0 --duration {RUN_S} --json "
            f"--strategies {strategy} --from {rehearsal.report()['uid']} "
            f"--checkpoint-interval {interval:.3f} --checkpoint-cost 0"
        )
        forecast = subprocess.check_output(
            ["remuster", "simulate", *flags.split()],
            input="node,time\n" + "".join(f"a,{at:.3f}s\n" for at in times),
            env={**os.environ, "REMUSTER_HOME": str(rehearsal.directory / "home")},
            text=True,
        )
    simulated = json.loads(forecast)["best"]["goodput"]
    print(
        f"{strategy}, {len(times)} faults: simulated {simulated:.1%}, by the job's log {real:.1%}, "
        f"by its report {reported:.1%}; off by {100 * (simulated - real):+.1f} points"
    )


def main() -> None:
    for trace in sys.argv[1:]:
        print("the trace:", timed("--trace", trace, "--nodes", "400", "--job-nodes", "360"))
    print("a year on 16,000 nodes:", timed("--nodes", "16000"), flush=True)
    compare("workload.py", "exit")
    compare("workload_api.py", "recover")


if __name__ == "__main__":
    main()
