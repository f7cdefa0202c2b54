"""Works out how often `auto` can afford a snapshot."""

from __future__ import annotations

import math
import os
import time
from collections import deque

# The share of the step time that snapshots may cost.
BUDGET = 0.03
# Ranks that can restore each other need a snapshot only if all of them are lost, and pay for that already.
BUDGET_BESIDE_PEERS = 0.003
# Medians of this many samples ignore an evaluation, a checkpoint or a hiccup.
SAMPLES = 15


class Pacing:
    def __init__(self) -> None:
        self.budget = BUDGET
        self._step_times: deque[float] = deque(maxlen=SAMPLES)
        self._loads: deque[float] = deque(maxlen=SAMPLES)
        self._costs: deque[float] = deque(maxlen=SAMPLES)
        self._last: tuple[int, float, float] | None = None
        self._share_of_cores = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) / len(
            os.sched_getaffinity(0)
        )
        # The agent's checksum takes about as long as the copy, and a replica over TLS four times as long.
        self._work_factor = 2 if os.environ.get("GROUP_WORLD_SIZE", "1") == "1" else 6
        self._cost = 0.0
        self._snapshots = 0
        self._every = 1

    def note_boundary(self, step: int) -> None:
        now, cpu = time.perf_counter(), time.process_time()
        if self._last is not None and step > self._last[0] and now > self._last[1]:
            self._step_times.append((now - self._last[1]) / (step - self._last[0]))
            self._loads.append((cpu - self._last[2]) / (now - self._last[1]) * self._share_of_cores)
        self._last = (step, now, cpu)

    def add_stall(self, seconds: float) -> None:
        self._cost += seconds

    def end_snapshot(self, background_cpu_s: float) -> None:
        """Close the account of a snapshot, which includes any before it that were given up."""
        # Work in the background is free while cores are idle.
        contention = min(max(2 * _median(self._loads) - 1, 0), 1)
        cost, self._cost = self._cost + contention * self._work_factor * background_cpu_s, 0.0
        self._snapshots += 1
        # The first two snapshots each set up a buffer, and the first does not overlap its step.
        if self._snapshots > 2:
            self._costs.append(cost)

    def every(self) -> int:
        """The number of steps between two snapshots that keeps them within the budget."""
        if not (self._costs and self._step_times):
            return self._every
        cost = _median(self._costs) if len(self._costs) > 4 else min(self._costs)
        needed = cost / (self.budget * _median(self._step_times))
        # Each change may waste a snapshot, since the ranks do not hear of it at the same step.
        if needed > self._every or needed < 0.75 * self._every:
            self._every = max(math.ceil(needed * (1.1 if needed > 4 else 1)), 1)
        return self._every


def _median(samples: deque[float]) -> float:
    return sorted(samples)[len(samples) // 2] if samples else 0.0
