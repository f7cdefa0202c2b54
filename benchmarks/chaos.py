"""Do 200 kills and hangs at random instants, some overlapping, lose a step or change a bit?"""

import collections
import contextlib
import json
import os
import random
import signal
import sys
import time
from pathlib import Path
from typing import Any

import harness
from harness import RANKS, Launcher, Run

FAULTS = 200
STEPS = 4000
TRAINEE = str(harness.HERE.parent / "tests/trainee.py")


class Steps:
    """Follows the trainee's log."""

    def __init__(self, run: Run) -> None:
        self._run = run
        # The ranks that have finished each step, by how often the gang had been launched before.
        self.ranks: dict[tuple[int, int], int] = collections.Counter()
        self.last_whole = (-1, -1)

    def read(self) -> None:
        for line in self._run.fresh_lines():
            fields = json.loads(line)
            key = fields["restart"], fields["step"]
            self.ranks[key] += 1
            if self.ranks[key] == RANKS:
                self.last_whole = max(self.last_whole, key)

    def wait(self, restart: int, step: int) -> None:
        deadline = time.monotonic() + harness.TIMEOUT_S
        while self.last_whole[0] < restart or self.last_whole[1] < step:
            if time.monotonic() > deadline or self._run.process.poll() is not None:
                raise RuntimeError(f"the job made no progress:\n{self._run.output()}")
            time.sleep(0.005)
            self.read()

    def redone(self) -> int:
        """The steps that all ranks had finished, and that were then made again."""
        whole = {key for key, count in self.ranks.items() if count == RANKS}
        last = {step: restart for restart, step in sorted(self.ranks)}
        return sum(restart < last[step] for restart, step in whole)


def strike(run: Run, rng: random.Random, spared: int | None) -> tuple[int | None, str]:
    agent = harness.own_processes(run.process.pid)[-1]
    ranks = [p for p in harness.own_processes(agent) if TRAINEE.encode() in harness.command_line(p)]
    victim = rng.choice([pid for pid in ranks if pid != spared])
    fault = signal.SIGSTOP if rng.random() < 0.25 else signal.SIGKILL
    with contextlib.suppress(ProcessLookupError):
        os.kill(victim, fault)
    return victim, fault.name


def train(faults: int, seed: int) -> tuple[list[str], Steps, dict[str, Any], dict[str, int]]:
    rng, struck = random.Random(seed), collections.Counter[str]()
    launcher = Launcher("", harness.remuster("--hang-timeout", "2").command, script=TRAINEE)
    options = {"steps": STEPS, "state": {"checkpoint_dir": "ckpt"}}
    with harness.running(launcher, arguments=[json.dumps(options)]) as run:
        steps, restart = Steps(run), 0
        while struck["SIGKILL"] + struck["SIGSTOP"] < faults:
            steps.wait(restart, 0)
            steps.wait(restart, steps.last_whole[1] + rng.randint(2, 15))
            time.sleep(rng.random() * 0.02)
            restart = steps.last_whole[0] + 1
            victim, name = strike(run, rng, None)
            struck[name] += 1
            if rng.random() < 0.3 and struck["SIGKILL"] + struck["SIGSTOP"] < faults:
                time.sleep(rng.random() * 0.15)
                struck.update([strike(run, rng, victim)[1], "overlapping"])
        if run.process.wait() != 0:
            raise RuntimeError(run.output())
        steps.read()
        results = [Path(run.directory, f"final-{rank}").read_text() for rank in range(RANKS)]
        return results, steps, run.report(), dict(struck)


def main() -> None:
    seed = int(sys.argv[1]) if sys.argv[1:] else 0
    results, steps, report, struck = train(FAULTS, seed)
    expected = train(0, seed)[0]
    incidents = report["incidents"]
    print(f"faults: {struck}")
    print(f"incidents: {dict(collections.Counter(str(i['strategy']) for i in incidents))}")
    print(f"steps lost, by the report: {sum(i['steps_lost'] or 0 for i in incidents)}")
    print(f"steps that all ranks had logged, and made again: {steps.redone()}")
    print(f"incidents that are said not to be exact: {sum(bool(i['inexact']) for i in incidents)}")
    print(f"every rank's weights, buffers and losses are bit-identical: {results == expected}")
    sys.exit(results != expected)


if __name__ == "__main__":
    main()
